/*
 * A request: one operation, the user's or our own. The user's handle points just past it.
 *
 * There is one way to finish. A request keeps its first error and a count of holds: by the call
 * that posts it, a queue, a transport, an awaited reply, a body that is still arriving. It
 * completes when the last hold is dropped, so aborting it is dropping holds, whatever the protocol.
 */
#ifndef UCP_REQUEST_H
#define UCP_REQUEST_H

#include <ucp/api/ucpx.h>
#include <ucp/core/ep.h>
#include <ucp/dt/dt.h>

typedef enum {
    UCP_REQUEST_INTERNAL,
    UCP_REQUEST_SEND, /* any kind of message, a put or an atomic */
    UCP_REQUEST_FLUSH,
    UCP_REQUEST_TAG_RECV,
    UCP_REQUEST_DATA_RECV /* of a stream or an active message */
} ucp_request_kind_t;

enum {
    UCP_REQUEST_EXTERNAL = UCP_OP_ATTR_FIELD_REQUEST, /* bit 0: in the user's memory */

    UCP_REQUEST_RELEASED = UCS_BIT(1), /* goes back to the pool when it completes */
    UCP_REQUEST_POSTED = UCS_BIT(2),   /* a receive that can be cancelled */
    UCP_REQUEST_QUEUED = UCS_BIT(3),
    UCP_REQUEST_HARMLESS = UCS_BIT(4), /* a flush that a peer's departure cannot fail */

    /* What completion must undo. */
    UCP_REQUEST_REGISTERED = UCS_BIT(5), /* bulk.registered */
    UCP_REQUEST_OWNS_EXTRA = UCS_BIT(6), /* out.extra */
    UCP_REQUEST_AIMED = UCS_BIT(7),      /* rma.rkey, rma.signal.rkey and rma.list */
    UCP_REQUEST_READS = UCS_BIT(8),      /* counts in the endpoint's rma.reads */
    UCP_REQUEST_UNSETTLED = UCS_BIT(9),  /* counts in the endpoint's rma.unsettled */
    UCP_REQUEST_CONFIRMS = UCS_BIT(10),  /* its completion confirms rma.covers */

    UCP_REQUEST_AT_ONCE = UCS_BIT(11),   /* FORCE_IMM_CMPL: its step does all of it, or nothing */
    UCP_REQUEST_UNMATCHED = UCS_BIT(12), /* a message that no receiver is known to have taken */
    UCP_REQUEST_IN_REGION = UCS_BIT(13), /* its data is in rma.region, which may get unmapped */
    UCP_REQUEST_EXPECTED = UCS_BIT(14),  /* a tagged receive that was posted before its RTS came */
    UCP_REQUEST_BUFFERED = UCS_BIT(15),  /* a send that goes as UCP_WIRE_TAG_BUFFERED_RTS */

    UCP_REQUEST_FAST = UCP_OP_ATTR_FLAG_FAST_CMPL,
    UCP_REQUEST_MULTI = UCP_OP_ATTR_FLAG_MULTI_SEND,
    UCP_REQUEST_TIMED = UCS_BIT(20) /* a receive that counts in the endpoint's adapt */
};

typedef struct ucp_request ucp_request_t;

/*
 * Runs when the request is at the head of its queue. UCS_ERR_NO_RESOURCE means "try again", and
 * anything else takes it off the queue. A step completes nothing and calls no user callback but a
 * datatype's. It may put another request ahead of its own, or hand over to a further step.
 */
typedef ucs_status_t (*ucp_step_t)(ucp_request_t *request);

/* A tagged or active message, until it becomes a rendezvous. */
typedef struct {
    uint32_t flags; /* UCP_AM_SEND_FLAG_* */
    ucp_operation_t operation;
    ucp_proto_t proto;
} ucp_send_state_t;

struct ucp_request {
    ucs_list_link_t link;
    ucs_status_t status; /* what the user sees: UCS_INPROGRESS until completion */
    ucp_request_kind_t kind : 8;
    uint32_t flags;
    uint32_t expects; /* bits for the kinds of message that it awaits, or 0 */
    uct_completion_t holds;
    ucp_worker_h worker;
    ucp_ep_h ep;
    void (*callback)(void); /* of the type that goes with the kind, or NULL */
    void *user_data;
    ucp_data_t data;
    ucp_mem_h memh; /* the user's for the buffer, or NULL */
    ucp_tag_recv_info_t info;
    uint64_t padding; /* see the assertion below */

    union {
        ucp_match_entry_t posted;

        struct {
            size_t unit; /* a partial receive is a multiple of this; 0 to wait for all */
        } stream;

        /* A request that talks to a peer. */
        struct {
            ucp_step_t step;
            uint64_t id;
            ucs_list_link_t awaiting_link;
            void (*on_done)(ucp_request_t *request, ucs_status_t status);

            /* The message that it sends next. */
            struct {
                ucp_wire_head_t head;
                size_t cost; /* that a tagged message has spent of the window */
                const void *extra;
                uint32_t extra_length;
                uint32_t fences; /* the worker's count when the user's send was posted */
                uint8_t id;
                uint8_t head_length;
                ucp_lane_t lane;
                bool with_data;
                bool is_started;
            } out;

            /* Its buffer and the peer's, for puts and gets. */
            struct {
                ucp_lanes_t lanes;      /* that it takes */
                ucp_lanes_t registered; /* whose handles are its own */
                uint64_t address;
                uct_mem_h memhs[UCP_MAX_LANES];
                uct_rkey_t keys[UCP_MAX_LANES];
                uct_completion_t transfer;
                ucp_step_t sequel; /* runs when the transfer has ended */
            } bulk;

            union {
                ucp_send_state_t send;
                struct {
                    size_t length; /* of all; the data ends with the piece that is being sent */
                    bool has_piece;
                } stream_send;
                struct {
                    uint64_t peer_request;
                    ucp_rndv_scheme_t scheme; /* that the sender has proposed */
                } rndv;
                struct {
                    ucp_rkey_h rkey;           /* NULL for a list, or a signal alone */
                    struct ucp_put_list *list; /* or NULL */
                    ucpx_signal_t signal;      /* its rkey is NULL if there is none */
                    union {
                        uint64_t region; /* at the target */
                        uint64_t guess;  /* what a NIC's compare-swap expects */
                    };
                    uint64_t old_word; /* and what it has found */
                    uint32_t fences;   /* the worker's count when it was posted */
                    uint32_t access;   /* the one UCT_MD_MEM_ACCESS_REMOTE_* right that it needs */
                    struct {
                        uint32_t by_message, by_device;
                    } covers;
                } rma;
            };
        };
    };
};

/* By its size, and not by an attribute: a request in the user's memory is only word-aligned. */
_Static_assert(sizeof(ucp_request_t) % 16 == 0 && _Alignof(ucp_request_t) == sizeof(void *),
               "the user's area behind a pooled request is aligned as malloc would");

UCS_INLINE ucp_request_t *ucp_request_of(void *handle)
{
    return (ucp_request_t *)handle - 1;
}

void ucp_request_on_last_hold(uct_completion_t *holds);
ucs_status_t ucp_request_wind_up(ucp_request_t *request, ucs_status_t status);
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
    request->holds = (uct_completion_t){ucp_request_on_last_hold, 1, UCS_OK};
    request->worker = worker;
    request->ep = NULL;
    request->callback = fields & UCP_OP_ATTR_FIELD_CALLBACK ? (void (*)(void))param->cb.send : NULL;
    request->user_data = fields & UCP_OP_ATTR_FIELD_USER_DATA ? param->user_data : NULL;
    request->memh = fields & UCP_OP_ATTR_FIELD_MEMH ? param->memh : NULL;
}

/* Held once, by the caller, and with no data. Returns NULL when memory has run out. */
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

/* One of our own, which frees itself. Without the memory for it, the endpoint fails. */
ucp_request_t *ucp_request_get_internal(ucp_ep_h ep, ucp_send_nbx_callback_t callback, void *arg);

/* A part of the parent's work: it holds the parent, and passes its error on. May return NULL. */
ucp_request_t *ucp_request_get_child(ucp_request_t *parent);

UCS_INLINE void ucp_request_attach(ucp_request_t *request, ucp_ep_h ep)
{
    if (request->ep == NULL) {
        request->ep = ep;
        ep->requests++;
    }
}

UCS_INLINE ucp_buffer_kind_t ucp_request_buffer_kind(const ucp_request_t *request)
{
    return !ucp_data_is_contiguous(&request->data) ? UCP_BUFFER_SCATTERED
           : request->memh != NULL                 ? UCP_BUFFER_REGISTERED
                                                   : UCP_BUFFER_CONTIGUOUS;
}

/* Keeps the first error. UCS_OK changes nothing. */
UCS_INLINE void ucp_request_note(ucp_request_t *request, ucs_status_t status)
{
    uct_completion_update_status(&request->holds, status);
}

UCS_INLINE void ucp_request_hold(ucp_request_t *request)
{
    request->holds.count++;
}

/* For the result of a transport call that was given &request->holds. */
UCS_INLINE ucs_status_t ucp_request_hold_if_posted(ucp_request_t *request, ucs_status_t status)
{
    if (status != UCS_INPROGRESS) {
        return status;
    }
    ucp_request_hold(request);
    ucp_wakeup_sleeper(request->worker);
    return UCS_OK;
}

UCS_INLINE ucs_status_t ucp_request_final_status(ucp_request_t *request)
{
    ucp_data_finish(&request->data);
    return request->ep == NULL ? request->holds.status
                               : ucp_request_wind_up(request, request->holds.status);
}

/* Whether its completion takes more than a store of the status. */
UCS_INLINE bool ucp_request_is_watched(const ucp_request_t *request)
{
    return request->callback != NULL || (request->flags & UCP_REQUEST_RELEASED);
}

UCS_INLINE void ucp_request_announce(ucp_request_t *request, ucs_status_t status)
{
    /* Once the status is out, another thread may reuse a request in the user's memory; and the
     * callback may free this one. So nothing is read from it afterwards unless it is ours. */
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
        ucp_request_announce(request, status);
    } else {
        __atomic_store_n(&request->status, status, __ATOMIC_RELEASE);
    }
}

/* Drops a hold, with its outcome. */
UCS_INLINE void ucp_request_drop(ucp_request_t *request, ucs_status_t status)
{
    uct_completion_finish(&request->holds, status);
}

/* Ends a tagged receive that is posted and has not matched. */
void ucp_request_withdraw_receive(ucp_request_t *request, ucs_status_t status);

/* Drops the posting call's hold, and gives what that call returns. */
UCS_INLINE ucs_status_ptr_t ucp_request_return(ucp_request_t *request,
                                               const ucp_request_param_t *param)
{
    if (--request->holds.count > 0) {
        return request + 1;
    }
    return ucp_request_return_done(request, param);
}

/* The same, but the caller always gets the request, and its callback runs in progress. */
ucs_status_ptr_t ucp_request_return_later(ucp_request_t *request);

/* What a call returns that was done without a request. The user's own is left testable. */
UCS_INLINE ucs_status_ptr_t ucp_request_none(const ucp_request_param_t *param)
{
    if (ucs_unlikely(param->op_attr_mask & UCP_OP_ATTR_FIELD_REQUEST)) {
        ucp_request_t *request = ucp_request_of(param->request);
        request->status = UCS_OK;
        request->kind = UCP_REQUEST_SEND;
        request->flags = UCP_REQUEST_EXTERNAL;
        request->worker = NULL;
    }
    return NULL;
}

/* Whether a call may be done without a request: plain host memory, and no callback is owed. */
UCS_INLINE bool ucp_request_is_optional(const ucp_request_param_t *param)
{
    uint32_t fields = param->op_attr_mask;
    if (ucs_likely(!(fields & (UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_MEMORY_TYPE)))) {
        return true;
    }
    return !(fields & UCP_OP_ATTR_FLAG_NO_IMM_CMPL) && param->memory_type == UCS_MEMORY_TYPE_HOST;
}

/* The length of a call's data if that may go without a request, or else SIZE_MAX. The user's own
 * request is then as ucp_request_none() leaves it, so that nothing is left to do afterwards. */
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
 * Keeps a call's arguments on the stack for the slow path, in case the transport has no room. Left
 * to itself the compiler saves and restores a register for each, at three times the instructions.
 */
#define UCP_SPILL(arguments) __asm__("" : "+m"(arguments))

UCS_INLINE uint32_t ucp_param_flags(const ucp_request_param_t *param)
{
    return param->op_attr_mask & UCP_OP_ATTR_FIELD_FLAGS ? param->flags : 0;
}

#endif
