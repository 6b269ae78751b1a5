/*
 * The performance model: what each protocol would cost over given lanes, and which is the cheapest
 * at each size. It is pure code over plain structs, and knows transports only by these numbers.
 * Times are in seconds and bandwidths in bytes a second.
 */
#pragma once

#include <ucp/model/protocols.h>

#include <ucs/datastruct/span.h>
#include <uct/ext.h>

BEGIN_C_DECLS

/* Device data passes through host memory in chunks of this size: long enough to hide the cost
 * of a copy, and short enough to start the pipeline soon. */
#define UCP_STAGE_CHUNK (512 * 1024UL)

#define UCP_MAX_LANES 8
#define UCP_MAX_RAILS 4
#define UCP_NO_LANE   UCP_MAX_LANES

typedef uint8_t ucp_lane_t;
typedef uint8_t ucp_lanes_t; /* a bit for each */

/* The lowest lane of a set, or UCP_NO_LANE if the set is empty. */
UCS_INLINE ucp_lane_t ucp_lanes_first(unsigned lanes)
{
    return __builtin_ctz(lanes | 1U << UCP_NO_LANE);
}

UCS_INLINE unsigned ucp_lanes_count(ucp_lanes_t lanes)
{
    return __builtin_popcount(lanes);
}

/* The set is read once, so the body may change it. */
#define ucp_for_each_lane(lane, lanes)                                                             \
    for (unsigned lane##s_left = (lanes), lane;                                                    \
         ((lane) = ucp_lanes_first(lane##s_left)) < UCP_NO_LANE; lane##s_left &= lane##s_left - 1)

typedef enum {
    UCP_OPERATION_SEND,      /* a tagged or active message */
    UCP_OPERATION_SEND_SYNC, /* one that must wait for its receiver */
    UCP_OPERATION_PUT,
    UCP_OPERATION_GET,
    UCP_OPERATION_COUNT
} ucp_operation_t;

/* How an operation is used, which decides what time the model minimises. */
typedef enum {
    UCP_PATTERN_SINGLE, /* from the call until the data is in place */
    UCP_PATTERN_STREAM, /* from one of many operations to the next */
    UCP_PATTERN_FAST,   /* from the call until it completes */
    UCP_PATTERN_COUNT
} ucp_pattern_t;

/* The most bytes in one call of each kind; 0 if the lane lacks it. */
typedef struct {
    size_t max_short;
    size_t max_copy;
    size_t max_zcopy;
    size_t min_zcopy;
} ucp_lane_limits_t;

typedef struct {
    double overhead; /* CPU time for one operation, at each end that takes part */
    double latency;
    double distance;          /* the latency between memory and device, of both sides together */
    double bandwidth;         /* this process's part, on the slower side */
    const ucs_curve_t *times; /* how that changes with the size; NULL if a device sets the pace */
    ucs_linear_func_t registration;       /* of a buffer that is used again and again */
    ucs_linear_func_t first_registration; /* of a buffer that no cache holds */
    bool copies_by_cpu; /* no device moves the data: the "wire" is a copy that a CPU makes */
    ucp_lane_limits_t am, put, get;
    uint64_t memory_types; /* a bit for each type besides host that its puts and gets reach */
} ucp_lane_model_t;

typedef struct {
    union {
        ucp_lane_model_t lanes[UCP_MAX_LANES + 1]; /* lanes[UCP_NO_LANE] is all zeros */
        ucp_lane_model_t ordered;                  /* another name for lanes[0] */
    };
    ucp_lane_t bulk;      /* the best lane for puts and gets, or UCP_NO_LANE */
    bool can_share_copy;  /* both sides can copy a part of a message at once */
    double share_speedup; /* how many times as fast that is as one side alone */
    bool is_irrevocable;  /* the peer's CPU would copy, and cannot be told to stop */
    bool adapts;          /* see adapt.h */
    double copy_bandwidth;
    const uct_accel_costs_t *accels[UCS_MEMORY_TYPE_LAST]; /* NULL for a type that we cannot copy */
    uint64_t direct_types; /* a bit for each type that a GPU can copy to and from this peer's */
    double rndv_overhead;  /* of keeping track of a rendezvous, on each side */

    /* The lanes for stripes, which go by puts and gets, or without `bulk` by messages. */
    ucp_lanes_t rails;
    unsigned max_rndv_rails;
    unsigned max_rma_rails;

    /* The user's overrides: the first size for each kind, or UCS_SIZE_AUTO. */
    size_t copy_threshold;
    size_t zcopy_threshold;
    size_t rndv_threshold;
    size_t fast_rndv_floor;      /* unless rndv_threshold is set, fast sends below this are eager */
    size_t rndv_floor;           /* the same for other sends: see eager_sizes.h */
    size_t scattered_rndv_floor; /* also for device data that is staged */
    size_t gpu_rndv_floor;       /* the same where a GPU could copy it */
    size_t fast_gpu_rndv_floor;
    size_t nic_gpu_rndv_floor;               /* where a NIC could read it */
    ucp_proto_t scheme;                      /* UCX_RNDV_SCHEME, or UCP_PROTO_NONE for auto */
    uint32_t forbidden[UCP_OPERATION_COUNT]; /* a bit for each protocol that UCX_PROTOS omits */
} ucp_model_t;

static inline const ucp_lane_model_t *ucp_model_bulk(const ucp_model_t *model)
{
    return &model->lanes[model->bulk];
}

/* The seconds for an RTS or its answer, from the send to the end of the handler. */
static inline double ucp_model_hop_time(const ucp_model_t *model)
{
    return 2 * model->ordered.overhead + model->ordered.latency + model->rndv_overhead;
}

typedef enum {
    UCP_BUFFER_SCATTERED, /* an IOV or a generic datatype */
    UCP_BUFFER_CONTIGUOUS,
    UCP_BUFFER_REGISTERED, /* contiguous, and the user has given its memory handle */
    UCP_BUFFER_KINDS
} ucp_buffer_kind_t;

typedef struct {
    ucp_operation_t operation;
    ucp_buffer_kind_t buffer;
    ucp_pattern_t pattern;
    ucs_memory_type_t memory_type;
} ucp_select_key_t;

/* The pattern of an operation with no flag. Nothing answers a put, so puts come in streams. */
static inline ucp_pattern_t ucp_usual_pattern(ucp_operation_t operation)
{
    return operation == UCP_OPERATION_PUT ? UCP_PATTERN_STREAM : UCP_PATTERN_SINGLE;
}

static inline ucp_select_key_t ucp_usual_key(ucp_operation_t operation)
{
    ucp_select_key_t key = {operation, UCP_BUFFER_CONTIGUOUS, ucp_usual_pattern(operation),
                            UCS_MEMORY_TYPE_HOST};
    return key;
}

typedef enum {
    UCP_PART_SEND, /* these three are the CPUs' overheads */
    UCP_PART_RECEIVE,
    UCP_PART_COMPLETION,
    UCP_PART_LATENCY,
    UCP_PART_DISTANCE,
    UCP_PART_WIRE,
    UCP_PART_COPY,
    UCP_PART_REGISTRATION,
    UCP_PART_RISK, /* of doing worse than in a benchmark; counts in the choice, not in the time */
    UCP_PART_COUNT
} ucp_part_t;

/* The piece of a protocol's piecewise-linear time that holds over a span. */
typedef struct {
    const char *refusal; /* why it cannot be used, or NULL */
    ucs_span_t span;
    ucp_lanes_t lanes; /* that the data takes */
    ucs_linear_func_t time;
    ucs_linear_func_t parts[UCP_PART_COUNT];
} ucp_estimate_t;

ucp_estimate_t ucp_model_estimate(const ucp_model_t *model, const ucp_select_key_t *key,
                                  ucp_proto_t proto, size_t size);

static inline ucs_linear_func_t ucp_estimate_score(const ucp_estimate_t *estimate)
{
    return ucs_linear_func_add(estimate->time, estimate->parts[UCP_PART_RISK]);
}

/* In rising priority. A protocol that breaks an override is chosen only if no other is left. */
enum {
    UCP_OVERRIDE_BCOPY_THRESH = 1,
    UCP_OVERRIDE_ZCOPY_THRESH = 2,
    UCP_OVERRIDE_RNDV_SCHEME = 4,
    UCP_OVERRIDE_RNDV_THRESH = 8,
    UCP_OVERRIDE_RNDV_SEND_NBR_THRESH = 16,
    UCP_OVERRIDE_RNDV_FLOOR = 32
};

typedef struct {
    ucp_proto_t proto;
    ucs_span_t span;
    ucp_estimate_t estimates[UCP_PROTO_COUNT];
    unsigned broken[UCP_PROTO_COUNT]; /* UCP_OVERRIDE_* bits; not set if it is refused */
} ucp_choice_t;

/* Among the protocols that break the least overrides, chooses the one with the lowest score. */
ucp_proto_t ucp_model_choose(const ucp_model_t *model, const ucp_select_key_t *key, size_t size,
                             ucp_choice_t *choice);

#define UCP_TABLE_MAX_RANGES 12

typedef struct {
    size_t max;
    ucp_proto_t proto;
    ucp_lanes_t lanes; /* never empty, so zeros mark a table that has not been built */
} ucp_proto_range_t;

/* Rising sizes. The last range ends at SIZE_MAX. */
typedef struct {
    ucp_proto_range_t ranges[UCP_TABLE_MAX_RANGES];
} ucp_proto_table_t;

/* Fills the table with the choice for every size, but stops after `wanted` ranges. */
void ucp_model_tabulate(const ucp_model_t *model, const ucp_select_key_t *key, unsigned wanted,
                        ucp_proto_table_t *table);

/* Which of the usable rails a rendezvous, or else a put or get, of this size should take. */
ucp_lanes_t ucp_model_span_rails(const ucp_model_t *model, ucp_lanes_t usable, bool is_rndv,
                                 ucs_span_t *span);

static inline ucp_lanes_t ucp_model_choose_rails(const ucp_model_t *model, ucp_lanes_t usable,
                                                 bool is_rndv, size_t size)
{
    ucs_span_t span = {size, SIZE_MAX};
    return ucp_model_span_rails(model, usable, is_rndv, &span);
}

/* The offset at which a rail's stripe ends. The stripes lie in the order of the lanes. */
size_t ucp_model_stripe_end(const ucp_model_t *model, ucp_lanes_t rails, ucp_lane_t lane,
                            size_t size);

/* Whether the model can choose the protocol for this operation. */
bool ucp_proto_serves(ucp_proto_t proto, ucp_operation_t operation);

/* For UCX_PROTOS. Only an RMA protocol has a name as a get. */
const char *ucp_proto_name(ucp_proto_t proto, ucp_operation_t operation);
const char *ucp_proto_description(ucp_proto_t proto);

UCS_INLINE ucp_proto_t ucp_proto_lookup(const ucp_proto_table_t *table, size_t size)
{
    unsigned i = 0;
    while (size > table->ranges[i].max) {
        i++;
    }
    return table->ranges[i].proto;
}

END_C_DECLS
