/* Tagged messages. */
#pragma once

#include <ucp/core/request.h>

extern const ucp_feature_t ucp_tag_feature;

/* Ends a receive that is posted and has not matched. */
void ucp_tag_cancel(ucp_request_t *request, ucs_status_t status);
