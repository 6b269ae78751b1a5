/*
 * Device addresses are inaccessible mappings, so the CPU faults on them and system calls give
 * EFAULT. A freed range goes back to the kernel, and may return as memory of any kind.
 */
#include "driver.h"

#include <stdlib.h>
#include <sys/mman.h>

#define SMALL_BYTES     (GRANULARITY / 2) /* allocations up to this size share a slab */
#define SMALL_ALIGNMENT 512

static struct range *ranges;
static CUdeviceptr last_unmapped;

static CUdeviceptr map_inaccessible(CUdeviceptr hint, size_t size)
{
    void *start =
        mmap((void *)hint, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    return start == MAP_FAILED ? 0 : (uintptr_t)start;
}

/* Gives the address that was freed last, if the size fits there; 0 on failure. */
CUdeviceptr address_map(size_t size, size_t alignment)
{
    size = round_up(size, GRANULARITY);
    CUdeviceptr start = map_inaccessible(last_unmapped, size);

    if (start % alignment == 0) {
        return start;
    }
    munmap((void *)start, size);
    start = map_inaccessible(0, size + alignment);
    if (start == 0) {
        return 0;
    }
    CUdeviceptr base = round_up(start + 1, alignment);
    munmap((void *)start, base - start);
    munmap((void *)(base + size), start + alignment - base);
    return base;
}

void address_unmap(CUdeviceptr base, size_t size)
{
    munmap((void *)base, round_up(size, GRANULARITY));
    last_unmapped = base;
}

struct range *range_create(size_t size, size_t alignment, bool is_slab)
{
    struct range *range = malloc(sizeof(*range));
    CUdeviceptr base = range ? address_map(size, alignment) : 0;

    if (base == 0) {
        free(range);
        return NULL;
    }
    *range = (struct range){base, size, is_slab, ranges};
    return ranges = range;
}

struct range *range_find(CUdeviceptr address)
{
    struct range *range = ranges;

    while (range != NULL && address - range->base >= range->size) {
        range = range->next;
    }
    return range;
}

void range_destroy(struct range *range)
{
    struct range **link = &ranges;

    while (*link != range) {
        link = &(*link)->next;
    }
    *link = range->next;
    address_unmap(range->base, range->size);
    free(range);
}

static CUdeviceptr first_gap(const struct range *slab, size_t size)
{
    for (CUdeviceptr base = slab->base; base + size <= slab->base + slab->size;) {
        if (!region_overlaps(base, size)) {
            return base;
        }
        base = round_up(region_end(region_from(base)), SMALL_ALIGNMENT);
    }
    return 0;
}

/* The caller adds a region at the address, or frees it, before it allocates again. */
CUdeviceptr address_allocate(size_t size)
{
    struct range *slab;

    if (size > SMALL_BYTES) {
        return address_map(size, GRANULARITY);
    }
    for (slab = ranges; slab != NULL; slab = slab->next) {
        CUdeviceptr base = slab->is_slab ? first_gap(slab, size) : 0;

        if (base != 0) {
            return base;
        }
    }
    slab = range_create(GRANULARITY, GRANULARITY, true);
    return slab ? slab->base : 0;
}

void address_free(CUdeviceptr base, size_t size)
{
    struct range *slab = range_find(base);

    if (slab == NULL) {
        address_unmap(base, size);
    } else if (!region_overlaps(slab->base, slab->size)) {
        range_destroy(slab);
    }
}
