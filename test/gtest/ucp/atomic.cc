/* Atomics of both widths, on each kind of memory. */
#include "harness.h"

#include <algorithm>

class Atomic : public Pair
{
protected:
    struct Case {
        ucp_atomic_op_t opcode;
        ucp_atomic_fetch_op_t legacy_fetch;
        ucp_atomic_post_op_t legacy_post; /* LAST if the operation always fetches */
        uint64_t operand, result;
    };
    /* The sum carries out of both halves. */
    static constexpr uint64_t OLD = 0xf1223344f5667788, X = 0x1f0f00ff3c5aa5c3,
                              NEW = 0x0123456789abcdef;
    static constexpr Case CASES[] = {
        {UCP_ATOMIC_OP_ADD, UCP_ATOMIC_FETCH_OP_FADD, UCP_ATOMIC_POST_OP_ADD, X, OLD + X},
        {UCP_ATOMIC_OP_AND, UCP_ATOMIC_FETCH_OP_FAND, UCP_ATOMIC_POST_OP_AND, X, (OLD & X)},
        {UCP_ATOMIC_OP_OR, UCP_ATOMIC_FETCH_OP_FOR, UCP_ATOMIC_POST_OP_OR, X, OLD | X},
        {UCP_ATOMIC_OP_XOR, UCP_ATOMIC_FETCH_OP_FXOR, UCP_ATOMIC_POST_OP_XOR, X, OLD ^ X},
        {UCP_ATOMIC_OP_SWAP, UCP_ATOMIC_FETCH_OP_SWAP, UCP_ATOMIC_POST_OP_LAST, X, X},
        {UCP_ATOMIC_OP_CSWAP, UCP_ATOMIC_FETCH_OP_CSWAP, UCP_ATOMIC_POST_OP_LAST, OLD, NEW},
        {UCP_ATOMIC_OP_CSWAP, UCP_ATOMIC_FETCH_OP_CSWAP, UCP_ATOMIC_POST_OP_LAST, X, OLD}};

    /* The low bytes of the value, between bytes that must not change. */
    static Bytes framed(uint64_t value, size_t width)
    {
        Bytes bytes = blank(3 * width);
        memcpy(&bytes[width], &value, width);
        return bytes;
    }

    void check(const Window &window, const Case &test, size_t width, bool fetch, bool legacy)
    {
        SCOPED_TRACE(testing::Message() << "opcode " << test.opcode << ", width " << width
                                        << ", fetch " << fetch << ", legacy " << legacy);
        window.write(0, framed(OLD, width));
        Bytes reply = framed(NEW, width), operand = bytes_at(&test.operand, width);
        uint64_t address = window.at(width);
        if (!legacy) {
            Op().atomic(ep, test.opcode, width, operand.data(), fetch ? &reply[width] : nullptr,
                        address, window.key)
                .finish();
        } else if (fetch) {
            Legacy::finish(ucp_atomic_fetch_nb(ep, test.legacy_fetch, test.operand, &reply[width],
                                               width, address, window.key, Legacy::on_send));
        } else {
            ok(ucp_atomic_post(ep, test.legacy_post, test.operand, width, address, window.key));
        }
        same(framed(fetch ? OLD : NEW, width), reply);
        Op().flush(ep).finish();
        same(framed(test.result, width), window.read(0, 3 * width));
    }

    static uint64_t word(const Window &window)
    {
        uint64_t value;
        memcpy(&value, window.read(0, sizeof(value)).data(), sizeof(value));
        return value;
    }
};
RUN_OVER(Atomic, every_transport() + foreign(every_transport(), {ORIGIN}) +
                     foreign(only({"shm", "rc_mlx5"}), {BOTH}));

TEST_P(Atomic, EveryOperationWorksAtBothWidthsOnAPeerAndOnOneself)
{
    for (Node *target : {b, a}) {
        ep = a->connect(*target);
        for (unsigned kind : KINDS) {
            Window window(*target, ep, 24, kind);
            for (const Case &test : CASES) {
                for (int variant = 0; variant < 8; variant++) {
                    bool fetch = variant & 2;
                    if (fetch || test.legacy_post != UCP_ATOMIC_POST_OP_LAST) {
                        check(window, test, variant & 1 ? 4 : 8, fetch, variant & 4);
                    }
                }
            }
        }
    }
}

TEST_P(Atomic, FetchingAddsFromAllOriginsEachSeeADifferentValue)
{
    Node &third = a == b ? *a : add_node(GetParam());
    ucp_ep_h eps[] = {ep, b->connect(*b), third.connect(*b)};
    for (unsigned kind : KINDS) {
        Window window(*b, nullptr, 8, kind);
        window.write(0, Bytes(8));
        ucp_rkey_h keys[3];
        for (size_t i = 0; i < 3; i++) {
            ok(ucp_ep_rkey_unpack(eps[i], packed_key(b->context, window.memh).data(), &keys[i]));
        }
        const uint64_t one = 1;
        std::vector<uint64_t> seen(scaled(2400));
        std::deque<Op> ops(seen.size());
        for (size_t i = 0; i < seen.size(); i++) {
            ops[i].atomic(eps[i % 3], UCP_ATOMIC_OP_ADD, 8, &one, &seen[i], window.at(),
                          keys[i % 3]);
        }
        finish_all(ops);
        std::sort(seen.begin(), seen.end());
        for (size_t i = 0; i < seen.size(); i++) {
            ASSERT_EQ(i, seen[i]);
        }
        EXPECT_EQ(seen.size(), word(window));
        std::for_each(keys, keys + 3, ucp_rkey_destroy);
    }
}

/* OpenSHMEM keeps the operand on its stack, and neither waits for nor frees the operation. */
TEST_P(Atomic, PostedOperationsCopyTheirOperandAndGiveNoRequest)
{
    const uint64_t count = scaled(8000);
    for (unsigned kind : KINDS) {
        Window window(*b, ep, 8, kind);
        window.write(0, Bytes(8));
        ucp_request_param_t param = {};
        param.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE;
        param.datatype = ucp_dt_make_contig(8);
        for (uint64_t i = 1; i <= count; i++) {
            void *result =
                ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &i, 1, window.at(), window.key, &param);
            require(result == nullptr, "a posted atomic gives no request");
        }
        Op().flush(ep).finish();
        EXPECT_EQ(count * (count + 1) / 2, word(window));
    }
}

TEST_P(Atomic, WorkerFlushCoversThoseThatAreStillQueued)
{
    SKIP_ON_STOCK("misses atomics queued behind a full ring in a worker flush");
    const uint64_t count = scaled(40000);
    Window window(*b, ep, 8);
    round_trip(ep, window, 8);
    window.write(0, Bytes(8));
    for (uint64_t i = 0; i < count; i++) {
        ok(ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, 1, 8, window.at(), window.key));
    }
    a->paused = a != b; /* lets the target answer all that has left so far */
    settle();
    a->paused = false;
    Op().flush(*a).finish();
    EXPECT_EQ(count, word(window));
}

/* Open MPI ends an MPI_Rput by adding 0 at the target address rounded down. */
TEST_P(Atomic, AddingZeroMayReachJustOutsideTheRegion)
{
    Bytes memory = pattern(64, 1);
    Window window(*b, ep, map_params(&memory[13], 2));
    uint64_t zero = 0, fetched = 0;
    Op().atomic(ep, UCP_ATOMIC_OP_ADD, 8, &zero, &fetched, window.at() - 5, window.key).finish();
    same(slice(memory, 8, 8), bytes_at(&fetched, 8));
    same(pattern(64, 1), memory);
}
