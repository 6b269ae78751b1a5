/*
 * Keeps registrations of memory for reuse, until their pages leave the address space. Any thread
 * may call. The caches of a process share one lock, and their bounds apply to the sum of them, as
 * the limit on locked memory does. See docs/registration.md.
 */
#pragma once

#include <ucs/config/settings.h>
#include <ucs/datastruct/list.h>
#include <ucs/memory/unmap.h>

typedef struct {
    ucs_ternary_auto_value_t enable;
    size_t max_size;
    unsigned max_regions;
} ucs_regcache_settings_t;

extern const ucs_settings_table_t ucs_regcache_settings_table;

typedef struct ucs_regcache ucs_regcache_t;

typedef struct {
    ucs_range_t range;
    unsigned access; /* a mask of access rights */
    uint32_t key;    /* `pin` sets this and the handle */
    void *handle;

    ucs_regcache_t *cache;
    unsigned users;       /* the reference count */
    bool is_listed;       /* in the cache's tree */
    bool is_ready;        /* registered, by this process */
    ucs_list_link_t link; /* in the list of idle regions, while it has no user */
} ucs_region_t;

struct ucs_regcache {
    /* The owner sets these. `pin` returns an errno; `unpin` may run under the lock. */
    int (*pin)(ucs_regcache_t *cache, ucs_region_t *region);
    void (*unpin)(ucs_regcache_t *cache, ucs_region_t *region);
    bool has_async_thread; /* the owner keeps the async thread running */

    bool is_enabled;
    size_t max_size;
    unsigned max_regions;
    void *tree;           /* of regions, which do not overlap */
    bool is_started;      /* set at the first lookup */
    ucs_list_link_t link; /* in the list of started caches */
};

/* Starts no thread. The cache is left disabled if unmapping cannot be detected. */
void ucs_regcache_init(ucs_regcache_t *cache, const ucs_regcache_settings_t *settings);
void ucs_regcache_cleanup(ucs_regcache_t *cache);

/*
 * Returns a reference to a region with at least this range and these rights, or NULL with errno
 * set.
 */
ucs_region_t *ucs_regcache_get(ucs_regcache_t *cache, ucs_range_t range, unsigned access);

/* Registers exactly this range with exactly these rights, and does not cache the region. */
ucs_region_t *ucs_regcache_get_exact(ucs_regcache_t *cache, ucs_range_t range, unsigned access);

void ucs_regcache_put(ucs_region_t *region);

/*
 * Call this when an attempt to lock `size` bytes has failed. If errno shows that memory was short,
 * it releases idle regions. Returns whether another attempt may succeed, and preserves errno.
 */
bool ucs_regcache_make_room(size_t size);
