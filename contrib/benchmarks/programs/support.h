/* What all the benchmark programs share. Each reports in lines of "result NAME=NUMBER...". */
#ifndef BENCH_SUPPORT_H
#define BENCH_SUPPORT_H

#include <err.h>
#include <stddef.h>
#include <time.h>

/* The exit status when the library lacks what was asked for. */
#define EXIT_UNAVAILABLE 77

double clock_ns(clockid_t clock);
double now_ns(void);
size_t parse_number(const char *text, size_t least);
void pin_to(size_t cpu);

/* Page-aligned, and touched: untouched memory would be one page of zeros, always in the cache. */
void *allocate(size_t bytes);

/* Zeros that children will share. */
void *allocate_shared(size_t bytes);

/* Forks, and returns each child's rank. The parent exits when all have, or at the first failure. */
unsigned fork_ranks(unsigned count);

/* Exits unless UCX's libraries were all loaded from $BENCH_LIBRARIES; none, if that is empty. */
void prove_libraries(void);

#endif
