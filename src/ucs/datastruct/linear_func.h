/* A straight line, c + m * x: the form in which costs are stated. */
#ifndef UCS_DATASTRUCT_LINEAR_FUNC_H
#define UCS_DATASTRUCT_LINEAR_FUNC_H

typedef struct {
    double c;
    double m;
} ucs_linear_func_t;

#define UCS_LINEAR_FUNC_ZERO ucs_linear_func_make(0, 0)

/* The line c + m * x. */
static inline ucs_linear_func_t ucs_linear_func_make(double c, double m)
{
    ucs_linear_func_t line = {c, m};

    return line;
}

/* Its value at `x`. */
static inline double ucs_linear_func_apply(ucs_linear_func_t line, double x)
{
    return line.c + line.m * x;
}

/* The line whose value is everywhere the sum of theirs. */
static inline ucs_linear_func_t ucs_linear_func_add(ucs_linear_func_t a, ucs_linear_func_t b)
{
    return ucs_linear_func_make(a.c + b.c, a.m + b.m);
}

#endif
