/* One-sided operations as messages, at the initiator. target.c serves them. */
#include <ucp/rma/rma.h>

ucs_status_t ucp_rma_by_message(ucp_request_t *request)
{
    ucp_rma_ep_t *rma = ucp_rma_ep(request->ep);
    ucp_rma_op_t *op = ucp_rma_op(request);
    ucs_status_t status = UCS_OK;

    ucp_rma_note_issued(request, UCP_PROTO_RMA_MESSAGE);
    request->data.offset = 0;
    rma->by_message.issued++;
    if (!ucp_rma_is_put(request) && ucp_data_is_staged(&request->data)) {
        ucp_rma_note_unsettled(request); /* the answer to a flush could pass the GPU's copy */
    }
    if (ucp_rma_has_signal(request)) {
        ucp_signal_write(&op->signal, &request->out.head.signal);
        ucp_channel_prepare(request, UCP_WIRE_SIGNAL, sizeof(ucp_wire_signal_t), UCP_BODY_ZCOPY);
    } else if (ucp_rma_is_put(request)) {
        rma->last_put_message = rma->by_message.issued;
        ucp_channel_prepare(request, UCP_WIRE_PUT, sizeof(ucp_wire_access_t), UCP_BODY_ZCOPY);
    } else if (ucp_rma_is_get(request)) {
        if (!op->is_unsettled &&
            ucp_rma_get_is_zcopy(request->ep, UCP_LANE_ORDERED, request->data.length)) {
            ucp_rma_note_unsettled(request); /* the answer to a flush could pass its DONE */
        }
        ucp_channel_prepare(request, UCP_WIRE_GET, sizeof(ucp_wire_access_t), UCP_BODY_NONE);
    } else {
        ucp_channel_prepare(request, UCP_WIRE_ATOMIC, sizeof(ucp_wire_atomic_t), UCP_BODY_NONE);
    }

    /* A get or a fetch awaits a reply. Messages are served in order, so the reply confirms all
     * earlier ones too. */
    if (!ucp_rma_is_put(request) && request->data.length > 0) {
        op->confirms = true;
        op->covers.by_message = rma->by_message.issued;
        op->covers.by_device = rma->by_device.confirmed;
        status = ucp_request_await(request, UCS_BIT(UCP_WIRE_DATA) | UCS_BIT(UCP_WIRE_DONE));
        request->out.head.access.request = request->id;
    }
    return status ?: ucp_request_run(request, ucp_channel_send);
}

static void ucp_rma_write_part(ucp_request_t *part, const ucp_request_t *whole, size_t offset)
{
    bool is_put = ucp_rma_is_put(whole);

    part->out.head.access =
        (ucp_wire_access_t){ucp_rma_op(whole)->rkey->region, whole->transfer.address + offset,
                            part->data.length, part->id};
    ucp_channel_prepare(part, is_put ? UCP_WIRE_PUT : UCP_WIRE_GET, sizeof(ucp_wire_access_t),
                        is_put ? UCP_BODY_ZCOPY : UCP_BODY_NONE);
}

ucs_status_t ucp_rma_parts_step(ucp_request_t *request)
{
    return ucp_transfer_send_parts(request, ucp_rma_write_part);
}

static ucs_status_t ucp_rma_by_parts(ucp_request_t *request)
{
    ucp_rma_note_issued(request, UCP_PROTO_RMA_PARTS);
    ucp_rma_note_unsettled(request);
    return ucp_request_run(request, ucp_rma_parts_step);
}

const ucp_protocol_t ucp_rma_message = {.start = ucp_rma_by_message};
const ucp_protocol_t ucp_rma_parts = {.start = ucp_rma_by_parts};
