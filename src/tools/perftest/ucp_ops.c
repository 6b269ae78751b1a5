/* The operations of the UCP tests, and so their measured loops. */
#include <tools/perftest/loops.h>
#include <tools/perftest/ucp_driver.h>

#include <string.h>

#define PERF_TAG_VALUE 0x1a4e

static void perf_ucp_on_sent(void *request, ucs_status_t status, void *arg)
{
    perf_ucp_t *ucp = arg;

    perf_check(status, "complete an operation");
    ucp->sending--;
    ucp_request_free(request);
}

static void perf_ucp_on_received(void *request, ucs_status_t status, size_t length, void *arg)
{
    perf_ucp_t *ucp = arg;

    perf_check(status, "receive a message");
    perf_run_count_message(&ucp->run, length);
    ucp->receiving--;
    ucp_request_free(request);
}

static void perf_ucp_on_tag_received(void *request, ucs_status_t status,
                                     const ucp_tag_recv_info_t *info, void *arg)
{
    perf_ucp_on_received(request, status, status == UCS_OK ? info->length : 0, arg);
}

/* `length` counts only if the receive is already done. */
UCS_INLINE void perf_ucp_track_receive(perf_ucp_t *ucp, ucs_status_ptr_t request, size_t length)
{
    if (request == NULL) {
        perf_run_count_message(&ucp->run, length);
    } else if (ucs_unlikely(UCS_PTR_IS_ERR(request))) {
        perf_fail_status(UCS_PTR_STATUS(request), "receive a message");
    } else {
        ucp->receiving++;
    }
}

UCS_INLINE void perf_ucp_track_send(perf_ucp_t *ucp, ucs_status_ptr_t request)
{
    if (ucs_unlikely(UCS_PTR_IS_ERR(request))) {
        perf_fail_status(UCS_PTR_STATUS(request), "start an operation");
    }
    ucp->sending += request != NULL;
}

/* A `buffer` and a `count`, as UCP's calls take them. */
typedef struct {
    void *buffer;
    size_t count;
} perf_ucp_data_t;

UCS_INLINE perf_ucp_data_t perf_ucp_in(const perf_ucp_t *ucp, size_t offset)
{
    const perf_run_t *run = &ucp->run;
    size_t count = run->params.piece_count;

    if (ucs_likely(!run->in.is_split)) {
        return (perf_ucp_data_t){run->in.base + offset, run->receive_length};
    }
    return (perf_ucp_data_t){&ucp->in_lists.iov[perf_run_slot(run, offset) * count], count};
}

UCS_INLINE perf_ucp_data_t perf_ucp_out(perf_ucp_t *ucp, size_t offset)
{
    const perf_run_t *run = &ucp->run;
    size_t count = run->params.piece_count;

    if (ucs_likely(!run->out.is_split)) {
        return (perf_ucp_data_t){run->out.base + offset, run->send_length};
    }

    size_t first = perf_run_slot(run, offset) * count;

    if (run->params.layout == PERF_IOV) {
        return (perf_ucp_data_t){&ucp->out_lists.iov[first], count};
    }
    ucp->local_sgl.buffers = &ucp->out_lists.buffers[first];
    ucp->remote_sgl.remote_addrs = &ucp->out_lists.addresses[first];
    return (perf_ucp_data_t){&ucp->local_sgl, count};
}

ucs_status_t perf_ucp_on_am(void *arg, const void *header, size_t header_length, void *data,
                            size_t length, const ucp_am_recv_param_t *param)
{
    perf_ucp_t *ucp = arg;
    perf_run_t *run = &ucp->run;
    size_t offset = (run->received + ucp->receiving) * run->stride;

    if (run->params.verify) {
        if (header_length != run->params.header_size ||
            (header_length > 0 && memcmp(header, ucp->am_header, header_length) != 0)) {
            perf_fail("wrong data in the header of an active message");
        }
        if (offset + run->receive_length > run->in.size) {
            perf_fail("more active messages arrived than were sent");
        }
    }

    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        perf_ucp_data_t in = perf_ucp_in(ucp, offset);
        ucs_status_ptr_t request =
            ucp_am_recv_data_nbx(ucp->worker, data, in.buffer, in.count, &ucp->receive_param);

        perf_ucp_track_receive(ucp, request, length);
        return UCS_INPROGRESS;
    }
    perf_run_count_message(run, length);
    if ((run->params.verify || run->params.copy_am) && length > 0) {
        perf_payload_store(run, run->in.base + offset, data);
    }
    return UCS_OK;
}

UCS_INLINE void perf_poll(perf_run_t *run)
{
    unsigned events = perf_ucp_progress(run);

    if (events == 0 && run->params.sleep) {
        perf_check(ucp_worker_wait(((perf_ucp_t *)run)->worker), "wait for an event");
    } else {
        perf_run_polled(run, events);
    }
}

/* What a program does on UCX: a put, a fence and an addition. */
static ucs_status_ptr_t perf_ucp_put_fence_add(perf_ucp_t *ucp, perf_ucp_data_t out,
                                               uint64_t remote, ucp_rkey_h rkey)
{
    const ucp_request_param_t param = {
        .op_attr_mask =
            UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_DATATYPE,
        .cb.send = perf_ucp_on_sent,
        .user_data = ucp,
        .datatype = ucp_dt_make_contig(sizeof(uint64_t)),
    };

    perf_ucp_track_send(
        ucp, ucp_put_nbx(ucp->ep, out.buffer, out.count, remote, rkey, &ucp->send_param));
    perf_check(ucp_worker_fence(ucp->worker), "fence the worker");
    return ucp_atomic_op_nbx(ucp->ep, UCP_ATOMIC_OP_ADD, &ucp->signal.value, 1,
                             ucp->signal.remote_addr, ucp->rkey, &param);
}

UCS_INLINE ucs_status_ptr_t perf_ucp_put(perf_ucp_t *ucp, perf_op_t op, perf_ucp_data_t out,
                                         size_t offset)
{
    const perf_run_t *run = &ucp->run;
    bool is_sgl = run->params.layout == PERF_SGL;
    uint64_t remote = is_sgl ? UCP_REMOTE_ADDR_INVALID : run->remote + offset;
    ucp_rkey_h rkey = is_sgl ? UCP_RKEY_INVALID : ucp->rkey;

    if (op == PERF_PUT) {
        return ucp_put_nbx(ucp->ep, out.buffer, out.count, remote, rkey, &ucp->send_param);
    }
    ucp->signal.remote_addr = run->remote_signals + perf_run_slot(run, offset) * sizeof(uint64_t);
    if (ucpx_put_signal_nbx == NULL) {
        return perf_ucp_put_fence_add(ucp, out, remote, rkey);
    }
    return ucpx_put_signal_nbx(ucp->ep, out.buffer, out.count, remote, rkey, &ucp->signal,
                               &ucp->send_param);
}

UCS_INLINE ucs_status_ptr_t perf_ucp_start(perf_ucp_t *ucp, perf_op_t op, size_t offset)
{
    const perf_run_t *run = &ucp->run;
    perf_ucp_data_t data = op == PERF_GET ? perf_ucp_in(ucp, offset) : perf_ucp_out(ucp, offset);
    ucp_request_param_t *param = &ucp->send_param;
    uint64_t remote = run->remote + offset;

    switch (op) {
    case PERF_TAG:
        return ucp_tag_send_nbx(ucp->ep, data.buffer, data.count, PERF_TAG_VALUE, param);
    case PERF_TAG_SYNC:
        return ucp_tag_send_sync_nbx(ucp->ep, data.buffer, data.count, PERF_TAG_VALUE, param);
    case PERF_STREAM:
        return ucp_stream_send_nbx(ucp->ep, data.buffer, data.count, param);
    case PERF_AM:
        return ucp_am_send_nbx(ucp->ep, PERF_AM_ID, ucp->am_header, run->params.header_size,
                               data.buffer, data.count, param);
    case PERF_PUT:
    case PERF_PUT_SIGNAL:
        return perf_ucp_put(ucp, op, data, offset);
    case PERF_GET:
        return ucp_get_nbx(ucp->ep, data.buffer, data.count, remote, ucp->rkey, param);
    default:
        param->reply_buffer = data.buffer;
        return ucp_atomic_op_nbx(ucp->ep, ucp->opcode, &ucp->operand, 1, remote, ucp->rkey, param);
    }
}

UCS_INLINE void perf_issue(perf_run_t *run, perf_op_t op, size_t offset)
{
    perf_ucp_t *ucp = (perf_ucp_t *)run;

    while (ucp->sending >= run->params.window) {
        perf_poll(run);
    }
    perf_ucp_track_send(ucp, perf_ucp_start(ucp, op, offset));
}

static ucs_status_ptr_t perf_ucp_receive_probed(perf_ucp_t *ucp, perf_ucp_data_t in)
{
    ucp_tag_message_h message;

    while ((message = ucp_tag_probe_nb(ucp->worker, PERF_TAG_VALUE, ucp->tag_mask, 1,
                                       &ucp->received)) == NULL) {
        perf_poll(&ucp->run);
    }
    return ucp_tag_msg_recv_nbx(ucp->worker, in.buffer, in.count, message, &ucp->receive_param);
}

/* Takes one message's worth of the chunks that the library lends, which need not end with it. */
static void perf_ucp_read_in_place(perf_ucp_t *ucp, char *slot)
{
    perf_run_t *run = &ucp->run;

    for (size_t done = 0, length; done < run->receive_length; done += length) {
        while (ucp->chunk == NULL &&
               (ucp->chunk = ucp_stream_recv_data_nb(ucp->ep, &ucp->chunk_length)) == NULL) {
            perf_poll(run);
        }
        if (UCS_PTR_IS_ERR(ucp->chunk)) {
            perf_fail_status(UCS_PTR_STATUS(ucp->chunk), "receive a message");
        }
        length = ucs_min(run->receive_length - done, ucp->chunk_length - ucp->chunk_used);
        if (run->params.verify) {
            perf_area_write(&run->in, slot + done, ucp->chunk + ucp->chunk_used, length);
        }
        ucp->chunk_used += length;
        if (ucp->chunk_used == ucp->chunk_length) {
            ucp_stream_data_release(ucp->ep, ucp->chunk);
            ucp->chunk = NULL;
            ucp->chunk_used = 0;
        }
    }
    run->received++;
}

UCS_INLINE void perf_expect(perf_run_t *run, perf_op_t op, size_t offset)
{
    perf_ucp_t *ucp = (perf_ucp_t *)run;
    perf_ucp_data_t in = perf_ucp_in(ucp, offset);
    ucs_status_ptr_t request;

    if (op == PERF_AM) {
        return; /* the handler knows where each message goes */
    }
    if (op == PERF_STREAM && run->params.read_in_place) {
        return perf_ucp_read_in_place(ucp, in.buffer);
    }
    while (ucp->receiving >= run->params.window) {
        perf_poll(run);
    }

    if (op == PERF_STREAM) {
        request = ucp_stream_recv_nbx(ucp->ep, in.buffer, in.count, &ucp->received.length,
                                      &ucp->receive_param);
    } else if (run->params.probe) {
        request = perf_ucp_receive_probed(ucp, in);
    } else {
        request = ucp_tag_recv_nbx(ucp->worker, in.buffer, in.count, PERF_TAG_VALUE, ucp->tag_mask,
                                   &ucp->receive_param);
    }
    perf_ucp_track_receive(ucp, request, ucp->received.length);
}

ucs_status_t perf_ucp_wait(perf_ucp_t *ucp, ucs_status_ptr_t request)
{
    ucs_status_t status;

    if (!UCS_PTR_IS_PTR(request)) {
        return UCS_PTR_STATUS(request);
    }
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
        perf_run_polled(&ucp->run, ucp_worker_progress(ucp->worker));
    }
    ucp_request_free(request);
    return status;
}

void perf_ucp_flush(perf_ucp_t *ucp)
{
    const ucp_request_param_t param = {0};

    perf_check(perf_ucp_wait(ucp, ucp_ep_flush_nbx(ucp->ep, &param)), "flush the endpoint");
}

UCS_INLINE bool perf_is_busy(const perf_run_t *run)
{
    return ((const perf_ucp_t *)run)->sending > 0;
}

UCS_INLINE void perf_drain(perf_run_t *run, perf_op_t op)
{
    perf_ucp_t *ucp = (perf_ucp_t *)run;

    if (!perf_op_is_message(op)) {
        perf_ucp_flush(ucp);
    }
    while (ucp->sending > 0) {
        perf_poll(run);
    }
}

UCS_INLINE unsigned perf_credit_window(const perf_run_t *run)
{
    return 0;
}

void perf_ucp_round(perf_run_t *run, uint64_t count)
{
    perf_round(run, count);
}

void perf_ucp_prepare_params(perf_ucp_t *ucp)
{
    const perf_params_t *params = &ucp->run.params;
    ucp_request_param_t *send = &ucp->send_param;
    ucp_request_param_t *receive = &ucp->receive_param;
    perf_op_t op = params->test->op;

    *send = *receive = (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        (params->pass_memh ? UCP_OP_ATTR_FIELD_MEMH : 0),
        .user_data = ucp,
    };
    send->memh = ucp->send_memh;
    receive->memh = ucp->receive_memh;
    send->cb.send = perf_ucp_on_sent;
    if (params->test->pattern == PERF_FLOOD) {
        send->op_attr_mask |= UCP_OP_ATTR_FLAG_MULTI_SEND;
    }

    if (perf_op_is_atomic(op)) {
        send->op_attr_mask |=
            UCP_OP_ATTR_FIELD_DATATYPE | (op != PERF_ADD ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0);
        send->datatype = ucp_dt_make_contig(params->size);
        ucp->opcode = op == PERF_SWAP ? UCP_ATOMIC_OP_SWAP : UCP_ATOMIC_OP_ADD;
        ucp->opcode = op == PERF_CSWAP ? UCP_ATOMIC_OP_CSWAP : ucp->opcode;
        ucp->operand = op == PERF_CSWAP ? 0 : PERF_OPERAND;
    } else if (op == PERF_PUT_SIGNAL) {
        ucp->signal = (ucpx_signal_t){.rkey = ucp->rkey, .value = 1, .op = UCPX_SIGNAL_ADD};
    } else if (op == PERF_AM) {
        receive->cb.recv_am = perf_ucp_on_received;
    } else if (op == PERF_STREAM) {
        receive->op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        receive->flags = UCP_STREAM_RECV_FLAG_WAITALL;
        receive->cb.recv_stream = perf_ucp_on_received;
    } else {
        receive->op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO;
        receive->recv_info.tag_info = &ucp->received;
        receive->cb.recv = perf_ucp_on_tag_received;
        ucp->tag_mask = params->wildcard ? 0 : UINT64_MAX;
    }
}
