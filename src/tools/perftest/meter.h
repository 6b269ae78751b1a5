/*
 * Counts and times the iterations of a loop. Reading the clock costs as much as a fast operation,
 * so of such operations only one in 37 is timed for percentiles; averages cover them all.
 */
#pragma once

#include <tools/perftest/report.h>

#include <ucs/time/time.h>

/* A histogram with 2^PERF_METER_STEP_BITS buckets for each doubling of the time, up to 2^40 ns. */
#define PERF_METER_STEP_BITS 8
#define PERF_METER_BUCKETS   ((41 - PERF_METER_STEP_BITS) << PERF_METER_STEP_BITS)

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
    ucs_time_t shown_ns;  /* total.elapsed_ns as of the latest progress line */

    const perf_report_t *report; /* NULL if no results are printed */
    unsigned thread;
    unsigned messages_per_iteration;
    bool is_warmup;

    ucs_time_t max_ns;
    uint64_t sample_count;
    uint64_t buckets[PERF_METER_BUCKETS];
} perf_meter_t;

/* The new meter is stopped, and reads zero. */
void perf_meter_init(perf_meter_t *meter, const perf_report_t *report, unsigned thread,
                     unsigned messages_per_iteration, bool is_warmup);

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

/* The final row of all threads. The first meter takes over the samples of the others. */
void perf_meter_report(perf_meter_t *const *meters, unsigned count, const char *lanes);
