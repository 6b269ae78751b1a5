/* Reads a send WQE from its ring, and checks its form and its local keys. Changes nothing. */
#include "engine.h"

#define OPMOD_MASKED_4_BYTES 8
#define OPMOD_MASKED_8_BYTES 9
#define PATH_HAS_GRH         (1u << 30)

#define MALFORMED(why) MODEL_FAULT(LOCAL_QP_OP, why)

/* A WQE may wrap at any block. */
void model_wqe_copy(const struct model_send_queue *sq, uint16_t index, uint8_t *to, size_t size)
{
    for (size_t done = 0; done < size; done += MLX5_SEND_WQE_BB, index++) {
        memcpy(to + done, sq->ring + (size_t)(index % sq->size) * MLX5_SEND_WQE_BB,
               model_min(size - done, MLX5_SEND_WQE_BB));
    }
}

/* Steps over a segment. The caller finds out later if that has passed the end of the WQE. */
static const void *take(struct model_wqe *wqe, size_t size)
{
    wqe->data += size;
    return wqe->data - size;
}

static uint64_t take_operand(struct model_wqe *wqe, uint32_t width)
{
    return width == sizeof(uint64_t) ? be64toh(*(const uint64_t *)take(wqe, width))
                                     : be32toh(*(const uint32_t *)take(wqe, width));
}

static void take_operands(struct model_wqe *wqe, uint32_t width)
{
    struct model_atomic *atomic = &wqe->atomic;

    *atomic = (struct model_atomic){.swap_mask = UINT64_MAX, .compare_mask = UINT64_MAX};
    atomic->swap_or_add = take_operand(wqe, width);
    if (wqe->opcode == MLX5_OPCODE_ATOMIC_MASKED_FA) {
        atomic->boundaries = take_operand(wqe, width);
        take(wqe, MODEL_SEGMENT - 2 * width);
        return;
    }

    atomic->compare = take_operand(wqe, width);
    if (wqe->opcode == MLX5_OPCODE_ATOMIC_MASKED_CS) {
        atomic->swap_mask = take_operand(wqe, width);
        atomic->compare_mask = take_operand(wqe, width);
    }
}

static void take_path(struct model_wqe *wqe)
{
    wqe->path = (const struct mlx5_wqe_av *)wqe->data;

    bool is_extended = be32toh(wqe->path->dqp_dct) & MLX5_EXTENDED_UD_AV;
    take(wqe, is_extended ? sizeof(*wqe->path) : MODEL_SEGMENT);
    wqe->is_global =
        is_extended && wqe->data <= wqe->end && (be32toh(wqe->path->grh_gid_fl) & PATH_HAS_GRH);
}

static bool is_inline(const struct mlx5_wqe_data_seg *segment)
{
    return be32toh(segment->byte_count) & MLX5_INLINE_SEG;
}

/* Returns the length of the data in a segment, and moves to the next segment. */
static uint32_t step(uint8_t **position)
{
    const struct mlx5_wqe_data_seg *segment = (const void *)*position;

    if (!is_inline(segment)) {
        *position += sizeof(*segment);
        return model_segment_length(segment);
    }

    uint32_t length = be32toh(segment->byte_count) & ~MLX5_INLINE_SEG;
    size_t size = sizeof(segment->byte_count) + model_min(length, MODEL_MAX_SEND_WQE);
    *position += (size + MODEL_SEGMENT - 1) / MODEL_SEGMENT * MODEL_SEGMENT;
    return length;
}

static struct model_fault measure_data(struct model_wqe *wqe, uint32_t max_length)
{
    uint8_t *position = wqe->data;
    uint64_t length = 0;

    while (position < wqe->end) {
        if (model_is_fetch(wqe->opcode) && is_inline((const void *)position)) {
            return MALFORMED("a read or atomic has inline data");
        }
        length += step(&position);
    }

    if (position != wqe->end) {
        return MALFORMED("its segments overrun the size in its control segment");
    }
    if (length > max_length) {
        return MODEL_FAULT(LOCAL_LENGTH, "the message is too long (a count of 0 means 2 GiB)");
    }

    wqe->length = length;
    return MODEL_OK;
}

static struct model_fault decode_atomic(struct model_wqe *wqe, uint8_t opmod)
{
    const uint32_t width = opmod == OPMOD_MASKED_4_BYTES ? sizeof(uint32_t) : sizeof(uint64_t);

    take_operands(wqe, width);
    struct model_fault fault = measure_data(wqe, width);
    if (fault.syndrome == 0 && wqe->length != width) {
        return MODEL_FAULT(LOCAL_LENGTH, "the result buffer is shorter than the atomic");
    }
    return fault;
}

static struct model_fault decode_segments(const struct model_qp *qp, struct model_wqe *wqe)
{
    const uint8_t opmod = be32toh(wqe->control.opmod_idx_opcode) >> 24;
    const bool is_masked =
        wqe->opcode == MLX5_OPCODE_ATOMIC_MASKED_CS || wqe->opcode == MLX5_OPCODE_ATOMIC_MASKED_FA;

    if (is_masked ? opmod != OPMOD_MASKED_4_BYTES && opmod != OPMOD_MASKED_8_BYTES : opmod != 0) {
        return MALFORMED("the opcode does not take this modifier");
    }
    if (wqe->opcode == MLX5_OPCODE_NOP) {
        return MODEL_OK;
    }
    if (model_is_send(wqe->opcode) && qp->type == IBV_QPT_UD) {
        take_path(wqe);
        return measure_data(wqe, MODEL_MTU);
    }
    if (model_is_send(wqe->opcode)) {
        return measure_data(wqe, MODEL_MAX_MESSAGE);
    }
    if (qp->type == IBV_QPT_UD || !(model_is_write(wqe->opcode) || model_is_fetch(wqe->opcode))) {
        return MALFORMED("the QP does not have this opcode");
    }

    const struct mlx5_wqe_raddr_seg *remote = take(wqe, sizeof(*remote));
    wqe->remote_address = be64toh(remote->raddr);
    wqe->rkey = be32toh(remote->rkey);
    return model_is_atomic(wqe->opcode) ? decode_atomic(wqe, opmod)
                                        : measure_data(wqe, MODEL_MAX_MESSAGE);
}

/* Even for a malformed WQE, gives an opcode and a number of blocks within what was posted. */
struct model_fault model_wqe_decode(const struct model_qp *qp, uint16_t index,
                                    struct model_wqe *wqe)
{
    memset(wqe, 0, offsetof(struct model_wqe, bytes) + 2 * MLX5_SEND_WQE_BB);
    model_wqe_copy(&qp->sq, index, wqe->bytes, sizeof(wqe->control));

    const uint32_t first_word = be32toh(wqe->control.opmod_idx_opcode);
    const size_t size = model_wqe_size(&wqe->control);
    const uint16_t num_blocks = (size + MLX5_SEND_WQE_BB - 1) / MLX5_SEND_WQE_BB;
    wqe->opcode = first_word;
    wqe->flags = wqe->control.fm_ce_se;
    wqe->num_blocks = model_min(num_blocks ?: 1, (uint16_t)(qp->sq.posted - index));

    if (wqe->num_blocks != num_blocks) {
        return MALFORMED("its size is zero, or more than the doorbell record covers");
    }
    if ((uint16_t)(first_word >> 8) != index) {
        return MALFORMED("its control segment has the wrong index");
    }
    if (be32toh(wqe->control.qpn_ds) >> 8 != qp->object.id) {
        return MALFORMED("its control segment names another QP");
    }

    model_wqe_copy(&qp->sq, index, wqe->bytes, size);
    wqe->data = wqe->bytes + sizeof(wqe->control);
    wqe->end = wqe->bytes + size;
    return decode_segments(qp, wqe);
}

/* Finds the local memory of a decoded WQE. Inline pieces point into the WQE itself. */
struct model_fault model_wqe_resolve(const struct model_qp *qp, const struct model_wqe *wqe,
                                     struct model_pieces *pieces)
{
    const unsigned rights = model_is_fetch(wqe->opcode) ? IBV_ACCESS_LOCAL_WRITE : 0;

    pieces->count = 0;
    for (uint8_t *position = wqe->data; position < wqe->end && wqe->length != 0;) {
        struct mlx5_wqe_data_seg *segment = (void *)position;
        uint32_t length = step(&position);
        if (is_inline(segment)) {
            model_pieces_add(pieces, (uint8_t *)segment + sizeof(segment->byte_count), length);
            continue;
        }

        const char *why = model_pieces_add_keyed(pieces, qp->pd, be32toh(segment->lkey),
                                                 be64toh(segment->addr), length, rights);
        if (why != NULL) {
            return MODEL_FAULT(LOCAL_PROT, why);
        }
    }
    return MODEL_OK;
}
