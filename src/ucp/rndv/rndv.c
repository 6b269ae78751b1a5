#include <ucp/rndv/rndv.h>

#include <ucp/core/bulk.h>
#include <ucp/core/lane.h>
#include <ucp/core/send.h>
#include <ucp/proto/adapt.h>
#include <ucp/rndv/share.h>

#include <ucs/time/time.h>

#include <stdlib.h>

#define UCP_RNDV_SOURCE_ACCESS (UCT_MD_MEM_ACCESS_LOCAL_READ | UCT_MD_MEM_ACCESS_REMOTE_GET)

static bool ucp_rndv_adapts(const ucp_request_t *request)
{
    return request->ep->route->model.adapts && request->data.length >= UCP_ADAPT_MIN_SIZE;
}

/* NULL if there is no memory for it, and then the model's choice stands. */
static ucp_adapt_t *ucp_rndv_get_adapt(ucp_ep_h ep)
{
    if (ep->adapt == NULL && (ep->adapt = malloc(sizeof(*ep->adapt))) != NULL) {
        ucp_adapt_init(ep->adapt, &ep->route->model, ucs_time_now_ns);
    }
    return ep->adapt;
}

/* Not behind an announcement: an eager message would overtake its data, and be timed with it. */
bool ucp_rndv_may_skip(const ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;

    return ep->adapt != NULL && ucp_rndv_adapts(request) &&
           request->send.operation == UCP_OPERATION_SEND &&
           ep->route->model.rndv_threshold == UCS_SIZE_AUTO &&
           !(request->flags & UCP_REQUEST_AT_ONCE) && ep->requests <= 1 &&
           ucp_adapt_extend_run(ep->adapt, request->data.length);
}

/*
 * Describes the buffer to the peer if it can be registered, and else says "by message". Returns
 * false until its rails are connected: only a connected rail is sure to stop the peer's access when
 * it is closed.
 */
static bool ucp_rndv_expose(ucp_request_t *request, unsigned access, ucp_wire_buffer_t *buffer)
{
    if (ucp_lanes_connect(request->ep, &request->bulk.lanes, false) != UCS_OK) {
        return false;
    }
    if (ucp_bulk_register(request, access)) {
        ucp_bulk_describe(request, request->rndv.scheme, buffer);
    } else {
        *buffer = (ucp_wire_buffer_t){
            .scheme = request->rndv.scheme == UCP_RNDV_INLINE ? UCP_RNDV_INLINE : UCP_RNDV_MESSAGE};
    }
    return true;
}

static ucs_status_t ucp_rndv_rts_step(ucp_request_t *request)
{
    ucp_wire_rts_t *rts = &request->out.head.message.rts;

    if (!ucp_rndv_expose(request, UCP_RNDV_SOURCE_ACCESS, &rts->buffer)) {
        return UCS_ERR_NO_RESOURCE;
    }
    ucs_status_t status =
        ucp_request_await(request, UCS_BIT(UCP_WIRE_RTR) | UCS_BIT(UCP_WIRE_DONE));
    rts->request = request->id;
    rts->length = request->data.length;
    if (request->ep->adapt != NULL && ucp_rndv_adapts(request)) {
        rts->buffer.run = ucp_adapt_end_run(request->ep->adapt, rts->length);
    }
    request->rndv.scheme = rts->buffer.scheme;
    request->out.head_length = UCP_WIRE_RTS_SIZE;
    request->out.with_data = rts->buffer.scheme == UCP_RNDV_INLINE;
    return status == UCS_OK ? ucp_request_go_on(request, ucp_message_step) : status;
}

static ucp_rndv_scheme_t ucp_rndv_scheme_of(ucp_proto_t proto)
{
    return proto == UCP_PROTO_RNDV_GET    ? UCP_RNDV_GET
           : proto == UCP_PROTO_RNDV_PUT  ? UCP_RNDV_PUT
           : proto == UCP_PROTO_RNDV_BOTH ? UCP_RNDV_BOTH
           : ucp_proto_is_rndv(proto)     ? UCP_RNDV_MESSAGE
                                          : UCP_RNDV_INLINE;
}

/* A receiver that adapts takes BOTH as an offer of that, of GET and of MESSAGE. */
ucs_status_t ucp_rndv_announce(ucp_request_t *request, ucp_proto_t proto)
{
    request->rndv.scheme = ucp_proto_is_rndv(proto) && ucp_rndv_adapts(request)
                               ? UCP_RNDV_BOTH
                               : ucp_rndv_scheme_of(proto);
    request->bulk.lanes =
        request->rndv.scheme >= UCP_RNDV_GET ? ucp_bulk_choose(request, UINT8_MAX, true) : 0;
    return ucp_request_go_on(request, ucp_rndv_rts_step);
}

/* The receiver asks the sender to move the data: by put on bulk.lanes, else as messages. */
static ucs_status_t ucp_rndv_rtr_step(ucp_request_t *request)
{
    const unsigned access = UCT_MD_MEM_ACCESS_LOCAL_WRITE | UCT_MD_MEM_ACCESS_REMOTE_PUT;
    ucp_wire_rtr_t *rtr = &request->out.head.rtr;
    uint32_t expects = UCS_BIT(UCP_WIRE_DATA);

    request->rndv.scheme = UCP_RNDV_PUT;
    if (!ucp_rndv_expose(request, access, &rtr->buffer)) {
        return UCS_ERR_NO_RESOURCE;
    }
    if (rtr->buffer.scheme == UCP_RNDV_PUT) {
        expects |= UCS_BIT(UCP_WIRE_DONE);
    } else if (ucp_data_is_contiguous(&request->data)) {
        rtr->buffer.scheme = UCP_RNDV_PARTS;
        expects |= UCS_BIT(UCP_WIRE_PART);
    }
    if (request->flags & UCP_REQUEST_TIMED) {
        rtr->buffer.run = ucp_adapt_grant(request->ep->adapt, request->data.length);
    }

    ucs_status_t status = ucp_request_await(request, expects);
    rtr->request = request->rndv.peer_request;
    rtr->reply_to = request->id;
    request->data.offset = 0;
    ucp_message_prepare(request, UCP_WIRE_RTR, sizeof(*rtr), false);
    return status == UCS_OK ? ucp_request_go_on(request, ucp_message_step) : status;
}

/* Whether the peer has given its buffers back to its user. If so, fails the endpoint. */
static bool ucp_rndv_is_revoked(ucp_ep_h ep)
{
    bool is_revoked = ucp_share_is_revoked(ep);
    if (is_revoked) {
        ucp_ep_fail(ep, UCS_ERR_CONNECTION_RESET, "the peer has aborted its transfers");
    }
    return is_revoked;
}

static ucs_status_t ucp_rndv_done_step(ucp_request_t *request)
{
    ucp_message_prepare_done(request, request->rndv.peer_request, UCS_OK);
    return ucp_request_go_on(request, ucp_message_step);
}

static ucs_status_t ucp_rndv_data_step(ucp_request_t *request)
{
    request->data.offset = 0;
    ucp_message_prepare_data(request, request->rndv.peer_request);
    return ucp_request_go_on(request, ucp_message_step);
}

static void ucp_rndv_write_part(ucp_request_t *part, const ucp_request_t *whole, size_t offset)
{
    part->out.head.part =
        (ucp_wire_part_t){{whole->rndv.peer_request, part->data.length}, offset, part->id};
    ucp_message_prepare(part, UCP_WIRE_PART, sizeof(ucp_wire_part_t), true);
}

static ucs_status_t ucp_rndv_parts_step(ucp_request_t *request)
{
    return ucp_bulk_send_parts(request, ucp_rndv_write_part);
}

/* What a side sends when its one-sided transfer has ended: done, or the way round. */
static ucs_status_t ucp_rndv_sequel_step(ucp_request_t *request)
{
    bool is_sender = request->kind == UCP_REQUEST_SEND;

    if (!is_sender && ucp_rndv_is_revoked(request->ep)) {
        return request->ep->status;
    }
    request->bulk.lanes = 0;
    return ucp_request_go_on(request, request->bulk.transfer.status == UCS_OK ? ucp_rndv_done_step
                                      : is_sender                             ? ucp_rndv_data_step
                                                                              : ucp_rndv_rtr_step);
}

static void ucp_rndv_post(ucp_request_t *request, ucp_step_t step)
{
    ucp_ep_post(request->ep, &request->ep->replies, request, step);
}

/* The DONE that follows stays behind the puts only on its own lane, which failover may change. */
static ucs_status_t ucp_rndv_put(ucp_request_t *request, uct_completion_t *transfer)
{
    ucp_ep_h ep = request->ep;
    ucp_lanes_t in_order = ep->failover == NULL ? UCS_BIT(UCP_LANE_ORDERED) : 0;

    /* A get can be disowned afterwards, but a put must not begin. */
    if (ucp_rndv_is_revoked(ep)) {
        return ep->status;
    }
    return ucp_share_put(request, request->data.length, transfer)
               ?: ucp_bulk_flush(request, request->bulk.lanes & ~in_order, transfer);
}

/* The receiver gets, or the sender puts. */
static ucs_status_t ucp_rndv_transfer_step(ucp_request_t *request)
{
    uct_completion_t *transfer = &request->bulk.transfer;

    return ucp_bulk_end(request,
                        request->kind == UCP_REQUEST_SEND
                            ? ucp_rndv_put(request, transfer)
                            : ucp_bulk_move(request, false, request->data.length, transfer));
}

static void ucp_rndv_transfer(ucp_request_t *request)
{
    ucp_bulk_begin(request, ucp_rndv_sequel_step);
    ucp_rndv_post(request, ucp_rndv_transfer_step);
}

static void ucp_rndv_on_sender_copied(ucp_request_t *request, ucs_status_t status)
{
    uct_completion_update_status(&request->bulk.transfer, status);
    ucp_rndv_post(request, ucp_rndv_sequel_step);
}

/* Returns false if the sender cannot be asked right now. It is only an offer, so it never waits. */
static bool ucp_rndv_copy_with_sender(ucp_ep_h ep, ucp_request_t *request)
{
    ucp_wire_rtr_t rtr = {.request = request->rndv.peer_request};

    ucp_bulk_describe(request, UCP_RNDV_BOTH, &rtr.buffer);
    if (!ep->route->model.can_share_copy || !ucp_share_open(ep, &rtr.buffer.round) ||
        ucp_request_await(request, UCS_BIT(UCP_WIRE_DONE)) != UCS_OK) {
        return false;
    }

    rtr.reply_to = request->id;
    bool is_asked = ucp_ep_try_short(ep, UCP_WIRE_RTR, &rtr, sizeof(rtr));
    ucs_status_t *status = &request->bulk.transfer.status;
    bool was_helped = is_asked && ucp_share_copy(request, false, rtr.buffer.round, status) <
                                      ucp_share_chunk_count(request->data.length);
    if (is_asked && (request->flags & UCP_REQUEST_TIMED)) {
        ucp_adapt_note_share(ep->adapt, was_helped);
    }
    if (was_helped) {
        request->on_done = ucp_rndv_on_sender_copied;
        return true;
    }

    ucp_request_stop_awaiting(request);
    ucp_request_drop(request, UCS_OK);
    if (is_asked) {
        ucp_rndv_post(request, ucp_rndv_sequel_step);
    }
    return is_asked;
}

bool ucp_rndv_check(ucp_ep_h ep, const ucp_wire_rts_t *rts, size_t inline_length)
{
    if (rts->buffer.scheme > UCP_RNDV_BOTH ||
        inline_length != (rts->buffer.scheme == UCP_RNDV_INLINE ? rts->length : 0)) {
        ucp_ep_fail_protocol(ep, "a malformed announcement");
        return false;
    }
    return true;
}

ucp_recv_desc_t *ucp_rndv_keep(ucp_ep_h ep, const ucp_wire_rts_t *rts, ucp_payload_t inline_data)
{
    ucp_recv_desc_t *desc = ucp_desc_alloc_from(ep, sizeof(*rts) + inline_data.length, 1);
    if (desc != NULL) {
        desc->flags |= UCP_DESC_RTS;
        desc->length = rts->length;
        ucs_copy_small(mempcpy(desc->data, rts, sizeof(*rts)), inline_data.bytes,
                       inline_data.length);
    }
    return desc;
}

/* Starts to time a receive, and returns the scheme that has proved fastest or is on trial. */
static ucp_rndv_scheme_t ucp_rndv_adapt(ucp_request_t *request, const ucp_wire_rts_t *rts)
{
    ucp_adapt_t *adapt = ucp_rndv_get_adapt(request->ep);

    if (adapt == NULL) {
        return UCP_RNDV_BOTH;
    }
    request->flags |= UCP_REQUEST_TIMED;
    ucp_adapt_note_match(adapt, rts->length, rts->buffer.run,
                         request->flags & UCP_REQUEST_EXPECTED);
    return ucp_rndv_scheme_of(ucp_adapt_begin(adapt, rts->length));
}

void ucp_rndv_receive(ucp_ep_h ep, ucp_request_t *request, const ucp_wire_rts_t *rts,
                      const void *inline_data)
{
    ucp_rndv_scheme_t scheme = rts->buffer.scheme;

    ucp_request_attach(request, ep);
    if (ucp_ep_has_failed(ep)) {
        ucp_request_note(request, ep->status);
        return;
    }

    request->rndv.peer_request = rts->request;
    if (request->holds.status == UCS_OK) {
        request->data.length = rts->length;
        if (scheme == UCP_RNDV_INLINE) {
            ucp_request_note(request, ucp_data_unpack(&request->data, inline_data, rts->length));
        }
    }

    if (request->holds.status != UCS_OK || scheme == UCP_RNDV_INLINE || rts->length == 0) {
        ucp_rndv_post(request, ucp_rndv_done_step);
        return;
    }

    request->bulk.lanes =
        scheme >= UCP_RNDV_GET
            ? ucp_bulk_choose(request, ucp_bulk_target(request, &rts->buffer), true)
            : 0;
    if (scheme == UCP_RNDV_BOTH && request->bulk.lanes != 0 && ucp_rndv_adapts(request)) {
        scheme = ucp_rndv_adapt(request, rts);
        request->bulk.lanes = scheme != UCP_RNDV_MESSAGE ? request->bulk.lanes : 0;
    }
    if (scheme == UCP_RNDV_PUT || !ucp_bulk_register(request, UCT_MD_MEM_ACCESS_LOCAL_WRITE)) {
        ucp_rndv_post(request, ucp_rndv_rtr_step);
    } else if (scheme == UCP_RNDV_GET || !ucp_rndv_copy_with_sender(ep, request)) {
        ucp_rndv_transfer(request);
    }
}

/* The request goes on waiting: the receiver's DONE, or its call for messages, comes after this. */
static void ucp_rndv_help_receiver(ucp_ep_h ep, ucp_request_t *request, const ucp_wire_rtr_t *rtr)
{
    ucs_status_t status;

    if (request->rndv.scheme == UCP_RNDV_BOTH &&
        ucp_bulk_target(request, &rtr->buffer) == request->bulk.lanes &&
        ucp_share_copy(request, true, rtr->buffer.round, &status) > 0) {
        ucp_ep_reply_done(ep, rtr->reply_to, status);
    }
}

void ucp_rndv_on_rtr(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    const ucp_wire_rtr_t *rtr = &head->rtr;

    ucp_request_t *request = ucp_ep_find_awaiting(ep, rtr->request, UCP_WIRE_RTR);
    if (request == NULL) {
        return;
    }
    request->flags &= ~UCP_REQUEST_UNMATCHED;
    if (request->rndv.scheme == UCP_RNDV_INLINE) {
        ucp_ep_fail_protocol(ep, "a call for data that it has been given");
        return;
    }
    if (rtr->buffer.scheme == UCP_RNDV_BOTH) {
        ucp_rndv_help_receiver(ep, request, rtr);
        return;
    }

    if (rtr->buffer.run > 0 && ucp_rndv_adapts(request) && ucp_rndv_get_adapt(ep) != NULL) {
        ucp_adapt_start_run(ep->adapt, request->data.length, rtr->buffer.run);
    }
    ucp_request_stop_awaiting(request);
    request->rndv.peer_request = rtr->reply_to;
    if (rtr->buffer.scheme == UCP_RNDV_PUT && request->rndv.scheme == UCP_RNDV_PUT &&
        (request->bulk.lanes &= ucp_bulk_target(request, &rtr->buffer)) != 0) {
        ucp_rndv_transfer(request);
    } else if (rtr->buffer.scheme == UCP_RNDV_PARTS && ucp_bulk_is_by_parts(ep) &&
               (request->bulk.lanes = ucp_bulk_choose(request, UINT8_MAX, true)) >
                   UCS_BIT(UCP_LANE_ORDERED)) {
        ucp_rndv_post(request, ucp_rndv_parts_step);
    } else {
        ucp_rndv_post(request, ucp_rndv_data_step);
    }
    ucp_request_drop(request, UCS_OK);
}

/* The answer holds the receive, so that it leaves even if the program then calls nothing more. */
static void ucp_rndv_on_part_received(void *handle, ucs_status_t status, void *arg)
{
    ucp_request_t *whole = arg, *answer = status == UCS_OK ? ucp_request_get_child(whole) : NULL;

    if (answer != NULL) {
        answer->rndv.peer_request = ucp_request_of(handle)->rndv.peer_request;
        ucp_ep_post(whole->ep, &whole->ep->replies, answer, ucp_rndv_done_step);
        ucp_request_drop(answer, UCS_OK);
    } else {
        ucp_ep_fail(whole->ep, status ?: UCS_ERR_NO_MEMORY, "a part of a message was lost");
    }
    ucp_request_drop(whole, status);
}

/* The offset of the whole counts the bytes of the parts that have begun. */
void ucp_rndv_on_part(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    size_t length = head->part.data.length;

    ucp_request_t *whole = ucp_ep_find_awaiting(ep, head->part.data.request, UCP_WIRE_PART);
    if (whole == NULL) {
        return;
    }
    if (length > ucp_data_left(&whole->data) || head->part.offset > whole->data.length - length) {
        ucp_ep_fail_protocol(ep, "a part that lies outside its message");
        return;
    }
    ucp_request_t *part = ucp_request_get_internal(ep, ucp_rndv_on_part_received, whole);
    if (part == NULL) {
        return;
    }

    whole->data.offset += length;
    if (ucp_data_left(&whole->data) > 0) {
        ucp_request_hold(whole);
    } else {
        ucp_request_stop_awaiting(whole);
    }
    part->rndv.peer_request = head->part.reply_to;
    ucp_data_init_bytes(&part->data, (char *)whole->data.buffer + head->part.offset, length);
    ucp_ep_receive(ep, part, length, payload);
    ucp_request_drop(part, UCS_OK);
}
