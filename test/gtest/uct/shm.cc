/* What is particular to shm: how much it buffers, its memory and descriptors, wake-ups, tunings. */
#include "harness.h"

#include "../common/memory.h"

extern "C" {
#include "shm_shim.h"

#include <ucs/arch/cpu.h>
#include <ucs/config/global_opts.h>
}

#include <fstream>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace
{
/* What UCX 1.22 takes for a receiver that makes no call: 256 messages of up to this size. */
constexpr size_t UCX_MESSAGES = 256, UCX_MESSAGE_BYTES = 8256;

using Nodes = std::vector<std::unique_ptr<Node>>;
using Rings = Pair;
using WakeUps = Pair;

Nodes make_nodes(size_t count, bool are_stalled)
{
    Nodes nodes;
    while (nodes.size() < count) {
        nodes.push_back(std::make_unique<Node>(SHM));
        nodes.back()->is_stalled = are_stalled;
    }
    return nodes;
}

size_t status_bytes(const std::string &field)
{
    std::ifstream status("/proc/self/status");
    size_t kib = 0;

    for (std::string word; status >> word && word != field;) {
    }
    status >> kib;
    return kib * KiB;
}

/* What this process has touched of its shared memory, once for each mapping, in bytes. */
size_t shared_bytes()
{
    return status_bytes("RssShmem:");
}

/* Sends up to `most` of UCX's largest messages with no progress call, and returns how many left. */
size_t send_at_once(uct_ep_h ep, size_t most)
{
    size_t count = 0;
    while (count < most && try_send(ep, pattern(UCX_MESSAGE_BYTES, count)) == UCS_OK) {
        count++;
    }
    return count;
}

void expect_sent_at_once(Node &node, size_t count)
{
    node.is_stalled = false;
    wait_until([&] { return node.inbox.size() >= count; });
    ASSERT_EQ(count, node.inbox.size());
    for (size_t n = 0; n < count; n++) {
        ASSERT_EQ("", difference(pattern(UCX_MESSAGE_BYTES, n), node.inbox[n].data)) << n;
    }
    node.inbox.clear();
    node.is_stalled = true;
}

Address exchange(const Channel &channel, const Address &own)
{
    channel.send(own.device);
    channel.send(own.iface);
    return {channel.receive(), channel.receive()};
}

/* Lowers a soft limit until the end of the scope. */
class ScopedLimit
{
public:
    ScopedLimit(int resource, rlim_t value) : resource(resource)
    {
        getrlimit(resource, &old);
        const rlimit lower{value, old.rlim_max};
        require(setrlimit(resource, &lower) == 0, "the limit can be lowered");
    }
    ScopedLimit(const ScopedLimit &) = delete;
    ~ScopedLimit()
    {
        setrlimit(resource, &old);
    }

private:
    int resource;
    rlimit old{};
};

/* An emulator accepts the limit and ignores it. */
bool can_limit_address_space()
{
    const rlim_t wanted = status_bytes("VmSize:") + 1024 * MiB;
    ScopedLimit limit(RLIMIT_AS, wanted);
    rlimit found{};

    return getrlimit(RLIMIT_AS, &found) == 0 && found.rlim_cur == wanted;
}

class Tunings : public Pair
{
protected:
    /* Sends messages of many sizes, while every measurement of the distance gives this answer. */
    void expect_every_size_to_arrive(bool is_far)
    {
        test_shm_tuning(a->iface)->far_ns = is_far ? INT64_MIN : INT64_MAX;
        for (size_t n = 0; n < 1200; n++) {
            Bytes data = pattern(n * 1237 % (a->attr.cap.am.max_short - 7), n);
            check(uct_ep_am_short(ep, ID, 0, data.data(), data.size()));
            wait_until([&] { return !b->inbox.empty(); });
            progress(2); /* an empty poll may prefetch */
            EXPECT_BYTES(data, slice(std::exchange(b->inbox, {})[0].data, 8, data.size()));
        }
    }

    static bool kernel_overcommits()
    {
        return std::ifstream("/proc/sys/vm/overcommit_memory").get() != '2';
    }
};

class Faulty : public Pair
{
protected:
    /* Returns whether a spoilt ring's record was delivered. Otherwise its endpoint has failed. */
    bool is_taken(const std::function<void(uct_ep_h)> &spoil)
    {
        uct_ep_h there = a->connect(b->address);
        check(try_send(there, numbered(0)));
        spoil(there);
        logged([&] { wait_until([&] { return !b->inbox.empty() || !a->failures.empty(); }); });
        a->failures.clear();
        return !std::exchange(b->inbox, {}).empty();
    }
};
} // namespace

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

TEST_P(Rings, TheHundredthBusyPeerTakesAsMuchAsOnUcx)
{
    const Nodes peers = make_nodes(100, true);
    auto count_for = [](size_t i) { return i % 99 == 0 ? UCX_MESSAGES : 8; };

    for (size_t i = 0; i < peers.size(); i++) {
        ASSERT_EQ(count_for(i), send_at_once(a->connect(peers[i]->address), count_for(i))) << i;
    }
    for (size_t i = 0; i < peers.size(); i++) {
        expect_sent_at_once(*peers[i], count_for(i));
    }
}

TEST_P(Rings, APeerTakesAsMuchWhereverItHasStopped)
{
    const Nodes peers = make_nodes(5, true);

    for (const auto &peer : peers) {
        uct_ep_h there = a->connect(peer->address);
        for (size_t before : {1, 3, 29, 200}) {
            expect_sent_at_once(*peer, send_at_once(there, before));
            ASSERT_EQ(UCX_MESSAGES, send_at_once(there, UCX_MESSAGES));
            expect_sent_at_once(*peer, UCX_MESSAGES);
        }
    }
}

TEST_P(Rings, ManySendersShareOneLimitAndGetItBack)
{
    open({{"RING_SIZE", "32K"}});
    std::vector<uct_ep_h> eps(16);
    size_t received = 0;
    b->handler = [&](uint8_t, void *, size_t) { received++; };

    /* First the messages are read, then the senders close with them unread, and then again. */
    for (int round = 0; round < 3; round++) {
        size_t sent = received = 0;
        for (uct_ep_h &each : eps) {
            each = round == 1 ? each : a->connect(b->address);
            sent += send_at_once(each, 1000);
        }
        EXPECT_GT(sent, 2 * UCX_MESSAGES);
        EXPECT_LT(sent * UCX_MESSAGE_BYTES, 9 * MiB);
        for (uct_ep_h each : round == 1 ? eps : std::vector<uct_ep_h>{}) {
            a->destroy(each);
        }
        wait_until([&] { return received == sent; });
    }
}

TEST_P(Rings, OverflowThatHasBeenReadIsGivenBack)
{
    open({{"RING_SIZE", "32K"}});
    const Nodes peers = make_nodes(16, true);
    const size_t before = shared_bytes();
    std::vector<uct_ep_h> eps;

    for (const auto &peer : peers) {
        eps.push_back(a->connect(peer->address));
    }
    for (int round = 0; round < 2; round++) {
        for (uct_ep_h each : eps) {
            ASSERT_EQ(UCX_MESSAGES, send_at_once(each, UCX_MESSAGES));
        }
        EXPECT_GT(shared_bytes(), before + 32 * MiB);
        for (const auto &peer : peers) {
            expect_sent_at_once(*peer, UCX_MESSAGES);
        }
        /* 8 MiB may be kept, and each page counts at both ends. */
        wait_until([&] { return shared_bytes() < before + 20 * MiB; });
    }
}

TEST_P(Rings, LockingAllMemoryDoesNotFillThem)
{
    rlimit lockable{};
    if (getrlimit(RLIMIT_MEMLOCK, &lockable) != 0 || lockable.rlim_cur < 8 * MiB) {
        GTEST_SKIP() << "ulimit -l is too small";
    }
    Child child([&](const Channel &) {
        Node from(SHM), to(SHM);
        uct_ep_h there = from.connect(to.address);
        const size_t before = shared_bytes();
        a->is_stalled = b->is_stalled = true;
        mlockall(MCL_FUTURE);
        send_numbered(there, 0, 1);
        expect_numbered(to, 1);
        return shared_bytes() < before + MiB;
    });
    EXPECT_TRUE(child.succeeded());
}

TEST_P(Rings, SlotsComeBackWhicheverEndLeavesFirstOrDies)
{
    constexpr size_t FEWER_THAN = 256;
    {
        ScopedLimit few_slots(RLIMIT_FSIZE, 16 * MiB);
        open();
    }
    Child child([&](const Channel &channel) {
        a->is_stalled = b->is_stalled = true;
        Node node(SHM);
        for (uint64_t key = 0; key < 200; key++) {
            check(try_send(node.connect(b->address, key), numbered(0)));
        }
        exchange(channel, node.address);
        return pause() == 0;
    });
    const Address theirs = exchange(child.channel, b->address);
    wait_until([&] { return b->inbox.size() == 200; });
    for (uint64_t key = 0; key < 200; key++) {
        b->destroy(b->connect(theirs, key));
    }
    b->inbox.clear();
    child.kill();

    for (uint64_t key = 0; key < 4 * FEWER_THAN; key++) {
        uct_ep_h there = a->connect(b->address, key);
        send_numbered(there, 0, 1);
        expect_numbered(*b, 1);
        if (key % 2 == 0) {
            b->destroy(b->connect(a->address, key));
        }
        a->destroy(there);
    }

    size_t opened = 0;
    for (; a->failures.empty(); opened++) {
        uct_ep_h there = a->connect(b->address);
        retry([&] { return try_send(there, numbered(0)); });
    }
    EXPECT_GT(opened, FEWER_THAN - 10);
    EXPECT_EQ(1U, count_containing({uct_base_ep(a->failures[0].first)->reason}, "ulimit -f"));
}

TEST_P(Rings, APeerProcessCostsOneDescriptorForAsLongAsItIsInUse)
{
    Child child([&](const Channel &channel) {
        a->is_stalled = b->is_stalled = true;
        for (const auto &node : make_nodes(4, false)) {
            exchange(channel, node->address);
            for (const Address &peer : {a->address, b->address, a->address}) {
                send_numbered(node->connect(peer), 0, 1);
            }
            channel.receive();
        }
        return pause() == 0;
    });
    const size_t before = open_descriptors();

    for (size_t round = 1; round <= 4; round++) {
        const Address theirs = exchange(child.channel, a->address);
        send_numbered(a->connect(theirs), 0, 1);
        send_numbered(b->connect(theirs), 0, 1);
        wait_until([&] { return a->inbox.size() + b->inbox.size() == 3 * round; });
        EXPECT_EQ(before + 1, open_descriptors());
        child.channel.send({1});
    }
    wait_until([&] { return open_descriptors() == before; });
}

TEST_P(Rings, ManyFitIntoALimitedAddressSpaceAtEitherEnd)
{
    constexpr size_t COUNT = 1500, ROOM = 512 * MiB;

    if (!can_limit_address_space()) {
        GTEST_SKIP() << "ulimit -v has no effect here";
    }
    for (bool is_sender_limited : {false, true}) {
        Child child([&](const Channel &channel) {
            a->is_stalled = b->is_stalled = true;
            ScopedLimit limit(RLIMIT_AS, status_bytes("VmSize:") + ROOM);
            Node node(SHM);
            const Address peer = exchange(channel, node.address);
            channel.receive();
            for (size_t n = 0; n < COUNT && is_sender_limited; n++) {
                check(try_send(node.connect(peer), numbered(0)));
            }
            wait_until([&] { return is_sender_limited || node.inbox.size() == COUNT; });
            return mmap(nullptr, ROOM / 3, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) !=
                   MAP_FAILED;
        });
        Node node(SHM);
        const Address peer = exchange(child.channel, node.address);
        for (size_t n = 0; n < COUNT && !is_sender_limited; n++) {
            check(try_send(node.connect(peer), numbered(0)));
        }
        child.channel.send({1});
        EXPECT_TRUE(child.succeeded()) << is_sender_limited;
    }
}

TEST_P(Rings, TheFirstKeepTheirOverflowInALimitedAddressSpace)
{
    ScopedLimit limit(RLIMIT_AS, status_bytes("VmSize:") + 512 * MiB);

    open();
    ASSERT_EQ(UCX_MESSAGES, send_at_once(ep, UCX_MESSAGES));
    expect_sent_at_once(*b, UCX_MESSAGES);
}

TEST_P(Rings, OneThatTheReceiverMakesSmallerLosesNothing)
{
    if (!can_limit_address_space()) {
        GTEST_SKIP() << "ulimit -v has no effect here";
    }
    for (size_t before : {1, 2, 40, 100}) {
        open();
        test_shm_tuning(a->iface)->widens_home = before == 1;
        ASSERT_EQ(before, send_at_once(ep, before));
        {
            ScopedLimit limit(RLIMIT_AS, status_bytes("VmSize:") + 15 * MiB);
            progress();
        }
        expect_sent_at_once(*b, before);
        for (size_t most : {1000, 3, 1000, 17, 1000}) {
            const size_t count = send_at_once(ep, most);
            EXPECT_GT(count, 2U);
            EXPECT_LT(count * UCX_MESSAGE_BYTES, MiB);
            expect_sent_at_once(*b, count);
        }
    }
}

TEST_P(Rings, AForkedChildLeavesThemAloneUnderALimitOnData)
{
    constexpr size_t COUNT = 32;
    std::vector<uct_ep_h> eps;

    while (eps.size() < COUNT) {
        eps.push_back(a->connect(b->address));
        check(try_send(eps.back(), numbered(0)));
    }
    wait_until([&] { return b->inbox.size() == COUNT; });
    {
        ScopedLimit limit(RLIMIT_DATA, status_bytes("VmData:") + 32 * MiB);
        Child child([&](const Channel &) {
            a.reset();
            b.reset();
            return true;
        });
        EXPECT_TRUE(child.succeeded());
    }
    progress(100);
    for (uct_ep_h each : eps) {
        ASSERT_EQ(UCS_OK, try_send(each, numbered(0)));
    }
    wait_until([&] { return b->inbox.size() == 2 * COUNT; });
}

TEST_P(Rings, QueueingAnAnswerToAPeerThatHasGoneRepeatsNoMessage)
{
    uct_pending_req_t answer{[](uct_pending_req_t *) { return UCS_OK; }, {}};
    auto gone = std::make_unique<Node>(SHM);
    uct_ep_h back = b->connect(gone->address, 1);
    bool has_answered = false;

    send_numbered(gone->connect(b->address, 1), 0, 3);
    b->on_message = [&](const Message &) {
        if (!std::exchange(has_answered, true)) {
            gone.reset();
            uct_ep_pending_add(back, &answer, 0);
        }
    };
    gone->is_stalled = true;
    wait_until([&] { return !b->failures.empty(); });
    uct_ep_pending_purge(back, nullptr, nullptr);
    b->on_message = nullptr;
    EXPECT_EQ(3U, b->inbox.size());
}

TEST_P(Rings, AKeyThatThePeerUsesAgainIsANewConnection)
{
    uct_ep_h old = a->connect(b->address, 1);

    send_numbered(old, 0, 1);
    expect_numbered(*b, 1);
    b->destroy(b->connect(a->address, 1));

    uct_ep_h again = b->connect(a->address, 1);
    check(try_send(again, numbered(0)));
    wait_until([&] { return !a->failures.empty() && !a->inbox.empty(); });
    ASSERT_NE(old, a->inbox[0].source);
    send_numbered(again, 1, 2);
    expect_numbered(*a, 2);
}

RUN_ON(Rings, SHM);

TEST_P(WakeUps, ManyThatStayUnreadHoldUpNoOther)
{
    const Nodes sleepers = make_nodes(20, true);
    const int least = 1;

    setsockopt(test_shm_socket(a->iface), SOL_SOCKET, SO_SNDBUF, &least, sizeof(least));
    for (const auto &sleeper : sleepers) {
        sleeper->arm(UCT_EVENT_RECV);
        check(try_send(a->connect(sleeper->address), numbered(0)));
        EXPECT_TRUE(is_readable(sleeper->event_fd(), 0));
    }
}

TEST_P(WakeUps, OneThatTheKernelRefusesIsSentWithNoFurtherCall)
{
    Child child([&](const Channel &channel) {
        a->is_stalled = b->is_stalled = true;
        Node node(SHM);
        uct_ep_h there = node.connect(b->address);
        send_numbered(there, 0, 1);
        channel.receive();
        filter_system_call(SYS_sendto, SECCOMP_RET_ERRNO | ENOBUFS);
        check(try_send(there, numbered(1)));
        return pause() == 0;
    });
    wait_until([&] { return b->inbox.size() == 1; });
    b->arm(UCT_EVENT_RECV);
    child.channel.send({1});
    EXPECT_TRUE(is_readable(b->event_fd(), deadline_s()));
    expect_numbered(*b, 2);
}

TEST_P(WakeUps, ASenderThatDiesWhileItSendsOneHoldsUpNoOther)
{
    send_numbered(ep, 0, 1);
    expect_numbered(*b, 1);
    b->arm(UCT_EVENT_RECV);
    Child child([&](const Channel &) {
        Node node(SHM);
        prctl(PR_SET_DUMPABLE, 0);
        filter_system_call(SYS_sendto, SECCOMP_RET_KILL_PROCESS);
        return try_send(node.connect(b->address), numbered(0)) == UCS_OK;
    });
    EXPECT_FALSE(child.succeeded());
    check(try_send(ep, numbered(0)));
    EXPECT_TRUE(is_readable(b->event_fd(), 0));
}

/* A peer may have sent without a fence, just as the interface began to sleep for the first time. */
TEST_P(WakeUps, WithoutMembarrierTheFirstSleepIsShort)
{
    Child child([&](const Channel &) {
        a->is_stalled = b->is_stalled = true;
        Node from(SHM), to(SHM);
        send_numbered(from.connect(to.address), 0, 1);
        expect_numbered(to, 1);
        filter_system_call(SYS_membarrier, SECCOMP_RET_ERRNO | EINVAL);
        return is_readable(to.event_fd(), deadline_s() / 2);
    });
    EXPECT_TRUE(child.succeeded());
}

RUN_ON(WakeUps, SHM);

/* The CPU's make picks the tuning, and a measurement says whether the peer is far: try them all. */
TEST_P(Tunings, EachCarriesEverySizeNearAndFar)
{
    const int chosen = ucs_global_opts.cpu_tuning;

    for (int tuning : {UCS_CPU_TUNING_GENERIC, UCS_CPU_TUNING_ZEN3, UCS_CPU_TUNING_ZEN4}) {
        ucs_global_opts.cpu_tuning = tuning;
        open();
        for (bool is_far : {false, true, false}) {
            SCOPED_TRACE("tuning " + std::to_string(tuning) + (is_far ? ", far" : ", near"));
            expect_every_size_to_arrive(is_far);

            const test_shm_shape_t shape = test_shm_shape(ep);
            const bool has_groups = tuning != UCS_CPU_TUNING_GENERIC;
            const bool is_wide = has_groups && kernel_overcommits();
            EXPECT_EQ(has_groups && is_far, shape.is_far);
            EXPECT_EQ(is_wide && !is_far, shape.gap_lines > 0);
            EXPECT_EQ(is_wide ? 2 * MiB : 256 * KiB, shape.home_bytes);
        }
    }
    ucs_global_opts.cpu_tuning = chosen;
}

TEST_P(Tunings, EachWorksWithoutTheOthers)
{
    using Tuning = uct_shm_tuning_t;

    for (bool Tuning::*flag : {&Tuning::measures_distance, &Tuning::widens_home,
                               &Tuning::copies_by_vectors, &Tuning::prefetches_when_idle}) {
        open();
        Tuning &tuning = *test_shm_tuning(a->iface) = {};
        tuning.*flag = true;
        expect_every_size_to_arrive(true);

        const test_shm_shape_t shape = test_shm_shape(ep);
        EXPECT_EQ(tuning.measures_distance, shape.is_far);
        EXPECT_EQ(0U, shape.gap_lines);
        EXPECT_EQ(tuning.widens_home && kernel_overcommits() ? 2 * MiB : 256 * KiB,
                  shape.home_bytes);
    }
}

RUN_ON(Tunings, SHM);

TEST_P(Faulty, ABadHelloOrRecordCostsOnlyItsConnection)
{
    EXPECT_FALSE(is_taken([](uct_ep_h there) { ++*test_shm_ring_size(there); }));
    EXPECT_FALSE(is_taken([](uct_ep_h there) { *test_shm_ring_size(there) = 1U << 31; }));
    EXPECT_FALSE(is_taken([](uct_ep_h there) { *test_shm_first_record(there) |= 1UL << 55; }));
    EXPECT_FALSE(is_taken(
        [](uct_ep_h there) { *test_shm_first_record(there) += uint64_t{UCT_AM_ID_MAX} << 32; }));
    EXPECT_TRUE(is_taken([](uct_ep_h) {}));
    send_numbered(ep, 0, 1);
    expect_numbered(*b, 1);
}

TEST_P(Faulty, AListOfOffersThatIsACircleEnds)
{
    EXPECT_TRUE(is_taken(test_shm_link_offer_to_itself));
    send_numbered(ep, 0, 1);
    wait_until([&] { return !b->inbox.empty(); });
    EXPECT_BYTES(numbered(0), b->inbox.back().data);
}

TEST_P(Faulty, AWrongTokenIsRefused)
{
    Address wrong = b->address;
    wrong.iface[8]++;
    try_send(a->connect(wrong), numbered(0));
    wait_until([&] { return !a->failures.empty(); });
    EXPECT_EQ(UCS_ERR_UNREACHABLE, a->failures[0].second);
    EXPECT_TRUE(ucs_list_is_empty(&b->base()->eps));
}

TEST_P(Faulty, AnotherUserIsRefusedThoughItHasTheToken)
{
    if (geteuid() != 0 || seteuid(1234) != 0 || seteuid(0) != 0) {
        GTEST_SKIP() << "only root can play another user";
    }
    Child child([&](const Channel &) {
        a->is_stalled = b->is_stalled = true;
        Node node(SHM);
        uct_ep_h there = node.connect(b->address);
        require(setuid(1234) == 0, "root can become another user");
        try_send(there, numbered(0));
        wait_until([&] { return !node.failures.empty(); });
        return count_containing({uct_base_ep(there)->reason}, "another user") == 1;
    });
    EXPECT_TRUE(child.succeeded());
    progress(100);
    EXPECT_TRUE(b->inbox.empty());
}

RUN_ON(Faulty, SHM);
