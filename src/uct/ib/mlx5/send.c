/* The operations of an endpoint. Each checks, reserves, builds one WQE, and posts it. */
#include <uct/ib/mlx5/mlx5.h>

#include <ucs/debug/log.h>

/* What a WQE does, but for its data. It is constant enough for the compiler to fold away. */
typedef struct {
    uint8_t opcode;
    uint8_t id; /* of a message */
    uint64_t address;
    uint32_t rkey;
} uct_mlx5_target_t;

UCS_INLINE uct_mlx5_target_t uct_mlx5_message(uint8_t id)
{
    return (uct_mlx5_target_t){.opcode = MLX5_OPCODE_SEND_IMM, .id = id};
}

UCS_INLINE uct_mlx5_target_t uct_mlx5_memory(uint8_t opcode, uint64_t address, uct_rkey_t rkey)
{
    return (uct_mlx5_target_t){.opcode = opcode, .address = address, .rkey = rkey};
}

UCS_INLINE uct_mlx5_wqe_t uct_mlx5_begin(uct_ib_conn_t *conn, uct_mlx5_target_t target)
{
    uct_mlx5_wqe_t wqe = uct_mlx5_wqe_begin(&((uct_mlx5_conn_t *)conn)->ring, conn->sq.posted);

    if (target.opcode != MLX5_OPCODE_SEND_IMM && target.opcode != MLX5_OPCODE_NOP) {
        uct_mlx5_wqe_add_remote(&wqe, target.address, target.rkey);
    }
    return wqe;
}

UCS_INLINE void uct_mlx5_post(uct_ib_iface_t *iface, uct_ib_conn_t *conn, const uct_mlx5_wqe_t *wqe,
                              uct_mlx5_target_t target, bool signal)
{
    uint8_t flags = conn->sq.fence * MLX5_WQE_CTRL_FENCE;

    if (uct_ib_sq_charge(iface, &conn->sq, uct_mlx5_wqe_blocks(wqe), signal)) {
        flags |= MLX5_WQE_CTRL_CQ_UPDATE;
    }
    uct_mlx5_wqe_finish(wqe, target.opcode, flags, target.id);
    uct_mlx5_doorbell_ring(&((uct_mlx5_conn_t *)conn)->doorbell, wqe, true);
}

UCS_INLINE void uct_mlx5_post_op(uct_ib_ep_t *ep, const uct_mlx5_wqe_t *wqe,
                                 uct_mlx5_target_t target, uct_ib_op_t *op)
{
    uct_mlx5_post(uct_ib_ep_iface(ep), ep->ready, wqe, target, true);
    uct_ib_sq_add_op(&ep->ready->sq, op);
}

void uct_mlx5_post_nop(uct_ib_iface_t *iface, uct_ib_conn_t *conn)
{
    const uct_mlx5_target_t nothing = {.opcode = MLX5_OPCODE_NOP};
    const uct_mlx5_wqe_t wqe = uct_mlx5_begin(conn, nothing);

    uct_mlx5_post(iface, conn, &wqe, nothing, true);
}

static ucs_status_t uct_mlx5_refuse_id(uint8_t id)
{
    return uct_base_ep_refuse("active message id", id, UCT_AM_ID_MAX - 1);
}

/* ---- Inline data ---- */

/* Sends pieces that the WQE itself carries. */
UCS_INLINE ucs_status_t uct_mlx5_send_inline(uct_ib_ep_t *ep, uct_mlx5_target_t target,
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

    uct_mlx5_wqe_t wqe = uct_mlx5_begin(ep->ready, target);
    uct_mlx5_wqe_begin_inline(&wqe, length);
    for (size_t i = 0; i < count; i++) {
        uct_mlx5_wqe_add_bytes(&wqe, iov[i].buffer, uct_iov_length(&iov[i]));
    }
    uct_mlx5_post(uct_ib_ep_iface(ep), ep->ready, &wqe, target, false);
    return UCS_OK;
}

UCS_INLINE uct_iov_t uct_mlx5_piece(const void *data, size_t length)
{
    return (uct_iov_t){.buffer = (void *)data, .length = length, .count = 1};
}

static ucs_status_t uct_mlx5_am_short_iov(uct_ep_h ep, uint8_t id, const uct_iov_t *iov,
                                          size_t count)
{
    if (ucs_unlikely(id >= UCT_AM_ID_MAX)) {
        return uct_mlx5_refuse_id(id);
    }
    return uct_mlx5_send_inline((uct_ib_ep_t *)ep, uct_mlx5_message(id), iov, count,
                                UCT_MLX5_MAX_AM_SHORT);
}

static __attribute__((noinline)) ucs_status_t uct_mlx5_am_short_any(uct_ep_h ep, uint8_t id,
                                                                    uint64_t header,
                                                                    const void *payload,
                                                                    unsigned length)
{
    const uct_iov_t iov[] = {uct_mlx5_piece(&header, sizeof(header)),
                             uct_mlx5_piece(payload, length)};

    return uct_mlx5_am_short_iov(ep, id, iov, ucs_array_size(iov));
}

static __attribute__((noinline)) ucs_status_t
uct_mlx5_put_short_any(uct_ep_h ep, const void *buffer, unsigned length, uint64_t address,
                       uct_rkey_t rkey)
{
    const uct_iov_t iov = uct_mlx5_piece(buffer, length);

    return uct_mlx5_send_inline((uct_ib_ep_t *)ep,
                                uct_mlx5_memory(MLX5_OPCODE_RDMA_WRITE, address, rkey), &iov, 1,
                                UCT_MLX5_MAX_PUT_SHORT);
}

/* Posts a quiet WQE of one block, which cannot wrap. A message has a header, and a put none. */
UCS_INLINE ucs_status_t uct_mlx5_post_block(const uct_ib_ep_t *ep, uint16_t index,
                                            uct_mlx5_target_t target, const uint64_t *header,
                                            const void *data, unsigned length)
{
    const uct_mlx5_conn_t *conn = (uct_mlx5_conn_t *)ep->ready;
    uct_mlx5_wqe_t wqe = uct_mlx5_wqe_begin(&conn->ring, index);

    if (header != NULL) {
        uct_mlx5_wqe_begin_inline(&wqe, sizeof(*header) + length);
        memcpy(uct_mlx5_wqe_claim(&wqe, sizeof(*header)), header, sizeof(*header));
    } else {
        uct_mlx5_wqe_add_remote(&wqe, target.address, target.rkey);
        uct_mlx5_wqe_begin_inline(&wqe, length);
    }
    char *place = uct_mlx5_wqe_claim(&wqe, length);
    uct_mlx5_wqe_finish(&wqe, target.opcode, 0, target.id);
    if (ucs_likely(length == sizeof(uint64_t))) { /* one word or none: seven instructions less */
        memcpy(place, data, sizeof(uint64_t));
    } else if (length != 0) {
        ucs_copy_small(place, data, length);
    }
    return uct_mlx5_doorbell_ring(&conn->doorbell, &wqe, true);
}

/*
 * These two do the commonest case on the spot, in a third of the instructions of the general
 * functions above.
 */
static ucs_status_t uct_mlx5_am_short(uct_ep_h tl_ep, uint8_t id, uint64_t header,
                                      const void *payload, unsigned length)
{
    const uct_mlx5_target_t target = uct_mlx5_message(id);
    uct_ib_ep_t *ep = (uct_ib_ep_t *)tl_ep;
    uint16_t index;

    if (ucs_unlikely(length > UCT_MLX5_INLINE_ROOM(UCT_MLX5_BLOCK, 1) - sizeof(header)) ||
        ucs_unlikely(id >= UCT_AM_ID_MAX) || !uct_ib_ep_charge_quiet(ep, &index)) {
        return uct_mlx5_am_short_any(tl_ep, id, header, payload, length);
    }
    return uct_mlx5_post_block(ep, index, target, &header, payload, length);
}

static ucs_status_t uct_mlx5_put_short(uct_ep_h tl_ep, const void *buffer, unsigned length,
                                       uint64_t address, uct_rkey_t rkey)
{
    const uct_mlx5_target_t target = uct_mlx5_memory(MLX5_OPCODE_RDMA_WRITE, address, rkey);
    uct_ib_ep_t *ep = (uct_ib_ep_t *)tl_ep;
    uint16_t index;

    if (ucs_unlikely(length == 0 || length > UCT_MLX5_INLINE_ROOM(UCT_MLX5_BLOCK, 2)) ||
        !uct_ib_ep_charge_quiet(ep, &index)) {
        return uct_mlx5_put_short_any(tl_ep, buffer, length, address, rkey);
    }
    return uct_mlx5_post_block(ep, index, target, NULL, buffer, length);
}

/* ---- Through a buffer of ours ---- */

UCS_INLINE ssize_t uct_mlx5_send_packed(uct_ib_ep_t *ep, uct_mlx5_target_t target,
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
    uct_mlx5_wqe_t wqe = uct_mlx5_begin(ep->ready, target);
    if (length <= UCT_MLX5_MAX_PUT_SHORT) {
        uct_mlx5_wqe_begin_inline(&wqe, length);
        uct_mlx5_wqe_add_bytes(&wqe, buffer, length);
        uct_mlx5_post(iface, ep->ready, &wqe, target, false);
    } else {
        uct_ib_op_t *op = uct_ib_tx_take_op(iface, UCT_IB_NEED_BUFFER, NULL);
        uct_mlx5_wqe_add_pointer(&wqe, buffer, length, op->lkey);
        uct_mlx5_post_op(ep, &wqe, target, op);
    }
    return length;
}

static ssize_t uct_mlx5_am_bcopy(uct_ep_h ep, uint8_t id, uct_pack_callback_t pack, void *arg,
                                 unsigned flags)
{
    if (ucs_unlikely(id >= UCT_AM_ID_MAX)) {
        return uct_mlx5_refuse_id(id);
    }
    return uct_mlx5_send_packed((uct_ib_ep_t *)ep, uct_mlx5_message(id), pack, arg);
}

static ssize_t uct_mlx5_put_bcopy(uct_ep_h ep, uct_pack_callback_t pack, void *arg,
                                  uint64_t address, uct_rkey_t rkey)
{
    return uct_mlx5_send_packed((uct_ib_ep_t *)ep,
                                uct_mlx5_memory(MLX5_OPCODE_RDMA_WRITE, address, rkey), pack, arg);
}

/* A get, or with its two operands an atomic. The answer goes to `unpack`, if there is one. */
static ucs_status_t uct_mlx5_fetch(uct_ep_h tl_ep, uct_mlx5_target_t target,
                                   const uint64_t *operands, size_t length,
                                   uct_unpack_callback_t unpack, void *arg, uct_completion_t *comp)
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

    uct_mlx5_wqe_t wqe = uct_mlx5_begin(ep->ready, target);
    if (operands != NULL) {
        uct_mlx5_wqe_add_operands(&wqe, operands[0], operands[1]);
    }
    uct_mlx5_wqe_add_pointer(&wqe, op->buffer, length, op->lkey);
    uct_mlx5_post_op(ep, &wqe, target, op);
    return UCS_INPROGRESS;
}

static ucs_status_t uct_mlx5_get_bcopy(uct_ep_h ep, uct_unpack_callback_t unpack, void *arg,
                                       size_t length, uint64_t address, uct_rkey_t rkey,
                                       uct_completion_t *comp)
{
    const size_t max = ((uct_ib_iface_t *)ep->iface)->settings.seg_size;

    if (ucs_unlikely(length > max)) {
        return uct_base_ep_refuse("length of a copied get", length, max);
    }
    return uct_mlx5_fetch(ep, uct_mlx5_memory(MLX5_OPCODE_RDMA_READ, address, rkey), NULL, length,
                          unpack, arg, comp);
}

/* The kernel offers a device's atomics only if it answers in the host's byte order. */
static void uct_mlx5_store_result(void *result, const void *data, size_t length)
{
    memcpy(result, data, sizeof(uint64_t));
}

static ucs_status_t uct_mlx5_atomic(uct_ep_h ep, uct_mlx5_target_t target, uint64_t swap_or_add,
                                    uint64_t compare, uint64_t *result, uct_completion_t *comp)
{
    if (ucs_unlikely(!uct_ib_md_has_atomics(((uct_ib_iface_t *)ep->iface)->md))) {
        return UCS_ERR_UNSUPPORTED;
    }
    if (ucs_unlikely(target.address % sizeof(uint64_t) != 0)) {
        ucs_error("the target of an atomic, 0x%lx, is not aligned to 8 bytes", target.address);
        return UCS_ERR_INVALID_PARAM;
    }
    return uct_mlx5_fetch(ep, target, (uint64_t[]){swap_or_add, compare}, sizeof(uint64_t),
                          result != NULL ? uct_mlx5_store_result : NULL, result, comp);
}

static ucs_status_t uct_mlx5_atomic64_fetch(uct_ep_h ep, unsigned opcode, uint64_t value,
                                            uint64_t *result, uint64_t address, uct_rkey_t rkey,
                                            uct_completion_t *comp)
{
    if (ucs_unlikely(opcode != UCT_ATOMIC_OP_ADD)) {
        return UCS_ERR_UNSUPPORTED;
    }
    return uct_mlx5_atomic(ep, uct_mlx5_memory(MLX5_OPCODE_ATOMIC_FA, address, rkey), value, 0,
                           result, comp);
}

static ucs_status_t uct_mlx5_atomic64_post(uct_ep_h ep, unsigned opcode, uint64_t value,
                                           uint64_t address, uct_rkey_t rkey)
{
    ucs_status_t status = uct_mlx5_atomic64_fetch(ep, opcode, value, NULL, address, rkey, NULL);
    return status == UCS_INPROGRESS ? UCS_OK : status;
}

static ucs_status_t uct_mlx5_atomic_cswap64(uct_ep_h ep, uint64_t compare, uint64_t swap,
                                            uint64_t address, uct_rkey_t rkey, uint64_t *result,
                                            uct_completion_t *comp)
{
    return uct_mlx5_atomic(ep, uct_mlx5_memory(MLX5_OPCODE_ATOMIC_CS, address, rkey), swap, compare,
                           result, comp);
}

/* ---- From and to the caller's memory ---- */

static ucs_status_t uct_mlx5_check_iov(const uct_iov_t *iov, size_t count, size_t max_count,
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

UCS_INLINE ucs_status_t uct_mlx5_send_iov(uct_ep_h tl_ep, uct_mlx5_target_t target,
                                          const void *header, size_t header_length,
                                          const uct_iov_t *iov, size_t count,
                                          uct_completion_t *comp)
{
    const unsigned needs = UCT_IB_NEED_CALLERS_MEMORY |
                           (target.opcode == MLX5_OPCODE_RDMA_READ ? UCT_IB_NEED_READ : 0);
    uct_ib_ep_t *ep = (uct_ib_ep_t *)tl_ep;
    ucs_status_t status = uct_ib_ep_reserve(ep, needs);
    if (ucs_unlikely(status != UCS_OK)) {
        return status;
    }

    uct_ib_op_t *op = uct_ib_tx_take_op(uct_ib_ep_iface(ep), needs, comp);
    if (ucs_unlikely(op == NULL)) {
        return UCS_ERR_NO_MEMORY;
    }

    uct_mlx5_wqe_t wqe = uct_mlx5_begin(ep->ready, target);
    uct_mlx5_wqe_begin_inline(&wqe, header_length);
    uct_mlx5_wqe_add_bytes(&wqe, header, header_length);
    for (size_t i = 0; i < count; i++) {
        if (uct_iov_length(&iov[i]) > 0) {
            uct_mlx5_wqe_add_pointer(&wqe, iov[i].buffer, uct_iov_length(&iov[i]),
                                     uct_ib_memh_lkey(iov[i].memh));
        }
    }
    uct_mlx5_post_op(ep, &wqe, target, op);
    return UCS_INPROGRESS;
}

static ucs_status_t uct_mlx5_am_zcopy(uct_ep_h ep, uint8_t id, const void *header,
                                      unsigned header_length, const uct_iov_t *iov, size_t count,
                                      unsigned flags, uct_completion_t *comp)
{
    const size_t max_length = uct_base_iface(ep->iface)->attr.cap.am.max_zcopy;

    if (ucs_unlikely(id >= UCT_AM_ID_MAX)) {
        return uct_mlx5_refuse_id(id);
    }
    if (ucs_unlikely(header_length > UCT_MLX5_MAX_AM_HEADER)) {
        return uct_base_ep_refuse("header length", header_length, UCT_MLX5_MAX_AM_HEADER);
    }
    return uct_mlx5_check_iov(iov, count, UCT_MLX5_MAX_AM_IOV, max_length)
               ?: uct_mlx5_send_iov(ep, uct_mlx5_message(id), header, header_length, iov, count,
                                    comp);
}

static ucs_status_t uct_mlx5_rma_zcopy(uct_ep_h ep, uct_mlx5_target_t target, const uct_iov_t *iov,
                                       size_t count, uct_completion_t *comp)
{
    const size_t max_length = ((uct_ib_iface_t *)ep->iface)->port.max_message;

    return uct_mlx5_check_iov(iov, count, UCT_MLX5_MAX_RMA_IOV, max_length)
               ?: uct_mlx5_send_iov(ep, target, NULL, 0, iov, count, comp);
}

static ucs_status_t uct_mlx5_put_zcopy(uct_ep_h ep, const uct_iov_t *iov, size_t count,
                                       uint64_t address, uct_rkey_t rkey, uct_completion_t *comp)
{
    return uct_mlx5_rma_zcopy(ep, uct_mlx5_memory(MLX5_OPCODE_RDMA_WRITE, address, rkey), iov,
                              count, comp);
}

static ucs_status_t uct_mlx5_get_zcopy(uct_ep_h ep, const uct_iov_t *iov, size_t count,
                                       uint64_t address, uct_rkey_t rkey, uct_completion_t *comp)
{
    return uct_mlx5_rma_zcopy(ep, uct_mlx5_memory(MLX5_OPCODE_RDMA_READ, address, rkey), iov, count,
                              comp);
}

/* An empty put needs no key, and no answer from the peer's software. */
static ucs_status_t uct_mlx5_ep_check(uct_ep_h ep, unsigned flags, uct_completion_t *comp)
{
    return uct_mlx5_put_zcopy(ep, NULL, 0, 0, 0, comp);
}

void uct_mlx5_add_send_ops(uct_iface_ops_t *ops)
{
    ops->ep_am_short = uct_mlx5_am_short;
    ops->ep_am_short_iov = uct_mlx5_am_short_iov;
    ops->ep_am_bcopy = uct_mlx5_am_bcopy;
    ops->ep_am_zcopy = uct_mlx5_am_zcopy;
    ops->ep_put_short = uct_mlx5_put_short;
    ops->ep_put_bcopy = uct_mlx5_put_bcopy;
    ops->ep_put_zcopy = uct_mlx5_put_zcopy;
    ops->ep_get_bcopy = uct_mlx5_get_bcopy;
    ops->ep_get_zcopy = uct_mlx5_get_zcopy;
    ops->ep_atomic64_post = uct_mlx5_atomic64_post;
    ops->ep_atomic64_fetch = uct_mlx5_atomic64_fetch;
    ops->ep_atomic_cswap64 = uct_mlx5_atomic_cswap64;
    ops->ep_check = uct_mlx5_ep_check;
}
