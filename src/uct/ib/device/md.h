/* A memory domain: one open RDMA device. Any thread may use it. */
#ifndef UCT_IB_MD_H
#define UCT_IB_MD_H

#include <uct/base/component.h>

#include <ucs/datastruct/list.h>
#include <ucs/memory/regcache.h>

#include <infiniband/verbs.h>
#include <pthread.h>
#include <unistd.h>

/* Hears the device's asynchronous events, on the async thread. */
typedef struct uct_ib_event_handler {
    void (*on_event)(struct uct_ib_event_handler *self, const struct ibv_async_event *event);
    ucs_list_link_t link;
} uct_ib_event_handler_t;

typedef struct {
    struct uct_md super;
    const char *name;
    pid_t pid; /* of the process that opened it */
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr limits;
    ucs_sys_device_t sys_device;
    double pci_bandwidth;
    ucs_regcache_t cache;

    /* Held to post to a QP outside a thread domain: its doorbell register may be any other's too.
     * No lock is taken inside it. */
    pthread_mutex_t doorbell_lock;

    pthread_mutex_t handlers_lock; /* taken before an interface's lock */
    ucs_list_link_t handlers;
    bool is_watched; /* the async thread has the device's descriptor */
} uct_ib_md_t;

/* Words, returned by value. */
typedef struct {
    char text[128];
} uct_ib_text_t;

ucs_status_t uct_ib_md_open(uct_component_h component, struct ibv_device *device,
                            const ucs_regcache_settings_t *settings, uct_md_h *md_p);
ucs_status_t uct_ib_rkey_unpack(const void *buffer, uct_rkey_bundle_t *bundle);

ucs_status_t uct_ib_md_add_handler(uct_ib_md_t *md, uct_ib_event_handler_t *handler);

/* The handler is not running when this returns. */
void uct_ib_md_remove_handler(uct_ib_md_t *md, uct_ib_event_handler_t *handler);

/* Repeats a call that locks about `size` bytes while it gives NULL and the cache can give way. */
#define uct_ib_retry_with_eviction(size, call)                                                     \
    ({                                                                                             \
        __typeof__(call) made_;                                                                    \
        while ((made_ = (call)) == NULL && ucs_regcache_make_room(size)) {                         \
        }                                                                                          \
        made_;                                                                                     \
    })

/* The same for a CQ, SRQ or QP, whose size only the provider knows. */
#define uct_ib_make_queue(call) uct_ib_retry_with_eviction(256 * 1024UL, call)

/* Maps and registers zeroed buffers for the device to fill and read, and for peers to use with
 * these IBV_ACCESS_REMOTE_* rights. NULL leaves errno set. */
struct ibv_mr *uct_ib_md_map(uct_ib_md_t *md, size_t length, unsigned remote_access);
void uct_ib_md_unmap(struct ibv_mr *mr);

/* A channel whose descriptor does not block. NULL leaves errno set. */
struct ibv_comp_channel *uct_ib_md_create_channel(uct_ib_md_t *md);

/* Says why a call that pins memory failed, naming the limit if it may be the cause. */
uct_ib_text_t uct_ib_error_text(int error);

/* Logs "DEVICE: cannot WHAT: CAUSE" from errno, and returns the status. */
ucs_status_t uct_ib_md_error(const uct_ib_md_t *md, const char *what);

/* Whether this is a forked child. It shares the kernel's objects with its parent, so any verb would
 * act on the parent's, and it lacks our buffers. */
static inline bool uct_ib_md_is_inherited(const uct_ib_md_t *md)
{
    return md->pid != getpid();
}

/* iWARP has no UD for the handshake, and EFA and usNIC have no RC. */
static inline bool uct_ib_md_has_rc(const uct_ib_md_t *md)
{
    return md->context->device->transport_type == IBV_TRANSPORT_IB && md->limits.max_srq > 0 &&
           md->limits.max_qp_rd_atom > 0 && md->limits.max_sge > 1;
}

static inline bool uct_ib_md_has_atomics(const uct_ib_md_t *md)
{
    return md->limits.atomic_cap != IBV_ATOMIC_NONE;
}

/* A memory handle is a region of the cache, whose handle in turn is the verbs region. */
static inline uint32_t uct_ib_memh_lkey(uct_mem_h memh)
{
    return ((const ucs_region_t *)memh)->key;
}

#endif
