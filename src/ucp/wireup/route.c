#include <ucp/wireup/route.h>

#include <ucp/core/worker.h>

#include <ucs/config/value.h>
#include <ucs/debug/log.h>

#include <stdlib.h>
#include <string.h>

/* A lane is judged by the time for a message of the size that its role is for. */
static const double ucp_lane_typical_size[] = {
    [UCP_LANE_ORDERED] = 1024, [UCP_LANE_BULK] = 1024 * 1024};

/* A way through a router may not exist at all, so it must be much better to be preferred. */
#define UCP_ROUTED_PENALTY 4

#define UCP_DEFAULT_COPY_BANDWIDTH 12e9

typedef struct {
    unsigned resource;
    const ucp_address_entry_t *entry; /* NULL if there is no candidate */
    double time;
    uint64_t tie_breaker;
} ucp_candidate_t;

static bool ucp_lane_qualifies(ucp_lane_t lane, const uct_base_iface_t *iface,
                               const ucp_address_entry_t *entry)
{
    const uint64_t one_sided = UCT_IFACE_FLAG_PUT_ZCOPY | UCT_IFACE_FLAG_GET_ZCOPY;
    const uct_md_attr_t *md = &iface->md->attr;

    if (lane == UCP_LANE_ORDERED) {
        return (iface->attr.cap.flags & UCT_IFACE_FLAG_AM_BCOPY) &&
               ucs_min(iface->attr.cap.am.max_bcopy, entry->max_copy) >= UCP_MIN_COPY;
    }
    return (iface->attr.cap.flags & one_sided) == one_sided && (md->cap.flags & UCT_MD_FLAG_REG) &&
           md->rkey_packed_size <= UCP_WIRE_MAX_KEY;
}

/* Everything here is symmetric in the two sides, so that they agree. */
static void ucp_lane_consider(ucp_worker_h worker, ucp_lane_t lane, unsigned resource,
                              const ucp_address_entry_t *theirs, ucp_candidate_t *best)
{
    const ucp_address_entry_t *ours = worker->address.entries[resource];
    const uct_base_iface_t *iface = worker->ifaces[resource];

    if (ours->transport != theirs->transport || ours->device_length != theirs->device_length ||
        ours->iface_length != theirs->iface_length || !ucp_lane_qualifies(lane, iface, theirs)) {
        return;
    }
    uct_reach_t reach =
        iface->driver->iface_reach(iface, theirs->bytes, ucp_address_entry_iface(theirs));
    if (reach == UCT_REACH_NONE) {
        return;
    }

    double size = ucp_lane_typical_size[lane];
    ucp_candidate_t candidate = {.resource = resource, .entry = theirs};
    candidate.time = iface->attr.overhead + (ours->latency + theirs->latency) / 2 +
                     size / ucs_min(ours->bandwidth, theirs->bandwidth);
    if (lane == UCP_LANE_BULK) {
        candidate.time += ucs_linear_func_apply(iface->md->attr.reg_cost, size);
    }
    candidate.time *= reach == UCT_REACH_ROUTED ? UCP_ROUTED_PENALTY : 1;
    memcpy(&candidate.tie_breaker, ucp_address_entry_iface(theirs), sizeof(uint64_t));
    candidate.tie_breaker ^= iface->id;

    if (best->entry == NULL || candidate.time < best->time ||
        (candidate.time == best->time && candidate.tie_breaker < best->tie_breaker)) {
        *best = candidate;
    }
}

static ucp_candidate_t ucp_lane_select(ucp_worker_h worker, const ucp_peer_address_t *peer,
                                       ucp_lane_t lane, const uct_base_iface_t *ours,
                                       uint64_t theirs)
{
    ucp_candidate_t best = {.resource = UCP_NO_RESOURCE};

    for (unsigned i = 0; i < worker->context->resource_count; i++) {
        for (unsigned j = 0; j < peer->head->count; j++) {
            if (ours == NULL ||
                (worker->ifaces[i] == ours && peer->entries[j]->resource == theirs)) {
                ucp_lane_consider(worker, lane, i, peer->entries[j], &best);
            }
        }
    }
    return best;
}

static void ucp_route_model_lane(ucp_worker_h worker, ucp_route_t *route, ucp_lane_t lane,
                                 ucp_lane_model_t *model)
{
    unsigned resource = route->key.lanes[lane].resource;
    if (resource == UCP_NO_RESOURCE) {
        return;
    }

    const ucp_address_entry_t *ours = worker->address.entries[resource];
    uct_base_iface_t *iface = route->ifaces[lane] = worker->ifaces[resource];
    const uct_iface_attr_t *attr = &iface->attr;
    size_t max_copy = ucs_min(ours->max_copy, route->key.lanes[lane].max_copy);
    bool is_stream = iface->driver->ep_send != NULL;

    /* A short send on a byte stream could be left half written, with no completion to say so. */
    *model = (ucp_lane_model_t){
        .overhead = attr->overhead,
        .latency = (ours->latency + route->key.lanes[lane].latency) / 2,
        .bandwidth = ucs_min(ours->bandwidth, route->key.lanes[lane].bandwidth),
        .registration = iface->md->attr.reg_cost,
        .copies_by_cpu = worker->context->resources[resource].desc.dev_type != UCT_DEVICE_TYPE_NET,
        .am = {is_stream ? 0 : ucs_min(attr->cap.am.max_short, max_copy), max_copy,
               is_stream ? SIZE_MAX : 0},
        .put = {attr->cap.put.max_short, attr->cap.put.max_bcopy, attr->cap.put.max_zcopy},
        .get = {0, attr->cap.get.max_bcopy, attr->cap.get.max_zcopy}};
}

static void ucp_route_build(ucp_worker_h worker, ucp_route_t *route)
{
    const ucp_settings_t *settings = &worker->context->settings;
    const uct_base_iface_t *ordered = worker->ifaces[route->key.lanes[UCP_LANE_ORDERED].resource];
    ucp_model_t *model = &route->model;

    ucp_route_model_lane(worker, route, UCP_LANE_ORDERED, &model->ordered);
    ucp_route_model_lane(worker, route, UCP_LANE_BULK, &model->bulk);
    model->can_share_copy = ordered->driver->ep_shared_word != NULL && model->bulk.copies_by_cpu &&
                            !route->key.is_loopback;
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

    const ucp_proto_table_t *sends = &route->tables[UCP_OPERATION_SEND][UCP_BUFFER_CONTIGUOUS];
    route->short_limit = sends->ranges[0].proto == UCP_PROTO_SHORT ? sends->ranges[0].max + 1 : 0;
}

static const ucp_route_t *ucp_route_get(ucp_worker_h worker, const ucp_route_key_t *key)
{
    ucp_route_t *route;
    for (route = worker->routes; route != NULL; route = route->next) {
        if (memcmp((const char *)&route->key, (const char *)key, sizeof(*key)) == 0) {
            return route;
        }
    }

    route = calloc(1, sizeof(*route));
    if (route == NULL) {
        ucs_error("no memory for an endpoint's protocol tables");
        return NULL;
    }
    route->key = *key;
    route->next = worker->routes;
    worker->routes = route;
    ucp_route_build(worker, route);

    char ordered[UCP_LANE_NAME_MAX], bulk[UCP_LANE_NAME_MAX];
    ucs_info("worker %s: new lanes: messages by %s, puts and gets by %s", worker->name,
             ucp_route_lane_name(worker, route, UCP_LANE_ORDERED, ordered),
             ucp_route_lane_name(worker, route, UCP_LANE_BULK, bulk));
    ucs_ternary_auto_value_t print;
    const char *asked = worker->context->settings.print_protocols;
    if (ucs_value_parse(UCS_SETTING_TERNARY, NULL, asked, &print) != UCS_OK || print == UCS_YES) {
        ucp_route_print(worker, route, "", stdout);
        fflush(stdout);
    }
    return route;
}

static void ucp_route_explain_unreachable(ucp_worker_h worker, const ucp_peer_address_t *peer)
{
    char tried[256] = "";

    for (unsigned i = 0; i < worker->context->resource_count; i++) {
        const uct_tl_resource_desc_t *desc = &worker->context->resources[i].desc;
        size_t used = strlen(tried);
        snprintf(tried + used, sizeof(tried) - used, " %s/%s", desc->tl_name, desc->dev_name);
    }
    ucs_error("the peer, on %s host, is unreachable: none of its %u transports can be reached by"
              "%s; check UCX_TLS and UCX_NET_DEVICES on both sides",
              peer->head->host_id == ucs_sys_host_id() ? "this" : "another", peer->head->count,
              tried);
}

ucs_status_t ucp_route_select(ucp_worker_h worker, const ucp_peer_address_t *peer,
                              const uct_base_iface_t *ours, uint64_t theirs, ucp_lanes_t *lanes)
{
    ucp_candidate_t chosen[] = {
        [UCP_LANE_ORDERED] = ucp_lane_select(worker, peer, UCP_LANE_ORDERED, ours, theirs),
        [UCP_LANE_BULK] = ucp_lane_select(worker, peer, UCP_LANE_BULK, NULL, 0)};
    if (chosen[UCP_LANE_ORDERED].entry == NULL) {
        ucp_route_explain_unreachable(worker, peer);
        return UCS_ERR_UNREACHABLE;
    }

    ucp_route_key_t key = {
        .bulk_is_ordered = chosen[UCP_LANE_BULK].resource == chosen[UCP_LANE_ORDERED].resource &&
                           chosen[UCP_LANE_BULK].entry == chosen[UCP_LANE_ORDERED].entry,
        .is_same_host = peer->head->host_id == worker->address.head->host_id,
        .is_loopback = peer->head->worker_id == worker->id};
    for (ucp_lane_t lane = 0; lane < UCP_LANE_COUNT; lane++) {
        const ucp_address_entry_t *entry = lanes->entries[lane] = chosen[lane].entry;
        key.lanes[lane].resource = chosen[lane].resource;
        if (entry != NULL) {
            key.lanes[lane].latency = entry->latency;
            key.lanes[lane].bandwidth = entry->bandwidth;
            key.lanes[lane].max_copy = entry->max_copy;
            key.lanes[lane].peer_md = entry->md;
        }
    }

    lanes->route = ucp_route_get(worker, &key);
    return lanes->route != NULL ? UCS_OK : UCS_ERR_NO_MEMORY;
}
