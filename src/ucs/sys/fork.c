/* Each library keeps a table of its own, from its first withheld descriptor to its last. */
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

typedef struct {
    void *address;
    size_t length;
    bool is_withheld;
} ucs_fork_entry_t;

static struct {
    pthread_mutex_t lock;
    ucs_fork_entry_t *entries; /* indexed by descriptor */
    int capacity;
    int count;
} ucs_fork = {.lock = PTHREAD_MUTEX_INITIALIZER};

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
    ucs_fork.entries[fd] = (ucs_fork_entry_t){0};
    if (--ucs_fork.count == 0) {
        free(ucs_fork.entries);
        ucs_fork.entries = NULL;
        ucs_fork.capacity = 0;
    }
}

/* The numbers stay taken, since the child may yet destroy the objects that hold them. */
static void ucs_fork_in_child(void)
{
    for (int fd = 0; fd < ucs_fork.capacity; fd++) {
        const ucs_fork_entry_t entry = ucs_fork.entries[fd];
        if (!entry.is_withheld) {
            continue;
        }
        if (entry.length > 0) {
            (void)mmap(entry.address, entry.length, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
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

static void ucs_fork_watch(void)
{
    pthread_atfork(ucs_fork_lock, ucs_fork_unlock, ucs_fork_in_child);
}

static bool ucs_fork_make_room(int fd)
{
    int capacity = ucs_align_up(fd + 1, 64);

    ucs_fork_entry_t *entries = realloc(ucs_fork.entries, capacity * sizeof(*entries));
    if (entries != NULL) {
        memset(entries + ucs_fork.capacity, 0, (capacity - ucs_fork.capacity) * sizeof(*entries));
        ucs_fork.entries = entries;
        ucs_fork.capacity = capacity;
    }
    return entries != NULL;
}

int ucs_fork_withhold(int fd)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    if (fd < 0) {
        return fd;
    }
    pthread_once(&once, ucs_fork_watch);
    ucs_fork_lock();
    if (fd < ucs_fork.capacity || ucs_fork_make_room(fd)) {
        ucs_fork.entries[fd].is_withheld = true;
        ucs_fork.count++;
    } else {
        close(fd);
        fd = -1;
        errno = ENOMEM;
    }
    ucs_fork_unlock();
    return fd;
}

void ucs_fork_withhold_memory(int fd, void *address, size_t length)
{
    ucs_fork_lock();
    ucs_fork.entries[fd] = (ucs_fork_entry_t){address, length, true};
    ucs_fork_unlock();
}

void ucs_fork_close(int fd)
{
    int error = errno;

    if (fd >= 0) {
        ucs_fork_lock();
        if (fd < ucs_fork.capacity && ucs_fork.entries[fd].is_withheld) {
            ucs_fork_forget(fd);
        }
        close(fd);
        ucs_fork_unlock();
    }
    errno = error;
}
