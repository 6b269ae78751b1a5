/*
 * Counts and times the iterations of a loop. Reading the clock costs as much as a fast operation,
 * so of such operations only one in 37 is timed for the percentile; averages cover them all.
 */
#ifndef TOOLS_PERFTEST_METER_H
#define TOOLS_PERFTEST_METER_H

#include <tools/perftest/report.h>

#include <ucs/time/time.h>

#define PERF_METER_SAMPLES 2048

typedef struct {
    uint64_t iterations;
    ucs_time_t elapsed_ns;
} perf_span_t;

typedef struct {
    unsigned countdown; /* iterations until the clock is read */
    unsigned period;    /* where the countdown began */
    ucs_time_t read_ns; /* the latest reading */
    ucs_time_t read_cost_ns;
    perf_span_t total;    /* as of that reading */
    perf_span_t reported; /* as of the latest row */

    const perf_report_t *report; /* NULL if nobody is told */
    unsigned messages_per_iteration;
    size_t message_size;

    uint64_t sample_count;
    ucs_time_t samples_ns[PERF_METER_SAMPLES]; /* a ring of the latest */
} perf_meter_t;

/* Leaves it stopped, at zero. */
void perf_meter_init(perf_meter_t *meter, const perf_report_t *report,
                     unsigned messages_per_iteration, size_t message_size);

/* Time counts only between these two, which may be repeated. */
void perf_meter_start(perf_meter_t *meter);
void perf_meter_stop(perf_meter_t *meter);

void perf_meter_sample(perf_meter_t *meter);

/* Ends an iteration, and prints a row about once a second. */
UCS_INLINE void perf_meter_tick(perf_meter_t *meter)
{
    if (ucs_unlikely(--meter->countdown == 0)) {
        perf_meter_sample(meter);
    }
}

void perf_meter_report(perf_meter_t *meter, bool is_final);

#endif
