/*
 * Shared memory between processes of one user on one host.
 *
 * Each interface has an inbox: a sparse memfd with slots, which it keeps open. Each direction of a
 * connection is a channel, a ring in one slot of the consumer's inbox. The producer sets it up at
 * its first send, with no help from the consumer. So a channel costs no descriptor, what is written
 * to it outlives the producer, and a producer that dies holds up nobody else. No name outlives the
 * processes. shm_process.h tells how a peer gets at an inbox, and how its death is noticed.
 *
 * A consumer polls its busy rings directly. Once it has more than a few, it asks the producers of
 * quiet ones to ring its bell, a word in the inbox, and stops polling those. The bell also tells it
 * of channels that open and close. Where memory cannot tell, because the other side is asleep or is
 * the producer, it gets a signal: an empty datagram to its interface's socket.
 */
#ifndef UCT_SHM_H
#define UCT_SHM_H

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

/* Under a limit on the size of files, an inbox has smaller rings and then fewer slots. */
#define UCT_SHM_ENOUGH_SLOTS    1024
#define UCT_SHM_MIN_INBOX_BYTES (16 * 1024 * 1024UL)

typedef struct uct_shm_iface uct_shm_iface_t;
typedef struct uct_shm_ep uct_shm_ep_t;

typedef enum {
    UCT_SHM_RX_BUSY,    /* polled, and had traffic in this period; to QUIET */
    UCT_SHM_RX_QUIET,   /* polled; to BUSY or LEAVING */
    UCT_SHM_RX_LEAVING, /* polled, and the producer is asked to ring; to BUSY or IDLE */
    UCT_SHM_RX_IDLE     /* not polled; to BUSY */
} uct_shm_rx_state_t;

/* The consumer's end of a channel. It outlives its endpoint until the producer has left too. */
typedef struct {
    ucs_list_link_t link; /* in one of the interface's lists: polled, idle or abandoned */
    uct_ring_t ring;
    uct_shm_ep_t *ep;
    uct_shm_control_t *control;
    uct_shm_rx_state_t state;
    uint32_t expected; /* bytes of the ring that the next message is likely to take */
    uint32_t released; /* the ring's position when the producer's debt was last lowered */
    unsigned slot;
    uct_shm_peer_t *peer;
    ucs_fork_mapping_t mapping;
} uct_shm_rx_t;

/* The producer's end of a channel, but for what every send needs, which is in the endpoint. */
typedef struct {
    uct_shm_ep_t *ep;
    uct_shm_inbox_t *inbox; /* the consumer's */
    unsigned slot;
    uct_ring_laps_t laps;
    uint32_t full_home_bytes; /* what the home may grow to */
    uint32_t extent;          /* our own copy of the channel's */
    uint32_t overflow_bytes;  /* how much of the ring behind the home may have pages */
    ucs_list_link_t link;     /* in the interface's `overflowed`, while that is not 0 */
    uint32_t stuck_tail;      /* where the consumer was last found to stand still */
    uint32_t seen_tail;       /* what the latest look at the consumer gave */
    uint32_t timed_position;  /* the ring's, when the distance was last measured */
    uint8_t far_votes;        /* a bit for each of the latest measurements */
    ucs_fork_mapping_t inbox_mapping;
    ucs_fork_mapping_t mapping;
} uct_shm_tx_t;

struct uct_shm_ep {
    uct_ring_ep_t super;
    uct_shm_control_t *control; /* the one that we produce into, or NULL */
    uct_shm_tx_t *tx;           /* valid with the channel */
    uct_shm_rx_t *rx;           /* NULL until the peer sends */
    uct_shm_peer_t *peer;       /* NULL until either side sends */
    ucs_list_link_t link;       /* in the interface's `used`, with a peer */
    uint32_t idle_position;     /* the ring's, when lines were last claimed for it */
    bool is_open_deferred;      /* the channel could not be opened; the next review tries again */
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
    ucs_list_link_t half_closed; /* channels that we have left, and their producers have not */
    ucs_list_link_t overflowed;  /* our own channels, with pages in their overflow */
    size_t overflow_bytes;       /* the sum over those */
    unsigned periods;
    unsigned tx_count;
    uint32_t sleep_count; /* in units of UCT_SHM_ONE_SLEEP */
    size_t ring_size;     /* may be UCS_SIZE_AUTO */
    bool may_sleep;
    bool uses_doorbell;
    bool must_reserve;        /* the kernel does not overcommit */
    bool has_logged_shortage; /* of descriptors or memory, and has said so */
    bool is_retrying;         /* something has been put off since the latest review began */

    /* Peers can write to the inbox, so we keep our own copies of its figures. */
    uint32_t max_ring_size;
    uint32_t slot_count;
    unsigned offers; /* the oldest slot that is offered and not yet attached: its index + 1, or 0 */
    ucs_fork_mapping_t inbox_mapping;

    int socket;
    uct_shm_member_t member;
    uct_shm_device_address_t device_address;
};

/* Who has sent a request. */
typedef struct {
    struct sockaddr_un name;
    socklen_t name_length;
    bool is_own_user;
} uct_shm_caller_t;

static inline uct_shm_iface_t *uct_shm_ep_iface(const uct_shm_ep_t *ep)
{
    return (uct_shm_iface_t *)ep->super.super.super.iface;
}

/* Keeps the endpoint from opening its channel until the next review, if that will get to it. */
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
    /* Pairs with uct_shm_slot_leave(): whoever has left has finished with the channel. */
    return __atomic_load_n(&inbox->slots[slot].state, __ATOMIC_ACQUIRE) & state;
}

static inline void uct_shm_slot_leave(uct_shm_inbox_t *inbox, unsigned slot, unsigned state)
{
    __atomic_fetch_or(&inbox->slots[slot].state, state, __ATOMIC_RELEASE);
}

/* shm_sys.c: system calls. Each returns -1, NULL or false with errno set, and logs nothing. */
int uct_shm_open_socket(uint64_t id);
int uct_shm_open_server(uint64_t id);
/* Both are true if the socket of this id is readable now, or has gone. */
bool uct_shm_send_wakeup(int socket, uint64_t id);
bool uct_shm_send_wakeup_from_new_socket(uint64_t id);
bool uct_shm_socket_has_gone(int socket, uint64_t id);
/* Sends a datagram. Returns the socket on which the answer lies, for ucs_fork_close(). */
int uct_shm_call(uint64_t id, const void *request, size_t size, ucs_time_t wait_ns);
/* Returns the descriptor, withheld from children. errno is EAGAIN if no answer came in time. */
int uct_shm_ask(uint64_t id, const uct_shm_request_t *request, ucs_time_t wait_ns);
/* Takes one datagram, and is false if that is no request. */
bool uct_shm_receive_request(int socket, uct_shm_request_t *request, uct_shm_caller_t *caller);
bool uct_shm_send_answer(int socket, const uct_shm_caller_t *caller, int32_t error, int fd);
/* Where the kernel does not overcommit, a page that cannot be had at first touch is SIGBUS. */
bool uct_shm_must_reserve(void);
/* How much more this process may map under ulimit -v, or SIZE_MAX. */
size_t uct_shm_free_address_space(void);
size_t uct_shm_segment_max_length(void);
/* The first reserves no pages. The second reserves them all if it must. */
int uct_shm_segment_create_sparse(size_t length);
int uct_shm_segment_create(size_t length);
bool uct_shm_segment_reserve(int fd, size_t offset, size_t length);
/* Refuses what could raise SIGBUS: a segment that is shorter, could shrink or needs huge pages. */
void *uct_shm_segment_map(int fd, size_t length, void *address, int flags);
void *uct_shm_segment_map_part(int fd, size_t offset, size_t length, void *address, int flags);
/* The same for a part of an inbox, which is withheld from children and gets pages only by use. */
void *uct_shm_segment_map_lazily(int fd, size_t offset, size_t length, ucs_fork_mapping_t *mapping);

/* shm_inbox.c. The consumer calls these: */
bool uct_shm_inbox_create(uct_shm_iface_t *iface);
void uct_shm_inbox_destroy(uct_shm_iface_t *iface);
/* Returns the oldest slot that is offered, or -1. It stays so until it is dropped. */
int uct_shm_inbox_next_offer(uct_shm_iface_t *iface);
void uct_shm_inbox_drop_offer(uct_shm_iface_t *iface);
bool uct_shm_inbox_read_hello(const uct_shm_iface_t *iface, unsigned slot, uct_shm_hello_t *hello);
void uct_shm_inbox_free_slot(uct_shm_iface_t *iface, unsigned slot);
/* And producers these. With no slot free, errno is EAGAIN if one soon will be, and else EMLINK. */
int uct_shm_inbox_take_slot(uct_shm_inbox_t *inbox);
void uct_shm_inbox_give_back_slot(uct_shm_inbox_t *inbox, unsigned slot);
void uct_shm_inbox_offer(uct_shm_inbox_t *inbox, unsigned slot);

/* shm_space.c. Returns the size of the ring for a new channel, and sets the sizes of its home. */
uint32_t uct_shm_space_plan(const uct_shm_iface_t *iface, uct_shm_tx_t *tx, uint32_t max_ring_size);
/* The size, or less, that ulimit -v allows for a ring of an interface which has `others` already.
 */
uint32_t uct_shm_affordable_ring_size(uint32_t size, size_t others);
/* Makes room for a record if it can. With may_wait, it waits briefly for a consumer that moves. */
bool uct_shm_space_find(uct_shm_ep_t *ep, uint32_t length, bool may_wait);
/* Gives back pages of overflow that has been read, if there are too many. */
void uct_shm_space_trim(uct_shm_iface_t *iface);
void uct_shm_space_forget(uct_shm_iface_t *iface, uct_shm_tx_t *tx);

/* shm_tx.c */
ucs_status_t uct_shm_am_short(uct_ep_h ep, uint8_t id, uint64_t header, const void *payload,
                              unsigned length);
ucs_status_t uct_shm_am_short_iov(uct_ep_h ep, uint8_t id, const uct_iov_t *iov, size_t count);
ssize_t uct_shm_am_bcopy(uct_ep_h ep, uint8_t id, uct_pack_callback_t pack, void *arg,
                         unsigned flags);
bool uct_shm_ep_can_send(uct_base_ep_t *ep);
/* Tells the consumer of a new record, in the ways that it has wished for. */
ucs_status_t uct_shm_tx_alert_consumer(uct_shm_ep_t *ep, uint32_t flags);
/* For an empty poll, and returns its 0. */
unsigned uct_shm_tx_prefetch(uct_shm_iface_t *iface);
bool uct_shm_tx_consumer_has_left(const uct_shm_tx_t *tx);
void uct_shm_tx_close(uct_shm_iface_t *iface, uct_shm_ep_t *ep);

/* shm_rx.c */
unsigned uct_shm_iface_progress(uct_iface_h iface);
void uct_shm_rx_make_busy(uct_shm_iface_t *iface, uct_shm_rx_t *rx);
/* Delivers all that is in the ring. Only within progress. */
void uct_shm_rx_drain(uct_shm_iface_t *iface, uct_shm_rx_t *rx);
/* Lets the producers of the inbox borrow up to so many bytes again, of those that this one owes. */
void uct_shm_rx_release_overflow(uct_shm_iface_t *iface, uct_shm_rx_t *rx, uint32_t most);

/* shm_accept.c. A signal does not say what has happened, so a review looks at every connection. */
void uct_shm_iface_scan(uct_shm_iface_t *iface);
/* Attaches the channels that are offered. Only within progress. */
void uct_shm_rx_accept(uct_shm_iface_t *iface);
void uct_shm_rx_close(uct_shm_iface_t *iface, uct_shm_rx_t *rx);
/* For an interface that closes, and has no endpoints left. */
void uct_shm_rx_cleanup(uct_shm_iface_t *iface);

/* The peer has gone: delivers all that it sent, then fails the endpoint. Only within progress. */
void uct_shm_ep_on_peer_gone(uct_shm_ep_t *ep, ucs_status_t status, const char *cause);

/* shm_iface.c */
extern const uct_transport_t uct_shm_transport;

/* Gives the endpoint the peer process of its address, unless it has it. False without memory. */
bool uct_shm_ep_use(uct_shm_ep_t *ep);
/* Has the peer's death noticed. If that cannot be done now, each review tries again. */
void uct_shm_iface_watch_peer(uct_shm_iface_t *iface, uct_shm_peer_t *peer);
/* Returns false if the signal had to be left to the async thread. */
bool uct_shm_iface_send_wakeup(uct_shm_iface_t *iface, uint64_t peer_id);
/* Signals a peer if it sleeps for this reason. Call it after the store that the peer waits for. */
void uct_shm_iface_wake(uct_shm_iface_t *iface, uint64_t peer_id, uint32_t *asleep,
                        uint32_t reason);
/* Has a review follow soon. A shortage, which is any error but EAGAIN, is logged once. */
void uct_shm_iface_retry_later(uct_shm_iface_t *iface, int error, const char *what_waits);

#endif
