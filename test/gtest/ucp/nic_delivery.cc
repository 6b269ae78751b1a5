/* Over RC, sends that have completed arrive though their sender leaves while the receiver is busy.
 */
#include "links.h"

#include <csignal>
#include <memory>
#include <sys/wait.h>
#include <unistd.h>

class NicDelivery : public Links
{
protected:
    static Bytes message(size_t n)
    {
        return pattern(n % 50 == 0 ? 3000 : 8, n);
    }

    void make_node()
    {
        /* Keepalive would ask for room too, but only after seconds. */
        a = &add_node(GetParam().with({{"KEEPALIVE_INTERVAL", "inf"}}), options);
    }

    /* In the child. Learns of the receiver and of a window of its, and completes all sends. */
    void send_all(const Channel &channel)
    {
        make_node();
        ep = a->connect(to_address(channel.receive().data()));
        memcpy(&remote, channel.receive().data(), sizeof(remote));
        ok(ucp_ep_rkey_unpack(ep, channel.receive().data(), &key));
        for (size_t n = 0; n < count; n++) {
            Op().send(ep, message(n)).finish();
        }
    }

    static void introduce(const Node &node, const Window &window, const Channel &channel)
    {
        channel.send(node.address());
        channel.send(bytes_at(&window.base, sizeof(window.base)));
        channel.send(packed_key(node.context, window.memh));
    }

    void receive_from(size_t first)
    {
        for (size_t n = first; n < count; n++) {
            Bytes got = blank(message(n).size());
            Op().recv(*a, got).finish();
            same(message(n), got);
        }
    }

    /* The receiver makes its first progress call, so its first for the connection, after the exit.
     */
    void expect_delivery(const std::function<void()> &leave)
    {
        Child child([&](const Channel &channel) {
            send_all(channel);
            leave();
            return !HasFailure();
        });
        make_node();
        Window window(*a, nullptr, MiB);
        introduce(*a, window, child.channel);
        require(child.succeeded(), "the sender leaves while the receiver is busy");
        receive_from(0);
    }

    /* More than the receive queue holds, and fewer than that and a send queue do. */
    size_t count = 400;
    uint64_t remote = 0;
    ucp_rkey_h key = nullptr;
};
RUN_OVER(NicDelivery, only({"rc_mlx5", "rc_verbs"}));

TEST_P(NicDelivery, AfterAFlushAndExit)
{
    expect_delivery([this] { Op().flush(ep).finish(); });
}

/* These wait for room in the send queue, and UCX has receive buffers for them all. */
TEST_P(NicDelivery, ThoughTheyOutnumberBothQueues)
{
    count = 2000;
    expect_delivery([this] { a->destroy(); });
}

TEST_P(NicDelivery, AfterAFlushingCloseAndExit)
{
    expect_delivery([this] { Op().close(*a, ep).finish(); });
}

TEST_P(NicDelivery, AfterTheWorkerIsDestroyedWithoutClosing)
{
    expect_delivery([this] { a->destroy(); });
}

/* The connection cannot outlive the put's buffer, so it has to drain before the endpoint goes. */
TEST_P(NicDelivery, AfterTheWorkerIsDestroyedWithAPutBehindThem)
{
    expect_delivery([this] {
        const Bytes data = pattern(MiB, 1);
        Op put;
        put.put(ep, data, remote, key);
        a->destroy();
    });
}

TEST_P(NicDelivery, ThoughAHandlerOfTheReceiverOutlastsTheLingerTime)
{
    ScopedEnv linger("UCX_IB_LINGER", "1s");
    Child child([&](const Channel &channel) {
        send_all(channel);
        channel.send(Bytes(1));
        channel.receive();
        a->destroy();
        return !HasFailure();
    });
    a = &add_node(GetParam(), options);
    Window window(*a, nullptr, 8);
    introduce(*a, window, child.channel);
    child.channel.receive();

    Bytes first = blank(message(0).size());
    Op slow;
    slow.then([&] {
        child.channel.send(Bytes(1));
        usleep(1500000);
    });
    slow.recv(*a, first).finish();
    receive_from(1);
    EXPECT_TRUE(child.succeeded());
}

TEST_P(NicDelivery, OrTheSenderWarnsThatItGivesUpAStoppedReceiver)
{
    ScopedEnv linger("UCX_IB_LINGER", "100ms");
    Child child([&](const Channel &channel) {
        make_node();
        const pid_t self = getpid();
        channel.send(bytes_at(&self, sizeof(self)));
        channel.send(a->address());
        channel.receive();
        return true;
    });
    pid_t receiver;
    memcpy(&receiver, child.channel.receive().data(), sizeof(receiver));
    make_node();
    ep = a->connect(to_address(child.channel.receive().data()));
    Op().send(ep, message(1)).finish();
    Op().flush(ep).finish();

    kill(receiver, SIGSTOP);
    require(waitpid(receiver, nullptr, WUNTRACED) == receiver, "the receiver stops");

    /* A real adapter goes on taking messages until its receive queue is full. */
    const Bytes data = message(1);
    std::deque<Op> sends(count);
    for (Op &send : sends) {
        send.send(ep, data);
    }
    settle();
    const Lines log = logged([&] { a->destroy(); });
    EXPECT_EQ(1u, count_containing(log, "UCX_IB_LINGER")) << joined(log);
}

using NicFork = Links;
RUN_OVER(NicFork, only({"rc_mlx5", "rc_verbs"}));

/* The model refuses every verb of a child on its parent's device, and a refusal would be logged. */
TEST_P(NicFork, ChildDestroysWhatItInheritedAndLeavesTheParentsQueuesAlone)
{
    open();
    auto window = std::make_unique<Window>(*b, ep, MiB);
    round_trip(ep, *window, MiB);
    transfer(ep, *b, MiB);
    Op().send(ep, pattern(8, 1)).finish();

    Child child([&](const Channel &) {
        ucp_worker_h worker;
        expect_refusal("fork",
                       [&] { return ucp_worker_create(a->context, &options.worker, &worker); });
        const Lines log = logged([&] {
            window.reset();
            a->destroy();
            b->destroy();
        });
        printf("%s", joined(log).c_str());
        return log.empty() && !HasFailure();
    });
    EXPECT_TRUE(child.succeeded());

    Bytes got = blank(8);
    Op().recv(*b, got).finish();
    same(pattern(8, 1), got);
    round_trip(ep, *window, MiB);
    transfer(ep, *b, MiB);
}
