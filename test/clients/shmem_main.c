/* A self-checking OpenSHMEM program for two PEs or more. Static variables are symmetric. */
#include "client.h"

#include <shmem.h>
#include <stdlib.h>

enum {
    ROUNDS = 20
};

static void put_and_get(uint8_t *symmetric, size_t room)
{
    for (size_t i = 0; i < COUNT_OF(client_sizes) && client_sizes[i] < room; i++) {
        size_t size = client_sizes[i];
        void *out = client_payload(size, rank + i), *in = client_blank(size);

        client_erase(symmetric, size);
        shmem_barrier_all();
        shmem_putmem(symmetric, out, size, right);
        client_erase(out, size);
        shmem_barrier_all();
        EXPECT_PAYLOAD(symmetric, size, left + i);
        shmem_getmem(in, symmetric, size, right);
        EXPECT_PAYLOAD(in, size, rank + i);
        shmem_barrier_all();
        free(out);
        free(in);
    }
}

static void heap_memory(void)
{
    uint8_t *heap = shmem_malloc(CLIENT_MAX_SIZE + 1);

    put_and_get(heap, CLIENT_MAX_SIZE + 1);
    shmem_free(heap);
}

static void static_memory(void)
{
    static uint8_t data[300000];

    put_and_get(data, sizeof(data));
}

static void quiet_completes_a_burst(void)
{
    enum {
        PIECES = 2000,
        PIECE = 100,
        SIZE = PIECES * PIECE
    };
    uint8_t *heap = shmem_malloc(SIZE + 1);
    uint8_t *out = client_payload(SIZE, rank), *in = client_blank(SIZE);

    for (size_t offset = 0; offset < SIZE; offset += PIECE) {
        shmem_putmem_nbi(heap + offset, out + offset, PIECE, right);
    }
    shmem_quiet();
    for (size_t offset = 0; offset < SIZE; offset += PIECE) {
        shmem_getmem_nbi(in + offset, heap + offset, PIECE, right);
    }
    shmem_quiet();
    EXPECT_PAYLOAD(in, SIZE, rank);
    shmem_free(heap);
    free(out);
    free(in);
}

/* The data and the flag are in different kinds of memory, so they may take different lanes. */
static void fence_orders_data_before_its_flag(void)
{
    enum {
        SIZE = 500000
    };
    static uint8_t data[SIZE + 1];
    long *flag = shmem_calloc(1, sizeof(*flag));
    void *out = client_payload(SIZE, rank);

    client_erase(data, SIZE);
    shmem_barrier_all();
    shmem_putmem(data, out, SIZE, right);
    shmem_fence();
    shmem_long_p(flag, 1, right);
    shmem_long_wait_until(flag, SHMEM_CMP_EQ, 1);
    EXPECT_PAYLOAD(data, SIZE, left);
    shmem_free(flag);
    free(out);
}

/* Every PE updates the words of PE 0, which start as zeros. */
static void update_atomically(long *wide, int *narrow)
{
    const long total = ranks * ROUNDS;
    long tickets = 0;

    for (int round = 0; round < ROUNDS; round++) {
        tickets += shmem_long_atomic_fetch_inc(&wide[0], 0);
        tickets += shmem_int_atomic_fetch_add(&narrow[0], 1, 0);
    }
    shmem_long_atomic_add(&wide[1], tickets, 0);
    if (shmem_long_atomic_compare_swap(&wide[2], 0, rank + 1, 0) == 0) {
        shmem_long_atomic_add(&wide[3], rank + 1, 0);
    }
    shmem_ulong_atomic_or((unsigned long *)&wide[4], 1UL << (32 + rank), 0);
    shmem_uint_atomic_xor((unsigned *)&narrow[2], 1U << rank, 0);
    shmem_barrier_all();

    EXPECT_EQ(shmem_long_atomic_fetch(&wide[1], 0), total * (total - 1));
    EXPECT_EQ(shmem_long_g(&wide[3], 0), shmem_long_g(&wide[2], 0)); /* one winner */
    EXPECT_EQ(shmem_long_g(&wide[4], 0), ((1L << ranks) - 1) << 32);
    EXPECT_EQ(shmem_int_g(&narrow[1], 0), 0);
    EXPECT_EQ(shmem_int_g(&narrow[2], 0), (1 << ranks) - 1);

    EXPECT_EQ(shmem_int_atomic_swap(&narrow[3], -5, right), 0);
    EXPECT_EQ(shmem_uint_atomic_fetch_and((unsigned *)&narrow[3], 0xff, right), (unsigned)-5);
#if OSHMEM_MAJOR_VERSION >= 5 /* Open MPI 4 overruns its own stack here */
    EXPECT_EQ(shmem_int_atomic_compare_swap(&narrow[3], 0, 1, right), 0xfb);
    EXPECT_EQ(shmem_int_atomic_compare_swap(&narrow[3], 0xfb, 0xfb, right), 0xfb);
#endif
    EXPECT_EQ(shmem_int_atomic_fetch(&narrow[3], right), 0xfb);
}

static void atomics(void)
{
    static long wide[5];
    static int narrow[4];
    long *heap_wide = shmem_calloc(5, sizeof(long));
    int *heap_narrow = shmem_calloc(4, sizeof(int));

    update_atomically(wide, narrow);
    update_atomically(heap_wide, heap_narrow);
    shmem_free(heap_narrow);
    shmem_free(heap_wide);
}

static void locks_exclude(void)
{
    static long lock, guarded;

    for (int round = 0; round < 5; round++) {
        shmem_set_lock(&lock);
        shmem_long_p(&guarded, shmem_long_g(&guarded, 0) + 1, 0);
        shmem_quiet();
        shmem_clear_lock(&lock);
    }
    shmem_barrier_all();
    EXPECT_EQ(shmem_long_g(&guarded, 0), 5 * ranks);
}

static void collectives(void)
{
    enum {
        COUNT = 1000
    };
    static long sync[2][SHMEM_SYNC_SIZE], work[COUNT], source[COUNT], sums[COUNT], copy[COUNT];

    for (int i = 0; i < SHMEM_SYNC_SIZE; i++) {
        sync[0][i] = sync[1][i] = SHMEM_SYNC_VALUE;
    }
    for (int i = 0; i < COUNT; i++) {
        source[i] = i + rank;
    }
    shmem_barrier_all();
    shmem_long_sum_to_all(sums, source, COUNT, 0, 0, ranks, work, sync[0]);
    shmem_broadcast64(copy, source, COUNT, 1, 0, 0, ranks, sync[1]);
    for (int i = 0; i < COUNT; i++) {
        EXPECT_EQ(sums[i], i * ranks + ranks * (ranks - 1) / 2);
        EXPECT_EQ(rank == 1 ? source[i] : copy[i], i + 1);
    }
}

/* Another context is another worker, which its peers never progress. */
static void extra_context(void)
{
    static long word = -1;
    shmem_ctx_t context;

    EXPECT_EQ(shmem_ctx_create(0, &context), 0);
    shmem_ctx_long_p(context, &word, rank, right);
    shmem_ctx_quiet(context);
    EXPECT_EQ(shmem_ctx_long_atomic_fetch_add(context, &word, 100, right), rank);
    shmem_barrier_all();
    EXPECT_EQ(word, left + 100);
    shmem_ctx_destroy(context);
}

/* A pointer may be refused, but one that is given must work. */
static void direct_pointers(void)
{
    long *word = shmem_malloc(sizeof(*word));
    const long *theirs = shmem_ptr(word, right);

    *word = rank;
    shmem_barrier_all();
    EXPECT_EQ(theirs != NULL ? *theirs : shmem_long_g(word, right), right);
    shmem_free(word);
}

int main(void)
{
    static const client_case_t cases[] = {
        {"put and get on the heap", heap_memory},
        {"put and get on static data", static_memory},
        {"quiet completes a burst", quiet_completes_a_burst},
        {"a fence orders data before its flag", fence_orders_data_before_its_flag},
        {"atomics", atomics},
        {"locks exclude", locks_exclude},
        {"collectives", collectives},
        {"an extra context", extra_context},
        {"direct pointers", direct_pointers},
        {NULL, NULL},
    };

    shmem_init();
    client_join(shmem_my_pe(), shmem_n_pes());
    client_run(cases, shmem_barrier_all);
    client_prove_libraries(rank);
    shmem_finalize();
    return 0;
}
