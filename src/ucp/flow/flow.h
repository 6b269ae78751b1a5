/*
 * The budget for what arrives before it is wanted: tagged messages, and the data of streams.
 *
 * A sender spends credit on each message, and asks for more in good time. A receiver grants it
 * while what it keeps, and what it has promised, fit in UCX_UNEXPECTED_BUDGET. Past that the sender
 * is throttled: its stream waits in its queue, and its tagged messages in a backlog.
 *
 * A receive may be posted for a message deep in a backlog, so matching goes on across the wire, one
 * message at a time:
 *
 * - ASK, from the receiver: the tags and masks of its receives, oldest first, and of recent probes.
 * - ANSWER: none; or the mask of the first that matches, and then the RTS of the oldest message
 *   that it matches. That is an offer, and the backlog stands still.
 * - VERDICT: taken, by the oldest receive that matches, if that has this mask; or not.
 *
 * No older message in the backlog can match a receive with that mask, so matching order holds.
 */
#ifndef UCP_FLOW_H
#define UCP_FLOW_H

#include <ucp/core/receive.h>

/* What a message is charged beside its bytes: its descriptor, and its place in an index. */
#define UCP_FLOW_OVERHEAD 192

/* backlog.c: the sender. */

/* Spends credit if there is enough, and no older message waits for it. */
bool ucp_flow_spend(ucp_ep_h ep, ucp_channel_t channel, size_t cost);
void ucp_flow_refund(ucp_ep_h ep, ucp_channel_t channel, size_t cost);

/* Whether a tagged send could spend so much. If not, asks for more, but needs none. */
bool ucp_flow_affords(ucp_ep_h ep, size_t cost);

/* For a tagged send that cannot wait. Asks for credit, and returns UCS_ERR_NO_RESOURCE. */
ucs_status_t ucp_flow_starve(ucp_ep_h ep, size_t cost);

/* Spends credit on as much of `length` bytes as it can, or on all or none. On 0, asks for more. */
size_t ucp_flow_spend_on_stream(ucp_ep_h ep, size_t length, bool all_or_none);

/* For a step. Holds a tagged send until there is credit for out.cost, or the receiver wants it. */
ucs_status_t ucp_backlog_add(ucp_request_t *request);

/* Holds a flush until the messages that are in the backlog now have left it, then runs the step. */
void ucp_backlog_await(ucp_request_t *flush, ucp_step_t step);

void ucp_backlog_cancel(ucp_request_t *request);
unsigned ucp_backlog_attend(ucp_ep_h ep);
void ucp_backlog_abort(ucp_ep_h ep);

void ucp_flow_on_credit(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_flow_on_ask(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_flow_on_verdict(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);

/* Whether the peer may yet answer, which on a socket that we had closed loses our last bytes. */
UCS_INLINE bool ucp_flow_expects_credit(const ucp_ep_t *ep)
{
    return (ep->flow[UCP_CHANNEL_TAG].is_asking || ep->flow[UCP_CHANNEL_STREAM].is_asking) &&
           ep->route->model.ordered.am.max_zcopy > 0;
}

/* throttle.c: the receiver. */

/* The credit that a sender starts with, and the least that it is ever granted. */
uint32_t ucp_flow_first_credit(ucp_context_h context);

/* Counts a message of this length against its sender's credit. On false the endpoint has failed. */
UCS_INLINE bool ucp_flow_admit(ucp_ep_h ep, ucp_channel_t channel, size_t length)
{
    size_t *allowance = &ep->flow[channel].allowance;

    if (ucs_unlikely(__builtin_add_overflow(length, UCP_FLOW_OVERHEAD, &length) ||
                     __builtin_sub_overflow(*allowance, length, allowance))) {
        ucp_ep_fail_protocol(ep, "more than it had credit for");
        return false;
    }
    return true;
}

/* The same for a tagged message that may be large. What it has spent is no longer a promise. */
bool ucp_flow_admit_long(ucp_ep_h ep, size_t length);

/* Counts a descriptor against the budget, until it is freed. */
void ucp_flow_keep(ucp_worker_h worker, ucp_recv_desc_t *desc);
void ucp_flow_release(ucp_worker_h worker, const ucp_recv_desc_t *desc);

UCS_INLINE bool ucp_flow_is_throttling(ucp_worker_h worker)
{
    return ucs_unlikely(!ucs_list_is_empty(&worker->flow.throttled));
}

/* A receive has been posted, which a throttled sender may have the message for. */
void ucp_throttle_note_receive(ucp_worker_h worker);

/* The endpoint's stream has run dry, or has a receive waiting. */
UCS_INLINE void ucp_throttle_note_reader(ucp_ep_h ep)
{
    if (ucs_unlikely(ep->throttle != NULL)) {
        ucp_ep_schedule(ep);
        ucp_wakeup_sleeper(ep->worker);
    }
}

/* For a probe that found nothing here. With `take`, the result is on no list. May be NULL. */
ucp_recv_desc_t *ucp_throttle_probe(ucp_worker_h worker, ucp_flow_key_t key, bool take);

/* Returns false unless this announcement is an offer. */
bool ucp_throttle_take_offer(ucp_ep_h ep, const ucp_wire_message_t *message, ucp_payload_t payload);

unsigned ucp_throttle_attend(ucp_ep_h ep);
void ucp_throttle_abort(ucp_ep_h ep);

void ucp_flow_on_want(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_flow_on_answer(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);

#endif
