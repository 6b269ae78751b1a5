/* Allocating and freeing device, pool, managed and pinned memory, and registering host memory. */
#include "driver.h"

#include <sys/mman.h>
#include <unistd.h>

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes)
{
    ENTER(NEEDS_CONTEXT);
    size_t used = gpu_used_bytes(device_gpu(context_current()->device));

    *total_bytes = settings.gpu_bytes;
    *free_bytes = used < settings.gpu_bytes ? settings.gpu_bytes - used : 0;
    return CUDA_SUCCESS;
}

static CUresult allocate_on_gpu(CUdeviceptr *address, size_t size, enum region_kind kind,
                                struct context *context)
{
    struct region region = {.kind = kind,
                            .size = size,
                            .context = kind == REGION_POOL ? NULL : context,
                            .device = context->device};

    REQUIRE(size > 0, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(size <= settings.gpu_bytes, CUDA_ERROR_OUT_OF_MEMORY);
    region.base = address_allocate(size);
    REQUIRE(region.base != 0, CUDA_ERROR_OUT_OF_MEMORY);
    region.block = block_create(device_gpu(region.device), size);
    if (region.block == NULL) {
        address_free(region.base, size);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    TRY(region_add(region));
    *address = region.base;
    return CUDA_SUCCESS;
}

static CUresult add_accessible(CUdeviceptr base, size_t size, enum region_kind kind)
{
    struct context *context = context_current();

    return region_add((struct region){
        .kind = kind, .base = base, .size = size, .context = context, .device = context->device});
}

static CUresult allocate_accessible(CUdeviceptr *address, size_t size, enum region_kind kind)
{
    int flags = MAP_FIXED | MAP_ANONYMOUS | (kind == REGION_PINNED ? MAP_SHARED : MAP_PRIVATE);

    REQUIRE(size > 0, CUDA_ERROR_INVALID_VALUE);
    CUdeviceptr base = address_map(size, GRANULARITY);

    REQUIRE(base != 0, CUDA_ERROR_OUT_OF_MEMORY);
    if (mmap((void *)base, size, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) {
        address_unmap(base, size);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    TRY(add_accessible(base, size, kind));
    *address = base;
    return CUDA_SUCCESS;
}

static CUresult wait_and_destroy(CUdeviceptr base, enum region_kind kind, CUresult unknown)
{
    REQUIRE(region_at(base, kind) != NULL, unknown);
    if (kind != REGION_POOL) {
        queue_wait_implicitly();
    }
    /* Another thread may have freed the region during the wait. */
    struct region *region = region_at(base, kind);

    REQUIRE(region != NULL, unknown);
    region_destroy(region);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return allocate_on_gpu(address, size, REGION_DEVICE, context_current());
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST, CUDA_ERROR_INVALID_VALUE);
    return allocate_accessible(address, size, REGION_MANAGED);
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
    ENTER(NEEDS_CONTEXT);
    if (address == 0) {
        return CUDA_SUCCESS;
    }
    enum region_kind kind = region_at(address, REGION_POOL)      ? REGION_POOL
                            : region_at(address, REGION_MANAGED) ? REGION_MANAGED
                                                                 : REGION_DEVICE;
    return wait_and_destroy(address, kind, CUDA_ERROR_INVALID_VALUE);
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream)
{
    ENTER(NEEDS_INIT);
    TRY(stream_resolve(&stream));
    return allocate_on_gpu(address, size, REGION_POOL, stream->resource.context);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream)
{
    ENTER(NEEDS_INIT);
    TRY(stream_resolve(&stream));
    REQUIRE(region_at(address, REGION_POOL) != NULL, CUDA_ERROR_INVALID_VALUE);
    return queue_submit(stream, (struct operation){.kind = OPERATION_FREE, .free = address});
}

static CUresult allocate_pinned(void **pointer, size_t size)
{
    CUdeviceptr address;

    TRY(allocate_accessible(&address, size, REGION_PINNED));
    *pointer = (void *)address;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocHost_v2(void **pointer, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return allocate_pinned(pointer, size);
}

CUresult cuMemHostAlloc(void **pointer, size_t size, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    return allocate_pinned(pointer, size);
}

CUresult cuMemFreeHost(void *pointer)
{
    ENTER(NEEDS_CONTEXT);
    return wait_and_destroy((uintptr_t)pointer, REGION_PINNED, CUDA_ERROR_INVALID_VALUE);
}

CUresult cuMemHostRegister_v2(void *pointer, size_t size, unsigned flags)
{
    CUdeviceptr base = (uintptr_t)pointer;
    size_t offset = base % sysconf(_SC_PAGESIZE);

    ENTER(NEEDS_CONTEXT);
    if (region_overlaps(base, size)) {
        return region_from(base)->kind == REGION_REGISTERED
                   ? CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
                   : CUDA_ERROR_INVALID_VALUE;
    }
    /* msync() fails if a page is not mapped. */
    REQUIRE(size > 0 && range_find(base) == NULL &&
                msync((void *)(base - offset), size + offset, MS_ASYNC) == 0,
            CUDA_ERROR_INVALID_VALUE);
    return add_accessible(base, size, REGION_REGISTERED);
}

CUresult cuMemHostUnregister(void *pointer)
{
    ENTER(NEEDS_CONTEXT);
    return wait_and_destroy((uintptr_t)pointer, REGION_REGISTERED,
                            CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *address, void *pointer, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    struct region *region = region_find((uintptr_t)pointer);

    REQUIRE(region != NULL && region_is_host(region) && flags == 0, CUDA_ERROR_INVALID_VALUE);
    *address = (uintptr_t)pointer;
    return CUDA_SUCCESS;
}
