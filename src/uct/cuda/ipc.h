/*
 * cuda_ipc: copies straight between the GPU buffers of two processes on one host.
 *
 * An owner exports the allocations under a buffer, and grants access to the buffer. Both get an id,
 * which is in a slot of the owner's table for as long as it is valid. Peers map that table, so they
 * see a revoked grant or a freed allocation without a message.
 *
 * A thread in each process serves the table and the exports on an abstract socket, to processes of
 * the same user. So a peer needs neither the owner's progress nor the right to trace it, and the
 * descriptors of VMM memory exist only while they are being passed. That thread also notices
 * allocations that have been freed: a peer's mapping would keep their memory in use.
 */
#pragma once

#include <uct/cuda/cuda.h>

#include <sys/un.h>

/* An id's low half is its slot. Only the pages in use take memory. */
#define UCT_CUDA_TABLE_SLOTS (1U << 20)
#define UCT_CUDA_TABLE_SIZE  (UCT_CUDA_TABLE_SLOTS * sizeof(uint64_t))

/* The most exports and the most mappings that are kept while nothing uses them. */
#define UCT_CUDA_MAX_IDLE 512

/* Pairs with the release in uct_cuda_id_remove(). */
static inline bool uct_cuda_table_has(const uint64_t *table, uint64_t id)
{
    return id != 0 && (uint32_t)id < UCT_CUDA_TABLE_SLOTS &&
           __atomic_load_n(&table[(uint32_t)id], __ATOMIC_ACQUIRE) == id;
}

/*
 * A request is a datagram, with a socket for the answers. It asks for an export; or with id 0, that
 * the receiver finish its copies in the sender's memory, and then close that socket.
 */
typedef struct {
    uint64_t process; /* the sender's name */
    uint64_t export;
} uct_cuda_request_t;

/*
 * The first answer
 * brings the table and the export's bounds. Then each allocation has one, in order, with a
 * descriptor if it is VMM memory. An owner that cannot go on closes the socket.
 */
typedef struct {
    uint64_t start;
    uint64_t length;
    uct_cuda_ipc_handle_t handle; /* of an allocation that has no descriptor */
} uct_cuda_answer_t;

/* socket.c. On failure these return -1 or false, with errno set. */

/* A datagram socket that is bound to the process's name, or else connected to it. */
int uct_cuda_socket_open(uint64_t process, bool is_server);

/* Bounds the waits of a socket, and the descriptors that it can have in flight. */
void uct_cuda_socket_limit(int socket);

/* One message, with a descriptor or -1. */
bool uct_cuda_send(int socket, const void *message, size_t length, int fd);
bool uct_cuda_receive(int socket, void *message, size_t length, int *fd_p);

/* Sends a request from this process. Returns the socket on which the answers come. */
int uct_cuda_ask(uint64_t process, uint64_t export);

/* service.c */

/* Starts the thread unless it runs. Returns this process's name, or 0 with errno set. */
uint64_t uct_cuda_service_start(void);

/* The name, or 0 if the service has not started. */
uint64_t uct_cuda_service_name(void);

void uct_cuda_service_stop(void);
void uct_cuda_service_forget(void);

/* Warns, once for the process, that GPU buffers go through host memory. */
void uct_cuda_warn_of_staging(const char *what, const uct_cuda_fault_t *fault, int error);

/* export.c */

bool uct_cuda_grant(const void *buffer, size_t length, bool is_shared, uct_accel_key_t *key);
void uct_cuda_revoke(const uct_accel_key_t *key, bool stops_peers);

/* Counts a user in this process of one of its own grants, if that covers the range. */
bool uct_cuda_grant_enter(uint64_t id, uint64_t address, size_t length);

/* Whether one of its own grants is valid. With is_leaving, also takes a user out of the count. */
bool uct_cuda_grant_check(uint64_t id, bool is_leaving);

/* Answers a request. */
void uct_cuda_export_serve(int socket, const uct_cuda_request_t *request);

/* These three, and those of import.c: drop what has been freed; drop all; start a forked child. */
void uct_cuda_exports_sweep(void);
void uct_cuda_exports_close(void);
void uct_cuda_exports_forget(void);

/* import.c */

void *uct_cuda_map(uct_accel_queue_h queue, const uct_accel_key_t *key, uint64_t address,
                   size_t length, uct_accel_mapping_h *mapping_p);
ucs_status_t uct_cuda_post_mapped_copy(uct_accel_queue_h queue, uct_accel_mapping_h mapping,
                                       const uct_accel_key_t *key, void *dest, const void *source,
                                       size_t length);

/* Waits for every copy whose key was valid when it was posted. */
void uct_cuda_finish_mapped_copies(void);

/* The same, but only if some of this process's memory is in use here. */
void uct_cuda_finish_copies_of(uint64_t process);

bool uct_cuda_unmap(uct_accel_mapping_h mapping, const uct_accel_key_t *key);
void uct_cuda_imports_sweep(void);
void uct_cuda_imports_close(void);
void uct_cuda_imports_forget(void);
