/* Tagged messages: sending, receiving and probing. */
#include <ucp/tag/tag.h>

#include <ucp/proto/rndv.h>
#include <ucp/tag/match.h>

UCP_REQUEST_AREA(ucp_match_entry_t, ucp_tag_entry)

UCS_INLINE ucp_request_t *ucp_tag_request(ucp_match_entry_t *entry)
{
    return ucs_container_of((void *)entry, ucp_request_t, area);
}

UCS_INLINE ucp_matcher_t *ucp_matcher(ucp_worker_h worker)
{
    return worker->states[UCP_SLOT_TAG];
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param)
{
    return ucp_message_send_call(ep, buffer, count, tag, param, UCP_WIRE_TAG);
}

ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                       const ucp_request_param_t *param)
{
    ucp_message_t message = {.id = UCP_WIRE_TAG, .word = tag, .operation = UCP_OPERATION_SEND_SYNC};
    ucp_worker_h worker = ep->worker;

    ucp_worker_lock(worker);
    return ucp_worker_leave(worker, ucp_message_send(ep, &message, buffer, count, param));
}

/* Notes which message a receive has got. One that is too long leaves the buffer untouched. */
UCS_INLINE bool ucp_tag_accept(ucp_request_t *request, ucp_tag_t tag, size_t length)
{
    request->info = (ucp_tag_recv_info_t){tag, length};
    if (ucs_unlikely(length > request->data.length)) {
        ucp_request_set_error(request, UCS_ERR_MESSAGE_TRUNCATED);
        return false;
    }
    return true;
}

UCS_INLINE void ucp_tag_unpack(ucp_request_t *request, ucp_tag_t tag, const void *data,
                               size_t length)
{
    if (ucp_tag_accept(request, tag, length)) {
        request->refs.status = ucp_request_unpack(request, data, length, 0);
    }
}

/* Takes the oldest receive that matches, if any. The matcher's reference becomes the caller's. */
UCS_INLINE ucp_request_t *ucp_tag_take_posted(ucp_worker_h worker, ucp_tag_t tag)
{
    ucp_match_entry_t *entry = ucp_match_take_posted(ucp_matcher(worker), tag);
    if (entry == NULL) {
        return NULL;
    }

    ucp_request_t *request = ucp_tag_request(entry);
    request->flags &= ~UCP_REQUEST_CANCELABLE;
    return request;
}

/* When memory has run out, fails the endpoint, frees the descriptor and returns false. */
static bool ucp_tag_add_unexpected(ucp_ep_h ep, ucp_recv_desc_t *desc)
{
    if (ucs_unlikely(!ucp_unexpected_add(&ucp_matcher(ep->worker)->unexpected, desc))) {
        ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory to keep a message");
        ucp_desc_free(ep->worker, desc);
        return false;
    }
    return true;
}

/* Makes a descriptor for an unexpected message's data, and counts it in the budget. */
UCS_INLINE ucp_recv_desc_t *ucp_tag_new_desc(ucp_ep_h ep, ucp_tag_t tag, size_t length)
{
    ucp_recv_desc_t *desc = ucp_desc_alloc(ep, length, 1);
    if (desc != NULL) {
        desc->tag = tag;
        ucp_budget_keep(ep, desc);
    }
    return desc;
}

static UCS_F_NOINLINE void ucp_tag_keep(ucp_ep_h ep, ucp_tag_t tag, const void *data, size_t length)
{
    ucp_recv_desc_t *desc = ucp_tag_new_desc(ep, tag, length);
    if (desc != NULL) {
        ucp_desc_unref_ep(desc);
        ucs_copy_small(desc->data, data, length);
        ucp_tag_add_unexpected(ep, desc);
    }
}

static UCS_F_NOINLINE void ucp_tag_deliver(ucp_ep_h ep, ucp_tag_t tag, const void *data,
                                           size_t length)
{
    ucp_request_t *request = ucp_tag_take_posted(ep->worker, tag);

    if (request == NULL) {
        ucp_tag_keep(ep, tag, data, length);
    } else {
        ucp_tag_unpack(request, tag, data, length);
        ucp_request_unref(request, UCS_OK);
    }
}

static UCS_F_NOINLINE void ucp_tag_admit_and_deliver(ucp_ep_h ep, ucp_tag_t tag, const void *data,
                                                     size_t length)
{
    if (ucp_flow_admit(ep, length)) {
        ucp_tag_deliver(ep, tag, data, length);
    }
}

static UCS_F_NOINLINE void ucp_tag_call_back(ucp_request_t *request)
{
    ucp_request_call_back(request, UCS_OK);
}

/* The fast path: a small message for the oldest receive makes no call, and so spills no
 * register. */
static void ucp_tag_on_single(void *owner, void *data, size_t length, uct_ep_h source, unsigned id)
{
    ucp_ep_h ep = owner;
    ucp_tag_t tag;

    if (!ucp_dispatch_accepts(ep, length)) {
        ucp_dispatch(owner, data, length, source, id);
        return;
    }
    memcpy(&tag, data, sizeof(tag));
    data = (ucp_tag_t *)data + 1;
    length -= sizeof(tag);
    if (!ucp_flow_try_admit(ep, length)) {
        ucp_tag_admit_and_deliver(ep, tag, data, length);
        return;
    }

    ucp_match_entry_t *entry = ucp_match_peek_posted(ucp_matcher(ep->worker), tag);
    ucp_request_t *request = ucs_likely(entry != NULL) ? ucp_tag_request(entry) : NULL;
    if (ucs_unlikely(entry == NULL || length > UCS_COPY_SMALL_MAX ||
                     !ucp_data_is_plain(&request->data) || length > request->data.length)) {
        ucp_tag_deliver(ep, tag, data, length);
        return;
    }

    ucp_data_fill_small(&request->data, data, length);
    ucs_list_del(&entry->link);
    request->info.sender_tag = tag;
    request->flags &= ~UCP_REQUEST_CANCELABLE;
    request->info.length = length;
    if (ucp_request_is_watched(request)) {
        ucp_tag_call_back(request);
    } else {
        __atomic_store_n(&request->status, UCS_OK, __ATOMIC_RELEASE);
    }
}

static void ucp_tag_on_replayed(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucp_tag_admit_and_deliver(ep, head->message.tag, payload.bytes, payload.length);
}

/* Matches a long message again, now that it is whole. No later message from its endpoint can have
 * arrived yet, so the order is kept. */
static void ucp_tag_on_assembled(void *handle, ucs_status_t status, void *arg)
{
    ucp_recv_desc_t *desc = arg;
    ucp_ep_h ep = desc->ep;
    ucp_worker_h worker = ep->worker;
    ucp_request_t *request = status == UCS_OK ? ucp_tag_take_posted(worker, desc->tag) : NULL;

    ucp_desc_unref_ep(desc);
    if (status == UCS_OK && request == NULL) {
        ucp_tag_add_unexpected(ep, desc);
        return;
    }
    if (request != NULL) {
        ucp_tag_unpack(request, desc->tag, desc->data, desc->length);
        ucp_request_unref(request, UCS_OK);
    }
    ucp_desc_free(worker, desc);
}

static void ucp_tag_on_long(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    const ucp_wire_message_t *message = &head->message;

    if (!ucp_flow_admit(ep, message->length)) {
        return;
    }

    ucp_request_t *request = ucp_tag_take_posted(ep->worker, message->tag);
    if (request != NULL) {
        ucp_tag_accept(request, message->tag, message->length);
        ucp_channel_receive(ep, request, message->length, payload);
        ucp_request_unref(request, UCS_OK);
        return;
    }

    ucp_recv_desc_t *desc = ucp_tag_new_desc(ep, message->tag, message->length);
    if (desc != NULL) {
        ucp_desc_fill(desc, NULL, payload, ucp_tag_on_assembled);
    }
}

/* Returns true if the RTS is well formed, and no posted receive has taken it. */
static bool ucp_tag_rts_is_unexpected(ucp_ep_h ep, const ucp_wire_message_t *message,
                                      ucp_payload_t payload, bool is_buffered)
{
    if (!ucp_rndv_check(ep, &message->rts, payload.length)) {
        return false;
    }
    bool is_kept_whole = is_buffered || !ucp_proto_is_rndv(message->rts.buffer.protocol);
    if (!ucp_flow_admit(ep, is_kept_whole ? message->rts.length : 0)) {
        return false;
    }

    ucp_request_t *request = ucp_tag_take_posted(ep->worker, message->tag);
    if (request != NULL) {
        ucp_tag_accept(request, message->tag, message->rts.length);
        ucp_rndv_receive(ep, request, &message->rts, payload.bytes);
        ucp_request_unref(request, UCS_OK);
    }
    return request == NULL;
}

static void ucp_tag_on_rts(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    const ucp_wire_message_t *message = &head->message;

    if (!ucp_tag_rts_is_unexpected(ep, message, payload, false)) {
        return;
    }
    ucp_recv_desc_t *desc = ucp_rndv_keep(ep, &message->rts, payload.bytes);
    if (desc != NULL) {
        desc->tag = message->tag;
        ucp_budget_keep(ep, desc);
        ucp_tag_add_unexpected(ep, desc);
    }
}

/* Gives a kept message that has its data, or never will, to a receive. Frees the descriptor. */
static void ucp_tag_unpack_kept(ucp_request_t *request, ucp_recv_desc_t *desc)
{
    if (ucs_likely(!(desc->flags & UCP_DESC_LOST))) {
        ucp_tag_unpack(request, desc->tag, desc->data, desc->length);
    } else {
        ucp_tag_accept(request, desc->tag, desc->length);
        ucp_request_set_error(request, desc->ep->status ?: UCS_ERR_IO_ERROR);
    }
    ucp_desc_free(request->worker, desc);
}

static void ucp_tag_on_filled(void *handle, ucs_status_t status, void *arg)
{
    ucp_recv_desc_t *desc = arg;

    desc->flags &= ~UCP_DESC_FILLING;
    if (status == UCS_OK) {
        ucp_desc_unref_ep(desc);
    } else {
        desc->flags |= UCP_DESC_LOST;
    }
    if (desc->flags & UCP_DESC_CONSUMED) {
        ucp_request_t *receive = desc->receive;
        ucp_tag_unpack_kept(receive, desc);
        ucp_request_unref(receive, UCS_OK);
    }
}

/* Fetches the data even with no receive posted. Later messages arrive meanwhile, so this one takes
 * its place among the unexpected ones now. */
static void ucp_tag_on_buffered_rts(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    const ucp_wire_message_t *message = &head->message;

    if (!ucp_tag_rts_is_unexpected(ep, message, payload, true)) {
        return;
    }
    ucp_recv_desc_t *desc = ucp_tag_new_desc(ep, message->tag, message->rts.length);
    if (desc != NULL && ucp_tag_add_unexpected(ep, desc)) {
        desc->flags |= UCP_DESC_FILLING;
        ucp_desc_fill(desc, &message->rts, payload, ucp_tag_on_filled);
    }
}

static void ucp_tag_on_cancel(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucp_unexpected_t *unexpected = &ucp_matcher(ep->worker)->unexpected;
    ucp_recv_desc_t *desc = ucp_unexpected_find_rts(unexpected, ep, head->word);

    if (desc != NULL) {
        ucp_unexpected_remove(unexpected, desc);
        ucp_desc_free(ep->worker, desc);
        ucp_channel_reply_done(ep, head->word, UCS_ERR_CANCELED);
    }
}

UCS_INLINE ucp_request_t *ucp_tag_get_receive(ucp_worker_h worker, void *buffer, size_t count,
                                              const ucp_request_param_t *param)
{
    ucp_request_t *request = ucp_request_get(worker, UCP_REQUEST_TAG_RECV, param);
    if (ucs_likely(request != NULL)) {
        request->info = (ucp_tag_recv_info_t){0, 0};
        ucp_request_set_data(request, buffer, count, param, false);
    }
    return request;
}

/* Receives a kept message, unless the call cannot be honoured: the message then stays as it is. */
static ucs_status_ptr_t ucp_tag_receive_kept(ucp_request_t *request, ucp_recv_desc_t *desc,
                                             bool is_unexpected, const ucp_request_param_t *param)
{
    ucp_worker_h worker = request->worker;
    bool is_eager = desc != NULL && !(desc->flags & (UCP_DESC_RTS | UCP_DESC_FILLING));

    if (!is_eager && (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)) {
        ucp_request_set_error(request, UCS_ERR_NO_RESOURCE);
    }
    if (desc == NULL || request->refs.status != UCS_OK) {
        return ucp_request_return(request, param);
    }

    if (is_unexpected) {
        ucp_unexpected_remove(&ucp_matcher(worker)->unexpected, desc);
    } else {
        ucs_list_del(&desc->link);
    }
    if (is_eager) {
        ucp_tag_unpack_kept(request, desc);
        return ucp_request_return(request, param);
    }
    if (desc->flags & UCP_DESC_FILLING) {
        desc->flags |= UCP_DESC_CONSUMED;
        desc->receive = request;
        return request + 1;
    }

    ucp_tag_accept(request, desc->tag, desc->length);
    ucp_rndv_receive_kept(request, desc);
    ucp_desc_free(worker, desc);
    return ucp_request_return_later(request);
}

static UCS_F_NOINLINE ucs_status_ptr_t ucp_tag_receive(ucp_worker_h worker, void *buffer,
                                                       size_t count, ucp_tag_t tag, ucp_tag_t mask,
                                                       const ucp_request_param_t *param)
{
    ucp_matcher_t *matcher = ucp_matcher(worker);

    ucp_worker_lock(worker);
    ucp_request_t *request = ucp_tag_get_receive(worker, buffer, count, param);
    if (ucs_unlikely(request == NULL)) {
        return ucp_worker_leave(worker, UCS_STATUS_PTR(UCS_ERR_NO_MEMORY));
    }

    ucp_request_set_error(request, ucp_worker_check_process(worker));
    ucp_recv_desc_t *desc = ucp_unexpected_find(&matcher->unexpected, tag, mask);
    if (desc != NULL || ucs_unlikely(request->refs.status != UCS_OK ||
                                     (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL))) {
        return ucp_worker_leave(worker, ucp_tag_receive_kept(request, desc, true, param));
    }

    request->flags |= UCP_REQUEST_CANCELABLE;
    ucp_match_append(matcher, ucp_tag_entry(request), tag, mask);
    if (ucs_unlikely(matcher->posted.mask_count > 0)) {
        ucp_match_index_posted(matcher, ucp_tag_entry(request));
    }
    return ucp_worker_leave(worker, request + 1);
}

/* The fast path posts contiguous host memory with no call, if no unexpected message is waiting. */
ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag,
                                  ucp_tag_t mask, const ucp_request_param_t *param)
{
    const uint32_t rare = UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    ucp_datatype_t datatype = ucp_param_datatype(param);
    ucp_matcher_t *matcher = ucp_matcher(worker);

    if (ucs_unlikely(worker->checks_calls || (param->op_attr_mask & rare) ||
                     !ucp_dt_is_contiguous(datatype) || !ucp_match_is_plain(matcher) ||
                     !ucp_request_is_at_hand(worker, param))) {
        return ucp_tag_receive(worker, buffer, count, tag, mask, param);
    }

    ucp_request_t *request = ucp_request_take(worker, param);
    ucp_match_append(matcher, ucp_tag_entry(request), tag, mask);
    ucp_request_init(request, worker, UCP_REQUEST_TAG_RECV, UCP_REQUEST_CANCELABLE, param);
    ucp_data_init_bytes(&request->data, buffer, ucp_dt_contiguous_length(datatype, count));
    request->info = (ucp_tag_recv_info_t){0, 0};
    return request + 1;
}

ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t mask, int remove,
                                   ucp_tag_recv_info_t *info)
{
    ucp_worker_lock(worker);
    ucp_recv_desc_t *desc = ucp_unexpected_find(&ucp_matcher(worker)->unexpected, tag, mask);
    if (desc != NULL) {
        *info = (ucp_tag_recv_info_t){desc->tag, desc->length};
        if (remove) {
            ucp_unexpected_remove(&ucp_matcher(worker)->unexpected, desc);
            ucs_list_add_tail(&ucp_budget(worker)->user_descs, &desc->link);
        }
    }
    return ucp_worker_leave(worker, desc);
}

ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker, void *buffer, size_t count,
                                      ucp_tag_message_h message, const ucp_request_param_t *param)
{
    ucp_worker_lock(worker);
    ucp_request_t *request = ucp_tag_get_receive(worker, buffer, count, param);
    return ucp_worker_leave(worker, request == NULL
                                        ? UCS_STATUS_PTR(UCS_ERR_NO_MEMORY)
                                        : ucp_tag_receive_kept(request, message, false, param));
}

void ucp_tag_cancel(ucp_request_t *request, ucs_status_t status)
{
    request->flags &= ~UCP_REQUEST_CANCELABLE;
    ucp_match_remove_posted(ucp_matcher(request->worker), ucp_tag_entry(request));
    ucp_request_unref(request, status);
}

static void ucp_tag_worker_init(ucp_worker_h worker)
{
    ucp_match_init(ucp_matcher(worker), &ucp_budget(worker)->index_bytes);
}

/* Receives that are still posted are dropped without a callback, as in UCX. */
static void ucp_tag_worker_cleanup(ucp_worker_h worker)
{
    ucp_unexpected_release(&ucp_matcher(worker)->unexpected, &ucp_budget(worker)->user_descs);
    ucp_match_cleanup(ucp_matcher(worker));
}

/* In a forked child no message will ever arrive, so the posted receives fail. */
static unsigned ucp_tag_worker_attend(ucp_worker_h worker)
{
    ucs_list_link_t *posted = &ucp_matcher(worker)->posted.list;
    unsigned count = 0;

    for (; worker->is_inherited && !ucs_list_is_empty(posted); count++) {
        ucp_tag_cancel(ucp_tag_request(ucs_list_head(posted, ucp_match_entry_t, link)),
                       ucp_inherit_refuse(worker));
    }
    return count;
}

const ucp_feature_t ucp_tag_feature = {
    .messages = UCP_MESSAGES(
        {UCP_WIRE_TAG, ucp_tag_on_replayed, UCP_WIRE_SINGLE_SIZE, .direct = ucp_tag_on_single},
        {UCP_WIRE_TAG_LONG, ucp_tag_on_long, .head_length = UCP_WIRE_LONG_SIZE},
        {UCP_WIRE_TAG_RTS, ucp_tag_on_rts, .head_length = UCP_WIRE_RTS_SIZE},
        {UCP_WIRE_TAG_BUFFERED_RTS, ucp_tag_on_buffered_rts, .head_length = UCP_WIRE_RTS_SIZE},
        {UCP_WIRE_CANCEL, ucp_tag_on_cancel, .head_length = sizeof(uint64_t)}),
    .worker_size = sizeof(ucp_matcher_t),
    .worker_init = ucp_tag_worker_init,
    .worker_cleanup = ucp_tag_worker_cleanup,
    .worker_attend = ucp_tag_worker_attend};
