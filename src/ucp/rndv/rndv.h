/*
 * Rendezvous: a sender announces its buffer, and the data moves once the receiver has one too.
 * The sender proposes a scheme (ucp_rndv_scheme_t). Whichever side cannot follow it, at the start
 * or half way, falls back to sending the whole as messages.
 */
#ifndef UCP_RNDV_H
#define UCP_RNDV_H

#include <ucp/core/receive.h>

/* A step. The request's message has its id, first word and extra part; this adds the rest.
 * An eager protocol means that the data rides along. */
ucs_status_t ucp_rndv_announce(ucp_request_t *request, ucp_proto_t proto);

/* Whether the receiver has let this tagged message come eagerly instead. If so, it must. */
bool ucp_rndv_may_skip(const ucp_request_t *request);

/* Whether an announcement and what came behind it fit together. If not, fails the endpoint. */
bool ucp_rndv_check(ucp_ep_h ep, const ucp_wire_rts_t *rts, size_t inline_length);

/* Receives into a request that the caller holds. With an error, it only releases the sender. */
void ucp_rndv_receive(ucp_ep_h ep, ucp_request_t *request, const ucp_wire_rts_t *rts,
                      const void *inline_data);

/* Keeps an announcement for a later receive. Returns NULL if the endpoint has failed over it. */
ucp_recv_desc_t *ucp_rndv_keep(ucp_ep_h ep, const ucp_wire_rts_t *rts, ucp_payload_t inline_data);

static inline const ucp_wire_rts_t *ucp_rndv_kept(const ucp_recv_desc_t *desc)
{
    return (const ucp_wire_rts_t *)desc->data;
}

static inline void ucp_rndv_receive_kept(ucp_request_t *request, const ucp_recv_desc_t *desc)
{
    ucp_rndv_receive(desc->ep, request, ucp_rndv_kept(desc), ucp_rndv_kept(desc) + 1);
}

void ucp_rndv_on_rtr(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_rndv_on_part(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);

#endif
