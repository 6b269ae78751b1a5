/* The public calls that create, query and destroy a worker. */
#include <ucp/front/front.h>

#include <ucp/am/am.h>
#include <ucp/channel/channel.h>

#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>
#include <ucs/time/time.h>

#include <stdlib.h>
#include <unistd.h>

/* Enough for ucp_request_query(). */
#define UCP_MAX_DEBUG_STRING 128

static void ucp_worker_init_request(void *request, void *context)
{
    ((ucp_context_h)context)->params.request_init((ucp_request_t *)request + 1);
}

static void ucp_worker_cleanup_request(void *request, void *context)
{
    ((ucp_context_h)context)->params.request_cleanup((ucp_request_t *)request + 1);
}

/* The features' structs lie behind the worker's interfaces, in the same allocation. */
static ucp_worker_h ucp_worker_alloc(ucp_context_h context)
{
    size_t offsets[UCP_SLOT_COUNT + 1] = {sizeof(ucp_worker_t) +
                                          context->resource_count * sizeof(ucp_iface_t)};

    for (ucp_slot_t slot = 0; slot < UCP_SLOT_COUNT; slot++) {
        offsets[slot + 1] =
            offsets[slot] + ucs_align_up(ucp_features[slot]->worker_size, sizeof(void *));
    }
    ucp_worker_h worker = calloc(1, offsets[UCP_SLOT_COUNT]);
    for (ucp_slot_t slot = 0; worker != NULL && slot < UCP_SLOT_COUNT; slot++) {
        worker->states[slot] = UCS_PTR_BYTE_OFFSET(worker, offsets[slot]);
    }
    return worker;
}

static void ucp_worker_init_features(ucp_worker_h worker)
{
    worker->features = ucp_features;
    worker->protocols = ucp_protocols;
    ucp_for_each_feature (feature, worker) {
        for (const ucp_message_kind_t *kind = (*feature)->messages; kind->handle != NULL; kind++) {
            worker->messages[kind->id] = kind;
        }
        if ((*feature)->worker_init != NULL) {
            (*feature)->worker_init(worker);
        }
    }
}

/* Does all that cannot fail. After this, ucp_worker_destroy() can clean up at any point. */
static void ucp_worker_init(ucp_worker_h worker, ucp_context_h context,
                            const ucp_worker_params_t *params)
{
    worker->context = context;
    worker->fence_epoch = 1;
    worker->id = ucs_sys_random64();
    worker->client_id = UCP_PARAM(params, UCP_WORKER_PARAM_FIELD_CLIENT_ID, client_id, 0);
    worker->thread_mode =
        UCP_PARAM(params, UCP_WORKER_PARAM_FIELD_THREAD_MODE, thread_mode, UCS_THREAD_MODE_SINGLE);
    worker->is_shared = worker->thread_mode == UCS_THREAD_MODE_MULTI;
    worker->checks_calls = worker->is_shared || context->memory_types != 0;
    worker->lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    worker->sockets.fd = worker->epoll_fd = worker->signal_fd = worker->user_epoll_fd = -1;
    if (params->field_mask & UCP_WORKER_PARAM_FIELD_NAME) {
        ucp_name_entity(worker->name, params->name, worker);
    } else {
        snprintf(worker->name, sizeof(worker->name), "%.20s:%d", ucs_sys_host_name(), getpid());
    }

    ucs_list_head_init(&worker->busy_eps);
    ucs_list_head_init(&worker->deferred);
    ucs_list_head_init(&worker->device_atomics);
    ucp_copier_init(&worker->copier, UCP_WORKER_PINNED_SIZE);
    worker->device_progress_id = UCS_CALLBACKQ_ID_NULL;
    ucs_list_head_init(&worker->eps);
    ucs_list_head_init(&worker->retired_eps);
    ucp_worker_init_features(worker);
    ucs_fork_add_hook(&worker->fork_hook, ucp_inherit_on_fork);
    ucs_pool_init(&worker->requests, sizeof(ucp_request_t) + context->params.request_size,
                  context->params.request_init != NULL ? ucp_worker_init_request : NULL, context);
}

static ucs_status_t ucp_worker_open_iface(ucp_worker_h worker, unsigned index)
{
    const ucp_resource_t *resource = &worker->context->resources[index];
    uct_iface_params_t params = {
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE |
                      UCT_IFACE_PARAM_FIELD_ERR_HANDLER | UCT_IFACE_PARAM_FIELD_KEEPALIVE_INTERVAL,
        .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
        .mode.device = {resource->desc.tl_name, resource->desc.dev_name},
        .err_handler = ucp_channel_on_lane_failure,
        .keepalive_interval = ucs_time_from_sec(worker->context->settings.keepalive_interval)};
    uct_receiver_t receiver = {.place_body = ucp_channel_place_body,
                               .leave_place = ucp_channel_leave_place,
                               .arg = worker};
    ucp_iface_t *iface = &worker->ifaces[index];

    snprintf(iface->name, sizeof(iface->name), "%s/%s", resource->desc.tl_name,
             resource->desc.dev_name);
    iface->md = worker->context->mds[resource->md];
    iface->md_info = &worker->context->md_infos[resource->md];
    ucs_status_t status =
        uct_iface_open(iface->md, worker->uct, &params, resource->config, &iface->handle);
    if (status != UCS_OK) {
        iface->handle = NULL;
        return status;
    }

    uct_ext_iface_query(iface->handle, &iface->info);
    for (unsigned id = 0; id < UCT_AM_ID_MAX; id++) {
        const ucp_message_kind_t *kind = worker->messages[id];
        receiver.handlers[id] = kind != NULL && kind->direct != NULL ? kind->direct : ucp_dispatch;
    }
    uct_ext_iface_set_receiver(iface->handle, &receiver);

    /* A loopback device needs no progress until this worker has opened a lane on it. */
    return (iface->info.attr.cap.flags & UCT_IFACE_FLAG_AM_BCOPY) &&
                   resource->desc.dev_type != UCT_DEVICE_TYPE_SELF
               ? uct_ext_iface_enable_progress(iface->handle)
               : UCS_OK;
}

static ucs_status_t ucp_worker_open(ucp_worker_h worker, const ucp_worker_params_t *params)
{
    unsigned count = worker->context->resource_count;
    size_t smallest = UINT16_MAX, largest = UCP_MIN_COPY;

    if (worker->thread_mode >= UCS_THREAD_MODE_LAST) {
        ucs_error("%d is not a thread mode", worker->thread_mode);
        return UCS_ERR_INVALID_PARAM;
    }

    /* The worker's lock serialises the transports, so none of them needs its own. */
    ucs_status_t status = uct_worker_create(
        NULL, worker->is_shared ? UCS_THREAD_MODE_SERIALIZED : worker->thread_mode, &worker->uct);
    for (unsigned i = 0; i < count && status == UCS_OK; i++) {
        status = ucp_worker_open_iface(worker, i);
        size_t max_copy = status == UCS_OK ? worker->ifaces[i].info.attr.cap.am.max_bcopy : 0;
        if (max_copy >= UCP_MIN_COPY) {
            smallest = ucs_min(smallest, max_copy);
            largest = ucs_max(largest, max_copy);
        }
    }
    size_t alignment = UCP_PARAM(params, UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, am_alignment, 1);
    ucs_identity_t self;
    status = status ?: ucp_am_configure(worker, ucs_max(alignment, 1UL), smallest);
    status = status ?: ucp_channel_reserve(worker, largest);
    status = status ?: ucs_sys_identify(&self);
    if (status != UCS_OK) {
        return status;
    }

    worker->address.head = ucp_address_pack(worker, self.host);
    if (worker->address.head == NULL) {
        return ucs_no_memory("a worker");
    }

    const char *fault = ucp_address_unpack(worker->address.head, SIZE_MAX, &worker->address);
    if (fault != NULL) {
        ucs_error("this worker's own address %s: check the bandwidths that are set", fault);
        return UCS_ERR_INVALID_PARAM;
    }
    return ucp_device_open(worker) ?: ucp_wakeup_init(worker, params);
}

ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t *params,
                               ucp_worker_h *worker_p)
{
    ucp_worker_h worker = ucp_worker_alloc(context);
    if (worker == NULL) {
        return ucs_no_memory("a worker");
    }

    ucp_worker_init(worker, context, params);
    ucs_status_t status = ucp_worker_open(worker, params);
    if (status != UCS_OK) {
        ucp_worker_destroy(worker);
        return status;
    }
    *worker_p = worker;
    return UCS_OK;
}

void ucp_worker_destroy(ucp_worker_h worker)
{
    ucp_context_h context = worker->context;

    ucs_fork_remove_hook(&worker->fork_hook);
    worker->in_progress = worker->is_dying = true;
    for (unsigned i = 0; i < context->resource_count && worker->ifaces[i].handle != NULL; i++) {
        uct_ext_iface_begin_close(worker->ifaces[i].handle);
    }
    ucp_ep_retire_all(worker);
    ucp_device_close(worker); /* first, since the GPU may still have a wake-up to write */
    ucp_wakeup_cleanup(worker);
    for (int slot = UCP_SLOT_COUNT - 1; slot >= 0; slot--) {
        if (ucp_features[slot]->worker_cleanup != NULL) {
            ucp_features[slot]->worker_cleanup(worker);
        }
    }
    ucp_ep_free_all(worker);
    for (unsigned i = 0; i < context->resource_count && worker->ifaces[i].handle != NULL; i++) {
        uct_iface_close(worker->ifaces[i].handle);
    }
    if (worker->uct != NULL) {
        uct_worker_destroy(worker->uct);
    }

    ucp_lane_configs_free(worker);
    ucs_idtable_cleanup(&worker->awaiting);
    ucs_pool_cleanup(&worker->requests,
                     context->params.request_cleanup != NULL ? ucp_worker_cleanup_request : NULL);
    pthread_mutex_destroy(&worker->lock);
    free((void *)worker->address.head);
    free(worker);
}

ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr)
{
    UCP_SET_ATTR(attr, UCP_WORKER_ATTR_FIELD_THREAD_MODE, thread_mode, worker->thread_mode);
    UCP_SET_ATTR(attr, UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER, max_am_header,
                 ucp_am_max_header(worker));
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_NAME) {
        ucp_name_entity(attr->name, worker->name, worker);
    }
    UCP_SET_ATTR(attr, UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING, max_debug_string,
                 UCP_MAX_DEBUG_STRING);
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_ADDRESS) {
        uint32_t flags = UCP_PARAM(attr, UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS, address_flags, 0);
        ucp_address_head_t *address =
            ucp_address_copy(worker, flags & UCP_WORKER_ADDRESS_FLAG_NET_ONLY);
        if (address == NULL) {
            return ucs_no_memory("a worker address");
        }
        attr->address = (ucp_address_t *)address;
        attr->address_length = address->seal.length;
    }
    return UCS_OK;
}
