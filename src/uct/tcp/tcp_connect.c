/* The life of a connection: listening, connecting, the hello, merging a crossing, and the end. */
#include <uct/tcp/tcp.h>

#include <ucs/debug/log.h>

#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>

/* With the kernel's overhead, the receive buffer becomes twice this. */
#define UCT_TCP_RECEIVE_ROOM (3 * 1024 * 1024)

/* Two ticks of the slowest usual kernel clock, which is the least that the kernel accepts. */
#define UCT_TCP_MAX_ACK_DELAY_US 8000
#ifndef TCP_DELACK_MAX_US
#define TCP_DELACK_MAX_US 46 /* since Linux 6.15 */
#endif

/*
 * Lets our kernel receive and acknowledge 4 MiB while the program is busy, which is what the peer's
 * send buffer holds by default. The peer can then flush that much, or exit, without waiting for us.
 * Raising SO_RCVLOWAT for a moment is the only way to get a large buffer that needs no privilege
 * and leaves the kernel's autotuning on. Memory is used only for data that has arrived.
 */
static int uct_tcp_widen_receive_buffer(int fd)
{
    const int usual_mark = 1;

    ucs_socket_set(fd, SOL_SOCKET, SO_RCVLOWAT, UCT_TCP_RECEIVE_ROOM);
    ucs_socket_set(fd, IPPROTO_TCP, TCP_WINDOW_CLAMP, 0); /* older kernels have just set a clamp */
    return setsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, &usual_mark, sizeof(usual_mark));
}

/* An accepted socket inherits these options from the listener. */
static int uct_tcp_open_socket(const uct_tcp_iface_t *iface, int family)
{
    const uct_tcp_settings_t *settings = &iface->settings;

    int fd = ucs_socket_open(family, SOCK_STREAM);
    if (fd < 0) {
        return fd;
    }

    ucs_socket_set(fd, IPPROTO_TCP, TCP_NODELAY, settings->nodelay);
    if (settings->sndbuf != UCS_SIZE_AUTO) {
        ucs_socket_set(fd, SOL_SOCKET, SO_SNDBUF, settings->sndbuf);
    }
    if (settings->rcvbuf != UCS_SIZE_AUTO) {
        ucs_socket_set(fd, SOL_SOCKET, SO_RCVBUF, settings->rcvbuf);
    } else if (uct_tcp_widen_receive_buffer(fd) != 0) {
        ucs_fork_close(fd);
        return -1;
    }
    setsockopt(fd, IPPROTO_TCP, TCP_DELACK_MAX_US, &(int){UCT_TCP_MAX_ACK_DELAY_US}, sizeof(int));
    if (iface->device.address.is_loopback) {
        /*
         * Loopback has no congestion to model. Against BBR, on Zen 4 cores that share a cache, Reno
         * makes a stream of 16 MiB messages 1.2 times as fast, to one peer or to eight.
         */
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", sizeof("reno") - 1);
    }
    ucs_socket_keep_alive(fd, iface->probe_s);
    return fd;
}

/* Returns 0 or an errno. The listener's epoll events have a NULL tag. */
static int uct_tcp_iface_listen_on(uct_tcp_iface_t *iface, uint16_t port)
{
    uct_tcp_sockaddr_t address = uct_tcp_sockaddr(&iface->device.address, port);
    socklen_t length = sizeof(address);

    int fd = uct_tcp_open_socket(iface, address.any.sa_family);
    if (fd < 0) {
        return errno;
    }
    if (port != 0) {
        ucs_socket_set(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    }
    int error = ucs_listener_open(&iface->listener, &iface->watch, NULL, fd, &address, length);
    if (error == 0 && getsockname(fd, &address.any, &length) != 0) {
        error = errno;
        ucs_listener_close(&iface->listener);
    }
    if (error != 0) {
        ucs_fork_close(fd);
    }
    iface->port = ntohs(address.v4.sin_port);
    return error;
}

ucs_status_t uct_tcp_iface_listen(uct_tcp_iface_t *iface)
{
    const ucs_port_range_t ports = iface->settings.ports;
    int error = EADDRINUSE;

    for (unsigned port = ports.first; port <= ports.last && error == EADDRINUSE; port++) {
        error = uct_tcp_iface_listen_on(iface, port);
    }
    if (error == 0) {
        iface->listener.timeout_ns = ucs_time_from_sec(iface->settings.connect_timeout);
        return UCS_OK;
    }
    if (error == EADDRINUSE) {
        ucs_error("tcp on %s finds no free port in UCX_TCP_PORT_RANGE=%u-%u", iface->device.name,
                  ports.first, ports.last);
        return UCS_ERR_BUSY;
    }
    ucs_error("tcp cannot listen on %s: %s%s", iface->device.name, strerror(error),
              ucs_errno_cure(error));
    return ucs_status_from_errno(error);
}

/* Accepts connections. It delivers no message, so it may run in the middle of a read. */
unsigned uct_tcp_iface_accept(uct_tcp_iface_t *iface)
{
    uct_tcp_sockaddr_t peer;
    unsigned count = 0;

    for (int fd; (fd = ucs_listener_accept(&iface->listener, &peer, sizeof(peer))) >= 0; count++) {
        uct_tcp_socket_t *socket = uct_tcp_socket_new(iface, fd, &peer);
        if (socket == NULL) {
            ucs_error("no memory for a connection from %s", uct_tcp_sockaddr_name(&peer).text);
            continue;
        }
        ucs_pending_conn_add(&socket->pending_conn, &iface->listener, fd);
        uct_tcp_socket_touch(iface, socket);
        uct_tcp_socket_read_hello(iface, socket);
        uct_tcp_socket_watch(iface, socket);
    }
    return count;
}

static void uct_tcp_socket_set_state(uct_tcp_socket_t *socket, uct_tcp_ep_t *ep,
                                     uct_tcp_socket_state_t state)
{
    socket->ep = ep;
    socket->state = state;
    uct_tcp_socket_watch(uct_tcp_ep_iface(ep), socket);
}

/* Whether an earlier connection has the socket's key, or is already waiting for that key. */
static bool uct_tcp_socket_must_park(uct_tcp_iface_t *iface, const uct_tcp_socket_t *socket)
{
    const uct_tcp_hello_t *hello = &socket->hello;
    const uct_tcp_socket_t *other;

    const uct_tcp_ep_t *ep =
        (uct_tcp_ep_t *)uct_base_ep_find(&iface->super, hello->from_id, hello->key);
    if (ep != NULL && ep->tx != NULL) {
        return !ep->may_cross;
    }
    ucs_list_for_each (other, &iface->sockets, link) {
        if (other == socket || !iface->has_parked) {
            break;
        }
        if (other->state == UCT_TCP_SOCKET_PARKED &&
            memcmp(&other->hello, hello, sizeof(*hello)) == 0) {
            return true;
        }
    }
    return false;
}

/* Gives an accepted socket to the endpoint that its hello names. */
static void uct_tcp_socket_adopt(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket)
{
    const uct_tcp_hello_t *hello = &socket->hello;
    const uct_tcp_frame_t invite = uct_tcp_frame(UCT_TCP_FRAME_INVITE, 0);

    if (uct_tcp_socket_must_park(iface, socket)) {
        iface->has_parked = true;
        socket->state = UCT_TCP_SOCKET_PARKED;
        uct_tcp_socket_watch(iface, socket);
        return;
    }

    uct_tcp_ep_t *ep = (uct_tcp_ep_t *)uct_base_ep_get(&iface->super, hello->from_id, hello->key);
    if (ep == NULL) {
        uct_tcp_socket_close(iface, socket);
        return;
    }

    ep->rx = socket;
    ep->may_cross = false;
    uct_tcp_socket_set_state(socket, ep, UCT_TCP_SOCKET_OPEN);
    if (ep->tx == NULL) {
        ep->tx = socket;
    } else if (iface->super.id < hello->from_id) {
        /* If the INVITE cannot be sent, both sockets simply stay open. */
        send(socket->fd, &invite, sizeof(invite), MSG_NOSIGNAL);
        uct_tcp_socket_set_state(ep->tx, ep, UCT_TCP_SOCKET_PAUSED);
    }
}

unsigned uct_tcp_iface_unpark(uct_tcp_iface_t *iface)
{
    uct_tcp_socket_t *socket, *next;

    if (!iface->may_unpark) {
        return 0;
    }
    iface->may_unpark = iface->has_parked = false;
    ucs_list_for_each_safe (socket, next, &iface->sockets, link) {
        if (socket->state == UCT_TCP_SOCKET_PARKED) {
            uct_tcp_socket_adopt(iface, socket);
        }
    }
    return 1;
}

unsigned uct_tcp_socket_read_hello(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket)
{
    uct_tcp_hello_t *hello = &socket->hello;

    ssize_t got = recv(socket->fd, (char *)hello + socket->hello_length,
                       sizeof(*hello) - socket->hello_length, 0);
    if (got < 0 && ucs_socket_must_wait()) {
        return 0;
    }
    if (got > 0 && (socket->hello_length += got) < sizeof(*hello)) {
        return 1;
    }

    const char *fault = got <= 0                        ? "it ended before its hello"
                        : hello->magic != UCT_TCP_MAGIC ? "it is not from Laneway"
                        : hello->version != UCT_TCP_VERSION
                            ? "it has another version of the wire format"
                        : hello->to_id != iface->super.id ? "it is for another interface"
                                                          : NULL;
    if (fault != NULL) {
        ucs_diag("dropped a tcp connection from %s: %s", uct_tcp_sockaddr_name(&socket->peer).text,
                 fault);
        uct_tcp_socket_close(iface, socket);
    } else {
        ucs_pending_conn_remove(&socket->pending_conn);
        __atomic_store_n(&socket->peer_probe_s, hello->probe_s, __ATOMIC_RELAXED);
        uct_tcp_socket_adopt(iface, socket);
    }
    return 1;
}

ucs_status_t uct_tcp_ep_claim(uct_base_ep_t *ep, const void *device_address,
                              const void *iface_address)
{
    const uct_tcp_iface_address_t *address = iface_address;

    ((uct_tcp_ep_t *)ep)->peer = uct_tcp_sockaddr(device_address, address->port);
    ((uct_tcp_ep_t *)ep)->peer_probe_s = address->probe_s;
    return UCS_OK;
}

static ucs_status_t uct_tcp_ep_fail_to_connect(uct_tcp_ep_t *ep, ucs_status_t status, int error)
{
    return uct_base_ep_fail(&ep->super, status, "cannot connect by tcp to %s: %s%s",
                            uct_tcp_sockaddr_name(&ep->peer).text, strerror(error),
                            ucs_errno_cure(error));
}

/*
 * Starts to connect, and fills in the hello for the caller to send. Until the connect completes,
 * the socket behaves like a full one. TCP_USER_TIMEOUT ends a connect that takes too long.
 */
ucs_status_t uct_tcp_ep_start_connect(uct_tcp_ep_t *ep, uct_tcp_hello_t *hello)
{
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);

    int fd = uct_tcp_open_socket(iface, ep->peer.any.sa_family);
    if (fd < 0) {
        return uct_tcp_ep_fail_to_connect(ep, ucs_status_from_errno(errno), errno);
    }
    ucs_socket_set(fd, IPPROTO_TCP, TCP_USER_TIMEOUT,
                   ucs_max(iface->settings.connect_timeout * 1000, 1.0));
    if (connect(fd, &ep->peer.any, sizeof(ep->peer)) != 0 && errno != EINPROGRESS) {
        uct_tcp_ep_fail_to_connect(ep, UCS_ERR_UNREACHABLE, errno);
        ucs_fork_close(fd);
        return ep->super.status;
    }

    ep->tx = ep->rx = uct_tcp_socket_new(iface, fd, &ep->peer);
    if (ep->tx == NULL) {
        return uct_tcp_ep_fail_to_connect(ep, UCS_ERR_NO_MEMORY, ENOMEM);
    }
    ep->tx->connecting = ep->may_cross = true;
    __atomic_store_n(&ep->tx->peer_probe_s, ep->peer_probe_s, __ATOMIC_RELAXED);
    uct_tcp_socket_set_state(ep->tx, ep, UCT_TCP_SOCKET_OPEN);
    *hello = (uct_tcp_hello_t){.magic = UCT_TCP_MAGIC,
                               .version = UCT_TCP_VERSION,
                               .probe_s = iface->probe_s,
                               .to_id = uct_base_ep_peer_id(&ep->super),
                               .from_id = iface->super.id,
                               .key = uct_base_ep_key(&ep->super)};
    return ep->super.status;
}

/* Gives up the redundant socket of a crossing, as soon as that is possible. */
void uct_tcp_ep_merge(uct_tcp_ep_t *ep)
{
    const uct_tcp_frame_t moved = uct_tcp_frame(UCT_TCP_FRAME_MOVED, 0);
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);

    pthread_mutex_lock(&iface->tx_lock);
    uct_tcp_ep_sync_with_queue(ep);
    if (ep->merge == UCT_TCP_MERGE_PEER_MOVED) {
        uct_tcp_socket_retire(iface, ep->rx, NULL, 0);
        ep->rx = ep->tx;
        uct_tcp_socket_set_state(ep->rx, ep, UCT_TCP_SOCKET_OPEN);
        ep->merge = UCT_TCP_MERGE_NONE;
    } else if (ep->rx != ep->tx && !ep->blocked) { /* we are between two frames */
        ep->old_tx = ep->tx;
        ep->old_tx->moved_ep = ep;
        uct_tcp_socket_retire(iface, ep->tx, &moved, sizeof(moved));
        ep->tx = ep->rx;
        ep->merge = UCT_TCP_MERGE_NONE;
    }

    /* If the async thread has just emptied the queue, no event will prompt its completions. */
    if (ep->queue != NULL) {
        uct_tcp_ep_schedule_or_release_queue(ep);
    }
    pthread_mutex_unlock(&iface->tx_lock);
}

static bool uct_tcp_peer_has_left(int error)
{
    return error == ECONNRESET || error == EPIPE || error == ECONNREFUSED;
}

/* Accepts every connection that has reached this host by now, and reads its hello. */
static void uct_tcp_iface_read_all_hellos(uct_tcp_iface_t *iface)
{
    uct_tcp_socket_t *socket, *next;

    uct_tcp_iface_accept(iface);
    ucs_list_for_each_safe (socket, next, &iface->sockets, link) {
        if (socket->state == UCT_TCP_SOCKET_ACCEPTED) {
            uct_tcp_socket_read_hello(iface, socket);
        }
    }
}

/* Handles the end of a socket's input. The endpoint fails only when its rx socket has ended. */
void uct_tcp_socket_ended(uct_tcp_socket_t *socket, int error)
{
    uct_tcp_ep_t *ep = socket->ep;
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);

    /* The kernel reports the cause only once, and a write by the async thread may have got it. */
    pthread_mutex_lock(&iface->tx_lock);
    uct_tcp_ep_sync_with_queue(ep);
    ep->blocked = true;
    if (__atomic_load_n(&socket->has_timed_out, __ATOMIC_RELAXED)) {
        ep->error = ETIMEDOUT;
    } else if (ep->error == 0) {
        ep->error = error;
    }
    pthread_mutex_unlock(&iface->tx_lock);
    if (ep->may_cross) {
        uct_tcp_iface_read_all_hellos(iface);
    }

    bool has_left = uct_tcp_peer_has_left(ep->error);
    if (socket != ep->rx) {
        /* A peer that has left will end rx itself, after its last bytes. Otherwise we end it. */
        shutdown(ep->rx->fd, has_left ? SHUT_WR : SHUT_RDWR);
        uct_tcp_socket_set_state(socket, ep, UCT_TCP_SOCKET_PAUSED);
    } else if (socket->connecting || (ep->tx->connecting && !has_left)) {
        uct_tcp_ep_fail_to_connect(ep, UCS_ERR_UNREACHABLE, ep->error);
    } else {
        ucs_status_t status = has_left                 ? UCS_ERR_CONNECTION_RESET
                              : ep->error == ETIMEDOUT ? UCS_ERR_ENDPOINT_TIMEOUT
                                                       : UCS_ERR_IO_ERROR;
        uct_base_ep_fail(&ep->super, status, "lost the tcp connection to %s: %s",
                         uct_tcp_sockaddr_name(&socket->peer).text,
                         has_left ? "the peer has closed it" : strerror(ep->error));
    }
}

/* Gives up the endpoint's sockets, and unparks a connection that was waiting for its key. */
void uct_tcp_ep_disconnect(uct_tcp_ep_t *ep, const void *last_bytes, size_t length,
                           bool is_abandoned)
{
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);

    if (ep->tx == NULL) {
        return;
    }
    if (ep->old_tx != NULL) {
        ep->old_tx->moved_ep = NULL;
        ep->old_tx->is_abandoned = is_abandoned;
    }
    ep->tx->is_abandoned = ep->rx->is_abandoned = is_abandoned;
    uct_tcp_socket_retire(iface, ep->tx, last_bytes, length);
    if (ep->rx != ep->tx) {
        uct_tcp_socket_retire(iface, ep->rx, NULL, 0);
    }
    ep->tx = ep->rx = NULL;
    if (iface->has_parked) {
        iface->may_unpark = true;
        ucs_watch_raise(&iface->watch);
    }
}
