/* Sets up and takes down what a UCP test needs. Main thread only. */
#include <tools/perftest/ucp_driver.h>

#include <stdlib.h>
#include <string.h>

#define PERF_MAX_LANES 16

static void perf_ucp_on_error(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    const perf_run_t *run = arg;

    if (!run->closing) {
        perf_fail_status(status, "reach the peer");
    }
}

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
    case PERF_PUT_SIGNAL:
        return UCP_FEATURE_RMA | UCP_FEATURE_AMO64;
    default:
        return params->size == 8 ? UCP_FEATURE_AMO64 : UCP_FEATURE_AMO32;
    }
}

static void perf_ucp_create_worker(perf_ucp_t *ucp)
{
    const perf_params_t *params = &ucp->run.params;
    ucp_params_t context_params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        .mt_workers_shared = params->threads > 1,
        .features = perf_ucp_feature(params) | (params->wakeup ? UCP_FEATURE_WAKEUP : 0),
    };
    ucp_worker_params_t worker_params = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode = params->thread_mode,
    };
    ucp_config_t *config;

    ucp->context = ((perf_ucp_t *)ucp->run.leader)->context;
    if (ucp->context == NULL) {
        perf_check(ucp_config_read(NULL, NULL, &config), "read the UCX_* settings");
        perf_check(ucp_init(&context_params, config, &ucp->context), "create the context");
        ucp_config_release(config);
    }
    perf_check(ucp_worker_create(ucp->context, &worker_params, &ucp->worker), "create the worker");
}

static void perf_ucp_connect(perf_ucp_t *ucp)
{
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .err_mode = ucp->run.params.error_mode,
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

static char *perf_ucp_allocate(perf_ucp_t *ucp, size_t size, ucs_memory_type_t type,
                               ucp_mem_h *memh_p)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .length = size,
        .memory_type = type,
        .flags = UCP_MEM_MAP_ALLOCATE | (ucp->run.params.map_on_demand ? UCP_MEM_MAP_NONBLOCK : 0),
    };
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};

    perf_check(ucp_mem_map(ucp->context, &params, memh_p), "allocate the buffers");
    perf_check(ucp_mem_query(*memh_p, &attr), "query the buffers");
    return attr.address;
}

static void perf_ucp_share_memory(perf_ucp_t *ucp)
{
    perf_run_t *run = &ucp->run;
    char *send_region =
        perf_ucp_allocate(ucp, run->send_region_size, run->params.send_memory, &ucp->send_memh);
    char *receive_region = perf_ucp_allocate(ucp, run->receive_region_size,
                                             run->params.receive_memory, &ucp->receive_memh);
    void *ours;
    void *theirs;
    size_t length;

    perf_run_set_memory(run, send_region, receive_region);
    if (perf_op_is_message(run->params.test->op)) {
        return;
    }

    perf_check(ucp_rkey_pack(ucp->context, ucp->receive_memh, &ours, &length),
               "pack the memory key");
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

static void perf_ucp_list_pieces(const perf_run_t *run, const perf_area_t *area,
                                 perf_ucp_lists_t *lists)
{
    const perf_params_t *params = &run->params;
    size_t count = run->slots * params->piece_count;

    lists->iov = perf_allocated(calloc(count, sizeof(*lists->iov)));
    lists->buffers = perf_allocated(calloc(count, sizeof(*lists->buffers)));
    lists->addresses = perf_allocated(calloc(count, sizeof(*lists->addresses)));
    for (size_t i = 0, offset = 0; i < count; i++) {
        size_t piece = i % params->piece_count;

        offset = piece == 0 ? i / params->piece_count * run->stride : offset;
        lists->iov[i] = (ucp_dt_iov_t){area->base + offset, params->pieces[piece]};
        lists->buffers[i] = area->base + offset;
        lists->addresses[i] = run->remote + offset;
        offset += perf_piece_step(params, piece);
    }
}

static void perf_ucp_free_lists(const perf_ucp_lists_t *lists)
{
    free(lists->iov);
    free(lists->buffers);
    free(lists->addresses);
}

/* Also drops the memory handle, since one handle cannot describe a list. */
static void perf_ucp_set_datatype(ucp_request_param_t *param, ucp_datatype_t datatype)
{
    param->op_attr_mask =
        (param->op_attr_mask | UCP_OP_ATTR_FIELD_DATATYPE) & ~UCP_OP_ATTR_FIELD_MEMH;
    param->datatype = datatype;
}

static void perf_ucp_prepare_sgl(perf_ucp_t *ucp)
{
    const perf_params_t *params = &ucp->run.params;
    ucp_request_param_t *send = &ucp->send_param;

    ucp->rkeys = perf_allocated(calloc(params->piece_count, sizeof(ucp_rkey_h)));
    ucp->memhs = perf_allocated(calloc(params->piece_count, sizeof(ucp_mem_h)));
    for (size_t i = 0; i < params->piece_count; i++) {
        ucp->rkeys[i] = ucp->rkey;
        ucp->memhs[i] = ucp->send_memh;
    }
    ucp->local_sgl = (ucp_dt_local_sgl_t){
        .field_mask = UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS |
                      (params->pass_memh ? UCP_DT_LOCAL_SGL_FIELD_MEMHS : 0),
        .lengths = params->pieces,
        .memhs = ucp->memhs,
    };
    ucp->remote_sgl = (ucp_dt_remote_sgl_t){
        .field_mask = UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_LENGTHS |
                      UCP_DT_REMOTE_SGL_FIELD_RKEYS,
        .lengths = params->pieces,
        .rkeys = ucp->rkeys,
    };
    perf_ucp_set_datatype(send, ucp_dt_make_sgl());
    send->op_attr_mask |= UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE |
                          UCP_OP_ATTR_FIELD_REMOTE_COUNT;
    send->remote_datatype = ucp_dt_make_sgl();
    send->remote = &ucp->remote_sgl;
    send->remote_count = params->piece_count;
}

static void perf_ucp_prepare_lists(perf_ucp_t *ucp)
{
    const perf_run_t *run = &ucp->run;
    bool is_get = run->params.test->op == PERF_GET;

    if (run->in.is_split) {
        perf_ucp_list_pieces(run, &run->in, &ucp->in_lists);
        perf_ucp_set_datatype(is_get ? &ucp->send_param : &ucp->receive_param, ucp_dt_make_iov());
    }
    if (run->out.is_split) {
        perf_ucp_list_pieces(run, &run->out, &ucp->out_lists);
        perf_ucp_set_datatype(&ucp->send_param, ucp_dt_make_iov());
    }
    if (run->params.layout == PERF_SGL) {
        perf_ucp_prepare_sgl(ucp);
    }
}

static void perf_ucp_name_lanes(perf_ucp_t *ucp)
{
    ucp_transport_entry_t lanes[PERF_MAX_LANES];
    ucp_ep_attr_t attr = {
        .field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
        .transports = {lanes, PERF_MAX_LANES, sizeof(lanes[0])},
    };
    char *text = ucp->run.lanes;

    perf_check(ucp_ep_query(ucp->ep, &attr), "query the endpoint");
    for (unsigned i = 0; i < attr.transports.num_entries; i++) {
        size_t used = strlen(text);

        snprintf(text + used, sizeof(ucp->run.lanes) - used, "%s%s/%s", i > 0 ? "+" : "",
                 lanes[i].transport_name, lanes[i].device_name);
    }
}

static bool perf_ucp_open(perf_run_t *run)
{
    perf_ucp_t *ucp = (perf_ucp_t *)run;
    perf_op_t op = run->params.test->op;
    bool is_ucx = ucpx_put_signal_nbx == NULL;

    /* UCX's target would crash. */
    if (is_ucx && run->params.receive_memory == UCS_MEMORY_TYPE_CUDA &&
        (perf_op_is_atomic(op) || op == PERF_PUT_SIGNAL)) {
        perf_fail("this library has no atomics on cuda memory, which %s needs",
                  run->params.test->name);
    }
    if (is_ucx && op == PERF_PUT_SIGNAL && run == run->leader) {
        perf_note("this library has no put with signal, so each is a put, a fence and an add");
    }
    perf_ucp_create_worker(ucp);
    if (op == PERF_AM) {
        perf_ucp_listen_for_am(ucp);
    }
    perf_ucp_connect(ucp);
    perf_ucp_share_memory(ucp);
    perf_ucp_prepare_params(ucp);
    perf_ucp_prepare_lists(ucp);
    perf_ucp_flush(ucp);
    perf_ucp_name_lanes(ucp);
    return true;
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
    ucp_mem_unmap(ucp->context, ucp->send_memh);
    ucp_mem_unmap(ucp->context, ucp->receive_memh);
    if (run == run->leader) {
        ucp_cleanup(ucp->context);
    }
    perf_ucp_free_lists(&ucp->out_lists);
    perf_ucp_free_lists(&ucp->in_lists);
    free(ucp->rkeys);
    free(ucp->memhs);
    free(ucp->am_header);
}

const perf_driver_t perf_ucp_driver = {
    .run_size = sizeof(perf_ucp_t),
    .open = perf_ucp_open,
    .round = perf_ucp_round,
    .progress = perf_ucp_progress,
    .close = perf_ucp_close,
};
