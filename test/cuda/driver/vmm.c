/* Virtual memory management: reserved addresses, allocation handles, and mappings of one to the
 * other. */
#include "driver.h"

#include <unistd.h>

/*
 * The file offset of an exported descriptor. It goes along when the descriptor is passed on, but
 * not when the file is opened anew through /proc, which gives no access to a real GPU's memory
 * either.
 */
#define EXPORT_MARK 0x564d4d

static bool is_whole_pages(size_t size)
{
    return size > 0 && size % GRANULARITY == 0;
}

static CUresult check_location(const CUmemLocation *location)
{
    REQUIRE(location->type == CU_MEM_LOCATION_TYPE_DEVICE, CUDA_ERROR_INVALID_VALUE);
    return device_exists(location->id) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

static CUresult check_properties(const CUmemAllocationProp *properties)
{
    REQUIRE(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED, CUDA_ERROR_INVALID_VALUE);
    return check_location(&properties->location);
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option)
{
    ENTER(NEEDS_INIT);
    *granularity = GRANULARITY;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *base, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags)
{
    ENTER(NEEDS_INIT);
    REQUIRE(is_whole_pages(size) && (alignment & (alignment - 1)) == 0 && flags == 0,
            CUDA_ERROR_INVALID_VALUE);
    struct range *range =
        range_create(size, alignment > GRANULARITY ? alignment : GRANULARITY, false);

    REQUIRE(range != NULL, CUDA_ERROR_OUT_OF_MEMORY);
    COUNT(LIVE_HANDLES)++;
    *base = range->base;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr base, size_t size)
{
    ENTER(NEEDS_INIT);
    struct range *range = range_find(base);

    REQUIRE(range && range->base == base && range->size == size && !region_overlaps(base, size),
            CUDA_ERROR_INVALID_VALUE);
    range_destroy(range);
    COUNT(LIVE_HANDLES)--;
    return CUDA_SUCCESS;
}

/* Turns the caller's reference into a handle. */
static CUmemGenericAllocationHandle make_handle(struct block *block)
{
    block->handles++;
    COUNT(LIVE_HANDLES)++;
    return (uintptr_t)block;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags)
{
    ENTER(NEEDS_INIT);
    REQUIRE(is_whole_pages(size) && flags == 0, CUDA_ERROR_INVALID_VALUE);
    TRY(check_properties(properties));
    REQUIRE((properties->requestedHandleTypes & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) == 0,
            CUDA_ERROR_NOT_SUPPORTED);
    struct block *block = block_create(device_gpu(properties->location.id), size);

    REQUIRE(block != NULL, CUDA_ERROR_OUT_OF_MEMORY);
    block->header->properties = *properties;
    *handle = make_handle(block);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    ENTER(NEEDS_INIT);
    struct block *block = block_of_handle(handle);

    REQUIRE(block != NULL, CUDA_ERROR_INVALID_VALUE);
    block->handles--;
    COUNT(LIVE_HANDLES)--;
    block_put(block);
    return CUDA_SUCCESS;
}

/* Memory of a GPU that this process cannot see is reported as device 0's. */
static CUdevice block_device(const struct block *block)
{
    CUdevice device = gpu_device(block->header->gpu);

    return device >= 0 ? device : 0;
}

CUresult cuMemMap(CUdeviceptr base, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags)
{
    ENTER(NEEDS_INIT);
    struct block *block = block_of_handle(handle);
    struct range *range = range_find(base);

    REQUIRE(block && is_whole_pages(size) && base % GRANULARITY == 0 && flags == 0,
            CUDA_ERROR_INVALID_VALUE);
    REQUIRE(range && !range->is_slab && size <= range->base + range->size - base &&
                !region_overlaps(base, size),
            CUDA_ERROR_INVALID_VALUE);
    REQUIRE(offset == 0 && size == block->header->size, CUDA_ERROR_NOT_SUPPORTED);
    block->references++;
    return region_add((struct region){.kind = REGION_VMM,
                                      .base = base,
                                      .size = size,
                                      .device = block_device(block),
                                      .block = block});
}

static bool is_whole_mappings(CUdeviceptr base, size_t size)
{
    return size > 0 && region_at(base, REGION_VMM) && region_covers(base, size) &&
           region_end(region_find(base + size - 1)) == base + size;
}

/* Nothing promises that this waits for queued copies, so it does not. */
CUresult cuMemUnmap(CUdeviceptr base, size_t size)
{
    ENTER(NEEDS_INIT);
    REQUIRE(is_whole_mappings(base, size), CUDA_ERROR_INVALID_VALUE);
    while (region_overlaps(base, size)) {
        region_destroy(region_from(base));
    }
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr base, size_t size, const CUmemAccessDesc *rights, size_t count)
{
    ENTER(NEEDS_INIT);
    REQUIRE(is_whole_mappings(base, size) && count > 0, CUDA_ERROR_INVALID_VALUE);
    for (CUdeviceptr address = base; address < base + size;) {
        struct region *region = region_find(address);

        for (const CUmemAccessDesc *right = rights; right < rights + count; right++) {
            TRY(check_location(&right->location));
            REQUIRE(settings.peer_access ||
                        device_gpu(right->location.id) == region->block->header->gpu,
                    CUDA_ERROR_INVALID_DEVICE);
            region->access[right->location.id] = right->flags;
        }
        address = region_end(region);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location,
                        CUdeviceptr address)
{
    ENTER(NEEDS_INIT);
    struct region *region = region_find(address);

    REQUIRE(region && region->kind == REGION_VMM, CUDA_ERROR_INVALID_VALUE);
    TRY(check_location(location));
    *flags = region->access[location->id];
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    ENTER(NEEDS_INIT);
    struct region *region = region_find((uintptr_t)address);

    REQUIRE(region && region->kind == REGION_VMM, CUDA_ERROR_INVALID_VALUE);
    region->block->references++;
    *handle = make_handle(region->block);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties,
                                                CUmemGenericAllocationHandle handle)
{
    ENTER(NEEDS_INIT);
    struct block *block = block_of_handle(handle);

    REQUIRE(block != NULL, CUDA_ERROR_INVALID_VALUE);
    *properties = block->header->properties;
    properties->location.id = block_device(block);
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags)
{
    ENTER(NEEDS_INIT);
    struct block *block = block_of_handle(handle);

    REQUIRE(block && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && flags == 0 &&
                (block->header->properties.requestedHandleTypes & type),
            CUDA_ERROR_INVALID_VALUE);
    int fd = block_open(block->header->name);

    REQUIRE(fd >= 0, CUDA_ERROR_OPERATING_SYSTEM);
    lseek(fd, EXPORT_MARK, SEEK_SET);
    *(int *)shareable = fd;
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shareable,
                                        CUmemAllocationHandleType type)
{
    int fd = (intptr_t)shareable;

    ENTER(NEEDS_INIT);
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_SUPPORTED);
    REQUIRE(lseek(fd, 0, SEEK_CUR) == EXPORT_MARK, CUDA_ERROR_INVALID_VALUE);
    struct block *block = block_import(fd);

    REQUIRE(block != NULL, CUDA_ERROR_OUT_OF_MEMORY);
    COUNT(IPC_OPENS)++;
    *handle = make_handle(block);
    return CUDA_SUCCESS;
}
