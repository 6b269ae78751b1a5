/* Puts and gets that a NIC makes, on transfer.lanes. */
#include <ucp/rma/rma.h>

_Static_assert(sizeof(ucp_wire_signal_t) <= UCT_TRAILER_MAX_MESSAGE, "a signal can be a trailer");

ucp_lanes_t ucp_rma_keyed_rails(ucp_request_t *request)
{
    const ucp_rkey_t *rkey = ucp_rma_op(request)->rkey;
    const ucp_lane_config_t *config = request->ep->config;
    ucp_lanes_t keyed = 0;

    ucp_for_each_lane (lane, config->key.bulk != UCP_NO_LANE ? config->key.rails : 0) {
        if (ucp_rkey_for_lane(rkey, config, lane, &request->transfer.keys[lane])) {
            keyed |= UCS_BIT(lane);
        }
    }
    return keyed;
}

ucp_lanes_t ucp_rkey_nearest(const ucp_rkey_t *rkey, const ucp_ep_t *ep, ucp_lanes_t lanes)
{
    ucp_lanes_t nearest = lanes;

    ucp_for_each_lane (lane, lanes) {
        if (rkey->far_mds & UCS_BIT(ep->config->key.lanes[lane].peer_md)) {
            nearest &= ~UCS_BIT(lane);
        }
    }
    return nearest ?: lanes;
}

ucp_lanes_t ucp_rma_choose_rails(const ucp_request_t *request, ucp_lanes_t keyed)
{
    const ucp_rkey_t *rkey = ucp_rma_op(request)->rkey;
    const ucp_data_t *data = &request->data;

    if (ucs_unlikely(rkey->far_mds != 0)) {
        keyed = ucp_lanes_alive(request->ep, keyed);
        if (data->memory_type != UCS_MEMORY_TYPE_HOST && ucp_rma_is_put(request)) {
            keyed = ucp_transfer_nearest(request->ep, keyed, data->memory_type, data->device);
        }
        keyed = ucp_rkey_nearest(rkey, request->ep, keyed);
    }
    return ucp_transfer_choose(request, keyed, false);
}

bool ucp_rma_writes_to_gpu(const ucp_request_t *request)
{
    const ucp_rma_op_t *op = ucp_rma_op(request);

    if (op->rkey == NULL) {
        return op->list != NULL && ucp_list_writes_to_gpu(op->list);
    }
    return (ucp_rma_is_put(request) ? op->rkey->memory_type : request->data.memory_type) !=
           UCS_MEMORY_TYPE_HOST;
}

static bool ucp_rma_register(ucp_request_t *request)
{
    return ucp_transfer_register(request, ucp_rma_is_put(request) ? UCT_MD_MEM_ACCESS_LOCAL_READ
                                                                  : UCT_MD_MEM_ACCESS_LOCAL_WRITE);
}

static const ucp_lane_model_t *ucp_rma_lane_model(const ucp_request_t *request)
{
    return &request->ep->config->model.lanes[ucp_lanes_first(request->transfer.lanes)];
}

static size_t ucp_rma_pack(void *dest, void *arg)
{
    ucp_request_t *request = arg;
    return ucp_data_pack(&request->data, dest, ucp_rma_lane_model(request)->put.max_copy);
}

/* Puts or gets by copying, until no more than `keep` bytes are left. */
static ucs_status_t ucp_rma_copy_until(ucp_request_t *request, size_t keep)
{
    ucp_lane_t lane = ucp_lanes_first(request->transfer.lanes);
    uct_ep_h uct_ep = ucp_lane_get(request->ep, lane);
    const ucp_lane_model_t *model = ucp_rma_lane_model(request);
    uct_rkey_t key = request->transfer.keys[lane];
    ucp_data_t *data = &request->data;
    ssize_t result = UCS_OK;

    if (uct_ep == NULL) {
        return ucp_lane_error(request->ep, lane);
    }
    while (result >= 0 && ucp_data_left(data) > keep) {
        uint64_t address = request->transfer.address + data->offset;
        size_t length = ucp_data_left(data);
        if (ucp_rma_is_get(request)) {
            length = ucs_min(length, model->get.max_copy);
            result = ucp_request_ref_if_posted(
                request, uct_ep_get_bcopy(uct_ep, ucp_data_copy_piece, ucp_data_here(data), length,
                                          address, key, &request->refs));
        } else if (length <= model->put.max_short) {
            result = uct_ep_put_short(uct_ep, ucp_data_here(data), length, address, key);
        } else {
            result = uct_ep_put_bcopy(uct_ep, ucp_rma_pack, request, address, key);
            length = 0; /* packing has advanced the offset */
        }
        data->offset += result == UCS_OK ? length : 0;
    }
    return result < 0 ? (ucs_status_t)result : UCS_OK;
}

ucs_status_t ucp_rma_post_sgl(ucp_request_t *request, uct_sgl_t sgl, bool is_last,
                              uct_completion_t *comp)
{
    const ucpx_signal_t *signal = &ucp_rma_op(request)->signal;
    ucp_ep_h ep = request->ep;
    ucp_lane_t lane = ucp_lanes_first(request->transfer.lanes);
    ucp_wire_signal_t message = {0};
    uct_trailer_t trailer = {UCT_TRAILER_MESSAGE, .id = UCP_WIRE_SIGNAL, .message = &message,
                             .length = sizeof(message)};

    uct_ep_h uct_ep = ucp_lane_get(ep, lane);
    if (uct_ep == NULL) {
        return ucp_lane_error(ep, lane);
    }
    if (!is_last || signal->rkey == NULL) {
        ucs_status_t status = uct_ext_ep_put_sgl(uct_ep, &sgl, comp);
        if (status == UCS_INPROGRESS) {
            comp->count++;
            ucp_wakeup_sleeper(ep->worker);
        }
        return status < 0 ? status : UCS_OK;
    }

    /* A SET in a NIC's atomic domain may take several attempts, and so never comes here. */
    bool by_device = ucp_nic_lane(ep, signal->rkey) == lane;
    if (by_device) {
        trailer = (uct_trailer_t){UCT_TRAILER_ADD, .address = signal->remote_addr,
                                  .value = signal->value};
        ucp_rkey_for_lane(signal->rkey, ep->config, lane, &trailer.rkey);
    } else {
        ucp_signal_write(signal, &message);
    }
    sgl.trailer = &trailer;

    ucs_status_t status = uct_ext_ep_put_sgl(uct_ep, &sgl, comp);
    if (status >= 0) {
        ucp_rma_ep(ep)->by_message.issued += !by_device;
        ucp_rma_ep(ep)->device_lanes |=
            by_device && !ucp_channel_keeps_transfers(ep) ? UCP_RMA_PASSABLE(UCS_BIT(lane)) : 0;
    }
    return ucp_nic_posted(request, status, comp);
}

/* Posts the rest of the data, which is copied if memh_p is NULL, with the signal as its trailer. */
static ucs_status_t ucp_rma_post_signalled(ucp_request_t *request, const uct_mem_h *memh_p)
{
    void *buffer = ucp_data_here(&request->data);
    size_t length = ucp_data_left(&request->data);
    uint64_t address = request->transfer.address + request->data.offset;
    const uct_rkey_t *key = &request->transfer.keys[ucp_lanes_first(request->transfer.lanes)];
    uct_sgl_t sgl = {&buffer, &length, memh_p, &address, key, length > 0, NULL};

    return ucp_rma_post_sgl(request, sgl, true, &request->refs);
}

static ucs_status_t ucp_rma_copy_step(ucp_request_t *request)
{
    if (!ucp_rma_has_signal(request)) {
        return ucp_rma_copy_until(request, 0);
    }
    return ucp_rma_copy_until(request, ucp_rma_lane_model(request)->put.max_copy)
               ?: ucp_rma_post_signalled(request, NULL);
}

static ucs_status_t ucp_rma_zcopy_step(ucp_request_t *request)
{
    const uct_mem_h *memh = &request->transfer.memhs[ucp_lanes_first(request->transfer.lanes)];
    size_t length = request->data.length;

    if (!ucp_rma_has_signal(request)) {
        return ucp_transfer_move(request, ucp_rma_is_put(request), length, &request->refs);
    }
    size_t last = ucs_min(length, ucp_rma_lane_model(request)->put.max_zcopy);
    return ucp_transfer_move(request, true, length - last, &request->refs)
               ?: ucp_rma_post_signalled(request, memh);
}

/*
 * A transfer that completes only when its data is visible: one into device memory, or one with
 * failover, which keeps its buffer so that it can be retried.
 */
static ucs_status_t ucp_rma_transfer_step(ucp_request_t *request)
{
    uct_completion_t *transfer = &request->transfer.comp;
    bool is_put = ucp_rma_is_put(request);
    bool must_flush = is_put && request->transfer.unread == 0;

    return ucp_transfer_end(
        request,
        ucp_transfer_move(request, is_put, request->data.length, transfer)
            ?: ucp_transfer_flush(request, must_flush ? request->transfer.lanes : 0, transfer));
}

static ucs_status_t ucp_rma_transfer(ucp_request_t *request, ucp_step_t sequel)
{
    ucp_transfer_begin(request, sequel);
    if (ucp_rma_writes_to_gpu(request)) {
        ucp_transfer_end_with_read(request, ucp_rma_is_put(request));
    }
    return ucp_request_run(request, ucp_rma_transfer_step);
}

/* Retries a failed transfer on the rails that are left, or else by messages. An rkey that a NIC has
 * refused is not tried on another rail, since that would only break that rail too. */
static ucs_status_t ucp_rma_retry_step(ucp_request_t *request)
{
    ucs_status_t status = request->transfer.comp.status;
    bool has_lost_a_lane =
        ucp_lanes_alive(request->ep, request->transfer.lanes) != request->transfer.lanes;

    if (status == UCS_OK) {
        return UCS_OK;
    }
    request->data.offset = 0;
    request->transfer.lanes = ucp_rma_choose_rails(request, ucp_rma_keyed_rails(request));
    if (has_lost_a_lane && status != UCS_ERR_INVALID_ADDR && ucp_rma_register(request)) {
        return ucp_rma_transfer(request, ucp_rma_retry_step);
    }
    request->transfer.lanes = UCS_BIT(UCP_LANE_ORDERED);
    return ucp_request_run(request, ucp_rma_parts_step);
}

static ucs_status_t ucp_rma_with_failover(ucp_request_t *request)
{
    const ucp_rma_op_t *op = ucp_rma_op(request);

    if (op->rkey != NULL && !ucp_rma_register(request)) {
        return ucp_rma_by_message(request);
    }
    ucp_rma_note_issued(request, UCP_PROTO_RMA_ZCOPY);
    ucp_rma_note_unsettled(request);
    if (op->rkey == NULL) { /* a signal is an atomic, and is never done twice */
        return ucp_request_run(request, op->list != NULL ? ucp_list_step : ucp_rma_zcopy_step);
    }
    return ucp_rma_transfer(request, ucp_rma_retry_step);
}

/* The operation is unsettled, so flushes, fences and signals wait for the read that ends it. */
static ucs_status_t ucp_rma_to_gpu(ucp_request_t *request)
{
    bool is_list = ucp_rma_op(request)->list != NULL;

    if (!is_list && !ucp_rma_register(request)) {
        return ucp_rma_by_message(request);
    }
    ucp_rma_note_issued(request, UCP_PROTO_RMA_ZCOPY);
    ucp_rma_note_unsettled(request);
    return is_list ? ucp_request_run(request, ucp_list_to_gpu_step)
                   : ucp_rma_transfer(request, ucp_transfer_outcome_step);
}

static ucs_status_t ucp_rma_by_device(ucp_request_t *request)
{
    const ucp_rma_op_t *op = ucp_rma_op(request);
    ucp_ep_h ep = request->ep;
    ucp_proto_t proto = op->proto;
    ucp_lanes_t lanes = request->transfer.lanes; /* a failed registration clears them */
    ucp_step_t step;

    if (ucp_channel_keeps_transfers(ep)) {
        return ucp_rma_with_failover(request);
    }
    if (ucs_unlikely(ucp_rma_writes_to_gpu(request))) {
        return ucp_rma_to_gpu(request);
    }
    if (op->list != NULL) {
        step = ucp_list_step;
    } else if (proto == UCP_PROTO_RMA_ZCOPY && op->rkey != NULL && ucp_rma_register(request)) {
        step = ucp_rma_zcopy_step;
    } else if (ucp_data_is_plain(&request->data) || op->rkey == NULL) {
        step = ucp_rma_copy_step;
        proto = proto == UCP_PROTO_RMA_ZCOPY ? UCP_PROTO_RMA_COPY : proto;
        request->transfer.lanes = UCS_BIT(ucp_lanes_first(lanes));
    } else {
        return ucp_rma_by_message(request);
    }
    ucp_rma_note_issued(request, proto);
    ucp_rma_note_by_device(ep, ucp_rma_is_get(request) ? UCP_RMA_PASSABLE(request->transfer.lanes)
                                                       : request->transfer.lanes);
    return ucp_request_run(request, step);
}

const ucp_protocol_t ucp_rma_device = {.start = ucp_rma_by_device};
