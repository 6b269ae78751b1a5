/* The target's side of one-sided operations that come by message. Replies keep their order. */
#include <ucp/rma/rma.h>

#include <ucp/core/send.h>

static void ucp_rma_answer(ucp_ep_h ep, uint64_t peer_request, ucs_status_t status)
{
    if (ucs_unlikely(status != UCS_OK || peer_request != 0)) {
        ep->rma.has_refused |= peer_request == 0;
        ucp_ep_reply_done(ep, peer_request, status);
    }
}

/* Refuses the operation unless a live region allows it. That is then pinned in *mem_p. */
static ucs_status_t ucp_rma_admit(ucp_ep_h ep, const ucp_wire_access_t *access, unsigned right,
                                  ucp_mem_h *mem_p)
{
    ucs_status_t status = ucp_mem_pin(ep->worker->context, access->region, access->address,
                                      access->length, right, mem_p);
    if (ucs_unlikely(status != UCS_OK)) {
        ucp_rma_answer(ep, access->request, status);
    }
    return status;
}

bool ucp_rma_pin_region(ucp_request_t *request)
{
    return ucp_mem_pin(request->worker->context, request->rma.region,
                       (uintptr_t)request->data.buffer, request->data.length,
                       UCT_MD_MEM_ACCESS_LOCAL_READ, &request->memh) == UCS_OK;
}

static ucp_request_t *ucp_rma_get_request(ucp_ep_h ep, const ucp_wire_access_t *access,
                                          ucp_send_nbx_callback_t callback)
{
    ucp_request_t *request = ucp_request_get_internal(ep, callback, ep);
    if (request != NULL) {
        request->flags |= UCP_REQUEST_IN_REGION;
        request->rma.region = access->region;
        ucp_data_init_bytes(&request->data, (void *)access->address, access->length);
    }
    return request;
}

/* The region may have been unmapped half way. */
static void ucp_rma_on_put_done(void *handle, ucs_status_t status, void *ep)
{
    ucp_rma_answer(ep, ucp_request_of(handle)->out.head.access.request, status);
}

/* Returns true if the put is done. One that is refused is answered, and its data dropped. */
UCS_INLINE bool ucp_rma_take_put(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload,
                                 ucs_status_t status, ucp_send_nbx_callback_t when_done)
{
    const ucp_wire_access_t *access = &head->access;

    /* There may have been a fence, so other CPUs must see the earlier puts before this one. */
    __atomic_thread_fence(__ATOMIC_RELEASE);

    if (ucs_likely(status == UCS_OK && payload.length == access->length)) {
        ucp_rma_copy((void *)access->address, payload.bytes, payload.length);
        return true;
    }

    ucp_request_t *request = ucp_rma_get_request(ep, access, status == UCS_OK ? when_done : NULL);
    if (request != NULL) {
        request->out.head = *head;
        ucp_request_note(request, status);
        ucp_ep_receive(ep, request, access->length, payload);
        ucp_request_drop(request, UCS_OK);
    }
    return false;
}

void ucp_rma_on_put(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucp_mem_h mem;

    ucs_status_t status = ucp_rma_admit(ep, &head->access, UCT_MD_MEM_ACCESS_REMOTE_PUT, &mem);
    bool is_done = ucp_rma_take_put(ep, head, payload, status, ucp_rma_on_put_done);
    ucp_mem_unpin(mem);
    if (is_done) {
        ucp_rma_answer(ep, head->access.request, UCS_OK);
    }
}

/* A strong signal would vouch for an earlier put that was refused. */
static ucs_status_t ucp_rma_admit_signal(ucp_ep_h ep, const ucp_wire_signal_t *signal,
                                         ucp_mem_h *mem_p)
{
    ucp_wire_access_t word = {signal->region, signal->address & ~UCP_WIRE_SIGNAL_BITS,
                              sizeof(uint64_t), 0};

    return ep->rma.has_refused && (signal->address & UCP_WIRE_SIGNAL_STRONG)
               ? UCS_ERR_CANCELED
               : ucp_rma_admit(ep, &word, UCT_MD_MEM_ACCESS_REMOTE_ATOMIC, mem_p);
}

static void ucp_rma_raise(ucp_ep_h ep, ucp_mem_h mem, const ucp_wire_signal_t *signal)
{
    const ucp_wire_atomic_t atomic = {
        .access = {signal->region, signal->address & ~UCP_WIRE_SIGNAL_BITS, sizeof(uint64_t), 0},
        .op = signal->address & UCP_WIRE_SIGNAL_SET ? UCT_ATOMIC_OP_SWAP : UCT_ATOMIC_OP_ADD,
        .value = signal->value};
    uint64_t old;

    if (ucs_likely(mem->domain.by_cpu)) {
        ucp_signal_raise((uint64_t *)atomic.access.address, atomic.op == UCT_ATOMIC_OP_SWAP,
                         atomic.value);
    } else {
        ucp_rma_answer(ep, 0, ucp_domain_serve(ep->worker, mem, &atomic, &old));
    }
}

static void ucp_rma_on_signalled_put_done(void *handle, ucs_status_t status, void *ep)
{
    const ucp_wire_signal_t *signal = &ucp_request_of(handle)->out.head.signal;
    ucp_mem_h mem;

    if (status != UCS_OK) {
        ucp_rma_answer(ep, 0, status);
    } else if (ucp_rma_admit_signal(ep, signal, &mem) == UCS_OK) {
        ucp_rma_raise(ep, mem, signal);
        ucp_mem_unpin(mem);
    }
}

void ucp_rma_on_signal(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ucp_mem_h signal_mem = NULL, data_mem = NULL;

    ucs_status_t status = ucp_rma_admit_signal(ep, &head->signal, &signal_mem);
    if (status == UCS_OK && head->access.length > 0) {
        status = ucp_rma_admit(ep, &head->access, UCT_MD_MEM_ACCESS_REMOTE_PUT, &data_mem);
    }
    if (ucp_rma_take_put(ep, head, payload, status, ucp_rma_on_signalled_put_done)) {
        ucp_rma_raise(ep, signal_mem, &head->signal);
    }
    ucp_mem_unpin(data_mem);
    ucp_mem_unpin(signal_mem);
}

static void ucp_rma_prepare_done(ucp_request_t *request, uint64_t peer_request, ucs_status_t status)
{
    ucp_lane_t lane = request->out.lane;

    ucp_message_prepare_done(request, peer_request, status);
    request->out.lane = lane;
}

/* The transport has finished reading the region. The DONE takes the data's lane, to follow it. */
static void ucp_rma_on_lent_data_sent(void *handle, ucs_status_t status, void *arg)
{
    ucp_request_t *sent = ucp_request_of(handle);
    ucp_ep_h ep = arg;

    ucp_request_t *done = status == UCS_OK ? ucp_request_get_internal(ep, NULL, NULL) : NULL;
    if (done != NULL) {
        __atomic_thread_fence(__ATOMIC_ACQUIRE); /* the reads come before the look at the region */
        status = ucp_rma_pin_region(sent) ? UCS_OK : UCS_ERR_INVALID_ADDR;
        ucp_mem_unpin(sent->memh);
        done->out.lane = sent->out.lane;
        ucp_rma_prepare_done(done, sent->out.head.data.request, status);
        ucp_ep_post(ep, &ep->replies, done, ucp_message_step);
        ucp_request_drop(done, UCS_OK);
    }
}

/* A get whose region has gone is refused, unless a part of its data has left already. */
static ucs_status_t ucp_rma_get_data_step(ucp_request_t *request)
{
    if (ucp_rma_pin_region(request)) {
        ucs_status_t status = ucp_message_step(request);
        ucp_mem_unpin(request->memh);
        return status;
    }
    if (request->out.is_started) {
        ucp_ep_fail(request->ep, UCS_ERR_INVALID_ADDR,
                    "memory was unmapped while a peer was reading it");
        return request->ep->status;
    }
    request->callback = NULL;
    ucp_rma_prepare_done(request, request->out.head.data.request, UCS_ERR_INVALID_ADDR);
    return ucp_request_go_on(request, ucp_message_step);
}

void ucp_rma_on_get(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    const ucp_wire_access_t *access = &head->access;
    bool is_lent = ucp_rma_get_is_lent(ep, ep->rx_lane, access->length);
    ucp_mem_h mem;

    if (ucp_rma_admit(ep, access, UCT_MD_MEM_ACCESS_REMOTE_GET, &mem) != UCS_OK) {
        return;
    }
    ucp_mem_unpin(mem);

    ucp_request_t *request =
        ucp_rma_get_request(ep, access, is_lent ? ucp_rma_on_lent_data_sent : NULL);
    if (request != NULL) {
        ucp_message_prepare_data(request, access->request);
        if (is_lent) {
            request->flags &= ~UCP_REQUEST_IN_REGION;
            request->out.head.data.length |= UCP_WIRE_DATA_LENT;
        }
        request->out.lane = ep->rx_lane;
        ucp_ep_post(ep, &ep->replies, request, ucp_rma_get_data_step);
        ucp_request_drop(request, UCS_OK);
    }
}

void ucp_rma_on_atomic(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    const ucp_wire_access_t *access = &head->atomic.access;
    struct {
        ucp_wire_data_t head;
        uint64_t result;
    } reply = {{access->request, access->length}, 0};
    ucp_mem_h mem;

    if ((access->length != sizeof(uint32_t) && access->length != sizeof(uint64_t)) ||
        head->atomic.op >= UCT_ATOMIC_OP_LAST) {
        ucp_ep_fail_protocol(ep, "a malformed atomic");
    } else if (ucp_rma_admit(ep, access, UCT_MD_MEM_ACCESS_REMOTE_ATOMIC, &mem) == UCS_OK) {
        ucs_status_t status = ucp_domain_serve(ep->worker, mem, &head->atomic, &reply.result);
        ucp_mem_unpin(mem);
        if (ucs_unlikely(status != UCS_OK)) {
            ucp_rma_answer(ep, access->request, status);
        } else if (access->request != 0) {
            ucp_ep_reply(ep, UCP_WIRE_DATA, &reply, sizeof(reply.head) + access->length);
        }
    }
}

void ucp_rma_on_flush(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload)
{
    ep->rma.has_refused = false;
    ucp_ep_reply_done(ep, head->word, UCS_OK);
}
