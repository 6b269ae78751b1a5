/* The public put and get: their fast paths, and lists. */
#include <ucp/rma/rma.h>

#include <ucp/core/send.h>

#include <ucs/debug/log.h>

static ucs_status_t ucp_rma_check_list(const ucp_dt_local_sgl_t *local, size_t count,
                                       const ucp_request_param_t *param)
{
    const uint32_t fields = UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE;
    const uint64_t local_fields = UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS;
    const uint64_t remote_fields =
        UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_RKEYS;
    const ucp_dt_remote_sgl_t *remote = param->remote;

    if ((param->op_attr_mask & fields) != fields || param->remote_datatype != ucp_dt_make_sgl() ||
        (local->field_mask & local_fields) != local_fields ||
        (remote->field_mask & remote_fields) != remote_fields ||
        ((param->op_attr_mask & UCP_OP_ATTR_FIELD_REMOTE_COUNT) && param->remote_count != count)) {
        ucs_error(
            "a put of a list needs buffers and lengths, and as many remote addresses and keys");
        return UCS_ERR_INVALID_PARAM;
    }
    if (local->field_mask & (UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES)) {
        ucs_error("a put of a list takes no counts or strides");
        return UCS_ERR_UNSUPPORTED;
    }
    for (size_t i = 0; (remote->field_mask & UCP_DT_REMOTE_SGL_FIELD_LENGTHS) && i < count; i++) {
        if (remote->lengths[i] != local->lengths[i]) {
            ucs_error("element %zu of a put has different lengths here and at the target", i);
            return UCS_ERR_INVALID_PARAM;
        }
    }
    return count > 0 && (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
               ? UCS_ERR_NO_RESOURCE
               : UCS_OK;
}

/* Each element is a put of its own. */
static void ucp_rma_put_list(ucp_ep_h ep, ucp_request_t *request, const ucp_dt_local_sgl_t *local,
                             size_t count, const ucp_request_param_t *param)
{
    const ucp_dt_remote_sgl_t *remote = param->remote;

    ucp_request_note(request, ucp_rma_check_list(local, count, param));
    for (size_t i = 0; i < count && request->holds.status == UCS_OK; i++) {
        ucp_request_t *child = local->lengths[i] > 0 ? ucp_request_get_child(request) : NULL;
        if (child == NULL) {
            continue;
        }
        child->memh = local->field_mask & UCP_DT_LOCAL_SGL_FIELD_MEMHS ? local->memhs[i] : NULL;
        ucp_data_init_bytes(&child->data, local->buffers[i], local->lengths[i]);
        ucp_rma_aim(child, remote->rkeys[i], remote->remote_addrs[i], local->lengths[i],
                    UCT_MD_MEM_ACCESS_REMOTE_PUT);
        ucp_rma_post(ep, child);
    }
}

/* A small put with nothing to wait for needs no request. */
static bool ucp_rma_try_short_put(ucp_ep_h ep, const void *buffer, size_t length, uint64_t address,
                                  ucp_rkey_h rkey)
{
    struct {
        ucp_wire_access_t access;
        char data[UCS_CACHE_LINE];
    } message;

    if (ep->short_limit == 0 || rkey == NULL || rkey->mapped.component != NULL ||
        ep->rma.reads > 0 || ep->rma.fences != ep->worker->fences ||
        ucp_rkey_check(rkey, address, length, UCT_MD_MEM_ACCESS_REMOTE_PUT) != UCS_OK) {
        return false;
    }

    ucp_proto_t proto =
        ucp_proto_lookup(&ep->route->tables[UCP_OPERATION_PUT][UCP_BUFFER_CONTIGUOUS], length);
    if (proto == UCP_PROTO_RMA_SHORT && rkey->bulk.component != NULL &&
        ep->route->key.bulk_is_ordered &&
        uct_ep_put_short(ep->lanes[UCP_LANE_ORDERED], buffer, length, address,
                         rkey->bulk.bundle.rkey) == UCS_OK) {
        ep->rma.by_device.issued++;
        return true;
    }
    if (proto != UCP_PROTO_RMA_MESSAGE || length > sizeof(message.data)) {
        return false;
    }

    message.access = (ucp_wire_access_t){rkey->region, address, length, 0};
    ucs_copy_small(message.data, buffer, length);
    bool is_sent = ucp_ep_try_short(ep, UCP_WIRE_PUT, &message, sizeof(message.access) + length);
    ep->rma.by_message.issued += is_sent;
    return is_sent;
}

/* The whole of a put or get on mapped memory. A shared worker must be locked. */
UCS_INLINE bool ucp_rma_try_direct(ucp_ep_h ep, void *buffer, size_t count, uint64_t address,
                                   ucp_rkey_h rkey, const ucp_request_param_t *param,
                                   unsigned access)
{
    ucp_datatype_t datatype = ucp_param_datatype(param);
    size_t length = ucp_dt_contiguous_length(datatype, count);
    bool is_plain = ucp_dt_is_contiguous(datatype) && ucp_request_is_optional(param);

    void *place = is_plain ? ucp_rma_direct(ep, rkey, address, length, access) : NULL;
    if (place == NULL) {
        return false;
    }
    if (access == UCT_MD_MEM_ACCESS_REMOTE_PUT) {
        ucp_rma_copy(place, buffer, length);
    } else {
        ucp_rma_copy(buffer, place, length);
    }
    return true;
}

static UCS_F_NOINLINE ucs_status_ptr_t ucp_rma(ucp_ep_h ep, void *buffer, size_t count,
                                               uint64_t address, ucp_rkey_h rkey,
                                               const ucp_request_param_t *param, unsigned access)
{
    bool is_put = access == UCT_MD_MEM_ACCESS_REMOTE_PUT;
    ucp_datatype_t datatype = ucp_param_datatype(param);
    ucp_worker_h worker = ep->worker;

    ucp_worker_lock(worker);
    if (worker->is_shared && ucp_rma_try_direct(ep, buffer, count, address, rkey, param, access)) {
        return ucp_worker_leave(worker, ucp_request_none(param));
    }
    if (is_put && count > 0 && ucp_dt_is_contiguous(datatype) && ucp_request_is_optional(param) &&
        ucp_rma_try_short_put(ep, buffer, ucp_dt_contiguous_length(datatype, count), address,
                              rkey)) {
        return ucp_worker_leave(worker, ucp_request_none(param));
    }

    ucp_request_t *request = ucp_request_get(worker, UCP_REQUEST_SEND, param);
    if (request == NULL) {
        return ucp_worker_leave(worker, UCS_STATUS_PTR(UCS_ERR_NO_MEMORY));
    }
    if (is_put && datatype == ucp_dt_make_sgl()) {
        ucp_rma_put_list(ep, request, buffer, count, param);
        return ucp_worker_leave(worker, ucp_request_return(request, param));
    }

    ucp_request_note(request, ucp_data_init(&request->data, buffer, count, param, is_put));
    ucp_rma_aim(request, rkey, address, request->data.length, access);
    return ucp_worker_leave(worker, ucp_rma_submit(ep, request, param));
}

UCS_INLINE ucs_status_ptr_t ucp_rma_enter(ucp_ep_h ep, void *buffer, size_t count, uint64_t address,
                                          ucp_rkey_h rkey, const ucp_request_param_t *param,
                                          unsigned access)
{
    if (ucs_likely(!ep->worker->is_shared) &&
        ucp_rma_try_direct(ep, buffer, count, address, rkey, param, access)) {
        return ucp_request_none(param);
    }
    return ucp_rma(ep, buffer, count, address, rkey, param, access);
}

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t address,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    return ucp_rma_enter(ep, (void *)buffer, count, address, rkey, param,
                         UCT_MD_MEM_ACCESS_REMOTE_PUT);
}

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t address,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    return ucp_rma_enter(ep, buffer, count, address, rkey, param, UCT_MD_MEM_ACCESS_REMOTE_GET);
}
