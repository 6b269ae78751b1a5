/*
 * The accounts of sending, on the worker's thread: what a request needs before it is posted, which
 * requests ask for a completion, and what happens when one comes.
 *
 * Each slot of a send queue that is in use also holds a credit, an entry of the send CQ, because a
 * QP that fails gives a completion for every request, signalled or not.
 *
 * A request that holds a buffer or has something to report is an op, and is signalled. Others go
 * unsignalled, but only while half of the queue and half of the credits are left; so whoever lacks
 * either has a completion coming. A run of unsignalled requests may need a NOP behind it. One slot
 * of each queue and a third of the CQ are set aside for those, and so a flush never has to wait.
 *
 * A peer that does not receive keeps what was posted to it. So the last quarter of the credits and
 * the last half of the buffers are rationed: see uct_ib_ration_allows().
 */
#ifndef UCT_IB_TX_H
#define UCT_IB_TX_H

#include <uct/ib/base/iface.h>

#define UCT_IB_MAX_SGL_COUNT 32u

/* Queues are never so short that one element and its trailer might not fit. */
#define UCT_IB_MIN_CAPACITY 4
#define UCT_IB_MIN_SEND_CQ  8u

/* What a request needs besides its slots. */
enum {
    UCT_IB_NEED_BUFFER = UCS_BIT(0),
    UCT_IB_NEED_READ = UCS_BIT(1),
    UCT_IB_NEED_CALLERS_MEMORY = UCS_BIT(2) /* never short, but must be noted */
};

/* In place of needs, the op of a remote flush has its stage. See order.c. */
enum {
    UCT_IB_BEFORE_READ_BACK = UCS_BIT(3),
    UCT_IB_IN_READ_BACK = UCS_BIT(4),
    UCT_IB_REMOTE_FLUSH = UCT_IB_BEFORE_READ_BACK | UCT_IB_IN_READ_BACK
};

typedef struct {
    ucs_list_link_t link;
    uint16_t end; /* it is over when the queue is acknowledged this far */
    uint8_t needs;
    uint32_t lkey; /* with the buffer: constant, in an op that has one */
    void *buffer;
    uct_completion_t *comp;       /* may be NULL */
    uct_unpack_callback_t unpack; /* takes the buffer before comp ends; may be NULL */
    void *unpack_arg;
    size_t length;
} uct_ib_op_t;

/* Once the send CQ exists. Cleanup is harmless on a zeroed interface. */
ucs_status_t uct_ib_tx_init(uct_ib_iface_t *iface);
void uct_ib_tx_cleanup(uct_ib_iface_t *iface);

/* The longest list of puts for queues of at least this capacity: with its trailer, it is sure
 * to fit in the end. */
unsigned uct_ib_tx_max_sgl_count(const uct_ib_iface_t *iface, unsigned capacity);

/* Runs the callbacks of the ops that have succeeded. */
void uct_ib_tx_report(uct_ib_iface_t *iface);

/* A queue of `depth` slots, of which one request takes at most `largest`. False if too short. */
bool uct_ib_sq_init(const uct_ib_iface_t *iface, uct_ib_sq_t *sq, unsigned depth, unsigned largest);

/* Once the read depth is agreed. */
void uct_ib_sq_open(uct_ib_conn_t *conn);

/* Gives back all that the queue holds, whose QP must be destroyed before the next post. */
void uct_ib_sq_cleanup(uct_ib_iface_t *iface, uct_ib_sq_t *sq);

/* Makes sure that a completion will come for all that is posted. */
void uct_ib_sq_signal_tail(uct_ib_iface_t *iface, uct_ib_conn_t *conn);

/* Makes sure that the device will find out if the peer has gone. False if that must wait. */
bool uct_ib_sq_probe(uct_ib_iface_t *iface, uct_ib_conn_t *conn);

/* Whether the device may still touch memory of the caller's. */
bool uct_ib_sq_holds_callers_memory(const uct_ib_sq_t *sq);

/* Ends the completions of all ops. Unless the caller has cancelled them, those that have succeeded
 * say so. The others stay, for their buffers. */
void uct_ib_sq_cancel(uct_ib_iface_t *iface, uct_ib_sq_t *sq, ucs_status_t status);

/* For the uct_driver_t. */
ucs_status_t uct_ib_ep_await_peer(uct_base_ep_t *ep);
bool uct_ib_ep_can_send(uct_base_ep_t *ep);
ucs_status_t uct_ib_ep_flush(uct_ep_h ep, unsigned flags, uct_completion_t *comp);
ucs_status_t uct_ib_ep_fence(uct_ep_h ep, unsigned flags);

/* Takes the op of a remote flush, whose writes have been acknowledged, out of the queue's ops. */
void uct_ib_sq_await_read_back(uct_ib_iface_t *iface, uct_ib_sq_t *sq, uct_ib_op_t *op);

/* Puts such ops back, tied to the last request posted. */
void uct_ib_sq_recall_read_backs(uct_ib_sq_t *sq);

/* Posts the reads that such ops wait for, as far as there is room. */
void uct_ib_tx_post_read_backs(uct_ib_iface_t *iface);

ucs_status_t uct_ib_ep_make_room(uct_ib_ep_t *ep, unsigned needs) UCS_COLD;

/* After a request that moves nothing has failed first: what a flush waited for is done. */
void uct_ib_sq_excuse_flushes(uct_ib_sq_t *sq) UCS_COLD;

/* Whether a connection may take more of what all share. When that is scarce, each may hold one
 * request's worth or a 64th of the rest, which lasts for over a hundred that give nothing back. */
UCS_INLINE bool uct_ib_ration_allows(long held, long wanted, long left, long scarce)
{
    return left - wanted >= scarce || (held == 0 ? wanted <= left : held + wanted <= left / 64);
}

UCS_INLINE int uct_ib_sq_room(const uct_ib_sq_t *sq)
{
    return sq->capacity - (uint16_t)(sq->posted - sq->acked);
}

UCS_INLINE bool uct_ib_sq_fits(const uct_ib_iface_t *iface, const uct_ib_sq_t *sq, int slots)
{
    return uct_ib_sq_room(sq) >= slots &&
           uct_ib_ration_allows((uint16_t)(sq->posted - sq->acked), slots, iface->tx.credits,
                                iface->tx.scarce_credits);
}

/* Whether the largest request with these needs can be posted as things are, unrationed. */
UCS_INLINE bool uct_ib_ep_has_room(const uct_ib_ep_t *ep, unsigned needs)
{
    const uct_ib_tx_t *tx = &uct_ib_ep_iface(ep)->tx;
    const uct_ib_conn_t *conn = ep->ready;

    return conn != NULL && uct_ib_sq_room(&conn->sq) > 0 && tx->credits > tx->scarce_credits &&
           (!(needs & UCT_IB_NEED_READ) || conn->sq.reads_left > 0) &&
           (!(needs & UCT_IB_NEED_BUFFER) ||
            (conn->sq.buffers_left > 0 && tx->buffers_left > tx->scarce_buffers &&
             !ucs_list_is_empty(&tx->free_buffers)));
}

/* How every send starts. After UCS_OK, ep->ready can take the request. Nothing is taken yet. */
UCS_INLINE ucs_status_t uct_ib_ep_reserve(uct_ib_ep_t *ep, unsigned needs)
{
    if (ucs_unlikely(ep->super.gate != UCS_OK)) {
        return ep->super.gate;
    }
    return ucs_likely(uct_ib_ep_has_room(ep, needs)) ? UCS_OK : uct_ib_ep_make_room(ep, needs);
}

/* The op that uct_ib_tx_take_op() will give for a buffer, which may be filled beforehand. */
UCS_INLINE uct_ib_op_t *uct_ib_tx_next_buffer(uct_ib_iface_t *iface)
{
    return ucs_list_head(&iface->tx.free_buffers, uct_ib_op_t, link);
}

/* Behind each buffer is a cache line for a trailer. */
UCS_INLINE void *uct_ib_op_tail(const uct_ib_iface_t *iface, const uct_ib_op_t *op)
{
    return (char *)op->buffer + iface->buffer_stride;
}

/* Only an op without a buffer can be NULL, when memory has run out. */
UCS_INLINE uct_ib_op_t *uct_ib_tx_take_op(uct_ib_iface_t *iface, unsigned needs,
                                          uct_completion_t *comp)
{
    uct_ib_op_t *op;

    if (needs & UCT_IB_NEED_BUFFER) {
        op = ucs_list_extract_head(&iface->tx.free_buffers, uct_ib_op_t, link);
        iface->tx.buffers_left--;
    } else {
        op = ucs_pool_get(&iface->tx.plain_ops);
        if (ucs_unlikely(op == NULL)) {
            return NULL;
        }
    }
    op->needs = needs;
    op->comp = comp;
    op->unpack = NULL;
    return op;
}

/* Ties an op to the last request posted, which must be signalled. */
UCS_INLINE void uct_ib_sq_add_op(uct_ib_sq_t *sq, uct_ib_op_t *op)
{
    op->end = sq->posted;
    sq->reads_left -= !!(op->needs & UCT_IB_NEED_READ);
    sq->buffers_left -= !!(op->needs & UCT_IB_NEED_BUFFER);
    ucs_list_add_tail(&sq->ops, &op->link);
}

/* Accounts for a request that another follows at once. */
UCS_INLINE void uct_ib_sq_take(uct_ib_iface_t *iface, uct_ib_sq_t *sq, unsigned slots)
{
    sq->posted += slots;
    sq->fence = false;
    iface->tx.credits -= slots;
}

/* Accounts for a request. Returns whether it is to be signalled, as it is if `signal` is set. */
UCS_INLINE bool uct_ib_sq_charge(uct_ib_iface_t *iface, uct_ib_sq_t *sq, unsigned slots,
                                 bool signal)
{
    uct_ib_sq_take(iface, sq, slots);
    signal = signal || (uint16_t)(sq->posted - sq->signalled) >= sq->moderation ||
             iface->tx.credits < iface->tx.low_credits;
    if (signal) {
        sq->signalled = sq->posted;
    }

    int until_signal = sq->moderation - 1 - (uint16_t)(sq->posted - sq->signalled);
    int quiet = ucs_min(uct_ib_sq_room(sq), until_signal);
    sq->quiet_end = sq->posted + ucs_max(quiet, 0);
    return signal;
}

/*
 * Reserves and charges at once, for a request of one slot that is neither signalled nor fenced, and
 * gives its index. Returns false if the request must take the general way.
 */
UCS_INLINE bool uct_ib_ep_charge_quiet(uct_ib_ep_t *ep, uint16_t *index)
{
    uct_ib_tx_t *tx = &uct_ib_ep_iface(ep)->tx;
    uct_ib_conn_t *conn = ep->ready;

    if (ucs_unlikely(ep->super.gate != UCS_OK) || ucs_unlikely(conn == NULL) ||
        ucs_unlikely(conn->sq.posted == conn->sq.quiet_end) ||
        ucs_unlikely(tx->credits <= tx->low_credits)) {
        return false;
    }
    tx->credits--;
    *index = conn->sq.posted++;
    return true;
}

/* All requests up to `end` have succeeded. The CQE must be released before anything is posted. */
UCS_INLINE void uct_ib_sq_ack(uct_ib_iface_t *iface, uct_ib_sq_t *sq, uint16_t end)
{
    uint16_t slots = end - sq->acked;

    sq->acked = sq->finished = end;
    iface->tx.credits += slots;
    if (!sq->is_due) {
        sq->is_due = true;
        ucs_list_add_tail(&iface->tx.due, &sq->due_link);
    }
}

/* The request that ends at `end` has failed. Returns whether it is the first: the rest follow. */
UCS_INLINE bool uct_ib_sq_fail(uct_ib_sq_t *sq, uint16_t end, bool is_empty)
{
    bool is_first = sq->finished == sq->acked;

    sq->finished = end;
    if (is_first && is_empty) {
        uct_ib_sq_excuse_flushes(sq);
    }
    return is_first;
}

#endif
