/*
 * ucp_worker_fence(), and the order that it puts between messages and one-sided operations. The
 * order among one-sided operations is in rma.c.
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
    request->ep->rma.waiting--;
    return UCS_OK;
}

/*
 * Puts, gets and atomics on mapped memory skip the queue unless one of them waits in it. A marker
 * counts as one, and so keeps them behind the messages that are queued now.
 */
static void ucp_fence_mark_queue(ucp_ep_h ep)
{
    if (ucs_list_is_empty(&ep->sends) || ucp_ep_has_failed(ep) ||
        ucs_container_of(ep->sends.prev, ucp_request_t, link)->step == ucp_fence_marker_step) {
        return;
    }
    ucp_request_t *marker = ucp_request_get_internal(ep, NULL, NULL);
    if (marker != NULL) {
        ep->rma.waiting++;
        ucp_ep_post(ep, &ep->sends, marker, ucp_fence_marker_step);
        ucp_request_drop(marker, UCS_OK);
    }
}

ucs_status_t ucp_worker_fence(ucp_worker_h worker)
{
    ucp_ep_h ep;

    /* Orders the operations that are loads and stores; the count does so for the others. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    ucp_worker_lock(worker);
    worker->fences++;
    ucs_list_for_each (ep, &worker->busy_eps, busy_link) {
        ucp_fence_mark_queue(ep);
    }
    ucp_worker_unlock(worker);
    return UCS_OK;
}
