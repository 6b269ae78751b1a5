/* Packing and unpacking rkeys. */
#include <ucp/mem/rkey.h>

#include <ucs/debug/log.h>

#include <stdlib.h>
#include <string.h>

static uint8_t ucp_rkey_component_id(const uct_md_info_t *md)
{
    return ucs_checksum32(0, md->attr.component_name, strlen(md->attr.component_name));
}

ucs_status_t ucp_memh_pack(ucp_mem_h mem, const ucp_memh_pack_params_t *params, void **buffer_p,
                           size_t *size_p)
{
    ucp_context_h context = mem->context;

    if (UCP_PARAM(params, UCP_MEMH_PACK_PARAM_FIELD_FLAGS, flags, 0) & UCP_MEMH_PACK_FLAG_EXPORT) {
        ucs_diag("no transport can export a memory handle");
        return UCS_ERR_UNSUPPORTED;
    }

    size_t max_size = sizeof(ucp_packed_rkey_t);
    for (unsigned i = 0; i < context->md_count; i++) {
        max_size += sizeof(ucp_packed_md_key_t) + context->md_infos[i].attr.rkey_packed_size;
    }
    ucp_packed_rkey_t *packed = malloc(max_size);
    if (packed == NULL) {
        return ucs_no_memory("a packed key");
    }

    *packed = (ucp_packed_rkey_t){.access = mem->access,
                                  .context_id = context->id,
                                  .region = mem->id,
                                  .address = mem->address,
                                  .length = mem->length,
                                  .kernel_key = mem->kernel_key,
                                  .domain = mem->domain,
                                  .memory_type = mem->memory_type};
    if (mem->memory_type != UCS_MEMORY_TYPE_HOST) {
        packed->gpu_key = mem->gpu_key;
    }
    ucp_packed_md_key_t *entry = (ucp_packed_md_key_t *)(packed + 1);
    for (unsigned i = 0; i < context->md_count; i++) {
        if (mem->handles[i] != UCT_MEM_HANDLE_NULL) {
            *entry = (ucp_packed_md_key_t){i, mem->far_mds >> i & 1,
                                           ucp_rkey_component_id(&context->md_infos[i]),
                                           context->md_infos[i].attr.rkey_packed_size};
            uct_md_mkey_pack(context->mds[i], mem->handles[i], entry->bytes);
            entry = (ucp_packed_md_key_t *)(entry->bytes + entry->length);
        }
    }
    *buffer_p = packed;
    *size_p = (char *)entry - (char *)packed;
    ucp_wire_seal(packed, UCP_RKEY_MAGIC, *size_p);
    return UCS_OK;
}

void ucp_memh_buffer_release(void *buffer, const ucp_memh_buffer_release_params_t *params)
{
    free(buffer);
}

/* Returns the entry after the given one, or the first if that is NULL. Returns NULL at the end. */
static const ucp_packed_md_key_t *ucp_rkey_next_entry(const ucp_packed_rkey_t *packed,
                                                      const ucp_packed_md_key_t *entry)
{
    const char *end = (const char *)packed + packed->seal.length;

    entry = entry != NULL ? (const void *)(entry->bytes + entry->length) : packed + 1;
    ptrdiff_t room = end - (const char *)entry - (ptrdiff_t)sizeof(*entry);
    return room >= 0 && room >= entry->length && entry->md < UCP_MAX_MDS ? entry : NULL;
}

static bool ucp_rkey_fits(const ucp_packed_md_key_t *entry, const uct_md_info_t *md)
{
    return entry->component == ucp_rkey_component_id(md) &&
           entry->length == md->attr.rkey_packed_size;
}

/* Checks both ends, since a peer's rkey may claim more than its segment holds. */
static bool ucp_rkey_map(uct_component_h mapper, const void *bytes, ucp_rkey_h rkey)
{
    void *start, *end;

    if (uct_rkey_unpack(mapper, bytes, &rkey->mapped) != UCS_OK) {
        return false;
    }
    if (uct_rkey_ptr(mapper, &rkey->mapped, rkey->address, &start) != UCS_OK ||
        uct_rkey_ptr(mapper, &rkey->mapped, rkey->address + rkey->length, &end) != UCS_OK ||
        end < start) {
        uct_rkey_release(mapper, &rkey->mapped);
        return false;
    }
    return true;
}

/* This cannot fail: if no key is usable, operations go as messages. */
static void ucp_rkey_unpack_entries(ucp_context_h context, const uct_md_info_t *mapper,
                                    const ucp_packed_rkey_t *packed, ucp_rkey_h rkey)
{
    bool may_map = mapper != NULL && (mapper->attr.cap.flags & UCT_MD_FLAG_RKEY_PTR) &&
                   rkey->memory_type == UCS_MEMORY_TYPE_HOST;
    const void *bytes = NULL;

    for (const ucp_packed_md_key_t *entry = NULL; (entry = ucp_rkey_next_entry(packed, entry));) {
        bytes = may_map && ucp_rkey_fits(entry, mapper) ? entry->bytes : bytes;
        for (unsigned i = 0; i < context->md_count; i++) {
            uct_rkey_bundle_t bundle;
            const uct_md_info_t *md = &context->md_infos[i];
            if (md->has_plain_keys && ucp_rkey_fits(entry, md) &&
                uct_rkey_unpack(md->component, entry->bytes, &bundle) == UCS_OK) {
                rkey->keys[entry->md] = bundle.rkey;
                rkey->mds |= UCS_BIT(entry->md);
                rkey->far_mds |= entry->is_far ? UCS_BIT(entry->md) : 0;
            }
        }
    }

    if (may_map && (bytes != NULL || !(mapper->attr.cap.flags & UCT_MD_FLAG_NEED_RKEY)) &&
        ucp_rkey_map(mapper->component, bytes, rkey)) {
        static const uint8_t never = false;
        const uct_mapping_t *mapping = rkey->mapped.handle;
        rkey->is_live = mapping != NULL ? mapping->is_live : &never;
        rkey->mapper = mapper->component;
        rkey->direct_access =
            rkey->access & ~(rkey->domain.by_cpu ? 0 : UCT_MD_MEM_ACCESS_REMOTE_ATOMIC);
    }
}

ucs_status_t ucp_rkey_unpack(ucp_context_h context, const void *buffer, const uct_md_info_t *mapper,
                             const uint64_t *peer_context, ucp_rkey_h *rkey_p)
{
    const ucp_packed_rkey_t *packed = buffer;

    const char *fault = ucp_wire_check_seal(buffer, UCP_RKEY_MAGIC, sizeof(*packed), SIZE_MAX);
    if (fault == NULL && packed->memory_type >= UCS_MEMORY_TYPE_LAST) {
        fault = "has an unknown memory type";
    } else if (fault == NULL && peer_context != NULL && packed->context_id != *peer_context) {
        fault = "was packed by another context than the one that this endpoint leads to";
    }
    if (fault != NULL) {
        ucs_error("cannot unpack a remote key: it %s", fault);
        return UCS_ERR_INVALID_PARAM;
    }

    unsigned md_count = 0;
    for (const ucp_packed_md_key_t *entry = NULL; (entry = ucp_rkey_next_entry(packed, entry));) {
        md_count = ucs_max(md_count, entry->md + 1U);
    }
    ucp_rkey_h rkey = malloc(sizeof(*rkey) + md_count * sizeof(rkey->keys[0]));
    if (rkey == NULL) {
        return ucs_no_memory("a remote key");
    }
    *rkey = (ucp_rkey_t){.address = packed->address,
                         .length = packed->length,
                         .end = packed->address + packed->length,
                         .access = packed->access,
                         .region = packed->region,
                         .context_id = packed->context_id,
                         .domain = packed->domain,
                         .memory_type = packed->memory_type,
                         .refs = 1};
    if (rkey->memory_type == UCS_MEMORY_TYPE_HOST) {
        rkey->by_kernel.key = packed->kernel_key;
    } else {
        rkey->by_gpu = packed->gpu_key;
    }
    ucp_rkey_unpack_entries(context, mapper, packed, rkey);
    *rkey_p = rkey;
    return UCS_OK;
}

void ucp_rkey_destroy(ucp_rkey_h rkey)
{
    if (__atomic_sub_fetch(&rkey->refs, 1, __ATOMIC_ACQ_REL) > 0) {
        return;
    }
    if (rkey->mapper != NULL) {
        uct_rkey_release(rkey->mapper, &rkey->mapped);
    }
    free(rkey);
}

ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t address, void **address_p)
{
    if (rkey->mapper == NULL) {
        return UCS_ERR_UNREACHABLE;
    }
    if (!ucp_range_contains(rkey->address, rkey->length, address, 0)) {
        return UCS_ERR_INVALID_ADDR;
    }
    *address_p = (void *)(address + rkey->mapped.rkey);
    return UCS_OK;
}

/* Two rkeys are equal only if they are for the same region. */
ucs_status_t ucp_rkey_compare(ucp_worker_h worker, ucp_rkey_h a, ucp_rkey_h b,
                              const ucp_rkey_compare_params_t *params, int *result)
{
    if (params->field_mask != 0 || result == NULL) {
        ucs_error("ucp_rkey_compare takes no parameters, and needs a place for its result");
        return UCS_ERR_INVALID_PARAM;
    }

    bool is_same_context = a->context_id == b->context_id;
    uint64_t left = is_same_context ? a->region : a->context_id;
    uint64_t right = is_same_context ? b->region : b->context_id;
    *result = (left > right) - (left < right);
    return UCS_OK;
}
