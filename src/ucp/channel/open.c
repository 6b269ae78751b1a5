/* The life of a channel: opening it and its lanes, surviving a lane's failure, and its hooks. */
#include <ucp/channel/state.h>

#include <ucp/core/backlog.h>

/* A rail that drops all packets takes many seconds to fail. The others wait only this long. */
#define UCP_RAIL_PATIENCE_NS (500 * UCS_NSEC_PER_MSEC)

/* Makes the struct at the first call. If it cannot, fails the endpoint and returns NULL. */
static ucp_channel_state_t *ucp_channel_make_state(ucp_ep_h ep)
{
    if (ucp_channel_state(ep) == NULL &&
        ucp_ep_make_state(ep, UCP_SLOT_CHANNEL, sizeof(ucp_channel_state_t)) == NULL) {
        ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory for a connection");
    }
    return ucp_channel_state(ep);
}

void ucp_channel_select(ucp_ep_h ep, bool wants_replay)
{
    ucp_channel_state_t *channel =
        wants_replay ? ucp_channel_make_state(ep) : ucp_channel_state(ep);
    const ucp_lane_config_t *config = ep->config;

    if (channel != NULL && channel->replay != NULL) {
        return;
    }
    ep->channel = config != NULL && config->ifaces[UCP_LANE_ORDERED]->info.is_byte_stream
                      ? &ucp_bytestream_channel
                      : &ucp_packet_channel;
    if (channel != NULL) {
        channel->wants_replay |= wants_replay;
        if (channel->wants_replay && config != NULL && ep->state != UCP_EP_CONNECTING &&
            !ucp_ep_has_failed(ep) && ucp_lanes_count(config->key.message_lanes) > 1) {
            ucp_replay_start(ep);
        }
    }
}

bool ucp_channel_open(ucp_ep_h ep, ucp_ep_h receiver)
{
    if (ucp_ep_has_failed(ep) || ucp_channel_make_state(ep) == NULL) {
        return false;
    }
    ucp_channel_state_t *channel = ucp_channel_state(ep);
    channel->arrivals = calloc(ep->config->key.lane_count, sizeof(ucp_arrival_t));
    ucs_status_t status = channel->arrivals != NULL ? ucp_lane_open(ep, UCP_LANE_ORDERED, receiver)
                                                    : UCS_ERR_NO_MEMORY;
    if (status != UCS_OK) {
        ucp_ep_fail(ep, status, "cannot open a lane: %s", ucs_status_string(status));
        return false;
    }
    ucp_ep_set_state(ep, UCP_EP_READY);
    ucp_ep_note_work(ep);
    ucp_channel_select(ep, false);
    if (ep->channel == &ucp_replay_channel) {
        channel->uses_side_lanes = true;
        ucp_ep_wake(ep); /* to open the standby lanes */
    }
    return true;
}

ucp_wire_hello_t ucp_channel_hello(const ucp_ep_t *ep, ucp_lane_t lane)
{
    return (ucp_wire_hello_t){ep->peer->key, ep->config->key.lanes[lane].resource,
                              ep->channel == &ucp_replay_channel,
                              !!(ep->flags & UCP_EP_HANDLES_ERRORS)};
}

static void ucp_channel_prepare_hello(ucp_request_t *request, const ucp_ep_t *ep, ucp_lane_t lane)
{
    ucp_channel_prepare(request, UCP_WIRE_HELLO, sizeof(ucp_wire_hello_t), UCP_BODY_NONE);
    request->out.head.hello = ucp_channel_hello(ep, lane);
    request->out.header = ep->worker->address.head;
    request->out.header_length = ep->worker->address.head->seal.length;
}

void ucp_channel_say_hello(ucp_ep_h ep, ucp_send_nbx_callback_t on_sent)
{
    ucp_request_t *request =
        ucp_channel_open(ep, ep) ? ucp_request_get_internal(ep, on_sent, ep) : NULL;
    if (request != NULL) {
        ucp_channel_prepare_hello(request, ep, UCP_LANE_ORDERED);
        ucp_ep_post_first(ep, request, ucp_channel_send);
    }
}

void ucp_channel_connect(ucp_ep_h ep)
{
    if (!ucp_channel_is_ready(ep)) {
        ucp_ep_run_queue(ep, &ep->sends);
    }
}

static ucs_status_t ucp_lane_connect(ucp_ep_h ep, ucp_lane_t lane, bool for_messages)
{
    ucp_channel_state_t *channel = ucp_channel_state(ep);
    uct_ep_h uct_ep = ucp_lane_get(ep, lane);

    if (uct_ep == NULL) {
        return UCS_ERR_UNREACHABLE;
    }
    if (channel->hello_lanes & UCS_BIT(lane)) {
        return UCS_OK;
    }
    ucs_status_t status = uct_ext_ep_connect(uct_ep);
    if (status != UCS_OK || !for_messages || (ep->channel->fixed_lane & UCS_BIT(lane))) {
        return status;
    }

    ucp_request_t hello; /* is only packed, and never queued */
    ucp_channel_prepare_hello(&hello, ep, lane);
    if (ucp_channel_prefix_length(&hello) > ep->config->model.ordered.am.max_copy) {
        return UCS_ERR_EXCEEDS_LIMIT;
    }
    ssize_t length = uct_ep_am_bcopy(uct_ep, UCP_WIRE_HELLO, ucp_channel_pack, &hello, 0);
    if (length < 0) {
        return (ucs_status_t)length;
    }
    channel->hello_lanes |= UCS_BIT(lane);
    channel->uses_side_lanes = true;
    return UCS_OK;
}

ucs_status_t ucp_lanes_connect(ucp_ep_h ep, ucp_lanes_t *lanes, bool for_messages)
{
    ucp_channel_state_t *channel = ucp_channel_state(ep);
    ucp_lanes_t slow = 0;

    ucp_for_each_lane (lane, *lanes) {
        ucs_status_t status = ucp_lane_connect(ep, lane, for_messages);
        if (status == UCS_ERR_NO_RESOURCE) {
            slow |= UCS_BIT(lane);
        } else if (status != UCS_OK) {
            ep->lost_lanes |= UCS_BIT(lane);
            *lanes &= ~UCS_BIT(lane);
        }
    }
    if (slow != 0 && slow != *lanes) {
        ucs_time_t now = ucs_time_now_ns();
        channel->rails_deadline = channel->rails_deadline ?: now + UCP_RAIL_PATIENCE_NS;
        *lanes &= now < channel->rails_deadline ? UINT8_MAX : ~slow;
    }
    return *lanes & slow ? UCS_ERR_NO_RESOURCE : UCS_OK;
}

void ucp_channel_accept_lane(ucp_ep_h ep, ucp_lane_t lane)
{
    if (ucp_lane_get(ep, lane) != NULL) {
        ucp_channel_state(ep)->uses_side_lanes = true;
    }
}

bool ucp_channel_uses_side_lanes(const ucp_ep_t *ep)
{
    const ucp_channel_state_t *channel = ucp_channel_state(ep);
    return channel != NULL && channel->uses_side_lanes;
}

/* Returns a failed side lane on which a request still awaits a reply, or NULL. */
static uct_ep_h ucp_lane_find_stranded(const ucp_ep_t *ep)
{
    ucp_request_t *request;

    ucs_list_for_each (request, &ep->awaiting, awaiting_link) {
        ucp_lane_t lane = request->out.lane;
        if (lane != UCP_LANE_ORDERED && ucp_lane_status(ep, lane) != UCS_OK) {
            return ep->lanes[lane];
        }
    }
    return NULL;
}

static void ucp_lane_on_round_trip(void *handle, ucs_status_t status, void *ep)
{
    uct_ep_h uct_ep = ucp_lane_find_stranded(ep);
    if (uct_ep != NULL) {
        ucp_lane_fail_ep(ep, uct_ep);
    }
}

/*
 * A side lane may fail while the ordered lane still has messages to deliver. So its failure fails
 * the endpoint only if it has lost part of a message. The reply to a request that it carried may
 * yet arrive on the ordered lane, and a round trip there shows whether it does.
 */
static void ucp_channel_lose_lane(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t notice)
{
    const ucp_channel_state_t *channel = ucp_channel_state(ep);
    const ucp_lane_t lane = notice.lane;
    uct_ep_h uct_ep = ep->lanes[lane];

    ep->lost_lanes |= UCS_BIT(lane);
    ucp_lanes_t message_lanes = ep->channel->fixed_lane ?: ep->config->key.message_lanes;
    if ((message_lanes & ~ep->lost_lanes) == 0 ||
        (lane != UCP_LANE_ORDERED && channel != NULL && channel->arrivals != NULL &&
         channel->arrivals[lane].left > 0)) {
        ucp_lane_fail_ep(ep, uct_ep);
        return;
    }

    ucs_log(uct_ext_ep_status(uct_ep) == UCS_ERR_CONNECTION_RESET ? UCS_LOG_LEVEL_DIAG
                                                                  : UCS_LOG_LEVEL_WARN,
            "%s; the other lanes take over", uct_ext_ep_query(uct_ep).reason);
    ucp_ep_schedule(ep);
    if (ucp_lane_find_stranded(ep) != NULL) {
        ucp_channel_round_trip(ep, ucp_lane_on_round_trip, ep);
    }
}

/* The failure takes its turn behind the lane's messages that are still in a backlog. */
ucs_status_t ucp_channel_on_lane_failure(void *arg, uct_ep_h uct_ep, ucs_status_t status)
{
    static const ucp_message_kind_t failure = {UCP_WIRE_BYE, .handle = ucp_channel_lose_lane};
    static const ucp_wire_head_t no_head;
    ucp_ep_h ep = uct_ext_ep_query(uct_ep).owner;

    if (ep != NULL) {
        const ucp_payload_t notice = {"", 0, ucp_lane_of(ep, uct_ep)};
        if (!(ep->flags & UCP_EP_PAUSED) || !ucp_backlog_keep(ep, &failure, &no_head, notice)) {
            ucp_channel_lose_lane(ep, &no_head, notice);
        }
    }
    return UCS_OK;
}

/* Two flags outlast the connection: the user's choice of failover, and one that connect/ reads. */
static void ucp_channel_reset(ucp_ep_h ep)
{
    ucp_channel_state_t *channel = ucp_channel_state(ep);

    if (channel != NULL) {
        ucp_replay_free(channel->replay);
        free(channel->arrivals);
        *channel = (ucp_channel_state_t){.wants_replay = channel->wants_replay,
                                         .uses_side_lanes = channel->uses_side_lanes};
        ep->channel = &ucp_packet_channel;
    }
}

ucs_status_t ucp_channel_reserve(ucp_worker_h worker, size_t max_message)
{
    void **buffer_p = worker->states[UCP_SLOT_CHANNEL];

    *buffer_p = malloc(max_message);
    return *buffer_p != NULL ? UCS_OK : ucs_no_memory("a worker");
}

static void ucp_channel_worker_cleanup(ucp_worker_h worker)
{
    free(*(void **)worker->states[UCP_SLOT_CHANNEL]);
}

const ucp_feature_t ucp_channel_feature = {.messages = ucp_channel_messages,
                                           .worker_size = sizeof(void *),
                                           .worker_cleanup = ucp_channel_worker_cleanup,
                                           .ep_attend = ucp_replay_attend,
                                           .on_ep = {[UCP_EP_ON_DISCONNECT] = ucp_channel_reset,
                                                     [UCP_EP_ON_ABORT] = ucp_channel_abort_arrivals,
                                                     [UCP_EP_ON_RETIRE] = ucp_channel_reset}};
