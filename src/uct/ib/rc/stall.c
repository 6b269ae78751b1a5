/*
 * The sender's side of spill.c, on the worker's thread. It watches each connection that a flush or
 * a send is waiting for, and asks the peer for room when no acknowledgement comes.
 *
 * The async thread only keeps time: at its next tick it wakes the worker, if any connection is
 * still watched. So the timer is set at most once per tick, however many flushes there are.
 */
#include <uct/ib/rc/iface.h>

/* After this many ticks the peer evidently cannot help, and only keepalive rounds ask it again. */
#define UCT_RC_MAX_STALLED_TICKS 64

void uct_rc_conn_ask_for_room(uct_rc_iface_t *iface, uct_rc_conn_t *conn, uct_rc_note_t note)
{
    pthread_mutex_lock(&iface->conns.lock);
    uct_rc_handshake_send_note(iface, conn, note);
    pthread_mutex_unlock(&iface->conns.lock);
}

static void uct_rc_stall_request_check(uct_rc_iface_t *iface)
{
    if (__atomic_exchange_n(&iface->conns.stall_check, UCT_RC_CHECK_WANTED, __ATOMIC_RELAXED) ==
        UCT_RC_CHECK_NONE) {
        pthread_mutex_lock(&iface->conns.lock);
        uct_rc_conns_start_ticking(&iface->conns);
        pthread_mutex_unlock(&iface->conns.lock);
    }
}

void uct_rc_stall_watch(uct_rc_iface_t *iface, uct_rc_conn_t *conn)
{
    if (!conn->is_watched && conn->sq.signalled != conn->sq.acked &&
        conn->stalled_ticks < UCT_RC_MAX_STALLED_TICKS) {
        conn->is_watched = true;
        ucs_list_add_tail(&iface->watched, &conn->watched_link);
        uct_rc_stall_request_check(iface);
    }
}

void uct_rc_stall_unwatch(uct_rc_iface_t *iface, uct_rc_conn_t *conn)
{
    uct_rc_stall_check_t wanted = UCT_RC_CHECK_WANTED;

    conn->is_watched = false;
    ucs_list_del(&conn->watched_link);
    if (ucs_list_is_empty(&iface->watched)) {
        __atomic_compare_exchange_n(&iface->conns.stall_check, &wanted, UCT_RC_CHECK_WITHDRAWN,
                                    false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    }
}

/* The first tick may come at once, so the peer is asked at ticks 2, 4, 8 and so on. */
void uct_rc_stall_check(uct_rc_iface_t *iface)
{
    uct_rc_conn_t *conn, *next;

    ucs_list_for_each_safe (conn, next, &iface->watched, watched_link) {
        const unsigned ticks = ++conn->stalled_ticks;
        if (ticks > 1 && ucs_is_pow2(ticks)) {
            uct_rc_conn_ask_for_room(iface, conn, UCT_RC_STALLED);
        }
        if (ticks == UCT_RC_MAX_STALLED_TICKS) {
            uct_rc_stall_unwatch(iface, conn);
        }
    }
    if (!ucs_list_is_empty(&iface->watched)) {
        uct_rc_stall_request_check(iface);
    }
}
