/* The table of all memory that the driver knows in this process, sorted by address. */
#include "driver.h"

#include <stdlib.h>
#include <string.h>

static struct region **table;
static size_t num_regions, capacity;

static size_t index_from(CUdeviceptr address)
{
    size_t low = 0, high = num_regions;

    while (low < high) {
        size_t middle = (low + high) / 2;

        if (region_end(table[middle]) <= address) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

struct region *region_from(CUdeviceptr address)
{
    size_t index = index_from(address);

    return index < num_regions ? table[index] : NULL;
}

struct region *region_find(CUdeviceptr address)
{
    struct region *region = region_from(address);

    return region && region->base <= address ? region : NULL;
}

struct region *region_at(CUdeviceptr base, enum region_kind kind)
{
    struct region *region = region_find(base);

    return region && region->base == base && region->kind == kind ? region : NULL;
}

bool region_overlaps(CUdeviceptr base, size_t size)
{
    struct region *region = region_from(base);

    return region && region->base < base + size;
}

/* Whether the range lies in one region, or in VMM mappings that are side by side. */
bool region_covers(CUdeviceptr address, size_t size)
{
    struct region *region = region_find(address);

    while (region != NULL && region_end(region) - address < size) {
        region = region->kind == REGION_VMM ? region_at(region_end(region), REGION_VMM) : NULL;
    }
    return region != NULL;
}

static uint64_t *live_count(const struct region *region)
{
    return region->block && region->block->imported ? &COUNT(LIVE_MAPPINGS)
                                                    : &COUNT(LIVE_ALLOCATIONS);
}

static void release_memory(const struct region *region)
{
    if (region->kind == REGION_DEVICE) {
        __atomic_store_n(&region->block->header->freed, true, __ATOMIC_RELAXED);
    }
    if (region->block != NULL) {
        block_put(region->block);
    }
    if (region->kind != REGION_VMM && region->kind != REGION_REGISTERED) {
        address_free(region->base, region->size);
    }
}

static bool make_room(void)
{
    if (num_regions == capacity) {
        struct region **larger = realloc(table, (2 * capacity + 64) * sizeof(*table));

        if (larger == NULL) {
            return false;
        }
        table = larger;
        capacity = 2 * capacity + 64;
    }
    return true;
}

/* Takes over the region's addresses and its reference to a block, even on failure. */
CUresult region_add(struct region region)
{
    static unsigned long long last_buffer_id;
    struct region *added = make_room() ? malloc(sizeof(*added)) : NULL;
    size_t index = index_from(region.base);

    if (added == NULL) {
        release_memory(&region);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *added = region;
    added->buffer_id = ++last_buffer_id;
    memmove(table + index + 1, table + index, (num_regions++ - index) * sizeof(*table));
    table[index] = added;
    ++*live_count(added);
    return CUDA_SUCCESS;
}

void region_destroy(struct region *region)
{
    size_t index = index_from(region->base);

    memmove(table + index, table + index + 1, (--num_regions - index) * sizeof(*table));
    --*live_count(region);
    release_memory(region);
    free(region);
}
