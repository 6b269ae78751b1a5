/*
 * What RC transports share: all but the posting of requests and the polling of completions, which
 * a uct_ib_datapath_t supplies. Everything here belongs to the worker's thread, except `conns`.
 */
#ifndef UCT_IB_IFACE_H
#define UCT_IB_IFACE_H

#include <uct/ib/base/conn.h>

#include <ucs/datastruct/pool.h>

/* A device flushes a stopped QP at once. One that has not done so by now never will. */
#define UCT_IB_FLUSH_PATIENCE_NS UCS_NSEC_PER_SEC

typedef struct {
    const char *prefix; /* of its settings */
    size_t iface_size;
    bool has_strong_order; /* its requests obey uct_ib_sq_t.fence */

    /* Once the shared queues exist: sets qp_cap, the limits and the sending operations, and posts
     * the receive buffers. There is nothing to undo. */
    ucs_status_t (*iface_init)(uct_ib_iface_t *iface, const uct_ib_settings_t *settings);
    uct_iface_progress_func_t progress;

    size_t conn_size;

    /*
     * On either thread, under the lock: gets ready to post to a new QP, and calls uct_ib_sq_init().
     * Returns 0 or an errno value.
     */
    int (*conn_init)(uct_ib_iface_t *iface, uct_ib_conn_t *conn);
    void (*conn_cleanup)(uct_ib_conn_t *conn); /* may be NULL */

    /* Posts a signalled request of one slot that does nothing. The peer's device answers a probe.
     */
    void (*post_nop)(uct_ib_iface_t *iface, uct_ib_conn_t *conn, bool is_probe);

    /* Empties the send CQ into uct_ib_sq_ack() and uct_ib_sq_fail(). Runs no callback. */
    unsigned (*poll_sends)(uct_ib_iface_t *iface);

    /* Delivers up to max messages, and gives their buffers back to the device. */
    unsigned (*poll_receives)(uct_ib_iface_t *iface, unsigned max);

    /* On the async thread: offers up to a queueful of messages to uct_ib_spill_add(), and gives the
     * buffers of those that it takes back to the device. Stops at a failed completion. */
    unsigned (*spill_receives)(uct_ib_iface_t *iface);

    /* Counts an event that was read from the channel. May be NULL. */
    void (*note_event)(uct_ib_iface_t *iface, struct ibv_cq *cq);

    /* Asks for one event from a CQ; or returns false, because it holds a completion. */
    bool (*arm)(uct_ib_iface_t *iface, struct ibv_cq *cq, bool errors_only);
} uct_ib_datapath_t;

struct uct_ib_ep {
    uct_base_ep_t super;
    uct_ib_conn_t *ready; /* `conn`, once it can send */
    uct_ib_conn_t *conn;  /* NULL until this end sends, or the other does */
    uct_ib_address_t peer;
};

/* What the senders of an interface share. See tx.h. */
typedef struct {
    int credits;           /* entries of the send CQ that are not spoken for */
    int low_credits;       /* below this, every request is signalled */
    int scarce_credits;    /* from this down, they are rationed */
    unsigned buffers_left; /* free, or yet to be registered */
    unsigned scarce_buffers;
    ucs_list_link_t due;        /* connections with completions to report */
    ucs_list_link_t read_backs; /* connections with a read-back to post */
    ucs_list_link_t watched;    /* connections that may be stalled; see stall.c */
    ucs_list_link_t free_buffers;
    ucs_pool_t plain_ops;
    struct uct_ib_chunk *chunks;
    unsigned num_buffers; /* registered */
    unsigned max_buffers;
} uct_ib_tx_t;

struct uct_ib_iface {
    uct_base_iface_t super;

    /* Work for uct_ib_iface_attend(). Either thread sets it; the lock orders the rest. */
    bool has_news;
    bool is_receiving; /* the worker is at the receive queues; see spill.c */
    uint32_t last_qpn; /* with last_conn, the last that was found in `open` */
    uct_ib_conn_t *last_conn;
    ucs_hash_t open;
    ucs_list_link_t open_list; /* the same, with those last probed at the tail */
    uct_ib_tx_t tx;

    /* Constant once the interface is open. */
    const uct_ib_datapath_t *datapath;
    void (*post_read_back)(uct_ib_iface_t *iface, uct_ib_conn_t *conn); /* of one slot */
    uct_ib_md_t *md;
    uct_ib_settings_t settings;
    uct_ib_port_t port;
    uint8_t read_depth;
    uct_ib_process_t process;
    struct ibv_qp_cap qp_cap;
    struct ibv_td *thread_domain; /* gives the QPs a doorbell register of their own; may be NULL */
    struct ibv_pd *qp_domain;
    struct ibv_comp_channel *channel;
    struct ibv_cq *send_cq;
    struct ibv_cq *recv_cq;
    struct ibv_srq *srq;
    struct ibv_mr *receive_buffers;
    struct ibv_mr *flush_word; /* peers read it, and our reads of theirs end in it; always 0 */
    unsigned num_receives;
    size_t buffer_stride;
    int wake_fd;  /* an eventfd, for news */
    int event_fd; /* an epoll set of wake_fd and the channel */

    uct_ib_conns_t conns;
};

/* ---- iface.c ---- */

/* `settings` is the start of the transport's own. Logs a failure. */
ucs_status_t uct_ib_iface_open(const uct_ib_datapath_t *datapath, uct_md_h md, uct_worker_h worker,
                               const uct_iface_params_t *params, const uct_ib_settings_t *settings,
                               uct_iface_h *iface_p);

/* Any thread: sets has_news, and wakes a worker that sleeps. */
void uct_ib_iface_wake(uct_ib_iface_t *iface);

/* ---- spill.c ---- */

/*
 * On the async thread, under the lock. UCS_OK means that there is room now, and UCS_ERR_BUSY that
 * the worker is receiving, perhaps in a long handler.
 */
ucs_status_t uct_ib_spill(uct_ib_iface_t *iface, bool is_for_leaver);

/* Keeps a copy of a message. False if there is no memory. */
bool uct_ib_spill_add(uct_ib_iface_t *iface, uint32_t qpn, uint32_t id, const void *data,
                      size_t length);

/* Delivers and frees a list that has been taken from conns.spilled. */
unsigned uct_ib_spill_deliver(uct_ib_iface_t *iface, ucs_list_link_t *spilled);
void uct_ib_spill_cleanup(uct_ib_iface_t *iface);

/* ---- stall.c ---- */

/* For a connection that a flush or a send has to wait for. It may be watched already. */
void uct_ib_stall_watch(uct_ib_iface_t *iface, uct_ib_conn_t *conn);
void uct_ib_stall_unwatch(uct_ib_iface_t *iface, uct_ib_sq_t *sq);

/* After a tick, and once the send CQ has been polled. */
void uct_ib_stall_check(uct_ib_iface_t *iface);

/* ---- ep.c ---- */

/* Sends a note, and takes the lock for that. */
void uct_ib_conn_ask_for_room(uct_ib_iface_t *iface, uct_ib_conn_t *conn, uct_ib_note_t note);

/* For the uct_driver_t. */
ucs_status_t uct_ib_ep_claim(uct_base_ep_t *ep, const void *device_address,
                             const void *iface_address);
void uct_ib_ep_stop(uct_base_ep_t *ep);

/* Gives an endpoint a connection, the peer's or a new one; or fails it. */
ucs_status_t uct_ib_ep_connect(uct_ib_ep_t *ep);

/* The part of progress that takes in the news. Returns how many events there were. */
unsigned uct_ib_iface_attend(uct_ib_iface_t *iface) UCS_COLD;

/* Ends a connection that has no endpoint, and tells the peer. Harmless a second time. */
void uct_ib_iface_release_conn(uct_ib_iface_t *iface, uct_ib_conn_t *conn);

/* Lets the last sends drain for a while, leaves the async thread, and destroys all connections. */
void uct_ib_iface_close_conns(uct_ib_iface_t *iface);

/* Opens a connection whose first message has overtaken its news. NULL if the QP is not ours. */
uct_ib_conn_t *uct_ib_iface_meet(uct_ib_iface_t *iface, uint32_t qpn) UCS_COLD;

uct_ib_conn_t *uct_ib_iface_look_up(uct_ib_iface_t *iface, uint32_t qpn);

/* For a completion. NULL unless the connection is open. */
UCS_INLINE uct_ib_conn_t *uct_ib_iface_find_conn(uct_ib_iface_t *iface, uint32_t qpn)
{
    return ucs_likely(qpn == iface->last_qpn) ? iface->last_conn : uct_ib_iface_look_up(iface, qpn);
}

/* For a receive. NULL if the QP is not ours. */
UCS_INLINE uct_ib_conn_t *uct_ib_iface_find_sender(uct_ib_iface_t *iface, uint32_t qpn)
{
    return uct_ib_iface_find_conn(iface, qpn) ?: uct_ib_iface_meet(iface, qpn);
}

/* Hands a message to its endpoint, if there still is one. */
UCS_INLINE void uct_ib_iface_deliver(uct_ib_iface_t *iface, const uct_ib_conn_t *conn, unsigned id,
                                     void *data, size_t length)
{
    if (ucs_likely(conn != NULL && conn->ep != NULL && conn->ep->super.status == UCS_OK)) {
        uct_base_iface_deliver(&iface->super, &conn->ep->super, id, data, length);
    }
}

UCS_INLINE bool uct_ib_iface_has_news(const uct_ib_iface_t *iface)
{
    return __atomic_load_n(&iface->has_news, __ATOMIC_RELAXED);
}

/* Keeps the async thread from the receive queues. After false, it may be at them already, and only
 * uct_ib_iface_attend() may be called. */
UCS_INLINE bool uct_ib_iface_begin_receiving(uct_ib_iface_t *iface)
{
    __atomic_store_n(&iface->is_receiving, true, __ATOMIC_RELAXED);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    return !uct_ib_iface_has_news(iface);
}

UCS_INLINE void uct_ib_iface_end_receiving(uct_ib_iface_t *iface)
{
    __atomic_store_n(&iface->is_receiving, false, __ATOMIC_RELEASE);
}

UCS_INLINE uct_ib_iface_t *uct_ib_ep_iface(const uct_ib_ep_t *ep)
{
    return (uct_ib_iface_t *)ep->super.super.iface;
}

static inline uct_ib_flush_word_t uct_ib_iface_flush_word(const uct_ib_iface_t *iface)
{
    return (uct_ib_flush_word_t){(uintptr_t)iface->flush_word->addr, iface->flush_word->rkey};
}

static inline uct_ib_iface_address_t uct_ib_iface_address(const uct_ib_iface_t *iface)
{
    return (uct_ib_iface_address_t){iface->super.id, iface->conns.mailbox.qp->qp_num,
                                    iface->process};
}

#endif
