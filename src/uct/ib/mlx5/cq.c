/* The slow paths of a completion queue, on the worker's thread: setup, arming and errors. */
#include <uct/ib/mlx5/cq.h>

#include <uct/ib/mlx5/library.h>

int uct_mlx5_cq_init(uct_mlx5_cq_t *cq, struct ibv_cq *verbs_cq)
{
    struct mlx5dv_cq layout = {0};
    int error =
        uct_mlx5_library_init_obj(&(struct mlx5dv_obj){.cq = {verbs_cq, &layout}}, MLX5DV_OBJ_CQ);

    if (error != 0) {
        return error;
    }

    char *first = (char *)layout.buf + layout.cqe_size - sizeof(struct mlx5_cqe64);
    *cq = (uct_mlx5_cq_t){.next = first,
                          .stride = layout.cqe_size,
                          .first = first,
                          .end = first + (size_t)layout.cqe_cnt * layout.cqe_size,
                          .dbrec = layout.dbrec,
                          .arm_register = (uint64_t *)((char *)layout.cq_uar + MLX5_CQ_DOORBELL),
                          .number = layout.cqn};

    /* Mark every CQE as left from the previous lap, so that the owner bit alone shows a new one. */
    for (char *cqe = first; cqe != cq->end; cqe += cq->stride) {
        ((struct mlx5_cqe64 *)cqe)->op_own = MLX5_CQE_INVALID << 4 | MLX5_CQE_OWNER_MASK;
    }
    return 0;
}

void uct_mlx5_cq_arm(uct_mlx5_cq_t *cq, bool errors_only)
{
    /* Errors count as solicited events, and none of our sends is solicited. */
    uint32_t request = (cq->num_events & 3) << 28 | (cq->consumed & 0xffffff) |
                       (errors_only ? MLX5_CQ_DB_REQ_NOT_SOL : MLX5_CQ_DB_REQ_NOT);

    cq->dbrec[1] = htobe32(request);
    ucs_fence_wc_start(); /* orders the doorbell record before the register */
    *cq->arm_register = htobe64((uint64_t)request << 32 | cq->number);
    ucs_fence_wc_flush(); /* sends the request before the caller sleeps */
}

enum ibv_wc_status uct_mlx5_cqe_cause(const struct mlx5_err_cqe *cqe)
{
    static const uint8_t causes[] = {
        [MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR] = IBV_WC_LOC_LEN_ERR,
        [MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR] = IBV_WC_LOC_QP_OP_ERR,
        [MLX5_CQE_SYNDROME_LOCAL_PROT_ERR] = IBV_WC_LOC_PROT_ERR,
        [MLX5_CQE_SYNDROME_WR_FLUSH_ERR] = IBV_WC_WR_FLUSH_ERR,
        [MLX5_CQE_SYNDROME_BAD_RESP_ERR] = IBV_WC_BAD_RESP_ERR,
        [MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR] = IBV_WC_LOC_ACCESS_ERR,
        [MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR] = IBV_WC_REM_INV_REQ_ERR,
        [MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR] = IBV_WC_REM_ACCESS_ERR,
        [MLX5_CQE_SYNDROME_REMOTE_OP_ERR] = IBV_WC_REM_OP_ERR,
        [MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR] = IBV_WC_RETRY_EXC_ERR,
        [MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR] = IBV_WC_RNR_RETRY_EXC_ERR,
        [MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR] = IBV_WC_REM_ABORT_ERR,
    };

    return (cqe->syndrome < sizeof(causes) ? causes[cqe->syndrome] : 0) ?: IBV_WC_GENERAL_ERR;
}
