/*
 * Flush and fence of a send queue, on the worker's thread.
 *
 * Both promise more than the fabric does. With adaptive routing, a write or a read may overtake an
 * earlier write, and on any fabric any request may overtake a read or an atomic. Also, a write that
 * has been acknowledged may still be crossing the target's PCIe link. Only accesses through the
 * same adapter are ordered after it then, and the target's CPUs are not.
 *
 * So a remote flush has two stages. First it waits for the acknowledgements, as a local flush does.
 * Then it posts a read-back: a read of the peer's memory, which pushes those writes into memory.
 */
#include <uct/ib/queue/tx.h>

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

bool uct_ib_sq_is_flushed(const uct_ib_sq_t *sq, bool is_remote)
{
    return !(is_remote && uct_ib_sq_needs_read_back(sq)) && sq->acked == sq->posted &&
           ucs_list_is_empty(&sq->ops);
}

ucs_status_t uct_ib_sq_start_flush(uct_ib_tx_t *tx, uct_ib_sq_t *sq, bool is_remote,
                                   uct_completion_t *comp)
{
    const bool reads_back = is_remote && uct_ib_sq_needs_read_back(sq);

    /* A caller without a completion polls by flushing again, and needs one read-back at a time. */
    if (comp == NULL && (!reads_back || uct_ib_sq_has_remote_flush(sq))) {
        return UCS_INPROGRESS;
    }

    const unsigned stage = reads_back  ? UCT_IB_BEFORE_READ_BACK
                           : is_remote ? UCT_IB_IN_READ_BACK
                                       : 0;
    uct_ib_op_t *op = uct_ib_tx_take_op(tx, stage, comp);
    if (op == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    uct_ib_sq_add_op(sq, op);
    if (reads_back && sq->acked == sq->posted) {
        uct_ib_sq_await_read_back(tx, sq, op);
        uct_ib_tx_post_read_backs(tx);
    }
    return UCS_INPROGRESS;
}

void uct_ib_sq_await_read_back(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uct_ib_op_t *op)
{
    if (ucs_list_is_empty(&sq->read_backs)) {
        ucs_list_add_tail(&tx->read_backs, &sq->read_back_link);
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

/* A queue without room is tried again after the next completion. */
void uct_ib_tx_post_read_backs(uct_ib_tx_t *tx)
{
    uct_ib_sq_t *sq, *next;

    ucs_list_for_each_safe (sq, next, &tx->read_backs, read_back_link) {
        if (uct_ib_sq_fits(tx, sq, 1)) {
            sq->has_passed_read_back = sq->acked != sq->posted;
            tx->post_read_back(tx, sq);
            sq->read_back_end = sq->posted;
            uct_ib_sq_recall_read_backs(sq);
        } else if (sq->signalled == sq->acked) {
            uct_ib_sq_signal_tail(tx, sq); /* unsignalled requests may have used up the quota */
        }
    }
}

/*
 * If the device can order a request after earlier writes, and no read or atomic is in flight, the
 * next request asks for that. Otherwise the queue reports no room until it is fully acknowledged.
 */
void uct_ib_sq_fence(uct_ib_tx_t *tx, uct_ib_sq_t *sq)
{
    if (sq->acked == sq->posted) {
        return;
    }
    if (tx->config.has_strong_order && sq->reads_left == sq->max_reads) {
        sq->fence = true;
    } else {
        uct_ib_sq_signal_tail(tx, sq);
        sq->capacity = 0;
    }
    sq->fast_end = sq->posted;
}
