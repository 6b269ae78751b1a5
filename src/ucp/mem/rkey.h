/* An unpacked rkey: a peer's region, and how this process can reach it. */
#pragma once

#include <ucp/mem/region.h>

typedef struct ucp_rkey {
    uint64_t address;
    uint64_t length;
    uint64_t end; /* their sum, which saves a put three instructions */
    unsigned access;
    unsigned direct_access;   /* the rights of loads and stores; 0 unless it is mapped here */
    const uint8_t *is_live;   /* see ucp_rkey_is_live() */
    uct_rkey_bundle_t mapped; /* its rkey turns a remote address into a local one */
    uct_component_h mapper;   /* the component that has mapped it; or NULL */
    const struct ucp_lane_config *put_config; /* whose ordered lane can put by `put_key`; or NULL */
    uct_rkey_t put_key;
    uint64_t region;
    uint64_t context_id;
    uct_remote_region_t by_kernel;
    uct_accel_key_t by_gpu;
    ucp_atomic_domain_t domain;
    uint8_t memory_type;
    uint32_t refs;     /* the program's, and one for each request that uses it */
    uint32_t mds;      /* bits for the owner's mds that have a key here */
    uint32_t far_mds;  /* those of them that are not the nearest to its GPU */
    uct_rkey_t keys[]; /* by the owner's md */
} ucp_rkey_t;

/*
 * Whether a region that is mapped here is a peer's allocation that has not been freed. False for a
 * region of this context, which needs a reference instead.
 */
UCS_INLINE bool ucp_rkey_is_live(const ucp_rkey_t *rkey)
{
    return ucs_likely(__atomic_load_n(rkey->is_live, __ATOMIC_RELAXED));
}

/* For use after a load, which may give zeros if it races with the freeing. A store does no harm. */
UCS_INLINE bool ucp_rkey_is_still_live(const ucp_rkey_t *rkey)
{
    /* Keeps the loads from the region ahead of the flag's; pairs with uct_arena_free(). */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return ucp_rkey_is_live(rkey);
}

/* Open MPI destroys rkeys before it flushes. Any thread may undo this by ucp_rkey_destroy(). */
static inline ucp_rkey_h ucp_rkey_ref(ucp_rkey_h rkey)
{
    __atomic_add_fetch(&rkey->refs, 1, __ATOMIC_RELAXED);
    return rkey;
}

/*
 * Maps the peer's memory if the md `mapper` can. Refuses an rkey of another context than
 * *peer_context. Either may be NULL. Logs a failure.
 */
ucs_status_t ucp_rkey_unpack(ucp_context_h context, const void *buffer, const uct_md_info_t *mapper,
                             const uint64_t *peer_context, ucp_rkey_h *rkey_p);
