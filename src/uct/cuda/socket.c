/* The sockets over which processes pass each other their GPU memory. */
#include <uct/cuda/ipc.h>

#include <ucs/sys/fork.h>
#include <ucs/sys/socket.h>

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

/* A peer that is stopped, or stuck in the driver, holds us up for this long at most. */
#define UCT_CUDA_SOCKET_WAIT_S 2

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} uct_cuda_control_t;

int uct_cuda_socket_open(uint64_t process, bool is_server)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    socklen_t length = offsetof(struct sockaddr_un, sun_path) + 1 +
                       sprintf(name.sun_path + 1, "laneway-cuda-%016" PRIx64, process);

    int fd = ucs_fork_withhold(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (fd < 0 || (is_server ? bind(fd, (struct sockaddr *)&name, length)
                             : connect(fd, (struct sockaddr *)&name, length)) < 0) {
        ucs_fork_close(fd);
        return -1;
    }
    return fd;
}

/* Descriptors in flight count against their user's limit. The least buffer holds only a few. */
void uct_cuda_socket_limit(int socket)
{
    const struct timeval wait = {.tv_sec = UCT_CUDA_SOCKET_WAIT_S};

    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &wait, sizeof(wait));
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &wait, sizeof(wait));
    ucs_socket_set(socket, SOL_SOCKET, SO_SNDBUF, 1);
}

bool uct_cuda_send(int socket, const void *message, size_t length, int fd)
{
    uct_cuda_control_t control = {.bytes = {0}};
    struct iovec iov = {(void *)message, length};
    const struct msghdr header = {.msg_iov = &iov,
                                  .msg_iovlen = 1,
                                  .msg_control = &control,
                                  .msg_controllen = fd >= 0 ? sizeof(control) : 0};

    control.header.cmsg_len = CMSG_LEN(sizeof(fd));
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
    return TEMP_FAILURE_RETRY(sendmsg(socket, &header, MSG_NOSIGNAL)) >= 0;
}

bool uct_cuda_receive(int socket, void *message, size_t length, int *fd_p)
{
    uct_cuda_control_t control;
    struct iovec iov = {message, length};
    struct msghdr header = {.msg_iov = &iov,
                            .msg_iovlen = 1,
                            .msg_control = &control,
                            .msg_controllen = CMSG_LEN(sizeof(int))};

    *fd_p = -1;
    ssize_t received = TEMP_FAILURE_RETRY(recvmsg(socket, &header, MSG_CMSG_CLOEXEC));
    if (received < 0) {
        return false;
    }
    if (CMSG_FIRSTHDR(&header) != NULL && control.header.cmsg_type == SCM_RIGHTS) {
        memcpy(fd_p, CMSG_DATA(&control.header), sizeof(*fd_p));
    }
    if (received == (ssize_t)length && !(header.msg_flags & (MSG_TRUNC | MSG_CTRUNC))) {
        return true;
    }
    if (*fd_p >= 0) {
        close(*fd_p);
        *fd_p = -1;
    }
    errno = header.msg_flags & MSG_CTRUNC ? EMFILE : ECONNRESET;
    return false;
}

int uct_cuda_ask(uint64_t process, uint64_t export)
{
    const uct_cuda_request_t request = {uct_cuda_service_name(), export};
    int ends[2] = {-1, -1};

    int socket = uct_cuda_socket_open(process, false);
    bool is_sent = socket >= 0 && socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0;
    if (is_sent) {
        uct_cuda_socket_limit(socket);
        uct_cuda_socket_limit(ends[0]);
        is_sent = uct_cuda_send(socket, &request, sizeof(request), ends[1]);
    }
    ucs_fork_close(socket);
    ucs_fork_close(ends[1]);
    if (!is_sent) {
        ucs_fork_close(ends[0]);
    }
    return is_sent ? ends[0] : -1;
}
