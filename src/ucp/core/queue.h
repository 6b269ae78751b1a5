/* An endpoint's two queues of requests, the replies that they await, and message dispatch. */
#pragma once

#include <ucp/core/device.h>

/*
 * Attaches the request and runs its step, now or when its turn comes. The caller has a reference.
 * The queue is &ep->sends or &ep->replies. On a failed endpoint the request only gets the error.
 */
void ucp_ep_post(ucp_ep_h ep, ucs_list_link_t *queue, ucp_request_t *request, ucp_step_t step);

/* Puts one of our own requests at the head of the sends, and takes over the caller's reference. */
void ucp_ep_post_first(ucp_ep_h ep, ucp_request_t *request, ucp_step_t step);

/* Like ucp_ep_post_first(), but puts the request right behind one that is queued. */
void ucp_ep_post_behind(ucp_request_t *first, ucp_request_t *request, ucp_step_t step);

/* Takes a request off its queue, and drops the queue's reference. */
void ucp_ep_dequeue(ucp_request_t *request, ucs_status_t status);

/* Returns how many requests left the queue. */
unsigned ucp_ep_run_queue(ucp_ep_h ep, ucs_list_link_t *queue);

/* Drops the references of the queues and of awaited replies, with the endpoint's failure. */
void ucp_ep_abort_queues(ucp_ep_h ep);

UCS_INLINE ucs_status_t ucp_request_run(ucp_request_t *request, ucp_step_t step)
{
    request->step = step;
    return step(request);
}

/* Gives an attached request an id, and a reference until a reply of an expected kind arrives. */
ucs_status_t ucp_request_await(ucp_request_t *request, uint32_t expects);

/* Releases the id. The caller takes over the reference of ucp_request_await(). */
void ucp_request_stop_awaiting(ucp_request_t *request);

/* Finds the request that a reply names. If there is none, fails the endpoint and returns NULL. */
ucp_request_t *ucp_ep_find_awaiting(ucp_ep_h ep, uint64_t id, ucp_wire_id_t kind);

/* progress.c */

/* The transports' handler for every kind of message that has no direct one. */
void ucp_dispatch(void *owner, void *data, size_t length, uct_ep_h source, unsigned id);

/* Hands a message to the handler of its kind. The endpoint is open. */
void ucp_ep_deliver(ucp_ep_h ep, uint64_t id, ucp_payload_t message);

/* Whether a direct handler may take a message whose head is one word. If not, ucp_dispatch() must.
 */
UCS_INLINE bool ucp_dispatch_accepts(const ucp_ep_t *ep, size_t length)
{
    return ucs_likely(ep != NULL && ucp_ep_is_open(ep)) &&
           ucs_likely(!(ep->flags & UCP_EP_PAUSED)) && ucs_likely(length >= UCP_WIRE_SINGLE_SIZE);
}
