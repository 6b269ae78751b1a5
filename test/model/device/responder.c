/*
 * The responder: checks each arriving packet against its QP and keys, moves its data, and answers.
 *
 * Data is placed before the answer arrives, though a write may show later (landing.c). The answer
 * is sent before the CQE, so a receiver that exits on its CQE has answered.
 */
#include "engine.h"

#define CQE_HAS_GRH (1u << 28)

/* A request in hand, with the room that is reserved for its next answer. */
struct exchange {
    struct model_link *link;
    struct model_packet *request, *answer;
    struct model_qp *qp;
    uint64_t due_ns; /* of the answer */
};

static struct model_qp *find_target(const struct model_packet *packet, enum ibv_qp_type type)
{
    struct model_qp *qp = model_object_find(MODEL_QP, packet->target_qpn);

    if (qp == NULL || qp->type != type || (qp->state != IBV_QPS_RTR && qp->state != IBV_QPS_RTS)) {
        return NULL;
    }

    const struct model_device *device = model_qp_device(qp);
    if (model_device_is_cut_off(device) || model_fabric_lid(device) != packet->target_lid ||
        (packet->global && !model_device_has_gid(device, packet->target_gid))) {
        return NULL;
    }
    return qp;
}

static void complete_receive(struct model_qp *qp, const struct model_packet *packet, bool in_cqe)
{
    const uint8_t opcode = packet->opcode == MLX5_OPCODE_SEND       ? MLX5_CQE_RESP_SEND
                           : packet->opcode == MLX5_OPCODE_SEND_IMM ? MLX5_CQE_RESP_SEND_IMM
                                                                    : MLX5_CQE_RESP_WR_IMM;
    const bool has_grh = packet->global && qp->type == IBV_QPT_UD;
    struct mlx5_cqe64 cqe = {
        .slid = htobe16(packet->source_lid),
        .flags_rqpn = htobe32((has_grh ? CQE_HAS_GRH : 0) | (packet->service_level & 0xf) << 24 |
                              packet->source_qpn),
        .imm_inval_pkey = opcode == MLX5_CQE_RESP_SEND ? 0 : packet->immediate,
        .byte_cnt = htobe32(packet->length),
        .wqe_counter = htobe16(qp->receive.counter),
        .op_own = opcode << 4 | (packet->solicited ? MODEL_CQE_SOLICITED : 0),
    };

    qp->receive.held = false;
    model_count(&qp->object, MLX5_MODEL_RECEIVE, 1);
    model_cq_push(qp->recv_cq, qp, &cqe, in_cqe ? packet->payload : NULL);
}

static void fail_receive(struct model_qp *qp, struct model_fault fault)
{
    model_qp_report(qp, "receive WQE", fault);
    model_receive_fail(qp, fault.syndrome);
    model_qp_enter_error(qp);
}

static void serve_datagram(const struct model_packet *packet)
{
    struct model_qp *qp = find_target(packet, IBV_QPT_UD);
    struct model_pieces pieces;

    if (qp == NULL || packet->key != qp->attr.qkey || !model_receive_take(qp)) {
        model_devices[packet->target_lid % MODEL_MAX_DEVICES].counts[MLX5_MODEL_DATAGRAM_LOST]++;
        return;
    }

    struct model_fault fault = model_receive_resolve(qp, packet->length, &pieces);
    if (fault.syndrome != 0) {
        fail_receive(qp, fault);
        return;
    }

    const uint32_t start = packet->global ? 0 : MODEL_GRH_SIZE;
    model_pieces_write(&pieces, start, packet->payload + start, packet->length - start);
    complete_receive(qp, packet, false);
}

/* An answer repeats its request's header. The caller has put any payload in place. */
static void answer(struct exchange *exchange, enum model_packet_kind kind, uint8_t code,
                   uint32_t size)
{
    *exchange->answer = *exchange->request;
    exchange->answer->kind = kind;
    exchange->answer->code = code;
    exchange->answer->size = size;
    exchange->answer->due_ns = exchange->due_ns;
    model_link_send(exchange->link, exchange->answer);
}

/* A refused request breaks the QPs at both ends. */
static void refuse(struct exchange *exchange, struct model_fault fault)
{
    struct model_qp *qp = exchange->qp;

    model_qp_report(qp, "request from the peer", fault);
    model_event_raise(&qp->object, fault.syndrome == MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR
                                       ? IBV_EVENT_QP_ACCESS_ERR
                                       : IBV_EVENT_QP_REQ_ERR);
    model_qp_enter_error(qp);
    answer(exchange, MODEL_REFUSED, fault.syndrome, 0);
}

static void expect_next_message(struct model_qp *qp)
{
    qp->expected_psn = (qp->expected_psn + 1) & MODEL_24_BITS;
    qp->expected_offset = 0;
}

static struct model_fault check_path(const struct model_qp *qp, const struct model_packet *request)
{
    const uint32_t smaller_mtu = 128u << model_min(request->path_mtu, qp->attr.path_mtu);

    if (request->path_mtu != qp->attr.path_mtu && request->length > smaller_mtu) {
        return MODEL_FAULT(REMOTE_INVAL_REQ, "the two QPs have different path MTUs");
    }
    return MODEL_OK;
}

/* Finds the memory that a write, read or atomic names. It may be deregistered at any packet. */
static struct model_fault resolve_remote(const struct model_qp *qp,
                                         const struct model_packet *request,
                                         struct model_pieces *pieces)
{
    const unsigned right = model_is_write(request->opcode)    ? IBV_ACCESS_REMOTE_WRITE
                           : model_is_atomic(request->opcode) ? IBV_ACCESS_REMOTE_ATOMIC
                                                              : IBV_ACCESS_REMOTE_READ;
    const unsigned max_reads = qp->attr.max_dest_rd_atomic;

    if (model_is_atomic(request->opcode) && qp->object.context->atomics == IBV_ATOMIC_NONE) {
        return MODEL_FAULT(REMOTE_INVAL_REQ, "the device has no atomics");
    }
    if (!(qp->attr.qp_access_flags & right)) {
        return MODEL_FAULT(REMOTE_INVAL_REQ, "the QP lacks the access right");
    }
    if (model_is_fetch(request->opcode) &&
        (max_reads == 0 || request->reads > model_round_up_pow2(max_reads))) {
        return MODEL_FAULT(REMOTE_INVAL_REQ, "too many reads and atomics are in flight");
    }
    if (model_is_atomic(request->opcode) && request->address % request->length != 0) {
        return MODEL_FAULT(REMOTE_INVAL_REQ, "the atomic is misaligned");
    }

    const char *why = request->length == 0
                          ? NULL
                          : model_pieces_add_keyed(pieces, qp->pd, request->key, request->address,
                                                   request->length, right);
    return why == NULL ? MODEL_OK : MODEL_FAULT(REMOTE_ACCESS, why);
}

/* A send or a write. For a write, the pieces are already resolved. */
static void serve_data(struct exchange *exchange, struct model_pieces *pieces)
{
    const struct model_packet *request = exchange->request;
    struct model_qp *qp = exchange->qp;
    const bool is_send = model_is_send(request->opcode);
    const bool needs_receive = request->opcode != MLX5_OPCODE_RDMA_WRITE;

    if (needs_receive && !qp->receive.held && !model_receive_take(qp)) {
        answer(exchange, MODEL_NOT_READY, qp->attr.min_rnr_timer, 0);
        return;
    }

    struct model_fault fault =
        is_send ? model_receive_resolve(qp, request->length, pieces) : MODEL_OK;
    if (fault.syndrome != 0) {
        answer(exchange, MODEL_REFUSED,
               fault.syndrome == MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR
                   ? MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR
                   : MLX5_CQE_SYNDROME_REMOTE_OP_ERR,
               0);
        fail_receive(qp, fault);
        return;
    }

    const bool in_cqe =
        is_send && qp->scatters_receives && model_cq_can_hold(qp->recv_cq, request->length);
    if (needs_receive) {
        model_landing_push_qp(qp);
        model_pieces_write(pieces, request->offset, request->payload, in_cqe ? 0 : request->size);
    } else if (pieces->count != 0) {
        exchange->due_ns = model_landing_write(qp, pieces->piece[0].start + request->offset,
                                               request->payload, request->size);
    }

    qp->expected_offset = request->offset + request->size;
    if (qp->expected_offset == request->length) {
        expect_next_message(qp);
        answer(exchange, MODEL_RESULT, 0, 0);
        if (needs_receive) {
            complete_receive(qp, request, in_cqe);
        }
    }
}

/* A long read keeps its place in the request's offset while the link is full. */
static bool serve_read(struct exchange *exchange, const struct model_pieces *pieces)
{
    struct model_packet *request = exchange->request;

    if (request->length != 0) {
        model_landing_push_placed(model_qp_device(exchange->qp));
    }
    do {
        uint32_t size = model_min(request->length - request->offset, MODEL_MAX_PAYLOAD);
        model_pieces_read(pieces, request->offset, exchange->answer->payload, size);
        answer(exchange, MODEL_RESULT, 0, size);
        exchange->qp->expected_offset = request->offset += size;
        if (request->offset == request->length) {
            expect_next_message(exchange->qp);
            return true;
        }
        exchange->answer = model_link_reserve(exchange->link);
    } while (exchange->answer != NULL);
    return false;
}

static bool is_expected(const struct model_qp *qp, const struct model_packet *request)
{
    /* A retry starts its message again, even if part of it had arrived. */
    return request->source_lid == qp->attr.dest.dlid &&
           request->source_qpn == qp->attr.dest_qp_num && request->psn == qp->expected_psn &&
           (request->offset == qp->expected_offset || request->offset == 0);
}

static bool serve_request(struct exchange *exchange)
{
    const struct model_packet *request = exchange->request;
    struct model_qp *qp = exchange->qp;
    struct model_pieces pieces;

    if (qp->state == IBV_QPS_RTR && !qp->established) {
        qp->established = true;
        model_event_raise(&qp->object, IBV_EVENT_COMM_EST);
    }

    pieces.count = 0;
    struct model_fault fault = check_path(qp, request);
    if (fault.syndrome == 0 && !model_is_send(request->opcode)) {
        fault = resolve_remote(qp, request, &pieces);
    }

    if (fault.syndrome != 0) {
        refuse(exchange, fault);
    } else if (request->opcode == MLX5_OPCODE_RDMA_READ) {
        return serve_read(exchange, &pieces);
    } else if (model_is_atomic(request->opcode)) {
        model_landing_push_qp(qp);
        model_atomic_execute(request, pieces.piece[0].start, exchange->answer->payload,
                             qp->object.context->atomics == IBV_ATOMIC_GLOB);
        expect_next_message(qp);
        answer(exchange, MODEL_RESULT, 0, request->length);
    } else {
        serve_data(exchange, &pieces);
    }
    return true;
}

bool model_responder_serve(struct model_link *link, struct model_packet *packet)
{
    if (packet->kind == MODEL_DATAGRAM) {
        serve_datagram(packet);
        return true;
    }

    struct exchange exchange = {link, packet, model_link_reserve(link),
                                find_target(packet, IBV_QPT_RC), 0};
    if (exchange.answer == NULL) {
        return false;
    }
    if (exchange.qp != NULL && is_expected(exchange.qp, packet)) {
        return serve_request(&exchange);
    }

    answer(&exchange, MODEL_DROPPED, 0, 0);
    return true;
}
