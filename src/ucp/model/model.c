/* The protocols' names, and the choice among their estimates. */
#include <ucp/model/model.h>

#include <ucs/sys/sys.h>

#define UCP_PROTO_TEXTS(id, kind, estimate, steps, ...) {__VA_ARGS__},

static const struct {
    const char *name, *get_name, *description;
} ucp_protos[] = {{"none", "none", "no protocol"}, UCP_PROTOCOLS(UCP_PROTO_TEXTS)};

const char *ucp_proto_name(ucp_proto_t proto, ucp_operation_t operation)
{
    return operation == UCP_OPERATION_GET ? ucp_protos[proto].get_name : ucp_protos[proto].name;
}

const char *ucp_proto_description(ucp_proto_t proto)
{
    return ucp_protos[proto].description;
}

/* Whether a protocol, which is meant for sizes either from the threshold or below it, breaks it. */
static bool ucp_model_breaks(ucs_span_t *span, size_t threshold, bool is_upper_kind)
{
    if (threshold == UCS_SIZE_AUTO) {
        return false;
    }
    bool is_reached =
        threshold == 0 || (threshold != UCS_SIZE_INF && ucs_span_is_beyond(span, threshold - 1));
    return is_reached != is_upper_kind;
}

/* The size below which a send must not use this kind of rendezvous. */
static size_t ucp_model_rndv_floor(const ucp_model_t *model, const ucp_select_key_t *key,
                                   ucp_proto_t proto)
{
    bool is_direct = proto == UCP_PROTO_RNDV_GPU;
    bool is_staged = proto == UCP_PROTO_RNDV_MESSAGE && key->memory_type != UCS_MEMORY_TYPE_HOST;

    if (key->pattern == UCP_PATTERN_FAST) {
        return ucs_min(model->fast_rndv_floor, is_direct ? model->fast_gpu_rndv_floor : SIZE_MAX);
    }
    if (proto == UCP_PROTO_RNDV_GET && key->memory_type != UCS_MEMORY_TYPE_HOST) {
        return model->nic_gpu_rndv_floor;
    }
    return is_direct                                          ? model->gpu_rndv_floor
           : is_staged || key->buffer == UCP_BUFFER_SCATTERED ? model->scattered_rndv_floor
                                                              : model->rndv_floor;
}

static unsigned ucp_model_broken_overrides(const ucp_model_t *model, const ucp_select_key_t *key,
                                           ucp_choice_t *choice, ucp_proto_t proto)
{
    ucp_proto_t wanted = model->scheme; /* for auto this is NONE, which is always refused */
    ucs_span_t *span = &choice->span;
    bool is_rndv = ucp_proto_is_rndv(proto);
    bool is_rma = ucp_proto_kind(proto) == UCP_KIND_RMA;
    bool is_short = proto == UCP_PROTO_SHORT || proto == UCP_PROTO_RMA_SHORT;
    bool is_zcopy = proto == UCP_PROTO_RMA_ZCOPY || proto == UCP_PROTO_RMA_GPU;
    unsigned broken = 0;

    if (is_rndv && key->operation == UCP_OPERATION_SEND && model->rndv_threshold == UCS_SIZE_AUTO) {
        bool is_fast = key->pattern == UCP_PATTERN_FAST;
        if (ucp_model_breaks(span, ucp_model_rndv_floor(model, key, proto), true)) {
            broken |= is_fast ? UCP_OVERRIDE_RNDV_SEND_NBR_THRESH : UCP_OVERRIDE_RNDV_FLOOR;
        }
    }
    if (!is_rma && ucp_model_breaks(span, model->rndv_threshold, is_rndv)) {
        broken |= UCP_OVERRIDE_RNDV_THRESH;
    }
    if (is_rndv && choice->estimates[wanted].refusal == NULL && proto != wanted &&
        (proto != UCP_PROTO_RNDV_GPU || wanted == UCP_PROTO_RNDV_MESSAGE)) {
        broken |= UCP_OVERRIDE_RNDV_SCHEME;
    }
    if (is_rma && ucp_model_breaks(span, model->zcopy_threshold, is_zcopy)) {
        broken |= UCP_OVERRIDE_ZCOPY_THRESH;
    }
    if (is_short && ucp_model_breaks(span, model->copy_threshold, false)) {
        broken |= UCP_OVERRIDE_BCOPY_THRESH;
    }
    return broken;
}

/* Chooses for a size that is above the last one. Estimates that still hold are reused. */
static void ucp_model_advance(const ucp_model_t *model, const ucp_select_key_t *key, size_t size,
                              bool is_first, ucp_choice_t *choice)
{
    ucp_estimate_t *estimates = choice->estimates;

    choice->span = (ucs_span_t){size, SIZE_MAX};
    for (ucp_proto_t proto = 0; proto < UCP_PROTO_COUNT; proto++) {
        if (is_first || size > estimates[proto].span.max) {
            estimates[proto] = ucp_model_estimate(model, key, proto, size);
        }
        ucs_span_is_beyond(&choice->span, estimates[proto].span.max);
    }

    ucp_proto_t best = UCP_PROTO_NONE;
    for (ucp_proto_t proto = 0; proto < UCP_PROTO_COUNT; proto++) {
        if (estimates[proto].refusal != NULL) {
            continue;
        }
        unsigned broken = choice->broken[proto] =
            ucp_model_broken_overrides(model, key, choice, proto);
        if (best == UCP_PROTO_NONE || broken < choice->broken[best] ||
            (broken == choice->broken[best] &&
             ucs_span_is_less(&choice->span, ucp_estimate_score(&estimates[proto]),
                              ucp_estimate_score(&estimates[best])))) {
            best = proto;
        }
    }
    choice->proto = best;
}

ucp_proto_t ucp_model_choose(const ucp_model_t *model, const ucp_select_key_t *key, size_t size,
                             ucp_choice_t *choice)
{
    ucp_model_advance(model, key, size, true, choice);
    return choice->proto;
}

void ucp_model_tabulate(const ucp_model_t *model, const ucp_select_key_t *key, unsigned wanted,
                        ucp_proto_table_t *table)
{
    ucp_proto_range_t *last = NULL;
    ucp_choice_t choice;

    for (size_t size = 0; last == NULL || last->max < UCS_SPAN_MAX_SIZE; size = last->max + 1) {
        ucp_model_advance(model, key, size, last == NULL, &choice);
        ucp_lanes_t lanes = choice.estimates[choice.proto].lanes;
        if (last == NULL || last->proto != choice.proto || last->lanes != lanes) {
            size_t count = last == NULL ? 0 : last - table->ranges + 1;
            if (count == wanted) {
                return;
            }
            /* A full table has its last range overwritten, to serve the largest sizes. */
            last = &table->ranges[ucs_min(count, UCP_TABLE_MAX_RANGES - 1UL)];
        }
        *last = (ucp_proto_range_t){choice.span.max, choice.proto, lanes};
    }
    last->max = SIZE_MAX;
}
