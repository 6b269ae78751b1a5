/* The fixture of the RC tests. They use the mlx5 model to count, delay or break operations. */
#pragma once

#include "../../model/mlx5_model.h"
#include "harness.h"

extern "C" {
#include <uct/ib/device/md.h>
}

#include <infiniband/mlx5dv.h>

const Settings TINY = {{"TX_QUEUE_LEN", "8"}, {"TX_CQ_LEN", "8"},     {"TX_MAX_BUFS", "2"},
                       {"RX_QUEUE_LEN", "4"}, {"MAX_RD_ATOMIC", "1"}, {"RX_MAX_POLL", "1"}};

class Rc : public Pair
{
protected:
    void SetUp() override
    {
        if (model == nullptr) {
            GTEST_SKIP() << "not on the model";
        }
        Pair::SetUp();
    }

    void TearDown() override
    {
        if (model != nullptr) {
            model->hold_sends(false);
            model->hold_answers(false);
            model->lose_datagrams(0);
            model->set_port(MLX5_MODEL_ANY, true);
            model->set_link(MLX5_MODEL_ANY, true);
            model->delay_sends(MLX5_MODEL_ANY, 0);
            model->set_atomics(MLX5_MODEL_ANY);
            model->fail_wqe(0, MLX5_MODEL_ANY, 0);
        }
        Pair::TearDown();
    }

    /* How much one of the model's counts grows during an action. */
    uint64_t growth(mlx5_model_count which, const std::function<void()> &action) const
    {
        uint64_t before = model->count(MLX5_MODEL_ANY, which);
        action();
        return model->count(MLX5_MODEL_ANY, which) - before;
    }

    void connect()
    {
        check(finish([&](uct_completion_t *comp) { return uct_ep_check(ep, 0, comp); }));
    }

    /* Sends one message at a time, so that the model sees each write to the doorbell register. */
    void send_singly(size_t count, size_t length)
    {
        for (size_t n = 0; n < count; n++) {
            send(ep, pattern(length, n));
            wait_until([&] { return !b->inbox.empty(); });
            EXPECT_BYTES(pattern(length, n), b->inbox[0].data);
            b->inbox.clear();
        }
    }

    /* Waits for the endpoint to fail, and returns the reason. */
    std::string expect_failure(ucs_status_t status)
    {
        wait_until([&] { return !a->failures.empty(); });
        EXPECT_EQ(status, a->failures[0].second);
        return uct_base_ep(ep)->reason;
    }

    /* Posts every kind of operation in turn, as fast as there is room, and checks the results. */
    void mix(size_t rounds);

    const mlx5_model *model = mlx5_model_find();
};

inline bool contains(const std::string &text, const std::string &part)
{
    return text.find(part) != std::string::npos;
}

inline ucs_status_t put(uct_ep_h ep, const Region &from, const Region &to, size_t length,
                        uct_completion_t *comp)
{
    return uct_ep_put_zcopy(ep, from.iov(0, length).data(), 1, to.address, to.rkey, comp);
}

inline void expect_posted(const std::function<ssize_t()> &operation, Where at = {})
{
    require(retry(operation, at) >= 0, "the operation is taken", at);
}

inline verbs_context *verbs_of(const Domain &domain)
{
    return verbs_get_ctx(((uct_ib_md_t *)domain.md)->context);
}
