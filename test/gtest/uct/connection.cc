/* Connections: naming them by key, crossing, closing, and peers that go away. */
#include "harness.h"

#include <unistd.h>

namespace
{
constexpr uint64_t KEY = 0x1234567890;

using Keyed = Pair;

class Peers : public Pair
{
protected:
    /* A network card would otherwise wait some ten seconds for a peer that has gone. */
    static Settings impatient(const char *timeout, const char *value)
    {
        return is_rdma() ? Settings{{timeout, value}} : Settings{};
    }

    /* A network card learns that its peer has gone only when it sends. */
    ucs_status_t wait_for_failure(Node &node, uct_ep_h failing)
    {
        wait_until([&] {
            if (is_rdma()) {
                try_send(failing, numbered(0));
            }
            return !node.failures.empty();
        });
        progress(100);
        EXPECT_EQ(1U, node.failures.size());
        EXPECT_EQ(failing, node.failures[0].first);
        EXPECT_EQ(node.failures[0].second, try_send(failing, numbered(0)));
        return node.failures[0].second;
    }
};

/* The peer is a child that sends `count` messages and then never calls progress again. */
class Killed : public Peers
{
protected:
    void SetUp() override
    {
        Unopened::SetUp(); // NOLINT(bugprone-parent-virtual-call): the fork must come first
    }

    void TearDown() override
    {
        child.reset();
        Peers::TearDown();
    }

    static Address exchange(const Channel &channel, const Address &own)
    {
        channel.send(own.device);
        channel.send(own.iface);
        return {channel.receive(), channel.receive()};
    }

    void start(size_t count)
    {
        child.emplace([&](const Channel &channel) {
            Node node(GetParam());
            uct_ep_h back = node.connect(exchange(channel, node.address), KEY);
            send_numbered(back, 0, count);
            flush(back);
            channel.send({1});
            return pause() == 0;
        });
        a = std::make_shared<Node>(GetParam(), impatient("TIMEOUT", "10ms"));
        ep = a->connect(exchange(child->channel, a->address), KEY);
        child->channel.receive();
    }

    std::optional<Child> child;
};
} // namespace

TEST_P(Keyed, AnEndpointToItselfIsBothEnds)
{
    uct_ep_h loop = a->connect(a->address, KEY);
    a->on_message = [&](const Message &message) { ASSERT_EQ(loop, message.source); };
    send_numbered(loop, 0, 500);
    expect_numbered(*a, 500);
    EXPECT_EQ(a.get(), uct_base_ep(loop)->owner);
}

TEST_P(Keyed, AKeyHasOneOwnerAtATime)
{
    uct_ep_h first = a->connect(b->address, KEY), second;
    EXPECT_EQ(UCS_ERR_ALREADY_EXISTS, a->try_connect(b->address, KEY, &second));
    a->destroy(first);
    EXPECT_EQ(UCS_OK, a->try_connect(b->address, KEY, &second));
}

TEST_P(Keyed, AHandlerMayDestroyItsSource)
{
    uct_ep_h there = a->connect(b->address, KEY);
    uct_ep_h here = a == b ? there : b->connect(a->address, KEY);
    b->is_stalled = true;
    send_numbered(there, 0, 3);
    b->is_stalled = false;
    b->on_message = [&](const Message &) { b->destroy(here); };
    wait_until([&] { return !b->inbox.empty(); });
    progress(100);
    expect_numbered(*b, 1);
    EXPECT_TRUE(b->failures.empty());
}

RUN_ON(Keyed, SELF, SHM, TCP, RC_MLX5, RC_VERBS);

TEST_P(Peers, TheSourceIsUnownedUntilClaimedAndLeadsBack)
{
    uct_ep_h there = a->connect(b->address, KEY);
    send_numbered(there, 0, 1);
    wait_until([&] { return !b->inbox.empty(); });

    uct_base_ep_t *source = uct_base_ep(b->inbox[0].source);
    EXPECT_EQ(nullptr, source->owner);
    EXPECT_EQ(a->base()->id, uct_base_ep_peer_id(source));
    EXPECT_EQ(KEY, uct_base_ep_key(source));

    a->on_message = [&](const Message &message) { EXPECT_EQ(there, message.source); };
    send_numbered(&source->super, 0, 1);
    EXPECT_EQ(&source->super, b->connect(a->address, KEY));
    EXPECT_EQ(b.get(), source->owner);
    send_numbered(&source->super, 1, 2);
    expect_numbered(*a, 2);
}

TEST_P(Peers, KeysKeepConnectionsApart)
{
    uct_ep_h sources[2];
    for (uint64_t key : {0, 1}) {
        sources[key] = b->connect(a->address, key);
        send(a->connect(b->address, key), Bytes(1, key));
    }
    wait_until([&] { return b->inbox.size() == 2; });
    for (const Message &message : b->inbox) {
        EXPECT_EQ(sources[message.data.at(0)], message.source);
    }
}

/* Either end may be first to notice, and may have sent little or all that fits by then. */
TEST_P(Peers, CrossingConnectsGiveOneOrderedConnection)
{
    for (unsigned order = 0; order < 8; order++) {
        Node *ends[] = {a.get(), b.get()};
        uct_ep_h eps[] = {a->connect(b->address, order), b->connect(a->address, order)};
        size_t sent[2];
        a->is_stalled = b->is_stalled = !is_rdma();
        for (int i : {0, 1}) {
            ends[i]->on_message = [&, i](const Message &got) { ASSERT_EQ(eps[i], got.source); };
            send_numbered(eps[i], 0, 1);
            sent[i] = order & (1 << i) ? send_until_full(eps[i], 1) : 1;
        }
        ends[order / 4]->is_stalled = false;
        wait_until([&] { return !ends[order / 4]->inbox.empty(); });
        a->is_stalled = b->is_stalled = false;

        for (int round = 0; round < 50; round++) {
            for (int i : {0, 1}) {
                send(eps[i], numbered(sent[i]++));
                progress(round % 2);
            }
        }
        expect_numbered(*b, sent[0]);
        expect_numbered(*a, sent[1]);
    }
}

TEST_P(Peers, WhatWasFlushedArrivesAfterTheSenderHasClosed)
{
    b->is_stalled = true;
    send_numbered(ep, 0, 10);
    flush(ep);
    a.reset();
    b->is_stalled = false;
    expect_numbered(*b, 10);
}

TEST_P(Peers, AFailureIsReportedBehindWhatArrived)
{
    uct_ep_h there = a->connect(b->address, KEY), here = b->connect(a->address, KEY);
    b->is_stalled = true;
    send_numbered(there, 0, 10);
    flush(there);
    a->destroy(there);
    b->is_stalled = false;
    b->on_failure = [&](uct_ep_h) { EXPECT_EQ(10U, b->inbox.size()); };
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, wait_for_failure(*b, here));
    expect_numbered(*b, 10);
}

/* The receiver has connected too, or does so too late, and its sends meet the closed end first. */
TEST_P(Peers, AFailureFoundBySendingStillComesBehindWhatArrived)
{
    for (int sent_before : {0, 1}) {
        open();
        uct_ep_h there = a->connect(b->address, KEY), here = b->connect(a->address, KEY);
        a->is_stalled = b->is_stalled = !is_rdma();
        send_numbered(here, 0, sent_before);
        send_numbered(there, 0, 10);
        flush(there);
        a.reset();
        for (int i = 0; i < 3; i++) {
            try_send(here, numbered(0));
        }
        b->is_stalled = false;
        b->on_failure = [&](uct_ep_h) { EXPECT_EQ(10U, b->inbox.size()); };
        EXPECT_EQ(UCS_ERR_CONNECTION_RESET, wait_for_failure(*b, here));
    }
}

TEST_P(Peers, AnUnclaimedEndGoesAwayWithItsConnection)
{
    send_numbered(ep, 0, 1);
    expect_numbered(*b, 1);
    EXPECT_EQ(1U, ucs_list_length(&b->base()->eps));
    a->destroy(ep);
    wait_until([&] { return ucs_list_is_empty(&b->base()->eps); });
    EXPECT_TRUE(b->failures.empty());
}

TEST_P(Peers, AKeyCanBeUsedAgainAtOnce)
{
    b->is_stalled = true;
    for (size_t n = 0; n < 3; n++) {
        uct_ep_h there = a->connect(b->address, KEY);
        send_numbered(there, n, n + 1);
        flush(there);
        a->destroy(there);
    }
    b->is_stalled = false;
    expect_numbered(*b, 3);
}

TEST_P(Peers, AClosedInterfaceIsUnreachable)
{
    open(impatient("CONNECT_TIMEOUT", "200ms"));
    b.reset();
    try_send(ep, numbered(0));
    EXPECT_EQ(UCS_ERR_UNREACHABLE, wait_for_failure(*a, ep));
    EXPECT_NE(nullptr, uct_base_ep(ep)->reason);
}

/* Senders repeat the two calls, with no progress in between, until one of them succeeds. */
TEST_P(Peers, ASendThatCannotConnectCanBeQueued)
{
    open(impatient("CONNECT_TIMEOUT", "200ms"));
    b.reset();
    if (try_send(ep, numbered(0)) != UCS_ERR_NO_RESOURCE) {
        GTEST_SKIP() << "the send did not have to wait";
    }
    uct_pending_req_t request = {};
    request.func = [](uct_pending_req_t *) { return UCS_ERR_NO_RESOURCE; };
    EXPECT_EQ(UCS_OK, uct_ep_pending_add(ep, &request, 0));
    EXPECT_EQ(UCS_ERR_UNREACHABLE, wait_for_failure(*a, ep));
    uct_ep_pending_purge(ep, nullptr, nullptr);
}

TEST_P(Peers, AForkedChildKeepsNoConnectionAlive)
{
    for (bool is_sender : {true, false}) {
        open();
        uct_ep_h there = a->connect(b->address, KEY), here = b->connect(a->address, KEY);
        send_numbered(is_sender ? there : here, 0, 1);
        expect_numbered(is_sender ? *b : *a, 1);
        Child child([](const Channel &) { return pause() == 0; });
        a.reset();
        EXPECT_EQ(UCS_ERR_CONNECTION_RESET, wait_for_failure(*b, here));
    }
}

TEST_P(Peers, AForkedChildKeepsNoInterfaceReachable)
{
    open(impatient("CONNECT_TIMEOUT", "200ms"));
    Child child([](const Channel &) { return pause() == 0; });
    b.reset();
    try_send(ep, numbered(0));
    EXPECT_EQ(UCS_ERR_UNREACHABLE, wait_for_failure(*a, ep));
}

TEST_P(Peers, TheErrorHandlerMayDestroyThisEndpointAndOthers)
{
    uct_ep_h other = a->connect(b->address);
    send_numbered(ep, 0, 1);
    send_numbered(other, 0, 1);
    wait_until([&] { return b->inbox.size() == 2; });
    a->on_failure = [&](uct_ep_h) {
        a->destroy(ep);
        a->destroy(other);
    };
    b.reset();
    wait_until([&] {
        if (a->failures.empty()) {
            try_send(ep, numbered(0));
        }
        return !a->failures.empty();
    });
    progress(100);
    EXPECT_EQ(1U, a->failures.size());
    EXPECT_TRUE(ucs_list_is_empty(&a->base()->eps));
}

RUN_ON(Peers, SHM, TCP, RC_MLX5, RC_VERBS);

TEST_P(Killed, APeersLastMessagesComeBeforeItsFailure)
{
    start(10);
    child->kill();
    a->on_failure = [&](uct_ep_h) { EXPECT_EQ(10U, a->inbox.size()); };
    EXPECT_NE(UCS_OK, wait_for_failure(*a, ep));
    expect_numbered(*a, 10);
}

TEST_P(Killed, APeerFailsAFullConnectionAndWakesTheSleeper)
{
    start(1);
    a->event_fd();
    expect_numbered(*a, 1);
    send_numbered(ep, 0, 1);
    send_until_full(ep, 1);
    child->kill();
    a->sleep_until([&] {
        while (try_send(ep, numbered(0)) == UCS_OK && is_rdma()) {
        }
        return !a->failures.empty();
    });
    EXPECT_EQ(wait_for_failure(*a, ep), uct_ep_flush(ep, 0, nullptr));
}

RUN_ON(Killed, SHM, TCP, RC_MLX5, RC_VERBS);
