/*
 * The patterns on GPU memory, for pair.h. Both sides use the first GPU of whichever libcuda.so.1
 * they find. On the software driver, a result also has `model`, and each side's counts for one
 * repetition: copies0, copies1 and so on. `opens` alone is for all repetitions at that size.
 */
#include "pair.h"
#include "worker.h"

#include "../../../test/cuda/api.h"
#include "../../../test/cuda/cuda_model.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    BATCH = 1000,
    PAYLOAD_PERIOD = 251
};

/* A pattern needs features, and these. */
#define TO_INITIATOR UCS_BIT(63) /* data arrives at that side */
#define TO_RESPONDER UCS_BIT(62)
#define BATCHED      UCS_BIT(61)
#define ON_HOST      UCS_BIT(60) /* the buffers are host memory, in a process that uses a GPU */
#define HINT         UCS_BIT(59)
#define HANDLE       UCS_BIT(58)
#define MULTI_SEND   UCS_BIT(57)
#define FAST_CMPL    UCS_BIT(56)
#define FEATURES     UINT32_MAX

/* Calls the driver, which is loaded at run time so that this runs without one. */
#define DRIVER(function)    ((__typeof__(function) *)driver_symbol(#function))
#define CUDA(function, ...) require_cuda(DRIVER(function)(__VA_ARGS__), #function)

typedef struct {
    double calls, copies, syncs, events, opens;
} counts_t;

static counts_t *counts; /* of both sides, in shared memory */

static struct {
    void *driver;
    const struct cuda_model *model;
    counts_t start; /* of this slice */
    CUstream stream;
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep;
    ucp_request_param_t params;
    size_t length; /* of the source, and of the destination that follows it */
    uint8_t *source, *dest;
    uint8_t *payload, *arrived; /* on the host */
    uint64_t remote_source;
    ucp_rkey_h rkey;
} gpu;

static void *driver_symbol(const char *name)
{
    void *symbol = dlsym(gpu.driver, name);

    if (symbol == NULL) {
        errx(EXIT_UNAVAILABLE, "the CUDA driver has no %s", name);
    }
    return symbol;
}

static void require_cuda(CUresult result, const char *what)
{
    if (result != CUDA_SUCCESS) {
        errx(1, "%s gave error %d", what, result);
    }
}

static bool needs(uint64_t what)
{
    return side.pattern->needs & what;
}

/* Counts may be taken on a busy machine, where the other side needs this CPU. */
static void progress(void)
{
    if (ucp_worker_progress(gpu.worker) == 0 && gpu.model != NULL) {
        sched_yield();
    }
}

static void await(ucs_status_ptr_t request)
{
    while (is_pending(request)) {
        progress();
    }
    finish(gpu.worker, request);
}

/* ---- The patterns ---- */

static unsigned tag_send(void)
{
    await(ucp_tag_send_nbx(gpu.ep, gpu.source, side.size, 0, &gpu.params));
    return 1;
}

static void tag_receive(void)
{
    await(ucp_tag_recv_nbx(gpu.worker, gpu.dest, side.size, 0, UINT64_MAX, &gpu.params));
}

static unsigned tag_ping(void)
{
    tag_send();
    tag_receive();
    return 2;
}

static void tag_pong(void)
{
    tag_receive();
    tag_send();
}

/* As NIXL does: posts every operation, and then waits for them and for a flush. */
static unsigned put_or_get(void)
{
    ucs_status_ptr_t requests[BATCH + 1];
    size_t count = 0;

    for (size_t at = 0; at < gpu.length; at += side.size) {
        uint64_t remote = gpu.remote_source + at;

        requests[count++] =
            needs(TO_RESPONDER)
                ? ucp_put_nbx(gpu.ep, gpu.source + at, side.size, remote + gpu.length, gpu.rkey,
                              &gpu.params)
                : ucp_get_nbx(gpu.ep, gpu.dest + at, side.size, remote, gpu.rkey, &gpu.params);
    }
    requests[count++] = ucp_ep_flush_nbx(gpu.ep, &no_params);
    for (size_t i = 0; i < count; i++) {
        await(requests[i]);
    }
    return 1;
}

static unsigned bare_copy(void)
{
    CUDA(cuMemcpyDtoDAsync_v2, (CUdeviceptr)gpu.dest, (CUdeviceptr)gpu.source, side.size,
         gpu.stream);
    CUDA(cuStreamSynchronize, gpu.stream);
    return 1;
}

/* ---- The medium ---- */

static counts_t read_counts(void)
{
    const struct cuda_model *model = gpu.model;

    if (model == NULL) {
        return (counts_t){0};
    }
    return (counts_t){.calls = model->count(CUDA_MODEL_CALLS),
                      .copies = model->count(CUDA_MODEL_COPIES),
                      .syncs =
                          model->count(CUDA_MODEL_SYNCS) + model->count(CUDA_MODEL_IMPLICIT_SYNCS),
                      .events = model->calls("cuEventRecord"),
                      .opens = model->count(CUDA_MODEL_IPC_OPENS)};
}

static void open_side(void)
{
    ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    ucp_address_t *address;
    CUcontext context;
    CUdevice device;
    size_t length;

    gpu.driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (gpu.driver == NULL || DRIVER(cuInit)(0) != CUDA_SUCCESS ||
        DRIVER(cuDeviceGet)(&device, 0) != CUDA_SUCCESS) {
        exit(EXIT_UNAVAILABLE);
    }
    gpu.model = cuda_model_find();
    CUDA(cuDevicePrimaryCtxRetain, &context, device);
    CUDA(cuCtxSetCurrent, context);
    CUDA(cuStreamCreate, &gpu.stream, CU_STREAM_NON_BLOCKING);

    gpu.context = open_context(side.pattern->needs & FEATURES, false);
    require(ucp_context_query(gpu.context, &attributes), "ucp_context_query");
    if (!(attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA))) {
        errx(1, "there is a GPU, but this library does not support its memory");
    }
    gpu.worker = open_worker(gpu.context);
    require(ucp_worker_get_address(gpu.worker, &address, &length), "ucp_worker_get_address");
    gpu.ep = connect_to_address(gpu.worker, pair_swap(address, length));
    ucp_worker_release_address(gpu.worker, address);
}

static void copy_now(void *dest, const void *source)
{
    if (needs(ON_HOST)) {
        memcpy(dest, source, gpu.length);
    } else {
        CUDA(cuMemcpy, (CUdeviceptr)dest, (CUdeviceptr)source, gpu.length);
        CUDA(cuCtxSynchronize);
    }
}

static void clear_dest(void)
{
    copy_now(gpu.dest, memset(gpu.arrived, 0, gpu.length));
    gpu.start = read_counts();
}

static void map_buffers(void)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                   .address = gpu.source,
                                   .length = 2 * gpu.length};
    size_t key_length;
    void *key;

    require(ucp_mem_map(gpu.context, &params, &gpu.params.memh), "ucp_mem_map");
    gpu.params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
    if (needs(UCP_FEATURE_RMA)) {
        require(ucp_rkey_pack(gpu.context, gpu.params.memh, &key, &key_length), "ucp_rkey_pack");
        memcpy(&gpu.remote_source, pair_swap(&gpu.source, sizeof(gpu.source)), sizeof(gpu.source));
        require(ucp_ep_rkey_unpack(gpu.ep, pair_swap(key, key_length), &gpu.rkey),
                "unpacking a key");
        ucp_rkey_buffer_release(key);
    }
}

/* Earlier buffers stay, so that no library's cleaning up after them is counted. */
static void make_buffers(void)
{
    CUdeviceptr address;

    gpu.length = side.size * (needs(BATCHED) ? BATCH : 1);
    if (needs(ON_HOST)) {
        /* Not malloc(), since Laneway knows the brk heap without asking the driver. */
        gpu.source =
            mmap(NULL, 2 * gpu.length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (gpu.source == MAP_FAILED) {
            err(1, "mmap");
        }
    } else {
        CUDA(cuMemAlloc_v2, &address, 2 * gpu.length);
        gpu.source = (uint8_t *)address;
    }
    gpu.dest = gpu.source + gpu.length;

    free(gpu.payload);
    gpu.payload = allocate(2 * gpu.length);
    gpu.arrived = gpu.payload + gpu.length;
    for (size_t i = 0; i < gpu.length; i++) {
        gpu.payload[i] = 1 + i % PAYLOAD_PERIOD;
    }
    copy_now(gpu.source, gpu.payload);

    gpu.params =
        (ucp_request_param_t){.op_attr_mask = (needs(HINT) ? UCP_OP_ATTR_FIELD_MEMORY_TYPE : 0) |
                                              (needs(FAST_CMPL) ? UCP_OP_ATTR_FLAG_FAST_CMPL : 0) |
                                              (needs(MULTI_SEND) ? UCP_OP_ATTR_FLAG_MULTI_SEND : 0),
                              .memory_type = UCS_MEMORY_TYPE_HOST};

    /* Unpacking a key may already open the peer's memory. */
    double opens = read_counts().opens;
    if (needs(HANDLE)) {
        map_buffers();
    }
    counts[side.rank].opens = read_counts().opens - opens;
    clear_dest();
}

static void end_slice(uint64_t repeat)
{
    counts_t now = read_counts(), *own = &counts[side.rank];

    *own = (counts_t){.calls = (now.calls - gpu.start.calls) / repeat,
                      .copies = (now.copies - gpu.start.copies) / repeat,
                      .syncs = (now.syncs - gpu.start.syncs) / repeat,
                      .events = (now.events - gpu.start.events) / repeat,
                      .opens = own->opens + now.opens - gpu.start.opens};
    if (needs(side.rank == 0 ? TO_INITIATOR : TO_RESPONDER)) {
        copy_now(gpu.arrived, gpu.dest);
        if (memcmp(gpu.arrived, gpu.payload, gpu.length) != 0) {
            errx(1, "wrong data arrived in a message of %zu bytes", side.size);
        }
    }
    clear_dest();
}

static void report(void)
{
    for (unsigned rank = 0; gpu.model != NULL && rank < 2; rank++) {
        const counts_t *of = &counts[rank];

        printf(" model=1 calls%u=%g copies%u=%g syncs%u=%g events%u=%g opens%u=%g", rank, of->calls,
               rank, of->copies, rank, of->syncs, rank, of->events, rank, of->opens);
    }
}

#define TAG (UCP_FEATURE_TAG | TO_RESPONDER)
#define PUT (UCP_FEATURE_RMA | HANDLE | TO_RESPONDER)
#define GET (UCP_FEATURE_RMA | HANDLE | TO_INITIATOR)

static const pattern_t patterns[] = {
    {"tag", tag_send, tag_receive, NULL, TAG},
    {"put", put_or_get, NULL, NULL, PUT},
    {"get", put_or_get, NULL, NULL, GET},
    {"tag_stream", tag_send, tag_receive, NULL, TAG | MULTI_SEND},
    {"tag_fast", tag_send, tag_receive, NULL, TAG | FAST_CMPL},
    {"tag_lat", tag_ping, tag_pong, NULL, TAG | TO_INITIATOR},
    {"put_batch", put_or_get, NULL, NULL, PUT | BATCHED | MULTI_SEND},
    {"get_batch", put_or_get, NULL, NULL, GET | BATCHED | MULTI_SEND},
    {"host", tag_send, tag_receive, NULL, TAG | ON_HOST},
    {"host_hint", tag_send, tag_receive, NULL, TAG | ON_HOST | HINT},
    {"host_handle", tag_send, tag_receive, NULL, TAG | ON_HOST | HANDLE},
    {"copy", bare_copy, NULL, NULL, UCP_FEATURE_TAG | TO_INITIATOR},
    {0},
};

const medium_t medium = {patterns, open_side, make_buffers, progress, NULL, end_slice, report};

int main(int argc, char **argv)
{
    counts = allocate_shared(2 * sizeof(*counts));
    pair_main(argc, argv);
}
