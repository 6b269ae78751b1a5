/*
 * The channel for UCP_ERR_HANDLING_MODE_FAILOVER, which outlives the loss of all lanes but one.
 *
 * Every message goes inside a numbered replay message, and a copy is kept until the peer has
 * acknowledged it. One lane, the carrier, takes them all. When the carrier fails, a standby lane
 * starts again from the oldest copy, and the peer drops duplicates. Each lane keeps its order, so
 * there is never a gap, and the two directions need not agree on a carrier. An end that gets a
 * replay message, or a hello that says they will come, switches to this channel too.
 */
#include <ucp/channel/state.h>

/* Sends wait while the copies take this much memory. The receiver acknowledges each quarter. */
#define UCP_REPLAY_WINDOW (2 * 1024 * 1024UL)

typedef struct ucp_replay_copy {
    struct ucp_replay_copy *next;
    size_t length; /* from `head` on */
    ucp_wire_replay_t head;
    char message[];
} ucp_replay_copy_t;

typedef struct ucp_replay {
    ucp_replay_copy_t *oldest, *newest;
    ucp_replay_copy_t *unsent; /* the first copy that the carrier has not sent, or NULL */
    ucp_replay_copy_t *spare;  /* with room for any message, so that packing cannot fail */
    size_t kept_bytes;
    size_t unacknowledged_bytes; /* of what we have received */
    uint32_t sent, received;     /* counts of REPLAY messages */
    ucp_lane_t carrier;
} ucp_replay_t;

/* The argument of ucp_replay_pack(). */
typedef struct {
    ucp_replay_t *replay;
    ucp_replay_copy_t *copy;
    ucp_request_t *request; /* fills the copy at its first transmission; otherwise NULL */
} ucp_packing_t;

static size_t ucp_replay_cost(size_t message_length)
{
    return sizeof(ucp_replay_copy_t) + message_length;
}

static ucp_replay_t *ucp_replay(const ucp_ep_t *ep)
{
    return ep->channel == &ucp_replay_channel ? ucp_channel_state(ep)->replay : NULL;
}

void ucp_replay_start(ucp_ep_h ep)
{
    ucp_channel_state(ep)->replay = calloc(1, sizeof(ucp_replay_t));
    if (ucp_channel_state(ep)->replay == NULL) {
        ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory for failover");
        return;
    }
    ep->channel = &ucp_replay_channel;
    ucp_channel_state(ep)->uses_side_lanes |= ucp_ep_is_open(ep);
    ucp_ep_set_fast_paths(ep, false);
    ucp_ep_wake(ep);
}

static size_t ucp_replay_pack(void *dest, void *arg)
{
    const ucp_packing_t *packing = arg;
    ucp_replay_copy_t *copy = packing->copy;

    if (packing->request != NULL) {
        copy->length = sizeof(copy->head) + ucp_channel_pack(copy->message, packing->request);
    }
    copy->head.received = packing->replay->received;
    packing->replay->unacknowledged_bytes = 0;
    memcpy(dest, &copy->head, copy->length);
    return copy->length;
}

static ucs_status_t ucp_replay_transmit(ucp_ep_h ep, ucp_replay_copy_t *copy,
                                        ucp_request_t *request)
{
    ucp_packing_t packing = {ucp_replay(ep), copy, request};
    ucp_lanes_t carrier = UCS_BIT(ucp_replay(ep)->carrier);

    if (ucp_lanes_connect(ep, &carrier, true) != UCS_OK) {
        return UCS_ERR_NO_RESOURCE;
    }
    ssize_t length = carrier == 0 ? UCS_ERR_UNREACHABLE
                                  : uct_ep_am_bcopy(ep->lanes[ucp_replay(ep)->carrier],
                                                    UCP_WIRE_REPLAY, ucp_replay_pack, &packing, 0);
    if (length < 0 && length != UCS_ERR_NO_RESOURCE) {
        ep->lost_lanes |= carrier;
    }
    return length < 0 ? (ucs_status_t)length : UCS_OK;
}

/* Sends the unsent copies, on a new carrier if need be. Returns whether all have been sent. */
static bool ucp_replay_catch_up(ucp_ep_h ep)
{
    ucp_replay_t *replay = ucp_replay(ep);

    for (;;) {
        ucp_lanes_t lanes = ucp_lanes_alive(ep, ep->config->key.message_lanes);
        if (lanes == 0) {
            /* A failure that has not been reported yet will itself fail the endpoint. */
            if ((ep->config->key.message_lanes & ~ep->lost_lanes) == 0) {
                ucp_ep_fail(ep, ucp_lane_error(ep, replay->carrier), "all its lanes have failed");
            }
            return false;
        }
        if (!(lanes & UCS_BIT(replay->carrier))) {
            replay->carrier = ucp_lanes_first(lanes);
            replay->unsent = replay->oldest;
            replay->unacknowledged_bytes = UCP_REPLAY_WINDOW; /* our last ack may be lost */
        }
        if (replay->unsent == NULL) {
            return true;
        }

        ucs_status_t status = ucp_replay_transmit(ep, replay->unsent, NULL);
        if (status == UCS_ERR_NO_RESOURCE) {
            return false;
        }
        replay->unsent = status == UCS_OK ? replay->unsent->next : replay->unsent;
    }
}

static ssize_t ucp_replay_send_fragment(ucp_request_t *request, uint8_t id)
{
    ucp_ep_h ep = request->ep;
    ucp_replay_t *replay = ucp_replay(ep);

    if (!ucp_replay_catch_up(ep) || replay->kept_bytes >= UCP_REPLAY_WINDOW) {
        return UCS_ERR_NO_RESOURCE;
    }
    if (replay->spare == NULL) {
        replay->spare = malloc(ucp_replay_cost(ep->config->model.ordered.am.max_copy));
    }
    ucp_replay_copy_t *copy = replay->spare;
    if (copy == NULL) {
        ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory to keep a message for failover");
        return UCS_ERR_NO_MEMORY;
    }

    /* Once a message is packed it counts as sent, even if the carrier fails while sending it. */
    *copy = (ucp_replay_copy_t){.head = {.number = replay->sent, .id = id}};
    if (ucp_replay_transmit(ep, copy, request) != UCS_OK) {
        ucp_ep_schedule(ep);
    }
    if (copy->length == 0) {
        return UCS_ERR_NO_RESOURCE;
    }

    size_t length = copy->length - sizeof(copy->head);
    copy = realloc(copy, ucp_replay_cost(length)) ?: replay->spare;
    replay->spare = NULL;
    *(replay->oldest != NULL ? &replay->newest->next : &replay->oldest) = copy;
    replay->newest = copy;
    replay->kept_bytes += ucp_replay_cost(length);
    replay->sent++;
    return length;
}

/* A peer that has not switched to replay messages yet may have asked for an answer on a rail. */
static ucs_status_t ucp_replay_send(ucp_request_t *request)
{
    return request->out.lane == UCP_LANE_ORDERED
               ? ucp_channel_send_fragments(request, ucp_replay_send_fragment)
               : ucp_bytestream_channel.send(request);
}

/* Opens every standby lane early, so that each is monitored and a dead peer fails them all. */
unsigned ucp_replay_attend(ucp_ep_h ep)
{
    ucp_replay_t *replay = ucp_replay(ep);
    if (replay == NULL || !ucp_ep_is_open(ep)) {
        return 0;
    }

    const ucp_lanes_t lanes = ep->config->key.message_lanes;
    ucp_lanes_connect(ep, &(ucp_lanes_t){lanes}, true);
    bool is_done = ucp_lanes_alive(ep, lanes & ~ucp_channel_state(ep)->hello_lanes) == 0;
    if (!ucp_replay_catch_up(ep)) {
        is_done = false;
    } else if (replay->unacknowledged_bytes >= UCP_REPLAY_WINDOW / 4) {
        ucp_replay_copy_t bare = {.length = sizeof(bare.head), .head.id = UCP_WIRE_REPLAY};
        is_done &= ucp_replay_transmit(ep, &bare, NULL) == UCS_OK;
    }

    /* The remaining work waits for room on a lane, and so for an event. */
    if (!is_done && !(ep->flags & UCP_EP_SCHEDULED)) {
        ucp_ep_schedule(ep);
        ep->flags |= UCP_EP_STALLED;
    }
    return 0;
}

/* A message may yet have to be sent again, until the peer has acknowledged it. */
static bool ucp_replay_is_flushed(const ucp_ep_t *ep)
{
    return ucp_replay(ep)->oldest == NULL;
}

static ucs_status_t ucp_replay_flush(ucp_request_t *request)
{
    return ucp_replay_is_flushed(request->ep) ? UCS_OK
                                              : ucp_request_run(request, ucp_round_trip_step);
}

static void ucp_replay_forget(ucp_replay_t *replay, uint32_t received)
{
    while (replay->oldest != NULL && (int32_t)(received - replay->oldest->head.number) > 0) {
        ucp_replay_copy_t *copy = replay->oldest;
        replay->oldest = copy->next;
        replay->unsent = replay->unsent == copy ? copy->next : replay->unsent;
        replay->kept_bytes -= ucp_replay_cost(copy->length - sizeof(copy->head));
        free(copy);
    }
}

void ucp_replay_on_message(ucp_ep_h ep, const ucp_wire_head_t *wire_head, ucp_payload_t payload)
{
    const ucp_wire_replay_t *head = &wire_head->replay;
    bool is_bare = head->id == UCP_WIRE_REPLAY;

    if (ucp_replay(ep) == NULL) {
        ucp_channel_select(ep, true);
    }
    ucp_replay_t *replay = ucp_replay(ep);
    if (replay == NULL || (int32_t)(head->received - replay->sent) > 0 ||
        (!is_bare && (int32_t)(head->number - replay->received) > 0)) {
        ucp_ep_fail_protocol(ep, "a replay message out of sequence");
        return;
    }

    ucp_replay_forget(replay, head->received);
    if (is_bare) {
        return;
    }
    replay->unacknowledged_bytes += ucp_replay_cost(payload.length);
    if (replay->unacknowledged_bytes >= UCP_REPLAY_WINDOW / 4) {
        ucp_ep_schedule(ep);
    }
    if (head->number == replay->received) {
        replay->received++;
        payload.lane = UCP_LANE_ORDERED;
        ucp_ep_deliver(ep, head->id, payload);
    }
}

void ucp_replay_free(ucp_replay_t *replay)
{
    if (replay != NULL) {
        ucp_replay_forget(replay, replay->sent);
        free(replay->spare);
        free(replay);
    }
}

const ucp_channel_t ucp_replay_channel = {
    .send = ucp_replay_send, .flush = ucp_replay_flush, .is_flushed = ucp_replay_is_flushed};
