/* The choice of path and the ordering of one-sided operations, at the initiator. */
#include <ucp/rma/rma.h>

#include <ucp/core/bulk.h>
#include <ucp/core/lane.h>
#include <ucp/core/send.h>
#include <ucp/proto/tables.h>
#include <ucp/rma/kernel.h>
#include <ucp/wireup/wireup.h>

#include <ucs/debug/log.h>

#include <inttypes.h>

typedef enum {
    UCP_PATH_NONE, /* no protocol fits */
    UCP_PATH_IN_PLACE,
    UCP_PATH_KERNEL,
    UCP_PATH_MESSAGE,
    UCP_PATH_PARTS, /* messages on several rails */
    UCP_PATH_DEVICE
} ucp_path_t;

/* The lanes of the last two paths are in the request's bulk.lanes. */
typedef struct {
    ucp_path_t path;
    ucp_proto_t proto;
} ucp_plan_t;

static bool ucp_rma_has_signal(const ucp_request_t *request)
{
    return request->rma.signal.rkey != NULL;
}

static bool ucp_rma_is_strong(const ucp_request_t *request)
{
    return ucp_rma_has_signal(request) && (request->rma.signal.flags & UCPX_SIGNAL_FLAG_STRONG);
}

static bool ucp_rma_is_atomic(const ucp_request_t *request)
{
    return request->rma.access == UCT_MD_MEM_ACCESS_REMOTE_ATOMIC;
}

static bool ucp_rma_is_signal_alone(const ucp_request_t *request)
{
    return request->rma.rkey == NULL && request->rma.list == NULL;
}

static ucp_plan_t ucp_rma_plan_on(ucp_request_t *request, ucp_lane_t lane)
{
    request->bulk.lanes = UCS_BIT(lane);
    return (ucp_plan_t){UCP_PATH_DEVICE, UCP_PROTO_RMA_ZCOPY};
}

/* An atomic, or a signal alone. A signal does not pass the signals that have gone as messages. */
static ucp_plan_t ucp_rma_plan_update(ucp_request_t *request, const ucp_rkey_t *rkey)
{
    ucp_ep_h ep = request->ep;
    bool is_narrow = ucp_rma_is_atomic(request) && !ucp_atomic_fits_nic(&request->out.head.atomic);
    bool is_in_reach = rkey->mapper != NULL && (is_narrow || rkey->domain.by_cpu);

    if (is_in_reach && (!ucp_rma_has_signal(request) || ucp_rma_is_confirmed(ep->rma.by_message))) {
        return (ucp_plan_t){.path = UCP_PATH_IN_PLACE};
    }
    ucp_lane_t lane = is_in_reach || is_narrow ? UCP_NO_LANE : ucp_domain_lane(ep, rkey);
    return lane == UCP_NO_LANE ? (ucp_plan_t){.path = UCP_PATH_MESSAGE}
                               : ucp_rma_plan_on(request, lane);
}

static ucp_select_key_t ucp_rma_key(const ucp_request_t *request)
{
    return ucp_request_key(request,
                           ucp_rma_is_put(request) ? UCP_OPERATION_PUT : UCP_OPERATION_GET);
}

static ucp_plan_t ucp_rma_plan_data(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    const ucp_route_t *route = ep->route;
    ucp_proto_t proto = ucp_ep_select(ep, ucp_rma_key(request), request->data.length);
    bool may_stripe = route->model.max_rma_rails > 1 && route->key.rails != 0;

    if (proto == UCP_PROTO_NONE) {
        return (ucp_plan_t){.path = UCP_PATH_NONE};
    }
    if (proto == UCP_PROTO_RMA_MESSAGE) {
        bool is_striped = may_stripe && ucp_bulk_is_by_parts(ep) &&
                          (request->bulk.lanes = ucp_bulk_choose(request, UINT8_MAX, false)) >
                              UCS_BIT(UCP_LANE_ORDERED);
        return (ucp_plan_t){.path = is_striped ? UCP_PATH_PARTS : UCP_PATH_MESSAGE};
    }

    if (route->model.bulk.copies_by_cpu) {
        bool by_kernel = ucp_kernel_choose(request);
        return (ucp_plan_t){by_kernel ? UCP_PATH_KERNEL : UCP_PATH_MESSAGE, proto};
    }

    ucp_lanes_t keyed = ucp_rma_keyed_rails(request);
    request->bulk.lanes = ucp_bulk_choose(request, keyed, false);
    if (request->bulk.lanes == 0 ||
        (ep->failover != NULL && (request->flags & UCP_REQUEST_AT_ONCE))) {
        return (ucp_plan_t){.path = UCP_PATH_MESSAGE};
    }

    /* Unless it is striped, the data takes the signal's lane, in one piece: one doorbell. */
    ucp_lane_t lane =
        ucp_rma_has_signal(request) ? ucp_signal_lane(ep, &request->rma.signal) : UCP_NO_LANE;
    if ((keyed & UCS_BIT(lane)) && ucp_lanes_count(request->bulk.lanes) == 1) {
        request->bulk.lanes = UCS_BIT(lane);
        proto = request->data.length > route->model.lanes[lane].put.max_copy ? UCP_PROTO_RMA_ZCOPY
                                                                             : proto;
    }
    return (ucp_plan_t){UCP_PATH_DEVICE, proto};
}

static ucp_plan_t ucp_rma_plan(ucp_request_t *request)
{
    const ucp_rkey_t *rkey = request->rma.rkey;

    if (request->rma.list != NULL) {
        return ucp_rma_plan_on(request, ucp_list_lane(request->rma.list));
    }
    if (rkey == NULL || ucp_rma_is_atomic(request)) {
        return ucp_rma_plan_update(request, rkey ?: request->rma.signal.rkey);
    }
    return rkey->mapper != NULL ? (ucp_plan_t){.path = UCP_PATH_IN_PLACE}
                                : ucp_rma_plan_data(request);
}

/* Whether the signal can go with the data, on the data's path. */
static bool ucp_rma_can_fuse(const ucp_request_t *request, ucp_plan_t plan)
{
    const ucp_rkey_t *rkey = request->rma.signal.rkey;
    ucp_ep_h ep = request->ep;

    if (ucp_rma_is_signal_alone(request)) {
        return true;
    }
    switch (plan.path) {
    case UCP_PATH_IN_PLACE:
        return (rkey->direct_access & UCT_MD_MEM_ACCESS_REMOTE_ATOMIC) &&
               ucp_rma_is_confirmed(ep->rma.by_message);
    case UCP_PATH_MESSAGE:
        return rkey->domain.by_cpu || ucp_domain_lane(ep, rkey) == UCP_NO_LANE;
    case UCP_PATH_DEVICE:
        return ep->failover == NULL &&
               (request->rma.signal.op == UCPX_SIGNAL_ADD ||
                ucp_domain_lane(ep, rkey) == UCP_NO_LANE) &&
               request->bulk.lanes == UCS_BIT(ucp_signal_lane(ep, &request->rma.signal));
    default:
        return false;
    }
}

static bool ucp_rma_overlaps_reads(const ucp_ep_t *ep, uint64_t address, size_t length)
{
    return address < ep->rma.reads_end && address + length > ep->rma.reads_start;
}

static bool ucp_rma_would_spoil_a_get(const ucp_ep_t *ep, const ucp_request_t *request)
{
    const ucp_wire_access_t *target = &request->out.head.access;

    return ep->rma.reads > 0 && !ucp_rma_is_get(request) &&
           (ucp_rma_overlaps_reads(ep, target->address, target->length) ||
            (ucp_rma_has_signal(request) &&
             ucp_rma_overlaps_reads(ep, request->rma.signal.remote_addr, sizeof(uint64_t))));
}

/*
 * Whether the path can keep the operation behind all that is unconfirmed: messages are served in
 * order, and on one lane of a NIC, messages, atomics and whatever is fenced stay behind puts.
 */
static bool ucp_rma_is_kept_behind(const ucp_request_t *request, ucp_path_t path, bool is_fenced)
{
    const ucp_ep_t *ep = request->ep;
    unsigned earlier = ep->rma.device_lanes & (is_fenced ? UINT16_MAX : UINT8_MAX);

    if (ep->rma.unsettled > 0) {
        return false;
    }
    if (path == UCP_PATH_MESSAGE) {
        return earlier == 0 || (earlier == UCS_BIT(UCP_LANE_ORDERED) && ep->failover == NULL);
    }

    /* If a signal that is a message follows the data, only that must wait for the messages. */
    bool ends_in_message =
        !is_fenced && ucp_domain_lane(ep, request->rma.signal.rkey) == UCP_NO_LANE;
    return path == UCP_PATH_DEVICE && ucp_lanes_count(request->bulk.lanes) == 1 &&
           (earlier & ~request->bulk.lanes) == 0 &&
           (ucp_rma_is_confirmed(ep->rma.by_message) || ends_in_message);
}

/* Adaptive routing lets a put or a get overtake earlier puts, unless the lane knows of the fence.
 */
static void ucp_rma_fence_lane(ucp_ep_h ep, const ucp_request_t *request)
{
    uct_ep_h uct_ep = ep->lanes[ucp_lanes_first(request->bulk.lanes)];

    if (uct_ep != NULL && ep->rma.lane_fences != request->rma.fences &&
        !ucp_rma_is_atomic(request) && !ucp_rma_is_signal_alone(request)) {
        ep->rma.lane_fences = request->rma.fences;
        uct_ep_fence(uct_ep, 0);
    }
}

/* Whether the operation may go now. If it needs a flush first, this starts one. */
static bool ucp_rma_is_in_turn(ucp_ep_h ep, const ucp_request_t *request, ucp_path_t path)
{
    bool is_fenced = request->rma.fences != ep->rma.fences;
    bool is_update = ucp_rma_is_atomic(request) || ucp_rma_has_signal(request);

    /* A NIC's atomic that takes several goes must not be passed by the next. */
    if (ep->rma.in_barrier || ucp_rma_would_spoil_a_get(ep, request) ||
        (is_update && path == UCP_PATH_DEVICE && ep->rma.unsettled > 0)) {
        return false;
    }
    if (!is_fenced && !ucp_rma_is_strong(request)) {
        return true;
    }
    if (ucp_rma_is_confirmed(ep->rma.by_message) && ucp_rma_is_confirmed(ep->rma.by_device)) {
        ep->rma.fences = request->rma.fences;
        __atomic_thread_fence(__ATOMIC_SEQ_CST); /* what was done at once may have been stores */
        return true;
    }

    /* The reply to a get may go on reading the target's memory after later messages are served. */
    if (ucp_rma_is_kept_behind(request, path, is_fenced)) {
        if (is_fenced && path == UCP_PATH_DEVICE) {
            ucp_rma_fence_lane(ep, request);
        }
        return !is_fenced || ep->rma.reads == 0 || ucp_rma_is_get(request);
    }
    if (!(request->flags & UCP_REQUEST_AT_ONCE)) {
        ucp_flush_start_barrier(ep);
    }
    return false;
}

static bool ucp_rma_is_one_call(const ucp_request_t *request, ucp_plan_t plan)
{
    bool awaits_data = !ucp_rma_is_put(request) && request->data.length > 0;

    return plan.path == UCP_PATH_IN_PLACE || (plan.path == UCP_PATH_MESSAGE && !awaits_data) ||
           (plan.path == UCP_PATH_DEVICE && plan.proto == UCP_PROTO_RMA_SHORT);
}

static ucs_status_t ucp_rma_follow(ucp_request_t *request, ucp_plan_t plan)
{
    /* A strong signal would vouch for a put that has failed: its own child, or an earlier one. */
    if (ucp_rma_is_strong(request) && (request->holds.status ?: request->ep->rma.error) != UCS_OK) {
        return request->holds.status ?: request->ep->rma.error;
    }
    switch (plan.path) {
    case UCP_PATH_IN_PLACE:
        return ucp_rma_in_place(request);
    case UCP_PATH_MESSAGE:
        return ucp_rma_by_message(request);
    case UCP_PATH_PARTS:
        return ucp_rma_by_parts(request);
    default:
        return ucp_rma_is_atomic(request) || (ucp_rma_is_signal_alone(request) &&
                                              request->rma.signal.op == UCPX_SIGNAL_SET)
                   ? ucp_domain_atomic(request)
                   : ucp_rma_by_bulk(request, plan.proto);
    }
}

/* Whether the plan takes lanes that might never connect, and that we could then do without. */
static bool ucp_rma_has_doubtful_lanes(const ucp_request_t *request, ucp_plan_t plan)
{
    ucp_lanes_t sure = request->ep->failover == NULL ? UCS_BIT(UCP_LANE_ORDERED) : 0;
    return plan.path == UCP_PATH_DEVICE && (request->bulk.lanes & ~sure) != 0 &&
           request->rma.list == NULL;
}

ucs_status_t ucp_rma_start(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    ucp_plan_t plan = ucp_rma_plan(request);
    bool is_at_once = request->flags & UCP_REQUEST_AT_ONCE;

    if (ucs_unlikely(plan.path == UCP_PATH_NONE)) {
        ep->rma.waiting -= !is_at_once;
        return ucp_ep_refuse(ep, ucp_rma_key(request), request->data.length);
    }
    if (plan.path != UCP_PATH_IN_PLACE && !ucp_wireup_is_ready(ep)) {
        return UCS_ERR_NO_RESOURCE;
    }
    for (; ucp_rma_has_doubtful_lanes(request, plan); plan = ucp_rma_plan(request)) {
        if (ucp_lanes_connect(ep, &request->bulk.lanes, false) != UCS_OK) {
            return UCS_ERR_NO_RESOURCE;
        }
        if (request->bulk.lanes != 0) {
            break;
        }
    }

    bool must_split = ucp_rma_has_signal(request) && !ucp_rma_can_fuse(request, plan);
    if (is_at_once && (must_split || !ucp_rma_is_one_call(request, plan))) {
        return UCS_ERR_NO_RESOURCE;
    }
    ucs_status_t status = must_split                                   ? ucp_signal_split(request)
                          : ucp_rma_is_in_turn(ep, request, plan.path) ? UCS_OK
                                                                       : UCS_ERR_NO_RESOURCE;
    if (status == UCS_ERR_NO_RESOURCE) {
        return status;
    }

    ep->rma.waiting -= !is_at_once;
    return status ?: ucp_rma_follow(request, plan);
}

void ucp_rma_note_unsettled(ucp_request_t *request)
{
    request->flags |= UCP_REQUEST_UNSETTLED;
    request->ep->rma.unsettled++;
    ucp_rma_note_by_device(request->ep, 0);
}

ucs_status_t ucp_rma_check(const ucp_rkey_t *rkey, uint64_t address, size_t size, unsigned access)
{
    const char *operation = access == UCT_MD_MEM_ACCESS_REMOTE_PUT   ? "a put"
                            : access == UCT_MD_MEM_ACCESS_REMOTE_GET ? "a get"
                                                                     : "an atomic";
    if (rkey == NULL) {
        ucs_error("%s needs a remote key", operation);
        return UCS_ERR_INVALID_PARAM;
    }

    ucs_status_t status = ucp_rkey_check(rkey, address, size, access);
    if (status != UCS_OK) {
        ucs_error("%s of %zu bytes at 0x%" PRIx64 " is %s the region of %" PRIu64
                  " bytes at 0x%" PRIx64,
                  operation, size, address,
                  status == UCS_ERR_REJECTED ? "not allowed in" : "misaligned, or outside",
                  rkey->length, rkey->address);
    }
    return status;
}

void ucp_rma_aim(ucp_request_t *request, ucp_ep_h ep, ucp_rkey_h rkey, uint64_t address,
                 size_t size, unsigned access)
{
    if (size > 0 && request->holds.status == UCS_OK) {
        ucp_request_note(request, ucp_rma_check(rkey, address, size, access));
    }
    rkey = size > 0 && request->holds.status == UCS_OK ? ucp_rkey_hold(rkey) : NULL;

    ucp_fence_enter(ep);
    ucp_fence_track(ep);
    ucp_request_attach(request, ep);
    request->flags |= UCP_REQUEST_AIMED;
    request->out.head.access =
        (ucp_wire_access_t){rkey != NULL ? rkey->region : 0, address, size, 0};
    request->bulk.address = address;
    request->rma.rkey = rkey;
    request->rma.list = NULL;
    request->rma.signal.rkey = NULL;
    request->rma.access = access;
    request->rma.fences = request->worker->fences;
}

void ucp_rma_unaim(ucp_request_t *request)
{
    if (request->rma.rkey != NULL) {
        ucp_rkey_destroy(request->rma.rkey);
    }
    if (ucp_rma_has_signal(request)) {
        ucp_rkey_destroy(request->rma.signal.rkey);
    }
    if (request->rma.list != NULL) {
        ucp_list_free(request->ep, request->rma.list);
    }
}

static bool ucp_rma_has_work(const ucp_request_t *request)
{
    return request->holds.status == UCS_OK &&
           (request->out.head.access.length > 0 || ucp_rma_has_signal(request));
}

ucs_status_ptr_t ucp_rma_submit(ucp_request_t *request, const ucp_request_param_t *param)
{
    if (!ucp_rma_has_work(request)) {
        return ucp_request_return(request, param);
    }
    request->ep->rma.waiting += !(param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
    return ucp_ep_submit(request->ep, request, ucp_rma_start, param);
}

void ucp_rma_post(ucp_request_t *request)
{
    if (ucp_rma_has_work(request)) {
        request->ep->rma.waiting++;
        ucp_ep_post(request->ep, &request->ep->sends, request, ucp_rma_start);
    }
    ucp_request_drop(request, UCS_OK);
}
