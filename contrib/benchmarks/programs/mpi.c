/* The ping-pong and the stream through MPI, for pair.h. Open MPI's mpirun starts the two sides. */
#include "pair.h"

#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    TAG_DATA,
    TAG_REPLY
};

static void send_message(void)
{
    MPI_Send(stamp_next(side.buffers[0]), side.size, MPI_BYTE, !side.rank, TAG_DATA,
             MPI_COMM_WORLD);
}

static void receive_message(void)
{
    MPI_Recv(side.buffers[1], side.size, MPI_BYTE, !side.rank, TAG_DATA, MPI_COMM_WORLD,
             MPI_STATUS_IGNORE);
    expect_next(side.buffers[1]);
}

static unsigned ping(void)
{
    send_message();
    receive_message();
    return 2;
}

static void pong(void)
{
    receive_message();
    send_message();
}

static MPI_Request requests[WINDOW_MAX];

static void finish_window(void)
{
    /* NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): it ignores the count */
    MPI_Waitall(side.window, requests, MPI_STATUSES_IGNORE);
}

static unsigned source(void)
{
    for (unsigned i = 0; i < side.window; i++) {
        MPI_Isend(stamp_next(side.buffers[i]), side.size, MPI_BYTE, 1, TAG_DATA, MPI_COMM_WORLD,
                  &requests[i]);
    }
    finish_window();
    MPI_Recv(NULL, 0, MPI_BYTE, 1, TAG_REPLY, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return side.window;
}

static void sink(void)
{
    for (unsigned i = 0; i < side.window; i++) {
        MPI_Irecv(side.buffers[i], side.size, MPI_BYTE, 0, TAG_DATA, MPI_COMM_WORLD, &requests[i]);
    }
    finish_window();
    for (unsigned i = 0; i < side.window; i++) {
        expect_next(side.buffers[i]);
    }
    MPI_Send(NULL, 0, MPI_BYTE, 0, TAG_REPLY, MPI_COMM_WORLD);
}

static void progress(void)
{
    int found;

    MPI_Iprobe(MPI_ANY_SOURCE, TAG_REPLY, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

static const pattern_t patterns[] = {
    {"tag_lat", ping, pong, NULL, 0},
    {"tag_bw", source, sink, NULL, 0},
    {0},
};

const medium_t medium = {.patterns = patterns, .idle = progress};

/* Rank 0 makes the memory, and rank 1 opens it through /proc. */
static void *share_memory(unsigned rank)
{
    char path[64] = "";

    if (rank == 0) {
        snprintf(path, sizeof(path), "/proc/%d/fd/%d", getpid(), memfd_create("pair", 0));
    }
    MPI_Bcast(path, sizeof(path), MPI_CHAR, 0, MPI_COMM_WORLD);

    int fd = open(path, O_RDWR);
    void *memory = mmap(NULL, pair_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED || ftruncate(fd, pair_bytes) != 0) {
        err(1, "cannot share %s", path);
    }
    return memory;
}

int main(int argc, char **argv)
{
    const char *rank_text = getenv("OMPI_COMM_WORLD_RANK");
    unsigned rank = rank_text == NULL ? 2 : parse_number(rank_text, 0);

    if (argc != 4 || rank > 1) {
        errx(2, "usage: mpirun -np 2 %s PATTERN CPU CPU", argv[0]);
    }
    /* Now, so that the library's threads and memory are placed as they are without MPI. */
    pin_to(parse_number(argv[2 + rank], 0));
    MPI_Init(&argc, &argv);

    void *memory = share_memory(rank);
    if (rank == 0) {
        pair_init(memory, argc, argv);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    pair_serve(memory, rank);
    return MPI_Finalize();
}
