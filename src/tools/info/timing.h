/*
 * Times messages between two processes that are bound to CPUs of this host, under one forced
 * protocol at a time.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef enum {
    TIMING_RING, /* eagerly through shm */
    TIMING_GET,  /* these three are a rendezvous by cma */
    TIMING_PUT,
    TIMING_BOTH,
    TIMING_TCP,     /* eagerly over loopback */
    TIMING_RNDV_AM, /* a rendezvous through shm, timed only at the first size */
    TIMING_PROTOCOLS
} timing_protocol_t;

#define TIMING_SIZES 23

/*
 * Powers of two, with extra sizes where the curve bends: where a message outgrows one cache line of
 * the ring, and where the buffers outgrow the last-level cache.
 */
static inline size_t timing_size(unsigned index)
{
    enum {
        K = 1024,
        M = K * K
    };
    static const int sizes[TIMING_SIZES] = {
        8,      48,      64,      128,     256, 512,   K,     2 * K, 4 * K, 8 * K, 16 * K, 32 * K,
        64 * K, 128 * K, 256 * K, 512 * K, M,   2 * M, 3 * M, 4 * M, 6 * M, 8 * M, 16 * M};

    return sizes[index];
}

/* Seconds for one message. */
typedef struct {
    double ping_pong[TIMING_PROTOCOLS][TIMING_SIZES];
    double stream;      /* of 8 bytes through the ring */
    bool was_disturbed; /* other work had the CPU for much of the time */
} timing_t;

/* Takes a few seconds. */
timing_t timing_measure(const int cpus[2]);

/* Sorts the values. */
double timing_median(double *values, size_t count);
