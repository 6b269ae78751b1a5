/* The life of a queue pair: which changes of state are allowed, and with which attributes. */
#include "command.h"
#include "queues.h"

struct attributes {
    unsigned required, optional;
};

#define RC_INIT (IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
#define UD_INIT (IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)
#define RC_RTR                                                                                     \
    (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |   \
     IBV_QP_MIN_RNR_TIMER)
#define RC_RTS                                                                                     \
    (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
#define RC_LIVE (IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER)
#define UD_LIVE (IBV_QP_CUR_STATE | IBV_QP_QKEY)

/* Besides these, any state leads to RESET, and any but RESET to ERR, with no attributes. */
static const struct transition {
    enum ibv_qp_state from, to;
    struct attributes rc, ud;
} transitions[] = {
    {IBV_QPS_RESET, IBV_QPS_INIT, {RC_INIT, 0}, {UD_INIT, 0}},
    {IBV_QPS_INIT, IBV_QPS_INIT, {0, RC_INIT}, {0, UD_INIT}},
    {IBV_QPS_INIT,
     IBV_QPS_RTR,
     {RC_RTR, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
     {0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY}},
    {IBV_QPS_RTR, IBV_QPS_RTS, {RC_RTS, RC_LIVE}, {IBV_QP_SQ_PSN, UD_LIVE}},
    {IBV_QPS_RTS, IBV_QPS_RTS, {0, RC_LIVE}, {0, UD_LIVE}},
};

static bool is_allowed(const struct model_qp *qp, enum ibv_qp_state to, unsigned mask)
{
    if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && qp->state != IBV_QPS_RESET)) {
        return mask == 0;
    }

    for (size_t i = 0; i < sizeof(transitions) / sizeof(transitions[0]); i++) {
        const struct transition *rule = &transitions[i];
        if (rule->from == qp->state && rule->to == to) {
            const struct attributes *set = qp->type == IBV_QPT_RC ? &rule->rc : &rule->ud;
            return (mask & ~set->optional) == set->required;
        }
    }
    return false;
}

static void merge(struct ib_uverbs_modify_qp *attr, const struct ib_uverbs_modify_qp *request)
{
#define MERGE(bit, field)                                                                          \
    (attr->field = request->attr_mask & IBV_QP_##bit ? request->field : attr->field)
    MERGE(ACCESS_FLAGS, qp_access_flags);
    MERGE(PKEY_INDEX, pkey_index);
    MERGE(PORT, port_num);
    MERGE(QKEY, qkey);
    MERGE(AV, dest);
    MERGE(PATH_MTU, path_mtu);
    MERGE(TIMEOUT, timeout);
    MERGE(RETRY_CNT, retry_cnt);
    MERGE(RNR_RETRY, rnr_retry);
    MERGE(RQ_PSN, rq_psn);
    MERGE(MAX_QP_RD_ATOMIC, max_rd_atomic);
    MERGE(MIN_RNR_TIMER, min_rnr_timer);
    MERGE(SQ_PSN, sq_psn);
    MERGE(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
    MERGE(DEST_QPN, dest_qp_num);
#undef MERGE
}

static bool is_in_range(const struct ib_uverbs_modify_qp *attr, unsigned mask)
{
    const struct ib_uverbs_qp_dest *path = &attr->dest;

    if ((mask & IBV_QP_AV) && (path->port_num != 1 || (path->is_global && path->sgid_index != 0) ||
                               attr->path_mtu < IBV_MTU_256 || attr->path_mtu > IBV_MTU_4096)) {
        return false;
    }
    return (!(mask & IBV_QP_PORT) || attr->port_num == 1) && attr->pkey_index == 0 &&
           attr->max_rd_atomic <= MODEL_MAX_READS && attr->max_dest_rd_atomic <= MODEL_MAX_READS &&
           attr->timeout < 32 && attr->min_rnr_timer < 32 && attr->retry_cnt < 8 &&
           attr->rnr_retry < 8 && attr->dest_qp_num <= MODEL_24_BITS;
}

/* Whatever was queued is forgotten, with no CQE. */
static void reset(struct model_qp *qp)
{
    qp->attr = (struct ib_uverbs_modify_qp){0};
    qp->sq = (struct model_send_queue){
        .ring = qp->sq.ring, .record = qp->sq.record, .size = qp->sq.size};
    qp->attempt++;
    qp->rq.taken = 0;
    qp->receive.held = false;
    qp->expected_offset = 0;
    qp->established = false;
}

void model_qp_report(const struct model_qp *qp, const char *what, struct model_fault fault)
{
    model_log("QP 0x%x, %s: %s (syndrome 0x%02x)", qp->object.id, what, fault.why, fault.syndrome);
    model_count(&qp->object, MLX5_MODEL_ERROR, 1);
}

void model_qp_enter_error(struct model_qp *qp)
{
    if (qp->state == IBV_QPS_ERR) {
        return;
    }

    model_landing_push_qp(qp);
    qp->state = IBV_QPS_ERR;
    qp->busy = true; /* the next pass flushes its queues */
    if (qp->srq != NULL) {
        model_receive_flush(qp);
        model_event_raise(&qp->object, IBV_EVENT_QP_LAST_WQE_REACHED);
    }
}

int model_modify_qp(const struct model_command *command)
{
    const struct ib_uverbs_modify_qp *request = command->request;
    struct model_qp *qp = model_object_owned(command->context, MODEL_QP, request->qp_handle);

    if (qp == NULL) {
        return EINVAL;
    }

    const unsigned mask = request->attr_mask & ~IBV_QP_STATE;
    const enum ibv_qp_state to = request->attr_mask & IBV_QP_STATE ? request->qp_state : qp->state;
    struct ib_uverbs_modify_qp attr = qp->attr;
    merge(&attr, request);
    if (!is_allowed(qp, to, mask) || !is_in_range(&attr, mask)) {
        model_log("QP 0x%x: refused to go from state %d to %d with attributes 0x%x", qp->object.id,
                  qp->state, to, mask);
        return EINVAL;
    }

    qp->attr = attr;
    if (mask & IBV_QP_RQ_PSN) {
        qp->expected_psn = attr.rq_psn & MODEL_24_BITS;
    }
    if (mask & IBV_QP_SQ_PSN) {
        qp->sq.oldest_psn = qp->sq.next_psn = attr.sq_psn & MODEL_24_BITS;
    }

    if (to == IBV_QPS_RESET) {
        reset(qp);
    } else if (to == IBV_QPS_ERR) {
        model_qp_enter_error(qp);
    }
    qp->state = to;
    return 0;
}

int model_query_qp(const struct model_command *command)
{
    const struct ib_uverbs_query_qp *request = command->request;
    const struct model_qp *qp = model_object_owned(command->context, MODEL_QP, request->qp_handle);

    if (qp == NULL) {
        return EINVAL;
    }

    *(struct ib_uverbs_query_qp_resp *)command->response = (struct ib_uverbs_query_qp_resp){
        .dest = qp->attr.dest,
        .max_send_wr = qp->cap.max_send_wr,
        .max_recv_wr = qp->cap.max_recv_wr,
        .max_send_sge = qp->cap.max_send_sge,
        .max_recv_sge = qp->cap.max_recv_sge,
        .max_inline_data = qp->cap.max_inline_data,
        .qkey = qp->attr.qkey,
        .rq_psn = qp->expected_psn,
        .sq_psn = qp->sq.next_psn,
        .dest_qp_num = qp->attr.dest_qp_num,
        .qp_access_flags = qp->attr.qp_access_flags,
        .qp_state = qp->state,
        .cur_qp_state = qp->state,
        .path_mtu = qp->attr.path_mtu,
        .max_rd_atomic = qp->attr.max_rd_atomic,
        .max_dest_rd_atomic = qp->attr.max_dest_rd_atomic,
        .min_rnr_timer = qp->attr.min_rnr_timer,
        .port_num = qp->attr.port_num,
        .timeout = qp->attr.timeout,
        .retry_cnt = qp->attr.retry_cnt,
        .rnr_retry = qp->attr.rnr_retry,
        .sq_sig_all = qp->signals_all,
    };
    return 0;
}
