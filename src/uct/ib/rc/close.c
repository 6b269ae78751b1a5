/*
 * Stops endpoints, drains their connections and destroys them, on the worker's thread. A send that
 * was reported complete may still be in the send queue, so a connection can outlive its endpoint.
 */
#include <uct/ib/rc/iface.h>

#include <sched.h>

/* How long stopping an endpoint waits for its last sends, which usually take microseconds. */
#define UCT_RC_STOP_TIMEOUT_NS (50 * UCS_NSEC_PER_MSEC)

static uct_rc_conn_state_t uct_rc_conn_state(uct_rc_iface_t *iface, const uct_rc_conn_t *conn)
{
    pthread_mutex_lock(&iface->conns.lock);
    uct_rc_conn_state_t state = conn->state;
    pthread_mutex_unlock(&iface->conns.lock);
    return state;
}

void uct_rc_iface_release_conn(uct_rc_iface_t *iface, uct_rc_conn_t *conn)
{
    pthread_mutex_lock(&iface->conns.lock);
    if (conn->state < UCT_RC_CONN_FLUSHING) {
        uct_rc_conn_flush(iface, conn);
        uct_rc_handshake_say_goodbye(iface, conn);
    }
    pthread_mutex_unlock(&iface->conns.lock);
}

/* One step of waiting for send completions. Returns false once the deadline has passed. */
static bool uct_rc_iface_await_sends(uct_rc_iface_t *iface, ucs_time_t deadline)
{
    if (iface->datapath->poll_sends(iface) > 0) {
        uct_rc_iface_wake(iface); /* progress must report those of other endpoints */
        return true;
    }
    sched_yield();
    return ucs_time_now_ns() < deadline;
}

/*
 * Sleeps briefly while an interface closes. Returns false once the linger time has passed without
 * any peer asking for more time.
 */
static bool uct_rc_iface_linger(uct_rc_iface_t *iface)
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
 * Waits briefly for the sends of a stopped endpoint. Returns true if the connection stays behind,
 * in the state DRAINING, to finish them. It cannot stay while a request uses the caller's memory.
 * If the peer must lose access to our memory, it stays with that access revoked, and then a put or
 * get from the peer loses the remaining sends. In both cases an interface that is closing waits
 * here instead, since it has to wait anyway.
 */
static bool uct_rc_conn_drain(uct_rc_iface_t *iface, uct_rc_conn_t *conn)
{
    const ucs_time_t deadline = ucs_time_now_ns() + UCT_RC_STOP_TIMEOUT_NS;
    const bool may_hurry_peer =
        iface->super.is_closing || !uct_ib_sq_uses_callers_memory(&conn->sq);
    ucs_time_t note_time = ucs_time_now_ns() + UCT_RC_TICK_NS;

    while (conn->sq.acked != conn->sq.posted &&
           uct_rc_conn_state(iface, conn) == UCT_RC_CONN_READY) {
        uct_ib_sq_signal_tail(&iface->tx, &conn->sq);
        if (may_hurry_peer && ucs_time_now_ns() >= note_time) {
            uct_rc_conn_ask_for_room(iface, conn, UCT_RC_LEAVING);
            note_time = ucs_time_now_ns() + UCT_RC_TICK_NS;
        }
        if (uct_rc_iface_await_sends(iface, deadline)) {
            continue;
        }

        const bool uses_memory = uct_ib_sq_uses_callers_memory(&conn->sq);
        if (iface->super.is_closing && (uses_memory || conn->must_revoke_access) &&
            uct_rc_iface_linger(iface)) {
            continue;
        }
        if (uses_memory || (conn->must_revoke_access && !uct_rc_conn_revoke_access(conn))) {
            if (iface->super.is_closing) {
                pthread_mutex_lock(&iface->conns.lock);
                uct_rc_handshake_warn_of_loss(iface, conn);
                pthread_mutex_unlock(&iface->conns.lock);
            }
            return false;
        }

        pthread_mutex_lock(&iface->conns.lock);
        uct_rc_conn_advance(iface, conn, UCT_RC_CONN_DRAINING);
        pthread_mutex_unlock(&iface->conns.lock);
        return true;
    }
    return false;
}

/*
 * Waits until a QP in the error state has flushed the requests that use the caller's memory, and
 * resets the QP if that takes too long. After a goodbye, it also waits for the first flushed
 * request, which shows how many of the sends the peer had received.
 */
static void uct_rc_conn_await_flush(uct_rc_iface_t *iface, uct_rc_conn_t *conn, ucs_status_t status)
{
    const uct_ib_sq_t *sq = &conn->sq;
    const bool wants_first = conn->was_end_deferred && status != UCS_ERR_CANCELED;

    pthread_mutex_lock(&iface->conns.lock);
    const ucs_time_t timeout = iface->conns.is_broken ? 0 : UCT_RC_FLUSH_TIMEOUT_NS;
    pthread_mutex_unlock(&iface->conns.lock);

    const ucs_time_t deadline = ucs_time_now_ns() + timeout;
    while (uct_ib_sq_uses_callers_memory(sq) ||
           (wants_first && sq->finished == sq->acked && sq->signalled != sq->acked)) {
        if (!uct_rc_iface_await_sends(iface, deadline)) {
            uct_rc_conn_reset(conn);
            return;
        }
    }
}

/*
 * The peer may have opened a connection whose event progress has not handled yet. That connection
 * is stopped too, unless a newer endpoint with the same key is there to use it.
 */
static uct_rc_conn_t *uct_rc_ep_conn_to_stop(uct_rc_iface_t *iface, const uct_rc_ep_t *ep)
{
    if (ep->conn != NULL || uct_base_ep_find(&iface->super, uct_base_ep_peer_id(&ep->super),
                                             uct_base_ep_key(&ep->super)) != NULL) {
        return ep->conn;
    }

    pthread_mutex_lock(&iface->conns.lock);
    uct_rc_conn_t *conn = uct_rc_ep_find_incoming(iface, ep);
    pthread_mutex_unlock(&iface->conns.lock);
    return conn;
}

void uct_rc_ep_stop(uct_base_ep_t *base_ep)
{
    uct_rc_ep_t *ep = (uct_rc_ep_t *)base_ep;
    uct_rc_iface_t *iface = uct_rc_ep_iface(ep);
    const bool is_inherited = uct_ib_md_is_inherited(iface->md);
    uct_rc_conn_t *conn = is_inherited ? ep->conn : uct_rc_ep_conn_to_stop(iface, ep);

    if (conn == NULL) {
        return;
    }

    ep->conn = NULL;
    ep->sq = NULL;
    conn->ep = NULL;
    conn->is_adopted = true;
    if (is_inherited) {
        uct_ib_sq_cancel(&iface->tx, &conn->sq, UCS_ERR_CANCELED);
        return;
    }
    if (!uct_rc_conn_drain(iface, conn)) {
        uct_rc_iface_release_conn(iface, conn);
        uct_rc_conn_await_flush(iface, conn, base_ep->status);
    }
    uct_ib_sq_cancel(&iface->tx, &conn->sq, base_ep->status);
}

/*
 * The device reuses a QP number at once, so no completion of the old QP may remain. Its receive
 * completions are gone by now. The final poll drops its send completions, before any other
 * connection is opened or posts.
 */
void uct_rc_iface_destroy_conn(uct_rc_iface_t *iface, uct_rc_conn_t *conn)
{
    if (conn->is_open) {
        ucs_hash_remove(&iface->open, &conn->open_node);
        ucs_list_del(&conn->open_link);
        iface->last_qpn = 0;
        iface->last_conn = NULL;
    }
    if (conn->is_watched) {
        uct_rc_stall_unwatch(iface, conn);
    }
    uct_ib_sq_cleanup(&iface->tx, &conn->sq);
    uct_rc_conn_destroy(iface, conn);
    iface->datapath->poll_sends(iface);
}

static bool uct_rc_iface_is_draining(uct_rc_iface_t *iface)
{
    const uct_rc_conn_t *conn;
    bool is_draining = false;

    pthread_mutex_lock(&iface->conns.lock);
    ucs_list_for_each (conn, &iface->conns.waiting, link) {
        is_draining |= conn->state == UCT_RC_CONN_DRAINING;
    }
    pthread_mutex_unlock(&iface->conns.lock);
    return is_draining;
}

void uct_rc_iface_close_conns(uct_rc_iface_t *iface)
{
    uct_rc_conn_t *conn, *next;

    pthread_mutex_lock(&iface->conns.lock);
    iface->conns.is_closing = true;
    pthread_mutex_unlock(&iface->conns.lock);

    /* Messages are still received and dropped, because their sender may be waiting to close too. */
    uct_rc_iface_begin_receiving(iface);
    while (uct_rc_iface_is_draining(iface) && uct_rc_iface_linger(iface)) {
        uct_rc_iface_handle_events(iface);
    }

    uct_rc_handshake_stop(iface);
    ucs_list_for_each_safe (conn, next, &iface->conns.all, all_link) {
        if (conn->state == UCT_RC_CONN_DRAINING) {
            uct_rc_handshake_warn_of_loss(iface, conn);
        }
        uct_rc_iface_release_conn(iface, conn);
        uct_rc_iface_destroy_conn(iface, conn);
    }
}
