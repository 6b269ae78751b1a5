/* Puts and gets between device buffers on one host, which the initiator's GPU copies. */
#include <ucp/rma/rma.h>

bool ucp_rma_can_copy_by_gpu(const ucp_request_t *request)
{
    const ucp_rkey_t *rkey = ucp_rma_op(request)->rkey;
    const ucp_data_t *data = &request->data;

    return ucp_data_is_staged(data) && rkey->by_gpu.grant != 0 &&
           uct_ext_accel(rkey->memory_type) == uct_ext_accel(data->memory_type);
}

/* If the key has been revoked, the message makes the target refuse the operation. */
static ucs_status_t ucp_rma_gpu_start(ucp_request_t *request)
{
    ucs_status_t status = ucp_request_copy_direct(
        request, &ucp_rma_op(request)->rkey->by_gpu,
        ucp_rma_is_put(request) ? UCP_COPY_OUT : UCP_COPY_IN, &request->refs);

    if (status == UCS_ERR_UNREACHABLE) {
        return ucp_rma_by_message(request);
    }
    ucp_rma_note_issued(request, UCP_PROTO_RMA_GPU);
    ucp_rma_note_unsettled(request);
    return status;
}

const ucp_protocol_t ucp_rma_by_gpu = {.start = ucp_rma_gpu_start};
