/*
 * Messages take effect in order, but a put or an atomic in device memory ends only some time after
 * its handler. Meanwhile its request pauses the endpoint: later messages are kept in a backlog, and
 * delivered when the last such request has ended.
 */
#pragma once

#include <ucp/core/request.h>

/*
 * For a request of our own whose message has arrived whole. Its callback must end with
 * ucp_backlog_resume(). While all such requests have the same tag, a message may join them if its
 * kind's `pause_tag` gives that too.
 */
void ucp_backlog_pause(ucp_request_t *request, uint64_t tag);

/* Does nothing for a request that has not paused the endpoint. */
void ucp_backlog_resume(ucp_ep_h ep, const ucp_request_t *request);

/* For a paused endpoint: keeps a message that has been checked. Returns false if it may pass. */
bool ucp_backlog_keep(ucp_ep_h ep, const ucp_message_kind_t *kind, const ucp_wire_head_t *head,
                      ucp_payload_t payload);

/* For a paused endpoint: fails it by this lane, once what arrived before has been delivered. */
void ucp_backlog_keep_failure(ucp_ep_h ep, uct_ep_h lane);
