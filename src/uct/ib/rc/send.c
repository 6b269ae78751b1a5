/* Sending on an RC endpoint: connecting at first use, waiting for room, flush and fence. */
#include <uct/ib/rc/send.h>

ucs_status_t uct_rc_ep_make_room(uct_rc_ep_t *ep, unsigned needs)
{
    ucs_status_t status = ep->conn == NULL ? uct_rc_ep_connect(ep) : UCS_OK;

    if (status != UCS_OK ||
        (ep->sq != NULL && uct_ib_sq_find_room(uct_rc_ep_tx(ep), ep->sq, needs, 1))) {
        return status;
    }
    uct_rc_stall_watch(uct_rc_ep_iface(ep), ep->conn);
    return uct_base_ep_starve(&ep->super);
}

ucs_status_t uct_rc_ep_await_peer(uct_base_ep_t *base_ep)
{
    uct_rc_ep_t *ep = (uct_rc_ep_t *)base_ep;
    ucs_status_t status = base_ep->status ?: (ep->conn == NULL ? uct_rc_ep_connect(ep) : UCS_OK);

    if (status != UCS_OK) {
        return status;
    }
    ep->conn->must_revoke_access = true;
    return ep->sq != NULL ? UCS_OK : uct_base_ep_starve(base_ep);
}

bool uct_rc_ep_can_send(uct_base_ep_t *base_ep)
{
    uct_rc_ep_t *ep = (uct_rc_ep_t *)base_ep;

    /* Only a send starts a connection, so there is nothing to wait for before the first. */
    if (ep->conn == NULL) {
        return true;
    }
    return ep->sq != NULL &&
           uct_ib_sq_find_room(uct_rc_ep_tx(ep), ep->sq, UCT_IB_NEED_BUFFER | UCT_IB_NEED_READ,
                               ep->sq->wanted ?: 1);
}

ucs_status_t uct_rc_ep_flush(uct_ep_h tl_ep, unsigned flags, uct_completion_t *comp)
{
    uct_rc_ep_t *ep = (uct_rc_ep_t *)tl_ep;
    const bool is_remote = flags & UCT_FLUSH_FLAG_REMOTE;

    if (ep->sq == NULL || uct_ib_sq_is_flushed(ep->sq, is_remote)) {
        return UCS_OK;
    }
    uct_ib_sq_signal_tail(uct_rc_ep_tx(ep), ep->sq);
    uct_rc_stall_watch(uct_rc_ep_iface(ep), ep->conn);
    return uct_ib_sq_start_flush(uct_rc_ep_tx(ep), ep->sq, is_remote, comp);
}

ucs_status_t uct_rc_ep_fence(uct_ep_h tl_ep, unsigned flags)
{
    uct_rc_ep_t *ep = (uct_rc_ep_t *)tl_ep;

    if (ep->sq != NULL) {
        uct_ib_sq_fence(uct_rc_ep_tx(ep), ep->sq);
    }
    return UCS_OK;
}
