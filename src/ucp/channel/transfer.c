#include <ucp/channel/transfer.h>

ucp_lanes_t ucp_transfer_nearest(const ucp_ep_t *ep, ucp_lanes_t lanes, ucs_memory_type_t type,
                                 ucs_sys_device_t gpu)
{
    const ucp_lane_config_t *config = ep->config;
    ucp_lanes_t nearest = 0;
    double least = 0;

    ucp_for_each_lane (lane, lanes) {
        if (config->model.lanes[lane].memory_types & UCS_BIT(type)) {
            double latency = ucp_resource_latency_to(
                &ep->worker->context->resources[config->key.lanes[lane].resource], gpu);
            if (nearest == 0 || latency < least) {
                nearest = 0;
                least = latency;
            }
            nearest |= latency == least ? UCS_BIT(lane) : 0;
        }
    }
    return nearest;
}

ucp_lanes_t ucp_transfer_choose(const ucp_request_t *request, ucp_lanes_t usable, bool is_rndv)
{
    const ucp_lane_config_t *config = request->ep->config;

    usable = ucp_lanes_alive(request->ep, usable & config->key.rails);
    if (!ucp_data_is_contiguous(&request->data) || request->data.length == 0) {
        return 0;
    }
    if (!ucp_data_is_plain(&request->data)) {
        usable = ucp_transfer_nearest(request->ep, usable, request->data.memory_type,
                                      request->data.device);
    }
    return usable & (usable - 1)
               ? ucp_model_choose_rails(&config->model, usable, is_rndv, request->data.length)
               : usable;
}

bool ucp_transfer_handle(ucp_ep_h ep, ucp_lane_t lane, ucs_memory_type_t type, void *buffer,
                         size_t length, unsigned access, const ucp_mem_t *given, uct_mem_h *memh_p,
                         bool *is_own_p)
{
    ucp_context_h context = ep->worker->context;
    const ucp_iface_t *iface = ucp_ep_iface(ep, lane);

    *memh_p = UCT_MEM_HANDLE_NULL;
    if (given != NULL && given->context == context && !(access & ~given->access) &&
        ucp_range_contains(given->address, given->length, (uintptr_t)buffer, length)) {
        *memh_p = given->handles[context->resources[ep->config->key.lanes[lane].resource].md];
    }
    bool needs_own =
        *memh_p == UCT_MEM_HANDLE_NULL && (iface->md_info->attr.cap.flags & UCT_MD_FLAG_NEED_MEMH);
    access |= UCT_MD_MEM_FLAG_HIDE_ERRORS | UCT_MD_MEM_FLAG_TRANSIENT;
    *is_own_p =
        needs_own && uct_ext_md_register(iface->md, type, buffer, length, access, memh_p) == UCS_OK;
    return *is_own_p == needs_own;
}

bool ucp_transfer_register(ucp_request_t *request, unsigned access)
{
    ucp_transfer_release(request);
    ucp_for_each_lane (lane, request->transfer.lanes) {
        bool is_own;
        if (!ucp_transfer_handle(request->ep, lane, request->data.memory_type, request->data.buffer,
                                 request->data.length, access, request->memh,
                                 &request->transfer.memhs[lane], &is_own)) {
            request->transfer.lanes &= ~UCS_BIT(lane);
        } else if (is_own) {
            request->transfer.registered |= UCS_BIT(lane);
        }
    }
    return request->transfer.lanes != 0;
}

void ucp_transfer_release(ucp_request_t *request)
{
    ucp_for_each_lane (lane, request->transfer.registered) {
        uct_md_mem_dereg(ucp_ep_iface(request->ep, lane)->md, request->transfer.memhs[lane]);
    }
    request->transfer.registered = 0;
}

static size_t ucp_transfer_rkey_length(const ucp_request_t *request, ucp_lane_t lane)
{
    return request->transfer.memhs[lane] != UCT_MEM_HANDLE_NULL
               ? ucp_ep_iface(request->ep, lane)->md_info->attr.rkey_packed_size
               : 0;
}

size_t ucp_transfer_rkeys_length(const ucp_request_t *request)
{
    size_t length = 0;

    ucp_for_each_lane (lane, request->transfer.lanes) {
        length += sizeof(ucp_wire_rail_key_t) + ucp_transfer_rkey_length(request, lane);
    }
    return length;
}

void ucp_transfer_pack_rkeys(const ucp_request_t *request, char *dest)
{
    if (request->transfer.lanes == 0) {
        memcpy(dest, request->transfer.keys, request->out.rkeys_length); /* a GPU's key */
    }
    const ucp_lane_config_t *config = request->ep->config;

    ucp_for_each_lane (lane, request->transfer.lanes) {
        ucp_wire_rail_key_t key = {config->key.lanes[lane].resource,
                                   ucp_transfer_rkey_length(request, lane)};
        dest = mempcpy(dest, &key, sizeof(key));
        if (key.length > 0) {
            uct_md_mkey_pack(config->ifaces[lane]->md, request->transfer.memhs[lane], dest);
        }
        dest += key.length;
    }
}

static bool ucp_transfer_unpack_rkey(ucp_request_t *request, ucp_lane_t lane, const char *bytes,
                                     size_t length)
{
    const uct_md_info_t *md = ucp_ep_iface(request->ep, lane)->md_info;
    uct_rkey_bundle_t bundle;

    if (length != md->attr.rkey_packed_size ||
        uct_rkey_unpack(md->component, bytes, &bundle) != UCS_OK) {
        return false;
    }
    request->transfer.keys[lane] = bundle.rkey;
    return true;
}

/* Each side chooses its own rails, so the peer's rkeys may not match all of ours. */
ucp_lanes_t ucp_transfer_set_target(ucp_request_t *request, const ucp_wire_buffer_t *buffer,
                                    const char *rkeys)
{
    const ucp_lane_config_key_t *config = &request->ep->config->key;
    ucp_lanes_t reached = 0;
    ucp_wire_rail_key_t key;

    for (size_t at = 0; at + sizeof(key) <= buffer->rkeys_length; at += key.length) {
        memcpy(&key, rkeys + at, sizeof(key));
        at += sizeof(key);
        ucp_for_each_lane (lane, config->bulk != UCP_NO_LANE ? config->rails : 0) {
            if (config->lanes[lane].peer_resource == key.resource &&
                at + key.length <= buffer->rkeys_length &&
                ucp_transfer_unpack_rkey(request, lane, rkeys + at, key.length)) {
                reached |= UCS_BIT(lane);
            }
        }
    }
    request->transfer.address = buffer->address;
    return reached;
}

static ucs_status_t ucp_transfer_move_on(ucp_request_t *request, ucp_lane_t lane, bool is_put,
                                         size_t end, uct_completion_t *comp)
{
    const ucp_lane_model_t *model = &request->ep->config->model.lanes[lane];
    size_t max = is_put ? model->put.max_zcopy : model->get.max_zcopy;
    ucp_data_t *data = &request->data;

    while (data->offset < end) {
        uct_ep_h uct_ep = ucp_lane_get(request->ep, lane);
        if (uct_ep == NULL) {
            return ucp_lane_error(request->ep, lane);
        }

        uct_iov_t iov = {.buffer = ucp_data_here(data),
                         .length = ucs_min(end - data->offset, max),
                         .memh = request->transfer.memhs[lane],
                         .count = 1};
        uct_iface_ops_t *ops = &uct_ep->iface->ops;
        ucs_status_t status = (is_put ? ops->ep_put_zcopy : ops->ep_get_zcopy)(
            uct_ep, &iov, 1, request->transfer.address + data->offset, request->transfer.keys[lane],
            comp);
        if (status < 0) {
            return ucp_lane_note_error(request->ep, lane, status);
        }
        comp->count += status == UCS_INPROGRESS;
        data->offset += iov.length;
    }
    return UCS_OK;
}

static size_t ucp_transfer_stripe_end(const ucp_request_t *request, ucp_lane_t lane)
{
    return ucp_model_stripe_end(&request->ep->config->model, request->transfer.lanes, lane,
                                request->data.length);
}

ucs_status_t ucp_transfer_move(ucp_request_t *request, bool is_put, size_t end,
                               uct_completion_t *comp)
{
    ucp_for_each_lane (lane, request->transfer.lanes) {
        ucs_status_t status = ucp_transfer_move_on(
            request, lane, is_put, ucs_min(end, ucp_transfer_stripe_end(request, lane)), comp);
        if (status != UCS_OK) {
            return status;
        }
    }
    return UCS_OK;
}

ucs_status_t ucp_transfer_flush(ucp_request_t *request, ucp_lanes_t lanes, uct_completion_t *comp)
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

static void ucp_transfer_discard(void *arg, const void *data, size_t length)
{
}

/* Reads a byte of the peer's memory if there is a key, and otherwise one of the request's data. */
static ucs_status_t ucp_transfer_read(ucp_request_t *request, ucp_lane_t lane, uint64_t address,
                                      const uct_rkey_t *key)
{
    uct_completion_t *comp = &request->transfer.comp;
    uct_ep_h uct_ep = ucp_lane_get(request->ep, lane);

    if (uct_ep == NULL) {
        return ucp_lane_error(request->ep, lane);
    }
    ucs_status_t status =
        key != NULL
            ? uct_ep_get_bcopy(uct_ep, ucp_transfer_discard, NULL, 1, address, *key, comp)
            : uct_ext_ep_read_local(uct_ep, (void *)address, request->transfer.memhs[lane], comp);
    comp->count += status == UCS_INPROGRESS;
    return status < 0 ? status : UCS_OK;
}

ucs_status_t ucp_transfer_read_remote(ucp_request_t *request, ucp_lane_t lane, uint64_t address,
                                      uct_rkey_t key)
{
    return ucp_transfer_read(request, lane, address, &key);
}

static ucs_status_t ucp_transfer_read_step(ucp_request_t *request)
{
    ucp_transfer_t *transfer = &request->transfer;

    ucp_for_each_lane (lane, transfer->unread) {
        ucs_status_t status =
            transfer->reads_remote
                ? ucp_transfer_read(request, lane, transfer->address, &transfer->keys[lane])
                : ucp_transfer_read(request, lane, (uintptr_t)request->data.buffer, NULL);
        if (status != UCS_OK) {
            return ucp_transfer_end(request, status);
        }
        transfer->unread &= ~UCS_BIT(lane);
    }
    return ucp_transfer_end(request, UCS_OK);
}

/* Returns the step that follows when the count of transfer.comp has reached 0. */
static ucp_step_t ucp_transfer_advance(ucp_transfer_t *transfer)
{
    if (ucs_likely(transfer->unread == 0) || transfer->comp.status != UCS_OK) {
        return transfer->sequel;
    }
    transfer->comp.count = 1;
    return ucp_transfer_read_step;
}

ucs_status_t ucp_transfer_outcome_step(ucp_request_t *request)
{
    return request->transfer.comp.status;
}

static void ucp_transfer_on_transferred(uct_completion_t *transfer)
{
    ucp_request_t *request = ucs_container_of(transfer, ucp_request_t, transfer.comp);

    ucp_ep_post(request->ep, &request->ep->replies, request,
                ucp_transfer_advance(&request->transfer));
    ucp_request_unref(request, UCS_OK);
}

/* The count starts at 1, so that the completion cannot fire while the step is still posting. */
void ucp_transfer_begin(ucp_request_t *request, ucp_step_t sequel)
{
    request->transfer.comp = (uct_completion_t){ucp_transfer_on_transferred, 1, UCS_OK};
    request->transfer.sequel = sequel;
    request->transfer.unread = 0;
}

ucs_status_t ucp_transfer_end(ucp_request_t *request, ucs_status_t status)
{
    if (status == UCS_ERR_NO_RESOURCE) {
        return status;
    }
    uct_completion_update_status(&request->transfer.comp, status);
    return --request->transfer.comp.count > 0
               ? ucp_request_ref_if_posted(request, UCS_INPROGRESS)
               : ucp_request_run(request, ucp_transfer_advance(&request->transfer));
}

ucs_status_t ucp_transfer_send_parts(ucp_request_t *request, ucp_part_writer_t write)
{
    ucp_ep_h ep = request->ep;
    size_t start = 0;

    if (ucp_lanes_connect(ep, &request->transfer.lanes, true) != UCS_OK) {
        return UCS_ERR_NO_RESOURCE;
    }
    request->transfer.lanes = request->transfer.lanes ?: UCS_BIT(UCP_LANE_ORDERED);

    /* The parts wait behind this request, so none of them runs inside its step. */
    ucp_request_t *last = request;
    ucp_for_each_lane (lane, request->transfer.lanes) {
        size_t end = ucp_transfer_stripe_end(request, lane);
        ucp_request_t *part = end > start ? ucp_request_get_child(request) : NULL;
        if (part != NULL) {
            ucp_ep_post_behind(last, part, ucp_channel_send);
            ucp_data_init_part(&part->data, &request->data, start, end - start);
            ucp_request_await(part, UCS_BIT(UCP_WIRE_DATA) | UCS_BIT(UCP_WIRE_DONE));
            write(part, request, start);
            part->expects &= part->out.body != UCP_BODY_NONE ? UCS_BIT(UCP_WIRE_DONE) : UINT32_MAX;
            part->out.lane = lane;
            last = part;
        } else if (end > start) {
            ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory for a request");
        }
        start = end;
    }
    return UCS_OK;
}
