/* Builds the requests of queue/send.h as libibverbs work requests, and posts them. */
#include <uct/ib/verbs/verbs.h>

typedef struct {
    struct ibv_send_wr wr;
    struct ibv_sge pieces[UCT_VERBS_MAX_PIECES];
    size_t num_bytes;
    char bytes[UCT_VERBS_MAX_INLINE]; /* inline data is gathered here into one SGE */
} uct_ib_request_t;
#define UCT_IB_REQUEST_CAN_MIX false
#define UCT_IB_REQUEST_SLOTS   1

typedef struct {
    int count;
    struct ibv_send_wr wrs[UCT_IB_MAX_SGL_COUNT];
    struct ibv_sge pieces[UCT_IB_MAX_SGL_COUNT];
} uct_ib_batch_t;

#include <uct/ib/rc/ops.h>

/*
 * Ends the connection after ibv_post_send() has failed. The refused requests stay charged, and fail
 * with the connection like those that the device has accepted.
 */
static UCS_COLD void uct_verbs_sq_break(uct_ib_tx_t *tx, uct_verbs_sq_t *sq, uint64_t wr_id,
                                        int error)
{
    uct_rc_iface_t *iface = uct_rc_tx_iface(tx);

    sq->is_broken = true;
    pthread_mutex_lock(&iface->conns.lock);
    uct_rc_conn_end(iface, uct_rc_sq_conn(&sq->super), UCS_ERR_IO_ERROR, "cannot post %s: %s",
                    uct_verbs_operation_text(wr_id), strerror(error));
    pthread_mutex_unlock(&iface->conns.lock);
}

static void uct_verbs_post(uct_ib_tx_t *tx, uct_ib_sq_t *ib_sq, struct ibv_send_wr *first)
{
    uct_verbs_sq_t *sq = (uct_verbs_sq_t *)ib_sq;
    struct ibv_send_wr *refused;
    int error;

    if (ucs_unlikely(sq->is_broken)) {
        return;
    }
    if (ucs_likely(sq->doorbell_lock == NULL)) {
        error = ibv_post_send(sq->qp, first, &refused);
    } else {
        pthread_mutex_lock(sq->doorbell_lock);
        error = ibv_post_send(sq->qp, first, &refused);
        pthread_mutex_unlock(sq->doorbell_lock);
    }
    if (ucs_unlikely(error != 0)) {
        uct_verbs_sq_break(tx, sq, first->wr_id, error);
    }
}

/* Charges the queue for a request, and sets the request's signal flag and id. */
UCS_INLINE void uct_verbs_charge(uct_ib_tx_t *tx, uct_ib_sq_t *sq, struct ibv_send_wr *wr,
                                 bool signal)
{
    uct_verbs_send_id_t id = {.wr_id = 0};

    wr->send_flags |= uct_ib_sq_charge(tx, sq, 1, signal) ? IBV_SEND_SIGNALED : 0;
    id.end = sq->posted;
    id.opcode = wr->opcode;
    id.is_empty = wr->opcode == IBV_WR_RDMA_WRITE && wr->num_sge == 0;
    wr->wr_id = id.wr_id;
}

/* libibverbs has no NOP, but an empty put needs no rkey and changes nothing. */
void uct_verbs_post_nop(uct_ib_tx_t *tx, uct_ib_sq_t *sq, bool is_probe)
{
    struct ibv_send_wr wr = {.opcode = IBV_WR_RDMA_WRITE};

    uct_verbs_charge(tx, sq, &wr, true);
    uct_verbs_post(tx, sq, &wr);
}

UCS_INLINE void uct_ib_request_begin(uct_ib_request_t *request, uct_ib_sq_t *sq,
                                     uct_ib_target_t target)
{
    struct ibv_send_wr *wr = &request->wr;

    *wr = (struct ibv_send_wr){.sg_list = request->pieces, .opcode = target.opcode};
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

UCS_INLINE void uct_ib_request_add_operands(uct_ib_request_t *request, uint64_t swap_or_add,
                                            uint64_t compare)
{
    const bool is_add = request->wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;

    request->wr.wr.atomic.compare_add = is_add ? swap_or_add : compare;
    request->wr.wr.atomic.swap = is_add ? 0 : swap_or_add;
}

UCS_INLINE void uct_ib_request_begin_inline(uct_ib_request_t *request, uint32_t length)
{
    request->num_bytes = 0;
    request->wr.send_flags = length > 0 ? IBV_SEND_INLINE : 0;
    uct_ib_request_add_pointer(request, request->bytes, length, 0);
}

UCS_INLINE void uct_ib_request_add_bytes(uct_ib_request_t *request, const void *data, size_t length)
{
    if (ucs_likely(length > 0)) {
        memcpy(request->bytes + request->num_bytes, data, length);
        request->num_bytes += length;
    }
}

UCS_INLINE void uct_ib_request_add_pointer(uct_ib_request_t *request, const void *address,
                                           uint32_t length, uint32_t lkey)
{
    if (ucs_likely(length > 0)) {
        request->pieces[request->wr.num_sge++] = (struct ibv_sge){(uintptr_t)address, length, lkey};
    }
}

UCS_INLINE void uct_ib_request_post(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uct_ib_request_t *request,
                                    uct_ib_target_t target, bool signal)
{
    uct_verbs_charge(tx, sq, &request->wr, signal);
    uct_verbs_post(tx, sq, &request->wr);
}

UCS_INLINE void uct_ib_batch_add(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uct_ib_batch_t *batch,
                                 uct_ib_target_t target, const void *data, uint32_t length,
                                 const uint32_t *lkey)
{
    const unsigned flags = lkey == NULL ? IBV_SEND_INLINE : 0;
    const int n = batch->count++;
    uct_verbs_send_id_t id = {.wr_id = 0};

    uct_ib_sq_take(tx, sq, 1);
    id.end = sq->posted;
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

UCS_INLINE void uct_ib_batch_post(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uct_ib_batch_t *batch,
                                  uct_ib_request_t *request, uct_ib_target_t target, bool signal)
{
    if (batch->count > 0) {
        batch->wrs[batch->count - 1].next = &request->wr;
    }
    uct_verbs_charge(tx, sq, &request->wr, signal);
    uct_verbs_post(tx, sq, batch->count > 0 ? batch->wrs : &request->wr);
}

void uct_verbs_add_send_ops(uct_base_iface_t *iface)
{
    uct_rc_add_send_ops(iface);
}
