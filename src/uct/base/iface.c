/* The part of an interface that is the same for every transport. */
#include <uct/base/iface.h>

#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>
#include <ucs/time/time.h>

#include <stdlib.h>
#include <string.h>

#define UCT_DEFAULT_KEEPALIVE_NS (4 * UCS_NSEC_PER_SEC)

static ucs_status_t uct_base_iface_drop(void *arg, void *data, size_t length, unsigned flags)
{
    ucs_warn("dropped an active message of %zu bytes: id %zu has no handler", length, (size_t)arg);
    return UCS_OK;
}

static void uct_base_iface_call_public(void *owner, void *data, size_t length, uct_ep_h source,
                                       unsigned id)
{
    const uct_base_iface_t *iface = uct_base_iface(source->iface);
    iface->am[id].cb(iface->am[id].arg, data, length, 0);
}

static ucs_status_t uct_base_iface_flush(uct_iface_h iface, unsigned flags, uct_completion_t *comp)
{
    if (comp != NULL || (flags & UCT_FLUSH_FLAG_CANCEL)) {
        return UCS_ERR_UNSUPPORTED;
    }

    ucs_status_t result = UCS_OK;
    uct_base_ep_t *ep;
    ucs_list_for_each (ep, &uct_base_iface(iface)->eps, link) {
        ucs_status_t status = iface->ops.ep_flush(&ep->super, flags, NULL);
        if (status == UCS_INPROGRESS || status == UCS_ERR_NO_RESOURCE) {
            result = UCS_INPROGRESS;
        }
    }
    return result;
}

static ucs_status_t uct_base_iface_fence(uct_iface_h iface, unsigned flags)
{
    uct_base_ep_t *ep;
    ucs_list_for_each (ep, &uct_base_iface(iface)->eps, link) {
        iface->ops.ep_fence(&ep->super, flags);
    }
    return UCS_OK;
}

static void uct_base_iface_progress_enable(uct_iface_h tl_iface, unsigned flags)
{
    uct_base_iface_t *iface = uct_base_iface(tl_iface);

    iface->progress_flags |= flags & (UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    if (iface->progress_flags != 0 && iface->progress_id == UCS_CALLBACKQ_ID_NULL) {
        ucs_callbackq_t *queue = &iface->worker->progress_q;
        ucs_callback_t progress = (ucs_callback_t)tl_iface->ops.iface_progress;
        iface->progress_id = flags & UCT_PROGRESS_THREAD_SAFE
                                 ? ucs_callbackq_add_safe(queue, progress, iface)
                                 : ucs_callbackq_add(queue, progress, iface);
    }
}

static void uct_base_iface_progress_disable(uct_iface_h tl_iface, unsigned flags)
{
    uct_base_iface_t *iface = uct_base_iface(tl_iface);

    iface->progress_flags &= ~flags;
    if (iface->progress_flags == 0 && iface->progress_id != UCS_CALLBACKQ_ID_NULL) {
        if (flags & UCT_PROGRESS_THREAD_SAFE) {
            ucs_callbackq_remove_safe(&iface->worker->progress_q, iface->progress_id);
        } else {
            ucs_callbackq_remove(&iface->worker->progress_q, iface->progress_id);
        }
        iface->progress_id = UCS_CALLBACKQ_ID_NULL;
    }
}

static ucs_status_t uct_base_iface_event_arm(uct_iface_h tl_iface, unsigned events)
{
    uct_base_iface_t *iface = uct_base_iface(tl_iface);

    if (iface->driver->ops.iface_event_arm == NULL) {
        return UCS_ERR_UNSUPPORTED;
    }

    /* Arm before checking for work, so that a change in between raises the event. */
    ucs_status_t status = iface->driver->ops.iface_event_arm(tl_iface, events);
    uct_base_ep_t *ep;
    ucs_list_for_each (ep, &iface->attention, attention_link) {
        if (status == UCS_OK && uct_base_ep_is_due(ep)) {
            status = UCS_ERR_BUSY;
        }
    }
    return status;
}

static void uct_base_iface_close(uct_iface_h tl_iface)
{
    uct_base_iface_t *iface = uct_base_iface(tl_iface);

    uct_base_iface_progress_disable(tl_iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    uct_base_iface_enter(iface);
    iface->is_closing = true;
    while (!ucs_list_is_empty(&iface->eps)) {
        uct_base_ep_free(ucs_list_head(&iface->eps, uct_base_ep_t, link));
    }
    if (iface->driver->iface_cleanup != NULL) {
        iface->driver->iface_cleanup(iface);
    }
    ucs_hash_cleanup(&iface->connections);
    free(iface);
}

static ucs_status_t uct_base_iface_query(uct_iface_h iface, uct_iface_attr_t *attr)
{
    *attr = uct_base_iface(iface)->attr;
    return UCS_OK;
}

static ucs_status_t uct_base_iface_get_address(uct_iface_h tl_iface, uct_iface_addr_t *address)
{
    uct_base_iface_t *iface = uct_base_iface(tl_iface);
    uct_iface_get_address_func_t get_rest = iface->driver->ops.iface_get_address;

    memcpy(address, &iface->id, sizeof(iface->id));
    return get_rest == NULL ? UCS_OK : get_rest(tl_iface, address);
}

static ucs_status_t uct_base_iface_no_device_address(uct_iface_h iface, uct_device_addr_t *address)
{
    return UCS_OK;
}

static int uct_base_iface_is_reachable(uct_iface_h tl_iface,
                                       const uct_device_addr_t *device_address,
                                       const uct_iface_addr_t *iface_address)
{
    uct_base_iface_t *iface = uct_base_iface(tl_iface);

    if (iface_address == NULL || (device_address == NULL && iface->attr.device_addr_len > 0)) {
        return 0;
    }
    return iface->driver->iface_reach(iface, device_address, iface_address) != UCT_REACH_NONE;
}

/* The result has the same bits as a status, as a length and as a status pointer. */
static intptr_t uct_base_unsupported(void)
{
    return UCS_ERR_UNSUPPORTED;
}

/* UCX's inline calls do not check the table's entries, so none may be NULL. */
static void uct_base_iface_fill_gaps(uct_iface_ops_t *ops)
{
    intptr_t (*entries[sizeof(*ops) / sizeof(void *)])(void);

    memcpy(entries, ops, sizeof(entries));
    for (size_t i = 0; i < ucs_array_size(entries); i++) {
        if (entries[i] == NULL) {
            entries[i] = uct_base_unsupported;
        }
    }
    memcpy(ops, entries, sizeof(entries));
}

static void uct_base_iface_fill_ops(uct_iface_ops_t *ops)
{
    ops->iface_flush = uct_base_iface_flush;
    ops->iface_fence = uct_base_iface_fence;
    ops->iface_progress_enable = uct_base_iface_progress_enable;
    ops->iface_progress_disable = uct_base_iface_progress_disable;
    ops->iface_event_arm = uct_base_iface_event_arm;
    ops->iface_close = uct_base_iface_close;
    ops->iface_query = uct_base_iface_query;
    ops->iface_get_address = uct_base_iface_get_address;
    ops->iface_is_reachable = uct_base_iface_is_reachable;
    if (ops->iface_get_device_address == NULL) {
        ops->iface_get_device_address = uct_base_iface_no_device_address;
    }
    uct_base_ep_fill_ops(ops);
    uct_base_iface_fill_gaps(ops);
}

void uct_base_iface_init(uct_base_iface_t *iface, const uct_driver_t *driver, uct_md_h md,
                         uct_worker_h worker, const uct_iface_params_t *params)
{
    iface->super.ops = driver->ops;
    uct_base_iface_fill_ops(&iface->super.ops);
    for (size_t id = 0; id < UCT_AM_ID_MAX; id++) {
        iface->receiver.handlers[id] = uct_base_iface_call_public;
        iface->am[id].cb = uct_base_iface_drop;
        iface->am[id].arg = (void *)id;
    }

    iface->driver = driver;
    iface->md = md;
    iface->worker = worker;
    iface->id = ucs_sys_random64();
    iface->next_key = ucs_sys_random64();
    iface->progress_id = UCS_CALLBACKQ_ID_NULL;
    if (params->field_mask & UCT_IFACE_PARAM_FIELD_ERR_HANDLER) {
        iface->err_handler = params->err_handler;
    }
    if (params->field_mask & UCT_IFACE_PARAM_FIELD_ERR_HANDLER_ARG) {
        iface->err_handler_arg = params->err_handler_arg;
    }
    iface->keepalive_ns = params->field_mask & UCT_IFACE_PARAM_FIELD_KEEPALIVE_INTERVAL
                              ? params->keepalive_interval
                              : UCT_DEFAULT_KEEPALIVE_NS;
    ucs_list_head_init(&iface->attention);
    ucs_list_head_init(&iface->eps);
    ucs_hash_init(&iface->connections);

    iface->attr = (uct_iface_attr_t){.cap.flags = UCT_IFACE_FLAG_CONNECT_TO_IFACE |
                                                  UCT_IFACE_FLAG_PENDING | UCT_IFACE_FLAG_CB_SYNC,
                                     .cap.put = {.opt_zcopy_align = 1, .align_mtu = 1},
                                     .cap.get = {.opt_zcopy_align = 1, .align_mtu = 1},
                                     .cap.am = {.opt_zcopy_align = 1, .align_mtu = 1},
                                     .iface_addr_len = sizeof(iface->id),
                                     .max_num_eps = SIZE_MAX,
                                     .dev_num_paths = 1,
                                     .ctl_device = UCS_SYS_DEVICE_ID_UNKNOWN};
}

/* The public call, which lives here beside the default that it restores. */
ucs_status_t uct_iface_set_am_handler(uct_iface_h tl_iface, uint8_t id, uct_am_callback_t cb,
                                      void *arg, uint32_t flags)
{
    uct_base_iface_t *iface = uct_base_iface(tl_iface);

    if (id >= UCT_AM_ID_MAX) {
        return uct_base_ep_refuse("active message id", id, UCT_AM_ID_MAX - 1);
    }
    iface->am[id].cb = cb != NULL ? cb : uct_base_iface_drop;
    iface->am[id].arg = cb != NULL ? arg : (void *)(size_t)id;
    return UCS_OK;
}

void uct_iov_gather(void *dest, const uct_iov_t *iov, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (uct_iov_length(&iov[i]) > 0) {
            dest = mempcpy(dest, iov[i].buffer, uct_iov_length(&iov[i]));
        }
    }
}
