/*
 * What each protocol costs. A protocol charges each piece of its work to a stage and names its
 * part; the pattern then says how the stages add up. Every test of the size goes through the
 * estimate's span, which so ends up as the sizes for which the same lines hold.
 */
#include <ucp/proto/adapt.h>

#include <ucp/core/wire.h>

/* A request, and the callback that packs its data. */
#define UCP_MODEL_PACK_TIME 20e-9

/* Asking a device for a completion, and handling it. */
#define UCP_MODEL_COMPLETION_TIME 100e-9

/* How many times slower a copy is when it misses the cache. */
#define UCP_MODEL_COLD_COPY 2

/* How many operations of a stream are under way at once, and share the delays. */
#define UCP_MODEL_STREAM_DEPTH 8

/* A stream goes through many buffers, so its data is no hotter than one message this long. */
#define UCP_MODEL_STREAM_BYTES (2UL << 20)

/* From this size on, the ring is measured against a call of the kernel however dear that is. */
#define UCP_MODEL_ALWAYS_IN_DOUBT (32 * 1024UL)

/* The risks. How often an eager message finds no receive posted, and is copied once more: */
#define UCP_MODEL_UNEXPECTED_SHARE 0.125

/* How often a buffer is not in the registration cache: */
#define UCP_MODEL_MISS_SHARE 0.01

/* What waiting for the peer's program costs a send, one that blocks, and a put or get: */
#define UCP_MODEL_RECEIVER_DELAY 100e-9
#define UCP_MODEL_BLOCKED_DELAY  300e-9
#define UCP_MODEL_TARGET_DELAY   1e-6

typedef enum {
    UCP_STAGE_SENDER, /* these three are busy meanwhile, and a stream overlaps them */
    UCP_STAGE_WIRE,
    UCP_STAGE_RECEIVER,
    UCP_STAGE_DELAY, /* nothing is busy */
    UCP_STAGE_COUNT
} ucp_stage_t;

/* An estimate in the making. */
typedef struct {
    const ucp_model_t *model;
    ucp_select_key_t key;
    ucp_estimate_t estimate;
    bool is_buffered; /* it completes once the sender's stage is over */
    ucs_linear_func_t costs[UCP_STAGE_COUNT][UCP_PART_RISK];
} ucp_bill_t;

static ucs_linear_func_t ucp_line_scale(ucs_linear_func_t line, double factor)
{
    return ucs_linear_func_make(line.c * factor, line.m * factor);
}

static void ucp_line_add(ucs_linear_func_t *sum, ucs_linear_func_t line)
{
    *sum = ucs_linear_func_add(*sum, line);
}

static void ucp_charge(ucp_bill_t *bill, ucp_stage_t stage, ucp_part_t part, double time)
{
    bill->costs[stage][part].c += time;
}

static void ucp_charge_risk(ucp_bill_t *bill, double fixed, double per_byte)
{
    ucp_line_add(&bill->estimate.parts[UCP_PART_RISK], ucs_linear_func_make(fixed, per_byte));
}

static bool ucp_is_beyond(ucp_bill_t *bill, size_t limit)
{
    return ucp_span_is_beyond(&bill->estimate.span, limit);
}

static void ucp_charge_way(ucp_bill_t *bill, const ucp_lane_model_t *lane, unsigned times)
{
    ucp_charge(bill, UCP_STAGE_DELAY, UCP_PART_LATENCY, times * lane->latency);
    ucp_charge(bill, UCP_STAGE_DELAY, UCP_PART_DISTANCE, times * lane->distance);
}

/* A small message to one side from the other. */
static void ucp_charge_hop(ucp_bill_t *bill, ucp_stage_t to)
{
    const ucp_lane_model_t *lane = &bill->model->ordered;

    ucp_charge(bill, to == UCP_STAGE_SENDER ? UCP_STAGE_RECEIVER : UCP_STAGE_SENDER, UCP_PART_SEND,
               lane->overhead);
    ucp_charge_way(bill, lane, 1);
    ucp_charge(bill, to, UCP_PART_RECEIVE, lane->overhead);
}

/* The data's time on a lane, for the sizes of a span. */
static ucs_linear_func_t ucp_lane_line(const ucp_lane_model_t *lane, ucp_span_t *span)
{
    const ucs_curve_t *times = lane->times;

    if (times == NULL) {
        return ucs_linear_func_make(0, 1 / lane->bandwidth);
    }
    unsigned index = ucs_curve_find(times, span->size);
    if (index + 1 < times->count) {
        ucp_span_is_beyond(span, times->points[index].size);
    }
    return ucp_line_scale(ucs_curve_line(times, index),
                          uct_costs_nominal_bandwidth(times) / lane->bandwidth);
}

static double ucp_lane_time(const ucp_lane_model_t *lane, size_t size)
{
    ucp_span_t span = ucp_span_make(size);
    return ucs_linear_func_apply(ucp_lane_line(lane, &span), size);
}

static ucs_linear_func_t ucp_crossing(ucp_bill_t *bill, const ucp_lane_model_t *lane)
{
    if (lane->times != NULL && bill->key.pattern == UCP_PATTERN_STREAM &&
        !ucp_is_beyond(bill, UCP_MODEL_STREAM_BYTES)) {
        return ucs_linear_func_make(0, ucp_lane_time(lane, UCP_MODEL_STREAM_BYTES) /
                                           UCP_MODEL_STREAM_BYTES);
    }
    return ucp_lane_line(lane, &bill->estimate.span);
}

/* The rails that this size takes, as one lane. Each is a call and a registration more. */
static ucp_lane_model_t ucp_join_rails(ucp_bill_t *bill, const ucp_lane_model_t *only)
{
    const ucp_model_t *model = bill->model;
    ucp_lanes_t rails = ucp_model_span_rails(
        model, model->rails, bill->key.operation < UCP_OPERATION_PUT, &bill->estimate.span);
    ucp_lane_model_t all = *only;

    bill->estimate.lanes = rails ?: bill->estimate.lanes;
    if (ucp_lanes_count(rails) > 1) {
        all = (ucp_lane_model_t){0};
        ucp_for_each_lane (lane, rails) {
            const ucp_lane_model_t *rail = &model->lanes[lane];
            all.overhead += rail->overhead;
            all.latency = ucs_max(all.latency, rail->latency);
            all.distance = ucs_max(all.distance, rail->distance);
            all.bandwidth += rail->bandwidth;
            ucp_line_add(&all.registration, rail->registration);
            ucp_line_add(&all.first_registration, rail->first_registration);
        }
    }
    return all;
}

/*
 * Data that is copied into fragments, and perhaps out of them. Of one message the first fragment
 * goes through every stage, and the rest wait only for the slowest.
 */
static void ucp_charge_fragments(ucp_bill_t *bill, const ucp_lane_model_t *lane, size_t fragment,
                                 bool is_unpacked)
{
    ucs_linear_func_t crossing = ucp_crossing(bill, lane), none = {0};
    ucs_linear_func_t cold = {0, UCP_MODEL_COLD_COPY / bill->model->copy_bandwidth};
    ucs_linear_func_t copy = lane->copies_by_cpu ? crossing : cold;
    ucs_linear_func_t stages[] = {copy, lane->copies_by_cpu ? none : crossing,
                                  is_unpacked ? copy : none};
    ucp_stage_t slowest = stages[UCP_STAGE_WIRE].m > copy.m ? UCP_STAGE_WIRE : UCP_STAGE_SENDER;
    bool is_pipelined = ucp_is_beyond(bill, fragment);

    for (ucp_stage_t stage = 0; stage < UCP_STAGE_DELAY; stage++) {
        ucp_part_t part = stage == UCP_STAGE_WIRE ? UCP_PART_WIRE : UCP_PART_COPY;
        if (!is_pipelined || bill->key.pattern == UCP_PATTERN_STREAM) {
            ucp_line_add(&bill->costs[stage][part], stages[stage]);
        } else if (stage == slowest) {
            ucp_line_add(&bill->costs[UCP_STAGE_SENDER][part], stages[stage]); /* it waits */
        } else if (lane->copies_by_cpu && stages[stage].m > 0) {
            ucp_charge(bill, stage, part, ucp_lane_time(lane, fragment));
        } else {
            ucp_charge(bill, stage, part, fragment * stages[stage].m);
        }
    }
    if (is_pipelined) {
        /* Where a device could have moved the data alone, the program loses the CPUs' time. */
        bill->costs[UCP_STAGE_SENDER][UCP_PART_SEND].m += lane->overhead / fragment;
        ucp_charge_risk(bill, 0, lane->copies_by_cpu ? 0 : (1 + is_unpacked) * cold.m);
    }
}

static bool ucp_is_byte_stream(const ucp_bill_t *bill)
{
    return bill->model->ordered.am.max_zcopy > 0 && bill->key.buffer != UCP_BUFFER_SCATTERED;
}

/* Data of any size as messages. Without a bulk lane, the rails are byte streams. */
static void ucp_charge_messages(ucp_bill_t *bill, bool may_stripe)
{
    const ucp_lane_model_t *lane = &bill->model->ordered;

    ucp_charge_hop(bill, UCP_STAGE_RECEIVER);
    if (!ucp_is_byte_stream(bill)) {
        ucp_charge_fragments(bill, lane, lane->am.max_copy, true);
        return;
    }
    may_stripe &= bill->model->bulk.bandwidth == 0;
    ucp_lane_model_t all = may_stripe ? ucp_join_rails(bill, lane) : *lane;
    ucp_charge(bill, UCP_STAGE_SENDER, UCP_PART_SEND, all.overhead - lane->overhead);
    ucp_line_add(&bill->costs[UCP_STAGE_SENDER][UCP_PART_WIRE], ucp_crossing(bill, &all));
}

/*
 * The ring cannot lose while, at half the speed, it takes less than a call of the kernel. One size
 * serves all patterns, or the first send of a burst would be timed with the eager ones that
 * overtake its data.
 */
static size_t ucp_least_doubtful_size(const ucp_model_t *model)
{
    double certain = model->bulk.overhead * model->ordered.bandwidth / 2;
    size_t size = ucs_roundup_pow2(ucs_min(certain, (double)UCP_MODEL_ALWAYS_IN_DOUBT));

    return ucs_max(size, UCP_ADAPT_MIN_SIZE);
}

/* These return why the protocol is refused, or NULL. */
static const char *ucp_charge_eager(ucp_bill_t *bill, ucp_proto_t proto)
{
    const ucp_lane_limits_t *limits = &bill->model->ordered.am;
    bool is_sync = bill->key.operation == UCP_OPERATION_SEND_SYNC;
    bool is_scattered = bill->key.buffer == UCP_BUFFER_SCATTERED;
    size_t head = is_sync ? UCP_WIRE_RTS_SIZE : UCP_WIRE_SINGLE_SIZE;
    size_t limit = proto == UCP_PROTO_SHORT ? limits->max_short : limits->max_copy;

    if (ucp_is_byte_stream(bill) != (proto == UCP_PROTO_ZCOPY)) {
        return proto == UCP_PROTO_ZCOPY ? "it needs a contiguous buffer and a byte stream"
                                        : "a byte stream makes its own copies";
    }
    if (is_sync && (is_scattered || proto == UCP_PROTO_SHORT || proto == UCP_PROTO_FRAGMENTS)) {
        return "a synchronous send is eager only as contiguous data in its announcement";
    }
    if (proto == UCP_PROTO_SHORT && is_scattered) {
        return "it needs a contiguous buffer";
    }
    if ((is_sync || proto <= UCP_PROTO_COPY) &&
        (limit < head || ucp_is_beyond(bill, limit - head))) {
        return "the data does not fit in one message of the lane";
    }

    ucp_charge_messages(bill, false);
    ucp_charge(bill, UCP_STAGE_SENDER, UCP_PART_SEND,
               proto == UCP_PROTO_SHORT ? 0 : UCP_MODEL_PACK_TIME);
    ucp_charge_risk(bill, 0, UCP_MODEL_UNEXPECTED_SHARE / bill->model->copy_bandwidth);

    /*
     * A ring may be half as fast as we think. A rendezvous finds out, and can then grant runs. They
     * would cost what fits in one message a tenth of its rate, since that needs no request.
     */
    if (bill->model->adapts && proto == UCP_PROTO_FRAGMENTS && !is_scattered &&
        bill->key.pattern != UCP_PATTERN_FAST &&
        ucp_is_beyond(bill, ucp_least_doubtful_size(bill->model) - 1)) {
        ucp_charge_risk(bill, 0, 1 / bill->model->ordered.bandwidth);
    }
    bill->is_buffered = !is_sync;
    return NULL;
}

static void ucp_charge_registration(ucp_bill_t *bill, ucp_stage_t side, const ucp_lane_model_t *on)
{
    if (side == UCP_STAGE_RECEIVER || bill->key.buffer != UCP_BUFFER_REGISTERED) {
        ucp_line_add(&bill->costs[side][UCP_PART_REGISTRATION], on->registration);
        ucp_charge_risk(bill,
                        UCP_MODEL_MISS_SHARE * (on->first_registration.c - on->registration.c),
                        UCP_MODEL_MISS_SHARE * (on->first_registration.m - on->registration.m));
    }
}

/* A put or get on the rails, until the side that makes it knows that it is done. */
static const char *ucp_charge_one_sided(ucp_bill_t *bill, ucp_proto_t proto, ucp_stage_t side,
                                        bool is_put)
{
    const ucp_model_t *model = bill->model;
    const ucp_lane_limits_t *limits = is_put ? &model->bulk.put : &model->bulk.get;
    bool is_zcopy = proto != UCP_PROTO_RMA_SHORT && proto != UCP_PROTO_RMA_COPY;
    size_t limit = is_zcopy                       ? limits->max_zcopy
                   : proto == UCP_PROTO_RMA_SHORT ? limits->max_short
                                                  : limits->max_copy;

    if (limit == 0) {
        return "no lane has this one-sided operation, with keys for any memory";
    }
    if (bill->key.buffer == UCP_BUFFER_SCATTERED &&
        !(proto == UCP_PROTO_RMA_ZCOPY && model->bulk.copies_by_cpu)) {
        return "it needs a contiguous buffer";
    }
    if (proto == UCP_PROTO_RMA_SHORT && ucp_is_beyond(bill, limit)) {
        return "the data does not fit in one short operation of the lane";
    }
    if (is_zcopy && limits->min_zcopy > 0 && !ucp_is_beyond(bill, limits->min_zcopy - 1)) {
        return "the data is less than the lane's minimum fragment";
    }

    ucp_lane_model_t lane = ucp_join_rails(bill, &model->bulk);
    ucp_charge(bill, side, UCP_PART_SEND, lane.overhead);
    ucp_charge_way(bill, &lane, 2);
    if (!is_zcopy) {
        ucp_charge(bill, side, UCP_PART_SEND, (proto == UCP_PROTO_RMA_COPY) * UCP_MODEL_PACK_TIME);
        ucp_charge_fragments(bill, &lane, limit, false);
        bill->is_buffered = is_put;
        return NULL;
    }

    ucs_linear_func_t crossing = ucp_line_scale(
        ucp_crossing(bill, &lane), proto == UCP_PROTO_RNDV_BOTH ? 1 / model->share_speedup : 1);
    if (lane.copies_by_cpu) {
        ucp_line_add(&bill->costs[side][UCP_PART_COPY], crossing);
    } else {
        ucp_line_add(&bill->costs[UCP_STAGE_WIRE][UCP_PART_WIRE], crossing);
        ucp_charge(bill, side, UCP_PART_COMPLETION, UCP_MODEL_COMPLETION_TIME);
    }
    ucp_charge_registration(bill, UCP_STAGE_SENDER, &lane);
    if (ucp_proto_is_rndv(proto)) {
        ucp_charge_registration(bill, UCP_STAGE_RECEIVER, &lane);
    }
    return NULL;
}

static const char *ucp_charge_rndv(ucp_bill_t *bill, ucp_proto_t proto)
{
    bool is_blocking = bill->key.pattern == UCP_PATTERN_FAST;
    bool is_put = proto == UCP_PROTO_RNDV_PUT;

    ucp_charge_hop(bill, UCP_STAGE_RECEIVER);
    ucp_charge(bill, UCP_STAGE_SENDER, UCP_PART_SEND, bill->model->rndv_overhead);
    ucp_charge(bill, UCP_STAGE_RECEIVER, UCP_PART_RECEIVE, bill->model->rndv_overhead);
    ucp_charge_risk(bill, is_blocking ? UCP_MODEL_BLOCKED_DELAY : UCP_MODEL_RECEIVER_DELAY, 0);

    /* A sender that moves data is asked to. One that lends its buffer is told when it is free. */
    if (proto != UCP_PROTO_RNDV_GET) {
        ucp_charge_hop(bill, UCP_STAGE_SENDER);
    }
    if (proto == UCP_PROTO_RNDV_MESSAGE) {
        ucp_charge_messages(bill, true);
        return NULL;
    }
    if (proto != UCP_PROTO_RNDV_GET) {
        ucp_charge_hop(bill, UCP_STAGE_RECEIVER);
    }
    if (!is_put && bill->key.pattern != UCP_PATTERN_SINGLE) {
        ucp_charge_hop(bill, UCP_STAGE_SENDER);
    }
    if (proto == UCP_PROTO_RNDV_BOTH) {
        if (!bill->model->can_share_copy) {
            return "it needs shared memory and a copy that CPUs make";
        }
        ucp_charge_way(bill, &bill->model->ordered, 2); /* the word that both claim from */
    }
    if (bill->model->is_irrevocable) {
        return "without shared memory, a copy by the peer's CPU could not be called off";
    }
    return ucp_charge_one_sided(bill, proto, is_put ? UCP_STAGE_SENDER : UCP_STAGE_RECEIVER,
                                is_put);
}

static const char *ucp_charge_rma(ucp_bill_t *bill, ucp_proto_t proto)
{
    bool is_put = bill->key.operation == UCP_OPERATION_PUT;

    if (proto != UCP_PROTO_RMA_MESSAGE) {
        return ucp_charge_one_sided(bill, proto, UCP_STAGE_SENDER, is_put);
    }
    ucp_charge_messages(bill, true);
    if (!is_put) {
        ucp_charge_hop(bill, UCP_STAGE_SENDER);
    }
    bill->is_buffered = is_put;

    /*
     * The target must turn to it, and copy. It may not do so for a long time, or until the data has
     * arrived, so that wait should lose to any lane that can do without the target, however slow.
     */
    const ucp_model_t *model = bill->model;
    const ucp_lane_model_t *bulk = &model->bulk;
    ucp_charge_risk(bill, 0, 1 / model->copy_bandwidth);
    if (bulk->bandwidth > 0) {
        ucs_linear_func_t alone = ucp_crossing(bill, bulk);
        double way = bulk->copies_by_cpu ? 2 * (bulk->latency + bulk->distance) : 0;
        ucp_charge_risk(bill, UCP_MODEL_TARGET_DELAY + bulk->overhead + way + alone.c, alone.m);
    }
    return NULL;
}

static const char *ucp_charge_protocol(ucp_bill_t *bill, ucp_proto_t proto)
{
    if (!ucp_proto_serves(proto, bill->key.operation)) {
        return "it serves another operation";
    }
    if (bill->key.memory_type != UCS_MEMORY_TYPE_HOST) {
        return "it moves only host memory";
    }
    if (bill->model->forbidden[bill->key.operation] & UCS_BIT(proto)) {
        return "UCX_PROTOS leaves it out";
    }
    return proto >= UCP_PROTO_RMA_MESSAGE ? ucp_charge_rma(bill, proto)
           : ucp_proto_is_rndv(proto)     ? ucp_charge_rndv(bill, proto)
                                          : ucp_charge_eager(bill, proto);
}

static ucp_stage_t ucp_slowest_stage(ucp_bill_t *bill)
{
    ucs_linear_func_t sums[UCP_STAGE_DELAY] = {0};
    ucp_stage_t slowest = 0;

    for (ucp_stage_t stage = 0; stage < UCP_STAGE_DELAY; stage++) {
        for (ucp_part_t part = 0; part < UCP_PART_RISK; part++) {
            ucp_line_add(&sums[stage], bill->costs[stage][part]);
        }
        if (ucp_span_is_less(&bill->estimate.span, sums[slowest], sums[stage])) {
            slowest = stage;
        }
    }
    return slowest;
}

ucp_estimate_t ucp_model_estimate(const ucp_model_t *model, const ucp_select_key_t *key,
                                  ucp_proto_t proto, size_t size)
{
    ucp_bill_t bill = {.model = model,
                       .key = *key,
                       .estimate = {.span = ucp_span_make(size), .lanes = UCS_BIT(0)}};
    ucp_estimate_t *estimate = &bill.estimate;
    double weights[UCP_STAGE_COUNT] = {1};

    estimate->refusal = ucp_charge_protocol(&bill, proto);
    if (estimate->refusal != NULL) {
        return *estimate;
    }

    if (key->pattern == UCP_PATTERN_STREAM) {
        weights[UCP_STAGE_SENDER] = 0;
        weights[ucp_slowest_stage(&bill)] = 1;
        weights[UCP_STAGE_DELAY] = 1.0 / UCP_MODEL_STREAM_DEPTH;
    } else if (key->pattern == UCP_PATTERN_SINGLE || !bill.is_buffered) {
        weights[UCP_STAGE_WIRE] = weights[UCP_STAGE_RECEIVER] = weights[UCP_STAGE_DELAY] = 1;
    }
    for (ucp_part_t part = 0; part < UCP_PART_RISK; part++) {
        for (ucp_stage_t stage = 0; stage < UCP_STAGE_COUNT; stage++) {
            ucp_line_add(&estimate->parts[part],
                         ucp_line_scale(bill.costs[stage][part], weights[stage]));
        }
        ucp_line_add(&estimate->time, estimate->parts[part]);
    }
    return *estimate;
}
