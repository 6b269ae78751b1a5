/*
 * The operations of an RC endpoint, on the worker's thread. Each checks, reserves, drafts one
 * request, and posts it.
 *
 * A transport's send.c compiles its own copy, so that drafting is inline. Before it includes this,
 * it defines uct_ib_draft_t, a request in the making; uct_ib_batch_t, the puts that go ahead of
 * one; UCT_IB_DRAFT_MIXES, which says whether one can have both inline bytes and pointers; and
 * UCT_IB_DRAFT_SLOTS, the most that one takes. It then defines what is only declared here.
 */
#ifndef UCT_IB_SEND_H
#define UCT_IB_SEND_H

#include <uct/ib/base/tx.h>

#include <ucs/debug/log.h>

/* What a request does, but for its data. It is constant enough for the compiler to fold away. */
typedef struct {
    uint8_t opcode; /* enum ibv_wr_opcode */
    uint8_t id;     /* of a message */
    uint64_t address;
    uint32_t rkey;
} uct_ib_target_t;

/* In the order of their use. Inline bytes are announced in all, and may be reused once added. An
 * empty piece of either kind is left out. Posting charges the queue, and cannot fail. */
UCS_INLINE void uct_ib_draft_begin(uct_ib_draft_t *draft, uct_ib_conn_t *conn,
                                   uct_ib_target_t target);
UCS_INLINE void uct_ib_draft_add_operands(uct_ib_draft_t *draft, uint64_t swap_or_add,
                                          uint64_t compare);
UCS_INLINE void uct_ib_draft_begin_inline(uct_ib_draft_t *draft, uint32_t length);
UCS_INLINE void uct_ib_draft_add_bytes(uct_ib_draft_t *draft, const void *data, size_t length);
UCS_INLINE void uct_ib_draft_add_pointer(uct_ib_draft_t *draft, const void *address,
                                         uint32_t length, uint32_t lkey);
UCS_INLINE void uct_ib_draft_post(uct_ib_iface_t *iface, uct_ib_conn_t *conn, uct_ib_draft_t *draft,
                                  uct_ib_target_t target, bool signal);

/* A batch is puts of one piece each, inline if there is no key, and then a draft that is begun
 * after them. They share one doorbell, and only the draft can be signalled. */
UCS_INLINE void uct_ib_batch_add(uct_ib_iface_t *iface, uct_ib_conn_t *conn, uct_ib_batch_t *batch,
                                 uct_ib_target_t target, const void *data, uint32_t length,
                                 const uint32_t *lkey);
UCS_INLINE void uct_ib_batch_post(uct_ib_iface_t *iface, uct_ib_conn_t *conn, uct_ib_batch_t *batch,
                                  uct_ib_draft_t *draft, uct_ib_target_t target, bool signal);

UCS_INLINE uct_ib_target_t uct_ib_message(uint8_t id)
{
    return (uct_ib_target_t){.opcode = IBV_WR_SEND_WITH_IMM, .id = id};
}

UCS_INLINE uct_ib_target_t uct_ib_memory(uint8_t opcode, uint64_t address, uct_rkey_t rkey)
{
    return (uct_ib_target_t){.opcode = opcode, .address = address, .rkey = rkey};
}

UCS_INLINE const uct_iface_attr_t *uct_ib_ep_attr(uct_ep_h ep)
{
    return &uct_base_iface(ep->iface)->attr;
}

UCS_INLINE void uct_ib_post_op(uct_ib_ep_t *ep, uct_ib_draft_t *draft, uct_ib_target_t target,
                               uct_ib_op_t *op)
{
    uct_ib_draft_post(uct_ib_ep_iface(ep), ep->ready, draft, target, true);
    uct_ib_sq_add_op(&ep->ready->sq, op);
}

static ucs_status_t uct_ib_refuse_id(uint8_t id)
{
    return uct_base_ep_refuse("active message id", id, UCT_AM_ID_MAX - 1);
}

/* ---- Inline data ---- */

/* Sends pieces that the request itself carries. */
UCS_INLINE ucs_status_t uct_ib_send_inline(uct_ib_ep_t *ep, uct_ib_target_t target,
                                           const uct_iov_t *iov, size_t count, size_t max)
{
    const size_t length = uct_iov_total_length(iov, count);
    if (ucs_unlikely(length > max)) {
        return uct_base_ep_refuse("length of a short operation", length, max);
    }

    ucs_status_t status = uct_ib_ep_reserve(ep, 0);
    if (ucs_unlikely(status != UCS_OK)) {
        return status;
    }

    uct_ib_draft_t draft;
    uct_ib_draft_begin(&draft, ep->ready, target);
    uct_ib_draft_begin_inline(&draft, length);
    for (size_t i = 0; i < count; i++) {
        uct_ib_draft_add_bytes(&draft, iov[i].buffer, uct_iov_length(&iov[i]));
    }
    uct_ib_draft_post(uct_ib_ep_iface(ep), ep->ready, &draft, target, false);
    return UCS_OK;
}

UCS_INLINE uct_iov_t uct_ib_piece(const void *data, size_t length)
{
    return (uct_iov_t){.buffer = (void *)data, .length = length, .count = 1};
}

static ucs_status_t uct_ib_am_short_iov(uct_ep_h ep, uint8_t id, const uct_iov_t *iov, size_t count)
{
    if (ucs_unlikely(id >= UCT_AM_ID_MAX)) {
        return uct_ib_refuse_id(id);
    }
    return uct_ib_send_inline((uct_ib_ep_t *)ep, uct_ib_message(id), iov, count,
                              uct_ib_ep_attr(ep)->cap.am.max_short);
}

/* These two stay out of line, so that a transport's shortcut can end in a jump to them. */
static UCS_F_NOINLINE ucs_status_t uct_ib_am_short(uct_ep_h ep, uint8_t id, uint64_t header,
                                                   const void *payload, unsigned length)
{
    const uct_iov_t iov[] = {uct_ib_piece(&header, sizeof(header)), uct_ib_piece(payload, length)};

    return uct_ib_am_short_iov(ep, id, iov, ucs_array_size(iov));
}

static UCS_F_NOINLINE ucs_status_t uct_ib_put_short(uct_ep_h ep, const void *buffer,
                                                    unsigned length, uint64_t address,
                                                    uct_rkey_t rkey)
{
    const uct_iov_t iov = uct_ib_piece(buffer, length);

    return uct_ib_send_inline((uct_ib_ep_t *)ep, uct_ib_memory(IBV_WR_RDMA_WRITE, address, rkey),
                              &iov, 1, uct_ib_ep_attr(ep)->cap.put.max_short);
}

/* ---- Through a buffer of ours ---- */

UCS_INLINE ssize_t uct_ib_send_packed(uct_ib_ep_t *ep, uct_ib_target_t target,
                                      uct_pack_callback_t pack, void *arg)
{
    uct_ib_iface_t *iface = uct_ib_ep_iface(ep);
    ucs_status_t status = uct_ib_ep_reserve(ep, UCT_IB_NEED_BUFFER);
    if (ucs_unlikely(status != UCS_OK)) {
        return status;
    }

    void *buffer = uct_ib_tx_next_buffer(iface)->buffer;
    const size_t length = pack(buffer, arg);
    if (ucs_unlikely(length > iface->settings.seg_size)) {
        return uct_base_ep_refuse("packed length", length, iface->settings.seg_size);
    }

    /* What turns out short goes inline, which saves the device a fetch and us a completion. */
    uct_ib_draft_t draft;
    uct_ib_draft_begin(&draft, ep->ready, target);
    if (length <= iface->super.attr.cap.put.max_short) {
        uct_ib_draft_begin_inline(&draft, length);
        uct_ib_draft_add_bytes(&draft, buffer, length);
        uct_ib_draft_post(iface, ep->ready, &draft, target, false);
    } else {
        uct_ib_op_t *op = uct_ib_tx_take_op(iface, UCT_IB_NEED_BUFFER, NULL);
        uct_ib_draft_add_pointer(&draft, buffer, length, op->lkey);
        uct_ib_post_op(ep, &draft, target, op);
    }
    return length;
}

static ssize_t uct_ib_am_bcopy(uct_ep_h ep, uint8_t id, uct_pack_callback_t pack, void *arg,
                               unsigned flags)
{
    if (ucs_unlikely(id >= UCT_AM_ID_MAX)) {
        return uct_ib_refuse_id(id);
    }
    return uct_ib_send_packed((uct_ib_ep_t *)ep, uct_ib_message(id), pack, arg);
}

static ssize_t uct_ib_put_bcopy(uct_ep_h ep, uct_pack_callback_t pack, void *arg, uint64_t address,
                                uct_rkey_t rkey)
{
    return uct_ib_send_packed((uct_ib_ep_t *)ep, uct_ib_memory(IBV_WR_RDMA_WRITE, address, rkey),
                              pack, arg);
}

/* A get, or with its two operands an atomic. The answer goes to `unpack`, if there is one. */
static ucs_status_t uct_ib_fetch(uct_ep_h tl_ep, uct_ib_target_t target, const uint64_t *operands,
                                 size_t length, uct_unpack_callback_t unpack, void *arg,
                                 uct_completion_t *comp)
{
    const unsigned needs = UCT_IB_NEED_BUFFER | UCT_IB_NEED_READ;
    uct_ib_ep_t *ep = (uct_ib_ep_t *)tl_ep;
    ucs_status_t status = uct_ib_ep_reserve(ep, needs);
    if (ucs_unlikely(status != UCS_OK)) {
        return status;
    }

    uct_ib_op_t *op = uct_ib_tx_take_op(uct_ib_ep_iface(ep), needs, comp);
    op->unpack = unpack;
    op->unpack_arg = arg;
    op->length = length;

    uct_ib_draft_t draft;
    uct_ib_draft_begin(&draft, ep->ready, target);
    if (operands != NULL) {
        uct_ib_draft_add_operands(&draft, operands[0], operands[1]);
    }
    uct_ib_draft_add_pointer(&draft, op->buffer, length, op->lkey);
    uct_ib_post_op(ep, &draft, target, op);
    return UCS_INPROGRESS;
}

static ucs_status_t uct_ib_get_bcopy(uct_ep_h ep, uct_unpack_callback_t unpack, void *arg,
                                     size_t length, uint64_t address, uct_rkey_t rkey,
                                     uct_completion_t *comp)
{
    const size_t max = ((uct_ib_iface_t *)ep->iface)->settings.seg_size;

    if (ucs_unlikely(length > max)) {
        return uct_base_ep_refuse("length of a copied get", length, max);
    }
    return uct_ib_fetch(ep, uct_ib_memory(IBV_WR_RDMA_READ, address, rkey), NULL, length, unpack,
                        arg, comp);
}

/* A device that states atomics answers in the host's byte order. */
static void uct_ib_store_result(void *result, const void *data, size_t length)
{
    memcpy(result, data, sizeof(uint64_t));
}

static ucs_status_t uct_ib_check_atomic(uct_ep_h ep, uint64_t address)
{
    if (ucs_unlikely(!uct_ib_md_has_atomics(((uct_ib_iface_t *)ep->iface)->md))) {
        return UCS_ERR_UNSUPPORTED;
    }
    if (ucs_unlikely(address % sizeof(uint64_t) != 0)) {
        ucs_error("the target of an atomic, 0x%lx, is not aligned to 8 bytes", address);
        return UCS_ERR_INVALID_PARAM;
    }
    return UCS_OK;
}

static ucs_status_t uct_ib_atomic(uct_ep_h ep, uct_ib_target_t target, uint64_t swap_or_add,
                                  uint64_t compare, uint64_t *result, uct_completion_t *comp)
{
    return uct_ib_check_atomic(ep, target.address)
               ?: uct_ib_fetch(ep, target, (uint64_t[]){swap_or_add, compare}, sizeof(uint64_t),
                               result != NULL ? uct_ib_store_result : NULL, result, comp);
}

static ucs_status_t uct_ib_atomic64_fetch(uct_ep_h ep, unsigned opcode, uint64_t value,
                                          uint64_t *result, uint64_t address, uct_rkey_t rkey,
                                          uct_completion_t *comp)
{
    if (ucs_unlikely(opcode != UCT_ATOMIC_OP_ADD)) {
        return UCS_ERR_UNSUPPORTED;
    }
    return uct_ib_atomic(ep, uct_ib_memory(IBV_WR_ATOMIC_FETCH_AND_ADD, address, rkey), value, 0,
                         result, comp);
}

static ucs_status_t uct_ib_atomic64_post(uct_ep_h ep, unsigned opcode, uint64_t value,
                                         uint64_t address, uct_rkey_t rkey)
{
    ucs_status_t status = uct_ib_atomic64_fetch(ep, opcode, value, NULL, address, rkey, NULL);
    return status == UCS_INPROGRESS ? UCS_OK : status;
}

static ucs_status_t uct_ib_atomic_cswap64(uct_ep_h ep, uint64_t compare, uint64_t swap,
                                          uint64_t address, uct_rkey_t rkey, uint64_t *result,
                                          uct_completion_t *comp)
{
    return uct_ib_atomic(ep, uct_ib_memory(IBV_WR_ATOMIC_CMP_AND_SWP, address, rkey), swap, compare,
                         result, comp);
}

/* ---- From and to the caller's memory ---- */

static ucs_status_t uct_ib_check_iov(const uct_iov_t *iov, size_t count, size_t max_count,
                                     size_t max_length)
{
    if (ucs_unlikely(count > max_count)) {
        return uct_base_ep_refuse("number of buffers", count, max_count);
    }
    for (size_t i = 0; i < count; i++) {
        if (ucs_unlikely(iov[i].memh == UCT_MEM_HANDLE_NULL && uct_iov_length(&iov[i]) > 0)) {
            ucs_error("the buffer at %p has no memory handle", iov[i].buffer);
            return UCS_ERR_INVALID_PARAM;
        }
    }

    const size_t length = uct_iov_total_length(iov, count);
    return ucs_likely(length <= max_length) ? UCS_OK
                                            : uct_base_ep_refuse("length", length, max_length);
}

UCS_INLINE ucs_status_t uct_ib_send_iov(uct_ep_h tl_ep, uct_ib_target_t target, const void *header,
                                        size_t header_length, const uct_iov_t *iov, size_t count,
                                        uct_completion_t *comp)
{
    const bool buffers_header = !UCT_IB_DRAFT_MIXES && header_length > 0;
    const unsigned needs = UCT_IB_NEED_CALLERS_MEMORY | (buffers_header ? UCT_IB_NEED_BUFFER : 0) |
                           (target.opcode == IBV_WR_RDMA_READ ? UCT_IB_NEED_READ : 0);
    uct_ib_ep_t *ep = (uct_ib_ep_t *)tl_ep;
    ucs_status_t status = uct_ib_ep_reserve(ep, needs);
    if (ucs_unlikely(status != UCS_OK)) {
        return status;
    }

    uct_ib_op_t *op = uct_ib_tx_take_op(uct_ib_ep_iface(ep), needs, comp);
    if (ucs_unlikely(op == NULL)) {
        return UCS_ERR_NO_MEMORY;
    }

    uct_ib_draft_t draft;
    uct_ib_draft_begin(&draft, ep->ready, target);
    if (buffers_header) {
        memcpy(op->buffer, header, header_length);
        uct_ib_draft_add_pointer(&draft, op->buffer, header_length, op->lkey);
    } else if (UCT_IB_DRAFT_MIXES) {
        uct_ib_draft_begin_inline(&draft, header_length);
        uct_ib_draft_add_bytes(&draft, header, header_length);
    }
    for (size_t i = 0; i < count; i++) {
        if (uct_iov_length(&iov[i]) > 0) {
            uct_ib_draft_add_pointer(&draft, iov[i].buffer, uct_iov_length(&iov[i]),
                                     uct_ib_memh_lkey(iov[i].memh));
        }
    }
    uct_ib_post_op(ep, &draft, target, op);
    return UCS_INPROGRESS;
}

static ucs_status_t uct_ib_am_zcopy(uct_ep_h ep, uint8_t id, const void *header,
                                    unsigned header_length, const uct_iov_t *iov, size_t count,
                                    unsigned flags, uct_completion_t *comp)
{
    const uct_iface_attr_t *attr = uct_ib_ep_attr(ep);

    if (ucs_unlikely(id >= UCT_AM_ID_MAX)) {
        return uct_ib_refuse_id(id);
    }
    if (ucs_unlikely(header_length > attr->cap.am.max_hdr)) {
        return uct_base_ep_refuse("header length", header_length, attr->cap.am.max_hdr);
    }
    return uct_ib_check_iov(iov, count, attr->cap.am.max_iov, attr->cap.am.max_zcopy)
               ?: uct_ib_send_iov(ep, uct_ib_message(id), header, header_length, iov, count, comp);
}

static ucs_status_t uct_ib_rma_zcopy(uct_ep_h ep, uct_ib_target_t target, const uct_iov_t *iov,
                                     size_t count, uct_completion_t *comp)
{
    const size_t max_length = ((uct_ib_iface_t *)ep->iface)->port.max_message;

    return uct_ib_check_iov(iov, count, uct_ib_ep_attr(ep)->cap.put.max_iov, max_length)
               ?: uct_ib_send_iov(ep, target, NULL, 0, iov, count, comp);
}

static ucs_status_t uct_ib_put_zcopy(uct_ep_h ep, const uct_iov_t *iov, size_t count,
                                     uint64_t address, uct_rkey_t rkey, uct_completion_t *comp)
{
    return uct_ib_rma_zcopy(ep, uct_ib_memory(IBV_WR_RDMA_WRITE, address, rkey), iov, count, comp);
}

static ucs_status_t uct_ib_get_zcopy(uct_ep_h ep, const uct_iov_t *iov, size_t count,
                                     uint64_t address, uct_rkey_t rkey, uct_completion_t *comp)
{
    return uct_ib_rma_zcopy(ep, uct_ib_memory(IBV_WR_RDMA_READ, address, rkey), iov, count, comp);
}

/* An empty put needs no key, and no answer from the peer's software. */
static ucs_status_t uct_ib_ep_check(uct_ep_h ep, unsigned flags, uct_completion_t *comp)
{
    return uct_ib_put_zcopy(ep, NULL, 0, 0, 0, comp);
}

/* The device keeps this read within the read depth by itself. An empty one would push nothing. */
static void uct_ib_post_read_back(uct_ib_iface_t *iface, uct_ib_conn_t *conn)
{
    const uct_ib_target_t target =
        uct_ib_memory(IBV_WR_RDMA_READ, conn->flush_word.address, conn->flush_word.rkey);
    const struct ibv_mr *sink = iface->flush_word;
    uct_ib_draft_t draft;

    uct_ib_draft_begin(&draft, conn, target);
    uct_ib_draft_add_pointer(&draft, sink->addr, sink->length, sink->lkey);
    uct_ib_draft_post(iface, conn, &draft, target, true);
}

/* ---- Lists of puts ---- */

/* Counts the elements that are not empty into `slots`. */
static ucs_status_t uct_ib_check_elements(const uct_ib_iface_t *iface, const uct_sgl_t *sgl,
                                          int *slots)
{
    const size_t max_count = sgl->memhs != NULL ? iface->super.max_sgl_count : sgl->trailer != NULL;

    if (ucs_unlikely(sgl->count > max_count)) {
        return uct_base_ep_refuse("number of elements", sgl->count, max_count);
    }
    for (size_t i = 0; i < sgl->count; i++) {
        if (sgl->memhs != NULL) {
            const uct_iov_t iov = {sgl->buffers[i], sgl->lengths[i], sgl->memhs[i], .count = 1};
            ucs_status_t status = uct_ib_check_iov(&iov, 1, 1, iface->port.max_message);
            if (ucs_unlikely(status != UCS_OK)) {
                return status;
            }
        } else if (ucs_unlikely(sgl->lengths[i] > iface->settings.seg_size)) {
            return uct_base_ep_refuse("length of a copied put", sgl->lengths[i],
                                      iface->settings.seg_size);
        }
        *slots += sgl->lengths[i] > 0;
    }
    return UCS_OK;
}

/* The bytes of a trailer, or of its answer. */
UCS_INLINE size_t uct_ib_trailer_length(const uct_trailer_t *trailer)
{
    return trailer->kind == UCT_TRAILER_MESSAGE ? trailer->length : sizeof(trailer->value);
}

static ucs_status_t uct_ib_check_trailer(uct_ep_h ep, const uct_trailer_t *trailer, unsigned *needs)
{
    const size_t length = uct_ib_trailer_length(trailer);

    if (trailer->kind == UCT_TRAILER_ADD) {
        *needs |= UCT_IB_NEED_BUFFER | UCT_IB_NEED_READ;
        return uct_ib_check_atomic(ep, trailer->address);
    }
    if (ucs_unlikely(trailer->id >= UCT_AM_ID_MAX)) {
        return uct_ib_refuse_id(trailer->id);
    }
    if (ucs_unlikely(length > UCT_TRAILER_MAX_MESSAGE)) {
        return uct_base_ep_refuse("length of a trailer", length, UCT_TRAILER_MAX_MESSAGE);
    }
    *needs |= length > uct_ib_ep_attr(ep)->cap.put.max_short ? UCT_IB_NEED_BUFFER : 0;
    return UCS_OK;
}

UCS_INLINE uct_ib_target_t uct_ib_draft_trailer(uct_ib_draft_t *draft, const uct_ib_ep_t *ep,
                                                const uct_trailer_t *trailer, const uct_ib_op_t *op)
{
    const uct_ib_iface_t *iface = uct_ib_ep_iface(ep);
    const bool is_add = trailer->kind == UCT_TRAILER_ADD;
    const void *data = trailer->message;
    const size_t length = uct_ib_trailer_length(trailer);
    const uct_ib_target_t target =
        is_add ? uct_ib_memory(IBV_WR_ATOMIC_FETCH_AND_ADD, trailer->address, trailer->rkey)
               : uct_ib_message(trailer->id);

    uct_ib_draft_begin(draft, ep->ready, target);
    if (is_add) {
        uct_ib_draft_add_operands(draft, trailer->value, 0);
        uct_ib_draft_add_pointer(draft, uct_ib_op_tail(iface, op), length, op->lkey);
    } else if (length <= iface->super.attr.cap.put.max_short) {
        uct_ib_draft_begin_inline(draft, length);
        uct_ib_draft_add_bytes(draft, data, length);
    } else {
        memcpy(uct_ib_op_tail(iface, op), data, length);
        uct_ib_draft_add_pointer(draft, uct_ib_op_tail(iface, op), length, op->lkey);
    }
    return target;
}

/* There is room for all of it. `op` is NULL if all of it goes inline. */
static void uct_ib_post_sgl(uct_ib_ep_t *ep, const uct_sgl_t *sgl, int slots, uct_ib_op_t *op,
                            bool buffers_element)
{
    uct_ib_iface_t *iface = uct_ib_ep_iface(ep);
    uct_ib_conn_t *conn = ep->ready;
    uct_ib_target_t target;
    uct_ib_batch_t batch;
    uct_ib_draft_t draft;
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
            uct_ib_batch_add(iface, conn, &batch, target, data, length, &lkey);
        } else if (buffers_element) {
            memcpy(op->buffer, data, length);
            uct_ib_batch_add(iface, conn, &batch, target, op->buffer, length, &op->lkey);
        } else {
            uct_ib_batch_add(iface, conn, &batch, target, data, length, NULL);
        }
    }

    if (sgl->trailer != NULL) {
        target = uct_ib_draft_trailer(&draft, ep, sgl->trailer, op);
    } else {
        target = uct_ib_memory(IBV_WR_RDMA_WRITE, sgl->addresses[i], sgl->rkeys[i]);
        uct_ib_draft_begin(&draft, conn, target);
        uct_ib_draft_add_pointer(&draft, sgl->buffers[i], sgl->lengths[i],
                                 uct_ib_memh_lkey(sgl->memhs[i]));
    }
    uct_ib_batch_post(iface, conn, &batch, &draft, target, op != NULL);
    if (op != NULL) {
        uct_ib_sq_add_op(&conn->sq, op);
    }
}

/* The last request counts as one slot whatever its size, as any does that comes alone. */
static ucs_status_t uct_ib_put_sgl(uct_ep_h tl_ep, const uct_sgl_t *sgl, uct_completion_t *comp)
{
    uct_ib_ep_t *ep = (uct_ib_ep_t *)tl_ep;
    uct_ib_iface_t *iface = uct_ib_ep_iface(ep);
    const bool is_copied = sgl->memhs == NULL;
    unsigned needs = is_copied ? 0 : UCT_IB_NEED_CALLERS_MEMORY;
    int slots = sgl->trailer != NULL;

    ucs_status_t status = uct_ib_check_elements(iface, sgl, &slots);
    if (status == UCS_OK && sgl->trailer != NULL) {
        status = uct_ib_check_trailer(tl_ep, sgl->trailer, &needs);
    }
    if (ucs_unlikely(status != UCS_OK || slots == 0)) {
        return status ?: ep->super.gate;
    }

    /* Inline, an element may take more slots than a short queue is sure to have. */
    const bool buffers_element =
        is_copied && slots > 1 &&
        (sgl->lengths[0] > iface->super.attr.cap.put.max_short || ep->ready == NULL ||
         !uct_ib_sq_fits(iface, &ep->ready->sq, UCT_IB_DRAFT_SLOTS + 1));
    needs |= buffers_element ? UCT_IB_NEED_BUFFER : 0;
    status = uct_ib_ep_reserve(ep, needs);
    if (ucs_unlikely(status != UCS_OK)) {
        return status;
    }

    uct_ib_sq_t *sq = &ep->ready->sq;
    if (ucs_unlikely(!uct_ib_sq_fits(iface, sq, slots))) {
        sq->wanted = slots;
        uct_ib_stall_watch(iface, ep->ready);
        return uct_base_ep_starve(&ep->super);
    }

    uct_ib_op_t *op = needs != 0 ? uct_ib_tx_take_op(iface, needs, is_copied ? NULL : comp) : NULL;
    if (ucs_unlikely(needs != 0 && op == NULL)) {
        return UCS_ERR_NO_MEMORY;
    }
    sq->wanted = 0;
    uct_ib_post_sgl(ep, sgl, slots, op, buffers_element);
    return is_copied ? UCS_OK : UCS_INPROGRESS;
}

static void uct_ib_add_send_ops(uct_base_iface_t *iface)
{
    uct_iface_ops_t *ops = &iface->super.ops;

    ((uct_ib_iface_t *)iface)->post_read_back = uct_ib_post_read_back;
    iface->put_sgl = uct_ib_put_sgl;
    ops->ep_am_short = uct_ib_am_short;
    ops->ep_am_short_iov = uct_ib_am_short_iov;
    ops->ep_am_bcopy = uct_ib_am_bcopy;
    ops->ep_am_zcopy = uct_ib_am_zcopy;
    ops->ep_put_short = uct_ib_put_short;
    ops->ep_put_bcopy = uct_ib_put_bcopy;
    ops->ep_put_zcopy = uct_ib_put_zcopy;
    ops->ep_get_bcopy = uct_ib_get_bcopy;
    ops->ep_get_zcopy = uct_ib_get_zcopy;
    ops->ep_atomic64_post = uct_ib_atomic64_post;
    ops->ep_atomic64_fetch = uct_ib_atomic64_fetch;
    ops->ep_atomic_cswap64 = uct_ib_atomic_cswap64;
    ops->ep_check = uct_ib_ep_check;
}

#endif
