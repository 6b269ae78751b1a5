/* Rendezvous by get: the receiver reads the sender's buffer, and then sends DONE. */
#include <ucp/proto/rndv.h>

static ucs_status_t ucp_rndv_get_step(ucp_request_t *request)
{
    return ucp_transfer_end(
        request, ucp_transfer_move(request, false, request->data.length, &request->transfer.comp));
}

static void ucp_rndv_get_on_rts(ucp_request_t *request)
{
    if (ucp_transfer_register(request, UCT_MD_MEM_ACCESS_LOCAL_WRITE)) {
        ucp_send(request)->proto = UCP_PROTO_RNDV_GET;
        ucp_transfer_begin(request, ucp_rndv_sequel_step);
        if (request->data.memory_type != UCS_MEMORY_TYPE_HOST) {
            ucp_transfer_end_with_read(request, false);
        }
        ucp_rndv_post(request, ucp_rndv_get_step);
    } else {
        ucp_rndv_post(request, ucp_rndv_ask_for_data_step);
    }
}

const ucp_protocol_t ucp_rndv_get = {ucp_rndv_start, ucp_rndv_get_on_rts, NULL};
