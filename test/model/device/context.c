/*
 * The descriptors that a client holds: contexts (open device nodes) and completion channels.
 * The table of them is read with no lock, since every write and close of the process asks it.
 */
#include "command.h"
#include "memory.h"
#include "queues.h"

#include <fcntl.h>
#include <sys/mman.h>

#define MAX_DESCRIPTORS 65536

static struct model_object *_Atomic descriptors[MAX_DESCRIPTORS];

static struct model_object *object_of(int fd, enum model_kind kind)
{
    struct model_object *object = fd >= 0 && fd < MAX_DESCRIPTORS ? descriptors[fd] : NULL;

    return object != NULL && object->kind == kind ? object : NULL;
}

struct model_context *model_context_of(int fd)
{
    return (struct model_context *)object_of(fd, MODEL_CONTEXT);
}

struct model_channel *model_channel_of(int fd)
{
    return (struct model_channel *)object_of(fd, MODEL_CHANNEL);
}

static int create_context(unsigned device, int fd)
{
    if (fd >= MAX_DESCRIPTORS) {
        return EMFILE;
    }

    struct model_context *context = model_object_new(NULL, MODEL_CONTEXT, sizeof(*context));
    if (context == NULL) {
        return ENOMEM;
    }

    context->uar = model_uar_create(fd);
    if (context->uar == NULL) {
        model_object_free(&context->object);
        return ENOMEM;
    }

    context->object.context = context;
    context->object.user_handle = 1; /* port events name the port */
    context->async_queue = -1;
    context->atomics = model_control_atomics();
    context->device = &model_devices[device];
    context->device->guid = model_sysfs_guid(device);
    descriptors[fd] = &context->object;
    return 0;
}

/* The descriptor is a sparse memory file, so the client's mmap of doorbell pages needs no help. */
int model_context_open(unsigned device, int flags)
{
    int fd = memfd_create("mlx5-model-uar", flags & O_CLOEXEC ? MFD_CLOEXEC : 0);

    if (fd < 0) {
        return -1;
    }

    int error = model_adapter_attach();
    if (error == 0) {
        model_lock();
        error = create_context(device, fd);
        model_unlock();
        if (error == 0) {
            return fd;
        }
        model_adapter_detach();
    }

    close(fd);
    errno = error;
    return -1;
}

int model_get_context(const struct model_command *command)
{
    const struct mlx5_ib_alloc_ucontext_req_v2 *request = command->driver_request;
    struct ib_uverbs_get_context_resp *response = command->response;
    struct model_context *context = command->context;
    const long page_size = sysconf(_SC_PAGESIZE);
    int client_fd;

    if (request->flags & MLX5_IB_ALLOC_UCTX_DEVX) {
        return EOPNOTSUPP;
    }
    if (!model_uar_configure(context->uar, request->total_num_bfregs,
                             request->num_low_latency_bfregs)) {
        return EINVAL;
    }

    context->async_queue = model_event_queue_open(&client_fd);
    if (context->async_queue < 0) {
        return errno;
    }

    response->async_fd = client_fd;
    response->num_comp_vectors = 1;
    *(struct mlx5_ib_alloc_ucontext_resp *)command->driver_response =
        (struct mlx5_ib_alloc_ucontext_resp){
            .qp_tab_size = 1 << 18,
            .bf_reg_size = model_setting("MLX5_MODEL_BLUEFLAME", 1) ? MODEL_REGISTER_SIZE : 0,
            .tot_bfregs = request->total_num_bfregs,
            .cache_line_size = 64,
            .max_sq_desc_sz = MODEL_MAX_SEND_WQE,
            .max_rq_desc_sz = MODEL_MAX_RECV_WQE,
            .max_send_wqebb = MODEL_MAX_QUEUE,
            .max_recv_wr = MODEL_MAX_QUEUE,
            .max_srq_recv_wr = MODEL_MAX_QUEUE,
            .num_ports = 1,
            .response_length = sizeof(struct mlx5_ib_alloc_ucontext_resp),
            .cqe_version = 1,
            .log_uar_size = __builtin_ctzl(page_size),
            .num_uars_per_page = 1,
            .num_dyn_bfregs = MODEL_MAX_REGISTERS,
        };
    return 0;
}

/* A channel has no context: it lasts while its descriptor or a CQ uses it. */
int model_create_comp_channel(const struct model_command *command)
{
    struct ib_uverbs_create_comp_channel_resp *response = command->response;
    struct model_channel *channel = model_object_new(NULL, MODEL_CHANNEL, sizeof(*channel));
    int client_fd;

    if (channel == NULL) {
        return ENOMEM;
    }

    channel->object.users = 1;
    channel->queue = model_event_queue_open(&client_fd);
    if (channel->queue < 0) {
        model_object_free(&channel->object);
        return EMFILE;
    }
    if (client_fd >= MAX_DESCRIPTORS) {
        close(client_fd);
        model_channel_release(channel);
        return EMFILE;
    }

    descriptors[client_fd] = &channel->object;
    response->fd = client_fd;
    return 0;
}

void model_channel_release(struct model_channel *channel)
{
    if (--channel->object.users == 0) {
        close(channel->queue);
        model_object_free(&channel->object);
    }
}

static void destroy_context(struct model_context *context)
{
    static void (*const free_kind[])(struct model_object *) = {
        [MODEL_QP] = model_qp_free, [MODEL_SRQ] = model_srq_free,   [MODEL_CQ] = model_cq_free,
        [MODEL_MR] = model_mr_free, [MODEL_PD] = model_object_free,
    };

    model_adapter_pass();
    for (enum model_kind kind = MODEL_QP; kind <= MODEL_PD; kind++) {
        struct model_object *next;
        for (struct model_object *object = model_object_first(kind); object; object = next) {
            next = LIST_NEXT(object, in_kind);
            if (object->context == context) {
                free_kind[kind](object);
            }
        }
    }

    if (context->async_queue >= 0) {
        close(context->async_queue);
    }
    model_uar_destroy(context->uar);
    model_object_free(&context->object);
}

void model_descriptor_closing(int fd)
{
    if (fd < 0 || fd >= MAX_DESCRIPTORS || descriptors[fd] == NULL || model_adapter_is_borrowed()) {
        return;
    }

    struct model_object *object = descriptors[fd];
    descriptors[fd] = NULL;

    model_lock();
    bool ours = model_object_find(object->kind, object->id) == object; /* not from before a fork */
    bool is_context = object->kind == MODEL_CONTEXT;
    if (ours && is_context) {
        destroy_context((struct model_context *)object);
    } else if (ours) {
        model_channel_release((struct model_channel *)object);
    }
    model_unlock();

    if (ours && is_context) {
        model_adapter_detach();
    }
}
