/* One test, checked and with its defaults filled in. */
#pragma once

#include <tools/perftest/options.h>

#include <ucp/api/ucp.h>

#define PERF_MAX_THREADS 256
#define PERF_REFUSAL_MAX 400

/* Each API's default is its first. */
typedef enum {
    PERF_SHORT,
    PERF_SHORT_IOV,
    PERF_BCOPY,
    PERF_ZCOPY,
    PERF_CONTIG,
    PERF_IOV,
    PERF_SGL
} perf_layout_t;

extern const char *const perf_layout_names[];

typedef struct {
    const perf_test_t *test;
    size_t size;    /* of all the pieces */
    size_t *pieces; /* their sizes, for the owner to free */
    size_t piece_count;
    size_t piece_stride; /* 0 if each follows the one before it */
    perf_layout_t layout;
    size_t header_size;
    uint64_t iterations;
    uint64_t warmup_iterations;
    unsigned window;
    unsigned threads;
    double rank; /* of the percentile */
    bool verify;
    bool map_on_demand;
    bool passive;
    bool quiet;
    bool binds_threads;

    /* UCT */
    const char *transport;
    const char *device;
    unsigned credit_window;
    ucs_async_mode_t async_mode;

    /* UCP */
    perf_layout_t receive_layout;
    ucs_memory_type_t send_memory;    /* of the buffer that an operation is started with */
    ucs_memory_type_t receive_memory; /* of the one at its target, which for a get is read */
    ucs_thread_mode_t thread_mode;
    ucp_err_handling_mode_t error_mode;
    bool wakeup;
    bool sleep;
    bool wildcard;
    bool probe;
    bool read_in_place;
    bool copy_am;
    bool pass_memh;

    /* Why the test cannot run although each option is valid, or "". A batch skips such a test. */
    char refusal[PERF_REFUSAL_MAX];
} perf_params_t;

/* An option that is wrong in itself ends the program. */
void perf_params_resolve(const perf_options_t *given, perf_params_t *params);

/* Records why the test cannot run. Only the first reason is kept. */
void perf_params_refuse(perf_params_t *params, const char *format, ...) UCS_F_PRINTF(2, 3);

/* The size in the first `length` characters of `text`, which is part of that option's value. */
size_t perf_params_size(const perf_options_t *options, char letter, const char *text,
                        size_t length);

double perf_params_rank(const perf_options_t *options);

/* From the start of a piece to that of the next. */
UCS_INLINE size_t perf_piece_step(const perf_params_t *params, size_t index)
{
    return params->piece_stride ?: params->pieces[index];
}
