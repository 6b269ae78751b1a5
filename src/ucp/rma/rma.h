/*
 * One-sided operations. Each takes one of three paths:
 *
 *   at once     loads and stores of mapped memory, or a copy by the kernel
 *   by device   a NIC's own put, get or atomic
 *   by message  served in order by the target's progress, which checks it against a live region
 *
 * The last two leave an operation unconfirmed until a flush, or a later reply, says that it is
 * done. One that may take several goes is "unsettled" until it completes, and a flush waits for it.
 *
 * A fence only counts. The next operation that could pass an unconfirmed one puts a flush ahead of
 * itself and waits in the queue. A write also waits for earlier gets that it may overlap.
 */
#ifndef UCP_RMA_H
#define UCP_RMA_H

#include <ucp/core/receive.h>
#include <ucp/rma/mem.h>

UCS_INLINE bool ucp_rma_is_confirmed(ucp_rma_count_t count)
{
    return count.issued == count.confirmed;
}

/* Whether the endpoint has no one-sided operation that is unconfirmed or waiting. */
UCS_INLINE bool ucp_rma_is_idle(const ucp_ep_t *ep)
{
    return ep->rma.waiting == 0 && ucp_rma_is_confirmed(ep->rma.by_message) &&
           ucp_rma_is_confirmed(ep->rma.by_device);
}

/* The same, and no fence has to wait for another endpoint. */
UCS_INLINE bool ucp_rma_is_unhindered(const ucp_ep_t *ep)
{
    return ucp_rma_is_idle(ep) && !ep->worker->fence.is_pending;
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
    bool is_direct =
        rkey != NULL && (rkey->direct_access & access) && ucp_rma_is_unhindered(ep) &&
        ucp_region_check(rkey->address, rkey->length, access, address, size, access) == UCS_OK &&
        ucp_rkey_is_live(rkey);
    return ucs_likely(is_direct) ? (void *)(address + rkey->mapped.rkey) : NULL;
}

/* The same for a region of this context, at its own address. Returns it pinned, or NULL. */
UCS_INLINE ucp_mem_h ucp_rma_direct_own(const ucp_ep_t *ep, const ucp_rkey_t *rkey,
                                        uint64_t address, size_t size, unsigned access)
{
    ucp_mem_h mem = NULL;

    if (rkey != NULL && (rkey->direct_access & access) && rkey->mapped.handle == NULL &&
        ucp_rma_is_unhindered(ep)) {
        ucp_mem_pin(ep->worker->context, rkey->region, address, size, access, &mem);
    }
    return mem;
}

/* Whether a lane has a key to the region, or needs none. */
UCS_INLINE bool ucp_rkey_for_lane(const ucp_rkey_t *rkey, const ucp_route_t *route, ucp_lane_t lane,
                                  uct_rkey_t *key_p)
{
    unsigned md = route->key.lanes[lane].peer_md;
    bool has_key = rkey->mds & UCS_BIT(md);

    *key_p = has_key ? rkey->keys[md] : 0;
    return has_key || !(route->ifaces[lane]->md->attr.cap.flags & UCT_MD_FLAG_NEED_RKEY);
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

UCS_INLINE bool ucp_rma_is_put(const ucp_request_t *request)
{
    return request->rma.access == UCT_MD_MEM_ACCESS_REMOTE_PUT;
}

UCS_INLINE bool ucp_rma_is_get(const ucp_request_t *request)
{
    return request->rma.access == UCT_MD_MEM_ACCESS_REMOTE_GET;
}

/* NICs are given only 64-bit atomics. Doing a narrower one on the word round it would write its
 * neighbour too, so those are the CPUs' in every domain. */
UCS_INLINE bool ucp_atomic_fits_nic(const ucp_wire_atomic_t *atomic)
{
    return atomic->access.length == sizeof(uint64_t);
}

/* Counts an operation that a flush of these lanes confirms. See UCP_RMA_PASSABLE(). */
UCS_INLINE void ucp_rma_note_by_device(ucp_ep_h ep, unsigned lanes)
{
    ep->rma.by_device.issued++;
    ep->rma.device_lanes |= lanes;
}

/* rma.c */

/* Logs why, unless the key allows the operation. */
ucs_status_t ucp_rma_check(const ucp_rkey_t *rkey, uint64_t address, size_t size, unsigned access);

/* Makes the request this operation, or notes why it cannot be. The key is NULL for size 0. */
void ucp_rma_aim(ucp_request_t *request, ucp_ep_h ep, ucp_rkey_h rkey, uint64_t address,
                 size_t size, unsigned access);

/* Lets go of its keys and its list. */
void ucp_rma_unaim(ucp_request_t *request);

/* Posts a request that has been aimed, and gives what the call returns. */
ucs_status_ptr_t ucp_rma_submit(ucp_request_t *request, const ucp_request_param_t *param);

/* The same for one of our own requests. Drops the caller's hold. */
void ucp_rma_post(ucp_request_t *request);

/* The step that chooses the path, and waits for its turn. */
ucs_status_t ucp_rma_start(ucp_request_t *request);

/* Counts an operation that only its own completion confirms. */
void ucp_rma_note_unsettled(ucp_request_t *request);

/* move.c: the steps of each path, on bulk.lanes. */
ucs_status_t ucp_rma_in_place(ucp_request_t *request);
ucs_status_t ucp_rma_by_message(ucp_request_t *request);
ucs_status_t ucp_rma_by_parts(ucp_request_t *request);
ucs_status_t ucp_rma_by_bulk(ucp_request_t *request, ucp_proto_t proto);

/* Fails an operation whose region is found unmapped here. The next flush reports a put's too. */
void ucp_rma_refuse(ucp_request_t *request, ucs_status_t status);

/* The rails that have a key to the request's region. Fills in bulk.keys. */
ucp_lanes_t ucp_rma_keyed_rails(ucp_request_t *request);

/* put_get.c: any put, with a signal or NULL; or any get. Takes the worker's lock. */
ucs_status_ptr_t ucp_rma(ucp_ep_h ep, void *buffer, size_t count, uint64_t address, ucp_rkey_h rkey,
                         const ucp_request_param_t *param, unsigned access,
                         const ucpx_signal_t *signal);

/* list.c: puts of the SGL datatype, as one list on a lane or else element by element. */
ucs_status_ptr_t ucp_list_put(ucp_request_t *request, ucp_ep_h ep, const ucp_dt_local_sgl_t *local,
                              size_t count, const ucp_request_param_t *param,
                              const ucpx_signal_t *signal);
ucs_status_t ucp_list_step(ucp_request_t *request);
ucp_lane_t ucp_list_lane(const struct ucp_put_list *list);
void ucp_list_free(ucp_ep_h ep, struct ucp_put_list *list);

/* signal.c */

/* Adds a signal to a put that has been aimed. */
void ucp_signal_attach(ucp_request_t *request, const ucpx_signal_t *signal);

/* The lane whose list the signal could follow, or UCP_NO_LANE. */
ucp_lane_t ucp_signal_lane(const ucp_ep_t *ep, const ucpx_signal_t *signal);

/* Hands the data of the put at the head of the queue to a child, which goes ahead of it. */
ucs_status_t ucp_signal_split(ucp_request_t *request);

/* Posts a list on the request's one lane, and with `is_last` its signal, if any, behind it. */
ucs_status_t ucp_signal_post_list(ucp_request_t *request, uct_sgl_t *sgl, bool is_last);

/* Fills in the signal's part of a message. */
void ucp_signal_write(const ucpx_signal_t *signal, ucp_wire_signal_t *head);

/* Pairs with the acquire in ucpx_signal_read(), so that the data is there before the signal. */
UCS_INLINE void ucp_signal_raise(uint64_t *word, bool is_set, uint64_t value)
{
    if (is_set) {
        __atomic_store_n(word, value, __ATOMIC_RELEASE);
    } else {
        __atomic_fetch_add(word, value, __ATOMIC_RELEASE);
    }
}

/* atomic.c: does an atomic, and stores the old value in `result` unless that is NULL. */
void ucp_atomic_apply(const ucp_wire_atomic_t *atomic, void *word, void *result);

/* What a 64-bit atomic makes of a word. */
static inline uint64_t ucp_atomic_outcome(const ucp_wire_atomic_t *atomic, uint64_t word)
{
    ucp_atomic_apply(atomic, &word, NULL);
    return word;
}

/* loopback.c */

/* At the target: does an atomic in the domain of its region, which is pinned, and gives the old
 * value. */
ucs_status_t ucp_domain_serve(ucp_worker_h worker, ucp_mem_h mem, const ucp_wire_atomic_t *atomic,
                              uint64_t *result);
void ucp_loopback_close(ucp_worker_h worker);

/* domain.c */

/* A lane that is alive and leads to the NIC of the key's domain, or UCP_NO_LANE. */
ucp_lane_t ucp_domain_lane(const ucp_ep_t *ep, const ucp_rkey_t *rkey);

/* The step of an atomic, or of a SET signal alone, that the NIC does on the request's one lane. */
ucs_status_t ucp_domain_atomic(ucp_request_t *request);

/*
 * Takes what the posting of an atomic on the request's one lane has returned, and counts it in the
 * completion. With failover no flush covers the lane, so that also waits for it to be visible.
 */
ucs_status_t ucp_domain_posted(ucp_request_t *request, ucs_status_t status, uct_completion_t *comp);

#define UCP_DOMAIN_TEXT_MAX 96
const char *ucp_domain_text(ucp_context_h context, char text[UCP_DOMAIN_TEXT_MAX]);

/* fence.c */

void ucp_fence_wait_for_others(ucp_ep_h ep);

/* For each operation of the user's, before it is posted. */
UCS_INLINE void ucp_fence_enter(ucp_ep_h ep)
{
    if (ucs_unlikely(ep->worker->fence.is_pending)) {
        ucp_fence_wait_for_others(ep);
    }
}

/* Has the next fence look at the endpoint. After a fence, no fast path opens before this. */
UCS_INLINE void ucp_fence_track(ucp_ep_h ep)
{
    if (ucs_unlikely(ucs_list_is_empty(&ep->fence_link)) && !ucp_ep_has_failed(ep)) {
        ucs_list_add_tail(&ep->worker->fence.eps, &ep->fence_link);
    }
}

UCS_INLINE void ucp_fence_untrack(ucp_ep_h ep)
{
    ucs_list_del(&ep->fence_link);
    ucs_list_head_init(&ep->fence_link);
}

bool ucp_fence_check_message(ucp_request_t *request);

/* Whether a tagged, active or stream send at the head of the queue has no fence to wait for. */
UCS_INLINE bool ucp_fence_lets_message_go(ucp_request_t *request)
{
    return ucs_likely(request->out.fences == request->ep->message_fences) ||
           ucp_fence_check_message(request);
}

/* flush.c */

/* With is_strict, a failed endpoint is an error even if nothing was at stake. */
void ucp_flush_start(ucp_ep_h ep, ucp_request_t *request, bool is_strict);

/* Puts a flush at the head of the queue, and holds back one-sided operations until it is done. */
void ucp_flush_start_barrier(ucp_ep_h ep);

/* The callback of a request that nobody waits for: leaves its error to the next flush of `ep`. */
void ucp_flush_keep_error(void *handle, ucs_status_t status, void *ep);

ucs_status_t ucp_rma_wind_up(ucp_request_t *request, ucs_status_t status);
void ucp_rma_on_refusal(ucp_ep_h ep, ucs_status_t status);

/* target.c */
void ucp_rma_on_put(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_rma_on_signal(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_rma_on_get(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_rma_on_atomic(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_rma_on_flush(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);

/*
 * A peer's put may take several progress calls, and the user may unmap in between. So a request
 * with UCP_REQUEST_IN_REGION is pinned for each piece. Returns false if the region has gone. For
 * other requests these do nothing.
 */
bool ucp_rma_pin_region(ucp_request_t *request);

UCS_INLINE bool ucp_rma_pin(ucp_request_t *request)
{
    return ucs_likely(!(request->flags & UCP_REQUEST_IN_REGION)) || ucp_rma_pin_region(request);
}

UCS_INLINE void ucp_rma_unpin(ucp_request_t *request)
{
    if (ucs_unlikely(request->flags & UCP_REQUEST_IN_REGION)) {
        ucp_mem_unpin(request->memh);
        request->memh = NULL;
    }
}

/*
 * Whether the answer to a get is sent straight from the region. The transport may then read it
 * after an unmap, so a DONE follows the data, and says whether the region is still mapped.
 */
UCS_INLINE bool ucp_rma_get_is_lent(const ucp_ep_t *ep, ucp_lane_t lane, size_t length)
{
    const ucp_lane_limits_t *limits = &ep->route->model.ordered.am;

    return lane != UCP_LANE_ORDERED ||
           (limits->max_zcopy > 0 && ep->failover == NULL && length > limits->max_copy);
}

#endif
