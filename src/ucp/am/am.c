/*
 * Active messages. A handler sees a small message where the transport left it. The data is copied
 * to a descriptor, which the handler may then keep, only if it comes in pieces, needs aligning, or
 * the handler has asked for that.
 */
#include <ucp/am/am.h>

#include <ucp/proto/rndv.h>

#include <ucs/debug/log.h>

#include <stdlib.h>

typedef struct {
    ucp_am_recv_callback_t callback;
    ucp_am_callback_t legacy_callback; /* gets no header, and always the data rather than an RTS */
    void *arg;
    uint32_t flags;
} ucp_am_handler_t;

/* A worker's state for active messages. */
typedef struct {
    ucp_am_handler_t *handlers;
    unsigned handler_count;
    size_t alignment;
    size_t max_header;
} ucp_am_t;

UCS_INLINE ucp_am_t *ucp_am(ucp_worker_h worker)
{
    return worker->states[UCP_SLOT_AM];
}

ucs_status_t ucp_am_configure(ucp_worker_h worker, size_t alignment, size_t max_message)
{
    if (!ucs_is_pow2(alignment) || alignment > UINT32_MAX) {
        ucs_error("the alignment of active messages, %zu, is not a power of two", alignment);
        return UCS_ERR_INVALID_PARAM;
    }
    ucp_am(worker)->alignment = alignment;
    ucp_am(worker)->max_header = ucs_align_down(
        max_message - sizeof(ucp_wire_head_t) - sizeof(ucp_wire_replay_t), sizeof(uint64_t));
    return UCS_OK;
}

size_t ucp_am_max_header(ucp_worker_h worker)
{
    return ucp_am(worker)->max_header;
}

static ucs_status_t ucp_am_set_handler(ucp_worker_h worker, unsigned id, ucp_am_handler_t handler)
{
    ucp_am_t *am = ucp_am(worker);

    if (id > UINT16_MAX) {
        ucs_error("active message id %u is above the limit of %u", id, UINT16_MAX);
        return UCS_ERR_INVALID_PARAM;
    }

    ucp_worker_lock(worker);
    if (id >= am->handler_count) {
        unsigned count = ucs_roundup_pow2(id + 1);
        ucp_am_handler_t *handlers = realloc(am->handlers, count * sizeof(*handlers));
        if (handlers == NULL) {
            ucp_worker_unlock(worker);
            return ucs_no_memory("a handler of active messages");
        }
        memset(handlers + am->handler_count, 0, (count - am->handler_count) * sizeof(*handlers));
        am->handlers = handlers;
        am->handler_count = count;
    }
    am->handlers[id] = handler;
    ucp_worker_unlock(worker);
    return UCS_OK;
}

ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker,
                                            const ucp_am_handler_param_t *param)
{
    const uint64_t needed = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB;

    if ((param->field_mask & needed) != needed) {
        ucs_error("an active message handler needs an id and a callback");
        return UCS_ERR_INVALID_PARAM;
    }
    return ucp_am_set_handler(
        worker, param->id,
        (ucp_am_handler_t){.callback = param->cb,
                           .arg = UCP_PARAM(param, UCP_AM_HANDLER_PARAM_FIELD_ARG, arg, NULL),
                           .flags = UCP_PARAM(param, UCP_AM_HANDLER_PARAM_FIELD_FLAGS, flags, 0)});
}

ucs_status_t ucp_worker_set_am_handler(ucp_worker_h worker, uint16_t id, ucp_am_callback_t callback,
                                       void *arg, uint32_t flags)
{
    return ucp_am_set_handler(
        worker, id, (ucp_am_handler_t){.legacy_callback = callback, .arg = arg, .flags = flags});
}

ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length,
                                 const void *buffer, size_t count, const ucp_request_param_t *param)
{
    uint32_t flags = ucp_param_flags(param);
    ucp_wire_head_t head = {.message.am = {id, !!(flags & UCP_AM_SEND_FLAG_REPLY), header_length}};

    if (ucs_unlikely(id > UINT16_MAX || header_length > ucp_am(ep->worker)->max_header)) {
        ucs_error(
            "cannot send active message %u with a header of %zu bytes: the limits are %u and %zu",
            id, header_length, UINT16_MAX, ucp_am(ep->worker)->max_header);
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);
    }
    if (header_length == 0 && !(flags & UCP_AM_SEND_FLAG_RNDV)) {
        return ucp_message_send_call(ep, buffer, count, head.word, param, UCP_WIRE_AM);
    }

    ucp_message_t message = {UCP_WIRE_AM, head.word, UCP_OPERATION_SEND,
                             flags,       header,    header_length};
    ucp_worker_h worker = ep->worker;
    ucp_worker_lock(worker);
    return ucp_worker_leave(worker, ucp_message_send(ep, &message, buffer, count, param));
}

static ucp_am_handler_t ucp_am_handler(ucp_worker_h worker, unsigned id)
{
    return id < ucp_am(worker)->handler_count ? ucp_am(worker)->handlers[id]
                                              : (ucp_am_handler_t){0};
}

/* Calls the user's handler, and returns its result. */
UCS_INLINE ucs_status_t ucp_am_call(ucp_ep_h ep, ucp_wire_am_t am, const void *header, void *data,
                                    size_t length, uint64_t attributes)
{
    ucp_am_handler_t handler = ucp_am_handler(ep->worker, am.id);
    ucp_am_recv_param_t param = {attributes, NULL};

    if (am.wants_reply) {
        param = (ucp_am_recv_param_t){attributes | UCP_AM_RECV_ATTR_FIELD_REPLY_EP, ep};
        if (ep->holder == UCP_EP_HIDDEN) {
            ep->holder = UCP_EP_REPLY;
        } else if (ep->holder == UCP_EP_CLOSED) {
            ep->holder = UCP_EP_CLOSED_REPLY;
        }
    }

    if (ucs_likely(handler.callback != NULL)) {
        return handler.callback(handler.arg, am.header_length > 0 ? header : NULL, am.header_length,
                                data, length, &param);
    }
    if (handler.legacy_callback != NULL) {
        return handler.legacy_callback(
            handler.arg, data, length, param.reply_ep,
            attributes & UCP_AM_RECV_ATTR_FLAG_DATA ? UCP_CB_PARAM_FLAG_DATA : 0);
    }
    ucs_warn("dropped an active message of %zu bytes: id %u has no handler", length, am.id);
    return UCS_OK;
}

/* Frees a descriptor, or marks it if its handler is still running. If it is an RTS that nobody has
 * fetched, the send completes with this status. */
static void ucp_am_discard(ucp_worker_h worker, ucp_recv_desc_t *desc, ucs_status_t status)
{
    if ((desc->flags & UCP_DESC_RTS) && !(desc->flags & UCP_DESC_CONSUMED)) {
        ucp_channel_reply_done(desc->ep, ucp_rndv_kept(desc)->request, status);
    }
    if (desc->flags & UCP_DESC_IN_HANDLER) {
        desc->flags |= UCP_DESC_CONSUMED;
    } else {
        ucs_list_del(&desc->link);
        ucp_desc_free(worker, desc);
    }
}

static void ucp_am_call_with_desc(ucp_recv_desc_t *desc, const void *header)
{
    ucp_worker_h worker = desc->ep->worker;
    bool is_rndv = desc->flags & UCP_DESC_RTS;

    desc->flags |= UCP_DESC_IN_HANDLER;
    ucs_list_add_tail(&ucp_budget(worker)->user_descs, &desc->link);
    ucs_status_t status =
        ucp_am_call(desc->ep, desc->am, header, desc->data, desc->length,
                    is_rndv ? UCP_AM_RECV_ATTR_FLAG_RNDV : UCP_AM_RECV_ATTR_FLAG_DATA);
    desc->flags &= ~UCP_DESC_IN_HANDLER;
    if (status != UCS_INPROGRESS || (desc->flags & UCP_DESC_CONSUMED)) {
        ucp_am_discard(worker, desc, status);
    }
}

/* In a descriptor, the user's header lies behind the data. */
static void *ucp_am_desc_header(ucp_recv_desc_t *desc)
{
    return desc->data + ucs_align_up(desc->length, sizeof(uint64_t));
}

static void ucp_am_on_assembled(void *handle, ucs_status_t status, void *arg)
{
    ucp_recv_desc_t *desc = arg;

    if (status == UCS_OK) {
        ucp_am_call_with_desc(desc, ucp_am_desc_header(desc));
    } else {
        ucp_desc_free(desc->ep->worker, desc);
    }
}

/* Advances the payload past the user's header. On false the endpoint has failed. */
UCS_INLINE bool ucp_am_skip_header(ucp_ep_h ep, ucp_wire_am_t am, ucp_payload_t *payload)
{
    size_t padded = ucp_wire_pad(am.header_length);
    if (ucs_unlikely(padded > payload->length)) {
        ucp_ep_fail_protocol(ep, "an active message shorter than its header");
        return false;
    }
    ucp_payload_skip(payload, padded);
    return true;
}

/* Collects the data in a descriptor for the handler. `rts` is as in ucp_desc_fill(). */
static void ucp_am_assemble(ucp_ep_h ep, ucp_wire_am_t am, const void *header, size_t length,
                            const ucp_wire_rts_t *rts, ucp_payload_t payload)
{
    size_t size = ucs_min(length, (size_t)PTRDIFF_MAX) + sizeof(uint64_t) + am.header_length;

    ucp_recv_desc_t *desc = ucp_desc_alloc(ep, size, ucp_am(ep->worker)->alignment);
    if (desc != NULL) {
        desc->am = am;
        desc->length = length;
        ucs_copy_small(ucp_am_desc_header(desc), header, am.header_length);
        ucp_desc_fill(desc, rts, payload, ucp_am_on_assembled);
    }
}

UCS_INLINE void ucp_am_deliver(ucp_ep_h ep, ucp_wire_am_t am, ucp_payload_t payload)
{
    const void *header = payload.bytes;

    if (!ucp_am_skip_header(ep, am, &payload)) {
        return;
    }
    if (ucs_unlikely((ucp_am_handler(ep->worker, am.id).flags & UCP_AM_FLAG_PERSISTENT_DATA) ||
                     ((uintptr_t)payload.bytes & (ucp_am(ep->worker)->alignment - 1)))) {
        ucp_am_assemble(ep, am, header, payload.length, NULL, payload);
    } else {
        ucp_am_call(ep, am, header, (void *)payload.bytes, payload.length, 0);
    }
}

static void ucp_am_on_single(void *owner, void *data, size_t length, uct_ep_h source, unsigned id)
{
    ucp_wire_am_t am;

    if (ucp_dispatch_accepts(owner, length)) {
        memcpy(&am, data, sizeof(am));
        ucp_payload_t payload = {(char *)data + sizeof(am), length - sizeof(am), UCP_LANE_ORDERED};
        ucp_am_deliver(owner, am, payload);
    } else {
        ucp_dispatch(owner, data, length, source, id);
    }
}

static void ucp_am_on_replayed(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucp_am_deliver(ep, head->message.am, payload);
}

static void ucp_am_on_long(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    const void *header = payload.bytes;

    if (ucp_am_skip_header(ep, head->message.am, &payload)) {
        ucp_am_assemble(ep, head->message.am, header, head->message.length, NULL, payload);
    }
}

static void ucp_am_on_rts(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    const ucp_wire_message_t *message = &head->message;
    const ucp_payload_t tail = payload;

    if (!ucp_rndv_check(ep, &message->rts, payload.length)) {
        return;
    }
    ucp_payload_skip(&payload, ucp_rndv_tail_length(&message->rts));
    const void *header = payload.bytes;
    if (!ucp_am_skip_header(ep, message->am, &payload)) {
        return;
    }
    if (ucp_am_handler(ep->worker, message->am.id).legacy_callback != NULL) {
        ucp_am_assemble(ep, message->am, header, message->rts.length, &message->rts, tail);
        return;
    }

    ucp_recv_desc_t *desc = ucp_rndv_keep(ep, &message->rts, tail.bytes);
    if (desc != NULL) {
        desc->am = message->am;
        ucp_am_call_with_desc(desc, header);
    }
}

void ucp_am_data_release(ucp_worker_h worker, void *data)
{
    ucp_worker_lock(worker);
    ucp_am_discard(worker, ucp_desc_of(data), UCS_OK);
    ucp_worker_unlock(worker);
}

ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *data, void *buffer, size_t count,
                                      const ucp_request_param_t *param)
{
    ucp_recv_desc_t *desc = ucp_desc_of(data);

    ucp_worker_lock(worker);
    bool is_rndv = desc->flags & UCP_DESC_RTS;
    ucp_request_t *request = ucp_request_get(worker, UCP_REQUEST_DATA_RECV, param);
    if (request == NULL) {
        return ucp_worker_leave(worker, UCS_STATUS_PTR(UCS_ERR_NO_MEMORY));
    }

    request->info.length = desc->length;
    ucp_request_set_data(request, buffer, count, param, false);
    if (desc->flags & UCP_DESC_CONSUMED) {
        ucs_error("this active message's data has been received or released already");
        ucp_request_set_error(request, UCS_ERR_INVALID_PARAM);
    } else if (request->refs.status != UCS_OK) {
        ucp_am_discard(worker, desc, UCS_OK); /* it is ours even if the call fails */
    } else if (is_rndv && (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)) {
        ucp_request_set_error(request, UCS_ERR_NO_RESOURCE);
    }
    if (request->refs.status != UCS_OK) {
        return ucp_worker_leave(worker, ucp_request_return(request, param));
    }

    if (desc->length > request->data.length) {
        ucp_request_set_error(request, UCS_ERR_MESSAGE_TRUNCATED);
    } else if (!is_rndv) {
        ucp_request_set_error(request, ucp_request_unpack(request, desc->data, desc->length, 0));
    }
    if (is_rndv) {
        ucp_rndv_receive_kept(request, desc);
    }
    desc->flags |= UCP_DESC_CONSUMED;
    ucp_am_discard(worker, desc, UCS_OK);

    /* MPICH cannot take a rendezvous that is done at once, whatever the flags that it passes. */
    return ucp_worker_leave(worker, is_rndv ? ucp_request_return_later(request)
                                            : ucp_request_return(request, param));
}

static void ucp_am_worker_cleanup(ucp_worker_h worker)
{
    free(ucp_am(worker)->handlers);
}

const ucp_feature_t ucp_am_feature = {
    .messages = UCP_MESSAGES(
        {UCP_WIRE_AM, ucp_am_on_replayed, UCP_WIRE_SINGLE_SIZE, .direct = ucp_am_on_single},
        {UCP_WIRE_AM_LONG, ucp_am_on_long, .head_length = UCP_WIRE_LONG_SIZE},
        {UCP_WIRE_AM_RTS, ucp_am_on_rts, .head_length = UCP_WIRE_RTS_SIZE}),
    .worker_size = sizeof(ucp_am_t),
    .worker_cleanup = ucp_am_worker_cleanup};
