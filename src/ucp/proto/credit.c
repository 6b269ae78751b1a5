/* The sender's side of flow control: spending the window that the receiver has advertised. */
#include <ucp/proto/flow.h>

#include <ucs/time/time.h>

/* The fast paths get this much of the window at a time. */
#define UCP_FLOW_MAX_CREDIT (1024 * 1024UL)

static uint64_t ucp_flow_sent(const ucp_flow_t *flow)
{
    return flow->credit_end - flow->ep->credit;
}

static void ucp_flow_set_credit(ucp_flow_t *flow, uint64_t sent, size_t most)
{
    flow->ep->credit = flow->window_end > sent ? ucs_min(flow->window_end - sent, most) : 0;
    flow->credit_end = sent + flow->ep->credit;
}

/* The first window in each direction is the one in the receiving worker's address. */
ucp_flow_t *ucp_flow_get(ucp_ep_h ep)
{
    size_t window = ucp_budget(ep->worker)->window;
    ucp_flow_t *flow = ucp_flow(ep);

    if (flow == NULL && (flow = ucp_ep_make_state(ep, UCP_SLOT_FLOW, sizeof(*flow))) != NULL) {
        *flow = (ucp_flow_t){.ep = ep,
                             .window_end = ep->peer->first_window,
                             .allowance_end = window / 2,
                             .granted_end = window};
        ucs_list_head_init(&flow->paused_link);
        ucp_flow_set_credit(flow, 0, UCP_FLOW_MAX_CREDIT);
        ep->allowance = window / 2;
    }
    return flow;
}

/*
 * A program whose sends all complete at once need never call progress, and would not hear that the
 * window has closed. So this send leaves now, but completes only in the next progress call.
 */
static ucs_status_t ucp_flow_ask_for_progress(ucp_request_t *request)
{
    if ((request->flags & UCP_REQUEST_AT_ONCE) || request->worker->in_progress) {
        return UCS_OK;
    }
    ucp_request_t *child = ucp_request_get_child(request);
    if (child == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    ucp_request_return_later(child);
    return UCS_OK;
}

ucs_status_t ucp_flow_spend(ucp_request_t *request, size_t cost)
{
    ucp_ep_h ep = request->ep;
    ucp_flow_t *flow = ucp_flow_get(ep);

    if (ucs_unlikely(flow == NULL)) {
        return UCS_ERR_NO_MEMORY;
    }
    if (ucs_likely(cost <= ep->credit)) {
        ep->credit -= cost;
        return UCS_OK;
    }

    /* A pause ends by the clock, so ucp_flow_attend() keeps the worker awake until then. */
    if (flow->resume_ns != 0 && ucs_time_now_ns() < flow->resume_ns) {
        return UCS_ERR_NO_RESOURCE;
    }
    flow->resume_ns = 0;

    uint64_t sent = ucp_flow_sent(flow);
    ucs_status_t status =
        sent < flow->window_end ? ucp_flow_ask_for_progress(request) : UCS_ERR_NO_RESOURCE;
    if (status == UCS_OK) {
        ucp_flow_set_credit(flow, sent + cost, UCP_FLOW_MAX_CREDIT);
    }
    return status;
}

void ucp_flow_refund(ucp_ep_h ep, size_t cost)
{
    if (cost > 0) {
        ucp_flow_set_credit(ucp_flow(ep), ucp_flow_sent(ucp_flow(ep)) - cost, ep->credit);
    }
}

void ucp_flow_on_window(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucp_flow_t *flow = ucp_flow(ep);
    bool is_pause = head->word == UCP_FLOW_PAUSE;

    if (flow == NULL) {
        ucp_ep_fail_protocol(ep, "a window update before any flow-controlled message");
        return;
    }
    flow->resume_ns = is_pause ? ucs_time_now_ns() + UCP_FLOW_PAUSE_NS : 0;
    flow->window_end = is_pause ? flow->window_end : head->word;
    ucp_flow_set_credit(flow, ucp_flow_sent(flow), is_pause ? 0 : UCP_FLOW_MAX_CREDIT);
    ucp_ep_schedule(ep);
}
