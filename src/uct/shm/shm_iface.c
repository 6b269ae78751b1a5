/* Opening and closing a shm interface, its addresses, and going to sleep on it. */
#include <uct/shm/shm.h>

#include <uct/base/direct.h>

#include <ucs/debug/log.h>

#include <errno.h>
#include <linux/membarrier.h>
#include <stdlib.h>
#include <sys/mman.h>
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
         "Size of the ring to each of the first four peers, rounded up to a power of two between\n"
         "32K and 64M. Later peers get 32K. auto is 256K, and on AMD's CPUs 2M once it is busy.",
         UCS_SETTING_SIZE, offsetof(uct_shm_settings_t, ring_size), NULL},
        UCT_COST_SETTINGS("", uct_shm_settings_t),
        {0}}};

static void uct_shm_ep_stop(uct_base_ep_t *base_ep)
{
    uct_shm_iface_t *iface = (uct_shm_iface_t *)base_ep->super.iface;
    uct_shm_ep_t *ep = (uct_shm_ep_t *)base_ep;

    uct_shm_tx_close(iface, ep);
    if (ep->rx != NULL) {
        uct_shm_rx_close(iface, ep->rx);
        ep->rx = NULL;
    }
}

static uint64_t *uct_shm_ep_shared_word(uct_base_ep_t *base_ep, bool own)
{
    uct_shm_ep_t *ep = (uct_shm_ep_t *)base_ep;
    uct_shm_channel_t *channel = own ? ep->channel : ep->rx != NULL ? ep->rx->channel : NULL;
    return channel != NULL ? &channel->shared.word : NULL;
}

static ucs_status_t uct_shm_iface_event_fd_get(uct_iface_h tl_iface, int *fd_p)
{
    uct_shm_iface_t *iface = (uct_shm_iface_t *)tl_iface;

    if (!iface->may_sleep && !ucs_list_is_empty(&iface->super.eps)) {
        uct_shm_ep_t *ep;
        ucs_list_for_each (ep, &iface->super.eps, super.super.link) {
            if (ep->channel != NULL) {
                __atomic_store_n(&ep->channel->producer.wishes, UCT_SHM_MAY_SLEEP,
                                 __ATOMIC_RELAXED);
            }
            if (ep->rx != NULL) {
                __atomic_fetch_or(&ep->rx->channel->consumer.wishes, UCT_SHM_MAY_SLEEP,
                                  __ATOMIC_RELAXED);
            }
        }
        /* Stands in for the fence of any peer that has just read the old wishes. */
        syscall(SYS_membarrier, MEMBARRIER_CMD_GLOBAL, 0, 0);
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

    /* Progress takes in the wake-ups, now or after the sleep, without waiting to be told. */
    bool is_busy = ucs_watch_collect(&iface->watch, &event, 1) > 0;
    ucs_watch_raise(&iface->watch);
    if (is_busy) {
        return UCS_ERR_BUSY;
    }

    ucs_list_for_each (ep, &iface->super.eps, super.super.link) {
        if (ep->rx != NULL && for_receive) {
            __atomic_store_n(&ep->rx->channel->consumer.asleep, 1, __ATOMIC_RELAXED);
        }
        if (ep->channel != NULL && ep->super.super.needs_attention) {
            __atomic_store_n(&ep->channel->producer.asleep, 1, __ATOMIC_RELAXED);
        }
    }

    /* Pairs with the fence in uct_shm_wake(). The base looks for room after we return. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    ucs_list_for_each (ep, &iface->super.eps, super.super.link) {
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
    ((uct_shm_iface_address_t *)address)->token = ((uct_shm_iface_t *)iface)->token;
    return UCS_OK;
}

static ucs_status_t uct_shm_ep_claim(uct_base_ep_t *ep, const void *device_address,
                                     const void *iface_address)
{
    ((uct_shm_ep_t *)ep)->peer_token = ((const uct_shm_iface_address_t *)iface_address)->token;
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
    uct_shm_rx_t *rx, *next;

    ucs_list_for_each_safe (rx, next, &iface->greeting, link) {
        uct_shm_rx_close(iface, rx);
    }
    ucs_fork_close(iface->bell_fd);
    if (iface->bell != &iface->no_bell) {
        munmap(iface->bell, sizeof(*iface->bell));
    }
    ucs_lobby_close(&iface->lobby);
    ucs_fork_close(iface->listener.fd);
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

    iface->listener = (uct_shm_socket_t){uct_shm_rx_accept, uct_shm_listen(iface)};
    if (iface->listener.fd < 0) {
        status = ucs_status_from_errno(errno);
        ucs_error("cannot listen for peers on this host: %m%s", ucs_errno_cure(errno));
        ucs_watch_cleanup(&iface->watch);
    }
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
    uct_base_iface_set_costs(&iface->super, uct_costs_or(&settings->costs, uct_shm_costs()));

    iface->device_address = (uct_shm_device_address_t){self.host, self.network, self.user};
    iface->token = ucs_sys_random64();
    iface->ring_size = settings->ring_size;
    iface->has_core_groups = ucs_cpu_has_core_groups();
    iface->bell = &iface->no_bell;
    iface->bell_fd = -1;
    iface->period_left = 1;
    iface->expectant_until = ucs_time_now_ns() + UCT_SHM_EXPECTANT_NS;
    ucs_list_head_init(&iface->polled);
    ucs_list_head_init(&iface->greeting);
    for (unsigned bit = 0; bit < UCT_SHM_BELL_BITS; bit++) {
        ucs_list_head_init(&iface->idle[bit]);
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
