/* What the model says of itself: the tables in UCX's form, one choice in full, and refusals. */
#include <ucp/proto/tables.h>

#include <ucp/proto/adapt.h>

#include <ucs/config/value.h>
#include <ucs/debug/log.h>

#include <fnmatch.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

#define UCP_CELL_MAX    (UCP_MAX_RAILS * (UCP_LANE_NAME_MAX + 16))
#define UCP_TITLE_MAX   128
#define UCP_PREFIX_MAX  128
#define UCP_TABLE_WIDTH 3

static const char *ucp_key_title(ucp_worker_h worker, ucp_select_key_t key, char *title)
{
    static const char *const operations[] = {
        "tagged message by ucp_tag_send*", "synchronous tagged message by ucp_tag_send_sync*",
        "remote memory write by ucp_put*", "remote memory read by ucp_get*"};
    static const char *const patterns[] = {"", "(multi)", "(fast-completion)"};
    static const char *const buffers[] = {"iov or generic ", "", "registered "};
    bool is_am = key.operation == UCP_OPERATION_SEND &&
                 !(worker->context->params.features & UCP_FEATURE_TAG);

    snprintf(title, UCP_TITLE_MAX, "%s%s %s %shost memory",
             is_am ? "active message by ucp_am_send*" : operations[key.operation],
             key.pattern == ucp_usual_pattern(key.operation) ? "" : patterns[key.pattern],
             key.operation == UCP_OPERATION_GET ? "into" : "from", buffers[key.buffer]);
    return title;
}

static bool ucp_may_adapt(const ucp_route_t *route, ucp_select_key_t key, ucp_proto_t proto,
                          size_t size)
{
    return route->model.adapts && ucp_proto_is_rndv(proto) && key.buffer != UCP_BUFFER_SCATTERED &&
           size >= UCP_ADAPT_MIN_SIZE;
}

static const char *ucp_route_place(const ucp_route_t *route)
{
    return route->key.is_loopback ? "self" : route->key.is_same_host ? "intra-node" : "inter-node";
}

/* One lane, or each with its share. */
static const char *ucp_lanes_text(ucp_worker_h worker, const ucp_route_t *route, ucp_lanes_t lanes,
                                  char text[UCP_CELL_MAX])
{
    char name[UCP_LANE_NAME_MAX];
    double total = 0;

    ucp_for_each_lane (lane, lanes) {
        total += route->model.lanes[lane].bandwidth;
    }
    text[0] = '\0';
    ucp_for_each_lane (lane, lanes) {
        if (ucp_lanes_count(lanes) > 1) {
            ucs_text_append(text, UCP_CELL_MAX, "%s%.0f%% on ", text[0] != '\0' ? " and " : "",
                            100 * route->model.lanes[lane].bandwidth / total);
        }
        ucs_text_append(text, UCP_CELL_MAX, "%s", ucp_route_lane_name(worker, route, lane, name));
    }
    return text;
}

static void ucp_print_rule(const char *prefix, const int *widths, FILE *stream)
{
    fprintf(stream, "%s+", prefix);
    for (int column = 0; column < UCP_TABLE_WIDTH; column++) {
        for (int i = 0; i < widths[column] + 2; i++) {
            fputc('-', stream);
        }
        fputc('+', stream);
    }
    fputc('\n', stream);
}

/* The first row is the heading. */
static void ucp_print_box(const char *prefix, char titles[2][UCP_TITLE_MAX],
                          char (*rows)[UCP_TABLE_WIDTH][UCP_CELL_MAX], unsigned count, FILE *stream)
{
    int widths[UCP_TABLE_WIDTH] = {0};

    for (unsigned i = 0; i < count * UCP_TABLE_WIDTH; i++) {
        unsigned column = i % UCP_TABLE_WIDTH;
        widths[column] = ucs_max(widths[column], (int)strlen(rows[i / UCP_TABLE_WIDTH][column]));
    }
    int sides = widths[0] + widths[2] + 6;
    int longest = ucs_max(strlen(titles[0]), strlen(titles[1]));
    widths[1] = ucs_max(widths[1], longest - sides);

    ucp_print_rule(prefix, widths, stream);
    for (unsigned i = 0; i < 2; i++) {
        fprintf(stream, "%s| %-*s |\n", prefix, sides + widths[1], titles[i]);
    }
    for (unsigned i = 0; i < count; i++) {
        if (i <= 1) {
            ucp_print_rule(prefix, widths, stream);
        }
        fprintf(stream, "%s| %*s | %-*s | %-*s |\n", prefix, widths[0], rows[i][0], widths[1],
                rows[i][1], widths[2], rows[i][2]);
    }
    ucp_print_rule(prefix, widths, stream);
}

void ucp_route_print_table(ucp_worker_h worker, const ucp_route_t *route, ucp_select_key_t key,
                           const char *pattern, FILE *stream)
{
    char rows[UCP_TABLE_MAX_RANGES + 1][UCP_TABLE_WIDTH][UCP_CELL_MAX] = {
        {"Range", "Description", "Config"}};
    char titles[2][UCP_TITLE_MAX], first[UCS_SIZE_TEXT_MAX], last[UCS_SIZE_TEXT_MAX];
    char prefix[UCP_PREFIX_MAX] = "# ";
    unsigned count = 1, number = 0;
    ucp_proto_table_t table;

    if (fnmatch(pattern, ucp_key_title(worker, key, titles[1]), FNM_CASEFOLD) != 0) {
        return;
    }
    for (const ucp_route_t *older = route->next; older != NULL; older = older->next) {
        number++;
    }
    snprintf(titles[0], UCP_TITLE_MAX, "%s %s cfg#%u", worker->context->name,
             ucp_route_place(route), number);

    ucp_model_tabulate(&route->model, &key, UINT_MAX, &table);
    for (size_t start = 0; count == 1 || start != 0; count++) {
        const ucp_proto_range_t *range = &table.ranges[count - 1];
        bool may_change = ucp_may_adapt(route, key, range->proto, range->max);
        sprintf(rows[count][0], "%s..%s", ucs_size_to_text(start, first, sizeof(first)),
                ucs_size_to_text(range->max, last, sizeof(last)));
        sprintf(rows[count][1], "%s%s", may_change ? "(?) " : "",
                ucp_proto_description(range->proto));
        ucp_lanes_text(worker, route, range->proto != UCP_PROTO_NONE ? range->lanes : 0,
                       rows[count][2]);
        start = range->max + 1;
    }

    if (stream == NULL) {
        char host[64] = "";
        struct timeval now;
        gettimeofday(&now, NULL);
        gethostname(host, sizeof(host) - 1);
        snprintf(prefix, sizeof(prefix), "[%ld.%06ld] [%s:%d:0]   ", now.tv_sec, now.tv_usec, host,
                 getpid());
    }
    ucp_print_box(prefix, titles, rows, count, stream ?: stdout);
    fflush(stream ?: stdout);
}

bool ucp_key_is_shown(ucp_worker_h worker, ucp_select_key_t key)
{
    static const uint64_t features[] = {UCP_FEATURE_TAG | UCP_FEATURE_AM, UCP_FEATURE_TAG,
                                        UCP_FEATURE_RMA, UCP_FEATURE_RMA};

    return (worker->context->params.features & features[key.operation]) &&
           key.buffer == UCP_BUFFER_CONTIGUOUS &&
           (key.operation == UCP_OPERATION_SEND || key.pattern == ucp_usual_pattern(key.operation));
}

void ucp_route_print(ucp_worker_h worker, const ucp_route_t *route, FILE *stream)
{
    ucp_select_key_t key = {.buffer = UCP_BUFFER_CONTIGUOUS};

    for (; key.operation < UCP_OPERATION_COUNT; key.operation++) {
        for (key.pattern = 0; key.pattern < UCP_PATTERN_COUNT; key.pattern++) {
            if (ucp_key_is_shown(worker, key)) {
                ucp_route_print_table(worker, route, key, "*", stream);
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
                            ucp_model_estimate(&ep->route->model, &key, proto, size).refusal);
        }
    }
    ucs_error("no protocol fits a %s of %zu bytes%s", ucp_key_title(ep->worker, key, title), size,
              reasons);
    return UCS_ERR_UNSUPPORTED;
}

/* A route never changes, so it is read without the lock. */
static const ucp_route_t *ucp_ep_route(ucp_ep_h ep)
{
    ucp_worker_lock(ep->worker);
    const ucp_route_t *route = ep->route;
    ucp_worker_unlock(ep->worker);
    return route;
}

ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep, const ucp_ep_evaluate_perf_param_t *param,
                                  ucp_ep_evaluate_perf_attr_t *attr)
{
    const ucp_select_key_t key = ucp_usual_key(UCP_OPERATION_SEND);
    const ucp_route_t *route = ucp_ep_route(ep);
    ucp_choice_t choice;

    if (!(param->field_mask & UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE) ||
        !(attr->field_mask & UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME)) {
        return UCS_ERR_INVALID_PARAM;
    }
    if (route == NULL) {
        return UCS_ERR_NOT_CONNECTED;
    }

    size_t size = param->message_size;
    if (ucp_model_choose(&route->model, &key, size, &choice) == UCP_PROTO_NONE) {
        return ucp_ep_refuse(ep, key, size);
    }

    /* What the peer's messages have taken is the best guess for ours. */
    ucp_worker_lock(ep->worker);
    double time =
        ep->adapt != NULL && ucp_proto_is_rndv(choice.proto) ? ucp_adapt_time(ep->adapt, size) : 0;
    if (time == 0) {
        time = ucs_linear_func_apply(choice.estimates[choice.proto].time, size);
    } else {
        time += ucp_model_hop_time(&route->model); /* to announce it */
    }
    ucp_worker_unlock(ep->worker);
    attr->estimated_time = time;
    return UCS_OK;
}

/* Takes one of the words, and the comma behind it. Returns its index, or the fallback. */
static int ucp_take_word(const char **text, const char *const *words, int count, int fallback)
{
    size_t length = strcspn(*text, ",");

    for (int i = 0; i < count; i++) {
        if (words[i] != NULL && strlen(words[i]) == length && !strncmp(*text, words[i], length)) {
            *text += length + ((*text)[length] == ',');
            return i;
        }
    }
    return fallback;
}

static bool ucp_key_parse(const char *text, ucp_select_key_t *key)
{
    static const char *const operations[] = {"tag", "sync", "put", "get", "am"};
    static const char *const patterns[] = {NULL, "multi", "fast"};
    static const char *const buffers[] = {"iov", NULL, "memh"};
    int operation = ucp_take_word(&text, operations, ucs_array_size(operations), -1);

    *key = ucp_usual_key((unsigned)operation % UCP_OPERATION_COUNT); /* am is as tag */
    for (int i = 0; i < 2; i++) {
        key->pattern = ucp_take_word(&text, patterns, UCP_PATTERN_COUNT, key->pattern);
        key->buffer = ucp_take_word(&text, buffers, UCP_BUFFER_KINDS, key->buffer);
    }
    return operation >= 0 && *text == '\0';
}

static void ucp_explain_lane(ucp_worker_h worker, const ucp_route_t *route, ucp_lane_t index,
                             FILE *stream)
{
    const ucp_lane_model_t *lane = &route->model.lanes[index];
    char name[UCP_LANE_NAME_MAX];

    fprintf(stream, "# lane %s: overhead %.3f us, latency %.3f us, distance %.3f us, %.0f MB/s",
            ucp_route_lane_name(worker, route, index, name), lane->overhead * 1e6,
            lane->latency * 1e6, lane->distance * 1e6, lane->bandwidth / (1 << 20));
    if (lane->first_registration.c > 0 && lane->put.max_zcopy > 0) {
        fprintf(stream, ", registration %s",
                lane->registration.c < lane->first_registration.c ? "cached" : "not cached");
    }
    fputc('\n', stream);
}

static void ucp_explain_candidate(const ucp_choice_t *choice, ucp_proto_t proto, const char *lanes,
                                  FILE *stream)
{
    static const char *const parts[] = {"send",     "receive", "completion", "latency",
                                        "distance", "wire",    "copy",       "registration"};
    static const char *const overrides[] = {"BCOPY_THRESH", "ZCOPY_THRESH", "RNDV_SCHEME",
                                            "RNDV_THRESH", "RNDV_SEND_NBR_THRESH"};
    const ucp_estimate_t *estimate = &choice->estimates[proto];
    unsigned defiance = choice->defiance[proto] & ~choice->defiance[choice->proto];
    size_t size = choice->span.size;

    if (proto == choice->proto) {
        fprintf(stream, "CHOSEN");
    } else if (defiance & UCP_DEFIES_RNDV_FLOOR) {
        fprintf(stream, "lost: programs written for UCX expect this size to be eager");
    } else if (defiance != 0) {
        fprintf(stream, "lost: it goes against UCX_%s", overrides[31 - __builtin_clz(defiance)]);
    } else {
        double best =
            ucs_linear_func_apply(ucp_estimate_score(&choice->estimates[choice->proto]), size);
        fprintf(stream, "lost: %.3f us more in time and risk",
                (ucs_linear_func_apply(ucp_estimate_score(estimate), size) - best) * 1e6);
    }
    fprintf(stream, "\n#     %s: %s\n#     %.3f us", ucp_proto_description(proto), lanes,
            ucs_linear_func_apply(estimate->time, size) * 1e6);

    char sign = '=';
    for (ucp_part_t part = 0; part < UCP_PART_RISK; part++) {
        double time = ucs_linear_func_apply(estimate->parts[part], size);
        if (time > 0) {
            fprintf(stream, " %c %s %.3f", sign, parts[part], time * 1e6);
            sign = '+';
        }
    }
    fprintf(stream, "; risk %.3f us\n",
            ucs_linear_func_apply(estimate->parts[UCP_PART_RISK], size) * 1e6);
}

ucs_status_t ucpx_ep_explain(ucp_ep_h ep, const char *operation, size_t size, FILE *stream)
{
    static const char *const times[] = {"until the data is in place", "for each of a stream",
                                        "until the operation completes"};
    const ucp_route_t *route = ucp_ep_route(ep);
    char title[UCP_TITLE_MAX], lanes[UCP_CELL_MAX];
    ucp_select_key_t key;
    ucp_choice_t choice;

    if (operation == NULL || !ucp_key_parse(operation, &key)) {
        return UCS_ERR_INVALID_PARAM;
    }
    if (route == NULL) {
        return UCS_ERR_NOT_CONNECTED;
    }

    fprintf(stream, "#\n# %s, %zu bytes\n# Times are %s.\n#\n",
            ucp_key_title(ep->worker, key, title), size, times[key.pattern]);
    for (ucp_lane_t lane = 0; lane < route->key.lane_count; lane++) {
        ucp_explain_lane(ep->worker, route, lane, stream);
    }
    fprintf(stream, "#\n");

    ucp_model_choose(&route->model, &key, size, &choice);
    for (ucp_proto_t proto = 0; proto < UCP_PROTO_COUNT; proto++) {
        const ucp_estimate_t *estimate = &choice.estimates[proto];
        if (!ucp_proto_serves(proto, key.operation)) {
            continue;
        }
        fprintf(stream, "# %-18s ", ucp_proto_name(proto, key.operation));
        if (estimate->refusal != NULL) {
            fprintf(stream, "refused: %s\n", estimate->refusal);
        } else {
            ucp_explain_candidate(
                &choice, proto, ucp_lanes_text(ep->worker, route, estimate->lanes, lanes), stream);
        }
    }

    if (choice.proto == UCP_PROTO_NONE) {
        fprintf(stream, "#\n# No protocol fits, so the operation fails.\n");
    } else if (key.operation >= UCP_OPERATION_PUT) {
        fprintf(stream, "#\n# Memory that this process has mapped is simply copied. A key that no "
                        "lane can use\n# leaves only messages.\n");
    } else if (ucp_may_adapt(route, key, choice.proto, size)) {
        fprintf(stream, "#\n# The receiver may take another scheme that it has measured to be "
                        "faster,\n# or let tagged messages below 256K come eagerly.\n");
    }
    fprintf(stream, "#\n");
    return UCS_OK;
}
