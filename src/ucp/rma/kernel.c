/*
 * Puts and gets that the kernel copies (cma), on the bulk lane. They are done when the call
 * returns, and need neither a connection nor the target's progress.
 */
#include <ucp/rma/rma.h>

#include <ucp/core/tables.h>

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
    const ucp_rma_count_t *count = &ucp_rma_ep(ep)->by_message;
    return count->issued - ucp_rma_ep(ep)->last_put_message < count->issued - count->confirmed;
}

/* If the signal must be a message anyway, a little data is cheaper inside that message. */
static bool ucp_kernel_loses_to_signal(const ucp_request_t *request)
{
    const ucp_rkey_t *rkey = ucp_rma_op(request)->signal.rkey;

    return rkey != NULL && rkey->mapper == NULL && rkey->domain.by_cpu &&
           request->data.length <= 2 * request->ep->config->model.ordered.am.max_copy;
}

static bool ucp_kernel_is_available(const ucp_request_t *request)
{
    const ucp_ep_t *ep = request->ep;
    ucp_lane_t lane = ep->config->key.bulk;

    return lane != UCP_NO_LANE && ucp_ep_iface(ep, lane)->info.has_region_copy &&
           request->data.memory_type == UCS_MEMORY_TYPE_HOST &&
           ucp_rma_op(request)->rkey->by_kernel.key.generation != 0 &&
           ucp_lanes_alive(ep, UCS_BIT(lane)) != 0;
}

bool ucp_kernel_choose(ucp_request_t *request)
{
    const ucp_ep_t *ep = request->ep;

    /* Behind a fence the target's progress is needed either way, and a message need not wait. */
    bool is_fenced_behind_messages = ucp_rma_op(request)->epoch != ucp_rma_ep(ep)->done_epoch &&
                                     !ucp_rma_is_confirmed(ucp_rma_ep(ep)->by_message);

    if (!ucp_kernel_is_available(request) || (request->flags & UCP_REQUEST_AT_ONCE) ||
        is_fenced_behind_messages || ucp_kernel_would_pass_a_put(ep) ||
        ucp_kernel_loses_to_signal(request)) {
        return false;
    }
    request->transfer.lanes = UCS_BIT(ep->config->key.bulk);
    return true;
}

static ucs_status_t ucp_kernel_call(const ucp_request_t *request, uct_ep_h lane,
                                    const struct iovec *local, size_t count, size_t offset,
                                    size_t length)
{
    struct iovec remote = {(void *)(request->transfer.address + offset), length};

    return uct_ext_ep_copy(lane, &ucp_rma_op(request)->rkey->by_kernel, local, count, remote,
                           ucp_rma_is_put(request));
}

static ucs_status_t ucp_kernel_copy_buffers(const ucp_request_t *request, uct_ep_h lane,
                                            ucp_data_t *data)
{
    struct iovec local[UCP_KERNEL_MAX_BUFFERS];
    size_t start = data->offset;
    size_t count =
        ucp_data_take_buffers(data, local, UCP_KERNEL_MAX_BUFFERS, UCP_KERNEL_MAX_LENGTH);

    return ucp_kernel_call(request, lane, local, count, start, data->offset - start);
}

/* Copies one piece through the stack. A datatype's error goes into the request, not the result, so
 * that it is not taken for the lane's. */
static UCS_F_NOINLINE ucs_status_t ucp_kernel_copy_staged(ucp_request_t *request, uct_ep_h lane,
                                                          ucp_data_t *data)
{
    _Alignas(UCP_FRAGMENT_ALIGN) char stage[UCP_KERNEL_STAGE_SIZE];
    size_t start = data->offset;
    bool is_put = ucp_rma_is_put(request);
    struct iovec local = {stage, is_put ? ucp_data_pack(data, stage, sizeof(stage))
                                        : ucs_min(ucp_data_left(data), sizeof(stage))};

    if (local.iov_len == 0) {
        ucp_request_set_error(request, UCS_ERR_IO_ERROR);
        return UCS_OK;
    }
    ucs_status_t status = ucp_kernel_call(request, lane, &local, 1, start, local.iov_len);
    if (status == UCS_OK && !is_put) {
        ucp_request_set_error(request, ucp_data_unpack(data, stage, local.iov_len));
    }
    return status;
}

/* Works on a copy of the request's data, which may have to go as a message after all. */
static ucs_status_t ucp_kernel_copy_all(ucp_request_t *request, uct_ep_h lane)
{
    ucp_data_t data = request->data;
    ucs_status_t status = UCS_OK;

    while (status == UCS_OK && request->refs.status == UCS_OK && ucp_data_left(&data) > 0) {
        status = ucp_data_may_pack_less(&data) ? ucp_kernel_copy_staged(request, lane, &data)
                                               : ucp_kernel_copy_buffers(request, lane, &data);
    }
    return status;
}

/*
 * A peer that shuts down unmaps its regions first, and destroys its worker a moment later. A
 * program that handles lost peers must tell that from a bad key, so its endpoint waits, once.
 */
static ucs_status_t ucp_kernel_await_shutdown(ucp_request_t *request, uct_ep_h lane)
{
    ucp_ep_h ep = request->ep;
    ucs_status_t status = UCS_ERR_INVALID_ADDR;

    if ((ep->flags & UCP_EP_HANDLES_ERRORS) && !ucp_rma_ep(ep)->has_awaited_shutdown &&
        !ep->config->key.is_loopback) {
        ucp_rma_ep(ep)->has_awaited_shutdown = true;
        for (unsigned i = 0; i < UCP_KERNEL_GRACE_MS && status == UCS_ERR_INVALID_ADDR; i++) {
            usleep(1000);
            status = ucp_kernel_call(request, lane, NULL, 0, 0, 0);
        }
    }
    return status == UCS_ERR_CONNECTION_RESET ? status : UCS_ERR_INVALID_ADDR;
}

/* Does the whole put or get, or sets its error. Returns false if it must go as a message. */
static bool ucp_kernel_copy(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    uct_ep_h lane = ucp_lane_get(ep, ep->config->key.bulk);

    ucs_status_t status = lane != NULL ? ucp_kernel_copy_all(request, lane) : UCS_ERR_UNSUPPORTED;
    if (status == UCS_ERR_INVALID_ADDR) {
        status = ucp_kernel_await_shutdown(request, lane);
    }
    switch (status) {
    case UCS_OK:
        ucp_rma_count(request, UCP_PROTO_RMA_KERNEL);
        return true;
    case UCS_ERR_INVALID_ADDR:
        ucp_rma_refuse(request, status);
        return true;
    case UCS_ERR_CONNECTION_RESET:
        /* An ordered lane fails the endpoint by itself, once it has delivered what has arrived. */
        if (ep->state == UCP_EP_UNUSED) {
            ucp_ep_fail(ep, status, "the peer on this host has destroyed its worker or died");
        }
        ucp_request_set_error(request, status);
        ucp_rma_keep_error(ep, ucp_rma_is_put(request) ? status : UCS_OK);
        ucp_ep_note_work(ep);
        return true;
    default:
        ucp_lane_note_error(ep, ep->config->key.bulk, status);
        return false;
    }
}

/* With no fence in between, atomics and signals that are unconfirmed may be passed. */
static bool ucp_kernel_may_skip_queue(const ucp_ep_t *ep)
{
    const ucp_rma_ep_t *rma = ucp_rma_ep(ep);

    return ucp_rma_is_idle(ep) ||
           (rma->waiting == 0 && rma->reads == 0 && rma->done_epoch == ep->worker->fence_epoch &&
            !ucp_kernel_would_pass_a_put(ep));
}

bool ucp_kernel_try_at_once(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    ucp_operation_t operation = ucp_rma_is_put(request) ? UCP_OPERATION_PUT : UCP_OPERATION_GET;

    return ucp_rma_op(request)->rkey != NULL && ucp_rma_op(request)->rkey->mapper == NULL &&
           ep->state != UCP_EP_CONNECTING && !ucp_ep_has_failed(ep) &&
           ucp_kernel_is_available(request) && ucp_kernel_may_skip_queue(ep) &&
           ucp_ep_select(ep, ucp_request_key(request, operation), request->data.length) ==
               UCP_PROTO_RMA_ZCOPY &&
           ucp_kernel_copy(request);
}

static ucs_status_t ucp_kernel_start(ucp_request_t *request)
{
    return ucp_kernel_copy(request) ? UCS_OK : ucp_rma_by_message(request);
}

const ucp_protocol_t ucp_rma_kernel = {.start = ucp_kernel_start};
