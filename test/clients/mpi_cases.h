/*
 * The groups of cases in the MPI program. All ranks run each case. Calls go unchecked because
 * MPI's default error handler ends the job.
 */
#ifndef TEST_CLIENTS_MPI_CASES_H
#define TEST_CLIENTS_MPI_CASES_H

#include "client.h"

#include <mpi.h>

#define WORLD MPI_COMM_WORLD

extern const client_case_t p2p_cases[], collective_cases[], rma_cases[], thread_cases[];

#endif
