/* The second half of the requester: takes answers, and completes, retries or fails the oldest WQE.
 */
#include "engine.h"

#include <stdio.h>

#define RNR_RETRY_FOR_EVER 7
#define TIMEOUT_UNIT_NS    4096ull
#define MIN_RNR_WAIT_NS    100000 /* keeps endless retries from taking a core */

static void count(const struct model_qp *qp, const struct model_wqe *wqe)
{
    const struct model_object *object = &qp->object;

    if (qp->type == IBV_QPT_UD && wqe->opcode != MLX5_OPCODE_NOP) {
        model_count(object, MLX5_MODEL_DATAGRAM, 1);
    } else if (model_is_send(wqe->opcode)) {
        model_count(object, MLX5_MODEL_SEND, 1);
        model_count(object, MLX5_MODEL_SEND_BYTES, wqe->length);
    } else if (model_is_write(wqe->opcode)) {
        model_count(object, MLX5_MODEL_WRITE, 1);
        model_count(object, MLX5_MODEL_WRITE_BYTES, wqe->length);
    } else if (wqe->opcode == MLX5_OPCODE_RDMA_READ) {
        model_count(object, MLX5_MODEL_READ, 1);
        model_count(object, MLX5_MODEL_READ_BYTES, wqe->length);
    } else {
        static const enum mlx5_model_count others[] = {
            [MLX5_OPCODE_NOP] = MLX5_MODEL_NOP,
            [MLX5_OPCODE_ATOMIC_CS] = MLX5_MODEL_COMPARE_SWAP,
            [MLX5_OPCODE_ATOMIC_FA] = MLX5_MODEL_FETCH_ADD,
            [MLX5_OPCODE_ATOMIC_MASKED_CS] = MLX5_MODEL_MASKED_COMPARE_SWAP,
            [MLX5_OPCODE_ATOMIC_MASKED_FA] = MLX5_MODEL_MASKED_FETCH_ADD,
        };
        model_count(object, others[wqe->opcode], 1);
    }
}

static bool is_signalled(const struct model_wqe *wqe)
{
    return wqe->flags & MLX5_WQE_CTRL_CQ_UPDATE;
}

/* The oldest WQE has succeeded. A result, if given, goes inside its CQE. */
void model_requester_complete(struct model_qp *qp, const struct model_wqe *wqe,
                              const uint8_t *result)
{
    struct model_send_queue *sq = &qp->sq;
    struct mlx5_cqe64 cqe = {
        .byte_cnt = htobe32(model_is_fetch(wqe->opcode) ? wqe->length : 0),
        .sop_drop_qpn = htobe32((uint32_t)wqe->opcode << 24),
        .wqe_counter = htobe16(sq->oldest),
        .op_own = MLX5_CQE_REQ << 4,
    };

    count(qp, wqe);
    sq->oldest += wqe->num_blocks;
    if (is_signalled(wqe)) {
        sq->reported = sq->oldest;
        model_count(&qp->object, MLX5_MODEL_SIGNALLED, 1);
        model_cq_push(qp->send_cq, qp, &cqe, result);
    }
}

static void complete_in_error(struct model_qp *qp, uint8_t syndrome)
{
    struct model_send_queue *sq = &qp->sq;
    const uint16_t index = sq->oldest;
    struct model_wqe wqe;

    model_wqe_decode(qp, index, &wqe);
    sq->reported = sq->oldest += wqe.num_blocks;
    model_cq_push_error(qp, MLX5_CQE_REQ_ERR, wqe.opcode, index, syndrome);
}

/* Fails the oldest WQE, and the QP with it. */
void model_requester_fail(struct model_qp *qp, struct model_fault fault)
{
    char what[32];

    snprintf(what, sizeof(what), "send WQE %u", qp->sq.oldest);
    model_qp_report(qp, what, fault);
    complete_in_error(qp, fault.syndrome);
    model_qp_enter_error(qp);
}

bool model_requester_flush(struct model_qp *qp)
{
    const bool any = qp->sq.oldest != qp->sq.posted;

    while (qp->sq.oldest != qp->sq.posted) {
        complete_in_error(qp, MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
    }
    return any;
}

/* Goes back to the oldest WQE. The responder drops whatever was sent after it. */
static void retry_at(struct model_qp *qp, uint64_t time_ns)
{
    struct model_send_queue *sq = &qp->sq;

    sq->next = sq->oldest;
    sq->next_psn = sq->oldest_psn;
    sq->next_offset = 0;
    sq->reads = 0;
    sq->resume_ns = time_ns;
    qp->attempt++;
    qp->busy = true;
}

/* The oldest WQE will get no answer. A timeout attribute of 0 waits for one for ever. */
void model_requester_time_out(struct model_qp *qp)
{
    const uint8_t exponent = qp->attr.timeout;

    model_count(&qp->object, MLX5_MODEL_TIMEOUT, 1);
    qp->sq.exhausted = qp->sq.timeouts++ == qp->attr.retry_cnt;
    retry_at(qp, exponent == 0 ? UINT64_MAX : model_now_ns() + (TIMEOUT_UNIT_NS << exponent));
}

/* Codes 1, 2, 3, 4, 5, 6... stand for 10, 20, 30, 40, 60, 80... microseconds, and 0 for 32. */
static uint64_t rnr_wait_ns(unsigned code)
{
    code = code ?: 32;
    uint64_t wait_ns = code == 1 ? 10000 : (10000ull + 5000 * (code % 2)) << (code / 2);
    return wait_ns < MIN_RNR_WAIT_NS ? MIN_RNR_WAIT_NS : wait_ns;
}

static void take_not_ready(struct model_qp *qp, uint8_t timer)
{
    model_count(&qp->object, MLX5_MODEL_RNR, 1);
    qp->sq.timeouts = 0;
    if (qp->sq.rnr_naks++ == qp->attr.rnr_retry && qp->attr.rnr_retry != RNR_RETRY_FOR_EVER) {
        model_requester_fail(qp, MODEL_FAULT(RNR_RETRY_EXC, "the peer has posted no receive"));
    } else {
        retry_at(qp, model_now_ns() + rnr_wait_ns(timer));
    }
}

static void take_result(struct model_qp *qp, const struct model_packet *answer)
{
    struct model_send_queue *sq = &qp->sq;
    struct model_pieces pieces = {0};
    struct model_wqe wqe;
    struct model_fault fault = model_wqe_decode(qp, sq->oldest, &wqe);
    const bool is_fetch = model_is_fetch(wqe.opcode);

    if (fault.syndrome == 0 && (wqe.opcode != answer->opcode || wqe.length != answer->length)) {
        fault = MODEL_FAULT(LOCAL_QP_OP, "it was changed before it had completed");
    }
    if (fault.syndrome == 0 && is_fetch) {
        fault = model_wqe_resolve(qp, &wqe, &pieces);
    }
    if (fault.syndrome != 0) {
        model_requester_fail(qp, fault);
        return;
    }

    const bool in_cqe = is_fetch && qp->scatters_results && is_signalled(&wqe) &&
                        model_cq_can_hold(qp->send_cq, wqe.length);
    if (!in_cqe) {
        model_pieces_write(&pieces, answer->offset, answer->payload, answer->size);
    }
    if (is_fetch && answer->offset + answer->size != wqe.length) {
        return;
    }

    sq->reads -= is_fetch;
    sq->oldest_psn = (sq->oldest_psn + 1) & MODEL_24_BITS;
    sq->timeouts = sq->rnr_naks = 0;

    /* An atomic's 8 bytes are in host order only in a buffer. In a CQE they are as on the wire. */
    const uint8_t *result = in_cqe ? answer->payload : NULL;
    uint64_t old;
    if (in_cqe && model_is_atomic(wqe.opcode) && wqe.length == sizeof(old)) {
        memcpy(&old, result, sizeof(old));
        old = htobe64(old);
        result = (const uint8_t *)&old;
    }
    model_requester_complete(qp, &wqe, result);
}

void model_requester_take_answer(const struct model_packet *answer)
{
    struct model_qp *qp = model_object_find(MODEL_QP, answer->source_qpn);

    if (qp == NULL || qp->state != IBV_QPS_RTS || answer->attempt != qp->attempt) {
        return;
    }

    switch (answer->kind) {
    case MODEL_RESULT:
        take_result(qp, answer);
        break;
    case MODEL_NOT_READY:
        take_not_ready(qp, answer->code);
        break;
    case MODEL_REFUSED:
        model_requester_fail(qp, (struct model_fault){answer->code, "the peer refused it"});
        break;
    default:
        model_requester_time_out(qp);
    }
}

void model_requester_lose_node(unsigned node)
{
    MODEL_FOR_EACH (model_qp, qp, MODEL_QP) {
        bool awaits_answer = qp->sq.oldest != qp->sq.next || qp->sq.next_offset != 0;
        if (qp->state == IBV_QPS_RTS && qp->attr.dest.dlid / MODEL_MAX_DEVICES == node &&
            awaits_answer) {
            model_requester_time_out(qp);
        }
    }
}
