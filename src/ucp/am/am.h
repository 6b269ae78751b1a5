/* Active messages as they arrive. */
#ifndef UCP_AM_H
#define UCP_AM_H

#include <ucp/core/receive.h>

void ucp_am_on_single(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_am_on_long(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_am_on_rts(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);

#endif
