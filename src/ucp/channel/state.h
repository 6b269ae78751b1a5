/* What the files of this folder share. */
#pragma once

#include <ucp/channel/channel.h>

#include <ucs/time/time.h>

/* A message whose body is still arriving, into a request or else a sink. */
typedef struct {
    ucp_request_t *request;
    ucp_sink_t sink;
    size_t left;
    char *stage; /* collects the body for a generic datatype, or NULL */
    size_t staged;
} ucp_arrival_t;

/* The channel's struct in an endpoint. An open endpoint always has one. */
typedef struct {
    ucp_request_t *sending;    /* the request whose message is partly sent, or NULL */
    ucp_arrival_t *arrivals;   /* one for each lane, from when the channel opens */
    struct ucp_replay *replay; /* NULL for the other kinds of channel */
    ucs_time_t rails_deadline; /* when to stop waiting for rails that are slow to connect */
    ucp_lanes_t hello_lanes;   /* on which ucp_lanes_connect() has sent a hello */
    bool uses_side_lanes;
    bool wants_replay;
} ucp_channel_state_t;

UCS_INLINE ucp_channel_state_t *ucp_channel_state(const ucp_ep_t *ep)
{
    return ep->states[UCP_SLOT_CHANNEL];
}

/* Room for the largest message of any lane. Nothing stays in it from one call to the next. */
UCS_INLINE void *ucp_channel_buffer(const ucp_ep_t *ep)
{
    return *(void **)ep->worker->states[UCP_SLOT_CHANNEL];
}

extern const ucp_channel_t ucp_packet_channel, ucp_bytestream_channel, ucp_replay_channel;

/* send.c */

UCS_INLINE size_t ucp_channel_body_left(const ucp_request_t *request)
{
    return request->out.body != UCP_BODY_NONE ? ucp_data_left(&request->data) : 0;
}

/* The prefix is what comes before the data: the head, the rkeys and the header. */
UCS_INLINE size_t ucp_channel_prefix_length(const ucp_request_t *request)
{
    return request->out.head_length + ucp_wire_pad(request->out.rkeys_length) +
           ucp_wire_pad(request->out.header_length);
}

/* Packs the prefix and returns its length, or returns 0 if the prefix has been sent. */
size_t ucp_channel_pack_prefix(void *dest, const ucp_request_t *request);

/* Returns how much data fits into a fragment that has `used` bytes already. */
size_t ucp_channel_room(const ucp_request_t *request, size_t used);

/* Packs the next fragment of a request's message. It is a uct_pack_callback_t. */
size_t ucp_channel_pack(void *dest, void *request);

/* Sends the rest of a message, by a function that sends one fragment and returns its length. */
ucs_status_t ucp_channel_send_fragments(ucp_request_t *request,
                                        ssize_t (*send)(ucp_request_t *request, uint8_t id));

/* packets.c. Byte streams use these too. */
ssize_t ucp_packets_send_fragment(ucp_request_t *request, uint8_t id);
ucs_status_t ucp_packets_flush(ucp_request_t *request);
bool ucp_packets_is_flushed(const ucp_ep_t *ep);

/* receive.c */
extern const ucp_message_kind_t ucp_channel_messages[];
void ucp_channel_abort_arrivals(ucp_ep_h ep);

/* replay.c */
void ucp_replay_start(ucp_ep_h ep);
unsigned ucp_replay_attend(ucp_ep_h ep);
void ucp_replay_on_message(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_replay_free(struct ucp_replay *replay);
