/*
 * What every transport's interface and endpoint start with, and the contract between a transport
 * and the code above it. Everything here runs on the thread that drives the worker.
 *
 * uct/ext.h says what an endpoint is. An end that a peer opened, and that nobody has claimed, goes
 * away with its connection. The public API draws a new key for each endpoint, and ucp chooses its
 * own. Messages arrive in order.
 */
#pragma once

#include <uct/base/component.h>
#include <uct/base/costs.h>
#include <uct/base/guard.h>

#include <ucs/datastruct/hash.h>
#include <ucs/sys/compiler.h>

#include <stdbool.h>
#include <sys/uio.h>

/* What uct_ext_ep_shared_word() points to. The guard lets the owner cancel the peer's cma write. */
typedef struct {
    uint64_t word;
    char apart[56];
    uct_guard_t guard;
} uct_shared_t;

/* Marks our own word as stopped, and returns once no write under its guard can land any more. */
static inline void uct_shared_revoke(uct_shared_t *shared)
{
    /* Pairs with the fence in uct_cma_write_guarded(): one of us sees the other. */
    __atomic_store_n(&shared->word, UCT_SHARED_WORD_STOPPED, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    while (!uct_guard_try_revoke(&shared->guard)) {
    }
}

typedef enum {
    UCT_EP_UNCLAIMED, /* opened by the peer; to CLAIMED, or to DESTROYED when it fails */
    UCT_EP_CLAIMED,   /* to DESTROYED */
    UCT_EP_DESTROYED  /* waits for the end of the progress call to be freed */
} uct_ep_state_t;

typedef struct uct_base_ep {
    uct_ep_t super;

    /*
     * Unless this is UCS_OK, every send returns it at once. It is UCS_ERR_NO_RESOURCE while pending
     * requests must go first, and the endpoint's status after a failure.
     */
    ucs_status_t gate;
    ucs_status_t status; /* the failure, or UCS_OK */
    uct_ep_state_t state : 8;
    bool stopped; /* the driver's ep_stop has run */
    bool needs_attention;

    void *owner;          /* the user_data of uct_ep_create(); NULL before and after */
    char *reason;         /* the text of the failure; may be NULL */
    ucs_hash_node_t node; /* keyed by the peer's id and the key, until it fails */
    ucs_list_link_t link;
    ucs_list_link_t attention_link;
    ucs_list_link_t pending;
} uct_base_ep_t;

typedef struct uct_base_iface uct_base_iface_t;

/* A transport. Only the members marked optional may be NULL. */
typedef struct {
    /*
     * The data operations that it has, iface_progress and iface_get_device_address (optional),
     * iface_get_address (optional; the base has written the id into the first 8 bytes),
     * iface_event_fd_get, iface_event_arm, and optionally ep_flush, ep_fence and ep_check.
     * The base supplies the rest, and calls ep_flush only when the gate is open.
     *
     * After an arm for UCT_EVENT_SEND_COMP, the descriptor must turn readable when a completion is
     * due or a starved endpoint can send. The base then looks at the starved ones once more.
     */
    uct_iface_ops_t ops;

    /* Optional. Releases all but the struct, which is freed. The endpoints have gone by then. */
    void (*iface_cleanup)(uct_base_iface_t *iface);

    /* Addresses come from a peer, at any alignment. Called often: it should be quick. */
    uct_reach_t (*iface_reach)(const uct_base_iface_t *iface, const void *device_address,
                               const void *iface_address);

    bool copies_by_cpu; /* no device moves its data */

    size_t ep_size; /* allocated zeroed, which must mean "not connected" */

    /* Optional. Notes the peer's address; the endpoint may be connected already. */
    ucs_status_t (*ep_claim)(uct_base_ep_t *ep, const void *device_address,
                             const void *iface_address);

    /* Optional. See uct_ext_ep_connect(). It must finish even if the peer calls no progress. */
    ucs_status_t (*ep_connect)(uct_base_ep_t *ep);

    /* Optional. Whether a starved endpoint could now make its largest send of any kind. */
    bool (*ep_can_send)(uct_base_ep_t *ep);

    /*
     * Optional. Ends the connection so that the peer notices, releases everything, and completes
     * what is outstanding with ep->status once no buffer can be touched any more. Sends that were
     * reported complete still arrive if they can. Runs once, and never below one of the
     * transport's own functions, other than in uct_base_iface_leave().
     */
    void (*ep_stop)(uct_base_ep_t *ep);

    /* The rest are optional. Each is described at its uct_ext_* call. */
    ucs_status_t (*ep_send)(uct_ep_h ep, uint8_t id, const void *header, size_t header_length,
                            const void *body, size_t body_length, uct_completion_t *comp);
    uint64_t *(*ep_shared_word)(uct_base_ep_t *ep, bool own);
    ucs_status_t (*ep_copy)(uct_base_ep_t *ep, uct_remote_region_t *region,
                            const struct iovec *local, size_t count, struct iovec remote,
                            bool is_put);
    ucs_status_t (*ep_put_revocable)(uct_base_ep_t *ep, uct_shared_t *shared, struct iovec local,
                                     uint64_t address);
    void (*iface_admit)(const void *iface_address);
} uct_driver_t;

struct uct_base_iface {
    uct_iface_t super;
    bool in_progress;
    bool is_closing;           /* see uct_ext_iface_begin_close() */
    ucs_list_link_t attention; /* endpoints that are starved, failed or destroyed */
    uct_receiver_t receiver;

    /* The handlers of the public API, which the default receiver calls. */
    struct {
        uct_am_callback_t cb;
        void *arg;
    } am[UCT_AM_ID_MAX];

    const uct_driver_t *driver;
    uct_md_h md;
    uct_worker_h worker;
    uint64_t id; /* random, and so also a token that only holders of the address know */
    uct_iface_attr_t attr;
    uct_costs_t costs; /* zeros unless a CPU sets the pace */

    /* A transport with lists of puts sets these two. The base checks the count. */
    ucs_status_t (*put_sgl)(uct_ep_h ep, const uct_sgl_t *sgl, uct_completion_t *comp);
    size_t max_sgl_count;

    /* A transport whose md may reach device memory sets this; see uct_ext_ep_read_local(). */
    ucs_status_t (*read_local)(uct_ep_h ep, void *address, uct_mem_h memh, uct_completion_t *comp);

    /* A silent connection is probed after this long, and one that is dead is failed within about
     * four times as long. UCS_TIME_INFINITY for never. */
    ucs_time_t keepalive_ns;

    uct_error_handler_t err_handler;
    void *err_handler_arg;
    unsigned progress_flags;
    int progress_id;
    uint64_t next_key;
    ucs_list_link_t eps;
    ucs_hash_t connections;
};

/* The worker, for a transport whose queues depend on the thread mode. */
typedef struct {
    uct_worker_t super;
    ucs_thread_mode_t thread_mode;
} uct_base_worker_t;

/*
 * Fills in a zeroed interface; there is nothing to undo. The transport then adds its capabilities,
 * costs and the rest of its address lengths to attr.
 */
void uct_base_iface_init(uct_base_iface_t *iface, const uct_driver_t *driver, uct_md_h md,
                         uct_worker_h worker, const uct_iface_params_t *params);

/* Finds this end of a connection that has not failed, or returns NULL. */
uct_base_ep_t *uct_base_ep_find(uct_base_iface_t *iface, uint64_t peer_id, uint64_t key);

/* Finds the end, or makes an unclaimed one. Logs an error and returns NULL without memory. */
uct_base_ep_t *uct_base_ep_get(uct_base_iface_t *iface, uint64_t peer_id, uint64_t key);

/*
 * Records the first failure and closes the gate; ep_stop and the error handler follow at the end of
 * a progress call. The text names the peer and the cause, and the layer that knows whether it
 * matters logs it. A peer that has gone away is UCS_ERR_CONNECTION_RESET. Returns ep->status.
 */
ucs_status_t uct_base_ep_fail(uct_base_ep_t *ep, ucs_status_t status, const char *format, ...)
    __attribute__((cold, format(printf, 3, 4)));

/* A send with no room calls this to mark the endpoint starved. Returns UCS_ERR_NO_RESOURCE. */
ucs_status_t uct_base_ep_starve(uct_base_ep_t *ep) __attribute__((cold));

/* A send calls this for a bad id, length or list. It logs, and returns UCS_ERR_INVALID_PARAM. */
ucs_status_t uct_base_ep_refuse(const char *what, size_t value, size_t limit) __attribute__((cold));

unsigned uct_base_iface_attend(uct_base_iface_t *iface);

/* The parts of the base that iface.c puts into every table of operations. */
void uct_base_ep_fill_ops(uct_iface_ops_t *ops);
ucs_status_t uct_base_ep_create_keyed(const uct_ep_params_t *params, uint64_t key, uct_ep_h *ep_p);
void uct_base_ep_free(uct_base_ep_t *ep);
bool uct_base_ep_is_due(uct_base_ep_t *ep);

UCS_INLINE uct_base_iface_t *uct_base_iface(uct_iface_h iface)
{
    return (uct_base_iface_t *)iface;
}

UCS_INLINE uct_base_ep_t *uct_base_ep(uct_ep_h ep)
{
    return (uct_base_ep_t *)ep;
}

UCS_INLINE uint64_t uct_base_ep_peer_id(const uct_base_ep_t *ep)
{
    return ep->node.key[0];
}

UCS_INLINE uint64_t uct_base_ep_key(const uct_base_ep_t *ep)
{
    return ep->node.key[1];
}

/* A transport's progress function starts with enter and ends with leave. No endpoint is stopped
 * or freed in between, whatever the callbacks do. */
UCS_INLINE void uct_base_iface_enter(uct_base_iface_t *iface)
{
    iface->in_progress = true;
}

/* Returns count plus the events that it handled itself. */
UCS_INLINE unsigned uct_base_iface_leave(uct_base_iface_t *iface, unsigned count)
{
    if (ucs_unlikely(!ucs_list_is_empty(&iface->attention))) {
        count += uct_base_iface_attend(iface);
    }
    iface->in_progress = false;
    return count;
}

/* Hands over one message. The data is the transport's again when the handler returns. */
UCS_INLINE void uct_base_iface_deliver(uct_base_iface_t *iface, uct_base_ep_t *source, unsigned id,
                                       void *data, size_t length)
{
    id %= UCT_AM_ID_MAX;
    iface->receiver.handlers[id](source->owner, data, length, &source->super, id);
}

static inline void uct_base_iface_set_costs(uct_base_iface_t *iface, uct_costs_t costs)
{
    iface->costs = costs;
    iface->attr.overhead = costs.overhead;
    iface->attr.latency.c = costs.latency;
    iface->attr.bandwidth.dedicated = costs.bandwidth;
}

/* The value of a BW setting. */
static inline double uct_bandwidth_or(double setting, double automatic)
{
    return setting > 0 ? setting : automatic;
}

/* Strides are not supported, by us or by UCX. */
UCS_INLINE size_t uct_iov_length(const uct_iov_t *iov)
{
    return iov->length * iov->count;
}

UCS_INLINE size_t uct_iov_total_length(const uct_iov_t *iov, size_t count)
{
    size_t total = 0;
    for (size_t i = 0; i < count; i++) {
        total += uct_iov_length(&iov[i]);
    }
    return total;
}

/* Copies the pieces to dest, one after another. */
void uct_iov_gather(void *dest, const uct_iov_t *iov, size_t count);
