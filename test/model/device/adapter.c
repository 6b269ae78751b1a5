/*
 * The thread that plays the adapter, its lock, and what becomes of both at a fork and at exit.
 * It runs while the process has a device open.
 *
 * Clients spin, so the thread never does. Packets wake it. A doorbell is a plain store that cannot,
 * so it also looks for those after naps that lengthen while nothing happens.
 */
#include "engine.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define MIN_NAP_NS 20000
#define MAX_NAP_NS 1000000

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_uint num_waiting; /* for the lock */

/* Guards the start and end of the thread. Taken before the other lock. */
static pthread_mutex_t life_lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned num_contexts;
static pthread_t thread;
static pid_t process;

/* Under the main lock. */
static bool stopping;
static uint64_t last_work_ns;
static int saved_cancel_state;

/* Many calls made under the lock are cancellation points, which a system call would not expose. */
void model_lock(void)
{
    int cancel_state;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    num_waiting++;
    pthread_mutex_lock(&lock);
    num_waiting--;
    saved_cancel_state = cancel_state;
}

void model_unlock(void)
{
    const int cancel_state = saved_cancel_state;

    pthread_mutex_unlock(&lock);
    pthread_setcancelstate(cancel_state, NULL);
}

/* Does a bounded share of all that is waiting, and says whether there was any. */
bool model_adapter_pass(void)
{
    bool worked = model_cqs_watch_arming();

    model_control_watch_clock();
    worked |= model_doorbells_watch();
    worked |= model_landing_progress();
    worked |= model_fabric_deliver();
    worked |= model_requester_progress();
    model_fabric_wake_peers();
    if (worked) {
        last_work_ns = model_now_ns();
    }
    return worked;
}

/*
 * Asks for exact timers, and for a short time slice, which lets a waking thread displace a spinning
 * one at once. Neither needs privilege, and an older kernel ignores the second.
 */
static void ask_for_prompt_wakeups(void)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t slice_ns, deadline_ns, period_ns;
    } attr = {0};

    prctl(PR_SET_NAME, "mlx5-model");
    prctl(PR_SET_TIMERSLACK, 1000L);
    if (syscall(SYS_sched_getattr, 0, &attr, sizeof(attr), 0) == 0) {
        attr.slice_ns = 100000;
        syscall(SYS_sched_setattr, 0, &attr, 0);
    }
}

static void *run(void *unused)
{
    ask_for_prompt_wakeups();
    model_lock();
    while (!stopping) {
        struct timespec nap = {0};
        unsigned count;

        /* The lock is not fair, so a busy adapter also naps to let a command in. */
        if (!model_adapter_pass() || num_waiting != 0) {
            nap.tv_nsec = model_min(MIN_NAP_NS + (model_now_ns() - last_work_ns) / 4, MAX_NAP_NS);
        }

        struct pollfd *sockets = model_fabric_sockets(&count);
        model_unlock();
        ppoll(sockets, count, &nap, NULL);
        model_lock();
        model_fabric_serve_sockets();
    }
    model_unlock();
    return NULL;
}

static int start(void)
{
    sigset_t all, saved;
    int error = model_fabric_join();

    if (error != 0) {
        return error;
    }

    stopping = false;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    error = pthread_create(&thread, NULL, run, NULL);
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    if (error != 0) {
        model_fabric_leave();
    }
    return error;
}

/* Called for each context that opens. Returns 0 or an errno. */
int model_adapter_attach(void)
{
    pthread_mutex_lock(&life_lock);
    model_lock();
    model_control_read_settings();
    process = getpid();
    int error = num_contexts == 0 ? start() : 0;
    if (error == 0) {
        num_contexts++;
    } else {
        model_log("cannot join the fabric: %s", strerror(error));
    }
    model_unlock();
    pthread_mutex_unlock(&life_lock);
    return error;
}

void model_adapter_detach(void)
{
    pthread_mutex_lock(&life_lock);
    if (--num_contexts == 0) {
        model_lock();
        stopping = true;
        model_unlock();
        pthread_join(thread, NULL);

        model_lock();
        model_fabric_leave();
        model_counts_write();
        model_unlock();
    }
    pthread_mutex_unlock(&life_lock);
}

/* Whether the caller is a child of vfork, which shares our memory but not our descriptors. */
bool model_adapter_is_borrowed(void)
{
    return getpid() != process;
}

static void before_fork(void)
{
    pthread_mutex_lock(&life_lock);
    model_lock();
}

static void after_fork(void)
{
    model_unlock();
    pthread_mutex_unlock(&life_lock);
}

/* The child starts with nothing, and becomes a node of its own if it opens a device. */
static void after_fork_in_child(void)
{
    model_fabric_forget();
    model_landing_forget();
    model_objects_forget();
    model_counts_forget();
    num_contexts = 0;
    num_waiting = 0;
    process = getpid();
    after_fork();
}

__attribute__((constructor)) static void at_load(void)
{
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

/* A program's last post must leave, as it would on hardware. */
__attribute__((destructor)) static void at_exit(void)
{
    model_lock();
    model_adapter_pass();
    model_counts_write();
    model_unlock();
}
