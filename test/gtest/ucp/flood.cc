/* The budget for unexpected data, and cancelling sends. */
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

    void open_with(size_t budget)
    {
        ScopedEnv setting("UCX_UNEXPECTED_BUDGET", std::to_string(budget).c_str());
        open();
    }

    /* Sends numbers, from 0 on, until well past the budget. Returns how many have completed. */
    size_t flood(ucp_tag_t tag = TAG)
    {
        while (numbers.size() < BUDGET / 32) {
            numbers.push_back(numbers.size());
            sends.emplace_back().send(ep, {&numbers.back(), sizeof(uint64_t), 0}, tag);
        }
        until([&] { return sends[BUDGET / 1024].done(); });
        settle();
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
};

TEST_P(Flood, SendersWaitAndThenEverythingArrivesInOrder)
{
    open_with(BUDGET);
    size_t completed = flood();
    EXPECT_LE(completed * 64, BUDGET);
    drain();
}

TEST_P(Flood, AReceiveForALaterMessageCompletes)
{
    open_with(BUDGET);
    flood();
    for (size_t size : few_sizes()) {
        Bytes sent = pattern(size, size), got = blank(size);
        Op before, after;
        before.recv(*b, got, 1);
        settle();
        Op().send(ep, sent, 1).finish();
        before.finish();
        same(sent, got);

        got = blank(size);
        after.send_sync(ep, sent, 2);
        settle();
        Op().recv(*b, got, 2).finish();
        after.finish();
        same(sent, got);
    }
    EXPECT_FALSE(sends.back().done());
    drain();
}

TEST_P(Flood, ALaterMessageIsFoundBehindThousandsOfOtherReceives)
{
    open_with(BUDGET);
    flood();
    std::deque<Op> idle;
    for (ucp_tag_t tag = 100; tag < 5100; tag++) {
        idle.emplace_back().recv(*b, {nullptr, 0, 0}, tag);
    }
    Bytes sent = pattern(8, 1), got = blank(8);
    Op send;
    send.send(ep, sent, 1);
    Op().recv(*b, got, 1).finish();
    send.finish();
    same(sent, got);
    for (Op &op : idle) {
        ucp_request_cancel(b->worker, op.request);
        op.finish(UCS_ERR_CANCELED);
    }
    drain();
}

TEST_P(Flood, AProbeFindsALaterMessage)
{
    open_with(BUDGET);
    flood();
    Bytes first = pattern(100, 1), second = pattern(200, 2), got = blank(200);
    Op one, two;
    one.send(ep, first, 1);
    two.send(ep, second, 1);

    ucp_tag_recv_info_t info;
    until([&] { return ucp_tag_probe_nb(b->worker, 1, EXACT, 0, &info) != nullptr; });
    EXPECT_EQ(first.size(), info.length);
    Op().recv(*b, got, 1).finish();
    same(first, slice(got, 0, first.size()));
    Op().recv_probed(*b, got, probe(*b, 1, true)).finish();
    same(second, got);
    one.finish();
    two.finish();
    drain();
}

TEST_P(Flood, OtherOperationsGoOnAndAFlushWaits)
{
    open_with(BUDGET);
    Window window(*b, ep, 64);
    flood();
    Op flush;
    flush.flush(ep);
    Bytes sent = pattern(64, 1), got = blank(64);
    Op().stream_send(ep, sent).finish();
    Op().flags(UCP_STREAM_RECV_FLAG_WAITALL)
        .stream_recv(over("self") ? ep : b->connect(*a), got)
        .finish();
    same(sent, got);
    Op().get(ep, got, window.at(), window.key).finish();
    same(blank(64), got);
    EXPECT_FALSE(flush.done());
    drain();
    flush.finish();
}

TEST_P(Flood, AForcedCloseEndsTheSendsThatWait)
{
    open_with(BUDGET);
    size_t completed = flood();
    Op().flags(UCP_EP_CLOSE_FLAG_FORCE).close(*a, ep).finish();
    for (size_t i = 0; i < sends.size(); i++) {
        sends[i].finish(i < completed ? UCS_OK : UCS_ERR_CANCELED);
    }
}

TEST_P(Flood, AStreamWaitsForItsReader)
{
    open_with(BUDGET);
    ucp_ep_h back = over("self") ? ep : b->connect(*a);
    Bytes sent = pattern(8 * BUDGET + 3, 1), got = blank(sent.size());
    Op send;
    send.stream_send(ep, sent);
    for (int i = 0; i < 20; i++) {
        settle();
    }
    EXPECT_FALSE(send.done());

    for (size_t at = 0; at < got.size();) {
        Op recv;
        at += recv.stream_recv(back, {&got[at], got.size() - at, 0}).finish().info.length;
        EXPECT_LE(recv.info.length, BUDGET);
    }
    send.finish();
    same(sent, got);
}

TEST_P(Flood, AnEagerMessageLargerThanTheBudgetWaitsForItsReceive)
{
    ScopedEnv eager("UCX_RNDV_THRESH", "inf");
    open_with(BUDGET);
    Bytes fits = pattern(BUDGET / 2, 1), too_large = pattern(2 * BUDGET, 2),
          got = blank(2 * BUDGET);
    Op().send(ep, fits, 1).finish();
    Op send;
    send.send(ep, too_large, 2);
    settle();
    EXPECT_FALSE(send.done());
    Op().recv(*b, got, 2).finish();
    same(too_large, got);
    send.finish();
    Op().recv(*b, got, 1).finish();
    same(fits, slice(got, 0, fits.size()));
}

TEST_P(Flood, SendersThatAskAtOnceShareTheBudget)
{
    ScopedEnv eager("UCX_RNDV_THRESH", "inf");
    open_with(BUDGET);
    const std::vector<ucp_ep_h> eps = connect_more(12);
    Bytes sent = pattern(BUDGET / 4, 1), got = blank(sent.size());

    /* The second round would find no room if what was spent in the first were still promised. */
    for (int round = 0; round < 2; round++, sends.clear()) {
        for (ucp_ep_h each : eps) {
            sends.emplace_back().send(each, sent);
        }
        until([&] { return completed() > 0; });
        for (int i = 0; i < 10; i++) {
            settle();
        }
        EXPECT_LE(completed() * sent.size(), BUDGET);
        for (size_t i = 0; i < eps.size(); i++) {
            Op().recv(*b, got).finish();
            same(sent, got);
        }
        finish_all(sends);
    }
}

TEST_P(Flood, WhatIdleSendersMayStillSendIsLeftRoomFor)
{
    constexpr size_t COST = 192 + sizeof(uint64_t);
    open_with(BUDGET);
    const std::vector<ucp_ep_h> idle = connect_more(12);
    flood();
    for (size_t before = 0; before < completed(); settle()) {
        before = completed();
    }
    for (ucp_ep_h each : idle) {
        for (int i = 0; i < 40; i++) {
            sends.emplace_back().send(each, {&numbers[0], sizeof(uint64_t), 0});
        }
    }
    settle();
    EXPECT_LE(completed() * COST, BUDGET);
    uint64_t got;
    for (size_t i = 0; i < sends.size(); i++) {
        Op().recv(*b, {&got, sizeof(got), 0}).finish();
    }
    finish_all(sends);
}

/* Whatever the timing, each receive gets the oldest message that no older receive takes. */
TEST_P(Flood, MatchingOrderHoldsUnderAnyBudget)
{
    const ucp_tag_t masks[] = {EXACT, 1, 6, ANY};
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

TEST_P(Flood, WaitingWorkersSleepAndAreWokenByAReceive)
{
    options.context.features |= UCP_FEATURE_WAKEUP;
    open_with(BUDGET);
    flood();
    Bytes sent = pattern(8, 1), got = blank(8);
    Op send, recv;
    send.send(ep, sent, 1);
    until(
        [&] { return ucp_worker_arm(a->worker) == UCS_OK && ucp_worker_arm(b->worker) == UCS_OK; });

    recv.recv(*b, got, 1);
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
    drain();
}

TEST_P(Flood, CancelledSendsThatWaitNeverArrive)
{
    open_with(BUDGET);
    size_t completed = flood();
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
    for (size_t round = 0; round < scaled(800); round++) {
        Bytes sent = pattern(random() % 2 == 0 ? 8 : 50000, round), got = blank(sent.size());
        Op send, recv;
        send.send_sync(ep, sent);
        recv.recv(*b, got);
        for (unsigned steps = random() % (1U << random() % 10); steps > 0; steps--) {
            ucp_worker_progress((random() % 2 == 0 ? a : b)->worker);
        }
        if (round % 16 == 0) {
            until([&] { return recv.done(); }); /* a device may outlast any number of steps */
        }
        ucp_request_cancel(a->worker, send.request);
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
    drain();
}

RUN_OVER(Flood, every_transport());

class Budget : public Flood
{
protected:
    /* The sender stops at its first incomplete send, so what the heap gains is the receiver's.
     * A probe that finds nothing builds an index for its mask. */
    void fill(size_t least_count, unsigned masks)
    {
        if (mallinfo2().uordblks == 0) {
            GTEST_SKIP() << "the allocator keeps no statistics";
        }
        open();
        transfer(ep, *b);
        size_t before = mallinfo2().uordblks + mallinfo2().hblkhd;
        const ucp_request_param_t param = {};
        uint64_t count = 0;
        ucs_status_ptr_t stuck = nullptr;
        ucp_tag_recv_info_t info;

        for (; stuck == nullptr && count < 64 * MiB / 16; count++) {
            stuck = ucp_tag_send_nbx(ep, &count, sizeof(count), TAG, &param);
            for (int i = 0; stuck != nullptr && i < 100000; i++) {
                progress();
                if (ucp_request_check_status(stuck) == UCS_OK) {
                    ucp_request_free(stuck);
                    stuck = nullptr;
                }
            }
            for (unsigned i = 0; count == 10000 && i < masks; i++) {
                EXPECT_EQ(nullptr, ucp_tag_probe_nb(b->worker, 1, EXACT >> i, 0, &info));
            }
        }
        ASSERT_NE(nullptr, stuck);
        EXPECT_GT(count, least_count);
        EXPECT_LE(mallinfo2().uordblks + mallinfo2().hblkhd - before, 64 * MiB);

        ucp_request_cancel(a->worker, stuck);
        expect_status(UCS_ERR_CANCELED, wait_for(stuck));
    }
};

TEST_P(Budget, BookkeepingCountsTowardsTheDefault)
{
    fill(250000, 1);
}

TEST_P(Budget, SoDoesTheIndexOfEachMask)
{
    fill(80000, 4);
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
