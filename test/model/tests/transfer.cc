// Work that succeeds: every operation moves the right bytes, and is counted.
#include "fixture.h"

#include <unistd.h>

class Transfer : public ModelTest
{
protected:
    // Runs a hand-written atomic on the peer's first word, and returns the raw result buffer.
    uint64_t run_atomic(Wqe wqe, uint32_t width)
    {
        a->word(0) = 0;
        a->post(wqe.pointer(a->piece(0, width)));
        EXPECT_EQ(0, a->wait_syndrome());
        return a->word(0);
    }

    void send_and_check(uint32_t length)
    {
        a->fill(length);
        b->post_receive({b->piece(0, 4096)});
        a->post(IBV_WR_SEND, a->piece(0, length));
        EXPECT_EQ(length, b->wait(b->recv_cq).byte_len);
        EXPECT_EQ(IBV_WC_SUCCESS, a->send_status());
        EXPECT_EQ(0, memcmp(a->memory.data(), b->memory.data(), length));
    }
};

TEST_F(Transfer, LongMessagesCrossPiecesAndFillTheLink)
{
    constexpr uint32_t size = (5 << 20) + 3;
    Options options;
    options.memory_size = size;
    connect(options, options);

    for (ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
        ibv_sge pieces[] = {a->piece(0, 40001), a->piece(40001, size - 40001)};
        a->fill(opcode);
        b->fill(100);
        const auto expected = (opcode == IBV_WR_RDMA_READ ? b : a)->memory;
        b->post_receive({b->piece(0, 77), b->piece(77, size - 77)});
        a->post(a->request(opcode, pieces, 2));
        EXPECT_EQ(IBV_WC_SUCCESS, a->send_status());
        EXPECT_TRUE(a->memory == expected && b->memory == expected) << "opcode " << opcode;
    }
    EXPECT_EQ(size, count(MLX5_MODEL_SEND_BYTES));
    EXPECT_EQ(size, count(MLX5_MODEL_WRITE_BYTES));
    EXPECT_EQ(size, count(MLX5_MODEL_READ_BYTES));
    EXPECT_EQ(1u, count(MLX5_MODEL_SEND));
    EXPECT_EQ(1u, count(MLX5_MODEL_WRITE));
    EXPECT_EQ(1u, count(MLX5_MODEL_READ));
    EXPECT_EQ(0u, count(MLX5_MODEL_ERROR));
}

TEST_F(Transfer, ImmediatesArrive)
{
    connect();
    for (ibv_wr_opcode opcode : {IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM}) {
        ibv_sge piece = a->piece(0, 100);
        ibv_send_wr request = a->request(opcode, &piece);
        request.imm_data = 0xabc00 + opcode;
        b->post_receive({b->piece(0, 100)}, opcode);
        a->post(request);

        ibv_wc arrival = b->wait(b->recv_cq);
        EXPECT_EQ(opcode == IBV_WR_SEND_WITH_IMM ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
                  arrival.opcode);
        EXPECT_EQ(request.imm_data, arrival.imm_data);
        EXPECT_EQ(opcode, arrival.wr_id);
        EXPECT_EQ(100u, arrival.byte_len);
    }
}

TEST_F(Transfer, ShortMessagesArriveInsideTheCqe)
{
    for (uint32_t room : {32, 64}) {
        setenv("MLX5_CQE_SIZE", std::to_string(2 * room).c_str(), 1);
        connect();
        unsetenv("MLX5_CQE_SIZE");

        const uint64_t before = count(MLX5_MODEL_CQE_SCATTER);
        send_and_check(room);
        EXPECT_EQ(before + 1, count(MLX5_MODEL_CQE_SCATTER));
        send_and_check(room + 1);
        EXPECT_EQ(before + 1, count(MLX5_MODEL_CQE_SCATTER));
    }
}

TEST_F(Transfer, AResultInsideTheCqeIsNotInTheBuffer)
{
    Options options;
    options.signal_all = true;
    connect(options);
    b->fill(0);

    a->post(Wqe(MLX5_OPCODE_RDMA_READ).remote(a->peer).pointer(a->piece(0, 24)));
    mlx5_cqe64 cqe = a->wait_cqe();
    EXPECT_TRUE(cqe.op_own & MLX5_INLINE_SCATTER_32);
    EXPECT_EQ(0, memcmp(reinterpret_cast<uint8_t *>(&cqe), b->memory.data(), 24));
    EXPECT_EQ(0u, a->word(0));
}

TEST_F(Transfer, AnAtomicsResultInsideTheCqeIsBigEndian)
{
    Options options;
    options.signal_all = true;
    connect(options);

    for (uint32_t width : {8, 4}) {
        Wqe add = width == 8 ? Wqe(MLX5_OPCODE_ATOMIC_FA) : Wqe(MLX5_OPCODE_ATOMIC_MASKED_FA, 8);
        const uint8_t expected[] = {1, 2, 3, 4, 5, 6, 7, 8};
        b->word(0) = 0x0102030405060708;
        a->post(add.remote(a->peer).be64(0).be64(0).pointer(a->piece(0, width)));
        mlx5_cqe64 cqe = a->wait_cqe();
        EXPECT_TRUE(cqe.op_own & MLX5_INLINE_SCATTER_32);
        EXPECT_EQ(0, memcmp(reinterpret_cast<uint8_t *>(&cqe), expected + 8 - width, width));
    }
}

TEST_F(Transfer, InlineDataWrapsAroundTheRingAndTheCounter)
{
    constexpr unsigned blocks = 15, length = blocks * MLX5_SEND_WQE_BB - 36;
    connect();
    a->fill(0);

    for (unsigned i = 0; i * blocks < 0x10100; i++) {
        const uint16_t index = a->producer;
        a->post(Wqe(MLX5_OPCODE_RDMA_WRITE).remote(a->peer).inline_data(&a->memory[i], length));
        model->count(0, MLX5_MODEL_WRITE); // runs the adapter now, rather than after its nap
        mlx5_cqe64 cqe = a->wait_cqe();
        ASSERT_EQ(MLX5_CQE_REQ, mlx5dv_get_cqe_opcode(&cqe));
        ASSERT_EQ(index, be16toh(cqe.wqe_counter));
        ASSERT_EQ(MLX5_OPCODE_RDMA_WRITE << 24 | a->qp->qp_num, be32toh(cqe.sop_drop_qpn));
        ASSERT_EQ(0, memcmp(&a->memory[i], b->memory.data(), length));
    }
}

TEST_F(Transfer, OnlySignalledWqesComplete)
{
    connect();
    Wqe write = Wqe(MLX5_OPCODE_RDMA_WRITE).remote(a->peer).pointer(a->piece(0, 8));
    write.flags = 0;

    a->write_wqe(write);
    a->write_wqe(write);
    a->post(Wqe(MLX5_OPCODE_NOP));
    EXPECT_EQ(2, be16toh(a->wait_cqe().wqe_counter));
    EXPECT_EQ(2u, count(MLX5_MODEL_WRITE));
    EXPECT_EQ(1u, count(MLX5_MODEL_NOP));
    EXPECT_EQ(1u, count(MLX5_MODEL_SIGNALLED));
    EXPECT_EQ(1u, count(MLX5_MODEL_DOORBELL));
}

TEST_F(Transfer, OnlyAFenceMakesAWriteWaitForARead)
{
    for (bool fenced : {false, true}) {
        connect();
        b->word(0) = 42;
        Wqe write = Wqe(MLX5_OPCODE_RDMA_WRITE).remote(a->peer, 8).pointer(a->piece(0, 8));
        write.flags |= fenced ? MLX5_WQE_CTRL_FENCE : 0;

        a->write_wqe(Wqe(MLX5_OPCODE_RDMA_READ).remote(a->peer).pointer(a->piece(0, 8)));
        a->post(write);
        EXPECT_EQ(0, a->wait_syndrome());
        EXPECT_EQ(0, a->wait_syndrome());
        EXPECT_EQ(fenced ? 42u : 0u, b->word(8));
    }
}

TEST_F(Transfer, AtomicsReturnTheOldValue)
{
    connect();
    b->word(0) = 0xffffffff;

    EXPECT_EQ(0xffffffffu,
              run_atomic(Wqe(MLX5_OPCODE_ATOMIC_FA).remote(a->peer).be64(2).be64(0), 8));
    EXPECT_EQ(0x100000001u,
              run_atomic(Wqe(MLX5_OPCODE_ATOMIC_CS).remote(a->peer).be64(7).be64(1), 8));
    EXPECT_EQ(0x100000001u, b->word(0));
    run_atomic(Wqe(MLX5_OPCODE_ATOMIC_CS).remote(a->peer).be64(7).be64(0x100000001), 8);
    EXPECT_EQ(7u, b->word(0));
    EXPECT_EQ(1u, count(MLX5_MODEL_FETCH_ADD));
    EXPECT_EQ(2u, count(MLX5_MODEL_COMPARE_SWAP));
}

TEST_F(Transfer, MaskedAtomicsKeepToTheirBits)
{
    connect();
    const Wqe add4 = Wqe(MLX5_OPCODE_ATOMIC_MASKED_FA, 8).remote(a->peer);
    const Wqe add8 = Wqe(MLX5_OPCODE_ATOMIC_MASKED_FA, 9).remote(a->peer);
    const Wqe swap4 = Wqe(MLX5_OPCODE_ATOMIC_MASKED_CS, 8).remote(a->peer);
    const Wqe swap8 = Wqe(MLX5_OPCODE_ATOMIC_MASKED_CS, 9).remote(a->peer);

    b->word(0) = 0x11111111fffffffe;
    EXPECT_EQ(htobe32(0xfffffffe), run_atomic(Wqe(add4).be32(0x35).be32(0).be64(0), 4));
    EXPECT_EQ(0x1111111100000033u, b->word(0));

    EXPECT_EQ(0x1111111100000033u, run_atomic(Wqe(add8).be64(0x01f0).be64(0x80), 8));
    EXPECT_EQ(0x1111111100000123u, b->word(0));

    run_atomic(Wqe(swap4).be32(0xaaaaaaaa).be32(0x24).be32(0xff00).be32(0xff), 4);
    EXPECT_EQ(0x1111111100000123u, b->word(0));
    run_atomic(Wqe(swap4).be32(0xaaaaaaaa).be32(0x23).be32(0xff00).be32(0xff), 4);
    EXPECT_EQ(0x111111110000aa23u, b->word(0));

    run_atomic(Wqe(swap8).be64(UINT64_MAX).be64(0).be64(0xfull << 60).be64(0), 8);
    EXPECT_EQ(0xf11111110000aa23u, b->word(0));
    EXPECT_EQ(2u, count(MLX5_MODEL_MASKED_FETCH_ADD));
    EXPECT_EQ(3u, count(MLX5_MODEL_MASKED_COMPARE_SWAP));
}

TEST_F(Transfer, AnSrqFollowsItsLinks)
{
    Options options;
    options.srq = true;
    connect({}, options);

    for (unsigned i = 0; i < 8; i++) {
        b->post_receive({b->piece(100 * i, 100)}, i);
    }
    for (unsigned i = 0; i < 200; i++) {
        a->fill(i);
        a->post(IBV_WR_SEND, a->piece(0, 100));
        ASSERT_EQ(IBV_WC_SUCCESS, a->send_status());
        ASSERT_EQ(i % 8, b->wait(b->recv_cq).wr_id);
        ASSERT_EQ(0, memcmp(a->memory.data(), &b->memory[100 * (i % 8)], 100));
        b->post_receive({b->piece(100 * (i % 8), 100)}, i % 8);
    }
}

TEST_F(Transfer, ACqThatIgnoresOverrunNeedsNoConsumerIndex)
{
    Options options;
    options.cq_size = 3;
    options.cq_flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN;
    connect(options);

    for (unsigned i = 0; i < 3 * a->raw_cq.cqe_cnt; i++) {
        a->raw_cq.dbrec[0] = 0;
        a->post(Wqe(MLX5_OPCODE_NOP));
        ASSERT_EQ(i, be16toh(a->wait_cqe().wqe_counter));
    }
}

TEST_F(Transfer, BlueFlameIsToldFromDoorbellsAndComparedWithTheRing)
{
    for (bool thread_domain : {false, true}) {
        Options options;
        options.thread_domain = thread_domain;
        connect(options);
        a->fill(0);
        Wqe wqe = Wqe(MLX5_OPCODE_RDMA_WRITE).remote(a->peer).inline_data(a->memory.data(), 100);

        for (bool blueflame : {true, false, true}) {
            a->post(wqe, blueflame);
            EXPECT_EQ(0, a->wait_syndrome());
        }
        wqe.spoil = [](mlx5_wqe_ctrl_seg &control) { control.imm = 1; };
        a->post(wqe, true);
        EXPECT_EQ(0, a->wait_syndrome());
    }
    EXPECT_EQ(2u, count(MLX5_MODEL_DOORBELL));
    EXPECT_EQ(6u, count(MLX5_MODEL_BLUEFLAME));
    EXPECT_EQ(4u, count(MLX5_MODEL_BLUEFLAME_EXACT));
}

TEST_F(Transfer, BlueFlameCanBeLeftOut)
{
    setenv("MLX5_MODEL_BLUEFLAME", "0", 1);
    connect();
    unsetenv("MLX5_MODEL_BLUEFLAME");

    EXPECT_EQ(0u, a->raw_qp.bf.size);
    send_and_check(8);
    EXPECT_EQ(0u, count(MLX5_MODEL_BLUEFLAME));
}

TEST_F(Transfer, TwoDevicesReachEachOtherAndCountApart)
{
    if (access("/dev/infiniband/uverbs1", F_OK) != 0) {
        GTEST_SKIP() << "needs MLX5_MODEL_DEVICES=2";
    }

    const uint64_t sends = model->count(1, MLX5_MODEL_SEND);
    const uint64_t receives = model->count(1, MLX5_MODEL_RECEIVE);
    Options second;
    second.device = 1;
    connect({}, second);

    EXPECT_NE(a->address().lid, b->address().lid);
    send_and_check(1000);
    EXPECT_EQ(sends, model->count(1, MLX5_MODEL_SEND));
    EXPECT_EQ(receives + 1, model->count(1, MLX5_MODEL_RECEIVE));
}
