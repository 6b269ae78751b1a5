/* The doorbell registers that this process uses, and the cases of ringing that are not inline. */
#include <uct/ib/mlx5/doorbell.h>

#include <stdlib.h>

static pthread_mutex_t uct_mlx5_registers_lock = PTHREAD_MUTEX_INITIALIZER;
static UCS_LIST_HEAD(uct_mlx5_registers);

static uct_mlx5_register_t *uct_mlx5_register_get(const struct mlx5dv_qp *qp)
{
    uct_mlx5_register_t *reg;

    ucs_list_for_each (reg, &uct_mlx5_registers, link) {
        if (reg->address == qp->bf.reg) {
            reg->users++;
            return reg;
        }
    }

    /* Every post writes to this struct, so it gets a cache line of its own. */
    reg = aligned_alloc(UCS_CACHE_LINE, ucs_align_up(sizeof(*reg), UCS_CACHE_LINE));
    if (reg != NULL) {
        *reg = (uct_mlx5_register_t){.half = (uintptr_t)qp->bf.reg,
                                     .half_size = qp->bf.size,
                                     .address = qp->bf.reg,
                                     .users = 1};
        ucs_list_add_tail(&uct_mlx5_registers, &reg->link);
    }
    return reg;
}

bool uct_mlx5_doorbell_init(uct_mlx5_doorbell_t *doorbell, const uct_mlx5_ring_t *ring,
                            const struct mlx5dv_qp *qp, const uct_mlx5_doorbell_mode_t *mode)
{
    pthread_mutex_lock(&uct_mlx5_registers_lock);
    doorbell->reg = uct_mlx5_register_get(qp);
    pthread_mutex_unlock(&uct_mlx5_registers_lock);

    doorbell->ring = ring;
    doorbell->lock = mode->lock;
    doorbell->max_blueflame = mode->use_blueflame ? qp->bf.size : 0;
    doorbell->is_unlocked_blueflame =
        mode->lock == NULL && doorbell->max_blueflame >= UCT_MLX5_BLOCK;
    doorbell->use_st64b = mode->use_st64b;
    return doorbell->reg != NULL;
}

void uct_mlx5_doorbell_cleanup(uct_mlx5_doorbell_t *doorbell)
{
    pthread_mutex_lock(&uct_mlx5_registers_lock);
    if (--doorbell->reg->users == 0) {
        ucs_list_del(&doorbell->reg->link);
        free(doorbell->reg);
    }
    pthread_mutex_unlock(&uct_mlx5_registers_lock);
}

ucs_status_t uct_mlx5_doorbell_write(const uct_mlx5_doorbell_t *doorbell, const char *wqe,
                                     size_t size)
{
    const uct_mlx5_ring_t *ring = doorbell->ring;
    uct_mlx5_register_t *reg = doorbell->reg;

    if (doorbell->lock != NULL) {
        pthread_mutex_lock(doorbell->lock);
    }

    /*
     * Orders the doorbell record before the register. The lock does not order write-combined
     * stores.
     */
    const uintptr_t half = reg->half;
    ucs_fence_wc_start();
    if (size != 0 && size <= doorbell->max_blueflame) {
        for (size_t offset = 0; offset < size; offset += UCT_MLX5_BLOCK) {
            uct_mlx5_doorbell_copy(doorbell, half + offset,
                                   uct_mlx5_ring_at(ring, 0, wqe - ring->blocks + offset));
        }
    } else {
        uint64_t first_word;
        memcpy(&first_word, wqe, sizeof(first_word));
        *(volatile uint64_t *)half = first_word;
    }

    if (reg->half_size != 0) {
        uct_mlx5_register_finish(reg, half);
    } else {
        ucs_fence_wc_flush(); /* a register without halves may be shared without a lock */
    }

    if (doorbell->lock != NULL) {
        pthread_mutex_unlock(doorbell->lock);
    }
    return UCS_OK;
}
