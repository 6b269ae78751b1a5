#include <ucp/proto/adapt.h>

/* The share of all the time that trials may lose. */
#define UCP_ADAPT_BUDGET 0.02

/* A trial is taken to lose at least this share of its time, for the caches that it disturbs. */
#define UCP_ADAPT_MIN_LOSS 0.2

/* How many periods come before the first trial. */
#define UCP_ADAPT_FIRST_WAIT 24

/* Another way takes over if it costs less than this share. */
#define UCP_ADAPT_MARGIN 0.95

/* A trial ends at once with a sample that costs this many times the best. */
#define UCP_ADAPT_HOPELESS 1.5

/* The weight of a trial that does not count: a ring is twice as slow until it has gone round. */
#define UCP_ADAPT_WARM_UP (512 * 1024.0)

/* A period that would never end is cut after so many transfers. */
#define UCP_ADAPT_MAX_PERIOD 128

/* A message's fixed cost is about that of so many bytes. */
#define UCP_ADAPT_FIXED_WEIGHT 32768.0

static unsigned ucp_adapt_index(size_t size)
{
    return ucs_min(63 - __builtin_clzl(size / UCP_ADAPT_MIN_SIZE), UCP_ADAPT_CLASSES - 1);
}

void ucp_adapt_init(ucp_adapt_t *adapt, const ucp_model_t *model)
{
    const ucp_select_key_t key = ucp_usual_key(UCP_OPERATION_SEND);
    ucp_model_t always = *model;
    ucp_proto_table_t table;

    always.rndv_threshold = 0;
    always.forbidden[UCP_OPERATION_SEND] = UCS_BIT(UCP_PROTO_RNDV_PUT);
    ucp_model_tabulate(&always, &key, UINT_MAX, &table);

    *adapt = (ucp_adapt_t){0};
    for (unsigned i = 0; i < UCP_ADAPT_CLASSES; i++) {
        ucp_proto_t best = ucp_proto_lookup(&table, UCP_ADAPT_MIN_SIZE << i);
        adapt->classes[i] = (ucp_adapt_class_t){.best = best, .current = best, .last_tried = best};
    }
}

ucp_proto_t ucp_adapt_begin(ucp_adapt_t *adapt, size_t size, uint64_t now_ns)
{
    ucp_adapt_class_t *class = &adapt->classes[ucp_adapt_index(size)];

    if (adapt->under_way++ == 0) {
        adapt->timed = class;
        adapt->began_ns = now_ns;
    } else if (adapt->timed != class) {
        adapt->timed = NULL;
        return class->best;
    }
    return class->current;
}

void ucp_adapt_note_share(ucp_adapt_t *adapt, bool was_helped, uint64_t now_ns)
{
    adapt->helped = adapt->helped << 1 | was_helped;
    adapt->shared_ns = now_ns;
}

/* Each of the others in turn. Messages would leave us waiting for a sender that is never there. */
static ucp_proto_t ucp_adapt_challenger(const ucp_adapt_t *adapt, const ucp_adapt_class_t *class)
{
    ucp_proto_t next = class->last_tried;

    do {
        next = next == UCP_PROTO_RNDV_BOTH      ? UCP_PROTO_RNDV_MESSAGE
               : next == UCP_PROTO_RNDV_MESSAGE ? UCP_PROTO_RNDV_GET
                                                : UCP_PROTO_RNDV_BOTH;
    } while (next == class->best || (next == UCP_PROTO_RNDV_MESSAGE && adapt->helped == 0));
    return next;
}

static void ucp_adapt_sample(ucp_adapt_t *adapt, ucp_adapt_class_t *class, double time_ns)
{
    const float *samples = class->samples;
    bool is_trial = class->current != class->best;

    if (is_trial) {
        class->loss_ns +=
            ucs_max(time_ns - class->cost * adapt->weight, UCP_ADAPT_MIN_LOSS * time_ns);
    }
    class->wait_ns -= time_ns;
    if (is_trial && (class->tried_weight += adapt->weight) <= UCP_ADAPT_WARM_UP) {
        return;
    }

    float sample = class->samples[class->sample_count++] = time_ns / adapt->weight;
    bool is_hopeless = is_trial && sample > UCP_ADAPT_HOPELESS * class->cost;
    if (class->sample_count < UCP_ADAPT_SAMPLES && !is_hopeless) {
        return;
    }

    float low = ucs_min(samples[0], samples[1]), high = ucs_max(samples[0], samples[1]);
    float median = is_hopeless ? sample : samples[2] < low ? low : ucs_min(samples[2], high);
    class->sample_count = 0;
    if (is_trial) {
        if (median < UCP_ADAPT_MARGIN * class->cost) {
            class->best = class->current;
            class->cost = median;
        }
        class->current = class->best;
        class->wait_ns = class->loss_ns / UCP_ADAPT_BUDGET;
        return;
    }

    if (class->cost == 0) {
        class->wait_ns = UCP_ADAPT_FIRST_WAIT * median * adapt->weight;
    }
    class->cost = median;
    if (class->wait_ns <= 0) {
        class->current = class->last_tried = ucp_adapt_challenger(adapt, class);
        class->loss_ns = class->tried_weight = 0;
    }
}

void ucp_adapt_end(ucp_adapt_t *adapt, size_t size, uint64_t now_ns)
{
    ucp_adapt_class_t *class = adapt->timed;

    adapt->weight += size + UCP_ADAPT_FIXED_WEIGHT;
    if (--adapt->under_way > 0 && ++adapt->ended < UCP_ADAPT_MAX_PERIOD) {
        return;
    }

    /* The sender's part cannot outlast ours by this much: our program was away meanwhile. */
    uint64_t time_ns = now_ns - adapt->began_ns, own_ns = adapt->shared_ns - adapt->began_ns;
    if (class != NULL) {
        bool was_away = adapt->shared_ns != 0 && time_ns > 4 * own_ns;
        ucp_adapt_sample(adapt, class, was_away ? own_ns : time_ns);
    }

    /* What is still under way begins the next period. If the way changes, that is one outlier. */
    adapt->timed = class ?: &adapt->classes[ucp_adapt_index(size)];
    adapt->began_ns = now_ns;
    adapt->shared_ns = 0;
    adapt->ended = 0;
    adapt->weight = 0;
}

double ucp_adapt_time(const ucp_adapt_t *adapt, size_t size)
{
    return size < UCP_ADAPT_MIN_SIZE ? 0
                                     : adapt->classes[ucp_adapt_index(size)].cost * 1e-9 *
                                           (size + UCP_ADAPT_FIXED_WEIGHT);
}
