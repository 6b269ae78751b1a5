#include <ucs/async/listener.h>

#include <ucs/async/async_fwd.h>
#include <ucs/debug/log.h>
#include <ucs/sys/fork.h>
#include <ucs/sys/socket.h>
#include <ucs/sys/sys.h>

#include <errno.h>
#include <limits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#define UCS_LISTENER_RETRY_NS (100 * UCS_NSEC_PER_MSEC)

/* A real peer sends its hello within this time, or reconnects: see ucs_socket_refresh(). */
#define UCS_LISTENER_GRACE_MS 2000

typedef struct {
    ucs_list_link_t link;
    int fd;
    struct sockaddr_storage peer;
} ucs_listener_accepted_t;

static int ucs_listener_accept_from_kernel(const ucs_listener_t *listener, void *peer,
                                           socklen_t length)
{
    return ucs_fork_withhold(
        accept4(listener->fd, peer, peer != NULL ? &length : NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

/* For a listening socket, these two fields are the length of its backlog and the limit on that. */
static bool ucs_listener_backlog_is_filling(const ucs_listener_t *listener)
{
    struct tcp_info info = {0};
    socklen_t size = sizeof(info);

    getsockopt(listener->fd, IPPROTO_TCP, TCP_INFO, &info, &size);
    return info.tcpi_unacked > ucs_max(info.tcpi_sacked / 2, 1U);
}

/*
 * Runs on the async thread for each new connection. It always leaves one connection in the backlog,
 * which the owner accepts last. That keeps the socket readable until the overflow list is empty.
 */
static void ucs_listener_on_connection(int fd, ucs_event_set_types_t events, void *arg)
{
    ucs_listener_t *listener = arg;

    ucs_alarm_lock();
    while (ucs_listener_backlog_is_filling(listener)) {
        ucs_listener_accepted_t *accepted = calloc(1, sizeof(*accepted));
        if (accepted == NULL) {
            break;
        }
        accepted->fd =
            ucs_listener_accept_from_kernel(listener, &accepted->peer, sizeof(accepted->peer));
        if (accepted->fd < 0) {
            free(accepted); /* the owner logs the error when its own accept fails */
            break;
        }
        ucs_list_add_tail(&listener->overflow, &accepted->link);
    }
    ucs_alarm_unlock();
}

/* Returns the oldest connection, or -1 with errno set. */
static int ucs_listener_take_connection(ucs_listener_t *listener, void *peer, socklen_t length)
{
    int fd;

    ucs_alarm_lock();
    if (ucs_list_is_empty(&listener->overflow)) {
        fd = ucs_listener_accept_from_kernel(listener, peer, length);
    } else {
        ucs_listener_accepted_t *accepted =
            ucs_list_extract_head(&listener->overflow, ucs_listener_accepted_t, link);
        fd = accepted->fd;
        if (peer != NULL) {
            memcpy(peer, &accepted->peer, ucs_min((size_t)length, sizeof(accepted->peer)));
        }
        free(accepted);
    }
    ucs_alarm_unlock();
    return fd;
}

/* The timer is created here, since it is needed at times when descriptors have run out. */
int ucs_listener_open(ucs_listener_t *listener, ucs_watch_t *watch, void *tag, int fd,
                      const void *address, socklen_t length)
{
    ucs_socket_set(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, UCS_LISTENER_DEFER_S);
    if (bind(fd, address, length) != 0 || listen(fd, INT_MAX) != 0) {
        return errno;
    }

    *listener = (ucs_listener_t){.fd = fd, .tag = tag, .timeout_ns = UCS_LISTENER_TIMEOUT_NS};
    ucs_list_head_init(&listener->pending);
    ucs_list_head_init(&listener->overflow);
    if (ucs_watch_timer_init(&listener->timer, watch, tag) != UCS_OK) {
        return errno;
    }
    if (ucs_watch_set(watch, EPOLL_CTL_ADD, fd, EPOLLIN, tag) != UCS_OK ||
        ucs_async_set_event_handler(UCS_ASYNC_MODE_THREAD, fd,
                                    UCS_EVENT_SET_EVREAD | UCS_EVENT_SET_EDGE_TRIGGERED,
                                    ucs_listener_on_connection, listener, NULL) != UCS_OK) {
        int error = errno;
        ucs_watch_timer_cleanup(&listener->timer);
        return error;
    }
    listener->watch = watch;
    return 0;
}

void ucs_listener_close(ucs_listener_t *listener)
{
    ucs_async_remove_handler(listener->fd, 1);
    while (!ucs_list_is_empty(&listener->overflow)) {
        ucs_fork_close(ucs_listener_take_connection(listener, NULL, 0));
    }
    while (!ucs_list_is_empty(&listener->pending)) {
        ucs_pending_conn_remove(ucs_list_head(&listener->pending, ucs_pending_conn_t, link));
    }
    shutdown(listener->fd, SHUT_RD); /* a forked child may still have the socket open */
    ucs_watch_timer_cleanup(&listener->timer);
}

/*
 * Sets the timer, or stops it for 0. While the listener is paused its socket is not watched, so
 * connections in the backlog do not keep waking the owner.
 */
static void ucs_listener_wake_in(ucs_listener_t *listener, ucs_time_t ns, bool is_paused)
{
    if (listener->is_paused != is_paused) {
        ucs_watch_set(listener->watch, EPOLL_CTL_MOD, listener->fd, is_paused ? 0 : EPOLLIN,
                      listener->tag);
        listener->is_paused = is_paused;
    }
    ucs_watch_timer_set(&listener->timer, ns);
}

static bool ucs_listener_has_input(int fd)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) != 0;
}

/*
 * Whether the connection is still in its grace period. The kernel's idle time includes the time in
 * the backlog, so many silent connections there use up their grace periods together.
 */
static bool ucs_pending_conn_may_yet_send(const ucs_pending_conn_t *conn)
{
    struct tcp_info info;
    socklen_t size = sizeof(info);

    return getsockopt(conn->fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
           info.tcpi_last_data_recv < UCS_LISTENER_GRACE_MS;
}

/*
 * Shuts down the pending connections that have timed out or, if the listener is full, have used up
 * their grace period. One with unread input is spared, since the delay is ours. Returns the time
 * until the next check, or 0.
 */
static ucs_time_t ucs_listener_evict(ucs_listener_t *listener, bool is_full)
{
    ucs_time_t now = ucs_time_now_ns(), wait_ns = is_full ? UCS_NSEC_PER_MSEC : 0;
    ucs_pending_conn_t *conn;

    ucs_list_for_each (conn, &listener->pending, link) {
        if (!is_full && now < conn->deadline_ns) {
            return wait_ns > 0 ? wait_ns : conn->deadline_ns - now;
        }
        bool is_spared = now < conn->deadline_ns && ucs_pending_conn_may_yet_send(conn);
        if (!is_spared && !ucs_listener_has_input(conn->fd)) {
            shutdown(conn->fd, SHUT_RDWR);
        }
        wait_ns = is_full ? wait_ns : UCS_LISTENER_RETRY_NS;
    }
    return wait_ns;
}

int ucs_listener_accept(ucs_listener_t *listener, void *peer, socklen_t length)
{
    bool is_full = ucs_list_length(&listener->pending) >= UCS_LISTENER_MAX_PENDING;

    if (!is_full) {
        int fd = ucs_listener_take_connection(listener, peer, length);
        int error = errno;
        if (fd >= 0) {
            return fd;
        }
        /* The kernel looks for a free descriptor before it looks for a connection. */
        if (error == EAGAIN || !ucs_listener_has_input(listener->fd)) {
            listener->is_stalled &= !ucs_list_is_empty(&listener->pending);
        } else if (error != ECONNABORTED) {
            if (!listener->is_stalled) {
                ucs_error("cannot accept a connection, so a peer has to wait: %s%s",
                          strerror(error), ucs_errno_cure(error));
            }
            listener->is_stalled = is_full = true;
        }
    }

    ucs_time_t wait_ns = ucs_listener_evict(listener, is_full);
    ucs_listener_wake_in(listener, listener->is_stalled ? UCS_LISTENER_RETRY_NS : wait_ns, is_full);
    return -1;
}

void ucs_pending_conn_add(ucs_pending_conn_t *conn, ucs_listener_t *listener, int fd)
{
    *conn = (ucs_pending_conn_t){
        .listener = listener, .deadline_ns = ucs_time_now_ns() + listener->timeout_ns, .fd = fd};
    ucs_list_add_tail(&listener->pending, &conn->link);
}

void ucs_pending_conn_remove(ucs_pending_conn_t *conn)
{
    ucs_listener_t *listener = conn->listener;

    if (listener != NULL) {
        conn->listener = NULL;
        ucs_list_del(&conn->link);
        /* Stop the timer, so that it does not wake a sleeping owner needlessly. */
        if (!listener->is_stalled && ucs_list_is_empty(&listener->pending)) {
            ucs_listener_wake_in(listener, 0, false);
        }
    }
}
