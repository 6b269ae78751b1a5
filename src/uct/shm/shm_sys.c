/* The system calls for the sockets and the memfds ("segments") of the shm transport. */
#include <uct/shm/shm.h>

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(struct ucred))];
} uct_shm_cmsg_t;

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

int uct_shm_open_socket(uint64_t id)
{
    struct sockaddr_un name;
    socklen_t length = uct_shm_name(id, &name);

    int fd = ucs_socket_open(AF_UNIX, SOCK_DGRAM);
    if (fd < 0 || bind(fd, (struct sockaddr *)&name, length) < 0) {
        return uct_shm_close_failed(fd, errno);
    }
    return fd;
}

/* Abstract sockets have no permissions, so the server has the kernel say who sent each request. */
int uct_shm_open_server(uint64_t id)
{
    int fd = uct_shm_open_socket(id), yes = 1;

    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_PASSCRED, &yes, sizeof(yes)) < 0) {
        return uct_shm_close_failed(fd, errno);
    }
    return fd;
}

/* Returns 0 or an errno. */
static int uct_shm_send_empty(int socket, uint64_t id)
{
    struct sockaddr_un name;
    socklen_t length = uct_shm_name(id, &name);

    return sendto(socket, "", 0, MSG_NOSIGNAL, (struct sockaddr *)&name, length) < 0 ? errno : 0;
}

/*
 * EAGAIN is a failure here: our send buffer may be full of wake-ups that other peers have not read.
 */
bool uct_shm_send_wakeup(int socket, uint64_t id)
{
    int error = uct_shm_send_empty(socket, id);

    return error == 0 || error == ECONNREFUSED;
}

/* From a new socket, EAGAIN means that the receiver's queue is full, so it will wake up anyway. */
bool uct_shm_send_wakeup_from_new_socket(uint64_t id)
{
    /*
     * No ucs_fork_withhold(): a child's copy does no harm, and the caller may hold the fork lock.
     */
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) {
        return false;
    }

    int error = uct_shm_send_empty(fd, id);
    close(fd);
    return error == 0 || error == ECONNREFUSED || error == EAGAIN;
}

bool uct_shm_socket_has_gone(int socket, uint64_t id)
{
    return uct_shm_send_empty(socket, id) == ECONNREFUSED;
}

/* Waits for an event on the socket. At the deadline it returns false, with errno EAGAIN. */
static bool uct_shm_await(int socket, short events, ucs_time_t deadline_ns)
{
    for (ucs_time_t now = ucs_time_now_ns(); now < deadline_ns; now = ucs_time_now_ns()) {
        int wait_ms = (deadline_ns - now) / UCS_NSEC_PER_MSEC + 1;
        if (poll(&(struct pollfd){.fd = socket, .events = events}, 1, wait_ms) > 0) {
            return true;
        }
    }
    errno = EAGAIN;
    return false;
}

static int uct_shm_receive_answer(int socket)
{
    uct_shm_cmsg_t control;
    int32_t error = EPROTO;
    struct iovec iov = {&error, sizeof(error)};
    struct msghdr message = {.msg_iov = &iov,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_LEN(sizeof(int))};
    int fd;

    if (recvmsg(socket, &message, MSG_CMSG_CLOEXEC) < 0) {
        return -1;
    }

    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header == NULL || header->cmsg_type != SCM_RIGHTS) {
        errno = error != 0 ? error : EMFILE; /* EMFILE: the kernel has dropped the descriptor */
        return -1;
    }
    memcpy(&fd, CMSG_DATA(header), sizeof(fd));
    return ucs_fork_withhold(fd);
}

/* Each request has its own socket. Once that is closed, no late answer can stay in flight. */
int uct_shm_call(uint64_t id, const void *request, size_t size, ucs_time_t wait_ns)
{
    const sa_family_t any_name = AF_UNIX;
    ucs_time_t deadline_ns = ucs_time_now_ns() + wait_ns;
    struct sockaddr_un name;
    socklen_t length = uct_shm_name(id, &name);
    int socket = ucs_socket_open(AF_UNIX, SOCK_DGRAM);

    if (socket < 0 || bind(socket, (const struct sockaddr *)&any_name, sizeof(any_name)) < 0 ||
        connect(socket, (struct sockaddr *)&name, length) < 0) {
        return uct_shm_close_failed(socket, errno);
    }

    ssize_t sent;
    do {
        sent = send(socket, request, size, MSG_NOSIGNAL);
    } while (sent < 0 && errno == EAGAIN && uct_shm_await(socket, POLLOUT, deadline_ns));
    return sent >= 0 && uct_shm_await(socket, POLLIN, deadline_ns)
               ? socket
               : uct_shm_close_failed(socket, errno);
}

int uct_shm_ask(uint64_t id, const uct_shm_request_t *request, ucs_time_t wait_ns)
{
    int socket = uct_shm_call(id, request, sizeof(*request), wait_ns);
    int fd = socket >= 0 ? uct_shm_receive_answer(socket) : -1;

    ucs_fork_close(socket);
    return fd;
}

bool uct_shm_receive_request(int socket, uct_shm_request_t *request, uct_shm_caller_t *caller)
{
    /*
     * The credentials fill this buffer, so the kernel drops any descriptors that a stranger sends.
     */
    uct_shm_cmsg_t control;
    struct iovec iov = {request, sizeof(*request)};
    struct msghdr message = {.msg_name = &caller->name,
                             .msg_namelen = sizeof(caller->name),
                             .msg_iov = &iov,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof(control)};
    struct ucred sender;

    if (recvmsg(socket, &message, MSG_CMSG_CLOEXEC) != sizeof(*request) ||
        request->magic != UCT_SHM_MAGIC || CMSG_FIRSTHDR(&message) == NULL ||
        control.header.cmsg_type != SCM_CREDENTIALS) {
        return false;
    }

    /* The kernel reports the sender's real user id. */
    memcpy(&sender, CMSG_DATA(&control.header), sizeof(sender));
    caller->name_length = message.msg_namelen;
    caller->is_own_user = sender.uid == geteuid() || sender.uid == getuid();
    return true;
}

bool uct_shm_send_answer(int socket, const uct_shm_caller_t *caller, int32_t error, int fd)
{
    uct_shm_cmsg_t control = {.bytes = {0}};
    struct iovec iov = {&error, sizeof(error)};
    struct msghdr message = {.msg_name = (void *)&caller->name,
                             .msg_namelen = caller->name_length,
                             .msg_iov = &iov,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = fd >= 0 ? CMSG_SPACE(sizeof(fd)) : 0};

    control.header.cmsg_len = CMSG_LEN(sizeof(fd));
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
    return sendmsg(socket, &message, MSG_NOSIGNAL) >= 0;
}

bool uct_shm_must_reserve(void)
{
    long mode = 0;

    ucs_sys_read_number(&mode, "/proc/sys/vm/overcommit_memory");
    return mode == 2;
}

size_t uct_shm_free_address_space(void)
{
    struct rlimit limit;
    char pages[32] = "";

    if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) {
        return SIZE_MAX;
    }
    ucs_sys_read_file(pages, sizeof(pages), "/proc/self/statm");

    size_t used = strtoul(pages, NULL, 10) * ucs_sys_page_size();
    return limit.rlim_cur > used ? limit.rlim_cur - used : 0;
}

size_t uct_shm_segment_max_length(void)
{
    struct rlimit limit;

    return getrlimit(RLIMIT_FSIZE, &limit) == 0 ? limit.rlim_cur : SIZE_MAX;
}

int uct_shm_segment_create_sparse(size_t length)
{
    if (length > uct_shm_segment_max_length()) {
        return uct_shm_close_failed(-1, EFBIG); /* trying would raise SIGXFSZ */
    }
    int fd = memfd_create("laneway", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0 || ftruncate(fd, length) < 0 || fchmod(fd, S_IRUSR | S_IWUSR) < 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) < 0) {
        return uct_shm_close_failed(fd, errno);
    }
    return fd;
}

bool uct_shm_segment_reserve(int fd, size_t offset, size_t length)
{
    bool is_reserved = TEMP_FAILURE_RETRY(fallocate(fd, 0, offset, length)) == 0;

    errno = errno == ENOSPC ? ENOMEM : errno;
    return is_reserved;
}

int uct_shm_segment_create(size_t length)
{
    int fd = uct_shm_segment_create_sparse(length);

    if (fd >= 0 && uct_shm_must_reserve() && !uct_shm_segment_reserve(fd, 0, length)) {
        return uct_shm_close_failed(fd, errno);
    }
    return fd;
}

static bool uct_shm_segment_is_safe(int fd, size_t offset, size_t length)
{
    struct stat info;
    struct statfs kind;
    int seals = fcntl(fd, F_GET_SEALS);

    if (seals < 0 || fstat(fd, &info) < 0 || fstatfs(fd, &kind) < 0) {
        return false;
    }
    if (!(seals & F_SEAL_SHRINK) || (size_t)info.st_size < length ||
        (size_t)info.st_size - length < offset || kind.f_type == HUGETLBFS_MAGIC) {
        errno = EINVAL;
        return false;
    }
    return true;
}

void *uct_shm_segment_map(int fd, size_t length, void *address, int flags)
{
    return uct_shm_segment_map_part(fd, 0, length, address, flags);
}

void *uct_shm_segment_map_part(int fd, size_t offset, size_t length, void *address, int flags)
{
    if (!uct_shm_segment_is_safe(fd, offset, length)) {
        return NULL;
    }
    address = mmap(address, length, PROT_READ | PROT_WRITE, MAP_SHARED | flags, fd, offset);
    return address == MAP_FAILED ? NULL : address;
}

/* Only use may give the mapping pages: mlockall(MCL_FUTURE), huge pages and core dumps must not. */
void *uct_shm_segment_map_lazily(int fd, size_t offset, size_t length, ucs_fork_mapping_t *mapping)
{
    if (!uct_shm_segment_is_safe(fd, offset, length)) {
        return NULL;
    }

    void *address = mmap(NULL, length, PROT_NONE, MAP_SHARED, fd, offset);
    if (address == MAP_FAILED) {
        errno = errno == EAGAIN ? ENOMEM : errno; /* too much is locked */
        return NULL;
    }
    ucs_fork_withhold_mapping(mapping, address, length);
    munlock(address, length);
    madvise(address, length, MADV_NOHUGEPAGE);
    madvise(address, length, MADV_DONTDUMP);
    if (mprotect(address, length, PROT_READ | PROT_WRITE) < 0) {
        ucs_fork_unmap(mapping);
    }
    return mapping->address;
}
