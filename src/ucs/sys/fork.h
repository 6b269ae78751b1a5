/*
 * What a forked child must not share with its parent. A child that held a connection would hide
 * its parent's death, and would end the connection by cleaning up. So fork() leaves it an inert
 * descriptor and zeros of its own in their place. Any thread may call these.
 */
#ifndef UCS_SYS_FORK_H
#define UCS_SYS_FORK_H

#include <ucs/datastruct/list.h>

#include <stddef.h>

/* A shared mapping that is withheld. Zeroed, it holds none. It must not move while it holds one. */
typedef struct {
    ucs_list_link_t link;
    void *address;
    size_t length;
} ucs_fork_mapping_t;

/* Takes a new descriptor, or -1. Returns it; or closes it, and returns -1 with errno set. */
int ucs_fork_withhold(int fd);

/* Takes a new shared mapping, which must end in ucs_fork_unmap(). */
void ucs_fork_withhold_mapping(ucs_fork_mapping_t *mapping, void *address, size_t length);

/* Unmaps the pages that lie wholly behind so many of its bytes. */
void ucs_fork_shorten_mapping(ucs_fork_mapping_t *mapping, size_t length);

/* Unmaps it, if there is one, and keeps errno. */
void ucs_fork_unmap(ucs_fork_mapping_t *mapping);

/* Closes any descriptor, or none for -1, and keeps errno. A withheld one must end here. */
void ucs_fork_close(int fd);

/* A lock that no child inherits held. Not recursive, and the calls above take it. */
void ucs_fork_lock(void);
void ucs_fork_unlock(void);

#endif
