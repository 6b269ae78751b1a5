/* Each process's worker and its endpoint to the other, the operations on them, and the log. */
#include "gpu.h"

#include <ucs/debug/log_def.h>

#include <pthread.h>

#define MAX_LINES  16
#define IDLE_TURNS 8 /* of progress, after which the peer gets the processor */

ucp_context_h context;
ucp_worker_h worker;
ucp_ep_h ep;
ucs_status_t ep_status;
const ucp_request_param_t plain;

static bool has_error_handler;
static unsigned tag, idle_turns;

static struct {
    char *buffer;
    ucs_status_ptr_t request;
    bool has_arrived;
} active_message;

static struct {
    pthread_mutex_t lock;
    char lines[MAX_LINES][400];
    unsigned count;
} logged = {.lock = PTHREAD_MUTEX_INITIALIZER};

static ucs_log_func_rc_t on_log(const char *file, unsigned line, const char *function,
                                ucs_log_level_t level, const ucs_log_component_config_t *component,
                                const char *format, va_list args)
{
    if (level > UCS_LOG_LEVEL_WARN) {
        return UCS_LOG_FUNC_RC_CONTINUE;
    }
    pthread_mutex_lock(&logged.lock);
    char *text = logged.lines[logged.count++ % MAX_LINES];
    vsnprintf(text, sizeof(logged.lines[0]), format, args);
    fprintf(stderr, "%s logs: %s\n", me == SOURCE ? "source" : "sink", text);
    pthread_mutex_unlock(&logged.lock);
    return UCS_LOG_FUNC_RC_STOP;
}

unsigned take_lines(const char *text)
{
    pthread_mutex_lock(&logged.lock);
    const unsigned count = logged.count;
    for (unsigned i = 0; text != NULL && i < count && i < MAX_LINES; i++) {
        if (strstr(logged.lines[i], text) == NULL) {
            fail("a line of the log lacks '%s'", text);
        }
    }
    logged.count = 0;
    pthread_mutex_unlock(&logged.lock);
    return count;
}

static ucs_status_t on_active_message(void *arg, const void *header, size_t header_length,
                                      void *data, size_t length, const ucp_am_recv_param_t *param)
{
    EXPECT(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
    active_message.request =
        ucp_am_recv_data_nbx(worker, data, active_message.buffer, length, &plain);
    active_message.has_arrived = true;
    return UCS_INPROGRESS;
}

static void on_error(void *arg, ucp_ep_h failed, ucs_status_t status)
{
    ep_status = status;
}

ucp_worker_h new_worker(void)
{
    const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_worker_h made;

    OK(ucp_worker_create(context, &params, &made));
    return made;
}

ucp_ep_h connect_to_peer(ucp_worker_h mine)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler.cb = on_error};
    ucp_address_t *address;
    size_t length;
    ucp_ep_h made;

    if (has_error_handler) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    }
    OK(ucp_worker_get_address(mine, &address, &length));
    params.address = trade(address, length);
    ucp_worker_release_address(mine, address);
    OK(ucp_ep_create(worker, &params, &made));
    return made;
}

void open_ucp(bool handles_errors)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_RMA |
                                             UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP};
    const ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                          UCP_AM_HANDLER_PARAM_FIELD_CB,
                                            .cb = on_active_message};

    has_error_handler = handles_errors;
    ucs_log_push_handler(on_log);
    OK(ucp_init(&params, NULL, &context));
    worker = new_worker();
    OK(ucp_worker_set_am_recv_handler(worker, &handler));
    ep = connect_to_peer(worker);
}

ucs_status_ptr_t force_close(void)
{
    const ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                       .flags = UCP_EP_CLOSE_FLAG_FORCE};
    ucp_ep_h closed = ep;

    ep = NULL;
    return ucp_ep_close_nbx(closed, &param);
}

void close_ucp(void)
{
    barrier();
    if (ep != NULL) {
        finish(has_error_handler ? force_close() : ucp_ep_close_nbx(ep, &plain));
    }
    barrier();
    if (worker != NULL) {
        ucp_worker_destroy(worker);
    }
    if (context != NULL) {
        ucp_cleanup(context);
        ucs_log_pop_handler();
    }
    ep = NULL;
    worker = NULL;
    context = NULL;
}

void progress(void)
{
    idle_turns = ucp_worker_progress(worker) > 0 ? 0 : idle_turns + 1;
    if (idle_turns > IDLE_TURNS) {
        usleep(idle_turns < 40 ? 25 * (idle_turns - IDLE_TURNS) + 50 : 1000);
    }
}

void progress_for(unsigned ms)
{
    for (const double end = now_s() + ms * 1e-3; now_s() < end;) {
        progress();
    }
}

bool is_pending(ucs_status_ptr_t request)
{
    return UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS;
}

ucs_status_t finish(ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request)) {
        return UCS_PTR_STATUS(request);
    }
    for (idle_turns = 0; is_pending(request);) {
        progress();
    }
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

unsigned new_tag(void)
{
    return ++tag;
}

ucs_status_ptr_t post_tag(char *buffer, size_t length, const ucp_request_param_t *param)
{
    return me == SOURCE ? ucp_tag_send_nbx(ep, buffer, length, tag, param)
                        : ucp_tag_recv_nbx(worker, buffer, length, tag, UINT64_MAX, param);
}

ucs_status_t open_window(window_t *window, int owner, ucp_ep_h to_owner, char *buffer,
                         size_t length)
{
    const ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                       UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                         .address = buffer,
                                         .length = length};
    struct offer {
        ucs_status_t status;
        uint64_t address;
        char key[1024];
    } mine = {.address = (uintptr_t)buffer};
    size_t key_length;
    void *key;

    *window = (window_t){0};
    if (me == owner && (mine.status = ucp_mem_map(context, &params, &window->memh)) == UCS_OK &&
        (mine.status = ucp_rkey_pack(context, window->memh, &key, &key_length)) == UCS_OK) {
        EXPECT(key_length <= sizeof(mine.key));
        memcpy(mine.key, key, key_length);
        ucp_rkey_buffer_release(key);
    }
    const struct offer *theirs = trade(&mine, sizeof(mine));
    if (me != owner && theirs->status == UCS_OK) {
        window->address = theirs->address;
        return ucp_ep_rkey_unpack(to_owner, theirs->key, &window->rkey);
    }
    return mine.status ?: theirs->status;
}

void close_window(window_t *window)
{
    barrier();
    if (window->rkey != NULL) {
        ucp_rkey_destroy(window->rkey);
    }
    if (window->memh != NULL) {
        OK(ucp_mem_unmap(context, window->memh));
    }
    *window = (window_t){0};
}

ucs_status_t map_new_gpu_memory(ucp_mem_h *memh_p)
{
    const ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                       UCP_MEM_MAP_PARAM_FIELD_FLAGS |
                                                       UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                         .length = LARGE,
                                         .flags = UCP_MEM_MAP_ALLOCATE,
                                         .memory_type = UCS_MEMORY_TYPE_CUDA};

    return ucp_mem_map(context, &params, memh_p);
}

ucs_status_t access_window(op_t op, const window_t *window, size_t offset, char *buffer,
                           size_t length)
{
    const uint64_t address = window->address + offset;

    if (op == GET) {
        return finish(ucp_get_nbx(ep, buffer, length, address, window->rkey, &plain));
    }
    return finish(ucp_put_nbx(ep, buffer, length, address, window->rkey, &plain))
               ?: finish(ucp_ep_flush_nbx(ep, &plain));
}

static ucs_status_ptr_t post_active_message(char *buffer, size_t length)
{
    const ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                       .flags = UCP_AM_SEND_FLAG_RNDV};

    if (me == SOURCE) {
        return ucp_am_send_nbx(ep, 0, NULL, 0, buffer, length, &param);
    }
    while (!active_message.has_arrived) {
        progress();
    }
    active_message.has_arrived = false;
    return active_message.request;
}

void transfer(op_t op, char *buffer, size_t length)
{
    const unsigned seed = new_tag();
    window_t window = {0};

    fill(buffer, length, me == SOURCE ? seed : 0);
    active_message.buffer = buffer;
    start_counting();
    barrier();
    if (op == TAG || op == AM) {
        OK(finish(op == TAG ? post_tag(buffer, length, &plain)
                            : post_active_message(buffer, length)));
    } else {
        OK(open_window(&window, op == PUT ? SINK : SOURCE, ep, buffer, length));
        if (window.rkey != NULL) {
            OK(access_window(op, &window, 0, buffer, length));
        }
    }
    if (op == PUT) {
        barrier();
    }
    EXPECT(holds(buffer, length, seed));
    close_window(&window);
    stop_counting();
}

void transfer_by_each_op(char *buffer, size_t length)
{
    for (op_t op = 0; op < OP_COUNT; op++) {
        transfer(op, buffer, length);
    }
}
