/*
 * What a test may ask of the software mlx5 device in its own process (docs/model.md).
 * Nothing links with the model: mlx5_model_find() looks it up among the loaded libraries.
 * Any thread may call any of it.
 */
#ifndef MLX5_MODEL_H
#define MLX5_MODEL_H

#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>

/* The counts, each with its name in the counts file. A WQE is counted when it has succeeded. */
#define MLX5_MODEL_COUNT_LIST(X)                                                                   \
    X(NOP, nop)                                                                                    \
    X(SEND, send) /* RC only, with or without an immediate */                                      \
    X(WRITE, write)                                                                                \
    X(READ, read)                                                                                  \
    X(COMPARE_SWAP, compare_swap)                                                                  \
    X(FETCH_ADD, fetch_add)                                                                        \
    X(MASKED_COMPARE_SWAP, masked_compare_swap)                                                    \
    X(MASKED_FETCH_ADD, masked_fetch_add)                                                          \
    X(DATAGRAM, datagram) /* UD sends */                                                           \
    X(SEND_BYTES, send_bytes)                                                                      \
    X(WRITE_BYTES, write_bytes)                                                                    \
    X(READ_BYTES, read_bytes)                                                                      \
    X(SIGNALLED, signalled)             /* WQEs that asked for a CQE */                            \
    X(RECEIVE, receive)                 /* receive WQEs filled */                                  \
    X(CQE_SCATTER, cqe_scatter)         /* payloads delivered inside a CQE */                      \
    X(CQ_EVENT, cq_event)               /* completion events raised */                             \
    X(DOORBELL, doorbell)               /* plain doorbells caught */                               \
    X(BLUEFLAME, blueflame)             /* BlueFlame copies caught */                              \
    X(BLUEFLAME_EXACT, blueflame_exact) /* those of them that equalled the WQE in the ring */      \
    X(ERROR, error)                     /* faults, each of which is also logged */                 \
    X(FLUSHED, flushed)                 /* WQEs flushed, sends and receives */                     \
    X(RNR, rnr)                         /* times that a receiver was not ready */                  \
    X(TIMEOUT, timeout)                 /* times that a request got no answer */                   \
    X(DATAGRAM_LOST, datagram_lost)                                                                \
    X(REGISTRATION, registration)                 /* memory regions made */                        \
    X(GPU_REGISTRATION, gpu_registration)         /* those of GPU memory */                        \
    X(DMABUF_REGISTRATION, dmabuf_registration)   /* those by a dma-buf */                         \
    X(RELAXED_REGISTRATION, relaxed_registration) /* those with PCIe relaxed ordering */           \
    X(GPU_READ_BYTES, gpu_read_bytes) /* that the device has read from GPUs, for any side */       \
    X(GPU_WRITE_BYTES, gpu_write_bytes)                                                            \
    X(QP, qp) /* queue pairs made */

#define MLX5_MODEL_COUNT_ENUMERATOR(upper, lower) MLX5_MODEL_##upper,
enum mlx5_model_count {
    MLX5_MODEL_COUNT_LIST(MLX5_MODEL_COUNT_ENUMERATOR) MLX5_MODEL_NUM_COUNTS
};

#define MLX5_MODEL_ANY (-1) /* every device, or every opcode */

struct mlx5_model {
    /* This process's count so far, on the device mlx5_<device>. */
    uint64_t (*count)(int device, enum mlx5_model_count which);

    /*
     * Fails the nth RC send WQE from now (1 is the next, 0 cancels) among those with this
     * MLX5_OPCODE_*. It is not executed, and completes with this MLX5_CQE_SYNDROME_*.
     */
    void (*fail_wqe)(unsigned nth, int opcode, uint8_t syndrome);

    /* Loses the next so many datagrams that this process sends. */
    void (*lose_datagrams)(unsigned count);

    /* While held, this process's send queues stand still, so that a test can fill them. */
    void (*hold_sends)(bool hold);

    /* Takes the port of mlx5_<device> down or up for this process, and raises the port event. */
    void (*set_port)(int device, bool up);

    /* Cuts or mends this process's link further out: the port stays up, and raises no event. */
    void (*set_link)(int device, bool up);

    /* Raises the fatal event on the device's open contexts, and stops all their QPs. */
    void (*fail_device)(int device);

    /* Each RC WQE that this process posts to the device waits once to twice this long. */
    void (*delay_sends)(int device, unsigned microseconds);

    /* An enum ibv_atomic_cap for the contexts opened from now on; MLX5_MODEL_ANY undoes it. */
    void (*set_atomics)(int capability);

    /* While held, answers to this process's requests stay on the wire, and datagrams pass them. */
    void (*hold_answers)(bool hold);

    /*
     * Adaptive routing: some RDMA writes to this process, and always the first of a burst, are
     * placed and acknowledged this much later. Writes and reads without a fence overtake them.
     */
    void (*reorder_writes)(unsigned microseconds);

    /*
     * A congested PCIe link: RDMA writes to this process through the device become visible this
     * long after they are acknowledged, or when a read, an atomic or a send follows through it.
     */
    void (*show_writes_late)(int device, unsigned microseconds);
};

/* Returns NULL unless the process runs under test/model/with-model. */
static inline const struct mlx5_model *mlx5_model_find(void)
{
    return (const struct mlx5_model *)dlsym(RTLD_DEFAULT, "mlx5_model_api");
}

#endif
