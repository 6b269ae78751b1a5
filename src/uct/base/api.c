/* The worker, and the public calls that only pass through to an interface. */
#include <uct/api/v2/uct_v2.h>
#include <uct/base/iface.h>

#include <ucs/debug/log.h>

#include <stdlib.h>

const char *uct_device_type_names[] = {[UCT_DEVICE_TYPE_NET] = "network",
                                       [UCT_DEVICE_TYPE_SHM] = "intra-node",
                                       [UCT_DEVICE_TYPE_ACC] = "accelerator",
                                       [UCT_DEVICE_TYPE_SELF] = "loopback",
                                       [UCT_DEVICE_TYPE_LAST] = NULL};

/* No callback of ours runs on another thread, so the async context has nothing to guard. */
ucs_status_t uct_worker_create(ucs_async_context_t *async, ucs_thread_mode_t thread_mode,
                               uct_worker_h *worker_p)
{
    uct_base_worker_t *worker = malloc(sizeof(*worker));
    if (worker == NULL) {
        return ucs_no_memory("a worker");
    }

    ucs_status_t status = ucs_callbackq_init(&worker->super.progress_q);
    if (status != UCS_OK) {
        free(worker);
        return status;
    }
    worker->thread_mode = thread_mode;
    *worker_p = &worker->super;
    return UCS_OK;
}

void uct_worker_destroy(uct_worker_h worker)
{
    ucs_callbackq_cleanup(&worker->progress_q);
    free(worker);
}

void uct_worker_progress_register_safe(uct_worker_h worker, ucs_callback_t func, void *arg,
                                       unsigned flags, uct_worker_cb_id_t *id_p)
{
    if (flags & UCS_CALLBACKQ_FLAG_ONESHOT) {
        ucs_callbackq_add_oneshot(&worker->progress_q, id_p, func, arg);
    } else if (*id_p == UCS_CALLBACKQ_ID_NULL) {
        *id_p = ucs_callbackq_add_safe(&worker->progress_q, func, arg);
    }
}

void uct_worker_progress_unregister_safe(uct_worker_h worker, uct_worker_cb_id_t *id_p)
{
    ucs_callbackq_remove_oneshot(&worker->progress_q, id_p, NULL, NULL);
    if (*id_p != UCS_CALLBACKQ_ID_NULL) {
        ucs_callbackq_remove_safe(&worker->progress_q, *id_p);
        *id_p = UCS_CALLBACKQ_ID_NULL;
    }
}

void uct_iface_close(uct_iface_h iface)
{
    iface->ops.iface_close(iface);
}

ucs_status_t uct_iface_query(uct_iface_h iface, uct_iface_attr_t *attr)
{
    return iface->ops.iface_query(iface, attr);
}

ucs_status_t uct_iface_query_v2(uct_iface_h iface, uct_iface_attr_v2_t *attr)
{
    const size_t max_sgl_count = uct_base_iface(iface)->max_sgl_count;
    const uint64_t mask = attr->field_mask;

    if (!(mask & UCT_IFACE_ATTR_FIELD_TX_TOKEN) != !(mask & UCT_IFACE_ATTR_FIELD_RX_TOKEN)) {
        ucs_error("a query of an interface names one token without the other");
        return UCS_ERR_INVALID_PARAM;
    }
    if (mask & UCT_IFACE_ATTR_FIELD_MAX_PUT_SGL_ZCOPY_COUNT) {
        attr->max_put_sgl_zcopy_count = max_sgl_count;
    }
    if (mask & UCT_IFACE_ATTR_FIELD_CAP_FLAGS) {
        attr->cap.flags = max_sgl_count > 0 ? UCT_IFACE_FLAG_V2_PUT_SGL_ZCOPY : 0;
    }
    if (mask & UCT_IFACE_ATTR_FIELD_TX_TOKEN_LENGTH) {
        attr->tx_token_length = 0;
    }
    if (mask & UCT_IFACE_ATTR_FIELD_RX_TOKEN_LENGTH) {
        attr->rx_token_length = 0;
    }
    return UCS_OK;
}

ucs_status_t uct_iface_get_device_address(uct_iface_h iface, uct_device_addr_t *address)
{
    return iface->ops.iface_get_device_address(iface, address);
}

ucs_status_t uct_iface_get_address(uct_iface_h iface, uct_iface_addr_t *address)
{
    return iface->ops.iface_get_address(iface, address);
}

int uct_iface_is_reachable(uct_iface_h iface, const uct_device_addr_t *device_address,
                           const uct_iface_addr_t *iface_address)
{
    return iface->ops.iface_is_reachable(iface, device_address, iface_address);
}

ucs_status_t uct_iface_event_fd_get(uct_iface_h iface, int *fd_p)
{
    return iface->ops.iface_event_fd_get(iface, fd_p);
}

ucs_status_t uct_iface_event_arm(uct_iface_h iface, unsigned events)
{
    return iface->ops.iface_event_arm(iface, events);
}

ucs_status_t uct_ep_create(const uct_ep_params_t *params, uct_ep_h *ep_p)
{
    if (!(params->field_mask & UCT_EP_PARAM_FIELD_IFACE)) {
        return params->field_mask & UCT_EP_PARAM_FIELD_CM ? UCS_ERR_UNSUPPORTED
                                                          : UCS_ERR_INVALID_PARAM;
    }
    return params->iface->ops.ep_create(params, ep_p);
}

void uct_ep_destroy(uct_ep_h ep)
{
    ep->iface->ops.ep_destroy(ep);
}

ucs_status_t uct_ep_check(uct_ep_h ep, unsigned flags, uct_completion_t *comp)
{
    return ep->iface->ops.ep_check(ep, flags, comp);
}

ucs_status_t uct_ep_put_sgl_zcopy(uct_ep_h ep, void *const *buffers, const size_t *lengths,
                                  uct_mem_h const *memhs, const uint64_t *remote_addrs,
                                  uct_rkey_t const *rkeys, const size_t *counts,
                                  const size_t *strides, size_t count, uct_completion_t *comp)
{
    const uct_base_iface_t *iface = uct_base_iface(ep->iface);

    if (ucs_unlikely(iface->put_sgl == NULL || counts != NULL || strides != NULL)) {
        return UCS_ERR_UNSUPPORTED;
    }
    if (ucs_unlikely(count > iface->max_sgl_count)) {
        return uct_base_ep_refuse("number of elements", count, iface->max_sgl_count);
    }
    return iface->put_sgl(
        ep, &(uct_sgl_t){buffers, lengths, memhs, remote_addrs, rkeys, count, NULL}, comp);
}
