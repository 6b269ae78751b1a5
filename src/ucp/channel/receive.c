/* Receiving: bodies that arrive in pieces, and the replies DATA and DONE. */
#include <ucp/channel/state.h>

#include <ucp/core/backlog.h>

/*
 * A peer's put may take several progress calls, and the user may unmap in between. So the request
 * has a reference to its region only for each piece. Returns false if the region has gone.
 */
UCS_INLINE bool ucp_channel_enter_data(ucp_request_t *request)
{
    return ucs_likely(!(request->flags & UCP_REQUEST_IN_REGION)) ||
           (request->memh = ucp_data_ref_region(&request->data, request->worker->context)) != NULL;
}

UCS_INLINE void ucp_channel_leave_data(ucp_request_t *request)
{
    if (ucs_unlikely(request->flags & UCP_REQUEST_IN_REGION)) {
        ucp_mem_unref(request->memh);
        request->memh = NULL;
    }
}

static void ucp_channel_unpack(ucp_request_t *request, const void *bytes, size_t length,
                               size_t more)
{
    if (request->refs.status != UCS_OK) {
        return;
    }
    if (!ucp_channel_enter_data(request)) {
        ucp_request_set_error(request, UCS_ERR_INVALID_ADDR);
        return;
    }
    ucp_request_set_error(request, ucp_request_unpack(request, bytes, length, more));
    ucp_channel_leave_data(request);
}

/* A put into device memory is still under way, even if it has failed, when all of it has arrived.
 */
static void ucp_channel_pause_behind(ucp_request_t *request)
{
    if (ucs_unlikely(request->flags & UCP_REQUEST_IN_REGION) &&
        ucp_data_is_staged(&request->data)) {
        ucp_backlog_pause(request, request->id);
    }
}

static ucp_arrival_t *ucp_channel_arrival(const ucp_ep_t *ep, ucp_lane_t lane)
{
    return &ucp_channel_state(ep)->arrivals[lane];
}

static void ucp_channel_end_body(ucp_arrival_t *arrival, ucs_status_t status)
{
    ucp_request_t *request = arrival->request;

    if (arrival->stage != NULL) {
        if (status == UCS_OK) {
            ucp_channel_unpack(request, arrival->stage, arrival->staged, 0);
        }
        free(arrival->stage);
    }
    *arrival = (ucp_arrival_t){0};
    if (request != NULL) {
        ucp_channel_pause_behind(request);
        ucp_request_unref(request, status);
    }
}

static void ucp_channel_on_body(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t piece)
{
    ucp_arrival_t *arrival = ucp_channel_arrival(ep, piece.lane);

    if (piece.length > arrival->left) {
        ucp_ep_fail_protocol(ep, "more data than its message's stated length");
        return;
    }

    arrival->left -= piece.length;
    if (arrival->stage != NULL) {
        ucs_copy_small(arrival->stage + arrival->staged, piece.bytes, piece.length);
        arrival->staged += piece.length;
    } else if (piece.length > 0 && arrival->request != NULL) {
        ucp_channel_unpack(arrival->request, piece.bytes, piece.length, arrival->left);
    } else if (piece.length > 0) {
        arrival->sink(ep, piece);
    }
    if (arrival->left == 0) {
        ucp_channel_end_body(arrival, UCS_OK);
    }
}

/* Starts a body that continues in later messages. Returns NULL if that has failed the endpoint. */
static ucp_arrival_t *ucp_channel_begin_body(ucp_ep_h ep, size_t total, ucp_payload_t payload)
{
    ucp_arrival_t *arrival = ucp_channel_arrival(ep, payload.lane);

    if (ucs_unlikely(payload.length > total || arrival->left > 0)) {
        ucp_ep_fail_protocol(ep, "a long message that is malformed or out of sequence");
        return NULL;
    }
    arrival->left = total;
    return arrival;
}

void ucp_channel_receive(ucp_ep_h ep, ucp_request_t *request, size_t total, ucp_payload_t payload)
{
    if (payload.length == total) {
        ucp_channel_unpack(request, payload.bytes, payload.length, 0);
        ucp_channel_pause_behind(request);
        return;
    }
    ucp_arrival_t *arrival = ucp_channel_begin_body(ep, total, payload);
    if (arrival == NULL) {
        ucp_request_set_error(request, ep->status);
        return;
    }

    arrival->request = request;
    ucp_request_attach(request, ep);
    ucp_request_ref(request);

    /*
     * A byte stream splits data anywhere, and some generic datatypes cannot unpack half a number.
     */
    if (request->data.kind == UCP_DATATYPE_GENERIC && request->refs.status == UCS_OK &&
        ucp_ep_iface(ep, payload.lane)->info.is_byte_stream) {
        arrival->stage = malloc(total);
    }
    ucp_channel_on_body(ep, NULL, payload);
}

void ucp_channel_receive_to(ucp_ep_h ep, ucp_sink_t sink, size_t total, ucp_payload_t payload)
{
    ucp_arrival_t *arrival;

    if (payload.length == total) {
        sink(ep, payload);
    } else if ((arrival = ucp_channel_begin_body(ep, total, payload)) != NULL) {
        arrival->sink = sink;
        ucp_channel_on_body(ep, NULL, payload);
    }
}

void *ucp_channel_place_body(void *owner, uct_ep_h source, size_t *length)
{
    /* While the endpoint is paused, earlier pieces of the body may be in its backlog. */
    if (owner == NULL || !ucp_ep_is_open(owner) || (((ucp_ep_h)owner)->flags & UCP_EP_PAUSED)) {
        return NULL;
    }

    const ucp_arrival_t *arrival = ucp_channel_arrival(owner, ucp_lane_of(owner, source));
    ucp_request_t *request = arrival->request;
    if (request == NULL || request->refs.status != UCS_OK || !ucp_data_is_plain(&request->data) ||
        !ucp_channel_enter_data(request)) {
        return NULL;
    }
    *length = ucs_min(*length, arrival->left);
    return ucp_data_here(&request->data);
}

void ucp_channel_leave_place(void *owner, uct_ep_h source)
{
    ucp_channel_leave_data(ucp_channel_arrival(owner, ucp_lane_of(owner, source))->request);
}

static void ucp_channel_on_data(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucp_request_t *request = ucp_ep_find_awaiting(ep, head->data.request, UCP_WIRE_DATA);
    if (request == NULL) {
        return;
    }
    if ((head->data.length & ~UCP_WIRE_DATA_TENTATIVE) != request->data.length ||
        request->data.offset != 0) {
        ucp_ep_fail_protocol(ep, "data of another length than was asked for");
        return;
    }

    if (head->data.length & UCP_WIRE_DATA_TENTATIVE) {
        request->expects = UCS_BIT(UCP_WIRE_DONE);
        ucp_request_ref(request);
    } else {
        ucp_request_stop_awaiting(request);
    }
    ucp_channel_receive(ep, request, request->data.length, payload);
    ucp_request_unref(request, UCS_OK);
}

static void ucp_channel_on_done(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucs_status_t status = ucp_wire_status(head->done.status);

    ucp_request_t *request = ucp_ep_find_awaiting(ep, head->done.request, UCP_WIRE_DONE);
    if (request != NULL) {
        ucp_request_stop_awaiting(request);
        if (request->on_done != NULL) {
            request->on_done(request, status);
            status = UCS_OK;
        }
        ucp_request_unref(request, status);
    }
}

/* A message that was being kept for a later receive has no request to report the error by. */
static void ucp_channel_on_abort(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucs_status_t status = ucp_wire_status(head->done.status) ?: UCS_ERR_IO_ERROR;
    ucp_arrival_t *arrival = ucp_channel_arrival(ep, UCP_LANE_ORDERED);
    ucp_request_t *request = head->done.request != 0
                                 ? ucp_ep_find_awaiting(ep, head->done.request, UCP_WIRE_DATA)
                                 : arrival->request;

    if (request == NULL ||
        (request->kind == UCP_REQUEST_INTERNAL && !(request->flags & UCP_REQUEST_IN_REGION))) {
        ucp_ep_fail(ep, UCS_ERR_IO_ERROR, "the peer could not read the data of its message");
    } else if (head->done.request == 0) {
        ucp_channel_end_body(arrival, status);
    } else {
        ucp_request_stop_awaiting(request);
        ucp_request_unref(request, status);
    }
}

/* Ends the bodies that will never arrive in full. */
void ucp_channel_abort_arrivals(ucp_ep_h ep)
{
    const ucp_channel_state_t *channel = ucp_channel_state(ep);

    if (channel != NULL && channel->arrivals != NULL) {
        for (ucp_lane_t lane = 0; lane < ep->config->key.lane_count; lane++) {
            ucp_channel_end_body(&channel->arrivals[lane], ep->status);
        }
    }
}

/* A side lane carries only messages that name their own request, and so need no order. */
const ucp_message_kind_t ucp_channel_messages[] = {
    {UCP_WIRE_DATA, ucp_channel_on_data, sizeof(ucp_wire_data_t), .lanes = UCP_ON_BYTE_STREAMS},
    {UCP_WIRE_DONE, ucp_channel_on_done, sizeof(ucp_wire_done_t), .lanes = UCP_ON_BYTE_STREAMS},
    {UCP_WIRE_ABORT, ucp_channel_on_abort, .head_length = sizeof(ucp_wire_done_t)},
    {UCP_WIRE_BODY, ucp_channel_on_body, 0, .lanes = UCP_ON_BYTE_STREAMS},
    {UCP_WIRE_REPLAY, ucp_replay_on_message, sizeof(ucp_wire_replay_t), .lanes = UCP_ON_ANY_LANE},
    {0}};
