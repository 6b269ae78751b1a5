/* What a test runs on: the transports, nodes and fixtures of harness.h, and its checks. */
#include "foreign.h"
#include "harness_protocol.h"

#include <algorithm>
#include <list>
#include <sched.h>
#include <unistd.h>
#include <utility>

static std::list<Node> nodes;
static bool on_slow_device;

void fail(const std::string &why, Where at)
{
    ADD_FAILURE_AT(at.file, at.line) << why;
}

std::string mismatch(ucs_status_t expected, ucs_status_t actual)
{
    return std::string("got '") + ucs_status_string(actual) + "' instead of '" +
           ucs_status_string(expected) + "'";
}

void ok(ucs_status_t status, Where at)
{
    if (status != UCS_OK) {
        give_up(mismatch(UCS_OK, status), at);
    }
}

void expect_status(ucs_status_t expected, ucs_status_t actual, Where at)
{
    if (actual != expected) {
        fail(mismatch(expected, actual), at);
    }
}

void expect_error(ucs_status_t actual, Where at)
{
    if (!UCS_STATUS_IS_ERR(actual)) {
        fail(std::string("got '") + ucs_status_string(actual) + "' instead of an error", at);
    }
}

void same(const Bytes &expected, const Bytes &actual, Where at)
{
    std::string why = difference(expected, actual);
    if (!why.empty()) {
        give_up(why, at);
    }
}

ucs_status_t expect_refusal(const char *cause, const std::function<ucs_status_t()> &action,
                            Where at)
{
    ucs_status_t status = UCS_OK;
    Lines log = logged([&] { status = action(); });
    expect_error(status, at);
    if (log.size() != 1 || strcasestr(log[0].c_str(), cause) == nullptr) {
        fail(std::string("wanted one line about '") + cause + "', but got:\n" + joined(log), at);
    }
    return status;
}

bool is_stock()
{
    static const bool stock = [] {
        ucp_context_h context;
        ok(create_context(transport("self").settings, Options().context, &context));
        Lines info = printed([&](FILE *file) { ucp_context_print_info(context, file); });
        ucp_cleanup(context);
        return count_containing(info, "Laneway") == 0;
    }();
    return stock;
}

bool excuses_stock()
{
    return is_stock() && getenv("TEST_STOCK_FAULTS") == nullptr;
}

Transport transport(const std::string &name)
{
    static const struct {
        const char *name, *tls, *devices;
    } table[] = {{"self", "self", "lo"},          {"shm", "self,posix", "lo"},
                 {"cma", "self,posix,cma", "lo"}, {"tcp", "tcp", "lo"},
                 {"rc_mlx5", "rc_x", "mlx5_0:1"}, {"rc_verbs", "rc_v", "mlx5_0:1"}};
    for (const auto &row : table) {
        if (name == row.name) {
            Settings settings = {{"TLS", row.tls}, {"NET_DEVICES", row.devices}};
            if (name == "rc_verbs") { /* it is enough that rc_mlx5 waits 9 s for a dead peer */
                settings.emplace_back("RC_VERBS_TIMEOUT", "50ms");
            }
            if (name.rfind("rc_", 0) == 0 && getenv("TEST_TWO_DEVICES") != nullptr) {
                settings.emplace_back("NET_DEVICES", "mlx5_0:1,mlx5_1:1");
                settings.emplace_back("MAX_RMA_RAILS", "2");
            }
            return {name, name, settings};
        }
    }
    give_up("no transport is called " + name);
}

Transport Transport::with(const Settings &more) const
{
    Transport result = *this;
    result.settings.insert(result.settings.end(), more.begin(), more.end());
    return result;
}

Transports only(const Lines &names)
{
    Transports list;
    for (const std::string &name : names) {
        list.push_back(transport(name));
    }
    return list;
}

Transports every_transport()
{
    return only({"self", "shm", "cma", "tcp", "rc_mlx5", "rc_verbs"});
}

Transports remote_transports()
{
    return only({"shm", "cma", "tcp", "rc_mlx5", "rc_verbs"});
}

Transports two_rails(const Lines &names)
{
    Transports list;
    for (const Transport &one : only(names)) {
        list.push_back(one.with({{"NET_DEVICES", one.name == "tcp" ? "a0,a1" : "mlx5_0:1,mlx5_1:1"},
                                 {"MAX_RMA_RAILS", "2"},
                                 {"RC_MLX5_TIMEOUT", "1ms"},
                                 {"RC_VERBS_TIMEOUT", "1ms"}}));
        list.back().label += "_rails";
    }
    return list;
}

Transports operator+(Transports first, const Transports &second)
{
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

void PrintTo(const Transport &transport, std::ostream *stream)
{
    *stream << transport.label;
}

std::string label_of(const testing::TestParamInfo<Transport> &info)
{
    return info.param.label;
}

Options::Options()
    : context(masked<ucp_params_t>(UCP_PARAM_FIELD_FEATURES)),
      worker(masked<ucp_worker_params_t>(UCP_WORKER_PARAM_FIELD_THREAD_MODE))
{
    context.features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA |
                       UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64;
    worker.thread_mode = UCS_THREAD_MODE_SINGLE;
}

ucs_status_t create_context(const Settings &settings, const ucp_params_t &params,
                            ucp_context_h *context)
{
    ucp_config_t *config;
    ok(ucp_config_read(nullptr, nullptr, &config));
    for (const auto &[name, value] : settings) {
        const bool is_list =
            strcmp(name, "TLS") == 0 && value[0] != '^' && strcmp(value, "all") != 0;
        const std::string more = is_list ? foreign_tls() : "";
        ok(ucp_config_modify(config, name, (value + more).c_str()));
    }
    ucs_status_t status = ucp_init(&params, config, context);
    ucp_config_release(config);
    return status;
}

ucp_ep_params_t to_address(const void *address)
{
    auto params = masked<ucp_ep_params_t>(UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
    params.address = static_cast<const ucp_address_t *>(address);
    return params;
}

Lines transports_of(ucp_ep_h ep)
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

Bytes Node::address() const
{
    auto attr = masked<ucp_worker_attr_t>(UCP_WORKER_ATTR_FIELD_ADDRESS);
    ok(ucp_worker_query(worker, &attr));
    Bytes copy = bytes_at(attr.address, attr.address_length);
    ucp_worker_release_address(worker, attr.address);
    return copy;
}

ucs_status_t Node::try_connect(ucp_ep_params_t params, ucp_ep_h *ep)
{
    if (err_mode != UCP_ERR_HANDLING_MODE_NONE) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        params.err_mode = err_mode;
        params.err_handler.arg = this;
        params.err_handler.cb = [](void *node, ucp_ep_h failed, ucs_status_t status) {
            static_cast<Node *>(node)->errors.emplace_back(failed, status);
        };
    }
    ucs_status_t status = ucp_ep_create(worker, &params, ep);
    if (status == UCS_OK) {
        eps.push_back(*ep);
    }
    return status;
}

ucp_ep_h Node::connect(const ucp_ep_params_t &params, Where at)
{
    ucp_ep_h ep = nullptr;
    ok(try_connect(params, &ep), at);
    return ep;
}

ucp_ep_h Node::connect(const Node &peer, Where at)
{
    return connect(to_address(peer.address().data()), at);
}

ucp_ep_h Node::disown(ucp_ep_h ep)
{
    eps.erase(std::remove(eps.begin(), eps.end(), ep), eps.end());
    return ep;
}

void Node::destroy()
{
    eps.clear();
    if (worker != nullptr) {
        note_transfers(*this);
        ucp_worker_destroy(std::exchange(worker, nullptr));
    }
    if (context != nullptr) {
        ucp_cleanup(std::exchange(context, nullptr));
    }
}

Node &add_node(const Transport &transport, const Options &options)
{
    /* Stock UCX must be told to notice the death of a peer on the same host. */
    std::deque<ScopedEnv> for_stock;
    if (options.err_mode != UCP_ERR_HANDLING_MODE_NONE && is_stock()) {
        for_stock.emplace_back("UCX_KEEPALIVE_INTERVAL", "200ms");
        if (transport.name == "shm" || transport.name == "cma") {
            for_stock.emplace_back("UCX_POSIX_ERROR_HANDLING", "y");
        }
    }
    Node &node = nodes.emplace_back();
    node.err_mode = options.err_mode;
    node.protocol = transport.protocol;
    ok(create_context(transport.settings, options.context, &node.context));
    ok(ucp_worker_create(node.context, &options.worker, &node.worker));
    return node;
}

const Node &owner_of(ucp_ep_h ep)
{
    static const Node nobody;
    for (const Node &node : nodes) {
        if (std::find(node.eps.begin(), node.eps.end(), ep) != node.eps.end()) {
            return node;
        }
    }
    return nobody;
}

void remove_nodes()
{
    std::deque<Op> closes;
    for (Node &node : nodes) {
        node.paused = false;
        while (!node.eps.empty()) {
            closes.emplace_back().close(node, node.eps.back());
        }
    }
    for (Op &close : closes) {
        close.wait(); /* with any status: the peer may have gone first */
    }
    for (Node &node : nodes) {
        node.destroy();
    }
    nodes.clear();
    check_forced_protocols();
}

unsigned progress()
{
    unsigned events = 0;
    for (const Node &node : nodes) {
        if (!node.paused && node.worker != nullptr) {
            events += ucp_worker_progress(node.worker);
        }
    }
    return events;
}

void until(const std::function<bool()> &condition, Where at)
{
    double end = now_s() + deadline_s();
    for (unsigned round = 1; !condition(); round++) {
        bool idle = progress() == 0;
        if (round % 128 == 0) {
            require(now_s() < end, "the wait ends before its deadline", at);
            if (idle) {
                sched_yield(); /* to a thread or process that the wait depends on */
            }
        }
    }
}

void settle()
{
    double end = now_s() + (on_slow_device ? 0.03 : 0.001);
    unsigned rounds = 0;
    until([&] { return ++rounds > 100 && now_s() > end; });
}

void Ucp::TearDown()
{
    static auto *abandoned = new std::list<Node>;
    struct Abandon {
        ~Abandon()
        {
            abandoned->splice(abandoned->end(), nodes);
            Legacy::calls.clear();
            forget_forced_protocols();
            on_slow_device = false;
            foreign_sides = NEITHER;
        }
    } whatever_is_left;
    if (!HasFailure()) {
        remove_nodes();
    }
    check_cuda_model();
}

void Unopened::SetUp()
{
    on_slow_device = over_rdma();
    const char *sysfs = getenv("SYSFS_PATH"); /* as libibverbs does */
    std::string device =
        std::string(sysfs != nullptr ? sysfs : "/sys") + "/class/infiniband/mlx5_0";
    if (on_slow_device && access(device.c_str(), F_OK) != 0) {
        GTEST_SKIP() << "there is no device mlx5_0";
    }
    const char *devices = getenv("MLX5_MODEL_DEVICES");
    if (has_two_rails() &&
        (over_rdma() ? devices == nullptr || devices[0] != '2' : getenv("TEST_LINKS") == nullptr)) {
        GTEST_SKIP() << "there is no second link";
    }
    if (GetParam().foreign_sides && !has_foreign_memory()) {
        GTEST_SKIP() << (wants_gpu_memory() ? "there is no GPU"
                                            : "the library takes no new memory type");
    }
    if (GetParam().label.find(RNDV_BOTH.label) != std::string::npos && is_stock()) {
        GTEST_SKIP() << "stock UCX has no shared copy";
    }
    foreign_sides = GetParam().foreign_sides.value_or(NEITHER);
}

void Unopened::open()
{
    a = &add_node(GetParam(), options);
    b = over("self") ? a : &add_node(far_side(), options);
    ep = a->connect(*b);
}

Transport Unopened::far_side() const
{
    return has_two_rails() && over("tcp") ? GetParam().with({{"NET_DEVICES", "b0,b1"}})
                                          : GetParam();
}

bool Unopened::has_two_rails() const
{
    return GetParam().label.find("_rails") != std::string::npos;
}

bool Unopened::is_plain() const
{
    return GetParam().label == GetParam().name;
}

bool Unopened::over(const char *name) const
{
    return GetParam().name == name;
}

bool Unopened::over_rdma() const
{
    return over("rc_mlx5") || over("rc_verbs");
}

size_t Unopened::scaled(size_t amount) const
{
    return over_rdma() ? amount / 8 : amount;
}

size_t Unopened::large() const
{
    return scaled(4 * MiB) + 5;
}

std::vector<size_t> Unopened::few_sizes() const
{
    return {0, 1, 24, 1001, 20011, 100003, scaled(MiB) + 7};
}

std::vector<size_t> Unopened::many_sizes(size_t limit) const
{
    std::vector<size_t> edges, sizes;
    for (size_t edge = 1; edge <= limit; edge *= edge < 256 * KiB ? 2 : 4) {
        edges.push_back(edge);
    }
    std::string info = joined(printed([&](FILE *file) { ucp_ep_print_info(ep, file); }));
    for (char *next = info.data(); (next = strpbrk(next, "123456789")) != nullptr;) {
        edges.push_back(strtoul(next, &next, 10));
    }
    for (size_t edge : edges) {
        for (size_t size : {edge - 1, edge, edge + 1}) {
            if (edge <= limit && size <= limit) {
                sizes.push_back(size);
            }
        }
    }
    std::sort(sizes.begin(), sizes.end());
    sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
    return sizes;
}

void Pair::SetUp()
{
    Unopened::SetUp();
    if (!IsSkipped()) {
        open();
    }
}
