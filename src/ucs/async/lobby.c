#include <ucs/async/lobby.h>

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

#define UCS_LOBBY_RETRY_NS (100 * UCS_NSEC_PER_MSEC)

/* A real tcp peer greets sooner than this, or connects anew: see ucs_socket_refresh(). */
#define UCS_LOBBY_GRACE_MS 2000

typedef struct {
    ucs_list_link_t link;
    int fd;
    struct sockaddr_storage peer;
} ucs_lobby_accepted_t;

static int ucs_lobby_accept_from_kernel(const ucs_lobby_t *lobby, void *peer, socklen_t length)
{
    return ucs_fork_withhold(
        accept4(lobby->fd, peer, peer != NULL ? &length : NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

/* For a listening socket, these two fields are the length of its backlog and the limit on that. */
static bool ucs_lobby_backlog_is_filling(const ucs_lobby_t *lobby)
{
    struct tcp_info info = {0};
    socklen_t size = sizeof(info);

    getsockopt(lobby->fd, IPPROTO_TCP, TCP_INFO, &info, &size);
    return info.tcpi_unacked > ucs_max(info.tcpi_sacked / 2, 1U);
}

/*
 * Runs on the async thread for each new connection. It always leaves one in the backlog, which the
 * owner takes last, so the socket stays readable for as long as the overflow list has any.
 */
static void ucs_lobby_on_connection(int fd, ucs_event_set_types_t events, void *arg)
{
    ucs_lobby_t *lobby = arg;

    ucs_alarm_lock();
    while (ucs_lobby_backlog_is_filling(lobby)) {
        ucs_lobby_accepted_t *accepted = calloc(1, sizeof(*accepted));
        if (accepted == NULL) {
            break;
        }
        accepted->fd = ucs_lobby_accept_from_kernel(lobby, &accepted->peer, sizeof(accepted->peer));
        if (accepted->fd < 0) {
            free(accepted); /* the owner reports a shortage when it meets it */
            break;
        }
        ucs_list_add_tail(&lobby->overflow, &accepted->link);
    }
    ucs_alarm_unlock();
}

/* Returns the oldest connection, or -1 with errno set. */
static int ucs_lobby_take_connection(ucs_lobby_t *lobby, void *peer, socklen_t length)
{
    int fd;

    ucs_alarm_lock();
    if (ucs_list_is_empty(&lobby->overflow)) {
        fd = ucs_lobby_accept_from_kernel(lobby, peer, length);
    } else {
        ucs_lobby_accepted_t *accepted =
            ucs_list_extract_head(&lobby->overflow, ucs_lobby_accepted_t, link);
        fd = accepted->fd;
        if (peer != NULL) {
            memcpy(peer, &accepted->peer, ucs_min((size_t)length, sizeof(accepted->peer)));
        }
        free(accepted);
    }
    ucs_alarm_unlock();
    return fd;
}

/* The timer is made now, since it is needed when descriptors have run out. */
int ucs_lobby_open(ucs_lobby_t *lobby, ucs_watch_t *watch, void *tag, int fd, const void *address,
                   socklen_t length)
{
    ucs_socket_set(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, UCS_LOBBY_DEFER_S);
    if (bind(fd, address, length) != 0 || listen(fd, INT_MAX) != 0) {
        return errno;
    }

    *lobby = (ucs_lobby_t){.fd = fd, .tag = tag, .patience_ns = UCS_LOBBY_PATIENCE_NS};
    ucs_list_head_init(&lobby->guests);
    ucs_list_head_init(&lobby->overflow);
    if (ucs_watch_timer_init(&lobby->timer, watch, tag) != UCS_OK) {
        return errno;
    }
    if (ucs_watch_set(watch, EPOLL_CTL_ADD, fd, EPOLLIN, tag) != UCS_OK ||
        ucs_async_set_event_handler(UCS_ASYNC_MODE_THREAD, fd,
                                    UCS_EVENT_SET_EVREAD | UCS_EVENT_SET_EDGE_TRIGGERED,
                                    ucs_lobby_on_connection, lobby, NULL) != UCS_OK) {
        int error = errno;
        ucs_watch_timer_cleanup(&lobby->timer);
        return error;
    }
    lobby->watch = watch;
    return 0;
}

void ucs_lobby_close(ucs_lobby_t *lobby)
{
    ucs_async_remove_handler(lobby->fd, 1);
    while (!ucs_list_is_empty(&lobby->overflow)) {
        ucs_fork_close(ucs_lobby_take_connection(lobby, NULL, 0));
    }
    while (!ucs_list_is_empty(&lobby->guests)) {
        ucs_guest_leave(ucs_list_head(&lobby->guests, ucs_guest_t, link));
    }
    shutdown(lobby->fd, SHUT_RD); /* in case a child holds it that has yet to exec */
    ucs_watch_timer_cleanup(&lobby->timer);
}

/* 0 stops the timer. While the door is shut, those who wait at it keep no sleeper awake. */
static void ucs_lobby_wake_in(ucs_lobby_t *lobby, ucs_time_t ns, bool is_shut)
{
    if (lobby->is_shut != is_shut) {
        ucs_watch_set(lobby->watch, EPOLL_CTL_MOD, lobby->fd, is_shut ? 0 : EPOLLIN, lobby->tag);
        lobby->is_shut = is_shut;
    }
    ucs_watch_timer_set(&lobby->timer, ns);
}

static bool ucs_lobby_has_input(int fd)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) != 0;
}

/* The kernel's count includes the time in the backlog, so strangers there all age together. */
static bool ucs_guest_may_yet_greet(const ucs_guest_t *guest)
{
    struct tcp_info info;
    socklen_t size = sizeof(info);

    return getsockopt(guest->fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
           info.tcpi_last_data_recv < UCS_LOBBY_GRACE_MS;
}

/* A guest with unread input is waiting for us. Returns the time until the next look, or 0. */
static ucs_time_t ucs_lobby_turn_out(ucs_lobby_t *lobby, bool is_full)
{
    ucs_time_t now = ucs_time_now_ns(), wait_ns = is_full ? UCS_NSEC_PER_MSEC : 0;
    ucs_guest_t *guest;

    ucs_list_for_each (guest, &lobby->guests, link) {
        if (!is_full && now < guest->deadline_ns) {
            return wait_ns > 0 ? wait_ns : guest->deadline_ns - now;
        }
        bool is_spared = now < guest->deadline_ns && ucs_guest_may_yet_greet(guest);
        if (!is_spared && !ucs_lobby_has_input(guest->fd)) {
            shutdown(guest->fd, SHUT_RDWR);
        }
        wait_ns = is_full ? wait_ns : UCS_LOBBY_RETRY_NS;
    }
    return wait_ns;
}

int ucs_lobby_accept(ucs_lobby_t *lobby, void *peer, socklen_t length)
{
    bool is_full = ucs_list_length(&lobby->guests) >= UCS_LOBBY_GUESTS;

    if (!is_full) {
        int fd = ucs_lobby_take_connection(lobby, peer, length);
        int error = errno;
        if (fd >= 0) {
            return fd;
        }
        /* The kernel looks for a free descriptor before it looks for a connection. */
        if (error == EAGAIN || !ucs_lobby_has_input(lobby->fd)) {
            lobby->is_stalled &= !ucs_list_is_empty(&lobby->guests);
        } else if (error != ECONNABORTED) {
            if (!lobby->is_stalled) {
                ucs_error("a peer has to wait, since its connection cannot be taken in: %s%s",
                          strerror(error), ucs_errno_cure(error));
            }
            lobby->is_stalled = is_full = true;
        }
    }

    ucs_time_t wait_ns = ucs_lobby_turn_out(lobby, is_full);
    ucs_lobby_wake_in(lobby, lobby->is_stalled ? UCS_LOBBY_RETRY_NS : wait_ns, is_full);
    return -1;
}

void ucs_guest_enter(ucs_guest_t *guest, ucs_lobby_t *lobby, int fd)
{
    *guest = (ucs_guest_t){
        .lobby = lobby, .deadline_ns = ucs_time_now_ns() + lobby->patience_ns, .fd = fd};
    ucs_list_add_tail(&lobby->guests, &guest->link);
}

void ucs_guest_leave(ucs_guest_t *guest)
{
    ucs_lobby_t *lobby = guest->lobby;

    if (lobby != NULL) {
        guest->lobby = NULL;
        ucs_list_del(&guest->link);
        /* A sleeper is not to be woken for nothing. */
        if (!lobby->is_stalled && ucs_list_is_empty(&lobby->guests)) {
            ucs_lobby_wake_in(lobby, 0, false);
        }
    }
}
