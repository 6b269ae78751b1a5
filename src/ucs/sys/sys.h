/* Facts about the host and the process, and small conversions. Any thread may ask. */
#pragma once

#include <ucs/sys/compiler.h>
#include <ucs/type/status.h>

#include <stdbool.h>
#include <sys/types.h>

BEGIN_C_DECLS

/* Where a process runs. Compare a field between two processes to learn what they have in common. */
typedef struct {
    uint64_t host;    /* the same boot ID and IPC namespace, so they can share memory */
    uint64_t network; /* the same boot ID and network namespace */
    uint64_t pid_ns;  /* on one host, the same PID namespace; 0 if it is unknown */
    uint64_t user;    /* on one host, the same user, even across user namespaces */
} ucs_identity_t;

/* Fails, and logs an error, only if memory or descriptors have run out. */
ucs_status_t ucs_sys_identify(ucs_identity_t *identity);

/*
 * Returns the identity's `host`. If memory or descriptors have run out, the result is only a guess.
 */
uint64_t ucs_sys_host_id(void);

/* Asks the kernel at each call, so a forked child does not repeat its parent's numbers. Never 0. */
uint64_t ucs_sys_random64(void);

const char *ucs_sys_host_name(void);
size_t ucs_sys_page_size(void);

/* The bytes that this process may use: the least of the host's, its cgroups' and its ulimits'. */
size_t ucs_sys_usable_memory(void);

/*
 * Reads at most size - 1 bytes of a file, drops trailing white space and adds a NUL. Returns the
 * length, or -1 with errno set. Logs nothing.
 */
ssize_t ucs_sys_read_file(char *buffer, size_t size, const char *path_format, ...)
    UCS_F_PRINTF(3, 4);

/* Reads a file that holds one number, decimal or 0x. On failure `value` is left alone. */
ucs_status_t ucs_sys_read_number(long *value, const char *path_format, ...) UCS_F_PRINTF(2, 3);

/* The nearest error status; UCS_ERR_IO_ERROR if there is no better one. */
ucs_status_t ucs_status_from_errno(int error);

/* Whether memory or descriptors ran out, so that the same call may work later. */
bool ucs_errno_is_shortage(int error);

/* Logs "cannot WHAT: CAUSE; CURE", and returns the status. */
ucs_status_t ucs_sys_cannot(const char *what, int error);

/*
 * If the error means that a limit was reached, returns "; " and advice for the user. Otherwise "".
 */
const char *ucs_errno_cure(int error);

/* CRC-32C, for addresses and names rather than payloads. Start with 0, or chain a result. */
uint32_t ucs_checksum32(uint32_t previous, const void *data, size_t length);

#define UCS_SIZE_INF  ((size_t)-1)
#define UCS_SIZE_AUTO ((size_t)-2)

/* Room for any size as text. */
#define UCS_SIZE_TEXT_MAX 24

/* Takes 100, 8k, 8KB, 1.5M, inf and auto, in any case; k is 1024. Logs nothing. */
ucs_status_t ucs_size_from_text(const char *text, size_t *size);

/* The shortest exact form (8K, 1536K, 100, inf, auto). Returns `buffer`. */
char *ucs_size_to_text(size_t size, char *buffer, size_t max);

END_C_DECLS
