/* The steps of a protocol. Its name and its estimate are in its row of model/protocols.h. */
#pragma once

#include <ucp/channel/channel.h>

typedef struct ucp_protocol {
    ucp_step_t start; /* at the sender or initiator, once the request's turn has come */

    /* For a rendezvous: runs at the receiver, once a receive has matched the RTS. transfer.lanes
     * has the rails that reach the sender's buffer. */
    void (*on_rts)(ucp_request_t *receive);

    /* Optional. Runs at the sender, when the receiver's RTR has asked for this protocol. */
    void (*on_rtr)(ucp_request_t *send, const ucp_wire_rtr_t *rtr, const char *rkeys);
} ucp_protocol_t;

UCS_INLINE const ucp_protocol_t *ucp_protocol(const ucp_request_t *request, ucp_proto_t proto)
{
    return request->worker->protocols[proto];
}

/* Counts a request whose data this protocol has moved, for ucp_worker_print_info(). */
UCS_INLINE void ucp_protocol_count(const ucp_request_t *request, ucp_proto_t proto, bool is_get)
{
    request->worker->transfers[is_get][proto]++;
}
