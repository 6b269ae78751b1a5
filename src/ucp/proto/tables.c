/* From a route's lanes and the user's settings to its model, and from that to its tables. */
#include <ucp/proto/tables.h>

#include <ucp/proto/eager_sizes.h>

#include <ucs/config/value.h>
#include <ucs/debug/log.h>

#include <fnmatch.h>

#define UCP_DEFAULT_COPY_BANDWIDTH 12e9

/* One size of message for every path, so that any of them can take over from another. */
static size_t ucp_route_max_copy(ucp_worker_h worker, const ucp_route_key_t *key)
{
    size_t max = SIZE_MAX;

    ucp_for_each_lane (lane, key->paths) {
        max = ucs_min(max, ucs_min(worker->address.entries[key->lanes[lane].resource]->max_copy,
                                   key->lanes[lane].max_copy));
    }
    return max - (ucp_lanes_count(key->paths) > 1 ? sizeof(ucp_wire_record_t) : 0);
}

static ucp_lane_model_t ucp_route_model_lane(ucp_worker_h worker, const ucp_route_t *route,
                                             ucp_lane_t lane)
{
    const ucp_lane_key_t *key = &route->key.lanes[lane];
    const ucp_address_entry_t *ours = worker->address.entries[key->resource];
    const uct_base_iface_t *iface = route->ifaces[lane];
    const uct_iface_attr_t *attr = &iface->attr;
    size_t max_copy = ucp_route_max_copy(worker, &route->key);
    bool is_stream = iface->driver->ep_send != NULL;

    bool is_network =
        worker->context->resources[key->resource].desc.dev_type == UCT_DEVICE_TYPE_NET;

    /* An address states a device's latency and its distance from memory as one figure. */
    double both_sides = (double)ours->latency + key->latency;
    double latency = is_network ? ucs_min((float)attr->latency.c, key->latency) : both_sides / 2;

    /* A short send on a byte stream could be left half written, with no completion to say so. */
    return (ucp_lane_model_t){
        .overhead = attr->overhead,
        .latency = latency,
        .distance = both_sides - 2 * latency,
        .bandwidth = ucs_min(ours->bandwidth, key->bandwidth),
        .times = iface->costs.times.count > 0 ? &iface->costs.times : NULL,
        .registration = iface->md->transient_reg_cost,
        .first_registration = iface->md->attr.reg_cost,
        .copies_by_cpu = !is_network,
        .am = {is_stream ? 0 : ucs_min(attr->cap.am.max_short, max_copy), max_copy,
               is_stream ? SIZE_MAX : 0, 0},
        .put = {attr->cap.put.max_short, attr->cap.put.max_bcopy, attr->cap.put.max_zcopy,
                attr->cap.put.min_zcopy},
        .get = {0, attr->cap.get.max_bcopy, attr->cap.get.max_zcopy, attr->cap.get.min_zcopy}};
}

static uint16_t ucp_forbidden_protos(const ucs_config_allow_list_t *list, ucp_operation_t operation)
{
    uint16_t listed = 0;

    for (ucp_proto_t proto = 0; proto < UCP_PROTO_COUNT; proto++) {
        for (unsigned i = 0; i < list->array.count && ucp_proto_serves(proto, operation); i++) {
            if (fnmatch(list->array.names[i], ucp_proto_name(proto, operation), 0) == 0) {
                listed |= UCS_BIT(proto);
            }
        }
    }
    return list->mode == UCS_CONFIG_ALLOW_LIST_ALLOW ? ~listed : listed;
}

/* The sizes below the result take this protocol when no flag is given. */
static size_t ucp_route_limit(const ucp_route_t *route, ucp_operation_t operation,
                              ucp_proto_t first)
{
    ucp_select_key_t key = ucp_usual_key(operation);
    ucp_proto_table_t table;

    ucp_model_tabulate(&route->model, &key, 1, &table);
    return table.ranges[0].proto == first ? ucs_min(table.ranges[0].max, SIZE_MAX - 1) + 1 : 0;
}

/* Whether UCX_PROTO_INFO asks for all tables or none. Anything else is UCS_TRY. */
static ucs_ternary_auto_value_t ucp_route_prints(ucp_worker_h worker)
{
    ucs_ternary_auto_value_t prints;

    if (ucs_value_parse(UCS_SETTING_TERNARY, NULL, worker->context->settings.print_protocols,
                        &prints) != UCS_OK) {
        return UCS_TRY;
    }
    return prints == UCS_YES || (prints == UCS_AUTO && ucs_log_is_enabled(UCS_LOG_LEVEL_DEBUG))
               ? UCS_YES
               : UCS_NO;
}

void ucp_route_tabulate(ucp_worker_h worker, const ucp_route_t *route, ucp_select_key_t key)
{
    const char *asked = worker->context->settings.print_protocols;
    ucs_ternary_auto_value_t prints = ucp_route_prints(worker);

    ucp_model_tabulate(&route->model, &key, UINT_MAX,
                       (ucp_proto_table_t *)ucp_route_table(route, key));
    if (prints == UCS_TRY || (prints == UCS_YES && !ucp_key_is_shown(worker, key))) {
        ucp_route_print_table(worker, route, key,
                              prints == UCS_YES || ucs_text_is(asked, "used") ? "*" : asked, NULL);
    }
}

static void ucp_route_set_eager_sizes(ucp_route_t *route)
{
    ucp_model_t *model = &route->model;
    double bandwidth = model->ordered.bandwidth;

    model->scattered_rndv_floor = UCP_EAGER_IF_COPIED;
    if (model->ordered.am.max_zcopy > 0) {
        model->rndv_floor = UCP_EAGER_ON_TCP;
    } else if (model->ordered.copies_by_cpu) {
        bool has_single_copy = route->key.bulk != UCP_NO_LANE || route->key.is_loopback;
        model->rndv_floor = has_single_copy ? UCP_EAGER_BESIDE_CMA : UCP_EAGER_IF_COPIED;
    } else {
        model->rndv_floor = UCP_EAGER_ON_RDMA;
        if (bandwidth < UCP_EAGER_SLOW_BANDWIDTH) {
            route->buffered_limit =
                ucs_max((size_t)(bandwidth * UCP_EAGER_SLOW_SECONDS), UCP_EAGER_SLOW_LEAST);
        }
    }
}

void ucp_route_build(ucp_worker_h worker, ucp_route_t *route)
{
    const ucp_settings_t *settings = &worker->context->settings;
    ucp_model_t *model = &route->model;

    for (ucp_lane_t lane = 0; lane < route->key.lane_count; lane++) {
        model->lanes[lane] = ucp_route_model_lane(worker, route, lane);
    }
    model->ordered = model->lanes[UCP_LANE_ORDERED];
    if (route->key.bulk != UCP_NO_LANE) {
        model->bulk = model->lanes[route->key.bulk];
    }
    model->rails = route->key.rails;
    model->max_rndv_rails = settings->max_rndv_rails;
    model->max_rma_rails = settings->max_rma_rails;
    model->can_share_copy = route->ifaces[UCP_LANE_ORDERED]->driver->ep_shared_word != NULL &&
                            model->bulk.copies_by_cpu && !route->key.is_loopback;
    model->is_irrevocable =
        model->bulk.copies_by_cpu && !model->can_share_copy && !route->key.is_loopback;
    model->share_speedup = ucs_max(settings->share_speedup, 0.01);
    model->rndv_overhead = ucs_min(ucs_max(settings->rndv_overhead, 0.0), 1.0);
    model->copy_bandwidth = uct_bandwidth_or(settings->copy_bandwidth, UCP_DEFAULT_COPY_BANDWIDTH);
    model->copy_threshold = settings->copy_threshold;
    model->zcopy_threshold = settings->zcopy_threshold;
    model->rndv_threshold =
        route->key.is_same_host ? settings->rndv_threshold.intra : settings->rndv_threshold.inter;
    model->fast_rndv_floor = settings->fast_rndv_floor;
    ucp_route_set_eager_sizes(route);
    model->scheme = settings->rndv_scheme <= UCP_SCHEME_BOTH ? settings->rndv_scheme : 0;

    for (ucp_operation_t operation = 0; operation < UCP_OPERATION_COUNT; operation++) {
        model->forbidden[operation] = ucp_forbidden_protos(&settings->protocols, operation);
    }
    model->adapts = settings->adapts && model->can_share_copy && model->scheme == UCP_SCHEME_AUTO &&
                    model->forbidden[UCP_OPERATION_SEND] == 0;

    route->short_limit = ucp_route_limit(route, UCP_OPERATION_SEND, UCP_PROTO_SHORT);
    route->message_put_limit = ucp_route_limit(route, UCP_OPERATION_PUT, UCP_PROTO_RMA_MESSAGE);
    if (route->key.bulk == UCP_LANE_ORDERED) {
        route->short_put_limit = ucp_route_limit(route, UCP_OPERATION_PUT, UCP_PROTO_RMA_SHORT);
    }
    if (ucp_route_prints(worker) == UCS_YES) {
        ucp_route_print(worker, route, NULL);
    }
}
