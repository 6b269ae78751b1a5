// Retries, flushing, injected failures, and peers in other processes that exit or die.
#include "fixture.h"

#include <chrono>
#include <csignal>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

class Failure : public ModelTest
{
protected:
    void TearDown() override
    {
        if (child > 0) {
            end_child(SIGKILL);
        }
        ModelTest::TearDown();
    }

    // Connects `a` to an end in a new process, which then runs `work` and exits with no clean-up.
    void connect_to_child(const std::function<void(End &)> &work)
    {
        int sockets[2];

        ASSERT_EQ(0, socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
        fflush(nullptr);
        child = fork();
        ASSERT_GE(child, 0);
        if (child == 0) {
            close(sockets[0]);
            be_child(sockets[1], work);
        }

        close(sockets[1]);
        a = std::make_unique<End>();
        ASSERT_TRUE(meet(*a, sockets[0]));
    }

    // An exception ends the child here, before it can go on to run the remaining tests.
    // NOLINTNEXTLINE(bugprone-exception-escape): that is the purpose
    static void be_child(int socket, const std::function<void(End &)> &work) noexcept
    {
        alarm(20);
        End end;
        if (meet(end, socket)) {
            work(end);
            exit(0);
        }
        exit(1);
    }

    // Returns once both ends are ready.
    static bool meet(End &end, int socket)
    {
        const Address own = end.address();
        Address other;
        char ready = 0;
        bool met = write(socket, &own, sizeof(own)) > 0 && read(socket, &other, sizeof(other)) > 0;

        if (met) {
            end.connect(other);
            met = write(socket, &ready, 1) == 1 && read(socket, &ready, 1) == 1;
        }
        close(socket);
        return met;
    }

    int end_child(int signal)
    {
        int status = -1;

        kill(child, signal);
        waitpid(child, &status, 0);
        child = 0;
        return status;
    }

    pid_t child = 0;
};

TEST_F(Failure, SendsWaitForReceivesAndStayInOrder)
{
    connect();
    a->fill(0);
    for (unsigned i = 0; i < 3; i++) {
        a->post(IBV_WR_SEND, a->piece(i, 1));
    }

    for (unsigned i = 0; i < 3; i++) {
        wait_count(MLX5_MODEL_RNR, count(MLX5_MODEL_RNR) + 10);
        b->post_receive({b->piece(i, 1)});
        EXPECT_EQ(IBV_WC_SUCCESS, a->send_status());
        EXPECT_EQ(IBV_WC_SUCCESS, b->wait(b->recv_cq).status);
    }
    EXPECT_EQ(0, memcmp(a->memory.data(), b->memory.data(), 3));
    EXPECT_EQ(3u, count(MLX5_MODEL_SEND));
}

TEST_F(Failure, RnrRetriesRunOut)
{
    Options options;
    options.rnr_retries = 3;
    connect(options);

    // The second send is dropped behind the first, which must not cost a retry of its own.
    a->write_wqe(Wqe(MLX5_OPCODE_SEND).pointer(a->piece(0, 8)));
    a->post(Wqe(MLX5_OPCODE_SEND).pointer(a->piece(0, 8)));
    EXPECT_EQ(MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR, a->wait_syndrome());
    EXPECT_EQ(4u, count(MLX5_MODEL_RNR));
    EXPECT_EQ(0u, count(MLX5_MODEL_TIMEOUT));
    EXPECT_EQ(IBV_QPS_RTS, b->state());
}

TEST_F(Failure, APeerThatIsLateToRtrIsRetried)
{
    Options patient;
    patient.timeout = 16;
    patient.retries = 7;
    End early(patient), late;
    early.connect(late.address());
    late.to_init();

    early.post(IBV_WR_ATOMIC_FETCH_AND_ADD, early.piece(0, 8));
    wait_count(MLX5_MODEL_TIMEOUT, 1);
    late.to_rtr(early.address());
    EXPECT_EQ(IBV_WC_SUCCESS, early.send_status());
    EXPECT_EQ(1u, late.word(0));
    EXPECT_EQ(IBV_EVENT_COMM_EST, late.wait_event());
}

TEST_F(Failure, AWrongPsnTimesOutAfterEveryRetry)
{
    Options options;
    options.send_psn = 5;
    options.timeout = 12;
    connect(options);

    const auto start = std::chrono::steady_clock::now();
    a->post(IBV_WR_RDMA_WRITE, a->piece(0, 8));
    EXPECT_EQ(IBV_WC_RETRY_EXC_ERR, a->send_status());
    EXPECT_GE(std::chrono::steady_clock::now() - start, std::chrono::nanoseconds(3 * 4096 << 12));
    EXPECT_EQ(3u, count(MLX5_MODEL_TIMEOUT));
}

TEST_F(Failure, AQpAnswersOnlyItsOwnPeer)
{
    connect();
    End stranger;
    stranger.connect(b->address());

    stranger.post(IBV_WR_RDMA_WRITE, stranger.piece(0, 8));
    EXPECT_EQ(IBV_WC_RETRY_EXC_ERR, stranger.send_status());
}

TEST_F(Failure, APortThatIsDownAnswersNothing)
{
    connect();
    model->set_port(0, false);
    EXPECT_EQ(IBV_EVENT_PORT_ERR, a->wait_event());
    a->post(IBV_WR_RDMA_WRITE, a->piece(0, 8));
    EXPECT_EQ(IBV_WC_RETRY_EXC_ERR, a->send_status());
    model->set_port(0, true);
    EXPECT_EQ(IBV_EVENT_PORT_ACTIVE, a->wait_event());
}

TEST_F(Failure, AnInjectedFailureHitsTheChosenWqeAndFlushesTheRest)
{
    constexpr unsigned num_writes = 4;

    for (unsigned victim = 0; victim < num_writes; victim++) {
        connect();
        a->word(0) = 1;
        model->fail_wqe(victim + 1, MLX5_OPCODE_RDMA_WRITE, MLX5_CQE_SYNDROME_REMOTE_OP_ERR);
        a->write_wqe(Wqe(MLX5_OPCODE_NOP));
        for (unsigned i = 0; i < num_writes; i++) {
            Wqe write = Wqe(MLX5_OPCODE_RDMA_WRITE).remote(a->peer, 8 * i).pointer(a->piece(0, 8));
            write.flags = 0;
            a->write_wqe(write);
        }
        a->ring();

        EXPECT_EQ(0, a->wait_syndrome());
        EXPECT_EQ(MLX5_CQE_SYNDROME_REMOTE_OP_ERR, a->wait_syndrome());
        for (unsigned i = victim + 1; i < num_writes; i++) {
            EXPECT_EQ(MLX5_CQE_SYNDROME_WR_FLUSH_ERR, a->wait_syndrome());
        }
        for (unsigned i = 0; i < num_writes; i++) {
            EXPECT_EQ(i < victim, b->word(8 * i));
        }
    }
    EXPECT_EQ(num_writes, count(MLX5_MODEL_ERROR));
}

TEST_F(Failure, TheErrorStateFlushesPresentAndFutureWork)
{
    connect();
    model->hold_sends(true);
    a->post(IBV_WR_RDMA_WRITE, a->piece(0, 8));
    a->post_receive({a->piece(0, 8)});
    a->to_state(IBV_QPS_ERR);

    for (int round = 0; round < 2; round++) {
        EXPECT_EQ(IBV_WC_WR_FLUSH_ERR, a->send_status());
        EXPECT_EQ(IBV_WC_WR_FLUSH_ERR, a->wait(a->recv_cq).status);
        a->post(IBV_WR_RDMA_WRITE, a->piece(0, 8));
        a->post_receive({a->piece(0, 8)});
    }
    EXPECT_EQ(6u, count(MLX5_MODEL_FLUSHED));
    EXPECT_EQ(0u, count(MLX5_MODEL_WRITE));
}

TEST_F(Failure, AQpWorksAgainAfterAReset)
{
    connect();
    a->post(IBV_WR_RDMA_WRITE, a->piece(0, 8));
    a->post(IBV_WR_SEND, a->piece(0, 8));
    wait_count(MLX5_MODEL_RNR, 1);

    a->to_state(IBV_QPS_RESET);
    b->to_state(IBV_QPS_RESET);
    a->connect(b->address());
    b->connect(a->address());
    b->post_receive({b->piece(0, 100)});
    a->post(IBV_WR_SEND, a->piece(0, 100));
    EXPECT_EQ(100u, b->wait(b->recv_cq).byte_len);
}

TEST_F(Failure, ALastPostLeavesBeforeItsProcessExits)
{
    connect_to_child([](End &end) {
        end.word(0) = 42;
        end.post(IBV_WR_RDMA_WRITE, end.piece(0, 8));
    });

    EXPECT_EQ(0, end_child(0));
    wait_until("the write", [&] { return __atomic_load_n(&a->word(0), __ATOMIC_ACQUIRE) == 42; });
}

TEST_F(Failure, ADeadPeerTimesOut)
{
    connect_to_child([](End &) { pause(); });
    EXPECT_NE(a->address().lid, a->peer.lid);
    EXPECT_NE(a->address().rkey, a->peer.rkey);
    a->post(IBV_WR_RDMA_READ, a->piece(0, 8));
    EXPECT_EQ(IBV_WC_SUCCESS, a->send_status());

    end_child(SIGKILL);
    a->post(IBV_WR_RDMA_READ, a->piece(0, 8));
    EXPECT_EQ(IBV_WC_RETRY_EXC_ERR, a->send_status());
}

TEST_F(Failure, APeerDiesWithRequestsInFlightAndAChildAlive)
{
    int life[2], born[2];
    ASSERT_EQ(0, pipe(life) | pipe(born));
    connect_to_child([&](End &) {
        char byte;
        close(life[1]);
        if (fork() == 0) {
            _exit(write(born[1], "", 1) + read(life[0], &byte, 1));
        }
        pause();
    });
    ASSERT_TRUE(is_readable(born[0], 10000));

    kill(child, SIGSTOP);
    waitpid(child, nullptr, WUNTRACED);
    a->post(IBV_WR_RDMA_WRITE, a->piece(0, 8));
    a->post(IBV_WR_RDMA_WRITE, a->piece(0, 8));
    EXPECT_EQ(0u, count(MLX5_MODEL_TIMEOUT));
    end_child(SIGKILL);
    EXPECT_EQ(IBV_WC_RETRY_EXC_ERR, a->send_status());
    EXPECT_EQ(IBV_WC_WR_FLUSH_ERR, a->send_status());

    for (int fd : {life[0], life[1], born[0], born[1]}) {
        close(fd);
    }
}

TEST_F(Failure, AForkedChildCannotUseOrBreakItsParentsContext)
{
    connect();
    child = fork();
    if (child == 0) {
        const bool refused = ibv_alloc_pd(a->context) == nullptr && errno == EACCES;
        _exit(refused && close(a->context->cmd_fd) == 0 ? 0 : 1);
    }

    EXPECT_EQ(0, end_child(0));
    a->post(IBV_WR_RDMA_WRITE, a->piece(0, 8));
    EXPECT_EQ(IBV_WC_SUCCESS, a->send_status());
}

TEST_F(Failure, ACutLinkRaisesNoEventAndTimesOutBothSides)
{
    Options second;
    second.device = 1;
    connect({}, second);
    model->set_link(1, false);
    for (End *end : {a.get(), b.get()}) {
        end->post(IBV_WR_RDMA_WRITE, end->piece(0, 8));
        EXPECT_EQ(IBV_WC_RETRY_EXC_ERR, end->send_status());
        EXPECT_FALSE(is_readable(end->context->async_fd, 0));
    }
}

TEST_F(Failure, AFailedDeviceStopsOnlyItsOwnQueuePairs)
{
    Options second;
    second.device = 1;
    connect({}, second);
    model->fail_device(1);
    EXPECT_EQ(IBV_EVENT_DEVICE_FATAL, b->wait_event());
    EXPECT_EQ(IBV_QPS_ERR, b->state());
    EXPECT_EQ(IBV_QPS_RTS, a->state());
}

TEST_F(Failure, ADelayedDeviceIsOvertaken)
{
    Options second;
    second.device = 1;
    connect({}, second);
    model->delay_sends(1, 60000000);
    const uint64_t before = model->count(1, MLX5_MODEL_WRITE);
    b->post(IBV_WR_RDMA_WRITE, b->piece(0, 8));
    a->post(IBV_WR_RDMA_WRITE, a->piece(0, 8));
    EXPECT_EQ(IBV_WC_SUCCESS, a->send_status());
    EXPECT_EQ(before, model->count(1, MLX5_MODEL_WRITE));
    model->delay_sends(1, 0);
    EXPECT_EQ(IBV_WC_SUCCESS, b->send_status());

    model->delay_sends(1, 20000);
    const auto start = std::chrono::steady_clock::now();
    b->post(IBV_WR_RDMA_WRITE, b->piece(0, 8));
    EXPECT_EQ(IBV_WC_SUCCESS, b->send_status());
    EXPECT_GE(std::chrono::steady_clock::now() - start, std::chrono::milliseconds(20));
    EXPECT_EQ(before + 2, model->count(1, MLX5_MODEL_WRITE));
}

TEST_F(Failure, ADeviceWithoutAtomicsRefusesThem)
{
    model->set_atomics(IBV_ATOMIC_NONE);
    connect();
    a->post(Wqe(MLX5_OPCODE_ATOMIC_FA).remote(a->peer).be64(1).be64(0).pointer(a->piece(0, 8)));
    EXPECT_EQ(MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR, a->wait_syndrome());
}
