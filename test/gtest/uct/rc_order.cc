/* Fences and remote flushes over RC, on a fabric that reorders requests and delays writes. */
#include "rc.h"

constexpr unsigned DETOUR_US = 10000, NEVER_US = 600000000;

class RcOrder : public Rc
{
protected:
    void TearDown() override
    {
        if (model != nullptr) {
            model->reorder_writes(0);
            model->show_writes_late(MLX5_MODEL_ANY, 0);
        }
        Rc::TearDown();
    }

    void put_word(const Region &to, size_t offset, uint64_t value)
    {
        expect_posted(
            [&] { return uct_ep_put_short(ep, &value, 8, to.address + offset, to.rkey); });
    }

    static uint64_t word(const Region &region, size_t offset)
    {
        return __atomic_load_n(reinterpret_cast<uint64_t *>(region.data + offset),
                               __ATOMIC_ACQUIRE);
    }

    ucs_status_t flush_remotely()
    {
        return finish(
            [&](uct_completion_t *comp) { return uct_ep_flush(ep, UCT_FLUSH_FLAG_REMOTE, comp); });
    }
};
RUN_ON(RcOrder, RC_MLX5, RC_VERBS);

TEST_P(RcOrder, EitherFenceKeepsPutsAndGetsBehindPuts)
{
    const Region target(*b, Bytes(16)), copy(*a, Bytes(8));
    connect();
    model->reorder_writes(DETOUR_US);
    for (uint64_t round = 1; round <= 4; round++) {
        const auto fence = [&] {
            check(round % 2 ? uct_ep_fence(ep, 0) : uct_iface_fence(a->iface, 0));
        };
        put_word(target, 0, round);
        fence();
        put_word(target, 8, round);
        wait_until([&] { return word(target, 8) == round; });
        EXPECT_EQ(round, word(target, 0));
        flush(ep);

        put_word(target, 0, 100 + round);
        fence();
        check(finish([&](uct_completion_t *comp) {
            return uct_ep_get_zcopy(ep, copy.iov(0, 8).data(), 1, target.address, target.rkey,
                                    comp);
        }));
        EXPECT_EQ(100 + round, word(copy, 0));
    }
}

TEST_P(RcOrder, FenceLetsAPutSendWhatAGetHasFetched)
{
    const Region source(*b, pattern(64, 1)), target(*b, blank(64)), middle(*a, blank(64));
    connect();
    expect_posted([&] {
        return uct_ep_get_zcopy(ep, middle.iov(0, 64).data(), 1, source.address, source.rkey,
                                nullptr);
    });
    check(uct_ep_fence(ep, 0));
    expect_posted([&] { return put(ep, middle, target, 64, nullptr); });
    flush(ep);
    EXPECT_BYTES(source.content(), target.content());
}

TEST_P(RcOrder, RemoteFlushShowsThePutsWithOneRead)
{
    const Region target(*b, Bytes(8));
    connect();
    model->reorder_writes(DETOUR_US);
    model->show_writes_late(MLX5_MODEL_ANY, NEVER_US);

    put_word(target, 0, 1);
    flush(ep);
    EXPECT_EQ(0U, word(target, 0));
    EXPECT_EQ(1U, growth(MLX5_MODEL_READ, [&] { check(flush_remotely()); }));
    EXPECT_EQ(1U, word(target, 0));
    EXPECT_EQ(UCS_OK, uct_ep_flush(ep, UCT_FLUSH_FLAG_REMOTE, nullptr));

    put_word(target, 0, 2);
    EXPECT_EQ(1U, growth(MLX5_MODEL_READ, [&] {
                  wait_until([&] {
                      return uct_iface_flush(a->iface, UCT_FLUSH_FLAG_REMOTE, nullptr) == UCS_OK;
                  });
              }));
    EXPECT_EQ(2U, word(target, 0));
}

/* Later puts compete with the read-back for queue slots, and the read-back may overtake them. */
TEST_P(RcOrder, RemoteFlushesAmongPutsEachCoverTheirOwnInATinyQueue)
{
    constexpr size_t COUNT = 40;
    open(TINY);
    const Region target(*b, Bytes(8 * COUNT));
    Completion flushes[COUNT];
    model->reorder_writes(500);
    model->show_writes_late(MLX5_MODEL_ANY, NEVER_US);
    for (size_t i = 0; i < COUNT; i++) {
        put_word(target, 8 * i, 1);
        flushes[i].then = [&, i] { EXPECT_EQ(1U, word(target, 8 * i)) << i; };
        ASSERT_EQ(UCS_INPROGRESS, uct_ep_flush(ep, UCT_FLUSH_FLAG_REMOTE, &flushes[i]));
    }
    for (const Completion &each : flushes) {
        wait_until([&] { return each.calls == 1; });
        EXPECT_EQ(UCS_OK, each.status);
    }
}

TEST_P(RcOrder, RemoteFlushFailsWithItsPutButNotWithItsRead)
{
    for (int opcode : {MLX5_OPCODE_RDMA_WRITE, MLX5_OPCODE_RDMA_READ}) {
        open();
        const Region target(*b, Bytes(8));
        connect();
        model->fail_wqe(1, opcode, MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR);
        put_word(target, 0, 1);
        EXPECT_EQ(opcode == MLX5_OPCODE_RDMA_READ ? UCS_OK : UCS_ERR_CONNECTION_RESET,
                  flush_remotely());
        expect_failure(UCS_ERR_CONNECTION_RESET);
    }
}
