/* How RC reserves room in a send queue, and reports completed sends. For the worker's thread. */
#pragma once

#include <uct/ib/rc/iface.h>

/* For the uct_driver_t. */
ucs_status_t uct_rc_ep_await_peer(uct_base_ep_t *ep);
bool uct_rc_ep_can_send(uct_base_ep_t *ep);
ucs_status_t uct_rc_ep_flush(uct_ep_h ep, unsigned flags, uct_completion_t *comp);
ucs_status_t uct_rc_ep_fence(uct_ep_h ep, unsigned flags);

/* The slow part of uct_rc_ep_reserve(). It starts the connection at the endpoint's first send. */
ucs_status_t uct_rc_ep_make_room(uct_rc_ep_t *ep, unsigned needs) UCS_COLD;

UCS_INLINE uct_ib_tx_t *uct_rc_ep_tx(const uct_rc_ep_t *ep)
{
    return &uct_rc_ep_iface(ep)->tx;
}

/* Every send starts with this. After UCS_OK, ep->sq has room, but nothing has been taken yet. */
UCS_INLINE ucs_status_t uct_rc_ep_reserve(uct_rc_ep_t *ep, unsigned needs)
{
    if (ucs_unlikely(ep->super.gate != UCS_OK)) {
        return ep->super.gate;
    }
    return ucs_likely(ep->sq != NULL && uct_ib_sq_has_room(uct_rc_ep_tx(ep), ep->sq, needs))
               ? UCS_OK
               : uct_rc_ep_make_room(ep, needs);
}

/* uct_ib_sq_charge_fast(), for an endpoint that may be blocked or not connected yet. */
UCS_INLINE bool uct_rc_ep_charge_fast(uct_rc_ep_t *ep, uint16_t *index)
{
    if (ucs_unlikely(ep->super.gate != UCS_OK) || ucs_unlikely(ep->sq == NULL)) {
        return false;
    }
    return uct_ib_sq_charge_fast(uct_rc_ep_tx(ep), ep->sq, index);
}

/* Runs the callbacks of the sends that have succeeded, and releases drained connections. */
UCS_INLINE void uct_rc_iface_report_sends(uct_rc_iface_t *iface)
{
    while (!ucs_list_is_empty(&iface->tx.due)) {
        uct_ib_sq_t *sq = uct_ib_tx_take_due(&iface->tx);
        uct_rc_conn_t *conn = uct_rc_sq_conn(sq);

        conn->stalled_ticks = 0;
        if (ucs_unlikely(conn->is_watched) && sq->acked == sq->signalled) {
            uct_rc_stall_unwatch(iface, conn);
        }
        uct_ib_sq_report(&iface->tx, sq);
        if (ucs_unlikely(conn->ep == NULL) && sq->acked == sq->posted) {
            uct_rc_iface_release_conn(iface, conn);
        }
    }
    if (ucs_unlikely(!ucs_list_is_empty(&iface->tx.read_backs))) {
        uct_ib_tx_post_read_backs(&iface->tx);
    }
}
