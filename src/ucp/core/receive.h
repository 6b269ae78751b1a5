/* What every receiving protocol shares: dispatch, bodies that come in pieces, and kept messages. */
#ifndef UCP_RECEIVE_H
#define UCP_RECEIVE_H

#include <ucp/core/request.h>

/* The rest of a message, behind its head. It is good until the handler returns. */
typedef struct {
    const char *bytes;
    size_t length;
} ucp_payload_t;

/* The endpoint is ready. The head is our own copy, and as long as its kind needs. */
typedef void (*ucp_handler_t)(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);

/* The argument of a transport's callback. */
typedef struct ucp_dispatch {
    ucp_worker_h worker;
    uct_base_iface_t *iface;
    unsigned id;
} ucp_dispatch_t;

void ucp_receive_set_handlers(ucp_worker_h worker, uct_base_iface_t *iface,
                              ucp_dispatch_t dispatch[UCT_AM_ID_MAX]);

/* For a transport's callback of its own: the endpoint of a single message, or NULL to drop it. */
UCS_INLINE ucp_ep_h ucp_dispatch_single(const ucp_dispatch_t *dispatch, size_t length)
{
    ucp_ep_h ep = dispatch->iface->source->owner;

    if (ucs_unlikely(ep == NULL || ep->state != UCP_EP_READY)) {
        return NULL;
    }
    if (ucs_unlikely(length < UCP_WIRE_SINGLE_SIZE)) {
        ucp_ep_fail_protocol(ep, "a message that is too short");
        return NULL;
    }
    return ep;
}

/* Hands a message to the handler of its kind. The endpoint is ready. */
void ucp_ep_deliver(ucp_ep_h ep, uint64_t id, ucp_payload_t message);

/*
 * Takes a body of `total` bytes, of which the payload is the start, into the request's data or (for
 * NULL) the endpoint's stream. The caller holds the request. If it has an error, the body is
 * dropped.
 */
void ucp_ep_receive(ucp_ep_h ep, ucp_request_t *request, size_t total, ucp_payload_t payload);

/* Drops the holds of bodies that will never end. */
void ucp_ep_abort_receive(ucp_ep_h ep);

/* With room for `size` bytes of data at the alignment. Returns NULL when memory has run out. */
ucp_recv_desc_t *ucp_desc_alloc(ucp_worker_h worker, size_t size, size_t alignment);

/* The same, but failing the endpoint; and the descriptor keeps the endpoint from being freed. */
ucp_recv_desc_t *ucp_desc_alloc_from(ucp_ep_h ep, size_t size, size_t alignment);

/* Lets its endpoint go. */
void ucp_desc_unpin(ucp_recv_desc_t *desc);

/* It is on no list. */
void ucp_desc_free(ucp_worker_h worker, ucp_recv_desc_t *desc);

/* Collects a body of desc->length bytes in the descriptor, then calls back with it. */
void ucp_desc_assemble(ucp_recv_desc_t *desc, ucp_payload_t payload, ucp_send_nbx_callback_t done);

UCS_INLINE ucp_recv_desc_t *ucp_desc_of(void *data)
{
    return (ucp_recv_desc_t *)data - 1;
}

#endif
