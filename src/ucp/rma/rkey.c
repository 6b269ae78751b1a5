/* Remote keys: packing one for a region, and finding from it the ways there over given lanes. */
#include <ucp/rma/mem.h>

#include <ucp/core/ep.h>

#include <ucs/debug/log.h>

#include <stdlib.h>
#include <string.h>

#define UCP_RKEY_MAGIC "LWk"

/* Entries follow, up to the length in the seal. */
typedef struct __attribute__((packed)) {
    ucp_wire_seal_t seal;
    uint32_t access;
    uint64_t context_id;
    uint64_t region;
    uint64_t address;
    uint64_t length;
} ucp_packed_rkey_t;

typedef struct {
    uint8_t md;
    uint8_t length;
    uint8_t bytes[];
} ucp_packed_md_key_t;

ucs_status_t ucp_memh_pack(ucp_mem_h mem, const ucp_memh_pack_params_t *params, void **buffer_p,
                           size_t *size_p)
{
    ucp_context_h context = mem->context;
    size_t size = sizeof(ucp_packed_rkey_t);

    if (UCP_PARAM(params, UCP_MEMH_PACK_PARAM_FIELD_FLAGS, flags, 0) & UCP_MEMH_PACK_FLAG_EXPORT) {
        ucs_diag("no transport can export a memory handle");
        return UCS_ERR_UNSUPPORTED;
    }
    for (unsigned i = 0; i < context->md_count; i++) {
        if (mem->handles[i] != UCT_MEM_HANDLE_NULL) {
            size += sizeof(ucp_packed_md_key_t) + context->mds[i]->attr.rkey_packed_size;
        }
    }
    ucp_packed_rkey_t *packed = malloc(size);
    if (packed == NULL) {
        return UCS_ERR_NO_MEMORY;
    }

    *packed = (ucp_packed_rkey_t){.access = mem->access,
                                  .context_id = context->id,
                                  .region = mem->id,
                                  .address = mem->address,
                                  .length = mem->length};
    ucp_packed_md_key_t *entry = (ucp_packed_md_key_t *)(packed + 1);
    for (unsigned i = 0; i < context->md_count; i++) {
        if (mem->handles[i] != UCT_MEM_HANDLE_NULL) {
            *entry = (ucp_packed_md_key_t){i, context->mds[i]->attr.rkey_packed_size};
            uct_md_mkey_pack(context->mds[i], mem->handles[i], entry->bytes);
            entry = (ucp_packed_md_key_t *)(entry->bytes + entry->length);
        }
    }
    ucp_wire_seal(packed, UCP_RKEY_MAGIC, size);
    *buffer_p = packed;
    *size_p = size;
    return UCS_OK;
}

void ucp_memh_buffer_release(void *buffer, const ucp_memh_buffer_release_params_t *params)
{
    free(buffer);
}

static const void *ucp_rkey_find_entry(const ucp_packed_rkey_t *packed, unsigned md, size_t length)
{
    for (size_t offset = sizeof(*packed);
         offset + sizeof(ucp_packed_md_key_t) + length <= packed->seal.length;) {
        const ucp_packed_md_key_t *entry = UCS_PTR_BYTE_OFFSET(packed, offset);
        if (entry->md == md && entry->length == length) {
            return entry->bytes;
        }
        offset += sizeof(*entry) + entry->length;
    }
    return NULL;
}

/* A lane that has no way to the region leaves its operations to messages, so nothing fails here. */
static void ucp_rkey_unpack_lane(const ucp_route_t *route, ucp_lane_t lane, uint64_t md_flag,
                                 const ucp_packed_rkey_t *packed, struct ucp_lane_key *key)
{
    uct_md_h md = route->ifaces[lane] != NULL ? route->ifaces[lane]->md : NULL;
    if (md == NULL || !(md->attr.cap.flags & md_flag)) {
        return;
    }

    const void *bytes =
        ucp_rkey_find_entry(packed, route->key.lanes[lane].peer_md, md->attr.rkey_packed_size);
    if ((bytes != NULL || !(md->attr.cap.flags & UCT_MD_FLAG_NEED_RKEY)) &&
        uct_rkey_unpack(md->component, bytes, &key->bundle) == UCS_OK) {
        key->component = md->component;
    }
}

ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *buffer, ucp_rkey_h *rkey_p)
{
    const ucp_packed_rkey_t *packed = buffer;

    ucp_worker_lock(ep->worker);
    const ucp_route_t *route = ep->route; /* NULL while a client is connecting */
    uint64_t peer_context = ep->peer_context;
    ucp_worker_unlock(ep->worker);

    const char *fault = ucp_wire_check_seal(buffer, UCP_RKEY_MAGIC, sizeof(*packed), SIZE_MAX);
    if (fault == NULL && route != NULL && packed->context_id != peer_context) {
        fault = "was packed by another context than the one that this endpoint leads to";
    }
    if (fault != NULL) {
        ucs_error("cannot unpack a remote key: it %s", fault);
        return UCS_ERR_INVALID_PARAM;
    }

    ucp_rkey_h rkey = malloc(sizeof(*rkey));
    if (rkey == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    *rkey = (ucp_rkey_t){.address = packed->address,
                         .length = packed->length,
                         .access = packed->access,
                         .region = packed->region,
                         .context_id = packed->context_id};
    if (route != NULL) {
        ucp_rkey_unpack_lane(route, UCP_LANE_ORDERED, UCT_MD_FLAG_RKEY_PTR, packed, &rkey->mapped);
        ucp_rkey_unpack_lane(route, UCP_LANE_BULK, UCT_MD_FLAG_REG, packed, &rkey->bulk);
    }
    *rkey_p = rkey;
    return UCS_OK;
}

void ucp_rkey_destroy(ucp_rkey_h rkey)
{
    if (rkey->mapped.component != NULL) {
        uct_rkey_release(rkey->mapped.component, &rkey->mapped.bundle);
    }
    if (rkey->bulk.component != NULL) {
        uct_rkey_release(rkey->bulk.component, &rkey->bulk.bundle);
    }
    free(rkey);
}

ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t address, void **address_p)
{
    if (rkey->mapped.component == NULL) {
        return UCS_ERR_UNREACHABLE;
    }
    if (!ucp_range_holds(rkey->address, rkey->length, address, 0)) {
        return UCS_ERR_INVALID_ADDR;
    }
    *address_p = (void *)(address + rkey->mapped.bundle.rkey);
    return UCS_OK;
}

static int ucp_compare(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

/* Keys stand in for each other only if they are to the same region. */
ucs_status_t ucp_rkey_compare(ucp_worker_h worker, ucp_rkey_h a, ucp_rkey_h b,
                              const ucp_rkey_compare_params_t *params, int *result)
{
    if (params->field_mask != 0 || result == NULL) {
        ucs_error("ucp_rkey_compare takes no parameters, and needs a place for its result");
        return UCS_ERR_INVALID_PARAM;
    }
    *result = a->context_id != b->context_id ? ucp_compare(a->context_id, b->context_id)
                                             : ucp_compare(a->region, b->region);
    return UCS_OK;
}
