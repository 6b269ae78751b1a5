/* How requests end, and the public calls that test or free them. */
#include <ucp/core/request.h>

void ucp_request_on_last_ref(uct_completion_t *refs)
{
    ucp_request_complete(ucs_container_of(refs, ucp_request_t, refs));
}

/* Detaches a finished request from its endpoint, and returns the status that the user sees. */
ucs_status_t ucp_request_detach(ucp_request_t *request, ucs_status_t status)
{
    ucp_ep_h ep = request->ep;

    if (request->undo != NULL) {
        status = request->undo(request, status);
    }
    if (ucs_unlikely(status != UCS_OK)) {
        bool is_harmless = request->flags & UCP_REQUEST_HARMLESS;
        status = ucp_ep_blame(ep, status, !is_harmless && request->kind != UCP_REQUEST_INTERNAL);
        status = is_harmless ? UCS_OK : status;
    }

    request->ep = NULL;
    ucp_ep_drop_count(ep, &ep->requests);
    return status;
}

ucs_status_ptr_t ucp_request_return_done(ucp_request_t *request, const ucp_request_param_t *param)
{
    if (param->op_attr_mask & UCP_OP_ATTR_FIELD_RECV_INFO) {
        if (request->kind == UCP_REQUEST_TAG_RECV) {
            *param->recv_info.tag_info = request->info;
        } else if (request->kind == UCP_REQUEST_DATA_RECV) {
            *param->recv_info.length = request->info.length;
        }
    }
    if (param->op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
        ucp_request_complete(request);
        return request + 1;
    }

    ucs_status_t status = request->status = ucp_request_final_status(request);
    if (!(request->flags & UCP_REQUEST_EXTERNAL)) {
        ucs_pool_put(&request->worker->requests, request);
    }
    return UCS_STATUS_PTR(status);
}

ucs_status_ptr_t ucp_request_return_later(ucp_request_t *request)
{
    if (request->refs.count > 1) {
        request->refs.count--;
    } else {
        ucs_list_add_tail(&request->worker->deferred, &request->link);
        ucp_wakeup_sleeper(request->worker);
    }
    return request + 1;
}

static ucp_request_t *ucp_request_get_own(ucp_worker_h worker, ucp_request_kind_t kind,
                                          ucp_send_nbx_callback_t callback, void *arg)
{
    ucp_request_t *request = ucp_request_get(worker, kind, &(ucp_request_param_t){0});
    if (request != NULL) {
        request->flags = UCP_REQUEST_RELEASED;
        request->callback = (void (*)(void))callback;
        request->user_data = arg;
    }
    return request;
}

ucp_request_t *ucp_request_get_internal(ucp_ep_h ep, ucp_send_nbx_callback_t callback, void *arg)
{
    ucp_request_t *request = ucp_request_get_own(ep->worker, UCP_REQUEST_INTERNAL, callback, arg);
    if (request == NULL) {
        ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory for a request");
    }
    return request;
}

static void ucp_request_on_child_done(void *handle, ucs_status_t status, void *parent)
{
    ucp_request_unref(parent, status);
}

ucp_request_t *ucp_request_get_child(ucp_request_t *parent)
{
    /* A receive's kind would call back with other arguments. */
    ucp_request_kind_t kind =
        parent->kind <= UCP_REQUEST_FLUSH ? parent->kind : UCP_REQUEST_INTERNAL;
    ucp_request_t *child =
        ucp_request_get_own(parent->worker, kind, ucp_request_on_child_done, parent);
    if (child == NULL) {
        ucp_request_set_error(parent, UCS_ERR_NO_MEMORY);
    } else {
        ucp_request_ref(parent);
    }
    return child;
}

static UCS_F_NOINLINE void ucp_request_release_slow(void *handle, bool drop_callback)
{
    ucp_request_t *request = ucp_request_of(handle);

    /* A finished request in the user's memory may never have had a worker. */
    if (ucp_request_check_status(handle) != UCS_INPROGRESS && request->worker == NULL) {
        return;
    }

    ucp_worker_h worker = request->worker;
    ucp_worker_lock(worker);
    if (drop_callback) {
        request->callback = NULL;
    }
    if (!(request->flags & (UCP_REQUEST_EXTERNAL | UCP_REQUEST_RELEASED))) {
        request->flags |= UCP_REQUEST_RELEASED;
        if (request->status != UCS_INPROGRESS) {
            ucs_pool_put(&worker->requests, request);
        }
    }
    ucp_worker_unlock(worker);
}

void ucp_request_free(void *handle)
{
    ucp_request_t *request = ucp_request_of(handle);

    if (ucs_unlikely(ucp_request_check_status(handle) == UCS_INPROGRESS ||
                     request->worker == NULL || request->worker->is_shared ||
                     (request->flags & (UCP_REQUEST_EXTERNAL | UCP_REQUEST_RELEASED)))) {
        ucp_request_release_slow(handle, true);
        return;
    }
    request->flags |= UCP_REQUEST_RELEASED;
    ucs_pool_put(&request->worker->requests, request);
}

void ucp_request_release(void *handle)
{
    ucp_request_release_slow(handle, false);
}

/* Pairs with the release in ucp_request_complete(): the data and the info are there. */
ucs_status_t ucp_request_check_status(void *handle)
{
    return __atomic_load_n(&ucp_request_of(handle)->status, __ATOMIC_ACQUIRE);
}

ucs_status_t ucp_tag_recv_request_test(void *handle, ucp_tag_recv_info_t *info)
{
    ucs_status_t status = ucp_request_check_status(handle);
    if (status != UCS_INPROGRESS && ucp_request_of(handle)->kind == UCP_REQUEST_TAG_RECV) {
        *info = ucp_request_of(handle)->info;
    }
    return status;
}

ucs_status_t ucp_stream_recv_request_test(void *handle, size_t *length_p)
{
    ucs_status_t status = ucp_request_check_status(handle);
    if (status != UCS_INPROGRESS) {
        *length_p = ucp_request_of(handle)->info.length;
    }
    return status;
}
