/*
 * Shared memory for the user's allocations. A process takes them all from one sparse memfd, its
 * "arena". Freeing punches a hole in the file, and no offset is used twice, so a stale rkey never
 * reaches a later allocation.
 *
 * The arena grows in parts called windows, and a peer maps a whole window at a time. A window
 * starts with one flag byte for each of its pages, which is set while an allocation begins at that
 * page.
 *
 * Any thread may call these functions.
 */
#pragma once

#include <uct/shm/segment.h>

/* The packed rkey: what a peer needs to know of an allocation. */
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

/* Returns the offset, in the window, of the flag that is set while the allocation exists. */
size_t uct_arena_flag_offset(const uct_arena_key_t *key);
