/*
 * Finding that a link has gone silent. It runs on the async thread, whatever the program does.
 *
 * The kernel probes only an idle connection; with data under way it tries for a quarter of an
 * hour. TCP_USER_TIMEOUT shortens that, but also gives up on a peer that is only slow to read.
 * So we count incoming segments instead. A live host sends some however busy or stopped its
 * process is: it answers our data and our probes, and while its window is full it probes us.
 */
#include <uct/tcp/tcp.h>

#include <linux/tcp.h>
#include <sys/ioctl.h>

/* There are two looks to an interval. They are counted, not timed: we may be stopped ourselves. */
#define UCT_TCP_SILENT_CHECKS 7

/* One segment that we did not ask for may be only a late answer. */
#define UCT_TCP_PROOF_PROBES 2

static bool uct_tcp_socket_has_input(const uct_tcp_socket_t *socket)
{
    int bytes = 0;

    ioctl(socket->fd, FIONREAD, &bytes);
    return bytes > 0;
}

/*
 * A proxy that ends tcp connections need not probe us as the peer would. So silence behind a full
 * window counts only if the other end has been seen to probe, or once our own probe is unanswered.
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

    /* The connect timeout and the listener see to a connection that has carried nothing. */
    getsockopt(socket->fd, IPPROTO_TCP, TCP_INFO, &info, &size);
    bool is_excused = info.tcpi_segs_in != socket->segments_heard ||
                      (info.tcpi_data_segs_in | info.tcpi_data_segs_out) == 0;

    /* Behind a full window our own probes grow rare, so the peer's are all that we hear. It sends
     * none if our window is full too. */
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
        socket->peer_probes_seen = 0; /* what comes may then be probes of our own full window */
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
        /* The reader finds the end, behind whatever has arrived. */
        if (uct_tcp_socket_is_silent(socket, iface->probe_s)) {
            __atomic_store_n(&socket->has_timed_out, true, __ATOMIC_RELAXED);
            setsockopt(socket->fd, SOL_SOCKET, SO_LINGER, &drop_output, sizeof(drop_output));
            shutdown(socket->fd, SHUT_RDWR);
        }
    }
    return uct_tcp_iface_check_period_ns(iface);
}

/* The alarm is set only while there are sockets. */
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
