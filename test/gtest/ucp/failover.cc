/* Losing a lane, with UCP_ERR_HANDLING_MODE_FAILOVER and without. */
#include "links.h"

#include <algorithm>
#include <netinet/in.h>
#include <numeric>
#include <random>

/* A seeded mix of every operation from one node to another, and what must come of it. */
class Flow
{
public:
    static constexpr size_t LARGE = 600000, ROOM = 4 * MiB;

    Flow(ucp_ep_h ep, Node &target, ucp_ep_h target_ep, unsigned seed)
        : ep(ep), target_ep(target_ep), target(target), dice(seed), written(target, ep, ROOM),
          readable(target, ep, LARGE), words(target, ep, 24, FOR_ATOMICS)
    {
        readable.write(0, slice(source(), 0, LARGE));
        words.write(0, Bytes(24));
        listen(this);
    }

    ~Flow()
    {
        listen(nullptr);
    }

    void start_one(Node &origin)
    {
        const uint32_t roll = dice() % 100;
        const size_t size = roll < 12 && used < ROOM - 4 * LARGE ? LARGE - roll
                            : roll < 40                          ? 1 + dice() % 30000
                                                                 : 1 + dice() % 200;
        const Data data(&source()[dice() % 4096], size, 0);
        Op &op = ops.emplace_back();

        switch (dice() % 10) {
        case 0:
        case 1:
            roll % 4 ? op.send(ep, data, tagged.size()) : op.send_sync(ep, data, tagged.size());
            expect(tagged, data).op.recv(target, tagged.back().got, 0, ANY);
            break;
        case 2:
            op.flags(UCP_AM_SEND_FLAG_EAGER).am_send(ep, 0, no_header, data);
            active.push_back(bytes_at(data.buffer, size));
            break;
        case 3:
            op.stream_send(ep, data);
            expect(streamed, data).op.flags(UCP_STREAM_RECV_FLAG_WAITALL);
            streamed.back().op.stream_recv(target_ep, streamed.back().got);
            break;
        case 4:
            op.put(ep, data, place(data), written.key);
            break;
        case 5:
            ops.pop_back();
            expect(gets, {source().data(), size, 0});
            gets.back().op.get(ep, gets.back().got, readable.at(), readable.key);
            break;
        case 6:
            start_signalled(op, data, roll % 2);
            break;
        case 7:
            op.atomic(ep, UCP_ATOMIC_OP_ADD, 8, &ONE, &fetched.emplace_back(), words.at(8),
                      words.key);
            break;
        case 8:
            ok(ucp_worker_fence(origin.worker));
            op.put(ep, {&serials.emplace_back(ops.size()), 8, 0}, words.at(16), words.key);
            break;
        default:
            op.flush(ep);
        }
    }

    void expect_everything_once()
    {
        finish_all(ops);
        Op().flush(ep).finish();
        for (auto *arrivals : {&tagged, &streamed, &gets}) {
            for (Arrival &arrival : *arrivals) {
                arrival.op.finish();
            }
        }
        expect_no_wrong_data();
        EXPECT_EQ(active.size(), handled.size());
        same(image, written.read(0, used));
        same(blank(64), written.read(used, 64));

        std::deque<uint64_t> counted(fetched.size());
        std::iota(counted.begin(), counted.end(), 0);
        EXPECT_EQ(counted, fetched);
        EXPECT_EQ(signals, *words.word(0));
        EXPECT_EQ(fetched.size(), *words.word(8));
        EXPECT_EQ(serials.empty() ? 0 : serials.back(), *words.word(16));

        ucp_tag_recv_info_t info;
        size_t length;
        EXPECT_EQ(nullptr, ucp_tag_probe_nb(target.worker, 0, ANY, 0, &info));
        EXPECT_EQ(nullptr, ucp_stream_recv_data_nb(target_ep, &length));
    }

    /* Waits for what the origin has started, and says how much of it has failed. */
    size_t await_any_outcome()
    {
        size_t failures = 0;
        for (Op &op : ops) {
            failures += op.wait() != UCS_OK;
        }
        for (Arrival &get : gets) {
            failures += get.op.wait() != UCS_OK;
        }
        return failures + (Op().flush(ep).wait() != UCS_OK);
    }

    /* For after the endpoints have gone. */
    void give_up_receiving()
    {
        for (auto *arrivals : {&tagged, &streamed}) {
            for (Arrival &arrival : *arrivals) {
                if (!arrival.op.done()) {
                    ucp_request_cancel(target.worker, arrival.op.request);
                }
                arrival.op.wait();
            }
        }
        expect_no_wrong_data();
        EXPECT_LE(*words.word(8), fetched.size());
    }

private:
    static constexpr uint64_t ONE = 1;

    struct Arrival {
        const void *sent;
        Bytes got;
        Op op;
    };

    static const Bytes &source()
    {
        static const Bytes bytes = pattern(LARGE + 4096, 3);
        return bytes;
    }

    static Arrival &expect(std::deque<Arrival> &arrivals, const Data &data)
    {
        Arrival &arrival = arrivals.emplace_back();
        arrival.sent = data.buffer;
        arrival.got = blank(data.count);
        return arrival;
    }

    void listen(Flow *flow) const
    {
        auto params = masked<ucp_am_handler_param_t>(UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                     UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                     UCP_AM_HANDLER_PARAM_FIELD_ARG);
        params.id = 0;
        params.arg = flow;
        params.cb = [](void *arg, const void *, size_t, void *data, size_t length,
                       const ucp_am_recv_param_t *) {
            if (arg != nullptr) {
                static_cast<Flow *>(arg)->handled.push_back(bytes_at(data, length));
            }
            return UCS_OK;
        };
        expect_status(UCS_OK, ucp_worker_set_am_recv_handler(target.worker, &params));
    }

    /* The next free place at the target. */
    uint64_t place(const Data &data)
    {
        const auto *bytes = static_cast<const uint8_t *>(data.buffer);
        image.insert(image.end(), bytes, bytes + data.count);
        used += data.count;
        return written.at(used - data.count);
    }

    void start_signalled(Op &op, const Data &data, bool as_list)
    {
        const ucpx_signal_t signal = {words.at(), words.key, 1, UCPX_SIGNAL_ADD, 0};
        signals++;
        if (!as_list) {
            op.put(ep, data, place(data), written.key, &signal);
            return;
        }
        PutList &list = lists.emplace_back();
        for (size_t part = 1; part <= 5; part++) {
            list.add(data.buffer, data.count / part / 2,
                     place({data.buffer, data.count / part / 2, 0}), written.key);
        }
        op.put_list(ep, list, &signal);
    }

    void expect_no_wrong_data()
    {
        for (auto *arrivals : {&tagged, &streamed, &gets}) {
            for (size_t i = 0; i < arrivals->size(); i++) {
                const Arrival &arrival = (*arrivals)[i];
                if (arrival.op.status == UCS_OK) {
                    same(bytes_at(arrival.sent, arrival.got.size()), arrival.got);
                    EXPECT_TRUE(arrivals != &tagged || arrival.op.info.sender_tag == i);
                }
            }
        }
        ASSERT_LE(handled.size(), active.size());
        EXPECT_TRUE(std::equal(handled.begin(), handled.end(), active.begin()));
    }

    ucp_ep_h ep, target_ep;
    Node &target;
    std::minstd_rand dice;
    Window written, readable, words; /* the words: signals, adds, and the latest serial number */
    const Bytes no_header;
    Bytes image;
    size_t used = 0, signals = 0;
    std::deque<Op> ops;
    std::deque<Arrival> tagged, streamed, gets;
    std::deque<Bytes> active, handled;
    std::deque<PutList> lists;
    std::deque<uint64_t> fetched, serials;
};

class Failover : public Links
{
protected:
    static constexpr unsigned STEPS = 40;

    void make_nodes(ucp_err_handling_mode_t mode, const Settings &more = {})
    {
        options.err_mode = mode;
        a = &add_node(GetParam().with({{"ATOMIC_MODE", "cpu"}}).with(more), options);
        b = &add_node(far_side().with({{"ATOMIC_MODE", "cpu"}}).with(more), options);
    }

    void connect_by_worker_address()
    {
        ep = a->connect(*b);
        back = b->connect(*a);
    }

    /* Returns when the server has accepted, which is before the client has opened a lane. */
    void connect_by_socket_address()
    {
        sockaddr_in loopback = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
        auto request = masked<ucp_ep_params_t>(UCP_EP_PARAM_FIELD_CONN_REQUEST);
        auto params = masked<ucp_listener_params_t>(UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                    UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
        params.sockaddr = {reinterpret_cast<sockaddr *>(&loopback), sizeof(loopback)};
        params.conn_handler = {[](ucp_conn_request_h given, void *arg) {
                                   *static_cast<ucp_conn_request_h *>(arg) = given;
                               },
                               &request.conn_request};
        request.conn_request = nullptr;
        ucp_listener_h listener;
        ok(ucp_listener_create(b->worker, &params, &listener));
        auto attr = masked<ucp_listener_attr_t>(UCP_LISTENER_ATTR_FIELD_SOCKADDR);
        ok(ucp_listener_query(listener, &attr));

        auto client = masked<ucp_ep_params_t>(UCP_EP_PARAM_FIELD_SOCK_ADDR);
        client.sockaddr = {reinterpret_cast<sockaddr *>(&attr.sockaddr), sizeof(loopback)};
        ep = a->connect(client);
        until([&] { return request.conn_request != nullptr; });
        back = b->connect(request);
        ucp_listener_destroy(listener);
    }

    /* In both directions at once, with the loss at a moment that the seed picks. */
    void mix(Flow &there, Flow &here, unsigned seed, const std::function<void()> &lose)
    {
        std::minstd_rand dice(seed * 7919);
        const unsigned moment = dice() % STEPS;
        for (unsigned step = 0; step < STEPS; step++) {
            there.start_one(*a);
            here.start_one(*b);
            if (step == moment / 2) {
                Op().flush(ep).wait(); /* or else a NIC may not even have begun */
            }
            if (step == moment) {
                lose();
            }
            for (unsigned calls = dice() % 4; calls > 0; calls--) {
                progress();
            }
        }
    }

    void expect_nothing_lost(unsigned seed, const std::function<void()> &lose)
    {
        SCOPED_TRACE(testing::Message() << "seed " << seed);
        {
            Flow there(ep, *b, back, seed), here(back, *a, ep, seed + 1000000);
            mix(there, here, seed, lose);
            there.expect_everything_once();
            here.expect_everything_once();
        }
        EXPECT_TRUE(a->errors.empty() && b->errors.empty());
        close_both();
    }

    void close_both()
    {
        Op first, second;
        first.close(*a, ep);
        second.close(*b, back);
        first.wait();
        second.wait();
        mend();
        a->errors.clear();
        b->errors.clear();
    }

    void exchange()
    {
        transfer(ep, *b);
        transfer(back, *a);
        if (over_rdma() || options.err_mode != UCP_ERR_HANDLING_MODE_FAILOVER) {
            warm_up(); /* replay messages on tcp take one link at a time */
        }
    }

    /* TEST_SEEDS asks for a longer run. */
    unsigned seeds() const
    {
        const char *wanted = getenv("TEST_SEEDS");
        return wanted != nullptr                         ? std::stoul(wanted)
               : over_rdma() || GetParam().foreign_sides ? 6
                                                         : 24;
    }

    ucp_ep_h back = nullptr;
};
RUN_OVER(Failover, two_rails() + foreign(two_rails({"tcp", "rc_mlx5"}), {ORIGIN, TARGET}));

TEST_P(Failover, LosingEitherLaneLosesRepeatsAndReordersNothing)
{
    make_nodes(UCP_ERR_HANDLING_MODE_FAILOVER);
    for (unsigned seed = 1; seed <= seeds(); seed++) {
        seed % 4 < 2 ? connect_by_worker_address() : connect_by_socket_address();
        exchange();
        expect_nothing_lost(seed, [&] {
            if (over_rdma() && seed % 3 == 0) {
                model->fail_wqe(1 + seed % 7, MLX5_MODEL_ANY, NO_ANSWER);
            } else {
                reset(link_of(ep, seed % 2));
            }
        });
    }
}

TEST_P(Failover, LosingEveryLaneFailsTheEndpointOnce)
{
    make_nodes(UCP_ERR_HANDLING_MODE_FAILOVER);
    for (unsigned seed = 1; seed <= seeds() / 3; seed++) {
        connect_by_worker_address();
        exchange();
        Flow there(ep, *b, back, seed), here(back, *a, ep, seed + 1000000);
        mix(there, here, seed, [&] {
            reset(seed % 2);
            progress();
            reset(1 - seed % 2);
        });
        expect_error(Op().send_sync(ep, Bytes()).wait());
        expect_error(Op().send_sync(back, Bytes()).wait());
        EXPECT_GT(there.await_any_outcome(), 0U);
        EXPECT_GT(here.await_any_outcome(), 0U);
        settle();
        EXPECT_EQ(1U, a->errors.size());
        EXPECT_EQ(1U, b->errors.size());
        close_both();
        there.give_up_receiving();
        here.give_up_receiving();
    }
}

TEST_P(Failover, WithoutTheModeALostRailFailsRequestsAndHangsNothing)
{
    make_nodes(UCP_ERR_HANDLING_MODE_PEER);
    for (unsigned seed = 1; seed <= seeds() * 2 / 3; seed++) {
        SCOPED_TRACE(testing::Message() << "seed " << seed);
        connect_by_worker_address();
        exchange();
        const unsigned lane = seed % 2;
        Flow there(ep, *b, back, seed), here(back, *a, ep, seed + 1000000);
        mix(there, here, seed, [&] { reset(link_of(ep, lane)); });

        /* Only a send is sure to find a NIC's link gone. */
        for (ucp_ep_h from : {ep, back}) {
            if (lane == 0) {
                expect_error(Op().send_sync(from, Bytes()).wait());
            }
        }
        const size_t failures = there.await_any_outcome() + here.await_any_outcome();
        EXPECT_TRUE(lane != 0 || failures > 0);
        EXPECT_LE(a->errors.size(), 1U);
        close_both();
        there.give_up_receiving();
        here.give_up_receiving();
    }
}

using SilentFailover = Failover;
RUN_OVER(SilentFailover, two_rails({"tcp"}));

TEST_P(SilentFailover, OrderedLaneThatFallsSilentLosesNothing)
{
    make_nodes(UCP_ERR_HANDLING_MODE_FAILOVER, {{"KEEPALIVE_INTERVAL", "500ms"}});
    connect_by_worker_address();
    exchange();
    expect_nothing_lost(2, [&] { cut(link_of(ep, 0)); });
}

using EarlyFailover = Failover;
RUN_OVER(EarlyFailover, two_rails({"tcp", "rc_mlx5"}));

/* All at once, since each has to wait for a connect to time out. */
TEST_P(EarlyFailover, LaneThatIsDeadFromTheStartLosesNothing)
{
    make_nodes(UCP_ERR_HANDLING_MODE_FAILOVER,
               {{"IB_CONNECT_TIMEOUT", "2s"}, {"TCP_CONNECT_TIMEOUT", "2s"}});
    connect_by_worker_address();
    const int link = link_of(ep, 0);
    close_both();

    cut(link);
    connect_by_socket_address();
    ucp_ep_h client = ep, server = back;
    connect_by_worker_address();
    ucp_ep_h lonely = a->connect(*b); /* its other end is made for it, and is nobody's */

    const Bytes sent = pattern(100000, 1);
    std::deque<Op> ops;
    std::deque<Bytes> got;
    for (ucp_ep_h from : {client, server, lonely, ep, back}) {
        const ucp_tag_t tag = ops.size();
        ops.emplace_back().recv(from == server || from == back ? *a : *b,
                                got.emplace_back(sent.size()), tag);
        ops.emplace_back().send_sync(from, sent, tag);
    }
    finish_all(ops);
    for (const Bytes &bytes : got) {
        same(sent, bytes);
    }
    expect_nothing_lost(1, [] {});
}

TEST_P(EarlyFailover, EndThatIsMadeForThePeerOutlivesItsOrderedLane)
{
    options.err_mode = UCP_ERR_HANDLING_MODE_FAILOVER;
    a = &add_node(
        GetParam().with({{"IB_CONNECT_TIMEOUT", "2500ms"}, {"TCP_CONNECT_TIMEOUT", "3s"}}),
        options);
    b = &add_node(far_side().with({{"IB_CONNECT_TIMEOUT", "2s"}, {"TCP_CONNECT_TIMEOUT", "2s"}}),
                  options);
    connect_by_worker_address();
    const int link = link_of(ep, 0);
    close_both();

    cut(link);
    transfer(a->connect(*b), *b, 100000);
    EXPECT_TRUE(a->errors.empty());
}

using NicFailover = Failover;
RUN_OVER(NicFailover, two_rails({"rc_mlx5", "rc_verbs"}));

TEST_P(NicFailover, PartlyDoneListCompletesOnlyWhenEveryElementHasLanded)
{
    constexpr size_t COUNT = 6, SIZE = 1000;
    make_nodes(UCP_ERR_HANDLING_MODE_FAILOVER);
    for (unsigned position = 1; position <= COUNT; position++) {
        connect_by_worker_address();
        transfer(ep, *b);
        Window window(*b, ep, COUNT * SIZE);
        const Bytes sent = pattern(COUNT * SIZE, position);
        PutList list;
        for (size_t i = 0; i < COUNT; i++) {
            list.add(&sent[i * SIZE], SIZE, window.at(i * SIZE), window.key);
        }
        const uint64_t faults = count(MLX5_MODEL_ERROR);
        model->fail_wqe(position, WQE_WRITE, NO_ANSWER);
        Op put;
        Bytes at_completion;
        put.then([&] { at_completion = window.read(0, sent.size()); }).put_list(ep, list).finish();
        same(sent, at_completion);
        EXPECT_GT(count(MLX5_MODEL_ERROR), faults);
        close_both();
    }
}

TEST_P(NicFailover, AtomicOfUnknownFateFailsAndIsNotReplayed)
{
    make_nodes(UCP_ERR_HANDLING_MODE_FAILOVER, {{"ATOMIC_MODE", "device"}});
    for (int kind = 0; kind < 3; kind++) {
        SCOPED_TRACE(kind);
        connect_by_worker_address();
        Window window(*b, ep, 8);
        *window.word() = 0;
        uint64_t one = 1, reply;
        const ucpx_signal_t signal = {window.at(), window.key, 1, UCPX_SIGNAL_ADD, 0};
        auto add = [&] {
            const uint64_t next = *window.word() + 1;
            Op op;
            return (kind == 2
                        ? op.put(ep, Bytes(), 0, nullptr, &signal)
                        : op.atomic(ep, kind == 0 ? UCP_ATOMIC_OP_ADD : UCP_ATOMIC_OP_SWAP, 8,
                                    kind == 0 ? &one : &next, &reply, window.at(), window.key))
                .wait();
        };
        ok(add());
        model->fail_wqe(1, kind == 1 ? WQE_COMPARE_SWAP : WQE_FETCH_ADD, NO_ANSWER);
        expect_error(add());
        transfer(ep, *b, MiB);
        Op().flush(ep).finish();
        EXPECT_EQ(1U, *window.word());

        /* Our other device leads to the same NIC. */
        ok(add());
        EXPECT_EQ(2U, *window.word());
        EXPECT_TRUE(a->errors.empty());
        close_both();
    }
}

TEST_P(NicFailover, AtomicWhoseAnswerIsLostFailsThoughItWasDone)
{
    make_nodes(UCP_ERR_HANDLING_MODE_FAILOVER, {{"ATOMIC_MODE", "device"}});
    connect_by_worker_address();
    exchange();
    Window window(*b, ep, 8);
    *window.word() = 0;
    const uint64_t adds = model->count(0, MLX5_MODEL_FETCH_ADD);
    uint64_t one = 1, reply;
    Op().atomic(ep, UCP_ATOMIC_OP_ADD, 8, &one, &reply, window.at(), window.key).finish();
    const int device = model->count(0, MLX5_MODEL_FETCH_ADD) > adds ? 0 : 1;

    Op add;
    model->hold_answers(true);
    add.atomic(ep, UCP_ATOMIC_OP_ADD, 8, &one, &reply, window.at(), window.key);
    until([&] { return ucpx_signal_read(window.word()) == 2; });
    model->fail_device(device);
    model->hold_answers(false);
    expect_error(add.wait());
    transfer(ep, *b, MiB);
    Op().flush(ep).finish();
    EXPECT_EQ(2U, *window.word());
    EXPECT_TRUE(a->errors.empty());
}
