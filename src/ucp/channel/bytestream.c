/* The channel on a byte stream, such as tcp: one transport call sends a message of any length. */
#include <ucp/channel/state.h>

/* The transport copies a message's header, so a packed fragment is sent as a header. */
static ssize_t ucp_bytestream_send_fragment(ucp_request_t *request, uint8_t id)
{
    uct_ep_h lane = request->ep->lanes[UCP_LANE_ORDERED];
    void *fragment = ucp_channel_buffer(request->ep);
    ucp_data_t before = request->data;

    if (uct_ext_ep_is_blocked(lane)) {
        return UCS_ERR_NO_RESOURCE; /* the send would be refused, so do not pack for it */
    }
    size_t length = ucp_channel_pack(fragment, request);
    ucs_status_t status = ucp_request_ref_if_posted(
        request, uct_ext_ep_send(lane, id, fragment, length, NULL, 0, &request->refs));
    if (status != UCS_OK) {
        request->data = before;
        return status;
    }
    return length;
}

static ucs_status_t ucp_bytestream_send(ucp_request_t *request)
{
    const ucp_outgoing_t *out = &request->out;
    size_t left = ucp_channel_body_left(request);

    if (ucs_unlikely(request->flags & UCP_REQUEST_AT_ONCE)) {
        return ucp_channel_send_fragments(request, ucp_packets_send_fragment);
    }
    if (left > 0 && (out->body != UCP_BODY_ZCOPY || !ucp_data_is_plain(&request->data))) {
        return ucp_channel_send_fragments(request, ucp_bytestream_send_fragment);
    }

    void *prefix = ucp_channel_buffer(request->ep);
    return ucp_request_ref_if_posted(
        request, uct_ext_ep_send(request->ep->lanes[out->lane], out->id, prefix,
                                 ucp_channel_pack_prefix(prefix, request),
                                 ucp_data_here(&request->data), left, &request->refs));
}

const ucp_channel_t ucp_bytestream_channel = {.send = ucp_bytestream_send,
                                              .flush = ucp_packets_flush,
                                              .is_flushed = ucp_packets_is_flushed,
                                              .fixed_lane = UCS_BIT(UCP_LANE_ORDERED),
                                              .is_zcopy = true};
