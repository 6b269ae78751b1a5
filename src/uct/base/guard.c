#include <uct/base/guard.h>

#include <ucs/sys/sys.h>

#include <errno.h>
#include <linux/futex.h>
#include <string.h>
#include <unistd.h>

#define UCT_GUARD_POLL_US 100

bool uct_guard_init(uct_guard_t *guard)
{
    pthread_mutexattr_t attributes;

    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    int error = pthread_mutex_init(&guard->lock, &attributes);
    pthread_mutexattr_destroy(&attributes);
    return error == 0;
}

bool uct_guard_enter(uct_guard_t *guard, struct iovec destination)
{
    int error = pthread_mutex_trylock(&guard->lock);

    if (error == EOWNERDEAD) {
        error = pthread_mutex_consistent(&guard->lock);
    }
    if (error == 0) {
        guard->destination.iov_base = destination.iov_base;
        __atomic_store_n(&guard->destination.iov_len, destination.iov_len, __ATOMIC_RELAXED);
    }
    return error == 0;
}

void uct_guard_leave(uct_guard_t *guard)
{
    pthread_mutex_unlock(&guard->lock);
}

/* The kernel's protocol for robust futexes keeps the holder's thread id in the lock's word. */
static pid_t uct_guard_holder(const uct_guard_t *guard)
{
    /* Pairs with the release in pthread_mutex_unlock(), which follows the write. */
    return __atomic_load_n(&guard->lock.__data.__lock, __ATOMIC_ACQUIRE) & FUTEX_TID_MASK;
}

/* A signal or a debugger stops a thread before or after process_vm_writev(), never inside it. */
static bool uct_guard_thread_is_stopped(pid_t thread)
{
    char stat[128];

    const char *name_end = ucs_sys_read_file(stat, sizeof(stat), "/proc/%d/stat", thread) > 0
                               ? strrchr(stat, ')')
                               : NULL;
    return name_end != NULL && name_end[1] == ' ' && (name_end[2] == 'T' || name_end[2] == 't');
}

bool uct_guard_try_revoke(uct_guard_t *guard)
{
    pid_t holder = uct_guard_holder(guard);
    if (holder == 0) {
        return true;
    }

    /* Zero the length first, so that a writer that we then find stopped sees it on resuming. */
    __atomic_store_n(&guard->destination.iov_len, 0, __ATOMIC_SEQ_CST);
    if (uct_guard_thread_is_stopped(holder)) {
        return true;
    }
    usleep(UCT_GUARD_POLL_US);
    return false;
}
