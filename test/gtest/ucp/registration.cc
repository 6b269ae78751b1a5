/* Zero-copy transfers over RDMA from memory that is awkward to register. */
#include "../common/memory.h"
#include "harness.h"

class Registering : public Unopened
{
protected:
    void open_with(const Protocol &protocol)
    {
        const Transport forced = GetParam().with(protocol);
        a = &add_node(forced);
        b = &add_node(forced);
        ep = a->connect(*b);
    }

    void expect_arrival(const Mapping &from, const Mapping &to, const Bytes &content)
    {
        Op send, recv;
        recv.recv(*b, {to.data, to.size, 0});
        send.send(ep, {from.data, from.size, 0}).finish();
        recv.finish();
        same(content, to.read());
    }
};
RUN_OVER(Registering, only({"rc_mlx5", "rc_verbs"}));

TEST_P(Registering, BuffersThatAreMappedAgainCarryTheirNewBytes)
{
    const Mapping from(128 * KiB), to(from.size);
    for (const Protocol &protocol : {RNDV_GET, RNDV_PUT}) {
        open_with(protocol);
        for (size_t round = 0; round < 4; round++) {
            from.write(pattern(from.size, round));
            expect_arrival(from, to, pattern(from.size, round));
            (round % 2 == 0 ? from : to).replace();
        }
    }
}

TEST_P(Registering, AReadOnlyBufferCanBeSent)
{
    const Mapping from(128 * KiB), to(from.size);
    from.write(pattern(from.size, 1));
    ASSERT_EQ(0, mprotect(from.data, from.size, PROT_READ));
    for (const Protocol &protocol : {RNDV_GET, RNDV_PUT}) {
        open_with(protocol);
        to.replace();
        EXPECT_EQ(Lines(), logged([&] { expect_arrival(from, to, pattern(from.size, 1)); }));
    }
}

TEST_P(Registering, BeyondTheLockedMemoryLimitDataIsCopiedAndTheCureIsGivenOnce)
{
    for (const Protocol &protocol : {RNDV_GET, RNDV_PUT}) {
        EXPECT_IN_CHILD([&] {
            limit_locked_memory(8 * MiB);
            open_with(protocol.refused());
            const Mapping from(4 * MiB), to(from.size); /* with the queues, too much */
            Lines log = logged([&] {
                for (size_t round = 0; round < 2; round++) {
                    from.write(pattern(from.size, round));
                    expect_arrival(from, to, pattern(from.size, round));
                }
            });
            EXPECT_EQ(1U, log.size()) << joined(log);
            EXPECT_EQ(1U, count_containing(log, "raise `ulimit -l`")) << joined(log);
            remove_nodes();
        });
    }
}
