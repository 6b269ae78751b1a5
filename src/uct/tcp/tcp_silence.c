/*
 * Detecting a dead link or host. This runs on the async thread, whatever the program does.
 *
 * The kernel sends keepalive probes only on an idle connection. With data in flight it retries for
 * a quarter of an hour. TCP_USER_TIMEOUT shortens that, but also gives up on a peer that is only
 * slow to read. So we count incoming tcp segments instead. A live host sends some, even if its
 * process is busy or stopped: it answers our data and our probes, and while its receive window is
 * full it sends keepalive probes of its own.
 */
#include <uct/tcp/tcp.h>

#include <linux/tcp.h>
#include <sys/ioctl.h>

/*
 * A socket is checked twice in each keepalive interval, and fails after so many silent checks. They
 * are counted and not timed, since this process may itself have been stopped.
 */
#define UCT_TCP_SILENT_CHECKS 7

/* So many unprompted segments show that the peer probes us. One alone may be a late answer. */
#define UCT_TCP_PROOF_PROBES 2

static bool uct_tcp_socket_has_input(const uct_tcp_socket_t *socket)
{
    int bytes = 0;

    ioctl(socket->fd, FIONREAD, &bytes);
    return bytes > 0;
}

/*
 * Whether silence counts while the peer's window is full. A proxy that terminates tcp need not
 * probe us as the peer would. So silence counts only if the other end has been seen to probe, or
 * once a probe of our own has gone unanswered.
 */
static bool uct_tcp_socket_should_have_heard(uct_tcp_socket_t *socket, const struct tcp_info *info,
                                             bool is_overdue)
{
    const uint64_t traffic =
        ((uint64_t)info->tcpi_data_segs_in + info->tcpi_data_segs_out) << 8 | info->tcpi_backoff;
    const bool is_unanswered = socket->was_unanswered && info->tcpi_probes > 0;

    if (info->tcpi_segs_in != socket->segments_heard && traffic == socket->traffic &&
        socket->peer_probes_seen >= 0 && socket->peer_probes_seen < UCT_TCP_PROOF_PROBES) {
        socket->peer_probes_seen++;
    } else if (is_overdue && socket->peer_probes_seen < UCT_TCP_PROOF_PROBES) {
        socket->peer_probes_seen = -1;
    }
    socket->traffic = traffic;
    socket->was_unanswered = info->tcpi_probes > 0;
    return is_unanswered || socket->peer_probes_seen == UCT_TCP_PROOF_PROBES;
}

static bool uct_tcp_socket_is_silent(uct_tcp_socket_t *socket, unsigned own_probe_s)
{
    struct tcp_info info = {0};
    socklen_t size = sizeof(info);
    unsigned probe_s = own_probe_s;

    /* A connection that has carried no data is left to the connect timeout and to the listener. */
    getsockopt(socket->fd, IPPROTO_TCP, TCP_INFO, &info, &size);
    bool is_excused = info.tcpi_segs_in != socket->segments_heard ||
                      (info.tcpi_data_segs_in | info.tcpi_data_segs_out) == 0;

    /*
     * While the peer's window is full our own probes back off, so we hear only the peer's keepalive
     * probes. The peer sends none if our window is full too.
     */
    const bool is_window_full = info.tcpi_unacked == 0 && info.tcpi_notsent_bytes > 0;
    if (is_window_full) {
        unsigned peer_probe_s = __atomic_load_n(&socket->peer_probe_s, __ATOMIC_RELAXED);
        is_excused |= peer_probe_s == 0 || uct_tcp_socket_has_input(socket);
        probe_s = ucs_max(probe_s, peer_probe_s);
    }

    socket->silent_checks = is_excused ? 0 : socket->silent_checks + 1;
    bool is_silent = socket->silent_checks * own_probe_s >= UCT_TCP_SILENT_CHECKS * probe_s;
    if (is_window_full) {
        is_silent &= uct_tcp_socket_should_have_heard(socket, &info, is_silent);
    }
    if (!is_window_full || uct_tcp_socket_has_input(socket)) {
        socket->peer_probes_seen = 0; /* segments may then be probes of our own full window */
    }
    socket->segments_heard = info.tcpi_segs_in;
    return is_silent;
}

static ucs_time_t uct_tcp_iface_check_period_ns(const uct_tcp_iface_t *iface)
{
    return iface->probe_s * UCS_NSEC_PER_SEC / 2;
}

ucs_time_t uct_tcp_iface_check_silence(ucs_alarm_t *alarm)
{
    const struct linger drop_output = {.l_onoff = 1};
    uct_tcp_iface_t *iface = ucs_container_of(alarm, uct_tcp_iface_t, silence_alarm);
    uct_tcp_socket_t *socket;

    ucs_list_for_each (socket, &iface->sockets, link) {
        /* The receive path reports the failure, after delivering what has arrived. */
        if (uct_tcp_socket_is_silent(socket, iface->probe_s)) {
            __atomic_store_n(&socket->has_timed_out, true, __ATOMIC_RELAXED);
            setsockopt(socket->fd, SOL_SOCKET, SO_LINGER, &drop_output, sizeof(drop_output));
            shutdown(socket->fd, SHUT_RDWR);
        }
    }
    return uct_tcp_iface_check_period_ns(iface);
}

/* Adds a socket to the interface's list, or removes it. The alarm runs while the list has any. */
void uct_tcp_socket_set_listed(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket, bool is_open)
{
    bool was_empty = ucs_list_is_empty(&iface->sockets);

    ucs_alarm_lock();
    if (is_open) {
        ucs_list_add_tail(&iface->sockets, &socket->link);
    } else {
        ucs_list_del(&socket->link);
    }
    if (was_empty != ucs_list_is_empty(&iface->sockets)) {
        ucs_alarm_set(&iface->silence_alarm, is_open ? uct_tcp_iface_check_period_ns(iface) : 0);
    }
    ucs_alarm_unlock();
}
