/*
 * A self-checking MPI program whose buffers are in GPU memory, for two ranks or more. Like most
 * CUDA-aware programs, it passes device pointers to MPI and says nothing more.
 */
#include "../cuda/api.h"
#include "mpi_cases.h"

#include <mpi-ext.h>
#include <stdlib.h>

enum {
    VALUES = 100000,
    STRIDE = 3,
    BLOCK = 20000
};

#define CUDA(call) EXPECT_EQ(call, CUDA_SUCCESS)

#define EXPECT_DEVICE_PAYLOAD(buffer, size, seed)                                                  \
    do {                                                                                           \
        void *copy = to_host(buffer, (size) + 1);                                                  \
        EXPECT_PAYLOAD(copy, size, seed);                                                          \
        free(copy);                                                                                \
    } while (0)

static char *out, *in; /* CLIENT_MAX_SIZE + 1 bytes each */

static char *allocate_on_gpu(size_t size)
{
    CUdeviceptr address;

    CUDA(cuMemAlloc_v2(&address, size));
    return (char *)address;
}

/* Frees the host's copy. */
static void to_device(void *buffer, void *copy, size_t size)
{
    CUDA(cuMemcpyHtoD_v2((CUdeviceptr)buffer, copy, size));
    CUDA(cuCtxSynchronize());
    free(copy);
}

static void *to_host(const void *buffer, size_t size)
{
    void *copy = client_blank(size);

    CUDA(cuMemcpyDtoH_v2(copy, (CUdeviceptr)buffer, size));
    return copy;
}

static void fill(void *buffer, size_t size, unsigned seed)
{
    to_device(buffer, client_payload(size, seed), size + 1);
}

static void erase(void *buffer, size_t size)
{
    to_device(buffer, client_blank(size), size + 1);
}

/* Element i becomes first + i * step. */
static void fill_values(void *buffer, size_t count, int64_t first, int64_t step)
{
    int64_t *values = client_blank(count * sizeof(*values));

    for (size_t i = 0; i < count; i++) {
        values[i] = first + i * step;
    }
    to_device(buffer, values, count * sizeof(*values));
}

static void expect_values(const void *buffer, size_t count, int64_t first, int64_t step)
{
    int64_t *values = to_host(buffer, count * sizeof(*values));

    for (size_t i = 0; i < count; i++) {
        EXPECT_EQ(values[i], first + i * step);
    }
    free(values);
}

static void ring_of_each_size(void)
{
    for (size_t i = 0; i < COUNT_OF(client_sizes); i++) {
        size_t size = client_sizes[i];

        fill(out, size, rank + i);
        erase(in, size);
        MPI_Sendrecv(out, size, MPI_BYTE, right, 0, in, size, MPI_BYTE, left, 0, WORLD,
                     MPI_STATUS_IGNORE);
        EXPECT_DEVICE_PAYLOAD(in, size, left + i);
    }
}

static void unexpected_between_host_and_device(void)
{
    for (size_t i = 0; i < COUNT_OF(client_sizes); i += 2) {
        size_t size = client_sizes[i];
        void *host_out = client_payload(size, rank), *host_in = client_blank(size);
        MPI_Request sends[2];

        fill(out, size, rank + 1);
        erase(in, size);
        MPI_Isend(host_out, size, MPI_BYTE, right, 0, WORLD, &sends[0]);
        MPI_Issend(out, size, MPI_BYTE, right, 1, WORLD, &sends[1]);
        MPI_Probe(left, 1, WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(host_in, size, MPI_BYTE, left, 1, WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(in, size, MPI_BYTE, left, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Waitall(2, sends, MPI_STATUSES_IGNORE);
        EXPECT_PAYLOAD(host_in, size, left + 1);
        EXPECT_DEVICE_PAYLOAD(in, size, left);
        free(host_out);
        free(host_in);
    }
}

/* UCX sends this much eagerly from MPI_Send. */
static void small_sends_before_any_receive(void)
{
    const size_t size = 4096;

    fill(out, size, rank);
    erase(in, size);
    MPI_Send(out, size, MPI_BYTE, right, 0, WORLD);
    MPI_Recv(in, size, MPI_BYTE, left, 0, WORLD, MPI_STATUS_IGNORE);
    EXPECT_DEVICE_PAYLOAD(in, size, left);
}

/* Every third value goes to the right as a contiguous array, and comes back into its place. */
static void vector_type(void)
{
    for (int count = 10; count <= 2000; count *= 200) {
        MPI_Datatype spread;

        MPI_Type_vector(count, 1, STRIDE, MPI_INT64_T, &spread);
        MPI_Type_commit(&spread);
        fill_values(out, count * STRIDE, rank, 1);
        MPI_Sendrecv(out, 1, spread, right, 0, in, count, MPI_INT64_T, left, 0, WORLD,
                     MPI_STATUS_IGNORE);
        expect_values(in, count, left, STRIDE);

        fill_values(out, count * STRIDE, -1, 0);
        MPI_Sendrecv(in, count, MPI_INT64_T, left, 0, out, 1, spread, right, 0, WORLD,
                     MPI_STATUS_IGNORE);
        int64_t *values = to_host(out, count * STRIDE * sizeof(*values));
        for (int i = 0; i < count * STRIDE; i++) {
            EXPECT_EQ(values[i], i % STRIDE == 0 ? rank + i : -1);
        }
        free(values);
        MPI_Type_free(&spread);
    }
}

static void broadcast_and_allreduce(void)
{
    for (int count = 1; count <= VALUES; count *= VALUES) {
        fill_values(in, count, rank, 2);
        MPI_Bcast(in, count, MPI_INT64_T, 1, WORLD);
        expect_values(in, count, 1, 2);

        fill_values(out, count, rank, 1);
        MPI_Allreduce(out, in, count, MPI_INT64_T, MPI_SUM, WORLD);
        expect_values(in, count, ranks * (ranks - 1) / 2, ranks);
    }
}

static void allgather_and_alltoall(void)
{
    const size_t block_bytes = BLOCK * sizeof(int64_t);

    fill_values(out, BLOCK, rank * BLOCK, 1);
    MPI_Allgather(out, BLOCK, MPI_INT64_T, in, BLOCK, MPI_INT64_T, WORLD);
    expect_values(in, ranks * BLOCK, 0, 1);

    fill_values(out, ranks * BLOCK, rank, ranks);
    MPI_Alltoall(out, BLOCK, MPI_INT64_T, in, BLOCK, MPI_INT64_T, WORLD);
    for (int from = 0; from < ranks; from++) {
        expect_values(in + from * block_bytes, BLOCK, from + rank * BLOCK * ranks, ranks);
    }
}

static void put_and_get_between_fences(void)
{
    char *region = allocate_on_gpu(CLIENT_MAX_SIZE + 1);
    MPI_Win window;

    MPI_Win_create(region, CLIENT_MAX_SIZE, 1, MPI_INFO_NULL, WORLD, &window);
    for (size_t i = 1; i < COUNT_OF(client_sizes); i += 2) {
        size_t size = client_sizes[i];

        fill(out, size, rank + i);
        erase(in, size);
        erase(region, size);
        MPI_Win_fence(0, window);
        MPI_Put(out, size, MPI_BYTE, right, 0, size, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        EXPECT_DEVICE_PAYLOAD(region, size, left + i);
        MPI_Get(in, size, MPI_BYTE, right, 0, size, MPI_BYTE, window);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        EXPECT_DEVICE_PAYLOAD(in, size, rank + i);
    }
    MPI_Win_free(&window);
    CUDA(cuMemFree_v2((CUdeviceptr)region));
}

/* The operands are on the host, where Open MPI may compute with them. */
static void atomics_under_a_lock(void)
{
    const int64_t one = 1, ones[] = {1, 1, 1};
    int64_t ticket, sum;
    MPI_Win window;

    fill_values(in, 1 + COUNT_OF(ones), 0, 0);
    MPI_Win_create(in, sizeof(one) + sizeof(ones), sizeof(one), MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, 0, 0, MPI_SUM, window);
    MPI_Accumulate(ones, COUNT_OF(ones), MPI_INT64_T, 0, 1, COUNT_OF(ones), MPI_INT64_T, MPI_SUM,
                   window);
    MPI_Win_unlock(0, window);
    MPI_Allreduce(&ticket, &sum, 1, MPI_INT64_T, MPI_SUM, WORLD);
    EXPECT_EQ(sum, ranks * (ranks - 1) / 2);
    MPI_Win_free(&window);
    expect_values(in, 1 + COUNT_OF(ones), rank == 0 ? ranks : 0, 0);
}

static const client_case_t cases[] = {
    {"a ring of each size", ring_of_each_size},
    {"unexpected messages between host and device", unexpected_between_host_and_device},
    {"small sends before any receive", small_sends_before_any_receive},
    {"a vector type", vector_type},
    {"broadcast and allreduce", broadcast_and_allreduce},
    {"allgather and alltoall", allgather_and_alltoall},
    {"put and get between fences", put_and_get_between_fences},
    {"atomics under a lock", atomics_under_a_lock},
    {0},
};

static void barrier(void)
{
    MPI_Barrier(WORLD);
}

int main(int argc, char **argv)
{
    int own_rank, count, gpus;
    CUcontext context;

    /* The GPU is chosen after MPI_Init, since the choice needs the rank. */
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &own_rank);
    MPI_Comm_size(WORLD, &count);
    client_join(own_rank, count);
    CUDA(cuInit(0));
    CUDA(cuDeviceGetCount(&gpus));
    CUDA(cuDevicePrimaryCtxRetain(&context, rank % gpus));
    CUDA(cuCtxSetCurrent(context));
    EXPECT_EQ(MPIX_Query_cuda_support(), 1);

    out = allocate_on_gpu(CLIENT_MAX_SIZE + 1);
    in = allocate_on_gpu(CLIENT_MAX_SIZE + 1);
    client_run(cases, barrier);
    return MPI_Finalize();
}
