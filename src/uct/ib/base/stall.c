/*
 * The sender's side of spill.c, on the worker's thread. It watches the connections that somebody
 * waits for, in a flush or for room to send, and asks the peer for room when one stands still.
 *
 * The async thread is only the clock: at its next tick it wakes the worker, if anything is watched
 * then. So the timer is set at most once a tick, however many flushes there are.
 */
#include <uct/ib/base/tx.h>

/* After so many ticks the peer cannot or will not help, and only keepalive sweeps ask it again. */
#define UCT_IB_MAX_STALLED_TICKS 64

static void uct_ib_stall_request_check(uct_ib_iface_t *iface)
{
    if (__atomic_exchange_n(&iface->conns.stall_check, UCT_IB_CHECK_WANTED, __ATOMIC_RELAXED) ==
        UCT_IB_CHECK_NONE) {
        pthread_mutex_lock(&iface->conns.lock);
        uct_ib_conns_start_ticking(&iface->conns);
        pthread_mutex_unlock(&iface->conns.lock);
    }
}

void uct_ib_stall_watch(uct_ib_iface_t *iface, uct_ib_conn_t *conn)
{
    uct_ib_sq_t *sq = &conn->sq;

    if (!sq->is_watched && sq->signalled != sq->acked &&
        sq->stalled_ticks < UCT_IB_MAX_STALLED_TICKS) {
        sq->is_watched = true;
        ucs_list_add_tail(&iface->tx.watched, &sq->watched_link);
        uct_ib_stall_request_check(iface);
    }
}

void uct_ib_stall_unwatch(uct_ib_iface_t *iface, uct_ib_sq_t *sq)
{
    uct_ib_stall_check_t wanted = UCT_IB_CHECK_WANTED;

    sq->is_watched = false;
    ucs_list_del(&sq->watched_link);
    if (ucs_list_is_empty(&iface->tx.watched)) {
        __atomic_compare_exchange_n(&iface->conns.stall_check, &wanted, UCT_IB_CHECK_WITHDRAWN,
                                    false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    }
}

/* The first tick may come at once, so the peer is asked at the second, the fourth, and so on. */
void uct_ib_stall_check(uct_ib_iface_t *iface)
{
    uct_ib_conn_t *conn, *next;

    ucs_list_for_each_safe (conn, next, &iface->tx.watched, sq.watched_link) {
        const unsigned ticks = ++conn->sq.stalled_ticks;
        if (ticks > 1 && ucs_is_pow2(ticks)) {
            uct_ib_conn_ask_for_room(iface, conn, UCT_IB_STALLED);
        }
        if (ticks == UCT_IB_MAX_STALLED_TICKS) {
            uct_ib_stall_unwatch(iface, &conn->sq);
        }
    }
    if (!ucs_list_is_empty(&iface->tx.watched)) {
        uct_ib_stall_request_check(iface);
    }
}
