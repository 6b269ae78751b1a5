/* Listeners, connection requests, and the server's side of the handshake in socket.h. */
#include <ucp/connect/socket.h>

/*
 * The connection requests of all workers that the user has yet to accept or reject. Any thread may
 * accept one on any worker, and the listener's worker may have no lock, or be waiting for ours.
 */
static ucs_list_link_t ucp_undecided = {&ucp_undecided, &ucp_undecided};
static pthread_mutex_t ucp_undecided_lock = PTHREAD_MUTEX_INITIALIZER;

static void ucp_server_move(ucp_socket_t *socket, ucs_list_link_t *list)
{
    pthread_mutex_lock(&ucp_undecided_lock);
    ucs_list_del(&socket->link);
    ucs_list_add_tail(list, &socket->link);
    pthread_mutex_unlock(&ucp_undecided_lock);
}

void ucp_server_take_back_requests(ucp_worker_h worker)
{
    ucp_socket_t *socket, *next;

    pthread_mutex_lock(&ucp_undecided_lock);
    ucs_list_for_each_safe (socket, next, &ucp_undecided, link) {
        if (socket->worker == worker) {
            ucs_list_del(&socket->link);
            ucs_list_add_tail(&ucp_connector(worker)->sockets, &socket->link);
        }
    }
    pthread_mutex_unlock(&ucp_undecided_lock);
}

/* A worker that has connected to its own listener has both ends at hand, and needs no hello. */
static void ucp_server_join_own_client(ucp_socket_t *socket, const ucp_peer_address_t *address)
{
    ucp_socket_t *client;

    ucs_list_for_each (client, &ucp_connector(socket->worker)->sockets, link) {
        if (client->state == UCP_SOCKET_CLIENT_READING && client->out.key == socket->in.key &&
            !ucp_ep_has_failed(client->ep) &&
            ucp_connect_bind(client->ep, address, ucp_connect_random_key(), NULL) == UCS_OK) {
            ucp_connect_join(socket->ep, client->ep);
            ucp_socket_close(client);
            ucp_socket_close(socket);
            return;
        }
    }
    ucp_socket_fail(socket, UCS_ERR_CONNECTION_RESET, "the client has gone");
}

/* The connection request is consumed, whatever the outcome. */
ucs_status_t ucp_server_accept(ucp_worker_h worker, ucp_conn_request_h request, ucp_ep_h *ep_p)
{
    ucp_socket_t *socket = (ucp_socket_t *)request;
    ucp_peer_address_t client;

    ucp_server_move(socket, &ucp_connector(worker)->sockets);
    socket->worker = worker;
    ucp_socket_unpack_address(socket, &client); /* it was checked when it arrived */

    ucs_status_t status = ucp_sockets_start_watching(worker) ?: ucp_socket_make_ep(socket);
    status = status ?: ucp_connect_bind(socket->ep, &client, socket->in.key, NULL);
    if (status != UCS_OK) {
        if (socket->ep != NULL) {
            ucp_ep_fail(socket->ep, UCS_ERR_CANCELED, "it could not be created");
        }
        ucp_socket_send(socket, status, false);
        ucp_socket_close(socket);
        return status;
    }

    *ep_p = socket->ep;
    socket->in_received = socket->address_received = 0;
    if (client.head->worker_id == worker->id) {
        ucp_server_join_own_client(socket, &client);
    } else if (!ucp_socket_send(socket, UCS_OK, true) ||
               ucp_socket_enter(socket, UCP_SOCKET_SERVER_WAITING) != UCS_OK) {
        ucp_socket_fail(socket, ucs_status_from_errno(errno), strerror(errno));
    } else {
        free(socket->address);
        socket->address = NULL;
    }
    return UCS_OK;
}

static void ucp_server_on_request(ucp_socket_t *socket, ucs_status_t status)
{
    const ucp_socket_t *listener = socket->listener;
    ucp_peer_address_t client;

    if (status != UCS_OK || !ucp_socket_unpack_address(socket, &client) ||
        !(socket->in.key & UCP_WIRE_KEY_SOCKADDR)) {
        ucs_diag("dropped a connection from %s, which is not a Laneway client of this release",
                 ucs_sockaddr_name(&socket->remote).text);
        ucp_socket_close(socket);
        return;
    }

    socket->listener = NULL;
    ucs_pending_conn_remove(&socket->pending_conn);
    ucp_socket_enter(socket, UCP_SOCKET_SERVER_DECIDING);
    ucp_server_move(socket, &ucp_undecided);
    if (listener->on_request.cb != NULL) {
        listener->on_request.cb((ucp_conn_request_h)socket, listener->on_request.arg);
        return;
    }

    ucp_ep_h ep;
    if (ucp_server_accept(socket->worker, (ucp_conn_request_h)socket, &ep) == UCS_OK) {
        ucp_ep_give_to_user(ep, NULL, true);
        listener->on_accept.cb(ep, listener->on_accept.arg);
    }
}

static void ucp_listener_on_connection(ucp_socket_t *listener)
{
    struct sockaddr_storage remote = {0};

    for (int fd;
         (fd = ucs_listener_accept(&listener->tcp_listener, &remote, sizeof(remote))) >= 0;) {
        ucp_socket_t *socket = ucp_socket_new(listener->worker, fd, UCP_SOCKET_SERVER_READING);
        if (socket == NULL) {
            ucs_error("dropped a client's connection: %m%s", ucs_errno_cure(errno));
            continue;
        }
        socket->listener = listener;
        socket->remote = remote;
        ucs_socket_local_address(fd, &socket->local);
        ucs_pending_conn_add(&socket->pending_conn, &listener->tcp_listener, fd);
    }
}

void ucp_server_on_event(ucp_socket_t *socket)
{
    if (socket->state == UCP_SOCKET_LISTENING) {
        ucp_listener_on_connection(socket);
        return;
    }

    ucs_status_t status = ucp_socket_receive(socket);
    if (status == UCS_INPROGRESS) {
        return;
    }
    if (socket->state == UCP_SOCKET_SERVER_READING) {
        ucp_server_on_request(socket, status);
    } else if (status == UCS_OK) {
        ucp_socket_close(socket);
    } else {
        ucp_socket_fail(socket, UCS_ERR_CONNECTION_RESET, "the client has gone");
    }
}

static ucs_status_t ucp_listener_start(ucp_socket_t *listener)
{
    ucs_socket_set(listener->fd, SOL_SOCKET, SO_REUSEADDR, 1);
    int error = ucs_listener_open(&listener->tcp_listener, &listener->worker->sockets, listener,
                                  listener->fd, &listener->local, sizeof(listener->local));
    if (error != 0 || (error = ucs_socket_local_address(listener->fd, &listener->local)) != 0) {
        ucs_error("cannot listen on %s: %s%s", ucs_sockaddr_name(&listener->local).text,
                  strerror(error), ucs_errno_cure(error));
        return error == EADDRINUSE || error == ENOBUFS || ucs_errno_is_shortage(error)
                   ? ucs_status_from_errno(error)
                   : UCS_ERR_INVALID_ADDR;
    }
    return UCS_OK;
}

ucs_status_t ucp_listener_create(ucp_worker_h worker, const ucp_listener_params_t *params,
                                 ucp_listener_h *listener_p)
{
    bool has_on_request = params->field_mask & UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
    bool has_on_accept = params->field_mask & UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER;
    ucp_socket_t *listener;

    if (!(params->field_mask & UCP_LISTENER_PARAM_FIELD_SOCK_ADDR) ||
        has_on_request == has_on_accept ||
        (has_on_request ? params->conn_handler.cb == NULL : params->accept_handler.cb == NULL)) {
        ucs_error("a listener needs a socket address and exactly one handler");
        return UCS_ERR_INVALID_PARAM;
    }

    ucp_worker_lock(worker);
    ucs_status_t status = ucp_worker_check_process(worker);
    status = status ?: ucp_socket_open(worker, &params->sockaddr, UCP_SOCKET_LISTENING, &listener);
    if (status == UCS_OK && (status = ucp_listener_start(listener)) != UCS_OK) {
        ucp_socket_close(listener);
    } else if (status == UCS_OK) {
        if (has_on_request) {
            listener->on_request = params->conn_handler;
        } else {
            listener->on_accept = params->accept_handler;
        }
        *listener_p = (ucp_listener_h)listener;
    }
    ucp_worker_unlock(worker);
    return status;
}

/* Connection requests that the user has already been given stay valid. */
void ucp_listener_destroy(ucp_listener_h handle)
{
    ucp_socket_t *listener = (ucp_socket_t *)handle, *socket, *next;
    ucp_worker_h worker = listener->worker;

    ucp_worker_lock(worker);
    ucs_list_for_each_safe (socket, next, &ucp_connector(worker)->sockets, link) {
        if (socket->listener == listener) {
            ucp_socket_close(socket);
        }
    }
    ucp_socket_close(listener);
    ucp_worker_unlock(worker);
}

ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr)
{
    if (attr->field_mask & UCP_LISTENER_ATTR_FIELD_SOCKADDR) {
        attr->sockaddr = ((ucp_socket_t *)listener)->local;
    }
    return UCS_OK;
}

ucs_status_t ucp_listener_reject(ucp_listener_h listener, ucp_conn_request_h request)
{
    ucp_socket_t *socket = (ucp_socket_t *)request;
    ucp_worker_h worker = socket->worker;

    ucp_worker_lock(worker);
    ucp_server_move(socket, &ucp_connector(worker)->sockets);
    ucp_socket_send(socket, UCS_ERR_REJECTED, false);
    ucp_socket_close(socket);
    ucp_worker_unlock(worker);
    return UCS_OK;
}

ucs_status_t ucp_conn_request_query(ucp_conn_request_h request, ucp_conn_request_attr_t *attr)
{
    const ucp_socket_t *socket = (ucp_socket_t *)request;

    if (attr->field_mask & UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR) {
        attr->client_address = socket->remote;
    }
    if (attr->field_mask & UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID) {
        attr->client_id = socket->in.client_id;
    }
    return UCS_OK;
}
