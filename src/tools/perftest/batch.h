/* Batch files. Each line is a name and options; with several files, every combination runs. */
#ifndef TOOLS_PERFTEST_BATCH_H
#define TOOLS_PERFTEST_BATCH_H

#include <tools/perftest/options.h>

typedef struct perf_job {
    struct perf_job *next;
    char *name; /* "" without batch files */
    perf_options_t options;
    perf_params_t params;
} perf_job_t;

/*
 * All the tests that the options ask for, in order, and at least one. Each has been checked, so
 * that a mistake in the last line shows before the first is run. They last as long as the program.
 */
const perf_job_t *perf_batch_expand(const perf_options_t *options, char name_separator);

#endif
