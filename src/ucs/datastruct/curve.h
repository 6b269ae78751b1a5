/*
 * Time as a piecewise linear function of size. It starts at the origin and passes through the
 * points, and its last segment extends to infinity.
 */
#pragma once

#include <ucs/datastruct/linear_func.h>

#include <stddef.h>

#define UCS_CURVE_MAX_POINTS 24

typedef struct {
    size_t size;
    double time;
} ucs_curve_point_t;

/* From one point to the next, both the size and the time rise. */
typedef struct {
    unsigned count;
    ucs_curve_point_t points[UCS_CURVE_MAX_POINTS];
} ucs_curve_t;

/* Returns the index of the segment that covers `size`. The curve must have at least one point. */
static inline unsigned ucs_curve_find(const ucs_curve_t *curve, size_t size)
{
    unsigned index = 0;

    while (index + 1 < curve->count && size > curve->points[index].size) {
        index++;
    }
    return index;
}

/* Returns the line of the segment that ends at point `index`. */
static inline ucs_linear_func_t ucs_curve_line(const ucs_curve_t *curve, unsigned index)
{
    ucs_curve_point_t origin = {0, 0}, to = curve->points[index];
    ucs_curve_point_t from = index > 0 ? curve->points[index - 1] : origin;
    double slope = (to.time - from.time) / (double)(to.size - from.size);

    return ucs_linear_func_make(from.time - slope * (double)from.size, slope);
}

static inline double ucs_curve_at(const ucs_curve_t *curve, size_t size)
{
    return ucs_linear_func_apply(ucs_curve_line(curve, ucs_curve_find(curve, size)), (double)size);
}
