/*
 * Rendezvous: the sender describes its buffer in an RTS, and the data moves once the receiver has a
 * buffer too. The RTS proposes a protocol, each of which has a file of its own. A side that cannot
 * follow it, at the start or half way, falls back to sending the whole as messages (rndv_am.c).
 */
#pragma once

#include <ucp/channel/transfer.h>
#include <ucp/model/adapt.h>
#include <ucp/proto/message.h>

extern const ucp_feature_t ucp_rndv_feature;

/* For tagged and active messages */

/* The tail of an RTS is its rkeys, or else its data if the protocol is eager. */
static inline size_t ucp_rndv_tail_length(const ucp_wire_rts_t *rts)
{
    return ucp_proto_is_rndv(rts->buffer.protocol) ? ucp_wire_pad(rts->buffer.rkeys_length)
                                                   : rts->length;
}

/* Whether an RTS is well formed, with so many bytes behind it. If not, fails the endpoint. */
bool ucp_rndv_check(ucp_ep_h ep, const ucp_wire_rts_t *rts, size_t available);

/* Starts to receive into a request, to which the caller has a reference. If the request has an
 * error, this only releases the sender. */
void ucp_rndv_receive(ucp_ep_h ep, ucp_request_t *request, const ucp_wire_rts_t *rts,
                      const char *tail);

/* Keeps an RTS for a later receive. When memory has run out, fails the endpoint and gives NULL. */
ucp_recv_desc_t *ucp_rndv_keep(ucp_ep_h ep, const ucp_wire_rts_t *rts, const char *tail);

static inline const ucp_wire_rts_t *ucp_rndv_kept(const ucp_recv_desc_t *desc)
{
    return (const ucp_wire_rts_t *)desc->data;
}

static inline void ucp_rndv_receive_kept(ucp_request_t *request, const ucp_recv_desc_t *desc)
{
    ucp_rndv_receive(desc->ep, request, ucp_rndv_kept(desc), desc->data + sizeof(ucp_wire_rts_t));
}

/* What has been learnt from the messages of an endpoint's peer, or NULL. */
const ucp_adapt_t *ucp_rndv_adapt(const ucp_ep_t *ep);

/* For the protocols */

/* A rendezvous's state, in its request's area on either side. */
typedef struct UCP_MAY_ALIAS {
    ucp_send_t send; /* the receiver uses only its proto */
    uint64_t peer_request;
    uct_accel_key_t key; /* to the sender's device buffer; or zeros */
    bool is_timed;       /* a receive that counts in the endpoint's `adapt` */
} ucp_rndv_t;

UCP_REQUEST_AREA(ucp_rndv_t, ucp_rndv)

/* An endpoint's rendezvous state, made when large messages first come from a peer on this host. */
typedef struct {
    uint32_t round; /* of the latest shared copy */
    ucp_adapt_t adapt;
} ucp_rndv_ep_t;

static inline ucp_rndv_ep_t *ucp_rndv_ep(const ucp_ep_t *ep)
{
    return ep->states[UCP_SLOT_RNDV];
}

/* Whether the receiver of this request measures, and chooses the protocol by that. */
static inline bool ucp_rndv_adapts(const ucp_request_t *request)
{
    return request->ep->config->model.adapts && request->data.length >= UCP_ADAPT_MIN_SIZE;
}

/* The sender's first step: sends the RTS. */
ucs_status_t ucp_rndv_start(ucp_request_t *request);

/* Runs a later step, behind the other replies. */
static inline void ucp_rndv_post(ucp_request_t *request, ucp_step_t step)
{
    ucp_ep_post(request->ep, &request->ep->replies, request, step);
}

/*
 * Registers the buffer on transfer.lanes, and describes it for the message that has been prepared.
 * If it cannot be registered, the protocol becomes UCP_PROTO_RNDV_MESSAGE. Returns false until the
 * rails are connected: only a connected rail is sure to stop the peer's access when it is closed.
 */
bool ucp_rndv_expose(ucp_request_t *request, unsigned access, ucp_wire_buffer_t *buffer);

/* For a receiver's step that has filled in the buffer of out.head.rtr: sends that RTR. */
ucs_status_t ucp_rndv_send_rtr(ucp_request_t *request, uint32_t expects);

/* For on_rtr: ends the sender's wait for the RTR, and goes on with this step. */
void ucp_rndv_answer_rtr(ucp_request_t *request, const ucp_wire_rtr_t *rtr, ucp_step_t step);

ucs_status_t ucp_rndv_done_step(ucp_request_t *request);

/* The step after a put, a get or a shared copy: says DONE, or falls back to messages. */
ucs_status_t ucp_rndv_sequel_step(ucp_request_t *request);

/* rndv_am.c: the fallback. The first is the receiver's step, and the second the sender's. */
ucs_status_t ucp_rndv_ask_for_data_step(ucp_request_t *request);
ucs_status_t ucp_rndv_data_step(ucp_request_t *request);
void ucp_rndv_on_part(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);

/*
 * rndv_gpu.c. A send that has chosen UCP_PROTO_RNDV_GPU gets its key before ucp_rndv_start(). If
 * there is none, its protocol becomes UCP_PROTO_RNDV_MESSAGE. Returns whether the peer can be
 * expected to reach the buffer.
 */
bool ucp_rndv_gpu_grant(ucp_request_t *request);
void ucp_rndv_gpu_revoke(ucp_request_t *request);

/* rndv_put.c */

/* Returns this end's shared word or the peer's, or NULL; see uct_ext_ep_shared_word(). */
uint64_t *ucp_rndv_shared_word(ucp_ep_h ep, bool own);

/* Whether the peer has revoked access to its buffers, which fails the endpoint. Ask after a get. */
bool ucp_rndv_is_revoked(ucp_ep_h ep);

/* Puts from the data's offset up to `end`. A copy by the CPU must not land after the receiver's
 * endpoint has been aborted. That needs a shared word, so without one the copy is refused. */
ucs_status_t ucp_rndv_write(ucp_request_t *request, size_t end, uct_completion_t *comp);
