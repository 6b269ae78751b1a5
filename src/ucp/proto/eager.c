/* The eager protocols: the data leaves at once, whether or not a receive is posted. */
#include <ucp/proto/rndv.h>

static ucs_status_t ucp_eager_short_start(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;

    /* The channel may have become a replay one while the send waited for room. */
    if (ucs_unlikely(ep->channel->fixed_lane == 0)) {
        return ucp_request_run(request, ucp_protocol(request, UCP_PROTO_COPY)->start);
    }
    ucs_status_t status =
        uct_ep_am_short(ep->lanes[UCP_LANE_ORDERED], request->out.id, request->out.head.word,
                        request->data.buffer, request->data.length);
    if (status == UCS_OK) {
        ucp_protocol_count(request, UCP_PROTO_SHORT, false);
    }
    return status;
}

static ucs_status_t ucp_eager_copy_start(ucp_request_t *request)
{
    size_t room = request->ep->config->model.ordered.am.max_copy - UCP_WIRE_SINGLE_SIZE;

    ucp_protocol_count(request, ucp_send(request)->proto, false);

    /* A synchronous send needs an acknowledgement, so its data goes inside an RTS. */
    if (ucp_send(request)->operation == UCP_OPERATION_SEND_SYNC) {
        return ucp_rndv_start(request);
    }

    /* Unless the length is stated, the receiver takes one message for all of the data. */
    if (ucp_wire_pad(request->out.header_length) + request->data.length > room ||
        ucp_data_may_pack_less(&request->data)) {
        request->out.id = request->out.id == UCP_WIRE_TAG ? UCP_WIRE_TAG_LONG : UCP_WIRE_AM_LONG;
        request->out.head.message.length = request->data.length;
        request->out.head_length = UCP_WIRE_LONG_SIZE;
    }
    return ucp_request_run(request, ucp_channel_send);
}

static ucs_status_t ucp_eager_zcopy_start(ucp_request_t *request)
{
    request->out.body = UCP_BODY_ZCOPY;
    return ucp_eager_copy_start(request);
}

const ucp_protocol_t ucp_eager_short = {.start = ucp_eager_short_start};
const ucp_protocol_t ucp_eager_copy = {.start = ucp_eager_copy_start};
const ucp_protocol_t ucp_eager_zcopy = {.start = ucp_eager_zcopy_start};
