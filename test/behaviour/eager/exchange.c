/*
 * Two ranks that each wait for a send from GPU memory before they receive, and whose handler of
 * active messages knows no rendezvous. This works only if the sends are eager.
 *
 *     exchange TAG_BYTES AM_BYTES [self] [errors] [fast] [iov] [managed | pool]
 */
#include "../../../contrib/benchmarks/programs/worker.h"
#include "../../cuda/api.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define PATIENCE_NS 10e9

static char **options;
static ucp_worker_h worker;
static size_t am_length = SIZE_MAX;

static bool has_option(const char *name)
{
    for (char **option = options; *option != NULL; option++) {
        if (strcmp(*option, name) == 0) {
            return true;
        }
    }
    return false;
}

static void *allocate_on_gpu(size_t size)
{
    CUcontext context;
    CUdeviceptr address;

    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
        (has_option("managed") ? cuMemAllocManaged(&address, size, CU_MEM_ATTACH_GLOBAL)
         : has_option("pool")  ? cuMemAllocAsync(&address, size, NULL)
                               : cuMemAlloc_v2(&address, size)) ||
        cuCtxSynchronize()) {
        errx(1, "cannot allocate GPU memory");
    }
    return (void *)address;
}

static void progress(double start_ns, const char *what)
{
    if (now_ns() - start_ns > PATIENCE_NS) {
        errx(1, "%s did not complete", what);
    } else if (ucp_worker_progress(worker) == 0) {
        sched_yield();
    }
}

static void await(ucs_status_ptr_t request, const char *what)
{
    for (double start_ns = now_ns(); is_pending(request);) {
        progress(start_ns, what);
    }
    finish(worker, request);
}

static ucs_status_t on_message(void *argument, const void *header, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param)
{
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        errx(1, "an active message of %zu bytes came as a rendezvous", length);
    }
    am_length = length;
    return UCS_OK;
}

static void on_error(void *argument, ucp_ep_h ep, ucs_status_t status)
{
}

/* The socket leads to the other rank, or is -1. */
static ucp_ep_h connect_through(int socket)
{
    static char theirs[65536];
    ucp_address_t *address;
    size_t length;
    ucp_ep_h ep;

    require(ucp_worker_get_address(worker, &address, &length), "ucp_worker_get_address");
    if (socket >= 0 &&
        (write(socket, address, length) < 0 || read(socket, theirs, sizeof(theirs)) <= 0)) {
        err(1, "swapping addresses");
    }
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      (has_option("errors") ? UCP_EP_PARAM_FIELD_ERR_HANDLER : 0),
        .address = socket >= 0 ? (ucp_address_t *)theirs : address,
        .err_mode = has_option("errors") ? UCP_ERR_HANDLING_MODE_PEER : UCP_ERR_HANDLING_MODE_NONE,
        .err_handler = {on_error, NULL}};
    require(ucp_ep_create(worker, &params, &ep), "ucp_ep_create");
    return ep;
}

static void meet(int socket)
{
    char byte = 0;

    if (socket >= 0 && write(socket, &byte, 1) == 1) {
        for (double start_ns = now_ns(); recv(socket, &byte, 1, MSG_DONTWAIT) < 0;) {
            progress(start_ns, "the other rank");
        }
    }
}

static void send_and_wait(ucp_ep_h ep, char *buffer, size_t size, bool is_tagged)
{
    ucp_dt_iov_t halves[] = {{buffer, size / 2}, {buffer + size / 2, size - size / 2}};
    bool is_iov = has_option("iov");
    ucp_request_param_t params = {.op_attr_mask =
                                      UCP_OP_ATTR_FIELD_DATATYPE |
                                      (has_option("fast") ? UCP_OP_ATTR_FLAG_FAST_CMPL : 0),
                                  .datatype = is_iov ? ucp_dt_make_iov() : ucp_dt_make_contig(1)};
    const void *data = is_iov ? (void *)halves : buffer;
    size_t count = is_iov ? 2 : size;

    await(is_tagged ? ucp_tag_send_nbx(ep, data, count, 0, &params)
                    : ucp_am_send_nbx(ep, 0, NULL, 0, data, count, &params),
          "a send with no receive");
}

int main(int argc, char **argv)
{
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                    UCP_AM_HANDLER_PARAM_FIELD_CB,
                                      .cb = on_message};
    int sockets[2];

    if (argc < 3 || socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) != 0) {
        errx(2, "usage: %s TAG_BYTES AM_BYTES [OPTION]...", argv[0]);
    }
    setlinebuf(stdout); /* for UCX_PROTO_INFO */
    options = argv + 3;
    size_t tag_size = parse_number(argv[1], 0), am_size = parse_number(argv[2], 0);
    int socket = has_option("self") ? -1 : sockets[fork_ranks(2)];
    char *buffer = allocate_on_gpu(tag_size + am_size + 1);

    worker = open_worker(open_context(UCP_FEATURE_TAG | UCP_FEATURE_AM, false));
    prove_libraries();
    require(ucp_worker_set_am_recv_handler(worker, &handler), "setting a handler");
    ucp_ep_h ep = connect_through(socket);
    await(ucp_ep_flush_nbx(ep, &no_params), "connecting");
    meet(socket);

    send_and_wait(ep, buffer, am_size, false);
    for (double start_ns = now_ns(); am_length != am_size;) {
        progress(start_ns, "an active message");
    }
    send_and_wait(ep, buffer, tag_size, true);
    await(ucp_tag_recv_nbx(worker, buffer, tag_size, 0, 0, &no_params), "a receive");
    meet(socket);
    _exit(0);
}
