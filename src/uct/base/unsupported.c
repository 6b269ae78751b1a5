/*
 * Public calls for capabilities that no transport of ours advertises: connecting endpoint to
 * endpoint or by socket address, connection managers, tracing, memory advice and memory types.
 * Clients import them, and must be able to link.
 */
#include <uct/api/uct.h>

ucs_status_t uct_ep_get_address(uct_ep_h ep, uct_ep_addr_t *addr)
{
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t uct_ep_connect_to_ep(uct_ep_h ep, const uct_device_addr_t *dev_addr,
                                  const uct_ep_addr_t *ep_addr)
{
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t uct_ep_connect(uct_ep_h ep, const uct_ep_connect_params_t *params)
{
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t uct_ep_disconnect(uct_ep_h ep, unsigned flags)
{
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t uct_iface_accept(uct_iface_h iface, uct_conn_request_h conn_request)
{
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t uct_iface_reject(uct_iface_h iface, uct_conn_request_h conn_request)
{
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t uct_iface_set_am_tracer(uct_iface_h iface, uct_am_tracer_t tracer, void *arg)
{
    return UCS_ERR_UNSUPPORTED;
}

int uct_md_is_sockaddr_accessible(uct_md_h md, const ucs_sock_addr_t *sockaddr,
                                  uct_sockaddr_accessibility_t mode)
{
    return 0;
}

ucs_status_t uct_md_mem_advise(uct_md_h md, uct_mem_h memh, void *addr, size_t length,
                               uct_mem_advice_t advice)
{
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t uct_md_mem_query(uct_md_h md, const void *address, size_t length,
                              uct_md_mem_attr_t *mem_attr)
{
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t uct_md_detect_memory_type(uct_md_h md, const void *addr, size_t length,
                                       ucs_memory_type_t *mem_type_p)
{
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t uct_cm_config_read(uct_component_h component, const char *env_prefix,
                                const char *filename, uct_cm_config_t **config_p)
{
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t uct_cm_open(uct_component_h component, uct_worker_h worker,
                         const uct_cm_config_t *config, uct_cm_h *cm_p)
{
    return UCS_ERR_UNSUPPORTED;
}

void uct_cm_close(uct_cm_h cm)
{
}

ucs_status_t uct_cm_query(uct_cm_h cm, uct_cm_attr_t *cm_attr)
{
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t uct_cm_client_ep_conn_notify(uct_ep_h ep)
{
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t uct_listener_create(uct_cm_h cm, const struct sockaddr *saddr, socklen_t socklen,
                                 const uct_listener_params_t *params, uct_listener_h *listener_p)
{
    return UCS_ERR_UNSUPPORTED;
}

void uct_listener_destroy(uct_listener_h listener)
{
}

ucs_status_t uct_listener_reject(uct_listener_h listener, uct_conn_request_h conn_request)
{
    return UCS_ERR_UNSUPPORTED;
}

ucs_status_t uct_listener_query(uct_listener_h listener, uct_listener_attr_t *listener_attr)
{
    return UCS_ERR_UNSUPPORTED;
}
