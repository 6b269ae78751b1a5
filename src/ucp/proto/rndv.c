/* What the rendezvous protocols share: the RTS, the RTR and the DONE. */
#include <ucp/proto/rndv.h>

#include <stdlib.h>

const ucp_adapt_t *ucp_rndv_adapt(const ucp_ep_t *ep)
{
    return ucp_rndv_ep(ep) != NULL ? &ucp_rndv_ep(ep)->adapt : NULL;
}

static ucs_status_t ucp_rndv_undo(ucp_request_t *request, ucs_status_t status)
{
    if (request->kind == UCP_REQUEST_SEND) {
        ucp_rndv_gpu_revoke(request);
    }
    ucp_transfer_release(request);
    free(ucp_send(request)->header_copy);
    if (ucp_rndv(request)->is_timed) {
        ucp_adapt_end(&ucp_rndv_ep(request->ep)->adapt, request->data.length);
    }
    return status;
}

static void ucp_rndv_init(ucp_request_t *request)
{
    ucp_rndv(request)->is_timed = false;
    request->transfer.registered = 0;
    request->undo = ucp_rndv_undo;
}

/* An rkey is for a device, so the peer may use it on any rail that ends at that device. */
static bool ucp_rndv_connect(ucp_request_t *request)
{
    const ucp_lane_config_key_t *key = &request->ep->config->key;
    ucp_lanes_t exposed = request->transfer.lanes;

    ucp_for_each_lane (lane, key->gpu_rail != 0 ? request->transfer.lanes : 0) {
        ucp_for_each_lane (other, ucp_lanes_alive(request->ep, key->rails)) {
            exposed |= key->lanes[other].resource == key->lanes[lane].resource ? UCS_BIT(other) : 0;
        }
    }
    ucs_status_t status = ucp_lanes_connect(request->ep, &exposed, false);
    request->transfer.lanes &= exposed;
    return status == UCS_OK;
}

bool ucp_rndv_expose(ucp_request_t *request, unsigned access, ucp_wire_buffer_t *buffer)
{
    ucp_outgoing_t *out = &request->out;
    size_t room = request->ep->config->model.ordered.am.max_copy - out->head_length -
                  ucp_wire_pad(out->header_length);

    if (!ucp_rndv_connect(request)) {
        return false;
    }
    if (ucp_send(request)->proto == UCP_PROTO_RNDV_GPU && sizeof(uct_accel_key_t) <= room) {
        /* The key takes the place of the rails' rkeys. */
        _Static_assert(sizeof(uct_accel_key_t) <= sizeof(request->transfer.keys), "the key fits");
        memcpy(request->transfer.keys, &ucp_rndv(request)->key, sizeof(uct_accel_key_t));
        out->rkeys_length = sizeof(uct_accel_key_t);
    } else if (ucp_transfer_register(request, access) &&
               ucp_wire_pad(ucp_transfer_rkeys_length(request)) <= room) {
        out->rkeys_length = ucp_transfer_rkeys_length(request);
    } else if (ucp_proto_is_rndv(ucp_send(request)->proto)) {
        ucp_send(request)->proto = UCP_PROTO_RNDV_MESSAGE;
    }
    *buffer =
        (ucp_wire_buffer_t){.address = out->rkeys_length > 0 ? (uintptr_t)request->data.buffer : 0,
                            .rkeys_length = out->rkeys_length,
                            .protocol = ucp_send(request)->proto};
    return true;
}

static ucs_status_t ucp_rndv_rts_step(ucp_request_t *request)
{
    const unsigned access = UCT_MD_MEM_ACCESS_LOCAL_READ | UCT_MD_MEM_ACCESS_REMOTE_GET;
    ucp_wire_rts_t *rts = &request->out.head.message.rts;

    if (!ucp_rndv_expose(request, access, &rts->buffer)) {
        return UCS_ERR_NO_RESOURCE;
    }
    ucs_status_t status =
        ucp_request_await(request, UCS_BIT(UCP_WIRE_RTR) | UCS_BIT(UCP_WIRE_DONE));
    rts->request = request->id;
    rts->length = request->data.length;
    return status ?: ucp_request_run(request, ucp_channel_send);
}

ucs_status_t ucp_rndv_start(ucp_request_t *request)
{
    ucp_send_t *send = ucp_send(request);
    bool has_data = !ucp_proto_is_rndv(send->proto);

    /* A receiver that adapts takes BOTH as an offer of that, of GET and of MESSAGE. */
    if (!has_data && ucp_rndv_adapts(request) &&
        request->data.memory_type == UCS_MEMORY_TYPE_HOST) {
        send->proto = UCP_PROTO_RNDV_BOTH;
    }
    if (send->proto != UCP_PROTO_RNDV_GPU) {
        ucp_rndv(request)->key.grant = 0;
    }
    ucp_rndv_init(request);
    request->transfer.lanes =
        has_data || send->proto == UCP_PROTO_RNDV_MESSAGE || send->proto == UCP_PROTO_RNDV_GPU
            ? 0
            : ucp_transfer_choose(request, UINT8_MAX, true);
    request->out.id = request->out.id == UCP_WIRE_AM ? UCP_WIRE_AM_RTS
                      : send->is_buffered            ? UCP_WIRE_TAG_BUFFERED_RTS
                                                     : UCP_WIRE_TAG_RTS;
    request->out.head_length = UCP_WIRE_RTS_SIZE;
    request->out.body = has_data ? request->out.body : UCP_BODY_NONE;
    return ucp_request_run(request, ucp_rndv_rts_step);
}

ucs_status_t ucp_rndv_send_rtr(ucp_request_t *request, uint32_t expects)
{
    ucs_status_t status = ucp_request_await(request, expects);

    request->out.head.rtr.request = ucp_rndv(request)->peer_request;
    request->out.head.rtr.reply_to = request->id;
    request->data.offset = 0;
    return status ?: ucp_request_run(request, ucp_channel_send);
}

ucs_status_t ucp_rndv_done_step(ucp_request_t *request)
{
    ucp_channel_prepare_done(request, ucp_rndv(request)->peer_request, UCS_OK);
    return ucp_request_run(request, ucp_channel_send);
}

ucs_status_t ucp_rndv_sequel_step(ucp_request_t *request)
{
    bool is_sender = request->kind == UCP_REQUEST_SEND;

    if (!is_sender && ucp_rndv_is_revoked(request->ep)) {
        return request->ep->status;
    }
    if (request->transfer.comp.status != UCS_OK) {
        return ucp_request_run(request,
                               is_sender ? ucp_rndv_data_step : ucp_rndv_ask_for_data_step);
    }
    ucp_protocol_count(request, ucp_send(request)->proto, false);
    return ucp_request_run(request, ucp_rndv_done_step);
}

bool ucp_rndv_check(ucp_ep_h ep, const ucp_wire_rts_t *rts, size_t available)
{
    ucp_proto_t proto = rts->buffer.protocol;

    if (proto >= UCP_PROTO_COUNT ||
        (!ucp_proto_is_rndv(proto) && ucp_proto_kind(proto) != UCP_KIND_EAGER) ||
        (proto == UCP_PROTO_RNDV_GPU && rts->buffer.rkeys_length != sizeof(uct_accel_key_t)) ||
        ucp_rndv_tail_length(rts) > available) {
        ucp_ep_fail_protocol(ep, "a malformed RTS");
        return false;
    }
    return true;
}

ucp_recv_desc_t *ucp_rndv_keep(ucp_ep_h ep, const ucp_wire_rts_t *rts, const char *tail)
{
    ucp_recv_desc_t *desc = ucp_desc_alloc(ep, sizeof(*rts) + ucp_rndv_tail_length(rts), 1);
    if (desc != NULL) {
        desc->flags |= UCP_DESC_RTS;
        desc->length = rts->length;
        ucs_copy_small(mempcpy(desc->data, rts, sizeof(*rts)), tail, ucp_rndv_tail_length(rts));
    }
    return desc;
}

void ucp_rndv_receive(ucp_ep_h ep, ucp_request_t *request, const ucp_wire_rts_t *rts,
                      const char *tail)
{
    ucp_proto_t proto = rts->buffer.protocol;

    ucp_request_attach(request, ep);
    if (ucp_ep_has_failed(ep)) {
        ucp_request_set_error(request, ep->status);
        return;
    }

    *ucp_rndv(request) = (ucp_rndv_t){.send.proto = proto, .peer_request = rts->request};
    ucp_rndv_init(request);
    if (request->refs.status == UCS_OK) {
        request->data.length = rts->length;
        if (!ucp_proto_is_rndv(proto)) {
            ucp_request_set_error(request, ucp_request_unpack(request, tail, rts->length, 0));
        }
    }
    if (request->refs.status != UCS_OK || !ucp_proto_is_rndv(proto) || rts->length == 0) {
        ucp_rndv_post(request, ucp_rndv_done_step);
        return;
    }

    if (proto == UCP_PROTO_RNDV_GPU) {
        memcpy(&ucp_rndv(request)->key, tail, sizeof(uct_accel_key_t));
        request->transfer.address = rts->buffer.address;
        request->transfer.lanes = 0;
    } else {
        request->transfer.lanes = ucp_transfer_choose(
            request, ucp_transfer_set_target(request, &rts->buffer, tail), true);
    }
    ucp_protocol(request, proto)->on_rts(request);
}

void ucp_rndv_answer_rtr(ucp_request_t *request, const ucp_wire_rtr_t *rtr, ucp_step_t step)
{
    ucp_request_stop_awaiting(request);
    ucp_rndv(request)->peer_request = rtr->reply_to;
    ucp_rndv_post(request, step);
    ucp_request_unref(request, UCS_OK);
}

static void ucp_rndv_on_rtr(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    const ucp_wire_rtr_t *rtr = &head->rtr;
    ucp_proto_t proto = rtr->buffer.protocol;

    ucp_request_t *request = ucp_ep_find_awaiting(ep, rtr->request, UCP_WIRE_RTR);
    if (request == NULL) {
        return;
    }
    request->flags &= ~UCP_REQUEST_CANCELABLE;
    if (!ucp_proto_is_rndv(ucp_send(request)->proto) || proto >= UCP_PROTO_COUNT ||
        !ucp_proto_is_rndv(proto) || ucp_protocol(request, proto)->on_rtr == NULL ||
        rtr->buffer.rkeys_length > payload.length) {
        ucp_ep_fail_protocol(ep, "an RTR that does not fit its RTS");
        return;
    }
    ucp_protocol(request, proto)->on_rtr(request, rtr, payload.bytes);
}

static void ucp_rndv_on_disconnect(ucp_ep_h ep)
{
    ucp_ep_free_state(ep, UCP_SLOT_RNDV);
}

const ucp_feature_t ucp_rndv_feature = {
    .messages = UCP_MESSAGES(
        {UCP_WIRE_RTR, ucp_rndv_on_rtr, .head_length = sizeof(ucp_wire_rtr_t)},
        {UCP_WIRE_PART, ucp_rndv_on_part, sizeof(ucp_wire_part_t), .lanes = UCP_ON_BYTE_STREAMS}),
    .on_ep = {[UCP_EP_ON_DISCONNECT] = ucp_rndv_on_disconnect}};
