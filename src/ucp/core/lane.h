/* An endpoint's lanes: opening each at its first use, and knowing which have failed. */
#pragma once

#include <ucp/core/ep.h>

/* The two ends of a lane on which a peer's hello has arrived. */
typedef struct {
    uct_iface_h iface;
    uint32_t peer_resource;
} ucp_lane_ends_t;

/*
 * Chooses the lanes to a peer, and keeps what is needed to open them later. Both sides choose the
 * same lanes from the same addresses. `ordered` is NULL, or the ordered lane that the peer has
 * already opened. Logs a failure.
 */
ucs_status_t ucp_lanes_init(ucp_ep_h ep, const ucp_peer_address_t *peer, uint64_t key,
                            const ucp_lane_ends_t *ordered);

/* Opens a lane, whose arriving messages go to `receiver`. */
ucs_status_t ucp_lane_open(ucp_ep_h ep, ucp_lane_t lane, ucp_ep_h receiver);

/* Opens the lane at the first call. Returns NULL if the lane or the endpoint has failed. */
uct_ep_h ucp_lane_get(ucp_ep_h ep, ucp_lane_t lane);

/* The transport's failure on the lane, or UCS_OK. A lane that is not open has no failure. */
static inline ucs_status_t ucp_lane_status(const ucp_ep_t *ep, ucp_lane_t lane)
{
    return ep->lanes[lane] != NULL ? uct_ext_ep_status(ep->lanes[lane]) : UCS_OK;
}

/* Why ucp_lane_get() has returned NULL. */
ucs_status_t ucp_lane_error(const ucp_ep_t *ep, ucp_lane_t lane);

/* Passes on the status of a put or get. A lane that the system forbids, such as cma, is lost. */
static inline ucs_status_t ucp_lane_note_error(ucp_ep_h ep, ucp_lane_t lane, ucs_status_t status)
{
    ep->lost_lanes |= status == UCS_ERR_IO_ERROR ? UCS_BIT(lane) : 0;
    return status;
}

/* Returns those of the given lanes that are not known to have failed. */
ucp_lanes_t ucp_lanes_alive(const ucp_ep_t *ep, ucp_lanes_t lanes);

/* Finds the lane of a uct endpoint. The partner's lane in a loopback pair counts as ordered. */
UCS_INLINE ucp_lane_t ucp_lane_of(const ucp_ep_t *ep, uct_ep_h uct_ep)
{
    for (ucp_lane_t lane = 0; lane < UCP_MAX_LANES; lane++) {
        if (ep->lanes[lane] == uct_ep) {
            return lane;
        }
    }
    return UCP_LANE_ORDERED;
}

/* Fails the endpoint with the status and the reason of a lane that has failed. */
void ucp_lane_fail_ep(ucp_ep_h ep, uct_ep_h uct_ep);

void ucp_lanes_close(ucp_ep_h ep);
