/* The choice of protocol and the ordering of one-sided operations, at the initiator. */
#include <ucp/rma/rma.h>

#include <ucp/core/tables.h>

static bool ucp_rma_is_by_device(ucp_proto_t proto)
{
    return proto == UCP_PROTO_RMA_SHORT || proto == UCP_PROTO_RMA_COPY ||
           proto == UCP_PROTO_RMA_ZCOPY || proto == UCP_PROTO_RMA_ATOMIC;
}

static bool ucp_rma_is_strong(const ucp_request_t *request)
{
    return ucp_rma_has_signal(request) &&
           (ucp_rma_op(request)->signal.flags & UCPX_SIGNAL_FLAG_STRONG);
}

static bool ucp_rma_is_atomic(const ucp_request_t *request)
{
    return ucp_rma_op(request)->access == UCP_RMA_ATOMIC;
}

static bool ucp_rma_is_signal_alone(const ucp_request_t *request)
{
    return ucp_rma_op(request)->rkey == NULL && ucp_rma_op(request)->list == NULL;
}

/* Chooses for an atomic or a signal alone. A signal must not pass earlier ones that are
 * messages. */
static ucp_proto_t ucp_rma_choose_update(ucp_request_t *request, const ucp_rkey_t *rkey)
{
    ucp_ep_h ep = request->ep;
    bool is_narrow = ucp_rma_is_atomic(request) && !ucp_atomic_fits_nic(&request->out.head.atomic);
    bool is_in_reach = rkey->mapper != NULL && (is_narrow || rkey->domain.by_cpu);

    if (is_in_reach &&
        (!ucp_rma_has_signal(request) || ucp_rma_is_confirmed(ucp_rma_ep(ep)->by_message))) {
        return UCP_PROTO_RMA_MAPPED;
    }
    ucp_lane_t lane = is_in_reach || is_narrow ? UCP_NO_LANE : ucp_nic_lane(ep, rkey);
    if (lane == UCP_NO_LANE) {
        return UCP_PROTO_RMA_MESSAGE;
    }

    /* A signal that adds goes as the trailer of an empty put. */
    request->transfer.lanes = UCS_BIT(lane);
    return ucp_rma_is_atomic(request) || ucp_rma_op(request)->signal.op == UCPX_SIGNAL_SET
               ? UCP_PROTO_RMA_ATOMIC
               : UCP_PROTO_RMA_ZCOPY;
}

static ucp_select_key_t ucp_rma_key(const ucp_request_t *request)
{
    return ucp_request_key(request,
                           ucp_rma_is_put(request) ? UCP_OPERATION_PUT : UCP_OPERATION_GET);
}

/* With device memory at either end, a NIC moves the data in place or not at all. */
static ucp_proto_t ucp_rma_choose_for_gpu(const ucp_request_t *request)
{
    const ucp_data_t *data = &request->data;
    bool is_read_ahead = data->memory_type != UCS_MEMORY_TYPE_HOST && data->stage != NULL;

    return is_read_ahead || (request->flags & UCP_REQUEST_AT_ONCE) ||
                   (ucp_rma_is_put(request) && !ucp_rkey_takes_nic_puts(ucp_rma_op(request)->rkey))
               ? UCP_PROTO_RMA_MESSAGE
               : UCP_PROTO_RMA_ZCOPY;
}

static ucp_proto_t ucp_rma_choose_data(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    const ucp_lane_config_t *config = ep->config;
    ucp_proto_t proto = ucp_ep_select(ep, ucp_rma_key(request), request->data.length);
    bool may_stripe = config->model.max_rma_rails > 1 && config->key.rails != 0;

    if (proto == UCP_PROTO_RMA_GPU) {
        if (ucp_rma_can_copy_by_gpu(request)) {
            return proto;
        }
        proto = UCP_PROTO_RMA_ZCOPY; /* the tables take the peer's memory to be like ours */
    }
    if (proto == UCP_PROTO_RMA_MESSAGE && may_stripe && ucp_transfer_is_by_parts(ep)) {
        request->transfer.lanes = ucp_transfer_choose(request, UINT8_MAX, false);
        return request->transfer.lanes > UCS_BIT(UCP_LANE_ORDERED) ? UCP_PROTO_RMA_PARTS : proto;
    }
    if (proto == UCP_PROTO_NONE || proto == UCP_PROTO_RMA_MESSAGE) {
        return proto;
    }
    if (ucp_model_bulk(&config->model)->copies_by_cpu) {
        return ucp_kernel_choose(request) ? UCP_PROTO_RMA_KERNEL : UCP_PROTO_RMA_MESSAGE;
    }

    ucp_lanes_t keyed = ucp_rma_keyed_rails(request);
    request->transfer.lanes = ucp_rma_choose_rails(request, keyed);
    if (request->transfer.lanes == 0 ||
        (ucp_channel_keeps_transfers(ep) && (request->flags & UCP_REQUEST_AT_ONCE))) {
        return UCP_PROTO_RMA_MESSAGE;
    }

    if (ucs_unlikely(request->data.memory_type != UCS_MEMORY_TYPE_HOST ||
                     ucp_rma_op(request)->rkey->memory_type != UCS_MEMORY_TYPE_HOST)) {
        return ucp_rma_choose_for_gpu(request);
    }

    /* Unless it is striped, the data takes the signal's lane, in one piece: one doorbell. */
    ucp_lane_t lane = ucp_signal_lane(request);
    if ((keyed & UCS_BIT(lane)) && ucp_lanes_count(request->transfer.lanes) == 1) {
        request->transfer.lanes = UCS_BIT(lane);
        proto = request->data.length > config->model.lanes[lane].put.max_copy ? UCP_PROTO_RMA_ZCOPY
                                                                              : proto;
    }
    return proto;
}

/* Chooses the protocol, and sets transfer.lanes if that may use other lanes than the ordered
 * one. */
static ucp_proto_t ucp_rma_choose(ucp_request_t *request)
{
    const ucp_rkey_t *rkey = ucp_rma_op(request)->rkey;

    if (ucp_rma_op(request)->list != NULL) {
        return UCP_PROTO_RMA_ZCOPY; /* on the lane that the list is registered for */
    }
    if (rkey == NULL || ucp_rma_is_atomic(request)) {
        return ucp_rma_choose_update(request, rkey ?: ucp_rma_op(request)->signal.rkey);
    }
    return rkey->mapper != NULL ? UCP_PROTO_RMA_MAPPED : ucp_rma_choose_data(request);
}

/* Whether the signal can go with the data, by the data's protocol. */
static bool ucp_rma_can_fuse(const ucp_request_t *request, ucp_proto_t proto)
{
    const ucp_rkey_t *rkey = ucp_rma_op(request)->signal.rkey;
    ucp_ep_h ep = request->ep;

    if (ucp_rma_is_signal_alone(request)) {
        return true;
    }
    switch (proto) {
    case UCP_PROTO_RMA_MAPPED:
        return !ucp_data_is_staged(&request->data) && (rkey->direct_access & UCP_RMA_ATOMIC) &&
               ucp_rma_is_confirmed(ucp_rma_ep(ep)->by_message);
    case UCP_PROTO_RMA_MESSAGE:
        return rkey->domain.by_cpu || ucp_nic_lane(ep, rkey) == UCP_NO_LANE;
    default:
        return ucp_rma_is_by_device(proto) && !ucp_channel_keeps_transfers(ep) &&
               !ucp_rma_writes_to_gpu(request) &&
               (ucp_rma_op(request)->signal.op == UCPX_SIGNAL_ADD ||
                ucp_nic_lane(ep, rkey) == UCP_NO_LANE) &&
               request->transfer.lanes == UCS_BIT(ucp_signal_lane(request));
    }
}

static bool ucp_rma_overlaps_reads(const ucp_rma_ep_t *rma, uint64_t address, size_t length)
{
    return address < rma->reads_end && address + length > rma->reads_start;
}

static bool ucp_rma_would_spoil_a_get(const ucp_rma_ep_t *rma, const ucp_request_t *request)
{
    const ucp_wire_access_t *target = &request->out.head.access;

    return rma->reads > 0 && !ucp_rma_is_get(request) &&
           (ucp_rma_overlaps_reads(rma, target->address, target->length) ||
            (ucp_rma_has_signal(request) &&
             ucp_rma_overlaps_reads(rma, ucp_rma_op(request)->signal.remote_addr,
                                    sizeof(uint64_t))));
}

/* Whether the protocol keeps the operation behind all unconfirmed ones. Messages are served in
 * order. On one lane of a NIC, messages, atomics and fenced operations stay behind puts. */
static bool ucp_rma_is_kept_behind(const ucp_request_t *request, ucp_proto_t proto, bool is_fenced)
{
    const ucp_ep_t *ep = request->ep;
    unsigned earlier = ucp_rma_ep(ep)->device_lanes & (is_fenced ? UINT16_MAX : UINT8_MAX);

    if (ucp_rma_ep(ep)->unsettled > 0) {
        return false;
    }
    if (proto == UCP_PROTO_RMA_MESSAGE) {
        return (earlier & ~ep->channel->fixed_lane) == 0;
    }

    /* Device memory goes as a message after all if the NIC cannot register it. */
    if ((request->data.memory_type != UCS_MEMORY_TYPE_HOST || ucp_rma_writes_to_gpu(request)) &&
        (earlier & ~ep->channel->fixed_lane) != 0) {
        return false;
    }

    /* If the signal follows the data as a message, the data may pass earlier messages. */
    bool ends_in_message =
        !is_fenced && ucp_nic_lane(ep, ucp_rma_op(request)->signal.rkey) == UCP_NO_LANE;
    return ucp_rma_is_by_device(proto) && ucp_lanes_count(request->transfer.lanes) == 1 &&
           (earlier & ~request->transfer.lanes) == 0 &&
           (ucp_rma_is_confirmed(ucp_rma_ep(ep)->by_message) || ends_in_message);
}

/* Adaptive routing lets a put or get overtake earlier puts, unless the lane knows of the fence. */
static void ucp_rma_fence_lane(ucp_ep_h ep, const ucp_request_t *request)
{
    uct_ep_h uct_ep = ep->lanes[ucp_lanes_first(request->transfer.lanes)];

    if (uct_ep != NULL && ucp_rma_ep(ep)->lane_epoch != ucp_rma_op(request)->epoch &&
        !ucp_rma_is_atomic(request) && !ucp_rma_is_signal_alone(request)) {
        ucp_rma_ep(ep)->lane_epoch = ucp_rma_op(request)->epoch;
        uct_ep_fence(uct_ep, 0);
    }
}

/* Whether the operation may go now. If it needs a flush first, this starts one. */
static bool ucp_rma_is_in_turn(ucp_ep_h ep, const ucp_request_t *request, ucp_proto_t proto)
{
    ucp_rma_ep_t *rma = ucp_rma_ep(ep);
    bool is_fenced = ucp_rma_op(request)->epoch != rma->done_epoch;
    bool is_update = ucp_rma_is_atomic(request) || ucp_rma_has_signal(request);

    /* A NIC's atomic that takes several attempts must not be passed by the next one. */
    if (rma->in_barrier || ucp_rma_would_spoil_a_get(rma, request) ||
        (is_update && ucp_rma_is_by_device(proto) && rma->unsettled > 0)) {
        return false;
    }
    if (!is_fenced && !ucp_rma_is_strong(request)) {
        return true;
    }
    if (ucp_rma_is_all_confirmed(rma)) {
        rma->done_epoch = ucp_rma_op(request)->epoch;
        ucp_rma_set_put_epoch(rma);
        __atomic_thread_fence(__ATOMIC_SEQ_CST); /* what was done at once may have been stores */
        return true;
    }

    /* The reply to a get may go on reading the target's memory after later messages are served. */
    if (ucp_rma_is_kept_behind(request, proto, is_fenced)) {
        if (is_fenced && ucp_rma_is_by_device(proto)) {
            ucp_rma_fence_lane(ep, request);
        }
        return !is_fenced || rma->reads == 0 || ucp_rma_is_get(request);
    }
    if (!(request->flags & UCP_REQUEST_AT_ONCE)) {
        ucp_flush_start_barrier(ep);
    }
    return false;
}

static bool ucp_rma_is_one_call(const ucp_request_t *request, ucp_proto_t proto)
{
    bool awaits_data = !ucp_rma_is_put(request) && request->data.length > 0;

    return proto == UCP_PROTO_RMA_MAPPED || (proto == UCP_PROTO_RMA_MESSAGE && !awaits_data) ||
           proto == UCP_PROTO_RMA_SHORT;
}

/* Whether the protocol takes optional lanes, which might never connect. */
static bool ucp_rma_has_doubtful_lanes(const ucp_request_t *request, ucp_proto_t proto)
{
    return ucp_rma_is_by_device(proto) &&
           (request->transfer.lanes & ~request->ep->channel->fixed_lane) != 0 &&
           ucp_rma_op(request)->list == NULL;
}

void ucp_rma_stop_waiting(ucp_request_t *request)
{
    ucp_rma_ep(request->ep)->waiting -= ucp_rma_op(request)->is_waiting;
    ucp_rma_op(request)->is_waiting = false;
}

ucs_status_t ucp_rma_start(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    ucp_proto_t proto = ucp_rma_choose(request);
    bool is_at_once = request->flags & UCP_REQUEST_AT_ONCE;

    if (ucs_unlikely(proto == UCP_PROTO_NONE)) {
        ucp_rma_stop_waiting(request);
        return ucp_ep_refuse(ep, ucp_rma_key(request), request->data.length);
    }
    if (proto != UCP_PROTO_RMA_MAPPED && !ucp_channel_is_ready(ep)) {
        return UCS_ERR_NO_RESOURCE;
    }
    for (; ucp_rma_has_doubtful_lanes(request, proto); proto = ucp_rma_choose(request)) {
        if (ucp_lanes_connect(ep, &request->transfer.lanes, false) != UCS_OK) {
            return UCS_ERR_NO_RESOURCE;
        }
        if (request->transfer.lanes != 0) {
            break;
        }
    }

    bool must_split = ucp_rma_has_signal(request) && !ucp_rma_can_fuse(request, proto);
    if (is_at_once && (must_split || !ucp_rma_is_one_call(request, proto))) {
        return UCS_ERR_NO_RESOURCE;
    }
    if (must_split) {
        return ucp_signal_split(request);
    }
    if (!ucp_rma_is_in_turn(ep, request, proto)) {
        return UCS_ERR_NO_RESOURCE;
    }
    ucp_rma_stop_waiting(request);

    /* A strong signal must not follow a put that has failed: its own child, or an earlier one. */
    ucs_status_t status = request->refs.status ?: ucp_rma_ep(ep)->error;
    if (status != UCS_OK && ucp_rma_is_strong(request)) {
        return status;
    }
    ucp_rma_op(request)->proto = proto;
    return ucp_request_run(request, ucp_protocol(request, proto)->start);
}
