/* Bursts over tcp, whose last sends the async thread writes while the program does other things. */
#include "harness.h"

#include <unistd.h>

namespace
{
class ThreadsInBursts : public Pair
{
};
} // namespace

/* The pauses end at about the time that the async thread looks, so the two meet at the queue. */
TEST_P(ThreadsInBursts, SendsArriveInOrderWithoutTheSendersProgress)
{
    constexpr size_t COUNT = 400;
    std::vector<Bytes> sent;
    for (size_t n = 0; n < COUNT; n++) {
        sent.push_back(pattern(8 + n % 50, n));
    }
    transfer(ep, *b);

    for (unsigned round = 0; round < 20; round++) {
        std::deque<Op> sends(COUNT);
        Op().flush(ep).finish();
        settle();
        a->paused = true;
        for (size_t n = 0; n < COUNT; n++) {
            sends[n].send(ep, sent[n]);
            if (n % 150 == 149) {
                usleep(round * 30);
            }
        }
        for (const Bytes &each : sent) {
            Bytes got = blank(each.size());
            Op().recv(*b, got).finish();
            same(each, got);
        }
        a->paused = false;
        finish_all(sends);
    }
}

RUN_OVER(ThreadsInBursts, only({"tcp"}));
