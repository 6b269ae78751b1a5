/* The channel on a lane whose messages have a limited size: a ring, or a NIC's receive buffers. */
#include <ucp/channel/state.h>

/* If a lane's short sends take a whole fragment, its own copy is used, as it is the fastest. */
ssize_t ucp_packets_send_fragment(ucp_request_t *request, uint8_t id)
{
    ucp_ep_h ep = request->ep;
    const ucp_lane_limits_t *limits = &ep->config->model.ordered.am;
    size_t left = ucp_channel_body_left(request);

    if (left == 0 || limits->max_short < limits->max_copy || !ucp_data_is_plain(&request->data)) {
        return uct_ep_am_bcopy(ep->lanes[UCP_LANE_ORDERED], id, ucp_channel_pack, request, 0);
    }

    void *prefix = ucp_channel_buffer(ep);
    size_t used = ucp_channel_pack_prefix(prefix, request);
    size_t length = ucs_min(left, ucp_channel_room(request, used));
    uct_iov_t iov[] = {{.buffer = prefix, .length = used, .count = 1},
                       {.buffer = ucp_data_here(&request->data), .length = length, .count = 1}};
    ucs_status_t status = uct_ep_am_short_iov(ep->lanes[UCP_LANE_ORDERED], id, iov, 2);
    if (status != UCS_OK) {
        return status;
    }
    request->data.offset += length;
    return used + length;
}

/* A message with no data is a short send, which needs less room on a ring, and no DMA read. */
static ucs_status_t ucp_packets_send(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    const ucp_outgoing_t *out = &request->out;
    size_t length = ucp_channel_prefix_length(request);
    const uint64_t *words = &out->head.word;

    if (out->is_started || out->header_length > 0 || ucp_channel_body_left(request) > 0 ||
        length > ep->config->model.ordered.am.max_short) {
        return ucp_channel_send_fragments(request, ucp_packets_send_fragment);
    }
    if (out->rkeys_length > 0) {
        words = ucp_channel_buffer(ep);
        ucp_channel_pack_prefix(ucp_channel_buffer(ep), request);
    }
    return uct_ep_am_short(ep->lanes[UCP_LANE_ORDERED], out->id, words[0], words + 1,
                           length - sizeof(*words));
}

ucs_status_t ucp_packets_flush(ucp_request_t *request)
{
    uct_ep_h lane = request->ep->lanes[UCP_LANE_ORDERED];
    return lane == NULL ? UCS_OK
                        : ucp_request_ref_if_posted(request, uct_ep_flush(lane, 0, &request->refs));
}

bool ucp_packets_is_flushed(const ucp_ep_t *ep)
{
    uct_ep_h lane = ep->lanes[UCP_LANE_ORDERED];
    return lane == NULL || uct_ep_flush(lane, 0, NULL) == UCS_OK;
}

const ucp_channel_t ucp_packet_channel = {.send = ucp_packets_send,
                                          .flush = ucp_packets_flush,
                                          .is_flushed = ucp_packets_is_flushed,
                                          .fixed_lane = UCS_BIT(UCP_LANE_ORDERED)};
