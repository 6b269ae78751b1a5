/* A worker's own address, and the public calls on addresses. */
#include <ucp/front/front.h>

#include <ucp/proto/flow.h>

#include <ucs/debug/log.h>

#include <stdlib.h>
#include <string.h>

/* A device's bandwidth is divided among the host's processes, and limited by its link to memory. */
static void ucp_address_fill_entry(ucp_worker_h worker, unsigned index, ucp_address_entry_t *entry)
{
    const ucp_resource_t *resource = &worker->context->resources[index];
    const ucp_iface_t *iface = &worker->ifaces[index];
    const uct_iface_attr_t *attr = &iface->info.attr;
    size_t processes = ucs_max(worker->context->params.estimated_num_ppn, 1UL);
    ucs_sys_dev_distance_t distance;

    ucs_topo_get_memory_distance(resource->desc.sys_device, &distance);
    *entry = (ucp_address_entry_t){
        .transport = ucs_checksum32(0, resource->desc.tl_name, strlen(resource->desc.tl_name)),
        .max_copy = ucs_min(attr->cap.am.max_bcopy, UINT32_MAX),
        .latency = attr->latency.c + distance.latency,
        .bandwidth = ucs_min(attr->bandwidth.dedicated + attr->bandwidth.shared / processes,
                             distance.bandwidth),
        .resource = index,
        .md = resource->md,
        .device_length = attr->device_addr_len,
        .iface_length = attr->iface_addr_len};

    /* Transports may write their addresses as aligned structs. */
    uint64_t address[(UINT8_MAX + 1) / sizeof(uint64_t)] = {0};
    uct_iface_get_device_address(iface->handle, (uct_device_addr_t *)address);
    memcpy(entry->bytes, address, entry->device_length);
    uct_iface_get_address(iface->handle, (uct_iface_addr_t *)address);
    memcpy(entry->bytes + entry->device_length, address, entry->iface_length);
}

ucp_address_head_t *ucp_address_pack(ucp_worker_h worker, uint64_t host_id)
{
    ucp_context_h context = worker->context;
    size_t length = sizeof(ucp_address_head_t);

    for (unsigned i = 0; i < context->resource_count; i++) {
        const uct_iface_attr_t *attr = &worker->ifaces[i].info.attr;
        length += sizeof(ucp_address_entry_t) + attr->device_addr_len + attr->iface_addr_len;
    }
    ucp_address_head_t *head = malloc(length);
    if (head == NULL) {
        return NULL;
    }

    *head = (ucp_address_head_t){.worker_id = worker->id,
                                 .context_id = context->id,
                                 .host_id = host_id,
                                 .window = ucp_budget(worker)->window,
                                 .atomic_md = context->domain.md,
                                 .count = context->resource_count};
    const uint32_t near_gpu = ucp_resources_near_current_gpu(context);
    ucp_address_entry_t *entry = (ucp_address_entry_t *)(head + 1);
    for (unsigned i = 0; i < head->count; i++) {
        ucp_address_fill_entry(worker, i, entry);
        entry->is_near_gpu = near_gpu >> entry->md & 1;
        entry = UCS_PTR_BYTE_OFFSET(entry, ucp_address_entry_size(entry));
    }
    ucp_wire_seal(head, UCP_ADDRESS_MAGIC, length);
    return head;
}

ucp_address_head_t *ucp_address_copy(ucp_worker_h worker, bool network_only)
{
    const ucp_peer_address_t *whole = &worker->address;
    ucp_address_head_t *head = malloc(whole->head->seal.length);
    if (head == NULL) {
        return NULL;
    }

    char *end = mempcpy(head, whole->head, sizeof(*head));
    for (unsigned i = 0; i < whole->head->count; i++) {
        if (network_only && worker->context->resources[i].desc.dev_type != UCT_DEVICE_TYPE_NET) {
            head->count--;
        } else {
            end = mempcpy(end, whole->entries[i], ucp_address_entry_size(whole->entries[i]));
        }
    }
    ucp_wire_seal(head, UCP_ADDRESS_MAGIC, end - (char *)head);
    return head;
}

ucs_status_t ucp_worker_address_query(ucp_address_t *packed, ucp_worker_address_attr_t *attr)
{
    ucp_peer_address_t address;
    const char *fault = ucp_address_unpack(packed, SIZE_MAX, &address);
    if (fault != NULL) {
        ucs_error("the worker address %s", fault);
        return UCS_ERR_INVALID_ADDR;
    }
    UCP_SET_ATTR(attr, UCP_WORKER_ADDRESS_ATTR_FIELD_UID, worker_uid, address.head->worker_id);
    return UCS_OK;
}

void ucp_worker_release_address(ucp_worker_h worker, ucp_address_t *address)
{
    free(address);
}
