// Work that hardware would refuse: keys, bounds, rights, alignment, form, depth and state.
#include "fixture.h"

#include <sys/mman.h>
#include <unistd.h>

class Strictness : public ModelTest
{
protected:
    // The request fails with this status, breaks its QP and leaves the peer's memory as it was.
    void expect_failure(ibv_wc_status status, const ibv_send_wr &request)
    {
        a->fill(0);
        a->post(request);
        EXPECT_EQ(status, a->send_status()) << "opcode " << request.opcode;
        EXPECT_EQ(IBV_QPS_ERR, a->state());
        EXPECT_TRUE(b->memory == std::vector<uint8_t>(b->memory.size()));
    }

    void expect_failure(ibv_wc_status status, ibv_wr_opcode opcode, ibv_sge piece)
    {
        expect_failure(status, a->request(opcode, &piece));
    }

    void expect_refusal(ibv_wc_status status, ibv_wr_opcode opcode, uint32_t length = 8)
    {
        expect_failure(status, opcode, a->piece(0, length));
        EXPECT_EQ(IBV_QPS_ERR, b->state());
        EXPECT_EQ(status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR,
                  b->wait_event());
    }

    uint8_t syndrome_of(const std::function<Wqe()> &make)
    {
        connect();
        a->post(make());
        return a->wait_syndrome();
    }

    uint8_t syndrome_of_spoilt(const std::function<void(mlx5_wqe_ctrl_seg &)> &spoil)
    {
        Wqe wqe(MLX5_OPCODE_NOP);
        wqe.spoil = spoil;
        return syndrome_of([&] { return wqe; });
    }

    static constexpr std::pair<ibv_wr_opcode, unsigned> remote_rights[] = {
        {IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE},
        {IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ},
        {IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_ACCESS_REMOTE_ATOMIC}};
};

TEST_F(Strictness, WrongLkey)
{
    for (uint32_t wrong_bit : {0x1u, 0x40000000u}) {
        connect();
        ibv_sge piece = a->piece(0, 8);
        piece.lkey ^= wrong_bit;
        expect_failure(IBV_WC_LOC_PROT_ERR, IBV_WR_RDMA_WRITE, piece);
        EXPECT_EQ(IBV_QPS_RTS, b->state());
    }
    EXPECT_EQ(2u, count(MLX5_MODEL_ERROR));
    EXPECT_EQ(0u, count(MLX5_MODEL_WRITE));
}

TEST_F(Strictness, KeysOfAnotherProtectionDomain)
{
    connect();
    expect_failure(IBV_WC_LOC_PROT_ERR, IBV_WR_RDMA_WRITE, b->piece(0, 8));

    connect();
    a->peer = a->address();
    expect_refusal(IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_WRITE);
}

TEST_F(Strictness, LocalBounds)
{
    connect();
    expect_failure(IBV_WC_LOC_PROT_ERR, IBV_WR_RDMA_WRITE, a->piece(a->memory.size() - 7, 8));
    connect();
    expect_failure(IBV_WC_LOC_PROT_ERR, IBV_WR_RDMA_WRITE, a->piece(-1, 8));
}

TEST_F(Strictness, AReadNeedsLocalWriteAndAWriteDoesNot)
{
    connect();
    ibv_sge piece = a->piece(0, 8);
    piece.lkey = a->add_region(0, 8, 0)->lkey;

    a->post(IBV_WR_RDMA_WRITE, piece);
    EXPECT_EQ(IBV_WC_SUCCESS, a->send_status());
    expect_failure(IBV_WC_LOC_PROT_ERR, IBV_WR_RDMA_READ, piece);
}

TEST_F(Strictness, StaleRkey)
{
    for (auto [opcode, right] : remote_rights) {
        connect();
        ibv_mr *gone = ibv_reg_mr(b->pd, b->memory.data(), 8, ALL_RIGHTS);
        a->peer.rkey = gone->rkey;
        ASSERT_EQ(0, ibv_dereg_mr(gone));
        b->add_region(0, 8, ALL_RIGHTS);
        expect_refusal(IBV_WC_REM_ACCESS_ERR, opcode);
    }
}

TEST_F(Strictness, RemoteBounds)
{
    for (auto [opcode, right] : remote_rights) {
        for (size_t start : {0, 1}) {
            connect();
            a->peer.rkey = b->add_region(start, 7, ALL_RIGHTS)->rkey;
            expect_refusal(IBV_WC_REM_ACCESS_ERR, opcode);
        }
    }
}

TEST_F(Strictness, RegionRights)
{
    for (auto [opcode, right] : remote_rights) {
        connect();
        a->peer.rkey = b->add_region(0, 8, ALL_RIGHTS & ~right)->rkey;
        expect_refusal(IBV_WC_REM_ACCESS_ERR, opcode);
    }
}

TEST_F(Strictness, QpRights)
{
    for (auto [opcode, right] : remote_rights) {
        Options options;
        options.qp_rights = ALL_RIGHTS & ~right;
        connect({}, options);
        expect_refusal(IBV_WC_REM_INV_REQ_ERR, opcode);
    }
}

TEST_F(Strictness, AnEmptyWriteNeedsNoRkey)
{
    connect();
    a->peer.rkey = 0;
    a->post(a->request(IBV_WR_RDMA_WRITE, nullptr, 0));
    EXPECT_EQ(IBV_WC_SUCCESS, a->send_status());
}

TEST_F(Strictness, MisalignedAtomic)
{
    connect();
    a->peer.memory += 4;
    expect_refusal(IBV_WC_REM_INV_REQ_ERR, IBV_WR_ATOMIC_FETCH_AND_ADD);
}

TEST_F(Strictness, UnequalPathMtus)
{
    Options options;
    options.mtu = IBV_MTU_512;
    connect({}, options);
    expect_refusal(IBV_WC_REM_INV_REQ_ERR, IBV_WR_RDMA_WRITE, 513);
}

TEST_F(Strictness, MoreReadsThanTheResponderAllows)
{
    for (uint8_t reads_out : {4, 8}) {
        Options options;
        options.reads_out = reads_out;
        connect(options);

        for (int i = 0; i < 8; i++) {
            a->write_wqe(Wqe(MLX5_OPCODE_RDMA_READ).remote(a->peer).pointer(a->piece(0, 8)));
        }
        a->ring();
        for (int i = 0; i < 4; i++) {
            EXPECT_EQ(0, a->wait_syndrome());
        }
        EXPECT_EQ(reads_out == 4 ? 0 : MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR, a->wait_syndrome());
    }
}

TEST_F(Strictness, ShortReceiveBuffer)
{
    connect();
    b->post_receive({b->piece(0, 99)});
    expect_failure(IBV_WC_REM_INV_REQ_ERR, IBV_WR_SEND, a->piece(0, 100));
    EXPECT_EQ(IBV_WC_LOC_LEN_ERR, b->wait(b->recv_cq).status);
}

TEST_F(Strictness, ReadOnlyReceiveBuffer)
{
    connect();
    ibv_sge piece = b->piece(0, 100);
    piece.lkey = b->add_region(0, 100, 0)->lkey;
    b->post_receive({piece});
    expect_failure(IBV_WC_REM_OP_ERR, IBV_WR_SEND, a->piece(0, 100));
    EXPECT_EQ(IBV_WC_LOC_PROT_ERR, b->wait(b->recv_cq).status);
}

TEST_F(Strictness, MalformedWqes)
{
    constexpr uint8_t bad = MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;

    EXPECT_EQ(0, syndrome_of_spoilt([](auto &) {}));
    EXPECT_EQ(bad, syndrome_of_spoilt([](auto &c) { c.opmod_idx_opcode ^= htobe32(0x100); }));
    EXPECT_EQ(bad, syndrome_of_spoilt([](auto &c) { c.qpn_ds ^= htobe32(0x100); }));
    EXPECT_EQ(bad, syndrome_of_spoilt([](auto &c) { c.qpn_ds &= htobe32(~0xffu); }));
    EXPECT_EQ(bad, syndrome_of_spoilt([](auto &c) { c.qpn_ds |= htobe32(4); }));
    EXPECT_EQ(bad, syndrome_of([] { return Wqe(0x7f); }));
    EXPECT_EQ(bad, syndrome_of([] { return Wqe(MLX5_OPCODE_SEND, 1); }));
    EXPECT_EQ(bad, syndrome_of([] { return Wqe(MLX5_OPCODE_RDMA_WRITE); }));
    EXPECT_EQ(bad, syndrome_of([] {
                  return Wqe(MLX5_OPCODE_SEND).be32(13 | MLX5_INLINE_SEG).be32(0).be64(0);
              }));
    EXPECT_EQ(bad, syndrome_of([&] {
                  return Wqe(MLX5_OPCODE_RDMA_READ).remote(a->peer).inline_data("text", 4);
              }));
}

TEST_F(Strictness, WrongLengths)
{
    constexpr uint8_t bad = MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;

    EXPECT_EQ(bad, syndrome_of([&] { return Wqe(MLX5_OPCODE_SEND).pointer(a->piece(0, 0)); }));
    EXPECT_EQ(bad, syndrome_of([&] {
                  Wqe add = Wqe(MLX5_OPCODE_ATOMIC_FA).remote(a->peer).be64(1).be64(0);
                  return add.pointer(a->piece(0, 4));
              }));
}

TEST_F(Strictness, SendQueueOverrun)
{
    for (unsigned excess : {0, 1}) {
        connect();
        Wqe silent(MLX5_OPCODE_NOP);
        silent.flags = 0;

        // The WQEs are long done, but no CQE has said so.
        for (unsigned i = 1; i < a->raw_qp.sq.wqe_cnt + excess; i++) {
            a->write_wqe(silent);
        }
        const uint64_t done = count(MLX5_MODEL_NOP) + a->producer;
        a->ring();
        wait_count(MLX5_MODEL_NOP, done);
        a->post(Wqe(MLX5_OPCODE_NOP));
        EXPECT_EQ(excess ? MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR : 0, a->wait_syndrome());
    }
}

TEST_F(Strictness, ReceiveQueueOverrun)
{
    connect();
    b->raw_qp.dbrec[MLX5_RCV_DBR] = htobe32(b->raw_qp.rq.wqe_cnt + 1);
    expect_failure(IBV_WC_RETRY_EXC_ERR, IBV_WR_SEND, a->piece(0, 8));
    EXPECT_EQ(IBV_EVENT_QP_FATAL, b->wait_event());
}

TEST_F(Strictness, CqOverrun)
{
    Options options;
    options.cq_size = 3;
    connect(options);

    for (unsigned i = 0; i < a->raw_cq.cqe_cnt; i++) {
        a->post(Wqe(MLX5_OPCODE_NOP));
    }
    EXPECT_EQ(IBV_QPS_RTS, a->state());
    a->post(Wqe(MLX5_OPCODE_NOP));
    EXPECT_EQ(IBV_EVENT_CQ_ERR, a->wait_event());
    EXPECT_EQ(IBV_EVENT_QP_FATAL, a->wait_event());
}

TEST_F(Strictness, NothingRunsWithoutADoorbell)
{
    connect();
    a->write_wqe(Wqe(MLX5_OPCODE_NOP));
    a->raw_qp.dbrec[MLX5_SND_DBR] = htobe32(a->producer);
    EXPECT_EQ(0u, count(MLX5_MODEL_NOP));
    a->ring();
    EXPECT_EQ(1u, count(MLX5_MODEL_NOP));
}

TEST_F(Strictness, DoorbellOnAnotherContextsPage)
{
    connect();
    a->raw_qp.bf = b->raw_qp.bf;
    a->post(Wqe(MLX5_OPCODE_NOP));
    EXPECT_EQ(1u, count(MLX5_MODEL_ERROR));
    EXPECT_EQ(0u, count(MLX5_MODEL_NOP));
}

TEST_F(Strictness, DoorbellAheadOfItsRecord)
{
    connect();
    a->write_wqe(Wqe(MLX5_OPCODE_NOP));
    a->producer = 0;
    a->ring();
    EXPECT_EQ(1u, count(MLX5_MODEL_ERROR));
    EXPECT_EQ(0u, count(MLX5_MODEL_NOP));
}

TEST_F(Strictness, AWqeChangedInFlight)
{
    connect();
    a->post(Wqe(MLX5_OPCODE_SEND).pointer(a->piece(0, 8)));
    wait_count(MLX5_MODEL_RNR, 1);
    memset(a->raw_qp.sq.buf, 0, MLX5_SEND_WQE_BB);
    EXPECT_EQ(MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, a->wait_syndrome());
}

TEST_F(Strictness, PostBeforeRts)
{
    End end;

    end.to_init();
    end.to_rtr(end.address());
    end.post(Wqe(MLX5_OPCODE_NOP));
    EXPECT_EQ(MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, end.wait_syndrome());
    EXPECT_EQ(IBV_QPS_ERR, end.state());
}

TEST_F(Strictness, ChangesOfState)
{
    const int mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    ibv_qp_attr attr = {};
    End end;

    EXPECT_THROW(end.to_rtr(end.address()), std::runtime_error);
    attr.qp_state = IBV_QPS_INIT;
    attr.port_num = 2;
    EXPECT_EQ(EINVAL, end.modify(attr, mask));
    attr.port_num = 1;
    EXPECT_EQ(EINVAL, end.modify(attr, mask & ~IBV_QP_PORT));
    EXPECT_EQ(EINVAL, end.modify(attr, mask | IBV_QP_QKEY));
    EXPECT_EQ(IBV_QPS_RESET, end.state());
    EXPECT_EQ(0, end.modify(attr, mask));
    EXPECT_THROW(end.to_rts(), std::runtime_error);
}

TEST_F(Strictness, ObjectsInUse)
{
    Options options;
    options.srq = true;
    End end(options);

    EXPECT_EQ(EBUSY, ibv_destroy_srq(end.srq));
    EXPECT_EQ(EBUSY, ibv_destroy_cq(end.send_cq));
    EXPECT_EQ(EBUSY, ibv_dealloc_pd(end.pd));
}

TEST_F(Strictness, Registration)
{
    const size_t page = sysconf(_SC_PAGESIZE);
    End end;
    auto *start =
        static_cast<char *>(mmap(nullptr, 2 * page, PROT_READ, MAP_PRIVATE | MAP_ANON, -1, 0));
    auto error_of = [&](size_t length, unsigned rights) {
        ibv_mr *mr = ibv_reg_mr(end.pd, start, length, rights);
        return mr == nullptr ? errno : ibv_dereg_mr(mr);
    };

    ASSERT_EQ(0, mprotect(start + page, page, PROT_NONE));
    EXPECT_EQ(0, error_of(page, IBV_ACCESS_REMOTE_READ));
    EXPECT_EQ(EFAULT, error_of(page + 1, IBV_ACCESS_REMOTE_READ));
    EXPECT_EQ(EFAULT, error_of(page, IBV_ACCESS_LOCAL_WRITE));
    EXPECT_EQ(EINVAL, error_of(page, IBV_ACCESS_REMOTE_WRITE));
    EXPECT_EQ(EINVAL, error_of(0, 0));

    setenv("MLX5_MODEL_PIN_LIMIT", std::to_string(end.memory.size() + 100).c_str(), 1);
    EXPECT_EQ(0, error_of(100, 0));
    EXPECT_EQ(ENOMEM, error_of(101, 0));
    unsetenv("MLX5_MODEL_PIN_LIMIT");

    munmap(start, 2 * page);
    EXPECT_EQ(EFAULT, error_of(page, 0));
}
