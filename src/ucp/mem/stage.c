#include <ucp/mem/stage.h>

#include <ucs/debug/log.h>

/* An eager message is one chunk, so that a failed copy sends none of it. */
static size_t ucp_stage_chunk_length(size_t left)
{
    return left <= UCP_COPY_MAX ? left : UCP_STAGE_CHUNK;
}

static size_t ucp_stage_chunk_end(const ucp_copy_t *chunk)
{
    ucs_assert(chunk != NULL);
    return chunk->data.offset + chunk->length;
}

/* Posts chunks until there are `depth`. Only a chunk that is needed now may take heap memory. */
static ucs_status_t ucp_stage_extend(ucp_copier_t *copier, ucp_data_t *data, unsigned depth,
                                     bool is_needed, uct_completion_t *comp)
{
    ucp_data_t next = *data;
    ucp_copy_t **chunk_p = &data->stage;

    for (unsigned i = 0; i < depth && ucp_data_left(&next) > 0; i++) {
        if (*chunk_p == NULL) {
            ucs_status_t status =
                ucp_copy_new(copier, &next, ucp_stage_chunk_length(ucp_data_left(&next)),
                             UCP_COPY_OUT, !is_needed || i > 0, chunk_p);
            if (status != UCS_OK) {
                return status;
            }
            ucp_copy_post(*chunk_p, comp);
        }
        ucp_data_skip(&next, ucp_stage_chunk_end(*chunk_p) - next.offset);
        chunk_p = &(*chunk_p)->next;
    }
    return UCS_OK;
}

ucs_status_t ucp_stage_out(ucp_copier_t *copier, ucp_data_t *data, uct_completion_t *comp)
{
    ucp_copy_t *chunk = data->stage;

    if (chunk != NULL && ucp_stage_chunk_end(chunk) == data->offset) {
        data->stage = chunk->next;
        ucp_copy_free(chunk);
    } else if (chunk != NULL && chunk->has_ended) {
        return chunk->status;
    }

    ucs_status_t status = ucp_stage_extend(copier, data, UCP_STAGE_DEPTH, true, comp);
    if (status != UCS_OK && status != UCS_ERR_NO_RESOURCE) {
        return status;
    }
    return data->stage == NULL      ? UCS_OK
           : data->stage->has_ended ? data->stage->status
                                    : UCS_ERR_NO_RESOURCE;
}

bool ucp_stage_read_ahead(ucp_copier_t *copier, ucp_data_t *data, uct_completion_t *comp)
{
    ucs_status_t status = ucp_stage_extend(copier, data, 1, false, comp);

    uct_completion_update_status(comp, status != UCS_ERR_NO_RESOURCE ? status : UCS_OK);
    return status == UCS_OK;
}

size_t ucp_stage_pack(ucp_data_t *data, void *dest, size_t max)
{
    const ucp_copy_t *chunk = data->stage;
    size_t length = ucs_min(max, ucp_stage_chunk_end(chunk) - data->offset);

    ucp_copy_once(dest, chunk->bytes + (data->offset - chunk->data.offset), length);
    ucp_data_skip(data, length);
    return length;
}

ucs_status_t ucp_stage_in(ucp_copier_t *copier, ucp_data_t *data, const void *source, size_t length,
                          size_t more, uct_completion_t *comp)
{
    while (length > 0) {
        if (data->stage == NULL) {
            ucs_status_t status = ucp_copy_new(copier, data, ucp_stage_chunk_length(length + more),
                                               UCP_COPY_IN, false, &data->stage);
            if (status != UCS_OK) {
                return status;
            }
        }

        ucp_copy_t *chunk = data->stage;
        size_t piece = ucs_min(length, ucp_stage_chunk_end(chunk) - data->offset);
        ucp_copy_once(chunk->bytes + (data->offset - chunk->data.offset), source, piece);
        ucp_data_skip(data, piece);
        source = (const char *)source + piece;
        length -= piece;
        if (data->offset == ucp_stage_chunk_end(chunk)) {
            data->stage = NULL;
            ucp_copy_post(chunk, comp);
        }
    }
    return UCS_OK;
}

void ucp_stage_free(ucp_data_t *data)
{
    while (data->stage != NULL) {
        ucp_copy_t *chunk = data->stage;
        data->stage = chunk->next;
        ucp_copy_free(chunk);
    }
}
