/*
 * libFuzzer's entry points. With FUZZ_SEEDS set, the program only writes seeds into that folder.
 * FUZZ_CPU_SECONDS ends a run.
 */
#include "fuzz.h"

#include <limits.h>
#include <pthread.h>
#include <sanitizer/lsan_interface.h>
#include <signal.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define HANG_SECONDS 60

static const target_t *target;
static _Atomic unsigned seconds_on_input;
static _Atomic bool is_time_up;

void add_seed(const void *bytes, size_t length)
{
    static unsigned count;
    char path[PATH_MAX];

    snprintf(path, sizeof(path), "%s/seed-%u", getenv("FUZZ_SEEDS"), count++);
    FILE *file = fopen(path, "we");
    CHECK(file != NULL && fwrite(bytes, 1, length, file) == length && fclose(file) == 0);
}

/* Formatting a line shows whether its arguments are sound. */
static ucs_log_func_rc_t format_and_drop(const char *file, unsigned line, const char *function,
                                         ucs_log_level_t level,
                                         const ucs_log_component_config_t *component,
                                         const char *format, va_list args)
{
    char text[1024];

    vsnprintf(text, sizeof(text), format, args);
    return UCS_LOG_FUNC_RC_STOP;
}

/* A peer may ask for more memory than there is, which the library must survive. */
const char *__asan_default_options(void)
{
    return "allocator_may_return_null=1:max_allocation_size_mb=64:quarantine_size_mb=32:"
           "malloc_context_size=8:handle_abort=1";
}

const char *__ubsan_default_options(void)
{
    return "print_stacktrace=1";
}

/* libFuzzer's own limits go by the wall clock, and so count the time that a process is stopped. */
static void *keep_time(void *unused)
{
    const long limit_s = strtol(getenv("FUZZ_CPU_SECONDS") ?: "0", NULL, 10);

    while (++seconds_on_input <= HANG_SECONDS) {
        sleep(1);
        is_time_up = limit_s > 0 && clock() / CLOCKS_PER_SEC >= limit_s;
    }
    fprintf(stderr, "an input has run for %d seconds\n", HANG_SECONDS);
    tgkill(getpid(), getpid(), SIGABRT); /* so that the report shows where */
    return NULL;
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    static const target_t *const targets[] = {&address_target, &key_target, &tcp_target,
                                              &shm_target,     &rc_target,  &config_target};
    const char *name = getenv("FUZZ_TARGET") ?: "";

    for (size_t i = 0; i < ucs_array_size(targets); i++) {
        target = strcmp(name, targets[i]->name) == 0 ? targets[i] : target;
    }
    if (target == NULL) {
        ucs_log_fatal_error("FUZZ_TARGET='%s' is not a target", name);
    }
    if (getenv("UCX_LOG_LEVEL") == NULL) {
        ucs_global_opts.log_component.log_level = UCS_LOG_LEVEL_INFO;
        ucs_log_push_handler(format_and_drop);
    }
    if (getenv("FUZZ_SEEDS") != NULL) {
        target->generate();
        exit(EXIT_SUCCESS);
    }
    CHECK(pthread_create(&(pthread_t){0}, NULL, keep_time, NULL) == 0);
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t length, size_t max, unsigned seed)
{
    return target->mutate != NULL ? target->mutate(bytes, length, max, seed)
                                  : LLVMFuzzerMutate(bytes, length, max);
}

/* LLVMFuzzerMutate() has a crossing of its own. */
size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t first_length, const uint8_t *second,
                                 size_t second_length, uint8_t *bytes, size_t max, unsigned seed)
{
    return target->cross != NULL ? target->cross((input_t){first, first_length},
                                                 (input_t){second, second_length}, bytes, max, seed)
                                 : 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    seconds_on_input = 0;
    target->run((input_t){bytes, length});
    if (is_time_up) {
        __lsan_do_leak_check(); /* libFuzzer leaves without one */
        raise(SIGUSR1);
    }
    return 0;
}
