/*
 * Flushing. Data that our own kernel holds can still be lost: once the socket is closed, any input
 * resets the connection and drops the output. Data that the peer's kernel has acknowledged stays
 * readable there, even after a reset and even if the connection has not been accepted yet. So a
 * flush completes when the peer's kernel has acknowledged all that was sent before it.
 *
 * A kernel may delay its acknowledgement by 40 ms, so a flush that has to wait sends ASK_ACK. A
 * peer that reads this frame has its kernel acknowledge at once. A busy peer's kernel acknowledges
 * a few milliseconds later, in answer to our kernel's tail loss probe.
 */
#include <uct/tcp/tcp_queue.h>

#include <ucs/debug/log.h>

#include <errno.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>

/* An acknowledgement raises no event, so a timer wakes a sleeping worker, at growing intervals. */
#define UCT_TCP_MIN_SLEEP_NS (50 * UCS_NSEC_PER_USEC)
#define UCT_TCP_MAX_SLEEP_NS (128 * UCS_NSEC_PER_MSEC)

struct uct_tcp_flush {
    ucs_list_link_t link;
    uct_tcp_comp_t until;
};

/* Updates ep->acknowledged. The caller holds tx_lock, so that ep->written cannot change. */
static void uct_tcp_ep_read_acknowledged(uct_tcp_ep_t *ep)
{
    int unacknowledged;

    /* After a crossing, the peer reads our new socket only once it has all of the old one. */
    if (ep->old_tx != NULL || ep->has_lost_output) {
        return;
    }
    if (ioctl(ep->tx->fd, SIOCOUTQ, &unacknowledged) != 0) {
        uct_base_ep_fail(&ep->super, ucs_status_from_errno(errno),
                         "cannot flush the tcp connection to %s: %m",
                         uct_tcp_sockaddr_name(&ep->tx->peer).text);
    } else if (ep->written > ep->acknowledged + unacknowledged) {
        ep->acknowledged = ep->written - unacknowledged;
    }
}

/* Whether a flush up to this position is done. The sends before it must have completed first. */
static bool uct_tcp_ep_is_flushed(const uct_tcp_ep_t *ep, uint64_t end)
{
    const uct_tcp_queue_t *queue = ep->queue;

    return ep->acknowledged >= end &&
           (queue == NULL || queue->comp_count == 0 || queue->comps[0].end > end);
}

/* Writes any batch, and asks for an acknowledgement if need be. The caller holds tx_lock. */
static ucs_status_t uct_tcp_ep_start_flush(uct_tcp_ep_t *ep)
{
    ucs_status_t status = uct_tcp_ep_drain(ep);
    if (status != UCS_OK) {
        return status;
    }

    const bool has_asked = ep->written == ep->asked_at;
    if (!has_asked) {
        ep->flush_end = ep->written;
    }
    if (ep->acknowledged < ep->flush_end) {
        uct_tcp_ep_read_acknowledged(ep);
    }
    if (ep->super.status == UCS_OK && ep->acknowledged < ep->flush_end && !has_asked) {
        uct_tcp_ep_iface(ep)->asked_ns = ucs_time_now_ns();
        ep->asked_at = ep->written + sizeof(uct_tcp_frame_t);
        return uct_tcp_ep_send_word(ep, uct_tcp_frame(UCT_TCP_FRAME_ASK_ACK, 0));
    }
    return ep->super.status;
}

ucs_status_t uct_tcp_ep_flush(uct_ep_h tl_ep, unsigned flags, uct_completion_t *comp)
{
    uct_tcp_ep_t *ep = (uct_tcp_ep_t *)tl_ep;
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);

    /* Without a queue the async thread changes nothing, so an idle flush needs no lock. */
    if (ep->queue == NULL && ep->written == ep->acknowledged) {
        return UCS_OK;
    }

    pthread_mutex_lock(&iface->tx_lock);
    ucs_status_t status = uct_tcp_ep_start_flush(ep);
    pthread_mutex_unlock(&iface->tx_lock);
    bool follows_another = ep->is_flushing && !ucs_list_is_empty(&ep->flushes);
    if (status != UCS_OK || (uct_tcp_ep_is_flushed(ep, ep->flush_end) && !follows_another)) {
        return status;
    }

    if (!ep->is_flushing) {
        ep->is_flushing = true;
        ucs_list_head_init(&ep->flushes);
        ucs_list_add_tail(&iface->flushing, &ep->flushing_link);
        if (iface->armed) {
            ucs_watch_timer_set(&iface->flush_timer, UCT_TCP_MIN_SLEEP_NS);
        }
    }
    if (comp != NULL) {
        uct_tcp_flush_t *flush = malloc(sizeof(*flush));
        if (flush == NULL) {
            return uct_base_ep_fail(&ep->super, UCS_ERR_NO_MEMORY, "no memory for a tcp flush");
        }
        flush->until = (uct_tcp_comp_t){comp, ep->flush_end};
        ucs_list_add_tail(&ep->flushes, &flush->link);
    }
    return UCS_INPROGRESS;
}

static void uct_tcp_ep_poll_acknowledged(uct_tcp_ep_t *ep)
{
    uct_tcp_iface_t *iface = uct_tcp_ep_iface(ep);

    if (ep->acknowledged < ep->flush_end) {
        pthread_mutex_lock(&iface->tx_lock);
        uct_tcp_ep_read_acknowledged(ep);
        pthread_mutex_unlock(&iface->tx_lock);
    }
}

/* Moves the flushes that are done to the list, or all of them if the endpoint is stopping. */
static void uct_tcp_ep_collect_flushes(uct_tcp_ep_t *ep, ucs_list_link_t *list, bool is_stopping)
{
    uct_tcp_flush_t *flush, *next;

    uct_tcp_ep_poll_acknowledged(ep);
    ucs_list_for_each_safe (flush, next, &ep->flushes, link) {
        if (!is_stopping && !uct_tcp_ep_is_flushed(ep, flush->until.end)) {
            return;
        }
        if (flush->until.end > ep->acknowledged) {
            uct_completion_update_status(flush->until.comp, ep->super.status);
        }
        ucs_list_del(&flush->link);
        ucs_list_add_tail(list, &flush->link);
    }
    if (is_stopping || uct_tcp_ep_is_flushed(ep, ep->flush_end)) {
        ep->is_flushing = false;
        ucs_list_del(&ep->flushing_link);
    }
}

void uct_tcp_ep_take_flushes(uct_tcp_ep_t *ep, ucs_list_link_t *list)
{
    if (ep->is_flushing) {
        uct_tcp_ep_collect_flushes(ep, list, true);
    }
}

unsigned uct_tcp_finish_flushes(ucs_list_link_t *list)
{
    uct_tcp_flush_t *flush, *next;
    unsigned count = 0;

    ucs_list_for_each_safe (flush, next, list, link) {
        uct_completion_finish(flush->until.comp, UCS_OK);
        free(flush);
        count++;
    }
    return count;
}

unsigned uct_tcp_iface_complete_flushes(uct_tcp_iface_t *iface)
{
    UCS_LIST_HEAD(done);
    uct_tcp_ep_t *ep, *next;
    unsigned count = 0;

    ucs_list_for_each_safe (ep, next, &iface->flushing, flushing_link) {
        uct_tcp_ep_collect_flushes(ep, &done, false);
        count += !ep->is_flushing;
    }
    if (ucs_list_is_empty(&iface->flushing)) {
        ucs_watch_timer_set(&iface->flush_timer, 0);
    }
    return count + uct_tcp_finish_flushes(&done);
}

void uct_tcp_iface_arm_for_flushes(uct_tcp_iface_t *iface)
{
    ucs_time_t sleep_ns = 0;

    if (!ucs_list_is_empty(&iface->flushing)) {
        sleep_ns = ucs_max((ucs_time_now_ns() - iface->asked_ns) / 2, UCT_TCP_MIN_SLEEP_NS);
    }
    ucs_watch_timer_set(&iface->flush_timer, ucs_min(sleep_ns, UCT_TCP_MAX_SLEEP_NS));
}
