/*
 * tcp connections: connecting, crossing, closing, polling, and a port that anyone may connect to.
 * Every socket here is on loopback, and leads to an interface or a listener that the test has
 * opened.
 */
#include "tcp.h"

#include <sys/resource.h>

namespace
{
constexpr uint64_t KEY = 77;

/* Leaves the process no free descriptor until the end of the scope. */
struct NoDescriptors {
    NoDescriptors()
    {
        getrlimit(RLIMIT_NOFILE, &old);
        rlimit none{(rlim_t)Socket().fd, old.rlim_max};
        require(setrlimit(RLIMIT_NOFILE, &none) == 0, "the limit can be lowered");
    }
    ~NoDescriptors()
    {
        setrlimit(RLIMIT_NOFILE, &old);
    }
    rlimit old{};
};

class Tcp : public TcpPair
{
protected:
    uct_tcp_hello_t hello(uint64_t key = KEY) const
    {
        return {UCT_TCP_MAGIC, UCT_TCP_VERSION, 0, b->base()->id, 1, key};
    }

    void expect_dropped(const Bytes &input)
    {
        Socket socket;
        socket.connect(inside(*b)->port);
        socket.write(input);
        wait_until([&] { return is_readable(socket.fd, 0); });
        char byte;
        EXPECT_LE(read(socket.fd, &byte, 1), 0);
        EXPECT_TRUE(b->inbox.empty());
        send_numbered(ep, 0, 1);
        expect_numbered(*b, 1);
    }
};
} // namespace

/* Input for a closed socket would make the kernel throw its output away. */
TEST_P(Tcp, ClosingLosesNothingThoughThePeerKeepsSending)
{
    uct_ep_h there = a->connect(b->address, KEY), here = b->connect(a->address, KEY);
    send_numbered(there, 0, 1);
    wait_until([&] { return !b->inbox.empty(); });
    size_t count = send_until_full(there, 1);
    send_numbered(here, 0, 1);
    a->destroy(there);
    b->on_message = [&](const Message &) { try_send(here, {1}); };
    wait_until([&] { return !b->failures.empty(); });
    expect_numbered(*b, count);
    wait_until([&] { return ucs_list_is_empty(&inside(*a)->sockets); });
}

TEST_P(Tcp, ClosingAnInterfaceWithSendsGivenUpDoesNotWaitLongForThePeer)
{
    size_t count = send_until_full(ep, 0);
    double start = now_s();
    a.reset();
    EXPECT_LT(now_s() - start, deadline_s() / 2);

    /* The last was never flushed, and the kernel had only a part of it. */
    wait_until([&] { return !b->inbox.empty() && ucs_list_is_empty(&b->base()->eps); });
    EXPECT_GE(b->inbox.size(), count - 1);
    expect_numbered(*b, b->inbox.size());
}

TEST_P(Tcp, RepliesAndCrossedConnectsEndUpOnOneSocket)
{
    size_t before = open_descriptors();
    for (uint64_t crossing : {0, 1}) {
        uct_ep_h there = a->connect(b->address, crossing), here = b->connect(a->address, crossing);
        send_numbered(there, 0, 1);
        wait_until([&] { return crossing || !b->inbox.empty(); });
        send_numbered(here, 0, 1);
        wait_until([&] {
            return !a->inbox.empty() && !b->inbox.empty() && open_descriptors() == before + 2;
        });
        send_numbered(there, 1, 2);
        send_numbered(here, 1, 2);
        expect_numbered(*a, 2);
        expect_numbered(*b, 2);
        before += 2;
    }
}

/* The peer's end sent and closed before it accepted ours, so a new end there answers on that. */
TEST_P(Tcp, AnAnswerFromALaterEndLosesNothingOfACrossing)
{
    Socket listener, theirs;
    const uct_tcp_iface_address_t peer{1, listener.listen(1), 0};
    send_numbered(b->connect({b->address.device, bytes_of(peer)}, KEY), 0, 1);
    theirs.connect(inside(*b)->port);
    theirs.write(bytes_of(hello()) + frame(numbered(0)));
    wait_until([&] { return !b->inbox.empty(); });

    const Socket ours{accept(listener.fd, nullptr, nullptr)};
    ours.write(frame(numbered(7)));
    progress(100000);
    theirs.write(frame(numbered(1)));
    shutdown(theirs.fd, SHUT_WR);
    wait_until([&] { return !b->failures.empty(); });
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, b->failures[0].second);
    expect_numbered(*b, 2);
}

TEST_P(Tcp, ASendThatTheAsyncThreadFinishesDuringACrossingCompletes)
{
    open({{"SNDBUF", "64k"}});
    Socket listener, theirs;
    const uct_tcp_iface_address_t peer{UINT64_MAX, listener.listen(1), 0};
    const Bytes body = pattern(16 * MiB, 1);
    uct_ep_h crossing = b->connect({b->address.device, bytes_of(peer)}, KEY);
    send_numbered(crossing, 0, 1);
    ASSERT_EQ(UCS_INPROGRESS,
              retry([&] { return ep_send(crossing, {}, body, &comps.emplace_back()); }));
    const Socket ours{accept(listener.fd, nullptr, nullptr)};

    /* Our socket turns idle and theirs busy, so the next progress call reads theirs first. */
    progress(20000);
    uct_tcp_hello_t first = hello();
    first.from_id = peer.id;
    theirs.connect(inside(*b)->port);
    theirs.write(bytes_of(first) + frame(numbered(0)));
    wait_until([&] { return !b->inbox.empty(); });

    b->is_stalled = true;
    Bytes sink(MiB);
    wait_until([&] {
        recv(ours.fd, sink.data(), sink.size(), MSG_DONTWAIT);
        pthread_mutex_lock(&inside(*b)->tx_lock);
        const uint64_t written = reinterpret_cast<uct_tcp_ep_t *>(crossing)->written;
        pthread_mutex_unlock(&inside(*b)->tx_lock);
        return written >= sizeof(first) + frame(numbered(0)).size() + 2 * sizeof(uct_tcp_frame_t) +
                              body.size();
    });
    theirs.write(bytes_of(uct_tcp_frame(UCT_TCP_FRAME_MOVED, 0)));
    b->is_stalled = false;
    wait_until([&] { return comps.back().calls == 1; });
}

TEST_P(Tcp, ConnectionsThatWaitForAKeyKeepTheirTurn)
{
    Socket sockets[3];
    for (size_t n = 0; n < 3; n++) {
        if (n == 2) { /* the key comes free in the call that accepts the third */
            shutdown(sockets[0].fd, SHUT_WR);
            shutdown(sockets[1].fd, SHUT_WR);
        }
        sockets[n].connect(inside(*b)->port);
        sockets[n].write(bytes_of(hello()) + frame(numbered(n)));
        ucs_watch_raise(&inside(*b)->watch);
        progress(100000);
    }
    expect_numbered(*b, 3);
}

TEST_P(Tcp, AnIdleInterfaceKeepsOutOfTheKernel)
{
    polls = 0;
    progress(100000);
    EXPECT_EQ(0U, polls);

    connect_now();
    EXPECT_GT(polls, 0U);
    progress(100000);
    polls = 0;
    progress(100000);
    EXPECT_LT(polls, 100U);
}

TEST_P(Tcp, AnIdleConnectionIsHeardWithoutTheAsyncThread)
{
    connect_now();
    progress(100000);
    check(ucs_watch_enable(&inside(*b)->watch, false));
    connect_now();
}

TEST_P(Tcp, AProgramThatSeldomProgressesHearsNewPeersSoon)
{
    connect_now();
    progress(2);
    send_numbered(a->connect(b->address), 0, 1);
    for (int i = 0; i < 4; i++) {
        usleep(20000);
        progress();
    }
    EXPECT_EQ(1U, b->inbox.size());
}

TEST_P(Tcp, AWrongHelloCostsOnlyItsConnection)
{
    Socket silent;
    silent.connect(inside(*b)->port);
    expect_dropped(pattern(1000, 1));

    uct_tcp_hello_t wrong[] = {hello(), hello(), hello()};
    wrong[0].magic++;
    wrong[1].version++;
    wrong[2].to_id++;
    for (const auto &each : wrong) {
        expect_dropped(bytes_of(each) + frame(numbered(0)));
    }
}

TEST_P(Tcp, ABadFrameCostsOnlyItsConnection)
{
    for (uct_tcp_frame_t bad :
         {uct_tcp_frame(ID, UCT_TCP_MAX_MESSAGE + 1), uct_tcp_frame(ID, UINT64_MAX),
          uct_tcp_frame(UCT_TCP_FRAME_BODY, UCT_TCP_MAX_BODY + 1),
          uct_tcp_frame(UCT_TCP_FRAME_MOVED, 0), uct_tcp_frame(UCT_TCP_FRAME_INVITE, 1),
          uct_tcp_frame(200, 0)}) {
        expect_dropped(bytes_of(hello()) + bytes_of(bad) + frame(numbered(0)));
    }
}

TEST_P(Tcp, FramesMayBeCutAnywhereOnSocketsThatTakeTurns)
{
    const Bytes expected[] = {pattern(13, 1), pattern(8, 2) + pattern(21, 3), {}, pattern(40, 4)};
    const Bytes frames = frame(expected[0]) + frame(pattern(8, 2)) +
                         bytes_of(uct_tcp_frame(UCT_TCP_FRAME_BODY, 21)) + pattern(21, 3) +
                         frame(expected[2]) + frame(expected[3]);

    for (size_t piece : {1, 3, 7, 29, 1000}) {
        Socket sockets[2];
        Bytes streams[2];
        for (int i : {0, 1}) {
            sockets[i].connect(inside(*b)->port);
            streams[i] = bytes_of(hello(2 * piece + i)) + frames;
        }
        for (size_t at = 0; at < streams[0].size(); at += piece) {
            for (int i : {0, 1}) {
                sockets[i].write(slice(streams[i], at, std::min(piece, streams[i].size() - at)));
                progress(50);
            }
        }
        wait_until([&] {
            return std::count_if(b->inbox.begin(), b->inbox.end(),
                                 [](const Message &got) { return got.id == ID; }) == 8;
        });

        std::map<uct_ep_h, std::vector<Bytes>> received;
        for (const Message &got : b->inbox) {
            std::vector<Bytes> &messages = received[got.source];
            messages.resize(messages.size() + (got.id == ID));
            messages.back() = messages.back() + got.data;
        }
        for (const auto &[source, messages] : received) {
            EXPECT_EQ(std::vector<Bytes>(expected, expected + 4), messages);
        }
        b->inbox.clear();
    }
}

/* A listener whose backlog is full ignores a connect, as a dead host does. */
TEST_P(Tcp, AConnectThatIsRefusedOrIgnoredFailsAndSaysWhy)
{
    for (const char *cause : {"refused", "timed out"}) {
        open({{"CONNECT_TIMEOUT", "100ms"}});
        Socket listener, filler;
        uint16_t port = listener.listen(0);
        if (cause[0] == 'r') {
            port = inside(*b)->port;
            b.reset();
        } else {
            filler.connect(port);
            require(is_readable(listener.fd, deadline_s()), "the backlog is full");
        }

        uct_ep_h lost =
            a->connect({a->address.device, bytes_of(uct_tcp_iface_address_t{1, port, 0})});
        ASSERT_EQ(UCS_INPROGRESS, post(lost));
        a->sleep_until([&] { return !a->failures.empty(); });
        EXPECT_EQ(UCS_ERR_UNREACHABLE, a->failures[0].second);
        EXPECT_EQ(UCS_ERR_UNREACHABLE, comps.back().status);
        Lines reason{uct_base_ep(lost)->reason};
        EXPECT_EQ(1U, count_containing(reason, "127.0.0.1 port " + std::to_string(port)));
        EXPECT_EQ(1U, count_containing(reason, cause)) << reason[0];
    }
}

TEST_P(Tcp, ConnectingNeedsAListenerButNotItsProgress)
{
    auto connect = [&](uct_ep_h on) {
        ucs_status_t status;
        wait_until([&] {
            return (status = a->base()->driver->ep_connect(uct_base_ep(on))) != UCS_ERR_NO_RESOURCE;
        });
        return status;
    };
    uct_ep_h late = a->connect(b->address);

    b->is_stalled = true;
    EXPECT_EQ(UCS_OK, connect(ep));
    b->is_stalled = false;
    connect_now();
    b.reset();
    EXPECT_EQ(UCS_ERR_UNREACHABLE, connect(late));
}

TEST_P(Tcp, TheConnectTimeoutSparesAPeerThatIsSlowToRead)
{
    open({{"CONNECT_TIMEOUT", "10ms"}, {"SNDBUF", "32k"}, {"RCVBUF", "32k"}});
    size_t count = send_until_full(ep, 0);
    EXPECT_LT(count, 200U);
    usleep(700000);
    expect_numbered(*b, count);
}

/* Its host would ignore the connects beyond the backlog, and they would time out. */
TEST_P(Tcp, ABusyPeerIsReachedByMoreConnectsThanItsBacklogHolds)
{
    constexpr size_t COUNT = 60;
    ASSERT_EQ(0, listen(inside(*b)->listener.fd, 20));
    b->is_stalled = true;
    for (size_t n = 0; n < COUNT; n++) {
        uct_ep_h each = a->connect(b->address);
        send_numbered(each, n, n + 1);
        flush(each);
    }
    EXPECT_TRUE(a->failures.empty());
    b->is_stalled = false;
    b->sleep_until([&] { return b->inbox.size() == COUNT; });
}

TEST_P(Tcp, ManyPeersThatAreAboutToSendAHelloAreAllSpared)
{
    Socket sockets[3 * UCS_LISTENER_MAX_PENDING];
    const size_t count = std::size(sockets);
    const double start = now_s();

    for (size_t n = 0; n < count; n++) {
        sockets[n].connect(inside(*b)->port);
        sockets[n].write(slice(bytes_of(hello(n)), 0, 1));
    }
    wait_until([&] { return inside(*b)->listener.is_paused; });
    progress(1000);
    if (now_s() > start + 1) {
        GTEST_SKIP() << "this machine is so slow that a real peer would have connected anew";
    }
    for (size_t n = 0; n < count; n++) {
        const Bytes whole = bytes_of(hello(n)) + frame(numbered(0));
        sockets[n].write(slice(whole, 1, whole.size() - 1));
    }
    wait_until([&] { return b->inbox.size() == count; });
}

TEST_P(Tcp, AnInterfaceTakesTwoDescriptors)
{
    const size_t before = open_descriptors();
    const Node third(TCP);
    EXPECT_EQ(before + 2, open_descriptors());
}

TEST_P(Tcp, WithoutDescriptorsAcceptingWaitsQuietly)
{
    send_numbered(ep, 0, 1);
    uct_ep_h unlucky = a->connect(b->address);
    unsigned wakes = 0;
    Lines log = logged([&] {
        NoDescriptors shortage;
        EXPECT_LT(try_send(unlucky, numbered(0)), UCS_ERR_NO_RESOURCE);
        for (double end = now_s() + 0.25; now_s() < end; wakes++) {
            b->sleep_until([woken = false]() mutable { return std::exchange(woken, true); });
        }
    });
    EXPECT_LT(wakes, 10U);
    EXPECT_EQ(1U, log.size());
    EXPECT_EQ(1U, count_containing(log, "ulimit -n")) << joined(log);
    EXPECT_EQ(1U, count_containing({uct_base_ep(unlucky)->reason}, "ulimit -n"));
    b->sleep_until([&] { return !b->inbox.empty(); });
    expect_numbered(*b, 1);
}

TEST_P(Tcp, ThePortComesFromTheRange)
{
    const std::string port = std::to_string(Socket().listen(0));
    Node first(TCP, {{"PORT_RANGE", port}});
    EXPECT_EQ(port, std::to_string(inside(first)->port));

    uct_iface_h iface;
    ucs_status_t status = UCS_OK;
    Lines log = logged([&] { status = a->open_iface({}, {{"PORT_RANGE", port}}, &iface); });
    EXPECT_EQ(UCS_ERR_BUSY, status);
    EXPECT_EQ(1U, count_containing(log, "UCX_TCP_PORT_RANGE")) << joined(log);
    EXPECT_GT(inside(Node(TCP, {{"PORT_RANGE", port + "-65535"}}))->port, inside(first)->port);
}

/* The addresses are made up, and nothing connects to them. */
TEST_P(Tcp, ReachFollowsFromTheTwoAddresses)
{
    using Device = uct_tcp_device_address_t;
    const Device lo{1, {127, 0, 0, 1}, 4, 8, 1, 0}, eth{1, {192, 0, 2, 1}, 4, 25, 0, 0};
    const std::tuple<Device, Device, uct_reach_t> cases[] = {
        {lo, lo, UCT_REACH_DIRECT},
        {lo, {2, {127, 0, 0, 1}, 4, 8, 1, 0}, UCT_REACH_NONE},
        {lo, eth, UCT_REACH_NONE},
        {eth, eth, UCT_REACH_DIRECT},
        {eth, {2, {192, 0, 2, 1}, 4, 25, 0, 0}, UCT_REACH_NONE},
        {eth, {2, {192, 0, 2, 127}, 4, 25, 0, 0}, UCT_REACH_DIRECT},
        {eth, {2, {192, 0, 2, 128}, 4, 24, 0, 0}, UCT_REACH_ROUTED},
        {eth, {2, {0x20, 0x01, 0x0d, 0xb8}, 6, 64, 0, 0}, UCT_REACH_NONE},
        {eth, {2, {192, 0, 2, 2}, 4, 255, 0, 0}, UCT_REACH_NONE}};

    auto reach = [&](const Device &from, const Device &to) {
        inside(*a)->device.address = from;
        return a->base()->driver->iface_reach(a->base(), &to, b->address.iface.data());
    };
    for (const auto &[one, other, expected] : cases) {
        EXPECT_EQ(expected, reach(one, other));
        EXPECT_EQ(expected, reach(other, one));
    }
}

RUN_ON(Tcp, TCP);
