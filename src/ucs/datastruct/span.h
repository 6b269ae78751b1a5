/*
 * Finds the pieces of a piecewise linear function of size. Code that computes the function for one
 * size makes all its comparisons through a span, which then says how far the same line holds.
 */
#pragma once

#include <ucs/datastruct/linear_func.h>

#include <stdbool.h>
#include <stddef.h>

/* No buffer is larger, and doubles still count exactly up to here. */
#define UCS_SPAN_MAX_SIZE (1UL << 52)

/* Each comparison answers for `size`, and lowers `max` until that is true of the whole span. */
typedef struct {
    size_t size;
    size_t max; /* starts as SIZE_MAX */
} ucs_span_t;

static inline bool ucs_span_is_beyond(ucs_span_t *span, size_t limit)
{
    if (span->size <= limit && limit < span->max) {
        span->max = limit;
    }
    return span->size > limit;
}

/* Whether line a is below line b. */
static inline bool ucs_span_is_less(ucs_span_t *span, ucs_linear_func_t a, ucs_linear_func_t b)
{
    if (a.m == b.m) {
        return a.c < b.c;
    }
    double crossing = (b.c - a.c) / (a.m - b.m);
    bool is_beyond =
        crossing < 0 || (crossing < UCS_SPAN_MAX_SIZE && ucs_span_is_beyond(span, crossing));
    return is_beyond == (a.m < b.m);
}

static inline ucs_linear_func_t ucs_line_scale(ucs_linear_func_t line, double factor)
{
    return ucs_linear_func_make(line.c * factor, line.m * factor);
}

static inline void ucs_line_add(ucs_linear_func_t *sum, ucs_linear_func_t line)
{
    *sum = ucs_linear_func_add(*sum, line);
}
