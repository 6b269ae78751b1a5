/*
 * A request: one operation, the user's or our own. The user's handle points just past it.
 *
 * Every request finishes in the same way. It keeps its first error and a reference count. The
 * posting call, a queue, a transport, an awaited reply and an arriving body each have a reference.
 * The request completes when the last one is dropped, so aborting is the same for every protocol.
 */
#pragma once

#include <ucp/api/ucpx.h>
#include <ucp/core/ep.h>
#include <ucp/mem/region.h>

typedef enum {
    UCP_REQUEST_INTERNAL,
    UCP_REQUEST_SEND, /* any kind of message, a put or an atomic */
    UCP_REQUEST_FLUSH,
    UCP_REQUEST_TAG_RECV,
    UCP_REQUEST_DATA_RECV /* of a stream or an active message */
} ucp_request_kind_t;

enum {
    UCP_REQUEST_EXTERNAL = UCP_OP_ATTR_FIELD_REQUEST, /* bit 0: in the user's memory */

    UCP_REQUEST_RELEASED = UCS_BIT(1),   /* goes back to the pool when it completes */
    UCP_REQUEST_CANCELABLE = UCS_BIT(2), /* a receive or a message that has not been matched */
    UCP_REQUEST_QUEUED = UCS_BIT(3),
    UCP_REQUEST_HARMLESS = UCS_BIT(4),  /* succeeds even if its endpoint fails */
    UCP_REQUEST_AT_ONCE = UCS_BIT(5),   /* FORCE_IMM_CMPL: its step does all of it, or nothing */
    UCP_REQUEST_IN_REGION = UCS_BIT(6), /* its data is from ucp_data_init_region() */
    UCP_REQUEST_PAUSES = UCS_BIT(7),    /* its endpoint; see backlog.h */

    UCP_REQUEST_FAST = UCP_OP_ATTR_FLAG_FAST_CMPL,
    UCP_REQUEST_MULTI = UCP_OP_ATTR_FLAG_MULTI_SEND
};

typedef struct ucp_request ucp_request_t;

/*
 * A step runs when its request is at the head of a queue. UCS_ERR_NO_RESOURCE means "try again",
 * and any other result dequeues the request. A step completes nothing and calls no user callback
 * but a datatype's. It may put another request ahead of its own, or hand over to a further step.
 */
typedef ucs_status_t (*ucp_step_t)(ucp_request_t *request);

/* Whether the request's data follows the head of its message, and how the transport gets it. */
typedef enum {
    UCP_BODY_NONE,
    UCP_BODY_COPIED,
    UCP_BODY_ZCOPY /* a byte stream may read plain data in place, until the request completes */
} ucp_body_t;

/* The message that a request sends next; see channel/channel.h. */
typedef struct {
    ucp_wire_head_t head;
    const void *header; /* the user's, or a worker address */
    uint16_t header_length;
    uint16_t rkeys_length;
    uint8_t id;
    uint8_t head_length;
    ucp_lane_t lane;
    ucp_body_t body : 7;
    bool is_started : 1;
} ucp_outgoing_t;

/* A request's buffer and the peer's, for puts and gets; see channel/transfer.h. */
typedef struct {
    ucp_lanes_t lanes;      /* the rails that carry the data */
    ucp_lanes_t registered; /* the rails whose memhs must be deregistered */
    ucp_lanes_t unread;     /* see ucp_transfer_end_with_read() */
    bool reads_remote;
    uint64_t address;
    uct_mem_h memhs[UCP_MAX_LANES];
    uct_rkey_t keys[UCP_MAX_LANES];
    uct_completion_t comp;
    ucp_step_t sequel; /* runs when the transfer has ended */
} ucp_transfer_t;

struct ucp_request {
    ucs_list_link_t link;
    ucs_status_t status; /* what the user sees: UCS_INPROGRESS until completion */
    ucp_request_kind_t kind : 8;
    uint32_t flags;
    uint32_t expects;      /* bits for the kinds of message that it awaits, or 0 */
    uct_completion_t refs; /* the count of references, and the first error */
    ucp_worker_h worker;
    ucp_ep_h ep;
    void (*callback)(void); /* of the type that goes with the kind, or NULL */
    void *user_data;
    ucp_data_t data;
    ucp_mem_h memh; /* the user's for the buffer, or NULL */
    ucp_tag_recv_info_t info;

    uint64_t area[10]; /* for its protocol; see UCP_REQUEST_AREA() */

    /* The rest is only for a request that is attached to an endpoint. */
    ucp_step_t step;

    /* Optional. Releases what the protocol has taken, at completion. Returns the final status. */
    ucs_status_t (*undo)(ucp_request_t *request, ucs_status_t status);

    uint64_t id; /* while it awaits a reply */
    ucs_list_link_t awaiting_link;
    void (*on_done)(ucp_request_t *request, ucs_status_t status); /* if set, takes a DONE */
    ucp_outgoing_t out;
    ucp_transfer_t transfer;
};

/* Marks a struct that is laid over the area, whose bytes have had other types before. */
#define UCP_MAY_ALIAS __attribute__((may_alias))

/* Defines a function that lays a protocol's own struct over a request's area. */
#define UCP_REQUEST_AREA(type, function)                                                           \
    _Static_assert(sizeof(type) <= sizeof(((ucp_request_t *)0)->area), #type " fits a request");   \
    UCS_INLINE __typeof__(type) *function(const ucp_request_t *request)                            \
    {                                                                                              \
        return (void *)request->area;                                                              \
    }

/* An alignment attribute would be wrong: a request in the user's memory is only word-aligned. */
_Static_assert(sizeof(ucp_request_t) % 16 == 0 && _Alignof(ucp_request_t) == sizeof(void *),
               "the user's area behind a pooled request is aligned as malloc would");

UCS_INLINE ucp_request_t *ucp_request_of(void *handle)
{
    return (ucp_request_t *)handle - 1;
}

void ucp_request_on_last_ref(uct_completion_t *refs);
ucs_status_t ucp_request_detach(ucp_request_t *request, ucs_status_t status);
ucs_status_ptr_t ucp_request_return_done(ucp_request_t *request, const ucp_request_param_t *param);

/* Whether ucp_request_take() has a request to give: the user's own, or a free one. */
UCS_INLINE bool ucp_request_is_at_hand(ucp_worker_h worker, const ucp_request_param_t *param)
{
    return (param->op_attr_mask & UCP_OP_ATTR_FIELD_REQUEST) || worker->requests.free != NULL;
}

UCS_INLINE ucp_request_t *ucp_request_take(ucp_worker_h worker, const ucp_request_param_t *param)
{
    return param->op_attr_mask & UCP_OP_ATTR_FIELD_REQUEST ? ucp_request_of(param->request)
                                                           : ucs_pool_get(&worker->requests);
}

UCS_INLINE void ucp_request_init(ucp_request_t *request, ucp_worker_h worker,
                                 ucp_request_kind_t kind, uint32_t flags,
                                 const ucp_request_param_t *param)
{
    uint32_t fields = param->op_attr_mask;

    request->status = UCS_INPROGRESS;
    request->kind = kind;
    request->flags =
        flags | (fields & (UCP_REQUEST_EXTERNAL | UCP_REQUEST_FAST | UCP_REQUEST_MULTI));
    request->expects = 0;
    request->refs = (uct_completion_t){ucp_request_on_last_ref, 1, UCS_OK};
    request->worker = worker;
    request->ep = NULL;
    request->callback = fields & UCP_OP_ATTR_FIELD_CALLBACK ? (void (*)(void))param->cb.send : NULL;
    request->user_data = fields & UCP_OP_ATTR_FIELD_USER_DATA ? param->user_data : NULL;
    request->memh = fields & UCP_OP_ATTR_FIELD_MEMH ? param->memh : NULL;
}

/* Returns a request with no data and the caller's reference, or NULL if memory has run out. */
UCS_INLINE ucp_request_t *ucp_request_get(ucp_worker_h worker, ucp_request_kind_t kind,
                                          const ucp_request_param_t *param)
{
    ucp_request_t *request = ucp_request_take(worker, param);
    if (ucs_likely(request != NULL)) {
        ucp_request_init(request, worker, kind, 0, param);
        ucp_data_init_bytes(&request->data, NULL, 0);
    }
    return request;
}

/* Returns a request that frees itself. If memory has run out, fails the endpoint and gives NULL. */
ucp_request_t *ucp_request_get_internal(ucp_ep_h ep, ucp_send_nbx_callback_t callback, void *arg);

/* Returns a request that references its parent and passes its error on to it; or NULL. */
ucp_request_t *ucp_request_get_child(ucp_request_t *parent);

UCS_INLINE void ucp_request_attach(ucp_request_t *request, ucp_ep_h ep)
{
    if (request->ep == NULL) {
        request->ep = ep;
        request->undo = NULL;
        ep->requests++;
    }
}

/* Keeps the first error. UCS_OK changes nothing. */
UCS_INLINE void ucp_request_set_error(ucp_request_t *request, ucs_status_t status)
{
    uct_completion_update_status(&request->refs, status);
}

/* Makes the user's buffer the request's data, or sets the request's error. */
UCS_INLINE void ucp_request_set_data(ucp_request_t *request, const void *buffer, size_t count,
                                     const ucp_request_param_t *param, bool is_source)
{
    ucp_request_set_error(request, ucp_data_init(&request->data, request->worker->context, buffer,
                                                 count, param, is_source));
}

UCS_INLINE void ucp_request_ref(ucp_request_t *request)
{
    request->refs.count++;
}

/* Takes the result of a transport call on &request->refs, and references a posted request. */
UCS_INLINE ucs_status_t ucp_request_ref_if_posted(ucp_request_t *request, ucs_status_t status)
{
    if (status != UCS_INPROGRESS) {
        return status;
    }
    ucp_request_ref(request);
    ucp_wakeup_sleeper(request->worker);
    return UCS_OK;
}

UCS_INLINE ucs_status_t ucp_request_final_status(ucp_request_t *request)
{
    ucp_data_finish(&request->data);
    return request->ep == NULL ? request->refs.status
                               : ucp_request_detach(request, request->refs.status);
}

/* Whether completing the request takes more than a store of the status. */
UCS_INLINE bool ucp_request_is_watched(const ucp_request_t *request)
{
    return request->callback != NULL || (request->flags & UCP_REQUEST_RELEASED);
}

UCS_INLINE void ucp_request_call_back(ucp_request_t *request, ucs_status_t status)
{
    /*
     * Once the status is stored, another thread may reuse a request in the user's memory, and the
     * callback may free any request. So only a RELEASED request is read afterwards.
     */
    void (*callback)(void) = request->callback;
    void *user_data = request->user_data;
    ucp_request_kind_t kind = request->kind;
    ucp_tag_recv_info_t info = request->info;
    bool is_ours = request->flags & UCP_REQUEST_RELEASED;
    __atomic_store_n(&request->status, status, __ATOMIC_RELEASE);

    if (callback != NULL && kind == UCP_REQUEST_TAG_RECV) {
        ((ucp_tag_recv_nbx_callback_t)callback)(request + 1, status, &info, user_data);
    } else if (callback != NULL && kind == UCP_REQUEST_DATA_RECV) {
        ((ucp_stream_recv_nbx_callback_t)callback)(request + 1, status, info.length, user_data);
    } else if (callback != NULL) {
        ((ucp_send_nbx_callback_t)callback)(request + 1, status, user_data);
    }
    if (is_ours) {
        ucs_pool_put(&request->worker->requests, request);
    }
}

UCS_INLINE void ucp_request_complete(ucp_request_t *request)
{
    ucs_status_t status = ucp_request_final_status(request);

    if (ucp_request_is_watched(request)) {
        ucp_request_call_back(request, status);
    } else {
        __atomic_store_n(&request->status, status, __ATOMIC_RELEASE);
    }
}

/* Drops a reference, and keeps the status if that is the request's first error. */
UCS_INLINE void ucp_request_unref(ucp_request_t *request, ucs_status_t status)
{
    uct_completion_finish(&request->refs, status);
}

/* Drops the posting call's reference, and gives what that call returns. */
UCS_INLINE ucs_status_ptr_t ucp_request_return(ucp_request_t *request,
                                               const ucp_request_param_t *param)
{
    if (--request->refs.count > 0) {
        return request + 1;
    }
    return ucp_request_return_done(request, param);
}

/* Like ucp_request_return(), but always returns the request, whose callback runs in progress. */
ucs_status_ptr_t ucp_request_return_later(ucp_request_t *request);

/* The result of a call that needed no request. One in the user's memory is marked complete. */
UCS_INLINE ucs_status_ptr_t ucp_request_none(const ucp_request_param_t *param)
{
    if (ucs_unlikely(param->op_attr_mask & UCP_OP_ATTR_FIELD_REQUEST)) {
        ucp_request_t *request = ucp_request_of(param->request);
        request->status = UCS_OK;
        request->kind = UCP_REQUEST_SEND;
        request->flags = UCP_REQUEST_EXTERNAL;
        request->worker = NULL;
        request->data.memory_type = UCS_MEMORY_TYPE_HOST;
    }
    return NULL;
}

/* Whether a call may go without a request: no callback is owed, and no device memory is named. */
UCS_INLINE bool ucp_request_is_optional(const ucp_request_param_t *param)
{
    uint32_t fields = param->op_attr_mask;
    if (ucs_likely(!(fields & (UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_MEMORY_TYPE)))) {
        return true;
    }
    return !(fields & UCP_OP_ATTR_FLAG_NO_IMM_CMPL) && param->memory_type == UCS_MEMORY_TYPE_HOST;
}

/*
 * Returns the length of a call's data if the call needs no request, or else SIZE_MAX. A request in
 * the user's memory is marked complete at once, so that nothing is left to do after the send.
 */
UCS_INLINE size_t ucp_param_plain_length(const ucp_request_param_t *param, size_t count)
{
    const uint32_t fields = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REQUEST |
                            UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    if (ucs_likely(!(param->op_attr_mask & fields))) {
        return count;
    }

    ucp_datatype_t datatype = ucp_param_datatype(param);
    if (!ucp_dt_is_contiguous(datatype) || !ucp_request_is_optional(param)) {
        return SIZE_MAX;
    }
    ucp_request_none(param);
    return ucp_dt_contiguous_length(datatype, count);
}

/*
 * Returns parameters that state the memory type of a call's contiguous buffer, so that no driver is
 * asked about a host buffer again. They are `copy`, unless the call's own will do.
 */
UCS_INLINE const ucp_request_param_t *ucp_param_classify(ucp_worker_h worker,
                                                         const ucp_request_param_t *param,
                                                         const void *buffer, size_t count,
                                                         ucp_request_param_t *copy)
{
    return ucs_likely(worker->context->memory_types == 0) ||
                   ucp_param_memory_type(param) == UCS_MEMORY_TYPE_HOST
               ? param
               : ucp_param_detect(worker->context, param, buffer, count, copy);
}

/*
 * Keeps a call's arguments on the stack for the slow path, in case the transport has no room. Left
 * to itself the compiler saves and restores a register for each, at three times the instructions.
 */
#define UCP_SPILL(arguments) __asm__("" : "+m"(arguments))

UCS_INLINE uint32_t ucp_param_flags(const ucp_request_param_t *param)
{
    return param->op_attr_mask & UCP_OP_ATTR_FIELD_FLAGS ? param->flags : 0;
}
