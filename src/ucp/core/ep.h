/*
 * An endpoint: one end of a two-way connection between workers. The nth endpoint that A makes to B
 * is paired with the nth that B makes to A. If a peer speaks first, our end is made for it, and the
 * user's ucp_ep_create() later takes it over.
 *
 * Endpoints fail in two steps. ucp_ep_fail() only records the failure, and can be called from
 * anywhere; progress then aborts the requests, runs the handler, and alone retires endpoints.
 */
#ifndef UCP_EP_H
#define UCP_EP_H

#include <ucp/core/worker.h>

typedef enum {
    UCP_EP_CONNECTING, /* by socket address, and operations wait; to any later state */
    UCP_EP_UNUSED,     /* has a route, but no lane is open; to READY or FAILED */
    UCP_EP_READY,      /* to FAILED; a reply endpoint also to UNUSED */
    UCP_EP_FAILED,     /* to ABORTED, in progress */
    UCP_EP_ABORTED     /* has no lanes or queued requests, and refuses new ones */
} ucp_ep_state_t;

typedef enum {
    UCP_EP_HIDDEN, /* made for the peer; to LENT or OWNED */
    UCP_EP_LENT,   /* shown to a handler as a reply endpoint, so it must last; to OWNED */
    UCP_EP_OWNED,  /* to CLOSED */
    UCP_EP_CLOSED, /* serves the peer until that is done with the connection too; to RETIRED */
    UCP_EP_RETIRED /* only refuses calls, until its memory is used for another endpoint */
} ucp_ep_holder_t;

/* One-sided operations on a path, counted as they are issued and as they are known to be done. */
typedef struct {
    uint32_t issued;
    uint32_t confirmed;
} ucp_rma_count_t;

/* The low byte of rma.device_lanes has the lanes with an unconfirmed put or atomic. This gives the
 * high byte: those with an unconfirmed get or atomic, which a later operation could pass. */
#define UCP_RMA_PASSABLE(lanes) ((lanes) << UCP_MAX_LANES)

/* A message whose body is still arriving. */
typedef struct {
    struct ucp_request *request; /* NULL for a stream */
    size_t left;
    char *stage; /* collects it for a generic datatype, or NULL */
    size_t staged;
} ucp_arrival_t;

/* Flow control in both directions; see flow.h. An "end" is a total of the costs of messages. */
typedef struct {
    size_t credit;       /* that the fast paths may spend */
    uint64_t credit_end; /* what we will have sent when that is gone */
    uint64_t window_end; /* as the peer last advertised it */
    uint64_t resume_ns;  /* when the peer's pause lapses, or 0 */

    size_t allowance;            /* that may arrive before we renew the peer's window */
    uint64_t allowance_end;      /* what we will have received by then */
    uint64_t granted_end;        /* of the last open window that we advertised */
    size_t excess;               /* what the peer has added to our backlog beyond the budget */
    bool is_stopped;             /* and its window is closed, because we are over the limit */
    ucs_list_link_t paused_link; /* linked to itself unless we have paused the peer */
} ucp_flow_t;

typedef struct ucp_ep {
    size_t short_limit; /* the route's while a send may skip the queue, else 0 */
    size_t quick_send_limit, quick_put_limit; /* the same, for calls that take no lock */
    uint32_t message_fences; /* the worker's count of fences when the last message was let go */
    uint32_t marked_fences;  /* and when a marker was last queued; see rma/fence.c */
    ucp_worker_h worker;
    const ucp_route_t *route;
    struct ucp_failover *failover; /* NULL unless messages go as records */
    uct_ep_h lanes[UCP_MAX_LANES];

    struct {
        ucp_rma_count_t by_message, by_device;
        uint32_t waiting;     /* queued, with no path chosen yet */
        uint32_t fences;      /* the worker's count when all before it was known to be done */
        uint32_t lane_fences; /* the same count, when a fence was last passed to a lane */
        uint32_t reads;       /* incomplete gets and fetches; the gets lie within these bounds: */
        uint64_t reads_start, reads_end;
        uint32_t unsettled;    /* those in by_device that only their own completion confirms */
        uint16_t device_lanes; /* of the others in by_device */
        bool has_refused;      /* one of the peer's operations, since its last flush */
        bool in_barrier;
        ucs_status_t error; /* of a put or atomic that has completed; for the next flush */

        uint32_t last_put_message; /* by_message.issued after the latest put that was a message */
        bool has_awaited_shutdown; /* see rma/kernel.c */
    } rma;

    ucp_flow_t flow;

    ucp_ep_state_t state : 8;
    ucp_ep_holder_t holder : 8;
    ucs_status_t status;
    bool is_busy;        /* on the worker's list, for progress to attend to */
    bool is_stalled;     /* and only because a queue waits for an event */
    bool may_need_flush; /* see ucp_ep_note_work() */
    bool reports_resets; /* the user wants to know when the connection ends */
    bool said_bye, heard_bye;
    bool is_closed_by_force;
    bool peer_handles_errors; /* by its hello */
    bool is_lent_closed;      /* shown as a reply endpoint after its close, and pinned for good */
    bool is_releasing; /* a reply endpoint has asked for an echo, and has sent nothing since */
    bool wants_failover;
    ucp_lanes_t lost_lanes;
    ucp_lanes_t greeted_lanes; /* by a hello of ucp_lanes_connect() */
    ucp_lane_t rx_lane;        /* during a handler, where its message came in */
    bool is_explained;         /* the failure has been logged */
    bool is_reported;          /* and the handler has run */
    uint32_t requests;         /* attached */
    uint32_t pins;             /* other things that point here */
    uint32_t round;            /* of shared copies; see rndv/share.h */

    ucs_list_link_t sends;       /* the user's operations, in order */
    ucs_list_link_t replies;     /* what the peer waits for; never held up by a fence */
    ucs_list_link_t awaiting;    /* requests that wait for the peer */
    struct ucp_request *sending; /* its message is partly sent */
    struct ucp_request *closing; /* a close that waits for the abort */

    struct ucp_adapt *adapt;   /* NULL until large messages pass to or from a peer on this host */
    ucs_time_t rails_deadline; /* for those that are slow to connect; see ucp_lanes_connect() */

    ucp_arrival_t rx;
    ucp_arrival_t *side_rx; /* for each of the other lanes, once one has had a message */

    struct {
        ucs_list_link_t data;
        ucs_list_link_t receives;
        ucs_list_link_t readable_link; /* linked to itself unless it is on the worker's list */
        size_t bytes;
    } stream;

    ucs_list_link_t link;
    ucs_list_link_t busy_link;
    ucs_list_link_t fence_link; /* linked to itself unless it is on the worker's list */
    ucs_hash_node_t node; /* keyed by the peer's id and the key, while it has a route and lives */
    uint64_t peer_context;
    uint32_t peer_window;              /* that a connection starts with */
    ucp_address_entry_t *peer_entries; /* one for each lane, end to end */
    ucp_ep_h twin; /* the other end, if both are on this worker and are not one endpoint */
    struct ucp_socket *socket;          /* while it connects by socket address */
    struct sockaddr_storage *sockaddrs; /* local, then remote; NULL if made from a worker address */
    char *reason;
    ucp_err_handler_cb_t on_error; /* gets user_data */
    void *user_data;
    char name[UCP_ENTITY_NAME_MAX];
} ucp_ep_t;

UCS_INLINE bool ucp_ep_has_failed(const ucp_ep_t *ep)
{
    return ep->state >= UCP_EP_FAILED;
}

UCS_INLINE uint64_t ucp_ep_key(const ucp_ep_t *ep)
{
    return ep->node.key[1];
}

UCS_INLINE uct_base_iface_t *ucp_ep_iface(const ucp_ep_t *ep, ucp_lane_t lane)
{
    return ep->route->ifaces[lane];
}

/* Lets small sends and puts skip the queue, or stops that. Other threads read the quick limits. */
UCS_INLINE void ucp_ep_set_clear(ucp_ep_h ep, bool is_clear)
{
    ep->short_limit = is_clear ? ep->route->short_limit : 0;
    if (!ep->worker->is_shared) {
        ep->quick_send_limit = ep->short_limit;
        ep->quick_put_limit = is_clear && ep->rma.reads == 0 ? ep->route->short_put_limit : 0;
    }
}

UCS_INLINE void ucp_ep_schedule(ucp_ep_h ep)
{
    ep->is_stalled = false;
    if (!ep->is_busy) {
        ep->is_busy = true;
        ucs_list_add_tail(&ep->worker->busy_eps, &ep->busy_link);
    }
}

/*
 * Moves the endpoint to the front part of the worker's list, which is all that a flush of the
 * worker looks at. The fast paths do not call this, so they are open only for that part.
 */
UCS_INLINE void ucp_ep_note_work(ucp_ep_h ep)
{
    ep->is_releasing = false;
    if (ucs_unlikely(!ep->may_need_flush)) {
        ep->may_need_flush = true;
        ucs_list_del(&ep->link);
        ucs_list_add_head(&ep->worker->eps, &ep->link);
    }
}

/* Undoes ucp_ep_note_work(), for an endpoint that has nothing to flush. */
UCS_INLINE void ucp_ep_note_idle(ucp_ep_h ep)
{
    ep->may_need_flush = false;
    ucp_ep_set_clear(ep, false);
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

/* ep.c */

/* In state CONNECTING, and hidden. Returns NULL, with a line of log, when memory has run out. */
ucp_ep_h ucp_ep_new(ucp_worker_h worker);

/* Frees what it has gathered while it was connected. */
void ucp_ep_free_connection(ucp_ep_h ep);

/* Records the first failure. The words are logged later, if the failure costs something. */
void ucp_ep_fail(ucp_ep_h ep, ucs_status_t status, const char *format, ...) UCS_F_PRINTF(3, 4)
    __attribute__((cold));

/* The peer has sent something that no peer of ours would. */
void ucp_ep_fail_protocol(ucp_ep_h ep, const char *what) __attribute__((cold));

/* A request ends with an error: notices a failed lane, and logs the failure once if it matters. */
ucs_status_t ucp_ep_blame(ucp_ep_h ep, ucs_status_t status, bool matters) __attribute__((cold));

/* Runs its queues, aborts it, says bye or retires it, as is due. Returns how much it did. */
unsigned ucp_ep_attend(ucp_ep_h ep);

/* Aborts and frees every endpoint of a worker that is going away. */
void ucp_ep_destroy_all(ucp_worker_h worker);

#endif
