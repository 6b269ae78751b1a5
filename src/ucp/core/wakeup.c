/* Sleeping until there is work: one epoll descriptor over the interfaces' own and a signal. */
#include <ucp/core/device.h>

#include <ucs/arch/cpu.h>

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

static ucs_status_t ucp_wakeup_watch(int epoll_fd, int fd, uint32_t events, void *user_data)
{
    struct epoll_event event = {.events = EPOLLIN | events, .data.ptr = user_data};

    if (fd < 0 || epoll_fd < 0 || epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event) < 0) {
        ucs_error("cannot set up a worker's wake-up: %m");
        return ucs_status_from_errno(errno);
    }
    return UCS_OK;
}

ucs_status_t ucp_wakeup_add(ucp_worker_h worker, int fd)
{
    return worker->epoll_fd < 0 ? UCS_OK : ucp_wakeup_watch(worker->epoll_fd, fd, 0, NULL);
}

static bool ucp_wakeup_covers(const ucp_iface_t *iface)
{
    return iface->info.attr.cap.event_flags & UCT_IFACE_FLAG_EVENT_FD;
}

ucs_status_t ucp_wakeup_init(ucp_worker_h worker, const ucp_worker_params_t *params)
{
    if (!(worker->context->params.features & UCP_FEATURE_WAKEUP)) {
        return UCS_OK;
    }

    worker->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    worker->signal_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    ucs_status_t status = ucp_wakeup_watch(worker->epoll_fd, worker->signal_fd, 0, NULL);
    for (unsigned i = 0; i < worker->context->resource_count && status == UCS_OK; i++) {
        int fd;
        if (ucp_wakeup_covers(&worker->ifaces[i])) {
            status =
                uct_iface_event_fd_get(worker->ifaces[i].handle, &fd) ?: ucp_wakeup_add(worker, fd);
        }
    }

    /* Any protocol may need both send and receive events, so only UCP_WAKEUP_EDGE has an effect. */
    if (status == UCS_OK && (params->field_mask & UCP_WORKER_PARAM_FIELD_EVENT_FD)) {
        bool is_edge =
            UCP_PARAM(params, UCP_WORKER_PARAM_FIELD_EVENTS, events, 0) & UCP_WAKEUP_EDGE;
        worker->user_epoll_fd = params->event_fd;
        worker->user_epoll_pid = getpid();
        status =
            ucp_wakeup_watch(params->event_fd, worker->epoll_fd, is_edge ? EPOLLET : 0,
                             UCP_PARAM(params, UCP_WORKER_PARAM_FIELD_USER_DATA, user_data, NULL));
    }
    return status;
}

void ucp_wakeup_cleanup(ucp_worker_h worker)
{
    /* A forked child shares the user's set, and the entry is its parent's. */
    if (worker->user_epoll_fd >= 0 && worker->user_epoll_pid == getpid()) {
        epoll_ctl(worker->user_epoll_fd, EPOLL_CTL_DEL, worker->epoll_fd, NULL);
    }
    ucs_fork_close(worker->epoll_fd);
    ucs_fork_close(worker->signal_fd);
}

static ucs_status_t ucp_wakeup_check(ucp_worker_h worker)
{
    if (worker->epoll_fd < 0) {
        ucs_error("a worker can sleep only if its context has UCP_FEATURE_WAKEUP");
        return UCS_ERR_INVALID_PARAM;
    }
    return ucp_worker_check_process(worker);
}

ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd)
{
    ucs_status_t status =
        worker->user_epoll_fd >= 0 ? UCS_ERR_UNSUPPORTED : ucp_wakeup_check(worker);
    if (status == UCS_OK) {
        *fd = worker->epoll_fd;
    }
    return status;
}

/* Whether progress has work that would make no descriptor readable. */
static bool ucp_wakeup_has_work(ucp_worker_h worker)
{
    ucp_ep_h ep;
    ucs_list_for_each (ep, &worker->busy_eps, busy_link) {
        if (!(ep->flags & UCP_EP_STALLED)) {
            return true;
        }
    }

    struct epoll_event event;
    return !ucs_list_is_empty(&worker->deferred) ||
           (worker->sockets.fd >= 0 && ucs_watch_collect(&worker->sockets, &event, 1) > 0);
}

ucs_status_t ucp_worker_arm(ucp_worker_h worker)
{
    ucs_status_t status = ucp_wakeup_check(worker);
    eventfd_t signals;

    if (status != UCS_OK) {
        return status;
    }

    ucp_worker_lock(worker);
    ucp_for_each_feature (feature, worker) {
        if ((*feature)->worker_sleep != NULL) {
            (*feature)->worker_sleep(worker);
        }
    }
    if (eventfd_read(worker->signal_fd, &signals) == 0 || ucp_wakeup_has_work(worker) ||
        !ucp_device_arm(worker)) {
        status = UCS_ERR_BUSY;
    }
    for (unsigned i = 0; i < worker->context->resource_count && status == UCS_OK; i++) {
        if (ucp_wakeup_covers(&worker->ifaces[i])) {
            status =
                uct_iface_event_arm(worker->ifaces[i].handle, UCT_EVENT_SEND_COMP | UCT_EVENT_RECV);
        }
    }
    worker->is_armed = status == UCS_OK;
    ucp_worker_unlock(worker);
    return status;
}

ucs_status_t ucp_worker_wait(ucp_worker_h worker)
{
    ucs_status_t status = ucp_worker_arm(worker);
    if (status != UCS_OK) {
        return status == UCS_ERR_BUSY ? UCS_OK : status;
    }

    struct pollfd event = {.fd = worker->epoll_fd, .events = POLLIN};
    while (poll(&event, 1, -1) < 0) {
        if (errno != EINTR) {
            ucs_error("cannot wait for a worker: %m");
            return ucs_status_from_errno(errno);
        }
    }
    return UCS_OK;
}

ucs_status_t ucp_worker_signal(ucp_worker_h worker)
{
    ucs_status_t status = ucp_wakeup_check(worker);
    if (status == UCS_OK) {
        eventfd_write(worker->signal_fd, 1); /* it can fail only with a signal waiting already */
    }
    return status;
}

void ucp_worker_wait_mem(ucp_worker_h worker, void *address)
{
    ucs_cpu_relax();
}
