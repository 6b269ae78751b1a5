/* Collective cases, each with a small, a middling and a large block for each rank. */
#include "mpi_cases.h"

#include <stdlib.h>

/* What rank `from` contributes at index i of its block for rank `to`. */
static int element(int from, int to, int i)
{
    return i * 101 + from * 10 + to;
}

static int sum(int contributors, int to, int i)
{
    int total = 0;

    for (int from = 0; from < contributors; from++) {
        total += element(from, to, i);
    }
    return total;
}

static void expect_block(const int *block, int count, int from, int to)
{
    for (int i = 0; i < count; i++) {
        EXPECT_EQ(block[i], element(from, to, i));
    }
}

static void expect_blocks_of_all(const int *in, int count, int to)
{
    for (int from = 0; from < ranks; from++) {
        expect_block(in + from * count, count, from, to);
    }
}

static void expect_sums(const int *in, int count, int contributors, int to)
{
    for (int i = 0; i < count; i++) {
        EXPECT_EQ(in[i], sum(contributors, to, i));
    }
}

static void broadcast(int *out, int *in, int count)
{
    int root = ranks - 1, *buffer = rank == root ? out : in;

    MPI_Bcast(buffer, count, MPI_INT, root, WORLD);
    expect_block(buffer, count, root, 0);
}

static void scatter(int *out, int *in, int count)
{
    MPI_Scatter(out, count, MPI_INT, in, count, MPI_INT, 1, WORLD);
    expect_block(in, count, 1, rank);
}

static void gather(int *out, int *in, int count)
{
    MPI_Gather(out, count, MPI_INT, in, count, MPI_INT, 0, WORLD);
    expect_blocks_of_all(in, rank == 0 ? count : 0, 0);
}

static void allgather(int *out, int *in, int count)
{
    MPI_Allgather(out, count, MPI_INT, in, count, MPI_INT, WORLD);
    expect_blocks_of_all(in, count, 0);
}

static void alltoall(int *out, int *in, int count)
{
    MPI_Alltoall(out, count, MPI_INT, in, count, MPI_INT, WORLD);
    expect_blocks_of_all(in, count, rank);
}

static void reduce(int *out, int *in, int count)
{
    MPI_Reduce(out, in, count, MPI_INT, MPI_SUM, 1, WORLD);
    expect_sums(in, rank == 1 ? count : 0, ranks, 0);
}

static void allreduce(int *out, int *in, int count)
{
    MPI_Allreduce(out, in, count, MPI_INT, MPI_SUM, WORLD);
    expect_sums(in, count, ranks, 0);
}

static void reduce_scatter(int *out, int *in, int count)
{
    MPI_Reduce_scatter_block(out, in, count, MPI_INT, MPI_SUM, WORLD);
    expect_sums(in, count, ranks, rank);
}

static void scan(int *out, int *in, int count)
{
    MPI_Scan(out, in, count, MPI_INT, MPI_SUM, WORLD);
    expect_sums(in, count, rank + 1, 0);
}

static void overlapped(int *out, int *in, int count)
{
    int *sums = client_blank(count * sizeof(int));
    MPI_Request requests[2];
    MPI_Status statuses[2];

    MPI_Ialltoall(out, count, MPI_INT, in, count, MPI_INT, WORLD, &requests[0]);
    MPI_Iallreduce(out, sums, count, MPI_INT, MPI_SUM, WORLD, &requests[1]);
    MPI_Waitall(2, requests, statuses);
    expect_blocks_of_all(in, count, rank);
    expect_sums(sums, count, ranks, 0);
    free(sums);
}

static void every_collective(int count)
{
    void (*const collectives[])(int *, int *, int) = {
        broadcast, scatter,   gather,         allgather, alltoall,
        reduce,    allreduce, reduce_scatter, scan,      overlapped};
    size_t bytes = sizeof(int) * count * ranks;
    int *out = client_blank(bytes), *in = client_blank(bytes);

    for (int i = 0; i < count * ranks; i++) {
        out[i] = element(rank, i / count, i % count);
    }
    for (size_t i = 0; i < COUNT_OF(collectives); i++) {
        client_erase(in, bytes);
        collectives[i](out, in, count);
    }
    free(out);
    free(in);
}

static void small_blocks(void)
{
    every_collective(1);
}

static void middling_blocks(void)
{
    every_collective(1500);
}

static void large_blocks(void)
{
    every_collective(100003);
}

static void split_communicators(void)
{
    MPI_Comm half;
    int total, expected = 0;

    for (int member = rank % 2; member < ranks; member += 2) {
        expected += member;
    }
    MPI_Comm_split(WORLD, rank % 2, -rank, &half);
    MPI_Allreduce(&rank, &total, 1, MPI_INT, MPI_SUM, half);
    EXPECT_EQ(total, expected);
    MPI_Comm_free(&half);
}

const client_case_t collective_cases[] = {
    {"small blocks", small_blocks},
    {"middling blocks", middling_blocks},
    {"large blocks", large_blocks},
    {"split communicators", split_communicators},
    {NULL, NULL},
};
