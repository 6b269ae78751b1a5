/* Flush: finding out that what was issued is done. */
#include <ucp/rma/rma.h>

#include <ucp/core/failover.h>
#include <ucp/core/send.h>

#include <ucs/debug/log.h>

/* A flush of the worker leaves the fast paths of this many idle endpoints open: the newest. */
#define UCP_FLUSH_KEPT_OPEN 8

/* The counts wrap, and a program may issue billions between flushes: so measure from the newest. */
static void ucp_rma_confirm(ucp_rma_count_t *count, uint32_t covered)
{
    if (count->issued - covered < count->issued - count->confirmed) {
        count->confirmed = covered;
    }
}

/* A failed operation is settled too: its error has been reported, and nobody need wait for it. */
ucs_status_t ucp_rma_wind_up(ucp_request_t *request, ucs_status_t status)
{
    ucp_ep_h ep = request->ep;

    ep->rma.reads -= !!(request->flags & UCP_REQUEST_READS);
    ep->rma.unsettled -= !!(request->flags & UCP_REQUEST_UNSETTLED);
    if ((request->flags & UCP_REQUEST_UNSETTLED) && ucp_rma_is_put(request) &&
        request->rma.rkey != NULL) {
        ep->rma.error = ep->rma.error ?: status; /* so that no strong signal vouches for it */
    }
    if (request->flags & UCP_REQUEST_AIMED) {
        ucp_rma_unaim(request);
    }
    if (request->flags & UCP_REQUEST_CONFIRMS) {
        ucp_rma_confirm(&ep->rma.by_message, request->rma.covers.by_message);
        ucp_rma_confirm(&ep->rma.by_device, request->rma.covers.by_device);
        ep->rma.device_lanes = ucp_rma_is_confirmed(ep->rma.by_device) ? 0 : ep->rma.device_lanes;
    }
    if (request->kind == UCP_REQUEST_INTERNAL && !(request->flags & UCP_REQUEST_AIMED)) {
        ep->rma.error = ep->rma.error ?: status; /* a fence's flush leaves it to the user's */
    }
    if (request->kind == UCP_REQUEST_FLUSH && status == UCS_OK) {
        status = ep->rma.error;
        ep->rma.error = UCS_OK;
    }
    return status;
}

void ucp_rma_on_refusal(ucp_ep_h ep, ucs_status_t status)
{
    if (ep->rma.error == UCS_OK) {
        ucs_error(
            "endpoint %s: the peer refused a put or an atomic, whose region it has unmapped: %s",
            ep->name, ucs_status_string(status));
        ep->rma.error = status;
    }
}

static ucs_status_t ucp_flush_lane(ucp_request_t *request, ucp_lane_t lane)
{
    uct_ep_h uct_ep = request->ep->lanes[lane];
    unsigned flags = request->ep->rma.device_lanes & UCS_BIT(lane) ? UCT_FLUSH_FLAG_REMOTE : 0;

    return uct_ep == NULL
               ? UCS_OK
               : ucp_request_hold_if_posted(request, uct_ep_flush(uct_ep, flags, &request->holds));
}

/*
 * Messages have left once the lane says so. Only one-sided ones need a word from the peer, and
 * records, which may yet have to be sent again.
 */
static ucs_status_t ucp_flush_lanes_step(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;

    ucp_for_each_lane (lane, request->bulk.lanes) {
        ucs_status_t status = ucp_flush_lane(request, lane);
        if (status == UCS_ERR_NO_RESOURCE) {
            return status;
        }
        ucp_request_note(request, status);
        request->bulk.lanes &= ~UCS_BIT(lane);
    }
    if (!ucp_rma_is_confirmed(ep->rma.by_message) || !ucp_failover_is_acknowledged(ep)) {
        return ucp_request_go_on(request, ucp_echo_step);
    }
    return ep->failover == NULL ? ucp_flush_lane(request, UCP_LANE_ORDERED) : UCS_OK;
}

static ucs_status_t ucp_flush_step(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;

    if (ep->rma.unsettled > 0) {
        return UCS_ERR_NO_RESOURCE;
    }
    request->flags |= UCP_REQUEST_CONFIRMS;
    request->rma.covers.by_message = ep->rma.by_message.issued;
    request->rma.covers.by_device = ep->rma.by_device.issued;
    request->bulk.lanes = ep->rma.device_lanes | ep->rma.device_lanes >> UCP_MAX_LANES;
    return ucp_request_go_on(request, ucp_flush_lanes_step);
}

/*
 * Whether the failure of the endpoint would lose something that nobody has been told of. Aborted
 * operations still count as waiting, beside the one that a failure adds.
 */
static bool ucp_flush_has_stakes(const ucp_ep_t *ep)
{
    return !ucp_rma_is_confirmed(ep->rma.by_message) || !ucp_rma_is_confirmed(ep->rma.by_device) ||
           !ucs_list_is_empty(&ep->sends) || ep->rma.error != UCS_OK || ep->rma.waiting > 1;
}

void ucp_flush_start(ucp_ep_h ep, ucp_request_t *request, bool is_strict)
{
    if (!is_strict && !ucp_flush_has_stakes(ep)) {
        request->flags |= UCP_REQUEST_HARMLESS;
    }
    if (ucp_ep_has_failed(ep)) {
        ep->rma.by_message.confirmed = ep->rma.by_message.issued; /* this flush tells of them */
        ep->rma.by_device.confirmed = ep->rma.by_device.issued;
        ep->rma.waiting = 1;
        ep->rma.error = UCS_OK;
    }
    ucp_ep_post(ep, &ep->sends, request, ucp_flush_step);
}

void ucp_flush_keep_error(void *handle, ucs_status_t status, void *arg)
{
    ucp_ep_h ep = arg;
    ep->rma.error = ep->rma.error ?: status;
}

static void ucp_flush_on_barrier_done(void *handle, ucs_status_t status, void *ep)
{
    ((ucp_ep_h)ep)->rma.in_barrier = false;
}

void ucp_flush_start_barrier(ucp_ep_h ep)
{
    ucp_request_t *request = ucp_request_get_internal(ep, ucp_flush_on_barrier_done, ep);
    if (request != NULL) {
        ep->rma.in_barrier = true;
        ucp_ep_post_first(ep, request, ucp_flush_step);
    }
}

/* Whether a flush would have nothing to wait for, as far as can be seen without a request. */
static bool ucp_flush_is_needless(const ucp_ep_t *ep)
{
    uct_ep_h lane = ep->lanes[UCP_LANE_ORDERED];

    if (ep->holder >= UCP_EP_CLOSED &&
        (ucp_ep_has_failed(ep) || (ep->said_bye && !ep->is_lent_closed))) {
        return true; /* its close has flushed or given up what was outstanding */
    }
    return !ucp_flush_has_stakes(ep) && ep->state != UCP_EP_CONNECTING &&
           (ep->failover != NULL ? ucp_failover_is_acknowledged(ep)
                                 : lane == NULL || uct_ep_flush(lane, 0, NULL) == UCS_OK);
}

/* An idle endpoint is looked at once, so a flush costs the same however many of them there are. */
static void ucp_flush_endpoints(ucp_worker_h worker, ucp_request_t *request)
{
    unsigned idle_count = 0;
    ucp_ep_h ep, next;

    ucs_list_for_each_safe (ep, next, &worker->eps, link) {
        if (!ep->may_need_flush) {
            break;
        }
        if (!ucp_flush_is_needless(ep)) {
            ucp_request_t *child = ucp_request_get_child(request);
            if (child != NULL) {
                ucp_flush_start(ep, child, false);
                ucp_request_drop(child, UCS_OK);
            }
        } else if (++idle_count > UCP_FLUSH_KEPT_OPEN && ucs_list_is_empty(&ep->replies)) {
            ucp_ep_note_idle(ep);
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
        ucp_request_note(request, ucp_inherit_refuse(worker));
    } else if (only == NULL) {
        ucp_flush_endpoints(worker, request);
    } else if (ucp_ep_has_failed(only) || !ucp_flush_is_needless(only)) {
        ucp_flush_start(only, request, only->reports_resets || only->holder >= UCP_EP_CLOSED);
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
