/*
 * Input names ports, sockets, processes and their memory. The linker sends the library's calls
 * here, and only those that stay inside this process go on to the kernel.
 */
#include "fuzz.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sanitizer/asan_interface.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define MAX_DESCRIPTORS 1024

int __real_listen(int fd, int backlog);
int __real_connect(int fd, const struct sockaddr *address, socklen_t length);
int __real_bind(int fd, const struct sockaddr *address, socklen_t length);
ssize_t __real_sendto(int fd, const void *data, size_t size, int flags,
                      const struct sockaddr *address, socklen_t length);
int __real_stat(const char *path, struct stat *info);
void *__real_dlopen(const char *path, int flags);
int __real_open(const char *path, int flags, ...);
int __real_prctl(int option, ...);
typeof(process_vm_readv) __real_process_vm_readv, __real_process_vm_writev;

void (*during_read)(void);

static bool has_listened[MAX_DESCRIPTORS];

static int refuse(int error)
{
    errno = error;
    return -1;
}

int __wrap_listen(int fd, int backlog)
{
    CHECK(fd < MAX_DESCRIPTORS); /* or some have leaked */
    has_listened[fd] = true;
    return __real_listen(fd, backlog);
}

/* A Unix datagram socket listens as soon as it has a name. */
int __wrap_bind(int fd, const struct sockaddr *address, socklen_t length)
{
    CHECK(fd < MAX_DESCRIPTORS);
    has_listened[fd] = address->sa_family == AF_UNIX;
    return __real_bind(fd, address, length);
}

static bool listens_at(int fd, const struct sockaddr *address, socklen_t length)
{
    struct sockaddr_storage own = {0};
    socklen_t own_length = sizeof(own), size = sizeof(int);
    int is_listening;

    return has_listened[fd] && getsockname(fd, (struct sockaddr *)&own, &own_length) == 0 &&
           (own.ss_family == AF_UNIX ? own_length == length : own_length <= length) &&
           memcmp(&own, address, own_length) == 0 &&
           getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &is_listening, &size) == 0 &&
           (is_listening || own.ss_family == AF_UNIX);
}

static bool is_own(const struct sockaddr *address, socklen_t length)
{
    for (int listener = 0; listener < MAX_DESCRIPTORS; listener++) {
        if (listens_at(listener, address, length)) {
            return true;
        }
    }
    return false;
}

int __wrap_connect(int fd, const struct sockaddr *address, socklen_t length)
{
    /* Closed connections would otherwise hold on to every port. */
    const struct linger reset = {.l_onoff = 1};

    if (!is_own(address, length)) {
        return refuse(ECONNREFUSED);
    }
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
    return __real_connect(fd, address, length);
}

ssize_t __wrap_sendto(int fd, const void *data, size_t size, int flags,
                      const struct sockaddr *address, socklen_t length)
{
    return is_own(address, length) ? __real_sendto(fd, data, size, flags, address, length)
                                   : refuse(ECONNREFUSED);
}

static bool is_of_other_process(const char *path)
{
    return strncmp(path, "/proc/", 6) == 0 && isdigit(path[6]) &&
           strtoul(path + 6, NULL, 10) != (unsigned long)getpid();
}

int __wrap_stat(const char *path, struct stat *info)
{
    return is_of_other_process(path) ? refuse(ENOENT) : __real_stat(path, info);
}

/* No target creates a file this way. */
int __wrap_open(const char *path, int flags, ...)
{
    if (is_of_other_process(path)) {
        return refuse(ENOENT);
    }
    return flags & O_CREAT ? refuse(EACCES) : __real_open(path, flags);
}

/* The RDMA module would find this machine's adapters. */
void *__wrap_dlopen(const char *path, int flags)
{
    return strstr(path, "libmlx5") != NULL ? __real_dlopen(path, flags) : NULL;
}

/* The only network devices are lo0 to lo3, on loopback, so that two workers can have two paths. */
int __wrap_getifaddrs(struct ifaddrs **list)
{
    static char names[][4] = {"lo0", "lo1", "lo2", "lo3"};
    static struct sockaddr_in addresses[4], mask;
    static struct ifaddrs devices[4];

    mask = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(IN_CLASSA_NET)}};
    for (unsigned i = 0; i < 4; i++) {
        addresses[i] =
            (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK + i)}};
        devices[i] = (struct ifaddrs){.ifa_next = i < 3 ? &devices[i + 1] : NULL,
                                      .ifa_name = names[i],
                                      .ifa_flags = IFF_UP | IFF_RUNNING | IFF_LOOPBACK,
                                      .ifa_addr = (struct sockaddr *)&addresses[i],
                                      .ifa_netmask = (struct sockaddr *)&mask};
    }
    *list = devices;
    return 0;
}

void __wrap_freeifaddrs(struct ifaddrs *list)
{
}

/* An address names a process, which must not become able to attach. */
int __wrap_prctl(int option, unsigned long a, unsigned long b, unsigned long c, unsigned long d)
{
    return option == PR_SET_PTRACER ? refuse(EINVAL) : __real_prctl(option, a, b, c, d);
}

/* ASan does not see the kernel's copy. */
static void check_buffers(const struct iovec *iov, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        CHECK(__asan_region_is_poisoned(iov[i].iov_base, iov[i].iov_len) == NULL);
    }
}

ssize_t __wrap_process_vm_readv(pid_t pid, const struct iovec *local, size_t local_count,
                                const struct iovec *remote, size_t remote_count, size_t flags)
{
    check_buffers(local, local_count);
    if (during_read != NULL) {
        during_read();
    }
    return pid != getpid()
               ? refuse(ESRCH)
               : __real_process_vm_readv(pid, local, local_count, remote, remote_count, flags);
}

ssize_t __wrap_process_vm_writev(pid_t pid, const struct iovec *local, size_t local_count,
                                 const struct iovec *remote, size_t remote_count, size_t flags)
{
    check_buffers(local, local_count);
    for (size_t i = 0; i < remote_count; i++) {
        size_t offset = (uintptr_t)remote[i].iov_base - PEER_MEMORY;
        if (offset > PEER_MEMORY_SIZE || remote[i].iov_len > PEER_MEMORY_SIZE - offset) {
            return refuse(EFAULT);
        }
    }
    return pid != getpid()
               ? refuse(ESRCH)
               : __real_process_vm_writev(pid, local, local_count, remote, remote_count, flags);
}
