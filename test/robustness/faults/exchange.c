/*
 * A careful program with two workers, or one if FAULTS_ALONE is set. At the first error it gives
 * up, and closes its endpoints.
 */
#include "faults.h"

#include <ucp/api/ucp.h>

#include <netinet/in.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LARGE      (256 * 1024UL)
#define MAX_OPS    32
#define SIDES      2
#define MAX_TURNS  200 /* of progress, after which a shortage ends */
#define CONNECTION 1   /* the second pair of endpoints, which the listener makes */

typedef struct {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_address_t *address;
    size_t address_length;
    ucp_ep_h eps[2];
    bool has_connected;
} side_t;

typedef struct {
    const side_t *side;
    void *request;
    bool is_receive;
    unsigned completions;
} op_t;

static struct run {
    ucp_listener_h listener;
    ucp_mem_h regions[2];
    ucp_rkey_h rkeys[2];
    op_t ops[MAX_OPS];
    unsigned op_count;
    unsigned messages_due;
    bool is_closing; /* so peers are expected to leave */
    ucs_status_t status;
} run;

static side_t sides[SIDES], *const client = &sides[0], *const server = &sides[1];
static unsigned round_number; /* tells a message from one that an earlier exchange has left */
static _Alignas(uint64_t) char source[LARGE], sink[LARGE], window[LARGE];

static bool ok(ucs_status_t status)
{
    run.status = run.status ?: status;
    return run.status == UCS_OK;
}

static void on_done(void *request, ucs_status_t status, void *op)
{
    if (((op_t *)op)->completions++ > 0) {
        die("a request completed twice");
    }
    ok(status);
}

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                        void *op)
{
    on_done(request, status, op);
}

/* The parameters of the next operation, whose result goes to posted(). */
static ucp_request_param_t *next_op(const side_t *side, bool is_receive)
{
    static ucp_request_param_t param;
    op_t *op = &run.ops[run.op_count++];

    *op = (op_t){.side = side, .is_receive = is_receive};
    param =
        (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                              UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS,
                              .cb.send = on_done,
                              .user_data = op};
    if (is_receive) {
        param.cb.recv = on_received;
    }
    return &param;
}

static bool posted(ucs_status_ptr_t result)
{
    op_t *op = &run.ops[run.op_count - 1];

    if (UCS_PTR_IS_PTR(result)) {
        op->request = result;
    } else {
        on_done(NULL, UCS_PTR_STATUS(result), op);
    }
    return ok(UCS_OK);
}

static void progress(void)
{
    static unsigned turns;
    unsigned count = 0;

    for (const side_t *side = sides; side < sides + SIDES; side++) {
        count += side->worker != NULL ? ucp_worker_progress(side->worker) : 0;
    }
    if (count == 0) {
        usleep(20);
    }
    if (++turns % MAX_TURNS == 0) {
        inject_relent();
    }
}

static bool has_open_requests(void)
{
    for (const op_t *op = run.ops; op < run.ops + run.op_count; op++) {
        if (op->completions == 0) {
            return true;
        }
    }
    return false;
}

static bool await(void)
{
    while (ok(UCS_OK) && (has_open_requests() || run.messages_due > 0)) {
        progress();
    }
    return ok(UCS_OK);
}

static bool check_data(const void *data, size_t length)
{
    if (memcmp(data, source, length) != 0) {
        die("an operation succeeded with wrong data");
    }
    return true;
}

static void on_failure(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    ok(run.is_closing ? UCS_OK : status);
}

static bool connect_side(side_t *side, unsigned index, ucp_ep_params_t params)
{
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.cb = on_failure;
    return ok(ucp_ep_create(side->worker, &params, &side->eps[index]));
}

static ucs_status_t on_message(void *arg, const void *header, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param)
{
    check_data(data, length);
    run.messages_due -= memcmp(header, &round_number, sizeof(round_number)) == 0;
    return UCS_OK;
}

static bool open_side(side_t *side)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_RMA |
                                             UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP};
    const ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                          UCP_AM_HANDLER_PARAM_FIELD_CB,
                                            .cb = on_message};

    if (side->address != NULL) {
        return true;
    }
    return ok(ucp_init(&params, NULL, &side->context)) &&
           ok(ucp_worker_create(side->context, &(ucp_worker_params_t){0}, &side->worker)) &&
           ok(ucp_worker_get_address(side->worker, &side->address, &side->address_length)) &&
           ok(ucp_worker_set_am_recv_handler(side->worker, &handler));
}

static bool open_client(void)
{
    return open_side(client);
}

static bool open_server(void)
{
    if (getenv("FAULTS_ALONE") != NULL) {
        *server = *client;
    }
    return open_side(server);
}

/* An endpoint that is not used connects to nothing, but its lanes are chosen. */
static bool find_way_to(const address_t *stranger)
{
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                    .address = (const ucp_address_t *)stranger};
    ucp_ep_h ep;

    if (stranger != NULL && stranger->length != server->address_length) {
        die("a worker has other transports than without a fault");
    }
    return stranger == NULL || server->worker == client->worker ||
           ok(ucp_ep_create(client->worker, &params, &ep));
}

/*
 * Both connect at once, the first time. After that the server may be one endpoint behind, and its
 * next would be the other end of one that the client has closed.
 */
static bool connect_by_address(void)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};

    params.address = server->address;
    bool is_connected = connect_side(client, 0, params), is_first = !client->has_connected;
    client->has_connected = true;
    params.address = client->address;
    return is_connected && (!is_first || connect_side(server, 0, params));
}

static bool send_tag(ucp_ep_h ep, size_t length)
{
    return posted(ucp_tag_send_nbx(ep, source, length, round_number, next_op(client, false)));
}

static bool receive_tag(size_t length)
{
    memset(sink, 0, length);
    return posted(ucp_tag_recv_nbx(server->worker, sink, length, round_number, UINT64_MAX,
                                   next_op(server, true)));
}

/* It arrives unexpected. */
static bool send_small(void)
{
    ucp_tag_recv_info_t info;

    send_tag(client->eps[0], 8);
    while (ok(UCS_OK) &&
           ucp_tag_probe_nb(server->worker, round_number, UINT64_MAX, false, &info) == NULL) {
        progress();
    }
    return ok(UCS_OK) && receive_tag(8) && await() && check_data(sink, 8);
}

static bool send_large(void)
{
    return receive_tag(LARGE) && send_tag(client->eps[0], LARGE) && await() &&
           check_data(sink, LARGE);
}

static bool send_active_message(void)
{
    const side_t *side = server->eps[0] != NULL ? server : client;
    ucp_request_param_t *param = next_op(side, false);

    param->flags = UCP_AM_SEND_FLAG_EAGER;
    run.messages_due = 1;
    return posted(ucp_am_send_nbx(side->eps[0], 0, &round_number, sizeof(round_number), source,
                                  40000, param)) &&
           await();
}

static bool get_and_add(ucp_ep_h ep, uint64_t *memory, ucp_rkey_h rkey)
{
    static const uint64_t one = 1;
    static uint64_t before;

    memset(sink, 0, LARGE);
    if (!posted(ucp_get_nbx(ep, sink, LARGE, (uintptr_t)memory, rkey, next_op(client, false))) ||
        !await() || !check_data(sink, LARGE)) {
        return false;
    }

    ucp_request_param_t *param = next_op(client, false);
    param->op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    param->datatype = ucp_dt_make_contig(sizeof(one));
    param->reply_buffer = &before;
    before = 0;
    return posted(
               ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &one, 1, (uintptr_t)memory, rkey, param)) &&
           await() && check_data(&before, sizeof(before)) &&
           check_data(&(uint64_t){*memory - one}, sizeof(one));
}

/* The library allocates the memory unless it is given. */
static bool access_memory(unsigned index, void *memory)
{
    const ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                       UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                       UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                         .address = memory,
                                         .length = LARGE,
                                         .flags = memory == NULL ? UCP_MEM_MAP_ALLOCATE : 0};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_ep_h ep = client->eps[0];
    size_t length;
    void *key;

    if (!ok(ucp_mem_map(server->context, &params, &run.regions[index])) ||
        !ok(ucp_mem_query(run.regions[index], &attr)) ||
        !ok(ucp_rkey_pack(server->context, run.regions[index], &key, &length))) {
        return false;
    }
    ok(ucp_ep_rkey_unpack(ep, key, &run.rkeys[index]));
    ucp_rkey_buffer_release(key);
    memset(attr.address, 0, LARGE);
    return ok(UCS_OK) &&
           posted(ucp_put_nbx(ep, source, LARGE, (uintptr_t)attr.address, run.rkeys[index],
                              next_op(client, false))) &&
           posted(ucp_ep_flush_nbx(ep, next_op(client, false))) && await() &&
           check_data(attr.address, LARGE) && get_and_add(ep, attr.address, run.rkeys[index]);
}

static bool access_own_memory(void)
{
    return access_memory(0, window);
}

static bool access_allocated_memory(void)
{
    return access_memory(1, NULL);
}

static bool prepare_to_sleep(void)
{
    int fd;

    for (const side_t *side = sides; side < sides + SIDES; side++) {
        if (ok(ucp_worker_get_efd(side->worker, &fd))) {
            ucs_status_t status = ucp_worker_arm(side->worker);
            ok(status == UCS_ERR_BUSY ? UCS_OK : status);
        }
    }
    return ok(UCS_OK);
}

static void on_connection(ucp_conn_request_h request, void *arg)
{
    connect_side(
        server, CONNECTION,
        (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request});
}

static bool connect_by_listener(void)
{
    const struct sockaddr_in loopback = {.sin_family = AF_INET,
                                         .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(const struct sockaddr *)&loopback, sizeof(loopback)},
        .conn_handler.cb = on_connection};
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    const ucp_ep_params_t ep_params = {
        .field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
        .sockaddr = {(const struct sockaddr *)&attr.sockaddr, sizeof(loopback)}};

    return ok(ucp_listener_create(server->worker, &params, &run.listener)) &&
           ok(ucp_listener_query(run.listener, &attr)) &&
           connect_side(client, CONNECTION, ep_params) && receive_tag(1000) &&
           send_tag(client->eps[CONNECTION], 1000) && await() && check_data(sink, 1000);
}

static void close_eps(side_t *side, unsigned flags)
{
    for (unsigned i = 0; i < 2; i++) {
        if (side->eps[i] != NULL) {
            ucp_request_param_t *param = next_op(side, false);
            param->flags = flags;
            ucs_status_ptr_t result = ucp_ep_close_nbx(side->eps[i], param);
            side->eps[i] = NULL;
            posted(result);
        }
    }
}

static bool close_client(void)
{
    run.is_closing = true;
    close_eps(client, 0);
    return await();
}

static void end_requests(void)
{
    run.is_closing = true;
    if (run.listener != NULL) {
        ucp_listener_destroy(run.listener);
    }
    close_eps(client, UCP_EP_CLOSE_FLAG_FORCE);
    close_eps(server, UCP_EP_CLOSE_FLAG_FORCE);
    for (const op_t *op = run.ops; op < run.ops + run.op_count; op++) {
        if (op->is_receive && op->completions == 0) {
            ucp_request_cancel(op->side->worker, op->request);
        }
    }
    while (has_open_requests()) {
        progress();
    }
    for (const op_t *op = run.ops; op < run.ops + run.op_count; op++) {
        if (op->request != NULL) {
            ucp_request_free(op->request);
        }
    }
}

static void clean_up(void)
{
    end_requests();
    for (unsigned i = 0; i < 2; i++) {
        if (run.rkeys[i] != NULL) {
            ucp_rkey_destroy(run.rkeys[i]);
        }
        if (run.regions[i] != NULL) {
            ok(ucp_mem_unmap(server->context, run.regions[i]));
        }
    }
}

#define STEP(function) (inject_set_step(#function), function())

const char *exchange(const address_t *stranger)
{
    run = (struct run){0};
    round_number++;
    for (size_t i = 0; round_number == 1 && i < LARGE; i++) {
        source[i] = (char)(1 + i + (i >> 8));
    }
    bool is_done = STEP(open_client) && STEP(open_server) && find_way_to(stranger) &&
                   STEP(connect_by_address) && STEP(send_small) && STEP(send_large) &&
                   STEP(send_active_message) && STEP(access_own_memory) &&
                   STEP(access_allocated_memory) && STEP(prepare_to_sleep) &&
                   STEP(connect_by_listener) && STEP(close_client);
    STEP(clean_up);
    return is_done && ok(UCS_OK) ? NULL : ucs_status_string(run.status);
}

bool exchange_is_opening(const char *step)
{
    return strncmp(step, "open_", 5) == 0;
}

void exchange_copy_address(address_t *copy)
{
    if (server->address_length > sizeof(copy->bytes)) {
        die("the address is too long");
    }
    copy->length = server->address_length;
    memcpy(copy->bytes, server->address, copy->length);
}

void exchange_close(void)
{
    inject_set_step("close_workers");
    if (server->context == client->context) {
        *server = (side_t){0};
    }
    for (side_t *side = sides; side < sides + SIDES; side++) {
        if (side->address != NULL) {
            ucp_worker_release_address(side->worker, side->address);
        }
        if (side->worker != NULL) {
            ucp_worker_destroy(side->worker);
        }
        if (side->context != NULL) {
            ucp_cleanup(side->context);
        }
        *side = (side_t){0};
    }
}
