/*
 * Rendezvous between device buffers on one host: the RTS has a key to the sender's buffer. The
 * receiver's GPU copies from there, and the receiver then sends DONE.
 */
#include <ucp/proto/rndv.h>

bool ucp_rndv_gpu_grant(ucp_request_t *request)
{
    const ucp_data_t *data = &request->data;
    uct_accel_key_t *key = &ucp_rndv(request)->key;
    bool is_shared = !request->ep->config->key.is_loopback;

    if (data->length == 0 ||
        !uct_ext_accel(data->memory_type)->grant(data->buffer, data->length, is_shared, key)) {
        key->grant = 0;
        ucp_send(request)->proto = UCP_PROTO_RNDV_MESSAGE;
        return false;
    }
    return !is_shared || key->allocation != 0;
}

void ucp_rndv_gpu_revoke(ucp_request_t *request)
{
    uct_accel_key_t *key = &ucp_rndv(request)->key;

    if (key->grant != 0) {
        uct_ext_accel(request->data.memory_type)->revoke(key, false);
        key->grant = 0;
    }
}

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
