/* An endpoint that is made from an address: using, querying and closing it. */
#include "harness.h"

using Endpoint = Pair;
RUN_OVER(Endpoint, every_transport());

TEST_P(Endpoint, AddressMayBePaddedMisalignedAndFreedAtOnce)
{
    ucp_address_t *address;
    size_t size;
    ok(ucp_worker_get_address(b->worker, &address, &size));
    EXPECT_LE(size, 4096U);
    Bytes padded = blank(size + 64);
    memcpy(&padded[3], address, size);
    ucp_worker_release_address(b->worker, address);
    ucp_ep_h other = a->connect(to_address(&padded[3]));
    std::fill(padded.begin(), padded.end(), 0);
    transfer(other, *b, large());
}

TEST_P(Endpoint, SeveralLeadToOnePeerAndToOneselfAndSomeAreNeverUsed)
{
    std::vector<std::pair<ucp_ep_h, Node *>> directions;
    for (size_t i = 0; i < 12; i++) {
        Node *from = i & 1 ? a : b, *to = i & 2 ? a : b;
        directions.emplace_back(from->connect(*to), to);
    }
    for (size_t i = 0; i < 8; i++) {
        transfer(directions[i].first, *directions[i].second, 100003);
    }
    Op().close(*a, ep).finish();
    for (size_t i = 4; i < 8; i++) {
        transfer(directions[i].first, *directions[i].second);
    }
}

TEST_P(Endpoint, QueryGivesNameUserDataAndTransports)
{
    Bytes address = b->address();
    ucp_ep_params_t params = to_address(address.data());
    params.field_mask |= UCP_EP_PARAM_FIELD_NAME | UCP_EP_PARAM_FIELD_USER_DATA;
    params.name = "towards b";
    params.user_data = this;
    ep = a->connect(params);
    transfer(ep, *b);

    auto attr = masked<ucp_ep_attr_t>(UCP_EP_ATTR_FIELD_NAME | UCP_EP_ATTR_FIELD_USER_DATA);
    ok(ucp_ep_query(ep, &attr));
    EXPECT_EQ(this, attr.user_data);

    same(blank(sizeof(attr.transports)), bytes_at(&attr.transports, sizeof(attr.transports)));

    const std::string lane = over("tcp")   ? "tcp/lo"
                             : over_rdma() ? GetParam().name + "/mlx5_0:1"
                                           : "/memory";
    Lines names = transports_of(ep), info = printed([&](FILE *to) { ucp_ep_print_info(ep, to); });
    EXPECT_GT(count_containing(names, lane), 0U) << joined(names);
    EXPECT_GT(count_containing(info, lane), 0U) << joined(info);
    EXPECT_EQ(over("cma"), count_containing(names, "cma/memory") > 0) << joined(names);

    SKIP_ON_STOCK("keeps an endpoint's name only in a debugging build");
    EXPECT_STREQ("towards b", attr.name);
}

TEST_P(Endpoint, EstimatedTimeGrowsWithSize)
{
    double previous_s = 0;
    for (size_t size : {size_t{8}, 64 * KiB, 16 * MiB}) {
        ucp_ep_evaluate_perf_param_t param = {UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, size};
        auto attr = masked<ucp_ep_evaluate_perf_attr_t>(UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME);
        ok(ucp_ep_evaluate_perf(ep, &param, &attr));
        EXPECT_GT(attr.estimated_time, previous_s);
        EXPECT_LT(attr.estimated_time, 10.0);
        previous_s = attr.estimated_time;
    }
}

TEST_P(Endpoint, UserDataCanBeModified)
{
    auto params = masked<ucp_ep_params_t>(UCP_EP_PARAM_FIELD_USER_DATA);
    params.user_data = this;
    ok(wait_for(ucp_ep_modify_nb(ep, &params)));
    auto attr = masked<ucp_ep_attr_t>(UCP_EP_ATTR_FIELD_USER_DATA);
    ok(ucp_ep_query(ep, &attr));
    EXPECT_EQ(this, attr.user_data);

    Bytes address = b->address();
    params = to_address(address.data());
    logged([&] { expect_error(wait_for(ucp_ep_modify_nb(ep, &params))); });
}

TEST_P(Endpoint, EachKindOfFlushingCloseDeliversWhatWasSent)
{
    const std::function<void(ucp_ep_h)> closes[] = {
        [&](ucp_ep_h ep) { Op().close(*a, ep).finish(); },
        [&](ucp_ep_h ep) { ok(wait_for(ucp_ep_close_nb(a->disown(ep), UCP_EP_CLOSE_MODE_FLUSH))); },
        [&](ucp_ep_h ep) { ok(wait_for(ucp_disconnect_nb(a->disown(ep)))); }};
    for (const auto &close : closes) {
        ucp_ep_h doomed = a->connect(*b);
        Window window(*b, doomed, 20011);
        Bytes put = pattern(20011, 1);
        std::deque<Bytes> sent, got;
        std::deque<Op> ops;
        for (size_t i = 0; i < scaled(400); i++) {
            ops.emplace_back().recv(*b, got.emplace_back(blank(i % 200)));
            ops.emplace_back().send(doomed, sent.emplace_back(pattern(i % 200, i)));
        }
        ops.emplace_back().put(doomed, put, window.at(), window.key);
        close(doomed);
        same(put, window.read(0, put.size()));
        finish_all(ops);
        EXPECT_TRUE(sent == got);
    }
}

TEST_P(Endpoint, CanBeMadeAndClosedOverAndOver)
{
    for (size_t i = 0; i < scaled(80); i++) {
        ucp_ep_h brief = a->connect(*b);
        if (i % 4 != 0) {
            transfer(brief, *b, i % 2 ? 8 : 100003);
        }
        Op().close(*a, brief).finish();
    }
}

TEST_P(Endpoint, WorkerCanBeDestroyedWithWorkOutstanding)
{
    Bytes sent = pattern(100, 1);
    transfer(ep, *b, large());
    Op().send(ep, sent).finish();
    probe(*b);
    logged([&] {
        b->destroy();
        a->destroy();
    });
    open();
    transfer(ep, *b, large());
}

using Closing = Unopened;
RUN_OVER(Closing, remote_transports());

TEST_P(Closing, DoesNotWaitForThePeersProgress)
{
    if (over("tcp")) {
        SKIP_ON_STOCK("waits for the peer's progress when closing over tcp");
    }
    open();
    ucp_ep_h used = a->connect(*b), blocking = a->connect(*b);
    transfer(used, *b);
    transfer(blocking, *b);
    b->paused = true;
    Bytes sent = pattern(100, 1), got = blank(100);
    Op().send(used, sent).finish();
    Op().close(*a, ep).finish();
    Op().close(*a, used).finish();
    ucp_ep_destroy(a->disown(blocking));
    a->destroy();
    b->paused = false;
    Op().recv(*b, got).finish();
    same(sent, got);
}

TEST_P(Closing, EndsThoughThePeerIsGone)
{
    open();
    ucp_ep_h back = b->connect(*a);
    transfer(ep, *b);
    transfer(back, *a);
    logged([&] {
        b->destroy();
        EXPECT_NE(UCS_INPROGRESS, Op().close(*a, ep).wait());
    });
}

TEST_P(Closing, ByForceCancelsRequestsWithoutCallingTheHandler)
{
    options.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    open();
    for (bool legacy : {false, true}) {
        ucp_ep_h doomed = a->connect(*b);
        transfer(doomed, *b);
        b->paused = true;
        Bytes small = pattern(1001, 1), big = pattern(large(), 2);
        std::deque<Op> stuck(2), queued;
        stuck[0].send_sync(doomed, small);
        stuck[1].send_sync(doomed, big);
        for (size_t i = 0; i < scaled(1000); i++) {
            queued.emplace_back().send(doomed, small);
        }
        if (legacy) {
            ok(wait_for(ucp_ep_close_nb(a->disown(doomed), UCP_EP_CLOSE_MODE_FORCE)));
        } else {
            Op().flags(UCP_EP_CLOSE_FLAG_FORCE).close(*a, doomed).finish();
        }
        for (Op &op : stuck) {
            op.finish(UCS_ERR_CANCELED);
        }
        for (Op &op : queued) {
            require(op.wait() == UCS_OK || op.status == UCS_ERR_CANCELED, "sent or cancelled");
        }
        b->paused = false;
        settle();
        EXPECT_TRUE(a->errors.empty());
    }
    transfer(a->connect(*b), *b);
}
