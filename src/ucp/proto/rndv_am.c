/*
 * Rendezvous by message: the receiver sends an RTR, and the sender answers with DATA. Where the
 * rails are byte streams, it answers with a PART on each of them instead.
 */
#include <ucp/proto/rndv.h>

ucs_status_t ucp_rndv_ask_for_data_step(ucp_request_t *request)
{
    ucp_wire_buffer_t *buffer = &request->out.head.rtr.buffer;

    *buffer = (ucp_wire_buffer_t){.takes_parts = ucp_data_is_plain(&request->data),
                                  .protocol = UCP_PROTO_RNDV_MESSAGE};
    ucp_transfer_release(request);
    ucp_channel_prepare(request, UCP_WIRE_RTR, sizeof(ucp_wire_rtr_t), UCP_BODY_NONE);
    return ucp_rndv_send_rtr(request, UCS_BIT(UCP_WIRE_DATA) |
                                          (buffer->takes_parts ? UCS_BIT(UCP_WIRE_PART) : 0));
}

static void ucp_rndv_am_on_rts(ucp_request_t *request)
{
    ucp_rndv_post(request, ucp_rndv_ask_for_data_step);
}

ucs_status_t ucp_rndv_data_step(ucp_request_t *request)
{
    ucp_protocol_count(request, UCP_PROTO_RNDV_MESSAGE, false);
    request->data.offset = 0;
    ucp_channel_prepare_data(request, ucp_rndv(request)->peer_request);
    return ucp_request_run(request, ucp_channel_send);
}

static void ucp_rndv_write_part(ucp_request_t *part, const ucp_request_t *whole, size_t offset)
{
    part->out.head.part =
        (ucp_wire_part_t){{ucp_rndv(whole)->peer_request, part->data.length}, offset, part->id};
    ucp_channel_prepare(part, UCP_WIRE_PART, sizeof(ucp_wire_part_t), UCP_BODY_ZCOPY);
}

static ucs_status_t ucp_rndv_parts_step(ucp_request_t *request)
{
    return ucp_transfer_send_parts(request, ucp_rndv_write_part);
}

static void ucp_rndv_am_on_rtr(ucp_request_t *request, const ucp_wire_rtr_t *rtr, const char *rkeys)
{
    if (rtr->buffer.takes_parts && ucp_transfer_is_by_parts(request->ep) &&
        (request->transfer.lanes = ucp_transfer_choose(request, UINT8_MAX, true)) >
            UCS_BIT(UCP_LANE_ORDERED)) {
        ucp_protocol_count(request, UCP_PROTO_RNDV_MESSAGE, false);
        ucp_rndv_answer_rtr(request, rtr, ucp_rndv_parts_step);
    } else {
        ucp_rndv_answer_rtr(request, rtr, ucp_rndv_data_step);
    }
}

/* Acknowledges a part. The receive completes only after that has left, since the program may not
 * call progress again. */
static void ucp_rndv_on_part_received(void *handle, ucs_status_t status, void *arg)
{
    ucp_request_t *whole = arg, *answer = status == UCS_OK ? ucp_request_get_child(whole) : NULL;

    if (answer != NULL) {
        ucp_rndv(answer)->peer_request = ucp_rndv(ucp_request_of(handle))->peer_request;
        ucp_ep_post(whole->ep, &whole->ep->replies, answer, ucp_rndv_done_step);
        ucp_request_unref(answer, UCS_OK);
    } else {
        ucp_ep_fail(whole->ep, status ?: UCS_ERR_NO_MEMORY, "a part of a message was lost");
    }
    ucp_request_unref(whole, status);
}

/* Receives one rail's stripe. The whole receive's offset counts the bytes of the parts so far. */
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
        ucp_request_ref(whole);
    } else {
        ucp_request_stop_awaiting(whole);
    }
    ucp_rndv(part)->peer_request = head->part.reply_to;
    ucp_data_init_bytes(&part->data, (char *)whole->data.buffer + head->part.offset, length);
    ucp_channel_receive(ep, part, length, payload);
    ucp_request_unref(part, UCS_OK);
}

const ucp_protocol_t ucp_rndv_am = {ucp_rndv_start, ucp_rndv_am_on_rts, ucp_rndv_am_on_rtr};
