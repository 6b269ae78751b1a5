/* Opening and closing a shm interface, its addresses, going to sleep on it, and waking peers. */
#include <uct/shm/shm.h>

#include <uct/base/direct.h>

#include <ucs/debug/log.h>

#include <errno.h>
#include <linux/membarrier.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct {
    size_t ring_size;
    uct_costs_t costs;
} uct_shm_settings_t;

static const ucs_settings_table_t uct_shm_settings = {
    .title = "Shared memory transport",
    .prefix = "SHM_",
    .fallbacks = {"MM_"},
    .size = sizeof(uct_shm_settings_t),
    .fields = (const ucs_setting_t[]){
        {"RING_SIZE", "auto",
         "How much of the ring to each of the first four peers is in steady use, rounded up to a\n"
         "power of two between 32K and 64M. Later peers get 32K. auto is 256K, and on AMD's CPUs\n"
         "2M once it is busy. Every ring grows beyond that while its receiver is not reading.",
         UCS_SETTING_SIZE, offsetof(uct_shm_settings_t, ring_size), NULL},
        UCT_COST_SETTINGS("", uct_shm_settings_t),
        {0}}};

bool uct_shm_iface_send_wakeup(uct_shm_iface_t *iface, uint64_t peer_id)
{
    if (uct_shm_send_wakeup(iface->socket, peer_id) ||
        uct_shm_process_is_inherited(&iface->member) ||
        uct_shm_send_wakeup_from_new_socket(peer_id)) {
        return true;
    }
    if (!uct_shm_process_wake_later(&iface->member, peer_id)) {
        ucs_error("no memory to wake an shm peer");
    }
    return false;
}

void uct_shm_iface_wake(uct_shm_iface_t *iface, uint64_t peer_id, uint32_t *asleep, uint32_t reason)
{
    /*
     * Orders our store before the load of `asleep`. The sleeper fences between its store to
     * `asleep` and its last check of what it waits for, so at least one of us sees the other.
     */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    uint32_t sleep = __atomic_load_n(asleep, __ATOMIC_RELAXED);

    /*
     * The wake-up is sent before the word is cleared. In the other order, if we were stopped in
     * between, no other producer would send one.
     */
    if ((sleep & reason) && uct_shm_iface_send_wakeup(iface, peer_id)) {
        __atomic_compare_exchange_n(asleep, &sleep, 0, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    }
}

static void uct_shm_iface_scan_later(uct_shm_iface_t *iface)
{
    if (!uct_shm_process_wake_later(&iface->member, iface->super.id)) {
        uct_shm_ring_doorbell(iface->inbox, UCT_SHM_DOORBELL_CLOSED); /* forces a scan instead */
    }
}

void uct_shm_iface_retry_later(uct_shm_iface_t *iface, int error, const char *action)
{
    if (error != EAGAIN && !iface->has_logged_shortage) {
        ucs_error("shm cannot %s now, and will retry: %s%s", action, strerror(error),
                  error == ETOOMANYREFS
                      ? "; this user's processes have more descriptors in flight than ulimit -n"
                      : ucs_errno_cure(error));
        iface->has_logged_shortage = true;
    }
    iface->is_retrying = true;
    uct_shm_iface_scan_later(iface);
}

void uct_shm_iface_watch_peer(uct_shm_iface_t *iface, uct_shm_peer_t *peer)
{
    if (!uct_shm_peer_watch(peer)) {
        uct_shm_iface_retry_later(iface, errno, "watch a peer process for its exit");
    }
}

bool uct_shm_ep_use(uct_shm_ep_t *ep)
{
    uct_shm_iface_t *iface = uct_shm_ep_iface(ep);

    if (ep->peer == NULL) {
        ep->peer = uct_shm_peer_get(&iface->member, &ep->address.process);
        if (ep->peer != NULL) {
            ucs_list_add_tail(&iface->used, &ep->link);
        }
    }
    return ep->peer != NULL;
}

static void uct_shm_ep_stop(uct_base_ep_t *base_ep)
{
    uct_shm_iface_t *iface = (uct_shm_iface_t *)base_ep->super.iface;
    uct_shm_ep_t *ep = (uct_shm_ep_t *)base_ep;

    uct_shm_tx_close(iface, ep);
    if (ep->rx != NULL) {
        uct_shm_rx_close(iface, ep->rx);
        ep->rx = NULL;
    }
    if (ep->peer != NULL) {
        ucs_list_del(&ep->link);
        uct_shm_peer_put(ep->peer);
        ep->peer = NULL;
    }
}

static uint64_t *uct_shm_ep_shared_word(uct_base_ep_t *base_ep, bool own)
{
    uct_shm_ep_t *ep = (uct_shm_ep_t *)base_ep;
    uct_shm_control_t *control = own ? ep->control : ep->rx != NULL ? ep->rx->control : NULL;
    return control != NULL ? &control->shared.word : NULL;
}

static ucs_status_t uct_shm_iface_event_fd_get(uct_iface_h tl_iface, int *fd_p)
{
    uct_shm_iface_t *iface = (uct_shm_iface_t *)tl_iface;

    if (!iface->may_sleep && !ucs_list_is_empty(&iface->used)) {
        uct_shm_ep_t *ep;
        ucs_list_for_each (ep, &iface->used, link) {
            if (ep->control != NULL) {
                __atomic_fetch_or(&ep->control->producer_flags, UCT_SHM_MAY_SLEEP,
                                  __ATOMIC_RELAXED);
            }
            if (ep->rx != NULL) {
                __atomic_fetch_or(&ep->rx->control->consumer_flags, UCT_SHM_MAY_SLEEP,
                                  __ATOMIC_RELAXED);
            }
        }

        /*
         * A peer that has just read the old flags will not fence, so membarrier() does that for it.
         * A kernel with nohz_full refuses the call. We then schedule one extra wake-up, by which
         * time that peer's store is long visible.
         */
        if (syscall(SYS_membarrier, MEMBARRIER_CMD_GLOBAL, 0, 0) != 0) {
            uct_shm_iface_scan_later(iface);
        }
    }
    iface->may_sleep = true;
    *fd_p = iface->watch.fd;
    return UCS_OK;
}

static ucs_status_t uct_shm_iface_event_arm(uct_iface_h tl_iface, unsigned events)
{
    uct_shm_iface_t *iface = (uct_shm_iface_t *)tl_iface;
    bool for_receive = events & (UCT_EVENT_RECV | UCT_EVENT_RECV_SIG);
    struct epoll_event event;
    uct_shm_ep_t *ep;

    /* The next progress call reads the socket, without waiting for the async thread's report. */
    bool is_busy = ucs_watch_collect(&iface->watch, &event, 1) > 0;
    ucs_watch_raise(&iface->watch);
    if (is_busy) {
        return UCS_ERR_BUSY;
    }

    uint32_t sleep = iface->sleep_count += UCT_SHM_ONE_SLEEP;
    __atomic_store_n(&iface->inbox->asleep,
                     sleep | UCT_SHM_AWAITS_EVENTS | (for_receive ? UCT_SHM_AWAITS_RECORDS : 0),
                     __ATOMIC_RELAXED);
    ucs_list_for_each (ep, &iface->super.attention, super.super.attention_link) {
        if (ep->control != NULL) {
            __atomic_store_n(&ep->control->producer_asleep, sleep | UCT_SHM_AWAITS_SPACE,
                             __ATOMIC_RELAXED);
        }
    }

    /*
     * Pairs with the fence in uct_shm_iface_wake(). After we return, uct/base checks once more
     * whether a blocked endpoint can send.
     */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    if (__atomic_load_n(&iface->inbox->doorbell, __ATOMIC_RELAXED) &
        (UCT_SHM_DOORBELL_OFFERED | UCT_SHM_DOORBELL_CLOSED)) {
        return UCS_ERR_BUSY;
    }
    ucs_list_for_each (ep, &iface->used, link) {
        if (ep->rx != NULL && for_receive && !uct_ring_is_empty(&ep->rx->ring)) {
            return UCS_ERR_BUSY;
        }
    }
    return UCS_OK;
}

static ucs_status_t uct_shm_iface_get_device_address(uct_iface_h iface, uct_device_addr_t *address)
{
    memcpy(address, &((uct_shm_iface_t *)iface)->device_address, sizeof(uct_shm_device_address_t));
    return UCS_OK;
}

static ucs_status_t uct_shm_iface_get_address(uct_iface_h iface, uct_iface_addr_t *address)
{
    *(uct_shm_iface_address_t *)address = ((uct_shm_iface_t *)iface)->member.address;
    return UCS_OK;
}

static ucs_status_t uct_shm_ep_claim(uct_base_ep_t *ep, const void *device_address,
                                     const void *iface_address)
{
    ((uct_shm_ep_t *)ep)->address = *(const uct_shm_iface_address_t *)iface_address;
    return UCS_OK;
}

static uct_reach_t uct_shm_iface_reach(const uct_base_iface_t *iface, const void *device_address,
                                       const void *iface_address)
{
    const uct_shm_device_address_t *own = &((const uct_shm_iface_t *)iface)->device_address;
    return memcmp(own, device_address, sizeof(*own)) == 0 ? UCT_REACH_DIRECT : UCT_REACH_NONE;
}

static void uct_shm_iface_cleanup(uct_base_iface_t *base)
{
    uct_shm_iface_t *iface = (uct_shm_iface_t *)base;

    uct_shm_rx_cleanup(iface);
    uct_shm_process_leave(&iface->member);
    uct_shm_inbox_destroy(iface);
    ucs_watch_close(&iface->watch, iface->socket);
    ucs_watch_cleanup(&iface->watch);
}

static const uct_driver_t uct_shm_driver = {
    .ops = {.ep_am_short = uct_shm_am_short,
            .ep_am_short_iov = uct_shm_am_short_iov,
            .ep_am_bcopy = uct_shm_am_bcopy,
            .iface_progress = uct_shm_iface_progress,
            .iface_event_fd_get = uct_shm_iface_event_fd_get,
            .iface_event_arm = uct_shm_iface_event_arm,
            .iface_get_device_address = uct_shm_iface_get_device_address,
            .iface_get_address = uct_shm_iface_get_address},
    .iface_cleanup = uct_shm_iface_cleanup,
    .iface_reach = uct_shm_iface_reach,
    .copies_by_cpu = true,
    .ep_size = sizeof(uct_shm_ep_t),
    .ep_claim = uct_shm_ep_claim,
    .ep_can_send = uct_shm_ep_can_send,
    .ep_stop = uct_shm_ep_stop,
    .ep_shared_word = uct_shm_ep_shared_word,
};

static ucs_status_t uct_shm_iface_listen(uct_shm_iface_t *iface)
{
    ucs_status_t status = ucs_watch_init(&iface->watch);
    if (status != UCS_OK) {
        return status;
    }

    iface->socket = uct_shm_open_socket(iface->super.id);
    if (iface->socket >= 0 &&
        ucs_watch_set(&iface->watch, EPOLL_CTL_ADD, iface->socket, EPOLLIN, NULL) == UCS_OK &&
        uct_shm_inbox_create(iface)) {
        status = uct_shm_process_join(&iface->member);
        if (status == UCS_OK) {
            return UCS_OK;
        }
        uct_shm_inbox_destroy(iface);
    } else {
        status = ucs_status_from_errno(errno);
        ucs_error("shm cannot listen for peers: %m%s", ucs_errno_cure(errno));
    }
    ucs_fork_close(iface->socket);
    ucs_watch_cleanup(&iface->watch);
    return status;
}

static ucs_status_t uct_shm_iface_open(uct_md_h md, uct_worker_h worker,
                                       const uct_iface_params_t *params, const void *values,
                                       uct_iface_h *iface_p)
{
    const uct_shm_settings_t *settings = values;
    ucs_identity_t self;
    ucs_status_t status = ucs_sys_identify(&self);
    if (status != UCS_OK) {
        return status;
    }

    uct_shm_iface_t *iface = calloc(1, sizeof(*iface));
    if (iface == NULL) {
        return ucs_no_memory("an interface");
    }

    uct_base_iface_init(&iface->super, &uct_shm_driver, md, worker, params);
    uct_direct_enable(&iface->super);
    uct_ring_am_advertise(&iface->super.attr);
    iface->super.attr.cap.flags |= UCT_IFACE_FLAG_ERRHANDLE_PEER_FAILURE;
    iface->super.attr.device_addr_len = sizeof(uct_shm_device_address_t);
    iface->super.attr.iface_addr_len = sizeof(uct_shm_iface_address_t);
    iface->tuning = uct_shm_tuning();
    uct_base_iface_set_costs(&iface->super,
                             uct_costs_or(&settings->costs, iface->tuning.shm_costs));

    iface->device_address = (uct_shm_device_address_t){self.host, self.network, self.user};
    iface->member.address.id = iface->super.id;
    iface->member.address.token = ucs_sys_random64();
    iface->ring_size = settings->ring_size;
    iface->must_reserve = uct_shm_must_reserve();
    iface->period_left = 1;
    ucs_list_head_init(&iface->polled);
    ucs_list_head_init(&iface->used);
    ucs_list_head_init(&iface->half_closed);
    ucs_list_head_init(&iface->overflowed);
    for (unsigned group = 0; group < UCT_SHM_DOORBELL_GROUPS; group++) {
        ucs_list_head_init(&iface->idle[group]);
    }

    status = uct_shm_iface_listen(iface);
    if (status != UCS_OK) {
        free(iface);
        return status;
    }
    *iface_p = &iface->super.super;
    return UCS_OK;
}

const uct_transport_t uct_shm_transport = {
    .name = "shm",
    .settings = &uct_shm_settings,
    .device_type = UCT_DEVICE_TYPE_SHM,
    .iface_open = uct_shm_iface_open,
};
