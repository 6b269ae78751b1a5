/* rc_mlx5: the RC data path that uses the device's rings directly. A slot is a 64-byte block. */
#pragma once

#include <uct/ib/mlx5/cq.h>
#include <uct/ib/mlx5/doorbell.h>
#include <uct/ib/mlx5/srq.h>
#include <uct/ib/rc/send.h>

/* The largest WQE that a BlueFlame register takes. The other limits follow from it. */
#define UCT_MLX5_MAX_WQE       (4 * UCT_MLX5_BLOCK)
#define UCT_MLX5_MAX_AM_SHORT  UCT_MLX5_INLINE_ROOM(UCT_MLX5_MAX_WQE, 1)
#define UCT_MLX5_MAX_PUT_SHORT UCT_MLX5_INLINE_ROOM(UCT_MLX5_MAX_WQE, 2)
#define UCT_MLX5_MAX_RMA_IOV   (UCT_MLX5_MAX_WQE / UCT_MLX5_SEGMENT - 2)
#define UCT_MLX5_MAX_AM_IOV    6
#define UCT_MLX5_MAX_AM_HEADER UCT_MLX5_INLINE_ROOM(UCT_MLX5_MAX_WQE, 1 + UCT_MLX5_MAX_AM_IOV)

typedef struct {
    uct_rc_iface_t super;
    uct_mlx5_cq_t recv_cq;
    uct_mlx5_cq_t send_cq;
    uct_mlx5_srq_t srq;
    uct_mlx5_doorbell_mode_t doorbell_mode; /* its lock is md->doorbell_lock, own_lock or NULL */
    pthread_mutex_t own_lock;
} uct_mlx5_iface_t;

typedef struct {
    uct_ib_sq_t super;
    uct_mlx5_ring_t ring;
    uct_mlx5_doorbell_t doorbell;
} uct_mlx5_sq_t;

/* ---- send.c ---- */

void uct_mlx5_add_send_ops(uct_base_iface_t *iface);
void uct_mlx5_post_nop(uct_ib_tx_t *tx, uct_ib_sq_t *sq, bool is_probe);

/* ---- progress.c ---- */

unsigned uct_mlx5_iface_progress(uct_iface_h iface);
unsigned uct_mlx5_poll_sends(uct_rc_iface_t *iface);
unsigned uct_mlx5_poll_receives(uct_rc_iface_t *iface, unsigned max);
unsigned uct_mlx5_spill_receives(uct_rc_iface_t *iface);
