/*
 * A segment is a memfd that its owner keeps open, and that other processes of the same user map
 * through /proc. A process maps each part of it once, however many rkeys lead there. Any thread may
 * call these functions.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t id; /* random, since inode numbers are reused */
    uint64_t device;
    uint64_t inode;
    int32_t pid;
    int32_t fd;
} uct_segment_name_t;

typedef struct uct_segment_view uct_segment_view_t;

/* The owner closes name->fd. Returns false, with errno set, on failure. */
bool uct_segment_create(size_t length, uct_segment_name_t *name);

/* Maps a part of a peer's segment, or takes a reference to its mapping. NULL if it cannot. */
uct_segment_view_t *uct_segment_attach(const uct_segment_name_t *name, size_t offset, size_t length,
                                       void **address_p);
void uct_segment_detach(uct_segment_view_t *view);

/* The lock that attaching and detaching take. A forked child never inherits it locked. */
void uct_segment_lock(void);
void uct_segment_unlock(void);
