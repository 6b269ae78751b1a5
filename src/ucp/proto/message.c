/* Sends of tagged and active messages: choosing the protocol, spending credit, and cancelling. */
#include <ucp/proto/message.h>

#include <ucp/core/tables.h>
#include <ucp/model/eager_sizes.h>
#include <ucp/proto/rndv.h>

#include <ucs/debug/log.h>

#include <stdlib.h>

static UCS_F_NOINLINE ucp_proto_t ucp_message_choose_rndv(const ucp_request_t *request)
{
    ucp_select_key_t key = ucp_request_key(request, ucp_send(request)->operation);
    ucp_model_t model = request->ep->config->model;
    ucp_choice_t choice;

    model.rndv_threshold = 0;
    return ucp_model_choose(&model, &key, request->data.length, &choice);
}

/* For a send that must be eager, whatever the tables say of its size. */
static ucp_proto_t ucp_message_choose_eager(const ucp_request_t *request)
{
    return request->ep->channel->is_zcopy && ucp_data_is_plain(&request->data)
               ? UCP_PROTO_ZCOPY
               : UCP_PROTO_FRAGMENTS;
}

static ucp_proto_t ucp_message_choose(const ucp_request_t *request)
{
    const ucp_send_t *send = ucp_send(request);
    ucp_ep_h ep = request->ep;
    ucp_proto_t proto;

    if (request->data.length < ep->config->short_limit && send->operation == UCP_OPERATION_SEND &&
        ucp_data_is_plain(&request->data) && !(send->flags & UCP_AM_SEND_FLAG_RNDV)) {
        proto = UCP_PROTO_SHORT; /* a program with only such sends never builds a table */
    } else if (send->flags & UCP_AM_SEND_FLAG_EAGER) {
        proto = ucp_message_choose_eager(request);
    } else if (send->flags & UCP_AM_SEND_FLAG_RNDV) {
        proto = ucp_message_choose_rndv(request);
    } else {
        proto = ucp_ep_select(ep, ucp_request_key(request, send->operation), request->data.length);
    }

    /* The model knows neither the user's header nor the channel. */
    bool may_be_short = request->out.header_length == 0 && ep->channel->fixed_lane != 0;
    return proto == UCP_PROTO_SHORT && !may_be_short ? UCP_PROTO_COPY : proto;
}

/* Sends below the first size must be eager. Below the second, they must need no receive. */
typedef struct {
    size_t eager, buffered;
} ucp_message_limits_t;

static bool ucp_message_handles_errors(const ucp_request_t *request)
{
    return (request->ep->flags & UCP_EP_HANDLES_ERRORS) || request->ep->peer->handles_errors;
}

/* With peer error handling UCX leaves shared memory out, and takes tcp. */
static bool ucp_message_is_tcp_on_ucx(const ucp_request_t *request)
{
    return ucp_message_handles_errors(request) && request->ep->config->model.ordered.copies_by_cpu;
}

static ucp_message_limits_t ucp_message_host_limits(const ucp_request_t *request)
{
    if (request->flags & UCP_REQUEST_FAST) {
        return (ucp_message_limits_t){0};
    }
    return (ucp_message_limits_t){ucp_message_is_tcp_on_ucx(request) ? UCP_EAGER_ON_TCP : 0,
                                  request->ep->config->buffered_limit};
}

/* `is_direct` says that the peer's GPU can copy from the buffer. */
static ucp_message_limits_t ucp_message_device_limits(const ucp_request_t *request, bool is_direct)
{
    const ucp_lane_config_t *config = request->ep->config;
    bool is_fast = request->flags & UCP_REQUEST_FAST;
    bool handles_errors = ucp_message_handles_errors(request);
    ucp_proto_t proto = ucp_send(request)->proto;

    /* With peer error handling UCX stages what it sends to itself. */
    if (is_direct && !(handles_errors && config->key.is_loopback)) {
        size_t on_tcp = is_fast ? UCP_EAGER_GPU_FAST_ON_TCP : UCP_EAGER_GPU_ON_TCP;
        size_t at_once = (request->flags & UCP_REQUEST_AT_ONCE) ? UCP_EAGER_GPU_FAST : 0;
        return (ucp_message_limits_t){
            ucs_max(ucp_message_is_tcp_on_ucx(request) ? on_tcp : 0, at_once), 0};
    } else if (proto != UCP_PROTO_RNDV_GPU && proto != UCP_PROTO_RNDV_MESSAGE) {
        ucp_message_limits_t limits =
            ucp_message_host_limits(request); /* a NIC reaches the buffer */
        limits.buffered = ucs_max(limits.buffered, UCP_EAGER_ON_RDMA);
        return limits;
    } else if (!is_fast) {
        return (ucp_message_limits_t){UCP_EAGER_IF_COPIED, config->buffered_limit};
    }

    /* Where UCX's rendezvous would be messages too, a FAST_CMPL send is eager at any size. */
    bool is_unlimited = handles_errors || config->model.ordered.am.max_zcopy > 0 ||
                        !ucp_data_is_contiguous(&request->data);
    return (ucp_message_limits_t){config->model.fast_rndv_floor, is_unlimited ? SIZE_MAX : 0};
}

/* Programs count on small sends completing with no receive posted, as in UCX. The tables cover the
 * size limits that depend on the lanes alone, and this applies the rest to a rendezvous. A tagged
 * send may stay a rendezvous, since its receiver can fetch the data early. */
static void ucp_message_keep_buffered(ucp_request_t *request, bool is_direct)
{
    const ucp_lane_config_t *config = request->ep->config;
    ucp_send_t *send = ucp_send(request);
    size_t length = request->data.length;

    if (send->operation != UCP_OPERATION_SEND || (send->flags & UCP_AM_SEND_FLAG_RNDV) ||
        config->model.rndv_threshold != UCS_SIZE_AUTO ||
        (config->model.forbidden[UCP_OPERATION_SEND] & UCS_BIT(UCP_PROTO_FRAGMENTS))) {
        return;
    }

    ucp_message_limits_t limits = ucp_data_is_staged(&request->data)
                                      ? ucp_message_device_limits(request, is_direct)
                                      : ucp_message_host_limits(request);
    if (length < limits.eager || (request->out.id == UCP_WIRE_AM && length < limits.buffered)) {
        send->proto = ucp_message_choose_eager(request);
    } else if (length < limits.buffered) {
        send->is_buffered = true;
        send->proto = send->proto == UCP_PROTO_RNDV_GPU ? UCP_PROTO_RNDV_MESSAGE : send->proto;
    }
}

/* Only the key shows whether a peer can map the buffer: a pool's memory looks like any other. */
static void ucp_message_prepare_direct(ucp_request_t *request)
{
    ucp_message_keep_buffered(request, ucp_rndv_gpu_grant(request));
    if (ucp_send(request)->proto != UCP_PROTO_RNDV_GPU || (request->flags & UCP_REQUEST_AT_ONCE)) {
        ucp_rndv_gpu_revoke(request);
    }
}

/* The first step of a send. It chooses the protocol, since only now are the lanes sure to be
 * known. */
static ucs_status_t ucp_message_start(ucp_request_t *request)
{
    ucp_send_t *send = ucp_send(request);
    ucp_ep_h ep = request->ep;
    bool is_at_once = request->flags & UCP_REQUEST_AT_ONCE;

    if (!ucp_channel_is_ready(ep)) {
        return UCS_ERR_NO_RESOURCE;
    }
    send->is_buffered = false;
    send->proto = ucp_message_choose(request);
    if (ucs_unlikely(send->proto == UCP_PROTO_NONE)) {
        return ucp_ep_refuse(ep, ucp_request_key(request, send->operation), request->data.length);
    }
    if (ucp_proto_is_rndv(send->proto)) {
        if (send->proto == UCP_PROTO_RNDV_GPU) {
            ucp_message_prepare_direct(request);
        } else {
            ucp_message_keep_buffered(request, false);
        }
    }
    if (ucs_unlikely(is_at_once) &&
        (ucp_proto_is_rndv(send->proto) || send->operation == UCP_OPERATION_SEND_SYNC)) {
        return UCS_ERR_NO_RESOURCE;
    }
    if (ucp_data_is_staged(&request->data) && !ucp_proto_is_rndv(send->proto)) {
        ucs_status_t status =
            ucp_request_stage_out(request); /* before a failure would cost credit */
        if (status != UCS_OK) {
            return status;
        }
    }
    if (request->out.id == UCP_WIRE_TAG) {
        bool is_kept_whole = !ucp_proto_is_rndv(send->proto) || send->is_buffered;
        size_t cost = UCP_FLOW_OVERHEAD + (is_kept_whole ? request->data.length : 0);
        ucs_status_t status = ucp_flow_spend(request, cost);
        if (ucs_unlikely(status != UCS_OK)) {
            if (send->proto == UCP_PROTO_RNDV_GPU) {
                ucp_rndv_gpu_revoke(request);
            }
            return status;
        }
        send->cost = cost;
    }

    ucs_status_t status = ucp_request_run(request, ucp_protocol(request, send->proto)->start);
    if (ucs_unlikely(is_at_once) && status != UCS_OK) {
        ucp_flow_refund(ep, send->cost);
    }
    return status;
}

void ucp_message_cancel(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;

    request->flags &= ~UCP_REQUEST_CANCELABLE;
    if (ucp_ep_has_failed(ep)) {
        return;
    }
    if ((request->flags & UCP_REQUEST_QUEUED) && !request->out.is_started) {
        ucp_flow_refund(ep, ucp_send(request)->cost);
        if (request->expects != 0) {
            ucp_request_stop_awaiting(request);
            ucp_request_unref(request, UCS_OK);
        }
        ucp_ep_schedule(ep); /* the next in the queue may wait for nothing */
        ucp_wakeup_sleeper(ep->worker);
        ucp_ep_dequeue(request, UCS_ERR_CANCELED);
    } else if (request->expects != 0 && request->out.id == UCP_WIRE_TAG_RTS) {
        ucp_channel_reply(ep, UCP_WIRE_CANCEL, &request->id, sizeof(request->id));
    }
}

static ucs_status_t ucp_message_free_header(ucp_request_t *request, ucs_status_t status)
{
    free(ucp_send(request)->header_copy);
    return status;
}

static void ucp_message_copy_header(ucp_request_t *request, ucp_ep_h ep)
{
    void *copy = ucp_send(request)->header_copy = malloc(request->out.header_length);

    if (copy == NULL) {
        ucp_request_set_error(request, ucs_no_memory("a copy of a header"));
        return;
    }
    request->out.header = memcpy(copy, request->out.header, request->out.header_length);
    ucp_request_attach(request, ep);
    request->undo = ucp_message_free_header;
}

ucs_status_ptr_t ucp_message_send(ucp_ep_h ep, const ucp_message_t *message, const void *buffer,
                                  size_t count, const ucp_request_param_t *param)
{
    ucp_request_t *request = ucp_request_get(ep->worker, UCP_REQUEST_SEND, param);
    if (ucs_unlikely(request == NULL)) {
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    }

    ucp_request_set_data(request, buffer, count, param, true);
    *ucp_send(request) = (ucp_send_t){.flags = message->flags, .operation = message->operation};
    request->flags |= UCP_REQUEST_CANCELABLE;
    request->out.head.word = message->word;
    ucp_channel_prepare(request, message->id, UCP_WIRE_SINGLE_SIZE, UCP_BODY_COPIED);
    request->out.header = message->header;
    request->out.header_length = message->header_length;
    if (message->header_length > 0 && (message->flags & UCP_AM_SEND_FLAG_COPY_HEADER)) {
        ucp_message_copy_header(request, ep);
    }
    ucp_ep_respect_fences(ep);
    return ucp_channel_submit(ep, request, ucp_message_start, param);
}

ucs_status_ptr_t ucp_message_send_plain(ucp_ep_h ep, const void *buffer, size_t count,
                                        uint64_t word, const ucp_request_param_t *param,
                                        ucp_wire_id_t id)
{
    ucp_message_t message = {
        id, word, UCP_OPERATION_SEND, id == UCP_WIRE_AM ? ucp_param_flags(param) : 0, NULL, 0};
    return ucp_message_send(ep, &message, buffer, count, param);
}

ucs_status_ptr_t ucp_message_send_refused(const ucp_plain_send_t *call, ucp_wire_id_t id)
{
    call->ep->credit += ucp_message_cost(id, ucp_param_plain_length(call->param, call->count));
    return ucp_message_send_plain(call->ep, call->buffer, call->count, call->word, call->param, id);
}

ucs_status_ptr_t ucp_message_send_checked(ucp_ep_h ep, const void *buffer, size_t count,
                                          uint64_t word, const ucp_request_param_t *param,
                                          ucp_wire_id_t id)
{
    ucp_worker_h worker = ep->worker;
    ucp_request_param_t copy;

    param = ucp_param_classify(worker, param, buffer, count, &copy);
    size_t length = ucp_param_plain_length(param, count);
    ucp_worker_lock(worker);
    return ucp_worker_leave(worker,
                            ucp_message_send_short(ep, buffer, count, word, param, id, length));
}
