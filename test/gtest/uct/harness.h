/* Interfaces, endpoints and waiting, for the tests of every transport. All of it runs on the main
 * thread. The keyed connections that ucp relies on are reached through the private header. */
#pragma once

#include "../common/support.h"

extern "C" {
#include <uct/base/iface.h>
}

#include <gtest/gtest.h>

#include <map>
#include <memory>
#include <optional>
#include <utility>

struct Transport {
    const char *name;
    const char *device;
};

constexpr Transport SELF{"self", "memory"}, SHM{"shm", "memory"}, CMA{"cma", "memory"},
    TCP{"tcp", "lo"}, RC_MLX5{"rc_mlx5", "mlx5_0:1"}, RC_VERBS{"rc_verbs", "mlx5_0:1"};

void PrintTo(const Transport &transport, std::ostream *out);

#define RUN_ON(suite, ...)                                                                         \
    INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(__VA_ARGS__),                                \
                             testing::PrintToStringParamName())

#define EXPECT_BYTES(expected, actual) EXPECT_EQ("", difference(expected, actual))

constexpr uint8_t ID = 3; /* of a message, where any will do */

using Settings = std::map<std::string, std::string>;

struct Address {
    Bytes device, iface;
};

struct Message {
    uint8_t id;
    Bytes data;
    uct_ep_h source;
};

struct Completion : uct_completion_t {
    Completion();
    unsigned calls = 0;
    std::function<void()> then;
};

/* The memory domain that offers a transport's device, if there is one, and a worker. */
class Domain
{
public:
    explicit Domain(const Transport &transport);
    Domain(const Domain &) = delete;
    ~Domain();
    ucs_status_t open_iface(uct_iface_params_t params, const Settings &settings,
                            uct_iface_h *iface);

    Transport transport;
    uct_component_h component = nullptr;
    uct_md_h md = nullptr;
    uct_tl_resource_desc_t resource{};
    ucs_async_context_t *async = nullptr;
    uct_worker_h worker = nullptr;
};

/* An interface that keeps what it receives. Every wait drives it, unless it is stalled. */
class Node : public Domain
{
public:
    explicit Node(const Transport &transport, const Settings &settings = {});
    ~Node();
    ucs_status_t try_connect(const Address &peer, std::optional<uint64_t> key, uct_ep_h *ep);
    uct_ep_h connect(const Address &peer, std::optional<uint64_t> key = {}, Where at = {});
    void destroy(uct_ep_h ep);
    bool has(uint64_t flag) const;
    uct_base_iface_t *base() const;
    int event_fd() const;
    /* Calls progress until the interface lets itself be armed. */
    void arm(unsigned events, Where at = {});
    /* Calls progress only when the descriptor says so. */
    void sleep_until(const std::function<bool()> &done, Where at = {});

    uct_iface_h iface = nullptr;
    uct_iface_attr_t attr{};
    Address address;
    bool is_stalled = false;
    std::vector<Message> inbox;
    std::vector<std::pair<uct_ep_h, ucs_status_t>> failures;
    std::function<void(uint8_t id, void *data, size_t length)> handler; /* fills the inbox */
    std::function<void(const Message &)> on_message;
    std::function<void(uct_ep_h)> on_failure;

private:
    std::pair<Node *, uint8_t> slots[UCT_AM_ID_MAX];
    std::vector<uct_ep_h> eps;
};

/* Memory that a node can send from and that its peers can reach. */
class Region
{
public:
    Region(Node &node, const Bytes &content);
    Region(const Region &) = delete;
    ~Region();
    Bytes content() const;
    /* The range, cut into as many pieces. */
    std::vector<uct_iov_t> iov(size_t offset, size_t length, size_t pieces = 1) const;

    uint8_t *data;
    uint64_t address;
    uct_rkey_t rkey;

private:
    uct_component_h component;
    uct_allocated_memory_t memory{};
    uct_rkey_bundle_t bundle{};
    size_t size;
};

void check(ucs_status_t status, Where at = {});
void progress(unsigned times = 1);
void wait_until(const std::function<bool()> &done, Where at = {});
/* Repeats an operation for as long as it has no resource. */
ssize_t retry(const std::function<ssize_t()> &operation, Where at = {});
/* Runs an operation that takes a completion to its end, and returns how it ended. */
ucs_status_t finish(const std::function<ucs_status_t(uct_completion_t *)> &operation,
                    Where at = {});
void flush(uct_ep_h ep, Where at = {});

size_t pack_bytes(void *dest, void *bytes);
ucs_status_t try_send(uct_ep_h ep, const Bytes &data);
void send(uct_ep_h ep, const Bytes &data, Where at = {});

/* Message number n of a stream, whose sizes vary. */
Bytes numbered(size_t n);
void send_numbered(uct_ep_h ep, size_t first, size_t end, Where at = {});
/* Sends from number `first` on until there is no room, and returns the next number. */
size_t send_until_full(uct_ep_h ep, size_t first, Where at = {});
/* Waits for `count` messages, which must be the numbered ones in order, and takes them out. */
void expect_numbered(Node &node, size_t count, Where at = {});

/* Lengths from `least` to `most` at which code paths tend to part. */
std::vector<size_t> boundary_sizes(size_t least, size_t most);
size_t open_descriptors();

/* Skips where there is no RDMA device, and fails if descriptors leak. */
class Unopened : public testing::TestWithParam<Transport>
{
protected:
    void SetUp() override;
    void TearDown() override;
    static bool is(const Transport &transport);
    static bool is_rdma();

private:
    size_t descriptors = 0;
};

/* Two nodes, which on self are one, and an endpoint from a to b. */
class Pair : public Unopened
{
protected:
    void SetUp() override;
    void TearDown() override;
    void open(const Settings &settings = {});

    std::shared_ptr<Node> a, b;
    uct_ep_h ep = nullptr;
};
