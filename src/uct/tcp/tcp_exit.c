/*
 * What happens when a process calls exit() with interfaces open. The kernel would go on sending its
 * output, but the next frame from the peer, such as a flow-control update, would reset the
 * connection and drop the rest. So exit() waits for the acknowledgements. Other threads may still
 * be using the interfaces meanwhile.
 */
#include <uct/tcp/tcp_queue.h>

#include <ucs/debug/log.h>

#include <linux/sock_diag.h>
#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* The result of one check of all interfaces. */
typedef struct {
    size_t output;            /* bytes that connected peers have yet to acknowledge */
    bool has_completed_sends; /* some are on a connection with no unfinished sends */
    bool may_block_peer;      /* a peer may be waiting for us to read, perhaps in its own exit */
} uct_tcp_exit_state_t;

/* Changed under the alarm lock, which fork() holds. */
static UCS_LIST_HEAD(uct_tcp_open_ifaces);

/* Unlocks tx_lock, which another thread may have held at the fork, so that the child can close. */
static void uct_tcp_ifaces_in_child(void)
{
    uct_tcp_iface_t *iface;

    ucs_list_for_each (iface, &uct_tcp_open_ifaces, link) {
        iface->tx_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    }
}

static void uct_tcp_watch_forks(void)
{
    pthread_atfork(NULL, NULL, uct_tcp_ifaces_in_child);
}

void uct_tcp_iface_set_listed(uct_tcp_iface_t *iface, bool is_open)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, uct_tcp_watch_forks);
    ucs_alarm_lock();
    if (is_open) {
        iface->pid = getpid();
        ucs_list_add_tail(&uct_tcp_open_ifaces, &iface->link);
    } else {
        ucs_list_del(&iface->link);
    }
    ucs_alarm_unlock();
}

/* Writes only copied frames, since the program's buffers may be gone. Returns the bytes left. */
static size_t uct_tcp_iface_write_copies(uct_tcp_iface_t *iface)
{
    uct_tcp_queue_t *queue;
    size_t left = 0;

    ucs_list_for_each (queue, &iface->queues, link) {
        if (queue->count == 1 && queue->error == 0 && queue->ep->error == 0) {
            uct_tcp_queue_write(queue);
            left += queue->iov[0].iov_len;
        }
        queue->ep->tx->is_abandoned |= uct_tcp_queue_has_unfinished_sends(queue);
    }
    return left;
}

static bool uct_tcp_has_event(int fd, short event)
{
    return poll(&(struct pollfd){fd, event, 0}, 1, 0) != 0;
}

/* The kernel closes the receive window at over half of the buffer, so a quarter is a safe test. */
static bool uct_tcp_socket_may_be_full(const uct_tcp_socket_t *socket)
{
    uint32_t memory[SK_MEMINFO_VARS] = {0};
    socklen_t size = sizeof(memory);

    return getsockopt(socket->fd, SOL_SOCKET, SO_MEMINFO, memory, &size) != 0 ||
           memory[SK_MEMINFO_RMEM_ALLOC] > memory[SK_MEMINFO_RCVBUF] / 4;
}

/* Returns false if the interface is locked. */
static bool uct_tcp_iface_check_at_exit(uct_tcp_iface_t *iface, uct_tcp_exit_state_t *state)
{
    const uct_tcp_socket_t *socket;

    ucs_alarm_set(&iface->send_alarm, 0);
    if (pthread_mutex_trylock(&iface->tx_lock) != 0) {
        return false;
    }
    state->output += uct_tcp_iface_write_copies(iface);
    state->may_block_peer |= uct_tcp_has_event(iface->listener.fd, POLLIN);
    ucs_list_for_each (socket, &iface->sockets, link) {
        int bytes = 0;
        ioctl(socket->fd, SIOCOUTQ, &bytes);
        if (bytes > 1 && !uct_tcp_has_event(socket->fd, POLLRDHUP)) {
            state->output += bytes;
            state->has_completed_sends |= !socket->is_abandoned;
        }
        state->may_block_peer |= uct_tcp_socket_may_be_full(socket);
    }
    pthread_mutex_unlock(&iface->tx_lock);
    return true;
}

/*
 * Returns false if a lock was taken, so that the check is incomplete. Locks are only tried, since a
 * signal handler may call exit() while its thread holds one. A child skips the interfaces that it
 * has inherited: their output is its parent's.
 */
static bool uct_tcp_check_at_exit(uct_tcp_exit_state_t *state)
{
    const pid_t pid = getpid();
    bool has_seen_all = true;
    uct_tcp_iface_t *iface;

    if (!ucs_alarm_trylock()) {
        return false;
    }
    ucs_list_for_each (iface, &uct_tcp_open_ifaces, link) {
        if (iface->pid == pid) {
            has_seen_all &= uct_tcp_iface_check_at_exit(iface, state);
        }
    }
    ucs_alarm_unlock();
    return has_seen_all;
}

/*
 * This waits as long as closing an interface does, but only for the short time in two cases. Input
 * cannot be discarded here, so a peer that our full buffer blocks might be waiting for us in turn.
 * And if the output grows, another thread is sending, and may never stop.
 */
static __attribute__((destructor)) void uct_tcp_at_exit(void)
{
    uct_tcp_wait_t wait = uct_tcp_wait_start();
    bool waits_long = false, has_grown = false, has_warned = false;
    size_t output = SIZE_MAX;

    for (;;) {
        uct_tcp_exit_state_t state = {0};
        if (uct_tcp_check_at_exit(&state)) {
            has_grown |= state.output > output;
            output = state.output;
            waits_long = state.has_completed_sends && !state.may_block_peer && !has_grown;
        }
        if (output == 0) {
            return;
        }

        const ucs_time_t stalled_s = uct_tcp_wait_pause(&wait, output) / UCS_NSEC_PER_SEC;
        if (stalled_s >=
            (waits_long ? UCT_TCP_LONG_CLOSE_TIMEOUT_S : UCT_TCP_SHORT_CLOSE_TIMEOUT_S)) {
            return;
        }
        if (stalled_s >= UCT_TCP_SHORT_CLOSE_TIMEOUT_S && !has_warned) {
            has_warned = true;
            ucs_warn(
                "closing waits for the tcp peers of this exiting process to receive the last %zu "
                "bytes that were sent; their programs have to call progress",
                output);
        }
    }
}
