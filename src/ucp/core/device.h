/* A worker's and a request's use of device memory: copies in the background, and atomics. */
#pragma once

#include <ucp/core/request.h>
#include <ucp/mem/device_atomic.h>
#include <ucp/mem/stage.h>

/* Enough for a few transfers at full depth, or for a batch of a thousand small ones. */
#define UCP_WORKER_PINNED_SIZE (8UL << 20)

/* Has progress look after the GPU's work, in a context that can have any. */
ucs_status_t ucp_device_open(ucp_worker_h worker);

static inline bool ucp_device_is_idle(ucp_worker_h worker)
{
    return worker->copier.pending == 0 && ucs_list_is_empty(&worker->device_atomics);
}

/* Completes what the GPU has finished, and returns how much that was. */
unsigned ucp_device_progress(void *worker);

/* Returns false if the worker must not sleep. */
bool ucp_device_arm(ucp_worker_h worker);

/* Waits for all of the GPU's work and completes it. Returns false if there was none. */
bool ucp_device_drain(ucp_worker_h worker);

void ucp_device_close(ucp_worker_h worker);

/*
 * For the step of a queued request, before each ucp_data_pack() of staged data. Returns
 * UCS_ERR_NO_RESOURCE while the GPU is still copying.
 */
ucs_status_t ucp_request_stage_out(ucp_request_t *request);

/* Starts staging a request that follows in a batch, if the one queued before it has begun. */
void ucp_request_join_staging(ucp_request_t *request);

/*
 * ucp_data_unpack() for a request's data, to which the caller has a reference. The caller will
 * bring `more` bytes that follow these. The request does not complete before the bytes are in
 * place.
 */
UCS_INLINE ucs_status_t ucp_request_unpack(ucp_request_t *request, const void *source,
                                           size_t length, size_t more)
{
    if (!ucp_data_is_staged(&request->data)) {
        return ucp_data_unpack(&request->data, source, length);
    }
    ucp_wakeup_sleeper(request->worker);
    return ucp_stage_in(&request->worker->copier, &request->data, source, length, more,
                        &request->refs);
}

/*
 * Has the GPU copy all of a request's data to or from a peer's device memory at transfer.address.
 * Returns UCS_ERR_UNREACHABLE if the key does not lead there.
 */
ucs_status_t ucp_request_copy_direct(ucp_request_t *request, const uct_accel_key_t *key,
                                     ucp_copy_direction_t direction, uct_completion_t *comp);

UCP_REQUEST_AREA(ucp_device_atomic_t, ucp_device_atomic)

/* Does out.head.atomic on the request's data. The old value is in its area when it completes. */
void ucp_request_post_device_atomic(ucp_request_t *request);
