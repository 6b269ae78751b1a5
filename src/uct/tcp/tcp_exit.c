/*
 * A process that calls exit() with interfaces open. The kernel would go on sending for it, but the
 * next frame from the peer, such as a grant of credit, would reset the connection and drop the
 * rest. So the exit waits for the acknowledgements. Other threads may still be using the
 * interfaces.
 */
#include <uct/tcp/tcp_queue.h>

#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>

/* Changed under the alarm lock. */
static UCS_LIST_HEAD(uct_tcp_open_ifaces);

void uct_tcp_iface_enlist(uct_tcp_iface_t *iface, bool is_open)
{
    ucs_alarm_lock();
    if (is_open) {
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

    ucs_alarm_set(&iface->send_alarm, 0);
    if (pthread_mutex_trylock(&iface->tx_lock) != 0) {
        return 1;
    }
    ucs_list_for_each (queue, &iface->queues, link) {
        if (queue->count == 1 && queue->error == 0 && queue->ep->error == 0) {
            uct_tcp_queue_write(queue);
            left += queue->iov[0].iov_len;
        }
    }
    pthread_mutex_unlock(&iface->tx_lock);
    return left;
}

/* What peers that are still there have yet to acknowledge. */
static size_t uct_tcp_iface_output(uct_tcp_iface_t *iface)
{
    size_t output = uct_tcp_iface_write_copies(iface);
    const uct_tcp_socket_t *socket;

    ucs_list_for_each (socket, &iface->sockets, link) {
        int bytes = 0;
        ioctl(socket->fd, SIOCOUTQ, &bytes);
        if (bytes > 1 && poll(&(struct pollfd){socket->fd, POLLRDHUP, 0}, 1, 0) == 0) {
            output += bytes;
        }
    }
    return output;
}

/* Locks are only tried, since a signal handler may call exit() while its thread holds one. */
static __attribute__((destructor)) void uct_tcp_at_exit(void)
{
    uct_tcp_wait_t wait = uct_tcp_wait_start();
    uct_tcp_iface_t *iface;
    size_t output;

    do {
        output = SIZE_MAX;
        if (ucs_alarm_trylock()) {
            output = 0;
            ucs_list_for_each (iface, &uct_tcp_open_ifaces, link) {
                output += uct_tcp_iface_output(iface);
            }
            ucs_alarm_unlock();
        }
    } while (output > 0 &&
             uct_tcp_wait_pause(&wait, output) < UCT_TCP_SHORT_PATIENCE_S * UCS_NSEC_PER_SEC);
}
