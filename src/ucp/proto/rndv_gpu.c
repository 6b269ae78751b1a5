/*
 * Rendezvous between device buffers on one host: the RTS has a key to the sender's buffer. The
 * receiver's GPU copies from there, and the receiver then sends DONE.
 */
#include <ucp/proto/rndv.h>

static ucs_status_t ucp_rndv_gpu_step(ucp_request_t *request)
{
    return ucp_transfer_end(request, ucp_request_copy_direct(request, &ucp_rndv(request)->key,
                                                             UCP_COPY_IN, &request->transfer.comp));
}

static void ucp_rndv_gpu_on_rts(ucp_request_t *request)
{
    const ucp_data_t *data = &request->data;
    bool may_copy = ucp_data_is_staged(data) &&
                    (request->ep->config->model.direct_types & UCS_BIT(data->memory_type));

    ucp_transfer_begin(request, ucp_rndv_sequel_step);
    ucp_rndv_post(request, may_copy ? ucp_rndv_gpu_step : ucp_rndv_ask_for_data_step);
}

const ucp_protocol_t ucp_rndv_gpu = {ucp_rndv_start, ucp_rndv_gpu_on_rts, NULL};
