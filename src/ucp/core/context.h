/*
 * A context: the settings, the open memory domains, the devices that its workers will use, and the
 * regions that peers may reach. All but the regions is fixed once ucp_init returns.
 */
#ifndef UCP_CONTEXT_H
#define UCP_CONTEXT_H

#include <ucp/api/ucp.h>
#include <ucp/proto/model.h>

#include <uct/base/component.h>

#include <ucs/datastruct/idtable.h>

#include <pthread.h>

#define UCP_MAX_MDS       32
#define UCP_NO_MD         UCP_MAX_MDS
#define UCP_MAX_RESOURCES 64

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

/* A ucp_config_modify() for a transport, kept until the transport's settings are read. */
typedef struct ucp_config_change {
    struct ucp_config_change *next;
    char *value;
    char name[];
} ucp_config_change_t;

struct ucp_config {
    ucp_settings_t settings;
    char *env_prefix;
    ucp_config_change_t *changes;
};

/* A transport on a device. */
typedef struct {
    uct_tl_resource_desc_t desc;
    uint8_t md;
    uct_iface_config_t *config;
} ucp_resource_t;

/* Who may do the atomics on a region. Both may only if the NIC is coherent with the CPUs. */
typedef struct {
    uint8_t by_cpu;
    uint8_t md; /* of the owner's NIC, or UCP_NO_MD */
} ucp_atomic_domain_t;

typedef struct ucp_context {
    ucp_params_t params; /* with defaults for what the mask left out */
    ucp_settings_t settings;
    char name[UCP_ENTITY_NAME_MAX];
    uint64_t id;

    unsigned md_count;
    uct_md_h mds[UCP_MAX_MDS];
    unsigned resource_count;
    ucp_resource_t resources[UCP_MAX_RESOURCES];

    ucp_atomic_domain_t domain;

    pthread_spinlock_t regions_lock;
    ucs_idtable_t regions; /* of ucp_mem_t */
} ucp_context_t;

extern const ucs_settings_table_t ucp_settings_table;

/* Whether an md reaches any registered memory, by keys that are small and need no release. */
static inline bool ucp_md_has_plain_keys(uct_md_h md)
{
    return (md->attr.cap.flags & UCT_MD_FLAG_REG) && md->component->rkey_release == NULL &&
           md->attr.rkey_packed_size <= sizeof(uint32_t);
}

/* rma/domain.c: sets the domain of a context that has its resources. */
void ucp_domain_choose(ucp_context_h context, const ucp_params_t *params);

/* Makes the user's changes to an md's or an interface's configuration. */
ucs_status_t ucp_config_apply(const ucp_config_t *config, void *uct_config);

/* Opens what UCX_TLS and the device lists allow. Close after a failure too. */
ucs_status_t ucp_resources_open(ucp_context_h context, const ucp_config_t *config);
void ucp_resources_close(ucp_context_h context);

/* Whether UCX_TLS and UCX_NET_DEVICES would let an RDMA port, as DEVICE:PORT, be used. */
bool ucp_resources_allow_rdma_port(ucp_context_h context, const char *port);

/* A field of a parameter struct, or the fallback if its bit is not in the mask. */
#define UCP_PARAM(params, bit, field, fallback)                                                    \
    ((params)->field_mask & (bit) ? (params)->field : (fallback))

/* The name that the user gave, or else the object's address. */
void ucp_name_entity(char name[UCP_ENTITY_NAME_MAX], const char *given, const void *entity);

#endif
