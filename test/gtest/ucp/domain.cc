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

    /* Every 64-bit operation and both signals, from an endpoint to b. */
    void expect_every_update(ucp_ep_h from, unsigned kind = 0)
    {
        const struct {
            ucp_atomic_op_t op;
            uint64_t operand, before;
        } steps[] = {{UCP_ATOMIC_OP_ADD, 6, 0},  {UCP_ATOMIC_OP_OR, 9, 6},
                     {UCP_ATOMIC_OP_AND, 5, 15}, {UCP_ATOMIC_OP_XOR, 3, 5},
                     {UCP_ATOMIC_OP_SWAP, 8, 6}, {UCP_ATOMIC_OP_CSWAP, 8, 8}};
        Window window(*b, from, 16, kind);
        window.write(0, Bytes(16));
        for (const auto &step : steps) {
            uint64_t reply = 20;
            Op().atomic(from, step.op, 8, &step.operand, &reply, window.at(), window.key).finish();
            EXPECT_EQ(step.before, reply);
        }
        for (const auto &[op, after] : {std::pair{UCPX_SIGNAL_ADD, 23U}, {UCPX_SIGNAL_SET, 3U}}) {
            const ucpx_signal_t signal = {window.at(), window.key, 3, op, 0};
            const Bytes data = pattern(8, op);
            Op().put(from, data, window.at(8), window.key, &signal).finish();
            Op().flush(from).finish();
            EXPECT_EQ(after, *window.word());
            same(data, window.read(8, 8));
        }
    }

    uint64_t nic_atomics() const
    {
        return count(MLX5_MODEL_FETCH_ADD) + count(MLX5_MODEL_COMPARE_SWAP);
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
    options.context.features &= ~UCP_FEATURE_AMO32;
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

TEST_P(Domain, GuessLeavesAllToTheCpusIfTheContextAsksForAWidthThatTheNicLacks)
{
    open_three("guess");
    EXPECT_EQ(0, add_from_all());
}

TEST_P(Domain, CoherentNicLeavesPeersThatMapTheMemoryToTheirCpus)
{
    model->set_atomics(COHERENT_ATOMICS);
    open_three("device");
    EXPECT_EQ(1, add_from_all());
}

TEST_P(Domain, NicWithoutAtomicsLeavesThemToTheCpus)
{
    model->set_atomics(NO_ATOMICS);
    options.context.features &= ~UCP_FEATURE_AMO32;
    for (const std::string mode : {"guess", "device"}) {
        const Lines log = logged([&] { open_three(mode.c_str()); });
        EXPECT_EQ(mode == "device" ? 2U : 0U, count_containing(log, "UCX_ATOMIC_MODE"));
        EXPECT_EQ(0, add_from_all());
        remove_nodes();
    }
}

TEST_P(Domain, TargetPassesTheUpdatesOfAPeerWithNoLaneToTheNicThroughIt)
{
    const std::string all = "shm,tcp," + GetParam().name;
    options.context.features &= ~UCP_FEATURE_AMO32;
    b = &add_node(GetParam().with({{"TLS", all.c_str()}, {"NET_DEVICES", "lo,mlx5_0:1"}}), options);
    for (const char *name : {"shm", "tcp"}) {
        for (unsigned kind : KINDS) {
            const uint64_t before = nic_atomics();
            expect_every_update(add_node(transport(name)).connect(*b), kind);
            EXPECT_GE(nic_atomics() - before, 8U);
        }
    }

    origins = {&add_node(transport("shm")), &add_node(transport("tcp")), &add_node(GetParam())};
    for (size_t i = 0; i < origins.size(); i++) {
        eps[i] = origins[i]->connect(*b);
    }
    EXPECT_EQ(3, add_from_all());
}

TEST_P(Domain, UpdateThatTheTargetCannotPassThroughItsNicFailsAlone)
{
    const std::string all = "tcp," + GetParam().name;
    b = &add_node(GetParam().with(
        {{"TLS", all.c_str()}, {"NET_DEVICES", "lo,mlx5_0:1"}, {"ATOMIC_MODE", "device"}}));
    ep = add_node(transport("tcp")).connect(*b);
    {
        Window window(*b, ep, 8);
        uint64_t one = 1, reply = 0;
        model->fail_wqe(1, WQE_FETCH_ADD, NO_ANSWER);
        logged([&] {
            expect_error(
                Op().atomic(ep, UCP_ATOMIC_OP_ADD, 8, &one, &reply, window.at(), window.key)
                    .wait());
        });
        same(blank(8), window.read(0, 8));
    }
    expect_every_update(ep);
}

/* A plain write could fall between the load and the store of the NIC's add. */
TEST_P(Domain, SetSignalIsAnAtomicOfTheNic)
{
    open_three("device");
    expect_every_update(eps[2]);

    Window window(*b, eps[2], 8);
    const ucpx_signal_t signal = {window.at(), window.key, 7, UCPX_SIGNAL_SET, 0};
    const uint64_t written = count(MLX5_MODEL_WRITE_BYTES), atomics = nic_atomics();
    Op().put(eps[2], Bytes(), 0, nullptr, &signal).finish();
    Op().flush(eps[2]).finish();
    EXPECT_EQ(7U, *window.word());
    EXPECT_EQ(written, count(MLX5_MODEL_WRITE_BYTES));
    EXPECT_GT(nic_atomics(), atomics);
}

TEST_P(Domain, NarrowAtomicsNeverGoThroughTheNic)
{
    constexpr size_t ROUNDS = 170;
    for (const char *mode : {"device", "guess"}) {
        open_three(mode);
        for (unsigned kind : KINDS) {
            Window window(*b, nullptr, 8, kind);
            const uint64_t before = nic_atomics();
            const uint32_t one = 1;
            window.write(0, Bytes(4));
            from_all(window, ROUNDS, [&](Op &op, ucp_ep_h from, ucp_rkey_h key, size_t) {
                op.atomic(from, UCP_ATOMIC_OP_ADD, 4, &one, nullptr, window.at(), key);
            });
            EXPECT_EQ(3 * ROUNDS, uint32_t(*window.word()));
            same(blank(4), window.read(4, 4));
            EXPECT_EQ(before, nic_atomics());
        }
        remove_nodes();
    }
}

/* Each origin has its own bits, so what it fetches of them shows whether an update was lost. */
TEST_P(Domain, ContendedBitOperationsAndAddsLoseNothing)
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
            const uint64_t operand = is_add ? 1 << 8 : step == UCP_ATOMIC_OP_AND ? ~bit : bit;
            op.atomic(from, step, width, &operand, &fetched[i], window.at(), key);
        });
        for (size_t i = 0; i < fetched.size(); i++) {
            if (i / 3 % 5 < 4) {
                ASSERT_EQ(i / 3 % 5 % 2, fetched[i] >> i % 3 & 1) << i;
            }
        }
        EXPECT_EQ(3 * ROUNDS / 5 << 8, *window.word());
        EXPECT_EQ(width == 8, count(MLX5_MODEL_SEND) - sends < 10);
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
