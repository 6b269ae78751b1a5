/* The sockets of a handshake, the frames on them, and the client's side. */
#include <ucp/connect/socket.h>

#include <netinet/tcp.h>

void ucp_socket_close(ucp_socket_t *socket)
{
    if (socket->ep != NULL) {
        ucp_connection(socket->ep)->socket = NULL;
    }
    if (socket->tcp_listener.watch != NULL) {
        ucs_listener_close(&socket->tcp_listener);
    }
    ucs_pending_conn_remove(&socket->pending_conn);
    ucs_watch_close(&socket->worker->sockets, socket->fd);
    ucs_list_del(&socket->link);
    free(socket->address);
    free(socket);
}

ucs_status_t ucp_socket_enter(ucp_socket_t *socket, ucp_socket_state_t state)
{
    ucs_watch_t *watch = &socket->worker->sockets;

    socket->state = state;
    epoll_ctl(watch->fd, EPOLL_CTL_DEL, socket->fd, NULL);
    if (state == UCP_SOCKET_LISTENING || state == UCP_SOCKET_CLIENT_SAYING_HELLO ||
        state == UCP_SOCKET_SERVER_DECIDING) {
        return UCS_OK;
    }
    ucs_watch_raise(watch);
    return ucs_watch_set(watch, EPOLL_CTL_ADD, socket->fd,
                         state == UCP_SOCKET_CLIENT_CONNECTING ? EPOLLOUT : EPOLLIN, socket);
}

ucp_socket_t *ucp_socket_new(ucp_worker_h worker, int fd, ucp_socket_state_t state)
{
    ucp_socket_t *socket = fd >= 0 ? calloc(1, sizeof(*socket)) : NULL;
    if (socket == NULL) {
        errno = fd >= 0 ? ENOMEM : errno;
        ucs_fork_close(fd);
        return NULL;
    }

    *socket = (ucp_socket_t){.worker = worker, .fd = fd, .out.magic = UCP_WIRE_FRAME_MAGIC};
    ucs_list_add_tail(&ucp_connector(worker)->sockets, &socket->link);
    if (ucp_socket_enter(socket, state) != UCS_OK) {
        int error = errno;
        ucp_socket_close(socket);
        errno = error;
        return NULL;
    }
    return socket;
}

ucs_status_t ucp_sockets_start_watching(ucp_worker_h worker)
{
    if (worker->sockets.fd >= 0) {
        return UCS_OK;
    }

    ucs_status_t status = ucs_watch_init(&worker->sockets);
    if (status == UCS_OK && (status = ucp_wakeup_add(worker, worker->sockets.fd)) != UCS_OK) {
        ucs_watch_cleanup(&worker->sockets);
    }
    if (status != UCS_OK) {
        worker->sockets = (ucs_watch_t){.fd = -1};
    }
    return status;
}

ucs_status_t ucp_socket_open(ucp_worker_h worker, const ucs_sock_addr_t *given,
                             ucp_socket_state_t state, ucp_socket_t **socket_p)
{
    struct sockaddr_storage address = {0};

    ucs_status_t status =
        ucs_sockaddr_store(&address, given->addr) ?: ucp_sockets_start_watching(worker);
    if (status != UCS_OK) {
        return status;
    }

    int fd = ucs_socket_open(address.ss_family, SOCK_STREAM);
    ucp_socket_t *socket = *socket_p = ucp_socket_new(worker, fd, state);
    if (socket == NULL) {
        ucs_error("cannot open a socket: %m%s", ucs_errno_cure(errno));
        return ucs_status_from_errno(errno);
    }

    /*
     * A frame never fills the receive window, so TCP_USER_TIMEOUT cannot hit a peer that is busy.
     */
    unsigned probe_s =
        ucs_socket_probe_seconds(ucs_time_from_sec(worker->context->settings.keepalive_interval));
    ucs_socket_keep_alive(fd, probe_s);
    ucs_socket_set(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 4000.0 * probe_s);
    *(state == UCP_SOCKET_LISTENING ? &socket->local : &socket->remote) = address;
    return UCS_OK;
}

/* A frame is far smaller than the buffer of a new socket, so it goes whole or not at all. */
bool ucp_socket_send(ucp_socket_t *socket, ucs_status_t status, bool with_address)
{
    const ucp_address_head_t *address = socket->worker->address.head;

    socket->out.status = status;
    socket->out.address_length = with_address ? address->seal.length : 0;
    struct iovec parts[] = {{&socket->out, sizeof(socket->out)},
                            {(void *)address, socket->out.address_length}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = ucs_array_size(parts)};
    return sendmsg(socket->fd, &message, MSG_NOSIGNAL) ==
           (ssize_t)(parts[0].iov_len + parts[1].iov_len);
}

ucs_status_t ucp_socket_receive(ucp_socket_t *socket)
{
    ucp_wire_frame_t *in = &socket->in;
    ucs_status_t status = ucs_socket_fill(socket->fd, in, sizeof(*in), &socket->in_received);

    if (socket->in_received >= sizeof(in->magic) && in->magic != UCP_WIRE_FRAME_MAGIC) {
        return UCS_ERR_INVALID_ADDR;
    }
    if (status != UCS_OK || in->address_length == 0) {
        return status;
    }
    if (socket->address == NULL && (socket->address = malloc(in->address_length)) == NULL) {
        return ucs_no_memory("a peer's address");
    }
    return ucs_socket_fill(socket->fd, socket->address, in->address_length,
                           &socket->address_received);
}

bool ucp_socket_unpack_address(const ucp_socket_t *socket, ucp_peer_address_t *address)
{
    return ucp_address_unpack(socket->address, socket->in.address_length, address) == NULL;
}

void ucp_socket_fail(ucp_socket_t *socket, ucs_status_t status, const char *cause)
{
    ucp_ep_fail(socket->ep, status, "no connection with %s: %s",
                ucs_sockaddr_name(&socket->remote).text, cause);
    ucp_socket_close(socket);
}

ucs_status_t ucp_socket_make_ep(ucp_socket_t *socket)
{
    struct sockaddr_storage *ends = malloc(2 * sizeof(*ends));
    socket->ep = ends != NULL ? ucp_connect_new_ep(socket->worker) : NULL;
    if (socket->ep == NULL) {
        free(ends);
        return ucs_no_memory("an endpoint");
    }
    ends[0] = socket->local;
    ends[1] = socket->remote;
    ucp_connection(socket->ep)->sockaddrs = ends;
    ucp_connection(socket->ep)->socket = socket;
    return UCS_OK;
}

static void ucp_client_fail_connect(ucp_socket_t *socket, int error)
{
    ucp_socket_fail(socket, error == ECONNREFUSED ? UCS_ERR_NOT_CONNECTED : UCS_ERR_UNREACHABLE,
                    strerror(error));
}

static void ucp_client_on_connected(ucp_socket_t *socket)
{
    ucs_socket_refresh(socket->fd, (struct sockaddr *)&socket->remote, sizeof(socket->remote));
    if (ucp_socket_send(socket, UCS_OK, true)) {
        ucs_socket_local_address(socket->fd, &ucp_connection(socket->ep)->sockaddrs[0]);
        if (ucp_socket_enter(socket, UCP_SOCKET_CLIENT_READING) != UCS_OK) {
            ucp_socket_fail(socket, UCS_ERR_NO_MEMORY, strerror(errno));
        }
    } else if (!ucs_socket_must_wait()) {
        ucp_client_fail_connect(socket, errno);
    }
}

static void ucp_client_on_reply(ucp_socket_t *socket, ucs_status_t status)
{
    ucp_ep_h ep = socket->ep;
    ucp_peer_address_t server;

    if (status == UCS_INPROGRESS) {
        return;
    }
    if (status == UCS_OK && socket->in.status != UCS_OK) {
        status = ucp_wire_status(socket->in.status);
        ucp_socket_fail(socket, status, ucs_status_string(status));
    } else if (status == UCS_ERR_CONNECTION_RESET) {
        ucp_socket_fail(socket, status, "the server has closed the socket");
    } else if (status == UCS_ERR_ENDPOINT_TIMEOUT) {
        ucp_socket_fail(socket, status, "the link has gone silent");
    } else if (status != UCS_OK || !ucp_socket_unpack_address(socket, &server)) {
        ucp_socket_fail(socket, UCS_ERR_UNREACHABLE,
                        "it is not a Laneway listener of this release");
    } else if ((status = ucp_connect_bind(ep, &server, socket->out.key, NULL)) != UCS_OK) {
        ucp_socket_fail(socket, status, ucs_status_string(status));
        ucp_ep_forget_reason(ep);
    } else {
        ucp_socket_enter(socket, UCP_SOCKET_CLIENT_SAYING_HELLO);
        ucp_channel_say_hello(ep, ucp_socket_on_hello);
        ucp_ep_schedule(ep);
    }
}

static ucs_status_t ucp_client_bind(ucp_socket_t *socket, const struct sockaddr *given)
{
    struct sockaddr_storage *local = &socket->local;

    ucs_status_t status = ucs_sockaddr_store(local, given);
    if (status == UCS_OK && bind(socket->fd, (struct sockaddr *)local, sizeof(*local)) < 0) {
        ucs_error("cannot connect from %s: %m", ucs_sockaddr_name(local).text);
        return UCS_ERR_INVALID_ADDR;
    }
    return status;
}

ucs_status_t ucp_client_connect(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p)
{
    uint32_t flags = UCP_PARAM(params, UCP_EP_PARAM_FIELD_FLAGS, flags, 0);
    ucp_socket_t *socket;

    ucs_status_t status =
        ucp_socket_open(worker, &params->sockaddr, UCP_SOCKET_CLIENT_CONNECTING, &socket);
    if (status != UCS_OK) {
        return status;
    }
    if (params->field_mask & UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR) {
        status = ucp_client_bind(socket, params->local_sockaddr.addr);
    }
    if (status != UCS_OK || (status = ucp_socket_make_ep(socket)) != UCS_OK) {
        ucp_socket_close(socket);
        return status;
    }

    *ep_p = socket->ep;
    socket->out.key = ucp_connect_random_key();
    socket->out.client_id = flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID ? worker->client_id : 0;

    int result = connect(socket->fd, (struct sockaddr *)&socket->remote, sizeof(socket->remote));
    int error = result < 0 ? errno : 0;
    ucs_socket_local_address(socket->fd, &ucp_connection(socket->ep)->sockaddrs[0]);
    if (error == 0 || error == EINPROGRESS) {
        ucp_client_on_connected(socket);
    } else {
        ucp_client_fail_connect(socket, error);
    }
    return UCS_OK;
}

static void ucp_socket_on_event(ucp_socket_t *socket)
{
    bool has_ep =
        socket->state != UCP_SOCKET_LISTENING && socket->state != UCP_SOCKET_SERVER_READING;

    if (has_ep && ucp_ep_has_failed(socket->ep)) {
        ucp_socket_close(socket);
    } else if (socket->state == UCP_SOCKET_CLIENT_CONNECTING) {
        ucp_client_on_connected(socket);
    } else if (socket->state == UCP_SOCKET_CLIENT_READING) {
        ucp_client_on_reply(socket, ucp_socket_receive(socket));
    } else {
        ucp_server_on_event(socket);
    }
}

/* Handles one event in each call, since its callback may close any other socket. */
unsigned ucp_sockets_attend(ucp_worker_h worker)
{
    struct epoll_event event;

    if (!ucs_watch_is_raised(&worker->sockets) || worker->is_inherited ||
        ucs_watch_collect(&worker->sockets, &event, 1) == 0) {
        return 0;
    }
    ucp_socket_on_event(event.data.ptr);
    return 1;
}

void ucp_socket_on_hello(void *handle, ucs_status_t status, void *ep)
{
    ucp_socket_t *socket = ucp_connection(ep)->socket;

    if (socket == NULL || status != UCS_OK) {
        return;
    }
    if (socket->state == UCP_SOCKET_CLIENT_SAYING_HELLO &&
        !ucp_socket_send(socket, UCS_OK, false) && ucs_socket_must_wait()) {
        ucs_error("cannot confirm a connection, so the server may give it up: %m");
    }
    ucp_socket_close(socket);
}

void ucp_sockets_cleanup(ucp_worker_h worker)
{
    ucp_socket_t *socket, *next;

    ucp_server_take_back_requests(worker);
    ucs_list_for_each_safe (socket, next, &ucp_connector(worker)->sockets, link) {
        ucp_socket_close(socket);
    }
    if (worker->sockets.fd >= 0) {
        ucs_watch_cleanup(&worker->sockets);
    }
}
