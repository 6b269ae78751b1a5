/*
 * The cma transport: puts and gets between processes of one host, by process_vm_writev() and
 * process_vm_readv() (cross-memory attach). The calling thread does the copy, so every operation is
 * complete when it returns.
 */
#pragma once

#include <uct/base/iface.h>
#include <uct/shm/segment.h>

#include <ucs/time/time.h>

typedef struct uct_cma_table uct_cma_table_t;

/* A socket on which peers that Yama has denied ask the async thread for access. See yama.c. */
typedef struct {
    uint64_t name;
    uint64_t token;
    int fd; /* -1 while it is closed */
} uct_cma_admission_t;

/* The table (see region.c) and the admission socket are opened with the first region. */
typedef struct {
    struct uct_md super;
    pthread_mutex_t lock;
    uint64_t last_generation;
    uct_cma_table_t *table;
    uct_segment_name_t table_name;
    uct_cma_admission_t admission;
    bool has_warned;
} uct_cma_md_t;

typedef struct {
    uct_base_ep_t super;
    pid_t pid;
    uint64_t id_address;
    ucs_time_t trusted_until_ns;
    uct_segment_view_t *table_view; /* NULL until the peer's table is mapped */
    uct_cma_table_t *table;
    unsigned slot; /* the table's slot that the latest write took */
} uct_cma_ep_t;

/* cma.c */

/*
 * These check that the process id is still the peer's, and copy with one system call. They log
 * nothing, and return 0 or an errno: EFAULT for a short copy, and ESRCH if the peer has gone.
 */
int uct_cma_ep_read(uct_cma_ep_t *ep, const struct iovec *local, size_t count, struct iovec remote);
int uct_cma_ep_write(uct_cma_ep_t *ep, const struct iovec *local, size_t count,
                     const struct iovec *remote, size_t length);

/* Returns 0 if the process id is still the peer's, or an errno. */
int uct_cma_ep_check_peer(uct_cma_ep_t *ep);

/* Logs a failed copy, and returns its status. */
ucs_status_t uct_cma_ep_log_error(const uct_cma_ep_t *ep, struct iovec remote, int error);

/* region.c */
ucs_status_t uct_cma_region_open(uct_md_h md, uct_region_key_t *key);
void uct_cma_region_close(uct_md_h md, const uct_region_key_t *key);
void uct_cma_table_close(uct_cma_md_t *md);
ucs_status_t uct_cma_region_copy(uct_base_ep_t *ep, uct_remote_region_t *region,
                                 const struct iovec *local, size_t count, struct iovec remote,
                                 bool is_put);

/* yama.c */

/* Lets a peer attach to this process, and as few others as possible. iface_id is 0 if unknown. */
void uct_cma_admit(pid_t peer, uint64_t iface_id);

/* If the socket cannot be opened, that is logged, and its descriptor stays -1. */
void uct_cma_admission_open(uct_cma_admission_t *admission);
void uct_cma_admission_close(uct_cma_admission_t *admission);

/* Asks a region's owner to admit this process, and waits for it. Returns whether it answered. */
bool uct_cma_request_admission(const uct_region_key_t *key);
