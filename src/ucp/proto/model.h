/*
 * The performance model: what each protocol would cost over given lanes, and which is the cheapest
 * at each size. It is pure code over plain structs, and knows transports only by these numbers.
 * Times are in seconds and bandwidths in bytes a second.
 */
#ifndef UCP_MODEL_H
#define UCP_MODEL_H

#include <ucs/datastruct/linear_func.h>
#include <ucs/memory/memory_type.h>
#include <ucs/sys/compiler.h>

#include <stdbool.h>
#include <stdint.h>

BEGIN_C_DECLS

#define UCP_MAX_LANES 8
#define UCP_MAX_RAILS 4
#define UCP_NO_LANE   UCP_MAX_LANES

typedef uint8_t ucp_lane_t;
typedef uint8_t ucp_lanes_t; /* a bit for each */

/* UCP_NO_LANE if there is none. */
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
         (lane = ucp_lanes_first(lane##s_left)) < UCP_NO_LANE; lane##s_left &= lane##s_left - 1)

typedef enum {
    UCP_PROTO_NONE,
    UCP_PROTO_SHORT,     /* one message, straight from the arguments */
    UCP_PROTO_COPY,      /* one message, packed */
    UCP_PROTO_FRAGMENTS, /* packed messages in a pipeline */
    UCP_PROTO_ZCOPY,     /* from buffer to buffer through a byte stream */
    UCP_PROTO_RNDV_MESSAGE,
    UCP_PROTO_RNDV_GET,
    UCP_PROTO_RNDV_PUT,
    UCP_PROTO_RNDV_BOTH,
    UCP_PROTO_RMA_MESSAGE, /* served by the target's progress */
    UCP_PROTO_RMA_SHORT,   /* these three are the bulk lane's own operations */
    UCP_PROTO_RMA_COPY,
    UCP_PROTO_RMA_ZCOPY,
    UCP_PROTO_COUNT
} ucp_proto_t;

typedef enum {
    UCP_OPERATION_SEND,      /* a tagged or active message */
    UCP_OPERATION_SEND_SYNC, /* one that must wait for its receiver */
    UCP_OPERATION_PUT,
    UCP_OPERATION_GET,
    UCP_OPERATION_COUNT
} ucp_operation_t;

/* UCX_RNDV_SCHEME */
typedef enum {
    UCP_SCHEME_AUTO,
    UCP_SCHEME_GET,
    UCP_SCHEME_PUT,
    UCP_SCHEME_MESSAGE,
    UCP_SCHEME_BOTH
} ucp_scheme_t;

/* The most bytes in one call of each kind; 0 if the lane lacks it. */
typedef struct {
    size_t max_short;
    size_t max_copy;
    size_t max_zcopy;
} ucp_lane_limits_t;

typedef struct {
    double overhead; /* CPU time for one operation, at each end that takes part */
    double latency;
    double bandwidth;
    ucs_linear_func_t registration;
    bool copies_by_cpu; /* no device moves the data: the "wire" is a copy that a CPU makes */
    ucp_lane_limits_t am, put, get;
} ucp_lane_model_t;

typedef struct {
    ucp_lane_model_t ordered;
    ucp_lane_model_t bulk; /* all zeros if there is none */
    bool can_share_copy;   /* the two sides can divide a copy between them */
    double copy_bandwidth;

    /* The rails can share a large transfer: by puts and gets, or without `bulk` by messages. */
    ucp_lane_model_t lanes[UCP_MAX_LANES];
    ucp_lanes_t rails;
    unsigned max_rndv_rails;
    unsigned max_rma_rails;

    /* The user's overrides: the first size for each kind, or UCS_SIZE_AUTO. */
    size_t copy_threshold;
    size_t zcopy_threshold;
    size_t rndv_threshold;
    ucp_scheme_t scheme;
} ucp_model_t;

typedef enum {
    UCP_BUFFER_SCATTERED, /* an IOV or a generic datatype */
    UCP_BUFFER_CONTIGUOUS,
    UCP_BUFFER_REGISTERED, /* contiguous, and the user has given its memory handle */
    UCP_BUFFER_KINDS
} ucp_buffer_kind_t;

typedef struct {
    ucp_operation_t operation;
    ucp_buffer_kind_t buffer;
    ucs_memory_type_t memory_type;
} ucp_select_key_t;

/* A protocol's time from the send call until the data is in place, for sizes min to max. */
typedef struct {
    const char *refusal; /* why it cannot be used at all, or NULL */
    size_t min, max;
    ucs_linear_func_t time;
} ucp_estimate_t;

/* Every change of protocol is a limit of one of them, or a crossing of two lines. */
#define UCP_TABLE_MAX_RANGES 12

/* Rising sizes. The last range ends at SIZE_MAX. */
typedef struct {
    struct {
        size_t max;
        ucp_proto_t proto;
    } ranges[UCP_TABLE_MAX_RANGES];
} ucp_proto_table_t;

ucp_estimate_t ucp_model_estimate(const ucp_model_t *model, const ucp_select_key_t *key,
                                  ucp_proto_t proto);

/* The fastest protocol for one size, among those that go least against the overrides. */
ucp_proto_t ucp_model_choose(const ucp_model_t *model, const ucp_select_key_t *key, size_t size);

/* The same answer for every size: the lower envelope of the estimates. */
void ucp_model_tabulate(const ucp_model_t *model, const ucp_select_key_t *key,
                        ucp_proto_table_t *table);

/* Which of the usable rails a rendezvous, or else a put or get, of this size should take. */
ucp_lanes_t ucp_model_choose_rails(const ucp_model_t *model, ucp_lanes_t usable, bool is_rndv,
                                   size_t size);

/* Where a rail's share of a transfer ends. The shares lie in the order of the lanes. */
size_t ucp_model_share_end(const ucp_model_t *model, ucp_lanes_t rails, ucp_lane_t lane,
                           size_t size);

const char *ucp_proto_name(ucp_proto_t proto);

static inline bool ucp_proto_is_rndv(ucp_proto_t proto)
{
    return proto >= UCP_PROTO_RNDV_MESSAGE && proto <= UCP_PROTO_RNDV_BOTH;
}

static inline bool ucp_proto_uses_bulk(ucp_proto_t proto)
{
    return proto > UCP_PROTO_RNDV_MESSAGE && proto != UCP_PROTO_RMA_MESSAGE;
}

UCS_INLINE ucp_proto_t ucp_proto_lookup(const ucp_proto_table_t *table, size_t size)
{
    unsigned i = 0;
    while (size > table->ranges[i].max) {
        i++;
    }
    return table->ranges[i].proto;
}

END_C_DECLS

#endif
