#include <ucp/core/lane.h>

ucs_status_t ucp_lanes_init(ucp_ep_h ep, const ucp_peer_address_t *peer, uint64_t key,
                            uct_iface_h ours, uint64_t theirs)
{
    const ucp_address_entry_t *entries[UCP_MAX_LANES];
    const ucp_lane_config_t *config;
    size_t size = sizeof(ucp_ep_peer_t);

    ucs_status_t status = ucp_lanes_choose(ep->worker, peer, ours, theirs, &config, entries);
    if (status != UCS_OK) {
        return status;
    }
    for (ucp_lane_t lane = 0; lane < config->key.lane_count; lane++) {
        size += ucp_address_entry_size(entries[lane]);
    }
    ucp_ep_peer_t *kept = realloc(ep->peer, size);
    if (kept == NULL) {
        return ucs_no_memory("an endpoint");
    }

    *kept = (ucp_ep_peer_t){key, peer->head->context_id, peer->head->window, false};
    void *end = kept->entries;
    for (ucp_lane_t lane = 0; lane < config->key.lane_count; lane++) {
        end = mempcpy(end, entries[lane], ucp_address_entry_size(entries[lane]));
        uct_ext_iface_admit(config->ifaces[lane]->handle, ucp_address_entry_iface(entries[lane]));
    }
    ep->peer = kept;
    ep->config = config;
    return UCS_OK;
}

ucs_status_t ucp_lane_open(ucp_ep_h ep, ucp_lane_t lane, ucp_ep_h receiver)
{
    const ucp_address_entry_t *entry = ep->peer->entries;
    for (ucp_lane_t before = 0; before < lane; before++) {
        entry = UCS_PTR_BYTE_OFFSET(entry, ucp_address_entry_size(entry));
    }

    const uct_ep_params_t params = {.field_mask =
                                        UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_USER_DATA |
                                        UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR,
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
        if (ep->lanes[lane] != NULL && uct_ext_ep_status(ep->lanes[lane]) != UCS_OK) {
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
    uct_ep_h uct_ep = ep->lanes[lane];
    return ep->status ?: (uct_ep != NULL ? uct_ext_ep_status(uct_ep) : UCS_OK) ?: UCS_ERR_UNREACHABLE;
}

void ucp_lane_fail_ep(ucp_ep_h ep, uct_ep_h uct_ep)
{
    ucp_ep_fail(ep, uct_ext_ep_status(uct_ep), "%s", uct_ext_ep_query(uct_ep).reason);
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
