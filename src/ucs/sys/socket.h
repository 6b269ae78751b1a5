/* What the stream sockets of uct and ucp have in common. Nothing here keeps state. */
#pragma once

#include <ucs/time/time_def.h>
#include <ucs/type/status.h>

#include <errno.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>

/* Whether the errno of a failed send or receive is temporary, so that the call can be retried. */
static inline bool ucs_socket_must_wait(void)
{
    return errno == EAGAIN || errno == ENOMEM || errno == ENOBUFS;
}

/* Whether two IP addresses or GIDs, in network byte order, agree in their first `bits` bits. */
static inline bool ucs_is_same_subnet(const uint8_t *a, const uint8_t *b, unsigned bits)
{
    unsigned whole = bits / 8;

    return memcmp(a, b, whole) == 0 &&
           (bits % 8 == 0 || (a[whole] ^ b[whole]) >> (8 - bits % 8) == 0);
}

/*
 * Opens a non-blocking socket that forked children do not keep. Close it with ucs_fork_close().
 * Returns -1 with errno set on failure.
 */
int ucs_socket_open(int family, int type);

/* Sets an integer socket option, limited to INT_MAX. A failure is only logged. */
void ucs_socket_set(int fd, int level, int name, double value);

/* Converts a keepalive interval to the kernel's unit, whole seconds. 0 means never. */
unsigned ucs_socket_probe_seconds(ucs_time_t interval_ns);

/*
 * Turns on keepalive: the kernel probes a connection that has been idle for `probe_s`, and fails it
 * after five times that long without an answer.
 */
void ucs_socket_keep_alive(int fd, unsigned probe_s);

/*
 * Call this before each attempt to send the first bytes of a connection. If the connection has been
 * silent for so long that the peer's listener may evict it, this reconnects on the same descriptor.
 */
void ucs_socket_refresh(int fd, const struct sockaddr *peer, socklen_t length);

/* An IP address and a port, for the log. */
typedef struct {
    char text[INET6_ADDRSTRLEN + 32];
} ucs_sockaddr_name_t;

ucs_sockaddr_name_t ucs_sockaddr_name(const struct sockaddr_storage *address);

/* Copies a user's address, which may be NULL. Logs an error unless it is IPv4 or IPv6. */
ucs_status_t ucs_sockaddr_store(struct sockaddr_storage *to, const struct sockaddr *from);

/* Gets the socket's own address. Returns 0 or an errno. */
int ucs_socket_local_address(int fd, struct sockaddr_storage *address);

/*
 * Continues to fill a buffer that has *received bytes so far. Returns UCS_OK once the buffer is
 * full, and UCS_INPROGRESS until then. If the peer has closed its end, the result is
 * UCS_ERR_CONNECTION_RESET; any other failure is UCS_ERR_ENDPOINT_TIMEOUT.
 */
ucs_status_t ucs_socket_fill(int fd, void *buffer, size_t length, size_t *received);
