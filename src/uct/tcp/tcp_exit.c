/*
 * A process that calls exit() with interfaces open. The kernel would go on sending for it, but the
 * next frame from the peer, such as a grant of credit, would reset the connection and drop the
 * rest. So the exit waits for the acknowledgements. Other threads may still be using the
 * interfaces.
 */
#include <uct/tcp/tcp_queue.h>

#include <ucs/debug/log.h>

#include <linux/sock_diag.h>
#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* What one look at all interfaces has found. */
typedef struct {
    size_t output;            /* what peers that are still there have yet to acknowledge */
    bool has_completed_sends; /* some of that is on a connection with no unfinished sends */
    bool may_block_peer;      /* a peer may be waiting for us to read, perhaps in its own exit */
} uct_tcp_exit_state_t;

/* Changed under the alarm lock, which fork() holds. */
static UCS_LIST_HEAD(uct_tcp_open_ifaces);

/* The child may close what it has inherited, though another thread was sending at the fork. */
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

/* Writes what has been copied, and returns what is left. The program's buffers may be gone. */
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

/* The kernel closes the window somewhere above half of the buffer. */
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
 * Returns false if it has not seen everything. Locks are only tried, since a signal handler may
 * call exit() while its thread holds one. What a child has inherited is its parent's to send.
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
 * This is as patient as closing an interface, with two exceptions. Input cannot be thrown away
 * here, so a peer that it blocks might wait for us in turn. And another thread may send for ever.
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
            ucs_warn("closing waits for the tcp peers of this exiting process to take the last %zu "
                     "bytes that were sent; their programs have to call progress",
                     output);
        }
    }
}
