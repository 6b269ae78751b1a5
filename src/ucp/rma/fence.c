/*
 * ucp_worker_fence(), and the order that it puts between endpoints, and between messages and
 * one-sided operations. The order among one endpoint's one-sided operations is in choose.c.
 *
 * UCX's fence is a blocking flush of the worker, so programs count on its order across endpoints.
 * Ours never blocks. It notes the endpoints that have unfinished one-sided operations. The first
 * later operation that could pass one on another endpoint starts a flush of them all, and each
 * endpoint that is then used waits for that behind a marker in its queue.
 */
#include <ucp/rma/rma.h>

static bool ucp_fence_has_unfinished(const ucp_ep_t *ep)
{
    return !ucp_rma_is_idle(ep) && !ucp_ep_has_failed(ep);
}

/* Whether a message may carry what a get or an atomic from before the fence is still fetching. */
static bool ucp_fence_awaits_completions(const ucp_rma_ep_t *rma)
{
    return rma->in_barrier || rma->reads > 0 || rma->unsettled > 0;
}

/* A message stays behind earlier messages, and behind a NIC's puts on its own lane. */
static bool ucp_fence_needs_barrier(const ucp_rma_ep_t *rma)
{
    return rma->device_lanes & ~rma->ep->channel->fixed_lane;
}

/* A gate holds up the messages behind it. Its id is the epoch that they were posted in. */
static ucs_status_t ucp_fence_gate_step(ucp_request_t *request)
{
    const ucp_rma_ep_t *rma = ucp_rma_ep(request->ep);

    if (request->id == rma->done_epoch) {
        return UCS_OK; /* a one-sided operation has waited for this fence already */
    }
    if (ucp_fence_awaits_completions(rma)) {
        return UCS_ERR_NO_RESOURCE;
    }
    if (ucp_fence_needs_barrier(rma)) {
        ucp_flush_start_barrier(request->ep);
        return UCS_ERR_NO_RESOURCE;
    }
    return UCS_OK;
}

/* Has the next fence look at the endpoint. After a fence, no fast path opens before this call. */
static void ucp_fence_track(ucp_rma_ep_t *rma)
{
    if (ucs_unlikely(ucs_list_is_empty(&rma->fence_link)) && !ucp_ep_has_failed(rma->ep)) {
        ucs_list_add_tail(&ucp_rma_worker(rma->ep->worker)->eps, &rma->fence_link);
    }
}

void ucp_fence_untrack(ucp_ep_h ep)
{
    if (ucp_rma_ep(ep) != NULL) {
        ucs_list_del(&ucp_rma_ep(ep)->fence_link);
        ucs_list_head_init(&ucp_rma_ep(ep)->fence_link);
    }
}

static ucs_status_t ucp_fence_marker_step(ucp_request_t *request)
{
    return ucp_rma_worker(request->worker)->flushed < request->id ? UCS_ERR_NO_RESOURCE : UCS_OK;
}

static void ucp_fence_on_marker_done(void *handle, ucs_status_t status, void *ep)
{
    ucp_rma_ep(ep)->waiting--;
}

/*
 * A marker waits for the flush with this number. It counts as waiting, so that operations on mapped
 * memory do not skip the queue.
 */
static void ucp_fence_post_marker(ucp_ep_h ep, uint64_t flush)
{
    ucp_rma_ep_t *rma = ucp_ep_has_failed(ep) ? NULL : ucp_rma_get_ep(ep);
    ucp_request_t *marker =
        rma != NULL ? ucp_request_get_internal(ep, ucp_fence_on_marker_done, ep) : NULL;

    if (marker == NULL) {
        ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory for a fence");
        return;
    }
    marker->id = flush;
    rma->waiting++;
    rma->marked_epoch = flush != 0 ? ep->worker->fence_epoch : rma->marked_epoch;
    ep->may_copy = false;
    ucp_fence_track(rma);
    ucp_ep_post(ep, &ep->sends, marker, ucp_fence_marker_step);
    ucp_request_unref(marker, UCS_OK);
}

/* A later fence's flush covers what an earlier one's does, so either may end first. */
static void ucp_fence_on_flushed(void *handle, ucs_status_t status, void *arg)
{
    ucp_worker_h worker = arg;
    ucp_rma_worker_t *state = ucp_rma_worker(worker);
    uint64_t flush = ucp_request_of(handle)->id;
    ucp_ep_h ep;

    state->flushed = ucs_max(state->flushed, flush);
    if (state->is_flushing && flush == state->flushes) {
        worker->is_fencing = false;
    }
    ucs_list_for_each (ep, &worker->busy_eps, busy_link) {
        ep->flags &= ~UCP_EP_STALLED;
    }
}

/* Flushes all tracked endpoints. Returns false if `user` has failed for lack of memory. */
static bool ucp_fence_start_flush(ucp_ep_h user)
{
    ucp_rma_worker_t *state = ucp_rma_worker(user->worker);
    ucp_rma_ep_t *rma;

    ucp_request_t *all = ucp_request_get_internal(user, ucp_fence_on_flushed, user->worker);
    if (all == NULL) {
        return false;
    }
    all->id = ++state->flushes;
    state->is_flushing = true;
    state->only_ep = NULL;
    ucs_list_for_each (rma, &state->eps, fence_link) {
        if (ucp_fence_has_unfinished(rma->ep) && !ucp_flush_start_child(rma->ep, all, true)) {
            ucp_ep_fail(rma->ep, UCS_ERR_NO_MEMORY, "no memory for a fence");
        }
    }
    ucp_request_unref(all, UCS_OK);
    return true;
}

/* Keeps what is posted next behind the unfinished operations of the other endpoints. */
static void ucp_fence_wait_for_others(ucp_ep_h ep)
{
    ucp_worker_h worker = ep->worker;
    const ucp_rma_worker_t *state = ucp_rma_worker(worker);

    if (state->only_ep != NULL && !ucp_fence_has_unfinished(state->only_ep)) {
        worker->is_fencing = false;
    } else if (ep != state->only_ep && ucp_rma_peek(ep)->marked_epoch != worker->fence_epoch &&
               (state->is_flushing || ucp_fence_start_flush(ep))) {
        ucp_fence_post_marker(ep, state->flushes);
    }
}

void ucp_fence_on_operation(ucp_rma_ep_t *rma)
{
    if (ucs_unlikely(rma->ep->worker->is_fencing)) {
        ucp_fence_wait_for_others(rma->ep);
    }
    ucp_fence_track(rma);
}

void ucp_fence_on_message(ucp_ep_h ep)
{
    if (ep->worker->is_fencing) {
        ucp_fence_wait_for_others(ep);
    }

    const ucp_rma_ep_t *rma = ucp_rma_ep(ep);
    bool may_wait = rma != NULL && !ucp_ep_has_failed(ep) &&
                    (ucp_fence_awaits_completions(rma) || ucp_fence_needs_barrier(rma) ||
                     (!ucp_rma_is_idle(ep) && !ucs_list_is_empty(&ep->sends)));
    ucp_request_t *gate = may_wait ? ucp_request_get_internal(ep, NULL, NULL) : NULL;
    if (gate != NULL) {
        gate->id = ep->worker->fence_epoch;
        ucp_ep_post(ep, &ep->sends, gate, ucp_fence_gate_step);
        ucp_request_unref(gate, UCS_OK);
    }
}

/* Keeps later operations behind the messages that are queued now. */
static void ucp_fence_mark_queue(ucp_ep_h ep)
{
    if (!ucs_list_is_empty(&ep->sends) &&
        ucs_container_of(ep->sends.prev, ucp_request_t, link)->step != ucp_fence_marker_step) {
        ucp_fence_post_marker(ep, 0);
    }
}

ucs_status_t ucp_worker_fence(ucp_worker_h worker)
{
    ucp_rma_worker_t *state = ucp_rma_worker(worker);
    ucp_rma_ep_t *rma, *next;
    ucp_ep_h ep;
    unsigned count = 0;

    /* Orders the operations that are loads and stores; the new epoch does so for the others. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    ucp_worker_lock(worker);
    ucs_list_for_each (ep, &worker->busy_eps, busy_link) {
        ucp_fence_mark_queue(ep);
    }
    if (worker->attended_ep != NULL) {
        ucp_fence_mark_queue(worker->attended_ep);
    }

    ucs_list_for_each_safe (rma, next, &state->eps, fence_link) {
        ep = rma->ep;
        if (ucp_fence_has_unfinished(ep)) {
            state->only_ep = count++ == 0 ? ep : NULL;
        } else {
            ucp_fence_untrack(ep);
        }
    }
    ucp_worker_next_epoch(worker);
    worker->is_fencing = count > 0;
    state->is_flushing = false;
    ucp_worker_unlock(worker);
    return UCS_OK;
}
