/*
 * Tells the registration cache which pages have left the address space, from userfaultfd and from
 * what the program announces. The cache's lock guards every call, unless it says otherwise.
 */
#ifndef UCS_MEMORY_UNMAP_H
#define UCS_MEMORY_UNMAP_H

#include <ucs/sys/compiler.h>

#include <stdint.h>

typedef struct {
    uintptr_t start, end;
} ucs_range_t;

#define UCS_RANGE_ALL ((ucs_range_t){0, UINTPTR_MAX})

/* These two need no lock and allocate nothing, so they may be called from inside free(). */
void ucs_unmap_notify(ucs_range_t range);
/* Whether the program announces every unmapping beforehand. */
void ucs_unmap_set_external(bool is_external);

/* Whether ucs_unmap_watch could succeed. Starts nothing, and needs no lock. */
bool ucs_unmap_can_watch(void);

/* Starts the thread that reads the kernel's events, if there can be any; and ends it. */
void ucs_unmap_start(void);
void ucs_unmap_stop(void);
void ucs_unmap_after_fork_in_child(void);

/* Whether the loss of any page of the range will be told. Needs no lock between start and stop. */
bool ucs_unmap_watch(ucs_range_t range);

/*
 * The kernel tells of an unmapping afterwards, when another thread may have the address already.
 * True if every unmapping so far has reached ucs_unmap_next. `own_threads` counts the caller and
 * any threads that are known to unmap nothing of the program's.
 */
bool ucs_unmap_is_settled(unsigned own_threads);

/* Takes the oldest range that has gone, if there is one. */
bool ucs_unmap_next(ucs_range_t *range);

#endif
