/*
 * Opens and closes connections with handshake datagrams. The async thread reads them and runs the
 * timer, so the target of puts and gets need not call progress. The interface's lock covers it all.
 *
 *     CONNECTING  -- HELLO, from A ------------>
 *                 <- HELLO, from B, to A -------  ANSWERED
 *     READY       -- CONFIRM, from A, to B ---->  READY
 *
 * A datagram describes its sender's state, so a duplicate changes nothing, and HELLOs that cross
 * need no special case. Each side resends HELLO until it is READY, and sends no data before that: a
 * packet that reaches a QP too early is dropped, and costs a whole transport timeout.
 */
#include <uct/ib/rc/iface.h>

#include <ucs/async/async_fwd.h>
#include <ucs/debug/log.h>

#include <ctype.h>
#include <errno.h>
#include <sys/timerfd.h>
#include <unistd.h>

#define UCT_RC_MIN_RESEND_NS (20 * UCS_NSEC_PER_MSEC)
#define UCT_RC_MAX_RESEND_NS UCS_NSEC_PER_SEC

/* The longest gap between LEAVING notes. Several must fit into the linger time. */
#define UCT_RC_MAX_NOTE_NS (250 * UCS_NSEC_PER_MSEC)

/*
 * Keeps a burst of resends from overflowing a peer's handshake QP, which may be why they were lost.
 */
#define UCT_RC_RESENDS_PER_TICK 64

static bool uct_rc_qp_id_equals(uct_rc_qp_id_t a, uct_rc_qp_id_t b)
{
    return a.qpn == b.qpn && a.psn == b.psn;
}

static int uct_rc_handshake_send(uct_rc_iface_t *iface, const uct_rc_address_t *peer, uint64_t key,
                                 uct_rc_datagram_kind_t kind, uct_rc_note_t note,
                                 uct_rc_qp_id_t from, uct_rc_qp_id_t to)
{
    const uct_ib_device_address_t *own = uct_ib_port_source(&iface->port, &peer->device);
    uct_rc_datagram_t datagram = {.sender = {*own, uct_rc_iface_address(iface)},
                                  .receiver_id = peer->iface.id,
                                  .key = key,
                                  .from = from,
                                  .to = to,
                                  .flush_word = uct_rc_iface_flush_word(iface),
                                  .segment_size = iface->settings.seg_size,
                                  .kind = kind,
                                  .note = note,
                                  .mtu = iface->port.mtu,
                                  .read_depth = iface->read_depth};

    memcpy(datagram.host, ucs_sys_host_name(), strnlen(ucs_sys_host_name(), sizeof(datagram.host)));
    return uct_rc_handshake_qp_send(&iface->conns.handshake_qp, peer, &datagram);
}

static void uct_rc_handshake_send_state(uct_rc_iface_t *iface, uct_rc_conn_t *conn,
                                        uct_rc_datagram_kind_t kind)
{
    conn->send_error = uct_rc_handshake_send(iface, &conn->peer, conn->key, kind, UCT_RC_NO_NOTE,
                                             conn->own, conn->remote);
}

static void uct_rc_handshake_refuse(uct_rc_iface_t *iface, const uct_rc_datagram_t *datagram,
                                    uct_rc_datagram_kind_t kind)
{
    uct_rc_handshake_send(iface, &datagram->sender, datagram->key, kind, UCT_RC_NO_NOTE,
                          datagram->to, datagram->from);
}

void uct_rc_handshake_begin(uct_rc_iface_t *iface, uct_rc_conn_t *conn)
{
    /* The port may be up again although its event has not been read yet. */
    if (iface->conns.outage != NULL &&
        (iface->conns.is_broken || !uct_ib_port_is_active(&iface->port, iface->md))) {
        uct_rc_conn_end(iface, conn, UCS_ERR_UNREACHABLE, "%s", iface->conns.outage);
    } else if (conn->peer.iface.id != iface->super.id) {
        uct_rc_handshake_send_state(iface, conn, UCT_RC_HELLO);
    } else if (uct_rc_conn_connect(iface, conn, conn->own, iface->port.mtu, iface->read_depth)) {
        conn->flush_word = uct_rc_iface_flush_word(iface);
        uct_rc_conn_advance(iface, conn, UCT_RC_CONN_READY);
    }
}

void uct_rc_handshake_say_goodbye(uct_rc_iface_t *iface, uct_rc_conn_t *conn)
{
    if (!conn->peer_has_left && conn->peer.iface.id != iface->super.id) {
        uct_rc_handshake_send_state(iface, conn,
                                    conn->status == UCS_OK ? UCT_RC_CLOSED : UCT_RC_FAILED);
    }
}

void uct_rc_handshake_send_note(uct_rc_iface_t *iface, uct_rc_conn_t *conn, uct_rc_note_t note)
{
    if ((conn->state == UCT_RC_CONN_READY || conn->state == UCT_RC_CONN_DRAINING) &&
        conn->peer.iface.id != iface->super.id) {
        uct_rc_handshake_send(iface, &conn->peer, conn->key, UCT_RC_CONFIRM, note, conn->own,
                              conn->remote);
    }
}

/* Finds the connection that a datagram is for. Returns NULL if there is none, or it has ended. */
static uct_rc_conn_t *uct_rc_datagram_find_conn(uct_rc_iface_t *iface,
                                                const uct_rc_datagram_t *datagram)
{
    if (datagram->to.qpn == 0) {
        return uct_rc_conn_by_key(iface, datagram->sender.iface.id, datagram->key);
    }

    uct_rc_conn_t *conn = uct_rc_conn_by_qpn(iface, datagram->to.qpn);
    bool matches = conn != NULL && conn->state < UCT_RC_CONN_ENDED &&
                   conn->own.psn == datagram->to.psn &&
                   conn->peer.iface.id == datagram->sender.iface.id && conn->key == datagram->key &&
                   (conn->state == UCT_RC_CONN_CONNECTING ||
                    uct_rc_qp_id_equals(conn->remote, datagram->from));
    return matches ? conn : NULL;
}

static uct_ib_text_t uct_rc_datagram_sender_text(const uct_rc_datagram_t *datagram)
{
    char host[sizeof(datagram->host) + 1] = "";
    uct_ib_text_t name;

    for (size_t i = 0; i < sizeof(datagram->host) && isgraph((unsigned char)datagram->host[i]);
         i++) {
        host[i] = datagram->host[i];
    }
    snprintf(name.text, sizeof(name.text), "process %u on %s (%.48s)",
             datagram->sender.iface.process.pid, host,
             uct_ib_address_text(&datagram->sender.device).text);
    return name;
}

static void uct_rc_handshake_read_goodbye(uct_rc_iface_t *iface, uct_rc_conn_t *conn,
                                          const uct_rc_datagram_t *datagram)
{
    if (datagram->to.qpn == 0 && (conn->state == UCT_RC_CONN_CONNECTING ||
                                  !uct_rc_qp_id_equals(conn->remote, datagram->from))) {
        return; /* the goodbye is from a QP that this one was never connected to */
    }

    conn->peer_has_left = true;
    conn->peer_name = uct_rc_datagram_sender_text(datagram);
    if (datagram->kind == UCT_RC_OTHER_SEGMENT_SIZE) {
        uct_rc_conn_end(iface, conn, UCS_ERR_UNREACHABLE,
                        "UCX_IB_SEG_SIZE is %zu here, but %u there", iface->settings.seg_size,
                        datagram->segment_size);
    } else if (datagram->kind == UCT_RC_NO_QP) {
        uct_rc_conn_end(iface, conn, UCS_ERR_UNREACHABLE, "the peer cannot create a queue pair");
    } else {
        uct_rc_conn_end(iface, conn, UCS_ERR_CONNECTION_RESET, "%s",
                        datagram->kind == UCT_RC_CLOSED ? "closed by the peer"
                                                        : "it has failed on the peer's side");
    }
}

static void uct_rc_handshake_read_hello(uct_rc_iface_t *iface, uct_rc_conn_t *conn,
                                        const uct_rc_datagram_t *datagram)
{
    if (conn->state == UCT_RC_CONN_CONNECTING) {
        conn->peer_name = uct_rc_datagram_sender_text(datagram);
        conn->flush_word = datagram->flush_word;
        if (!uct_rc_conn_connect(iface, conn, datagram->from, datagram->mtu,
                                 datagram->read_depth)) {
            uct_rc_handshake_say_goodbye(iface, conn);
            return;
        }
    }
    if (datagram->to.qpn != 0) {
        uct_rc_conn_advance(iface, conn, UCT_RC_CONN_READY);
    }

    /*
     * A HELLO from a different QP means that the peer has reused the key, and that its goodbye for
     * the old connection is lost or late. Our HELLO to the old QP makes the peer repeat that
     * goodbye. The next resend of the peer's HELLO is then accepted.
     */
    if (datagram->kind == UCT_RC_HELLO) {
        bool is_confirmed =
            conn->state >= UCT_RC_CONN_READY && uct_rc_qp_id_equals(conn->remote, datagram->from);
        uct_rc_handshake_send_state(iface, conn, is_confirmed ? UCT_RC_CONFIRM : UCT_RC_HELLO);
    }
}

static void uct_rc_handshake_read_note(uct_rc_iface_t *iface, uct_rc_conn_t *conn,
                                       uct_rc_note_t note)
{
    if (note == UCT_RC_WAIT && iface->conns.linger_start != 0) {
        iface->conns.linger_start = ucs_time_now_ns();
    } else if (note == UCT_RC_STALLED || note == UCT_RC_LEAVING) {
        const ucs_status_t status = iface->conns.is_closing
                                        ? UCS_ERR_CANCELED
                                        : uct_rc_spill(iface, note == UCT_RC_LEAVING);

        /*
         * A sender in this process may be closing from inside the handler that keeps the worker
         * busy. Telling it to wait would deadlock.
         */
        const bool is_own =
            memcmp(&conn->peer.iface.process, &iface->process, sizeof(iface->process)) == 0;
        if (note == UCT_RC_LEAVING && (status == UCS_OK || (status == UCS_ERR_BUSY && !is_own))) {
            uct_rc_handshake_send_note(iface, conn, UCT_RC_WAIT);
        }
    }
}

static void uct_rc_handshake_accept(uct_rc_iface_t *iface, const uct_rc_datagram_t *datagram)
{
    uct_rc_conn_t *conn = uct_rc_conn_create(iface, &datagram->sender, datagram->key);

    if (conn != NULL) {
        uct_rc_handshake_read_hello(iface, conn, datagram);
        if (conn->state == UCT_RC_CONN_ENDED) { /* no endpoint will report this */
            ucs_error("%s: refused a connection from %s: %s", iface->port.name,
                      conn->peer_name.text, conn->reason.text);
        }
        return;
    }

    uct_ib_text_t cause = uct_ib_error_text(errno);
    ucs_error("%s: cannot create a queue pair for %s: %s", iface->port.name,
              uct_rc_datagram_sender_text(datagram).text, cause.text);
    uct_rc_handshake_refuse(iface, datagram, UCT_RC_NO_QP);
}

static void uct_rc_handshake_read(void *arg, const void *bytes, size_t length)
{
    uct_rc_iface_t *iface = arg;
    uct_rc_datagram_t copy, *datagram = &copy;

    if (!uct_rc_datagram_parse(datagram, bytes, length, iface->super.id) ||
        uct_ib_port_source(&iface->port, &datagram->sender.device) == NULL) {
        ucs_diag("%s: dropped a handshake datagram that is invalid or for another interface",
                 iface->port.name);
        return;
    }

    pthread_mutex_lock(&iface->conns.lock);
    uct_rc_conn_t *conn = uct_rc_datagram_find_conn(iface, datagram);
    if (datagram->kind >= UCT_RC_CLOSED) {
        if (conn != NULL) {
            uct_rc_handshake_read_goodbye(iface, conn, datagram);
        }
    } else if (datagram->segment_size != iface->settings.seg_size) {
        uct_rc_handshake_refuse(iface, datagram, UCT_RC_OTHER_SEGMENT_SIZE);
    } else if (conn != NULL) {
        uct_rc_handshake_read_hello(iface, conn, datagram);
        uct_rc_handshake_read_note(iface, conn, datagram->note);
    } else if (datagram->to.qpn != 0 || iface->conns.is_closing || iface->conns.is_broken) {
        uct_rc_handshake_refuse(iface, datagram, UCT_RC_CLOSED);
    } else {
        uct_rc_handshake_accept(iface, datagram);
    }
    pthread_mutex_unlock(&iface->conns.lock);
}

static void uct_rc_handshake_on_datagrams(int fd, ucs_event_set_types_t events, void *arg)
{
    uct_rc_iface_t *iface = arg;

    if (!uct_rc_handshake_qp_receive(&iface->conns.handshake_qp, uct_rc_handshake_read, iface)) {
        ucs_async_modify_handler(fd, 0); /* the device is gone; fd would stay readable */
    }
}

/*
 * The process's state in /proc/PID/stat, in upper case. Returns 'X' if the process has gone, and
 * '?' if it is on another host or in another PID namespace.
 */
static int uct_rc_process_state(const uct_rc_iface_t *iface, uct_rc_process_t process)
{
    char line[128];

    if (process.pid_space == 0 || process.pid_space != iface->process.pid_space) {
        return '?';
    }
    if (ucs_sys_read_file(line, sizeof(line), "/proc/%u/stat", process.pid) < 0) {
        return 'X';
    }

    const char *name_end = strrchr(line, ')');
    return name_end != NULL && name_end[1] == ' ' ? toupper((unsigned char)name_end[2]) : '?';
}

/* A stopped process answers no datagrams. Only on the same host can it be told from a dead one. */
static bool uct_rc_process_is_stopped(const uct_rc_iface_t *iface, uct_rc_process_t process)
{
    return uct_rc_process_state(iface, process) == 'T';
}

/* There is no warning if the peer has exited, or if a linger time of 0 says that loss is fine. */
void uct_rc_handshake_warn_of_loss(const uct_rc_iface_t *iface, const uct_rc_conn_t *conn)
{
    const int state = uct_rc_process_state(iface, conn->peer.iface.process);

    if (state != 'X' && state != 'Z' && iface->settings.linger > 0) {
        ucs_warn("%s: closing the connection to %s, which has received nothing for %g s, so the "
                 "last sends to it may be lost; flush before closing, or raise UCX_IB_LINGER",
                 iface->port.name, conn->peer_name.text, iface->settings.linger);
    }
}

/* What the timer does for a connection that has spent `waited` in its state. */
static void uct_rc_handshake_on_timeout(uct_rc_iface_t *iface, uct_rc_conn_t *conn,
                                        ucs_time_t waited)
{
    const double timeout = iface->settings.connect_timeout;

    if (conn->state == UCT_RC_CONN_DRAINING) {
        uct_rc_handshake_send_note(iface, conn, UCT_RC_LEAVING);
        uct_rc_iface_wake(iface); /* the worker may be asleep with no send event armed */
    } else if (conn->state == UCT_RC_CONN_ENDED) {
        uct_rc_conn_notify(iface, conn);
    } else if (conn->state == UCT_RC_CONN_FLUSHING) {
        if (waited >= UCT_RC_FLUSH_TIMEOUT_NS) {
            uct_rc_conn_advance(iface, conn, UCT_RC_CONN_FLUSHED);
        }
    } else if (uct_rc_process_is_stopped(iface, conn->peer.iface.process)) {
        conn->since += waited;
        conn->next_time = conn->since + UCT_RC_MAX_RESEND_NS / 10;
    } else if (waited < ucs_time_from_sec(timeout)) {
        uct_rc_handshake_send_state(iface, conn, UCT_RC_HELLO);
    } else if (conn->send_error != 0) {
        uct_rc_conn_end(iface, conn, UCS_ERR_UNREACHABLE, "cannot send the connection request: %s",
                        strerror(conn->send_error));
    } else {
        uct_rc_conn_end(iface, conn, UCS_ERR_UNREACHABLE,
                        "no answer in %g s (UCX_IB_CONNECT_TIMEOUT): the peer has gone or is "
                        "stopped, or the fabric cannot reach it",
                        timeout);
    }
}

/*
 * Starts a keepalive round if one is due, and sets the timer. It takes two rounds to see that a
 * connection is silent, so there are two in each keepalive interval. See events.c.
 */
static void uct_rc_handshake_set_timer(uct_rc_iface_t *iface, ucs_time_t now)
{
    uct_rc_conns_t *conns = &iface->conns;
    const ucs_time_t interval = iface->super.keepalive_ns;
    const bool has_keepalive = interval < UCS_TIME_INFINITY && !ucs_list_is_empty(&conns->all);

    if (has_keepalive && now >= conns->keepalive_time) {
        if (conns->keepalive_time != 0) {
            conns->must_keepalive = true;
            uct_rc_iface_wake(iface);
        }
        conns->keepalive_time = now + ucs_max(interval / 2, UCT_RC_TICK_NS);
    } else if (!has_keepalive) {
        conns->keepalive_time = 0;
    }
    conns->is_ticking = !ucs_list_is_empty(&conns->waiting);
    uct_rc_conns_set_alarm(conns, conns->is_ticking ? now + UCT_RC_TICK_NS : conns->keepalive_time);
}

static void uct_rc_handshake_on_tick(int fd, ucs_event_set_types_t events, void *arg)
{
    uct_rc_iface_t *iface = arg;
    uct_rc_conns_t *conns = &iface->conns;
    uct_rc_conn_t *conn, *next;
    unsigned budget = UCT_RC_RESENDS_PER_TICK;
    uint64_t ticks;

    if (read(fd, &ticks, sizeof(ticks)) < 0) {
        return;
    }

    pthread_mutex_lock(&iface->conns.lock);
    const ucs_time_t now = ucs_time_now_ns();
    const ucs_time_t late = now > conns->alarm_time ? now - conns->alarm_time : 0;
    ucs_list_for_each_safe (conn, next, &conns->waiting, link) {
        /* If this process was stopped and the timer is late, do not count that against the peer. */
        conn->since = ucs_min(conn->since + late, now);
        if (now >= conn->next_time && budget > 0) {
            ucs_time_t waited = now - conn->since;
            ucs_time_t pause = ucs_max(waited / 2, UCT_RC_MIN_RESEND_NS);
            conn->next_time =
                now + ucs_min(pause, conn->state == UCT_RC_CONN_DRAINING ? UCT_RC_MAX_NOTE_NS
                                                                         : UCT_RC_MAX_RESEND_NS);
            uct_rc_handshake_on_timeout(iface, conn, waited);
            budget--;
        }
    }
    if (__atomic_exchange_n(&conns->stall_check, UCT_RC_CHECK_NONE, __ATOMIC_RELAXED) ==
        UCT_RC_CHECK_WANTED) {
        conns->must_check_stalls = true;
        uct_rc_iface_wake(iface);
    }
    uct_rc_handshake_set_timer(iface, now);
    pthread_mutex_unlock(&iface->conns.lock);
}

static ucs_status_t uct_rc_handshake_watch(uct_rc_iface_t *iface, int fd, ucs_async_event_cb_t cb)
{
    return ucs_async_set_event_handler(UCS_ASYNC_MODE_THREAD, fd, UCS_EVENT_SET_EVREAD, cb, iface,
                                       NULL);
}

ucs_status_t uct_rc_handshake_start(uct_rc_iface_t *iface)
{
    uct_rc_conns_t *conns = &iface->conns;

    conns->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (conns->timer_fd < 0) {
        return uct_ib_md_error(iface->md, "create a timer");
    }

    ucs_status_t status =
        uct_rc_handshake_qp_init(&conns->handshake_qp, iface->md, &iface->port, iface->super.id);
    if (status == UCS_OK) {
        conns->handler.on_event = uct_rc_conns_on_event;
        status = uct_ib_md_add_handler(iface->md, &conns->handler);
    }
    if (status != UCS_OK) {
        return status;
    }

    conns->is_started = true;
    return uct_rc_handshake_watch(iface, conns->timer_fd, uct_rc_handshake_on_tick)
               ?: uct_rc_handshake_watch(iface, conns->handshake_qp.channel->fd,
                                         uct_rc_handshake_on_datagrams);
}

void uct_rc_handshake_stop(uct_rc_iface_t *iface)
{
    uct_rc_conns_t *conns = &iface->conns;

    if (conns->is_started) {
        ucs_async_remove_handler(conns->handshake_qp.channel->fd, 1);
        ucs_async_remove_handler(conns->timer_fd, 1);
        uct_ib_md_remove_handler(iface->md, &conns->handler);
    }
}
