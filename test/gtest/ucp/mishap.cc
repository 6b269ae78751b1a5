/* Endpoints that close, fail or are made at awkward moments, and a system that denies cma. */
#include "harness.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>
#include <utility>

using Mishap = Unopened;
RUN_OVER(Mishap, remote_transports());

/* Both sides count endpoints, and one that has been and gone counts too, in whatever order. */
TEST_P(Mishap, NewEndpointIsNotTakenForOneThatThePeerHasClosed)
{
    SKIP_ON_STOCK("waits for the peer's progress when closing over tcp");
    open();
    ucp_ep_h brief = a->connect(*b);
    transfer(brief, *b);
    Op().close(*a, brief).finish();
    a->paused = true;
    settle();

    ucp_ep_h back = b->connect(*a), fresh_back = b->connect(*a);
    Bytes sent = pattern(100, 1), got = blank(100);
    Op send;
    send.stream_send(fresh_back, sent);
    a->paused = false;
    transfer(fresh_back, *a, large());
    send.finish();
    Op().flags(UCP_STREAM_RECV_FLAG_WAITALL).stream_recv(a->connect(*b), got).finish();
    same(sent, got);
    transfer(back, *a);
}

TEST_P(Mishap, EndpointThatIsMadeAfterThePeerHasLeftGetsItsStreamAndThenTheError)
{
    SKIP_ON_STOCK("makes no such promise");
    options.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    open();
    for (int round = 0; round < 2; round++) {
        Bytes sent = pattern(100, 1), got = blank(100);
        Op().stream_send(ep, sent).finish();
        transfer(ep, *b);
        Op().flags(UCP_EP_CLOSE_FLAG_FORCE).close(*a, ep).finish();
        settle();

        ucp_ep_h back = b->connect(*a);
        Op last;
        if (round == 0) {
            last.stream_recv(back, got).finish();
        } else { /* one that waits for more than was sent says how much it has had */
            got = blank(150);
            last.flags(UCP_STREAM_RECV_FLAG_WAITALL).stream_recv(back, got);
            last.finish(UCS_ERR_CONNECTION_RESET);
        }
        EXPECT_EQ(sent.size(), last.info.length);
        same(sent, slice(got, 0, sent.size()));
        Op().stream_recv(back, got).finish(UCS_ERR_CONNECTION_RESET);
        until([&] { return !b->errors.empty(); });
        settle();
        EXPECT_EQ(1U, b->errors.size());
        b->errors.clear();
        ep = a->connect(*b);
    }
}

TEST_P(Mishap, HandlerHearsOfThePeersEndThoughNothingWasEverSent)
{
    SKIP_ON_STOCK("hears of it only by a send or a keepalive, and never on shared memory");
    Node &one = add_node(GetParam()), &other = add_node(GetParam());
    one.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    ucp_ep_h there = one.connect(other);
    Op().flush(there).finish();
    settle();
    other.destroy();
    until([&] { return !one.errors.empty(); });
    settle();
    EXPECT_EQ(decltype(one.errors)({{there, UCS_ERR_CONNECTION_RESET}}), one.errors);
}

TEST_P(Mishap, EndpointMadeFromAWorkerAddressOutlivesThePeersOrderlyClose)
{
    if (!over("tcp")) {
        SKIP_ON_STOCK("has no peer error handling on shared memory");
    }
    options.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    open();
    ucp_ep_h back = b->connect(*a);
    transfer(ep, *b);
    transfer(back, *a);
    Op().close(*a, ep).finish();
    settle();
    transfer(back, *a);
    transfer(back, *a, large());
    EXPECT_TRUE(b->errors.empty());
}

TEST_P(Mishap, WorkerThatIsBeingDestroyedMakesNoEndpoints)
{
    SKIP_ON_STOCK("calls nothing back when a worker is destroyed");
    open();
    Bytes sent = pattern(8, 1), address = b->address();
    ucp_ep_params_t params = to_address(address.data());
    ucp_worker_h worker = a->worker;
    Op send;
    send.then([&] {
        ucp_ep_h again;
        expect_refusal("destroyed", [&] { return ucp_ep_create(worker, &params, &again); });
    });
    send.send_sync(ep, sent);
    a->destroy();
    EXPECT_EQ(1, send.callbacks);
}

TEST_P(Mishap, CloseFlushesThoughACallbackInsideItProgresses)
{
    SKIP_ON_STOCK("does not allow progress in a callback");
    open();
    Window window(*b, ep, 8);
    const uint64_t value = 1;
    Bytes never = blank(8);
    Op().atomic(ep, UCP_ATOMIC_OP_XOR, 8, &value, nullptr, window.at(), window.key).finish();
    Op stream;
    stream.then(settle).stream_recv(ep, never);
    Op().close(*a, ep).finish();
    stream.finish(UCS_ERR_CANCELED);
    EXPECT_EQ(JUNK ^ 1, window.base[0]);
}

TEST_P(Mishap, CloseTellsOfAnAtomicThatThePeerTookToItsGrave)
{
    SKIP_ON_STOCK("makes no such promise");
    options.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    open();
    Window window(*b, ep, 8);
    const uint64_t value = 1;
    transfer(ep, *b);
    b->paused = true;
    Op().atomic(ep, UCP_ATOMIC_OP_ADD, 8, &value, nullptr, window.at(), window.key).finish();
    ucp_worker_destroy(std::exchange(b->worker, nullptr));
    logged([&] {
        until([&] { return !a->errors.empty(); });
        expect_error(Op().close(*a, ep).wait());
    });
}

TEST_P(Mishap, ReplyEndpointLastsThoughItsOwnerHadClosedIt)
{
    SKIP_ON_STOCK("makes no such promise");
    open();
    ucp_ep_h back = b->connect(*a), reply_ep = nullptr;
    transfer(back, *a);
    Op().close(*b, back).finish();

    auto handler = masked<ucp_am_handler_param_t>(UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                  UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                  UCP_AM_HANDLER_PARAM_FIELD_ARG);
    handler.id = 0;
    handler.arg = &reply_ep;
    handler.cb = [](void *arg, const void *, size_t, void *, size_t,
                    const ucp_am_recv_param_t *param) {
        *static_cast<ucp_ep_h *>(arg) = param->reply_ep;
        return UCS_OK;
    };
    ok(ucp_worker_set_am_recv_handler(b->worker, &handler));
    Bytes sent = pattern(8, 1);
    Op().flags(UCP_AM_SEND_FLAG_REPLY).am_send(ep, 0, {}, sent).finish();
    until([&] { return reply_ep != nullptr; });
    Op().close(*a, ep).finish();
    settle();
    logged([&] { expect_error(Op().send_sync(reply_ep, sent).wait()); });
}

using LoopbackPair = Pair;
RUN_OVER(LoopbackPair, every_transport());

TEST_P(LoopbackPair, TheLastToCloseStillDelivers)
{
    SKIP_ON_STOCK("makes no such promise");
    Bytes address = a->address(), sent = pattern(8, 1), got = blank(8);
    ucp_ep_params_t params = to_address(address.data());
    params.field_mask |= UCP_EP_PARAM_FIELD_FLAGS;
    params.flags = UCP_EP_PARAMS_FLAGS_NO_LOOPBACK;
    ucp_ep_h first = a->connect(params), last = a->connect(params);
    transfer(last, *a);
    Op().close(*a, first).finish();
    settle();
    Op().send(last, sent).finish();
    Op().close(*a, last).finish();
    Op().recv(*a, got).finish();
    same(sent, got);
}

static Transports cma_protocols()
{
    Transports list = only({"cma"});
    for (const Protocol &protocol : {RNDV_AM, RNDV_GET, RNDV_PUT}) {
        list.push_back(transport("cma").with(protocol));
    }
    return list;
}

class Cma : public Unopened
{
protected:
    /* The test's own transfer is aborted, so this one shows which protocol it had. */
    void expect_new_endpoint_to_work()
    {
        allow_rivals_of({RNDV_GET, RNDV_PUT});
        transfer(a->connect(*b), *b, large());
    }
};
/* There is no variant for the shared copy, which an endpoint's first message cannot take. */
RUN_OVER(Cma, cma_protocols());

TEST_P(Cma, BufferOfACancelledReceiveIsNotWrittenLater)
{
    SKIP_ON_STOCK("makes no such promise");
    open();
    ucp_ep_h back = b->connect(*a);
    Bytes sent = pattern(large(), 1), got = blank(large());
    Op send, recv;
    send.send(ep, sent);
    probe(*b);
    a->paused = true;
    recv.recv(*b, got);
    Op().flags(UCP_EP_CLOSE_FLAG_FORCE).close(*b, back).finish();
    recv.wait();
    std::fill(got.begin(), got.end(), JUNK);
    a->paused = false;
    logged([&] { send.wait(); });
    same(blank(large()), got);
    expect_new_endpoint_to_work();
}

/* The hellos cross, so the RTS outlives the end that it was meant for. */
TEST_P(Cma, BufferOfAFailedSendIsNotReceivedLater)
{
    SKIP_ON_STOCK("makes no such promise");
    open();
    ucp_ep_h back = b->connect(*a);
    Bytes small = pattern(8, 1), sent = pattern(large(), 2), got = blank(large());
    b->paused = true;
    Op send, recv;
    Op().stream_send(back, small).finish();
    send.send(ep, sent);
    Op().flags(UCP_EP_CLOSE_FLAG_FORCE).close(*b, back).finish();
    logged([&] {
        expect_error(send.wait());
        std::fill(sent.begin(), sent.end(), 0);
        b->paused = false;
        expect_error(recv.recv(*b, got).wait());
    });
    expect_new_endpoint_to_work();
}

/* For the rest of this process's life. Returns false if the system has no such filters. */
static bool deny_cma()
{
    sock_filter program[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                             BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
                             BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
                             BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
                             BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)};
    sock_fprog filter = {std::size(program), program};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
           prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0 &&
           process_vm_readv(getpid(), nullptr, 0, nullptr, 0, 0) < 0 && errno == EPERM;
}

class CmaDenied : public Unopened
{
protected:
    void SetUp() override
    {
        SKIP_ON_STOCK("aborts when cma is denied");
        if (!Child([](const Channel &) { return deny_cma(); }).succeeded()) {
            GTEST_SKIP() << "seccomp filters cannot be set";
        }
    }

    /* A lane is given up at its first refusal, so each direction has a connection of its own. */
    bool exchange(const Channel &channel, size_t rank)
    {
        a = &add_node(GetParam(), options);
        channel.send(a->address());
        Bytes address = channel.receive();
        for (size_t round = 0; round < 8; round++) {
            ep = a->connect(to_address(address.data()));
            for (size_t size : {large(), size_t{100003}}) {
                Bytes sent = pattern(size, round), got = blank(size);
                if (round % 2 == rank) {
                    Op().send(ep, sent).finish();
                } else {
                    Op().recv(*a, got).finish();
                    same(sent, got);
                }
            }
        }
        channel.send(Bytes(1));
        until([&] { return is_readable(channel.fd, 0); });
        channel.receive();
        return !HasFailure();
    }
};
RUN_OVER(CmaDenied, cma_protocols() + forcing(RNDV_BOTH, {"cma"}));

TEST_P(CmaDenied, ToOneSideMessagesStillArrive)
{
    Child child([&](const Channel &channel) { return deny_cma() && exchange(channel, 1); });
    allow_rivals_of({RNDV_GET, RNDV_PUT, RNDV_BOTH}); /* for the child's half of the copies */
    exchange(child.channel, 0);
    EXPECT_TRUE(child.succeeded());

    /* Every shared copy in which the child takes part fails, and it may take part in them all. */
    if (a->protocol && strcmp(a->protocol->name, RNDV_BOTH.name) == 0) {
        EXPECT_GT(transfers_by(*a, RNDV_AM.name), 0U);
        a->protocol.reset();
    }
}

TEST_P(CmaDenied, ToBothSidesMessagesPutsAndGetsStillArrive)
{
    Child child([&](const Channel &) {
        require(deny_cma(), "cma is denied");
        open();
        transfer(ep, *b, large());
        EXPECT_EQ(1U, transfers_by(*a, RNDV_AM.name));
        for (bool put_first : {true, false}) {
            ucp_ep_h fresh = a->connect(*b);
            Window window(*b, fresh, large());
            Bytes sent = pattern(large(), 1), got = blank(large());
            if (put_first) {
                Op().put(fresh, sent, window.at(), window.key).finish();
                Op().flush(fresh).finish();
            } else {
                window.write(0, sent);
            }
            Op().get(fresh, got, window.at(), window.key).finish();
            same(sent, got);
        }
        return !HasFailure();
    });
    EXPECT_TRUE(child.succeeded());
}
