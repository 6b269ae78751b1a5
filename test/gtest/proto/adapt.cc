/* The correction of the estimates, on a made-up machine with its own clock. */
#include "lanes.h"

#include <ucp/model/adapt.h>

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
        now_ns = 1;
        ucp_adapt_init(&adapt, &model, [] {
            clock_reads++;
            return now_ns;
        });
    }

    /* Bursts of messages that all start at once and end together. Returns the mean time of one. */
    double run(int bursts, int depth = 1, size_t size = SIZE)
    {
        double busy_us = 0;
        uses.clear();
        for (int burst = 0; burst < bursts; burst++) {
            uint64_t began_ns = now_ns += 1000000 * (random() % 50); /* it is posted late */
            ucp_proto_t proto = UCP_PROTO_NONE;
            for (int i = 0; i < depth; i++) {
                uses[proto = ucp_adapt_begin(&adapt, size)]++;
                now_ns += us[proto] * std::uniform_real_distribution<>(970, 1030)(random);
                if (proto == BOTH) {
                    ucp_adapt_note_share(&adapt, sender_helps);
                }
            }
            busy_us += (now_ns - began_ns) / 1e3;
            now_ns += proto != GET ? away_ns : 0; /* a get is over within its call */
            for (int i = 0; i < depth; i++) {
                ucp_adapt_end(&adapt, size);
            }
        }
        return busy_us / bursts / depth;
    }

    ucp_adapt_t adapt;
    std::map<ucp_proto_t, double> us = {{RING, 200}, {GET, 150}, {BOTH, 80}};
    std::map<ucp_proto_t, int> uses;
    bool sender_helps = true;
    static inline uint64_t now_ns, clock_reads;
    uint64_t away_ns = 0;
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

TEST_F(Adapt, ProtocolThatIsSlowOnlyWhileColdTakesOver)
{
    const size_t size = 64 << 10, ring_size = 256 << 10;
    size_t warm = 0, by_ring = 0;

    us = {{GET, 10}, {BOTH, 7}};
    for (int i = 0; i < 2000; i++) {
        us[RING] = warm < ring_size ? 14 : 5;
        run(1, 1, size);
        by_ring += uses[RING];
        warm = uses[RING] > 0 ? warm + size : 0;
    }
    EXPECT_NEAR(5e-6, ucp_adapt_time(&adapt, size), 0.5e-6);
    EXPECT_GT(by_ring, 1800);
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
    ucp_proto_t in_flight = ucp_adapt_begin(&adapt, SIZE);
    for (int i = 0; i < 20000; i++) {
        ucp_proto_t next = ucp_adapt_begin(&adapt, SIZE);
        now_ns += us[in_flight] * 1000;
        if (in_flight == BOTH) {
            ucp_adapt_note_share(&adapt, true);
        }
        ucp_adapt_end(&adapt, SIZE);
        in_flight = next;
    }
    EXPECT_NEAR(40e-6, ucp_adapt_time(&adapt, SIZE), 2e-6);
}

TEST_F(Adapt, ClearlyBetterProtocolTakesOverWithinAFewMessages)
{
    us[RING] = 40;
    run(8);
    EXPECT_NEAR(40e-6, ucp_adapt_time(&adapt, SIZE), 2e-6);
}

TEST_F(Adapt, TrialsComeSoonerOnceTheCostHasChanged)
{
    auto messages_until_trial = [&] {
        int count = 0;
        for (run(3); uses[RING] == 0; count++) {
            run(1);
        }
        return count;
    };

    us[RING] = us[GET] = 2000;
    run(100);
    messages_until_trial();
    run(20);
    int while_steady = messages_until_trial();
    run(20);
    us[BOTH] = 50;
    EXPECT_LT(messages_until_trial(), while_steady / 3);
}

TEST_F(Adapt, StallInATrialDoesNotPutOffTheNext)
{
    run(7);
    us[RING] = 1e6;
    run(1);
    ASSERT_EQ(1, uses[RING]);
    us[RING] = 90;
    run(20);
    us[RING] = 40;
    run(2000);
    EXPECT_GT(uses[RING], 500);
}

TEST_F(Adapt, StallsThatRecurAreEarnedBack)
{
    const size_t size = 32 << 10;
    double total_us = 0;

    us = {{GET, 10}, {BOTH, 5}};
    for (int i = 0; i < 2000000; i++) {
        us[RING] = i % 2 == 0 ? 5 : 10000;
        total_us += run(1, 1, size);
    }
    EXPECT_LT(total_us / 2000000, 5 * 1.05);
}

TEST_F(Adapt, TrialEndsOnceSizesMix)
{
    run(7);
    for (ucp_proto_t first : {RING, BOTH}) {
        EXPECT_EQ(first, ucp_adapt_begin(&adapt, SIZE));
        ucp_adapt_begin(&adapt, 4 * SIZE);
        ucp_adapt_end(&adapt, SIZE);
        ucp_adapt_end(&adapt, 4 * SIZE);
    }
}

TEST_F(Adapt, TrialEndsBehindAnotherSizeToo)
{
    run(7);
    ucp_adapt_begin(&adapt, 4 * SIZE);
    ucp_adapt_begin(&adapt, SIZE);
    ucp_adapt_end(&adapt, 4 * SIZE);
    ucp_adapt_end(&adapt, SIZE);
    EXPECT_EQ(BOTH, ucp_adapt_begin(&adapt, SIZE));
}

TEST_F(Adapt, FirstMessagesAfterAChangeDoNotCount)
{
    int streak = 0;

    for (int i = 0; i < 100; i++) {
        us = {{RING, 70}, {GET, 150}, {BOTH, streak < 3 ? 120 : 50}};
        run(1);
        streak = uses[BOTH] > 0 ? streak + 1 : 0;
    }
    EXPECT_NEAR(50e-6, ucp_adapt_time(&adapt, SIZE), 2e-6);
}

TEST_F(Adapt, CopyIsJudgedOnceItHasMetEachBufferOfAStreamAFewTimes)
{
    const size_t size = 100000;
    int streak = 0, shared = 0;

    for (int burst = 0; burst < 2000; burst++) {
        us = {{RING, 18}, {GET, 36}, {BOTH, streak < 3 ? 28 : 14}};
        run(1, 40, size);
        streak = uses[BOTH] > 0 ? streak + 1 : 0;
        shared += uses[BOTH] > 0;
    }
    EXPECT_GT(shared, 1900);
    EXPECT_NEAR(14e-6, ucp_adapt_time(&adapt, size), 1e-6);
}

TEST_F(Adapt, StreamOfSmallMessagesFindsTheRingWithinAFewBursts)
{
    us = {{RING, 2}, {GET, 5}, {BOTH, 4}};
    run(8, 64, UCP_ADAPT_MIN_SIZE);
    EXPECT_NEAR(2e-6, ucp_adapt_time(&adapt, UCP_ADAPT_MIN_SIZE), 0.1e-6);
}

TEST_F(Adapt, CopyBetweenBuffersIsChargedForItsLastMessage)
{
    us = {{RING, 1.06}, {GET, 1}, {BOTH, 1}}; /* and a hop takes 0.16 */
    run(20000, 1, UCP_ADAPT_MIN_SIZE);
    EXPECT_GT(uses[RING], 15000);
}

TEST_F(Adapt, MostMessagesOfMediumSizeReadNoClock)
{
    us = {{RING, 20}, {GET, 15}, {BOTH, 8}};
    run(1000, 1, 64 << 10);
    clock_reads = 0;
    run(10000, 1, 64 << 10);
    EXPECT_LT(clock_reads, 10000 / 2);

    us[BOTH] = 7;
    run(100, 1, 64 << 10);
    EXPECT_NEAR(7e-6, ucp_adapt_time(&adapt, 64 << 10), 0.3e-6);
}

TEST_F(Adapt, ProtocolThatLostWhileItWasColdSoonTakesOverAgain)
{
    us = {{RING, 140}, {GET, 300}, {BOTH, 180}};
    run(7);
    us = {{RING, 2000}, {GET, 300}, {BOTH, 90}};
    run(2);
    us[RING] = 140;
    run(10);
    ASSERT_NEAR(140e-6, ucp_adapt_time(&adapt, SIZE), 5e-6);
    run(80);
    EXPECT_NEAR(90e-6, ucp_adapt_time(&adapt, SIZE), 4e-6);
}

TEST_F(Adapt, SlowFirstMessageOfEachBurstCountsAsOneMessage)
{
    const size_t size = 64 << 10;
    int shared = 0;

    for (int burst = 0; burst < 2000; burst++) {
        us = {{RING, 17}, {GET, 20}, {BOTH, 28}};
        run(1, 1, size);
        us[BOTH] = 13;
        run(1, 63, size);
        shared += uses[BOTH] > 0;
    }
    EXPECT_GT(shared, 1800);
}

/* A spell looks like a move, so it brings a trial on, and may be over before that is. */
TEST_F(Adapt, NoisySpellsCostLittle)
{
    double taken_us = 0, least_us = 0;

    for (int i = 0, spell = 0; i < 100000; i++) {
        spell = spell > 0 ? spell - 1 : random() % 40 == 0 ? 10 : 0;
        double noise = spell > 0 ? 2 : 1;
        us = {{RING, 100 * noise}, {GET, 100 * noise}, {BOTH, 80 * noise}};
        taken_us += run(1);
        least_us += us[BOTH];
    }
    EXPECT_LT(taken_us, 1.07 * least_us);
}

TEST_F(Adapt, PageFaultsOfANewRingDoNotPutOffItsNextTrial)
{
    const size_t size = 40000;
    size_t touched = 0;
    int count = 0;

    us = {{GET, 10}, {BOTH, 7}};
    for (; count < 1000; count++) {
        us[RING] = touched < (2 << 20) ? 60 : 8;
        run(1, 1, size);
        touched += uses[RING] * size;
    }
    us[RING] = 4;
    run(5000, 1, size);
    EXPECT_NEAR(4e-6, ucp_adapt_time(&adapt, size), 0.2e-6);
}
