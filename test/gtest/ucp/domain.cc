/* The atomics rule: whoever asks, one domain updates a word. */
#include "links.h"

#include <algorithm>
#include <array>

/* The values of enum ibv_atomic_cap. */
constexpr int NO_ATOMICS = 0, COHERENT_ATOMICS = 2;

class Domain : public Links
{
protected:
    /* The owner b, a peer that maps its memory, and one that has only the NIC. */
    void open_three(const char *mode)
    {
        const std::string local = std::string("self,shm,") + GetParam().name;
        const Transport near = GetParam().with({{"TLS", local.c_str()}, {"ATOMIC_MODE", mode}});
        b = &add_node(near, options);
        origins = {b, &add_node(near, options), &add_node(GetParam(), options)};
        for (size_t i = 0; i < origins.size(); i++) {
            eps[i] = origins[i]->connect(*b);
        }
    }

    /* Calls back so many times for each origin in turn, and then flushes. */
    void from_all(const Window &window, size_t rounds,
                  const std::function<void(Op &, ucp_ep_h, ucp_rkey_h, size_t)> &start)
    {
        ucp_rkey_h keys[3];
        for (size_t i = 0; i < 3; i++) {
            ok(ucp_ep_rkey_unpack(eps[i], packed_key(b->context, window.memh).data(), &keys[i]));
        }
        std::deque<Op> ops(3 * rounds);
        for (size_t i = 0; i < ops.size(); i++) {
            start(ops[i], eps[i % 3], keys[i % 3], i);
            progress();
        }
        finish_all(ops);
        for (size_t i = 0; i < 3; i++) {
            Op().flush(eps[i]).finish();
            ucp_rkey_destroy(keys[i]);
        }
    }

    /* Fetching adds, posted adds and signals. Returns how many of each 3 the NIC has done. */
    double add_from_all()
    {
        constexpr size_t ROUNDS = 150;
        Window window(*b, nullptr, 8, UCP_MEM_MAP_ALLOCATE);
        *window.word() = 0;
        const uint64_t one = 1, before = count(MLX5_MODEL_FETCH_ADD);
        std::vector<uint64_t> fetched(3 * ROUNDS);
        from_all(window, ROUNDS, [&](Op &op, ucp_ep_h from, ucp_rkey_h key, size_t i) {
            const ucpx_signal_t signal = {window.at(), key, 1, UCPX_SIGNAL_ADD, 0};
            if (i / 3 % 3 == 0) {
                op.put(from, Bytes(), 0, nullptr, &signal);
            } else {
                op.atomic(from, UCP_ATOMIC_OP_ADD, 8, &one, i / 3 % 3 == 1 ? &fetched[i] : nullptr,
                          window.at(), key);
            }
        });
        EXPECT_EQ(3 * ROUNDS, *window.word());
        return double(count(MLX5_MODEL_FETCH_ADD) - before) / ROUNDS;
    }

    std::string info() const
    {
        return joined(printed([&](FILE *file) { ucp_ep_print_info(eps[0], file); })) +
               joined(printed([&](FILE *file) { ucp_context_print_info(b->context, file); }));
    }

    /* Both widths, and a signal, fail inside the call with one line that says all. */
    void expect_unsupported(ucp_ep_h from, const std::string &lane)
    {
        Window window(*b, from, 8);
        const ucpx_signal_t signal = {window.at(), window.key, 1, UCPX_SIGNAL_ADD, 0};
        uint64_t operand = 1, reply = 0;
        for (const char *what : {"32-bit atomic xor", "64-bit atomic swap", "64-bit atomic add"}) {
            Op op;
            Lines log = logged([&] {
                if (strstr(what, "add") != nullptr) {
                    op.put(from, Bytes(), 0, nullptr, &signal);
                } else if (what[0] == '3') {
                    op.atomic(from, UCP_ATOMIC_OP_XOR, 4, &operand, nullptr, window.at(),
                              window.key);
                } else {
                    op.atomic(from, UCP_ATOMIC_OP_SWAP, 8, &operand, &reply, window.at(),
                              window.key);
                }
            });
            expect_status(UCS_ERR_UNSUPPORTED, op.status);
            ASSERT_EQ(1U, log.size()) << joined(log);
            for (const char *words : {what, lane.c_str(), "UCX_ATOMIC_MODE=cpu"}) {
                EXPECT_EQ(1U, count_containing(log, words)) << log[0];
            }
        }
        same(blank(8), window.read(0, 8));
        round_trip(from, window, 8);
    }

    std::array<Node *, 3> origins = {};
    std::array<ucp_ep_h, 3> eps = {};
};
RUN_OVER(Domain, only({"rc_mlx5", "rc_verbs"}));

TEST_P(Domain, InCpuModeNoAddGoesThroughTheNic)
{
    open_three("cpu");
    EXPECT_EQ(0, add_from_all());
    EXPECT_EQ(std::string::npos, info().find("device mlx5_"));
}

TEST_P(Domain, InDeviceModeEveryAddGoesThroughTheNic)
{
    open_three("device");
    EXPECT_EQ(3, add_from_all());
    EXPECT_NE(std::string::npos, info().find("device mlx5_")) << info();
}

TEST_P(Domain, GuessTakesTheNicOnlyIfTheJobMaySpanHosts)
{
    options.context.field_mask |=
        UCP_PARAM_FIELD_ESTIMATED_NUM_EPS | UCP_PARAM_FIELD_ESTIMATED_NUM_PPN;
    options.context.estimated_num_ppn = 3;
    for (size_t processes : {3, 6}) {
        options.context.estimated_num_eps = processes;
        open_three("guess");
        EXPECT_EQ(processes == 3 ? 0 : 3, add_from_all());
        remove_nodes();
    }
}

TEST_P(Domain, CoherentNicLeavesPeersThatMapTheMemoryToTheirCpus)
{
    model->set_atomics(COHERENT_ATOMICS);
    open_three("device");
    EXPECT_EQ(1, add_from_all());
}

TEST_P(Domain, NicWithoutAtomicsIsNotGuessedAndCannotBeInsistedOn)
{
    model->set_atomics(NO_ATOMICS);
    open_three("guess");
    EXPECT_EQ(0, add_from_all());
    remove_nodes();

    open_three("device");
    expect_unsupported(eps[0], "self");
    expect_unsupported(eps[2], GetParam().name);
}

TEST_P(Domain, PeerThatMayNotUseTheNicIsRefusedAtOnce)
{
    const std::string all = "shm,tcp," + GetParam().name;
    b = &add_node(GetParam().with({{"TLS", all.c_str()}, {"NET_DEVICES", "lo,mlx5_0:1"}}));
    for (const char *name : {"shm", "tcp"}) {
        expect_unsupported(add_node(transport(name)).connect(*b), name);
    }
}

/* Each origin has its own bits, so what it fetches of them shows whether an update was lost. */
TEST_P(Domain, ContendedBitOperationsAndNarrowAddsLoseNothing)
{
    constexpr ucp_atomic_op_t STEPS[] = {UCP_ATOMIC_OP_OR, UCP_ATOMIC_OP_AND, UCP_ATOMIC_OP_XOR,
                                         UCP_ATOMIC_OP_XOR, UCP_ATOMIC_OP_ADD};
    constexpr size_t ROUNDS = 30;
    open_three("device");
    for (size_t width : {4, 8}) {
        Window window(*b, nullptr, 8, UCP_MEM_MAP_ALLOCATE);
        *window.word() = 0;
        std::vector<uint64_t> fetched(3 * ROUNDS);
        const uint64_t sends = count(MLX5_MODEL_SEND);
        from_all(window, ROUNDS, [&](Op &op, ucp_ep_h from, ucp_rkey_h key, size_t i) {
            const ucp_atomic_op_t step = STEPS[i / 3 % 5];
            const bool is_add = step == UCP_ATOMIC_OP_ADD;
            const uint64_t bit = 1U << i % 3;
            const uint64_t operand = is_add ? 1 : step == UCP_ATOMIC_OP_AND ? ~bit : bit;
            op.atomic(from, step, is_add ? 4 : width, &operand, &fetched[i],
                      window.at(is_add ? 4 : 0), key);
        });
        for (size_t i = 0; i < fetched.size(); i++) {
            if (i / 3 % 5 < 4) {
                ASSERT_EQ(i / 3 % 5 % 2, fetched[i] >> i % 3 & 1) << i;
            }
        }
        EXPECT_EQ(3 * ROUNDS / 5 << 32, *window.word());
        EXPECT_LT(count(MLX5_MODEL_SEND) - sends, 10U);
    }
}

/* Every value that is swapped in comes out exactly once, and the other half of the word stays. */
TEST_P(Domain, ContendedSwapsAndCompareSwapsPassEachValueOnOnce)
{
    constexpr size_t ROUNDS = 20;
    open_three("device");
    for (size_t width : {4, 8}) {
        Window window(*b, nullptr, 16, UCP_MEM_MAP_ALLOCATE);
        window.write(width, Bytes(width));
        std::vector<uint64_t> values(3 * ROUNDS), expected = {0};
        from_all(window, ROUNDS, [&](Op &op, ucp_ep_h from, ucp_rkey_h key, size_t i) {
            values[i] = i + 1;
            op.atomic(from, i % 2 ? UCP_ATOMIC_OP_CSWAP : UCP_ATOMIC_OP_SWAP, width,
                      i % 2 ? &i : &values[i], &values[i], window.at(width), key);
        });

        std::vector<uint64_t> taken(1);
        memcpy(taken.data(), window.base + width, width);
        for (size_t i = 0; i < values.size(); i++) {
            if (i % 2 == 0 || values[i] == i) {
                expected.push_back(i + 1);
                taken.push_back(values[i]);
            }
        }
        std::sort(taken.begin(), taken.end());
        EXPECT_EQ(expected, taken);
        same(blank(width), window.read(0, width));
    }
}

TEST_P(Domain, NarrowAtomicReachesARegionOfFourBytes)
{
    open_with({{"ATOMIC_MODE", "device"}});
    for (size_t half : {0, 1}) {
        alignas(8) uint32_t words[] = {5, 5}, operand = 2, reply = 0;
        Window window(*b, ep, map_params(&words[half], 4));
        Op().atomic(ep, UCP_ATOMIC_OP_ADD, 4, &operand, &reply, window.at(), window.key).finish();
        EXPECT_EQ(5U, reply);
        EXPECT_EQ(7U, words[half]);
        EXPECT_EQ(5U, words[1 - half]);
    }
}
