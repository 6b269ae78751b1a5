/*
 * Options stay text, indexed by their letter, until a test is about to run. So a batch line
 * overrides the command line by assignment, and the server checks what the client sends with the
 * code that checks a command line. Whatever is wrong ends the program through perf_fail().
 */
#ifndef TOOLS_PERFTEST_OPTIONS_H
#define TOOLS_PERFTEST_OPTIONS_H

#include <tools/perftest/tests.h>

#include <ucs/type/thread_mode.h>

#define PERF_LETTERS     128
#define PERF_MAX_BATCHES 8

typedef struct {
    const char *text[PERF_LETTERS]; /* NULL if not given, and "" for a flag */
    const char *batches[PERF_MAX_BATCHES];
    unsigned batch_count;
    const char *host;
} perf_options_t;

typedef enum {
    PERF_SHORT,
    PERF_BCOPY,
    PERF_ZCOPY
} perf_layout_t;

extern const char *const perf_layout_names[];

/* One test, checked and with its defaults filled in. */
typedef struct {
    const perf_test_t *test;
    size_t size;
    size_t header_size;
    uint64_t iterations;
    uint64_t warmup_iterations;
    unsigned window;
    bool verify;
    bool map_on_demand;

    /* UCT */
    const char *transport;
    const char *device;
    perf_layout_t layout;
    unsigned credit_window;

    /* UCP */
    ucs_thread_mode_t thread_mode;
    bool wakeup;
    bool sleep;
    bool handle_errors;
    bool wildcard;
    bool probe;
    bool copy_am;
    bool pass_memh;
} perf_params_t;

/* Adds argv[1...] to the options, which keep pointers to the words. */
void perf_options_parse(perf_options_t *options, int argc, char **argv);

/* The same for a line of a batch file, which may only describe a test. */
void perf_options_parse_test(perf_options_t *options, int argc, char **argv);

/* Writes the options that describe the test, for the caller to free. */
char *perf_options_pack(const perf_options_t *options, size_t *length);

/* Takes such bytes, which are followed by a NUL, and keeps pointers to them. */
void perf_options_unpack(perf_options_t *options, const char *packed, size_t length);

uint64_t perf_options_number(const perf_options_t *options, char letter, uint64_t min, uint64_t max,
                             uint64_t fallback);

void perf_options_resolve(const perf_options_t *options, perf_params_t *params);

void perf_options_print_help(void);

#endif
