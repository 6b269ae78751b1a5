/* Which transports and devices a context uses: UCX_TLS and the device lists. */
#include <ucp/context/context.h>

#include <ucs/config/value.h>
#include <ucs/debug/log.h>
#include <ucs/sys/rdma.h>

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* The names that users know from UCX, and the transports of ours that each stands for. */
static const struct {
    const char *name;
    const char *members[2];
} ucp_transport_groups[] = {
    {"sm", {"shm", "cma"}},
    {"shm", {"shm", "cma"}},
    {"mm", {"shm"}},
    {"posix", {"shm"}},
    {"sysv", {"shm"}},
    {"ib", {"rc_mlx5", "rc_verbs"}},
    {"rc", {"rc_mlx5", "rc_verbs"}},
    {"rc_x", {"rc_mlx5"}},
    {"rc_v", {"rc_verbs"}},
};

/* Names that are right, but may stand for nothing on this machine or in this library. */
static const char *const ucp_other_transports[] = {
    "rc_mlx5",   "rc_verbs", "ud",        "ud_v",      "ud_x",     "ud_verbs", "ud_mlx5",
    "dc",        "dc_x",     "dc_mlx5",   "gga",       "gga_mlx5", "srd",      "rc_gda",
    "knem",      "xpmem",    "cuda",      "cuda_copy", "cuda_ipc", "gdr_copy", "rocm",
    "rocm_copy", "rocm_ipc", "rocm_gdr",  "ze",        "ze_copy",  "ze_ipc",   "ugni",
    "ugni_smsg", "ugni_udt", "ugni_rdma", "gaudi_gdr", "rdmacm",   "sockcm",   "ze_gdr",
    "gaudi",     "cm"};

/* What the search has come across, for the line that explains a failure. */
typedef struct {
    ucp_context_h context;
    const ucp_config_t *config;
    uct_component_h *components;
    unsigned component_count;
    uint64_t devices_found[UCT_DEVICE_TYPE_LAST]; /* bits for the entries of each device list */
    char offered[UCT_DEVICE_TYPE_LAST][256];      /* the devices of the allowed transports */
} ucp_search_t;

/*
 * An entry of UCX_TLS is [\]NAME[:aux]. The backslash says that NAME is not a group, and :aux that
 * it is only for setting up connections, which our transports do for themselves.
 */
static bool ucp_entry_is(const char *entry, const char *name)
{
    entry += entry[0] == '\\';
    size_t length = strcspn(entry, ":");
    return name != NULL && length == strlen(name) && strncasecmp(entry, name, length) == 0;
}

static bool ucp_entry_covers(const char *entry, const char *transport)
{
    for (size_t i = 0; entry[0] != '\\' && i < ucs_array_size(ucp_transport_groups); i++) {
        const char *const *members = ucp_transport_groups[i].members;
        if (ucp_entry_is(entry, ucp_transport_groups[i].name)) {
            return ucp_entry_is(transport, members[0]) || ucp_entry_is(transport, members[1]);
        }
    }
    return ucp_entry_is(entry, transport);
}

static bool ucp_transport_is_allowed(const ucs_config_allow_list_t *list, const char *transport)
{
    bool is_negated = list->mode == UCS_CONFIG_ALLOW_LIST_NEGATE;
    unsigned halves = 0;

    for (unsigned i = 0; i < list->array.count; i++) {
        const char *entry = list->array.names[i];
        if (strchr(entry, ':') == NULL && ucp_entry_covers(entry, transport)) {
            /* ^posix is a common way to get sysv, and must leave some shared memory. */
            bool is_half = ucp_entry_is(entry, "posix") || ucp_entry_is(entry, "sysv");
            halves += is_negated && is_half ? 1 : 2;
        }
    }
    return list->mode == UCS_CONFIG_ALLOW_LIST_ALLOW_ALL || (halves >= 2) != is_negated;
}

static ucs_status_t ucp_resources_check_transport(const ucp_search_t *search, const char *entry)
{
    char known[256] = "";
    bool is_known = false;
    uct_transport_info_t transport;

    for (unsigned i = 0; i < search->component_count; i++) {
        for (unsigned j = 0; uct_ext_transport_query(search->components[i], j, &transport); j++) {
            is_known |= ucp_entry_is(entry, transport.name);
            ucs_text_append(known, sizeof(known), "%s, ", transport.name);
        }
    }
    for (size_t i = 0; i < ucs_array_size(ucp_transport_groups); i++) {
        is_known |= ucp_entry_is(entry, ucp_transport_groups[i].name);
    }
    for (size_t i = 0; !is_known && i < ucs_array_size(ucp_other_transports); i++) {
        if (ucp_entry_is(entry, ucp_other_transports[i])) {
            ucs_info("UCX_TLS names '%s', which Laneway lacks here and passes over", entry);
            is_known = true;
        }
    }
    if (!is_known) {
        ucs_error("UCX_TLS names '%s', which is not a transport: expected %ssm, rc, ib or all",
                  entry, known);
    }
    return is_known ? UCS_OK : UCS_ERR_NO_DEVICE;
}

/* "mlx5_0" stands for every port of that device, and "mlx5_[2-5]:1" for four devices. */
static bool ucp_entry_names_device(const char *entry, const char *device)
{
    size_t stem = strcspn(entry, "[");

    if (entry[stem] == '[' && strncasecmp(entry, device, stem) == 0 && isdigit(device[stem])) {
        char *dash, *close, *rest;
        unsigned long first = strtoul(entry + stem + 1, &dash, 10);
        unsigned long last = strtoul(dash + (*dash == '-'), &close, 10);
        unsigned long number = strtoul(device + stem, &rest, 10);

        return *close == ']' && first <= number && number <= last &&
               ucp_entry_names_device(close + 1, rest);
    }
    return strcasecmp(entry, device) == 0 ||
           (strchr(entry, ':') == NULL && ucp_entry_is(device, entry));
}

/* A container bridge must be named. */
static bool ucp_device_is_allowed(ucp_search_t *search, uct_md_h md,
                                  const uct_tl_resource_desc_t *desc)
{
    const ucs_config_allow_list_t *list = &search->context->settings.devices[desc->dev_type];
    char *offered = search->offered[desc->dev_type];
    size_t used = strlen(offered);
    bool is_listed = false;

    if (strstr(offered, desc->dev_name) == NULL) {
        snprintf(offered + used, sizeof(search->offered[0]) - used, " %s", desc->dev_name);
    }
    for (unsigned i = 0; i < list->array.count; i++) {
        if (ucp_entry_names_device(list->array.names[i], desc->dev_name)) {
            search->devices_found[desc->dev_type] |= UCS_BIT(i % 64);
            is_listed = true;
        }
    }
    if (list->mode == UCS_CONFIG_ALLOW_LIST_ALLOW) {
        return is_listed;
    }
    return (list->mode == UCS_CONFIG_ALLOW_LIST_ALLOW_ALL || !is_listed) &&
           !uct_ext_device_is_host_only(md, desc->dev_name);
}

/* Whether UCX_TLS and UCX_NET_DEVICES would let an RDMA port, as DEVICE:PORT, be used. */
static bool ucp_resources_allow_rdma_port(ucp_context_h context, const char *port)
{
    const ucs_config_allow_list_t *list = &context->settings.devices[UCT_DEVICE_TYPE_NET];
    bool is_listed = false;

    for (unsigned i = 0; i < list->array.count; i++) {
        is_listed |= ucp_entry_names_device(list->array.names[i], port);
    }
    return (list->mode == UCS_CONFIG_ALLOW_LIST_ALLOW_ALL ||
            is_listed == (list->mode == UCS_CONFIG_ALLOW_LIST_ALLOW)) &&
           (ucp_transport_is_allowed(&context->settings.transports, "rc_mlx5") ||
            ucp_transport_is_allowed(&context->settings.transports, "rc_verbs"));
}

static bool ucp_has_warned_of_port;

void ucp_warn_of_unused_port(const char *port, const char *cause, const char *cure)
{
    if (!__atomic_exchange_n(&ucp_has_warned_of_port, true, __ATOMIC_RELAXED)) {
        ucs_warn("RDMA port %s is active, but goes unused between hosts: %s. To use it, %s", port,
                 cause, cure);
    }
}

static void ucp_resources_check_port(const ucs_rdma_port_t *port, void *context)
{
    uct_port_fault_t fault;

    if (port->may_be_active && ucp_resources_allow_rdma_port(context, port->name) &&
        uct_ext_explain_port(port->name, &fault)) {
        ucp_warn_of_unused_port(port->name, fault.cause, fault.cure);
    }
}

void ucp_resources_check_ports(ucp_context_h context)
{
    if (!__atomic_load_n(&ucp_has_warned_of_port, __ATOMIC_RELAXED)) {
        ucs_rdma_for_each_port(ucp_resources_check_port, context);
    }
}

/* A fallback transport beside a better one would only cost locked memory and time in progress. */
static bool ucp_resource_is_needless(ucp_context_h context, const uct_md_info_t *md,
                                     const uct_tl_resource_desc_t *desc)
{
    uct_transport_info_t transport;

    for (unsigned i = 0; uct_ext_transport_query(md->component, i, &transport); i++) {
        if (strcmp(transport.name, desc->tl_name) == 0 && !transport.is_fallback) {
            return false;
        }
    }
    for (unsigned i = 0; i < context->resource_count; i++) {
        const ucp_resource_t *resource = &context->resources[i];
        if (resource->md == context->md_count &&
            strcmp(resource->desc.dev_name, desc->dev_name) == 0) {
            return true;
        }
    }
    return false;
}

static ucs_status_t ucp_resources_add(ucp_search_t *search, uct_md_h md, const uct_md_info_t *info,
                                      const uct_tl_resource_desc_t *desc)
{
    ucp_context_h context = search->context;

    if (!ucp_transport_is_allowed(&context->settings.transports, desc->tl_name) ||
        !ucp_device_is_allowed(search, md, desc) || ucp_resource_is_needless(context, info, desc)) {
        return UCS_OK;
    }
    if (context->resource_count == UCP_MAX_RESOURCES || context->md_count == UCP_MAX_MDS) {
        ucs_warn("too many devices: %s/%s is left out; choose with UCX_NET_DEVICES", desc->tl_name,
                 desc->dev_name);
        return UCS_OK;
    }

    ucp_resource_t *resource = &context->resources[context->resource_count];
    *resource = (ucp_resource_t){.desc = *desc, .md = context->md_count};
    ucs_status_t status = uct_md_iface_config_read(md, desc->tl_name, search->config->env_prefix,
                                                   NULL, &resource->config);
    if (status != UCS_OK) {
        return status;
    }
    context->resource_count++;
    return ucp_config_apply(search->config, resource->config);
}

/* Keeps the md only if it has a device that we will use. */
static ucs_status_t ucp_resources_search_md(ucp_search_t *search, uct_md_h md)
{
    ucp_context_h context = search->context;
    unsigned count_before = context->resource_count;
    uct_tl_resource_desc_t *descs = NULL;
    unsigned count = 0;
    uct_md_info_t info;

    uct_ext_md_query(md, &info);
    ucs_status_t status = uct_md_query_tl_resources(md, &descs, &count);
    for (unsigned i = 0; i < count && status == UCS_OK; i++) {
        status = ucp_resources_add(search, md, &info, &descs[i]);
    }
    uct_release_tl_resource_list(descs);

    if (context->resource_count > count_before) {
        context->md_infos[context->md_count] = info;
        context->mds[context->md_count++] = md;
    } else {
        uct_md_close(md);
    }
    return status;
}

static ucs_status_t ucp_resources_search_component(ucp_search_t *search, uct_component_h component)
{
    uct_transport_info_t transport;
    bool is_wanted = false;

    for (unsigned i = 0; uct_ext_transport_query(component, i, &transport); i++) {
        is_wanted |=
            ucp_transport_is_allowed(&search->context->settings.transports, transport.name);
    }
    if (!is_wanted) {
        return UCS_OK;
    }

    uct_md_config_t *config;
    ucs_status_t status = uct_md_config_read(component, search->config->env_prefix, NULL, &config);
    if (status != UCS_OK) {
        return status;
    }

    uct_component_attr_t attr = {.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT};
    uct_component_query(component, &attr);
    uct_md_resource_desc_t names[attr.md_resource_count + 1];
    attr.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
    attr.md_resources = names;
    uct_component_query(component, &attr);

    status = ucp_config_apply(search->config, config);
    for (unsigned i = 0; i < attr.md_resource_count && status == UCS_OK; i++) {
        /* A device that will not open has said why, and the others may do. */
        uct_md_h md;
        if (uct_md_open(component, names[i].md_name, config, &md) == UCS_OK) {
            status = ucp_resources_search_md(search, md);
        }
    }
    uct_config_release(config);
    return status;
}

/* A list that names no device at all is an error. Job scripts may name more than one host has. */
static ucs_status_t ucp_resources_check_devices(const ucp_search_t *search, uct_device_type_t type,
                                                const char *setting)
{
    const ucs_config_allow_list_t *list = &search->context->settings.devices[type];
    bool is_fatal = search->devices_found[type] == 0;

    if (list->mode != UCS_CONFIG_ALLOW_LIST_ALLOW || search->offered[type][0] == '\0') {
        return UCS_OK;
    }
    for (unsigned i = 0; i < list->array.count; i++) {
        if (!(search->devices_found[type] & UCS_BIT(i % 64))) {
            ucs_log(is_fatal ? UCS_LOG_LEVEL_ERROR : UCS_LOG_LEVEL_DIAG,
                    "UCX_%s names '%s', which is not among the devices of the transports in use:%s",
                    setting, list->array.names[i], search->offered[type]);
            if (is_fatal) {
                return UCS_ERR_NO_DEVICE;
            }
        }
    }
    return UCS_OK;
}

static ucs_status_t ucp_resources_search(ucp_search_t *search)
{
    const ucp_settings_t *settings = &search->context->settings;
    ucs_status_t status = UCS_OK;

    ucp_config_check_names(search->config, search->components, search->component_count);
    for (unsigned i = 0; i < settings->transports.array.count && status == UCS_OK; i++) {
        status = ucp_resources_check_transport(search, settings->transports.array.names[i]);
    }
    for (unsigned i = 0; i < search->component_count && status == UCS_OK; i++) {
        status = ucp_resources_search_component(search, search->components[i]);
    }
    if (status == UCS_OK) {
        status = ucp_resources_check_devices(search, UCT_DEVICE_TYPE_NET, "NET_DEVICES");
        if (status != UCS_OK || search->context->resource_count == 0) {
            ucp_resources_check_ports(search->context);
        }
    }
    if (status == UCS_OK) {
        status = ucp_resources_check_devices(search, UCT_DEVICE_TYPE_SHM, "SHM_DEVICES");
    }
    if (status == UCS_OK && search->context->resource_count == 0) {
        char transports[128], devices[128];
        ucs_settings_get(&ucp_settings_table, settings, "TLS", transports, sizeof(transports));
        ucs_settings_get(&ucp_settings_table, settings, "NET_DEVICES", devices, sizeof(devices));
        ucs_error("no device here fits UCX_TLS=%s and UCX_NET_DEVICES=%s: ucx_info -d lists them",
                  transports, devices);
        return UCS_ERR_NO_DEVICE;
    }
    return status;
}

ucs_status_t ucp_resources_open(ucp_context_h context, const ucp_config_t *config)
{
    ucp_search_t search = {.context = context, .config = config};

    if (!uct_ext_is_compatible()) {
        ucs_error("Laneway's libucp was loaded with another libuct: check LD_LIBRARY_PATH");
        return UCS_ERR_UNSUPPORTED;
    }
    for (ucs_memory_type_t type = 0; type < UCS_MEMORY_TYPE_LAST; type++) {
        context->memory_types |= uct_ext_memory_ops(type) != NULL ? UCS_BIT(type) : 0;
    }

    ucs_status_t status = uct_query_components(&search.components, &search.component_count);
    if (status == UCS_OK) {
        status = ucp_resources_search(&search);
        uct_release_component_list(search.components);
    }
    return status;
}

void ucp_resources_close(ucp_context_h context)
{
    while (context->resource_count > 0) {
        uct_config_release(context->resources[--context->resource_count].config);
    }
    while (context->md_count > 0) {
        uct_md_close(context->mds[--context->md_count]);
    }
}
