/* The tests of UCP: for each thread an endpoint on a worker of its own, in one context. */
#pragma once

#include <tools/perftest/run.h>

#include <ucp/api/ucpx.h>

#define PERF_AM_ID 1

/* The tool also runs on UCX's libraries, which lack this call. */
#pragma weak ucpx_put_signal_nbx

/* The pieces of every slot of an area, since a list must last as long as its operation. */
typedef struct {
    ucp_dt_iov_t *iov;
    void **buffers;      /* the same, as an SGL */
    uint64_t *addresses; /* where each goes */
} perf_ucp_lists_t;

typedef struct {
    perf_run_t run;
    ucp_ep_h ep;
    ucp_worker_h worker;
    ucp_rkey_h rkey;
    unsigned sending;   /* send requests under way */
    unsigned receiving; /* receive requests under way */
    ucp_request_param_t send_param;
    ucp_request_param_t receive_param;
    ucp_tag_recv_info_t received; /* of a receive that is done at once */
    ucp_tag_t tag_mask;
    ucp_atomic_op_t opcode;
    uint64_t operand;
    char *am_header;
    ucpx_signal_t signal;

    perf_ucp_lists_t out_lists;
    perf_ucp_lists_t in_lists;
    ucp_dt_local_sgl_t local_sgl;
    ucp_dt_remote_sgl_t remote_sgl;
    ucp_rkey_h *rkeys; /* for an SGL: all the same */
    ucp_mem_h *memhs;

    char *chunk; /* of a stream, lent by the library; or NULL */
    size_t chunk_length;
    size_t chunk_used;

    ucp_context_h context;
    ucp_mem_h send_memh;
    ucp_mem_h receive_memh;
} perf_ucp_t;

/* Gives the two sets of parameters their callbacks, and what else the operation always needs. */
void perf_ucp_prepare_params(perf_ucp_t *ucp);

ucs_status_t perf_ucp_on_am(void *arg, const void *header, size_t header_length, void *data,
                            size_t length, const ucp_am_recv_param_t *param);

/* Waits for a request that has no callback. */
ucs_status_t perf_ucp_wait(perf_ucp_t *ucp, ucs_status_ptr_t request);

void perf_ucp_flush(perf_ucp_t *ucp);
void perf_ucp_round(perf_run_t *run, uint64_t count);

UCS_INLINE unsigned perf_ucp_progress(perf_run_t *run)
{
    return ucp_worker_progress(((perf_ucp_t *)run)->worker);
}
