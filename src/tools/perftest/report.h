/* What ucx_perftest prints about a test, in the forms that scripts written for UCX read. */
#ifndef TOOLS_PERFTEST_REPORT_H
#define TOOLS_PERFTEST_REPORT_H

#include <tools/perftest/options.h>

typedef struct {
    bool csv;
    bool final_only;
    bool group_digits;
    double rank;      /* of the percentile */
    const char *name; /* of the present test in a batch, or "" */
} perf_report_t;

typedef struct {
    bool is_final;
    uint64_t iterations;
    size_t message_size;
    double percentile_ns;
    double recent_rate; /* messages a second, since the previous row */
    double overall_rate;
} perf_row_t;

void perf_report_init(perf_report_t *report, const perf_options_t *options);

/* A box that says what the test is. A header that follows closes it, or else `closed` does. */
void perf_report_describe(const perf_params_t *params, bool closed);

/* `test` is NULL for a batch. */
void perf_report_header(const perf_report_t *report, const perf_options_t *options,
                        const perf_test_t *test);

/* Begins the rows of one test of a batch. `name` must outlive them. */
void perf_report_begin(perf_report_t *report, const char *name);

void perf_report_row(const perf_report_t *report, const perf_row_t *row);

#endif
