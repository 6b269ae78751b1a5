/*
 * What the examples share. Most run as two processes on this host, which exchange addresses and
 * rkeys through a socket. A real program would use its launcher for that, or connect as
 * client_server.c does. Build one with:
 *
 *     cc tags.c -o tags $(pkg-config --cflags --libs ucx)
 */
#ifndef EXAMPLE_H
#define EXAMPLE_H

#include <ucp/api/ucp.h>

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep; /* to the other process */
    int socket;  /* to the other process too, for addresses and rkeys */
} node_t;

static inline void check(ucs_status_t status, const char *what)
{
    if (status != UCS_OK) {
        fprintf(stderr, "%s: %s\n", what, ucs_status_string(status));
        exit(1);
    }
}

/* An operation returns NULL if it is done, an error, or a request that progress completes. */
static inline ucs_status_t wait_for(node_t *node, ucs_status_ptr_t request)
{
    ucs_status_t status;

    if (!UCS_PTR_IS_PTR(request)) {
        return UCS_PTR_STATUS(request);
    }
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
        ucp_worker_progress(node->worker);
    }
    ucp_request_free(request);
    return status;
}

static inline void node_open(node_t *node, uint64_t features)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features};
    ucp_worker_params_t worker_params = {0};

    check(ucp_init(&params, NULL, &node->context), "ucp_init");
    check(ucp_worker_create(node->context, &worker_params, &node->worker), "ucp_worker_create");
}

/* Closing waits until what was sent has arrived. It fails if the peer has gone, which is fine. */
static inline void node_close(node_t *node)
{
    ucp_request_param_t param = {0};

    wait_for(node, ucp_ep_close_nbx(node->ep, &param));
    ucp_worker_destroy(node->worker);
    ucp_cleanup(node->context);
}

/*
 * Sends bytes to the other process, and receives its bytes. It calls progress while it waits, since
 * the other process may need that to reach its own swap().
 */
static inline void swap(node_t *node, const void *ours, size_t length, void *theirs, size_t max)
{
    ssize_t result = send(node->socket, ours, length, MSG_NOSIGNAL);

    while (result > 0 && (result = recv(node->socket, theirs, max, MSG_DONTWAIT)) < 0 &&
           errno == EAGAIN) {
        ucp_worker_progress(node->worker);
        result = 1;
    }
    check(result > 0 ? UCS_OK : UCS_ERR_CONNECTION_RESET, "the other process");
}

static inline void barrier(node_t *node)
{
    char token = 0;

    swap(node, &token, 1, &token, 1);
}

/* Memory that the other process may write to, read and update. */
typedef struct {
    ucp_mem_h memh;
    void *local;     /* ours, zeroed */
    uint64_t remote; /* the address of the other process's memory */
    ucp_rkey_h rkey; /* the rkey for that memory */
} window_t;

static inline window_t window_open(node_t *node, size_t length)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .length = length,
                                   .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    char their_key[4096];
    window_t window;
    size_t key_length;
    void *key;

    check(ucp_mem_map(node->context, &params, &window.memh), "ucp_mem_map");
    check(ucp_mem_query(window.memh, &attr), "ucp_mem_query");
    window.local = memset(attr.address, 0, length);
    window.remote = (uintptr_t)window.local;
    swap(node, &window.remote, sizeof(uint64_t), &window.remote, sizeof(uint64_t));

    check(ucp_rkey_pack(node->context, window.memh, &key, &key_length), "ucp_rkey_pack");
    swap(node, key, key_length, their_key, sizeof(their_key));
    ucp_rkey_buffer_release(key);
    check(ucp_ep_rkey_unpack(node->ep, their_key, &window.rkey), "ucp_ep_rkey_unpack");
    return window;
}

/* Memory stays mapped until both processes have finished with it. */
static inline void window_close(node_t *node, window_t *window)
{
    ucp_request_param_t param = {0};

    check(wait_for(node, ucp_ep_flush_nbx(node->ep, &param)), "flush");
    barrier(node);
    ucp_rkey_destroy(window->rkey);
    ucp_mem_unmap(node->context, window->memh);
}

/* Runs each function in a process of its own, with an endpoint to the other. */
static inline int run_pair(uint64_t features, void (*first)(node_t *), void (*second)(node_t *))
{
    static char their_address[65536];
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (const ucp_address_t *)their_address};
    int sockets[2], status = 0;
    pid_t child;

    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) != 0 || (child = fork()) < 0) {
        perror("cannot start a second process");
        return 1;
    }

    node_t node = {.socket = sockets[child == 0]};
    close(sockets[child != 0]);
    node_open(&node, features);
    check(ucp_worker_query(node.worker, &attr), "ucp_worker_query");
    swap(&node, attr.address, attr.address_length, their_address, sizeof(their_address));
    ucp_worker_release_address(node.worker, attr.address);
    check(ucp_ep_create(node.worker, &params, &node.ep), "ucp_ep_create");

    (child != 0 ? first : second)(&node);
    barrier(&node);
    node_close(&node);
    return child != 0 && (waitpid(child, &status, 0) < 0 || status != 0);
}

#endif
