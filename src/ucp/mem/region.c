#include <ucp/mem/region.h>

#include <ucs/debug/log.h>

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define UCP_MEM_REF_POLL_US 20

static unsigned ucp_mem_access(unsigned prot)
{
    bool may_get = prot & UCP_MEM_MAP_PROT_REMOTE_READ;
    bool may_put = prot & UCP_MEM_MAP_PROT_REMOTE_WRITE;
    bool may_write = may_put || (prot & UCP_MEM_MAP_PROT_LOCAL_WRITE);

    return UCT_MD_MEM_ACCESS_LOCAL_READ | (may_write ? UCT_MD_MEM_ACCESS_LOCAL_WRITE : 0) |
           (may_get ? UCT_MD_MEM_ACCESS_REMOTE_GET : 0) |
           (may_put ? UCT_MD_MEM_ACCESS_REMOTE_PUT : 0) |
           (may_get && may_put ? UCT_MD_MEM_ACCESS_REMOTE_ATOMIC : 0);
}

/* An md is tried first, since peers on this host can map what it allocates. */
static ucs_status_t ucp_mem_allocate(ucp_mem_h mem, bool is_fixed)
{
    static const uct_alloc_method_t methods[] = {UCT_ALLOC_METHOD_MD, UCT_ALLOC_METHOD_THP};
    ucp_context_h context = mem->context;
    uct_mem_alloc_params_t params = {.field_mask = UCT_MEM_ALLOC_PARAM_FIELD_FLAGS |
                                                   UCT_MEM_ALLOC_PARAM_FIELD_ADDRESS |
                                                   UCT_MEM_ALLOC_PARAM_FIELD_MDS,
                                     .flags = is_fixed ? UCT_MD_MEM_FLAG_FIXED : 0,
                                     .address = (void *)mem->address,
                                     .mds = {context->mds, context->md_count}};

    ucs_status_t status =
        uct_mem_alloc(mem->length, methods, ucs_array_size(methods), &params, &mem->allocation);
    if (status != UCS_OK) {
        mem->allocation.address = NULL;
        return status;
    }

    mem->address = (uintptr_t)mem->allocation.address;
    mem->length = mem->allocation.length;
    for (unsigned i = 0; i < context->md_count; i++) {
        mem->handles[i] = context->mds[i] == mem->allocation.md ? mem->allocation.memh : NULL;
    }
    return UCS_OK;
}

static void ucp_mem_find_far_mds(ucp_mem_h mem)
{
    uint32_t mds = 0;

    for (unsigned i = 0; i < mem->context->md_count; i++) {
        mds |= mem->handles[i] != UCT_MEM_HANDLE_NULL ? UCS_BIT(i) : 0;
    }
    mem->far_mds = mds & ~ucp_resources_nearest_mds(mem->context, mds, mem->device);
}

/* If a device refuses the memory, peers access it by messages, for atomics too. */
static void ucp_mem_register(ucp_mem_h mem)
{
    const uint64_t keyed = UCT_MD_FLAG_REG | UCT_MD_FLAG_NEED_RKEY;

    for (unsigned i = 0; i < mem->context->md_count && mem->length > 0; i++) {
        const uct_md_attr_t *attr = &mem->context->md_infos[i].attr;
        if ((attr->cap.flags & keyed) == keyed &&
            (attr->cap.reg_mem_types & UCS_BIT(mem->memory_type)) &&
            uct_ext_md_register(mem->context->mds[i], mem->memory_type, (void *)mem->address,
                                mem->length, mem->access | UCT_MD_MEM_FLAG_HIDE_ERRORS,
                                &mem->handles[i]) != UCS_OK) {
            mem->handles[i] = UCT_MEM_HANDLE_NULL;
        }
    }

    if (mem->memory_type != UCS_MEMORY_TYPE_HOST) {
        ucp_mem_find_far_mds(mem);
    }

    /* Every atomic on device memory comes to us as a message; see device_atomic.h. */
    mem->domain = mem->context->domain;
    if (mem->memory_type != UCS_MEMORY_TYPE_HOST ||
        (mem->domain.md != UCP_NO_MD && mem->handles[mem->domain.md] == UCT_MEM_HANDLE_NULL)) {
        mem->domain = (ucp_atomic_domain_t){true, UCP_NO_MD};
    }
}

/* Lets peers on this host copy to and from the region by system calls. */
static ucs_status_t ucp_mem_open_to_kernel(ucp_mem_h mem)
{
    for (unsigned i = 0; i < mem->context->md_count && mem->length > 0; i++) {
        uct_md_h md = mem->context->mds[i];
        const uct_md_info_t *info = &mem->context->md_infos[i];
        if (info->has_regions && (info->attr.cap.reg_mem_types & UCS_BIT(mem->memory_type))) {
            ucs_status_t status = uct_ext_region_open(md, &mem->kernel_key);
            mem->kernel_md = status == UCS_OK ? md : NULL;
            return status;
        }
    }
    return UCS_OK;
}

/* Allocates device memory, or finds the type of the user's. Then lets GPUs on this host reach it.
 */
static ucs_status_t ucp_mem_classify(ucp_mem_h mem, ucs_memory_type_t hint, bool must_allocate)
{
    ucp_context_h context = mem->context;
    void *address = (void *)mem->address;
    ucs_status_t status;

    if (must_allocate || !ucp_memory_is_known(context, hint)) {
        status = ucp_memory_check(context, hint)
                     ?: uct_ext_accel(hint)->allocate(hint, mem->length, &address);
        if (status != UCS_OK) {
            return status;
        }
        mem->address = (uintptr_t)address;
        mem->is_device_allocation = true;
    }
    if (hint != UCS_MEMORY_TYPE_HOST && mem->length > 0) {
        mem->memory_type = uct_ext_accel_detect(context->memory_types, address, &mem->device);
    }
    mem->memory_type = must_allocate ? hint : mem->memory_type;
    if (mem->memory_type == UCS_MEMORY_TYPE_HOST) {
        return UCS_OK;
    }

    const uct_accel_t *accel = uct_ext_accel(mem->memory_type);
    status =
        ucp_memory_check(context, mem->memory_type) ?: accel->queue_id(address, &mem->queue_id);
    mem->queue_id++;
    if (status == UCS_OK && accel->grant != NULL) {
        accel->grant(address, mem->length, context->ipc_types & UCS_BIT(mem->memory_type),
                     &mem->gpu_key);
    }
    return status;
}

static void ucp_mem_free(ucp_mem_h mem)
{
    if (mem->gpu_key.grant != 0) {
        uct_ext_accel(mem->memory_type)->revoke(&mem->gpu_key, true);
    }
    if (mem->kernel_md != NULL) {
        uct_ext_region_close(mem->kernel_md, &mem->kernel_key);
    }
    for (unsigned i = 0; i < mem->context->md_count; i++) {
        if (mem->handles[i] != UCT_MEM_HANDLE_NULL && mem->context->mds[i] != mem->allocation.md) {
            uct_md_mem_dereg(mem->context->mds[i], mem->handles[i]);
        }
    }
    if (mem->allocation.address != NULL) {
        uct_mem_free(&mem->allocation);
    }
    if (mem->is_device_allocation) {
        uct_ext_accel(mem->memory_type)->free((void *)mem->address);
    }
    free(mem);
}

static ucs_status_t ucp_mem_check_params(const ucp_mem_map_params_t *params, unsigned flags,
                                         const void *address, ucs_memory_type_t hint)
{
    if (UCP_PARAM(params, UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER, exported_memh_buffer,
                  NULL) != NULL) {
        ucs_error("only this process's own memory can be mapped");
        return UCS_ERR_UNSUPPORTED;
    }
    if ((flags & UCP_MEM_MAP_FIXED) && hint != UCS_MEMORY_TYPE_HOST &&
        hint != UCS_MEMORY_TYPE_UNKNOWN) {
        ucs_error("only host memory can be allocated at a fixed address");
        return UCS_ERR_UNSUPPORTED;
    }

    const char *fault = NULL;
    if (!(params->field_mask & UCP_MEM_MAP_PARAM_FIELD_LENGTH)) {
        fault = "it needs a length";
    } else if ((flags & UCP_MEM_MAP_FIXED) &&
               (!(flags & UCP_MEM_MAP_ALLOCATE) || address == NULL)) {
        fault = "UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE and an address";
    } else if (!(flags & UCP_MEM_MAP_ALLOCATE) && address == NULL && params->length > 0) {
        fault = "it needs an address, or UCP_MEM_MAP_ALLOCATE";
    }
    if (fault != NULL) {
        ucs_error("cannot map memory: %s", fault);
        return UCS_ERR_INVALID_PARAM;
    }
    return UCS_OK;
}

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params,
                         ucp_mem_h *mem_p)
{
    unsigned flags = UCP_PARAM(params, UCP_MEM_MAP_PARAM_FIELD_FLAGS, flags, 0);
    void *address = UCP_PARAM(params, UCP_MEM_MAP_PARAM_FIELD_ADDRESS, address, NULL);
    ucs_memory_type_t hint = UCP_PARAM(params, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE, memory_type,
                                       UCS_MEMORY_TYPE_UNKNOWN);

    ucs_status_t status = ucp_mem_check_params(params, flags, address, hint);
    if (status != UCS_OK) {
        return status;
    }
    ucp_mem_h mem = calloc(1, sizeof(*mem) + context->md_count * sizeof(mem->handles[0]));
    if (mem == NULL) {
        return ucs_no_memory("a region");
    }

    mem->context = context;
    mem->pid = getpid();
    mem->address = (uintptr_t)address;
    mem->length = params->length;
    mem->access = ucp_mem_access(UCP_PARAM(params, UCP_MEM_MAP_PARAM_FIELD_PROT, prot, UINT_MAX));
    bool must_allocate = (flags & UCP_MEM_MAP_ALLOCATE) && mem->length > 0;
    status = must_allocate && (hint == UCS_MEMORY_TYPE_HOST || hint == UCS_MEMORY_TYPE_UNKNOWN)
                 ? ucp_mem_allocate(mem, flags & UCP_MEM_MAP_FIXED)
                 : ucp_mem_classify(mem, hint, must_allocate);
    status = status ?: ucp_mem_open_to_kernel(mem);
    if (status == UCS_OK) {
        ucp_mem_register(mem);
        pthread_spin_lock(&context->regions_lock);
        mem->id = ucs_idtable_add(&context->regions, mem);
        pthread_spin_unlock(&context->regions_lock);
        status = mem->id != 0 ? UCS_OK : ucs_no_memory("a region");
    }
    if (status != UCS_OK) {
        ucp_mem_free(mem);
        return status;
    }
    *mem_p = mem;
    return UCS_OK;
}

ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h mem)
{
    pthread_spin_lock(&context->regions_lock);
    bool is_ours = mem != NULL && ucs_idtable_find(&context->regions, mem->id) == mem;
    if (is_ours) {
        ucs_idtable_remove(&context->regions, mem->id);
    }
    pthread_spin_unlock(&context->regions_lock);

    if (!is_ours) {
        ucs_error("cannot unmap %p: it is not a mapping of this context", mem);
        return UCS_ERR_INVALID_PARAM;
    }

    /* A forked child inherits the references, but not the threads that would release them. */
    while (__atomic_load_n(&mem->refs, __ATOMIC_ACQUIRE) > 0 && mem->pid == getpid()) {
        usleep(UCP_MEM_REF_POLL_US);
    }

    /* No further copy starts in the region, but the GPU may not have finished those that have. */
    if (mem->memory_type != UCS_MEMORY_TYPE_HOST &&
        __atomic_load_n(&context->region_copies, __ATOMIC_ACQUIRE) > 0) {
        uct_ext_accel(mem->memory_type)->wait_for_all();
    }
    ucp_mem_free(mem);
    return UCS_OK;
}

/* Allocated memory is not freed: a program that never unmaps it may go on using it, as on UCX. */
void ucp_mem_cleanup(ucp_context_h context)
{
    for (uint32_t i = 0; i < context->regions.capacity; i++) {
        ucp_mem_h mem = context->regions.slots[i].object;
        if (mem != NULL) {
            mem->allocation.address = NULL;
            mem->is_device_allocation = false;
            ucp_mem_free(mem);
        }
    }
    ucs_idtable_cleanup(&context->regions);
}

ucs_status_t ucp_mem_ref(ucp_context_h context, uint64_t region, uint64_t address, uint64_t size,
                         unsigned access, ucp_mem_h *mem_p)
{
    pthread_spin_lock(&context->regions_lock);
    ucp_mem_h mem = ucs_idtable_find(&context->regions, region);
    ucs_status_t status = mem == NULL ? UCS_ERR_INVALID_ADDR
                                      : ucp_region_check(mem->address, mem->length, mem->access,
                                                         address, size, access);
    if (ucs_likely(status == UCS_OK)) {
        __atomic_add_fetch(&mem->refs, 1, __ATOMIC_RELAXED);
    }
    pthread_spin_unlock(&context->regions_lock);
    *mem_p = status == UCS_OK ? mem : NULL;
    return status;
}

ucs_status_t ucp_mem_query(ucp_mem_h mem, ucp_mem_attr_t *attr)
{
    UCP_SET_ATTR(attr, UCP_MEM_ATTR_FIELD_ADDRESS, address, (void *)mem->address);
    UCP_SET_ATTR(attr, UCP_MEM_ATTR_FIELD_LENGTH, length, mem->length);
    UCP_SET_ATTR(attr, UCP_MEM_ATTR_FIELD_MEM_TYPE, mem_type, mem->memory_type);
    return UCS_OK;
}

ucs_status_t ucp_mem_advise(ucp_context_h context, ucp_mem_h mem, ucp_mem_advise_params_t *params)
{
    const uint64_t needed = UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS | UCP_MEM_ADVISE_PARAM_FIELD_LENGTH |
                            UCP_MEM_ADVISE_PARAM_FIELD_ADVICE;

    if ((params->field_mask & needed) != needed ||
        !ucp_range_contains(mem->address, mem->length, (uintptr_t)params->address,
                            params->length)) {
        return UCS_ERR_INVALID_PARAM;
    }

    /* Advice may be ignored, so a failure is not reported. */
    uintptr_t start = ucs_align_down((uintptr_t)params->address, ucs_sys_page_size());
    if (params->advice == UCP_MADV_WILLNEED && mem->memory_type == UCS_MEMORY_TYPE_HOST) {
        madvise((void *)start, (uintptr_t)params->address + params->length - start, MADV_WILLNEED);
    }
    return UCS_OK;
}
