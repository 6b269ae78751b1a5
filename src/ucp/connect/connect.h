/*
 * The start and the end of a connection. The nth endpoint that A makes to B is paired with the nth
 * that B makes to A. If the peer speaks first, our end is made for it, and the user's
 * ucp_ep_create() later takes it over.
 */
#pragma once

#include <ucp/channel/channel.h>

#include <sys/socket.h>

extern const ucp_feature_t ucp_connect_feature;

/* Makes the endpoint that the parameters ask for, or takes it over. Logs a failure. */
ucs_status_t ucp_connect_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p);

/* The local and the remote socket address; or NULL for an endpoint made from a worker address. */
const struct sockaddr_storage *ucp_connect_sockaddrs(const ucp_ep_t *ep);

/* Starts to close an endpoint. It either says bye once its requests are over, or fails now. */
void ucp_connect_close(ucp_ep_h ep, bool by_force);

/* Gives a request a reference until the endpoint, which has failed, has been aborted. */
void ucp_connect_await_abort(ucp_ep_h ep, ucp_request_t *request);
