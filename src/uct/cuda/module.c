/* The CUDA module's table, and the life of what it holds for the process. */
#include <uct/cuda/ipc.h>

#include <uct/ext.h>

#include <pthread.h>
#include <unistd.h>

static pthread_mutex_t uct_cuda_users_lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned uct_cuda_users;

static void uct_cuda_open(void)
{
    pthread_mutex_lock(&uct_cuda_users_lock);
    uct_cuda_users++;
    pthread_mutex_unlock(&uct_cuda_users_lock);
}

static void uct_cuda_close(void)
{
    pthread_mutex_lock(&uct_cuda_users_lock);
    if (--uct_cuda_users == 0) {
        uct_cuda_service_stop();
        uct_cuda_imports_close();
        uct_cuda_exports_close();
        uct_cuda_contexts_release();
    }
    pthread_mutex_unlock(&uct_cuda_users_lock);
}

/* A child has none of its parent's threads, and must not change the table that they share. */
static void uct_cuda_start_child(void)
{
    uct_cuda_users_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    uct_cuda_service_forget();
    uct_cuda_exports_forget();
    uct_cuda_imports_forget();
    uct_cuda_queues_forget();
}

static unsigned uct_cuda_count_devices(void)
{
    int count;

    return uct_cuda.cuInit(0) == UCT_CUDA_SUCCESS &&
                   uct_cuda.cuDeviceGetCount(&count) == UCT_CUDA_SUCCESS
               ? count
               : 0;
}

/* The kernel module, and the one that it has replaced. */
static const char *const uct_cuda_peer_memory_files[] = {"/sys/module/nvidia_peermem/version",
                                                         "/sys/module/nv_peer_mem/version", NULL};

static bool uct_cuda_has_gdrcopy(void)
{
    return access("/dev/gdrdrv", F_OK) == 0;
}

static const uct_accel_t uct_cuda_table = {
    .name = "cuda",
    .copy_name = "cuda_copy",
    .ipc_name = "cuda_ipc",
    .memory_types = UCS_BIT(UCS_MEMORY_TYPE_CUDA) | UCS_BIT(UCS_MEMORY_TYPE_CUDA_MANAGED),
    .ipc_types = UCS_BIT(UCS_MEMORY_TYPE_CUDA),

    /* Typical of PCIe 4 and of NVLink, and not measured. */
    .costs = {.overhead = 2e-6, .latency = 6e-6, .host_bandwidth = 24e9, .device_bandwidth = 200e9},
    .open = uct_cuda_open,
    .close = uct_cuda_close,
    .count_devices = uct_cuda_count_devices,
    .is_eager_on_ucx = uct_cuda_has_gdrcopy,
    .detect = uct_cuda_detect,
    .allocate = uct_cuda_allocate,
    .free = uct_cuda_free,
    .copy_now = uct_cuda_copy_now,
    .wait_for_all = uct_cuda_wait_for_all,
    .queue_id = uct_cuda_queue_id,
    .queue_open = uct_cuda_queue_open,
    .queue_close = uct_cuda_queue_close,
    .queue_is_lost = uct_cuda_queue_is_lost,
    .post_copy = uct_cuda_post_copy,
    .post_mark = uct_cuda_post_mark,
    .take_mark = uct_cuda_take_mark,
    .post_wakeup = uct_cuda_post_wakeup,
    .grant = uct_cuda_grant,
    .revoke = uct_cuda_revoke,
    .map = uct_cuda_map,
    .post_mapped_copy = uct_cuda_post_mapped_copy,
    .unmap = uct_cuda_unmap,
    .pinned_types = UCS_BIT(UCS_MEMORY_TYPE_CUDA),
    .peer_memory_files = uct_cuda_peer_memory_files,
    .current_device = uct_cuda_current_device,
    .find_extent = uct_cuda_find_extent,
    .allocation_id = uct_cuda_allocation_id,
    .open_dmabuf = uct_cuda_open_dmabuf};

/* The module's one symbol, a uct_accel_load_t. */
bool uct_cuda_accel(unsigned ext_version, const uct_accel_t **accel_p);

bool uct_cuda_accel(unsigned ext_version, const uct_accel_t **accel_p)
{
    if (ext_version != UCT_EXT_VERSION || !uct_cuda_load()) {
        return false;
    }
    pthread_atfork(NULL, NULL, uct_cuda_start_child);
    *accel_p = &uct_cuda_table;
    return true;
}
