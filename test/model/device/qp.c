/* Queue pairs: creation and destruction. qp_state.c has what happens in between. */
#include "command.h"
#include "queues.h"

#define KNOWN_FLAGS                                                                                \
    (MLX5_QP_FLAG_SCATTER_CQE | MLX5_QP_FLAG_ALLOW_SCATTER_CQE | MLX5_QP_FLAG_BFREG_INDEX)

static bool is_queue_size(uint32_t size)
{
    return size == 0 || (model_is_pow2(size) && size <= MODEL_MAX_QUEUE);
}

static int check_request(const struct ib_uverbs_ex_create_qp *request,
                         const struct mlx5_ib_create_qp *driver)
{
    if ((request->qp_type != IBV_QPT_RC && request->qp_type != IBV_QPT_UD) ||
        request->comp_mask != 0 || request->create_flags != 0 || (driver->flags & ~KNOWN_FLAGS)) {
        return EOPNOTSUPP;
    }
    if (!is_queue_size(driver->sq_wqe_count) || !is_queue_size(driver->rq_wqe_count) ||
        driver->rq_wqe_shift > (unsigned)__builtin_ctz(MODEL_MAX_RECV_WQE) ||
        ((driver->flags & MLX5_QP_FLAG_BFREG_INDEX) &&
         driver->bfreg_index >= MODEL_MAX_REGISTERS)) {
        return EINVAL;
    }
    return 0;
}

static bool find_parents(struct model_qp *qp, const struct ib_uverbs_ex_create_qp *request)
{
    const struct model_context *context = qp->object.context;

    qp->pd = model_object_owned(context, MODEL_PD, request->pd_handle);
    qp->send_cq = model_object_owned(context, MODEL_CQ, request->send_cq_handle);
    qp->recv_cq = model_object_owned(context, MODEL_CQ, request->recv_cq_handle);
    qp->srq = request->is_srq ? model_object_owned(context, MODEL_SRQ, request->srq_handle) : NULL;
    return qp->pd && qp->send_cq && qp->recv_cq && (qp->srq || !request->is_srq);
}

static void use_parents(struct model_qp *qp, int change)
{
    qp->pd->users += change;
    qp->send_cq->object.users += change;
    qp->recv_cq->object.users += change;
    if (qp->srq != NULL) {
        qp->srq->object.users += change;
    }
}

/* The buffer holds the receive ring and then the send ring. */
static void locate_rings(struct model_qp *qp, const struct mlx5_ib_create_qp *driver)
{
    const uint32_t *record = (const uint32_t *)driver->db_addr;

    qp->rq.entries = (uint8_t *)driver->buf_addr;
    qp->rq.record = &record[MLX5_RCV_DBR];
    qp->rq.size = driver->rq_wqe_count;
    qp->rq.stride = 1u << driver->rq_wqe_shift;
    qp->sq.ring = qp->rq.entries + (size_t)qp->rq.size * qp->rq.stride;
    qp->sq.record = &record[MLX5_SND_DBR];
    qp->sq.size = driver->sq_wqe_count;
}

int model_create_qp(const struct model_command *command)
{
    /* The old request is a response pointer and the start of the extended one. */
    const struct ib_uverbs_ex_create_qp *request =
        (const void *)((const uint64_t *)command->request + 1);
    const struct mlx5_ib_create_qp *driver = command->driver_request;
    struct mlx5_ib_create_qp_resp *driver_response = command->driver_response;
    int error = check_request(request, driver);

    if (error != 0) {
        return error;
    }

    struct model_qp *qp = model_object_new(command->context, MODEL_QP, sizeof(*qp));
    if (qp == NULL) {
        return ENOMEM;
    }
    if (!find_parents(qp, request)) {
        model_object_free(&qp->object);
        return EINVAL;
    }

    use_parents(qp, 1);
    locate_rings(qp, driver);
    qp->object.user_handle = request->user_handle;
    qp->type = request->qp_type;
    qp->state = IBV_QPS_RESET;
    qp->cap = (struct ibv_qp_cap){request->max_send_wr, request->max_recv_wr, request->max_send_sge,
                                  request->max_recv_sge, request->max_inline_data};
    qp->user_index = driver->uidx & MODEL_24_BITS;
    qp->signals_all = request->sq_sig_all;
    qp->scatters_receives = qp->type == IBV_QPT_RC && (driver->flags & MLX5_QP_FLAG_SCATTER_CQE);
    qp->scatters_results = qp->scatters_receives &&
                           (qp->signals_all || (driver->flags & MLX5_QP_FLAG_ALLOW_SCATTER_CQE));
    if (driver->flags & MLX5_QP_FLAG_BFREG_INDEX) {
        model_uar_attach_dynamic(qp, driver->bfreg_index);
    } else {
        driver_response->bfreg_index = model_uar_attach_static(qp);
    }
    model_count(&qp->object, MLX5_MODEL_QP, 1);

    *(struct ib_uverbs_create_qp_resp *)command->response = (struct ib_uverbs_create_qp_resp){
        .qp_handle = qp->object.id,
        .qpn = qp->object.id,
        .max_send_wr = qp->cap.max_send_wr,
        .max_recv_wr = qp->cap.max_recv_wr,
        .max_send_sge = qp->cap.max_send_sge,
        .max_recv_sge = qp->cap.max_recv_sge,
        .max_inline_data = qp->cap.max_inline_data,
    };
    return 0;
}

void model_qp_free(struct model_object *object)
{
    struct model_qp *qp = (struct model_qp *)object;

    model_landing_push_qp(qp);
    model_uar_detach(qp);
    use_parents(qp, -1);
    model_object_free(object);
}

int model_destroy_qp(const struct model_command *command)
{
    const struct ib_uverbs_destroy_qp *request = command->request;
    struct ib_uverbs_destroy_qp_resp *response = command->response;
    struct model_object *qp = model_object_owned(command->context, MODEL_QP, request->qp_handle);

    if (qp == NULL) {
        return EINVAL;
    }

    response->events_reported = model_events_withdraw(qp);
    model_qp_free(qp);
    return 0;
}
