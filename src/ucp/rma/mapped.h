/* One-sided operations by loads and stores: the parts that the fast paths inline. */
#pragma once

#include <ucp/rma/rma.h>

/* Whether loads and stores would pass no earlier operation. ep->may_copy caches a yes for the fast
 * paths, so whatever makes the endpoint busy must clear it. */
UCS_INLINE bool ucp_rma_is_clear(ucp_ep_h ep)
{
    if (ucs_unlikely(!ep->may_copy)) {
        ep->may_copy =
            ucp_rma_is_idle(ep) && !ucp_ep_has_failed(ep) && ucp_ep_check_call(ep) == UCS_OK;
    }
    return ep->may_copy && !ep->worker->is_fencing;
}

/* Returns the local address of a peer's memory if loads and stores may use it now, or else NULL. */
UCS_INLINE void *ucp_rma_direct(ucp_ep_h ep, const ucp_rkey_t *rkey, uint64_t address, size_t size,
                                unsigned access)
{
    bool is_direct =
        rkey != NULL && (rkey->direct_access & access) && ucp_rma_is_clear(ep) &&
        ucp_region_check(rkey->address, rkey->length, access, address, size, access) == UCS_OK &&
        ucp_rkey_is_live(rkey);
    return ucs_likely(is_direct) ? (void *)(address + rkey->mapped.rkey) : NULL;
}

/* Returns a region of this context, with a reference, if loads and stores may use it now. */
UCS_INLINE ucp_mem_h ucp_rma_direct_own(ucp_ep_h ep, const ucp_rkey_t *rkey, uint64_t address,
                                        size_t size, unsigned access)
{
    ucp_mem_h mem = NULL;

    if (rkey != NULL && (rkey->direct_access & access) && rkey->mapped.handle == NULL &&
        ucp_rma_is_clear(ep)) {
        ucp_mem_ref(ep->worker->context, rkey->region, address, size, access, &mem);
    }
    return mem;
}

/* Does an atomic with the CPU, and stores the old value in `result` unless that is NULL. */
UCS_INLINE void ucp_atomic_apply(const ucp_wire_atomic_t *atomic, void *word, void *result)
{
    size_t size = atomic->access.length;
    uint64_t wide = uct_direct_atomic(word, size, atomic->op, atomic->value, atomic->compare);
    uint32_t narrow = wide;

    if (result != NULL && size == sizeof(narrow)) {
        memcpy(result, &narrow, sizeof(narrow));
    } else if (result != NULL) {
        memcpy(result, &wide, sizeof(wide));
    }
}

/* Pairs with the acquire in ucpx_signal_read(), so that the data is there before the signal. */
UCS_INLINE void ucp_signal_update(uint64_t *word, const ucpx_signal_t *signal)
{
    if (signal->op == UCPX_SIGNAL_SET) {
        __atomic_store_n(word, signal->value, __ATOMIC_RELEASE);
    } else {
        __atomic_fetch_add(word, signal->value, __ATOMIC_RELEASE);
    }
}
