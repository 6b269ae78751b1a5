/* The tcp interface: what a progress call does, sleeping, opening and closing, and the settings. */
#include <uct/tcp/tcp.h>

#include <ucs/config/value.h>
#include <ucs/debug/log.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define UCT_TCP_MAX_EVENTS 32

/*
 * Progress calls between two calls of epoll: while a socket is busy, and long after the last was.
 */
#define UCT_TCP_MIN_INTERVAL 32
#define UCT_TCP_MAX_INTERVAL 8192U

/* Writes and reads a socket, as its state allows. `events` are epoll's, or 0 for a busy socket. */
static unsigned uct_tcp_iface_visit(uct_tcp_iface_t *iface, uct_tcp_socket_t *socket,
                                    uint32_t events)
{
    uct_tcp_ep_t *ep = socket->ep;
    unsigned count = 0;

    if (ucs_likely(ep != NULL)) {
        if (ep->blocked && socket == ep->tx && ep->super.status == UCS_OK) {
            bool was_connecting = socket->connecting;
            count += uct_tcp_ep_resume(ep);
            if (was_connecting && ep->error == 0) {
                events = 0; /* they may be stale, if the connect has been restarted */
            }
        }
        if (ucs_unlikely(ep->super.status != UCS_OK)) {
            return count;
        }
        if (ucs_likely(socket->state == UCT_TCP_SOCKET_OPEN)) {
            count += uct_tcp_socket_receive(iface, socket);
        } else if (events & (EPOLLRDHUP | EPOLLHUP)) {
            uct_tcp_socket_ended(socket, ECONNRESET);
        }
        if (ucs_unlikely(ep->merge != UCT_TCP_MERGE_NONE)) {
            uct_tcp_ep_merge(ep);
        }
    } else if (socket->state == UCT_TCP_SOCKET_ACCEPTED) {
        count = uct_tcp_socket_read_hello(iface, socket);
    } else if (socket->state == UCT_TCP_SOCKET_LINGERING) {
        uct_tcp_socket_linger(iface, socket);
    }

    if (socket->state < UCT_TCP_SOCKET_LINGERING) {
        uct_tcp_socket_count_visit(iface, socket, count > 0);
    }
    return count;
}

/*
 * Calls epoll. The async thread may wait milliseconds for a core while programs spin, so an
 * interface with connections does not rely on it. It calls epoll often while a socket is busy, and
 * at growing intervals afterwards.
 */
static unsigned uct_tcp_iface_poll(uct_tcp_iface_t *iface)
{
    struct epoll_event events[UCT_TCP_MAX_EVENTS];
    unsigned count = uct_tcp_iface_unpark(iface);

    unsigned ready = ucs_watch_collect(&iface->watch, events, UCT_TCP_MAX_EVENTS);
    for (unsigned i = 0; i < ready; i++) {
        void *tag = events[i].data.ptr;
        if (tag == NULL) {
            count += uct_tcp_iface_accept(iface);
        } else if (tag == iface) {
            ucs_watch_timer_set(&iface->flush_timer, 0); /* it only had to wake the worker */
        } else {
            count += uct_tcp_iface_visit(iface, tag, events[i].events);
        }
    }

    if (iface->busy_count == UCT_TCP_MAX_BUSY) {
        iface->interval = 1; /* other sockets may be just as busy */
    } else if (iface->busy_count > 0) {
        iface->interval = UCT_TCP_MIN_INTERVAL;
    } else {
        iface->interval = ucs_min(iface->interval + iface->interval / 4 + 1, UCT_TCP_MAX_INTERVAL);
    }
    iface->countdown = ucs_list_is_empty(&iface->sockets) ? INT64_MAX : iface->interval;
    iface->polled_ns = ucs_time_coarse_ns();
    return count;
}

/*
 * The clock serves a program that seldom calls progress: while a socket is busy, the async thread
 * does not watch the epoll set.
 */
static bool uct_tcp_iface_should_poll(const uct_tcp_iface_t *iface)
{
    return iface->countdown <= 0 || ucs_watch_is_raised(&iface->watch) ||
           (iface->busy_count > 0 && ucs_time_coarse_ns() != iface->polled_ns);
}

static __attribute__((noinline)) unsigned uct_tcp_iface_work(uct_tcp_iface_t *iface)
{
    unsigned count = 0;

    uct_base_iface_enter(&iface->super);
    uct_tcp_iface_send_batches(iface);
    for (unsigned i = 0; i < UCT_TCP_MAX_BUSY; i++) {
        if (iface->busy[i] != NULL) {
            count += uct_tcp_iface_visit(iface, iface->busy[i], 0);
        }
    }

    /*
     * A message that has just arrived should reach the program first, so epoll may wait a little.
     */
    if ((count == 0 || iface->countdown < -UCT_TCP_MAX_BUSY) && uct_tcp_iface_should_poll(iface)) {
        count += uct_tcp_iface_poll(iface);
    }
    if (!ucs_list_is_empty(&iface->due)) {
        uct_tcp_iface_send_batches(iface);
        count += uct_tcp_iface_complete(iface);
    }
    if (!ucs_list_is_empty(&iface->flushing)) {
        count += uct_tcp_iface_complete_flushes(iface);
    }
    uct_tcp_iface_free_closed(iface);
    count = uct_base_iface_leave(&iface->super, count);

    uct_tcp_iface_send_batches(iface); /* sends made by the callbacks above */
    iface->armed &= count == 0;
    return count;
}

static unsigned uct_tcp_iface_progress(uct_iface_h tl_iface)
{
    uct_tcp_iface_t *iface = (uct_tcp_iface_t *)tl_iface;

    bool is_quiet = --iface->countdown > 0 && iface->busy_count == 0 &&
                    !ucs_watch_is_raised(&iface->watch) && ucs_list_is_empty(&iface->due) &&
                    ucs_list_is_empty(&iface->flushing) &&
                    ucs_list_is_empty(&iface->super.attention);
    unsigned count = ucs_likely(is_quiet) ? 0 : uct_tcp_iface_work(iface);
    iface->round++;
    return count;
}

static ucs_status_t uct_tcp_iface_event_fd_get(uct_iface_h iface, int *fd_p)
{
    *fd_p = ((uct_tcp_iface_t *)iface)->watch.fd;
    return UCS_OK;
}

/* The epoll descriptor is level-triggered, so arming only has to put every socket into the set. */
static ucs_status_t uct_tcp_iface_event_arm(uct_iface_h tl_iface, unsigned events)
{
    uct_tcp_iface_t *iface = (uct_tcp_iface_t *)tl_iface;

    if (!ucs_list_is_empty(&iface->due) || iface->may_unpark) {
        return UCS_ERR_BUSY;
    }
    for (unsigned i = 0; i < UCT_TCP_MAX_BUSY; i++) {
        uct_tcp_socket_t *socket = iface->busy[i];
        if (socket != NULL) {
            socket->streak = 0;
            uct_tcp_socket_watch(iface, socket);
        }
    }
    uct_tcp_iface_arm_for_flushes(iface);
    iface->armed = true;
    ucs_watch_raise(&iface->watch); /* the worker may wake before the async thread does */
    return UCS_OK;
}

static ucs_status_t uct_tcp_iface_get_device_address(uct_iface_h iface, uct_device_addr_t *address)
{
    *(uct_tcp_device_address_t *)address = uct_tcp_iface_device_address((uct_tcp_iface_t *)iface);
    return UCS_OK;
}

static ucs_status_t uct_tcp_iface_get_address(uct_iface_h iface, uct_iface_addr_t *address)
{
    ((uct_tcp_iface_address_t *)address)->port = ((uct_tcp_iface_t *)iface)->port;
    ((uct_tcp_iface_address_t *)address)->probe_s = ((uct_tcp_iface_t *)iface)->probe_s;
    return UCS_OK;
}

static ucs_status_t uct_tcp_iface_init_timers(uct_tcp_iface_t *iface)
{
    ucs_status_t status = ucs_alarm_init(&iface->silence_alarm, uct_tcp_iface_check_silence);

    /* Only the first alarm can fail to start, since it opens what all alarms share. */
    if (status == UCS_OK) {
        ucs_alarm_init(&iface->send_alarm, uct_tcp_iface_send_in_background);
        ucs_watch_timer_init(&iface->flush_timer, &iface->watch, iface);
    }
    return status;
}

static void uct_tcp_iface_cleanup_timers(uct_tcp_iface_t *iface)
{
    ucs_watch_timer_cleanup(&iface->flush_timer);
    ucs_alarm_cleanup(&iface->send_alarm);
    ucs_alarm_cleanup(&iface->silence_alarm);
}

static void uct_tcp_iface_cleanup(uct_base_iface_t *base)
{
    uct_tcp_iface_t *iface = (uct_tcp_iface_t *)base;

    uct_tcp_iface_set_listed(iface, false);

    /* Our output goes first, since closing the listener resets the connections in its backlog. */
    uct_tcp_iface_close_sockets(iface);
    ucs_listener_close(&iface->listener);
    ucs_fork_close(iface->listener.fd);
    uct_tcp_iface_cleanup_timers(iface);
    ucs_watch_cleanup(&iface->watch);
    while (iface->spare_count > 0) {
        free(iface->spares[--iface->spare_count]);
    }
    free(iface->buffer);
}

static const uct_driver_t uct_tcp_driver = {
    .ops = {.ep_am_short = uct_tcp_ep_am_short,
            .ep_am_short_iov = uct_tcp_ep_am_short_iov,
            .ep_am_bcopy = uct_tcp_ep_am_bcopy,
            .ep_am_zcopy = uct_tcp_ep_am_zcopy,
            .ep_flush = uct_tcp_ep_flush,
            .iface_progress = uct_tcp_iface_progress,
            .iface_event_fd_get = uct_tcp_iface_event_fd_get,
            .iface_event_arm = uct_tcp_iface_event_arm,
            .iface_get_device_address = uct_tcp_iface_get_device_address,
            .iface_get_address = uct_tcp_iface_get_address},
    .iface_cleanup = uct_tcp_iface_cleanup,
    .iface_reach = uct_tcp_iface_reach,
    .ep_size = sizeof(uct_tcp_ep_t),
    .ep_claim = uct_tcp_ep_claim,
    .ep_connect = uct_tcp_ep_connect,
    .ep_can_send = uct_tcp_ep_can_send,
    .ep_stop = uct_tcp_ep_stop,
    .ep_send = uct_tcp_ep_send,
};

static void uct_tcp_iface_advertise(uct_tcp_iface_t *iface)
{
    uct_iface_attr_t *attr = &iface->super.attr;

    attr->cap.flags |= UCT_IFACE_FLAG_AM_SHORT | UCT_IFACE_FLAG_AM_BCOPY | UCT_IFACE_FLAG_AM_ZCOPY |
                       UCT_IFACE_FLAG_ERRHANDLE_PEER_FAILURE;
    attr->cap.event_flags =
        UCT_IFACE_FLAG_EVENT_SEND_COMP | UCT_IFACE_FLAG_EVENT_RECV | UCT_IFACE_FLAG_EVENT_FD;
    attr->cap.am.max_short = attr->cap.am.max_bcopy = UCT_TCP_MAX_MESSAGE;
    attr->cap.am.max_zcopy = attr->cap.am.max_hdr = UCT_TCP_MAX_MESSAGE;
    attr->cap.am.max_iov = UCT_TCP_MAX_IOV;
    attr->device_addr_len = sizeof(uct_tcp_device_address_t);
    attr->iface_addr_len = sizeof(uct_tcp_iface_address_t);
    uct_tcp_device_estimate(&iface->device, &iface->settings, &iface->super);
}

static ucs_status_t uct_tcp_iface_start(uct_tcp_iface_t *iface)
{
    const char *keepidle = iface->settings.keepidle;
    double seconds = (double)iface->super.keepalive_ns / UCS_NSEC_PER_SEC;

    if (strcasecmp(keepidle, "auto") != 0 &&
        ucs_value_parse(UCS_SETTING_TIME, NULL, keepidle, &seconds) != UCS_OK) {
        ucs_error("cannot set UCX_TCP_KEEPIDLE to '%s': expected a time, inf or auto", keepidle);
        return UCS_ERR_INVALID_PARAM;
    }
    iface->probe_s = ucs_socket_probe_seconds(ucs_time_from_sec(seconds));

    ucs_status_t status = ucs_watch_init(&iface->watch);
    if (status != UCS_OK) {
        return status;
    }
    status = uct_tcp_iface_init_timers(iface);
    if (status == UCS_OK && (status = uct_tcp_iface_listen(iface)) != UCS_OK) {
        uct_tcp_iface_cleanup_timers(iface);
    }
    if (status != UCS_OK) {
        ucs_watch_cleanup(&iface->watch);
    }
    return status;
}

static ucs_status_t uct_tcp_iface_open(uct_md_h md, uct_worker_h worker,
                                       const uct_iface_params_t *params, const void *settings,
                                       uct_iface_h *iface_p)
{
    const uct_tcp_device_t *device = uct_tcp_md_find_device(md, params->mode.device.dev_name);
    if (device == NULL) {
        ucs_error("tcp has no device '%s' that is up and has an address",
                  params->mode.device.dev_name);
        return UCS_ERR_NO_DEVICE;
    }

    uct_tcp_iface_t *iface = calloc(1, sizeof(*iface));
    if (iface == NULL) {
        return ucs_no_memory("an interface");
    }

    uct_base_iface_init(&iface->super, &uct_tcp_driver, md, worker, params);
    iface->device = *device;
    iface->settings = *(const uct_tcp_settings_t *)settings;
    iface->round = 1; /* a new endpoint has 0 */
    iface->countdown = INT64_MAX;
    iface->tx_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    ucs_list_head_init(&iface->due);
    ucs_list_head_init(&iface->flushing);
    ucs_list_head_init(&iface->queues);
    ucs_list_head_init(&iface->sockets);
    ucs_list_head_init(&iface->closed);
    uct_tcp_iface_read_routes(iface);
    uct_tcp_iface_advertise(iface);

    iface->buffer = malloc(UCT_TCP_RX_BYTES);
    ucs_status_t status =
        iface->buffer != NULL ? uct_tcp_iface_start(iface) : ucs_no_memory("an interface");
    if (status == UCS_OK) {
        uct_tcp_iface_set_listed(iface, true);
        *iface_p = &iface->super.super;
        return UCS_OK;
    }
    free(iface->buffer);
    free(iface);
    return status;
}

static const ucs_setting_t uct_tcp_fields[] = {
    {"PORT_RANGE", "0", "Ports to listen on, such as 5000-5100. With 0 the kernel picks one.",
     UCS_SETTING_PORT_RANGE, offsetof(uct_tcp_settings_t, ports), NULL},
    {"SNDBUF", "auto", "Size of a socket's send buffer. With auto the kernel tunes it.",
     UCS_SETTING_SIZE, offsetof(uct_tcp_settings_t, sndbuf), NULL},
    {"RCVBUF", "auto",
     "Size of a socket's receive buffer. With auto it starts at 6M, and the\n"
     "kernel tunes it.",
     UCS_SETTING_SIZE, offsetof(uct_tcp_settings_t, rcvbuf), NULL},
    {"NODELAY", "y", "Keep the kernel from delaying small segments.", UCS_SETTING_BOOL,
     offsetof(uct_tcp_settings_t, nodelay), NULL},
    {"BATCH", "y",
     "Batch the small sends of a long burst. They leave together at the next\n"
     "progress call, or within a millisecond without one.",
     UCS_SETTING_BOOL, offsetof(uct_tcp_settings_t, batch), NULL},
    {"CONNECT_TIMEOUT", "10s",
     "Time limit for a connect, and for the hello of an accepted connection.", UCS_SETTING_TIME,
     offsetof(uct_tcp_settings_t, connect_timeout), NULL},
    {"KEEPIDLE", "auto",
     "Idle time before a connection is probed. With no answer it fails within four\n"
     "times this. auto is UCX_KEEPALIVE_INTERVAL, and inf is never.",
     UCS_SETTING_STRING, offsetof(uct_tcp_settings_t, keepidle), NULL},
    {"BW", "auto", "Bandwidth of every device, as protocol selection assumes it.",
     UCS_SETTING_BANDWIDTH, offsetof(uct_tcp_settings_t, bandwidth), NULL},
    UCT_COST_SETTINGS("LOOPBACK_", uct_tcp_settings_t),
    {0}};

static const ucs_settings_table_t uct_tcp_settings = {
    .title = "TCP transport",
    .prefix = "TCP_",
    .size = sizeof(uct_tcp_settings_t),
    .fields = uct_tcp_fields,
};

static const uct_transport_t uct_tcp_transport = {
    .name = "tcp",
    .settings = &uct_tcp_settings,
    .list_devices = uct_tcp_md_list_devices,
    .device_type = UCT_DEVICE_TYPE_NET,
    .iface_open = uct_tcp_iface_open,
};

struct uct_component uct_tcp_component = {
    .magic = UCT_COMPONENT_MAGIC,
    .name = "tcp",
    .transports = (const uct_transport_t *const[]){&uct_tcp_transport, NULL},
    .md_open = uct_tcp_md_open,
};
