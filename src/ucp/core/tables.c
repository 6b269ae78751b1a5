/* Building a lane configuration's cost model from its lanes and the settings, and its tables. */
#include <ucp/core/tables.h>

#include <ucp/model/eager_sizes.h>

#include <ucs/config/value.h>

#include <fnmatch.h>

#define UCP_DEFAULT_COPY_BANDWIDTH 12e9

/* All message lanes use the same maximum size, so that any of them can take over from another. */
static size_t ucp_lane_config_max_copy(ucp_worker_h worker, const ucp_lane_config_key_t *key)
{
    size_t max = SIZE_MAX;

    ucp_for_each_lane (lane, key->message_lanes) {
        max = ucs_min(max, ucs_min(worker->address.entries[key->lanes[lane].resource]->max_copy,
                                   key->lanes[lane].max_copy));
    }
    return max - (ucp_lanes_count(key->message_lanes) > 1 ? sizeof(ucp_wire_replay_t) : 0);
}

static ucp_lane_model_t ucp_lane_config_model_lane(ucp_worker_h worker,
                                                   const ucp_lane_config_t *config, ucp_lane_t lane)
{
    const ucp_lane_key_t *key = &config->key.lanes[lane];
    const ucp_address_entry_t *ours = worker->address.entries[key->resource];
    const ucp_iface_t *iface = config->ifaces[lane];
    const uct_iface_attr_t *attr = &iface->info.attr;
    size_t max_copy = ucp_lane_config_max_copy(worker, &config->key);
    bool is_stream = iface->info.is_byte_stream;

    /* An address states a device's latency and its distance from memory as one figure. */
    double both_sides = (double)ours->latency + key->latency;
    double latency =
        iface->info.copies_by_cpu ? both_sides / 2 : ucs_min((float)attr->latency.c, key->latency);

    /* A short send on a byte stream could be left half written, with no completion to say so. */
    return (ucp_lane_model_t){
        .overhead = attr->overhead,
        .latency = latency,
        .distance = both_sides - 2 * latency,
        .bandwidth = ucs_min(ours->bandwidth, key->bandwidth),
        .times = iface->info.times,
        .registration = iface->md_info->transient_reg_cost,
        .first_registration = iface->md_info->attr.reg_cost,
        .copies_by_cpu = iface->info.copies_by_cpu,
        .memory_types = iface->info.memory_types,
        .am = {is_stream ? 0 : ucs_min(attr->cap.am.max_short, max_copy), max_copy,
               is_stream ? SIZE_MAX : 0, 0},
        .put = {attr->cap.put.max_short, attr->cap.put.max_bcopy, attr->cap.put.max_zcopy,
                attr->cap.put.min_zcopy},
        .get = {0, attr->cap.get.max_bcopy, attr->cap.get.max_zcopy, attr->cap.get.min_zcopy}};
}

static uint32_t ucp_forbidden_protos(const ucs_config_allow_list_t *list, ucp_operation_t operation)
{
    uint32_t listed = 0;

    for (ucp_proto_t proto = 0; proto < UCP_PROTO_COUNT; proto++) {
        for (unsigned i = 0; i < list->array.count && ucp_proto_serves(proto, operation); i++) {
            if (fnmatch(list->array.names[i], ucp_proto_name(proto, operation), 0) == 0) {
                listed |= UCS_BIT(proto);
            }
        }
    }
    return list->mode == UCS_CONFIG_ALLOW_LIST_ALLOW ? ~listed : listed;
}

/* Returns the size below which an operation with no flags takes the protocol `first`. */
static uint32_t ucp_lane_config_limit(const ucp_lane_config_t *config, ucp_operation_t operation,
                                      ucp_proto_t first)
{
    ucp_select_key_t key = ucp_usual_key(operation);
    ucp_proto_table_t table;

    ucp_model_tabulate(&config->model, &key, 1, &table);
    return table.ranges[0].proto == first ? ucs_min(table.ranges[0].max, UINT32_MAX - 1UL) + 1 : 0;
}

/* Whether UCX_PROTO_INFO asks for all tables or none. A pattern or "used" gives UCS_TRY. */
static ucs_ternary_auto_value_t ucp_tables_are_printed(ucp_worker_h worker)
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

ucp_proto_t ucp_tables_build_and_select(ucp_ep_h ep, ucp_select_key_t key, size_t size)
{
    ucp_worker_h worker = ep->worker;
    ucp_lane_config_t *config = (ucp_lane_config_t *)ep->config;
    ucp_proto_tables_t **tables = &config->tables[key.memory_type];
    const char *asked = worker->context->settings.print_protocols;
    ucs_ternary_auto_value_t prints = ucp_tables_are_printed(worker);
    ucp_proto_table_t spare; /* without memory, the table serves only this choice */

    *tables = *tables ?: calloc(1, sizeof(**tables));
    ucp_proto_table_t *table =
        *tables != NULL ? &(**tables)[key.pattern][key.operation][key.buffer] : &spare;
    ucp_model_tabulate(&config->model, &key, UINT_MAX, table);
    if (prints == UCS_TRY || (prints == UCS_YES && !ucp_key_is_shown(worker, key))) {
        ucp_table_print(worker, config, key,
                        prints == UCS_YES || ucs_text_is(asked, "used") ? "*" : asked, NULL);
    }
    return ucp_proto_lookup(table, size);
}

static void ucp_lane_config_set_eager_sizes(ucp_lane_config_t *config)
{
    ucp_model_t *model = &config->model;
    double bandwidth = model->ordered.bandwidth;

    model->scattered_rndv_floor = UCP_EAGER_IF_COPIED;
    model->gpu_rndv_floor = UCP_EAGER_GPU;
    model->fast_gpu_rndv_floor = UCP_EAGER_GPU_FAST;
    model->nic_gpu_rndv_floor = UCP_EAGER_GPU_ON_RDMA;
    if (model->ordered.am.max_zcopy > 0) {
        model->rndv_floor = UCP_EAGER_ON_TCP;
        model->gpu_rndv_floor = UCP_EAGER_GPU_ON_TCP;
        model->fast_gpu_rndv_floor = UCP_EAGER_GPU_FAST_ON_TCP;
    } else if (model->ordered.copies_by_cpu) {
        bool has_single_copy = config->key.bulk != UCP_NO_LANE || config->key.is_loopback;
        model->rndv_floor = has_single_copy ? UCP_EAGER_BESIDE_CMA : UCP_EAGER_IF_COPIED;
    } else {
        model->rndv_floor = UCP_EAGER_ON_RDMA;
        if (bandwidth < UCP_EAGER_SLOW_BANDWIDTH) {
            config->buffered_limit =
                ucs_max((size_t)(bandwidth * UCP_EAGER_SLOW_SECONDS), UCP_EAGER_SLOW_LEAST);
        }
    }
}

static void ucp_lane_config_set_accels(ucp_context_h context, ucp_lane_config_t *config)
{
    unsigned type;

    ucs_for_each_bit (type, context->copied_types) {
        const uct_accel_t *accel = uct_ext_accel(type);
        bool is_mapped = config->key.is_same_host && (context->ipc_types & UCS_BIT(type));
        config->model.accels[type] = &accel->costs;
        if (accel->grant != NULL && (is_mapped || config->key.is_loopback)) {
            config->model.direct_types |= UCS_BIT(type);
        }
        if (accel->is_eager_on_ucx != NULL && accel->is_eager_on_ucx()) {
            config->model.gpu_rndv_floor = UCP_EAGER_GPU_BY_CPU;
        }
    }
}

void ucp_tables_init(ucp_worker_h worker, ucp_lane_config_t *config)
{
    const ucp_settings_t *settings = &worker->context->settings;
    ucp_model_t *model = &config->model;

    for (ucp_lane_t lane = 0; lane < config->key.lane_count; lane++) {
        model->lanes[lane] = ucp_lane_config_model_lane(worker, config, lane);
    }
    model->bulk = config->key.bulk;
    model->rails = config->key.rails & ~config->key.gpu_rail;
    model->max_rndv_rails = settings->max_rndv_rails;
    model->max_rma_rails = settings->max_rma_rails;
    model->can_share_copy = config->ifaces[UCP_LANE_ORDERED]->info.has_shared_word &&
                            ucp_model_bulk(model)->copies_by_cpu && !config->key.is_loopback;
    model->is_irrevocable =
        ucp_model_bulk(model)->copies_by_cpu && !model->can_share_copy && !config->key.is_loopback;
    model->share_speedup = ucs_max(settings->share_speedup, 0.01);
    model->rndv_overhead = ucs_min(ucs_max(settings->rndv_overhead, 0.0), 1.0);
    model->copy_bandwidth =
        settings->copy_bandwidth > 0 ? settings->copy_bandwidth : UCP_DEFAULT_COPY_BANDWIDTH;
    model->copy_threshold = settings->copy_threshold;
    model->zcopy_threshold = settings->zcopy_threshold;
    model->rndv_threshold =
        config->key.is_same_host ? settings->rndv_threshold.intra : settings->rndv_threshold.inter;
    model->fast_rndv_floor = settings->fast_rndv_floor;
    ucp_lane_config_set_eager_sizes(config);
    ucp_lane_config_set_accels(worker->context, config);
    model->scheme = ucp_settings_rndv_scheme(settings);

    for (ucp_operation_t operation = 0; operation < UCP_OPERATION_COUNT; operation++) {
        model->forbidden[operation] = ucp_forbidden_protos(&settings->protocols, operation);
    }
    model->adapts = settings->adapts && model->can_share_copy && model->scheme == UCP_PROTO_NONE &&
                    model->forbidden[UCP_OPERATION_SEND] == 0;

    config->short_limit = ucp_lane_config_limit(config, UCP_OPERATION_SEND, UCP_PROTO_SHORT);
    config->message_put_limit =
        ucp_lane_config_limit(config, UCP_OPERATION_PUT, UCP_PROTO_RMA_MESSAGE);
    if (config->key.bulk == UCP_LANE_ORDERED) {
        config->short_put_limit =
            ucp_lane_config_limit(config, UCP_OPERATION_PUT, UCP_PROTO_RMA_SHORT);
    }
    if (ucp_tables_are_printed(worker) == UCS_YES) {
        ucp_tables_print(worker, config, NULL);
    }
}
