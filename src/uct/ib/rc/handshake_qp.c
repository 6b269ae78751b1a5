/* Sends and receives handshake datagrams through libibverbs. See handshake_qp.h. */
#include <uct/ib/rc/handshake_qp.h>

#include <ucs/debug/log.h>
#include <ucs/time/time.h>

#include <errno.h>
#include <sched.h>
#include <string.h>

/* A UD send does not wait for the peer, so only a faulty device takes this long. */
#define UCT_RC_HANDSHAKE_TIMEOUT_NS (100 * UCS_NSEC_PER_MSEC)

/*
 * A datagram longer than its receive buffer would put the QP into the error state. So every receive
 * ends in a shared overflow area that has room for the largest MTU.
 */
#define UCT_RC_HANDSHAKE_OVERFLOW 4096
#define UCT_RC_HANDSHAKE_SLOTS    (UCT_RC_HANDSHAKE_RECEIVES + UCT_RC_HANDSHAKE_SENDS)

/* The registered memory holds the receive slots, then the send slots, then the overflow area. */
typedef struct __attribute__((aligned(UCS_CACHE_LINE))) {
    struct ibv_grh grh; /* the device skips these bytes even if no GRH arrived */
    uct_rc_datagram_t datagram;
} uct_rc_slot_t;

/*
 * With a Q_Key of its own, the QP drops datagrams meant for an earlier QP with the same number.
 * Only a privileged process may set the top bit.
 */
static uint32_t uct_rc_handshake_qp_qkey(uint64_t iface_id)
{
    return iface_id & INT32_MAX;
}

static uct_rc_slot_t *uct_rc_handshake_qp_slot(const uct_rc_handshake_qp_t *hqp, unsigned index)
{
    return (uct_rc_slot_t *)hqp->slots->addr + index;
}

static int uct_rc_handshake_qp_post_receive(uct_rc_handshake_qp_t *hqp, unsigned index)
{
    const uint32_t lkey = hqp->slots->lkey;
    struct ibv_sge pieces[] = {
        {(uintptr_t)uct_rc_handshake_qp_slot(hqp, index), sizeof(uct_rc_slot_t), lkey},
        {(uintptr_t)uct_rc_handshake_qp_slot(hqp, UCT_RC_HANDSHAKE_SLOTS),
         UCT_RC_HANDSHAKE_OVERFLOW, lkey}};
    struct ibv_recv_wr request = {.wr_id = index, .sg_list = pieces, .num_sge = 2}, *failed;

    return ibv_post_recv(hqp->qp, &request, &failed);
}

static int uct_rc_handshake_qp_start(uct_rc_handshake_qp_t *hqp, uint64_t iface_id,
                                     unsigned receives)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT,
                               .pkey_index = hqp->port->pkey_index,
                               .port_num = hqp->port->number,
                               .qkey = uct_rc_handshake_qp_qkey(iface_id)};

    int error =
        ibv_modify_qp(hqp->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
    for (unsigned index = 0; error == 0 && index < receives; index++) {
        error = uct_rc_handshake_qp_post_receive(hqp, index);
    }
    attr.qp_state = IBV_QPS_RTR;
    error = error ?: ibv_modify_qp(hqp->qp, &attr, IBV_QP_STATE);
    attr.qp_state = IBV_QPS_RTS;
    error = error ?: ibv_modify_qp(hqp->qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN);
    return error ?: ibv_req_notify_cq(hqp->recv_cq, 0);
}

ucs_status_t uct_rc_handshake_qp_init(uct_rc_handshake_qp_t *hqp, uct_ib_md_t *md,
                                      const uct_ib_port_t *port, uint64_t iface_id)
{
    const int most = ucs_min(md->limits.max_qp_wr, md->limits.max_cqe);
    const int receives = ucs_min(UCT_RC_HANDSHAKE_RECEIVES, most);

    hqp->md = md;
    hqp->port = port;
    hqp->max_sends = ucs_min(UCT_RC_HANDSHAKE_SENDS, ucs_max(most / 4, 1));
    hqp->slots = uct_ib_md_map(
        md, UCT_RC_HANDSHAKE_SLOTS * sizeof(uct_rc_slot_t) + UCT_RC_HANDSHAKE_OVERFLOW, 0);
    if (hqp->slots == NULL) {
        return uct_ib_md_error(md, "register buffers for handshake datagrams");
    }

    hqp->channel = uct_ib_md_create_channel(md);
    if (hqp->channel == NULL) {
        return uct_ib_md_error(md, "create a completion channel");
    }

    hqp->send_cq = uct_ib_make_queue(ibv_create_cq(md->context, hqp->max_sends, NULL, NULL, 0));
    hqp->recv_cq = uct_ib_make_queue(ibv_create_cq(md->context, receives, NULL, hqp->channel, 0));
    if (hqp->send_cq == NULL || hqp->recv_cq == NULL) {
        return uct_ib_md_error(md, "create a completion queue");
    }

    struct ibv_qp_init_attr attr = {.send_cq = hqp->send_cq,
                                    .recv_cq = hqp->recv_cq,
                                    .cap = {.max_send_wr = hqp->max_sends,
                                            .max_recv_wr = receives,
                                            .max_send_sge = 1,
                                            .max_recv_sge = 2},
                                    .qp_type = IBV_QPT_UD};
    hqp->qp = uct_ib_make_queue(ibv_create_qp(md->pd, &attr));
    if (hqp->qp == NULL) {
        return uct_ib_md_error(md, "create a UD queue pair");
    }

    errno = uct_rc_handshake_qp_start(hqp, iface_id, receives);
    return errno == 0 ? UCS_OK : uct_ib_md_error(md, "start a UD queue pair");
}

static void uct_rc_handshake_qp_forget_oldest(uct_rc_handshake_qp_t *hqp)
{
    ibv_destroy_ah(hqp->address_handles[hqp->num_sent++ % UCT_RC_HANDSHAKE_SENDS]);
}

/* Waits until at most `most` sends are in flight. Returns false on a timeout. */
static bool uct_rc_handshake_qp_await_sends(uct_rc_handshake_qp_t *hqp, unsigned most)
{
    const ucs_time_t deadline = ucs_time_now_ns() + UCT_RC_HANDSHAKE_TIMEOUT_NS;
    struct ibv_wc completion;

    while (hqp->num_posted - hqp->num_sent > most) {
        if (ibv_poll_cq(hqp->send_cq, 1, &completion) > 0) {
            uct_rc_handshake_qp_forget_oldest(hqp);
            hqp->is_stuck = false;
        } else if (hqp->is_stuck || ucs_time_now_ns() > deadline) {
            hqp->is_stuck = true;
            return false;
        } else {
            sched_yield();
        }
    }
    return true;
}

void uct_rc_handshake_qp_cleanup(uct_rc_handshake_qp_t *hqp)
{
    if (hqp->qp != NULL) {
        uct_rc_handshake_qp_await_sends(hqp, 0);
        ibv_destroy_qp(hqp->qp);
    }
    while (hqp->num_sent != hqp->num_posted) {
        uct_rc_handshake_qp_forget_oldest(hqp);
    }
    if (hqp->send_cq != NULL) {
        ibv_destroy_cq(hqp->send_cq);
    }
    if (hqp->recv_cq != NULL) {
        ibv_destroy_cq(hqp->recv_cq);
    }
    if (hqp->channel != NULL) {
        ibv_destroy_comp_channel(hqp->channel);
    }
    uct_ib_md_unmap(hqp->slots);
}

int uct_rc_handshake_qp_send(uct_rc_handshake_qp_t *hqp, const uct_rc_address_t *to,
                             const uct_rc_datagram_t *datagram)
{
    if (!uct_rc_handshake_qp_await_sends(hqp, hqp->max_sends - 1)) {
        return EBUSY;
    }

    /* On RoCE, creating the address handle makes the kernel resolve the route and the neighbour. */
    struct ibv_ah_attr av = uct_ib_port_address_vector(hqp->port, &to->device);
    struct ibv_ah *ah = ibv_create_ah(hqp->md->pd, &av);
    if (ah == NULL) {
        return errno;
    }

    unsigned index = hqp->num_posted % UCT_RC_HANDSHAKE_SENDS;
    uct_rc_datagram_t *copy =
        &uct_rc_handshake_qp_slot(hqp, UCT_RC_HANDSHAKE_RECEIVES + index)->datagram;
    struct ibv_sge sge = {(uintptr_t)copy, sizeof(*copy), hqp->slots->lkey};
    struct ibv_send_wr *failed;
    struct ibv_send_wr request = {
        .sg_list = &sge,
        .num_sge = 1,
        .opcode = IBV_WR_SEND,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.ud = {ah, to->iface.handshake_qpn, uct_rc_handshake_qp_qkey(to->iface.id)}};

    *copy = *datagram;
    pthread_mutex_lock(&hqp->md->doorbell_lock);
    int error = ibv_post_send(hqp->qp, &request, &failed);
    pthread_mutex_unlock(&hqp->md->doorbell_lock);
    if (error != 0) {
        ibv_destroy_ah(ah);
        return error;
    }
    hqp->address_handles[index] = ah;
    hqp->num_posted++;
    return 0;
}

bool uct_rc_handshake_qp_receive(uct_rc_handshake_qp_t *hqp,
                                 void (*read)(void *arg, const void *bytes, size_t length),
                                 void *arg)
{
    struct ibv_wc completion;
    struct ibv_cq *cq;
    void *context;

    while (ibv_get_cq_event(hqp->channel, &cq, &context) == 0) {
        ibv_ack_cq_events(cq, 1);
    }
    if (errno != EAGAIN && errno != EINTR) {
        return false;
    }

    /*
     * Polling one full queue covers all that arrived before arming. Later ones raise a new event.
     */
    ibv_req_notify_cq(hqp->recv_cq, 0);
    for (unsigned i = 0;
         i < UCT_RC_HANDSHAKE_RECEIVES && ibv_poll_cq(hqp->recv_cq, 1, &completion) > 0; i++) {
        if (completion.status != IBV_WC_SUCCESS) {
            ucs_log(completion.status == IBV_WC_WR_FLUSH_ERR ? UCS_LOG_LEVEL_DEBUG
                                                             : UCS_LOG_LEVEL_ERROR,
                    "%s can accept no more connections: %s on its handshake queue pair",
                    hqp->port->name, ibv_wc_status_str(completion.status));
            continue;
        }
        read(arg, &uct_rc_handshake_qp_slot(hqp, completion.wr_id)->datagram,
             ucs_min(completion.byte_len - sizeof(struct ibv_grh), sizeof(uct_rc_datagram_t) + 1));
        uct_rc_handshake_qp_post_receive(hqp, completion.wr_id);
    }
    return true;
}
