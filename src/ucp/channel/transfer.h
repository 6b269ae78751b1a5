/* A request's contiguous buffer on the rails: what rendezvous and RMA have in common. */
#pragma once

#include <ucp/channel/channel.h>

/* Chooses the rails for the request's data, among those that are usable and alive. */
ucp_lanes_t ucp_transfer_choose(const ucp_request_t *request, ucp_lanes_t usable, bool is_rndv);

/*
 * Gets a memory handle for a buffer on a lane, with these UCT_MD_MEM_ACCESS_* rights. It is the
 * user's if that is sufficient. Otherwise *is_own_p is set, and the caller must deregister it.
 */
bool ucp_transfer_handle(ucp_ep_h ep, ucp_lane_t lane, void *buffer, size_t length, unsigned access,
                         const struct ucp_mem *given, uct_mem_h *memh_p, bool *is_own_p);

/*
 * Registers the buffer on transfer.lanes, and removes the lanes where that fails. Returns false if
 * none is left, so that the data must be copied. The caller has set transfer.registered to 0, and
 * the request's undo function calls ucp_transfer_release().
 */
bool ucp_transfer_register(ucp_request_t *request, unsigned access);
void ucp_transfer_release(ucp_request_t *request);

/* The rkeys of the registered buffer, one for each of transfer.lanes, as they go on the wire. */
size_t ucp_transfer_rkeys_length(const ucp_request_t *request);
void ucp_transfer_pack_rkeys(const ucp_request_t *request, char *dest);

/* Makes a peer's buffer the other end of the transfer. Returns the rails that can reach it. */
ucp_lanes_t ucp_transfer_set_target(ucp_request_t *request, const ucp_wire_buffer_t *buffer,
                                    const char *rkeys);

/*
 * Puts or gets from the data's offset up to `end`, each rail its stripe, and advances the offset.
 * Adds to the count of the completion for each operation that is left in flight.
 */
ucs_status_t ucp_transfer_move(ucp_request_t *request, bool is_put, size_t end,
                               uct_completion_t *comp);

/*
 * Makes the completion also wait until what has been written on these lanes is visible at the
 * target, so that another lane may report it. Never returns UCS_ERR_NO_RESOURCE.
 */
ucs_status_t ucp_transfer_flush(ucp_request_t *request, ucp_lanes_t lanes, uct_completion_t *comp);

/* Readies transfer.comp. The sequel is a step, and finds the outcome in transfer.comp.status. */
void ucp_transfer_begin(ucp_request_t *request, ucp_step_t sequel);

/* Ends a step that has posted with transfer.comp. The sequel runs when all of that completes. */
ucs_status_t ucp_transfer_end(ucp_request_t *request, ucs_status_t status);

/* Whether stripes go as messages on byte streams. A replay channel uses only one lane at a time. */
static inline bool ucp_transfer_is_by_parts(const ucp_ep_t *ep)
{
    return ep->config->key.bulk == UCP_NO_LANE && ep->channel->fixed_lane != 0;
}

/* Fills in the message for one rail's stripe. The part has its data, and awaits an answer. */
typedef void (*ucp_part_writer_t)(ucp_request_t *part, const ucp_request_t *whole, size_t offset);

/* Sends a part, which is a child request with one stripe, on each of transfer.lanes. For a step. */
ucs_status_t ucp_transfer_send_parts(ucp_request_t *request, ucp_part_writer_t write);
