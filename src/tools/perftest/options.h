/*
 * Options stay text, indexed by their letter, until a test is about to run. So a batch line
 * overrides the command line by assignment, and the server checks what the client sends with the
 * code that checks a command line. Whatever is wrong ends the program through perf_fail().
 */
#pragma once

#include <tools/perftest/tests.h>

#define PERF_LETTERS     128
#define PERF_MAX_BATCHES 8

typedef struct {
    const char *text[PERF_LETTERS]; /* NULL if not given, and "" for a flag */
    const char *batches[PERF_MAX_BATCHES];
    unsigned batch_count;
    const char *host;
} perf_options_t;

/* Adds argv[1...] to the options, which keep pointers to the words. */
void perf_options_parse(perf_options_t *options, int argc, char **argv);

/* The same for a line of a batch file, which may only describe a test. */
void perf_options_parse_test(perf_options_t *options, int argc, char **argv);

/* Writes the options that describe the test, for the caller to free. */
char *perf_options_pack(const perf_options_t *options, size_t *length);

/*
 * Reads the result of perf_options_pack(), which must be followed by a NUL, and keeps pointers into
 * it.
 */
void perf_options_unpack(perf_options_t *options, const char *packed, size_t length);

uint64_t perf_options_number(const perf_options_t *options, char letter, uint64_t min, uint64_t max,
                             uint64_t fallback);

/* Removes, with a note, the options that do not apply to this test. UCX ignores them too. */
void perf_options_narrow(perf_options_t *options, const perf_test_t *test);

void perf_options_print_help(void);
