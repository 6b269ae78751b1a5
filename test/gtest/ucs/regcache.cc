/* The registration cache, with the kernel's real events and a device that only counts. */
#include "../common/memory.h"
#include "helpers.h"

extern "C" {
#include <ucs/memory/regcache.h>
}

#include <atomic>
#include <csignal>
#include <random>
#include <sys/wait.h>
#include <thread>

namespace
{
constexpr unsigned READ = 1, WRITE = 2;
const size_t PAGE = getpagesize();

ucs_range_t range_of(const void *address, size_t length)
{
    return {(uintptr_t)address, (uintptr_t)address + length};
}

/* A key is the number of its registration. */
struct Cache : ucs_regcache_t {
    explicit Cache(size_t max_size = SIZE_MAX, unsigned max_regions = UINT_MAX,
                   ucs_ternary_auto_value_t enable = UCS_TRY)
        : ucs_regcache_t()
    {
        pin = [](ucs_regcache_t *cache, ucs_region_t *region) {
            auto *self = static_cast<Cache *>(cache);
            int error = self->on_pin ? self->on_pin(*region) : 0;
            if (error == 0) {
                region->key = ++self->made;
                self->live++;
            }
            return error;
        };
        unpin = [](ucs_regcache_t *cache, ucs_region_t *) { static_cast<Cache *>(cache)->live--; };
        const ucs_regcache_settings_t settings{enable, max_size, max_regions};
        ucs_regcache_init(this, &settings);
    }
    ~Cache()
    {
        ucs_regcache_cleanup(this);
        EXPECT_EQ(0U, live);
    }
    /* 0 if the registration fails. */
    uint32_t use(const void *address, size_t length, unsigned access = READ)
    {
        ucs_range_t range = range_of(address, length);
        ucs_region_t *region = ucs_regcache_get(this, range, access);
        if (region == nullptr) {
            return 0;
        }
        EXPECT_TRUE(region->range.start <= range.start && range.end <= region->range.end);
        EXPECT_EQ(access, region->access & access);
        uint32_t key = region->key;
        ucs_regcache_put(region);
        return key;
    }
    uint32_t use(const Mapping &memory, unsigned access = READ)
    {
        return use(memory.data, memory.size, access);
    }
    bool keeps(const void *address, size_t length)
    {
        uint32_t key = use(address, length);
        return use(address, length) == key;
    }
    bool keeps(const Mapping &memory)
    {
        return keeps(memory.data, memory.size);
    }

    std::atomic<unsigned> made{0}, live{0};
    std::function<int(const ucs_region_t &)> on_pin;
};

/* 0 if there is none. */
pid_t find_monitor()
{
    for (const auto &task : std::filesystem::directory_iterator("/proc/self/task")) {
        std::string name;
        if (std::ifstream(task.path() / "comm") >> name && name == "laneway-unmap") {
            return std::stoi(task.path().filename());
        }
    }
    return 0;
}

class Regcache : public testing::Test
{
protected:
    void SetUp() override
    {
        SKIP_WITHOUT_USERFAULTFD();
        alarm(10 * deadline_s()); /* a lost event would hang munmap */
    }
    void TearDown() override
    {
        alarm(0);
    }
    uint8_t *page(size_t index) const
    {
        return memory.data + index * PAGE;
    }

    Mapping memory{16 * PAGE};
};
} // namespace

TEST_F(Regcache, ItRunsOnlyFromTheFirstLookupUntilTheLastCleanup)
{
    size_t descriptors = count_entries("/proc/self/fd");
    {
        Cache cache;
        ucs_regcache_put(ucs_regcache_get_exact(&cache, range_of(page(0), PAGE), READ));
        EXPECT_EQ(0U, cache.live);
        EXPECT_EQ(descriptors, count_entries("/proc/self/fd"));
        EXPECT_TRUE(eventually([] { return find_monitor() == 0; }));
        EXPECT_TRUE(cache.keeps(memory));
        EXPECT_NE(0, find_monitor());
    }
    EXPECT_TRUE(eventually([] { return find_monitor() == 0; }));
    EXPECT_EQ(descriptors, count_entries("/proc/self/fd"));
    EXPECT_TRUE(Userfault().take(memory));
}

TEST_F(Regcache, AHitMakesNoSystemCall)
{
    in_fresh_process([&] {
        Cache cache;
        uint32_t key = cache.use(memory);
        for (unsigned number : {SYS_ioctl, SYS_openat, SYS_read, SYS_sched_yield}) {
            filter_system_call(number, SECCOMP_RET_KILL_PROCESS);
        }
        bool hits = cache.use(page(1) + 3, 100) == key;
        /* Other threads do not matter if the program announces what they unmap. */
        ucs_unmap_set_external(true);
        std::thread([&] { hits &= ucs_unmap_is_settled(1); }).join();
        _exit(hits ? 0 : 1);
    });
}

TEST_F(Regcache, EveryWayOfLosingAPageIsNoticed)
{
    const Mapping elsewhere(PAGE);
    const auto move = [&](int flags) {
        flags |= MREMAP_MAYMOVE | MREMAP_FIXED;
        require(syscall(SYS_mremap, page(3), PAGE, PAGE, flags, elsewhere.data) != -1, "mremap");
    };
    const auto refill = [&](size_t index, size_t count) {
        require(mmap(page(index), count * PAGE, PROT_READ,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == page(index),
                "the hole can be filled");
    };
    const std::pair<const char *, std::function<void()>> ways[] = {
        {"munmap", [&] { munmap(page(3), PAGE), refill(3, 1); }},
        {"MAP_FIXED", [&] { memory.replace(); }},
        {"MADV_DONTNEED", [&] { madvise(page(15), PAGE, MADV_DONTNEED); }},
        {"MADV_FREE", [&] { madvise(page(0), PAGE, MADV_FREE); }},
        {"shrinking", [&] { mremap(page(0), 16 * PAGE, 8 * PAGE, 0), refill(8, 8); }},
        {"moving away", [&] { move(0), refill(3, 1); }},
        {"MREMAP_DONTUNMAP", [&] { move(MREMAP_DONTUNMAP); }},
        {"moving here",
         [&] { mremap(elsewhere.data, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, page(5)); }},
        {"a notification", [&] { ucs_unmap_notify(range_of(page(7), PAGE)); }}};
    const Mapping bystander(PAGE);
    Cache cache;
    const uint32_t untouched = cache.use(bystander);

    for (const auto &[name, lose] : ways) {
        SCOPED_TRACE(name);
        memory.replace();
        ASSERT_TRUE(cache.keeps(memory));
        uint32_t old = cache.use(memory);
        lose();
        EXPECT_NE(old, cache.use(memory));
        EXPECT_TRUE(cache.keeps(memory));
        EXPECT_EQ(2U, cache.live);
    }
    EXPECT_EQ(untouched, cache.use(bystander));
    elsewhere.replace();
}

TEST_F(Regcache, AShrinkingHeapIsNoticed)
{
    Cache cache;
    ASSERT_TRUE(cache.keeps(memory)); /* so that malloc has what it needs */
    auto *top = static_cast<uint8_t *>(sbrk(4 * PAGE)) + 2 * PAGE;
    uint32_t old = cache.use(top, PAGE), again = cache.use(top, PAGE);
    require(sbrk(-4 * PAGE) == top + 2 * PAGE, "nobody else has moved the break");
    sbrk(4 * PAGE);
    EXPECT_EQ(old, again);
    EXPECT_NE(old, cache.use(top, PAGE));
}

TEST_F(Regcache, AMappingThatIsPartlyCachedCanStillBeMoved)
{
    const Mapping larger(2 * memory.size);
    Cache cache;
    ASSERT_TRUE(cache.keeps(page(2), PAGE));
    EXPECT_EQ(larger.data, mremap(memory.data, memory.size, larger.size,
                                  MREMAP_MAYMOVE | MREMAP_FIXED, larger.data));
    memory.replace();
}

TEST_F(Regcache, OnlyPrivateAnonymousMemoryIsKept)
{
    Cache cache;
    int file = memfd_create("test", 0);
    ASSERT_EQ(0, ftruncate(file, PAGE));
    EXPECT_FALSE(cache.keeps(Mapping(PAGE, MAP_SHARED | MAP_ANONYMOUS)));
    EXPECT_FALSE(cache.keeps(Mapping(PAGE, MAP_SHARED, file)));
    EXPECT_FALSE(cache.keeps(Mapping(PAGE, MAP_PRIVATE, file)));
    ASSERT_EQ(page(8), mmap(page(8), PAGE, PROT_READ, MAP_SHARED | MAP_FIXED, file, 0));
    EXPECT_FALSE(cache.keeps(memory));
    EXPECT_EQ(0U, cache.live);
    EXPECT_EQ(8U, cache.made);
    close(file);

    uint8_t on_stack[100] = {};
    EXPECT_TRUE(cache.keeps(on_stack, sizeof(on_stack)));
    EXPECT_TRUE(cache.keeps(page(9), PAGE));
}

TEST_F(Regcache, MemoryWithTheProgramsOwnUserfaultfdIsLeftToIt)
{
    const Userfault own;
    ASSERT_TRUE(own.take(memory));
    EXPECT_FALSE(Cache().keeps(memory));
    EXPECT_FALSE(Userfault().take(memory));
}

TEST_F(Regcache, TwoCachesShareTheEvents)
{
    Cache first;
    uint32_t old = first.use(memory);
    {
        Cache second;
        uint32_t other = second.use(memory);
        EXPECT_EQ(other, second.use(memory));
        memory.replace();
        EXPECT_NE(other, second.use(memory));
    }
    EXPECT_NE(old, first.use(memory));
    old = first.use(memory);
    memory.replace();
    EXPECT_NE(old, first.use(memory));
}

TEST_F(Regcache, ARegionInUseOutlivesItsInvalidation)
{
    Cache cache;
    ucs_region_t *held = ucs_regcache_get(&cache, range_of(page(0), PAGE), READ);
    memory.replace();
    EXPECT_NE(held->key, cache.use(page(0), PAGE));
    EXPECT_EQ(2U, cache.live);
    ucs_regcache_put(held);
    EXPECT_EQ(1U, cache.live);
}

TEST_F(Regcache, AnEventDuringRegistrationIsNotMissed)
{
    Cache cache;
    cache.use(page(0), PAGE);
    cache.on_pin = [&](const ucs_region_t &) {
        madvise(page(0), PAGE, MADV_DONTNEED);
        return 0;
    };
    uint32_t merged = cache.use(page(0) + 1, 4 * PAGE);
    cache.on_pin = nullptr;
    EXPECT_NE(merged, cache.use(page(0), PAGE));
}

TEST_F(Regcache, AFloodOfEventsLosesNone)
{
    Cache cache;
    uint32_t old = cache.use(page(0), PAGE);
    madvise(page(0), PAGE, MADV_DONTNEED);
    for (int i = 0; i < 3000; i++) {
        ucs_unmap_notify(range_of(page(9), PAGE));
    }
    EXPECT_NE(old, cache.use(page(0), PAGE));
    EXPECT_TRUE(cache.keeps(page(0), PAGE));
}

/* The monitor gets a processor last, so the lookup mostly comes before the event is read. */
TEST_F(Regcache, AnAddressReusedBeforeItsEventIsNotAHit)
{
    Cache cache;
    cache.use(memory);
    const sched_param idle{};
    sched_setscheduler(find_monitor(), SCHED_IDLE, &idle);

    double end = now_s() + 1;
    for (int round = 0; round < 300 && now_s() < end; round++) {
        uint32_t old = cache.use(memory);
        memory.data[0] = 1;
        std::thread other([&] {
            syscall(SYS_mmap, memory.data, memory.size, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        });
        while (*(volatile uint8_t *)memory.data != 0) {
            sched_yield();
        }
        uint32_t key = cache.use(memory);
        other.join();
        ASSERT_NE(old, key);
    }
}

/* free() unmaps with malloc's lock held, and so may the device's driver under the cache's. */
TEST_F(Regcache, ThreadsThatAllocateUnmapAndForkNeverGetAStaleRegion)
{
    Cache cache(SIZE_MAX, 3);
    cache.unpin = [](ucs_regcache_t *self, ucs_region_t *) {
        static_cast<Cache *>(self)->live--;
        static const Mapping *scratch = new Mapping(PAGE);
        ucs_unmap_watch(range_of(scratch->data, PAGE));
        madvise(scratch->data, PAGE, MADV_DONTNEED);
        ucs_unmap_notify(range_of(scratch->data, PAGE));
    };
    std::vector<std::thread> threads(4);
    for (size_t seed = 0; seed < threads.size(); seed++) {
        threads[seed] = std::thread([&, seed] {
            std::mt19937 random(seed);
            for (int round = 0; round < 150; round++) {
                const Bytes on_heap(1 + random() % (300 * KiB));
                cache.use(on_heap.data(), on_heap.size());
                cache.use(page(random() % 12), 1 + random() % (4 * PAGE), 1 + random() % 3);
                const unsigned before = cache.made;
                EXPECT_GT(cache.use(Mapping(4 * PAGE)), before);
            }
        });
    }
    for (int round = 0; round < 5; round++) {
        EXPECT_TRUE(Child([](const Channel &) { return true; }).succeeded());
    }
    for (std::thread &thread : threads) {
        thread.join();
    }
    EXPECT_LE(cache.live, 3U);
}

TEST_F(Regcache, AChildNeitherUsesNorUndoesItsParentsRegions)
{
    Cache cache;
    const uint32_t old = cache.use(memory);
    EXPECT_IN_CHILD([&] {
        uint32_t own = cache.use(memory);
        EXPECT_NE(old, own);
        EXPECT_EQ(own, cache.use(memory));
        memory.replace();
        EXPECT_NE(own, cache.use(memory));
        ucs_regcache_cleanup(&cache);
        EXPECT_EQ(1U, cache.live);
    });
    uint32_t renewed = cache.use(memory);
    EXPECT_NE(old, renewed);
    EXPECT_EQ(renewed, cache.use(memory));
    memory.replace();
    EXPECT_NE(renewed, cache.use(memory));
}

TEST_F(Regcache, AChildThatKeepsTheDescriptorDoesNotBlockUnmapping)
{
    pid_t child;
    {
        Cache cache;
        cache.use(memory);
        child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0); /* no fork handler runs */
        if (child == 0) {
            _exit(sleep(deadline_s()));
        }
        ASSERT_GT(child, 0);
    }
    EXPECT_TRUE(Userfault().take(memory)); /* so nothing watches it */
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
}

TEST_F(Regcache, RangesAndRightsGrow)
{
    Cache cache;
    cache.use(page(0), 12 * PAGE, READ);
    uint32_t both = cache.use(page(1), 8, WRITE);
    EXPECT_EQ(both, cache.use(page(0), 12 * PAGE, READ | WRITE));
    uint32_t longer = cache.use(page(11), 5 * PAGE, READ);
    EXPECT_EQ(longer, cache.use(memory, READ | WRITE));
    EXPECT_EQ(3U, cache.made);
    EXPECT_EQ(1U, cache.live);
}

TEST_F(Regcache, WalkingAnArrayDoesNotPinAllThatLiesBehind)
{
    Cache cache;
    size_t longest = 0;
    cache.on_pin = [&](const ucs_region_t &region) {
        longest = std::max(longest, region.range.end - region.range.start);
        return 0;
    };
    for (size_t step : {100, 50}) {
        memory.replace();
        for (size_t offset = 0; offset < 10000; offset += step) {
            cache.use(memory.data + offset, 100);
        }
        EXPECT_LE(longest, step == 100 ? 100 : 1000);
    }
}

TEST_F(Regcache, RightsThatCanNoLongerBeHadAreNotAskedFor)
{
    Cache cache;
    cache.use(page(0), PAGE, WRITE);
    cache.on_pin = [](const ucs_region_t &region) { return region.access & WRITE ? EFAULT : 0; };
    EXPECT_NE(0U, cache.use(page(0), PAGE, READ));
    EXPECT_TRUE(cache.keeps(page(0), PAGE));
    EXPECT_EQ(0U, cache.use(page(0), PAGE, WRITE));
    EXPECT_EQ(EFAULT, errno);
}

TEST_F(Regcache, TheLeastRecentlyUsedIdleRegionGoesFirst)
{
    for (bool by_size : {false, true}) {
        Cache cache(by_size ? 3 * PAGE : SIZE_MAX, by_size ? UINT_MAX : 3);
        ucs_region_t *held = ucs_regcache_get(&cache, range_of(page(0), PAGE), READ);
        uint32_t recent = cache.use(page(1), PAGE), oldest = cache.use(page(2), PAGE);
        cache.use(page(1), PAGE);
        cache.use(page(3), PAGE);
        EXPECT_EQ(3U, cache.live);
        EXPECT_EQ(held->key, cache.use(page(0), PAGE));
        EXPECT_EQ(recent, cache.use(page(1), PAGE));
        EXPECT_NE(oldest, cache.use(page(2), PAGE));
        ucs_regcache_put(held);
    }
}

TEST_F(Regcache, WhatExceedsTheBoundsIsReleasedAfterUse)
{
    Cache cache(2 * PAGE);
    uint32_t small = cache.use(page(0), PAGE);
    EXPECT_FALSE(cache.keeps(memory));
    EXPECT_EQ(small, cache.use(page(0), PAGE));

    std::vector<ucs_region_t *> held(5);
    for (size_t i = 0; i < held.size(); i++) {
        held[i] = ucs_regcache_get(&cache, range_of(page(i), PAGE), READ);
    }
    EXPECT_EQ(5U, cache.live);
    std::for_each(held.begin(), held.end(), ucs_regcache_put);
    EXPECT_EQ(2U, cache.live);
}

TEST_F(Regcache, IdleRegionsOfAnyCacheMakeRoom)
{
    Cache cache, other;
    cache.on_pin = [&](const ucs_region_t &) { return cache.live + other.live < 2 ? 0 : ENOMEM; };
    other.use(page(0), PAGE);
    other.use(page(1), PAGE);
    ucs_region_t *kept = ucs_regcache_get(&cache, range_of(page(2), PAGE), READ);
    EXPECT_EQ(1U, other.live);
    ucs_region_t *exact = ucs_regcache_get_exact(&cache, range_of(page(3), PAGE), READ);
    ASSERT_TRUE(kept != nullptr && exact != nullptr);
    EXPECT_EQ(0U, cache.use(page(4), PAGE));
    EXPECT_EQ(ENOMEM, errno);
    ucs_regcache_put(kept);
    ucs_regcache_put(exact);
}

TEST_F(Regcache, ItIsOffWhenToldSo)
{
    EXPECT_FALSE(Cache(SIZE_MAX, UINT_MAX, UCS_NO).keeps(memory));
    EXPECT_FALSE(Cache(0).is_enabled);
    EXPECT_FALSE(Cache(SIZE_MAX, 0).is_enabled);
}

TEST(RegcacheWithoutUserfaultfd, ItWorksOnlyWhileTheProgramAnnouncesUnmapping)
{
    EXPECT_IN_CHILD([] {
        const Mapping memory(PAGE);
        filter_system_call(SYS_userfaultfd, SECCOMP_RET_ERRNO | EPERM);
        EXPECT_FALSE(Cache().is_enabled);
        EXPECT_FALSE(Cache().keeps(memory));

        ucs_unmap_set_external(true);
        Cache cache;
        EXPECT_TRUE(cache.keeps(memory));
        EXPECT_FALSE(cache.keeps(Mapping(PAGE, MAP_SHARED | MAP_ANONYMOUS)));
        ucs_unmap_set_external(false);
        EXPECT_FALSE(cache.keeps(memory));
        EXPECT_EQ(0U, cache.live);
    });
}
