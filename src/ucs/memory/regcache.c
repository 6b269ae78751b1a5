/*
 * Finds, merges, invalidates and evicts regions. Each lookup first applies the queued unmap events.
 */
#include <ucs/memory/regcache.h>

#include <errno.h>
#include <linux/capability.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

/*
 * A new region is merged with an old one that it overlaps, unless the old one is this many times
 * longer. Without that limit, a window that slides over an array would register everything behind
 * it again at every step.
 */
#define UCS_REGCACHE_MAX_GROWTH 8

static const ucs_setting_t ucs_regcache_fields[] = {
    {"ENABLE", "try",
     "Cache memory registrations for reuse. With y, warn if that cannot be done safely.",
     UCS_SETTING_TERNARY, offsetof(ucs_regcache_settings_t, enable), NULL},
    {"MAX_SIZE", "auto",
     "The most memory that the cache keeps registered in a process. auto is half of ulimit -l,\n"
     "or no limit for a process that may lock any amount.",
     UCS_SETTING_SIZE, offsetof(ucs_regcache_settings_t, max_size), NULL},
    {"MAX_REGIONS", "inf", "The most registrations that the cache keeps in a process.",
     UCS_SETTING_UINT, offsetof(ucs_regcache_settings_t, max_regions), NULL},
    {0}};

const ucs_settings_table_t ucs_regcache_settings_table = {.title = "Registration cache",
                                                          .prefix = "RCACHE_",
                                                          .size = sizeof(ucs_regcache_settings_t),
                                                          .fields = ucs_regcache_fields};

static pthread_mutex_t ucs_regcache_lock = PTHREAD_MUTEX_INITIALIZER;
static UCS_LIST_HEAD(ucs_regcache_started);
static UCS_LIST_HEAD(ucs_regcache_idle);             /* the least recently used first */
static size_t ucs_regcache_size, ucs_regcache_count; /* of the listed regions */

static bool ucs_range_contains(ucs_range_t outer, ucs_range_t inner)
{
    return outer.start <= inner.start && inner.end <= outer.end;
}

/*
 * Ranges that overlap compare as equal. A region can be passed too, since its first field is its
 * range.
 */
static int ucs_range_compare(const void *left, const void *right)
{
    const ucs_range_t *a = left, *b = right;

    return a->end <= b->start ? -1 : b->end <= a->start;
}

/* What the kernel counts as locked. */
static size_t ucs_range_pinned_size(ucs_range_t range)
{
    size_t page = ucs_sys_page_size();

    return ucs_align_up(range.end, page) - ucs_align_down(range.start, page);
}

static ucs_region_t *ucs_regcache_find(ucs_regcache_t *cache, ucs_range_t range)
{
    ucs_region_t **node = tfind(&range, &cache->tree, ucs_range_compare);

    return node != NULL ? *node : NULL;
}

static void ucs_region_destroy(ucs_region_t *region)
{
    if (region->is_ready) {
        region->cache->unpin(region->cache, region);
    }
    free(region);
}

static void ucs_region_unlist(ucs_region_t *region)
{
    tdelete(region, &region->cache->tree, ucs_range_compare);
    region->is_listed = false;
    ucs_regcache_size -= ucs_range_pinned_size(region->range);
    ucs_regcache_count--;
}

/* A region that is in use stays registered for its users, but nobody else finds it. */
static void ucs_region_drop(ucs_region_t *region)
{
    ucs_region_unlist(region);
    if (region->users == 0) {
        ucs_list_del(&region->link);
        ucs_region_destroy(region);
    }
}

static void ucs_regcache_invalidate(ucs_regcache_t *cache, ucs_range_t range)
{
    for (ucs_region_t *region; (region = ucs_regcache_find(cache, range)) != NULL;) {
        ucs_region_drop(region);
    }
}

static void ucs_regcache_apply_events(void)
{
    ucs_regcache_t *cache;
    ucs_range_t range;

    while (ucs_unmap_next(&range)) {
        ucs_list_for_each (cache, &ucs_regcache_started, link) {
            ucs_regcache_invalidate(cache, range);
        }
    }
}

static void ucs_regcache_trim(size_t max_size, size_t max_count)
{
    while ((ucs_regcache_size > max_size || ucs_regcache_count > max_count) &&
           !ucs_list_is_empty(&ucs_regcache_idle)) {
        ucs_region_drop(ucs_list_head(&ucs_regcache_idle, ucs_region_t, link));
    }
}

bool ucs_regcache_make_room(size_t size)
{
    int error = errno;

    if (error != ENOMEM && error != EAGAIN) {
        return false;
    }
    pthread_mutex_lock(&ucs_regcache_lock);
    size_t count = ucs_regcache_count;
    ucs_regcache_apply_events();
    ucs_regcache_trim(ucs_regcache_size - ucs_min(size, ucs_regcache_size), SIZE_MAX);
    bool has_freed = ucs_regcache_count < count;
    pthread_mutex_unlock(&ucs_regcache_lock);
    errno = error;
    return has_freed;
}

static ucs_region_t *ucs_region_new(ucs_regcache_t *cache, ucs_range_t range, unsigned access)
{
    ucs_region_t *region = malloc(sizeof(*region));

    if (region != NULL) {
        *region = (ucs_region_t){.range = range, .access = access, .cache = cache, .users = 1};
    }
    return region;
}

static bool ucs_region_pin(ucs_region_t *region)
{
    while ((errno = region->cache->pin(region->cache, region)) != 0) {
        if (!ucs_regcache_make_room(ucs_range_pinned_size(region->range))) {
            return false;
        }
    }
    return true;
}

ucs_region_t *ucs_regcache_get_exact(ucs_regcache_t *cache, ucs_range_t range, unsigned access)
{
    ucs_region_t *region = ucs_region_new(cache, range, access);

    if (region == NULL || !(region->is_ready = ucs_region_pin(region))) {
        int error = errno;
        free(region);
        errno = error;
        return NULL;
    }
    return region;
}

/*
 * Inserts a new region into the tree. It replaces the regions that it overlaps, and may grow to
 * include their ranges and access rights.
 */
static void ucs_regcache_list(ucs_regcache_t *cache, ucs_region_t *region)
{
    const ucs_range_t asked = region->range;

    for (ucs_region_t *old; (old = ucs_regcache_find(cache, asked)) != NULL; ucs_region_drop(old)) {
        ucs_range_t both = {ucs_min(old->range.start, region->range.start),
                            ucs_max(old->range.end, region->range.end)};
        size_t growth = (old->range.end - old->range.start) / (asked.end - asked.start);
        if ((growth < UCS_REGCACHE_MAX_GROWTH || ucs_range_contains(old->range, asked)) &&
            ucs_range_pinned_size(both) <= cache->max_size) {
            region->range = both;
            region->access |= old->access;
        }
    }
    region->is_listed = tsearch(region, &cache->tree, ucs_range_compare) != NULL;
    if (region->is_listed) {
        ucs_regcache_size += ucs_range_pinned_size(region->range);
        ucs_regcache_count++;
        ucs_regcache_trim(cache->max_size, cache->max_regions);
    }
}

/*
 * Handles a cache miss, and releases the lock. The region is inserted into the tree before it is
 * watched, and watched before it is pinned. So the two slow steps need no lock, and still no unmap
 * event is missed.
 */
static UCS_COLD ucs_region_t *ucs_regcache_miss(ucs_regcache_t *cache, ucs_range_t range,
                                                unsigned access, bool may_keep)
{
    ucs_region_t *region = may_keep && ucs_range_pinned_size(range) <= cache->max_size
                               ? ucs_region_new(cache, range, access)
                               : NULL;

    if (region != NULL && !cache->is_started) {
        if (ucs_list_is_empty(&ucs_regcache_started)) {
            ucs_unmap_start();
        }
        ucs_list_add_tail(&ucs_regcache_started, &cache->link);
        cache->is_started = true;
    }
    if (region != NULL) {
        ucs_regcache_list(cache, region);
    }
    pthread_mutex_unlock(&ucs_regcache_lock);

    if (region != NULL) {
        if (ucs_unmap_watch(region->range) && ucs_region_pin(region)) {
            __atomic_store_n(&region->is_ready, true, __ATOMIC_RELEASE); /* see ucs_regcache_get */
            return region;
        }
        ucs_regcache_put(region);
    }
    /* A merged range may have caused the failure, for example by having become read-only. */
    return ucs_regcache_get_exact(cache, range, access);
}

ucs_region_t *ucs_regcache_get(ucs_regcache_t *cache, ucs_range_t range, unsigned access)
{
    if (!cache->is_enabled) {
        return ucs_regcache_get_exact(cache, range, access);
    }

    pthread_mutex_lock(&ucs_regcache_lock);
    bool is_settled =
        ucs_unmap_is_settled(1 + __atomic_load_n(&cache->has_async_thread, __ATOMIC_RELAXED));
    ucs_regcache_apply_events();

    ucs_region_t *region = is_settled ? ucs_regcache_find(cache, range) : NULL;
    if (ucs_unlikely(region == NULL || !ucs_range_contains(region->range, range) ||
                     (access & ~region->access) ||
                     !__atomic_load_n(&region->is_ready, __ATOMIC_ACQUIRE))) {
        return ucs_regcache_miss(cache, range, access, is_settled);
    }
    if (region->users++ == 0) {
        ucs_list_del(&region->link);
    }
    pthread_mutex_unlock(&ucs_regcache_lock);
    return region;
}

void ucs_regcache_put(ucs_region_t *region)
{
    pthread_mutex_lock(&ucs_regcache_lock);
    if (region->is_listed && !region->is_ready) {
        ucs_region_unlist(region);
    }
    bool is_last = --region->users == 0, is_kept = region->is_listed;
    if (is_last && is_kept) {
        ucs_list_add_tail(&ucs_regcache_idle, &region->link);
        ucs_regcache_trim(region->cache->max_size, region->cache->max_regions);
    }
    pthread_mutex_unlock(&ucs_regcache_lock);
    if (is_last && !is_kept) {
        ucs_region_destroy(region);
    }
}

static void ucs_regcache_before_fork(void)
{
    pthread_mutex_lock(&ucs_regcache_lock);
}

/*
 * Before Linux 5.12, a fork makes pinned pages copy-on-write, so the parent's next write goes to a
 * page that the NIC does not know.
 */
static void ucs_regcache_after_fork_in_parent(void)
{
    ucs_unmap_notify(UCS_RANGE_ALL);
    pthread_mutex_unlock(&ucs_regcache_lock);
}

/* The registrations are the parent's: the child may neither use them nor undo them. */
static void ucs_regcache_after_fork_in_child(void)
{
    ucs_unmap_after_fork_in_child();
    while (!ucs_list_is_empty(&ucs_regcache_started)) {
        ucs_regcache_t *cache = ucs_list_extract_head(&ucs_regcache_started, ucs_regcache_t, link);
        for (ucs_region_t *region; (region = ucs_regcache_find(cache, UCS_RANGE_ALL)) != NULL;) {
            region->is_ready = false;
            ucs_region_drop(region);
        }
        cache->is_started = false;
    }
    pthread_mutex_unlock(&ucs_regcache_lock);
}

static void ucs_regcache_watch_forks(void)
{
    pthread_atfork(ucs_regcache_before_fork, ucs_regcache_after_fork_in_parent,
                   ucs_regcache_after_fork_in_child);
}

/* Half of the limit on locked memory is left for the RDMA queues, which count against it too. */
static size_t ucs_regcache_auto_size(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct caps[_LINUX_CAPABILITY_U32S_3] = {0};
    struct rlimit limit = {.rlim_cur = RLIM_INFINITY};

    syscall(SYS_capget, &header, caps);
    getrlimit(RLIMIT_MEMLOCK, &limit);
    return caps[0].effective & UCS_BIT(CAP_IPC_LOCK) ? SIZE_MAX : limit.rlim_cur / 2;
}

void ucs_regcache_init(ucs_regcache_t *cache, const ucs_regcache_settings_t *settings)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, ucs_regcache_watch_forks);
    cache->max_size =
        settings->max_size == UCS_SIZE_AUTO ? ucs_regcache_auto_size() : settings->max_size;
    cache->max_regions = settings->max_regions;
    cache->is_enabled = settings->enable != UCS_NO && cache->max_size > 0 &&
                        cache->max_regions > 0 && ucs_unmap_can_watch();
}

void ucs_regcache_cleanup(ucs_regcache_t *cache)
{
    pthread_mutex_lock(&ucs_regcache_lock);
    if (cache->is_started) {
        ucs_regcache_invalidate(cache, UCS_RANGE_ALL);
        ucs_list_del(&cache->link);
        cache->is_started = false;
        if (ucs_list_is_empty(&ucs_regcache_started)) {
            ucs_unmap_stop();
        }
    }
    pthread_mutex_unlock(&ucs_regcache_lock);
}
