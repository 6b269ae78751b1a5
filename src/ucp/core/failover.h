/*
 * UCP_ERR_HANDLING_MODE_FAILOVER: an ordered lane that outlives the loss of all but one path.
 *
 * Every message goes as a numbered record, and a copy is kept until the peer has acknowledged it.
 * One path carries the records. When that fails, the next one starts again from the oldest copy,
 * and the peer drops what it has had. Each path keeps its order, so there is never a gap, and the
 * two directions need not agree on anything. An end that gets a record, or a hello that announces
 * them, sends its own in the same way.
 */
#ifndef UCP_FAILOVER_H
#define UCP_FAILOVER_H

#include <ucp/core/receive.h>

/* Does nothing unless the endpoint is ready, and has several paths. */
void ucp_failover_start(ucp_ep_h ep);

/* In the place of uct_ep_am_bcopy() on the ordered lane. */
ssize_t ucp_failover_send(ucp_ep_h ep, uint8_t id, uct_pack_callback_t pack, void *arg);

/* Opens paths, sends again and acknowledges, as is due. */
void ucp_failover_attend(ucp_ep_h ep);

/* Whether the peer is known to have every message. */
bool ucp_failover_is_acknowledged(const ucp_ep_t *ep);

void ucp_failover_on_record(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_failover_free(ucp_ep_h ep);

#endif
