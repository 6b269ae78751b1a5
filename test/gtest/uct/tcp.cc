/* What only tcp has: long messages, batching, and a port that anyone may connect to. Every socket
 * here is on loopback, and leads to an interface or a listener that the test has opened. */
#include "harness.h"

extern "C" {
#include <uct/tcp/tcp.h>
}

#include <deque>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

/* These take the place of the C library's, to count what the main thread asks of the kernel. */
static thread_local unsigned sends, polls;

extern "C" {
ssize_t counted_send(int fd, const void *data, size_t size, int flags) __asm__("send");
ssize_t counted_recv(int fd, void *data, size_t size, int flags) __asm__("recv");
int counted_wait(int fd, epoll_event *events, int most, int timeout_ms) __asm__("epoll_wait");

ssize_t counted_send(int fd, const void *data, size_t size, int flags)
{
    sends++;
    return sendto(fd, data, size, flags, nullptr, 0);
}

ssize_t counted_recv(int fd, void *data, size_t size, int flags)
{
    polls++;
    return recvfrom(fd, data, size, flags, nullptr, nullptr);
}

int counted_wait(int fd, epoll_event *events, int most, int timeout_ms)
{
    polls++;
    return epoll_pwait(fd, events, most, timeout_ms, nullptr);
}
}

namespace
{
constexpr uint64_t KEY = 77;

template <typename Value> Bytes bytes_of(const Value &value)
{
    return bytes_at(&value, sizeof(value));
}

Bytes operator+(Bytes first, const Bytes &second)
{
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

Bytes frame(const Bytes &message)
{
    return bytes_of(uct_tcp_frame(ID, message.size())) + message + Bytes(-message.size() % 8);
}

uct_tcp_iface_t *inside(const Node &node)
{
    return reinterpret_cast<uct_tcp_iface_t *>(node.iface);
}

ucs_status_t ep_send(uct_ep_h ep, const Bytes &header, const Bytes &body, uct_completion_t *comp)
{
    return uct_base_iface(ep->iface)->driver->ep_send(ep, ID, header.data(), header.size(),
                                                      body.data(), body.size(), comp);
}

/* A bare socket on loopback. */
struct Socket {
    Socket() = default;
    explicit Socket(int fd) : fd(fd)
    {
    }
    Socket(const Socket &) = delete;
    ~Socket()
    {
        close(fd);
    }
    void connect(uint16_t port)
    {
        address.sin_port = htons(port);
        require(::connect(fd, (sockaddr *)&address, sizeof(address)) == 0, "the port is open");
    }
    uint16_t listen(int backlog)
    {
        socklen_t size = sizeof(address);
        require(bind(fd, (sockaddr *)&address, size) == 0 && ::listen(fd, backlog) == 0 &&
                    getsockname(fd, (sockaddr *)&address, &size) == 0,
                "a port is free");
        return ntohs(address.sin_port);
    }
    void write(const Bytes &data) const
    {
        Channel{fd}.send(data);
    }

    int fd = socket(AF_INET, SOCK_STREAM, 0);
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
};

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

/* Joins the long messages that a node receives. With a step, it places so much at a time. */
struct Assembler {
    Assembler(Node &node, size_t step) : step(step)
    {
        current = this;
        node.handler = [this](uint8_t id, void *data, size_t size) {
            if (data == scratch.data()) {
                placed += size;
            } else {
                EXPECT_EQ(0U, (uintptr_t)data % 8);
            }
            if (id != UCT_AM_ID_BODY) {
                messages.emplace_back();
            }
            messages.back() = std::move(messages.back()) + bytes_at(data, size);
            total += size;
        };
        node.base()->receiver.place_body = [](void *, uct_ep_h, size_t *size) -> void * {
            if (current->step == 0 || ++current->asked % 5 == 0) {
                return nullptr;
            }
            *size = std::min(*size, current->step);
            return current->scratch.data();
        };
    }

    static inline Assembler *current;
    size_t step, asked = 0, placed = 0, total = 0;
    Bytes scratch = blank(MiB);
    std::vector<Bytes> messages;
};

class Tcp : public Pair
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

    void connect_now()
    {
        send_numbered(ep, 0, 1);
        expect_numbered(*b, 1);
    }

    /* Sends 8 bytes with a completion of its own. */
    ucs_status_t post(uct_ep_h on)
    {
        return ep_send(on, payloads.emplace_back(pattern(8, payloads.size())), {},
                       &comps.emplace_back());
    }

    /* Sends until one is held. Returns how many have left before it. */
    size_t start_batching()
    {
        for (size_t count = 0; count < 100000; count++) {
            if (post(ep) == UCS_INPROGRESS) {
                return count;
            }
        }
        give_up("no burst is gathered", {});
    }

    /* Waits for all that post() has sent, in order. */
    void expect_posted()
    {
        wait_until([&] { return b->inbox.size() == comps.size(); });
        for (size_t n = 0; n < comps.size(); n++) {
            EXPECT_BYTES(payloads[n], b->inbox[n].data);
        }
    }

    std::deque<Completion> comps;
    std::deque<Bytes> payloads;
};
} // namespace

TEST_P(Tcp, LongMessagesArriveWholeWithOrWithoutAPlace)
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

TEST_P(Tcp, ABodyMayExceed4GiB)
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

TEST_P(Tcp, OnlyALongBurstIsGathered)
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

TEST_P(Tcp, SendsThatAreSpacedOrAwaitedAreNotGathered)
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

TEST_P(Tcp, ABurstOfAnyLengthLeavesWithNoFurtherCall)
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

TEST_P(Tcp, TheRestOfASendLeavesWithNoFurtherCall)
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
TEST_P(Tcp, SendsBehindAConnectLeaveWithNoFurtherCall)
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

TEST_P(Tcp, TheAsyncThreadRestsOnceEverythingHasLeft)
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

TEST_P(Tcp, ABurstIsBoundedAndKeepsItsOrder)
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

TEST_P(Tcp, NothingIsHeldIfBatchingIsOffOrSomeoneMaySleep)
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

TEST_P(Tcp, ASendWithoutCompletionTakesTheHeldOnesAlong)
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

TEST_P(Tcp, DestroyingAnEndpointSendsWhatIsHeld)
{
    connect_now();
    start_batching();
    a->destroy(ep);
    EXPECT_EQ(1U, comps.back().calls);
    EXPECT_EQ(UCS_OK, comps.back().status);
    expect_posted();
}

TEST_P(Tcp, SendsByCallbacksCompleteAtOnceAndLeaveBeforeProgressReturns)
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

TEST_P(Tcp, AFlushCompletesBehindHeldSends)
{
    connect_now();
    start_batching();
    flush(ep);
    EXPECT_EQ(1U, comps.back().calls);
}

TEST_P(Tcp, ACompletionMayDestroyItsEndpoint)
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

TEST_P(Tcp, AnUnfinishedSendCompletesOnceWithTheFailure)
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

TEST_P(Tcp, AWrongGreetingCostsOnlyItsConnection)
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

TEST_P(Tcp, ManyPeersThatAreAboutToGreetAreAllSpared)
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
