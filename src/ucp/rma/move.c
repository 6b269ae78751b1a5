/* How a one-sided operation moves its data, once its path is chosen and its turn has come. */
#include <ucp/rma/rma.h>

#include <ucp/core/bulk.h>
#include <ucp/core/lane.h>
#include <ucp/core/send.h>
#include <ucp/rma/kernel.h>

static ucs_status_t ucp_rma_copy_in_place(ucp_request_t *request)
{
    char *place = (char *)(request->bulk.address + request->rma.rkey->mapped.rkey);
    ucp_data_t *data = &request->data;
    bool is_get = ucp_rma_is_get(request);

    if (!is_get && !ucp_rma_is_put(request)) {
        ucp_atomic_apply(&request->out.head.atomic, place, data->buffer);
        return UCS_OK;
    }
    if (ucp_data_is_contiguous(data)) {
        ucp_rma_copy(is_get ? data->buffer : place, is_get ? place : data->buffer, data->length);
        return UCS_OK;
    }
    if (is_get) {
        return ucp_data_unpack(data, place, data->length);
    }
    while (ucp_data_left(data) > 0) {
        if (ucp_data_pack(data, place + data->offset, ucp_data_left(data)) == 0) {
            return UCS_ERR_IO_ERROR;
        }
    }
    return UCS_OK;
}

void ucp_rma_refuse(ucp_request_t *request, ucs_status_t status)
{
    ucp_request_note(request, status);
    if (ucp_rma_is_put(request)) {
        ucp_rma_on_refusal(request->ep, status);
        ucp_ep_note_work(request->ep);
    }
}

/* Whether a region that is mapped here can be used. One of our own is pinned in *mem_p. */
static bool ucp_rma_enter_region(ucp_ep_h ep, const ucp_rkey_t *rkey, ucp_mem_h *mem_p)
{
    return rkey == NULL || ucp_rkey_is_live(rkey) ||
           (rkey->mapped.handle == NULL &&
            ucp_mem_pin(ep->worker->context, rkey->region, rkey->address, rkey->length,
                        UCT_MD_MEM_ACCESS_LOCAL_READ, mem_p) == UCS_OK);
}

ucs_status_t ucp_rma_in_place(ucp_request_t *request)
{
    const ucpx_signal_t *signal = &request->rma.signal;
    const ucp_rkey_t *rkey = request->rma.rkey;
    ucp_mem_h data_mem = NULL, signal_mem = NULL;
    ucs_status_t status = UCS_OK;

    bool is_mapped = ucp_rma_enter_region(request->ep, rkey, &data_mem) &&
                     ucp_rma_enter_region(request->ep, signal->rkey, &signal_mem);
    if (is_mapped && rkey != NULL) {
        status = ucp_rma_copy_in_place(request);
        is_mapped = data_mem != NULL || ucp_rma_is_put(request) || ucp_rkey_is_still_live(rkey);
    }
    if (is_mapped && status == UCS_OK && signal->rkey != NULL) {
        ucp_signal_raise((uint64_t *)(signal->remote_addr + signal->rkey->mapped.rkey),
                         signal->op == UCPX_SIGNAL_SET, signal->value);
    }
    ucp_mem_unpin(data_mem);
    ucp_mem_unpin(signal_mem);
    if (!is_mapped) {
        ucp_rma_refuse(request, UCS_ERR_INVALID_ADDR);
    }
    return status;
}

static void ucp_rma_note_if_read(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    uint64_t start = request->bulk.address, end = start + request->data.length;

    if (ucp_rma_is_put(request) || request->data.length == 0) {
        return;
    }
    request->flags |= UCP_REQUEST_READS;
    if (ep->rma.reads++ == 0) {
        ep->rma.reads_start = UINT64_MAX;
        ep->rma.reads_end = 0;
    }

    /* The target does an atomic as soon as it arrives, so no later write can spoil its result. */
    if (ucp_rma_is_get(request)) {
        ep->rma.reads_start = ucs_min(start, ep->rma.reads_start);
        ep->rma.reads_end = ucs_max(end, ep->rma.reads_end);
    }
}

/* A reply confirms its own operation and, the path being in order, all before it. */
static ucs_status_t ucp_rma_await_reply(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;

    request->flags |= UCP_REQUEST_CONFIRMS;
    request->rma.covers.by_message = ep->rma.by_message.issued;
    request->rma.covers.by_device = ep->rma.by_device.confirmed;
    ucs_status_t status =
        ucp_request_await(request, UCS_BIT(UCP_WIRE_DATA) | UCS_BIT(UCP_WIRE_DONE));
    request->out.head.access.request = request->id;
    return status;
}

ucs_status_t ucp_rma_by_message(ucp_request_t *request)
{
    ucs_status_t status = UCS_OK;

    request->data.offset = 0;
    request->ep->rma.by_message.issued++;
    ucp_rma_note_if_read(request);
    if (request->rma.signal.rkey != NULL) {
        ucp_signal_write(&request->rma.signal, &request->out.head.signal);
        ucp_message_prepare(request, UCP_WIRE_SIGNAL, sizeof(ucp_wire_signal_t), true);
    } else if (ucp_rma_is_put(request)) {
        request->ep->rma.last_put_message = request->ep->rma.by_message.issued;
        ucp_message_prepare(request, UCP_WIRE_PUT, sizeof(ucp_wire_access_t), true);
    } else if (ucp_rma_is_get(request)) {
        if (ucp_rma_get_is_lent(request->ep, UCP_LANE_ORDERED, request->data.length)) {
            ucp_rma_note_unsettled(request); /* the answer to a flush could pass its DONE */
        }
        ucp_message_prepare(request, UCP_WIRE_GET, sizeof(ucp_wire_access_t), false);
    } else {
        ucp_message_prepare(request, UCP_WIRE_ATOMIC, sizeof(ucp_wire_atomic_t), false);
    }

    /* The data of a get or an atomic is where its result goes. */
    if (!ucp_rma_is_put(request) && request->data.length > 0) {
        status = ucp_rma_await_reply(request);
    }
    return status == UCS_OK ? ucp_request_go_on(request, ucp_message_step) : status;
}

static void ucp_rma_write_part(ucp_request_t *part, const ucp_request_t *whole, size_t offset)
{
    bool is_put = ucp_rma_is_put(whole);

    part->out.head.access = (ucp_wire_access_t){
        whole->rma.rkey->region, whole->bulk.address + offset, part->data.length, part->id};
    ucp_message_prepare(part, is_put ? UCP_WIRE_PUT : UCP_WIRE_GET, sizeof(ucp_wire_access_t),
                        is_put);
}

static ucs_status_t ucp_rma_parts_step(ucp_request_t *request)
{
    return ucp_bulk_send_parts(request, ucp_rma_write_part);
}

ucs_status_t ucp_rma_by_parts(ucp_request_t *request)
{
    ucp_rma_note_unsettled(request);
    ucp_rma_note_if_read(request);
    return ucp_request_go_on(request, ucp_rma_parts_step);
}

ucp_lanes_t ucp_rma_keyed_rails(ucp_request_t *request)
{
    const ucp_route_t *route = request->ep->route;
    ucp_lanes_t keyed = 0;

    ucp_for_each_lane (lane, route->key.bulk != UCP_NO_LANE ? route->key.rails : 0) {
        if (ucp_rkey_for_lane(request->rma.rkey, route, lane, &request->bulk.keys[lane])) {
            keyed |= UCS_BIT(lane);
        }
    }
    return keyed;
}

static bool ucp_rma_register(ucp_request_t *request)
{
    return ucp_bulk_register(request, ucp_rma_is_put(request) ? UCT_MD_MEM_ACCESS_LOCAL_READ
                                                              : UCT_MD_MEM_ACCESS_LOCAL_WRITE);
}

static ucs_status_t ucp_rma_zcopy_step(ucp_request_t *request)
{
    return ucp_bulk_move(request, ucp_rma_is_put(request), request->data.length, &request->holds);
}

static size_t ucp_rma_pack(void *dest, void *arg)
{
    ucp_request_t *request = arg;
    const ucp_model_t *model = &request->ep->route->model;
    return ucp_data_pack(&request->data, dest,
                         model->lanes[ucp_lanes_first(request->bulk.lanes)].put.max_copy);
}

static void ucp_rma_unpack(void *dest, const void *data, size_t length)
{
    memcpy(dest, data, length);
}

/* Goes on until no more than `keep` bytes are left. */
static ucs_status_t ucp_rma_copy_until(ucp_request_t *request, size_t keep)
{
    ucp_lane_t lane = ucp_lanes_first(request->bulk.lanes);
    uct_ep_h uct_ep = ucp_lane_get(request->ep, lane);
    const ucp_lane_model_t *model = &request->ep->route->model.lanes[lane];
    uct_rkey_t key = request->bulk.keys[lane];
    ucp_data_t *data = &request->data;
    ssize_t result = UCS_OK;

    if (uct_ep == NULL) {
        return ucp_lane_error(request->ep, lane);
    }
    while (result >= 0 && ucp_data_left(data) > keep) {
        uint64_t address = request->bulk.address + data->offset;
        size_t length = ucp_data_left(data);
        if (ucp_rma_is_get(request)) {
            length = ucs_min(length, model->get.max_copy);
            result = ucp_request_hold_if_posted(
                request, uct_ep_get_bcopy(uct_ep, ucp_rma_unpack, ucp_data_here(data), length,
                                          address, key, &request->holds));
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
    uint64_t address = request->bulk.address + request->data.offset;
    uct_sgl_t sgl = {&buffer,
                     &length,
                     memh_p,
                     &address,
                     &request->bulk.keys[ucp_lanes_first(request->bulk.lanes)],
                     length > 0,
                     NULL};

    return ucp_signal_post_list(request, &sgl, true);
}

static ucs_status_t ucp_rma_signalled_copy_step(ucp_request_t *request)
{
    const ucp_model_t *model = &request->ep->route->model;
    return ucp_rma_copy_until(request,
                              model->lanes[ucp_lanes_first(request->bulk.lanes)].put.max_copy)
               ?: ucp_rma_post_signalled(request, NULL);
}

static ucs_status_t ucp_rma_signalled_zcopy_step(ucp_request_t *request)
{
    ucp_lane_t lane = ucp_lanes_first(request->bulk.lanes);
    size_t length = request->data.length;
    size_t last = ucs_min(length, request->ep->route->model.lanes[lane].put.max_zcopy);

    return ucp_bulk_move(request, true, length - last, &request->holds)
               ?: ucp_rma_post_signalled(request, &request->bulk.memhs[lane]);
}

/* With failover, a transfer keeps its buffer until it is known to be done, and may be done anew. */
static ucs_status_t ucp_rma_watched_step(ucp_request_t *request)
{
    uct_completion_t *transfer = &request->bulk.transfer;
    bool is_put = ucp_rma_is_put(request);

    return ucp_bulk_end(request,
                        ucp_bulk_move(request, is_put, request->data.length, transfer)
                            ?: ucp_bulk_flush(request, is_put ? request->bulk.lanes : 0, transfer));
}

/* On the rails that are left; but a key that a NIC has refused would only cost another. */
static ucs_status_t ucp_rma_redo_step(ucp_request_t *request)
{
    ucs_status_t status = request->bulk.transfer.status;
    bool has_lost_a_lane = ucp_lanes_alive(request->ep, request->bulk.lanes) != request->bulk.lanes;

    if (status == UCS_OK) {
        return UCS_OK;
    }
    request->data.offset = 0;
    request->bulk.lanes = ucp_bulk_choose(request, ucp_rma_keyed_rails(request), false);
    if (has_lost_a_lane && status != UCS_ERR_INVALID_ADDR && ucp_rma_register(request)) {
        ucp_bulk_begin(request, ucp_rma_redo_step);
        return ucp_request_go_on(request, ucp_rma_watched_step);
    }
    request->bulk.lanes = UCS_BIT(UCP_LANE_ORDERED);
    return ucp_request_go_on(request, ucp_rma_parts_step);
}

static ucs_status_t ucp_rma_with_failover(ucp_request_t *request)
{
    if (request->rma.rkey != NULL && !ucp_rma_register(request)) {
        return ucp_rma_by_message(request);
    }
    ucp_rma_note_unsettled(request);
    ucp_rma_note_if_read(request);
    if (request->rma.rkey == NULL) { /* a signal is an atomic, and is never done twice */
        return ucp_request_go_on(request, request->rma.list != NULL ? ucp_list_step
                                                                    : ucp_rma_signalled_zcopy_step);
    }
    ucp_bulk_begin(request, ucp_rma_redo_step);
    return ucp_request_go_on(request, ucp_rma_watched_step);
}

ucs_status_t ucp_rma_by_bulk(ucp_request_t *request, ucp_proto_t proto)
{
    ucp_ep_h ep = request->ep;
    ucp_lanes_t lanes = request->bulk.lanes;
    bool has_signal = request->rma.signal.rkey != NULL;

    if (ep->route->model.lanes[ucp_lanes_first(lanes)].copies_by_cpu) {
        return ucp_kernel_copy(request) ? UCS_OK : ucp_rma_by_message(request);
    }
    if (ep->failover != NULL) {
        return ucp_rma_with_failover(request);
    }

    ucp_step_t step = has_signal ? ucp_rma_signalled_copy_step : ucp_rma_copy_step;
    if (request->rma.list != NULL) {
        step = ucp_list_step;
    } else if (proto == UCP_PROTO_RMA_ZCOPY && request->rma.rkey != NULL &&
               ucp_rma_register(request)) {
        step = has_signal ? ucp_rma_signalled_zcopy_step : ucp_rma_zcopy_step;
    } else {
        request->bulk.lanes = UCS_BIT(ucp_lanes_first(lanes));
    }
    ucp_rma_note_if_read(request);
    ucp_rma_note_by_device(ep, ucp_rma_is_get(request) ? UCP_RMA_PASSABLE(request->bulk.lanes)
                                                       : request->bulk.lanes);
    return ucp_request_go_on(request, step);
}
