/* Which transports and devices a context uses: UCX_TLS and the device lists. */
#include <ucp/context/context.h>

#include <ucs/config/value.h>
#include <ucs/debug/log.h>

#include <string.h>

/* The state of a search for devices, with what is needed to explain a failure. */
typedef struct {
    ucp_context_h context;
    const ucp_config_t *config;
    uint64_t entries_found[UCT_DEVICE_TYPE_LAST]; /* see uct_ext_device_entries() */
    char offered[UCT_DEVICE_TYPE_LAST][256];      /* the devices of the allowed transports */
} ucp_search_t;

/* A device that leads only to this host's containers is used only if the list names it. */
static bool ucp_device_is_allowed(ucp_search_t *search, uct_md_h md,
                                  const uct_tl_resource_desc_t *desc)
{
    const ucs_config_allow_list_t *list = &search->context->settings.devices[desc->dev_type];
    uint64_t entries = uct_ext_device_entries(list, desc->dev_name);
    char *offered = search->offered[desc->dev_type];

    if (strstr(offered, desc->dev_name) == NULL) {
        ucs_text_append(offered, sizeof(search->offered[0]), " %s", desc->dev_name);
    }
    search->entries_found[desc->dev_type] |= entries;
    if (list->mode == UCS_CONFIG_ALLOW_LIST_ALLOW) {
        return entries != 0;
    }
    return (list->mode == UCS_CONFIG_ALLOW_LIST_ALLOW_ALL || entries == 0) &&
           !uct_ext_device_is_host_only(md, desc->dev_name);
}

/*
 * Whether this is a fallback transport on a device that already has a better one. It would only
 * cost locked memory and time in progress calls.
 */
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

    if (!uct_ext_transport_is_allowed(&context->settings.transports, desc->tl_name) ||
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

/* Adds the allowed devices of a memory domain, or closes it if it has none. */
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
            uct_ext_transport_is_allowed(&search->context->settings.transports, transport.name);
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
        /* A device that fails to open has logged why, and the other devices may be enough. */
        uct_md_h md;
        if (uct_md_open(component, names[i].md_name, config, &md) == UCS_OK) {
            status = ucp_resources_search_md(search, md);
        }
    }
    uct_config_release(config);
    return status;
}

/* A list is an error only if none of its devices is here: the others may be on other hosts. */
static ucs_status_t ucp_resources_check_devices(const ucp_search_t *search, uct_device_type_t type,
                                                const char *setting)
{
    const ucs_config_allow_list_t *list = &search->context->settings.devices[type];
    uint64_t found = search->entries_found[type];

    if (list->mode != UCS_CONFIG_ALLOW_LIST_ALLOW || search->offered[type][0] == '\0') {
        return UCS_OK;
    }
    for (unsigned i = 0; i < list->array.count; i++) {
        if (!(found & UCS_BIT(i % 64))) {
            ucs_log(found == 0 ? UCS_LOG_LEVEL_ERROR : UCS_LOG_LEVEL_DIAG,
                    "UCX_%s names '%s', which is not among the devices of the transports in use:%s",
                    setting, list->array.names[i], search->offered[type]);
            if (found == 0) {
                return UCS_ERR_NO_DEVICE;
            }
        }
    }
    return UCS_OK;
}

/* Logs what is wrong with the outcome of a search. */
static ucs_status_t ucp_resources_check(const ucp_search_t *search)
{
    const ucp_settings_t *settings = &search->context->settings;
    bool has_none = search->context->resource_count == 0;

    ucs_status_t status = ucp_resources_check_devices(search, UCT_DEVICE_TYPE_NET, "NET_DEVICES");
    if (status != UCS_OK || has_none) {
        ucp_resources_check_ports(search->context);
    }
    status = status ?: ucp_resources_check_devices(search, UCT_DEVICE_TYPE_SHM, "SHM_DEVICES");
    if (status == UCS_OK && has_none) {
        char transports[128], devices[128];
        ucs_settings_get(&ucp_settings_table, settings, "TLS", transports, sizeof(transports));
        ucs_settings_get(&ucp_settings_table, settings, "NET_DEVICES", devices, sizeof(devices));
        ucs_error("no device here fits UCX_TLS=%s and UCX_NET_DEVICES=%s: ucx_info -d lists them",
                  transports, devices);
        return UCS_ERR_NO_DEVICE;
    }
    return status;
}

void ucp_resources_check_ports(ucp_context_h context)
{
    uct_ext_check_ports(&context->settings.transports,
                        &context->settings.devices[UCT_DEVICE_TYPE_NET]);
}

/* As in UCX, the IPC transport's device is among those that UCX_SHM_DEVICES chooses from. */
static bool ucp_ipc_is_allowed(ucp_search_t *search, const uct_accel_t *accel)
{
    const ucp_settings_t *settings = &search->context->settings;
    const ucs_config_allow_list_t *list = &settings->devices[UCT_DEVICE_TYPE_SHM];
    uint64_t entries = uct_ext_device_entries(list, accel->name);

    search->entries_found[UCT_DEVICE_TYPE_SHM] |= entries;
    return accel->ipc_name != NULL &&
           uct_ext_transport_is_allowed(&settings->transports, accel->ipc_name) &&
           (list->mode == UCS_CONFIG_ALLOW_LIST_ALLOW_ALL ||
            (list->mode == UCS_CONFIG_ALLOW_LIST_ALLOW) == (entries != 0));
}

/* A type that UCX_TLS leaves out is still detected, so that its buffers get an error. */
static ucs_status_t ucp_resources_open_accels(ucp_search_t *search)
{
    ucp_context_h context = search->context;
    const ucs_config_allow_list_t *list = &context->settings.transports;
    unsigned type;

    ucs_status_t status = uct_ext_accels_load(&context->memory_types);
    ucs_for_each_bit (type, context->memory_types) {
        const uct_accel_t *accel = uct_ext_accel(type);
        accel->open();
        if (uct_ext_transport_is_allowed(list, accel->copy_name)) {
            context->copied_types |= UCS_BIT(type);
            if (ucp_ipc_is_allowed(search, accel)) {
                context->ipc_types |= UCS_BIT(type) & accel->ipc_types;
            }
        }
    }
    return status;
}

uint64_t ucp_resources_present_types(ucp_context_h context)
{
    uint64_t types = 0;
    unsigned type;

    ucs_for_each_bit (type, context->copied_types) {
        types |= uct_ext_accel(type)->count_devices() > 0 ? UCS_BIT(type) : 0;
    }
    return types;
}

uint32_t ucp_resources_nearest_mds(const ucp_context_t *context, uint32_t mds, ucs_sys_device_t gpu)
{
    uint32_t nearest = 0;
    double least = 0;

    for (unsigned i = 0; i < context->resource_count; i++) {
        const ucp_resource_t *resource = &context->resources[i];
        if (mds & UCS_BIT(resource->md)) {
            const double latency = ucp_resource_latency_to(resource, gpu);
            if (nearest == 0 || latency < least) {
                nearest = 0;
                least = latency;
            }
            nearest |= latency == least ? UCS_BIT(resource->md) : 0;
        }
    }
    return nearest;
}

uint32_t ucp_resources_near_current_gpu(const ucp_context_t *context)
{
    unsigned type;

    ucs_for_each_bit (type, context->copied_types) {
        uint32_t mds = 0;
        for (unsigned i = 0; i < context->md_count; i++) {
            mds |= context->md_infos[i].attr.cap.reg_mem_types & UCS_BIT(type) ? UCS_BIT(i) : 0;
        }
        const ucs_sys_device_t gpu =
            mds != 0 ? uct_ext_accel(type)->current_device() : UCS_SYS_DEVICE_ID_UNKNOWN;
        if (gpu != UCS_SYS_DEVICE_ID_UNKNOWN) {
            return ucp_resources_nearest_mds(context, mds, gpu);
        }
    }
    return 0;
}

ucs_status_t ucp_resources_open(ucp_context_h context, const ucp_config_t *config)
{
    ucp_search_t search = {.context = context, .config = config};
    uct_component_h *components;
    unsigned count;

    if (!uct_ext_is_compatible()) {
        ucs_error("Laneway's libucp was loaded with another libuct: check LD_LIBRARY_PATH");
        return UCS_ERR_UNSUPPORTED;
    }

    ucs_status_t status =
        ucp_resources_open_accels(&search) ?: uct_query_components(&components, &count);
    if (status != UCS_OK) {
        return status;
    }
    ucp_config_check_names(config, components, count);
    status = uct_ext_check_transports(&context->settings.transports, components, count);
    for (unsigned i = 0; i < count && status == UCS_OK; i++) {
        status = ucp_resources_search_component(&search, components[i]);
    }
    uct_release_component_list(components);
    return status ?: ucp_resources_check(&search);
}

void ucp_resources_close(ucp_context_h context)
{
    unsigned type;

    while (context->resource_count > 0) {
        uct_config_release(context->resources[--context->resource_count].config);
    }
    while (context->md_count > 0) {
        uct_md_close(context->mds[--context->md_count]);
    }
    ucs_for_each_bit (type, context->memory_types) {
        uct_ext_accel(type)->close();
    }
}
