#include <ucp/core/device.h>

#include <ucs/time/time.h>

/*
 * UCX has sent a small message when the call returns, and a program may not call again for a long
 * time. So the call waits this long for the GPU. Progress never does.
 */
#define UCP_DEVICE_CALL_WAIT_NS (2 * UCS_NSEC_PER_MSEC)

/* A forked child has neither the parent's GPU work nor the threads that may hold its lock. */
static unsigned ucp_device_progress_atomics(ucp_worker_h worker)
{
    unsigned count = 0;

    for (; !ucs_list_is_empty(&worker->device_atomics); count++) {
        ucp_request_t *request = ucs_list_head(&worker->device_atomics, ucp_request_t, link);
        ucs_status_t status = worker->is_inherited
                                  ? UCS_ERR_CANCELED
                                  : ucp_device_atomic_test(ucp_device_atomic(request));
        if (status == UCS_INPROGRESS) {
            break;
        }
        ucs_list_del(&request->link);
        ucp_request_unref(request, status);
    }
    return count;
}

unsigned ucp_device_progress(void *arg)
{
    ucp_worker_h worker = arg;

    return ucs_likely(ucp_device_is_idle(worker))
               ? 0
               : ucp_copier_progress(&worker->copier, false) + ucp_device_progress_atomics(worker);
}

ucs_status_t ucp_device_open(ucp_worker_h worker)
{
    if (worker->context->copied_types == 0) {
        return UCS_OK;
    }
    uct_worker_progress_register_safe(worker->uct, ucp_device_progress, worker, 0,
                                      &worker->device_progress_id);
    return worker->device_progress_id != UCS_CALLBACKQ_ID_NULL ? UCS_OK : ucs_no_memory("a worker");
}

/* An atomic takes microseconds, and may be waiting behind another worker's. */
bool ucp_device_arm(ucp_worker_h worker)
{
    return ucs_list_is_empty(&worker->device_atomics) &&
           ucp_copier_arm(&worker->copier, worker->signal_fd);
}

bool ucp_device_drain(ucp_worker_h worker)
{
    bool had_work = !ucp_device_is_idle(worker);

    while (!ucp_device_is_idle(worker)) {
        ucp_copier_progress(&worker->copier, true);
        ucp_device_progress_atomics(worker);
    }
    return had_work;
}

void ucp_device_close(ucp_worker_h worker)
{
    if (worker->device_progress_id != UCS_CALLBACKQ_ID_NULL) {
        uct_worker_progress_unregister_safe(worker->uct, &worker->device_progress_id);
    }
    ucp_copier_cleanup(&worker->copier);
    if (worker->has_done_device_atomics && !worker->is_inherited) {
        ucp_device_atomics_rest();
    }
}

/* A batch of puts, or of answers to gets, then waits for the GPU once and not for each in turn. */
static void ucp_request_read_ahead(const ucp_request_t *first)
{
    const ucp_ep_t *ep = first->ep;

    for (ucs_list_link_t *link = first->link.next; link != &ep->sends && link != &ep->replies;
         link = link->next) {
        ucp_request_t *request = ucs_container_of(link, ucp_request_t, link);
        if (ucp_data_batch(&request->data) != UCP_BATCH_FOLLOWS || request->refs.status != UCS_OK ||
            !ucp_stage_read_ahead(&ep->worker->copier, &request->data, &request->refs)) {
            return;
        }
    }
}

void ucp_request_join_staging(ucp_request_t *request)
{
    const ucp_request_t *before = ucs_container_of(request->link.prev, ucp_request_t, link);

    if (ucp_data_batch(&before->data) != UCP_BATCH_NONE && before->data.stage != NULL &&
        request->refs.status == UCS_OK) {
        ucp_stage_read_ahead(&request->worker->copier, &request->data, &request->refs);
    }
}

static ucs_status_t ucp_request_await_chunk(ucp_request_t *request)
{
    const ucs_time_t deadline = ucs_time_now_ns() + UCP_DEVICE_CALL_WAIT_NS;

    ucs_assert(request->data.stage != NULL);
    while (!ucp_copy_test(request->data.stage)) {
        if (ucs_time_now_ns() >= deadline) {
            return UCS_ERR_NO_RESOURCE;
        }
    }
    return request->data.stage->status;
}

ucs_status_t ucp_request_stage_out(ucp_request_t *request)
{
    ucp_worker_h worker = request->worker;
    bool is_first = request->data.stage == NULL;

    ucs_status_t status =
        request->refs.status ?: ucp_stage_out(&worker->copier, &request->data, &request->refs);
    if (status != UCS_ERR_NO_RESOURCE || !is_first) {
        return status;
    }

    /* A put is followed by a flush, and so by progress. */
    if (!worker->in_progress && request->data.batch == UCP_BATCH_NONE) {
        return ucp_request_await_chunk(request);
    }
    ucp_request_read_ahead(request);
    return status;
}

ucs_status_t ucp_request_copy_direct(ucp_request_t *request, const uct_accel_key_t *key,
                                     ucp_copy_direction_t direction, uct_completion_t *comp)
{
    ucp_copy_t *copy;

    ucs_status_t status = ucp_copy_new_direct(&request->worker->copier, &request->data, key,
                                              request->transfer.address, direction, &copy);
    if (status == UCS_OK) {
        ucp_copy_post(copy, comp);
        ucp_wakeup_sleeper(request->worker);
    }
    return status;
}

void ucp_request_post_device_atomic(ucp_request_t *request)
{
    ucp_worker_h worker = request->worker;

    *ucp_device_atomic(request) =
        (ucp_device_atomic_t){.word = &request->data, .atomic = &request->out.head.atomic};
    ucp_device_atomic_post(ucp_device_atomic(request));
    ucp_request_ref(request);
    ucs_list_add_tail(&worker->device_atomics, &request->link);
    worker->has_done_device_atomics = true;
    ucp_wakeup_sleeper(worker);
}
