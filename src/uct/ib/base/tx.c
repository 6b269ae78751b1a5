/* Send buffers, the reporting of completions, and the wait for room. See tx.h. */
#include <uct/ib/base/tx.h>

#include <ucs/debug/log.h>

#include <errno.h>
#include <stdlib.h>

#define UCT_IB_CHUNK_BUFFERS 32u

/* Enough to fill a link. */
#define UCT_IB_CONN_BUFFERS 64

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

/* A failure leaves errno set, and is not tried again: senders make do with what there is. */
static bool uct_ib_tx_add_buffers(uct_ib_iface_t *iface)
{
    uct_ib_tx_t *tx = &iface->tx;
    const unsigned count = ucs_min(tx->max_buffers - tx->num_buffers, UCT_IB_CHUNK_BUFFERS);
    const size_t stride = iface->buffer_stride + UCS_CACHE_LINE;
    uct_ib_chunk_t *chunk = malloc(sizeof(*chunk));
    const bool is_drawn = uct_ib_port_draw_memory(&iface->port);
    struct ibv_mr *mr = chunk != NULL ? uct_ib_md_map(iface->md, count * stride, 0) : NULL;

    uct_ib_port_release_memory(is_drawn);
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

ucs_status_t uct_ib_tx_init(uct_ib_iface_t *iface)
{
    uct_ib_tx_t *tx = &iface->tx;

    tx->low_credits = iface->send_cq->cqe / 3;
    tx->credits = 2 * tx->low_credits;
    tx->scarce_credits = tx->low_credits / 2;
    uct_ib_tx_limit_buffers(tx, iface->settings.tx_max_bufs);
    ucs_list_head_init(&tx->due);
    ucs_list_head_init(&tx->read_backs);
    ucs_list_head_init(&tx->watched);
    ucs_list_head_init(&tx->free_buffers);
    ucs_pool_init(&tx->plain_ops, sizeof(uct_ib_op_t), NULL, NULL);
    return uct_ib_tx_add_buffers(iface) ? UCS_OK
                                        : uct_ib_md_cannot(iface->md, "register send buffers");
}

void uct_ib_tx_cleanup(uct_ib_iface_t *iface)
{
    while (iface->tx.chunks != NULL) {
        uct_ib_chunk_t *chunk = iface->tx.chunks;
        iface->tx.chunks = chunk->next;
        uct_ib_md_unmap(chunk->mr);
        free(chunk);
    }
    ucs_pool_cleanup(&iface->tx.plain_ops, NULL);
}

/* Unsignalled requests may hold the other half of the queue and of the credits for ever. */
unsigned uct_ib_tx_max_sgl_count(const uct_ib_iface_t *iface, unsigned capacity)
{
    const unsigned sure = ucs_min(capacity / 2, (unsigned)iface->tx.low_credits);

    return sure > UCT_IB_MAX_SGL_COUNT ? UCT_IB_MAX_SGL_COUNT : ucs_max(sure, 2u) - 1;
}

bool uct_ib_sq_init(const uct_ib_iface_t *iface, uct_ib_sq_t *sq, unsigned depth, unsigned largest)
{
    if (depth < largest + UCT_IB_MIN_CAPACITY) {
        return false;
    }

    sq->capacity = ucs_min(depth, 16384u) - largest; /* differences must fit 15 bits */
    sq->full_capacity = sq->capacity;
    sq->moderation = ucs_min(iface->settings.tx_cq_moderation, sq->capacity / 2u);
    sq->buffers_left = UCT_IB_CONN_BUFFERS;
    ucs_list_head_init(&sq->ops);
    ucs_list_head_init(&sq->read_backs);
    return true;
}

void uct_ib_sq_open(uct_ib_conn_t *conn)
{
    conn->sq.reads_left = conn->read_depth;
}

static bool uct_ib_op_has_succeeded(const uct_ib_op_t *op, const uct_ib_sq_t *sq)
{
    return (int16_t)(sq->acked - op->end) >= 0;
}

static void uct_ib_sq_release_op(uct_ib_iface_t *iface, uct_ib_sq_t *sq, uct_ib_op_t *op)
{
    ucs_list_del(&op->link);
    sq->reads_left += !!(op->needs & UCT_IB_NEED_READ);
    if (op->needs & UCT_IB_NEED_BUFFER) {
        sq->buffers_left++;
        iface->tx.buffers_left++;
        ucs_list_add_head(&iface->tx.free_buffers, &op->link); /* it is the warmest */
    } else {
        ucs_pool_put(&iface->tx.plain_ops, op);
    }
}

static void uct_ib_sq_report(uct_ib_iface_t *iface, uct_ib_sq_t *sq)
{
    while (!ucs_list_is_empty(&sq->ops)) {
        uct_ib_op_t *op = ucs_list_head(&sq->ops, uct_ib_op_t, link);
        uct_completion_t *comp = op->comp;

        if (!uct_ib_op_has_succeeded(op, sq)) {
            break;
        }
        if (op->needs & UCT_IB_BEFORE_READ_BACK) {
            uct_ib_sq_await_read_back(iface, sq, op);
            continue;
        }
        if (op->unpack != NULL) {
            op->unpack(op->unpack_arg, op->buffer, op->length);
        }
        uct_ib_sq_release_op(iface, sq, op);
        if (comp != NULL) {
            uct_completion_finish(comp, UCS_OK);
        }
    }
}

void uct_ib_tx_report(uct_ib_iface_t *iface)
{
    while (!ucs_list_is_empty(&iface->tx.due)) {
        uct_ib_conn_t *conn = ucs_list_extract_head(&iface->tx.due, uct_ib_conn_t, sq.due_link);

        conn->sq.is_due = false;
        conn->sq.stalled_ticks = 0;
        if (ucs_unlikely(conn->sq.is_watched) && conn->sq.acked == conn->sq.signalled) {
            uct_ib_stall_unwatch(iface, &conn->sq);
        }
        conn->sq.has_passed_read_back |= conn->sq.acked != conn->sq.read_back_end;
        if (conn->sq.acked == conn->sq.posted) {
            conn->sq.capacity = conn->sq.full_capacity;
        }
        uct_ib_sq_report(iface, &conn->sq);
        if (ucs_unlikely(conn->ep == NULL) && conn->sq.acked == conn->sq.posted) {
            uct_ib_iface_release_conn(iface, conn);
        }
    }
    if (ucs_unlikely(!ucs_list_is_empty(&iface->tx.read_backs))) {
        uct_ib_tx_post_read_backs(iface);
    }
}

void uct_ib_sq_cleanup(uct_ib_iface_t *iface, uct_ib_sq_t *sq)
{
    while (!ucs_list_is_empty(&sq->ops)) {
        uct_ib_sq_release_op(iface, sq, ucs_list_head(&sq->ops, uct_ib_op_t, link));
    }
    if (sq->is_due) {
        ucs_list_del(&sq->due_link);
    }
    if (sq->is_watched) {
        uct_ib_stall_unwatch(iface, sq);
    }
    iface->tx.credits += (uint16_t)(sq->posted - sq->acked);
}

void uct_ib_sq_signal_tail(uct_ib_iface_t *iface, uct_ib_conn_t *conn)
{
    if (conn->sq.signalled != conn->sq.posted) {
        iface->datapath->post_nop(iface, conn, false);
    }
}

/* Behind unsignalled requests, it takes the place that is set aside for a NOP. */
bool uct_ib_sq_probe(uct_ib_iface_t *iface, uct_ib_conn_t *conn)
{
    const uct_ib_sq_t *sq = &conn->sq;

    if (sq->signalled != sq->acked || (sq->posted == sq->acked && iface->tx.credits <= 0)) {
        return false;
    }
    iface->datapath->post_nop(iface, conn, true);
    return true;
}

void uct_ib_sq_excuse_flushes(uct_ib_sq_t *sq)
{
    uct_ib_op_t *op;

    ucs_list_for_each (op, &sq->ops, link) {
        if ((op->needs & ~UCT_IB_REMOTE_FLUSH) == 0 && op->end == sq->finished) {
            op->end = sq->acked;
        }
    }
}

bool uct_ib_sq_holds_callers_memory(const uct_ib_sq_t *sq)
{
    const uct_ib_op_t *op;

    ucs_list_for_each (op, &sq->ops, link) {
        if ((op->needs & UCT_IB_NEED_CALLERS_MEMORY) && (int16_t)(sq->finished - op->end) < 0) {
            return true;
        }
    }
    return false;
}

void uct_ib_sq_cancel(uct_ib_iface_t *iface, uct_ib_sq_t *sq, ucs_status_t status)
{
    uct_ib_op_t *op;

    if (status != UCS_ERR_CANCELED) {
        uct_ib_sq_report(iface, sq);
    }
    uct_ib_sq_recall_read_backs(sq);
    ucs_list_for_each (op, &sq->ops, link) {
        /* A peer may leave as soon as it has seen a put. Its device has taken that, so a flush that
         * lacks only its read-back has lost nothing. */
        const bool is_excused = (op->needs & UCT_IB_IN_READ_BACK) && status != UCS_ERR_CANCELED;
        uct_completion_t *comp = op->comp;
        op->needs &= ~UCT_IB_REMOTE_FLUSH;
        op->comp = NULL;
        op->unpack = NULL;
        if (comp != NULL) {
            uct_completion_finish(comp, is_excused ? UCS_OK : status);
        }
    }
}

/* Like uct_ib_ep_has_room(), but draws on the rations, and registers more buffers if need be. */
static bool uct_ib_ep_find_room(uct_ib_ep_t *ep, unsigned needs, int slots)
{
    uct_ib_iface_t *iface = uct_ib_ep_iface(ep);
    uct_ib_conn_t *conn = ep->ready;
    const uct_ib_tx_t *tx = &iface->tx;

    if (conn == NULL) {
        return false;
    }
    if (!uct_ib_sq_fits(iface, &conn->sq, slots)) {
        if (conn->sq.signalled == conn->sq.acked) {
            uct_ib_sq_signal_tail(iface, conn); /* its ration may be tied up there */
        }
        return false;
    }
    if ((needs & UCT_IB_NEED_READ) && conn->sq.reads_left == 0) {
        return false;
    }
    if (!(needs & UCT_IB_NEED_BUFFER)) {
        return true;
    }
    if (conn->sq.buffers_left == 0 ||
        !uct_ib_ration_allows(UCT_IB_CONN_BUFFERS - conn->sq.buffers_left, 1, tx->buffers_left,
                              tx->scarce_buffers)) {
        return false;
    }
    if (ucs_list_is_empty(&tx->free_buffers) && !uct_ib_tx_add_buffers(iface)) {
        ucs_diag("%s: no more send buffers: %s", iface->port.name, uct_ib_explain(errno).text);
        return false;
    }
    return true;
}

ucs_status_t uct_ib_ep_make_room(uct_ib_ep_t *ep, unsigned needs)
{
    ucs_status_t status = ep->conn == NULL ? uct_ib_ep_connect(ep) : UCS_OK;

    if (status != UCS_OK || uct_ib_ep_find_room(ep, needs, 1)) {
        return status;
    }
    uct_ib_stall_watch(uct_ib_ep_iface(ep), ep->conn);
    return uct_base_ep_starve(&ep->super);
}

ucs_status_t uct_ib_ep_await_peer(uct_base_ep_t *base_ep)
{
    uct_ib_ep_t *ep = (uct_ib_ep_t *)base_ep;
    ucs_status_t status = base_ep->status ?: (ep->conn == NULL ? uct_ib_ep_connect(ep) : UCS_OK);

    if (status != UCS_OK) {
        return status;
    }
    ep->conn->shuts_peer_out = true;
    return ep->ready != NULL ? UCS_OK : uct_base_ep_starve(base_ep);
}

bool uct_ib_ep_can_send(uct_base_ep_t *base_ep)
{
    uct_ib_ep_t *ep = (uct_ib_ep_t *)base_ep;

    /* Only a send starts a connection, so there is nothing to wait for before that. */
    if (ep->conn == NULL) {
        return true;
    }
    return uct_ib_ep_find_room(ep, UCT_IB_NEED_BUFFER | UCT_IB_NEED_READ, ep->conn->sq.wanted ?: 1);
}
