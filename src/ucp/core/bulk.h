/* A request's contiguous buffer on the bulk lane: what rendezvous and RMA have in common. */
#ifndef UCP_BULK_H
#define UCP_BULK_H

#include <ucp/core/request.h>

/*
 * Registers the buffer with these UCT_MD_MEM_ACCESS_* rights until the request completes, unless
 * the user's handle will do. On false there is no bulk lane for it, and the data must go as
 * messages.
 */
bool ucp_bulk_register(ucp_request_t *request, unsigned access);

/* Describes the registered buffer to the peer. */
void ucp_bulk_describe(const ucp_request_t *request, ucp_rndv_scheme_t scheme,
                       ucp_wire_buffer_t *buffer);

/* Makes a peer's buffer the other end of the request's transfers, if the bulk lane can reach it. */
bool ucp_bulk_target(ucp_request_t *request, const ucp_wire_buffer_t *buffer);

/*
 * Puts or gets from the data's offset up to `end`, and advances the offset. Adds to the count of
 * the completion for each operation that is left in flight.
 */
ucs_status_t ucp_bulk_move(ucp_request_t *request, bool is_put, size_t end, uct_completion_t *comp);

void ucp_bulk_release(ucp_request_t *request);

#endif
