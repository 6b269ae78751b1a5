/* The inside of shm, for tests in C++, which cannot include its headers. */
#pragma once

#include <uct/api/uct.h>
#include <uct/shm/shm_tuning.h>

#include <stdbool.h>

/* How an endpoint that has sent is using its ring. */
typedef struct {
    uint32_t home_bytes;
    unsigned gap_lines;
    bool is_far;
} test_shm_shape_t;

test_shm_shape_t test_shm_shape(uct_ep_h ep);

/* A test may change these. All but far_ns must be set before the interface first sends. */
uct_shm_tuning_t *test_shm_tuning(uct_iface_h iface);

int test_shm_socket(uct_iface_h iface);

/* What a faulty producer could write, over its first record, its hello and its slot's link. */
uint64_t *test_shm_first_record(uct_ep_h ep);
uint32_t *test_shm_ring_size(uct_ep_h ep);
void test_shm_link_offer_to_itself(uct_ep_h ep);
