/* The life of an endpoint: its states, failing, and retiring. */
#include <ucp/core/ep.h>

#include <ucp/core/lane.h>
#include <ucp/core/queue.h>

#include <stdarg.h>

/* A retired endpoint's memory is reused only after this many others have retired. */
#define UCP_EP_QUARANTINE 64

void ucp_ep_set_state(ucp_ep_h ep, ucp_ep_state_t state)
{
    static const unsigned sources[] = {
        [UCP_EP_UNUSED] = UCS_BIT(UCP_EP_CONNECTING) | UCS_BIT(UCP_EP_RELEASING),
        [UCP_EP_READY] = UCS_MASK(UCP_EP_READY) | UCS_BIT(UCP_EP_RELEASING),
        [UCP_EP_RELEASING] = UCS_BIT(UCP_EP_READY),
        [UCP_EP_BYE_SENT] = UCS_BIT(UCP_EP_READY) | UCS_BIT(UCP_EP_RELEASING),
        [UCP_EP_FAILED] = UCS_MASK(UCP_EP_FAILED),
        [UCP_EP_ABORTED] = UCS_BIT(UCP_EP_FAILED),
        [UCP_EP_REPORTED] = UCS_BIT(UCP_EP_ABORTED),
        [UCP_EP_RETIRED] = UCS_BIT(UCP_EP_ABORTED) | UCS_BIT(UCP_EP_REPORTED)};

    ucs_assert(sources[state] & UCS_BIT(ep->state));
    ep->state = state;
    ucp_ep_set_fast_paths(ep, false);
}

void *ucp_ep_make_state(ucp_ep_h ep, ucp_slot_t slot, size_t size)
{
    ep->states[slot] = calloc(1, size);
    if (ep->states[slot] == NULL) {
        ucs_error("no memory for an endpoint");
    }
    return ep->states[slot];
}

void ucp_ep_free_state(ucp_ep_h ep, ucp_slot_t slot)
{
    free(ep->states[slot]);
    ep->states[slot] = NULL;
}

/* A call that races with a close may give a retired endpoint a struct, so reuse calls this too. */
static void ucp_ep_free_states(ucp_ep_h ep)
{
    for (ucp_slot_t slot = 0; slot < UCP_SLOT_COUNT; slot++) {
        ucp_ep_free_state(ep, slot);
    }
}

static ucp_ep_h ucp_ep_alloc(ucp_worker_h worker)
{
    if (worker->retired_count > UCP_EP_QUARANTINE) {
        ucp_ep_h ep = ucs_list_head(&worker->retired_eps, ucp_ep_t, link);
        if (!(ep->flags & UCP_EP_SCHEDULED) && ep->requests == 0 && ep->refs == 0) {
            ucp_ep_free_states(ep);
            ucs_list_del(&ep->link);
            worker->retired_count--;
            return ep;
        }
    }
    return aligned_alloc(64, ucs_align_up(sizeof(ucp_ep_t), 64));
}

ucp_ep_h ucp_ep_new(ucp_worker_h worker)
{
    ucp_ep_h ep = ucp_ep_alloc(worker);
    if (ep == NULL) {
        ucs_error("no memory for an endpoint");
        return NULL;
    }

    *ep = (ucp_ep_t){.worker = worker};
    ucs_list_head_init(&ep->sends);
    ucs_list_head_init(&ep->replies);
    ucs_list_head_init(&ep->awaiting);
    ucs_list_add_tail(&worker->eps, &ep->link);
    return ep;
}

void ucp_ep_give_to_user(ucp_ep_h ep, const char *name, bool handles_errors)
{
    ep->holder = UCP_EP_OWNED;
    ep->flags |= handles_errors ? UCP_EP_HANDLES_ERRORS : 0;
    ucp_name_entity(ep->name, name, ep);
}

void ucp_ep_notify(ucp_ep_h ep, ucp_ep_event_t event)
{
    ucp_for_each_feature (feature, ep->worker) {
        if ((*feature)->on_ep[event] != NULL) {
            (*feature)->on_ep[event](ep);
        }
    }
}

bool ucp_ep_is_busy(const ucp_ep_t *ep)
{
    bool is_busy = ep->requests > 0 || (ep->flags & UCP_EP_HAS_UNREAD_DATA);

    ucp_for_each_feature (feature, ep->worker) {
        is_busy |= (*feature)->ep_is_busy != NULL && (*feature)->ep_is_busy(ep);
    }
    return is_busy;
}

void ucp_ep_fail(ucp_ep_h ep, ucs_status_t status, const char *format, ...)
{
    if (ucp_ep_has_failed(ep)) {
        return;
    }

    va_list args;
    va_start(args, format);
    if (vasprintf(&ep->reason, format, args) < 0) {
        ep->reason = NULL;
    }
    va_end(args);

    ucp_ep_set_state(ep, UCP_EP_FAILED);
    ep->status = status;
    ep->flags |= UCP_EP_FAILURE_UNLOGGED;
    ep->may_copy = false;
    ucp_ep_wake(ep);
}

void ucp_ep_fail_protocol(ucp_ep_h ep, const char *what)
{
    ucp_ep_fail(ep, UCS_ERR_IO_ERROR, "the peer sent %s", what);
}

void ucp_ep_forget_reason(ucp_ep_h ep)
{
    ep->flags &= ~UCP_EP_FAILURE_UNLOGGED;
    free(ep->reason);
    ep->reason = NULL;
}

/*
 * Logs the failure once. It is normal for a peer to leave, so that is logged only if a request has
 * failed, and is no error if the user has a handler.
 */
static void ucp_ep_explain(ucp_ep_h ep, bool has_cost_something)
{
    bool is_departure = ep->status == UCS_ERR_CONNECTION_RESET || ep->status == UCS_ERR_REJECTED;

    if (!(ep->flags & UCP_EP_FAILURE_UNLOGGED) || ep->status == UCS_ERR_CANCELED ||
        (is_departure && !has_cost_something)) {
        return;
    }
    if (ep->worker->is_inherited) {
        ucp_inherit_refuse(ep->worker);
    } else {
        ucs_log(is_departure && ep->handler.cb != NULL ? UCS_LOG_LEVEL_DIAG : UCS_LOG_LEVEL_ERROR,
                "endpoint %s has failed: %s", ep->name[0] != '\0' ? ep->name : "from a peer",
                ep->reason ?: ucs_status_string(ep->status));
    }
    ucp_ep_forget_reason(ep);
}

ucs_status_t ucp_ep_blame(ucp_ep_h ep, ucs_status_t status, bool matters)
{
    if (ucp_lane_status(ep, UCP_LANE_ORDERED) != UCS_OK && ep->channel->fixed_lane != 0) {
        ucp_lane_fail_ep(ep, ep->lanes[UCP_LANE_ORDERED]);
    }
    if (!ucp_ep_has_failed(ep) || (status != ep->status && status != UCS_ERR_CANCELED)) {
        return status;
    }
    if (matters) {
        ucp_ep_explain(ep, true);
    }
    return ep->status;
}

/* The lanes are closed first: only then is it certain that no device will touch a buffer. */
void ucp_ep_abort(ucp_ep_h ep)
{
    bool was_in_use = ep->holder == UCP_EP_OWNED || ep->requests > 0;

    ucp_ep_set_state(ep, UCP_EP_ABORTED);
    ucp_lanes_close(ep);
    ucp_ep_abort_queues(ep);
    ucp_ep_notify(ep, UCP_EP_ON_ABORT);
    if (was_in_use || ep->status == UCS_ERR_IO_ERROR || ep->status == UCS_ERR_NO_MEMORY) {
        ucp_ep_explain(ep, false);
    }
}

/*
 * One thread may close an endpoint, say in an error handler, while another waits for the worker's
 * lock in a call on that endpoint. So the struct is kept as a failed endpoint, and that call fails.
 */
static void ucp_ep_retire(ucp_ep_h ep)
{
    ucp_ep_notify(ep, UCP_EP_ON_RETIRE);
    ucp_ep_free_states(ep);
    ucp_ep_forget_reason(ep);
    free(ep->peer);
    ep->peer = NULL;
    ucp_ep_set_state(ep, UCP_EP_RETIRED);
    ucs_list_del(&ep->link);
    ucs_list_add_tail(&ep->worker->retired_eps, &ep->link);
    ep->worker->retired_count++;
}

/* A hidden endpoint keeps its unread data for whoever takes it over. */
static bool ucp_ep_may_retire(const ucp_ep_t *ep)
{
    return (ep->state == UCP_EP_ABORTED || ep->state == UCP_EP_REPORTED) && ep->requests == 0 &&
           ep->refs == 0 && ucp_ep_is_unwanted(ep) && ep->holder != UCP_EP_CLOSED_REPLY;
}

unsigned ucp_ep_attend(ucp_ep_h ep)
{
    unsigned count = ucp_ep_run_queue(ep, &ep->replies);
    count += ucp_ep_run_queue(ep, &ep->sends);

    /* After any progress the endpoint is not stalled: one queue may have unblocked the other. */
    ep->flags &= ~UCP_EP_STALLED;
    ep->flags |= count == 0 && (ep->flags & UCP_EP_SCHEDULED) ? UCP_EP_STALLED : 0;

    ucp_for_each_feature (feature, ep->worker) {
        count += (*feature)->ep_attend != NULL ? (*feature)->ep_attend(ep) : 0;
    }
    if (ep->state == UCP_EP_FAILED) {
        ucp_ep_abort(ep);
        count++;
    }
    if (ep->state == UCP_EP_ABORTED && ep->handler.cb != NULL) {
        ucp_ep_set_state(ep, UCP_EP_REPORTED);
        ep->handler.cb(ep->handler.arg, ep, ep->status);
        count++;
    }
    if (ucp_ep_may_retire(ep)) {
        ucp_ep_retire(ep);
    }
    return count;
}

void ucp_ep_retire_all(ucp_worker_h worker)
{
    ucp_ep_h ep, next;

    /* Every endpoint fails before any callback runs, since a callback may use any of them. */
    ucs_list_for_each (ep, &worker->eps, link) {
        ep->handler.cb = NULL;
        ucp_ep_fail(ep, UCS_ERR_CANCELED, "its worker was destroyed");
        ucp_ep_forget_reason(ep);
    }
    ucs_list_for_each (ep, &worker->eps, link) {
        if (ep->state == UCP_EP_FAILED) {
            ucp_ep_abort(ep);
        }
    }
    do {
        while (!ucs_list_is_empty(&worker->deferred)) {
            ucp_request_unref(ucs_list_extract_head(&worker->deferred, ucp_request_t, link),
                              UCS_OK);
        }
    } while (ucp_device_drain(worker));
    ucs_list_for_each_safe (ep, next, &worker->eps, link) {
        ucp_ep_retire(ep);
    }
}

void ucp_ep_free_all(ucp_worker_h worker)
{
    ucp_ep_h ep, next;

    ucs_list_for_each_safe (ep, next, &worker->retired_eps, link) {
        ucp_ep_free_states(ep);
        free(ep);
    }
}
