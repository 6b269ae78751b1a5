/* Streams: sending in pieces, and handing the bytes that arrive to receives in order. */
#include <ucp/stream/stream.h>

#include <ucp/proto/flow.h>

/* A message may overrun the receiver's window, so a long send goes as messages of this size. */
#define UCP_STREAM_MAX_PIECE (1024 * 1024UL)

/* An endpoint's stream, made when data arrives or a receive is posted. */
typedef struct {
    ucp_ep_h ep;
    ucs_list_link_t data;
    ucs_list_link_t receives;
    ucs_list_link_t ending;        /* receives that take no more bytes, but wait for a GPU's copy */
    ucs_list_link_t readable_link; /* linked to itself unless it is on the worker's list */
    size_t bytes;
} ucp_stream_t;

/* The state of a stream's send or receive, in its request's area. */
typedef struct UCP_MAY_ALIAS {
    size_t unit;    /* a partial receive is a multiple of this; 0 to wait for all */
    size_t length;  /* of a whole send, whose data ends with the piece that is being sent */
    bool has_piece; /* that piece has not left in full */
} ucp_stream_op_t;

UCP_REQUEST_AREA(ucp_stream_op_t, ucp_stream_op)

static ucp_stream_t *ucp_stream(const ucp_ep_t *ep)
{
    return ep->states[UCP_SLOT_STREAM];
}

/* Returns NULL, with a line of log, when memory has run out. */
static ucp_stream_t *ucp_stream_get(ucp_ep_h ep)
{
    ucp_stream_t *stream = ucp_stream(ep);

    if (stream == NULL &&
        (stream = ucp_ep_make_state(ep, UCP_SLOT_STREAM, sizeof(*stream))) != NULL) {
        stream->ep = ep;
        ucs_list_head_init(&stream->data);
        ucs_list_head_init(&stream->receives);
        ucs_list_head_init(&stream->ending);
        ucs_list_head_init(&stream->readable_link);
    }
    return stream;
}

/* The worker's list of readable streams, for ucp_stream_worker_poll(). */
static ucs_list_link_t *ucp_stream_readable(ucp_worker_h worker)
{
    return worker->states[UCP_SLOT_STREAM];
}

static ucs_status_t ucp_stream_send_step(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    ucp_data_t *data = &request->data;
    ucp_stream_op_t *op = ucp_stream_op(request);
    bool is_at_once = request->flags & UCP_REQUEST_AT_ONCE;
    ucs_status_t status = ucp_channel_is_ready(ep) ? UCS_OK : UCS_ERR_NO_RESOURCE;

    while (status == UCS_OK && (op->has_piece || data->length < op->length)) {
        if (!op->has_piece) {
            size_t left = op->length - data->length;
            size_t piece = ucs_min(left, UCP_STREAM_MAX_PIECE);
            status = ucp_flow_spend(request, UCP_FLOW_OVERHEAD + piece);
            if (status != UCS_OK) {
                return status;
            }
            data->offset = data->length;
            data->length += request->out.head.word = piece;
            ucp_channel_prepare(request, UCP_WIRE_STREAM, sizeof(uint64_t), UCP_BODY_ZCOPY);
        }
        status = ucp_channel_send(request);
        op->has_piece = status != UCS_OK;
    }
    if (op->has_piece && (is_at_once || status != UCS_ERR_NO_RESOURCE) && !ucp_ep_has_failed(ep)) {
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

    ucp_request_set_data(request, buffer, count, param, true);
    *ucp_stream_op(request) = (ucp_stream_op_t){.length = request->data.length};
    ucp_ep_respect_fences(ep);
    request->data.length = 0;
    return ucp_worker_leave(worker,
                            ucp_stream_op(request)->length == 0
                                ? ucp_request_return(request, param)
                                : ucp_channel_submit(ep, request, ucp_stream_send_step, param));
}

void ucp_stream_note_readable(ucp_ep_h ep)
{
    ucp_stream_t *stream = ucp_stream(ep);
    if (stream == NULL) {
        return;
    }

    ep->flags &= ~UCP_EP_HAS_UNREAD_DATA;
    ep->flags |= stream->bytes > 0 ? UCP_EP_HAS_UNREAD_DATA : 0;
    if (stream->bytes == 0 || ep->holder != UCP_EP_OWNED) {
        ucs_list_del(&stream->readable_link);
        ucs_list_head_init(&stream->readable_link);
    } else if (ucs_list_is_empty(&stream->readable_link)) {
        ucs_list_add_tail(ucp_stream_readable(ep->worker), &stream->readable_link);
    }
}

static ucp_request_t *ucp_stream_first_receive(ucp_ep_h ep)
{
    ucp_stream_t *stream = ucp_stream(ep);
    bool has_none = stream == NULL || ucs_list_is_empty(&stream->receives);
    return has_none ? NULL : ucs_list_head(&stream->receives, ucp_request_t, link);
}

static ucp_recv_desc_t *ucp_stream_oldest(ucp_ep_h ep)
{
    return ucs_list_head(&ucp_stream(ep)->data, ucp_recv_desc_t, link);
}

void ucp_stream_discard(ucp_ep_h ep)
{
    ucp_stream_t *stream = ucp_stream(ep);

    if (stream == NULL) {
        return;
    }
    while (!ucs_list_is_empty(&stream->data)) {
        ucp_desc_free(ep->worker, ucs_list_extract_head(&stream->data, ucp_recv_desc_t, link));
    }
    stream->bytes = 0;
    ucp_stream_note_readable(ep);
}

static void ucp_stream_complete_in_order(uct_completion_t *refs)
{
    ucp_ep_h ep = ucs_container_of(refs, ucp_request_t, refs)->ep;
    ucs_list_link_t *ending = &ucp_stream(ep)->ending;

    ep->refs++; /* a callback may close it */
    while (!ucs_list_is_empty(ending) &&
           ucs_list_head(ending, ucp_request_t, link)->refs.count == 0) {
        ucp_request_complete(ucs_list_extract_head(ending, ucp_request_t, link));
    }
    ucp_ep_drop_count(ep, &ep->refs);
}

/*
 * Receives complete in the order of their bytes. So if the GPU is still copying for this receive or
 * for an earlier one, this queues it and returns true. The caller has one reference to it.
 */
static bool ucp_stream_await_turn(ucp_ep_h ep, ucp_request_t *request)
{
    if (ucs_likely(request->refs.count == 1 && ucs_list_is_empty(&ucp_stream(ep)->ending))) {
        return false;
    }
    ucp_request_attach(request, ep);
    request->refs.func = ucp_stream_complete_in_order;
    ucs_list_add_tail(&ucp_stream(ep)->ending, &request->link);
    return true;
}

static void ucp_stream_end_receive(ucp_request_t *request, ucs_status_t status)
{
    ucs_list_del(&request->link);
    request->flags &= ~UCP_REQUEST_CANCELABLE;
    ucs_assert(request->ep != NULL);
    ucp_stream_await_turn(request->ep, request);
    ucp_request_unref(request, status);
}

void ucp_stream_abort(ucp_ep_h ep, ucs_status_t status)
{
    while (ucp_stream_first_receive(ep) != NULL) {
        ucp_stream_end_receive(ucp_stream_first_receive(ep), status);
    }
}

/* How many of the bytes at hand a receive takes now. */
static size_t ucp_stream_wanted(const ucp_request_t *request, size_t available)
{
    size_t left = ucp_data_left(&request->data);
    size_t unit = ucs_max(ucp_stream_op(request)->unit, 1UL);
    return available >= left ? left : available - available % unit;
}

static void ucp_stream_unpack(ucp_request_t *request, const void *bytes, size_t length)
{
    ucp_request_set_error(request, ucp_request_unpack(request, bytes, length, 0));
    request->info.length = request->data.offset;
}

/* Gives a receive its part of what has been kept. Returns whether it is then done. */
static bool ucp_stream_feed(ucp_ep_h ep, ucp_request_t *request)
{
    size_t wanted = ucp_stream_wanted(request, ucp_stream(ep)->bytes);

    while (wanted > 0 && request->refs.status == UCS_OK) {
        ucp_recv_desc_t *desc = ucp_stream_oldest(ep);
        size_t length = ucs_min(wanted, desc->length - desc->consumed);
        ucp_stream_unpack(request, desc->data + desc->consumed, length);
        wanted -= length;
        ucp_stream(ep)->bytes -= length;
        desc->consumed += length;
        if (desc->consumed == desc->length) {
            ucs_list_del(&desc->link);
            ucp_desc_free(ep->worker, desc);
        }
    }
    ucp_stream_note_readable(ep);
    return ucp_data_left(&request->data) == 0 || request->refs.status != UCS_OK ||
           (ucp_stream_op(request)->unit > 0 && request->data.offset > 0);
}

static void ucp_stream_serve(ucp_ep_h ep)
{
    ucp_request_t *request;

    while ((request = ucp_stream_first_receive(ep)) != NULL && ucp_stream_feed(ep, request)) {
        ucp_stream_end_receive(request, UCS_OK);
    }
    ucp_stream_note_readable(ep);
}

/* Serves the next receives too, since the bytes that were too few for this one may do for them. */
void ucp_stream_cancel(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;

    ep->refs++; /* a callback may close it */
    ucp_stream_end_receive(request, UCS_ERR_CANCELED);
    ucp_stream_serve(ep);
    ucp_ep_drop_count(ep, &ep->refs);
}

static void ucp_stream_append(ucp_ep_h ep, ucp_payload_t piece)
{
    if (ep->holder >= UCP_EP_CLOSED) {
        return;
    }
    if (ucp_stream_get(ep) == NULL) {
        ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory for a stream");
        return;
    }

    /* The first receive takes its part straight from the transport. The rest is kept before any
     * callback runs, since that may post further receives. */
    ucp_request_t *request = ucp_stream_first_receive(ep);
    size_t wanted =
        request && ucp_stream(ep)->bytes == 0 ? ucp_stream_wanted(request, piece.length) : 0;
    if (wanted > 0) {
        ucp_stream_unpack(request, piece.bytes, wanted);
    }
    if (wanted < piece.length) {
        ucp_recv_desc_t *desc = ucp_desc_alloc(ep, piece.length - wanted, 1);
        if (desc == NULL) {
            return;
        }
        ucp_desc_unref_ep(desc);
        ucp_budget_keep(ep, desc);
        desc->consumed = 0;
        memcpy(desc->data, piece.bytes + wanted, desc->length);
        ucs_list_add_tail(&ucp_stream(ep)->data, &desc->link);
        ucp_stream(ep)->bytes += desc->length;
    }
    ucp_stream_serve(ep);
}

static void ucp_stream_on_message(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    if (ucp_flow_admit(ep, head->word)) {
        ucp_channel_receive_to(ep, ucp_stream_append, head->word, payload);
    }
}

ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep, void *buffer, size_t count, size_t *length_p,
                                     const ucp_request_param_t *param)
{
    ucp_worker_h worker = ep->worker;
    ucp_datatype_t datatype = ucp_param_datatype(param);

    ucp_worker_lock(worker);
    ucp_request_t *request =
        ucp_stream_get(ep) != NULL ? ucp_request_get(worker, UCP_REQUEST_DATA_RECV, param) : NULL;
    if (request == NULL) {
        return ucp_worker_leave(worker, UCS_STATUS_PTR(UCS_ERR_NO_MEMORY));
    }

    ucp_request_set_data(request, buffer, count, param, false);
    request->info.length = 0;
    bool waits_for_all = ucp_param_flags(param) & UCP_STREAM_RECV_FLAG_WAITALL;
    size_t element = ucp_dt_is_contiguous(datatype) ? ucp_dt_contiguous_length(datatype, 1) : 1;
    ucp_stream_op(request)->unit = waits_for_all ? 0 : element;

    bool is_first = ucp_stream_first_receive(ep) == NULL;
    size_t enough = ucp_stream_op(request)->unit ?: request->data.length;
    if ((param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
        (!is_first || ucp_stream(ep)->bytes < enough ||
         !ucs_list_is_empty(&ucp_stream(ep)->ending))) {
        ucp_request_set_error(request, UCS_ERR_NO_RESOURCE);
    }

    bool is_over = request->refs.status != UCS_OK || (is_first && ucp_stream_feed(ep, request));
    if (!is_over && (ep->state >= UCP_EP_ABORTED || ep->holder >= UCP_EP_CLOSED)) {
        ucp_request_attach(request, ep);
        ucp_request_set_error(request, ucp_ep_has_failed(ep) ? ep->status : UCS_ERR_CANCELED);
    }

    /* This runs no callback: the GPU or an earlier receive completes the request later. */
    if (request->info.length > 0 && (is_over || request->refs.status != UCS_OK) &&
        ucp_stream_await_turn(ep, request)) {
        request->refs.count--;
        return ucp_worker_leave(worker, request + 1);
    }

    /* A receive that fails may have taken the stream's last bytes, so it too gives its length. */
    if (is_over || request->refs.status != UCS_OK) {
        if (length_p != NULL) {
            *length_p = request->info.length;
        }
    } else {
        ucp_request_attach(request, ep);
        ucp_request_ref(request);
        request->flags |= UCP_REQUEST_CANCELABLE;
        ucs_list_add_tail(&ucp_stream(ep)->receives, &request->link);

        /* Only a connection can tell that the peer is gone, and will never send. */
        ucp_channel_connect(ep);
    }
    return ucp_worker_leave(worker, ucp_request_return(request, param));
}

ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length_p)
{
    ucp_worker_lock(ep->worker);
    if (!(ep->flags & UCP_EP_HAS_UNREAD_DATA)) {
        return ucp_worker_leave(ep->worker, UCS_STATUS_PTR(ep->status));
    }

    /* The user's pointer must lie right behind its descriptor. */
    ucp_recv_desc_t *desc = ucp_stream_oldest(ep);
    *length_p = desc->length - desc->consumed;
    if (desc->consumed > 0) {
        memmove(desc->data, desc->data + desc->consumed, *length_p);
    }
    ucp_stream(ep)->bytes -= *length_p;
    ucs_list_del(&desc->link);
    ucs_list_add_tail(&ucp_budget(ep->worker)->user_descs, &desc->link);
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

/* As in UCX, an endpoint is reported once, and again when more has arrived or been read. */
ssize_t ucp_stream_worker_poll(ucp_worker_h worker, ucp_stream_poll_ep_t *eps, size_t max,
                               unsigned flags)
{
    size_t count = 0;

    ucp_worker_lock(worker);
    for (; count < max && !ucs_list_is_empty(ucp_stream_readable(worker)); count++) {
        ucp_stream_t *stream =
            ucs_list_extract_head(ucp_stream_readable(worker), ucp_stream_t, readable_link);
        ucs_list_head_init(&stream->readable_link);
        eps[count] = (ucp_stream_poll_ep_t){.ep = stream->ep, .user_data = stream->ep->handler.arg};
    }
    ucp_worker_unlock(worker);
    return count;
}

static void ucp_stream_worker_init(ucp_worker_h worker)
{
    ucs_list_head_init(ucp_stream_readable(worker));
}

static void ucp_stream_on_abort(ucp_ep_h ep)
{
    ucp_stream_abort(ep, ep->status);
}

const ucp_feature_t ucp_stream_feature = {
    .messages =
        UCP_MESSAGES({UCP_WIRE_STREAM, ucp_stream_on_message, .head_length = sizeof(uint64_t)}),
    .worker_size = sizeof(ucs_list_link_t),
    .worker_init = ucp_stream_worker_init,
    .on_ep = {[UCP_EP_ON_ABORT] = ucp_stream_on_abort, [UCP_EP_ON_RETIRE] = ucp_stream_discard}};
