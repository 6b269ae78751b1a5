/* Sending a tagged or an active message: the two differ only in their first word and a header. */
#ifndef UCP_MESSAGE_H
#define UCP_MESSAGE_H

#include <ucp/core/send.h>
#include <ucp/flow/flow.h>

typedef struct {
    ucp_wire_id_t id; /* UCP_WIRE_TAG or UCP_WIRE_AM; the long form and the RTS follow it */
    uint64_t word;
    ucp_operation_t operation;
    uint32_t flags; /* UCP_AM_SEND_FLAG_* */
    const void *header;
    size_t header_length;
} ucp_message_t;

/* The whole of a small send. On false, the caller goes on to ucp_message_send(). */
UCS_INLINE bool ucp_message_try_short(ucp_ep_h ep, ucp_wire_id_t id, uint64_t word,
                                      const void *buffer, size_t count,
                                      const ucp_request_param_t *param)
{
    ucp_datatype_t datatype = ucp_param_datatype(param);
    size_t length = ucp_dt_contiguous_length(datatype, count);
    size_t *credit = &ep->flow[UCP_CHANNEL_TAG].credit;
    size_t cost = id == UCP_WIRE_TAG ? UCP_FLOW_OVERHEAD + length : 0;

    if (ucs_unlikely(length >= ep->short_limit || !ucp_dt_is_contiguous(datatype) ||
                     !ucp_request_is_optional(param) || *credit < cost) ||
        ucs_unlikely(uct_ep_am_short(ep->lanes[UCP_LANE_ORDERED], id, word, buffer, length) !=
                     UCS_OK)) {
        return false;
    }
    *credit -= cost;
    return true;
}

/* Any send. Takes the worker's lock. */
ucs_status_ptr_t ucp_message_send(ucp_ep_h ep, const ucp_message_t *message, const void *buffer,
                                  size_t count, const ucp_request_param_t *param);

ucp_proto_t ucp_message_choose(const ucp_request_t *request);

/* The step that sends by send.proto, once any credit has been spent. */
ucs_status_t ucp_message_launch(ucp_request_t *request);

/* Ends a send that has not left. For an announcement that has, it asks the receiver. */
void ucp_message_cancel(ucp_request_t *request);

#endif
