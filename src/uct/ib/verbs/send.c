/* Drafts the requests of base/send.h as work requests, and gives them to ibv_post_send(). */
#include <uct/ib/verbs/verbs.h>

typedef struct {
    struct ibv_send_wr wr;
    struct ibv_sge pieces[UCT_VERBS_MAX_PIECES];
    size_t num_bytes;
    char bytes[UCT_VERBS_MAX_INLINE]; /* gathered, since they may come in any number of pieces */
} uct_ib_draft_t;
#define UCT_IB_DRAFT_MIXES false
#define UCT_IB_DRAFT_SLOTS 1

typedef struct {
    int count;
    struct ibv_send_wr wrs[UCT_IB_MAX_SGL_COUNT];
    struct ibv_sge pieces[UCT_IB_MAX_SGL_COUNT];
} uct_ib_batch_t;

#include <uct/ib/base/send.h>

/* The requests stay charged, and end with the connection like those that the device has taken. */
static UCS_COLD void uct_verbs_conn_break(uct_ib_iface_t *iface, uct_verbs_conn_t *conn,
                                          uint64_t wr_id, int error)
{
    conn->is_broken = true;
    pthread_mutex_lock(&iface->conns.lock);
    uct_ib_conn_end(iface, &conn->super, UCS_ERR_IO_ERROR, "cannot post %s: %s",
                    uct_verbs_operation_words(wr_id), strerror(error));
    pthread_mutex_unlock(&iface->conns.lock);
}

static void uct_verbs_post(uct_ib_iface_t *iface, uct_ib_conn_t *ib_conn, struct ibv_send_wr *first)
{
    uct_verbs_conn_t *conn = (uct_verbs_conn_t *)ib_conn;
    const bool shares_register = iface->thread_domain == NULL;
    struct ibv_send_wr *refused;

    if (ucs_unlikely(conn->is_broken)) {
        return;
    }
    if (shares_register) {
        pthread_mutex_lock(&iface->md->doorbell_lock);
    }
    const int error = ibv_post_send(ib_conn->qp, first, &refused);
    if (shares_register) {
        pthread_mutex_unlock(&iface->md->doorbell_lock);
    }
    if (ucs_unlikely(error != 0)) {
        uct_verbs_conn_break(iface, conn, first->wr_id, error);
    }
}

/* Charges the queue for a request, and fills in what follows from that. */
UCS_INLINE void uct_verbs_charge(uct_ib_iface_t *iface, uct_ib_sq_t *sq, struct ibv_send_wr *wr,
                                 bool signal)
{
    uct_verbs_send_id_t id = {.wr_id = 0};

    wr->send_flags |= uct_ib_sq_charge(iface, sq, 1, signal) ? IBV_SEND_SIGNALED : 0;
    id.end = sq->posted;
    id.opcode = wr->opcode;
    id.is_empty = wr->opcode == IBV_WR_RDMA_WRITE && wr->num_sge == 0;
    wr->wr_id = id.wr_id;
}

/* Verbs has no NOP, but an empty put needs no key and changes nothing. */
void uct_verbs_post_nop(uct_ib_iface_t *iface, uct_ib_conn_t *conn, bool is_probe)
{
    struct ibv_send_wr wr = {.opcode = IBV_WR_RDMA_WRITE};

    uct_verbs_charge(iface, &conn->sq, &wr, true);
    uct_verbs_post(iface, conn, &wr);
}

UCS_INLINE void uct_ib_draft_begin(uct_ib_draft_t *draft, uct_ib_conn_t *conn,
                                   uct_ib_target_t target)
{
    struct ibv_send_wr *wr = &draft->wr;

    *wr = (struct ibv_send_wr){.sg_list = draft->pieces, .opcode = target.opcode};
    if (target.opcode == IBV_WR_SEND_WITH_IMM) {
        wr->imm_data = htole32(target.id);
    } else if (target.opcode == IBV_WR_RDMA_WRITE || target.opcode == IBV_WR_RDMA_READ) {
        wr->wr.rdma.remote_addr = target.address;
        wr->wr.rdma.rkey = target.rkey;
    } else {
        wr->wr.atomic.remote_addr = target.address;
        wr->wr.atomic.rkey = target.rkey;
    }
}

UCS_INLINE void uct_ib_draft_add_operands(uct_ib_draft_t *draft, uint64_t swap_or_add,
                                          uint64_t compare)
{
    const bool is_add = draft->wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;

    draft->wr.wr.atomic.compare_add = is_add ? swap_or_add : compare;
    draft->wr.wr.atomic.swap = is_add ? 0 : swap_or_add;
}

UCS_INLINE void uct_ib_draft_begin_inline(uct_ib_draft_t *draft, uint32_t length)
{
    draft->num_bytes = 0;
    draft->wr.send_flags = length > 0 ? IBV_SEND_INLINE : 0;
    uct_ib_draft_add_pointer(draft, draft->bytes, length, 0);
}

UCS_INLINE void uct_ib_draft_add_bytes(uct_ib_draft_t *draft, const void *data, size_t length)
{
    if (ucs_likely(length > 0)) {
        memcpy(draft->bytes + draft->num_bytes, data, length);
        draft->num_bytes += length;
    }
}

UCS_INLINE void uct_ib_draft_add_pointer(uct_ib_draft_t *draft, const void *address,
                                         uint32_t length, uint32_t lkey)
{
    if (ucs_likely(length > 0)) {
        draft->pieces[draft->wr.num_sge++] = (struct ibv_sge){(uintptr_t)address, length, lkey};
    }
}

UCS_INLINE void uct_ib_draft_post(uct_ib_iface_t *iface, uct_ib_conn_t *conn, uct_ib_draft_t *draft,
                                  uct_ib_target_t target, bool signal)
{
    uct_verbs_charge(iface, &conn->sq, &draft->wr, signal);
    uct_verbs_post(iface, conn, &draft->wr);
}

UCS_INLINE void uct_ib_batch_add(uct_ib_iface_t *iface, uct_ib_conn_t *conn, uct_ib_batch_t *batch,
                                 uct_ib_target_t target, const void *data, uint32_t length,
                                 const uint32_t *lkey)
{
    const unsigned flags = lkey == NULL ? IBV_SEND_INLINE : 0;
    const int n = batch->count++;
    uct_verbs_send_id_t id = {.wr_id = 0};

    uct_ib_sq_take(iface, &conn->sq, 1);
    id.end = conn->sq.posted;
    id.opcode = IBV_WR_RDMA_WRITE;
    batch->pieces[n] = (struct ibv_sge){(uintptr_t)data, length, lkey != NULL ? *lkey : 0};
    batch->wrs[n] = (struct ibv_send_wr){.wr_id = id.wr_id,
                                         .next = &batch->wrs[n + 1],
                                         .sg_list = &batch->pieces[n],
                                         .num_sge = 1,
                                         .opcode = IBV_WR_RDMA_WRITE,
                                         .send_flags = flags,
                                         .wr.rdma = {target.address, target.rkey}};
}

UCS_INLINE void uct_ib_batch_post(uct_ib_iface_t *iface, uct_ib_conn_t *conn, uct_ib_batch_t *batch,
                                  uct_ib_draft_t *draft, uct_ib_target_t target, bool signal)
{
    if (batch->count > 0) {
        batch->wrs[batch->count - 1].next = &draft->wr;
    }
    uct_verbs_charge(iface, &conn->sq, &draft->wr, signal);
    uct_verbs_post(iface, conn, batch->count > 0 ? batch->wrs : &draft->wr);
}

void uct_verbs_add_send_ops(uct_base_iface_t *iface)
{
    uct_ib_add_send_ops(iface);
}
