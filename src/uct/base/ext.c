/* The calls of uct/ext.h. Most only pass through to a transport's driver. */
#include <uct/base/iface.h>

#include <ucs/debug/log.h>

unsigned uct_ext_version(void)
{
    return UCT_EXT_VERSION;
}

bool uct_ext_transport_query(uct_component_h component, unsigned index, uct_transport_info_t *info)
{
    const uct_transport_t *transport = component->transports[index];

    if (transport != NULL) {
        *info = (uct_transport_info_t){transport->name, transport->settings, component->md_settings,
                                       transport->is_fallback};
    }
    return transport != NULL;
}

bool uct_ext_explain_port(const char *port, uct_port_fault_t *fault)
{
    uct_component_h *components;
    bool has_fault = false;
    unsigned count;

    if (uct_query_components(&components, &count) == UCS_OK) {
        for (unsigned i = 0; i < count; i++) {
            has_fault |=
                components[i]->explain_port != NULL && components[i]->explain_port(port, fault);
        }
        uct_release_component_list(components);
    }
    return has_fault;
}

void uct_ext_md_query(uct_md_h md, uct_md_info_t *info)
{
    *info = (uct_md_info_t){.attr = md->attr,
                            .component = md->component,
                            .atomic_flags = md->atomic_flags,
                            .transient_reg_cost = md->transient_reg_cost,
                            .has_plain_keys = (md->attr.cap.flags & UCT_MD_FLAG_REG) &&
                                              md->component->rkey_release == NULL &&
                                              md->attr.rkey_packed_size <= UINT8_MAX,
                            .has_regions = md->ops->region_open != NULL};
}

bool uct_ext_device_is_host_only(uct_md_h md, const char *device)
{
    return md->ops->is_host_only != NULL && md->ops->is_host_only(md, device);
}

ucs_status_t uct_ext_region_open(uct_md_h md, uct_region_key_t *key)
{
    return md->ops->region_open(md, key);
}

void uct_ext_region_close(uct_md_h md, const uct_region_key_t *key)
{
    md->ops->region_close(md, key);
}

ucs_status_t uct_ext_ep_read_local(uct_ep_h ep, void *address, uct_mem_h memh,
                                   uct_completion_t *comp)
{
    return uct_base_iface(ep->iface)->read_local(ep, address, memh, comp);
}

static const uct_driver_t *uct_ext_driver(uct_iface_h iface)
{
    return uct_base_iface(iface)->driver;
}

void uct_ext_iface_query(uct_iface_h tl_iface, uct_iface_info_t *info)
{
    const uct_base_iface_t *iface = uct_base_iface(tl_iface);
    const uct_driver_t *driver = iface->driver;
    const uct_md_attr_t *md = &iface->md->attr;

    *info = (uct_iface_info_t){.attr = iface->attr,
                               .id = iface->id,
                               .times = iface->costs.times.count > 0 ? &iface->costs.times : NULL,
                               .memory_types = md->cap.access_mem_types | md->cap.reg_mem_types,
                               .max_sgl_count = iface->max_sgl_count,
                               .is_byte_stream = driver->ep_send != NULL,
                               .copies_by_cpu = driver->copies_by_cpu,
                               .device_checks_keys = !driver->copies_by_cpu &&
                                                     (md->cap.flags & UCT_MD_FLAG_NEED_RKEY),
                               .has_shared_word = driver->ep_shared_word != NULL,
                               .has_region_copy = driver->ep_copy != NULL};
}

uct_reach_t uct_ext_iface_reach(uct_iface_h iface, const void *device_address,
                                const void *iface_address)
{
    return uct_ext_driver(iface)->iface_reach(uct_base_iface(iface), device_address, iface_address);
}

void uct_ext_iface_admit(uct_iface_h iface, const void *iface_address)
{
    if (uct_ext_driver(iface)->iface_admit != NULL) {
        uct_ext_driver(iface)->iface_admit(iface_address);
    }
}

ucs_status_t uct_ext_iface_enable_progress(uct_iface_h iface)
{
    uct_iface_progress_enable(iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    return uct_base_iface(iface)->progress_id != UCS_CALLBACKQ_ID_NULL ? UCS_OK : UCS_ERR_NO_MEMORY;
}

void uct_ext_iface_begin_close(uct_iface_h iface)
{
    uct_base_iface(iface)->is_closing = true;
}

void uct_ext_iface_set_receiver(uct_iface_h iface, const uct_receiver_t *receiver)
{
    uct_base_iface(iface)->receiver = *receiver;
}

ucs_status_t uct_ext_ep_create(const uct_ep_params_t *params, uint64_t key, uct_ep_h *ep_p)
{
    return uct_base_ep_create_keyed(params, key, ep_p);
}

void uct_ext_ep_disown(uct_ep_h ep)
{
    uct_base_ep(ep)->owner = NULL;
}

uct_ep_info_t uct_ext_ep_query(uct_ep_h tl_ep)
{
    const uct_base_ep_t *ep = uct_base_ep(tl_ep);

    return (uct_ep_info_t){.owner = ep->owner,
                           .receiver_arg = uct_base_iface(tl_ep->iface)->receiver.arg,
                           .peer_id = uct_base_ep_peer_id(ep),
                           .key = uct_base_ep_key(ep),
                           .reason = ep->reason ?: ucs_status_string(ep->status),
                           .is_claimed = ep->state != UCT_EP_UNCLAIMED};
}

ucs_status_t uct_ext_ep_status(uct_ep_h ep)
{
    return uct_base_ep(ep)->status;
}

bool uct_ext_ep_is_blocked(uct_ep_h ep)
{
    return uct_base_ep(ep)->needs_attention;
}

ucs_status_t uct_ext_ep_connect(uct_ep_h ep)
{
    const uct_driver_t *driver = uct_ext_driver(ep->iface);
    return driver->ep_connect != NULL ? driver->ep_connect(uct_base_ep(ep)) : UCS_OK;
}

ucs_status_t uct_ext_ep_send(uct_ep_h ep, uint8_t id, const void *header, size_t header_length,
                             const void *body, size_t body_length, uct_completion_t *comp)
{
    return uct_ext_driver(ep->iface)->ep_send(ep, id, header, header_length, body, body_length,
                                              comp);
}

ucs_status_t uct_ext_ep_put_sgl(uct_ep_h ep, const uct_sgl_t *sgl, uct_completion_t *comp)
{
    return uct_base_iface(ep->iface)->put_sgl(ep, sgl, comp);
}

ucs_status_t uct_ext_ep_copy(uct_ep_h ep, uct_remote_region_t *region, const struct iovec *local,
                             size_t count, struct iovec remote, bool is_put)
{
    return uct_ext_driver(ep->iface)->ep_copy(uct_base_ep(ep), region, local, count, remote,
                                              is_put);
}

uint64_t *uct_ext_ep_shared_word(uct_ep_h ep, bool own)
{
    return uct_ext_driver(ep->iface)->ep_shared_word(uct_base_ep(ep), own);
}

ucs_status_t uct_ext_ep_put_revocable(uct_ep_h ep, uint64_t *peer_word, struct iovec local,
                                      uint64_t address)
{
    return uct_ext_driver(ep->iface)->ep_put_revocable(
        uct_base_ep(ep), ucs_container_of(peer_word, uct_shared_t, word), local, address);
}
