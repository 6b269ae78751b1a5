#include "fixture.h"

#include <chrono>
#include <poll.h>
#include <stdexcept>
#include <unistd.h>

namespace
{

constexpr int TIME_LIMIT_MS = 10000;
constexpr uint32_t QUEUE_DEPTH = 16;
constexpr size_t SEGMENT = 16;

template <typename T> T must(T result, const char *what)
{
    if (!result) {
        throw std::runtime_error(std::string(what) + " failed");
    }
    return result;
}

ibv_context *open_device(int index)
{
    const std::string name = "mlx5_" + std::to_string(index);
    ibv_device **list = must(ibv_get_device_list(nullptr), "ibv_get_device_list");
    ibv_context *context = nullptr;

    for (ibv_device **device = list; *device != nullptr; device++) {
        if (name == ibv_get_device_name(*device)) {
            context = ibv_open_device(*device);
        }
    }
    ibv_free_device_list(list);
    return must(context, "ibv_open_device");
}

template <typename T> void append(std::vector<uint8_t> &bytes, const T *data, size_t size)
{
    const auto *start = reinterpret_cast<const uint8_t *>(data);

    bytes.insert(bytes.end(), start, start + size);
}

} // namespace

void wait_until(const char *what, const std::function<bool()> &done)
{
    const auto limit = std::chrono::steady_clock::now() + std::chrono::milliseconds(TIME_LIMIT_MS);

    while (!done()) {
        must(std::chrono::steady_clock::now() < limit, what);
        usleep(20);
    }
}

bool is_readable(int fd, int timeout_ms)
{
    pollfd entry = {fd, POLLIN, 0};

    return poll(&entry, 1, timeout_ms) == 1;
}

Wqe &Wqe::be32(uint32_t value)
{
    value = htobe32(value);
    append(body, &value, sizeof(value));
    return *this;
}

Wqe &Wqe::be64(uint64_t value)
{
    return be32(value >> 32).be32(value);
}

Wqe &Wqe::remote(const Address &peer, size_t offset)
{
    return be64(peer.memory + offset).be32(peer.rkey).be32(0);
}

Wqe &Wqe::pointer(const ibv_sge &piece)
{
    return be32(piece.length).be32(piece.lkey).be64(piece.addr);
}

Wqe &Wqe::inline_data(const void *data, uint32_t length)
{
    be32(length | MLX5_INLINE_SEG);
    append(body, data, length);
    body.resize((body.size() + SEGMENT - 1) / SEGMENT * SEGMENT);
    return *this;
}

End::End(const Options &options)
    : options(options), memory(options.memory_size), context(open_device(options.device)),
      channel(must(ibv_create_comp_channel(context), "ibv_create_comp_channel")),
      pd(must(ibv_alloc_pd(context), "ibv_alloc_pd"))
{
    mr = add_region(0, memory.size(), ALL_RIGHTS);
    ibv_cq_init_attr_ex cq_attr = {};
    cq_attr.cqe = options.cq_size;
    cq_attr.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS;
    cq_attr.flags = options.cq_flags;
    send_cq = ibv_cq_ex_to_cq(must(ibv_create_cq_ex(context, &cq_attr), "ibv_create_cq_ex"));
    recv_cq = must(ibv_create_cq(context, 255, nullptr, channel, 0), "ibv_create_cq");
    if (options.srq) {
        ibv_srq_init_attr attr = {nullptr, {QUEUE_DEPTH, 2, 0}};
        srq = must(ibv_create_srq(pd, &attr), "ibv_create_srq");
    }
    if (options.thread_domain) {
        ibv_td_init_attr td_attr = {};
        ibv_parent_domain_init_attr attr = {};
        attr.pd = pd;
        attr.td = td = must(ibv_alloc_td(context, &td_attr), "ibv_alloc_td");
        parent_domain = must(ibv_alloc_parent_domain(context, &attr), "ibv_alloc_parent_domain");
    }
    create_qp();
}

void End::create_qp()
{
    ibv_qp_init_attr attr = {
        nullptr,      send_cq,           recv_cq, srq, {QUEUE_DEPTH, QUEUE_DEPTH, 2, 2, 64},
        options.type, options.signal_all};
    mlx5dv_obj objects = {};

    qp = must(ibv_create_qp(td != nullptr ? parent_domain : pd, &attr), "ibv_create_qp");
    objects.qp = {qp, &raw_qp};
    objects.cq = {send_cq, &raw_cq};
    must(mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ) == 0, "mlx5dv_init_obj");
}

End::~End()
{
    EXPECT_EQ(0, ibv_destroy_qp(qp));
    EXPECT_EQ(0, srq != nullptr ? ibv_destroy_srq(srq) : 0);
    EXPECT_EQ(0, td != nullptr ? ibv_dealloc_pd(parent_domain) | ibv_dealloc_td(td) : 0);
    EXPECT_EQ(0, ibv_destroy_cq(send_cq) | ibv_destroy_cq(recv_cq));
    for (ibv_mr *region : regions) {
        EXPECT_EQ(0, ibv_dereg_mr(region));
    }
    EXPECT_EQ(0, ibv_dealloc_pd(pd));
    EXPECT_EQ(0, ibv_destroy_comp_channel(channel));
    EXPECT_EQ(0, ibv_close_device(context));
}

Address End::address() const
{
    ibv_port_attr port = {};

    must(ibv_query_port(context, 1, &port) == 0, "ibv_query_port");
    return {port.lid, qp->qp_num, mr->rkey, reinterpret_cast<uintptr_t>(memory.data())};
}

int End::modify(ibv_qp_attr attr, int mask) const
{
    return ibv_modify_qp(qp, &attr, mask | IBV_QP_STATE);
}

void End::to_state(ibv_qp_state state) const
{
    ibv_qp_attr attr = {};

    attr.qp_state = state;
    must(modify(attr, 0) == 0, "the change of state");
}

void End::to_init() const
{
    ibv_qp_attr attr = {};

    attr.qp_state = IBV_QPS_INIT;
    attr.port_num = 1;
    attr.qkey = QKEY;
    attr.qp_access_flags = options.qp_rights;
    must(modify(attr, IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                          (options.type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS)) == 0,
         "the move to INIT");
}

void End::to_rtr(const Address &other)
{
    const int rc_mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    ibv_qp_attr attr = {};

    peer = other;
    attr.qp_state = IBV_QPS_RTR;
    attr.ah_attr.dlid = peer.lid;
    attr.ah_attr.port_num = 1;
    attr.path_mtu = options.mtu;
    attr.dest_qp_num = peer.qpn;
    attr.rq_psn = Options().send_psn;
    attr.max_dest_rd_atomic = options.reads_in;
    attr.min_rnr_timer = 1;
    must(modify(attr, options.type == IBV_QPT_UD ? 0 : rc_mask) == 0, "the move to RTR");
}

void End::to_rts() const
{
    const int rc_mask =
        IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    ibv_qp_attr attr = {};

    attr.qp_state = IBV_QPS_RTS;
    attr.sq_psn = options.send_psn;
    attr.timeout = options.timeout;
    attr.retry_cnt = options.retries;
    attr.rnr_retry = options.rnr_retries;
    attr.max_rd_atomic = options.reads_out;
    must(modify(attr, IBV_QP_SQ_PSN | (options.type == IBV_QPT_UD ? 0 : rc_mask)) == 0,
         "the move to RTS");
}

void End::connect(const Address &other)
{
    to_init();
    to_rtr(other);
    to_rts();
}

ibv_qp_state End::state() const
{
    ibv_qp_init_attr init_attr;
    ibv_qp_attr attr;

    must(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init_attr) == 0, "ibv_query_qp");
    return attr.qp_state;
}

ibv_mr *End::add_region(size_t offset, size_t length, unsigned rights)
{
    regions.push_back(must(ibv_reg_mr(pd, &memory[offset], length, rights), "ibv_reg_mr"));
    return regions.back();
}

ibv_sge End::piece(size_t offset, uint32_t length) const
{
    return {reinterpret_cast<uintptr_t>(memory.data()) + offset, length, mr->lkey};
}

uint64_t &End::word(size_t offset)
{
    return *reinterpret_cast<uint64_t *>(&memory[offset]);
}

// The pattern has no zero, and does not repeat at any power of two.
void End::fill(uint8_t seed)
{
    for (size_t i = 0; i < memory.size(); i++) {
        memory[i] = 1 + (seed + i) % 251;
    }
}

ibv_send_wr End::request(ibv_wr_opcode opcode, ibv_sge *pieces, int count) const
{
    ibv_send_wr request = {};

    request.opcode = opcode;
    request.sg_list = pieces;
    request.num_sge = count;
    request.send_flags = IBV_SEND_SIGNALED;
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
        request.wr.atomic = {peer.memory, 1, 0, peer.rkey};
    } else {
        request.wr.rdma = {peer.memory, peer.rkey};
    }
    return request;
}

void End::post(ibv_send_wr request) const
{
    ibv_send_wr *bad;

    must(ibv_post_send(qp, &request, &bad) == 0, "ibv_post_send");
}

void End::post(ibv_wr_opcode opcode, ibv_sge piece) const
{
    post(request(opcode, &piece));
}

void End::post_receive(std::vector<ibv_sge> pieces, uint64_t id) const
{
    ibv_recv_wr request = {id, nullptr, pieces.data(), static_cast<int>(pieces.size())};
    ibv_recv_wr *bad;

    must((srq != nullptr ? ibv_post_srq_recv(srq, &request, &bad)
                         : ibv_post_recv(qp, &request, &bad)) == 0,
         "posting a receive");
}

ibv_wc End::wait(ibv_cq *cq) const
{
    ibv_wc completion = {};

    wait_until("waiting for a completion", [&] { return ibv_poll_cq(cq, 1, &completion) == 1; });
    return completion;
}

ibv_wc_status End::send_status() const
{
    return wait(send_cq).status;
}

ibv_event_type End::wait_event() const
{
    ibv_async_event event;

    must(is_readable(context->async_fd, TIME_LIMIT_MS) && ibv_get_async_event(context, &event) == 0,
         "waiting for an event");
    ibv_ack_async_event(&event);
    return event.event_type;
}

uint8_t *End::block(uint16_t index) const
{
    return static_cast<uint8_t *>(raw_qp.sq.buf) + index % raw_qp.sq.wqe_cnt * MLX5_SEND_WQE_BB;
}

void End::write_wqe(const Wqe &wqe)
{
    const size_t size = sizeof(mlx5_wqe_ctrl_seg) + wqe.body.size();
    const size_t num_blocks = (size + MLX5_SEND_WQE_BB - 1) / MLX5_SEND_WQE_BB;

    last_wqe.assign(num_blocks * MLX5_SEND_WQE_BB / sizeof(uint64_t), 0);
    auto *bytes = reinterpret_cast<uint8_t *>(last_wqe.data());
    mlx5dv_set_ctrl_seg(reinterpret_cast<mlx5_wqe_ctrl_seg *>(bytes), producer, wqe.opcode,
                        wqe.opmod, qp->qp_num, wqe.flags, size / SEGMENT, 0, 0);
    std::copy(wqe.body.begin(), wqe.body.end(), bytes + sizeof(mlx5_wqe_ctrl_seg));

    for (size_t i = 0; i < num_blocks; i++) {
        memcpy(block(producer + i), bytes + i * MLX5_SEND_WQE_BB, MLX5_SEND_WQE_BB);
    }
    if (wqe.spoil) {
        wqe.spoil(*reinterpret_cast<mlx5_wqe_ctrl_seg *>(block(producer)));
    }
    producer += num_blocks;
}

// The first word goes last, so that the model never catches half a copy and its counts are exact.
void End::ring(bool blueflame)
{
    auto *target = static_cast<uint64_t *>(raw_qp.bf.reg) + register_offset / sizeof(uint64_t);

    __atomic_store_n(&raw_qp.dbrec[MLX5_SND_DBR], htobe32(producer), __ATOMIC_RELEASE);
    for (size_t i = blueflame ? last_wqe.size() : 1; i-- > 0;) {
        __atomic_store_n(&target[i], last_wqe[i], __ATOMIC_RELEASE);
    }
    register_offset ^= raw_qp.bf.size;
}

void End::post(const Wqe &wqe, bool blueflame)
{
    write_wqe(wqe);
    ring(blueflame);
}

mlx5_cqe64 End::wait_cqe()
{
    mlx5_cqe64 *cqe = static_cast<mlx5_cqe64 *>(raw_cq.buf) + consumer % raw_cq.cqe_cnt;

    wait_until("waiting for a CQE", [&] {
        uint8_t last_byte = __atomic_load_n(&cqe->op_own, __ATOMIC_ACQUIRE);
        return last_byte >> 4 != MLX5_CQE_INVALID &&
               (last_byte & MLX5_CQE_OWNER_MASK) == consumer / raw_cq.cqe_cnt % 2;
    });

    const mlx5_cqe64 copy = *cqe;
    __atomic_store_n(&raw_cq.dbrec[0], htobe32(++consumer), __ATOMIC_RELEASE);
    return copy;
}

uint8_t End::wait_syndrome()
{
    mlx5_cqe64 cqe = wait_cqe();
    mlx5_err_cqe error;

    memcpy(&error, &cqe, sizeof(error));
    return mlx5dv_get_cqe_opcode(&cqe) == MLX5_CQE_REQ ? 0 : must(error.syndrome, "the syndrome");
}

void ModelTest::SetUp()
{
    if (model == nullptr) {
        GTEST_SKIP() << "not run under test/model/with-model";
    }

    // These tests cause faults on purpose, which the model and libmlx5 would both describe.
    setenv("MLX5_MODEL_QUIET", "1", 0);
    setenv("MLX5_DEBUG_FILE", "/dev/null", 0);
    for (int i = 0; i < MLX5_MODEL_NUM_COUNTS; i++) {
        initial_counts[i] = model->count(MLX5_MODEL_ANY, static_cast<mlx5_model_count>(i));
    }
}

void ModelTest::TearDown()
{
    if (model != nullptr) {
        model->hold_sends(false);
        model->set_port(MLX5_MODEL_ANY, true);
        model->set_link(MLX5_MODEL_ANY, true);
        model->delay_sends(MLX5_MODEL_ANY, 0);
        model->set_atomics(MLX5_MODEL_ANY);
    }
}

void ModelTest::connect(const Options &for_a, const Options &for_b)
{
    a = std::make_unique<End>(for_a);
    b = std::make_unique<End>(for_b);
    a->connect(b->address());
    b->connect(a->address());
}

uint64_t ModelTest::count(mlx5_model_count which) const
{
    return model->count(MLX5_MODEL_ANY, which) - initial_counts[which];
}

void ModelTest::wait_count(mlx5_model_count which, uint64_t minimum) const
{
    wait_until("waiting for a count", [&] { return count(which) >= minimum; });
}
