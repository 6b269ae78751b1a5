/* Active messages: payloads, order, back-pressure, flushing and wake-up. */
#include "harness.h"

#include <cstring>
#include <deque>

namespace
{
/* Sends one numbered message when its turn comes. */
struct Pending : uct_pending_req_t {
    Pending(uct_ep_h ep, size_t number) : uct_pending_req_t(), ep(ep), number(number)
    {
        func = run;
    }
    static ucs_status_t run(uct_pending_req_t *request)
    {
        auto *self = static_cast<Pending *>(request);
        ucs_status_t status = try_send(self->ep, numbered(self->number));
        self->is_sent = status == UCS_OK;
        if (self->is_sent && self->then) {
            self->then();
        }
        return status;
    }
    uct_ep_h ep;
    size_t number;
    bool is_sent = false;
    std::function<void()> then;
};

class Messages : public Pair
{
protected:
    void expect_one(uint8_t id, const Bytes &data)
    {
        wait_until([&] { return !b->inbox.empty(); });
        ASSERT_EQ(1U, b->inbox.size());
        EXPECT_EQ(id, b->inbox[0].id);
        EXPECT_BYTES(data, b->inbox[0].data);
        b->inbox.clear();
    }

    /* Fills the connection and queues `count` more. Returns how many messages that makes. */
    size_t fill_and_queue(size_t count)
    {
        send_numbered(ep, 0, 1);
        for (size_t next = 1; pending.size() < count;) {
            next = send_until_full(ep, next);
            pending.emplace_back(ep, next);
            if (uct_ep_pending_add(ep, &pending.back(), 0) == UCS_OK) {
                next++;
            } else {
                require(pending.size() == 1, "a request joins a queue that is not empty");
                pending.clear();
            }
        }
        return pending.back().number + 1;
    }

    std::deque<Pending> pending;
};
} // namespace

TEST_P(Messages, ShortOnesCarryHeaderAndPayload)
{
    for (size_t size : boundary_sizes(8, a->attr.cap.am.max_short)) {
        Bytes data = pattern(size, size);
        uint64_t header;
        memcpy(&header, data.data(), 8);
        ASSERT_EQ(UCS_OK, retry([&] {
                      return uct_ep_am_short(ep, ID, header, data.data() + 8, size - 8);
                  }));
        expect_one(ID, data);
    }
}

TEST_P(Messages, ShortOnesAreGathered)
{
    Region source(*a, pattern(MiB, 1));
    for (size_t size : boundary_sizes(0, a->attr.cap.am.max_short)) {
        auto iov = source.iov(size % 5, size, 1 + size % a->attr.cap.am.max_iov);
        ASSERT_EQ(UCS_OK,
                  retry([&] { return uct_ep_am_short_iov(ep, ID, iov.data(), iov.size()); }));
        expect_one(ID, bytes_at(source.data + size % 5, size));
    }
}

TEST_P(Messages, PackedOnesArriveUnderEveryId)
{
    for (size_t size : boundary_sizes(0, a->attr.cap.am.max_bcopy)) {
        Bytes data = pattern(size, size);
        uint8_t id = size % UCT_AM_ID_MAX;
        ASSERT_EQ((ssize_t)size,
                  retry([&] { return uct_ep_am_bcopy(ep, id, pack_bytes, &data, 0); }));
        expect_one(id, data);
    }
}

TEST_P(Messages, ZeroCopyOnesWorkIfAdvertised)
{
    const auto &am = a->attr.cap.am;
    Region source(*a, pattern(2 * MiB, 1));
    if (!a->has(UCT_IFACE_FLAG_AM_ZCOPY)) {
        EXPECT_EQ(UCS_ERR_UNSUPPORTED,
                  uct_ep_am_zcopy(ep, ID, "", 0, source.iov(0, 8).data(), 1, 0, nullptr));
        return;
    }

    for (size_t size : boundary_sizes(am.min_zcopy, am.max_zcopy)) {
        Bytes header = slice(pattern(64, 1), 0, std::min({size / 2, size % 61, am.max_hdr}));
        auto iov = source.iov(header.size(), size - header.size(), 1 + size % am.max_iov);
        ASSERT_EQ(UCS_OK, finish([&](uct_completion_t *comp) {
                      return uct_ep_am_zcopy(ep, ID, header.data(), header.size(), iov.data(),
                                             iov.size(), 0, comp);
                  }));
        expect_one(ID, pattern(size, 1));
    }
}

TEST_P(Messages, BadIdsAndLengthsAreRefusedAndHarmNothing)
{
    const auto &am = a->attr.cap.am;
    Region source(*a, blank(std::max(am.max_short, am.max_zcopy) + 1));
    Bytes data = pattern(8, 1);
    send_numbered(ep, 0, 1);
    flush(ep);

    size_t refusals = 0;
    auto refused = [&](ssize_t result) {
        EXPECT_EQ(UCS_ERR_INVALID_PARAM, result) << "case " << refusals;
        refusals++;
    };
    Lines log = logged([&] {
        refused(uct_ep_am_short(ep, UCT_AM_ID_MAX, 0, "", 0));
        refused(uct_ep_am_bcopy(ep, UINT8_MAX, pack_bytes, &data, 0));
        refused(uct_ep_am_short(ep, ID, 0, source.data, am.max_short - 7));
        refused(uct_ep_am_short_iov(ep, ID, source.iov(0, am.max_short + 1).data(), 1));
        refused(uct_ep_am_bcopy(
            ep, ID, [](void *, void *most) { return *static_cast<size_t *>(most) + 1; },
            &a->attr.cap.am.max_bcopy, 0));
        refused(uct_iface_set_am_handler(a->iface, UCT_AM_ID_MAX, nullptr, nullptr, 0));
        if (a->has(UCT_IFACE_FLAG_AM_ZCOPY)) {
            auto many = source.iov(0, 64, am.max_iov + 1), large = source.iov(0, am.max_zcopy + 1);
            refused(uct_ep_am_zcopy(ep, ID, "", 0, many.data(), many.size(), 0, nullptr));
            refused(uct_ep_am_zcopy(ep, ID, "", 0, large.data(), 1, 0, nullptr));
        }
    });
    EXPECT_EQ(refusals, log.size()) << joined(log);
    send_numbered(ep, 1, 2);
    expect_numbered(*b, 2);
}

TEST_P(Messages, OneWithNoHandlerIsDroppedWithAWarning)
{
    check(uct_iface_set_am_handler(b->iface, 9, nullptr, nullptr, 0));
    Lines log = logged([&] {
        EXPECT_EQ(UCS_OK, retry([&] { return uct_ep_am_short(ep, 9, 0, "", 0); }));
        send_numbered(ep, 0, 1);
        expect_numbered(*b, 1);
    });
    EXPECT_EQ(1U, count_containing(log, "no handler")) << joined(log);
}

TEST_P(Messages, HandlersRunOnlyInProgress)
{
    send_numbered(ep, 0, 1);
    EXPECT_TRUE(b->inbox.empty());
    expect_numbered(*b, 1);
}

TEST_P(Messages, AFullConnectionPushesBackAndLosesNothing)
{
    size_t next = 0;
    for (int round = 0; round < 3; round++) {
        send_numbered(ep, next, next + 1);
        next = send_until_full(ep, next + 1);
    }
    expect_numbered(*b, next);
}

TEST_P(Messages, PendingRequestsAreNeverOvertaken)
{
    size_t count = fill_and_queue(300);
    EXPECT_EQ(UCS_ERR_NO_RESOURCE, uct_ep_flush(ep, 0, nullptr));
    EXPECT_EQ(UCS_ERR_NO_RESOURCE, uct_ep_am_short(ep, ID, 0, "", 0));
    send_numbered(ep, count, count + 1); /* tries between every two progress calls */
    EXPECT_TRUE(pending.back().is_sent);
    expect_numbered(*b, count + 1);
}

TEST_P(Messages, NothingIsQueuedWhileThereIsRoom)
{
    send_numbered(ep, 0, 1);
    expect_numbered(*b, 1);
    flush(ep);
    Pending request(ep, 0);
    EXPECT_EQ(UCS_ERR_BUSY, uct_ep_pending_add(ep, &request, 0));
}

TEST_P(Messages, PurgedRequestsComeBackInOrderAndUnsent)
{
    size_t count = fill_and_queue(3) - 3;
    std::vector<uct_pending_req_t *> purged;
    uct_ep_pending_purge(
        ep,
        [](uct_pending_req_t *request, void *list) {
            static_cast<decltype(purged) *>(list)->push_back(request);
        },
        &purged);
    EXPECT_EQ((decltype(purged){&pending[0], &pending[1], &pending[2]}), purged);
    send_numbered(ep, count, count + 1);
    expect_numbered(*b, count + 1);
}

TEST_P(Messages, APendingRequestMayDestroyItsEndpoint)
{
    fill_and_queue(2);
    pending[0].then = [&] { a->destroy(ep); };
    wait_until([&] { return pending[0].is_sent; });
    progress(100);
    EXPECT_FALSE(pending[1].is_sent);
    EXPECT_TRUE(a->failures.empty());
}

TEST_P(Messages, AfterAFlushTheSenderNeedNotProgress)
{
    send_numbered(ep, 0, 1);
    size_t count = send_until_full(ep, 1);
    flush(ep);
    a->is_stalled = a != b;
    expect_numbered(*b, count);
}

TEST_P(Messages, AnInterfaceFlushCoversEveryEndpoint)
{
    uct_ep_h other = a->connect(b->address);
    send_numbered(ep, 0, 1);
    send_numbered(other, 0, 1);
    size_t count = send_until_full(ep, 1) + send_until_full(other, 1);
    wait_until([&] { return uct_iface_flush(a->iface, 0, nullptr) == UCS_OK; });
    a->is_stalled = a != b;
    wait_until([&] { return b->inbox.size() == count; });
}

TEST_P(Messages, CancellingEndsTheEndpointQuietly)
{
    send_numbered(ep, 0, 1);
    EXPECT_EQ(UCS_OK, uct_ep_flush(ep, UCT_FLUSH_FLAG_CANCEL, nullptr));
    EXPECT_EQ(UCS_ERR_CANCELED, try_send(ep, numbered(1)));
    progress(100);
    EXPECT_TRUE(a->failures.empty());
}

TEST_P(Messages, AnArmedReceiverIsWokenByTheFirstAndByLaterOnes)
{
    b->is_stalled = true;
    for (size_t burst : {1, 1, 20, 1}) {
        b->arm(UCT_EVENT_RECV);
        send_numbered(ep, 0, 1);
        ASSERT_TRUE(is_readable(b->event_fd(), deadline_s()));
        b->sleep_until([&] { return !b->inbox.empty(); });

        /* Steady traffic, after which a transport may have stopped watching. */
        b->is_stalled = false;
        for (size_t n = 1; n < burst; n++) {
            send_numbered(ep, n, n + 1);
            wait_until([&] { return b->inbox.size() > n; });
        }
        b->is_stalled = true;
        expect_numbered(*b, burst);
    }
}

TEST_P(Messages, ArmingDoesNotSleepOnOneThatIsThere)
{
    int fd = b->event_fd();
    send_numbered(ep, 0, 1);
    expect_numbered(*b, 1);
    flush(ep);
    check(try_send(ep, numbered(0)));
    EXPECT_TRUE(uct_iface_event_arm(b->iface, UCT_EVENT_RECV) == UCS_ERR_BUSY ||
                is_readable(fd, deadline_s()));
    expect_numbered(*b, 1);
}

TEST_P(Messages, AStarvedSenderIsWokenWhenThereIsRoom)
{
    int fd = a->event_fd();
    size_t count = fill_and_queue(1);
    a->is_stalled = true;
    while (!pending[0].is_sent) {
        if (uct_iface_event_arm(a->iface, UCT_EVENT_SEND_COMP) == UCS_OK) {
            wait_until([&] { return is_readable(fd, 0); });
        }
        uct_worker_progress(a->worker);
    }
    a->is_stalled = false;
    expect_numbered(*b, count);
}

TEST_P(Messages, ManyPeersAreHeardAgainAfterGoingIdle)
{
    std::vector<uct_ep_h> eps(80);
    for (uct_ep_h &each : eps) {
        each = a->connect(b->address);
    }

    for (size_t step : {1, 7, 1}) {
        std::map<Bytes, int> unseen;
        for (size_t i = 0; i < eps.size(); i += step) {
            send(eps[i], numbered(i));
            unseen[numbered(i)] = 1;
        }
        wait_until([&] { return b->inbox.size() >= unseen.size(); });
        for (const Message &message : b->inbox) {
            EXPECT_EQ(1, unseen[message.data]--);
        }
        b->inbox.clear();
        progress(15000);
    }
    EXPECT_TRUE(b->inbox.empty());
}

RUN_ON(Messages, SELF, SHM, TCP, RC_MLX5, RC_VERBS);
