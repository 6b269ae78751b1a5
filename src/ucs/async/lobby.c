#include <ucs/async/lobby.h>

#include <ucs/debug/log.h>
#include <ucs/sys/fork.h>
#include <ucs/sys/socket.h>
#include <ucs/sys/sys.h>

#include <errno.h>
#include <limits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/timerfd.h>

#define UCS_LOBBY_RETRY_NS (100 * UCS_NSEC_PER_MSEC)

/* The timer is made now, since it is needed when descriptors have run out. */
int ucs_lobby_open(ucs_lobby_t *lobby, ucs_watch_t *watch, void *tag, int fd, const void *address,
                   socklen_t length)
{
    if (fd < 0) {
        return errno;
    }
    if (((const struct sockaddr *)address)->sa_family != AF_UNIX) {
        ucs_socket_set(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, UCS_LOBBY_DEFER_S);
    }
    if (bind(fd, address, length) != 0 || listen(fd, INT_MAX) != 0) {
        return errno;
    }

    int timer = ucs_fork_withhold(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
    if (timer < 0 || ucs_watch_set(watch, EPOLL_CTL_ADD, timer, EPOLLIN, tag) != UCS_OK ||
        ucs_watch_set(watch, EPOLL_CTL_ADD, fd, EPOLLIN, tag) != UCS_OK) {
        ucs_fork_close(timer);
        return errno;
    }
    *lobby = (ucs_lobby_t){
        .fd = fd, .timer = timer, .watch = watch, .tag = tag, .patience_ns = UCS_LOBBY_PATIENCE_NS};
    ucs_list_head_init(&lobby->guests);
    return 0;
}

void ucs_lobby_close(ucs_lobby_t *lobby)
{
    while (!ucs_list_is_empty(&lobby->guests)) {
        ucs_guest_leave(ucs_list_head(&lobby->guests, ucs_guest_t, link));
    }
    shutdown(lobby->fd, SHUT_RD); /* in case a child holds it that has yet to exec */
    ucs_watch_close(lobby->watch, lobby->timer);
}

/* 0 stops the timer. While the door is shut, those who wait at it keep no sleeper awake. */
static void ucs_lobby_wake_in(ucs_lobby_t *lobby, ucs_time_t ns, bool is_shut)
{
    if (lobby->is_shut != is_shut) {
        ucs_watch_set(lobby->watch, EPOLL_CTL_MOD, lobby->fd, is_shut ? 0 : EPOLLIN, lobby->tag);
        lobby->is_shut = is_shut;
    }
    if (ns > 0 || lobby->is_timed) {
        const struct itimerspec once = {.it_value = {ns / UCS_NSEC_PER_SEC, ns % UCS_NSEC_PER_SEC}};
        timerfd_settime(lobby->timer, 0, &once, NULL);
        lobby->is_timed = ns > 0;
    }
}

static bool ucs_lobby_has_input(int fd)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) != 0;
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
        if (!ucs_lobby_has_input(guest->fd)) {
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
        int fd = ucs_fork_withhold(
            accept4(lobby->fd, peer, peer != NULL ? &length : NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
        int error = errno;
        if (fd >= 0) {
            return fd;
        }
        /* The kernel looks for a free descriptor before it looks for a connection. */
        if (error == EAGAIN || !ucs_lobby_has_input(lobby->fd)) {
            lobby->is_stalled &= !ucs_list_is_empty(&lobby->guests);
        } else if (error != ECONNABORTED) {
            ucs_lobby_stall(lobby, error);
            is_full = true;
        }
    }

    ucs_time_t wait_ns = ucs_lobby_turn_out(lobby, is_full);
    ucs_lobby_wake_in(lobby, lobby->is_stalled ? UCS_LOBBY_RETRY_NS : wait_ns, is_full);
    return -1;
}

void ucs_lobby_stall(ucs_lobby_t *lobby, int error)
{
    if (!lobby->is_stalled) {
        ucs_error("a peer has to wait, since its connection cannot be taken in: %s%s",
                  strerror(error), ucs_errno_cure(error));
        lobby->is_stalled = true;
    }
    ucs_lobby_wake_in(lobby, UCS_LOBBY_RETRY_NS, true);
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
