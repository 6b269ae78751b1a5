/*
 * The libc functions that the model stands in for. Each serves the model's own paths and
 * descriptors, and passes the rest on without taking a lock.
 *
 * They have C names of their own and get libc's through the assembler, which keeps them clear of
 * the headers' fortified inline versions. On 64-bit systems NAME64 is the same function as NAME.
 */
#include "command.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/netlink.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#define STAND_IN(type, name, ...)                                                                  \
    MODEL_EXPORT type model_##name(__VA_ARGS__) __asm__(#name);                                    \
    type model_##name(__VA_ARGS__)

#define ALSO_AS(other, name)                                                                       \
    MODEL_EXPORT __typeof__(model_##name) model_##other __asm__(#other)                            \
        __attribute__((alias(#name)))

/* The function that the caller would have reached without the model. */
#define NEXT(name)                                                                                 \
    ({                                                                                             \
        static void *cache;                                                                        \
        (__typeof__(&model_##name))find_next(&cache, #name);                                       \
    })

#define REDIRECT(path) model_sysfs_redirect(path, (char[PATH_MAX]){0})

static void *find_next(void **cache, const char *name)
{
    void *function = __atomic_load_n(cache, __ATOMIC_RELAXED);

    if (function == NULL) {
        function = dlsym(RTLD_NEXT, name);
        __atomic_store_n(cache, function, __ATOMIC_RELAXED);
    }
    return function;
}

static int fail_with(int error)
{
    errno = error;
    return -1;
}

STAND_IN(int, open, const char *path, int flags, ...)
{
    int device = model_sysfs_node_device(path);
    mode_t mode = 0;

    if (device >= 0) {
        return model_context_open(device, flags);
    }

    if ((flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE) {
        va_list args;
        va_start(args, flags);
        mode = va_arg(args, mode_t);
        va_end(args);
    }
    return NEXT(open)(REDIRECT(path), flags, mode);
}
ALSO_AS(open64, open);

STAND_IN(int, __open_2, const char *path, int flags)
{
    return model_open(path, flags, 0);
}
ALSO_AS(__open64_2, __open_2);

STAND_IN(FILE *, fopen, const char *path, const char *mode)
{
    return NEXT(fopen)(REDIRECT(path), mode);
}
ALSO_AS(fopen64, fopen);

STAND_IN(DIR *, opendir, const char *path)
{
    return NEXT(opendir)(REDIRECT(path));
}

STAND_IN(char *, realpath, const char *path, char *resolved)
{
    return NEXT(realpath)(REDIRECT(path), resolved);
}

STAND_IN(char *, __realpath_chk, const char *path, char *resolved, size_t size)
{
    return NEXT(__realpath_chk)(REDIRECT(path), resolved, size);
}

STAND_IN(int, access, const char *path, int mode)
{
    return NEXT(access)(REDIRECT(path), mode);
}

STAND_IN(int, stat, const char *path, struct stat *status)
{
    return fstatat(AT_FDCWD, REDIRECT(path), status, 0);
}
ALSO_AS(stat64, stat);

STAND_IN(int, fstat, int fd, struct stat *status)
{
    if (model_context_of(fd) != NULL) {
        return model_stat("/dev/null", status);
    }
    return fd < 0 ? fail_with(EBADF) : fstatat(fd, "", status, AT_EMPTY_PATH);
}
ALSO_AS(fstat64, fstat);

/* Libraries built for glibc before 2.33 call these two. */
STAND_IN(int, __xstat, int version, const char *path, struct stat *status)
{
    return model_stat(path, status);
}
ALSO_AS(__xstat64, __xstat);

STAND_IN(int, __fxstat, int version, int fd, struct stat *status)
{
    return model_fstat(fd, status);
}
ALSO_AS(__fxstat64, __fxstat);

/* With no RDMA netlink, libibverbs reads sysfs. */
STAND_IN(int, socket, int domain, int type, int protocol)
{
    if (domain == AF_NETLINK && protocol == NETLINK_RDMA) {
        return fail_with(EPROTONOSUPPORT);
    }
    return NEXT(socket)(domain, type, protocol);
}

/* Since nearly every ioctl is refused, libibverbs sends the other commands by write. */
STAND_IN(int, ioctl, int fd, unsigned long request, ...)
{
    va_list args;

    va_start(args, request);
    void *argument = va_arg(args, void *);
    va_end(args);

    struct model_context *context = model_context_of(fd);
    if (context == NULL) {
        return NEXT(ioctl)(fd, request, argument);
    }

    int error = model_ioctl_execute(context, request, argument);
    return error != 0 ? fail_with(error) : 0;
}

STAND_IN(ssize_t, write, int fd, const void *data, size_t size)
{
    struct model_context *context = model_context_of(fd);

    if (context == NULL) {
        return NEXT(write)(fd, data, size);
    }

    int error = model_command_execute(context, data, size);
    return error != 0 ? fail_with(error) : (ssize_t)size;
}

STAND_IN(int, close, int fd)
{
    model_descriptor_closing(fd);
    return NEXT(close)(fd);
}
