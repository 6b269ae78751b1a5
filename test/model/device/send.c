/* The first half of the requester: turns posted WQEs into packets. retire.c has the second. */
#include "engine.h"

#define PACKETS_PER_TURN 256        /* so that one QP does not starve the others */
#define QKEY_USE_OWN     (1u << 31) /* in a WQE, this stands for the QP's key */
#define NEXT_HEADER_IBA  0x1b

/* The top three bits of a WQE's flags. Mode 1 concerns only WQEs that the model lacks. */
enum {
    FENCE_READS = 2,
    FENCE_STRONG_ORDER = 3,
    FENCE_SMALL_AND_READS = 4
};

/* Called for every QP on a page whose doorbell rang. */
void model_requester_read_record(struct model_qp *qp)
{
    struct model_send_queue *sq = &qp->sq;

    /* The driver clears the record only after the QP has been reset. */
    if (qp->state == IBV_QPS_RESET || sq->size == 0) {
        return;
    }

    const uint16_t posted = model_read_record(sq->record);
    if (posted == sq->posted) {
        return;
    }

    /* Only a CQE frees blocks, so a driver that goes further has overwritten WQEs, or may have. */
    const uint16_t in_use = posted - sq->reported;
    const bool overrun = in_use > sq->size || in_use < (uint16_t)(sq->posted - sq->reported);
    sq->posted = posted;
    qp->busy = true;
    if (overrun) {
        model_requester_fail(qp, MODEL_FAULT(LOCAL_QP_OP, "the send queue is overrun"));
        sq->reported = sq->oldest = posted;
    } else if (qp->state != IBV_QPS_RTS && qp->state != IBV_QPS_ERR) {
        model_requester_fail(qp, MODEL_FAULT(LOCAL_QP_OP, "the QP is not ready to send"));
    }
}

static struct model_link *route(const struct model_qp *qp, uint16_t lid)
{
    return model_device_is_cut_off(model_qp_device(qp)) ? NULL : model_fabric_route(lid);
}

static struct model_packet start_packet(const struct model_qp *qp, const struct model_wqe *wqe)
{
    return (struct model_packet){
        .opcode = wqe->opcode,
        .solicited = wqe->flags & MLX5_WQE_CTRL_SOLICITED,
        .source_lid = model_fabric_lid(model_qp_device(qp)),
        .source_qpn = qp->object.id,
        .immediate = wqe->control.imm,
    };
}

static void add_grh(const struct model_qp *qp, const struct model_wqe *wqe,
                    struct model_packet *packet)
{
    struct ibv_grh grh = {
        .version_tclass_flow = htobe32(6u << 28 | wqe->path->tclass << 20 |
                                       (be32toh(wqe->path->grh_gid_fl) & 0xfffff)),
        .paylen = htobe16(wqe->length),
        .next_hdr = NEXT_HEADER_IBA,
        .hop_limit = wqe->path->hop_limit,
        .sgid.global = {htobe64(MODEL_GID_PREFIX), htobe64(model_qp_device(qp)->guid)},
    };

    memcpy(grh.dgid.raw, wqe->path->rgid, sizeof(grh.dgid));
    memcpy(packet->target_gid, wqe->path->rgid, sizeof(packet->target_gid));
    memcpy(packet->payload, &grh, sizeof(grh));
    packet->global = true;
}

/* A datagram succeeds as soon as it has left, whether or not anybody is there. */
static bool send_datagram(struct model_qp *qp, const struct model_wqe *wqe,
                          const struct model_pieces *pieces)
{
    const uint32_t qkey = be32toh(wqe->path->key.qkey.qkey);
    struct model_link *link = route(qp, be16toh(wqe->path->rlid));
    struct model_packet *packet = link == NULL ? NULL : model_link_reserve(link);

    if (link != NULL && packet == NULL) {
        return false;
    }

    if (model_control_loses_datagram() || link == NULL) {
        model_count(&qp->object, MLX5_MODEL_DATAGRAM_LOST, 1);
    } else {
        *packet = start_packet(qp, wqe);
        packet->kind = MODEL_DATAGRAM;
        packet->target_lid = be16toh(wqe->path->rlid);
        packet->target_qpn = be32toh(wqe->path->dqp_dct) & MODEL_24_BITS;
        packet->service_level = wqe->path->stat_rate_sl & 0xf;
        packet->key = qkey & QKEY_USE_OWN ? qp->attr.qkey : qkey;
        packet->length = packet->size = MODEL_GRH_SIZE + wqe->length;
        if (wqe->is_global) {
            add_grh(qp, wqe, packet);
        }
        model_pieces_read(pieces, 0, packet->payload + MODEL_GRH_SIZE, wqe->length);
        model_link_send(link, packet);
    }

    qp->sq.next += wqe->num_blocks;
    model_requester_complete(qp, wqe, NULL);
    return true;
}

static bool send_request(struct model_qp *qp, const struct model_wqe *wqe,
                         const struct model_pieces *pieces)
{
    struct model_send_queue *sq = &qp->sq;
    const bool is_fetch = model_is_fetch(wqe->opcode);
    struct model_link *link = route(qp, qp->attr.dest.dlid);

    if (link == NULL) {
        /* What is in flight is answered first: a retry must not repeat it. */
        if (sq->oldest == sq->next) {
            model_requester_time_out(qp);
        }
        return false;
    }

    struct model_packet *packet = model_link_reserve(link);
    if (packet == NULL) {
        return false;
    }

    sq->reads += is_fetch;
    *packet = start_packet(qp, wqe);
    packet->kind = MODEL_REQUEST;
    packet->target_lid = qp->attr.dest.dlid;
    packet->target_qpn = qp->attr.dest_qp_num;
    packet->global = qp->attr.dest.is_global;
    memcpy(packet->target_gid, qp->attr.dest.dgid, sizeof(packet->target_gid));
    packet->service_level = qp->attr.dest.sl;
    packet->path_mtu = qp->attr.path_mtu;
    packet->psn = sq->next_psn;
    packet->attempt = qp->attempt;
    packet->reads = sq->reads;
    packet->key = wqe->rkey;
    packet->address = wqe->remote_address;
    packet->atomic = wqe->atomic;
    packet->length = wqe->length;
    packet->offset = sq->next_offset;
    packet->size = is_fetch ? 0 : model_min(wqe->length - sq->next_offset, MODEL_MAX_PAYLOAD);
    model_pieces_read(pieces, packet->offset, packet->payload, packet->size);

    sq->next_offset += packet->size;
    if (is_fetch || sq->next_offset == wqe->length) {
        sq->next += wqe->num_blocks;
        sq->next_offset = 0;
        sq->next_psn = (sq->next_psn + 1) & MODEL_24_BITS;
    }
    model_link_send(link, packet);
    return true;
}

/* Offers each WQE for an injected failure once, however often it is retried. */
static struct model_fault screen(struct model_qp *qp, const struct model_wqe *wqe)
{
    struct model_send_queue *sq = &qp->sq;

    if (qp->type == IBV_QPT_RC && sq->next == sq->screened) {
        sq->screened += wqe->num_blocks;
        model_control_note_wqe(model_qp_device(qp));
        sq->injected = model_control_fails_wqe(wqe->opcode);
    }
    if (sq->injected != 0 && (uint16_t)(sq->next + wqe->num_blocks) == sq->screened) {
        return (struct model_fault){sq->injected, "failed on request"};
    }
    return MODEL_OK;
}

static bool must_wait_for_earlier(const struct model_qp *qp, const struct model_wqe *wqe)
{
    const struct model_send_queue *sq = &qp->sq;
    const bool is_retrying = sq->timeouts != 0 || sq->rnr_naks != 0;
    const unsigned fence = wqe->flags >> 5;

    if (wqe->opcode == MLX5_OPCODE_NOP || is_retrying || fence == FENCE_STRONG_ORDER) {
        return sq->oldest != sq->next;
    }
    if (fence == FENCE_READS || fence == FENCE_SMALL_AND_READS) {
        return sq->reads != 0;
    }
    return model_is_fetch(wqe->opcode) && sq->reads >= model_round_up_pow2(qp->attr.max_rd_atomic);
}

/* Sends one packet of the next WQE, if it can. */
static bool advance(struct model_qp *qp)
{
    struct model_pieces pieces;
    struct model_wqe wqe;
    struct model_fault fault = model_wqe_decode(qp, qp->sq.next, &wqe);

    if (fault.syndrome == 0) {
        fault = screen(qp, &wqe);
    }
    if (fault.syndrome == 0) {
        fault = model_wqe_resolve(qp, &wqe, &pieces);
    }
    if (fault.syndrome != 0) {
        /* Completions are in order, so the fault waits its turn. */
        if (qp->sq.oldest == qp->sq.next) {
            model_requester_fail(qp, fault);
        }
        return qp->state == IBV_QPS_ERR;
    }

    if (must_wait_for_earlier(qp, &wqe)) {
        return false;
    }
    if (wqe.opcode == MLX5_OPCODE_NOP) {
        qp->sq.next += wqe.num_blocks;
        model_requester_complete(qp, &wqe, NULL);
        return true;
    }
    return qp->type == IBV_QPT_UD ? send_datagram(qp, &wqe, &pieces)
                                  : send_request(qp, &wqe, &pieces);
}

/* Lets WQEs go in batches, each of which starts its wait when the one before it has gone. */
static void release(struct model_qp *qp)
{
    struct model_send_queue *sq = &qp->sq;
    const uint64_t delay_ns = qp->type == IBV_QPT_RC ? model_qp_device(qp)->delay_ns : 0;

    if (delay_ns == 0) {
        sq->released = sq->delayed = sq->posted;
    } else if (sq->released == sq->delayed || model_now_ns() >= sq->release_ns) {
        sq->released = sq->delayed;
        sq->delayed = sq->posted;
        sq->release_ns = model_now_ns() + delay_ns;
    }
}

static bool transmit(struct model_qp *qp)
{
    struct model_send_queue *sq = &qp->sq;
    unsigned sent = 0;

    if (model_control_holds_sends() || (sq->resume_ns != 0 && model_now_ns() < sq->resume_ns)) {
        return false;
    }

    sq->resume_ns = 0;
    if (sq->exhausted) {
        model_requester_fail(qp, MODEL_FAULT(TRANSPORT_RETRY_EXC, "the peer does not answer"));
        return true;
    }

    release(qp);
    while (sent < PACKETS_PER_TURN && qp->state == IBV_QPS_RTS && sq->next != sq->released &&
           advance(qp)) {
        sent++;
    }
    return sent != 0;
}

static bool progress(struct model_qp *qp)
{
    bool worked = false;

    if ((qp->send_cq->overrun || qp->recv_cq->overrun) && qp->state != IBV_QPS_ERR &&
        qp->state != IBV_QPS_RESET) {
        model_event_raise(&qp->object, IBV_EVENT_QP_FATAL);
        model_qp_enter_error(qp);
    }

    if (qp->state == IBV_QPS_RTS) {
        worked = transmit(qp);
    }

    if (qp->state == IBV_QPS_ERR) {
        worked |= model_requester_flush(qp);
        worked |= model_receive_flush(qp);
        qp->busy = qp->rq.size != 0; /* receives are posted with no doorbell */
    } else {
        qp->busy = qp->sq.next != qp->sq.posted || qp->send_cq->overrun;
    }
    return worked;
}

bool model_requester_progress(void)
{
    bool worked = false;

    MODEL_FOR_EACH (model_qp, qp, MODEL_QP) {
        worked |= qp->busy && progress(qp);
    }
    return worked;
}
