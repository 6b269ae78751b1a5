/*
 * Writing a send queue to its socket. While the program makes no call, the async thread does that
 * from a timer, the send alarm. The async thread only writes, and the worker handles the results
 * later.
 */
#include <uct/tcp/tcp_queue.h>

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>

/*
 * A batch is written within ALARM_NS, plus RETRY_NS if tx_lock was taken. While a socket stays
 * full, the alarm's period doubles up to MAX_NS.
 */
#define UCT_TCP_ALARM_NS       (500 * UCS_NSEC_PER_USEC)
#define UCT_TCP_ALARM_RETRY_NS (250 * UCS_NSEC_PER_USEC)
#define UCT_TCP_ALARM_MAX_NS   (128 * UCS_NSEC_PER_MSEC)

static void uct_tcp_queue_rewind(uct_tcp_queue_t *queue)
{
    queue->iov[0] = (struct iovec){queue->bytes, 0};
    queue->first = 0;
    queue->count = 1;
    queue->has_completed_sends = queue->is_stuck = queue->has_refused = false;
}

ucs_status_t uct_tcp_queue_take(uct_tcp_ep_t *ep)
{
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);

    uct_tcp_queue_t *queue =
        iface->spare_count > 0 ? iface->spares[--iface->spare_count] : malloc(sizeof(*queue));
    if (ucs_unlikely(queue == NULL)) {
        return uct_base_ep_fail(&ep->super, UCS_ERR_NO_MEMORY, "no memory for a tcp send queue");
    }

    uct_tcp_queue_rewind(queue);
    queue->worker_has_tried = false;
    queue->error = 0;
    queue->comp_count = 0;
    queue->comp_capacity = UCT_TCP_FIRST_COMPS;
    queue->comps = queue->first_comps;
    queue->ep = ep;
    ep->queue = queue;
    ucs_list_add_tail(&iface->queues, &queue->link);
    return UCS_OK;
}

void uct_tcp_queue_detach(uct_tcp_queue_t *queue)
{
    queue->ep->queue = NULL;
    ucs_list_del(&queue->link);
}

void uct_tcp_queue_release(uct_tcp_iface_t *iface, uct_tcp_queue_t *queue)
{
    if (ucs_unlikely(queue->comps != queue->first_comps)) {
        free(queue->comps);
    }
    if (iface->spare_count < UCT_TCP_SPARE_QUEUES) {
        iface->spares[iface->spare_count++] = queue;
    } else {
        free(queue);
    }
}

ucs_status_t uct_tcp_queue_grow(uct_tcp_queue_t *queue)
{
    uct_tcp_comp_t *comps = malloc(2 * queue->comp_capacity * sizeof(*comps));
    if (comps == NULL) {
        return uct_base_ep_fail(&queue->ep->super, UCS_ERR_NO_MEMORY,
                                "no memory to keep track of %zu tcp sends", queue->comp_count);
    }

    memcpy(comps, queue->comps, queue->comp_count * sizeof(*comps));
    if (queue->comps != queue->first_comps) {
        free(queue->comps);
    }
    queue->comps = comps;
    queue->comp_capacity *= 2;
    return UCS_OK;
}

static void uct_tcp_queue_advance(uct_tcp_queue_t *queue, size_t sent)
{
    queue->ep->written += sent;
    for (; queue->first < queue->count; queue->first++) {
        struct iovec *iov = &queue->iov[queue->first];
        if (sent < iov->iov_len) {
            *iov = (struct iovec){(char *)iov->iov_base + sent, iov->iov_len - sent};
            return;
        }
        sent -= iov->iov_len;
    }
    uct_tcp_queue_rewind(queue);
}

bool uct_tcp_queue_write(uct_tcp_queue_t *queue)
{
    uct_tcp_ep_t *ep = queue->ep;
    struct msghdr message = {.msg_iov = &queue->iov[queue->first],
                             .msg_iovlen = queue->count - queue->first};
    const struct iovec *iov = message.msg_iov;

    if (!uct_tcp_queue_has_bytes(queue) || queue->error != 0 || ep->error != 0) {
        return false;
    }
    const bool is_first = ep->written == 0 && ep->tx->connecting;
    if (ucs_unlikely(is_first)) {
        ucs_socket_refresh(ep->tx->fd, &ep->peer.any, sizeof(ep->peer));
    }

    ssize_t sent = message.msg_iovlen == 1
                       ? send(ep->tx->fd, iov->iov_base, iov->iov_len, MSG_NOSIGNAL)
                       : sendmsg(ep->tx->fd, &message, MSG_NOSIGNAL);
    queue->is_stuck = true;
    if (ucs_unlikely(sent <= 0)) {
        queue->error = ucs_socket_must_wait() ? 0 : errno;
        return false;
    }
    uct_tcp_queue_advance(queue, sent);
    if (ucs_unlikely(is_first)) {
        /* If the connect timeout stayed on, it would also end a connection to a slow reader. */
        ucs_socket_set(ep->tx->fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 0);
    }
    return true;
}

/* A burst sets the timer once in each of its periods, however many sends the burst has. */
void uct_tcp_queue_set_alarm(uct_tcp_iface_t *iface, bool is_urgent)
{
    if (iface->send_alarm_ns == 0 || (is_urgent && iface->send_alarm_ns > UCT_TCP_ALARM_NS)) {
        iface->send_alarm_ns = UCT_TCP_ALARM_NS;
        ucs_alarm_lock();
        ucs_alarm_set(&iface->send_alarm, UCT_TCP_ALARM_NS);
        ucs_alarm_unlock();
    }
}

/* A full socket that the worker keeps retrying is left to the worker, whose cache has the data. */
ucs_time_t uct_tcp_iface_send_in_background(ucs_alarm_t *alarm)
{
    uct_tcp_iface_t *iface = ucs_container_of(alarm, uct_tcp_iface_t, send_alarm);
    bool has_written = false, has_more = false;
    uct_tcp_queue_t *queue;

    if (pthread_mutex_trylock(&iface->tx_lock) != 0) {
        return UCT_TCP_ALARM_RETRY_NS;
    }
    ucs_list_for_each (queue, &iface->queues, link) {
        if (!queue->is_stuck || !queue->worker_has_tried) {
            has_written |= uct_tcp_queue_write(queue);
        }
        queue->worker_has_tried = false;
        has_more |= uct_tcp_queue_has_bytes(queue) && queue->error == 0 && queue->ep->error == 0;
    }

    ucs_time_t delay_ns = !has_more     ? 0
                          : has_written ? UCT_TCP_ALARM_NS
                                        : ucs_min(2 * iface->send_alarm_ns, UCT_TCP_ALARM_MAX_NS);
    iface->send_alarm_ns = delay_ns;
    pthread_mutex_unlock(&iface->tx_lock);
    return delay_ns;
}
