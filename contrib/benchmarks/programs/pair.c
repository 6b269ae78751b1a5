#include "pair.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SLICES = 5,
    SWAP_BYTES = 32768
};

/* Shared by the sides. Nothing in it is written while a slice is timed. */
struct pair {
    pthread_barrier_t barrier;
    size_t pattern, cpus[2];
    size_t size;     /* of the next measurement; 0 ends the run */
    uint64_t repeat; /* in the next slice; 0 ends the measurement */
    _Atomic uint64_t meetings[2];
    double shares[2];
    char swapped[2][SWAP_BYTES];
};

const size_t pair_bytes = sizeof(pair_t);
_Thread_local side_t side;
static _Thread_local pair_t *pair;

const void *pair_swap(const void *bytes, size_t length)
{
    if (length > SWAP_BYTES) {
        errx(1, "%zu bytes are too many to swap", length);
    }
    pthread_barrier_wait(&pair->barrier);
    memcpy(pair->swapped[side.rank], bytes, length);
    pthread_barrier_wait(&pair->barrier);
    return pair->swapped[!side.rank];
}

/* A barrier that keeps the medium going. */
static void meet(void)
{
    for (uint64_t count = ++pair->meetings[side.rank]; pair->meetings[!side.rank] < count;) {
        if (medium.idle != NULL) {
            medium.idle();
        }
    }
}

static void allocate_buffers(size_t size)
{
    size_t fitting = WINDOW_BYTES / size;

    side.size = size;
    side.stride = (size + 63) & ~(size_t)63;
    side.window = fitting < 2 ? 2 : fitting < WINDOW_MAX ? fitting : WINDOW_MAX;
    free(side.buffers[0]);
    side.buffers[0] = allocate(side.stride * side.window);
    for (unsigned i = 1; i < side.window; i++) {
        side.buffers[i] = side.buffers[i - 1] + side.stride;
    }
}

static void end_slice(uint64_t repeat)
{
    meet();
    side.repeats += repeat;
    if (medium.end_slice != NULL) {
        medium.end_slice(repeat);
    }
}

/* Returns the time for each message, and fits *repeat to the time that a slice should take. */
static double time_slice(uint64_t *repeat, double slice_ns)
{
    uint64_t messages = 0;

    pair->repeat = *repeat;
    meet();
    double start = now_ns();
    for (uint64_t i = 0; i < *repeat; i++) {
        messages += side.pattern->initiate();
    }
    double elapsed = now_ns() - start;
    end_slice(*repeat);
    *repeat = (uint64_t)((double)*repeat * slice_ns / elapsed) + 1;
    return elapsed / (double)messages;
}

static int compare_times(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Warms up for a quarter of the time, since another pair had the caches. Reports the median. */
static void initiate(double total_ns, double opened_ns)
{
    static double startup_ns;
    double times[SLICES], slice_ns = total_ns / SLICES;
    uint64_t repeat = 1;
    unsigned count = 0;

    time_slice(&repeat, slice_ns);
    if (startup_ns == 0) {
        startup_ns = now_ns() - opened_ns;
    }
    for (double end = now_ns() + total_ns / 4; now_ns() < end;) {
        time_slice(&repeat, slice_ns);
    }
    for (double end = now_ns() + total_ns; count == 0 || (count < SLICES && now_ns() < end);) {
        times[count++] = time_slice(&repeat, slice_ns);
    }
    pair->repeat = 0;
    meet();

    qsort(times, count, sizeof(times[0]), compare_times);
    printf("result time=%.3f startup=%.0f", (times[count / 2] + times[(count - 1) / 2]) / 2,
           startup_ns);
    if (medium.estimate_ns != NULL) {
        printf(" estimate=%.3f", medium.estimate_ns());
    }
    if (medium.report != NULL) {
        medium.report();
    }
}

static void respond(void)
{
    for (meet(); pair->repeat != 0; meet()) {
        uint64_t repeat = pair->repeat;

        for (uint64_t i = 0; side.pattern->respond != NULL && i < repeat; i++) {
            side.pattern->respond();
        }
        end_slice(repeat);
        if (side.pattern->check != NULL) {
            side.pattern->check();
        }
    }
}

/* Sleeps until there is an order. Returns its size, or 0 at the end of the input. */
static size_t await_order(double *total_ns)
{
    char size[32], microseconds[32];

    if (side.rank == 0) {
        pair->size = 0;
        if (scanf("%31s %31s", size, microseconds) == 2) {
            pair->size = parse_number(size, 1);
            *total_ns = 1e3 * (double)parse_number(microseconds, 0);
        }
    }
    pthread_barrier_wait(&pair->barrier);
    return pair->size;
}

void pair_serve(pair_t *shared, unsigned rank)
{
    double total_ns = 0, opened_ns = 0;

    pair = shared;
    side.rank = rank;
    side.pattern = &medium.patterns[pair->pattern];
    pin_to(pair->cpus[rank]);

    for (size_t size; (size = await_order(&total_ns)) != 0;) {
        size_t previous = side.size;

        if (size != previous) {
            allocate_buffers(size);
        }
        if (previous == 0 && medium.open != NULL) {
            pthread_barrier_wait(&pair->barrier);
            opened_ns = now_ns();
            medium.open();
        }
        if (size != previous && medium.resize != NULL) {
            medium.resize();
        }
        double start_ns = now_ns(), start_cpu_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
        if (rank == 0) {
            initiate(total_ns, opened_ns);
        } else {
            respond();
        }
        pair->shares[rank] =
            (clock_ns(CLOCK_THREAD_CPUTIME_ID) - start_cpu_ns) / (now_ns() - start_ns);
        if (previous == 0) {
            prove_libraries();
        }
        /* The result counts only when its line ends, after both sides' checks. */
        pthread_barrier_wait(&pair->barrier);
        if (rank == 0) {
            printf(" share=%.3f\n", pair->shares[pair->shares[1] < pair->shares[0]]);
            fflush(stdout);
        }
    }
}

pair_t *pair_init(void *memory, int argc, char **argv)
{
    pair_t *shared = memory;
    pthread_barrierattr_t attributes;

    if (argc != 4) {
        errx(2, "usage: %s PATTERN CPU CPU", argv[0]);
    }
    while (strcmp(medium.patterns[shared->pattern].name, argv[1]) != 0) {
        if (medium.patterns[++shared->pattern].name == NULL) {
            errx(2, "there is no pattern '%s'", argv[1]);
        }
    }
    shared->cpus[0] = parse_number(argv[2], 0);
    shared->cpus[1] = parse_number(argv[3], 0);
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->barrier, &attributes, 2);
    return shared;
}

static void *serve_as_thread(void *shared)
{
    pair_serve(shared, 1);
    return NULL;
}

void pair_main(int argc, char **argv)
{
    pair_t *shared = pair_init(allocate_shared(pair_bytes), argc, argv);
    pthread_t thread;

    if (getenv("BENCH_THREADS") == NULL) {
        pair_serve(shared, fork_ranks(2));
    } else if (pthread_create(&thread, NULL, serve_as_thread, shared) == 0) {
        pair_serve(shared, 0);
    } else {
        errx(1, "cannot start a thread");
    }
    /* Leave without closing, which can hang stock UCX over tcp. */
    _exit(0);
}
