#include <ucs/async/watch.h>

#include <ucs/async/async_fwd.h>
#include <ucs/debug/log.h>
#include <ucs/sys/fork.h>
#include <ucs/sys/sys.h>

#include <errno.h>

static void ucs_watch_on_event(int fd, ucs_event_set_types_t events, void *arg)
{
    ucs_watch_raise(arg);
}

ucs_status_t ucs_watch_init(ucs_watch_t *watch)
{
    *watch = (ucs_watch_t){.fd = ucs_fork_withhold(epoll_create1(EPOLL_CLOEXEC))};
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
    /* Lowered first: an event that the wait below misses raises it again. */
    __atomic_store_n(&watch->raised, false, __ATOMIC_SEQ_CST);
    int count = epoll_wait(watch->fd, events, max, 0);
    if (count != 0) {
        ucs_watch_raise(watch);
    }
    return count < 0 ? 0 : count;
}
