/*
 * What many endpoints and many processes cost.
 *
 *     crowd endpoints N     one process makes N endpoints to another, and does not use them
 *     crowd all_to_all N    N processes exchange messages, each with every other
 *
 * Each process that measures reports the `bytes` of resident memory, private or shared, and the
 * `descriptors` that it has gained. A shared page counts in full for each process that touched it.
 */
#include "worker.h"

#include <dirent.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    ADDRESS_BYTES = 4096,
    LARGEST = 256 << 10,
    PASSES = 4
};

/* A pass sends each peer these sizes. All passes together go round a ring of 256 KiB. */
static const size_t sizes[] = {8,    256,  1024, 4096, 4096, 4096, 4096, 4096, 4096, 4096,
                               4096, 4096, 4096, 4096, 4096, 4096, 4096, 4096, 4096, LARGEST};

static struct {
    _Atomic unsigned arrivals;
    char addresses[][ADDRESS_BYTES];
} * crowd;

static unsigned rank, ranks;
static ucp_worker_h worker;

typedef struct {
    long bytes, descriptors;
} usage_t;

static usage_t measure_usage(void)
{
    FILE *status = fopen("/proc/self/status", "r");
    DIR *descriptors = opendir("/proc/self/fd");
    usage_t usage = {0};
    char line[256];

    if (status == NULL || descriptors == NULL) {
        err(1, "/proc/self");
    }
    while (fgets(line, sizeof(line), status) != NULL) {
        if (strncmp(line, "RssAnon:", 8) == 0 || strncmp(line, "RssShmem:", 9) == 0) {
            usage.bytes += 1024 * strtol(strchr(line, ':') + 1, NULL, 10);
        }
    }
    while (readdir(descriptors) != NULL) {
        usage.descriptors++;
    }
    fclose(status);
    closedir(descriptors);
    return usage;
}

static void report(usage_t before, double time_ns)
{
    usage_t after = measure_usage();

    prove_libraries();
    printf("result bytes=%ld descriptors=%ld time=%.0f\n", after.bytes - before.bytes,
           after.descriptors - before.descriptors, time_ns);
    fflush(stdout);
}

/* Processes outnumber CPUs, so none may spin. */
static void progress(void)
{
    if (ucp_worker_progress(worker) == 0) {
        sched_yield();
    }
}

static void meet(void)
{
    static unsigned awaited;

    awaited += ranks;
    for (crowd->arrivals++; crowd->arrivals < awaited; usleep(200)) {
        progress();
    }
}

static void join(void)
{
    ucp_address_t *address;
    size_t length;

    worker = open_worker(open_context(UCP_FEATURE_TAG, false));
    require(ucp_worker_get_address(worker, &address, &length), "ucp_worker_get_address");
    if (length > ADDRESS_BYTES) {
        errx(1, "an address of %zu bytes is too long", length);
    }
    memcpy(crowd->addresses[rank], address, length);
    ucp_worker_release_address(worker, address);
    meet();
}

static void make_endpoints(size_t count)
{
    join();
    if (rank == 0) {
        usage_t before = measure_usage();
        double start = now_ns();

        for (size_t i = 0; i < count; i++) {
            connect_to_address(worker, crowd->addresses[1]);
        }
        double elapsed = now_ns() - start;
        for (size_t i = 0; i < count; i++) {
            ucp_worker_progress(worker);
        }
        report(before, elapsed);
    }
}

static void finish_yielding(ucs_status_ptr_t request)
{
    while (is_pending(request)) {
        progress();
    }
    finish(worker, request);
}

/* Sends a message to every peer, and only then receives: most of them arrive unexpected. */
static void exchange(ucp_ep_h *eps, ucs_status_ptr_t *sends, uint8_t *out, uint8_t *in, size_t size)
{
    out[0] = out[size - 1] = rank;
    for (unsigned step = 1; step < ranks; step++) {
        sends[step] = ucp_tag_send_nbx(eps[step], out, size, rank, &no_params);
    }
    for (unsigned step = 1; step < ranks; step++) {
        unsigned from = (rank + ranks - step) % ranks;

        in[0] = in[size - 1] = ~from;
        finish_yielding(ucp_tag_recv_nbx(worker, in, size, from, UINT64_MAX, &no_params));
        if (in[0] != (uint8_t)from || in[size - 1] != (uint8_t)from) {
            errx(1, "a message from rank %u is wrong", from);
        }
    }
    for (unsigned step = 1; step < ranks; step++) {
        finish_yielding(sends[step]);
    }
}

static void all_to_all(void)
{
    uint8_t *out = allocate(LARGEST), *in = allocate(LARGEST);
    ucp_ep_h *eps = allocate(ranks * sizeof(*eps));
    ucs_status_ptr_t *sends = allocate(ranks * sizeof(*sends));

    /* The table of addresses is ours, so it must be resident before the count starts. */
    for (unsigned i = 0; i < ranks; i++) {
        (void)*(volatile char *)crowd->addresses[i];
    }
    usage_t before = measure_usage();
    double start = now_ns();

    join();
    for (unsigned step = 1; step < ranks; step++) {
        eps[step] = connect_to_address(worker, crowd->addresses[(rank + step) % ranks]);
    }
    for (unsigned pass = 0; pass < PASSES; pass++) {
        for (size_t i = 0; i < sizeof(sizes) / sizeof(sizes[0]); i++) {
            exchange(eps, sends, out, in, sizes[i]);
        }
    }
    meet();
    report(before, now_ns() - start);
}

int main(int argc, char **argv)
{
    bool endpoints = argc == 3 && strcmp(argv[1], "endpoints") == 0;

    if (!endpoints && (argc != 3 || strcmp(argv[1], "all_to_all") != 0)) {
        errx(2, "usage: crowd endpoints|all_to_all NUMBER");
    }
    size_t count = parse_number(argv[2], 1);

    ranks = endpoints ? 2 : count;
    crowd = allocate_shared(sizeof(*crowd) + (size_t)ranks * ADDRESS_BYTES);
    rank = fork_ranks(ranks);
    if (endpoints) {
        make_endpoints(count);
    } else {
        all_to_all();
    }
    meet();
    _exit(0);
}
