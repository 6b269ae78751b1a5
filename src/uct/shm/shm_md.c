/*
 * Memory that peers on this host can map. It is a memfd that its owner keeps open; a key names the
 * descriptor, and a peer opens it through /proc, which the kernel allows only to the same user.
 */
#include <uct/shm/shm.h>

#include <ucs/debug/log.h>

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

/* The memory handle, and also the packed key. */
typedef struct {
    uint64_t address;
    uint64_t length;
    uint64_t device;
    uint64_t inode;
    int32_t pid;
    int32_t fd;
} uct_shm_region_t;

/* The last quarter of the descriptors is left for connections, which have no other way to go. */
static int uct_shm_region_create(size_t length)
{
    struct rlimit limit;
    struct sysinfo host;

    /* The kernel refuses private memory beyond this, but would grant a memfd of any size. */
    if (sysinfo(&host) == 0 && length / host.mem_unit > host.totalram + host.totalswap) {
        errno = ENOMEM;
        return -1;
    }

    int fd = uct_shm_segment_create(length);
    if (fd >= 0 && getrlimit(RLIMIT_NOFILE, &limit) == 0 && (rlim_t)fd >= limit.rlim_cur / 4 * 3) {
        close(fd);
        errno = EMFILE;
        return -1;
    }
    return fd;
}

static ucs_status_t uct_shm_mem_alloc(uct_md_h md, void **address_p, size_t *length_p,
                                      unsigned flags, uct_mem_h *memh_p)
{
    size_t length = ucs_align_up(*length_p, ucs_sys_page_size());
    uct_shm_region_t *region = malloc(sizeof(*region));
    int fd = region != NULL ? uct_shm_region_create(length) : -1;
    void *address = NULL;
    struct stat info;

    if (fd >= 0 && fstat(fd, &info) == 0) {
        address = uct_shm_segment_map(fd, length, *address_p,
                                      flags & UCT_MD_MEM_FLAG_FIXED ? MAP_FIXED : 0);
    }
    if (address == NULL) {
        ucs_diag("cannot allocate %zu bytes of shared memory: %m%s", length, ucs_errno_cure(errno));
        if (fd >= 0) {
            close(fd);
        }
        free(region);
        return UCS_ERR_NO_MEMORY;
    }

    *region =
        (uct_shm_region_t){(uintptr_t)address, length, info.st_dev, info.st_ino, getpid(), fd};
    *address_p = address;
    *length_p = length;
    *memh_p = region;
    return UCS_OK;
}

static void uct_shm_mem_free(uct_md_h md, uct_mem_h memh)
{
    uct_shm_region_t *region = memh;

    munmap((void *)region->address, region->length);
    close(region->fd);
    free(region);
}

static void uct_shm_mkey_pack(uct_md_h md, uct_mem_h memh, void *buffer)
{
    memcpy(buffer, memh, sizeof(uct_shm_region_t));
}

/* In another PID namespace, or after the memory is freed, the numbers may name anything at all:
 * so take a mere path, check what it is, and only then open it. */
static int uct_shm_region_open(const uct_shm_region_t *region)
{
    char name[64];
    struct stat info;
    int fd = -1;

    snprintf(name, sizeof(name), "/proc/%d/fd/%d", region->pid, region->fd);
    int path = open(name, O_PATH | O_CLOEXEC);
    if (path < 0) {
        return -1;
    }
    if (fstat(path, &info) == 0 && info.st_dev == region->device && info.st_ino == region->inode &&
        S_ISREG(info.st_mode)) {
        snprintf(name, sizeof(name), "/proc/self/fd/%d", path);
        fd = open(name, O_RDWR | O_CLOEXEC);
    }
    close(path);
    return fd;
}

static ucs_status_t uct_shm_rkey_unpack(const void *buffer, uct_rkey_bundle_t *bundle)
{
    uct_shm_region_t region;
    char *start = NULL;

    memcpy(&region, buffer, sizeof(region));
    int fd = region.address % ucs_sys_page_size() == 0 ? uct_shm_region_open(&region) : -1;
    if (fd >= 0) {
        start = uct_shm_segment_map(fd, region.length, NULL, 0);
        close(fd);
    }
    if (start == NULL) {
        ucs_diag("cannot map the shared memory of process %d: it is freed, or not ours to open",
                 region.pid);
        return UCS_ERR_SHMEM_SEGMENT;
    }

    /* The two spare fields hold the ends of the mapping. */
    *bundle = (uct_rkey_bundle_t){(uintptr_t)start - region.address, start, start + region.length};
    return UCS_OK;
}

static void uct_shm_rkey_release(const uct_rkey_bundle_t *bundle)
{
    munmap(bundle->handle, (char *)bundle->type - (char *)bundle->handle);
}

static ucs_status_t uct_shm_md_open(uct_component_h component, const char *name,
                                    const void *settings, uct_md_h *md_p)
{
    static const uct_md_ops_t ops = {.mem_alloc = uct_shm_mem_alloc,
                                     .mem_free = uct_shm_mem_free,
                                     .mkey_pack = uct_shm_mkey_pack};

    /* Better now than at the first send, when it is too late to choose another transport. */
    int fd = uct_shm_segment_create(uct_shm_channel_bytes(UCT_SHM_MIN_RING_SIZE));
    if (fd < 0 && (errno == EPERM || errno == EACCES || errno == ENOSYS || errno == EFBIG)) {
        ucs_warn("shared memory is left out, since there is no memfd to be had: %m%s",
                 errno == EFBIG ? ucs_errno_cure(errno) : "; allow memfd_create");
        return UCS_ERR_UNSUPPORTED;
    }
    ucs_fork_close(fd);

    ucs_status_t status = uct_md_new(
        component, &ops,
        UCT_MD_FLAG_ALLOC | UCT_MD_FLAG_FIXED | UCT_MD_FLAG_NEED_RKEY | UCT_MD_FLAG_RKEY_PTR, md_p);
    if (status == UCS_OK) {
        (*md_p)->attr.rkey_packed_size = sizeof(uct_shm_region_t);
    }
    return status;
}

struct uct_component uct_shm_component = {
    .magic = UCT_COMPONENT_MAGIC,
    .name = "shm",
    .flags = UCT_COMPONENT_FLAG_RKEY_PTR,
    .transports = (const uct_transport_t *const[]){&uct_shm_transport, NULL},
    .md_open = uct_shm_md_open,
    .rkey_unpack = uct_shm_rkey_unpack,
    .rkey_release = uct_shm_rkey_release,
};
