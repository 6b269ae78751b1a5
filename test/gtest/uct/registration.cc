/*
 * Registration with an RDMA device. The model accesses memory by virtual address, so a stale region
 * gives wrong data only on a device that pins pages, such as Soft-RoCE.
 */
#include "../common/memory.h"
#include "rc.h"

#include <ucm/api/ucm.h>

namespace
{
constexpr unsigned TRANSIENT = UCT_MD_MEM_FLAG_TRANSIENT, READABLE = UCT_MD_MEM_ACCESS_REMOTE_GET;
constexpr size_t SIZE = 64 * KiB;

struct Handle {
    Handle(const Domain &domain, void *address, size_t length, unsigned flags) : md(domain.md)
    {
        check(uct_md_mem_reg(md, address, length, flags, &memh));
        check(uct_md_mkey_pack(md, memh, &rkey));
    }
    Handle(const Domain &domain, const Mapping &memory, unsigned flags = TRANSIENT | READABLE)
        : Handle(domain, memory.data, memory.size, flags)
    {
    }
    Handle(const Handle &) = delete;
    ~Handle()
    {
        uct_md_mem_dereg(md, memh);
    }

    uct_md_h md;
    uct_mem_h memh = nullptr;
    uint32_t rkey = 0;
};

/* While a handle is held, no other registration can have its key. */
bool is_reused(
    const Domain &domain, const Mapping &memory, unsigned flags = TRANSIENT | READABLE,
    const std::function<void()> &meanwhile = [] {})
{
    const Handle first(domain, memory, flags);
    meanwhile();
    return uct_ib_memh_lkey(Handle(domain, memory, flags).memh) == uct_ib_memh_lkey(first.memh);
}

class Registration : public Unopened
{
protected:
    /* What the device reads from the memory. */
    static Bytes fetch(Node &a, uct_ep_h ep, const Node &b, const Mapping &memory)
    {
        const Handle handle(b, memory);
        const Region copy(a, blank(memory.size));
        check(finish([&](uct_completion_t *comp) {
            return uct_ep_get_zcopy(ep, copy.iov(0, memory.size).data(), 1, (uintptr_t)memory.data,
                                    handle.rkey, comp);
        }));
        return copy.content();
    }

    /* Whether the device sees the new pages of a buffer that was freed and mapped again. */
    static bool sees_new_pages(const Mapping &memory)
    {
        Node a(GetParam()), b(GetParam());
        uct_ep_h ep = a.connect(b.address);
        memory.write(pattern(SIZE, 1));
        EXPECT_BYTES(pattern(SIZE, 1), fetch(a, ep, b, memory));
        munmap(memory.data, SIZE);
        memory.replace();
        memory.write(pattern(SIZE, 2));
        return fetch(a, ep, b, memory) == pattern(SIZE, 2);
    }

    Mapping memory{SIZE};
};
} // namespace

TEST_P(Registration, OnlyTransientOnesAreReused)
{
    SKIP_WITHOUT_USERFAULTFD();
    const Domain domain(GetParam());
    EXPECT_TRUE(is_reused(domain, memory));
    EXPECT_FALSE(is_reused(domain, memory, READABLE));
    EXPECT_FALSE(is_reused(domain, memory, TRANSIENT, [&] { memory.replace(); }));
    EXPECT_FALSE(is_reused(domain, memory, TRANSIENT, [&] { ucm_vm_munmap(memory.data + 9, 1); }));
    EXPECT_LT(domain.md->transient_reg_cost.c, 1e-6);
    EXPECT_EQ(0, domain.md->transient_reg_cost.m);
}

TEST_P(Registration, WithoutACacheEachCostsInFull)
{
    const auto expect_uncached = [&] {
        const Domain domain(GetParam());
        EXPECT_FALSE(is_reused(domain, memory));
        EXPECT_EQ(domain.md->attr.reg_cost.c, domain.md->transient_reg_cost.c);
        EXPECT_EQ(domain.md->attr.reg_cost.m, domain.md->transient_reg_cost.m);
    };
    for (auto [name, value] : {std::pair("UCX_RCACHE_ENABLE", "n"),
                               {"UCX_RCACHE_MAX_SIZE", "0"},
                               {"UCX_RCACHE_MAX_REGIONS", "0"}}) {
        const ScopedEnv setting(name, value);
        expect_uncached();
    }
    EXPECT_IN_CHILD([&] {
        filter_system_call(SYS_userfaultfd, SECCOMP_RET_ERRNO | EPERM);
        expect_uncached();
        const ScopedEnv setting("UCX_RCACHE_ENABLE", "y");
        EXPECT_EQ(1U, count_containing(logged(expect_uncached), "mlx5_0: registrations are not"));
    });
}

TEST_P(Registration, ExternalEventsStandInForTheKernels)
{
    EXPECT_IN_CHILD([&] {
        filter_system_call(SYS_userfaultfd, SECCOMP_RET_ERRNO | EPERM);
        ucm_set_external_event(UCM_EVENT_VM_UNMAPPED);
        const Domain domain(GetParam());
        EXPECT_TRUE(is_reused(domain, memory));
        EXPECT_FALSE(is_reused(domain, memory, TRANSIENT, [&] { ucm_vm_munmap(memory.data, 1); }));
        ucm_unset_external_event(UCM_EVENT_VM_UNMAPPED);
        EXPECT_FALSE(is_reused(domain, memory));
    });
}

TEST_P(Registration, ABufferThatIsMappedAgainShowsItsNewPages)
{
    EXPECT_TRUE(sees_new_pages(memory));
}

/* Shows that the case above can fail: this one promises unmap events, and sends none. */
TEST_P(Registration, WithoutInvalidationItShowsItsOldPages)
{
    if (mlx5_model_find() != nullptr) {
        GTEST_SKIP() << "the model does not pin";
    }
    EXPECT_IN_CHILD([&] {
        filter_system_call(SYS_userfaultfd, SECCOMP_RET_ERRNO | EPERM);
        ucm_set_external_event(UCM_EVENT_VM_UNMAPPED);
        EXPECT_FALSE(sees_new_pages(memory));
    });
}

TEST_P(Registration, TheParentOfAForkShowsWhatItWritesAfterwards)
{
    Node a(GetParam()), b(GetParam());
    uct_ep_h ep = a.connect(b.address);
    fetch(a, ep, b, memory);
    const Child child([](const Channel &channel) { return !channel.receive().empty(); });
    memory.write(pattern(SIZE, 1));
    EXPECT_BYTES(pattern(SIZE, 1), fetch(a, ep, b, memory));
}

TEST_P(Registration, ReadOnlyMemoryCanBeRead)
{
    Node a(GetParam()), b(GetParam());
    uct_ep_h ep = a.connect(b.address);
    memory.write(pattern(SIZE, 1));
    is_reused(b, memory, TRANSIENT | UCT_MD_MEM_ACCESS_LOCAL_WRITE); /* caches a writable region */
    ASSERT_EQ(0, mprotect(memory.data, SIZE, PROT_READ));
    for (int round = 0; round < 2; round++) {
        EXPECT_BYTES(pattern(SIZE, 1), fetch(a, ep, b, memory));
    }
}

TEST_P(Registration, AtomicsReachTheWholeWordAtEachEdge)
{
    Node a(GetParam()), b(GetParam());
    uct_ep_h ep = a.connect(b.address);
    const Handle handle(b, memory.data + 12, 14, UCT_MD_MEM_ACCESS_REMOTE_ATOMIC);
    for (uint8_t *word : {memory.data + 8, memory.data + 24}) {
        uint64_t old = 1;
        check(finish([&](uct_completion_t *comp) {
            return uct_ep_atomic_cswap64(ep, 0, 7, (uintptr_t)word, handle.rkey, &old, comp);
        }));
        EXPECT_EQ(0U, old);
        EXPECT_EQ(7, *word);
    }

    const Handle plain(b, memory.data + 12, 14, READABLE);
    const auto *mr = (const ibv_mr *)((const ucs_region_t *)plain.memh)->handle;
    EXPECT_EQ(memory.data + 12, mr->addr);
    EXPECT_EQ(14U, mr->length);
}

TEST_P(Registration, TheCacheYieldsLockedMemory)
{
    SKIP_WITHOUT_USERFAULTFD();
    EXPECT_IN_CHILD([&] {
        limit_locked_memory(4 * SIZE);
        const Mapping most(3 * SIZE), half(2 * SIZE);
        {
            const Domain domain(GetParam());
            EXPECT_TRUE(is_reused(domain, half));
            EXPECT_EQ(2 * SIZE, ((uct_ib_md_t *)domain.md)->cache.max_size);
        }
        const ScopedEnv setting("UCX_RCACHE_MAX_SIZE", "inf");
        const Domain domain(GetParam());
        EXPECT_EQ(Lines(), logged([&] {
                      EXPECT_TRUE(is_reused(domain, most));
                      EXPECT_TRUE(is_reused(domain, half));
                      Handle(domain, most, READABLE);
                  }));
    });
}

TEST_P(Registration, ARangeThatWrapsIsRefused)
{
    const Domain domain(GetParam());
    uct_mem_h memh;
    for (size_t length : {SIZE_MAX, SIZE_MAX - 100, SIZE_MAX / 2}) {
        EXPECT_NE(UCS_OK, uct_md_mem_reg(domain.md, memory.data, length,
                                         TRANSIENT | UCT_MD_MEM_FLAG_HIDE_ERRORS, &memh))
            << length;
    }
}

RUN_ON(Registration, RC_VERBS);
