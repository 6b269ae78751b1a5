/* The tests, with the names, titles and default windows that UCX's users know. */
#include <tools/perftest/tests.h>

const perf_test_t perf_tests[] = {
    {"am_lat", PERF_UCT, PERF_AM, PERF_PING_PONG, 1, "active message latency", NULL},
    {"put_lat", PERF_UCT, PERF_PUT, PERF_PING_PONG, 1, "put latency", NULL},
    {"add_lat", PERF_UCT, PERF_ADD, PERF_PING_PONG, 1, "atomic add latency", NULL},
    {"get", PERF_UCT, PERF_GET, PERF_FETCH, 1, "get latency / bandwidth / message rate", NULL},
    {"fadd", PERF_UCT, PERF_FADD, PERF_FETCH, 1, "atomic fetch-and-add latency / rate", NULL},
    {"swap", PERF_UCT, PERF_SWAP, PERF_FETCH, 1, "atomic swap latency / rate", NULL},
    {"cswap", PERF_UCT, PERF_CSWAP, PERF_FETCH, 1, "atomic compare-and-swap latency / rate", NULL},
    {"am_bw", PERF_UCT, PERF_AM, PERF_FLOOD, 1, "active message bandwidth / message rate", NULL},
    {"put_bw", PERF_UCT, PERF_PUT, PERF_FLOOD, 32, "put bandwidth / message rate", NULL},
    {"get_bw", PERF_UCT, PERF_GET, PERF_FLOOD, 32, "get bandwidth / message rate", NULL},
    {"add_mr", PERF_UCT, PERF_ADD, PERF_FLOOD, 1, "atomic add message rate", NULL},

    {"tag_lat", PERF_UCP, PERF_TAG, PERF_PING_PONG, 1, "tag match latency", NULL},
    {"tag_bw", PERF_UCP, PERF_TAG, PERF_FLOOD, 32, "tag match bandwidth", NULL},
    {"tag_sync_lat", PERF_UCP, PERF_TAG_SYNC, PERF_PING_PONG, 1, "tag sync match latency", NULL},
    {"tag_sync_bw", PERF_UCP, PERF_TAG_SYNC, PERF_FLOOD, 32, "tag sync match bandwidth", NULL},
    {"ucp_put_lat", PERF_UCP, PERF_PUT, PERF_PING_PONG, 1, "put latency", NULL},
    {"ucp_put_bw", PERF_UCP, PERF_PUT, PERF_FLOOD, 32, "put bandwidth", NULL},
    {"ucp_get", PERF_UCP, PERF_GET, PERF_FETCH, 1, "get latency / bandwidth / message rate", NULL},
    {"ucp_add", PERF_UCP, PERF_ADD, PERF_FLOOD, 1, "atomic add bandwidth / message rate", NULL},
    {"ucp_fadd", PERF_UCP, PERF_FADD, PERF_FETCH, 1,
     "atomic fetch-and-add latency / bandwidth / rate", NULL},
    {"ucp_swap", PERF_UCP, PERF_SWAP, PERF_FETCH, 1, "atomic swap latency / bandwidth / rate",
     NULL},
    {"ucp_cswap", PERF_UCP, PERF_CSWAP, PERF_FETCH, 1,
     "atomic compare-and-swap latency / bandwidth / rate", NULL},
    {"stream_bw", PERF_UCP, PERF_STREAM, PERF_FLOOD, 1, "stream bandwidth", NULL},
    {"stream_lat", PERF_UCP, PERF_STREAM, PERF_PING_PONG, 1, "stream latency", NULL},
    {"ucp_am_lat", PERF_UCP, PERF_AM, PERF_PING_PONG, 1, "am latency", NULL},
    {"ucp_am_bw", PERF_UCP, PERF_AM, PERF_FLOOD, 32, "am bandwidth / message rate", NULL},

    /* UCX has none of these. */
    {"ucp_put_sgl_bw", PERF_UCP, PERF_PUT, PERF_FLOOD, 32, "put of a list: bandwidth", "sgl"},
    {"ucp_put_signal_lat", PERF_UCP, PERF_PUT_SIGNAL, PERF_PING_PONG, 1, "put with signal latency",
     NULL},
    {"ucp_put_signal_bw", PERF_UCP, PERF_PUT_SIGNAL, PERF_FLOOD, 32, "put with signal bandwidth",
     NULL},
    {0},
};
