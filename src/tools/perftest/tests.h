/* What ucx_perftest can measure. A test is an API, an operation and a pattern. */
#pragma once

#include <ucs/sys/compiler.h>

typedef enum {
    PERF_UCT,
    PERF_UCP,
    PERF_API_COUNT
} perf_api_t;

typedef enum {
    PERF_TAG,
    PERF_TAG_SYNC,
    PERF_STREAM,
    PERF_AM,
    PERF_PUT,
    PERF_PUT_SIGNAL,
    PERF_GET,
    PERF_ADD,
    PERF_FADD,
    PERF_SWAP,
    PERF_CSWAP
} perf_op_t;

typedef enum {
    PERF_PING_PONG, /* each side waits for the other; the time of one direction is reported */
    PERF_FLOOD,     /* the client keeps a window of operations under way */
    PERF_FETCH      /* the same, but each one brings an answer, so its time is called latency */
} perf_pattern_t;

typedef struct {
    const char *name;
    perf_api_t api;
    perf_op_t op;
    perf_pattern_t pattern;
    unsigned window; /* the default of -O */
    const char *title;
    const char *layout; /* the default of -D, if it has its own */
} perf_test_t;

/* Ends with a NULL name. */
extern const perf_test_t perf_tests[];

/* Whether the target's program is told of each operation. */
UCS_INLINE bool perf_op_is_message(perf_op_t op)
{
    return op <= PERF_AM;
}

UCS_INLINE bool perf_op_is_put(perf_op_t op)
{
    return op == PERF_PUT || op == PERF_PUT_SIGNAL;
}

UCS_INLINE bool perf_op_is_atomic(perf_op_t op)
{
    return op >= PERF_ADD;
}
