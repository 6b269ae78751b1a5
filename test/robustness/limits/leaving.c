/* What has been sent arrives, though its sender leaves or computes and its receiver is busy. */
#include "pair.h"

#include <sys/wait.h>

enum {
    MESSAGE_SIZE = 4096,
    MESSAGES = 100,
    BURST = 2000
};

/* Unless the pair is to be "fresh", it is connected by one small message each way. */
static void open_pair(void)
{
    char got[8];

    EXPECT_EQ(open_worker(), UCS_OK);
    swap_addresses();
    if (!has("fresh")) {
        start_listening();
        dial();
        EXPECT_EQ(finish(post_send("hello", 6)), UCS_OK);
        EXPECT_EQ(finish(post_recv(got, sizeof(got))), UCS_OK);
        meet();
    }
}

/* What send_all() sends then fits into the sender's kernel, but not into the receiver's. */
static void narrow_receive_buffers(void)
{
    setenv("UCX_TCP_RCVBUF", "32k", 1);
    setenv("UCX_TCP_SNDBUF", "1M", 1);
}

static void send_all(void)
{
    for (unsigned i = 0; i < MESSAGES; i++) {
        void *sent = client_payload(MESSAGE_SIZE, i);
        EXPECT_EQ(finish(post_send(sent, MESSAGE_SIZE)), UCS_OK);
        free(sent);
    }
}

static void receive_all(unsigned count, size_t size)
{
    void *got = client_blank(size);

    for (unsigned i = 0; i < count; i++) {
        EXPECT_EQ(finish(post_recv(got, size)), UCS_OK);
        EXPECT_PAYLOAD(got, size, i);
    }
    free(got);
}

/*
 * The peer sends, and then does a "flush", a "close" or neither before it ends. With "destroy" it
 * destroys its worker first, and with "exit" it runs the exit handlers. The parent is busy, and
 * writes before it reads. It stays busy until the peer has gone, or for a second if its receive
 * buffer is "narrow", or for 5 s if it is also "slow". With "fresh" it has not accepted the
 * connection, and its write makes another.
 */
static void sender_leaves(void)
{
    const ucp_request_param_t plain = {0};
    int status = -1;

    if (has("narrow")) {
        narrow_receive_buffers();
    } else {
        unsetenv("UCX_TCP_RCVBUF");
    }
    open_pair();

    if (!is_parent) {
        await_nudge();
        if (has("fresh")) {
            dial();
        }
        send_all();
        EXPECT_EQ(finish(has("flush")   ? ucp_worker_flush_nbx(worker, &plain)
                         : has("close") ? ucp_ep_close_nbx(ep, &plain)
                                        : NULL),
                  UCS_OK);
        if (has("destroy")) {
            close_worker();
        }
        if (has("exit")) {
            exit(0);
        }
        _exit(0);
    }

    nudge();
    if (has("narrow")) {
        sleep(has("slow") ? 5 : 1);
    } else {
        waitpid(peer, &status, 0);
        EXPECT_EQ(status, 0);
        peer = 0;
    }
    if (has("fresh")) {
        dial();
    }
    for (int i = 0; i < 2; i++) {
        void *note = post_send("a note", 7);
        if (UCS_PTR_IS_PTR(note)) {
            ucp_request_free(note);
        }
    }
    receive_all(MESSAGES, MESSAGE_SIZE);
}

/*
 * Both send and neither receives. Then both destroy their workers, or with "exit" only exit. If
 * they waited for each other, that would take two minutes, which is beyond the check's time limit.
 */
static void both_leave(void)
{
    narrow_receive_buffers();
    open_pair();
    if (has("fresh")) {
        dial();
    }
    nudge();
    await_nudge();
    send_all();
    nudge();
    await_nudge();
    if (!has("exit")) {
        close_worker();
        nudge();
        await_nudge();
    }
    exit(0);
}

/* The peer posts a burst, and makes no call until all has arrived; or with "exit" none at all. */
static void sender_computes(void)
{
    static void *payloads[BURST], *requests[BURST];

    open_pair();
    if (is_parent) {
        receive_all(BURST, 8);
        if (!has("exit")) {
            nudge();
            meet();
        }
        return;
    }

    for (unsigned i = 0; i < BURST; i++) {
        payloads[i] = client_payload(8, i);
    }
    for (unsigned i = 0; i < BURST; i++) {
        requests[i] = post_send(payloads[i], 8);
    }
    if (has("exit")) {
        exit(0);
    }
    await_nudge();
    for (unsigned i = 0; i < BURST; i++) {
        EXPECT_EQ(finish(requests[i]), UCS_OK);
    }
    meet();
}

/* $CUT silences the link, so a send completes but cannot arrive. */
static void close_on_a_cut_link(void)
{
    open_pair();
    if (!is_parent) {
        await_nudge();
        return;
    }
    shell(getenv("CUT"));
    EXPECT_EQ(finish(post_send("lost", 5)), UCS_OK);
    EXPECT_EQ(finish(ucp_ep_close_nbx(ep, &(ucp_request_param_t){0})), UCS_ERR_ENDPOINT_TIMEOUT);
    nudge();
}

const client_case_t leaving_cases[] = {{"departs", sender_leaves},
                                       {"both-leave", both_leave},
                                       {"computes", sender_computes},
                                       {"cut-close", close_on_a_cut_link},
                                       {0}};
