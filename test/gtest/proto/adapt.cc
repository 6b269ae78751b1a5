/* The correction of the estimates, on a made-up machine with its own clock. */
#include "lanes.h"

#include <ucp/proto/adapt.h>

#include <gtest/gtest.h>

#include <map>
#include <random>

constexpr size_t SIZE = 1 << 20;
constexpr ucp_proto_t RING = UCP_PROTO_RNDV_MESSAGE, GET = UCP_PROTO_RNDV_GET,
                      BOTH = UCP_PROTO_RNDV_BOTH;

class Adapt : public testing::Test
{
protected:
    Adapt()
    {
        ucp_model_t model = shared_memory();
        ucp_adapt_init(&adapt, &model);
    }

    /* Bursts of messages that all start at once and end together. Returns the mean time of one. */
    double run(int bursts, int depth = 1, size_t size = SIZE)
    {
        double busy_us = 0;
        uses.clear();
        for (int burst = 0; burst < bursts; burst++) {
            uint64_t began_ns = now_ns += 1000000 * (random() % 50); /* it is posted late */
            ucp_proto_t way = UCP_PROTO_NONE;
            for (int i = 0; i < depth; i++) {
                uses[way = ucp_adapt_begin(&adapt, size, now_ns)]++;
                now_ns += us[way] * std::uniform_real_distribution<>(970, 1030)(random);
                if (way == BOTH) {
                    ucp_adapt_note_share(&adapt, sender_helps, now_ns);
                }
            }
            busy_us += (now_ns - began_ns) / 1e3;
            now_ns += way != GET ? away_ns : 0; /* a get is over within its call */
            for (int i = 0; i < depth; i++) {
                ucp_adapt_end(&adapt, size, now_ns);
            }
        }
        return busy_us / bursts / depth;
    }

    ucp_adapt_t adapt;
    std::map<ucp_proto_t, double> us = {{RING, 200}, {GET, 150}, {BOTH, 80}};
    std::map<ucp_proto_t, int> uses;
    bool sender_helps = true;
    uint64_t now_ns = 1, away_ns = 0;
    std::mt19937 random{1};
};

TEST_F(Adapt, TrialsCostAFewPercentHoweverBadTheOthersAre)
{
    for (double slow : {90, 200, 2000}) {
        us[RING] = us[GET] = slow;
        EXPECT_LT(run(50000), 80 * 1.03) << slow;
        EXPECT_GT(uses[RING], 0);
        EXPECT_GT(uses[GET], 0);
    }
}

TEST_F(Adapt, FollowsTheCoresAsTheyMove)
{
    for (int phase = 0; phase < 6; phase++) {
        us[RING] = phase % 2 == 0 ? 200 : 60;
        run(1000);
        EXPECT_LT(run(5000), std::min(us[RING], us[BOTH]) * 1.04) << phase;
    }
}

TEST_F(Adapt, WayThatIsSlowOnlyWhileColdTakesOver)
{
    const size_t size = 64 << 10, ring_size = 256 << 10;
    size_t warm = 0;

    us = {{GET, 10}, {BOTH, 7}};
    for (int i = 0; i < 2000; i++) {
        us[RING] = warm < ring_size ? 14 : 5;
        run(1, 1, size);
        warm = uses[RING] > 0 ? warm + size : 0;
    }
    EXPECT_NEAR(5e-6, ucp_adapt_time(&adapt, size), 0.5e-6);
}

TEST_F(Adapt, MessagesOfAStreamAreNotChargedForEachOther)
{
    for (int depth : {1, 4, 64, 1}) {
        EXPECT_LT(run(3000, depth), 80 * 1.05) << depth;
        EXPECT_NEAR(80e-6, ucp_adapt_time(&adapt, SIZE), 4e-6) << depth;
    }
}

TEST_F(Adapt, ReceiverThatComputesMeanwhileKeepsTheFastestCopy)
{
    away_ns = 5000000;
    EXPECT_LT(run(5000), 80 * 1.05);
}

TEST_F(Adapt, OneStallChangesNothing)
{
    run(10);
    us[BOTH] = 10000;
    run(1);
    us[BOTH] = 80;
    for (int i = 0; i < 6; i++) {
        run(1);
        EXPECT_NEAR(80e-6, ucp_adapt_time(&adapt, SIZE), 4e-6);
    }
}

TEST_F(Adapt, SenderThatIsNeverThereIsNeverWaitedFor)
{
    sender_helps = false;
    us[RING] = 1;
    run(5000);
    EXPECT_EQ(0, uses[RING]);
}

TEST_F(Adapt, EachSizeHasItsOwnBest)
{
    us[RING] = 40;
    run(500);
    us[RING] = 200;
    EXPECT_EQ(0, ucp_adapt_time(&adapt, 16 * SIZE));
    run(500, 1, 16 * SIZE);
    EXPECT_GT(uses[BOTH], 480);
    EXPECT_NEAR(40e-6, ucp_adapt_time(&adapt, SIZE), 2e-6);
}

TEST_F(Adapt, StreamThatNeverPausesIsMeasuredToo)
{
    us[RING] = 40;
    ucp_proto_t under_way = ucp_adapt_begin(&adapt, SIZE, now_ns);
    for (int i = 0; i < 20000; i++) {
        ucp_proto_t next = ucp_adapt_begin(&adapt, SIZE, now_ns);
        now_ns += us[under_way] * 1000;
        if (under_way == BOTH) {
            ucp_adapt_note_share(&adapt, true, now_ns);
        }
        ucp_adapt_end(&adapt, SIZE, now_ns);
        under_way = next;
    }
    EXPECT_NEAR(40e-6, ucp_adapt_time(&adapt, SIZE), 2e-6);
}
