/*
 * A connection: one RC queue pair. It is apart from its endpoint because it may come first, when
 * the async thread makes it for a peer, and go last, while its sends drain.
 *
 * The async thread and the worker share the states and the tables under the interface's lock.
 * The async thread never touches an endpoint: it leaves news, which progress takes in (ep.c).
 */
#ifndef UCT_IB_CONN_H
#define UCT_IB_CONN_H

#include <uct/ib/base/mailbox.h>

#include <ucs/time/time.h>

#define UCT_IB_TICK_NS (10 * UCS_NSEC_PER_MSEC)

/* A connection only moves down this list. Reaching a state marked "news" tells the worker. */
typedef enum {
    UCT_IB_CONN_CONNECTING, /* the peer's QP is not known yet */
    UCT_IB_CONN_ANSWERED,   /* can receive; but a send might find the peer's QP not ready */
    UCT_IB_CONN_READY,      /* news */
    UCT_IB_CONN_DRAINING,   /* its endpoint has gone, and its last sends are on their way */
    UCT_IB_CONN_ENDED,      /* news: it has failed, or the peer has left */
    UCT_IB_CONN_FLUSHING,   /* the QP is in the error state, and may yet hold a receive buffer */
    UCT_IB_CONN_SPENT       /* news: it will add no receive completion, and can be destroyed */
} uct_ib_conn_state_t;

typedef struct uct_ib_iface uct_ib_iface_t;
typedef struct uct_ib_ep uct_ib_ep_t;

/* The accounts of a send queue, in slots; the counters wrap. See tx.h. */
typedef struct {
    uint16_t posted;
    uint16_t quiet_end; /* up to here, requests fit and need neither a signal nor a fence */
    uint16_t capacity;  /* with fewer in use, the largest request fits with one slot to spare */
    uint16_t signalled; /* the end of the last request that will give a completion */
    uint16_t acked;     /* the end of the last one known to have succeeded */
    uint16_t finished;  /* or to have failed */
    uint16_t moderation;
    uint16_t full_capacity; /* `capacity` is 0 while a fence waits for acknowledgements */
    uint16_t read_back_end; /* of the last read-back; see order.c */
    bool has_passed_read_back;
    bool fence; /* the next request asks for strong order */
    bool is_due;
    bool is_watched;       /* see stall.c */
    uint8_t stalled_ticks; /* while watched, since the last acknowledgement */
    uint16_t wanted;       /* by a list of puts that did not fit */
    unsigned reads_left;
    unsigned buffers_left;
    ucs_list_link_t ops; /* oldest first */
    ucs_list_link_t due_link;
    ucs_list_link_t read_backs; /* the ops of remote flushes whose read has yet to be posted */
    ucs_list_link_t read_back_link;
    ucs_list_link_t watched_link;
} uct_ib_sq_t;

typedef struct {
    /* Constant. */
    struct ibv_qp *qp;
    uct_ib_end_t own;
    uint64_t key;
    uct_ib_address_t peer;

    /* Under the lock. */
    uct_ib_conn_state_t state;
    uct_ib_end_t remote;
    uct_ib_flush_word_t flush_word; /* the peer's; this and the next are constant once connected */
    uint8_t read_depth;
    bool has_key; /* it is in by_key */
    bool peer_has_left;
    bool has_last_wqe;
    int send_error;      /* of the last letter */
    ucs_status_t status; /* from ENDED on; only the worker changes this and the reason then */
    uct_ib_words_t reason;
    uct_ib_words_t peer_name;
    ucs_time_t since;     /* when it entered this state */
    ucs_time_t next_time; /* when the timer next acts on it */
    uint64_t stamp;       /* of its news */
    ucs_list_link_t link; /* in `waiting` or `news`, or in neither */
    ucs_list_link_t all_link;
    ucs_hash_node_t key_node;
    ucs_hash_node_t qpn_node;

    /* The worker's. */
    bool is_adopted;     /* it has had its one chance of an endpoint */
    bool is_open;        /* it is in `open`, where completions find it */
    bool shuts_peer_out; /* of our memory while it drains, as ep_connect promises */
    bool was_heard;      /* it has had a completion since the last sweep */
    bool had_grace; /* its end was put off once, for answers that a goodbye may have overtaken */
    ucs_hash_node_t open_node;
    ucs_list_link_t open_link;
    uct_ib_ep_t *ep;
    uct_ib_sq_t sq; /* last, and so next to the data path's own state */
} uct_ib_conn_t;

/* Whether the next tick is to make the worker look for stalls. See stall.c. */
typedef enum {
    UCT_IB_CHECK_NONE,
    UCT_IB_CHECK_WANTED,
    UCT_IB_CHECK_WITHDRAWN /* nothing is watched any more, but the tick is still coming */
} uct_ib_stall_check_t;

/* What the two threads share, under `lock`. */
typedef struct {
    pthread_mutex_t lock;
    ucs_list_link_t all;
    ucs_hash_t by_qpn;
    ucs_hash_t by_key;       /* by the peer's id and the key, until DRAINING */
    ucs_list_link_t waiting; /* for something that the timer resends or gives up on */
    ucs_list_link_t news;    /* in the order of their stamps */
    ucs_list_link_t spilled; /* messages that are older than all in the receive CQ */
    size_t num_spilled;
    ucs_time_t linger_start; /* when closing first had to wait, or a peer last asked it to; or 0 */
    uint64_t last_stamp;
    bool is_closing; /* written only by the worker */
    bool must_sweep; /* it is time for the worker to probe the silent ones */
    bool is_ticking; /* the timer goes off within a tick */
    bool must_check_stalls;
    uct_ib_stall_check_t stall_check; /* atomic, so that a flush needs no lock */
    ucs_time_t alarm_time;
    ucs_time_t sweep_time;
    const char *outage; /* why no connection can work at present, or NULL */
    bool is_broken;     /* nor ever will */
    int timer_fd;
    uct_ib_mailbox_t mailbox;
    uct_ib_listener_t listener;
    bool is_listening;
} uct_ib_conns_t;

/* ---- conn.c. The caller holds the lock, except where it says otherwise. ---- */

/* Makes one that is CONNECTING. NULL leaves errno set. */
uct_ib_conn_t *uct_ib_conn_create(uct_ib_iface_t *iface, const uct_ib_address_t *peer,
                                  uint64_t key);

/* Without the lock, since the device's events take it and this waits for them. */
void uct_ib_conn_destroy(uct_ib_iface_t *iface, uct_ib_conn_t *conn);

/* Needs no lock. When it returns, the device has forgotten the QP's requests. */
void uct_ib_conn_reset(uct_ib_conn_t *conn);

/* Needs no lock. After true, a put, get or atomic of the peer's ends the connection. */
bool uct_ib_conn_revoke_access(uct_ib_conn_t *conn);

/* Connects the QP, so that it is ANSWERED; or ends it, and returns false. */
bool uct_ib_conn_connect(uct_ib_iface_t *iface, uct_ib_conn_t *conn, uct_ib_end_t remote,
                         enum ibv_mtu mtu, uint8_t read_depth);

/* Does nothing if the connection is that far already. */
void uct_ib_conn_advance(uct_ib_iface_t *iface, uct_ib_conn_t *conn, uct_ib_conn_state_t state);

/* The first cause counts. The words follow "connection to PEER: ". */
void uct_ib_conn_end(uct_ib_iface_t *iface, uct_ib_conn_t *conn, ucs_status_t status,
                     const char *format, ...) UCS_F_PRINTF(4, 5);

/* Stops the QP, which flushes its sends, and starts the wait for SPENT. */
void uct_ib_conn_flush(uct_ib_iface_t *iface, uct_ib_conn_t *conn);

void uct_ib_conn_drop_key(uct_ib_iface_t *iface, uct_ib_conn_t *conn);
uct_ib_conn_t *uct_ib_conn_by_key(uct_ib_iface_t *iface, uint64_t peer_id, uint64_t key);
uct_ib_conn_t *uct_ib_conn_by_qpn(uct_ib_iface_t *iface, uint32_t qpn);

/* Makes the timer go off once, at this time; or with 0 never. */
void uct_ib_conns_set_alarm(uct_ib_conns_t *conns, ucs_time_t time);
void uct_ib_conns_start_ticking(uct_ib_conns_t *conns);

/* Has the timer see to a connection in two ticks. That of an ENDED one is to repeat the news. */
void uct_ib_conn_wait(uct_ib_iface_t *iface, uct_ib_conn_t *conn);
void uct_ib_conn_announce(uct_ib_iface_t *iface, uct_ib_conn_t *conn);

/* Without the lock: takes a failed completion, of the operation that `what` names. */
void uct_ib_conn_fail(uct_ib_iface_t *iface, uct_ib_conn_t *conn, const char *what,
                      enum ibv_wc_status cause, unsigned vendor_code) UCS_COLD;

/* Without the lock: the listener for the device's events. */
void uct_ib_conns_on_event(uct_ib_listener_t *listener, const struct ibv_async_event *event);

/* ---- handshake.c ---- */

/* Without the lock. From start to stop the async thread serves the interface. */
ucs_status_t uct_ib_handshake_start(uct_ib_iface_t *iface);
void uct_ib_handshake_stop(uct_ib_iface_t *iface);

/* With the lock. */
void uct_ib_handshake_begin(uct_ib_iface_t *iface, uct_ib_conn_t *conn);
void uct_ib_handshake_say_goodbye(uct_ib_iface_t *iface, uct_ib_conn_t *conn);

/* Warns that a connection is given up while it has sends that the peer has not acknowledged. */
void uct_ib_handshake_warn_of_loss(const uct_ib_iface_t *iface, const uct_ib_conn_t *conn);

/* Does nothing unless the connection is READY or DRAINING. */
void uct_ib_handshake_send_note(uct_ib_iface_t *iface, uct_ib_conn_t *conn, uct_ib_note_t note);

#endif
