/*
 * Steady 8-byte traffic between two workers of one thread, to be counted and not timed.
 *
 *     calls COUNT [CALL]...
 *
 * Under callgrind, there is a dump for each CALL that holds COUNT such calls. Without one, COUNT
 * rounds of traffic run between two calls of getppid, which mark them for strace, and the result is
 * this thread's `allocations` in that time.
 */
#include "counted.h"
#include "worker.h"

#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef enum {
    SEND,
    RECEIVE,
    DELIVER,
    EMPTY,
    PUT,
    NO_CALL
} call_t;

static const char *const call_names[] = {"tag_send", "tag_recv", "deliver", "progress", "put"};

static ucp_worker_h sender, receiver;
static ucp_ep_h ep;
static ucp_rkey_h rkey;
static void *target;
static _Thread_local unsigned long allocations;

/* ---- glibc's allocator, counted ---- */

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

void *malloc(size_t size)
{
    allocations++;
    return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
    allocations++;
    return __libc_calloc(count, size);
}

void *realloc(void *old, size_t size)
{
    allocations++;
    return __libc_realloc(old, size);
}

void *memalign(size_t alignment, size_t size)
{
    allocations++;
    return __libc_memalign(alignment, size);
}

void *aligned_alloc(size_t alignment, size_t size)
{
    return memalign(alignment, size);
}

int posix_memalign(void **memory, size_t alignment, size_t size)
{
    *memory = memalign(alignment, size);
    return *memory == NULL ? ENOMEM : 0;
}

/* ---- The traffic ---- */

/* Valgrind runs one thread at a time, and the model's needs its turn. */
static void progress_both(void)
{
    ucp_worker_progress(sender);
    ucp_worker_progress(receiver);
    if (RUNNING_ON_VALGRIND) {
        sched_yield();
    }
}

static void await(ucp_worker_h worker, ucs_status_ptr_t request)
{
    while (is_pending(request)) {
        progress_both();
    }
    finish(worker, request);
}

/* A put, and then a message whose receive is already posted. */
static void exchange(call_t counted)
{
    static uint64_t sent;
    uint64_t received = 0;

    sent++;
    toggle_count(counted == PUT);
    ucs_status_ptr_t put = ucp_put_nbx(ep, &sent, 8, (uintptr_t)target, rkey, &no_params);
    toggle_count(counted == PUT);
    await(sender, put);

    toggle_count(counted == RECEIVE);
    ucs_status_ptr_t receive = ucp_tag_recv_nbx(receiver, &received, 8, 1, UINT64_MAX, &no_params);
    toggle_count(counted == RECEIVE);

    toggle_count(counted == SEND);
    ucs_status_ptr_t send = ucp_tag_send_nbx(ep, &sent, 8, 1, &no_params);
    toggle_count(counted == SEND);

    toggle_count(counted == DELIVER);
    ucp_worker_progress(receiver);
    toggle_count(counted == DELIVER);
    if (counted == DELIVER && is_pending(receive)) {
        errx(1, "one progress call did not deliver the message");
    }
    await(sender, send);
    await(receiver, receive);

    toggle_count(counted == EMPTY);
    ucp_worker_progress(receiver);
    toggle_count(counted == EMPTY);
    ucp_worker_progress(sender);
    while (__atomic_load_n((uint64_t *)target, __ATOMIC_ACQUIRE) != sent) {
        progress_both();
    }
    if (received != sent) {
        errx(1, "a message is wrong");
    }
}

static void repeat(size_t count, call_t counted)
{
    while (count-- > 0) {
        exchange(counted);
    }
}

static call_t find_call(const char *name)
{
    for (call_t call = 0; call < NO_CALL; call++) {
        if (strcmp(call_names[call], name) == 0) {
            return call;
        }
    }
    errx(2, "there is no call '%s'", name);
}

int main(int argc, char **argv)
{
    size_t count = parse_number(argc > 1 ? argv[1] : "", 1), key_length;
    ucp_context_h there = open_context(UCP_FEATURE_TAG | UCP_FEATURE_RMA, false);

    sender = open_worker(open_context(UCP_FEATURE_TAG | UCP_FEATURE_RMA, false));
    receiver = open_worker(there);
    ep = connect_to_worker(sender, receiver);
    void *key = map_memory(there, &target, sizeof(uint64_t), &key_length);
    require(ucp_ep_rkey_unpack(ep, key, &rkey), "unpacking a key");
    finish_with_peer(sender, receiver, ucp_ep_flush_nbx(ep, &no_params));
    repeat(count < WARM_UP_CALLS ? count : WARM_UP_CALLS, NO_CALL);
    prove_libraries();
    if (allocations == 0) {
        errx(1, "the library's allocations are not being counted");
    }

    CALLGRIND_START_INSTRUMENTATION;
    for (int i = 2; i < argc; i++) {
        repeat(count, find_call(argv[i]));
        CALLGRIND_DUMP_STATS_AT(argv[i]);
    }
    allocations = 0;
    getppid();
    repeat(argc == 2 ? count : 0, NO_CALL);
    getppid();
    printf("result allocations=%lu\n", allocations);
    return 0;
}
