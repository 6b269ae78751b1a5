/*
 * Ends the program. Nothing is unwound: the caller may be the link's thread, or a callback deep in
 * the library, and the kernel frees all of a test's resources.
 */
#include <tools/perftest/fail.h>

#include <tools/perftest/link.h>
#include <tools/perftest/report.h>

#include <ucs/debug/log_def.h>

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PERF_GRACE_USEC 200000
#define PERF_LINE_MAX   1024

static const char *perf_origin;
static bool perf_is_quiet;

/* The library's latest error line, which says more than a status does. "" if there is none. */
static char perf_captured_error[PERF_LINE_MAX];
static pthread_mutex_t perf_captured_lock = PTHREAD_MUTEX_INITIALIZER;

void perf_fail_quietly(void)
{
    perf_is_quiet = true;
}

void perf_note(const char *format, ...)
{
    char line[PERF_LINE_MAX];
    va_list args;

    va_start(args, format);
    vsnprintf(line, sizeof(line), format, args);
    va_end(args);

    /* Some of the text may come from the peer. */
    for (char *c = line; *c != '\0'; c++) {
        if ((unsigned char)*c < ' ') {
            *c = '?';
        }
    }
    perf_report_erase_progress();
    if (!perf_is_quiet) {
        fprintf(stderr, "ucx_perftest: %s\n", line);
    }
}

static void perf_print_captured_error(void)
{
    if (perf_captured_error[0] != '\0') {
        perf_note("UCX ERROR %s", perf_captured_error);
        perf_captured_error[0] = '\0';
    }
}

static ucs_log_func_rc_t perf_capture_error(const char *file, unsigned line, const char *function,
                                            ucs_log_level_t level,
                                            const ucs_log_component_config_t *component,
                                            const char *format, va_list args)
{
    if (level != UCS_LOG_LEVEL_ERROR) {
        return UCS_LOG_FUNC_RC_CONTINUE;
    }
    pthread_mutex_lock(&perf_captured_lock);
    perf_print_captured_error();
    vsnprintf(perf_captured_error, sizeof(perf_captured_error), format, args);
    pthread_mutex_unlock(&perf_captured_lock);
    return UCS_LOG_FUNC_RC_STOP;
}

void perf_fail_capture_errors(void)
{
    ucs_log_push_handler(perf_capture_error);
}

void perf_fail_release_errors(void)
{
    ucs_log_pop_handler();
    pthread_mutex_lock(&perf_captured_lock);
    perf_print_captured_error();
    pthread_mutex_unlock(&perf_captured_lock);
}

void perf_fail_set_origin(const char *origin)
{
    perf_origin = origin;
}

void perf_fail(const char *format, ...)
{
    static pthread_mutex_t exit_lock = PTHREAD_MUTEX_INITIALIZER;
    char line[PERF_LINE_MAX];
    int length = 0;
    va_list args;

    pthread_mutex_lock(&exit_lock);
    if (perf_origin != NULL) {
        length = sprintf(line, "%.200s: ", perf_origin);
    }
    va_start(args, format);
    vsnprintf(line + length, sizeof(line) - length, format, args);
    va_end(args);

    pthread_mutex_lock(&perf_captured_lock);
    length = strlen(line);
    if (perf_captured_error[0] != '\0') {
        snprintf(line + length, sizeof(line) - length, " (%.700s)", perf_captured_error);
    }
    perf_note("%s", line);
    perf_link_send_failure(line);
    _exit(EXIT_FAILURE);
}

void perf_fail_status(ucs_status_t status, const char *action)
{
    /* If the peer has failed, that is the real cause. Give the link's thread time to report it. */
    usleep(PERF_GRACE_USEC);
    perf_fail("cannot %s: %s", action, ucs_status_string(status));
}
