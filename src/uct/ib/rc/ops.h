/*
 * The UCT send operations of an RC endpoint, on the worker's thread. Each checks its arguments,
 * reserves room in the connection's send queue, and calls the operation in queue/send.h. A data
 * path's send.c compiles its own copy of this file, and defines what queue/send.h asks for.
 */
#pragma once

#include <uct/ib/queue/send.h>
#include <uct/ib/rc/send.h>

#include <ucs/debug/log.h>

UCS_INLINE const uct_iface_attr_t *uct_rc_ep_attr(uct_ep_h ep)
{
    return &uct_base_iface(ep->iface)->attr;
}

static ucs_status_t uct_rc_refuse_id(uint8_t id)
{
    return uct_base_ep_refuse("active message id", id, UCT_AM_ID_MAX - 1);
}

/* ---- Inline data ---- */

UCS_INLINE ucs_status_t uct_rc_send_inline(uct_rc_ep_t *ep, uct_ib_target_t target,
                                           const uct_iov_t *iov, size_t count, size_t max)
{
    const size_t length = uct_iov_total_length(iov, count);
    if (ucs_unlikely(length > max)) {
        return uct_base_ep_refuse("length of a short operation", length, max);
    }

    ucs_status_t status = uct_rc_ep_reserve(ep, 0);
    if (ucs_unlikely(status != UCS_OK)) {
        return status;
    }
    uct_ib_sq_send_inline(uct_rc_ep_tx(ep), ep->sq, target, iov, count, length);
    return UCS_OK;
}

UCS_INLINE uct_iov_t uct_rc_iov(const void *data, size_t length)
{
    return (uct_iov_t){.buffer = (void *)data, .length = length, .count = 1};
}

static ucs_status_t uct_rc_am_short_iov(uct_ep_h ep, uint8_t id, const uct_iov_t *iov, size_t count)
{
    if (ucs_unlikely(id >= UCT_AM_ID_MAX)) {
        return uct_rc_refuse_id(id);
    }
    return uct_rc_send_inline((uct_rc_ep_t *)ep, uct_ib_message(id), iov, count,
                              uct_rc_ep_attr(ep)->cap.am.max_short);
}

/*
 * am_short and put_short stay out of line, so that a data path's fast path can end in a tail call.
 */
static UCS_F_NOINLINE ucs_status_t uct_rc_am_short(uct_ep_h ep, uint8_t id, uint64_t header,
                                                   const void *payload, unsigned length)
{
    const uct_iov_t iov[] = {uct_rc_iov(&header, sizeof(header)), uct_rc_iov(payload, length)};

    return uct_rc_am_short_iov(ep, id, iov, ucs_array_size(iov));
}

static UCS_F_NOINLINE ucs_status_t uct_rc_put_short(uct_ep_h ep, const void *buffer,
                                                    unsigned length, uint64_t address,
                                                    uct_rkey_t rkey)
{
    const uct_iov_t iov = uct_rc_iov(buffer, length);

    return uct_rc_send_inline((uct_rc_ep_t *)ep, uct_ib_memory(IBV_WR_RDMA_WRITE, address, rkey),
                              &iov, 1, uct_rc_ep_attr(ep)->cap.put.max_short);
}

/* ---- Through a send buffer ---- */

UCS_INLINE ssize_t uct_rc_send_packed(uct_rc_ep_t *ep, uct_ib_target_t target,
                                      uct_pack_callback_t pack, void *arg)
{
    ucs_status_t status = uct_rc_ep_reserve(ep, UCT_IB_NEED_BUFFER);
    if (ucs_unlikely(status != UCS_OK)) {
        return status;
    }
    return uct_ib_sq_send_packed(uct_rc_ep_tx(ep), ep->sq, target, pack, arg);
}

static ssize_t uct_rc_am_bcopy(uct_ep_h ep, uint8_t id, uct_pack_callback_t pack, void *arg,
                               unsigned flags)
{
    if (ucs_unlikely(id >= UCT_AM_ID_MAX)) {
        return uct_rc_refuse_id(id);
    }
    return uct_rc_send_packed((uct_rc_ep_t *)ep, uct_ib_message(id), pack, arg);
}

static ssize_t uct_rc_put_bcopy(uct_ep_h ep, uct_pack_callback_t pack, void *arg, uint64_t address,
                                uct_rkey_t rkey)
{
    return uct_rc_send_packed((uct_rc_ep_t *)ep, uct_ib_memory(IBV_WR_RDMA_WRITE, address, rkey),
                              pack, arg);
}

/*
 * A get, or an atomic if there are two operands. The result goes to `unpack`, unless that is NULL.
 */
static ucs_status_t uct_rc_fetch(uct_ep_h tl_ep, uct_ib_target_t target, const uint64_t *operands,
                                 size_t length, uct_unpack_callback_t unpack, void *arg,
                                 uct_completion_t *comp)
{
    uct_rc_ep_t *ep = (uct_rc_ep_t *)tl_ep;
    ucs_status_t status = uct_rc_ep_reserve(ep, UCT_IB_FETCH_NEEDS);
    if (ucs_unlikely(status != UCS_OK)) {
        return status;
    }
    uct_ib_sq_fetch(uct_rc_ep_tx(ep), ep->sq, target, operands, length, unpack, arg, comp);
    return UCS_INPROGRESS;
}

static ucs_status_t uct_rc_get_bcopy(uct_ep_h ep, uct_unpack_callback_t unpack, void *arg,
                                     size_t length, uint64_t address, uct_rkey_t rkey,
                                     uct_completion_t *comp)
{
    const size_t max = ((uct_rc_iface_t *)ep->iface)->settings.seg_size;

    if (ucs_unlikely(length > max)) {
        return uct_base_ep_refuse("length of a copied get", length, max);
    }
    return uct_rc_fetch(ep, uct_ib_memory(IBV_WR_RDMA_READ, address, rkey), NULL, length, unpack,
                        arg, comp);
}

/* A device that reports atomics returns their results in the host's byte order. */
static void uct_rc_store_result(void *result, const void *data, size_t length)
{
    memcpy(result, data, sizeof(uint64_t));
}

static ucs_status_t uct_rc_check_atomic(uct_ep_h ep, uint64_t address)
{
    if (ucs_unlikely(!uct_ib_md_has_atomics(((uct_rc_iface_t *)ep->iface)->md))) {
        return UCS_ERR_UNSUPPORTED;
    }
    if (ucs_unlikely(address % sizeof(uint64_t) != 0)) {
        ucs_error("the target of an atomic, 0x%lx, is not aligned to 8 bytes", address);
        return UCS_ERR_INVALID_PARAM;
    }
    return UCS_OK;
}

static ucs_status_t uct_rc_atomic(uct_ep_h ep, uct_ib_target_t target, uint64_t swap_or_add,
                                  uint64_t compare, uint64_t *result, uct_completion_t *comp)
{
    return uct_rc_check_atomic(ep, target.address)
               ?: uct_rc_fetch(ep, target, (uint64_t[]){swap_or_add, compare}, sizeof(uint64_t),
                               result != NULL ? uct_rc_store_result : NULL, result, comp);
}

static ucs_status_t uct_rc_atomic64_fetch(uct_ep_h ep, unsigned opcode, uint64_t value,
                                          uint64_t *result, uint64_t address, uct_rkey_t rkey,
                                          uct_completion_t *comp)
{
    if (ucs_unlikely(opcode != UCT_ATOMIC_OP_ADD)) {
        return UCS_ERR_UNSUPPORTED;
    }
    return uct_rc_atomic(ep, uct_ib_memory(IBV_WR_ATOMIC_FETCH_AND_ADD, address, rkey), value, 0,
                         result, comp);
}

static ucs_status_t uct_rc_atomic64_post(uct_ep_h ep, unsigned opcode, uint64_t value,
                                         uint64_t address, uct_rkey_t rkey)
{
    ucs_status_t status = uct_rc_atomic64_fetch(ep, opcode, value, NULL, address, rkey, NULL);
    return status == UCS_INPROGRESS ? UCS_OK : status;
}

static ucs_status_t uct_rc_atomic_cswap64(uct_ep_h ep, uint64_t compare, uint64_t swap,
                                          uint64_t address, uct_rkey_t rkey, uint64_t *result,
                                          uct_completion_t *comp)
{
    return uct_rc_atomic(ep, uct_ib_memory(IBV_WR_ATOMIC_CMP_AND_SWP, address, rkey), swap, compare,
                         result, comp);
}

/* ---- Zero-copy ---- */

static ucs_status_t uct_rc_check_iov(const uct_iov_t *iov, size_t count, size_t max_count,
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

UCS_INLINE ucs_status_t uct_rc_send_zcopy(uct_ep_h tl_ep, uct_ib_target_t target,
                                          const void *header, size_t header_length,
                                          const uct_iov_t *iov, size_t count,
                                          uct_completion_t *comp)
{
    uct_rc_ep_t *ep = (uct_rc_ep_t *)tl_ep;
    ucs_status_t status = uct_rc_ep_reserve(ep, uct_ib_zcopy_needs(target, header_length));
    if (ucs_unlikely(status != UCS_OK)) {
        return status;
    }
    return uct_ib_sq_send_zcopy(uct_rc_ep_tx(ep), ep->sq, target, header, header_length, iov, count,
                                comp);
}

static ucs_status_t uct_rc_am_zcopy(uct_ep_h ep, uint8_t id, const void *header,
                                    unsigned header_length, const uct_iov_t *iov, size_t count,
                                    unsigned flags, uct_completion_t *comp)
{
    const uct_iface_attr_t *attr = uct_rc_ep_attr(ep);

    if (ucs_unlikely(id >= UCT_AM_ID_MAX)) {
        return uct_rc_refuse_id(id);
    }
    if (ucs_unlikely(header_length > attr->cap.am.max_hdr)) {
        return uct_base_ep_refuse("header length", header_length, attr->cap.am.max_hdr);
    }
    return uct_rc_check_iov(iov, count, attr->cap.am.max_iov, attr->cap.am.max_zcopy)
               ?: uct_rc_send_zcopy(ep, uct_ib_message(id), header, header_length, iov, count,
                                    comp);
}

static ucs_status_t uct_rc_rma_zcopy(uct_ep_h ep, uct_ib_target_t target, const uct_iov_t *iov,
                                     size_t count, uct_completion_t *comp)
{
    const size_t max_length = ((uct_rc_iface_t *)ep->iface)->port.max_message;

    return uct_rc_check_iov(iov, count, uct_rc_ep_attr(ep)->cap.put.max_iov, max_length)
               ?: uct_rc_send_zcopy(ep, target, NULL, 0, iov, count, comp);
}

static ucs_status_t uct_rc_put_zcopy(uct_ep_h ep, const uct_iov_t *iov, size_t count,
                                     uint64_t address, uct_rkey_t rkey, uct_completion_t *comp)
{
    return uct_rc_rma_zcopy(ep, uct_ib_memory(IBV_WR_RDMA_WRITE, address, rkey), iov, count, comp);
}

static ucs_status_t uct_rc_get_zcopy(uct_ep_h ep, const uct_iov_t *iov, size_t count,
                                     uint64_t address, uct_rkey_t rkey, uct_completion_t *comp)
{
    return uct_rc_rma_zcopy(ep, uct_ib_memory(IBV_WR_RDMA_READ, address, rkey), iov, count, comp);
}

/* An empty put needs no rkey, and the peer's device acknowledges it without the peer's software. */
static ucs_status_t uct_rc_ep_check(uct_ep_h ep, unsigned flags, uct_completion_t *comp)
{
    return uct_rc_put_zcopy(ep, NULL, 0, 0, 0, comp);
}

/*
 * Reads the peer's flush word. The read takes no read credit, because the device itself delays a
 * read beyond the read depth. A read of zero bytes would not push earlier writes into memory.
 */
static void uct_rc_post_read_back(uct_ib_tx_t *tx, uct_ib_sq_t *sq)
{
    const uct_rc_conn_t *conn = uct_rc_sq_conn(sq);
    const uct_ib_target_t target =
        uct_ib_memory(IBV_WR_RDMA_READ, conn->flush_word.address, conn->flush_word.rkey);
    const struct ibv_mr *sink = uct_rc_tx_iface(tx)->flush_word;
    uct_ib_request_t request;

    uct_ib_request_begin(&request, sq, target);
    uct_ib_request_add_pointer(&request, sink->addr, sink->length, sink->lkey);
    uct_ib_request_post(tx, sq, &request, target, true);
}

/* Writing the byte to the peer's flush word, which nobody looks at, makes the device read it. */
static ucs_status_t uct_rc_read_local(uct_ep_h tl_ep, void *address, uct_mem_h memh,
                                      uct_completion_t *comp)
{
    uct_rc_ep_t *ep = (uct_rc_ep_t *)tl_ep;
    const uct_iov_t iov = {address, 1, memh, .count = 1};

    return uct_rc_ep_reserve(ep, UCT_IB_NEED_CALLERS_MEMORY)
               ?: uct_rc_put_zcopy(tl_ep, &iov, 1, ep->conn->flush_word.address,
                                   ep->conn->flush_word.rkey, comp);
}

/* ---- Lists of puts ---- */

/* Also adds the number of elements that are not empty to *slots. */
static ucs_status_t uct_rc_check_elements(const uct_rc_iface_t *iface, const uct_sgl_t *sgl,
                                          int *slots)
{
    const size_t max_count = sgl->memhs != NULL ? iface->super.max_sgl_count : sgl->trailer != NULL;

    if (ucs_unlikely(sgl->count > max_count)) {
        return uct_base_ep_refuse("number of elements", sgl->count, max_count);
    }
    for (size_t i = 0; i < sgl->count; i++) {
        if (sgl->memhs != NULL) {
            const uct_iov_t iov = {sgl->buffers[i], sgl->lengths[i], sgl->memhs[i], .count = 1};
            ucs_status_t status = uct_rc_check_iov(&iov, 1, 1, iface->port.max_message);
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

static ucs_status_t uct_rc_check_trailer(uct_ep_h ep, const uct_trailer_t *trailer, unsigned *needs)
{
    const size_t length = uct_ib_trailer_length(trailer);

    if (trailer->kind == UCT_TRAILER_ADD) {
        *needs |= UCT_IB_NEED_BUFFER | UCT_IB_NEED_READ;
        return uct_rc_check_atomic(ep, trailer->address);
    }
    if (ucs_unlikely(trailer->id >= UCT_AM_ID_MAX)) {
        return uct_rc_refuse_id(trailer->id);
    }
    if (ucs_unlikely(length > UCT_TRAILER_MAX_MESSAGE)) {
        return uct_base_ep_refuse("length of a trailer", length, UCT_TRAILER_MAX_MESSAGE);
    }
    *needs |= length > uct_rc_ep_attr(ep)->cap.put.max_short ? UCT_IB_NEED_BUFFER : 0;
    return UCS_OK;
}

/*
 * The last request counts as one slot whatever its size, since the queue's capacity leaves room for
 * one request of the largest size.
 */
static ucs_status_t uct_rc_put_sgl(uct_ep_h tl_ep, const uct_sgl_t *sgl, uct_completion_t *comp)
{
    uct_rc_ep_t *ep = (uct_rc_ep_t *)tl_ep;
    uct_rc_iface_t *iface = uct_rc_ep_iface(ep);
    const bool is_copied = sgl->memhs == NULL;
    unsigned needs = is_copied ? 0 : UCT_IB_NEED_CALLERS_MEMORY;
    int slots = sgl->trailer != NULL;

    ucs_status_t status = uct_rc_check_elements(iface, sgl, &slots);
    if (status == UCS_OK && sgl->trailer != NULL) {
        status = uct_rc_check_trailer(tl_ep, sgl->trailer, &needs);
    }
    if (ucs_unlikely(status != UCS_OK || slots == 0)) {
        return status ?: ep->super.gate;
    }

    /* An inline element may take several slots, so it goes inline only if they are free now. */
    const bool buffers_element =
        is_copied && slots > 1 &&
        (sgl->lengths[0] > iface->super.attr.cap.put.max_short || ep->sq == NULL ||
         !uct_ib_sq_fits(&iface->tx, ep->sq, UCT_IB_REQUEST_SLOTS + 1));
    needs |= buffers_element ? UCT_IB_NEED_BUFFER : 0;
    status = uct_rc_ep_reserve(ep, needs);
    if (ucs_unlikely(status != UCS_OK)) {
        return status;
    }

    uct_ib_sq_t *sq = ep->sq;
    if (ucs_unlikely(!uct_ib_sq_fits(&iface->tx, sq, slots))) {
        sq->wanted = slots;
        uct_rc_stall_watch(iface, ep->conn);
        return uct_base_ep_starve(&ep->super);
    }

    uct_ib_op_t *op =
        needs != 0 ? uct_ib_tx_take_op(&iface->tx, needs, is_copied ? NULL : comp) : NULL;
    if (ucs_unlikely(needs != 0 && op == NULL)) {
        return UCS_ERR_NO_MEMORY;
    }
    sq->wanted = 0;
    uct_ib_sq_post_sgl(&iface->tx, sq, sgl, slots, op, buffers_element);
    return is_copied ? UCS_OK : UCS_INPROGRESS;
}

static void uct_rc_add_send_ops(uct_base_iface_t *iface)
{
    uct_iface_ops_t *ops = &iface->super.ops;

    ((uct_rc_iface_t *)iface)->tx.post_read_back = uct_rc_post_read_back;
    iface->put_sgl = uct_rc_put_sgl;
    iface->read_local = uct_rc_read_local;
    ops->ep_am_short = uct_rc_am_short;
    ops->ep_am_short_iov = uct_rc_am_short_iov;
    ops->ep_am_bcopy = uct_rc_am_bcopy;
    ops->ep_am_zcopy = uct_rc_am_zcopy;
    ops->ep_put_short = uct_rc_put_short;
    ops->ep_put_bcopy = uct_rc_put_bcopy;
    ops->ep_put_zcopy = uct_rc_put_zcopy;
    ops->ep_get_bcopy = uct_rc_get_bcopy;
    ops->ep_get_zcopy = uct_rc_get_zcopy;
    ops->ep_atomic64_post = uct_rc_atomic64_post;
    ops->ep_atomic64_fetch = uct_rc_atomic64_fetch;
    ops->ep_atomic_cswap64 = uct_rc_atomic_cswap64;
    ops->ep_check = uct_rc_ep_check;
}
