// Writes that are placed out of order, or that show after their acknowledgement.
#include "fixture.h"

constexpr unsigned NEVER_US = 600000000;
constexpr uint8_t STRONG_ORDER = 3 << 5;
constexpr uint64_t VALUE = 7;

class Ordering : public ModelTest
{
protected:
    void TearDown() override
    {
        if (model != nullptr) {
            model->reorder_writes(0);
            model->show_writes_late(MLX5_MODEL_ANY, 0);
        }
        ModelTest::TearDown();
    }

    // Writes VALUE to a word of the peer's.
    void write(size_t offset, uint8_t flags = MLX5_WQE_CTRL_CQ_UPDATE)
    {
        Wqe wqe = Wqe(MLX5_OPCODE_RDMA_WRITE).remote(a->peer, offset).inline_data(&VALUE, 8);
        wqe.flags = flags;
        a->write_wqe(wqe);
    }

    uint64_t seen(size_t offset) const
    {
        return __atomic_load_n(&b->word(offset), __ATOMIC_ACQUIRE);
    }
};

TEST_F(Ordering, OnlyStrongOrderKeepsAWriteBehindAnother)
{
    for (uint8_t fence : {uint8_t{0}, uint8_t{MLX5_WQE_CTRL_FENCE}, STRONG_ORDER}) {
        connect();
        model->reorder_writes(500000);
        write(0);
        write(8, MLX5_WQE_CTRL_CQ_UPDATE | fence);
        a->ring();
        wait_until("the second write", [&] { return seen(8) == VALUE; });
        EXPECT_EQ(fence == STRONG_ORDER ? VALUE : 0, seen(0));
        EXPECT_EQ(0, a->wait_syndrome());
        model->count(MLX5_MODEL_ANY, MLX5_MODEL_WRITE); // lets the adapter catch up
        EXPECT_EQ(VALUE, seen(0));
        EXPECT_EQ(0, a->wait_syndrome());
    }
}

TEST_F(Ordering, ReadOvertakesAWriteAndAnAtomicDoesNot)
{
    for (bool is_atomic : {false, true}) {
        connect();
        model->reorder_writes(100000);
        write(0, 0);
        Wqe fetch = Wqe(is_atomic ? MLX5_OPCODE_ATOMIC_FA : MLX5_OPCODE_RDMA_READ).remote(a->peer);
        if (is_atomic) {
            fetch.be64(0).be64(0);
        }
        a->word(0) = 1;
        a->post(fetch.pointer(a->piece(0, 8)));
        EXPECT_EQ(0, a->wait_syndrome());
        EXPECT_EQ(is_atomic ? VALUE : 0, a->word(0));
    }
}

TEST_F(Ordering, AcknowledgedWriteShowsOnlyWhenAReadOfSomethingFollows)
{
    connect();
    model->show_writes_late(0, NEVER_US);
    write(0);
    a->ring();
    EXPECT_EQ(0, a->wait_syndrome());
    a->post(Wqe(MLX5_OPCODE_RDMA_READ).remote(a->peer, 64));
    EXPECT_EQ(0, a->wait_syndrome());
    EXPECT_EQ(0u, seen(0));

    a->post(Wqe(MLX5_OPCODE_RDMA_READ).remote(a->peer, 64).pointer(a->piece(0, 1)));
    EXPECT_EQ(0, a->wait_syndrome());
    EXPECT_EQ(VALUE, seen(0));
}

TEST_F(Ordering, LateWriteShowsByItselfInTheEnd)
{
    connect();
    model->show_writes_late(0, 2000);
    write(0);
    a->ring();
    wait_until("the write", [&] { return seen(0) == VALUE; });
}
