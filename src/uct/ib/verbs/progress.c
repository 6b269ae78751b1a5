/*
 * Progress and arming of rc_verbs: polls the CQs, delivers messages, and posts their buffers again.
 */
#include <uct/ib/verbs/verbs.h>

#include <errno.h>

#define UCT_VERBS_BATCH 16u

const char *uct_verbs_operation_text(uint64_t wr_id)
{
    const uct_verbs_send_id_t id = {.wr_id = wr_id};

    if (id.opcode == IBV_WR_RDMA_WRITE) {
        return id.is_empty ? "a probe" : "a put";
    }
    if (id.opcode == IBV_WR_RDMA_READ) {
        return "a get";
    }
    return id.opcode == IBV_WR_SEND_WITH_IMM ? "a send" : "an atomic";
}

UCS_INLINE uct_verbs_peeked_t *uct_verbs_peeked(uct_rc_iface_t *ib_iface, const struct ibv_cq *cq)
{
    uct_verbs_iface_t *iface = (uct_verbs_iface_t *)ib_iface;
    return cq == ib_iface->send_cq ? &iface->peeked_send : &iface->peeked_receive;
}

/* Returns fewer than max only if the CQ is empty. A failed CQ is reported by a device event. */
UCS_INLINE unsigned uct_verbs_poll(uct_rc_iface_t *iface, struct ibv_cq *cq, struct ibv_wc *wcs,
                                   unsigned max)
{
    uct_verbs_peeked_t *peeked = uct_verbs_peeked(iface, cq);
    unsigned count = 0;

    if (ucs_unlikely(peeked->is_valid)) {
        peeked->is_valid = false;
        wcs[count++] = peeked->wc;
    }

    const int polled = ibv_poll_cq(cq, max - count, wcs + count);
    return count + ucs_max(polled, 0);
}

/* Only a completion that comes after arming raises an event, so this polls once afterwards. */
bool uct_verbs_arm(uct_rc_iface_t *iface, struct ibv_cq *cq, bool errors_only)
{
    uct_verbs_peeked_t *peeked = uct_verbs_peeked(iface, cq);

    if (peeked->is_valid || ibv_req_notify_cq(cq, errors_only) != 0) {
        return false;
    }
    peeked->is_valid = ibv_poll_cq(cq, 1, &peeked->wc) > 0;
    return !peeked->is_valid;
}

UCS_INLINE void uct_verbs_take_send(uct_rc_iface_t *iface, const struct ibv_wc *wc)
{
    uct_rc_conn_t *conn = uct_rc_iface_find_conn(iface, wc->qp_num);
    const uct_verbs_send_id_t id = {.wr_id = wc->wr_id};

    if (ucs_unlikely(conn == NULL)) {
        return;
    }
    if (ucs_likely(wc->status == IBV_WC_SUCCESS)) {
        uct_ib_sq_ack(&iface->tx, &conn->sq, id.end);
    } else if (uct_ib_sq_fail(&conn->sq, id.end, id.is_empty)) {
        uct_rc_conn_fail(iface, conn, uct_verbs_operation_text(wc->wr_id), wc->status,
                         wc->vendor_err);
    }
}

unsigned uct_verbs_poll_sends(uct_rc_iface_t *iface)
{
    struct ibv_wc wcs[UCT_VERBS_BATCH];
    unsigned total = 0, count;

    do {
        count = uct_verbs_poll(iface, iface->send_cq, wcs, UCT_VERBS_BATCH);
        for (unsigned i = 0; i < count; i++) {
            uct_verbs_take_send(iface, &wcs[i]);
        }
        total += count;
    } while (count == UCT_VERBS_BATCH);
    return total;
}

UCS_INLINE char *uct_verbs_buffer(const uct_rc_iface_t *iface, uint64_t offset)
{
    return (char *)iface->receive_buffers->addr + offset;
}

/*
 * Posts the buffers of up to UCT_VERBS_BATCH completions. The SRQ has room for them, so this fails
 * only if the device has.
 */
static ucs_status_t uct_verbs_post_receives(uct_rc_iface_t *iface, const struct ibv_wc *wcs,
                                            unsigned count)
{
    struct ibv_recv_wr wrs[UCT_VERBS_BATCH], *first = NULL, *refused;
    struct ibv_sge pieces[UCT_VERBS_BATCH];

    for (unsigned i = 0; i < count; i++) {
        pieces[i] = (struct ibv_sge){(uintptr_t)uct_verbs_buffer(iface, wcs[i].wr_id),
                                     iface->buffer_stride, iface->receive_buffers->lkey};
        wrs[i] = (struct ibv_recv_wr){
            .wr_id = wcs[i].wr_id, .next = first, .sg_list = &pieces[i], .num_sge = 1};
        first = &wrs[i];
    }

    const int error = ibv_post_srq_recv(iface->srq, first, &refused);
    if (ucs_unlikely(error != 0)) {
        errno = error;
        return uct_ib_md_error(iface->md, "post receive buffers");
    }
    return UCS_OK;
}

/* The SRQ was created with one entry fewer than there are buffers. */
ucs_status_t uct_verbs_fill_receives(uct_rc_iface_t *iface)
{
    ucs_status_t status = UCS_OK;

    for (unsigned i = 0; i < iface->num_receives - 1 && status == UCS_OK; i++) {
        status =
            uct_verbs_post_receives(iface, &(struct ibv_wc){.wr_id = i * iface->buffer_stride}, 1);
    }
    return status;
}

UCS_INLINE bool uct_verbs_is_message(const struct ibv_wc *wc)
{
    return wc->status == IBV_WC_SUCCESS && wc->opcode == IBV_WC_RECV &&
           (wc->wc_flags & IBV_WC_WITH_IMM);
}

UCS_INLINE void uct_verbs_take_receive(uct_rc_iface_t *iface, const struct ibv_wc *wc)
{
    uct_rc_conn_t *conn = uct_rc_iface_find_sender(iface, wc->qp_num);

    if (ucs_likely(uct_verbs_is_message(wc))) {
        uct_rc_iface_deliver(iface, conn, le32toh(wc->imm_data), uct_verbs_buffer(iface, wc->wr_id),
                             wc->byte_len);
    } else if (conn != NULL) {
        /* A receive that has succeeded but is not a message has an opcode that we never send. */
        uct_rc_conn_fail(iface, conn, "a receive", wc->status ?: IBV_WC_BAD_RESP_ERR,
                         wc->status ? wc->vendor_err : 0);
    }
}

unsigned uct_verbs_poll_receives(uct_rc_iface_t *iface, unsigned max)
{
    struct ibv_wc wcs[UCT_VERBS_BATCH];
    unsigned total = 0, count;

    do {
        count = uct_verbs_poll(iface, iface->recv_cq, wcs, ucs_min(max - total, UCT_VERBS_BATCH));
        for (unsigned i = 0; i < count; i++) {
            uct_verbs_take_receive(iface, &wcs[i]);
        }
        if (count > 0) {
            uct_verbs_post_receives(iface, wcs, count);
        }
        total += count;
    } while (count == UCT_VERBS_BATCH && total < max);
    return total;
}

unsigned uct_verbs_spill_receives(uct_rc_iface_t *iface)
{
    uct_verbs_peeked_t *peeked = uct_verbs_peeked(iface, iface->recv_cq);
    const struct ibv_wc *wc = &peeked->wc;
    unsigned count = 0;

    for (; count < iface->num_receives; count++) {
        peeked->is_valid = peeked->is_valid || ibv_poll_cq(iface->recv_cq, 1, &peeked->wc) > 0;
        if (!peeked->is_valid || !uct_verbs_is_message(wc) ||
            !uct_rc_spill_add(iface, wc->qp_num, le32toh(wc->imm_data),
                              uct_verbs_buffer(iface, wc->wr_id), wc->byte_len)) {
            break;
        }
        peeked->is_valid = false;
        uct_verbs_post_receives(iface, wc, 1);
    }
    return count;
}

unsigned uct_verbs_iface_progress(uct_iface_h tl_iface)
{
    uct_rc_iface_t *iface = (uct_rc_iface_t *)tl_iface;
    unsigned count = 0;

    uct_base_iface_enter(&iface->super);
    if (ucs_likely(uct_rc_iface_begin_receiving(iface))) {
        count = uct_verbs_poll_receives(iface, iface->settings.rx_max_poll);
        count += uct_verbs_poll_sends(iface);
        uct_rc_iface_report_sends(iface);
    }
    if (ucs_unlikely(uct_rc_iface_has_events(iface))) {
        count += uct_rc_iface_handle_events(iface);
    }
    uct_rc_iface_end_receiving(iface);
    return uct_base_iface_leave(&iface->super, count);
}
