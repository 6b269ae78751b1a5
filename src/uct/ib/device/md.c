/* Opens a device, registers memory with it, and dispatches its asynchronous events. */
#include <uct/ib/device/gpu.h>

#include <ucm/event.h>
#include <ucs/async/async_fwd.h>
#include <ucs/debug/log.h>
#include <ucs/sys/numa.h>

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/utsname.h>

/*
 * Before Linux 5.12, a fork makes pinned pages copy-on-write, so the parent's next store moves it
 * off the pages that the device uses. ibv_fork_init() prevents that by hiding those pages from
 * children. libibverbs assumes an old kernel whenever it cannot ask through netlink, so we check
 * the kernel's version ourselves.
 */
static void uct_ib_prepare_for_forks(void)
{
    struct utsname system;

    if (uname(&system) == 0 && strverscmp(system.release, "5.12") < 0 && ibv_fork_init() != 0) {
        ucs_warn("a fork could corrupt RDMA transfers on this kernel, since memory was registered "
                 "before Laneway could prevent that: set RDMAV_FORK_SAFE=1");
    }
}

/* The limit on locked memory if it may have caused this error, and otherwise RLIM_INFINITY. */
static rlim_t uct_ib_memlock_limit(int error)
{
    struct rlimit limit;

    return (error == ENOMEM || error == EPERM) && getrlimit(RLIMIT_MEMLOCK, &limit) == 0
               ? limit.rlim_cur
               : RLIM_INFINITY;
}

uct_ib_text_t uct_ib_error_text(int error)
{
    rlim_t limit = uct_ib_memlock_limit(error);
    uct_ib_text_t cause;

    if (limit != RLIM_INFINITY) {
        snprintf(cause.text, sizeof(cause.text),
                 "%s (locked memory is limited to %llu KiB: raise `ulimit -l`)", strerror(error),
                 (unsigned long long)limit / 1024);
    } else {
        snprintf(cause.text, sizeof(cause.text), "%s%s", strerror(error), ucs_errno_cure(error));
    }
    return cause;
}

ucs_status_t uct_ib_md_error(const uct_ib_md_t *md, const char *what)
{
    int error = errno;

    ucs_error("%s: cannot %s: %s", md->name, what, uct_ib_error_text(error).text);
    return error == ENOMEM ? UCS_ERR_NO_MEMORY : UCS_ERR_IO_ERROR;
}

/* Host memory has no PCIe relaxed ordering: a message could be visible before an earlier put. */
unsigned uct_ib_md_access(const uct_ib_md_t *md, unsigned flags)
{
    unsigned access = 0;

    if (flags & UCT_MD_MEM_ACCESS_LOCAL_WRITE) {
        access |= IBV_ACCESS_LOCAL_WRITE;
    }
    if (flags & UCT_MD_MEM_ACCESS_REMOTE_GET) {
        access |= IBV_ACCESS_REMOTE_READ;
    }
    if (flags & UCT_MD_MEM_ACCESS_REMOTE_PUT) {
        access |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    }
    if ((flags & UCT_MD_MEM_ACCESS_REMOTE_ATOMIC) && uct_ib_md_has_atomics(md)) {
        access |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    }
    return access;
}

static int uct_ib_md_pin(ucs_regcache_t *cache, ucs_region_t *region)
{
    const uct_ib_md_t *md = ucs_container_of(cache, uct_ib_md_t, cache);

    if (uct_ib_md_is_inherited(md)) {
        return EACCES;
    }

    struct ibv_mr *mr = ibv_reg_mr(md->pd, (void *)region->range.start,
                                   region->range.end - region->range.start, region->access);
    if (mr == NULL) {
        return errno ?: EIO;
    }
    region->handle = mr;
    region->key = mr->lkey;
    return 0;
}

static void uct_ib_md_unpin(ucs_regcache_t *cache, ucs_region_t *region)
{
    const uct_ib_md_t *md = ucs_container_of(cache, uct_ib_md_t, cache);

    errno = uct_ib_md_is_inherited(md) ? 0 : ibv_dereg_mr(region->handle);
    if (errno != 0) {
        uct_ib_md_error(md, "deregister memory");
    }
}

/*
 * A caller that hides errors falls back to copying. If the limit on locked memory may be the cause,
 * the user still gets one warning.
 */
static UCS_COLD ucs_status_t uct_ib_md_reg_error(const uct_ib_md_t *md, void *address,
                                                 size_t length, unsigned flags)
{
    static bool has_warned;
    int error = errno;
    ucs_log_level_t level = UCS_LOG_LEVEL_ERROR;

    if (flags & UCT_MD_MEM_FLAG_HIDE_ERRORS) {
        bool is_first = uct_ib_memlock_limit(error) != RLIM_INFINITY &&
                        !__atomic_exchange_n(&has_warned, true, __ATOMIC_RELAXED);
        level = is_first ? UCS_LOG_LEVEL_WARN : UCS_LOG_LEVEL_DIAG;
    }
    ucs_log(level, "%s: cannot register %zu bytes at %p%s: %s", md->name, length, address,
            level == UCS_LOG_LEVEL_ERROR ? "" : ", so they are copied",
            uct_ib_error_text(error).text);
    return error == ENOMEM ? UCS_ERR_NO_MEMORY : UCS_ERR_IO_ERROR;
}

static ucs_status_t uct_ib_md_mem_reg(uct_md_h tl_md, void *address, size_t length, unsigned flags,
                                      uct_mem_h *memh_p)
{
    uct_ib_md_t *md = (uct_ib_md_t *)tl_md;
    unsigned access = uct_ib_md_access(md, flags);
    /* The device's atomics work on whole words, also where the region ends inside one. */
    size_t unit = access & IBV_ACCESS_REMOTE_ATOMIC ? sizeof(uint64_t) : 1;
    ucs_range_t range = {ucs_align_down((uintptr_t)address, unit),
                         ucs_align_up((uintptr_t)address + length, unit)};

    if (length > PTRDIFF_MAX || range.end <= range.start) {
        errno = EINVAL;
        return uct_ib_md_reg_error(md, address, length, flags);
    }
    ucs_region_t *region = flags & UCT_MD_MEM_FLAG_TRANSIENT
                               ? ucs_regcache_get(&md->cache, range, access)
                               : ucs_regcache_get_exact(&md->cache, range, access);
    if (region == NULL) {
        return uct_ib_md_reg_error(md, address, length, flags);
    }
    *memh_p = region;
    return UCS_OK;
}

static ucs_status_t uct_ib_md_mem_dereg(uct_md_h md, uct_mem_h memh)
{
    if (uct_ib_memh_is_gpu(memh)) {
        uct_ib_gpu_deregister(memh);
    } else {
        ucs_regcache_put(memh);
    }
    return UCS_OK;
}

static void uct_ib_md_mkey_pack(uct_md_h md, uct_mem_h memh, void *buffer)
{
    const struct ibv_mr *mr = ((const ucs_region_t *)memh)->handle;

    memcpy(buffer, &mr->rkey, sizeof(uint32_t));
}

static void uct_ib_on_memory_event(ucm_event_type_t type, ucm_event_t *event, void *arg)
{
    if (type == UCM_EVENT_VM_UNMAPPED) {
        uintptr_t start = (uintptr_t)event->vm_unmapped.address, page = ucs_sys_page_size();
        ucs_range_t pages = {ucs_align_down(start, page),
                             ucs_align_up(start + event->vm_unmapped.size, page)};
        ucs_unmap_notify(pages.end < pages.start ? UCS_RANGE_ALL : pages);
    } else {
        ucs_unmap_set_external(ucm_test_external_events(UCM_EVENT_VM_UNMAPPED) == UCS_OK);
    }
}

/* The handler is never removed, since this module is never unloaded. */
static void uct_ib_subscribe_to_memory_events(void)
{
    int events = UCM_EVENT_VM_UNMAPPED | UCM_EVENT_EXTERNAL_CHANGED | UCM_EVENT_FLAG_NO_INSTALL;

    if (ucm_set_event_handler(events, 0, uct_ib_on_memory_event, NULL) == UCS_OK) {
        uct_ib_on_memory_event(UCM_EVENT_EXTERNAL_CHANGED, NULL, NULL);
    }
}

static void uct_ib_md_init_cache(uct_ib_md_t *md, const ucs_regcache_settings_t *settings)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, uct_ib_subscribe_to_memory_events);
    md->cache = (ucs_regcache_t){.pin = uct_ib_md_pin, .unpin = uct_ib_md_unpin};
    ucs_regcache_init(&md->cache, settings);
    md->gpu_max_idle = settings->enable != UCS_NO ? settings->max_regions : 0;
    md->gpu_max_size = settings->max_size == UCS_SIZE_AUTO ? SIZE_MAX : settings->max_size;

    /* Registering costs two firmware commands and pinning each page. A cache hit costs a lookup. */
    md->super.attr.reg_cost = (ucs_linear_func_t){.c = 20e-6, .m = 0.05e-9};
    md->super.transient_reg_cost =
        md->cache.is_enabled ? (ucs_linear_func_t){.c = 50e-9} : md->super.attr.reg_cost;
    if (!md->cache.is_enabled && settings->enable != UCS_NO) {
        ucs_log(settings->enable == UCS_YES ? UCS_LOG_LEVEL_WARN : UCS_LOG_LEVEL_INFO,
                "%s: registrations are not cached: that needs the userfaultfd system call, and "
                "UCX_RCACHE_ bounds above 0",
                md->name);
    }
}

ucs_status_t uct_ib_rkey_unpack(const void *buffer, uct_rkey_bundle_t *bundle)
{
    uint32_t rkey;

    memcpy(&rkey, buffer, sizeof(rkey));
    bundle->rkey = rkey;
    return UCS_OK;
}

struct ibv_mr *uct_ib_md_map(uct_ib_md_t *md, size_t length, unsigned remote_access)
{
    void *address = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) {
        return NULL;
    }

    /* On older kernels, copy-on-write after a fork would leave the pinned pages to the child. */
    madvise(address, length, MADV_DONTFORK);
    struct ibv_mr *mr = uct_ib_retry_with_eviction(
        length, ibv_reg_mr(md->pd, address, length, IBV_ACCESS_LOCAL_WRITE | remote_access));
    if (mr == NULL) {
        int error = errno;
        munmap(address, length);
        errno = error;
    }
    return mr;
}

void uct_ib_md_unmap(struct ibv_mr *mr)
{
    if (mr != NULL) {
        void *address = mr->addr;
        size_t length = mr->length;
        ibv_dereg_mr(mr);
        munmap(address, length);
    }
}

static bool uct_ib_set_nonblocking(int fd)
{
    return fcntl(fd, F_SETFL, O_NONBLOCK) == 0;
}

struct ibv_comp_channel *uct_ib_md_create_channel(uct_ib_md_t *md)
{
    struct ibv_comp_channel *channel = ibv_create_comp_channel(md->context);

    if (channel != NULL && !uct_ib_set_nonblocking(channel->fd)) {
        ibv_destroy_comp_channel(channel);
        return NULL;
    }
    return channel;
}

/* Events about a single queue are reported by the interface that owns the queue. */
static void uct_ib_md_log_event(const uct_ib_md_t *md, const struct ibv_async_event *event)
{
    const char *what = ibv_event_type_str(event->event_type);

    switch (event->event_type) {
    case IBV_EVENT_PORT_ERR:
        ucs_warn("%s:%d: the port has gone down", md->name, event->element.port_num);
        break;
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
        ucs_diag("%s:%d: %s", md->name, event->element.port_num, what);
        break;
    default:
        ucs_debug("%s: %s", md->name, what);
    }
}

static void uct_ib_md_on_events(int fd, ucs_event_set_types_t events, void *arg)
{
    uct_ib_md_t *md = arg;
    struct ibv_async_event event;
    uct_ib_event_handler_t *handler;

    while (ibv_get_async_event(md->context, &event) == 0) {
        uct_ib_md_log_event(md, &event);
        pthread_mutex_lock(&md->handlers_lock);
        ucs_list_for_each (handler, &md->handlers, link) {
            handler->on_event(handler, &event);
        }
        pthread_mutex_unlock(&md->handlers_lock);
        ibv_ack_async_event(&event); /* destroying the event's queue waits for this call */
    }
    if (errno != EAGAIN && errno != EINTR) {
        ucs_async_modify_handler(fd, 0); /* the device is gone; fd would stay readable */
    }
}

ucs_status_t uct_ib_md_add_handler(uct_ib_md_t *md, uct_ib_event_handler_t *handler)
{
    ucs_status_t status = UCS_OK;

    pthread_mutex_lock(&md->handlers_lock);
    if (!md->is_watched) {
        status =
            !uct_ib_set_nonblocking(md->context->async_fd)
                ? uct_ib_md_error(md, "watch for events")
                : ucs_async_set_event_handler(UCS_ASYNC_MODE_THREAD, md->context->async_fd,
                                              UCS_EVENT_SET_EVREAD, uct_ib_md_on_events, md, NULL);
        md->is_watched = status == UCS_OK;
        __atomic_store_n(&md->cache.has_async_thread, md->is_watched, __ATOMIC_RELAXED);
    }
    if (status == UCS_OK) {
        ucs_list_add_tail(&md->handlers, &handler->link);
    }
    pthread_mutex_unlock(&md->handlers_lock);
    return status;
}

void uct_ib_md_remove_handler(uct_ib_md_t *md, uct_ib_event_handler_t *handler)
{
    pthread_mutex_lock(&md->handlers_lock);
    ucs_list_del(&handler->link);
    pthread_mutex_unlock(&md->handlers_lock);
}

static void uct_ib_md_close(uct_md_h tl_md)
{
    uct_ib_md_t *md = (uct_ib_md_t *)tl_md;

    uct_ib_gpu_cleanup(md);
    ucs_regcache_cleanup(&md->cache);
    if (uct_ib_md_is_inherited(md)) {
        free(md);
        return;
    }
    if (md->is_watched) {
        ucs_async_remove_handler(md->context->async_fd, 1);
    }
    if (md->pd != NULL && ibv_dealloc_pd(md->pd) != 0) {
        ucs_warn("%s: closed while memory is still registered", md->name);
    }
    if (md->context != NULL) {
        ibv_close_device(md->context);
    }
    free(md);
}

static ucs_status_t uct_ib_md_open_device(uct_ib_md_t *md, struct ibv_device *device)
{
    char pci_path[PATH_MAX];

    md->name = ibv_get_device_name(device);
    md->context = ibv_open_device(device);
    if (md->context == NULL) {
        return uct_ib_md_error(md, "open the device");
    }
    errno = ibv_query_device(md->context, &md->limits);
    if (errno != 0) {
        return uct_ib_md_error(md, "query the device");
    }
    /* These limits only shorten our queues. If a device reports 0, assume that it has no limit. */
    md->limits.max_cqe = md->limits.max_cqe ?: INT_MAX;
    md->limits.max_qp_wr = md->limits.max_qp_wr ?: INT_MAX;
    md->limits.max_srq_wr = md->limits.max_srq_wr ?: INT_MAX;

    md->pd = ibv_alloc_pd(md->context);
    if (md->pd == NULL) {
        return uct_ib_md_error(md, "allocate a protection domain");
    }

    snprintf(pci_path, sizeof(pci_path), "%s/device", device->ibdev_path);
    md->sys_device = ucs_topo_get_sysfs_dev(md->name, device->ibdev_path, 20);
    md->pci_bandwidth = ucs_topo_get_pci_bw(md->name, device->ibdev_path);
    ucs_numa_read_local_cpus(pci_path, &md->super.attr.local_cpus);
    md->super.atomic_flags =
        (uct_ib_md_has_atomics(md) ? UCT_IFACE_FLAG_ATOMIC_DEVICE : 0) |
        (md->limits.atomic_cap == IBV_ATOMIC_GLOB ? UCT_IFACE_FLAG_ATOMIC_CPU : 0);
    md->super.attr.rkey_packed_size = sizeof(uint32_t);
    return UCS_OK;
}

ucs_status_t uct_ib_md_open(uct_component_h component, struct ibv_device *device,
                            const ucs_regcache_settings_t *settings, uct_md_h *md_p)
{
    static const uct_md_ops_t ops = {.close = uct_ib_md_close,
                                     .mem_reg = uct_ib_md_mem_reg,
                                     .mem_dereg = uct_ib_md_mem_dereg,
                                     .reaches = uct_ib_gpu_is_reachable,
                                     .mem_reg_device = uct_ib_gpu_register,
                                     .mkey_pack = uct_ib_md_mkey_pack};
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, uct_ib_prepare_for_forks);

    uct_ib_md_t *md = calloc(1, sizeof(*md));
    if (md == NULL) {
        return ucs_no_memory("a memory domain");
    }

    uct_md_init(&md->super, component, &ops,
                UCT_MD_FLAG_REG | UCT_MD_FLAG_NEED_MEMH | UCT_MD_FLAG_NEED_RKEY);
    md->pid = getpid();
    pthread_mutex_init(&md->doorbell_lock, NULL);
    pthread_mutex_init(&md->handlers_lock, NULL);
    ucs_list_head_init(&md->handlers);
    ucs_status_t status = uct_ib_md_open_device(md, device);
    if (status != UCS_OK) {
        uct_ib_md_close(&md->super);
        return status;
    }
    uct_ib_md_init_cache(md, settings);
    *md_p = &md->super;
    return UCS_OK;
}
