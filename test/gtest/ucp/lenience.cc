/* What programs may do because UCX happens to allow it, or get an error for where UCX hangs. */
#include "harness.h"

#include <dirent.h>
#include <sys/wait.h>
#include <unistd.h>

namespace
{

/* Notes the last active message that a node has got. */
struct Handler {
    explicit Handler(const Node &node)
    {
        auto param = masked<ucp_am_handler_param_t>(UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                    UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                    UCP_AM_HANDLER_PARAM_FIELD_ARG);
        param.id = ID;
        param.arg = this;
        param.cb = [](void *arg, const void *, size_t, void *data, size_t length,
                      const ucp_am_recv_param_t *about) {
            auto *self = static_cast<Handler *>(arg);
            self->calls++;
            self->is_rndv = about->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV;
            self->data = self->is_rndv ? Bytes() : bytes_at(data, length);
            self->reply_ep =
                about->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP ? about->reply_ep : nullptr;
            return UCS_OK;
        };
        ok(ucp_worker_set_am_recv_handler(node.worker, &param));
    }

    void call(ucp_ep_h ep, const Bytes &sent, uint32_t flags = 0)
    {
        const int before = calls;
        Op().flags(flags).am_send(ep, ID, {}, sent).finish();
        until([&] { return calls > before; });
        require(!is_rndv, "the message is eager");
        same(sent, data);
    }

    static constexpr unsigned ID = 3;
    int calls = 0;
    bool is_rndv = false;
    Bytes data;
    ucp_ep_h reply_ep = nullptr;
};

class EagerSizes : public Unopened
{
protected:
    /* Both sides wait for their send before they post a receive. */
    void send_head_to_head(size_t size)
    {
        const Bytes sent = pattern(size, size);
        Op().send(ep, sent).finish();
        Op().send(b->connect(*a), sent).finish();
        for (const Node *node : {a, b}) {
            Bytes got = blank(size);
            Op().recv(*node, got).finish();
            same(sent, got);
        }
    }

    void expect_eager(size_t size)
    {
        Handler(*b).call(ep, pattern(size, 1));
        send_head_to_head(size);
    }
};
RUN_OVER(EagerSizes, every_transport());

/* The sizes are just below UCX 1.22's thresholds, so this passes there too. */
TEST_P(EagerSizes, ASendIsBufferedWhereUcxBuffersIt)
{
    open();
    expect_eager(over("self")  ? 2000
                 : over("cma") ? 5000
                 : over("shm") ? 500000
                 : over("tcp") ? 270000
                               : 35000);
}

TEST_P(EagerSizes, SoIsOneOnAnEndpointThatUcxWouldKeepOffSharedMemory)
{
    SKIP_ON_STOCK("would need tcp for this");
    if (!over("cma")) {
        GTEST_SKIP() << "this is about cma";
    }
    options.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    open();
    expect_eager(283000);

    Handler server(*b), client(*a);
    server.call(a->connect(*b), pattern(8, 1), UCP_AM_SEND_FLAG_REPLY);
    client.call(server.reply_ep, pattern(283000, 2));
}

class SharedNic : public EagerSizes
{
protected:
    void SetUp() override
    {
        Unopened::SetUp();
        options.context.field_mask |= UCP_PARAM_FIELD_ESTIMATED_NUM_PPN;
        options.context.estimated_num_ppn = 2;
        if (!IsSkipped()) {
            open();
        }
    }
};
RUN_OVER(SharedNic, only({"rc_mlx5", "rc_verbs"}));

TEST_P(SharedNic, ASendOfAMegabyteIsBuffered)
{
    expect_eager(1400000);
}

TEST_P(SharedNic, AReceiveMayComeWhileTheDataIsBeingFetched)
{
    const Bytes sent = pattern(300000, 1);
    for (int round = 0; round < 4; round++) {
        Bytes got = blank(round < 2 ? sent.size() : 100);
        Op send, recv;
        send.send(ep, sent);
        if (ucp_tag_message_h message = probe(*b, TAG, round % 2); round % 2) {
            recv.recv_probed(*b, got, message);
        } else {
            recv.recv(*b, got);
        }
        recv.finish(round < 2 ? UCS_OK : UCS_ERR_MESSAGE_TRUNCATED);
        send.finish();
        EXPECT_TRUE(round >= 2 || sent == got);
    }
}

TEST_F(Ucp, SendsToOneselfSurviveAForcedCloseFromACallback)
{
    SKIP_ON_STOCK("delivers them inside the send");
    Node &node = add_node(transport("self"));
    ucp_ep_h ep = node.connect(node);
    Bytes sent = pattern(8, 1), got = blank(8);
    Op trigger, send, close;

    trigger
        .then([&] {
            EXPECT_TRUE(send.send(ep, sent, 2).done());
            close.flags(UCP_EP_CLOSE_FLAG_FORCE).close(node, ep);
        })
        .recv(node, got, 1);
    Op().send(ep, pattern(8, 3), 1).finish();
    trigger.finish();
    close.finish();
    Op().recv(node, got, 2).finish();
    same(sent, got);
}

using Stale = Pair;
RUN_OVER(Stale, remote_transports());

TEST_P(Stale, ACallOnAClosedEndpointGetsAnError)
{
    SKIP_ON_STOCK("promises nothing");
    Window window(*b, ep, 8);
    Bytes data = pattern(8, 1);
    uint64_t one = 1, fetched;

    transfer(ep, *b);
    auto expect_errors = [&] {
        expect_error(Op().send(ep, data).wait());
        expect_error(Op().am_send(ep, 0, {}, data).wait());
        expect_error(Op().stream_send(ep, data).wait());
        expect_error(Op().stream_recv(ep, data).wait());
        expect_error(Op().put(ep, data, window.at(), window.key).wait());
        expect_error(Op().get(ep, data, window.at(), window.key).wait());
        expect_error(
            Op().atomic(ep, UCP_ATOMIC_OP_ADD, 8, &one, &fetched, window.at(), window.key).wait());
        expect_error(Op().flush(ep).wait());
        expect_error(Op().close(*a, ep).wait());
        settle();
    };

    b->paused = true; /* so that the connection outlasts the close */
    Op().flags(UCP_EP_CLOSE_FLAG_FORCE).close(*a, ep).finish();
    logged(expect_errors);
    b->paused = false;
    settle();
    for (int i = 0; i < 5; i++) {
        transfer(a->connect(*b), *b); /* none of them may take its place */
    }
    logged(expect_errors);
    same(blank(8), window.read(0, 8));
}

TEST_P(Stale, AnIdleForcedCloseKeepsWhatThePeerHasSent)
{
    SKIP_ON_STOCK("wants peer error handling for a forced close");
    ucp_ep_h back = b->connect(*a);
    Bytes sent = pattern(8, 1), got = blank(8);

    transfer(ep, *b);
    transfer(back, *a);
    a->paused = true;
    Op().send(back, sent, 1).finish();
    Op().flags(UCP_EP_CLOSE_FLAG_FORCE).close(*a, ep).finish();
    a->paused = false;
    Op().recv(*a, got, 1).finish();
    same(sent, got);
}

size_t count_descriptors()
{
    size_t count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder) != nullptr) {
        count++;
    }
    closedir(folder);
    return count;
}

TEST_P(Stale, AReplyEndpointIsReleasedWhenItsClientClosesAndStillAnswers)
{
    SKIP_ON_STOCK("keeps such connections");
    Handler server(*b), client(*a);
    const Bytes question = pattern(8, 1), answer = pattern(100, 2);
    ucp_ep_h first_reply_ep = nullptr;

    transfer(ep, *b);
    const size_t before = count_descriptors();
    for (int i = 0; i < 30; i++) {
        ucp_ep_h each = a->connect(*b);
        server.call(each, question, UCP_AM_SEND_FLAG_REPLY);
        client.call(server.reply_ep, answer);
        first_reply_ep = i == 0 ? server.reply_ep : first_reply_ep;
        Op().close(*a, each).finish();
    }
    until([&] { return count_descriptors() < before + 10; });
    settle();
    client.call(first_reply_ep, answer);
    transfer(a->connect(*b), *b);
}

TEST_P(Stale, RepliesToAClientThatHasClosedKeepTheirOrder)
{
    SKIP_ON_STOCK("needs the client's progress to send");
    Handler server(*b);
    std::deque<Bytes> sent;
    std::deque<Op> sends;

    server.call(ep, pattern(8, 1), UCP_AM_SEND_FLAG_REPLY);
    Op().close(*a, ep).finish();
    a->paused = true;
    for (int i = 0; i < 10; i++) {
        sends.emplace_back().send(server.reply_ep, sent.emplace_back(pattern(8000 - i, i)));
        settle();
    }
    a->paused = false;
    for (const Bytes &expected : sent) {
        Bytes got = blank(expected.size());
        Op().recv(*a, got).finish();
        same(expected, got);
    }
    finish_all(sends);
}

TEST_P(Stale, StreamDataOfAClientThatHasClosedWaitsForTheServersEndpoint)
{
    Handler server(*b);
    Bytes sent = pattern(100, 1), got = blank(100);

    server.call(ep, sent, UCP_AM_SEND_FLAG_REPLY);
    Op().stream_send(ep, sent).finish();
    Op().close(*a, ep).finish();
    settle();
    Op().flags(UCP_STREAM_RECV_FLAG_WAITALL).stream_recv(b->connect(*a), got).finish();
    same(sent, got);
}

TEST_P(Stale, AForkedChildGetsErrorsFromAnInheritedWorker)
{
    SKIP_ON_STOCK("hangs, or disturbs the parent");
    Window window(*b, ep, 8, UCP_MEM_MAP_ALLOCATE), user_window(*b, ep, 8);
    Bytes data = pattern(8, 1), got = blank(8);
    Op posted, sync;

    transfer(ep, *b);
    posted.recv(*a, got, 1);
    sync.send_sync(ep, data, 2);
    settle();
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        b->paused = true;
        const Lines log = logged([&] {
            expect_error(Op().send(ep, data).wait());
            expect_error(Op().put(ep, data, window.at(), window.key).wait());
            expect_error(Op().put(ep, data, user_window.at(), user_window.key).wait());
            expect_error(Op().recv(*a, got).wait());
            expect_error(Op().flush(*a).wait());
            expect_error(posted.wait());
            expect_error(sync.wait());
            ucp_ep_h other;
            expect_error(a->try_connect(to_address(b->address().data()), &other));
        });
        EXPECT_EQ(1U, count_containing(log, "forked"));
        fflush(stdout);
        _exit(HasFailure());
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(0, status);

    same(blank(8), window.read(0, 8));
    Op().recv(*b, got, 2).finish();
    sync.finish();
    Op().send(b->connect(*a), data, 1).finish();
    posted.finish();
}

} // namespace
