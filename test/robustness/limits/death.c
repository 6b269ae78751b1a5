/* Peers that die, stop, fork or are cut off. */
#include "regions.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

#define SLACK_S 4
#define HUGE    (32 * MiB) /* more than a connection holds */

static void kill_peer(bool reap)
{
    peer_may_die = true;
    kill(peer, SIGKILL);
    if (reap) {
        waitpid(peer, NULL, 0);
        peer = 0;
    }
}

static void expect_one_failure(ucs_status_t status, double by_s)
{
    AWAIT(failures > 0);
    EXPECT(now_s() < by_s + SLACK_S);
    for (int i = 0; i < 1000; i++) {
        ucp_worker_progress(worker);
    }
    EXPECT_EQ(failures, 1);
    EXPECT_EQ(failure, status);
}

static char *own_region;
static uint64_t peer_region;
static ucp_rkey_h peer_key;

/* Each side offers memory of its own. Afterwards neither calls progress any more. */
static void connect_and_settle(void)
{
    own_region = client_blank(HUGE);
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                   .address = own_region,
                                   .length = HUGE};
    uint64_t packed[128];
    ucp_mem_h mem;
    void *key;
    size_t size;

    connect_pair();
    EXPECT_EQ(ucp_mem_map(context, &params, &mem), UCS_OK);
    EXPECT_EQ(ucp_rkey_pack(context, mem, &key, &size), UCS_OK);
    tell(&own_region, sizeof(own_region));
    tell(key, size);
    hear(&peer_region, sizeof(peer_region));
    hear(packed, sizeof(packed));
    EXPECT_EQ(ucp_ep_rkey_unpack(ep, packed, &peer_key), UCS_OK);
}

/* Options: "idle", "reaped", and "forked" for a peer that leaves a child behind. */
static void peer_dies(void)
{
    uint64_t one = 1, fetched;
    ucp_request_param_t add = {.op_attr_mask =
                                   UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                               .datatype = ucp_dt_make_contig(sizeof(one)),
                               .reply_buffer = &fetched};
    void *requests[3], *buffer = client_blank(HUGE);
    unsigned count = 0;

    connect_and_settle();
    if (!is_parent) {
        if (!has("forked") || fork() == 0) {
            nudge();
        }
        pause();
    }

    await_nudge();
    if (!has("idle")) {
        requests[count++] =
            ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &one, 1, peer_region, peer_key, &add);
        requests[count++] = post_send(buffer, HUGE);
        requests[count++] = ucp_ep_flush_nbx(ep, &(ucp_request_param_t){0});
    }
    for (int i = 0; i < 100000; i++) {
        ucp_worker_progress(worker);
    }
    EXPECT_EQ(failures, 0);
    kill_peer(has("reaped"));
    expect_one_failure(UCS_ERR_CONNECTION_RESET, now_s() + 1);
    while (count > 0) {
        EXPECT_EQ(finish(requests[--count]), UCS_ERR_CONNECTION_RESET);
    }
}

static void all_are_killed(void)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .length = MiB,
                                   .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_h mem;

    connect_pair();
    EXPECT_EQ(ucp_mem_map(context, &params, &mem), UCS_OK);
    meet();
    if (is_parent) {
        kill_peer(true);
        raise(SIGKILL);
    }
    pause();
}

/* The child has a context of its own, and gives up what it has inherited while that is open. */
static void live_as_a_child(void)
{
    ucp_context_h inherited_context = context;
    ucp_worker_h inherited = worker;
    void *sent = client_payload(MiB, 1), *got = client_blank(MiB);
    size_t size;

    EXPECT_EQ(open_worker(), UCS_OK);
    ucp_worker_h sender = worker;
    ucp_worker_destroy(inherited);
    ucp_cleanup(inherited_context);
    EXPECT_EQ(open_worker(), UCS_OK);
    ucp_worker_h receiver = worker;
    EXPECT_EQ(ucp_worker_get_address(receiver, &peer_address, &size), UCS_OK);
    void *receive = post_recv(got, MiB);

    worker = sender;
    EXPECT_EQ(open_ep(), UCS_OK);
    EXPECT(!UCS_PTR_IS_ERR(post_send(sent, MiB)));
    while (ucp_request_check_status(receive) == UCS_INPROGRESS) {
        ucp_worker_progress(receiver);
        step();
    }
    EXPECT_PAYLOAD(got, MiB, 1);
    _exit(0);
}

static void both_fork(void)
{
    void *sent = client_payload(4 * MiB, 2), *got = client_blank(4 * MiB);
    int status;

    connect_pair();
    void *send = post_send(sent, 4 * MiB);
    shell("true");
    pid_t child = fork();
    if (child == 0) {
        live_as_a_child();
    }
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    meet();

    EXPECT_EQ(finish(post_recv(got, 4 * MiB)), UCS_OK);
    EXPECT_EQ(finish(send), UCS_OK);
    EXPECT_PAYLOAD(got, 4 * MiB, 2);
    EXPECT_EQ(failures, 0);
    meet();
    dial(); /* the listening sockets have been spared too */
    exchange();
}

/* A put needs no answer to go on. The cases that use it have a keepalive interval of 1 s. */
static void *post_put(void)
{
    return ucp_put_nbx(ep, client_payload(HUGE, 3), HUGE, peer_region, peer_key,
                       &(ucp_request_param_t){0});
}

/* Lasts until the kernel's own probes are further apart than we would allow. */
static void *fill_the_window(void)
{
    void *put = post_put();

    for (double end = now_s() + 12; now_s() < end; usleep(1000)) {
        if (!has("mutual")) {
            ucp_worker_progress(worker);
        }
    }
    EXPECT_EQ(failures, 0);
    shell("ss -Htno | grep -q persist");
    return put;
}

/* $CUT silences the link. Options: "idle", and "full" for a window that has long been so. */
static void link_goes_silent(void)
{
    void *send = NULL;

    connect_and_settle();
    if (is_parent) {
        send = has("full") ? fill_the_window() : NULL;
        shell(getenv("CUT"));
        nudge();
    } else {
        await_nudge();
    }

    double cut_s = now_s();
    if (!has("idle") && !has("full")) {
        send = post_put();
    }
    expect_one_failure(UCS_ERR_ENDPOINT_TIMEOUT, cut_s + 4);
    EXPECT_EQ(finish(send), send != NULL ? UCS_ERR_ENDPOINT_TIMEOUT : UCS_OK);
}

static void handshake_goes_silent(void)
{
    EXPECT_EQ(open_worker(), UCS_OK);
    start_listening();
    if (is_parent) {
        await_nudge();
        dial();
        for (double end = now_s() + 6; now_s() < end; usleep(1000)) {
            ucp_worker_progress(worker);
        }
        EXPECT_EQ(failures, 0);
        shell(getenv("CUT"));
        expect_one_failure(UCS_ERR_ENDPOINT_TIMEOUT, now_s() + 4);
        nudge();
    } else {
        nudge();
        await_nudge();
    }
}

/* The peer is stopped with its window full. With "mutual", ours is full too, and we are busy.
 * With "mute", its sockets send no probes. */
static void peer_is_stopped(void)
{
    pid_t stopped = getpid();
    void *put;

    connect_and_settle();
    if (is_parent) {
        put = fill_the_window();
        nudge();
    } else {
        put = has("mutual") ? post_put() : NULL;
        for (int fd = 0; has("mute") && fd < 100; fd++) {
            setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){0}, sizeof(int));
        }
        if (fork() == 0) {
            kill(stopped, SIGSTOP);
            await_nudge();
            _exit(kill(stopped, SIGCONT));
        }
        wait(NULL);
    }

    EXPECT_EQ(finish(put), UCS_OK);
    EXPECT_EQ(finish(ucp_ep_flush_nbx(ep, &(ucp_request_param_t){0})), UCS_OK);
    meet();
    EXPECT_PAYLOAD(own_region, !is_parent || has("mutual") ? HUGE : 0, 3);
}

/* $CUT delays the connect until we are busy, so the peer's listener sees a silent connection. */
static void greeting_is_late(void)
{
    EXPECT_EQ(open_worker(), UCS_OK);
    swap_addresses();
    start_listening();
    if (is_parent) {
        shell(getenv("CUT"));
        dial();
        shell("nft flush ruleset");
        sleep(17);
    }
    meet();
    if (!is_parent) {
        dial();
    }
    exchange();
}

/* These take the place of the C library's, to hold up a copy at the worst moment. */
bool is_trapped;
int (*before_cma_read)(const struct iovec *remote);

ssize_t trapped_readv(pid_t pid, const struct iovec *local, size_t count,
                      const struct iovec *remote, size_t remote_count,
                      size_t flags) __asm__("process_vm_readv");
ssize_t trapped_writev(pid_t pid, const struct iovec *local, size_t count,
                       const struct iovec *remote, size_t remote_count,
                       size_t flags) __asm__("process_vm_writev");

ssize_t trapped_readv(pid_t pid, const struct iovec *local, size_t count,
                      const struct iovec *remote, size_t remote_count, size_t flags)
{
    if (is_trapped && is_parent) {
        is_trapped = false;
        await_nudge();
    }
    if (before_cma_read != NULL && (errno = before_cma_read(remote)) != 0) {
        return -1;
    }
    return syscall(SYS_process_vm_readv, pid, local, count, remote, remote_count, flags);
}

ssize_t trapped_writev(pid_t pid, const struct iovec *local, size_t count,
                       const struct iovec *remote, size_t remote_count, size_t flags)
{
    const struct iovec as_the_kernel_read_it = *remote;

    if (is_trapped) {
        is_trapped = false;
        nudge();
        if (has("slow")) {
            remote = &as_the_kernel_read_it;
            sleep(3);
        } else {
            raise(has("stopped") ? SIGSTOP : SIGKILL);
        }
    }
    return syscall(SYS_process_vm_writev, pid, local, count, remote, remote_count, flags);
}

void release_trapped_writer(void)
{
    peer_may_die = !has("slow") && !has("stopped");
    if (has("stopped")) {
        waitpid(peer, NULL, WUNTRACED);
        kill(peer, SIGCONT);
    }
    if (!peer_may_die) {
        await_nudge();
    }
}

/* The sender's write is "slow", or the sender is "stopped" on its way to it, or dies there.
 * With "put" the sender is to write all of it. */
static void receiver_aborts(void)
{
    const ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                       .flags = UCP_EP_CLOSE_FLAG_FORCE};
    char *buffer = client_payload(MiB, 4);

    connect_and_settle();
    if (!is_parent) {
        is_trapped = true;
        finish(post_send(buffer, MiB));
        nudge();
        return;
    }

    is_trapped = !has("put");
    void *receive = post_recv(buffer, MiB);
    if (has("put")) {
        await_nudge_in_progress();
    }
    AWAIT(!is_trapped);
    EXPECT_EQ(finish(ucp_ep_close_nbx(ep, &force)), UCS_OK);
    EXPECT(finish(receive) != UCS_OK);
    client_fill(buffer, MiB, 5);

    release_trapped_writer();
    EXPECT_PAYLOAD(buffer, MiB, 5);
}

/* The sender dies after its announcement, and a stranger gets its id and its buffer's address. */
static void pid_is_reused(void)
{
    char *got = client_blank(MiB), *place = NULL, command[64];
    ucp_tag_recv_info_t info;

    connect_pair();
    if (!is_parent) {
        place = mmap(NULL, 4096 * MiB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        mprotect(place, MiB, PROT_READ);
        tell(&place, sizeof(place));
        finish(post_send(place, MiB));
    }
    hear(&place, sizeof(place));
    AWAIT(ucp_tag_probe_nb(worker, 0, 0, 0, &info) != NULL);

    pid_t dead = peer;
    kill_peer(true);
    snprintf(command, sizeof(command), "echo %d >/proc/sys/kernel/ns_last_pid", dead - 1);
    shell(command);
    pid_t stranger = fork();
    if (stranger == 0) {
        void *same = mmap(place, 2 * MiB, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        client_fill(same, MiB, 6);
        raise(SIGSTOP);
    }
    EXPECT_EQ(stranger, dead);
    waitpid(stranger, NULL, WUNTRACED);

    client_fill(got, MiB, 7);
    EXPECT(finish(post_recv(got, MiB)) != UCS_OK);
    EXPECT_PAYLOAD(got, MiB, 7);
    kill(stranger, SIGKILL);
}

const client_case_t death_cases[] = {{"dies", peer_dies},
                                     {"all-killed", all_are_killed},
                                     {"fork", both_fork},
                                     {"silent", link_goes_silent},
                                     {"silent-handshake", handshake_goes_silent},
                                     {"stopped", peer_is_stopped},
                                     {"late", greeting_is_late},
                                     {"abort", receiver_aborts},
                                     {"pid", pid_is_reused},
                                     {0}};
