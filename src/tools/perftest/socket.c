/* Listening, connecting, and the hello that each side checks. Keeps no state. */
#include <tools/perftest/socket.h>

#include <tools/perftest/fail.h>

#include <ucs/time/time.h>

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Covers the link's frames, the packed options and the order of a test's exchanges. */
#define PERF_PROTOCOL_VERSION 2

#define PERF_HELLO_SEC  2
#define PERF_RETRY_USEC 20000

/* The two hellos differ, so that a service which sends its input back is not taken for a server. */
typedef struct {
    char role[31];
    uint8_t version;
} perf_hello_t;

static const perf_hello_t perf_client_hello = {"Laneway ucx_perftest client",
                                               PERF_PROTOCOL_VERSION};
static const perf_hello_t perf_server_hello = {"Laneway ucx_perftest server",
                                               PERF_PROTOCOL_VERSION};

static ucs_time_t perf_deadline_ns(unsigned seconds)
{
    return ucs_time_now_ns() + seconds * UCS_NSEC_PER_SEC;
}

static bool perf_socket_wait(int fd, short events, ucs_time_t deadline_ns)
{
    struct pollfd entry = {.fd = fd, .events = events};
    int ready;

    do {
        ucs_time_t left_ns = deadline_ns - ucs_min(deadline_ns, ucs_time_now_ns());

        ready = poll(&entry, 1, left_ns / UCS_NSEC_PER_MSEC);
    } while (ready < 0 && errno == EINTR);
    return ready > 0;
}

const char *perf_socket_read(int fd, void *buffer, size_t length, unsigned seconds)
{
    ucs_time_t deadline_ns = perf_deadline_ns(seconds);

    for (size_t done = 0; done < length;) {
        ssize_t count;

        if (!perf_socket_wait(fd, POLLIN, deadline_ns)) {
            return "it does not answer";
        }
        count = recv(fd, (char *)buffer + done, length - done, MSG_DONTWAIT);
        if (count <= 0) {
            return count == 0 ? "it closed the connection" : strerror(errno);
        }
        done += count;
    }
    return NULL;
}

static void perf_socket_set(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof(value));
}

/* Returns NULL if the other end is a ucx_perftest that we can work with, or else why not. */
static const char *perf_socket_exchange_hello(int fd, const perf_hello_t *ours,
                                              const perf_hello_t *expected, unsigned seconds)
{
    perf_hello_t theirs;
    const char *why;

    perf_socket_set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    if (send(fd, ours, sizeof(*ours), MSG_NOSIGNAL) < 0) {
        return strerror(errno);
    }
    why = perf_socket_read(fd, &theirs, sizeof(theirs), seconds);
    if (why != NULL) {
        return why;
    }
    if (memcmp(theirs.role, expected->role, sizeof(theirs.role)) != 0) {
        return "it is not Laneway's ucx_perftest";
    }
    return theirs.version == expected->version ? NULL : "it has another version of the protocol";
}

static const char *perf_socket_resolve(const perf_server_t *server, struct addrinfo **addresses)
{
    struct addrinfo hints = {
        .ai_family = server->host != NULL ? AF_UNSPEC : AF_INET,
        .ai_socktype = SOCK_STREAM,
        .ai_flags = AI_PASSIVE,
    };
    char port[16];
    int error;

    if (server->ipv6) {
        hints.ai_family = AF_INET6;
    }
    sprintf(port, "%u", server->port);
    error = getaddrinfo(server->host, port, &hints, addresses);
    return error == 0 ? NULL : gai_strerror(error);
}

static int perf_socket_listen(const perf_server_t *server)
{
    struct addrinfo *address;
    const char *why = perf_socket_resolve(server, &address);
    int fd;

    if (why != NULL) {
        perf_fail("cannot listen on port %u: %s", server->port, why);
    }
    fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd >= 0) {
        perf_socket_set(fd, SOL_SOCKET, SO_REUSEADDR, 1);
        /* Connections that say nothing stay in the kernel, and delay no client. */
        perf_socket_set(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, 60);
    }
    if (fd < 0 || bind(fd, address->ai_addr, address->ai_addrlen) < 0 || listen(fd, 64) < 0) {
        perf_fail("cannot listen on port %u: %s", server->port, strerror(errno));
    }
    freeaddrinfo(address);
    return fd;
}

int perf_socket_accept(const perf_server_t *server)
{
    int listener = perf_socket_listen(server);

    puts("Waiting for connection...");
    for (;;) {
        char host[NI_MAXHOST] = "?";
        char port[NI_MAXSERV] = "?";
        struct sockaddr_storage address;
        socklen_t length = sizeof(address);
        int fd = accept4(listener, (struct sockaddr *)&address, &length, SOCK_CLOEXEC);
        const char *why;

        if (fd < 0 && (errno == EINTR || errno == ECONNABORTED)) {
            continue;
        }
        if (fd < 0) {
            perf_fail("cannot accept on port %u: %s", server->port, strerror(errno));
        }
        getnameinfo((struct sockaddr *)&address, length, host, sizeof(host), port, sizeof(port),
                    NI_NUMERICHOST | NI_NUMERICSERV);

        why =
            perf_socket_exchange_hello(fd, &perf_server_hello, &perf_client_hello, PERF_HELLO_SEC);
        if (why == NULL) {
            printf("Accepted connection from %s:%s\n", host, port);
            close(listener);
            return fd;
        }
        printf("Turned away %s:%s: %s\n", host, port, why);
        close(fd);
    }
}

static int perf_socket_connect_once(const struct addrinfo *address, ucs_time_t deadline_ns,
                                    const char **why)
{
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    socklen_t length = sizeof(int);
    int error;

    if (fd < 0) {
        *why = strerror(errno);
        return -1;
    }
    error = connect(fd, address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
    if (error == EINPROGRESS) {
        error = ETIMEDOUT;
        if (perf_socket_wait(fd, POLLOUT, deadline_ns)) {
            getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &length);
        }
    }
    if (error != 0) {
        *why = strerror(error);
        close(fd);
        return -1;
    }
    return fd;
}

int perf_socket_connect(const perf_server_t *server, unsigned seconds, const char **why)
{
    ucs_time_t deadline_ns = perf_deadline_ns(seconds);
    struct addrinfo *addresses;
    int fd = -1;

    *why = perf_socket_resolve(server, &addresses);
    if (*why != NULL) {
        return -1;
    }
    do {
        /* Each address has its own two seconds, so that a dead one does not use up all the time. */
        for (const struct addrinfo *next = addresses; next != NULL && fd < 0;
             next = next->ai_next) {
            fd = perf_socket_connect_once(next, perf_deadline_ns(2), why);
        }
    } while (fd < 0 && ucs_time_now_ns() < deadline_ns && usleep(PERF_RETRY_USEC) == 0);
    freeaddrinfo(addresses);

    if (fd >= 0) {
        *why = perf_socket_exchange_hello(fd, &perf_client_hello, &perf_server_hello, seconds);
        if (*why != NULL) {
            close(fd);
            return -1;
        }
    }
    return fd;
}
