/*
 * The older calls of ucp_compat.h, in terms of the newer ones. Their callbacks take fewer arguments
 * than the newer types, which on both supported architectures makes no difference to the call.
 */
#include <ucp/core/request.h>
#include <ucp/front/front.h>

#include <ucs/debug/log.h>

static const ucp_request_param_t ucp_compat_none;

/* These give the parameters of the newer call, for each family of the older ones. */
#define UCP_COMPAT_PARAM(mask, ...) (&(ucp_request_param_t){.op_attr_mask = (mask), __VA_ARGS__})

#define UCP_COMPAT_CALLBACK(callback, type, op_flags, more_mask)                                   \
    UCP_COMPAT_PARAM(UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_DATATYPE |                     \
                         UCP_OP_ATTR_FIELD_FLAGS | (more_mask),                                    \
                     .cb.send = (ucp_send_nbx_callback_t)(void (*)(void))(callback),               \
                     .datatype = (type), .flags = (op_flags))

#define UCP_NB(callback, type, flags) UCP_COMPAT_CALLBACK(callback, type, flags, 0)
#define UCP_NB_BYTES(callback)        UCP_NB(callback, ucp_dt_make_contig(1), 0)
#define UCP_NB_RECV(callback, type)                                                                \
    UCP_COMPAT_CALLBACK(callback, type, 0, UCP_OP_ATTR_FLAG_NO_IMM_CMPL)

#define UCP_NBR(memory, type)                                                                      \
    UCP_COMPAT_PARAM(UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FIELD_DATATYPE, .request = (memory),  \
                     .datatype = (type))

/* Nothing can be waited for inside a callback, so there a blocking call must finish at once. */
#define UCP_BLOCKING(ep)                                                                           \
    UCP_COMPAT_PARAM(ucp_worker_is_in_callback((ep)->worker) ? UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL : 0)

static ucs_status_t ucp_compat_wait(ucp_worker_h worker, ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request)) {
        return UCS_PTR_STATUS(request);
    }

    bool may_wait = !ucp_worker_is_in_callback(worker);
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS && may_wait) {
        ucp_worker_progress(worker);
    }
    ucp_request_free(request);
    return status;
}

static ucs_status_t ucp_compat_block(ucp_worker_h worker, ucs_status_ptr_t request)
{
    ucs_status_t status = ucp_compat_wait(worker, request);
    if (status == UCS_INPROGRESS || status == UCS_ERR_NO_RESOURCE) {
        ucs_error("a blocking call was made inside a callback, where it cannot wait");
        return UCS_ERR_BUSY;
    }
    return status;
}

/* Lets an operation go on without its request. */
static ucs_status_t ucp_compat_detach(ucs_status_ptr_t request)
{
    if (UCS_PTR_IS_PTR(request)) {
        ucp_request_free(request);
    }
    return UCS_PTR_STATUS(request);
}

int ucp_request_is_completed(void *request)
{
    return ucp_request_check_status(request) != UCS_INPROGRESS;
}

ucs_status_t ucp_request_test(void *request, ucp_tag_recv_info_t *info)
{
    return info != NULL ? ucp_tag_recv_request_test(request, info)
                        : ucp_request_check_status(request);
}

/* UCX documents and returns NULL here. */
void *ucp_request_alloc(ucp_worker_h worker)
{
    return NULL;
}

ucs_status_t ucp_worker_get_address(ucp_worker_h worker, ucp_address_t **address_p,
                                    size_t *length_p)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};

    ucs_status_t status = ucp_worker_query(worker, &attr);
    if (status == UCS_OK) {
        *address_p = attr.address;
        *length_p = attr.address_length;
    }
    return status;
}

ucs_status_ptr_t ucp_ep_modify_nb(ucp_ep_h ep, const ucp_ep_params_t *params)
{
    if (params->field_mask & (UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_SOCK_ADDR |
                              UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR | UCP_EP_PARAM_FIELD_CONN_REQUEST |
                              UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE)) {
        ucs_error("an endpoint's addresses and error handling mode cannot be modified");
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);
    }

    ucp_worker_lock(ep->worker);
    if (ep->holder >= UCP_EP_CLOSED) {
        return ucp_worker_leave(ep->worker, UCS_STATUS_PTR(UCS_ERR_NOT_CONNECTED));
    }
    ucp_ep_set_user_fields(ep, params);
    return ucp_worker_leave(ep->worker, NULL);
}

ucs_status_ptr_t ucp_ep_close_nb(ucp_ep_h ep, unsigned mode)
{
    uint32_t flags = mode == UCP_EP_CLOSE_MODE_FORCE ? UCP_EP_CLOSE_FLAG_FORCE : 0;
    return ucp_ep_close_nbx(ep, UCP_NB(NULL, 0, flags));
}

ucs_status_ptr_t ucp_disconnect_nb(ucp_ep_h ep)
{
    return ucp_ep_close_nbx(ep, &ucp_compat_none);
}

void ucp_ep_destroy(ucp_ep_h ep)
{
    ucp_worker_h worker = ep->worker;
    ucp_compat_wait(worker, ucp_disconnect_nb(ep));
}

ucs_status_ptr_t ucp_ep_flush_nb(ucp_ep_h ep, unsigned flags, ucp_send_callback_t callback)
{
    return ucp_ep_flush_nbx(ep, UCP_NB_BYTES(callback));
}

ucs_status_ptr_t ucp_worker_flush_nb(ucp_worker_h worker, unsigned flags,
                                     ucp_send_callback_t callback)
{
    return ucp_worker_flush_nbx(worker, UCP_NB_BYTES(callback));
}

ucs_status_t ucp_ep_flush(ucp_ep_h ep)
{
    return ucp_compat_block(ep->worker, ucp_ep_flush_nbx(ep, &ucp_compat_none));
}

ucs_status_t ucp_worker_flush(ucp_worker_h worker)
{
    return ucp_compat_block(worker, ucp_worker_flush_nbx(worker, &ucp_compat_none));
}

ucs_status_ptr_t ucp_tag_send_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                 ucp_datatype_t datatype, ucp_tag_t tag,
                                 ucp_send_callback_t callback)
{
    return ucp_tag_send_nbx(ep, buffer, count, tag, UCP_NB(callback, datatype, 0));
}

ucs_status_ptr_t ucp_tag_send_sync_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                      ucp_datatype_t datatype, ucp_tag_t tag,
                                      ucp_send_callback_t callback)
{
    return ucp_tag_send_sync_nbx(ep, buffer, count, tag, UCP_NB(callback, datatype, 0));
}

ucs_status_t ucp_tag_send_nbr(ucp_ep_h ep, const void *buffer, size_t count,
                              ucp_datatype_t datatype, ucp_tag_t tag, void *request)
{
    ucs_status_ptr_t result = ucp_tag_send_nbx(ep, buffer, count, tag, UCP_NBR(request, datatype));
    return UCS_PTR_STATUS(result);
}

ucs_status_ptr_t ucp_tag_recv_nb(ucp_worker_h worker, void *buffer, size_t count,
                                 ucp_datatype_t datatype, ucp_tag_t tag, ucp_tag_t mask,
                                 ucp_tag_recv_callback_t callback)
{
    return ucp_tag_recv_nbx(worker, buffer, count, tag, mask, UCP_NB_RECV(callback, datatype));
}

/* The program reads the outcome from the request, even after a failure. */
ucs_status_t ucp_tag_recv_nbr(ucp_worker_h worker, void *buffer, size_t count,
                              ucp_datatype_t datatype, ucp_tag_t tag, ucp_tag_t mask, void *request)
{
    ucp_tag_recv_nbx(worker, buffer, count, tag, mask, UCP_NBR(request, datatype));
    return UCS_OK;
}

ucs_status_ptr_t ucp_tag_msg_recv_nb(ucp_worker_h worker, void *buffer, size_t count,
                                     ucp_datatype_t datatype, ucp_tag_message_h message,
                                     ucp_tag_recv_callback_t callback)
{
    return ucp_tag_msg_recv_nbx(worker, buffer, count, message, UCP_NB_RECV(callback, datatype));
}

/* These messages are always eager, so that they reach their handlers in order. */
ucs_status_ptr_t ucp_am_send_nb(ucp_ep_h ep, uint16_t id, const void *buffer, size_t count,
                                ucp_datatype_t datatype, ucp_send_callback_t callback,
                                unsigned flags)
{
    return ucp_am_send_nbx(ep, id, NULL, 0, buffer, count,
                           UCP_NB(callback, datatype, flags | UCP_AM_SEND_FLAG_EAGER));
}

ucs_status_ptr_t ucp_stream_send_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                    ucp_datatype_t datatype, ucp_send_callback_t callback,
                                    unsigned flags)
{
    return ucp_stream_send_nbx(ep, buffer, count, UCP_NB(callback, datatype, flags));
}

ucs_status_ptr_t ucp_stream_recv_nb(ucp_ep_h ep, void *buffer, size_t count,
                                    ucp_datatype_t datatype, ucp_stream_recv_callback_t callback,
                                    size_t *length, unsigned flags)
{
    return ucp_stream_recv_nbx(ep, buffer, count, length, UCP_NB(callback, datatype, flags));
}

ucs_status_t ucp_rkey_pack(ucp_context_h context, ucp_mem_h memh, void **buffer_p, size_t *size_p)
{
    return ucp_memh_pack(memh, &(ucp_memh_pack_params_t){0}, buffer_p, size_p);
}

void ucp_rkey_buffer_release(void *buffer)
{
    ucp_memh_buffer_release(buffer, NULL);
}

ucs_status_ptr_t ucp_put_nb(ucp_ep_h ep, const void *buffer, size_t length, uint64_t address,
                            ucp_rkey_h rkey, ucp_send_callback_t callback)
{
    return ucp_put_nbx(ep, buffer, length, address, rkey, UCP_NB_BYTES(callback));
}

ucs_status_ptr_t ucp_get_nb(ucp_ep_h ep, void *buffer, size_t length, uint64_t address,
                            ucp_rkey_h rkey, ucp_send_callback_t callback)
{
    return ucp_get_nbx(ep, buffer, length, address, rkey, UCP_NB_BYTES(callback));
}

ucs_status_t ucp_put_nbi(ucp_ep_h ep, const void *buffer, size_t length, uint64_t address,
                         ucp_rkey_h rkey)
{
    return ucp_compat_detach(ucp_put_nbx(ep, buffer, length, address, rkey, &ucp_compat_none));
}

ucs_status_t ucp_get_nbi(ucp_ep_h ep, void *buffer, size_t length, uint64_t address,
                         ucp_rkey_h rkey)
{
    return ucp_compat_detach(ucp_get_nbx(ep, buffer, length, address, rkey, &ucp_compat_none));
}

ucs_status_t ucp_put(ucp_ep_h ep, const void *buffer, size_t length, uint64_t address,
                     ucp_rkey_h rkey)
{
    return ucp_compat_block(ep->worker,
                            ucp_put_nbx(ep, buffer, length, address, rkey, UCP_BLOCKING(ep)));
}

ucs_status_t ucp_get(ucp_ep_h ep, void *buffer, size_t length, uint64_t address, ucp_rkey_h rkey)
{
    return ucp_compat_block(ep->worker,
                            ucp_get_nbx(ep, buffer, length, address, rkey, UCP_BLOCKING(ep)));
}

/* On a little-endian machine a 4-byte operand is the first half of an 8-byte one. */
static ucs_status_ptr_t ucp_compat_atomic(ucp_ep_h ep, ucp_atomic_op_t op, uint64_t value,
                                          void *result, size_t size, uint64_t address,
                                          ucp_rkey_h rkey, ucp_request_param_t param)
{
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    param.op_attr_mask |= result != NULL ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0;
    param.datatype = ucp_dt_make_contig(size);
    param.reply_buffer = result;
    return ucp_atomic_op_nbx(ep, op, &value, 1, address, rkey, &param);
}

ucs_status_t ucp_atomic_post(ucp_ep_h ep, ucp_atomic_post_op_t opcode, uint64_t value, size_t size,
                             uint64_t address, ucp_rkey_h rkey)
{
    static const ucp_atomic_op_t ops[] = {UCP_ATOMIC_OP_ADD, UCP_ATOMIC_OP_AND, UCP_ATOMIC_OP_OR,
                                          UCP_ATOMIC_OP_XOR};
    ucp_atomic_op_t op = opcode < UCP_ATOMIC_POST_OP_LAST ? ops[opcode] : UCP_ATOMIC_OP_LAST;
    return ucp_compat_detach(
        ucp_compat_atomic(ep, op, value, NULL, size, address, rkey, ucp_compat_none));
}

/* These opcodes have the numbers of the newer ones. */
ucs_status_ptr_t ucp_atomic_fetch_nb(ucp_ep_h ep, ucp_atomic_fetch_op_t opcode, uint64_t value,
                                     void *result, size_t size, uint64_t address, ucp_rkey_h rkey,
                                     ucp_send_callback_t callback)
{
    return ucp_compat_atomic(ep, (ucp_atomic_op_t)opcode, value, result, size, address, rkey,
                             *UCP_NB_BYTES(callback));
}

static ucs_status_t ucp_compat_fetch(ucp_ep_h ep, ucp_atomic_op_t op, uint64_t value, void *result,
                                     size_t size, uint64_t address, ucp_rkey_h rkey)
{
    return ucp_compat_block(ep->worker, ucp_compat_atomic(ep, op, value, result, size, address,
                                                          rkey, *UCP_BLOCKING(ep)));
}

#define UCP_COMPAT_ATOMICS(bits)                                                                   \
    ucs_status_t ucp_atomic_add##bits(ucp_ep_h ep, uint##bits##_t add, uint64_t address,           \
                                      ucp_rkey_h rkey)                                             \
    {                                                                                              \
        return ucp_compat_fetch(ep, UCP_ATOMIC_OP_ADD, add, NULL, sizeof(add), address, rkey);     \
    }                                                                                              \
    ucs_status_t ucp_atomic_fadd##bits(ucp_ep_h ep, uint##bits##_t add, uint64_t address,          \
                                       ucp_rkey_h rkey, uint##bits##_t *result)                    \
    {                                                                                              \
        return ucp_compat_fetch(ep, UCP_ATOMIC_OP_ADD, add, result, sizeof(add), address, rkey);   \
    }                                                                                              \
    ucs_status_t ucp_atomic_swap##bits(ucp_ep_h ep, uint##bits##_t swap, uint64_t address,         \
                                       ucp_rkey_h rkey, uint##bits##_t *result)                    \
    {                                                                                              \
        return ucp_compat_fetch(ep, UCP_ATOMIC_OP_SWAP, swap, result, sizeof(swap), address,       \
                                rkey);                                                             \
    }                                                                                              \
    ucs_status_t ucp_atomic_cswap##bits(ucp_ep_h ep, uint##bits##_t compare, uint##bits##_t swap,  \
                                        uint64_t address, ucp_rkey_h rkey, uint##bits##_t *result) \
    {                                                                                              \
        *result = swap;                                                                            \
        return ucp_compat_fetch(ep, UCP_ATOMIC_OP_CSWAP, compare, result, sizeof(swap), address,   \
                                rkey);                                                             \
    }

UCP_COMPAT_ATOMICS(32)
UCP_COMPAT_ATOMICS(64)
