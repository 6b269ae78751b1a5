/*
 * A worker: its interfaces, endpoints, requests and queues. One thread at a time is inside it; in
 * UCS_THREAD_MODE_MULTI every public call takes its lock, and callbacks run under that lock.
 */
#ifndef UCP_WORKER_H
#define UCP_WORKER_H

#include <ucp/tag/match.h>
#include <ucp/wireup/route.h>

#include <ucs/async/watch.h>
#include <ucs/datastruct/pool.h>

/* An ordered lane must take messages of this size. */
#define UCP_MIN_COPY 256

/* The memory for messages that no receive has matched; see flow.h. Sizes are in bytes. */
typedef struct {
    size_t kept;
    size_t size;   /* UCX_UNEXPECTED_BUDGET */
    size_t limit;  /* UCX_UNEXPECTED_LIMIT */
    size_t window; /* that each sender is given */

    /* A message's age is how many slices of the budget have been kept after it. */
    size_t slice;
    size_t slice_used;
    uint16_t slices; /* wraps */

    bool has_warned;
    bool is_draining;       /* the program is taking messages from the backlog */
    uint64_t deadline_ns;   /* and must take the next by then; 0 until progress has set it */
    uint64_t repeat_ns;     /* when paused senders are next told that the pause goes on */
    size_t taken;           /* from the backlog, and not yet used to let a sender resume */
    ucs_list_link_t paused; /* endpoints, in the order of pausing */
} ucp_budget_t;

typedef struct ucp_worker {
    uct_worker_h uct;
    bool is_shared;      /* between threads */
    bool in_progress;    /* nothing is freed, and progress does not nest */
    bool is_armed;       /* a thread may be asleep on epoll_fd */
    bool is_dying;       /* its last callbacks are running */
    bool is_inherited;   /* by a forked child; see inherit.c */
    ucs_watch_t sockets; /* of listeners and handshakes; fd is -1 until there is one */
    ucs_list_link_t busy_eps;
    ucs_list_link_t deferred; /* requests that wait only for a progress call to complete in */
    ucs_pool_t requests;
    ucp_matcher_t matcher;
    ucs_pool_t small_descs;
    ucs_list_link_t held_descs; /* received, and in the user's hands */
    ucs_idtable_t awaiting;     /* of requests */
    uint32_t fences;      /* from 1, so that an endpoint's first operation takes the slow path */
    ucp_ep_h attended_ep; /* is off busy_eps while progress runs its queues */

    /* The order across endpoints; see rma/fence.c. */
    struct {
        bool is_pending;     /* operations from before the last fence may be unfinished */
        bool is_flushing;    /* and their flush has been started */
        ucp_ep_h only_ep;    /* until then, the endpoint that has them all, or NULL */
        uint64_t flushes;    /* that have been started */
        uint64_t flushed;    /* the number of the latest that has ended */
        ucs_list_link_t eps; /* that may have unfinished one-sided operations */
    } fence;
    ucp_budget_t budget;

    struct ucp_am_handler *am_handlers;
    unsigned am_handler_count;
    size_t am_alignment;
    size_t max_am_header;
    ucs_list_link_t readable_streams;

    ucp_context_h context;
    uint64_t id;
    uint64_t client_id;
    ucs_thread_mode_t thread_mode;
    char name[UCP_ENTITY_NAME_MAX];
    pthread_mutex_t lock;
    struct ucp_loopback *loopback; /* NULL until needed; see rma/loopback.c */
    void *scratch;                 /* room for the largest message of any lane */

    ucs_list_link_t eps;   /* those that may need a flush come first */
    ucs_hash_t eps_by_key; /* and by the peer's id */
    ucs_hash_t peers_by_id;
    struct ucp_peer *peers;
    ucp_ep_h spare_twin;
    ucs_list_link_t retired_eps; /* oldest first; see ucp_ep_retire() */
    size_t retired_count;
    ucs_list_link_t open_sockets;
    ucp_route_t *routes;

    ucs_list_link_t link; /* among the workers of the process */
    struct {
        bool has_failed_eps, is_explained, in_progress;
    } inherited;

    int epoll_fd; /* -1 without UCP_FEATURE_WAKEUP */
    int signal_fd;
    int user_epoll_fd;
    pid_t user_epoll_pid;

    struct ucp_dispatch *dispatch; /* UCT_AM_ID_MAX for each interface */
    ucp_peer_address_t address;
    uct_base_iface_t *ifaces[UCP_MAX_RESOURCES]; /* one for each of the context's resources */
} ucp_worker_t;

/* inherit.c */
void ucp_inherit_add(ucp_worker_h worker);
void ucp_inherit_remove(ucp_worker_h worker);

/* These three are for an inherited worker. The first fails its endpoints, as any call begins. */
void ucp_inherit_enter(ucp_worker_h worker) __attribute__((cold));
ucs_status_t ucp_inherit_refuse(ucp_worker_h worker) __attribute__((cold));
unsigned ucp_inherit_progress(ucp_worker_h worker) __attribute__((cold));

/* For a call that has no endpoint to fail: an error in a forked child, and otherwise UCS_OK. */
UCS_INLINE ucs_status_t ucp_worker_check_process(ucp_worker_h worker)
{
    return ucs_unlikely(worker->is_inherited) ? ucp_inherit_refuse(worker) : UCS_OK;
}

UCS_INLINE void ucp_worker_lock(ucp_worker_h worker)
{
    if (ucs_unlikely(worker->is_shared)) {
        pthread_mutex_lock(&worker->lock);
        if (ucs_unlikely(worker->is_inherited)) {
            ucp_inherit_enter(worker);
        }
    }
}

UCS_INLINE void ucp_worker_unlock(ucp_worker_h worker)
{
    if (ucs_unlikely(worker->is_shared)) {
        pthread_mutex_unlock(&worker->lock);
    }
}

/* Releases the lock on the way out of a public call. */
UCS_INLINE ucs_status_ptr_t ucp_worker_leave(ucp_worker_h worker, ucs_status_ptr_t result)
{
    ucp_worker_unlock(worker);
    return result;
}

/* Under the lock, a progress call that is under way can only be this thread's own. */
static inline bool ucp_worker_is_in_callback(ucp_worker_h worker)
{
    ucp_worker_lock(worker);
    bool is_in_callback = worker->in_progress;
    ucp_worker_unlock(worker);
    return is_in_callback;
}

/* Has progress poll the interface, from now on. */
static inline ucs_status_t ucp_worker_poll(uct_base_iface_t *iface)
{
    uct_iface_progress_enable(&iface->super, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    return iface->progress_id != UCS_CALLBACKQ_ID_NULL ? UCS_OK : UCS_ERR_NO_MEMORY;
}

/* All that progress does besides polling the interfaces. The caller has set in_progress. */
unsigned ucp_worker_attend(ucp_worker_h worker);

/* wakeup.c */
ucs_status_t ucp_wakeup_init(ucp_worker_h worker, const ucp_worker_params_t *params);
ucs_status_t ucp_wakeup_add(ucp_worker_h worker, int fd);
void ucp_wakeup_cleanup(ucp_worker_h worker);

/* Work has been left for progress, and the worker may have been armed before that. */
UCS_INLINE void ucp_wakeup_sleeper(ucp_worker_h worker)
{
    if (ucs_unlikely(worker->is_armed)) {
        worker->is_armed = false;
        ucp_worker_signal(worker);
    }
}

#endif
