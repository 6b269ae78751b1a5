#include <uct/shm/segment.h>

#include <uct/shm/shm.h>

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

struct uct_segment_view {
    ucs_hash_node_t node; /* keyed by the segment's id and the offset */
    void *address;
    size_t length;
    size_t references;
};

static pthread_mutex_t uct_segment_mutex = PTHREAD_MUTEX_INITIALIZER;
static ucs_hash_t uct_segment_views;

static void uct_segment_set_up(void)
{
    ucs_hash_init(&uct_segment_views);
    pthread_atfork(uct_segment_lock, uct_segment_unlock, uct_segment_unlock);
}

void uct_segment_lock(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, uct_segment_set_up);
    pthread_mutex_lock(&uct_segment_mutex);
}

void uct_segment_unlock(void)
{
    pthread_mutex_unlock(&uct_segment_mutex);
}

bool uct_segment_create(size_t length, uct_segment_name_t *name)
{
    struct stat info;

    int fd = length > 0 ? uct_shm_segment_create(length) : uct_shm_segment_create_sparse(0);
    if (fd < 0 || fstat(fd, &info) < 0) {
        ucs_fork_close(fd);
        return false;
    }
    *name = (uct_segment_name_t){ucs_sys_random64(), info.st_dev, info.st_ino, getpid(), fd};
    return true;
}

/*
 * In another PID namespace, or after the owner has closed the memfd, the pid and descriptor may
 * name any file. So this takes an O_PATH descriptor, checks the file, and only then opens it.
 */
static int uct_segment_open(const uct_segment_name_t *name)
{
    char text[64];
    struct stat info;
    int fd = -1;

    snprintf(text, sizeof(text), "/proc/%d/fd/%d", name->pid, name->fd);
    int path = open(text, O_PATH | O_CLOEXEC);
    if (path < 0) {
        return -1;
    }
    if (fstat(path, &info) == 0 && info.st_dev == name->device && info.st_ino == name->inode &&
        S_ISREG(info.st_mode)) {
        snprintf(text, sizeof(text), "/proc/self/fd/%d", path);
        fd = open(text, O_RDWR | O_CLOEXEC);
    }
    close(path);
    return fd;
}

static uct_segment_view_t *uct_segment_map(const uct_segment_name_t *name, size_t offset,
                                           size_t length)
{
    uct_segment_view_t *view = calloc(1, sizeof(*view));
    int fd = view != NULL ? uct_segment_open(name) : -1;

    if (fd >= 0) {
        view->address = uct_shm_segment_map_part(fd, offset, length, NULL, 0);
        close(fd);
    }
    if (fd < 0 || view->address == NULL) {
        free(view);
        return NULL;
    }

    /* A core dump would allocate every page that the owner has freed or never used. */
    madvise(view->address, length, MADV_DONTDUMP);
    view->length = length;
    ucs_hash_add(&uct_segment_views, &view->node, name->id, offset);
    return view;
}

uct_segment_view_t *uct_segment_attach(const uct_segment_name_t *name, size_t offset, size_t length,
                                       void **address_p)
{
    uct_segment_lock();
    ucs_hash_node_t *node = ucs_hash_find(&uct_segment_views, name->id, offset);
    uct_segment_view_t *view = node != NULL ? ucs_container_of(node, uct_segment_view_t, node)
                                            : uct_segment_map(name, offset, length);
    if (view != NULL && view->length == length) {
        view->references++;
        *address_p = view->address;
    } else {
        view = NULL;
    }
    uct_segment_unlock();
    return view;
}

void uct_segment_detach(uct_segment_view_t *view)
{
    uct_segment_lock();
    bool is_last = --view->references == 0;
    if (is_last) {
        ucs_hash_remove(&uct_segment_views, &view->node);
    }
    if (uct_segment_views.count == 0) {
        ucs_hash_cleanup(&uct_segment_views);
    }
    uct_segment_unlock();

    if (is_last) {
        munmap(view->address, view->length);
        free(view);
    }
}
