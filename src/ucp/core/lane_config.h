/*
 * A lane configuration: the lanes to a peer, chosen once from the two addresses, and the protocols
 * that follow from them. Endpoints with equal lanes share one, which lives as long as its worker.
 *
 * A lane is one of our interfaces and one of the peer's. It may have several roles:
 *
 *   ordered   lane 0 carries every message, and so matching and control
 *   standby   could take the ordered lane's place, if that is lost
 *   rail      takes a stripe of large transfers: by puts and gets, or else as messages
 *   GPU rail  joins the NICs that are nearest to the two workers' GPUs
 *   atomic    leads to the NIC that does the peer's atomics; a spare does so from another device
 */
#pragma once

#include <ucp/context/context.h>

#define UCP_LANE_NAME_MAX (UCT_TL_NAME_MAX + UCT_DEVICE_NAME_MAX)

/* An open interface. */
typedef struct {
    uct_iface_h handle;
    uct_md_h md;
    const uct_md_info_t *md_info;
    uct_iface_info_t info;
    char name[UCP_LANE_NAME_MAX]; /* "transport/device" */
} ucp_iface_t;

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

/* Everything that a configuration depends on. Keys are compared as bytes. */
typedef struct {
    ucp_lane_key_t lanes[UCP_MAX_LANES];
    uint8_t lane_count;
    ucp_lane_t bulk; /* the best rail for puts and gets; UCP_NO_LANE if the rails have none */
    ucp_lane_t atomic;
    ucp_lanes_t message_lanes; /* the ordered lane and the standby lanes */
    ucp_lanes_t rails;
    uint8_t is_same_host;
    uint8_t is_loopback;
    ucp_lanes_t gpu_rail; /* the GPU rail, if it shares its devices with other rails; or 0 */
} ucp_lane_config_key_t;

typedef ucp_proto_table_t ucp_proto_tables_t[UCP_PATTERN_COUNT][UCP_OPERATION_COUNT]
                                            [UCP_BUFFER_KINDS];

typedef struct ucp_lane_config {
    struct ucp_lane_config *next;
    ucp_lane_config_key_t key;
    const ucp_iface_t *ifaces[UCP_MAX_LANES];
    uint32_t short_limit;     /* sends below this size are UCP_PROTO_SHORT */
    uint32_t short_put_limit; /* puts below this size are UCP_PROTO_RMA_SHORT on lane 0 */
    size_t message_put_limit; /* puts below this size are UCP_PROTO_RMA_MESSAGE */
    size_t buffered_limit;    /* sends below this size must not wait for a receive to be posted */
    ucp_model_t model;

    /*
     * The protocol tables of each memory type, or NULL. A table is built when it is first needed.
     */
    ucp_proto_tables_t *tables[UCS_MEMORY_TYPE_LAST];
} ucp_lane_config_t;

void ucp_lane_configs_free(ucp_worker_h worker);

/* Warns if the lanes lead to another host without RDMA, though the settings allow it. */
void ucp_lane_config_check_rdma(ucp_worker_h worker, const ucp_peer_address_t *peer,
                                const ucp_lane_config_t *config);
