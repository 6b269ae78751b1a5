/* Makes the TCP connection between two ucx_perftest processes of the same protocol version. */
#pragma once

#include <ucs/sys/compiler.h>

/* A peer that sends nothing for so long is taken for dead. */
#define PERF_SILENCE_SEC 10

typedef struct {
    const char *host; /* NULL for the server itself */
    unsigned port;
    bool ipv6;
} perf_server_t;

/* Waits for a client, and rejects any other connection. */
int perf_socket_accept(const perf_server_t *server);

/* Keeps trying for `seconds`. Returns -1 and points `why` at the reason, rather than failing. */
int perf_socket_connect(const perf_server_t *server, unsigned seconds, const char **why);

/* NULL if all the bytes came within `seconds`, or else what happened. */
const char *perf_socket_read(int fd, void *buffer, size_t length, unsigned seconds);
