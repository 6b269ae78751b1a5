/*
 * A set of address ranges that do not overlap, for outside libraries. The caller serialises access.
 */
#ifndef UCS_DATASTRUCT_PGTABLE_H
#define UCS_DATASTRUCT_PGTABLE_H

#include <ucs/type/status.h>

BEGIN_C_DECLS

#define UCS_PGT_ADDR_SHIFT      4
#define UCS_PGT_ADDR_ALIGN      (1ul << UCS_PGT_ADDR_SHIFT)
#define UCS_PGT_ADDR_MAX        (~0ul)
#define UCS_PGT_ENTRY_SHIFT     4
#define UCS_PGT_ENTRIES_PER_DIR (1ul << UCS_PGT_ENTRY_SHIFT)
#define UCS_PGT_ENTRY_MIN_ALIGN 4ul /* of a directory */

typedef unsigned long ucs_pgt_addr_t;
typedef struct ucs_pgtable ucs_pgtable_t;

/*
 * An address range, without `end`. The caller owns it, and must not change it while it is in a
 * table.
 */
typedef struct ucs_pgt_region {
    ucs_pgt_addr_t start;
    ucs_pgt_addr_t end;
} ucs_pgt_region_t;

typedef struct ucs_pgt_entry {
    ucs_pgt_addr_t value;
} ucs_pgt_entry_t;

/* A node of the table, in memory that the caller provides. */
typedef struct ucs_pgt_dir {
    ucs_pgt_entry_t entries[UCS_PGT_ENTRIES_PER_DIR];
    unsigned count;
} ucs_pgt_dir_t;

typedef ucs_pgt_dir_t *(*ucs_pgt_dir_alloc_callback_t)(const ucs_pgtable_t *pgtable);
typedef void (*ucs_pgt_dir_release_callback_t)(const ucs_pgtable_t *pgtable, ucs_pgt_dir_t *dir);

/* Must not change the table. */
typedef void (*ucs_pgt_search_callback_t)(const ucs_pgtable_t *pgtable, ucs_pgt_region_t *region,
                                          void *arg);

struct ucs_pgtable {
    ucs_pgt_entry_t root;
    ucs_pgt_addr_t base; /* these three only keep the layout */
    ucs_pgt_addr_t mask;
    unsigned shift;
    unsigned num_regions;
    ucs_pgt_dir_alloc_callback_t pgd_alloc_cb;
    ucs_pgt_dir_release_callback_t pgd_release_cb;
};

/* Makes an empty table, whose directories come from the callbacks. */
ucs_status_t ucs_pgtable_init(ucs_pgtable_t *pgtable, ucs_pgt_dir_alloc_callback_t alloc_cb,
                              ucs_pgt_dir_release_callback_t release_cb);

/* Warns if regions are left. */
void ucs_pgtable_cleanup(ucs_pgtable_t *pgtable);

/*
 * Gives UCS_ERR_INVALID_PARAM if the region is empty or an end is not a multiple of
 * UCS_PGT_ADDR_ALIGN, and UCS_ERR_ALREADY_EXISTS if it overlaps another.
 */
ucs_status_t ucs_pgtable_insert(ucs_pgtable_t *pgtable, ucs_pgt_region_t *region);

/* Gives UCS_ERR_NO_ELEM unless this very region is in the table. */
ucs_status_t ucs_pgtable_remove(ucs_pgtable_t *pgtable, ucs_pgt_region_t *region);

/* The region that holds an address, or NULL. */
ucs_pgt_region_t *ucs_pgtable_lookup(const ucs_pgtable_t *pgtable, ucs_pgt_addr_t address);

/* Reports, in order, each region that holds an address from `from` to `to`, both included. */
void ucs_pgtable_search_range(const ucs_pgtable_t *pgtable, ucs_pgt_addr_t from, ucs_pgt_addr_t to,
                              ucs_pgt_search_callback_t cb, void *arg);

/* Empties the table, and then hands each region to `cb`, which may free it. */
void ucs_pgtable_purge(ucs_pgtable_t *pgtable, ucs_pgt_search_callback_t cb, void *arg);

/* How many regions the table holds. */
static inline unsigned ucs_pgtable_num_regions(const ucs_pgtable_t *pgtable)
{
    return pgtable->num_regions;
}

END_C_DECLS

#endif
