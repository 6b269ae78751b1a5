/*
 * What a forked child must not share with its parent. A child that held a connection would hide
 * its parent's death, and would end the connection by cleaning up. So fork() leaves it an inert
 * descriptor and private zeros in their place. Any thread may call these.
 */
#ifndef UCS_SYS_FORK_H
#define UCS_SYS_FORK_H

#include <stddef.h>

/* Takes a new descriptor, or -1. Returns it; or closes it, and returns -1 with errno set. */
int ucs_fork_withhold(int fd);

/* Adds a shared mapping to a descriptor that is withheld. Close that before unmapping. */
void ucs_fork_withhold_memory(int fd, void *address, size_t length);

/* Closes any descriptor, or none for -1, and keeps errno. A withheld one must end here. */
void ucs_fork_close(int fd);

/* A lock that no child inherits held. Not recursive, and the calls above take it. */
void ucs_fork_lock(void);
void ucs_fork_unlock(void);

#endif
