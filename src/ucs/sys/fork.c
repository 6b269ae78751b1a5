/* The table of withheld descriptors and mappings, and the fork handler that replaces them. */
#include <ucs/sys/fork.h>

#include <ucs/sys/compiler.h>

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#define UCS_FORK_WRITABLE_BYTES (128 * 1024UL)

static struct {
    pthread_mutex_t lock;
    bool *is_withheld; /* indexed by descriptor */
    int capacity;
    int count;
    ucs_list_link_t mappings;
    ucs_list_link_t hooks;
} ucs_fork = {.lock = PTHREAD_MUTEX_INITIALIZER,
              .mappings = UCS_LIST_INITIALIZER(&ucs_fork.mappings, &ucs_fork.mappings),
              .hooks = UCS_LIST_INITIALIZER(&ucs_fork.hooks, &ucs_fork.hooks)};

void ucs_fork_lock(void)
{
    pthread_mutex_lock(&ucs_fork.lock);
}

void ucs_fork_unlock(void)
{
    pthread_mutex_unlock(&ucs_fork.lock);
}

static void ucs_fork_forget(int fd)
{
    ucs_fork.is_withheld[fd] = false;
    if (--ucs_fork.count == 0) {
        free(ucs_fork.is_withheld);
        ucs_fork.is_withheld = NULL;
        ucs_fork.capacity = 0;
    }
}

/*
 * Replaces a withheld mapping by zeroed memory, in the child. The mapping may be large and sparse,
 * and private memory would count in full against ulimit -d, so the replacement is a shared mapping
 * that no other process has. A kernel that does not overcommit may refuse that. Then only the start
 * is made writable, which is enough for the child to destroy the object that owns the mapping.
 */
static void ucs_fork_replace(const ucs_fork_mapping_t *mapping)
{
    const int flags = MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, access = PROT_READ | PROT_WRITE;

    if (mmap(mapping->address, mapping->length, access, MAP_SHARED | flags, -1, 0) == MAP_FAILED) {
        (void)mmap(mapping->address, mapping->length, PROT_READ, MAP_PRIVATE | flags, -1, 0);
        mprotect(mapping->address, ucs_min(mapping->length, UCS_FORK_WRITABLE_BYTES), access);
    }
    madvise(mapping->address, mapping->length, MADV_DONTDUMP);
}

/*
 * Each withheld descriptor is replaced, not just closed, since the child may still destroy the
 * object that owns it, which closes that number.
 */
static void ucs_fork_in_child(void)
{
    ucs_fork_mapping_t *mapping;
    ucs_fork_hook_t *hook;

    ucs_list_for_each (hook, &ucs_fork.hooks, link) {
        hook->in_child(hook);
    }
    ucs_list_for_each (mapping, &ucs_fork.mappings, link) {
        ucs_fork_replace(mapping);
    }
    for (int fd = 0; fd < ucs_fork.capacity; fd++) {
        if (!ucs_fork.is_withheld[fd]) {
            continue;
        }
        close(fd);
        int inert = epoll_create1(EPOLL_CLOEXEC);
        if (inert >= 0 && inert != fd) {
            dup3(inert, fd, O_CLOEXEC);
            close(inert);
        }
        ucs_fork_forget(fd);
    }
    ucs_fork_unlock();
}

static void ucs_fork_set_handlers(void)
{
    pthread_atfork(ucs_fork_lock, ucs_fork_unlock, ucs_fork_in_child);
}

static void ucs_fork_watch(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, ucs_fork_set_handlers);
}

void ucs_fork_add_hook(ucs_fork_hook_t *hook, void (*in_child)(ucs_fork_hook_t *hook))
{
    ucs_fork_watch();
    hook->in_child = in_child;
    ucs_fork_lock();
    ucs_list_add_tail(&ucs_fork.hooks, &hook->link);
    ucs_fork_unlock();
}

void ucs_fork_remove_hook(ucs_fork_hook_t *hook)
{
    ucs_fork_lock();
    ucs_list_del(&hook->link);
    ucs_fork_unlock();
}

static bool ucs_fork_grow_table(int fd)
{
    int capacity = ucs_align_up(fd + 1, 64);

    bool *entries = realloc(ucs_fork.is_withheld, capacity * sizeof(*entries));
    if (entries != NULL) {
        memset(entries + ucs_fork.capacity, 0, (capacity - ucs_fork.capacity) * sizeof(*entries));
        ucs_fork.is_withheld = entries;
        ucs_fork.capacity = capacity;
    }
    return entries != NULL;
}

int ucs_fork_withhold(int fd)
{
    if (fd < 0) {
        return fd;
    }
    ucs_fork_watch();
    ucs_fork_lock();
    if (fd < ucs_fork.capacity || ucs_fork_grow_table(fd)) {
        ucs_fork.is_withheld[fd] = true;
        ucs_fork.count++;
    } else {
        close(fd);
        fd = -1;
        errno = ENOMEM;
    }
    ucs_fork_unlock();
    return fd;
}

void ucs_fork_withhold_mapping(ucs_fork_mapping_t *mapping, void *address, size_t length)
{
    *mapping = (ucs_fork_mapping_t){.address = address, .length = length};
    ucs_fork_watch();
    ucs_fork_lock();
    ucs_list_add_tail(&ucs_fork.mappings, &mapping->link);
    ucs_fork_unlock();
}

void ucs_fork_shorten_mapping(ucs_fork_mapping_t *mapping, size_t length)
{
    length = ucs_align_up(length, (size_t)getpagesize());

    ucs_fork_lock();
    if (length < mapping->length &&
        munmap((char *)mapping->address + length, mapping->length - length) == 0) {
        mapping->length = length;
    }
    ucs_fork_unlock();
}

void ucs_fork_unmap(ucs_fork_mapping_t *mapping)
{
    int error = errno;

    if (mapping->address != NULL) {
        ucs_fork_lock();
        ucs_list_del(&mapping->link);
        ucs_fork_unlock();
        munmap(mapping->address, mapping->length);
        mapping->address = NULL;
    }
    errno = error;
}

void ucs_fork_close(int fd)
{
    int error = errno;

    if (fd >= 0) {
        ucs_fork_lock();
        if (fd < ucs_fork.capacity && ucs_fork.is_withheld[fd]) {
            ucs_fork_forget(fd);
        }
        close(fd);
        ucs_fork_unlock();
    }
    errno = error;
}
