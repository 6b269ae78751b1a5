/*
 * Posts buffers to a shared receive queue (SRQ), on the worker's thread or during a spill. The
 * queue is a linked list of entries, each with a fixed buffer, so posting a buffer links its entry
 * at the tail. The tail entry is not available to the device, which reads an entry's link when it
 * takes the entry.
 */
#pragma once

#include <uct/ib/mlx5/library.h>

#include <ucs/arch/cpu.h>

#include <errno.h>
#include <infiniband/mlx5dv.h>

typedef struct {
    char *entries;
    char *buffers;
    uint32_t entry_stride;
    uint32_t buffer_stride;
    struct mlx5_wqe_srq_next_seg *tail;
    uint16_t posted;
    volatile __be32 *dbrec;
} uct_mlx5_srq_t;

UCS_INLINE struct mlx5_wqe_srq_next_seg *uct_mlx5_srq_entry(const uct_mlx5_srq_t *srq,
                                                            uint16_t index)
{
    return (struct mlx5_wqe_srq_next_seg *)(srq->entries + (size_t)index * srq->entry_stride);
}

UCS_INLINE void *uct_mlx5_srq_buffer(const uct_mlx5_srq_t *srq, uint16_t index)
{
    return srq->buffers + (size_t)index * srq->buffer_stride;
}

UCS_INLINE void uct_mlx5_srq_append(uct_mlx5_srq_t *srq, uint16_t index)
{
    srq->tail->next_wqe_index = htobe16(index);
    srq->tail = uct_mlx5_srq_entry(srq, index);
    srq->posted++;
}

UCS_INLINE void uct_mlx5_srq_post(uct_mlx5_srq_t *srq)
{
    /* Orders the links, and the CQ's doorbell record that made room there, before this store. */
    ucs_fence_to_device();
    *srq->dbrec = htobe32(srq->posted);
}

/* Takes a new SRQ over from libmlx5, and fills it from `mr`. Returns 0 or an errno value. */
static inline int uct_mlx5_srq_init(uct_mlx5_srq_t *srq, struct ibv_srq *verbs_srq,
                                    const struct ibv_mr *mr, uint32_t buffer_stride)
{
    struct mlx5dv_srq layout = {0};
    int error = uct_mlx5_library_init_obj(&(struct mlx5dv_obj){.srq = {verbs_srq, &layout}},
                                          MLX5DV_OBJ_SRQ);

    if (error != 0 || layout.head != 0) {
        return error ?: EINVAL;
    }

    *srq = (uct_mlx5_srq_t){.entries = layout.buf,
                            .buffers = mr->addr,
                            .entry_stride = layout.stride,
                            .buffer_stride = buffer_stride,
                            .tail = layout.buf,
                            .dbrec = layout.dbrec};
    for (size_t index = 0; index <= layout.tail && index < mr->length / buffer_stride; index++) {
        struct mlx5_wqe_data_seg *pieces = (void *)(uct_mlx5_srq_entry(srq, index) + 1);
        mlx5dv_set_data_seg(pieces, buffer_stride, mr->lkey,
                            (uintptr_t)uct_mlx5_srq_buffer(srq, index));
        if (layout.stride > sizeof(*srq->tail) + sizeof(*pieces)) {
            mlx5dv_set_data_seg(pieces + 1, 0, MLX5_INVALID_LKEY, 0);
        }
        if (index > 0) {
            uct_mlx5_srq_append(srq, index);
        }
    }
    uct_mlx5_srq_post(srq);
    return 0;
}
