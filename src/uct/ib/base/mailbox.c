/* Sends and receives letters through plain verbs. See mailbox.h for who may call what. */
#include <uct/ib/base/mailbox.h>

#include <ucs/debug/log.h>
#include <ucs/time/time.h>

#include <errno.h>
#include <sched.h>
#include <string.h>

/* Sending a datagram waits for no peer, so only a device in trouble takes this long. */
#define UCT_IB_MAILBOX_PATIENCE_NS (100 * UCS_NSEC_PER_MSEC)

/* A datagram that overflowed its receive would stop the QP, so all share room for the longest. */
#define UCT_IB_MAILBOX_OVERFLOW 4096
#define UCT_IB_MAILBOX_SLOTS    (UCT_IB_MAILBOX_RECEIVES + UCT_IB_MAILBOX_SENDS)

/* The receive slots come first, then the send slots, and then the overflow. */
typedef struct __attribute__((aligned(UCS_CACHE_LINE))) {
    struct ibv_grh grh; /* the device leaves room for one, whether or not it came */
    uct_ib_letter_t letter;
} uct_ib_slot_t;

/* The device drops what was meant for an earlier QP of this number. The top bit is privileged. */
static uint32_t uct_ib_mailbox_qkey(uint64_t iface_id)
{
    return iface_id & INT32_MAX;
}

static uct_ib_slot_t *uct_ib_mailbox_slot(const uct_ib_mailbox_t *mailbox, unsigned index)
{
    return (uct_ib_slot_t *)mailbox->slots->addr + index;
}

static int uct_ib_mailbox_post_receive(uct_ib_mailbox_t *mailbox, unsigned index)
{
    const uint32_t lkey = mailbox->slots->lkey;
    struct ibv_sge pieces[] = {
        {(uintptr_t)uct_ib_mailbox_slot(mailbox, index), sizeof(uct_ib_slot_t), lkey},
        {(uintptr_t)uct_ib_mailbox_slot(mailbox, UCT_IB_MAILBOX_SLOTS), UCT_IB_MAILBOX_OVERFLOW,
         lkey}};
    struct ibv_recv_wr request = {.wr_id = index, .sg_list = pieces, .num_sge = 2}, *failed;

    return ibv_post_recv(mailbox->qp, &request, &failed);
}

static int uct_ib_mailbox_start(uct_ib_mailbox_t *mailbox, uint64_t iface_id, unsigned receives)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT,
                               .pkey_index = mailbox->port->pkey_index,
                               .port_num = mailbox->port->number,
                               .qkey = uct_ib_mailbox_qkey(iface_id)};

    int error = ibv_modify_qp(mailbox->qp, &attr,
                              IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
    for (unsigned index = 0; error == 0 && index < receives; index++) {
        error = uct_ib_mailbox_post_receive(mailbox, index);
    }
    attr.qp_state = IBV_QPS_RTR;
    error = error ?: ibv_modify_qp(mailbox->qp, &attr, IBV_QP_STATE);
    attr.qp_state = IBV_QPS_RTS;
    error = error ?: ibv_modify_qp(mailbox->qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN);
    return error ?: ibv_req_notify_cq(mailbox->recv_cq, 0);
}

ucs_status_t uct_ib_mailbox_init(uct_ib_mailbox_t *mailbox, uct_ib_md_t *md,
                                 const uct_ib_port_t *port, uint64_t iface_id)
{
    const int most = ucs_min(md->limits.max_qp_wr, md->limits.max_cqe);
    const int receives = ucs_min(UCT_IB_MAILBOX_RECEIVES, most);

    mailbox->md = md;
    mailbox->port = port;
    mailbox->max_sends = ucs_min(UCT_IB_MAILBOX_SENDS, ucs_max(most / 4, 1));
    mailbox->slots = uct_ib_md_map(
        md, UCT_IB_MAILBOX_SLOTS * sizeof(uct_ib_slot_t) + UCT_IB_MAILBOX_OVERFLOW, 0);
    if (mailbox->slots == NULL) {
        return uct_ib_md_cannot(md, "register buffers for datagrams");
    }

    mailbox->channel = uct_ib_md_create_channel(md);
    if (mailbox->channel == NULL) {
        return uct_ib_md_cannot(md, "create a completion channel");
    }

    mailbox->send_cq =
        uct_ib_make_queue(ibv_create_cq(md->context, mailbox->max_sends, NULL, NULL, 0));
    mailbox->recv_cq =
        uct_ib_make_queue(ibv_create_cq(md->context, receives, NULL, mailbox->channel, 0));
    if (mailbox->send_cq == NULL || mailbox->recv_cq == NULL) {
        return uct_ib_md_cannot(md, "create a completion queue");
    }

    struct ibv_qp_init_attr attr = {.send_cq = mailbox->send_cq,
                                    .recv_cq = mailbox->recv_cq,
                                    .cap = {.max_send_wr = mailbox->max_sends,
                                            .max_recv_wr = receives,
                                            .max_send_sge = 1,
                                            .max_recv_sge = 2},
                                    .qp_type = IBV_QPT_UD};
    mailbox->qp = uct_ib_make_queue(ibv_create_qp(md->pd, &attr));
    if (mailbox->qp == NULL) {
        return uct_ib_md_cannot(md, "create a UD queue pair");
    }

    errno = uct_ib_mailbox_start(mailbox, iface_id, receives);
    return errno == 0 ? UCS_OK : uct_ib_md_cannot(md, "start a UD queue pair");
}

static void uct_ib_mailbox_forget_oldest(uct_ib_mailbox_t *mailbox)
{
    ibv_destroy_ah(mailbox->paths[mailbox->num_sent++ % UCT_IB_MAILBOX_SENDS]);
}

/* Returns whether the sends in flight have come down to `most` in time. */
static bool uct_ib_mailbox_await_sends(uct_ib_mailbox_t *mailbox, unsigned most)
{
    const ucs_time_t deadline = ucs_time_now_ns() + UCT_IB_MAILBOX_PATIENCE_NS;
    struct ibv_wc completion;

    while (mailbox->num_posted - mailbox->num_sent > most) {
        if (ibv_poll_cq(mailbox->send_cq, 1, &completion) > 0) {
            uct_ib_mailbox_forget_oldest(mailbox);
            mailbox->is_stuck = false;
        } else if (mailbox->is_stuck || ucs_time_now_ns() > deadline) {
            mailbox->is_stuck = true;
            return false;
        } else {
            sched_yield();
        }
    }
    return true;
}

void uct_ib_mailbox_cleanup(uct_ib_mailbox_t *mailbox)
{
    if (mailbox->qp != NULL) {
        uct_ib_mailbox_await_sends(mailbox, 0);
        ibv_destroy_qp(mailbox->qp);
    }
    while (mailbox->num_sent != mailbox->num_posted) {
        uct_ib_mailbox_forget_oldest(mailbox);
    }
    if (mailbox->send_cq != NULL) {
        ibv_destroy_cq(mailbox->send_cq);
    }
    if (mailbox->recv_cq != NULL) {
        ibv_destroy_cq(mailbox->recv_cq);
    }
    if (mailbox->channel != NULL) {
        ibv_destroy_comp_channel(mailbox->channel);
    }
    uct_ib_md_unmap(mailbox->slots);
}

int uct_ib_mailbox_send(uct_ib_mailbox_t *mailbox, const uct_ib_address_t *to,
                        const uct_ib_letter_t *letter)
{
    if (!uct_ib_mailbox_await_sends(mailbox, mailbox->max_sends - 1)) {
        return EBUSY;
    }

    /* On RoCE this is where the kernel looks for a route and a neighbour. */
    struct ibv_ah_attr path = uct_ib_port_path(mailbox->port, &to->device);
    struct ibv_ah *ah = ibv_create_ah(mailbox->md->pd, &path);
    if (ah == NULL) {
        return errno;
    }

    unsigned index = mailbox->num_posted % UCT_IB_MAILBOX_SENDS;
    uct_ib_letter_t *copy = &uct_ib_mailbox_slot(mailbox, UCT_IB_MAILBOX_RECEIVES + index)->letter;
    struct ibv_sge sge = {(uintptr_t)copy, sizeof(*copy), mailbox->slots->lkey};
    struct ibv_send_wr *failed;
    struct ibv_send_wr request = {
        .sg_list = &sge,
        .num_sge = 1,
        .opcode = IBV_WR_SEND,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.ud = {ah, to->iface.mailbox_qpn, uct_ib_mailbox_qkey(to->iface.id)}};

    *copy = *letter;
    pthread_mutex_lock(&mailbox->md->doorbell_lock);
    int error = ibv_post_send(mailbox->qp, &request, &failed);
    pthread_mutex_unlock(&mailbox->md->doorbell_lock);
    if (error != 0) {
        ibv_destroy_ah(ah);
        return error;
    }
    mailbox->paths[index] = ah;
    mailbox->num_posted++;
    return 0;
}

bool uct_ib_mailbox_collect(uct_ib_mailbox_t *mailbox,
                            void (*read)(void *arg, const void *bytes, size_t length), void *arg)
{
    struct ibv_wc completion;
    struct ibv_cq *cq;
    void *context;

    while (ibv_get_cq_event(mailbox->channel, &cq, &context) == 0) {
        ibv_ack_cq_events(cq, 1);
    }
    if (errno != EAGAIN && errno != EINTR) {
        return false;
    }

    /* One queueful takes in all that came before the arming; the rest raises another event. */
    ibv_req_notify_cq(mailbox->recv_cq, 0);
    for (unsigned i = 0;
         i < UCT_IB_MAILBOX_RECEIVES && ibv_poll_cq(mailbox->recv_cq, 1, &completion) > 0; i++) {
        if (completion.status != IBV_WC_SUCCESS) {
            ucs_log(completion.status == IBV_WC_WR_FLUSH_ERR ? UCS_LOG_LEVEL_DEBUG
                                                             : UCS_LOG_LEVEL_ERROR,
                    "%s takes no more connections: %s on its UD queue pair", mailbox->port->name,
                    ibv_wc_status_str(completion.status));
            continue;
        }
        read(arg, &uct_ib_mailbox_slot(mailbox, completion.wr_id)->letter,
             ucs_min(completion.byte_len - sizeof(struct ibv_grh), sizeof(uct_ib_letter_t) + 1));
        uct_ib_mailbox_post_receive(mailbox, completion.wr_id);
    }
    return true;
}
