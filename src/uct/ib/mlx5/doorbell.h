/*
 * Tells the device of new WQEs. A doorbell is a WQE's first 8 bytes, written to a register, after
 * which the device fetches from the ring. BlueFlame writes the whole WQE there, and saves the
 * fetch.
 *
 * A register is write-combined memory in two halves, which are used in turn. The QPs of a thread
 * domain share one that no one else has. Others get any of the device's few, and need a lock.
 */
#ifndef UCT_MLX5_DOORBELL_H
#define UCT_MLX5_DOORBELL_H

#include <uct/ib/mlx5/wqe.h>

#include <ucs/datastruct/list.h>
#include <ucs/type/status.h>

#include <pthread.h>

/* One for each register that is in use, so that all its QPs agree on whose turn it is. */
typedef struct {
    uintptr_t half; /* the address of the next to write */
    uintptr_t half_size;
    void *address;
    unsigned users;
    ucs_list_link_t link;
} uct_mlx5_register_t;

/* How all the QPs of an interface ring. */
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

/* Any thread. Returns false when memory has run out. */
bool uct_mlx5_doorbell_init(uct_mlx5_doorbell_t *doorbell, const uct_mlx5_ring_t *ring,
                            const struct mlx5dv_qp *qp, const uct_mlx5_doorbell_mode_t *mode);
void uct_mlx5_doorbell_cleanup(uct_mlx5_doorbell_t *doorbell);

/* Writes to the register in any mode. A size of 0 asks for a plain doorbell. */
ucs_status_t uct_mlx5_doorbell_write(const uct_mlx5_doorbell_t *doorbell, const char *wqe,
                                     size_t size);

/* The one place where a block goes to the device. */
UCS_INLINE void uct_mlx5_doorbell_copy(const uct_mlx5_doorbell_t *doorbell, uintptr_t to,
                                       const void *block)
{
    ucs_copy_to_device_64((void *)to, block, doorbell->use_st64b);
}

UCS_INLINE void uct_mlx5_register_finish(uct_mlx5_register_t *reg, uintptr_t half)
{
    /* The write leaves now, and before the next to this register, from whichever CPU. */
    ucs_fence_wc_flush();
    reg->half = half ^ reg->half_size;
}

/*
 * Posts all WQEs up to and including `last`. BlueFlame is only for a WQE that comes alone, and has
 * more to it than the control segment. Always returns UCS_OK, so that a send can end in a jump.
 */
UCS_INLINE ucs_status_t uct_mlx5_doorbell_ring(const uct_mlx5_doorbell_t *doorbell,
                                               const uct_mlx5_wqe_t *last, bool is_alone)
{
    const unsigned blocks = uct_mlx5_wqe_blocks(last);
    const size_t size = is_alone && last->size > UCT_MLX5_SEGMENT ? blocks * UCT_MLX5_BLOCK : 0;

    /* The WQEs and their data before the record, since a busy device may read it at any time. */
    ucs_fence_to_device();
    *last->ring->dbrec = htobe32((uint16_t)(last->index + blocks));

    if (ucs_likely(size == UCT_MLX5_BLOCK && doorbell->is_unlocked_blueflame)) {
        uct_mlx5_register_t *reg = doorbell->reg;
        const uintptr_t half = reg->half;
        ucs_fence_wc_start(); /* the record before the register */
        uct_mlx5_doorbell_copy(doorbell, half, last->first);
        uct_mlx5_register_finish(reg, half);
        return UCS_OK;
    }
    return uct_mlx5_doorbell_write(doorbell, last->first, size);
}

#endif
