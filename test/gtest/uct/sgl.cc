/* Lists of puts: uct_ep_put_sgl_zcopy() on the RC transports. */
#include "rc.h"

#include <uct/api/v2/uct_v2.h>

#include <algorithm>
#include <unistd.h>

/* As in UCX 1.22.0, which installs no header to compare with. */
static_assert(offsetof(uct_iface_attr_v2_t, max_put_sgl_zcopy_count) == 8 &&
              offsetof(uct_iface_attr_v2_t, cap.flags) == 16 && sizeof(uct_iface_attr_v2_t) == 56);

namespace
{
constexpr size_t SLOT = 128;

/* A list whose elements are in reverse order at the target, and alternate between two rkeys. */
struct List {
    List(Node &from, Node &to, const std::vector<size_t> &sizes)
        : size(SLOT * sizes.size()),
          source(from, pattern(size, 1)), targets{{to, blank(size)}, {to, blank(size)}},
          lengths(sizes)
    {
        for (size_t i = 0; i < lengths.size(); i++) {
            const bool is_empty = lengths[i] == 0;
            buffers.push_back(is_empty ? nullptr : source.data + i * SLOT);
            memhs.push_back(is_empty ? UCT_MEM_HANDLE_NULL : source.iov(0, 1)[0].memh);
            addresses.push_back(is_empty ? 0 : targets[i % 2].address + place(i));
            rkeys.push_back(is_empty ? UCT_INVALID_RKEY : targets[i % 2].rkey);
        }
    }

    size_t place(size_t i) const
    {
        return size - (i + 1) * SLOT;
    }

    ucs_status_t put(uct_ep_h ep, uct_completion_t *comp, const size_t *counts = nullptr) const
    {
        return uct_ep_put_sgl_zcopy(ep, buffers.data(), lengths.data(), memhs.data(),
                                    addresses.data(), rkeys.data(), counts, nullptr, lengths.size(),
                                    comp);
    }

    ucs_status_t put(uct_ep_h ep, const uct_trailer_t &trailer, bool copy,
                     uct_completion_t *comp) const
    {
        static const uct_mem_h none = UCT_MEM_HANDLE_NULL;
        const uct_mem_h *handles = memhs.empty() ? &none : memhs.data();
        const uct_sgl_t sgl = {buffers.data(),   lengths.data(), copy ? nullptr : handles,
                               addresses.data(), rkeys.data(),   lengths.size(),
                               &trailer};
        return uct_base_iface(ep->iface)->put_sgl(ep, &sgl, comp);
    }

    /* Checks that exactly this many elements have arrived, counted from the first. */
    void expect_arrived(size_t count) const
    {
        Bytes expected[] = {blank(size), blank(size)};
        for (size_t i = 0; i < count; i++) {
            std::copy_n(source.data + i * SLOT, lengths[i], &expected[i % 2][place(i)]);
        }
        EXPECT_BYTES(expected[0], targets[0].content());
        EXPECT_BYTES(expected[1], targets[1].content());
    }

    size_t size;
    Region source, targets[2];
    std::vector<size_t> lengths;
    std::vector<void *> buffers;
    std::vector<uct_mem_h> memhs;
    std::vector<uint64_t> addresses;
    std::vector<uct_rkey_t> rkeys;
};

std::vector<size_t> sizes(size_t count)
{
    std::vector<size_t> list;
    for (size_t i = 0; i < count; i++) {
        list.push_back(1 + i * 37 % SLOT);
    }
    return list;
}

uct_trailer_t word_trailer(decltype(uct_trailer_t::kind) kind, const Region &word, uint64_t value)
{
    return {kind, word.address, word.rkey, value, 0, nullptr, 0};
}

uct_trailer_t message_trailer(const Bytes &data)
{
    return {uct_trailer_t::UCT_TRAILER_MESSAGE, 0, 0, 0, ID, data.data(), data.size()};
}

constexpr auto ADD = uct_trailer_t::UCT_TRAILER_ADD;

class Sgl : public Rc
{
protected:
    size_t most() const
    {
        uct_iface_attr_v2_t attr{};
        attr.field_mask = UCT_IFACE_ATTR_FIELD_MAX_PUT_SGL_ZCOPY_COUNT;
        check(uct_iface_query_v2(a->iface, &attr));
        return attr.max_put_sgl_zcopy_count;
    }

    uint64_t count(mlx5_model_count which) const
    {
        return model->count(MLX5_MODEL_ANY, which);
    }

    /* Posts a list on a connected endpoint, and checks it at the moment that it completes. */
    void transfer(const std::vector<size_t> &lengths)
    {
        const List list(*a, *b, lengths);
        const uint64_t writes = count(MLX5_MODEL_WRITE);
        Completion comp;
        comp.then = [&] { list.expect_arrived(lengths.size()); };
        ASSERT_EQ(UCS_INPROGRESS, retry([&] { return list.put(ep, &comp); }));
        wait_until([&] { return comp.calls > 0; });
        flush(ep);
        EXPECT_EQ(1U, comp.calls);
        EXPECT_EQ(UCS_OK, comp.status);
        EXPECT_EQ(lengths.size() - std::count(lengths.begin(), lengths.end(), 0),
                  count(MLX5_MODEL_WRITE) - writes);
    }
};
} // namespace

TEST_P(Sgl, AListHasOneDoorbellAndOneSignal)
{
    const auto rings = [&] { return count(MLX5_MODEL_DOORBELL) + count(MLX5_MODEL_BLUEFLAME); };

    connect();
    usleep(100000); /* the datagrams of the handshake count too */
    for (size_t length : {size_t{1}, size_t{2}, most()}) {
        const uint64_t before = rings();
        EXPECT_EQ(1U, growth(MLX5_MODEL_SIGNALLED, [&] { transfer(sizes(length)); }));
        EXPECT_LE(rings() - before, 1U);
    }
}

TEST_P(Sgl, EmptyElementsArePassedOver)
{
    connect();
    transfer({0, 5});
    transfer({5, 0});
    transfer({0, 0, 7, 0, SLOT, 0, 0});

    Completion comp;
    EXPECT_EQ(UCS_OK, List(*a, *b, {0, 0}).put(ep, &comp));
    flush(ep);
    EXPECT_EQ(0U, comp.calls);
}

/* The unsignalled sends in between keep slots and credits that no completion will free. */
TEST_P(Sgl, TheLongestListFitsAnywhereInTheRing)
{
    const Settings choices[] = {
        TINY, {{"TX_QUEUE_LEN", "1"}}, {{"TX_QUEUE_LEN", "32"}}, {{"TX_CQ_LEN", "32"}}, {}};
    for (const Settings &settings : choices) {
        open(settings);
        const List list(*a, *b, sizes(most()));
        for (size_t round = 0; round < 40; round++) {
            for (size_t n = 0; n < round; n++) {
                expect_posted([&] { return uct_ep_am_short(ep, ID, 0, "", 0); });
            }
            std::fill_n(list.source.data, list.size, round);
            check(finish([&](uct_completion_t *comp) { return list.put(ep, comp); }));
            list.expect_arrived(most());
        }
    }
}

TEST_P(Sgl, AQueueThatLacksOneSlotTakesNoPartOfAList)
{
    for (const char *shortest : {"TX_QUEUE_LEN", "TX_CQ_LEN"}) {
        open({{shortest, "64"}});
        connect();
        const List single(*a, *b, {1}), list(*a, *b, sizes(most()));
        const auto is_woken = [&] { return a->base()->driver->ep_can_send(uct_base_ep(ep)); };
        Completion comp;

        /* Only progress frees a slot. */
        size_t room = 0;
        while (single.put(ep, nullptr) == UCS_INPROGRESS) {
            room++;
        }
        EXPECT_EQ(UCS_ERR_NO_RESOURCE, list.put(ep, &comp));
        flush(ep);
        for (; room >= most(); room--) {
            EXPECT_EQ(UCS_INPROGRESS, single.put(ep, nullptr));
        }
        EXPECT_EQ(UCS_ERR_NO_RESOURCE, list.put(ep, &comp));
        EXPECT_FALSE(is_woken());
        EXPECT_EQ(UCS_INPROGRESS, single.put(ep, nullptr));

        flush(ep);
        EXPECT_TRUE(is_woken());
        EXPECT_EQ(0U, comp.calls);
        list.expect_arrived(0);
        transfer(sizes(most()));
    }
}

TEST_P(Sgl, AListNeedsNoReadCredit)
{
    open({{"MAX_RD_ATOMIC", "1"}});
    connect();
    const Region local(*a, blank(8)), remote(*b, blank(8));
    const List list(*a, *b, sizes(most()));
    const auto get = [&] {
        return uct_ep_get_zcopy(ep, local.iov(0, 8).data(), 1, remote.address, remote.rkey, NULL);
    };

    EXPECT_EQ(UCS_INPROGRESS, get());
    EXPECT_EQ(UCS_ERR_NO_RESOURCE, get());
    EXPECT_EQ(UCS_INPROGRESS, list.put(ep, nullptr));
    flush(ep);
    list.expect_arrived(most());
}

TEST_P(Sgl, AFailureAnywhereIsReportedOnceAndAfterTheLastElement)
{
    const size_t length = most();

    for (size_t failing = 0; failing < length; failing++) {
        SCOPED_TRACE(failing);
        ep = a->connect(b->address);
        connect();
        const List list(*a, *b, sizes(length));
        const uint64_t flushed = count(MLX5_MODEL_FLUSHED);
        Completion comp;
        comp.then = [&] { EXPECT_EQ(length - 1 - failing, count(MLX5_MODEL_FLUSHED) - flushed); };

        model->fail_wqe(failing + 1, MLX5_OPCODE_RDMA_WRITE, MLX5_CQE_SYNDROME_REMOTE_OP_ERR);
        ASSERT_EQ(UCS_INPROGRESS, list.put(ep, &comp));
        EXPECT_PRED2(contains, expect_failure(UCS_ERR_IO_ERROR), "a put failed");
        a->failures.clear();
        a->destroy(ep);
        EXPECT_EQ(1U, comp.calls);
        EXPECT_EQ(UCS_ERR_IO_ERROR, comp.status);
        list.expect_arrived(failing);
    }
}

TEST_P(Sgl, ABadListIsRefusedWhole)
{
    connect();
    List too_many(*a, *b, sizes(most() + 1)), no_handle(*a, *b, sizes(3)),
        too_long(*a, *b, sizes(3));
    no_handle.memhs[2] = UCT_MEM_HANDLE_NULL;
    too_long.lengths[2] = a->attr.cap.put.max_zcopy + 1;

    for (const List *list : {&too_many, &no_handle, &too_long}) {
        const auto lines =
            logged([&] { EXPECT_EQ(UCS_ERR_INVALID_PARAM, list->put(ep, nullptr)); });
        EXPECT_EQ(1U, lines.size()) << joined(lines);
        flush(ep);
        list->expect_arrived(0);
    }
    const size_t counts[] = {2};
    EXPECT_EQ(UCS_ERR_UNSUPPORTED, List(*a, *b, {8}).put(ep, nullptr, counts));
}

TEST_P(Sgl, ATrailerFollowsAnyListAnywhereInTheRing)
{
    Settings least = {{"TX_QUEUE_LEN", "1"}, {"TX_CQ_LEN", "4"}, {"TX_MAX_BUFS", "1"}};
    if (is(RC_VERBS)) {
        least["TX_MAX_INLINE"] = "0";
    }
    for (const Settings &settings : {least, TINY, Settings{{"TX_QUEUE_LEN", "32"}}, Settings{}}) {
        open(settings);
        const Region word(*b, Bytes(8));
        const volatile uint64_t &seen = *reinterpret_cast<uint64_t *>(word.data);
        b->handler = [&](uint8_t, void *data, size_t length) {
            EXPECT_BYTES(pattern(length, length), bytes_at(data, length));
            ++*reinterpret_cast<uint64_t *>(word.data);
        };
        for (uint64_t round = 0; round < 90; round++) {
            const size_t counts[] = {0, 1, most(), 0, 1};
            const bool copy = round % 5 > 2;
            const List list(*a, *b,
                            copy && round % 5 == 4 ? std::vector<size_t>{SLOT - round}
                                                   : sizes(counts[round % 5]));
            const size_t length = UCT_TRAILER_MAX_MESSAGE - round % 57;
            const Bytes message = pattern(length, length);
            const uct_trailer_t trailers[] = {word_trailer(ADD, word, 1), message_trailer(message)};
            Completion comp;
            ASSERT_EQ(copy ? UCS_OK : UCS_INPROGRESS,
                      retry([&] { return list.put(ep, trailers[round % 2], copy, &comp); }));
            wait_until([&] { return seen == round + 1; });
            list.expect_arrived(list.lengths.size());
            wait_until([&] { return comp.calls == !copy; });
        }
        flush(ep);
    }
}

TEST_P(Sgl, ACopiedElementIsTheCallersAgainAtOnce)
{
    connect();
    const size_t max = a->attr.cap.put.max_bcopy;
    const Region word(*b, Bytes(8)), target(*b, blank(max));
    const uct_trailer_t trailer = word_trailer(ADD, word, 1);
    for (size_t length : boundary_sizes(0, max)) {
        Bytes data = pattern(length, length);
        void *buffer = data.data();
        const uct_sgl_t sgl = {&buffer,      &length, nullptr, &target.address,
                               &target.rkey, 1,       &trailer};
        model->hold_sends(true);
        ASSERT_EQ(UCS_OK, a->base()->put_sgl(ep, &sgl, nullptr));
        std::fill(data.begin(), data.end(), 0);
        model->hold_sends(false);
        flush(ep);
        EXPECT_BYTES(pattern(length, length), bytes_at(target.data, length));
    }
}

TEST_P(Sgl, ATrailerSharesTheDoorbellAndTheFateOfItsList)
{
    const auto rings = [&] { return count(MLX5_MODEL_DOORBELL) + count(MLX5_MODEL_BLUEFLAME); };
    const List list(*a, *b, sizes(3));
    const Region word(*b, Bytes(8));
    uct_trailer_t trailer = word_trailer(ADD, word, 1);
    const auto put = [&](uct_completion_t *comp) { return list.put(ep, trailer, false, comp); };

    connect();
    usleep(100000);
    const uint64_t before = rings();
    EXPECT_EQ(1U, growth(MLX5_MODEL_SIGNALLED, [&] { check(finish(put)); }));
    EXPECT_LE(rings() - before, 1U);

    trailer.address++;
    EXPECT_EQ(0U, growth(MLX5_MODEL_WRITE, [&] {
                  logged([&] { EXPECT_EQ(UCS_ERR_INVALID_PARAM, finish(put)); });
                  flush(ep);
              }));
    trailer.address--;
    model->fail_wqe(3, MLX5_OPCODE_RDMA_WRITE, MLX5_CQE_SYNDROME_REMOTE_OP_ERR);
    EXPECT_EQ(UCS_ERR_IO_ERROR, finish(put));
    EXPECT_EQ(1, word.data[0]);
}

RUN_ON(Sgl, RC_MLX5, RC_VERBS);
