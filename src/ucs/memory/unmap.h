/*
 * Tells the registration cache which pages have left the address space, from userfaultfd and from
 * the program's notifications (ucm's external events). Every call needs the cache's lock, unless
 * its comment says otherwise.
 */
#pragma once

#include <ucs/sys/compiler.h>

#include <stdint.h>

typedef struct {
    uintptr_t start, end;
} ucs_range_t;

#define UCS_RANGE_ALL ((ucs_range_t){0, UINTPTR_MAX})

/* Queues an unmap event. It needs no lock and allocates nothing, so it may run inside free(). */
void ucs_unmap_notify(ucs_range_t range);
/* Sets whether the program notifies us before every unmap. It, too, may run inside free(). */
void ucs_unmap_set_external(bool is_external);

/* Whether ucs_unmap_watch could succeed. Starts nothing, and needs no lock. */
bool ucs_unmap_can_watch(void);

/*
 * Start and stop the monitor thread, which reads the kernel's events. Without userfaultfd there is
 * no thread.
 */
void ucs_unmap_start(void);
void ucs_unmap_stop(void);
void ucs_unmap_after_fork_in_child(void);

/*
 * Starts watching a range, and returns whether every unmap in it will cause an event. Needs no lock
 * between start and stop.
 */
bool ucs_unmap_watch(ucs_range_t range);

/*
 * The kernel reports an unmap after the fact, when another thread may already have mapped the
 * address again. Returns true if ucs_unmap_next() can see every unmap so far. `own_threads` counts
 * the caller and any threads that are known to unmap nothing of the program's.
 */
bool ucs_unmap_is_settled(unsigned own_threads);

/* Takes the oldest unmapped range from the queue. Returns false if the queue is empty. */
bool ucs_unmap_next(ucs_range_t *range);
