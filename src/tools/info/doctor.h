/* The checks of ucx_info --doctor. Each prints a line for each finding, and goes on. */
#pragma once

#include <tools/info/info.h>

typedef enum {
    DOCTOR_OK,
    DOCTOR_WARNING, /* some jobs would be slower, or would not run as meant */
    DOCTOR_PROBLEM  /* jobs are likely to fail */
} doctor_level_t;

/*
 * Names the check that the next findings belong to. Each warning or error that the library logs
 * becomes a finding too, with `cure_for_log` as its cure.
 */
void doctor_begin(const char *check, const char *cure_for_log);

void doctor_find(doctor_level_t level, const char *format, ...) UCS_F_PRINTF(2, 3);

/* Follows every finding that is not DOCTOR_OK. */
void doctor_cure(const char *format, ...) UCS_F_PRINTF(1, 2);

void doctor_check_library(void);
void doctor_check_ptrace(void);
void doctor_check_shared_memory(void);
void doctor_check_descriptors(void);
void doctor_check_locked_memory(bool has_rdma);

/* Returns whether the host has an RDMA port. */
bool doctor_check_network(void);
