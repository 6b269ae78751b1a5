/* An endpoint's lanes: opening each at its first use, greeting the peer on it, and losing it. */
#ifndef UCP_LANE_H
#define UCP_LANE_H

#include <ucp/core/ep.h>

/* Keeps what is needed to open each lane of the route later. */
ucs_status_t ucp_lanes_init(ucp_ep_h ep, const ucp_route_t *route,
                            const ucp_address_entry_t *const *entries);

/* What arrives on the lane goes to `receiver`. */
ucs_status_t ucp_lane_open(ucp_ep_h ep, ucp_lane_t lane, ucp_ep_h receiver);

/* Opens it at the first call. Returns NULL if it, or the endpoint, has failed. */
uct_ep_h ucp_lane_get(ucp_ep_h ep, ucp_lane_t lane);

/* Why ucp_lane_get() has returned NULL. */
ucs_status_t ucp_lane_error(const ucp_ep_t *ep, ucp_lane_t lane);

/* Those of the given lanes that are not known to have failed. */
ucp_lanes_t ucp_lanes_alive(const ucp_ep_t *ep, ucp_lanes_t lanes);

/*
 * Takes the lanes that have failed out of the set. Returns UCS_ERR_NO_RESOURCE until the others are
 * connected, and then UCS_OK. With `greet`, the peer's end of each then also takes messages.
 * Lanes that are much slower to connect than another in the set are taken out too, for this once.
 */
ucs_status_t ucp_lanes_connect(ucp_ep_h ep, ucp_lanes_t *lanes, bool greet);

ucp_wire_hello_t ucp_lane_hello(const ucp_ep_t *ep, ucp_lane_t lane);

/* Which of the endpoint's lanes this is. */
ucp_lane_t ucp_lane_of(const ucp_ep_t *ep, const uct_base_ep_t *uct_ep);

/* Fails the endpoint with the status and the words of a lane that has failed. */
void ucp_lane_fail_ep(ucp_ep_h ep, const uct_base_ep_t *uct_ep);

/* The error handler of every interface. */
ucs_status_t ucp_lane_on_failure(void *arg, uct_ep_h uct_ep, ucs_status_t status);

void ucp_lanes_close(ucp_ep_h ep);

#endif
