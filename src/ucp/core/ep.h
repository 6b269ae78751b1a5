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
    UCP_EP_RELEASING,  /* an idle reply endpoint whose peer has closed; to READY, UNUSED or BYE_SENT
                        */
    UCP_EP_BYE_SENT,   /* closed, and serving the peer until that is done with the connection too */
    UCP_EP_FAILED,     /* to ABORTED, in progress */
    UCP_EP_ABORTED,    /* has no lanes or queued requests, and refuses new ones; to either below */
    UCP_EP_REPORTED,   /* the same, and the error handler has run; to RETIRED */
    UCP_EP_RETIRED     /* only refuses calls, until its memory is used for another endpoint */
} ucp_ep_state_t;

/* Who has the endpoint's handle. This is apart from the state: the user may close in any state. */
typedef enum {
    UCP_EP_HIDDEN,      /* nobody: it was made for the peer; to REPLY or OWNED */
    UCP_EP_REPLY,       /* a handler was given it as a reply endpoint, so it must last; to OWNED */
    UCP_EP_OWNED,       /* the user; to CLOSED */
    UCP_EP_CLOSED,      /* nobody again; to CLOSED_REPLY */
    UCP_EP_CLOSED_REPLY /* a handler was given it after the close, so it never retires */
} ucp_ep_holder_t;

enum {
    UCP_EP_SCHEDULED = UCS_BIT(0),      /* on the worker's busy list, for progress to attend to */
    UCP_EP_STALLED = UCS_BIT(1),        /* and only to wait for an event, so the worker may sleep */
    UCP_EP_MAY_NEED_FLUSH = UCS_BIT(2), /* see ucp_ep_note_work() */
    UCP_EP_HANDLES_ERRORS = UCS_BIT(3), /* the user wants to know when the connection ends */
    UCP_EP_HAS_UNREAD_DATA = UCS_BIT(4), /* that only this endpoint can give to the user */
    UCP_EP_FAILURE_UNLOGGED = UCS_BIT(5)
};

/* What an endpoint knows of the other end. */
typedef struct {
    uint64_t key; /* of the connection */
    uint64_t context_id;
    uint32_t first_window;         /* from its address */
    bool handles_errors;           /* from its hello */
    ucp_address_entry_t entries[]; /* one for each lane, end to end */
} ucp_ep_peer_t;

struct ucp_request;

/* How an endpoint's messages travel, in order. The three kinds are in channel/. */
typedef struct {
    ucs_status_t (*send)(struct ucp_request *request);  /* a step: the request's next message */
    ucs_status_t (*flush)(struct ucp_request *request); /* a step: waits until all have left */
    bool (*is_flushed)(const struct ucp_ep *ep);        /* a flush would not wait */

    ucp_lanes_t fixed_lane; /* the one lane that all messages take; 0 if the lane can change */
    bool is_zcopy;          /* the transport reads a long message's data after the send returns */
} ucp_channel_t;

typedef struct ucp_ep {
    /* One cache line has all that the fast paths read. Each of these closes one when it is 0. */
    uint32_t short_limit;     /* a send below this size may skip the queue */
    uint32_t short_put_limit; /* and so may a put */
    uint32_t send_epoch;      /* the worker's fence epoch, once sends have waited for that fence */
    uint32_t put_epoch;       /* the same for puts, while no get is under way */
    size_t credit;            /* that sends may spend */
    size_t allowance;         /* that may arrive before the peer needs more credit */
    bool may_copy; /* loads and stores of mapped memory would pass no earlier operation */
    ucp_ep_state_t state : 8;
    ucp_ep_holder_t holder : 8;
    uint8_t flags;
    ucs_status_t status;
    ucp_worker_h worker;
    const ucp_lane_config_t *config; /* NULL until the peer's address is known */
    uct_ep_h lanes[UCP_MAX_LANES];

    void *states[UCP_SLOT_COUNT]; /* each feature's struct, made at its first use */
    const ucp_channel_t *channel;
    ucp_ep_peer_t *peer;
    ucp_lanes_t lost_lanes;
    uint32_t requests; /* that are attached */
    uint32_t refs;     /* by other things, which keep it from retiring */

    ucs_list_link_t sends;    /* the user's operations, in order */
    ucs_list_link_t replies;  /* what the peer waits for; never held up by a fence */
    ucs_list_link_t awaiting; /* requests that wait for the peer */
    ucs_list_link_t link;
    ucs_list_link_t busy_link;

    char *reason;              /* the failure in words, until it has been logged */
    ucp_err_handler_t handler; /* its argument is also the user data */
    char name[UCP_ENTITY_NAME_MAX];
} ucp_ep_t;

_Static_assert(offsetof(ucp_ep_t, lanes[1]) <= 64 && sizeof(ucp_ep_t) <= 400,
               "the fast paths read one cache line, and an endpoint stays small");

void ucp_ep_set_state(ucp_ep_h ep, ucp_ep_state_t state);

/* Whether its ordered lane is open, so that messages can leave and arrive. */
UCS_INLINE bool ucp_ep_is_open(const ucp_ep_t *ep)
{
    return ep->state >= UCP_EP_READY && ep->state < UCP_EP_FAILED;
}

UCS_INLINE bool ucp_ep_has_failed(const ucp_ep_t *ep)
{
    return ep->state >= UCP_EP_FAILED;
}

/* Whether the user has closed it, or has never had it and would find nothing in it. */
UCS_INLINE bool ucp_ep_is_unwanted(const ucp_ep_t *ep)
{
    return ep->holder >= UCP_EP_CLOSED ||
           (ep->holder == UCP_EP_HIDDEN && !(ep->flags & UCP_EP_HAS_UNREAD_DATA));
}

UCS_INLINE const ucp_iface_t *ucp_ep_iface(const ucp_ep_t *ep, ucp_lane_t lane)
{
    return ep->config->ifaces[lane];
}

/* Lets small sends and puts skip the queue, or stops that. */
UCS_INLINE void ucp_ep_set_fast_paths(ucp_ep_h ep, bool are_open)
{
    ep->short_limit = are_open ? ep->config->short_limit : 0;
    ep->short_put_limit = are_open ? ep->config->short_put_limit : 0;
}

/* Has the next progress call attend to the endpoint. */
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
 * Moves the endpoint to the front part of the worker's list, which is all that a flush of the
 * worker looks at. The fast paths do not call this, so they are open only for that part.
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

/* An endpoint that the user does not own may have been waiting for this, to say bye or retire. */
UCS_INLINE void ucp_ep_drop_count(ucp_ep_h ep, uint32_t *count)
{
    if (--*count == 0 && ucs_unlikely(ep->holder != UCP_EP_OWNED)) {
        ucp_ep_schedule(ep);
    }
}

/* In state CONNECTING, and hidden. Returns NULL, with a line of log, when memory has run out. */
ucp_ep_h ucp_ep_new(ucp_worker_h worker);

/* Gives a feature its zeroed struct. Logs an error and returns NULL if memory has run out. */
void *ucp_ep_make_state(ucp_ep_h ep, ucp_slot_t slot, size_t size);
void ucp_ep_free_state(ucp_ep_h ep, ucp_slot_t slot);

/* Makes it OWNED. The name may be NULL. */
void ucp_ep_give_to_user(ucp_ep_h ep, const char *name, bool handles_errors);

/* Runs each feature's hook for the event. */
void ucp_ep_notify(ucp_ep_h ep, ucp_ep_event_t event);

/* Whether a request or a feature still needs the connection. */
bool ucp_ep_is_busy(const ucp_ep_t *ep);

/* For each message of the user's, before it is posted: keeps it behind the fences so far. */
UCS_INLINE void ucp_ep_respect_fences(ucp_ep_h ep)
{
    if (ucs_unlikely(ep->send_epoch != ep->worker->fence_epoch)) {
        ep->send_epoch = ep->worker->fence_epoch;
        ucp_ep_notify(ep, UCP_EP_ON_FENCE);
    }
}

/* Records the first failure. The words are logged later, if the failure costs something. */
void ucp_ep_fail(ucp_ep_h ep, ucs_status_t status, const char *format, ...) UCS_F_PRINTF(3, 4)
    __attribute__((cold));

/* The peer has sent something that no peer of ours would. */
void ucp_ep_fail_protocol(ucp_ep_h ep, const char *what) __attribute__((cold));

/* Keeps the failure out of the log, for a cause that has been logged already or needs no line. */
void ucp_ep_forget_reason(ucp_ep_h ep);

/* A request ends with an error: notices a failed lane, and logs the failure once if it matters. */
ucs_status_t ucp_ep_blame(ucp_ep_h ep, ucs_status_t status, bool matters) __attribute__((cold));

/* The second step of a failure. This and the next need the worker's in_progress to be set. */
void ucp_ep_abort(ucp_ep_h ep);

/* Runs its queues and its features, then aborts or retires it if due. Returns how much it did. */
unsigned ucp_ep_attend(ucp_ep_h ep);

/* For a worker that is going away. Features may still refer to endpoints between the two calls. */
void ucp_ep_retire_all(ucp_worker_h worker);
void ucp_ep_free_all(ucp_worker_h worker);
