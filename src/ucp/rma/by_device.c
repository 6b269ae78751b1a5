/* Puts and gets that a NIC makes, on transfer.lanes. */
#include <ucp/rma/rma.h>

ucp_lanes_t ucp_rma_keyed_rails(ucp_request_t *request)
{
    const ucp_lane_config_t *config = request->ep->config;
    ucp_lanes_t keyed = 0;

    ucp_for_each_lane (lane, config->key.bulk != UCP_NO_LANE ? config->key.rails : 0) {
        if (ucp_rkey_for_lane(ucp_rma_op(request)->rkey, config, lane,
                              &request->transfer.keys[lane])) {
            keyed |= UCS_BIT(lane);
        }
    }
    return keyed;
}

static bool ucp_rma_register(ucp_request_t *request)
{
    return ucp_transfer_register(request, ucp_rma_is_put(request) ? UCT_MD_MEM_ACCESS_LOCAL_READ
                                                                  : UCT_MD_MEM_ACCESS_LOCAL_WRITE);
}

static ucs_status_t ucp_rma_zcopy_step(ucp_request_t *request)
{
    return ucp_transfer_move(request, ucp_rma_is_put(request), request->data.length,
                             &request->refs);
}

static size_t ucp_rma_pack(void *dest, void *arg)
{
    ucp_request_t *request = arg;
    const ucp_model_t *model = &request->ep->config->model;
    return ucp_data_pack(&request->data, dest,
                         model->lanes[ucp_lanes_first(request->transfer.lanes)].put.max_copy);
}

/* Goes on until no more than `keep` bytes are left. */
static ucs_status_t ucp_rma_copy_until(ucp_request_t *request, size_t keep)
{
    ucp_lane_t lane = ucp_lanes_first(request->transfer.lanes);
    uct_ep_h uct_ep = ucp_lane_get(request->ep, lane);
    const ucp_lane_model_t *model = &request->ep->config->model.lanes[lane];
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

static ucs_status_t ucp_rma_copy_step(ucp_request_t *request)
{
    return ucp_rma_copy_until(request, 0);
}

/* The last piece of the data, which is copied if memh_p is NULL, and the signal behind it. */
static ucs_status_t ucp_rma_post_signalled(ucp_request_t *request, const uct_mem_h *memh_p)
{
    void *buffer = ucp_data_here(&request->data);
    size_t length = ucp_data_left(&request->data);
    uint64_t address = request->transfer.address + request->data.offset;
    uct_sgl_t sgl = {&buffer,
                     &length,
                     memh_p,
                     &address,
                     &request->transfer.keys[ucp_lanes_first(request->transfer.lanes)],
                     length > 0,
                     NULL};

    return ucp_signal_post_list(request, &sgl, true);
}

static ucs_status_t ucp_rma_signalled_copy_step(ucp_request_t *request)
{
    const ucp_model_t *model = &request->ep->config->model;
    return ucp_rma_copy_until(request,
                              model->lanes[ucp_lanes_first(request->transfer.lanes)].put.max_copy)
               ?: ucp_rma_post_signalled(request, NULL);
}

static ucs_status_t ucp_rma_signalled_zcopy_step(ucp_request_t *request)
{
    ucp_lane_t lane = ucp_lanes_first(request->transfer.lanes);
    size_t length = request->data.length;
    size_t last = ucs_min(length, request->ep->config->model.lanes[lane].put.max_zcopy);

    return ucp_transfer_move(request, true, length - last, &request->refs)
               ?: ucp_rma_post_signalled(request, &request->transfer.memhs[lane]);
}

/* With failover, a transfer keeps its buffer until it is known to be done, and may be done anew. */
static ucs_status_t ucp_rma_watched_step(ucp_request_t *request)
{
    uct_completion_t *transfer = &request->transfer.comp;
    bool is_put = ucp_rma_is_put(request);

    return ucp_transfer_end(
        request,
        ucp_transfer_move(request, is_put, request->data.length, transfer)
            ?: ucp_transfer_flush(request, is_put ? request->transfer.lanes : 0, transfer));
}

/* On the rails that are left; but a key that a NIC has refused would only cost another. */
static ucs_status_t ucp_rma_redo_step(ucp_request_t *request)
{
    ucs_status_t status = request->transfer.comp.status;
    bool has_lost_a_lane =
        ucp_lanes_alive(request->ep, request->transfer.lanes) != request->transfer.lanes;

    if (status == UCS_OK) {
        return UCS_OK;
    }
    request->data.offset = 0;
    request->transfer.lanes = ucp_transfer_choose(request, ucp_rma_keyed_rails(request), false);
    if (has_lost_a_lane && status != UCS_ERR_INVALID_ADDR && ucp_rma_register(request)) {
        ucp_transfer_begin(request, ucp_rma_redo_step);
        return ucp_request_run(request, ucp_rma_watched_step);
    }
    request->transfer.lanes = UCS_BIT(UCP_LANE_ORDERED);
    return ucp_request_run(request, ucp_rma_parts_step);
}

static ucs_status_t ucp_rma_with_failover(ucp_request_t *request)
{
    if (ucp_rma_op(request)->rkey != NULL && !ucp_rma_register(request)) {
        return ucp_rma_by_message(request);
    }
    ucp_rma_count(request, UCP_PROTO_RMA_ZCOPY);
    ucp_rma_note_unsettled(request);
    ucp_rma_note_if_read(request);
    if (ucp_rma_op(request)->rkey == NULL) { /* a signal is an atomic, and is never done twice */
        return ucp_request_run(request, ucp_rma_op(request)->list != NULL
                                            ? ucp_list_step
                                            : ucp_rma_signalled_zcopy_step);
    }
    ucp_transfer_begin(request, ucp_rma_redo_step);
    return ucp_request_run(request, ucp_rma_watched_step);
}

static ucs_status_t ucp_rma_by_device(ucp_request_t *request)
{
    const ucp_rma_op_t *op = ucp_rma_op(request);
    ucp_ep_h ep = request->ep;
    bool has_signal = op->signal.rkey != NULL;
    ucp_lane_t first = ucp_lanes_first(request->transfer.lanes);
    ucp_proto_t proto = op->proto;
    ucp_step_t step;

    if (ucp_channel_keeps_transfers(ep)) {
        return ucp_rma_with_failover(request);
    }
    if (op->list != NULL) {
        step = ucp_list_step;
    } else if (proto == UCP_PROTO_RMA_ZCOPY && op->rkey != NULL && ucp_rma_register(request)) {
        step = has_signal ? ucp_rma_signalled_zcopy_step : ucp_rma_zcopy_step;
    } else if (ucp_data_is_plain(&request->data) || op->rkey == NULL) {
        step = has_signal ? ucp_rma_signalled_copy_step : ucp_rma_copy_step;
        proto = proto == UCP_PROTO_RMA_ZCOPY ? UCP_PROTO_RMA_COPY : proto;
        request->transfer.lanes = UCS_BIT(first);
    } else {
        return ucp_rma_by_message(request);
    }
    ucp_rma_count(request, proto);
    ucp_rma_note_if_read(request);
    ucp_rma_note_by_device(ep, ucp_rma_is_get(request) ? UCP_RMA_PASSABLE(request->transfer.lanes)
                                                       : request->transfer.lanes);
    return ucp_request_run(request, step);
}

const ucp_protocol_t ucp_rma_device = {.start = ucp_rma_by_device};
