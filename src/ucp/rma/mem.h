/* Mapped memory, and a peer's key to it. */
#ifndef UCP_MEM_H
#define UCP_MEM_H

#include <ucp/core/context.h>

#include <uct/base/iface.h>

typedef struct ucp_mem {
    ucp_context_h context;
    uint64_t id; /* in the context's regions */
    uintptr_t address;
    size_t length;
    unsigned access; /* UCT_MD_MEM_ACCESS_* */
    ucp_atomic_domain_t domain;
    uint32_t pins; /* copies that threads of this process are making; an unmap waits for them */
    pid_t pid;     /* of the process that mapped it */
    uct_md_h kernel_md; /* through which peers have the kernel copy; or NULL */
    uct_region_key_t kernel_key;
    uct_allocated_memory_t allocation; /* its address is NULL for the user's own memory */
    uct_mem_h handles[];               /* for each of the context's mds; NULL where there is none */
} ucp_mem_t;

typedef struct ucp_rkey {
    uint64_t address;
    uint64_t length;
    uint64_t end; /* their sum, which saves a put three instructions */
    unsigned access;
    unsigned direct_access;   /* what loads and stores may do; 0 unless the region is mapped here */
    const uint8_t *is_live;   /* see ucp_rkey_is_live() */
    uct_rkey_bundle_t mapped; /* its rkey turns a remote address into a local one */
    uct_component_h mapper;   /* or NULL */
    const struct ucp_route *put_route; /* whose ordered lane can put by `put_key`; or NULL */
    uct_rkey_t put_key;
    uint64_t region;
    uint64_t context_id;
    uct_remote_region_t by_kernel;
    ucp_atomic_domain_t domain;
    uint32_t users;    /* the program, and each request that is aimed by it */
    uint32_t mds;      /* bits for the owner's mds that have a key here */
    uct_rkey_t keys[]; /* by the owner's md */
} ucp_rkey_t;

/*
 * Whether a region that is mapped here is a peer's allocation that has not been freed. False for a
 * region of this context, which must be pinned instead.
 */
UCS_INLINE bool ucp_rkey_is_live(const ucp_rkey_t *rkey)
{
    return ucs_likely(__atomic_load_n(rkey->is_live, __ATOMIC_RELAXED));
}

/* A store that races with the freeing does no harm, but a load may give zeros: so ask after it. */
UCS_INLINE bool ucp_rkey_is_still_live(const ucp_rkey_t *rkey)
{
    /* Keeps the loads from the region ahead of the flag's; pairs with uct_arena_free(). */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return ucp_rkey_is_live(rkey);
}

/* Open MPI destroys keys before it flushes. ucp_rkey_destroy() undoes this, on any thread. */
static inline ucp_rkey_h ucp_rkey_hold(ucp_rkey_h rkey)
{
    __atomic_add_fetch(&rkey->users, 1, __ATOMIC_RELAXED);
    return rkey;
}

UCS_INLINE bool ucp_range_holds(uint64_t start, uint64_t length, uint64_t inner,
                                uint64_t inner_length)
{
    uint64_t room = length - (inner - start);
    return ucs_likely(room <= length) && ucs_likely(inner_length <= room);
}

/*
 * Whether a region allows an operation that needs these rights. An aligned atomic may overlap an
 * edge: Open MPI completes one-sided requests by one at an address that it has rounded down.
 */
UCS_INLINE ucs_status_t ucp_region_check(uint64_t start, uint64_t length, unsigned rights,
                                         uint64_t address, uint64_t size, unsigned access)
{
    if (access == UCT_MD_MEM_ACCESS_REMOTE_ATOMIC) {
        if (ucs_unlikely(address & (size - 1))) {
            return UCS_ERR_INVALID_ADDR;
        }
        address = address < start && start - address < size ? start : address;
        size = 1;
    }
    if (ucs_unlikely(!ucp_range_holds(start, length, address, size))) {
        return UCS_ERR_INVALID_ADDR;
    }
    return ucs_likely(rights & access) ? UCS_OK : UCS_ERR_REJECTED;
}

/*
 * The same for one of our own regions, on any thread. On success the region is pinned: an unmap
 * waits until it is unpinned, so pin only for a copy. Otherwise *mem_p is NULL.
 */
ucs_status_t ucp_mem_pin(ucp_context_h context, uint64_t region, uint64_t address, uint64_t size,
                         unsigned access, ucp_mem_h *mem_p);

/* Takes NULL too. Pairs with the acquire in ucp_mem_unmap(). */
UCS_INLINE void ucp_mem_unpin(ucp_mem_h mem)
{
    if (mem != NULL) {
        __atomic_sub_fetch(&mem->pins, 1, __ATOMIC_RELEASE);
    }
}

/* Unmaps what the user has left mapped. */
void ucp_mem_cleanup(ucp_context_h context);

#endif
