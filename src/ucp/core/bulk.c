#include <ucp/core/bulk.h>

#include <ucp/rma/mem.h>
#include <ucp/wireup/wireup.h>

static unsigned ucp_bulk_md_index(const ucp_ep_t *ep)
{
    return ep->worker->context->resources[ep->route->key.lanes[UCP_LANE_BULK].resource].md;
}

static uct_md_h ucp_bulk_md(const ucp_ep_t *ep)
{
    return ucp_ep_iface(ep, UCP_LANE_BULK)->md;
}

bool ucp_bulk_register(ucp_request_t *request, unsigned access)
{
    const ucp_data_t *data = &request->data;
    ucp_ep_h ep = request->ep;

    if (!ucp_data_is_contiguous(data) || data->length == 0 || ucp_wireup_bulk_lane(ep) == NULL) {
        return false;
    }

    request->bulk.memh = UCT_MEM_HANDLE_NULL;
    if (!(ucp_bulk_md(ep)->attr.cap.flags & UCT_MD_FLAG_NEED_MEMH)) {
        return true;
    }

    const ucp_mem_t *given = request->memh;
    if (given != NULL && given->context == ep->worker->context && !(access & ~given->access) &&
        ucp_range_holds(given->address, given->length, (uintptr_t)data->buffer, data->length)) {
        request->bulk.memh = given->handles[ucp_bulk_md_index(ep)];
    }
    if (request->bulk.memh != UCT_MEM_HANDLE_NULL) {
        return true;
    }

    if (uct_md_mem_reg(ucp_bulk_md(ep), data->buffer, data->length,
                       access | UCT_MD_MEM_FLAG_HIDE_ERRORS | UCT_MD_MEM_FLAG_TRANSIENT,
                       &request->bulk.memh) != UCS_OK) {
        return false;
    }
    request->flags |= UCP_REQUEST_REGISTERED;
    return true;
}

void ucp_bulk_describe(const ucp_request_t *request, ucp_rndv_scheme_t scheme,
                       ucp_wire_buffer_t *buffer)
{
    *buffer = (ucp_wire_buffer_t){.address = (uintptr_t)request->data.buffer,
                                  .md = ucp_bulk_md_index(request->ep),
                                  .scheme = scheme};
    if (request->bulk.memh != UCT_MEM_HANDLE_NULL) {
        uct_md_mkey_pack(ucp_bulk_md(request->ep), request->bulk.memh, buffer->key);
    }
}

bool ucp_bulk_target(ucp_request_t *request, const ucp_wire_buffer_t *buffer)
{
    ucp_ep_h ep = request->ep;

    /* The two sides choose their bulk lanes apart, and may differ. */
    if (ucp_wireup_bulk_lane(ep) == NULL || (request->flags & UCP_REQUEST_HAS_KEY) ||
        buffer->md != ep->route->key.lanes[UCP_LANE_BULK].peer_md) {
        return false;
    }

    request->bulk.address = buffer->address;
    request->bulk.key.rkey = 0;
    if (ucp_bulk_md(ep)->attr.cap.flags & UCT_MD_FLAG_NEED_RKEY) {
        if (uct_rkey_unpack(ucp_bulk_md(ep)->component, buffer->key, &request->bulk.key) !=
            UCS_OK) {
            return false;
        }
        request->flags |= UCP_REQUEST_HAS_KEY;
    }
    return true;
}

ucs_status_t ucp_bulk_move(ucp_request_t *request, bool is_put, size_t end, uct_completion_t *comp)
{
    const ucp_lane_model_t *model = &request->ep->route->model.bulk;
    size_t max = is_put ? model->put.max_zcopy : model->get.max_zcopy;
    uct_ep_h lane = ucp_wireup_bulk_lane(request->ep);
    ucp_data_t *data = &request->data;

    if (lane == NULL) {
        return UCS_ERR_IO_ERROR;
    }
    while (data->offset < end) {
        uct_iov_t iov = {.buffer = ucp_data_here(data),
                         .length = ucs_min(end - data->offset, max),
                         .memh = request->bulk.memh,
                         .count = 1};
        uct_iface_ops_t *ops = &lane->iface->ops;
        ucs_status_t status = (is_put ? ops->ep_put_zcopy : ops->ep_get_zcopy)(
            lane, &iov, 1, request->bulk.address + data->offset, request->bulk.key.rkey, comp);
        if (status < 0) {
            /* A lane that the system forbids, as ptrace rules may do to cma, stays forbidden. */
            request->ep->bulk_failed |= status == UCS_ERR_IO_ERROR;
            return status;
        }
        comp->count += status == UCS_INPROGRESS;
        data->offset += iov.length;
    }
    return UCS_OK;
}

void ucp_bulk_release(ucp_request_t *request)
{
    uct_md_h md = ucp_bulk_md(request->ep);

    if (request->flags & UCP_REQUEST_REGISTERED) {
        uct_md_mem_dereg(md, request->bulk.memh);
    }
    if (request->flags & UCP_REQUEST_HAS_KEY) {
        uct_rkey_release(md->component, &request->bulk.key);
    }
    request->flags &= ~(UCP_REQUEST_REGISTERED | UCP_REQUEST_HAS_KEY);
}
