/*
 * Makes each rank of an MPI program prove which libraries it ran on, through MPI's profiling
 * interface. It is linked into our program and preloaded into those of others. The proof comes as
 * late as it can: Open MPI 4 unloads its UCX components while it finalises.
 */
#include "client.h"

#include <mpi.h>

int MPI_Finalize(void)
{
    int own_rank;

    PMPI_Comm_rank(MPI_COMM_WORLD, &own_rank);
    client_prove_libraries(own_rank);
    return PMPI_Finalize();
}
