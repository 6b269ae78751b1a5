/* Flush: finding out that what was issued is done. */
#include <ucp/rma/rma.h>

/* A flush of the worker leaves the fast paths of this many idle endpoints open: the newest. */
#define UCP_FLUSH_KEPT_OPEN 8

/* The counts wrap, and billions may be issued between flushes, so compare distances from
 * `issued`. */
static void ucp_rma_confirm_count(ucp_rma_count_t *count, uint32_t covered)
{
    if (count->issued - covered < count->issued - count->confirmed) {
        count->confirmed = covered;
    }
}

void ucp_rma_confirm(const ucp_request_t *request)
{
    ucp_rma_ep_t *rma = ucp_rma_ep(request->ep);

    ucp_rma_confirm_count(&rma->by_message, ucp_rma_op(request)->covers.by_message);
    ucp_rma_confirm_count(&rma->by_device, ucp_rma_op(request)->covers.by_device);
    rma->device_lanes = ucp_rma_is_confirmed(rma->by_device) ? 0 : rma->device_lanes;
}

static ucs_status_t ucp_flush_undo(ucp_request_t *request, ucs_status_t status)
{
    ucp_rma_ep_t *rma = ucp_rma_ep(request->ep);

    /* A flush that was still waiting when the link timed out has lost what it waited for. */
    if (status == UCS_ERR_ENDPOINT_TIMEOUT) {
        request->flags &= ~UCP_REQUEST_HARMLESS;
    }
    if (rma == NULL) {
        return status;
    }
    ucp_rma_confirm(request);
    if (request->kind == UCP_REQUEST_INTERNAL) {
        ucp_rma_keep_error(request->ep, status); /* a fence's flush leaves it to the user's */
    } else if (status == UCS_OK) {
        status = rma->error;
        rma->error = UCS_OK;
    }
    return status;
}

/* Flushes the NICs' lanes. Operations by message then need a round trip to the peer; for other
 * messages, the channel knows when they have left. */
static ucs_status_t ucp_flush_lanes_step(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    const ucp_rma_ep_t *rma = ucp_rma_peek(ep);

    ucp_for_each_lane (lane, request->transfer.lanes) {
        unsigned flags = rma->device_lanes & UCS_BIT(lane) ? UCT_FLUSH_FLAG_REMOTE : 0;
        ucs_status_t status =
            ep->lanes[lane] != NULL ? uct_ep_flush(ep->lanes[lane], flags, &request->refs) : UCS_OK;
        if (status == UCS_ERR_NO_RESOURCE) {
            return status;
        }
        ucp_request_set_error(request, ucp_request_ref_if_posted(request, status));
        request->transfer.lanes &= ~UCS_BIT(lane);
    }
    return ucp_rma_is_confirmed(rma->by_message) ? ep->channel->flush(request)
                                                 : ucp_request_run(request, ucp_round_trip_step);
}

static ucs_status_t ucp_flush_step(ucp_request_t *request)
{
    const ucp_rma_ep_t *rma = ucp_rma_peek(request->ep);

    if (rma->unsettled > 0) {
        return UCS_ERR_NO_RESOURCE;
    }
    request->undo = ucp_flush_undo;
    ucp_rma_op(request)->covers.by_message = rma->by_message.issued;
    ucp_rma_op(request)->covers.by_device = rma->by_device.issued;
    request->transfer.lanes = rma->device_lanes | rma->device_lanes >> UCP_MAX_LANES;
    return ucp_request_run(request, ucp_flush_lanes_step);
}

/* Whether the failure of the endpoint would lose something that nobody has been told of. */
static bool ucp_flush_has_outstanding(const ucp_ep_t *ep)
{
    const ucp_rma_ep_t *rma = ucp_rma_peek(ep);

    return !ucp_rma_is_all_confirmed(rma) || !ucs_list_is_empty(&ep->sends) || rma->error != UCS_OK;
}

void ucp_flush_start(ucp_ep_h ep, ucp_request_t *request, bool is_strict)
{
    ucp_rma_ep_t *rma = ucp_rma_ep(ep);

    if (!is_strict && !ucp_flush_has_outstanding(ep)) {
        request->flags |= UCP_REQUEST_HARMLESS;
    }
    if (rma != NULL && ucp_ep_has_failed(ep)) {
        rma->by_message.confirmed = rma->by_message.issued; /* this flush reports them */
        rma->by_device.confirmed = rma->by_device.issued;
        rma->error = UCS_OK;
        rma->is_failure_reported = true;
    }
    ucp_ep_post(ep, &ep->sends, request, ucp_flush_step);
}

bool ucp_flush_start_child(ucp_ep_h ep, ucp_request_t *parent, bool is_strict)
{
    ucp_request_t *child = ucp_request_get_child(parent);
    if (child != NULL) {
        ucp_flush_start(ep, child, is_strict);
        ucp_request_unref(child, UCS_OK);
    }
    return child != NULL;
}

static void ucp_flush_on_barrier_done(void *handle, ucs_status_t status, void *ep)
{
    ucp_rma_ep(ep)->in_barrier = false;
}

void ucp_flush_start_barrier(ucp_ep_h ep)
{
    ucp_request_t *request = ucp_request_get_internal(ep, ucp_flush_on_barrier_done, ep);
    if (request != NULL) {
        ucp_rma_ep(ep)->in_barrier = true;
        ucp_ep_post_first(ep, request, ucp_flush_step);
    }
}

/* Whether a flush would have nothing to wait for, as far as can be seen without a request. */
static bool ucp_flush_is_needless(const ucp_ep_t *ep)
{
    if (ep->holder >= UCP_EP_CLOSED &&
        (ucp_ep_has_failed(ep) ||
         (ep->state == UCP_EP_BYE_SENT && ep->holder != UCP_EP_CLOSED_REPLY))) {
        return true; /* its close has flushed or given up what was outstanding */
    }
    return !ucp_flush_has_outstanding(ep) && ep->state != UCP_EP_CONNECTING &&
           ep->channel->is_flushed(ep);
}

/* An idle endpoint is looked at once, so a flush costs the same however many of them there are. */
static void ucp_flush_endpoints(ucp_worker_h worker, ucp_request_t *request)
{
    unsigned idle_count = 0;
    ucp_ep_h ep, next;

    ucs_list_for_each_safe (ep, next, &worker->eps, link) {
        if (!(ep->flags & UCP_EP_MAY_NEED_FLUSH)) {
            break;
        }
        if (!ucp_flush_is_needless(ep)) {
            ucp_flush_start_child(ep, request, false);
        } else if (++idle_count > UCP_FLUSH_KEPT_OPEN && ucs_list_is_empty(&ep->replies) &&
                   !worker->is_dying) {
            ucp_ep_note_idle(ep); /* reorders the list, which a dying worker is walking */
        }
    }
}

static ucs_status_ptr_t ucp_flush(ucp_worker_h worker, ucp_ep_h only,
                                  const ucp_request_param_t *param)
{
    /* Puts to mapped memory are stores, and are at the target once they have left this CPU. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);

    ucp_worker_lock(worker);
    ucp_request_t *request = ucp_request_get(worker, UCP_REQUEST_FLUSH, param);
    if (request == NULL) {
        return ucp_worker_leave(worker, UCS_STATUS_PTR(UCS_ERR_NO_MEMORY));
    }

    if (worker->is_inherited) {
        ucp_request_set_error(request, ucp_inherit_refuse(worker));
    } else if (only == NULL) {
        ucp_flush_endpoints(worker, request);
    } else if (!ucp_ep_has_failed(only) && ucp_ep_check_call(only) != UCS_OK) {
        ucp_request_set_error(request, ucp_ep_check_call(only));
    } else if (ucp_ep_has_failed(only) || !ucp_flush_is_needless(only)) {
        ucp_flush_start(only, request,
                        (only->flags & UCP_EP_HANDLES_ERRORS) || only->holder >= UCP_EP_CLOSED);
    }
    return ucp_worker_leave(worker, ucp_request_return(request, param));
}

ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param)
{
    return ucp_flush(ep->worker, ep, param);
}

ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param)
{
    return ucp_flush(worker, NULL, param);
}
