/*
 * Finding that a link has gone silent. It runs on the async thread, whatever the program does.
 *
 * The kernel probes only an idle connection; with data under way it tries for a quarter of an
 * hour. TCP_USER_TIMEOUT shortens that, but also gives up on a peer that is only slow to read.
 * So we count incoming segments instead. A live host sends some however busy or stopped its
 * process is: it answers our data and our probes, and while its window is full it probes us.
 */
#include <uct/tcp/tcp.h>

#include <ucs/async/async_fwd.h>
#include <ucs/debug/log.h>

#include <errno.h>
#include <linux/tcp.h>
#include <sys/ioctl.h>
#include <sys/timerfd.h>
#include <unistd.h>

/* There are two looks to an interval. They are counted, not timed: we may be stopped ourselves. */
#define UCT_TCP_SILENT_LOOKS 7

static bool uct_tcp_socket_has_input(const uct_tcp_socket_t *socket)
{
    int bytes = 0;

    ioctl(socket->fd, FIONREAD, &bytes);
    return bytes > 0;
}

static bool uct_tcp_socket_is_silent(uct_tcp_socket_t *socket, unsigned own_probe_s)
{
    struct tcp_info info = {0};
    socklen_t size = sizeof(info);
    unsigned probe_s = own_probe_s;

    /* The connect timeout and the lobby see to a connection that has carried nothing. */
    getsockopt(socket->fd, IPPROTO_TCP, TCP_INFO, &info, &size);
    bool is_excused = info.tcpi_segs_in != socket->segments_heard ||
                      (info.tcpi_data_segs_in | info.tcpi_data_segs_out) == 0;

    /* Behind a full window our own probes grow rare, so the peer's are all that we hear. It sends
     * none if our window is full too. */
    if (info.tcpi_unacked == 0 && info.tcpi_notsent_bytes > 0) {
        unsigned peer_probe_s = __atomic_load_n(&socket->peer_probe_s, __ATOMIC_RELAXED);
        is_excused |= peer_probe_s == 0 || uct_tcp_socket_has_input(socket);
        probe_s = ucs_max(probe_s, peer_probe_s);
    }

    socket->segments_heard = info.tcpi_segs_in;
    socket->silent_looks = is_excused ? 0 : socket->silent_looks + 1;
    return socket->silent_looks * own_probe_s >= UCT_TCP_SILENT_LOOKS * probe_s;
}

static void uct_tcp_iface_look_for_silence(int timer, ucs_event_set_types_t events, void *arg)
{
    const struct linger drop_output = {.l_onoff = 1};
    uct_tcp_iface_t *iface = arg;
    uct_tcp_socket_t *socket;
    uint64_t periods;

    if (read(timer, &periods, sizeof(periods)) < 0) {
        return;
    }
    ucs_fork_lock();
    ucs_list_for_each (socket, &iface->sockets, link) {
        /* The reader finds the end, behind whatever has arrived. */
        if (uct_tcp_socket_is_silent(socket, iface->probe_s)) {
            __atomic_store_n(&socket->has_timed_out, true, __ATOMIC_RELAXED);
            setsockopt(socket->fd, SOL_SOCKET, SO_LINGER, &drop_output, sizeof(drop_output));
            shutdown(socket->fd, SHUT_RDWR);
        }
    }
    ucs_fork_unlock();
}

ucs_status_t uct_tcp_iface_mind_silence(uct_tcp_iface_t *iface)
{
    int timer = ucs_fork_withhold(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
    if (timer < 0) {
        ucs_error("cannot create a timer: %m%s", ucs_errno_cure(errno));
        return ucs_status_from_errno(errno);
    }

    ucs_status_t status =
        ucs_async_set_event_handler(UCS_ASYNC_MODE_THREAD, timer, UCS_EVENT_SET_EVREAD,
                                    uct_tcp_iface_look_for_silence, iface, NULL);
    if (status != UCS_OK) {
        ucs_fork_close(timer);
    }
    iface->silence_timer = timer;
    return status;
}

void uct_tcp_iface_unmind_silence(uct_tcp_iface_t *iface)
{
    ucs_async_remove_handler(iface->silence_timer, 1);
    ucs_fork_close(iface->silence_timer);
}

/* The timer runs only while there are sockets. */
void uct_tcp_socket_enlist(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket, bool is_open)
{
    bool was_empty = ucs_list_is_empty(&iface->sockets);

    ucs_fork_lock();
    if (is_open) {
        ucs_list_add_tail(&iface->sockets, &socket->link);
    } else {
        ucs_list_del(&socket->link);
    }
    ucs_fork_unlock();

    if (was_empty != ucs_list_is_empty(&iface->sockets)) {
        ucs_time_t ns = is_open ? iface->probe_s * UCS_NSEC_PER_SEC / 2 : 0;
        struct timespec period = {ns / UCS_NSEC_PER_SEC, ns % UCS_NSEC_PER_SEC};
        timerfd_settime(iface->silence_timer, 0, &(struct itimerspec){period, period}, NULL);
    }
}
