/* Atomics. A request's data is where its result goes, and is empty if it fetches nothing. */
#include <ucp/rma/mapped.h>

#include <ucs/debug/log.h>

UCS_INLINE uint64_t ucp_atomic_load(const void *operand, size_t size)
{
    uint32_t narrow;
    uint64_t wide;

    ucs_assert(operand != NULL);
    if (size == sizeof(narrow)) {
        memcpy(&narrow, operand, sizeof(narrow));
        return narrow;
    }
    memcpy(&wide, operand, sizeof(wide));
    return wide;
}

/* Any atomic that ucp_atomic() does not do itself. */
static UCS_F_NOINLINE ucs_status_ptr_t ucp_atomic_slow(ucp_ep_h ep, const ucp_wire_atomic_t *atomic,
                                                       void *result, ucp_rkey_h rkey,
                                                       const ucp_request_param_t *param,
                                                       bool needs_request)
{
    const ucp_request_param_t bytes = {
        .op_attr_mask =
            (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        .memory_type = needs_request ? UCS_MEMORY_TYPE_UNKNOWN : UCS_MEMORY_TYPE_HOST};
    const uint32_t insisting = UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    const uint64_t address = atomic->access.address, size = atomic->access.length;

    ucp_mem_h own =
        needs_request ? NULL : ucp_rma_direct_own(ep, rkey, address, size, UCP_RMA_ATOMIC);
    if (own != NULL) {
        ucp_atomic_apply(atomic, (void *)address, result);
        ucp_mem_unref(own);
        return ucp_request_none(param);
    }

    /* Open MPI's OpenSHMEM neither waits for nor frees an atomic that fetches nothing. Its operand
     * has been copied, so it is complete as far as the caller can tell. */
    bool is_detached = result == NULL && !(param->op_attr_mask & insisting) &&
                       !ucp_ep_has_failed(ep) && rkey != NULL &&
                       ucp_rkey_check(rkey, address, size, UCP_RMA_ATOMIC) == UCS_OK;
    ucp_request_t *request = is_detached ? ucp_request_get_internal(ep, NULL, NULL)
                                         : ucp_request_get(ep->worker, UCP_REQUEST_SEND, param);
    if (request == NULL) {
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    }

    request->out.head.atomic = *atomic;
    ucp_request_set_data(request, result, result != NULL ? size : 0, &bytes, false);
    ucp_rma_set_target(request, ep, rkey, address, size, UCP_RMA_ATOMIC);
    if (!is_detached) {
        return ucp_rma_submit(request, param);
    }

    ucs_status_t status = request->refs.status;
    ucp_rma_post(request);
    return status == UCS_OK ? ucp_request_none(param) : UCS_STATUS_PTR(status);
}

/*
 * Compare-and-swap compares with the operand, and the reply buffer brings the new value. On a
 * peer's memory that is mapped here, this is all of the atomic. The struct then stays in registers:
 * a copy of it in memory made that path half as slow again.
 */
UCS_INLINE ucs_status_ptr_t ucp_atomic(ucp_ep_h ep, uct_atomic_op_t op, uint64_t address,
                                       size_t size, const void *operand, const void *swap,
                                       void *result, ucp_rkey_h rkey,
                                       const ucp_request_param_t *param, bool needs_request)
{
    const uint64_t compare = ucp_atomic_load(operand, size);
    const uint64_t value = op == UCT_ATOMIC_OP_CSWAP ? ucp_atomic_load(swap, size) : compare;

    void *word = needs_request ? NULL : ucp_rma_direct(ep, rkey, address, size, UCP_RMA_ATOMIC);
    if (word != NULL) {
        ucp_atomic_apply(&(ucp_wire_atomic_t){{.length = size}, op, value, compare}, word, result);
        if (result == NULL || ucp_rkey_is_still_live(rkey)) {
            return ucp_request_none(param);
        }
    }
    return ucp_atomic_slow(ep, &(ucp_wire_atomic_t){{0, address, size, 0}, op, value, compare},
                           result, rkey, param, needs_request);
}

static UCS_F_NOINLINE ucs_status_ptr_t ucp_atomic_checked(ucp_ep_h ep, uct_atomic_op_t op,
                                                          uint64_t address, size_t size,
                                                          const void *buffer, void *result,
                                                          ucp_rkey_h rkey,
                                                          const ucp_request_param_t *param)
{
    ucp_worker_h worker = ep->worker;
    uint64_t operand, swap = 0;

    /* The hint and the handle are the operand's. The result may be in other memory. */
    static const ucp_request_param_t no_hint;
    ucp_context_h context = worker->context;
    ucs_memory_type_t result_type =
        ucp_memory_type_of(context, result, result != NULL ? size : 0, &no_hint);
    ucs_status_t status =
        ucp_memory_copy_now(context, ucp_memory_type_of(context, buffer, size, param),
                            (void *)buffer, &operand, size, true);
    if (status == UCS_OK && op == UCT_ATOMIC_OP_CSWAP) {
        status = ucp_memory_copy_now(context, result_type, result, &swap, size, true);
    }
    if (status != UCS_OK) {
        return UCS_STATUS_PTR(status);
    }
    bool needs_request = !ucp_request_is_optional(param) || result_type != UCS_MEMORY_TYPE_HOST;
    ucp_worker_lock(worker);
    return ucp_worker_leave(worker, ucp_atomic(ep, op, address, size, &operand, &swap, result, rkey,
                                               param, needs_request));
}

ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *buffer,
                                   size_t count, uint64_t address, ucp_rkey_h rkey,
                                   const ucp_request_param_t *param)
{
    static const uint8_t ops[] = {
        [UCP_ATOMIC_OP_ADD] = UCT_ATOMIC_OP_ADD,     [UCP_ATOMIC_OP_SWAP] = UCT_ATOMIC_OP_SWAP,
        [UCP_ATOMIC_OP_CSWAP] = UCT_ATOMIC_OP_CSWAP, [UCP_ATOMIC_OP_AND] = UCT_ATOMIC_OP_AND,
        [UCP_ATOMIC_OP_OR] = UCT_ATOMIC_OP_OR,       [UCP_ATOMIC_OP_XOR] = UCT_ATOMIC_OP_XOR};
    ucp_datatype_t datatype = ucp_param_datatype(param);
    size_t size = ucp_dt_contiguous_length(datatype, 1);
    void *result =
        param->op_attr_mask & UCP_OP_ATTR_FIELD_REPLY_BUFFER ? param->reply_buffer : NULL;

    if (ucs_unlikely((datatype != ucp_dt_make_contig(4) && datatype != ucp_dt_make_contig(8)) ||
                     count != 1 || (unsigned)opcode >= UCP_ATOMIC_OP_LAST ||
                     (opcode == UCP_ATOMIC_OP_CSWAP && result == NULL))) {
        ucs_error("an atomic takes a known operation on one element of 4 or 8 bytes, and "
                  "compare-and-swap a reply buffer");
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);
    }

    return ucs_unlikely(ep->worker->checks_calls)
               ? ucp_atomic_checked(ep, ops[opcode], address, size, buffer, result, rkey, param)
               : ucp_atomic(ep, ops[opcode], address, size, buffer, result, result, rkey, param,
                            !ucp_request_is_optional(param));
}
