/* Tagged messages as they arrive. */
#ifndef UCP_TAG_H
#define UCP_TAG_H

#include <ucp/core/receive.h>

ucs_status_t ucp_tag_on_single(void *arg, void *data, size_t length, unsigned flags);
void ucp_tag_on_recorded(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_tag_on_long(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_tag_on_rts(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_tag_on_buffered_rts(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_tag_on_cancel(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);

#endif
