/* Facts about the host and the process. Each library caches those that never change. */
#include <ucs/sys/sys.h>

#include <ucs/debug/log.h>
#include <ucs/time/time.h>

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

/* Each is 0 until it has been learnt, and then stays. */
static uint64_t ucs_boot_id, ucs_host_id;

static char ucs_host_name[HOST_NAME_MAX + 1];

/* A fact that /proc lacks has a stand-in. One that is hidden by a shortage must not get it. */
static bool ucs_sys_has_learnt(bool is_done, int *shortage)
{
    *shortage = !is_done && ucs_errno_is_shortage(errno) ? errno : *shortage;
    return is_done;
}

static uint64_t ucs_sys_namespace(const char *path, int *shortage)
{
    struct stat info;

    return ucs_sys_has_learnt(stat(path, &info) == 0, shortage) ? info.st_ino : 0;
}

/* FNV-1a. */
static uint64_t ucs_sys_hash(const char *text)
{
    uint64_t hash = 0xcbf29ce484222325;

    while (*text != '\0') {
        hash = (hash ^ (uint8_t)*text++) * 0x100000001b3;
    }
    return hash;
}

static void ucs_sys_read_host_name(void)
{
    gethostname(ucs_host_name, sizeof(ucs_host_name) - 1);
}

const char *ucs_sys_host_name(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, ucs_sys_read_host_name);
    return ucs_host_name;
}

static uint64_t ucs_sys_find_host(int *shortage)
{
    uint64_t host =
        __atomic_load_n(&ucs_host_id, __ATOMIC_ACQUIRE); /* pairs with the store below */
    char text[64];

    if (host == 0) {
        /* Without /proc, the name is all that tells hosts apart. */
        bool has_id = ucs_sys_read_file(text, sizeof(text), "/proc/sys/kernel/random/boot_id") >= 0;
        uint64_t boot = ucs_sys_hash(
            ucs_sys_has_learnt(has_id, shortage) && text[0] != '\0' ? text : ucs_sys_host_name());

        host = boot ^ ucs_sys_namespace("/proc/self/ns/ipc", shortage);
        if (*shortage == 0) {
            __atomic_store_n(&ucs_boot_id, boot, __ATOMIC_RELAXED);
            __atomic_store_n(&ucs_host_id, host, __ATOMIC_RELEASE);
        }
    }
    return host;
}

uint64_t ucs_sys_host_id(void)
{
    return ucs_sys_find_host(&(int){0});
}

static uint64_t ucs_sys_find_user(int *shortage)
{
    char map[1024], *next = map;
    uint64_t user = geteuid();

    if (!ucs_sys_has_learnt(ucs_sys_read_file(map, sizeof(map), "/proc/self/uid_map") >= 0,
                            shortage)) {
        return user;
    }
    for (uint64_t count = 1; count > 0;) {
        uint64_t inside = strtoul(next, &next, 10), outside = strtoul(next, &next, 10);
        count = strtoul(next, &next, 10);
        if (user - inside < count) {
            return user - inside + outside;
        }
    }
    /* All users without a mapping look alike, so only the namespace tells them apart. */
    return ucs_sys_namespace("/proc/self/ns/user", shortage) << 32;
}

ucs_status_t ucs_sys_identify(ucs_identity_t *identity)
{
    int shortage = 0;

    identity->host = ucs_sys_find_host(&shortage);
    identity->network = __atomic_load_n(&ucs_boot_id, __ATOMIC_RELAXED) ^
                        ucs_sys_namespace("/proc/thread-self/ns/net", &shortage);
    identity->pid_ns = ucs_sys_namespace("/proc/self/ns/pid", &shortage);
    identity->user = ucs_sys_find_user(&shortage);
    return shortage == 0 ? UCS_OK
                         : ucs_sys_cannot("learn from /proc where this process runs", shortage);
}

ucs_status_t ucs_sys_cannot(const char *what, int error)
{
    ucs_error("cannot %s: %s%s", what, strerror(error), ucs_errno_cure(error));
    return ucs_status_from_errno(error);
}

uint64_t ucs_sys_random64(void)
{
    static unsigned calls;
    char unique[80];
    uint64_t value;

    if (getrandom(&value, sizeof(value), GRND_NONBLOCK) != sizeof(value)) {
        /* Early in boot, or in a strict sandbox: settle for a number that no one else has. */
        snprintf(unique, sizeof(unique), "%lu %u %d %lx", ucs_time_now_ns(),
                 __atomic_add_fetch(&calls, 1, __ATOMIC_RELAXED), getpid(), ucs_sys_host_id());
        value = ucs_sys_hash(unique);
    }
    return value != 0 ? value : 1;
}

size_t ucs_sys_page_size(void)
{
    return getpagesize();
}

static ssize_t ucs_sys_vread_file(char *buffer, size_t size, const char *path_format, va_list args)
{
    char path[PATH_MAX];
    size_t length = 0;
    ssize_t got;

    vsnprintf(path, sizeof(path), path_format, args);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        return -1;
    }

    while ((got = TEMP_FAILURE_RETRY(read(fd, buffer + length, size - 1 - length))) > 0) {
        length += got;
    }
    close(fd);

    while (length > 0 && isspace((unsigned char)buffer[length - 1])) {
        length--;
    }
    buffer[length] = '\0';
    return got < 0 ? -1 : (ssize_t)length;
}

ssize_t ucs_sys_read_file(char *buffer, size_t size, const char *path_format, ...)
{
    va_list args;

    va_start(args, path_format);
    ssize_t length = ucs_sys_vread_file(buffer, size, path_format, args);
    va_end(args);
    return length;
}

ucs_status_t ucs_sys_read_number(long *value, const char *path_format, ...)
{
    char text[32], *end;
    va_list args;

    va_start(args, path_format);
    ssize_t length = ucs_sys_vread_file(text, sizeof(text), path_format, args);
    va_end(args);
    if (length < 0) {
        return ucs_status_from_errno(errno);
    }

    errno = 0;
    long number = strtol(text, &end, strchr(text, 'x') != NULL ? 16 : 10);
    if (end == text || *end != '\0' || errno != 0) {
        return UCS_ERR_INVALID_PARAM;
    }
    *value = number;
    return UCS_OK;
}

ucs_status_t ucs_status_from_errno(int error)
{
    /* Nothing maps to UCS_ERR_NO_RESOURCE, which would have the caller retry for ever. */
    static const ucs_status_t statuses[] = {
        [ENOMEM] = UCS_ERR_NO_MEMORY,
        [ENOBUFS] = UCS_ERR_NO_MEMORY,
        [ENOSPC] = UCS_ERR_NO_MEMORY,
        [EMFILE] = UCS_ERR_EXCEEDS_LIMIT,
        [ENFILE] = UCS_ERR_EXCEEDS_LIMIT,
        [EINVAL] = UCS_ERR_INVALID_PARAM,
        [EBADF] = UCS_ERR_INVALID_PARAM,
        [EFAULT] = UCS_ERR_INVALID_ADDR,
        [EADDRNOTAVAIL] = UCS_ERR_INVALID_ADDR,
        [ENOENT] = UCS_ERR_NO_ELEM,
        [EEXIST] = UCS_ERR_ALREADY_EXISTS,
        [ENODEV] = UCS_ERR_NO_DEVICE,
        [EBUSY] = UCS_ERR_BUSY,
        [EADDRINUSE] = UCS_ERR_BUSY,
        [ENOSYS] = UCS_ERR_UNSUPPORTED,
        [EOPNOTSUPP] = UCS_ERR_UNSUPPORTED,
        [EAFNOSUPPORT] = UCS_ERR_UNSUPPORTED,
        [ECANCELED] = UCS_ERR_CANCELED,
        [ETIMEDOUT] = UCS_ERR_TIMED_OUT,
        [ECONNREFUSED] = UCS_ERR_UNREACHABLE,
        [ENETUNREACH] = UCS_ERR_UNREACHABLE,
        [ENETDOWN] = UCS_ERR_UNREACHABLE,
        [EHOSTUNREACH] = UCS_ERR_UNREACHABLE,
        [ENOTCONN] = UCS_ERR_NOT_CONNECTED,
        [ECONNRESET] = UCS_ERR_CONNECTION_RESET,
        [ECONNABORTED] = UCS_ERR_CONNECTION_RESET,
        [EPIPE] = UCS_ERR_CONNECTION_RESET,
        [ESRCH] = UCS_ERR_CONNECTION_RESET,
    };

    if ((size_t)error < ucs_array_size(statuses) && statuses[error] != UCS_OK) {
        return statuses[error];
    }
    return UCS_ERR_IO_ERROR;
}

bool ucs_errno_is_shortage(int error)
{
    return error == EMFILE || error == ENFILE || error == ENOMEM;
}

const char *ucs_errno_cure(int error)
{
    return error == EMFILE   ? "; raise the limit with ulimit -n"
           : error == ENFILE ? "; raise fs.file-max"
           : error == EFBIG  ? "; raise the limit with ulimit -f"
           : error == ENOMEM ? "; free some memory, or raise ulimit -v or vm.max_map_count"
                             : "";
}

uint32_t ucs_checksum32(uint32_t previous, const void *data, size_t length)
{
    /* What four steps of the reflected polynomial 0x82f63b78 make of each nibble. */
    static const uint32_t steps[16] = {0x00000000, 0x105ec76f, 0x20bd8ede, 0x30e349b1,
                                       0x417b1dbc, 0x5125dad3, 0x61c69362, 0x7198540d,
                                       0x82f63b78, 0x92a8fc17, 0xa24bb5a6, 0xb21572c9,
                                       0xc38d26c4, 0xd3d3e1ab, 0xe330a81a, 0xf36e6f75};
    uint32_t crc = ~previous;

    for (size_t i = 0; i < length; i++) {
        crc ^= ((const uint8_t *)data)[i];
        crc = crc >> 4 ^ steps[crc & 15];
        crc = crc >> 4 ^ steps[crc & 15];
    }
    return ~crc;
}
