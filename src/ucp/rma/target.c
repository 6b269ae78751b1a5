/* The target's side of one-sided operations that come by message. Replies keep their order. */
#include <ucp/rma/mapped.h>

#include <ucp/core/backlog.h>

#include <ucs/debug/log.h>

static void ucp_rma_answer(ucp_ep_h ep, uint64_t peer_request, ucs_status_t status)
{
    const int64_t word = status;

    if (peer_request != 0) {
        ucp_channel_reply_done(ep, peer_request, status);
    } else if (ucs_likely(status == UCS_OK)) {
        return;
    } else if (ucp_rma_get_ep(ep) != NULL) {
        ucp_rma_ep(ep)->has_refused = true;
        ucp_channel_reply(ep, UCP_WIRE_REFUSED, &word, sizeof(word));
    } else {
        ucp_ep_fail(ep, UCS_ERR_NO_MEMORY, "no memory to refuse an operation");
    }
}

/* Refuses the operation unless a live region allows it. *mem_p then has a reference. */
static ucs_status_t ucp_rma_admit(ucp_ep_h ep, const ucp_wire_access_t *access, unsigned right,
                                  ucp_mem_h *mem_p)
{
    ucs_status_t status = ucp_mem_ref(ep->worker->context, access->region, access->address,
                                      access->length, right, mem_p);
    if (ucs_unlikely(status != UCS_OK)) {
        ucp_rma_answer(ep, access->request, status);
    }
    return status;
}

/* Answers a put that came in pieces. Its region may have been unmapped half way. */
static void ucp_rma_on_put_done(void *handle, ucs_status_t status, void *ep)
{
    ucp_rma_answer(ep, ucp_request_of(handle)->out.head.access.request, status);
    ucp_backlog_resume(ep, ucp_request_of(handle));
}

/* The GPU makes the copies of one queue in order, so a put need not wait for those before it. */
static uint64_t ucp_rma_put_pause_tag(ucp_ep_h ep, const ucp_wire_head_t *head)
{
    const ucp_wire_access_t *access = &head->access;
    ucp_mem_h mem;

    ucp_mem_ref(ep->worker->context, access->region, access->address, access->length, UCP_RMA_PUT,
                &mem);
    uint64_t tag = mem != NULL ? mem->queue_id : 0;
    ucp_mem_unref(mem);
    return tag;
}

/* Returns true if the put is done. One that is refused is answered, and its data dropped. */
UCS_INLINE bool ucp_rma_take_put(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload,
                                 ucs_status_t status, const ucp_mem_t *mem,
                                 ucp_send_nbx_callback_t when_done)
{
    const ucp_wire_access_t *access = &head->access;

    /* There may have been a fence, so other CPUs must see the earlier puts before this one. */
    __atomic_thread_fence(__ATOMIC_RELEASE);

    if (ucs_likely(status == UCS_OK && payload.length == access->length &&
                   (mem == NULL || mem->memory_type == UCS_MEMORY_TYPE_HOST))) {
        ucp_copy_once((void *)access->address, payload.bytes, payload.length);
        return true;
    }

    ucp_request_t *request = ucp_request_get_internal(ep, status == UCS_OK ? when_done : NULL, ep);
    if (request != NULL) {
        if (mem != NULL && status == UCS_OK) {
            ucp_data_init_region(&request->data, mem, access->address, access->length);
            ucp_request_attach(request, ep);
            request->id =
                when_done == ucp_rma_on_put_done ? mem->queue_id : 0; /* its pause's tag */
            request->flags |= UCP_REQUEST_IN_REGION;
        }
        request->out.head = *head;
        ucp_request_set_error(request, status);
        ucp_channel_receive(ep, request, access->length, payload);
        ucp_request_unref(request, UCS_OK);
    }
    return false;
}

static void ucp_rma_on_put(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucp_mem_h mem;

    ucs_status_t status = ucp_rma_admit(ep, &head->access, UCP_RMA_PUT, &mem);
    bool is_done = ucp_rma_take_put(ep, head, payload, status, mem, ucp_rma_on_put_done);
    ucp_mem_unref(mem);
    if (is_done) {
        ucp_rma_answer(ep, head->access.request, UCS_OK);
    }
}

static void ucp_rma_close_loopback(ucp_worker_h worker)
{
    uct_ext_loopback_close(ucp_rma_worker(worker)->loopback);
    ucp_rma_worker(worker)->loopback = NULL;
}

/* Does an atomic in its region's atomic domain. A peer with no lane to that domain's NIC sends a
 * message, so we pass it to the NIC. We wait, since the next message must take effect after it. */
static ucs_status_t ucp_rma_serve_atomic(ucp_worker_h worker, ucp_mem_h mem,
                                         const ucp_wire_atomic_t *atomic, uint64_t *old)
{
    uct_loopback_t **loopback = &ucp_rma_worker(worker)->loopback;
    const ucp_resource_t *nic = worker->context->resources;
    ucs_status_t status = UCS_OK;

    if (ucs_likely(mem->domain.by_cpu || !ucp_atomic_fits_nic(atomic))) {
        ucp_atomic_apply(atomic, (void *)atomic->access.address, old);
        return UCS_OK;
    }
    if (*loopback == NULL) {
        while (nic->md != mem->domain.md) {
            nic++;
        }
        status =
            uct_ext_loopback_open(worker->context->mds[nic->md], &nic->desc, nic->config, loopback);
    }
    status = status
                 ?: uct_ext_loopback_atomic(*loopback, mem->handles[mem->domain.md],
                                            atomic->access.address, atomic->op, atomic->value,
                                            atomic->compare, old);
    if (status != UCS_OK) {
        ucp_rma_close_loopback(worker);
    }
    return status;
}

static void ucp_rma_answer_atomic(ucp_ep_h ep, const ucp_wire_access_t *access, ucs_status_t status,
                                  uint64_t old)
{
    struct {
        ucp_wire_data_t head;
        uint64_t result;
    } reply = {{access->request, access->length}, old};

    if (ucs_unlikely(status != UCS_OK)) {
        ucp_rma_answer(ep, access->request, status);
    } else if (access->request != 0) {
        ucp_channel_reply(ep, UCP_WIRE_DATA, &reply, sizeof(reply.head) + access->length);
    }
}

static void ucp_rma_on_device_atomic_done(void *handle, ucs_status_t status, void *ep)
{
    const ucp_request_t *request = ucp_request_of(handle);

    ucp_rma_answer_atomic(ep, &request->out.head.access, status, ucp_device_atomic(request)->old);
    ucp_backlog_resume(ep, request);
}

/* Does an atomic that has been admitted, and answers it. */
static void ucp_rma_take_atomic(ucp_ep_h ep, ucp_mem_h mem, const ucp_wire_atomic_t *atomic)
{
    uint64_t old = 0;

    if (ucs_likely(mem->memory_type == UCS_MEMORY_TYPE_HOST)) {
        ucs_status_t status = ucp_rma_serve_atomic(ep->worker, mem, atomic, &old);
        ucp_rma_answer_atomic(ep, &atomic->access, status, old);
        return;
    }

    ucp_request_t *request = ucp_request_get_internal(ep, ucp_rma_on_device_atomic_done, ep);
    if (request != NULL) {
        ucp_data_init_region(&request->data, mem, atomic->access.address, atomic->access.length);
        request->out.head.atomic = *atomic;
        ucp_request_attach(request, ep);
        ucp_backlog_pause(request, 0);
        ucp_request_post_device_atomic(request);
        ucp_request_unref(request, UCS_OK);
    }
}

/* Admits a signal, unless it is strong and an earlier operation has been refused. */
static ucs_status_t ucp_rma_admit_signal(ucp_ep_h ep, const ucp_wire_signal_t *signal,
                                         ucp_mem_h *mem_p)
{
    ucp_wire_access_t word = {signal->region, signal->address & ~UCP_WIRE_SIGNAL_BITS,
                              sizeof(uint64_t), 0};

    return ucp_rma_peek(ep)->has_refused && (signal->address & UCP_WIRE_SIGNAL_STRONG)
               ? UCS_ERR_CANCELED
               : ucp_rma_admit(ep, &word, UCP_RMA_ATOMIC, mem_p);
}

static void ucp_rma_serve_signal(ucp_ep_h ep, ucp_mem_h mem, const ucp_wire_signal_t *signal)
{
    const ucp_wire_atomic_t atomic = {
        .access = {signal->region, signal->address & ~UCP_WIRE_SIGNAL_BITS, sizeof(uint64_t), 0},
        .op = signal->address & UCP_WIRE_SIGNAL_SET ? UCT_ATOMIC_OP_SWAP : UCT_ATOMIC_OP_ADD,
        .value = signal->value};

    ucp_rma_take_atomic(ep, mem, &atomic);
}

static void ucp_rma_on_signalled_put_done(void *handle, ucs_status_t status, void *ep)
{
    const ucp_wire_signal_t *signal = &ucp_request_of(handle)->out.head.signal;
    ucp_mem_h mem;

    if (status != UCS_OK) {
        ucp_rma_answer(ep, 0, status);
    } else if (ucp_rma_admit_signal(ep, signal, &mem) == UCS_OK) {
        ucp_rma_serve_signal(ep, mem, signal);
        ucp_mem_unref(mem);
    }
    ucp_backlog_resume(ep, ucp_request_of(handle));
}

static void ucp_rma_on_signal(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucp_mem_h signal_mem = NULL, data_mem = NULL;

    ucs_status_t status = ucp_rma_admit_signal(ep, &head->signal, &signal_mem);
    if (status == UCS_OK && head->access.length > 0) {
        status = ucp_rma_admit(ep, &head->access, UCP_RMA_PUT, &data_mem);
    }
    if (ucp_rma_take_put(ep, head, payload, status, data_mem, ucp_rma_on_signalled_put_done)) {
        ucp_rma_serve_signal(ep, signal_mem, &head->signal);
    }
    ucp_mem_unref(data_mem);
    ucp_mem_unref(signal_mem);
}

/* The transport has finished reading the region. The DONE takes the data's lane, to follow it. */
static void ucp_rma_on_zcopy_data_sent(void *handle, ucs_status_t status, void *arg)
{
    ucp_request_t *sent = ucp_request_of(handle);
    ucp_ep_h ep = arg;

    ucp_request_t *done = status == UCS_OK ? ucp_request_get_internal(ep, NULL, NULL) : NULL;
    if (done != NULL) {
        __atomic_thread_fence(__ATOMIC_ACQUIRE); /* the reads precede the check of the region */
        ucp_mem_h mem = ucp_data_ref_region(&sent->data, ep->worker->context);
        status = mem != NULL ? UCS_OK : UCS_ERR_INVALID_ADDR;
        ucp_mem_unref(mem);
        ucp_channel_prepare_done(done, sent->out.head.data.request, status);
        done->out.lane = sent->out.lane;
        ucp_ep_post(ep, &ep->replies, done, ucp_channel_send);
        ucp_request_unref(done, UCS_OK);
    }
}

/* A get whose region has gone is refused, unless a part of its data has left already. */
static ucs_status_t ucp_rma_get_data_step(ucp_request_t *request)
{
    ucp_mem_h mem = ucp_data_ref_region(&request->data, request->worker->context);
    ucp_lane_t lane = request->out.lane;

    if (mem != NULL) {
        ucs_status_t status = ucp_channel_send(request);
        ucp_mem_unref(mem);
        return status;
    }
    if (request->out.is_started) {
        ucp_ep_fail(request->ep, UCS_ERR_INVALID_ADDR,
                    "memory was unmapped while a peer was reading it");
        return request->ep->status;
    }
    request->callback = NULL;
    ucp_channel_prepare_done(request, request->out.head.data.request, UCS_ERR_INVALID_ADDR);
    request->out.lane = lane;
    return ucp_request_run(request, ucp_channel_send);
}

static void ucp_rma_on_get(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    const ucp_wire_access_t *access = &head->access;
    ucp_data_t data;
    ucp_mem_h mem;

    if (ucp_rma_admit(ep, access, UCP_RMA_GET, &mem) != UCS_OK) {
        return;
    }
    ucp_data_init_region(&data, mem, access->address, access->length);
    ucp_mem_unref(mem);

    bool is_zcopy =
        ucp_data_is_plain(&data) && ucp_rma_get_is_zcopy(ep, payload.lane, access->length);
    ucp_request_t *request =
        ucp_request_get_internal(ep, is_zcopy ? ucp_rma_on_zcopy_data_sent : NULL, ep);
    if (request == NULL) {
        return;
    }
    request->data = data;
    request->data.batch = UCP_BATCH_FOLLOWS;
    ucp_channel_prepare_data(request, access->request);
    if (is_zcopy) {
        request->out.head.data.length |= UCP_WIRE_DATA_TENTATIVE;
        request->out.lane = payload.lane;
    } else {
        request->out.body = UCP_BODY_COPIED; /* the region has a reference only during a step */
    }
    ucp_ep_post(ep, &ep->replies, request, ucp_rma_get_data_step);
    ucp_request_unref(request, UCS_OK);
}

static void ucp_rma_on_atomic(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    const ucp_wire_access_t *access = &head->atomic.access;
    ucp_mem_h mem;

    if ((access->length != sizeof(uint32_t) && access->length != sizeof(uint64_t)) ||
        head->atomic.op >= UCT_ATOMIC_OP_LAST) {
        ucp_ep_fail_protocol(ep, "a malformed atomic");
    } else if (ucp_rma_admit(ep, access, UCP_RMA_ATOMIC, &mem) == UCS_OK) {
        ucp_rma_take_atomic(ep, mem, &head->atomic);
        ucp_mem_unref(mem);
    }
}

static void ucp_rma_on_flush(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    if (ucp_rma_ep(ep) != NULL) {
        ucp_rma_ep(ep)->has_refused = false;
    }
    ucp_channel_reply_done(ep, head->word, UCS_OK);
}

void ucp_rma_on_refusal(ucp_ep_h ep, ucs_status_t status)
{
    if (ucp_rma_peek(ep)->error == UCS_OK) {
        ucs_error("endpoint %s: the peer refused a put or an atomic, %s: %s", ep->name,
                  status == UCS_ERR_INVALID_ADDR ? "whose region it has unmapped"
                                                 : "and its log says why",
                  ucs_status_string(status));
        ucp_rma_keep_error(ep, status);
    }
}

static void ucp_rma_on_refused(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucp_rma_on_refusal(ep, ucp_wire_status(head->word));
}

static void ucp_rma_worker_init(ucp_worker_h worker)
{
    ucs_list_head_init(&ucp_rma_worker(worker)->eps);
}

static bool ucp_rma_is_busy(const ucp_ep_t *ep)
{
    return !ucp_rma_is_idle(ep);
}

const ucp_feature_t ucp_rma_feature = {
    .messages = UCP_MESSAGES(
        {UCP_WIRE_PUT, ucp_rma_on_put, sizeof(ucp_wire_access_t), .lanes = UCP_ON_BYTE_STREAMS,
         .pause_tag = ucp_rma_put_pause_tag},
        {UCP_WIRE_GET, ucp_rma_on_get, sizeof(ucp_wire_access_t), .lanes = UCP_ON_BYTE_STREAMS},
        {UCP_WIRE_ATOMIC, ucp_rma_on_atomic, .head_length = sizeof(ucp_wire_atomic_t)},
        {UCP_WIRE_SIGNAL, ucp_rma_on_signal, .head_length = sizeof(ucp_wire_signal_t)},
        {UCP_WIRE_FLUSH, ucp_rma_on_flush, .head_length = sizeof(uint64_t)},
        {UCP_WIRE_REFUSED, ucp_rma_on_refused, .head_length = sizeof(uint64_t)}),
    .worker_size = sizeof(ucp_rma_worker_t),
    .worker_init = ucp_rma_worker_init,
    .worker_cleanup = ucp_rma_close_loopback,
    .ep_is_busy = ucp_rma_is_busy,
    .on_ep = {[UCP_EP_ON_FENCE] = ucp_fence_on_message, [UCP_EP_ON_RETIRE] = ucp_fence_untrack}};
