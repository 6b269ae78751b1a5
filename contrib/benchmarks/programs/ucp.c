/*
 * The patterns on UCP, for pair.h. One binary runs on Laneway and on stock UCX. With
 * BENCH_IDLE_PEERS=N, each side first exchanges a message with N more workers, which then rest.
 */
#include "pair.h"
#include "worker.h"

#include <ucp/api/ucpx.h>

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

enum {
    MASKED_RECEIVES = 4096,
    STREAM_PUTS = 256,
    EMPTY_CALLS = 1000,
    SETTLING_CALLS = 100000
};

enum {
    TAG_DATA,
    TAG_REPLY,
    TAG_MASKED /* and up */
};

/* A pattern needs features, and these. */
#define ALLOCATED  UCS_BIT(63) /* the library allocates the target's memory */
#define MULTI_SEND UCS_BIT(62)
#define FUSED      UCS_BIT(61) /* ucpx_put_signal_nbx */
#define LOOPBACK   UCS_BIT(60) /* each side is its own peer */
#define FEATURES   UINT32_MAX
#define ATOMICS    (UCP_FEATURE_RMA | UCP_FEATURE_AMO64)

static _Thread_local struct {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep;
    ucp_request_param_t send_params;
    bool am_arrived;
    void *am_announced;
    uint8_t *region; /* a slot for each buffer, and then a word */
    uint64_t remote_region;
    ucp_rkey_h rkey;
    uint64_t additions;
    __typeof__(ucpx_put_signal_nbx) *put_signal;
} ucp;

/* ---- Tagged messages ---- */

static ucs_status_ptr_t post_send(uint8_t *buffer)
{
    return ucp_tag_send_nbx(ucp.ep, stamp_next(buffer), side.size, TAG_DATA, &ucp.send_params);
}

static ucs_status_ptr_t post_receive(uint8_t *buffer)
{
    return ucp_tag_recv_nbx(ucp.worker, buffer, side.size, TAG_DATA, UINT64_MAX, &no_params);
}

static void finish_receive(ucs_status_ptr_t request, const uint8_t *buffer)
{
    finish(ucp.worker, request);
    expect_next(buffer);
}

static void send_reply(void)
{
    finish(ucp.worker, ucp_tag_send_nbx(ucp.ep, NULL, 0, TAG_REPLY, &no_params));
}

static void await_reply(void)
{
    finish(ucp.worker, ucp_tag_recv_nbx(ucp.worker, NULL, 0, TAG_REPLY, UINT64_MAX, &no_params));
}

static unsigned tag_ping(void)
{
    finish(ucp.worker, post_send(side.buffers[0]));
    finish_receive(post_receive(side.buffers[1]), side.buffers[1]);
    return 2;
}

static void tag_pong(void)
{
    finish_receive(post_receive(side.buffers[1]), side.buffers[1]);
    finish(ucp.worker, post_send(side.buffers[0]));
}

static unsigned tag_source(void)
{
    ucs_status_ptr_t requests[WINDOW_MAX];
    unsigned window = side.window;

    for (unsigned i = 0; i < window; i++) {
        requests[i] = post_send(side.buffers[i]);
    }
    for (unsigned i = 0; i < window; i++) {
        finish(ucp.worker, requests[i]);
    }
    await_reply();
    return window;
}

static void tag_sink(void)
{
    ucs_status_ptr_t requests[WINDOW_MAX];
    unsigned window = side.window;

    for (unsigned i = 0; i < window; i++) {
        requests[i] = post_receive(side.buffers[i]);
    }
    for (unsigned i = 0; i < window; i++) {
        finish_receive(requests[i], side.buffers[i]);
    }
    send_reply();
}

static unsigned tag_loop(void)
{
    ucs_status_ptr_t request = post_receive(side.buffers[1]);

    finish(ucp.worker, post_send(side.buffers[0]));
    finish_receive(request, side.buffers[1]);
    return 1;
}

static void tag_loop_too(void)
{
    tag_loop();
}

/* Each message is its own tag, with upper bits that the receives' mask ignores. */
static unsigned masked_source(void)
{
    await_reply();
    for (uint64_t i = MASKED_RECEIVES; i-- > 0;) {
        uint64_t tag = i << 32 | (TAG_MASKED + i);

        finish(ucp.worker, ucp_tag_send_nbx(ucp.ep, &tag, sizeof(tag), tag, &no_params));
    }
    await_reply();
    return MASKED_RECEIVES;
}

static void masked_sink(void)
{
    ucs_status_ptr_t requests[MASKED_RECEIVES];
    uint64_t words[MASKED_RECEIVES] = {0};

    for (uint64_t i = 0; i < MASKED_RECEIVES; i++) {
        requests[i] = ucp_tag_recv_nbx(ucp.worker, &words[i], sizeof(words[i]), TAG_MASKED + i,
                                       UINT32_MAX, &no_params);
    }
    send_reply();
    for (uint64_t i = MASKED_RECEIVES; i-- > 0;) {
        finish(ucp.worker, requests[i]);
        if (words[i] != (i << 32 | (TAG_MASKED + i))) {
            errx(1, "a masked receive got the wrong message");
        }
    }
    send_reply();
}

/* ---- Active messages ---- */

static ucs_status_t am_handler(void *argument, const void *header, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param)
{
    ucp.am_arrived = true;
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        ucp.am_announced = data;
        return UCS_INPROGRESS;
    }
    expect_next(data);
    return UCS_OK;
}

static void am_send(void)
{
    finish(ucp.worker,
           ucp_am_send_nbx(ucp.ep, 0, NULL, 0, stamp_next(side.buffers[0]), side.size, &no_params));
}

static void am_receive(void)
{
    while (!ucp.am_arrived) {
        ucp_worker_progress(ucp.worker);
    }
    ucp.am_arrived = false;
    if (ucp.am_announced != NULL) {
        void *announced = ucp.am_announced;

        ucp.am_announced = NULL;
        finish_receive(
            ucp_am_recv_data_nbx(ucp.worker, announced, side.buffers[1], side.size, &no_params),
            side.buffers[1]);
    }
}

static unsigned am_ping(void)
{
    am_send();
    am_receive();
    return 2;
}

static void am_pong(void)
{
    am_receive();
    am_send();
}

/* ---- Puts, gets and atomics ---- */

static size_t word_offset(void)
{
    return side.window * side.stride;
}

/* Lets the request end by itself. */
static void forget(ucs_status_ptr_t request)
{
    if (UCS_PTR_IS_PTR(request)) {
        ucp_request_free(request);
    } else {
        require(UCS_PTR_STATUS(request), "an operation failed");
    }
}

static unsigned put_stream(void)
{
    side.sent++;
    for (unsigned i = 0; i < side.window; i++) {
        stamp_with(side.buffers[i], side.sent);
    }
    for (unsigned i = 0, slot = 0; i < STREAM_PUTS; i++) {
        forget(ucp_put_nbx(ucp.ep, side.buffers[slot], side.size,
                           ucp.remote_region + slot * side.stride, ucp.rkey, &no_params));
        slot = slot + 1 == side.window ? 0 : slot + 1;
    }
    finish(ucp.worker, ucp_ep_flush_nbx(ucp.ep, &no_params));
    return STREAM_PUTS;
}

static void check_puts(void)
{
    for (unsigned i = 0; i < side.window; i++) {
        expect_stamp(ucp.region + i * side.stride, (uint8_t)side.repeats);
    }
}

static unsigned get_each(void)
{
    for (unsigned i = 0; i < side.window; i++) {
        finish(ucp.worker, ucp_get_nbx(ucp.ep, side.buffers[0], side.size,
                                       ucp.remote_region + i * side.stride, ucp.rkey, &no_params));
        expect_stamp(side.buffers[0], i);
    }
    return side.window;
}

static ucs_status_ptr_t add_one(const ucp_request_param_t *params)
{
    static const uint64_t one = 1;

    return ucp_atomic_op_nbx(ucp.ep, UCP_ATOMIC_OP_ADD, &one, 1, ucp.remote_region + word_offset(),
                             ucp.rkey, params);
}

static unsigned fetch_add_each(void)
{
    uint64_t old = UINT64_MAX;
    ucp_request_param_t params = {.op_attr_mask =
                                      UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                  .datatype = ucp_dt_make_contig(sizeof(old)),
                                  .reply_buffer = &old};

    for (unsigned i = 0; i < WINDOW_MAX; i++) {
        finish(ucp.worker, add_one(&params));
        if (old != ucp.additions++) {
            errx(1, "a fetch-add returned the wrong value");
        }
    }
    return WINDOW_MAX;
}

static void signal_send(void)
{
    static const ucp_request_param_t word = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE,
                                             .datatype = ucp_dt_make_contig(sizeof(uint64_t))};
    ucpx_signal_t signal = {ucp.remote_region + word_offset(), ucp.rkey, 1, UCPX_SIGNAL_ADD, 0};
    const uint8_t *data = stamp_next(side.buffers[0]);

    if (ucp.put_signal != NULL) {
        finish(ucp.worker, ucp.put_signal(ucp.ep, data, side.size, ucp.remote_region, ucp.rkey,
                                          &signal, &no_params));
    } else {
        forget(ucp_put_nbx(ucp.ep, data, side.size, ucp.remote_region, ucp.rkey, &no_params));
        require(ucp_worker_fence(ucp.worker), "ucp_worker_fence");
        finish(ucp.worker, add_one(&word));
    }
}

static void signal_receive(void)
{
    const uint64_t *word = (const uint64_t *)(ucp.region + word_offset());

    while (__atomic_load_n(word, __ATOMIC_ACQUIRE) == ucp.additions) {
        ucp_worker_progress(ucp.worker);
    }
    ucp.additions++;
    expect_next(ucp.region);
}

static unsigned signal_ping(void)
{
    signal_send();
    signal_receive();
    return 2;
}

static void signal_pong(void)
{
    signal_receive();
    signal_send();
}

/* ---- The medium ---- */

static void progress(void)
{
    ucp_worker_progress(ucp.worker);
}

static unsigned progress_empty(void)
{
    for (unsigned i = 0; i < EMPTY_CALLS; i++) {
        progress();
    }
    return EMPTY_CALLS;
}

static void greet(ucp_worker_h from, ucp_worker_h to)
{
    ucp_ep_h ep = connect_to_worker(from, to);

    finish_with_peer(from, to, ucp_tag_send_nbx(ep, NULL, 0, TAG_REPLY, &no_params));
    finish_with_peer(to, from, ucp_tag_recv_nbx(to, NULL, 0, TAG_REPLY, UINT64_MAX, &no_params));
}

static void add_idle_peers(size_t count)
{
    ucp_context_h context = open_context(UCP_FEATURE_TAG, false);

    while (count-- > 0) {
        ucp_worker_h peer = open_worker(context);

        greet(peer, ucp.worker);
        greet(ucp.worker, peer);
    }
    for (unsigned i = 0; i < SETTLING_CALLS; i++) {
        progress();
    }
}

static void open_side(void)
{
    uint64_t needs = side.pattern->needs;
    bool threads = getenv("BENCH_THREADS") != NULL;
    const char *idle_peers = getenv("BENCH_IDLE_PEERS");
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                    UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                    UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
                                      .flags = UCP_AM_FLAG_WHOLE_MSG,
                                      .cb = am_handler};
    ucp_address_t *address;
    size_t length;

    if ((needs & FUSED) && (ucp.put_signal = dlsym(RTLD_DEFAULT, "ucpx_put_signal_nbx")) == NULL) {
        errx(EXIT_UNAVAILABLE, "this library has no ucpx_put_signal_nbx");
    }
    ucp.send_params.op_attr_mask = (needs & MULTI_SEND) ? UCP_OP_ATTR_FLAG_MULTI_SEND : 0;
    if (!threads || side.rank == 0) {
        ucp.context = open_context(needs & FEATURES, threads);
    }
    if (threads) {
        const ucp_context_h *theirs = pair_swap(&ucp.context, sizeof(ucp.context));

        ucp.context = side.rank == 0 ? ucp.context : *theirs;
    }
    ucp.worker = open_worker(ucp.context);
    if (needs & UCP_FEATURE_AM) {
        require(ucp_worker_set_am_recv_handler(ucp.worker, &handler), "setting a handler");
    }
    if (idle_peers != NULL) {
        add_idle_peers(parse_number(idle_peers, 0));
    }
    require(ucp_worker_get_address(ucp.worker, &address, &length), "ucp_worker_get_address");
    ucp.ep =
        connect_to_address(ucp.worker, (needs & LOOPBACK) ? address : pair_swap(address, length));
    ucp_worker_release_address(ucp.worker, address);
}

static void share_region(void)
{
    size_t length = word_offset() + sizeof(uint64_t), key_length;

    if (!(side.pattern->needs & UCP_FEATURE_RMA)) {
        return;
    } else if (ucp.region != NULL) {
        errx(2, "%s takes one size in a run", side.pattern->name);
    }
    void *region = (side.pattern->needs & ALLOCATED) ? NULL : allocate(length);
    void *key = map_memory(ucp.context, &region, length, &key_length);

    ucp.region = memset(region, 0, length);
    for (unsigned i = 0; i < side.window; i++) {
        stamp_with(ucp.region + i * side.stride, i);
    }
    memcpy(&ucp.remote_region, pair_swap(&region, sizeof(region)), sizeof(region));
    require(ucp_ep_rkey_unpack(ucp.ep, pair_swap(key, key_length), &ucp.rkey), "unpacking a key");
    ucp_rkey_buffer_release(key);
}

static double estimate_ns(void)
{
    ucp_ep_evaluate_perf_param_t param = {UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, side.size};
    ucp_ep_evaluate_perf_attr_t attr = {UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME, 0};

    /* Asking must not disturb the runs that have no use for the answer. */
    if (getenv("BENCH_ESTIMATES") != NULL) {
        require(ucp_ep_evaluate_perf(ucp.ep, &param, &attr), "ucp_ep_evaluate_perf");
    }
    return attr.estimated_time * 1e9;
}

static const pattern_t patterns[] = {
    {"tag_lat", tag_ping, tag_pong, NULL, UCP_FEATURE_TAG},
    {"tag_bw", tag_source, tag_sink, NULL, UCP_FEATURE_TAG},
    {"tag_bw_multi", tag_source, tag_sink, NULL, UCP_FEATURE_TAG | MULTI_SEND},
    {"tag_loop", tag_loop, tag_loop_too, NULL, UCP_FEATURE_TAG | LOOPBACK},
    {"masked", masked_source, masked_sink, NULL, UCP_FEATURE_TAG},
    {"am_lat", am_ping, am_pong, NULL, UCP_FEATURE_AM},
    {"put_bw", put_stream, NULL, check_puts, UCP_FEATURE_RMA},
    {"put_bw_alloc", put_stream, NULL, check_puts, UCP_FEATURE_RMA | ALLOCATED},
    {"get", get_each, NULL, NULL, UCP_FEATURE_RMA},
    {"get_alloc", get_each, NULL, NULL, UCP_FEATURE_RMA | ALLOCATED},
    {"fadd", fetch_add_each, NULL, NULL, ATOMICS},
    {"fadd_alloc", fetch_add_each, NULL, NULL, ATOMICS | ALLOCATED},
    {"signal_lat", signal_ping, signal_pong, NULL, ATOMICS | FUSED},
    {"fence_lat", signal_ping, signal_pong, NULL, ATOMICS},
    {"progress", progress_empty, NULL, NULL, UCP_FEATURE_TAG},
    {0},
};

const medium_t medium = {.patterns = patterns,
                         .open = open_side,
                         .resize = share_region,
                         .idle = progress,
                         .estimate_ns = estimate_ns};

int main(int argc, char **argv)
{
    pair_main(argc, argv);
}
