/*
 * The async thread and its handlers. A timer is a timerfd, so every handler is identified by a
 * descriptor. One lock guards all of the state, and is dropped only to wait and to call a handler.
 */
#include <ucs/async/async_fwd.h>
#include <ucs/datastruct/list.h>
#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>
#include <ucs/time/time.h>

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

#define UCS_ASYNC_BATCH    16
#define UCS_ASYNC_SLICE_NS (100 * UCS_NSEC_PER_USEC) /* the least that the kernel allows */

_Static_assert(POLLIN == EPOLLIN && POLLOUT == EPOLLOUT && POLLERR == EPOLLERR &&
                   POLLHUP == EPOLLHUP,
               "poll and epoll share the code that translates events");

struct ucs_async_context {
    ucs_async_mode_t mode;
};

typedef struct {
    ucs_async_event_cb_t cb; /* NULL if the descriptor has no handler */
    void *arg;
    ucs_async_context_t *context;
    uint32_t serial; /* lets the thread ignore events of the descriptor's previous handler */
    ucs_event_set_types_t events;
    bool is_timer;
    bool is_polled;
} ucs_async_handler_t;

/* A handler that is running. It lives on the stack of the thread that runs it. */
typedef struct {
    ucs_list_link_t link;
    pthread_t thread;
    int fd;
} ucs_async_call_t;

typedef struct {
    bool is_running;
    pthread_t id;
    int epoll_fd;
    int stop_fd;
} ucs_async_thread_t;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t call_ended;
    ucs_list_link_t calls;
    ucs_async_handler_t *handlers; /* indexed by descriptor */
    int capacity;
    uint32_t last_serial;
    unsigned num_threaded; /* handlers that need the thread */
    ucs_async_thread_t thread;
} ucs_async = {.lock = PTHREAD_MUTEX_INITIALIZER,
               .call_ended = PTHREAD_COND_INITIALIZER,
               .calls = UCS_LIST_INITIALIZER(&ucs_async.calls, &ucs_async.calls)};

static ucs_status_t ucs_async_fail(const char *action)
{
    ucs_error("cannot %s: %m%s", action, ucs_errno_cure(errno));
    return ucs_status_from_errno(errno);
}

static ucs_async_handler_t *ucs_async_find(int fd)
{
    bool found = fd >= 0 && fd < ucs_async.capacity && ucs_async.handlers[fd].cb != NULL;

    return found ? &ucs_async.handlers[fd] : NULL;
}

static uint32_t ucs_async_to_kernel(ucs_event_set_types_t events)
{
    return (events & UCS_EVENT_SET_EVREAD ? EPOLLIN : 0) |
           (events & UCS_EVENT_SET_EVWRITE ? EPOLLOUT : 0) |
           (events & UCS_EVENT_SET_EDGE_TRIGGERED ? EPOLLET : 0);
}

static ucs_event_set_types_t ucs_async_from_kernel(uint32_t ready)
{
    return (ready & EPOLLIN ? UCS_EVENT_SET_EVREAD : 0) |
           (ready & EPOLLOUT ? UCS_EVENT_SET_EVWRITE : 0) |
           (ready & (EPOLLERR | EPOLLHUP) ? UCS_EVENT_SET_EVERR : 0);
}

static bool ucs_async_is_called_elsewhere(int fd)
{
    ucs_async_call_t *call;

    ucs_list_for_each (call, &ucs_async.calls, link) {
        if (call->fd == fd && !pthread_equal(call->thread, pthread_self())) {
            return true;
        }
    }
    return false;
}

static bool ucs_async_thread_is_in_handler(void)
{
    ucs_async_call_t *call;

    ucs_list_for_each (call, &ucs_async.calls, link) {
        if (pthread_equal(call->thread, ucs_async.thread.id)) {
            return true;
        }
    }
    return false;
}

/*
 * Runs the handler of `fd` without the lock, if it still subscribes to one of the `ready` events.
 */
static void ucs_async_call(int fd, uint32_t ready)
{
    const ucs_async_handler_t handler = ucs_async.handlers[fd];
    ucs_event_set_types_t events =
        ucs_async_from_kernel(ready) & (handler.events | UCS_EVENT_SET_EVERR);
    ucs_async_call_t call = {.thread = pthread_self(), .fd = fd};
    uint64_t periods;

    if (handler.events == 0 || events == 0 || ucs_async_is_called_elsewhere(fd) ||
        (handler.is_timer && read(fd, &periods, sizeof(periods)) < 0)) {
        return;
    }

    ucs_list_add_tail(&ucs_async.calls, &call.link);
    pthread_mutex_unlock(&ucs_async.lock);
    handler.cb(fd, handler.is_timer ? 0 : events, handler.arg);
    pthread_mutex_lock(&ucs_async.lock);
    ucs_list_del(&call.link);
    pthread_cond_broadcast(&ucs_async.call_ended);
}

static void ucs_async_thread_close(ucs_async_thread_t *thread)
{
    close(thread->epoll_fd);
    close(thread->stop_fd);
    thread->is_running = false;
}

static bool ucs_async_thread_is_self(void)
{
    return ucs_async.thread.is_running && pthread_equal(ucs_async.thread.id, pthread_self());
}

/*
 * Since Linux 6.12, a thread that asks for short time slices gets a core as soon as it wakes, and
 * does not wait for a computing thread's slice to end. Its share of the CPU stays the same.
 */
static void ucs_async_thread_ask_for_short_slices(void)
{
    /* The first version of struct sched_attr, which older C libraries do not declare. */
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime_ns, deadline_ns, period_ns;
    } attr = {0};

    if (syscall(SYS_sched_getattr, 0, &attr, sizeof(attr), 0) == 0 && attr.policy == SCHED_OTHER) {
        attr.runtime_ns = UCS_ASYNC_SLICE_NS;
        syscall(SYS_sched_setattr, 0, &attr, 0);
    }
}

static void *ucs_async_thread_main(void *unused)
{
    struct epoll_event ready[UCS_ASYNC_BATCH];

    pthread_setname_np(pthread_self(), "async");
    ucs_async_thread_ask_for_short_slices();
    pthread_mutex_lock(&ucs_async.lock);
    while (ucs_async_thread_is_self() && ucs_async.num_threaded > 0) {
        int epoll_fd = ucs_async.thread.epoll_fd;

        pthread_mutex_unlock(&ucs_async.lock);
        int count = TEMP_FAILURE_RETRY(epoll_wait(epoll_fd, ready, UCS_ASYNC_BATCH, -1));
        if (count < 0) {
            ucs_async_fail("wait for events");
        }
        pthread_mutex_lock(&ucs_async.lock);
        if (count < 0) {
            break;
        }

        for (int i = 0; i < count; i++) {
            int fd = (int)ready[i].data.u64;
            const ucs_async_handler_t *handler = ucs_async_find(fd);

            if (handler != NULL && handler->serial == ready[i].data.u64 >> 32) {
                ucs_async_call(fd, ready[i].events);
            }
        }
    }

    /* The last handler was removed during a callback, so no other thread will join this one. */
    if (ucs_async_thread_is_self()) {
        ucs_async_thread_close(&ucs_async.thread);
        pthread_detach(pthread_self());
    }
    pthread_mutex_unlock(&ucs_async.lock);
    return NULL;
}

static ucs_status_t ucs_async_thread_start(ucs_async_thread_t *thread)
{
    struct epoll_event stop = {.events = EPOLLIN, .data.u64 = UINT64_MAX};
    sigset_t all, previous;

    thread->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    thread->stop_fd = eventfd(0, EFD_CLOEXEC);
    if (thread->epoll_fd >= 0 && thread->stop_fd >= 0 &&
        epoll_ctl(thread->epoll_fd, EPOLL_CTL_ADD, thread->stop_fd, &stop) == 0) {
        /* The thread inherits this mask, so the program's signals never reach it. */
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &previous);
        errno = pthread_create(&thread->id, NULL, ucs_async_thread_main, NULL);
        thread->is_running = errno == 0;
        pthread_sigmask(SIG_SETMASK, &previous, NULL);
    }
    if (thread->is_running) {
        return UCS_OK;
    }

    ucs_status_t status = ucs_async_fail("start the async thread");
    ucs_async_thread_close(thread);
    return status;
}

/*
 * Releases the lock, and stops the async thread if no handler needs it. A thread that is inside a
 * callback is not joined, since the callback may be waiting for a lock that our caller holds. That
 * thread exits by itself.
 */
static void ucs_async_unlock_and_stop_if_idle(void)
{
    ucs_async_thread_t thread = ucs_async.thread;
    bool is_idle =
        thread.is_running && ucs_async.num_threaded == 0 && !ucs_async_thread_is_in_handler();

    if (is_idle) {
        ucs_async.thread.is_running = false;
    }
    pthread_mutex_unlock(&ucs_async.lock);

    if (is_idle) {
        eventfd_write(thread.stop_fd, 1);
        pthread_join(thread.id, NULL);
        ucs_async_thread_close(&thread);
    }
}

/* epoll always reports errors, so a descriptor that is watched for nothing must leave the set. */
static int ucs_async_watch(int fd, ucs_async_handler_t *handler, ucs_event_set_types_t events)
{
    struct epoll_event watch = {.events = ucs_async_to_kernel(events),
                                .data.u64 = (uint64_t)handler->serial << 32 | fd};
    int operation = handler->events == 0 ? EPOLL_CTL_ADD
                    : events == 0        ? EPOLL_CTL_DEL
                                         : EPOLL_CTL_MOD;

    if (!handler->is_polled && (handler->events | events) != 0 &&
        epoll_ctl(ucs_async.thread.epoll_fd, operation, fd, &watch) != 0) {
        return -1;
    }
    handler->events = events;
    return 0;
}

static void ucs_async_before_fork(void)
{
    pthread_mutex_lock(&ucs_async.lock);
}

static void ucs_async_after_fork_in_parent(void)
{
    pthread_mutex_unlock(&ucs_async.lock);
}

/*
 * The child has no async thread. It closes the epoll set and timers, which are also its parent's.
 */
static void ucs_async_after_fork_in_child(void)
{
    ucs_async_call_t *call, *next;

    for (int fd = 0; fd < ucs_async.capacity; fd++) {
        if (ucs_async.handlers[fd].cb != NULL && ucs_async.handlers[fd].is_timer) {
            close(fd);
        }
        ucs_async.handlers[fd].cb = NULL;
    }
    ucs_list_for_each_safe (call, next, &ucs_async.calls, link) {
        if (!pthread_equal(call->thread, pthread_self())) {
            ucs_list_del(&call->link);
        }
    }
    if (ucs_async.thread.is_running) {
        ucs_async_thread_close(&ucs_async.thread);
    }
    ucs_async.num_threaded = 0;
    pthread_cond_init(&ucs_async.call_ended, NULL);
    pthread_mutex_unlock(&ucs_async.lock);
}

static void ucs_async_watch_forks(void)
{
    pthread_atfork(ucs_async_before_fork, ucs_async_after_fork_in_parent,
                   ucs_async_after_fork_in_child);
}

static ucs_status_t ucs_async_grow_table(int fd)
{
    if (fd < ucs_async.capacity) {
        return UCS_OK;
    }

    int capacity = ucs_align_up(fd + 1, 64);
    ucs_async_handler_t *handlers = realloc(ucs_async.handlers, capacity * sizeof(*handlers));
    if (handlers == NULL) {
        return ucs_async_fail("add an async handler");
    }
    memset(handlers + ucs_async.capacity, 0, (capacity - ucs_async.capacity) * sizeof(*handlers));
    ucs_async.handlers = handlers;
    ucs_async.capacity = capacity;
    return UCS_OK;
}

static ucs_status_t ucs_async_add(ucs_async_mode_t mode, int fd, ucs_event_set_types_t events,
                                  ucs_async_handler_t handler)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    if (mode >= UCS_ASYNC_MODE_LAST || handler.cb == NULL || fcntl(fd, F_GETFD) < 0) {
        ucs_error("an async handler needs a valid mode (%d), callback and descriptor (%d)", mode,
                  fd);
        return UCS_ERR_INVALID_PARAM;
    }

    pthread_once(&once, ucs_async_watch_forks);
    pthread_mutex_lock(&ucs_async.lock);
    handler.is_polled = mode == UCS_ASYNC_MODE_POLL;
    handler.serial = ++ucs_async.last_serial;

    ucs_status_t status =
        ucs_async_find(fd) != NULL ? UCS_ERR_ALREADY_EXISTS : ucs_async_grow_table(fd);
    if (status == UCS_OK && !handler.is_polled && !ucs_async.thread.is_running) {
        status = ucs_async_thread_start(&ucs_async.thread);
    }
    if (status == UCS_OK && ucs_async_watch(fd, &handler, events) != 0) {
        status = ucs_async_fail("watch a descriptor");
    }
    if (status == UCS_OK) {
        ucs_async.handlers[fd] = handler;
        ucs_async.num_threaded += !handler.is_polled;
    }
    ucs_async_unlock_and_stop_if_idle();
    return status;
}

ucs_status_t ucs_async_set_event_handler(ucs_async_mode_t mode, int event_fd,
                                         ucs_event_set_types_t events, ucs_async_event_cb_t cb,
                                         void *arg, ucs_async_context_t *async)
{
    return ucs_async_add(mode, event_fd, events,
                         (ucs_async_handler_t){.cb = cb, .arg = arg, .context = async});
}

ucs_status_t ucs_async_add_timer(ucs_async_mode_t mode, ucs_time_t interval,
                                 ucs_async_event_cb_t cb, void *arg, ucs_async_context_t *async,
                                 int *timer_id_p)
{
    /* A period of 0 would disarm the timer. */
    struct timespec period = {interval / UCS_NSEC_PER_SEC,
                              ucs_max(interval, 1ul) % UCS_NSEC_PER_SEC};
    int fd = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);

    /* Callers use the id 0 to mean "no timer". */
    if (fd == 0) {
        fd = fcntl(0, F_DUPFD_CLOEXEC, 1);
        close(0);
    }
    if (fd < 0) {
        return ucs_async_fail("create a timer");
    }

    /* The handler may look at its id before this call returns. */
    int previous_id = *timer_id_p;
    *timer_id_p = fd;
    timerfd_settime(fd, 0, &(struct itimerspec){period, period}, NULL);
    ucs_status_t status = ucs_async_add(
        mode, fd, UCS_EVENT_SET_EVREAD,
        (ucs_async_handler_t){.cb = cb, .arg = arg, .context = async, .is_timer = true});
    if (status != UCS_OK) {
        *timer_id_p = previous_id;
        close(fd);
    }
    return status;
}

ucs_status_t ucs_async_modify_handler(int fd, ucs_event_set_types_t events)
{
    ucs_status_t status = UCS_ERR_NO_ELEM;

    pthread_mutex_lock(&ucs_async.lock);
    ucs_async_handler_t *handler = ucs_async_find(fd);
    if (handler != NULL) {
        status = ucs_async_watch(fd, handler, events) == 0 ? UCS_OK
                                                           : ucs_async_fail("watch a descriptor");
    }
    pthread_mutex_unlock(&ucs_async.lock);
    return status;
}

ucs_status_t ucs_async_remove_handler(int id, int sync)
{
    ucs_async_handler_t removed = {.cb = NULL};

    pthread_mutex_lock(&ucs_async.lock);
    if (ucs_async_find(id) != NULL) {
        removed = ucs_async.handlers[id];
        ucs_async.handlers[id].cb = NULL;
        ucs_async_watch(id, &removed, 0);
    }

    /*
     * Wait even for a handler that was not found: it may have removed itself and still be running.
     */
    while (sync && ucs_async_is_called_elsewhere(id)) {
        pthread_cond_wait(&ucs_async.call_ended, &ucs_async.lock);
    }

    if (removed.is_timer) {
        close(id);
    }
    ucs_async.num_threaded -= removed.cb != NULL && !removed.is_polled;
    ucs_async_unlock_and_stop_if_idle();
    return removed.cb != NULL ? UCS_OK : UCS_ERR_NO_ELEM;
}

void ucs_async_poll(ucs_async_context_t *async)
{
    pthread_mutex_lock(&ucs_async.lock);
    for (int fd = 0; fd < ucs_async.capacity; fd++) {
        const ucs_async_handler_t *handler = ucs_async_find(fd);

        if (handler != NULL && handler->is_polled && (async == NULL || handler->context == async)) {
            struct pollfd probe = {fd, (short)ucs_async_to_kernel(handler->events), 0};

            if (poll(&probe, 1, 0) > 0) {
                ucs_async_call(fd, probe.revents);
            }
        }
    }
    pthread_mutex_unlock(&ucs_async.lock);
}

ucs_status_t ucs_async_context_create(ucs_async_mode_t mode, ucs_async_context_t **async_p)
{
    if (mode >= UCS_ASYNC_MODE_LAST) {
        ucs_error("there is no async mode %d", mode);
        return UCS_ERR_INVALID_PARAM;
    }

    *async_p = malloc(sizeof(**async_p));
    if (*async_p == NULL) {
        return ucs_async_fail("create an async context");
    }
    (*async_p)->mode = mode;
    return UCS_OK;
}

void ucs_async_context_destroy(ucs_async_context_t *async)
{
    pthread_mutex_lock(&ucs_async.lock);
    for (int fd = 0; async != NULL && fd < ucs_async.capacity; fd++) {
        if (ucs_async_find(fd) != NULL && ucs_async.handlers[fd].context == async) {
            pthread_mutex_unlock(&ucs_async.lock);
            ucs_warn("handler %d outlived its async context (%s mode)", fd,
                     ucs_async_mode_names[async->mode]);
            ucs_async_remove_handler(fd, 1);
            pthread_mutex_lock(&ucs_async.lock);
        }
    }
    pthread_mutex_unlock(&ucs_async.lock);
    free(async);
}
