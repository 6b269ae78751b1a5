/* Regions whose owner takes no part: it calls no progress, or it has unmapped them. */
#include "harness.h"

#include <algorithm>
#include <optional>
#include <utility>

/* The target never calls progress, so whatever finishes here was done without it. */
class BusyTarget : public Unopened
{
protected:
    void SetUp() override
    {
        SKIP_ON_STOCK("needs the target's progress to connect");
    }

    void open_with(ucp_err_handling_mode_t mode)
    {
        options.err_mode = mode;
        open();
        b->paused = true;
    }

    /* Pieces of 0 to 6 bytes, and then the rest. */
    static std::vector<ucp_dt_iov_t> pieces_of(Bytes &bytes)
    {
        std::vector<ucp_dt_iov_t> pieces;
        for (size_t at = 0; at < bytes.size(); at += pieces.back().length) {
            size_t wanted = pieces.size() < 200 ? pieces.size() % 7 : SIZE_MAX;
            pieces.push_back({&bytes[at], std::min(wanted, bytes.size() - at)});
        }
        return pieces;
    }

    static constexpr size_t SIZES[] = {1, 8, 100, 4 * KiB, 16 * KiB, 100003, 9 * MiB};
};
RUN_OVER(BusyTarget, only({"cma"}));

TEST_P(BusyTarget, FirstPutAndGetOfAnySizeFinish)
{
    for (auto mode : {UCP_ERR_HANDLING_MODE_NONE, UCP_ERR_HANDLING_MODE_PEER}) {
        open_with(mode);
        for (size_t size : SIZES) {
            ucp_ep_h fresh = a->connect(*b);
            round_trip(fresh, Window(*b, fresh, size), size);
            Op().flush(*a).finish();
        }
    }
}

TEST_P(BusyTarget, PutLandsWithNoFurtherCall)
{
    open_with(UCP_ERR_HANDLING_MODE_NONE);
    Window window(*b, ep, 8);
    Bytes sent = pattern(8, 1);
    ok(ucp_put_nbi(ep, sent.data(), 8, window.at(), window.key));
    same(sent, window.read(0, 8));
}

TEST_P(BusyTarget, ScatteredDataFinishes)
{
    open_with(UCP_ERR_HANDLING_MODE_PEER);
    for (size_t size : SIZES) {
        Window window(*b, ep, size);
        Bytes sent = pattern(size, 1), got = blank(size);
        auto from = pieces_of(sent), to = pieces_of(got);
        Op().put(ep, {from.data(), from.size(), ucp_dt_make_iov()}, window.at(), window.key)
            .finish();
        Op().flush(ep).finish();
        same(sent, window.read(0, size));
        Op().get(ep, {to.data(), to.size(), ucp_dt_make_iov()}, window.at(), window.key).finish();
        same(sent, got);

        PutList list;
        window.write(0, blank(size));
        for (const ucp_dt_iov_t &piece : from) {
            list.add(piece.buffer, piece.length,
                     window.at(static_cast<uint8_t *>(piece.buffer) - sent.data()), window.key);
        }
        Op().put_list(ep, list).finish();
        Op().flush(ep).finish();
        same(sent, window.read(0, size));
    }
}

TEST_P(BusyTarget, FencedOperationsFinishInOrder)
{
    open_with(UCP_ERR_HANDLING_MODE_PEER);
    Window window(*b, ep, MiB);
    Bytes first = pattern(MiB, 1), second = pattern(8, 2), got = blank(16);
    std::deque<Op> ops(4);
    ops[0].put(ep, first, window.at(), window.key);
    ok(ucp_worker_fence(a->worker));
    ops[1].put(ep, second, window.at(), window.key);
    ok(ucp_worker_fence(a->worker));
    ops[2].get(ep, got, window.at(), window.key);
    ops[3].flush(ep);
    finish_all(ops);
    same(second, slice(got, 0, 8));
    same(slice(first, 8, 8), slice(got, 8, 8));
}

/* As NIXL makes them: the requests are freed at once, and a flush and a message follow. */
TEST_P(BusyTarget, BatchesFinish)
{
    constexpr size_t COUNT = 3000, PIECE = 512;
    open_with(UCP_ERR_HANDLING_MODE_PEER);
    Window window(*b, ep, COUNT * PIECE), local(*a, nullptr, COUNT * PIECE);
    ucp_request_param_t param = {};
    param.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_MULTI_SEND;
    param.memh = local.memh;
    for (size_t round = 0; round < 4; round++) {
        bool is_put = round % 2 == 0;
        (is_put ? local : window).write(0, pattern(COUNT * PIECE, round));
        for (size_t at = 0; at < COUNT * PIECE; at += PIECE) {
            void *request =
                is_put ? ucp_put_nbx(ep, local.base + at, PIECE, window.at(at), window.key, &param)
                       : ucp_get_nbx(ep, local.base + at, PIECE, window.at(at), window.key, &param);
            require(!UCS_PTR_IS_ERR(request), "the operation starts");
            if (request != nullptr) {
                ucp_request_free(request);
            }
        }
        Op().flush(ep).finish();
        same(pattern(COUNT * PIECE, round), (is_put ? window : local).read(0, COUNT * PIECE));
        Op().send(ep, Bytes(8)).finish();
    }
}

TEST_P(BusyTarget, NeitherAnAtomicNorAFullRingHoldsThemUp)
{
    open_with(UCP_ERR_HANDLING_MODE_NONE);
    Window window(*b, ep, 16);
    Bytes sent = pattern(8, 1), got = blank(8), filler(KiB);
    ok(ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, 1, 8, window.at(8), window.key));
    Op().put(ep, sent, window.at(), window.key).finish();
    same(sent, window.read(0, 8));

    std::deque<Op> sends;
    do {
        sends.emplace_back().am_send(ep, 0, Bytes(), filler);
    } while (sends.back().done() && sends.size() < 10000);
    Op().get(ep, got, window.at(), window.key).finish();
    same(sent, got);
    PutList list;
    list.add(filler.data(), 8, window.at(), window.key);
    Op().put_list(ep, list).finish();
    same(Bytes(8), window.read(0, 8));

    b->paused = false;
    logged([&] {
        finish_all(sends);
        Op().flush(ep).finish();
    });
}

TEST_P(BusyTarget, StaleKeyIsRefused)
{
    open_with(UCP_ERR_HANDLING_MODE_PEER);
    Bytes memory = blank(8), sent = pattern(8, 1);
    ucp_rkey_h key;
    {
        Window window(*b, nullptr, map_params(memory.data(), 8));
        ok(ucp_ep_rkey_unpack(ep, packed_key(b->context, window.memh).data(), &key));
    }
    logged([&] {
        Op().put(ep, sent, reinterpret_cast<uintptr_t>(memory.data()), key)
            .finish(UCS_ERR_INVALID_ADDR);
        Op().flush(ep).finish(UCS_ERR_INVALID_ADDR);
    });
    same(blank(8), memory);
    ucp_rkey_destroy(key);
}

class Unmapped : public Pair
{
protected:
    /* A put or an atomic that fetches nothing may tell of its failure only through the flush. */
    void expect_refused(const std::function<void(Op &)> &start)
    {
        Op op, flush;
        logged([&] {
            start(op);
            op.wait();
            flush.flush(ep).wait();
        });
        expect_status(UCS_ERR_INVALID_ADDR, op.status != UCS_OK ? op.status : flush.status);
    }
};
RUN_OVER(Unmapped, only({"self", "shm", "cma", "tcp"}));

TEST_P(Unmapped, KeyThatHasWorkedReachesNeitherTheMemoryNorALaterRegion)
{
    SKIP_ON_STOCK("checks nothing");
    constexpr size_t SIZE = 100000;
    for (unsigned kind : KINDS) {
        Bytes memory = blank(SIZE), sent = pattern(SIZE, 1), got = blank(SIZE);
        Window neighbour(*b, ep, 8, kind);
        std::optional<Window> window;
        window.emplace(*b, ep, map_params(kind == 0 ? memory.data() : nullptr, SIZE, kind));
        round_trip(ep, *window, SIZE);
        ucp_rkey_h key = std::exchange(window->key, nullptr);
        const uint64_t address = window->at(), one = 1;
        void *base = window->base;

        window.reset();
        window.emplace(*b, ep, map_params(base, SIZE, kind));
        window->write(0, blank(SIZE));
        const ucpx_signal_t signal = {address, key, 1, UCPX_SIGNAL_SET, 0};
        for (size_t size : {size_t{8}, SIZE}) {
            const Data from(sent.data(), size, 0), to(got.data(), size, 0);
            expect_refused([&](Op &op) { op.put(ep, from, address, key); });
            expect_refused([&](Op &op) { op.put(ep, from, address, key, &signal); });
            expect_refused([&](Op &op) { op.get(ep, to, address, key); });
        }
        expect_refused([&](Op &op) { op.put(ep, Bytes(), 0, nullptr, &signal); });
        for (void *reply : {static_cast<void *>(got.data()), static_cast<void *>(nullptr)}) {
            expect_refused(
                [&](Op &op) { op.atomic(ep, UCP_ATOMIC_OP_ADD, 8, &one, reply, address, key); });
        }
        same(blank(SIZE), window->read(0, SIZE));
        same(blank(SIZE), got);
        round_trip(ep, neighbour, 8);
        ucp_rkey_destroy(key);
    }
}

/* The target has begun to answer, and the initiator is too busy to take all of it. */
TEST_P(Unmapped, GetThatIsUnderWayFailsOrHasTheOldBytes)
{
    SKIP_ON_STOCK("checks nothing");
    constexpr size_t SIZE = 16 * MiB;
    for (size_t piece : {SIZE, 8 * KiB}) {
        const Bytes before = pattern(SIZE, 1);
        Bytes memory = before, got = blank(SIZE);
        ep = a->connect(*b);
        std::optional<Window> window(std::in_place, *b, ep, map_params(memory.data(), SIZE));
        Op().get(ep, {got.data(), 8, 0}, window->at(), window->key).finish();

        std::deque<Op> gets;
        for (size_t at = 0; at < SIZE; at += piece) {
            gets.emplace_back().get(ep, {&got[at], piece, 0}, window->at(at), window->key);
        }
        logged([&] {
            a->paused = a != b;
            settle();
            window.reset();
            std::fill(memory.begin(), memory.end(), 0);
            a->paused = false;
            for (Op &get : gets) {
                get.wait();
            }
        });
        for (size_t i = 0; i < gets.size(); i++) {
            if (gets[i].status == UCS_OK) {
                same(slice(before, i * piece, piece), slice(got, i * piece, piece));
            }
        }
    }
}

using OwnRegion = Pair;
RUN_OVER(OwnRegion, only({"self"}));

/* A datatype's callback stands in for another thread, whose copy never ends in the child. */
TEST_P(OwnRegion, ChildUnmapsItThoughACopyWasUnderWayAtTheFork)
{
    SKIP_ON_STOCK("does not wait for copies");
    Window window(*b, ep, 8);
    std::optional<Child> child;
    std::function<void()> fork_now = [&] {
        child.emplace(
            [&](const Channel &) { return ucp_mem_unmap(b->context, window.memh) == UCS_OK; });
    };

    ucp_generic_dt_ops_t ops = {};
    ops.start_pack = [](void *action, const void *, size_t) { return action; };
    ops.start_unpack = [](void *action, void *, size_t) { return action; };
    ops.packed_size = [](void *) { return size_t{8}; };
    ops.pack = [](void *action, size_t, void *dest, size_t) {
        (*static_cast<std::function<void()> *>(action))();
        memset(dest, 0, 8);
        return size_t{8};
    };
    ops.unpack = [](void *, size_t, const void *, size_t) { return UCS_OK; };
    ops.finish = [](void *) {};
    ucp_datatype_t type;
    ok(ucp_dt_create_generic(&ops, &fork_now, &type));

    Op().put(ep, {nullptr, 1, type}, window.at(), window.key).finish();
    ucp_dt_destroy(type);
    EXPECT_TRUE(child.has_value() && child->succeeded());
    same(Bytes(8), window.read(0, 8));
}
