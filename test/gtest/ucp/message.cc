/* The two kinds of message that have no tag: active messages and streams. */
#include "harness.h"

#include <ucp/wire/address.h>

struct Arrival {
    bool is(uint64_t flag) const
    {
        return (attr & flag) != 0;
    }

    Bytes header;
    Bytes bytes; /* a copy of eager data, or room for a rendezvous */
    void *data = nullptr;
    uint64_t attr = 0;
    ucp_ep_h reply_ep = nullptr;
    Op fetch;
};

class ActiveData : public Pair
{
protected:
    static constexpr unsigned ID = 7;

    /* The handler notes each arrival and then does as `react` says. */
    void listen(const Node &node, unsigned id = ID, uint32_t flags = 0)
    {
        auto param = masked<ucp_am_handler_param_t>(
            UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
            UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG);
        param.id = id;
        param.flags = flags | UCP_AM_FLAG_WHOLE_MSG;
        param.arg = this;
        param.cb = [](void *arg, const void *header, size_t header_size, void *data, size_t size,
                      const ucp_am_recv_param_t *param) {
            auto *self = static_cast<ActiveData *>(arg);
            Arrival &arrival = self->arrivals.emplace_back();
            arrival.header = bytes_at(header, header_size);
            arrival.data = data;
            arrival.attr = param->recv_attr;
            arrival.bytes = arrival.is(RNDV) ? blank(size) : bytes_at(data, size);
            arrival.reply_ep =
                arrival.is(UCP_AM_RECV_ATTR_FIELD_REPLY_EP) ? param->reply_ep : nullptr;
            return self->react(arrival);
        };
        ok(ucp_worker_set_am_recv_handler(node.worker, &param));
    }

    Arrival &next(Where at = {})
    {
        until([this] { return arrivals.size() > taken; }, at);
        return arrivals[taken++];
    }

    /* Sends one message, and checks what the default reaction makes of it. */
    Arrival &exchange(size_t header_size, size_t size, uint32_t flags = 0, unsigned id = ID)
    {
        Bytes header = pattern(header_size, size + 1), sent = pattern(size, size);
        Op send;
        send.flags(flags).am_send(ep, id, header, sent);
        Arrival &arrival = next();
        if (arrival.is(RNDV)) {
            require(!arrival.is(DATA), "a rendezvous has no data");
            require(arrival.fetch.finish().info.length == size, "the length is the message's");
        }
        send.finish();
        same(header, arrival.header);
        same(sent, arrival.bytes);
        arrival.bytes = Bytes();
        return arrival;
    }

    void hold_everything()
    {
        listen(*b, ID, UCP_AM_FLAG_PERSISTENT_DATA);
        react = [](Arrival &) { return UCS_INPROGRESS; };
    }

    static constexpr uint64_t RNDV = UCP_AM_RECV_ATTR_FLAG_RNDV, DATA = UCP_AM_RECV_ATTR_FLAG_DATA;
    const Bytes none = {};
    std::deque<Arrival> arrivals;
    size_t taken = 0;
    std::function<ucs_status_t(Arrival &)> react = [this](Arrival &arrival) {
        if (!arrival.is(RNDV)) {
            return UCS_OK;
        }
        arrival.fetch.am_recv(*b, arrival.data, arrival.bytes);
        return arrivals.size() % 2 ? UCS_OK : UCS_INPROGRESS; /* both are valid here */
    };
};
RUN_OVER(ActiveData, every_message_protocol());

TEST_P(ActiveData, HeaderAndDataArriveWhole)
{
    listen(*b);
    for (size_t size : many_sizes(scaled(MiB))) {
        SCOPED_TRACE(size);
        exchange(0, size);
        exchange(1 + size % 200, size, size % 2 ? UCP_AM_SEND_FLAG_REPLY : 0);
    }
}

class ActiveEagerOnly : public ActiveData
{
};
RUN_OVER(ActiveEagerOnly, Transports{transport("shm").with({{"PROTOS", "egr/*"}})});

TEST_P(ActiveEagerOnly, RendezvousFlagKeepsTheHeader)
{
    SKIP_ON_STOCK("has other names for its protocols");
    listen(*b);
    for (size_t size : {0, 1, 16, 20011}) {
        SCOPED_TRACE(size);
        exchange(8, size, UCP_AM_SEND_FLAG_RNDV);
    }
}

class Active : public ActiveData
{
};
RUN_OVER(Active, every_transport() + foreign(every_transport(), {BOTH}));

TEST_P(Active, ProtocolFlagsHoldAtAnySize)
{
    listen(*b);
    for (size_t size : {size_t{0}, size_t{1}, size_t{20011}, large()}) {
        SCOPED_TRACE(size);
        EXPECT_FALSE(exchange(8, size, UCP_AM_SEND_FLAG_EAGER).is(RNDV));
        EXPECT_TRUE(exchange(8, size + 1, UCP_AM_SEND_FLAG_RNDV).is(RNDV));
    }
}

TEST_P(Active, LongestHeaderGoesWithAnyData)
{
    auto attr = masked<ucp_worker_attr_t>(UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER);
    ok(ucp_worker_query(a->worker, &attr));
    EXPECT_GE(attr.max_am_header, KiB);
    listen(*b);
    for (size_t size : few_sizes()) {
        SCOPED_TRACE(size);
        exchange(attr.max_am_header, size, UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY);
        exchange(attr.max_am_header, size, UCP_AM_SEND_FLAG_REPLY);
    }
}

TEST_P(Active, EachIdHasItsOwnHandler)
{
    static Bytes other;
    ucp_am_callback_t on_other = [](void *, void *data, size_t size, ucp_ep_h, unsigned) {
        other = bytes_at(data, size);
        return UCS_OK;
    };
    for (unsigned id : {0, 255, 256, 65535}) {
        listen(*b, id);
        ok(ucp_worker_set_am_handler(b->worker, id ^ 1, on_other, nullptr, UCP_AM_FLAG_WHOLE_MSG));
        Op().flags(UCP_AM_SEND_FLAG_EAGER).am_send(ep, id ^ 1, none, pattern(9, id)).finish();
        exchange(4, 8, 0, id);
        until([&] { return other == pattern(9, id); });
    }
    EXPECT_EQ(taken, arrivals.size());
}

TEST_P(Active, MessageWithoutAHandlerIsDropped)
{
    listen(*b, ID);
    listen(*b, ID + 1);
    ok(ucp_worker_set_am_handler(b->worker, ID + 1, nullptr, nullptr, 0));
    logged([&] {
        Op().am_send(ep, ID + 1, none, pattern(8, 1)).finish();
        Op().am_send(ep, 4000, none, pattern(8, 1)).finish();
        exchange(4, 100);
    });
    EXPECT_EQ(1U, arrivals.size());
}

TEST_P(Active, BurstKeepsItsOrderAndCopiedHeaders)
{
    listen(*b);
    Bytes sent = pattern(200, 1), header(40);
    std::deque<Op> sends;
    for (size_t i = 0; i < scaled(2000); i++) {
        std::copy_n(pattern(40, i).begin(), 40, header.begin());
        sends.emplace_back().flags(UCP_AM_SEND_FLAG_COPY_HEADER).am_send(ep, ID, header, sent);
    }
    std::fill(header.begin(), header.end(), 0);
    finish_all(sends);
    for (size_t i = 0; i < sends.size(); i++) {
        Arrival &arrival = next();
        same(pattern(40, i), arrival.header);
        same(sent, arrival.bytes);
    }
}

TEST_P(Active, HandlerRepliesThoughItsWorkerMadeNoEndpoint)
{
    std::deque<Op> replies;
    listen(*b, ID);
    listen(*a, ID + 1);
    react = [&](Arrival &arrival) {
        if (arrival.reply_ep != nullptr) {
            replies.emplace_back()
                .flags(UCP_AM_SEND_FLAG_EAGER)
                .am_send(arrival.reply_ep, ID + 1, arrival.header, arrival.bytes);
        }
        return UCS_OK;
    };
    for (size_t size : few_sizes()) {
        Bytes header = pattern(6, size), sent = pattern(size, 1);
        Op send;
        send.flags(UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER).am_send(ep, ID, header, sent);
        require(next().reply_ep != nullptr, "the handler is given an endpoint");
        Arrival &reply = next();
        same(header, reply.header);
        same(sent, reply.bytes);
        send.finish();
    }
    finish_all(replies);
}

TEST_P(Active, HeldDataStaysUntilReleasedOrReceived)
{
    hold_everything();
    std::deque<Bytes> sent;
    for (size_t i = 0; i < scaled(400); i++) {
        sent.push_back(pattern(i % 50 == 49 ? 100003 : 1 + i * 13, i));
        Op().flags(UCP_AM_SEND_FLAG_EAGER).am_send(ep, ID, pattern(i % 9, i), sent[i]).finish();
        require(next().is(DATA), "persistent data can be held");
    }
    for (size_t i = sent.size(); i-- > 0;) {
        Bytes got = blank(sent[i].size());
        same(sent[i], bytes_at(arrivals[i].data, got.size()));
        if (i % 3 == 0) {
            ucp_am_data_release(b->worker, arrivals[i].data);
            continue;
        }
        Op recv;
        recv.attr(i % 3 == 1 ? UCP_OP_ATTR_FLAG_NO_IMM_CMPL : 0).am_recv(*b, arrivals[i].data, got);
        EXPECT_EQ(got.size(), recv.finish().info.length);
        same(sent[i], got);
    }
}

TEST_P(Active, HeldRendezvousAreFetchedInAnyOrderOrReleased)
{
    hold_everything();
    std::deque<Bytes> sent;
    std::deque<Op> sends;
    for (size_t size : few_sizes()) {
        sent.push_back(pattern(size + 1, size));
        sends.emplace_back().flags(UCP_AM_SEND_FLAG_RNDV).am_send(ep, ID, none, sent.back());
        next();
    }
    settle();
    for (size_t i = sent.size(); i-- > 0;) {
        EXPECT_FALSE(sends[i].done());
        if (i == 3) {
            ucp_am_data_release(b->worker, arrivals[i].data);
        } else {
            Op().am_recv(*b, arrivals[i].data, arrivals[i].bytes).finish();
            same(sent[i], arrivals[i].bytes);
        }
        sends[i].finish();
    }
}

TEST_P(Active, UnfetchedRendezvousGivesTheSenderTheHandlersStatus)
{
    listen(*b);
    for (ucs_status_t status : {UCS_OK, UCS_ERR_REJECTED}) {
        react = [status](Arrival &) { return status; };
        Op().flags(UCP_AM_SEND_FLAG_RNDV).am_send(ep, ID, none, pattern(20011, 1)).finish(status);
        EXPECT_EQ(20011U, next().bytes.size());
    }
    transfer(ep, *b);
}

/* MPICH releases an object on its stack if this call returns NULL. */
TEST_P(Active, FetchingARendezvousAlwaysGivesARequest)
{
    hold_everything();
    for (size_t size : {size_t{8}, large()}) {
        Bytes sent = pattern(size, 1), got = blank(size);
        Op send, recv;
        send.flags(UCP_AM_SEND_FLAG_RNDV).am_send(ep, ID, none, sent);
        EXPECT_TRUE(recv.am_recv(*b, next().data, got).request);
        recv.finish();
        send.finish();
        same(sent, got);
    }
}

TEST_P(Active, FetchIntoALongerBufferReportsTheMessagesLength)
{
    SKIP_ON_STOCK("reports the buffer's length for a rendezvous");
    hold_everything();
    Bytes sent = pattern(20011, 1), got = blank(30000);
    Op send;
    send.flags(UCP_AM_SEND_FLAG_RNDV).am_send(ep, ID, none, sent);
    size_t length = Op().am_recv(*b, next().data, got).finish().info.length;
    send.finish();
    same(sent, slice(got, 0, length));
}

TEST_P(Active, FetchIntoAShorterBufferIsTruncated)
{
    hold_everything();
    for (uint32_t protocol : {UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV}) {
        Bytes sent = pattern(20011, 1), got = blank(20011);
        Op send;
        send.flags(protocol).am_send(ep, ID, none, sent);
        Op().am_recv(*b, next().data, {got.data(), 11, 0}).finish(UCS_ERR_MESSAGE_TRUNCATED);
        send.wait();
        same(blank(20000), slice(got, 11, 20000));
    }
}

TEST_P(Active, RefusedFetchStillReleasesTheSender)
{
    SKIP_ON_STOCK("trusts the datatype");
    hold_everything();
    Bytes sent = pattern(20011, 1), got = blank(20011);
    Op send;
    send.flags(UCP_AM_SEND_FLAG_RNDV).am_send(ep, ID, none, sent);
    void *data = next().data;
    expect_refusal("datatype", [&] {
        return Op().am_recv(*b, data, {got.data(), 1, ucp_dt_make_sgl()}).wait();
    });
    send.finish();
}

TEST_P(Active, LegacyHandlerAlwaysGetsTheDataItself)
{
    ucp_am_callback_t handler = [](void *arg, void *data, size_t size, ucp_ep_h reply_ep,
                                   unsigned flags) {
        Arrival &arrival = static_cast<std::deque<Arrival> *>(arg)->emplace_back();
        arrival.bytes = bytes_at(data, size);
        arrival.reply_ep = reply_ep;
        arrival.data = flags & UCP_CB_PARAM_FLAG_DATA ? data : nullptr;
        return arrival.data != nullptr ? UCS_INPROGRESS : UCS_OK;
    };
    ok(ucp_worker_set_am_handler(b->worker, ID, handler, &arrivals, UCP_AM_FLAG_WHOLE_MSG));
    for (size_t size : {size_t{0}, size_t{24}, size_t{20011}, large()}) {
        Bytes sent = pattern(size, 1);
        ucp_dt_iov_t halves[] = {{sent.data(), size / 2},
                                 {sent.data() + size / 2, size - size / 2}};
        for (bool reply : {false, true}) {
            Data data = reply ? Data(halves, 2, ucp_dt_make_iov())
                              : Data(sent.data(), size, ucp_dt_make_contig(1));
            Legacy::finish(ucp_am_send_nb(ep, ID, data.buffer, data.count, data.type,
                                          Legacy::on_send, reply ? UCP_AM_SEND_FLAG_REPLY : 0));
            Arrival &arrival = next();
            same(sent, arrival.bytes);
            EXPECT_EQ(reply, arrival.reply_ep != nullptr);
            if (arrival.data != nullptr) {
                transfer(ep, *b, 1001);
                same(sent, bytes_at(arrival.data, size));
                ucp_am_data_release(b->worker, arrival.data);
            }
        }
    }
}

TEST_P(Active, DataIsAlignedAsTheWorkerAsked)
{
    options.worker.field_mask |= UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT;
    options.worker.am_alignment = 128;
    open();
    for (uint32_t flags : {int{UCP_AM_FLAG_PERSISTENT_DATA}, 0}) {
        listen(*b, ID, flags);
        for (size_t size : {1, 24, 1001, 20011}) {
            Arrival &arrival = exchange(size % 7, size, UCP_AM_SEND_FLAG_EAGER);
            EXPECT_EQ(0U, reinterpret_cast<uintptr_t>(arrival.data) % 128) << size;
        }
        SKIP_ON_STOCK("aligns only persistent data");
    }
}

class ActiveOnRails : public ActiveData
{
protected:
    bool longest_header_sends_data_by_message()
    {
        auto attr = masked<ucp_worker_attr_t>(UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER);
        ok(ucp_worker_query(a->worker, &attr));
        const uint64_t before = transfers_by(*a, RNDV_AM.name);
        EXPECT_TRUE(exchange(attr.max_am_header, MiB, UCP_AM_SEND_FLAG_RNDV).is(RNDV));
        return transfers_by(*a, RNDV_AM.name) > before;
    }

    static Bytes with_shorter_messages(Bytes address, uint32_t difference)
    {
        for (size_t at = sizeof(ucp_address_head_t); at < address.size();) {
            auto *entry = reinterpret_cast<ucp_address_entry_t *>(&address[at]);
            entry->max_copy -= difference;
            at += ucp_address_entry_size(entry);
        }
        return resealed(address);
    }
};
RUN_OVER(ActiveOnRails, two_rails());

/* An RTS has the user's header and an rkey for each rail, all in one message of the lane. Two rkeys
 * just fit beside the longest header, and three would not. The model has only two devices, so the
 * test takes the room away instead, by an address that allows shorter messages. */
TEST_P(ActiveOnRails, RendezvousGoesByMessageIfItsRkeysDoNotFitBesideTheLongestHeader)
{
    SKIP_ON_STOCK("has other rails");
    listen(*b);
    EXPECT_EQ(over("tcp"), longest_header_sends_data_by_message());
    for (uint32_t difference : {8, 16}) {
        ep = a->connect(to_address(with_shorter_messages(b->address(), difference).data()));
        EXPECT_TRUE(longest_header_sends_data_by_message()) << difference;
    }
}

class StreamData : public Pair
{
protected:
    static constexpr uint32_t ALL = UCP_STREAM_RECV_FLAG_WAITALL;

    void SetUp() override
    {
        Pair::SetUp();
        if (!IsSkipped()) {
            back = a == b ? ep : b->connect(*a);
        }
    }

    ucp_ep_h back = nullptr;
};
RUN_OVER(StreamData, every_transport() + foreign_transports());

TEST_P(StreamData, BytesArriveInOrderHoweverTheyAreCut)
{
    const std::vector<size_t> cuts = many_sizes(scaled(256 * KiB));
    const Bytes sent = pattern(scaled(2 * MiB), 1);
    for (uint32_t flags : {0U, ALL}) {
        std::deque<Op> sends;
        for (size_t offset = 0, i = 0; offset < sent.size(); i++) {
            size_t size = std::min(cuts[i % cuts.size()], sent.size() - offset);
            sends.emplace_back().stream_send(ep, {&sent[offset], size, 0});
            offset += size;
        }
        Bytes got = blank(sent.size());
        for (size_t offset = 0, i = 0; offset < got.size(); i += 7) {
            size_t room = std::min(cuts[i % cuts.size()] + 1 + i, got.size() - offset);
            Op recv;
            size_t size =
                recv.flags(flags).stream_recv(back, {&got[offset], room, 0}).finish().info.length;
            require(flags == ALL ? size == room : size > 0 && size <= room, "the length is right");
            offset += size;
        }
        finish_all(sends);
        same(sent, got);
    }
}

class Stream : public StreamData
{
};
RUN_OVER(Stream, every_transport() + foreign(every_transport(), {BOTH}));

TEST_P(Stream, PostedReceivesFillInOrderInBothDirections)
{
    for (auto [from, to] : {std::pair{ep, back}, std::pair{back, ep}}) {
        Bytes sent = pattern(100000, 1), got = blank(100000);
        std::deque<Op> recvs;
        for (size_t offset = 0; offset < got.size(); offset += 5000) {
            recvs.emplace_back().flags(ALL).stream_recv(to, {&got[offset], 5000, 0});
        }
        Op().stream_send(from, {sent.data(), 99999, 0}).finish();
        settle();
        size_t length = 0;
        expect_status(UCS_INPROGRESS, ucp_stream_recv_request_test(recvs.back().request, &length));
        Op().stream_send(from, {&sent.back(), 1, 0}).finish();
        until([&] { return recvs.back().done(); });
        ok(ucp_stream_recv_request_test(recvs.back().request, &length));
        EXPECT_EQ(5000U, length);
        finish_all(recvs);
        same(sent, got);
    }
}

TEST_P(Stream, PartialReceiveGivesWholeElements)
{
    Bytes sent = pattern(32, 1), got = blank(80);
    size_t received = 0;
    Op first;
    first.stream_recv(back, {got.data(), 10, ucp_dt_make_contig(8)});
    Op().stream_send(ep, {sent.data(), 3, 0}).finish();
    settle();
    EXPECT_FALSE(first.done());
    Op().stream_send(ep, {&sent[3], 18, 0}).finish();
    settle();
    Op().stream_send(ep, {&sent[21], 11, 0}).finish();
    for (received = first.finish().info.length; received < sent.size();) {
        ASSERT_EQ(0U, received % 8);
        Op recv;
        received +=
            recv.stream_recv(back, {&got[received], 4, ucp_dt_make_contig(8)}).finish().info.length;
    }
    same(sent, slice(got, 0, received));
}

TEST_P(Stream, CancellingAReceiveLetsTheNextHaveWhatWasTooLittleForIt)
{
    SKIP_ON_STOCK("cannot cancel a stream receive");
    Bytes sent = pattern(3, 1), wide = blank(8), got = blank(3);
    Op first, second;
    first.stream_recv(back, {wide.data(), 1, ucp_dt_make_contig(8)});
    second.stream_recv(back, got);
    Op().stream_send(ep, sent).finish();
    until([&] {
        ucp_stream_poll_ep_t readable;
        return ucp_stream_worker_poll(b->worker, &readable, 1, 0) == 1;
    });
    ucp_request_cancel(b->worker, first.request);
    first.finish(UCS_ERR_CANCELED);
    second.finish();
    same(sent, got);
}

TEST_P(Stream, DataCanBeBorrowedFromTheLibrary)
{
    size_t length = 0;
    EXPECT_FALSE(ucp_stream_recv_data_nb(back, &length));
    Bytes sent = pattern(100003, 1), got = blank(5);
    Op send;
    send.stream_send(ep, sent);
    Op().flags(ALL).stream_recv(back, got).finish();

    std::vector<std::pair<void *, size_t>> loans;
    size_t total = got.size();
    until([&] {
        void *data = ucp_stream_recv_data_nb(back, &length);
        require(!UCS_PTR_IS_ERR(data), "the stream is sound");
        if (data != nullptr) {
            total += loans.emplace_back(data, length).second;
        }
        return total >= sent.size();
    });
    for (auto [data, size] : loans) {
        got.insert(got.end(), static_cast<uint8_t *>(data), static_cast<uint8_t *>(data) + size);
        ucp_stream_data_release(back, data);
    }
    send.finish();
    same(sent, got);
}

TEST_P(Stream, LegacyCallsCarryElements)
{
    const ucp_datatype_t words = ucp_dt_make_contig(4);
    for (size_t count : {1, 300, 100003}) {
        Bytes sent = pattern(count * 4, 1), got = blank(count * 4);
        size_t length = 0;
        void *recv =
            ucp_stream_recv_nb(back, got.data(), count, words, Legacy::on_stream, &length, ALL);
        Legacy::finish(ucp_stream_send_nb(ep, sent.data(), count, words, Legacy::on_send, 0));
        Legacy::finish(recv);
        same(sent, slice(got, 0, Legacy::info.length));
    }
}

TEST_P(Stream, NoImmediateCompletionGivesARequest)
{
    SKIP_ON_STOCK("mishandles NO_IMM_CMPL on streams");
    Bytes sent = pattern(8, 1), got = blank(8);
    Op().attr(UCP_OP_ATTR_FLAG_NO_IMM_CMPL).stream_send(ep, Bytes()).finish();
    Op().attr(UCP_OP_ATTR_FLAG_NO_IMM_CMPL).stream_send(ep, sent).finish();
    settle();
    Op recv;
    recv.attr(UCP_OP_ATTR_FLAG_NO_IMM_CMPL).flags(ALL).stream_recv(back, got).finish();
    same(sent, slice(got, 0, recv.info.length));
}

TEST_P(Stream, ClosingEndsAWaitingReceive)
{
    Bytes got = blank(8);
    Op recv;
    recv.stream_recv(ep, got);
    Op().close(*a, ep).finish();
    recv.finish(UCS_ERR_CANCELED);
}

using StreamPairing = Pair;
RUN_OVER(StreamPairing, remote_transports());

TEST_P(StreamPairing, FollowsOrderOfCreationEvenIfDataComesFirst)
{
    ucp_ep_h out[] = {ep, a->connect(*b), a->connect(*b)}, in[3];
    for (size_t i : {2, 0, 1}) {
        Op().stream_send(out[i], pattern(100, i)).finish();
    }
    settle();
    ucp_stream_poll_ep_t ready[4];
    EXPECT_EQ(0, ucp_stream_worker_poll(b->worker, ready, 4, 0));

    Bytes address = a->address();
    for (ucp_ep_h &each : in) {
        ucp_ep_params_t params = to_address(address.data());
        params.field_mask |= UCP_EP_PARAM_FIELD_USER_DATA;
        params.user_data = &each;
        each = b->connect(params);
    }
    for (size_t seen = 0; seen < 3; seen++) {
        until([&] { return ucp_stream_worker_poll(b->worker, ready, 1, 0) == 1; });
        auto *slot = static_cast<ucp_ep_h *>(ready[0].user_data);
        require(*slot == ready[0].ep, "the user data is the endpoint's");
        Bytes got = blank(100);
        Op().flags(UCP_STREAM_RECV_FLAG_WAITALL).stream_recv(*slot, got).finish();
        same(pattern(100, slot - in), got);
    }
    EXPECT_EQ(0, ucp_stream_worker_poll(b->worker, ready, 4, 0));
}
