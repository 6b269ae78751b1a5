/* One-sided operations: mapped memory and its keys, put, get, fence and flush. */
#include "harness.h"

#include <algorithm>
#include <linux/hw_breakpoint.h>
#include <linux/perf_event.h>
#include <random>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

using Memory = Pair;
RUN_OVER(Memory, every_transport());

TEST_P(Memory, AnyKindCanBeMappedQueriedAndReached)
{
    constexpr size_t SIZE = 10001;
    static uint8_t in_data[SIZE];
    uint8_t on_stack[SIZE];
    Bytes on_heap(SIZE + 1);
    const std::pair<void *, unsigned> cases[] = {
        {in_data, 0},
        {on_stack, 0},
        {&on_heap[1], 0},
        {&on_heap[1], UCP_MEM_MAP_NONBLOCK},
        {&on_heap[1], UCP_MEM_MAP_LOCK},
        {nullptr, UCP_MEM_MAP_ALLOCATE},
        {nullptr, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_NONBLOCK | UCP_MEM_MAP_SYMMETRIC_RKEY}};
    for (auto [address, flags] : cases) {
        SCOPED_TRACE(flags);
        ucp_mem_map_params_t params = map_params(address, SIZE, flags);
        params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_PROT | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
        params.prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE |
                      UCP_MEM_MAP_PROT_REMOTE_READ | UCP_MEM_MAP_PROT_REMOTE_WRITE;
        params.memory_type = UCS_MEMORY_TYPE_HOST;
        Window window(*b, ep, params);

        auto attr = masked<ucp_mem_attr_t>(UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH |
                                           UCP_MEM_ATTR_FIELD_MEM_TYPE);
        ok(ucp_mem_query(window.memh, &attr));
        EXPECT_EQ(window.base, attr.address);
        EXPECT_GE(attr.length, SIZE);
        EXPECT_EQ(UCS_MEMORY_TYPE_HOST, attr.mem_type);
        window.write(0, blank(SIZE));
        round_trip(ep, window, SIZE);
    }
}

TEST_P(Memory, FixedAllocationLandsAtItsAddress)
{
    for (unsigned more : {0, UCP_MEM_MAP_NONBLOCK | UCP_MEM_MAP_SYMMETRIC_RKEY}) {
        /* OpenSHMEM picks an address that it knows to be free. */
        auto *hole = static_cast<uint8_t *>(
            mmap(nullptr, 256 * MiB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        munmap(hole, 256 * MiB);
        uint8_t *address = hole + 4 * MiB - reinterpret_cast<uintptr_t>(hole) % (2 * MiB);
        Window window(
            *b, ep, map_params(address, 2 * MiB, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED | more));
        EXPECT_EQ(address, window.base);
        round_trip(ep, window, 100003);
    }
}

TEST_P(Memory, ManyAllocationsLeaveDescriptorsForConnections)
{
    SKIP_ON_STOCK("runs out of descriptors with posix memory");
    rlimit usual;
    require(getrlimit(RLIMIT_NOFILE, &usual) == 0, "the limit can be read");
    const rlimit low = {256, usual.rlim_max};
    require(setrlimit(RLIMIT_NOFILE, &low) == 0, "the limit can be lowered");
    std::shared_ptr<void> restore(nullptr, [&](void *) { setrlimit(RLIMIT_NOFILE, &usual); });

    std::deque<Window> windows;
    while (windows.size() < low.rlim_cur) {
        windows.emplace_back(*b, ep, 8, UCP_MEM_MAP_ALLOCATE);
    }
    transfer(ep, *b);
    round_trip(ep, windows.front(), 8);
    round_trip(ep, windows.back(), 8);
}

TEST_P(Memory, AddressHintSparesLiveMemory)
{

    Window live(*b, ep, 64 * KiB, UCP_MEM_MAP_ALLOCATE);
    Window hinted(*b, ep, map_params(live.base, 64 * KiB, UCP_MEM_MAP_ALLOCATE));
    round_trip(ep, hinted, 64 * KiB);
    same(blank(64 * KiB), live.read(0, 64 * KiB));
}

TEST_P(Memory, EmptyRegionStillHasAKey)
{
    for (unsigned kind : KINDS) {
        Window window(*b, ep, 0, kind);
        Op().put(ep, Bytes(), window.at(), window.key).finish();
        Op().get(ep, Bytes(), window.at(), window.key).finish();
        Op().flush(ep).finish();
    }
}

TEST_P(Memory, OverlappingRegionsAreIndependent)
{
    Bytes memory(20000);
    Window kept(*b, ep, map_params(&memory[100], 15000));
    for (size_t offset : {0, 100, 5000}) {
        round_trip(ep, Window(*b, ep, map_params(&memory[offset], 15000)), 15000 - offset);
    }
    round_trip(ep, kept, 15000);
}

TEST_P(Memory, PackedKeyIsSmallAndUnpacksFromAnyAlignment)
{
    for (unsigned kind : KINDS) {
        Window window(*b, nullptr, 1001, kind);
        Bytes key = packed_key(b->context, window.memh), padded = blank(key.size() + 64);
        EXPECT_LE(key.size(), 1024U);
        std::copy(key.begin(), key.end(), &padded[3]);
        ok(ucp_ep_rkey_unpack(ep, &padded[3], &window.key));
        std::fill(padded.begin(), padded.end(), 0);
        round_trip(ep, window, 1001);
    }
}

TEST_P(Memory, HandlePacksAsAKeyUnlessExported)
{
    SKIP_ON_STOCK("aborts in ucp_memh_pack without EXPORT");
    Window window(*b, nullptr, 1001);
    auto params = masked<ucp_memh_pack_params_t>(0);
    auto release = masked<ucp_memh_buffer_release_params_t>(0);
    void *buffer;
    size_t size;
    ok(ucp_memh_pack(window.memh, &params, &buffer, &size));
    ok(ucp_ep_rkey_unpack(ep, bytes_at(buffer, size).data(), &window.key));
    ucp_memh_buffer_release(buffer, &release);
    round_trip(ep, window, 1001);
}

TEST_P(Memory, KeyPointerReachesTheTargetOrIsRefused)
{
    for (unsigned kind : KINDS) {
        Window window(*b, ep, 10001, kind);
        void *pointer = nullptr;
        ucs_status_t status = ucp_rkey_ptr(window.key, window.at(5001), &pointer);
        if (kind == UCP_MEM_MAP_ALLOCATE && (over("shm") || over("cma"))) {
            ok(status);
        }
        if (status == UCS_OK) {
            memcpy(pointer, pattern(5000, 1).data(), 5000);
            same(pattern(5000, 1), window.read(5001, 5000));
        } else {
            expect_error(status);
        }
    }
}

TEST_P(Memory, KeysCompareAsAnOrder)
{
    Window first(*b, ep, 100, UCP_MEM_MAP_ALLOCATE), second(*b, ep, 100, UCP_MEM_MAP_ALLOCATE);
    ucp_rkey_h again;
    ok(ucp_ep_rkey_unpack(ep, packed_key(b->context, first.memh).data(), &again));
    auto compare = [&](ucp_rkey_h left, ucp_rkey_h right) {
        auto params = masked<ucp_rkey_compare_params_t>(0);
        int result = 0;
        ok(ucp_rkey_compare(a->worker, left, right, &params, &result));
        return (result > 0) - (result < 0);
    };
    EXPECT_EQ(0, compare(first.key, first.key));
    EXPECT_EQ(-compare(first.key, second.key), compare(second.key, first.key));
    EXPECT_EQ(-compare(first.key, again), compare(again, first.key));
    /* OpenSHMEM keeps only one of two keys that compare equal. */
    if (compare(first.key, second.key) == 0) {
        std::swap(first.key, second.key);
    }
    round_trip(ep, first, 100);
    round_trip(ep, second, 99);
    ucp_rkey_destroy(again);
}

TEST_P(Memory, AdviceKeepsTheContents)
{
    Window window(*b, ep, 64 * KiB, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_NONBLOCK);
    auto params = masked<ucp_mem_advise_params_t>(UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS |
                                                  UCP_MEM_ADVISE_PARAM_FIELD_LENGTH |
                                                  UCP_MEM_ADVISE_PARAM_FIELD_ADVICE);
    params.address = window.base;
    params.length = 64 * KiB;
    for (ucp_mem_advice_t advice : {UCP_MADV_WILLNEED, UCP_MADV_NORMAL}) {
        params.advice = advice;
        ok(ucp_mem_advise(b->context, window.memh, &params));
    }
    same(blank(64 * KiB), window.read(0, 64 * KiB));
    params.length = 64 * MiB;
    logged([&] { expect_error(ucp_mem_advise(b->context, window.memh, &params)); });
}

/* A registration cache must notice by itself that an address now means other pages. */
TEST_P(Memory, RemappedBuffersCarryTheirNewContents)
{
    const size_t size = scaled(2 * MiB);
    void *from = nullptr, *to = nullptr;
    for (size_t round = 0; round < 3; round++) {
        for (void **buffer : {&from, &to}) {
            int flags = MAP_PRIVATE | MAP_ANONYMOUS | (round > 0 ? MAP_FIXED : 0);
            *buffer = mmap(*buffer, size, PROT_READ | PROT_WRITE, flags, -1, 0);
            require(*buffer != MAP_FAILED, "the buffer can be mapped");
        }
        std::copy_n(pattern(size, round).begin(), size, static_cast<uint8_t *>(from));
        Op recv;
        recv.recv(*b, {to, size, 0});
        Op().send(ep, {from, size, 0}).finish();
        recv.finish();
        same(pattern(size, round), bytes_at(to, size));
    }
    munmap(from, size);
    munmap(to, size);
}

/* Forcing a copy or zero copy on foreign memory, which no lane reaches, leaves messages. */
static Transports foreign_rma()
{
    Transports list;
    for (Protocol protocol : {RMA_COPY, RMA_ZCOPY}) {
        protocol.name = "@(put|get)/am/*";
        protocol.rivals = "@(put|get)/*@(copy|short)";
        list = list + forcing(protocol, {"rc_mlx5"});
    }
    return foreign(list, {ORIGIN});
}

using RmaData = Pair;
RUN_OVER(RmaData, every_transport() + forced_rma() + foreign_transports() + foreign_rma());

TEST_P(RmaData, PutAndGetMoveExactlyTheirBytes)
{
    const size_t limit = scaled(is_plain() ? 4 * MiB : 256 * KiB);
    for (unsigned kind : KINDS) {
        Window window(*b, ep, limit + 16, kind);
        for (size_t size : many_sizes(limit)) {
            SCOPED_TRACE(testing::Message() << "kind " << kind << ", size " << size);
            size_t offset = 1 + size % 8;
            Bytes sent = pattern(size, size), got = blank(size + 1);
            window.write(0, blank(size + 16));
            Op().put(ep, sent, window.at(offset), window.key).finish();
            std::fill(sent.begin(), sent.end(), 0);
            Op().flush(ep).finish();
            same(pattern(size, size), window.read(offset, size));
            require(window.read(offset - 1, 1)[0] == JUNK &&
                        window.read(offset + size, 1)[0] == JUNK,
                    "a put stays within its range");

            window.write(offset + size, {0});
            Op().get(ep, {got.data(), size, 0}, window.at(offset), window.key).finish();
            same(pattern(size, size), slice(got, 0, size));
            require(got[size] == JUNK, "a get stays within its buffer");
        }
    }
}

using Rma = Pair;
RUN_OVER(Rma, every_transport() + foreign(every_transport(), {ORIGIN}));

TEST_P(Rma, EveryFlagKeepsThePayload)
{
    const size_t longest = few_sizes().back();
    Window window(*b, ep, longest), local(*a, nullptr, longest);
    for (uint32_t flag : {UCP_OP_ATTR_FLAG_NO_IMM_CMPL, UCP_OP_ATTR_FLAG_FAST_CMPL,
                          UCP_OP_ATTR_FLAG_MULTI_SEND, UCP_OP_ATTR_FIELD_MEMH}) {
        for (size_t size : {size_t{8}, size_t{20011}, longest}) {
            Op put, get;
            put.param.memh = get.param.memh = local.memh;
            local.write(0, pattern(size, flag));
            put.attr(flag).put(ep, {local.base, size, 0}, window.at(), window.key).finish();
            local.write(0, blank(size));
            Op().flush(*a).finish();
            get.attr(flag).get(ep, {local.base, size, 0}, window.at(), window.key).finish();
            same(pattern(size, flag), local.read(0, size));
        }
    }
}

TEST_P(Rma, NoImmediateCompletionHoldsWithNothingToDo)
{
    SKIP_ON_STOCK("mishandles NO_IMM_CMPL on idle flushes and empty puts");
    Window window(*b, ep, 8);
    Op().attr(UCP_OP_ATTR_FLAG_NO_IMM_CMPL).flush(ep).finish();
    Op().attr(UCP_OP_ATTR_FLAG_NO_IMM_CMPL).flush(*a).finish();
    Op().attr(UCP_OP_ATTR_FLAG_NO_IMM_CMPL).put(ep, Bytes(), window.at(), window.key).finish();
    Op().attr(UCP_OP_ATTR_FLAG_NO_IMM_CMPL).get(ep, Bytes(), window.at(), window.key).finish();
}

TEST_P(Rma, EachKindOfFlushCoversImplicitAndFreedOperations)
{
    const size_t count = scaled(1000), piece = 1001, half = count * piece;
    const std::function<void()> flushes[] = {
        [&] { Op().flush(ep).finish(); }, [&] { Op().flush(*a).finish(); },
        [&] { Legacy::finish(ucp_ep_flush_nb(ep, 0, Legacy::on_send)); },
        [&] { Legacy::finish(ucp_worker_flush_nb(a->worker, 0, Legacy::on_send)); }};
    for (size_t round = 0; round < 2 * std::size(flushes); round++) {
        SCOPED_TRACE(round);
        Window window(*b, ep, 2 * half, KINDS[round % 2]);
        Bytes sent = pattern(half, round), got = blank(half);
        window.write(half, pattern(half, round + 10));
        for (size_t at = 0; at < half; at += piece) {
            if (at % 2 == 0) {
                require(ucp_put_nbi(ep, &sent[at], piece, window.at(at), window.key) >= 0 &&
                            ucp_get_nbi(ep, &got[at], piece, window.at(half + at), window.key) >= 0,
                        "implicit operations start");
                continue;
            }
            const ucp_request_param_t plain = {};
            for (void *request :
                 {ucp_put_nbx(ep, &sent[at], piece, window.at(at), window.key, &plain),
                  ucp_get_nbx(ep, &got[at], piece, window.at(half + at), window.key, &plain)}) {
                require(!UCS_PTR_IS_ERR(request), "explicit operations start");
                if (request != nullptr) {
                    ucp_request_free(request);
                }
            }
        }
        flushes[round / 2]();
        same(sent, window.read(0, half));
        same(pattern(half, round + 10), got);
    }
}

TEST_P(Rma, WorkerFlushCoversEveryEndpoint)
{
    Node &third = a == b ? *a : add_node(GetParam());
    ucp_ep_h eps[] = {ep, a->connect(*b), a->connect(third)};
    Bytes sent = pattern(100003, 1);
    std::deque<Window> windows;
    for (ucp_ep_h each : eps) {
        Window &window = windows.emplace_back(each == eps[2] ? third : *b, each, sent.size());
        EXPECT_GE(ucp_put_nbi(each, sent.data(), sent.size(), window.at(), window.key), UCS_OK);
    }
    Op().flush(*a).finish();
    for (const Window &window : windows) {
        same(sent, window.read(0, sent.size()));
    }
}

TEST_P(Rma, LegacyPutAndGetCallBack)
{
    for (size_t size : few_sizes()) {
        Window window(*b, ep, size);
        Bytes sent = pattern(size, 1), got = blank(size);
        Legacy::finish(ucp_put_nb(ep, sent.data(), size, window.at(), window.key, Legacy::on_send));
        Op().flush(ep).finish();
        Legacy::finish(ucp_get_nb(ep, got.data(), size, window.at(), window.key, Legacy::on_send));
        same(sent, got);
    }
}

TEST_P(Rma, FenceOrdersPutsGetsAndAtomics)
{
    if (!over("self")) {
        SKIP_ON_STOCK("blocks in a fence until the target progresses");
    }
    const size_t size = scaled(256 * KiB);
    for (unsigned kind : KINDS) {
        Window window(*b, ep, size, kind);
        Bytes first = pattern(size, 1), second = pattern(8, 2), got = blank(size);
        uint64_t zero = 0, fetched = 0;
        std::deque<Op> ops(4);
        ops[0].put(ep, first, window.at(), window.key);
        ok(ucp_worker_fence(a->worker));
        ops[1].atomic(ep, UCP_ATOMIC_OP_SWAP, 8, &zero, &fetched, window.at(size - 8), window.key);
        ok(ucp_worker_fence(a->worker));
        ops[2].put(ep, second, window.at(size - 16), window.key);
        ok(ucp_worker_fence(a->worker));
        ops[3].get(ep, got, window.at(), window.key);
        finish_all(ops);
        same(slice(first, size - 8, 8), bytes_at(&fetched, 8));
        same(slice(first, 0, size - 16), slice(got, 0, size - 16));
        same(second, slice(got, size - 16, 8));
        same(Bytes(8), slice(got, size - 8, 8));
    }
}

/* Sizes and kinds of memory mix every protocol, and the two sides progress at random. */
TEST_P(Rma, FencedOperationsHappenOneAfterAnother)
{
    if (!over("self")) {
        SKIP_ON_STOCK("blocks in a fence until the target progresses");
    }
    const size_t size = scaled(512 * KiB), lengths[] = {8, 64, 1001, size / 16, size / 2};
    std::deque<Window> windows;
    std::vector<Bytes> models(std::size(KINDS), blank(size));
    for (unsigned kind : KINDS) {
        windows.emplace_back(*b, ep, size, kind);
    }

    std::mt19937 random(1); // NOLINT(cert-msc32-c,cert-msc51-cpp): a failure must repeat
    std::deque<Bytes> operands, expected, got;
    std::deque<Op> ops;
    for (size_t i = 0; i < 400; i++) {
        size_t target = random() % 4 == 0, at = random() % 4 * (size / 8), choice = random() % 3;
        size_t length = choice == 0 ? 8 : lengths[random() % std::size(lengths)];
        uint64_t address = windows[target].at(at);
        ucp_rkey_h key = windows[target].key;
        if (choice != 1) {
            expected.push_back(slice(models[target], at, length));
            got.push_back(blank(length));
        }
        if (choice != 2) {
            operands.push_back(pattern(length, i));
            memcpy(&models[target][at], operands.back().data(), length);
        }

        Op &op = ops.emplace_back();
        choice == 0   ? op.atomic(ep, UCP_ATOMIC_OP_SWAP, 8, operands.back().data(),
                                  got.back().data(), address, key)
        : choice == 1 ? op.put(ep, operands.back(), address, key)
                      : op.get(ep, got.back(), address, key);
        ok(ucp_worker_fence(a->worker));
        for (size_t calls = random() % 8; calls > 0; calls--) {
            ucp_worker_progress((random() % 2 ? a : b)->worker);
        }
    }
    Op().flush(ep).finish();
    for (size_t i = 0; i < got.size(); i++) {
        same(expected[i], got[i]);
    }
    for (size_t i = 0; i < models.size(); i++) {
        same(models[i], windows[i].read(0, size));
    }
    finish_all(ops);
}

/* Open MPI's MPI_Get_accumulate has no fence between the two. */
TEST_P(Rma, PutNeverOvertakesAnEarlierGet)
{
    if (!over("self")) {
        SKIP_ON_STOCK("lets a put overtake a get");
    }
    for (unsigned kind : KINDS) {
        for (size_t size : {size_t{8}, size_t{20011}, large()}) {
            for (size_t put_size : {size_t{8}, size}) {
                Window window(*b, ep, size, kind);
                Bytes sent = pattern(put_size, 2), got = blank(size);
                window.write(0, pattern(size, 1));
                std::deque<Op> ops(3);
                ops[0].get(ep, got, window.at(), window.key);
                ops[1].put(ep, sent, window.at(size - put_size), window.key);
                ops[2].flush(ep);
                finish_all(ops);
                same(pattern(size, 1), got);
                same(sent, window.read(size - put_size, put_size));
            }
        }
    }
}

/* A target that clears a flag as soon as it sees it must not find it set again. */
TEST_P(Rma, PutOfOneWordIsOneStore)
{
    if (!over("self") && !over("shm")) {
        GTEST_SKIP() << "the kernel or a device may do the copy";
    }
    SKIP_ON_STOCK("leaves it to memcpy, which stores a word twice");
    Window window(*b, ep, 8);
    round_trip(ep, window, 8);
    perf_event_attr watch = {};
    watch.type = PERF_TYPE_BREAKPOINT;
    watch.size = sizeof(watch);
    watch.exclude_kernel = watch.exclude_hv = 1;
    watch.bp_type = HW_BREAKPOINT_W;
    watch.bp_addr = window.at();
    watch.bp_len = HW_BREAKPOINT_LEN_8;
    int fd = static_cast<int>(syscall(SYS_perf_event_open, &watch, 0, -1, -1, 0));
    if (fd < 0) {
        GTEST_SKIP() << "this process may not set a hardware watchpoint";
    }
    uint64_t puts = 0, stores = 0;
    for (uint32_t flag : {0, int{UCP_OP_ATTR_FLAG_NO_IMM_CMPL}}) {
        for (size_t size : {1, 2, 4, 8}) {
            Op().attr(flag).put(ep, pattern(size, 1), window.at(), window.key).finish();
            Op().flush(ep).finish();
            puts++;
        }
    }
    EXPECT_EQ(8, read(fd, &stores, sizeof(stores)));
    EXPECT_EQ(puts, stores);
    close(fd);
}

TEST_P(Rma, ScatterListPutsEachPieceAtItsOwnAddress)
{
    SKIP_ON_STOCK("has no protocol for a scatter list on these transports");
    Window first(*b, ep, 200000), second(*b, ep, 200000, UCP_MEM_MAP_ALLOCATE);
    Window source(*a, nullptr, 200000);
    source.write(0, pattern(200000, 1));
    const size_t lengths[] = {8, 0, 100003, 1001}, offsets[] = {150000, 1, 3, 120000};
    const Window *targets[] = {&first, &second, &second, &first};
    void *buffers[4];
    uint64_t addresses[4];
    ucp_rkey_h keys[4];
    ucp_mem_h memhs[4];
    for (size_t i = 0; i < 4; i++) {
        buffers[i] = source.base + 100 * i;
        memhs[i] = source.memh;
        addresses[i] = targets[i]->at(offsets[i]);
        keys[i] = targets[i]->key;
    }
    for (uint64_t handles : {0, int{UCP_DT_LOCAL_SGL_FIELD_MEMHS}}) {
        auto local = masked<ucp_dt_local_sgl_t>(UCP_DT_LOCAL_SGL_FIELD_BUFFERS |
                                                UCP_DT_LOCAL_SGL_FIELD_LENGTHS | handles);
        local.buffers = buffers;
        local.lengths = lengths;
        local.memhs = handles != 0 ? memhs : local.memhs;
        ucp_dt_remote_sgl_t remote = {UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS |
                                          UCP_DT_REMOTE_SGL_FIELD_LENGTHS |
                                          UCP_DT_REMOTE_SGL_FIELD_RKEYS,
                                      addresses, lengths, keys};
        first.write(0, blank(200000));
        second.write(0, blank(200000));
        Op put;
        put.attr(UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE |
                 UCP_OP_ATTR_FIELD_REMOTE_COUNT);
        put.param.remote_datatype = ucp_dt_make_sgl();
        put.param.remote = &remote;
        put.param.remote_count = 4;
        put.put(ep, {&local, 4, ucp_dt_make_sgl()}, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID);
        explicit_bzero(&local, sizeof(local)); /* the descriptors are copied, the arrays are not */
        explicit_bzero(&remote, sizeof(remote));
        put.finish();
        Op().flush(ep).finish();
        for (size_t i = 0; i < 4; i++) {
            same(source.read(100 * i, lengths[i]), targets[i]->read(offsets[i], lengths[i]));
            same(blank(1), targets[i]->read(offsets[i] + lengths[i], 1));
        }
    }
}

using RemoteRma = Pair;
RUN_OVER(RemoteRma, remote_transports());

TEST_P(RemoteRma, FenceDoesNotWaitForTheTarget)
{
    SKIP_ON_STOCK("blocks in a fence until the target progresses");
    Window window(*b, ep, 8);
    round_trip(ep, window, 8);
    Bytes first = pattern(8, 1), second = pattern(8, 2);
    std::deque<Op> ops(3);
    ops[0].put(ep, first, window.at(), window.key);
    ok(ucp_worker_fence(a->worker)); /* nothing progresses the target during these calls */
    ops[1].put(ep, second, window.at(), window.key);
    ops[2].flush(ep);
    finish_all(ops);
    same(second, window.read(0, 8));
}

TEST_P(RemoteRma, FlagBehindAFenceMeansThatAnEarlierGetHasItsData)
{
    SKIP_ON_STOCK("blocks in a fence until the target progresses");
    const size_t size = scaled(16 * MiB);
    Window data(*b, ep, size), flag(*b, ep, 8);
    const Bytes before = pattern(size, 1), raised = pattern(8, 2);
    for (bool by_atomic : {false, true}) {
        Bytes got = blank(size);
        data.write(0, before);
        flag.write(0, Bytes(8));
        std::deque<Op> ops(2);
        ops[0].get(ep, got, data.at(), data.key);
        ok(ucp_worker_fence(a->worker));
        by_atomic
            ? ops[1].atomic(ep, UCP_ATOMIC_OP_ADD, 8, raised.data(), nullptr, flag.at(), flag.key)
            : ops[1].put(ep, raised, flag.at(), flag.key);
        until([&] { return flag.read(0, 8) == raised; });
        data.write(0, blank(size));
        finish_all(ops);
        same(before, got);
    }
}

/* Open MPI's dynamic windows destroy the last key first, and flush afterwards. */
TEST_P(RemoteRma, QueuedOperationsOutliveTheirKey)
{
    const size_t count = scaled(10000);
    Window window(*b, ep, 8 * count);
    Bytes sent = pattern(8 * count, 1);
    ucp_rkey_h key;
    ok(ucp_ep_rkey_unpack(ep, packed_key(b->context, window.memh).data(), &key));
    for (size_t at = 0; at < sent.size(); at += 8) {
        require(ucp_put_nbi(ep, &sent[at], 8, window.at(at), key) >= 0, "the put starts");
    }
    ucp_rkey_destroy(key);
    Window usurper(*b, ep, 8, UCP_MEM_MAP_ALLOCATE); /* its key may take the other's memory */
    Op().flush(ep).finish();
    same(sent, window.read(0, sent.size()));
}

TEST_P(RemoteRma, FlushTellsOfOperationsThatNeverLeft)
{
    SKIP_ON_STOCK("promises nothing without peer error handling");
    if (over_rdma()) {
        GTEST_SKIP() << "a network card takes long to give a peer up";
    }
    uint64_t word = 0;
    ucp_mem_h memh;
    ucp_rkey_h key;
    ucp_mem_map_params_t params = map_params(&word, sizeof(word));
    ok(ucp_mem_map(b->context, &params, &memh));
    ok(ucp_ep_rkey_unpack(ep, packed_key(b->context, memh).data(), &key));
    b->destroy();
    logged([&] {
        ok(ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, 1, 8, reinterpret_cast<uintptr_t>(&word),
                           key));
        settle();
        expect_error(Op().flush(*a).wait());
        Op().flush(*a).finish();
    });
    ucp_rkey_destroy(key);
}

TEST_P(RemoteRma, WorkerFlushPassesOverAnEndpointThatWasClosedByForce)
{
    options.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    open();
    Window window(*b, ep, 8);
    round_trip(ep, window, 8);
    Bytes sent = pattern(8, 1);
    Op put, sync, close;
    put.put(ep, sent, window.at(), window.key);
    sync.send_sync(ep, sent);
    close.flags(UCP_EP_CLOSE_FLAG_FORCE).close(*a, ep);
    ucs_status_t flushed = Op().flush(*a).wait();
    close.finish();
    put.wait();
    sync.finish(UCS_ERR_CANCELED);
    ok(flushed);
}

TEST_P(RemoteRma, BlockingGetInACallbackIsRefusedAndNotLeftRunning)
{
    SKIP_ON_STOCK("progresses inside the callback");
    Window window(*b, ep, 8);
    Bytes note = pattern(8, 1), noted = blank(8), got = blank(8);
    window.write(0, note);
    ucs_status_t status = UCS_INPROGRESS;
    Op recv;
    recv.then([&] { status = ucp_get(ep, got.data(), 8, window.at(), window.key); })
        .recv(*a, noted);
    logged([&] {
        Op().send(b->connect(*a), note).finish();
        recv.finish();
    });
    Op().flush(ep).finish();
    expect_status(over("cma") ? UCS_OK : UCS_ERR_BUSY, status); /* by cma it need not wait */
    same(over("cma") ? note : blank(8), got);
}

TEST_P(RemoteRma, AllocatedMemoryNeedsNoProgressAtTheTarget)
{
    if (over("tcp")) {
        GTEST_SKIP() << "over tcp the target takes part";
    }
    if (over("shm")) {
        SKIP_ON_STOCK("gets by message when it has no cma");
    }
    Window window(*b, ep, 100003, UCP_MEM_MAP_ALLOCATE);
    round_trip(ep, window, 8);
    b->paused = true;
    round_trip(ep, window, 1001);
}

/* Here the target serves the operations, so its own checks are all that protect its memory. */
class ServedRma : public Pair
{
protected:
    /* A whole packed key that claims these rights, and 64 bytes more at each end. */
    static Bytes overstated(Bytes key, const Bytes &rights_of)
    {
        constexpr size_t RIGHTS = 12, BOUNDS = 32;
        uint64_t bounds[2];
        memcpy(bounds, &key[BOUNDS], sizeof(bounds));
        bounds[0] -= 64;
        bounds[1] += 128;
        memcpy(&key[BOUNDS], bounds, sizeof(bounds));
        memcpy(&key[RIGHTS], &rights_of[RIGHTS], sizeof(uint32_t));
        return resealed(key);
    }

    /* A put or an atomic that fetches nothing may tell of its failure only through the flush. */
    void expect_refused(const Bytes &packed, uint64_t address, size_t size, ucs_status_t expected)
    {
        ucp_rkey_h key;
        ok(ucp_ep_rkey_unpack(ep, packed.data(), &key));
        Bytes sent = pattern(size, 1), got = blank(size);
        uint64_t one = 1;
        for (int kind = 0; kind < (size == sizeof(one) ? 4 : 2); kind++) {
            SCOPED_TRACE(kind);
            Op op, flush;
            logged([&] {
                kind == 0   ? op.put(ep, sent, address, key)
                : kind == 1 ? op.get(ep, got, address, key)
                            : op.atomic(ep, UCP_ATOMIC_OP_ADD, sizeof(one), &one,
                                        kind == 2 ? got.data() : nullptr, address, key);
                op.wait();
                flush.flush(ep).wait();
            });
            expect_status(expected, op.status != UCS_OK ? op.status : flush.status);
            same(blank(size), got);
        }
        ucp_rkey_destroy(key);
    }
};
RUN_OVER(ServedRma, only({"shm", "tcp"}));

TEST_P(ServedRma, WhatTheRegionDoesNotAllowChangesNothingAndFailsAtTheInitiator)
{
    SKIP_ON_STOCK("checks nothing at the target");
    constexpr size_t SIZE = 300000;
    Bytes memory = pattern(SIZE + 128, 2), stale;
    ucp_mem_map_params_t params = map_params(&memory[64], SIZE);
    {
        Window gone(*b, nullptr, params);
        stale = packed_key(b->context, gone.memh);
    }
    Window whole(*b, ep, params);
    params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_PROT;
    params.prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE;
    Window closed(*b, nullptr, params);
    const Bytes wider = overstated(packed_key(b->context, whole.memh), stale);

    for (size_t size : {size_t{8}, SIZE}) {
        expect_refused(stale, whole.at(), size, UCS_ERR_INVALID_ADDR);
        expect_refused(wider, whole.at() - 8, size, UCS_ERR_INVALID_ADDR);
        expect_refused(wider, whole.at(SIZE + 8 - size), size, UCS_ERR_INVALID_ADDR);
        expect_refused(overstated(packed_key(b->context, closed.memh), stale), whole.at(), size,
                       UCS_ERR_REJECTED);
    }
    same(pattern(SIZE + 128, 2), memory);
    round_trip(ep, whole, SIZE);
}
