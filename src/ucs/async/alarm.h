/*
 * One-shot timers that run a callback on the async thread, and cost no descriptor of their own: all
 * alarms of the process share one timerfd. Any thread may make these calls.
 *
 * Callbacks run under the alarm lock, which fork() waits for. They may take ucs_fork_lock(), and
 * may try other locks but not wait for them. In the child of a fork, inherited alarms do nothing.
 */
#pragma once

#include <ucs/datastruct/list.h>
#include <ucs/time/time.h>
#include <ucs/type/status.h>

#include <stdbool.h>

typedef struct ucs_alarm ucs_alarm_t;

/* Returns the delay until the alarm should fire again, or 0 to stop it. */
typedef ucs_time_t (*ucs_alarm_cb_t)(ucs_alarm_t *alarm);

struct ucs_alarm {
    ucs_alarm_cb_t cb;
    ucs_time_t due_ns; /* 0 unless it is set */
    unsigned generation;
    ucs_list_link_t link;
};

/* Logs a failure, and leaves its cause in errno. It cannot fail while another alarm exists. */
ucs_status_t ucs_alarm_init(ucs_alarm_t *alarm, ucs_alarm_cb_t cb);

/* The callback is not running when this returns. The caller must not hold the alarm lock. */
void ucs_alarm_cleanup(ucs_alarm_t *alarm);

/* Replaces the alarm's time. A delay of 0 cancels it. The caller holds the alarm lock. */
void ucs_alarm_set(ucs_alarm_t *alarm, ucs_time_t delay_ns);

/*
 * The alarm lock also guards the data that an alarm's owner shares with the callback. It is not
 * recursive.
 */
void ucs_alarm_lock(void);
bool ucs_alarm_trylock(void);
void ucs_alarm_unlock(void);

/*
 * Returns a descriptor that is always readable. A callback adds it to an epoll set to wake a thread
 * that sleeps on that set.
 */
int ucs_alarm_ready_fd(void);
