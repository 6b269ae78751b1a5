/* Decodes what a client writes to the device node, in the old or extended form, and answers it. */
#include "command.h"

#define PART_SIZE 512 /* more than any request or response */

struct command_type {
    model_handler *handler;
    size_t request_size; /* of the old form, as is the next */
    size_t response_size;
    bool has_extended_form;
};

#define WITH_RESPONSE(name)                                                                        \
    model_##name, sizeof(struct ib_uverbs_##name), sizeof(struct ib_uverbs_##name##_resp)
#define NO_RESPONSE(name) model_##name, sizeof(struct ib_uverbs_##name), 0

static const struct command_type types[IB_USER_VERBS_CMD_COMMAND_MASK + 1] = {
    [IB_USER_VERBS_CMD_GET_CONTEXT] = {WITH_RESPONSE(get_context), false},
    [IB_USER_VERBS_CMD_QUERY_DEVICE] = {WITH_RESPONSE(query_device), true},
    [IB_USER_VERBS_CMD_QUERY_PORT] = {WITH_RESPONSE(query_port), false},
    [IB_USER_VERBS_CMD_ALLOC_PD] = {WITH_RESPONSE(alloc_pd), false},
    [IB_USER_VERBS_CMD_DEALLOC_PD] = {NO_RESPONSE(dealloc_pd), false},
    [IB_USER_VERBS_CMD_REG_MR] = {WITH_RESPONSE(reg_mr), false},
    [IB_USER_VERBS_CMD_DEREG_MR] = {NO_RESPONSE(dereg_mr), false},
    [IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL] = {WITH_RESPONSE(create_comp_channel), false},
    [IB_USER_VERBS_CMD_CREATE_CQ] = {WITH_RESPONSE(create_cq), true},
    [IB_USER_VERBS_CMD_DESTROY_CQ] = {WITH_RESPONSE(destroy_cq), false},
    [IB_USER_VERBS_CMD_CREATE_SRQ] = {WITH_RESPONSE(create_srq), false},
    [IB_USER_VERBS_CMD_MODIFY_SRQ] = {NO_RESPONSE(modify_srq), false},
    [IB_USER_VERBS_CMD_QUERY_SRQ] = {WITH_RESPONSE(query_srq), false},
    [IB_USER_VERBS_CMD_DESTROY_SRQ] = {WITH_RESPONSE(destroy_srq), false},
    [IB_USER_VERBS_CMD_CREATE_QP] = {WITH_RESPONSE(create_qp), true},
    [IB_USER_VERBS_CMD_MODIFY_QP] = {NO_RESPONSE(modify_qp), true},
    [IB_USER_VERBS_CMD_QUERY_QP] = {WITH_RESPONSE(query_qp), false},
    [IB_USER_VERBS_CMD_DESTROY_QP] = {WITH_RESPONSE(destroy_qp), false},
};

/* Both directions have a core part and then a driver part. */
struct message {
    size_t core_size, driver_size;
    _Alignas(uint64_t) uint8_t core[PART_SIZE];
    uint8_t driver[PART_SIZE];
};

struct exchange {
    struct message in, out;
    uint8_t *destination; /* of the response, in the client's memory */
};

static bool fits(const struct message *message)
{
    return message->core_size <= PART_SIZE - sizeof(uint64_t) && message->driver_size <= PART_SIZE;
}

static void read_request(struct message *in, const uint8_t *body, size_t core_offset)
{
    memcpy(in->core + core_offset, body, in->core_size);
    memcpy(in->driver, body + in->core_size, in->driver_size);
}

static int decode_old(const struct command_type *type, const struct ib_uverbs_cmd_hdr *header,
                      size_t size, struct exchange *exchange)
{
    exchange->in.core_size = type->request_size;
    exchange->in.driver_size = size - sizeof(*header) - type->request_size;
    exchange->out.core_size = type->response_size;
    exchange->out.driver_size = header->out_words * 4 - type->response_size;
    if (header->in_words * 4u != size || !fits(&exchange->in) || !fits(&exchange->out)) {
        return EINVAL;
    }

    read_request(&exchange->in, (const uint8_t *)(header + 1), 0);
    if (type->response_size != 0) {
        memcpy(&exchange->destination, exchange->in.core, sizeof(exchange->destination));
    }
    return 0;
}

static int decode_extended(const struct command_type *type, const struct ib_uverbs_cmd_hdr *header,
                           size_t size, struct exchange *exchange)
{
    const struct ib_uverbs_ex_cmd_hdr *second = (const void *)(header + 1);
    const size_t headers_size = sizeof(*header) + sizeof(*second);

    if (!type->has_extended_form) {
        return EOPNOTSUPP;
    }
    if (size < headers_size) {
        return EINVAL;
    }

    exchange->in.core_size = header->in_words * 8;
    exchange->in.driver_size = second->provider_in_words * 8;
    exchange->out.core_size = header->out_words * 8;
    exchange->out.driver_size = second->provider_out_words * 8;
    exchange->destination = (uint8_t *)second->response;
    if (headers_size + exchange->in.core_size + exchange->in.driver_size != size ||
        !fits(&exchange->in) || !fits(&exchange->out)) {
        return EINVAL;
    }

    /* Leave room for the response pointer with which the old form begins. */
    read_request(&exchange->in, (const uint8_t *)(second + 1),
                 type->response_size != 0 ? sizeof(uint64_t) : 0);

    /* Every extended response is the old one, then a mask, then its own length. */
    uint32_t length = exchange->out.core_size;
    memcpy(exchange->out.core + type->response_size + sizeof(uint32_t), &length, sizeof(length));
    return 0;
}

static int run(struct model_context *context, const struct command_type *type,
               struct exchange *exchange)
{
    /* A forked child has the descriptor, but no right to the context. */
    if (model_object_find(MODEL_CONTEXT, context->object.id) != context) {
        return EACCES;
    }
    if ((context->async_queue < 0) != (type->handler == model_get_context)) {
        return EINVAL;
    }

    /* Hardware would have seen every doorbell long before a system call returned. */
    model_adapter_pass();
    return type->handler(&(struct model_command){context, exchange->in.core, exchange->in.driver,
                                                 exchange->out.core, exchange->out.driver});
}

int model_command_execute(struct model_context *context, const void *data, size_t size)
{
    const struct ib_uverbs_cmd_hdr *header = data;
    struct exchange exchange = {0};

    if (size < sizeof(*header)) {
        return EINVAL;
    }

    const struct command_type *type = &types[header->command & IB_USER_VERBS_CMD_COMMAND_MASK];
    if (type->handler == NULL) {
        return EOPNOTSUPP;
    }

    int error = header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED
                    ? decode_extended(type, header, size, &exchange)
                    : decode_old(type, header, size, &exchange);
    if (error != 0) {
        return error;
    }

    model_lock();
    error = run(context, type, &exchange);
    model_unlock();

    if (error == 0 && exchange.destination != NULL) {
        const struct message *out = &exchange.out;
        memcpy(exchange.destination, out->core, out->core_size);
        memcpy(exchange.destination + out->core_size, out->driver, out->driver_size);
    }
    return error;
}
