#include <ucp/proto/message.h>

#include <ucp/proto/eager_sizes.h>
#include <ucp/proto/tables.h>
#include <ucp/rma/rma.h>
#include <ucp/rndv/rndv.h>
#include <ucp/wireup/wireup.h>

#include <ucs/debug/log.h>

#include <stdlib.h>

enum {
    UCP_FORM_SINGLE,
    UCP_FORM_LONG,
    UCP_FORM_RTS
};

_Static_assert(UCP_WIRE_TAG + UCP_FORM_RTS == UCP_WIRE_TAG_RTS &&
                   UCP_WIRE_AM + UCP_FORM_RTS == UCP_WIRE_AM_RTS,
               "the three forms of a kind have consecutive ids");

static UCS_F_NOINLINE ucp_proto_t ucp_message_choose_rndv(const ucp_request_t *request)
{
    ucp_select_key_t key = ucp_request_key(request, request->send.operation);
    ucp_model_t model = request->ep->route->model;
    ucp_choice_t choice;

    model.rndv_threshold = 0;
    return ucp_model_choose(&model, &key, request->data.length, &choice);
}

static ucp_proto_t ucp_message_choose(const ucp_request_t *request)
{
    if (request->send.flags & UCP_AM_SEND_FLAG_EAGER) {
        return UCP_PROTO_FRAGMENTS;
    }
    if (request->send.flags & UCP_AM_SEND_FLAG_RNDV) {
        return ucp_message_choose_rndv(request);
    }
    /* As it would have been without a request. A program with only these never builds a table. */
    if (request->data.length < request->ep->route->short_limit &&
        request->send.operation == UCP_OPERATION_SEND && ucp_data_is_contiguous(&request->data)) {
        return UCP_PROTO_SHORT;
    }
    return ucp_ep_select(request->ep, ucp_request_key(request, request->send.operation),
                         request->data.length);
}

/*
 * The tables know the eager sizes that depend on the lanes alone. This applies the others to a send
 * that they make a rendezvous. A tagged one may stay that, since its receiver can fetch it early.
 */
static void ucp_message_keep_buffered(ucp_request_t *request)
{
    const ucp_route_t *route = request->ep->route;
    size_t length = request->data.length;

    if (request->send.operation != UCP_OPERATION_SEND || (request->flags & UCP_REQUEST_FAST) ||
        (request->send.flags & UCP_AM_SEND_FLAG_RNDV) ||
        route->model.rndv_threshold != UCS_SIZE_AUTO ||
        (route->model.forbidden[UCP_OPERATION_SEND] & UCS_BIT(UCP_PROTO_FRAGMENTS))) {
        return;
    }

    /* With peer error handling UCX leaves shared memory out, and takes tcp. */
    bool is_tcp_on_ucx = (request->ep->reports_resets || request->ep->peer_handles_errors) &&
                         route->model.ordered.copies_by_cpu;
    if ((is_tcp_on_ucx && length < UCP_EAGER_ON_TCP) ||
        (request->out.id == UCP_WIRE_AM && length < route->buffered_limit)) {
        request->send.proto = UCP_PROTO_FRAGMENTS;
    } else if (length < route->buffered_limit) {
        request->flags |= UCP_REQUEST_BUFFERED;
    }
}

/* The eager protocols differ only in the transport's calls, which ucp_message_step() picks by the
 * same limits as the model. */
static ucs_status_t ucp_message_launch(ucp_request_t *request)
{
    ucp_proto_t proto = request->send.proto;
    size_t room = request->ep->route->model.ordered.am.max_copy - UCP_WIRE_SINGLE_SIZE;
    size_t size = ucs_align_up(request->out.extra_length, sizeof(uint64_t)) + request->data.length;

    if (ucp_proto_is_rndv(proto) || request->send.operation == UCP_OPERATION_SEND_SYNC) {
        if (request->flags & UCP_REQUEST_AT_ONCE) {
            return UCS_ERR_NO_RESOURCE;
        }
        request->out.id = request->flags & UCP_REQUEST_BUFFERED ? UCP_WIRE_TAG_BUFFERED_RTS
                                                                : request->out.id + UCP_FORM_RTS;
        return ucp_rndv_announce(request, proto);
    }

    /* A generic datatype may pack less than it is asked to, so its length is always stated. */
    if (size > room || request->data.kind == UCP_DATATYPE_GENERIC) {
        request->out.id += UCP_FORM_LONG;
        request->out.head.message.length = request->data.length;
        request->out.head_length = UCP_WIRE_LONG_SIZE;
    }
    return ucp_request_go_on(request, ucp_message_step);
}

/* Not until now is the route sure to be known. */
static ucs_status_t ucp_message_start(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    bool is_at_once = request->flags & UCP_REQUEST_AT_ONCE;

    if (!ucp_wireup_is_ready(ep) || !ucp_fence_lets_message_go(request)) {
        return UCS_ERR_NO_RESOURCE;
    }
    request->send.proto = ucp_message_choose(request);
    if (ucs_unlikely(request->send.proto == UCP_PROTO_NONE)) {
        return ucp_ep_refuse(ep, ucp_request_key(request, request->send.operation),
                             request->data.length);
    }
    if (ucp_proto_is_rndv(request->send.proto)) {
        ucp_message_keep_buffered(request);
    }
    if (request->out.id == UCP_WIRE_TAG) {
        if (ucp_proto_is_rndv(request->send.proto) && ucp_rndv_may_skip(request)) {
            request->send.proto = UCP_PROTO_FRAGMENTS;
        }
        bool is_kept_whole =
            !ucp_proto_is_rndv(request->send.proto) || (request->flags & UCP_REQUEST_BUFFERED);
        size_t cost = UCP_FLOW_OVERHEAD + (is_kept_whole ? request->data.length : 0);
        ucs_status_t status = ucp_flow_spend(request, cost);
        if (ucs_unlikely(status != UCS_OK)) {
            return status;
        }
        request->out.cost = cost;
    }

    ucs_status_t status = ucp_request_go_on(request, ucp_message_launch);
    if (ucs_unlikely(is_at_once) && status != UCS_OK) {
        ucp_flow_refund(ep, request->out.cost);
    }
    return status;
}

void ucp_message_cancel(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;

    request->flags &= ~UCP_REQUEST_UNMATCHED;
    if (ucp_ep_has_failed(ep)) {
        return;
    }
    if ((request->flags & UCP_REQUEST_QUEUED) && !request->out.is_started) {
        ucp_flow_refund(ep, request->out.cost);
        if (request->expects != 0) {
            ucp_request_stop_awaiting(request);
            ucp_request_drop(request, UCS_OK);
        }
        ucp_ep_schedule(ep); /* the next in the queue may wait for nothing */
        ucp_wakeup_sleeper(ep->worker);
        ucp_ep_dequeue(request, UCS_ERR_CANCELED);
    } else if (request->expects != 0 && request->out.id == UCP_WIRE_TAG_RTS) {
        ucp_ep_reply(ep, UCP_WIRE_CANCEL, &request->id, sizeof(request->id));
    }
}

static void ucp_message_set_header(ucp_request_t *request, const ucp_message_t *message,
                                   ucp_ep_h ep)
{
    request->out.extra = message->header;
    request->out.extra_length = message->header_length;
    if (message->flags & UCP_AM_SEND_FLAG_COPY_HEADER) {
        void *copy = malloc(message->header_length);
        if (copy == NULL) {
            ucp_request_note(request, ucs_no_memory("a copy of a header"));
            return;
        }
        request->out.extra = memcpy(copy, message->header, message->header_length);
        request->flags |= UCP_REQUEST_OWNS_EXTRA;
        ucp_request_attach(request, ep);
    }
}

ucs_status_ptr_t ucp_message_send(ucp_ep_h ep, const ucp_message_t *message, const void *buffer,
                                  size_t count, const ucp_request_param_t *param)
{
    ucp_worker_h worker = ep->worker;

    ucp_worker_lock(worker);
    ucp_request_t *request = ucp_request_get(worker, UCP_REQUEST_SEND, param);
    if (ucs_unlikely(request == NULL)) {
        return ucp_worker_leave(worker, UCS_STATUS_PTR(UCS_ERR_NO_MEMORY));
    }

    ucp_request_note(request, ucp_data_init(&request->data, buffer, count, param, true));
    request->send.operation = message->operation;
    request->send.flags = message->flags;
    request->flags |= UCP_REQUEST_UNMATCHED;
    request->out.cost = 0;
    request->out.fences = worker->fences;
    ucp_fence_enter(ep);
    request->out.head.word = message->word;
    ucp_message_prepare(request, message->id, UCP_WIRE_SINGLE_SIZE, true);
    if (message->header_length > 0) {
        ucp_message_set_header(request, message, ep);
    }
    return ucp_worker_leave(worker, ucp_ep_submit(ep, request, ucp_message_start, param));
}

static bool ucp_message_try_short(ucp_ep_h ep, ucp_wire_id_t id, uint64_t word, const void *buffer,
                                  size_t length)
{
    size_t *credit = &ep->flow.credit;

    ucp_worker_lock(ep->worker);
    bool is_sent = length < ep->short_limit && ep->message_fences == ep->worker->fences &&
                   *credit >= ucp_message_cost(id, length) &&
                   uct_ep_am_short(ep->lanes[UCP_LANE_ORDERED], id, word, buffer, length) == UCS_OK;
    *credit -= is_sent ? ucp_message_cost(id, length) : 0;
    ucp_worker_unlock(ep->worker);
    return is_sent;
}

/* The caller has tried a short send, unless that needs the lock. */
ucs_status_ptr_t ucp_message_send_plain(ucp_ep_h ep, const void *buffer, size_t count,
                                        uint64_t word, const ucp_request_param_t *param,
                                        ucp_wire_id_t id)
{
    ucp_message_t message = {
        id, word, UCP_OPERATION_SEND, id == UCP_WIRE_AM ? ucp_param_flags(param) : 0, NULL, 0};

    if (ep->worker->is_shared &&
        ucp_message_try_short(ep, id, word, buffer, ucp_param_plain_length(param, count))) {
        return NULL;
    }
    return ucp_message_send(ep, &message, buffer, count, param);
}

ucs_status_ptr_t ucp_message_send_refused(const ucp_plain_send_t *call, ucp_wire_id_t id)
{
    call->ep->flow.credit += ucp_message_cost(id, ucp_param_plain_length(call->param, call->count));
    return ucp_message_send_plain(call->ep, call->buffer, call->count, call->word, call->param, id);
}
