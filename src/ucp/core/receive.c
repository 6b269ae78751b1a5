#include <ucp/core/receive.h>

#include <ucp/am/am.h>
#include <ucp/core/failover.h>
#include <ucp/core/lane.h>
#include <ucp/core/send.h>
#include <ucp/flow/flow.h>
#include <ucp/rma/rma.h>
#include <ucp/rndv/rndv.h>
#include <ucp/stream/stream.h>
#include <ucp/tag/tag.h>
#include <ucp/wireup/wireup.h>

#include <ucs/debug/log.h>

#include <stdlib.h>

static void ucp_ep_take(ucp_ep_h ep, ucp_request_t *request, ucp_payload_t piece)
{
    if (request == NULL) {
        ucp_stream_append(ep, piece);
    } else if (request->holds.status == UCS_OK) {
        ucp_request_note(request, ucp_rma_pin(request)
                                      ? ucp_data_unpack(&request->data, piece.bytes, piece.length)
                                      : UCS_ERR_INVALID_ADDR);
        ucp_rma_unpin(request);
    }
}

static ucp_arrival_t *ucp_ep_arrival(ucp_ep_h ep, ucp_lane_t lane)
{
    return ucs_likely(lane == UCP_LANE_ORDERED) ? &ep->rx : &ep->side_rx[lane];
}

static void ucp_ep_end_body(ucp_ep_h ep, ucp_arrival_t *rx, ucs_status_t status)
{
    ucp_request_t *request = rx->request;

    if (rx->stage != NULL) {
        if (status == UCS_OK) {
            ucp_ep_take(ep, request, (ucp_payload_t){rx->stage, rx->staged});
        }
        free(rx->stage);
    }
    *rx = (ucp_arrival_t){0};
    if (request != NULL) {
        ucp_request_drop(request, status);
    }
}

static void ucp_ep_on_body(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t piece)
{
    ucp_arrival_t *rx = ucp_ep_arrival(ep, ep->rx_lane);

    if (piece.length > rx->left) {
        ucp_ep_fail_protocol(ep, "more data than it had announced");
        return;
    }

    rx->left -= piece.length;
    if (rx->stage != NULL) {
        ucs_copy_small(rx->stage + rx->staged, piece.bytes, piece.length);
        rx->staged += piece.length;
    } else if (piece.length > 0) {
        ucp_ep_take(ep, rx->request, piece);
    }
    if (rx->left == 0) {
        ucp_ep_end_body(ep, rx, UCS_OK);
    }
}

void ucp_ep_receive(ucp_ep_h ep, ucp_request_t *request, size_t total, ucp_payload_t payload)
{
    ucp_arrival_t *rx = ucp_ep_arrival(ep, ep->rx_lane);

    if (payload.length == total) {
        ucp_ep_take(ep, request, payload);
        return;
    }
    if (ucs_unlikely(payload.length > total || rx->left > 0)) {
        ucp_ep_fail_protocol(ep, "a long message out of step");
        if (request != NULL) {
            ucp_request_note(request, ep->status);
        }
        return;
    }

    rx->request = request;
    rx->left = total;
    if (request != NULL) {
        ucp_request_attach(request, ep);
        ucp_request_hold(request);

        /* A byte stream cuts anywhere, and some generic datatypes cannot unpack half a number. */
        if (request->data.kind == UCP_DATATYPE_GENERIC && request->holds.status == UCS_OK &&
            ep->route->model.ordered.am.max_zcopy > 0) {
            rx->stage = malloc(total);
        }
    }
    ucp_ep_on_body(ep, NULL, payload);
}

void ucp_ep_abort_receive(ucp_ep_h ep)
{
    for (int lane = 0; lane < (ep->side_rx != NULL ? UCP_MAX_LANES : 1); lane++) {
        ucp_ep_end_body(ep, ucp_ep_arrival(ep, lane), ep->status);
    }
}

static void *ucp_ep_place_body(void *owner, uct_ep_h lane, size_t *length)
{
    uct_base_ep_t *source = uct_base_ep(lane);
    ucp_ep_h ep = source->owner;
    if (ep == NULL || ep->state != UCP_EP_READY ||
        (ucp_wire_is_side_lane(source) && ep->side_rx == NULL)) {
        return NULL;
    }

    const ucp_arrival_t *rx = ucp_ep_arrival(ep, ucp_lane_of(ep, source));
    ucp_request_t *request = rx->request;
    if (request == NULL || request->holds.status != UCS_OK ||
        !ucp_data_is_contiguous(&request->data) || !ucp_rma_pin(request)) {
        return NULL;
    }
    *length = ucs_min(*length, rx->left);
    return ucp_data_here(&request->data);
}

static void ucp_ep_leave_place(void *owner, uct_ep_h lane)
{
    uct_base_ep_t *source = uct_base_ep(lane);
    ucp_ep_h ep = source->owner;
    ucp_rma_unpin(ucp_ep_arrival(ep, ucp_lane_of(ep, source))->request);
}

static void ucp_ep_on_data(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucp_request_t *request = ucp_ep_find_awaiting(ep, head->data.request, UCP_WIRE_DATA);
    if (request == NULL) {
        return;
    }
    if ((head->data.length & ~UCP_WIRE_DATA_LENT) != request->data.length ||
        request->data.offset != 0) {
        ucp_ep_fail_protocol(ep, "data of another length than was asked for");
        return;
    }

    if (head->data.length & UCP_WIRE_DATA_LENT) {
        request->expects = UCS_BIT(UCP_WIRE_DONE);
        ucp_request_hold(request);
    } else {
        ucp_request_stop_awaiting(request);
    }
    ucp_ep_receive(ep, request, request->data.length, payload);
    ucp_request_drop(request, UCS_OK);
}

static void ucp_ep_on_done(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucs_status_t status = ucp_wire_status(head->done.status);

    if (head->done.request == 0) {
        ucp_rma_on_refusal(ep, status);
        return;
    }

    ucp_request_t *request = ucp_ep_find_awaiting(ep, head->done.request, UCP_WIRE_DONE);
    if (request != NULL) {
        ucp_request_stop_awaiting(request);
        if (request->on_done != NULL) {
            request->on_done(request, status);
            status = UCS_OK;
        }
        ucp_request_drop(request, status);
    }
}

/* A record may hold a hello, which has then been said on its own as well. */
static void ucp_ep_on_late_hello(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
}

static const struct {
    ucp_handler_t handle;
    size_t head_length;
} ucp_handlers[UCT_AM_ID_MAX] = {
    [UCP_WIRE_HELLO] = {ucp_ep_on_late_hello, 0},
    [UCP_WIRE_BYE] = {ucp_wireup_on_bye, sizeof(uint64_t)},
    [UCP_WIRE_TAG] = {ucp_tag_on_recorded, UCP_WIRE_SINGLE_SIZE},
    [UCP_WIRE_TAG_LONG] = {ucp_tag_on_long, UCP_WIRE_LONG_SIZE},
    [UCP_WIRE_TAG_RTS] = {ucp_tag_on_rts, UCP_WIRE_RTS_SIZE},
    [UCP_WIRE_AM] = {ucp_am_on_recorded, UCP_WIRE_SINGLE_SIZE},
    [UCP_WIRE_AM_LONG] = {ucp_am_on_long, UCP_WIRE_LONG_SIZE},
    [UCP_WIRE_AM_RTS] = {ucp_am_on_rts, UCP_WIRE_RTS_SIZE},
    [UCP_WIRE_STREAM] = {ucp_stream_on_message, sizeof(uint64_t)},
    [UCP_WIRE_RTR] = {ucp_rndv_on_rtr, sizeof(ucp_wire_rtr_t)},
    [UCP_WIRE_PUT] = {ucp_rma_on_put, sizeof(ucp_wire_access_t)},
    [UCP_WIRE_GET] = {ucp_rma_on_get, sizeof(ucp_wire_access_t)},
    [UCP_WIRE_ATOMIC] = {ucp_rma_on_atomic, sizeof(ucp_wire_atomic_t)},
    [UCP_WIRE_FLUSH] = {ucp_rma_on_flush, sizeof(uint64_t)},
    [UCP_WIRE_DATA] = {ucp_ep_on_data, sizeof(ucp_wire_data_t)},
    [UCP_WIRE_PART] = {ucp_rndv_on_part, sizeof(ucp_wire_part_t)},
    [UCP_WIRE_DONE] = {ucp_ep_on_done, sizeof(ucp_wire_done_t)},
    [UCP_WIRE_SIGNAL] = {ucp_rma_on_signal, sizeof(ucp_wire_signal_t)},
    [UCP_WIRE_RECORD] = {ucp_failover_on_record, sizeof(ucp_wire_record_t)},
    [UCP_WIRE_CANCEL] = {ucp_tag_on_cancel, sizeof(uint64_t)},
    [UCP_WIRE_WINDOW] = {ucp_flow_on_window, sizeof(uint64_t)},
    [UCP_WIRE_TAG_BUFFERED_RTS] = {ucp_tag_on_buffered_rts, UCP_WIRE_RTS_SIZE},
    [UCP_WIRE_BODY] = {ucp_ep_on_body, 0},
};

void ucp_ep_deliver(ucp_ep_h ep, uint64_t id, ucp_payload_t message)
{
    ucp_wire_head_t head;

    if (ucs_unlikely(id >= UCT_AM_ID_MAX || ucp_handlers[id].handle == NULL ||
                     message.length < ucp_handlers[id].head_length)) {
        ucp_ep_fail_protocol(ep, "a message that is too short or of no known kind");
        return;
    }

    /* In shared memory the peer could change a head after we have checked it. */
    size_t head_length = ucp_handlers[id].head_length;
    ucs_copy_small(&head, message.bytes, ucs_min(head_length, sizeof(head)));
    ucp_handlers[id].handle(
        ep, &head, (ucp_payload_t){message.bytes + head_length, message.length - head_length});
}

/* A side lane carries only what names its own place, and needs no order. */
static UCS_F_NOINLINE void ucp_dispatch_side(ucp_ep_h ep, const ucp_dispatch_t *dispatch,
                                             ucp_payload_t message)
{
    const uint32_t kinds = UCS_BIT(UCP_WIRE_PUT) | UCS_BIT(UCP_WIRE_GET) | UCS_BIT(UCP_WIRE_DATA) |
                           UCS_BIT(UCP_WIRE_PART) | UCS_BIT(UCP_WIRE_RECORD) |
                           UCS_BIT(UCP_WIRE_BODY) | UCS_BIT(UCP_WIRE_DONE);

    if (ep->side_rx == NULL) {
        ep->side_rx = calloc(UCP_MAX_LANES, sizeof(*ep->side_rx));
    }
    if (ep->side_rx == NULL) {
        ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory to receive on a further lane");
    } else if (!(kinds & UCS_BIT(dispatch->id)) ||
               (dispatch->id != UCP_WIRE_RECORD && dispatch->iface->driver->ep_send == NULL)) {
        ucp_ep_fail_protocol(ep, "a message on the wrong lane");
    } else {
        ep->rx_lane = ucp_lane_of(ep, dispatch->iface->source);
        ucp_ep_deliver(ep, dispatch->id, message);
        ep->rx_lane = UCP_LANE_ORDERED;
    }
}

static ucs_status_t ucp_dispatch(void *arg, void *data, size_t length, unsigned flags)
{
    const ucp_dispatch_t *dispatch = arg;
    ucp_ep_h ep = dispatch->iface->source->owner;

    if (ucs_unlikely(ep == NULL || ep->state != UCP_EP_READY)) {
        return UCS_OK; /* the tail of a connection that we have given up */
    }
    if (ucs_unlikely(ucp_wire_is_side_lane(dispatch->iface->source))) {
        ucp_dispatch_side(ep, dispatch, (ucp_payload_t){data, length});
    } else {
        ucp_ep_deliver(ep, dispatch->id, (ucp_payload_t){data, length});
    }
    return UCS_OK;
}

void ucp_receive_set_handlers(ucp_worker_h worker, uct_base_iface_t *iface,
                              ucp_dispatch_t dispatch[UCT_AM_ID_MAX])
{
    for (unsigned id = 0; id < UCT_AM_ID_MAX; id++) {
        /* A hello has no endpoint yet, and single messages are too hot for the general way. */
        uct_am_callback_t callback = id == UCP_WIRE_HELLO ? ucp_wireup_on_hello
                                     : id == UCP_WIRE_TAG ? ucp_tag_on_single
                                     : id == UCP_WIRE_AM  ? ucp_am_on_single
                                                          : ucp_dispatch;
        dispatch[id] = (ucp_dispatch_t){worker, iface, id};
        uct_iface_set_am_handler(&iface->super, id, callback, &dispatch[id], 0);
    }
    iface->receiver.place_body = ucp_ep_place_body;
    iface->receiver.leave_place = ucp_ep_leave_place;
}

ucp_recv_desc_t *ucp_desc_alloc(ucp_worker_h worker, size_t size, size_t alignment)
{
    size_t slack = alignment > _Alignof(ucp_recv_desc_t) ? alignment : 0;
    size_t total = sizeof(ucp_recv_desc_t) + slack + size;
    bool is_small = total <= UCP_SMALL_DESC_SIZE && worker->budget.kept < UCP_SMALL_DESCS_UP_TO;

    char *start = size > PTRDIFF_MAX / 2 ? NULL
                  : is_small             ? ucs_pool_get(&worker->small_descs)
                                         : malloc(total);
    if (start == NULL) {
        return NULL;
    }

    size_t padding = slack > 0 ? -((uintptr_t)start + sizeof(ucp_recv_desc_t)) % alignment : 0;
    ucp_recv_desc_t *desc = (ucp_recv_desc_t *)(start + padding);
    desc->ep = NULL;
    desc->length = size;
    desc->flags = is_small ? UCP_DESC_POOLED : 0;
    desc->padding = padding;
    return desc;
}

ucp_recv_desc_t *ucp_desc_alloc_from(ucp_ep_h ep, size_t size, size_t alignment)
{
    ucp_recv_desc_t *desc = ucp_desc_alloc(ep->worker, size, alignment);
    if (desc == NULL) {
        ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory to keep a message of %zu bytes", size);
        return NULL;
    }
    desc->ep = ep;
    ep->pins++;
    return desc;
}

void ucp_desc_unpin(ucp_recv_desc_t *desc)
{
    if (desc->ep != NULL) {
        ucp_ep_drop_count(desc->ep, &desc->ep->pins);
        desc->ep = NULL;
    }
}

void ucp_desc_free(ucp_worker_h worker, ucp_recv_desc_t *desc)
{
    void *start = (char *)desc - desc->padding;

    ucp_desc_unpin(desc);
    if (desc->flags & UCP_DESC_BUDGETED) {
        ucp_budget_release(worker, desc);
    }
    if (desc->flags & UCP_DESC_POOLED) {
        ucs_pool_put(&worker->small_descs, start);
    } else {
        free(start);
    }
}

void ucp_desc_assemble(ucp_recv_desc_t *desc, ucp_payload_t payload, ucp_send_nbx_callback_t done)
{
    ucp_request_t *request = ucp_request_get_internal(desc->ep, done, desc);
    if (request == NULL) {
        done(NULL, UCS_ERR_NO_MEMORY, desc);
        return;
    }

    ucp_data_init_bytes(&request->data, desc->data, desc->length);
    ucp_ep_receive(desc->ep, request, desc->length, payload);
    ucp_request_drop(request, UCS_OK);
}
