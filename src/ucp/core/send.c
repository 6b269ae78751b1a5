#include <ucp/core/send.h>

#include <ucp/core/failover.h>
#include <ucp/rma/rma.h>
#include <ucp/wireup/wireup.h>

#include <ucs/debug/log.h>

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
    ucp_request_drop(request, status);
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
            ucp_ep_schedule(ep);
            ucp_wakeup_sleeper(ep->worker);
            break;
        }
    }

    bool is_clear = ep->state == UCP_EP_READY && ucs_list_is_empty(&ep->sends) &&
                    ep->failover == NULL && ep->may_need_flush && !ep->is_releasing;
    ucp_ep_set_clear(ep, is_clear);
    return count;
}

void ucp_ep_post(ucp_ep_h ep, ucs_list_link_t *queue, ucp_request_t *request, ucp_step_t step)
{
    if (ucs_unlikely(ucp_ep_has_failed(ep))) {
        ucp_request_attach(request, ep);
        ucp_request_note(request, ep->status);
        return;
    }
    ucp_ep_note_work(ep);

    /* Behind others it only waits, so that no callback of theirs runs inside this call. */
    bool is_first = ucs_list_is_empty(queue);
    ucp_request_hold(request);
    ucp_ep_enqueue(ep, queue, request, step);
    if (is_first) {
        ucp_ep_run_queue(ep, queue);
    }
}

void ucp_ep_post_first(ucp_ep_h ep, ucp_request_t *request, ucp_step_t step)
{
    ucp_ep_set_clear(ep, false);
    ucp_ep_enqueue(ep, ep->sends.next, request, step);
}

void ucp_ep_post_behind(ucp_request_t *first, ucp_request_t *request, ucp_step_t step)
{
    ucp_ep_enqueue(first->ep, first->link.next, request, step);
}

ucs_status_ptr_t ucp_ep_submit(ucp_ep_h ep, ucp_request_t *request, ucp_step_t step,
                               const ucp_request_param_t *param)
{
    if (ucs_unlikely(request->holds.status != UCS_OK)) {
        return ucp_request_return(request, param);
    }
    if (ucs_likely(!(param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)) ||
        ucp_ep_has_failed(ep)) {
        ucp_ep_post(ep, &ep->sends, request, step);
        return ucp_request_return(request, param);
    }

    /* The step sees the flag, and declines what it could not finish in one go. */
    if (ep->state == UCP_EP_UNUSED) {
        ucp_wireup_greet(ep);
        ucp_ep_run_queue(ep, &ep->sends);
    }
    ucp_ep_note_work(ep);
    request->flags |= UCP_REQUEST_AT_ONCE;
    ucp_request_attach(request, ep);
    bool may_try = ep->state == UCP_EP_READY && ucs_list_is_empty(&ep->sends);
    ucp_request_note(request, may_try ? step(request) : UCS_ERR_NO_RESOURCE);
    return ucp_request_return(request, param);
}

void ucp_ep_abort_sends(ucp_ep_h ep)
{
    ucs_list_link_t *queues[] = {&ep->replies, &ep->sends};

    ep->sending = NULL;
    while (!ucs_list_is_empty(&ep->awaiting)) {
        ucp_request_t *request = ucs_list_head(&ep->awaiting, ucp_request_t, awaiting_link);
        ucp_request_stop_awaiting(request);
        ucp_request_drop(request, ep->status);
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
    ucp_request_hold(request);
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

    /* While it is queued, its question has not been asked yet. */
    if (request == NULL || request->ep != ep || !(request->expects & UCS_BIT(kind)) ||
        (request->flags & UCP_REQUEST_QUEUED)) {
        ucp_ep_fail_protocol(ep, "a reply that no request is waiting for");
        return NULL;
    }
    return request;
}

static size_t ucp_message_data_left(const ucp_request_t *request)
{
    return request->out.with_data ? ucp_data_left(&request->data) : 0;
}

static size_t ucp_message_prefix_length(const ucp_request_t *request)
{
    return request->out.head_length + ucs_align_up(request->out.extra_length, sizeof(uint64_t));
}

static size_t ucp_message_pack_prefix(void *dest, const ucp_request_t *request)
{
    size_t length = ucp_message_prefix_length(request);

    ucs_copy_small(dest, &request->out.head, request->out.head_length);
    if (request->out.extra_length > 0) {
        memset(UCS_PTR_BYTE_OFFSET(dest, length - sizeof(uint64_t)), 0, sizeof(uint64_t));
        ucs_copy_small(UCS_PTR_BYTE_OFFSET(dest, request->out.head_length), request->out.extra,
                       request->out.extra_length);
    }
    return length;
}

/* How much data a fragment may take behind the bytes that it has used. */
static size_t ucp_message_room(const ucp_request_t *request, size_t used)
{
    size_t room = request->ep->route->model.ordered.am.max_copy - used;
    return ucp_message_data_left(request) > room ? ucs_align_down(room, UCP_FRAGMENT_ALIGN) : room;
}

static size_t ucp_message_pack(void *dest, void *arg)
{
    ucp_request_t *request = arg;
    size_t used = request->out.is_started ? 0 : ucp_message_pack_prefix(dest, request);

    if (request->out.with_data) {
        used += ucp_data_pack(&request->data, UCS_PTR_BYTE_OFFSET(dest, used),
                              ucp_message_room(request, used));
    }
    return used;
}

/* A lane whose short messages are as large as any knows best how to copy into them. */
static ssize_t ucp_message_copy_fragment(ucp_request_t *request, uint8_t id)
{
    ucp_ep_h ep = request->ep;
    const ucp_lane_limits_t *limits = &ep->route->model.ordered.am;
    size_t left = ucp_message_data_left(request);

    if (left == 0 || limits->max_short < limits->max_copy ||
        !ucp_data_is_contiguous(&request->data)) {
        return uct_ep_am_bcopy(ep->lanes[UCP_LANE_ORDERED], id, ucp_message_pack, request, 0);
    }

    size_t used =
        request->out.is_started ? 0 : ucp_message_pack_prefix(ep->worker->scratch, request);
    size_t length = ucs_min(left, ucp_message_room(request, used));
    uct_iov_t iov[] = {{.buffer = ep->worker->scratch, .length = used, .count = 1},
                       {.buffer = ucp_data_here(&request->data), .length = length, .count = 1}};
    ucs_status_t status = uct_ep_am_short_iov(ep->lanes[UCP_LANE_ORDERED], id, iov, 2);
    if (status != UCS_OK) {
        return status;
    }
    request->data.offset += length;
    return used + length;
}

/* A byte stream copies its headers, so a fragment goes as a header that we pack first. */
static ssize_t ucp_message_stream_fragment(ucp_request_t *request, uint8_t id)
{
    ucp_ep_h ep = request->ep;
    uct_ep_h lane = ep->lanes[UCP_LANE_ORDERED];
    ucp_data_t before = request->data;

    if (uct_base_ep(lane)->needs_attention) {
        return UCS_ERR_NO_RESOURCE; /* it would refuse, and we would have packed for nothing */
    }
    size_t length = ucp_message_pack(ep->worker->scratch, request);
    ucs_status_t status = ucp_request_hold_if_posted(
        request,
        ucp_ep_iface(ep, UCP_LANE_ORDERED)
            ->driver->ep_send(lane, id, ep->worker->scratch, length, NULL, 0, &request->holds));
    if (status != UCS_OK) {
        request->data = before;
        return status;
    }
    return length;
}

static ucs_status_t ucp_message_stream_whole(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    void *header = ep->worker->scratch;
    size_t header_length = ucp_message_pack_prefix(header, request);

    return ucp_request_hold_if_posted(
        request, ucp_ep_iface(ep, request->out.lane)
                     ->driver->ep_send(ep->lanes[request->out.lane], request->out.id, header,
                                       header_length, ucp_data_here(&request->data),
                                       ucp_message_data_left(request), &request->holds));
}

static ucs_status_t ucp_message_send_fragments(ucp_request_t *request, bool is_stream)
{
    ucp_ep_h ep = request->ep;

    do {
        uint8_t id = request->out.is_started ? UCP_WIRE_BODY : request->out.id;
        ssize_t length = is_stream ? ucp_message_stream_fragment(request, id)
                         : ep->failover != NULL
                             ? ucp_failover_send(ep, id, ucp_message_pack, request)
                             : ucp_message_copy_fragment(request, id);
        if (length < 0) {
            return (ucs_status_t)length;
        }
        if (length == 0) {
            ucp_ep_fail(ep, UCS_ERR_IO_ERROR,
                        "a generic datatype packed nothing at offset %zu of %zu",
                        request->data.offset, request->data.length);
            return UCS_ERR_IO_ERROR;
        }
        request->out.is_started = true;
        ep->sending = request;
    } while (ucp_message_data_left(request) > 0);

    ep->sending = NULL;
    return UCS_OK;
}

bool ucp_ep_try_short(ucp_ep_h ep, ucp_wire_id_t id, const void *head, size_t length)
{
    const uint64_t *words = head;
    return length <= ep->route->model.ordered.am.max_short && ep->failover == NULL &&
           uct_ep_am_short(ep->lanes[UCP_LANE_ORDERED], id, words[0], words + 1,
                           length - sizeof(*words)) == UCS_OK;
}

ucs_status_t ucp_message_step(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    const ucp_lane_limits_t *limits = &ep->route->model.ordered.am;
    size_t prefix = ucp_message_prefix_length(request);
    size_t left = ucp_message_data_left(request);

    if (!ucp_wireup_is_ready(ep) || ucs_unlikely(ep->sending != NULL && ep->sending != request)) {
        return UCS_ERR_NO_RESOURCE;
    }
    if (ucs_unlikely(prefix > limits->max_copy)) {
        ucp_ep_fail(ep, UCS_ERR_EXCEEDS_LIMIT, "a header is larger than the lane's messages");
        return ep->status;
    }

    if (ucs_unlikely(request->flags & UCP_REQUEST_AT_ONCE)) {
        bool is_single =
            prefix + left <= limits->max_copy && request->data.kind != UCP_DATATYPE_GENERIC;
        return is_single ? ucp_message_send_fragments(request, false) : UCS_ERR_NO_RESOURCE;
    }
    if (ucs_unlikely(ep->failover != NULL) && request->out.lane == UCP_LANE_ORDERED) {
        return ucp_message_send_fragments(request, false);
    }
    if (limits->max_zcopy > 0) {
        /* A region is pinned only during this call, so the transport gets a copy of its data. */
        return left == 0 || (ucp_data_is_contiguous(&request->data) &&
                             !(request->flags & UCP_REQUEST_IN_REGION))
                   ? ucp_message_stream_whole(request)
                   : ucp_message_send_fragments(request, true);
    }

    /* Short sends need less room on a ring, and on a NIC they go inline. */
    if (!request->out.is_started && request->out.extra_length == 0) {
        if (left == 0 && prefix <= limits->max_short) {
            return uct_ep_am_short(ep->lanes[UCP_LANE_ORDERED], request->out.id,
                                   request->out.head.word, (uint64_t *)&request->out.head + 1,
                                   prefix - sizeof(uint64_t));
        }
        if (prefix == sizeof(uint64_t) && left < ep->route->short_limit &&
            ucp_data_is_contiguous(&request->data)) {
            return uct_ep_am_short(ep->lanes[UCP_LANE_ORDERED], request->out.id,
                                   request->out.head.word, ucp_data_here(&request->data), left);
        }
    }
    return ucp_message_send_fragments(request, false);
}

void ucp_ep_reply(ucp_ep_h ep, ucp_wire_id_t id, const void *head, size_t length)
{
    if (ep->state != UCP_EP_READY) {
        return;
    }
    ucp_ep_note_work(ep);
    if (ucs_list_is_empty(&ep->replies) && ucp_ep_try_short(ep, id, head, length)) {
        return;
    }

    ucp_request_t *request = ucp_request_get_internal(ep, NULL, NULL);
    if (request != NULL) {
        memcpy(&request->out.head, head, length);
        ucp_message_prepare(request, id, length, false);
        ucp_ep_post(ep, &ep->replies, request, ucp_message_step);
        ucp_request_drop(request, UCS_OK);
    }
}

void ucp_ep_reply_done(ucp_ep_h ep, uint64_t peer_request, ucs_status_t status)
{
    ucp_wire_done_t done = {peer_request, status};
    ucp_ep_reply(ep, UCP_WIRE_DONE, &done, sizeof(done));
}

ucs_status_t ucp_echo_step(ucp_request_t *request)
{
    ucs_status_t status = ucp_request_await(request, UCS_BIT(UCP_WIRE_DONE));
    request->out.head.word = request->id;
    ucp_message_prepare(request, UCP_WIRE_FLUSH, sizeof(uint64_t), false);
    return status == UCS_OK ? ucp_request_go_on(request, ucp_message_step) : status;
}

void ucp_ep_ask_echo(ucp_ep_h ep, ucp_send_nbx_callback_t callback, void *arg)
{
    ucp_request_t *request = ucp_request_get_internal(ep, callback, arg);
    if (request != NULL) {
        ucp_ep_post(ep, &ep->replies, request, ucp_echo_step);
        ucp_request_drop(request, UCS_OK);
    }
}
