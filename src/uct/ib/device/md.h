/* A memory domain: one open RDMA device. Any thread may use it. */
#pragma once

#include <uct/base/component.h>

#include <ucs/datastruct/list.h>
#include <ucs/memory/regcache.h>

#include <infiniband/verbs.h>
#include <pthread.h>
#include <unistd.h>

/* Receives the device's asynchronous events, on the async thread. */
typedef struct uct_ib_event_handler {
    void (*on_event)(struct uct_ib_event_handler *self, const struct ibv_async_event *event);
    ucs_list_link_t link;
} uct_ib_event_handler_t;

typedef struct {
    struct uct_md super;
    const char *name;
    pid_t pid; /* of the process that opened the device */
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr limits;
    ucs_sys_device_t sys_device;
    double pci_bandwidth;
    ucs_regcache_t cache;

    /* For GPU memory; see gpu.c. The bounds are those of the cache's idle regions. */
    bool has_dmabuf;
    unsigned gpu_max_idle;
    size_t gpu_max_size;

    /*
     * Taken to post to a QP outside a thread domain, since it may share its doorbell register with
     * any other such QP. No other lock is taken while this one is held.
     */
    pthread_mutex_t doorbell_lock;

    pthread_mutex_t handlers_lock; /* taken before an interface's lock */
    ucs_list_link_t handlers;
    bool is_watched; /* the async thread polls the device's event descriptor */
} uct_ib_md_t;

/* A short string that can be returned by value. */
typedef struct {
    char text[128];
} uct_ib_text_t;

ucs_status_t uct_ib_md_open(uct_component_h component, struct ibv_device *device,
                            const ucs_regcache_settings_t *settings, uct_md_h *md_p);
ucs_status_t uct_ib_rkey_unpack(const void *buffer, uct_rkey_bundle_t *bundle);

/* Turns UCT_MD_MEM_ACCESS_* into IBV_ACCESS_*. */
unsigned uct_ib_md_access(const uct_ib_md_t *md, unsigned flags);

ucs_status_t uct_ib_md_add_handler(uct_ib_md_t *md, uct_ib_event_handler_t *handler);

/* The handler is not running when this returns. */
void uct_ib_md_remove_handler(uct_ib_md_t *md, uct_ib_event_handler_t *handler);

/*
 * Evaluates a call that pins about `size` bytes. While it returns NULL and the registration cache
 * can evict something, the call is repeated.
 */
#define uct_ib_retry_with_eviction(size, call)                                                     \
    ({                                                                                             \
        __typeof__(call) made_;                                                                    \
        while ((made_ = (call)) == NULL && ucs_regcache_make_room(size)) {                         \
        }                                                                                          \
        made_;                                                                                     \
    })

/* Creates a CQ, SRQ or QP in that way. The size is a guess, since only the provider knows it. */
#define uct_ib_make_queue(call) uct_ib_retry_with_eviction(256 * 1024UL, call)

/*
 * Maps and registers zeroed memory that the device may read and write. Peers get the given
 * IBV_ACCESS_REMOTE_* rights. On failure, returns NULL and sets errno.
 */
struct ibv_mr *uct_ib_md_map(uct_ib_md_t *md, size_t length, unsigned remote_access);
void uct_ib_md_unmap(struct ibv_mr *mr);

/* Creates a non-blocking completion channel. On failure, returns NULL and sets errno. */
struct ibv_comp_channel *uct_ib_md_create_channel(uct_ib_md_t *md);

/* Describes an errno value, and names the limit on locked memory if that may be the cause. */
uct_ib_text_t uct_ib_error_text(int error);

/* Logs "DEVICE: cannot WHAT: CAUSE" from errno, and returns the status. */
ucs_status_t uct_ib_md_error(const uct_ib_md_t *md, const char *what);

/*
 * Whether this process is a forked child of the one that opened the device. A child shares the
 * kernel's objects, so any verb would act on the parent's, and it does not inherit our buffers.
 */
static inline bool uct_ib_md_is_inherited(const uct_ib_md_t *md)
{
    return md->pid != getpid();
}

/* Whether RC can run on the device. iWARP has no UD for the handshake; EFA and usNIC have no RC. */
static inline bool uct_ib_md_has_rc(const uct_ib_md_t *md)
{
    return md->context->device->transport_type == IBV_TRANSPORT_IB && md->limits.max_srq > 0 &&
           md->limits.max_qp_rd_atom > 0 && md->limits.max_sge > 1;
}

static inline bool uct_ib_md_has_atomics(const uct_ib_md_t *md)
{
    return md->limits.atomic_cap != IBV_ATOMIC_NONE;
}

/* A memory handle is a ucs_region_t, whose `key` is the lkey and whose `handle` is the ibv_mr. */
static inline uint32_t uct_ib_memh_lkey(uct_mem_h memh)
{
    return ((const ucs_region_t *)memh)->key;
}
