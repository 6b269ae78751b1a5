/*
 * One-sided operations. Their protocols are of three kinds:
 *
 *   at once     loads and stores of mapped memory, or a copy by the kernel
 *   by device   a NIC's own put, get or atomic
 *   by message  served in order by the target's progress, which checks it against a live region
 *
 * The last two leave an operation unconfirmed until a flush, or a later reply, says that it is
 * done. One that may take several attempts is "unsettled" until it completes, and a flush waits
 * for it.
 *
 * A fence only starts a new epoch. The next operation that could pass an unconfirmed one puts a
 * flush ahead of itself and waits in the queue. A write also waits for earlier gets that it may
 * overlap.
 */
#pragma once

#include <ucp/channel/transfer.h>
#include <ucp/mem/rkey.h>
#include <ucp/proto/protocol.h>

/* An operation is known by the access right that it needs. */
#define UCP_RMA_PUT    UCT_MD_MEM_ACCESS_REMOTE_PUT
#define UCP_RMA_GET    UCT_MD_MEM_ACCESS_REMOTE_GET
#define UCP_RMA_ATOMIC UCT_MD_MEM_ACCESS_REMOTE_ATOMIC

extern const ucp_feature_t ucp_rma_feature;

/* Operations of one kind, counted when they are issued and when they are known to be done. */
typedef struct {
    uint32_t issued;
    uint32_t confirmed;
} ucp_rma_count_t;

/* The low byte of device_lanes has the lanes with an unconfirmed put or atomic. This macro gives
 * the high byte: those with an unconfirmed get or atomic, which a later operation could pass. */
#define UCP_RMA_PASSABLE(lanes) ((lanes) << UCP_MAX_LANES)

/* An endpoint's RMA state, which its first one-sided operation that needs a request makes. */
typedef struct {
    ucp_ep_h ep;
    ucp_rma_count_t by_message, by_device;
    uint32_t last_put_message; /* by_message.issued after the latest put that was a message */
    uint32_t waiting;   /* operations and fence markers in the queue, which nothing may pass */
    uint32_t unsettled; /* those in by_device that only their own completion confirms */
    uint32_t reads;     /* incomplete gets and fetches; the gets lie within these bounds: */
    uint64_t reads_start, reads_end;
    uint16_t device_lanes; /* the lanes of by_device's other operations */

    uint32_t done_epoch;   /* all operations from before this fence epoch are known to be done */
    uint32_t lane_epoch;   /* in which a fence was last passed on to a lane */
    uint32_t marked_epoch; /* in which a marker was last queued; see fence.c */
    ucs_list_link_t fence_link; /* linked to itself unless it is on the worker's list */

    ucs_status_t error;        /* of an operation that is over, for the next flush to report */
    bool is_failure_reported;  /* by a flush, and nothing has been posted since */
    bool in_barrier;           /* see ucp_flush_start_barrier() */
    bool has_refused;          /* one of the peer's operations, since its last flush */
    bool has_awaited_shutdown; /* see kernel.c */
} ucp_rma_ep_t;

/* A worker's RMA state. All but the last field keep the order across endpoints; see fence.c. */
typedef struct {
    ucs_list_link_t eps;      /* that may have unfinished one-sided operations */
    bool is_flushing;         /* the flush for the latest fence has been started */
    ucp_ep_h only_ep;         /* until then, the endpoint that has all those operations, or NULL */
    uint64_t flushes;         /* that have been started */
    uint64_t flushed;         /* the number of the latest that has ended */
    uct_loopback_t *loopback; /* NULL until needed; see ucp_rma_serve_atomic() */
} ucp_rma_worker_t;

/* A one-sided operation's state, in its request's area. */
typedef struct UCP_MAY_ALIAS {
    ucp_rkey_h rkey;           /* NULL for a list, or a signal alone */
    struct ucp_put_list *list; /* or NULL */
    ucpx_signal_t signal;      /* its rkey is NULL if there is none */
    union {
        struct {
            uint32_t by_message, by_device;
        } covers; /* what its completion confirms */
        struct {
            uint64_t guess, old_word; /* what a NIC's compare-and-swap expects, and has found */
        };
    };
    uint32_t epoch;  /* the worker's fence epoch when it was posted */
    uint16_t access; /* UCP_RMA_PUT, UCP_RMA_GET or UCP_RMA_ATOMIC */
    ucp_proto_t proto : 8;
    bool is_waiting : 1, is_read : 1, is_unsettled : 1; /* it is in those counts of the endpoint */
    bool confirms : 1;
} ucp_rma_op_t;

UCP_REQUEST_AREA(ucp_rma_op_t, ucp_rma_op)

/* Returns NULL unless the state has been made, as a successful ucp_rma_set_target() does. */
UCS_INLINE ucp_rma_ep_t *ucp_rma_ep(const ucp_ep_t *ep)
{
    return ep->states[UCP_SLOT_RMA];
}

/* Returns the endpoint's state for reading, or zeros if it has none yet. */
UCS_INLINE const ucp_rma_ep_t *ucp_rma_peek(const ucp_ep_t *ep)
{
    static const ucp_rma_ep_t unused;
    return ucp_rma_ep(ep) ?: &unused;
}

UCS_INLINE ucp_rma_worker_t *ucp_rma_worker(ucp_worker_h worker)
{
    return worker->states[UCP_SLOT_RMA];
}

UCS_INLINE bool ucp_rma_is_confirmed(ucp_rma_count_t count)
{
    return count.issued == count.confirmed;
}

UCS_INLINE bool ucp_rma_is_all_confirmed(const ucp_rma_ep_t *rma)
{
    return ucp_rma_is_confirmed(rma->by_message) && ucp_rma_is_confirmed(rma->by_device);
}

/* Whether the endpoint has no one-sided operation that is unconfirmed or waiting. */
UCS_INLINE bool ucp_rma_is_idle(const ucp_ep_t *ep)
{
    return ucp_rma_peek(ep)->waiting == 0 && ucp_rma_is_all_confirmed(ucp_rma_peek(ep));
}

/* Opens or closes the fast path of puts, after a change of `reads` or `done_epoch`. */
UCS_INLINE void ucp_rma_set_put_epoch(ucp_rma_ep_t *rma)
{
    rma->ep->put_epoch = rma->reads == 0 ? rma->done_epoch : 0;
}

UCS_INLINE ucs_status_t ucp_rkey_check(const ucp_rkey_t *rkey, uint64_t address, size_t size,
                                       unsigned access)
{
    return ucp_region_check(rkey->address, rkey->length, rkey->access, address, size, access);
}

/* Whether a lane has a key to the region, or needs none. */
UCS_INLINE bool ucp_rkey_for_lane(const ucp_rkey_t *rkey, const ucp_lane_config_t *config,
                                  ucp_lane_t lane, uct_rkey_t *key_p)
{
    unsigned md = config->key.lanes[lane].peer_md;
    bool has_key = rkey->mds & UCS_BIT(md);

    *key_p = has_key ? rkey->keys[md] : 0;
    return has_key || (!(config->ifaces[lane]->md_info->attr.cap.flags & UCT_MD_FLAG_NEED_RKEY) &&
                       (config->ifaces[lane]->info.memory_types & UCS_BIT(rkey->memory_type)));
}

/* A NIC's put into device memory ends with a read, which the region must allow too. */
UCS_INLINE bool ucp_rkey_takes_nic_puts(const ucp_rkey_t *rkey)
{
    return rkey->memory_type == UCS_MEMORY_TYPE_HOST || (rkey->access & UCP_RMA_GET);
}

UCS_INLINE bool ucp_rma_is_put(const ucp_request_t *request)
{
    return ucp_rma_op(request)->access == UCP_RMA_PUT;
}

UCS_INLINE bool ucp_rma_is_get(const ucp_request_t *request)
{
    return ucp_rma_op(request)->access == UCP_RMA_GET;
}

UCS_INLINE bool ucp_rma_has_signal(const ucp_request_t *request)
{
    return ucp_rma_op(request)->signal.rkey != NULL;
}

/* NICs get only 64-bit atomics. Emulating a narrower one on the enclosing word would write its
 * neighbour too, so CPUs do those in every atomic domain. */
UCS_INLINE bool ucp_atomic_fits_nic(const ucp_wire_atomic_t *atomic)
{
    return atomic->access.length == sizeof(uint64_t);
}

/* Counts an operation that a flush of these lanes confirms. See UCP_RMA_PASSABLE(). */
UCS_INLINE void ucp_rma_note_by_device(ucp_ep_h ep, unsigned lanes)
{
    ucp_rma_ep(ep)->by_device.issued++;
    ucp_rma_ep(ep)->device_lanes |= lanes;
}

/* op.c and choose.c */

/* Checks that the rkey allows the operation, and logs why if it does not. */
ucs_status_t ucp_rma_check(const ucp_rkey_t *rkey, uint64_t address, size_t size, unsigned access);

/* Makes the endpoint's state at the first call. Logs and returns NULL when memory has run out. */
ucp_rma_ep_t *ucp_rma_get_ep(ucp_ep_h ep);

/* Makes the request this operation, or sets its error. The rkey may be NULL for size 0. */
void ucp_rma_set_target(ucp_request_t *request, ucp_ep_h ep, ucp_rkey_h rkey, uint64_t address,
                        size_t size, unsigned access);

/* Posts a request that has its target, and gives what the call returns. */
ucs_status_ptr_t ucp_rma_submit(ucp_request_t *request, const ucp_request_param_t *param);

/* Posts an internal request that has its target, and drops the caller's reference. */
void ucp_rma_post(ucp_request_t *request);

/* The step that chooses the protocol, and waits for the operation's turn. */
ucs_status_t ucp_rma_start(ucp_request_t *request);

/* Takes the operation out of the endpoint's `waiting`, if it is in it. */
void ucp_rma_stop_waiting(ucp_request_t *request);

/* Counts an operation that only its own completion confirms. */
void ucp_rma_note_unsettled(ucp_request_t *request);

/* Counts an operation that this protocol will finish later. A get or fetch also joins `reads`. */
void ucp_rma_note_issued(ucp_request_t *request, ucp_proto_t proto);

/* Leaves the first error to the next flush of the endpoint. UCS_OK changes nothing. */
static inline void ucp_rma_keep_error(ucp_ep_h ep, ucs_status_t status)
{
    if (ucp_rma_ep(ep) != NULL && ucp_rma_ep(ep)->error == UCS_OK) {
        ucp_rma_ep(ep)->error = status;
    }
}

static inline void ucp_rma_count(const ucp_request_t *request, ucp_proto_t proto)
{
    ucp_protocol_count(request, proto, ucp_rma_is_get(request));
}

/* by_message.c: the first step of UCP_PROTO_RMA_MESSAGE, which the others fall back to. */
ucs_status_t ucp_rma_by_message(ucp_request_t *request);

/* A step that sends an operation, already counted, as a PUT or GET on each of transfer.lanes. */
ucs_status_t ucp_rma_parts_step(ucp_request_t *request);

/* by_gpu.c: whether the request's buffer and its region are both memory that one GPU may copy. */
bool ucp_rma_can_copy_by_gpu(const ucp_request_t *request);

/* kernel.c: whether the kernel can copy the request at the head of the queue. Sets its lanes. */
bool ucp_kernel_choose(ucp_request_t *request);

/* Has the kernel do a new put or get at once, if that is its protocol and it need not wait. */
bool ucp_kernel_try_at_once(ucp_request_t *request);

/* mapped.c: fails an operation whose region is gone. For a put, the next flush fails too. */
void ucp_rma_refuse(ucp_request_t *request, ucs_status_t status);

/* by_device.c: the rails that have a key to the request's region. Fills in transfer.keys. */
ucp_lanes_t ucp_rma_keyed_rails(ucp_request_t *request);

/* Those of the lanes that lead to the NICs nearest to the region's GPU; or else all of them. */
ucp_lanes_t ucp_rkey_nearest(const ucp_rkey_t *rkey, const ucp_ep_t *ep, ucp_lanes_t lanes);

/* Chooses among the keyed rails. The distance from the GPU that is read counts first, because reads
 * across a CPU suffer more than writes. */
ucp_lanes_t ucp_rma_choose_rails(const ucp_request_t *request, ucp_lanes_t keyed);

/* Whether a NIC would write to device memory. See ucp_transfer_end_with_read(). */
bool ucp_rma_writes_to_gpu(const ucp_request_t *request);

/* Posts a list on the request's one lane. With `is_last`, the request's signal, if any, follows. */
ucs_status_t ucp_rma_post_sgl(ucp_request_t *request, uct_sgl_t sgl, bool is_last,
                              uct_completion_t *comp);

/* put_get.c: any put, with a signal or NULL; or any get. The caller has the worker's lock. */
ucs_status_ptr_t ucp_rma(ucp_ep_h ep, void *buffer, size_t count, uint64_t address, ucp_rkey_h rkey,
                         const ucp_request_param_t *param, unsigned access,
                         const ucpx_signal_t *signal);

/* list.c: puts of the SGL datatype, as one list on a lane or else element by element. */
ucs_status_ptr_t ucp_list_put(ucp_request_t *request, ucp_ep_h ep, const ucp_dt_local_sgl_t *local,
                              size_t count, const ucp_request_param_t *param,
                              const ucpx_signal_t *signal);
ucs_status_t ucp_list_step(ucp_request_t *request);

/* Whether an element goes to device memory. Such a list is unsettled, and has this step. */
bool ucp_list_writes_to_gpu(const struct ucp_put_list *list);
ucs_status_t ucp_list_to_gpu_step(ucp_request_t *request);
void ucp_list_free(ucp_ep_h ep, struct ucp_put_list *list);

/* signal.c */

/* Adds a signal to a put that has its target. */
void ucp_signal_attach(ucp_request_t *request, const ucpx_signal_t *signal);

/* The lane on which the request's signal, if it has one, could follow a list; or UCP_NO_LANE. */
ucp_lane_t ucp_signal_lane(const ucp_request_t *request);

/* Hands the data of the put at the head of the queue to a child, which goes ahead of it. */
ucs_status_t ucp_signal_split(ucp_request_t *request);

/* Fills in the signal's part of a message. */
void ucp_signal_write(const ucpx_signal_t *signal, ucp_wire_signal_t *head);

/* nic_atomic.c */

/* A lane that is alive and leads to the NIC of the key's domain, or UCP_NO_LANE. */
ucp_lane_t ucp_nic_lane(const ucp_ep_t *ep, const ucp_rkey_t *rkey);

/* Takes the status of posting an atomic on the request's one lane, and adds it to the completion.
 * With failover no later flush covers the lane, so the completion also waits for visibility. */
ucs_status_t ucp_nic_posted(ucp_request_t *request, ucs_status_t status, uct_completion_t *comp);

/* fence.c */

/* Keeps an operation of the user's behind the last fence, before it is posted. */
void ucp_fence_on_operation(ucp_rma_ep_t *rma);

/* The hooks for UCP_EP_ON_FENCE and UCP_EP_ON_RETIRE. */
void ucp_fence_on_message(ucp_ep_h ep);
void ucp_fence_untrack(ucp_ep_h ep);

/* flush.c */

/* Posts a flush. With is_strict, a failed endpoint is an error even if nothing was lost. */
void ucp_flush_start(ucp_ep_h ep, ucp_request_t *request, bool is_strict);

/* Flushes the endpoint as a part of the parent's work. Returns false when memory has run out. */
bool ucp_flush_start_child(ucp_ep_h ep, ucp_request_t *parent, bool is_strict);

/* Puts a flush at the head of the queue, and holds back one-sided operations until it is done. */
void ucp_flush_start_barrier(ucp_ep_h ep);

/* Confirms the operations that a completed request covers. */
void ucp_rma_confirm(const ucp_request_t *request);

/* target.c */

/* Logs that a put or an atomic has met an unmapped region, and leaves that to the next flush. */
void ucp_rma_on_refusal(ucp_ep_h ep, ucs_status_t status);

/*
 * Whether the answer to a get may be sent straight from the region. The transport may then read it
 * after an unmap, so a DONE follows the data, and says whether the region is still mapped.
 */
UCS_INLINE bool ucp_rma_get_is_zcopy(const ucp_ep_t *ep, ucp_lane_t lane, size_t length)
{
    return lane != UCP_LANE_ORDERED ||
           (ep->channel->is_zcopy && length > ep->config->model.ordered.am.max_copy);
}
