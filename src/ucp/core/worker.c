/* The life of a worker, and its progress. */
#include <ucp/core/worker.h>

#include <ucp/core/lane.h>
#include <ucp/core/receive.h>
#include <ucp/flow/flow.h>
#include <ucp/rma/rma.h>
#include <ucp/wireup/sockaddr.h>
#include <ucp/wireup/wireup.h>

#include <ucs/debug/log.h>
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

/* Everything that cannot fail. ucp_worker_destroy() can take it from here. */
static void ucp_worker_init(ucp_worker_h worker, ucp_context_h context,
                            const ucp_worker_params_t *params)
{
    worker->context = context;
    worker->fences = 1;
    worker->id = ucs_sys_random64();
    worker->client_id = UCP_PARAM(params, UCP_WORKER_PARAM_FIELD_CLIENT_ID, client_id, 0);
    worker->am_alignment =
        ucs_max(UCP_PARAM(params, UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, am_alignment, 1), 1UL);
    worker->thread_mode =
        UCP_PARAM(params, UCP_WORKER_PARAM_FIELD_THREAD_MODE, thread_mode, UCS_THREAD_MODE_SINGLE);
    worker->is_shared = worker->thread_mode == UCS_THREAD_MODE_MULTI;
    worker->lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    worker->sockets.fd = worker->epoll_fd = worker->signal_fd = worker->user_epoll_fd = -1;
    if (params->field_mask & UCP_WORKER_PARAM_FIELD_NAME) {
        ucp_name_entity(worker->name, params->name, worker);
    } else {
        snprintf(worker->name, sizeof(worker->name), "%.20s:%d", ucs_sys_host_name(), getpid());
    }

    ucs_list_link_t *lists[] = {
        &worker->busy_eps,     &worker->deferred,         &worker->held_descs,  &worker->eps,
        &worker->open_sockets, &worker->readable_streams, &worker->retired_eps, &worker->fence.eps};
    for (size_t i = 0; i < ucs_array_size(lists); i++) {
        ucs_list_head_init(lists[i]);
    }
    ucs_hash_init(&worker->eps_by_key);
    ucs_hash_init(&worker->peers_by_id);
    ucp_match_init(&worker->matcher);
    ucp_budget_init(worker);
    ucp_inherit_add(worker);
    ucs_pool_init(&worker->small_descs, UCP_SMALL_DESC_SIZE, NULL, NULL);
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
        .err_handler = ucp_lane_on_failure,
        .keepalive_interval = ucs_time_from_sec(worker->context->settings.keepalive_interval)};
    uct_iface_h iface;

    ucs_status_t status = uct_iface_open(worker->context->mds[resource->md], worker->uct, &params,
                                         resource->config, &iface);
    if (status != UCS_OK) {
        return status;
    }

    worker->ifaces[index] = uct_base_iface(iface);
    if (worker->ifaces[index]->attr.cap.flags & UCT_IFACE_FLAG_AM_BCOPY) {
        ucp_receive_set_handlers(worker, worker->ifaces[index],
                                 &worker->dispatch[index * UCT_AM_ID_MAX]);

        /* Nothing comes to a loopback device before we have opened a lane on it. */
        return resource->desc.dev_type != UCT_DEVICE_TYPE_SELF
                   ? ucp_worker_poll(worker->ifaces[index])
                   : UCS_OK;
    }
    return UCS_OK;
}

static ucs_status_t ucp_worker_open(ucp_worker_h worker, const ucp_worker_params_t *params)
{
    unsigned count = worker->context->resource_count;
    size_t smallest = UINT16_MAX, largest = UCP_MIN_COPY;

    worker->dispatch = malloc(count * UCT_AM_ID_MAX * sizeof(*worker->dispatch));
    if (worker->dispatch == NULL) {
        return ucs_no_memory("a worker");
    }

    /* Our lock serialises the transports, so none of them needs its own. */
    ucs_status_t status = uct_worker_create(
        NULL, worker->is_shared ? UCS_THREAD_MODE_SERIALIZED : worker->thread_mode, &worker->uct);
    for (unsigned i = 0; i < count && status == UCS_OK; i++) {
        status = ucp_worker_open_iface(worker, i);
        size_t max_copy = status == UCS_OK ? worker->ifaces[i]->attr.cap.am.max_bcopy : 0;
        if (max_copy >= UCP_MIN_COPY) {
            smallest = ucs_min(smallest, max_copy);
            largest = ucs_max(largest, max_copy);
        }
    }
    ucs_identity_t self;
    if (status != UCS_OK || (status = ucs_sys_identify(&self)) != UCS_OK) {
        return status;
    }

    worker->max_am_header = ucs_align_down(
        smallest - sizeof(ucp_wire_head_t) - sizeof(ucp_wire_record_t), sizeof(uint64_t));
    worker->scratch = malloc(largest);
    worker->address.head = ucp_address_pack(worker, self.host);
    if (worker->scratch == NULL || worker->address.head == NULL) {
        return ucs_no_memory("a worker");
    }

    const char *fault = ucp_address_unpack(worker->address.head, SIZE_MAX, &worker->address);
    if (fault != NULL) {
        ucs_error("this worker's own address %s: check the bandwidths that are set", fault);
        return UCS_ERR_INVALID_PARAM;
    }
    return ucp_wakeup_init(worker, params);
}

ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t *params,
                               ucp_worker_h *worker_p)
{
    ucp_worker_h worker = calloc(1, sizeof(*worker));
    if (worker == NULL) {
        return ucs_no_memory("a worker");
    }

    ucp_worker_init(worker, context, params);
    ucs_status_t status = UCS_ERR_INVALID_PARAM;
    if (worker->thread_mode >= UCS_THREAD_MODE_LAST) {
        ucs_error("%d is not a thread mode", worker->thread_mode);
    } else if (!ucs_is_pow2(worker->am_alignment) || worker->am_alignment > UINT32_MAX) {
        ucs_error("the alignment of active messages, %zu, is not a power of two",
                  worker->am_alignment);
    } else {
        status = ucp_worker_open(worker, params);
    }
    if (status != UCS_OK) {
        ucp_worker_destroy(worker);
        return status;
    }
    *worker_p = worker;
    return UCS_OK;
}

/* Receives that are still posted are dropped without a callback, as in UCX. */
void ucp_worker_destroy(ucp_worker_h worker)
{
    ucp_context_h context = worker->context;

    ucp_inherit_remove(worker);
    worker->in_progress = worker->is_dying = true;
    for (unsigned i = 0; i < context->resource_count && worker->ifaces[i] != NULL; i++) {
        worker->ifaces[i]->is_closing = true;
    }
    ucp_ep_destroy_all(worker);
    ucp_wakeup_cleanup(worker);
    ucp_sockaddr_cleanup(worker);
    ucp_loopback_close(worker);
    for (unsigned i = 0; i < context->resource_count && worker->ifaces[i] != NULL; i++) {
        uct_iface_close(&worker->ifaces[i]->super);
    }
    if (worker->uct != NULL) {
        uct_worker_destroy(worker->uct);
    }

    while (worker->routes != NULL) {
        ucp_route_t *route = worker->routes;
        worker->routes = route->next;
        free(route);
    }
    ucp_wireup_cleanup(worker);
    ucp_match_cleanup(&worker->matcher);
    ucs_idtable_cleanup(&worker->awaiting);
    ucs_pool_cleanup(&worker->small_descs, NULL);
    ucs_pool_cleanup(&worker->requests,
                     context->params.request_cleanup != NULL ? ucp_worker_cleanup_request : NULL);
    pthread_mutex_destroy(&worker->lock);
    free((void *)worker->address.head);
    free(worker->am_handlers);
    free(worker->dispatch);
    free(worker->scratch);
    free(worker);
}

ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr)
{
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_THREAD_MODE) {
        attr->thread_mode = worker->thread_mode;
    }
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER) {
        attr->max_am_header = worker->max_am_header;
    }
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_NAME) {
        ucp_name_entity(attr->name, worker->name, worker);
    }
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING) {
        attr->max_debug_string = UCP_MAX_DEBUG_STRING;
    }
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

unsigned ucp_worker_attend(ucp_worker_h worker)
{
    unsigned count = 0;

    if (ucs_watch_is_raised(&worker->sockets) && !worker->is_inherited) {
        count += ucp_sockaddr_progress(worker);
    }

    /* Both lists may grow meanwhile. What is added waits for the next call. */
    for (size_t left = ucs_list_length(&worker->deferred); left > 0; left--, count++) {
        ucp_request_drop(ucs_list_extract_head(&worker->deferred, ucp_request_t, link), UCS_OK);
    }
    for (size_t left = ucs_list_length(&worker->busy_eps); left > 0; left--) {
        ucp_ep_h ep = ucs_list_extract_head(&worker->busy_eps, ucp_ep_t, busy_link);
        ep->is_busy = false;
        worker->attended_ep = ep;
        count += ucp_ep_attend(ep);
    }
    worker->attended_ep = NULL;
    return count;
}

unsigned ucp_worker_progress(ucp_worker_h worker)
{
    unsigned count = 0;

    ucp_worker_lock(worker);
    if (ucs_likely(!worker->in_progress)) {
        worker->in_progress = true;
        count = uct_worker_progress(worker->uct);
        if (ucs_unlikely(!ucs_list_is_empty(&worker->busy_eps) ||
                         !ucs_list_is_empty(&worker->deferred) ||
                         ucs_watch_is_raised(&worker->sockets))) {
            count += ucp_worker_attend(worker);
        }
        worker->in_progress = false;
    } else if (worker->is_inherited) {
        count = ucp_inherit_progress(worker);
    }
    ucp_worker_unlock(worker);
    return count;
}
