/*
 * See shm_process.h. The fork lock protects the lists and reference counts here, so that a child
 * inherits them in a consistent state. It is never held while waiting, or while calling ucs/async.
 */
#include <uct/shm/shm.h>

#include <ucs/async/async_fwd.h>
#include <ucs/debug/log.h>

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/timerfd.h>
#include <unistd.h>

#define UCT_SHM_RETRY_NS (100 * UCS_NSEC_PER_MSEC)

/*
 * How long to wait for a peer's async thread. A peer that has not answered once is probably
 * stopped.
 */
#define UCT_SHM_FIRST_ASK_NS (500 * UCS_NSEC_PER_MSEC)
#define UCT_SHM_LATER_ASK_NS (10 * UCS_NSEC_PER_MSEC)

struct uct_shm_process {
    uct_shm_process_address_t address;
    int lifeline[2];
    int server;         /* a datagram socket, on which peers ask for descriptors */
    int timer;          /* runs while wake-ups are queued */
    dev_t pipe_device;  /* st_dev, which is the same for every pipe of the host */
    dev_t memfd_device; /* likewise for every memfd */
    ucs_list_link_t members;
    ucs_list_link_t peers;
    uint64_t *wakeups; /* the ids of the interfaces that are yet to get a wake-up */
    size_t wakeup_count;
};

struct uct_shm_peer {
    ucs_list_link_t link;
    uct_shm_process_t *process;
    uct_shm_process_address_t address;
    unsigned refcount;
    int lifeline; /* -1 until it is watched */
    bool is_dead;
    ucs_time_t silent_at; /* when it last left a request unanswered, or 0 */
};

/* NULL while the process has no interface, not counting those inherited through fork(). */
static uct_shm_process_t *uct_shm_current;

/* Call it with the lock held. */
static bool uct_shm_process_queue_wakeup(uct_shm_process_t *process, uint64_t iface_id)
{
    const struct itimerspec once = {.it_value.tv_nsec = UCT_SHM_RETRY_NS};

    for (size_t i = 0; i < process->wakeup_count; i++) {
        if (process->wakeups[i] == iface_id) {
            return true;
        }
    }

    uint64_t *wakeups = realloc(process->wakeups, (process->wakeup_count + 1) * sizeof(*wakeups));
    if (wakeups == NULL) {
        return false;
    }
    process->wakeups = wakeups;
    wakeups[process->wakeup_count++] = iface_id;
    if (process->wakeup_count == 1) {
        timerfd_settime(process->timer, 0, &once, NULL);
    }
    return true;
}

bool uct_shm_process_wake_later(const uct_shm_member_t *member, uint64_t iface_id)
{
    ucs_fork_lock();
    bool is_queued = uct_shm_process_queue_wakeup(member->process, iface_id);
    ucs_fork_unlock();
    return is_queued;
}

/* The server's socket is only the fallback, since unread wake-ups would use up its send buffer. */
static bool uct_shm_process_send_wakeup(const uct_shm_process_t *process, uint64_t iface_id)
{
    return uct_shm_send_wakeup_from_new_socket(iface_id) ||
           uct_shm_send_wakeup(process->server, iface_id);
}

static void uct_shm_process_on_timer(int fd, ucs_event_set_types_t events, void *arg)
{
    uct_shm_process_t *process = arg;
    size_t left = 0;

    ucs_fork_lock();
    for (size_t i = 0; i < process->wakeup_count; i++) {
        if (!uct_shm_process_send_wakeup(process, process->wakeups[i])) {
            process->wakeups[left++] = process->wakeups[i];
        }
    }
    process->wakeup_count = left;

    /* Setting the timer also clears the expiry for which this handler was called. */
    const struct itimerspec next = {.it_value.tv_nsec = left > 0 ? UCT_SHM_RETRY_NS : 0};
    timerfd_settime(process->timer, 0, &next, NULL);
    ucs_fork_unlock();
}

/* Returns the descriptor that a request is entitled to, or -1. Call it with the lock held. */
static int uct_shm_process_find_file(const uct_shm_process_t *process,
                                     const uct_shm_request_t *request)
{
    const uct_shm_member_t *member;

    ucs_list_for_each (member, &process->members, link) {
        if (request->token == member->address.token &&
            request->file.fd == member->address.inbox.fd) {
            return request->file.fd;
        }
    }
    return request->token == 0 && request->file.fd == process->lifeline[0] ? request->file.fd : -1;
}

/*
 * Works without a free descriptor. An answer that cannot be sent is dropped, and the peer retries.
 */
static void uct_shm_process_on_request(int fd, ucs_event_set_types_t events, void *arg)
{
    uct_shm_request_t request;
    uct_shm_caller_t caller;

    if (!uct_shm_receive_request(fd, &request, &caller)) {
        return;
    }

    ucs_fork_lock();
    int file = uct_shm_process_find_file(arg, &request);
    if (caller.is_own_user) {
        if (!uct_shm_send_answer(fd, &caller, file >= 0 ? 0 : ECONNREFUSED, file) &&
            errno == ETOOMANYREFS) {
            uct_shm_send_answer(fd, &caller, ETOOMANYREFS, -1);
        }
    } else if (file >= 0 && request.token != 0) {
        uct_shm_send_answer(fd, &caller, EACCES, -1);
    }
    ucs_fork_unlock();
}

static void uct_shm_process_destroy(uct_shm_process_t *process)
{
    const int watched[] = {process->server, process->timer};

    for (size_t i = 0; i < ucs_array_size(watched); i++) {
        if (watched[i] >= 0) {
            ucs_async_remove_handler(watched[i], 1);
            ucs_fork_close(watched[i]);
        }
    }
    ucs_fork_close(process->lifeline[0]);
    ucs_fork_close(process->lifeline[1]);
    free(process->wakeups);
    free(process);
}

static bool uct_shm_process_open_files(uct_shm_process_t *process, int inbox_fd)
{
    struct stat pipe_info, inbox_info;

    if (pipe2(process->lifeline, O_CLOEXEC) != 0) {
        return false;
    }
    process->lifeline[0] = ucs_fork_withhold(process->lifeline[0]);
    process->lifeline[1] = ucs_fork_withhold(process->lifeline[1]);
    if (process->lifeline[0] < 0 || process->lifeline[1] < 0 ||
        fstat(process->lifeline[0], &pipe_info) != 0 || fstat(inbox_fd, &inbox_info) != 0) {
        return false;
    }

    process->pipe_device = pipe_info.st_dev;
    process->memfd_device = inbox_info.st_dev;
    process->address = (uct_shm_process_address_t){
        ucs_sys_random64(), getpid(), {process->lifeline[0], pipe_info.st_ino}};
    process->server = uct_shm_open_server(process->address.id);
    if (process->server >= 0) {
        process->timer = ucs_fork_withhold(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
    }
    return process->timer >= 0;
}

static ucs_status_t uct_shm_process_create(int inbox_fd, uct_shm_process_t **process_p)
{
    uct_shm_process_t *process = malloc(sizeof(*process));
    ucs_status_t status;

    if (process == NULL) {
        return ucs_no_memory("an interface");
    }
    *process = (uct_shm_process_t){.lifeline = {-1, -1}, .server = -1, .timer = -1};
    ucs_list_head_init(&process->members);
    ucs_list_head_init(&process->peers);

    if (uct_shm_process_open_files(process, inbox_fd)) {
        status = ucs_async_set_event_handler(UCS_ASYNC_MODE_THREAD, process->server,
                                             UCS_EVENT_SET_EVREAD, uct_shm_process_on_request,
                                             process, NULL);
    } else {
        status = ucs_status_from_errno(errno);
        ucs_error("shm cannot listen for peers: %m%s", ucs_errno_cure(errno));
    }
    if (status == UCS_OK) {
        status =
            ucs_async_set_event_handler(UCS_ASYNC_MODE_THREAD, process->timer, UCS_EVENT_SET_EVREAD,
                                        uct_shm_process_on_timer, process, NULL);
    }
    if (status != UCS_OK) {
        uct_shm_process_destroy(process);
        return status;
    }
    *process_p = process;
    return UCS_OK;
}

/*
 * A child needs its own lifeline and id. The parent's struct lasts in the child until the child
 * closes the interfaces that it has inherited.
 */
static void uct_shm_process_in_child(void)
{
    uct_shm_current = NULL;
}

static void uct_shm_process_watch_forks(void)
{
    pthread_atfork(NULL, NULL, uct_shm_process_in_child);
}

/* Joins uct_shm_current, or else makes `spare` the current one. Returns false if both are NULL. */
static bool uct_shm_process_try_join(uct_shm_member_t *member, uct_shm_process_t *spare)
{
    ucs_fork_lock();
    member->process = uct_shm_current = uct_shm_current != NULL ? uct_shm_current : spare;
    if (member->process != NULL) {
        member->address.process = member->process->address;
        ucs_list_add_tail(&member->process->members, &member->link);
    }
    ucs_fork_unlock();
    return member->process != NULL;
}

ucs_status_t uct_shm_process_join(uct_shm_member_t *member)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    uct_shm_process_t *spare = NULL;

    pthread_once(&once, uct_shm_process_watch_forks);
    if (uct_shm_process_try_join(member, NULL)) {
        return UCS_OK;
    }

    ucs_status_t status = uct_shm_process_create(member->address.inbox.fd, &spare);
    if (spare != NULL && uct_shm_process_try_join(member, spare) && member->process != spare) {
        uct_shm_process_destroy(spare); /* another thread was quicker */
    }
    return status;
}

void uct_shm_process_leave(uct_shm_member_t *member)
{
    uct_shm_process_t *process = member->process;

    ucs_fork_lock();
    ucs_list_del(&member->link);
    bool is_last = ucs_list_is_empty(&process->members);
    if (is_last && uct_shm_current == process) {
        uct_shm_current = NULL;
    }
    ucs_fork_unlock();

    /* Queued wake-ups need not be sent: closing the lifeline wakes the peers. */
    if (is_last) {
        uct_shm_process_destroy(process);
    }
}

bool uct_shm_process_is_inherited(const uct_shm_member_t *member)
{
    ucs_fork_lock();
    bool is_inherited = member->process != uct_shm_current;
    ucs_fork_unlock();
    return is_inherited;
}

/* Call it with the lock held. */
static uct_shm_peer_t *uct_shm_peer_find(const uct_shm_process_t *process, uint64_t id)
{
    uct_shm_peer_t *peer;

    ucs_list_for_each (peer, &process->peers, link) {
        if (peer->address.id == id) {
            return peer;
        }
    }
    return NULL;
}

uct_shm_peer_t *uct_shm_peer_get(const uct_shm_member_t *member,
                                 const uct_shm_process_address_t *address)
{
    ucs_fork_lock();
    uct_shm_peer_t *peer = uct_shm_peer_find(member->process, address->id);
    if (peer == NULL && (peer = malloc(sizeof(*peer))) != NULL) {
        *peer = (uct_shm_peer_t){.process = member->process, .address = *address, .lifeline = -1};
        ucs_list_add_tail(&member->process->peers, &peer->link);
    }
    if (peer != NULL) {
        peer->refcount++;
    }
    ucs_fork_unlock();
    return peer;
}

void uct_shm_peer_put(uct_shm_peer_t *peer)
{
    ucs_fork_lock();
    bool is_last = --peer->refcount == 0;
    if (is_last) {
        ucs_list_del(&peer->link);
    }
    ucs_fork_unlock();

    if (is_last) {
        if (peer->lifeline >= 0) {
            ucs_async_remove_handler(peer->lifeline, 1);
            ucs_fork_close(peer->lifeline);
        }
        free(peer);
    }
}

bool uct_shm_peer_is_dead(const uct_shm_peer_t *peer)
{
    /* Pairs with the release in uct_shm_peer_report_death(). */
    return __atomic_load_n(&peer->is_dead, __ATOMIC_ACQUIRE);
}

static void uct_shm_peer_report_death(uct_shm_peer_t *peer)
{
    uct_shm_process_t *process = peer->process;
    const uct_shm_member_t *member;
    bool are_all_told = true;

    if (__atomic_exchange_n(&peer->is_dead, true, __ATOMIC_RELEASE)) {
        return;
    }
    ucs_fork_lock();
    ucs_list_for_each (member, &process->members, link) {
        are_all_told &= uct_shm_process_send_wakeup(process, member->address.id) ||
                        uct_shm_process_queue_wakeup(process, member->address.id);
    }
    ucs_fork_unlock();
    if (!are_all_told) {
        ucs_error("no memory to tell a worker that an shm peer has exited");
    }
}

static void uct_shm_peer_on_hangup(int fd, ucs_event_set_types_t events, void *peer)
{
    if (events & UCS_EVENT_SET_EVERR) {
        uct_shm_peer_report_death(peer);
    }
}

static bool uct_shm_is_file(const struct stat *info, dev_t device, uct_shm_file_t file)
{
    return info->st_dev == device && (uint32_t)info->st_ino == file.inode;
}

/* Returns the descriptor if it refers to the expected file. Otherwise closes it, and returns -1. */
static int uct_shm_check_file(int fd, dev_t device, uct_shm_file_t file)
{
    struct stat info;

    if (fd < 0) {
        return fd;
    }
    if (fstat(fd, &info) == 0) {
        if (uct_shm_is_file(&info, device, file)) {
            return fd;
        }
        errno = ECONNREFUSED;
    }
    ucs_fork_close(fd);
    return -1;
}

static int uct_shm_peer_ask(uct_shm_peer_t *peer, uct_shm_file_t file, uint64_t token)
{
    const uct_shm_request_t request = {UCT_SHM_MAGIC, token, file};
    ucs_time_t silent_at = __atomic_load_n(&peer->silent_at, __ATOMIC_RELAXED);

    if (silent_at != 0 && ucs_time_now_ns() - silent_at < UCT_SHM_RETRY_NS / 2) {
        errno = EAGAIN;
        return -1;
    }

    int fd = uct_shm_ask(peer->address.id, &request,
                         silent_at == 0 ? UCT_SHM_FIRST_ASK_NS : UCT_SHM_LATER_ASK_NS);
    silent_at = fd < 0 && errno == EAGAIN ? ucs_time_now_ns() : 0;
    __atomic_store_n(&peer->silent_at, silent_at, __ATOMIC_RELAXED);
    return fd;
}

/* In another PID namespace the /proc path may name any file, so it is checked before opening. */
static int uct_shm_peer_open(uct_shm_peer_t *peer, uct_shm_file_t file, dev_t device, int access,
                             uint64_t token)
{
    struct stat info;
    char path[64];
    int fd = -1;

    snprintf(path, sizeof(path), "/proc/%d/fd/%d", peer->address.pid, file.fd);
    if (stat(path, &info) == 0 && uct_shm_is_file(&info, device, file)) {
        fd = open(path, access | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
        fd = uct_shm_check_file(ucs_fork_withhold(fd), device, file);
    }
    return fd >= 0 ? fd : uct_shm_check_file(uct_shm_peer_ask(peer, file, token), device, file);
}

int uct_shm_peer_open_inbox(uct_shm_peer_t *peer, const uct_shm_iface_address_t *address)
{
    if (uct_shm_peer_is_dead(peer)) {
        errno = ECONNREFUSED;
        return -1;
    }
    return uct_shm_peer_open(peer, address->inbox, peer->process->memfd_device, O_RDWR,
                             address->token);
}

/*
 * Takes over the descriptor. If two threads have opened the lifeline at once, one copy is closed.
 */
static bool uct_shm_peer_adopt_lifeline(uct_shm_peer_t *peer, int fd)
{
    int none = -1;

    if (ucs_async_set_event_handler(UCS_ASYNC_MODE_THREAD, fd,
                                    UCS_EVENT_SET_EVREAD | UCS_EVENT_SET_EDGE_TRIGGERED,
                                    uct_shm_peer_on_hangup, peer, NULL) != UCS_OK) {
        ucs_fork_close(fd);
        errno = ENOMEM;
        return false;
    }
    if (!__atomic_compare_exchange_n(&peer->lifeline, &none, fd, false, __ATOMIC_RELAXED,
                                     __ATOMIC_RELAXED)) {
        ucs_async_remove_handler(fd, 1);
        ucs_fork_close(fd);
    }
    return true;
}

/*
 * Finds out whether the peer is alive when its lifeline cannot be opened. It needs no descriptor.
 */
static void uct_shm_peer_probe(uct_shm_peer_t *peer)
{
    int error = errno;

    if (uct_shm_socket_has_gone(peer->process->server, peer->address.id)) {
        uct_shm_peer_report_death(peer);
    }
    errno = error;
}

bool uct_shm_peer_watch(uct_shm_peer_t *peer)
{
    if (peer->address.id == peer->process->address.id || uct_shm_peer_is_dead(peer) ||
        __atomic_load_n(&peer->lifeline, __ATOMIC_RELAXED) >= 0) {
        return true;
    }

    int fd =
        uct_shm_peer_open(peer, peer->address.lifeline, peer->process->pipe_device, O_RDONLY, 0);
    if (fd >= 0) {
        return uct_shm_peer_adopt_lifeline(peer, fd);
    }
    if (errno == ECONNREFUSED) {
        uct_shm_peer_report_death(peer);
    } else {
        uct_shm_peer_probe(peer);
    }
    return uct_shm_peer_is_dead(peer);
}
