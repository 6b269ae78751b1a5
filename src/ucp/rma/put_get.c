/* The public put and get, and their fast paths. */
#include <ucp/rma/mapped.h>

/* A small put by message, with nothing to wait for, needs no request. */
static bool ucp_put_try_message(ucp_ep_h ep, const void *buffer, size_t length, uint64_t address,
                                ucp_rkey_h rkey)
{
    struct {
        ucp_wire_access_t access;
        char data[UCS_CACHE_LINE];
    } message;

    if (ep->short_limit == 0 || ep->put_epoch != ep->worker->fence_epoch || length == 0 ||
        length > sizeof(message.data) || length >= ep->config->message_put_limit || rkey == NULL ||
        rkey->mapper != NULL || ucp_rkey_check(rkey, address, length, UCP_RMA_PUT) != UCS_OK) {
        return false;
    }

    message.access = (ucp_wire_access_t){rkey->region, address, length, 0};
    ucp_copy_once(message.data, buffer, length);
    if (!ucp_channel_try_short(ep, UCP_WIRE_PUT, &message, sizeof(message.access) + length)) {
        return false;
    }
    ucp_rma_ep(ep)->last_put_message = ++ucp_rma_ep(ep)->by_message.issued;
    ep->may_copy = false;
    return true;
}

/* Does all of a put or get on mapped memory, which may be a region of this context. */
static bool ucp_rma_try_mapped(ucp_ep_h ep, void *buffer, size_t length, uint64_t address,
                               ucp_rkey_h rkey, unsigned access)
{
    bool is_put = access == UCP_RMA_PUT;

    ucp_mem_h own = ucp_rma_direct_own(ep, rkey, address, length, access);
    void *place = own != NULL ? (void *)address : ucp_rma_direct(ep, rkey, address, length, access);
    if (place == NULL) {
        return false;
    }
    ucp_copy_once(is_put ? place : buffer, is_put ? buffer : place, length);
    ucp_mem_unref(own);
    return is_put || own != NULL || ucp_rkey_is_still_live(rkey);
}

ucs_status_ptr_t ucp_rma(ucp_ep_h ep, void *buffer, size_t count, uint64_t address, ucp_rkey_h rkey,
                         const ucp_request_param_t *param, unsigned access,
                         const ucpx_signal_t *signal)
{
    bool is_put = access == UCP_RMA_PUT;
    size_t length = signal == NULL ? ucp_param_plain_length(param, count) : SIZE_MAX;

    if (length != SIZE_MAX && ((is_put && ucp_put_try_message(ep, buffer, length, address, rkey)) ||
                               ucp_rma_try_mapped(ep, buffer, length, address, rkey, access))) {
        return NULL;
    }

    ucp_request_t *request = ucp_request_get(ep->worker, UCP_REQUEST_SEND, param);
    if (request == NULL) {
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    }
    if (is_put && ucp_param_datatype(param) == ucp_dt_make_sgl()) {
        return ucp_list_put(request, ep, buffer, count, param, signal);
    }

    ucp_request_set_data(request, buffer, count, param, is_put);
    ucp_rma_set_target(request, ep, rkey, address, request->data.length, access);
    if (signal != NULL) {
        ucp_signal_attach(request, signal);
    } else if (ucp_kernel_try_at_once(request)) {
        return ucp_request_return(request, param);
    }
    return ucp_rma_submit(request, param);
}

/* Like the _checked functions below, this has six arguments, so that a jump reaches it. */
static UCS_F_NOINLINE ucs_status_ptr_t ucp_get_slow(ucp_ep_h ep, void *buffer, size_t count,
                                                    uint64_t address, ucp_rkey_h rkey,
                                                    const ucp_request_param_t *param)
{
    return ucp_rma(ep, buffer, count, address, rkey, param, UCP_RMA_GET, NULL);
}

/* The two copies of any length are not inline, so that their callers need no stack frame. */
static UCS_F_NOINLINE ucs_status_ptr_t ucp_put_copy(void *dest, const void *source, size_t length)
{
    ucp_copy_once(dest, source, length);
    return NULL;
}

static UCS_F_NOINLINE ucs_status_ptr_t ucp_get_copy(void *dest, const void *source, size_t length,
                                                    const ucp_rkey_t *rkey)
{
    ucp_copy_once(dest, source, length);
    return ucp_rkey_is_still_live(rkey) ? NULL : UCS_STATUS_PTR(UCS_ERR_INVALID_ADDR);
}

/* A word, the common case, is copied inline. */
UCS_INLINE ucs_status_ptr_t ucp_rma_copy(void *buffer, size_t length, uint64_t address,
                                         const ucp_rkey_t *rkey, bool is_put)
{
    void *place = (void *)(address + rkey->mapped.rkey);

    if (ucs_unlikely(length != sizeof(uint64_t))) {
        return is_put ? ucp_put_copy(place, buffer, length)
                      : ucp_get_copy(buffer, place, length, rkey);
    }
    ucp_copy_once(is_put ? place : buffer, is_put ? buffer : place, sizeof(uint64_t));
    return is_put || ucp_rkey_is_still_live(rkey) ? NULL : UCS_STATUS_PTR(UCS_ERR_INVALID_ADDR);
}

UCS_INLINE bool ucp_rma_is_within(const ucp_rkey_t *rkey, uint64_t address, size_t length)
{
    return ucs_likely(rkey != NULL) && ucs_likely(rkey->end - address <= rkey->length) &&
           ucs_likely(rkey->end - address >= length);
}

UCS_INLINE bool ucp_rma_may_copy(const ucp_ep_t *ep, const ucp_rkey_t *rkey, unsigned access)
{
    return (rkey->direct_access & access) && ucs_likely(ep->may_copy) &&
           ucs_likely(!ep->worker->is_fencing) && ucp_rkey_is_live(rkey);
}

/* Whether the ordered lane's short put may be used for this key now. */
UCS_INLINE bool ucp_put_may_be_short(const ucp_ep_t *ep, const ucp_rkey_t *rkey)
{
    return ucs_likely(rkey->put_config == ep->config) &&
           ucs_likely(ep->put_epoch == ep->worker->fence_epoch);
}

/* The put is counted first. If the transport then has no room, that costs a flush nothing. */
UCS_INLINE bool ucp_put_try_short(ucp_ep_h ep, const void *buffer, size_t length, uint64_t address,
                                  ucp_rkey_h rkey)
{
    ucp_rma_note_by_device(ep, UCS_BIT(UCP_LANE_ORDERED));
    ep->may_copy = false;
    return ucs_likely(uct_ep_put_short(ep->lanes[UCP_LANE_ORDERED], buffer, length, address,
                                       rkey->put_key) == UCS_OK);
}

/* Takes the lock if there is one. A worker that checks its calls also makes its short puts here. */
static UCS_F_NOINLINE ucs_status_ptr_t ucp_put_slow(ucp_ep_h ep, const void *buffer, size_t count,
                                                    uint64_t address, ucp_rkey_h rkey,
                                                    const ucp_request_param_t *param)
{
    ucp_worker_h worker = ep->worker;
    ucp_request_param_t copy;

    param = ucp_param_classify(worker, param, buffer, count, &copy);
    size_t length = worker->checks_calls ? ucp_param_plain_length(param, count) : SIZE_MAX;
    ucp_worker_lock(worker);
    bool is_done = ep->short_limit > 0 && length < ep->config->short_put_limit &&
                   ucp_rma_is_within(rkey, address, length) && ucp_put_may_be_short(ep, rkey) &&
                   ucp_put_try_short(ep, buffer, length, address, rkey);
    return ucp_worker_leave(worker, is_done ? NULL
                                            : ucp_rma(ep, (void *)buffer, count, address, rkey,
                                                      param, UCP_RMA_PUT, NULL));
}

/* A worker that checks its calls has no short_put_limit, so this need not ask until the slow path.
 */
ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t address,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    size_t length = ucp_param_plain_length(param, count);

    if (!ucp_rma_is_within(rkey, address, length)) {
        return ucp_put_slow(ep, buffer, count, address, rkey, param);
    }
    if (length >= ep->short_put_limit) {
        return ucs_likely(!ep->worker->checks_calls) && ucp_rma_may_copy(ep, rkey, UCP_RMA_PUT)
                   ? ucp_rma_copy((void *)buffer, length, address, rkey, true)
                   : ucp_put_slow(ep, buffer, count, address, rkey, param);
    }
    if (!ucp_put_may_be_short(ep, rkey)) {
        return ucp_put_slow(ep, buffer, count, address, rkey, param);
    }

    struct {
        ucp_ep_h ep;
        const void *buffer;
        size_t count;
        uint64_t address;
        ucp_rkey_h rkey;
        const ucp_request_param_t *param;
    } call = {ep, buffer, count, address, rkey, param};
    UCP_SPILL(call);
    return ucp_put_try_short(ep, buffer, length, address, rkey)
               ? NULL
               : ucp_put_slow(call.ep, call.buffer, call.count, call.address, call.rkey,
                              call.param);
}

UCS_INLINE ucs_status_ptr_t ucp_get_any(ucp_ep_h ep, void *buffer, size_t count, uint64_t address,
                                        ucp_rkey_h rkey, const ucp_request_param_t *param,
                                        size_t length)
{
    return ucp_rma_is_within(rkey, address, length) && ucp_rma_may_copy(ep, rkey, UCP_RMA_GET)
               ? ucp_rma_copy(buffer, length, address, rkey, false)
               : ucp_get_slow(ep, buffer, count, address, rkey, param);
}

static UCS_F_NOINLINE ucs_status_ptr_t ucp_get_checked(ucp_ep_h ep, void *buffer, size_t count,
                                                       uint64_t address, ucp_rkey_h rkey,
                                                       const ucp_request_param_t *param)
{
    ucp_worker_h worker = ep->worker;
    ucp_request_param_t copy;

    param = ucp_param_classify(worker, param, buffer, count, &copy);
    size_t length = ucp_param_plain_length(param, count);
    ucp_worker_lock(worker);
    return ucp_worker_leave(worker, ucp_get_any(ep, buffer, count, address, rkey, param, length));
}

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t address,
                             ucp_rkey_h rkey, const ucp_request_param_t *param)
{
    return ucs_unlikely(ep->worker->checks_calls)
               ? ucp_get_checked(ep, buffer, count, address, rkey, param)
               : ucp_get_any(ep, buffer, count, address, rkey, param,
                             ucp_param_plain_length(param, count));
}
