/*
 * Ranges are registered with userfaultfd for write protection, but never protected: there are then
 * no faults to serve, only events. A thread that unmaps such a range sleeps until our monitor
 * thread has read its event, and may hold any lock meanwhile, malloc's too. So the monitor
 * allocates nothing, and takes only the writers' lock, under which nobody unmaps.
 */
#include <ucs/memory/unmap.h>

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef UFFD_USER_MODE_ONLY
#define UFFD_USER_MODE_ONLY 1
#endif

#define UCS_UNMAP_RING_SIZE 1024

static struct {
    /* These count events and never wrap. The reader takes no lock, so writers may overrun it. */
    _Atomic uint64_t begun, ended;
    uint64_t taken;
    atomic_bool is_external;

    atomic_int fd; /* the userfaultfd, or -1 */
    int stop_fd;   /* -1 unless there is a monitor */
    pthread_t monitor;
    sem_t is_running;
    const unsigned *thread_count; /* glibc's count of threads; NULL if it is not exported */
    bool had_other_threads;

    pthread_mutex_t writers;
    struct {
        atomic_uintptr_t start, end;
    } ring[UCS_UNMAP_RING_SIZE];
} ucs_unmap = {.fd = -1, .stop_fd = -1, .writers = PTHREAD_MUTEX_INITIALIZER};

static void ucs_unmap_begin_event(void)
{
    pthread_mutex_lock(&ucs_unmap.writers);
    ucs_unmap.begun++;
}

static void ucs_unmap_end_event(ucs_range_t range)
{
    ucs_unmap.ring[ucs_unmap.ended % UCS_UNMAP_RING_SIZE].start = range.start;
    ucs_unmap.ring[ucs_unmap.ended % UCS_UNMAP_RING_SIZE].end = range.end;
    ucs_unmap.ended++;
    pthread_mutex_unlock(&ucs_unmap.writers);
}

bool ucs_unmap_next(ucs_range_t *range)
{
    uint64_t next = ucs_unmap.taken;

    if (ucs_likely(ucs_unmap.begun == next)) {
        return false;
    }
    while (ucs_unmap.ended == next) {
        sched_yield();
    }
    range->start = ucs_unmap.ring[next % UCS_UNMAP_RING_SIZE].start;
    range->end = ucs_unmap.ring[next % UCS_UNMAP_RING_SIZE].end;
    ucs_unmap.taken++;
    if (ucs_unmap.begun - next > UCS_UNMAP_RING_SIZE) {
        ucs_unmap.taken = ucs_unmap.ended;
        *range = UCS_RANGE_ALL;
    }
    return true;
}

void ucs_unmap_notify(ucs_range_t range)
{
    ucs_unmap_begin_event();
    ucs_unmap_end_event(range);
}

void ucs_unmap_set_external(bool is_external)
{
    if (atomic_exchange(&ucs_unmap.is_external, is_external) != is_external) {
        ucs_unmap_notify(UCS_RANGE_ALL);
    }
}

/* The kernel refuses this ioctl with EAGAIN from the start of an unmap until its event is read. */
static bool ucs_unmap_is_under_way(void)
{
    return ioctl(ucs_unmap.fd, UFFDIO_WRITEPROTECT, &(struct uffdio_writeprotect){0}) != 0 &&
           errno == EAGAIN;
}

bool ucs_unmap_is_settled(unsigned own_threads)
{
    if (ucs_unmap.is_external || ucs_unmap.fd < 0) {
        return true;
    }
    /*
     * The flag is never cleared, since an exiting thread may unmap stacks after glibc stops
     * counting it.
     */
    ucs_unmap.had_other_threads |=
        ucs_unmap.thread_count == NULL ||
        __atomic_load_n(ucs_unmap.thread_count, __ATOMIC_RELAXED) > own_threads + 1;
    return !ucs_unmap.had_other_threads || !ucs_unmap_is_under_way();
}

/* The read lets the unmapping thread continue, so the event is counted as begun before the read. */
static void ucs_unmap_read_event(void)
{
    struct uffd_msg message;
    ucs_range_t range = {0, 0};

    ucs_unmap_begin_event();
    if (read(ucs_unmap.fd, &message, sizeof(message)) != sizeof(message)) {
        if (errno != EAGAIN) { /* the program has closed our descriptor */
            ucs_unmap.fd = -1;
            range = UCS_RANGE_ALL;
        }
    } else if (message.event == UFFD_EVENT_REMAP) {
        range.start = message.arg.remap.from;
        range.end = range.start + message.arg.remap.len;
    } else {
        range = (ucs_range_t){message.arg.remove.start, message.arg.remove.end};
    }
    ucs_unmap_end_event(range);
}

static void *ucs_unmap_monitor(void *arg)
{
    struct pollfd fds[] = {{ucs_unmap.fd, POLLIN, 0}, {ucs_unmap.stop_fd, POLLIN, 0}};

    pthread_setname_np(pthread_self(), "laneway-unmap");
    sem_post(&ucs_unmap.is_running);
    while (ucs_unmap.fd >= 0 && (fds[1].revents == 0 || ucs_unmap_is_under_way())) {
        if (poll(fds, 2, -1) > 0 && fds[0].revents != 0) {
            ucs_unmap_read_event();
        }
    }
    close(atomic_exchange(&ucs_unmap.fd, -1)); /* before this thread's stack is unmapped */
    return NULL;
}

static int ucs_unmap_open(void)
{
    struct uffdio_api api = {.api = UFFD_API,
                             .features = UFFD_FEATURE_PAGEFAULT_FLAG_WP | UFFD_FEATURE_EVENT_UNMAP |
                                         UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP};
    int fd = syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY);

    if (fd >= 0 && ioctl(fd, UFFDIO_API, &api) != 0) {
        close(fd);
        return -1;
    }
    return fd;
}

static void ucs_unmap_close(void)
{
    close(atomic_exchange(&ucs_unmap.fd, -1));
    close(ucs_unmap.stop_fd);
    ucs_unmap.stop_fd = -1;
}

bool ucs_unmap_can_watch(void)
{
    int fd;

    return access("/proc/self/maps", R_OK) == 0 &&
           (ucs_unmap.is_external || ((fd = ucs_unmap_open()) >= 0 && close(fd) == 0));
}

/*
 * This runs at load time, since dlsym() takes the loader's lock, which must not be taken under the
 * cache's lock.
 */
static void UCS_F_CTOR ucs_unmap_find_thread_count(void)
{
    ucs_unmap.thread_count = dlsym(RTLD_DEFAULT, "__nptl_nthreads");
}

void ucs_unmap_start(void)
{
    sigset_t all, previous;
    bool has_thread = false;

    ucs_unmap.had_other_threads = false;
    ucs_unmap.fd = ucs_unmap_open();
    if (ucs_unmap.fd >= 0 && (ucs_unmap.stop_fd = eventfd(0, EFD_CLOEXEC)) >= 0) {
        sem_init(&ucs_unmap.is_running, 0, 0);
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &previous);
        has_thread = pthread_create(&ucs_unmap.monitor, NULL, ucs_unmap_monitor, NULL) == 0;
        /* A thread may allocate as it starts, so nothing is watched until it has. */
        while (has_thread && sem_wait(&ucs_unmap.is_running) != 0) {
        }
        pthread_sigmask(SIG_SETMASK, &previous, NULL);
    }
    if (!has_thread) {
        ucs_unmap_close();
    }
}

/* Skips to the next private anonymous mapping. Any other can lose its pages with no event. */
static bool ucs_unmap_read_mapping(FILE *maps, ucs_range_t *mapping, uintptr_t limit)
{
    unsigned long inode;
    char mode[5];

    while (maps != NULL &&
           fscanf(maps, "%lx-%lx %4s %*x %*s %lu%*[^\n]", &mapping->start, &mapping->end, mode,
                  &inode) == 4 &&
           mapping->start < limit) {
        if (mode[3] == 'p' && inode == 0) {
            return true;
        }
    }
    return false;
}

/* Fails if the range has another userfaultfd. */
static bool ucs_unmap_register(ucs_range_t range)
{
    struct uffdio_register request = {.range = {range.start, range.end - range.start},
                                      .mode = UFFDIO_REGISTER_MODE_WP};

    return ioctl(ucs_unmap.fd, UFFDIO_REGISTER, &request) == 0;
}

/* Mappings are watched whole: watching a part would split one, and mremap would then refuse it. */
bool ucs_unmap_watch(ucs_range_t range)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    ucs_range_t mapping, whole = {range.start, range.start};

    while (whole.end < range.end && ucs_unmap_read_mapping(maps, &mapping, whole.end + 1)) {
        if (mapping.end > whole.end) {
            whole = (ucs_range_t){ucs_min(whole.start, mapping.start), mapping.end};
        }
    }
    if (maps != NULL) {
        fclose(maps);
    }
    return whole.end >= range.end && (ucs_unmap_register(whole) || ucs_unmap.is_external);
}

/*
 * Closing the userfaultfd is not enough: a child that was made without fork handlers keeps it open,
 * and munmap() would then wait for ever. Each mapping is registered first, which fails for those
 * that belong to another userfaultfd, so they are left alone.
 */
static void ucs_unmap_unwatch_all(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    ucs_range_t mapping;

    while (ucs_unmap_read_mapping(maps, &mapping, UINTPTR_MAX)) {
        if (ucs_unmap_register(mapping)) {
            ioctl(ucs_unmap.fd, UFFDIO_UNREGISTER,
                  &(struct uffdio_range){mapping.start, mapping.end - mapping.start});
        }
    }
    if (maps != NULL) {
        fclose(maps);
    }
}

void ucs_unmap_stop(void)
{
    if (ucs_unmap.stop_fd >= 0) {
        ucs_unmap_unwatch_all();
        eventfd_write(ucs_unmap.stop_fd, 1);
        pthread_join(ucs_unmap.monitor, NULL);
        ucs_unmap_close();
    }
}

/* The child has no monitor, and its memory is not watched. */
void ucs_unmap_after_fork_in_child(void)
{
    pthread_mutex_init(&ucs_unmap.writers, NULL);
    ucs_unmap.taken = ucs_unmap.begun;
    ucs_unmap.ended = ucs_unmap.taken;
    ucs_unmap_close();
}
