/*
 * The shm memory domain: allocations that peers on this host can map, and their rkeys. See arena.h.
 */
#include <uct/shm/shm.h>

#include <uct/shm/arena.h>

#include <ucs/debug/log.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>

typedef struct {
    uct_mapping_t super;
    uct_segment_view_t *window;
} uct_shm_mapping_t;

/* The kernel refuses private memory beyond RAM plus swap, but would grant a memfd of any size. */
static bool uct_shm_exceeds_host(size_t length)
{
    struct sysinfo host;

    return sysinfo(&host) == 0 && length / host.mem_unit > host.totalram + host.totalswap;
}

static ucs_status_t uct_shm_mem_alloc(uct_md_h md, void **address_p, size_t *length_p,
                                      unsigned flags, uct_mem_h *memh_p)
{
    size_t length = ucs_align_up(*length_p, ucs_sys_page_size());
    uct_arena_block_t *block =
        length == 0 || uct_shm_exceeds_host(length) ? NULL : malloc(sizeof(*block));

    errno = ENOMEM;
    if (block == NULL || !uct_arena_alloc(length, *address_p,
                                          flags & UCT_MD_MEM_FLAG_FIXED ? MAP_FIXED : 0, block)) {
        ucs_diag("cannot allocate %zu bytes of shared memory: %m%s", length, ucs_errno_cure(errno));
        free(block);
        return UCS_ERR_NO_MEMORY;
    }

    *address_p = (void *)block->key.address;
    *length_p = length;
    *memh_p = block;
    return UCS_OK;
}

static void uct_shm_mem_free(uct_md_h md, uct_mem_h memh)
{
    uct_arena_free(memh);
    free(memh);
}

static void uct_shm_mkey_pack(uct_md_h md, uct_mem_h memh, void *buffer)
{
    memcpy(buffer, &((uct_arena_block_t *)memh)->key, sizeof(uct_arena_key_t));
}

static void uct_shm_rkey_release(const uct_rkey_bundle_t *bundle)
{
    uct_shm_mapping_t *mapping = bundle->handle;

    uct_segment_detach(mapping->window);
    free(mapping);
}

static bool uct_shm_key_is_valid(const uct_arena_key_t *key)
{
    return (key->address | key->offset) % ucs_sys_page_size() == 0 &&
           key->offset < key->window_length && key->length <= key->window_length - key->offset;
}

static ucs_status_t uct_shm_rkey_unpack(const void *buffer, uct_rkey_bundle_t *bundle)
{
    uct_arena_key_t key;
    uct_segment_view_t *view = NULL;
    void *window;

    memcpy(&key, buffer, sizeof(key));
    uct_shm_mapping_t *mapping = uct_shm_key_is_valid(&key) ? malloc(sizeof(*mapping)) : NULL;
    if (mapping != NULL) {
        view = uct_segment_attach(&key.arena, key.window_offset, key.window_length, &window);
    }
    if (view != NULL) {
        char *start = UCS_PTR_BYTE_OFFSET(window, key.offset);
        *mapping = (uct_shm_mapping_t){
            {start, start + key.length, UCS_PTR_BYTE_OFFSET(window, uct_arena_flag_offset(&key))},
            view};
        if (__atomic_load_n(mapping->super.is_live, __ATOMIC_RELAXED)) {
            *bundle = (uct_rkey_bundle_t){(uintptr_t)start - key.address, mapping, NULL};
            return UCS_OK;
        }
        uct_segment_detach(view);
    }

    free(mapping);
    ucs_diag("cannot map the shared memory of process %d: it has been freed, or this process may "
             "not open it",
             key.arena.pid);
    return UCS_ERR_SHMEM_SEGMENT;
}

static ucs_status_t uct_shm_md_open(uct_component_h component, const char *name,
                                    const void *settings, uct_md_h *md_p)
{
    static const uct_md_ops_t ops = {.mem_alloc = uct_shm_mem_alloc,
                                     .mem_free = uct_shm_mem_free,
                                     .mkey_pack = uct_shm_mkey_pack};

    /* Test memfd_create() now: at the first send it is too late to choose another transport. */
    int fd = uct_shm_segment_create_sparse(UCT_SHM_MIN_INBOX_BYTES);
    if (fd < 0 && (errno == EPERM || errno == EACCES || errno == ENOSYS || errno == EFBIG)) {
        ucs_warn("the shm transport is disabled, since it cannot create a memfd: %m%s",
                 errno == EFBIG ? ucs_errno_cure(errno) : "; allow memfd_create");
        return UCS_ERR_UNSUPPORTED;
    }
    ucs_fork_close(fd);

    ucs_status_t status = uct_md_new(
        component, &ops,
        UCT_MD_FLAG_ALLOC | UCT_MD_FLAG_FIXED | UCT_MD_FLAG_NEED_RKEY | UCT_MD_FLAG_RKEY_PTR, md_p);
    if (status == UCS_OK) {
        (*md_p)->attr.rkey_packed_size = sizeof(uct_arena_key_t);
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
