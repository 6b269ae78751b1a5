/*
 * Copies and memsets: what is checked when one is submitted, whether the call waits for it, and
 * how the bytes move. Addresses are translated only then, so memory that has gone is noticed.
 */
#include "driver.h"

#include <stdlib.h>
#include <string.h>

/* What a call's name says about its two addresses. */
enum direction {
    ANY_TO_ANY = 0,
    TO_DEVICE = 1,
    FROM_DEVICE = 2,
    DEVICE_TO_DEVICE = TO_DEVICE | FROM_DEVICE
};

enum timing {
    ASYNCHRONOUS,
    ASYNCHRONOUS_READ_NOW,
    SYNCHRONOUS
};

/* One end of a copy. */
struct end {
    unsigned long long buffer_id;
    bool pageable, on_host, imported, sync_memops;
};

/* Gives the bytes behind an address, and shortens the size to what lies there in one piece. */
static char *translate(CUdeviceptr address, size_t *size)
{
    struct region *region = region_find(address);

    if (region == NULL || region->block == NULL) {
        return (char *)address;
    }
    if (*size > region_end(region) - address) {
        *size = region_end(region) - address;
    }
    return region->block->bytes + (address - region->base);
}

static bool still_there(CUdeviceptr address, size_t size, unsigned long long buffer_id)
{
    return buffer_id == 0 ||
           (region_covers(address, size) && region_find(address)->buffer_id == buffer_id);
}

CUresult copy_carry_out(const struct copy *copy)
{
    if (!still_there(copy->to, copy->size, copy->to_id) ||
        !still_there(copy->from, copy->size, copy->from_id)) {
        return misuse(CUDA_ERROR_ILLEGAL_ADDRESS, "memory was unmapped before its copy had ended");
    }
    for (size_t done = 0, size; done < copy->size; done += size) {
        size = copy->size - done;
        char *to = translate(copy->to + done, &size);

        if (copy->from != 0) {
            const char *from = translate(copy->from + done, &size);

            memmove(to, from, size);
        } else if (copy->pattern == (copy->pattern & 0xff) * 0x01010101) {
            memset(to, copy->pattern & 0xff, size);
        } else {
            for (size_t i = 0; i < size; i += sizeof(copy->pattern)) {
                memcpy(to + i, &copy->pattern, sizeof(copy->pattern));
            }
        }
    }
    return CUDA_SUCCESS;
}

/* VMM memory needs the rights, for the device that copies or for the one that has the memory. */
static bool is_accessible(CUdeviceptr address, size_t size, int rights, CUdevice device)
{
    for (struct region *region = region_find(address);
         region != NULL && region->kind == REGION_VMM && region->base < address + size;
         region = region_find(region_end(region))) {
        if (((region->access[device] | region->access[region->device]) & rights) != rights) {
            return false;
        }
    }
    return true;
}

static CUresult inspect(struct end *end, CUdeviceptr address, size_t size, int rights,
                        const struct stream *stream)
{
    struct region *region = region_find(address);

    if (region == NULL) {
        *end = (struct end){.pageable = true, .on_host = true};
        return address != 0 && range_find(address) == NULL ? CUDA_SUCCESS
                                                           : CUDA_ERROR_INVALID_VALUE;
    }
    REQUIRE(region_covers(address, size) &&
                is_accessible(address, size, rights, stream->resource.context->device),
            CUDA_ERROR_INVALID_VALUE);
    *end = (struct end){.buffer_id = region->buffer_id,
                        .on_host = region_is_host(region),
                        .imported = region->block && region->block->imported,
                        .sync_memops = region->sync_memops};
    return CUDA_SUCCESS;
}

static CUresult wait_for_copy(struct stream *stream)
{
    COUNT(SYNCS)++;
    queue_wait(stream_end(stream));
    return resource_status(&stream->resource);
}

/*
 * A "synchronous" copy returns early if it goes to the GPU from the GPU or from pageable memory,
 * unless SYNC_MEMOPS is set. A copy within the host blocks even if it is "asynchronous".
 */
static bool blocks(const struct end *to, const struct end *from, enum timing timing,
                   const struct context *context)
{
    if (timing != SYNCHRONOUS) {
        return to->on_host && from->on_host;
    }
    return to->on_host || (from->on_host && !from->pageable) || to->sync_memops ||
           from->sync_memops || (context->flags & CU_CTX_SYNC_MEMOPS);
}

static CUresult submit_copy(CUdeviceptr to_address, CUdeviceptr from_address, size_t size,
                            enum direction direction, enum timing timing, CUstream stream)
{
    struct copy copy = {.to = to_address, .from = from_address, .size = size};
    struct end to, from;

    TRY(stream_resolve(&stream));
    if (size == 0) {
        return CUDA_SUCCESS;
    }
    TRY(inspect(&to, to_address, size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, stream));
    TRY(inspect(&from, from_address, size, CU_MEM_ACCESS_FLAGS_PROT_READ, stream));
    REQUIRE(!((direction & TO_DEVICE) && to.pageable) &&
                !((direction & FROM_DEVICE) && from.pageable),
            CUDA_ERROR_INVALID_VALUE);
    COUNT(COPIES)++;
    COUNT(BYTES) += size;
    COUNT(PAGEABLE_COPIES) += to.pageable || from.pageable;
    COUNT(IPC_COPIES) += to.imported || from.imported;

    bool waits = blocks(&to, &from, timing, stream->resource.context);

    copy.to_id = to.buffer_id;
    if (!waits && (timing == ASYNCHRONOUS_READ_NOW || (timing == SYNCHRONOUS && from.pageable))) {
        if (timing == SYNCHRONOUS) {
            /* Earlier work may still have to write the source. */
            TRY(queue_submit(stream, (struct operation){.kind = OPERATION_MARK}));
            TRY(wait_for_copy(stream));
        }
        copy.snapshot = malloc(size);
        REQUIRE(copy.snapshot != NULL, CUDA_ERROR_OUT_OF_MEMORY);
        copy.from = (uintptr_t)copy.snapshot;
        copy_carry_out(&(struct copy){.to = copy.from, .from = from_address, .size = size});
    } else {
        copy.from_id = from.buffer_id;
    }
    CUresult result =
        queue_submit(stream, (struct operation){.kind = OPERATION_COPY, .copy = copy});
    if (result != CUDA_SUCCESS) {
        free(copy.snapshot);
        return result;
    }
    return waits ? wait_for_copy(stream) : CUDA_SUCCESS;
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return submit_copy(to, from, size, ANY_TO_ANY, SYNCHRONOUS, NULL);
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return submit_copy(to, (uintptr_t)from, size, TO_DEVICE, SYNCHRONOUS, NULL);
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return submit_copy((uintptr_t)to, from, size, FROM_DEVICE, SYNCHRONOUS, NULL);
}

CUresult cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return submit_copy(to, from, size, DEVICE_TO_DEVICE, SYNCHRONOUS, NULL);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    ENTER(NEEDS_CONTEXT);
    return submit_copy(to, from, size, ANY_TO_ANY, ASYNCHRONOUS, stream);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream stream)
{
    ENTER(NEEDS_CONTEXT);
    return submit_copy(to, (uintptr_t)from, size, TO_DEVICE, ASYNCHRONOUS, stream);
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream)
{
    ENTER(NEEDS_CONTEXT);
    return submit_copy((uintptr_t)to, from, size, FROM_DEVICE, ASYNCHRONOUS, stream);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    ENTER(NEEDS_CONTEXT);
    return submit_copy(to, from, size, DEVICE_TO_DEVICE, ASYNCHRONOUS, stream);
}

/* The copies of a batch have no order, so they are carried out last first. */
static CUresult submit_batch(const CUdeviceptr *to, const CUdeviceptr *from, const size_t *sizes,
                             size_t count, const CUmemcpyAttributes *attributes,
                             const size_t *starts, size_t num_attributes, size_t *failed,
                             CUstream stream)
{
    *failed = SIZE_MAX;
    REQUIRE(stream != NULL && stream != CU_STREAM_LEGACY && num_attributes > 0 && starts[0] == 0,
            CUDA_ERROR_INVALID_VALUE);
    for (size_t i = 0; i < num_attributes; i++) {
        REQUIRE(starts[i] < (i + 1 < num_attributes ? starts[i + 1] : count) &&
                    attributes[i].srcAccessOrder >= CU_MEMCPY_SRC_ACCESS_ORDER_STREAM &&
                    attributes[i].srcAccessOrder <= CU_MEMCPY_SRC_ACCESS_ORDER_ANY,
                CUDA_ERROR_INVALID_VALUE);
    }
    for (size_t i = count, group = num_attributes - 1; i-- > 0;) {
        group -= i < starts[group];
        bool now = attributes[group].srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL;

        *failed = i;
        TRY(submit_copy(to[i], from[i], sizes[i], ANY_TO_ANY,
                        now ? ASYNCHRONOUS_READ_NOW : ASYNCHRONOUS, stream));
    }
    *failed = SIZE_MAX;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                            CUmemcpyAttributes *attributes, size_t *starts, size_t num_attributes,
                            size_t *failed, CUstream stream)
{
    ENTER(NEEDS_CONTEXT);
    return submit_batch(to, from, sizes, count, attributes, starts, num_attributes,
                        failed ? failed : &(size_t){0}, stream);
}

CUresult cuMemcpyBatchAsync_v2(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                               CUmemcpyAttributes *attributes, size_t *starts,
                               size_t num_attributes, CUstream stream)
{
    ENTER(NEEDS_CONTEXT);
    return submit_batch(to, from, sizes, count, attributes, starts, num_attributes, &(size_t){0},
                        stream);
}

/* A "synchronous" memset of device memory returns early too, unless SYNC_MEMOPS is set. */
static CUresult submit_memset(CUdeviceptr address, uint32_t pattern, size_t count, size_t width,
                              enum timing timing, CUstream stream)
{
    struct copy copy = {.to = address, .size = count * width, .pattern = pattern};
    struct end to;

    TRY(stream_resolve(&stream));
    if (count == 0) {
        return CUDA_SUCCESS;
    }
    TRY(inspect(&to, address, copy.size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, stream));
    REQUIRE(!to.pageable && address % width == 0, CUDA_ERROR_INVALID_VALUE);
    copy.to_id = to.buffer_id;
    TRY(queue_submit(stream, (struct operation){.kind = OPERATION_COPY, .copy = copy}));
    return blocks(&to, &(struct end){0}, timing, stream->resource.context) ? wait_for_copy(stream)
                                                                           : CUDA_SUCCESS;
}

CUresult cuMemsetD8_v2(CUdeviceptr address, unsigned char value, size_t count)
{
    ENTER(NEEDS_CONTEXT);
    return submit_memset(address, value * 0x01010101u, count, 1, SYNCHRONOUS, NULL);
}

CUresult cuMemsetD32_v2(CUdeviceptr address, unsigned value, size_t count)
{
    ENTER(NEEDS_CONTEXT);
    return submit_memset(address, value, count, 4, SYNCHRONOUS, NULL);
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t count, CUstream stream)
{
    ENTER(NEEDS_CONTEXT);
    return submit_memset(address, value * 0x01010101u, count, 1, ASYNCHRONOUS, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned value, size_t count, CUstream stream)
{
    ENTER(NEEDS_CONTEXT);
    return submit_memset(address, value, count, 4, ASYNCHRONOUS, stream);
}
