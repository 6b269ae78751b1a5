/*
 * Accounting for send queues: what a work request needs before it is posted, which requests ask for
 * a completion, and what happens when one comes. A uct_ib_sq_t is the send queue of one QP, and a
 * uct_ib_tx_t is what all send queues of an interface share. Only the worker's thread uses them.
 *
 * A queue is measured in slots, whose size the data path defines. Each slot in use also takes a
 * credit, which is an entry of the send completion queue (CQ), because a QP that fails produces a
 * completion for every request, signalled or not.
 *
 * A request that owns a buffer or has a result to report is tracked by a uct_ib_op_t, and is always
 * signalled. Other requests are unsignalled, but only while half of the queue and half of the
 * credits are free, so a sender that lacks either always has a completion to wait for. Flushing
 * unsignalled requests takes a signalled NOP. One slot of each queue and a third of the CQ are
 * reserved for those NOPs, so a flush never has to wait for room.
 *
 * Requests to a peer that does not receive never complete. So that such a peer cannot take
 * everything, a quota applies to the last quarter of the credits and the last half of the buffers.
 */
#pragma once

#include <uct/ib/device/port.h>

#include <ucs/datastruct/pool.h>

#define UCT_IB_MAX_SGL_COUNT 32u

/* The shortest queues allowed: a list of one put and its trailer must always fit eventually. */
#define UCT_IB_MIN_CAPACITY 4
#define UCT_IB_MIN_SEND_CQ  8u

/* What a request needs besides its slots. */
enum {
    UCT_IB_NEED_BUFFER = UCS_BIT(0),
    UCT_IB_NEED_READ = UCS_BIT(1),          /* counts against the gets and atomics in flight */
    UCT_IB_NEED_CALLERS_MEMORY = UCS_BIT(2) /* unlimited; tracked so that closing waits for it */
};

/* The op of a remote flush keeps its stage in `needs`. See order.c. */
enum {
    UCT_IB_BEFORE_READ_BACK = UCS_BIT(3),
    UCT_IB_IN_READ_BACK = UCS_BIT(4),
    UCT_IB_REMOTE_FLUSH = UCT_IB_BEFORE_READ_BACK | UCT_IB_IN_READ_BACK
};

typedef struct {
    ucs_list_link_t link;
    uint16_t end; /* the op is complete when the queue is acknowledged up to this position */
    uint8_t needs;
    uint32_t lkey; /* of the buffer; an op that has a buffer keeps it for life */
    void *buffer;
    uct_completion_t *comp;       /* may be NULL */
    uct_unpack_callback_t unpack; /* is given the buffer before comp completes; may be NULL */
    void *unpack_arg;
    size_t length;
} uct_ib_op_t;

/* A send queue. Positions count slots, and wrap. A data path extends this struct with its own. */
typedef struct {
    uint16_t posted;
    uint16_t fast_end;   /* up to here, requests fit and need neither a signal nor a fence */
    uint16_t capacity;   /* with fewer slots in use, the largest request fits with one to spare */
    uint16_t signalled;  /* the end of the last request that will produce a completion */
    uint16_t acked;      /* the end of the last request that is known to have succeeded */
    uint16_t finished;   /* the end of the last request that has succeeded or failed */
    uint16_t moderation; /* a request is signalled at least once in this many slots */
    uint16_t full_capacity;    /* `capacity` is 0 while a fence waits for acknowledgements */
    uint16_t read_back_end;    /* the end of the last read-back; see order.c */
    bool has_passed_read_back; /* `posted` may equal read_back_end although a flush must read */
    bool fence;                /* the next request asks for strong ordering */
    bool is_due;               /* the queue is in uct_ib_tx_t.due */
    uint8_t max_reads;         /* gets and atomics that may be in flight */
    uint16_t wanted;           /* the slots that a refused list of puts is waiting for, or 0 */
    unsigned reads_left;
    unsigned buffers_left;
    ucs_list_link_t ops; /* oldest first */
    ucs_list_link_t due_link;
    ucs_list_link_t read_backs; /* the ops of remote flushes whose read has yet to be posted */
    ucs_list_link_t read_back_link;
} uct_ib_sq_t;

typedef struct uct_ib_tx uct_ib_tx_t;

/* Posts a signalled request of one slot that does nothing. A probe must reach the peer's device. */
typedef void (*uct_ib_post_nop_t)(uct_ib_tx_t *tx, uct_ib_sq_t *sq, bool is_probe);

typedef struct {
    uct_ib_md_t *md;
    const uct_ib_port_t *port;
    unsigned cq_length;
    unsigned cq_moderation;
    unsigned max_buffers;
    size_t buffer_size;
    bool has_strong_order; /* the data path obeys uct_ib_sq_t.fence */
    uct_ib_post_nop_t post_nop;
} uct_ib_tx_config_t;

struct uct_ib_tx {
    int credits;           /* free entries of the send CQ */
    int low_credits;       /* with fewer credits, every request is signalled */
    int scarce_credits;    /* with this many or fewer, the quota applies */
    unsigned buffers_left; /* free, or not registered yet */
    unsigned scarce_buffers;
    ucs_list_link_t due;        /* queues with completions to report */
    ucs_list_link_t read_backs; /* queues with a read-back to post */
    ucs_list_link_t free_buffers;
    ucs_pool_t plain_ops; /* ops without a buffer */
    struct uct_ib_chunk *chunks;
    unsigned num_buffers; /* registered */
    unsigned max_buffers; /* lowered if a registration fails */
    size_t buffer_stride;
    uct_ib_tx_config_t config;

    /* The transport sets these after uct_ib_tx_init(). */
    size_t max_inline; /* the bytes that a request of any kind can carry inline */
    void (*post_read_back)(uct_ib_tx_t *tx, uct_ib_sq_t *sq); /* signalled, and of one slot */
};

/* ---- tx.c ---- */

/* Starts from a zeroed struct, and logs a failure. Cleanup is harmless on a zeroed struct. */
ucs_status_t uct_ib_tx_init(uct_ib_tx_t *tx, const uct_ib_tx_config_t *config);
void uct_ib_tx_cleanup(uct_ib_tx_t *tx);

/* The longest list of puts that, with its trailer, eventually fits a queue of this capacity. */
unsigned uct_ib_tx_max_sgl_count(const uct_ib_tx_t *tx, unsigned capacity);

/*
 * Sets up a zeroed queue of `depth` slots, of which one request takes at most `largest`. Returns
 * false if the queue is too short. Any thread may call this.
 */
bool uct_ib_sq_init(const uct_ib_tx_t *tx, uct_ib_sq_t *sq, unsigned depth, unsigned largest);

/* Allows gets and atomics, once the peers have agreed how many may be in flight. */
void uct_ib_sq_allow_reads(uct_ib_sq_t *sq, uint8_t max_reads);

/*
 * Returns the queue's credits and buffers. Its QP must be destroyed before any queue posts again.
 */
void uct_ib_sq_cleanup(uct_ib_tx_t *tx, uct_ib_sq_t *sq);

/* For a queue from uct_ib_tx_take_due(): runs the callbacks of the ops that have succeeded. */
void uct_ib_sq_report(uct_ib_tx_t *tx, uct_ib_sq_t *sq);

/* Posts a NOP if need be, so that a completion will come for everything that has been posted. */
void uct_ib_sq_signal_tail(uct_ib_tx_t *tx, uct_ib_sq_t *sq);

/* Posts a request that fails if the peer has gone. Returns false if it cannot be posted now. */
bool uct_ib_sq_probe(uct_ib_tx_t *tx, uct_ib_sq_t *sq);

/* The slow form of uct_ib_sq_has_room(): it uses the quota, and registers buffers if need be. */
bool uct_ib_sq_find_room(uct_ib_tx_t *tx, uct_ib_sq_t *sq, unsigned needs, int slots);

/* Whether the device may still access a zero-copy buffer. */
bool uct_ib_sq_uses_callers_memory(const uct_ib_sq_t *sq);

/*
 * Completes all ops with `status`; unless that is UCS_ERR_CANCELED, those that have succeeded
 * report success. The other ops stay in the queue, because the device may still use their buffers.
 */
void uct_ib_sq_cancel(uct_ib_tx_t *tx, uct_ib_sq_t *sq, ucs_status_t status);

/* If the first request to fail is a NOP or probe, the flushes that end with it have succeeded. */
void uct_ib_sq_mark_flushes_done(uct_ib_sq_t *sq) UCS_COLD;

/* ---- order.c ---- */

/* Whether a local or remote flush has nothing to wait for. */
bool uct_ib_sq_is_flushed(const uct_ib_sq_t *sq, bool is_remote);

/* Starts a flush that has to wait. The caller has called uct_ib_sq_signal_tail(). */
ucs_status_t uct_ib_sq_start_flush(uct_ib_tx_t *tx, uct_ib_sq_t *sq, bool is_remote,
                                   uct_completion_t *comp);

/* Orders the next request after all that have been posted. */
void uct_ib_sq_fence(uct_ib_tx_t *tx, uct_ib_sq_t *sq);

/* Moves the op of a remote flush, whose writes are acknowledged, from sq->ops to sq->read_backs. */
void uct_ib_sq_await_read_back(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uct_ib_op_t *op);

/* Moves the ops in sq->read_backs back to sq->ops, to complete with the last request posted. */
void uct_ib_sq_recall_read_backs(uct_ib_sq_t *sq);

/* Posts the reads that remote flushes are waiting for, on each queue that has room. */
void uct_ib_tx_post_read_backs(uct_ib_tx_t *tx);

/*
 * Whether a queue may take more of a shared resource. Once the resource is scarce, each queue may
 * have one request's worth, or a 64th of what is left. With the default sizes, that lasts for over
 * a hundred queues that never give anything back.
 */
UCS_INLINE bool uct_ib_quota_allows(long held, long wanted, long left, long scarce)
{
    return left - wanted >= scarce || (held == 0 ? wanted <= left : held + wanted <= left / 64);
}

UCS_INLINE int uct_ib_sq_room(const uct_ib_sq_t *sq)
{
    return sq->capacity - (uint16_t)(sq->posted - sq->acked);
}

UCS_INLINE bool uct_ib_sq_fits(const uct_ib_tx_t *tx, const uct_ib_sq_t *sq, int slots)
{
    return uct_ib_sq_room(sq) >= slots &&
           uct_ib_quota_allows((uint16_t)(sq->posted - sq->acked), slots, tx->credits,
                               tx->scarce_credits);
}

/* Whether the largest request with these needs can be posted now, without using the quota. */
UCS_INLINE bool uct_ib_sq_has_room(const uct_ib_tx_t *tx, const uct_ib_sq_t *sq, unsigned needs)
{
    return uct_ib_sq_room(sq) > 0 && tx->credits > tx->scarce_credits &&
           (!(needs & UCT_IB_NEED_READ) || sq->reads_left > 0) &&
           (!(needs & UCT_IB_NEED_BUFFER) ||
            (sq->buffers_left > 0 && tx->buffers_left > tx->scarce_buffers &&
             !ucs_list_is_empty(&tx->free_buffers)));
}

/* The op with a buffer that uct_ib_tx_take_op() will return next. The buffer may be filled now. */
UCS_INLINE uct_ib_op_t *uct_ib_tx_next_buffer(uct_ib_tx_t *tx)
{
    return ucs_list_head(&tx->free_buffers, uct_ib_op_t, link);
}

/* Each buffer is followed by a cache line for the trailer of a list of puts. */
UCS_INLINE void *uct_ib_op_tail(const uct_ib_tx_t *tx, const uct_ib_op_t *op)
{
    return (char *)op->buffer + tx->buffer_stride;
}

/* Returns NULL only for an op without a buffer, when memory has run out. */
UCS_INLINE uct_ib_op_t *uct_ib_tx_take_op(uct_ib_tx_t *tx, unsigned needs, uct_completion_t *comp)
{
    uct_ib_op_t *op;

    if (needs & UCT_IB_NEED_BUFFER) {
        op = ucs_list_extract_head(&tx->free_buffers, uct_ib_op_t, link);
        tx->buffers_left--;
    } else {
        op = (uct_ib_op_t *)ucs_pool_get(&tx->plain_ops);
        if (ucs_unlikely(op == NULL)) {
            return NULL;
        }
    }
    op->needs = needs;
    op->comp = comp;
    op->unpack = NULL;
    return op;
}

/* Makes an op complete with the last request posted, which must be signalled. */
UCS_INLINE void uct_ib_sq_add_op(uct_ib_sq_t *sq, uct_ib_op_t *op)
{
    op->end = sq->posted;
    sq->reads_left -= !!(op->needs & UCT_IB_NEED_READ);
    sq->buffers_left -= !!(op->needs & UCT_IB_NEED_BUFFER);
    ucs_list_add_tail(&sq->ops, &op->link);
}

/*
 * Takes the slots and credits of an unsignalled request. A call of uct_ib_sq_charge() must follow.
 */
UCS_INLINE void uct_ib_sq_take(uct_ib_tx_t *tx, uct_ib_sq_t *sq, unsigned slots)
{
    sq->posted += slots;
    sq->fence = false;
    tx->credits -= slots;
}

/* Takes a request's slots and credits, and returns whether to signal it; `signal` forces that. */
UCS_INLINE bool uct_ib_sq_charge(uct_ib_tx_t *tx, uct_ib_sq_t *sq, unsigned slots, bool signal)
{
    uct_ib_sq_take(tx, sq, slots);
    signal = signal || (uint16_t)(sq->posted - sq->signalled) >= sq->moderation ||
             tx->credits < tx->low_credits;
    if (signal) {
        sq->signalled = sq->posted;
    }

    int until_signal = sq->moderation - 1 - (uint16_t)(sq->posted - sq->signalled);
    int fast_slots = ucs_min(uct_ib_sq_room(sq), until_signal);
    sq->fast_end = sq->posted + ucs_max(fast_slots, 0);
    return signal;
}

/*
 * The fast path: checks for room and charges in one step, for a request of one slot that is neither
 * signalled nor fenced, and stores its position. After false, the caller takes the general path.
 */
UCS_INLINE bool uct_ib_sq_charge_fast(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uint16_t *index)
{
    if (ucs_unlikely(sq->posted == sq->fast_end) || ucs_unlikely(tx->credits <= tx->low_credits)) {
        return false;
    }
    tx->credits--;
    *index = sq->posted++;
    return true;
}

/* All requests up to `end` have succeeded. The caller must release the CQE before the next post. */
UCS_INLINE void uct_ib_sq_ack(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uint16_t end)
{
    uint16_t slots = end - sq->acked;

    sq->acked = sq->finished = end;
    tx->credits += slots;
    if (!sq->is_due) {
        sq->is_due = true;
        ucs_list_add_tail(&tx->due, &sq->due_link);
    }
}

/*
 * The request that ends at `end` has failed; `is_empty` says that it was a NOP or probe. Returns
 * whether this is the queue's first failure, which is the cause of all later ones.
 */
UCS_INLINE bool uct_ib_sq_fail(uct_ib_sq_t *sq, uint16_t end, bool is_empty)
{
    bool is_first = sq->finished == sq->acked;

    sq->finished = end;
    if (is_first && is_empty) {
        uct_ib_sq_mark_flushes_done(sq);
    }
    return is_first;
}

/* Takes the first queue from tx->due, and ends a fence that waited for its acknowledgements. */
UCS_INLINE uct_ib_sq_t *uct_ib_tx_take_due(uct_ib_tx_t *tx)
{
    uct_ib_sq_t *sq = ucs_list_extract_head(&tx->due, uct_ib_sq_t, due_link);

    sq->is_due = false;
    sq->has_passed_read_back |= sq->acked != sq->read_back_end;
    if (sq->acked == sq->posted) {
        sq->capacity = sq->full_capacity;
    }
    return sq;
}
