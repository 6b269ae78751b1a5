/* From a route's lanes and the user's settings to its model, and from that to its tables. */
#include <ucp/core/worker.h>

#include <ucs/config/value.h>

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

    /* A short send on a byte stream could be left half written, with no completion to say so. */
    return (ucp_lane_model_t){
        .overhead = attr->overhead,
        .latency = (ours->latency + key->latency) / 2,
        .bandwidth = ucs_min(ours->bandwidth, key->bandwidth),
        .registration = iface->md->transient_reg_cost,
        .copies_by_cpu =
            worker->context->resources[key->resource].desc.dev_type != UCT_DEVICE_TYPE_NET,
        .am = {is_stream ? 0 : ucs_min(attr->cap.am.max_short, max_copy), max_copy,
               is_stream ? SIZE_MAX : 0},
        .put = {attr->cap.put.max_short, attr->cap.put.max_bcopy, attr->cap.put.max_zcopy},
        .get = {0, attr->cap.get.max_bcopy, attr->cap.get.max_zcopy}};
}

static size_t ucp_table_limit(const ucp_proto_table_t *table, ucp_proto_t first)
{
    return table->ranges[0].proto == first ? table->ranges[0].max + 1 : 0;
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
    model->copy_bandwidth = uct_bandwidth_or(settings->copy_bandwidth, UCP_DEFAULT_COPY_BANDWIDTH);
    model->copy_threshold = settings->copy_threshold;
    model->zcopy_threshold = settings->zcopy_threshold;
    model->rndv_threshold =
        route->key.is_same_host ? settings->rndv_threshold.intra : settings->rndv_threshold.inter;
    model->scheme = settings->rndv_scheme <= UCP_SCHEME_BOTH ? settings->rndv_scheme : 0;

    for (ucp_operation_t operation = 0; operation < UCP_OPERATION_COUNT; operation++) {
        for (ucp_buffer_kind_t buffer = 0; buffer < UCP_BUFFER_KINDS; buffer++) {
            ucp_select_key_t key = {operation, buffer, UCS_MEMORY_TYPE_HOST};
            ucp_model_tabulate(model, &key, &route->tables[operation][buffer]);
        }
    }

    route->short_limit =
        ucp_table_limit(&route->tables[UCP_OPERATION_SEND][UCP_BUFFER_CONTIGUOUS], UCP_PROTO_SHORT);
    if (route->key.bulk == UCP_LANE_ORDERED) {
        route->short_put_limit = ucp_table_limit(
            &route->tables[UCP_OPERATION_PUT][UCP_BUFFER_CONTIGUOUS], UCP_PROTO_RMA_SHORT);
    }

    ucs_ternary_auto_value_t print;
    if (ucs_value_parse(UCS_SETTING_TERNARY, NULL, settings->print_protocols, &print) != UCS_OK ||
        print == UCS_YES) {
        ucp_route_print(worker, route, "", stdout);
        fflush(stdout);
    }
}
