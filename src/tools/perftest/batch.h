/*
 * Batch files and sweeps. Each line of a file is a name and options; with several files, every
 * combination runs. A sweep is like one more file, with a line for each size.
 */
#pragma once

#include <tools/perftest/params.h>

typedef struct perf_job {
    struct perf_job *next;
    char *name; /* "" without batch files */
    bool is_swept;
    char size_text[24]; /* in a sweep, the options point to these */
    char count_text[24];
    perf_options_t options;
    perf_params_t params;
} perf_job_t;

/*
 * All the tests that the options ask for, in order, and at least one. Each has been checked, so
 * that a mistake in the last line shows before the first is run. They last as long as the program.
 */
perf_job_t *perf_batch_expand(const perf_options_t *options, char name_separator);
