#include "user.h"

#include <ucp/api/ucpx.h>
#include <ucp/core/worker.h>

#include <uct/shm/shm.h>
#include <uct/tcp/tcp.h>

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#define MAX_OPS    64
#define MAX_BUFFER (256 * 1024UL)
#define GAP        4096
#define MAX_ROUNDS 200

/* Each operation has a slot in both rows: one to write into, and one that is read-only. */
#define SLOT_SIZE (MAX_BUFFER + GAP)
#define SINKS     (PEER_MEMORY + 0x1000000)
#define SOURCES   (PEER_MEMORY + 0x3000000)

typedef struct {
    char *buffer;
    size_t size;
    ucp_dt_iov_t iov[2];
    ucp_request_param_t param;
    void *data; /* these two are the call's arguments */
    size_t count;
    void *request;
    unsigned completions;
} op_t;

struct scene scene;

static struct {
    ucp_context_h context, peer_context;
    ucp_mem_h regions[2], peer_region;
} variants[VARIANT_FAILOVER];

static struct {
    op_t ops[MAX_OPS];
    unsigned op_count;
    void *kept[MAX_OPS];
    unsigned kept_count;
    unsigned failures;
    int packers;
} user;

static ucp_datatype_t generic;

static void *start_pack(void *context, const void *op, size_t count)
{
    user.packers++;
    return (void *)op;
}

static void *start_unpack(void *context, void *op, size_t count)
{
    return start_pack(context, op, count);
}

static size_t packed_size(void *op)
{
    return ((op_t *)op)->size;
}

static size_t pack(void *state, size_t offset, void *dest, size_t max_length)
{
    const op_t *op = state;
    size_t length = ucs_min(max_length, op->size - offset);

    memcpy(dest, op->buffer + offset, length);
    return length;
}

static ucs_status_t unpack(void *op, size_t offset, const void *source, size_t length)
{
    memcpy(((op_t *)op)->buffer + offset, source, length);
    return UCS_OK;
}

static void finish(void *op)
{
    CHECK(--user.packers >= 0);
}

static void op_complete(op_t *op, ucs_status_t status)
{
    CHECK(status <= UCS_OK && status > UCS_ERR_LAST);
    CHECK(op->completions++ == 0);
    ASAN_POISON_MEMORY_REGION(op->buffer, ucs_align_up(op->size, 8));
}

static void on_sent(void *request, ucs_status_t status, void *op)
{
    op_complete(op, status);
}

static void on_data(void *request, ucs_status_t status, size_t length, void *op)
{
    CHECK(status != UCS_OK || length <= ((op_t *)op)->size);
    op_complete(op, status);
}

static void on_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *op)
{
    on_data(request, status, status == UCS_OK ? info->length : 0, op);
}

/* The caller has seen that there is room. */
static op_t *op_new(uintptr_t row, layout_t layout, size_t size)
{
    op_t *op = &user.ops[user.op_count];
    char *buffer = (char *)row + user.op_count++ * SLOT_SIZE;

    size = ucs_min(size, MAX_BUFFER);
    ASAN_UNPOISON_MEMORY_REGION(buffer, size);
    *op =
        (op_t){.buffer = buffer,
               .size = size,
               .iov = {{buffer + size / 3, size - size / 3}, {buffer, size / 3}},
               .param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                         UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_FLAGS,
                         .cb.send = on_sent,
                         .datatype = ucp_dt_make_contig(1),
                         .user_data = op},
               .data = buffer,
               .count = size};
    if (layout == LAYOUT_IOV) {
        op->param.datatype = ucp_dt_make_iov();
        op->data = op->iov;
        op->count = 2;
    } else if (layout == LAYOUT_GENERIC) {
        op->param.datatype = generic;
        op->data = op;
        op->count = 1;
    }
    return op;
}

static void op_posted(op_t *op, ucs_status_ptr_t result)
{
    if (UCS_PTR_IS_PTR(result)) {
        op->request = result;
    } else {
        op_complete(op, UCS_PTR_STATUS(result));
    }
}

static ucs_status_t on_am(void *id, const void *header, size_t header_length, void *data,
                          size_t length, const ucp_am_recv_param_t *param)
{
    bool is_rndv = param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV;

    CHECK(__asan_region_is_poisoned((void *)header, header_length) == NULL);
    CHECK(is_rndv || __asan_region_is_poisoned(data, length) == NULL);
    if ((uintptr_t)id == AM_KEPT && user.kept_count < MAX_OPS &&
        (is_rndv || (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA))) {
        user.kept[user.kept_count++] = data;
        return UCS_INPROGRESS;
    }
    if (!is_rndv || user.op_count == MAX_OPS) {
        return UCS_OK;
    }

    op_t *op = op_new(SINKS, header_length % LAYOUT_COUNT, length);
    op->param.cb.recv_am = on_data;
    op_posted(op, ucp_am_recv_data_nbx(scene.user.worker, data, op->data, op->count, &op->param));
    return UCS_INPROGRESS;
}

static ucs_status_t on_legacy_am(void *arg, void *data, size_t length, ucp_ep_h ep, unsigned flags)
{
    CHECK(__asan_region_is_poisoned(data, length) == NULL);
    return UCS_OK;
}

static ucs_status_ptr_t user_receive(op_t *op, op_kind_t kind, unsigned argument)
{
    ucp_worker_h worker = scene.user.worker;
    ucp_tag_t tag = argument & 1, mask = argument & 2 ? 0 : UINT64_MAX;
    ucp_tag_recv_info_t info;

    op->param.cb.recv = on_tag;
    if (kind == OP_TAG_RECV) {
        return ucp_tag_recv_nbx(worker, op->data, op->count, tag, mask, &op->param);
    }
    ucp_tag_message_h message = ucp_tag_probe_nb(worker, tag, mask, true, &info);
    return message != NULL ? ucp_tag_msg_recv_nbx(worker, op->data, op->count, message, &op->param)
                           : NULL;
}

static ucs_status_ptr_t user_reach(op_t *op, op_kind_t kind, unsigned argument)
{
    static const uint64_t one = 1;
    ucp_ep_h ep = scene.user.ep;
    uint64_t address = scene.remote_address;
    ucpx_signal_t signal = {address, scene.rkey, 1, UCPX_SIGNAL_ADD, argument & 1};

    switch (kind) {
    case OP_PUT:
        return ucp_put_nbx(ep, op->data, op->count, address, scene.rkey, &op->param);
    case OP_PUT_SIGNAL:
        return ucpx_put_signal_nbx(ep, op->data, op->count, address, scene.rkey, &signal,
                                   &op->param);
    case OP_GET:
        return ucp_get_nbx(ep, op->data, op->count, address, scene.rkey, &op->param);
    default:
        op->param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        op->param.reply_buffer = op->buffer;
        op->param.datatype = ucp_dt_make_contig(op->size);
        return ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &one, 1, address, scene.rkey, &op->param);
    }
}

static ucs_status_ptr_t user_use_ep(op_t *op, op_kind_t kind, unsigned argument)
{
    static size_t length;
    ucp_ep_h ep = scene.user.ep;

    switch (kind) {
    case OP_TAG_SEND:
        return ucp_tag_send_nbx(ep, op->data, op->count, argument & 1, &op->param);
    case OP_TAG_SEND_SYNC:
        return ucp_tag_send_sync_nbx(ep, op->data, op->count, argument & 1, &op->param);
    case OP_AM_SEND:
        op->param.flags = argument & 1 ? UCP_AM_SEND_FLAG_RNDV : 0;
        return ucp_am_send_nbx(ep, AM_TAKEN, "head", 4, op->data, op->count, &op->param);
    case OP_STREAM_RECV:
        op->param.cb.recv_stream = on_data;
        op->param.flags = argument & 1 ? UCP_STREAM_RECV_FLAG_WAITALL : 0;
        return ucp_stream_recv_nbx(ep, op->data, op->count, &length, &op->param);
    case OP_STREAM_SEND:
        return ucp_stream_send_nbx(ep, op->data, op->count, &op->param);
    case OP_FLUSH:
        return argument & 1 ? ucp_worker_flush_nbx(scene.user.worker, &op->param)
                            : ucp_ep_flush_nbx(ep, &op->param);
    case OP_CLOSE:
        scene.user.ep = NULL;
        op->param.flags = argument & 1 ? UCP_EP_CLOSE_FLAG_FORCE : 0;
        return ucp_ep_close_nbx(ep, &op->param);
    default:
        return scene.rkey != NULL ? user_reach(op, kind, argument) : NULL;
    }
}

static void user_cancel(unsigned index)
{
    const op_t *op = &user.ops[index];

    if (index < user.op_count && op->request != NULL && op->completions == 0) {
        ucp_request_cancel(scene.user.worker, op->request);
    }
}

static void user_unmap(void)
{
    ucp_mem_h *region = &variants[scene.variant % VARIANT_FAILOVER].regions[0];

    if (*region != NULL) {
        CHECK(ucp_mem_unmap(scene.user.context, *region) == UCS_OK);
        ASAN_POISON_MEMORY_REGION((void *)OPEN_REGION, REGION_SIZE);
        *region = NULL;
    }
}

void user_post(op_kind_t kind, layout_t layout, size_t size, unsigned argument)
{
    const unsigned sinks = UCS_BIT(OP_TAG_RECV) | UCS_BIT(OP_TAG_PROBE) | UCS_BIT(OP_STREAM_RECV) |
                           UCS_BIT(OP_GET) | UCS_BIT(OP_FETCH_ADD);

    if (kind == OP_FENCE) {
        ucp_worker_fence(scene.user.worker);
    } else if (kind == OP_CANCEL) {
        user_cancel(argument % MAX_OPS);
    } else if (kind == OP_UNMAP) {
        user_unmap();
    } else if (user.op_count < MAX_OPS) {
        op_t *op = op_new(sinks & UCS_BIT(kind) ? SINKS : SOURCES, layout,
                          kind == OP_FETCH_ADD ? 8 >> (argument & 1) : size);
        op_posted(op, kind == OP_TAG_RECV || kind == OP_TAG_PROBE ? user_receive(op, kind, argument)
                      : scene.user.ep != NULL                     ? user_use_ep(op, kind, argument)
                                                                  : NULL);
    }
}

static void on_failure(void *side, ucp_ep_h ep, ucs_status_t status)
{
    CHECK(status < UCS_OK && (side == &scene.peer || user.failures++ == 0));
}

ucs_status_t side_connect(side_t *side, const void *address)
{
    bool fails_over = side == &scene.user && (scene.variant & VARIANT_FAILOVER);
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = address,
        .err_mode = fails_over ? UCP_ERR_HANDLING_MODE_FAILOVER : UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {on_failure, side}};

    return ucp_ep_create(side->worker, &params, &side->ep);
}

unsigned side_progress(const side_t *side)
{
    for (unsigned i = 0; i < side->context->resource_count; i++) {
        const char *name = side->context->resources[i].desc.tl_name;
        if (strcmp(name, "tcp") == 0) {
            ucs_watch_raise(&((uct_tcp_iface_t *)side->worker->ifaces[i].handle)->watch);
        } else if (strcmp(name, uct_shm_transport.name) == 0) {
            ucs_watch_raise(&((uct_shm_iface_t *)side->worker->ifaces[i].handle)->watch);
        }
    }
    return ucp_worker_progress(side->worker);
}

void scene_settle(void)
{
    for (unsigned idle = 0, round = 0; idle < 2 && round < MAX_ROUNDS; round++) {
        idle = side_progress(&scene.user) + side_progress(&scene.peer) > 0 ? 0 : idle + 1;
    }
}

static void map_at(uintptr_t address, size_t size, int protection)
{
    CHECK(mmap((void *)address, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) ==
          (void *)address);
}

static void set_up_process(void)
{
    static const ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size,
                                             pack,       unpack,       finish};

    /* What lies between the regions is not mapped. */
    map_at(PEER_MEMORY, PEER_MEMORY_SIZE, PROT_READ | PROT_WRITE);
    map_at(OPEN_REGION, REGION_SIZE, PROT_READ | PROT_WRITE);
    map_at(READABLE_REGION, REGION_SIZE, PROT_READ);
    map_at(SINKS, MAX_OPS * SLOT_SIZE, PROT_READ | PROT_WRITE);
    map_at(SOURCES, MAX_OPS * SLOT_SIZE, PROT_READ);
    ASAN_POISON_MEMORY_REGION((void *)SINKS, MAX_OPS * SLOT_SIZE);
    ASAN_POISON_MEMORY_REGION((void *)SOURCES, MAX_OPS * SLOT_SIZE);
    CHECK(ucp_dt_create_generic(&ops, NULL, &generic) == UCS_OK);
}

static ucp_context_h context_new(const char *transports, const char *devices, unsigned variant)
{
    static const char *const schemes[] = {"auto", "get_zcopy", "put_zcopy", "both"};
    const char *const settings[][2] = {
        {"TLS", transports},
        {"NET_DEVICES", devices},
        {"RNDV_THRESH", "16k"},
        {"RNDV_SCHEME", schemes[variant & VARIANT_SCHEME]},
        {"MAX_RMA_RAILS", "2"},
        {"UNEXPECTED_BUDGET", variant & VARIANT_NO_BUDGET ? "0" : "4M"},
        {"UNEXPECTED_LIMIT", variant & VARIANT_NO_BUDGET ? "64K" : "512M"}};
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM |
                                             UCP_FEATURE_RMA | UCP_FEATURE_AMO32 |
                                             UCP_FEATURE_AMO64};
    ucp_context_h context;
    ucp_config_t *config;

    CHECK(ucp_config_read(NULL, NULL, &config) == UCS_OK);
    for (size_t i = 0; i < ucs_array_size(settings); i++) {
        CHECK(ucp_config_modify(config, settings[i][0], settings[i][1]) == UCS_OK);
    }
    CHECK(ucp_init(&params, config, &context) == UCS_OK);
    ucp_config_release(config);
    return context;
}

static ucp_mem_h region_new(ucp_context_h context, uintptr_t address, size_t size, bool is_open)
{
    const unsigned read = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ;
    const unsigned write = UCP_MEM_MAP_PROT_LOCAL_WRITE | UCP_MEM_MAP_PROT_REMOTE_WRITE;
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_PROT,
                                   .address = (void *)address,
                                   .length = size,
                                   .prot = read | (is_open ? write : 0)};
    ucp_mem_h region;

    CHECK(ucp_mem_map(context, &params, &region) == UCS_OK);
    return region;
}

static side_t side_new(ucp_context_h context)
{
    side_t side = {.context = context};

    CHECK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &side.worker) == UCS_OK);
    CHECK(ucp_worker_get_address(side.worker, &side.address, &side.address_length) == UCS_OK);
    return side;
}

static void side_free(const side_t *side)
{
    ucp_worker_release_address(side->worker, side->address);
    ucp_worker_destroy(side->worker);
}

/* Contexts are kept, for speed. One whose region was unmapped would give the next another id. */
void scene_begin(const char *transports, unsigned variant)
{
    static side_t keeper; /* of the async thread, which would otherwise start for each input */
    typeof(variants[0]) *kept = &variants[variant % VARIANT_FAILOVER];

    if (keeper.worker == NULL) {
        set_up_process();
        keeper = side_new(context_new(transports, "lo0", 0));
    }
    if (kept->peer_context == NULL) {
        kept->peer_context = context_new(transports, "lo2,lo3", variant);
        kept->peer_region = region_new(kept->peer_context, PEER_MEMORY, PEER_MEMORY_SIZE, true);
    }
    ASAN_UNPOISON_MEMORY_REGION((void *)OPEN_REGION, REGION_SIZE);
    if (kept->regions[0] == NULL) {
        if (kept->context != NULL) {
            ucp_mem_unmap(kept->context, kept->regions[1]);
            ucp_cleanup(kept->context);
        }
        kept->context = context_new(transports, "lo0,lo1", variant);
        kept->regions[0] = region_new(kept->context, OPEN_REGION, REGION_SIZE, true);
        kept->regions[1] = region_new(kept->context, READABLE_REGION, REGION_SIZE, false);
    }

    scene = (struct scene){.user = side_new(kept->context),
                           .peer = side_new(kept->peer_context),
                           .variant = variant,
                           .peer_region = kept->peer_region,
                           .remote_address = PEER_MEMORY};
    user.op_count = user.kept_count = user.failures = 0;
    CHECK(ucp_worker_set_am_handler(scene.user.worker, AM_LEGACY, on_legacy_am, NULL, 0) == UCS_OK);
    for (uintptr_t id = 0; id < AM_LEGACY; id++) {
        ucp_am_handler_param_t handler = {
            .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                          UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
            .id = id,
            .flags = id == AM_KEPT ? UCP_AM_FLAG_PERSISTENT_DATA : 0,
            .cb = on_am,
            .arg = (void *)id};
        CHECK(ucp_worker_set_am_recv_handler(scene.user.worker, &handler) == UCS_OK);
    }
}

static bool user_is_waiting(void)
{
    bool is_waiting = false;

    for (unsigned i = 0; i < user.op_count; i++) {
        user_cancel(i);
        is_waiting |= user.ops[i].completions == 0;
    }
    return is_waiting;
}

/* The peer's death must end everything but the receives that are only posted. */
void scene_end(void)
{
    side_free(&scene.peer);
    side_progress(&scene.user);
    if (scene.user.ep != NULL) {
        ucp_request_param_t by_force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                        .flags = UCP_EP_CLOSE_FLAG_FORCE};
        void *request = ucp_ep_close_nbx(scene.user.ep, &by_force);
        if (UCS_PTR_IS_PTR(request)) {
            ucp_request_free(request);
        }
    }
    while (user_is_waiting()) {
        side_progress(&scene.user);
    }

    while (user.kept_count > 0) {
        ucp_am_data_release(scene.user.worker, user.kept[--user.kept_count]);
    }
    for (unsigned i = 0; i < user.op_count; i++) {
        if (user.ops[i].request != NULL) {
            ucp_request_free(user.ops[i].request);
        }
    }
    if (scene.rkey != NULL) {
        ucp_rkey_destroy(scene.rkey);
    }
    side_free(&scene.user);
    CHECK(user.packers == 0);
}
