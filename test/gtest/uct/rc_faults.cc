/* RC with peers that are dead, stopped or not receiving, with broken ports, and with bad input. */
#include "rc.h"

extern "C" {
#include <uct/ib/rc/wire.h>
}

#include <csignal>
#include <cstring>
#include <sys/wait.h>
#include <unistd.h>

namespace
{
constexpr uint64_t KEY = 77;
constexpr double INTERVAL_S = 0.05;
constexpr double SLACK_S = 3; /* the default timeout alone would take 8.6 s */

/* A process that answers every message on the connection that it came in on. */
class Remote
{
public:
    explicit Remote(const Transport &transport)
        : child([&](const Channel &channel) {
              Node node(transport);
              const pid_t own = getpid();
              node.on_message = [](const Message &message) { send(message.source, message.data); };
              channel.send(node.address.device);
              channel.send(node.address.iface);
              channel.send(bytes_at(&own, sizeof(own)));
              node.sleep_until([] { return false; });
              return true;
          })
    {
        address.device = child.channel.receive();
        address.iface = child.channel.receive();
        memcpy(&pid, child.channel.receive().data(), sizeof(pid));
    }

    void stop() const
    {
        kill(pid, SIGSTOP);
        waitpid(pid, nullptr, WUNTRACED);
    }

    Child child;
    Address address;
    pid_t pid = 0;
};

class RcFaults : public Rc
{
protected:
    /*
     * Call this before the node's first connection. The handshake datagram then orders the store
     * before the async thread's loads, but TSan cannot see that.
     */
    __attribute__((no_sanitize("thread"))) static void set_keepalive(Node &node,
                                                                     ucs_time_t interval_ns)
    {
        node.base()->keepalive_ns = interval_ns;
    }

    static void probe_often(Node &node)
    {
        set_keepalive(node, INTERVAL_S * 1e9);
    }

    static void idle(double seconds)
    {
        for (const double end = now_s() + seconds; now_s() < end; usleep(1000)) {
            progress();
        }
    }

    void exchange()
    {
        send_numbered(ep, 0, 1);
        expect_numbered(*a, 1);
    }

    /* Connects both ways and sends a message. Returns b's endpoint; a's is `ep`. */
    uct_ep_h connect_both()
    {
        ep = a->connect(b->address, KEY);
        uct_ep_h back = b->connect(a->address, KEY);
        send_numbered(ep, 0, 1);
        expect_numbered(*b, 1);
        return back;
    }
};

uct_rc_datagram_t hello(const Node &from, const Node &to)
{
    uct_rc_datagram_t datagram{};
    memcpy(&datagram.sender.device, from.address.device.data(), sizeof(datagram.sender.device));
    memcpy(&datagram.sender.iface, from.address.iface.data(), sizeof(datagram.sender.iface));
    datagram.receiver_id = to.base()->id;
    datagram.from = {0x123, 0x456};
    datagram.segment_size = from.attr.cap.am.max_bcopy;
    datagram.kind = UCT_RC_HELLO;
    datagram.mtu = IBV_MTU_1024;
    datagram.read_depth = 1;
    return datagram;
}

/* Sends any bytes to a node's handshake QP, which takes knowing the node's address. */
void post_datagram(const Node &from, const Node &to, Bytes bytes)
{
    const uct_rc_address_t target = hello(to, to).sender;
    ibv_pd *pd = reinterpret_cast<uct_ib_md_t *>(from.md)->pd;
    ibv_cq *cq = ibv_create_cq(pd->context, 1, nullptr, nullptr, 0);
    ibv_qp_init_attr init = {nullptr, cq, cq, nullptr, {1, 1, 1, 1, 0}, IBV_QPT_UD, 1};
    ibv_qp *qp = ibv_create_qp(pd, &init);
    ibv_qp_attr attr{};
    attr.port_num = 1;
    for (const auto &[state, mask] :
         {std::pair<ibv_qp_state, int>{IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY},
          {IBV_QPS_RTR, 0},
          {IBV_QPS_RTS, IBV_QP_SQ_PSN}}) {
        attr.qp_state = state;
        require(ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask) == 0, "the QP starts");
    }

    ibv_ah_attr av{};
    av.dlid = target.device.lid;
    av.port_num = 1;
    ibv_mr *mr = ibv_reg_mr(pd, bytes.data(), bytes.size(), 0);
    ibv_sge piece = {(uintptr_t)bytes.data(), (uint32_t)bytes.size(), mr->lkey};
    ibv_send_wr request{}, *refused;
    request.sg_list = &piece;
    request.num_sge = 1;
    request.opcode = IBV_WR_SEND;
    request.wr.ud = {ibv_create_ah(pd, &av), target.iface.handshake_qpn,
                     uint32_t(target.iface.id & INT32_MAX)};
    require(ibv_post_send(qp, &request, &refused) == 0, "the datagram is posted");
    ibv_wc completion;
    wait_until([&] { return ibv_poll_cq(cq, 1, &completion) > 0; });
    ibv_destroy_qp(qp);
    ibv_destroy_ah(request.wr.ud.ah);
    ibv_dereg_mr(mr);
    ibv_destroy_cq(cq);
}
} // namespace

TEST_P(RcFaults, ASleeperNoticesAKilledPeerThatIsNotYetReaped)
{
    const Remote remote(GetParam());
    EXPECT_TRUE(a->has(UCT_IFACE_FLAG_EP_KEEPALIVE));
    probe_often(*a);
    ep = a->connect(remote.address);
    exchange();

    kill(remote.pid, SIGKILL);
    const double start = now_s();
    while (a->failures.empty()) {
        if (uct_iface_event_arm(a->iface, UCT_EVENT_RECV) == UCS_OK) {
            ASSERT_TRUE(is_readable(a->event_fd(), deadline_s()));
        }
        uct_worker_progress(a->worker);
        ASSERT_LT(now_s() - start, 4 * INTERVAL_S + SLACK_S);
    }
    EXPECT_PRED2(contains, expect_failure(UCS_ERR_CONNECTION_RESET), "a probe failed: no answer");
}

TEST_P(RcFaults, BothEndsOfAnIdleConnectionNoticeACutLink)
{
    probe_often(*a);
    probe_often(*b);
    connect_both();
    idle(4 * INTERVAL_S);
    EXPECT_TRUE(a->failures.empty() && b->failures.empty());

    model->set_link(0, false);
    const double start = now_s();
    wait_until([&] { return !a->failures.empty() && !b->failures.empty(); });
    EXPECT_LT(now_s() - start, 4 * INTERVAL_S + SLACK_S);
}

TEST_P(RcFaults, OnlySilentConnectionsAreProbed)
{
    probe_often(*a);
    uct_ep_h back = connect_both();
    const auto talk = [&] {
        for (const double end = now_s() + 4 * INTERVAL_S; now_s() < end;) {
            a->is_stalled = true; /* so each of its progress calls finds a message */
            const uint64_t received = model->count(0, MLX5_MODEL_RECEIVE);
            send(back, numbered(0));
            wait_until([&] { return model->count(0, MLX5_MODEL_RECEIVE) > received; });
            a->is_stalled = false;
            progress();
        }
    };
    const auto writes = [&] { return model->count(0, MLX5_MODEL_WRITE); };

    talk();
    const uint64_t before = writes();
    talk();
    EXPECT_EQ(before, writes());
    wait_until([&] { return writes() >= before + 2; });

    open();
    set_keepalive(*a, UINT64_MAX);
    connect();
    EXPECT_EQ(0U, growth(MLX5_MODEL_WRITE, [&] { idle(2 * INTERVAL_S); }));
}

TEST_P(RcFaults, AStoppedPeerIsNotDeadEvenInTheHandshake)
{
    const Remote remote(GetParam());
    open({{"CONNECT_TIMEOUT", "500ms"}});
    probe_often(*a);
    ep = a->connect(remote.address);
    for (double seconds : {0.8, 8 * INTERVAL_S}) {
        remote.stop();
        const bool is_sent = try_send(ep, numbered(0)) == UCS_OK;
        idle(seconds);
        kill(remote.pid, SIGCONT);
        ASSERT_TRUE(a->failures.empty());
        send_numbered(ep, is_sent, 1);
        expect_numbered(*a, 1);
    }
}

TEST_P(RcFaults, APeerWithoutReceiveBuffersIsNotDead)
{
    open({{"RX_QUEUE_LEN", "4"}});
    probe_often(*a);
    b->is_stalled = true;
    for (uint64_t n = 0; n < 10; n++) {
        expect_posted([&] { return uct_ep_am_short(ep, ID, n, "", 0); });
    }
    idle(8 * INTERVAL_S);
    b->is_stalled = false;
    wait_until([&] { return b->inbox.size() == 10; });
    EXPECT_TRUE(a->failures.empty());
}

TEST_P(RcFaults, APortThatGoesDownFailsItsConnectionsUntilItIsBack)
{
    open({{"TIMEOUT", "inf"}, {"CONNECT_TIMEOUT", "inf"}});
    connect_both();
    const Region source(*a, pattern(KiB, 1)), target(*b, blank(KiB));
    Completion comp;
    const Lines lines = logged([&] {
        model->set_port(0, false);
        ASSERT_EQ(UCS_INPROGRESS, put(ep, source, target, KiB, &comp));
        EXPECT_PRED2(contains, expect_failure(UCS_ERR_UNREACHABLE), "the local port is down");
        wait_until([&] { return !b->failures.empty(); });
    });
    EXPECT_EQ(2U, lines.size()) << "one for each node\n" << joined(lines);
    EXPECT_EQ(1U, comp.calls);
    EXPECT_EQ(UCS_ERR_UNREACHABLE, comp.status);

    a->failures.clear();
    ep = a->connect(b->address);
    try_send(ep, numbered(0));
    expect_failure(UCS_ERR_UNREACHABLE);

    model->set_port(0, true);
    ep = a->connect(b->address, KEY);
    mix(10);
}

TEST_P(RcFaults, AFatalEventFailsEveryConnectionForGood)
{
    connect_both();
    const Lines lines = logged([&] {
        model->fail_device(0);
        EXPECT_PRED2(contains, expect_failure(UCS_ERR_IO_ERROR), "the local device has failed");
        wait_until([&] { return !b->failures.empty(); });
    });
    EXPECT_EQ(2U, lines.size()) << "one for each node\n" << joined(lines);

    a->failures.clear();
    ep = a->connect(b->address);
    try_send(ep, numbered(0));
    EXPECT_PRED2(contains, expect_failure(UCS_ERR_UNREACHABLE), "the local device has failed");
}

TEST_P(RcFaults, TwoDevicesTalkAndOneOutlivesTheOthersPort)
{
    const Transport second = {GetParam().name, "mlx5_1:1"};
    if (Domain(second).md == nullptr) {
        GTEST_SKIP() << "the model has one device";
    }
    b = std::make_shared<Node>(second, TINY);
    ep = a->connect(b->address);
    const uint64_t before = model->count(1, MLX5_MODEL_RECEIVE);
    mix(50);
    EXPECT_GE(model->count(1, MLX5_MODEL_RECEIVE) - before, 50U);

    uct_ep_h loop = a->connect(a->address);
    send_numbered(loop, 0, 1);
    logged([&] {
        model->set_port(1, false);
        wait_until([&] { return ucs_list_is_empty(&b->base()->eps); });
    });
    send_numbered(loop, 1, 2);
    expect_numbered(*a, 2);
}

TEST_P(RcFaults, PeersThatNeverReceiveHoldUpNoOther)
{
    Node stalled(GetParam(), {{"RX_QUEUE_LEN", "2"}, {"RNR_TIMEOUT", "50ms"}, {"LINGER", "0"}});
    open({{"LINGER", "0"}});
    stalled.is_stalled = true;
    std::vector<uct_ep_h> eps(100);
    for (uct_ep_h &each : eps) {
        each = a->connect(stalled.address);
        try_send(each, numbered(1));
    }
    for (uct_ep_h each : eps) {
        send(each, numbered(1));
        send_until_full(each, 1);
        while (uct_ep_am_short(each, ID, 0, "", 0) == UCS_OK) {
        }
    }
    mix(100);

    stalled.is_stalled = false;
    logged([&] {
        model->set_port(0, false); /* the quickest way to end so many connections */
        wait_until([&] { return a->failures.size() > eps.size(); });
    });
}

TEST_P(RcFaults, AGoodbyeThatOvertakesAnAnswerFailsNoDeliveredSend)
{
    uct_ep_h back = connect_both();
    const Region source(*a, pattern(KiB, 1));
    Completion comp;
    flush(ep);
    model->hold_answers(true);
    ASSERT_EQ(UCS_INPROGRESS,
              uct_ep_am_zcopy(ep, ID, "", 0, source.iov(0, KiB).data(), 1, 0, &comp));
    wait_until([&] { return !b->inbox.empty(); });
    a->arm(UCT_EVENT_RECV);
    b->destroy(back);
    ASSERT_TRUE(is_readable(a->event_fd(), deadline_s()));
    uct_worker_progress(a->worker);

    model->hold_answers(false);
    model->count(0, MLX5_MODEL_SEND); /* the model catches up */
    expect_failure(UCS_ERR_CONNECTION_RESET);
    EXPECT_EQ(1U, comp.calls);
    EXPECT_EQ(UCS_OK, comp.status);
}

TEST_P(RcFaults, AFlushThatThePeersCloseCutsShortSaysWhetherAllHadArrived)
{
    for (bool is_all : {true, false}) {
        open();
        uct_ep_h back = connect_both();
        check(uct_ep_am_short(ep, ID, 0, "", 0));
        wait_until([&] { return !b->inbox.empty(); });
        model->count(0, MLX5_MODEL_SEND);
        b->destroy(back);

        Completion comp;
        if (!is_all) {
            check(uct_ep_am_short(ep, ID, 0, "", 0));
        }
        ASSERT_EQ(UCS_INPROGRESS, uct_ep_flush(ep, 0, &comp));
        expect_failure(UCS_ERR_CONNECTION_RESET);
        EXPECT_EQ(1U, comp.calls);
        EXPECT_EQ(is_all ? UCS_OK : UCS_ERR_CONNECTION_RESET, comp.status);
    }
}

TEST_P(RcFaults, ADatagramWithAnyFieldOutOfRangeCostsNothing)
{
    using Datagram = uct_rc_datagram_t;
    const std::function<void(Datagram &)> spoilers[] = {
        [](Datagram &d) { d.receiver_id ^= 1ULL << 63; },
        [](Datagram &d) { d.sender.iface.id = d.receiver_id; },
        [](Datagram &d) { d.sender.iface.handshake_qpn = 0xffffff; },
        [](Datagram &d) { d.sender.iface.process.pid = UINT32_MAX; },
        [](Datagram &d) { d.sender.device.version++; },
        [](Datagram &d) { d.sender.device.link = 4; },
        [](Datagram &d) { d.sender.device.subnet_bits = 129; },
        [](Datagram &d) { d.sender.device.lid = 0xc000; },
        [](Datagram &d) { d.sender.device.pkey = 0x8000; },
        [](Datagram &d) { d.sender.device.gid[0] = 0xff; },
        [](Datagram &d) {
            d.from = {0, 0};
        },
        [](Datagram &d) { d.from.psn = 1 << 24; },
        [](Datagram &d) { d.to.qpn = 1 << 24; },
        [](Datagram &d) { d.to.psn = 1; },
        [](Datagram &d) { d.kind = UCT_RC_CONFIRM; },
        [](Datagram &d) { d.kind = UCT_RC_OTHER_SEGMENT_SIZE + 1; },
        [](Datagram &d) { d.note = UCT_RC_WAIT + 1; },
        [](Datagram &d) { d.segment_size = 0; },
        [](Datagram &d) { d.mtu = 0; },
        [](Datagram &d) { d.mtu = IBV_MTU_4096 + 1; },
        [](Datagram &d) { d.read_depth = 0; }};
    const Datagram good = hello(*a, *b);
    std::vector<Bytes> junk;
    for (const auto &spoil : spoilers) {
        Datagram datagram = good;
        spoil(datagram);
        junk.push_back(bytes_at(&datagram, sizeof(datagram)));
    }
    for (size_t length : {size_t{1}, sizeof(good) - 1, sizeof(good) + 1, size_t{4096}}) {
        junk.push_back(bytes_at(&good, sizeof(good)));
        junk.back().resize(length);
    }

    Datagram parsed;
    EXPECT_TRUE(uct_rc_datagram_parse(&parsed, &good, sizeof(good), b->base()->id));
    const auto send_junk = [&] {
        for (const Bytes &bytes : junk) {
            EXPECT_FALSE(uct_rc_datagram_parse(&parsed, bytes.data(), bytes.size(), b->base()->id));
            post_datagram(*a, *b, bytes);
        }
        connect();
    };
    EXPECT_EQ(junk.size() + 2, growth(MLX5_MODEL_QP, send_junk));
}

RUN_ON(RcFaults, RC_MLX5, RC_VERBS);
