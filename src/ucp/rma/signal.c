/*
 * Put with signal. A signal rides on a put's request, and goes with the data where one protocol can
 * take both: a copy and a release, one message, or a list and its trailer. Otherwise the data is
 * split off, and what is left is a strong signal with no data.
 */
#include <ucp/rma/mapped.h>

#include <ucs/debug/log.h>

void ucp_signal_attach(ucp_request_t *request, const ucpx_signal_t *signal)
{
    ucs_status_t status =
        request->refs.status
            ?: ucp_rma_check(signal->rkey, signal->remote_addr, sizeof(uint64_t), UCP_RMA_ATOMIC);
    ucp_request_set_error(request, status);
    if (status == UCS_OK) {
        ucp_rma_op(request)->signal = *signal;
        ucp_rkey_ref(signal->rkey);
    }
}

ucp_lane_t ucp_signal_lane(const ucp_request_t *request)
{
    const ucp_rkey_t *rkey = ucp_rma_op(request)->signal.rkey;
    const ucp_ep_t *ep = request->ep;

    if (rkey == NULL || (rkey->direct_access & UCP_RMA_ATOMIC)) {
        return UCP_NO_LANE;
    }
    ucp_lane_t lane = ucp_nic_lane(ep, rkey);
    lane = lane == UCP_NO_LANE && !ucp_channel_keeps_transfers(ep) ? UCP_LANE_ORDERED : lane;
    return lane != UCP_NO_LANE && ucp_ep_iface(ep, lane)->info.max_sgl_count > 0 ? lane
                                                                                 : UCP_NO_LANE;
}

ucs_status_t ucp_signal_split(ucp_request_t *request)
{
    ucp_request_t *put = ucp_request_get_child(request);
    if (put == NULL) {
        ucp_rma_stop_waiting(request);
        return UCS_ERR_NO_MEMORY;
    }

    /* The child takes the data, not the signal, since the signal may wait for it to complete. */
    ucp_request_attach(put, request->ep);
    put->undo = request->undo;
    put->flags |= request->flags & (UCP_REQUEST_FAST | UCP_REQUEST_MULTI);
    put->data = request->data;
    put->memh = request->memh;
    put->out.head.access = request->out.head.access;
    put->transfer.address = request->transfer.address;
    put->transfer.lanes = request->transfer.lanes;
    put->transfer.registered = 0;
    *ucp_rma_op(put) = *ucp_rma_op(request);
    ucp_rma_op(put)->signal.rkey = NULL;

    ucp_data_init_bytes(&request->data, NULL, 0);
    request->out.head.access = (ucp_wire_access_t){0};
    ucp_rma_op(request)->rkey = NULL;
    ucp_rma_op(request)->list = NULL;
    ucp_rma_op(request)->signal.flags |= UCPX_SIGNAL_FLAG_STRONG;

    ucp_rma_ep(request->ep)->waiting++;
    ucp_ep_post_first(request->ep, put, ucp_rma_start);
    return UCS_ERR_NO_RESOURCE;
}

void ucp_signal_write(const ucpx_signal_t *signal, ucp_wire_signal_t *head)
{
    head->region = signal->rkey->region;
    head->address = signal->remote_addr |
                    (signal->op == UCPX_SIGNAL_SET ? UCP_WIRE_SIGNAL_SET : 0) |
                    (signal->flags & UCPX_SIGNAL_FLAG_STRONG ? UCP_WIRE_SIGNAL_STRONG : 0);
    head->value = signal->value;
}

/* Needs no request on mapped memory. `length` is from ucp_param_plain_length(). */
UCS_INLINE ucs_status_ptr_t ucp_put_signal(ucp_ep_h ep, const void *buffer, size_t count,
                                           uint64_t address, ucp_rkey_h rkey,
                                           const ucpx_signal_t *signal,
                                           const ucp_request_param_t *param, size_t length)
{
    uint64_t *word =
        ucp_rma_direct(ep, signal->rkey, signal->remote_addr, sizeof(*word), UCP_RMA_ATOMIC);
    void *place =
        length > 0 && word != NULL ? ucp_rma_direct(ep, rkey, address, length, UCP_RMA_PUT) : word;

    if (place == NULL || length == SIZE_MAX || ucp_rma_peek(ep)->error != UCS_OK) {
        return ucp_rma(ep, (void *)buffer, count, address, rkey, param, UCP_RMA_PUT, signal);
    }
    if (length > 0) {
        ucp_copy_once(place, buffer, length);
    }
    ucp_signal_update(word, signal);
    return NULL;
}

ucs_status_ptr_t ucpx_put_signal_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     uint64_t remote_addr, ucp_rkey_h rkey,
                                     const ucpx_signal_t *signal, const ucp_request_param_t *param)
{
    ucp_worker_h worker = ep->worker;
    ucp_request_param_t copy;

    if (ucs_unlikely(signal == NULL || signal->op > UCPX_SIGNAL_SET ||
                     (signal->flags & ~UCPX_SIGNAL_FLAG_STRONG))) {
        ucs_error("a put with signal needs a signal, with a known operation and flags");
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);
    }
    param = ucp_param_classify(worker, param, buffer, count, &copy);
    size_t length = ucp_param_plain_length(param, count);
    ucp_worker_lock(worker);
    return ucp_worker_leave(
        worker, ucp_put_signal(ep, buffer, count, remote_addr, rkey, signal, param, length));
}

ucs_status_t ucpx_signal_at(const ucpx_signal_table_t *table, size_t index, ucpx_signal_t *signal)
{
    if (table->stride % sizeof(uint64_t) != 0) {
        ucs_error("the stride of a table of signals, %zu, is not a multiple of 8", table->stride);
        return UCS_ERR_INVALID_PARAM;
    }
    if (index >= table->count) {
        ucs_error("a table of %zu signals has no slot %zu", table->count, index);
        return UCS_ERR_OUT_OF_RANGE;
    }
    signal->remote_addr = table->remote_addr + index * (table->stride ?: sizeof(uint64_t));
    signal->rkey = table->rkey;
    return UCS_OK;
}
