#include <ucs/async/watch.h>

#include <ucs/async/async_fwd.h>
#include <ucs/debug/log.h>
#include <ucs/sys/fork.h>
#include <ucs/sys/sys.h>

#include <errno.h>

#define UCS_WATCH_RETRY_NS (10 * UCS_NSEC_PER_MSEC)

static void ucs_watch_on_event(int fd, ucs_event_set_types_t events, void *arg)
{
    ucs_watch_raise(arg);
}

ucs_status_t ucs_watch_init(ucs_watch_t *watch)
{
    *watch = (ucs_watch_t){.fd = ucs_fork_withhold(epoll_create1(EPOLL_CLOEXEC))};
    ucs_list_head_init(&watch->expired);
    if (watch->fd < 0) {
        ucs_error("cannot create an epoll descriptor: %m%s", ucs_errno_cure(errno));
        return ucs_status_from_errno(errno);
    }

    /* Edge-triggered, or the thread would spin until the owner's next progress call. */
    ucs_status_t status = ucs_async_set_event_handler(
        UCS_ASYNC_MODE_THREAD, watch->fd, UCS_EVENT_SET_EVREAD | UCS_EVENT_SET_EDGE_TRIGGERED,
        ucs_watch_on_event, watch, NULL);
    if (status != UCS_OK) {
        ucs_fork_close(watch->fd);
        return status;
    }

    watch->enabled = true;
    return UCS_OK;
}

void ucs_watch_cleanup(ucs_watch_t *watch)
{
    ucs_async_remove_handler(watch->fd, 1);
    ucs_fork_close(watch->fd);
}

ucs_status_t ucs_watch_enable(ucs_watch_t *watch, bool enable)
{
    if (watch->enabled == enable) {
        return UCS_OK;
    }

    /* Events that are already waiting count as a new edge. */
    ucs_status_t status = ucs_async_modify_handler(watch->fd, (enable ? UCS_EVENT_SET_EVREAD : 0) |
                                                                  UCS_EVENT_SET_EDGE_TRIGGERED);
    if (status == UCS_OK) {
        watch->enabled = enable;
    }
    return status;
}

ucs_status_t ucs_watch_set(ucs_watch_t *watch, int operation, int fd, uint32_t events, void *tag)
{
    struct epoll_event event = {.events = events, .data.ptr = tag};
    return epoll_ctl(watch->fd, operation, fd, &event) == 0 ? UCS_OK : ucs_status_from_errno(errno);
}

void ucs_watch_close(ucs_watch_t *watch, int fd)
{
    epoll_ctl(watch->fd, EPOLL_CTL_DEL, fd, NULL);
    ucs_fork_close(fd);
}

unsigned ucs_watch_collect(ucs_watch_t *watch, struct epoll_event *events, unsigned max)
{
    /* Clear the flag first, so that an event which epoll_wait() misses sets it again. */
    __atomic_store_n(&watch->raised, false, __ATOMIC_SEQ_CST);
    int count = epoll_wait(watch->fd, events, max, 0);
    if (count != 0) {
        ucs_watch_raise(watch);
    }
    return count < 0 ? 0 : count;
}

/*
 * While a watch has expired timers, its epoll set contains the always-readable descriptor, with the
 * tag of the first such timer.
 */
static ucs_time_t ucs_watch_timer_expire(ucs_alarm_t *alarm)
{
    ucs_watch_timer_t *timer = ucs_container_of(alarm, ucs_watch_timer_t, alarm);
    ucs_watch_t *watch = timer->watch;

    if (ucs_list_is_empty(&watch->expired) &&
        ucs_watch_set(watch, EPOLL_CTL_ADD, ucs_alarm_ready_fd(), EPOLLIN, timer->tag) != UCS_OK) {
        return UCS_WATCH_RETRY_NS;
    }
    timer->has_expired = true;
    ucs_list_add_tail(&watch->expired, &timer->link);
    return 0;
}

ucs_status_t ucs_watch_timer_init(ucs_watch_timer_t *timer, ucs_watch_t *watch, void *tag)
{
    *timer = (ucs_watch_timer_t){.watch = watch, .tag = tag};
    return ucs_alarm_init(&timer->alarm, ucs_watch_timer_expire);
}

void ucs_watch_timer_cleanup(ucs_watch_timer_t *timer)
{
    ucs_watch_timer_set(timer, 0);
    ucs_alarm_cleanup(&timer->alarm);
}

void ucs_watch_timer_set(ucs_watch_timer_t *timer, ucs_time_t delay_ns)
{
    ucs_watch_t *watch = timer->watch;

    if (delay_ns == 0 && !timer->is_set) {
        return;
    }
    timer->is_set = delay_ns > 0;

    ucs_alarm_lock();
    if (timer->has_expired) {
        timer->has_expired = false;
        ucs_list_del(&timer->link);
        if (ucs_list_is_empty(&watch->expired)) {
            epoll_ctl(watch->fd, EPOLL_CTL_DEL, ucs_alarm_ready_fd(), NULL);
        } else {
            ucs_watch_set(watch, EPOLL_CTL_MOD, ucs_alarm_ready_fd(), EPOLLIN,
                          ucs_list_head(&watch->expired, ucs_watch_timer_t, link)->tag);
        }
    }
    ucs_alarm_set(&timer->alarm, delay_ns);
    ucs_alarm_unlock();
}
