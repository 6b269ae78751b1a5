/*
 * Who may attach to this process. With ptrace_scope 1, the kernel's Yama module allows a process's
 * ancestors, and one more process that it names as its tracer, along with the tracer's descendants.
 * We name the nearest ancestor that we share with our peers, which is usually the job's launcher.
 *
 * A peer is admitted when its address is first used here. A peer that puts or gets before that is
 * denied, and sends a request to the admission socket that the region's key names. The async thread
 * then admits it.
 */
#include <uct/cma/cma.h>

#include <uct/shm/shm.h>

#include <ucs/async/async_fwd.h>
#include <ucs/debug/log.h>
#include <ucs/sys/fork.h>
#include <ucs/sys/socket.h>
#include <ucs/sys/sys.h>

#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define UCT_CMA_MAX_ANCESTORS 64

/* Admitting a peer reads /proc. Without a cache, that would be most of the cost of an endpoint. */
#define UCT_CMA_ADMITTED_CACHE 256

/* The kernel gives the host's own PID namespace this inode number. */
#define UCT_CMA_HOST_PID_NAMESPACE 0xeffffffcU

/* The async thread answers at once, unless its process is stopped or starved. */
#define UCT_CMA_ADMISSION_TIMEOUT_NS (2 * UCS_NSEC_PER_SEC)

/* A process and those of its ancestors that have been looked up. */
typedef struct {
    pid_t pids[UCT_CMA_MAX_ANCESTORS];
    unsigned count;
    bool is_whole;
} uct_cma_lineage_t;

typedef struct {
    uint64_t token;
    int64_t pid;
} uct_cma_admission_request_t;

/* Protected by uct_segment_lock(). */
static struct {
    pid_t self;   /* a forked child starts anew, since it inherits no tracer */
    pid_t tracer; /* or 0 */
    bool has_warned;
    uint64_t admitted[UCT_CMA_ADMITTED_CACHE]; /* interface ids, indexed by id modulo the size */
} uct_cma_yama;

/* Returns 0 if the parent is outside this PID namespace, and -1 if /proc does not say. */
static pid_t uct_cma_parent_of(pid_t pid)
{
    char stat[128];

    if (pid == getpid()) {
        return getppid();
    }
    /* The line is "pid (name) state parent ...", and the name may hold any character. */
    const char *name_end =
        ucs_sys_read_file(stat, sizeof(stat), "/proc/%d/stat", pid) > 0 ? strrchr(stat, ')') : NULL;
    return name_end != NULL && strlen(name_end) > 4 ? (pid_t)strtol(name_end + 4, NULL, 10) : -1;
}

/* Adds the next ancestor. Returns its pid if the other lineage has it too, and otherwise 0. */
static pid_t uct_cma_lineage_extend(uct_cma_lineage_t *lineage, const uct_cma_lineage_t *other)
{
    pid_t parent = lineage->is_whole ? 0 : uct_cma_parent_of(lineage->pids[lineage->count - 1]);

    if (parent <= 0 || lineage->count == UCT_CMA_MAX_ANCESTORS) {
        lineage->is_whole = true;
        return 0;
    }
    lineage->pids[lineage->count++] = parent;
    for (unsigned i = 0; i < other->count; i++) {
        if (other->pids[i] == parent) {
            return parent;
        }
    }
    return 0;
}

/* Returns the nearest common ancestor, which may be one of the two processes, or else 0. */
static pid_t uct_cma_common_ancestor(pid_t first, pid_t second)
{
    uct_cma_lineage_t a = {{first}, 1, false}, b = {{second}, 1, false};
    pid_t common = first == second ? first : 0;

    while (common == 0 && !(a.is_whole && b.is_whole)) {
        common = uct_cma_lineage_extend(&a, &b) ?: uct_cma_lineage_extend(&b, &a);
    }
    return common;
}

/*
 * Naming the host's init would admit everyone. A container's pid 1 is allowed: it often launches.
 */
static bool uct_cma_may_be_tracer(pid_t pid)
{
    struct stat info;

    return pid > 1 || (pid == 1 && stat("/proc/self/ns/pid", &info) == 0 &&
                       info.st_ino != UCT_CMA_HOST_PID_NAMESPACE);
}

/* Names a tracer that covers this peer and the earlier ones. Returns false if only init would. */
static bool uct_cma_widen(pid_t peer)
{
    pid_t earlier = uct_cma_yama.tracer;
    pid_t peers = earlier != 0 ? uct_cma_common_ancestor(peer, earlier) : peer;

    if (peers == 0 && uct_cma_parent_of(earlier) < 0) {
        peers = peer; /* the tracer has ended, and Yama has forgotten it */
    }
    if (!uct_cma_may_be_tracer(peers)) {
        return false;
    }

    /* If we share only init with the peers, as two services do, name the peers' own ancestor. */
    pid_t shared = uct_cma_common_ancestor(uct_cma_yama.self, peers);
    uct_cma_yama.tracer = uct_cma_may_be_tracer(shared) ? shared : peers;

    /* Without Yama this call fails, but then no permission is needed. */
    prctl(PR_SET_PTRACER, (unsigned long)uct_cma_yama.tracer, 0, 0, 0);
    return true;
}

void uct_cma_admit(pid_t peer, uint64_t iface_id)
{
    uint64_t *cached = &uct_cma_yama.admitted[iface_id % UCT_CMA_ADMITTED_CACHE];
    pid_t self = getpid();
    long scope = 0;

    if (peer == self || peer <= 0) {
        return;
    }
    uct_segment_lock();
    if (uct_cma_yama.self != self) {
        memset(&uct_cma_yama, 0, sizeof(uct_cma_yama));
        uct_cma_yama.self = self;
    }
    bool is_new = iface_id == 0 || *cached != iface_id;
    *cached = iface_id;
    bool must_warn = is_new && !uct_cma_widen(peer) && !uct_cma_yama.has_warned &&
                     uct_cma_parent_of(peer) >= 0 &&
                     ucs_sys_read_number(&scope, "/proc/sys/kernel/yama/ptrace_scope") == UCS_OK &&
                     scope == 1;
    uct_cma_yama.has_warned |= must_warn;
    uct_segment_unlock();

    if (must_warn) {
        ucs_warn("Yama denies process %d the use of cma, since it shares no ancestor but init with "
                 "the other peers; its data will go more slowly, through shm. Start the job from "
                 "one parent process",
                 peer);
    }
}

/* Anyone can send to the socket, but only the holders of a key know the token. */
static void uct_cma_admission_on_request(int fd, ucs_event_set_types_t events, void *arg)
{
    const uct_cma_admission_t *admission = arg;
    struct sockaddr_un from;
    socklen_t length = sizeof(from);
    uct_cma_admission_request_t request;

    if (recvfrom(fd, &request, sizeof(request), 0, (struct sockaddr *)&from, &length) ==
            sizeof(request) &&
        request.token == admission->token) {
        uct_cma_admit((pid_t)request.pid, 0);
        sendto(fd, "", 1, MSG_NOSIGNAL, (struct sockaddr *)&from, length);
    }
}

void uct_cma_admission_open(uct_cma_admission_t *admission)
{
    int fd = uct_shm_open_socket(admission->name);
    if (fd < 0) {
        ucs_diag("cannot open the socket on which peers ask for cma access: %m%s",
                 ucs_errno_cure(errno));
    } else if (ucs_async_set_event_handler(UCS_ASYNC_MODE_THREAD, fd, UCS_EVENT_SET_EVREAD,
                                           uct_cma_admission_on_request, admission,
                                           NULL) == UCS_OK) {
        admission->fd = fd;
        return;
    }
    ucs_fork_close(fd);
}

void uct_cma_admission_close(uct_cma_admission_t *admission)
{
    if (admission->fd >= 0) {
        ucs_async_remove_handler(admission->fd, true);
        ucs_fork_close(admission->fd);
    }
}

bool uct_cma_request_admission(const uct_region_key_t *key)
{
    const uct_cma_admission_request_t request = {key->socket_token, getpid()};

    int socket =
        uct_shm_call(key->socket_name, &request, sizeof(request), UCT_CMA_ADMISSION_TIMEOUT_NS);
    ucs_fork_close(socket);
    return socket >= 0;
}
