/*
 * The slow part of progress, on the worker's thread. It handles what the async thread has queued:
 * spilled messages, changes in the state of connections, keepalive rounds and checks for stalls.
 */
#include <uct/ib/rc/send.h>

/*
 * One keepalive round: probes the connections that have had no completion since the last round.
 * Clearing last_conn sends the next completion through uct_rc_iface_look_up(), which sets
 * had_completion, so the fast path does not have to.
 */
static void uct_rc_iface_keepalive(uct_rc_iface_t *iface)
{
    uct_rc_conn_t *conn, *next;
    ucs_list_link_t probed;

    ucs_list_head_init(&probed);
    ucs_list_for_each_safe (conn, next, &iface->open_list, open_link) {
        if (!conn->had_completion && conn->ep != NULL && conn->sq.signalled != conn->sq.acked) {
            uct_rc_conn_ask_for_room(iface, conn, UCT_RC_STALLED);
        } else if (!conn->had_completion && conn->ep != NULL &&
                   uct_ib_sq_probe(&iface->tx, &conn->sq)) {
            ucs_list_del(&conn->open_link);
            ucs_list_add_tail(&probed, &conn->open_link);
        }
        conn->had_completion = false;
    }
    ucs_list_splice_tail(&iface->open_list, &probed); /* the unprobed go first next time */
    iface->last_qpn = 0;
    iface->last_conn = NULL;
}

/* Takes the connection with the oldest event, unless that event is later than event_number. */
static uct_rc_conn_t *uct_rc_iface_next_event(uct_rc_iface_t *iface, uint64_t event_number,
                                              uct_rc_conn_state_t *state)
{
    ucs_list_link_t *events = &iface->conns.events;
    uct_rc_conn_t *conn = NULL;

    pthread_mutex_lock(&iface->conns.lock);
    if (!ucs_list_is_empty(events) &&
        ucs_list_head(events, uct_rc_conn_t, link)->event_number <= event_number) {
        conn = ucs_list_extract_head(events, uct_rc_conn_t, link);
        ucs_list_head_init(&conn->link);
        *state = conn->state;
    }
    pthread_mutex_unlock(&iface->conns.lock);
    return conn;
}

unsigned uct_rc_iface_handle_events(uct_rc_iface_t *iface)
{
    uct_rc_conn_state_t state;
    uct_rc_conn_t *conn;
    ucs_list_link_t spilled;

    ucs_list_head_init(&spilled);
    pthread_mutex_lock(&iface->conns.lock);
    ucs_list_splice_tail(&spilled, &iface->conns.spilled);
    ucs_list_head_init(&iface->conns.spilled);
    iface->conns.num_spilled = 0;
    __atomic_store_n(&iface->has_events, false, __ATOMIC_RELAXED);
    const uint64_t event_number = iface->conns.last_event_number;
    const bool must_keepalive = iface->conns.must_keepalive;
    const bool must_check_stalls = iface->conns.must_check_stalls;
    iface->conns.must_keepalive = iface->conns.must_check_stalls = false;
    pthread_mutex_unlock(&iface->conns.lock);

    /*
     * Messages and completions from before those events are in the CQs now, and are handled first.
     */
    unsigned count = uct_rc_spill_deliver(iface, &spilled);
    count += iface->datapath->poll_receives(iface, iface->num_receives);
    count += iface->datapath->poll_sends(iface);
    uct_rc_iface_report_sends(iface);

    for (; (conn = uct_rc_iface_next_event(iface, event_number, &state)) != NULL; count++) {
        if (state == UCT_RC_CONN_READY) {
            uct_rc_iface_open_conn(iface, conn);
        } else if (state == UCT_RC_CONN_ENDED) {
            uct_rc_iface_handle_ended(iface, conn);
        } else {
            uct_rc_iface_destroy_conn(iface, conn);
            uct_rc_iface_report_sends(iface);
        }
    }
    if (must_keepalive) {
        uct_rc_iface_keepalive(iface);
    }
    if (must_check_stalls) {
        uct_rc_stall_check(iface);
    }
    return count;
}
