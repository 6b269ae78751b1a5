/*
 * One test at one end. Each end has two areas of memory:
 *
 *     out   what it sends or puts, what the peer gets, and the results of its atomics
 *     in    what it receives or gets, what the peer puts, and the words of the peer's atomics
 *
 * A test is a number of rounds, in which operation i uses the bytes at i * stride of both. Usually
 * the stride is 0 and one round does it all. With -V each operation has a slot of its own, filled
 * before the round and checked after it, so the loop that is checked is the loop that is measured.
 */
#ifndef TOOLS_PERFTEST_RUN_H
#define TOOLS_PERFTEST_RUN_H

#include <tools/perftest/fail.h>
#include <tools/perftest/link.h>
#include <tools/perftest/meter.h>

#include <sched.h>

/* What atomics add or store. Its low byte is 1, so that byte of a word counts the additions. */
#define PERF_OPERAND 0x0706050403020101ul

typedef struct perf_run perf_run_t;

/* What each API provides. */
typedef struct {
    size_t run_size; /* of its own struct, which begins with the perf_run_t */
    void (*open)(perf_run_t *run);
    void (*round)(perf_run_t *run, uint64_t count);
    unsigned (*progress)(perf_run_t *run);
    void (*close)(perf_run_t *run);
} perf_driver_t;

extern const perf_driver_t perf_uct_driver;
extern const perf_driver_t perf_ucp_driver;

struct perf_run {
    perf_params_t params;
    const perf_driver_t *driver;
    perf_role_t role;
    bool is_source; /* its `out` has slots; if not, the only messages that it sends are receipts */
    bool is_sink;   /* the same for `in` */
    bool closing;   /* the peer may go, so its loss is no error */

    char *out;
    char *in;
    size_t out_size;
    size_t in_size;
    size_t stride;
    uint64_t remote; /* the peer's area that our operations aim at */
    size_t send_length;
    size_t receive_length;

    uint64_t received; /* messages in this round */
    unsigned idle_polls;
    perf_meter_t meter;
};

/* Runs a test to its end. `report` is NULL at the server. */
void perf_run(const perf_params_t *params, perf_role_t role, const perf_report_t *report);

/* For a driver: takes out_size + in_size bytes as the areas, and learns where the peer's are. */
void perf_run_set_memory(perf_run_t *run, void *memory);

/* Makes progress until the peer has got here too. The server leaves first. */
void perf_run_barrier(perf_run_t *run);

/* The first and last steps of a round whose operations are numbered from `first`. */
void perf_payload_prepare(const perf_run_t *run, uint64_t first, uint64_t count);
void perf_payload_check(const perf_run_t *run, uint64_t first, uint64_t count);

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

#endif
