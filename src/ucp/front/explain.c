/* The public calls that estimate an operation, or explain the choice of its protocol. */
#include <ucp/core/tables.h>
#include <ucp/proto/rndv.h>

#include <string.h>

/* A lane configuration never changes, so the caller may use it without the lock. */
static const ucp_lane_config_t *ucp_ep_config(ucp_ep_h ep)
{
    ucp_worker_lock(ep->worker);
    const ucp_lane_config_t *config = ep->config;
    ucp_worker_unlock(ep->worker);
    return config;
}

ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep, const ucp_ep_evaluate_perf_param_t *param,
                                  ucp_ep_evaluate_perf_attr_t *attr)
{
    const ucp_select_key_t key = ucp_usual_key(UCP_OPERATION_SEND);
    const ucp_lane_config_t *config = ucp_ep_config(ep);
    ucp_choice_t choice;

    if (!(param->field_mask & UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE) ||
        !(attr->field_mask & UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME)) {
        return UCS_ERR_INVALID_PARAM;
    }
    if (config == NULL) {
        return UCS_ERR_NOT_CONNECTED;
    }

    size_t size = param->message_size;
    if (ucp_model_choose(&config->model, &key, size, &choice) == UCP_PROTO_NONE) {
        return ucp_ep_refuse(ep, key, size);
    }

    double time = ucs_linear_func_apply(choice.estimates[choice.proto].time, size);

    /* The measured time of the peer's rendezvous is the best guess for one of ours. */
    ucp_worker_lock(ep->worker);
    const ucp_adapt_t *adapt = ucp_proto_is_rndv(choice.proto) ? ucp_rndv_adapt(ep) : NULL;
    double measured = adapt != NULL ? ucp_adapt_time(adapt, size) : 0;
    ucp_worker_unlock(ep->worker);
    attr->estimated_time = measured > 0 ? ucp_model_hop_time(&config->model) + measured : time;
    return UCS_OK;
}

/* Consumes one of the words and its comma. Returns its index, or else the fallback. */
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
    for (int i = 0; i < 3; i++) {
        key->pattern = ucp_take_word(&text, patterns, UCP_PATTERN_COUNT, key->pattern);
        key->buffer = ucp_take_word(&text, buffers, UCP_BUFFER_KINDS, key->buffer);
        key->memory_type =
            ucp_take_word(&text, ucs_memory_type_names, UCS_MEMORY_TYPE_LAST, key->memory_type);
    }
    return operation >= 0 && *text == '\0';
}

static void ucp_explain_lane(const ucp_lane_config_t *config, ucp_lane_t index, FILE *stream)
{
    const ucp_lane_model_t *lane = &config->model.lanes[index];

    fprintf(stream, "# lane %s: overhead %.3f us, latency %.3f us, distance %.3f us, %.0f MB/s",
            config->ifaces[index]->name, lane->overhead * 1e6, lane->latency * 1e6,
            lane->distance * 1e6, lane->bandwidth / (1 << 20));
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
    unsigned broken = choice->broken[proto] & ~choice->broken[choice->proto];
    size_t size = choice->span.size;

    if (proto == choice->proto) {
        fprintf(stream, "CHOSEN");
    } else if (broken & UCP_OVERRIDE_RNDV_FLOOR) {
        fprintf(stream, "lost: programs written for UCX expect this size to be eager");
    } else if (broken != 0) {
        fprintf(stream, "lost: it goes against UCX_%s", overrides[31 - __builtin_clz(broken)]);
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
    const ucp_lane_config_t *config = ucp_ep_config(ep);
    char title[UCP_TITLE_MAX], lanes[UCP_CELL_MAX];
    ucp_select_key_t key;
    ucp_choice_t choice;

    if (operation == NULL || !ucp_key_parse(operation, &key)) {
        return UCS_ERR_INVALID_PARAM;
    }
    if (config == NULL) {
        return UCS_ERR_NOT_CONNECTED;
    }

    fprintf(stream, "#\n# %s, %zu bytes\n", ucp_key_title(ep->worker, key, title), size);
    if (key.memory_type != UCS_MEMORY_TYPE_HOST && config->model.accels[key.memory_type] == NULL) {
        const uct_accel_t *accel = uct_ext_accel(key.memory_type);
        fprintf(stream, "#\n# The operation fails, since %s%s.\n#\n",
                accel != NULL ? "UCX_TLS leaves out " : "this host has no driver for such memory",
                accel != NULL ? accel->copy_name : "");
        return UCS_OK;
    }
    fprintf(stream, "# Times are %s.\n#\n", times[key.pattern]);
    for (ucp_lane_t lane = 0; lane < config->key.lane_count; lane++) {
        ucp_explain_lane(config, lane, stream);
    }
    fprintf(stream, "#\n");

    ucp_model_choose(&config->model, &key, size, &choice);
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
                &choice, proto,
                ucp_lanes_text(config, key.memory_type, proto, estimate->lanes, lanes), stream);
        }
    }

    if (choice.proto == UCP_PROTO_NONE) {
        fprintf(stream, "#\n# No protocol fits, so the operation fails.\n");
    } else if (key.memory_type != UCS_MEMORY_TYPE_HOST) {
        fprintf(stream,
                "#\n# The peer's buffer is taken to be of the same type. Data in a buffer that "
                "cannot be\n# mapped or registered is staged, and goes as messages.\n");
    } else if (key.operation >= UCP_OPERATION_PUT) {
        fprintf(stream, "#\n# Memory that this process has mapped is simply copied. A key that no "
                        "lane can use\n# leaves only messages.\n");
    } else if (ucp_may_adapt(config, key, choice.proto, size)) {
        fprintf(stream, "#\n# The receiver may take another protocol that it has measured to be "
                        "faster.\n");
    }
    fprintf(stream, "#\n");
    return UCS_OK;
}
