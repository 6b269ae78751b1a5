/* The sockets and segments of the shm transport, as plain system calls. */
#include <uct/shm/shm.h>

#include <ucs/debug/log.h>
#include <ucs/sys/socket.h>

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/un.h>
#include <unistd.h>

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} uct_shm_control_t;

static int uct_shm_close_failed(int fd, int error)
{
    ucs_fork_close(fd);
    errno = error;
    return -1;
}

static socklen_t uct_shm_name(uint64_t id, struct sockaddr_un *name)
{
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    return offsetof(struct sockaddr_un, sun_path) + 1 +
           sprintf(name->sun_path + 1, "laneway-shm-%016" PRIx64, id);
}

int uct_shm_listen(uct_shm_iface_t *iface)
{
    struct sockaddr_un name;
    socklen_t length = uct_shm_name(iface->super.id, &name);

    int fd = ucs_socket_open(AF_UNIX, SOCK_SEQPACKET);
    int error = ucs_lobby_open(&iface->lobby, &iface->watch, &iface->listener, fd, &name, length);
    return error == 0 ? fd : uct_shm_close_failed(fd, error);
}

int uct_shm_connect(uint64_t id)
{
    struct sockaddr_un name;
    socklen_t length = uct_shm_name(id, &name);

    int fd = ucs_socket_open(AF_UNIX, SOCK_SEQPACKET);
    if (fd < 0 || connect(fd, (struct sockaddr *)&name, length) < 0) {
        return uct_shm_close_failed(fd, errno);
    }
    return uct_shm_is_own_user(fd) ? fd : uct_shm_close_failed(fd, EACCES);
}

void uct_shm_disconnect(ucs_watch_t *watch, int socket)
{
    shutdown(socket, SHUT_RDWR);
    ucs_watch_close(watch, socket);
}

/* Abstract sockets have no permissions, so both sides ask who the other is. */
bool uct_shm_is_own_user(int socket)
{
    struct ucred peer;
    socklen_t length = sizeof(peer);

    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) {
        ucs_error("cannot learn the user of a peer on this host: %m");
        return false;
    }
    return peer.uid == geteuid();
}

int uct_shm_send_fd(int socket, const void *data, size_t length, int fd)
{
    uct_shm_control_t control = {.bytes = {0}};
    struct iovec iov = {(void *)data, length};
    struct msghdr message = {.msg_iov = &iov,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof(control)};

    control.header.cmsg_len = CMSG_LEN(sizeof(fd));
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
    return sendmsg(socket, &message, MSG_NOSIGNAL) < 0 ? -1 : 0;
}

ssize_t uct_shm_receive_fd(int socket, void *data, size_t length, int *fd_p)
{
    uct_shm_control_t control;
    struct iovec iov = {data, length};
    struct msghdr message = {.msg_iov = &iov,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_LEN(sizeof(int))};

    /* Peek first: a real read would throw away a descriptor that it cannot install. */
    *fd_p = -1;
    ssize_t received = recvmsg(socket, &message, MSG_PEEK | MSG_CMSG_CLOEXEC);
    if (received <= 0) {
        return received;
    }

    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header != NULL && header->cmsg_type == SCM_RIGHTS) {
        memcpy(fd_p, CMSG_DATA(header), sizeof(*fd_p));
    } else if (message.msg_flags & MSG_CTRUNC) {
        errno = EMFILE;
        return -1;
    }

    /* A peer that has just left makes one read fail, with the packet still there. */
    if (recv(socket, NULL, 0, 0) < 0) {
        recv(socket, NULL, 0, 0);
    }
    return received;
}

void uct_shm_wake(uct_shm_waiter_t *waiter, int socket)
{
    /* Orders our store to the ring before the load of `asleep`. The sleeper fences between its
     * store to `asleep` and its last look at the ring, so one of us sees the other. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    if (__atomic_load_n(&waiter->asleep, __ATOMIC_RELAXED) &&
        __atomic_exchange_n(&waiter->asleep, 0, __ATOMIC_RELAXED)) {
        /* If it fails, the socket is full of wake-ups or the peer is gone. */
        send(socket, "", 1, MSG_NOSIGNAL);
    }
}

/* Where the kernel does not overcommit, a page that cannot be had at first touch is SIGBUS. */
static bool uct_shm_must_reserve(void)
{
    long mode = 0;

    ucs_sys_read_number(&mode, "/proc/sys/vm/overcommit_memory");
    return mode == 2;
}

static bool uct_shm_is_too_long(size_t length)
{
    struct rlimit limit;

    return getrlimit(RLIMIT_FSIZE, &limit) == 0 && length > limit.rlim_cur;
}

bool uct_shm_segment_is_free(size_t length)
{
    return !uct_shm_is_too_long(length) && !uct_shm_must_reserve();
}

int uct_shm_segment_create(size_t length)
{
    if (uct_shm_is_too_long(length)) {
        return uct_shm_close_failed(-1, EFBIG); /* trying would raise SIGXFSZ */
    }
    int fd = memfd_create("laneway", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0 || ftruncate(fd, length) < 0 || fchmod(fd, S_IRUSR | S_IWUSR) < 0 ||
        (uct_shm_must_reserve() && TEMP_FAILURE_RETRY(fallocate(fd, 0, 0, length)) < 0) ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) < 0) {
        return uct_shm_close_failed(fd, errno == ENOSPC ? ENOMEM : errno);
    }
    return fd;
}

void *uct_shm_segment_map(int fd, size_t length, void *address, int flags)
{
    return uct_shm_segment_map_part(fd, 0, length, address, flags);
}

void *uct_shm_segment_map_part(int fd, size_t offset, size_t length, void *address, int flags)
{
    struct stat info;
    struct statfs kind;
    int seals = fcntl(fd, F_GET_SEALS);

    if (seals < 0 || fstat(fd, &info) < 0 || fstatfs(fd, &kind) < 0) {
        return NULL;
    }
    if (!(seals & F_SEAL_SHRINK) || (size_t)info.st_size < length ||
        (size_t)info.st_size - length < offset || kind.f_type == HUGETLBFS_MAGIC) {
        errno = EINVAL;
        return NULL;
    }
    address = mmap(address, length, PROT_READ | PROT_WRITE, MAP_SHARED | flags, fd, offset);
    return address == MAP_FAILED ? NULL : address;
}
