/* Striping over two rails, and lists of puts on a NIC. */
#include "links.h"

class Striping : public Links
{
protected:
    static constexpr size_t SIZE = 4 * MiB + 3;

    /* The fraction of the action's bytes that crossed the ordered lane's link. */
    double fraction_of(const std::function<void()> &action)
    {
        const int link = link_of(ep, 0);
        const uint64_t own = bytes_on(link), other = bytes_on(1 - link);
        action();
        const double on_own = bytes_on(link) - own, on_other = bytes_on(1 - link) - other;
        EXPECT_GE(on_own + on_other, SIZE);
        return on_own / (on_own + on_other);
    }

    /* The model's devices are equal, and the second tcp link has half the speed of the first. */
    double fair_fraction() const
    {
        return over_rdma() ? 1.0 / 2 : 2.0 / 3;
    }

    double fraction_of_message()
    {
        return fraction_of([this] { transfer(ep, *b, SIZE); });
    }

    void expect_rma_fraction(double expected)
    {
        Window window(*b, ep, SIZE);
        Bytes sent = pattern(SIZE, 1), got = blank(SIZE);
        auto put = [&] {
            Op().put(ep, sent, window.at(), window.key).finish();
            Op().flush(ep).finish();
        };
        EXPECT_NEAR(expected, fraction_of(put), 0.05);
        same(sent, window.read(0, SIZE));
        EXPECT_NEAR(expected,
                    fraction_of([&] { Op().get(ep, got, window.at(), window.key).finish(); }),
                    0.05);
        same(sent, got);
    }
};
RUN_OVER(Striping, two_rails());

TEST_P(Striping, RendezvousFollowsTheBandwidthInEveryProtocol)
{
    auto expect_fraction = [this](double expected) {
        warm_up();
        EXPECT_NEAR(expected, fraction_of_message(), 0.05);
        remove_nodes();
    };
    open_with({{"RNDV_THRESH", "64k"}});
    expect_fraction(fair_fraction());
    if (over_rdma()) { /* tcp has only messages */
        for (const Protocol *protocol : {&RNDV_GET, &RNDV_PUT, &RNDV_AM}) {
            SCOPED_TRACE(protocol->label);
            open_forcing(*protocol);
            /* Messages on a NIC are copied by one CPU, which a second rail would not speed up. */
            expect_fraction(protocol == &RNDV_AM ? 1 : fair_fraction());
        }
    }
}

TEST_P(Striping, EachLimitHoldsForItsOwnOperations)
{
    for (bool stripes_rma : {false, true}) {
        open_with({{"MAX_RNDV_RAILS", stripes_rma ? "1" : "2"},
                   {"MAX_RMA_RAILS", stripes_rma ? "2" : "1"}});
        warm_up();
        EXPECT_NEAR(stripes_rma ? 1 : fair_fraction(), fraction_of_message(), 0.05);
        expect_rma_fraction(stripes_rma ? fair_fraction() : 1);
        remove_nodes();
    }
}

TEST_P(Striping, FenceAndFlushCoverTheSlowRail)
{
    open();
    warm_up();
    delay(link_of(ep, 1));
    Window window(*b, ep, MiB);
    for (size_t round = 0; round < 4; round++) {
        Bytes first = pattern(MiB, round), second = pattern(8, round + 9), got = blank(MiB);
        std::deque<Op> ops(3);
        ops[0].put(ep, first, window.at(), window.key);
        ok(ucp_worker_fence(a->worker));
        ops[1].put(ep, second, window.at(round % 2 * (MiB - 8)), window.key);
        ok(ucp_worker_fence(a->worker));
        ops[2].get(ep, got, window.at(), window.key);
        finish_all(ops);
        std::copy(second.begin(), second.end(), &first[round % 2 * (MiB - 8)]);
        same(first, got);
        round_trip(ep, window, MiB);
    }
}

using DeadRail = Striping;
RUN_OVER(DeadRail, two_rails({"tcp", "rc_mlx5"}));

TEST_P(DeadRail, ThatWasNeverReachableCostsOnlyALine)
{
    options.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    open_with({{"IB_CONNECT_TIMEOUT", "2s"}, {"TCP_CONNECT_TIMEOUT", "2s"}});
    transfer(ep, *b);
    cut(link_of(ep, 1));
    auto use = [this] {
        expect_rma_fraction(1);
        EXPECT_NEAR(1, fraction_of_message(), 0.05);
    };

    Lines log = logged(use);
    for (double end = now_s() + deadline_s(); log.empty() && now_s() < end;) {
        log = logged(settle);
    }
    EXPECT_EQ(Lines(), logged(use));
    EXPECT_EQ(1U, log.size()) << joined(log);
    EXPECT_EQ(1U, count_containing(log, "take over")) << joined(log);
    EXPECT_TRUE(a->errors.empty());
}

TEST_P(DeadRail, IsNotWaitedForUntilItsConnectTimesOut)
{
    open_with({{"IB_CONNECT_TIMEOUT", "1000s"}, {"TCP_CONNECT_TIMEOUT", "1000s"}});
    transfer(ep, *b);
    cut(link_of(ep, 1));
    EXPECT_NEAR(1, fraction_of_message(), 0.05);
    expect_rma_fraction(1);
}

class ListOnNic : public Links
{
protected:
    static constexpr size_t STRIDE = 100;

    /* Every fourth element is empty. Returns how many are not. */
    size_t fill(PutList &list, size_t count, const Window &window, Bytes &expected) const
    {
        expected = blank(count * STRIDE);
        for (size_t i = 0; i < count; i++) {
            const size_t length = i % 4 == 2 ? 0 : 1 + i % 90;
            list.add(&source[i * STRIDE], length, window.at(i * STRIDE), window.key);
            std::copy_n(&source[i * STRIDE], length, &expected[i * STRIDE]);
        }
        return count - (count + 1) / 4;
    }

    const Bytes source = pattern(1000 * STRIDE, 1);
};
RUN_OVER(ListOnNic, only({"rc_mlx5", "rc_verbs"}));

TEST_P(ListOnNic, TakesOneWqeForEachElementAndFewDoorbells)
{
    open();
    for (size_t length : {1, 2, 3, 20, 85, 86, 171, 1000}) {
        SCOPED_TRACE(length);
        Window window(*b, ep, length * STRIDE);
        Op().put(ep, blank(8), window.at(), window.key).finish();
        Op().flush(ep).finish();
        PutList list;
        Bytes expected;
        const size_t elements = fill(list, length, window, expected);

        const uint64_t writes = count(MLX5_MODEL_WRITE), rung = doorbells(),
                       signalled = count(MLX5_MODEL_SIGNALLED);
        Op().put_list(ep, list).finish();
        same(expected, window.read(0, length * STRIDE));
        EXPECT_EQ(writes + elements, count(MLX5_MODEL_WRITE));
        EXPECT_LE(doorbells() - rung, (elements + 31) / 32);
        EXPECT_LE(count(MLX5_MODEL_SIGNALLED) - signalled, (elements + 31) / 32);
    }
}

TEST_P(ListOnNic, FailureAtEveryPositionCompletesOnceWithTheErrorAndRaisesNoSignal)
{
    constexpr size_t LENGTH = 16;
    options.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    open_with({{"IB_TX_QUEUE_LEN", "16"}}); /* so that the list goes in several parts */
    for (unsigned position = 1; position <= LENGTH * 3 / 4; position++) {
        SCOPED_TRACE(position);
        Window window(*b, ep, LENGTH * STRIDE), flag(*b, ep, 8);
        round_trip(ep, flag, 8);
        *flag.word() = 0;
        PutList list;
        Bytes expected;
        fill(list, LENGTH, window, expected);
        const ucpx_signal_t signal = {flag.at(), flag.key, 1, UCPX_SIGNAL_ADD, 0};

        logged([&] {
            model->fail_wqe(position, WQE_WRITE, NO_ANSWER);
            expect_error(Op().put_list(ep, list, position % 2 ? &signal : nullptr).wait());
            until([&] { return a->errors.size() == position; });
        });
        EXPECT_EQ(0U, *flag.word());
        same(blank(STRIDE), window.read((LENGTH - 1) * STRIDE, STRIDE));
        ep = a->connect(*b);
    }
    EXPECT_EQ(LENGTH * 3 / 4, a->errors.size());
}
