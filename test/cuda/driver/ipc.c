/* Legacy IPC: mapping a whole cuMemAlloc() allocation of another process. */
#include "driver.h"

#include <string.h>
#include <unistd.h>

struct ipc_handle {
    uint64_t exporter;
    CUdeviceptr base;
    char name[BLOCK_NAME_BYTES];
};

_Static_assert(sizeof(struct ipc_handle) == sizeof(CUipcMemHandle), "a handle fills the type");

/* An address inside the allocation gives the handle of the whole, without a word. */
CUresult cuIpcGetMemHandle(CUipcMemHandle *result, CUdeviceptr address)
{
    ENTER(NEEDS_CONTEXT);
    struct region *region = region_find(address);

    REQUIRE(region != NULL && region->kind == REGION_DEVICE, CUDA_ERROR_INVALID_VALUE);
    struct ipc_handle handle = {.exporter = process_id, .base = region->base};

    memcpy(handle.name, region->block->header->name, sizeof(handle.name));
    memcpy(result, &handle, sizeof(handle));
    return CUDA_SUCCESS;
}

/* Finds a mapping on the device of what the exporter has, or once had, at these addresses. */
static struct region *find_mapping(const struct region *wanted)
{
    for (struct region *r = region_from(0); r != NULL; r = region_from(region_end(r))) {
        if (r->kind == REGION_IPC && r->context->device == wanted->context->device &&
            r->ipc.exporter == wanted->ipc.exporter &&
            r->ipc.base < wanted->ipc.base + wanted->size &&
            wanted->ipc.base < r->ipc.base + r->size) {
            return r;
        }
    }
    return NULL;
}

/* Gives the address of the block's mapping. If that is a new one, it has its own reference. */
static CUresult map(CUdeviceptr *address, const struct ipc_handle *handle, struct block *block,
                    unsigned flags)
{
    struct context *context = context_current();
    CUdevice owner = gpu_device(block->header->gpu);
    struct region region = {.kind = REGION_IPC,
                            .size = block->header->size,
                            .context = context,
                            .device = owner >= 0 ? owner : context->device,
                            .block = block,
                            .ipc = {handle->exporter, handle->base, 1}};
    struct region *old = find_mapping(&region);

    REQUIRE(!__atomic_load_n(&block->header->freed, __ATOMIC_RELAXED), CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(owner == context->device || (settings.peer_access && flags != 0),
            CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    if (old != NULL) {
        REQUIRE(old->context == context && strcmp(old->block->header->name, handle->name) == 0,
                CUDA_ERROR_ALREADY_MAPPED);
        old->ipc.opens++;
        *address = old->base;
        return CUDA_SUCCESS;
    }
    region.base = address_allocate(region.size);
    REQUIRE(region.base != 0, CUDA_ERROR_MAP_FAILED);
    block->references++;
    TRY(region_add(region));
    COUNT(IPC_OPENS)++;
    *address = region.base;
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcMemHandle given, unsigned flags)
{
    struct ipc_handle handle;

    ENTER(NEEDS_CONTEXT);
    memcpy(&handle, &given, sizeof(handle));
    REQUIRE(flags <= CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && strncmp(handle.name, "gpu", 3) == 0 &&
                handle.name[sizeof(handle.name) - 1] == '\0' && !strchr(handle.name, '/'),
            CUDA_ERROR_INVALID_VALUE);
    REQUIRE(handle.exporter != process_id, CUDA_ERROR_INVALID_CONTEXT);

    int fd = block_open(handle.name);
    REQUIRE(fd >= 0, CUDA_ERROR_INVALID_HANDLE);
    struct block *block = block_import(fd);
    close(fd);
    REQUIRE(block != NULL, CUDA_ERROR_MAP_FAILED);

    CUresult result = map(address, &handle, block, flags);
    block_put(block);
    return result;
}

/* Nothing promises that this waits for queued copies, so it does not. */
CUresult cuIpcCloseMemHandle(CUdeviceptr address)
{
    ENTER(NEEDS_CONTEXT);
    struct region *region = region_at(address, REGION_IPC);

    REQUIRE(region != NULL, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(region->context == context_current(), CUDA_ERROR_INVALID_CONTEXT);
    if (--region->ipc.opens == 0) {
        region_destroy(region);
    }
    return CUDA_SUCCESS;
}
