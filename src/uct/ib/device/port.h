/*
 * A device's port as one interface uses it: its addresses, and address vectors to peers. The struct
 * is constant after init, except for the LID, which the interface's lock protects.
 */
#pragma once

#include <uct/base/iface.h>
#include <uct/ib/device/address.h>
#include <uct/ib/device/md.h>

/* The settings that say how a port is used. The first four may be UCS_UINT_AUTO. */
typedef struct {
    unsigned gid_index;
    unsigned pkey;
    unsigned sl;
    unsigned traffic_class;
    unsigned hop_limit;
    int path_mtu; /* enum ibv_mtu, or 0 for the port's */
} uct_ib_port_settings_t;

typedef struct {
    char name[UCT_DEVICE_NAME_MAX]; /* such as mlx5_0:1 */
    uct_ib_device_address_t addresses[UCT_IB_ROCE_ADDRESSES];
    uint8_t gid_indexes[UCT_IB_ROCE_ADDRESSES];
    uint8_t number;
    long numa_node; /* negative if unknown */
    uint16_t pkey_index;
    uint8_t sl;
    uint8_t traffic_class;
    uint8_t hop_limit;
    enum ibv_mtu mtu;
    size_t max_message;
    double bandwidth; /* of payload, in bytes per second */
    double latency;
} uct_ib_port_t;

/* Whether the port is active and has a GID. */
bool uct_ib_port_is_usable(uct_ib_md_t *md, unsigned number);

/* Appends the ports that are active and have an address, as devices of the transport. */
ucs_status_t uct_ib_port_list(uct_ib_md_t *md, const char *transport, uct_tl_resource_desc_t **list,
                              unsigned *count);

/* Logs any failure. A port needs no cleanup. */
ucs_status_t uct_ib_port_init(uct_ib_port_t *port, uct_ib_md_t *md, const char *name,
                              const uct_ib_port_settings_t *settings);

bool uct_ib_port_is_active(const uct_ib_port_t *port, uct_ib_md_t *md);

/* Asks the device for the LID again, and returns whether it has changed. */
bool uct_ib_port_renew_lid(uct_ib_port_t *port, uct_ib_md_t *md);

/*
 * Between these two calls, new pages of the calling thread come from the device's NUMA node, unless
 * the user has set a memory policy. The second call takes the result of the first.
 */
bool uct_ib_port_prefer_local_memory(const uct_ib_port_t *port);
void uct_ib_restore_memory_policy(bool has_policy);

/* Chooses one of a peer's addresses, such that both sides choose the same pair of addresses. */
uct_reach_t uct_ib_port_reach(const uct_ib_port_t *port, const uct_ib_device_address_t *peers,
                              uct_ib_device_address_t *chosen);

/* Our address that best reaches the peer's, or NULL. An address vector needs one to exist. */
const uct_ib_device_address_t *uct_ib_port_source(const uct_ib_port_t *port,
                                                  const uct_ib_device_address_t *peer);
struct ibv_ah_attr uct_ib_port_address_vector(const uct_ib_port_t *port,
                                              const uct_ib_device_address_t *peer);

/* "LID 7", or an IP address. */
uct_ib_text_t uct_ib_address_text(const uct_ib_device_address_t *address);

static inline unsigned uct_ib_mtu_bytes(enum ibv_mtu mtu)
{
    return 128u << mtu;
}
