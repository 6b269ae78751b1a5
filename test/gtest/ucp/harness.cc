/* The program's entry point, and the helpers of harness.h. */
#include "harness.h"

#include <algorithm>
#include <climits>
#include <dlfcn.h>
#include <list>
#include <sched.h>
#include <unistd.h>
#include <utility>

static std::list<Node> nodes;
static bool on_slow_device;
/* The operation whose starting call this thread is inside. */
static thread_local const Op *starting;

static void fail(const std::string &why, Where at)
{
    ADD_FAILURE_AT(at.file, at.line) << why;
}

static std::string mismatch(ucs_status_t expected, ucs_status_t actual)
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

Transports every_protocol()
{
    const std::pair<const char *, Settings> protocols[] = {
        {"_rndv", {{"RNDV_THRESH", "0"}}},
        {"_rndv_get", {{"RNDV_THRESH", "0"}, {"RNDV_SCHEME", "get_zcopy"}}},
        {"_rndv_put", {{"RNDV_THRESH", "0"}, {"RNDV_SCHEME", "put_zcopy"}}},
        {"_rndv_am", {{"RNDV_THRESH", "0"}, {"RNDV_SCHEME", "am"}}},
        {"_eager_copy", {{"RNDV_THRESH", "inf"}, {"ZCOPY_THRESH", "inf"}}},
        {"_eager_zcopy", {{"RNDV_THRESH", "inf"}, {"ZCOPY_THRESH", "1"}}}};
    Transports list = every_transport();
    for (const auto &[suffix, settings] : protocols) {
        for (Transport &forced : every_transport()) {
            forced.label += suffix;
            if (forced.name != "rc_verbs") {
                list.push_back(forced.with(settings));
            }
        }
    }
    return list;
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
        ok(ucp_config_modify(config, name, value));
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
    ok(create_context(transport.settings, options.context, &node.context));
    ok(ucp_worker_create(node.context, &options.worker, &node.worker));
    return node;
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

Data::Data(const void *buffer, size_t count, ucp_datatype_t type)
    : buffer(const_cast<void *>(buffer)), count(count), type(type)
{
}

Data::Data(const Bytes &bytes) : Data(bytes.data(), bytes.size(), 0)
{
}

void PutList::add(const void *buffer, size_t length, uint64_t address, ucp_rkey_h key)
{
    buffers.push_back(const_cast<void *>(buffer));
    lengths.push_back(length);
    addresses.push_back(address);
    keys.push_back(key);
}

Op::Op()
{
    memset(&param, JUNK, sizeof(param));
    param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    param.user_data = this;
}

Op &Op::attr(uint32_t op_attr_flags)
{
    param.op_attr_mask |= op_attr_flags;
    return *this;
}

Op &Op::flags(uint32_t flags)
{
    param.flags = flags;
    return attr(UCP_OP_ATTR_FIELD_FLAGS);
}

Op &Op::memh(ucp_mem_h memh)
{
    param.memh = memh;
    return attr(UCP_OP_ATTR_FIELD_MEMH);
}

Op &Op::in(void *user_request)
{
    param.request = user_request;
    return attr(UCP_OP_ATTR_FIELD_REQUEST);
}

Op &Op::then(std::function<void()> action)
{
    this->action = std::move(action);
    return *this;
}

const ucp_request_param_t *Op::prepare(Kind kind, ucp_datatype_t type)
{
    this->kind = kind;
    starting = this;
    if (type != 0) {
        attr(UCP_OP_ATTR_FIELD_DATATYPE).param.datatype = type;
    }
    if (kind == TAG_RECV) {
        attr(UCP_OP_ATTR_FIELD_RECV_INFO).param.recv_info.tag_info = &info;
        param.cb.recv = [](void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                           void *op) {
            static_cast<Op *>(op)->info = *info;
            static_cast<Op *>(op)->called_back(request, status);
        };
    } else if (kind == LENGTH_RECV) {
        param.cb.recv_am = [](void *request, ucs_status_t status, size_t length, void *op) {
            static_cast<Op *>(op)->info.length = length;
            static_cast<Op *>(op)->called_back(request, status);
        };
    } else {
        param.cb.send = [](void *request, ucs_status_t status, void *op) {
            static_cast<Op *>(op)->called_back(request, status);
        };
    }
    return &param;
}

void Op::called_back(void *request, ucs_status_t status)
{
    if (kind == SEND && starting == this && !(param.op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL)) {
        fail("a send called back before its caller had the request", {});
    }
    callback_request = request;
    this->status = status;
    if (action) {
        action();
    }
    callbacks++;
}

Op &Op::started(ucs_status_ptr_t result)
{
    starting = nullptr;
    if (UCS_PTR_IS_PTR(result)) {
        request = result;
        return *this;
    }
    status = UCS_PTR_STATUS(result);
    if (callbacks != 0) {
        fail("an operation both called back and returned a status", {});
    }
    if (status == UCS_OK && (param.op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL)) {
        fail("NO_IMM_CMPL gave no request", {});
    }
    return *this;
}

Op &Op::send(ucp_ep_h ep, Data data, ucp_tag_t tag)
{
    return started(ucp_tag_send_nbx(ep, data.buffer, data.count, tag, prepare(SEND, data.type)));
}

Op &Op::send_sync(ucp_ep_h ep, Data data, ucp_tag_t tag)
{
    prepare(SEND, data.type);
    return started(ucp_tag_send_sync_nbx(ep, data.buffer, data.count, tag, &param));
}

Op &Op::recv(const Node &node, Data data, ucp_tag_t tag, ucp_tag_t mask)
{
    prepare(TAG_RECV, data.type);
    return started(ucp_tag_recv_nbx(node.worker, data.buffer, data.count, tag, mask, &param));
}

Op &Op::recv_probed(const Node &node, Data data, ucp_tag_message_h message)
{
    prepare(TAG_RECV, data.type);
    return started(ucp_tag_msg_recv_nbx(node.worker, data.buffer, data.count, message, &param));
}

Op &Op::am_send(ucp_ep_h ep, unsigned id, const Bytes &header, Data data)
{
    prepare(SEND, data.type);
    return started(
        ucp_am_send_nbx(ep, id, header.data(), header.size(), data.buffer, data.count, &param));
}

Op &Op::am_recv(const Node &node, void *descriptor, Data data)
{
    prepare(LENGTH_RECV, data.type);
    attr(UCP_OP_ATTR_FIELD_RECV_INFO).param.recv_info.length = &info.length;
    return started(ucp_am_recv_data_nbx(node.worker, descriptor, data.buffer, data.count, &param));
}

Op &Op::stream_send(ucp_ep_h ep, Data data)
{
    return started(ucp_stream_send_nbx(ep, data.buffer, data.count, prepare(SEND, data.type)));
}

Op &Op::stream_recv(ucp_ep_h ep, Data data)
{
    prepare(LENGTH_RECV, data.type);
    return started(ucp_stream_recv_nbx(ep, data.buffer, data.count, &info.length, &param));
}

Op &Op::put(ucp_ep_h ep, Data data, uint64_t address, ucp_rkey_h key)
{
    prepare(SEND, data.type);
    return started(ucp_put_nbx(ep, data.buffer, data.count, address, key, &param));
}

Op &Op::put(ucp_ep_h ep, Data data, uint64_t address, ucp_rkey_h key, const ucpx_signal_t *signal)
{
    prepare(SEND, data.type);
    return started(ucpx_put_signal_nbx(ep, data.buffer, data.count, address, key, signal, &param));
}

Op &Op::put_list(ucp_ep_h ep, PutList &list, const ucpx_signal_t *signal)
{
    auto local =
        masked<ucp_dt_local_sgl_t>(UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS);
    local.buffers = list.buffers.data();
    local.lengths = list.lengths.data();
    auto remote = masked<ucp_dt_remote_sgl_t>(UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS |
                                              UCP_DT_REMOTE_SGL_FIELD_RKEYS);
    remote.remote_addrs = list.addresses.data();
    remote.rkeys = list.keys.data();
    attr(UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE);
    param.remote_datatype = ucp_dt_make_sgl();
    param.remote = &remote;

    Data data(&local, list.buffers.size(), ucp_dt_make_sgl());
    if (signal != nullptr) {
        put(ep, data, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, signal);
    } else {
        put(ep, data, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID);
    }
    param.remote = nullptr;
    return *this;
}

Op &Op::get(ucp_ep_h ep, Data data, uint64_t address, ucp_rkey_h key)
{
    prepare(SEND, data.type);
    return started(ucp_get_nbx(ep, data.buffer, data.count, address, key, &param));
}

Op &Op::atomic(ucp_ep_h ep, ucp_atomic_op_t opcode, size_t width, const void *operand, void *reply,
               uint64_t address, ucp_rkey_h key)
{
    if (reply != nullptr) {
        attr(UCP_OP_ATTR_FIELD_REPLY_BUFFER).param.reply_buffer = reply;
    }
    prepare(SEND, ucp_dt_make_contig(width));
    return started(ucp_atomic_op_nbx(ep, opcode, operand, 1, address, key, &param));
}

Op &Op::flush(ucp_ep_h ep)
{
    return started(ucp_ep_flush_nbx(ep, prepare(CONTROL)));
}

Op &Op::flush(const Node &node)
{
    return started(ucp_worker_flush_nbx(node.worker, prepare(CONTROL)));
}

Op &Op::close(Node &node, ucp_ep_h ep)
{
    return started(ucp_ep_close_nbx(node.disown(ep), prepare(CONTROL)));
}

bool Op::done() const
{
    return request == nullptr ||
           (callbacks != 0 && ucp_request_check_status(request) != UCS_INPROGRESS);
}

ucs_status_t Op::wait(Where at)
{
    if (request != nullptr) {
        until([this] { return done(); }, at);
        require(callbacks == 1, "a request calls back once", at);
        require(callback_request == request, "a callback is given its own request", at);
        expect_status(status, ucp_request_check_status(request), at);
        if (!(param.op_attr_mask & UCP_OP_ATTR_FIELD_REQUEST)) {
            ucp_request_free(request);
        }
        request = nullptr;
    }
    return status;
}

Op &Op::finish(ucs_status_t expected, Where at)
{
    if (wait(at) != expected) {
        give_up(mismatch(expected, status), at);
    }
    return *this;
}

ucs_status_t wait_for(ucs_status_ptr_t result, Where at)
{
    ucs_status_t status = UCS_PTR_STATUS(result);
    if (UCS_PTR_IS_PTR(result)) {
        until([&] { return (status = ucp_request_check_status(result)) != UCS_INPROGRESS; }, at);
        ucp_request_free(result);
    }
    return status;
}

void finish_all(std::deque<Op> &ops, Where at)
{
    for (Op &op : ops) {
        op.finish(UCS_OK, at);
    }
}

ucp_tag_message_h probe(const Node &node, ucp_tag_t tag, bool remove, Where at)
{
    ucp_tag_message_h message = nullptr;
    ucp_tag_recv_info_t info;
    until([&] { return (message = ucp_tag_probe_nb(node.worker, tag, EXACT, remove, &info)); }, at);
    return message;
}

void transfer(ucp_ep_h ep, const Node &receiver, size_t size, Where at)
{
    constexpr ucp_tag_t OWN_TAG = 0x7472616e73666572;
    Bytes sent = pattern(size, size), got = blank(size);
    Op recv;
    recv.recv(receiver, got, OWN_TAG);
    Op().send(ep, sent, OWN_TAG).finish(UCS_OK, at);
    recv.finish(UCS_OK, at);
    same(sent, got, at);
}

void Legacy::on_send(void *request, ucs_status_t status)
{
    calls.emplace_back(request, status);
}

void Legacy::on_tag(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    Legacy::info = *info;
    on_send(request, status);
}

void Legacy::on_stream(void *request, ucs_status_t status, size_t length)
{
    info.length = length;
    on_send(request, status);
}

void Legacy::finish(ucs_status_ptr_t result, Where at)
{
    ok(wait_for(result, at), at);
    auto rest = std::remove(calls.begin(), calls.end(), std::make_pair(result, UCS_OK));
    require(calls.end() - rest == (result != nullptr), "only a request calls back, once", at);
    calls.erase(rest, calls.end());
}

ucp_mem_map_params_t map_params(void *address, size_t length, unsigned flags)
{
    auto params = masked<ucp_mem_map_params_t>(UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                               UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                               UCP_MEM_MAP_PARAM_FIELD_FLAGS);
    params.address = address;
    params.length = length;
    params.flags = flags;
    return params;
}

Bytes packed_key(ucp_context_h context, ucp_mem_h memh)
{
    void *buffer;
    size_t size;
    ok(ucp_rkey_pack(context, memh, &buffer, &size));
    Bytes copy = bytes_at(buffer, size);
    ucp_rkey_buffer_release(buffer);
    return copy;
}

Window::Window(const Node &owner, ucp_ep_h ep, size_t size, unsigned flags)
    : context(owner.context), heap(flags & UCP_MEM_MAP_ALLOCATE ? 0 : size)
{
    map(ep, map_params(heap.data(), size, flags));
    std::fill_n(base, size, JUNK);
}

Window::Window(const Node &owner, ucp_ep_h ep, const ucp_mem_map_params_t &params)
    : context(owner.context)
{
    map(ep, params);
}

void Window::map(ucp_ep_h ep, const ucp_mem_map_params_t &params)
{
    ok(ucp_mem_map(context, &params, &memh));
    auto attr = masked<ucp_mem_attr_t>(UCP_MEM_ATTR_FIELD_ADDRESS);
    ok(ucp_mem_query(memh, &attr));
    bool allocated = params.flags & UCP_MEM_MAP_ALLOCATE;
    base = static_cast<uint8_t *>(allocated ? attr.address : params.address);
    if (ep != nullptr) {
        ok(ucp_ep_rkey_unpack(ep, packed_key(context, memh).data(), &key));
    }
}

Window::~Window()
{
    if (key != nullptr) {
        ucp_rkey_destroy(key);
    }
    expect_status(UCS_OK, ucp_mem_unmap(context, memh));
}

uint64_t Window::at(size_t offset) const
{
    return reinterpret_cast<uintptr_t>(base) + offset;
}

Bytes Window::read(size_t offset, size_t size) const
{
    return bytes_at(base + offset, size);
}

void Window::write(size_t offset, const Bytes &bytes) const
{
    std::copy(bytes.begin(), bytes.end(), base + offset);
}

uint64_t *Window::word(size_t offset) const
{
    return reinterpret_cast<uint64_t *>(base + offset);
}

void Ucp::TearDown()
{
    static auto *abandoned = new std::list<Node>;
    struct Abandon {
        ~Abandon()
        {
            abandoned->splice(abandoned->end(), nodes);
            Legacy::calls.clear();
            on_slow_device = false;
        }
    } whatever_is_left;
    if (!HasFailure()) {
        remove_nodes();
    }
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
}

void Unopened::open()
{
    a = &add_node(GetParam(), options);
    b = over("self") ? a : &add_node(far_side(), options);
    ep = a->connect(*b);
}

Transport Unopened::far_side() const
{
    return GetParam();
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

static bool is_expected_library()
{
    Dl_info info;
    char path[PATH_MAX], folder[PATH_MAX];
    /* Looked up by name, since the address of a function may be a stub inside this program. */
    if (dladdr(dlsym(RTLD_NEXT, "ucp_init_version"), &info) == 0 ||
        realpath(info.dli_fname, path) == nullptr) {
        printf("cannot tell which libucp is loaded\n");
        return false;
    }
    printf("libucp: %s (%s)\n", path, is_stock() ? "stock UCX" : "Laneway");
    const char *expected = getenv("EXPECT_UCP_DIR");
    if (expected != nullptr && (realpath(expected, folder) == nullptr ||
                                std::string(path).rfind(std::string(folder) + "/", 0) != 0)) {
        printf("libucp should have come from %s\n", expected);
        return false;
    }
    return true;
}

class Watchdog : public testing::EmptyTestEventListener
{
    void OnTestStart(const testing::TestInfo &test) override
    {
        watchdog_restart(std::string(test.test_suite_name()) + "." + test.name());
    }
};

int main(int argc, char **argv)
try {
    watchdog_restart("start-up");
    setenv("UCX_NET_DEVICES", "lo", 1);
    testing::InitGoogleTest(&argc, argv);
    testing::UnitTest::GetInstance()->listeners().Append(new Watchdog);
    if (!testing::GTEST_FLAG(list_tests) && !is_expected_library()) {
        return 1;
    }
    return RUN_ALL_TESTS();
} catch (const std::exception &error) {
    printf("%s\n", error.what());
    return 1;
}
