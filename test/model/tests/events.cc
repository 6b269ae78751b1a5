// Completion events, asynchronous events, and what is left when everything has been closed.
#include "fixture.h"

#include <filesystem>
#include <utility>

class Events : public ModelTest
{
protected:
    void send(unsigned flags = 0)
    {
        ibv_sge piece = a->piece(0, 8);
        ibv_send_wr request = a->request(IBV_WR_SEND, &piece);

        request.send_flags |= flags;
        b->post_receive({b->piece(0, 8)});
        a->post(request);
        EXPECT_EQ(IBV_WC_SUCCESS, a->send_status());
    }

    // Reading a count lets the adapter catch up, so an event that is due has been raised.
    bool take_completion_event()
    {
        ibv_cq *cq = nullptr;
        void *user_data;

        count(MLX5_MODEL_CQ_EVENT);
        if (!is_readable(b->channel->fd, 0)) {
            return false;
        }
        EXPECT_EQ(0, ibv_get_cq_event(b->channel, &cq, &user_data));
        ibv_ack_cq_events(cq, 1);
        return cq == b->recv_cq;
    }

    void connect_with_srq()
    {
        Options options;

        options.srq = true;
        connect({}, options);
    }
};

TEST_F(Events, ArmingGivesOneEvent)
{
    connect();
    ibv_req_notify_cq(b->recv_cq, 0);
    EXPECT_FALSE(take_completion_event());
    send();
    EXPECT_TRUE(take_completion_event());
    send();
    EXPECT_FALSE(take_completion_event());
}

TEST_F(Events, ArmingBehindAnUnreadCqeFiresAtOnce)
{
    connect();
    send();
    ibv_req_notify_cq(b->recv_cq, 0);
    EXPECT_TRUE(take_completion_event());

    b->wait(b->recv_cq);
    ibv_req_notify_cq(b->recv_cq, 0);
    EXPECT_FALSE(take_completion_event());
}

TEST_F(Events, SolicitedOnly)
{
    connect();
    send();
    ibv_req_notify_cq(b->recv_cq, 1);
    send();
    EXPECT_FALSE(take_completion_event());
    send(IBV_SEND_SOLICITED);
    EXPECT_TRUE(take_completion_event());
    ibv_req_notify_cq(b->recv_cq, 1);
    EXPECT_TRUE(take_completion_event());
}

TEST_F(Events, DestroyingAnObjectWithdrawsOnlyItsUnreadEvents)
{
    connect_with_srq();
    ibv_cq *cq = ibv_create_cq(b->context, 1, nullptr, b->channel, 0);
    ibv_qp_init_attr attr = {nullptr, cq, cq, b->srq, {1, 0, 1, 0, 0}, IBV_QPT_RC, 0};
    ibv_qp *first = std::exchange(b->qp, ibv_create_qp(b->pd, &attr));
    b->connect(a->address());
    ibv_req_notify_cq(cq, 0);
    b->post(IBV_WR_RDMA_WRITE, b->piece(-1, 8));
    wait_count(MLX5_MODEL_CQ_EVENT, 1);

    ibv_qp *second = std::exchange(b->qp, first);
    b->to_state(IBV_QPS_ERR);
    EXPECT_EQ(0, ibv_destroy_qp(second));
    EXPECT_EQ(0, ibv_destroy_cq(cq));
    EXPECT_FALSE(is_readable(b->channel->fd, 0));
    EXPECT_EQ(IBV_EVENT_QP_LAST_WQE_REACHED, b->wait_event());
    EXPECT_FALSE(is_readable(b->context->async_fd, 0));
}

TEST_F(Events, AQpOnAnSrqFlushesNoReceives)
{
    connect_with_srq();
    b->post_receive({b->piece(0, 8)});
    b->to_state(IBV_QPS_ERR);
    EXPECT_EQ(IBV_EVENT_QP_LAST_WQE_REACHED, b->wait_event());
    EXPECT_EQ(0u, count(MLX5_MODEL_FLUSHED));
}

TEST_F(Events, SrqLimit)
{
    ibv_srq_attr attr = {0, 0, 2};
    connect_with_srq();
    b->post_receive({b->piece(0, 8)});
    b->post_receive({b->piece(0, 8)});
    ASSERT_EQ(0, ibv_modify_srq(b->srq, &attr, IBV_SRQ_LIMIT));

    send();
    EXPECT_FALSE(is_readable(b->context->async_fd, 0));
    a->post(IBV_WR_SEND, a->piece(0, 8));
    EXPECT_EQ(IBV_EVENT_SRQ_LIMIT_REACHED, b->wait_event());
}

TEST_F(Events, ClosingTheLastContextLeavesNoThreadOrDescriptor)
{
    auto resources = [] {
        using std::filesystem::directory_iterator;
        return std::distance(directory_iterator("/proc/self/fd"), {}) +
               std::distance(directory_iterator("/proc/self/task"), {});
    };
    const auto before = resources();

    connect();
    send();
    EXPECT_GT(resources(), before);
    a.reset();
    b.reset();
    wait_until("the release", [&] { return resources() <= before; });
}
