/*
 * What each protocol costs. An estimator charges each piece of a protocol's work to a stage (who is
 * busy) and a part (with what). The pattern of use then decides how the stages add up. Every test
 * of the size narrows the estimate's span, which ends up as the sizes for which the result holds.
 */
#include <ucp/model/adapt.h>
#include <ucp/model/eager_sizes.h>

#include <ucp/wire/message.h>

/* A request, and the callback that packs its data. */
#define UCP_MODEL_PACK_TIME 20e-9

/* Asking a device for a completion, and handling it. */
#define UCP_MODEL_COMPLETION_TIME 100e-9

/* How many times slower a copy is when it misses the cache. */
#define UCP_MODEL_COLD_COPY 2

/* How many operations of a stream are under way at once, and share the delays. */
#define UCP_MODEL_STREAM_DEPTH 8

/* A stream uses many buffers, so its data is cached no better than one message of this size. */
#define UCP_MODEL_STREAM_BYTES (2UL << 20)

/* From this size on, a rendezvous times the ring against cma, however slow a system call is. */
#define UCP_MODEL_ALWAYS_MEASURED (32 * 1024UL)

/* The fraction of eager messages that find no receive posted, and are copied once more. */
#define UCP_MODEL_UNEXPECTED_RATE 0.125

/* In seconds: more than any round trip, so that only a setting or a floor outweighs it. */
#define UCP_MODEL_ENDPOINT_RISK 0.1

/* The fraction of buffers that are not in the registration cache. */
#define UCP_MODEL_MISS_RATE 0.01

/* For device memory: asking the driver which allocation a buffer is in, and pinning that. */
#define UCP_MODEL_GPU_LOOKUP_TIME 0.5e-6
#define UCP_MODEL_GPU_PIN_TIME    100e-6

/* The risk of waiting for the peer's program: for a send, a blocking send, and a put or get. */
#define UCP_MODEL_RECEIVER_DELAY 100e-9
#define UCP_MODEL_BLOCKED_DELAY  300e-9
#define UCP_MODEL_TARGET_DELAY   1e-6

typedef enum {
    UCP_STAGE_SENDER, /* the first three do work, and overlap in a stream */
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
    ucs_linear_func_t stages[UCP_STAGE_COUNT][UCP_PART_RISK];
} ucp_cost_t;

static void ucp_charge(ucp_cost_t *cost, ucp_stage_t stage, ucp_part_t part, double time)
{
    cost->stages[stage][part].c += time;
}

static void ucp_charge_risk(ucp_cost_t *cost, double fixed, double per_byte)
{
    ucs_line_add(&cost->estimate.parts[UCP_PART_RISK], ucs_linear_func_make(fixed, per_byte));
}

static bool ucp_is_beyond(ucp_cost_t *cost, size_t limit)
{
    return ucs_span_is_beyond(&cost->estimate.span, limit);
}

static void ucp_charge_latency(ucp_cost_t *cost, const ucp_lane_model_t *lane, unsigned trips)
{
    ucp_charge(cost, UCP_STAGE_DELAY, UCP_PART_LATENCY, trips * lane->latency);
    ucp_charge(cost, UCP_STAGE_DELAY, UCP_PART_DISTANCE, trips * lane->distance);
}

/* Charges a control message to one side from the other. */
static void ucp_charge_hop(ucp_cost_t *cost, ucp_stage_t to)
{
    const ucp_lane_model_t *lane = &cost->model->ordered;

    ucp_charge(cost, to == UCP_STAGE_SENDER ? UCP_STAGE_RECEIVER : UCP_STAGE_SENDER, UCP_PART_SEND,
               lane->overhead);
    ucp_charge_latency(cost, lane, 1);
    ucp_charge(cost, to, UCP_PART_RECEIVE, lane->overhead);
}

/* The time that the data takes on a lane, for the sizes of a span. */
static ucs_linear_func_t ucp_lane_line(const ucp_lane_model_t *lane, ucs_span_t *span)
{
    const ucs_curve_t *times = lane->times;

    if (times == NULL) {
        return ucs_linear_func_make(0, 1 / lane->bandwidth);
    }
    unsigned index = ucs_curve_find(times, span->size);
    if (index + 1 < times->count) {
        ucs_span_is_beyond(span, times->points[index].size);
    }
    return ucs_line_scale(ucs_curve_line(times, index),
                          uct_costs_nominal_bandwidth(times) / lane->bandwidth);
}

static double ucp_lane_time(const ucp_lane_model_t *lane, size_t size)
{
    ucs_span_t span = {size, SIZE_MAX};
    return ucs_linear_func_apply(ucp_lane_line(lane, &span), size);
}

static ucs_linear_func_t ucp_transfer_time(ucp_cost_t *cost, const ucp_lane_model_t *lane)
{
    if (lane->times != NULL && cost->key.pattern == UCP_PATTERN_STREAM &&
        !ucp_is_beyond(cost, UCP_MODEL_STREAM_BYTES)) {
        return ucs_linear_func_make(0, ucp_lane_time(lane, UCP_MODEL_STREAM_BYTES) /
                                           UCP_MODEL_STREAM_BYTES);
    }
    return ucp_lane_line(lane, &cost->estimate.span);
}

/* The rails for this size as one lane, or `only`. Each rail adds a call and a registration. */
static ucp_lane_model_t ucp_join_rails(ucp_cost_t *cost, const ucp_lane_model_t *only)
{
    const ucp_model_t *model = cost->model;
    ucp_lanes_t rails = ucp_model_span_rails(
        model, model->rails, cost->key.operation < UCP_OPERATION_PUT, &cost->estimate.span);
    ucp_lane_model_t all = *only;

    cost->estimate.lanes = rails ?: cost->estimate.lanes;
    if (ucp_lanes_count(rails) > 1) {
        all = (ucp_lane_model_t){0};
        ucp_for_each_lane (lane, rails) {
            const ucp_lane_model_t *rail = &model->lanes[lane];
            all.overhead += rail->overhead;
            all.latency = ucs_max(all.latency, rail->latency);
            all.distance = ucs_max(all.distance, rail->distance);
            all.bandwidth += rail->bandwidth;
            ucs_line_add(&all.registration, rail->registration);
            ucs_line_add(&all.first_registration, rail->first_registration);
        }
    }
    return all;
}

/*
 * Charges data that is copied into fragments, and perhaps out of them. In a single message, the
 * first fragment goes through every stage, and the rest wait only for the slowest stage.
 */
static void ucp_charge_fragments(ucp_cost_t *cost, const ucp_lane_model_t *lane, size_t fragment,
                                 bool is_unpacked)
{
    ucs_linear_func_t transfer = ucp_transfer_time(cost, lane), none = {0};
    ucs_linear_func_t cold = {0, UCP_MODEL_COLD_COPY / cost->model->copy_bandwidth};
    ucs_linear_func_t copy = lane->copies_by_cpu ? transfer : cold;
    ucs_linear_func_t stages[] = {copy, lane->copies_by_cpu ? none : transfer,
                                  is_unpacked ? copy : none};
    ucp_stage_t slowest = stages[UCP_STAGE_WIRE].m > copy.m ? UCP_STAGE_WIRE : UCP_STAGE_SENDER;
    bool is_pipelined = ucp_is_beyond(cost, fragment);

    for (ucp_stage_t stage = 0; stage < UCP_STAGE_DELAY; stage++) {
        ucp_part_t part = stage == UCP_STAGE_WIRE ? UCP_PART_WIRE : UCP_PART_COPY;
        if (!is_pipelined || cost->key.pattern == UCP_PATTERN_STREAM) {
            ucs_line_add(&cost->stages[stage][part], stages[stage]);
        } else if (stage == slowest) {
            ucs_line_add(&cost->stages[UCP_STAGE_SENDER][part], stages[stage]); /* which waits */
        } else if (lane->copies_by_cpu && stages[stage].m > 0) {
            ucp_charge(cost, stage, part, ucp_lane_time(lane, fragment));
        } else {
            ucp_charge(cost, stage, part, fragment * stages[stage].m);
        }
    }
    if (is_pipelined) {
        /* If a device could have moved the data alone, the program also loses the CPUs' time. */
        cost->stages[UCP_STAGE_SENDER][UCP_PART_SEND].m += lane->overhead / fragment;
        ucp_charge_risk(cost, 0, lane->copies_by_cpu ? 0 : (1 + is_unpacked) * cold.m);
    }
}

/* Whether the CPU, and so any transport, can use the buffer where it is. */
static bool ucp_is_plain_buffer(const ucp_cost_t *cost)
{
    return cost->key.buffer != UCP_BUFFER_SCATTERED &&
           cost->key.memory_type == UCS_MEMORY_TYPE_HOST;
}

static bool ucp_is_byte_stream(const ucp_cost_t *cost)
{
    return cost->model->ordered.am.max_zcopy > 0 && ucp_is_plain_buffer(cost);
}

static const uct_accel_costs_t *ucp_cost_accel(const ucp_cost_t *cost)
{
    return cost->model->accels[cost->key.memory_type];
}

static bool ucp_is_direct(const ucp_cost_t *cost)
{
    return cost->model->direct_types & UCS_BIT(cost->key.memory_type);
}

/*
 * The GPU's copies to and from host memory. The peer's buffer is taken to be like ours. Only the
 * first and the last chunk are not hidden behind the transport.
 */
static void ucp_charge_staging(ucp_cost_t *cost)
{
    const uct_accel_costs_t *accel = ucp_cost_accel(cost);
    const double per_byte = 2 / accel->host_bandwidth;

    ucp_charge(cost, UCP_STAGE_SENDER, UCP_PART_SEND, accel->overhead);
    ucp_charge(cost, UCP_STAGE_RECEIVER, UCP_PART_RECEIVE, accel->overhead);
    ucp_charge(cost, UCP_STAGE_DELAY, UCP_PART_LATENCY, 2 * accel->latency);
    if (ucp_is_beyond(cost, UCP_STAGE_CHUNK)) {
        ucp_charge(cost, UCP_STAGE_DELAY, UCP_PART_COPY, UCP_STAGE_CHUNK * per_byte);
    } else {
        cost->stages[UCP_STAGE_DELAY][UCP_PART_COPY].m += per_byte;
    }
}

/* Charges data that goes as messages. Without a bulk lane, the rails are byte streams. */
static void ucp_charge_messages(ucp_cost_t *cost, bool may_stripe)
{
    const ucp_lane_model_t *lane = &cost->model->ordered;

    if (cost->key.memory_type != UCS_MEMORY_TYPE_HOST) {
        ucp_charge_staging(cost);
    }
    ucp_charge_hop(cost, UCP_STAGE_RECEIVER);
    if (!ucp_is_byte_stream(cost)) {
        ucp_charge_fragments(cost, lane, lane->am.max_copy, true);
        return;
    }
    may_stripe &= ucp_model_bulk(cost->model)->bandwidth == 0;
    ucp_lane_model_t all = may_stripe ? ucp_join_rails(cost, lane) : *lane;
    ucp_charge(cost, UCP_STAGE_SENDER, UCP_PART_SEND, all.overhead - lane->overhead);
    ucs_line_add(&cost->stages[UCP_STAGE_SENDER][UCP_PART_WIRE], ucp_transfer_time(cost, &all));
}

/*
 * The size from which a send should be a rendezvous, so that adapt.c can time it. Below it the shm
 * ring beats cma's system call even at half its estimated speed. All patterns use the same size, or
 * else the time of a burst's first send would include the eager sends that overtake its data.
 */
static size_t ucp_first_measured_size(const ucp_model_t *model)
{
    double ring_wins = ucp_model_bulk(model)->overhead * model->ordered.bandwidth / 2;
    size_t size = ucs_roundup_pow2(ucs_min(ring_wins, (double)UCP_MODEL_ALWAYS_MEASURED));

    return ucs_max(size, UCP_ADAPT_MIN_SIZE);
}

/* This and the other estimators return why the protocol is refused, or NULL. */
static const char *ucp_charge_eager(ucp_cost_t *cost, ucp_proto_t proto)
{
    const ucp_lane_limits_t *limits = &cost->model->ordered.am;
    bool is_sync = cost->key.operation == UCP_OPERATION_SEND_SYNC;
    bool is_scattered = !ucp_is_plain_buffer(cost);
    size_t head = is_sync ? UCP_WIRE_RTS_SIZE : UCP_WIRE_SINGLE_SIZE;
    size_t limit = proto == UCP_PROTO_SHORT ? limits->max_short : limits->max_copy;

    if (ucp_is_byte_stream(cost) != (proto == UCP_PROTO_ZCOPY)) {
        return proto == UCP_PROTO_ZCOPY ? "it needs a contiguous buffer and a byte stream"
                                        : "a byte stream makes its own copies";
    }
    if (is_sync && (is_scattered || proto == UCP_PROTO_SHORT || proto == UCP_PROTO_FRAGMENTS)) {
        return "a synchronous send is eager only as contiguous data in its RTS";
    }
    if (proto == UCP_PROTO_SHORT && is_scattered) {
        return "it needs a contiguous buffer in host memory";
    }
    if ((is_sync || proto == UCP_PROTO_SHORT || proto == UCP_PROTO_COPY) &&
        (limit < head || ucp_is_beyond(cost, limit - head))) {
        return "the data does not fit in one message of the lane";
    }

    ucp_charge_messages(cost, false);
    ucp_charge(cost, UCP_STAGE_SENDER, UCP_PART_SEND,
               proto == UCP_PROTO_SHORT ? 0 : UCP_MODEL_PACK_TIME);
    ucp_charge_risk(cost, 0, UCP_MODEL_UNEXPECTED_RATE / cost->model->copy_bandwidth);

    /*
     * A FAST_CMPL send waits for its own copy, and leaves the receiver another. The sender's stage
     * shows neither, though a rendezvous would need one copy in all.
     */
    if (cost->key.pattern == UCP_PATTERN_FAST && ucp_is_direct(cost)) {
        const uct_accel_costs_t *accel = ucp_cost_accel(cost);
        ucp_charge_risk(cost, accel->overhead + 2 * accel->latency, 2 / accel->host_bandwidth);
    }

    /*
     * Longer device data is several copies, and if a later one fails, so does the endpoint. A
     * rendezvous fails only its request, and at this size its round trip hardly counts.
     */
    if (cost->key.memory_type != UCS_MEMORY_TYPE_HOST &&
        ucp_is_beyond(cost, UCP_EAGER_IF_COPIED - 1)) {
        ucp_charge_risk(cost, UCP_MODEL_ENDPOINT_RISK, 0);
    }

    /* The shm ring may be half as fast as its estimate, and only a rendezvous measures it. */
    if (cost->model->adapts && proto == UCP_PROTO_FRAGMENTS && !is_scattered &&
        cost->key.pattern != UCP_PATTERN_FAST &&
        ucp_is_beyond(cost, ucp_first_measured_size(cost->model) - 1)) {
        ucp_charge_risk(cost, 0, 1 / cost->model->ordered.bandwidth);
    }
    cost->is_buffered = !is_sync;
    return NULL;
}

static void ucp_charge_registration(ucp_cost_t *cost, ucp_stage_t side, const ucp_lane_model_t *on)
{
    if (side == UCP_STAGE_RECEIVER || cost->key.buffer != UCP_BUFFER_REGISTERED) {
        ucs_line_add(&cost->stages[side][UCP_PART_REGISTRATION], on->registration);
        ucp_charge_risk(cost, UCP_MODEL_MISS_RATE * (on->first_registration.c - on->registration.c),
                        UCP_MODEL_MISS_RATE * (on->first_registration.m - on->registration.m));
    }
}

/* Device memory takes the rail nearest to its GPU, and its transfer ends with a read. */
static ucp_lane_model_t ucp_charge_gpu_rail(ucp_cost_t *cost, ucp_stage_t side)
{
    ucp_lane_model_t lane = *ucp_model_bulk(cost->model);

    cost->estimate.lanes = UCS_BIT(cost->model->bulk);
    lane.registration = ucs_linear_func_make(UCP_MODEL_GPU_LOOKUP_TIME, 0);
    lane.first_registration = ucs_linear_func_make(UCP_MODEL_GPU_PIN_TIME, 0);
    ucp_charge(cost, side, UCP_PART_COMPLETION, lane.overhead + UCP_MODEL_COMPLETION_TIME);
    ucp_charge_latency(cost, &lane, 2);
    return lane;
}

/* Charges a put or get on the rails, until the side that makes it knows that it is done. */
static const char *ucp_charge_one_sided(ucp_cost_t *cost, ucp_proto_t proto, ucp_stage_t side,
                                        bool is_put)
{
    const ucp_model_t *model = cost->model;
    const ucp_lane_model_t *bulk = ucp_model_bulk(model);
    const ucp_lane_limits_t *limits = is_put ? &bulk->put : &bulk->get;
    bool is_zcopy = proto != UCP_PROTO_RMA_SHORT && proto != UCP_PROTO_RMA_COPY;
    size_t limit = is_zcopy                       ? limits->max_zcopy
                   : proto == UCP_PROTO_RMA_SHORT ? limits->max_short
                                                  : limits->max_copy;

    if (limit == 0) {
        return "no lane has this one-sided operation, with keys for any memory";
    }

    /* A put or get that the kernel copies can go through a staging buffer. */
    bool can_stage = proto == UCP_PROTO_RMA_ZCOPY && bulk->copies_by_cpu;
    if (cost->key.buffer == UCP_BUFFER_SCATTERED && !can_stage) {
        return "it needs a contiguous buffer";
    }
    if (cost->key.memory_type != UCS_MEMORY_TYPE_HOST &&
        !(is_zcopy && (bulk->memory_types & UCS_BIT(cost->key.memory_type)))) {
        return "the lane does not reach this type of memory";
    }
    if (cost->key.memory_type != UCS_MEMORY_TYPE_HOST && proto == UCP_PROTO_RNDV_PUT) {
        return "a receiver always reads into device memory";
    }
    if (proto == UCP_PROTO_RMA_SHORT && ucp_is_beyond(cost, limit)) {
        return "the data does not fit in one short operation of the lane";
    }
    if (is_zcopy && limits->min_zcopy > 0 && !ucp_is_beyond(cost, limits->min_zcopy - 1)) {
        return "the data is less than the lane's minimum fragment";
    }

    ucp_lane_model_t lane = cost->key.memory_type == UCS_MEMORY_TYPE_HOST
                                ? ucp_join_rails(cost, bulk)
                                : ucp_charge_gpu_rail(cost, side);
    ucp_charge(cost, side, UCP_PART_SEND, lane.overhead);
    ucp_charge_latency(cost, &lane, 2);
    if (!is_zcopy) {
        ucp_charge(cost, side, UCP_PART_SEND, (proto == UCP_PROTO_RMA_COPY) * UCP_MODEL_PACK_TIME);
        ucp_charge_fragments(cost, &lane, limit, false);
        cost->is_buffered = is_put;
        return NULL;
    }

    ucs_linear_func_t transfer =
        ucs_line_scale(ucp_transfer_time(cost, &lane),
                       proto == UCP_PROTO_RNDV_BOTH ? 1 / model->share_speedup : 1);
    if (lane.copies_by_cpu) {
        ucs_line_add(&cost->stages[side][UCP_PART_COPY], transfer);
    } else {
        ucs_line_add(&cost->stages[UCP_STAGE_WIRE][UCP_PART_WIRE], transfer);
        ucp_charge(cost, side, UCP_PART_COMPLETION, UCP_MODEL_COMPLETION_TIME);
    }
    ucp_charge_registration(cost, UCP_STAGE_SENDER, &lane);
    if (ucp_proto_is_rndv(proto)) {
        ucp_charge_registration(cost, UCP_STAGE_RECEIVER, &lane);
    }
    return NULL;
}

/* The RTS, and what each side does to keep track of a rendezvous. */
static void ucp_charge_rts(ucp_cost_t *cost)
{
    bool is_blocking = cost->key.pattern == UCP_PATTERN_FAST;

    ucp_charge_hop(cost, UCP_STAGE_RECEIVER);
    ucp_charge(cost, UCP_STAGE_SENDER, UCP_PART_SEND, cost->model->rndv_overhead);
    ucp_charge(cost, UCP_STAGE_RECEIVER, UCP_PART_RECEIVE, cost->model->rndv_overhead);
    ucp_charge_risk(cost, is_blocking ? UCP_MODEL_BLOCKED_DELAY : UCP_MODEL_RECEIVER_DELAY, 0);
}

static const char *ucp_charge_rndv_am(ucp_cost_t *cost, ucp_proto_t proto)
{
    ucp_charge_rts(cost);
    ucp_charge_hop(cost, UCP_STAGE_SENDER); /* the RTR */
    ucp_charge_messages(cost, true);
    return NULL;
}

/* The get or put of a rendezvous, which `side` makes. */
static const char *ucp_charge_rndv_copy(ucp_cost_t *cost, ucp_proto_t proto, ucp_stage_t side)
{
    /* After a get, the DONE comes when the data is already in place. */
    if (side == UCP_STAGE_RECEIVER && cost->key.pattern != UCP_PATTERN_SINGLE) {
        ucp_charge_hop(cost, UCP_STAGE_SENDER);
    }
    return cost->model->is_irrevocable
               ? "without shared memory, a copy by the peer's CPU could not be cancelled"
               : ucp_charge_one_sided(cost, proto, side, side == UCP_STAGE_SENDER);
}

static const char *ucp_charge_rndv_get(ucp_cost_t *cost, ucp_proto_t proto)
{
    ucp_charge_rts(cost);
    return ucp_charge_rndv_copy(cost, proto, UCP_STAGE_RECEIVER);
}

static const char *ucp_charge_rndv_put(ucp_cost_t *cost, ucp_proto_t proto)
{
    ucp_charge_rts(cost);
    ucp_charge_hop(cost, UCP_STAGE_SENDER);   /* the RTR */
    ucp_charge_hop(cost, UCP_STAGE_RECEIVER); /* the DONE */
    return ucp_charge_rndv_copy(cost, proto, UCP_STAGE_SENDER);
}

static const char *ucp_charge_rndv_both(ucp_cost_t *cost, ucp_proto_t proto)
{
    if (!cost->model->can_share_copy) {
        return "it needs shared memory and a copy that CPUs make";
    }
    ucp_charge_hop(cost, UCP_STAGE_SENDER);             /* the RTR */
    ucp_charge_hop(cost, UCP_STAGE_RECEIVER);           /* the sender's DONE */
    ucp_charge_latency(cost, &cost->model->ordered, 2); /* the word that both claim chunks from */
    return ucp_charge_rndv_get(cost, proto);
}

/* One copy by the GPU of `side`, straight between the two buffers. */
static const char *ucp_charge_gpu_copy(ucp_cost_t *cost, ucp_stage_t side)
{
    const uct_accel_costs_t *accel = ucp_cost_accel(cost);

    if (!ucp_is_direct(cost)) {
        return "it needs device memory that the peer, on this host, can map";
    }
    ucp_charge(cost, side, UCP_PART_SEND, accel->overhead);
    ucp_charge(cost, UCP_STAGE_DELAY, UCP_PART_LATENCY, accel->latency);
    cost->stages[UCP_STAGE_WIRE][UCP_PART_WIRE].m += 1 / accel->device_bandwidth;
    cost->estimate.lanes = 0;
    return NULL;
}

static const char *ucp_charge_rndv_gpu(ucp_cost_t *cost, ucp_proto_t proto)
{
    ucp_charge_rts(cost);
    return ucp_charge_gpu_copy(cost, UCP_STAGE_RECEIVER)
               ?: cost->key.buffer == UCP_BUFFER_SCATTERED ? "it needs a contiguous buffer"
                                                           : NULL;
}

static const char *ucp_charge_rma_gpu(ucp_cost_t *cost, ucp_proto_t proto)
{
    return ucp_charge_gpu_copy(cost, UCP_STAGE_SENDER);
}

static const char *ucp_charge_rma(ucp_cost_t *cost, ucp_proto_t proto)
{
    if (ucp_is_direct(cost)) {
        return "on this host the GPU copies it, with no help from a lane";
    }
    return ucp_charge_one_sided(cost, proto, UCP_STAGE_SENDER,
                                cost->key.operation == UCP_OPERATION_PUT);
}

static const char *ucp_charge_rma_message(ucp_cost_t *cost, ucp_proto_t proto)
{
    bool is_put = cost->key.operation == UCP_OPERATION_PUT;

    ucp_charge_messages(cost, true);
    if (!is_put) {
        ucp_charge_hop(cost, UCP_STAGE_SENDER);
    }
    cost->is_buffered = is_put;

    /*
     * The target must call progress, and copy. It may not call for a long time, or not until the
     * data has arrived, so messages should lose to any lane that needs no help from it, however
     * slow.
     */
    const ucp_lane_model_t *bulk = ucp_model_bulk(cost->model);
    ucp_charge_risk(cost, 0, 1 / cost->model->copy_bandwidth);
    if (bulk->bandwidth > 0) {
        ucs_linear_func_t offloaded = ucp_transfer_time(cost, bulk);
        double round_trip = bulk->copies_by_cpu ? 2 * (bulk->latency + bulk->distance) : 0;
        ucp_charge_risk(cost, UCP_MODEL_TARGET_DELAY + bulk->overhead + round_trip + offloaded.c,
                        offloaded.m);
    }
    return NULL;
}

#define UCP_PROTO_ESTIMATE(id, kind, estimate, ...) estimate,

static const char *(*const ucp_estimators[])(ucp_cost_t *cost, ucp_proto_t proto) = {
    NULL, UCP_PROTOCOLS(UCP_PROTO_ESTIMATE)};

bool ucp_proto_serves(ucp_proto_t proto, ucp_operation_t operation)
{
    return ucp_estimators[proto] != NULL &&
           (ucp_proto_kind(proto) == UCP_KIND_RMA) == (operation >= UCP_OPERATION_PUT);
}

static const char *ucp_charge_protocol(ucp_cost_t *cost, ucp_proto_t proto)
{
    if (!ucp_proto_serves(proto, cost->key.operation)) {
        return "it serves another operation";
    }
    if (cost->key.memory_type != UCS_MEMORY_TYPE_HOST && ucp_cost_accel(cost) == NULL) {
        return "it moves only host memory";
    }
    if (cost->model->forbidden[cost->key.operation] & UCS_BIT(proto)) {
        return "UCX_PROTOS leaves it out";
    }
    return ucp_estimators[proto](cost, proto);
}

static ucp_stage_t ucp_slowest_stage(ucp_cost_t *cost)
{
    ucs_linear_func_t sums[UCP_STAGE_DELAY] = {0};
    ucp_stage_t slowest = 0;

    for (ucp_stage_t stage = 0; stage < UCP_STAGE_DELAY; stage++) {
        for (ucp_part_t part = 0; part < UCP_PART_RISK; part++) {
            ucs_line_add(&sums[stage], cost->stages[stage][part]);
        }
        if (ucs_span_is_less(&cost->estimate.span, sums[slowest], sums[stage])) {
            slowest = stage;
        }
    }
    return slowest;
}

ucp_estimate_t ucp_model_estimate(const ucp_model_t *model, const ucp_select_key_t *key,
                                  ucp_proto_t proto, size_t size)
{
    ucp_cost_t cost = {
        .model = model, .key = *key, .estimate = {.span = {size, SIZE_MAX}, .lanes = UCS_BIT(0)}};
    ucp_estimate_t *estimate = &cost.estimate;
    double weights[UCP_STAGE_COUNT] = {1};

    estimate->refusal = ucp_charge_protocol(&cost, proto);
    if (estimate->refusal != NULL) {
        return *estimate;
    }

    if (key->pattern == UCP_PATTERN_STREAM) {
        weights[UCP_STAGE_SENDER] = 0;
        weights[ucp_slowest_stage(&cost)] = 1;
        weights[UCP_STAGE_DELAY] = 1.0 / UCP_MODEL_STREAM_DEPTH;
    } else if (key->pattern == UCP_PATTERN_SINGLE || !cost.is_buffered) {
        weights[UCP_STAGE_WIRE] = weights[UCP_STAGE_RECEIVER] = weights[UCP_STAGE_DELAY] = 1;
    }
    for (ucp_part_t part = 0; part < UCP_PART_RISK; part++) {
        for (ucp_stage_t stage = 0; stage < UCP_STAGE_COUNT; stage++) {
            ucs_line_add(&estimate->parts[part],
                         ucs_line_scale(cost.stages[stage][part], weights[stage]));
        }
        ucs_line_add(&estimate->time, estimate->parts[part]);
    }
    return *estimate;
}
