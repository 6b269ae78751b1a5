/*
 * Tells the device about new work queue entries (WQEs). A doorbell writes a WQE's first 8 bytes to
 * a device register, and the device then fetches the WQE from the ring. BlueFlame writes the whole
 * WQE to the register, which saves that fetch.
 *
 * A register is write-combined memory with two halves, which are used alternately. The QPs of a
 * thread domain share a register that nobody else uses. Any other QP gets one of the device's few
 * shared registers, and needs a lock.
 */
#pragma once

#include <uct/ib/mlx5/wqe.h>

#include <ucs/datastruct/list.h>
#include <ucs/type/status.h>

#include <pthread.h>

/* One for each register in use, so that all QPs that share it agree on which half is next. */
typedef struct {
    uintptr_t half; /* the address of the next half to write */
    uintptr_t half_size;
    void *address;
    unsigned users;
    ucs_list_link_t link;
} uct_mlx5_register_t;

/* How the QPs of an interface ring their doorbells. */
typedef struct {
    pthread_mutex_t *lock; /* may be NULL */
    bool use_blueflame;
    bool use_st64b;
} uct_mlx5_doorbell_mode_t;

typedef struct {
    uct_mlx5_register_t *reg;
    const uct_mlx5_ring_t *ring;
    pthread_mutex_t *lock;      /* may be NULL */
    uint32_t max_blueflame;     /* the largest WQE to write whole, in bytes; may be 0 */
    bool is_unlocked_blueflame; /* the usual case, which is inline */
    bool use_st64b;
} uct_mlx5_doorbell_t;

/* Any thread may call these. Init returns false when memory has run out. */
bool uct_mlx5_doorbell_init(uct_mlx5_doorbell_t *doorbell, const uct_mlx5_ring_t *ring,
                            const struct mlx5dv_qp *qp, const uct_mlx5_doorbell_mode_t *mode);
void uct_mlx5_doorbell_cleanup(uct_mlx5_doorbell_t *doorbell);

/* Writes to the register in any mode. A size of 0 asks for a plain doorbell. */
ucs_status_t uct_mlx5_doorbell_write(const uct_mlx5_doorbell_t *doorbell, const char *wqe,
                                     size_t size);

/* Every BlueFlame write of a 64-byte block goes through this function. */
UCS_INLINE void uct_mlx5_doorbell_copy(const uct_mlx5_doorbell_t *doorbell, uintptr_t to,
                                       const void *block)
{
    ucs_copy_to_device_64((void *)to, block, doorbell->use_st64b);
}

UCS_INLINE void uct_mlx5_register_finish(uct_mlx5_register_t *reg, uintptr_t half)
{
    /* Sends the write now, and orders it before the next write to this register from any CPU. */
    ucs_fence_wc_flush();
    reg->half = half ^ reg->half_size;
}

/*
 * Posts all WQEs up to and including `last`. BlueFlame is used only for a single WQE that has more
 * than a control segment. This always returns UCS_OK, so that a send can end in a tail call.
 */
UCS_INLINE ucs_status_t uct_mlx5_doorbell_ring(const uct_mlx5_doorbell_t *doorbell,
                                               const uct_mlx5_wqe_t *last, bool is_alone)
{
    const unsigned blocks = uct_mlx5_wqe_blocks(last);
    const size_t size = is_alone && last->size > UCT_MLX5_SEGMENT ? blocks * UCT_MLX5_BLOCK : 0;

    /*
     * Orders the WQEs and their data before the doorbell record, which a busy device may read at
     * any time.
     */
    ucs_fence_to_device();
    *last->ring->dbrec = htobe32((uint16_t)(last->index + blocks));

    if (ucs_likely(size == UCT_MLX5_BLOCK && doorbell->is_unlocked_blueflame)) {
        uct_mlx5_register_t *reg = doorbell->reg;
        const uintptr_t half = reg->half;
        ucs_fence_wc_start(); /* orders the doorbell record before the register */
        uct_mlx5_doorbell_copy(doorbell, half, last->first);
        uct_mlx5_register_finish(reg, half);
        return UCS_OK;
    }
    return uct_mlx5_doorbell_write(doorbell, last->first, size);
}
