/* See ring_shim.h. */
#include "ring_shim.h"

#include <uct/ring/ring_laps.h>

#include <stdlib.h>

struct test_ring {
    uct_ring_t producer;
    uct_ring_t consumer;
    uct_ring_laps_t laps; /* zeros if the producer never jumps */
    bool may_overflow;
    uint32_t tail;
    uint64_t records[];
};

const uint32_t test_ring_max_payload = UCT_RING_MAX_PAYLOAD;

test_ring_t *test_ring_new(uint32_t size, uint32_t position)
{
    test_ring_t *ring = calloc(1, sizeof(*ring) + UCT_RING_BYTES(size));

    if (ring != NULL) {
        uct_ring_init(&ring->producer, ring->records, size, &ring->tail);
        ring->tail = ring->producer.position = position;
        ring->producer.limit += position;
        ring->consumer = ring->producer;
    }
    return ring;
}

void test_ring_shape(test_ring_t *ring, uint32_t home, bool may_overflow, uint8_t gap)
{
    ring->laps.home_bytes = home;
    ring->may_overflow = may_overflow;
    ring->producer.gap = gap;
    uct_ring_cap_limit(&ring->producer, 0);
}

bool test_ring_is_untouched(const test_ring_t *ring, uint32_t from)
{
    const char *bytes = ring->producer.records + from;
    return bytes[0] == 0 && memcmp(bytes, bytes + 1, ring->producer.mask - from) == 0;
}

uint32_t test_ring_position(const test_ring_t *ring)
{
    return ring->producer.position;
}

static void test_ring_make_room(test_ring_t *ring, uint32_t length)
{
    uct_ring_t *producer = &ring->producer;
    uint32_t need = uct_ring_record_size(length, uct_ring_gap(producer, length));

    if (ring->laps.home_bytes == 0) {
        uct_ring_update_limit(producer);
        return;
    }

    uct_ring_space_t space = uct_ring_space_at_home(producer, &ring->laps, ring->tail, need);
    if (space.bytes == 0 && ring->may_overflow) {
        space = uct_ring_space_anywhere(producer, &ring->laps, ring->tail, need);
        space.bytes = ucs_min(space.bytes, need);
    }
    if (space.bytes > 0) {
        uct_ring_enter_space(producer, &ring->laps, space);
    }
}

bool test_ring_put(test_ring_t *ring, uint8_t id, const uint8_t *data, uint32_t length)
{
    uct_ring_t *producer = &ring->producer;
    uint64_t word;

    if (!uct_ring_fits(producer, length)) {
        test_ring_make_room(ring, length);
    }
    if (!uct_ring_fits(producer, length)) {
        return false;
    }
    if (length >= sizeof(word)) {
        memcpy(&word, data, sizeof(word));
        uct_ring_fill(producer, word, data + sizeof(word), length - sizeof(word));
    } else if (length > 0) {
        memcpy(uct_ring_payload(producer), data, length);
    }
    uct_ring_publish(producer, id, length);
    return true;
}

bool test_ring_take(test_ring_t *ring, uint8_t *id, uint8_t *data, uint32_t *length)
{
    uct_ring_record_t record;

    while (uct_ring_peek(&ring->consumer, &record) && record.id == UCT_RING_JUMP) {
        uct_ring_follow_jump(&ring->consumer, &record);
    }
    if (!uct_ring_peek(&ring->consumer, &record)) {
        return false;
    }
    *id = record.id;
    *length = record.length;
    memcpy(data, record.data, record.length);
    uct_ring_release(&ring->consumer, &record);
    return true;
}
