/* Peers in other processes. Each child is forked before this process has a context. */
#include "harness.h"

#include <unistd.h>

class Process : public Unopened
{
protected:
    /* Swaps addresses, and makes a and ep. */
    void meet(const Channel &channel)
    {
        a = &add_node(GetParam(), options);
        channel.send(a->address());
        ep = a->connect(to_address(channel.receive().data()));
    }

    /* Progresses until the other process has come here too. */
    static void barrier(const Channel &channel)
    {
        channel.send(Bytes(1));
        until([&] { return is_readable(channel.fd, 0); });
        channel.receive();
    }

    void exchange_messages(size_t rank)
    {
        for (size_t size : {size_t{0}, size_t{8}, size_t{20011}, large()}) {
            Bytes sent = pattern(size, rank), got = blank(size);
            std::deque<Op> ops(2);
            ops[0].send(ep, sent);
            ops[1].recv(*a, got);
            finish_all(ops);
            same(pattern(size, 1 - rank), got);
        }
    }

    /* Each writes the other's window, and both add to the first word of rank 0's. */
    void share_windows(const Channel &channel, size_t rank, unsigned kind)
    {
        const uint64_t one = 1, adds = scaled(200), size = scaled(MiB);
        ucp_ep_h loop = a->connect(*a);
        Window own(*a, loop, 8 + size, kind);
        own.write(0, Bytes(8));
        channel.send(bytes_at(&own.base, sizeof(own.base)));
        channel.send(packed_key(a->context, own.memh));
        uint64_t remote, fetched;
        ucp_rkey_h key;
        until([&] { return is_readable(channel.fd, 0); });
        memcpy(&remote, channel.receive().data(), sizeof(remote));
        ok(ucp_ep_rkey_unpack(ep, channel.receive().data(), &key));

        Bytes sent = pattern(size, rank), got = blank(size);
        Op().put(ep, sent, remote + 8, key).finish();
        for (uint64_t i = 0; i < adds; i++) {
            Op().atomic(rank == 0 ? loop : ep, UCP_ATOMIC_OP_ADD, 8, &one, &fetched,
                        rank == 0 ? own.at() : remote, rank == 0 ? own.key : key)
                .finish();
        }
        Op().flush(*a).finish();
        Op().get(ep, got, remote + 8, key).finish();
        ucp_rkey_destroy(key);
        barrier(channel);
        const uint64_t total = rank == 0 ? 2 * adds : 0;
        same(sent, got);
        same(bytes_at(&total, 8), own.read(0, 8));
        same(pattern(size, 1 - rank), own.read(8, size));
    }
};
RUN_OVER(Process, remote_transports());

TEST_P(Process, PeersExchangeMessagesAndShareMemory)
{
    auto run = [&](const Channel &channel, size_t rank) {
        meet(channel);
        exchange_messages(rank);
        share_windows(channel, rank, 0);
        share_windows(channel, rank, UCP_MEM_MAP_ALLOCATE);
        while (!a->eps.empty()) {
            Op().close(*a, a->eps.back()).wait();
        }
        barrier(channel);
        remove_nodes();
        return !HasFailure();
    };
    Child child([&](const Channel &channel) { return run(channel, 1); });
    run(child.channel, 0);
    EXPECT_TRUE(child.succeeded());
}

TEST_P(Process, KilledPeerEndsEveryKindOfOperationWithOrWithoutErrorHandling)
{
    SKIP_ON_STOCK("leaves requests open");
    ScopedEnv keepalive("UCX_KEEPALIVE_INTERVAL", "500ms");
    const Bytes big = pattern(large(), 1);
    const uint64_t one = 1;

    for (auto mode : {UCP_ERR_HANDLING_MODE_PEER, UCP_ERR_HANDLING_MODE_NONE}) {
        options.err_mode = mode;
        Child child([&](const Channel &channel) {
            meet(channel);
            Window window(*a, nullptr, big.size());
            channel.send(bytes_at(&window.base, sizeof(window.base)));
            channel.send(packed_key(a->context, window.memh));
            exchange_messages(1);
            Op unmatched;
            unmatched.send_sync(ep, big, TAG + 1);
            barrier(channel);
            channel.send(Bytes(1));
            return pause() == 0;
        });
        meet(child.channel);
        uint64_t remote, fetched;
        ucp_rkey_h key;
        memcpy(&remote, child.channel.receive().data(), sizeof(remote));
        ok(ucp_ep_rkey_unpack(ep, child.channel.receive().data(), &key));
        exchange_messages(0);
        probe(*a, TAG + 1);
        barrier(child.channel);
        child.channel.receive();

        /* The first three need the peer's progress. A NIC or the kernel may do the others. */
        Bytes got = blank(big.size());
        const ucpx_signal_t signal = {remote, key, 1, UCPX_SIGNAL_ADD, 0};
        std::deque<Op> before, after;
        auto post_all = [&](std::deque<Op> &ops) {
            ops.emplace_back().send_sync(ep, big);
            ops.emplace_back().flags(UCP_AM_SEND_FLAG_RNDV).am_send(ep, 0, Bytes(), big);
            ops.emplace_back().stream_recv(ep, got);
            ops.emplace_back().atomic(ep, UCP_ATOMIC_OP_ADD, 8, &one, &fetched, remote, key);
            ops.emplace_back().put(ep, big, remote, key);
            ops.emplace_back().put(ep, big, remote, key, &signal);
            ops.emplace_back().get(ep, got, remote, key);
            ops.emplace_back().stream_send(ep, big);
            ops.emplace_back().flush(ep);
        };
        const Lines log = logged([&] {
            post_all(before);
            settle();
            child.kill();
            for (Op &op : before) {
                op.wait();
            }
            post_all(after);
            after.emplace_back().recv(*a, got, TAG + 1);
            for (Op &op : after) {
                op.wait();
            }
            settle();
        });
        for (size_t i = 0; i < after.size(); i++) {
            SCOPED_TRACE(i);
            expect_error(after[i].status);
        }
        for (size_t i = 0; i < 3; i++) {
            expect_error(before[i].status);
        }
        const bool has_handler = mode == UCP_ERR_HANDLING_MODE_PEER;
        EXPECT_EQ(has_handler ? 1U : 0U, a->errors.size());
        EXPECT_EQ(has_handler ? 0U : 1U, count_containing(log, " UCX ")) << joined(log);
        ucp_rkey_destroy(key);
        remove_nodes();
    }
}

TEST_P(Process, KilledPeerFailsItsRequestsAndNoOthers)
{
    options.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    Child child([&](const Channel &channel) {
        meet(channel);
        exchange_messages(1);
        barrier(channel);
        return pause() == 0;
    });
    meet(child.channel);
    exchange_messages(0);
    barrier(child.channel);

    Bytes small = pattern(8, 1), big = pattern(large(), 2), got = blank(8);
    Op sync, rendezvous, poke, bystander;
    sync.send_sync(ep, small);
    rendezvous.send_sync(ep, big);
    bystander.recv(*a, got, TAG + 1);
    settle();
    child.kill();
    if (over_rdma()) { /* a queue pair learns of a death only by sending */
        poke.send_sync(ep, small).wait();
    }
    expect_error(sync.wait());
    expect_error(rendezvous.wait());
    until([&] { return !a->errors.empty(); });
    expect_error(Op().send_sync(ep, small).wait());
    settle();
    require(a->errors.size() == 1 && a->errors[0].first == ep, "the handler runs once");
    expect_error(a->errors[0].second);
    Op().flags(UCP_EP_CLOSE_FLAG_FORCE).close(*a, ep).wait();

    Node &other = add_node(GetParam(), options);
    Op().send(other.connect(*a), small, TAG + 1).finish();
    bystander.finish();
    same(small, got);
}
