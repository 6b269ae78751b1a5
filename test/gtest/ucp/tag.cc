/* Tagged messages: their payloads under every protocol, and the order in which they match. */
#include "harness.h"

#include <algorithm>
#include <list>
#include <random>
#include <sys/mman.h>
#include <unistd.h>

class TagData : public Pair
{
protected:
    /* The buffer is longer than the message, and what lies beyond must stay untouched. */
    void exchange(size_t size, bool expected, bool sync = false)
    {
        constexpr size_t SPARE = 9;
        Bytes sent = pattern(size, size), got = blank(size + SPARE);
        Op send, recv;
        if (expected) {
            recv.recv(*b, got, TAG + size);
        }
        sync ? send.send_sync(ep, sent, TAG + size) : send.send(ep, sent, TAG + size);
        if (!expected) {
            probe(*b, TAG + size);
            recv.recv(*b, got, TAG + size);
        }
        send.finish();
        std::fill(sent.begin(), sent.end(), 0); /* the buffer is the sender's again */
        recv.finish();
        ASSERT_EQ(size, recv.info.length);
        ASSERT_EQ(TAG + size, recv.info.sender_tag);
        same(blank(SPARE), slice(got, size, SPARE));
        got.resize(size);
        same(pattern(size, size), got);
    }

    void exchange_many_sizes(bool expected)
    {
        for (size_t size : many_sizes(scaled(is_plain() ? 16 * MiB : MiB))) {
            SCOPED_TRACE(size);
            exchange(size, expected);
        }
    }
};
RUN_OVER(TagData, every_message_protocol());

TEST_P(TagData, ExpectedMessagesArriveWhole)
{
    exchange_many_sizes(true);
}

TEST_P(TagData, UnexpectedMessagesArriveWhole)
{
    exchange_many_sizes(false);
}

TEST_P(TagData, TruncationFailsOnlyTheReceive)
{
    allow_rivals_of({EAGER}); /* for the long synchronous sends */
    for (size_t size : few_sizes()) {
        for (int variant = 0; variant < 8 && size > 0; variant++) {
            bool expected = variant & 1, sync = variant & 2;
            size_t room = variant & 4 ? size - 1 : 0;
            SCOPED_TRACE(testing::Message() << size << " bytes, variant " << variant);
            Bytes sent = pattern(size, 1), got = blank(size);
            Op send, recv;
            recv.attr(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
            if (expected) {
                recv.recv(*b, {got.data(), room, 0}, 0, ANY);
            }
            sync ? send.send_sync(ep, sent) : send.send(ep, sent);
            if (!expected) {
                probe(*b);
                recv.recv(*b, {got.data(), room, 0}, 0, ANY);
            }
            EXPECT_EQ(TAG, recv.finish(UCS_ERR_MESSAGE_TRUNCATED).info.sender_tag);
            send.finish();
            same(blank(size - room), slice(got, room, size - room));
        }
        transfer(ep, *b, size);
    }
}

TEST_P(TagData, OrderHoldsAcrossSizesAndModesInBothDirections)
{
    allow_rivals_of({EAGER}); /* for the long synchronous sends */
    std::vector<size_t> sizes = few_sizes();
    std::pair<ucp_ep_h, Node *> directions[] = {{ep, b}, {b->connect(*a), a}};
    std::deque<Bytes> sent, got;
    std::deque<Op> ops;
    for (size_t i = 0; i < 6 * sizes.size(); i++) {
        Bytes &bytes = sent.emplace_back(pattern(sizes[i * 3 % sizes.size()], i));
        Op &send = ops.emplace_back();
        i % 3 ? send.send(directions[i % 2].first, bytes, i % 2)
              : send.send_sync(directions[i % 2].first, bytes, i % 2);
    }
    for (size_t i = 0; i < sent.size(); i++) {
        ops.emplace_back().recv(*directions[i % 2].second, got.emplace_back(blank(sent[i].size())),
                                i % 2);
        progress();
    }
    finish_all(ops);
    for (size_t i = 0; i < sent.size(); i++) {
        same(sent[i], got[i]);
    }
}

/* No setting makes a synchronous send eager beyond one message of the lane. */
using SyncData = TagData;
RUN_OVER(SyncData, every_transport() + forced_rendezvous() + foreign_transports());

TEST_P(SyncData, SyncSendEndsOnlyOnceMatched)
{
    for (size_t size : few_sizes()) {
        SCOPED_TRACE(size);
        exchange(size, true, true);

        Bytes sent = pattern(size, 1), got = blank(size);
        Op send;
        send.send_sync(ep, sent);
        ucp_tag_message_h message = probe(*b, TAG, true);
        settle();
        EXPECT_FALSE(send.done()) << "a probe is not a receive";
        Op().recv_probed(*b, got, message).finish();
        send.finish();
        same(sent, got);
    }
}

class Tag : public TagData
{
};
RUN_OVER(Tag, every_transport() + foreign(only({"shm", "tcp"}), {BOTH}));

TEST_P(Tag, EverySmallSizeArrives)
{
    for (size_t size = 0; size < 8500; size += over_rdma() && size > 600 ? 61 : 1) {
        exchange(size, true);
        exchange(size, false, size % 2);
    }
}

TEST_P(Tag, SizesJustBelowAFullFragmentArrive)
{
    for (size_t fragment = 16 * KiB; fragment <= scaled(128 * KiB); fragment *= 2) {
        for (size_t size = fragment - 130; size < fragment; size++) {
            exchange(size, size % 2);
        }
    }
}

TEST_P(Tag, EachOfTheSixtyFourBitsTellsTagsApart)
{
    std::deque<Bytes> sent;
    std::deque<Op> sends;
    for (int bit = 0; bit < 64; bit++) {
        sends.emplace_back().send(ep, sent.emplace_back(pattern(8, bit)), UCS_BIT(bit));
    }
    for (int bit = 63; bit >= 0; bit--) {
        Bytes got = blank(8);
        /* The receive's own tag has bits outside its mask, which must not count. */
        EXPECT_EQ(UCS_BIT(bit), Op().recv(*b, got, EXACT, UCS_BIT(bit)).finish().info.sender_tag);
        same(sent[bit], got);
    }
    finish_all(sends);
}

TEST_P(Tag, OldestReceiveWinsAcrossMasks)
{
    const ucp_tag_t masks[] = {ANY, EXACT, 0xff00, EXACT, ANY, ~ucp_tag_t{1}, EXACT};
    std::deque<Bytes> got;
    std::deque<Op> recvs;
    for (ucp_tag_t mask : masks) {
        recvs.emplace_back().recv(*b, got.emplace_back(blank(8)), TAG, mask);
    }
    for (size_t i = 0; i < got.size(); i++) {
        Op().send(ep, pattern(8, i)).finish();
        recvs[i].finish();
        same(pattern(8, i), got[i]);
    }
}

TEST_P(Tag, ProbeReportsTheWholeLengthAndLeavesTheMessage)
{
    for (size_t size : few_sizes()) {
        Bytes sent = pattern(size, 1), got = blank(size);
        ucp_tag_recv_info_t info = {};
        EXPECT_FALSE(ucp_tag_probe_nb(b->worker, 0, ANY, 0, &info));
        Op send;
        send.send(ep, sent);
        probe(*b);
        EXPECT_FALSE(ucp_tag_probe_nb(b->worker, TAG + 1, EXACT, 1, &info));
        EXPECT_TRUE(ucp_tag_probe_nb(b->worker, 0, ANY, 0, &info));
        EXPECT_EQ(size, info.length);
        EXPECT_EQ(TAG, info.sender_tag);
        Op().recv(*b, got).finish();
        send.finish();
        same(sent, got);
    }
}

TEST_P(Tag, RemovedMessagesAreFetchedInAnyOrder)
{
    std::deque<Bytes> sent;
    std::deque<Op> sends;
    std::vector<ucp_tag_message_h> messages;
    for (size_t size : few_sizes()) {
        sends.emplace_back().send(ep, sent.emplace_back(pattern(size, size)));
        messages.push_back(probe(*b, TAG, true));
    }
    ucp_tag_recv_info_t info;
    EXPECT_FALSE(ucp_tag_probe_nb(b->worker, 0, ANY, 0, &info));
    for (size_t i = sent.size(); i-- > 0;) {
        Bytes got = blank(sent[i].size());
        Op recv;
        recv.attr(UCP_OP_ATTR_FLAG_NO_IMM_CMPL).recv_probed(*b, got, messages[i]).finish();
        EXPECT_EQ(got.size(), recv.info.length);
        EXPECT_EQ(TAG, recv.info.sender_tag);
        same(sent[i], got);
    }
    finish_all(sends);
}

TEST_P(Tag, RemovedMessageCanBeTruncated)
{
    for (size_t size : {size_t{100}, large()}) {
        Bytes sent = pattern(size, 1), got = blank(size);
        Op send;
        send.send(ep, sent);
        Op().recv_probed(*b, {got.data(), 10, 0}, probe(*b, TAG, true))
            .finish(UCS_ERR_MESSAGE_TRUNCATED);
        send.finish();
        same(blank(size - 10), slice(got, 10, size - 10));
    }
}

TEST_P(Tag, CancelledReceiveLeavesTheMessageToTheNext)
{
    for (ucp_tag_t mask : {EXACT, ANY, ucp_tag_t{0xffff}}) {
        Bytes sent = pattern(8, mask), first = blank(8), second = blank(8);
        Op cancelled, kept;
        cancelled.recv(*b, first, TAG, mask);
        kept.recv(*b, second, TAG, mask);
        ucp_request_cancel(b->worker, cancelled.request);
        ucp_request_cancel(b->worker, cancelled.request);
        cancelled.finish(UCS_ERR_CANCELED);
        Op().send(ep, sent).finish();
        kept.finish();
        same(blank(8), first);
        same(sent, second);
    }
}

TEST_P(Tag, CancelIgnoresMatchedOrFinishedRequests)
{
    Bytes sent = pattern(large(), 1), got = blank(large());
    Op send, recv;
    send.send_sync(ep, sent);
    probe(*b);
    recv.attr(UCP_OP_ATTR_FLAG_NO_IMM_CMPL).recv(*b, got);
    ucp_request_cancel(a->worker, send.request);
    ucp_request_cancel(b->worker, recv.request);
    until([&] { return send.done() && recv.done(); });
    ucp_request_cancel(a->worker, send.request);
    ucp_request_cancel(b->worker, recv.request);
    send.finish();
    recv.finish();
    same(sent, got);
}

TEST_P(Tag, ThousandsOfSendsWaitForAReceiverThatIsNotProgressing)
{
    for (bool connected : {false, true}) {
        std::deque<Bytes> sent;
        std::deque<Op> sends;
        b->paused = b != a;
        for (size_t i = 0; i < scaled(5000); i++) {
            size_t size = i % 100 == 99 ? 70001 : i * 37 % 4000;
            sends.emplace_back().send(ep, sent.emplace_back(pattern(size, i + connected)));
            progress();
        }
        b->paused = false;
        for (const Bytes &bytes : sent) {
            Bytes got = blank(bytes.size());
            Op().recv(*b, got).finish();
            same(bytes, got);
        }
        finish_all(sends);
    }
}

TEST_P(Tag, CompletedSendArrivesWithoutFurtherProgressOfTheSender)
{
    transfer(ep, *b);
    std::deque<Bytes> sent;
    std::deque<Op> sends;
    for (size_t i = 0; i < 20; i++) {
        sends.emplace_back()
            .attr(i % 2 ? UCP_OP_ATTR_FLAG_MULTI_SEND : 0)
            .send(ep, sent.emplace_back(pattern(32, i)));
    }
    finish_all(sends);
    a->paused = a != b;
    for (const Bytes &bytes : sent) {
        Bytes got = blank(32);
        Op().recv(*b, got).finish();
        same(bytes, got);
    }
}

TEST_P(Tag, ManySendersEachKeepTheirOrder)
{
    const size_t senders = over_rdma() ? 4 : 12, rounds = 40;
    auto message = [](size_t sender, size_t round) {
        return pattern(round % 8 == 3 ? 70001 : round * 300, sender * 1000 + round);
    };
    std::vector<ucp_ep_h> eps;
    Node *node = a;
    for (size_t sender = 0; sender < senders; sender++) {
        if (sender % 2 == 1 && a != b) { /* so that some share a worker */
            node = &add_node(GetParam());
        }
        eps.push_back(node->connect(*b));
    }
    std::deque<Bytes> sent;
    std::deque<Op> sends;
    for (size_t i = 0; i < senders * rounds; i++) {
        size_t sender = i % senders;
        sends.emplace_back().send(eps[sender], sent.emplace_back(message(sender, i / senders)),
                                  sender);
    }
    std::vector<size_t> next(senders);
    for (size_t i = 0; i < senders * rounds; i++) {
        Bytes got = blank(70001);
        ucp_tag_recv_info_t info = Op().recv(*b, got, 0, ANY).finish().info;
        same(message(info.sender_tag, next.at(info.sender_tag)++), slice(got, 0, info.length));
    }
    finish_all(sends);
}

TEST_P(Tag, LegacyCallsAlwaysCallBackForAReceive)
{
    const ucp_datatype_t words = ucp_dt_make_contig(4);
    for (size_t count : {size_t{0}, size_t{3}, large() / 4}) {
        for (int variant = 0; variant < 4; variant++) {
            Bytes sent = pattern(count * 4, variant), got = blank(count * 4);
            auto *start = variant & 1 ? ucp_tag_send_sync_nb : ucp_tag_send_nb;
            void *send = start(ep, sent.data(), count, words, TAG, Legacy::on_send);
            ucp_tag_message_h message = probe(*b, TAG, variant & 2);
            Legacy::info = {};
            void *recv = variant & 2 ? ucp_tag_msg_recv_nb(b->worker, got.data(), count, words,
                                                           message, Legacy::on_tag)
                                     : ucp_tag_recv_nb(b->worker, got.data(), count, words, TAG,
                                                       EXACT, Legacy::on_tag);
            require(UCS_PTR_IS_PTR(recv), "the receive gives a request");
            Legacy::finish(recv);
            Legacy::finish(send);
            EXPECT_EQ(TAG, Legacy::info.sender_tag);
            EXPECT_EQ(count * 4, Legacy::info.length);
            same(sent, got);
        }
    }
}

/* With one sender, which message a receive gets does not depend on when messages arrive. So two
 * plain lists predict every match, however the library is progressed. */
class Matching : public Pair
{
protected:
    static constexpr size_t LONGEST = 70001;

    struct Message {
        ucp_tag_t tag;
        Bytes bytes;
        Op op;
    };
    struct Receive {
        ucp_tag_t tag, mask;
        Bytes bytes = blank(LONGEST);
        Op op;
        Message *match = nullptr;

        bool accepts(const Message *message) const
        {
            return ((message->tag ^ tag) & mask) == 0;
        }
    };

    ucp_tag_t random_tag()
    {
        ucp_tag_t bits = random();
        return (bits & 3) | (bits & 4) << 30 | (bits & 8) << 60;
    }

    Receive &new_receive(ucp_tag_t mask)
    {
        Receive &receive = receives.emplace_back();
        receive.tag = random_tag();
        receive.mask = mask;
        auto found = std::find_if(unexpected.begin(), unexpected.end(),
                                  [&](Message *message) { return receive.accepts(message); });
        receive.match = found != unexpected.end() ? *found : nullptr;
        return receive;
    }

    void send()
    {
        const size_t sizes[] = {4, 8, 40, 200, 3000, 9001, 20011, LONGEST};
        Message &message = messages.emplace_back();
        message.tag = random_tag();
        message.bytes = pattern(sizes[random() % std::size(sizes)], messages.size());
        random() % 4 ? message.op.send(ep, message.bytes, message.tag)
                     : message.op.send_sync(ep, message.bytes, message.tag);
        auto found = std::find_if(posted.begin(), posted.end(),
                                  [&](Receive *receive) { return receive->accepts(&message); });
        if (found == posted.end()) {
            unexpected.push_back(&message);
        } else {
            (*found)->match = &message;
            posted.erase(found);
        }
    }

    void post(ucp_tag_t mask)
    {
        Receive &receive = new_receive(mask);
        receive.op.recv(*b, receive.bytes, receive.tag, mask);
        if (receive.match != nullptr) {
            unexpected.remove(receive.match);
        } else {
            posted.push_back(&receive);
        }
    }

    void probe_and_maybe_fetch(ucp_tag_t mask, bool remove)
    {
        Receive &receive = new_receive(mask);
        ucp_tag_recv_info_t info = {};
        ucp_tag_message_h handle = nullptr;
        until([&] {
            handle = ucp_tag_probe_nb(b->worker, receive.tag, mask, remove, &info);
            return handle != nullptr || receive.match == nullptr;
        });
        if (receive.match == nullptr) {
            require(handle == nullptr, "a probe finds nothing where the model has nothing");
        } else {
            require(info.sender_tag == receive.match->tag, "a probe finds the oldest tag");
            require(info.length == receive.match->bytes.size(), "a probe finds the oldest length");
        }
        if (handle != nullptr && remove) {
            receive.op.attr(UCP_OP_ATTR_FLAG_NO_IMM_CMPL).recv_probed(*b, receive.bytes, handle);
            unexpected.remove(receive.match);
        } else {
            receives.pop_back();
        }
    }

    void cancel_one()
    {
        auto victim = std::next(posted.begin(), random() % posted.size());
        require(!(*victim)->op.done(), "a receive that matches nothing is waiting");
        ucp_request_cancel(b->worker, (*victim)->op.request);
        posted.erase(victim);
    }

    void step(unsigned send_percent)
    {
        const ucp_tag_t masks[] = {EXACT, EXACT, ANY, 3, ~ucp_tag_t{3}, UCS_BIT(63) | 1};
        ucp_tag_t mask = masks[random() % std::size(masks)];
        unsigned choice = random() % 10;
        if (random() % 100 < send_percent) {
            send();
        } else if (choice < 2) {
            probe_and_maybe_fetch(mask, choice);
        } else if (choice == 2 && !posted.empty()) {
            cancel_one();
        } else {
            post(mask);
        }
        for (unsigned rounds = random() % 3; rounds > 0; rounds--) {
            progress();
        }
    }

    void drain_and_check()
    {
        while (!unexpected.empty()) {
            post(ANY);
        }
        while (!posted.empty()) {
            cancel_one();
        }
        for (Receive &receive : receives) {
            receive.op.finish(receive.match != nullptr ? UCS_OK : UCS_ERR_CANCELED);
            if (receive.match != nullptr) {
                require(receive.op.info.sender_tag == receive.match->tag, "the tag is the model's");
                same(receive.match->bytes, slice(receive.bytes, 0, receive.op.info.length));
            }
        }
        for (Message &message : messages) {
            message.op.finish();
        }
        receives.clear();
        messages.clear();
    }

    std::mt19937 random;
    std::deque<Message> messages;
    std::deque<Receive> receives;
    std::list<Message *> unexpected;
    std::list<Receive *> posted;
};
RUN_OVER(Matching, every_transport());

/* The seeds are fixed; --gtest_random_seed=N tries others. */
TEST_P(Matching, FollowsASimpleModel)
{
    for (size_t round = 0; round < scaled(24); round++) {
        size_t seed = testing::GTEST_FLAG(random_seed) * 100 + round;
        random.seed(seed);
        try {
            for (int i = 0; i < 300; i++) {
                step((i / 50 + round) % 2 ? 25 : 65); /* lets each list grow in turn */
            }
            drain_and_check();
        } catch (const std::runtime_error &error) {
            FAIL() << "seed " << seed << ": " << error.what();
        }
    }
}

TEST_F(Ucp, MatchingOutOfOrderCostsNoMoreThanInOrder)
{
    SKIP_ON_STOCK("searches a list for any mask but its one hashed mask");
    constexpr size_t COUNT = 30000;
    const ucp_tag_t masks[] = {EXACT, ~UCS_BIT(62), UCS_MASK(32), UCS_MASK(20)};
    Node &node = add_node(transport("self"));
    ucp_ep_h ep = node.connect(node);

    auto cost_s = [&](bool expected, bool reversed) {
        std::vector<uint64_t> sent(COUNT), got(COUNT, EXACT);
        std::deque<Op> ops;
        double start_s = thread_cpu_s();
        for (bool first : {true, false}) {
            for (size_t n = 0; n < COUNT; n++) {
                size_t i = reversed && !first ? COUNT - 1 - n : n;
                if (first == expected) {
                    ops.emplace_back().recv(node, {&got[i], 8, 0}, i, masks[i % std::size(masks)]);
                } else {
                    ops.emplace_back().send(ep, {&(sent[i] = i), 8, 0}, i);
                }
                progress();
            }
        }
        finish_all(ops);
        require(sent == got, "each receive got its own message");
        return thread_cpu_s() - start_s;
    };
    for (bool expected : {true, false}) {
        double in_order_s = cost_s(expected, false);
        EXPECT_LT(cost_s(expected, true), 10 * in_order_s + 0.1);
    }
}

/* More than 4 GiB of addresses over a few MiB of memory: one tile repeats throughout, except for
 * private stretches at the offsets where a 31-bit or 32-bit length would go wrong. */
struct HugeBuffer {
    static constexpr size_t TILE = 2 * MiB + 64 * KiB, STRETCH = MiB;
    static constexpr size_t SIZE = 4096 * MiB + STRETCH / 2 - 3;
    static constexpr size_t SPAN = (SIZE / TILE + 2) * TILE;
    /* The second is the tile itself. */
    static constexpr std::pair<size_t, size_t> PARTS[] = {{0, STRETCH},
                                                          {TILE, TILE},
                                                          {2048 * MiB - STRETCH / 2, STRETCH},
                                                          {4096 * MiB - STRETCH / 2, STRETCH - 3}};

    HugeBuffer() : base(map(nullptr, SPAN, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1))
    {
        const int access = PROT_READ | PROT_WRITE;
        int fd = memfd_create("tile", 0);
        require(ftruncate(fd, TILE) == 0, "the tile can be made");
        for (size_t offset = 0; offset < SPAN; offset += TILE) {
            map(base + offset, TILE, access, MAP_SHARED | MAP_FIXED | MAP_POPULATE, fd);
        }
        close(fd);
        for (auto [offset, size] : PARTS) {
            if (size != TILE) {
                map(base + offset, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1);
            }
        }
    }

    ~HugeBuffer()
    {
        munmap(base, SPAN);
    }

    static uint8_t *map(void *address, size_t size, int access, int flags, int fd)
    {
        void *result = mmap(address, size, access, flags, fd, 0);
        require(result != MAP_FAILED, "the addresses can be mapped");
        return static_cast<uint8_t *>(result);
    }

    uint8_t *base;
};

using Huge = Pair;
RUN_OVER(Huge, only({"shm", "cma", "tcp"}));

TEST_P(Huge, MessageBeyondFourGiBArrives)
{
    HugeBuffer sent, got;
    for (auto [offset, size] : HugeBuffer::PARTS) {
        memcpy(sent.base + offset, pattern(size, offset).data(), size);
    }
    Op send, recv;
    send.send(ep, {sent.base, HugeBuffer::SIZE, 0});
    recv.recv(*b, {got.base, HugeBuffer::SIZE + 3, 0});
    for (double end_s = now_s() + 6 * deadline_s(); !recv.done() && now_s() < end_s;) {
        progress();
    }
    EXPECT_EQ(HugeBuffer::SIZE, recv.finish().info.length);
    send.finish();
    for (auto [offset, size] : HugeBuffer::PARTS) {
        same(pattern(size, offset), bytes_at(got.base + offset, size));
    }
    same(Bytes(3), bytes_at(got.base + HugeBuffer::SIZE, 3));
}
