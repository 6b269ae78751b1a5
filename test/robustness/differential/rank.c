/* Runs one rank's operations in order, through the public API alone, and records their results. */
#include "differential.h"

#include <arpa/inet.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CALL(call) require_ok(call, #call)

/* The second is for conditions that only progress can change, so that a rank may sleep meanwhile.
 */
#define PROGRESS_UNTIL(condition) TURN_UNTIL(condition, false)
#define AWAIT_EVENT(condition)    TURN_UNTIL(condition, program->sleeps)

#define TURN_UNTIL(condition, may_sleep)                                                           \
    for (unsigned idle = 0; !(condition);) {                                                       \
        idle = turn(idle, may_sleep);                                                              \
    }

enum {
    AM_COPIED, /* the ids of two handlers */
    AM_PERSISTENT,
    GUARD_SIZE = 8 /* behind each buffer, and part of its hash */
};

static process_t *self;
static ucp_context_h context;
static size_t request_size;
static ucp_worker_h worker;
static struct pollfd wakeup = {.events = POLLIN};
static ucp_listener_h listener;
static ucp_conn_request_h conn_requests[MAX_RANKS];
static ucp_mem_h mappings[WINDOWS];
static ucp_ep_h eps[MAX_RANKS];
static ucp_rkey_h rkeys[MAX_RANKS][WINDOWS];

static void require_ok(ucs_status_t status, const char *what)
{
    REQUIRE(status == UCS_OK, "%s: %s", what, ucs_status_string(status));
}

/* Sleeps, for longer as the wait goes on. Returns the new count of idle turns. */
static unsigned rest(unsigned idle)
{
    if (idle >= 8) {
        usleep(idle < 100 ? 10 * (idle - 8) : 1000);
    }
    return idle + 1;
}

/* Also stores to the word beside each 32-bit counter, which the peers' atomics must leave alone. */
static bool progress(void)
{
    static uint32_t stores;

    for (int i = 0; i < WINDOWS; i++) {
        volatile uint32_t *neighbour = &self->windows[i]->neighbour;
        REQUIRE(*neighbour == stores, "a store beside a 32-bit atomic was lost");
        *neighbour = stores + 1;
    }
    stores++;
    const unsigned events = ucp_worker_progress(worker);
    self->events += events;
    return events > 0;
}

/* One turn of a wait. Returns the new count of idle turns. */
static unsigned turn(unsigned idle, bool may_sleep)
{
    if (may_sleep && idle > 0 && ucp_worker_arm(worker) == UCS_OK) {
        poll(&wakeup, 1, -1);
        idle = 0;
    }
    return progress() ? 0 : rest(idle);
}

static void on_done(void *request, ucs_status_t status, void *arg)
{
    op_t *op = arg;

    REQUIRE(op->status == UCS_INPROGRESS, "op %td has completed twice", op - self->ops);
    op->status = status;
}

static void on_data(void *request, ucs_status_t status, size_t length, void *arg)
{
    on_done(request, status, arg);
}

static uint64_t hash_info(const ucp_tag_recv_info_t *info)
{
    return hash(info->length, &info->sender_tag, sizeof(info->sender_tag));
}

static void on_tagged(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                      void *arg)
{
    ((op_t *)arg)->result = status == UCS_OK ? hash_info(info) : 0;
    on_done(request, status, arg);
}

/* The header is the address of the operation that sent the message. */
static ucs_status_t on_active(void *arg, const void *header, size_t header_length, void *data,
                              size_t length, const ucp_am_recv_param_t *param)
{
    const bool keeps = param->recv_attr & (UCP_AM_RECV_ATTR_FLAG_RNDV | UCP_AM_RECV_ATTR_FLAG_DATA);
    op_t *send;

    REQUIRE(header_length == sizeof(send), "an active message has a wrong header");
    memcpy(&send, header, sizeof(send));
    REQUIRE(!send->arrival.has_happened, "an active message has arrived twice");
    send->arrival.has_happened = true;
    send->arrival.attributes = param->recv_attr;
    send->arrival.length = length;
    send->arrival.data = keeps ? data : memcpy(client_blank(length), data, length);
    return keeps ? UCS_INPROGRESS : UCS_OK;
}

static void on_error(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    /* Peers do leave. An error that matters also fails an operation. */
}

static void on_conn_request(ucp_conn_request_h request, void *arg)
{
    ucp_conn_request_attr_t attr = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};

    CALL(ucp_conn_request_query(request, &attr));
    conn_requests[attr.client_id] = request;
}

static void start_listening(void)
{
    const struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    const ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                        UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                          .sockaddr = {(const void *)&address, sizeof(address)},
                                          .conn_handler.cb = on_conn_request};
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};

    CALL(ucp_listener_create(worker, &params, &listener));
    CALL(ucp_listener_query(listener, &attr));
    self->socket_address = attr.sockaddr;
}

static void map_window(int index)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .address = index == 0 ? malloc(sizeof(window_t)) : NULL,
                                   .length = sizeof(window_t),
                                   .flags = index == 0 ? 0 : UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    size_t size;
    void *key;

    CALL(ucp_mem_map(context, &params, &mappings[index]));
    CALL(ucp_mem_query(mappings[index], &attr));
    window_t *window = self->windows[index] = index == 0 ? params.address : attr.address;
    memset(window, 0, offsetof(window_t, heap));
    memcpy(window->heap, pattern + WINDOWS * rank + index, HEAP_SIZE);

    CALL(ucp_rkey_pack(context, mappings[index], &key, &size));
    REQUIRE(size <= BLOB_SIZE, "a key has %zu bytes", size);
    memcpy(self->keys[index], key, size);
    ucp_rkey_buffer_release(key);
}

static void init(void)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM |
                                             UCP_FEATURE_RMA | UCP_FEATURE_AMO32 |
                                             UCP_FEATURE_AMO64 |
                                             (program->sleeps ? UCP_FEATURE_WAKEUP : 0)};
    const ucp_worker_params_t worker_params = {.field_mask = UCP_WORKER_PARAM_FIELD_CLIENT_ID,
                                               .client_id = rank};
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    ucp_address_t *address;
    size_t size;

    CALL(ucp_init(&params, NULL, &context));
    CALL(ucp_context_query(context, &attr));
    request_size = attr.request_size;
    CALL(ucp_worker_create(context, &worker_params, &worker));
    client_prove_libraries(rank);
    if (program->sleeps) {
        CALL(ucp_worker_get_efd(worker, &wakeup.fd));
    }
    for (unsigned id = AM_COPIED; id <= AM_PERSISTENT; id++) {
        const ucp_am_handler_param_t handler = {
            .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                          UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
            .id = id,
            .cb = on_active,
            .flags = id == AM_PERSISTENT ? UCP_AM_FLAG_PERSISTENT_DATA : 0};
        CALL(ucp_worker_set_am_recv_handler(worker, &handler));
    }
    for (int i = 0; i < WINDOWS; i++) {
        map_window(i);
    }
    CALL(ucp_worker_get_address(worker, &address, &size));
    REQUIRE(size <= BLOB_SIZE, "an address has %zu bytes", size);
    memcpy(self->address, address, size);
    ucp_worker_release_address(worker, address);
    if (program->has_listeners) {
        start_listening();
    }
    self->is_ready = true;
}

static void connect_to(int peer, bool accepts)
{
    const process_t *other = &program->processes[peer];
    ucp_ep_params_t params = {.err_mode = UCP_ERR_HANDLING_MODE_PEER, .err_handler.cb = on_error};

    PROGRESS_UNTIL(other->is_ready);
    if (!program->has_listeners) {
        params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
        params.address = (const ucp_address_t *)other->address;
    } else if (accepts) {
        AWAIT_EVENT(conn_requests[peer] != NULL);
        params.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST;
        params.conn_request = conn_requests[peer];
        conn_requests[peer] = NULL;
    } else {
        params.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS;
        params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID;
        params.sockaddr.addr = (const struct sockaddr *)&other->socket_address;
        params.sockaddr.addrlen = sizeof(struct sockaddr_in);
    }
    if (program->handles_errors) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    }
    CALL(ucp_ep_create(worker, &params, &eps[peer]));
}

/* A key is unpacked at its first use. */
static ucp_rkey_h rkey_for(const op_t *op)
{
    ucp_rkey_h *rkey = &rkeys[op->peer][op->window];

    if (*rkey == NULL) {
        CALL(
            ucp_ep_rkey_unpack(eps[op->peer], program->processes[op->peer].keys[op->window], rkey));
    }
    return *rkey;
}

static void destroy_keys(int peer)
{
    for (int i = 0; i < WINDOWS; i++) {
        if (rkeys[peer][i] != NULL) {
            ucp_rkey_destroy(rkeys[peer][i]);
            rkeys[peer][i] = NULL;
        }
    }
}

static void destroy(void)
{
    for (int peer = 0; peer < program->ranks; peer++) {
        destroy_keys(peer);
    }
    if (listener != NULL) {
        ucp_listener_destroy(listener);
    }
    ucp_worker_destroy(worker);
    for (int i = 0; i < WINDOWS; i++) {
        CALL(ucp_mem_unmap(context, mappings[i]));
    }
    ucp_cleanup(context);
}

static bool takes_data(const op_t *op)
{
    return op->kind == OP_TAG_RECV || op->kind == OP_AM_RECV || op->kind == OP_STREAM_RECV ||
           op->kind == OP_GET || op->kind == OP_FETCH;
}

/* Returns the operation's data as a call takes it, and gives the operation a buffer if need be. */
static void *prepare(op_t *op, ucp_request_param_t *param, size_t *count)
{
    uint8_t *data = pattern + op->source;

    if (op->kind == OP_TAG_SEND && op->partner != NULL) {
        data = op->partner->buffer;
    } else if (!op->is_constant) {
        op->buffer = calloc(1, op->size + GUARD_SIZE);
        REQUIRE(op->buffer != NULL, "no memory for %zu bytes", op->size);
        data = takes_data(op) ? op->buffer : memcpy(op->buffer, data, op->size);
    }
    *count = op->size;
    if (!op->is_iov) {
        return data;
    }
    const size_t first = op->source % (op->size + 1), second = (op->size - first) / 2;
    op->iov[0] = (ucp_dt_iov_t){data, first};
    op->iov[1] = (ucp_dt_iov_t){data + first, second};
    op->iov[2] = (ucp_dt_iov_t){data + first + second, op->size - first - second};
    param->op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    param->datatype = ucp_dt_make_iov();
    *count = COUNT_OF(op->iov);
    return op->iov;
}

static void *receive_active(op_t *op, void *data, size_t count, ucp_request_param_t *param)
{
    const op_t *send = op->partner;

    AWAIT_EVENT(send->arrival.has_happened);
    REQUIRE(send->arrival.length == op->size, "the message has %zu bytes", send->arrival.length);
    if (send->arrival.attributes & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        op->result = send->is_buffered; /* Programs count on its being eager, as it is on UCX. */
        param->cb.recv_am = on_data;
        return ucp_am_recv_data_nbx(worker, send->arrival.data, data, count, param);
    }
    memcpy(op->buffer, send->arrival.data, op->size);
    if (send->arrival.attributes & UCP_AM_RECV_ATTR_FLAG_DATA) {
        ucp_am_data_release(worker, send->arrival.data);
    } else {
        free(send->arrival.data);
    }
    return NULL;
}

static void *start(op_t *op)
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                 UCP_OP_ATTR_FIELD_USER_DATA |
                                                 (op->is_fast ? UCP_OP_ATTR_FLAG_FAST_CMPL : 0),
                                 .cb.send = on_done,
                                 .user_data = op};
    const uint64_t address =
        (uintptr_t)program->processes[op->peer].windows[op->window] + op->offset;
    ucp_ep_h ep = eps[op->peer];
    size_t count, length;
    void *data = prepare(op, &param, &count);

    switch (op->kind) {
    case OP_TAG_SEND:
        return ucp_tag_send_nbx(ep, data, count, op->tag, &param);
    case OP_SYNC_SEND:
        return ucp_tag_send_sync_nbx(ep, data, count, op->tag, &param);
    case OP_TAG_RECV:
        param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        param.cb.recv = on_tagged;
        return op->partner != NULL
                   ? ucp_tag_msg_recv_nbx(worker, data, count, op->partner->message, &param)
                   : ucp_tag_recv_nbx(worker, data, count, op->tag, op->mask, &param);
    case OP_AM_SEND:
        op->message = op;
        return ucp_am_send_nbx(ep, op->source % 2, &op->message, sizeof(op), data, count, &param);
    case OP_AM_RECV:
        return receive_active(op, data, count, &param);
    case OP_STREAM_SEND:
        return ucp_stream_send_nbx(ep, data, count, &param);
    case OP_STREAM_RECV:
        /* In a request from its own pool, UCX 1.22 would keep an earlier operation's error. */
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_REQUEST;
        op->own_request = calloc(1, request_size + GUARD_SIZE);
        param.request = op->own_request + request_size;
        param.flags = UCP_STREAM_RECV_FLAG_WAITALL;
        param.cb.recv_stream = on_data;
        return ucp_stream_recv_nbx(ep, data, count, &length, &param);
    case OP_PUT:
        if (op->value != 0) {
            memcpy(data, &op->value, sizeof(op->value));
        }
        return ucp_put_nbx(ep, data, count, address, rkey_for(op), &param);
    case OP_GET:
        return ucp_get_nbx(ep, data, count, address, rkey_for(op), &param);
    case OP_FETCH:
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        param.reply_buffer = memcpy(data, pattern + op->source, op->size); /* what is swapped in */
        /* fall through */
    case OP_ATOMIC:
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
        param.datatype = ucp_dt_make_contig(op->size);
        return ucp_atomic_op_nbx(ep, op->opcode, &op->value, 1, address, rkey_for(op), &param);
    case OP_FLUSH:
        return ucp_ep_flush_nbx(ep, &param);
    case OP_WORKER_FLUSH:
        return ucp_worker_flush_nbx(worker, &param);
    default:
        destroy_keys(op->peer);
        return ucp_ep_close_nbx(ep, &param);
    }
}

/* The buffer is spoilt at once, so that a library that still reads it sends wrong data. */
static void finish(op_t *op)
{
    AWAIT_EVENT(op->status != UCS_INPROGRESS);
    REQUIRE(op->status == op->expected || op->is_racy, "op %td gave '%s'", op - self->ops,
            ucs_status_string(op->status));
    if (op->own_request != NULL) {
        free(op->own_request);
    } else if (UCS_PTR_IS_PTR(op->request)) {
        ucp_request_free(op->request);
    }
    if (takes_data(op) && op->status == UCS_OK && !op->is_racy) {
        op->result = hash(op->result, op->buffer, op->size + GUARD_SIZE);
    }
    if (op->buffer != NULL) {
        explicit_bzero(op->buffer, op->size);
        free(op->buffer);
    }
}

static void execute(op_t *op)
{
    const process_t *other = &program->processes[op->peer];
    const window_t *window = self->windows[op->window];
    ucp_tag_recv_info_t info;

    switch (op->kind) {
    case OP_WAIT:
        finish(op->partner);
        break;
    case OP_CANCEL:
        ucp_request_cancel(worker, op->partner->request);
        break;
    case OP_PROBE:
    case OP_PROBE_REMOVE:
        AWAIT_EVENT((op->message = ucp_tag_probe_nb(worker, op->tag, op->mask,
                                                    op->kind == OP_PROBE_REMOVE, &info)));
        op->result = hash_info(&info);
        break;
    case OP_FENCE:
        CALL(ucp_worker_fence(worker));
        break;
    case OP_CONNECT:
    case OP_ACCEPT:
        connect_to(op->peer, op->kind == OP_ACCEPT);
        break;
    case OP_POLL:
        PROGRESS_UNTIL(__atomic_load_n(&window->flags[op->peer], __ATOMIC_ACQUIRE) == op->value);
        break;
    case OP_READ:
        op->result = hash(0, (const char *)window + op->offset, op->size);
        break;
    case OP_FOLLOW:
        PROGRESS_UNTIL(other->position >= op->value);
        break;
    case OP_COMPUTE:
        for (unsigned idle = 0; other->position < op->value;) {
            idle = rest(idle);
        }
        break;
    case OP_PAUSE:
        usleep(op->value * 1000);
        break;
    case OP_DESTROY:
        destroy();
        break;
    case OP_EXIT:
        _exit(0);
    default:
        op->status = UCS_INPROGRESS;
        op->request = start(op);
        if (!UCS_PTR_IS_PTR(op->request)) {
            op->status = UCS_PTR_STATUS(op->request);
        }
    }
}

void rank_run(void)
{
    self = &program->processes[rank];
    init();
    for (;; self->position++) {
        execute(&self->ops[self->position]);
    }
}
