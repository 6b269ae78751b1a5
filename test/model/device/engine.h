/* The parts that execute work: the WQE decoder, the requester and the responder. */
#ifndef MODEL_ENGINE_H
#define MODEL_ENGINE_H

#include "fabric.h"
#include "queues.h"

/* A send WQE, copied out of its ring and decoded. */
struct model_wqe {
    uint8_t opcode;
    uint8_t flags;
    uint16_t num_blocks;
    uint32_t length;
    uint32_t rkey;
    uint64_t remote_address;
    struct model_atomic atomic;
    const struct mlx5_wqe_av *path; /* UD only */
    bool is_global;
    uint8_t *data, *end; /* the data segments */
    union {
        struct mlx5_wqe_ctrl_seg control;
        uint64_t words[MODEL_MAX_SEND_WQE / sizeof(uint64_t)];
        uint8_t bytes[MODEL_MAX_SEND_WQE];
    };
};

static inline size_t model_wqe_size(const struct mlx5_wqe_ctrl_seg *control)
{
    return (be32toh(control->qpn_ds) & 0x3f) * MODEL_SEGMENT;
}

static inline bool model_is_send(uint8_t opcode)
{
    return opcode == MLX5_OPCODE_SEND || opcode == MLX5_OPCODE_SEND_IMM;
}

static inline bool model_is_write(uint8_t opcode)
{
    return opcode == MLX5_OPCODE_RDMA_WRITE || opcode == MLX5_OPCODE_RDMA_WRITE_IMM;
}

static inline bool model_is_compare_swap(uint8_t opcode)
{
    return opcode == MLX5_OPCODE_ATOMIC_CS || opcode == MLX5_OPCODE_ATOMIC_MASKED_CS;
}

static inline bool model_is_atomic(uint8_t opcode)
{
    return model_is_compare_swap(opcode) || opcode == MLX5_OPCODE_ATOMIC_FA ||
           opcode == MLX5_OPCODE_ATOMIC_MASKED_FA;
}

/* Whether data comes back, which takes one of the QP's read resources. */
static inline bool model_is_fetch(uint8_t opcode)
{
    return opcode == MLX5_OPCODE_RDMA_READ || model_is_atomic(opcode);
}

/* wqe.c */
void model_wqe_copy(const struct model_send_queue *sq, uint16_t index, uint8_t *to, size_t size);
struct model_fault model_wqe_decode(const struct model_qp *qp, uint16_t index,
                                    struct model_wqe *wqe);
struct model_fault model_wqe_resolve(const struct model_qp *qp, const struct model_wqe *wqe,
                                     struct model_pieces *pieces);

/* send.c */
void model_requester_read_record(struct model_qp *qp);
bool model_requester_progress(void);

/* retire.c */
void model_requester_complete(struct model_qp *qp, const struct model_wqe *wqe,
                              const uint8_t *result);
void model_requester_fail(struct model_qp *qp, struct model_fault fault);
bool model_requester_flush(struct model_qp *qp);
void model_requester_time_out(struct model_qp *qp);
void model_requester_take_answer(const struct model_packet *answer);
void model_requester_lose_node(unsigned node);

/* responder.c. Returns false if the link lacks room for the answer; the packet must come again. */
bool model_responder_serve(struct model_link *link, struct model_packet *packet);

/* atomic.c */
void model_atomic_execute(const struct model_packet *request, void *target, uint8_t *result,
                          bool is_global);

#endif
