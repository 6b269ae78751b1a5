/* The private parts that transports are built from: ring, pool, id table, hash table and watch. */
#include "harness.h"

extern "C" {
#include "ring_shim.h"

#include <ucs/async/watch.h>
#include <ucs/datastruct/idtable.h>
#include <ucs/datastruct/pool.h>
}

#include <cstring>
#include <random>
#include <set>
#include <sys/eventfd.h>
#include <unistd.h>

namespace
{
constexpr uint32_t RING_SIZE = 32 * KiB, LINE = 64;

struct TestRing {
    explicit TestRing(uint32_t position, uint32_t size = RING_SIZE)
        : ring(test_ring_new(size, position), free)
    {
    }
    bool put(const Bytes &data)
    {
        return test_ring_put(ring.get(), data.size() % 255, data.data(), data.size());
    }
    std::optional<Bytes> take()
    {
        Bytes data(test_ring_max_payload);
        uint32_t length;
        uint8_t id;
        if (!test_ring_take(ring.get(), &id, data.data(), &length)) {
            return {};
        }
        EXPECT_EQ(length % 255, id);
        return slice(data, 0, length);
    }
    uint32_t position() const
    {
        return test_ring_position(ring.get());
    }

    std::unique_ptr<test_ring_t, void (*)(void *)> ring;
};

/* The second makes the position overflow after a lap. */
const uint32_t STARTS[] = {0, 0U - RING_SIZE - LINE};

class Watch : public testing::Test
{
protected:
    void SetUp() override
    {
        check(ucs_watch_init(&watch));
        check(ucs_watch_set(&watch, EPOLL_CTL_ADD, fd, EPOLLIN, this));
    }
    void TearDown() override
    {
        ucs_watch_cleanup(&watch);
        close(fd);
    }
    unsigned collect()
    {
        return ucs_watch_collect(&watch, &event, 1);
    }
    void wait_for_flag()
    {
        wait_until([&] { return ucs_watch_is_raised(&watch); });
    }

    ucs_watch_t watch{};
    epoll_event event{};
    int fd = eventfd(0, EFD_NONBLOCK);
};
} // namespace

TEST(Ring, RecordsOfEverySizeSurviveWrappingAndOverflow)
{
    auto record = [](size_t n) { return pattern(n * 1237 % (test_ring_max_payload + 1), n); };
    for (uint32_t start : STARTS) {
        TestRing ring(start);
        for (size_t put = 0, taken = 0; taken <= test_ring_max_payload;) {
            while (ring.put(record(put))) {
                put++;
            }
            for (size_t keep = put % 2; taken + keep < put; taken++) {
                ASSERT_EQ("", difference(record(taken), ring.take().value())) << taken;
            }
            ASSERT_TRUE(taken < put || !ring.take());
        }
    }
}

TEST(Ring, TheOverflowIsUntouchedUntilItIsWanted)
{
    auto record = [](size_t n) { return pattern(n * 1237 % (test_ring_max_payload + 1), n); };
    std::mt19937 random(1);

    for (uint32_t start : {0U, 0U - 40 * RING_SIZE}) {
        TestRing ring(start, 4 * RING_SIZE);
        size_t put = 0, taken = 0;

        for (bool may_overflow : {false, true}) {
            for (int step = 0; step < 2000; step++) {
                test_ring_shape(ring.ring.get(), RING_SIZE, may_overflow, random() % 2 * 16);
                for (int n = random() % 20; n > 0 && ring.put(record(put)); n--) {
                    put++;
                }
                for (int n = random() % 20; n > 0 && taken < put; n--, taken++) {
                    ASSERT_EQ("", difference(record(taken), ring.take().value())) << taken;
                }
                /* An empty ring takes anything, though the consumer has yet to see a jump. */
                ASSERT_TRUE(taken < put || ring.put(record(put++)));
            }
            EXPECT_EQ(!may_overflow, test_ring_is_untouched(ring.ring.get(), RING_SIZE));
        }
    }
}

TEST(Ring, NearlyAllOfItCanBeFilledWhereverTheConsumerStops)
{
    constexpr uint32_t SIZE = 8 * RING_SIZE, RECORD = 1024;
    std::mt19937 random(1);
    TestRing ring(0U - 40 * SIZE, SIZE);
    size_t put = 0, taken = 0;

    test_ring_shape(ring.ring.get(), RING_SIZE, true, 0);
    for (int round = 0; round < 300; round++) {
        for (int step = random() % 20; step >= 0; step--) {
            for (size_t keep = random() % (step % 2 ? 40 : 250); taken + keep < put; taken++) {
                ASSERT_EQ("", difference(pattern(RECORD - 8, taken), ring.take().value()));
            }
            for (int n = random() % 40; n > 0 && ring.put(pattern(RECORD - 8, put)); n--) {
                put++;
            }
        }
        while (ring.put(pattern(RECORD - 8, put))) {
            put++;
        }
        ASSERT_GE((put - taken) * RECORD, SIZE - RING_SIZE - 4 * RECORD) << round;
    }
}

TEST(Ring, HoldsExactlyItsSize)
{
    for (uint32_t start : {0U, 0U - LINE}) {
        TestRing ring(start);
        for (uint32_t i = 0; i < RING_SIZE / LINE; i++) {
            ASSERT_TRUE(ring.put(pattern(LINE - 8, i)));
        }
        EXPECT_FALSE(ring.put({}));
        EXPECT_BYTES(pattern(LINE - 8, 0), ring.take().value());
        EXPECT_FALSE(ring.put(blank(LINE - 7)));
        EXPECT_TRUE(ring.put({}));
    }
}

TEST(Ring, AnOldPayloadIsNeverTakenForAHeader)
{
    for (uint32_t start : STARTS) {
        TestRing ring(start);

        /* Each word is the header that a record in its place would have on the next lap. */
        while (ring.position() - start < RING_SIZE) {
            std::vector<uint64_t> words(4096 / 8 - 1);
            for (uint32_t i = 0; i < words.size(); i++) {
                words[i] = uint32_t(ring.position() + RING_SIZE + 8 * (i + 1) + 1);
            }
            ASSERT_TRUE(ring.put(bytes_at(words.data(), 8 * words.size())) && ring.take());
        }
        for (uint32_t i = 0; i < 2 * RING_SIZE / LINE; i++) {
            ASSERT_FALSE(ring.take()) << i;
            ASSERT_TRUE(ring.put({}) && ring.take());
        }
    }
}

TEST(Pool, GivesDistinctAlignedObjectsAndVisitsEachOnce)
{
    std::set<void *> created, given;
    ucs_pool_t pool;
    ucs_pool_init(
        &pool, 100,
        [](void *object, void *set) {
            memset(object, JUNK, 100);
            EXPECT_TRUE(static_cast<std::set<void *> *>(set)->insert(object).second);
        },
        &created);

    for (int i = 0; i < 10000; i++) {
        auto *object = static_cast<uint8_t *>(ucs_pool_get(&pool));
        ASSERT_EQ(0U, (uintptr_t)object % UCS_CACHE_LINE);
        ASSERT_TRUE(given.insert(object).second && created.count(object) == 1);
        ASSERT_EQ("", difference(blank(92), bytes_at(object + 8, 92)));
        memset(object, 0, 100);
    }

    size_t before = created.size();
    for (void *object : given) {
        ucs_pool_put(&pool, object);
    }
    for (size_t i = 0; i < given.size(); i++) {
        ASSERT_EQ(1U, given.count(ucs_pool_get(&pool)));
    }
    EXPECT_EQ(before, created.size());

    ucs_pool_cleanup(&pool, [](void *object, void *set) {
        EXPECT_EQ(1U, static_cast<std::set<void *> *>(set)->erase(object));
    });
    EXPECT_TRUE(created.empty());
}

TEST(IdTable, StaleAndMadeUpIdsFindNothing)
{
    ucs_idtable_t table{};
    int objects[100];
    std::set<uint64_t> stale{0, UINT64_MAX, UCS_BIT(32) | 100};
    EXPECT_EQ(nullptr, ucs_idtable_find(&table, UCS_BIT(32)));

    for (int round = 0; round < 3; round++) {
        std::map<uint64_t, int *> live;
        for (int &object : objects) {
            live[ucs_idtable_add(&table, &object)] = &object;
        }
        ASSERT_EQ(100U, live.size());
        for (uint64_t id : stale) {
            EXPECT_EQ(nullptr, ucs_idtable_find(&table, id));
        }
        for (auto [id, object] : live) {
            EXPECT_EQ(object, ucs_idtable_find(&table, id));
            ucs_idtable_remove(&table, id);
            stale.insert(id);
        }
    }
    EXPECT_LT(table.capacity, 200U);
    ucs_idtable_cleanup(&table);
}

TEST(IdTable, NoIdIsZeroWhenTheGenerationWraps)
{
    ucs_idtable_t table{};
    ucs_idtable_remove(&table, ucs_idtable_add(&table, &table));
    table.slots[0].generation = UINT32_MAX;
    ucs_idtable_remove(&table, ucs_idtable_add(&table, &table));
    EXPECT_EQ(UCS_BIT(32), ucs_idtable_add(&table, &table));
    ucs_idtable_cleanup(&table);
}

TEST(Hash, EqualKeysComeOldestFirstAcrossGrowth)
{
    std::vector<ucs_hash_node_t> nodes(3000);
    ucs_hash_t hash;
    ucs_hash_init(&hash);

    for (size_t i = 0; i < nodes.size(); i++) {
        ucs_hash_add(&hash, &nodes[i], i % 10, i % 1000 / 10);
    }
    EXPECT_GT(hash.mask, 100U);
    EXPECT_EQ(nullptr, ucs_hash_find(&hash, 10, 0));
    for (size_t i = 0; i < nodes.size(); i++) {
        ASSERT_EQ(&nodes[i], ucs_hash_find(&hash, i % 10, i % 1000 / 10));
        ucs_hash_remove(&hash, &nodes[i]);
    }
    EXPECT_EQ(nullptr, ucs_hash_find(&hash, 0, 0));

    ucs_hash_add(&hash, &nodes[0], 1, 2);
    ucs_hash_cleanup(&hash);
    EXPECT_EQ(nullptr, ucs_hash_find(&hash, 1, 2));
}

TEST_F(Watch, EachTimersEventStaysUntilItIsSetAgain)
{
    ucs_watch_timer_t timers[3];
    for (auto &timer : timers) {
        check(ucs_watch_timer_init(&timer, &watch, &timer));
    }
    ucs_watch_timer_set(&timers[2], 1000 * UCS_NSEC_PER_SEC);
    ucs_watch_timer_set(&timers[0], 1);
    ucs_watch_timer_set(&timers[1], 2);

    for (int i : {0, 1}) {
        wait_until([&] { return collect() == 1; });
        EXPECT_EQ(1U, collect());
        EXPECT_EQ(&timers[i], event.data.ptr);
        ucs_watch_timer_set(&timers[i], 0);
    }
    EXPECT_FALSE(is_readable(watch.fd, 0.01));
    for (auto &timer : timers) {
        ucs_watch_timer_cleanup(&timer);
    }
}

TEST_F(Watch, TheFlagStaysUpUntilTheEventIsDealtWith)
{
    for (int round = 0; round < 3; round++) {
        eventfd_t value;
        eventfd_write(fd, 1);
        wait_for_flag();
        ASSERT_EQ(1U, collect());
        EXPECT_TRUE(event.data.ptr == this);
        EXPECT_TRUE(ucs_watch_is_raised(&watch));
        EXPECT_TRUE(is_readable(watch.fd, 0));
        eventfd_read(fd, &value);
        EXPECT_EQ(0U, collect());
        EXPECT_FALSE(ucs_watch_is_raised(&watch));
    }
}

TEST_F(Watch, WhatCameWhileItWasOffRaisesTheFlagLater)
{
    check(ucs_watch_enable(&watch, false));
    eventfd_write(fd, 1);
    usleep(20000);
    EXPECT_FALSE(ucs_watch_is_raised(&watch));
    check(ucs_watch_enable(&watch, true));
    wait_for_flag();
}

TEST_F(Watch, AClosedDescriptorIsGoneThoughACopyLives)
{
    int copy = dup(fd);
    ucs_watch_close(&watch, std::exchange(fd, copy));
    eventfd_write(fd, 1);
    EXPECT_EQ(0U, collect());
}
