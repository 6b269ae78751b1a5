/* What the UCP tests share: transports, nodes, operations and fixtures. Only the public API is
 * needed, so the same program also runs on stock UCX, which checks the tests themselves.
 *
 *   EXPECT_UCP_DIR    fail unless libucp was loaded from below this folder
 *   TEST_DEADLINE_S   the longest that one wait may take
 *   TEST_STOCK_FAULTS run on stock UCX even the tests that it is known to fail
 *   TEST_TWO_DEVICES  give rc_mlx5 and rc_verbs a second device, and stripe puts and gets too
 *   TEST_FOREIGN_MEMORY  add the memory type of foreign.h, and the cases named *_foreign_*
 *
 * Nodes are made and destroyed by the main thread. A failed test abandons its nodes, since their
 * requests may point into its dead stack. */
#pragma once

#include "../common/support.h"

#include <atomic>
#include <cstring>
#include <deque>
#include <gtest/gtest.h>
#include <memory>
#include <optional>
#include <ucp/api/ucpx.h>

/* Stock UCX has none of these. */
#pragma weak ucpx_put_signal_nbx
#pragma weak ucpx_signal_at
#pragma weak ucpx_signal_read
#pragma weak ucpx_signal_reset
#pragma weak ucpx_signal_wait

constexpr ucp_tag_t TAG = 0xfedcba9876543210;
constexpr ucp_tag_t EXACT = ~ucp_tag_t{0};
constexpr ucp_tag_t ANY = 0;

/* Checks. */

/* Fails the test, which goes on. */
void fail(const std::string &why, Where at);
std::string mismatch(ucs_status_t expected, ucs_status_t actual);
/* Ends the test unless the status is UCS_OK. */
void ok(ucs_status_t status, Where at = {});
void expect_status(ucs_status_t expected, ucs_status_t actual, Where at = {});
void expect_error(ucs_status_t actual, Where at = {});
/* Ends the test unless the two are equal. */
void same(const Bytes &expected, const Bytes &actual, Where at = {});
/* The action must fail and log exactly one line, which mentions the cause. Returns its status. */
ucs_status_t expect_refusal(const char *cause, const std::function<ucs_status_t()> &action,
                            Where at = {});

bool is_stock();
bool excuses_stock();
/* Skips the rest of the test where stock UCX is wrong, or differs on purpose. */
#define SKIP_ON_STOCK(reason)                                                                      \
    if (excuses_stock()) {                                                                         \
        GTEST_SKIP() << "stock UCX " << (reason);                                                  \
    }

/* A parameter or attribute structure that holds junk outside its mask. */
template <typename T> T masked(uint64_t field_mask)
{
    T fields;
    memset(&fields, JUNK, sizeof(fields));
    fields.field_mask = field_mask;
    return fields;
}

/* Transports. */

using Settings = std::vector<std::pair<const char *, const char *>>;

/* Settings that force a protocol. When the nodes are removed, the test fails unless that protocol
 * has moved data and no rival has. The names are patterns for those of ucp_worker_print_info(). */
struct Protocol {
    const char *label;
    Settings settings;
    const char *name, *rivals;
    /* The same settings, for a test in which messages must take this protocol's place. */
    Protocol refused() const;
};
extern const Protocol EAGER, RNDV_AM, RNDV_GET, RNDV_PUT, RNDV_BOTH, RMA_COPY, RMA_ZCOPY;
/* For a test that also moves data which these protocols cannot take. */
void allow_rivals_of(const std::vector<Protocol> &protocols);

/* Who has foreign memory. An origin has sends, and the local buffers of puts, gets and atomics.
 * A target has receives, and the windows that the library does not allocate. */
enum Sides {
    NEITHER,
    ORIGIN,
    TARGET,
    BOTH
};

struct Transport {
    std::string name;  /* self, shm, cma, tcp, rc_mlx5 or rc_verbs */
    std::string label; /* the name, and what sets this variant apart */
    Settings settings;
    std::optional<Protocol> protocol = {};
    std::optional<Sides> foreign_sides = {};
    /* With more settings, which override the others. */
    Transport with(const Settings &more) const;
    Transport with(const Protocol &forced) const;
};
using Transports = std::vector<Transport>;

Transport transport(const std::string &name);
Transports only(const Lines &names);
Transports every_transport();
Transports remote_transports();
Transports operator+(Transports first, const Transports &second);
Transports forcing(const Protocol &protocol, const Lines &names);
/* Each protocol on the transports where forcing it changes what moves the data. */
Transports forced_eager();
Transports forced_rendezvous();
Transports forced_rma();
/* The transports with two devices, labelled NAME_rails. Puts and gets are striped too. */
Transports two_rails(const Lines &names = {"tcp", "rc_mlx5", "rc_verbs"});
/* Variants in which the harness moves the test's buffers to foreign memory on these sides. There
 * are none without TEST_FOREIGN_MEMORY. */
Transports foreign(const Transports &transports,
                   const std::vector<Sides> &sides = {ORIGIN, TARGET, BOTH});
/* The same for every transport, and for two rails. */
Transports foreign_transports();
/* The same for forced_rendezvous(). No lane reaches foreign memory, so all go by message. */
Transports foreign_rendezvous();
/* All of the variants above that send tagged and active messages differently. */
Transports every_message_protocol();
void PrintTo(const Transport &transport, std::ostream *stream);
std::string label_of(const testing::TestParamInfo<Transport> &info);

/* Nodes. */

struct Options {
    Options();
    ucp_params_t context;
    ucp_worker_params_t worker;
    ucp_err_handling_mode_t err_mode = UCP_ERR_HANDLING_MODE_NONE;
};

ucs_status_t create_context(const Settings &settings, const ucp_params_t &params,
                            ucp_context_h *context);
ucp_ep_params_t to_address(const void *address);
/* Each as transport/device. */
Lines transports_of(ucp_ep_h ep);

/* A context with one worker, and the endpoints that are still to be closed. */
struct Node {
    Bytes address() const;
    /* Adds this node's error mode and handler to the parameters. */
    ucs_status_t try_connect(ucp_ep_params_t params, ucp_ep_h *ep);
    ucp_ep_h connect(const ucp_ep_params_t &params, Where at = {});
    ucp_ep_h connect(const Node &peer, Where at = {});
    /* Leaves the closing of the endpoint to the caller. */
    ucp_ep_h disown(ucp_ep_h ep);
    void destroy();

    ucp_context_h context = nullptr;
    ucp_worker_h worker = nullptr;
    ucp_err_handling_mode_t err_mode = UCP_ERR_HANDLING_MODE_NONE;
    std::optional<Protocol> protocol;
    std::vector<ucp_ep_h> eps;
    std::vector<std::pair<ucp_ep_h, ucs_status_t>> errors; /* the calls of the error handler */
    bool paused = false;                                   /* progress() passes it by */
};

/* The node lives until the end of the test. */
Node &add_node(const Transport &transport, const Options &options = {});
/* A node without a context, if no node has made the endpoint. */
const Node &owner_of(ucp_ep_h ep);
/* How often the protocols that match the pattern have moved a request's data on this node. */
uint64_t transfers_by(const Node &node, const char *pattern);
/* Closes every endpoint, then destroys every node. */
void remove_nodes();
unsigned progress();
void until(const std::function<bool()> &condition, Where at = {});
/* Progresses for long enough that what could happen at once has happened. */
void settle();

/* Operations. */

struct Data {
    Data(const void *buffer, size_t count, ucp_datatype_t type);
    Data(const Bytes &bytes);
    void *buffer;
    size_t count;
    ucp_datatype_t type; /* 0 leaves the field out */
};

/* The elements of a put of the SGL datatype. */
struct PutList {
    void add(const void *buffer, size_t length, uint64_t address, ucp_rkey_h key);
    std::vector<void *> buffers;
    std::vector<size_t> lengths;
    std::vector<uint64_t> addresses;
    std::vector<ucp_rkey_h> keys;
};

class ForeignBuffer;
class Staging;

/* One operation, started by an _nbx call. It checks the promises that all of them make: a request
 * calls back exactly once, with the status that it then reports, and a status never calls back. */
class Op
{
public:
    Op();
    Op(const Op &) = delete;

    Op &attr(uint32_t op_attr_flags);
    Op &flags(uint32_t flags);
    Op &memh(ucp_mem_h memh);
    Op &in(void *user_request);
    /* Runs inside the callback. */
    Op &then(std::function<void()> action);

    Op &send(ucp_ep_h ep, Data data, ucp_tag_t tag = TAG);
    Op &send_sync(ucp_ep_h ep, Data data, ucp_tag_t tag = TAG);
    Op &recv(const Node &node, Data data, ucp_tag_t tag = TAG, ucp_tag_t mask = EXACT);
    Op &recv_probed(const Node &node, Data data, ucp_tag_message_h message);
    Op &am_send(ucp_ep_h ep, unsigned id, const Bytes &header, Data data);
    Op &am_recv(const Node &node, void *descriptor, Data data);
    Op &stream_send(ucp_ep_h ep, Data data);
    Op &stream_recv(ucp_ep_h ep, Data data);
    Op &put(ucp_ep_h ep, Data data, uint64_t address, ucp_rkey_h key);
    Op &put(ucp_ep_h ep, Data data, uint64_t address, ucp_rkey_h key, const ucpx_signal_t *signal);
    Op &put_list(ucp_ep_h ep, PutList &list, const ucpx_signal_t *signal = nullptr);
    Op &get(ucp_ep_h ep, Data data, uint64_t address, ucp_rkey_h key);
    Op &atomic(ucp_ep_h ep, ucp_atomic_op_t opcode, size_t width, const void *operand, void *reply,
               uint64_t address, ucp_rkey_h key);
    Op &flush(ucp_ep_h ep);
    Op &flush(const Node &node);
    Op &close(Node &node, ucp_ep_h ep);

    bool done() const;
    /* Progresses to the end of the operation and frees its request. */
    ucs_status_t wait(Where at = {});
    /* Waits, and ends the test unless the status is the expected one. */
    Op &finish(ucs_status_t expected = UCS_OK, Where at = {});

    ucp_request_param_t param;
    void *request = nullptr;
    ucs_status_t status = UCS_INPROGRESS;
    ucp_tag_recv_info_t info = {0, SIZE_MAX}; /* a stream or active message sets only the length */
    std::atomic<int> callbacks{0};

private:
    enum Kind {
        SEND,
        TAG_RECV,
        LENGTH_RECV,
        CONTROL
    };
    /* Whether this operation's buffers are to be moved to foreign memory. */
    bool begin_staging(Sides side);
    Data staged(Sides side, const Node &node, const Data &data, bool is_written);
    Data staged(Sides side, ucp_ep_h ep, const Data &data, bool is_written);
    void end_staging();
    const ucp_request_param_t *prepare(Kind kind, ucp_datatype_t type = 0);
    Op &started(ucs_status_ptr_t result);
    void called_back(void *request, ucs_status_t status);

    Kind kind = SEND;
    std::function<void()> action;
    void *callback_request = nullptr;
    std::shared_ptr<Staging> staging;
};

/* Waits for a request that has no callback, or one of the caller's, and frees it. */
ucs_status_t wait_for(ucs_status_ptr_t result, Where at = {});
void finish_all(std::deque<Op> &ops, Where at = {});
/* Waits for a message to arrive, and leaves it there unless told to remove it. */
ucp_tag_message_h probe(const Node &node, ucp_tag_t tag = TAG, bool remove = false, Where at = {});
/* Sends one tagged message and checks that it arrives. */
void transfer(ucp_ep_h ep, const Node &receiver, size_t size = 8, Where at = {});

/* Counts the callbacks of the calls in ucp_compat.h, which carry no user data. */
struct Legacy {
    static void on_send(void *request, ucs_status_t status);
    static void on_tag(void *request, ucs_status_t status, ucp_tag_recv_info_t *info);
    static void on_stream(void *request, ucs_status_t status, size_t length);
    /* Waits, and checks that only a request called back, once and with UCS_OK. */
    static void finish(ucs_status_ptr_t result, Where at = {});

    static inline std::vector<std::pair<void *, ucs_status_t>> calls;
    static inline ucp_tag_recv_info_t info;
};

/* Memory. */

ucp_mem_map_params_t map_params(void *address, size_t length, unsigned flags = 0);
Bytes packed_key(ucp_context_h context, ucp_mem_h memh);
/* Corrects the checksum of a packed key or a worker address that the test has changed. */
Bytes resealed(Bytes packed);

/* A flag of a Window: it is the target of atomics or signals, which foreign memory cannot be. */
constexpr unsigned FOR_ATOMICS = 1U << 31;

/* Mapped memory of one node, with its key as unpacked on an endpoint that leads there. */
struct Window {
    /* The flags say whether the library allocates; either way the memory starts as JUNK. */
    Window(const Node &owner, ucp_ep_h ep, size_t size, unsigned flags = 0);
    Window(const Node &owner, ucp_ep_h ep, const ucp_mem_map_params_t &params);
    Window(const Window &) = delete;
    ~Window();
    uint64_t at(size_t offset = 0) const;
    Bytes read(size_t offset, size_t size) const;
    void write(size_t offset, const Bytes &bytes) const;
    uint64_t *word(size_t offset = 0) const;

    uint8_t *base = nullptr;
    ucp_mem_h memh = nullptr;
    ucp_rkey_h key = nullptr;

private:
    void map(ucp_ep_h ep, const ucp_mem_map_params_t &params);
    ucp_context_h context;
    Bytes heap;
    std::shared_ptr<ForeignBuffer> foreign; /* if there is one, `base` is its view */
};

/* The two kinds of target, which take different protocols on one host. */
inline constexpr unsigned KINDS[] = {0, UCP_MEM_MAP_ALLOCATE};

/* Puts to the start of the window and gets the same bytes back. */
inline void round_trip(ucp_ep_h ep, const Window &window, size_t size, Where at = {})
{
    Bytes sent = pattern(size, size), got = blank(size);
    Op().put(ep, sent, window.at(), window.key).finish(UCS_OK, at);
    Op().flush(ep).finish(UCS_OK, at);
    same(sent, window.read(0, size), at);
    Op().get(ep, got, window.at(), window.key).finish(UCS_OK, at);
    same(sent, got, at);
}

/* Fixtures. */

class Ucp : public testing::Test
{
protected:
    void TearDown() override;
};

/* Runs over a transport; the test adjusts the options and then calls open(). */
class Unopened : public Ucp, public testing::WithParamInterface<Transport>
{
protected:
    void SetUp() override;
    /* Makes a, b and the endpoint from a to b. Over self, a and b are one node. */
    void open();
    /* What a's peers use. */
    Transport far_side() const;
    bool has_two_rails() const;
    bool over(const char *name) const;
    bool over_rdma() const;
    /* Whether it is the transport as it comes, which is tested with the largest sizes. */
    bool is_plain() const;
    /* A count or size, cut down for the software device. */
    size_t scaled(size_t amount) const;
    /* A size for each kind of protocol: empty, short, copied, fragmented and rendezvous. */
    std::vector<size_t> few_sizes() const;
    /* Sizes around each power of two and around each number that the endpoint prints. */
    std::vector<size_t> many_sizes(size_t limit) const;
    /* Too large to be sent without the receiver's help. */
    size_t large() const;

    Options options;
    Node *a = nullptr;
    Node *b = nullptr;
    ucp_ep_h ep = nullptr;
};

class Pair : public Unopened
{
protected:
    void SetUp() override;
};

/* Runs a suite over transports, naming its tests Suite.Test/transport. */
#define RUN_OVER(Suite, transports)                                                                \
    INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(transports), label_of)
