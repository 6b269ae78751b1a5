/*
 * Stands in for the functions of libc and rdma-core that can fail. The return address tells the
 * library's calls from those of the model, of rdma-core and of the test, which always go through.
 *
 * Left out are those that cannot fail when their arguments are right: what gives something back,
 * reads a clock or an id, sets a timer or signals an eventfd.
 */
#include "faults.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_LIBRARIES 6
#define MAX_BLOCKS    8192
#define CALLER        __builtin_return_address(0)

typedef struct {
    uintptr_t start, size;
} range_t;

static struct {
    range_t libraries[MAX_LIBRARIES], model;
    unsigned library_count;
    pthread_mutex_t lock;
    const char *step;
    census_t *census;
    site_t target; /* its count goes down to the call that fails */
    bool is_lasting, has_failed;
    const char *plant;
    long pages;
    long blocks[MAX_BLOCKS];
    unsigned block_count;
} state = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* While it is above 0, what this thread allocates is for the library. */
static __thread unsigned errands;

static bool holds(range_t range, const void *address)
{
    return (uintptr_t)address - range.start < range.size;
}

static bool is_library(const void *caller)
{
    for (unsigned i = 0; i < state.library_count; i++) {
        if (holds(state.libraries[i], caller)) {
            return true;
        }
    }
    return false;
}

static int note_object(struct dl_phdr_info *object, size_t size, void *folder)
{
    const char *name = basename(object->dlpi_name);

    for (const ElfW(Phdr) *part = object->dlpi_phdr; part < object->dlpi_phdr + object->dlpi_phnum;
         part++) {
        range_t code = {object->dlpi_addr + part->p_vaddr, part->p_memsz};
        if (part->p_type != PT_LOAD || !(part->p_flags & PF_X)) {
            continue;
        }
        if (strstr(name, "mlx5_model") != NULL) {
            state.model = code;
        } else if (strncmp(name, "libuc", 5) == 0) {
            if (strncmp(object->dlpi_name, folder, strlen(folder)) != 0 ||
                state.library_count == MAX_LIBRARIES) {
                die("loaded %s, which is not one of those in %s", object->dlpi_name,
                    (char *)folder);
            }
            state.libraries[state.library_count++] = code;
        }
    }
    return 0;
}

void inject_init(const char *folder)
{
    char module[PATH_MAX];

    for (const char *const *name = (const char *[]){"ib", "cuda", NULL}; *name != NULL; name++) {
        snprintf(module, sizeof(module), "%s/laneway/libuct_%s.so", folder, *name);
        dlopen(module, RTLD_NOW);
    }
    state.plant = getenv("FAULTS_PLANT");
    dl_iterate_phdr(note_object, (void *)folder);
}

static void set_task(census_t *census, site_t target, bool is_lasting)
{
    pthread_mutex_lock(&state.lock);
    state.census = census;
    state.target = target;
    state.is_lasting = is_lasting && target.error != EINTR;
    pthread_mutex_unlock(&state.lock);
}

void inject_count(census_t *census)
{
    set_task(census, (site_t){0}, false);
}

void inject_fault(const site_t *site, unsigned number, bool is_lasting)
{
    site_t target = *site;

    target.count = number;
    set_task(NULL, target, is_lasting);
}

bool inject_stop(void)
{
    set_task(NULL, (site_t){0}, false);
    return state.has_failed;
}

void inject_relent(void)
{
    pthread_mutex_lock(&state.lock);
    state.is_lasting &= !state.has_failed;
    pthread_mutex_unlock(&state.lock);
}

void inject_set_step(const char *step)
{
    __atomic_store_n(&state.step, step, __ATOMIC_RELAXED);
}

const char *inject_step(void)
{
    return __atomic_load_n(&state.step, __ATOMIC_RELAXED);
}

static bool is_same_site(const site_t *a, const site_t *b)
{
    return a->caller == b->caller && a->function == b->function && a->step == b->step;
}

static void count_call(census_t *census, const site_t *call)
{
    site_t *site = census->sites;

    while (site < census->sites + census->count && !is_same_site(site, call)) {
        site++;
    }
    if (site == census->sites + census->count) {
        if (++census->count == MAX_SITES) {
            die("too many calls");
        }
        *site = *call;
    }
    site->count++;
}

static bool must_fail(const void *caller, const char *function, int error, bool is_polled)
{
    if (!is_library(caller)) {
        return false;
    }

    const site_t call = {caller, function, inject_step(), error, 0, is_polled};
    pthread_mutex_lock(&state.lock);
    if (state.census != NULL) {
        count_call(state.census, &call);
    }
    bool fails = state.has_failed ? state.is_lasting && error == state.target.error
                                  : is_same_site(&state.target, &call) && --state.target.count == 0;
    state.has_failed |= fails;
    pthread_mutex_unlock(&state.lock);
    errno = fails ? error : errno;
    return fails;
}

static long note_block(const void *caller, long block)
{
    if (block != 0 && (is_library(caller) || (errands > 0 && !holds(state.model, caller)))) {
        pthread_mutex_lock(&state.lock);
        if (state.block_count == MAX_BLOCKS) {
            die("too many blocks");
        }
        state.blocks[state.block_count++] = block;
        pthread_mutex_unlock(&state.lock);
    }
    return block;
}

static void forget_block(long block)
{
    pthread_mutex_lock(&state.lock);
    for (unsigned i = state.block_count; i-- > 0;) {
        if (state.blocks[i] == block) {
            state.blocks[i] = state.blocks[--state.block_count];
            break;
        }
    }
    pthread_mutex_unlock(&state.lock);
}

long inject_blocks_held(void)
{
    return __atomic_load_n(&state.block_count, __ATOMIC_RELAXED);
}

long inject_pages_held(void)
{
    return __atomic_load_n(&state.pages, __ATOMIC_RELAXED);
}

static void note_pages(const void *caller, long length, long sign)
{
    if (is_library(caller)) {
        __atomic_add_fetch(&state.pages, sign * ((length - 1) / getpagesize() + 1),
                           __ATOMIC_RELAXED);
    }
}

bool inject_plants(const char *bug)
{
    return state.plant != NULL && strcmp(state.plant, bug) == 0 &&
           __atomic_load_n(&state.has_failed, __ATOMIC_RELAXED);
}

/* As if the library had forgotten one call. */
static bool is_forgotten(const void *caller, const char *function)
{
    static bool is_done;

    return is_library(caller) && inject_plants(function) &&
           !__atomic_exchange_n(&is_done, true, __ATOMIC_RELAXED);
}

/*
 * All these functions take up to seven integers or pointers, and return one. On the architectures
 * that Laneway supports, one prototype can therefore pass any of their calls on.
 */
typedef long (*function_t)(long, ...);

#define ARGUMENTS a, b, c, d, e, f, g
#define STAND_IN(name)                                                                             \
    long stand_in_##name(long, long, long, long, long, long, long) __asm__(#name);                 \
    long stand_in_##name(long a, long b, long c, long d, long e, long f, long g)

#define NEXT(name)                                                                                 \
    ({                                                                                             \
        static function_t next;                                                                    \
        next = next ?: (function_t)dlsym(RTLD_NEXT, #name);                                        \
    })

#define FALLIBLE(name, result, error, is_polled, is_errand)                                        \
    STAND_IN(name)                                                                                 \
    {                                                                                              \
        if (must_fail(CALLER, #name, error, is_polled)) {                                          \
            return result;                                                                         \
        }                                                                                          \
        const bool counts = (is_errand) && is_library(CALLER);                                     \
        errands += counts;                                                                         \
        long value = NEXT(name)(ARGUMENTS);                                                        \
        errands -= counts;                                                                         \
        return value;                                                                              \
    }

#define SYSTEM(name, error)          FALLIBLE(name, -1, error, false, false)
#define POLLED(name, error)          FALLIBLE(name, -1, error, true, false)
#define MAKER(name, result, error)   FALLIBLE(name, result, error, false, true)
#define CACHING(name, result, error) FALLIBLE(name, result, error, false, false)

#define ALLOCATOR(name, gives_back)                                                                \
    STAND_IN(name)                                                                                 \
    {                                                                                              \
        if (must_fail(CALLER, #name, ENOMEM, false)) {                                             \
            return inject_plants("crash");                                                         \
        }                                                                                          \
        if (gives_back) {                                                                          \
            forget_block(a);                                                                       \
        }                                                                                          \
        return note_block(CALLER, NEXT(name)(ARGUMENTS));                                          \
    }

#define RELEASER(name)                                                                             \
    STAND_IN(name)                                                                                 \
    {                                                                                              \
        return is_forgotten(CALLER, #name) ? 0 : NEXT(name)(ARGUMENTS);                            \
    }

/* clang-format off */
ALLOCATOR(malloc, false)
ALLOCATOR(calloc, false)
ALLOCATOR(aligned_alloc, false)
ALLOCATOR(realloc, true)
RELEASER(close)
RELEASER(ibv_destroy_qp)

MAKER(reallocarray, 0, ENOMEM)
MAKER(posix_memalign, ENOMEM, ENOMEM)
MAKER(strdup, 0, ENOMEM)
MAKER(strndup, 0, ENOMEM)
MAKER(vasprintf, -1, ENOMEM)
MAKER(tsearch, 0, ENOMEM)
MAKER(fopen, 0, EMFILE)
MAKER(fmemopen, 0, ENOMEM)
MAKER(open_memstream, 0, ENOMEM)
MAKER(opendir, 0, EMFILE)
MAKER(realpath, 0, ENOMEM)
MAKER(glob, GLOB_NOSPACE, ENOMEM)
MAKER(getifaddrs, -1, EMFILE)

SYSTEM(open, EMFILE)
SYSTEM(socket, EMFILE)
SYSTEM(socketpair, EMFILE)
SYSTEM(epoll_create1, EMFILE)
SYSTEM(eventfd, EMFILE)
SYSTEM(timerfd_create, EMFILE)
SYSTEM(memfd_create, EMFILE)
SYSTEM(dup3, EMFILE)
SYSTEM(pipe2, EMFILE)
SYSTEM(access, ENOMEM)
SYSTEM(stat, ENOMEM)
SYSTEM(fstat, ENOMEM)
SYSTEM(fstatfs, ENOMEM)
POLLED(ioctl, ENOMEM)
SYSTEM(madvise, ENOMEM)
SYSTEM(mprotect, ENOMEM)
SYSTEM(mlock, ENOMEM)
SYSTEM(munlock, ENOMEM)
SYSTEM(fchmod, ENOMEM)
SYSTEM(ftruncate, ENOSPC)
SYSTEM(fallocate, ENOSPC)
SYSTEM(bind, ENOMEM)
SYSTEM(listen, ENOMEM)
SYSTEM(connect, ENOBUFS)
SYSTEM(setsockopt, ENOMEM)
POLLED(getsockopt, ENOMEM)
SYSTEM(getsockname, ENOBUFS)
SYSTEM(getpeername, ENOBUFS)
SYSTEM(getrandom, ENOSYS)
SYSTEM(getrlimit, EPERM)
SYSTEM(sched_getaffinity, EPERM)
SYSTEM(sysinfo, EPERM)
SYSTEM(prctl, EPERM)
SYSTEM(get_mempolicy, EPERM)
SYSTEM(set_mempolicy, EPERM)
SYSTEM(syscall, EPERM)
SYSTEM(send, ENOBUFS)
SYSTEM(sendto, ENOBUFS)
SYSTEM(process_vm_readv, ENOMEM)
SYSTEM(process_vm_writev, ENOMEM)
SYSTEM(read, ENOMEM)
SYSTEM(pread, ENOMEM)
POLLED(accept4, EMFILE)
POLLED(recv, ENOMEM)
POLLED(recvmsg, ENOMEM)
POLLED(poll, EINTR)
POLLED(epoll_wait, EINTR)

/* Each of these is a system call below rdma-core. */
CACHING(ibv_get_device_list, 0, ENOMEM)
MAKER(ibv_open_device, 0, EMFILE)
MAKER(ibv_query_device, ENOMEM, ENOMEM)
MAKER(ibv_query_port, ENOMEM, ENOMEM)
MAKER(ibv_query_gid, -1, EMFILE)
MAKER(_ibv_query_gid_ex, EMFILE, EMFILE)
MAKER(ibv_query_pkey, -1, EMFILE)
MAKER(ibv_alloc_pd, 0, ENOMEM)
MAKER(ibv_reg_mr, 0, ENOMEM)
MAKER(ibv_reg_mr_iova2, 0, ENOMEM)
MAKER(ibv_create_comp_channel, 0, EMFILE)
MAKER(ibv_create_cq, 0, ENOMEM)
MAKER(ibv_create_srq, 0, ENOMEM)
MAKER(ibv_create_qp, 0, ENOMEM)
MAKER(ibv_create_ah, 0, ENOMEM)
MAKER(ibv_modify_qp, ENOMEM, ENOMEM)
/* clang-format on */

STAND_IN(free)
{
    if (a != 0 && !is_forgotten(CALLER, "free")) {
        forget_block(a);
        NEXT(free)(ARGUMENTS);
    }
    return 0;
}

STAND_IN(mmap)
{
    long address = must_fail(CALLER, "mmap", ENOMEM, false) ? -1 : NEXT(mmap)(ARGUMENTS);

    if (address != -1 && !(d & MAP_FIXED)) {
        note_pages(CALLER, b, 1);
    }
    return address;
}

STAND_IN(munmap)
{
    if (is_forgotten(CALLER, "munmap")) {
        return 0;
    }
    note_pages(CALLER, b, -1);
    return NEXT(munmap)(ARGUMENTS);
}

static void *sleep_for_ever(void *arg)
{
    pause();
    return NULL;
}

STAND_IN(pthread_create)
{
    if (is_forgotten(CALLER, "thread")) {
        NEXT(pthread_create)(a, b, sleep_for_ever, d);
    }
    return must_fail(CALLER, "pthread_create", EAGAIN, false) ? EAGAIN
                                                              : NEXT(pthread_create)(ARGUMENTS);
}

static __thread bool has_dlopen_failed;

STAND_IN(dlopen)
{
    has_dlopen_failed = must_fail(CALLER, "dlopen", EMFILE, false);
    return has_dlopen_failed ? 0 : NEXT(dlopen)(ARGUMENTS);
}

STAND_IN(dlerror)
{
    return has_dlopen_failed ? (long)strerror(errno = EMFILE) : NEXT(dlerror)(ARGUMENTS);
}

/* F_GETFD is how to ask whether a descriptor is right. */
STAND_IN(fcntl)
{
    bool fails = (int)b != F_GETFD && must_fail(CALLER, "fcntl", ENOMEM, false);
    return fails ? -1 : NEXT(fcntl)(ARGUMENTS);
}

STAND_IN(sendmsg)
{
    if (must_fail(CALLER, "sendmsg", ENOBUFS, false)) {
        return -1;
    }
    while (inject_plants("hang")) {
        pause();
    }
    return NEXT(sendmsg)(ARGUMENTS);
}

/* Only adding needs memory. */
STAND_IN(epoll_ctl)
{
    bool fails = (int)b == EPOLL_CTL_ADD && must_fail(CALLER, "epoll_ctl", ENOSPC, false);
    return fails ? -1 : NEXT(epoll_ctl)(ARGUMENTS);
}

int asprintf(char **text, const char *format, ...)
{
    va_list args;

    if (must_fail(CALLER, "asprintf", ENOMEM, false)) {
        return -1;
    }
    va_start(args, format);
    errands += is_library(CALLER);
    int length = vasprintf(text, format, args);
    errands -= is_library(CALLER);
    va_end(args);
    return length;
}
