/*
 * One thread of a test at one end. It has three areas of memory:
 *
 *     signals  a word for each slot, which the peer's puts raise
 *     out      what it sends or puts, what the peer gets, and the results of its atomics
 *     in       what it receives or gets, what the peer puts, and the words of the peer's atomics
 *
 * They lie in two regions, each with its own type of memory. The send region is the area that it
 * starts operations with: `out`, or `in` for a get. The receive region has the other two.
 *
 * A test is a number of rounds, in which operation i uses the bytes at i * stride of both. Usually
 * the stride is 0 and one round does it all. With -V each operation has a slot of its own, filled
 * before the round and checked after it, so the loop that is checked is the loop that is measured.
 */
#pragma once

#include <tools/perftest/fail.h>
#include <tools/perftest/gpu.h>
#include <tools/perftest/link.h>
#include <tools/perftest/meter.h>

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>

/* What atomics add or store. Its low byte is 1, so that byte of a word counts the additions. */
#define PERF_OPERAND 0x0706050403020101ul

typedef struct perf_run perf_run_t;

/* What each API provides. */
typedef struct {
    size_t run_size;               /* of its own struct, which begins with the perf_run_t */
    bool (*open)(perf_run_t *run); /* false, with nothing to close, if either end refuses */
    void (*round)(perf_run_t *run, uint64_t count);
    unsigned (*progress)(perf_run_t *run);
    void (*close)(perf_run_t *run);
} perf_driver_t;

extern const perf_driver_t perf_uct_driver;
extern const perf_driver_t perf_ucp_driver;

/* A row of slots, each of which holds one payload. */
typedef struct {
    char *base;
    size_t size;
    perf_gpu_h gpu; /* NULL in host memory */
    char *image;    /* where the CPU fills and checks it: `base`, or a copy of GPU memory */
    bool is_split;  /* a payload is a list of pieces, which may have gaps between them */
    size_t span;    /* from a payload's first byte to beyond its last */
} perf_area_t;

struct perf_run {
    perf_params_t params;
    const perf_driver_t *driver;
    perf_role_t role;
    bool is_source; /* its `out` has slots; if not, the only messages that it sends are receipts */
    bool is_sink;   /* the same for `in` */
    bool closing;   /* the peer may go, so its loss is no error */

    perf_area_t signals;
    perf_area_t out;
    perf_area_t in;
    size_t send_region_size;
    size_t receive_region_size;
    perf_gpu_h gpu; /* NULL if both regions are host memory */
    size_t slots;
    size_t stride;
    uint64_t remote; /* the peer's area that our operations target */
    uint64_t remote_signals;
    size_t send_length;
    size_t receive_length;

    uint64_t first;    /* the number of this round's first operation */
    uint64_t received; /* messages in this round */
    unsigned idle_polls;
    perf_meter_t meter;

    unsigned thread;
    pthread_t pthread;
    perf_run_t *leader; /* thread 0, which alone uses the link */
    /* Only the leader's is used. At a barrier each thread adds 1, and then the leader 1 more. */
    atomic_ulong arrivals;
    uint64_t barrier_count; /* `arrivals` at the end of the previous barrier */
    const perf_report_t *report;
    char lanes[256];
};

/* Runs a test to its end, or else fills in params->refusal. `report` is NULL at the server. */
void perf_run(perf_params_t *params, perf_role_t role, const perf_report_t *report);

/*
 * For a driver: returns whether both ends can run the test. If only the peer cannot, copies its
 * refusal.
 */
bool perf_run_agree(perf_run_t *run);

/* For a driver: places the areas in their regions, and learns where the peer's are. */
void perf_run_set_memory(perf_run_t *run, char *send_region, char *receive_region);

/* Makes progress until the peer has got here too. The server leaves first. Main thread only. */
void perf_run_barrier(perf_run_t *run);

/* The first and last steps of a round, and the check of what has come into one slot. */
void perf_payload_prepare(const perf_run_t *run, uint64_t count);
void perf_payload_check(const perf_run_t *run, uint64_t count);
void perf_payload_check_slot(const perf_run_t *run, uint64_t index);

/* Copies a whole message into a slot of `in`. */
void perf_payload_store(const perf_run_t *run, char *slot, const char *data);

UCS_INLINE void perf_area_write(const perf_area_t *area, char *dest, const void *data,
                                size_t length)
{
    if (ucs_likely(area->gpu == NULL)) {
        memcpy(dest, data, length);
    } else {
        perf_gpu_copy(area->gpu, dest, data, length);
    }
}

/* Brings a part of the image up to date, and returns it. */
UCS_INLINE const void *perf_area_read(const perf_area_t *area, size_t offset, size_t length)
{
    if (ucs_unlikely(area->gpu != NULL)) {
        perf_gpu_copy(area->gpu, area->image + offset, area->base + offset, length);
    }
    return area->image + offset;
}

UCS_INLINE size_t perf_run_slot(const perf_run_t *run, size_t offset)
{
    return offset != 0 ? offset / run->stride : 0;
}

/* The last byte of a payload: never 0, and never that of the previous one. */
UCS_INLINE uint8_t perf_payload_marker(uint64_t index)
{
    return index | 0x80;
}

UCS_INLINE void perf_run_count_message(perf_run_t *run, size_t length)
{
    if (ucs_unlikely(length != run->receive_length)) {
        perf_fail("a message has %zu bytes instead of %zu", length, run->receive_length);
    }
    run->received++;
}

/* Follows each poll. After a long wait it yields, since the peer may be waiting for this CPU. */
UCS_INLINE void perf_run_polled(perf_run_t *run, unsigned events)
{
    if (events != 0) {
        run->idle_polls = 0;
    } else if (ucs_unlikely(++run->idle_polls % 4096 == 0)) {
        sched_yield();
    }
}
