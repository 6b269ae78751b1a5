/* When a flush over tcp completes, and what survives the closing of an interface. */
#include "harness.h"

extern "C" {
#include <uct/tcp/tcp.h>
}

#include <atomic>
#include <thread>
#include <unistd.h>

namespace
{
constexpr uint64_t KEY = 78;

/* So many numbered messages fit into the sender's kernel, but not into a narrow receiver's. */
constexpr size_t BACKLOG = 60;
const Settings NARROW = {{"RCVBUF", "16k"}, {"SNDBUF", "200k"}};

/* Leaves a stalled node busy for a while, and then calls its progress on another thread. */
class Latecomer
{
public:
    Latecomer(Node &node, unsigned busy_us)
        : thread([this, &node, busy_us] {
              usleep(busy_us);
              for (has_started = true; !must_stop; usleep(100)) {
                  uct_worker_progress(node.worker);
              }
          })
    {
    }
    ~Latecomer()
    {
        must_stop = true;
        thread.join();
    }

    std::atomic<bool> has_started = false;

private:
    std::atomic<bool> must_stop = false;
    std::thread thread;
};

class TcpFlush : public Pair
{
protected:
    static void start_flush(uct_ep_h on, Completion &comp)
    {
        ASSERT_EQ(UCS_INPROGRESS, retry([&] { return uct_ep_flush(on, 0, &comp); }));
    }

    void flush_to_a_full_peer()
    {
        open(NARROW);
        b->is_stalled = true;
        send_numbered(ep, 0, BACKLOG);
        start_flush(ep, comp);
    }

    /* Lasts longer than any delayed acknowledgement. */
    static void expect_pending(const Completion &comp)
    {
        wait_until([end = now_s() + 0.1] { return now_s() > end; });
        EXPECT_EQ(0U, comp.calls);
    }

    /* The receiver's first write resets the closed socket, and its second finds that out. */
    void expect_all_behind_a_reset(uct_ep_h back, size_t count)
    {
        try_send(back, numbered(0));
        try_send(back, numbered(1));
        b->is_stalled = false;
        wait_until([&] { return !b->failures.empty(); });
        ASSERT_EQ(count, b->inbox.size());
        expect_numbered(*b, count);
    }

    Completion comp, second;
};
} // namespace

TEST_P(TcpFlush, ItWaitsUntilThePeersKernelHasEverything)
{
    flush_to_a_full_peer();
    start_flush(ep, second);
    expect_pending(comp);
    EXPECT_EQ(UCS_INPROGRESS, uct_iface_flush(a->iface, 0, nullptr));

    b->is_stalled = false;
    wait_until([&] { return second.calls > 0; });
    EXPECT_EQ(1U, comp.calls);
    EXPECT_EQ(UCS_OK, comp.status);
    EXPECT_EQ(UCS_OK, uct_ep_flush(ep, 0, nullptr));
    expect_numbered(*b, BACKLOG);
}

/* 4 MiB is what UCX can leave with its own kernel. */
TEST_P(TcpFlush, ABusyPeerNeedNotEvenHaveAccepted)
{
    uct_ep_h there = a->connect(b->address, KEY), back = b->connect(a->address, KEY);
    b->is_stalled = true;
    send_numbered(there, 0, 2100);
    flush(there);
    a.reset();
    expect_all_behind_a_reset(back, 2100);
}

TEST_P(TcpFlush, APeerInProgressAcknowledgesAtOnce)
{
    uct_ep_h there = a->connect(b->address, KEY), back = b->connect(a->address, KEY);
    unsigned prompt = 0;

    for (int trial = 0; trial < 100; trial++) {
        /* Answers teach the kernel to delay its acknowledgements. */
        for (int i = 0; i < 3; i++) {
            send_numbered(there, 0, 1);
            expect_numbered(*b, 1);
            send_numbered(back, 0, 1);
            expect_numbered(*a, 1);
        }
        send_numbered(there, 0, 1);
        uct_ep_flush(there, 0, nullptr);
        expect_numbered(*b, 1);
        progress(5);
        prompt += uct_ep_flush(there, 0, nullptr) == UCS_OK;
    }
    EXPECT_GT(prompt, 50U); /* a loaded kernel may put off its own work */
}

TEST_P(TcpFlush, LaterSendsDoNotHoldItUp)
{
    flush_to_a_full_peer();
    b->is_stalled = false;
    size_t count = BACKLOG;
    wait_until([&] {
        count = send_until_full(ep, count);
        return comp.calls > 0;
    });
    expect_numbered(*b, count);
}

TEST_P(TcpFlush, ItFailsIfThePeerGoesWithoutTheData)
{
    flush_to_a_full_peer();
    b.reset();
    a->sleep_until([&] { return comp.calls > 0; });
    EXPECT_EQ(UCS_ERR_CONNECTION_RESET, comp.status);
}

TEST_P(TcpFlush, ItIsCancelledWithItsEndpoint)
{
    flush_to_a_full_peer();
    b->is_stalled = false;
    a->destroy(ep);
    EXPECT_EQ(1U, comp.calls);
    EXPECT_EQ(UCS_ERR_CANCELED, comp.status);
    expect_numbered(*b, BACKLOG);
}

TEST_P(TcpFlush, ASleeperIsWokenForItAndThenRests)
{
    flush_to_a_full_peer();

    unsigned wakes = 0;
    {
        const Latecomer peer(*b, 300000);
        a->sleep_until([&] {
            wakes += !peer.has_started;
            return comp.calls > 0;
        });
        EXPECT_TRUE(peer.has_started);
    }
    EXPECT_LT(wakes, 100U);
    a->arm(UCT_EVENT_SEND_COMP);
    EXPECT_FALSE(is_readable(a->event_fd(), 0.2));
}

TEST_P(TcpFlush, ItCoversTheSocketThatACrossingHasLeftBehind)
{
    open(NARROW);
    if (a->base()->id < b->base()->id) {
        std::swap(a, b); /* the higher id moves */
    }
    uct_ep_h there = a->connect(b->address, KEY), back = b->connect(a->address, KEY);
    const auto *inside = reinterpret_cast<uct_tcp_ep_t *>(there);

    send_numbered(there, 0, 1);
    send_numbered(back, 0, 1);
    a->is_stalled = true;
    wait_until([&] { return !b->inbox.empty(); });
    std::swap(a->is_stalled, b->is_stalled);
    send_numbered(there, 1, BACKLOG);
    wait_until([&] { return !a->inbox.empty() && inside->tx == inside->rx; });

    send_numbered(there, BACKLOG, BACKLOG + 1);
    start_flush(there, comp);
    expect_pending(comp);
    b->is_stalled = false;
    wait_until([&] { return comp.calls > 0; });
    EXPECT_EQ(UCS_OK, comp.status);
    expect_numbered(*b, BACKLOG + 1);
}

TEST_P(TcpFlush, ClosingAnInterfaceWaitsForABusyPeer)
{
    open(NARROW);
    b->is_stalled = true;
    send_numbered(ep, 0, BACKLOG);
    {
        const Latecomer peer(*b, 1000000);
        a.reset();
        EXPECT_TRUE(peer.has_started);
    }
    b->is_stalled = false;
    expect_numbered(*b, BACKLOG);
}

TEST_P(TcpFlush, ClosingAnInterfaceDoesNotWaitForItsOwnBacklog)
{
    open(NARROW);
    a->is_stalled = true;
    send_numbered(a->connect(a->address), 0, BACKLOG);
    EXPECT_EQ(Lines(), logged([&] { a.reset(); }));
}

TEST_P(TcpFlush, AChildClosesAnInterfaceThatWasSendingAtTheFork)
{
    pthread_mutex_t *lock = &reinterpret_cast<uct_tcp_iface_t *>(a->iface)->tx_lock;

    send_numbered(ep, 0, 1);
    pthread_mutex_lock(lock);
    Child child([&](const Channel &) {
        a.reset();
        return true;
    });
    pthread_mutex_unlock(lock);
    EXPECT_TRUE(child.succeeded());
    expect_numbered(*b, 1);
}

TEST_P(TcpFlush, AChildsExitSendsNothingOfItsParents)
{
    open(NARROW);
    b->is_stalled = true;
    send_numbered(ep, 0, 1);
    const size_t count = send_until_full(ep, 1);

    /* The child has closed what it inherited, and a socket of its own has got the same number. */
    const Child child([&](const Channel &channel) -> bool {
        dup2(channel.fd, reinterpret_cast<uct_tcp_ep_t *>(ep)->tx->fd);
        exit(0);
    });
    char byte;
    ASSERT_TRUE(is_readable(child.channel.fd, deadline_s()));
    EXPECT_EQ(0, read(child.channel.fd, &byte, 1));
    b->is_stalled = false;
    expect_numbered(*b, count);
}

RUN_ON(TcpFlush, TCP);
