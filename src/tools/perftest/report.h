/* What ucx_perftest prints about a test, in the forms that scripts written for UCX read. */
#pragma once

#include <tools/perftest/batch.h>

typedef struct {
    bool csv;
    FILE *json; /* NULL without --json */
    bool final_only;
    bool group_digits;
    bool is_sweep;    /* rows begin with the size */
    bool is_extended; /* final rows go on after UCX's columns */
    bool shows_progress;
    double rank;           /* of the percentile, for the header */
    const perf_job_t *job; /* the present one */
} perf_report_t;

typedef struct {
    bool is_final;
    unsigned thread;
    uint64_t iterations; /* of one thread */
    double percentile_usec;
    double recent_rate; /* messages a second, since the previous row */
    double overall_rate;

    /* In a final row. */
    double median_usec;
    double p99_usec;
    double max_usec;
    const char *lanes;
} perf_row_t;

void perf_report_init(perf_report_t *report, const perf_options_t *options, const perf_job_t *jobs);

/*
 * Prints a box that describes the test. `closed` adds its bottom edge, for when no header follows.
 */
void perf_report_describe(const perf_params_t *params, bool closed);

void perf_report_header(const perf_report_t *report, const perf_options_t *options);

/* Begins the rows of one test. */
void perf_report_begin(perf_report_t *report, const perf_job_t *job);

/* From any thread. */
void perf_report_row(const perf_report_t *report, const perf_row_t *row);

/* Rewrites the terminal's last line. Whoever prints next erases it first. */
void perf_report_progress(const perf_report_t *report, bool is_warmup, uint64_t done,
                          double seconds);
void perf_report_erase_progress(void);
