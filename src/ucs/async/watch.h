/*
 * A watch is a set of descriptors that a polling loop can check without system calls: the async
 * thread waits on the set and raises a flag, and the owner then collects the events on its own
 * thread. The owner serialises all calls.
 */
#pragma once

#include <ucs/async/alarm.h>

#include <stdbool.h>
#include <stdint.h>
#include <sys/epoll.h>

typedef struct {
    bool raised;             /* set by the async thread; carries no data, so it needs no ordering */
    bool enabled;            /* the async thread is watching */
    int fd;                  /* the epoll descriptor; the owner may sleep until it is readable */
    ucs_list_link_t expired; /* its timers that have expired, under the alarm lock */
} ucs_watch_t;

/*
 * A timer that acts like a timerfd in the set, but needs no descriptor. Once it has expired, its
 * event is reported until the timer is set again.
 */
typedef struct {
    ucs_alarm_t alarm;
    ucs_watch_t *watch;
    void *tag;
    bool is_set;      /* running or expired */
    bool has_expired; /* under the alarm lock, as is the link */
    ucs_list_link_t link;
} ucs_watch_timer_t;

/* Creates an enabled watch. Logs a failure. */
ucs_status_t ucs_watch_init(ucs_watch_t *watch);
void ucs_watch_cleanup(ucs_watch_t *watch);

/*
 * An owner that polls for events anyway can disable the watch, so that they do not wake the async
 * thread.
 */
ucs_status_t ucs_watch_enable(ucs_watch_t *watch, bool enable);

/* Level-triggered. operation is EPOLL_CTL_ADD or _MOD. On failure, errno holds the cause. */
ucs_status_t ucs_watch_set(ucs_watch_t *watch, int operation, int fd, uint32_t events, void *tag);

/* Removes fd from the set before ucs_fork_close(), since a new child may still hold it open. */
void ucs_watch_close(ucs_watch_t *watch, int fd);

/*
 * Clears the flag and returns up to `max` events, without blocking. If there were any, the flag is
 * set again, so an event that the owner leaves unhandled is found at its next check.
 */
unsigned ucs_watch_collect(ucs_watch_t *watch, struct epoll_event *events, unsigned max);

/* Logs a failure, and leaves its cause in errno. */
ucs_status_t ucs_watch_timer_init(ucs_watch_timer_t *timer, ucs_watch_t *watch, void *tag);
void ucs_watch_timer_cleanup(ucs_watch_timer_t *timer);

/* A delay of 0 stops the timer. */
void ucs_watch_timer_set(ucs_watch_timer_t *timer, ucs_time_t delay_ns);

static inline bool ucs_watch_is_raised(const ucs_watch_t *watch)
{
    return __atomic_load_n(&watch->raised, __ATOMIC_RELAXED);
}

static inline void ucs_watch_raise(ucs_watch_t *watch)
{
    __atomic_store_n(&watch->raised, true, __ATOMIC_RELAXED);
}
