/*
 * Flow control for what may arrive before it is wanted: tagged messages, and the data of streams.
 *
 * Both ends of a connection add up the cost of the messages on it. The receiver advertises a
 * window, as TCP does: the total at which the sender must stop. The window is wide and is renewed
 * unasked, so a sender normally never waits for it, however many peers the receiver has.
 *
 * The receiver closes a window when it has to keep a sender's messages, in two cases:
 *
 * - It keeps more than UCX_UNEXPECTED_BUDGET, and its program is working through that backlog. The
 *   window opens again as messages are taken, so the sender goes at the program's pace. If the
 *   program stops taking them, it is waiting for something else, which may be behind the paused
 *   sends. All windows then open, and the backlog grows. The program may also wait without calling
 *   us at all, so such a pause lapses at the sender unless the receiver keeps repeating it.
 * - It keeps more than UCX_UNEXPECTED_LIMIT. Only taking messages ends that.
 *
 * A paused send waits at the head of its endpoint's queue, so nothing changes its order.
 */
#ifndef UCP_FLOW_H
#define UCP_FLOW_H

#include <ucp/core/receive.h>

/* What a message costs beside its bytes: its descriptor, and its place in the matcher. */
#define UCP_FLOW_OVERHEAD 80

/* In the place of a window's end: stop until the next window, or pause for a time. */
#define UCP_FLOW_STOP  0
#define UCP_FLOW_PAUSE 1

#define UCP_FLOW_PAUSE_NS (500 * UCS_NSEC_PER_MSEC)

/* credit.c: the sender. */

/* For a new connection. The arguments are the first windows, from the two workers' addresses. */
void ucp_flow_init(ucp_flow_t *flow, size_t peer_window, size_t own_window);

/*
 * Counts a message against the window, which it may overrun if it starts inside. Returns
 * UCS_ERR_NO_RESOURCE if the window is closed.
 */
ucs_status_t ucp_flow_spend(ucp_request_t *request, size_t cost);
void ucp_flow_refund(ucp_ep_h ep, size_t cost);

void ucp_flow_on_window(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);

/* budget.c: the receiver. */

void ucp_budget_init(ucp_worker_h worker);

bool ucp_flow_admit_and_renew(ucp_ep_h ep, size_t length);

/* Counts a small message that has arrived, unless it is time to renew the sender's window. */
UCS_INLINE bool ucp_flow_try_admit(ucp_ep_h ep, uint32_t length)
{
    size_t allowance;

    if (ucs_unlikely(__builtin_sub_overflow(ep->flow.allowance, (size_t)length + UCP_FLOW_OVERHEAD,
                                            &allowance))) {
        return false;
    }
    ep->flow.allowance = allowance;
    return true;
}

/* Counts any message that has arrived. On false the endpoint has failed. */
UCS_INLINE bool ucp_flow_admit(ucp_ep_h ep, size_t length)
{
    return (length <= UINT32_MAX && ucp_flow_try_admit(ep, length)) ||
           ucp_flow_admit_and_renew(ep, length);
}

/* Counts a descriptor against the budget until it is freed, and may pause its sender. */
void ucp_budget_keep(ucp_ep_h ep, ucp_recv_desc_t *desc);
void ucp_budget_release(ucp_worker_h worker, const ucp_recv_desc_t *desc);

/* For progress, while a sender is paused: lets senders resume, as is due. Returns how many. */
unsigned ucp_budget_attend(ucp_worker_h worker);

/* The worker is about to sleep, so its program is not working through the backlog. */
void ucp_budget_note_sleep(ucp_worker_h worker);

/* For an endpoint whose connection has ended. */
void ucp_budget_forget(ucp_ep_h ep);

UCS_INLINE bool ucp_budget_has_paused(const ucp_ep_t *ep)
{
    return !ucs_list_is_empty(&ep->flow.paused_link);
}

#endif
