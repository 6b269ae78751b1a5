#include <ucp/core/lane.h>

#include <ucp/core/failover.h>
#include <ucp/core/send.h>

#include <ucs/debug/log.h>
#include <ucs/time/time.h>

#include <stdlib.h>

/* A rail that drops everything takes many seconds to fail, which the others should not await. */
#define UCP_RAIL_PATIENCE_NS (500 * UCS_NSEC_PER_MSEC)

ucs_status_t ucp_lanes_init(ucp_ep_h ep, const ucp_route_t *route,
                            const ucp_address_entry_t *const *entries)
{
    size_t size = ucp_address_entry_size(entries[UCP_LANE_ORDERED]);
    for (ucp_lane_t lane = 1; lane < route->key.lane_count; lane++) {
        size += ucp_address_entry_size(entries[lane]);
    }

    free(ep->peer_entries);
    void *end = ep->peer_entries = malloc(size);
    if (end == NULL) {
        ucs_error("no memory for an endpoint");
        return UCS_ERR_NO_MEMORY;
    }
    for (ucp_lane_t lane = 0; lane < route->key.lane_count; lane++) {
        end = mempcpy(end, entries[lane], ucp_address_entry_size(entries[lane]));
        if (route->ifaces[lane]->driver->iface_admit != NULL) {
            route->ifaces[lane]->driver->iface_admit(ucp_address_entry_iface(entries[lane]));
        }
    }
    ep->route = route;
    return UCS_OK;
}

ucs_status_t ucp_lane_open(ucp_ep_h ep, ucp_lane_t lane, ucp_ep_h receiver)
{
    const ucp_address_entry_t *entry = ep->peer_entries;
    for (ucp_lane_t before = 0; before < lane; before++) {
        entry = UCS_PTR_BYTE_OFFSET(entry, ucp_address_entry_size(entry));
    }

    uct_ep_keyed_params_t params = {
        .super = {.field_mask = UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_USER_DATA |
                                UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR |
                                UCT_EP_PARAM_FIELD_KEY,
                  .iface = &ucp_ep_iface(ep, lane)->super,
                  .user_data = receiver,
                  .dev_addr = (const uct_device_addr_t *)entry->bytes,
                  .iface_addr = ucp_address_entry_iface(entry)},
        .key = ucp_ep_key(ep) + (lane != UCP_LANE_ORDERED ? UCP_WIRE_KEY_SIDE : 0)};
    ucs_status_t status =
        lane == UCP_LANE_ORDERED ? ucp_worker_poll(ucp_ep_iface(ep, lane)) : UCS_OK;
    return status ?: uct_ep_create(&params.super, &ep->lanes[lane]);
}

ucp_lanes_t ucp_lanes_alive(const ucp_ep_t *ep, ucp_lanes_t lanes)
{
    ucp_for_each_lane (lane, lanes) {
        if (ep->lanes[lane] != NULL && uct_base_ep(ep->lanes[lane])->status != UCS_OK) {
            lanes &= ~UCS_BIT(lane);
        }
    }
    return ucp_ep_has_failed(ep) ? 0 : lanes & ~ep->lost_lanes;
}

uct_ep_h ucp_lane_get(ucp_ep_h ep, ucp_lane_t lane)
{
    if (ucp_lanes_alive(ep, UCS_BIT(lane)) == 0) {
        return NULL;
    }
    if (ep->lanes[lane] == NULL && ucp_lane_open(ep, lane, ep) != UCS_OK) {
        ep->lost_lanes |= UCS_BIT(lane);
    }
    return ep->lanes[lane];
}

ucs_status_t ucp_lane_error(const ucp_ep_t *ep, ucp_lane_t lane)
{
    const uct_base_ep_t *uct_ep = uct_base_ep(ep->lanes[lane]);
    return ep->status ?: (uct_ep != NULL ? uct_ep->status : UCS_OK) ?: UCS_ERR_UNREACHABLE;
}

ucp_wire_hello_t ucp_lane_hello(const ucp_ep_t *ep, ucp_lane_t lane)
{
    return (ucp_wire_hello_t){ucp_ep_key(ep), ep->route->key.lanes[lane].resource,
                              ep->failover != NULL, ep->reports_resets};
}

typedef struct {
    ucp_wire_hello_t hello;
    const ucp_address_head_t *address;
} ucp_greeting_t;

static size_t ucp_lane_pack_hello(void *dest, void *arg)
{
    const ucp_greeting_t *greeting = arg;

    memcpy(mempcpy(dest, &greeting->hello, sizeof(greeting->hello)), greeting->address,
           greeting->address->seal.length);
    return sizeof(greeting->hello) + greeting->address->seal.length;
}

static ucs_status_t ucp_lane_connect(ucp_ep_h ep, ucp_lane_t lane, bool greet)
{
    const uct_driver_t *driver = ucp_ep_iface(ep, lane)->driver;
    uct_ep_h uct_ep = ucp_lane_get(ep, lane);

    if (uct_ep == NULL) {
        return UCS_ERR_UNREACHABLE;
    }
    if (ep->greeted_lanes & UCS_BIT(lane)) {
        return UCS_OK;
    }
    ucs_status_t status = driver->ep_connect ? driver->ep_connect(uct_base_ep(uct_ep)) : UCS_OK;
    if (status != UCS_OK || !greet || (lane == UCP_LANE_ORDERED && ep->failover == NULL)) {
        return status;
    }

    ucp_greeting_t greeting = {ucp_lane_hello(ep, lane), ep->worker->address.head};
    if (sizeof(greeting.hello) + greeting.address->seal.length >
        ep->route->model.ordered.am.max_copy) {
        return UCS_ERR_EXCEEDS_LIMIT;
    }
    ssize_t length = uct_ep_am_bcopy(uct_ep, UCP_WIRE_HELLO, ucp_lane_pack_hello, &greeting, 0);
    if (length < 0) {
        return (ucs_status_t)length;
    }
    ep->greeted_lanes |= UCS_BIT(lane);
    return UCS_OK;
}

ucs_status_t ucp_lanes_connect(ucp_ep_h ep, ucp_lanes_t *lanes, bool greet)
{
    ucp_lanes_t slow = 0;

    ucp_for_each_lane (lane, *lanes) {
        ucs_status_t status = ucp_lane_connect(ep, lane, greet);
        if (status == UCS_ERR_NO_RESOURCE) {
            slow |= UCS_BIT(lane);
        } else if (status != UCS_OK) {
            ep->lost_lanes |= UCS_BIT(lane);
            *lanes &= ~UCS_BIT(lane);
        }
    }
    if (slow != 0 && slow != *lanes) {
        ucs_time_t now = ucs_time_now_ns();
        ep->rails_deadline = ep->rails_deadline ?: now + UCP_RAIL_PATIENCE_NS;
        *lanes &= now < ep->rails_deadline ? UINT8_MAX : ~slow;
    }
    return *lanes & slow ? UCS_ERR_NO_RESOURCE : UCS_OK;
}

ucp_lane_t ucp_lane_of(const ucp_ep_t *ep, const uct_base_ep_t *uct_ep)
{
    /* By its key first, since what a twin receives comes from the other twin's lane. */
    ucp_lane_t lane = UCP_LANE_ORDERED;
    while (ucp_wire_is_side_lane(uct_ep) && ep->lanes[lane] != &uct_ep->super) {
        lane++;
    }
    return lane;
}

static const char *ucp_lane_reason(const uct_base_ep_t *uct_ep)
{
    return uct_ep->reason != NULL ? uct_ep->reason : ucs_status_string(uct_ep->status);
}

void ucp_lane_fail_ep(ucp_ep_h ep, const uct_base_ep_t *uct_ep)
{
    ucp_ep_fail(ep, uct_ep->status, "%s", ucp_lane_reason(uct_ep));
}

/* A lane that has failed, and on which a request has asked for something; or NULL. */
static const uct_base_ep_t *ucp_lane_find_stranded(const ucp_ep_t *ep)
{
    ucp_request_t *request;

    ucs_list_for_each (request, &ep->awaiting, awaiting_link) {
        const uct_base_ep_t *uct_ep = uct_base_ep(ep->lanes[request->out.lane]);
        if (request->out.lane != UCP_LANE_ORDERED && uct_ep != NULL && uct_ep->status != UCS_OK) {
            return uct_ep;
        }
    }
    return NULL;
}

static void ucp_lane_on_last_answers(void *handle, ucs_status_t status, void *ep)
{
    const uct_base_ep_t *uct_ep = ucp_lane_find_stranded(ep);
    if (uct_ep != NULL) {
        ucp_lane_fail_ep(ep, uct_ep);
    }
}

/*
 * Another lane than the ordered one may fail first, with messages still on their way, so it takes
 * only itself out unless it has lost a part of one. An answer to what it carried may be on the
 * ordered lane, and a round trip there shows whether it is.
 */
ucs_status_t ucp_lane_on_failure(void *arg, uct_ep_h uct_ep, ucs_status_t status)
{
    const uct_base_ep_t *base = uct_base_ep(uct_ep);
    ucp_ep_h ep = base->owner;

    if (ep == NULL) {
        return UCS_OK;
    }

    ucp_lane_t lane = ucp_lane_of(ep, base);
    ep->lost_lanes |= UCS_BIT(lane);
    bool is_fatal = ep->failover != NULL ? (ep->route->key.paths & ~ep->lost_lanes) == 0
                                         : lane == UCP_LANE_ORDERED;
    if (is_fatal ||
        (lane != UCP_LANE_ORDERED && ep->side_rx != NULL && ep->side_rx[lane].left > 0)) {
        ucp_lane_fail_ep(ep, base);
        return UCS_OK;
    }

    ucs_log(status == UCS_ERR_CONNECTION_RESET ? UCS_LOG_LEVEL_DIAG : UCS_LOG_LEVEL_WARN,
            "%s; the other lanes take over", ucp_lane_reason(base));
    ucp_ep_schedule(ep);
    if (ucp_lane_find_stranded(ep) != NULL) {
        ucp_ep_ask_echo(ep, ucp_lane_on_last_answers, ep);
    }
    return UCS_OK;
}

void ucp_lanes_close(ucp_ep_h ep)
{
    for (ucp_lane_t lane = 0; lane < UCP_MAX_LANES; lane++) {
        uct_ep_h uct_ep = ep->lanes[lane];
        if (uct_ep != NULL) {
            ep->lanes[lane] = NULL;
            uct_ep_destroy(uct_ep);
        }
    }
}
