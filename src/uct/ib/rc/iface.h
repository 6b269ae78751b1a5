/*
 * The interface and endpoint of every RC transport. A transport adds only a data path
 * (uct_rc_datapath_t), which posts requests and polls completions. Everything here belongs to the
 * worker's thread, except `conns`.
 */
#pragma once

#include <uct/ib/rc/conn.h>
#include <uct/ib/rc/settings.h>

/* A device flushes a QP in the error state at once. After this long, assume that it never will. */
#define UCT_RC_FLUSH_TIMEOUT_NS UCS_NSEC_PER_SEC

typedef struct {
    const char *prefix; /* of the transport's settings */
    size_t iface_size;
    bool has_strong_order; /* its requests obey uct_ib_sq_t.fence */

    /*
     * Called once the CQs and the SRQ exist. Sets qp_cap, the limits and the send operations, and
     * posts the receive buffers. It needs no cleanup.
     */
    ucs_status_t (*iface_init)(uct_rc_iface_t *iface, const uct_rc_settings_t *settings);
    uct_iface_progress_func_t progress;

    size_t sq_size; /* of the data path's struct that starts with a uct_ib_sq_t */

    /*
     * Prepares to post to a new QP, and calls uct_ib_sq_init(). Returns 0 or an errno value. Either
     * thread calls it, under the lock.
     */
    int (*sq_init)(uct_rc_iface_t *iface, uct_ib_sq_t *sq, struct ibv_qp *qp);
    void (*sq_cleanup)(uct_ib_sq_t *sq); /* may be NULL */
    uct_ib_post_nop_t post_nop;

    /* Empties the send CQ into uct_ib_sq_ack() and uct_ib_sq_fail(). Runs no callback. */
    unsigned (*poll_sends)(uct_rc_iface_t *iface);

    /* Delivers up to max messages, and posts their buffers again. */
    unsigned (*poll_receives)(uct_rc_iface_t *iface, unsigned max);

    /*
     * Runs on the async thread. Passes up to one full queue of messages to uct_rc_spill_add(), and
     * posts their buffers again. Stops when that call fails, or at a failed completion.
     */
    unsigned (*spill_receives)(uct_rc_iface_t *iface);

    /* Counts an event that was read from the channel. May be NULL. */
    void (*note_event)(uct_rc_iface_t *iface, struct ibv_cq *cq);

    /* Arms a CQ for one event. Returns false instead if a completion is waiting. */
    bool (*arm)(uct_rc_iface_t *iface, struct ibv_cq *cq, bool errors_only);
} uct_rc_datapath_t;

struct uct_rc_ep {
    uct_base_ep_t super;
    uct_ib_sq_t *sq;     /* the connection's send queue, once it can send; else NULL */
    uct_rc_conn_t *conn; /* NULL until either side sends */
    uct_rc_address_t peer;
};

struct uct_rc_iface {
    uct_base_iface_t super;

    /*
     * There is work for uct_rc_iface_handle_events(). Either thread sets this flag, and the work
     * itself is under the lock.
     */
    bool has_events;
    bool is_receiving; /* the worker is using the receive queues; see spill.c */
    uint32_t last_qpn; /* with last_conn, caches the last lookup in `open` */
    uct_rc_conn_t *last_conn;
    ucs_hash_t open;
    ucs_list_link_t open_list; /* the connections in `open`, most recently probed last */
    ucs_list_link_t watched;   /* connections that may be stalled; see stall.c */
    uct_ib_tx_t tx;

    /* Constant once the interface is open. */
    const uct_rc_datapath_t *datapath;
    uct_ib_md_t *md;
    uct_rc_settings_t settings;
    uct_ib_port_t port;
    uint8_t read_depth;
    uct_rc_process_t process;
    struct ibv_qp_cap qp_cap;
    struct ibv_td *thread_domain; /* gives the QPs a doorbell register of their own; may be NULL */
    struct ibv_pd *qp_domain;
    struct ibv_comp_channel *channel;
    struct ibv_cq *send_cq;
    struct ibv_cq *recv_cq;
    struct ibv_srq *srq;
    struct ibv_mr *receive_buffers;
    struct ibv_mr *flush_word; /* the source and sink of read-backs; its value is never used */
    unsigned num_receives;
    size_t buffer_stride;
    int wake_fd;  /* an eventfd, written when has_events is set */
    int event_fd; /* an epoll set of wake_fd and the channel */

    uct_rc_conns_t conns;
};

/* ---- iface.c ---- */

/* `settings` is the first member of the transport's own settings. Logs a failure. */
ucs_status_t uct_rc_iface_open(const uct_rc_datapath_t *datapath, uct_md_h md, uct_worker_h worker,
                               const uct_iface_params_t *params, const uct_rc_settings_t *settings,
                               uct_iface_h *iface_p);

/* Sets has_events, and wakes the worker if it sleeps. Any thread may call this. */
void uct_rc_iface_wake(uct_rc_iface_t *iface);

/* ---- spill.c ---- */

/*
 * Frees receive buffers by copying their messages to the heap. Runs on the async thread, under the
 * lock. Returns UCS_OK if there is room now, and UCS_ERR_BUSY if the worker is receiving, perhaps
 * in a slow handler.
 */
ucs_status_t uct_rc_spill(uct_rc_iface_t *iface, bool is_sender_leaving);

/* Keeps a copy of a message. False if there is no memory. */
bool uct_rc_spill_add(uct_rc_iface_t *iface, uint32_t qpn, uint32_t id, const void *data,
                      size_t length);

/* Delivers and frees a list that has been taken from conns.spilled. */
unsigned uct_rc_spill_deliver(uct_rc_iface_t *iface, ucs_list_link_t *spilled);
void uct_rc_spill_cleanup(uct_rc_iface_t *iface);

/* ---- stall.c ---- */

/* Starts to watch a connection that a flush or a send waits for, unless it is watched already. */
void uct_rc_stall_watch(uct_rc_iface_t *iface, uct_rc_conn_t *conn);
void uct_rc_stall_unwatch(uct_rc_iface_t *iface, uct_rc_conn_t *conn);

/* Asks for room on the connections that have stalled. Call it after polling the send CQ. */
void uct_rc_stall_check(uct_rc_iface_t *iface);

/* Sends the peer a note that asks for receive buffers. Takes the lock itself. */
void uct_rc_conn_ask_for_room(uct_rc_iface_t *iface, uct_rc_conn_t *conn, uct_rc_note_t note);

/* ---- ep.c ---- */

/* For the uct_driver_t. */
ucs_status_t uct_rc_ep_claim(uct_base_ep_t *ep, const void *device_address,
                             const void *iface_address);

/*
 * Gives an endpoint the connection that the peer has opened, or a new one; or fails the endpoint.
 */
ucs_status_t uct_rc_ep_connect(uct_rc_ep_t *ep);

/* Under the lock: the oldest connection that the peer has opened for this endpoint, or NULL. */
uct_rc_conn_t *uct_rc_ep_find_incoming(uct_rc_iface_t *iface, const uct_rc_ep_t *ep);

/* Lets a connected QP send and receive, and gives it an endpoint. Does nothing a second time. */
void uct_rc_iface_open_conn(uct_rc_iface_t *iface, uct_rc_conn_t *conn);

/* Opens a connection whose first message came before its READY event. NULL if the QP is unknown. */
uct_rc_conn_t *uct_rc_iface_open_by_qpn(uct_rc_iface_t *iface, uint32_t qpn) UCS_COLD;

/* The slow part of uct_rc_iface_find_conn(). */
uct_rc_conn_t *uct_rc_iface_look_up(uct_rc_iface_t *iface, uint32_t qpn);

/* Handles the event of an ENDED connection: fails its endpoint, or releases it if it has none. */
void uct_rc_iface_handle_ended(uct_rc_iface_t *iface, uct_rc_conn_t *conn);

/* ---- events.c ---- */

/* The part of progress that handles what the async thread has queued. Returns a count of events. */
unsigned uct_rc_iface_handle_events(uct_rc_iface_t *iface) UCS_COLD;

/* ---- close.c ---- */

/* For the uct_driver_t. */
void uct_rc_ep_stop(uct_base_ep_t *ep);

/* Stops a connection that has no endpoint, and tells the peer. Does nothing a second time. */
void uct_rc_iface_release_conn(uct_rc_iface_t *iface, uct_rc_conn_t *conn);

/* Frees a connection that has been released. */
void uct_rc_iface_destroy_conn(uct_rc_iface_t *iface, uct_rc_conn_t *conn);

/* Lets the last sends drain for a while, leaves the async thread, and destroys all connections. */
void uct_rc_iface_close_conns(uct_rc_iface_t *iface);

/* Finds the connection of a completion. Returns NULL unless it is open. */
UCS_INLINE uct_rc_conn_t *uct_rc_iface_find_conn(uct_rc_iface_t *iface, uint32_t qpn)
{
    return ucs_likely(qpn == iface->last_qpn) ? iface->last_conn : uct_rc_iface_look_up(iface, qpn);
}

/*
 * Finds the connection of a received message, and opens it if need be. NULL if the QP is unknown.
 */
UCS_INLINE uct_rc_conn_t *uct_rc_iface_find_sender(uct_rc_iface_t *iface, uint32_t qpn)
{
    return uct_rc_iface_find_conn(iface, qpn) ?: uct_rc_iface_open_by_qpn(iface, qpn);
}

/* Hands a message to its endpoint, if there still is one. */
UCS_INLINE void uct_rc_iface_deliver(uct_rc_iface_t *iface, const uct_rc_conn_t *conn, unsigned id,
                                     void *data, size_t length)
{
    if (ucs_likely(conn != NULL && conn->ep != NULL && conn->ep->super.status == UCS_OK)) {
        uct_base_iface_deliver(&iface->super, &conn->ep->super, id, data, length);
    }
}

UCS_INLINE bool uct_rc_iface_has_events(const uct_rc_iface_t *iface)
{
    return __atomic_load_n(&iface->has_events, __ATOMIC_RELAXED);
}

/*
 * Keeps the async thread from the receive queues. After false, that thread may be using them
 * already, and the worker may call only uct_rc_iface_handle_events(). See spill.c.
 */
UCS_INLINE bool uct_rc_iface_begin_receiving(uct_rc_iface_t *iface)
{
    __atomic_store_n(&iface->is_receiving, true, __ATOMIC_RELAXED);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    return !uct_rc_iface_has_events(iface);
}

UCS_INLINE void uct_rc_iface_end_receiving(uct_rc_iface_t *iface)
{
    __atomic_store_n(&iface->is_receiving, false, __ATOMIC_RELEASE);
}

UCS_INLINE uct_rc_iface_t *uct_rc_ep_iface(const uct_rc_ep_t *ep)
{
    return (uct_rc_iface_t *)ep->super.super.iface;
}

UCS_INLINE uct_rc_iface_t *uct_rc_tx_iface(uct_ib_tx_t *tx)
{
    return ucs_container_of(tx, uct_rc_iface_t, tx);
}

static inline uct_rc_flush_word_t uct_rc_iface_flush_word(const uct_rc_iface_t *iface)
{
    return (uct_rc_flush_word_t){(uintptr_t)iface->flush_word->addr, iface->flush_word->rkey};
}

static inline uct_rc_iface_address_t uct_rc_iface_address(const uct_rc_iface_t *iface)
{
    return (uct_rc_iface_address_t){iface->super.id, iface->conns.handshake_qp.qp->qp_num,
                                    iface->process};
}
