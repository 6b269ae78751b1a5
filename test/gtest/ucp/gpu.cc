/* Each operation between every two kinds of CUDA memory, and what is special to that memory. */
#include "gpu_memory.h"

#include <algorithm>
#include <array>
#include <sched.h>
#include <thread>
#include <ucp/api/device/ucp_host.h>
#include <utility>

namespace
{
enum Hint {
    NO_HINT,
    TYPE_HINT,
    HANDLE,
    HINT_COUNT
};

/* Short, in fragments, and by rendezvous. */
constexpr size_t SIZES[HINT_COUNT] = {24, 20011, 150007};
constexpr size_t GUARD = 8, ROOM = 150400;

/* A mapped buffer of one node. Its middle is in use, which in VMM memory crosses two mappings. */
class Side
{
public:
    Side(const Node &owner, ucp_ep_h ep, gpu_kind kind, unsigned gpu = 0, size_t room = ROOM)
        : buffer(kind, room, gpu), window(owner, ep, map_params(buffer.address, room))
    {
    }

    /* Puts these bytes to use, between two guards. */
    void fill(const Bytes &bytes)
    {
        size = bytes.size();
        offset = (buffer.size - size) / 16 * 8;
        buffer.write(offset - GUARD, guarded(bytes));
    }

    void expect(const Bytes &bytes, Where at = {}) const
    {
        same(guarded(bytes), buffer.read(offset - GUARD, size + 2 * GUARD), at);
    }

    Bytes read() const
    {
        return buffer.read(offset, size);
    }

    uint8_t *start() const
    {
        return buffer.address + offset;
    }

    uint64_t at() const
    {
        return window.at(offset);
    }

    /* As an IOV, the first entry has one part in `cut`, and the second is empty. */
    Data data(size_t cut = 0)
    {
        if (cut == 0) {
            return {start(), size, 0};
        }
        iov = {{{start(), size / cut}, {start(), 0}, {start() + size / cut, size - size / cut}}};
        return {iov.data(), iov.size(), ucp_dt_make_iov()};
    }

    Op &hinted(Op &op) const
    {
        if (hint == TYPE_HINT) {
            op.attr(UCP_OP_ATTR_FIELD_MEMORY_TYPE).param.memory_type = memory_type_of(buffer.kind);
        }
        return hint == HANDLE ? op.memh(window.memh) : op;
    }

    const GpuBuffer buffer;
    const Window window;
    Hint hint = NO_HINT;

private:
    static Bytes guarded(const Bytes &bytes)
    {
        Bytes whole = blank(bytes.size() + 2 * GUARD);
        std::copy(bytes.begin(), bytes.end(), whole.begin() + GUARD);
        return whole;
    }

    size_t offset = 0, size = 0;
    std::array<ucp_dt_iov_t, 3> iov = {};
};

constexpr gpu_kind ALL_KINDS[] = {GPU_KIND_HOST,    GPU_KIND_PINNED, GPU_KIND_DEVICE,
                                  GPU_KIND_MANAGED, GPU_KIND_POOL,   GPU_KIND_VMM};

Bytes word_of(uint64_t value, size_t width = 8)
{
    return bytes_at(&value, width);
}

bool is_on_gpu(gpu_kind kind)
{
    return memory_type_of(kind) != UCS_MEMORY_TYPE_HOST;
}

/* Two nodes in one process copy from GPU to GPU, unless UCX_TLS leaves out cuda_ipc. */
bool stages_everything()
{
    return strcmp(gpu_transports(), "cuda_copy") == 0;
}

Transports on_gpu(Transports transports)
{
    for (Transport &transport : transports) {
        transport.label += "_gpu";
        transport.foreign_sides = NEITHER;
    }
    return wants_gpu_memory() ? transports : Transports();
}
} // namespace

class GpuPairs : public Pair
{
protected:
    /*
     * Runs the body for each pair of kinds, with every two hints, and with each size under each
     * hint on either side. The target's GPU changes from run to run. Before each run, the origin
     * holds `sent` and the target is blank.
     */
    void for_each_pair(const std::function<void(Side &origin, Side &target)> &body)
    {
        std::deque<Side> origins, targets;
        for (gpu_kind kind : ALL_KINDS) {
            origins.emplace_back(*a, nullptr, kind);
            targets.emplace_back(*b, ep, kind, 0);
            targets.emplace_back(*b, ep, kind, 1);
        }
        size_t seed = 0;
        for (gpu_kind from : ALL_KINDS) {
            for (gpu_kind to : ALL_KINDS) {
                if (stages_everything() && !(is_on_gpu(from) && is_on_gpu(to))) {
                    continue; /* cuda_ipc makes no difference to these */
                }
                for (size_t turn = 0; turn < HINT_COUNT * HINT_COUNT; turn++) {
                    Side &origin = origins[from],
                         &target = targets[2 * to + (from + to + turn) % 2];
                    origin.hint = static_cast<Hint>(turn / HINT_COUNT);
                    target.hint = static_cast<Hint>(turn % HINT_COUNT);
                    sent = pattern(SIZES[(origin.hint + target.hint + from + to) % HINT_COUNT],
                                   ++seed);
                    origin.fill(sent);
                    target.fill(blank(sent.size()));
                    try {
                        body(origin, target);
                    } catch (const std::exception &error) {
                        give_up(describe(origin) + " to " + describe(target) + ", " +
                                std::to_string(sent.size()) + " bytes: " + error.what());
                    }
                }
            }
        }
    }

    static std::string describe(const Side &side)
    {
        static const char *const hints[] = {"no hint", "its type", "a handle"};
        return std::string(gpu_kind_names[side.buffer.kind]) + " memory on GPU " +
               std::to_string(side.buffer.gpu) + " with " + hints[side.hint];
    }

    /* The receiver must have the data by the time that its operation ends. */
    void expect_arrival(Op &send, Op &recv, Side &target, Where at = {}) const
    {
        recv.finish(UCS_OK, at);
        target.expect(sent, at);
        require(recv.info.length == sent.size(), "the receive reports the length", at);
        send.finish(UCS_OK, at);
        target.fill(blank(sent.size()));
    }

    /* Without this, the runs with and without cuda_ipc could take the same path. */
    void expect_direct_copies(const Node &node) const
    {
        const Lines info = printed([&](FILE *file) { ucp_worker_print_info(node.worker, file); });
        EXPECT_EQ(!stages_everything() || over("self"), count_containing(info, "the GPU") > 0)
            << joined(info);
    }

    Bytes sent;
};
RUN_OVER(GpuPairs, on_gpu(every_transport()));
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(GpuPairs);

TEST_P(GpuPairs, TaggedMessagesArriveExpectedOrNotInEitherLayout)
{
    for_each_pair([&](Side &origin, Side &target) {
        for (bool is_iov : {false, true}) {
            for (bool is_expected : {false, true}) {
                Op send, recv;
                if (is_expected) {
                    target.hinted(recv).recv(*b, target.data(is_iov ? 7 : 0));
                }
                origin.hinted(send).send(ep, origin.data(is_iov ? 3 : 0));
                if (!is_expected) {
                    probe(*b);
                    target.hinted(recv).recv(*b, target.data(is_iov ? 7 : 0));
                }
                expect_arrival(send, recv, target);
            }
        }
    });
    expect_direct_copies(*b);
}

TEST_P(GpuPairs, ActiveMessagesArriveEagerlyOrByRendezvous)
{
    void *kept = nullptr;
    ucp_am_handler_param_t handler = {};
    handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                         UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
    handler.flags = UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA;
    handler.arg = &kept;
    handler.cb = [](void *arg, const void *header, size_t length, void *data, size_t,
                    const ucp_am_recv_param_t *) {
        EXPECT_EQ(pattern(11, 1), bytes_at(header, length));
        *static_cast<void **>(arg) = data;
        return UCS_INPROGRESS;
    };
    ok(ucp_worker_set_am_recv_handler(b->worker, &handler));

    const Bytes header = pattern(11, 1);
    for_each_pair([&](Side &origin, Side &target) {
        for (uint32_t flag : {UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV}) {
            Op send, recv;
            origin.hinted(send).flags(flag).am_send(ep, 0, header, origin.data());
            until([&] { return kept != nullptr; });
            target.hinted(recv).am_recv(*b, std::exchange(kept, nullptr), target.data());
            expect_arrival(send, recv, target);
        }
    });
}

TEST_P(GpuPairs, StreamsArrive)
{
    ucp_ep_h back = a == b ? ep : b->connect(*a);
    for_each_pair([&](Side &origin, Side &target) {
        Op send, recv;
        origin.hinted(send).stream_send(ep, origin.data());
        target.hinted(recv).flags(UCP_STREAM_RECV_FLAG_WAITALL).stream_recv(back, target.data());
        expect_arrival(send, recv, target);
    });
}

TEST_P(GpuPairs, PutAndGetMoveExactlyTheirBytes)
{
    for_each_pair([&](Side &origin, Side &target) {
        Op put, get;
        origin.hinted(put).put(ep, origin.data(), target.at(), target.window.key).finish();
        origin.fill(blank(sent.size()));
        Op().flush(ep).finish();
        target.expect(sent);
        origin.hinted(get).get(ep, origin.data(), target.at(), target.window.key).finish();
        origin.expect(sent);
    });
    expect_direct_copies(*a);
}

TEST_P(GpuPairs, ListPutsEachPieceAtItsOwnAddress)
{
    for_each_pair([&](Side &origin, Side &target) {
        const size_t first = sent.size() / 3, second = sent.size() - first;
        PutList list;
        list.add(origin.start(), first, target.at() + second, target.window.key);
        list.add(origin.start() + first, second, target.at(), target.window.key);
        Op put;
        origin.hinted(put).put_list(ep, list).finish();
        Op().flush(ep).finish();
        Bytes swapped = slice(sent, first, second);
        swapped.insert(swapped.end(), sent.data(), sent.data() + first);
        target.expect(swapped);
    });
}

TEST_P(GpuPairs, SignalInHostOrDeviceMemoryComesAfterItsData)
{
    Side flags[] = {{*b, ep, GPU_KIND_HOST}, {*b, ep, GPU_KIND_DEVICE}};
    for_each_pair([&](Side &origin, Side &target) {
        for (Side &flag : flags) {
            flag.fill(word_of(2));
            const ucpx_signal_t signal = {flag.at(), flag.window.key, 3, UCPX_SIGNAL_ADD, 0};
            Op put;
            origin.hinted(put).put(ep, origin.data(), target.at(), target.window.key, &signal);
            until([&] { return flag.read() != word_of(2); });
            target.expect(sent);
            put.finish();
            Op().flush(ep).finish();
            flag.expect(word_of(5));
            target.fill(blank(sent.size()));
        }
    });
}

/* A worker has 8 MiB of staging memory. */
TEST_P(GpuPairs, TransferMayBeLargerThanTheStagingMemory)
{
    sent = pattern(9 * MiB + 3, 1);
    Side origin(*a, nullptr, GPU_KIND_VMM, 0, 10 * MiB),
        target(*b, ep, GPU_KIND_DEVICE, 1, 10 * MiB);
    origin.fill(sent);
    target.fill(blank(sent.size()));
    Op send, recv;
    expect_arrival(send.send(ep, origin.data()), recv.recv(*b, target.data()), target);

    Op().put(ep, origin.data(), target.at(), target.window.key).finish();
    origin.fill(blank(sent.size()));
    Op().flush(ep).finish();
    Op().get(ep, origin.data(), target.at(), target.window.key).finish();
    origin.expect(sent);
}

/* The origin has the operand and the reply, and the target has the word. */
TEST_P(GpuPairs, AtomicsWorkAtBothWidths)
{
    /* The sum carries out of both halves. */
    constexpr uint64_t OLD = 0xf1223344f5667788, X = 0x1f0f00ff3c5aa5c3, NEW = 0x0123456789abcdef;
    static const struct {
        ucp_atomic_op_t opcode;
        uint64_t operand, result;
        bool fetches;
    } cases[] = {{UCP_ATOMIC_OP_ADD, X, OLD + X, false}, {UCP_ATOMIC_OP_ADD, X, OLD + X, true},
                 {UCP_ATOMIC_OP_AND, X, OLD & X, true},  {UCP_ATOMIC_OP_OR, X, OLD | X, false},
                 {UCP_ATOMIC_OP_XOR, X, OLD ^ X, true},  {UCP_ATOMIC_OP_SWAP, X, X, true},
                 {UCP_ATOMIC_OP_CSWAP, OLD, NEW, true},  {UCP_ATOMIC_OP_CSWAP, X, OLD, true}};

    for_each_pair([&](Side &origin, Side &target) {
        if (origin.hint != target.hint) {
            return; /* the target makes no call, and so gives no hint */
        }
        for (size_t width : {4, 8}) {
            for (const auto &test : cases) {
                origin.buffer.write(0, word_of(test.operand, width));
                origin.fill(word_of(NEW, width));
                target.fill(word_of(OLD, width));
                Op op;
                origin.hinted(op).atomic(ep, test.opcode, width, origin.buffer.address,
                                         test.fetches ? origin.start() : nullptr, target.at(),
                                         target.window.key);
                op.finish();
                origin.expect(word_of(test.fetches ? OLD : NEW, width));
                Op().flush(ep).finish();
                target.expect(word_of(test.result, width));
            }
        }
    });
}

/* A put to device memory ends some time after its last byte has arrived. */
class GpuOrder : public Pair
{
protected:
    /* Starts an operation, and returns once that has taken effect. */
    using Follower = std::function<void(Side &target, Op &op)>;

    /*
     * With a fence between them, the follower must find the put's data. Without one, that holds
     * where both go as messages on one lane, as it does for host memory. Elsewhere the follower may
     * overtake the put, and must only not disturb it.
     */
    void put_then(const Follower &follow)
    {
        Side target(*b, ep, GPU_KIND_DEVICE, 0, MiB);
        size_t seed = 0;
        for (gpu_kind kind : {GPU_KIND_HOST, GPU_KIND_DEVICE}) {
            Side origin(*a, nullptr, kind, 0, MiB);
            const bool is_by_message =
                (over("shm") || over("tcp")) && (kind == GPU_KIND_HOST || stages_everything());
            for (size_t size : {size_t{8}, size_t{20016}, scaled(MiB - 64)}) {
                for (bool fences : {true, false}) {
                    has_fence = fences;
                    sent = pattern(size, ++seed);
                    origin.fill(sent);
                    target.fill(blank(size));
                    is_ordered = has_fence || is_by_message;
                    SCOPED_TRACE(testing::Message()
                                 << size << " bytes from " << gpu_kind_names[kind] << ", fence "
                                 << has_fence);
                    Op put, follower;
                    put.put(ep, origin.data(), target.at(), target.window.key);
                    if (has_fence) {
                        ok(ucp_worker_fence(a->worker));
                    }
                    follow(target, follower);
                    expect_if_ordered(sent, target.read());
                    put.finish();
                    follower.finish();
                    Op().flush(ep).finish();
                    target.expect(sent);
                }
            }
        }
    }

    void expect_if_ordered(const Bytes &expected, const Bytes &actual, Where at = {}) const
    {
        if (is_ordered && expected != actual) {
            fail("the put has been overtaken: " + difference(expected, actual), at);
        }
    }

    Bytes last_word() const
    {
        return slice(sent, sent.size() - 8, 8);
    }

    const Bytes one = word_of(1);
    Bytes sent;
    bool has_fence = false, is_ordered = false;
};
RUN_OVER(GpuOrder, on_gpu(every_transport()));
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(GpuOrder);

TEST_P(GpuOrder, HostFlagFollowsAPut)
{
    for (unsigned kind : KINDS) {
        const Window flag(*b, ep, 8, kind);
        put_then([&](Side &, Op &op) {
            is_ordered &=
                has_fence || kind == 0 || over("tcp"); /* shm stores to allocated memory */
            flag.write(0, word_of(0));
            op.put(ep, one, flag.at(), flag.key);
            until([&] { return flag.read(0, 8) == one; });
        });
    }
}

TEST_P(GpuOrder, TaggedMessageFollowsAPut)
{
    put_then([&](Side &, Op &op) {
        op.send(ep, one);
        Bytes got = blank(8);
        Op().recv(*b, got).finish();
        same(one, got);
    });
}

TEST_P(GpuOrder, GetFollowsAPut)
{
    for (gpu_kind kind : {GPU_KIND_HOST, GPU_KIND_DEVICE}) {
        Side sink(*a, nullptr, kind);
        put_then([&](Side &target, Op &op) {
            is_ordered &= has_fence || kind == GPU_KIND_HOST || stages_everything();
            sink.fill(word_of(0));
            op.get(ep, sink.data(), target.at() + sent.size() - 8, target.window.key).finish();
            expect_if_ordered(last_word(), sink.read());
        });
    }
}

TEST_P(GpuOrder, AtomicOnTheDataFollowsAPut)
{
    put_then([&](Side &target, Op &op) {
        const uint64_t zero = 0;
        Bytes fetched(8);
        op.atomic(ep, UCP_ATOMIC_OP_ADD, 8, &zero, fetched.data(), target.at() + sent.size() - 8,
                  target.window.key)
            .finish();
        expect_if_ordered(last_word(), fetched);
    });
}

TEST_P(GpuOrder, AtomicOnAFlagFollowsAPut)
{
    for (gpu_kind kind : {GPU_KIND_HOST, GPU_KIND_DEVICE}) {
        Side flag(*b, ep, kind);
        put_then([&](Side &, Op &op) {
            flag.fill(word_of(0));
            op.atomic(ep, UCP_ATOMIC_OP_ADD, 8, one.data(), nullptr, flag.at(), flag.window.key);
            until([&] { return flag.read() == one; });
        });
    }
}

/* A receive into host memory has its bytes sooner than the one before it, into device memory. */
TEST_P(GpuOrder, StreamReceivesCompleteInTheOrderOfTheirBytes)
{
    ucp_ep_h back = a == b ? ep : b->connect(*a);
    Side first(*b, nullptr, GPU_KIND_DEVICE);
    sent = pattern(200, 1);
    for (bool is_expected : {false, true}) {
        SCOPED_TRACE(is_expected);
        Op send, earlier, later;
        Bytes second = blank(100);
        first.fill(second);
        if (!is_expected) {
            send.stream_send(ep, sent).finish();
            settle();
        }
        earlier.flags(UCP_STREAM_RECV_FLAG_WAITALL).stream_recv(back, first.data());
        later.flags(UCP_STREAM_RECV_FLAG_WAITALL).stream_recv(back, second);
        if (is_expected) {
            send.stream_send(ep, sent);
        }
        until([&] { return later.done(); });
        EXPECT_TRUE(earlier.done());
        for (Op *op : {&send, &earlier, &later}) {
            op->finish();
        }
        first.expect(slice(sent, 0, 100));
        same(slice(sent, 100, 100), second);
    }
}

using GpuWorkers = Pair;
RUN_OVER(GpuWorkers, on_gpu(every_transport()));
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(GpuWorkers);

/* Each thread has a context and a worker that serve its own adds, so only the word is shared. */
TEST_P(GpuWorkers, FetchingAddsToOneWordEachSeeADifferentValue)
{
    constexpr size_t THREADS = 3, ADDS = 40;
    struct Adder {
        Node *origin, *target;
        ucp_ep_h ep;
    };
    std::vector<Adder> adders;
    for (size_t i = 0; i < THREADS; i++) {
        Node &origin = add_node(GetParam()), &target = over("self") ? origin : add_node(GetParam());
        adders.push_back({&origin, &target, origin.connect(target)});
        transfer(adders.back().ep, target);
    }

    for (gpu_kind kind : {GPU_KIND_DEVICE, GPU_KIND_MANAGED, GPU_KIND_POOL, GPU_KIND_VMM}) {
        for (size_t width : {4, 8}) {
            SCOPED_TRACE(testing::Message() << gpu_kind_names[kind] << ", width " << width);
            const GpuBuffer word(kind, 8);
            word.write(0, word_of(0));
            std::deque<Window> windows;
            std::vector<uint64_t> seen(THREADS * ADDS);
            std::deque<Op> ops(seen.size());
            auto add = [&](size_t thread) {
                const Adder &adder = adders[thread];
                const uint64_t one = 1;
                const double end_s = now_s() + deadline_s();
                for (size_t i = thread * ADDS; i < (thread + 1) * ADDS; i++) {
                    ops[i].atomic(adder.ep, UCP_ATOMIC_OP_ADD, width, &one, &seen[i],
                                  windows[thread].at(), windows[thread].key);
                }
                for (size_t i = thread * ADDS; i < (thread + 1) * ADDS; i++) {
                    for (unsigned round = 1; !ops[i].done() && now_s() < end_s; round++) {
                        ucp_worker_progress(adder.origin->worker);
                        ucp_worker_progress(adder.target->worker);
                        if (round % 16 == 0) {
                            sched_yield();
                        }
                    }
                }
            };

            for (const Adder &adder : adders) {
                windows.emplace_back(*adder.target, adder.ep, map_params(word.address, 8));
            }
            std::vector<std::thread> threads;
            for (size_t thread = 0; thread < THREADS; thread++) {
                threads.emplace_back(add, thread);
            }
            for (std::thread &thread : threads) {
                thread.join();
            }
            finish_all(ops);
            std::sort(seen.begin(), seen.end());
            for (size_t i = 0; i < seen.size(); i++) {
                ASSERT_EQ(i, seen[i]);
            }
            same(word_of(seen.size()), word.read(0, 8));
        }
    }
}

class GpuMemory : public Pair
{
protected:
    static ucp_mem_attr_t query(const Window &window)
    {
        auto attr = masked<ucp_mem_attr_t>(UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH |
                                           UCP_MEM_ATTR_FIELD_MEM_TYPE);
        ok(ucp_mem_query(window.memh, &attr));
        return attr;
    }

    static ucp_mem_map_params_t typed(ucp_mem_map_params_t params, ucs_memory_type_t type)
    {
        params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
        params.memory_type = type;
        return params;
    }
};
RUN_OVER(GpuMemory, on_gpu(every_transport()));
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(GpuMemory);

TEST_P(GpuMemory, ContextReportsBothTypes)
{
    auto attr = masked<ucp_context_attr_t>(UCP_ATTR_FIELD_MEMORY_TYPES);
    ok(ucp_context_query(a->context, &attr));
    EXPECT_EQ(UCS_BIT(UCS_MEMORY_TYPE_HOST) | UCS_BIT(UCS_MEMORY_TYPE_CUDA) |
                  UCS_BIT(UCS_MEMORY_TYPE_CUDA_MANAGED),
              attr.memory_types);
}

TEST_P(GpuMemory, MappingFindsTheTypeOfEachKind)
{
    for (gpu_kind kind : ALL_KINDS) {
        SCOPED_TRACE(gpu_kind_names[kind]);
        const GpuBuffer buffer(kind, 1000);
        const ucp_mem_map_params_t part = map_params(buffer.address + 100, 800);
        for (const ucp_mem_map_params_t &params :
             {part, typed(part, UCS_MEMORY_TYPE_UNKNOWN), typed(part, memory_type_of(kind))}) {
            const ucp_mem_attr_t attr = query(Window(*b, ep, params));
            EXPECT_EQ(memory_type_of(kind), attr.mem_type);
            EXPECT_EQ(part.address, attr.address);
            EXPECT_EQ(part.length, attr.length);
        }
    }
}

TEST_P(GpuMemory, MappingAllocatesEitherType)
{
    for (gpu_kind kind : {GPU_KIND_DEVICE, GPU_KIND_MANAGED}) {
        SCOPED_TRACE(gpu_kind_names[kind]);
        const ucs_memory_type_t type = memory_type_of(kind);
        const Bytes sent = pattern(100003, kind);
        const Window window(*b, ep,
                            typed(map_params(nullptr, sent.size(), UCP_MEM_MAP_ALLOCATE), type));
        EXPECT_EQ(type, query(window).mem_type);
        EXPECT_GE(query(window).length, sent.size());
        /* The driver agrees: mapping it again detects the type. */
        EXPECT_EQ(type, query(Window(*b, ep, map_params(window.base, sent.size()))).mem_type);

        Op().put(ep, sent, window.at(), window.key).finish();
        Op().flush(ep).finish();
        const gpu_buffer allocated = {kind, 0, window.base, sent.size()};
        Bytes got = blank(sent.size());
        gpu_read(&allocated, 0, got.data(), got.size());
        same(sent, got);
    }
}

TEST_P(GpuMemory, CounterIsZeroedAddedToAndRead)
{
    auto attr = masked<ucp_context_attr_t>(UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE);
    ok(ucp_context_query(b->context, &attr));
    ASSERT_EQ(8U, attr.device_counter_size);

    for (gpu_kind kind : ALL_KINDS) {
        Side counter(*b, ep, kind);
        for (uint64_t fields : {0, int{UCP_DEVICE_COUNTER_PARAMS_FIELD_MEM_TYPE},
                                int{UCP_DEVICE_COUNTER_PARAMS_FIELD_MEMH}}) {
            SCOPED_TRACE(testing::Message() << gpu_kind_names[kind] << ", fields " << fields);
            const ucp_device_counter_params_t params = {fields, memory_type_of(kind),
                                                        counter.window.memh};
            counter.fill(blank(8));
            ok(ucp_device_counter_init(b->worker, &params, counter.start()));
            counter.expect(word_of(0));

            const uint64_t step = 0x100000007;
            Op().atomic(ep, UCP_ATOMIC_OP_ADD, 8, &step, nullptr, counter.at(), counter.window.key)
                .finish();
            Op().flush(ep).finish();
            EXPECT_EQ(step, ucp_device_counter_read(b->worker, &params, counter.start()));
        }
    }
}
