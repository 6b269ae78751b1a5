/* GPUDirect RDMA: what a NIC's kernel driver gets of a GPU's memory. */
#include "driver.h"

#include <sys/mman.h>
#include <unistd.h>

static bool can_be_pinned(const struct region *region)
{
    return region != NULL && region->block != NULL && !region->block->imported;
}

/* The descriptor only names the range. Unlike a real one, it does not keep the memory alive. */
CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr address, size_t size,
                                       CUmemRangeHandleType type, unsigned long long flags)
{
    const struct cuda_model_dmabuf dmabuf = {address, size};
    const size_t page = sysconf(_SC_PAGESIZE);

    ENTER(NEEDS_CONTEXT);
    REQUIRE(settings.dmabuf, CUDA_ERROR_NOT_SUPPORTED);
    REQUIRE(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && flags == 0 && address % page == 0 &&
                size % page == 0 && region_overlaps(address, size) &&
                can_be_pinned(region_from(address)),
            CUDA_ERROR_INVALID_VALUE);

    int fd = memfd_create("dmabuf", MFD_CLOEXEC);
    REQUIRE(fd >= 0, CUDA_ERROR_OUT_OF_MEMORY);
    if (write(fd, &dmabuf, sizeof(dmabuf)) != sizeof(dmabuf)) {
        close(fd);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *(int *)handle = fd;
    return CUDA_SUCCESS;
}

/* With an old size of 0, mremap() maps shared memory a second time. */
static char *map_again(CUdeviceptr address, size_t size)
{
    const struct region *region = region_find(address);
    const size_t skip = (address - region->base) % sysconf(_SC_PAGESIZE), total = skip + size;

    char *start = mmap(NULL, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t done = 0, part; start != MAP_FAILED && done < total; done += part) {
        const CUdeviceptr at = address - skip + done;
        region = region_find(at);
        part = region_end(region) - at < total - done ? region_end(region) - at : total - done;
        if (mremap(region->block->bytes + (at - region->base), 0, part,
                   MREMAP_MAYMOVE | MREMAP_FIXED, start + done) == MAP_FAILED) {
            munmap(start, total);
            return NULL;
        }
    }
    return start != MAP_FAILED ? start + skip : NULL;
}

void *rdma_pin(unsigned long long address, size_t size, int *gpu)
{
    char *start = NULL;

    pthread_mutex_lock(&driver_lock);
    const struct region *region = region_find(address);
    if (can_be_pinned(region) && region_covers(address, size)) {
        *gpu = region->block->header->gpu;
        start = map_again(address, size);
    }
    pthread_mutex_unlock(&driver_lock);
    return start;
}
