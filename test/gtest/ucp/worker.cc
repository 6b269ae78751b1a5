/* Workers that sleep, and workers shared between threads. Every test that starts a thread is in a
 * suite whose name begins with Threads. */
#include "harness.h"

#include <mutex>
#include <sys/epoll.h>
#include <thread>
#include <unistd.h>

/* Runs the body on several threads at once, giving each its number. */
static void in_parallel(size_t count, const std::function<void(size_t)> &body)
{
    std::vector<std::thread> threads(count);
    for (size_t i = 0; i < count; i++) {
        threads[i] = std::thread([&body, i] {
            try {
                body(i);
            } catch (const std::exception &error) {
                ADD_FAILURE() << "thread " << i << ": " << error.what();
            }
        });
    }
    for (std::thread &thread : threads) {
        thread.join();
    }
}

class Sleepy : public Unopened
{
protected:
    void SetUp() override
    {
        Unopened::SetUp();
        if (over("self")) {
            SKIP_ON_STOCK("has no wake-up on its self transport");
        }
        options.context.features |= UCP_FEATURE_WAKEUP;
    }

    static int descriptor(const Node &node)
    {
        int fd = -1;
        ok(ucp_worker_get_efd(node.worker, &fd));
        return fd;
    }

    static void arm(const Node &node, Where at = {})
    {
        ucs_status_t status = UCS_ERR_BUSY;
        for (double end_s = now_s() + deadline_s(); status == UCS_ERR_BUSY && now_s() < end_s;) {
            if (ucp_worker_progress(node.worker) == 0) {
                status = ucp_worker_arm(node.worker);
            }
        }
        ok(status, at);
    }

    /* Progresses a worker only when its descriptor says so, as an event loop would. */
    void sleep_until(const std::function<bool()> &condition, Where at = {})
    {
        bool awake[] = {true, true};
        for (double end_s = now_s() + deadline_s(); !condition();) {
            require(now_s() < end_s, "a sleeping worker is woken", at);
            for (size_t i = 0; i < (a == b ? 1U : 2U); i++) {
                const Node &node = i == 0 ? *a : *b;
                if (awake[i] || is_readable(descriptor(node), 0)) {
                    awake[i] = ucp_worker_progress(node.worker) != 0 ||
                               ucp_worker_arm(node.worker) == UCS_ERR_BUSY;
                }
            }
        }
    }
};

using Wakeup = Sleepy;
RUN_OVER(Wakeup, every_transport());

TEST_P(Wakeup, DescriptorsAloneDriveEveryKindOfTransfer)
{
    open();
    Window window(*b, ep, few_sizes().back() + 8);
    for (size_t size : few_sizes()) {
        SCOPED_TRACE(size);
        Bytes sent = pattern(size, 1), got = blank(size), read = blank(size);
        uint64_t operand = 0, fetched = 0;
        std::deque<Op> ops;
        auto sleep_through = [&](Op &op) {
            sleep_until([&] { return op.done(); });
            op.finish();
        };
        Op &recv = ops.emplace_back().recv(*b, got);
        sleep_through(ops.emplace_back().send_sync(ep, sent));
        sleep_through(recv);
        sleep_through(ops.emplace_back().put(ep, sent, window.at(8), window.key));
        sleep_through(ops.emplace_back().flush(ep));
        sleep_through(ops.emplace_back().get(ep, read, window.at(8), window.key));
        sleep_through(ops.emplace_back().atomic(ep, UCP_ATOMIC_OP_ADD, 8, &operand, &fetched,
                                                window.at(), window.key));
        same(sent, got);
        same(sent, read);
        same(blank(8), bytes_at(&fetched, 8));
    }
}

TEST_P(Wakeup, SenderThatRanOutOfRoomIsWoken)
{
    open();
    transfer(ep, *b);
    Bytes sent = pattern(4000, 1);
    std::deque<Bytes> got;
    std::deque<Op> sends, recvs;
    for (size_t i = 0; i < scaled(3000); i++) {
        recvs.emplace_back().recv(*b, got.emplace_back(blank(sent.size())));
        sends.emplace_back().send(ep, sent);
    }
    b->paused = a != b;
    settle();
    b->paused = false;
    sleep_until([&] { return sends.back().done() && recvs.back().done(); });
    finish_all(sends);
    finish_all(recvs);
    for (const Bytes &bytes : got) {
        same(sent, bytes);
    }
}

TEST_P(Wakeup, EarlierSignalIsRememberedOnce)
{
    open();
    arm(*b);
    ok(ucp_worker_signal(b->worker));
    EXPECT_TRUE(is_readable(descriptor(*b), 0));
    ok(ucp_worker_wait(b->worker));

    arm(*b);
    ok(ucp_worker_signal(b->worker));
    expect_status(UCS_ERR_BUSY, ucp_worker_arm(b->worker));
    sleep_until([&] { return !is_readable(descriptor(*b), 0.005); });
}

TEST_P(Wakeup, EventsGoToTheCallersEpollSet)
{
    int set = epoll_create1(0);
    options.worker.field_mask |= UCP_WORKER_PARAM_FIELD_EVENT_FD |
                                 UCP_WORKER_PARAM_FIELD_USER_DATA | UCP_WORKER_PARAM_FIELD_EVENTS |
                                 UCP_WORKER_PARAM_FIELD_CPU_MASK;
    options.worker.event_fd = set;
    options.worker.user_data = this;
    options.worker.events = UCP_WAKEUP_RX | UCP_WAKEUP_TX;
    memset(&options.worker.cpu_mask, 0, sizeof(options.worker.cpu_mask));
    Node &node = add_node(GetParam(), options);
    arm(node);
    ok(ucp_worker_signal(node.worker));
    epoll_event event = {};
    EXPECT_EQ(1, epoll_wait(set, &event, 1, deadline_s() * 1000));
    EXPECT_EQ(this, event.data.ptr);
    remove_nodes();
    EXPECT_EQ(0, close(set)) << "the set is still the caller's";
}

using RemoteWakeup = Sleepy;
RUN_OVER(RemoteWakeup, remote_transports());

TEST_P(RemoteWakeup, MessageWakesAWorkerWhetherItComesBeforeOrAfterArming)
{
    open();
    transfer(ep, *b);
    settle();
    b->paused = true;
    for (size_t round = 0; round < 20; round++) {
        Bytes sent = pattern(8, round), got = blank(8);
        Op recv;
        recv.recv(*b, got);
        arm(*b);
        Op().send(ep, sent).finish();
        if (round % 2 == 0 || ucp_worker_arm(b->worker) != UCS_ERR_BUSY) {
            require(is_readable(descriptor(*b), deadline_s()), "the descriptor wakes");
        }
        sleep_until([&] { return recv.done(); });
        recv.finish();
        same(sent, got);
    }
}

using ThreadsAsleep = Sleepy;
RUN_OVER(ThreadsAsleep, remote_transports());

TEST_P(ThreadsAsleep, WaitUsesNoCpuUntilASignalOrAMessage)
{
    options.worker.thread_mode = UCS_THREAD_MODE_MULTI;
    open();
    transfer(ep, *b);
    settle();
    b->paused = true;
    Bytes sent = pattern(8, 1), got = blank(8);
    Op recv;
    recv.recv(*b, got);
    std::atomic<bool> signalled{false}, woke{false};
    auto wait_while = [&](const std::function<bool()> &condition) {
        double start_s = thread_cpu_s();
        while (condition()) {
            if (ucp_worker_progress(b->worker) == 0) {
                ok(ucp_worker_wait(b->worker));
            }
        }
        EXPECT_LT(thread_cpu_s() - start_s, 0.05);
    };
    in_parallel(2, [&](size_t role) {
        if (role == 0) {
            wait_while([&] { return !signalled; });
            woke = true;
            wait_while([&] { return !recv.done(); });
            return;
        }
        usleep(150000);
        signalled = true;
        ok(ucp_worker_signal(b->worker));
        until([&] { return woke.load(); });
        usleep(150000);
        Op().send(ep, sent).finish();
    });
    recv.finish();
    same(sent, got);
}

TEST_F(Ucp, ArmedWorkersUseNoCpu)
{
    Options options;
    options.context.features |= UCP_FEATURE_WAKEUP;
    for (const char *name : {"cma", "tcp"}) {
        Node &from = add_node(transport(name), options), &to = add_node(transport(name), options);
        transfer(from.connect(to), to, MiB);
        until([&] { return !ucp_worker_arm(from.worker) && !ucp_worker_arm(to.worker); });
    }
    double start_s = process_cpu_s();
    usleep(200000);
    EXPECT_LT(process_cpu_s() - start_s, 0.02);
}

class Threads : public Unopened
{
protected:
    static constexpr size_t COUNT = 4;

    void open(ucs_thread_mode_t mode)
    {
        options.worker.thread_mode = mode;
        options.context.field_mask |= UCP_PARAM_FIELD_MT_WORKERS_SHARED;
        options.context.mt_workers_shared = 1;
        Unopened::open();
    }

    size_t size_of(size_t round) const
    {
        return round % 10 == 9 ? 100003 : round * 97 % 9000;
    }
};
RUN_OVER(Threads, every_transport() + foreign(every_transport(), {BOTH}));

TEST_P(Threads, WorkerGrantsEachMode)
{
    for (auto mode : {UCS_THREAD_MODE_SINGLE, UCS_THREAD_MODE_SERIALIZED, UCS_THREAD_MODE_MULTI}) {
        options.worker.thread_mode = mode;
        auto attr = masked<ucp_worker_attr_t>(UCP_WORKER_ATTR_FIELD_THREAD_MODE);
        ok(ucp_worker_query(add_node(GetParam(), options).worker, &attr));
        EXPECT_EQ(mode, attr.thread_mode);
    }
}

TEST_P(Threads, SharedWorkersCarryTaggedMessages)
{
    open(UCS_THREAD_MODE_MULTI);
    in_parallel(COUNT, [&](size_t thread) {
        for (size_t round = 0; round < scaled(160); round++) {
            Bytes sent = pattern(size_of(round), thread * 1000 + round), got = blank(sent.size());
            Op send, recv, spare;
            spare.recv(*b, got, COUNT + thread);
            round % 2 ? send.send(ep, sent, thread) : send.send_sync(ep, sent, thread);
            round % 3 ? recv.recv(*b, got, thread)
                      : recv.attr(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
                            .recv_probed(*b, got, probe(*b, thread, true));
            ucp_request_cancel(b->worker, spare.request);
            recv.finish();
            send.finish();
            spare.finish(UCS_ERR_CANCELED);
            same(sent, got);
        }
    });
}

TEST_P(Threads, SharedWorkersCarryActiveMessagesAndStreams)
{
    open(UCS_THREAD_MODE_MULTI);
    static std::atomic<size_t> intact;
    intact = 0;
    ucp_am_callback_t handler = [](void *, void *data, size_t size, ucp_ep_h, unsigned) {
        intact += bytes_at(data, size) == pattern(size, size);
        return UCS_OK;
    };
    ok(ucp_worker_set_am_handler(b->worker, 0, handler, nullptr, UCP_AM_FLAG_WHOLE_MSG));
    ucp_ep_h out[COUNT], in[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        out[i] = i == 0 ? ep : a->connect(*b);
        in[i] = a == b ? out[i] : b->connect(*a);
    }
    const size_t rounds = scaled(80);
    in_parallel(COUNT, [&](size_t thread) {
        for (size_t round = 0; round < rounds; round++) {
            size_t size = size_of(round) + thread + 1;
            Bytes sent = pattern(size, size), got = blank(size), header;
            std::deque<Op> ops(3);
            ops[0].flags(UCP_AM_SEND_FLAG_EAGER).am_send(ep, 0, header, sent);
            ops[1].stream_send(out[thread], sent);
            ops[2].flags(UCP_STREAM_RECV_FLAG_WAITALL).stream_recv(in[thread], got);
            finish_all(ops);
            same(sent, got);
        }
    });
    until([&] { return intact == COUNT * rounds; });
}

TEST_P(Threads, SharedWorkersConnectMapAndUpdateMemory)
{
    open(UCS_THREAD_MODE_MULTI);
    Window counter(*b, ep, 8, FOR_ATOMICS);
    counter.write(0, Bytes(8));
    const uint64_t one = 1, rounds = scaled(40), total = COUNT * rounds;
    const Bytes address = b->address();
    in_parallel(COUNT, [&](size_t thread) {
        ucp_ep_params_t params = to_address(address.data());
        ucp_ep_h own;
        ok(ucp_ep_create(a->worker, &params, &own));
        for (size_t round = 0; round < rounds; round++) {
            Bytes sent = pattern(size_of(round) + 1, thread), got = blank(sent.size());
            Window window(*b, own, sent.size(), round % 2 ? UCP_MEM_MAP_ALLOCATE : 0);
            uint64_t fetched;
            progress(); /* the target's lock shows TSan an order that shared memory hides */
            Op().put(own, sent, window.at(), window.key).finish();
            Op().flush(own).finish();
            Op().get(own, got, window.at(), window.key).finish();
            Op().atomic(ep, UCP_ATOMIC_OP_ADD, 8, &one, &fetched, counter.at(), counter.key)
                .finish();
            progress();
            same(sent, got);
        }
        ucp_request_param_t plain = {};
        ok(wait_for(ucp_worker_flush_nbx(a->worker, &plain)));
        ok(wait_for(ucp_ep_close_nbx(own, &plain)));
    });
    same(bytes_at(&total, 8), counter.read(0, 8));
}

TEST_P(Threads, SharedWorkerNeedsNoRequestForSmallOperations)
{
    if (!is_plain() || (!over("self") && !over("shm"))) {
        GTEST_SKIP() << "only shared memory does all of these at once, and only for host buffers";
    }
    SKIP_ON_STOCK("takes a request for every atomic");
    static size_t made;
    options.context.field_mask |= UCP_PARAM_FIELD_REQUEST_INIT;
    options.context.request_init = [](void *) { made++; };
    open(UCS_THREAD_MODE_MULTI);
    Window window(*b, ep, 8, UCP_MEM_MAP_ALLOCATE);
    transfer(ep, *b);

    /* Receives take every request that there is, so that one more would have to be made. */
    Bytes sent = pattern(8, 1), got = blank(8), old = blank(8);
    std::deque<Op> receives;
    made = 0;
    while (made == 0) { // NOLINT(bugprone-infinite-loop): request_init counts
        receives.emplace_back().recv(*a, got, TAG + 1);
    }
    for (size_t spare = made - 1; spare > 0; spare--) {
        receives.emplace_back().recv(*a, got, TAG + 1);
    }
    made = 0;
    Op().send(ep, sent).finish();
    Op().put(ep, sent, window.at(), window.key).finish();
    Op().get(ep, got, window.at(), window.key).finish();
    Op().atomic(ep, UCP_ATOMIC_OP_XOR, 8, sent.data(), old.data(), window.at(), window.key)
        .finish();
    EXPECT_EQ(0U, made);
    same(sent, got);
    same(sent, old);
    same(Bytes(8), window.read(0, 8));
    for (Op &receive : receives) {
        ucp_request_cancel(a->worker, receive.request);
        receive.finish(UCS_ERR_CANCELED);
    }
    Op().recv(*b, old).finish();
}

TEST_P(Threads, SerializedWorkerPassesFromThreadToThread)
{
    open(UCS_THREAD_MODE_SERIALIZED);
    std::mutex lock;
    in_parallel(COUNT, [&](size_t thread) {
        for (size_t round = 0; round < scaled(40); round++) {
            std::lock_guard<std::mutex> guard(lock);
            transfer(ep, *b, size_of(round) + thread);
        }
    });
}

TEST_P(Threads, EachHasItsOwnWorkerOnOneContext)
{
    open(UCS_THREAD_MODE_SINGLE);
    in_parallel(COUNT, [&](size_t thread) {
        Node own;
        own.context = a->context;
        ok(ucp_worker_create(own.context, &options.worker, &own.worker));
        ucp_ep_h loop = own.connect(own);
        auto finish = [&](Op &op) {
            for (double end_s = now_s() + deadline_s(); !op.done();) {
                require(now_s() < end_s, "the operation ends in time");
                ucp_worker_progress(own.worker);
            }
            op.finish();
        };
        for (size_t round = 0; round < scaled(40); round++) {
            Bytes sent = pattern(size_of(round), thread);
            Window got(own, loop, sent.size(), round % 2 ? UCP_MEM_MAP_ALLOCATE : 0);
            Op send, recv;
            recv.recv(own, {got.base, sent.size(), 0});
            finish(send.send(loop, sent));
            finish(recv);
            same(sent, got.read(0, sent.size()));
        }
        Op close;
        finish(close.close(own, loop));
        ucp_worker_destroy(own.worker);
    });
}

/* These calls progress only their own worker, so another thread progresses the target. */
TEST_P(Threads, BlockingCallsProgressByThemselves)
{
    open(UCS_THREAD_MODE_SERIALIZED);
    ucp_ep_h doomed = a->connect(*b);
    Window window(*b, ep, 100016, FOR_ATOMICS);
    window.write(0, Bytes(16));
    Bytes sent = pattern(100000, 1), got = blank(100000);
    uint32_t narrow[3] = {};
    uint64_t wide[3] = {};
    auto calls = [&] {
        ok(ucp_put(ep, sent.data(), sent.size(), window.at(16), window.key));
        ok(ucp_ep_flush(ep));
        ok(ucp_get(ep, got.data(), got.size(), window.at(16), window.key));
        ok(ucp_atomic_add32(ep, 1, window.at(8), window.key));
        ok(ucp_atomic_add64(ep, UCS_BIT(40), window.at(0), window.key));
        ok(ucp_worker_flush(a->worker));
        ok(ucp_atomic_fadd32(ep, 2, window.at(8), window.key, &narrow[0]));
        ok(ucp_atomic_swap32(ep, 7, window.at(8), window.key, &narrow[1]));
        ok(ucp_atomic_cswap32(ep, 7, 9, window.at(8), window.key, &narrow[2]));
        ok(ucp_atomic_fadd64(ep, 2, window.at(0), window.key, &wide[0]));
        ok(ucp_atomic_swap64(ep, UCS_BIT(50), window.at(0), window.key, &wide[1]));
        ok(ucp_atomic_cswap64(ep, UCS_BIT(50), 5, window.at(0), window.key, &wide[2]));
        ucp_ep_destroy(a->disown(doomed));
    };
    std::atomic<bool> done{false};
    a->paused = true;
    in_parallel(2, [&](size_t role) {
        if (role == 0) {
            calls();
            done = true;
        } else {
            until([&] { return done.load(); });
        }
    });
    const uint32_t narrow_seen[] = {1, 3, 7};
    const uint64_t wide_seen[] = {UCS_BIT(40), UCS_BIT(40) + 2, UCS_BIT(50)}, words[] = {5, 9};
    same(sent, got);
    same(bytes_at(narrow_seen, sizeof(narrow)), bytes_at(narrow, sizeof(narrow)));
    same(bytes_at(wide_seen, sizeof(wide)), bytes_at(wide, sizeof(wide)));
    same(bytes_at(words, sizeof(words)), window.read(0, sizeof(words)));
}

TEST_P(Threads, WaitingOnMemoryEndsOnceItChanges)
{
    open(UCS_THREAD_MODE_MULTI);
    std::atomic<uint64_t> word{0};
    in_parallel(2, [&](size_t role) {
        if (role == 0) {
            usleep(1000);
            word = 1;
        }
        for (double end_s = now_s() + deadline_s(); word == 0;) {
            require(now_s() < end_s, "the wait ends");
            ucp_worker_wait_mem(a->worker, &word);
        }
    });
}
