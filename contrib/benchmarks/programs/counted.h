/* Counting under callgrind, which is started with instrumentation and collection off. */
#ifndef BENCH_COUNTED_H
#define BENCH_COUNTED_H

#include <stdbool.h>
#include <valgrind/callgrind.h>

/* Enough for pools to grow, and for queues to wrap and be touched all over. */
enum {
    WARM_UP_CALLS = 5000
};

/* Goes before and after a call. It holds for this thread alone, so never for the model's. */
static inline void toggle_count(bool wanted)
{
    if (wanted) {
        CALLGRIND_TOGGLE_COLLECT;
    }
}

#endif
