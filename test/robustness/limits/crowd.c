/* Many processes on one host, as an ordinary user; and senders that leave before their receiver
 * looks. */
#include "pair.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum {
    MAX_WORKERS = 128,
    MAX_LOCAL_WORKERS = 8
};

static struct {
    uint64_t addresses[MAX_WORKERS][128];
    unsigned arrived;
} * crowd;

static unsigned rank_count, worker_count;
static ucp_worker_h workers[MAX_LOCAL_WORKERS];

static void nap(bool calls_progress)
{
    unsigned events = 0;

    for (unsigned i = 0; calls_progress && i < worker_count; i++) {
        events += ucp_worker_progress(workers[i]);
    }
    if (events == 0) {
        usleep(100 * rank_count);
    }
}

static void await_arrivals(unsigned count, bool calls_progress)
{
    while (__atomic_load_n(&crowd->arrived, __ATOMIC_ACQUIRE) < count) {
        nap(calls_progress);
    }
}

static void arrive(void)
{
    __atomic_add_fetch(&crowd->arrived, 1, __ATOMIC_RELEASE);
}

/* The kernel refuses this once the user has more descriptors in flight than our limit. */
static void expect_few_in_flight(void)
{
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(int))];
    } control = {.header = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    struct msghdr message = {.msg_control = &control, .msg_controllen = sizeof(control)};
    int ends[2];

    EXPECT_EQ(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends), 0);
    memcpy(CMSG_DATA(&control.header), &(int){STDERR_FILENO}, sizeof(int));
    limit(RLIMIT_NOFILE, 32);
    EXPECT_EQ(sendmsg(ends[0], &message, 0), 0);
    close(ends[0]);
    close(ends[1]);
}

static void open_workers(unsigned rank)
{
    ucp_address_t *address;
    size_t size;

    EXPECT_EQ(open_worker(), UCS_OK);
    workers[0] = worker;
    for (unsigned i = 0; i < worker_count; i++) {
        if (i > 0) {
            EXPECT_EQ(ucp_worker_create(context, &(ucp_worker_params_t){0}, &workers[i]), UCS_OK);
        }
        EXPECT_EQ(ucp_worker_get_address(workers[i], &address, &size), UCS_OK);
        EXPECT(size <= sizeof(crowd->addresses[0]));
        memcpy(crowd->addresses[rank * worker_count + i], address, size);
        ucp_worker_release_address(workers[i], address);
    }
}

static void complete(void *request)
{
    while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS) {
        nap(true);
    }
    EXPECT_EQ(finish(request), UCS_OK);
}

static void send_to_all(unsigned rank)
{
    for (unsigned i = 0; i < worker_count; i++) {
        const uint64_t from = rank * worker_count + i;
        for (unsigned to = 0; to < rank_count * worker_count; to++) {
            ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                      .address = (ucp_address_t *)crowd->addresses[to]};
            EXPECT_EQ(ucp_ep_create(workers[i], &params, &ep), UCS_OK);
            complete(ucp_tag_send_nbx(ep, &from, sizeof(from), from, &(ucp_request_param_t){0}));
        }
    }
}

static void receive_from_all(void)
{
    for (unsigned i = 0; i < worker_count; i++) {
        for (uint64_t from = 0, got = -1; from < (uint64_t)rank_count * worker_count; from++) {
            complete(ucp_tag_recv_nbx(workers[i], &got, sizeof(got), from, -1,
                                      &(ucp_request_param_t){0}));
            EXPECT_EQ(got, from);
        }
    }
}

/* All send before any receives. With "stopped", the odd ranks are stopped while the even send. */
static void run_rank(unsigned rank)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_DUMPABLE, !has("no-proc"));
    limit(RLIMIT_NOFILE, 1024);
    open_workers(rank);

    const unsigned before = count_descriptors();
    arrive();
    if (has("stopped") && rank % 2 == 1) {
        raise(SIGSTOP);
    }
    await_arrivals(rank_count + 1, false);
    send_to_all(rank);
    arrive();
    await_arrivals(2 * rank_count + 2, false);
    receive_from_all();
    if (has("tcp")) {
        /* Every pair has connected twice, and each end drops one of the two sockets. */
        while (count_descriptors() > before + worker_count * (rank_count * worker_count - 1)) {
            nap(true);
        }
    } else {
        EXPECT(count_descriptors() <= before + rank_count - 1);
    }
    arrive();
    await_arrivals(3 * rank_count + 2, true);
}

static void all_to_all(void)
{
    pid_t ranks[MAX_WORKERS];
    int status = 0;

    if (!is_parent) {
        return;
    }
    worker_count = has("workers") ? MAX_LOCAL_WORKERS : 1;
    rank_count = has("workers") ? 8 : has("full-node") ? MAX_WORKERS : 40;
    crowd = mmap(NULL, sizeof(*crowd), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (unsigned rank = 0; rank < rank_count; rank++) {
        if ((ranks[rank] = fork()) == 0) {
            run_rank(rank);
            _exit(0);
        }
    }

    await_arrivals(rank_count, false);
    for (unsigned rank = 1; has("stopped") && rank < rank_count; rank += 2) {
        EXPECT(waitpid(ranks[rank], &status, WUNTRACED) > 0 && WIFSTOPPED(status));
    }
    arrive();
    if (has("stopped")) {
        await_arrivals(rank_count + 1 + rank_count / 2, false);
        expect_few_in_flight();
        for (unsigned rank = 1; rank < rank_count; rank += 2) {
            kill(ranks[rank], SIGCONT);
        }
    }
    await_arrivals(2 * rank_count + 1, false);
    expect_few_in_flight();
    arrive();
    for (unsigned rank = 0; rank < rank_count; rank++) {
        EXPECT(wait(&status) > 0 && status == 0);
    }
    for (peer = 0; wait(&status) > 0;) {
        EXPECT_EQ(status, 0);
    }
}

/* A peer that must be asked for its inbox, and is stopped, holds up only the send to it. */
static void unseen_peer_is_stopped(void)
{
    char got[8];

    prctl(PR_SET_DUMPABLE, 0);
    EXPECT_EQ(open_worker(), UCS_OK);
    swap_addresses();
    if (!is_parent) {
        raise(SIGSTOP);
        EXPECT_EQ(finish(post_recv(got, sizeof(got))), UCS_OK);
        EXPECT_EQ(strcmp(got, "message"), 0);
        meet();
        return;
    }

    EXPECT(waitpid(peer, NULL, WUNTRACED) == peer);
    EXPECT_EQ(open_ep(), UCS_OK);
    void *request = post_send("message", 8);
    for (double end = now_s() + 0.5; now_s() < end;) {
        step();
    }
    EXPECT(UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS);
    kill(peer, SIGCONT);
    EXPECT_EQ(finish(request), UCS_OK);
    meet();
}

static size_t farewell_size(unsigned n)
{
    return 1 + n * 613 % 2000;
}

enum {
    FAREWELLS = 200
};

static void send_and_leave(void)
{
    const ucp_request_param_t plain = {0};

    EXPECT_EQ(open_ep(), UCS_OK);
    for (unsigned n = 0; n < FAREWELLS; n++) {
        void *data = client_payload(farewell_size(n), n);
        EXPECT_EQ(finish(post_send(data, farewell_size(n))), UCS_OK);
        free(data);
    }
    if (has("flush")) {
        EXPECT_EQ(finish(ucp_ep_flush_nbx(ep, &plain)), UCS_OK);
    } else if (has("close")) {
        EXPECT_EQ(finish(ucp_ep_close_nbx(ep, &plain)), UCS_OK);
    } else if (has("force")) {
        const ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                           .flags = UCP_EP_CLOSE_FLAG_FORCE};
        EXPECT_EQ(finish(ucp_ep_close_nbx(ep, &force)), UCS_OK);
    } else if (has("destroy")) {
        close_worker();
    }
}

/* The receiver makes no call until the sender has gone. With "short", it has no descriptor then. */
static void sender_leaves(void)
{
    int status;

    prctl(PR_SET_DUMPABLE, !has("no-proc"));
    EXPECT_EQ(open_worker(), UCS_OK);
    swap_addresses();
    if (has("self")) {
        size_t size;
        EXPECT_EQ(ucp_worker_get_address(worker, &peer_address, &size), UCS_OK);
        send_and_leave();
    } else if (!is_parent) {
        if (has("old-kernel")) {
            deny(SYS_madvise, EINVAL);
        }
        await_nudge();
        send_and_leave();
        _exit(0);
    } else {
        if (has("short")) {
            ration(0);
        }
        nudge();
        EXPECT(waitpid(peer, &status, 0) == peer && status == 0);
        peer = 0;
    }
    if (has("answered")) {
        EXPECT_EQ(open_ep(), UCS_OK);
    }

    for (unsigned n = 0; n < FAREWELLS; n++) {
        void *got = client_blank(farewell_size(n));
        EXPECT_EQ(finish(post_recv(got, farewell_size(n))), UCS_OK);
        EXPECT_PAYLOAD(got, farewell_size(n), n);
        free(got);
    }
}

const client_case_t crowd_cases[] = {
    {"all-to-all", all_to_all}, {"unseen", unseen_peer_is_stopped}, {"leaves", sender_leaves}, {0}};
