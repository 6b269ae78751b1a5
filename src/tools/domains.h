/* A walk over UCT's memory domains, for both tools. */
#pragma once

#include <uct/api/uct.h>

#include <stdbool.h>

typedef struct {
    uct_component_h component;
    const char *name;
    uct_md_h md;
    const uct_tl_resource_desc_t *resources;
    unsigned resource_count;
} tools_domain_t;

/* Returns true to end the walk and keep `domain->md`, which it must then close. */
typedef bool (*tools_domain_visitor_t)(const tools_domain_t *domain, void *arg);

/* Opens and visits each domain. A domain that fails is skipped, and its status is returned. */
ucs_status_t tools_domains_walk(tools_domain_visitor_t visit, void *arg);

/* Whether a user who says `name` means the transport of this resource. */
bool tools_resource_is_called(const uct_tl_resource_desc_t *resource, const char *name);

/* Opens an interface as the environment configures it. `on_error` may be NULL. */
ucs_status_t tools_iface_open(uct_md_h md, uct_worker_h worker,
                              const uct_tl_resource_desc_t *resource, uct_error_handler_t on_error,
                              void *arg, uct_iface_h *iface_p);
