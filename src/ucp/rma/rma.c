/* The choice of path and the ordering of one-sided operations, at the initiator. */
#include <ucp/rma/rma.h>

#include <ucp/core/bulk.h>
#include <ucp/core/send.h>
#include <ucp/wireup/wireup.h>

#include <ucs/debug/log.h>

#include <inttypes.h>

static bool ucp_rma_is_put(const ucp_request_t *request)
{
    return request->rma.access == UCT_MD_MEM_ACCESS_REMOTE_PUT;
}

static bool ucp_rma_is_get(const ucp_request_t *request)
{
    return request->rma.access == UCT_MD_MEM_ACCESS_REMOTE_GET;
}

/* What an operation touches at the target. */
static const ucp_wire_access_t *ucp_rma_target(const ucp_request_t *request)
{
    return &request->out.head.access;
}

static ucs_status_t ucp_rma_in_place(ucp_request_t *request)
{
    char *place = (char *)(request->bulk.address + request->rma.rkey->mapped.bundle.rkey);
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

static void ucp_rma_note_read(ucp_ep_h ep, ucp_request_t *request)
{
    uint64_t start = request->bulk.address, end = start + request->data.length;
    bool is_first = ep->rma.reads++ == 0;

    request->flags |= UCP_REQUEST_READS;
    ep->rma.reads_start = is_first ? start : ucs_min(start, ep->rma.reads_start);
    ep->rma.reads_end = is_first ? end : ucs_max(end, ep->rma.reads_end);
}

static bool ucp_rma_overlaps_reads(const ucp_ep_t *ep, uint64_t address, size_t length)
{
    return ep->rma.reads > 0 && address < ep->rma.reads_end &&
           address + length > ep->rma.reads_start;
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

static ucs_status_t ucp_rma_by_message(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    ucs_status_t status = UCS_OK;

    request->data.offset = 0;
    ep->rma.by_message.issued++;
    if (ucp_rma_is_put(request)) {
        ucp_message_prepare(request, UCP_WIRE_PUT, sizeof(ucp_wire_access_t), true);
    } else if (ucp_rma_is_get(request)) {
        ucp_message_prepare(request, UCP_WIRE_GET, sizeof(ucp_wire_access_t), false);
        ucp_rma_note_read(ep, request);
    } else {
        ucp_message_prepare(request, UCP_WIRE_ATOMIC, sizeof(ucp_wire_atomic_t), false);
    }

    /* The data of a get or an atomic is where its result goes. */
    if (!ucp_rma_is_put(request) && request->data.length > 0) {
        status = ucp_rma_await_reply(request);
    }
    return status == UCS_OK ? ucp_request_go_on(request, ucp_message_step) : status;
}

static ucs_status_t ucp_rma_short_step(ucp_request_t *request)
{
    uct_ep_h lane = ucp_wireup_bulk_lane(request->ep);
    return lane == NULL ? UCS_ERR_IO_ERROR
                        : uct_ep_put_short(lane, request->data.buffer, request->data.length,
                                           request->bulk.address, request->bulk.key.rkey);
}

static size_t ucp_rma_pack(void *dest, void *arg)
{
    ucp_request_t *request = arg;
    return ucp_data_pack(&request->data, dest, request->ep->route->model.bulk.put.max_copy);
}

static void ucp_rma_unpack(void *dest, const void *data, size_t length)
{
    memcpy(dest, data, length);
}

static ucs_status_t ucp_rma_copy_step(ucp_request_t *request)
{
    uct_ep_h lane = ucp_wireup_bulk_lane(request->ep);
    ucp_data_t *data = &request->data;
    ssize_t result = lane != NULL ? UCS_OK : UCS_ERR_IO_ERROR;

    while (result >= 0 && ucp_data_left(data) > 0) {
        uint64_t address = request->bulk.address + data->offset;
        if (ucp_rma_is_put(request)) {
            result = uct_ep_put_bcopy(lane, ucp_rma_pack, request, address, request->bulk.key.rkey);
            continue;
        }
        size_t length = ucs_min(ucp_data_left(data), request->ep->route->model.bulk.get.max_copy);
        result = ucp_request_hold_if_posted(
            request, uct_ep_get_bcopy(lane, ucp_rma_unpack, ucp_data_here(data), length, address,
                                      request->bulk.key.rkey, &request->holds));
        data->offset += result == UCS_OK ? length : 0;
    }
    return result < 0 ? (ucs_status_t)result : UCS_OK;
}

static ucs_status_t ucp_rma_zcopy_step(ucp_request_t *request)
{
    return ucp_bulk_move(request, ucp_rma_is_put(request), request->data.length, &request->holds);
}

static ucs_status_t ucp_rma_by_bulk(ucp_request_t *request, ucp_proto_t proto)
{
    ucp_ep_h ep = request->ep;
    unsigned access =
        ucp_rma_is_put(request) ? UCT_MD_MEM_ACCESS_LOCAL_READ : UCT_MD_MEM_ACCESS_LOCAL_WRITE;

    if (ep->route->model.bulk.copies_by_cpu) {
        bool is_done = ucp_bulk_register(request, access) && ucp_rma_zcopy_step(request) == UCS_OK;
        return is_done ? UCS_OK : ucp_rma_by_message(request);
    }

    ep->rma.by_device.issued++;
    if (ucp_rma_is_get(request)) {
        ucp_rma_note_read(ep, request);
    }
    if (proto == UCP_PROTO_RMA_ZCOPY && ucp_bulk_register(request, access)) {
        return ucp_request_go_on(request, ucp_rma_zcopy_step);
    }
    return ucp_request_go_on(request,
                             proto == UCP_PROTO_RMA_SHORT ? ucp_rma_short_step : ucp_rma_copy_step);
}

static ucp_proto_t ucp_rma_choose(ucp_ep_h ep, const ucp_request_t *request)
{
    const ucp_route_t *route = ep->route;

    /* A copy by the kernel would pass the messages before it, and shared memory keeps its order. */
    if (request->rma.access == UCT_MD_MEM_ACCESS_REMOTE_ATOMIC ||
        request->bulk.key.rkey == UCT_INVALID_RKEY || ucp_wireup_bulk_lane(ep) == NULL ||
        (route->model.bulk.copies_by_cpu && !ucp_rma_is_confirmed(ep->rma.by_message))) {
        return UCP_PROTO_RMA_MESSAGE;
    }

    ucp_operation_t operation = ucp_rma_is_put(request) ? UCP_OPERATION_PUT : UCP_OPERATION_GET;
    return ucp_proto_lookup(&route->tables[operation][ucp_request_buffer_kind(request)],
                            request->data.length);
}

/* Whether the operation may go now. If a fence is in the way, this starts on it. */
static bool ucp_rma_is_in_turn(ucp_ep_h ep, const ucp_request_t *request, bool is_by_message)
{
    bool messages_done = ucp_rma_is_confirmed(ep->rma.by_message);
    bool device_done = ucp_rma_is_confirmed(ep->rma.by_device);

    if (ep->rma.in_barrier ||
        (!ucp_rma_is_get(request) &&
         ucp_rma_overlaps_reads(ep, request->bulk.address, ucp_rma_target(request)->length))) {
        return false;
    }
    if (request->rma.fences == ep->rma.fences) {
        return true;
    }
    if (messages_done && device_done) {
        ep->rma.fences = request->rma.fences;
        __atomic_thread_fence(__ATOMIC_SEQ_CST); /* what was done at once may have been stores */
        return true;
    }

    /* Messages are served in order, so among them the fence holds by itself. Only the reply to a
     * get may go on reading the target's memory after that. */
    if (is_by_message && device_done) {
        return ep->rma.reads == 0 || ucp_rma_is_get(request);
    }
    if (!(request->flags & UCP_REQUEST_AT_ONCE)) {
        ucp_flush_start_barrier(ep);
    }
    return false;
}

static ucs_status_t ucp_rma_start(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    bool is_mapped = request->rma.rkey != NULL;

    if (!is_mapped && !ucp_wireup_is_ready(ep)) {
        return UCS_ERR_NO_RESOURCE;
    }

    ucp_proto_t proto = is_mapped ? UCP_PROTO_NONE : ucp_rma_choose(ep, request);
    if (request->flags & UCP_REQUEST_AT_ONCE) {
        bool is_one_call = proto == UCP_PROTO_RMA_MESSAGE || proto == UCP_PROTO_RMA_SHORT;
        if (!is_mapped &&
            !(is_one_call && (ucp_rma_is_put(request) || request->data.length == 0))) {
            return UCS_ERR_NO_RESOURCE;
        }
    }
    if (!ucp_rma_is_in_turn(ep, request, proto == UCP_PROTO_RMA_MESSAGE)) {
        return UCS_ERR_NO_RESOURCE;
    }

    ep->rma.waiting -= !(request->flags & UCP_REQUEST_AT_ONCE);
    return is_mapped                        ? ucp_rma_in_place(request)
           : proto == UCP_PROTO_RMA_MESSAGE ? ucp_rma_by_message(request)
                                            : ucp_rma_by_bulk(request, proto);
}

void ucp_rma_aim(ucp_request_t *request, ucp_rkey_h rkey, uint64_t address, size_t size,
                 unsigned access)
{
    const char *operation = access == UCT_MD_MEM_ACCESS_REMOTE_PUT   ? "a put"
                            : access == UCT_MD_MEM_ACCESS_REMOTE_GET ? "a get"
                                                                     : "an atomic";

    request->out.head.access.length = size;
    if (size == 0 || request->holds.status != UCS_OK) {
        return;
    }
    if (rkey == NULL) {
        ucs_error("%s needs a remote key", operation);
        ucp_request_note(request, UCS_ERR_INVALID_PARAM);
        return;
    }

    ucs_status_t status = ucp_rkey_check(rkey, address, size, access);
    if (status != UCS_OK) {
        ucs_error("%s of %zu bytes at 0x%" PRIx64 " is %s the region of %" PRIu64
                  " bytes at 0x%" PRIx64,
                  operation, size, address,
                  status == UCS_ERR_REJECTED ? "not allowed in" : "misaligned, or outside",
                  rkey->length, rkey->address);
        ucp_request_note(request, status);
        return;
    }

    request->out.head.access = (ucp_wire_access_t){rkey->region, address, size, 0};
    request->bulk.address = address;
    request->rma.access = access;
    request->rma.fences = request->worker->fences;

    /* Open MPI destroys keys before it flushes, so only one that maps memory is kept. */
    request->rma.rkey = rkey->mapped.component != NULL ? rkey : NULL;
    request->bulk.key.rkey =
        rkey->bulk.component != NULL ? rkey->bulk.bundle.rkey : UCT_INVALID_RKEY;
}

ucs_status_ptr_t ucp_rma_submit(ucp_ep_h ep, ucp_request_t *request,
                                const ucp_request_param_t *param)
{
    if (request->holds.status != UCS_OK || ucp_rma_target(request)->length == 0) {
        return ucp_request_return(request, param);
    }
    ep->rma.waiting += !(param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
    return ucp_ep_submit(ep, request, ucp_rma_start, param);
}

void ucp_rma_post(ucp_ep_h ep, ucp_request_t *request)
{
    if (request->holds.status == UCS_OK) {
        ep->rma.waiting++;
        ucp_ep_post(ep, &ep->sends, request, ucp_rma_start);
    }
    ucp_request_drop(request, UCS_OK);
}
