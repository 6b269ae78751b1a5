/* The public calls that find components, read their settings, and open what they offer. */
#include <uct/base/config.h>
#include <uct/base/iface.h>
#include <uct/base/module.h>

#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>

#include <limits.h>
#include <stdlib.h>
#include <string.h>

extern struct uct_component uct_self_component, uct_shm_component, uct_cma_component,
    uct_tcp_component;

ucs_status_t uct_query_components(uct_component_h **components_p, unsigned *count_p)
{
    static const uct_component_h built_in[] = {&uct_self_component, &uct_shm_component,
                                               &uct_cma_component, &uct_tcp_component};
    unsigned count = ucs_array_size(built_in);
    uct_component_h *components = malloc((count + uct_module_count()) * sizeof(uct_component_h));

    if (components == NULL) {
        return ucs_no_memory("the list of components");
    }
    memcpy(components, built_in, sizeof(built_in));
    for (unsigned i = 0; i < uct_module_count(); i++) {
        components[count++] = uct_module_component(i);
    }
    *components_p = components;
    *count_p = count;
    return UCS_OK;
}

void uct_release_component_list(uct_component_h *components)
{
    free(components);
}

static unsigned uct_component_list_mds(uct_component_h component, uct_md_resource_desc_t *list,
                                       unsigned max)
{
    if (component->list_mds != NULL) {
        return component->list_mds(list, max);
    }
    if (max > 0) {
        snprintf(list->md_name, sizeof(list->md_name), "%s", component->name);
    }
    return 1;
}

ucs_status_t uct_component_query(uct_component_h component, uct_component_attr_t *attr)
{
    if (attr->field_mask & UCT_COMPONENT_ATTR_FIELD_NAME) {
        snprintf(attr->name, sizeof(attr->name), "%s", component->name);
    }
    if (attr->field_mask & UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT) {
        attr->md_resource_count = uct_component_list_mds(component, NULL, 0);
    }
    if (attr->field_mask & UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES) {
        /* The caller sized the array by an earlier query, and need not tell us its length. */
        uct_component_list_mds(component, attr->md_resources, UINT_MAX);
    }
    if (attr->field_mask & UCT_COMPONENT_ATTR_FIELD_FLAGS) {
        attr->flags = component->flags;
    }
    return UCS_OK;
}

static ucs_status_t uct_config_read(const ucs_settings_table_t *table, const char *env_prefix,
                                    void **config_p)
{
    uct_config_t *config = malloc(sizeof(*config) + (table != NULL ? table->size : 0));
    if (config == NULL) {
        return ucs_no_memory("a configuration");
    }

    config->table = table;
    ucs_status_t status =
        table != NULL ? ucs_settings_read(table, env_prefix, config->values) : UCS_OK;
    if (status != UCS_OK) {
        free(config);
        return status;
    }
    *config_p = config;
    return UCS_OK;
}

void uct_config_release(void *opaque)
{
    uct_config_t *config = opaque;

    if (config->table != NULL) {
        ucs_settings_release(config->table, config->values);
    }
    free(config);
}

ucs_status_t uct_config_get(void *opaque, const char *name, char *value, size_t max)
{
    uct_config_t *config = opaque;
    return config->table != NULL ? ucs_settings_get(config->table, config->values, name, value, max)
                                 : UCS_ERR_NO_ELEM;
}

ucs_status_t uct_config_modify(void *opaque, const char *name, const char *value)
{
    uct_config_t *config = opaque;
    return config->table != NULL ? ucs_settings_set(config->table, config->values, name, value)
                                 : UCS_ERR_NO_ELEM;
}

ucs_status_t uct_md_config_read(uct_component_h component, const char *env_prefix,
                                const char *filename, uct_md_config_t **config_p)
{
    return uct_config_read(component->md_settings, env_prefix, (void **)config_p);
}

static void uct_md_add_device_types(uct_md_h md)
{
    for (ucs_memory_type_t type = 0; type < UCS_MEMORY_TYPE_LAST; type++) {
        const uct_accel_t *accel = uct_ext_accel(type);
        if (accel != NULL && (accel->pinned_types & UCS_BIT(type)) && md->ops->reaches(md, accel)) {
            md->attr.cap.reg_mem_types |= UCS_BIT(type);
        }
    }
}

ucs_status_t uct_md_open(uct_component_h component, const char *name, const uct_md_config_t *config,
                         uct_md_h *md_p)
{
    if (component->list_mds == NULL && strcmp(name, component->name) != 0) {
        ucs_error("component %s has no memory domain '%s'", component->name, name);
        return UCS_ERR_NO_DEVICE;
    }
    ucs_status_t status =
        component->md_open(component, name, ((const uct_config_t *)config)->values, md_p);
    if (status == UCS_OK && (*md_p)->ops->reaches != NULL) {
        uct_md_add_device_types(*md_p);
    }
    return status;
}

static ucs_status_t uct_transport_list_devices(const uct_transport_t *transport, uct_md_h md,
                                               uct_tl_resource_desc_t **list, unsigned *count)
{
    if (transport->list_devices != NULL) {
        return transport->list_devices(md, list, count);
    }
    return uct_resource_add(list, count, transport->name, "memory", transport->device_type,
                            UCS_SYS_DEVICE_ID_UNKNOWN);
}

ucs_status_t uct_md_query_tl_resources(uct_md_h md, uct_tl_resource_desc_t **list_p,
                                       unsigned *count_p)
{
    uct_tl_resource_desc_t *list = NULL;
    unsigned count = 0;

    for (const uct_transport_t *const *each = md->component->transports; *each != NULL; each++) {
        ucs_status_t status = uct_transport_list_devices(*each, md, &list, &count);
        if (status != UCS_OK) {
            free(list);
            return status;
        }
    }
    *list_p = list;
    *count_p = count;
    return UCS_OK;
}

void uct_release_tl_resource_list(uct_tl_resource_desc_t *resources)
{
    free(resources);
}

static const uct_transport_t *uct_md_find_transport(uct_md_h md, const char *name)
{
    for (const uct_transport_t *const *each = md->component->transports; *each != NULL; each++) {
        if (name != NULL && strcmp((*each)->name, name) == 0) {
            return *each;
        }
    }
    ucs_error("component %s has no transport '%s'", md->component->name, name != NULL ? name : "");
    return NULL;
}

ucs_status_t uct_md_iface_config_read(uct_md_h md, const char *tl_name, const char *env_prefix,
                                      const char *filename, uct_iface_config_t **config_p)
{
    const uct_transport_t *transport = uct_md_find_transport(md, tl_name);
    if (transport == NULL) {
        return UCS_ERR_NO_DEVICE;
    }
    return uct_config_read(transport->settings, env_prefix, (void **)config_p);
}

ucs_status_t uct_iface_open(uct_md_h md, uct_worker_h worker, const uct_iface_params_t *params,
                            const uct_iface_config_t *opaque, uct_iface_h *iface_p)
{
    const uct_config_t *config = (const uct_config_t *)opaque;
    const uint64_t needed = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE;

    if ((params->field_mask & needed) != needed ||
        !(params->open_mode & UCT_IFACE_OPEN_MODE_DEVICE) || params->mode.device.dev_name == NULL) {
        ucs_error("an interface opens only on a device, named with its transport");
        return UCS_ERR_INVALID_PARAM;
    }

    const uct_transport_t *transport = uct_md_find_transport(md, params->mode.device.tl_name);
    if (transport == NULL) {
        return UCS_ERR_NO_DEVICE;
    }
    if (transport->list_devices == NULL && strcmp(params->mode.device.dev_name, "memory") != 0) {
        ucs_error("transport %s has no device '%s', only 'memory'", transport->name,
                  params->mode.device.dev_name);
        return UCS_ERR_NO_DEVICE;
    }
    if (config->table != transport->settings) {
        ucs_error("the configuration given to %s was read for another transport", transport->name);
        return UCS_ERR_INVALID_PARAM;
    }
    return transport->iface_open(md, worker, params, config->values, iface_p);
}
