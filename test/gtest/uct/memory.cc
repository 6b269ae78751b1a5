/* What an interface says of itself, and its puts, gets and atomics. */
#include "harness.h"

#include <uct/api/v2/uct_v2.h>

#include <cstring>

namespace
{
class Interfaces : public Pair
{
protected:
    /* Where an operation is not advertised, it must say so. Returns whether it is. */
    bool offers(uint64_t flag, const std::function<ssize_t()> &operation)
    {
        if (!a->has(flag)) {
            EXPECT_EQ(UCS_ERR_UNSUPPORTED, operation());
        }
        return a->has(flag);
    }

    using Copy = std::function<ssize_t(Region &local, Region &remote, size_t size)>;

    /* The copy starts at OFFSET on both sides, and nothing around it may change. */
    void expect_copies(bool is_put, uint64_t flag, size_t least, size_t most, const Copy &copy)
    {
        Region local(*a, blank(2 * MiB)), remote(*b, blank(2 * MiB));
        Region &from = is_put ? local : remote, &to = is_put ? remote : local;
        if (!offers(flag, [&] { return copy(local, remote, 8); })) {
            return;
        }

        for (size_t size : boundary_sizes(least, most)) {
            Bytes data = pattern(size + 2 * OFFSET, size), expected = blank(data.size());
            std::copy(data.begin(), data.end(), from.data);
            std::copy(expected.begin(), expected.end(), to.data);
            std::copy_n(data.begin() + OFFSET, size, expected.begin() + OFFSET);
            ASSERT_EQ(UCS_OK, retry([&] { return copy(local, remote, size); })) << size;
            flush(ep);
            EXPECT_BYTES(expected, bytes_at(to.data, expected.size()));
        }
    }

    template <typename Word, typename Post, typename Fetch, typename Swap>
    void expect_atomics(uint64_t posts, uint64_t fetches, Post post, Fetch fetch, Swap cswap);

    static constexpr size_t OFFSET = 13;
};

template <typename Word> Word applied(uct_atomic_op_t op, Word old, Word value)
{
    const Word results[] = {Word(old + value), old & value, old | value, old ^ value, value};
    return results[op];
}

/* The word has a neighbour on each side, and its values make an addition carry all the way. */
template <typename Word, typename Post, typename Fetch, typename Swap>
void Interfaces::expect_atomics(uint64_t posts, uint64_t fetches, Post post, Fetch fetch,
                                Swap cswap)
{
    const auto old = (Word)0xf123456789abcdefU, value = (Word)0x9e3779b9ff4a7c15U;
    Region remote(*b, blank(3 * sizeof(Word)));
    Word *word = reinterpret_cast<Word *>(remote.data) + 1, result;
    const auto address = (uintptr_t)word;

    auto expect = [&](bool is_offered, bool is_fetch, Word after, auto operation) {
        *word = old;
        result = 0;
        ASSERT_EQ(is_offered ? UCS_OK : UCS_ERR_UNSUPPORTED, finish(operation));
        flush(ep);
        EXPECT_EQ(is_offered ? after : old, *word);
        EXPECT_EQ(is_offered && is_fetch ? old : 0, result);
        memset(word, JUNK, sizeof(Word));
        EXPECT_BYTES(blank(3 * sizeof(Word)), remote.content());
    };
    for (uct_atomic_op_t op : {UCT_ATOMIC_OP_ADD, UCT_ATOMIC_OP_AND, UCT_ATOMIC_OP_OR,
                               UCT_ATOMIC_OP_XOR, UCT_ATOMIC_OP_SWAP}) {
        SCOPED_TRACE(op);
        if (op != UCT_ATOMIC_OP_SWAP) {
            expect(posts & UCS_BIT(op), false, applied(op, old, value),
                   [&](uct_completion_t *) { return post(ep, op, value, address, remote.rkey); });
        }
        expect(fetches & UCS_BIT(op), true, applied(op, old, value), [&](uct_completion_t *comp) {
            return fetch(ep, op, value, &result, address, remote.rkey, comp);
        });
    }
    for (Word guess : {old, Word(old ^ 1), Word(old ^ ~(Word(-1) >> 1))}) {
        expect(fetches & UCS_BIT(UCT_ATOMIC_OP_CSWAP), true, guess == old ? value : old,
               [&](uct_completion_t *comp) {
                   return cswap(ep, guess, value, address, remote.rkey, &result, comp);
               });
    }
}
} // namespace

TEST_P(Interfaces, PutShort)
{
    expect_copies(true, UCT_IFACE_FLAG_PUT_SHORT, 0, a->attr.cap.put.max_short,
                  [&](Region &local, Region &remote, size_t size) {
                      return uct_ep_put_short(ep, local.data + OFFSET, size,
                                              remote.address + OFFSET, remote.rkey);
                  });
}

TEST_P(Interfaces, PutPacked)
{
    expect_copies(true, UCT_IFACE_FLAG_PUT_BCOPY, 0, a->attr.cap.put.max_bcopy,
                  [&](Region &local, Region &remote, size_t size) -> ssize_t {
                      Bytes data = bytes_at(local.data + OFFSET, size);
                      ssize_t result = uct_ep_put_bcopy(ep, pack_bytes, &data,
                                                        remote.address + OFFSET, remote.rkey);
                      return result < 0 ? result : result - (ssize_t)size;
                  });
}

TEST_P(Interfaces, PutZeroCopy)
{
    const auto &put = a->attr.cap.put;
    expect_copies(true, UCT_IFACE_FLAG_PUT_ZCOPY, put.min_zcopy, put.max_zcopy,
                  [&](Region &local, Region &remote, size_t size) {
                      auto iov = local.iov(OFFSET, size, 1 + size % std::max(put.max_iov, 1UL));
                      return finish([&](uct_completion_t *comp) {
                          return uct_ep_put_zcopy(ep, iov.data(), iov.size(),
                                                  remote.address + OFFSET, remote.rkey, comp);
                      });
                  });
}

TEST_P(Interfaces, GetShort)
{
    expect_copies(false, UCT_IFACE_FLAG_GET_SHORT, 0, a->attr.cap.get.max_short,
                  [&](Region &local, Region &remote, size_t size) {
                      return uct_ep_get_short(ep, local.data + OFFSET, size,
                                              remote.address + OFFSET, remote.rkey);
                  });
}

TEST_P(Interfaces, GetUnpacked)
{
    auto unpack = [](void *place, const void *data, size_t size) { memcpy(place, data, size); };
    expect_copies(false, UCT_IFACE_FLAG_GET_BCOPY, 0, a->attr.cap.get.max_bcopy,
                  [&](Region &local, Region &remote, size_t size) {
                      return finish([&](uct_completion_t *comp) {
                          return uct_ep_get_bcopy(ep, unpack, local.data + OFFSET, size,
                                                  remote.address + OFFSET, remote.rkey, comp);
                      });
                  });
}

TEST_P(Interfaces, GetZeroCopy)
{
    const auto &get = a->attr.cap.get;
    expect_copies(false, UCT_IFACE_FLAG_GET_ZCOPY, get.min_zcopy, get.max_zcopy,
                  [&](Region &local, Region &remote, size_t size) {
                      auto iov = local.iov(OFFSET, size, 1 + size % std::max(get.max_iov, 1UL));
                      return finish([&](uct_completion_t *comp) {
                          return uct_ep_get_zcopy(ep, iov.data(), iov.size(),
                                                  remote.address + OFFSET, remote.rkey, comp);
                      });
                  });
}

TEST_P(Interfaces, Atomics32)
{
    expect_atomics<uint32_t>(a->attr.cap.atomic32.op_flags, a->attr.cap.atomic32.fop_flags,
                             uct_ep_atomic32_post, uct_ep_atomic32_fetch, uct_ep_atomic_cswap32);
}

TEST_P(Interfaces, Atomics64)
{
    expect_atomics<uint64_t>(a->attr.cap.atomic64.op_flags, a->attr.cap.atomic64.fop_flags,
                             uct_ep_atomic64_post, uct_ep_atomic64_fetch, uct_ep_atomic_cswap64);
}

TEST_P(Interfaces, OtherOperationsAreUnsupportedUnlessAdvertised)
{
    Bytes data = pattern(8, 1);
    offers(UCT_IFACE_FLAG_AM_SHORT, [&] { return uct_ep_am_short(ep, ID, 0, "", 0); });
    offers(UCT_IFACE_FLAG_AM_BCOPY, [&] { return uct_ep_am_bcopy(ep, ID, pack_bytes, &data, 0); });
    offers(UCT_IFACE_FLAG_EP_CHECK, [&] { return uct_ep_check(ep, 0, nullptr); });
    offers(UCT_IFACE_FLAG_TAG_EAGER_SHORT, [&] { return uct_ep_tag_eager_short(ep, 0, "", 0); });
    offers(UCT_IFACE_FLAG_TAG_RNDV_ZCOPY, [&] {
        return UCS_PTR_STATUS(uct_ep_tag_rndv_zcopy(ep, 0, "", 0, nullptr, 0, 0, nullptr));
    });
}

TEST_P(Interfaces, OnlyRdmaPutsLists)
{
    uct_iface_attr_v2_t attr = {UCT_IFACE_ATTR_FIELD_CAP_FLAGS, 7, {7}, 7, 7, nullptr, nullptr};
    check(uct_iface_query_v2(a->iface, &attr));
    EXPECT_EQ(is_rdma() ? UCT_IFACE_FLAG_V2_PUT_SGL_ZCOPY : 0, attr.cap.flags);
    EXPECT_EQ(21U, attr.max_put_sgl_zcopy_count + attr.tx_token_length + attr.rx_token_length);

    attr.field_mask = UCS_MASK(6);
    check(uct_iface_query_v2(a->iface, &attr));
    EXPECT_EQ(is_rdma() ? 32U : 0U, attr.max_put_sgl_zcopy_count);
    EXPECT_EQ(0U, attr.tx_token_length + attr.rx_token_length);
    EXPECT_EQ(is_rdma() ? UCS_OK : UCS_ERR_UNSUPPORTED,
              uct_ep_put_sgl_zcopy(ep, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr,
                                   nullptr, 0, nullptr));

    attr.field_mask = UCT_IFACE_ATTR_FIELD_TX_TOKEN;
    EXPECT_EQ(1U, logged([&] {
                      EXPECT_EQ(UCS_ERR_INVALID_PARAM, uct_iface_query_v2(a->iface, &attr));
                  }).size());
}

TEST_P(Interfaces, AnUnusedEndpointCostsNoDescriptorAndIsFlushed)
{
    size_t before = open_descriptors();
    for (int i = 0; i < 1000; i++) {
        ASSERT_EQ(UCS_OK, uct_ep_flush(a->connect(b->address), 0, nullptr));
    }
    EXPECT_EQ(UCS_OK, uct_iface_flush(a->iface, 0, nullptr));
    EXPECT_EQ(before, open_descriptors());
}

TEST_P(Interfaces, ReachOwnKindAndHaveEstimates)
{
    EXPECT_TRUE(uct_iface_is_reachable(a->iface, (uct_device_addr_t *)b->address.device.data(),
                                       (uct_iface_addr_t *)b->address.iface.data()));
    EXPECT_GT(a->attr.overhead, 0);
    EXPECT_GT(a->attr.bandwidth.dedicated + a->attr.bandwidth.shared, 1e8);
    EXPECT_EQ(is(SELF)             ? UCT_DEVICE_TYPE_SELF
              : is(SHM) || is(CMA) ? UCT_DEVICE_TYPE_SHM
                                   : UCT_DEVICE_TYPE_NET,
              a->resource.dev_type);
}

TEST_P(Interfaces, AnUnknownDeviceOrTransportIsNamedInOneLine)
{
    Domain domain(GetParam());
    for (Transport wrong : {Transport{GetParam().name, "nosuch"}, {"nosuch", GetParam().device}}) {
        uct_iface_h iface;
        ucs_status_t status = UCS_OK;
        domain.transport = wrong;
        Lines log = logged([&] { status = domain.open_iface({}, {}, &iface); });
        EXPECT_EQ(UCS_ERR_NO_DEVICE, status);
        EXPECT_EQ(1U, log.size());
        EXPECT_EQ(1U, count_containing(log, "nosuch")) << joined(log);
    }
}

RUN_ON(Interfaces, SELF, SHM, CMA, TCP, RC_MLX5, RC_VERBS);

using Configuration = Unopened;

TEST_P(Configuration, ComesFromTheEnvironmentAndCanBeChanged)
{
    ScopedEnv shm("UCX_SHM_BW", "3MB/s"), cma("UCX_CMA_BW", "3MB/s"), tcp("UCX_TCP_BW", "3MB/s");
    double from_environment = Node(GetParam()).attr.bandwidth.dedicated;
    EXPECT_NEAR(3e6, from_environment, 2e5);
    EXPECT_DOUBLE_EQ(2 * from_environment,
                     Node(GetParam(), {{"BW", "6MB/s"}}).attr.bandwidth.dedicated);
}

TEST_P(Configuration, RefusesUnknownNamesAndBadValues)
{
    Domain domain(GetParam());
    uct_iface_config_t *config;
    char value[32];

    check(uct_md_iface_config_read(domain.md, GetParam().name, nullptr, nullptr, &config));
    EXPECT_EQ(UCS_ERR_NO_ELEM, uct_config_modify(config, "NO_SUCH", "1"));
    ucs_status_t status = UCS_OK;
    Lines log = logged([&] { status = uct_config_modify(config, "BW", "brisk"); });
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, status);
    EXPECT_EQ(1U, count_containing(log, "brisk")) << joined(log);
    EXPECT_EQ(UCS_OK, uct_config_get(config, "BW", value, sizeof(value)));
    EXPECT_STREQ("auto", value);
    uct_config_release(config);
}

RUN_ON(Configuration, SHM, CMA, TCP);
