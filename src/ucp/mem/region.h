/* A region: memory that the user has mapped, so that peers may reach it. */
#pragma once

#include <ucp/mem/data.h>

typedef struct ucp_mem {
    ucp_context_h context;
    uint64_t id; /* in the context's regions */
    uintptr_t address;
    size_t length;
    unsigned access; /* UCT_MD_MEM_ACCESS_* */
    ucp_atomic_domain_t domain;
    uint8_t memory_type;
    ucs_sys_device_t device;
    uint32_t refs;      /* one for each copy in progress in this process; an unmap waits for them */
    pid_t pid;          /* of the process that mapped it */
    uct_md_h kernel_md; /* through which peers copy by system calls; or NULL */
    uct_region_key_t kernel_key;
    uct_accel_key_t gpu_key; /* for device memory; or zeros */
    uint64_t queue_id;       /* that of its accelerator, plus 1; 0 for host memory */
    uint32_t far_mds;        /* a bit for each md that is further from the GPU than another */
    bool is_device_allocation;
    uct_allocated_memory_t allocation; /* its address is NULL for the user's own memory */
    uct_mem_h handles[];               /* for each of the context's mds; NULL where there is none */
} ucp_mem_t;

UCS_INLINE bool ucp_range_contains(uint64_t start, uint64_t length, uint64_t inner,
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
    if (ucs_unlikely(!ucp_range_contains(start, length, address, size))) {
        return UCS_ERR_INVALID_ADDR;
    }
    return ucs_likely(rights & access) ? UCS_OK : UCS_ERR_REJECTED;
}

/*
 * Checks an access to one of this context's regions, on any thread. On success *mem_p has a
 * reference. An unmap waits until that is dropped, so keep it only during a copy. On failure *mem_p
 * is NULL.
 */
ucs_status_t ucp_mem_ref(ucp_context_h context, uint64_t region, uint64_t address, uint64_t size,
                         unsigned access, ucp_mem_h *mem_p);

/* Ignores NULL. The release pairs with the acquire in ucp_mem_unmap(). */
UCS_INLINE void ucp_mem_unref(ucp_mem_h mem)
{
    if (mem != NULL) {
        __atomic_sub_fetch(&mem->refs, 1, __ATOMIC_RELEASE);
    }
}

/* Describes a range of a region. The data may outlast the region, so each use needs a reference. */
static inline void ucp_data_init_region(ucp_data_t *data, const ucp_mem_t *mem, uint64_t address,
                                        size_t length)
{
    ucp_data_init_bytes(data, (void *)address, length);
    data->memory_type = mem->memory_type;
    data->device = mem->device;
    data->region = mem->id;
    data->must_wait = false;
    data->batch = UCP_BATCH_NONE;
    data->stage = NULL;
    data->region_owner = mem->context;
}

/* Returns the region of such data with a reference, or NULL if it has been unmapped. */
static inline ucp_mem_h ucp_data_ref_region(const ucp_data_t *data, ucp_context_h context)
{
    ucp_mem_h mem;
    ucp_mem_ref(context, data->region, (uintptr_t)data->buffer, data->length,
                UCT_MD_MEM_ACCESS_LOCAL_READ, &mem);
    return mem;
}

/* Unmaps what the user has left mapped. */
void ucp_mem_cleanup(ucp_context_h context);
