/* The async thread: its life, its handlers and its timers. */
#include "helpers.h"

#include <ucs/async/async_fwd.h>
#include <ucs/time/time.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <sys/eventfd.h>
#include <thread>

class Async : public testing::Test
{
protected:
    /* ThreadSanitizer starts a thread of its own beside the program's first. */
    static void SetUpTestSuite()
    {
        std::thread([] {}).join();
    }

    void TearDown() override
    {
        close(fd);
        EXPECT_TRUE(eventually([&] { return count_entries("/proc/self/task") <= threads; }));
        EXPECT_EQ(count_entries("/proc/self/fd"), descriptors);
    }

    static void handler(int id, ucs_event_set_types_t events, void *arg)
    {
        auto *test = static_cast<Async *>(arg);
        eventfd_t ignored;

        if (id == test->fd) {
            eventfd_read(id, &ignored);
        }
        test->last_events = events;
        test->calls++;
        test->action(id);
    }

    ucs_status_t watch(ucs_async_mode_t mode = UCS_ASYNC_MODE_THREAD,
                       ucs_async_context_t *context = nullptr)
    {
        return ucs_async_set_event_handler(mode, fd, UCS_EVENT_SET_EVREAD, handler, this, context);
    }

    bool fire()
    {
        int before = calls;
        eventfd_write(fd, 1);
        return eventually([&] { return calls > before; });
    }

    const size_t threads = count_entries("/proc/self/task");
    const size_t descriptors = count_entries("/proc/self/fd");
    const int fd = eventfd(0, EFD_NONBLOCK);
    std::atomic<int> calls{0}, last_events{0};
    std::function<void(int)> action = [](int) {};
};

TEST_F(Async, TheThreadLivesAsLongAsAHandlerAndTakesNoSignals)
{
    sigset_t blocked;

    action = [&](int) { pthread_sigmask(SIG_BLOCK, nullptr, &blocked); };
    ASSERT_EQ(watch(UCS_ASYNC_MODE_SIGNAL), UCS_OK);
    EXPECT_EQ(watch(), UCS_ERR_ALREADY_EXISTS);
    EXPECT_TRUE(fire());
    EXPECT_EQ(last_events, UCS_EVENT_SET_EVREAD);
    EXPECT_EQ(ucs_async_remove_handler(fd, 1), UCS_OK);
    EXPECT_EQ(ucs_async_remove_handler(fd, 1), UCS_ERR_NO_ELEM);
    EXPECT_TRUE(sigismember(&blocked, SIGTERM) && sigismember(&blocked, SIGALRM));
}

TEST_F(Async, AHandlerWithNoEventsRests)
{
    ASSERT_EQ(watch(), UCS_OK);
    ASSERT_EQ(ucs_async_modify_handler(fd, 0), UCS_OK);
    eventfd_write(fd, 1);
    usleep(20000);
    EXPECT_EQ(calls, 0);
    ASSERT_EQ(ucs_async_modify_handler(fd, UCS_EVENT_SET_EVREAD), UCS_OK);
    EXPECT_TRUE(eventually([&] { return calls == 1; }));
    ucs_async_remove_handler(fd, 1);
}

TEST_F(Async, ATimerRepeatsUntilItRemovesItself)
{
    ucs_time_t start = ucs_time_now_ns();
    int id;

    action = [&](int self) {
        if (calls == 3) {
            EXPECT_EQ(ucs_async_remove_handler(self, 1), UCS_OK);
        }
    };
    ASSERT_EQ(ucs_async_add_timer(UCS_ASYNC_MODE_THREAD, 5 * UCS_NSEC_PER_MSEC, handler, this,
                                  nullptr, &id),
              UCS_OK);
    EXPECT_TRUE(eventually([&] { return calls == 3; }));
    EXPECT_GE(ucs_time_now_ns() - start, 15 * UCS_NSEC_PER_MSEC);
    usleep(20000);
    EXPECT_EQ(ucs_async_remove_handler(id, 1), UCS_ERR_NO_ELEM);
    EXPECT_EQ(calls, 3);
}

TEST_F(Async, OnlyASynchronousRemovalWaitsForTheHandler)
{
    std::atomic<bool> ended{false};
    std::mutex gate;

    action = [&](int) {
        std::lock_guard<std::mutex> guard(gate);
        usleep(20000);
        ended = true;
    };
    ASSERT_EQ(watch(), UCS_OK);
    gate.lock();
    EXPECT_TRUE(fire());
    EXPECT_EQ(ucs_async_remove_handler(fd, 0), UCS_OK);
    gate.unlock();
    ucs_async_remove_handler(fd, 1);
    EXPECT_TRUE(ended);
}

TEST_F(Async, PolledHandlersRunOnlyForTheirContext)
{
    ucs_async_context_t *mine, *other;

    ASSERT_EQ(ucs_async_context_create(UCS_ASYNC_MODE_POLL, &mine), UCS_OK);
    ASSERT_EQ(ucs_async_context_create(UCS_ASYNC_MODE_POLL, &other), UCS_OK);
    ASSERT_EQ(watch(UCS_ASYNC_MODE_POLL, mine), UCS_OK);
    EXPECT_LE(count_entries("/proc/self/task"), threads);
    ucs_async_poll(mine);
    eventfd_write(fd, 1);
    ucs_async_poll(other);
    EXPECT_EQ(calls, 0);
    ucs_async_poll(mine);
    EXPECT_EQ(calls, 1);

    ucs_async_context_destroy(other);
    EXPECT_EQ(count_containing(logged([&] { ucs_async_context_destroy(mine); }), "outlived"), 1u);
    EXPECT_EQ(ucs_async_remove_handler(fd, 1), UCS_ERR_NO_ELEM);
}

TEST_F(Async, AChildStartsCleanAndLeavesItsParentAlone)
{
#ifdef __SANITIZE_THREAD__
    GTEST_SKIP() << "ThreadSanitizer allows no new thread after a fork";
#endif
    ASSERT_EQ(watch(), UCS_OK);
    ASSERT_TRUE(fire());

    Child child([&](const Channel &) {
        int id;
        return ucs_async_remove_handler(fd, 1) == UCS_ERR_NO_ELEM &&
               ucs_async_add_timer(UCS_ASYNC_MODE_THREAD, 100000, handler, this, nullptr, &id) ==
                   UCS_OK &&
               eventually([&] { return calls > 2; }) && ucs_async_remove_handler(id, 1) == UCS_OK;
    });
    EXPECT_TRUE(child.succeeded());
    EXPECT_TRUE(fire());
    ucs_async_remove_handler(fd, 1);
}

TEST_F(Async, ThreadsStartAndStopItAtOnce)
{
    auto churn = [&] {
        for (int i = 0, id; i < 200; i++) {
            ASSERT_EQ(
                ucs_async_add_timer(UCS_ASYNC_MODE_THREAD, 20000, handler, this, nullptr, &id),
                UCS_OK);
            usleep(i % 50);
            ASSERT_EQ(ucs_async_remove_handler(id, 1), UCS_OK);
        }
    };
    std::thread other(churn);
    churn();
    other.join();
}

TEST_F(Async, ABadDescriptorIsRefused)
{
    Lines log = logged([&] {
        EXPECT_EQ(ucs_async_set_event_handler(UCS_ASYNC_MODE_THREAD, -1, UCS_EVENT_SET_EVREAD,
                                              handler, this, nullptr),
                  UCS_ERR_INVALID_PARAM);
    });
    EXPECT_EQ(log.size(), 1u);
}
