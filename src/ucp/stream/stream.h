/* An endpoint's stream of bytes: what has arrived, and the receives that wait for more. */
#pragma once

#include <ucp/core/request.h>

extern const ucp_feature_t ucp_stream_feature;

/* Puts the endpoint on the list for ucp_stream_worker_poll(), or takes it off, as is due. */
void ucp_stream_note_readable(ucp_ep_h ep);

void ucp_stream_cancel(ucp_request_t *request);

/* Ends every waiting receive. What has arrived stays readable. */
void ucp_stream_abort(ucp_ep_h ep, ucs_status_t status);

/* Frees what has arrived and has not been read. */
void ucp_stream_discard(ucp_ep_h ep);
