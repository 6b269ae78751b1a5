/*
 * Registers GPU memory by a dma-buf descriptor, or else through a peer memory module of the kernel,
 * and caches the registrations that serve single transfers.
 *
 * Freeing GPU memory raises no event, and its addresses come back. So each lookup asks the
 * accelerator for the id of the buffer's extent, which is the key. A registration keeps freed
 * memory from being used again, so a thread looks for those. It is not the async thread, because
 * a driver's call may block. The process has one cache, under one lock.
 */
#include <uct/ib/device/gpu.h>

#include <ucs/debug/log.h>
#include <ucs/time/time.h>

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

/*
 * A cached region covers the aligned blocks of this size around a buffer, within its extent. A
 * whole extent may be more than the GPU can show on its PCIe bus.
 */
#define UCT_IB_GPU_BLOCK (32UL << 20)

#define UCT_IB_GPU_MAX_IDLE 256U
#define UCT_IB_GPU_SWEEP_NS (50 * UCS_NSEC_PER_MSEC)

/* How long an unused region stays, and how long a failed registration is not tried again. */
#define UCT_IB_GPU_KEEP_NS  (10 * UCS_NSEC_PER_SEC)
#define UCT_IB_GPU_RETRY_NS UCS_NSEC_PER_SEC

/* Without it, some PCIe switches pass a fraction of the bandwidth. It needs rdma-core 28. */
#ifdef IBV_ACCESS_OPTIONAL_RANGE
#define UCT_IB_GPU_ORDERING IBV_ACCESS_RELAXED_ORDERING
#else
#define UCT_IB_GPU_ORDERING 0
#endif

typedef struct {
    ucs_region_t super; /* its handle is NULL if the registration has failed */
    uct_ib_md_t *md;
    const uct_accel_t *accel;
    uint64_t extent_id;
    uint64_t first_id, last_id; /* of the allocations at its two ends */
    ucs_time_t idle_since;
    unsigned generation;
} uct_ib_gpu_region_t;

static struct {
    pthread_mutex_t lock;
    ucs_list_link_t regions; /* the most recently used first */
    size_t idle_count, idle_size;
    unsigned generation; /* counts the forks that led to this process */

    pthread_mutex_t thread_lock; /* for starting and stopping; taken before the other */
    pthread_cond_t changed;
    pthread_t thread;
    bool has_thread;
} uct_ib_gpu = {.lock = PTHREAD_MUTEX_INITIALIZER,
                .regions = UCS_LIST_INITIALIZER(&uct_ib_gpu.regions, &uct_ib_gpu.regions),
                .thread_lock = PTHREAD_MUTEX_INITIALIZER,
                .changed = PTHREAD_COND_INITIALIZER};

/* ---- Registering ---- */

/* The call is looked up, since rdma-core has it only from version 34. */
static struct ibv_mr *uct_ib_reg_dmabuf(const uct_ib_md_t *md, int fd, size_t offset,
                                        ucs_range_t range, unsigned access)
{
    struct ibv_mr *(*reg)(struct ibv_pd *, uint64_t, size_t, uint64_t, int, int) =
        dlsym(RTLD_DEFAULT, "ibv_reg_dmabuf_mr");

    errno = EOPNOTSUPP;
    return reg != NULL ? reg(md->pd, offset, range.end - range.start, range.start, fd, access)
                       : NULL;
}

static bool uct_ib_has_peer_memory(const uct_accel_t *accel)
{
    for (const char *const *file = accel->peer_memory_files; file != NULL && *file; file++) {
        if (access(*file, F_OK) == 0) {
            return true;
        }
    }
    return false;
}

/* Only a kernel and a provider that take descriptors get as far as refusing a bad one. */
bool uct_ib_gpu_is_reachable(uct_md_h tl_md, const uct_accel_t *accel)
{
    uct_ib_md_t *md = (uct_ib_md_t *)tl_md;

    md->has_dmabuf = uct_ib_reg_dmabuf(md, -1, 0, (ucs_range_t){0, ucs_sys_page_size()},
                                       IBV_ACCESS_LOCAL_WRITE) == NULL &&
                     errno == EBADF;
    return (md->has_dmabuf && accel->open_dmabuf != NULL) || uct_ib_has_peer_memory(accel);
}

/* On failure, sets errno. */
static bool uct_ib_gpu_pin(uct_ib_gpu_region_t *region)
{
    const uct_ib_md_t *md = region->md;
    const ucs_range_t range = region->super.range;
    const unsigned access = region->super.access | UCT_IB_GPU_ORDERING;
    struct ibv_mr *mr = NULL;
    size_t offset;

    int error = EOPNOTSUPP;
    int fd = md->has_dmabuf && region->accel->open_dmabuf != NULL
                 ? region->accel->open_dmabuf((void *)range.start, range.end - range.start, &offset)
                 : -1;
    if (fd >= 0) {
        mr = uct_ib_reg_dmabuf(md, fd, offset, range, access);
        error = errno;
        close(fd);
    }
    if (mr == NULL && uct_ib_has_peer_memory(region->accel)) {
        mr = ibv_reg_mr(md->pd, (void *)range.start, range.end - range.start, access);
        error = errno;
    }
    region->super.handle = mr;
    region->super.key = mr != NULL ? mr->lkey : 0;
    errno = error;
    return mr != NULL;
}

static void uct_ib_gpu_destroy(uct_ib_gpu_region_t *region)
{
    if (region->super.handle != NULL && (errno = ibv_dereg_mr(region->super.handle)) != 0) {
        uct_ib_md_error(region->md, "deregister GPU memory");
    }
    free(region);
}

static UCS_COLD void uct_ib_gpu_warn(const uct_ib_gpu_region_t *region, int error)
{
    static bool has_warned;
    const bool is_first = !__atomic_exchange_n(&has_warned, true, __ATOMIC_RELAXED);

    ucs_log(is_first ? UCS_LOG_LEVEL_WARN : UCS_LOG_LEVEL_DEBUG,
            "%s: cannot register %zu bytes of %s memory, so such data is staged through host "
            "memory: %s; check that the GPU and its driver support RDMA, and the size of its BAR",
            region->md->name, region->super.range.end - region->super.range.start,
            region->accel->name, strerror(error));
}

/* ---- The cache. These need the lock, unless they take it. ---- */

static size_t uct_ib_gpu_size(const uct_ib_gpu_region_t *region)
{
    return region->super.handle != NULL ? region->super.range.end - region->super.range.start : 0;
}

static void uct_ib_gpu_count_idle(const uct_ib_gpu_region_t *region, int change)
{
    uct_ib_gpu.idle_count += change;
    uct_ib_gpu.idle_size += change * uct_ib_gpu_size(region);
}

static void uct_ib_gpu_drop(uct_ib_gpu_region_t *region)
{
    ucs_list_del(&region->super.link);
    uct_ib_gpu_count_idle(region, -1);
    uct_ib_gpu_destroy(region);
}

/* Drops idle regions, the least recently used first. */
static void uct_ib_gpu_trim(size_t max_count, size_t max_size)
{
    ucs_list_link_t *link = uct_ib_gpu.regions.prev;

    while (link != &uct_ib_gpu.regions &&
           (uct_ib_gpu.idle_count > max_count || uct_ib_gpu.idle_size > max_size)) {
        uct_ib_gpu_region_t *region = ucs_container_of(link, uct_ib_gpu_region_t, super.link);
        link = link->prev;
        if (region->super.users == 0) {
            uct_ib_gpu_drop(region);
        }
    }
}

static uint64_t uct_ib_gpu_id_at(const uct_ib_gpu_region_t *region, uintptr_t address)
{
    return region->accel->allocation_id((void *)address);
}

/* An allocation that is freed between the two ends of a region is caught by the time limit. */
static bool uct_ib_gpu_has_expired(const uct_ib_gpu_region_t *region, ucs_time_t now)
{
    return now - region->idle_since >
               (region->super.handle != NULL ? UCT_IB_GPU_KEEP_NS : UCT_IB_GPU_RETRY_NS) ||
           uct_ib_gpu_id_at(region, region->super.range.start) != region->first_id ||
           (region->last_id != region->first_id &&
            uct_ib_gpu_id_at(region, region->super.range.end - 1) != region->last_id);
}

static void *uct_ib_gpu_sweep(void *arg)
{
    uct_ib_gpu_region_t *region, *next;

    pthread_mutex_lock(&uct_ib_gpu.lock);
    while (uct_ib_gpu.has_thread) {
        const ucs_time_t now = ucs_time_now_ns();
        ucs_list_for_each_safe (region, next, &uct_ib_gpu.regions, super.link) {
            if (region->super.users == 0 && uct_ib_gpu_has_expired(region, now)) {
                uct_ib_gpu_drop(region);
            }
        }
        if (ucs_list_is_empty(&uct_ib_gpu.regions)) {
            pthread_cond_wait(&uct_ib_gpu.changed, &uct_ib_gpu.lock);
        } else {
            pthread_mutex_unlock(&uct_ib_gpu.lock);
            nanosleep(&(struct timespec){0, UCT_IB_GPU_SWEEP_NS}, NULL);
            pthread_mutex_lock(&uct_ib_gpu.lock);
        }
    }
    pthread_mutex_unlock(&uct_ib_gpu.lock);
    return NULL;
}

/* Takes both locks. */
static void uct_ib_gpu_stop_thread(bool only_if_empty)
{
    pthread_mutex_lock(&uct_ib_gpu.thread_lock);
    pthread_mutex_lock(&uct_ib_gpu.lock);
    bool must_join =
        uct_ib_gpu.has_thread && (!only_if_empty || ucs_list_is_empty(&uct_ib_gpu.regions));
    uct_ib_gpu.has_thread &= !must_join;
    pthread_cond_signal(&uct_ib_gpu.changed);
    pthread_mutex_unlock(&uct_ib_gpu.lock);
    if (must_join) {
        pthread_join(uct_ib_gpu.thread, NULL);
    }
    pthread_mutex_unlock(&uct_ib_gpu.thread_lock);
}

static void uct_ib_gpu_at_exit(void)
{
    uct_ib_gpu_stop_thread(false);
}

/* The registrations are the parent's: the child may neither use them nor undo them. */
static void uct_ib_gpu_start_child(void)
{
    uct_ib_gpu.lock = uct_ib_gpu.thread_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    uct_ib_gpu.changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    ucs_list_head_init(&uct_ib_gpu.regions);
    uct_ib_gpu.idle_count = uct_ib_gpu.idle_size = 0;
    uct_ib_gpu.has_thread = false;
    uct_ib_gpu.generation++;
}

/* The GPU's driver has started by now, so the thread ends before the driver's exit handlers run. */
static void uct_ib_gpu_watch_process(void)
{
    pthread_atfork(NULL, NULL, uct_ib_gpu_start_child);
    atexit(uct_ib_gpu_at_exit);
}

/* Takes both locks. The region stays out of the cache if no thread can be started to sweep it. */
static void uct_ib_gpu_list(uct_ib_gpu_region_t *region)
{
    sigset_t all, before;

    region->first_id = uct_ib_gpu_id_at(region, region->super.range.start);
    region->last_id = uct_ib_gpu_id_at(region, region->super.range.end - 1);
    pthread_mutex_lock(&uct_ib_gpu.thread_lock);
    pthread_mutex_lock(&uct_ib_gpu.lock);
    if (!uct_ib_gpu.has_thread) {
        sigfillset(&all); /* the thread inherits the mask */
        pthread_sigmask(SIG_SETMASK, &all, &before);
        uct_ib_gpu.has_thread =
            pthread_create(&uct_ib_gpu.thread, NULL, uct_ib_gpu_sweep, NULL) == 0;
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    region->super.is_listed = uct_ib_gpu.has_thread;
    if (region->super.is_listed) {
        ucs_list_add_head(&uct_ib_gpu.regions, &region->super.link);
        pthread_cond_signal(&uct_ib_gpu.changed);
    }
    pthread_mutex_unlock(&uct_ib_gpu.lock);
    pthread_mutex_unlock(&uct_ib_gpu.thread_lock);
}

/* Takes the lock. Returns whether a region fits. *found_p is NULL if that is a failed one. */
static bool uct_ib_gpu_find(const uct_ib_gpu_region_t *wanted, uct_ib_gpu_region_t **found_p)
{
    uct_ib_gpu_region_t *region;

    pthread_mutex_lock(&uct_ib_gpu.lock);
    ucs_list_for_each (region, &uct_ib_gpu.regions, super.link) {
        if (region->extent_id == wanted->extent_id && region->md == wanted->md &&
            region->accel == wanted->accel && !(wanted->super.access & ~region->super.access) &&
            region->super.range.start <= wanted->super.range.start &&
            region->super.range.end >= wanted->super.range.end) {
            *found_p = region->super.handle != NULL ? region : NULL;
            if (*found_p != NULL && region->super.users++ == 0) {
                uct_ib_gpu_count_idle(region, -1);
            }
            pthread_mutex_unlock(&uct_ib_gpu.lock);
            return true;
        }
    }
    pthread_mutex_unlock(&uct_ib_gpu.lock);
    return false;
}

/* Takes the lock. Returns whether it has released anything. */
static bool uct_ib_gpu_make_room(void)
{
    pthread_mutex_lock(&uct_ib_gpu.lock);
    bool has_idle = uct_ib_gpu.idle_size > 0;
    uct_ib_gpu_trim(SIZE_MAX, 0);
    pthread_mutex_unlock(&uct_ib_gpu.lock);
    return has_idle;
}

/* ---- Calls of the md ---- */

/* Tries the wider range, and then the one that is needed, at last with no idle region left. */
static uct_ib_gpu_region_t *uct_ib_gpu_create(const uct_ib_gpu_region_t *wanted, ucs_range_t wider,
                                              bool may_keep)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const ucs_range_t needed = wanted->super.range;

    uct_ib_gpu_region_t *region =
        uct_ib_md_is_inherited(wanted->md) ? NULL : malloc(sizeof(*region));
    if (region == NULL) {
        return NULL;
    }
    pthread_once(&once, uct_ib_gpu_watch_process);
    *region = *wanted;
    region->generation = uct_ib_gpu.generation;
    region->super.range = wider;

    bool is_pinned = uct_ib_gpu_pin(region);
    if (!is_pinned && wider.end - wider.start > needed.end - needed.start) {
        region->super.range = needed;
        is_pinned = uct_ib_gpu_pin(region);
    }
    int error = errno;
    if (!is_pinned && !(error != EOPNOTSUPP && uct_ib_gpu_make_room() && uct_ib_gpu_pin(region))) {
        uct_ib_gpu_warn(region, error);
    }
    if (may_keep) {
        uct_ib_gpu_list(region);
    }
    if (region->super.handle != NULL) {
        return region;
    }
    if (region->super.is_listed) {
        uct_ib_gpu_deregister(region); /* it stays, so that the next transfers need not try */
    } else {
        free(region);
    }
    return NULL;
}

ucs_status_t uct_ib_gpu_register(uct_md_h tl_md, const uct_accel_t *accel, void *address,
                                 size_t length, unsigned flags, uct_mem_h *memh_p)
{
    uct_ib_md_t *md = (uct_ib_md_t *)tl_md;
    uct_ib_gpu_region_t *region;
    uct_accel_extent_t extent;

    if (!accel->find_extent(address, length, &extent)) {
        return UCS_ERR_UNSUPPORTED;
    }

    /* A NIC's atomics would not be atomic with those that the owner's worker makes. */
    const uct_ib_gpu_region_t wanted = {
        .super = {.range = {(uintptr_t)address, (uintptr_t)address + length},
                  .access = uct_ib_md_access(md, flags & ~UCT_MD_MEM_ACCESS_REMOTE_ATOMIC),
                  .users = 1},
        .md = md,
        .accel = accel,
        .extent_id = extent.id};
    const ucs_range_t range = wanted.super.range;

    if (!(flags & UCT_MD_MEM_FLAG_TRANSIENT) || md->gpu_max_idle == 0) {
        region = uct_ib_gpu_create(&wanted, range, false);
    } else if (!uct_ib_gpu_find(&wanted, &region)) {
        const uintptr_t start = (uintptr_t)extent.start, end = start + extent.length;
        const ucs_range_t blocks = {ucs_max(start, ucs_align_down(range.start, UCT_IB_GPU_BLOCK)),
                                    ucs_min(end, ucs_align_up(range.end, UCT_IB_GPU_BLOCK))};
        region = uct_ib_gpu_create(
            &wanted, blocks.end - blocks.start <= md->gpu_max_size ? blocks : range, true);
    }
    if (region == NULL) {
        return UCS_ERR_IO_ERROR;
    }
    *memh_p = region;
    return UCS_OK;
}

void uct_ib_gpu_deregister(uct_mem_h memh)
{
    uct_ib_gpu_region_t *region = memh;

    if (region->generation != uct_ib_gpu.generation) {
        return;
    }
    if (!region->super.is_listed) {
        uct_ib_gpu_destroy(region);
        return;
    }
    pthread_mutex_lock(&uct_ib_gpu.lock);
    if (--region->super.users == 0) {
        region->idle_since = ucs_time_now_ns();
        ucs_list_del(&region->super.link);
        ucs_list_add_head(&uct_ib_gpu.regions, &region->super.link);
        uct_ib_gpu_count_idle(region, 1);
        uct_ib_gpu_trim(ucs_min(region->md->gpu_max_idle, UCT_IB_GPU_MAX_IDLE),
                        region->md->gpu_max_size);
    }
    pthread_mutex_unlock(&uct_ib_gpu.lock);
}

void uct_ib_gpu_cleanup(uct_ib_md_t *md)
{
    uct_ib_gpu_region_t *region, *next;

    if (md->super.attr.cap.reg_mem_types == UCS_BIT(UCS_MEMORY_TYPE_HOST)) {
        return;
    }
    pthread_mutex_lock(&uct_ib_gpu.lock);
    ucs_list_for_each_safe (region, next, &uct_ib_gpu.regions, super.link) {
        if (region->md == md && region->super.users == 0) {
            uct_ib_gpu_drop(region);
        }
    }
    pthread_mutex_unlock(&uct_ib_gpu.lock);
    uct_ib_gpu_stop_thread(true);
}
