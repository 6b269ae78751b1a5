/*
 * One-sided operations. Each takes one of three paths:
 *
 *   at once     loads and stores of mapped memory, or a copy by the kernel
 *   by device   the bulk lane's own put or get
 *   by message  served in order by the target's progress, which checks it against a live region
 *
 * The last two leave an operation unconfirmed until a flush, or a later reply, says that it is
 * done. A fence only counts; the next operation on an endpoint with unconfirmed ones puts a flush
 * ahead of itself and waits in the queue. A write also waits for earlier gets that it may overlap.
 * Every atomic is done by a CPU of the target's host, so all of them are atomic with each other.
 */
#ifndef UCP_RMA_H
#define UCP_RMA_H

#include <ucp/core/receive.h>
#include <ucp/rma/mem.h>

UCS_INLINE bool ucp_rma_is_confirmed(ucp_rma_count_t count)
{
    return count.issued == count.confirmed;
}

/* With nothing unconfirmed or waiting, any operation may go at once. */
UCS_INLINE bool ucp_rma_is_idle(const ucp_ep_t *ep)
{
    return ep->rma.waiting == 0 && ucp_rma_is_confirmed(ep->rma.by_message) &&
           ucp_rma_is_confirmed(ep->rma.by_device);
}

UCS_INLINE ucs_status_t ucp_rkey_check(const ucp_rkey_t *rkey, uint64_t address, size_t size,
                                       unsigned access)
{
    return ucp_region_check(rkey->address, rkey->length, rkey->access, address, size, access);
}

/* The local address for an operation that needs nothing but loads and stores; or NULL. */
UCS_INLINE void *ucp_rma_direct(const ucp_ep_t *ep, const ucp_rkey_t *rkey, uint64_t address,
                                size_t size, unsigned access)
{
    bool is_direct = rkey != NULL && rkey->mapped.component != NULL && ucp_rma_is_idle(ep) &&
                     ucp_rkey_check(rkey, address, size, access) == UCS_OK;
    return ucs_likely(is_direct) ? (void *)(address + rkey->mapped.bundle.rkey) : NULL;
}

/*
 * A word is copied by one load and one store. memcpy and ucs_copy_small() store it twice, and so
 * could set a flag again that the target has seen and cleared in between.
 */
UCS_INLINE void ucp_rma_copy(void *dest, const void *source, size_t length)
{
    if (ucs_likely(length == sizeof(uint64_t))) {
        memcpy(dest, source, sizeof(uint64_t));
    } else if (length == sizeof(uint32_t)) {
        memcpy(dest, source, sizeof(uint32_t));
    } else if (length == sizeof(uint16_t)) {
        memcpy(dest, source, sizeof(uint16_t));
    } else if (length == sizeof(uint8_t)) {
        memcpy(dest, source, sizeof(uint8_t));
    } else {
        ucs_copy_small(dest, source, length);
    }
}

/* rma.c: notes an error, with a line of log, unless the key allows the operation. */
void ucp_rma_aim(ucp_request_t *request, ucp_rkey_h rkey, uint64_t address, size_t size,
                 unsigned access);

/* Posts a request that has been aimed, and gives what the call returns. */
ucs_status_ptr_t ucp_rma_submit(ucp_ep_h ep, ucp_request_t *request,
                                const ucp_request_param_t *param);

/* The same for one of our own requests. Drops the caller's hold. */
void ucp_rma_post(ucp_ep_h ep, ucp_request_t *request);

/* atomic.c: does an atomic, and stores the old value in `result` unless that is NULL. */
void ucp_atomic_apply(const ucp_wire_atomic_t *atomic, void *word, void *result);

/* flush.c */

/* With is_strict, a failed endpoint is an error even if nothing was at stake. */
void ucp_flush_start(ucp_ep_h ep, ucp_request_t *request, bool is_strict);

/* Puts a flush at the head of the queue, and holds back one-sided operations until it is done. */
void ucp_flush_start_barrier(ucp_ep_h ep);

ucs_status_t ucp_rma_wind_up(ucp_request_t *request, ucs_status_t status);
void ucp_rma_on_refusal(ucp_ep_h ep, ucs_status_t status);

/* target.c */
void ucp_rma_on_put(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_rma_on_get(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_rma_on_atomic(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_rma_on_flush(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);

/* A peer's put or get may take several progress calls, and the user may unmap in between. */
UCS_INLINE bool ucp_rma_is_still_mapped(const ucp_request_t *request)
{
    return ucs_likely(!(request->flags & UCP_REQUEST_IN_REGION)) ||
           ucp_mem_check(request->worker->context, request->rma.region,
                         (uintptr_t)request->data.buffer, request->data.length,
                         UCT_MD_MEM_ACCESS_LOCAL_READ) == UCS_OK;
}

#endif
