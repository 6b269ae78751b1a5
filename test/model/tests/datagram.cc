// UD: what arrives, and what is lost in silence.
#include "fixture.h"

class Datagram : public ModelTest
{
protected:
    static constexpr uint32_t GRH_SIZE = sizeof(ibv_grh);

    void SetUp() override
    {
        ModelTest::SetUp();
        if (!IsSkipped()) {
            Options options;
            options.type = IBV_QPT_UD;
            connect(options, options);
            a->fill(0);
        }
    }

    ibv_wc_status send(uint32_t length, uint32_t qkey = QKEY, const ibv_gid *gid = nullptr)
    {
        ibv_ah_attr path = {};
        path.dlid = a->peer.lid;
        path.port_num = 1;
        if (gid != nullptr) {
            path.is_global = 1;
            path.grh.dgid = *gid;
        }

        ibv_sge piece = a->piece(0, length);
        ibv_send_wr request = a->request(IBV_WR_SEND, &piece);
        request.wr.ud = {ibv_create_ah(a->pd, &path), a->peer.qpn, qkey};
        a->post(request);
        const ibv_wc_status status = a->send_status();
        ibv_destroy_ah(request.wr.ud.ah);
        return status;
    }
};

TEST_F(Datagram, DataFollowsRoomForAGrh)
{
    b->post_receive({b->piece(0, GRH_SIZE + 8)});
    EXPECT_EQ(IBV_WC_SUCCESS, send(8));

    ibv_wc arrival = b->wait(b->recv_cq);
    EXPECT_EQ(GRH_SIZE + 8, arrival.byte_len);
    EXPECT_EQ(a->qp->qp_num, arrival.src_qp);
    EXPECT_EQ(a->address().lid, arrival.slid);
    EXPECT_FALSE(arrival.wc_flags & IBV_WC_GRH);
    EXPECT_EQ(a->word(0), b->word(GRH_SIZE));
}

TEST_F(Datagram, AGlobalRouteNeedsTheRightGid)
{
    ibv_gid gid, wrong = {};
    ASSERT_EQ(0, ibv_query_gid(b->context, 1, 0, &gid));
    b->post_receive({b->piece(0, 100)});

    send(1, QKEY, &wrong);
    send(2, QKEY, &gid);
    ibv_wc arrival = b->wait(b->recv_cq);
    EXPECT_EQ(GRH_SIZE + 2, arrival.byte_len);
    EXPECT_TRUE(arrival.wc_flags & IBV_WC_GRH);
    EXPECT_EQ(0, memcmp(gid.raw, &b->memory[offsetof(ibv_grh, sgid)], sizeof(gid.raw)));
}

TEST_F(Datagram, LossesAreSilent)
{
    EXPECT_EQ(IBV_WC_SUCCESS, send(1));
    wait_count(MLX5_MODEL_DATAGRAM_LOST, 1);
    b->post_receive({b->piece(0, 100)});
    EXPECT_EQ(IBV_WC_SUCCESS, send(2, QKEY + 1));
    model->lose_datagrams(1);
    EXPECT_EQ(IBV_WC_SUCCESS, send(3));
    EXPECT_EQ(IBV_WC_SUCCESS, send(4));

    EXPECT_EQ(GRH_SIZE + 4, b->wait(b->recv_cq).byte_len);
    EXPECT_EQ(3u, count(MLX5_MODEL_DATAGRAM_LOST));
    EXPECT_EQ(4u, count(MLX5_MODEL_DATAGRAM));
}

TEST_F(Datagram, TheBufferMustHaveRoomForAGrh)
{
    b->post_receive({b->piece(0, GRH_SIZE + 7)});
    send(8);
    EXPECT_EQ(IBV_WC_LOC_LEN_ERR, b->wait(b->recv_cq).status);
}

TEST_F(Datagram, NoLongerThanTheMtu)
{
    EXPECT_EQ(IBV_WC_SUCCESS, send(4096));
    EXPECT_EQ(IBV_WC_LOC_LEN_ERR, send(4097));
}

TEST_F(Datagram, NoRdma)
{
    a->post(Wqe(MLX5_OPCODE_RDMA_WRITE).remote(a->peer).pointer(a->piece(0, 8)));
    EXPECT_EQ(MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, a->wait_syndrome());
}
