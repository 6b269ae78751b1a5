/*
 * A connection: one RC queue pair (QP). It is separate from its endpoint because it may exist
 * first, when the async thread creates it for a peer, and may last longer, while its sends drain.
 *
 * The async thread and the worker share the states and the tables under the interface's lock. The
 * async thread never touches an endpoint: it queues an event, which progress handles (events.c).
 */
#pragma once

#include <uct/ib/queue/tx.h>
#include <uct/ib/rc/handshake_qp.h>

#include <ucs/time/time.h>

/* The period of the interface's timer while any connection waits for it. */
#define UCT_RC_TICK_NS (10 * UCS_NSEC_PER_MSEC)

/*
 * A connection only moves down this list. READY, ENDED and FLUSHED queue an event for the worker.
 */
typedef enum {
    UCT_RC_CONN_CONNECTING, /* the peer's QP is not known yet */
    UCT_RC_CONN_ANSWERED,   /* our QP can receive, but the peer's may not be ready for a send */
    UCT_RC_CONN_READY,      /* both QPs are connected */
    UCT_RC_CONN_DRAINING,   /* the endpoint has gone, and its last sends are still in flight */
    UCT_RC_CONN_ENDED,      /* the connection has failed, or the peer has closed it */
    UCT_RC_CONN_FLUSHING,   /* the QP is in the error state, and may still own a receive buffer */
    UCT_RC_CONN_FLUSHED     /* the QP will add no receive completion, and can be destroyed */
} uct_rc_conn_state_t;

typedef struct uct_rc_iface uct_rc_iface_t;
typedef struct uct_rc_ep uct_rc_ep_t;

typedef struct {
    /* Constant. */
    struct ibv_qp *qp;
    uct_rc_qp_id_t own;
    uint64_t key; /* the endpoint's key, which tells apart connections to the same peer */
    uct_rc_address_t peer;

    /* Under the lock. */
    uct_rc_conn_state_t state;
    uct_rc_qp_id_t remote;
    uct_rc_flush_word_t flush_word; /* the peer's; constant once connected */
    uint8_t read_depth;             /* constant once connected */
    bool has_key;                   /* the connection is in by_key */
    bool peer_has_left;
    bool has_last_wqe;   /* the device has reported IBV_EVENT_QP_LAST_WQE_REACHED */
    int send_error;      /* the errno from sending the last handshake datagram, or 0 */
    ucs_status_t status; /* set at ENDED; after that only the worker changes it or the reason */
    uct_ib_text_t reason;
    uct_ib_text_t peer_name;
    ucs_time_t since;      /* when the connection entered this state */
    ucs_time_t next_time;  /* when the timer next acts on it */
    uint64_t event_number; /* of its latest event */
    ucs_list_link_t link;  /* in `waiting` or `events`, or in neither */
    ucs_list_link_t all_link;
    ucs_hash_node_t key_node;
    ucs_hash_node_t qpn_node;

    /* Used only by the worker. */
    bool is_adopted;         /* it has had an endpoint or been refused one, and gets no other */
    bool is_open;            /* it is in iface->open, where completions look it up */
    bool must_revoke_access; /* the peer may not access memory after ep_stop; see ep_connect */
    bool had_completion;     /* since the last keepalive round */
    bool was_end_deferred;   /* once, for acknowledgements that a goodbye may have overtaken */
    bool is_watched;         /* for a stall; see stall.c */
    uint8_t stalled_ticks;   /* while watched, since the last acknowledgement */
    ucs_list_link_t watched_link;
    ucs_hash_node_t open_node;
    ucs_list_link_t open_link;
    uct_rc_ep_t *ep;
    uct_ib_sq_t sq; /* must be last: the data path's larger struct starts here */
} uct_rc_conn_t;

/* Whether the next tick should make the worker look for stalls. See stall.c. */
typedef enum {
    UCT_RC_CHECK_NONE,
    UCT_RC_CHECK_WANTED,
    UCT_RC_CHECK_WITHDRAWN /* no connection is watched any more, but the timer is still set */
} uct_rc_stall_check_t;

/* The state that the worker and the async thread share, under `lock`. */
typedef struct {
    pthread_mutex_t lock;
    ucs_list_link_t all;
    ucs_hash_t by_qpn;
    ucs_hash_t by_key;       /* by the peer's id and the key; a connection leaves it at DRAINING */
    ucs_list_link_t waiting; /* connections for which the timer resends or times out */
    ucs_list_link_t events;  /* connections with an event for the worker, oldest first */
    ucs_list_link_t spilled; /* messages that are older than all in the receive CQ; see spill.c */
    size_t num_spilled;
    ucs_time_t linger_start; /* when closing first had to wait, or a peer last asked it to; or 0 */
    uint64_t last_event_number;
    bool is_closing;     /* written only by the worker */
    bool must_keepalive; /* the worker should run a keepalive round */
    bool is_ticking;     /* the timer expires within one tick */
    bool must_check_stalls;
    uct_rc_stall_check_t stall_check; /* atomic, so that a flush needs no lock */
    ucs_time_t alarm_time;
    ucs_time_t keepalive_time; /* of the next round, or 0 */
    const char *outage;        /* why no connection can work at present, or NULL */
    bool is_broken;            /* the outage is permanent */
    int timer_fd;
    uct_rc_handshake_qp_t handshake_qp;
    uct_ib_event_handler_t handler;
    bool is_started; /* the async thread serves the interface */
} uct_rc_conns_t;

UCS_INLINE uct_rc_conn_t *uct_rc_sq_conn(uct_ib_sq_t *sq)
{
    return ucs_container_of(sq, uct_rc_conn_t, sq);
}

/* ---- conn.c. The caller holds the lock, unless a comment says otherwise. ---- */

/* Creates a connection in the state CONNECTING. On failure, returns NULL and sets errno. */
uct_rc_conn_t *uct_rc_conn_create(uct_rc_iface_t *iface, const uct_rc_address_t *peer,
                                  uint64_t key);

/* Call without the lock: destroying a QP waits for its event handlers, which take the lock. */
void uct_rc_conn_destroy(uct_rc_iface_t *iface, uct_rc_conn_t *conn);

/* Resets the QP, so that the device has dropped its requests on return. Needs no lock. */
void uct_rc_conn_reset(uct_rc_conn_t *conn);

/* Makes any put, get or atomic from the peer end the connection. Returns success. Needs no lock. */
bool uct_rc_conn_revoke_access(uct_rc_conn_t *conn);

/* Connects the QP and moves to ANSWERED. On failure, ends the connection and returns false. */
bool uct_rc_conn_connect(uct_rc_iface_t *iface, uct_rc_conn_t *conn, uct_rc_qp_id_t remote,
                         enum ibv_mtu mtu, uint8_t read_depth);

/* Moves to a state, unless the connection has reached or passed it already. */
void uct_rc_conn_advance(uct_rc_iface_t *iface, uct_rc_conn_t *conn, uct_rc_conn_state_t state);

/* Moves to ENDED, keeping the first cause. The text is logged after "connection to PEER: ". */
void uct_rc_conn_end(uct_rc_iface_t *iface, uct_rc_conn_t *conn, ucs_status_t status,
                     const char *format, ...) UCS_F_PRINTF(4, 5);

/* Puts the QP into the error state, which flushes its sends, and moves to FLUSHING or FLUSHED. */
void uct_rc_conn_flush(uct_rc_iface_t *iface, uct_rc_conn_t *conn);

void uct_rc_conn_drop_key(uct_rc_iface_t *iface, uct_rc_conn_t *conn);
uct_rc_conn_t *uct_rc_conn_by_key(uct_rc_iface_t *iface, uint64_t peer_id, uint64_t key);
uct_rc_conn_t *uct_rc_conn_by_qpn(uct_rc_iface_t *iface, uint32_t qpn);

/* Makes the timer expire once, at this time. A time of 0 stops it. */
void uct_rc_conns_set_alarm(uct_rc_conns_t *conns, ucs_time_t time);
void uct_rc_conns_start_ticking(uct_rc_conns_t *conns);

/* Makes the timer act on a connection in two ticks. For an ENDED one, it queues the event again. */
void uct_rc_conn_wait(uct_rc_iface_t *iface, uct_rc_conn_t *conn);

/* Queues an event about the connection's state, and wakes the worker. */
void uct_rc_conn_notify(uct_rc_iface_t *iface, uct_rc_conn_t *conn);

/*
 * Ends the connection for a failed completion. `what` names the operation. Takes the lock itself.
 */
void uct_rc_conn_fail(uct_rc_iface_t *iface, uct_rc_conn_t *conn, const char *what,
                      enum ibv_wc_status cause, unsigned vendor_code) UCS_COLD;

/* The handler of the device's asynchronous events. Takes the lock itself. */
void uct_rc_conns_on_event(uct_ib_event_handler_t *handler, const struct ibv_async_event *event);

/* ---- handshake.c. The caller holds the lock, except for start and stop. ---- */

/* The async thread serves the interface from start to stop. */
ucs_status_t uct_rc_handshake_start(uct_rc_iface_t *iface);
void uct_rc_handshake_stop(uct_rc_iface_t *iface);

void uct_rc_handshake_begin(uct_rc_iface_t *iface, uct_rc_conn_t *conn);
void uct_rc_handshake_say_goodbye(uct_rc_iface_t *iface, uct_rc_conn_t *conn);

/* Warns that a connection is being abandoned with sends that the peer has not acknowledged. */
void uct_rc_handshake_warn_of_loss(const uct_rc_iface_t *iface, const uct_rc_conn_t *conn);

/* Does nothing unless the connection is READY or DRAINING. */
void uct_rc_handshake_send_note(uct_rc_iface_t *iface, uct_rc_conn_t *conn, uct_rc_note_t note);
