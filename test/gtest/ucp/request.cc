/* Requests: who owns them, when they call back, and the flags that change either. */
#include "harness.h"

#include <map>

/* Uninitialised room for a request; the library's part lies before the pointer that it is given. */
struct UserRequest {
    explicit UserRequest(const Node &node)
    {
        auto attr = masked<ucp_context_attr_t>(UCP_ATTR_FIELD_REQUEST_SIZE);
        ok(ucp_context_query(node.context, &attr));
        room = blank(attr.request_size);
    }

    void *end()
    {
        return room.data() + room.size();
    }

    Bytes room;
};

using Request = Pair;
RUN_OVER(Request, every_transport());

TEST_P(Request, ReceiveOfAWaitingShortMessageEndsInsideTheCall)
{
    Bytes sent = pattern(8, 1), got = blank(8);
    Op().send(ep, sent).finish();
    probe(*b);
    Op recv;
    EXPECT_FALSE(recv.recv(*b, got, 0, ANY).request);
    EXPECT_EQ(TAG, recv.finish().info.sender_tag);
    EXPECT_EQ(sent.size(), recv.info.length);
    same(sent, got);

    Op().send(ep, sent).finish();
    probe(*b);
    expect_status(UCS_ERR_MESSAGE_TRUNCATED, Op().recv(*b, {got.data(), 7, 0}).status);
}

TEST_P(Request, EveryFlagKeepsThePayload)
{
    const uint32_t flags[] = {UCP_OP_ATTR_FLAG_NO_IMM_CMPL, UCP_OP_ATTR_FLAG_FAST_CMPL,
                              UCP_OP_ATTR_FLAG_MULTI_SEND, UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                              UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FLAG_MULTI_SEND};
    for (uint32_t flag : flags) {
        for (size_t size : few_sizes()) {
            SCOPED_TRACE(testing::Message() << "flags " << flag << ", size " << size);
            Bytes sent = pattern(size, flag), got = blank(size);
            Op send, recv;
            send.param.memory_type = UCS_MEMORY_TYPE_HOST;
            recv.param.memory_type = UCS_MEMORY_TYPE_UNKNOWN;
            send.attr(flag).send(ep, sent);
            probe(*b);
            EXPECT_EQ(size, recv.attr(flag).recv(*b, got).finish().info.length);
            send.finish();
            same(sent, got);
        }
    }
}

TEST_P(Request, ForcedImmediateCompletionHappensWhollyOrNotAtAll)
{
    const uint32_t now = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    transfer(ep, *b);
    Bytes sent = pattern(8, 1), got = blank(8);
    expect_status(UCS_ERR_NO_RESOURCE, Op().attr(now).recv(*b, got).status);
    if (over("tcp")) {
        SKIP_ON_STOCK("never sends under FORCE_IMM_CMPL over tcp");
    }
    until([&] {
        Op send;
        require(send.attr(now).send(ep, sent).request == nullptr, "no request is given");
        return send.status == UCS_OK;
    });
    probe(*b);
    ok(Op().attr(now).recv(*b, got).status);
    same(sent, got);
    settle();
    ucp_tag_recv_info_t info;
    EXPECT_FALSE(ucp_tag_probe_nb(b->worker, 0, ANY, 0, &info));

    SKIP_ON_STOCK("ignores FORCE_IMM_CMPL on a sync send");
    expect_status(UCS_ERR_NO_RESOURCE, Op().attr(now).send_sync(ep, sent).status);
    settle();
    EXPECT_FALSE(ucp_tag_probe_nb(b->worker, 0, ANY, 0, &info));
}

TEST_P(Request, RefusedImmediateReceiveLeavesTheRendezvousMessage)
{
    SKIP_ON_STOCK("loses a rendezvous message under FORCE_IMM_CMPL");
    Bytes sent = pattern(large(), 1), got = blank(large());
    Op send, recv;
    send.send(ep, sent);
    probe(*b);
    EXPECT_FALSE(recv.attr(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL).recv(*b, got).request);
    if (recv.status != UCS_OK) {
        expect_status(UCS_ERR_NO_RESOURCE, recv.status);
        Op().recv(*b, got).finish();
    }
    send.finish();
    same(sent, got);
}

TEST_P(Request, MappedBuffersMayNameTheirHandles)
{
    Window from(*a, nullptr, large() + 3), to(*b, nullptr, large() + 3, UCP_MEM_MAP_ALLOCATE);
    for (size_t size : {size_t{8}, size_t{20011}, large()}) {
        from.write(3, pattern(size, size));
        Op recv;
        recv.memh(to.memh).recv(*b, {to.base + 1, size, 0});
        Op().memh(from.memh).send(ep, {from.base + 3, size, 0}).finish();
        recv.finish();
        same(pattern(size, size), to.read(1, size));
    }
}

TEST_P(Request, UserAllocatedRequestsCallBackAndAreThenLeftAlone)
{
    for (size_t size : few_sizes()) {
        UserRequest for_send(*a), for_recv(*b);
        Bytes sent = pattern(size, 1), got = blank(size);
        Op send, recv;
        EXPECT_EQ(for_recv.end(), recv.in(for_recv.end()).recv(*b, got).request);
        send.in(for_send.end()).send_sync(ep, sent).finish();
        Bytes junk = blank(for_send.room.size());
        std::copy(junk.begin(), junk.end(), for_send.room.begin());
        recv.finish();
        std::copy(junk.begin(), junk.end(), for_recv.room.begin());
        same(sent, got);
        transfer(ep, *b);
        same(junk, for_send.room);
        same(junk, for_recv.room);
    }
}

TEST_P(Request, UserAllocatedRequestsNeedOnlyWordAlignment)
{
    for (size_t size : few_sizes()) {
        UserRequest for_send(*a), for_recv(*b);
        for_send.room.resize(for_send.room.size() + sizeof(void *));
        for_recv.room.resize(for_recv.room.size() + sizeof(void *));
        Bytes sent = pattern(size, 1), got = blank(size);
        Op recv;
        recv.in(for_recv.end()).recv(*b, got);
        Op().in(for_send.end()).send(ep, sent).finish();
        recv.finish();
        same(sent, got);
    }
}

/* A blocking MPI_Recv ignores what the call returns. */
TEST_P(Request, UserAllocatedReceiveCanBeTestedWhateverTheCallReturned)
{
    for (size_t size : few_sizes()) {
        for (int variant = 0; variant < 4; variant++) {
            bool legacy = variant & 1, truncated = variant & 2 && size > 0;
            UserRequest for_send(*a), for_recv(*b);
            Bytes sent = pattern(size, variant), got = blank(size - truncated);
            const ucp_datatype_t bytes = ucp_dt_make_contig(1);
            ucs_status_t sending =
                ucp_tag_send_nbr(ep, sent.data(), size, bytes, TAG, for_send.end());
            probe(*b);
            ucp_request_param_t param = Op().in(for_recv.end()).param;
            param.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST;
            if (legacy) {
                ucp_tag_recv_nbr(b->worker, got.data(), got.size(), bytes, 0, ANY, for_recv.end());
            } else {
                ucp_tag_recv_nbx(b->worker, got.data(), got.size(), 0, ANY, &param);
            }

            auto *test = legacy ? ucp_tag_recv_request_test : ucp_request_test;
            ucp_tag_recv_info_t info = {};
            until([&] { return test(for_recv.end(), &info) != UCS_INPROGRESS; });
            expect_status(truncated ? UCS_ERR_MESSAGE_TRUNCATED : UCS_OK,
                          test(for_recv.end(), &info));
            EXPECT_EQ(TAG, info.sender_tag);
            if (!truncated) {
                same(sent, slice(got, 0, info.length));
            }
            until([&] {
                return sending != UCS_INPROGRESS ||
                       (sending = ucp_request_check_status(for_send.end())) != UCS_INPROGRESS;
            });
            ok(sending);
        }
    }
}

TEST_P(Request, FreeDropsTheCallbackAndReleaseKeepsItButNeitherStopsTheTransfer)
{
    for (bool keeps_callback : {false, true}) {
        for (size_t size : few_sizes()) {
            auto *let_go = keeps_callback ? ucp_request_release : ucp_request_free;
            Bytes sent = pattern(size, 1), got = blank(size);
            Op send, recv;
            let_go(send.send_sync(ep, sent, 1).request);
            Op().recv(*b, got, 1).finish();
            same(sent, got);

            got = blank(size);
            let_go(recv.recv(*b, got, 2).request);
            Op().send_sync(ep, sent, 2).finish();
            until([&] {
                return got == sent && send.callbacks + recv.callbacks >= 2 * keeps_callback;
            });
            Op().flush(ep).finish();
            settle();
            EXPECT_EQ(int{keeps_callback}, send.callbacks);
            EXPECT_EQ(int{keeps_callback}, recv.callbacks);
        }
    }
}

TEST_P(Request, CallbacksFreeTheirOwnRequestAndStartTheNextOperation)
{
    struct Chain {
        ucp_ep_h ep;
        Node *receiver;
        std::vector<size_t> sizes;
        size_t sends = 0, receives = 0;
        Bytes sent = {}, got = {};
        std::string fault = {};
    };
    static Chain chain;
    static constexpr size_t LINKS = 50;
    static ucp_send_callback_t send_next = [](void *request, ucs_status_t status) {
        if (request != nullptr) {
            expect_status(UCS_OK, status);
            chain.sends++ % 2 ? ucp_request_free(request) : ucp_request_release(request);
        }
        if (chain.sends < LINKS) {
            chain.sent = pattern(chain.sizes[chain.sends % chain.sizes.size()], chain.sends);
            ucp_tag_send_sync_nb(chain.ep, chain.sent.data(), chain.sent.size(),
                                 ucp_dt_make_contig(1), TAG, send_next);
        }
    };
    static ucp_tag_recv_callback_t receive_next = [](void *request, ucs_status_t status,
                                                     ucp_tag_recv_info_t *) {
        if (request != nullptr) {
            expect_status(UCS_OK, status);
            chain.fault += difference(pattern(chain.got.size(), chain.receives), chain.got);
            chain.receives++ % 2 ? ucp_request_free(request) : ucp_request_release(request);
        }
        if (chain.receives < LINKS) {
            chain.got = blank(chain.sizes[chain.receives % chain.sizes.size()]);
            ucp_tag_recv_nb(chain.receiver->worker, chain.got.data(), chain.got.size(),
                            ucp_dt_make_contig(1), TAG, EXACT, receive_next);
        }
    };
    chain = {ep, b, few_sizes()};
    send_next(nullptr, UCS_OK);
    receive_next(nullptr, UCS_OK, nullptr);
    until([] { return chain.sends == LINKS && chain.receives == LINKS; });
    EXPECT_EQ("", chain.fault);
}

TEST_P(Request, CallbackMayReplyAndCancel)
{
    ucp_ep_h back = b->connect(*a);
    for (size_t size : few_sizes()) {
        Bytes sent = pattern(size, 1), middle = blank(size), returned = blank(size), none;
        Op ping, reply, pong, spare;
        spare.recv(*b, none, 3);
        pong.recv(*a, returned, 2);
        ping.then([&] {
                reply.send(back, middle, 2);
                ucp_request_cancel(b->worker, spare.request);
            })
            .recv(*b, middle, 1);
        Op().send(ep, sent, 1).finish();
        ping.finish();
        reply.finish();
        pong.finish();
        spare.finish(UCS_ERR_CANCELED);
        same(sent, returned);
    }
}

TEST_P(Request, EveryWayOfAskingGivesTheSameStatus)
{
    Bytes sent = pattern(100, 1), got = blank(100);
    Op send, recv;
    char text[200];
    auto check = [&](void *request, ucs_status_t expected) {
        auto attr = masked<ucp_request_attr_t>(
            UCP_REQUEST_ATTR_FIELD_STATUS | UCP_REQUEST_ATTR_FIELD_MEM_TYPE |
            UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE);
        attr.debug_string = static_cast<char *>(memset(text, JUNK, sizeof(text)));
        attr.debug_string_size = 16;
        ok(ucp_request_query(request, &attr));
        expect_status(expected, attr.status);
        expect_status(expected, ucp_request_check_status(request));
        EXPECT_EQ(expected != UCS_INPROGRESS, ucp_request_is_completed(request) != 0);
        EXPECT_EQ(UCS_MEMORY_TYPE_HOST, attr.mem_type);
        EXPECT_TRUE(text[0] != '\0' && strnlen(text, 16) < 16);
        same(blank(sizeof(text) - 16), bytes_at(text + 16, sizeof(text) - 16));
    };
    check(send.send_sync(ep, sent, 1).request, UCS_INPROGRESS);
    check(recv.recv(*b, got, 2).request, UCS_INPROGRESS);
    ucp_request_cancel(b->worker, recv.request);
    Op().recv(*b, got, 1).finish();
    until([&] { return send.done() && recv.done(); });
    check(send.request, UCS_OK);
    check(recv.request, UCS_ERR_CANCELED);
    send.finish();
    recv.finish(UCS_ERR_CANCELED);
    same(sent, got);
}

TEST_P(Request, ProgressReturnsZeroOnceIdle)
{
    transfer(ep, *b, large());
    unsigned idle_rounds = 0;
    until([&] { return (idle_rounds = progress() == 0 ? idle_rounds + 1 : 0) == 100; });

    Bytes got = blank(8);
    Op recv;
    recv.recv(*b, got);
    Op().send(ep, pattern(8, 1)).finish();
    recv.finish();
    same(pattern(8, 1), got);
}

/* Every request that the library pools has a client area, whose life is followed here. */
class ClientArea : public Unopened
{
protected:
    static constexpr size_t SIZE = 301;
    /* The bytes that each live area should hold. */
    static inline std::map<void *, Bytes> areas;

    static void scribble(void *request)
    {
        static size_t serial;
        Bytes &bytes = areas[request] = pattern(SIZE, serial++);
        memcpy(request, bytes.data(), SIZE);
    }

    static void check(void *request)
    {
        ASSERT_TRUE(areas.count(request)) << "request_init did not run";
        EXPECT_EQ("", difference(areas[request], bytes_at(request, SIZE)));
    }

    void open_with_areas()
    {
        areas.clear();
        options.context.field_mask |= UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT |
                                      UCP_PARAM_FIELD_REQUEST_CLEANUP;
        options.context.request_size = SIZE;
        options.context.request_init = [](void *request) {
            EXPECT_FALSE(areas.count(request)) << "request_init ran twice";
            scribble(request);
        };
        options.context.request_cleanup = [](void *request) {
            check(request);
            areas.erase(request);
        };
        open();
    }
};
RUN_OVER(ClientArea, every_transport());

TEST_P(ClientArea, IsInitialisedOnceSurvivesReuseAndIsCleanedUp)
{
    open_with_areas();
    for (size_t size : {0, 1001, 20011}) {
        Bytes sent = pattern(size, 1);
        std::deque<Bytes> got;
        std::deque<Op> ops;
        for (size_t i = 0; i < scaled(300); i++) {
            ops.emplace_back().recv(*b, got.emplace_back(blank(size)), 2 * i + 1);
            ops.emplace_back().send_sync(ep, sent, 2 * i);
        }
        for (Op &op : ops) {
            require(op.request != nullptr, "an unmatched operation has a request");
            check(op.request);
            EXPECT_EQ(0U, reinterpret_cast<uintptr_t>(op.request) % alignof(void *));
            scribble(op.request);
        }
        for (size_t i = 0; i < scaled(300); i++) {
            Op().recv(*b, got.emplace_back(blank(size)), 2 * i).finish();
            Op().send(ep, sent, 2 * i + 1).finish();
        }
        finish_all(ops);
        for (const Bytes &bytes : got) {
            same(sent, bytes);
        }
    }
    remove_nodes();
    EXPECT_EQ(0U, areas.size());
}

TEST_F(Ucp, DeprecatedRequestAllocationAlwaysDeclines)
{
    EXPECT_FALSE(ucp_request_alloc(add_node(transport("self")).worker));
}
