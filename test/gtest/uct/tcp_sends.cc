/* Sends over tcp: long messages, batching, and what the async thread sends. All is on loopback. */
#include "tcp.h"

#include <sys/mman.h>

namespace
{
class TcpSends : public TcpPair
{
protected:
    /* Sends until one is batched. Returns how many have left before it. */
    size_t start_batching()
    {
        for (size_t count = 0; count < 100000; count++) {
            if (post(ep) == UCS_INPROGRESS) {
                return count;
            }
        }
        give_up("no burst is batched", {});
    }

    /* Waits for all that post() has sent, in order. */
    void expect_posted()
    {
        wait_until([&] { return b->inbox.size() == comps.size(); });
        for (size_t n = 0; n < comps.size(); n++) {
            EXPECT_BYTES(payloads[n], b->inbox[n].data);
        }
    }
};
} // namespace

TEST_P(TcpSends, LongMessagesArriveWholeWithOrWithoutAPlace)
{
    const size_t most = a->attr.cap.am.max_bcopy;
    const std::pair<size_t, size_t> sizes[] = {
        {0, 0},    {3, 2045},     {3, 2046}, {24, most - 24},   {24, most - 23}, {most, 0},
        {most, 1}, {0, most + 1}, {5, 9},    {17, 9 * MiB + 3}, {8, 70001},      {1, 1}};

    for (size_t step : {0UL, 40001UL, MiB}) {
        Assembler assembler(*b, step);
        std::vector<Bytes> sent;
        size_t total = 0;
        for (auto [header_size, body_size] : sizes) {
            Bytes header = pattern(header_size, total), body = pattern(body_size, total + 1);
            check(finish([&](uct_completion_t *comp) { return ep_send(ep, header, body, comp); }));
            sent.push_back(header + body);
            total += sent.back().size();
        }
        wait_until([&] { return assembler.total == total; });
        ASSERT_EQ(sent.size(), assembler.messages.size());
        for (size_t i = 0; i < sent.size(); i++) {
            EXPECT_BYTES(sent[i], assembler.messages[i]);
        }
        EXPECT_EQ(step > 0, assembler.placed > 4 * MiB);
    }
}

TEST_P(TcpSends, ABodyMayExceed4GiB)
{
    const size_t size = 4096 * MiB + 5;
    void *body = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    ASSERT_NE(MAP_FAILED, body);
    madvise(body, size, MADV_HUGEPAGE);
    static_cast<uint8_t *>(body)[size - 1] = 42;

    size_t total = 0;
    uint8_t last = 0;
    b->handler = [&](uint8_t, void *data, size_t length) {
        total += length;
        last = static_cast<uint8_t *>(data)[length - 1];
    };
    Completion comp;
    ASSERT_EQ(UCS_INPROGRESS, a->base()->driver->ep_send(ep, ID, "h", 1, body, size, &comp));
    while (total <= size) {
        wait_until([&, before = total] { return total > before; });
    }
    EXPECT_EQ(size + 1, total);
    EXPECT_EQ(42, last);
    EXPECT_EQ(1U, comp.calls);
    munmap(body, size);
}

TEST_P(TcpSends, OnlyALongBurstIsBatched)
{
    connect_now();
    EXPECT_GT(start_batching(), 100U);
    EXPECT_EQ(UCS_ERR_BUSY, uct_iface_event_arm(a->iface, UCT_EVENT_RECV));
    sends = 0;
    for (int i = 0; i < 1000; i++) {
        EXPECT_EQ(UCS_INPROGRESS, post(ep));
    }
    EXPECT_EQ(0U, comps.back().calls);
    EXPECT_GT(uct_worker_progress(a->worker), 0U);
    EXPECT_EQ(1U, comps.back().calls);
    EXPECT_LT(sends, 500U); /* a thread that loses its core for a while starts a new burst */
    expect_posted();

    usleep(60000);
    EXPECT_GT(start_batching(), 15U);
    flush(ep);
}

TEST_P(TcpSends, SendsThatAreSpacedOrAwaitedAreNotBatched)
{
    connect_now();
    for (int i = 0; i < 300; i++) {
        EXPECT_EQ(UCS_OK, post(ep));
        usleep(100);
    }

    unsigned batched = 0;
    for (int i = 0; i < 2000; i++) {
        if (post(ep) == UCS_INPROGRESS) {
            batched++;
            uct_worker_progress(a->worker);
        }
    }
    EXPECT_LT(batched, 20U);
    expect_posted();
}

TEST_P(TcpSends, ABurstOfAnyLengthLeavesWithNoFurtherCall)
{
    connect_now();
    for (int length : {0, 1, 600, 20000}) {
        a->is_stalled = true;
        start_batching();
        for (int i = 0; i < length; i++) {
            ASSERT_EQ(UCS_INPROGRESS, post(ep));
        }
        expect_posted();
        a->is_stalled = false;
        wait_until([&] { return comps.back().calls == 1; });
    }
}

TEST_P(TcpSends, TheRestOfASendLeavesWithNoFurtherCall)
{
    const Bytes body = pattern(MiB, 1);
    open({{"SNDBUF", "64k"}, {"RCVBUF", "64k"}});
    Assembler assembler(*b, 0);

    ASSERT_EQ(UCS_INPROGRESS, ep_send(ep, {}, body, &comps.emplace_back()));
    a->is_stalled = true;
    wait_until([&] { return assembler.total == body.size(); });
    EXPECT_BYTES(body, assembler.messages[0]);
    EXPECT_EQ(0U, comps[0].calls);

    check(try_send(ep, numbered(0)));
    a->is_stalled = false;
    wait_until([&] { return comps[0].calls == 1 && assembler.messages.size() == 2; });
}

/* A full backlog makes the kernel repeat the connect, a second later. */
TEST_P(TcpSends, SendsBehindAConnectLeaveWithNoFurtherCall)
{
    Socket listener, filler;
    const uint16_t port = listener.listen(0);
    filler.connect(port);
    require(is_readable(listener.fd, deadline_s()), "the backlog is full");

    uct_ep_h slow = a->connect({a->address.device, bytes_of(uct_tcp_iface_address_t{1, port, 0})});
    Bytes expected;
    for (int i = 0; i < 5; i++) {
        ASSERT_EQ(UCS_INPROGRESS, post(slow));
        expected = expected + frame(payloads.back());
    }
    close(accept(listener.fd, nullptr, nullptr));
    require(is_readable(listener.fd, deadline_s()), "the connect is repeated");

    const Socket theirs{accept(listener.fd, nullptr, nullptr)};
    Bytes got(sizeof(uct_tcp_hello_t) + expected.size());
    require(is_readable(theirs.fd, deadline_s()), "the sends leave");
    ASSERT_EQ((ssize_t)got.size(), read(theirs.fd, got.data(), got.size()));
    EXPECT_BYTES(expected, slice(got, sizeof(uct_tcp_hello_t), expected.size()));
    wait_until([&] { return comps.back().calls == 1; });
    EXPECT_EQ(UCS_OK, comps.back().status);
}

TEST_P(TcpSends, TheAsyncThreadRestsOnceEverythingHasLeft)
{
    connect_now();
    a->is_stalled = true;
    start_batching();
    expect_posted();
    wait_until([&] {
        pthread_mutex_lock(&inside(*a)->tx_lock);
        const ucs_time_t period_ns = inside(*a)->send_alarm_ns;
        pthread_mutex_unlock(&inside(*a)->tx_lock);
        return period_ns == 0;
    });
    a->destroy(ep);
}

TEST_P(TcpSends, ABurstIsBoundedAndKeepsItsOrder)
{
    size_t count = 0;
    std::vector<Bytes> messages;
    for (size_t n = 0; n < 4000; n++) {
        messages.push_back(numbered(n));
    }

    open({{"SNDBUF", "1M"}, {"RCVBUF", "1M"}});
    connect_now();
    while (ep_send(ep, messages[count], {}, &comps.emplace_back()) != UCS_ERR_NO_RESOURCE) {
        ASSERT_LT(++count, messages.size());
    }
    expect_numbered(*b, count);
    flush(ep);
}

TEST_P(TcpSends, NothingIsBatchedIfBatchingIsOffOrSomeoneMaySleep)
{
    for (bool is_armed : {true, false}) {
        open({{"BATCH", is_armed ? "y" : "n"}});
        connect_now();
        if (is_armed) {
            a->arm(UCT_EVENT_SEND_COMP);
        }
        for (int i = 0; i < 1000; i++) {
            ASSERT_EQ(UCS_OK, post(ep));
        }
    }
}

TEST_P(TcpSends, ASendWithoutCompletionTakesTheBatchedOnesAlong)
{
    connect_now();
    const size_t before = start_batching() + 1;
    sends = 0;
    check(try_send(ep, numbered(0)));
    EXPECT_EQ(1U, sends);
    a->is_stalled = true;
    wait_until([&] { return b->inbox.size() == before + 1; });
    EXPECT_BYTES(numbered(0), b->inbox[before].data);
    EXPECT_EQ(0U, comps.back().calls);
    a->destroy(ep);
    EXPECT_EQ(1U, comps.back().calls);
    EXPECT_EQ(UCS_OK, comps.back().status);
}

TEST_P(TcpSends, DestroyingAnEndpointSendsWhatIsBatched)
{
    connect_now();
    start_batching();
    a->destroy(ep);
    EXPECT_EQ(1U, comps.back().calls);
    EXPECT_EQ(UCS_OK, comps.back().status);
    expect_posted();
}

TEST_P(TcpSends, SendsByCallbacksCompleteAtOnceAndLeaveBeforeProgressReturns)
{
    constexpr unsigned COUNT = 5000;
    b->on_message = [&](const Message &message) {
        sends = 0;
        for (unsigned i = 0; i < COUNT; i++) {
            ASSERT_EQ(UCS_OK, post(message.source));
        }
    };
    send_numbered(ep, 0, 1);
    wait_until([&] { return !b->inbox.empty(); });
    EXPECT_LT(sends, COUNT);
    EXPECT_TRUE(ucs_list_is_empty(&inside(*b)->queues));
    b->is_stalled = true;
    wait_until([&] { return a->inbox.size() == COUNT; });
}

TEST_P(TcpSends, AFlushCompletesBehindBatchedSends)
{
    connect_now();
    start_batching();
    flush(ep);
    EXPECT_EQ(1U, comps.back().calls);
}

TEST_P(TcpSends, ACompletionMayDestroyItsEndpoint)
{
    connect_now();
    const size_t batched = start_batching();
    post(ep);
    comps[batched].then = [&] {
        post(ep);
        a->destroy(ep);
    };
    wait_until([&] { return comps.size() == batched + 3 && comps.back().calls > 0; });
    EXPECT_EQ(1U, comps[batched + 1].calls);
}

TEST_P(TcpSends, AnUnfinishedSendCompletesOnceWithTheFailure)
{
    const Bytes body = blank(64 * MiB);
    for (ucs_status_t expected : {UCS_ERR_CANCELED, UCS_ERR_CONNECTION_RESET}) {
        Completion comp;
        open();
        ASSERT_EQ(UCS_INPROGRESS, ep_send(ep, {}, body, &comp));
        if (expected == UCS_ERR_CANCELED) {
            a->destroy(ep);
        }
        b.reset();
        wait_until([&] { return comp.calls > 0; });
        progress(100);
        EXPECT_EQ(1U, comp.calls);
        EXPECT_EQ(expected, comp.status);
    }
}

RUN_ON(TcpSends, TCP);
