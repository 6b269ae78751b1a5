/* The life of an endpoint: made from an address or through a listener, then closed or failed.
 * Every socket address here is a loopback port that the test itself holds. */
#include "harness.h"

#include <arpa/inet.h>
#include <optional>
#include <sys/resource.h>
#include <thread>
#include <unistd.h>

static Lines transports_of(ucp_ep_h ep)
{
    ucp_transport_entry_t entries[16];
    auto attr = masked<ucp_ep_attr_t>(UCP_EP_ATTR_FIELD_TRANSPORTS);
    attr.transports = {entries, std::size(entries), sizeof(entries[0])};
    ok(ucp_ep_query(ep, &attr));
    Lines names;
    for (unsigned i = 0; i < attr.transports.num_entries; i++) {
        names.push_back(std::string(entries[i].transport_name) + "/" + entries[i].device_name);
    }
    return names;
}

using Endpoint = Pair;
RUN_OVER(Endpoint, every_transport());

TEST_P(Endpoint, AddressMayBePaddedMisalignedAndFreedAtOnce)
{
    ucp_address_t *address;
    size_t size;
    ok(ucp_worker_get_address(b->worker, &address, &size));
    EXPECT_LE(size, 4096U);
    Bytes padded = blank(size + 64);
    memcpy(&padded[3], address, size);
    ucp_worker_release_address(b->worker, address);
    ucp_ep_h other = a->connect(to_address(&padded[3]));
    std::fill(padded.begin(), padded.end(), 0);
    transfer(other, *b, large());
}

TEST_P(Endpoint, SeveralLeadToOnePeerAndToOneselfAndSomeAreNeverUsed)
{
    std::vector<std::pair<ucp_ep_h, Node *>> ways;
    for (size_t i = 0; i < 12; i++) {
        Node *from = i & 1 ? a : b, *to = i & 2 ? a : b;
        ways.emplace_back(from->connect(*to), to);
    }
    for (size_t i = 0; i < 8; i++) {
        transfer(ways[i].first, *ways[i].second, 100003);
    }
    Op().close(*a, ep).finish();
    for (size_t i = 4; i < 8; i++) {
        transfer(ways[i].first, *ways[i].second);
    }
}

TEST_P(Endpoint, QueryGivesNameUserDataAndTransports)
{
    Bytes address = b->address();
    ucp_ep_params_t params = to_address(address.data());
    params.field_mask |= UCP_EP_PARAM_FIELD_NAME | UCP_EP_PARAM_FIELD_USER_DATA;
    params.name = "towards b";
    params.user_data = this;
    ep = a->connect(params);
    transfer(ep, *b);

    auto attr = masked<ucp_ep_attr_t>(UCP_EP_ATTR_FIELD_NAME | UCP_EP_ATTR_FIELD_USER_DATA);
    ok(ucp_ep_query(ep, &attr));
    EXPECT_EQ(this, attr.user_data);

    same(blank(sizeof(attr.transports)), bytes_at(&attr.transports, sizeof(attr.transports)));

    const std::string lane = over("tcp")   ? "tcp/lo"
                             : over_rdma() ? GetParam().name + "/mlx5_0:1"
                                           : "/memory";
    Lines names = transports_of(ep), info = printed([&](FILE *to) { ucp_ep_print_info(ep, to); });
    EXPECT_GT(count_containing(names, lane), 0U) << joined(names);
    EXPECT_GT(count_containing(info, lane), 0U) << joined(info);
    EXPECT_EQ(over("cma"), count_containing(names, "cma/memory") > 0) << joined(names);

    SKIP_ON_STOCK("keeps an endpoint's name only in a debugging build");
    EXPECT_STREQ("towards b", attr.name);
}

TEST_P(Endpoint, EstimatedTimeGrowsWithSize)
{
    double previous_s = 0;
    for (size_t size : {size_t{8}, 64 * KiB, 16 * MiB}) {
        ucp_ep_evaluate_perf_param_t param = {UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, size};
        auto attr = masked<ucp_ep_evaluate_perf_attr_t>(UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME);
        ok(ucp_ep_evaluate_perf(ep, &param, &attr));
        EXPECT_GT(attr.estimated_time, previous_s);
        EXPECT_LT(attr.estimated_time, 10.0);
        previous_s = attr.estimated_time;
    }
}

TEST_P(Endpoint, UserDataCanBeModified)
{
    auto params = masked<ucp_ep_params_t>(UCP_EP_PARAM_FIELD_USER_DATA);
    params.user_data = this;
    ok(wait_for(ucp_ep_modify_nb(ep, &params)));
    auto attr = masked<ucp_ep_attr_t>(UCP_EP_ATTR_FIELD_USER_DATA);
    ok(ucp_ep_query(ep, &attr));
    EXPECT_EQ(this, attr.user_data);

    Bytes address = b->address();
    params = to_address(address.data());
    logged([&] { expect_error(wait_for(ucp_ep_modify_nb(ep, &params))); });
}

TEST_P(Endpoint, EachKindOfFlushingCloseDeliversWhatWasSent)
{
    const std::function<void(ucp_ep_h)> closes[] = {
        [&](ucp_ep_h ep) { Op().close(*a, ep).finish(); },
        [&](ucp_ep_h ep) { ok(wait_for(ucp_ep_close_nb(a->disown(ep), UCP_EP_CLOSE_MODE_FLUSH))); },
        [&](ucp_ep_h ep) { ok(wait_for(ucp_disconnect_nb(a->disown(ep)))); }};
    for (const auto &close : closes) {
        ucp_ep_h doomed = a->connect(*b);
        Window window(*b, doomed, 20011);
        Bytes put = pattern(20011, 1);
        std::deque<Bytes> sent, got;
        std::deque<Op> ops;
        for (size_t i = 0; i < scaled(400); i++) {
            ops.emplace_back().recv(*b, got.emplace_back(blank(i % 200)));
            ops.emplace_back().send(doomed, sent.emplace_back(pattern(i % 200, i)));
        }
        ops.emplace_back().put(doomed, put, window.at(), window.key);
        close(doomed);
        same(put, window.read(0, put.size()));
        finish_all(ops);
        EXPECT_TRUE(sent == got);
    }
}

TEST_P(Endpoint, CanBeMadeAndClosedOverAndOver)
{
    for (size_t i = 0; i < scaled(80); i++) {
        ucp_ep_h brief = a->connect(*b);
        if (i % 4 != 0) {
            transfer(brief, *b, i % 2 ? 8 : 100003);
        }
        Op().close(*a, brief).finish();
    }
}

TEST_P(Endpoint, WorkerCanBeDestroyedWithWorkOutstanding)
{
    Bytes sent = pattern(100, 1);
    transfer(ep, *b, large());
    Op().send(ep, sent).finish();
    probe(*b);
    logged([&] {
        b->destroy();
        a->destroy();
    });
    open();
    transfer(ep, *b, large());
}

using Closing = Unopened;
RUN_OVER(Closing, remote_transports());

TEST_P(Closing, DoesNotWaitForThePeersProgress)
{
    if (over("tcp")) {
        SKIP_ON_STOCK("waits for the peer's progress when closing over tcp");
    }
    open();
    ucp_ep_h used = a->connect(*b), blocking = a->connect(*b);
    transfer(used, *b);
    transfer(blocking, *b);
    b->paused = true;
    Bytes sent = pattern(100, 1), got = blank(100);
    Op().send(used, sent).finish();
    Op().close(*a, ep).finish();
    Op().close(*a, used).finish();
    ucp_ep_destroy(a->disown(blocking));
    a->destroy();
    b->paused = false;
    Op().recv(*b, got).finish();
    same(sent, got);
}

TEST_P(Closing, EndsThoughThePeerIsGone)
{
    open();
    ucp_ep_h back = b->connect(*a);
    transfer(ep, *b);
    transfer(back, *a);
    logged([&] {
        b->destroy();
        EXPECT_NE(UCS_INPROGRESS, Op().close(*a, ep).wait());
    });
}

TEST_P(Closing, ByForceCancelsRequestsWithoutCallingTheHandler)
{
    options.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    open();
    for (bool legacy : {false, true}) {
        ucp_ep_h doomed = a->connect(*b);
        transfer(doomed, *b);
        b->paused = true;
        Bytes small = pattern(1001, 1), big = pattern(large(), 2);
        std::deque<Op> stuck(2), queued;
        stuck[0].send_sync(doomed, small);
        stuck[1].send_sync(doomed, big);
        for (size_t i = 0; i < scaled(1000); i++) {
            queued.emplace_back().send(doomed, small);
        }
        if (legacy) {
            ok(wait_for(ucp_ep_close_nb(a->disown(doomed), UCP_EP_CLOSE_MODE_FORCE)));
        } else {
            Op().flags(UCP_EP_CLOSE_FLAG_FORCE).close(*a, doomed).finish();
        }
        for (Op &op : stuck) {
            op.finish(UCS_ERR_CANCELED);
        }
        for (Op &op : queued) {
            require(op.wait() == UCS_OK || op.status == UCS_ERR_CANCELED, "sent or cancelled");
        }
        b->paused = false;
        settle();
        EXPECT_TRUE(a->errors.empty());
    }
    transfer(a->connect(*b), *b);
}

/* Peers in other processes. Each child is forked before this process has a context. */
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
            Op announced;
            announced.send_sync(ep, big, TAG + 1);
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

struct SocketAddress {
    SocketAddress() = default;

    /* Loopback, with the port left to the system. */
    explicit SocketAddress(int family)
    {
        storage.ss_family = family;
        if (family == AF_INET) {
            reinterpret_cast<sockaddr_in &>(storage).sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        } else {
            reinterpret_cast<sockaddr_in6 &>(storage).sin6_addr = in6addr_loopback;
        }
    }

    ucs_sock_addr_t get() const
    {
        socklen_t size = storage.ss_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
        return {reinterpret_cast<const sockaddr *>(&storage), size};
    }

    /* Takes a port without listening on it; gives the socket, or -1. */
    int reserve()
    {
        int fd = socket(storage.ss_family, SOCK_STREAM, 0);
        socklen_t size = get().addrlen;
        if (fd >= 0 && bind(fd, get().addr, size) == 0 &&
            getsockname(fd, reinterpret_cast<sockaddr *>(&storage), &size) == 0) {
            return fd;
        }
        close(fd);
        return -1;
    }

    Bytes bytes() const
    {
        return bytes_at(&storage, get().addrlen);
    }

    sockaddr_storage storage = {};
};

/* a is the client and b the server. */
class Listener : public Unopened
{
protected:
    void SetUp() override
    {
        Unopened::SetUp();
        if (!IsSkipped() && !over("tcp")) {
            SKIP_ON_STOCK("needs a transport on the device that has the socket address");
        }
        options.err_mode = UCP_ERR_HANDLING_MODE_PEER;
        options.worker.field_mask |= UCP_WORKER_PARAM_FIELD_CLIENT_ID;
        options.worker.client_id = CLIENT_ID;
    }

    void TearDown() override
    {
        if (listener != nullptr && !HasFailure()) {
            ucp_listener_destroy(listener);
        }
        Unopened::TearDown();
    }

    ucp_listener_params_t listener_params()
    {
        auto params = masked<ucp_listener_params_t>(UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                    UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
        params.sockaddr = server.get();
        params.conn_handler.arg = &requests;
        params.conn_handler.cb = [](ucp_conn_request_h request, void *arg) {
            static_cast<std::deque<ucp_conn_request_h> *>(arg)->push_back(request);
        };
        return params;
    }

    void listen(const ucp_listener_params_t &params)
    {
        a = &add_node(lanes, options);
        b = &add_node(lanes, options);
        ok(ucp_listener_create(b->worker, &params, &listener));
        auto attr = masked<ucp_listener_attr_t>(UCP_LISTENER_ATTR_FIELD_SOCKADDR);
        ok(ucp_listener_query(listener, &attr));
        server.storage = attr.sockaddr;
    }

    ucp_ep_params_t to_server(unsigned flags = 0) const
    {
        auto params =
            masked<ucp_ep_params_t>(UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS);
        params.sockaddr = server.get();
        params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | flags;
        return params;
    }

    ucp_conn_request_h next_request()
    {
        until([this] { return !requests.empty(); });
        ucp_conn_request_h request = requests.front();
        requests.pop_front();
        return request;
    }

    ucp_ep_h accept(ucp_conn_request_h request)
    {
        auto params = masked<ucp_ep_params_t>(UCP_EP_PARAM_FIELD_CONN_REQUEST);
        params.conn_request = request;
        return b->connect(params);
    }

    static std::pair<Bytes, Bytes> local_and_remote(ucp_ep_h ep)
    {
        auto attr = masked<ucp_ep_attr_t>(UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR |
                                          UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR);
        ok(ucp_ep_query(ep, &attr));
        SocketAddress local, remote;
        local.storage = attr.local_sockaddr;
        remote.storage = attr.remote_sockaddr;
        return {local.bytes(), remote.bytes()};
    }

    /* What is sent before the server accepts waits, in order. */
    void connect_and_talk()
    {
        listen(listener_params());
        ep = a->connect(to_server(UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID));
        std::deque<Bytes> sent;
        std::deque<Op> early;
        for (size_t size : few_sizes()) {
            early.emplace_back().send(ep, sent.emplace_back(pattern(size, size)));
        }
        early.emplace_back().stream_send(ep, sent[3]);

        ucp_conn_request_h request = next_request();
        auto attr = masked<ucp_conn_request_attr_t>(UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR |
                                                    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID);
        ok(ucp_conn_request_query(request, &attr));
        EXPECT_EQ(CLIENT_ID, attr.client_id);
        ucp_ep_h back = accept(request);
        for (const Bytes &bytes : sent) {
            Bytes got = blank(bytes.size());
            Op().recv(*b, got).finish();
            same(bytes, got);
        }
        Bytes got = blank(sent[3].size());
        Op().flags(UCP_STREAM_RECV_FLAG_WAITALL).stream_recv(back, got).finish();
        same(sent[3], got);
        finish_all(early);
        transfer(back, *a, large());

        auto [client_local, client_remote] = local_and_remote(ep);
        same(server.bytes(), client_remote);
        same(server.bytes(), local_and_remote(back).first);
        same(client_local, local_and_remote(back).second);
        same(client_local, bytes_at(&attr.client_address, client_local.size()));
    }

    ucs_status_t only_error(Node &node, ucp_ep_h failed)
    {
        until([&] { return !node.errors.empty(); });
        settle();
        require(node.errors.size() == 1 && node.errors[0].first == failed, "the handler runs once");
        return node.errors[0].second;
    }

    static constexpr uint64_t CLIENT_ID = 0x8877665544332211;
    Transport lanes = GetParam();
    SocketAddress server{AF_INET};
    ucp_listener_h listener = nullptr;
    std::deque<ucp_conn_request_h> requests;
};
RUN_OVER(Listener, remote_transports());

TEST_P(Listener, ConnectsOverIpv4AndThenUsesTheConfiguredLanes)
{
    connect_and_talk();
    Lines names = transports_of(ep);
    EXPECT_EQ(over("tcp"), count_containing(names, "tcp/lo") > 0) << joined(names);
}

TEST_P(Listener, PrefersSharedMemoryToTcp)
{
    lanes.settings.emplace_back("TLS", over("tcp") ? "tcp,posix,cma" : "all");
    lanes.name = "cma"; /* what the endpoint is expected to use */
    connect_and_talk();
    Lines names = transports_of(ep);
    EXPECT_GT(count_containing(names, "/memory"), 0U) << joined(names);
}

TEST_P(Listener, ConnectsOverIpv6)
{
    int fd = SocketAddress(AF_INET6).reserve();
    if (fd < 0) {
        GTEST_SKIP() << "there is no IPv6 loopback";
    }
    close(fd);
    std::optional<ScopedEnv> for_stock;
    if (is_stock()) {
        for_stock.emplace("UCX_TCP_AF_PRIO", "inet6");
    }
    server = SocketAddress(AF_INET6);
    connect_and_talk();
}

TEST_P(Listener, AcceptedEndpointsCarryRmaAndOutliveTheListener)
{
    listen(listener_params());
    std::vector<ucp_ep_h> clients;
    for (size_t i = 0; i < 5; i++) {
        clients.push_back(a->connect(to_server()));
    }
    for (size_t i = 0; i < clients.size(); i++) {
        transfer(accept(next_request()), *a);
    }
    ucp_listener_destroy(listener);
    listener = nullptr;
    for (ucp_ep_h client : clients) {
        Op().flush(client).finish();
        Window window(*b, client, 20011);
        Bytes sent = pattern(20011, 1);
        Op().put(client, sent, window.at(), window.key).finish();
        Op().flush(client).finish();
        same(sent, window.read(0, sent.size()));
    }
}

TEST_P(Listener, LegacyHandlerIsGivenAnEndpoint)
{
    ucp_ep_h back = nullptr;
    auto params = masked<ucp_listener_params_t>(UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
    params.sockaddr = server.get();
    params.accept_handler = {[](ucp_ep_h ep, void *arg) { *static_cast<ucp_ep_h *>(arg) = ep; },
                             &back};
    options.err_mode = UCP_ERR_HANDLING_MODE_NONE;
    listen(params);
    ep = a->connect(to_server());
    until([&] { return back != nullptr; });
    b->eps.push_back(back);
    transfer(ep, *b, 100003);
    transfer(back, *a, 100003);
}

TEST_P(Listener, RejectionFailsTheClientAndItsRequests)
{
    listen(listener_params());
    ep = a->connect(to_server());
    Bytes sent = pattern(8, 1);
    Op send;
    send.send(ep, sent);
    ok(ucp_listener_reject(listener, next_request()));
    expect_status(UCS_ERR_REJECTED, only_error(*a, ep));
    expect_error(send.wait());
}

TEST_P(Listener, OrderlyCloseResetsThePeerOnceAfterItsData)
{
    listen(listener_params());
    ep = a->connect(to_server());
    ucp_ep_h back = accept(next_request());
    Bytes sent = pattern(100, 1), got = blank(100), never = blank(8);
    Op recv, stream;
    recv.recv(*b, got);
    stream.stream_recv(back, never);
    Op().send(ep, sent).finish();
    Op().close(*a, ep).finish();
    expect_status(UCS_ERR_CONNECTION_RESET, only_error(*b, back));
    recv.finish();
    same(sent, got);
    Op().flags(UCP_EP_CLOSE_FLAG_FORCE).close(*b, back).wait();
    expect_error(stream.wait());
    EXPECT_TRUE(a->errors.empty());
}

TEST_P(Listener, ErrorHandlerGetsTheUserDataInPlaceOfItsArgument)
{
    listen(listener_params());
    Node stand_in;
    ucp_ep_params_t params = to_server();
    params.field_mask |= UCP_EP_PARAM_FIELD_USER_DATA;
    params.user_data = &stand_in;
    ep = a->connect(params);
    ucp_ep_h back = accept(next_request());
    transfer(ep, *b);
    Op().flags(UCP_EP_CLOSE_FLAG_FORCE).close(*b, back).wait();
    until([&] { return !stand_in.errors.empty(); });
    EXPECT_TRUE(a->errors.empty());
}

TEST_P(Listener, ForcedCloseFailsThePeersRequests)
{
    listen(listener_params());
    ep = a->connect(to_server());
    ucp_ep_h back = accept(next_request());
    transfer(back, *a);
    Bytes sent = pattern(8, 1);
    Op send;
    send.send_sync(back, sent);
    probe(*a);
    Op().flags(UCP_EP_CLOSE_FLAG_FORCE).close(*a, ep).finish();
    expect_error(only_error(*b, back));
    expect_error(send.wait());
    EXPECT_TRUE(a->errors.empty());
}

TEST_P(Listener, ClientThatCannotOpenItsLaneFailsTheServerToo)
{
    SKIP_ON_STOCK("makes no such promise");
    if (over_rdma()) {
        GTEST_SKIP() << "a queue pair needs no descriptor";
    }
    listen(listener_params());
    ep = a->connect(to_server());
    ucp_ep_h back = accept(next_request());

    rlimit old_limit;
    getrlimit(RLIMIT_NOFILE, &old_limit);
    const rlimit none = {0, old_limit.rlim_max};
    logged([&] {
        setrlimit(RLIMIT_NOFILE, &none);
        for (double end = now_s() + deadline_s(); a->errors.empty() && now_s() < end;) {
            ucp_worker_progress(a->worker);
        }
        setrlimit(RLIMIT_NOFILE, &old_limit);
    });
    expect_error(only_error(*a, ep));
    expect_error(only_error(*b, back));
}

/* The listener's worker is not shared between threads, and goes on taking requests meanwhile. */
TEST_P(Listener, RequestsCanBeHandedToTheWorkerOfAnotherThread)
{
    listen(listener_params());
    options.worker.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    Node &other = add_node(lanes, options);
    for (size_t i = 0; i < 8; i++) {
        a->connect(to_server());
    }
    other.paused = true;
    std::thread helper;
    for (size_t i = 0; i < a->eps.size(); i++) {
        auto params = masked<ucp_ep_params_t>(UCP_EP_PARAM_FIELD_CONN_REQUEST);
        params.conn_request = next_request();
        if (helper.joinable()) {
            helper.join();
        }
        helper = std::thread([&other, params] { other.connect(params); });
    }
    helper.join();
    other.paused = false;
    for (ucp_ep_h client : a->eps) {
        transfer(client, other);
    }
}

TEST_P(Listener, UndecidedRequestGoesWithItsWorker)
{
    SKIP_ON_STOCK("makes no such promise");
    listen(listener_params());
    ep = a->connect(to_server());
    next_request();
    listener = nullptr;
    b->destroy();
    expect_error(only_error(*a, ep));
}

TEST_P(Listener, PortWithNoListenerFailsTheClient)
{
    a = &add_node(GetParam(), options);
    int fd = server.reserve();
    require(fd >= 0, "a port can be reserved");
    ucs_status_t status = a->try_connect(to_server(), &ep);
    if (status == UCS_OK) {
        expect_error(Op().send(ep, pattern(8, 1)).wait());
        status = only_error(*a, ep);
    }
    expect_error(status);
    close(fd);
}

TEST_P(Listener, PortInUseIsBusy)
{
    listen(listener_params());
    ucp_listener_params_t params = listener_params();
    ucp_listener_h second;
    logged([&] { expect_status(UCS_ERR_BUSY, ucp_listener_create(a->worker, &params, &second)); });
}

TEST_P(Listener, StrangerIsTurnedAwayAndOthersStillConnect)
{
    SKIP_ON_STOCK("trusts the length in a stranger's first bytes");
    listen(listener_params());
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    require(::connect(fd, server.get().addr, server.get().addrlen) == 0, "the port is open");
    Channel{fd}.send(pattern(1000, 1));
    logged([&] { until([&] { return is_readable(fd, 0); }); });
    close(fd);
    EXPECT_TRUE(requests.empty());
    ep = a->connect(to_server());
    accept(next_request());
    transfer(ep, *b);
}
