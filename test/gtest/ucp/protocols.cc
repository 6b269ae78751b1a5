/* The choice of protocol, as far as the public API shows it. */
#include "harness.h"

#include <gtest/gtest-spi.h>

#include <thread>

static Transport with(const char *name, const Settings &settings)
{
    Transport changed = transport(name);
    changed.settings.insert(changed.settings.end(), settings.begin(), settings.end());
    return changed;
}

static ucs_status_t evaluate(ucp_ep_h ep, size_t size, double *seconds)
{
    ucp_ep_evaluate_perf_param_t param = {UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, size};
    ucp_ep_evaluate_perf_attr_t attr = {UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME, 0};
    ucs_status_t status = ucp_ep_evaluate_perf(ep, &param, &attr);
    *seconds = attr.estimated_time;
    return status;
}

using Protocols = Ucp;

TEST_F(Protocols, OperationThatNoneFitsFailsAloneAndSaysWhy)
{
    SKIP_ON_STOCK("has other protocols");
    Node &a = add_node(with("cma", {{"PROTOS", "egr/sh*,put/am/*"}})),
         &b = add_node(transport("cma"));
    ucp_ep_h ep = a.connect(b);
    Window window(b, ep, 64 * KiB);
    Bytes data = pattern(64 * KiB, 1);
    double seconds;

    expect_status(UCS_ERR_UNSUPPORTED,
                  expect_refusal("egr/short: the data does not fit in one message of the lane",
                                 [&] { return Op().send(ep, data).wait(); }));
    expect_refusal("get/zcopy: UCX_PROTOS leaves it out",
                   [&] { return Op().get(ep, data, window.at(), window.key).wait(); });
    expect_refusal("no protocol fits", [&] { return evaluate(ep, data.size(), &seconds); });

    transfer(ep, b);
    Op().put(ep, data, window.at(), window.key).finish();
    Op().flush(ep).finish();
    same(data, window.read(0, data.size()));
}

/* Whether a send completes with no receive posted, behind another that is outstanding or not. */
static bool is_eager(Node &a, Node &b, size_t size, uint32_t flags, bool behind_another = false)
{
    ucp_ep_h ep = a.connect(b);
    Bytes data = pattern(size, 1), word = pattern(8, 2), got = blank(size);
    Op earlier, send;

    transfer(ep, b);
    if (behind_another) {
        earlier.send_sync(ep, word, 1);
    }
    send.attr(flags).send(ep, data);
    probe(b);
    settle();
    bool is_done = send.done();

    Op().recv(b, got).finish();
    send.finish();
    same(data, got);
    if (behind_another) {
        Op().recv(b, word, 1).finish();
        earlier.finish();
    }
    return is_done;
}

TEST_F(Protocols, FlagsAndOutstandingSendsChooseTheirOwnTables)
{
    SKIP_ON_STOCK("has other thresholds");
    /* With these costs rendezvous begins near 6K, for a stream near 24K, and if fast near 200K. */
    Transport far = with("cma", {{"SHM_LATENCY", "10us"},
                                 {"SHM_OVERHEAD", "45ns"},
                                 {"SHM_COPY_TIMES", "512K:52us,2M:227us"},
                                 {"SHM_BW", "10GBps"},
                                 {"CMA_OVERHEAD", "1us"},
                                 {"CMA_COPY_TIMES", "512K:37us,2M:239us"},
                                 {"CMA_BW", "100GBps"},
                                 {"RNDV_SEND_NBR_THRESH", "0"}});
    Node &a = add_node(far), &b = add_node(far);

    EXPECT_FALSE(is_eager(a, b, 12 * KiB, 0));
    EXPECT_TRUE(is_eager(a, b, 12 * KiB, UCP_OP_ATTR_FLAG_MULTI_SEND));
    EXPECT_TRUE(is_eager(a, b, 12 * KiB, 0, true));
    EXPECT_FALSE(is_eager(a, b, 80 * KiB, UCP_OP_ATTR_FLAG_MULTI_SEND));
    EXPECT_TRUE(is_eager(a, b, 80 * KiB, UCP_OP_ATTR_FLAG_FAST_CMPL));
}

/* Two ranks that both begin with MPI_Send count on this. */
TEST_F(Protocols, ABlockingSendBelow256KDoesNotWaitForItsReceiver)
{
    SKIP_ON_STOCK("has no transport of this name");
    Transport cheap = with("cma", {{"CMA_OVERHEAD", "1ns"}, {"CMA_BW", "100GBps"}});
    Node &a = add_node(cheap), &b = add_node(cheap);

    EXPECT_FALSE(is_eager(a, b, 256 * KiB - 1, 0));
    EXPECT_TRUE(is_eager(a, b, 256 * KiB - 1, UCP_OP_ATTR_FLAG_FAST_CMPL));
    EXPECT_FALSE(is_eager(a, b, 256 * KiB, UCP_OP_ATTR_FLAG_FAST_CMPL));
}

TEST_F(Protocols, LargeMessagesCorrectTheEstimateUnlessThatIsOff)
{
    SKIP_ON_STOCK("does not measure");
    for (const char *adapts : {"y", "n"}) {
        /* Wrong by far: a message of 64K would take a minute. */
        Transport slow = with("cma", {{"PROTO_ADAPT", adapts},
                                      {"SHM_BW", "1KBps"},
                                      {"CMA_BW", "1KBps"},
                                      {"RNDV_THRESH", "16K"}});
        Node &a = add_node(slow), &b = add_node(slow);
        ucp_ep_h ep = a.connect(b), back = b.connect(a);
        double before, after;

        ok(evaluate(back, 64 * KiB, &before));
        for (int i = 0; i < 300; i++) {
            transfer(ep, b, 64 * KiB + i);
        }
        ok(evaluate(back, 64 * KiB, &after));
        EXPECT_GT(before, 10);
        EXPECT_TRUE(adapts[0] == 'y' ? after < 1 : after == before) << after;
    }
}

/* A sender on its own thread takes part in the copies, and so every scheme gets its trials. */
TEST_F(Protocols, DataIsWholeWhileTheSchemeChanges)
{
    SKIP_ON_STOCK("does not measure");
    constexpr int COUNT = 80;
    Node &a = add_node(transport("cma")), &b = add_node(transport("cma"));
    ucp_ep_h ep = a.connect(b);
    const Bytes sent[] = {pattern(MiB + 1, 1), pattern(MiB + 4097, 2)};
    std::atomic<bool> is_over{false};

    transfer(ep, b);
    a.paused = true;
    std::thread sender([&] {
        const ucp_request_param_t plain = {};
        for (int i = 0; i < COUNT && !is_over; i++) {
            void *request =
                ucp_tag_send_nbx(ep, sent[i % 2].data(), sent[i % 2].size(), TAG, &plain);
            while (UCS_PTR_IS_PTR(request) && !is_over &&
                   ucp_request_check_status(request) == UCS_INPROGRESS) {
                ucp_worker_progress(a.worker);
            }
            if (UCS_PTR_IS_PTR(request)) {
                ucp_request_free(request);
            }
        }
    });
    {
        std::shared_ptr<void> join(nullptr, [&](void *) {
            is_over = true;
            sender.join();
        });
        for (int i = 0; i < COUNT; i++) {
            Bytes got = blank(sent[i % 2].size());
            Op().recv(b, got).finish();
            same(sent[i % 2], got);
        }
    }
    a.paused = false;
}

/* The harness's own check, which every test with a forced protocol relies on. */
TEST_F(Ucp, ForcedProtocolThatFallsBackToMessagesFailsTheTest)
{
    SKIP_ON_STOCK("does not count its transfers");
    const Transport forced = transport("cma").with(RNDV_GET);
    const Bytes sent = pattern(100, 1);
    const ucp_dt_iov_t entry = {const_cast<uint8_t *>(sent.data()), sent.size()};

    /* An IOV goes by message, whether or not another send has gone by get. */
    for (bool has_get : {false, true}) {
        Node &a = add_node(forced), &b = add_node(forced);
        ucp_ep_h ep = a.connect(b);
        Bytes got = blank(sent.size());
        Op recv;
        recv.recv(b, got);
        Op().send(ep, {&entry, 1, ucp_dt_make_iov()}).finish();
        recv.finish();
        has_get ? transfer(ep, b) : allow_rivals_of({RNDV_GET});
        EXPECT_NONFATAL_FAILURE(remove_nodes(), "rndv/get/* should have moved the data");
    }
}
