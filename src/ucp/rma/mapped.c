/* One-sided operations on memory that this process has mapped: loads and stores. */
#include <ucp/rma/mapped.h>

/* Device data goes chunk by chunk, so this may have to be called again. */
static ucs_status_t ucp_rma_copy_staged(ucp_request_t *request, char *place)
{
    ucp_data_t *data = &request->data;
    ucs_status_t status = UCS_OK;

    while (status == UCS_OK && ucp_data_left(data) > 0) {
        if (ucp_rma_is_get(request)) {
            status = request->refs.status
                         ?: request->refs.count > UCP_STAGE_DEPTH + 1
                            ? UCS_ERR_NO_RESOURCE
                            : ucp_request_unpack(request, place + data->offset,
                                                 ucs_min(ucp_data_left(data), UCP_STAGE_CHUNK), 0);
        } else if ((status = ucp_request_stage_out(request)) == UCS_OK) {
            ucp_data_pack(data, place + data->offset, SIZE_MAX);
        }
    }
    return status;
}

static ucs_status_t ucp_rma_copy_in_place(ucp_request_t *request)
{
    char *place = (char *)(request->transfer.address + ucp_rma_op(request)->rkey->mapped.rkey);
    ucp_data_t *data = &request->data;
    uint64_t old;

    if (ucp_data_is_staged(data) && ucp_rma_op(request)->access != UCP_RMA_ATOMIC) {
        return ucp_rma_copy_staged(request, place);
    }
    if (ucp_rma_is_put(request)) {
        return ucp_data_copy_to(data, place);
    }
    if (ucp_rma_is_get(request)) {
        return ucp_data_copy_from(data, place);
    }
    ucp_atomic_apply(&request->out.head.atomic, place, &old);
    return ucp_request_unpack(request, &old, data->length, 0);
}

void ucp_rma_refuse(ucp_request_t *request, ucs_status_t status)
{
    ucp_request_set_error(request, status);
    if (ucp_rma_is_put(request)) {
        ucp_rma_on_refusal(request->ep, status);
        ucp_ep_note_work(request->ep);
    }
}

/* Whether a region is still mapped. One of this context's own gets a reference in *mem_p. */
static bool ucp_rma_enter_region(ucp_ep_h ep, const ucp_rkey_t *rkey, ucp_mem_h *mem_p)
{
    return rkey == NULL || ucp_rkey_is_live(rkey) ||
           (rkey->mapped.handle == NULL &&
            ucp_mem_ref(ep->worker->context, rkey->region, rkey->address, rkey->length,
                        UCT_MD_MEM_ACCESS_LOCAL_READ, mem_p) == UCS_OK);
}

static ucs_status_t ucp_rma_in_place(ucp_request_t *request)
{
    const ucpx_signal_t *signal = &ucp_rma_op(request)->signal;
    const ucp_rkey_t *rkey = ucp_rma_op(request)->rkey;
    ucp_mem_h data_mem = NULL, signal_mem = NULL;
    ucs_status_t status = UCS_OK;

    bool is_mapped = ucp_rma_enter_region(request->ep, rkey, &data_mem) &&
                     ucp_rma_enter_region(request->ep, signal->rkey, &signal_mem);
    if (is_mapped && rkey != NULL) {
        status = ucp_rma_copy_in_place(request);
        is_mapped = data_mem != NULL || ucp_rma_is_put(request) || ucp_rkey_is_still_live(rkey);
    }
    if (is_mapped && status == UCS_OK && signal->rkey != NULL) {
        ucp_signal_update((uint64_t *)(signal->remote_addr + signal->rkey->mapped.rkey), signal);
    }
    ucp_mem_unref(data_mem);
    ucp_mem_unref(signal_mem);
    if (!is_mapped) {
        ucp_rma_refuse(request, UCS_ERR_INVALID_ADDR);
    }
    return is_mapped ? status : UCS_OK;
}

static ucs_status_t ucp_rma_mapped_start(ucp_request_t *request)
{
    ucp_rma_count(request, UCP_PROTO_RMA_MAPPED);
    if (ucp_data_is_staged(&request->data)) {
        ucp_rma_note_unsettled(request);
    }
    return ucp_request_run(request, ucp_rma_in_place);
}

const ucp_protocol_t ucp_rma_mapped = {.start = ucp_rma_mapped_start};
