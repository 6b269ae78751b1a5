/* What the files of this folder share. Only they know every feature. */
#pragma once

#include <ucp/core/ep.h>

/* features.c */
extern const ucp_feature_t *const ucp_features[UCP_SLOT_COUNT];
extern const struct ucp_protocol *const ucp_protocols[UCP_PROTO_COUNT];

/* ep.c: sets the error handler and the user data, the only parameters that can change later. */
void ucp_ep_set_user_fields(ucp_ep_h ep, const ucp_ep_params_t *params);

/*
 * address.c: each returns memory for the caller to free, or NULL. The address is packed once and
 * then copied, so that both sides of a connection choose lanes from the same numbers.
 */
ucp_address_head_t *ucp_address_pack(ucp_worker_h worker, uint64_t host_id);
ucp_address_head_t *ucp_address_copy(ucp_worker_h worker, bool network_only);
