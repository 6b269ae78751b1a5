/*
 * A ring buffer between one producer and one consumer, which may be different processes. Its
 * entries are called records, and have variable lengths. Neither side does an atomic
 * read-modify-write, and the consumer writes only its own position, the tail.
 *
 * A position counts the bytes that have passed through the ring, modulo 2^32. A lap is one pass
 * over the ring's memory, and a line is a cache line.
 *
 * A record starts on a line with one header word, which the producer stores last, so a small
 * message costs one line. The header holds a sequence number, the record's position + 1, by which
 * the consumer tells a new record from one of an earlier lap.
 *
 * A record never wraps: it continues into spare bytes behind the ring, and the next record starts
 * where it would have started after a wrap. The producer may also jump over a part of the ring, so
 * that this part needs no pages; see ring_laps.h.
 */
#pragma once

#include <ucs/arch/cpu.h>
#include <ucs/sys/compiler.h>

#include <stdbool.h>
#include <string.h>

#define UCT_RING_ALIGN       64
#define UCT_RING_HEADER      sizeof(uint64_t)
#define UCT_RING_MAX_RECORD  (8192 + 2 * UCT_RING_ALIGN)
#define UCT_RING_MAX_PAYLOAD (UCT_RING_MAX_RECORD - UCT_RING_HEADER)

/* The bytes that a one-line record holds besides its header and one word of payload. */
#define UCT_RING_ONE_LINE (UCT_RING_ALIGN - UCT_RING_HEADER - sizeof(uint64_t))

/* The zeroed memory that a ring needs. Its size is a power of two above UCT_RING_MAX_RECORD. */
#define UCT_RING_BYTES(size) ((size) + UCT_RING_MAX_RECORD)

/*
 * A record's address depends on the record before it, so the CPU cannot overlap their cache misses
 * by itself. Prefetching this far ahead makes a stream of 8-byte messages 1.4 times as fast.
 */
#define UCT_RING_WRITE_AHEAD (8 * UCT_RING_ALIGN)
#define UCT_RING_READ_AHEAD  (4 * UCT_RING_ALIGN)

/*
 * If the two sides' cores share no cache, a copy of this length or more is faster through memory,
 * by non-temporal stores, than from cache to cache. A stream of 4 KiB messages then runs twice as
 * fast. Between cores that share a cache it would be slower.
 */
#define UCT_RING_STREAMING_MIN 1280

/* A record of this length or more may be followed by a gap: lines that nobody writes. */
#define UCT_RING_GAP_FROM (9 * UCT_RING_ALIGN)

/* The id of a jump: a record whose payload is only the position of the next record. */
#define UCT_RING_JUMP 0xff

/* The producer's or the consumer's private view of a ring. */
typedef struct {
    char *records;
    uint32_t *tail;         /* shared: the consumer's position, as it last published it */
    uint32_t mask;          /* size - 1 */
    uint32_t position;      /* of this side's next record */
    uint32_t limit;         /* producer: where known free space ends */
    uint8_t gap;            /* producer: unused lines behind a long record */
    bool is_far;            /* producer: the consumer's core shares no cache with ours */
    bool copies_by_vectors; /* producer: see uct_shm_tuning_t */
} uct_ring_t;

typedef struct {
    void *data;
    uint32_t length;
    uint8_t id;
    uint8_t gap;
} uct_ring_record_t;

static inline void uct_ring_init(uct_ring_t *ring, void *records, uint32_t size, uint32_t *tail)
{
    *ring = (uct_ring_t){.records = records, .tail = tail, .mask = size - 1, .limit = size};
}

UCS_INLINE uint64_t *uct_ring_header(const uct_ring_t *ring, uint32_t position)
{
    return (uint64_t *)(ring->records + (position & ring->mask));
}

UCS_INLINE uint32_t uct_ring_record_size(uint32_t length, uint8_t gap)
{
    return ucs_align_up(UCT_RING_HEADER + length, UCT_RING_ALIGN) + gap * UCT_RING_ALIGN;
}

UCS_INLINE uint8_t uct_ring_gap(const uct_ring_t *ring, uint32_t length)
{
    return length < UCT_RING_GAP_FROM ? 0 : ring->gap;
}

UCS_INLINE bool uct_ring_sequence_matches(uint64_t header, uint32_t position)
{
    return (uint32_t)header == position + 1;
}

/* Whether a record fits below the limit. The tail is not read. A zeroed view always says no. */
UCS_INLINE bool uct_ring_fits(const uct_ring_t *ring, uint32_t length)
{
    return uct_ring_record_size(length, uct_ring_gap(ring, length)) <= ring->limit - ring->position;
}

/* Returns the consumer's position. Reading it costs a cache miss. */
static inline uint32_t uct_ring_tail(const uct_ring_t *ring)
{
    /* Pairs with uct_ring_release(): the consumer has finished with what we will overwrite. */
    return __atomic_load_n(ring->tail, __ATOMIC_ACQUIRE);
}

/* Reads the tail, and sets the limit from it. Only for a producer that never jumps. */
static inline void uct_ring_update_limit(uct_ring_t *ring)
{
    ring->limit = uct_ring_tail(ring) + ring->mask + 1;
}

/* Lowers the limit, so that the producer checks for space again after at most so many bytes. */
static inline void uct_ring_cap_limit(uct_ring_t *ring, uint32_t bytes)
{
    ring->limit = ring->position + ucs_min(ring->limit - ring->position, bytes);
}

/* Where the next record's payload goes. */
UCS_INLINE void *uct_ring_payload(const uct_ring_t *ring)
{
    return uct_ring_header(ring, ring->position) + 1;
}

/* Prefetches lines for writing. The two offsets count from the start of the next record. */
UCS_INLINE void uct_ring_prefetch_for_write(const uct_ring_t *ring, uint32_t from, uint32_t to)
{
    for (uint32_t at = from; at < to; at += UCT_RING_ALIGN) {
        ucs_prefetch_for_write((char *)uct_ring_header(ring, ring->position) + at);
    }
}

UCS_INLINE void uct_ring_copy_in(const uct_ring_t *ring, void *dest, const void *data,
                                 size_t length)
{
    if (ring->is_far && length >= UCT_RING_STREAMING_MIN) {
        ucs_copy_streaming(dest, data, length);
    } else if (ring->copies_by_vectors && length > UCS_COPY_VECTOR_PIECE) {
        ucs_copy_by_vectors(dest, data, length);
    } else {
        memcpy(dest, data, length);
    }
}

/*
 * Writes the next record's payload: a word, and then the data. The consumer is polling the record's
 * first line, and would take it from our cache between two stores. So that line is filled last, and
 * all at once.
 */
UCS_INLINE void uct_ring_fill(const uct_ring_t *ring, uint64_t word, const void *data,
                              size_t length)
{
    char *payload = uct_ring_payload(ring);
    char *bytes = payload + sizeof(word);

    if (length <= UCT_RING_ONE_LINE) {
        ucs_copy_small(bytes, data, length);
    } else {
        uct_ring_copy_in(ring, bytes + UCT_RING_ONE_LINE, (const char *)data + UCT_RING_ONE_LINE,
                         length - UCT_RING_ONE_LINE);
        memcpy(bytes, data, UCT_RING_ONE_LINE);
    }
    memcpy(payload, &word, sizeof(word));
}

UCS_INLINE void uct_ring_publish_up_to(uct_ring_t *ring, uint32_t description, uint32_t next)
{
    uint32_t position = ring->position;

    /*
     * The consumer will poll `next` before we write a header there, and may find an old payload
     * that looks like a valid header. We clear the word only in that rare case, since a store would
     * take the line from the consumer's cache.
     */
    uint64_t *next_header = uct_ring_header(ring, next);
    if (ucs_unlikely(
            uct_ring_sequence_matches(__atomic_load_n(next_header, __ATOMIC_RELAXED), next))) {
        __atomic_store_n(next_header, 0, __ATOMIC_RELAXED);
    }

    /* Pairs with uct_ring_peek(). */
    uint64_t header = (uint64_t)description << 32 | (position + 1);
    __atomic_store_n(uct_ring_header(ring, position), header, __ATOMIC_RELEASE);
    ring->position = next;
}

UCS_INLINE void uct_ring_publish(uct_ring_t *ring, uint8_t id, uint32_t length)
{
    uint8_t gap = uct_ring_gap(ring, length);

    uct_ring_publish_up_to(ring, (uint32_t)gap << 24 | length << 8 | id,
                           ring->position + uct_ring_record_size(length, gap));
    if (length < UCT_RING_WRITE_AHEAD) {
        ucs_prefetch_for_write(uct_ring_header(ring, ring->position + UCT_RING_WRITE_AHEAD));
    }
}

/* Publishes a jump to the target position. The jump takes one line, which must be free. */
static inline void uct_ring_jump(uct_ring_t *ring, uint32_t target)
{
    memcpy(uct_ring_payload(ring), &target, sizeof(target));
    uct_ring_publish_up_to(ring, sizeof(target) << 8 | UCT_RING_JUMP, target);
}

/*
 * Returns whether a record is ready. Its length is untrusted: check it against
 * UCT_RING_MAX_PAYLOAD.
 */
UCS_INLINE bool uct_ring_peek(const uct_ring_t *ring, uct_ring_record_t *record)
{
    uint64_t *slot = uct_ring_header(ring, ring->position);
    uint64_t header = __atomic_load_n(slot, __ATOMIC_ACQUIRE);

    *record = (uct_ring_record_t){.data = slot + 1,
                                  .length = (uint16_t)(header >> 40),
                                  .id = header >> 32,
                                  .gap = header >> 56};
    return uct_ring_sequence_matches(header, ring->position);
}

UCS_INLINE bool uct_ring_is_empty(const uct_ring_t *ring)
{
    uct_ring_record_t record;
    return !uct_ring_peek(ring, &record);
}

/* Gives the space of a record from uct_ring_peek() back to the producer. */
UCS_INLINE void uct_ring_release(uct_ring_t *ring, const uct_ring_record_t *record)
{
    ring->position += uct_ring_record_size(record->length, record->gap);
    __atomic_store_n(ring->tail, ring->position, __ATOMIC_RELEASE);
}

/* Releases a jump record, and moves the consumer to the jump's target. */
UCS_INLINE void uct_ring_follow_jump(uct_ring_t *ring, const uct_ring_record_t *record)
{
    uint32_t target;

    memcpy(&target, record->data, sizeof(target));
    ring->position = target / UCT_RING_ALIGN * UCT_RING_ALIGN;
    __atomic_store_n(ring->tail, ring->position, __ATOMIC_RELEASE);
}
