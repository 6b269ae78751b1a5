/* UCP calls that exit on failure. Only the API of UCX 1.13 is linked, so any library will do. */
#ifndef BENCH_WORKER_H
#define BENCH_WORKER_H

#include "support.h"

#include <ucp/api/ucp.h>

#include <stdbool.h>

static const ucp_request_param_t no_params;

static inline void require(ucs_status_t status, const char *what)
{
    if (status != UCS_OK) {
        errx(1, "%s: %s", what, ucs_status_string(status));
    }
}

static inline bool is_pending(ucs_status_ptr_t request)
{
    return UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS;
}

static inline void finish(ucp_worker_h worker, ucs_status_ptr_t request)
{
    ucs_status_t status = UCS_PTR_STATUS(request);

    if (UCS_PTR_IS_PTR(request)) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
            ucp_worker_progress(worker);
        }
        ucp_request_free(request);
    }
    require(status, "an operation failed");
}

ucp_context_h open_context(uint64_t features, bool shared_by_threads);
ucp_worker_h open_worker(ucp_context_h context);
ucp_ep_h connect_to_address(ucp_worker_h worker, const void *address);

/* These two are for workers that one thread drives. */
ucp_ep_h connect_to_worker(ucp_worker_h worker, ucp_worker_h peer);
void finish_with_peer(ucp_worker_h worker, ucp_worker_h peer, ucs_status_ptr_t request);

/* Maps *address, or memory that the library allocates if that is NULL. Returns the packed key. */
void *map_memory(ucp_context_h context, void **address, size_t length, size_t *key_length);

#endif
