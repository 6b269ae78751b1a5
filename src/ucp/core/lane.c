#include <ucp/core/lane.h>

#include <ucp/core/backlog.h>

ucs_status_t ucp_lane_open(ucp_ep_h ep, ucp_lane_t lane, ucp_ep_h receiver)
{
    const ucp_address_entry_t *entry = ep->peer->entries;
    for (ucp_lane_t before = 0; before < lane; before++) {
        entry = UCS_PTR_BYTE_OFFSET(entry, ucp_address_entry_size(entry));
    }

    const uint64_t fields = UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_USER_DATA |
                            UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR;
    const uct_ep_params_t params = {.field_mask = fields,
                                    .iface = ucp_ep_iface(ep, lane)->handle,
                                    .user_data = receiver,
                                    .dev_addr = (const uct_device_addr_t *)entry->bytes,
                                    .iface_addr = ucp_address_entry_iface(entry)};
    uint64_t key = ep->peer->key + (lane != UCP_LANE_ORDERED ? UCP_WIRE_KEY_SIDE : 0);
    ucs_status_t status =
        lane == UCP_LANE_ORDERED ? uct_ext_iface_enable_progress(params.iface) : UCS_OK;
    return status ?: uct_ext_ep_create(&params, key, &ep->lanes[lane]);
}

ucp_lanes_t ucp_lanes_alive(const ucp_ep_t *ep, ucp_lanes_t lanes)
{
    ucp_for_each_lane (lane, lanes) {
        if (ucp_lane_status(ep, lane) != UCS_OK) {
            lanes &= ~UCS_BIT(lane);
        }
    }
    return ucp_ep_has_failed(ep) ? 0 : lanes & ~ep->lost_lanes;
}

uct_ep_h ucp_lane_get(ucp_ep_h ep, ucp_lane_t lane)
{
    if (ucp_lanes_alive(ep, UCS_BIT(lane)) == 0) {
        return NULL;
    }
    if (ep->lanes[lane] == NULL && ucp_lane_open(ep, lane, ep) != UCS_OK) {
        ep->lost_lanes |= UCS_BIT(lane);
    }
    return ep->lanes[lane];
}

ucs_status_t ucp_lane_error(const ucp_ep_t *ep, ucp_lane_t lane)
{
    return ep->status ?: ucp_lane_status(ep, lane) ?: UCS_ERR_UNREACHABLE;
}

void ucp_lane_fail_ep(ucp_ep_h ep, uct_ep_h uct_ep)
{
    if (ep->flags & UCP_EP_PAUSED) {
        ucp_backlog_keep_failure(ep, uct_ep);
    } else {
        ucp_ep_fail(ep, uct_ext_ep_status(uct_ep), "%s", uct_ext_ep_query(uct_ep).reason);
    }
}

void ucp_lanes_close(ucp_ep_h ep)
{
    for (ucp_lane_t lane = 0; lane < UCP_MAX_LANES; lane++) {
        uct_ep_h uct_ep = ep->lanes[lane];
        if (uct_ep != NULL) {
            ep->lanes[lane] = NULL;
            uct_ep_destroy(uct_ep);
        }
    }
}
