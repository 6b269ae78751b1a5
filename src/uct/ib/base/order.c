/*
 * Flush and fence, on the worker's thread.
 *
 * RC alone promises less than they need. With adaptive routing a write or a read may overtake an
 * earlier write, and anything may overtake a read or an atomic. An acknowledged write may still be
 * on its way over the target's PCIe link, where only what goes through the same adapter stays
 * behind it.
 *
 * So a remote flush has two stages. It waits for the acknowledgements, like a local one, and then
 * for a read-back: a read of the peer's flush word, which pushes those writes into memory.
 */
#include <uct/ib/base/tx.h>

/* Whether anything has been posted that the last read-back does not cover. */
static bool uct_ib_sq_needs_read_back(const uct_ib_sq_t *sq)
{
    return sq->has_passed_read_back || sq->posted != sq->read_back_end;
}

static bool uct_ib_sq_has_remote_flush(const uct_ib_sq_t *sq)
{
    return !ucs_list_is_empty(&sq->read_backs) ||
           (!ucs_list_is_empty(&sq->ops) &&
            (ucs_list_tail(&sq->ops, uct_ib_op_t, link)->needs & UCT_IB_REMOTE_FLUSH));
}

ucs_status_t uct_ib_ep_flush(uct_ep_h tl_ep, unsigned flags, uct_completion_t *comp)
{
    uct_ib_iface_t *iface = (uct_ib_iface_t *)tl_ep->iface;
    uct_ib_conn_t *conn = ((uct_ib_ep_t *)tl_ep)->ready;

    if (conn == NULL) {
        return UCS_OK;
    }

    uct_ib_sq_t *sq = &conn->sq;
    const bool is_remote = flags & UCT_FLUSH_FLAG_REMOTE;
    const bool reads_back = is_remote && uct_ib_sq_needs_read_back(sq);
    if (!reads_back && sq->acked == sq->posted && ucs_list_is_empty(&sq->ops)) {
        return UCS_OK;
    }

    /* A caller without a completion asks again and again, and needs one read-back at a time. */
    uct_ib_sq_signal_tail(iface, conn);
    uct_ib_stall_watch(iface, conn);
    if (comp == NULL && (!reads_back || uct_ib_sq_has_remote_flush(sq))) {
        return UCS_INPROGRESS;
    }

    const unsigned stage = reads_back  ? UCT_IB_BEFORE_READ_BACK
                           : is_remote ? UCT_IB_IN_READ_BACK
                                       : 0;
    uct_ib_op_t *op = uct_ib_tx_take_op(iface, stage, comp);
    if (op == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    uct_ib_sq_add_op(sq, op);
    if (reads_back && sq->acked == sq->posted) {
        uct_ib_sq_await_read_back(iface, sq, op);
        uct_ib_tx_post_read_backs(iface);
    }
    return UCS_INPROGRESS;
}

void uct_ib_sq_await_read_back(uct_ib_iface_t *iface, uct_ib_sq_t *sq, uct_ib_op_t *op)
{
    if (ucs_list_is_empty(&sq->read_backs)) {
        ucs_list_add_tail(&iface->tx.read_backs, &sq->read_back_link);
    }
    op->needs = UCT_IB_IN_READ_BACK;
    ucs_list_del(&op->link);
    ucs_list_add_tail(&sq->read_backs, &op->link);
}

void uct_ib_sq_recall_read_backs(uct_ib_sq_t *sq)
{
    if (!ucs_list_is_empty(&sq->read_backs)) {
        ucs_list_del(&sq->read_back_link);
    }
    while (!ucs_list_is_empty(&sq->read_backs)) {
        uct_ib_sq_add_op(sq, ucs_list_extract_head(&sq->read_backs, uct_ib_op_t, link));
    }
}

/* A queue without room has a completion coming, and is tried again then. */
void uct_ib_tx_post_read_backs(uct_ib_iface_t *iface)
{
    uct_ib_conn_t *conn, *next;

    ucs_list_for_each_safe (conn, next, &iface->tx.read_backs, sq.read_back_link) {
        uct_ib_sq_t *sq = &conn->sq;
        if (uct_ib_sq_fits(iface, sq, 1)) {
            sq->has_passed_read_back = sq->acked != sq->posted;
            iface->post_read_back(iface, conn);
            sq->read_back_end = sq->posted;
            uct_ib_sq_recall_read_backs(sq);
        } else if (sq->signalled == sq->acked) {
            uct_ib_sq_signal_tail(iface, conn); /* its ration may be tied up there */
        }
    }
}

/*
 * Where the device can order a request behind earlier writes, the next one asks for that. Otherwise
 * the queue has no room until all that is in it has been acknowledged.
 */
ucs_status_t uct_ib_ep_fence(uct_ep_h tl_ep, unsigned flags)
{
    uct_ib_iface_t *iface = (uct_ib_iface_t *)tl_ep->iface;
    uct_ib_conn_t *conn = ((uct_ib_ep_t *)tl_ep)->ready;

    if (conn == NULL || conn->sq.acked == conn->sq.posted) {
        return UCS_OK;
    }
    if (iface->datapath->has_strong_order && conn->sq.reads_left == conn->read_depth) {
        conn->sq.fence = true;
    } else {
        uct_ib_sq_signal_tail(iface, conn);
        conn->sq.capacity = 0;
    }
    conn->sq.quiet_end = conn->sq.posted;
    return UCS_OK;
}
