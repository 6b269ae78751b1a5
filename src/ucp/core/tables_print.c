/* The protocol tables in UCX's form, for UCX_PROTO_INFO, and the error when no protocol fits. */
#include <ucp/core/tables.h>

#include <ucp/model/adapt.h>

#include <ucs/config/value.h>
#include <ucs/debug/box.h>

#include <fnmatch.h>

_Static_assert(UCP_CELL_MAX <= UCS_BOX_TEXT_MAX && UCP_TITLE_MAX <= UCS_BOX_TEXT_MAX, "text fits");

const char *ucp_key_title(ucp_worker_h worker, ucp_select_key_t key, char title[UCP_TITLE_MAX])
{
    static const char *const operations[] = {
        "tagged message by ucp_tag_send*", "synchronous tagged message by ucp_tag_send_sync*",
        "remote memory write by ucp_put*", "remote memory read by ucp_get*"};
    static const char *const patterns[] = {"", "(multi)", "(fast-completion)"};
    static const char *const buffers[] = {"iov or generic ", "", "registered "};
    bool is_am = key.operation == UCP_OPERATION_SEND &&
                 !(worker->context->params.features & UCP_FEATURE_TAG);

    snprintf(title, UCP_TITLE_MAX, "%s%s %s %s%s memory",
             is_am ? "active message by ucp_am_send*" : operations[key.operation],
             key.pattern == ucp_usual_pattern(key.operation) ? "" : patterns[key.pattern],
             key.operation == UCP_OPERATION_GET ? "into" : "from", buffers[key.buffer],
             ucs_memory_type_names[key.memory_type]);
    return title;
}

bool ucp_may_adapt(const ucp_lane_config_t *config, ucp_select_key_t key, ucp_proto_t proto,
                   size_t size)
{
    return config->model.adapts && ucp_proto_is_rndv(proto) && key.buffer != UCP_BUFFER_SCATTERED &&
           key.memory_type == UCS_MEMORY_TYPE_HOST && size >= UCP_ADAPT_MIN_SIZE;
}

static const char *ucp_lane_config_place(const ucp_lane_config_t *config)
{
    return config->key.is_loopback    ? "self"
           : config->key.is_same_host ? "intra-node"
                                      : "inter-node";
}

const char *ucp_lanes_text(const ucp_lane_config_t *config, ucs_memory_type_t type,
                           ucp_proto_t proto, ucp_lanes_t lanes, char text[UCP_CELL_MAX])
{
    const uct_accel_t *accel = uct_ext_accel(type);
    double total = 0;

    ucp_for_each_lane (lane, lanes) {
        total += config->model.lanes[lane].bandwidth;
    }
    text[0] = '\0';
    if (lanes == 0 && accel != NULL) {
        snprintf(text, UCP_CELL_MAX, "%s/%s",
                 config->key.is_loopback ? accel->copy_name : accel->ipc_name, accel->name);
    }
    ucp_for_each_lane (lane, lanes) {
        if (ucp_lanes_count(lanes) > 1) {
            ucs_text_append(text, UCP_CELL_MAX, "%s%.0f%% on ", text[0] != '\0' ? " and " : "",
                            100 * config->model.lanes[lane].bandwidth / total);
        }
        ucs_text_append(text, UCP_CELL_MAX, "%s", config->ifaces[lane]->name);
    }
    if (accel != NULL && (ucp_proto_kind(proto) == UCP_KIND_EAGER ||
                          proto == UCP_PROTO_RNDV_MESSAGE || proto == UCP_PROTO_RMA_MESSAGE)) {
        ucs_text_append(text, UCP_CELL_MAX, ", staged by %s", accel->copy_name);
    }
    return text;
}

void ucp_table_print(ucp_worker_h worker, const ucp_lane_config_t *config, ucp_select_key_t key,
                     const char *pattern, FILE *stream)
{
    ucs_box_row_t rows[UCP_TABLE_MAX_RANGES + 1] = {{"Range", "Description", "Config"}};
    ucs_box_text_t titles[UCS_BOX_TITLES];
    char first[UCS_SIZE_TEXT_MAX], last[UCS_SIZE_TEXT_MAX];
    unsigned count = 1, number = 0;
    ucp_proto_table_t table;

    if (fnmatch(pattern, ucp_key_title(worker, key, titles[1]), FNM_CASEFOLD) != 0) {
        return;
    }
    for (const ucp_lane_config_t *older = config->next; older != NULL; older = older->next) {
        number++;
    }
    snprintf(titles[0], UCP_TITLE_MAX, "%s %s cfg#%u", worker->context->name,
             ucp_lane_config_place(config), number);

    ucp_model_tabulate(&config->model, &key, UINT_MAX, &table);
    for (size_t start = 0; count == 1 || start != 0; count++) {
        const ucp_proto_range_t *range = &table.ranges[count - 1];
        bool may_change = ucp_may_adapt(config, key, range->proto, range->max);
        sprintf(rows[count][0], "%s..%s", ucs_size_to_text(start, first, sizeof(first)),
                ucs_size_to_text(range->max, last, sizeof(last)));
        sprintf(rows[count][1], "%s%s", may_change ? "(?) " : "",
                ucp_proto_description(range->proto));
        if (range->proto != UCP_PROTO_NONE) {
            ucp_lanes_text(config, key.memory_type, range->proto, range->lanes, rows[count][2]);
        }
        start = range->max + 1;
    }
    ucs_box_print(titles, rows, count, stream);
}

bool ucp_key_is_shown(ucp_worker_h worker, ucp_select_key_t key)
{
    static const uint64_t features[] = {UCP_FEATURE_TAG | UCP_FEATURE_AM, UCP_FEATURE_TAG,
                                        UCP_FEATURE_RMA, UCP_FEATURE_RMA};

    return (worker->context->params.features & features[key.operation]) &&
           key.buffer == UCP_BUFFER_CONTIGUOUS && key.memory_type == UCS_MEMORY_TYPE_HOST &&
           (key.operation == UCP_OPERATION_SEND || key.pattern == ucp_usual_pattern(key.operation));
}

void ucp_tables_print(ucp_worker_h worker, const ucp_lane_config_t *config, FILE *stream)
{
    ucp_select_key_t key = {.buffer = UCP_BUFFER_CONTIGUOUS};

    for (; key.operation < UCP_OPERATION_COUNT; key.operation++) {
        for (key.pattern = 0; key.pattern < UCP_PATTERN_COUNT; key.pattern++) {
            if (ucp_key_is_shown(worker, key)) {
                ucp_table_print(worker, config, key, "*", stream);
            }
        }
    }
}

ucs_status_t ucp_ep_refuse(ucp_ep_h ep, ucp_select_key_t key, size_t size)
{
    char title[UCP_TITLE_MAX], reasons[1024] = "";

    for (ucp_proto_t proto = 0; proto < UCP_PROTO_COUNT; proto++) {
        if (ucp_proto_serves(proto, key.operation)) {
            ucs_text_append(reasons, sizeof(reasons), "; %s: %s",
                            ucp_proto_name(proto, key.operation),
                            ucp_model_estimate(&ep->config->model, &key, proto, size).refusal);
        }
    }
    ucs_error("no protocol fits a %s of %zu bytes%s", ucp_key_title(ep->worker, key, title), size,
              reasons);
    return UCS_ERR_UNSUPPORTED;
}
