/*
 * Every rank adds to a double in rank 0's window. Rank 0 prints the sum, and the window's name,
 * which in Open MPI begins with the name of the one-sided component.
 */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    static double sum = 1;
    double term = 0.25, fetched;
    char name[MPI_MAX_OBJECT_NAME];
    int rank, length;
    MPI_Win window;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Win_create(&sum, sizeof(sum), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_get_name(window, name, &length);
    MPI_Win_fence(0, window);
    MPI_Fetch_and_op(&term, &fetched, MPI_DOUBLE, 0, 0, MPI_SUM, window);
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
    if (rank == 0) {
        printf("%s holds %g\n", name, sum);
    }
    return MPI_Finalize();
}
