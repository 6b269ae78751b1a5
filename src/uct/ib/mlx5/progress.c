/* Progress of rc_mlx5: polls the CQs, delivers messages, and posts their buffers again. */
#include <uct/ib/mlx5/mlx5.h>

static const char *uct_mlx5_operation_text(uint8_t opcode, bool is_empty)
{
    switch (opcode) {
    case MLX5_OPCODE_NOP:
        return "a flush";
    case MLX5_OPCODE_SEND_IMM:
        return "a send";
    case MLX5_OPCODE_RDMA_WRITE:
        return is_empty ? "a probe" : "a put";
    case MLX5_OPCODE_RDMA_READ:
        return "a get";
    default:
        return "an atomic";
    }
}

static UCS_COLD void uct_mlx5_fail(uct_rc_iface_t *iface, uct_rc_conn_t *conn, const char *what,
                                   struct mlx5_cqe64 *cqe)
{
    const unsigned kind = mlx5dv_get_cqe_opcode(cqe);
    struct mlx5_err_cqe error;

    memcpy(&error, cqe, sizeof(error));
    if (kind == MLX5_CQE_REQ_ERR || kind == MLX5_CQE_RESP_ERR) {
        uct_rc_conn_fail(iface, conn, what, uct_mlx5_cqe_cause(&error), error.vendor_err_synd);
    } else {
        uct_rc_conn_fail(iface, conn, what, IBV_WC_BAD_RESP_ERR, 0); /* an unexpected opcode */
    }
}

static UCS_COLD void uct_mlx5_fail_send(uct_rc_iface_t *iface, uct_rc_conn_t *conn, uint16_t index,
                                        struct mlx5_cqe64 *cqe)
{
    const uct_mlx5_ring_t *ring = &((uct_mlx5_sq_t *)&conn->sq)->ring;
    const struct mlx5_wqe_ctrl_seg *control = (void *)uct_mlx5_ring_at(ring, index, 0);
    const uint8_t opcode = be32toh(control->opmod_idx_opcode), segments = be32toh(control->qpn_ds);
    const bool is_empty =
        opcode == MLX5_OPCODE_NOP || (opcode == MLX5_OPCODE_RDMA_WRITE && segments == 2);

    if (uct_ib_sq_fail(&conn->sq, uct_mlx5_ring_skip(ring, index), is_empty)) {
        uct_mlx5_fail(iface, conn, uct_mlx5_operation_text(opcode, is_empty), cqe);
    }
}

unsigned uct_mlx5_poll_sends(uct_rc_iface_t *iface)
{
    uct_mlx5_cq_t *cq = &((uct_mlx5_iface_t *)iface)->send_cq;
    unsigned count = 0;

    for (; uct_mlx5_cq_is_ready(cq); count++) {
        struct mlx5_cqe64 *cqe = uct_mlx5_cq_take(cq);
        uct_rc_conn_t *conn = uct_rc_iface_find_conn(iface, uct_mlx5_cqe_qpn(cqe));
        if (ucs_unlikely(conn == NULL)) {
            continue;
        }

        const uct_mlx5_ring_t *ring = &((uct_mlx5_sq_t *)&conn->sq)->ring;
        const uint16_t index = be16toh(cqe->wqe_counter);
        if (ucs_likely(mlx5dv_get_cqe_opcode(cqe) == MLX5_CQE_REQ)) {
            uct_ib_sq_ack(&iface->tx, &conn->sq, uct_mlx5_ring_skip(ring, index));
        } else {
            uct_mlx5_fail_send(iface, conn, index, cqe);
        }
    }
    if (count > 0) {
        uct_mlx5_cq_release(cq);
    }
    return count;
}

UCS_INLINE unsigned uct_mlx5_receive(uct_mlx5_iface_t *iface, unsigned max)
{
    unsigned count = 0;

    for (; count < max && uct_mlx5_cq_is_ready(&iface->recv_cq); count++) {
        struct mlx5_cqe64 *cqe = uct_mlx5_cq_take(&iface->recv_cq);
        uct_rc_conn_t *conn = uct_rc_iface_find_sender(&iface->super, uct_mlx5_cqe_qpn(cqe));
        const uint16_t index = be16toh(cqe->wqe_counter);

        if (ucs_likely(mlx5dv_get_cqe_opcode(cqe) == MLX5_CQE_RESP_SEND_IMM)) {
            uct_rc_iface_deliver(&iface->super, conn, cqe->imm_inval_pkey,
                                 uct_mlx5_cqe_data(cqe, uct_mlx5_srq_buffer(&iface->srq, index)),
                                 be32toh(cqe->byte_cnt));
        } else if (conn != NULL) {
            uct_mlx5_fail(&iface->super, conn, "a receive", cqe);
        }
        uct_mlx5_srq_append(&iface->srq, index);
    }
    if (count > 0) {
        uct_mlx5_cq_release(&iface->recv_cq);
        uct_mlx5_srq_post(&iface->srq);
    }
    return count;
}

unsigned uct_mlx5_poll_receives(uct_rc_iface_t *iface, unsigned max)
{
    return uct_mlx5_receive((uct_mlx5_iface_t *)iface, max);
}

unsigned uct_mlx5_spill_receives(uct_rc_iface_t *ib)
{
    uct_mlx5_iface_t *iface = (uct_mlx5_iface_t *)ib;
    unsigned count = 0;

    /* The buffers are posted only at the end, so this loop handles at most one full queue. */
    for (; uct_mlx5_cq_is_ready(&iface->recv_cq); count++) {
        uct_mlx5_cq_t ahead = iface->recv_cq;
        struct mlx5_cqe64 *cqe = uct_mlx5_cq_take(&ahead);
        const uint16_t index = be16toh(cqe->wqe_counter);

        if (mlx5dv_get_cqe_opcode(cqe) != MLX5_CQE_RESP_SEND_IMM ||
            !uct_rc_spill_add(ib, uct_mlx5_cqe_qpn(cqe), cqe->imm_inval_pkey,
                              uct_mlx5_cqe_data(cqe, uct_mlx5_srq_buffer(&iface->srq, index)),
                              be32toh(cqe->byte_cnt))) {
            break;
        }
        uct_mlx5_cq_take(&iface->recv_cq);
        uct_mlx5_srq_append(&iface->srq, index);
    }
    uct_mlx5_cq_release(&iface->recv_cq);
    uct_mlx5_srq_post(&iface->srq);
    return count;
}

static UCS_F_NOINLINE unsigned uct_mlx5_iface_work(uct_mlx5_iface_t *iface)
{
    uct_rc_iface_t *ib = &iface->super;
    unsigned count = 0;

    uct_base_iface_enter(&ib->super);
    if (ucs_likely(uct_rc_iface_begin_receiving(ib))) {
        count = uct_mlx5_receive(iface, ib->settings.rx_max_poll);
        if (uct_mlx5_cq_is_ready(&iface->send_cq)) {
            count += uct_mlx5_poll_sends(ib);
            uct_rc_iface_report_sends(ib);
        }
    }
    if (ucs_unlikely(uct_rc_iface_has_events(ib))) {
        count += uct_rc_iface_handle_events(ib);
    }
    uct_rc_iface_end_receiving(ib);
    return uct_base_iface_leave(&ib->super, count);
}

/* Most calls find nothing. The work is out of line, so that they save no registers. */
unsigned uct_mlx5_iface_progress(uct_iface_h tl_iface)
{
    uct_mlx5_iface_t *iface = (uct_mlx5_iface_t *)tl_iface;

    if (uct_mlx5_cq_seems_ready(&iface->recv_cq) || uct_mlx5_cq_is_ready(&iface->send_cq) ||
        uct_rc_iface_has_events(&iface->super) ||
        !ucs_list_is_empty(&iface->super.super.attention)) {
        return uct_mlx5_iface_work(iface);
    }
    return 0;
}
