/* Receive queues, shared or a QP's own: the SRQ commands, and taking and checking receive WQEs. */
#include "command.h"
#include "queues.h"

/* An SRQ entry begins with the link to the next. */
#define LINK_SIZE sizeof(struct mlx5_wqe_srq_next_seg)

int model_create_srq(const struct model_command *command)
{
    const struct ib_uverbs_create_srq *request = command->request;
    const struct mlx5_ib_create_srq *driver = command->driver_request;
    struct ib_uverbs_create_srq_resp *response = command->response;
    struct model_object *pd = model_object_owned(command->context, MODEL_PD, request->pd_handle);

    if (driver->flags != 0) {
        return EOPNOTSUPP;
    }
    if (pd == NULL || request->max_wr >= MODEL_MAX_QUEUE ||
        request->max_sge >= MODEL_MAX_RECV_WQE / MODEL_SEGMENT) {
        return EINVAL;
    }

    struct model_srq *srq = model_object_new(command->context, MODEL_SRQ, sizeof(*srq));
    if (srq == NULL) {
        return ENOMEM;
    }

    /* The request has no geometry: the kernel and libmlx5 each work out the same one. */
    srq->ring = (struct model_recv_ring){
        .entries = (uint8_t *)driver->buf_addr,
        .record = (uint32_t *)driver->db_addr,
        .size = model_round_up_pow2(request->max_wr + 1),
        .stride = model_round_up_pow2(LINK_SIZE + MODEL_SEGMENT * (request->max_sge ?: 1)),
    };
    srq->object.user_handle = request->user_handle;
    srq->pd = pd;
    pd->users++;

    response->srq_handle = response->srqn = srq->object.id;
    response->max_wr = srq->ring.size - 1;
    response->max_sge = request->max_sge;
    ((struct mlx5_ib_create_srq_resp *)command->driver_response)->srqn = srq->object.id;
    return 0;
}

int model_modify_srq(const struct model_command *command)
{
    const struct ib_uverbs_modify_srq *request = command->request;
    struct model_srq *srq = model_object_owned(command->context, MODEL_SRQ, request->srq_handle);

    if (srq == NULL || request->attr_mask != IBV_SRQ_LIMIT ||
        request->srq_limit >= srq->ring.size) {
        return EINVAL;
    }

    srq->limit = request->srq_limit;
    return 0;
}

int model_query_srq(const struct model_command *command)
{
    const struct ib_uverbs_query_srq *request = command->request;
    struct ib_uverbs_query_srq_resp *response = command->response;
    struct model_srq *srq = model_object_owned(command->context, MODEL_SRQ, request->srq_handle);

    if (srq == NULL) {
        return EINVAL;
    }

    response->max_wr = srq->ring.size - 1;
    response->max_sge = (srq->ring.stride - LINK_SIZE) / MODEL_SEGMENT;
    response->srq_limit = srq->limit;
    return 0;
}

void model_srq_free(struct model_object *object)
{
    ((struct model_srq *)object)->pd->users--;
    model_object_free(object);
}

int model_destroy_srq(const struct model_command *command)
{
    const struct ib_uverbs_destroy_srq *request = command->request;
    struct ib_uverbs_destroy_srq_resp *response = command->response;
    struct model_object *srq = model_object_owned(command->context, MODEL_SRQ, request->srq_handle);

    if (srq == NULL) {
        return EINVAL;
    }
    if (srq->users != 0) {
        return EBUSY;
    }

    response->events_reported = model_events_withdraw(srq);
    model_srq_free(srq);
    return 0;
}

static uint16_t num_posted(const struct model_recv_ring *ring)
{
    return ring->size == 0 ? 0 : model_read_record(ring->record) - ring->taken;
}

static void hold(struct model_receive *receive, uint16_t counter, const uint8_t *segments,
                 size_t size)
{
    receive->held = true;
    receive->counter = counter;
    receive->num_segments = size / MODEL_SEGMENT;
    memcpy(receive->segments, segments, size);
}

static void take_shared(struct model_srq *srq, struct model_receive *receive)
{
    const uint8_t *entry = srq->ring.entries + (size_t)srq->head * srq->ring.stride;

    hold(receive, srq->head, entry + LINK_SIZE, srq->ring.stride - LINK_SIZE);
    srq->head = be16toh(((const struct mlx5_wqe_srq_next_seg *)entry)->next_wqe_index);
    srq->ring.taken++;
    if (num_posted(&srq->ring) < srq->limit) {
        srq->limit = 0;
        model_event_raise(&srq->object, IBV_EVENT_SRQ_LIMIT_REACHED);
    }
}

/* Moves the next receive WQE into qp->receive. Fails if there is none, or if the QP breaks. */
bool model_receive_take(struct model_qp *qp)
{
    struct model_recv_ring *ring = qp->srq != NULL ? &qp->srq->ring : &qp->rq;
    const uint16_t posted = num_posted(ring);

    if (posted == 0) {
        return false;
    }

    if (posted > ring->size || (qp->srq != NULL && qp->srq->head >= ring->size)) {
        if (qp->state != IBV_QPS_ERR) {
            model_qp_report(qp, "receive queue",
                            MODEL_FAULT(LOCAL_QP_OP, "its record or a link is beyond the ring"));
            model_event_raise(&qp->object, IBV_EVENT_QP_FATAL);
            model_qp_enter_error(qp);
        }
        return false;
    }

    if (qp->srq != NULL) {
        take_shared(qp->srq, &qp->receive);
    } else {
        hold(&qp->receive, ring->taken,
             ring->entries + (size_t)(ring->taken % ring->size) * ring->stride, ring->stride);
        ring->taken++;
    }
    return true;
}

/* Finds where the held WQE puts a message. Like hardware, it checks only what the message uses. */
struct model_fault model_receive_resolve(const struct model_qp *qp, uint32_t length,
                                         struct model_pieces *pieces)
{
    const struct model_object *pd = qp->srq != NULL ? qp->srq->pd : qp->pd;

    pieces->count = 0;
    for (unsigned i = 0; length != 0; i++) {
        const struct mlx5_wqe_data_seg *segment = &qp->receive.segments[i];
        if (i == qp->receive.num_segments || be32toh(segment->lkey) == MLX5_INVALID_LKEY) {
            return MODEL_FAULT(LOCAL_LENGTH, "the message is longer than the receive buffer");
        }

        uint32_t part = model_min(length, model_segment_length(segment));
        const char *why =
            model_pieces_add_keyed(pieces, pd, be32toh(segment->lkey), be64toh(segment->addr), part,
                                   IBV_ACCESS_LOCAL_WRITE);
        if (why != NULL) {
            return MODEL_FAULT(LOCAL_PROT, why);
        }
        length -= part;
    }
    return MODEL_OK;
}

void model_receive_fail(struct model_qp *qp, uint8_t syndrome)
{
    qp->receive.held = false;
    model_cq_push_error(qp, MLX5_CQE_RESP_ERR, 0, qp->receive.counter, syndrome);
}

/* An SRQ's WQEs are left for other QPs, apart from one that this QP had begun to fill. */
bool model_receive_flush(struct model_qp *qp)
{
    bool flushed = false;

    while (qp->receive.held || (qp->srq == NULL && model_receive_take(qp))) {
        model_receive_fail(qp, MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
        flushed = true;
    }
    return flushed;
}
