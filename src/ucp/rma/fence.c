/*
 * ucp_worker_fence(), and the order that it puts between endpoints, and between messages and
 * one-sided operations. The order among one endpoint's one-sided operations is in rma.c.
 *
 * UCX's fence is a blocking flush of the worker, so programs count on its order across endpoints.
 * Ours never blocks. It notes the endpoints that have unfinished one-sided operations. The first
 * later operation that could pass one on another endpoint starts a flush of them all, and each
 * endpoint that is then used waits for that behind a marker in its queue.
 */
#include <ucp/rma/rma.h>

#include <ucp/core/send.h>

bool ucp_fence_check_message(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;

    /* A one-sided operation may have waited for this fence already. */
    if (request->out.fences != ep->rma.fences) {
        /* The message may carry what a get or an atomic is still fetching. */
        if (ep->rma.in_barrier || ep->rma.reads > 0 || ep->rma.unsettled > 0) {
            return false;
        }

        /* A message stays behind earlier messages, and behind a NIC's puts on its own lane. */
        unsigned lanes_in_order = ep->failover == NULL ? UCS_BIT(UCP_LANE_ORDERED) : 0;
        if (ep->rma.device_lanes & ~lanes_in_order) {
            if (!(request->flags & UCP_REQUEST_AT_ONCE)) {
                ucp_flush_start_barrier(ep);
            }
            return false;
        }
    }
    ep->message_fences = request->out.fences;
    return true;
}

static ucs_status_t ucp_fence_marker_step(ucp_request_t *request)
{
    if (request->worker->fence.flushed < request->id) {
        return UCS_ERR_NO_RESOURCE;
    }
    request->ep->rma.waiting--;
    return UCS_OK;
}

/* An aborted marker has lost nothing for a later flush to report. The failure's own count stays. */
static void ucp_fence_on_marker_done(void *handle, ucs_status_t status, void *arg)
{
    ucp_ep_h ep = arg;

    if (status != UCS_OK && ep->rma.waiting > 1) {
        ep->rma.waiting--;
    }
}

/*
 * A marker waits for the flush with this number. It counts as a one-sided operation that is
 * waiting, so those on mapped memory do not skip the queue.
 */
static void ucp_fence_post_marker(ucp_ep_h ep, uint64_t flush)
{
    ucp_request_t *marker =
        ucp_ep_has_failed(ep) ? NULL : ucp_request_get_internal(ep, ucp_fence_on_marker_done, ep);

    if (marker != NULL) {
        marker->id = flush;
        ep->rma.waiting++;
        ucp_fence_track(ep);
        ucp_ep_post(ep, &ep->sends, marker, ucp_fence_marker_step);
        ucp_request_drop(marker, UCS_OK);
    }
}

/* A later fence's flush covers what an earlier one's does, so either may end first. */
static void ucp_fence_on_flushed(void *handle, ucs_status_t status, void *arg)
{
    ucp_worker_h worker = arg;
    uint64_t flush = ucp_request_of(handle)->id;
    ucp_ep_h ep;

    worker->fence.flushed = ucs_max(worker->fence.flushed, flush);
    if (worker->fence.is_flushing && flush == worker->fence.flushes) {
        worker->fence.is_pending = false;
    }
    ucs_list_for_each (ep, &worker->busy_eps, busy_link) {
        ep->is_stalled = false;
    }
}

static bool ucp_fence_has_unfinished(const ucp_ep_t *ep)
{
    return !ucp_rma_is_idle(ep) && !ucp_ep_has_failed(ep);
}

/* Returns false if `user`, the endpoint that needs it, has failed for lack of memory. */
static bool ucp_fence_start_flush(ucp_ep_h user)
{
    ucp_worker_h worker = user->worker;
    ucp_ep_h ep;

    ucp_request_t *all = ucp_request_get_internal(user, ucp_fence_on_flushed, worker);
    if (all == NULL) {
        return false;
    }
    all->id = ++worker->fence.flushes;
    worker->fence.is_flushing = true;
    worker->fence.only_ep = NULL;
    ucs_list_for_each (ep, &worker->fence.eps, fence_link) {
        ucp_request_t *child = ucp_fence_has_unfinished(ep) ? ucp_request_get_child(all) : NULL;
        if (child != NULL) {
            ucp_flush_start(ep, child, true);
            ucp_request_drop(child, UCS_OK);
        } else if (ucp_fence_has_unfinished(ep)) {
            ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory for a fence");
        }
    }
    ucp_request_drop(all, UCS_OK);
    return true;
}

void ucp_fence_wait_for_others(ucp_ep_h ep)
{
    ucp_worker_h worker = ep->worker;
    ucp_ep_h only_ep = worker->fence.only_ep;

    if (only_ep != NULL && !ucp_fence_has_unfinished(only_ep)) {
        worker->fence.is_pending = false;
    } else if (ep != only_ep && ep->marked_fences != worker->fences &&
               (worker->fence.is_flushing || ucp_fence_start_flush(ep))) {
        ep->marked_fences = worker->fences;
        ucp_fence_post_marker(ep, worker->fence.flushes);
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
    ucp_ep_h ep, next;
    unsigned count = 0;

    /* Orders the operations that are loads and stores; the count does so for the others. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    ucp_worker_lock(worker);
    ucs_list_for_each (ep, &worker->busy_eps, busy_link) {
        ucp_fence_mark_queue(ep);
    }
    if (worker->attended_ep != NULL) {
        ucp_fence_mark_queue(worker->attended_ep);
    }

    ucs_list_for_each_safe (ep, next, &worker->fence.eps, fence_link) {
        if (ucp_fence_has_unfinished(ep)) {
            worker->fence.only_ep = count++ == 0 ? ep : NULL;
        } else {
            ucp_fence_untrack(ep);
        }
    }
    worker->fences++;
    worker->fence.is_pending = count > 0;
    worker->fence.is_flushing = false;
    ucp_worker_unlock(worker);
    return UCS_OK;
}
