/* The one warning of a process that an active RDMA port goes unused, with the cause and the cure.
 */
#ifndef UCP_FALLBACK_H
#define UCP_FALLBACK_H

#include <ucp/wireup/route.h>

/* Warns if the route leads to another host with no RDMA lane, though the settings allow one. */
void ucp_fallback_check_route(ucp_worker_h worker, const ucp_peer_address_t *peer,
                              const ucp_route_t *route);

/* Warns if the settings allow an active port that no transport can use. */
void ucp_fallback_check_ports(ucp_context_h context);

#endif
