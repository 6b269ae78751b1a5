/* Descriptors of messages that are kept; see desc.h. */
#include <ucp/proto/rndv.h>

#include <stdlib.h>

ucp_recv_desc_t *ucp_desc_alloc(ucp_ep_h ep, size_t size, size_t alignment)
{
    ucp_budget_t *budget = ucp_budget(ep->worker);
    size_t slack = alignment > _Alignof(ucp_recv_desc_t) ? alignment : 0;
    size_t total = sizeof(ucp_recv_desc_t) + slack + size;
    bool is_small = total <= UCP_SMALL_DESC_SIZE && budget->kept < UCP_SMALL_DESCS_UP_TO;

    char *start = size > PTRDIFF_MAX / 2 ? NULL
                  : is_small             ? ucs_pool_get(&budget->small_descs)
                                         : malloc(total);
    if (start == NULL) {
        ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory to keep a message of %zu bytes", size);
        return NULL;
    }

    size_t padding = slack > 0 ? -((uintptr_t)start + sizeof(ucp_recv_desc_t)) % alignment : 0;
    ucp_recv_desc_t *desc = (ucp_recv_desc_t *)(start + padding);
    desc->ep = ep;
    desc->length = size;
    desc->flags = is_small ? UCP_DESC_POOLED : 0;
    desc->padding = padding;
    ep->refs++;
    return desc;
}

void ucp_desc_unref_ep(ucp_recv_desc_t *desc)
{
    if (desc->ep != NULL) {
        ucp_ep_drop_count(desc->ep, &desc->ep->refs);
        desc->ep = NULL;
    }
}

void ucp_desc_free(ucp_worker_h worker, ucp_recv_desc_t *desc)
{
    void *start = (char *)desc - desc->padding;

    ucp_desc_unref_ep(desc);
    if (desc->flags & UCP_DESC_BUDGETED) {
        ucp_budget_release(worker, desc);
    }
    if (desc->flags & UCP_DESC_POOLED) {
        ucs_pool_put(&ucp_budget(worker)->small_descs, start);
    } else {
        free(start);
    }
}

void ucp_desc_fill(ucp_recv_desc_t *desc, const ucp_wire_rts_t *rts, ucp_payload_t payload,
                   ucp_send_nbx_callback_t done)
{
    ucp_request_t *request = ucp_request_get_internal(desc->ep, done, desc);
    if (request == NULL) {
        done(NULL, UCS_ERR_NO_MEMORY, desc);
        return;
    }

    ucp_data_init_bytes(&request->data, desc->data, desc->length);
    if (rts != NULL) {
        ucp_rndv_receive(desc->ep, request, rts, payload.bytes);
    } else {
        ucp_channel_receive(desc->ep, request, desc->length, payload);
    }
    ucp_request_unref(request, UCS_OK);
}
