#include <ucp/core/bulk.h>

#include <ucp/core/lane.h>
#include <ucp/core/send.h>
#include <ucp/rma/mem.h>

static uct_md_h ucp_bulk_md(const ucp_ep_t *ep, ucp_lane_t lane)
{
    return ucp_ep_iface(ep, lane)->md;
}

ucp_lanes_t ucp_bulk_choose(const ucp_request_t *request, ucp_lanes_t usable, bool is_rndv)
{
    const ucp_route_t *route = request->ep->route;

    usable = ucp_lanes_alive(request->ep, usable & route->key.rails);
    if (!ucp_data_is_contiguous(&request->data) || request->data.length == 0) {
        return 0;
    }
    return usable & (usable - 1)
               ? ucp_model_choose_rails(&route->model, usable, is_rndv, request->data.length)
               : usable;
}

bool ucp_bulk_handle(ucp_ep_h ep, ucp_lane_t lane, void *buffer, size_t length, unsigned access,
                     const ucp_mem_t *given, uct_mem_h *memh_p, bool *is_own_p)
{
    ucp_context_h context = ep->worker->context;
    uct_md_h md = ucp_bulk_md(ep, lane);

    *memh_p = UCT_MEM_HANDLE_NULL;
    if (given != NULL && given->context == context && !(access & ~given->access) &&
        ucp_range_holds(given->address, given->length, (uintptr_t)buffer, length)) {
        *memh_p = given->handles[context->resources[ep->route->key.lanes[lane].resource].md];
    }
    bool needs_own = *memh_p == UCT_MEM_HANDLE_NULL && (md->attr.cap.flags & UCT_MD_FLAG_NEED_MEMH);
    access |= UCT_MD_MEM_FLAG_HIDE_ERRORS | UCT_MD_MEM_FLAG_TRANSIENT;
    *is_own_p = needs_own && uct_md_mem_reg(md, buffer, length, access, memh_p) == UCS_OK;
    return *is_own_p == needs_own;
}

bool ucp_bulk_register(ucp_request_t *request, unsigned access)
{
    ucp_bulk_release(request);
    request->bulk.registered = 0;
    ucp_for_each_lane (lane, request->bulk.lanes) {
        bool is_own;
        if (!ucp_bulk_handle(request->ep, lane, request->data.buffer, request->data.length, access,
                             request->memh, &request->bulk.memhs[lane], &is_own)) {
            request->bulk.lanes &= ~UCS_BIT(lane);
        } else if (is_own) {
            request->bulk.registered |= UCS_BIT(lane);
            request->flags |= UCP_REQUEST_REGISTERED;
        }
    }
    return request->bulk.lanes != 0;
}

void ucp_bulk_release(ucp_request_t *request)
{
    ucp_for_each_lane (lane,
                       request->flags & UCP_REQUEST_REGISTERED ? request->bulk.registered : 0) {
        uct_md_mem_dereg(ucp_bulk_md(request->ep, lane), request->bulk.memhs[lane]);
    }
    request->flags &= ~UCP_REQUEST_REGISTERED;
}

void ucp_bulk_describe(const ucp_request_t *request, ucp_rndv_scheme_t scheme,
                       ucp_wire_buffer_t *buffer)
{
    *buffer = (ucp_wire_buffer_t){.address = (uintptr_t)request->data.buffer, .scheme = scheme};
    ucp_for_each_lane (lane, request->bulk.lanes) {
        if (request->bulk.memhs[lane] != UCT_MEM_HANDLE_NULL) {
            uct_md_mkey_pack(ucp_bulk_md(request->ep, lane), request->bulk.memhs[lane],
                             &buffer->keys[buffer->rail_count]);
        }
        buffer->resources[buffer->rail_count++] = request->ep->route->key.lanes[lane].resource;
    }
}

/* The two sides choose their rails apart, and may differ. */
ucp_lanes_t ucp_bulk_target(ucp_request_t *request, const ucp_wire_buffer_t *buffer)
{
    const ucp_route_key_t *key = &request->ep->route->key;
    ucp_lanes_t reached = 0;

    ucp_for_each_lane (lane, key->bulk != UCP_NO_LANE ? key->rails : 0) {
        const uint8_t *found = memchr(buffer->resources, key->lanes[lane].peer_resource,
                                      ucs_min(buffer->rail_count, (uint8_t)UCP_MAX_RAILS));
        uct_rkey_bundle_t bundle;
        if (found != NULL &&
            uct_rkey_unpack(ucp_bulk_md(request->ep, lane)->component,
                            &buffer->keys[found - buffer->resources], &bundle) == UCS_OK) {
            request->bulk.keys[lane] = bundle.rkey;
            reached |= UCS_BIT(lane);
        }
    }
    request->bulk.address = buffer->address;
    return reached;
}

static ucs_status_t ucp_bulk_move_on(ucp_request_t *request, ucp_lane_t lane, bool is_put,
                                     size_t end, uct_completion_t *comp)
{
    const ucp_lane_model_t *model = &request->ep->route->model.lanes[lane];
    size_t max = is_put ? model->put.max_zcopy : model->get.max_zcopy;
    ucp_data_t *data = &request->data;

    while (data->offset < end) {
        uct_ep_h uct_ep = ucp_lane_get(request->ep, lane);
        if (uct_ep == NULL) {
            return ucp_lane_error(request->ep, lane);
        }

        uct_iov_t iov = {.buffer = ucp_data_here(data),
                         .length = ucs_min(end - data->offset, max),
                         .memh = request->bulk.memhs[lane],
                         .count = 1};
        uct_iface_ops_t *ops = &uct_ep->iface->ops;
        ucs_status_t status = (is_put ? ops->ep_put_zcopy : ops->ep_get_zcopy)(
            uct_ep, &iov, 1, request->bulk.address + data->offset, request->bulk.keys[lane], comp);
        if (status < 0) {
            /* A lane that the system forbids, as ptrace rules may do to cma, stays forbidden. */
            request->ep->lost_lanes |= status == UCS_ERR_IO_ERROR ? UCS_BIT(lane) : 0;
            return status;
        }
        comp->count += status == UCS_INPROGRESS;
        data->offset += iov.length;
    }
    return UCS_OK;
}

static size_t ucp_bulk_share_end(const ucp_request_t *request, ucp_lane_t lane)
{
    return ucp_model_share_end(&request->ep->route->model, request->bulk.lanes, lane,
                               request->data.length);
}

ucs_status_t ucp_bulk_move(ucp_request_t *request, bool is_put, size_t end, uct_completion_t *comp)
{
    ucp_for_each_lane (lane, request->bulk.lanes) {
        ucs_status_t status = ucp_bulk_move_on(
            request, lane, is_put, ucs_min(end, ucp_bulk_share_end(request, lane)), comp);
        if (status != UCS_OK) {
            return status;
        }
    }
    return UCS_OK;
}

ucs_status_t ucp_bulk_flush(ucp_request_t *request, ucp_lanes_t lanes, uct_completion_t *comp)
{
    ucp_for_each_lane (lane, lanes) {
        uct_ep_h uct_ep = request->ep->lanes[lane];
        ucs_status_t status =
            uct_ep != NULL ? uct_ep_flush(uct_ep, UCT_FLUSH_FLAG_REMOTE, comp) : UCS_OK;
        if (status < 0) {
            return status;
        }
        comp->count += status == UCS_INPROGRESS;
    }
    return UCS_OK;
}

static void ucp_bulk_on_transferred(uct_completion_t *transfer)
{
    ucp_request_t *request = ucs_container_of(transfer, ucp_request_t, bulk.transfer);

    ucp_ep_post(request->ep, &request->ep->replies, request, request->bulk.sequel);
    ucp_request_drop(request, UCS_OK);
}

/* The step's own count keeps the completion from firing while it posts. */
void ucp_bulk_begin(ucp_request_t *request, ucp_step_t sequel)
{
    request->bulk.transfer = (uct_completion_t){ucp_bulk_on_transferred, 1, UCS_OK};
    request->bulk.sequel = sequel;
}

ucs_status_t ucp_bulk_end(ucp_request_t *request, ucs_status_t status)
{
    if (status == UCS_ERR_NO_RESOURCE) {
        return status;
    }
    uct_completion_update_status(&request->bulk.transfer, status);
    return --request->bulk.transfer.count > 0 ? ucp_request_hold_if_posted(request, UCS_INPROGRESS)
                                              : ucp_request_go_on(request, request->bulk.sequel);
}

ucs_status_t ucp_bulk_send_parts(ucp_request_t *request, ucp_part_writer_t write)
{
    ucp_ep_h ep = request->ep;
    size_t start = 0;

    if (ucp_lanes_connect(ep, &request->bulk.lanes, true) != UCS_OK) {
        return UCS_ERR_NO_RESOURCE;
    }
    request->bulk.lanes = request->bulk.lanes ?: UCS_BIT(UCP_LANE_ORDERED);

    /* The parts wait behind this request, so none of them runs inside its step. */
    ucp_request_t *last = request;
    ucp_for_each_lane (lane, request->bulk.lanes) {
        size_t end = ucp_bulk_share_end(request, lane);
        ucp_request_t *part = end > start ? ucp_request_get_child(request) : NULL;
        if (part != NULL) {
            ucp_ep_post_behind(last, part, ucp_message_step);
            ucp_data_init_bytes(&part->data, (char *)request->data.buffer + start, end - start);
            ucp_request_await(part, UCS_BIT(UCP_WIRE_DATA) | UCS_BIT(UCP_WIRE_DONE));
            write(part, request, start);
            part->expects &= part->out.with_data ? UCS_BIT(UCP_WIRE_DONE) : UINT32_MAX;
            part->out.lane = lane;
            last = part;
        } else if (end > start) {
            ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory for a request");
        }
        start = end;
    }
    return UCS_OK;
}
