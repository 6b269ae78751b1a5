/*
 * The shm transport: shared memory between processes of one user on one host.
 *
 * Each direction of a connection is a ring (see ring/ring.h) behind a control block. The sender is
 * its producer, and the receiver its consumer. Each interface keeps a sparse memfd open, its
 * "inbox", in which every ring to that interface takes one slot. At its first send a producer sets
 * up its ring and "offers" the slot, with no help from the consumer, which accepts it in a later
 * progress call. So a ring costs no descriptor, its records outlive the producer, and a producer
 * that dies blocks nobody else. Nothing is left in the file system. shm_process.h tells how a peer
 * opens an inbox, and how a peer's death is noticed.
 *
 * A consumer polls its busy rings directly. Once it has more than a few rings, it stops polling the
 * quiet ones, and asks their producers to set a bit in its "doorbell", a word in the inbox. The
 * doorbell also reports rings that open and close.
 *
 * A "wake-up" is an empty datagram to an interface's socket. It reaches a side that is not polling
 * the shared memory: one that sleeps, or a producer whose consumer has left. A wake-up does not say
 * what has happened, so the interface then "scans" all of its connections.
 */
#pragma once

#include <uct/ring/ring_am.h>
#include <uct/ring/ring_laps.h>
#include <uct/shm/shm_process.h>
#include <uct/shm/shm_tuning.h>

#include <ucs/async/watch.h>
#include <ucs/sys/fork.h>
#include <ucs/sys/socket.h>
#include <ucs/sys/sys.h>
#include <ucs/time/time.h>

#include <sys/un.h>

/*
 * Under ulimit -f, an inbox first gets smaller rings, to keep this many slots, and then fewer
 * slots.
 */
#define UCT_SHM_ENOUGH_SLOTS    1024
#define UCT_SHM_MIN_INBOX_BYTES (16 * 1024 * 1024UL)

typedef struct uct_shm_iface uct_shm_iface_t;
typedef struct uct_shm_ep uct_shm_ep_t;

typedef enum {
    UCT_SHM_RX_BUSY,    /* polled, and had traffic in this period; to QUIET */
    UCT_SHM_RX_QUIET,   /* polled; to BUSY or LEAVING */
    UCT_SHM_RX_LEAVING, /* polled, and the doorbell is requested; to BUSY or IDLE */
    UCT_SHM_RX_IDLE     /* not polled; to BUSY */
} uct_shm_rx_state_t;

/* The consumer's end of a ring. It outlives its endpoint until the producer has left too. */
typedef struct {
    ucs_list_link_t link; /* in the interface's `polled`, `idle` or `half_closed` */
    uct_ring_t ring;
    uct_shm_ep_t *ep;
    uct_shm_control_t *control;
    uct_shm_rx_state_t state;
    uint32_t expected; /* bytes of the ring that the next message is likely to take */
    uint32_t released; /* the ring's position when overflow was last released */
    unsigned slot;
    uct_shm_peer_t *peer;
    ucs_fork_mapping_t mapping;
} uct_shm_rx_t;

/* The producer's end of a ring. The fields that every send needs are in the endpoint instead. */
typedef struct {
    uct_shm_ep_t *ep;
    uct_shm_inbox_t *inbox; /* the consumer's */
    unsigned slot;
    uct_ring_laps_t laps;
    uint32_t full_home_bytes; /* the size to which the home may grow */
    uint32_t extent;          /* our own copy of control->extent */
    uint32_t overflow_bytes;  /* how much of the ring behind the home may have pages */
    ucs_list_link_t link;     /* in the interface's `overflowed`, if overflow_bytes > 0 */
    uint32_t stuck_tail;      /* where the consumer was last found to stand still */
    uint32_t seen_tail;       /* the consumer's position when we last read it */
    uint32_t timed_position;  /* our position when the distance was last measured */
    uint8_t far_votes;        /* a bit for each recent measurement: 1 if it said far */
    ucs_fork_mapping_t inbox_mapping;
    ucs_fork_mapping_t mapping;
} uct_shm_tx_t;

struct uct_shm_ep {
    uct_ring_ep_t super;
    uct_shm_control_t *control; /* of the ring that we send on, or NULL */
    uct_shm_tx_t *tx;           /* NULL whenever `control` is */
    uct_shm_rx_t *rx;           /* NULL until the peer sends */
    uct_shm_peer_t *peer;       /* NULL until either side sends */
    ucs_list_link_t link;       /* in the interface's `used`, while `peer` is set */
    uint32_t idle_position;     /* the send ring's position at the last prefetch */
    bool is_open_deferred;      /* opening the ring has failed; the next scan tries again */
    uct_shm_iface_address_t address;
};

struct uct_shm_iface {
    uct_base_iface_t super;
    ucs_list_link_t polled;
    uct_shm_inbox_t *inbox;
    unsigned period_left;
    ucs_watch_t watch;    /* of the socket */
    uct_shm_ep_t *latest; /* the endpoint for uct_shm_tx_prefetch(), or NULL */
    uct_shm_tuning_t tuning;

    ucs_list_link_t used;
    ucs_list_link_t idle[UCT_SHM_DOORBELL_GROUPS];
    ucs_list_link_t half_closed; /* rings that we have left, and their producers have not */
    ucs_list_link_t overflowed;  /* our send rings that have pages in their overflow */
    size_t overflow_bytes;       /* the sum of those rings' overflow_bytes */
    unsigned periods;
    unsigned tx_count;
    uint32_t sleep_count; /* in units of UCT_SHM_ONE_SLEEP */
    size_t ring_size;     /* may be UCS_SIZE_AUTO */
    bool may_sleep;
    bool uses_doorbell;
    bool must_reserve;        /* the kernel does not overcommit */
    bool has_logged_shortage; /* of descriptors or memory */
    bool is_retrying;         /* something has been deferred since the latest scan began */

    /* Peers can write to the inbox, so we keep our own copies of its sizes. */
    uint32_t max_ring_size;
    uint32_t slot_count;
    unsigned offers; /* index + 1 of the oldest slot that is offered and not yet accepted, or 0 */
    ucs_fork_mapping_t inbox_mapping;

    int socket;
    uct_shm_member_t member;
    uct_shm_device_address_t device_address;
};

/* The sender of a request for a descriptor. */
typedef struct {
    struct sockaddr_un name;
    socklen_t name_length;
    bool is_own_user;
} uct_shm_caller_t;

static inline uct_shm_iface_t *uct_shm_ep_iface(const uct_shm_ep_t *ep)
{
    return (uct_shm_iface_t *)ep->super.super.super.iface;
}

/* Defers opening the send ring until the next scan. A scan visits only endpoints with a peer. */
static inline void uct_shm_ep_defer_open(uct_shm_ep_t *ep)
{
    ep->is_open_deferred = ep->peer != NULL;
}

static inline void uct_shm_ring_doorbell(uct_shm_inbox_t *inbox, uint64_t bits)
{
    /* Pairs with the exchange in uct_shm_iface_handle_doorbell(). */
    __atomic_fetch_or(&inbox->doorbell, bits, __ATOMIC_RELEASE);
}

static inline bool uct_shm_slot_has(const uct_shm_inbox_t *inbox, unsigned slot, unsigned state)
{
    /* Pairs with uct_shm_slot_leave(): a side that has left has finished with the ring. */
    return __atomic_load_n(&inbox->slots[slot].state, __ATOMIC_ACQUIRE) & state;
}

static inline void uct_shm_slot_leave(uct_shm_inbox_t *inbox, unsigned slot, unsigned state)
{
    __atomic_fetch_or(&inbox->slots[slot].state, state, __ATOMIC_RELEASE);
}

/* shm_sys.c: system calls. Each returns -1, NULL or false with errno set, and logs nothing. */
int uct_shm_open_socket(uint64_t id);
int uct_shm_open_server(uint64_t id);
/* Both return true if the socket with this id is readable now, or no longer exists. */
bool uct_shm_send_wakeup(int socket, uint64_t id);
bool uct_shm_send_wakeup_from_new_socket(uint64_t id);
bool uct_shm_socket_has_gone(int socket, uint64_t id);
/*
 * Sends a request and waits for the answer. Returns the socket to read it from and
 * ucs_fork_close().
 */
int uct_shm_call(uint64_t id, const void *request, size_t size, ucs_time_t wait_ns);
/*
 * Asks a process for a descriptor, which forked children will not inherit. errno is EAGAIN if no
 * answer came in time.
 */
int uct_shm_ask(uint64_t id, const uct_shm_request_t *request, ucs_time_t wait_ns);
/* Reads one datagram. Returns false if it is not a valid request. */
bool uct_shm_receive_request(int socket, uct_shm_request_t *request, uct_shm_caller_t *caller);
bool uct_shm_send_answer(int socket, const uct_shm_caller_t *caller, int32_t error, int fd);
/* Whether pages must be reserved. Without overcommit, a shortage at first touch raises SIGBUS. */
bool uct_shm_must_reserve(void);
/* How much more this process may map under ulimit -v, or SIZE_MAX. */
size_t uct_shm_free_address_space(void);
size_t uct_shm_segment_max_length(void);
/* Both create a memfd. Only the second reserves its pages, if uct_shm_must_reserve(). */
int uct_shm_segment_create_sparse(size_t length);
int uct_shm_segment_create(size_t length);
bool uct_shm_segment_reserve(int fd, size_t offset, size_t length);
/* These refuse a memfd that could raise SIGBUS: it is too short, may shrink or needs huge pages. */
void *uct_shm_segment_map(int fd, size_t length, void *address, int flags);
void *uct_shm_segment_map_part(int fd, size_t offset, size_t length, void *address, int flags);
/*
 * Maps a part of an inbox, with the same checks. It gets pages only when used, and no child has it.
 */
void *uct_shm_segment_map_lazily(int fd, size_t offset, size_t length, ucs_fork_mapping_t *mapping);

/* shm_inbox.c. The consumer calls these: */
bool uct_shm_inbox_create(uct_shm_iface_t *iface);
void uct_shm_inbox_destroy(uct_shm_iface_t *iface);
/* Returns the oldest offered slot, or -1. It returns the same one until that offer is dropped. */
int uct_shm_inbox_next_offer(uct_shm_iface_t *iface);
void uct_shm_inbox_drop_offer(uct_shm_iface_t *iface);
bool uct_shm_inbox_read_hello(const uct_shm_iface_t *iface, unsigned slot, uct_shm_hello_t *hello);
void uct_shm_inbox_free_slot(uct_shm_iface_t *iface, unsigned slot);
/*
 * Producers call these. If no slot is free, errno is EAGAIN when one soon will be, or else EMLINK.
 */
int uct_shm_inbox_take_slot(uct_shm_inbox_t *inbox);
void uct_shm_inbox_give_back_slot(uct_shm_inbox_t *inbox, unsigned slot);
void uct_shm_inbox_offer(uct_shm_inbox_t *inbox, unsigned slot);

/* shm_space.c. Returns the size for a new ring, and sets the sizes of its home. */
uint32_t uct_shm_space_plan(const uct_shm_iface_t *iface, uct_shm_tx_t *tx, uint32_t max_ring_size);
/*
 * Returns `size`, or less under ulimit -v, for a new ring of an interface that has `others`
 * already.
 */
uint32_t uct_shm_affordable_ring_size(uint32_t size, size_t others);
/* Finds space for a record. With may_wait, it waits briefly for a consumer that is reading. */
bool uct_shm_space_find(uct_shm_ep_t *ep, uint32_t length, bool may_wait);
/* Frees overflow pages whose records have been read, if the interface has too many of them. */
void uct_shm_space_trim(uct_shm_iface_t *iface);
void uct_shm_space_forget(uct_shm_iface_t *iface, uct_shm_tx_t *tx);

/* shm_tx.c */
ucs_status_t uct_shm_am_short(uct_ep_h ep, uint8_t id, uint64_t header, const void *payload,
                              unsigned length);
ucs_status_t uct_shm_am_short_iov(uct_ep_h ep, uint8_t id, const uct_iov_t *iov, size_t count);
ssize_t uct_shm_am_bcopy(uct_ep_h ep, uint8_t id, uct_pack_callback_t pack, void *arg,
                         unsigned flags);
bool uct_shm_ep_can_send(uct_base_ep_t *ep);
/* Tells the consumer of a new record, by doorbell or wake-up as its flags ask. */
ucs_status_t uct_shm_tx_alert_consumer(uct_shm_ep_t *ep, uint32_t flags);
/* Called by a progress call that has found nothing. Returns 0, so that it can be a tail call. */
unsigned uct_shm_tx_prefetch(uct_shm_iface_t *iface);
bool uct_shm_tx_consumer_has_left(const uct_shm_tx_t *tx);
void uct_shm_tx_close(uct_shm_iface_t *iface, uct_shm_ep_t *ep);

/* shm_rx.c */
unsigned uct_shm_iface_progress(uct_iface_h iface);
void uct_shm_rx_make_busy(uct_shm_iface_t *iface, uct_shm_rx_t *rx);
/* Delivers all records of the ring. Call it only within progress. */
void uct_shm_rx_drain(uct_shm_iface_t *iface, uct_shm_rx_t *rx);
/* Takes up to `most` bytes of this ring's overflow out of the inbox's count of unread overflow. */
void uct_shm_rx_release_overflow(uct_shm_iface_t *iface, uct_shm_rx_t *rx, uint32_t most);

/*
 * shm_accept.c. A scan checks every connection for a peer that has gone, and retries deferred work.
 */
void uct_shm_iface_scan(uct_shm_iface_t *iface);
/* Accepts the rings that are offered. Call it only within progress. */
void uct_shm_rx_accept(uct_shm_iface_t *iface);
void uct_shm_rx_close(uct_shm_iface_t *iface, uct_shm_rx_t *rx);
/* For an interface that closes, and has no endpoints left. */
void uct_shm_rx_cleanup(uct_shm_iface_t *iface);

/*
 * Delivers all that the peer has sent, and then fails the endpoint. Call it only within progress.
 */
void uct_shm_ep_on_peer_gone(uct_shm_ep_t *ep, ucs_status_t status, const char *cause);

/* shm_iface.c */
extern const uct_transport_t uct_shm_transport;

/*
 * Gives the endpoint a reference to its peer process, unless it has one. False if memory is short.
 */
bool uct_shm_ep_use(uct_shm_ep_t *ep);
/* Starts to watch for the peer's death. If that is not possible now, each scan tries again. */
void uct_shm_iface_watch_peer(uct_shm_iface_t *iface, uct_shm_peer_t *peer);
/* Returns false if the wake-up could not be sent now, and has been left to the async thread. */
bool uct_shm_iface_send_wakeup(uct_shm_iface_t *iface, uint64_t peer_id);
/* Wakes a peer if it sleeps for this reason. Call it after the store that the peer waits for. */
void uct_shm_iface_wake(uct_shm_iface_t *iface, uint64_t peer_id, uint32_t *asleep,
                        uint32_t reason);
/* Schedules a scan. Any error but EAGAIN is a shortage, which is logged once. */
void uct_shm_iface_retry_later(uct_shm_iface_t *iface, int error, const char *action);
