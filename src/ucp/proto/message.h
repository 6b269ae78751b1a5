/* Sending a tagged or an active message: the two differ only in their first word and a header. */
#pragma once

#include <ucp/proto/flow.h>
#include <ucp/proto/protocol.h>

typedef struct {
    ucp_wire_id_t id; /* UCP_WIRE_TAG or UCP_WIRE_AM; the long form and the RTS follow it */
    uint64_t word;
    ucp_operation_t operation;
    uint32_t flags; /* UCP_AM_SEND_FLAG_* */
    const void *header;
    size_t header_length;
} ucp_message_t;

/* The state of a tagged or active message's send, in its request's area. */
typedef struct UCP_MAY_ALIAS {
    size_t cost;       /* what it has spent of the flow control window */
    void *header_copy; /* or NULL */
    uint32_t flags;    /* UCP_AM_SEND_FLAG_* */
    ucp_operation_t operation;
    ucp_proto_t proto;
    bool is_buffered; /* the receiver fetches the data even if no receive is posted */
} ucp_send_t;

UCP_REQUEST_AREA(ucp_send_t, ucp_send)

/* Sends any message, with a request. The caller has the worker's lock, here and below. */
ucs_status_ptr_t ucp_message_send(ucp_ep_h ep, const ucp_message_t *message, const void *buffer,
                                  size_t count, const ucp_request_param_t *param);

/* The arguments of a send with no header. */
typedef struct {
    ucp_ep_h ep;
    const void *buffer;
    size_t count;
    uint64_t word;
    const ucp_request_param_t *param;
} ucp_plain_send_t;

ucs_status_ptr_t ucp_message_send_plain(ucp_ep_h ep, const void *buffer, size_t count,
                                        uint64_t word, const ucp_request_param_t *param,
                                        ucp_wire_id_t id);

/* Refunds the credit of a short send that found no room, and sends it with a request. */
ucs_status_ptr_t ucp_message_send_refused(const ucp_plain_send_t *call, ucp_wire_id_t id);

UCS_INLINE size_t ucp_message_cost(ucp_wire_id_t id, size_t length)
{
    return id == UCP_WIRE_TAG ? UCP_FLOW_OVERHEAD + length : 0;
}

/* Sends with no header, and with no request if it can. `length` is from
 * ucp_param_plain_length(). */
UCS_INLINE ucs_status_ptr_t ucp_message_send_short(ucp_ep_h ep, const void *buffer, size_t count,
                                                   uint64_t word, const ucp_request_param_t *param,
                                                   ucp_wire_id_t id, size_t length)
{
    size_t credit;

    if (ucs_unlikely(length >= ep->short_limit) ||
        ucs_unlikely(ep->send_epoch != ep->worker->fence_epoch) ||
        ucs_unlikely(__builtin_sub_overflow(ep->credit, ucp_message_cost(id, length), &credit))) {
        return ucp_message_send_plain(ep, buffer, count, word, param, id);
    }

    ucp_plain_send_t call = {ep, buffer, count, word, param};
    UCP_SPILL(call);
    ep->credit = credit;
    return ucs_likely(uct_ep_am_short(ep->lanes[UCP_LANE_ORDERED], id, word, buffer, length) ==
                      UCS_OK)
               ? NULL
               : ucp_message_send_refused(&call, id);
}

ucs_status_ptr_t ucp_message_send_checked(ucp_ep_h ep, const void *buffer, size_t count,
                                          uint64_t word, const ucp_request_param_t *param,
                                          ucp_wire_id_t id);

/* The body of a public call that sends with no header. Takes the lock if there is one. */
UCS_INLINE ucs_status_ptr_t ucp_message_send_call(ucp_ep_h ep, const void *buffer, size_t count,
                                                  uint64_t word, const ucp_request_param_t *param,
                                                  ucp_wire_id_t id)
{
    return ucs_unlikely(ep->worker->checks_calls)
               ? ucp_message_send_checked(ep, buffer, count, word, param, id)
               : ucp_message_send_short(ep, buffer, count, word, param, id,
                                        ucp_param_plain_length(param, count));
}

/* Cancels a send that has not left. If its RTS has left, asks the receiver to drop that. */
void ucp_message_cancel(ucp_request_t *request);
