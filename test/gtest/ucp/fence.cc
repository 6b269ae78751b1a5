/* The order that a fence puts between messages and one-sided operations. */
#include "harness.h"

namespace
{

using Fence = Pair;

TEST_P(Fence, AMessageCarriesWhatAGetHasFetched)
{
    SKIP_ON_STOCK("blocks in a fence until the target progresses");
    ucp_ep_h back = over("self") ? ep : b->connect(*a);
    Bytes handled;
    auto handler = masked<ucp_am_handler_param_t>(UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                  UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                  UCP_AM_HANDLER_PARAM_FIELD_ARG);
    handler.id = 1;
    handler.arg = &handled;
    handler.cb = [](void *arg, const void *, size_t, void *data, size_t length,
                    const ucp_am_recv_param_t *) {
        *static_cast<Bytes *>(arg) = bytes_at(data, length);
        return UCS_OK;
    };
    ok(ucp_worker_set_am_recv_handler(b->worker, &handler));
    transfer(ep, *b);

    for (size_t size : {8, 3000}) {
        for (int kind = 0; kind < 3; kind++) {
            Window window(*b, ep, size);
            Bytes stored = pattern(size, kind), fetched = blank(size), got = blank(size);
            Op get, send;
            window.write(0, stored);
            get.get(ep, fetched, window.at(), window.key);
            ok(ucp_worker_fence(a->worker));
            if (kind == 0) {
                send.send(ep, fetched);
                Op().recv(*b, got).finish();
            } else if (kind == 1) {
                send.stream_send(ep, fetched);
                Op().flags(UCP_STREAM_RECV_FLAG_WAITALL).stream_recv(back, got).finish();
            } else {
                send.am_send(ep, 1, {}, fetched);
                until([&] { return handled.size() == size; });
                got = handled;
            }
            get.finish();
            send.finish();
            same(stored, got);
        }
    }
}

TEST_P(Fence, AMessageOrAPutCarriesWhatAnAtomicHasFetched)
{
    SKIP_ON_STOCK("blocks in a fence until the target progresses");
    Window window(*b, ep, 16);
    transfer(ep, *b);

    for (bool is_put : {false, true}) {
        uint64_t one = 1, fetched = 0, got = 0;
        Op add, forward;
        *window.word() = 42;
        add.atomic(ep, UCP_ATOMIC_OP_ADD, 8, &one, &fetched, window.at(), window.key);
        ok(ucp_worker_fence(a->worker));
        if (is_put) {
            forward.put(ep, {&fetched, 8, 0}, window.at(8), window.key);
            Op().flush(ep).finish();
            got = *window.word(8);
        } else {
            forward.send(ep, {&fetched, 8, 0});
            Op().recv(*b, {&got, 8, 0}).finish();
        }
        add.finish();
        forward.finish();
        EXPECT_EQ(42U, got);
    }
}

TEST_P(Fence, AMessageArrivesBehindAPut)
{
    SKIP_ON_STOCK("blocks in a fence until the target progresses");
    for (size_t size : {size_t{8}, large()}) {
        Window window(*b, ep, size);
        Bytes data = pattern(size, 1), note = pattern(8, 2), seen;
        Op put, send, recv;
        recv.then([&] { seen = window.read(0, size); }).recv(*b, note);
        put.put(ep, data, window.at(), window.key);
        ok(ucp_worker_fence(a->worker));
        send.send(ep, {&size, sizeof(size), 0});
        recv.finish();
        put.finish();
        send.finish();
        same(data, seen);
    }
}

TEST_P(Fence, AGetDoesNotOverwriteTheBufferOfAQueuedSend)
{
    SKIP_ON_STOCK("blocks in a fence until the target progresses");
    Window window(*b, ep, 2000, UCP_MEM_MAP_ALLOCATE);
    const Bytes sent = pattern(2000, 1);
    Bytes last = pattern(2000, 1), got = blank(sent.size());
    std::deque<Op> sends;
    Op get;

    transfer(ep, *b);
    while (sends.size() < scaled(8000)) {
        sends.emplace_back().send(ep, sent);
    }
    sends.emplace_back().send(ep, last, 1);
    ok(ucp_worker_fence(a->worker));
    get.get(ep, last, window.at(), window.key);
    Op().recv(*b, got, 1).finish();
    get.finish();
    finish_all(sends);
    same(sent, got);
}

TEST_P(Fence, HoldsAcrossEndpoints)
{
    SKIP_ON_STOCK("blocks in a fence until the target progresses");
    Node &c = over("self") ? *a : add_node(GetParam());
    ucp_ep_h other = a->connect(c);
    Window source(*b, ep, 3000), mapped(c, other, 3000, UCP_MEM_MAP_ALLOCATE);
    transfer(ep, *b);
    transfer(other, c);

    for (int round = 0; round < 6; round++) {
        Bytes stored = pattern(round < 3 ? 8 : 3000, round), fetched = blank(stored.size());
        Bytes got = blank(stored.size());
        Op get, forward;
        source.write(0, stored);
        get.get(ep, fetched, source.at(), source.key);
        for (int fences = 0; fences <= round % 3; fences++) {
            ok(ucp_worker_fence(a->worker));
        }
        if (round % 2 == 0) {
            forward.send(other, fetched);
            Op().recv(c, got).finish();
        } else {
            forward.put(other, fetched, mapped.at(), mapped.key);
            Op().flush(other).finish();
            got = mapped.read(0, got.size());
        }
        get.finish();
        forward.finish();
        same(stored, got);
    }
}

/* Each value goes by the other endpoint than the last, so every fence needs a flush of its own. */
TEST_P(Fence, AChainOfThemOverTwoEndpointsEnds)
{
    SKIP_ON_STOCK("blocks in a fence until the target progresses");
    constexpr size_t STEPS = 20;
    const ucp_ep_h eps[] = {ep, a->connect(*b)};
    Window window(*b, ep, 8 * (STEPS + 1));
    uint64_t carried[STEPS] = {};
    std::deque<Op> ops;

    *window.word() = 42;
    for (size_t i = 0; i < STEPS; i++) {
        ops.emplace_back().get(eps[0], {&carried[i], 8, 0}, window.at(8 * i), window.key);
        ok(ucp_worker_fence(a->worker));
        ops.emplace_back().put(eps[1], {&carried[i], 8, 0}, window.at(8 * i + 8), window.key);
        ok(ucp_worker_fence(a->worker));
    }
    finish_all(ops);
    Op().flush(*a).finish();
    EXPECT_EQ(42U, *window.word(8 * STEPS));
}

RUN_OVER(Fence, every_transport());

} // namespace
