/*
 * Listeners, and connecting by socket address. The socket only swaps worker addresses; traffic then
 * takes the best lanes, as if the user had swapped them.
 *
 *     client                                     server
 *     key, client id, worker address      ->     the user accepts or rejects
 *     chooses the lanes                   <-     status, worker address
 *     hello on the ordered lane           ->     opens its end
 *     an empty frame, and closes          ->     so that the close is not taken for a failure
 *
 * Only the client opens connections, since a server may not be able to reach it.
 */
#ifndef UCP_SOCKADDR_H
#define UCP_SOCKADDR_H

#include <ucp/core/ep.h>

/* Each makes an endpoint in state CONNECTING, and logs a failure. */
ucs_status_t ucp_sockaddr_connect(ucp_worker_h worker, const ucp_ep_params_t *params,
                                  ucp_ep_h *ep_p);
ucs_status_t ucp_sockaddr_accept(ucp_worker_h worker, ucp_conn_request_h request, ucp_ep_h *ep_p);

/* The hello has left the client or reached the server. These two do nothing for other endpoints. */
void ucp_sockaddr_on_greeted(ucp_ep_h ep);
void ucp_sockaddr_abort(ucp_ep_h ep);

unsigned ucp_sockaddr_progress(ucp_worker_h worker);
void ucp_sockaddr_cleanup(ucp_worker_h worker);

static inline uint64_t ucp_sockaddr_new_key(void)
{
    return ucs_align_down(ucs_sys_random64(), UCP_WIRE_KEY_STEP) | UCP_WIRE_KEY_SOCKADDR;
}

#endif
