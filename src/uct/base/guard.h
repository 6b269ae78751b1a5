/*
 * A guard lies in memory that two processes share. It lets the target of a cma write cancel the
 * write, or find out when it has ended.
 *
 * The writer holds the lock for one system call, and the kernel reads the destination from the
 * guard. So the target can cancel a write that has not entered the kernel by zeroing its length,
 * even if the writer is stopped. The lock is a robust mutex, which the kernel releases when its
 * holder dies. The target never takes it.
 */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <sys/uio.h>

typedef struct {
    pthread_mutex_t lock;
    struct iovec destination;
} uct_guard_t;

/* Returns false if the system has no robust mutexes. All zeros counts as free for the target. */
bool uct_guard_init(uct_guard_t *guard);

/*
 * The writer's side. Returns false if another writer has the guard. Otherwise the writer must make
 * a full fence, check that it is still allowed to write, and give the kernel guard->destination.
 */
bool uct_guard_enter(uct_guard_t *guard, struct iovec destination);
void uct_guard_leave(uct_guard_t *guard);

/*
 * The target's side, after it has withdrawn the permission and made a full fence. Returns true if
 * no write under this guard can land any more. Otherwise it sleeps briefly, and must be repeated.
 */
bool uct_guard_try_revoke(uct_guard_t *guard);
