/*
 * Polls a completion queue (CQ) directly in its ring of CQEs. The worker's thread does this, and
 * the async thread during a spill.
 */
#pragma once

#include <ucs/arch/cpu.h>

#include <infiniband/mlx5dv.h>

typedef struct {
    char *next;    /* the next CQE, which is the last 64 bytes of a 64- or 128-byte entry */
    uint8_t owner; /* the owner bit that the device writes during this lap of the ring */
    uint32_t stride;
    uint32_t consumed;
    uint32_t num_events;
    char *first;
    char *end;
    volatile __be32 *dbrec; /* doorbell record: the consumed count and the last arm request */
    volatile uint64_t *arm_register;
    uint32_t number;
} uct_mlx5_cq_t;

/* Takes a new CQ over from libmlx5. Returns 0 or an errno value. */
int uct_mlx5_cq_init(uct_mlx5_cq_t *cq, struct ibv_cq *verbs_cq);

/* Asks for an event at the first CQE that has not been consumed, even if it is already there. */
void uct_mlx5_cq_arm(uct_mlx5_cq_t *cq, bool errors_only);

/* Translates an error CQE's syndrome to a libibverbs status. */
enum ibv_wc_status uct_mlx5_cqe_cause(const struct mlx5_err_cqe *cqe);

UCS_INLINE bool uct_mlx5_cqe_has_owner(const char *cqe, uint8_t owner)
{
    const uint8_t *op_own = &((const struct mlx5_cqe64 *)cqe)->op_own;

    return ((__atomic_load_n(op_own, __ATOMIC_RELAXED) ^ owner) & MLX5_CQE_OWNER_MASK) == 0;
}

UCS_INLINE bool uct_mlx5_cq_is_ready(const uct_mlx5_cq_t *cq)
{
    return uct_mlx5_cqe_has_owner(cq->next, cq->owner);
}

/*
 * The same question for a worker that has not excluded a spill, which may be advancing the CQ. A
 * wrong answer is then harmless, since the spill has already given the worker an event to handle.
 */
UCS_INLINE bool uct_mlx5_cq_seems_ready(const uct_mlx5_cq_t *cq)
{
    return uct_mlx5_cqe_has_owner(__atomic_load_n(&cq->next, __ATOMIC_RELAXED),
                                  __atomic_load_n(&cq->owner, __ATOMIC_RELAXED));
}

/* Takes the CQE that is ready. It stays intact until uct_mlx5_cq_release(). */
UCS_INLINE struct mlx5_cqe64 *uct_mlx5_cq_take(uct_mlx5_cq_t *cq)
{
    struct mlx5_cqe64 *cqe = (struct mlx5_cqe64 *)cq->next;

    /* Orders the load of the owner bit before loads of the rest of the CQE and of its data. */
    ucs_fence_from_device();
    cq->consumed++;
    char *next = cq->next + cq->stride;
    if (ucs_unlikely(next == cq->end)) {
        next = cq->first;
        __atomic_store_n(&cq->owner, cq->owner ^ MLX5_CQE_OWNER_MASK, __ATOMIC_RELAXED);
    }
    __atomic_store_n(&cq->next, next, __ATOMIC_RELAXED); /* for uct_mlx5_cq_seems_ready() */
    return cqe;
}

UCS_INLINE void uct_mlx5_cq_release(uct_mlx5_cq_t *cq)
{
    /*
     * Orders our loads of the CQEs and their buffers, and any stores by a handler, before the
     * device reuses that memory.
     */
    ucs_fence_from_device();
    ucs_fence_to_device();
    cq->dbrec[0] = htobe32(cq->consumed & 0xffffff);
}

UCS_INLINE uint32_t uct_mlx5_cqe_qpn(const struct mlx5_cqe64 *cqe)
{
    return be32toh(cqe->sop_drop_qpn) & 0xffffff;
}

/*
 * Returns a message's data. The device puts a short message in the CQE itself, or in the first half
 * of a 128-byte entry.
 */
UCS_INLINE void *uct_mlx5_cqe_data(struct mlx5_cqe64 *cqe, void *buffer)
{
    if (cqe->op_own & MLX5_INLINE_SCATTER_32) {
        return cqe;
    }
    return cqe->op_own & MLX5_INLINE_SCATTER_64 ? cqe - 1 : buffer;
}
