/* What the stream sockets of uct and ucp have in common. Nothing here keeps state. */
#ifndef UCS_SYS_SOCKET_H
#define UCS_SYS_SOCKET_H

#include <ucs/time/time_def.h>

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>

/* After a send or a receive has failed: whether the connection is unharmed, and worth a retry. */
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

/* Non-blocking, and withheld from children: it ends in ucs_fork_close(). -1 with errno set. */
int ucs_socket_open(int family, int type);

/* The value is cut to fit an int. A failure is only logged. */
void ucs_socket_set(int fd, int level, int name, double value);

/* A keepalive interval in the kernel's unit, whole seconds; 0 for never. */
unsigned ucs_socket_probe_seconds(ucs_time_t interval_ns);

/* Has the kernel probe an idle connection after so long, and give it up after five times that. */
void ucs_socket_keep_alive(int fd, unsigned probe_s);

/*
 * Call it before each attempt to send a connection's first bytes. If the connection has been
 * silent for so long that the peer's listener may turn it out, makes it anew on the same
 * descriptor.
 */
void ucs_socket_refresh(int fd, const struct sockaddr *peer, socklen_t length);

#endif
