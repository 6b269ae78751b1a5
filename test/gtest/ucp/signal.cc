/* Put with signal. */
#include "links.h"

#include <cmath>
#include <list>
#include <random>
#include <sched.h>
#include <thread>

static const Settings BY_CPU = {{"ATOMIC_MODE", "cpu"}}, BY_DEVICE = {{"ATOMIC_MODE", "device"}};

/* Three words, of which the middle one is a signal that starts as 0. */
struct Flag : Window {
    Flag(const Node &owner, ucp_ep_h ep, unsigned kind = 0) : Window(owner, ep, 24, kind)
    {
        ucpx_signal_reset(word(8));
    }

    ucpx_signal_t signal(uint64_t value = 1, uint32_t op = UCPX_SIGNAL_ADD,
                         uint32_t flags = 0) const
    {
        return {at(8), key, value, op, flags};
    }

    uint64_t value() const
    {
        return ucpx_signal_read(word(8));
    }

    void await(uint64_t expected, Where at = {}) const
    {
        until([&] { return value() == expected; }, at);
        same(blank(8), read(0, 8), at);
        same(blank(8), read(16, 8), at);
    }
};

class Signal : public Links
{
protected:
    /* Runs the body in each domain of atomics that the transport has. */
    void in_each_domain(const std::function<void()> &body)
    {
        for (const Settings *domain : {&BY_CPU, &BY_DEVICE}) {
            is_nic_domain = domain == &BY_DEVICE;
            if (domain == &BY_CPU || over_rdma()) {
                SCOPED_TRACE(domain->front().second);
                open_with(*domain);
                if (has_two_rails()) {
                    warm_up();
                }
                body();
                mend();
                remove_nodes();
            }
        }
    }

    /* Slows down the rail that signals are the less likely to take. */
    void delay_a_rail()
    {
        if (has_two_rails()) {
            delay(link_of(ep, 1));
        }
    }

    bool is_nic_domain = false;
};
RUN_OVER(Signal, every_transport() + two_rails() +
                     foreign(only({"shm", "cma", "tcp", "rc_mlx5"}), {ORIGIN}));

/* A ring of slots at one peer, each with its signal in a table, and the peer's watch on them. */
class Ring
{
public:
    static constexpr size_t SLOTS = 64, SMALL = 20000, LARGE = 700001, STRIDE = 16;

    Ring(const Node &peer, ucp_ep_h ep, unsigned kind)
        : ep(ep), data(peer, ep, place(SLOTS), kind),
          words(peer, ep, SLOTS * STRIDE, kind), table{words.at(), words.key, SLOTS, STRIDE}
    {
        for (size_t slot = 0; slot < SLOTS; slot++) {
            ucpx_signal_reset(words.word(slot * STRIDE));
        }
    }

    /* Starts a put to the next slot, unless that is in use. */
    bool post(uint32_t dice, unsigned large_odds)
    {
        Slot &slot = slots[next];
        if (slot.source != nullptr) {
            return false;
        }
        size_t most = next == 0 && dice % large_odds == 0 ? LARGE : dice % 61 == 0 ? SMALL : 300;
        slot.length = most == LARGE ? LARGE - dice % 999 : dice / 64 % most;
        slot.source = &source[dice % 4093];

        /* Either way, a slot's signal counts its uses. */
        ucpx_signal_t signal = {0, nullptr, ++slot.uses, UCPX_SIGNAL_SET, 0};
        if (dice % 3 != 0) {
            signal.value = 1;
            signal.op = UCPX_SIGNAL_ADD;
        }
        static const ucp_request_param_t plain = {};
        ok(ucpx_signal_at(&table, next, &signal));
        void *request = ucpx_put_signal_nbx(ep, slot.source, slot.length, data.at(place(next)),
                                            data.key, &signal, &plain);
        if (UCS_PTR_IS_PTR(request)) {
            ucp_request_free(request);
        } else {
            ok(UCS_PTR_STATUS(request));
        }
        next = (next + 1) % SLOTS;
        return true;
    }

    /* Checks and frees the slots whose signals have come, in whatever order. */
    size_t look()
    {
        size_t seen = 0;
        for (size_t i = 0; i < SLOTS; i++) {
            Slot &slot = slots[i];
            if (slot.source != nullptr && ucpx_signal_read(words.word(i * STRIDE)) == slot.uses) {
                uint8_t *start = data.base + place(i);
                require(memcmp(start, slot.source, slot.length) == 0, "the data is there first");
                memset(start, JUNK, slot.length);
                slot.source = nullptr;
                seen++;
            }
        }
        return seen;
    }

    void check_the_rest() const
    {
        Op().flush(ep).finish();
        same(blank(place(SLOTS)), data.read(0, place(SLOTS)));
        for (size_t i = 0; i < SLOTS; i++) {
            EXPECT_EQ(slots[i].uses, *words.word(i * STRIDE));
            same(blank(8), words.read(i * STRIDE + 8, 8));
        }
    }

private:
    static size_t place(size_t slot)
    {
        return slot == 0 ? 1 : LARGE + slot * SMALL;
    }

    struct Slot {
        const uint8_t *source;
        size_t length;
        uint64_t uses;
    } slots[SLOTS] = {};
    size_t next = 0;
    const Bytes source = pattern(LARGE + 4096, 5);
    ucp_ep_h ep;
    Window data, words;
    ucpx_signal_table_t table;
};

/* Two peers, which differ in their keys, their kind of memory and, on a NIC, their domain. */
TEST_P(Signal, NeverComesBeforeItsData)
{
    const bool is_full = over("shm") || over("tcp");
    const size_t total = is_full ? 1000000 : over_rdma() ? 2500 : 20000;
    open_with(over_rdma() ? BY_DEVICE : BY_CPU);
    delay_a_rail();
    Node &c = add_node(far_side().with(BY_CPU));
    Ring first(*b, ep, 0), second(a == b ? *a : c, a->connect(a == b ? *a : c), KINDS[1]);
    std::minstd_rand dice(1);

    size_t posted = 0, seen = 0;
    while (seen < total) {
        for (Ring *ring : {&first, &second}) {
            while (posted < total && ring->post(dice(), is_full ? 199 : 3)) {
                posted++;
            }
        }
        const size_t before = seen;
        until([&] { return (seen += first.look() + second.look()) > before; });
    }
    first.check_the_rest();
    second.check_the_rest();
}

TEST_P(Signal, AddsAndSetsInAnotherRegionAtEverySize)
{
    in_each_domain([this] {
        for (int kinds = 0; kinds < (over_rdma() ? 1 : 4); kinds++) {
            Window window(*b, ep, scaled(MiB) + 8, KINDS[kinds % 2]);
            Flag flag(*b, ep, KINDS[kinds / 2]);
            uint64_t sum = 0;
            for (size_t size : few_sizes()) {
                for (uint32_t op : {UCPX_SIGNAL_SET, UCPX_SIGNAL_ADD}) {
                    const uint64_t value = 0xf00000000000000 + size;
                    Bytes sent = pattern(size, size + op), source = sent;
                    ucpx_signal_t signal = flag.signal(value, op);
                    Op put;
                    put.put(ep, source, window.at(), window.key, &signal);
                    explicit_bzero(&signal, sizeof(signal));
                    put.finish();
                    std::fill(source.begin(), source.end(), 0);
                    flag.await(sum = op == UCPX_SIGNAL_ADD ? sum + value : value);
                    same(sent, window.read(0, size));
                    same(blank(1), window.read(size, 1));
                }
            }
        }
    });
}

TEST_P(Signal, GoesAloneWithoutAKeyForDataAndIsCoveredByAFlush)
{
    in_each_domain([this] {
        for (unsigned kind : KINDS) {
            Flag flag(*b, ep, kind);
            ucpx_signal_t signal = flag.signal(3);
            std::deque<Op> ops(100);
            for (Op &op : ops) {
                op.put(ep, Bytes(), 0, nullptr, &signal);
            }
            Op().flush(ep).finish();
            EXPECT_EQ(300U, flag.value());
            finish_all(ops);
        }
    });
}

TEST_P(Signal, StrongOneComesAfterEveryEarlierPut)
{
    in_each_domain([this] {
        delay_a_rail();
        const size_t sizes[] = {600000, 8, 3000}, total = 603008;
        Window window(*b, ep, total), last(*b, ep, 64, KINDS[1]);
        for (unsigned round = 0; round < 8; round++) {
            Flag flag(*b, ep, KINDS[round % 2]);
            Bytes sent = pattern(total, round), own = pattern(round & 2 ? 64 : 0, round);
            std::deque<Op> ops;
            size_t offset = 0;
            for (size_t size : sizes) {
                /* Pieces that no NIC can take go as messages. */
                ucp_dt_iov_t piece = {&sent[offset], size};
                Data data = round & 4 && size < 4096 ? Data(&piece, 1, ucp_dt_make_iov())
                                                     : Data(piece.buffer, size, 0);
                ops.emplace_back().put(ep, data, window.at(offset), window.key);
                if (data.type != 0) {
                    ops.back().finish();
                }
                offset += size;
            }
            ucpx_signal_t signal = flag.signal(1, UCPX_SIGNAL_ADD, UCPX_SIGNAL_FLAG_STRONG);
            ops.emplace_back().put(ep, own, last.at(), last.key, &signal);
            flag.await(1);
            same(sent, window.read(0, total));
            same(own, last.read(0, own.size()));
            finish_all(ops);
        }
    });
}

TEST_P(Signal, FollowsEveryElementOfAList)
{
    in_each_domain([this] {
        delay_a_rail();
        for (size_t count : {0, 1, 2, 150}) {
            Window heap(*b, ep, 700000), other(*b, ep, 700000, KINDS[count % 2]);
            Flag flag(*b, ep, KINDS[count / 2 % 2]);
            Bytes sent = pattern(700000, count);
            PutList list;
            for (size_t i = 0; i < count; i++) {
                const Window &window = i % 2 ? other : heap;
                size_t length = i + 1 == count ? 600000 : i % 5 * 100;
                list.add(&sent[i * 500], length, window.at(i * 500), window.key);
            }
            ucpx_signal_t signal = flag.signal();
            Op put;
            put.put_list(ep, list, &signal);
            flag.await(1);
            for (size_t i = 0; i < count; i++) {
                same(slice(sent, i * 500, list.lengths[i]),
                     (i % 2 ? other : heap).read(i * 500, list.lengths[i]));
            }
            put.finish();
            Op().flush(ep).finish();
            EXPECT_EQ(1U, flag.value());
        }
    });
}

TEST_P(Signal, BadDescriptorOrPutIsRefusedAndChangesNothing)
{
    open();
    for (unsigned kind : KINDS) {
        Window window(*b, ep, 4096, kind);
        Flag flag(*b, ep, kind);
        const Bytes sent = pattern(8, 1);
        const ucpx_signal_t good = flag.signal();
        const std::pair<const char *, ucpx_signal_t> cases[] = {
            {"operation", flag.signal(1, 2)},
            {"flags", flag.signal(1, UCPX_SIGNAL_ADD, 2)},
            {"key", {flag.at(8), nullptr, 1, UCPX_SIGNAL_ADD, 0}},
            {"misaligned", {flag.at(12), flag.key, 1, UCPX_SIGNAL_ADD, 0}},
            {"outside", {flag.at(MiB * 8), flag.key, 1, UCPX_SIGNAL_SET, 0}}};
        auto put = [&](uint64_t address, const ucpx_signal_t *signal) {
            return [&, address, signal] {
                return Op().put(ep, sent, address, window.key, signal).wait();
            };
        };
        for (const auto &[cause, signal] : cases) {
            expect_refusal(cause, put(window.at(), &signal));
        }
        expect_refusal("signal", put(window.at(), nullptr));
        expect_refusal("outside", put(window.at() - 1, &good));

        PutList list;
        list.add(sent.data(), 8, window.at(), window.key);
        list.add(sent.data(), 8, window.at() - 1, window.key);
        expect_refusal("outside", [&] { return Op().put_list(ep, list, &good).wait(); });

        Op().flush(ep).finish();
        same(blank(4096), window.read(0, 4096));
        flag.await(0);
    }
}

using RemoteSignal = Signal;
RUN_OVER(RemoteSignal, remote_transports() + two_rails());

TEST_P(RemoteSignal, PutThatTheTargetRefusesRaisesNothing)
{
    in_each_domain([this] {
        for (int variant = 0; variant < 12; variant++) {
            if (over_rdma() && variant / 4 == 1) {
                continue; /* no peer maps the memory, so its kind makes no difference */
            }
            const bool is_earlier = variant & 1;
            const size_t size = variant & 2 ? 600000 : 8;
            SCOPED_TRACE(variant);
            ucp_ep_h own = a->connect(*b); /* a NIC breaks the connection over it */
            Flag flag(*b, own, KINDS[variant / 4 % 2]);
            Bytes memory = blank(size), sent = pattern(size, 1);
            ucp_rkey_h stale;
            {
                Window gone(*b, nullptr, map_params(memory.data(), size));
                ok(ucp_ep_rkey_unpack(own, packed_key(b->context, gone.memh).data(), &stale));
            }

            const auto address = reinterpret_cast<uintptr_t>(memory.data());
            ucpx_signal_t signal = flag.signal(1, UCPX_SIGNAL_ADD, is_earlier);
            ucp_dt_iov_t piece = {sent.data(), size};
            Data data = variant / 4 == 2 ? Data(&piece, 1, ucp_dt_make_iov()) : Data(sent);
            Op put, last, flush;
            logged([&] {
                if (is_earlier) {
                    put.put(own, data, address, stale);
                }
                last.put(own, is_earlier ? Data(nullptr, 0, 0) : data, address, stale, &signal);
                flush.flush(own).wait();
                put.wait();
                last.wait();
                settle();
            });
            expect_error(flush.status != UCS_OK ? flush.status : last.status);
            EXPECT_EQ(0U, flag.value());
            same(blank(size), memory);
            ucp_rkey_destroy(stale);
        }
    });
}

using FusedSignal = Signal;
RUN_OVER(FusedSignal, only({"tcp", "rc_mlx5", "rc_verbs"}) + two_rails({"rc_mlx5"}));

TEST_P(FusedSignal, TakesOneFrameOrOneDoorbellOfOneQueue)
{
    in_each_domain([this] {
        Window window(*b, ep, 20000);
        Flag flag(*b, ep);
        ucpx_signal_t signal = flag.signal();
        Op().put(ep, Bytes(), 0, nullptr, &signal).finish();
        round_trip(ep, window, 8);

        auto wqes = [this](int device) {
            return model->count(device, MLX5_MODEL_WRITE) + model->count(device, MLX5_MODEL_SEND) +
                   model->count(device, MLX5_MODEL_FETCH_ADD) +
                   model->count(device, MLX5_MODEL_NOP);
        };
        for (unsigned round = 2; round < 26; round++) {
            const Bytes sent = pattern(round % 3 == 0 ? 8 : round % 3 == 1 ? 2000 : 20000, round);
            /* In a NIC's domain a SET is compare-swaps of its own. */
            signal =
                round % 2 || is_nic_domain ? flag.signal() : flag.signal(round, UCPX_SIGNAL_SET);
            auto go = [&] {
                Op().put(ep, sent, window.at(), window.key, &signal).finish();
                flag.await(round);
            };
            if (!over_rdma()) {
                const uint64_t before = tcp_segments();
                go();
                EXPECT_EQ(before + 1, tcp_segments());
                continue;
            }
            const uint64_t rung = doorbells(), queues = count(MLX5_MODEL_QP), first = wqes(0),
                           all = wqes(MLX5_MODEL_ANY);
            go();
            until([&] { return wqes(MLX5_MODEL_ANY) >= all + 2; });
            EXPECT_EQ(all + 2, wqes(MLX5_MODEL_ANY)) << sent.size();
            EXPECT_NE(first + 1, wqes(0));
            EXPECT_LE(doorbells(), rung + 1);
            EXPECT_EQ(queues, count(MLX5_MODEL_QP));
        }
    });
}

using SignalWait = Links;
RUN_OVER(SignalWait, only({"shm"}));

TEST_P(SignalWait, ComparesWithoutSignAndTimesOut)
{
    open();
    const uint64_t word = 1UL << 63, values[] = {1, word, UINT64_MAX};
    const std::pair<ucpx_cmp_t, const char *> table[] = {
        {UCPX_CMP_EQ, "nyn"}, {UCPX_CMP_NE, "yny"}, {UCPX_CMP_GT, "ynn"},
        {UCPX_CMP_GE, "yyn"}, {UCPX_CMP_LT, "nny"}, {UCPX_CMP_LE, "nyy"}};
    for (const auto &[cmp, holds] : table) {
        for (size_t i = 0; i < std::size(values); i++) {
            expect_status(holds[i] == 'y' ? UCS_OK : UCS_ERR_TIMED_OUT,
                          ucpx_signal_wait(b->worker, &word, cmp, values[i], 0));
        }
    }

    const double start = now_s();
    expect_status(UCS_ERR_TIMED_OUT, ucpx_signal_wait(b->worker, &word, UCPX_CMP_EQ, 0, 0.02));
    EXPECT_GE(now_s() - start, 0.02);
    EXPECT_LT(now_s() - start, deadline_s());
    expect_refusal("comparison",
                   [&] { return ucpx_signal_wait(b->worker, &word, ucpx_cmp_t(7), 0, 1); });
    expect_refusal("number",
                   [&] { return ucpx_signal_wait(b->worker, &word, UCPX_CMP_EQ, 0, NAN); });
}

TEST_P(SignalWait, DrivesProgressButNotInsideACallback)
{
    open();
    transfer(ep, *b);
    Flag flag(*b, ep);
    const ucpx_signal_t signal = flag.signal();
    for (double timeout : {deadline_s(), -1.0, double{INFINITY}}) {
        Op().put(ep, Bytes(), 0, nullptr, &signal);
        EXPECT_EQ(0U, flag.value());
        ok(ucpx_signal_wait(b->worker, flag.word(8), UCPX_CMP_GE, 1, timeout));
        ucpx_signal_reset(flag.word(8));
    }

    Op recv;
    ucs_status_t inside = UCS_OK;
    recv.then([&] { inside = ucpx_signal_wait(b->worker, flag.word(8), UCPX_CMP_NE, 0, -1); });
    recv.recv(*b, Bytes());
    Op().send(ep, Bytes()).finish();
    recv.finish();
    expect_status(UCS_ERR_BUSY, inside);
}

TEST_P(SignalWait, TableGivesTheAddressOfASlotOrRefuses)
{
    open();
    Flag flag(*b, ep);
    ucpx_signal_table_t table = {flag.at(), flag.key, 3, 0};
    ucpx_signal_t signal = {0, nullptr, 7, UCPX_SIGNAL_SET, 0};
    ok(ucpx_signal_at(&table, 1, &signal));
    Op().put(ep, Bytes(), 0, nullptr, &signal).finish();
    flag.await(7);

    expect_status(UCS_ERR_OUT_OF_RANGE,
                  expect_refusal("slot 3", [&] { return ucpx_signal_at(&table, 3, &signal); }));
    table.stride = 12;
    expect_refusal("stride", [&] { return ucpx_signal_at(&table, 0, &signal); });
    EXPECT_EQ(flag.at(8), signal.remote_addr);
}

using SignalThreads = Links;
RUN_OVER(SignalThreads, only({"self", "shm"}));

/* On mapped memory it is all over within the call, so only another thread could catch it out. */
TEST_P(SignalThreads, ObserverOfMappedMemoryFindsTheDataComplete)
{
    constexpr size_t SIZE = 256 * KiB, ROUNDS = 60;
    open();
    Window window(*b, ep, SIZE, UCP_MEM_MAP_ALLOCATE);
    Flag flag(*b, ep, UCP_MEM_MAP_ALLOCATE);
    const Bytes source = pattern(SIZE + ROUNDS, 1);
    const ucpx_signal_t signal = flag.signal();
    size_t early = 0;

    std::thread observer([&] {
        for (size_t round = 0; round < ROUNDS; round++) {
            for (unsigned looks = 1; flag.value() == 0; looks++) {
                if (looks % 20000 == 0) {
                    sched_yield();
                }
            }
            early += memcmp(window.base + SIZE - 64, &source[round + SIZE - 64], 64) != 0;
            ucpx_signal_reset(flag.word(8));
        }
    });
    for (size_t round = 0; round < ROUNDS; round++) {
        Op().put(ep, {&source[round], SIZE, 0}, window.at(), window.key, &signal).finish();
        flag.await(0);
    }
    observer.join();
    EXPECT_EQ(0U, early);
}
