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

/* The area of a request that sends one. */
typedef struct UCP_MAY_ALIAS {
    size_t cost;       /* that it has spent of the window */
    void *header_copy; /* or NULL */
    uint32_t flags;    /* UCP_AM_SEND_FLAG_* */
    ucp_operation_t operation;
    ucp_proto_t proto;
    bool is_buffered; /* the receiver fetches the data even if no receive is posted */
} ucp_send_t;

UCP_REQUEST_AREA(ucp_send_t, ucp_send)

/* Any send. The caller has the worker's lock, here and below. */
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
ucs_status_ptr_t ucp_message_send_refused(const ucp_plain_send_t *call, ucp_wire_id_t id);

UCS_INLINE size_t ucp_message_cost(ucp_wire_id_t id, size_t length)
{
    return id == UCP_WIRE_TAG ? UCP_FLOW_OVERHEAD + length : 0;
}

/* A send with no header, whose length is from ucp_param_plain_length(). A small one ends here. */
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

ucs_status_ptr_t ucp_message_check_and_send(ucp_ep_h ep, const void *buffer, size_t count,
                                            uint64_t word, const ucp_request_param_t *param,
                                            ucp_wire_id_t id);

/* The body of a public call that sends with no header. Takes the lock if there is one. */
UCS_INLINE ucs_status_ptr_t ucp_message_send_call(ucp_ep_h ep, const void *buffer, size_t count,
                                                  uint64_t word, const ucp_request_param_t *param,
                                                  ucp_wire_id_t id)
{
    return ucs_unlikely(ep->worker->checks_calls)
               ? ucp_message_check_and_send(ep, buffer, count, word, param, id)
               : ucp_message_send_short(ep, buffer, count, word, param, id,
                                        ucp_param_plain_length(param, count));
}

/* Ends a send that has not left. For an RTS that has, it asks the receiver. */
void ucp_message_cancel(ucp_request_t *request);
