/* The thread that serves this process's exports, and sweeps freed memory out of both caches. */
#include <uct/cuda/ipc.h>

#include <ucs/debug/log.h>
#include <ucs/sys/fork.h>
#include <ucs/sys/sys.h>
#include <ucs/time/time.h>

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Freed memory is back within two of these: one at its owner, and one at a peer that maps it. */
#define UCT_CUDA_SWEEP_MS 50

static struct {
    pthread_mutex_t lock;
    uint64_t name; /* 0 while the thread does not run */
    int socket;
    pthread_t thread;
    bool must_stop;
} uct_cuda_service = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* An abstract socket has no permissions. But the kernel knows who made the socket for the answers.
 */
static void uct_cuda_service_answer(void)
{
    struct ucred caller;
    socklen_t length = sizeof(caller);
    uct_cuda_request_t request;
    int socket;

    if (!uct_cuda_receive(uct_cuda_service.socket, &request, sizeof(request), &socket) ||
        socket < 0) {
        return;
    }
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &caller, &length) == 0 &&
        caller.uid == geteuid()) {
        uct_cuda_socket_limit(socket);
        if (request.export != 0) {
            uct_cuda_export_serve(socket, &request);
        } else {
            uct_cuda_finish_copies_of(request.process);
        }
    }
    close(socket);
}

static void *uct_cuda_service_run(void *arg)
{
    struct pollfd requests = {.fd = uct_cuda_service.socket, .events = POLLIN};
    ucs_time_t next_sweep = 0;

    while (!__atomic_load_n(&uct_cuda_service.must_stop, __ATOMIC_RELAXED)) {
        if (poll(&requests, 1, UCT_CUDA_SWEEP_MS) > 0) {
            uct_cuda_service_answer();
        }
        if (ucs_time_now_ns() >= next_sweep) {
            next_sweep = ucs_time_now_ns() + UCT_CUDA_SWEEP_MS * UCS_NSEC_PER_MSEC;
            uct_cuda_exports_sweep();
            uct_cuda_imports_sweep();
        }
    }
    return NULL;
}

/* The thread inherits the mask, so the program's signals never reach it. */
static bool uct_cuda_service_spawn(void)
{
    sigset_t all, before;

    uct_cuda_service.must_stop = false;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&uct_cuda_service.thread, NULL, uct_cuda_service_run, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = error;
    return error == 0;
}

uint64_t uct_cuda_service_name(void)
{
    return __atomic_load_n(&uct_cuda_service.name, __ATOMIC_RELAXED);
}

uint64_t uct_cuda_service_start(void)
{
    static bool stops_at_exit;

    pthread_mutex_lock(&uct_cuda_service.lock);
    if (uct_cuda_service.name == 0) {
        uint64_t name = ucs_sys_random64();
        uct_cuda_service.socket = uct_cuda_socket_open(name, true);
        if (uct_cuda_service.socket >= 0 && uct_cuda_service_spawn()) {
            __atomic_store_n(&uct_cuda_service.name, name, __ATOMIC_RELAXED);

            /* The driver has started by now, so this runs before the driver's own handlers. */
            stops_at_exit = stops_at_exit || atexit(uct_cuda_service_stop) == 0;
        } else {
            ucs_fork_close(uct_cuda_service.socket);
        }
    }
    pthread_mutex_unlock(&uct_cuda_service.lock);
    return uct_cuda_service_name();
}

void uct_cuda_service_stop(void)
{
    pthread_mutex_lock(&uct_cuda_service.lock);
    if (uct_cuda_service.name != 0) {
        __atomic_store_n(&uct_cuda_service.must_stop, true, __ATOMIC_RELAXED);
        shutdown(uct_cuda_service.socket, SHUT_RDWR);
        pthread_join(uct_cuda_service.thread, NULL);
        ucs_fork_close(uct_cuda_service.socket);
        __atomic_store_n(&uct_cuda_service.name, 0, __ATOMIC_RELAXED);
    }
    pthread_mutex_unlock(&uct_cuda_service.lock);
}

void uct_cuda_service_forget(void)
{
    uct_cuda_service.lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    uct_cuda_service.name = 0;
}

void uct_cuda_warn_of_staging(const char *what, const uct_cuda_fault_t *fault, int error)
{
    static bool has_warned;
    bool is_drivers = fault->result != UCT_CUDA_SUCCESS;

    /* ucs_log() evaluates its level twice. */
    bool is_first = !__atomic_exchange_n(&has_warned, true, __ATOMIC_RELAXED);
    ucs_log(is_first ? UCS_LOG_LEVEL_WARN : UCS_LOG_LEVEL_DEBUG,
            "cuda_ipc cannot %s, so it goes through host memory: %s failed: %s%s", what,
            is_drivers ? fault->function : "the exchange of its handle",
            is_drivers ? uct_cuda_result_text(fault->result) : strerror(error),
            is_drivers ? "; let each process see all GPUs, or set UCX_TLS=^cuda_ipc"
            : ucs_errno_is_shortage(error)
                ? ucs_errno_cure(error)
                : "; run both as one user in one network namespace, or set UCX_TLS=^cuda_ipc");
}
