/* Both ends of a ring in one process, for tests in C++, which cannot include uct/ring/ring.h. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct test_ring test_ring_t;

extern const uint32_t test_ring_max_payload;

/* An empty ring, as if `position` bytes had passed through it. Release it with free(). */
test_ring_t *test_ring_new(uint32_t size, uint32_t position);
uint32_t test_ring_position(const test_ring_t *ring);

/* From now on the producer prefers the first `home` bytes, or keeps to them, and leaves gaps. */
void test_ring_shape(test_ring_t *ring, uint32_t home, bool may_overflow, uint8_t gap);
bool test_ring_is_untouched(const test_ring_t *ring, uint32_t from);

/* Each returns false if the ring is full, or empty. */
bool test_ring_put(test_ring_t *ring, uint8_t id, const uint8_t *data, uint32_t length);
bool test_ring_take(test_ring_t *ring, uint8_t *id, uint8_t *data, uint32_t *length);
