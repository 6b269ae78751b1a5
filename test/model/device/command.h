/* The kernel's side of the verbs: a decoded command, and the functions that execute each. */
#ifndef MODEL_COMMAND_H
#define MODEL_COMMAND_H

#include "model.h"

#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>

/*
 * All four parts are zero-padded copies, so a handler may use its whole structure however much the
 * client sent. An extended request is laid out as the old one, with its additions behind.
 */
struct model_command {
    struct model_context *context;
    const void *request;
    const void *driver_request;
    void *response;
    void *driver_response;
};

/* Returns 0 or an errno. */
typedef int model_handler(const struct model_command *command);

/* These two take the lock. */
int model_command_execute(struct model_context *context, const void *data, size_t size);
int model_ioctl_execute(struct model_context *context, unsigned long request, void *argument);

/* For a dma-buf, the request's start is the device address that the descriptor leads to. */
int model_mr_create(struct model_context *context, const struct ib_uverbs_reg_mr *request,
                    struct ib_uverbs_reg_mr_resp *response, bool is_dmabuf);

model_handler model_get_context, model_create_comp_channel;
model_handler model_query_device, model_query_port;
model_handler model_alloc_pd, model_dealloc_pd, model_reg_mr, model_dereg_mr;
model_handler model_create_cq, model_destroy_cq;
model_handler model_create_srq, model_modify_srq, model_query_srq, model_destroy_srq;
model_handler model_create_qp, model_modify_qp, model_query_qp, model_destroy_qp;

#endif
