/* A request's contiguous buffer on the rails: what rendezvous and RMA have in common. */
#pragma once

#include <ucp/channel/channel.h>

/* Those of the lanes that reach a type of device memory, and of them the nearest to that GPU. */
ucp_lanes_t ucp_transfer_nearest(const ucp_ep_t *ep, ucp_lanes_t lanes, ucs_memory_type_t type,
                                 ucs_sys_device_t gpu);

/* Chooses the rails for the request's data, among those that are usable and alive. */
ucp_lanes_t ucp_transfer_choose(const ucp_request_t *request, ucp_lanes_t usable, bool is_rndv);

/*
 * Gets a memory handle for a buffer on a lane, with these UCT_MD_MEM_ACCESS_* rights. It is the
 * user's if that is sufficient. Otherwise *is_own_p is set, and the caller must deregister it.
 */
bool ucp_transfer_handle(ucp_ep_h ep, ucp_lane_t lane, ucs_memory_type_t type, void *buffer,
                         size_t length, unsigned access, const struct ucp_mem *given,
                         uct_mem_h *memh_p, bool *is_own_p);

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

/*
 * Call this after ucp_transfer_begin() if the data goes to device memory. Such data takes another
 * PCIe path than the completion or message that reports it, and only a read on its own path pushes
 * it in. So once it has been moved, each rail reads a byte of it before the sequel runs.
 */
static inline void ucp_transfer_end_with_read(ucp_request_t *request, bool is_put)
{
    request->transfer.unread = request->transfer.lanes;
    request->transfer.reads_remote = is_put;
}

/* Has a lane read a byte of the peer's memory, as a part of transfer.comp. */
ucs_status_t ucp_transfer_read_remote(ucp_request_t *request, ucp_lane_t lane, uint64_t address,
                                      uct_rkey_t key);

/* A sequel that only returns the outcome. */
ucs_status_t ucp_transfer_outcome_step(ucp_request_t *request);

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
