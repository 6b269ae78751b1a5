/*
 * Joins endpoints and connections, and parts them. All of it runs on the worker's thread, which
 * takes the interface's lock here and nowhere on the way of an ordinary send or receive.
 */
#include <uct/ib/base/tx.h>

#include <ucs/debug/log.h>

#include <errno.h>
#include <sched.h>

/* How long stopping an endpoint waits for its last sends, which mostly take microseconds. */
#define UCT_IB_STOP_PATIENCE_NS (50 * UCS_NSEC_PER_MSEC)

static uct_ib_conn_state_t uct_ib_conn_state(uct_ib_iface_t *iface, const uct_ib_conn_t *conn)
{
    pthread_mutex_lock(&iface->conns.lock);
    uct_ib_conn_state_t state = conn->state;
    pthread_mutex_unlock(&iface->conns.lock);
    return state;
}

static void uct_ib_ep_attach(uct_ib_ep_t *ep, uct_ib_conn_t *conn)
{
    ep->conn = conn;
    conn->ep = ep;
    conn->is_adopted = true;
}

/* For an endpoint whose connection has been seen to be ENDED. */
static void uct_ib_ep_report_end(uct_ib_ep_t *ep)
{
    const uct_ib_conn_t *conn = ep->conn;

    uct_base_ep_fail(&ep->super, conn->status, "%s: connection to %s: %s",
                     uct_ib_ep_iface(ep)->port.name, conn->peer_name.text, conn->reason.text);
}

/* Finds or makes the endpoint of a connection that the peer opened. */
static void uct_ib_iface_adopt(uct_ib_iface_t *iface, uct_ib_conn_t *conn)
{
    const uint64_t peer_id = conn->peer.iface.id;
    uct_ib_ep_t *ep = (uct_ib_ep_t *)uct_base_ep_find(&iface->super, peer_id, conn->key);

    /* The key is in use again, so its last connection has ended, and what it carried came first. */
    if (ep != NULL && ep->conn != NULL) {
        uct_ib_ep_report_end(ep);
    }

    conn->is_adopted = true;
    ep = iface->conns.is_closing
             ? NULL
             : (uct_ib_ep_t *)uct_base_ep_get(&iface->super, peer_id, conn->key);
    if (ep != NULL) {
        uct_ib_ep_attach(ep, conn);
    } else {
        uct_ib_iface_release_conn(iface, conn);
    }
}

/* Lets a connected QP send and receive. */
static void uct_ib_iface_open_conn(uct_ib_iface_t *iface, uct_ib_conn_t *conn)
{
    if (conn->is_open) {
        return;
    }

    conn->is_open = true;
    conn->was_heard = true;
    ucs_hash_add(&iface->open, &conn->open_node, conn->own.qpn, 0);
    ucs_list_add_tail(&iface->open_list, &conn->open_link);
    uct_ib_sq_open(conn);
    if (!conn->is_adopted) {
        uct_ib_iface_adopt(iface, conn);
    }
    if (conn->ep != NULL) {
        conn->ep->ready = conn;
    }
}

/* The message proves that the peer's QP is ready. */
uct_ib_conn_t *uct_ib_iface_meet(uct_ib_iface_t *iface, uint32_t qpn)
{
    pthread_mutex_lock(&iface->conns.lock);
    uct_ib_conn_t *conn = uct_ib_conn_by_qpn(iface, qpn);
    if (conn != NULL && conn->state == UCT_IB_CONN_CONNECTING) {
        conn = NULL;
    } else if (conn != NULL) {
        uct_ib_conn_advance(iface, conn, UCT_IB_CONN_READY);
    }
    pthread_mutex_unlock(&iface->conns.lock);

    if (conn != NULL) {
        uct_ib_iface_open_conn(iface, conn);
    }
    return conn;
}

uct_ib_conn_t *uct_ib_iface_look_up(uct_ib_iface_t *iface, uint32_t qpn)
{
    ucs_hash_node_t *node = ucs_hash_find(&iface->open, qpn, 0);

    if (ucs_unlikely(node == NULL)) {
        return NULL;
    }
    iface->last_qpn = qpn;
    iface->last_conn = ucs_container_of(node, uct_ib_conn_t, open_node);
    iface->last_conn->was_heard = true;
    return iface->last_conn;
}

ucs_status_t uct_ib_ep_claim(uct_base_ep_t *base_ep, const void *device_address,
                             const void *iface_address)
{
    uct_ib_ep_t *ep = (uct_ib_ep_t *)base_ep;

    ep->peer.iface = *(const uct_ib_iface_address_t *)iface_address;
    uct_ib_port_reach(&uct_ib_ep_iface(ep)->port, device_address, &ep->peer.device);
    return UCS_OK;
}

/* Under the lock: the oldest connection that the peer has opened for this endpoint, or NULL. */
static uct_ib_conn_t *uct_ib_ep_find_offer(uct_ib_iface_t *iface, const uct_ib_ep_t *ep)
{
    const uint64_t peer_id = uct_base_ep_peer_id(&ep->super), key = uct_base_ep_key(&ep->super);
    uct_ib_conn_t *conn;

    /* One that has ended has lost its key, but may have messages to deliver. */
    ucs_list_for_each (conn, &iface->conns.news, link) {
        if (!conn->is_adopted && conn->peer.iface.id == peer_id && conn->key == key) {
            return conn;
        }
    }

    conn = uct_ib_conn_by_key(iface, peer_id, key);
    if (conn != NULL && conn->is_adopted) {
        uct_ib_conn_drop_key(iface, conn); /* its endpoint is over, but has yet to be stopped */
        return NULL;
    }
    return conn;
}

ucs_status_t uct_ib_ep_connect(uct_ib_ep_t *ep)
{
    uct_ib_iface_t *iface = uct_ib_ep_iface(ep);

    pthread_mutex_lock(&iface->conns.lock);
    uct_ib_conn_t *conn = uct_ib_ep_find_offer(iface, ep);
    if (conn == NULL) {
        conn = uct_ib_conn_create(iface, &ep->peer, uct_base_ep_key(&ep->super));
        if (conn == NULL) {
            int error = errno;
            pthread_mutex_unlock(&iface->conns.lock);
            return uct_base_ep_fail(
                &ep->super, error == ENOMEM ? UCS_ERR_NO_MEMORY : UCS_ERR_IO_ERROR,
                "%s: cannot create a queue pair for %s: %s", iface->port.name,
                uct_ib_address_words(&ep->peer.device).text, uct_ib_explain(error).text);
        }
        uct_ib_handshake_begin(iface, conn);
    }
    bool is_ready = conn->state == UCT_IB_CONN_READY;
    pthread_mutex_unlock(&iface->conns.lock);

    uct_ib_ep_attach(ep, conn);
    if (is_ready) {
        uct_ib_iface_open_conn(iface, conn);
    }
    return UCS_OK;
}

void uct_ib_iface_release_conn(uct_ib_iface_t *iface, uct_ib_conn_t *conn)
{
    pthread_mutex_lock(&iface->conns.lock);
    if (conn->state < UCT_IB_CONN_FLUSHING) {
        uct_ib_conn_flush(iface, conn);
        uct_ib_handshake_say_goodbye(iface, conn);
    }
    pthread_mutex_unlock(&iface->conns.lock);
}

/* One turn of a wait for the device. Returns false once the deadline has passed. */
static bool uct_ib_iface_await_sends(uct_ib_iface_t *iface, ucs_time_t deadline)
{
    if (iface->datapath->poll_sends(iface) > 0) {
        uct_ib_iface_wake(iface); /* some may be other endpoints', for progress to report */
        return true;
    }
    sched_yield();
    return ucs_time_now_ns() < deadline;
}

void uct_ib_conn_ask_for_room(uct_ib_iface_t *iface, uct_ib_conn_t *conn, uct_ib_note_t note)
{
    pthread_mutex_lock(&iface->conns.lock);
    uct_ib_handshake_send_note(iface, conn, note);
    pthread_mutex_unlock(&iface->conns.lock);
}

/* One pause of an interface that is closing. Returns false once no peer has asked for more time
 * within the linger time. */
static bool uct_ib_iface_linger(uct_ib_iface_t *iface)
{
    pthread_mutex_lock(&iface->conns.lock);
    const ucs_time_t now = ucs_time_now_ns();
    iface->conns.linger_start = iface->conns.linger_start ?: now;
    const bool may_wait =
        now - iface->conns.linger_start < ucs_time_from_sec(iface->settings.linger);
    pthread_mutex_unlock(&iface->conns.lock);

    if (may_wait) {
        nanosleep(&(struct timespec){.tv_nsec = 100 * UCS_NSEC_PER_USEC}, NULL);
    }
    return may_wait;
}

/*
 * Returns whether the connection stays, because sends are still on their way. It cannot stay while
 * it reaches the caller's memory, and stays only at a risk if the peer does. An interface that is
 * closing must wait in any case, and so does that here.
 */
static bool uct_ib_conn_drain(uct_ib_iface_t *iface, uct_ib_conn_t *conn)
{
    const ucs_time_t deadline = ucs_time_now_ns() + UCT_IB_STOP_PATIENCE_NS;
    const bool may_hurry_peer =
        iface->super.is_closing || !uct_ib_sq_holds_callers_memory(&conn->sq);
    ucs_time_t note_time = ucs_time_now_ns() + UCT_IB_TICK_NS;

    while (conn->sq.acked != conn->sq.posted &&
           uct_ib_conn_state(iface, conn) == UCT_IB_CONN_READY) {
        uct_ib_sq_signal_tail(iface, conn);
        if (may_hurry_peer && ucs_time_now_ns() >= note_time) {
            uct_ib_conn_ask_for_room(iface, conn, UCT_IB_LEAVING);
            note_time = ucs_time_now_ns() + UCT_IB_TICK_NS;
        }
        if (uct_ib_iface_await_sends(iface, deadline)) {
            continue;
        }

        const bool holds_memory = uct_ib_sq_holds_callers_memory(&conn->sq);
        if (iface->super.is_closing && (holds_memory || conn->shuts_peer_out) &&
            uct_ib_iface_linger(iface)) {
            continue;
        }
        if (holds_memory || (conn->shuts_peer_out && !uct_ib_conn_revoke_access(conn))) {
            if (iface->super.is_closing) {
                pthread_mutex_lock(&iface->conns.lock);
                uct_ib_handshake_warn_of_loss(iface, conn);
                pthread_mutex_unlock(&iface->conns.lock);
            }
            return false;
        }

        pthread_mutex_lock(&iface->conns.lock);
        uct_ib_conn_advance(iface, conn, UCT_IB_CONN_DRAINING);
        pthread_mutex_unlock(&iface->conns.lock);
        return true;
    }
    return false;
}

/*
 * For a stopped QP. A flushed request is one that the device is done with, and so is a reset QP.
 * After a goodbye, the first that is flushed also tells how far the peer had got.
 */
static void uct_ib_conn_await_flush(uct_ib_iface_t *iface, uct_ib_conn_t *conn, ucs_status_t status)
{
    const uct_ib_sq_t *sq = &conn->sq;
    const bool wants_first = conn->had_grace && status != UCS_ERR_CANCELED;

    pthread_mutex_lock(&iface->conns.lock);
    const ucs_time_t patience = iface->conns.is_broken ? 0 : UCT_IB_FLUSH_PATIENCE_NS;
    pthread_mutex_unlock(&iface->conns.lock);

    const ucs_time_t deadline = ucs_time_now_ns() + patience;
    while (uct_ib_sq_holds_callers_memory(sq) ||
           (wants_first && sq->finished == sq->acked && sq->signalled != sq->acked)) {
        if (!uct_ib_iface_await_sends(iface, deadline)) {
            uct_ib_conn_reset(conn);
            return;
        }
    }
}

/* The peer may be connected though progress has not yet said so. A newer endpoint keeps that. */
static uct_ib_conn_t *uct_ib_ep_conn_to_stop(uct_ib_iface_t *iface, const uct_ib_ep_t *ep)
{
    if (ep->conn != NULL || uct_base_ep_find(&iface->super, uct_base_ep_peer_id(&ep->super),
                                             uct_base_ep_key(&ep->super)) != NULL) {
        return ep->conn;
    }

    pthread_mutex_lock(&iface->conns.lock);
    uct_ib_conn_t *conn = uct_ib_ep_find_offer(iface, ep);
    pthread_mutex_unlock(&iface->conns.lock);
    return conn;
}

void uct_ib_ep_stop(uct_base_ep_t *base_ep)
{
    uct_ib_ep_t *ep = (uct_ib_ep_t *)base_ep;
    uct_ib_iface_t *iface = uct_ib_ep_iface(ep);
    const bool is_inherited = uct_ib_md_is_inherited(iface->md);
    uct_ib_conn_t *conn = is_inherited ? ep->conn : uct_ib_ep_conn_to_stop(iface, ep);

    if (conn == NULL) {
        return;
    }

    ep->conn = ep->ready = NULL;
    conn->ep = NULL;
    conn->is_adopted = true;
    if (is_inherited) {
        uct_ib_sq_cancel(iface, &conn->sq, UCS_ERR_CANCELED);
        return;
    }
    if (!uct_ib_conn_drain(iface, conn)) {
        uct_ib_iface_release_conn(iface, conn);
        uct_ib_conn_await_flush(iface, conn, base_ep->status);
    }
    uct_ib_sq_cancel(iface, &conn->sq, base_ep->status);
}

/* The device hands a QP's number out again at once. Its receive completions are gone by now, and
 * the last of its sends' are dropped here, before anything is opened or posted. */
static void uct_ib_iface_destroy_conn(uct_ib_iface_t *iface, uct_ib_conn_t *conn)
{
    if (conn->is_open) {
        ucs_hash_remove(&iface->open, &conn->open_node);
        ucs_list_del(&conn->open_link);
        iface->last_qpn = 0;
        iface->last_conn = NULL;
    }
    uct_ib_sq_cleanup(iface, &conn->sq);
    uct_ib_conn_destroy(iface, conn);
    iface->datapath->poll_sends(iface);
}

static void uct_ib_iface_take_end(uct_ib_iface_t *iface, uct_ib_conn_t *conn)
{
    if (!conn->is_adopted) {
        uct_ib_ep_t *ep =
            (uct_ib_ep_t *)uct_base_ep_find(&iface->super, conn->peer.iface.id, conn->key);
        conn->is_adopted = true;
        if (ep != NULL && ep->conn == NULL) {
            uct_ib_ep_attach(ep, conn);
        }
    }

    if (conn->ep == NULL) {
        uct_ib_iface_release_conn(iface, conn);
    } else if (conn->peer_has_left && !conn->had_grace && !ucs_list_is_empty(&conn->sq.ops)) {
        conn->had_grace = true;
        pthread_mutex_lock(&iface->conns.lock);
        uct_ib_conn_wait(iface, conn);
        pthread_mutex_unlock(&iface->conns.lock);
    } else {
        uct_ib_ep_report_end(conn->ep);
    }
}

/*
 * Probes the connections that have had no completion since the last sweep. Forgetting last_conn
 * sends the next completion through uct_ib_iface_look_up(), so the ones after it cost nothing.
 */
static void uct_ib_iface_sweep(uct_ib_iface_t *iface)
{
    uct_ib_conn_t *conn, *next;
    ucs_list_link_t probed;

    ucs_list_head_init(&probed);
    ucs_list_for_each_safe (conn, next, &iface->open_list, open_link) {
        if (!conn->was_heard && conn->ep != NULL && conn->sq.signalled != conn->sq.acked) {
            uct_ib_conn_ask_for_room(iface, conn, UCT_IB_STALLED);
        } else if (!conn->was_heard && conn->ep != NULL && uct_ib_sq_probe(iface, conn)) {
            ucs_list_del(&conn->open_link);
            ucs_list_add_tail(&probed, &conn->open_link);
        }
        conn->was_heard = false;
    }
    ucs_list_splice_tail(&iface->open_list, &probed); /* if credits ran out, others go first next */
    iface->last_qpn = 0;
    iface->last_conn = NULL;
}

/* Takes the oldest news, unless it came after the stamp. */
static uct_ib_conn_t *uct_ib_iface_next_news(uct_ib_iface_t *iface, uint64_t stamp,
                                             uct_ib_conn_state_t *state)
{
    ucs_list_link_t *news = &iface->conns.news;
    uct_ib_conn_t *conn = NULL;

    pthread_mutex_lock(&iface->conns.lock);
    if (!ucs_list_is_empty(news) && ucs_list_head(news, uct_ib_conn_t, link)->stamp <= stamp) {
        conn = ucs_list_extract_head(news, uct_ib_conn_t, link);
        ucs_list_head_init(&conn->link);
        *state = conn->state;
    }
    pthread_mutex_unlock(&iface->conns.lock);
    return conn;
}

unsigned uct_ib_iface_attend(uct_ib_iface_t *iface)
{
    uct_ib_conn_state_t state;
    uct_ib_conn_t *conn;
    ucs_list_link_t spilled;

    ucs_list_head_init(&spilled);
    pthread_mutex_lock(&iface->conns.lock);
    ucs_list_splice_tail(&spilled, &iface->conns.spilled);
    ucs_list_head_init(&iface->conns.spilled);
    iface->conns.num_spilled = 0;
    __atomic_store_n(&iface->has_news, false, __ATOMIC_RELAXED);
    const uint64_t stamp = iface->conns.last_stamp;
    const bool must_sweep = iface->conns.must_sweep;
    const bool must_check_stalls = iface->conns.must_check_stalls;
    iface->conns.must_sweep = iface->conns.must_check_stalls = false;
    pthread_mutex_unlock(&iface->conns.lock);

    /* Whatever arrived or succeeded before that news is in the CQs now, and goes first. */
    unsigned count = uct_ib_spill_deliver(iface, &spilled);
    count += iface->datapath->poll_receives(iface, iface->num_receives);
    count += iface->datapath->poll_sends(iface);
    uct_ib_tx_report(iface);

    for (; (conn = uct_ib_iface_next_news(iface, stamp, &state)) != NULL; count++) {
        if (state == UCT_IB_CONN_READY) {
            uct_ib_iface_open_conn(iface, conn);
        } else if (state == UCT_IB_CONN_ENDED) {
            uct_ib_iface_take_end(iface, conn);
        } else {
            uct_ib_iface_destroy_conn(iface, conn);
            uct_ib_tx_report(iface);
        }
    }
    if (must_sweep) {
        uct_ib_iface_sweep(iface);
    }
    if (must_check_stalls) {
        uct_ib_stall_check(iface);
    }
    return count;
}

static bool uct_ib_iface_is_draining(uct_ib_iface_t *iface)
{
    const uct_ib_conn_t *conn;
    bool is_draining = false;

    pthread_mutex_lock(&iface->conns.lock);
    ucs_list_for_each (conn, &iface->conns.waiting, link) {
        is_draining |= conn->state == UCT_IB_CONN_DRAINING;
    }
    pthread_mutex_unlock(&iface->conns.lock);
    return is_draining;
}

void uct_ib_iface_close_conns(uct_ib_iface_t *iface)
{
    uct_ib_conn_t *conn, *next;

    pthread_mutex_lock(&iface->conns.lock);
    iface->conns.is_closing = true;
    pthread_mutex_unlock(&iface->conns.lock);

    /* Messages are still taken, and dropped: their sender may be in this same wait. */
    uct_ib_iface_begin_receiving(iface);
    while (uct_ib_iface_is_draining(iface) && uct_ib_iface_linger(iface)) {
        uct_ib_iface_attend(iface);
    }

    uct_ib_handshake_stop(iface);
    ucs_list_for_each_safe (conn, next, &iface->conns.all, all_link) {
        if (conn->state == UCT_IB_CONN_DRAINING) {
            uct_ib_handshake_warn_of_loss(iface, conn);
        }
        uct_ib_iface_release_conn(iface, conn);
        uct_ib_iface_destroy_conn(iface, conn);
    }
}
