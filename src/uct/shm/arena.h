/*
 * Shared memory for the user's allocations. All of a process's come from one sparse memfd, the
 * arena. Freeing punches a hole, and no offset is used twice, so a stale key reaches nothing.
 *
 * The arena grows by windows, and a peer maps a whole window at a time. A window starts with a byte
 * for each of its pages, which is set while an allocation begins at that page.
 *
 * Any thread may call these.
 */
#ifndef UCT_ARENA_H
#define UCT_ARENA_H

#include <uct/shm/segment.h>

/* An allocation as a peer needs to know it: the packed key. */
typedef struct {
    uct_segment_name_t arena;
    uint64_t window_offset; /* in the arena */
    uint64_t window_length;
    uint64_t offset; /* in the window */
    uint64_t length;
    uint64_t address; /* in the owner's memory */
} uct_arena_key_t;

typedef struct {
    uct_arena_key_t key;
    struct uct_arena_window *window;
} uct_arena_block_t;

/* The length is whole pages. The address and flags are mmap's. Returns false with errno set. */
bool uct_arena_alloc(size_t length, void *address, int flags, uct_arena_block_t *block);
void uct_arena_free(const uct_arena_block_t *block);

/* Where in its window the byte lies that says that the allocation is live. */
size_t uct_arena_flag_offset(const uct_arena_key_t *key);

#endif
