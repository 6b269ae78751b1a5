/*
 * Puts and gets on a region that its owner may close at any moment. The kernel checks no rkey, and
 * the owner's program takes no part in a copy, so the initiator makes the checks.
 *
 * An open region has a generation: a unique number that is in its key, and also in the owner's
 * memory, where the initiator reads it by cma. The owner's "table" is a small segment that
 * initiators map. Its epoch rises whenever a region is closed, so an initiator reads a generation
 * again only when the epoch has changed. Each write in progress takes a slot of the table, with a
 * guard (see base/guard.h) by which the owner can cancel that write or wait for its end.
 *
 *   the owner closes:   clear the generation, raise the epoch, revoke the slots that name it
 *   an initiator puts:  enter a slot and name the generation, check the epoch, write
 *   an initiator gets:  check the epoch, read, check the epoch
 */
#include <uct/cma/cma.h>

#include <ucs/arch/cpu.h>
#include <ucs/debug/log.h>
#include <ucs/sys/fork.h>
#include <ucs/sys/sys.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* How many threads can be writing to one context at once. */
#define UCT_CMA_TABLE_SLOTS 255

/* Returned in place of an errno if the region has been closed. */
#define UCT_CMA_CLOSED ESTALE

typedef struct {
    _Alignas(UCS_CACHE_LINE) uct_guard_t guard;
    uint64_t generation; /* of the region that the guard's latest write was for */
} uct_cma_slot_t;

struct uct_cma_table {
    uint64_t epoch; /* starts at 1, and rises whenever a region is closed */
    uct_cma_slot_t slots[UCT_CMA_TABLE_SLOTS];
};

/* What a key's generation_address points to, in the owner's memory. */
typedef struct {
    uint64_t generation;
    uct_segment_name_t table; /* its id is 0 if there is none; peers then cannot put by cma */
} uct_cma_region_info_t;

static uct_cma_table_t *uct_cma_table_map(int fd)
{
    uct_cma_table_t *table = mmap(NULL, sizeof(*table), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (table == MAP_FAILED) {
        return NULL;
    }

    table->epoch = 1;
    for (unsigned i = 0; i < UCT_CMA_TABLE_SLOTS; i++) {
        if (!uct_guard_init(&table->slots[i].guard)) {
            munmap(table, sizeof(*table));
            errno = ENOTSUP;
            return NULL;
        }
    }
    return table;
}

static void uct_cma_table_open(uct_cma_md_t *md)
{
    uct_segment_name_t name = {.fd = -1};

    md->table = uct_segment_create(sizeof(*md->table), &name) ? uct_cma_table_map(name.fd) : NULL;
    if (md->table != NULL) {
        md->table_name = name;
        return;
    }
    ucs_log(md->has_warned ? UCS_LOG_LEVEL_DIAG : UCS_LOG_LEVEL_WARN,
            "cma cannot create a shared segment, so puts from peers on this host will need this "
            "process to call progress: %m%s",
            ucs_errno_cure(errno));
    md->has_warned = true;
    ucs_fork_close(name.fd);
}

void uct_cma_table_close(uct_cma_md_t *md)
{
    if (md->table != NULL) {
        munmap(md->table, sizeof(*md->table));
        close(md->table_name.fd);
    }
}

ucs_status_t uct_cma_region_open(uct_md_h tl_md, uct_region_key_t *key)
{
    uct_cma_md_t *md = (uct_cma_md_t *)tl_md;

    uct_cma_region_info_t *info = malloc(sizeof(*info));
    if (info == NULL) {
        return ucs_no_memory("a region");
    }

    pthread_mutex_lock(&md->lock);
    if (md->table == NULL) {
        uct_cma_table_open(md);
    }
    if (md->admission.fd < 0) {
        uct_cma_admission_open(&md->admission);
    }
    md->last_generation += 2;
    *info = (uct_cma_region_info_t){md->last_generation | 1, md->table_name};
    *key = (uct_region_key_t){(uintptr_t)info, info->generation, md->admission.name,
                              md->admission.token};
    pthread_mutex_unlock(&md->lock);
    return UCS_OK;
}

void uct_cma_region_close(uct_md_h tl_md, const uct_region_key_t *key)
{
    uct_cma_md_t *md = (uct_cma_md_t *)tl_md;

    explicit_bzero((void *)key->generation_address, sizeof(uct_cma_region_info_t));
    free((void *)key->generation_address);

    pthread_mutex_lock(&md->lock);
    uct_cma_table_t *table = md->table;
    pthread_mutex_unlock(&md->lock);
    if (table == NULL) {
        return;
    }

    /* The fence pairs with the one in uct_cma_region_write(): one of us sees the other. */
    __atomic_add_fetch(&table->epoch, 1, __ATOMIC_RELEASE);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    for (uct_cma_slot_t *slot = table->slots; slot < table->slots + UCT_CMA_TABLE_SLOTS; slot++) {
        while (__atomic_load_n(&slot->generation, __ATOMIC_ACQUIRE) == key->generation &&
               !uct_guard_try_revoke(&slot->guard)) {
        }
    }
}

static int uct_cma_read_region_info(uct_cma_ep_t *ep, const uct_region_key_t *key,
                                    uct_cma_region_info_t *info)
{
    struct iovec local = {info, sizeof(*info)};
    struct iovec remote = {(void *)key->generation_address, sizeof(*info)};

    int error = uct_cma_ep_read(ep, &local, 1, remote);
    return error == EFAULT || (error == 0 && info->generation != key->generation) ? UCT_CMA_CLOSED
                                                                                  : error;
}

/* Maps the peer's table. It stays unmapped if the peer has none, or if we cannot open it now. */
static int uct_cma_ep_attach(uct_cma_ep_t *ep, const uct_region_key_t *key)
{
    uct_cma_region_info_t info;
    void *table;

    int error = uct_cma_read_region_info(ep, key, &info);
    if (error == 0 && info.table.id != 0) {
        info.table.pid = ep->pid; /* the peer may have inherited the table through fork() */
        ep->table_view = uct_segment_attach(&info.table, 0, sizeof(*ep->table), &table);
        ep->table = ep->table_view != NULL ? table : NULL;
    }
    return error;
}

/* Returns 0 if the region is open. Several threads may share the region, and its epoch. */
static int uct_cma_region_check(uct_cma_ep_t *ep, uct_remote_region_t *region)
{
    uct_cma_region_info_t info;

    /* Pairs with the release in uct_cma_region_close(), which has cleared the generation before. */
    uint64_t epoch = ep->table != NULL ? __atomic_load_n(&ep->table->epoch, __ATOMIC_ACQUIRE) : 0;
    if (ucs_likely(epoch != 0 && epoch == __atomic_load_n(&region->epoch, __ATOMIC_RELAXED))) {
        return 0;
    }

    int error = uct_cma_read_region_info(ep, &region->key, &info);
    if (error == 0) {
        __atomic_store_n(&region->epoch, epoch, __ATOMIC_RELAXED);
    }
    return error;
}

static uct_cma_slot_t *uct_cma_slot_enter(uct_cma_ep_t *ep, struct iovec destination)
{
    for (unsigned tries = 0; tries < UCT_CMA_TABLE_SLOTS; tries++) {
        uct_cma_slot_t *slot = &ep->table->slots[ep->slot % UCT_CMA_TABLE_SLOTS];
        if (ucs_likely(uct_guard_enter(&slot->guard, destination))) {
            return slot;
        }
        ep->slot++;
    }
    return NULL;
}

static int uct_cma_region_write(uct_cma_ep_t *ep, uct_remote_region_t *region,
                                const struct iovec *local, size_t count, struct iovec remote)
{
    bool is_cancelled;
    int error;

    /* If one write follows another in a slot, the owner may cancel the wrong one. It is retried. */
    do {
        uct_cma_slot_t *slot = ep->table != NULL ? uct_cma_slot_enter(ep, remote) : NULL;
        if (slot == NULL) {
            return EAGAIN;
        }
        __atomic_store_n(&slot->generation, region->key.generation, __ATOMIC_RELEASE);
        __atomic_thread_fence(__ATOMIC_SEQ_CST);

        const struct iovec *destination = &slot->guard.destination;
        error = uct_cma_region_check(ep, region)
                    ?: uct_cma_ep_write(ep, local, count, destination, remote.iov_len);
        is_cancelled =
            error == EFAULT && __atomic_load_n(&destination->iov_len, __ATOMIC_ACQUIRE) == 0;
        uct_guard_leave(&slot->guard);
    } while (is_cancelled);
    return error;
}

static int uct_cma_region_read(uct_cma_ep_t *ep, uct_remote_region_t *region,
                               const struct iovec *local, size_t count, struct iovec remote)
{
    int error = uct_cma_region_check(ep, region) ?: uct_cma_ep_read(ep, local, count, remote);

    /* If the copy has read data from after the close, the second check must see the close. */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return error == 0 || error == EFAULT ? uct_cma_region_check(ep, region) ?: error : error;
}

static int uct_cma_region_try(uct_cma_ep_t *ep, uct_remote_region_t *region,
                              const struct iovec *local, size_t count, struct iovec remote,
                              bool is_put)
{
    int error = ucs_likely(ep->table != NULL) ? 0 : uct_cma_ep_attach(ep, &region->key);

    return error
               ?: (is_put ? uct_cma_region_write : uct_cma_region_read)(ep, region, local, count,
                                                                        remote);
}

ucs_status_t uct_cma_region_copy(uct_base_ep_t *base_ep, uct_remote_region_t *region,
                                 const struct iovec *local, size_t count, struct iovec remote,
                                 bool is_put)
{
    uct_cma_ep_t *ep = (uct_cma_ep_t *)base_ep;

    int error = uct_cma_region_try(ep, region, local, count, remote, is_put);
    if (ucs_likely(error == 0)) {
        return UCS_OK;
    }
    if (error == EPERM && uct_cma_request_admission(&region->key)) {
        error = uct_cma_region_try(ep, region, local, count, remote, is_put);
    }

    /* A peer that has gone has closed its regions too. Its going is then the cause to report. */
    if (error == UCT_CMA_CLOSED) {
        ep->trusted_until_ns = 0;
        return uct_cma_ep_check_peer(ep) == ESRCH ? UCS_ERR_CONNECTION_RESET : UCS_ERR_INVALID_ADDR;
    }
    if (error == 0 || error == EAGAIN) {
        return error == 0 ? UCS_OK : UCS_ERR_UNSUPPORTED;
    }
    ucs_status_t status = uct_cma_ep_log_error(ep, remote, error);
    return error == EFAULT || error == ENOMEM ? UCS_ERR_UNSUPPORTED : status;
}
