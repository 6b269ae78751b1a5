/* Looking up the protocol for an operation, and saying why. The worker's lock guards the tables. */
#pragma once

#include <ucp/core/request.h>

/* Programs seldom set MULTI_SEND, so other requests in flight also mean the streaming pattern. */
UCS_INLINE ucp_select_key_t ucp_request_key(const ucp_request_t *request, ucp_operation_t operation)
{
    bool is_one_of_many = (request->flags & UCP_REQUEST_MULTI) || request->ep->requests > 1;
    ucp_select_key_t key = {operation, UCP_BUFFER_SCATTERED, UCP_PATTERN_FAST,
                            request->data.memory_type};

    if (ucp_data_is_contiguous(&request->data)) {
        key.buffer = request->memh != NULL ? UCP_BUFFER_REGISTERED : UCP_BUFFER_CONTIGUOUS;
    }
    if (!(request->flags & UCP_REQUEST_FAST)) {
        key.pattern = is_one_of_many ? UCP_PATTERN_STREAM : ucp_usual_pattern(operation);
    }
    return key;
}

/* Fills in the model and the limits of a configuration that has its key and interfaces. */
void ucp_tables_init(ucp_worker_h worker, ucp_lane_config_t *config);

ucp_proto_t ucp_tables_build_and_select(ucp_ep_h ep, ucp_select_key_t key, size_t size)
    __attribute__((cold));

UCS_INLINE ucp_proto_t ucp_ep_select(ucp_ep_h ep, ucp_select_key_t key, size_t size)
{
    ucp_proto_tables_t *tables = ep->config->tables[key.memory_type];
    const ucp_proto_table_t *table =
        tables != NULL ? &(*tables)[key.pattern][key.operation][key.buffer] : NULL;

    return ucs_likely(table != NULL && table->ranges[0].proto != UCP_PROTO_NONE)
               ? ucp_proto_lookup(table, size)
               : ucp_tables_build_and_select(ep, key, size);
}

/* tables_print.c */

#define UCP_TITLE_MAX 128
#define UCP_CELL_MAX  (UCP_MAX_RAILS * (UCP_LANE_NAME_MAX + 16))

/*
 * These two return their buffer. The second names the lanes, the stripe of each if several, and
 * what stages device memory for them.
 */
const char *ucp_key_title(ucp_worker_h worker, ucp_select_key_t key, char title[UCP_TITLE_MAX]);
const char *ucp_lanes_text(const ucp_lane_config_t *config, ucs_memory_type_t type,
                           ucp_proto_t proto, ucp_lanes_t lanes, char text[UCP_CELL_MAX]);

/* Whether the receiver may choose another protocol, from what it has measured. */
bool ucp_may_adapt(const ucp_lane_config_t *config, ucp_select_key_t key, ucp_proto_t proto,
                   size_t size);

/* For a choice of UCP_PROTO_NONE: logs every refusal, and returns the error. */
ucs_status_t ucp_ep_refuse(ucp_ep_h ep, ucp_select_key_t key, size_t size) __attribute__((cold));

/* Prints one table if its title matches the pattern. With no stream, it prints like the log. */
void ucp_table_print(ucp_worker_h worker, const ucp_lane_config_t *config, ucp_select_key_t key,
                     const char *pattern, FILE *stream);

/* Prints the tables that the context's features usually need, whose keys count as "shown". */
void ucp_tables_print(ucp_worker_h worker, const ucp_lane_config_t *config, FILE *stream);
bool ucp_key_is_shown(ucp_worker_h worker, ucp_select_key_t key);
