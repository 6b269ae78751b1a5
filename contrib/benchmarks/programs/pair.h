/*
 * Two pinned sides that repeat one pattern, and time it when asked.
 *
 *     PROGRAM PATTERN CPU CPU
 *
 * Each line "BYTES MICROSECONDS" on standard input is answered with one result: `time`, the
 * nanoseconds for each message; `startup`, from opening the medium to the end of the first
 * repetition; `estimate`, if the medium has one; and `share`, the least part of its CPU that a side
 * had. Between lines both sides sleep, so that several pairs can take turns on the same CPUs.
 */
#ifndef BENCH_PAIR_H
#define BENCH_PAIR_H

#include "support.h"

#include <stdint.h>

enum {
    WINDOW_MAX = 64,
    WINDOW_BYTES = 4 << 20
};

typedef struct {
    const char *name;
    unsigned (*initiate)(void); /* returns the number of messages that share the time */
    void (*respond)(void);      /* NULL if the responder only has to be idle */
    void (*check)(void);        /* optional: by the responder, after each timed slice */
    uint64_t needs;             /* for the medium to interpret */
} pattern_t;

/* What carries the messages. Each program defines one, with NULL for the steps that it lacks. */
typedef struct {
    const pattern_t *patterns; /* ended by one without a name */
    void (*open)(void);
    void (*resize)(void); /* the buffers are new */
    void (*idle)(void);   /* while waiting for the other side */
    double (*estimate_ns)(void);
    void (*end_slice)(uint64_t repeat); /* by both sides, outside the time */
    void (*report)(void);               /* prints more of the result */
} medium_t;

typedef struct {
    const pattern_t *pattern;
    unsigned rank; /* 0 initiates */
    size_t size, stride;
    unsigned window; /* the number of buffers, and of messages in a stream */
    uint8_t *buffers[WINDOW_MAX];
    uint8_t sent, received; /* message counts, which are also the stamps */
    uint64_t repeats;       /* of the pattern, in the slices that have ended */
} side_t;

typedef struct pair pair_t;

extern const medium_t medium;
extern const size_t pair_bytes;
extern _Thread_local side_t side;

/* Runs both sides, as processes or, with BENCH_THREADS set, as threads. */
_Noreturn void pair_main(int argc, char **argv);

/* For sides that something else has started: one sets up shared memory, and then both serve. */
pair_t *pair_init(void *memory, int argc, char **argv);
void pair_serve(pair_t *pair, unsigned rank);

/* Gives the other side some bytes, and returns its own, which last until the next swap. */
const void *pair_swap(const void *bytes, size_t length);

static inline void stamp_with(uint8_t *buffer, uint8_t stamp)
{
    buffer[0] = buffer[side.size - 1] = stamp;
}

static inline void expect_stamp(const uint8_t *buffer, uint8_t stamp)
{
    if (buffer[0] != stamp || buffer[side.size - 1] != stamp) {
        errx(1, "a message stamped %u starts with %u and ends with %u", stamp, buffer[0],
             buffer[side.size - 1]);
    }
}

static inline uint8_t *stamp_next(uint8_t *buffer)
{
    stamp_with(buffer, ++side.sent);
    return buffer;
}

static inline void expect_next(const uint8_t *buffer)
{
    expect_stamp(buffer, ++side.received);
}

#endif
