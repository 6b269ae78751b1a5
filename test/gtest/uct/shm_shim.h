/* The inside of shm, for tests in C++, which cannot include its headers. */
#pragma once

#include <uct/api/uct.h>

#include <stdbool.h>

/* How an endpoint that has sent is using its ring. */
typedef struct {
    uint32_t home_bytes;
    unsigned gap_lines;
    bool is_far;
} test_shm_shape_t;

test_shm_shape_t test_shm_shape(uct_ep_h ep);

/* Has every measurement of the distance to a consumer give this answer. */
void test_shm_fix_distance(uct_iface_h iface, bool is_far);

int test_shm_socket(uct_iface_h iface);

/* What a faulty producer could write, over its first record, its hello and its slot's link. */
uint64_t *test_shm_first_record(uct_ep_h ep);
uint32_t *test_shm_ring_size(uct_ep_h ep);
void test_shm_link_offer_to_itself(uct_ep_h ep);
