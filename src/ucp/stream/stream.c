#include <ucp/stream/stream.h>

#include <ucp/core/send.h>
#include <ucp/flow/flow.h>
#include <ucp/rma/rma.h>
#include <ucp/wireup/wireup.h>

/* A message may overrun the receiver's window, so a long send goes as messages of this size. */
#define UCP_STREAM_MAX_PIECE (1024 * 1024UL)

static ucs_status_t ucp_stream_send_step(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    ucp_data_t *data = &request->data;
    bool is_at_once = request->flags & UCP_REQUEST_AT_ONCE;
    ucs_status_t status = ucp_wireup_is_ready(ep) && ucp_fence_lets_message_go(request)
                              ? UCS_OK
                              : UCS_ERR_NO_RESOURCE;

    while (status == UCS_OK &&
           (request->stream_send.has_piece || data->length < request->stream_send.length)) {
        if (!request->stream_send.has_piece) {
            size_t left = request->stream_send.length - data->length;
            size_t piece = ucs_min(left, UCP_STREAM_MAX_PIECE);
            status = ucp_flow_spend(request, UCP_FLOW_OVERHEAD + piece);
            if (status != UCS_OK) {
                return status;
            }
            data->offset = data->length;
            data->length += request->out.head.word = piece;
            ucp_message_prepare(request, UCP_WIRE_STREAM, sizeof(uint64_t), true);
        }
        status = ucp_message_step(request);
        request->stream_send.has_piece = status != UCS_OK;
    }
    if (is_at_once && request->stream_send.has_piece) {
        ucp_flow_refund(ep, UCP_FLOW_OVERHEAD + data->length);
    }
    return status;
}

ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     const ucp_request_param_t *param)
{
    ucp_worker_h worker = ep->worker;

    ucp_worker_lock(worker);
    ucp_request_t *request = ucp_request_get(worker, UCP_REQUEST_SEND, param);
    if (request == NULL) {
        return ucp_worker_leave(worker, UCS_STATUS_PTR(UCS_ERR_NO_MEMORY));
    }

    ucp_request_note(request, ucp_data_init(&request->data, buffer, count, param, true));
    request->stream_send.length = request->data.length;
    request->stream_send.has_piece = false;
    request->out.fences = worker->fences;
    ucp_fence_enter(ep);
    request->data.length = 0;
    return ucp_worker_leave(worker, request->stream_send.length == 0
                                        ? ucp_request_return(request, param)
                                        : ucp_ep_submit(ep, request, ucp_stream_send_step, param));
}

void ucp_stream_note_readable(ucp_ep_h ep)
{
    ucs_list_link_t *link = &ep->stream.readable_link;

    if (ep->stream.bytes == 0 || ep->holder != UCP_EP_OWNED) {
        ucs_list_del(link);
        ucs_list_head_init(link);
    } else if (ucs_list_is_empty(link)) {
        ucs_list_add_tail(&ep->worker->readable_streams, link);
    }
}

static ucp_recv_desc_t *ucp_stream_oldest(ucp_ep_h ep)
{
    return ucs_list_head(&ep->stream.data, ucp_recv_desc_t, link);
}

void ucp_stream_discard(ucp_ep_h ep)
{
    while (!ucs_list_is_empty(&ep->stream.data)) {
        ucp_desc_free(ep->worker, ucs_list_extract_head(&ep->stream.data, ucp_recv_desc_t, link));
    }
    ep->stream.bytes = 0;
    ucp_stream_note_readable(ep);
}

static void ucp_stream_end_receive(ucp_request_t *request, ucs_status_t status)
{
    ucs_list_del(&request->link);
    request->flags &= ~UCP_REQUEST_POSTED;
    ucp_request_drop(request, status);
}

void ucp_stream_abort(ucp_ep_h ep, ucs_status_t status)
{
    while (!ucs_list_is_empty(&ep->stream.receives)) {
        ucp_stream_end_receive(ucs_list_head(&ep->stream.receives, ucp_request_t, link), status);
    }
}

/* How many of the bytes at hand a receive takes now. */
static size_t ucp_stream_share(const ucp_request_t *request, size_t available)
{
    size_t left = ucp_data_left(&request->data);
    size_t unit = ucs_max(request->stream.unit, 1UL);
    return available >= left ? left : available - available % unit;
}

static void ucp_stream_unpack(ucp_request_t *request, const void *bytes, size_t length)
{
    ucp_request_note(request, ucp_data_unpack(&request->data, bytes, length));
    request->info.length = request->data.offset;
}

static bool ucp_stream_is_satisfied(const ucp_request_t *request)
{
    return ucp_data_left(&request->data) == 0 || request->holds.status != UCS_OK ||
           (request->stream.unit > 0 && request->data.offset > 0);
}

/* Gives a receive its share of what has been kept. Returns whether it is then done. */
static bool ucp_stream_feed(ucp_ep_h ep, ucp_request_t *request)
{
    size_t share = ucp_stream_share(request, ep->stream.bytes);

    while (share > 0 && request->holds.status == UCS_OK) {
        ucp_recv_desc_t *desc = ucp_stream_oldest(ep);
        size_t length = ucs_min(share, desc->length - desc->consumed);
        ucp_stream_unpack(request, desc->data + desc->consumed, length);
        share -= length;
        ep->stream.bytes -= length;
        desc->consumed += length;
        if (desc->consumed == desc->length) {
            ucs_list_del(&desc->link);
            ucp_desc_free(ep->worker, desc);
        }
    }
    ucp_stream_note_readable(ep);
    return ucp_stream_is_satisfied(request);
}

static ucp_request_t *ucp_stream_first_receive(ucp_ep_h ep)
{
    return ucs_list_is_empty(&ep->stream.receives)
               ? NULL
               : ucs_list_head(&ep->stream.receives, ucp_request_t, link);
}

static void ucp_stream_serve(ucp_ep_h ep)
{
    ucp_request_t *request;

    while ((request = ucp_stream_first_receive(ep)) != NULL && ucp_stream_feed(ep, request)) {
        ucp_stream_end_receive(request, UCS_OK);
    }
    ucp_stream_note_readable(ep);
}

/* What was too little for this receive may do for the next. */
void ucp_stream_cancel(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;

    ep->pins++; /* a callback may close it */
    ucp_stream_end_receive(request, UCS_ERR_CANCELED);
    ucp_stream_serve(ep);
    ucp_ep_drop_count(ep, &ep->pins);
}

void ucp_stream_append(ucp_ep_h ep, ucp_payload_t piece)
{
    if (ep->holder == UCP_EP_CLOSED) {
        return;
    }

    /* The first receive takes its share straight from the transport. The rest is kept before any
     * callback runs, since that may post further receives. */
    ucp_request_t *request = ucp_stream_first_receive(ep);
    size_t share = request && ep->stream.bytes == 0 ? ucp_stream_share(request, piece.length) : 0;
    if (share > 0) {
        ucp_stream_unpack(request, piece.bytes, share);
    }
    if (share < piece.length) {
        ucp_recv_desc_t *desc = ucp_desc_alloc_from(ep, piece.length - share, 1);
        if (desc == NULL) {
            return;
        }
        ucp_desc_unpin(desc);
        ucp_budget_keep(ep, desc);
        desc->consumed = 0;
        memcpy(desc->data, piece.bytes + share, desc->length);
        ucs_list_add_tail(&ep->stream.data, &desc->link);
        ep->stream.bytes += desc->length;
    }
    ucp_stream_serve(ep);
}

void ucp_stream_on_message(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    if (ucp_flow_admit(ep, head->word)) {
        ucp_ep_receive(ep, NULL, head->word, payload);
    }
}

ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep, void *buffer, size_t count, size_t *length_p,
                                     const ucp_request_param_t *param)
{
    ucp_worker_h worker = ep->worker;
    ucp_datatype_t datatype = ucp_param_datatype(param);

    ucp_worker_lock(worker);
    ucp_request_t *request = ucp_request_get(worker, UCP_REQUEST_DATA_RECV, param);
    if (request == NULL) {
        return ucp_worker_leave(worker, UCS_STATUS_PTR(UCS_ERR_NO_MEMORY));
    }

    ucp_request_note(request, ucp_data_init(&request->data, buffer, count, param, false));
    request->info.length = 0;
    request->stream.unit = ucp_param_flags(param) & UCP_STREAM_RECV_FLAG_WAITALL ? 0
                           : ucp_dt_is_contiguous(datatype) ? ucp_dt_contiguous_length(datatype, 1)
                                                            : 1;

    bool is_first = ucp_stream_first_receive(ep) == NULL;
    size_t enough = request->stream.unit > 0 ? request->stream.unit : request->data.length;
    if ((param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
        (!is_first || ep->stream.bytes < enough)) {
        ucp_request_note(request, UCS_ERR_NO_RESOURCE);
    }

    bool is_over = request->holds.status != UCS_OK || (is_first && ucp_stream_feed(ep, request));
    if (!is_over && (ep->state == UCP_EP_ABORTED || ep->holder == UCP_EP_CLOSED)) {
        ucp_request_attach(request, ep);
        ucp_request_note(request, ucp_ep_has_failed(ep) ? ep->status : UCS_ERR_CANCELED);
    }

    /* One that fails may have taken the stream's last bytes, and must say so. */
    if (is_over || request->holds.status != UCS_OK) {
        if (length_p != NULL) {
            *length_p = request->info.length;
        }
    } else {
        ucp_request_attach(request, ep);
        ucp_request_hold(request);
        request->flags |= UCP_REQUEST_POSTED;
        ucs_list_add_tail(&ep->stream.receives, &request->link);

        /* Only a connection can tell that the peer is gone, and will never send. */
        if (ep->state == UCP_EP_UNUSED) {
            ucp_wireup_greet(ep);
            ucp_ep_run_queue(ep, &ep->sends);
        }
    }
    return ucp_worker_leave(worker, ucp_request_return(request, param));
}

ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length_p)
{
    ucp_worker_lock(ep->worker);
    if (ep->stream.bytes == 0) {
        return ucp_worker_leave(ep->worker, UCS_STATUS_PTR(ep->status));
    }

    /* The user's pointer must lie right behind its descriptor. */
    ucp_recv_desc_t *desc = ucp_stream_oldest(ep);
    *length_p = desc->length - desc->consumed;
    if (desc->consumed > 0) {
        memmove(desc->data, desc->data + desc->consumed, *length_p);
    }
    ep->stream.bytes -= *length_p;
    ucs_list_del(&desc->link);
    ucs_list_add_tail(&ep->worker->held_descs, &desc->link);
    ucp_stream_note_readable(ep);
    return ucp_worker_leave(ep->worker, desc->data);
}

void ucp_stream_data_release(ucp_ep_h ep, void *data)
{
    ucp_worker_lock(ep->worker);
    ucs_list_del(&ucp_desc_of(data)->link);
    ucp_desc_free(ep->worker, ucp_desc_of(data));
    ucp_worker_unlock(ep->worker);
}

/* As in UCX, an endpoint is reported once, and again when there is news of it. */
ssize_t ucp_stream_worker_poll(ucp_worker_h worker, ucp_stream_poll_ep_t *eps, size_t max,
                               unsigned flags)
{
    size_t count = 0;

    ucp_worker_lock(worker);
    for (; count < max && !ucs_list_is_empty(&worker->readable_streams); count++) {
        ucp_ep_h ep =
            ucs_list_extract_head(&worker->readable_streams, ucp_ep_t, stream.readable_link);
        ucs_list_head_init(&ep->stream.readable_link);
        eps[count] = (ucp_stream_poll_ep_t){.ep = ep, .user_data = ep->user_data};
    }
    ucp_worker_unlock(worker);
    return count;
}
