/* An endpoint's stream of bytes: what has arrived, and the receives that wait for more. */
#ifndef UCP_STREAM_H
#define UCP_STREAM_H

#include <ucp/core/receive.h>

void ucp_stream_on_message(ucp_ep_h ep, const ucp_wire_head_t *head, ucp_payload_t payload);
void ucp_stream_append(ucp_ep_h ep, ucp_payload_t piece);

/* Puts the endpoint on the list for ucp_stream_worker_poll(), or takes it off, as is due. */
void ucp_stream_note_readable(ucp_ep_h ep);

void ucp_stream_cancel(ucp_request_t *request);

/* Ends every waiting receive. What has arrived stays readable. */
void ucp_stream_abort(ucp_ep_h ep, ucs_status_t status);
void ucp_stream_discard(ucp_ep_h ep);

#endif
