/* Completion queues: their commands, the writing of CQEs, overrun and arming. */
#include "command.h"
#include "queues.h"

#include <stddef.h>

enum {
    RECORD_CONSUMED,
    RECORD_ARM
};

/* No driver writes this, so any arm request shows as a change, even a repeated one. */
#define NO_ARM_REQUEST UINT32_MAX

#define CQE_SIZE sizeof(struct mlx5_cqe64)

int model_create_cq(const struct model_command *command)
{
    /* The old request is a response pointer and the start of the extended one. */
    const struct ib_uverbs_ex_create_cq *request =
        (const void *)((const uint64_t *)command->request + 1);
    const struct mlx5_ib_create_cq *driver = command->driver_request;
    struct ib_uverbs_create_cq_resp *response = command->response;
    struct model_channel *channel = model_channel_of(request->comp_channel);
    const uint32_t size = request->cqe + 1;

    if (driver->cqe_comp_en || (request->flags & ~IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN)) {
        return EOPNOTSUPP;
    }
    if (!model_is_pow2(size) || size > MODEL_MAX_CQES || request->comp_vector != 0 ||
        (driver->cqe_size != CQE_SIZE && driver->cqe_size != 2 * CQE_SIZE) ||
        (request->comp_channel >= 0 && channel == NULL)) {
        return EINVAL;
    }

    struct model_cq *cq = model_object_new(command->context, MODEL_CQ, sizeof(*cq));
    if (cq == NULL) {
        return ENOMEM;
    }

    cq->object.user_handle = request->user_handle;
    cq->ring = (uint8_t *)driver->buf_addr;
    cq->record = (uint32_t *)driver->db_addr;
    cq->size = size;
    cq->entry_size = driver->cqe_size;
    cq->ignores_overrun = request->flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN;
    cq->channel = channel;
    if (channel != NULL) {
        channel->object.users++;
        cq->record[RECORD_ARM] = NO_ARM_REQUEST;
    }

    response->cq_handle = cq->object.id;
    response->cqe = size - 1;
    ((struct mlx5_ib_create_cq_resp *)command->driver_response)->cqn = cq->object.id;
    return 0;
}

void model_cq_free(struct model_object *object)
{
    struct model_cq *cq = (struct model_cq *)object;

    if (cq->channel != NULL) {
        model_channel_release(cq->channel);
    }
    model_object_free(object);
}

int model_destroy_cq(const struct model_command *command)
{
    const struct ib_uverbs_destroy_cq *request = command->request;
    struct ib_uverbs_destroy_cq_resp *response = command->response;
    struct model_cq *cq = model_object_owned(command->context, MODEL_CQ, request->cq_handle);

    if (cq == NULL) {
        return EINVAL;
    }
    if (cq->object.users != 0) {
        return EBUSY;
    }

    response->comp_events_reported = model_events_withdraw_completions(cq);
    response->async_events_reported = model_events_withdraw(&cq->object);
    model_cq_free(&cq->object);
    return 0;
}

/* Whether a payload of this length travels inside a CQE, on a QP that allows it. */
bool model_cq_can_hold(const struct model_cq *cq, uint32_t length)
{
    return length != 0 && length <= cq->entry_size / 2;
}

static uint32_t entries_since(const struct model_cq *cq, uint32_t position)
{
    return (cq->produced - position) & MODEL_24_BITS;
}

/* An overrun CQ is dead for good, and takes its QPs with it when they next progress. */
static bool is_overrun(struct model_cq *cq)
{
    if (cq->overrun || cq->ignores_overrun ||
        entries_since(cq, model_read_record(&cq->record[RECORD_CONSUMED])) < cq->size) {
        return cq->overrun;
    }

    model_log("CQ 0x%x: overrun of its %u entries", cq->object.id, cq->size);
    model_count(&cq->object, MLX5_MODEL_ERROR, 1);
    model_event_raise(&cq->object, IBV_EVENT_CQ_ERR);
    MODEL_FOR_EACH (model_qp, qp, MODEL_QP) {
        qp->busy |= qp->send_cq == cq || qp->recv_cq == cq;
    }
    return cq->overrun = true;
}

/* Adds the QP's identity, the owner bit and any payload (of byte_cnt bytes) to the caller's CQE. */
void model_cq_push(struct model_cq *cq, const struct model_qp *qp, struct mlx5_cqe64 *cqe,
                   const uint8_t *payload)
{
    if (is_overrun(cq)) {
        return;
    }

    uint8_t *entry = cq->ring + (size_t)(cq->produced % cq->size) * cq->entry_size;
    struct mlx5_cqe64 *slot = (struct mlx5_cqe64 *)(entry + cq->entry_size - CQE_SIZE);

    if (payload != NULL) {
        uint32_t length = be32toh(cqe->byte_cnt);
        bool is_short = length <= CQE_SIZE / 2;
        memcpy(is_short ? (uint8_t *)cqe : entry, payload, length);
        cqe->op_own |= is_short ? MLX5_INLINE_SCATTER_32 : MLX5_INLINE_SCATTER_64;
        model_count(&cq->object, MLX5_MODEL_CQE_SCATTER, 1);
    }

    cqe->srqn_uidx = htobe32(qp->user_index);
    cqe->sop_drop_qpn |= htobe32(qp->object.id);
    cqe->op_own |= cq->produced / cq->size & MLX5_CQE_OWNER_MASK;
    memcpy(slot, cqe, offsetof(struct mlx5_cqe64, op_own));
    /* Pairs with the barrier that a driver puts after reading the owner bit. */
    __atomic_store_n(&slot->op_own, cqe->op_own, __ATOMIC_RELEASE);
    cq->produced++;

    bool solicited =
        (cqe->op_own & MODEL_CQE_SOLICITED) || mlx5dv_get_cqe_opcode(cqe) >= MLX5_CQE_REQ_ERR;
    if (solicited) {
        cq->solicited = cq->produced;
    }
    if (cq->armed == MODEL_ARMED || (cq->armed == MODEL_ARMED_SOLICITED && solicited)) {
        model_event_raise_completion(cq);
    }
}

void model_cq_push_error(const struct model_qp *qp, uint8_t cqe_opcode, uint8_t wqe_opcode,
                         uint16_t counter, uint8_t syndrome)
{
    union {
        struct mlx5_err_cqe error;
        struct mlx5_cqe64 plain;
    } cqe = {.error = {.syndrome = syndrome,
                       .s_wqe_opcode_qpn = htobe32((uint32_t)wqe_opcode << 24),
                       .wqe_counter = htobe16(counter),
                       .op_own = cqe_opcode << 4}};

    model_count(&qp->object, MLX5_MODEL_FLUSHED, syndrome == MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
    model_cq_push(cqe_opcode == MLX5_CQE_REQ_ERR ? qp->send_cq : qp->recv_cq, qp, &cqe.plain, NULL);
}

static void arm(struct model_cq *cq, uint32_t request)
{
    const uint32_t unread = entries_since(cq, request);

    if (!(request & MLX5_CQ_DB_REQ_NOT_SOL)) {
        cq->armed = MODEL_ARMED;
    } else if (cq->armed == MODEL_DISARMED) {
        cq->armed = MODEL_ARMED_SOLICITED;
    }

    if (cq->armed == MODEL_ARMED ? unread != 0 : entries_since(cq, cq->solicited) < unread) {
        model_event_raise_completion(cq);
    }
}

/* All CQs share one arming register, where requests hide each other, so watch the records. */
bool model_cqs_watch_arming(void)
{
    bool found = false;

    MODEL_FOR_EACH (model_cq, cq, MODEL_CQ) {
        uint32_t *word = &cq->record[RECORD_ARM];
        if (cq->channel != NULL && model_read_record(word) != NO_ARM_REQUEST) {
            arm(cq, be32toh(__atomic_exchange_n(word, NO_ARM_REQUEST, __ATOMIC_ACQ_REL)));
            found = true;
        }
    }
    return found;
}
