/*
 * Shared memory between processes of one user on one host.
 *
 * Each direction of a connection is a channel: a ring in a memfd that the producer makes at its
 * first send, and hands over a Unix socket to the consumer's listener. The socket then carries only
 * wake-ups, and its end tells either side that the other has gone. No name outlives the processes,
 * and a producer that dies holds up nobody else.
 *
 * A consumer polls its busy rings directly. Once it has more than a few, it asks the producers of
 * quiet ones to ring its bell, a word that all of them share, and stops polling those.
 */
#ifndef UCT_SHM_H
#define UCT_SHM_H

#include <uct/base/ring_am.h>

#include <ucs/async/lobby.h>
#include <ucs/sys/fork.h>
#include <ucs/sys/socket.h>
#include <ucs/sys/sys.h>

#define UCT_SHM_MAGIC         0x32306d6873574cUL /* "LWshm02" */
#define UCT_SHM_MIN_RING_SIZE (32 * 1024UL)
#define UCT_SHM_MAX_RING_SIZE (64 * 1024 * 1024UL)
#define UCT_SHM_BELL_BITS     64

/*
 * The async thread may wait a millisecond or two for a core that its process spins on. So when a
 * ring is likely to come (to a new interface, or in answer to ours), progress looks for it too.
 */
#define UCT_SHM_EXPECTANT_NS (5 * UCS_NSEC_PER_MSEC)

/* CPUs fetch cache lines in pairs, so words with different writers lie two lines apart. */
#define UCT_SHM_APART _Alignas(2 * UCS_CACHE_LINE)

enum {
    UCT_SHM_MAY_SLEEP = UCS_BIT(0), /* the other side must fence, then look at `asleep` */
    UCT_SHM_WANTS_BELL = UCS_BIT(1) /* consumer only: it is about to stop polling this ring */
};

/* What one side asks of the other. While it asks nothing, the line stays in both caches. */
typedef struct {
    uint32_t wishes;
    uint32_t asleep; /* whoever clears it writes a byte to the socket */
} uct_shm_waiter_t;

typedef struct {
    UCT_SHM_APART uint32_t tail;
    UCT_SHM_APART uct_shm_waiter_t consumer;
    uint32_t bell_bit;
    UCT_SHM_APART uct_shm_waiter_t producer;
    UCT_SHM_APART uct_shared_t shared;
    UCT_SHM_APART char records[];
} uct_shm_channel_t;

_Static_assert(sizeof(uct_shm_channel_t) == 512, "both sides must agree on the layout");

/* The first packet on a socket. The channel's memfd comes with it. */
typedef struct {
    uint64_t magic;
    uint64_t from_id;
    uint64_t key;
    uint64_t ring_size;
    uint64_t to_token;
    uint64_t from_token;
} uct_shm_hello_t;

/* The id names the listener, which anyone can list. So it takes a second number to get in. */
typedef struct __attribute__((packed)) {
    uint64_t id;
    uint64_t token;
} uct_shm_iface_address_t;

/* The listeners are in the abstract socket namespace, which is part of the network namespace. */
typedef struct {
    uint64_t host;
    uint64_t net_namespace;
    uint64_t user;
} uct_shm_device_address_t;

typedef struct uct_shm_iface uct_shm_iface_t;
typedef struct uct_shm_ep uct_shm_ep_t;

/* A socket in the interface's watch. */
typedef struct uct_shm_socket {
    void (*on_event)(uct_shm_iface_t *iface, struct uct_shm_socket *socket);
    int fd;
} uct_shm_socket_t;

typedef enum {
    UCT_SHM_RX_GREETING, /* accepted, with no hello yet; to BUSY or REFUSED */
    UCT_SHM_RX_REFUSED,  /* shut down, and closed at its next event */
    UCT_SHM_RX_BUSY,     /* polled, and had traffic in this period; to QUIET */
    UCT_SHM_RX_QUIET,    /* polled; to BUSY or LEAVING */
    UCT_SHM_RX_LEAVING,  /* polled, and the producer is asked to ring; to BUSY or IDLE */
    UCT_SHM_RX_IDLE      /* not polled; to BUSY */
} uct_shm_rx_state_t;

/* The consumer's end of a channel. */
typedef struct {
    ucs_list_link_t link; /* in the interface's list for its state */
    uct_ring_t ring;
    uct_shm_ep_t *ep;
    uct_shm_channel_t *channel;
    uct_shm_rx_state_t state;
    uint32_t expected; /* bytes of the ring that the next message is likely to take */
    uint32_t answered; /* our own ring's position when the latest message came */
    uint8_t bell_bit;
    bool bell_sent;
    bool is_put_off; /* there was no descriptor for the ring in its hello */
    uct_shm_socket_t socket;
    ucs_guest_t guest; /* until it is attached */
} uct_shm_rx_t;

struct uct_shm_ep {
    uct_ring_ep_t super;
    uct_shm_channel_t *channel; /* the one that we produce into, or NULL */
    uct_shm_socket_t socket;    /* valid with the channel */
    uint64_t *bell;             /* the consumer's, once it has sent it */
    uct_shm_rx_t *rx;           /* NULL until the peer sends */
    uint64_t peer_token;
    uint32_t idle_position;  /* the ring's, when lines were last claimed for it */
    uint32_t timed_position; /* the ring's, when the distance was last measured */
    uint32_t seen_limit;     /* what the latest look at the consumer gave */
    uint8_t far_votes;       /* a bit for each of the latest measurements */
    bool has_short_laps;     /* a wide ring is not yet used whole */
};

/* What an empty poll goes on to do. */
typedef enum {
    UCT_SHM_IDLE_RETURN,
    UCT_SHM_IDLE_PAUSE, /* with core groups: a message came in this period */
    UCT_SHM_IDLE_CLAIM  /* without: there has been a send, on `latest` */
} uct_shm_idle_t;

struct uct_shm_iface {
    uct_base_iface_t super;
    ucs_list_link_t polled;
    uint64_t *bell; /* points to no_bell until one is needed */
    unsigned period_left;
    bool has_core_groups;
    uct_shm_idle_t when_idle : 8;
    ucs_watch_t watch;
    uct_shm_ep_t *latest;

    ucs_list_link_t greeting;
    ucs_list_link_t idle[UCT_SHM_BELL_BITS];
    uint64_t no_bell;
    int bell_fd;
    unsigned next_bell_bit;
    unsigned periods;
    ucs_time_t expectant_until; /* progress looks at the sockets unasked; or 0 */
    unsigned tx_count;
    size_t ring_size; /* may be UCS_SIZE_AUTO */
    bool may_sleep;
    uct_shm_socket_t listener;
    ucs_lobby_t lobby;
    uint64_t token;
    uct_shm_device_address_t device_address;
};

static inline size_t uct_shm_channel_bytes(size_t ring_size)
{
    return sizeof(uct_shm_channel_t) + UCT_RING_BYTES(ring_size);
}

/* shm_sys.c: system calls. Each returns -1 or NULL with errno set, and logs nothing. */
int uct_shm_listen(uct_shm_iface_t *iface);
int uct_shm_connect(uint64_t id);
/* Tells the peer even if a child that has yet to exec holds the socket. */
void uct_shm_disconnect(ucs_watch_t *watch, int socket);
bool uct_shm_is_own_user(int socket);
int uct_shm_send_fd(int socket, const void *data, size_t length, int fd);
/* Leaves the packet queued if there is no descriptor for what it carries. *fd_p is -1 for none. */
ssize_t uct_shm_receive_fd(int socket, void *data, size_t length, int *fd_p);
/* Whether one of this length may be made, and takes no memory until it is touched. */
bool uct_shm_segment_is_free(size_t length);
int uct_shm_segment_create(size_t length);
/* Refuses what could raise SIGBUS: a segment that is shorter, could shrink or needs huge pages. */
void *uct_shm_segment_map(int fd, size_t length, void *address, int flags);
void *uct_shm_segment_map_part(int fd, size_t offset, size_t length, void *address, int flags);

/* Wakes the other side of a channel if it sleeps. Call it after the store that it waits for. */
void uct_shm_wake(uct_shm_waiter_t *waiter, int socket);

/* shm_tx.c */
ucs_status_t uct_shm_am_short(uct_ep_h ep, uint8_t id, uint64_t header, const void *payload,
                              unsigned length);
ucs_status_t uct_shm_am_short_iov(uct_ep_h ep, uint8_t id, const uct_iov_t *iov, size_t count);
ssize_t uct_shm_am_bcopy(uct_ep_h ep, uint8_t id, uct_pack_callback_t pack, void *arg,
                         unsigned flags);
bool uct_shm_ep_can_send(uct_base_ep_t *ep);
/* For an empty poll, and returns its 0. */
unsigned uct_shm_tx_claim(uct_shm_iface_t *iface);
void uct_shm_tx_close(uct_shm_iface_t *iface, uct_shm_ep_t *ep);

/* shm_rx.c */
unsigned uct_shm_iface_progress(uct_iface_h iface);
void uct_shm_rx_accept(uct_shm_iface_t *iface, uct_shm_socket_t *listener);
void uct_shm_rx_close(uct_shm_iface_t *iface, uct_shm_rx_t *rx);

/* The peer has gone: delivers all that it sent, then fails the endpoint. Only within progress. */
void uct_shm_ep_lose(uct_shm_ep_t *ep, ucs_status_t status, const char *cause);

/* shm_iface.c */
extern const uct_transport_t uct_shm_transport;

#endif
