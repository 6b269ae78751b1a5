/* Builds the requests of queue/send.h as WQEs in the ring, with fast paths for the smallest. */
#include <uct/ib/mlx5/mlx5.h>

typedef uct_mlx5_wqe_t uct_ib_request_t;
#define UCT_IB_REQUEST_CAN_MIX true
#define UCT_IB_REQUEST_SLOTS   (UCT_MLX5_MAX_WQE / UCT_MLX5_BLOCK)

typedef struct {
    int count; /* the WQEs themselves are in the ring already */
} uct_ib_batch_t;

#include <uct/ib/rc/ops.h>

static const uint8_t uct_mlx5_opcodes[] = {
    [IBV_WR_SEND_WITH_IMM] = MLX5_OPCODE_SEND_IMM,
    [IBV_WR_RDMA_WRITE] = MLX5_OPCODE_RDMA_WRITE,
    [IBV_WR_RDMA_READ] = MLX5_OPCODE_RDMA_READ,
    [IBV_WR_ATOMIC_FETCH_AND_ADD] = MLX5_OPCODE_ATOMIC_FA,
    [IBV_WR_ATOMIC_CMP_AND_SWP] = MLX5_OPCODE_ATOMIC_CS,
};

UCS_INLINE uct_mlx5_wqe_t uct_mlx5_begin(uct_ib_sq_t *sq)
{
    return uct_mlx5_wqe_begin(&((uct_mlx5_sq_t *)sq)->ring, sq->posted);
}

UCS_INLINE void uct_mlx5_post(uct_ib_tx_t *tx, uct_ib_sq_t *sq, const uct_mlx5_wqe_t *wqe,
                              uint8_t opcode, uint8_t id, bool signal, bool is_alone)
{
    uint8_t flags = sq->fence * UCT_MLX5_STRONG_ORDER;

    if (uct_ib_sq_charge(tx, sq, uct_mlx5_wqe_blocks(wqe), signal)) {
        flags |= MLX5_WQE_CTRL_CQ_UPDATE;
    }
    uct_mlx5_wqe_finish(wqe, opcode, flags, id);
    uct_mlx5_doorbell_ring(&((uct_mlx5_sq_t *)sq)->doorbell, wqe, is_alone);
}

void uct_mlx5_post_nop(uct_ib_tx_t *tx, uct_ib_sq_t *sq, bool is_probe)
{
    uct_mlx5_wqe_t wqe = uct_mlx5_begin(sq);

    if (is_probe) {
        uct_mlx5_wqe_add_remote(&wqe, 0, 0);
    }
    uct_mlx5_post(tx, sq, &wqe, is_probe ? MLX5_OPCODE_RDMA_WRITE : MLX5_OPCODE_NOP, 0, true, true);
}

UCS_INLINE void uct_ib_request_begin(uct_ib_request_t *request, uct_ib_sq_t *sq,
                                     uct_ib_target_t target)
{
    *request = uct_mlx5_begin(sq);
    if (target.opcode != IBV_WR_SEND_WITH_IMM) {
        uct_mlx5_wqe_add_remote(request, target.address, target.rkey);
    }
}

UCS_INLINE void uct_ib_request_add_operands(uct_ib_request_t *request, uint64_t swap_or_add,
                                            uint64_t compare)
{
    uct_mlx5_wqe_add_operands(request, swap_or_add, compare);
}

UCS_INLINE void uct_ib_request_begin_inline(uct_ib_request_t *request, uint32_t length)
{
    uct_mlx5_wqe_begin_inline(request, length);
}

UCS_INLINE void uct_ib_request_add_bytes(uct_ib_request_t *request, const void *data, size_t length)
{
    uct_mlx5_wqe_add_bytes(request, data, length);
}

UCS_INLINE void uct_ib_request_add_pointer(uct_ib_request_t *request, const void *address,
                                           uint32_t length, uint32_t lkey)
{
    uct_mlx5_wqe_add_pointer(request, address, length, lkey);
}

UCS_INLINE void uct_ib_request_post(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uct_ib_request_t *request,
                                    uct_ib_target_t target, bool signal)
{
    uct_mlx5_post(tx, sq, request, uct_mlx5_opcodes[target.opcode], target.id, signal, true);
}

UCS_INLINE void uct_ib_batch_add(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uct_ib_batch_t *batch,
                                 uct_ib_target_t target, const void *data, uint32_t length,
                                 const uint32_t *lkey)
{
    uct_mlx5_wqe_t wqe;

    uct_ib_request_begin(&wqe, sq, target);
    if (lkey != NULL) {
        uct_mlx5_wqe_add_pointer(&wqe, data, length, *lkey);
    } else {
        uct_mlx5_wqe_begin_inline(&wqe, length);
        uct_mlx5_wqe_add_bytes(&wqe, data, length);
    }
    uct_mlx5_wqe_finish(&wqe, MLX5_OPCODE_RDMA_WRITE, sq->fence * UCT_MLX5_STRONG_ORDER, 0);
    uct_ib_sq_take(tx, sq, uct_mlx5_wqe_blocks(&wqe));
    batch->count++;
}

UCS_INLINE void uct_ib_batch_post(uct_ib_tx_t *tx, uct_ib_sq_t *sq, uct_ib_batch_t *batch,
                                  uct_ib_request_t *request, uct_ib_target_t target, bool signal)
{
    uct_mlx5_post(tx, sq, request, uct_mlx5_opcodes[target.opcode], target.id, signal,
                  batch->count == 0);
}

/*
 * Posts a WQE of one block, which cannot wrap, at a position from uct_ib_sq_charge_fast(). A
 * message has a header, and a put has none.
 */
UCS_INLINE ucs_status_t uct_mlx5_post_block(const uct_ib_sq_t *ib_sq, uint16_t index,
                                            uct_ib_target_t target, const uint64_t *header,
                                            const void *data, unsigned length)
{
    const uct_mlx5_sq_t *sq = (const uct_mlx5_sq_t *)ib_sq;
    uct_mlx5_wqe_t wqe = uct_mlx5_wqe_begin(&sq->ring, index);

    if (header != NULL) {
        uct_mlx5_wqe_begin_inline(&wqe, sizeof(*header) + length);
        memcpy(uct_mlx5_wqe_claim(&wqe, sizeof(*header)), header, sizeof(*header));
    } else {
        uct_mlx5_wqe_add_remote(&wqe, target.address, target.rkey);
        uct_mlx5_wqe_begin_inline(&wqe, length);
    }
    char *place = uct_mlx5_wqe_claim(&wqe, length);
    uct_mlx5_wqe_finish(&wqe, uct_mlx5_opcodes[target.opcode], 0, target.id);
    if (ucs_likely(length == sizeof(uint64_t))) { /* saves seven instructions */
        memcpy(place, data, sizeof(uint64_t));
    } else if (length != 0) {
        ucs_copy_small(place, data, length);
    }
    return uct_mlx5_doorbell_ring(&sq->doorbell, &wqe, true);
}

/* The fast paths of am_short and put_short take a third of the general functions' instructions. */
static ucs_status_t uct_mlx5_am_short(uct_ep_h tl_ep, uint8_t id, uint64_t header,
                                      const void *payload, unsigned length)
{
    const uct_ib_target_t target = uct_ib_message(id);
    uct_rc_ep_t *ep = (uct_rc_ep_t *)tl_ep;
    uint16_t index;

    if (ucs_unlikely(length > UCT_MLX5_INLINE_ROOM(UCT_MLX5_BLOCK, 1) - sizeof(header)) ||
        ucs_unlikely(id >= UCT_AM_ID_MAX) || !uct_rc_ep_charge_fast(ep, &index)) {
        return uct_rc_am_short(tl_ep, id, header, payload, length);
    }
    return uct_mlx5_post_block(ep->sq, index, target, &header, payload, length);
}

static ucs_status_t uct_mlx5_put_short(uct_ep_h tl_ep, const void *buffer, unsigned length,
                                       uint64_t address, uct_rkey_t rkey)
{
    const uct_ib_target_t target = uct_ib_memory(IBV_WR_RDMA_WRITE, address, rkey);
    uct_rc_ep_t *ep = (uct_rc_ep_t *)tl_ep;
    uint16_t index;

    if (ucs_unlikely(length == 0 || length > UCT_MLX5_INLINE_ROOM(UCT_MLX5_BLOCK, 2)) ||
        !uct_rc_ep_charge_fast(ep, &index)) {
        return uct_rc_put_short(tl_ep, buffer, length, address, rkey);
    }
    return uct_mlx5_post_block(ep->sq, index, target, NULL, buffer, length);
}

void uct_mlx5_add_send_ops(uct_base_iface_t *iface)
{
    uct_rc_add_send_ops(iface);
    iface->super.ops.ep_am_short = uct_mlx5_am_short;
    iface->super.ops.ep_put_short = uct_mlx5_put_short;
}
