/*
 * An endpoint: one end of a two-way connection between workers.
 *
 * An endpoint fails in two steps. ucp_ep_fail() only records the failure, and may be called from
 * anywhere. Progress then aborts the requests and runs the user's error handler.
 */
#pragma once

#include <ucp/core/worker.h>

/* ucp_ep_set_state() makes every transition. Each state before FAILED can also go to FAILED. */
typedef enum {
    UCP_EP_CONNECTING, /* has no lanes yet, and operations wait; to UNUSED or READY */
    UCP_EP_UNUSED,     /* has chosen its lanes, but opened none; to READY */
    UCP_EP_READY,      /* to RELEASING or BYE_SENT */
    UCP_EP_RELEASING,  /* an idle reply endpoint after a bye; to READY, UNUSED or BYE_SENT */
    UCP_EP_BYE_SENT,   /* closed, but serves the peer until the peer is finished too */
    UCP_EP_FAILED,     /* to ABORTED, in progress */
    UCP_EP_ABORTED,    /* has no lanes or queued requests, and refuses new ones; to either below */
    UCP_EP_REPORTED,   /* the same, and the error handler has run; to RETIRED */
    UCP_EP_RETIRED     /* only refuses calls, until its memory is used for another endpoint */
} ucp_ep_state_t;

/* Who has the endpoint's handle. It is not part of the state: the user may close in any state. */
typedef enum {
    UCP_EP_HIDDEN,      /* nobody: it was made for the peer; to REPLY or OWNED */
    UCP_EP_REPLY,       /* a handler has had it as a reply endpoint, so it must last; to OWNED */
    UCP_EP_OWNED,       /* the user; to CLOSED */
    UCP_EP_CLOSED,      /* nobody again; to CLOSED_REPLY */
    UCP_EP_CLOSED_REPLY /* a handler has had it since the close, so it never retires */
} ucp_ep_holder_t;

enum {
    UCP_EP_SCHEDULED = UCS_BIT(0), /* on the worker's busy list, for progress to attend to */
    UCP_EP_STALLED = UCS_BIT(1),   /* scheduled, but waits for an event: the worker may sleep */
    UCP_EP_MAY_NEED_FLUSH = UCS_BIT(2),  /* see ucp_ep_note_work() */
    UCP_EP_HANDLES_ERRORS = UCS_BIT(3),  /* the user wants to know when the connection ends */
    UCP_EP_HAS_UNREAD_DATA = UCS_BIT(4), /* stream data, which the user can read only from here */
    UCP_EP_FAILURE_UNLOGGED = UCS_BIT(5),
    UCP_EP_PAUSED = UCS_BIT(6), /* it has a backlog; see backlog.h */
    UCP_EP_CLOSED_BY_FORCE = UCS_BIT(7)
};

/* What an endpoint knows about its peer. */
typedef struct {
    uint64_t key; /* of the connection */
    uint64_t context_id;
    uint32_t first_window;         /* from its address */
    bool handles_errors;           /* from its hello */
    ucp_address_entry_t entries[]; /* one for each lane, packed; their sizes vary */
} ucp_ep_peer_t;

struct ucp_request;

/* How an endpoint's messages travel, in order. The three kinds are in channel/. */
typedef struct {
    ucs_status_t (*send)(struct ucp_request *request);  /* a step: sends the prepared message */
    ucs_status_t (*flush)(struct ucp_request *request); /* a step: waits for earlier sends */
    bool (*is_flushed)(const struct ucp_ep *ep);        /* a flush would not wait */

    ucp_lanes_t fixed_lane; /* the one lane that all messages take; 0 if the lane can change */
    bool is_zcopy;          /* the transport reads a long message's data after the send returns */
} ucp_channel_t;

typedef struct ucp_ep {
    /* The fast paths read only the first cache line. A limit or epoch of 0 closes its fast path. */
    size_t short_put_limit; /* a put below this size may skip the queue */
    uint32_t send_epoch;    /* the worker's fence epoch, once sends have waited for that fence */
    uint32_t put_epoch;     /* the same for puts, while no get is under way */
    size_t credit;          /* for flow control: what our sends may still spend */
    size_t allowance;       /* what may still arrive before the peer needs more credit */
    uint16_t short_limit;   /* a send below this size may skip the queue */
    bool may_copy; /* a direct copy to or from mapped memory would overtake no earlier operation */
    ucp_ep_state_t state : 8;
    ucp_ep_holder_t holder : 8;
    uint8_t flags;
    ucs_status_t status;
    ucp_worker_h worker;
    const ucp_lane_config_t *config; /* NULL until the peer's address is known */
    uct_ep_h lanes[UCP_MAX_LANES];

    void *states[UCP_SLOT_COUNT]; /* each feature's struct, made at its first use */
    const ucp_channel_t *channel;
    struct ucp_backlog *backlog;
    ucp_ep_peer_t *peer;
    ucp_lanes_t lost_lanes;
    uint32_t requests; /* how many are attached */
    uint32_t refs;     /* other references, which also keep the endpoint from retiring */

    ucs_list_link_t sends;    /* the user's operations, in order */
    ucs_list_link_t replies;  /* answers to the peer, which a fence never delays */
    ucs_list_link_t awaiting; /* requests that wait for the peer */
    ucs_list_link_t link;
    ucs_list_link_t busy_link;

    char *reason;              /* the text of the failure until it is logged; may be NULL */
    ucp_err_handler_t handler; /* its argument is also the user data */
    char name[UCP_ENTITY_NAME_MAX];
} ucp_ep_t;

_Static_assert(offsetof(ucp_ep_t, lanes[1]) <= 64 && sizeof(ucp_ep_t) <= 400,
               "the fast paths read one cache line, and an endpoint stays small");

void ucp_ep_set_state(ucp_ep_h ep, ucp_ep_state_t state);

/* Whether the ordered lane is open, so that messages can leave and arrive. */
UCS_INLINE bool ucp_ep_is_open(const ucp_ep_t *ep)
{
    return ep->state >= UCP_EP_READY && ep->state < UCP_EP_FAILED;
}

UCS_INLINE bool ucp_ep_has_failed(const ucp_ep_t *ep)
{
    return ep->state >= UCP_EP_FAILED;
}

/* Whether the user has closed the endpoint, or has never had it and has no data waiting in it. */
UCS_INLINE bool ucp_ep_is_unwanted(const ucp_ep_t *ep)
{
    return ep->holder >= UCP_EP_CLOSED ||
           (ep->holder == UCP_EP_HIDDEN && !(ep->flags & UCP_EP_HAS_UNREAD_DATA));
}

/* After a forced close the connection may last, but the peer drops whatever follows the bye. */
UCS_INLINE ucs_status_t ucp_ep_check_call(const ucp_ep_t *ep)
{
    return ucs_unlikely(ep->flags & UCP_EP_CLOSED_BY_FORCE) && ep->holder == UCP_EP_CLOSED
               ? UCS_ERR_CANCELED
               : UCS_OK;
}

UCS_INLINE const ucp_iface_t *ucp_ep_iface(const ucp_ep_t *ep, ucp_lane_t lane)
{
    return ep->config->ifaces[lane];
}

/* Lets small sends and puts skip the queue, or stops that. */
UCS_INLINE void ucp_ep_set_fast_paths(ucp_ep_h ep, bool are_open)
{
    ep->short_limit = are_open ? ucs_min(ep->config->short_limit, (uint32_t)UINT16_MAX) : 0;
    if (!ep->worker->checks_calls) { /* a put reads this before it takes the lock */
        ep->short_put_limit = are_open ? ep->config->short_put_limit : 0;
    }
}

/* Makes the next progress call run ucp_ep_attend() for the endpoint. */
UCS_INLINE void ucp_ep_schedule(ucp_ep_h ep)
{
    if (!(ep->flags & UCP_EP_SCHEDULED)) {
        ucs_list_add_tail(&ep->worker->busy_eps, &ep->busy_link);
    }
    ep->flags = (ep->flags | UCP_EP_SCHEDULED) & ~UCP_EP_STALLED;
}

/* ucp_ep_schedule() for code that may run outside progress, while the worker is armed. */
UCS_INLINE void ucp_ep_wake(ucp_ep_h ep)
{
    ucp_ep_schedule(ep);
    ucp_wakeup_sleeper(ep->worker);
}

/*
 * Moves the endpoint to the front of the worker's list. A worker flush visits only the endpoints
 * there. The fast paths do not call this, so they are open only while the endpoint is there.
 */
UCS_INLINE void ucp_ep_note_work(ucp_ep_h ep)
{
    if (ucs_unlikely(ep->state == UCP_EP_RELEASING)) {
        ucp_ep_set_state(ep, UCP_EP_READY);
    }
    if (ucs_unlikely(!(ep->flags & UCP_EP_MAY_NEED_FLUSH))) {
        ep->flags |= UCP_EP_MAY_NEED_FLUSH;
        ucs_list_del(&ep->link);
        ucs_list_add_head(&ep->worker->eps, &ep->link);
    }
}

/* Undoes ucp_ep_note_work(), for an endpoint that has nothing to flush. */
UCS_INLINE void ucp_ep_note_idle(ucp_ep_h ep)
{
    ep->flags &= ~UCP_EP_MAY_NEED_FLUSH;
    ucp_ep_set_fast_paths(ep, false);
    ucs_list_del(&ep->link);
    ucs_list_add_tail(&ep->worker->eps, &ep->link);
}

/* Decrements `requests` or `refs`. At 0, an endpoint with no owner may say bye or retire. */
UCS_INLINE void ucp_ep_drop_count(ucp_ep_h ep, uint32_t *count)
{
    if (--*count == 0 && ucs_unlikely(ep->holder != UCP_EP_OWNED)) {
        ucp_ep_schedule(ep);
    }
}

/* Makes a CONNECTING, HIDDEN endpoint. Logs an error and returns NULL if memory has run out. */
ucp_ep_h ucp_ep_new(ucp_worker_h worker);

/* Gives a feature its zeroed struct. Logs an error and returns NULL if memory has run out. */
void *ucp_ep_make_state(ucp_ep_h ep, ucp_slot_t slot, size_t size);
void ucp_ep_free_state(ucp_ep_h ep, ucp_slot_t slot);

/* Makes the endpoint OWNED. The name may be NULL. */
void ucp_ep_give_to_user(ucp_ep_h ep, const char *name, bool handles_errors);

/* Runs each feature's hook for the event. */
void ucp_ep_notify(ucp_ep_h ep, ucp_ep_event_t event);

/* Whether a request or a feature still needs the connection. */
bool ucp_ep_is_busy(const ucp_ep_t *ep);

/* Call this before posting a user's message, to order the message after earlier fences. */
UCS_INLINE void ucp_ep_respect_fences(ucp_ep_h ep)
{
    if (ucs_unlikely(ep->send_epoch != ep->worker->fence_epoch)) {
        ep->send_epoch = ep->worker->fence_epoch;
        ucp_ep_notify(ep, UCP_EP_ON_FENCE);
    }
}

/* Records the first failure. Its text is logged later, and only if the user is affected. */
void ucp_ep_fail(ucp_ep_h ep, ucs_status_t status, const char *format, ...) UCS_F_PRINTF(3, 4)
    __attribute__((cold));

/* Fails the endpoint because the peer has sent something that the protocol forbids. */
void ucp_ep_fail_protocol(ucp_ep_h ep, const char *what) __attribute__((cold));

/* Keeps the failure out of the log, for a cause that has been logged already or needs no line. */
void ucp_ep_forget_reason(ucp_ep_h ep);

/*
 * Returns the status for a request that has ended with an error: the endpoint's failure, if that is
 * the cause. The failure is then logged, once, if the request `matters` to the user.
 */
ucs_status_t ucp_ep_blame(ucp_ep_h ep, ucs_status_t status, bool matters) __attribute__((cold));

/* The second step of a failure. The caller has set the worker's in_progress. */
void ucp_ep_abort(ucp_ep_h ep);

/*
 * Runs the queues and the features' hooks, then aborts or retires the endpoint if that is due.
 * Returns a count of events. The caller has set the worker's in_progress.
 */
unsigned ucp_ep_attend(ucp_ep_h ep);

/* These two destroy a worker's endpoints. Features may still refer to them between the calls. */
void ucp_ep_retire_all(ucp_worker_h worker);
void ucp_ep_free_all(ucp_worker_h worker);
