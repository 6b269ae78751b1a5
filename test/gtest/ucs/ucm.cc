/* Memory events. */
#include "helpers.h"

#include <ucm/api/ucm.h>

#include <sys/mman.h>
#include <sys/shm.h>

class Ucm : public testing::Test
{
protected:
    using Range = std::tuple<char, void *, size_t>;
    using Ranges = std::vector<Range>;
    static constexpr int VM_EVENTS = UCM_EVENT_VM_MAPPED | UCM_EVENT_VM_UNMAPPED;

    void SetUp() override
    {
        ranges.reserve(16);
        ASSERT_EQ(ucm_set_event_handler(VM_EVENTS | UCM_EVENT_FLAG_NO_INSTALL, 0, record, &ranges),
                  UCS_OK);
    }
    void TearDown() override
    {
        ucm_unset_event_handler(VM_EVENTS, record, &ranges);
    }
    static void record(ucm_event_type_t type, ucm_event_t *event, void *arg)
    {
        static_cast<Ranges *>(arg)->emplace_back(type == UCM_EVENT_VM_MAPPED ? '+' : '-',
                                                 event->vm_mapped.address, event->vm_mapped.size);
        errno = ERANGE;
    }

    const size_t page = getpagesize();
    Ranges ranges;
};

TEST_F(Ucm, OnlyExternalEventsArePromised)
{
    EXPECT_EQ(ucm_test_events(UCM_EVENT_VM_UNMAPPED), UCS_ERR_UNSUPPORTED);
    EXPECT_EQ(ucm_set_event_handler(UCM_EVENT_VM_UNMAPPED, 0, record, nullptr),
              UCS_ERR_UNSUPPORTED);
    ucm_set_external_event(UCM_EVENT_VM_UNMAPPED);
    EXPECT_EQ(ucm_test_events(UCM_EVENT_VM_UNMAPPED), UCS_OK);
    EXPECT_EQ(ucm_test_external_events(UCM_EVENT_VM_UNMAPPED), UCS_OK);
    EXPECT_EQ(ucm_test_external_events(VM_EVENTS), UCS_ERR_UNSUPPORTED);
    ucm_unset_external_event(UCM_EVENT_VM_UNMAPPED);
    EXPECT_EQ(ucm_test_external_events(UCM_EVENT_VM_UNMAPPED), UCS_ERR_UNSUPPORTED);
}

TEST_F(Ucm, AHandlerKeepsTheEventsThatAreNotTakenAway)
{
    ucm_unset_event_handler(UCM_EVENT_VM_MAPPED, record, &ranges);
    errno = 0;
    ucm_vm_mmap(this, 1);
    ucm_vm_munmap(this, 2);
    EXPECT_EQ(errno, 0);
    EXPECT_EQ(ranges, (Ranges{{'-', this, 2}}));
}

TEST_F(Ucm, MappingCallsReportTheirPages)
{
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    void *first = ucm_mmap(nullptr, page, PROT_READ, flags, -1, 0);

    EXPECT_EQ(ucm_mmap(first, page, PROT_READ, flags | MAP_FIXED, -1, 0), first);
    void *moved = ucm_mremap(first, page, 2 * page, MREMAP_MAYMOVE);
    EXPECT_EQ(ucm_madvise(moved, page, MADV_WILLNEED), 0);
    EXPECT_EQ(ucm_madvise(moved, page, MADV_DONTNEED), 0);
    EXPECT_EQ(ucm_munmap(moved, 2 * page), 0);
    EXPECT_EQ(ucm_orig_munmap(ucm_orig_mmap(nullptr, page, PROT_READ, flags, -1, 0), page), 0);
    EXPECT_EQ(ucm_mmap(nullptr, page, PROT_READ, MAP_PRIVATE, -1, 0), MAP_FAILED);
    EXPECT_EQ(errno, EBADF);
    EXPECT_EQ(ranges, (Ranges{{'+', first, page},
                              {'-', first, page},
                              {'+', first, page},
                              {'-', first, page},
                              {'+', moved, 2 * page},
                              {'-', moved, page},
                              {'-', moved, 2 * page}}));
}

TEST_F(Ucm, ASplitSegmentIsReportedWhole)
{
    int id = shmget(IPC_PRIVATE, 3 * page, 0600);
    if (id < 0) {
        GTEST_SKIP() << "no System V shared memory";
    }

    void *address = ucm_shmat(id, nullptr, 0);
    shmctl(id, IPC_RMID, nullptr);
    ASSERT_EQ(mprotect(address, page, PROT_READ), 0);
    EXPECT_EQ(ucm_shmdt(address), 0);
    EXPECT_EQ(ranges, (Ranges{{'+', address, 3 * page}, {'-', address, 3 * page}}));
}

TEST_F(Ucm, TheBreakIsReportedBothWays)
{
    char *start = static_cast<char *>(ucm_sbrk(page));
    ucm_brk(start + 3 * page);
    ucm_sbrk(-page);
    ucm_brk(start);
    EXPECT_EQ(ranges, (Ranges{{'+', start, page},
                              {'+', start + page, 2 * page},
                              {'-', start + 2 * page, page},
                              {'-', start, 2 * page}}));
}

TEST_F(Ucm, AnEarlyHandlerStandsInForTheCallAndALateOneSeesIt)
{
    ucm_event_callback_t early = [](ucm_event_type_t, ucm_event_t *event, void *) {
        event->munmap.result = 7;
    };
    ucm_event_callback_t late = [](ucm_event_type_t, ucm_event_t *event, void *seen) {
        *static_cast<int *>(seen) = event->munmap.result;
    };
    int seen = 0;

    ASSERT_EQ(ucm_set_event_handler(UCM_EVENT_MUNMAP | UCM_EVENT_FLAG_NO_INSTALL, 1, late, &seen),
              UCS_OK);
    ASSERT_EQ(
        ucm_set_event_handler(UCM_EVENT_MUNMAP | UCM_EVENT_FLAG_NO_INSTALL, -1, early, nullptr),
        UCS_OK);
    EXPECT_EQ(ucm_munmap(nullptr, 0), 7);
    EXPECT_EQ(seen, 7);
    ucm_unset_event_handler(UCM_EVENT_MUNMAP, early, nullptr);
    EXPECT_EQ(ucm_munmap(nullptr, 0), -1);
    EXPECT_EQ(seen, -1);
    ucm_unset_event_handler(UCM_EVENT_MUNMAP, late, &seen);
}
