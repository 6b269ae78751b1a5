/* Send buffers, reporting of completions, and the slow path of finding room. See tx.h. */
#include <uct/ib/queue/tx.h>

#include <ucs/debug/log.h>

#include <errno.h>
#include <stdlib.h>

#define UCT_IB_CHUNK_BUFFERS 32u

/* The most send buffers that one queue may use. This many are enough to saturate a link. */
#define UCT_IB_SQ_MAX_BUFFERS 64

typedef struct uct_ib_chunk {
    struct uct_ib_chunk *next;
    struct ibv_mr *mr;
    uct_ib_op_t ops[UCT_IB_CHUNK_BUFFERS];
} uct_ib_chunk_t;

static void uct_ib_tx_limit_buffers(uct_ib_tx_t *tx, unsigned max)
{
    tx->buffers_left += max - tx->max_buffers;
    tx->max_buffers = max;
    tx->scarce_buffers = max / 2;
}

/*
 * Registers another chunk of buffers. A failure sets errno and lowers the limit for good, so that
 * senders use the buffers that exist and do not retry.
 */
static bool uct_ib_tx_add_buffers(uct_ib_tx_t *tx)
{
    const unsigned count = ucs_min(tx->max_buffers - tx->num_buffers, UCT_IB_CHUNK_BUFFERS);
    const size_t stride = tx->buffer_stride + UCS_CACHE_LINE;
    uct_ib_chunk_t *chunk = malloc(sizeof(*chunk));
    const bool has_policy = uct_ib_port_prefer_local_memory(tx->config.port);
    struct ibv_mr *mr = chunk != NULL ? uct_ib_md_map(tx->config.md, count * stride, 0) : NULL;

    uct_ib_restore_memory_policy(has_policy);
    if (mr == NULL) {
        uct_ib_tx_limit_buffers(tx, tx->num_buffers);
        free(chunk);
        return false;
    }

    for (unsigned i = 0; i < count; i++) {
        chunk->ops[i].buffer = (char *)mr->addr + i * stride;
        chunk->ops[i].lkey = mr->lkey;
        ucs_list_add_tail(&tx->free_buffers, &chunk->ops[i].link);
    }
    chunk->mr = mr;
    chunk->next = tx->chunks;
    tx->chunks = chunk;
    tx->num_buffers += count;
    return true;
}

ucs_status_t uct_ib_tx_init(uct_ib_tx_t *tx, const uct_ib_tx_config_t *config)
{
    tx->config = *config;
    tx->buffer_stride = ucs_align_up(config->buffer_size, UCS_CACHE_LINE);
    tx->low_credits = config->cq_length / 3;
    tx->credits = 2 * tx->low_credits;
    tx->scarce_credits = tx->low_credits / 2;
    uct_ib_tx_limit_buffers(tx, config->max_buffers);
    ucs_list_head_init(&tx->due);
    ucs_list_head_init(&tx->read_backs);
    ucs_list_head_init(&tx->free_buffers);
    ucs_pool_init(&tx->plain_ops, sizeof(uct_ib_op_t), NULL, NULL);
    return uct_ib_tx_add_buffers(tx) ? UCS_OK
                                     : uct_ib_md_error(tx->config.md, "register send buffers");
}

void uct_ib_tx_cleanup(uct_ib_tx_t *tx)
{
    while (tx->chunks != NULL) {
        uct_ib_chunk_t *chunk = tx->chunks;
        tx->chunks = chunk->next;
        uct_ib_md_unmap(chunk->mr);
        free(chunk);
    }
    ucs_pool_cleanup(&tx->plain_ops, NULL);
}

/*
 * Only half of the queue and of the credits count: unsignalled requests may keep the rest for ever.
 */
unsigned uct_ib_tx_max_sgl_count(const uct_ib_tx_t *tx, unsigned capacity)
{
    const unsigned sure = ucs_min(capacity / 2, (unsigned)tx->low_credits);

    return sure > UCT_IB_MAX_SGL_COUNT ? UCT_IB_MAX_SGL_COUNT : ucs_max(sure, 2u) - 1;
}

bool uct_ib_sq_init(const uct_ib_tx_t *tx, uct_ib_sq_t *sq, unsigned depth, unsigned largest)
{
    if (depth < largest + UCT_IB_MIN_CAPACITY) {
        return false;
    }

    sq->capacity = ucs_min(depth, 16384u) - largest; /* positions are compared as int16_t */
    sq->full_capacity = sq->capacity;
    sq->moderation = ucs_min(tx->config.cq_moderation, sq->capacity / 2u);
    sq->buffers_left = UCT_IB_SQ_MAX_BUFFERS;
    ucs_list_head_init(&sq->ops);
    ucs_list_head_init(&sq->read_backs);
    return true;
}

void uct_ib_sq_allow_reads(uct_ib_sq_t *sq, uint8_t max_reads)
{
    sq->reads_left = sq->max_reads = max_reads;
}

static bool uct_ib_op_has_succeeded(const uct_ib_op_t *op, const uct_ib_sq_t *sq)
{
    return (int16_t)(sq->acked - op->end) >= 0;
}

static void uct_ib_sq_release_op(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uct_ib_op_t *op)
{
    ucs_list_del(&op->link);
    sq->reads_left += !!(op->needs & UCT_IB_NEED_READ);
    if (op->needs & UCT_IB_NEED_BUFFER) {
        sq->buffers_left++;
        tx->buffers_left++;
        ucs_list_add_head(&tx->free_buffers, &op->link); /* reuse it while it is cached */
    } else {
        ucs_pool_put(&tx->plain_ops, op);
    }
}

void uct_ib_sq_report(uct_ib_tx_t *tx, uct_ib_sq_t *sq)
{
    while (!ucs_list_is_empty(&sq->ops)) {
        uct_ib_op_t *op = ucs_list_head(&sq->ops, uct_ib_op_t, link);
        uct_completion_t *comp = op->comp;

        if (!uct_ib_op_has_succeeded(op, sq)) {
            break;
        }
        if (op->needs & UCT_IB_BEFORE_READ_BACK) {
            uct_ib_sq_await_read_back(tx, sq, op);
            continue;
        }
        if (op->unpack != NULL) {
            op->unpack(op->unpack_arg, op->buffer, op->length);
        }
        uct_ib_sq_release_op(tx, sq, op);
        if (comp != NULL) {
            uct_completion_finish(comp, UCS_OK);
        }
    }
}

void uct_ib_sq_cleanup(uct_ib_tx_t *tx, uct_ib_sq_t *sq)
{
    while (!ucs_list_is_empty(&sq->ops)) {
        uct_ib_sq_release_op(tx, sq, ucs_list_head(&sq->ops, uct_ib_op_t, link));
    }
    if (sq->is_due) {
        ucs_list_del(&sq->due_link);
    }
    tx->credits += (uint16_t)(sq->posted - sq->acked);
}

void uct_ib_sq_signal_tail(uct_ib_tx_t *tx, uct_ib_sq_t *sq)
{
    if (sq->signalled != sq->posted) {
        tx->config.post_nop(tx, sq, false);
    }
}

/* After unsignalled requests, the probe uses the slot and credit that are reserved for a NOP. */
bool uct_ib_sq_probe(uct_ib_tx_t *tx, uct_ib_sq_t *sq)
{
    if (sq->signalled != sq->acked || (sq->posted == sq->acked && tx->credits <= 0)) {
        return false;
    }
    tx->config.post_nop(tx, sq, true);
    return true;
}

void uct_ib_sq_mark_flushes_done(uct_ib_sq_t *sq)
{
    uct_ib_op_t *op;

    ucs_list_for_each (op, &sq->ops, link) {
        if ((op->needs & ~UCT_IB_REMOTE_FLUSH) == 0 && op->end == sq->finished) {
            op->end = sq->acked;
        }
    }
}

bool uct_ib_sq_uses_callers_memory(const uct_ib_sq_t *sq)
{
    const uct_ib_op_t *op;

    ucs_list_for_each (op, &sq->ops, link) {
        if ((op->needs & UCT_IB_NEED_CALLERS_MEMORY) && (int16_t)(sq->finished - op->end) < 0) {
            return true;
        }
    }
    return false;
}

void uct_ib_sq_cancel(uct_ib_tx_t *tx, uct_ib_sq_t *sq, ucs_status_t status)
{
    uct_ib_op_t *op;

    if (status != UCS_ERR_CANCELED) {
        uct_ib_sq_report(tx, sq);
    }
    uct_ib_sq_recall_read_backs(sq);
    ucs_list_for_each (op, &sq->ops, link) {
        /*
         * A peer may exit as soon as it has seen a put. Its device has acknowledged the put by
         * then, so a remote flush that lacks only its read-back has lost no data.
         */
        const bool has_succeeded = (op->needs & UCT_IB_IN_READ_BACK) && status != UCS_ERR_CANCELED;
        uct_completion_t *comp = op->comp;
        op->needs &= ~UCT_IB_REMOTE_FLUSH;
        op->comp = NULL;
        op->unpack = NULL;
        if (comp != NULL) {
            uct_completion_finish(comp, has_succeeded ? UCS_OK : status);
        }
    }
}

bool uct_ib_sq_find_room(uct_ib_tx_t *tx, uct_ib_sq_t *sq, unsigned needs, int slots)
{
    if (!uct_ib_sq_fits(tx, sq, slots)) {
        if (sq->signalled == sq->acked) {
            uct_ib_sq_signal_tail(tx, sq); /* unsignalled requests may have used up the quota */
        }
        return false;
    }
    if ((needs & UCT_IB_NEED_READ) && sq->reads_left == 0) {
        return false;
    }
    if (!(needs & UCT_IB_NEED_BUFFER)) {
        return true;
    }
    if (sq->buffers_left == 0 || !uct_ib_quota_allows(UCT_IB_SQ_MAX_BUFFERS - sq->buffers_left, 1,
                                                      tx->buffers_left, tx->scarce_buffers)) {
        return false;
    }
    if (ucs_list_is_empty(&tx->free_buffers) && !uct_ib_tx_add_buffers(tx)) {
        ucs_diag("%s: cannot register more send buffers: %s", tx->config.port->name,
                 uct_ib_error_text(errno).text);
        return false;
    }
    return true;
}
