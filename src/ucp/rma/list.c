/* Puts of the SGL datatype. A NIC takes them as lists; otherwise each element is a put. */
#include <ucp/rma/rma.h>

#include <ucs/debug/log.h>

#include <stdlib.h>

/* A list's elements that are not empty, with their registrations. The arrays follow the struct. */
typedef struct ucp_put_list {
    ucp_lane_t lane;
    size_t count;
    size_t posted;
    size_t read; /* the elements that ucp_list_read_step() has passed */
    bool writes_to_gpu;
    void **buffers;
    size_t *lengths;
    uct_mem_h *memhs;
    uint64_t *addresses;
    uct_rkey_t *keys;
    bool *is_own;    /* whether the list must deregister that memh */
    bool *must_read; /* whether it starts a run of elements in one region of device memory */
} ucp_put_list_t;

static ucs_status_t ucp_list_check(const ucp_dt_local_sgl_t *local, size_t count,
                                   const ucp_request_param_t *param)
{
    const uint32_t fields = UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE;
    const uint64_t local_fields = UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS;
    const uint64_t remote_fields =
        UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_RKEYS;
    const ucp_dt_remote_sgl_t *remote = param->remote;

    if ((param->op_attr_mask & fields) != fields || param->remote_datatype != ucp_dt_make_sgl() ||
        local == NULL || remote == NULL || (local->field_mask & local_fields) != local_fields ||
        (remote->field_mask & remote_fields) != remote_fields ||
        ((param->op_attr_mask & UCP_OP_ATTR_FIELD_REMOTE_COUNT) && param->remote_count != count)) {
        ucs_error(
            "a put of a list needs buffers and lengths, and as many remote addresses and keys");
        return UCS_ERR_INVALID_PARAM;
    }
    if (local->field_mask & (UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES)) {
        ucs_error("a put of a list takes no counts or strides");
        return UCS_ERR_UNSUPPORTED;
    }
    for (size_t i = 0; (remote->field_mask & UCP_DT_REMOTE_SGL_FIELD_LENGTHS) && i < count; i++) {
        if (remote->lengths[i] != local->lengths[i]) {
            ucs_error("element %zu of a put has different lengths here and at the target", i);
            return UCS_ERR_INVALID_PARAM;
        }
    }
    return count > 0 && (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
               ? UCS_ERR_NO_RESOURCE
               : UCS_OK;
}

/* The parameters that one element would have as a put of its own. */
static ucp_request_param_t ucp_list_element(const ucp_dt_local_sgl_t *local, size_t index)
{
    return (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_MEMH,
        .memh = local->field_mask & UCP_DT_LOCAL_SGL_FIELD_MEMHS ? local->memhs[index] : NULL};
}

void ucp_list_free(ucp_ep_h ep, ucp_put_list_t *list)
{
    for (size_t i = 0; i < list->count; i++) {
        if (list->is_own[i]) {
            uct_md_mem_dereg(ucp_ep_iface(ep, list->lane)->md, list->memhs[i]);
        }
    }
    free(list);
}

static ucp_put_list_t *ucp_list_alloc(size_t count, ucp_lane_t lane)
{
    ucp_put_list_t *list =
        malloc(sizeof(*list) + count * (5 * sizeof(uint64_t) + 2 * sizeof(bool)));
    if (list != NULL) {
        *list = (ucp_put_list_t){.lane = lane, .buffers = (void **)(list + 1)};
        list->lengths = (size_t *)(list->buffers + count);
        list->memhs = (uct_mem_h *)(list->lengths + count);
        list->addresses = (uint64_t *)(list->memhs + count);
        list->keys = (uct_rkey_t *)(list->addresses + count);
        list->is_own = (bool *)(list->keys + count);
        list->must_read = list->is_own + count;
    }
    return list;
}

static ucs_memory_type_t ucp_list_memory_type(ucp_ep_h ep, const ucp_dt_local_sgl_t *local,
                                              size_t index, ucs_sys_device_t *device_p)
{
    return ucp_memory_detect(ep->worker->context, local->buffers[index], local->lengths[index],
                             UCS_MEMORY_TYPE_UNKNOWN, ucp_list_element(local, index).memh,
                             device_p);
}

/* Whether a NIC may put from this type to the region. On one host, a GPU copies between GPUs. */
static bool ucp_list_takes(const ucp_ep_t *ep, ucp_lane_t lane, ucs_memory_type_t type,
                           const ucp_rkey_t *rkey)
{
    const ucp_model_t *model = &ep->config->model;

    return rkey->mapper == NULL && ucp_rkey_takes_nic_puts(rkey) &&
           (type == UCS_MEMORY_TYPE_HOST ||
            ((model->lanes[lane].memory_types & UCS_BIT(type)) && model->accels[type] != NULL &&
             !((model->direct_types & UCS_BIT(type)) && rkey->by_gpu.grant != 0)));
}

/* Returns NULL unless the lane can put every element. */
static ucp_put_list_t *ucp_list_new(ucp_ep_h ep, ucp_lane_t lane, const ucp_dt_local_sgl_t *local,
                                    const ucp_dt_remote_sgl_t *remote, size_t count)
{
    ucp_put_list_t *list = ucp_list_alloc(count, lane);
    const ucp_rkey_t *previous = NULL;
    ucs_sys_device_t device;

    for (size_t i = 0; list != NULL && i < count; i++) {
        const ucp_request_param_t element = ucp_list_element(local, i);
        size_t at = list->count, length = local->lengths[i];
        if (length == 0) {
            continue;
        }
        const ucs_memory_type_t type = ucp_list_memory_type(ep, local, i, &device);
        if (length > ep->config->model.lanes[lane].put.max_zcopy ||
            !ucp_list_takes(ep, lane, type, remote->rkeys[i]) ||
            !ucp_rkey_for_lane(remote->rkeys[i], ep->config, lane, &list->keys[at]) ||
            !ucp_transfer_handle(ep, lane, type, local->buffers[i], length,
                                 UCT_MD_MEM_ACCESS_LOCAL_READ, element.memh, &list->memhs[at],
                                 &list->is_own[at])) {
            ucp_list_free(ep, list);
            return NULL;
        }
        list->buffers[at] = local->buffers[i];
        list->lengths[at] = length;
        list->addresses[at] = remote->remote_addrs[i];
        list->must_read[at] =
            remote->rkeys[i]->memory_type != UCS_MEMORY_TYPE_HOST && remote->rkeys[i] != previous;
        list->writes_to_gpu |= list->must_read[at];
        previous = remote->rkeys[i];
        list->count++;
    }
    return list;
}

static ucs_status_t ucp_list_post(ucp_request_t *request, uct_completion_t *comp)
{
    ucp_put_list_t *list = ucp_rma_op(request)->list;
    size_t most = ucp_ep_iface(request->ep, list->lane)->info.max_sgl_count;
    ucs_status_t status = UCS_OK;

    while (status == UCS_OK && list->posted < list->count) {
        size_t at = list->posted, count = ucs_min(list->count - at, most);
        uct_sgl_t sgl = {.buffers = list->buffers + at,
                         .lengths = list->lengths + at,
                         .memhs = list->memhs + at,
                         .addresses = list->addresses + at,
                         .rkeys = list->keys + at,
                         .count = count};
        status = ucp_rma_post_sgl(request, sgl, at + count == list->count, comp);
        list->posted += status == UCS_OK ? count : 0;
    }
    return status;
}

ucs_status_t ucp_list_step(ucp_request_t *request)
{
    return ucp_list_post(request, &request->refs);
}

bool ucp_list_writes_to_gpu(const ucp_put_list_t *list)
{
    return list->writes_to_gpu;
}

static ucs_status_t ucp_list_read_step(ucp_request_t *request)
{
    ucp_put_list_t *list = ucp_rma_op(request)->list;
    ucs_status_t status = UCS_OK;

    while (status == UCS_OK && list->read < list->count) {
        const size_t at = list->read;
        if (list->must_read[at]) {
            status =
                ucp_transfer_read_remote(request, list->lane, list->addresses[at], list->keys[at]);
        }
        list->read += status == UCS_OK;
    }
    return ucp_transfer_end(request, status);
}

static ucs_status_t ucp_list_written_step(ucp_request_t *request)
{
    if (request->transfer.comp.status != UCS_OK) {
        return request->transfer.comp.status;
    }
    ucp_transfer_begin(request, ucp_transfer_outcome_step);
    return ucp_request_run(request, ucp_list_read_step);
}

static ucs_status_t ucp_list_write_step(ucp_request_t *request)
{
    return ucp_transfer_end(request, ucp_list_post(request, &request->transfer.comp));
}

ucs_status_t ucp_list_to_gpu_step(ucp_request_t *request)
{
    ucp_transfer_begin(request, ucp_list_written_step);
    return ucp_request_run(request, ucp_list_write_step);
}

/* The rails nearest to the GPUs at the two ends of an element, or 0 if it has none. */
static ucp_lanes_t ucp_list_gpu_rails(ucp_ep_h ep, const ucp_dt_local_sgl_t *local,
                                      const ucp_rkey_t *rkey, size_t index)
{
    ucp_lanes_t rails = ucp_lanes_alive(ep, ep->config->key.rails);
    ucs_sys_device_t device;

    const ucs_memory_type_t type = ucp_list_memory_type(ep, local, index, &device);
    if (type != UCS_MEMORY_TYPE_HOST) {
        rails = ucp_transfer_nearest(ep, rails, type, device);
    } else if (rkey->memory_type == UCS_MEMORY_TYPE_HOST) {
        return 0;
    }
    return ucp_rkey_nearest(rkey, ep, rails);
}

/* Returns UCP_NO_LANE if the elements must go singly: with failover, so that each can be retried,
 * and while a connecting endpoint's lanes may still change. */
static ucp_lane_t ucp_list_choose_lane(const ucp_request_t *request,
                                       const ucp_dt_local_sgl_t *local,
                                       const ucp_dt_remote_sgl_t *remote)
{
    ucp_ep_h ep = request->ep;
    size_t first = 0;

    if (ep->config == NULL || ep->state == UCP_EP_CONNECTING || ucp_channel_keeps_transfers(ep)) {
        return UCP_NO_LANE;
    }
    while (local->lengths[first] == 0) {
        first++;
    }

    /* The first element's GPUs count for more than sharing a doorbell with the signal. */
    const ucp_lanes_t near = ucp_list_gpu_rails(ep, local, remote->rkeys[first], first);
    ucp_lane_t lane = ucp_signal_lane(request);
    if ((lane == UCP_NO_LANE || (near != 0 && !(near & UCS_BIT(lane)))) &&
        ep->config->key.bulk != UCP_NO_LANE) {
        const ucp_lanes_t usable = near ?: ucp_lanes_alive(ep, ep->config->key.rails);
        lane =
            ucp_lanes_first(ucp_model_choose_rails(&ep->config->model, usable, false, 0) ?: usable);
    }
    return lane != UCP_NO_LANE && ucp_ep_iface(ep, lane)->info.max_sgl_count > 0 ? lane
                                                                                 : UCP_NO_LANE;
}

/* Posts each element as a child. The request keeps only its signal, if any, which follows them. */
static void ucp_list_put_singly(ucp_request_t *request, const ucp_dt_local_sgl_t *local,
                                const ucp_dt_remote_sgl_t *remote, size_t count)
{
    for (size_t i = 0; i < count && request->refs.status == UCS_OK; i++) {
        ucp_request_t *child = local->lengths[i] > 0 ? ucp_request_get_child(request) : NULL;
        if (child != NULL) {
            const ucp_request_param_t element = ucp_list_element(local, i);
            child->memh = element.memh;
            ucp_request_set_data(child, local->buffers[i], local->lengths[i], &element, true);
            ucp_rma_set_target(child, request->ep, remote->rkeys[i], remote->remote_addrs[i],
                               local->lengths[i], UCP_RMA_PUT);
            if (ucp_kernel_try_at_once(child)) {
                ucp_request_unref(child, UCS_OK);
            } else {
                ucp_rma_post(child);
            }
        }
    }
    ucp_rma_op(request)->signal.flags = UCPX_SIGNAL_FLAG_STRONG;
}

ucs_status_ptr_t ucp_list_put(ucp_request_t *request, ucp_ep_h ep, const ucp_dt_local_sgl_t *local,
                              size_t count, const ucp_request_param_t *param,
                              const ucpx_signal_t *signal)
{
    const ucp_dt_remote_sgl_t *remote = param->remote;
    uint64_t start = UINT64_MAX, end = 0;

    /* Nothing is put unless all of it is allowed. */
    ucs_status_t status =
        count > 0 || signal == NULL ? ucp_list_check(local, count, param) : UCS_OK;
    for (size_t i = 0; i < count && status == UCS_OK; i++) {
        if (local->lengths[i] > 0) {
            status = ucp_rma_check(remote->rkeys[i], remote->remote_addrs[i], local->lengths[i],
                                   UCP_RMA_PUT);
            start = ucs_min(start, remote->remote_addrs[i]);
            end = ucs_max(end, remote->remote_addrs[i] + local->lengths[i]);
        }
    }
    ucp_request_set_error(request, status);
    ucp_rma_set_target(request, ep, NULL, 0, 0, UCP_RMA_PUT);
    if (signal != NULL) {
        ucp_signal_attach(request, signal);
    }

    if (request->refs.status == UCS_OK && end > 0) {
        ucp_lane_t lane = ucp_list_choose_lane(request, local, remote);
        ucp_rma_op(request)->list =
            lane != UCP_NO_LANE ? ucp_list_new(ep, lane, local, remote, count) : NULL;
        if (ucp_rma_op(request)->list != NULL) {
            request->out.head.access = (ucp_wire_access_t){.address = start, .length = end - start};
            request->transfer.lanes = UCS_BIT(lane);
        } else {
            ucp_list_put_singly(request, local, remote, count);
        }
    }
    return ucp_rma_submit(request, param);
}
