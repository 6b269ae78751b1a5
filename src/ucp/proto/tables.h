/* Looking up the protocol for an operation, and saying why. The worker's lock guards the tables. */
#ifndef UCP_TABLES_H
#define UCP_TABLES_H

#include <ucp/core/request.h>

/* Programs seldom flag their streams, but earlier operations that are still out give one away. */
UCS_INLINE ucp_select_key_t ucp_request_key(const ucp_request_t *request, ucp_operation_t operation)
{
    bool is_one_of_many = (request->flags & UCP_REQUEST_MULTI) || request->ep->requests > 1;

    return (ucp_select_key_t){operation, ucp_request_buffer_kind(request),
                              request->flags & UCP_REQUEST_FAST ? UCP_PATTERN_FAST
                              : is_one_of_many                  ? UCP_PATTERN_STREAM
                                                                : ucp_usual_pattern(operation),
                              UCS_MEMORY_TYPE_HOST};
}

UCS_INLINE const ucp_proto_table_t *ucp_route_table(const ucp_route_t *route, ucp_select_key_t key)
{
    return &route->tables[key.pattern][key.operation][key.buffer];
}

void ucp_route_tabulate(ucp_worker_h worker, const ucp_route_t *route, ucp_select_key_t key)
    __attribute__((cold));

UCS_INLINE ucp_proto_t ucp_ep_select(ucp_ep_h ep, ucp_select_key_t key, size_t size)
{
    const ucp_proto_table_t *table = ucp_route_table(ep->route, key);

    if (ucs_unlikely(table->ranges[0].lanes == 0)) {
        ucp_route_tabulate(ep->worker, ep->route, key);
    }
    return ucp_proto_lookup(table, size);
}

/* explain.c */

/* For a choice of UCP_PROTO_NONE: logs every refusal, and returns the error. */
ucs_status_t ucp_ep_refuse(ucp_ep_h ep, ucp_select_key_t key, size_t size) __attribute__((cold));

/* Prints one table if its title matches the pattern. With no stream it looks like the log. */
void ucp_route_print_table(ucp_worker_h worker, const ucp_route_t *route, ucp_select_key_t key,
                           const char *pattern, FILE *stream);

/* The same for each usual key of the context's features, and whether a key is one of those. */
void ucp_route_print(ucp_worker_h worker, const ucp_route_t *route, FILE *stream);
bool ucp_key_is_shown(ucp_worker_h worker, ucp_select_key_t key);

#endif
