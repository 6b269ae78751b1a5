/*
 * Where a producer puts its next records in a ring that is much larger than it usually needs.
 *
 * The first part of the ring is the "home". At the end of the home the producer normally jumps to
 * the start of the next lap. The rest of the ring is the "overflow", which the producer enters only
 * if the consumer has fallen behind. Until then the overflow needs no pages.
 *
 *     0                               home                                         size
 *     | this lap |  | unread, last lap |  overflow ...                               |
 *          position  tail              last_lap_bytes
 *
 * If the producer catches up with the unread records of the last lap, it can jump over them. So it
 * can fill nearly all of the ring, wherever the consumer has stopped.
 */
#pragma once

#include <uct/ring/ring.h>

/* The producer's private state. */
typedef struct {
    uint32_t home_bytes;     /* enough for three of the largest records; it may grow */
    uint32_t last_lap_bytes; /* the offset behind the jump that ended the last lap */
} uct_ring_laps_t;

/* A stretch of free bytes. One more line is free behind it, so that a jump always fits. */
typedef struct {
    uint32_t position;
    uint32_t bytes; /* 0 if the record that was asked for does not fit */
} uct_ring_space_t;

static inline bool uct_ring_in_same_lap(const uct_ring_t *ring, uint32_t a, uint32_t b)
{
    return (a ^ b) <= ring->mask;
}

static inline uint32_t uct_ring_next_lap(const uct_ring_t *ring)
{
    return (ring->position | ring->mask) + 1;
}

/*
 * Returns the space from a position up to the offset `end` of its lap, if `need` bytes fit there.
 */
static inline uct_ring_space_t uct_ring_space_up_to(const uct_ring_t *ring, uint32_t position,
                                                    uint32_t end, uint32_t need)
{
    uint32_t taken = (position & ring->mask) + UCT_RING_ALIGN;

    return (uct_ring_space_t){position, taken + need <= end ? end - taken : 0};
}

/* Returns the offset at which the free space in front of the producer ends. */
static inline uint32_t uct_ring_free_end(const uct_ring_t *ring, const uct_ring_laps_t *laps,
                                         uint32_t tail)
{
    bool has_unread_in_front = !uct_ring_in_same_lap(ring, ring->position, tail) &&
                               (ring->position & ring->mask) < laps->last_lap_bytes;

    return has_unread_in_front ? tail & ring->mask : ring->mask + 1;
}

/*
 * Finds space in the home. A producer in the overflow goes back to the home once no more than the
 * home's size is unread.
 */
static inline uct_ring_space_t uct_ring_space_at_home(const uct_ring_t *ring,
                                                      const uct_ring_laps_t *laps, uint32_t tail,
                                                      uint32_t need)
{
    uint32_t end = ucs_min(uct_ring_free_end(ring, laps, tail), laps->home_bytes);
    uct_ring_space_t space = uct_ring_space_up_to(ring, ring->position, end, need);

    if (space.bytes == 0 && uct_ring_in_same_lap(ring, ring->position, tail) &&
        ring->position - tail <= laps->home_bytes) {
        end = ucs_min(tail & ring->mask, laps->home_bytes);
        space = uct_ring_space_up_to(ring, uct_ring_next_lap(ring), end, need);
    }
    return space;
}

/* Finds space anywhere: straight ahead, behind the records of the last lap, or in the next lap. */
static inline uct_ring_space_t uct_ring_space_anywhere(const uct_ring_t *ring,
                                                       const uct_ring_laps_t *laps, uint32_t tail,
                                                       uint32_t need)
{
    uint32_t size = ring->mask + 1, end = uct_ring_free_end(ring, laps, tail);
    uct_ring_space_t space = uct_ring_space_up_to(ring, ring->position, end, need);

    if (space.bytes == 0 && end < size && laps->last_lap_bytes < size) {
        uint32_t target = (ring->position & ~ring->mask) + laps->last_lap_bytes;
        space = uct_ring_space_up_to(ring, target, size, need);
    } else if (space.bytes == 0 && uct_ring_in_same_lap(ring, ring->position, tail)) {
        space = uct_ring_space_up_to(ring, uct_ring_next_lap(ring), tail & ring->mask, need);
    }
    return space;
}

/* Moves the producer to the space, and sets its limit. Returns whether that took a jump. */
static inline bool uct_ring_enter_space(uct_ring_t *ring, uct_ring_laps_t *laps,
                                        uct_ring_space_t space)
{
    bool must_jump = space.position != ring->position;

    if (!uct_ring_in_same_lap(ring, ring->position, space.position)) {
        laps->last_lap_bytes = (ring->position & ring->mask) + UCT_RING_ALIGN;
    }
    if (must_jump) {
        uct_ring_jump(ring, space.position);
    }
    ring->limit = space.position + space.bytes;
    return must_jump;
}
