/* Sending a request's message: what the three kinds of channel have in common. */
#include <ucp/channel/state.h>

#include <ucp/channel/transfer.h>

ucs_status_ptr_t ucp_channel_submit(ucp_ep_h ep, ucp_request_t *request, ucp_step_t step,
                                    const ucp_request_param_t *param)
{
    ucp_request_set_error(request, ucp_ep_check_call(ep));
    if (ucs_unlikely(request->refs.status != UCS_OK)) {
        return ucp_request_return(request, param);
    }
    if (ucs_likely(!(param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)) ||
        ucp_ep_has_failed(ep)) {
        ucp_ep_post(ep, &ep->sends, request, step);
        return ucp_request_return(request, param);
    }

    /* The step sees UCP_REQUEST_AT_ONCE, and declines what it could not finish in one call. */
    ucp_channel_connect(ep);
    ucp_ep_note_work(ep);
    request->flags |= UCP_REQUEST_AT_ONCE;
    ucp_request_attach(request, ep);
    bool may_try = ucp_ep_is_open(ep) && ucs_list_is_empty(&ep->sends);
    ucp_request_set_error(request, may_try ? step(request) : UCS_ERR_NO_RESOURCE);
    return ucp_request_return(request, param);
}

/* Zeroes the padding of a part, before the part is written. Returns where the next one starts. */
static char *ucp_channel_pad(char *part, size_t length)
{
    char *end = part + ucp_wire_pad(length);
    memset(end - sizeof(uint64_t), 0, sizeof(uint64_t));
    return end;
}

size_t ucp_channel_pack_prefix(void *dest, const ucp_request_t *request)
{
    const ucp_outgoing_t *out = &request->out;
    char *rkeys = (char *)dest + out->head_length, *header = rkeys, *end = rkeys;

    if (out->is_started) {
        return 0;
    }
    ucs_copy_small(dest, &out->head, out->head_length);
    if (out->rkeys_length > 0) {
        end = header = ucp_channel_pad(rkeys, out->rkeys_length);
        ucp_transfer_pack_rkeys(request, rkeys);
    }
    if (out->header_length > 0) {
        end = ucp_channel_pad(header, out->header_length);
        ucs_copy_small(header, out->header, out->header_length);
    }
    return end - (char *)dest;
}

size_t ucp_channel_room(const ucp_request_t *request, size_t used)
{
    size_t room = request->ep->config->model.ordered.am.max_copy - used;
    return ucp_channel_body_left(request) > room ? ucs_align_down(room, UCP_FRAGMENT_ALIGN) : room;
}

size_t ucp_channel_pack(void *dest, void *arg)
{
    ucp_request_t *request = arg;
    size_t used = ucp_channel_pack_prefix(dest, request);

    if (request->out.body != UCP_BODY_NONE) {
        used += ucp_data_pack(&request->data, UCS_PTR_BYTE_OFFSET(dest, used),
                              ucp_channel_room(request, used));
    }
    return used;
}

static ucs_status_t ucp_channel_abort_step(ucp_request_t *request)
{
    ucs_status_t status = ucp_channel_send(request);

    if (status != UCS_ERR_NO_RESOURCE && ucp_channel_state(request->ep)->sending == request) {
        ucp_channel_state(request->ep)->sending = NULL;
    }
    return status;
}

/*
 * Ends a send whose data the GPU has failed to copy. A peer that awaits the data is told. Only a
 * message that it cannot drop half way, or a gap in a stream, fails the endpoint.
 */
static __attribute__((cold)) ucs_status_t ucp_channel_abort_send(ucp_request_t *request,
                                                                 ucs_status_t status)
{
    const ucp_outgoing_t *out = &request->out;

    if (out->id != UCP_WIRE_DATA && !out->is_started && request->data.offset == 0) {
        if (request->expects != 0) {
            ucp_request_stop_awaiting(request);
            ucp_request_unref(request, status);
        }
        return status;
    }
    if (out->id != UCP_WIRE_DATA && out->id != UCP_WIRE_PUT && out->id != UCP_WIRE_SIGNAL) {
        ucp_ep_fail(request->ep, status, "a copy from the GPU failed in the middle of a message");
        ucp_ep_forget_reason(request->ep);
        return status;
    }

    ucp_request_set_error(request, status);
    request->out.head.done =
        (ucp_wire_done_t){out->is_started ? 0 : out->head.data.request, status};
    ucp_channel_prepare(request, UCP_WIRE_ABORT, sizeof(ucp_wire_done_t), UCP_BODY_NONE);
    return ucp_request_run(request, ucp_channel_abort_step);
}

ucs_status_t ucp_channel_send_fragments(ucp_request_t *request,
                                        ssize_t (*send)(ucp_request_t *request, uint8_t id))
{
    ucp_ep_h ep = request->ep;
    ucp_channel_state_t *channel = ucp_channel_state(ep);

    do {
        if (ucp_data_is_staged(&request->data) && ucp_channel_body_left(request) > 0) {
            ucs_status_t status = ucp_request_stage_out(request);
            if (status != UCS_OK) {
                return status == UCS_ERR_NO_RESOURCE ? status
                                                     : ucp_channel_abort_send(request, status);
            }
        }

        ssize_t length = send(request, request->out.is_started ? UCP_WIRE_BODY : request->out.id);
        if (length < 0) {
            return (ucs_status_t)length;
        }
        if (length == 0) {
            ucp_ep_fail(ep, UCS_ERR_IO_ERROR, "a %s packed nothing at offset %zu of %zu",
                        request->data.kind == UCP_DATATYPE_GENERIC ? "generic datatype" : "copy",
                        request->data.offset, request->data.length);
            return UCS_ERR_IO_ERROR;
        }
        request->out.is_started = true;
        channel->sending = request;
    } while (ucp_channel_body_left(request) > 0);

    channel->sending = NULL;
    if (ucp_data_is_staged(&request->data) && request->out.body != UCP_BODY_NONE) {
        ucp_stage_free(&request->data); /* now, since the request may have an answer to wait for */
    }
    return UCS_OK;
}

ucs_status_t ucp_channel_send(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    size_t max_copy = ep->config->model.ordered.am.max_copy;
    size_t prefix = ucp_channel_prefix_length(request);

    if (!ucp_channel_is_ready(ep) ||
        ucs_unlikely((ucp_channel_state(ep)->sending ?: request) != request)) {
        return UCS_ERR_NO_RESOURCE;
    }
    if (ucs_unlikely(prefix > max_copy)) {
        ucp_ep_fail(ep, UCS_ERR_EXCEEDS_LIMIT, "a header is larger than the lane's messages");
        return ep->status;
    }
    if (ucs_unlikely(request->flags & UCP_REQUEST_AT_ONCE) &&
        (prefix + ucp_channel_body_left(request) > max_copy ||
         request->data.kind == UCP_DATATYPE_GENERIC)) {
        return UCS_ERR_NO_RESOURCE;
    }
    return ep->channel->send(request);
}

bool ucp_channel_try_short(ucp_ep_h ep, ucp_wire_id_t id, const void *head, size_t length)
{
    const uint64_t *words = head;
    return length <= ep->config->model.ordered.am.max_short && ep->channel->fixed_lane != 0 &&
           uct_ep_am_short(ep->lanes[UCP_LANE_ORDERED], id, words[0], words + 1,
                           length - sizeof(*words)) == UCS_OK;
}

void ucp_channel_reply(ucp_ep_h ep, ucp_wire_id_t id, const void *head, size_t length)
{
    if (!ucp_ep_is_open(ep)) {
        return;
    }
    ucp_ep_note_work(ep);
    if (ucs_list_is_empty(&ep->replies) && ucp_channel_try_short(ep, id, head, length)) {
        return;
    }

    ucp_request_t *request = ucp_request_get_internal(ep, NULL, NULL);
    if (request != NULL) {
        memcpy(&request->out.head, head, length);
        ucp_channel_prepare(request, id, length, UCP_BODY_NONE);
        ucp_ep_post(ep, &ep->replies, request, ucp_channel_send);
        ucp_request_unref(request, UCS_OK);
    }
}

void ucp_channel_reply_done(ucp_ep_h ep, uint64_t peer_request, ucs_status_t status)
{
    ucp_wire_done_t done = {peer_request, status};
    ucp_channel_reply(ep, UCP_WIRE_DONE, &done, sizeof(done));
}

ucs_status_t ucp_round_trip_step(ucp_request_t *request)
{
    ucs_status_t status = ucp_request_await(request, UCS_BIT(UCP_WIRE_DONE));
    request->out.head.word = request->id;
    ucp_channel_prepare(request, UCP_WIRE_FLUSH, sizeof(uint64_t), UCP_BODY_NONE);
    return status == UCS_OK ? ucp_request_run(request, ucp_channel_send) : status;
}

void ucp_channel_round_trip(ucp_ep_h ep, ucp_send_nbx_callback_t callback, void *arg)
{
    ucp_request_t *request = ucp_request_get_internal(ep, callback, arg);
    if (request != NULL) {
        ucp_ep_post(ep, &ep->replies, request, ucp_round_trip_step);
        ucp_request_unref(request, UCS_OK);
    }
}
