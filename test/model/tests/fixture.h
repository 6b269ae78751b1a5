// What the model's tests are made of: one end of a connection, driven through plain verbs or
// hand-written WQEs, and a fixture that holds two. A step that fails throws, which fails the test.
#ifndef MODEL_TESTS_FIXTURE_H
#define MODEL_TESTS_FIXTURE_H

#include "../mlx5_model.h"

#include <functional>
#include <gtest/gtest.h>
#include <infiniband/mlx5dv.h>
#include <memory>
#include <vector>

constexpr unsigned ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
constexpr uint32_t QKEY = 0x1234;

struct Options {
    int device = 0;
    ibv_qp_type type = IBV_QPT_RC;
    bool srq = false;
    bool thread_domain = false;
    bool signal_all = false;
    int cq_size = 255;
    uint32_t cq_flags = 0;
    size_t memory_size = 16384;
    unsigned qp_rights = ALL_RIGHTS;
    ibv_mtu mtu = IBV_MTU_1024;
    uint32_t send_psn = 0xfffffe; // about to wrap
    uint8_t timeout = 8;          // 1 ms
    uint8_t retries = 2;
    uint8_t rnr_retries = 7;
    uint8_t reads_out = 4, reads_in = 4;
};

// All that another end, or another process, needs to reach this one.
struct Address {
    uint32_t lid;
    uint32_t qpn, rkey;
    uint64_t memory;
};

// A send WQE under construction, without its control segment.
struct Wqe {
    explicit Wqe(uint8_t opcode, uint8_t opmod = 0) : opcode(opcode), opmod(opmod)
    {
    }

    Wqe &be32(uint32_t value);
    Wqe &be64(uint64_t value);
    Wqe &remote(const Address &peer, size_t offset = 0);
    Wqe &pointer(const ibv_sge &piece);
    Wqe &inline_data(const void *data, uint32_t length);

    uint8_t opcode, opmod;
    uint8_t flags = MLX5_WQE_CTRL_CQ_UPDATE;
    std::vector<uint8_t> body;
    std::function<void(mlx5_wqe_ctrl_seg &)> spoil; // applied in the ring, not to the doorbell
};

class End
{
public:
    explicit End(const Options &options = {});
    End(const End &) = delete;
    ~End();

    Address address() const;
    int modify(ibv_qp_attr attr, int mask) const;
    void to_state(ibv_qp_state state) const;
    void to_init() const;
    void to_rtr(const Address &peer);
    void to_rts() const;
    void connect(const Address &peer);
    ibv_qp_state state() const;

    ibv_mr *add_region(size_t offset, size_t length, unsigned rights);
    ibv_sge piece(size_t offset, uint32_t length) const;
    uint64_t &word(size_t offset);
    void fill(uint8_t seed);

    // Through libmlx5. A request is signalled, and aims at the start of the peer's memory.
    ibv_send_wr request(ibv_wr_opcode opcode, ibv_sge *pieces, int count = 1) const;
    void post(ibv_send_wr request) const;
    void post(ibv_wr_opcode opcode, ibv_sge piece) const;
    void post_receive(std::vector<ibv_sge> pieces, uint64_t id = 0) const;
    ibv_wc wait(ibv_cq *cq) const;
    ibv_wc_status send_status() const;
    ibv_event_type wait_event() const;

    // By hand. One QP is driven either this way or through libmlx5.
    void write_wqe(const Wqe &wqe);
    void ring(bool blueflame = false);
    void post(const Wqe &wqe, bool blueflame = false);
    mlx5_cqe64 wait_cqe();
    uint8_t wait_syndrome(); // 0 for success

    const Options options;
    std::vector<uint8_t> memory;
    Address peer = {};
    ibv_context *context;
    ibv_comp_channel *channel;
    ibv_pd *pd;
    ibv_mr *mr;
    ibv_cq *send_cq, *recv_cq;
    ibv_srq *srq = nullptr;
    ibv_qp *qp;
    mlx5dv_qp raw_qp = {};
    mlx5dv_cq raw_cq = {};
    uint16_t producer = 0;

private:
    void create_qp();
    uint8_t *block(uint16_t index) const;

    std::vector<ibv_mr *> regions;
    ibv_td *td = nullptr;
    ibv_pd *parent_domain = nullptr;
    std::vector<uint64_t> last_wqe;
    unsigned register_offset = 0;
    uint32_t consumer = 0;
};

class ModelTest : public testing::Test
{
protected:
    void SetUp() override;
    void TearDown() override;

    // Makes `a` and `b` anew, connected to each other.
    void connect(const Options &for_a = {}, const Options &for_b = {});

    // Since the test began.
    uint64_t count(mlx5_model_count which) const;
    void wait_count(mlx5_model_count which, uint64_t minimum) const;

    const mlx5_model *model = mlx5_model_find();
    std::unique_ptr<End> a, b;

private:
    uint64_t initial_counts[MLX5_MODEL_NUM_COUNTS] = {};
};

void wait_until(const char *what, const std::function<bool()> &done);
bool is_readable(int fd, int timeout_ms);

#endif
