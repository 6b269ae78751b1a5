/* The tests of UCP: one endpoint on one worker. Main thread only. */
#include <tools/perftest/loops.h>

#include <ucp/api/ucp.h>

#include <stdlib.h>
#include <string.h>

#define PERF_AM_ID     1
#define PERF_TAG_VALUE 0x1a4e

typedef struct {
    perf_run_t run;
    ucp_ep_h ep;
    ucp_worker_h worker;
    ucp_rkey_h rkey;
    unsigned sending;   /* requests under way */
    unsigned receiving; /* the same */
    ucp_request_param_t send_param;
    ucp_request_param_t receive_param;
    ucp_tag_recv_info_t received; /* of a receive that is done at once */
    ucp_tag_t tag_mask;
    ucp_atomic_op_t opcode;
    uint64_t operand;
    char *am_header;

    ucp_context_h context;
    ucp_mem_h memh;
} perf_ucp_t;

/* ---- Operations ---- */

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

static void perf_ucp_on_error(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    const perf_run_t *run = arg;

    if (!run->closing) {
        perf_fail_status(status, "reach the peer");
    }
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

static ucs_status_t perf_ucp_on_am(void *arg, const void *header, size_t header_length, void *data,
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
        if (offset + run->receive_length > run->in_size) {
            perf_fail("more active messages arrived than were sent");
        }
    }

    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        ucs_status_ptr_t request = ucp_am_recv_data_nbx(ucp->worker, data, run->in + offset,
                                                        run->receive_length, &ucp->receive_param);

        perf_ucp_track_receive(ucp, request, length);
        return UCS_INPROGRESS;
    }
    perf_run_count_message(run, length);
    if ((run->params.verify || run->params.copy_am) && length > 0) {
        memcpy(run->in + offset, data, length);
    }
    return UCS_OK;
}

static unsigned perf_ucp_progress(perf_run_t *run)
{
    return ucp_worker_progress(((perf_ucp_t *)run)->worker);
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

UCS_INLINE ucs_status_ptr_t perf_ucp_start(perf_ucp_t *ucp, perf_op_t op, size_t offset)
{
    const perf_run_t *run = &ucp->run;
    ucp_request_param_t *param = &ucp->send_param;
    uint64_t remote = run->remote + offset;
    size_t length = run->send_length;

    switch (op) {
    case PERF_TAG:
        return ucp_tag_send_nbx(ucp->ep, run->out + offset, length, PERF_TAG_VALUE, param);
    case PERF_TAG_SYNC:
        return ucp_tag_send_sync_nbx(ucp->ep, run->out + offset, length, PERF_TAG_VALUE, param);
    case PERF_STREAM:
        return ucp_stream_send_nbx(ucp->ep, run->out + offset, length, param);
    case PERF_AM:
        return ucp_am_send_nbx(ucp->ep, PERF_AM_ID, ucp->am_header, run->params.header_size,
                               run->out + offset, length, param);
    case PERF_PUT:
        return ucp_put_nbx(ucp->ep, run->out + offset, length, remote, ucp->rkey, param);
    case PERF_GET:
        return ucp_get_nbx(ucp->ep, run->in + offset, run->params.size, remote, ucp->rkey, param);
    default:
        param->reply_buffer = run->out + offset;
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

static ucs_status_ptr_t perf_ucp_receive_probed(perf_ucp_t *ucp, char *in)
{
    ucp_tag_message_h message;

    while ((message = ucp_tag_probe_nb(ucp->worker, PERF_TAG_VALUE, ucp->tag_mask, 1,
                                       &ucp->received)) == NULL) {
        perf_poll(&ucp->run);
    }
    return ucp_tag_msg_recv_nbx(ucp->worker, in, ucp->run.receive_length, message,
                                &ucp->receive_param);
}

UCS_INLINE void perf_expect(perf_run_t *run, perf_op_t op, size_t offset)
{
    perf_ucp_t *ucp = (perf_ucp_t *)run;
    ucs_status_ptr_t request;

    if (op == PERF_AM) {
        return; /* the handler knows where each message goes */
    }
    while (ucp->receiving >= run->params.window) {
        perf_poll(run);
    }

    if (op == PERF_STREAM) {
        request = ucp_stream_recv_nbx(ucp->ep, run->in + offset, run->receive_length,
                                      &ucp->received.length, &ucp->receive_param);
    } else if (run->params.probe) {
        request = perf_ucp_receive_probed(ucp, run->in + offset);
    } else {
        request = ucp_tag_recv_nbx(ucp->worker, run->in + offset, run->receive_length,
                                   PERF_TAG_VALUE, ucp->tag_mask, &ucp->receive_param);
    }
    perf_ucp_track_receive(ucp, request, ucp->received.length);
}

/* Waits for a request that has no callback. */
static ucs_status_t perf_ucp_wait(perf_ucp_t *ucp, ucs_status_ptr_t request)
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

static void perf_ucp_flush(perf_ucp_t *ucp)
{
    const ucp_request_param_t param = {0};

    perf_check(perf_ucp_wait(ucp, ucp_ep_flush_nbx(ucp->ep, &param)), "flush the endpoint");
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

/* ---- Setting up ---- */

static uint64_t perf_ucp_feature(const perf_params_t *params)
{
    switch (params->test->op) {
    case PERF_TAG:
    case PERF_TAG_SYNC:
        return UCP_FEATURE_TAG;
    case PERF_STREAM:
        return UCP_FEATURE_STREAM;
    case PERF_AM:
        return UCP_FEATURE_AM;
    case PERF_PUT:
    case PERF_GET:
        return UCP_FEATURE_RMA;
    default:
        return params->size == 8 ? UCP_FEATURE_AMO64 : UCP_FEATURE_AMO32;
    }
}

static void perf_ucp_create_worker(perf_ucp_t *ucp)
{
    const perf_params_t *params = &ucp->run.params;
    ucp_params_t context_params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES,
        .features = perf_ucp_feature(params) | (params->wakeup ? UCP_FEATURE_WAKEUP : 0),
    };
    ucp_worker_params_t worker_params = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode = params->thread_mode,
    };
    ucp_config_t *config;

    perf_check(ucp_config_read(NULL, NULL, &config), "read the UCX_* settings");
    perf_check(ucp_init(&context_params, config, &ucp->context), "create the context");
    ucp_config_release(config);
    perf_check(ucp_worker_create(ucp->context, &worker_params, &ucp->worker), "create the worker");
}

static void perf_ucp_connect(perf_ucp_t *ucp)
{
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .err_mode =
            ucp->run.params.handle_errors ? UCP_ERR_HANDLING_MODE_PEER : UCP_ERR_HANDLING_MODE_NONE,
        .err_handler = {.cb = perf_ucp_on_error, .arg = ucp},
    };
    ucp_address_t *ours;
    size_t length;

    perf_check(ucp_worker_get_address(ucp->worker, &ours, &length), "get the worker's address");
    params.address = perf_link_exchange(ours, length);
    ucp_worker_release_address(ucp->worker, ours);
    perf_check(ucp_ep_create(ucp->worker, &params, &ucp->ep), "connect to the peer");
    free((void *)params.address);
}

static void perf_ucp_share_memory(perf_ucp_t *ucp)
{
    perf_run_t *run = &ucp->run;
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .length = run->out_size + run->in_size,
        .flags = UCP_MEM_MAP_ALLOCATE | (run->params.map_on_demand ? UCP_MEM_MAP_NONBLOCK : 0),
    };
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    void *ours;
    void *theirs;
    size_t length;

    perf_check(ucp_mem_map(ucp->context, &params, &ucp->memh), "allocate the buffers");
    perf_check(ucp_mem_query(ucp->memh, &attr), "query the buffers");
    perf_run_set_memory(run, attr.address);
    if (perf_op_is_message(run->params.test->op)) {
        return;
    }

    perf_check(ucp_rkey_pack(ucp->context, ucp->memh, &ours, &length), "pack the memory key");
    theirs = perf_link_exchange(ours, length);
    ucp_rkey_buffer_release(ours);
    perf_check(ucp_ep_rkey_unpack(ucp->ep, theirs, &ucp->rkey), "unpack the peer's key");
    free(theirs);
}

static void perf_ucp_listen_for_am(perf_ucp_t *ucp)
{
    size_t header_size = ucp->run.params.header_size;
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = PERF_AM_ID,
        .cb = perf_ucp_on_am,
        .arg = ucp,
    };

    perf_check(ucp_worker_query(ucp->worker, &attr), "query the worker");
    if (header_size > attr.max_am_header) {
        perf_fail("-H %zu: a header has at most %zu bytes", header_size, attr.max_am_header);
    }
    ucp->am_header = perf_allocated(malloc(header_size + 1));
    for (size_t i = 0; i < header_size; i++) {
        ucp->am_header[i] = 1 + i % 251;
    }
    perf_check(ucp_worker_set_am_recv_handler(ucp->worker, &handler), "set the message handler");
}

/* Fills in, once, all that the operations have in common. */
static void perf_ucp_prepare_params(perf_ucp_t *ucp)
{
    const perf_params_t *params = &ucp->run.params;
    ucp_request_param_t *send = &ucp->send_param;
    ucp_request_param_t *receive = &ucp->receive_param;
    perf_op_t op = params->test->op;

    *send = *receive = (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        (params->pass_memh ? UCP_OP_ATTR_FIELD_MEMH : 0),
        .user_data = ucp,
        .memh = ucp->memh,
    };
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

static void perf_ucp_open(perf_run_t *run)
{
    perf_ucp_t *ucp = (perf_ucp_t *)run;

    perf_ucp_create_worker(ucp);
    if (run->params.test->op == PERF_AM) {
        perf_ucp_listen_for_am(ucp);
    }
    perf_ucp_connect(ucp);
    perf_ucp_share_memory(ucp);
    perf_ucp_prepare_params(ucp);
    perf_ucp_flush(ucp);
}

static void perf_ucp_close(perf_run_t *run)
{
    perf_ucp_t *ucp = (perf_ucp_t *)run;
    const ucp_request_param_t param = {0};

    if (ucp->rkey != NULL) {
        ucp_rkey_destroy(ucp->rkey);
    }
    /* The status tells only which side closed first. */
    perf_ucp_wait(ucp, ucp_ep_close_nbx(ucp->ep, &param));
    perf_run_barrier(run);

    ucp_worker_destroy(ucp->worker);
    ucp_mem_unmap(ucp->context, ucp->memh);
    ucp_cleanup(ucp->context);
    free(ucp->am_header);
}

const perf_driver_t perf_ucp_driver = {
    .run_size = sizeof(perf_ucp_t),
    .open = perf_ucp_open,
    .round = perf_round,
    .progress = perf_ucp_progress,
    .close = perf_ucp_close,
};
