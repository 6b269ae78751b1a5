/* A self-checking MPI program for two ranks or more. Its argument names a group of cases. */
#include "mpi_cases.h"

#include <stdio.h>
#include <string.h>

static const struct {
    const char *name;
    const client_case_t *cases;
    int thread_level;
} groups[] = {
    {"p2p", p2p_cases, MPI_THREAD_SINGLE},
    {"collectives", collective_cases, MPI_THREAD_SINGLE},
    {"rma", rma_cases, MPI_THREAD_SINGLE},
    {"threads", thread_cases, MPI_THREAD_MULTIPLE},
};

static void barrier(void)
{
    MPI_Barrier(WORLD);
}

int main(int argc, char **argv)
{
    int level, own_rank, count;

    for (size_t i = 0; argc == 2 && i < COUNT_OF(groups); i++) {
        if (strcmp(argv[1], groups[i].name) == 0) {
            MPI_Init_thread(&argc, &argv, groups[i].thread_level, &level);
            MPI_Comm_rank(WORLD, &own_rank);
            MPI_Comm_size(WORLD, &count);
            client_join(own_rank, count);
            EXPECT_EQ(level >= groups[i].thread_level, 1);
            client_run(groups[i].cases, barrier);
            return MPI_Finalize();
        }
    }
    fprintf(stderr, "usage: %s p2p|collectives|rma|threads\n", argv[0]);
    return 2;
}
