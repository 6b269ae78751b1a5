/*
 * A context: the settings, the open memory domains (md), the devices that its workers will use, and
 * the regions that peers may access. Only the regions change after ucp_init returns.
 */
#pragma once

#include <ucp/api/ucp.h>
#include <ucp/model/model.h>
#include <ucp/wire/rkey.h>

#include <ucs/datastruct/idtable.h>
#include <ucs/datastruct/list.h>

#include <pthread.h>

/* UCX_ATOMIC_MODE */
typedef enum {
    UCP_ATOMIC_MODE_CPU,
    UCP_ATOMIC_MODE_DEVICE,
    UCP_ATOMIC_MODE_GUESS
} ucp_atomic_mode_t;

typedef struct {
    ucs_config_allow_list_t transports;
    ucs_config_allow_list_t devices[UCT_DEVICE_TYPE_LAST];
    ucs_scoped_size_t rndv_threshold;
    size_t fast_rndv_floor;
    int rndv_scheme;
    size_t zcopy_threshold;
    size_t copy_threshold;
    double copy_bandwidth;
    double share_speedup;
    double rndv_overhead;
    ucs_config_allow_list_t protocols;
    int adapts;
    char *print_protocols;
    unsigned max_rndv_rails;
    unsigned max_rma_rails;
    ucp_atomic_mode_t atomic_mode;
    double keepalive_interval;
    size_t unexpected_budget;
    size_t unexpected_limit;
} ucp_settings_t;

struct ucp_config {
    ucp_settings_t settings;
    const char *env_prefix;  /* lies behind this struct; or NULL */
    ucs_list_link_t changes; /* that ucp_config_modify() keeps for the transports */
};

/* A transport on a device. */
typedef struct {
    uct_tl_resource_desc_t desc;
    uint8_t md;
    uct_iface_config_t *config;
} ucp_resource_t;

/* How far its device is from a GPU. It is 0 behind one PCIe switch, and where that is unknown. */
static inline double ucp_resource_latency_to(const ucp_resource_t *resource, ucs_sys_device_t gpu)
{
    ucs_sys_dev_distance_t distance;

    ucs_topo_get_distance(resource->desc.sys_device, gpu, &distance);
    return distance.latency;
}

typedef struct ucp_context {
    ucp_params_t params; /* those that are needed later, with defaults */
    ucp_settings_t settings;
    char name[UCP_ENTITY_NAME_MAX];
    uint64_t id;

    /* Each has a bit for each type of memory besides the host's. */
    uint64_t memory_types; /* that a buffer may have */
    uint64_t copied_types; /* those that UCX_TLS lets us use */
    uint64_t ipc_types;    /* those that it lets other processes map */

    unsigned md_count;
    uct_md_h mds[UCP_MAX_MDS];
    uct_md_info_t md_infos[UCP_MAX_MDS];
    unsigned resource_count;
    ucp_resource_t resources[UCP_MAX_RESOURCES];

    ucp_atomic_domain_t domain;

    pthread_spinlock_t regions_lock;
    ucs_idtable_t regions; /* of ucp_mem_t */
    size_t region_copies;  /* that a GPU is making in them, for peers */
} ucp_context_t;

extern const ucs_settings_table_t ucp_settings_table;

/* The rendezvous protocol that UCX_RNDV_SCHEME asks for, or UCP_PROTO_NONE. */
ucp_proto_t ucp_settings_rndv_scheme(const ucp_settings_t *settings);

/* Logs the variables and the user's changes that no table of settings knows. */
void ucp_config_check_names(const ucp_config_t *config, const uct_component_h *components,
                            unsigned component_count);

/* Sets the atomic domain of a context that has its resources. */
void ucp_domain_choose(ucp_context_h context, const ucp_params_t *params);

/* Applies the user's changes to the configuration of an md or an interface. */
ucs_status_t ucp_config_apply(const ucp_config_t *config, void *uct_config);

/* Opens what UCX_TLS and the device lists allow. The caller closes them after a failure too. */
ucs_status_t ucp_resources_open(ucp_context_h context, const ucp_config_t *config);
void ucp_resources_close(ucp_context_h context);

/* The copied types of which this host has a device. Asking starts their drivers, which is slow. */
uint64_t ucp_resources_present_types(ucp_context_h context);

/* Of the mds with a bit in `mds`, gives those that are nearest to a GPU. */
uint32_t ucp_resources_nearest_mds(const ucp_context_t *context, uint32_t mds,
                                   ucs_sys_device_t gpu);

/* The mds that are nearest to the GPU of this thread, and reach it. None if it has no GPU yet. */
uint32_t ucp_resources_near_current_gpu(const ucp_context_t *context);

/* Warns if the settings allow an active RDMA port that no transport can use. */
void ucp_resources_check_ports(ucp_context_h context);

/* A field of a parameter struct, or the fallback if its bit is not in the mask. */
#define UCP_PARAM(params, bit, field, fallback)                                                    \
    ((params)->field_mask & (bit) ? (params)->field : (fallback))

/* Sets a field of the result of a query, if its bit is in the mask. */
#define UCP_SET_ATTR(attr, bit, field, value)                                                      \
    ((attr)->field_mask & (bit) ? (void)((attr)->field = (value)) : (void)0)

/* Writes the name that the user gave, or else the address of the object. */
static inline void ucp_name_entity(char name[UCP_ENTITY_NAME_MAX], const char *given,
                                   const void *entity)
{
    if (given != NULL) {
        snprintf(name, UCP_ENTITY_NAME_MAX, "%s", given);
    } else {
        snprintf(name, UCP_ENTITY_NAME_MAX, "%p", entity);
    }
}
