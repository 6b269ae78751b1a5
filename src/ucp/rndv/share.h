/*
 * A copy that both sides make, by claiming its chunks from a word in shared memory.
 *
 * The word is the receiver's, and holds a round and how many chunks of it are claimed. The receiver
 * takes chunks from the front and the sender from the back, so the receiver finishes alone if the
 * sender is busy computing. A sender that comes late finds another round, and does nothing.
 */
#ifndef UCP_SHARE_H
#define UCP_SHARE_H

#include <ucp/core/request.h>

/* Starts a round on the receiver's word. Returns false if there is no word. */
bool ucp_share_open(ucp_ep_h ep, uint32_t *round_p);

/* Copies chunks until none is left. Returns how many it claimed; after an error it claims on. */
uint32_t ucp_share_copy(ucp_request_t *request, bool is_sender, uint32_t round,
                        ucs_status_t *status_p);

uint32_t ucp_share_chunk_count(size_t length);

/*
 * ucp_bulk_move() for the put of a rendezvous. A copy by the CPU is guarded: none lands once the
 * receiver's endpoint has been aborted. Without a shared word that cannot be, and it is refused.
 */
ucs_status_t ucp_share_put(ucp_request_t *request, size_t end, uct_completion_t *comp);

/* Whether the peer has taken its buffers back. Ask after reading one. */
bool ucp_share_is_revoked(ucp_ep_h ep);

#endif
