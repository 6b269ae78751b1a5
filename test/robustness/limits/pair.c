/* limits CASE [OPTION]...: the services of pair.h. The peer runs under $WRAP, if that is set. */
#include "pair.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>

enum {
    CHANNEL = 9, /* the descriptor of the socket between the two */
    TAG = 7
};

bool is_parent, peer_may_die;
pid_t peer;
ucp_context_h context;
ucp_worker_h worker;
ucp_ep_h ep;
ucp_address_t *peer_address;
unsigned failures, wakes;
ucs_status_t failure;

static char **options;
static ucp_listener_h listener;
static bool is_meeting;

bool has(const char *option)
{
    char **each = options;
    while (*each != NULL && strcmp(*each, option) != 0) {
        each++;
    }
    return *each != NULL;
}

double now_s(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

void shell(const char *command)
{
    EXPECT_EQ(system(command), 0); // NOLINT(cert-env33-c): the suite's own words
}

void tell(const void *data, size_t size)
{
    EXPECT_EQ(write(CHANNEL, data, size), size);
}

void hear(void *data, size_t size)
{
    EXPECT(read(CHANNEL, data, size) > 0);
}

void nudge(void)
{
    tell("", 1);
}

void await_nudge(void)
{
    char byte;
    hear(&byte, 1);
}

/* Even awake it naps, since many cases run side by side. */
void step(void)
{
    struct pollfd events[] = {{.events = POLLIN}, {is_meeting ? CHANNEL : -1, POLLIN, 0}};

    if (ucp_worker_progress(worker) > 0) {
        return;
    }
    if (!has("asleep")) {
        usleep(200);
    } else if (wakes++, ucp_worker_arm(worker) == UCS_OK) {
        EXPECT_EQ(ucp_worker_get_efd(worker, &events[0].fd), UCS_OK);
        poll(events, COUNT_OF(events), -1);
        ucp_worker_progress(worker);
    }
}

void meet(void)
{
    nudge();
    await_nudge_in_progress();
}

void await_nudge_in_progress(void)
{
    is_meeting = true;
    AWAIT(poll(&(struct pollfd){CHANNEL, POLLIN, 0}, 1, 0) > 0);
    is_meeting = false;
    await_nudge();
}

ucs_status_t open_worker(void)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64 |
                                       (has("asleep") ? UCP_FEATURE_WAKEUP : 0)};

    worker = NULL;
    listener = NULL;
    ucs_status_t status = ucp_init(&params, NULL, &context);
    if (status == UCS_OK &&
        (status = ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker)) != UCS_OK) {
        ucp_cleanup(context);
        worker = NULL;
    }
    return status;
}

void close_worker(void)
{
    if (listener != NULL) {
        ucp_listener_destroy(listener);
    }
    if (worker != NULL) {
        ucp_worker_destroy(worker);
        ucp_cleanup(context);
    }
    worker = NULL;
}

void swap_addresses(void)
{
    static uint64_t theirs[1024];
    ucp_address_t *own;
    size_t size;

    EXPECT_EQ(ucp_worker_get_address(worker, &own, &size), UCS_OK);
    tell(own, size);
    hear(theirs, sizeof(theirs));
    peer_address = (ucp_address_t *)theirs;
    ucp_worker_release_address(worker, own);
}

static void on_failure(void *arg, ucp_ep_h failed, ucs_status_t status)
{
    failures++;
    failure = status;
}

static ucs_status_t create_ep(ucp_ep_params_t params)
{
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.cb = on_failure;
    return ucp_ep_create(worker, &params, &ep);
}

ucs_status_t open_ep(void)
{
    return create_ep((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                       .address = peer_address});
}

static void on_request(ucp_conn_request_h request, void *arg)
{
    EXPECT_EQ(create_ep((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                                          .conn_request = request}),
              UCS_OK);
}

static ucs_sock_addr_t listener_address(void)
{
    static struct sockaddr_in address = {.sin_family = AF_INET};
    const char *ip = getenv("PEER_IP");

    address.sin_port = htons(LISTENER_PORT);
    inet_pton(AF_INET, ip != NULL ? ip : "127.0.0.1", &address.sin_addr);
    return (ucs_sock_addr_t){(struct sockaddr *)&address, sizeof(address)};
}

void start_listening(void)
{
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                  UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                    .sockaddr = listener_address(),
                                    .conn_handler = {on_request, NULL}};

    if (!is_parent) {
        EXPECT_EQ(ucp_listener_create(worker, &params, &listener), UCS_OK);
    }
    meet();
}

void dial(void)
{
    if (!has("listener")) {
        EXPECT_EQ(open_ep(), UCS_OK);
    } else if (is_parent) {
        EXPECT_EQ(create_ep((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR |
                                                            UCP_EP_PARAM_FIELD_FLAGS,
                                              .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                                              .sockaddr = listener_address()}),
                  UCS_OK);
    } else {
        AWAIT(ep != NULL);
    }
}

void connect_pair(void)
{
    EXPECT_EQ(open_worker(), UCS_OK);
    swap_addresses();
    start_listening();
    dial();
    exchange();
}

void *post_send(const void *buffer, size_t size)
{
    return ucp_tag_send_nbx(ep, buffer, size, TAG, &(ucp_request_param_t){0});
}

void *post_recv(void *buffer, size_t size)
{
    return ucp_tag_recv_nbx(worker, buffer, size, TAG, -1, &(ucp_request_param_t){0});
}

ucs_status_t finish(void *request)
{
    if (!UCS_PTR_IS_PTR(request)) {
        return UCS_PTR_STATUS(request);
    }
    AWAIT(ucp_request_check_status(request) != UCS_INPROGRESS);
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

void exchange(void)
{
    for (unsigned i = 0; i < COUNT_OF(client_sizes); i++) {
        size_t size = client_sizes[i];
        void *sent = client_payload(size, i + is_parent), *got = client_blank(size);
        void *receive = post_recv(got, size);
        EXPECT_EQ(finish(post_send(sent, size)), UCS_OK);
        EXPECT_EQ(finish(receive), UCS_OK);
        EXPECT_PAYLOAD(got, size, i + !is_parent);
        free(sent);
        free(got);
    }
    meet();
}

static void start_peer(int count, char **arguments)
{
    char **command = calloc(count + 4, sizeof(*command));
    int ends[2];

    EXPECT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), 0);
    peer = fork();
    dup2(ends[peer == 0], CHANNEL);
    if (peer == 0) {
        char *shell_words[] = {"sh", "-c", "IS_PEER=1 exec $WRAP \"$0\" \"$@\""};
        memcpy(mempcpy(command, shell_words, sizeof(shell_words)), arguments,
               count * sizeof(*command));
        _exit(execvp(command[0], command));
    }
    close(ends[0]);
    close(ends[1]);
    free(command);
}

static const client_case_t *find_case(const char *name)
{
    const client_case_t *tables[] = {crowd_cases,    region_cases, yama_cases,   death_cases,
                                     shortage_cases, input_cases,  leaving_cases};

    for (unsigned i = 0; i < COUNT_OF(tables); i++) {
        for (const client_case_t *each = tables[i]; each->name != NULL; each++) {
            if (strcmp(each->name, name) == 0) {
                return each;
            }
        }
    }
    return NULL;
}

int main(int count, char **arguments)
{
    const client_case_t *chosen = count > 1 ? find_case(arguments[1]) : NULL;
    int status = 0;

    /* Cases connect to fixed ports, cut links and choose process ids. */
    if (chosen == NULL || getenv("LANEWAY_BED") == NULL) {
        fprintf(stderr, "usage: test/beds/hosts 1|2 %s CASE [OPTION]...\n", arguments[0]);
        return 2;
    }
    options = arguments + 2;
    is_parent = getenv("IS_PEER") == NULL;
    client_prove_libraries(!is_parent);
    if (is_parent) {
        start_peer(count, arguments);
    }

    chosen->run();
    close_worker();
    if (peer != 0) {
        waitpid(peer, &status, 0);
    }
    EXPECT(status == 0 || (peer_may_die && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
    return 0;
}
