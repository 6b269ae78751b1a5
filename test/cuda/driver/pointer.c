/* What the driver says about an address. */
#include "driver.h"

#include <string.h>

#define NO_LOCATION (-2)

/* A pool's handle is the address of one of these; no call looks inside. */
static char default_pools[MAX_GPUS];

static CUresult put_32(void *data, uint32_t value)
{
    memcpy(data, &value, sizeof(value));
    return CUDA_SUCCESS;
}

static CUresult put_64(void *data, uint64_t value)
{
    memcpy(data, &value, sizeof(value));
    return CUDA_SUCCESS;
}

/* Every attribute of memory that the driver does not know is zero. */
static CUresult get_attribute(void *data, CUpointer_attribute attribute, CUdeviceptr address)
{
    static const struct region unknown;
    const struct region *found = region_find(address), *region = found ? found : &unknown;
    const struct range *reservation = region->kind == REGION_VMM ? range_find(address) : NULL;
    int type = region_is_host(region) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;

    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        return put_64(data, (uintptr_t)region->context);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        return put_32(data, found ? type : 0);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        return put_64(data, found ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        return put_64(data, found && region->block == NULL ? address : 0);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
        return put_32(data, region->sync_memops);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        return put_64(data, region->buffer_id);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        return put_32(data, region->kind == REGION_MANAGED);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        return put_32(data, region->device);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        return put_32(data, found && region->kind == REGION_DEVICE);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        return put_64(data, reservation ? reservation->base : region->base);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        return put_64(data, reservation ? reservation->size : region->size);
    case CU_POINTER_ATTRIBUTE_MAPPED:
        return put_32(data, found != NULL);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        return put_64(data,
                      reservation ? region->block->header->properties.requestedHandleTypes : 0);
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
        return put_32(data, false);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        return put_64(data,
                      region->kind == REGION_POOL ? (uintptr_t)&default_pools[region->device] : 0);
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
        return put_64(data, region->size);
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
        return put_64(data, region->base);
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr address)
{
    ENTER(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER ? NEEDS_CONTEXT : NEEDS_INIT);
    struct region *region = region_find(address);

    REQUIRE(region != NULL, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(attribute != CU_POINTER_ATTRIBUTE_HOST_POINTER || region->block == NULL,
            CUDA_ERROR_INVALID_VALUE);
    return get_attribute(data, attribute, address);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **data,
                                CUdeviceptr address)
{
    ENTER(NEEDS_INIT);
    for (unsigned i = 0; i < count; i++) {
        TRY(get_attribute(data[i], attributes[i], address));
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute,
                               CUdeviceptr address)
{
    ENTER(NEEDS_INIT);
    struct region *region = region_find(address);

    REQUIRE(region && attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(region->kind != REGION_VMM, CUDA_ERROR_NOT_SUPPORTED);
    region->sync_memops = *(const unsigned *)value != 0;

    /* Synchronous copies that have returned early must land now. They are in the default stream. */
    if (region->sync_memops && region->context != NULL) {
        COUNT(IMPLICIT_SYNCS)++;
        queue_wait(stream_end(region->context->default_stream));
    }
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
    ENTER(NEEDS_CONTEXT);
    struct region *region = region_find(address);

    REQUIRE(region != NULL, CUDA_ERROR_NOT_FOUND);
    if (base != NULL) {
        *base = region->base;
    }
    if (size != NULL) {
        *size = region->size;
    }
    return CUDA_SUCCESS;
}

/* Managed memory is never advised or prefetched here. */
CUresult cuMemRangeGetAttribute(void *data, size_t data_size, CUmem_range_attribute attribute,
                                CUdeviceptr address, size_t size)
{
    ENTER(NEEDS_INIT);
    REQUIRE(region_covers(address, size) && region_find(address)->kind == REGION_MANAGED &&
                data_size == sizeof(int),
            CUDA_ERROR_INVALID_VALUE);
    bool is_location = attribute == CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION ||
                       attribute == CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION;

    return put_32(data, is_location ? NO_LOCATION : 0);
}
