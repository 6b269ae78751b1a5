/* What the stream sockets of uct and ucp have in common. Nothing here keeps state. */
#pragma once

#include <ucs/time/time_def.h>

#include <errno.h>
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
