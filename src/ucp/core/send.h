/* An endpoint's two queues, and the messages that the requests in them send. */
#ifndef UCP_SEND_H
#define UCP_SEND_H

#include <ucp/core/request.h>

/* Fragments end on multiples of this, so that a generic datatype gets whole numbers to unpack. */
#define UCP_FRAGMENT_ALIGN 64

/*
 * Attaches the request and runs its step, now or when its turn comes. The caller holds it. The
 * queue is &ep->sends or &ep->replies. On a failed endpoint it only gets the error.
 */
void ucp_ep_post(ucp_ep_h ep, ucs_list_link_t *queue, ucp_request_t *request, ucp_step_t step);

/* Posts a user's operation and gives what the call returns. Honours FORCE_IMM_CMPL. */
ucs_status_ptr_t ucp_ep_submit(ucp_ep_h ep, ucp_request_t *request, ucp_step_t step,
                               const ucp_request_param_t *param);

/* Puts one of our own requests at the head of the sends, and takes over the caller's hold. */
void ucp_ep_post_first(ucp_ep_h ep, ucp_request_t *request, ucp_step_t step);

/* The same, right behind a request that is queued. */
void ucp_ep_post_behind(ucp_request_t *first, ucp_request_t *request, ucp_step_t step);

/* Takes a request off its queue, and drops the queue's hold. */
void ucp_ep_dequeue(ucp_request_t *request, ucs_status_t status);

/* Returns how many requests left the queue. */
unsigned ucp_ep_run_queue(ucp_ep_h ep, ucs_list_link_t *queue);

/* Drops the holds of the queues and of awaited replies, with the endpoint's failure. */
void ucp_ep_abort_sends(ucp_ep_h ep);

UCS_INLINE ucs_status_t ucp_request_go_on(ucp_request_t *request, ucp_step_t step)
{
    request->step = step;
    return step(request);
}

/* Gives the request an id and a hold until a reply of one of these kinds comes. It is attached. */
ucs_status_t ucp_request_await(ucp_request_t *request, uint32_t expects);

/* Forgets the id. The hold becomes the caller's. */
void ucp_request_stop_awaiting(ucp_request_t *request);

/* The request that a reply of this kind names. If there is none, fails the endpoint. */
ucp_request_t *ucp_ep_find_awaiting(ucp_ep_h ep, uint64_t id, ucp_wire_id_t kind);

/* Says what ucp_message_step() sends: head_length bytes of out.head, and perhaps the data. */
UCS_INLINE void ucp_message_prepare(ucp_request_t *request, ucp_wire_id_t id, size_t head_length,
                                    bool with_data)
{
    request->out.id = id;
    request->out.head_length = head_length;
    request->out.lane = UCP_LANE_ORDERED;
    request->out.extra_length = 0;
    request->out.with_data = with_data;
    request->out.is_started = false;
}

UCS_INLINE void ucp_message_prepare_data(ucp_request_t *request, uint64_t peer_request)
{
    request->out.head.data = (ucp_wire_data_t){peer_request, request->data.length};
    ucp_message_prepare(request, UCP_WIRE_DATA, sizeof(ucp_wire_data_t), true);
}

UCS_INLINE void ucp_message_prepare_done(ucp_request_t *request, uint64_t peer_request,
                                         ucs_status_t status)
{
    request->out.head.done = (ucp_wire_done_t){peer_request, status};
    ucp_message_prepare(request, UCP_WIRE_DONE, sizeof(ucp_wire_done_t), false);
}

ucs_status_t ucp_message_step(ucp_request_t *request);

/* Sends a head at once if the ordered lane, which is open, has a short send and room for it. */
bool ucp_ep_try_short(ucp_ep_h ep, ucp_wire_id_t id, const void *head, size_t length);

/* Sends a head with no data behind the other replies. */
void ucp_ep_reply(ucp_ep_h ep, ucp_wire_id_t id, const void *head, size_t length);
void ucp_ep_reply_done(ucp_ep_h ep, uint64_t peer_request, ucs_status_t status);

/* A step: asks for a DONE, which comes behind all that the peer has sent or owes by then. */
ucs_status_t ucp_echo_step(ucp_request_t *request);

/* The same for its own sake. */
void ucp_ep_ask_echo(ucp_ep_h ep, ucp_send_nbx_callback_t callback, void *arg);

#endif
