/* The public put and get, and their fast paths. */
#include <ucp/rma/rma.h>

#include <ucp/core/send.h>
#include <ucp/rma/kernel.h>

/* Whether a put may skip the queue, given that the endpoint's short limit is open. */
UCS_INLINE bool ucp_rma_may_skip_queue(ucp_ep_h ep, size_t length, uint64_t address,
                                       ucp_rkey_h rkey)
{
    return ep->short_limit > 0 && rkey != NULL && rkey->mapper == NULL && ep->rma.reads == 0 &&
           ep->rma.fences == ep->worker->fences &&
           ucp_rkey_check(rkey, address, length, UCT_MD_MEM_ACCESS_REMOTE_PUT) == UCS_OK;
}

/* A small put with nothing to wait for needs no request. */
UCS_INLINE bool ucp_rma_try_short_put(ucp_ep_h ep, const void *buffer, size_t length,
                                      uint64_t address, ucp_rkey_h rkey)
{
    struct {
        ucp_wire_access_t access;
        char data[UCS_CACHE_LINE];
    } message;

    if (!ucp_rma_may_skip_queue(ep, length, address, rkey)) {
        return false;
    }

    const ucp_route_t *route = ep->route;
    if (length < route->short_put_limit) {
        if (rkey->put_route != route ||
            uct_ep_put_short(ep->lanes[UCP_LANE_ORDERED], buffer, length, address, rkey->put_key) !=
                UCS_OK) {
            return false;
        }
        ucp_rma_note_by_device(ep, UCS_BIT(UCP_LANE_ORDERED));
        return true;
    }
    if (length > sizeof(message.data) || length >= route->message_put_limit) {
        return false;
    }

    message.access = (ucp_wire_access_t){rkey->region, address, length, 0};
    ucs_copy_small(message.data, buffer, length);
    if (!ucp_ep_try_short(ep, UCP_WIRE_PUT, &message, sizeof(message.access) + length)) {
        return false;
    }
    ep->rma.last_put_message = ++ep->rma.by_message.issued;
    return true;
}

/* The whole of a put or get on mapped memory, under the lock. */
UCS_INLINE bool ucp_rma_try_direct(ucp_ep_h ep, void *buffer, size_t count, uint64_t address,
                                   ucp_rkey_h rkey, const ucp_request_param_t *param,
                                   unsigned access)
{
    ucp_datatype_t datatype = ucp_param_datatype(param);
    size_t length = ucp_dt_contiguous_length(datatype, count);
    bool is_put = access == UCT_MD_MEM_ACCESS_REMOTE_PUT;

    if (!ucp_dt_is_contiguous(datatype) || !ucp_request_is_optional(param)) {
        return false;
    }
    ucp_mem_h own = ucp_rma_direct_own(ep, rkey, address, length, access);
    void *place = own != NULL ? (void *)address : ucp_rma_direct(ep, rkey, address, length, access);
    if (place == NULL) {
        return false;
    }
    ucp_rma_copy(is_put ? place : buffer, is_put ? buffer : place, length);
    ucp_mem_unpin(own);
    return is_put || own != NULL || ucp_rkey_is_still_live(rkey);
}

UCS_INLINE bool ucp_rma_try_short(ucp_ep_h ep, const void *buffer, size_t count, uint64_t address,
                                  ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    ucp_datatype_t datatype = ucp_param_datatype(param);

    return count > 0 && ucp_dt_is_contiguous(datatype) && ucp_request_is_optional(param) &&
           ucp_rma_try_short_put(ep, buffer, ucp_dt_contiguous_length(datatype, count), address,
                                 rkey);
}

ucs_status_ptr_t ucp_rma(ucp_ep_h ep, void *buffer, size_t count, uint64_t address, ucp_rkey_h rkey,
                         const ucp_request_param_t *param, unsigned access,
                         const ucpx_signal_t *signal)
{
    bool is_put = access == UCT_MD_MEM_ACCESS_REMOTE_PUT;
    ucp_worker_h worker = ep->worker;

    ucp_worker_lock(worker);
    if (signal == NULL && (ucp_rma_try_direct(ep, buffer, count, address, rkey, param, access) ||
                           (worker->is_shared && is_put &&
                            ucp_rma_try_short(ep, buffer, count, address, rkey, param)))) {
        return ucp_worker_leave(worker, ucp_request_none(param));
    }

    ucp_request_t *request = ucp_request_get(worker, UCP_REQUEST_SEND, param);
    if (request == NULL) {
        return ucp_worker_leave(worker, UCS_STATUS_PTR(UCS_ERR_NO_MEMORY));
    }
    if (is_put && ucp_param_datatype(param) == ucp_dt_make_sgl()) {
        return ucp_worker_leave(worker, ucp_list_put(request, ep, buffer, count, param, signal));
    }

    ucp_request_note(request, ucp_data_init(&request->data, buffer, count, param, is_put));
    ucp_rma_aim(request, ep, rkey, address, request->data.length, access);
    if (signal != NULL) {
        ucp_signal_attach(request, signal);
    } else if (ucp_kernel_try_at_once(request)) {
        return ucp_worker_leave(worker, ucp_request_return(request, param));
    }
    return ucp_worker_leave(worker, ucp_rma_submit(request, param));
}

static UCS_F_NOINLINE ucs_status_ptr_t ucp_put_otherwise(ucp_ep_h ep, const void *buffer,
                                                         size_t count, uint64_t address,
                                                         ucp_rkey_h rkey,
                                                         const ucp_request_param_t *param)
{
    if (ucs_likely(!ep->worker->is_shared) &&
        ucp_rma_try_short(ep, buffer, count, address, rkey, param)) {
        return ucp_request_none(param);
    }
    return ucp_rma(ep, (void *)buffer, count, address, rkey, param, UCT_MD_MEM_ACCESS_REMOTE_PUT,
                   NULL);
}

static UCS_F_NOINLINE ucs_status_ptr_t ucp_get_otherwise(ucp_ep_h ep, void *buffer, size_t count,
                                                         uint64_t address, ucp_rkey_h rkey,
                                                         const ucp_request_param_t *param)
{
    return ucp_rma(ep, buffer, count, address, rkey, param, UCT_MD_MEM_ACCESS_REMOTE_GET, NULL);
}

/* These two are apart, so that their callers need no stack. */
static UCS_F_NOINLINE ucs_status_ptr_t ucp_put_copy_any(void *dest, const void *source,
                                                        size_t length)
{
    ucp_rma_copy(dest, source, length);
    return NULL;
}

static UCS_F_NOINLINE ucs_status_ptr_t ucp_get_copy_any(void *dest, const void *source,
                                                        size_t length, const ucp_rkey_t *rkey)
{
    ucp_rma_copy(dest, source, length);
    return ucp_rkey_is_still_live(rkey) ? NULL : UCS_STATUS_PTR(UCS_ERR_INVALID_ADDR);
}

UCS_INLINE ucs_status_ptr_t ucp_put_copy(void *dest, const void *source, size_t length)
{
    if (ucs_unlikely(length != sizeof(uint64_t))) {
        return ucp_put_copy_any(dest, source, length);
    }
    memcpy(dest, source, sizeof(uint64_t));
    return NULL;
}

UCS_INLINE ucs_status_ptr_t ucp_get_copy(void *dest, const void *source, size_t length,
                                         const ucp_rkey_t *rkey)
{
    if (ucs_unlikely(length != sizeof(uint64_t))) {
        return ucp_get_copy_any(dest, source, length, rkey);
    }
    memcpy(dest, source, sizeof(uint64_t));
    return ucp_rkey_is_still_live(rkey) ? NULL : UCS_STATUS_PTR(UCS_ERR_INVALID_ADDR);
}

UCS_INLINE bool ucp_rma_is_within(const ucp_rkey_t *rkey, uint64_t address, size_t length)
{
    return ucs_likely(rkey != NULL) && ucs_likely(rkey->end - address <= rkey->length) &&
           ucs_likely(rkey->end - address >= length);
}

UCS_INLINE bool ucp_rma_may_copy(const ucp_ep_t *ep, const ucp_rkey_t *rkey, unsigned access)
{
    return (rkey->direct_access & access) && ucs_likely(!ep->worker->is_shared) &&
           ucs_likely(ucp_rma_is_unhindered(ep)) && ucp_rkey_is_live(rkey);
}

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t address,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    size_t length = ucp_param_plain_length(param, count);

    if (!ucp_rma_is_within(rkey, address, length)) {
        return ucp_put_otherwise(ep, buffer, count, address, rkey, param);
    }
    if (length >= ep->quick_put_limit) {
        return ucp_rma_may_copy(ep, rkey, UCT_MD_MEM_ACCESS_REMOTE_PUT)
                   ? ucp_put_copy((void *)(address + rkey->mapped.rkey), buffer, length)
                   : ucp_put_otherwise(ep, buffer, count, address, rkey, param);
    }
    if (ucs_unlikely(rkey->put_route != ep->route || ep->rma.fences != ep->worker->fences)) {
        return ucp_put_otherwise(ep, buffer, count, address, rkey, param);
    }

    /* Counting one that is then refused costs a flush nothing. */
    struct {
        ucp_ep_h ep;
        const void *buffer;
        size_t count;
        uint64_t address;
        ucp_rkey_h rkey;
        const ucp_request_param_t *param;
    } call = {ep, buffer, count, address, rkey, param};
    UCP_SPILL(call);
    ucp_rma_note_by_device(ep, UCS_BIT(UCP_LANE_ORDERED));
    return ucs_likely(uct_ep_put_short(ep->lanes[UCP_LANE_ORDERED], buffer, length, address,
                                       rkey->put_key) == UCS_OK)
               ? NULL
               : ucp_put_otherwise(call.ep, call.buffer, call.count, call.address, call.rkey,
                                   call.param);
}

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t address,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    size_t length = ucp_param_plain_length(param, count);

    return ucp_rma_is_within(rkey, address, length) &&
                   ucp_rma_may_copy(ep, rkey, UCT_MD_MEM_ACCESS_REMOTE_GET)
               ? ucp_get_copy(buffer, (void *)(address + rkey->mapped.rkey), length, rkey)
               : ucp_get_otherwise(ep, buffer, count, address, rkey, param);
}
