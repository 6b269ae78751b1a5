/* The end of an endpoint's life: failing, closing and retiring. */
#include <ucp/core/ep.h>

#include <ucp/core/failover.h>
#include <ucp/core/lane.h>
#include <ucp/core/send.h>
#include <ucp/flow/flow.h>
#include <ucp/rma/rma.h>
#include <ucp/stream/stream.h>
#include <ucp/wireup/sockaddr.h>
#include <ucp/wireup/wireup.h>

#include <ucs/debug/log.h>

#include <stdarg.h>
#include <stdlib.h>

#define UCP_EP_SELF_ROUNDS 4096

/* A retired endpoint's memory is used again only when so many others have retired after it. */
#define UCP_EP_QUARANTINE 64

static ucp_ep_h ucp_ep_alloc(ucp_worker_h worker)
{
    if (worker->retired_count > UCP_EP_QUARANTINE) {
        ucp_ep_h ep = ucs_list_head(&worker->retired_eps, ucp_ep_t, link);
        if (!ep->is_busy && ep->requests == 0 && ep->pins == 0) {
            ucs_list_del(&ep->link);
            worker->retired_count--;
            return ep;
        }
    }
    return malloc(sizeof(ucp_ep_t));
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
    ucs_list_head_init(&ep->fence_link);
    ucs_list_head_init(&ep->flow.paused_link);
    ucs_list_head_init(&ep->stream.data);
    ucs_list_head_init(&ep->stream.receives);
    ucs_list_head_init(&ep->stream.readable_link);
    ucs_list_add_tail(&worker->eps, &ep->link);
    return ep;
}

void ucp_ep_free_connection(ucp_ep_h ep)
{
    ucp_failover_free(ep);
    free(ep->adapt);
    free(ep->side_rx);
    ep->failover = NULL;
    ep->adapt = NULL;
    ep->side_rx = NULL;
}

/*
 * One thread may close an endpoint, as from an error handler, while another is waiting for the
 * worker's lock in a call on it. So the struct stays, as a failed endpoint, and that call fails.
 */
static void ucp_ep_retire(ucp_ep_h ep)
{
    ucp_wireup_forget(ep);
    ucp_stream_discard(ep);
    ucp_fence_untrack(ep);
    ucp_ep_free_connection(ep);
    free(ep->peer_entries);
    free(ep->sockaddrs);
    free(ep->reason);
    ep->peer_entries = NULL;
    ep->sockaddrs = NULL;
    ep->reason = NULL;
    ep->holder = UCP_EP_RETIRED;
    ucs_list_del(&ep->link);
    ucs_list_add_tail(&ep->worker->retired_eps, &ep->link);
    ep->worker->retired_count++;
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

    ep->state = UCP_EP_FAILED;
    ep->status = status;
    ucp_ep_set_clear(ep, false);
    ep->rma.waiting++; /* closes the fast path to mapped memory */
    ucp_ep_schedule(ep);
    ucp_wakeup_sleeper(ep->worker);
}

void ucp_ep_fail_protocol(ucp_ep_h ep, const char *what)
{
    ucp_ep_fail(ep, UCS_ERR_IO_ERROR, "the peer sent %s", what);
}

/* Peers leave all the time, and a user with a handler is told in any case. */
static void ucp_ep_explain(ucp_ep_h ep, bool has_cost_something)
{
    bool is_departure = ep->status == UCS_ERR_CONNECTION_RESET || ep->status == UCS_ERR_REJECTED;

    if (ep->is_explained || ep->status == UCS_ERR_CANCELED ||
        (is_departure && !has_cost_something)) {
        return;
    }
    ep->is_explained = true;
    if (ep->worker->is_inherited) {
        ucp_inherit_refuse(ep->worker);
        return;
    }
    ucs_log(is_departure && ep->on_error != NULL ? UCS_LOG_LEVEL_DIAG : UCS_LOG_LEVEL_ERROR,
            "endpoint %s has failed: %s", ep->name[0] != '\0' ? ep->name : "from a peer",
            ep->reason != NULL ? ep->reason : ucs_status_string(ep->status));
}

ucs_status_t ucp_ep_blame(ucp_ep_h ep, ucs_status_t status, bool matters)
{
    const uct_base_ep_t *lane = uct_base_ep(ep->lanes[UCP_LANE_ORDERED]);

    if (lane != NULL && lane->status != UCS_OK && ep->failover == NULL) {
        ucp_lane_fail_ep(ep, lane);
    }
    if (!ucp_ep_has_failed(ep) || (status != ep->status && status != UCS_ERR_CANCELED)) {
        return status;
    }
    if (matters) {
        ucp_ep_explain(ep, true);
    }
    return ep->status;
}

/* The lanes go first: only then is it certain that no device will touch a buffer. */
static void ucp_ep_abort(ucp_ep_h ep)
{
    bool was_in_use = ep->holder == UCP_EP_OWNED || ep->requests > 0;

    ep->state = UCP_EP_ABORTED;
    ucp_sockaddr_abort(ep);
    ucp_wireup_close_lanes(ep);
    ucp_budget_forget(ep);
    ucp_ep_abort_sends(ep);
    ucp_ep_abort_receive(ep);
    ucp_stream_abort(ep, ep->status);

    if (was_in_use || ep->status == UCS_ERR_IO_ERROR || ep->status == UCS_ERR_NO_MEMORY) {
        ucp_ep_explain(ep, false);
    }
    if (ep->closing != NULL) {
        ucp_request_drop(ep->closing, UCS_OK);
    }
}

/*
 * The program may keep a reply endpoint, and answer long after the peer has closed its own. That
 * makes a new connection, which must not overtake this one. So an echo first shows that the peer
 * has read everything.
 */
static void ucp_ep_release_connection(ucp_ep_h ep)
{
    if (ep->state != UCP_EP_READY || ep->twin != NULL || ep->requests > 0 || ep->stream.bytes > 0 ||
        !ucp_rma_is_idle(ep)) {
        return;
    }
    if (ep->is_releasing) {
        ucp_wireup_disconnect(ep);
    } else {
        ucp_ep_ask_echo(ep, NULL, NULL);
        ep->is_releasing = true;
        ucp_ep_set_clear(ep, false);
    }
}

/*
 * A connection lasts until neither side has a use for it. The side that closes first says bye once
 * its own requests are over, and goes on serving the other, which then takes the connection down.
 */
static void ucp_ep_wind_down(ucp_ep_h ep)
{
    bool is_closed = ep->holder == UCP_EP_CLOSED;
    bool is_unwanted = is_closed || (ep->holder == UCP_EP_HIDDEN && ep->stream.bytes == 0);

    /* As in UCX, an endpoint made from a worker address outlives the peer's endpoint to us. */
    if (ep->heard_bye && ep->holder == UCP_EP_OWNED && ep->sockaddrs != NULL) {
        ucp_ep_fail(ep, UCS_ERR_CONNECTION_RESET, "the peer has closed its endpoint");
    }
    if (ep->heard_bye && ep->holder == UCP_EP_LENT) {
        ucp_ep_release_connection(ep);
    }
    if (!is_unwanted || ep->requests > 0 || ucp_ep_has_failed(ep)) {
        return;
    }

    /* A twin's lane is both ends of its way, so what is still in it would go down with it. */
    bool is_drained = ep->twin == NULL || ep->twin->heard_bye;
    if ((ep->heard_bye && is_drained) || (is_closed && ep->state != UCP_EP_READY)) {
        ep->state = UCP_EP_FAILED;
        ep->status = UCS_ERR_CANCELED;
    } else if (is_closed && !ep->said_bye) {
        const uint64_t by_force = ep->is_closed_by_force;
        ep->said_bye = true;
        ucp_ep_reply(ep, UCP_WIRE_BYE, &by_force, sizeof(by_force));
    }
}

unsigned ucp_ep_attend(ucp_ep_h ep)
{
    if (ep->failover != NULL && ep->state == UCP_EP_READY) {
        ucp_failover_attend(ep);
    }
    unsigned count = ucp_ep_run_queue(ep, &ep->replies);
    count += ucp_ep_run_queue(ep, &ep->sends);

    /* After any advance, look again: it may be what the other queue was waiting for. */
    ep->is_stalled = count == 0 && ep->is_busy && ep->flow.resume_ns == 0;
    if (ucp_budget_has_paused(ep)) {
        count += ucp_budget_attend(ep->worker);
    }
    ucp_ep_wind_down(ep);
    if (ep->state == UCP_EP_FAILED) {
        ucp_ep_abort(ep);
        count++;
    }
    if (ep->state == UCP_EP_ABORTED && ep->on_error != NULL && !ep->is_reported) {
        ep->is_reported = true;
        ep->on_error(ep->user_data, ep, ep->status);
        count++;
    }

    /* A hidden endpoint keeps its stream's data for whoever takes it over. */
    if (ep->state == UCP_EP_ABORTED && ep->requests == 0 && ep->pins == 0 &&
        (ep->holder == UCP_EP_CLOSED || (ep->holder == UCP_EP_HIDDEN && ep->stream.bytes == 0))) {
        ucp_ep_retire(ep);
    }
    return count;
}

/* A lane to our own worker may still hold sends that have completed, and would take them along. */
static void ucp_ep_deliver_to_self(ucp_worker_h worker, ucp_ep_h ep)
{
    uct_ep_h lane = ep != NULL && ep->state == UCP_EP_READY ? ep->lanes[UCP_LANE_ORDERED] : NULL;

    if (lane == NULL || worker->in_progress ||
        uct_base_ep_peer_id(uct_base_ep(lane)) != uct_base_iface(lane->iface)->id) {
        return;
    }

    /* The limit is for handlers that keep sending. */
    worker->in_progress = true;
    for (unsigned left = UCP_EP_SELF_ROUNDS;
         left > 0 && uct_ep_flush(lane, 0, NULL) == UCS_ERR_NO_RESOURCE; left--) {
        uct_iface_progress(lane->iface);
    }
    worker->in_progress = false;
}

/*
 * A forced close with no request to end lets the peer break the connection, when it hears the bye.
 * What the peer has sent until then still arrives.
 */
static bool ucp_ep_may_part_gently(const ucp_ep_t *ep)
{
    return ep->state == UCP_EP_READY && ep->requests == 0 &&
           (ep->sockaddrs == NULL || ep->twin != NULL);
}

static void ucp_ep_start_close(ucp_ep_h ep, ucp_request_t *request, bool by_force)
{
    ep->holder = UCP_EP_CLOSED;
    ep->on_error = NULL;
    ep->is_closed_by_force = by_force;
    if (by_force) {
        ucp_ep_deliver_to_self(ep->worker, ep);
        ucp_ep_deliver_to_self(ep->worker, ep->twin);
    }
    ucp_stream_discard(ep);

    if ((by_force && !ucp_ep_may_part_gently(ep)) ||
        (ep->state == UCP_EP_CONNECTING && ucs_list_is_empty(&ep->sends))) {
        ucp_ep_fail(ep, UCS_ERR_CANCELED, "it was closed");
    }
    bool must_wait_for_abort = ep->state == UCP_EP_FAILED && ep->requests > 0 && request != NULL;
    if (!by_force) {
        ucp_flush_start(ep, request, false);
    }
    if (must_wait_for_abort) {
        ucp_request_hold(request);
        ep->closing = request;
    }
    ucp_ep_schedule(ep);

    /* Not before, since a callback may call progress, which must not find the endpoint idle. */
    ucp_stream_abort(ep, UCS_ERR_CANCELED);

    /* Programs count on a forced close being immediate. Only inside progress must it wait. */
    if (by_force && ep->state == UCP_EP_FAILED && !ep->worker->in_progress) {
        ep->worker->in_progress = true;
        ucp_ep_abort(ep);
        ep->worker->in_progress = false;
    }
}

ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param)
{
    ucp_worker_h worker = ep->worker;

    ucp_worker_lock(worker);
    if (ep->holder >= UCP_EP_CLOSED) {
        ucs_error("endpoint %s is closed already", ep->name);
        return ucp_worker_leave(worker, UCS_STATUS_PTR(UCS_ERR_NOT_CONNECTED));
    }
    ucp_request_t *request = ucp_request_get(worker, UCP_REQUEST_FLUSH, param);

    /* Any error tells the program that the endpoint is gone, so it must go without a request too.
     */
    ep->pins++; /* callbacks may run, and call progress */
    ucp_ep_start_close(ep, request,
                       request == NULL || (ucp_param_flags(param) & UCP_EP_CLOSE_FLAG_FORCE));
    ucs_status_ptr_t result =
        request != NULL ? ucp_request_return(request, param) : UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    ucp_ep_drop_count(ep, &ep->pins);

    /* The program may never call progress again, so say bye or let go now if that is all. */
    if (!worker->in_progress && ep->requests == 0) {
        worker->in_progress = true;
        ucp_ep_attend(ep);
        worker->in_progress = false;
    }
    return ucp_worker_leave(worker, result);
}

void ucp_ep_destroy_all(ucp_worker_h worker)
{
    ucp_ep_h ep, next;

    /* All fail before any callback runs, which may then do what it likes with any of them. */
    ucs_list_for_each (ep, &worker->eps, link) {
        ep->on_error = NULL;
        ep->is_explained = true;
        ucp_ep_fail(ep, UCS_ERR_CANCELED, "its worker was destroyed");
    }
    ucs_list_for_each (ep, &worker->eps, link) {
        if (ep->state == UCP_EP_FAILED) {
            ucp_ep_abort(ep);
        }
    }
    while (!ucs_list_is_empty(&worker->deferred)) {
        ucp_request_drop(ucs_list_extract_head(&worker->deferred, ucp_request_t, link), UCS_OK);
    }

    ucp_unexpected_release(&worker->matcher.unexpected, &worker->held_descs);
    while (!ucs_list_is_empty(&worker->held_descs)) {
        ucp_desc_free(worker, ucs_list_extract_head(&worker->held_descs, ucp_recv_desc_t, link));
    }
    ucs_list_for_each_safe (ep, next, &worker->eps, link) {
        ucp_ep_retire(ep);
    }
    ucs_list_for_each_safe (ep, next, &worker->retired_eps, link) {
        free(ep);
    }
}
