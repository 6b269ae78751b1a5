/* A flag never shows before its data, though the fabric reorders writes and PCIe holds them up. */
#include "links.h"

constexpr unsigned DETOUR_US = 10000, LATE_US = 50000;

class NicOrder : public Links
{
protected:
    /* Starts operations that set the flag to 1 once the data is at the start of the window. */
    using Producer = std::function<void(const Bytes &data, const Window &window, const Window &flag,
                                        std::deque<Op> &ops)>;

    void TearDown() override
    {
        if (model != nullptr && !IsSkipped()) {
            model->show_writes_late(MLX5_MODEL_ANY, 0);
            model->reorder_writes(0);
        }
        Links::TearDown();
    }

    void start(const char *atomic_mode)
    {
        open_with({{"ATOMIC_MODE", atomic_mode}});
        if (has_two_rails()) {
            warm_up();
        } else {
            transfer(ep, *b);
        }
    }

    /* With one NIC its writes are reordered. With two, those of each in turn show late. */
    void in_each_trouble(const std::function<void(size_t size)> &body)
    {
        for (int device = 0; device < (has_two_rails() ? 2 : 1); device++) {
            if (has_two_rails()) {
                model->show_writes_late(device, LATE_US);
            } else {
                model->reorder_writes(DETOUR_US);
            }
            for (size_t size : {size_t{8}, 5 * KiB, MiB}) {
                SCOPED_TRACE(std::to_string(size) + " bytes, device " + std::to_string(device));
                body(size);
            }
            model->show_writes_late(MLX5_MODEL_ANY, 0);
            model->reorder_writes(0);
        }
    }

    void expect_data_first(const Producer &produce)
    {
        for (const char *mode : {"cpu", "device"}) {
            SCOPED_TRACE(mode);
            start(mode);
            in_each_trouble([&](size_t size) {
                Window window(*b, ep, size), flag(*b, ep, 8);
                const Bytes data = pattern(size, size);
                std::deque<Op> ops;
                ucpx_signal_reset(flag.word());
                produce(data, window, flag, ops);
                until([&] { return ucpx_signal_read(flag.word()) == 1; });
                same(data, window.read(0, size));
                finish_all(ops);
                Op().flush(ep).finish();
            });
            remove_nodes();
        }
    }

    void put_and_fence(const Bytes &data, const Window &window, std::deque<Op> &ops)
    {
        ops.emplace_back().put(ep, data, window.at(), window.key);
        ok(ucp_worker_fence(a->worker));
    }

    const uint64_t one = 1;
};
RUN_OVER(NicOrder, only({"rc_mlx5", "rc_verbs"}) + two_rails({"rc_mlx5", "rc_verbs"}));

TEST_P(NicOrder, FenceKeepsAPutBehindAPut)
{
    expect_data_first([this](auto &data, auto &window, auto &flag, auto &ops) {
        put_and_fence(data, window, ops);
        ops.emplace_back().put(ep, {&one, 8, 0}, flag.at(), flag.key);
    });
}

TEST_P(NicOrder, FenceKeepsAnAtomicBehindAPut)
{
    expect_data_first([this](auto &data, auto &window, auto &flag, auto &ops) {
        put_and_fence(data, window, ops);
        ops.emplace_back().atomic(ep, UCP_ATOMIC_OP_ADD, 8, &one, nullptr, flag.at(), flag.key);
    });
}

TEST_P(NicOrder, FenceKeepsAListBehindAPut)
{
    PutList list;
    expect_data_first([&](auto &data, auto &window, auto &flag, auto &ops) {
        put_and_fence(data, window, ops);
        list = {};
        list.add(&one, 8, flag.at(), flag.key);
        ops.emplace_back().put_list(ep, list);
    });
}

TEST_P(NicOrder, SignalFollowsItsOwnDataAndAStrongOneAllData)
{
    for (uint32_t op : {UCPX_SIGNAL_SET, UCPX_SIGNAL_ADD}) {
        expect_data_first([&](auto &data, auto &window, auto &flag, auto &ops) {
            const ucpx_signal_t signal = {flag.at(), flag.key, 1, op, 0};
            ops.emplace_back().put(ep, data, window.at(), window.key, &signal);
        });
        expect_data_first([&](auto &data, auto &window, auto &flag, auto &ops) {
            const ucpx_signal_t signal = {flag.at(), flag.key, 1, op, UCPX_SIGNAL_FLAG_STRONG};
            ops.emplace_back().put(ep, data, window.at(), window.key);
            ops.emplace_back().put(ep, Bytes(), 0, nullptr, &signal);
        });
    }
}

TEST_P(NicOrder, SetSignalFollowsEveryElementOfAList)
{
    PutList list;
    expect_data_first([&](auto &data, auto &window, auto &flag, auto &ops) {
        const ucpx_signal_t signal = {flag.at(), flag.key, 1, UCPX_SIGNAL_SET, 0};
        list = {};
        for (size_t offset = 0; offset < data.size(); offset += data.size() / 4) {
            list.add(&data[offset], data.size() / 4, window.at(offset), window.key);
        }
        ops.emplace_back().put_list(ep, list, &signal);
    });
}

TEST_P(NicOrder, FenceKeepsAGetBehindAPut)
{
    start("cpu");
    in_each_trouble([this](size_t size) {
        Window window(*b, ep, size);
        const Bytes data = pattern(size, size);
        Bytes first = blank(8), last = blank(8);
        std::deque<Op> ops;
        put_and_fence(data, window, ops);
        ops.emplace_back().get(ep, first, window.at(), window.key);
        ops.emplace_back().get(ep, last, window.at(size - 8), window.key);
        finish_all(ops);
        same(slice(data, 0, 8), first);
        same(slice(data, size - 8, 8), last);
        Op().flush(ep).finish();
    });
}

TEST_P(NicOrder, FenceKeepsAMessageBehindAPutOrAnAtomic)
{
    start("device");
    in_each_trouble([this](size_t size) {
        Window window(*b, ep, size), counter(*b, ep, 8);
        const Bytes data = pattern(size, size);
        Bytes at_arrival;
        uint64_t count_at_arrival = 0;
        std::deque<Op> ops;
        ucpx_signal_reset(counter.word());
        ops.emplace_back()
            .then([&] {
                count_at_arrival = ucpx_signal_read(counter.word());
                at_arrival = window.read(0, size);
            })
            .recv(*b, Bytes());
        ops.emplace_back().atomic(ep, UCP_ATOMIC_OP_ADD, 8, &one, nullptr, counter.at(),
                                  counter.key);
        put_and_fence(data, window, ops);
        ops.emplace_back().send(ep, Bytes());
        finish_all(ops);
        EXPECT_EQ(1U, count_at_arrival);
        same(data, at_arrival);
        Op().flush(ep).finish();
    });
}

/* The atomic above forces a flush. Without one, only the lanes decide whether there must be one. */
TEST_P(NicOrder, FenceKeepsAMessageBehindAPutAlone)
{
    start("cpu");
    in_each_trouble([this](size_t size) {
        Window window(*b, ep, size);
        const Bytes data = pattern(size, size);
        std::deque<Op> ops;
        put_and_fence(data, window, ops);
        ops.emplace_back().send(ep, Bytes());
        Op().recv(*b, Bytes()).finish();
        same(data, window.read(0, size));
        finish_all(ops);
        Op().flush(ep).finish();
    });
}

/* Whatever tells the target afterwards, by any means, may count on the data. */
TEST_P(NicOrder, FlushEndsOnlyWhenThePutsAreVisible)
{
    start("cpu");
    for (bool of_worker : {false, true}) {
        in_each_trouble([&](size_t size) {
            Window window(*b, ep, size);
            const Bytes data = pattern(size, size);
            model->show_writes_late(MLX5_MODEL_ANY, LATE_US);
            Op().put(ep, data, window.at(), window.key).finish();
            Op flush;
            (of_worker ? flush.flush(*a) : flush.flush(ep)).finish();
            same(data, window.read(0, size));
        });
    }
}

TEST_P(NicOrder, RendezvousByPutEndsOnlyWhenEveryStripeIsVisible)
{
    open_forcing(RNDV_PUT);
    if (has_two_rails()) {
        warm_up();
    }
    const uint64_t before = count(MLX5_MODEL_WRITE_BYTES);
    in_each_trouble([this](size_t size) { transfer(ep, *b, size); });
    EXPECT_GE(count(MLX5_MODEL_WRITE_BYTES) - before, MiB);
}

using NicOrderCost = Links;
RUN_OVER(NicOrderCost, only({"rc_mlx5", "rc_verbs"}));

TEST_P(NicOrderCost, OnlyAFlushAfterWritesTakesARead)
{
    open();
    Window window(*b, ep, 8);
    Bytes word = pattern(8, 1);
    round_trip(ep, window, 8);
    transfer(ep, *b);

    const uint64_t before = count(MLX5_MODEL_READ);
    Op().flush(ep).finish();
    EXPECT_EQ(before, count(MLX5_MODEL_READ));
    for (int i = 0; i < 5; i++) {
        Op().put(ep, word, window.at(), window.key).finish();
        ok(ucp_worker_fence(a->worker));
    }
    Op().flush(ep).finish();
    Op().flush(ep).finish();
    EXPECT_EQ(before + 1, count(MLX5_MODEL_READ));
}

/* The puts were acknowledged, so the read that goes unanswered loses nothing. */
TEST_P(NicOrderCost, FlushSucceedsThoughTheTargetLeavesOnSeeingThePut)
{
    open();
    Bytes memory = blank(8), word = pattern(8, 1);
    Op flush;
    {
        Window window(*b, ep, map_params(memory.data(), 8));
        transfer(ep, *b);
        const uint64_t before = count(MLX5_MODEL_SIGNALLED);
        Op().put(ep, word, window.at(), window.key).finish();
        flush.flush(ep);
        a->paused = true;
        until([&] { return count(MLX5_MODEL_SIGNALLED) > before && memory == word; });
    }
    b->destroy();
    a->paused = false;
    flush.finish();
}
