/*
 * Receiving. Every socket reads into the interface's buffer, and keeps only an incomplete frame in
 * its own "stash". The body of a long message is read straight into its destination, if ucp names
 * one.
 */
#include <uct/tcp/tcp.h>

#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>

/*
 * The size of a read when a long message is expected. It covers the header, and is small because
 * any bytes of the body that come along are copied twice.
 */
#define UCT_TCP_HEADER_READ 1024

/* Returns the number of bytes read, 0 if there are none yet, or -1 if the input has ended. */
static ssize_t uct_tcp_socket_read(uct_tcp_socket_t *socket, void *place, size_t room)
{
    ssize_t got = recv(socket->fd, place, room, 0);
    if (got > 0 || (got < 0 && ucs_socket_must_wait())) {
        return ucs_max(got, 0);
    }

    uct_tcp_socket_ended(socket, got == 0 ? ECONNRESET : errno);
    return -1;
}

static void uct_tcp_socket_deliver_body(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket,
                                        void *data, size_t length)
{
    socket->body_left -= length;
    socket->expects_body = true;
    uct_base_iface_deliver(&iface->super, &socket->ep->super, UCT_AM_ID_BODY, data, length);
}

/* Handles every frame that is not a well-formed active message. */
static void uct_tcp_socket_take_frame(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket,
                                      uct_tcp_frame_t frame)
{
    uct_tcp_ep_t *ep = socket->ep;
    uint64_t peer_id = uct_base_ep_peer_id(&ep->super);

    if (uct_tcp_frame_type(frame) == UCT_TCP_FRAME_BODY && socket == ep->rx &&
        uct_tcp_frame_length(frame) <= UCT_TCP_MAX_BODY) {
        socket->body_left = uct_tcp_frame_length(frame);
        ep->may_cross = false;
    } else if (frame == uct_tcp_frame(UCT_TCP_FRAME_INVITE, 0) && socket == ep->tx &&
               iface->super.id > peer_id) {
        ep->merge = UCT_TCP_MERGE_INVITED;
    } else if (frame == uct_tcp_frame(UCT_TCP_FRAME_MOVED, 0) && socket != ep->tx &&
               iface->super.id < peer_id) {
        ep->merge = UCT_TCP_MERGE_PEER_MOVED;
    } else if (frame == uct_tcp_frame(UCT_TCP_FRAME_ASK_ACK, 0) && socket == ep->rx) {
        ucs_socket_set(socket->fd, IPPROTO_TCP, TCP_QUICKACK, 1);
    } else if (socket != ep->rx) {
        /*
         * Only a newer endpoint of the peer would send on this socket. So the endpoint that we know
         * has closed, and its last bytes are on rx.
         */
        uct_tcp_socket_ended(socket, ECONNRESET);
    } else {
        uct_base_ep_fail(&ep->super, UCS_ERR_IO_ERROR,
                         "the tcp peer at %s sent a bad frame, of type %u and length %lu",
                         uct_tcp_sockaddr_name(&socket->peer).text, uct_tcp_frame_type(frame),
                         uct_tcp_frame_length(frame));
    }
}

/* Delivers the complete frames among the buffer's first `left` bytes, and stashes the rest. */
static void uct_tcp_socket_parse(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket, size_t left)
{
    uct_tcp_ep_t *ep = socket->ep;
    char *next = iface->buffer;

    while (left > 0 && ep->super.status == UCS_OK && socket->state == UCT_TCP_SOCKET_OPEN) {
        if (socket->body_left > 0) {
            size_t length = ucs_min(left, socket->body_left);
            uct_tcp_socket_deliver_body(iface, socket, next, length);
            left -= length;
            /* A body has no padding, so what follows may need aligning. */
            next = length % UCT_TCP_ALIGN ? memmove(next, next + length, left) : next + length;
            continue;
        }

        uct_tcp_frame_t frame;
        if (left < sizeof(frame)) {
            break;
        }
        memcpy(&frame, next, sizeof(frame));

        size_t length = uct_tcp_frame_length(frame);
        size_t size = sizeof(frame);
        if (ucs_likely(uct_tcp_frame_type(frame) < UCT_AM_ID_MAX && length <= UCT_TCP_MAX_MESSAGE &&
                       socket == ep->rx)) {
            ep->may_cross = false;
            size = uct_tcp_frame_size(length);
            if (left < size) {
                break;
            }
            uct_base_iface_deliver(&iface->super, &ep->super, uct_tcp_frame_type(frame),
                                   next + sizeof(frame), length);
        } else {
            uct_tcp_socket_take_frame(iface, socket, frame);
        }
        next += size;
        left -= size;
    }

    if ((left > 0 || socket->stash_length > 0) && !uct_tcp_socket_stash(socket, next, left)) {
        uct_base_ep_fail(&ep->super, UCS_ERR_NO_MEMORY, "no memory for a part of a tcp message");
    }
}

/* Reads an open socket once. Returns 1 if there was data, or if the input has ended. */
unsigned uct_tcp_socket_receive(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket)
{
    if (socket->body_left > 0 && iface->super.receiver.place_body != NULL) {
        size_t room = socket->body_left;
        uct_base_ep_t *source = &socket->ep->super;
        void *place = iface->super.receiver.place_body(source->owner, &source->super, &room);
        if (place != NULL && room > 0) {
            ssize_t got = uct_tcp_socket_read(socket, place, room);
            if (iface->super.receiver.leave_place != NULL) {
                iface->super.receiver.leave_place(source->owner, &source->super);
            }
            if (got > 0) {
                uct_tcp_socket_deliver_body(iface, socket, place, got);
            }
            return got != 0;
        }
    }

    size_t stashed = socket->stash_length;
    size_t room = socket->expects_body && socket->body_left == 0 ? UCT_TCP_HEADER_READ
                                                                 : UCT_TCP_RX_BYTES - stashed;
    ssize_t got = uct_tcp_socket_read(socket, iface->buffer + stashed, room);
    if (got > 0) {
        if (stashed > 0) {
            memcpy(iface->buffer, socket->stash, stashed);
        }
        if ((size_t)got == room) {
            socket->expects_body = false; /* until the next BODY frame */
        }
        uct_tcp_socket_parse(iface, socket, stashed + got);
    }
    return got != 0;
}
