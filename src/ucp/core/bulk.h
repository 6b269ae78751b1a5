/* A request's contiguous buffer on the rails: what rendezvous and RMA have in common. */
#ifndef UCP_BULK_H
#define UCP_BULK_H

#include <ucp/core/request.h>

/* The rails, of those that are usable and alive, that the request's data should take. */
ucp_lanes_t ucp_bulk_choose(const ucp_request_t *request, ucp_lanes_t usable, bool is_rndv);

/*
 * A handle for a buffer on a lane, with these UCT_MD_MEM_ACCESS_* rights: the user's if that will
 * do, or else one to give back to the md, as *is_own_p then says.
 */
bool ucp_bulk_handle(ucp_ep_h ep, ucp_lane_t lane, void *buffer, size_t length, unsigned access,
                     const struct ucp_mem *given, uct_mem_h *memh_p, bool *is_own_p);

/*
 * Registers the buffer on bulk.lanes until the request completes, and takes out those where it
 * cannot. On false none is left, and the data must be copied.
 */
bool ucp_bulk_register(ucp_request_t *request, unsigned access);
void ucp_bulk_release(ucp_request_t *request);

/* Describes the registered buffer to the peer. */
void ucp_bulk_describe(const ucp_request_t *request, ucp_rndv_scheme_t scheme,
                       ucp_wire_buffer_t *buffer);

/* Makes a peer's buffer the other end of the transfer. Returns the rails that can reach it. */
ucp_lanes_t ucp_bulk_target(ucp_request_t *request, const ucp_wire_buffer_t *buffer);

/*
 * Puts or gets from the data's offset up to `end`, each rail its share, and advances the offset.
 * Adds to the count of the completion for each operation that is left in flight.
 */
ucs_status_t ucp_bulk_move(ucp_request_t *request, bool is_put, size_t end, uct_completion_t *comp);

/*
 * Makes the completion also wait until what has been written on these lanes is visible at the
 * target, so that another lane may tell of it. Never lacks a resource.
 */
ucs_status_t ucp_bulk_flush(ucp_request_t *request, ucp_lanes_t lanes, uct_completion_t *comp);

/* Readies bulk.transfer. The sequel is a step, and finds the outcome in bulk.transfer.status. */
void ucp_bulk_begin(ucp_request_t *request, ucp_step_t sequel);

/* How a step ends that has posted with that completion: the sequel runs once all of it is over. */
ucs_status_t ucp_bulk_end(ucp_request_t *request, ucs_status_t status);

/* Whether the rails are byte streams. Records know only one lane at a time. */
static inline bool ucp_bulk_is_by_parts(const ucp_ep_t *ep)
{
    return ep->route->key.bulk == UCP_NO_LANE && ep->failover == NULL;
}

/* Fills in the message for one rail's share. The part has its data, and awaits an answer. */
typedef void (*ucp_part_writer_t)(ucp_request_t *part, const ucp_request_t *whole, size_t offset);

/* For a step: sends a part on each of bulk.lanes. */
ucs_status_t ucp_bulk_send_parts(ucp_request_t *request, ucp_part_writer_t write);

#endif
