/*
 * Builds send work queue entries (WQEs) in a ring of plain memory. Nothing here touches the device
 * or checks for room. The caller rings the doorbell after one WQE or many (doorbell.h).
 *
 *     | control | remote address | atomic operands | data ... |      in 16-byte segments
 *                 RDMA, atomics    atomics           pointers, or a count and inline bytes
 *
 * A WQE starts at a 64-byte block, and may wrap around the ring between any two blocks. Everything
 * but the data fits in the first block.
 */
#pragma once

#include <ucs/arch/cpu.h>

#include <infiniband/mlx5dv.h>

#define UCT_MLX5_BLOCK   ((size_t)MLX5_SEND_WQE_BB)
#define UCT_MLX5_SEGMENT ((size_t)16)

/*
 * A fence mode in the flags of a control segment: the WQE takes effect after all earlier writes.
 * MLX5_WQE_CTRL_FENCE would wait only for reads and atomics.
 */
#define UCT_MLX5_STRONG_ORDER (3 << 5)

/* The bytes that fit inline in a WQE of `size` bytes, after this many other segments. */
#define UCT_MLX5_INLINE_ROOM(size, segments)                                                       \
    ((size) - (segments)*UCT_MLX5_SEGMENT - sizeof(struct mlx5_wqe_inl_data_seg))

typedef struct {
    char *blocks;
    size_t mask;            /* the ring's size in bytes, minus one */
    uint64_t qpn_bits;      /* the QP's number, shifted to its place in a control segment */
    volatile __be32 *dbrec; /* doorbell record: the number of blocks posted */
} uct_mlx5_ring_t;

/* A WQE that is being built. The compiler keeps this struct in registers. */
typedef struct {
    const uct_mlx5_ring_t *ring;
    char *first;
    uint16_t index; /* of its first block, counted since the QP was made */
    size_t size;    /* in bytes, so far */
} uct_mlx5_wqe_t;

UCS_INLINE char *uct_mlx5_ring_at(const uct_mlx5_ring_t *ring, uint16_t index, size_t offset)
{
    return ring->blocks + ((index * UCT_MLX5_BLOCK + offset) & ring->mask);
}

/* Given the index of a WQE in the ring, returns the index of the next. */
UCS_INLINE uint16_t uct_mlx5_ring_skip(const uct_mlx5_ring_t *ring, uint16_t index)
{
    const struct mlx5_wqe_ctrl_seg *control = (void *)uct_mlx5_ring_at(ring, index, 0);
    size_t size = (be32toh(control->qpn_ds) & 0x3f) * UCT_MLX5_SEGMENT;

    return index + (size + UCT_MLX5_BLOCK - 1) / UCT_MLX5_BLOCK;
}

UCS_INLINE uct_mlx5_wqe_t uct_mlx5_wqe_begin(const uct_mlx5_ring_t *ring, uint16_t index)
{
    return (uct_mlx5_wqe_t){ring, uct_mlx5_ring_at(ring, index, 0), index, UCT_MLX5_SEGMENT};
}

UCS_INLINE unsigned uct_mlx5_wqe_blocks(const uct_mlx5_wqe_t *wqe)
{
    return (wqe->size + UCT_MLX5_BLOCK - 1) / UCT_MLX5_BLOCK;
}

/* Claims bytes that the caller knows to be within the first block. */
UCS_INLINE void *uct_mlx5_wqe_claim(uct_mlx5_wqe_t *wqe, size_t length)
{
    wqe->size += length;
    return wqe->first + wqe->size - length;
}

UCS_INLINE void uct_mlx5_wqe_add_remote(uct_mlx5_wqe_t *wqe, uint64_t address, uint32_t rkey)
{
    struct mlx5_wqe_raddr_seg *segment = uct_mlx5_wqe_claim(wqe, UCT_MLX5_SEGMENT);
    const __be64 key_and_zeros = htole64(htobe32(rkey));

    segment->raddr = htobe64(address);
    memcpy((char *)segment + sizeof(segment->raddr), &key_and_zeros, sizeof(key_and_zeros));
}

UCS_INLINE void uct_mlx5_wqe_add_operands(uct_mlx5_wqe_t *wqe, uint64_t swap_or_add,
                                          uint64_t compare)
{
    struct mlx5_wqe_atomic_seg *segment = uct_mlx5_wqe_claim(wqe, UCT_MLX5_SEGMENT);

    *segment = (struct mlx5_wqe_atomic_seg){htobe64(swap_or_add), htobe64(compare)};
}

/* An empty buffer is skipped, because the device takes a length of 0 to mean 2 GiB. */
UCS_INLINE void uct_mlx5_wqe_add_pointer(uct_mlx5_wqe_t *wqe, const void *address, uint32_t length,
                                         uint32_t lkey)
{
    if (ucs_likely(length > 0)) {
        wqe->size = ucs_align_up(wqe->size, UCT_MLX5_SEGMENT);
        *(struct mlx5_wqe_data_seg *)uct_mlx5_ring_at(wqe->ring, wqe->index, wqe->size) =
            (struct mlx5_wqe_data_seg){htobe32(length), htobe32(lkey), htobe64((uintptr_t)address)};
        wqe->size += UCT_MLX5_SEGMENT;
    }
}

/*
 * Starts a segment of `length` inline bytes, which must be added next. A length of 0 adds nothing.
 */
UCS_INLINE void uct_mlx5_wqe_begin_inline(uct_mlx5_wqe_t *wqe, uint32_t length)
{
    if (ucs_likely(length > 0)) {
        *(__be32 *)uct_mlx5_wqe_claim(wqe, sizeof(__be32)) = htobe32(length | MLX5_INLINE_SEG);
    }
}

UCS_INLINE void uct_mlx5_wqe_add_bytes(uct_mlx5_wqe_t *wqe, const void *data, size_t length)
{
    const uct_mlx5_ring_t *ring = wqe->ring;
    char *place = uct_mlx5_ring_at(ring, wqe->index, wqe->size);
    size_t to_end = ring->blocks + ring->mask + 1 - place;

    if (ucs_likely(length <= to_end)) {
        ucs_copy_small(place, data, length);
    } else {
        memcpy(place, data, to_end);
        memcpy(ring->blocks, (const char *)data + to_end, length - to_end);
    }
    wqe->size += length;
}

/* Writes the control segment. `flags` are MLX5_WQE_CTRL_*; `immediate` travels little-endian. */
UCS_INLINE void uct_mlx5_wqe_finish(const uct_mlx5_wqe_t *wqe, uint8_t opcode, uint8_t flags,
                                    uint32_t immediate)
{
    const size_t segments = (wqe->size + UCT_MLX5_SEGMENT - 1) / UCT_MLX5_SEGMENT;
    const __be64 words[] = {
        htobe64(((uint64_t)wqe->index << 8 | opcode) << 32 | wqe->ring->qpn_bits | segments),
        htobe64((uint64_t)flags << 32) | htole64((uint64_t)immediate << 32)};

    memcpy(wqe->first, &words[0], sizeof(words[0]));
    memcpy(wqe->first + sizeof(words[0]), &words[1], sizeof(words[1]));
}
