/*
 * The transport from an interface to itself. Messages pass through a private ring and are
 * delivered by progress, as on every other transport, so a handler never runs inside a send.
 */
#include <uct/base/direct.h>
#include <uct/ring/ring_am.h>

#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define UCT_SELF_RING_SIZE (64 * 1024)

typedef struct {
    uct_base_iface_t super;
    ucs_list_link_t busy; /* endpoints with messages to deliver */
    int event_fd;         /* -1 until the user asks for it */
    bool armed;
} uct_self_iface_t;

typedef struct {
    uct_ring_ep_t super;
    uct_ring_t rx;
    uint32_t tail;
    bool is_busy;
    ucs_list_link_t busy_link;
} uct_self_ep_t;

static UCS_COLD ucs_status_t uct_self_make_room(uct_ring_ep_t *ring_ep, uint32_t length)
{
    uct_self_ep_t *ep = (uct_self_ep_t *)ring_ep;

    if (ep->rx.records == NULL) {
        void *records = calloc(1, UCT_RING_BYTES(UCT_SELF_RING_SIZE));
        if (records == NULL) {
            return uct_base_ep_fail(&ring_ep->super, UCS_ERR_NO_MEMORY,
                                    "no memory for the ring of a self endpoint");
        }
        uct_ring_init(&ring_ep->tx, records, UCT_SELF_RING_SIZE, &ep->tail);
        ep->rx = ring_ep->tx;
    }
    uct_ring_update_limit(&ring_ep->tx);
    return uct_ring_fits(&ring_ep->tx, length) ? UCS_OK : uct_base_ep_starve(&ring_ep->super);
}

static ucs_status_t uct_self_notify(uct_ring_ep_t *ring_ep)
{
    uct_self_ep_t *ep = (uct_self_ep_t *)ring_ep;
    uct_self_iface_t *iface = (uct_self_iface_t *)ring_ep->super.super.iface;

    if (!ep->is_busy) {
        ep->is_busy = true;
        ucs_list_add_tail(&iface->busy, &ep->busy_link);
    }
    if (ucs_unlikely(iface->armed)) {
        iface->armed = false;
        eventfd_write(iface->event_fd, 1);
    }
    return UCS_OK;
}

static ucs_status_t uct_self_am_short(uct_ep_h ep, uint8_t id, uint64_t header, const void *payload,
                                      unsigned length)
{
    return uct_ring_am_short(ep, id, header, payload, length, uct_self_make_room, uct_self_notify);
}

static ucs_status_t uct_self_am_short_iov(uct_ep_h ep, uint8_t id, const uct_iov_t *iov,
                                          size_t count)
{
    return uct_ring_am_short_iov(ep, id, iov, count, uct_self_make_room, uct_self_notify);
}

static ssize_t uct_self_am_bcopy(uct_ep_h ep, uint8_t id, uct_pack_callback_t pack, void *arg,
                                 unsigned flags)
{
    return uct_ring_am_bcopy(ep, id, pack, arg, uct_self_make_room, uct_self_notify);
}

static bool uct_self_ep_can_send(uct_base_ep_t *ep)
{
    return !((uct_self_ep_t *)ep)->is_busy;
}

/* Destroying an endpoint drops its undelivered messages, so a flush waits for their delivery. */
static ucs_status_t uct_self_ep_flush(uct_ep_h tl_ep, unsigned flags, uct_completion_t *comp)
{
    uct_self_ep_t *ep = (uct_self_ep_t *)tl_ep;
    return ep->is_busy ? uct_base_ep_starve(&ep->super.super) : UCS_OK;
}

static void uct_self_ep_stop(uct_base_ep_t *base_ep)
{
    uct_self_ep_t *ep = (uct_self_ep_t *)base_ep;

    if (ep->is_busy) {
        ucs_list_del(&ep->busy_link);
        ep->is_busy = false;
    }
    free(ep->rx.records);
}

static unsigned uct_self_iface_progress(uct_iface_h tl_iface)
{
    uct_self_iface_t *iface = (uct_self_iface_t *)tl_iface;
    unsigned count = 0;

    uct_base_iface_enter(&iface->super);
    if (!ucs_list_is_empty(&iface->busy)) {
        uct_self_ep_t *ep = ucs_list_head(&iface->busy, uct_self_ep_t, busy_link);
        count = uct_ring_am_poll(&iface->super, &ep->super.super, &ep->rx);
        ucs_list_del(&ep->busy_link);
        ep->is_busy = !uct_ring_is_empty(&ep->rx);
        if (ep->is_busy) {
            ucs_list_add_tail(&iface->busy, &ep->busy_link);
        }
    }
    return uct_base_iface_leave(&iface->super, count);
}

static ucs_status_t uct_self_iface_event_fd_get(uct_iface_h tl_iface, int *fd_p)
{
    uct_self_iface_t *iface = (uct_self_iface_t *)tl_iface;

    if (iface->event_fd < 0) {
        iface->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
        if (iface->event_fd < 0) {
            ucs_error("cannot create an event descriptor: %m");
            return ucs_status_from_errno(errno);
        }
    }
    *fd_p = iface->event_fd;
    return UCS_OK;
}

static ucs_status_t uct_self_iface_event_arm(uct_iface_h tl_iface, unsigned events)
{
    uct_self_iface_t *iface = (uct_self_iface_t *)tl_iface;

    if (!ucs_list_is_empty(&iface->busy)) {
        return UCS_ERR_BUSY;
    }
    if (iface->event_fd >= 0 && !iface->armed) {
        eventfd_t stale;
        eventfd_read(iface->event_fd, &stale);
        iface->armed = true;
    }
    return UCS_OK;
}

static uct_reach_t uct_self_iface_reach(const uct_base_iface_t *iface, const void *device_address,
                                        const void *iface_address)
{
    return memcmp(iface_address, &iface->id, sizeof(iface->id)) == 0 ? UCT_REACH_DIRECT
                                                                     : UCT_REACH_NONE;
}

static void uct_self_iface_cleanup(uct_base_iface_t *base)
{
    uct_self_iface_t *iface = (uct_self_iface_t *)base;

    if (iface->event_fd >= 0) {
        close(iface->event_fd);
    }
}

static const uct_driver_t uct_self_driver = {
    .ops = {.ep_am_short = uct_self_am_short,
            .ep_am_short_iov = uct_self_am_short_iov,
            .ep_am_bcopy = uct_self_am_bcopy,
            .ep_flush = uct_self_ep_flush,
            .iface_progress = uct_self_iface_progress,
            .iface_event_fd_get = uct_self_iface_event_fd_get,
            .iface_event_arm = uct_self_iface_event_arm},
    .iface_cleanup = uct_self_iface_cleanup,
    .iface_reach = uct_self_iface_reach,
    .copies_by_cpu = true,
    .ep_size = sizeof(uct_self_ep_t),
    .ep_can_send = uct_self_ep_can_send,
    .ep_stop = uct_self_ep_stop,
};

static ucs_status_t uct_self_iface_open(uct_md_h md, uct_worker_h worker,
                                        const uct_iface_params_t *params, const void *settings,
                                        uct_iface_h *iface_p)
{
    uct_self_iface_t *iface = calloc(1, sizeof(*iface));
    if (iface == NULL) {
        return ucs_no_memory("an interface");
    }

    uct_base_iface_init(&iface->super, &uct_self_driver, md, worker, params);
    uct_direct_enable(&iface->super);
    uct_ring_am_advertise(&iface->super.attr);
    iface->super.attr.overhead = 10e-9;
    iface->super.attr.bandwidth.dedicated = 20e9;
    iface->event_fd = -1;
    ucs_list_head_init(&iface->busy);
    *iface_p = &iface->super.super;
    return UCS_OK;
}

static ucs_status_t uct_self_md_open(uct_component_h component, const char *name,
                                     const void *settings, uct_md_h *md_p)
{
    static const uct_md_ops_t ops;
    return uct_md_new(component, &ops,
                      UCT_MD_FLAG_REG | UCT_MD_FLAG_NEED_RKEY | UCT_MD_FLAG_RKEY_PTR, md_p);
}

static const uct_transport_t uct_self_transport = {
    .name = "self",
    .device_type = UCT_DEVICE_TYPE_SELF,
    .iface_open = uct_self_iface_open,
};

struct uct_component uct_self_component = {
    .magic = UCT_COMPONENT_MAGIC,
    .name = "self",
    .flags = UCT_COMPONENT_FLAG_RKEY_PTR,
    .transports = (const uct_transport_t *const[]){&uct_self_transport, NULL},
    .md_open = uct_self_md_open,
};
