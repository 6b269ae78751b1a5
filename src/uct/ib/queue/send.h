/*
 * The send operations of a send queue, on the worker's thread. Each builds work requests and posts
 * them. The caller has checked the arguments, and that the queue has room for the stated needs.
 *
 * A data path's send.c compiles its own copy of this file, so that building a request is inline.
 * Before including it, send.c defines:
 *
 *     uct_ib_request_t        a work request that is being built
 *     uct_ib_batch_t          puts that are posted together with a last request
 *     UCT_IB_REQUEST_CAN_MIX  whether one request can have both inline bytes and pointers
 *     UCT_IB_REQUEST_SLOTS    the most slots that one request takes
 *
 * Afterwards it defines the uct_ib_request_* and uct_ib_batch_* functions that are declared here.
 */
#pragma once

#include <uct/ib/queue/tx.h>

/* A request's opcode and destination. Most fields are constants that the compiler folds away. */
typedef struct {
    uint8_t opcode; /* enum ibv_wr_opcode */
    uint8_t id;     /* of an active message */
    uint64_t address;
    uint32_t rkey;
} uct_ib_target_t;

/*
 * These are called in the order of their declarations. begin_inline takes the total of the inline
 * bytes, and add_bytes copies them. Empty data of either kind is skipped. Posting charges the queue
 * and cannot fail.
 */
UCS_INLINE void uct_ib_request_begin(uct_ib_request_t *request, uct_ib_sq_t *sq,
                                     uct_ib_target_t target);
UCS_INLINE void uct_ib_request_add_operands(uct_ib_request_t *request, uint64_t swap_or_add,
                                            uint64_t compare);
UCS_INLINE void uct_ib_request_begin_inline(uct_ib_request_t *request, uint32_t length);
UCS_INLINE void uct_ib_request_add_bytes(uct_ib_request_t *request, const void *data,
                                         size_t length);
UCS_INLINE void uct_ib_request_add_pointer(uct_ib_request_t *request, const void *address,
                                           uint32_t length, uint32_t lkey);
UCS_INLINE void uct_ib_request_post(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uct_ib_request_t *request,
                                    uct_ib_target_t target, bool signal);

/*
 * A batch is puts of one buffer each, inline if lkey is NULL, and a last request that is begun
 * after them. All share one doorbell, and only the last request can be signalled.
 */
UCS_INLINE void uct_ib_batch_add(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uct_ib_batch_t *batch,
                                 uct_ib_target_t target, const void *data, uint32_t length,
                                 const uint32_t *lkey);
UCS_INLINE void uct_ib_batch_post(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uct_ib_batch_t *batch,
                                  uct_ib_request_t *request, uct_ib_target_t target, bool signal);

UCS_INLINE uct_ib_target_t uct_ib_message(uint8_t id)
{
    return (uct_ib_target_t){.opcode = IBV_WR_SEND_WITH_IMM, .id = id};
}

UCS_INLINE uct_ib_target_t uct_ib_memory(uint8_t opcode, uint64_t address, uct_rkey_t rkey)
{
    return (uct_ib_target_t){.opcode = opcode, .address = address, .rkey = rkey};
}

UCS_INLINE void uct_ib_sq_post_op(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uct_ib_request_t *request,
                                  uct_ib_target_t target, uct_ib_op_t *op)
{
    uct_ib_request_post(tx, sq, request, target, true);
    uct_ib_sq_add_op(sq, op);
}

/* Sends data inside the request itself. `length` is the total of the iov. It has no needs. */
UCS_INLINE void uct_ib_sq_send_inline(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uct_ib_target_t target,
                                      const uct_iov_t *iov, size_t count, size_t length)
{
    uct_ib_request_t request;

    uct_ib_request_begin(&request, sq, target);
    uct_ib_request_begin_inline(&request, length);
    for (size_t i = 0; i < count; i++) {
        uct_ib_request_add_bytes(&request, iov[i].buffer, uct_iov_length(&iov[i]));
    }
    uct_ib_request_post(tx, sq, &request, target, false);
}

/* Packs data into a send buffer and sends it. It needs UCT_IB_NEED_BUFFER. Returns the length. */
UCS_INLINE ssize_t uct_ib_sq_send_packed(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uct_ib_target_t target,
                                         uct_pack_callback_t pack, void *arg)
{
    void *buffer = uct_ib_tx_next_buffer(tx)->buffer;
    const size_t length = pack(buffer, arg);
    if (ucs_unlikely(length > tx->config.buffer_size)) {
        return uct_base_ep_refuse("packed length", length, tx->config.buffer_size);
    }

    /* Short data goes inline, which saves the device a DMA read and the sender a completion. */
    uct_ib_request_t request;
    uct_ib_request_begin(&request, sq, target);
    if (length <= tx->max_inline) {
        uct_ib_request_begin_inline(&request, length);
        uct_ib_request_add_bytes(&request, buffer, length);
        uct_ib_request_post(tx, sq, &request, target, false);
    } else {
        uct_ib_op_t *op = uct_ib_tx_take_op(tx, UCT_IB_NEED_BUFFER, NULL);
        uct_ib_request_add_pointer(&request, buffer, length, op->lkey);
        uct_ib_sq_post_op(tx, sq, &request, target, op);
    }
    return length;
}

#define UCT_IB_FETCH_NEEDS (UCT_IB_NEED_BUFFER | UCT_IB_NEED_READ)

/*
 * Posts a get, or an atomic if there are two operands. The result arrives in a send buffer, and is
 * passed to `unpack` unless that is NULL. It needs UCT_IB_FETCH_NEEDS.
 */
UCS_INLINE void uct_ib_sq_fetch(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uct_ib_target_t target,
                                const uint64_t *operands, size_t length,
                                uct_unpack_callback_t unpack, void *arg, uct_completion_t *comp)
{
    uct_ib_op_t *op = uct_ib_tx_take_op(tx, UCT_IB_FETCH_NEEDS, comp);
    op->unpack = unpack;
    op->unpack_arg = arg;
    op->length = length;

    uct_ib_request_t request;
    uct_ib_request_begin(&request, sq, target);
    if (operands != NULL) {
        uct_ib_request_add_operands(&request, operands[0], operands[1]);
    }
    uct_ib_request_add_pointer(&request, op->buffer, length, op->lkey);
    uct_ib_sq_post_op(tx, sq, &request, target, op);
}

/* A header that cannot go inline beside the pointers is copied to a send buffer. */
UCS_INLINE unsigned uct_ib_zcopy_needs(uct_ib_target_t target, size_t header_length)
{
    return UCT_IB_NEED_CALLERS_MEMORY |
           (!UCT_IB_REQUEST_CAN_MIX && header_length > 0 ? UCT_IB_NEED_BUFFER : 0) |
           (target.opcode == IBV_WR_RDMA_READ ? UCT_IB_NEED_READ : 0);
}

/* A message, put or get on the caller's registered memory. It needs uct_ib_zcopy_needs(). */
UCS_INLINE ucs_status_t uct_ib_sq_send_zcopy(uct_ib_tx_t *tx, uct_ib_sq_t *sq,
                                             uct_ib_target_t target, const void *header,
                                             size_t header_length, const uct_iov_t *iov,
                                             size_t count, uct_completion_t *comp)
{
    const unsigned needs = uct_ib_zcopy_needs(target, header_length);
    uct_ib_op_t *op = uct_ib_tx_take_op(tx, needs, comp);
    if (ucs_unlikely(op == NULL)) {
        return UCS_ERR_NO_MEMORY;
    }

    uct_ib_request_t request;
    uct_ib_request_begin(&request, sq, target);
    if (UCT_IB_REQUEST_CAN_MIX) {
        uct_ib_request_begin_inline(&request, header_length);
        uct_ib_request_add_bytes(&request, header, header_length);
    } else if (needs & UCT_IB_NEED_BUFFER) {
        memcpy(op->buffer, header, header_length);
        uct_ib_request_add_pointer(&request, op->buffer, header_length, op->lkey);
    }
    for (size_t i = 0; i < count; i++) {
        if (uct_iov_length(&iov[i]) > 0) {
            uct_ib_request_add_pointer(&request, iov[i].buffer, uct_iov_length(&iov[i]),
                                       uct_ib_memh_lkey(iov[i].memh));
        }
    }
    uct_ib_sq_post_op(tx, sq, &request, target, op);
    return UCS_INPROGRESS;
}

/* The length of a trailer's message, or of its atomic's result. */
UCS_INLINE size_t uct_ib_trailer_length(const uct_trailer_t *trailer)
{
    return trailer->kind == UCT_TRAILER_MESSAGE ? trailer->length : sizeof(trailer->value);
}

UCS_INLINE uct_ib_target_t uct_ib_build_trailer(const uct_ib_tx_t *tx, uct_ib_sq_t *sq,
                                                uct_ib_request_t *request,
                                                const uct_trailer_t *trailer, const uct_ib_op_t *op)
{
    const bool is_add = trailer->kind == UCT_TRAILER_ADD;
    const void *data = trailer->message;
    const size_t length = uct_ib_trailer_length(trailer);
    const uct_ib_target_t target =
        is_add ? uct_ib_memory(IBV_WR_ATOMIC_FETCH_AND_ADD, trailer->address, trailer->rkey)
               : uct_ib_message(trailer->id);

    uct_ib_request_begin(request, sq, target);
    if (is_add) {
        uct_ib_request_add_operands(request, trailer->value, 0);
        uct_ib_request_add_pointer(request, uct_ib_op_tail(tx, op), length, op->lkey);
    } else if (length <= tx->max_inline) {
        uct_ib_request_begin_inline(request, length);
        uct_ib_request_add_bytes(request, data, length);
    } else {
        memcpy(uct_ib_op_tail(tx, op), data, length);
        uct_ib_request_add_pointer(request, uct_ib_op_tail(tx, op), length, op->lkey);
    }
    return target;
}

/*
 * Posts a list of puts and its trailer, as `slots` requests. `op` is NULL if all of them go inline.
 * With buffers_element, the one unregistered element is copied to the op's buffer, not sent inline.
 */
static inline void uct_ib_sq_post_sgl(uct_ib_tx_t *tx, uct_ib_sq_t *sq, const uct_sgl_t *sgl,
                                      int slots, uct_ib_op_t *op, bool buffers_element)
{
    uct_ib_target_t target;
    uct_ib_batch_t batch;
    uct_ib_request_t request;
    size_t i = 0;

    for (batch.count = 0; i < sgl->count; i++) {
        const size_t length = sgl->lengths[i];
        if (length == 0) {
            continue;
        }
        if (batch.count == slots - 1) {
            break;
        }

        const void *data = sgl->buffers[i];
        target = uct_ib_memory(IBV_WR_RDMA_WRITE, sgl->addresses[i], sgl->rkeys[i]);
        if (sgl->memhs != NULL) {
            const uint32_t lkey = uct_ib_memh_lkey(sgl->memhs[i]);
            uct_ib_batch_add(tx, sq, &batch, target, data, length, &lkey);
        } else if (buffers_element) {
            memcpy(op->buffer, data, length);
            uct_ib_batch_add(tx, sq, &batch, target, op->buffer, length, &op->lkey);
        } else {
            uct_ib_batch_add(tx, sq, &batch, target, data, length, NULL);
        }
    }

    if (sgl->trailer != NULL) {
        target = uct_ib_build_trailer(tx, sq, &request, sgl->trailer, op);
    } else {
        target = uct_ib_memory(IBV_WR_RDMA_WRITE, sgl->addresses[i], sgl->rkeys[i]);
        uct_ib_request_begin(&request, sq, target);
        uct_ib_request_add_pointer(&request, sgl->buffers[i], sgl->lengths[i],
                                   uct_ib_memh_lkey(sgl->memhs[i]));
    }
    uct_ib_batch_post(tx, sq, &batch, &request, target, op != NULL);
    if (op != NULL) {
        uct_ib_sq_add_op(sq, op);
    }
}
