/*
 * An endpoint's channel: its ordered messages, in both directions. There are three kinds. packets.c
 * is for a lane that takes messages of a limited size, bytestream.c for one that takes any length,
 * and replay.c for an endpoint that must outlive the loss of a lane.
 */
#pragma once

#include <ucp/core/lane.h>
#include <ucp/core/queue.h>

/* Fragments end on multiples of this, so that a generic datatype gets whole numbers to unpack. */
#define UCP_FRAGMENT_ALIGN 64

extern const ucp_feature_t ucp_channel_feature;

/* Gives a new worker the buffer in which its messages are packed. */
ucs_status_t ucp_channel_reserve(ucp_worker_h worker, size_t max_message);

/* open.c */

/* Picks the kind of channel for the endpoint's lanes. wants_replay is remembered once it is set. */
void ucp_channel_select(ucp_ep_h ep, bool wants_replay);

/* Opens the ordered lane, whose messages go to `receiver`. If it cannot, fails the endpoint. */
bool ucp_channel_open(ucp_ep_h ep, ucp_ep_h receiver);

/* Opens the channel, and queues a hello ahead of all sends. on_sent may be NULL, and gets `ep`. */
void ucp_channel_say_hello(ucp_ep_h ep, ucp_send_nbx_callback_t on_sent);

/* Connects an UNUSED endpoint now, for a call that posts nothing. */
void ucp_channel_connect(ucp_ep_h ep);

/* A step calls this before it uses a lane. On false the step must wait for the hello to leave. */
UCS_INLINE bool ucp_channel_is_ready(ucp_ep_h ep)
{
    if (ucs_unlikely(ep->state == UCP_EP_UNUSED)) {
        ucp_channel_say_hello(ep, NULL);
        return false;
    }
    return true;
}

/*
 * Removes failed lanes from the set. Returns UCS_ERR_NO_RESOURCE until the others are connected,
 * and then UCS_OK. With for_messages, each lane also sends a hello, so that the peer takes messages
 * on it. Lanes that are much slower to connect than the rest are left out of this set, but not
 * lost.
 */
ucs_status_t ucp_lanes_connect(ucp_ep_h ep, ucp_lanes_t *lanes, bool for_messages);

/* The head of our hello on a lane. Outside channel/, only the fuzzers need it. */
ucp_wire_hello_t ucp_channel_hello(const ucp_ep_t *ep, ucp_lane_t lane);

/* Opens our end of a side lane (any but the ordered one) on which the peer has said hello. */
void ucp_channel_accept_lane(ucp_ep_h ep, ucp_lane_t lane);

/* Whether a hello or a message of this connection may be under way on a side lane. */
bool ucp_channel_uses_side_lanes(const ucp_ep_t *ep);

/* The error handler of every interface. */
ucs_status_t ucp_channel_on_lane_failure(void *arg, uct_ep_h uct_ep, ucs_status_t status);

/* Whether a put or get must keep its buffer until it has landed, since failover may repeat it. */
UCS_INLINE bool ucp_channel_keeps_transfers(const ucp_ep_t *ep)
{
    return ep->channel->fixed_lane == 0;
}

/* send.c */

/* Posts a user's operation and gives what the call returns. Honours FORCE_IMM_CMPL. */
ucs_status_ptr_t ucp_channel_submit(ucp_ep_h ep, ucp_request_t *request, ucp_step_t step,
                                    const ucp_request_param_t *param);

/* Says what ucp_channel_send() sends: head_length bytes of out.head, and perhaps the data. */
UCS_INLINE void ucp_channel_prepare(ucp_request_t *request, ucp_wire_id_t id, size_t head_length,
                                    ucp_body_t body)
{
    request->out.header_length = 0;
    request->out.rkeys_length = 0;
    request->out.id = id;
    request->out.head_length = head_length;
    request->out.lane = UCP_LANE_ORDERED;
    request->out.body = body;
    request->out.is_started = false;
}

UCS_INLINE void ucp_channel_prepare_data(ucp_request_t *request, uint64_t peer_request)
{
    request->out.head.data = (ucp_wire_data_t){peer_request, request->data.length};
    ucp_channel_prepare(request, UCP_WIRE_DATA, sizeof(ucp_wire_data_t), UCP_BODY_ZCOPY);
}

UCS_INLINE void ucp_channel_prepare_done(ucp_request_t *request, uint64_t peer_request,
                                         ucs_status_t status)
{
    request->out.head.done = (ucp_wire_done_t){peer_request, status};
    ucp_channel_prepare(request, UCP_WIRE_DONE, sizeof(ucp_wire_done_t), UCP_BODY_NONE);
}

/* A step: sends the message that has been prepared. */
ucs_status_t ucp_channel_send(ucp_request_t *request);

/* Tries a short send, on an open endpoint, of a head and any host bytes that follow it. */
bool ucp_channel_try_short(ucp_ep_h ep, ucp_wire_id_t id, const void *head, size_t length);

/* Sends a message that is only a head, in order with the endpoint's other replies. */
void ucp_channel_reply(ucp_ep_h ep, ucp_wire_id_t id, const void *head, size_t length);
void ucp_channel_reply_done(ucp_ep_h ep, uint64_t peer_request, ucs_status_t status);

/* A step: asks for a DONE, which the peer sends after all that it has sent or owes by then. */
ucs_status_t ucp_round_trip_step(ucp_request_t *request);

/* Runs ucp_round_trip_step() in an internal request, on the queue of replies. */
void ucp_channel_round_trip(ucp_ep_h ep, ucp_send_nbx_callback_t callback, void *arg);

/* receive.c */

/*
 * Takes a body of `total` bytes, of which the payload is the start, into the request's data. The
 * caller has a reference to the request. If the request has an error, the body is dropped.
 */
void ucp_channel_receive(ucp_ep_h ep, ucp_request_t *request, size_t total, ucp_payload_t payload);

/* Like ucp_channel_receive(), but passes each piece of the body to a function. */
typedef void (*ucp_sink_t)(ucp_ep_h ep, ucp_payload_t piece);
void ucp_channel_receive_to(ucp_ep_h ep, ucp_sink_t sink, size_t total, ucp_payload_t payload);

/* These let a byte stream read a body straight into its buffer; see uct_receiver_t. */
void *ucp_channel_place_body(void *owner, uct_ep_h source, size_t *length);
void ucp_channel_leave_place(void *owner, uct_ep_h source);
