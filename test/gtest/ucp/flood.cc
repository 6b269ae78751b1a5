/* The budget and the limit for unexpected data, and cancelling sends. */
#include "harness.h"

#include <list>
#include <malloc.h>
#include <random>

namespace
{

constexpr size_t BUDGET = 256 * KiB;

class Flood : public Unopened
{
protected:
    void SetUp() override
    {
        SKIP_ON_STOCK("has no budget, and cancels no send");
        Unopened::SetUp();
    }

    void open_with(size_t budget, const char *limit = "auto")
    {
        ScopedEnv budget_setting("UCX_UNEXPECTED_BUDGET", std::to_string(budget).c_str());
        ScopedEnv limit_setting("UCX_UNEXPECTED_LIMIT", limit);
        open();
    }

    /* Sends numbers, from 0 on, until well past BUDGET. */
    void flood(ucp_tag_t tag = TAG)
    {
        while (numbers.size() < BUDGET / 32) {
            numbers.push_back(numbers.size());
            sends.emplace_back().send(ep, {&numbers.back(), sizeof(uint64_t), 0}, tag);
        }
    }

    /* Floods a receiver whose limit is BUDGET. Returns how many sends have completed. */
    size_t flood_to_limit(ucp_tag_t tag = TAG)
    {
        open_with(BUDGET, "256K");
        warnings = logged([&] {
            flood(tag);
            until([&] { return sends[BUDGET / 128].done(); });
            for (size_t before = 0; before < completed(); settle()) {
                before = completed();
            }
        });
        return completed();
    }

    size_t completed() const
    {
        return std::count_if(sends.begin(), sends.end(), [](const Op &op) { return op.done(); });
    }

    std::vector<ucp_ep_h> connect_more(size_t count)
    {
        std::vector<ucp_ep_h> eps;
        while (eps.size() < count) {
            transfer(eps.emplace_back(a->connect(*b)), *b);
        }
        return eps;
    }

    void expect_number(uint64_t expected, ucp_tag_t tag = TAG, ucp_tag_t mask = EXACT,
                       Where at = {})
    {
        uint64_t got = UINT64_MAX;
        Op().recv(*b, {&got, sizeof(got), 0}, tag, mask).finish(UCS_OK, at);
        require(got == expected, "the messages match in the order of sending", at);
    }

    void drain(Where at = {})
    {
        for (uint64_t number : numbers) {
            expect_number(number, 0, ANY, at);
        }
        finish_all(sends, at);
    }

    std::deque<uint64_t> numbers;
    std::deque<Op> sends;
    Lines warnings;
};

TEST_P(Flood, EverySendCompletesThoughNothingIsReceived)
{
    open_with(BUDGET);
    flood();
    finish_all(sends);
    drain();
}

TEST_P(Flood, NothingIsHeldUpBehindAFlood)
{
    open_with(BUDGET);
    ucp_ep_h back = over("self") ? ep : b->connect(*a);
    Window window(*b, ep, 64);
    Bytes stream = pattern(8 * BUDGET, 1), sent = pattern(64, 2), got = blank(64);
    Op stream_send, send;

    /* The receiver takes a little first, so that it starts to slow the sender down. */
    flood(5);
    finish_all(sends);
    expect_number(0, 5);
    stream_send.stream_send(ep, stream);
    send.send(ep, sent, 1);
    Op().put(ep, sent, window.at(), window.key).finish();
    Op().flush(ep).finish();
    same(sent, window.read(0, 64));
    Op().recv_probed(*b, got, probe(*b, 1, true)).finish();
    same(sent, got);

    got = blank(stream.size());
    Op().flags(UCP_STREAM_RECV_FLAG_WAITALL).stream_recv(back, got).finish();
    same(stream, got);
    stream_send.finish();
    send.finish();
}

/* The receiver takes a message between any two of its progress calls, so no clock has a say. */
TEST_P(Flood, ASenderIsSlowedToThePaceOfItsReceiver)
{
    constexpr size_t SIZE = 1000, COUNT = 30000;
    open_with(BUDGET, "64M");
    const Bytes sent = pattern(SIZE, 1);
    Bytes got = blank(SIZE);
    size_t posted = 0, received = 0, most_ahead = 0;

    for (; received < scaled(COUNT) / 2; received++) {
        for (int i = 0; i < 8 && (sends.empty() || sends.back().done()); i++, posted++) {
            sends.emplace_back().send(ep, sent);
        }
        progress();
        Op().recv(*b, got).finish();
        most_ahead = std::max(most_ahead, posted - received);
    }
    EXPECT_LT(most_ahead * SIZE, 5 * BUDGET);
    for (; received < posted; received++) {
        Op().recv(*b, got).finish();
    }
    same(sent, got);
    finish_all(sends);
}

TEST_P(Flood, ASlowedSenderGoesOnWhenItsReceiverMakesNoMoreCalls)
{
    if (over("self") || over_rdma()) {
        GTEST_SKIP() << "the receiver's progress is the sender's, or a device sets the pace";
    }
    open_with(BUDGET);
    const Bytes sent = pattern(1000, 1);
    flood(5);
    finish_all(sends);
    transfer(ep, *b);

    /* Each old message that is taken keeps the pause alive, and makes too little room to end it. */
    for (uint64_t taken = 0; sends.back().done(); taken++) {
        require(taken < 500, "the sender is slowed");
        sends.emplace_back().send(ep, sent);
        for (int i = 0; i < 5; i++) {
            progress();
        }
        expect_number(taken, 5);
    }
    b->paused = true;
    sends.back().finish();
    b->paused = false;
}

TEST_P(Flood, TheLimitStopsSendersWithOneWarningAndLosesNothing)
{
    size_t completed = flood_to_limit();
    EXPECT_LE(completed * 88, BUDGET + BUDGET / 16);
    ASSERT_EQ(1U, warnings.size());
    EXPECT_EQ(1U, count_containing(warnings, "UCX_UNEXPECTED_LIMIT"));
    EXPECT_TRUE(logged([&] { drain(); }).empty());
}

TEST_P(Flood, ReceivesAloneLetAStoppedSenderGoOn)
{
    if (over("self")) {
        GTEST_SKIP() << "the sender is the receiver";
    }
    size_t completed = flood_to_limit();
    b->paused = true;
    for (size_t i = 0; i < completed / 2; i++) {
        expect_number(i);
    }
    until([&] { return sends[completed].done(); });
    b->paused = false;
    for (size_t i = completed / 2; i < numbers.size(); i++) {
        expect_number(i);
    }
    finish_all(sends);
}

TEST_P(Flood, ExpectedMessagesOfOtherEndpointsGoOnAtTheLimit)
{
    flood_to_limit(5);
    ucp_ep_h other = a->connect(*b);
    Bytes sent = pattern(3000, 1), got = blank(sent.size());
    for (int i = 0; i < 20; i++) {
        Op recv;
        recv.recv(*b, got);
        Op().send(other, sent).finish();
        recv.finish();
        same(sent, got);
    }
    EXPECT_FALSE(sends.back().done());
    drain();
}

TEST_P(Flood, AForcedCloseEndsTheSendsThatWait)
{
    size_t completed = flood_to_limit();
    Op().flags(UCP_EP_CLOSE_FLAG_FORCE).close(*a, ep).finish();
    for (size_t i = 0; i < sends.size(); i++) {
        sends[i].finish(i < completed ? UCS_OK : UCS_ERR_CANCELED);
    }
}

TEST_P(Flood, AStreamWaitsForItsReaderAtTheLimit)
{
    open_with(BUDGET, "256K");
    ucp_ep_h back = over("self") ? ep : b->connect(*a);
    Bytes sent = pattern(4 * MiB + 3, 1), got = blank(sent.size());
    Op send;

    logged([&] {
        send.stream_send(ep, sent);
        for (int i = 0; i < 20; i++) {
            settle();
        }
        EXPECT_FALSE(send.done());
        for (size_t at = 0; at < got.size();) {
            at += Op().stream_recv(back, {&got[at], got.size() - at, 0}).finish().info.length;
        }
    });
    send.finish();
    same(sent, got);
}

/* No credit has to come back, however many peers the receiver expects or has heard from. */
TEST_P(Flood, ASenderOfALargeJobNeedsNoRoundTrip)
{
    options.context.field_mask |= UCP_PARAM_FIELD_ESTIMATED_NUM_EPS;
    options.context.estimated_num_eps = 4096;
    open();
    if (over("self") || over_rdma()) {
        GTEST_SKIP() << "the sender's progress is needed anyway";
    }
    Bytes sent = pattern(8, 1), got = blank(8);

    for (ucp_ep_h each : connect_more(20)) {
        a->paused = true;
        for (int i = 0; i < 1000; i++) {
            sends.emplace_back().send(each, sent);
            Op().recv(*b, got).finish();
        }
        a->paused = false;
        finish_all(sends);
        sends.clear();
    }
    same(sent, got);
}

/* Whatever the timing, each receive gets the oldest message that no older receive takes. */
TEST_P(Flood, MatchingOrderHoldsUnderAnyBudget)
{
    const ucp_tag_t masks[] = {EXACT, 1, 6, ANY};
    const int variants = 50; /* of each mask, in bits that no tag has: more than are indexed */
    std::mt19937 random(7);

    for (size_t budget : {size_t{0}, 16 * KiB}) {
        open_with(budget);
        const size_t count = scaled(4000);
        std::vector<Bytes> sent, got(count);
        std::vector<ucp_tag_t> tags;
        std::list<size_t> unmatched;
        for (size_t i = 0; i < count; i++) {
            sent.push_back(pattern(8 + (random() % 16 == 0 ? random() % 40000 : 0), i));
            tags.push_back(random() % 8);
            unmatched.push_back(i);
        }

        std::deque<Op> sending, receiving;
        std::vector<size_t> expected;
        while (sending.size() < count || !unmatched.empty()) {
            bool sends_now = random() % 2 == 0;
            for (unsigned burst = random() % 64; burst > 0; burst--) {
                if (sends_now && sending.size() < count) {
                    size_t i = sending.size();
                    sending.emplace_back().send(ep, sent[i], tags[i]);
                } else if (!sends_now && !unmatched.empty()) {
                    ucp_tag_t tag =
                        tags[*std::next(unmatched.begin(), random() % unmatched.size())];
                    ucp_tag_t mask = masks[random() % 16 == 0 ? 3 : random() % 3];
                    mask ^= (random() % variants) << 8;
                    auto oldest = std::find_if(unmatched.begin(), unmatched.end(), [&](size_t i) {
                        return ((tags[i] ^ tag) & mask) == 0;
                    });
                    expected.push_back(*oldest);
                    got[*oldest] = blank(sent[*oldest].size());
                    receiving.emplace_back().recv(*b, got[*oldest], tag, mask);
                    unmatched.erase(oldest);
                }
                ucp_tag_recv_info_t info;
                if (random() % 32 == 0) {
                    ucp_tag_probe_nb(b->worker, random() % 8, masks[random() % 4], 0, &info);
                }
                if (random() % 4 == 0) {
                    ucp_worker_progress((random() % 2 == 0 ? a : b)->worker);
                }
            }
        }
        finish_all(receiving);
        finish_all(sending);
        EXPECT_TRUE(sent == got);
        remove_nodes();
    }
}

TEST_P(Flood, AReceiverThatSleepsLetsItsSendersGoOn)
{
    options.context.features |= UCP_FEATURE_WAKEUP;
    open_with(BUDGET);
    flood();
    finish_all(sends);
    expect_number(0);
    Bytes bulk = pattern(1000, 2), sent = pattern(8, 1), got = blank(8);
    Op send, recv;
    for (size_t i = 0; i < 2000; i++) {
        sends.emplace_back().send(ep, bulk, 2);
    }
    send.send(ep, sent, 1);

    recv.recv(*b, got, 1);
    until([&] {
        return recv.done() ||
               (ucp_worker_arm(a->worker) == UCS_OK && ucp_worker_arm(b->worker) == UCS_OK);
    });
    for (double end = now_s() + deadline_s(); !recv.done() || !send.done();) {
        require(now_s() < end, "a worker is woken for each step");
        for (Node *node : {a, b}) {
            int fd;
            ok(ucp_worker_get_efd(node->worker, &fd));
            while (is_readable(fd, 0.001)) {
                do {
                    ucp_worker_progress(node->worker);
                } while (ucp_worker_arm(node->worker) != UCS_OK);
            }
        }
    }
    recv.finish();
    send.finish();
    same(sent, got);
    finish_all(sends);
}

TEST_P(Flood, CancelledSendsThatWaitNeverArrive)
{
    size_t completed = flood_to_limit();
    for (size_t i = completed; i < sends.size(); i += 2) {
        ucp_request_cancel(a->worker, sends[i].request);
    }
    for (size_t i = 0; i < sends.size(); i++) {
        bool is_cancelled = i >= completed && (i - completed) % 2 == 0;
        if (!is_cancelled) {
            expect_number(i);
        }
        sends[i].finish(is_cancelled ? UCS_ERR_CANCELED : UCS_OK);
    }
}

TEST_P(Flood, AnUnmatchedSendIsCancelledAtAnyStage)
{
    open();
    for (size_t size : few_sizes()) {
        for (bool has_arrived : {false, true}) {
            Bytes cancelled = pattern(size, 1), kept = pattern(size, 2), got = blank(size);
            Op first, second;
            first.send_sync(ep, cancelled);
            second.send_sync(ep, kept);
            if (has_arrived) {
                probe(*b);
            }
            ucp_request_cancel(a->worker, first.request);
            ucp_request_cancel(a->worker, first.request);
            first.finish(UCS_ERR_CANCELED);
            Op().recv(*b, got).finish();
            second.finish();
            same(kept, got);
        }
    }
}

/* Either the send is cancelled and the receive gets the next, or both complete. */
TEST_P(Flood, ACancelThatRacesAReceiveLosesNothing)
{
    open_with(BUDGET);
    std::mt19937 random(11);
    size_t outcomes[2] = {};

    flood(5);
    finish_all(sends);
    for (size_t round = 0; round < scaled(800); round++) {
        Bytes sent = pattern(random() % 2 == 0 ? 8 : 50000, round), got = blank(sent.size());
        Op send, recv;
        send.send_sync(ep, sent);
        ucp_request_cancel(a->worker, send.request);
        for (unsigned steps = random() % (1U << random() % 10); steps > 0; steps--) {
            ucp_worker_progress((random() % 2 == 0 ? a : b)->worker);
        }
        if (round % 16 == 0) {
            until([&] { return send.done(); }); /* a device may outlast any number of steps */
        }
        recv.recv(*b, got);
        ucs_status_t status = send.wait();
        outcomes[status == UCS_OK]++;
        if (status != UCS_OK) {
            expect_status(UCS_ERR_CANCELED, status);
            sent = pattern(sent.size(), round + 1);
            Op().send(ep, sent).finish();
        }
        recv.finish();
        same(sent, got);
    }
    EXPECT_GT(outcomes[0], 0U);
    EXPECT_GT(outcomes[1], 0U);
    sends.clear();
    drain();
}

TEST_P(Flood, AWorkerFlushCoversAnEndpointThatItHadFoundIdle)
{
    open();
    const std::vector<ucp_ep_h> eps = connect_more(12);
    std::deque<Window> windows;
    for (ucp_ep_h each : eps) {
        windows.emplace_back(*b, each, 8);
    }
    for (int round = 0; round < 3; round++) {
        const Bytes sent = pattern(8, round);
        Op().flush(*a).finish();
        Op().flush(*a).finish();
        for (size_t i = 0; i < eps.size(); i++) {
            sends.emplace_back().put(eps[i], sent, windows[i].at(), windows[i].key);
        }
        Op().flush(*a).finish();
        for (const Window &window : windows) {
            same(sent, window.read(0, 8));
        }
        finish_all(sends);
        sends.clear();
    }
}

RUN_OVER(Flood, every_transport());

using Budget = Flood;

/* A probe that finds nothing builds an index for its mask. */
TEST_P(Budget, AWaitingMessageTakesUnderAHundredBytes)
{
    auto heap = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
    if (heap() == 0) {
        GTEST_SKIP() << "the allocator keeps no statistics";
    }
    open();
    transfer(ep, *b);
    const size_t before = heap();
    const ucp_request_param_t param = {};
    ucp_tag_recv_info_t info;

    for (uint64_t count = 1; count <= 1000000; count++) {
        ok(wait_for(ucp_tag_send_nbx(ep, &count, sizeof(count), count, &param)));
        if (count % 50000 == 0) {
            probe(*b, count);
            EXPECT_EQ(nullptr, ucp_tag_probe_nb(b->worker, 0, EXACT, 0, &info));
            ASSERT_LT(heap() - before, 100 * count);
        }
    }
}

/* Ten times the messages may take ten times as long, and not a hundred. */
TEST_P(Budget, MatchingNewestFirstIsLinearUnderManyMasks)
{
    open();
    const ucp_request_param_t param = {};
    auto mask_of = [](size_t i) { return EXACT >> i % 17; };

    auto cost_s = [&](size_t count, bool is_expected) {
        std::vector<uint64_t> got(count);
        std::vector<void *> receives;
        const double start_s = thread_cpu_s();
        for (bool receives_now : {is_expected, !is_expected}) {
            for (uint64_t n = 0, i = count - 1; n < count; n++, i--) {
                if (receives_now) {
                    receives.push_back(
                        ucp_tag_recv_nbx(b->worker, &got[i], 8, i, mask_of(i), &param));
                } else {
                    ok(wait_for(ucp_tag_send_nbx(ep, &n, 8, n, &param)));
                }
            }
            if (!is_expected && !receives_now) {
                probe(*b, count - 1);
            }
        }
        for (void *receive : receives) {
            ok(wait_for(receive));
        }
        const double spent_s = thread_cpu_s() - start_s;
        for (size_t i = 0; i < count; i++) {
            require(got[i] == i, "each receive gets its own message");
        }
        return spent_s;
    };
    for (bool is_expected : {false, true}) {
        const double few_s = cost_s(5000, is_expected);
        EXPECT_LT(cost_s(50000, is_expected), 30 * few_s + 0.2);
    }
}

TEST_P(Budget, MatchingBehindMessagesThatStayIsLinear)
{
    open();
    const ucp_request_param_t param = {};

    auto cost_s = [&](uint64_t count) {
        for (uint64_t i = 0, got; i < 100 + count; i++) {
            got = i;
            ok(wait_for(ucp_tag_send_nbx(ep, &got, 8, i < 100 ? 1 : 2, &param)));
        }
        transfer(ep, *b);
        const double start_s = thread_cpu_s();
        for (uint64_t i = 0, got; i < count; i++) {
            ok(wait_for(ucp_tag_recv_nbx(b->worker, &got, 8, 2, EXACT, &param)));
            require(got == 100 + i, "the messages match in the order of sending");
        }
        return thread_cpu_s() - start_s;
    };
    const double few_s = cost_s(20000);
    EXPECT_LT(cost_s(200000), 30 * few_s + 0.2);
}

TEST_P(Budget, AnIdleFlushCostsTheSameWithManyEndpoints)
{
    open();
    const ucp_request_param_t param = {};

    auto cost_s = [&](size_t more) {
        connect_more(more);
        const double start_s = thread_cpu_s();
        for (int i = 0; i < 100000; i++) {
            ok(wait_for(ucp_worker_flush_nbx(a->worker, &param)));
        }
        return thread_cpu_s() - start_s;
    };
    const double few_s = cost_s(10);
    EXPECT_LT(cost_s(400), 4 * few_s + 0.02);
}

/* Two endpoints take turns, and a few sends stay, so a cancel must find just its own. */
TEST_P(Budget, CancellingTheNewestFirstCostsNoMoreThanTheOldest)
{
    constexpr size_t COUNT = 20000;
    open();
    const std::vector<ucp_ep_h> eps = connect_more(2);

    auto cost_s = [&](bool reversed) {
        for (size_t i = 0; i < COUNT; i++) {
            sends.emplace_back().send_sync(eps[i % 2], {&numbers.emplace_back(i), 8, 0}, i);
            progress();
        }
        probe(*b, COUNT - 1);
        probe(*b, COUNT - 2);
        const double start_s = thread_cpu_s();
        for (size_t n = 0; n < COUNT; n++) {
            size_t i = reversed ? COUNT - 1 - n : n;
            if (i % 1001 != 0) {
                ucp_request_cancel(a->worker, sends[i].request);
                sends[i].finish(UCS_ERR_CANCELED);
            }
        }
        const double spent_s = thread_cpu_s() - start_s;
        for (size_t i = 0; i < COUNT; i += 1001) {
            expect_number(i, i);
            sends[i].finish();
        }
        ucp_tag_recv_info_t info;
        EXPECT_EQ(nullptr, ucp_tag_probe_nb(b->worker, 0, ANY, 0, &info));
        sends.clear();
        return spent_s;
    };
    const double in_order_s = cost_s(false);
    EXPECT_LT(cost_s(true), 5 * in_order_s + 0.1);
}

RUN_OVER(Budget, only({"shm"}));

} // namespace
