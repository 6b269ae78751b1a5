/* The owner's side of arena.h. uct_segment_lock() protects the arenas and their windows. */
#include <uct/shm/arena.h>

#include <uct/shm/shm.h>

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/*
 * A new window is as large as all present allocations together, within these bounds. So a peer
 * needs few mappings for many allocations, and little address space for a few.
 */
#define UCT_ARENA_MIN_WINDOW (1UL << 20)
#define UCT_ARENA_MAX_WINDOW (1UL << 30)

typedef struct {
    uct_segment_name_t name;
    size_t length;
    size_t allocated; /* bytes */
    size_t windows;
} uct_arena_t;

/* A window lasts until its last allocation is freed. */
typedef struct uct_arena_window {
    uct_arena_t *arena;
    size_t offset;
    size_t length;
    size_t room; /* allocations go downwards, as mmap's do, so that the kernel merges them */
    size_t blocks;
    uint8_t *flags;
} uct_arena_window_t;

/* The newest arena, and its window with the most free space. Either may be NULL. */
static uct_arena_window_t *uct_arena_open_window;
static uct_arena_t *uct_arena_newest;

static size_t uct_arena_flags_length(size_t window_length)
{
    size_t page = ucs_sys_page_size();
    return ucs_align_up(window_length / page, page);
}

size_t uct_arena_flag_offset(const uct_arena_key_t *key)
{
    return key->offset / ucs_sys_page_size();
}

/* A forked child shares its parent's arena, and must neither allocate nor free pages in it. */
static bool uct_arena_is_ours(const uct_arena_t *arena)
{
    return arena != NULL && arena->name.pid == getpid();
}

static void *uct_arena_map(const uct_arena_t *arena, size_t offset, size_t length, void *address,
                           int flags)
{
    if (uct_shm_must_reserve() && !uct_shm_segment_reserve(arena->name.fd, offset, length)) {
        return NULL;
    }
    return uct_shm_segment_map_part(arena->name.fd, offset, length, address, flags);
}

static void uct_arena_punch(const uct_arena_t *arena, size_t offset, size_t length)
{
    if (uct_arena_is_ours(arena)) {
        fallocate(arena->name.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, length);
    }
}

/* Leaves errno unchanged. */
static void uct_arena_release_window(uct_arena_window_t *window)
{
    uct_arena_t *arena = window->arena;
    int error = errno;

    if (window->flags != NULL) {
        munmap(window->flags, uct_arena_flags_length(window->length));
    }
    uct_arena_punch(arena, window->offset, window->length);
    uct_arena_open_window = window != uct_arena_open_window ? uct_arena_open_window : NULL;
    free(window);

    if (--arena->windows == 0) {
        uct_arena_newest = arena != uct_arena_newest ? uct_arena_newest : NULL;
        close(arena->name.fd);
        free(arena);
    }
    errno = error;
}

/* A further arena is needed only after a fork, or when the newest one has reached ulimit -f. */
static uct_arena_t *uct_arena_with_room(size_t length, size_t most)
{
    if (uct_arena_is_ours(uct_arena_newest) && length <= most &&
        uct_arena_newest->length <= most - length) {
        return uct_arena_newest;
    }

    uct_arena_t *arena = calloc(1, sizeof(*arena));
    if (arena == NULL || !uct_segment_create(0, &arena->name)) {
        free(arena);
        return NULL;
    }
    uct_arena_open_window = NULL;
    return uct_arena_newest = arena;
}

static uct_arena_window_t *uct_arena_add_window(size_t block_length)
{
    size_t wanted = uct_arena_is_ours(uct_arena_newest) ? uct_arena_newest->allocated : 0;

    size_t most = ucs_align_down(ucs_min(uct_shm_segment_max_length(), (size_t)INT64_MAX),
                                 ucs_sys_page_size());
    size_t least = block_length + 2 * uct_arena_flags_length(block_length);
    if (least > most) {
        errno = EFBIG; /* trying would raise SIGXFSZ */
        return NULL;
    }
    wanted = ucs_min(ucs_max(wanted, UCT_ARENA_MIN_WINDOW), UCT_ARENA_MAX_WINDOW);
    size_t length = ucs_max(ucs_min(wanted, most), least);

    uct_arena_window_t *window = malloc(sizeof(*window));
    uct_arena_t *arena = window != NULL ? uct_arena_with_room(length, most) : NULL;
    if (arena == NULL) {
        free(window);
        return NULL;
    }

    size_t room = length - uct_arena_flags_length(length);
    *window = (uct_arena_window_t){arena, arena->length, length, room, 0, NULL};
    arena->windows++;
    arena->length += length;
    if (ftruncate(arena->name.fd, arena->length) < 0) {
        uct_arena_release_window(window);
        return NULL;
    }
    return window;
}

/* The flags are mapped second, or they could take the address that a fixed allocation asks for. */
static void *uct_arena_map_block(uct_arena_window_t *window, size_t offset, size_t length,
                                 void *address, int flags)
{
    address = uct_arena_map(window->arena, window->offset + offset, length, address, flags);
    if (address != NULL && window->flags == NULL) {
        window->flags = uct_arena_map(window->arena, window->offset,
                                      uct_arena_flags_length(window->length), NULL, 0);
        if (window->flags == NULL) {
            munmap(address, length);
            return NULL;
        }
    }
    return address;
}

static bool uct_arena_take(uct_arena_window_t *window, size_t length, void *address, int flags,
                           uct_arena_block_t *block)
{
    uct_arena_t *arena = window->arena;
    size_t offset = uct_arena_flags_length(window->length) + window->room - length;

    address = uct_arena_map_block(window, offset, length, address, flags);
    if (address == NULL) {
        if (window->blocks == 0) {
            uct_arena_release_window(window);
        }
        return false;
    }

    *block = (uct_arena_block_t){
        {arena->name, window->offset, window->length, offset, length, (uintptr_t)address}, window};
    window->flags[uct_arena_flag_offset(&block->key)] = true;
    window->room -= length;
    window->blocks++;
    arena->allocated += length;
    if (uct_arena_open_window == NULL || window->room > uct_arena_open_window->room) {
        uct_arena_open_window = window;
    }
    return true;
}

bool uct_arena_alloc(size_t length, void *address, int flags, uct_arena_block_t *block)
{
    uct_segment_lock();
    uct_arena_window_t *window = uct_arena_open_window;
    if (window == NULL || window->room < length || !uct_arena_is_ours(window->arena)) {
        window = uct_arena_add_window(length);
    }
    bool is_done = window != NULL && uct_arena_take(window, length, address, flags, block);
    uct_segment_unlock();
    return is_done;
}

void uct_arena_free(const uct_arena_block_t *block)
{
    const uct_arena_key_t *key = &block->key;
    uct_arena_window_t *window = block->window;

    /* A peer that reads zeros from the hole must then find the flag clear. */
    if (uct_arena_is_ours(window->arena)) {
        __atomic_store_n(&window->flags[uct_arena_flag_offset(key)], false, __ATOMIC_SEQ_CST);
    }
    munmap((void *)key->address, key->length);
    uct_arena_punch(window->arena, key->window_offset + key->offset, key->length);

    uct_segment_lock();
    window->arena->allocated -= key->length;
    if (--window->blocks == 0) {
        uct_arena_release_window(window);
    }
    uct_segment_unlock();
}
