/* See harness.h. */
#include "harness.h"

#include <algorithm>
#include <cstring>
#include <dirent.h>
#include <set>
#include <unistd.h>

static std::vector<Node *> nodes;

void PrintTo(const Transport &transport, std::ostream *out)
{
    *out << transport.name;
}

void check(ucs_status_t status, Where at)
{
    if (status != UCS_OK) {
        give_up(std::string("unexpected status: ") + ucs_status_string(status), at);
    }
}

Completion::Completion() : uct_completion_t()
{
    count = 1;
    status = UCS_OK;
    func = [](uct_completion_t *comp) {
        auto *self = static_cast<Completion *>(comp);
        self->calls++;
        if (self->then) {
            self->then();
        }
    };
}

static std::vector<uct_md_resource_desc_t> list_mds(uct_component_h component)
{
    uct_component_attr_t attr{};
    attr.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT;
    check(uct_component_query(component, &attr));

    std::vector<uct_md_resource_desc_t> mds(attr.md_resource_count);
    attr.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
    attr.md_resources = mds.data();
    check(uct_component_query(component, &attr));
    return mds;
}

/* Leaves the md open if it has the transport's device. */
static void try_md(Domain &domain, uct_component_h component, const char *name)
{
    uct_md_config_t *config;
    uct_tl_resource_desc_t *resources;
    unsigned count;
    uct_md_h md;

    check(uct_md_config_read(component, nullptr, nullptr, &config));
    check(uct_md_open(component, name, config, &md));
    uct_config_release(config);
    check(uct_md_query_tl_resources(md, &resources, &count));
    for (unsigned i = 0; i < count; i++) {
        if (strcmp(resources[i].tl_name, domain.transport.name) == 0 &&
            strcmp(resources[i].dev_name, domain.transport.device) == 0) {
            domain.component = component;
            domain.md = md;
            domain.resource = resources[i];
        }
    }
    uct_release_tl_resource_list(resources);
    if (domain.md == nullptr) {
        uct_md_close(md);
    }
}

Domain::Domain(const Transport &transport) : transport(transport)
{
    uct_component_h *components;
    unsigned count;

    check(uct_query_components(&components, &count));
    for (unsigned i = 0; i < count; i++) {
        for (const auto &each : list_mds(components[i])) {
            if (md == nullptr) {
                try_md(*this, components[i], each.md_name);
            }
        }
    }
    uct_release_component_list(components);
    check(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async));
    check(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &worker));
}

Domain::~Domain()
{
    uct_worker_destroy(worker);
    ucs_async_context_destroy(async);
    if (md != nullptr) {
        uct_md_close(md);
    }
}

ucs_status_t Domain::open_iface(uct_iface_params_t params, const Settings &settings,
                                uct_iface_h *iface)
{
    uct_iface_config_t *config;

    require(md != nullptr, "the transport has its device");
    check(uct_md_iface_config_read(md, resource.tl_name, nullptr, nullptr, &config));
    for (const auto &[name, value] : settings) {
        check(uct_config_modify(config, name.c_str(), value.c_str()));
    }
    params.field_mask |= UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE;
    params.open_mode = UCT_IFACE_OPEN_MODE_DEVICE;
    params.mode.device = {transport.name, transport.device};
    ucs_status_t status = uct_iface_open(md, worker, &params, config, iface);
    uct_config_release(config);
    return status;
}

static ucs_status_t note_failure(void *arg, uct_ep_h ep, ucs_status_t status)
{
    auto *node = static_cast<Node *>(arg);
    node->failures.emplace_back(ep, status);
    if (node->on_failure) {
        node->on_failure(ep);
    }
    return UCS_OK;
}

static ucs_status_t pass_message(void *arg, void *data, size_t length, unsigned)
{
    auto [node, id] = *static_cast<std::pair<Node *, uint8_t> *>(arg);
    node->handler(id, data, length);
    return UCS_OK;
}

// The public API does not tell a handler where a message came from, so this notes it first.
static uct_handler_t call_public_handler;
static thread_local uct_ep_h source;

static void note_source(void *owner, void *data, size_t length, uct_ep_h from, unsigned id)
{
    source = from;
    call_public_handler(owner, data, length, from, id);
}

Node::Node(const Transport &transport, const Settings &settings) : Domain(transport)
{
    uct_iface_params_t params{};
    params.field_mask = UCT_IFACE_PARAM_FIELD_ERR_HANDLER | UCT_IFACE_PARAM_FIELD_ERR_HANDLER_ARG;
    params.err_handler = note_failure;
    params.err_handler_arg = this;
    check(open_iface(params, settings, &iface));
    check(uct_iface_query(iface, &attr));

    address = {blank(attr.device_addr_len), blank(attr.iface_addr_len)};
    check(uct_iface_get_device_address(iface, (uct_device_addr_t *)address.device.data()));
    check(uct_iface_get_address(iface, (uct_iface_addr_t *)address.iface.data()));

    handler = [this](uint8_t id, void *data, size_t length) {
        EXPECT_EQ(0U, (uintptr_t)data % 8) << "a message is not aligned";
        inbox.push_back({id, bytes_at(data, length), source});
        if (on_message) {
            on_message(inbox.back());
        }
    };
    for (unsigned id = 0; id < UCT_AM_ID_MAX; id++) {
        slots[id] = {this, id};
        call_public_handler = std::exchange(base()->receiver.handlers[id], note_source);
        check(uct_iface_set_am_handler(iface, id, pass_message, &slots[id], 0));
    }
    uct_iface_progress_enable(iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    nodes.push_back(this);
}

Node::~Node()
{
    nodes.erase(std::find(nodes.begin(), nodes.end(), this));
    while (!eps.empty()) {
        destroy(eps.back());
    }
    uct_iface_close(iface);
}

ucs_status_t Node::try_connect(const Address &peer, std::optional<uint64_t> key, uct_ep_h *ep)
{
    uct_ep_params_t params{};
    params.field_mask = UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_DEV_ADDR |
                        UCT_EP_PARAM_FIELD_IFACE_ADDR | UCT_EP_PARAM_FIELD_USER_DATA;
    params.iface = iface;
    params.user_data = this;
    params.dev_addr = (const uct_device_addr_t *)peer.device.data();
    params.iface_addr = (const uct_iface_addr_t *)peer.iface.data();

    ucs_status_t status = key ? uct_ext_ep_create(&params, *key, ep) : uct_ep_create(&params, ep);
    if (status == UCS_OK) {
        eps.push_back(*ep);
    }
    return status;
}

uct_ep_h Node::connect(const Address &peer, std::optional<uint64_t> key, Where at)
{
    uct_ep_h ep = nullptr;
    check(try_connect(peer, key, &ep), at);
    return ep;
}

void Node::destroy(uct_ep_h ep)
{
    eps.erase(std::find(eps.begin(), eps.end(), ep));
    uct_ep_pending_purge(
        ep, [](uct_pending_req_t *, void *) {}, nullptr);
    uct_ep_destroy(ep);
}

bool Node::has(uint64_t flag) const
{
    return (attr.cap.flags & flag) != 0;
}

uct_base_iface_t *Node::base() const
{
    return uct_base_iface(iface);
}

int Node::event_fd() const
{
    int fd = -1;
    check(uct_iface_event_fd_get(iface, &fd));
    return fd;
}

void Node::arm(unsigned events, Where at)
{
    int fd = event_fd();
    wait_until(
        [&] {
            return uct_worker_progress(worker) == 0 &&
                   uct_iface_event_arm(iface, events) == UCS_OK && !is_readable(fd, 0);
        },
        at);
}

void Node::sleep_until(const std::function<bool()> &done, Where at)
{
    int fd = event_fd();
    for (double end = now_s() + deadline_s(); !done();) {
        require(now_s() < end, "the wait ends in time", at);
        if (uct_iface_event_arm(iface, UCT_EVENT_RECV | UCT_EVENT_SEND_COMP) == UCS_OK) {
            require(is_readable(fd, deadline_s()), "the sleeper is woken", at);
        }
        uct_worker_progress(worker);
    }
}

Region::Region(Node &node, const Bytes &content) : component(node.component), size(content.size())
{
    uct_md_attr_t attr;
    check(uct_md_query(node.md, &attr));
    check(uct_iface_mem_alloc(node.iface, size + 1, UCT_MD_MEM_ACCESS_ALL, "test", &memory));
    data = static_cast<uint8_t *>(memory.address);
    address = (uintptr_t)data;
    std::copy(content.begin(), content.end(), data);

    Bytes packed = blank(attr.rkey_packed_size);
    check(uct_md_mkey_pack(node.md, memory.memh, packed.data()));
    check(uct_rkey_unpack(component, packed.data(), &bundle));
    rkey = bundle.rkey;
}

Region::~Region()
{
    uct_rkey_release(component, &bundle);
    uct_iface_mem_free(&memory);
}

Bytes Region::content() const
{
    return bytes_at(data, size);
}

std::vector<uct_iov_t> Region::iov(size_t offset, size_t length, size_t pieces) const
{
    std::vector<uct_iov_t> list;
    for (size_t i = 0; i < pieces; i++) {
        size_t start = length * i / pieces, end = length * (i + 1) / pieces;
        list.push_back({data + offset + start, end - start, memory.memh, 0, 1});
    }
    return list;
}

void progress(unsigned times)
{
    for (unsigned i = 0; i < times; i++) {
        // NOLINTNEXTLINE(modernize-loop-convert): a handler may destroy another node
        for (size_t n = 0; n < nodes.size(); n++) {
            if (!nodes[n]->is_stalled) {
                uct_worker_progress(nodes[n]->worker);
            }
        }
    }
}

void wait_until(const std::function<bool()> &done, Where at)
{
    double end = now_s() + deadline_s();
    for (unsigned calls = 1; !done(); calls++) {
        progress();
        if (calls % 256 == 0) {
            require(now_s() < end, "the wait ends in time", at);
            usleep(10); /* background threads may be waiting for this core */
        }
    }
}

ssize_t retry(const std::function<ssize_t()> &operation, Where at)
{
    ssize_t result = 0;
    wait_until([&] { return (result = operation()) != UCS_ERR_NO_RESOURCE; }, at);
    return result;
}

ucs_status_t finish(const std::function<ucs_status_t(uct_completion_t *)> &operation, Where at)
{
    Completion comp;
    auto status = (ucs_status_t)retry([&] { return operation(&comp); }, at);
    require(comp.count == 1, "no completion runs inside its own call", at);
    if (status != UCS_INPROGRESS) {
        return status;
    }
    wait_until([&] { return comp.calls > 0; }, at);
    return comp.status;
}

void flush(uct_ep_h ep, Where at)
{
    check(finish([&](uct_completion_t *comp) { return uct_ep_flush(ep, 0, comp); }, at), at);
}

size_t pack_bytes(void *dest, void *bytes)
{
    const Bytes &data = *static_cast<const Bytes *>(bytes);
    std::copy(data.begin(), data.end(), static_cast<uint8_t *>(dest));
    return data.size();
}

ucs_status_t try_send(uct_ep_h ep, const Bytes &data)
{
    ssize_t result = uct_ep_am_bcopy(ep, ID, pack_bytes, const_cast<Bytes *>(&data), 0);
    return result == (ssize_t)data.size() ? UCS_OK : (ucs_status_t)result;
}

void send(uct_ep_h ep, const Bytes &data, Where at)
{
    check((ucs_status_t)retry([&] { return try_send(ep, data); }, at), at);
}

Bytes numbered(size_t n)
{
    return pattern(8 + n * 613 % 4000, n);
}

void send_numbered(uct_ep_h ep, size_t first, size_t end, Where at)
{
    for (size_t n = first; n < end; n++) {
        send(ep, numbered(n), at);
    }
}

size_t send_until_full(uct_ep_h ep, size_t first, Where at)
{
    for (size_t n = first; n < first + 100000; n++) {
        ucs_status_t status = try_send(ep, numbered(n));
        if (status == UCS_ERR_NO_RESOURCE) {
            return n;
        }
        check(status, at);
    }
    give_up("the sender is never held back", at);
}

void expect_numbered(Node &node, size_t count, Where at)
{
    wait_until([&] { return node.inbox.size() >= count; }, at);
    require(node.inbox.size() == count, "no more arrives than was sent", at);
    for (size_t n = 0; n < count; n++) {
        std::string fault = difference(numbered(n), node.inbox[n].data);
        if (!fault.empty()) {
            give_up("message " + std::to_string(n) + ": " + fault, at);
        }
    }
    node.inbox.clear();
}

std::vector<size_t> boundary_sizes(size_t least, size_t most)
{
    most = std::min(most, MiB + 3);
    std::set<size_t> sizes{least, most};
    for (size_t size = 0; size <= 72; size++) {
        sizes.insert(size);
    }
    for (size_t size = 128; size <= most; size *= 2) {
        sizes.insert({size - 9, size - 8, size - 1, size, size + 1});
    }
    sizes.insert(most - 1);
    return {sizes.lower_bound(least), sizes.upper_bound(most)};
}

size_t open_descriptors()
{
    DIR *folder = opendir("/proc/self/fd");
    if (folder == nullptr) {
        give_up("cannot list the descriptors");
    }
    size_t count = 0;
    while (readdir(folder) != nullptr) {
        count++;
    }
    closedir(folder);
    return count;
}

bool Unopened::is(const Transport &transport)
{
    return strcmp(GetParam().name, transport.name) == 0;
}

bool Unopened::is_rdma()
{
    return is(RC_MLX5) || is(RC_VERBS);
}

void Unopened::SetUp()
{
    if (is_rdma() && Domain(GetParam()).md == nullptr) {
        GTEST_SKIP() << "no " << GetParam().name << " on " << GetParam().device;
    }
    descriptors = open_descriptors();
}

/* rdma-core and its provider keep some descriptors for the life of the process. */
void Unopened::TearDown()
{
    if (!is_rdma()) {
        EXPECT_EQ(descriptors, open_descriptors());
    }
}

void Pair::open(const Settings &settings)
{
    a = std::make_shared<Node>(GetParam(), settings);
    b = is(SELF) ? a : std::make_shared<Node>(GetParam(), settings);
    ep = a->connect(b->address);
}

void Pair::SetUp()
{
    Unopened::SetUp();
    if (!IsSkipped()) {
        open();
    }
}

void Pair::TearDown()
{
    b.reset();
    a.reset();
    Unopened::TearDown();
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
    setenv("UCX_NET_DEVICES", "lo", 1);
    testing::InitGoogleTest(&argc, argv);
    testing::UnitTest::GetInstance()->listeners().Append(new Watchdog);
    return RUN_ALL_TESTS();
} catch (const std::exception &error) {
    printf("%s\n", error.what());
    return 1;
}
