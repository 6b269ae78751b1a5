/* The start of an endpoint's life: pairing it with the peer's, and opening its lanes. */
#ifndef UCP_WIREUP_H
#define UCP_WIREUP_H

#include <ucp/core/receive.h>

/* Gives a new endpoint its route and its key. It is then UNUSED. Logs a failure. */
ucs_status_t ucp_wireup_bind(ucp_ep_h ep, const ucp_peer_address_t *peer, uint64_t key);

/* Takes the error handler and the user data, which are all that can change later. */
void ucp_wireup_set_user_fields(ucp_ep_h ep, const ucp_ep_params_t *params);

/* Connects two bound endpoints of one worker to each other. They are then READY, or have failed. */
void ucp_wireup_join(ucp_ep_h ep, ucp_ep_h twin);

/* Opens the ordered lane of an UNUSED endpoint, and puts a hello at the head of its sends. */
void ucp_wireup_greet(ucp_ep_h ep);

/* For a step that needs a lane. On false the step must wait, for the hello goes first. */
UCS_INLINE bool ucp_wireup_is_ready(ucp_ep_h ep)
{
    if (ucs_unlikely(ep->state == UCP_EP_UNUSED)) {
        ucp_wireup_greet(ep);
        return false;
    }
    return true;
}

void ucp_wireup_close_lanes(ucp_ep_h ep);

/* Ends the connection of an idle endpoint. It is then UNUSED, and its next use makes a new one. */
void ucp_wireup_disconnect(ucp_ep_h ep);

/* For an endpoint that is being retired. */
void ucp_wireup_forget(ucp_ep_h ep);
void ucp_wireup_cleanup(ucp_worker_h worker);

ucs_status_t ucp_wireup_on_hello(void *arg, void *data, size_t length, unsigned flags);
void ucp_wireup_on_bye(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);

#endif
