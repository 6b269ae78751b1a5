/*
 * Staging: device data passes through host memory in chunks, so that the GPU's copy of one chunk
 * overlaps the transport's work on the next. A request's chunks hang on its data's `stage`, and
 * each is counted in the request's completion while the GPU has it.
 */
#pragma once

#include <ucp/mem/copier.h>

/* How many chunks of one buffer the GPU is given ahead of the transport. */
#define UCP_STAGE_DEPTH 4

/*
 * Copies out the chunks at the data's offset. Returns UCS_OK once ucp_data_pack() has bytes to
 * give, and UCS_ERR_NO_RESOURCE until then. The caller has a count of its own in the completion.
 */
ucs_status_t ucp_stage_out(ucp_copier_t *copier, ucp_data_t *data, uct_completion_t *comp);

/* Starts the first chunk early. Returns false if pinned memory is short. */
bool ucp_stage_read_ahead(ucp_copier_t *copier, ucp_data_t *data, uct_completion_t *comp);

/* ucp_data_unpack() for device data. The caller will bring `more` bytes that follow these. */
ucs_status_t ucp_stage_in(ucp_copier_t *copier, ucp_data_t *data, const void *source, size_t length,
                          size_t more, uct_completion_t *comp);

/* Gives up to `max` of the bytes that ucp_stage_out() has found ready. */
size_t ucp_stage_pack(ucp_data_t *data, void *dest, size_t max);

void ucp_stage_free(ucp_data_t *data);
