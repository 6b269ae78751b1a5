/*
 * How a socket is polled, and how it is closed.
 *
 * An idle socket waits in the epoll set. A busy socket is read by every progress call, and leaves
 * the set once its traffic is steady, which saves the kernel a wake-up for each tcp segment. While
 * any socket is busy, progress calls epoll itself, and the async thread does not watch the set.
 */
#include <uct/tcp/tcp.h>

#include <ucs/debug/log.h>

#include <errno.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

#define UCT_TCP_STEADY_STREAK 8
#define UCT_TCP_YIELD_MISSES  64   /* after so many, a busy socket may be replaced */
#define UCT_TCP_IDLE_MISSES   4096 /* about a millisecond of spinning */

#define UCT_TCP_FIRST_PAUSE_NS   (50 * UCS_NSEC_PER_USEC)
#define UCT_TCP_MAX_PAUSE_NS     (20 * UCS_NSEC_PER_MSEC)
#define UCT_TCP_RESET_BACKLOG_NS (100 * UCS_NSEC_PER_MSEC) /* our hellos have arrived by then */

/* Takes over fd, even on failure. The caller must go on to call uct_tcp_socket_watch(). */
uct_tcp_socket_t *uct_tcp_socket_new(uct_tcp_iface_t *iface, int fd, const uct_tcp_sockaddr_t *peer)
{
    uct_tcp_socket_t *socket = calloc(1, sizeof(*socket));
    if (socket == NULL) {
        ucs_fork_close(fd);
        return NULL;
    }

    socket->fd = fd;
    socket->peer = *peer;
    uct_tcp_socket_set_listed(iface, socket, true);
    return socket;
}

/*
 * A socket whose input may stay unread is edge-triggered, or a sleeping worker would keep waking.
 */
static uint32_t uct_tcp_socket_wanted_events(const uct_tcp_socket_t *socket)
{
    const uct_tcp_ep_t *ep = socket->ep;
    uint32_t out = ep != NULL && ep->tx == socket && ep->blocked ? EPOLLOUT : 0;

    switch (socket->state) {
    case UCT_TCP_SOCKET_ACCEPTED:
        return EPOLLIN;
    case UCT_TCP_SOCKET_OPEN:
        return socket->streak < UCT_TCP_STEADY_STREAK ? EPOLLIN | out : 0;
    case UCT_TCP_SOCKET_PAUSED:
        return EPOLLET | EPOLLRDHUP | out;
    case UCT_TCP_SOCKET_LINGERING:
        return EPOLLET | EPOLLIN | EPOLLOUT;
    default:
        return 0;
    }
}

/* Brings the epoll set up to date. A failure fails the endpoint, or else closes the socket. */
void uct_tcp_socket_watch(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket)
{
    uint32_t events = uct_tcp_socket_wanted_events(socket);
    if (events == socket->events) {
        return;
    }

    int operation = events == 0 ? EPOLL_CTL_DEL : socket->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    ucs_status_t status = ucs_watch_set(&iface->watch, operation, socket->fd, events, socket);
    if (status == UCS_OK) {
        socket->events = events;
    } else if (socket->ep != NULL) {
        uct_base_ep_fail(&socket->ep->super, status, "cannot watch the tcp connection to %s: %m",
                         uct_tcp_sockaddr_name(&socket->peer).text);
    } else {
        ucs_error("cannot watch a tcp connection: %m");
        uct_tcp_socket_close(iface, socket);
    }
}

static void uct_tcp_socket_make_idle(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket)
{
    if (!socket->is_busy) {
        return;
    }

    for (unsigned i = 0; i < UCT_TCP_MAX_BUSY; i++) {
        if (iface->busy[i] == socket) {
            iface->busy[i] = NULL;
        }
    }
    socket->is_busy = false;
    socket->streak = 0;
    if (--iface->busy_count == 0) {
        ucs_watch_enable(&iface->watch, true);
    }
}

/* If every entry of iface->busy has had recent traffic, the socket stays idle, in the epoll set. */
void uct_tcp_socket_make_busy(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket)
{
    uct_tcp_socket_t **place = &iface->busy[0];
    for (unsigned i = 1; i < UCT_TCP_MAX_BUSY && *place != NULL; i++) {
        if (iface->busy[i] == NULL || iface->busy[i]->misses > (*place)->misses) {
            place = &iface->busy[i];
        }
    }

    uct_tcp_socket_t *stalest = *place;
    if (stalest != NULL) {
        if (stalest->misses < UCT_TCP_YIELD_MISSES) {
            return;
        }
        uct_tcp_socket_make_idle(iface, stalest);
        uct_tcp_socket_watch(iface, stalest);
    }

    *place = socket;
    socket->is_busy = true;
    if (iface->busy_count++ == 0) {
        ucs_watch_enable(&iface->watch, false);
        iface->countdown = 0;
    }
}

void uct_tcp_socket_count_visit(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket, bool had_work)
{
    if (had_work) {
        uct_tcp_socket_touch(iface, socket);
        if (socket->is_busy && socket->streak < UCT_TCP_STEADY_STREAK) {
            socket->streak++;
            uct_tcp_socket_watch(iface, socket);
        }
    } else if (++socket->misses >= UCT_TCP_IDLE_MISSES) {
        uct_tcp_socket_make_idle(iface, socket);
        uct_tcp_socket_watch(iface, socket);
    }
}

/* Replaces the stash with a copy of data, which may lie inside it. */
bool uct_tcp_socket_stash(uct_tcp_socket_t *socket, const void *data, size_t length)
{
    char *copy = length > 0 ? malloc(length) : NULL;

    if (copy != NULL) {
        memcpy(copy, data, length);
    }
    free(socket->stash);
    socket->stash = copy;
    socket->stash_length = copy != NULL ? length : 0;
    return socket->stash_length == length;
}

/* The bytes of a lingering socket that the peer's kernel has yet to acknowledge. */
static size_t uct_tcp_socket_output(const uct_tcp_socket_t *socket)
{
    int bytes = 0;

    /* The FIN counts as one byte. It is ignored, since a reset tells the peer as much. */
    ioctl(socket->fd, SIOCOUTQ, &bytes);
    return socket->stash_length + (bytes > 1 ? bytes : 0);
}

void uct_tcp_socket_close(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket)
{
    uct_tcp_ep_t *moved_ep = socket->moved_ep;

    /*
     * If this is the old socket of a crossing, its lost output leaves a gap in the stream. Nothing
     * behind the gap may be delivered, so have the peer end the connection.
     */
    if (moved_ep != NULL) {
        moved_ep->old_tx = NULL;
        moved_ep->has_lost_output = true;
        shutdown(moved_ep->rx->fd, SHUT_WR);
    }
    uct_tcp_socket_make_idle(iface, socket);
    ucs_pending_conn_remove(&socket->pending_conn);
    uct_tcp_socket_set_listed(iface, socket, false);
    ucs_watch_close(&iface->watch, socket->fd);
    socket->state = UCT_TCP_SOCKET_CLOSED;
    socket->events = 0;
    ucs_list_add_tail(&iface->closed, &socket->link);
}

void uct_tcp_iface_free_closed(uct_tcp_iface_t *iface)
{
    uct_tcp_socket_t *socket, *next;

    ucs_list_for_each_safe (socket, next, &iface->closed, link) {
        free(socket->stash);
        free(socket);
    }
    ucs_list_head_init(&iface->closed);
}

/* Discards the socket's input, and returns whether more can come. */
static bool uct_tcp_socket_discard_input(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket)
{
    /* The loop is bounded in case the peer never stops. Each further segment raises a new event. */
    for (unsigned i = 0; i < 1024; i++) {
        ssize_t got = recv(socket->fd, iface->buffer, UCT_TCP_RX_BYTES, MSG_TRUNC);
        if (got <= 0) {
            return got < 0 && ucs_socket_must_wait();
        }
    }
    return true;
}

/*
 * If a closed socket has unread input or gets more, the kernel resets the connection and drops the
 * socket's output. So a socket lingers, discarding its input, until it has no output left or no
 * more input can come.
 */
void uct_tcp_socket_linger(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket)
{
    bool may_get_input = uct_tcp_socket_discard_input(iface, socket);

    if (socket->stash_length > 0) {
        ssize_t sent = send(socket->fd, socket->stash, socket->stash_length, MSG_NOSIGNAL);
        if (sent > 0) {
            socket->stash_length -= sent;
            memmove(socket->stash, socket->stash + sent, socket->stash_length);
        } else if (!ucs_socket_must_wait()) {
            socket->stash_length = 0;
        } else if (errno != EAGAIN && socket->events != 0) {
            /*
             * The kernel is short of memory, and no edge will report the end of that. Re-arm epoll.
             */
            ucs_watch_set(&iface->watch, EPOLL_CTL_MOD, socket->fd, socket->events, socket);
        }
    }
    if (socket->stash_length == 0) {
        shutdown(socket->fd, SHUT_WR);
        bool is_acknowledged = uct_tcp_socket_output(socket) == 0;
        if (is_acknowledged && socket->moved_ep != NULL) {
            socket->moved_ep->old_tx = NULL;
            socket->moved_ep = NULL;
        }
        if (is_acknowledged || !may_get_input) {
            uct_tcp_socket_close(iface, socket);
        }
    }
}

/* Takes a socket from its endpoint. The socket lingers to send its output, and then last_bytes. */
void uct_tcp_socket_retire(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket, const void *last_bytes,
                           size_t length)
{
    if (!uct_tcp_socket_stash(socket, last_bytes, length)) {
        ucs_error("no memory to send the last bytes of the tcp connection to %s",
                  uct_tcp_sockaddr_name(&socket->peer).text);
    }
    socket->ep = NULL;
    socket->state = UCT_TCP_SOCKET_LINGERING;
    uct_tcp_socket_make_idle(iface, socket);
    uct_tcp_socket_linger(iface, socket);
    uct_tcp_socket_watch(iface, socket);
}

uct_tcp_wait_t uct_tcp_wait_start(void)
{
    return (uct_tcp_wait_t){.least_output = SIZE_MAX,
                            .advanced_ns = ucs_time_now_ns(),
                            .pause_ns = UCT_TCP_FIRST_PAUSE_NS};
}

ucs_time_t uct_tcp_wait_pause(uct_tcp_wait_t *wait, size_t output)
{
    if (output < wait->least_output) {
        wait->least_output = output;
        wait->advanced_ns = ucs_time_now_ns();
    }
    nanosleep(&(struct timespec){.tv_nsec = (long)wait->pause_ns}, NULL);
    wait->pause_ns = ucs_min(wait->pause_ns + wait->pause_ns / 4, UCT_TCP_MAX_PAUSE_NS);
    return ucs_time_now_ns() - wait->advanced_ns;
}

/* Returns a socket's remaining output. Closes it if nothing has been acknowledged for too long. */
static size_t uct_tcp_socket_wait_to_close(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket,
                                           ucs_time_t stalled_ns)
{
    ucs_time_t timeout_s =
        socket->is_abandoned ? UCT_TCP_SHORT_CLOSE_TIMEOUT_S : UCT_TCP_LONG_CLOSE_TIMEOUT_S;

    uct_tcp_socket_linger(iface, socket);
    if (socket->state == UCT_TCP_SOCKET_CLOSED) {
        return 0;
    }
    if (stalled_ns < timeout_s * UCS_NSEC_PER_SEC) {
        return uct_tcp_socket_output(socket);
    }
    ucs_log(socket->is_abandoned ? UCS_LOG_LEVEL_DIAG : UCS_LOG_LEVEL_WARN,
            "closing the tcp connection to %s, which has not received all that was sent",
            uct_tcp_sockaddr_name(&socket->peer).text);
    uct_tcp_socket_close(iface, socket);
    return 0;
}

/*
 * Resets the connections that have not been accepted, since their owners may be closing too, and
 * waiting for us to read. A peer that sees such a reset checks for a connection from us, so this
 * does nothing until each of our own connections is established.
 */
static void uct_tcp_iface_reset_backlog(uct_tcp_iface_t *iface)
{
    const uct_tcp_socket_t *socket;

    ucs_list_for_each (socket, &iface->sockets, link) {
        uct_tcp_sockaddr_t peer;
        if (getpeername(socket->fd, &peer.any, &(socklen_t){sizeof(peer)}) != 0) {
            return;
        }
    }
    for (int fd; (fd = ucs_listener_accept(&iface->listener, NULL, 0)) >= 0;) {
        ucs_fork_close(fd);
    }
}

/*
 * The process may exit next, so this waits until the peers' kernels have acknowledged all output.
 * The wait is long only for a busy peer whose receive buffer is full. It has a time limit, since
 * that peer may be waiting for us to exit. After the limit our kernel goes on sending the rest,
 * unless the peer sends to us again.
 */
void uct_tcp_iface_close_sockets(uct_tcp_iface_t *iface)
{
    uct_tcp_wait_t wait = uct_tcp_wait_start();
    uct_tcp_socket_t *socket, *next;
    bool has_warned = false;

    for (ucs_time_t stalled_ns = 0;;) {
        size_t output = 0;
        ucs_list_for_each_safe (socket, next, &iface->sockets, link) {
            output += uct_tcp_socket_wait_to_close(iface, socket, stalled_ns);
        }
        if (ucs_list_is_empty(&iface->sockets)) {
            break;
        }

        if (stalled_ns > UCT_TCP_RESET_BACKLOG_NS) {
            uct_tcp_iface_reset_backlog(iface);
        }
        if (stalled_ns > UCT_TCP_SHORT_CLOSE_TIMEOUT_S * UCS_NSEC_PER_SEC && !has_warned) {
            has_warned = true;
            socket = ucs_list_head(&iface->sockets, uct_tcp_socket_t, link);
            ucs_warn("closing waits for the tcp peer at %s to receive the last %zu bytes that were "
                     "sent; its program has to call progress",
                     uct_tcp_sockaddr_name(&socket->peer).text, uct_tcp_socket_output(socket));
        }
        stalled_ns = uct_tcp_wait_pause(&wait, output);
    }
    uct_tcp_iface_free_closed(iface);
}
