/* A walk over UCT's memory domains, for both tools. Called from the main thread. */
#include <tools/domains.h>

#include <string.h>

typedef struct {
    tools_domain_visitor_t visit;
    void *arg;
    bool ended;
} tools_walk_t;

static ucs_status_t tools_walk_domain(tools_walk_t *walk, uct_component_h component,
                                      const char *name)
{
    tools_domain_t domain = {.component = component, .name = name};
    uct_tl_resource_desc_t *resources;
    uct_md_config_t *config;
    ucs_status_t status;

    status = uct_md_config_read(component, NULL, NULL, &config);
    if (status != UCS_OK) {
        return status;
    }
    status = uct_md_open(component, name, config, &domain.md);
    uct_config_release(config);
    if (status != UCS_OK) {
        return status;
    }

    status = uct_md_query_tl_resources(domain.md, &resources, &domain.resource_count);
    if (status == UCS_OK) {
        domain.resources = resources;
        walk->ended = walk->visit(&domain, walk->arg);
        uct_release_tl_resource_list(resources);
    }
    if (!walk->ended) {
        uct_md_close(domain.md);
    }
    return status;
}

static ucs_status_t tools_walk_component(tools_walk_t *walk, uct_component_h component)
{
    uct_component_attr_t attr = {.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT};
    ucs_status_t status = uct_component_query(component, &attr);
    unsigned count = attr.md_resource_count;

    if (status != UCS_OK || count == 0) {
        return status;
    }

    uct_md_resource_desc_t names[count];

    attr.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
    attr.md_resources = names;
    status = uct_component_query(component, &attr);
    if (status != UCS_OK) {
        return status;
    }
    for (unsigned i = 0; i < count && !walk->ended; i++) {
        status = tools_walk_domain(walk, component, names[i].md_name) ?: status;
    }
    return status;
}

ucs_status_t tools_domains_walk(tools_domain_visitor_t visit, void *arg)
{
    tools_walk_t walk = {.visit = visit, .arg = arg};
    uct_component_h *components;
    unsigned count;
    ucs_status_t status = uct_query_components(&components, &count);

    if (status != UCS_OK) {
        return status;
    }
    for (unsigned i = 0; i < count && !walk.ended; i++) {
        status = tools_walk_component(&walk, components[i]) ?: status;
    }
    uct_release_component_list(components);
    return status;
}

bool tools_resource_is_called(const uct_tl_resource_desc_t *resource, const char *name)
{
    /* UCX has two transports where we have shm. */
    bool means_shm = strcmp(name, "posix") == 0 || strcmp(name, "sysv") == 0;

    return strcmp(resource->tl_name, name) == 0 ||
           (means_shm && strcmp(resource->tl_name, "shm") == 0);
}

ucs_status_t tools_iface_open(uct_md_h md, uct_worker_h worker,
                              const uct_tl_resource_desc_t *resource, uct_error_handler_t on_error,
                              void *arg, uct_iface_h *iface_p)
{
    uct_iface_params_t params = {
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
        .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
        .mode.device = {.tl_name = resource->tl_name, .dev_name = resource->dev_name},
        .err_handler = on_error,
        .err_handler_arg = arg,
    };
    uct_iface_config_t *config;
    ucs_status_t status = uct_md_iface_config_read(md, resource->tl_name, NULL, NULL, &config);

    if (status != UCS_OK) {
        return status;
    }
    if (on_error != NULL) {
        params.field_mask |=
            UCT_IFACE_PARAM_FIELD_ERR_HANDLER | UCT_IFACE_PARAM_FIELD_ERR_HANDLER_ARG;
    }
    status = uct_iface_open(md, worker, &params, config, iface_p);
    uct_config_release(config);
    return status;
}
