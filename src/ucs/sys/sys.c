/* Reads small files, translates errno values and computes checksums. Nothing here keeps state. */
#include <ucs/sys/sys.h>

#include <ucs/debug/log.h>

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

ucs_status_t ucs_sys_cannot(const char *what, int error)
{
    ucs_error("cannot %s: %s%s", what, strerror(error), ucs_errno_cure(error));
    return ucs_status_from_errno(error);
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
    /* The CRC of each 4-bit value, for the reflected polynomial 0x82f63b78. */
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
