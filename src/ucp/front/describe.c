/* What objects say about themselves: queries of an endpoint, and the print functions. */
#include <ucp/connect/connect.h>
#include <ucp/core/tables.h>

#include <ucs/config/value.h>

#include <inttypes.h>
#include <string.h>
#include <strings.h>

static void ucp_print_resource(unsigned index, unsigned md, unsigned device, const char *transport,
                               const char *device_name, FILE *stream)
{
    fprintf(stream, "#      resource %-2u :  md %-2u dev %-2u flags -- %s/%s\n", index, md, device,
            transport, device_name);
}

/* An accelerator has neither a memory domain nor an interface, so the numbers only go on. */
static void ucp_print_accels(ucp_context_h context, FILE *stream)
{
    unsigned index = context->resource_count, md = context->md_count;

    for (uint64_t left = ucp_resources_present_types(context); left != 0; md++) {
        const uct_accel_t *accel = uct_ext_accel(__builtin_ctzl(left));
        const unsigned device = index;
        ucp_print_resource(index++, md, device, accel->copy_name, accel->name, stream);
        if (context->ipc_types & accel->memory_types) {
            ucp_print_resource(index++, md, device, accel->ipc_name, accel->name, stream);
        }
        left &= ~accel->memory_types;
    }
}

/* Open MPI reads the resource lines to decide whether to use this library at all. */
void ucp_context_print_info(ucp_context_h context, FILE *stream)
{
    fprintf(stream, "#\n# UCP context '%s', Laneway %s\n#\n", context->name, PACKAGE_VERSION);
    for (unsigned i = 0; i < context->md_count; i++) {
        fprintf(stream, "#            md %-2u :  component %s\n", i,
                context->md_infos[i].attr.component_name);
    }
    fprintf(stream, "#\n");
    for (unsigned i = 0; i < context->resource_count; i++) {
        const ucp_resource_t *resource = &context->resources[i];
        unsigned device = 0;
        while (strcmp(context->resources[device].desc.dev_name, resource->desc.dev_name) != 0) {
            device++;
        }
        ucp_print_resource(i, resource->md, device, resource->desc.tl_name, resource->desc.dev_name,
                           stream);
    }
    ucp_print_accels(context, stream);
    fprintf(stream, "#\n");
}

/* The counts leave out small operations that needed no request. */
void ucp_worker_print_info(ucp_worker_h worker, FILE *stream)
{
    fprintf(stream, "#\n# UCP worker '%s'\n#\n#                 address: %u bytes\n#\n",
            worker->name, worker->address.head->seal.length);

    ucp_worker_lock(worker);
    for (ucp_proto_t proto = 0; proto < UCP_PROTO_COUNT; proto++) {
        for (int is_get = 0; is_get <= 1; is_get++) {
            if (worker->transfers[is_get][proto] > 0) {
                fprintf(stream, "# %23s: %" PRIu64 " transfers (%s)\n",
                        ucp_proto_name(proto, is_get ? UCP_OPERATION_GET : UCP_OPERATION_PUT),
                        worker->transfers[is_get][proto], ucp_proto_description(proto));
            }
        }
    }
    ucp_worker_unlock(worker);
}

/* The type that follows the size. Returns UCS_MEMORY_TYPE_UNKNOWN if no type has that name. */
static ucs_memory_type_t ucp_spec_memory_type(const char *spec)
{
    const char *comma = strchr(spec, ',');
    ucs_memory_type_t type = UCS_MEMORY_TYPE_HOST;

    while (comma != NULL && type < UCS_MEMORY_TYPE_UNKNOWN &&
           strcasecmp(comma + 1, ucs_memory_type_names[type]) != 0) {
        type++;
    }
    return type;
}

void ucp_mem_print_info(const char *spec, ucp_context_h context, FILE *stream)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS |
                                                 UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                   .flags = UCP_MEM_MAP_ALLOCATE,
                                   .memory_type = ucp_spec_memory_type(spec)};
    size_t size_length = strcspn(spec, ",");
    char text[UCS_SIZE_TEXT_MAX];
    ucp_mem_h mem;

    snprintf(text, sizeof(text), "%.*s", (int)size_length, spec);
    if (ucs_size_from_text(text, &params.length) != UCS_OK ||
        params.memory_type == UCS_MEMORY_TYPE_UNKNOWN ||
        ucp_mem_map(context, &params, &mem) != UCS_OK) {
        fprintf(stream,
                "# cannot allocate '%s': give a size and perhaps a type of memory that this host "
                "has, such as 1m or 1m,cuda\n",
                spec);
        return;
    }

    const uct_accel_t *accel = uct_ext_accel(mem->memory_type);
    const char *allocator = accel != NULL ? accel->copy_name : "mmap";
    char keys[UCP_MAX_MDS * UCT_COMPONENT_NAME_MAX + 1] = "";
    for (unsigned i = 0; i < context->md_count; i++) {
        const char *component = context->md_infos[i].attr.component_name;
        allocator = context->mds[i] == mem->allocation.md ? component : allocator;
        if (mem->handles[i] != UCT_MEM_HANDLE_NULL) {
            ucs_text_append(keys, sizeof(keys), " %s", component);
        }
    }
    fprintf(stream, "#\n# UCP memory allocation\n#\n#  allocated %s at address %p with: %s\n",
            ucs_size_to_text(mem->length, text, sizeof(text)), (void *)mem->address, allocator);
    if (accel != NULL && mem->gpu_key.allocation != 0) {
        ucs_text_append(keys, sizeof(keys), " %s", accel->ipc_name);
    }
    fprintf(stream, "#  keys for:%s\n#\n", keys);
    ucp_mem_unmap(context, mem);
}

static unsigned ucp_ep_lane_count(const ucp_ep_t *ep)
{
    return ep->config != NULL ? ep->config->key.lane_count : 0;
}

static void ucp_ep_print_lane(ucp_ep_h ep, ucp_lane_t lane, FILE *stream)
{
    const ucp_lane_config_key_t *key = &ep->config->key;
    const char *message_role = lane == UCP_LANE_ORDERED ? ", ordered" : ", failover";
    char roles[64];

    snprintf(roles, sizeof(roles), "%s%s%s", key->message_lanes & UCS_BIT(lane) ? message_role : "",
             key->rails & UCS_BIT(lane) ? ", bulk" : "", lane == key->atomic ? ", atomics" : "");
    fprintf(stream, "#                 lane[%u]: %s%s\n", lane, ep->config->ifaces[lane]->name,
            roles + strspn(roles, ","));
}

static void ucp_print_atomic_domain(ucp_context_h context, FILE *stream)
{
    fprintf(stream, "#           atomic domain: ");
    for (unsigned i = 0; i < context->resource_count; i++) {
        const char *device = context->resources[i].desc.dev_name;
        if (context->resources[i].md == context->domain.md) {
            fprintf(stream, "device %.*s%s\n", (int)strcspn(device, ":"), device,
                    context->domain.by_cpu ? ", coherent with the cpu" : "");
            return;
        }
    }
    fprintf(stream, "cpu\n");
}

void ucp_ep_print_info(ucp_ep_h ep, FILE *stream)
{
    ucp_worker_lock(ep->worker);
    fprintf(stream, "#\n# UCP endpoint %s\n#\n", ep->name);
    for (unsigned lane = 0; lane < ucp_ep_lane_count(ep); lane++) {
        ucp_ep_print_lane(ep, lane, stream);
    }
    ucp_print_atomic_domain(ep->worker->context, stream);
    if (ep->config != NULL) {
        fprintf(stream, "#\n");
        ucp_tables_print(ep->worker, ep->config, stream);
    }
    fprintf(stream, "#\n");
    ucp_worker_unlock(ep->worker);
}

/* The caller's entries may be shorter than ours, or longer. */
static void ucp_ep_query_transports(ucp_ep_h ep, ucp_transports_t *transports)
{
    transports->num_entries = ucs_min(transports->num_entries, ucp_ep_lane_count(ep));
    for (unsigned lane = 0; lane < transports->num_entries; lane++) {
        const uct_tl_resource_desc_t *desc =
            &ep->worker->context->resources[ep->config->key.lanes[lane].resource].desc;
        ucp_transport_entry_t entry = {desc->tl_name, desc->dev_name};
        memcpy(UCS_PTR_BYTE_OFFSET(transports->entries, lane * transports->entry_size), &entry,
               ucs_align_down(ucs_min(transports->entry_size, sizeof(entry)), sizeof(char *)));
    }
}

ucs_status_t ucp_ep_query(ucp_ep_h ep, ucp_ep_attr_t *attr)
{
    const uint64_t sockaddrs = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;

    ucp_worker_lock(ep->worker);
    if ((attr->field_mask & sockaddrs) && ucp_connect_sockaddrs(ep) == NULL) {
        ucp_worker_unlock(ep->worker);
        return UCS_ERR_NOT_CONNECTED;
    }
    if (attr->field_mask & UCP_EP_ATTR_FIELD_NAME) {
        ucp_name_entity(attr->name, ep->name[0] != '\0' ? ep->name : NULL, ep);
    }
    UCP_SET_ATTR(attr, UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR, local_sockaddr,
                 ucp_connect_sockaddrs(ep)[0]);
    UCP_SET_ATTR(attr, UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR, remote_sockaddr,
                 ucp_connect_sockaddrs(ep)[1]);
    if (attr->field_mask & UCP_EP_ATTR_FIELD_TRANSPORTS) {
        ucp_ep_query_transports(ep, &attr->transports);
    }
    UCP_SET_ATTR(attr, UCP_EP_ATTR_FIELD_USER_DATA, user_data, ep->handler.arg);
    ucp_worker_unlock(ep->worker);
    return UCS_OK;
}
