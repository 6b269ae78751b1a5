/*
 * Withholds descriptors and shared mappings from forked children. A child that had a connection
 * open would hide its parent's death from the peer, and would end the connection when it cleaned
 * up. So in the child, fork() replaces each withheld descriptor by an inert one, and each withheld
 * mapping by zeroed memory. Any thread may make these calls.
 */
#pragma once

#include <ucs/datastruct/list.h>

#include <stddef.h>

/*
 * A withheld shared mapping. A zeroed struct means no mapping. The struct must not move while it is
 * in use.
 */
typedef struct {
    ucs_list_link_t link;
    void *address;
    size_t length;
} ucs_fork_mapping_t;

/* A function that fork() calls in each new child, under the lock of ucs_fork_lock(). */
typedef struct ucs_fork_hook {
    ucs_list_link_t link;
    void (*in_child)(struct ucs_fork_hook *hook);
} ucs_fork_hook_t;

void ucs_fork_add_hook(ucs_fork_hook_t *hook, void (*in_child)(ucs_fork_hook_t *hook));
void ucs_fork_remove_hook(ucs_fork_hook_t *hook);

/*
 * Withholds a new descriptor, and returns it. -1 is passed through. On failure, closes the
 * descriptor and returns -1 with errno set.
 */
int ucs_fork_withhold(int fd);

/* Withholds a new shared mapping, which must later be unmapped with ucs_fork_unmap(). */
void ucs_fork_withhold_mapping(ucs_fork_mapping_t *mapping, void *address, size_t length);

/* Unmaps the pages that lie wholly beyond the first `length` bytes. */
void ucs_fork_shorten_mapping(ucs_fork_mapping_t *mapping, size_t length);

/* Unmaps the mapping, if there is one. Preserves errno. */
void ucs_fork_unmap(ucs_fork_mapping_t *mapping);

/*
 * Closes a descriptor, unless it is -1, and preserves errno. A withheld descriptor must be closed
 * with this call.
 */
void ucs_fork_close(int fd);

/*
 * fork() waits for this lock, so it is always free in a new child. It is not recursive, and the
 * calls above take it.
 */
void ucs_fork_lock(void);
void ucs_fork_unlock(void);
