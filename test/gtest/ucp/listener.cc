/* Connecting through a listener. Every socket address is a loopback port that the test holds. */
#include "harness.h"

#include <arpa/inet.h>
#include <optional>
#include <sys/resource.h>
#include <thread>
#include <unistd.h>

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

TEST_P(Listener, PutAndGetFailOnAClientThatNeverConnected)
{
    SKIP_ON_STOCK("cannot unpack a key before it has connected");
    a = &add_node(GetParam(), options);
    int fd = server.reserve();
    require(fd >= 0, "a port can be reserved");
    ok(a->try_connect(to_server(), &ep));
    Window window(*a, ep, 64);
    Bytes bytes = pattern(8, 1);
    expect_error(Op().send(ep, bytes).wait());
    expect_error(only_error(*a, ep));
    expect_error(Op().put(ep, bytes, window.at(), window.key).wait());
    expect_error(Op().get(ep, bytes, window.at(), window.key).wait());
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
