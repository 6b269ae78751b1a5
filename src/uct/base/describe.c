/* Helpers with which a component describes its memory domains and devices. */
#include <uct/base/component.h>

#include <ucs/debug/log.h>

#include <stdlib.h>
#include <string.h>

void uct_md_init(uct_md_h md, uct_component_h component, const uct_md_ops_t *ops, uint64_t flags)
{
    const uint64_t host = UCS_BIT(UCS_MEMORY_TYPE_HOST);

    *md = (struct uct_md){.component = component, .ops = ops};
    md->attr.cap.flags = flags;
    md->attr.cap.access_mem_types = host;
    if (flags & UCT_MD_FLAG_REG) {
        md->attr.cap.reg_mem_types = host;
        md->attr.cap.max_reg = SIZE_MAX;
    }
    if (flags & UCT_MD_FLAG_ALLOC) {
        md->attr.cap.alloc_mem_types = host;
        md->attr.cap.max_alloc = INT64_MAX;
    }
    snprintf(md->attr.component_name, sizeof(md->attr.component_name), "%s", component->name);
    memset(&md->attr.local_cpus, 0xff, sizeof(md->attr.local_cpus));
}

ucs_status_t uct_md_new(uct_component_h component, const uct_md_ops_t *ops, uint64_t flags,
                        uct_md_h *md_p)
{
    *md_p = malloc(sizeof(**md_p));
    if (*md_p == NULL) {
        return ucs_no_memory("a memory domain");
    }
    uct_md_init(*md_p, component, ops, flags);
    return UCS_OK;
}

ucs_status_t uct_resource_add(uct_tl_resource_desc_t **list, unsigned *count, const char *transport,
                              const char *device, uct_device_type_t type,
                              ucs_sys_device_t sys_device)
{
    uct_tl_resource_desc_t *longer = reallocarray(*list, *count + 1, sizeof(*longer));
    if (longer == NULL) {
        return ucs_no_memory("the list of devices");
    }

    uct_tl_resource_desc_t *resource = &longer[(*count)++];
    *resource = (uct_tl_resource_desc_t){.dev_type = type, .sys_device = sys_device};
    snprintf(resource->tl_name, sizeof(resource->tl_name), "%s", transport);
    snprintf(resource->dev_name, sizeof(resource->dev_name), "%s", device);
    *list = longer;
    return UCS_OK;
}
