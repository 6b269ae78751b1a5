/*
 * The lanes to a peer, chosen once from the two addresses, and the protocols that follow from them.
 * Endpoints with equal lanes share one route, which lives as long as its worker.
 */
#ifndef UCP_ROUTE_H
#define UCP_ROUTE_H

#include <ucp/wireup/address.h>

typedef enum {
    UCP_LANE_ORDERED, /* every message, and so matching and control */
    UCP_LANE_BULK,    /* puts and gets, by offset; may be the ordered lane again, or missing */
    UCP_LANE_COUNT
} ucp_lane_t;

#define UCP_NO_RESOURCE UINT8_MAX

/* All that a route depends on. Compared as bytes. */
typedef struct {
    struct {
        float latency; /* these three are the peer's */
        float bandwidth;
        uint32_t max_copy;
        uint8_t resource; /* ours, or UCP_NO_RESOURCE */
        uint8_t peer_md;
        uint16_t unused;
    } lanes[UCP_LANE_COUNT];
    uint8_t bulk_is_ordered;
    uint8_t is_same_host;
    uint8_t is_loopback;
    uint8_t unused;
} ucp_route_key_t;

typedef struct ucp_route {
    struct ucp_route *next;
    ucp_route_key_t key;
    uct_base_iface_t *ifaces[UCP_LANE_COUNT]; /* NULL for a missing lane */
    size_t short_limit;                       /* sends below this size are UCP_PROTO_SHORT */
    ucp_model_t model;
    ucp_proto_table_t tables[UCP_OPERATION_COUNT][UCP_BUFFER_KINDS];
} ucp_route_t;

/* A route, and the entries of the peer's address that its lanes lead to. */
typedef struct {
    const ucp_route_t *route;
    const ucp_address_entry_t *entries[UCP_LANE_COUNT];
} ucp_lanes_t;

/*
 * Both sides come to the same ordered lane if they know the same addresses. A side that the peer
 * has reached first is told instead: from the peer's resource `theirs`, on our interface `ours`
 * (NULL to choose). Logs a failure.
 */
ucs_status_t ucp_route_select(ucp_worker_h worker, const ucp_peer_address_t *peer,
                              const uct_base_iface_t *ours, uint64_t theirs, ucp_lanes_t *lanes);

/* The tables for the operations that the context has asked for, each line behind a prefix. */
void ucp_route_print(ucp_worker_h worker, const ucp_route_t *route, const char *prefix,
                     FILE *stream);

/* "transport/device". Returns the buffer. */
#define UCP_LANE_NAME_MAX (UCT_TL_NAME_MAX + UCT_DEVICE_NAME_MAX)
const char *ucp_route_lane_name(ucp_worker_h worker, const ucp_route_t *route, ucp_lane_t lane,
                                char name[UCP_LANE_NAME_MAX]);

#endif
