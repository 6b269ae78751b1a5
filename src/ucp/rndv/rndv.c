#include <ucp/rndv/rndv.h>

#include <ucp/core/bulk.h>
#include <ucp/core/send.h>
#include <ucp/rndv/share.h>

#define UCP_RNDV_SOURCE_ACCESS (UCT_MD_MEM_ACCESS_LOCAL_READ | UCT_MD_MEM_ACCESS_REMOTE_GET)

ucs_status_t ucp_rndv_announce(ucp_request_t *request, ucp_proto_t proto)
{
    ucp_wire_rts_t *rts = &request->out.head.message.rts;
    ucp_rndv_scheme_t scheme = proto == UCP_PROTO_RNDV_GET    ? UCP_RNDV_GET
                               : proto == UCP_PROTO_RNDV_PUT  ? UCP_RNDV_PUT
                               : proto == UCP_PROTO_RNDV_BOTH ? UCP_RNDV_BOTH
                               : ucp_proto_is_rndv(proto)     ? UCP_RNDV_MESSAGE
                                                              : UCP_RNDV_INLINE;

    if (scheme >= UCP_RNDV_GET && ucp_bulk_register(request, UCP_RNDV_SOURCE_ACCESS)) {
        ucp_bulk_describe(request, scheme, &rts->buffer);
    } else {
        rts->buffer =
            (ucp_wire_buffer_t){.scheme = scheme == UCP_RNDV_INLINE ? scheme : UCP_RNDV_MESSAGE};
    }

    ucs_status_t status =
        ucp_request_await(request, UCS_BIT(UCP_WIRE_RTR) | UCS_BIT(UCP_WIRE_DONE));
    if (status != UCS_OK) {
        return status;
    }
    rts->request = request->id;
    rts->length = request->data.length;
    request->rndv.scheme = rts->buffer.scheme;
    request->out.head_length = UCP_WIRE_RTS_SIZE;
    request->out.with_data = scheme == UCP_RNDV_INLINE;
    return ucp_request_go_on(request, ucp_message_step);
}

/* The receiver's request for the sender to move the data: by put if it can be, else as messages. */
static ucs_status_t ucp_rndv_prepare_rtr(ucp_request_t *request, bool by_put)
{
    ucp_wire_rtr_t *rtr = &request->out.head.rtr;

    ucs_status_t status =
        ucp_request_await(request, UCS_BIT(UCP_WIRE_DATA) | UCS_BIT(UCP_WIRE_DONE));
    *rtr = (ucp_wire_rtr_t){request->rndv.peer_request, request->id, {.scheme = UCP_RNDV_MESSAGE}};
    if (by_put &&
        ucp_bulk_register(request, UCT_MD_MEM_ACCESS_LOCAL_WRITE | UCT_MD_MEM_ACCESS_REMOTE_PUT)) {
        ucp_bulk_describe(request, UCP_RNDV_PUT, &rtr->buffer);
    }
    request->data.offset = 0;
    ucp_message_prepare(request, UCP_WIRE_RTR, sizeof(*rtr), false);
    return status;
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

/* Prepares what a side sends when its one-sided transfer has ended: done, or the way round. */
static ucs_status_t ucp_rndv_prepare_sequel(ucp_request_t *request, ucs_status_t status)
{
    bool is_sender = request->kind == UCP_REQUEST_SEND;

    if (!is_sender && ucp_rndv_is_revoked(request->ep)) {
        return request->ep->status;
    }
    if (status == UCS_OK) {
        ucp_message_prepare_done(request, request->rndv.peer_request, UCS_OK);
    } else if (is_sender) {
        request->data.offset = 0;
        ucp_message_prepare_data(request, request->rndv.peer_request);
    } else {
        return ucp_rndv_prepare_rtr(request, false);
    }
    return UCS_OK;
}

static void ucp_rndv_post(ucp_request_t *request, ucs_status_t prepared)
{
    ucp_request_note(request, prepared);
    if (prepared == UCS_OK) {
        ucp_ep_post(request->ep, &request->ep->replies, request, ucp_message_step);
    }
}

static void ucp_rndv_post_sequel(ucp_request_t *request, ucs_status_t status)
{
    ucp_rndv_post(request, ucp_rndv_prepare_sequel(request, status));
}

static void ucp_rndv_on_transferred(uct_completion_t *transfer)
{
    ucp_request_t *request = ucs_container_of(transfer, ucp_request_t, rndv.transfer);

    ucp_rndv_post_sequel(request, transfer->status);
    ucp_request_drop(request, UCS_OK);
}

/* The receiver gets, or the sender puts. The step's own count keeps the completion from firing. */
static ucs_status_t ucp_rndv_transfer_step(ucp_request_t *request)
{
    uct_completion_t *transfer = &request->rndv.transfer;
    bool is_put = request->kind == UCP_REQUEST_SEND;

    /* A get can be disowned afterwards, but a put must not begin. */
    ucs_status_t status = is_put && ucp_rndv_is_revoked(request->ep)
                              ? request->ep->status
                              : ucp_bulk_move(request, is_put, request->data.length, transfer);
    if (status == UCS_ERR_NO_RESOURCE) {
        return status;
    }

    uct_completion_update_status(transfer, status);
    if (--transfer->count > 0) {
        return ucp_request_hold_if_posted(request, UCS_INPROGRESS);
    }
    status = ucp_rndv_prepare_sequel(request, transfer->status);
    return status == UCS_OK ? ucp_request_go_on(request, ucp_message_step) : status;
}

static void ucp_rndv_transfer(ucp_request_t *request)
{
    request->rndv.transfer = (uct_completion_t){ucp_rndv_on_transferred, 1, UCS_OK};
    ucp_ep_post(request->ep, &request->ep->replies, request, ucp_rndv_transfer_step);
}

static void ucp_rndv_on_sender_copied(ucp_request_t *request, ucs_status_t status)
{
    ucs_status_t own = request->rndv.transfer.status;
    ucp_rndv_post_sequel(request, own != UCS_OK ? own : status);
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
    ucs_status_t *status = &request->rndv.transfer.status;
    if (is_asked && ucp_share_copy(request, false, rtr.buffer.round, status) <
                        ucp_share_chunk_count(request->data.length)) {
        request->on_done = ucp_rndv_on_sender_copied;
        return true;
    }

    ucp_request_stop_awaiting(request);
    ucp_request_drop(request, UCS_OK);
    if (is_asked) {
        ucp_rndv_post_sequel(request, *status);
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
        ucp_message_prepare_done(request, rts->request, UCS_OK);
        ucp_rndv_post(request, UCS_OK);
    } else if ((scheme != UCP_RNDV_GET && scheme != UCP_RNDV_BOTH) ||
               !ucp_bulk_target(request, &rts->buffer) ||
               !ucp_bulk_register(request, UCT_MD_MEM_ACCESS_LOCAL_WRITE)) {
        ucp_rndv_post(request, ucp_rndv_prepare_rtr(request, scheme == UCP_RNDV_PUT));
    } else if (scheme == UCP_RNDV_GET || !ucp_rndv_copy_with_sender(ep, request)) {
        ucp_rndv_transfer(request);
    }
}

/* The request goes on waiting: the receiver's DONE, or its call for messages, comes after this. */
static void ucp_rndv_help_receiver(ucp_ep_h ep, ucp_request_t *request, const ucp_wire_rtr_t *rtr)
{
    ucs_status_t status;

    if (request->rndv.scheme == UCP_RNDV_BOTH && ucp_bulk_target(request, &rtr->buffer) &&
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
    if (request->rndv.scheme == UCP_RNDV_INLINE) {
        ucp_ep_fail_protocol(ep, "a call for data that it has been given");
        return;
    }
    if (rtr->buffer.scheme == UCP_RNDV_BOTH) {
        ucp_rndv_help_receiver(ep, request, rtr);
        return;
    }

    ucp_request_stop_awaiting(request);
    request->rndv.peer_request = rtr->reply_to;
    if (rtr->buffer.scheme == UCP_RNDV_PUT && request->rndv.scheme == UCP_RNDV_PUT &&
        ucp_bulk_target(request, &rtr->buffer)) {
        ucp_rndv_transfer(request);
    } else {
        ucp_rndv_post_sequel(request, UCS_ERR_UNSUPPORTED);
    }
    ucp_request_drop(request, UCS_OK);
}
