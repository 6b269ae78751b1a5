/*
 * Connecting by socket address. The server sends one client's text back in capitals, as a stream.
 * The socket only sets up the connection: the data takes the best transport that both have.
 *
 *     ./client_server 127.0.0.1 13337 &
 *     ./client_server 127.0.0.1 13337 hello
 */
#include "example.h"

#include <arpa/inet.h>
#include <ctype.h>

#define TEXT_MAX 64

/* The operations on a failed endpoint end with its error, so there is nothing more to do here. */
static void on_error(void *arg, ucp_ep_h ep, ucs_status_t status)
{
}

static void open_endpoint(node_t *node, ucp_ep_params_t params)
{
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.cb = on_error;
    check(ucp_ep_create(node->worker, &params, &node->ep), "ucp_ep_create");
}

static void send_text(node_t *node, const char text[TEXT_MAX])
{
    ucp_request_param_t param = {0};

    check(wait_for(node, ucp_stream_send_nbx(node->ep, text, TEXT_MAX, &param)), "send");
}

static void receive_text(node_t *node, char text[TEXT_MAX])
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                 .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    size_t length;

    check(wait_for(node, ucp_stream_recv_nbx(node->ep, text, TEXT_MAX, &length, &param)),
          "receive");
    text[TEXT_MAX - 1] = '\0';
}

static void on_connection(ucp_conn_request_h request, void *arg)
{
    *(ucp_conn_request_h *)arg = request;
}

static void server(node_t *node, ucs_sock_addr_t address)
{
    ucp_conn_request_h request = NULL;
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                  UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                    .sockaddr = address,
                                    .conn_handler = {on_connection, &request}};
    ucp_listener_h listener;
    char text[TEXT_MAX];

    check(ucp_listener_create(node->worker, &params, &listener), "ucp_listener_create");
    while (request == NULL) {
        ucp_worker_progress(node->worker);
    }
    open_endpoint(node, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                                          .conn_request = request});
    ucp_listener_destroy(listener);

    receive_text(node, text);
    for (char *letter = text; *letter != '\0'; letter++) {
        *letter = toupper((unsigned char)*letter);
    }
    send_text(node, text);
}

static void client(node_t *node, ucs_sock_addr_t address, const char *words)
{
    char text[TEXT_MAX] = "";

    open_endpoint(node, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR |
                                                        UCP_EP_PARAM_FIELD_FLAGS,
                                          .sockaddr = address,
                                          .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER});
    snprintf(text, sizeof(text), "%s", words);
    send_text(node, text);
    receive_text(node, text);
    printf("the server says %s\n", text);
}

int main(int argc, char **argv)
{
    struct sockaddr_in ip = {.sin_family = AF_INET};
    ucs_sock_addr_t address = {(struct sockaddr *)&ip, sizeof(ip)};
    node_t node;

    if (argc < 3 || inet_pton(AF_INET, argv[1], &ip.sin_addr) != 1) {
        fprintf(stderr, "usage: %s SERVER_IP PORT [TEXT]; without a text, be the server\n",
                argv[0]);
        return 2;
    }
    ip.sin_port = htons(strtoul(argv[2], NULL, 10));

    node_open(&node, UCP_FEATURE_STREAM);
    if (argc == 3) {
        server(&node, address);
    } else {
        client(&node, address, argv[3]);
    }
    node_close(&node);
    return 0;
}
