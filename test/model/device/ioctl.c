/* The one command that has no form for write(): registering a dma-buf. */
#include "command.h"
#include "gpu.h"

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

/* Their numbers in the kernel's ABI, which headers before Linux 5.12 lack. */
#define METHOD_REG_DMABUF_MR 4
enum {
    ATTR_HANDLE = 0,
    ATTR_PD_HANDLE,
    ATTR_OFFSET,
    ATTR_LENGTH,
    ATTR_IOVA,
    ATTR_FD,
    ATTR_ACCESS_FLAGS,
    ATTR_LKEY,
    ATTR_RKEY,
    NUM_ATTRS
};

static int register_dmabuf(struct model_context *context, struct ib_uverbs_attr *const attrs[])
{
    struct ib_uverbs_reg_mr request = {.length = attrs[ATTR_LENGTH]->data,
                                       .hca_va = attrs[ATTR_IOVA]->data,
                                       .pd_handle = attrs[ATTR_PD_HANDLE]->data,
                                       .access_flags = attrs[ATTR_ACCESS_FLAGS]->data};
    const uint64_t offset = attrs[ATTR_OFFSET]->data;
    struct ib_uverbs_reg_mr_resp response;
    uint64_t address = 0;

    if (model_object_find(MODEL_CONTEXT, context->object.id) != context) {
        return EACCES;
    }
    if ((offset ^ request.hca_va) % sysconf(_SC_PAGESIZE) != 0) {
        return EINVAL;
    }

    int error = model_gpu_resolve_dmabuf(attrs[ATTR_FD]->data, offset, request.length, &address);
    request.start = address;
    error = error ?: model_mr_create(context, &request, &response, true);
    if (error == 0) {
        attrs[ATTR_HANDLE]->data = response.mr_handle;
        *(uint32_t *)attrs[ATTR_LKEY]->data = response.lkey;
        *(uint32_t *)attrs[ATTR_RKEY]->data = response.rkey;
        attrs[ATTR_LKEY]->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
        attrs[ATTR_RKEY]->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
    }
    return error;
}

int model_ioctl_execute(struct model_context *context, unsigned long request, void *argument)
{
    struct ib_uverbs_ioctl_hdr *header = argument;
    struct ib_uverbs_attr *attrs[NUM_ATTRS] = {NULL};

    if (request != RDMA_VERBS_IOCTL || header->object_id != UVERBS_OBJECT_MR ||
        header->method_id != METHOD_REG_DMABUF_MR || !model_setting("MLX5_MODEL_DMABUF", 0)) {
        return ENOTTY;
    }
    for (unsigned i = 0; i < header->num_attrs; i++) {
        if (header->attrs[i].attr_id < NUM_ATTRS) {
            attrs[header->attrs[i].attr_id] = &header->attrs[i];
        }
    }
    for (unsigned id = 0; id < NUM_ATTRS; id++) {
        if (attrs[id] == NULL) {
            return EINVAL;
        }
    }

    model_lock();
    int error = register_dmabuf(context, attrs);
    model_unlock();
    return error;
}
