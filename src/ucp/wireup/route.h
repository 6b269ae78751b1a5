/*
 * The lanes to a peer, chosen once from the two addresses, and the protocols that follow from them.
 * Endpoints with equal lanes share one route, which lives as long as its worker.
 *
 * A lane is one of our interfaces and one of the peer's. It may have several roles:
 *
 *   ordered   lane 0 carries every message, and so matching and control
 *   path      could take the ordered lane's place, if that is lost; see failover.h
 *   rail      shares large transfers by offset: puts and gets, or else messages on byte streams
 *   atomic    leads to the NIC that does the peer's atomics; a spare does so from another device
 */
#ifndef UCP_ROUTE_H
#define UCP_ROUTE_H

#include <ucp/wireup/address.h>

#define UCP_LANE_ORDERED 0

typedef struct {
    float latency; /* these three are the peer's */
    float bandwidth;
    uint32_t max_copy;
    uint8_t resource;
    uint8_t peer_resource;
    uint8_t peer_md;
    uint8_t unused;
} ucp_lane_key_t;

/* All that a route depends on. Compared as bytes. */
typedef struct {
    ucp_lane_key_t lanes[UCP_MAX_LANES];
    uint8_t lane_count;
    ucp_lane_t bulk; /* the best rail for puts and gets; UCP_NO_LANE if the rails have none */
    ucp_lane_t atomic;
    ucp_lanes_t paths;
    ucp_lanes_t rails;
    uint8_t is_same_host;
    uint8_t is_loopback;
    uint8_t unused;
} ucp_route_key_t;

typedef struct ucp_route {
    struct ucp_route *next;
    ucp_route_key_t key;
    uct_base_iface_t *ifaces[UCP_MAX_LANES];
    size_t short_limit;     /* sends below this size are UCP_PROTO_SHORT */
    size_t short_put_limit; /* puts below this size are UCP_PROTO_RMA_SHORT, on the ordered lane */
    size_t message_put_limit; /* and below this one, UCP_PROTO_RMA_MESSAGE */
    size_t buffered_limit;    /* sends below this size must not wait for a receive to be posted */
    ucp_model_t model;

    /* Each is built when it is first needed; see proto/tables.h. */
    ucp_proto_table_t tables[UCP_PATTERN_COUNT][UCP_OPERATION_COUNT][UCP_BUFFER_KINDS];
} ucp_route_t;

/*
 * Both sides come to the same lanes if they know the same addresses. A side that the peer has
 * reached first is told its ordered lane instead: from the peer's resource `theirs`, on our
 * interface `ours` (NULL to choose). Gives the peer's entry for each lane. Logs a failure.
 */
ucs_status_t ucp_route_select(ucp_worker_h worker, const ucp_peer_address_t *peer,
                              const uct_base_iface_t *ours, uint64_t theirs,
                              const ucp_route_t **route_p,
                              const ucp_address_entry_t *entries[UCP_MAX_LANES]);

/* proto/tables.c: fills in the model and the limits of a route that has its key and interfaces. */
void ucp_route_build(ucp_worker_h worker, ucp_route_t *route);

/* "transport/device". Returns the buffer. */
#define UCP_LANE_NAME_MAX (UCT_TL_NAME_MAX + UCT_DEVICE_NAME_MAX)
const char *ucp_route_lane_name(ucp_worker_h worker, const ucp_route_t *route, ucp_lane_t lane,
                                char name[UCP_LANE_NAME_MAX]);

#endif
