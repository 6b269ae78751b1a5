/* Opens and closes an RC interface: its shared queues, its attributes, and its wake-up. */
#include <uct/ib/rc/send.h>

#include <ucs/debug/log.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

void uct_rc_iface_wake(uct_rc_iface_t *iface)
{
    /* The flag is set first, because arming empties the descriptor and then reads the flag. */
    __atomic_store_n(&iface->has_events, true, __ATOMIC_SEQ_CST);
    eventfd_write(iface->wake_fd, 1);
}

static ucs_status_t uct_rc_iface_event_fd_get(uct_iface_h iface, int *fd_p)
{
    *fd_p = ((uct_rc_iface_t *)iface)->event_fd;
    return UCS_OK;
}

static ucs_status_t uct_rc_iface_event_arm(uct_iface_h tl_iface, unsigned events)
{
    uct_rc_iface_t *iface = (uct_rc_iface_t *)tl_iface;
    const uct_rc_datapath_t *datapath = iface->datapath;
    struct ibv_cq *cq;
    eventfd_t stale;
    void *context;

    eventfd_read(iface->wake_fd, &stale);
    while (ibv_get_cq_event(iface->channel, &cq, &context) == 0) {
        if (datapath->note_event != NULL) {
            datapath->note_event(iface, cq);
        }
        ibv_ack_cq_events(cq, 1);
    }

    /*
     * Both CQs are armed at least for errors, so a failure wakes the worker whatever it waits for.
     */
    const bool is_in_handler = iface->is_receiving;
    bool armed =
        uct_rc_iface_begin_receiving(iface) &&
        datapath->arm(iface, iface->send_cq, !(events & UCT_EVENT_SEND_COMP)) &&
        datapath->arm(iface, iface->recv_cq, !(events & (UCT_EVENT_RECV | UCT_EVENT_RECV_SIG)));
    if (!is_in_handler) {
        uct_rc_iface_end_receiving(iface);
    }
    return armed ? UCS_OK : UCS_ERR_BUSY;
}

static uct_reach_t uct_rc_iface_reach(const uct_base_iface_t *iface, const void *device_address,
                                      const void *iface_address)
{
    uct_ib_device_address_t chosen;

    return uct_ib_port_reach(&((const uct_rc_iface_t *)iface)->port, device_address, &chosen);
}

static ucs_status_t uct_rc_iface_get_device_address(uct_iface_h tl_iface,
                                                    uct_device_addr_t *address)
{
    uct_rc_iface_t *iface = (uct_rc_iface_t *)tl_iface;

    pthread_mutex_lock(&iface->conns.lock);
    memcpy(address, iface->port.addresses, iface->super.attr.device_addr_len);
    pthread_mutex_unlock(&iface->conns.lock);
    return UCS_OK;
}

static ucs_status_t uct_rc_iface_get_address(uct_iface_h iface, uct_iface_addr_t *address)
{
    *(uct_rc_iface_address_t *)address = uct_rc_iface_address((uct_rc_iface_t *)iface);
    return UCS_OK;
}

static ucs_status_t uct_rc_iface_open_events(uct_rc_iface_t *iface)
{
    struct epoll_event readable = {.events = EPOLLIN};

    iface->channel = uct_ib_md_create_channel(iface->md);
    if (iface->channel == NULL) {
        return uct_ib_md_error(iface->md, "create a completion channel");
    }

    iface->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    iface->event_fd = epoll_create1(EPOLL_CLOEXEC);
    if (iface->wake_fd < 0 || iface->event_fd < 0 ||
        epoll_ctl(iface->event_fd, EPOLL_CTL_ADD, iface->wake_fd, &readable) != 0 ||
        epoll_ctl(iface->event_fd, EPOLL_CTL_ADD, iface->channel->fd, &readable) != 0) {
        return uct_ib_md_error(iface->md, "create an event descriptor");
    }
    return UCS_OK;
}

/* Without a thread domain the QPs still work, but take a lock to ring the doorbell. */
static void uct_rc_iface_try_thread_domain(uct_rc_iface_t *iface)
{
    struct ibv_context *context = iface->md->context;
    struct ibv_td *td = ibv_alloc_td(context, &(struct ibv_td_init_attr){0});
    struct ibv_parent_domain_init_attr attr = {.pd = iface->md->pd, .td = td};
    struct ibv_pd *domain = td != NULL ? ibv_alloc_parent_domain(context, &attr) : NULL;

    if (domain != NULL) {
        iface->thread_domain = td;
        iface->qp_domain = domain;
        return;
    }

    ucs_debug("%s: no thread domain: %m", iface->port.name);
    iface->qp_domain = iface->md->pd;
    if (td != NULL) {
        ibv_dealloc_td(td);
    }
}

static ucs_status_t uct_rc_iface_init_tx(uct_rc_iface_t *iface)
{
    const uct_ib_tx_config_t config = {.md = iface->md,
                                       .port = &iface->port,
                                       .cq_length = iface->send_cq->cqe,
                                       .cq_moderation = iface->settings.tx_cq_moderation,
                                       .max_buffers = iface->settings.tx_max_bufs,
                                       .buffer_size = iface->settings.seg_size,
                                       .has_strong_order = iface->datapath->has_strong_order,
                                       .post_nop = iface->datapath->post_nop};

    return uct_ib_tx_init(&iface->tx, &config);
}

/*
 * Providers such as mlx5 add one unused entry and round up to a power of two, so this asks for one
 * entry less than is wanted.
 */
static ucs_status_t uct_rc_iface_open_queues(uct_rc_iface_t *iface)
{
    uct_ib_md_t *md = iface->md;
    const int cq_length = ucs_max(iface->settings.tx_cq_len, UCT_IB_MIN_SEND_CQ);
    const int sends = ucs_min(cq_length - 1, md->limits.max_cqe);
    const int most_receives = ucs_min(md->limits.max_srq_wr, md->limits.max_cqe);
    const int receives = ucs_min((int)iface->settings.rx_queue_len, most_receives) - 1;

    iface->send_cq = uct_ib_make_queue(ibv_create_cq(md->context, sends, iface, iface->channel, 0));
    iface->recv_cq =
        uct_ib_make_queue(ibv_create_cq(md->context, receives + 1, iface, iface->channel, 0));
    if (iface->send_cq == NULL || iface->recv_cq == NULL) {
        return uct_ib_md_error(md, "create a completion queue");
    }

    struct ibv_srq_init_attr attr = {.attr = {.max_wr = receives, .max_sge = 1}};
    iface->srq = uct_ib_make_queue(ibv_create_srq(md->pd, &attr));
    if (iface->srq == NULL) {
        return uct_ib_md_error(md, "create a shared receive queue");
    }

    /* There are no more buffers than entries in the receive CQ, so that CQ cannot overrun. */
    iface->num_receives = ucs_min(receives + 1, iface->recv_cq->cqe);
    iface->buffer_stride = ucs_align_up(iface->settings.seg_size, UCS_CACHE_LINE);
    iface->receive_buffers = uct_ib_md_map(md, iface->num_receives * iface->buffer_stride, 0);
    if (iface->receive_buffers == NULL) {
        return uct_ib_md_error(md, "register receive buffers");
    }
    iface->flush_word =
        uct_ib_md_map(md, sizeof(uint64_t), IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
    if (iface->flush_word == NULL) {
        return uct_ib_md_error(md, "register the buffer for remote flushes");
    }

    uct_rc_iface_try_thread_domain(iface);
    return uct_rc_iface_init_tx(iface);
}

/* Sets the attributes that are the same for every data path. */
static void uct_rc_iface_describe(uct_rc_iface_t *iface)
{
    uct_iface_attr_t *attr = &iface->super.attr;
    const uct_ib_port_t *port = &iface->port;

    attr->cap.flags |= UCT_IFACE_FLAG_AM_SHORT | UCT_IFACE_FLAG_AM_BCOPY | UCT_IFACE_FLAG_AM_ZCOPY |
                       UCT_IFACE_FLAG_PUT_SHORT | UCT_IFACE_FLAG_PUT_BCOPY |
                       UCT_IFACE_FLAG_PUT_ZCOPY | UCT_IFACE_FLAG_GET_BCOPY |
                       UCT_IFACE_FLAG_GET_ZCOPY | UCT_IFACE_FLAG_PUT_AM_ORDER |
                       UCT_IFACE_FLAG_EP_CHECK | UCT_IFACE_FLAG_EP_KEEPALIVE |
                       UCT_IFACE_FLAG_INTER_NODE | UCT_IFACE_FLAG_ERRHANDLE_PEER_FAILURE |
                       UCT_IFACE_FLAG_ERRHANDLE_ZCOPY_BUF | UCT_IFACE_FLAG_ERRHANDLE_REMOTE_MEM;
    attr->cap.event_flags =
        UCT_IFACE_FLAG_EVENT_SEND_COMP | UCT_IFACE_FLAG_EVENT_RECV | UCT_IFACE_FLAG_EVENT_FD;
    if (uct_ib_md_has_atomics(iface->md)) {
        attr->cap.flags |= iface->md->super.atomic_flags;
        attr->cap.atomic64.op_flags = UCS_BIT(UCT_ATOMIC_OP_ADD);
        attr->cap.atomic64.fop_flags = UCS_BIT(UCT_ATOMIC_OP_ADD) | UCS_BIT(UCT_ATOMIC_OP_CSWAP);
    }

    attr->cap.am.max_bcopy = attr->cap.put.max_bcopy = attr->cap.get.max_bcopy =
        iface->settings.seg_size;
    attr->cap.put.max_zcopy = attr->cap.get.max_zcopy = port->max_message;
    attr->cap.am.opt_zcopy_align = attr->cap.put.opt_zcopy_align = attr->cap.get.opt_zcopy_align =
        UCS_CACHE_LINE;
    attr->cap.am.align_mtu = attr->cap.put.align_mtu = attr->cap.get.align_mtu =
        uct_ib_mtu_bytes(port->mtu);
    attr->device_addr_len = uct_ib_address_count(port->addresses) * sizeof(port->addresses[0]);
    attr->iface_addr_len = sizeof(uct_rc_iface_address_t);
    attr->bandwidth.shared = port->bandwidth;
    attr->latency.c = port->latency;
    attr->ctl_device = iface->md->sys_device;
}

static ucs_status_t uct_rc_iface_init(uct_rc_iface_t *iface, const uct_rc_datapath_t *datapath,
                                      const char *device, const uct_rc_settings_t *settings)
{
    uct_ib_md_t *md = (uct_ib_md_t *)iface->super.md;
    uct_rc_conns_t *conns = &iface->conns;
    const int most_reads = ucs_min(md->limits.max_qp_rd_atom, md->limits.max_qp_init_rd_atom);

    iface->datapath = datapath;
    iface->md = md;
    iface->settings = *settings;
    iface->read_depth = ucs_min(settings->max_rd_atomic, (unsigned)ucs_min(most_reads, UINT8_MAX));
    iface->wake_fd = iface->event_fd = conns->timer_fd = -1;
    ucs_hash_init(&iface->open);
    ucs_list_head_init(&iface->open_list);
    ucs_list_head_init(&iface->watched);
    ucs_hash_init(&conns->by_key);
    ucs_hash_init(&conns->by_qpn);
    ucs_list_head_init(&conns->all);
    ucs_list_head_init(&conns->waiting);
    ucs_list_head_init(&conns->events);
    ucs_list_head_init(&conns->spilled);
    pthread_mutex_init(&conns->lock, NULL);

    ucs_identity_t self;
    ucs_status_t status =
        ucs_sys_identify(&self) ?: uct_ib_port_init(&iface->port, md, device, &settings->port);
    if (status != UCS_OK) {
        return status;
    }
    iface->process =
        (uct_rc_process_t){getpid(), self.pid_ns != 0 ? self.host + (self.pid_ns << 32) : 0};
    uct_rc_iface_describe(iface);

    const bool has_policy = uct_ib_port_prefer_local_memory(&iface->port);
    status = uct_rc_iface_open_events(iface) ?: uct_rc_iface_open_queues(iface);
    uct_ib_restore_memory_policy(has_policy);
    return status;
}

static void uct_rc_close_fd(int fd)
{
    if (fd >= 0) {
        close(fd);
    }
}

static void uct_rc_iface_close_queues(uct_rc_iface_t *iface)
{
    uct_rc_iface_close_conns(iface);
    uct_rc_spill_cleanup(iface);
    uct_rc_handshake_qp_cleanup(&iface->conns.handshake_qp);
    uct_ib_tx_cleanup(&iface->tx);
    if (iface->thread_domain != NULL) {
        ibv_dealloc_pd(iface->qp_domain);
        ibv_dealloc_td(iface->thread_domain);
    }
    if (iface->srq != NULL) {
        ibv_destroy_srq(iface->srq);
    }
    uct_ib_md_unmap(iface->receive_buffers);
    uct_ib_md_unmap(iface->flush_word);
    if (iface->recv_cq != NULL) {
        ibv_destroy_cq(iface->recv_cq);
    }
    if (iface->send_cq != NULL) {
        ibv_destroy_cq(iface->send_cq);
    }
    if (iface->channel != NULL) {
        ibv_destroy_comp_channel(iface->channel);
    }
    ucs_hash_cleanup(&iface->conns.by_key);
    ucs_hash_cleanup(&iface->conns.by_qpn);
    pthread_mutex_destroy(&iface->conns.lock);
}

/*
 * A forked child leaves the queues to its parent. It also leaves the state that is shared with the
 * async thread, which may have been in the middle of a change at the fork.
 */
static void uct_rc_iface_cleanup(uct_base_iface_t *base)
{
    uct_rc_iface_t *iface = (uct_rc_iface_t *)base;

    if (!uct_ib_md_is_inherited(iface->md)) {
        uct_rc_iface_close_queues(iface);
    }
    uct_rc_close_fd(iface->conns.timer_fd);
    uct_rc_close_fd(iface->event_fd);
    uct_rc_close_fd(iface->wake_fd);
    ucs_hash_cleanup(&iface->open);
}

static const uct_driver_t uct_rc_driver = {
    .ops = {.ep_flush = uct_rc_ep_flush,
            .ep_fence = uct_rc_ep_fence,
            .iface_get_device_address = uct_rc_iface_get_device_address,
            .iface_get_address = uct_rc_iface_get_address,
            .iface_event_fd_get = uct_rc_iface_event_fd_get,
            .iface_event_arm = uct_rc_iface_event_arm},
    .iface_cleanup = uct_rc_iface_cleanup,
    .iface_reach = uct_rc_iface_reach,
    .ep_size = sizeof(uct_rc_ep_t),
    .ep_claim = uct_rc_ep_claim,
    .ep_connect = uct_rc_ep_await_peer,
    .ep_can_send = uct_rc_ep_can_send,
    .ep_stop = uct_rc_ep_stop,
};

ucs_status_t uct_rc_iface_open(const uct_rc_datapath_t *datapath, uct_md_h md, uct_worker_h worker,
                               const uct_iface_params_t *params, const uct_rc_settings_t *settings,
                               uct_iface_h *iface_p)
{
    ucs_status_t status = uct_rc_settings_check(settings, datapath->prefix);
    if (status != UCS_OK) {
        return status;
    }
    if (uct_ib_md_is_inherited((uct_ib_md_t *)md)) {
        ucs_error("%s was opened before a fork: the child needs a context of its own",
                  ((uct_ib_md_t *)md)->name);
        return UCS_ERR_UNSUPPORTED;
    }

    uct_rc_iface_t *iface = calloc(1, datapath->iface_size);
    if (iface == NULL) {
        return ucs_no_memory("an interface");
    }

    uct_iface_h tl_iface = &iface->super.super;
    uct_base_iface_init(&iface->super, &uct_rc_driver, md, worker, params);
    tl_iface->ops.iface_progress = datapath->progress;
    status = uct_rc_iface_init(iface, datapath, params->mode.device.dev_name, settings);
    status = status ?: datapath->iface_init(iface, settings);
    iface->tx.max_inline = iface->super.attr.cap.put.max_short;
    status = status ?: uct_rc_handshake_start(iface);
    if (status != UCS_OK) {
        tl_iface->ops.iface_close(tl_iface);
        return status;
    }
    *iface_p = tl_iface;
    return UCS_OK;
}
