/* Monotonic time. Neither clock enters the kernel where it has a vDSO. */
#pragma once

#include <ucs/sys/compiler.h>
#include <ucs/time/time_def.h>

#include <time.h>

#define UCS_NSEC_PER_USEC 1000ul
#define UCS_NSEC_PER_MSEC 1000000ul
#define UCS_NSEC_PER_SEC  1000000000ul

/* An endless time that can still be added to the current time without overflow. */
#define UCS_TIME_INFINITY (1ul << 62)

UCS_INLINE ucs_time_t ucs_time_read_ns(clockid_t clock)
{
    struct timespec now;

    clock_gettime(clock, &now);
    return now.tv_sec * UCS_NSEC_PER_SEC + now.tv_nsec;
}

UCS_INLINE ucs_time_t ucs_time_now_ns(void)
{
    return ucs_time_read_ns(CLOCK_MONOTONIC);
}

/* The same clock as of the last kernel tick: several times cheaper, and up to 10 ms behind. */
UCS_INLINE ucs_time_t ucs_time_coarse_ns(void)
{
    return ucs_time_read_ns(CLOCK_MONOTONIC_COARSE);
}

/* Converts a time setting, which is never negative but may be infinite. */
UCS_INLINE ucs_time_t ucs_time_from_sec(double seconds)
{
    double ns = seconds * UCS_NSEC_PER_SEC;

    return ns < (double)UCS_TIME_INFINITY ? (ucs_time_t)ns : UCS_TIME_INFINITY;
}
