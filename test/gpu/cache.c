/* Nothing that the library remembers about an address goes stale, or keeps freed memory in use. */
#include "gpu.h"

#include <sys/mman.h>

#define MAX_IDLE_MAPPINGS 512
#define BULKY             (256 * MIB) /* more than a real GPU's free memory varies by itself */

static void use_and_release(char *buffer, kind_t kind)
{
    transfer(TAG, buffer, LARGE);
    EXPECT_COUNT(BOTH(IPC_COPIES), ==, transport == IPC && kind != MANAGED);
    transfer(PUT, buffer, LARGE);
    release(buffer);
}

/* Returns whether all three buffers had one address. Another thread may take it in between. */
static bool reuse_address(kind_t old_kind, kind_t new_kind)
{
    char *old = allocate(old_kind, LARGE);
    use_and_release(old, old_kind);
    char *next = allocate(new_kind, LARGE);
    use_and_release(next, new_kind);

    char *host = mmap(next, LARGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(host != MAP_FAILED);
    transfer(TAG, host, LARGE);
    EXPECT_COUNT(MINE(COPIES), ==, 0);
    OK(munmap(host, LARGE));

    const bool is_same = next == old && host == old;
    return trade_number(is_same) && is_same;
}

/* A real driver need not reuse an address, and keeps its own from mmap(). */
CASE(an_address_may_come_back_as_any_kind_of_memory, IPC | TCP)
{
    const kind_t kinds[] = {DEVICE, DEVICE, MANAGED, DEVICE, VMM, VMM};

    for (unsigned i = 0; i + 1 < COUNT_OF(kinds); i++) {
        for (int tries = 1; !reuse_address(kinds[i], kinds[i + 1]) && model != NULL; tries++) {
            EXPECT(tries < 30);
        }
    }
}

CASE(the_cache_of_mappings_is_bounded, IPC | NEEDS_MODEL)
{
    const size_t length = 4 * KIB;
    char *mine = allocate(DEVICE, length);
    window_t windows[MAX_IDLE_MAPPINGS + 40];

    /* The windows stay open, so the initiator cannot count on the owner to drop anything. */
    for (unsigned i = 0; i < COUNT_OF(windows); i++) {
        char *buffer = me == SOURCE ? allocate(DEVICE, length) : mine;
        fill(buffer, length, me == SOURCE ? i + 1 : 0);
        OK(open_window(&windows[i], SOURCE, ep, buffer, length));
    }
    for (unsigned i = 0; me == SINK && i <= COUNT_OF(windows); i++) {
        OK(access_window(GET, &windows[i % COUNT_OF(windows)], 0, mine, length));
        EXPECT(holds(mine, length, i % COUNT_OF(windows) + 1));
        EXPECT_THAT(NOW(IPC_COPIES), ==, i + 1);
        EXPECT_THAT(NOW(LIVE_MAPPINGS), <=, MAX_IDLE_MAPPINGS);
    }
    barrier();
    for (unsigned i = 0; me == SINK && i < COUNT_OF(windows); i++) {
        ucp_rkey_destroy(windows[i].rkey);
    }
    for (unsigned i = 0; me == SOURCE && i < COUNT_OF(windows); i++) {
        OK(ucp_mem_unmap(context, windows[i].memh));
    }
}

/* Leaves SINK with a mapping of SOURCE's buffer. Returns how much of the GPU is free then. */
static size_t lend(kind_t kind, char **buffer_p)
{
    *buffer_p = allocate(me == SOURCE ? kind : DEVICE, me == SOURCE ? BULKY : LARGE);
    transfer(TAG, *buffer_p, LARGE);
    EXPECT_COUNT(BOTH(IPC_COPIES), ==, 1);
    size_t free_bytes = free_gpu_bytes();
    idle_barrier();
    return free_bytes;
}

/* Makes no call of the library. A real GPU may have other users, so half of the buffer will do. */
static void await_free_bytes(size_t before)
{
    const size_t wanted = before + (model != NULL ? BULKY : BULKY / 2);

    for (const double end = now_s() + 10; free_gpu_bytes() < wanted; usleep(10000)) {
        EXPECT(now_s() < end);
    }
}

static void expect_memory_back_after_free(kind_t kind)
{
    char *buffer;
    size_t before = lend(kind, &buffer);

    if (me == SOURCE) {
        release(buffer);
        await_free_bytes(before);
    }
    idle_barrier();
}

CASE(freed_memory_comes_back_with_no_further_call, IPC)
{
    expect_memory_back_after_free(DEVICE);
    expect_memory_back_after_free(VMM);
}

static void expect_memory_back_after_death(kind_t kind)
{
    char *buffer;
    size_t before = lend(kind, &buffer);

    if (me == SINK) {
        kill_peer();
        await_free_bytes(before);
        EXPECT_COUNT(NOW(LIVE_MAPPINGS), ==, 0);
    }
    idle_barrier();
}

CASE(the_memory_of_a_dead_peer_comes_back, IPC | HANDLES_ERRORS)
{
    expect_memory_back_after_death(DEVICE);
}

CASE(the_vmm_memory_of_a_dead_peer_comes_back, IPC | HANDLES_ERRORS)
{
    expect_memory_back_after_death(VMM);
}

CASE(memory_freed_after_ucp_cleanup_comes_back, IPC | HANDLES_ERRORS)
{
    char *buffer;
    size_t before = lend(DEVICE, &buffer);

    if (me == SOURCE) {
        finish(force_close());
        ucp_worker_destroy(worker);
        worker = NULL;
        ucp_cleanup(context);
        context = NULL;
        release(buffer);
        await_free_bytes(before);
    }
    idle_barrier();
}
