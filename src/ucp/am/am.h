/* Active messages. */
#pragma once

#include <ucp/core/feature.h>

extern const ucp_feature_t ucp_am_feature;

/* For a new worker, whose lanes all take messages of max_message bytes. Logs a failure. */
ucs_status_t ucp_am_configure(ucp_worker_h worker, size_t alignment, size_t max_message);

size_t ucp_am_max_header(ucp_worker_h worker);
