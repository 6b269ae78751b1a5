/* Times messages between two pinned processes on this host, under one forced protocol at a time. */
#ifndef TOOLS_INFO_TIMING_H
#define TOOLS_INFO_TIMING_H

#include <stdbool.h>
#include <stddef.h>

typedef enum {
    TIMING_RING, /* eagerly through shm */
    TIMING_GET,  /* these three are a rendezvous by cma */
    TIMING_PUT,
    TIMING_BOTH,
    TIMING_TCP,       /* eagerly over loopback */
    TIMING_HANDSHAKE, /* a rendezvous through shm, at the first size alone */
    TIMING_WAYS
} timing_way_t;

#define TIMING_SIZES 20

/* 8 bytes, and then each power of two from 64 to 16M. */
static inline size_t timing_size(unsigned index)
{
    return index == 0 ? 8 : 32UL << index;
}

/* Seconds for one message. */
typedef struct {
    double ping_pong[TIMING_WAYS][TIMING_SIZES];
    double stream;      /* of 8 bytes through the ring */
    bool was_disturbed; /* other work had the CPU for much of the time */
} timing_t;

/* Takes a few seconds. */
timing_t timing_measure(const int cpus[2]);

/* Sorts the values. */
double timing_median(double *values, size_t count);

#endif
