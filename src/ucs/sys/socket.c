#include <ucs/sys/socket.h>

#include <ucs/debug/log.h>
#include <ucs/sys/fork.h>
#include <ucs/time/time.h>

#include <limits.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>

#define UCS_SOCKET_STALE_MS   1000 /* well below UCS_LISTENER_DEFER_S */
#define UCS_SOCKET_REFRESH_MS 250

int ucs_socket_open(int family, int type)
{
    return ucs_fork_withhold(socket(family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

void ucs_socket_set(int fd, int level, int name, double value)
{
    int number = (int)ucs_min(value, (double)INT_MAX);

    if (setsockopt(fd, level, name, &number, sizeof(number)) != 0) {
        ucs_diag("cannot set socket option %d of level %d to %d: %m", name, level, number);
    }
}

unsigned ucs_socket_probe_seconds(ucs_time_t interval_ns)
{
    ucs_time_t seconds = ucs_max(interval_ns / UCS_NSEC_PER_SEC, 1UL);
    return seconds <= INT16_MAX ? seconds : 0;
}

void ucs_socket_keep_alive(int fd, unsigned probe_s)
{
    unsigned repeat_s = ucs_max(probe_s / 4, 1U);
    unsigned count = 4 * probe_s / repeat_s;

    if (probe_s > 0) {
        ucs_socket_set(fd, IPPROTO_TCP, TCP_KEEPIDLE, probe_s);
        ucs_socket_set(fd, IPPROTO_TCP, TCP_KEEPINTVL, repeat_s);
        ucs_socket_set(fd, IPPROTO_TCP, TCP_KEEPCNT, count);
        ucs_socket_set(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    }
}

void ucs_socket_refresh(int fd, const struct sockaddr *peer, socklen_t length)
{
    const struct sockaddr nowhere = {.sa_family = AF_UNSPEC};
    struct tcp_info info = {0};
    socklen_t size = sizeof(info);

    /* The kernel has a round-trip time only once the peer's host has answered the connect. */
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size);
    bool is_stale =
        info.tcpi_rtt > 0 && info.tcpi_state != TCP_SYN_SENT &&
        (info.tcpi_state != TCP_ESTABLISHED || info.tcpi_last_data_recv > UCS_SOCKET_STALE_MS);

    /*
     * Wait briefly for the new connection. Otherwise a program that seldom calls progress would
     * find the connection stale at every call.
     */
    if (is_stale && connect(fd, &nowhere, sizeof(nowhere)) == 0 && connect(fd, peer, length) != 0) {
        poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, UCS_SOCKET_REFRESH_MS);
    }
}

ucs_sockaddr_name_t ucs_sockaddr_name(const struct sockaddr_storage *address)
{
    char host[INET6_ADDRSTRLEN + 16] = "?", port[8] = "?";
    ucs_sockaddr_name_t name;
    int error = errno; /* the caller's log line may have a %m */

    getnameinfo((const struct sockaddr *)address, sizeof(*address), host, sizeof(host), port,
                sizeof(port), NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(name.text, sizeof(name.text), "%s port %s", host, port);
    errno = error;
    return name;
}

ucs_status_t ucs_sockaddr_store(struct sockaddr_storage *to, const struct sockaddr *from)
{
    if (from == NULL || (from->sa_family != AF_INET && from->sa_family != AF_INET6)) {
        ucs_error("a socket address must be IPv4 or IPv6");
        return UCS_ERR_INVALID_PARAM;
    }
    memcpy(to, from,
           from->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6));
    return UCS_OK;
}

int ucs_socket_local_address(int fd, struct sockaddr_storage *address)
{
    socklen_t length = sizeof(*address);
    return getsockname(fd, (struct sockaddr *)address, &length) == 0 ? 0 : errno;
}

ucs_status_t ucs_socket_fill(int fd, void *buffer, size_t length, size_t *received)
{
    while (*received < length) {
        ssize_t count = recv(fd, (char *)buffer + *received, length - *received, 0);
        if (count == 0 || (count < 0 && errno == ECONNRESET)) {
            return UCS_ERR_CONNECTION_RESET;
        }
        if (count < 0) {
            return ucs_socket_must_wait() ? UCS_INPROGRESS : UCS_ERR_ENDPOINT_TIMEOUT;
        }
        *received += count;
    }
    return UCS_OK;
}
