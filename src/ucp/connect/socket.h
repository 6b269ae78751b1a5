/*
 * Listeners, and connecting by socket address. The socket only swaps worker addresses; traffic then
 * takes the best lanes, as if the user had swapped them.
 *
 *     client                                     server
 *     key, client id, worker address      ->     the user accepts or rejects
 *     chooses the lanes                   <-     status, worker address
 *     hello on the ordered lane           ->     opens its end
 *     an empty frame, and closes          ->     so that the close is not taken for a failure
 *
 * Only the client opens connections, since a server may not be able to reach it.
 */
#pragma once

#include <ucp/connect/state.h>
#include <ucp/wire/frame.h>

#include <ucs/async/listener.h>
#include <ucs/sys/socket.h>

typedef enum {
    UCP_SOCKET_LISTENING,           /* watched by its tcp_listener */
    UCP_SOCKET_CLIENT_CONNECTING,   /* to CLIENT_READING */
    UCP_SOCKET_CLIENT_READING,      /* to CLIENT_SAYING_HELLO */
    UCP_SOCKET_CLIENT_SAYING_HELLO, /* not watched */
    UCP_SOCKET_SERVER_READING,      /* to SERVER_DECIDING */
    UCP_SOCKET_SERVER_DECIDING,     /* given to the user, and not watched; to SERVER_WAITING */
    UCP_SOCKET_SERVER_WAITING
} ucp_socket_state_t;

/* A listener, or one side of a handshake. A server's is also the user's connection request. */
typedef struct ucp_socket {
    ucs_list_link_t link;
    ucp_worker_h worker;
    int fd;
    ucp_socket_state_t state;
    struct sockaddr_storage local, remote;

    ucp_listener_conn_handler_t on_request;
    ucp_listener_accept_handler_t on_accept;
    ucs_listener_t tcp_listener; /* a listener's; zeroed until it is open */

    struct ucp_socket *listener;     /* while SERVER_READING */
    ucs_pending_conn_t pending_conn; /* likewise */
    ucp_ep_h ep;
    ucp_wire_frame_t out, in;
    char *address; /* the worker address that follows `in` */
    size_t in_received, address_received;
} ucp_socket_t;

/* socket.c */

/* Makes an endpoint in state CONNECTING, and logs a failure. So does ucp_server_accept(). */
ucs_status_t ucp_client_connect(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p);

/* A request callback that closes the socket once the hello has left, or has reached the server. */
void ucp_socket_on_hello(void *handle, ucs_status_t status, void *ep);

unsigned ucp_sockets_attend(ucp_worker_h worker);
void ucp_sockets_cleanup(ucp_worker_h worker);

ucs_status_t ucp_sockets_start_watching(ucp_worker_h worker);

/*
 * Takes over a descriptor, which may be -1 with errno set. On failure, sets errno and gives NULL.
 */
ucp_socket_t *ucp_socket_new(ucp_worker_h worker, int fd, ucp_socket_state_t state);

ucs_status_t ucp_socket_open(ucp_worker_h worker, const ucs_sock_addr_t *given,
                             ucp_socket_state_t state, ucp_socket_t **socket_p);
void ucp_socket_close(ucp_socket_t *socket);
ucs_status_t ucp_socket_enter(ucp_socket_t *socket, ucp_socket_state_t state);
bool ucp_socket_send(ucp_socket_t *socket, ucs_status_t status, bool with_address);

/* Returns UCS_OK for a whole frame, UCS_INPROGRESS until then, or an error. */
ucs_status_t ucp_socket_receive(ucp_socket_t *socket);

bool ucp_socket_unpack_address(const ucp_socket_t *socket, ucp_peer_address_t *address);
ucs_status_t ucp_socket_make_ep(ucp_socket_t *socket);
void ucp_socket_fail(ucp_socket_t *socket, ucs_status_t status, const char *cause);

/* listener.c */
ucs_status_t ucp_server_accept(ucp_worker_h worker, ucp_conn_request_h request, ucp_ep_h *ep_p);
void ucp_server_on_event(ucp_socket_t *socket);

/* Moves the connection requests that the user has not decided on back to the worker's sockets. */
void ucp_server_take_back_requests(ucp_worker_h worker);
