#include <ucp/core/failover.h>

#include <ucp/core/lane.h>

#include <stdlib.h>

/* Sending waits while the copies take this much memory. A quarter of it is acknowledged at once. */
#define UCP_FAILOVER_WINDOW (2 * 1024 * 1024UL)

typedef struct ucp_copy {
    struct ucp_copy *next;
    size_t length; /* from `record` on */
    ucp_wire_record_t record;
    char message[];
} ucp_copy_t;

typedef struct ucp_failover {
    ucp_copy_t *oldest, *newest;
    ucp_copy_t *unsent; /* the first that the carrier has not had, or NULL */
    ucp_copy_t *spare;  /* with room for any message, so that packing cannot fail */
    size_t kept_bytes;
    size_t unacknowledged_bytes; /* of what we have received */
    uint32_t sent, received;     /* counts of records */
    ucp_lane_t carrier;
} ucp_failover_t;

/* A message that is being sent for the first time, or a copy. */
typedef struct {
    ucp_failover_t *failover;
    ucp_copy_t *copy;
    uct_pack_callback_t pack;
    void *arg;
} ucp_packing_t;

static size_t ucp_failover_cost(size_t message_length)
{
    return sizeof(ucp_copy_t) + message_length;
}

void ucp_failover_start(ucp_ep_h ep)
{
    if (ep->failover != NULL || ep->state != UCP_EP_READY ||
        ucp_lanes_count(ep->route->key.paths) == 1) {
        return;
    }
    ep->failover = calloc(1, sizeof(*ep->failover));
    if (ep->failover == NULL) {
        ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory for failover");
        return;
    }
    ucp_ep_set_clear(ep, false);
    ucp_ep_schedule(ep);
    ucp_wakeup_sleeper(ep->worker);
}

static size_t ucp_failover_pack(void *dest, void *arg)
{
    const ucp_packing_t *packing = arg;
    ucp_copy_t *copy = packing->copy;

    if (packing->pack != NULL) {
        copy->length = sizeof(copy->record) + packing->pack(copy->message, packing->arg);
    }
    copy->record.received = packing->failover->received;
    packing->failover->unacknowledged_bytes = 0;
    memcpy(dest, &copy->record, copy->length);
    return copy->length;
}

static ucs_status_t ucp_failover_transmit(ucp_ep_h ep, ucp_packing_t packing)
{
    ucp_lanes_t carrier = UCS_BIT(ep->failover->carrier);

    if (ucp_lanes_connect(ep, &carrier, true) != UCS_OK) {
        return UCS_ERR_NO_RESOURCE;
    }
    ssize_t length = carrier == 0
                         ? UCS_ERR_UNREACHABLE
                         : uct_ep_am_bcopy(ep->lanes[ep->failover->carrier], UCP_WIRE_RECORD,
                                           ucp_failover_pack, &packing, 0);
    if (length < 0 && length != UCS_ERR_NO_RESOURCE) {
        ep->lost_lanes |= carrier;
    }
    return length < 0 ? (ucs_status_t)length : UCS_OK;
}

/* Whether a carrier has had every copy. With no path left, their failure fails the endpoint. */
static bool ucp_failover_catch_up(ucp_ep_h ep)
{
    ucp_failover_t *failover = ep->failover;

    for (;;) {
        ucp_lanes_t paths = ucp_lanes_alive(ep, ep->route->key.paths);
        if (paths == 0) {
            if ((ep->route->key.paths & ~ep->lost_lanes) == 0) {
                ucp_ep_fail(ep, ucp_lane_error(ep, failover->carrier), "all its lanes have failed");
            }
            return false;
        }
        if (!(paths & UCS_BIT(failover->carrier))) {
            failover->carrier = ucp_lanes_first(paths);
            failover->unsent = failover->oldest;
            failover->unacknowledged_bytes = UCP_FAILOVER_WINDOW; /* the last word may be lost */
        }
        if (failover->unsent == NULL) {
            return true;
        }

        ucs_status_t status =
            ucp_failover_transmit(ep, (ucp_packing_t){failover, failover->unsent, NULL, NULL});
        if (status == UCS_ERR_NO_RESOURCE) {
            return false;
        }
        failover->unsent = status == UCS_OK ? failover->unsent->next : failover->unsent;
    }
}

ssize_t ucp_failover_send(ucp_ep_h ep, uint8_t id, uct_pack_callback_t pack, void *arg)
{
    ucp_failover_t *failover = ep->failover;

    if (!ucp_failover_catch_up(ep) || failover->kept_bytes >= UCP_FAILOVER_WINDOW) {
        return UCS_ERR_NO_RESOURCE;
    }
    if (failover->spare == NULL) {
        failover->spare = malloc(ucp_failover_cost(ep->route->model.ordered.am.max_copy));
    }
    ucp_copy_t *copy = failover->spare;
    if (copy == NULL) {
        ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory to keep a message for failover");
        return UCS_ERR_NO_MEMORY;
    }

    /* Once it is packed it counts as sent, even if the carrier fails over it. */
    *copy = (ucp_copy_t){.record = {.number = failover->sent, .id = id}};
    if (ucp_failover_transmit(ep, (ucp_packing_t){failover, copy, pack, arg}) != UCS_OK) {
        ucp_ep_schedule(ep);
    }
    if (copy->length == 0) {
        return UCS_ERR_NO_RESOURCE;
    }

    size_t length = copy->length - sizeof(copy->record);
    copy = realloc(copy, ucp_failover_cost(length)) ?: failover->spare;
    failover->spare = NULL;
    *(failover->oldest != NULL ? &failover->newest->next : &failover->oldest) = copy;
    failover->newest = copy;
    failover->kept_bytes += ucp_failover_cost(length);
    failover->sent++;
    return length;
}

/* Every path is opened from the start, so that each is watched, and a dead peer fails them all. */
void ucp_failover_attend(ucp_ep_h ep)
{
    ucp_failover_t *failover = ep->failover;
    ucp_lanes_t paths = ep->route->key.paths;

    ucp_lanes_connect(ep, &paths, true);
    bool is_done = ucp_lanes_alive(ep, ep->route->key.paths & ~ep->greeted_lanes) == 0;
    if (!ucp_failover_catch_up(ep)) {
        is_done = false;
    } else if (failover->unacknowledged_bytes >= UCP_FAILOVER_WINDOW / 4) {
        ucp_copy_t bare = {.length = sizeof(bare.record), .record.id = UCP_WIRE_RECORD};
        is_done &=
            ucp_failover_transmit(ep, (ucp_packing_t){failover, &bare, NULL, NULL}) == UCS_OK;
    }
    if (!is_done) {
        ucp_ep_schedule(ep);
    }
}

bool ucp_failover_is_acknowledged(const ucp_ep_t *ep)
{
    return ep->failover == NULL || ep->failover->oldest == NULL;
}

static void ucp_failover_forget(ucp_failover_t *failover, uint32_t received)
{
    while (failover->oldest != NULL && (int32_t)(received - failover->oldest->record.number) > 0) {
        ucp_copy_t *copy = failover->oldest;
        failover->oldest = copy->next;
        failover->unsent = failover->unsent == copy ? copy->next : failover->unsent;
        failover->kept_bytes -= ucp_failover_cost(copy->length - sizeof(copy->record));
        free(copy);
    }
}

void ucp_failover_on_record(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    const ucp_wire_record_t *record = &head->record;

    ucp_failover_start(ep);
    ucp_failover_t *failover = ep->failover;
    bool is_bare = record->id == UCP_WIRE_RECORD;
    if (failover == NULL || (int32_t)(record->received - failover->sent) > 0 ||
        (!is_bare && (int32_t)(record->number - failover->received) > 0)) {
        ucp_ep_fail_protocol(ep, "a record out of step");
        return;
    }

    ucp_failover_forget(failover, record->received);
    if (is_bare) {
        return;
    }
    failover->unacknowledged_bytes += ucp_failover_cost(payload.length);
    if (failover->unacknowledged_bytes >= UCP_FAILOVER_WINDOW / 4) {
        ucp_ep_schedule(ep);
    }
    if (record->number == failover->received) {
        failover->received++;
        ep->rx_lane = UCP_LANE_ORDERED;
        ucp_ep_deliver(ep, record->id, payload);
    }
}

void ucp_failover_free(ucp_ep_h ep)
{
    if (ep->failover != NULL) {
        ucp_failover_forget(ep->failover, ep->failover->sent);
        free(ep->failover->spare);
        free(ep->failover);
    }
}
