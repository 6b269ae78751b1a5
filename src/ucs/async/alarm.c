/* The two descriptors of the alarms are open only while at least one alarm exists. */
#include <ucs/async/alarm.h>

#include <ucs/async/async_fwd.h>
#include <ucs/debug/log.h>
#include <ucs/sys/fork.h>
#include <ucs/sys/sys.h>

#include <errno.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

static struct {
    pthread_mutex_t setup_lock; /* guards the count, and the opening and closing of descriptors */
    unsigned count;
    int timer_fd;
    int ready_fd;
    unsigned generation; /* counts the forks that led to this process */

    pthread_mutex_t lock;
    ucs_list_link_t set;     /* the alarms that are set, in no order */
    ucs_time_t timer_due_ns; /* 0 if the timer is stopped */
} ucs_alarms = {.setup_lock = PTHREAD_MUTEX_INITIALIZER,
                .timer_fd = -1,
                .ready_fd = -1,
                .lock = PTHREAD_MUTEX_INITIALIZER,
                .set = UCS_LIST_INITIALIZER(&ucs_alarms.set, &ucs_alarms.set)};

void ucs_alarm_lock(void)
{
    pthread_mutex_lock(&ucs_alarms.lock);
}

bool ucs_alarm_trylock(void)
{
    return pthread_mutex_trylock(&ucs_alarms.lock) == 0;
}

void ucs_alarm_unlock(void)
{
    pthread_mutex_unlock(&ucs_alarms.lock);
}

int ucs_alarm_ready_fd(void)
{
    return ucs_alarms.ready_fd;
}

/* Makes sure that the timerfd fires no later than `due_ns`. */
static void ucs_alarms_wake_by(ucs_time_t due_ns)
{
    const struct itimerspec once = {
        .it_value = {due_ns / UCS_NSEC_PER_SEC, due_ns % UCS_NSEC_PER_SEC}};

    if (ucs_alarms.timer_due_ns == 0 || due_ns < ucs_alarms.timer_due_ns) {
        ucs_alarms.timer_due_ns = due_ns;
        timerfd_settime(ucs_alarms.timer_fd, TFD_TIMER_ABSTIME, &once, NULL);
    }
}

void ucs_alarm_set(ucs_alarm_t *alarm, ucs_time_t delay_ns)
{
    if (alarm->generation != ucs_alarms.generation) {
        return;
    }
    if (alarm->due_ns != 0) {
        ucs_list_del(&alarm->link);
        alarm->due_ns = 0;
    }
    if (delay_ns > 0) {
        alarm->due_ns = ucs_time_now_ns() + delay_ns;
        ucs_list_add_tail(&ucs_alarms.set, &alarm->link);
        ucs_alarms_wake_by(alarm->due_ns);
    }
}

/* The timer is edge-triggered and never read: setting it again clears it. */
static void ucs_alarms_on_timer(int fd, ucs_event_set_types_t events, void *arg)
{
    ucs_time_t earliest_ns = UCS_TIME_INFINITY;
    ucs_alarm_t *alarm, *next;

    ucs_alarm_lock();
    const ucs_time_t now_ns = ucs_time_now_ns();
    ucs_list_for_each_safe (alarm, next, &ucs_alarms.set, link) {
        if (alarm->due_ns <= now_ns) {
            ucs_time_t delay_ns = alarm->cb(alarm);
            if (delay_ns == 0) {
                ucs_alarm_set(alarm, 0);
                continue;
            }
            alarm->due_ns = ucs_time_now_ns() + delay_ns;
        }
        earliest_ns = ucs_min(earliest_ns, alarm->due_ns);
    }
    ucs_alarms.timer_due_ns = 0;
    if (earliest_ns != UCS_TIME_INFINITY) {
        ucs_alarms_wake_by(earliest_ns);
    }
    ucs_alarm_unlock();
}

static void ucs_alarms_close(void)
{
    ucs_fork_close(ucs_alarms.timer_fd);
    ucs_fork_close(ucs_alarms.ready_fd);
    ucs_alarms.timer_fd = ucs_alarms.ready_fd = -1;
    ucs_alarms.timer_due_ns = 0;
}

static void ucs_alarms_in_child(void)
{
    ucs_alarms_close();
    ucs_alarms.count = 0;
    ucs_alarms.generation++;
    ucs_list_head_init(&ucs_alarms.set);
    pthread_mutex_init(&ucs_alarms.setup_lock, NULL);
    ucs_alarm_unlock();
}

/*
 * These fork handlers are registered after those of ucs_fork_withhold(). So fork() takes the alarm
 * lock before the fork lock, in the same order as alarm callbacks do. In the child, the fork lock
 * has been released by the time that our handler runs.
 */
static void ucs_alarms_watch_forks(void)
{
    pthread_atfork(ucs_alarm_lock, ucs_alarm_unlock, ucs_alarms_in_child);
}

static ucs_status_t ucs_alarms_open(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    ucs_alarms.timer_fd = ucs_fork_withhold(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
    if (ucs_alarms.timer_fd >= 0) {
        ucs_alarms.ready_fd = ucs_fork_withhold(eventfd(1, EFD_CLOEXEC));
    }
    if (ucs_alarms.ready_fd < 0) {
        ucs_error("cannot create a timer: %m%s", ucs_errno_cure(errno));
        ucs_alarms_close();
        return ucs_status_from_errno(errno);
    }

    pthread_once(&once, ucs_alarms_watch_forks);
    ucs_status_t status = ucs_async_set_event_handler(
        UCS_ASYNC_MODE_THREAD, ucs_alarms.timer_fd,
        UCS_EVENT_SET_EVREAD | UCS_EVENT_SET_EDGE_TRIGGERED, ucs_alarms_on_timer, NULL, NULL);
    if (status != UCS_OK) {
        ucs_alarms_close();
    }
    return status;
}

ucs_status_t ucs_alarm_init(ucs_alarm_t *alarm, ucs_alarm_cb_t cb)
{
    *alarm = (ucs_alarm_t){.cb = cb, .generation = ucs_alarms.generation};

    pthread_mutex_lock(&ucs_alarms.setup_lock);
    ucs_status_t status = ucs_alarms.count == 0 ? ucs_alarms_open() : UCS_OK;
    ucs_alarms.count += status == UCS_OK;
    pthread_mutex_unlock(&ucs_alarms.setup_lock);
    return status;
}

void ucs_alarm_cleanup(ucs_alarm_t *alarm)
{
    if (alarm->generation != ucs_alarms.generation) {
        return;
    }
    ucs_alarm_lock();
    ucs_alarm_set(alarm, 0);
    ucs_alarm_unlock();

    pthread_mutex_lock(&ucs_alarms.setup_lock);
    if (--ucs_alarms.count == 0) {
        ucs_async_remove_handler(ucs_alarms.timer_fd, 1);
        ucs_alarms_close();
    }
    pthread_mutex_unlock(&ucs_alarms.setup_lock);
}
