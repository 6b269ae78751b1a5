/* What is special to foreign memory. The data tests of the other files run on it too. */
#include "foreign.h"
#include "links.h"

#include <sys/syscall.h>
#include <unistd.h>
#include <utility>

/* The harness moves no buffer of these tests: they make their own. */
class MemoryType : public Links
{
protected:
    void SetUp() override
    {
        Links::SetUp();
        if (!IsSkipped()) {
            options.err_mode = UCP_ERR_HANDLING_MODE_PEER;
            open();
        }
    }

    static ucs_memory_type_t type_of(const Op &op)
    {
        auto attr = masked<ucp_request_attr_t>(UCP_REQUEST_ATTR_FIELD_MEM_TYPE);
        require(op.request != nullptr, "the operation has a request");
        ok(ucp_request_query(op.request, &attr));
        return attr.mem_type;
    }

    static ucs_memory_type_t type_of(const Window &window)
    {
        auto attr = masked<ucp_mem_attr_t>(UCP_MEM_ATTR_FIELD_MEM_TYPE);
        ok(ucp_mem_query(window.memh, &attr));
        return attr.mem_type;
    }

    static ucp_mem_map_params_t region(const ForeignBuffer &buffer)
    {
        return map_params(buffer.address, buffer.size);
    }

    /* The handler keeps each message, for am_arrival() to return. */
    void keep_active_messages()
    {
        ucp_am_handler_param_t handler = {};
        handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                             UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
        handler.flags = UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA;
        handler.arg = &kept;
        handler.cb = [](void *arg, const void *, size_t, void *data, size_t,
                        const ucp_am_recv_param_t *) {
            *static_cast<void **>(arg) = data;
            return UCS_INPROGRESS;
        };
        ok(ucp_worker_set_am_recv_handler(b->worker, &handler));
    }

    void *am_arrival(Where at = {})
    {
        until([this] { return kept != nullptr; }, at);
        return std::exchange(kept, nullptr);
    }

    /* A put that has completed may still fail at its target, which the flush then says. */
    ucs_status_t flushed(Op &put) const
    {
        const ucs_status_t status = put.wait(), flush_status = Op().flush(ep).wait();
        return status != UCS_OK ? status : flush_status;
    }

    const Bytes none = {};
    void *kept = nullptr;
};
RUN_OVER(MemoryType, foreign(every_transport() + two_rails(), {NEITHER}));
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(MemoryType);

using Staged = MemoryType;
RUN_OVER(Staged, foreign(only({"shm"})));
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Staged);

/* Without these two, the foreign variants of the other tests could pass and show nothing. */
TEST_P(Staged, BuffersOfOrdinaryTestsAreForeignOnTheVariantsSides)
{
    auto type_on = [](Sides side) {
        return GetParam().foreign_sides.value_or(NEITHER) & side ? FOREIGN : UCS_MEMORY_TYPE_HOST;
    };
    Bytes sent = pattern(100, 1), got = blank(100);
    Op send, recv;
    EXPECT_EQ(type_on(TARGET), type_of(recv.recv(*b, got)));
    EXPECT_EQ(type_on(ORIGIN), type_of(send.send_sync(ep, sent)));
    send.finish();
    recv.finish();
    same(sent, got);
    EXPECT_EQ(type_on(TARGET), type_of(Window(*b, ep, 100)));
}

TEST_P(Staged, NoSystemCallCanReadThem)
{
    const ForeignBuffer buffer(pattern(8, 1));
    int ends[2];
    require(pipe(ends) == 0, "a pipe can be made");
    EXPECT_EQ(8, write(ends[1], buffer.view, 8));
    EXPECT_EQ(-1, syscall(SYS_write, ends[1], buffer.address, 8));
    EXPECT_EQ(EFAULT, errno);
    close(ends[0]);
    close(ends[1]);
}

TEST_P(MemoryType, QueriesNameIt)
{
    auto attr = masked<ucp_context_attr_t>(UCP_ATTR_FIELD_MEMORY_TYPES);
    ok(ucp_context_query(a->context, &attr));
    EXPECT_EQ(UCS_BIT(UCS_MEMORY_TYPE_HOST) | UCS_BIT(FOREIGN), attr.memory_types);

    const ForeignBuffer buffer(blank(100));
    for (ucs_memory_type_t hint : {UCS_MEMORY_TYPE_UNKNOWN, FOREIGN}) {
        ucp_mem_map_params_t params = region(buffer);
        params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
        params.memory_type = hint;
        EXPECT_EQ(FOREIGN, type_of(Window(*b, ep, params)));
    }
    EXPECT_EQ(FOREIGN, type_of(Window(*b, ep, region(buffer))));
    for (unsigned kind : KINDS) {
        EXPECT_EQ(UCS_MEMORY_TYPE_HOST, type_of(Window(*b, ep, 100, kind)));
    }

    Bytes sent = pattern(100, 1);
    Op send, recv;
    EXPECT_EQ(FOREIGN, type_of(recv.recv(*b, buffer.data())));
    EXPECT_EQ(UCS_MEMORY_TYPE_HOST, type_of(send.send_sync(ep, sent)));
    send.finish();
    recv.finish();
    same(sent, buffer.read());
}

TEST_P(MemoryType, HostBuffersStillWork)
{
    for (size_t size : few_sizes()) {
        transfer(ep, *b, size);
        for (unsigned kind : KINDS) {
            round_trip(ep, Window(*b, ep, size, kind), size);
        }
    }
}

TEST_P(MemoryType, RegionGivesNoPointerButTakesAtomicsAndSignals)
{
    const ForeignBuffer buffer(Bytes(64, 0));
    const Window window(*b, ep, region(buffer)), host(*b, ep, 8);
    void *pointer;
    expect_error(ucp_rkey_ptr(window.key, window.at(), &pointer));

    const uint64_t five = 5;
    uint64_t fetched = 0;
    const ucpx_signal_t signal = {window.at(), window.key, 1, UCPX_SIGNAL_ADD, 0};
    Op().atomic(ep, UCP_ATOMIC_OP_ADD, 8, &five, nullptr, window.at(), window.key).finish();
    Op().put(ep, {&five, 8, 0}, host.at(), host.key, &signal).finish();
    Op().flush(ep).finish();
    Op().atomic(ep, UCP_ATOMIC_OP_ADD, 8, &five, &fetched, window.at(), window.key).finish();
    EXPECT_EQ(6U, fetched);
    ok(ucpx_signal_wait(b->worker, reinterpret_cast<uint64_t *>(buffer.address), UCPX_CMP_EQ, 11,
                        0));
    same(Bytes(56, 0), bytes_at(buffer.view + 8, 56));
}

TEST_P(MemoryType, ListsAndSignalledPutsGoFromEitherTypeToEither)
{
    const Window flag(*b, ep, 8);
    const ucpx_signal_t signal = {flag.at(), flag.key, 1, UCPX_SIGNAL_ADD, 0};
    for (size_t size : few_sizes()) {
        SCOPED_TRACE(size);
        const Bytes sent = pattern(size, 1);
        const ForeignBuffer source(sent), target(blank(3 * size));
        const Window windows[] = {
            {*b, ep, region(target)}, {*b, ep, 3 * size}, {*b, ep, 3 * size, UCP_MEM_MAP_ALLOCATE}};
        std::deque<Op> ops;
        PutList list;
        *flag.word() = 0;
        for (const Window &window : windows) {
            ops.emplace_back().put(ep, source.data(), window.at(), window.key, &signal);
            list.add(source.address, size, window.at(size), window.key);
            list.add(sent.data(), size, window.at(2 * size), window.key);
        }
        ops.emplace_back().put_list(ep, list, &signal);
        until([&] { return ucpx_signal_read(flag.word()) == ops.size(); });
        for (size_t offset : {size_t{0}, size, 2 * size}) {
            same(sent, bytes_at(target.view + offset, size));
            same(sent, windows[1].read(offset, size));
            same(sent, windows[2].read(offset, size));
        }
        finish_all(ops);
    }
}

TEST_P(MemoryType, ForcedImmediateCompletionHappensWhollyOrNotAtAll)
{
    ucp_ep_h back = a == b ? ep : b->connect(*a);
    const Window window(*b, ep, large());
    transfer(ep, *b);
    for (size_t size : few_sizes()) {
        SCOPED_TRACE(size);
        const ForeignBuffer source(pattern(size, 1)), sink(blank(size));
        auto is_done_at_once = [&](const std::function<void(Op &)> &start) {
            Op op;
            start(op.attr(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL));
            require(op.request == nullptr, "no request is given");
            require(op.status == UCS_OK || op.status == UCS_ERR_NO_RESOURCE, "nothing fails");
            Op().flush(ep).finish();
            return op.status == UCS_OK;
        };

        if (is_done_at_once([&](Op &op) { op.send(ep, source.data()); })) {
            probe(*b);
            EXPECT_TRUE(is_done_at_once([&](Op &op) { op.recv(*b, sink.data()); }));
            same(source.read(), sink.read());
        } else {
            EXPECT_GT(size, 1001U);
        }
        ucp_tag_recv_info_t info;
        EXPECT_FALSE(ucp_tag_probe_nb(b->worker, 0, ANY, 0, &info));

        if (is_done_at_once([&](Op &op) { op.stream_send(ep, source.data()); }) && size > 0) {
            Bytes got = blank(size);
            Op().flags(UCP_STREAM_RECV_FLAG_WAITALL).stream_recv(back, got).finish();
            same(source.read(), got);
        }
        size_t length;
        EXPECT_EQ(nullptr, ucp_stream_recv_data_nb(back, &length));

        window.write(0, blank(size));
        const bool is_put =
            is_done_at_once([&](Op &op) { op.put(ep, source.data(), window.at(), window.key); });
        same(is_put ? source.read() : blank(size), window.read(0, size));

        const ForeignBuffer fetched(blank(size));
        window.write(0, pattern(size, 2));
        const bool is_got =
            is_done_at_once([&](Op &op) { op.get(ep, fetched.data(), window.at(), window.key); });
        same(is_got ? pattern(size, 2) : blank(size), fetched.read());
    }
}

TEST_P(MemoryType, IovOfMixedTypesIsRefused)
{
    const ForeignBuffer buffer(blank(8));
    const Window window(*b, ep, 16);
    Bytes host = blank(8);
    ucp_dt_iov_t entries[] = {{buffer.address, 8}, {host.data(), 8}, {buffer.address, 8}};
    for (int first : {0, 1}) {
        const Data mixed(&entries[first], 2, ucp_dt_make_iov());
        const std::function<void(Op &)> starts[] = {
            [&](Op &op) { op.send(ep, mixed); },
            [&](Op &op) { op.recv(*b, mixed); },
            [&](Op &op) { op.am_send(ep, 0, none, mixed); },
            [&](Op &op) { op.stream_send(ep, mixed); },
            [&](Op &op) { op.stream_recv(ep, mixed); },
            [&](Op &op) { op.put(ep, mixed, window.at(), window.key); },
            [&](Op &op) { op.get(ep, mixed, window.at(), window.key); }};
        for (const auto &start : starts) {
            expect_status(UCS_ERR_INVALID_PARAM, expect_refusal("memory type", [&] {
                              Op op;
                              start(op);
                              return op.wait();
                          }));
        }
    }
    transfer(ep, *b);
}

class BrokenCopy : public MemoryType
{
protected:
    /* Runs the body with buffers whose first or last byte cannot be copied. That may fail the
     * endpoints, so each time they are new. */
    void with_broken_buffers(const std::function<void(const ForeignBuffer &, Bytes &)> &body)
    {
        for (size_t size : {size_t{8}, size_t{20011}, scaled(MiB)}) {
            for (size_t offset : {size_t{0}, size - 1}) {
                SCOPED_TRACE(testing::Message() << "byte " << offset << " of " << size);
                ForeignBuffer broken(pattern(size, 1));
                broken.broken_byte = offset;
                Bytes host = pattern(size, 2);
                back = a == b ? ep : b->connect(*a);
                transfer(ep, *b);
                const Lines log = logged([&] { body(broken, host); });
                EXPECT_GE(count_containing(log, "cannot copy"), 1U) << joined(log);
                ASSERT_FALSE(HasFailure()) << joined(log);
                ep = a->connect(*b);
            }
        }
    }

    /* A receive whose message has not begun to arrive would wait for another. */
    void expect_no_message(Op &recv, Where at = {}) const
    {
        settle();
        if (!recv.done()) {
            ucp_request_cancel(b->worker, recv.request);
        }
        expect_error(recv.wait(at), at);
    }

    ucp_ep_h back = nullptr;
};
RUN_OVER(BrokenCopy, foreign(every_transport() + two_rails({"tcp", "rc_mlx5"}), {NEITHER}));
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(BrokenCopy);

TEST_P(BrokenCopy, FailsATaggedSendAndDeliversNothing)
{
    for (bool is_sync : {false, true}) {
        with_broken_buffers([&](const ForeignBuffer &broken, Bytes &host) {
            Op send, recv;
            recv.recv(*b, host);
            is_sync ? send.send_sync(ep, broken.data()) : send.send(ep, broken.data());
            expect_error(send.wait());
            expect_no_message(recv);
        });
    }
}

TEST_P(BrokenCopy, FailsOnlyATaggedReceive)
{
    for (bool is_expected : {false, true}) {
        with_broken_buffers([&](const ForeignBuffer &broken, Bytes &host) {
            Op send, recv;
            if (is_expected) {
                recv.recv(*b, broken.data());
            }
            send.send(ep, host);
            if (!is_expected) {
                probe(*b);
                recv.recv(*b, broken.data());
            }
            recv.finish(UCS_ERR_IO_ERROR);
            send.finish();
            transfer(ep, *b, host.size());
        });
    }
}

TEST_P(BrokenCopy, FailsAnActiveMessage)
{
    keep_active_messages();
    for (uint32_t flag : {UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV}) {
        with_broken_buffers([&](const ForeignBuffer &broken, Bytes &host) {
            Op sound, send;
            sound.flags(flag).am_send(ep, 0, none, host);
            Op().am_recv(*b, am_arrival(), broken.data()).finish(UCS_ERR_IO_ERROR);
            sound.finish();

            send.flags(flag).am_send(ep, 0, none, broken.data());
            if (flag == UCP_AM_SEND_FLAG_RNDV) {
                expect_error(Op().am_recv(*b, am_arrival(), host).wait());
            }
            expect_error(send.wait());
            settle();
            EXPECT_EQ(nullptr, kept);
        });
    }
}

TEST_P(BrokenCopy, FailsAStreamSend)
{
    with_broken_buffers([&](const ForeignBuffer &broken, Bytes &host) {
        Op recv;
        recv.flags(UCP_STREAM_RECV_FLAG_WAITALL).stream_recv(back, host);
        expect_error(Op().stream_send(ep, broken.data()).wait());
        expect_no_message(recv);
    });
}

TEST_P(BrokenCopy, FailsAStreamReceive)
{
    for (bool is_expected : {false, true}) {
        with_broken_buffers([&](const ForeignBuffer &broken, Bytes &host) {
            Op send, recv;
            send.stream_send(ep, host);
            if (!is_expected) {
                settle();
            }
            recv.flags(UCP_STREAM_RECV_FLAG_WAITALL).stream_recv(back, broken.data());
            recv.finish(UCS_ERR_IO_ERROR);
            send.wait();
        });
    }
}

TEST_P(BrokenCopy, FailsAPutOrGetOfThatBufferAndRaisesNoSignal)
{
    for (unsigned kind : KINDS) {
        for (bool has_signal : {false, true}) {
            with_broken_buffers([&](const ForeignBuffer &broken, Bytes &) {
                const Window window(*b, ep, broken.size, kind), flag(*b, ep, 8, kind);
                const ucpx_signal_t signal = {flag.at(), flag.key, 1, UCPX_SIGNAL_ADD, 0};
                Op put;
                expect_error(Op().get(ep, broken.data(), window.at(), window.key).wait());
                has_signal ? put.put(ep, broken.data(), window.at(), window.key, &signal)
                           : put.put(ep, broken.data(), window.at(), window.key);
                expect_error(put.wait());
                Op().flush(ep).wait();
                settle();
                same(blank(8), flag.read(0, 8));
            });
        }
    }
}

TEST_P(BrokenCopy, FailsAPutOrGetAtThatRegionAndRaisesNoSignal)
{
    for (int variant = 0; variant < 3; variant++) {
        with_broken_buffers([&](const ForeignBuffer &broken, Bytes &host) {
            const Window window(*b, ep, region(broken)), flag(*b, ep, 8);
            const ucpx_signal_t signal = {flag.at(), flag.key, 1, UCPX_SIGNAL_ADD, 0};
            Op op;
            variant == 0   ? op.get(ep, host, window.at(), window.key)
            : variant == 1 ? op.put(ep, host, window.at(), window.key)
                           : op.put(ep, host, window.at(), window.key, &signal);
            expect_error(variant == 0 ? op.wait() : flushed(op));
            settle();
            same(blank(8), flag.read(0, 8));
        });
    }
}

TEST_P(BrokenCopy, FailsAnAtomic)
{
    ForeignBuffer broken(blank(8));
    broken.broken_byte = 7;
    uint64_t word = 1;
    for (unsigned kind : KINDS) {
        const Window window(*b, ep, 8, kind);
        auto run = [&](ucp_atomic_op_t opcode, const void *operand, void *reply) {
            expect_refusal("cannot copy", [&] {
                return Op().atomic(ep, opcode, 8, operand, reply, window.at(), window.key).wait();
            });
            Op().flush(ep).wait();
        };
        run(UCP_ATOMIC_OP_ADD, broken.address, nullptr);
        run(UCP_ATOMIC_OP_SWAP, broken.address, &word);
        run(UCP_ATOMIC_OP_CSWAP, window.base, broken.address);
        same(blank(8), window.read(0, 8));
        run(UCP_ATOMIC_OP_ADD, &word, broken.address);
    }
}
