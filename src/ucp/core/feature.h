/*
 * How core/ calls the layers above it without naming them. Each feature has a table of hooks, and
 * an opaque pointer in every worker and endpoint. front/features.c lists the features.
 */
#pragma once

#include <ucp/context/context.h>
#include <ucp/wire/message.h>

/* The index of a feature's pointers. Hooks run in this order, and worker_cleanup in reverse. */
typedef enum {
    UCP_SLOT_CHANNEL,
    UCP_SLOT_FLOW,
    UCP_SLOT_RNDV,
    UCP_SLOT_TAG,
    UCP_SLOT_AM,
    UCP_SLOT_STREAM,
    UCP_SLOT_RMA,
    UCP_SLOT_CONNECT,
    UCP_SLOT_COUNT
} ucp_slot_t;

/* The part of a message that follows its head. The bytes are valid until the handler returns. */
typedef struct {
    const char *bytes;
    size_t length;
    ucp_lane_t lane; /* on which the message arrived */
} ucp_payload_t;

UCS_INLINE void ucp_payload_skip(ucp_payload_t *payload, size_t length)
{
    payload->bytes += length;
    payload->length -= length;
}

/* Takes a message for an open endpoint. The head is a private copy of head_length bytes. */
typedef void (*ucp_handler_t)(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);

/* Which lanes besides the ordered one may carry a kind of message. */
typedef enum {
    UCP_ON_ORDERED_LANE,
    UCP_ON_BYTE_STREAMS,
    UCP_ON_ANY_LANE
} ucp_message_lanes_t;

typedef struct {
    ucp_wire_id_t id;
    ucp_handler_t handle;
    size_t head_length;
    ucp_message_lanes_t lanes;
    uct_handler_t direct; /* if set, transports call this instead of the general dispatch */

    /* Optional; see ucp_backlog_pause(). */
    uint64_t (*pause_tag)(ucp_ep_h ep, const ucp_wire_head_t *head);
} ucp_message_kind_t;

typedef enum {
    UCP_EP_ON_FENCE,      /* the user is about to post the first message after a fence */
    UCP_EP_ON_DISCONNECT, /* an idle connection has ended, and the next use makes a new one */
    UCP_EP_ON_ABORT,      /* the lanes are closed, and the queued requests have ended */
    UCP_EP_ON_RETIRE,     /* core frees the features' structs after this */
    UCP_EP_EVENT_COUNT
} ucp_ep_event_t;

/* Only `messages` is required. The hooks also run for endpoints without the feature's struct. */
typedef struct {
    const ucp_message_kind_t *messages; /* ends with an entry that has no handler */

    size_t worker_size; /* of the feature's struct in each worker, which starts zeroed */
    void (*worker_init)(ucp_worker_h worker);
    void (*worker_cleanup)(ucp_worker_h worker);
    void (*worker_sleep)(ucp_worker_h worker); /* the program is about to wait for an event */

    /* A progress call that is not idle calls these two. They return a count of events. */
    unsigned (*worker_attend)(ucp_worker_h worker);
    unsigned (*ep_attend)(ucp_ep_h ep);

    bool (*ep_is_busy)(const struct ucp_ep *ep); /* the feature still needs the connection */
    void (*on_ep[UCP_EP_EVENT_COUNT])(ucp_ep_h ep);
} ucp_feature_t;

#define UCP_MESSAGES(...) ((const ucp_message_kind_t[]){__VA_ARGS__, {0}})
