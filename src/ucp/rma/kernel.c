/*
 * Puts and gets that the kernel copies (cma), on the route's bulk lane. They are done when the call
 * returns, and need neither a connection nor the target's progress.
 */
#include <ucp/rma/kernel.h>

#include <ucp/core/lane.h>
#include <ucp/core/send.h>
#include <ucp/proto/tables.h>

#include <unistd.h>

/* An unmap at the target waits for one system call, which must therefore be short. */
#define UCP_KERNEL_MAX_LENGTH  (8 * 1024 * 1024UL)
#define UCP_KERNEL_MAX_BUFFERS 64

/* A generic datatype goes through the stack in pieces of this size. */
#define UCP_KERNEL_STAGE_SIZE (16 * 1024UL)

/* How long a peer that has unmapped a region is given to show that it is shutting down. */
#define UCP_KERNEL_GRACE_MS 100

/* Until a put that went as a message is confirmed, a copy could pass it and be overwritten. */
static bool ucp_kernel_would_pass_a_put(const ucp_ep_t *ep)
{
    const ucp_rma_count_t *count = &ep->rma.by_message;
    return count->issued - ep->rma.last_put_message < count->issued - count->confirmed;
}

/* A signal that must be a message needs the target anyway, and takes a little data along. */
static bool ucp_kernel_is_beaten_by_signal(const ucp_request_t *request)
{
    const ucp_rkey_t *rkey = request->rma.signal.rkey;

    return rkey != NULL && rkey->mapper == NULL && rkey->domain.by_cpu &&
           request->data.length <= 2 * request->ep->route->model.ordered.am.max_copy;
}

static bool ucp_kernel_is_available(const ucp_request_t *request)
{
    const ucp_ep_t *ep = request->ep;
    ucp_lane_t lane = ep->route->key.bulk;

    return lane != UCP_NO_LANE && ucp_ep_iface(ep, lane)->driver->ep_copy != NULL &&
           request->rma.rkey->by_kernel.key.generation != 0 &&
           ucp_lanes_alive(ep, UCS_BIT(lane)) != 0;
}

bool ucp_kernel_choose(ucp_request_t *request)
{
    const ucp_ep_t *ep = request->ep;

    /* Behind a fence the target's progress is needed either way, and a message need not wait. */
    bool is_fenced_behind_messages =
        request->rma.fences != ep->rma.fences && !ucp_rma_is_confirmed(ep->rma.by_message);

    if (!ucp_kernel_is_available(request) || (request->flags & UCP_REQUEST_AT_ONCE) ||
        is_fenced_behind_messages || ucp_kernel_would_pass_a_put(ep) ||
        ucp_kernel_is_beaten_by_signal(request)) {
        return false;
    }
    request->bulk.lanes = UCS_BIT(ep->route->key.bulk);
    return true;
}

static ucs_status_t ucp_kernel_call(const ucp_request_t *request, uct_base_ep_t *lane,
                                    const struct iovec *local, size_t count, size_t offset,
                                    size_t length)
{
    struct iovec remote = {(void *)(request->bulk.address + offset), length};

    return uct_base_iface(lane->super.iface)
        ->driver->ep_copy(lane, &request->rma.rkey->by_kernel, local, count, remote,
                          ucp_rma_is_put(request));
}

/* Lists the next buffers of contiguous or IOV data, and advances past them. Returns their count. */
static size_t ucp_kernel_take_buffers(ucp_data_t *data, struct iovec *local)
{
    size_t end = data->offset + ucs_min(ucp_data_left(data), UCP_KERNEL_MAX_LENGTH), count = 0;

    if (ucp_data_is_contiguous(data)) {
        local[count++] = (struct iovec){ucp_data_here(data), end - data->offset};
        data->offset = end;
    }
    while (data->offset < end && count < UCP_KERNEL_MAX_BUFFERS) {
        ucp_dt_iov_t *entry = data->buffer;
        size_t length = ucs_min(end - data->offset, entry->length - data->entry_offset);
        if (length > 0) {
            local[count++] = (struct iovec){(char *)entry->buffer + data->entry_offset, length};
        }
        data->offset += length;
        data->entry_offset += length;
        if (data->entry_offset == entry->length) {
            data->buffer = entry + 1;
            data->entry_offset = 0;
        }
    }
    return count;
}

static ucs_status_t ucp_kernel_copy_buffers(const ucp_request_t *request, uct_base_ep_t *lane,
                                            ucp_data_t *data)
{
    struct iovec local[UCP_KERNEL_MAX_BUFFERS];
    size_t start = data->offset, count = ucp_kernel_take_buffers(data, local);

    return ucp_kernel_call(request, lane, local, count, start, data->offset - start);
}

/* A datatype's own error goes into the request, so that it is not taken for the lane's. */
static UCS_F_NOINLINE ucs_status_t ucp_kernel_copy_staged(ucp_request_t *request,
                                                          uct_base_ep_t *lane, ucp_data_t *data)
{
    _Alignas(UCP_FRAGMENT_ALIGN) char stage[UCP_KERNEL_STAGE_SIZE];
    size_t start = data->offset;
    bool is_put = ucp_rma_is_put(request);
    struct iovec local = {stage, is_put ? ucp_data_pack(data, stage, sizeof(stage))
                                        : ucs_min(ucp_data_left(data), sizeof(stage))};

    if (local.iov_len == 0) {
        ucp_request_note(request, UCS_ERR_IO_ERROR);
        return UCS_OK;
    }
    ucs_status_t status = ucp_kernel_call(request, lane, &local, 1, start, local.iov_len);
    if (status == UCS_OK && !is_put) {
        ucp_request_note(request, ucp_data_unpack(data, stage, local.iov_len));
    }
    return status;
}

/* The request's own data stays at its start, in case it has to go as a message after all. */
static ucs_status_t ucp_kernel_copy_all(ucp_request_t *request, uct_base_ep_t *lane)
{
    ucp_data_t data = request->data;
    ucs_status_t status = UCS_OK;

    while (status == UCS_OK && request->holds.status == UCS_OK && ucp_data_left(&data) > 0) {
        status = data.kind == UCP_DATATYPE_GENERIC ? ucp_kernel_copy_staged(request, lane, &data)
                                                   : ucp_kernel_copy_buffers(request, lane, &data);
    }
    return status;
}

/*
 * A peer that shuts down unmaps its regions first, and destroys its worker a moment later. A
 * program that handles lost peers must tell that from a bad key, so its endpoint waits, once.
 */
static ucs_status_t ucp_kernel_await_shutdown(ucp_request_t *request, uct_base_ep_t *lane)
{
    ucp_ep_h ep = request->ep;
    ucs_status_t status = UCS_ERR_INVALID_ADDR;

    if (ep->reports_resets && !ep->rma.has_awaited_shutdown && !ep->route->key.is_loopback) {
        ep->rma.has_awaited_shutdown = true;
        for (unsigned i = 0; i < UCP_KERNEL_GRACE_MS && status == UCS_ERR_INVALID_ADDR; i++) {
            usleep(1000);
            status = ucp_kernel_call(request, lane, NULL, 0, 0, 0);
        }
    }
    return status == UCS_ERR_CONNECTION_RESET ? status : UCS_ERR_INVALID_ADDR;
}

bool ucp_kernel_copy(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    uct_base_ep_t *lane = uct_base_ep(ucp_lane_get(ep, ep->route->key.bulk));

    ucs_status_t status = lane != NULL ? ucp_kernel_copy_all(request, lane) : UCS_ERR_UNSUPPORTED;
    if (status == UCS_ERR_INVALID_ADDR) {
        status = ucp_kernel_await_shutdown(request, lane);
    }
    switch (status) {
    case UCS_OK:
        return true;
    case UCS_ERR_INVALID_ADDR:
        ucp_rma_refuse(request, status);
        return true;
    case UCS_ERR_CONNECTION_RESET:
        /* An ordered lane fails the endpoint by itself, once it has delivered what has arrived. */
        if (ep->state == UCP_EP_UNUSED) {
            ucp_ep_fail(ep, status, "the peer on this host has destroyed its worker or died");
        }
        ucp_request_note(request, status);
        ep->rma.error = ep->rma.error ?: ucp_rma_is_put(request) ? status : UCS_OK;
        ucp_ep_note_work(ep);
        return true;
    default:
        ep->lost_lanes |= status == UCS_ERR_IO_ERROR ? UCS_BIT(ep->route->key.bulk) : 0;
        return false;
    }
}

/* With no fence in between, atomics and signals that are unconfirmed may be passed. */
static bool ucp_kernel_may_skip_queue(const ucp_ep_t *ep)
{
    return ucp_rma_is_idle(ep) ||
           (ep->rma.waiting == 0 && ep->rma.reads == 0 && ep->rma.fences == ep->worker->fences &&
            !ucp_kernel_would_pass_a_put(ep));
}

bool ucp_kernel_try_at_once(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    ucp_operation_t operation = ucp_rma_is_put(request) ? UCP_OPERATION_PUT : UCP_OPERATION_GET;

    return request->rma.rkey != NULL && request->rma.rkey->mapper == NULL &&
           ep->state != UCP_EP_CONNECTING && ucp_kernel_is_available(request) &&
           ucp_kernel_may_skip_queue(ep) &&
           ucp_ep_select(ep, ucp_request_key(request, operation), request->data.length) ==
               UCP_PROTO_RMA_ZCOPY &&
           ucp_kernel_copy(request);
}
