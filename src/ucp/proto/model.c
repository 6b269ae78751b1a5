#include <ucp/proto/model.h>

#include <ucp/core/wire.h>

#include <ucs/sys/sys.h>

/* A request, and the callback that packs its data. */
#define UCP_MODEL_PACK_TIME 20e-9

/* Asking a device for a completion, and handling it. */
#define UCP_MODEL_COMPLETION_TIME 100e-9

/* How many times slower a copy is when it misses the cache. */
#define UCP_MODEL_COLD_COPY 2

/* How often an eager message finds no receive posted, and is copied once more. */
#define UCP_MODEL_UNEXPECTED_SHARE 0.5

/* What an operation loses, on average, by having to wait until the peer's program turns to it. */
#define UCP_MODEL_PEER_DELAY 1e-6

/* Two CPUs that share a copy do not finish twice as fast, since they contend for memory. */
#define UCP_MODEL_SHARED_SPEEDUP 1.8

/* No buffer is larger, and doubles still count exactly up to here. */
#define UCP_MODEL_MAX_SIZE (1UL << 52)

static const char *const ucp_proto_names[] = {
    [UCP_PROTO_NONE] = "no protocol",
    [UCP_PROTO_SHORT] = "eager short",
    [UCP_PROTO_COPY] = "eager copy",
    [UCP_PROTO_FRAGMENTS] = "eager fragments",
    [UCP_PROTO_ZCOPY] = "eager zero-copy",
    [UCP_PROTO_RNDV_MESSAGE] = "rendezvous by message",
    [UCP_PROTO_RNDV_GET] = "rendezvous, receiver reads",
    [UCP_PROTO_RNDV_PUT] = "rendezvous, sender writes",
    [UCP_PROTO_RNDV_BOTH] = "rendezvous, both sides copy",
    [UCP_PROTO_RMA_MESSAGE] = "by message",
    [UCP_PROTO_RMA_SHORT] = "one-sided short",
    [UCP_PROTO_RMA_COPY] = "one-sided copy",
    [UCP_PROTO_RMA_ZCOPY] = "one-sided zero-copy",
};

const char *ucp_proto_name(ucp_proto_t proto)
{
    return ucp_proto_names[proto];
}

static ucp_estimate_t ucp_model_refuse(const char *reason)
{
    return (ucp_estimate_t){.refusal = reason};
}

static ucp_estimate_t ucp_model_line(size_t min, size_t max, double fixed, double per_byte)
{
    return (ucp_estimate_t){.min = min, .max = max, .time = {fixed, per_byte}};
}

static ucp_estimate_t ucp_model_plus(ucp_estimate_t estimate, double fixed, double per_byte)
{
    estimate.time = ucs_linear_func_add(estimate.time, ucs_linear_func_make(fixed, per_byte));
    return estimate;
}

/* A small message from one CPU to the other. */
static double ucp_model_hop(const ucp_lane_model_t *lane)
{
    return 2 * lane->overhead + lane->latency;
}

/* Per byte. A copy to or from a device's buffer finds it in no cache. */
static double ucp_model_copy(const ucp_model_t *model, const ucp_lane_model_t *lane)
{
    return (lane->copies_by_cpu ? 1 : UCP_MODEL_COLD_COPY) / model->copy_bandwidth;
}

/* Per byte, one stage after another: pack, cross, and unpack unless the crossing was that copy. */
static double ucp_model_stages(const ucp_model_t *model, const ucp_lane_model_t *lane)
{
    return (lane->copies_by_cpu ? 1 : 2) * ucp_model_copy(model, lane) + 1 / lane->bandwidth;
}

/*
 * Per byte, with the stages overlapping so that only the slowest counts. Where a device could have
 * moved the data alone, the time that the copying CPUs are kept from the program counts as well.
 */
static double ucp_model_overlapped(const ucp_model_t *model, const ucp_lane_model_t *lane,
                                   size_t fragment, unsigned copying_cpus)
{
    double copy = ucp_model_copy(model, lane);
    return ucs_max(copy, 1 / lane->bandwidth) + lane->overhead / fragment +
           (lane->copies_by_cpu ? 0 : copying_cpus * copy);
}

/* The first fragment goes through every stage, and the rest overlap. */
static ucp_estimate_t ucp_model_pipeline(const ucp_model_t *model)
{
    const ucp_lane_model_t *lane = &model->ordered;
    size_t fragment = lane->am.max_copy;
    double per_byte = ucp_model_overlapped(model, lane, fragment, 2);
    double filling = fragment * ucs_max(ucp_model_stages(model, lane) - per_byte, 0.0);

    return ucp_model_line(0, SIZE_MAX, ucp_model_hop(lane) + UCP_MODEL_PACK_TIME + filling,
                          per_byte);
}

/* Data over the ordered lane, behind a head of the given size. */
static ucp_estimate_t ucp_model_eager(const ucp_model_t *model, const ucp_select_key_t *key,
                                      ucp_proto_t proto, size_t head)
{
    const ucp_lane_model_t *lane = &model->ordered;
    double hop = ucp_model_hop(lane);

    if (lane->am.max_zcopy > 0 && key->buffer != UCP_BUFFER_SCATTERED) {
        return proto == UCP_PROTO_ZCOPY ? ucp_model_line(0, SIZE_MAX, hop, 1 / lane->bandwidth)
                                        : ucp_model_refuse("a byte stream makes its own copies");
    }

    switch (proto) {
    case UCP_PROTO_SHORT:
        if (key->buffer == UCP_BUFFER_SCATTERED || head != UCP_WIRE_SINGLE_SIZE ||
            lane->am.max_short < head) {
            return ucp_model_refuse("it needs a contiguous buffer behind a head of one word");
        }
        return ucp_model_line(0, lane->am.max_short - head, hop, ucp_model_stages(model, lane));
    case UCP_PROTO_COPY:
        return ucp_model_line(0, lane->am.max_copy - head, hop + UCP_MODEL_PACK_TIME,
                              ucp_model_stages(model, lane));
    case UCP_PROTO_FRAGMENTS: {
        ucp_estimate_t estimate = ucp_model_pipeline(model);
        estimate.min = lane->am.max_copy - head + 1;
        return estimate;
    }
    default:
        return ucp_model_refuse("it needs a contiguous buffer and a byte stream");
    }
}

/* Data of any size over the ordered lane, in whichever way suits it. */
static ucp_estimate_t ucp_model_by_message(const ucp_model_t *model, const ucp_select_key_t *key)
{
    ucp_estimate_t zcopy = ucp_model_eager(model, key, UCP_PROTO_ZCOPY, 0);
    return zcopy.refusal == NULL ? zcopy : ucp_model_pipeline(model);
}

/* A put or get on the bulk lane, until the initiator knows that it is done. */
static ucp_estimate_t ucp_model_one_sided(const ucp_model_t *model, const ucp_select_key_t *key,
                                          const ucp_lane_limits_t *limits, ucp_proto_t proto)
{
    const ucp_lane_model_t *lane = &model->bulk;

    if (key->buffer == UCP_BUFFER_SCATTERED) {
        return ucp_model_refuse("it needs a contiguous buffer");
    }
    size_t limit = proto == UCP_PROTO_RMA_SHORT  ? limits->max_short
                   : proto == UCP_PROTO_RMA_COPY ? limits->max_copy
                                                 : limits->max_zcopy;
    if (limit == 0) {
        return ucp_model_refuse("no lane has this one-sided operation");
    }

    double fixed = lane->overhead + 2 * lane->latency;
    double wire = 1 / lane->bandwidth;
    switch (proto) {
    case UCP_PROTO_RMA_SHORT:
        return ucp_model_line(0, limit, fixed, wire);
    case UCP_PROTO_RMA_COPY:
        return ucp_model_line(0, SIZE_MAX, fixed + UCP_MODEL_PACK_TIME,
                              ucp_model_overlapped(model, lane, limit, 1));
    default: {
        ucs_linear_func_t registration =
            key->buffer == UCP_BUFFER_REGISTERED ? UCS_LINEAR_FUNC_ZERO : lane->registration;
        return ucp_model_line(0, SIZE_MAX, fixed + UCP_MODEL_COMPLETION_TIME + registration.c,
                              wire + registration.m);
    }
    }
}

static ucp_estimate_t ucp_model_rndv(const ucp_model_t *model, const ucp_select_key_t *key,
                                     ucp_proto_t proto)
{
    const ucp_lane_model_t *bulk = &model->bulk;
    double hop = ucp_model_hop(&model->ordered);
    double meeting = UCP_MODEL_PEER_DELAY + hop;

    if (proto == UCP_PROTO_RNDV_MESSAGE) {
        return ucp_model_plus(ucp_model_by_message(model, key), meeting + hop, 0);
    }
    if (proto == UCP_PROTO_RNDV_BOTH && !model->can_share_copy) {
        return ucp_model_refuse("it needs shared memory and a copy that CPUs make");
    }

    const ucp_lane_limits_t *limits = proto == UCP_PROTO_RNDV_PUT ? &bulk->put : &bulk->get;
    ucp_estimate_t estimate = ucp_model_one_sided(model, key, limits, UCP_PROTO_RMA_ZCOPY);
    if (proto == UCP_PROTO_RNDV_BOTH) {
        estimate.time.m /= UCP_MODEL_SHARED_SPEEDUP;
    }

    /* The passive side registers too. A sender that moves data is first asked, and then reports. */
    meeting += proto == UCP_PROTO_RNDV_GET ? 0 : 2 * hop;
    return ucp_model_plus(estimate, meeting + bulk->registration.c, bulk->registration.m);
}

static ucp_estimate_t ucp_model_send(const ucp_model_t *model, const ucp_select_key_t *key,
                                     ucp_proto_t proto)
{
    if (ucp_proto_is_rndv(proto)) {
        return ucp_model_rndv(model, key, proto);
    }

    bool is_sync = key->operation == UCP_OPERATION_SEND_SYNC;
    size_t head = is_sync ? UCP_WIRE_RTS_SIZE : UCP_WIRE_SINGLE_SIZE;
    ucp_estimate_t estimate = ucp_model_eager(model, key, proto, head);
    if (is_sync) {
        /* The data rides in the announcement, which is one message. */
        if (proto == UCP_PROTO_FRAGMENTS || key->buffer == UCP_BUFFER_SCATTERED) {
            return ucp_model_refuse("a synchronous send is eager only if contiguous and whole");
        }
        estimate.max = ucs_min(estimate.max, model->ordered.am.max_copy - head);
    }
    return ucp_model_plus(estimate, 0, UCP_MODEL_UNEXPECTED_SHARE / model->copy_bandwidth);
}

static ucp_estimate_t ucp_model_rma(const ucp_model_t *model, const ucp_select_key_t *key,
                                    ucp_proto_t proto)
{
    bool is_put = key->operation == UCP_OPERATION_PUT;

    if (proto != UCP_PROTO_RMA_MESSAGE) {
        return ucp_model_one_sided(model, key, is_put ? &model->bulk.put : &model->bulk.get, proto);
    }

    /* Puts come in streams, which hide both the wait for the target and the way back. */
    if (is_put && model->ordered.copies_by_cpu) {
        ucp_estimate_t estimate = ucp_model_by_message(model, key);
        return ucp_model_line(0, SIZE_MAX, ucp_model_hop(&model->ordered),
                              estimate.time.m + 1 / model->copy_bandwidth);
    }
    return ucp_model_plus(ucp_model_by_message(model, key),
                          UCP_MODEL_PEER_DELAY + ucp_model_hop(&model->ordered),
                          1 / model->copy_bandwidth);
}

ucp_estimate_t ucp_model_estimate(const ucp_model_t *model, const ucp_select_key_t *key,
                                  ucp_proto_t proto)
{
    bool is_rma = key->operation >= UCP_OPERATION_PUT;

    if (proto == UCP_PROTO_NONE || is_rma != (proto >= UCP_PROTO_RMA_MESSAGE)) {
        return ucp_model_refuse("it serves another operation");
    }
    if (key->memory_type != UCS_MEMORY_TYPE_HOST) {
        return ucp_model_refuse("it moves only host memory");
    }
    return is_rma ? ucp_model_rma(model, key, proto) : ucp_model_send(model, key, proto);
}

/* Whether a threshold puts this size on the other side from the protocol. */
static bool ucp_model_defies(size_t threshold, size_t size, bool is_upper_kind)
{
    return threshold != UCS_SIZE_AUTO && (size >= threshold) != is_upper_kind;
}

/* How far a choice goes against the overrides, the weightiest first. They never forbid the only
 * protocol that would work. */
static unsigned ucp_model_defiance(const ucp_model_t *model, const ucp_estimate_t *estimates,
                                   ucp_proto_t proto, size_t size)
{
    static const ucp_proto_t schemes[] = {[UCP_SCHEME_GET] = UCP_PROTO_RNDV_GET,
                                          [UCP_SCHEME_PUT] = UCP_PROTO_RNDV_PUT,
                                          [UCP_SCHEME_MESSAGE] = UCP_PROTO_RNDV_MESSAGE,
                                          [UCP_SCHEME_BOTH] = UCP_PROTO_RNDV_BOTH};
    ucp_proto_t wanted = schemes[model->scheme]; /* for auto NONE, which is always refused */
    bool is_rndv = ucp_proto_is_rndv(proto);
    bool is_rma = proto >= UCP_PROTO_RMA_MESSAGE;
    bool is_short = proto == UCP_PROTO_SHORT || proto == UCP_PROTO_RMA_SHORT;

    return 8 * (!is_rma && ucp_model_defies(model->rndv_threshold, size, is_rndv)) +
           4 * (is_rndv && estimates[wanted].refusal == NULL && proto != wanted) +
           2 * (is_rma &&
                ucp_model_defies(model->zcopy_threshold, size, proto == UCP_PROTO_RMA_ZCOPY)) +
           (is_short && ucp_model_defies(model->copy_threshold, size, false));
}

static void ucp_model_estimate_all(const ucp_model_t *model, const ucp_select_key_t *key,
                                   ucp_estimate_t *estimates)
{
    for (ucp_proto_t proto = 0; proto < UCP_PROTO_COUNT; proto++) {
        estimates[proto] = ucp_model_estimate(model, key, proto);
    }
}

static ucp_proto_t ucp_model_pick(const ucp_model_t *model, const ucp_estimate_t *estimates,
                                  size_t size)
{
    ucp_proto_t best = UCP_PROTO_NONE;
    unsigned best_defiance = 0;
    double best_time = 0;

    for (ucp_proto_t proto = 0; proto < UCP_PROTO_COUNT; proto++) {
        const ucp_estimate_t *estimate = &estimates[proto];
        if (estimate->refusal != NULL || size < estimate->min || size > estimate->max) {
            continue;
        }
        unsigned defiance = ucp_model_defiance(model, estimates, proto, size);
        double time = ucs_linear_func_apply(estimate->time, size);
        if (best == UCP_PROTO_NONE || defiance < best_defiance ||
            (defiance == best_defiance && time < best_time)) {
            best = proto;
            best_defiance = defiance;
            best_time = time;
        }
    }
    return best;
}

ucp_proto_t ucp_model_choose(const ucp_model_t *model, const ucp_select_key_t *key, size_t size)
{
    ucp_estimate_t estimates[UCP_PROTO_COUNT];

    ucp_model_estimate_all(model, key, estimates);
    return ucp_model_pick(model, estimates, size);
}

static void ucp_model_note_change(size_t *next, size_t size, size_t change)
{
    if (change > size && change < *next) {
        *next = change;
    }
}

/* The next size at which something might displace the winner, or UCP_MODEL_MAX_SIZE. */
static size_t ucp_model_next_change(const ucp_model_t *model, const ucp_estimate_t *estimates,
                                    ucp_proto_t winner, size_t size)
{
    const ucs_linear_func_t line = estimates[winner].time;
    size_t next = UCP_MODEL_MAX_SIZE;

    ucp_model_note_change(&next, size, model->copy_threshold);
    ucp_model_note_change(&next, size, model->zcopy_threshold);
    ucp_model_note_change(&next, size, model->rndv_threshold);
    for (const ucp_estimate_t *other = estimates; other < estimates + UCP_PROTO_COUNT; other++) {
        if (other->refusal != NULL) {
            continue;
        }
        ucp_model_note_change(&next, size, other->min);
        ucp_model_note_change(&next, size, other->max + 1);

        double crossing =
            other->time.m < line.m ? (other->time.c - line.c) / (line.m - other->time.m) : -1;
        if (crossing >= 0 && crossing < UCP_MODEL_MAX_SIZE) {
            /* Rounding decides on which side of it the change comes, so look at both. */
            for (size_t near = 0; near <= 2; near++) {
                ucp_model_note_change(&next, size, (size_t)crossing + near);
            }
        }
    }
    return next;
}

void ucp_model_tabulate(const ucp_model_t *model, const ucp_select_key_t *key,
                        ucp_proto_table_t *table)
{
    ucp_estimate_t estimates[UCP_PROTO_COUNT];
    unsigned last = 0;

    ucp_model_estimate_all(model, key, estimates);
    table->ranges[0].proto = ucp_model_pick(model, estimates, 0);
    for (size_t size = 0; size < UCP_MODEL_MAX_SIZE && last < UCP_TABLE_MAX_RANGES - 1;
         size = ucp_model_next_change(model, estimates, table->ranges[last].proto, size)) {
        ucp_proto_t winner = ucp_model_pick(model, estimates, size);
        if (winner != table->ranges[last].proto) {
            table->ranges[last++].max = size - 1;
            table->ranges[last].proto = winner;
        }
    }
    table->ranges[last].max = SIZE_MAX;
}
