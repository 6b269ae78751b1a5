/*
 * How ucx_perftest fails: it prints one line, sends that line to the peer, and exits with status 1.
 */
#pragma once

#include <ucs/sys/compiler.h>
#include <ucs/type/status.h>

#define PERF_FAILS __attribute__((noreturn, cold))

/* Any thread may call this. Only the first caller's line is printed. */
PERF_FAILS void perf_fail(const char *format, ...) UCS_F_PRINTF(1, 2);

/* The same for a status from the library, as "cannot ACTION: STATUS". */
PERF_FAILS void perf_fail_status(ucs_status_t status, const char *action);

/* A line on standard error about something that does not end the program. */
void perf_note(const char *format, ...) UCS_F_PRINTF(1, 2);

/* From now on a failure shows only in the exit status, and at the peer. */
void perf_fail_quietly(void);

/*
 * Between these two calls, the library's latest error is held back, to be added to our failure
 * line. If there is no failure, it is printed as a note.
 */
void perf_fail_capture_errors(void);
void perf_fail_release_errors(void);

/* Names the line of a batch file that failures are about, until it is called with NULL. */
void perf_fail_set_origin(const char *origin);

UCS_INLINE void perf_check(ucs_status_t status, const char *action)
{
    if (ucs_unlikely(status != UCS_OK)) {
        perf_fail_status(status, action);
    }
}

UCS_INLINE void *perf_allocated(void *pointer)
{
    if (pointer == NULL) {
        perf_fail("out of memory");
    }
    return pointer;
}
