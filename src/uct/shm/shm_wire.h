/*
 * What two processes must agree on to talk over shm: addresses, shared layouts and datagrams. shm.h
 * explains the design and its words.
 */
#pragma once

#include <uct/base/iface.h>
#include <uct/ring/ring.h>

#define UCT_SHM_MAGIC         0x33306d6873574cUL /* "LWshm03" */
#define UCT_SHM_MIN_RING_SIZE (32 * 1024UL)
#define UCT_SHM_MAX_RING_SIZE (128 * 1024 * 1024UL)

/* CPUs fetch cache lines in pairs, so words with different writers lie two lines apart. */
#define UCT_SHM_APART _Alignas(2 * UCS_CACHE_LINE)

/* A descriptor of another process. The inode tells it from a later one with the same number. */
typedef struct __attribute__((packed)) {
    int32_t fd;
    uint32_t inode;
} uct_shm_file_t;

typedef struct __attribute__((packed)) {
    uint64_t id; /* random; it names the socket on which the process hands out descriptors */
    int32_t pid;
    uct_shm_file_t lifeline; /* the read end of a pipe whose only write end the process holds */
} uct_shm_process_address_t;

/*
 * The id names the interface's socket, and anyone can list sockets. So access needs the token too.
 */
typedef struct __attribute__((packed)) {
    uint64_t id;
    uint64_t token;
    uct_shm_file_t inbox;
    uct_shm_process_address_t process;
} uct_shm_iface_address_t;

/* The sockets are in the abstract socket namespace, which is part of the network namespace. */
typedef struct {
    uint64_t host;
    uint64_t net_namespace;
    uint64_t user;
} uct_shm_device_address_t;

/* Asks a process for a descriptor. The answer is an int32_t errno, and with 0 the descriptor. */
typedef struct {
    uint64_t magic;
    uint64_t token; /* the interface's for an inbox, and 0 for the lifeline */
    uct_shm_file_t file;
} uct_shm_request_t;

/*
 * The bits of consumer_flags and producer_flags, by which one side of a ring asks something of the
 * other. The words seldom change, so both sides' caches keep them.
 */
#define UCT_SHM_MAY_SLEEP      0x1U /* fence after each record or release, then read my `asleep` */
#define UCT_SHM_WANTS_DOORBELL 0x2U /* consumer only: I am about to stop polling this ring */

/* Producer only. These bits hold this ring's part of the inbox's unread_overflow, in bytes. */
#define UCT_SHM_OVERFLOW_MASK (~(UCT_RING_ALIGN - 1U))

/*
 * An `asleep` word says what a sleeper wants a wake-up for, and counts its sleeps. The side
 * that sends the wake-up clears the word, unless a new sleep has begun.
 */
enum {
    UCT_SHM_AWAITS_RECORDS = UCS_BIT(0),
    UCT_SHM_AWAITS_EVENTS = UCS_BIT(1), /* a ring is offered or closed */
    UCT_SHM_AWAITS_SPACE = UCS_BIT(2),
    UCT_SHM_ONE_SLEEP = UCS_BIT(3)
};

/* The producer writes this before it offers the slot. */
typedef struct {
    uint64_t key;
    uint32_t ring_size;
    uct_shm_iface_address_t from;
} uct_shm_hello_t;

/*
 * A ring's `extent` is a power of two. The producer has used only so many bytes at the start of the
 * ring, and raises the extent before it goes further. A consumer that is short of address space
 * sets this bit, along with an extent no smaller than the one that it found. That extent is the
 * size of the ring from then on.
 */
#define UCT_SHM_EXTENT_IS_FINAL 0x1U

/* A ring's control block, with the ring's memory behind it. */
typedef struct {
    uct_shm_hello_t hello;
    uint32_t extent;
    UCT_SHM_APART uint32_t tail;
    UCT_SHM_APART uint32_t consumer_flags;
    UCT_SHM_APART uint32_t producer_flags;
    uint32_t producer_asleep;
    UCT_SHM_APART uct_shared_t shared;
    UCT_SHM_APART char records[];
} uct_shm_control_t;

_Static_assert(sizeof(uct_shm_control_t) == 640, "both sides must agree on the layout");

/* A slot's state. A producer takes a free slot, and the consumer frees it once both have left. */
enum {
    UCT_SHM_SLOT_TAKEN = UCS_BIT(0),
    UCT_SHM_SLOT_PRODUCER_LEFT = UCS_BIT(1),
    UCT_SHM_SLOT_CONSUMER_LEFT = UCS_BIT(2)
};

typedef struct {
    uint16_t state;
    uint16_t next; /* in a list of offered slots: the next one's index + 1, or 0 */
} uct_shm_slot_t;

/* The doorbell has one bit for each group of slots, for rings that are not polled, and two more. */
#define UCT_SHM_DOORBELL_GROUPS  62
#define UCT_SHM_DOORBELL_OFFERED UCS_BIT(62)
#define UCT_SHM_DOORBELL_CLOSED  UCS_BIT(63)

/* The head of an inbox. Behind it, each slot has a stretch of the file for its ring. */
typedef struct {
    uint64_t magic;
    uint64_t token;
    uint32_t max_ring_size;
    uint32_t slot_count;
    uint32_t is_closed;
    UCT_SHM_APART uint64_t doorbell;
    UCT_SHM_APART uint32_t asleep;
    UCT_SHM_APART uint32_t offers; /* the newest offered slot's index + 1, or 0 */
    int32_t unread_overflow;       /* unread bytes in the overflow of all rings together */
    UCT_SHM_APART uct_shm_slot_t slots[];
} uct_shm_inbox_t;

_Static_assert(sizeof(uct_shm_inbox_t) == 512, "both sides must agree on the layout");

#define UCT_SHM_MAX_PAGE         (64 * 1024UL)
#define UCT_SHM_INBOX_HEAD_BYTES (2 * UCT_SHM_MAX_PAGE)
#define UCT_SHM_MAX_SLOTS                                                                          \
    ((UCT_SHM_INBOX_HEAD_BYTES - sizeof(uct_shm_inbox_t)) / sizeof(uct_shm_slot_t))

static inline size_t uct_shm_ring_bytes(size_t ring_size)
{
    return sizeof(uct_shm_control_t) + UCT_RING_BYTES(ring_size);
}

static inline size_t uct_shm_slot_bytes(size_t max_ring_size)
{
    return ucs_align_up(uct_shm_ring_bytes(max_ring_size), UCT_SHM_MAX_PAGE);
}

static inline size_t uct_shm_slot_offset(size_t max_ring_size, size_t slot)
{
    return UCT_SHM_INBOX_HEAD_BYTES + slot * uct_shm_slot_bytes(max_ring_size);
}

static inline bool uct_shm_is_ring_size(size_t size, size_t most)
{
    return ucs_is_pow2(size) && size >= UCT_SHM_MIN_RING_SIZE && size <= most;
}
