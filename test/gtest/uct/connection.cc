/* Connections: naming them by key, crossing, closing, and peers that go away. */
#include "harness.h"

#include <fcntl.h>
#include <fstream>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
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

/* Plays the producer of a ring to b by hand. The layouts are those of shm.h. */
class Forged : public Pair
{
protected:
    struct Offer {
        uint64_t magic = 0x32306d6873574c, from_id = 1, key = KEY, ring_size = 32768;
        uint64_t to_token = 0, from_token = 1;
        uint64_t record = uint64_t{8 << 8 | ID} << 32 | 1;
        uint64_t segment_size = 65536, seals = F_SEAL_SHRINK;
    };

    /* Returns whether the record was delivered. Otherwise the connection has been ended. */
    bool is_taken(const std::function<void(Offer &)> &spoil)
    {
        Offer offer;
        memcpy(&offer.to_token, &b->address.iface[8], sizeof(offer.to_token));
        spoil(offer);

        int segment = memfd_create("forged", MFD_ALLOW_SEALING);
        require(ftruncate(segment, offer.segment_size) == 0 &&
                    pwrite(segment, &offer.record, 8, 512) == 8 &&
                    fcntl(segment, F_ADD_SEALS, offer.seals) == 0,
                "a segment can be made");

        sockaddr_un name{AF_UNIX, {}};
        socklen_t length = 3 + snprintf(name.sun_path + 1, 64, "laneway-shm-%016lx", b->base()->id);
        alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
        iovec hello{&offer, offsetof(Offer, record)};
        msghdr message{nullptr, 0, &hello, 1, control, sizeof(control), 0};
        cmsghdr *header = new (control) cmsghdr{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(header), &segment, sizeof(segment));

        int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
        require(connect(fd, (sockaddr *)&name, length) == 0 && sendmsg(fd, &message, 0) > 0,
                "the interface listens");
        logged([&] { wait_until([&] { return !b->inbox.empty() || is_readable(fd, 0); }); });
        close(fd);
        close(segment);
        return !std::exchange(b->inbox, {}).empty();
    }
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

using Rings = Pair;

/* What this process has touched of its shared memory, in bytes. */
static size_t shared_bytes()
{
    std::ifstream status("/proc/self/status");
    size_t kib = 0;

    for (std::string word; status >> word && word != "RssShmem:";) {
    }
    status >> kib;
    return kib * KiB;
}

TEST_P(Rings, SmallMessagesKeepToTheStartAndLongOnesGoOnInOrder)
{
    const size_t before = shared_bytes();

    for (size_t size : {8, 3000, 9}) {
        for (size_t round = 0; round < 1000; round++) {
            const size_t count = size < 64 ? 40 : 2;
            for (size_t i = 0; i < count; i++) {
                Bytes data = pattern(size, round + i);
                check(uct_ep_am_short(ep, 0, 0, data.data(), size));
            }
            wait_until([&] { return b->inbox.size() == count; });
            for (size_t i = 0; i < count; i++) {
                ASSERT_EQ("",
                          difference(pattern(size, round + i), slice(b->inbox[i].data, 8, size)));
            }
            b->inbox.clear();
        }
        EXPECT_TRUE(size != 8 || shared_bytes() < before + 768 * KiB);
    }
}

RUN_ON(Rings, SHM);

TEST_P(Forged, ABadHelloSegmentOrRecordCostsOnlyItsConnection)
{
    EXPECT_FALSE(is_taken([](Offer &offer) { offer.magic++; }));
    EXPECT_FALSE(is_taken([](Offer &offer) { offer.to_token++; }));
    EXPECT_FALSE(is_taken([](Offer &offer) { offer.ring_size++; }));
    EXPECT_FALSE(is_taken([](Offer &offer) { offer.ring_size = 1UL << 63; }));
    EXPECT_FALSE(is_taken([](Offer &offer) { offer.segment_size = offer.ring_size; }));
    EXPECT_FALSE(is_taken([](Offer &offer) { offer.seals = 0; }));
    EXPECT_FALSE(is_taken([](Offer &offer) { offer.record |= 1UL << 55; }));
    EXPECT_FALSE(is_taken([](Offer &offer) { offer.record += uint64_t{UCT_AM_ID_MAX} << 32; }));
    EXPECT_TRUE(is_taken([](Offer &) {}));
    send_numbered(ep, 0, 1);
    expect_numbered(*b, 1);
}

TEST_P(Forged, AnotherUserIsRefusedThoughItHasTheToken)
{
    if (geteuid() != 0 || seteuid(1234) != 0) {
        GTEST_SKIP() << "only root can play another user";
    }
    try_send(ep, numbered(0)); /* refuses a listener that is root's */
    wait_until([&] { return !a->failures.empty(); });
    require(seteuid(0) == 0, "root can be had back");
    EXPECT_EQ(1U, count_containing({uct_base_ep(ep)->reason}, "another user"));

    b->is_stalled = true;
    send_numbered(a->connect(b->address), 0, 1);
    b->is_stalled = false;
    require(seteuid(1234) == 0, "the listener can turn into another user");
    wait_until([&] { return a->failures.size() == 2; });
    require(seteuid(0) == 0, "root can be had back");
    EXPECT_TRUE(b->inbox.empty());
}

RUN_ON(Forged, SHM);
