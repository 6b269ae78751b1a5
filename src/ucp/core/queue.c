#include <ucp/core/queue.h>

#include <ucp/core/device.h>

static void ucp_ep_enqueue(ucp_ep_h ep, ucs_list_link_t *before, ucp_request_t *request,
                           ucp_step_t step)
{
    ucp_request_attach(request, ep);
    request->step = step;
    request->flags |= UCP_REQUEST_QUEUED;
    ucs_list_insert_before(before, &request->link);
}

void ucp_ep_dequeue(ucp_request_t *request, ucs_status_t status)
{
    ucs_list_del(&request->link);
    request->flags &= ~UCP_REQUEST_QUEUED;
    ucp_request_unref(request, status);
}

unsigned ucp_ep_run_queue(ucp_ep_h ep, ucs_list_link_t *queue)
{
    unsigned count = 0;

    while (!ucs_list_is_empty(queue) && ep->state != UCP_EP_CONNECTING && !ucp_ep_has_failed(ep)) {
        ucp_request_t *request = ucs_list_head(queue, ucp_request_t, link);
        ucs_status_t status = request->step(request);
        if (status != UCS_ERR_NO_RESOURCE) {
            ucp_ep_dequeue(request, status);
            count++;
        } else if (queue->next == &request->link) {
            ucp_ep_wake(ep);
            break;
        }
    }

    ucp_ep_set_fast_paths(ep, ucp_ep_is_open(ep) && ep->state != UCP_EP_RELEASING &&
                                  ucs_list_is_empty(&ep->sends) && ep->channel->fixed_lane != 0 &&
                                  (ep->flags & (UCP_EP_MAY_NEED_FLUSH | UCP_EP_CLOSED_BY_FORCE)) ==
                                      UCP_EP_MAY_NEED_FLUSH);
    return count;
}

void ucp_ep_post(ucp_ep_h ep, ucs_list_link_t *queue, ucp_request_t *request, ucp_step_t step)
{
    if (ucs_unlikely(ucp_ep_has_failed(ep))) {
        ucp_request_attach(request, ep);
        ucp_request_set_error(request, ep->status);
        return;
    }
    ucp_ep_note_work(ep);

    /* A request behind others only waits, so that none of their callbacks runs inside this call. */
    bool is_first = ucs_list_is_empty(queue);
    ucp_request_ref(request);
    ucp_ep_enqueue(ep, queue, request, step);
    if (is_first) {
        ucp_ep_run_queue(ep, queue);
    } else if (ucp_data_batch(&request->data) == UCP_BATCH_FOLLOWS) {
        ucp_request_join_staging(request);
    }
}

void ucp_ep_post_first(ucp_ep_h ep, ucp_request_t *request, ucp_step_t step)
{
    ucp_ep_set_fast_paths(ep, false);
    ucp_ep_enqueue(ep, ep->sends.next, request, step);
}

void ucp_ep_post_behind(ucp_request_t *first, ucp_request_t *request, ucp_step_t step)
{
    ucp_ep_enqueue(first->ep, first->link.next, request, step);
}

void ucp_ep_abort_queues(ucp_ep_h ep)
{
    ucs_list_link_t *queues[] = {&ep->replies, &ep->sends};

    while (!ucs_list_is_empty(&ep->awaiting)) {
        ucp_request_t *request = ucs_list_head(&ep->awaiting, ucp_request_t, awaiting_link);
        ucp_request_stop_awaiting(request);
        ucp_request_unref(request, ep->status);
    }
    for (size_t i = 0; i < ucs_array_size(queues); i++) {
        while (!ucs_list_is_empty(queues[i])) {
            ucp_ep_dequeue(ucs_list_head(queues[i], ucp_request_t, link), ep->status);
        }
    }
}

ucs_status_t ucp_request_await(ucp_request_t *request, uint32_t expects)
{
    ucp_ep_h ep = request->ep;

    if (ucp_ep_has_failed(ep)) {
        return ep->status;
    }
    request->id = ucs_idtable_add(&request->worker->awaiting, request);
    if (request->id == 0) {
        ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory to keep track of a request");
        return UCS_ERR_NO_MEMORY;
    }
    request->expects = expects;
    request->on_done = NULL;
    request->out.lane = UCP_LANE_ORDERED;
    ucp_request_ref(request);
    ucs_list_add_tail(&ep->awaiting, &request->awaiting_link);
    return UCS_OK;
}

void ucp_request_stop_awaiting(ucp_request_t *request)
{
    ucs_idtable_remove(&request->worker->awaiting, request->id);
    ucs_list_del(&request->awaiting_link);
    request->expects = 0;
}

ucp_request_t *ucp_ep_find_awaiting(ucp_ep_h ep, uint64_t id, ucp_wire_id_t kind)
{
    ucp_request_t *request = ucs_idtable_find(&ep->worker->awaiting, id);

    /* A queued request has not sent its message yet, so there can be no reply to it. */
    if (request == NULL || request->ep != ep || !(request->expects & UCS_BIT(kind)) ||
        (request->flags & UCP_REQUEST_QUEUED)) {
        ucp_ep_fail_protocol(ep, "a reply that no request is waiting for");
        return NULL;
    }
    return request;
}
