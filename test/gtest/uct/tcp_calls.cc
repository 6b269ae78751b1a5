/* Replaces three functions of the C library, to count a thread's system calls on sockets. */
#include "tcp.h"

thread_local unsigned sends, polls;

extern "C" {
ssize_t counted_send(int fd, const void *data, size_t size, int flags) __asm__("send");
ssize_t counted_recv(int fd, void *data, size_t size, int flags) __asm__("recv");
int counted_wait(int fd, epoll_event *events, int most, int timeout_ms) __asm__("epoll_wait");

ssize_t counted_send(int fd, const void *data, size_t size, int flags)
{
    sends++;
    return sendto(fd, data, size, flags, nullptr, 0);
}

ssize_t counted_recv(int fd, void *data, size_t size, int flags)
{
    polls++;
    return recvfrom(fd, data, size, flags, nullptr, nullptr);
}

int counted_wait(int fd, epoll_event *events, int most, int timeout_ms)
{
    polls++;
    return epoll_pwait(fd, events, most, timeout_ms, nullptr);
}
}
