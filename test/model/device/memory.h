/* The client's memory as the adapter reaches it: through keys, in lists of checked pieces. */
#ifndef MODEL_MEMORY_H
#define MODEL_MEMORY_H

#include "model.h"

struct model_pieces {
    unsigned count;
    struct {
        uint8_t *start;
        uint32_t length;
    } piece[MODEL_MAX_SEND_WQE / MODEL_SEGMENT];
};

static inline uint32_t model_segment_length(const struct mlx5_wqe_data_seg *segment)
{
    uint32_t count = be32toh(segment->byte_count);

    return count == 0 ? 1u << 31 : count;
}

static inline void model_pieces_add(struct model_pieces *pieces, uint8_t *start, uint32_t length)
{
    pieces->piece[pieces->count].start = start;
    pieces->piece[pieces->count++].length = length;
}

bool model_memory_is_mapped(uint64_t start, uint64_t length, bool writable);
void model_mr_free(struct model_object *object);

/*
 * Appends a range to the list if the key grants these IBV_ACCESS_* rights over it within the
 * protection domain. Returns NULL, or the reason why not.
 */
const char *model_pieces_add_keyed(struct model_pieces *pieces, const struct model_object *pd,
                                   uint32_t key, uint64_t address, uint32_t length,
                                   unsigned rights);

void model_pieces_read(const struct model_pieces *pieces, uint32_t offset, uint8_t *data,
                       uint32_t length);
void model_pieces_write(const struct model_pieces *pieces, uint32_t offset, const uint8_t *data,
                        uint32_t length);

#endif
