/* The checks of ucx_info --doctor. Each prints a line for each finding, and goes on. */
#pragma once

#include <tools/info/info.h>

#define DOCTOR_LINE_MAX 512

typedef enum {
    DOCTOR_OK,
    DOCTOR_WARNING, /* some jobs would be slower, or would not run as meant */
    DOCTOR_PROBLEM  /* jobs are likely to fail */
} doctor_level_t;

/*
 * Names the check that the next findings belong to. Each warning or error that the library logs
 * becomes a finding too, with `cure_for_log` as its cure. If that is NULL, the line is only kept.
 */
void doctor_begin(const char *check, const char *cure_for_log);

/* The first line that has been kept since doctor_begin(), or since the previous call. */
const char *doctor_take_log(void);

void doctor_find(doctor_level_t level, const char *format, ...) UCS_F_PRINTF(2, 3);

/* Follows every finding that is not DOCTOR_OK. */
void doctor_cure(const char *format, ...) UCS_F_PRINTF(1, 2);

void doctor_check_library(void);
void doctor_check_ptrace(void);
void doctor_check_shared_memory(void);
void doctor_check_descriptors(void);
void doctor_check_locked_memory(bool has_rdma);

/*
 * Returns whether the host has an RDMA port. Sets *chosen_p to a context's description, for the
 * caller to free, or to NULL if no context can be created.
 */
bool doctor_check_network(char **chosen_p);

/* Whether a context with this description uses the transport on the device. */
bool doctor_is_chosen(const char *chosen, const char *transport, const char *device);

/* A second process, which can offer GPU memory to this one. */
typedef struct {
    pid_t pid;
    int socket;
    const char *why_absent; /* NULL if it has started */
} doctor_peer_t;

/* This must come before any use of the CUDA driver, which a later child could not use. */
doctor_peer_t doctor_peer_start(void);
void doctor_peer_end(const doctor_peer_t *peer);

void doctor_check_gpu(const char *chosen, const doctor_peer_t *peer);

/* Copies the peer's GPU memory into the buffer, as cuda_ipc does. */
#define DOCTOR_GPU_BYTES 4096
void doctor_check_ipc(const doctor_peer_t *peer, void *buffer);
