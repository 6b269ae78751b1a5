/*
 * The range set of pgtable.h: a trie of the regions' last addresses, a hex digit a level, with each
 * region as near the root as its neighbours allow. Regions do not overlap, so every query reduces
 * to finding the first region that ends after an address.
 */
#include <ucs/datastruct/pgtable.h>
#include <ucs/debug/log.h>
#include <ucs/sys/compiler.h>

/* An entry is 0, a region, or a directory with this bit added. */
#define UCS_PGT_DIR_BIT 1ul

#define UCS_PGT_TOP_SHIFT (64 - UCS_PGT_ENTRY_SHIFT)

static ucs_pgt_dir_t *ucs_pgt_dir_of(ucs_pgt_entry_t entry)
{
    return entry.value & UCS_PGT_DIR_BIT ? (ucs_pgt_dir_t *)(entry.value - UCS_PGT_DIR_BIT) : NULL;
}

static unsigned ucs_pgt_digit(ucs_pgt_addr_t address, int shift)
{
    return (address >> shift) % UCS_PGT_ENTRIES_PER_DIR;
}

static ucs_pgt_region_t *ucs_pgt_first_ending_after(ucs_pgt_entry_t entry, int shift,
                                                    ucs_pgt_addr_t address)
{
    const ucs_pgt_dir_t *dir = ucs_pgt_dir_of(entry);
    ucs_pgt_region_t *region = NULL;

    if (dir == NULL) {
        region = (ucs_pgt_region_t *)entry.value;
        return region != NULL && region->end > address ? region : NULL;
    }

    /* Under the digits above the address's own, every region ends after the address. */
    for (unsigned i = ucs_pgt_digit(address, shift); i < UCS_PGT_ENTRIES_PER_DIR && region == NULL;
         i++) {
        region = ucs_pgt_first_ending_after(dir->entries[i], shift - UCS_PGT_ENTRY_SHIFT, address);
        address = 0;
    }
    return region;
}

/* The first region that holds an address from `from` to `to`. */
static ucs_pgt_region_t *ucs_pgt_first_in(const ucs_pgtable_t *pgtable, ucs_pgt_addr_t from,
                                          ucs_pgt_addr_t to)
{
    ucs_pgt_region_t *region = ucs_pgt_first_ending_after(pgtable->root, UCS_PGT_TOP_SHIFT, from);

    return region != NULL && region->start <= to && from <= to ? region : NULL;
}

ucs_status_t ucs_pgtable_init(ucs_pgtable_t *pgtable, ucs_pgt_dir_alloc_callback_t alloc_cb,
                              ucs_pgt_dir_release_callback_t release_cb)
{
    *pgtable = (ucs_pgtable_t){.pgd_alloc_cb = alloc_cb, .pgd_release_cb = release_cb};
    return UCS_OK;
}

ucs_pgt_region_t *ucs_pgtable_lookup(const ucs_pgtable_t *pgtable, ucs_pgt_addr_t address)
{
    return ucs_pgt_first_in(pgtable, address, address);
}

void ucs_pgtable_search_range(const ucs_pgtable_t *pgtable, ucs_pgt_addr_t from, ucs_pgt_addr_t to,
                              ucs_pgt_search_callback_t cb, void *arg)
{
    ucs_pgt_region_t *region;

    while ((region = ucs_pgt_first_in(pgtable, from, to)) != NULL) {
        from = region->end;
        cb(pgtable, region, arg);
    }
}

ucs_status_t ucs_pgtable_insert(ucs_pgtable_t *pgtable, ucs_pgt_region_t *region)
{
    ucs_pgt_entry_t *entry = &pgtable->root;

    if (region->start >= region->end || (region->start | region->end) % UCS_PGT_ADDR_ALIGN != 0) {
        return UCS_ERR_INVALID_PARAM;
    }
    if (ucs_pgt_first_in(pgtable, region->start, region->end - 1) != NULL) {
        return UCS_ERR_ALREADY_EXISTS;
    }

    for (int shift = UCS_PGT_TOP_SHIFT; entry->value != 0; shift -= UCS_PGT_ENTRY_SHIFT) {
        ucs_pgt_dir_t *dir = ucs_pgt_dir_of(*entry);

        if (dir == NULL) {
            /* Another region is in the way, and moves down a level. */
            dir = pgtable->pgd_alloc_cb(pgtable);
            if (dir == NULL) {
                return UCS_ERR_NO_MEMORY;
            }
            *dir = (ucs_pgt_dir_t){.count = 0};
            dir->entries[ucs_pgt_digit(((ucs_pgt_region_t *)entry->value)->end - 1, shift)] =
                *entry;
            entry->value = (ucs_pgt_addr_t)dir + UCS_PGT_DIR_BIT;
        }
        entry = &dir->entries[ucs_pgt_digit(region->end - 1, shift)];
    }
    entry->value = (ucs_pgt_addr_t)region;
    pgtable->num_regions++;
    return UCS_OK;
}

/* Clears the entry of `last`, then releases the directories left with one region or none. */
static void ucs_pgt_erase(ucs_pgtable_t *pgtable, ucs_pgt_entry_t *entry, int shift,
                          ucs_pgt_addr_t last)
{
    ucs_pgt_dir_t *dir = ucs_pgt_dir_of(*entry);
    ucs_pgt_entry_t survivor = {0};

    if (dir != NULL) {
        ucs_pgt_erase(pgtable, &dir->entries[ucs_pgt_digit(last, shift)],
                      shift - UCS_PGT_ENTRY_SHIFT, last);
        for (unsigned i = 0; i < UCS_PGT_ENTRIES_PER_DIR; i++) {
            if (dir->entries[i].value == 0) {
                continue;
            }
            if (survivor.value != 0 || ucs_pgt_dir_of(dir->entries[i]) != NULL) {
                return;
            }
            survivor = dir->entries[i];
        }
        pgtable->pgd_release_cb(pgtable, dir);
    }
    *entry = survivor;
}

ucs_status_t ucs_pgtable_remove(ucs_pgtable_t *pgtable, ucs_pgt_region_t *region)
{
    if (ucs_pgtable_lookup(pgtable, region->start) != region) {
        return UCS_ERR_NO_ELEM;
    }
    ucs_pgt_erase(pgtable, &pgtable->root, UCS_PGT_TOP_SHIFT, region->end - 1);
    pgtable->num_regions--;
    return UCS_OK;
}

static void ucs_pgt_dismantle(ucs_pgtable_t *pgtable, ucs_pgt_entry_t entry,
                              ucs_pgt_search_callback_t cb, void *arg)
{
    ucs_pgt_dir_t *dir = ucs_pgt_dir_of(entry);

    if (dir != NULL) {
        for (unsigned i = 0; i < UCS_PGT_ENTRIES_PER_DIR; i++) {
            ucs_pgt_dismantle(pgtable, dir->entries[i], cb, arg);
        }
        pgtable->pgd_release_cb(pgtable, dir);
    } else if (entry.value != 0 && cb != NULL) {
        cb(pgtable, (ucs_pgt_region_t *)entry.value, arg);
    }
}

void ucs_pgtable_purge(ucs_pgtable_t *pgtable, ucs_pgt_search_callback_t cb, void *arg)
{
    ucs_pgt_entry_t root = pgtable->root;

    pgtable->root.value = 0;
    pgtable->num_regions = 0;
    ucs_pgt_dismantle(pgtable, root, cb, arg);
}

void ucs_pgtable_cleanup(ucs_pgtable_t *pgtable)
{
    if (pgtable->num_regions != 0) {
        ucs_warn("a page table still holds %u regions", pgtable->num_regions);
    }
    ucs_pgtable_purge(pgtable, NULL, NULL);
}
