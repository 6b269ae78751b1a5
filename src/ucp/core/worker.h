/*
 * A worker: its interfaces, endpoints and requests. One thread at a time is inside it. In
 * UCS_THREAD_MODE_MULTI every public call takes its lock, and callbacks run under that lock.
 */
#pragma once

#include <ucp/core/feature.h>
#include <ucp/core/lane_config.h>
#include <ucp/mem/copier.h>

#include <ucs/async/watch.h>
#include <ucs/datastruct/pool.h>
#include <ucs/debug/log.h>
#include <ucs/sys/fork.h>

#include <stdlib.h>

/* An ordered lane must take messages of this size. */
#define UCP_MIN_COPY 256

typedef struct ucp_worker {
    uct_worker_h uct;
    bool is_shared;       /* by several threads, so calls take the lock */
    bool checks_calls;    /* a call must first take the lock, or detect its memory type */
    bool is_fencing;      /* operations from before the last fence may be unfinished */
    bool in_progress;     /* nothing is freed, and progress does not nest */
    bool is_armed;        /* a thread may be asleep on epoll_fd */
    bool is_dying;        /* ucp_worker_destroy() is running the last callbacks */
    bool is_inherited;    /* by a forked child; see inherit.c */
    uint32_t fence_epoch; /* changes at each fence, and is never 0 */
    ucs_watch_t sockets;  /* of listeners and clients; its fd is -1 until there is one */
    ucs_list_link_t busy_eps;
    ucs_list_link_t deferred; /* finished requests that the next progress call completes */
    ucs_pool_t requests;
    void *states[UCP_SLOT_COUNT];
    ucs_idtable_t awaiting; /* the requests that wait for a reply */
    ucp_ep_h attended_ep;   /* the endpoint that progress has just taken off busy_eps */

    /* The tables through which core/ calls the layers above, from front/features.c. */
    const ucp_feature_t *const *features;
    const struct ucp_protocol *const *protocols;
    const ucp_message_kind_t *messages[UCT_AM_ID_MAX];

    /* How often each protocol has moved a request's data. Gets are counted apart, at index 1. */
    uint64_t transfers[2][UCP_PROTO_COUNT];

    ucp_copier_t copier;
    ucs_list_link_t device_atomics; /* requests, oldest first */
    bool has_done_device_atomics;
    uct_worker_cb_id_t device_progress_id;

    ucp_context_h context;
    uint64_t id;
    uint64_t client_id;
    ucs_thread_mode_t thread_mode;
    char name[UCP_ENTITY_NAME_MAX];
    pthread_mutex_t lock;

    ucs_list_link_t eps;         /* those that may need a flush come first */
    ucs_list_link_t retired_eps; /* oldest first */
    size_t retired_count;
    ucp_lane_config_t *configs;

    ucs_fork_hook_t fork_hook;
    struct {
        bool has_failed_eps, is_explained, in_progress;
    } inherited;

    int epoll_fd; /* -1 without UCP_FEATURE_WAKEUP */
    int signal_fd;
    int user_epoll_fd;
    pid_t user_epoll_pid;

    ucp_peer_address_t address;
    ucp_iface_t ifaces[]; /* one for each of the context's resources */
} ucp_worker_t;

/* NOLINTBEGIN(bugprone-macro-parentheses): a declarator */
#define ucp_for_each_feature(feature, worker)                                                      \
    for (const ucp_feature_t *const *feature = (worker)->features;                                 \
         (feature) < (worker)->features + UCP_SLOT_COUNT; (feature)++)
/* NOLINTEND(bugprone-macro-parentheses) */

UCS_INLINE void ucp_worker_next_epoch(ucp_worker_h worker)
{
    worker->fence_epoch += 2; /* it starts odd */
}

/* inherit.c */
void ucp_inherit_on_fork(ucs_fork_hook_t *hook);

/* Fails the endpoints of an inherited worker. Every public call begins with this. */
void ucp_inherit_enter(ucp_worker_h worker) __attribute__((cold));

/* Returns the error for any use of an inherited worker, and logs the cause once. */
ucs_status_t ucp_inherit_refuse(ucp_worker_h worker) __attribute__((cold));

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

/* While we have the lock, a progress call that is under way can only be this thread's own. */
static inline bool ucp_worker_is_in_callback(ucp_worker_h worker)
{
    ucp_worker_lock(worker);
    bool is_in_callback = worker->in_progress;
    ucp_worker_unlock(worker);
    return is_in_callback;
}

/* wakeup.c */
ucs_status_t ucp_wakeup_init(ucp_worker_h worker, const ucp_worker_params_t *params);
ucs_status_t ucp_wakeup_add(ucp_worker_h worker, int fd);
void ucp_wakeup_cleanup(ucp_worker_h worker);

/* Call this after leaving work for progress, since the worker may have been armed before. */
UCS_INLINE void ucp_wakeup_sleeper(ucp_worker_h worker)
{
    if (ucs_unlikely(worker->is_armed)) {
        worker->is_armed = false;
        ucp_worker_signal(worker);
    }
}
