#include <ucp/model/adapt.h>

#include <math.h>

/* The share of all the time that one way's trials may lose. Warming the best again doubles it. */
#define UCP_ADAPT_BUDGET 0.005

/* A get has less. When cores move, it changes as a shared copy does. */
#define UCP_ADAPT_GET_BUDGET (UCP_ADAPT_BUDGET / 4)

/* The weight between two measurements of the best way. Timing all would cost 64 KiB 2.5%. */
#define UCP_ADAPT_REST (2 * 1024 * 1024.0)

/* A cost that changes by this factor says that a process has moved. Trials then come sooner. */
#define UCP_ADAPT_MOVE  1.3
#define UCP_ADAPT_HURRY 8

/* A trial is taken to lose at least this share of the cost, for the caches that it disturbs. */
#define UCP_ADAPT_MIN_LOSS 0.1

/* How many periods come before a get is first tried. It seldom beats a shared copy. */
#define UCP_ADAPT_FIRST_GET 48

/* Another way takes over if it costs less than this share. */
#define UCP_ADAPT_MARGIN 0.97

/* One sample beyond these shares of the best cost ends a trial. Noise only ever adds time. */
#define UCP_ADAPT_CLEAR_WIN  0.8
#define UCP_ADAPT_CLEAR_LOSS 1.5

/*
 * The bytes after a change of way that do not count against it: a few messages, unless they outgrow
 * the caches. A ring is twice as slow until it has gone round.
 */
#define UCP_ADAPT_MIN_WARM_UP  (256 * 1024UL)
#define UCP_ADAPT_MAX_WARM_UP  (4 * 1024 * 1024UL)
#define UCP_ADAPT_RING_WARM_UP (2 * 1024 * 1024UL)

/* So many bytes widen a ring and fault its pages in. That cost comes once, and is not a loss. */
#define UCP_ADAPT_FRESH_RING (3 * 1024 * 1024UL)
#define UCP_ADAPT_FAULT_COST 1

/* Warm or not, a trial ends once it has lost the time of so much weight. */
#define UCP_ADAPT_MAX_LOSS (16 * 1024 * 1024.0)

/* A median has more than this share of the weight at or below it. */
#define UCP_ADAPT_MEDIAN_SHARE 0.45F

/* A period that would never end is cut after so many transfers. */
#define UCP_ADAPT_MAX_PERIOD 128

/* A message weighs its size and this, since its fixed cost is about that of so many bytes. */
#define UCP_ADAPT_FIXED_WEIGHT 32768.0

static unsigned ucp_adapt_index(size_t size)
{
    return ucs_min(63 - __builtin_clzl(size / UCP_ADAPT_MIN_SIZE), UCP_ADAPT_CLASSES - 1);
}

static size_t ucp_adapt_warm_up(size_t index)
{
    return ucs_min(ucs_max(UCP_ADAPT_MIN_SIZE << (index + 2), UCP_ADAPT_MIN_WARM_UP),
                   UCP_ADAPT_MAX_WARM_UP);
}

void ucp_adapt_init(ucp_adapt_t *adapt, const ucp_model_t *model, ucp_adapt_clock_t clock)
{
    const ucp_select_key_t key = ucp_usual_key(UCP_OPERATION_SEND);
    ucp_model_t always = *model;
    ucp_proto_table_t table;

    always.rndv_threshold = 0;
    always.forbidden[UCP_OPERATION_SEND] = UCS_BIT(UCP_PROTO_RNDV_PUT);
    ucp_model_tabulate(&always, &key, UINT_MAX, &table);

    *adapt = (ucp_adapt_t){.clock = clock,
                           .fresh_bytes = UCP_ADAPT_FRESH_RING,
                           .hop_ns = 1e9 * ucp_model_hop_time(model)};
    for (unsigned i = 0; i < UCP_ADAPT_CLASSES; i++) {
        ucp_proto_t best = ucp_proto_lookup(&table, UCP_ADAPT_MIN_SIZE << i);
        adapt->classes[i] =
            (ucp_adapt_class_t){.best = best, .current = best, .cold_bytes = ucp_adapt_warm_up(i)};
    }
}

static ucp_adapt_rival_t *ucp_adapt_rival(ucp_adapt_class_t *class, ucp_proto_t way)
{
    return &class->rivals[way == UCP_PROTO_RNDV_BOTH ? 2 : way == UCP_PROTO_RNDV_GET];
}

static void ucp_adapt_switch(ucp_adapt_t *adapt, ucp_adapt_class_t *class, ucp_proto_t way)
{
    class->current = way;
    class->cold_bytes = ucp_adapt_warm_up(class - adapt->classes);
    class->sample_count = 0;
}

/* The deposed way may have been cold, or in a noisy spell, so it soon gets a trial of its own. */
static void ucp_adapt_take_over(ucp_adapt_t *adapt, ucp_adapt_class_t *class, float cost)
{
    float weight = ucp_adapt_warm_up(class - adapt->classes) + UCP_ADAPT_SAMPLES * adapt->weight;
    float loss_ns = ucs_max(class->cost - cost, UCP_ADAPT_MIN_LOSS * cost) * weight;

    *ucp_adapt_rival(class, class->best) =
        (ucp_adapt_rival_t){loss_ns / (UCP_ADAPT_HURRY * UCP_ADAPT_BUDGET), cost};
    class->best = class->current;
    class->cost = cost;
    class->cold_bytes = 0;
    class->sample_count = 0;
}

static void ucp_adapt_end_trial(ucp_adapt_t *adapt, ucp_adapt_class_t *class, float cost)
{
    float budget = class->current == UCP_PROTO_RNDV_GET ? UCP_ADAPT_GET_BUDGET : UCP_ADAPT_BUDGET;

    class->weight = 0;
    if (cost < UCP_ADAPT_MARGIN * class->cost) {
        ucp_adapt_take_over(adapt, class, cost);
    } else {
        *ucp_adapt_rival(class, class->current) =
            (ucp_adapt_rival_t){class->loss_ns / budget, class->cost};
        ucp_adapt_switch(adapt, class, class->best);
    }
}

static void ucp_adapt_drop_trial(ucp_adapt_t *adapt, ucp_adapt_class_t *class)
{
    if (class != NULL && class->current != class->best) {
        ucp_adapt_end_trial(adapt, class, INFINITY);
    }
}

static void ucp_adapt_begin_period(ucp_adapt_t *adapt, ucp_adapt_class_t *class)
{
    bool rests = class->current == class->best && class->cost > 0 && class->weight < UCP_ADAPT_REST;

    adapt->timed = rests ? NULL : class;
    adapt->began_ns = rests ? 0 : adapt->clock();
    adapt->shared_ns = 0;
    adapt->ended = 0;
    adapt->weight = 0;
}

ucp_proto_t ucp_adapt_begin(ucp_adapt_t *adapt, size_t size)
{
    ucp_adapt_class_t *class = &adapt->classes[ucp_adapt_index(size)];

    class->weight += size + UCP_ADAPT_FIXED_WEIGHT;
    if (adapt->under_way++ == 0) {
        ucp_adapt_begin_period(adapt, class);
    } else if (adapt->timed != class) {
        /* While the sizes mix there are no samples, and a trial would never end. */
        ucp_adapt_drop_trial(adapt, adapt->timed);
        ucp_adapt_drop_trial(adapt, class);
        adapt->timed = NULL;
    }
    return class->current;
}

void ucp_adapt_note_share(ucp_adapt_t *adapt, bool was_helped)
{
    adapt->helped = adapt->helped << 1 | was_helped;
    if (adapt->timed != NULL) {
        adapt->shared_ns = adapt->clock();
    }
}

/* Messages would leave us waiting for a sender that is never there. */
static ucp_proto_t ucp_adapt_next_way(const ucp_adapt_t *adapt, ucp_adapt_class_t *class)
{
    static const ucp_proto_t ways[] = {UCP_PROTO_RNDV_BOTH, UCP_PROTO_RNDV_MESSAGE,
                                       UCP_PROTO_RNDV_GET};

    for (size_t i = 0; i < ucs_array_size(ways); i++) {
        if (ways[i] != class->best && ucp_adapt_rival(class, ways[i])->wait_ns <= 0 &&
            (ways[i] != UCP_PROTO_RNDV_MESSAGE || adapt->helped != 0)) {
            return ways[i];
        }
    }
    return class->best;
}

static void ucp_adapt_count_down(ucp_adapt_class_t *class)
{
    float time_ns = class->cost * class->weight;

    class->weight = 0;
    for (size_t i = 0; i < ucs_array_size(class->rivals); i++) {
        ucp_adapt_rival_t *rival = &class->rivals[i];
        bool has_moved = ucs_max(class->cost, rival->lost_to) >
                         UCP_ADAPT_MOVE * ucs_min(class->cost, rival->lost_to);
        rival->wait_ns -= has_moved ? UCP_ADAPT_HURRY * time_ns : time_ns;
    }
}

/*
 * By weight, since a burst's first message is often a period of its own, and a slow one. Of two
 * heavy samples it is the lesser.
 */
static float ucp_adapt_median(const ucp_adapt_sample_t *samples)
{
    float median = INFINITY;

    for (int i = 0; i < UCP_ADAPT_SAMPLES; i++) {
        float total = 0, no_dearer = 0;
        for (int j = 0; j < UCP_ADAPT_SAMPLES; j++) {
            total += samples[j].weight;
            no_dearer += samples[j].cost <= samples[i].cost ? samples[j].weight : 0;
        }
        if (no_dearer > UCP_ADAPT_MEDIAN_SHARE * total) {
            median = ucs_min(median, samples[i].cost);
        }
    }
    return median;
}

/* Returns the median once there are enough samples, and else 0. */
static float ucp_adapt_collect(ucp_adapt_class_t *class, ucp_adapt_sample_t sample)
{
    class->samples[class->sample_count++] = sample;
    if (class->sample_count < UCP_ADAPT_SAMPLES) {
        return 0;
    }
    class->sample_count = 0;
    return ucp_adapt_median(class->samples);
}

static void ucp_adapt_begin_trial(ucp_adapt_t *adapt, ucp_adapt_class_t *class, ucp_proto_t way)
{
    ucp_adapt_switch(adapt, class, way);
    if (way == UCP_PROTO_RNDV_MESSAGE) {
        class->cold_bytes = ucs_max(class->cold_bytes, UCP_ADAPT_RING_WARM_UP + adapt->fresh_bytes);
    }
    class->loss_ns = class->cost * adapt->weight * UCP_ADAPT_MIN_LOSS;
    class->stall_ns = 0;
    class->least = INFINITY;
}

static void ucp_adapt_sample_best(ucp_adapt_t *adapt, ucp_adapt_class_t *class,
                                  ucp_adapt_sample_t sample)
{
    float cost = class->cold_bytes < 0 ? ucp_adapt_collect(class, sample) : 0;

    if (cost == 0) {
        return;
    }
    if (class->cost == 0) {
        *ucp_adapt_rival(class, UCP_PROTO_RNDV_GET) =
            (ucp_adapt_rival_t){UCP_ADAPT_FIRST_GET * cost * sample.weight, cost};
    }
    class->cost = cost;
    ucp_adapt_count_down(class);

    ucp_proto_t way = ucp_adapt_next_way(adapt, class);
    if (way != class->best) {
        ucp_adapt_begin_trial(adapt, class, way);
    }
}

static void ucp_adapt_sample_trial(ucp_adapt_t *adapt, ucp_adapt_class_t *class,
                                   ucp_adapt_sample_t sample)
{
    float cost = sample.cost;
    bool is_fresh = class->current == UCP_PROTO_RNDV_MESSAGE && adapt->fresh_bytes > 0;
    float excess = cost - class->cost - (is_fresh ? UCP_ADAPT_FAULT_COST : 0);
    float loss_ns = ucs_max(excess, UCP_ADAPT_MIN_LOSS * class->cost) * sample.weight;

    /* The worst sample may be a stall that will not recur, so it counts no more than the best. */
    class->loss_ns += ucs_min(loss_ns, class->stall_ns);
    class->stall_ns = ucs_max(loss_ns, class->stall_ns);
    class->least = ucs_min(class->least, cost);

    bool is_warm = class->cold_bytes < 0;
    bool is_clear = cost < UCP_ADAPT_CLEAR_WIN * class->cost ||
                    (is_warm && class->least > UCP_ADAPT_CLEAR_LOSS * class->cost);
    if (class->loss_ns > UCP_ADAPT_MAX_LOSS * class->cost) {
        cost = INFINITY;
    } else if (!is_clear && (!is_warm || (cost = ucp_adapt_collect(class, sample)) == 0)) {
        return;
    }
    class->loss_ns += ucs_min(class->stall_ns, class->least * sample.weight);
    ucp_adapt_end_trial(adapt, class, cost);
}

static void ucp_adapt_sample(ucp_adapt_t *adapt, ucp_adapt_class_t *class, size_t size,
                             double time_ns)
{
    bool is_ring = class->current == UCP_PROTO_RNDV_MESSAGE;

    /* Every byte warms the ring. A copy between buffers meets each of them once in a period. */
    double bytes = adapt->weight - adapt->ended * UCP_ADAPT_FIXED_WEIGHT;
    size_t one_pass = ucs_max(size, UCP_ADAPT_MIN_WARM_UP / 4);
    class->cold_bytes -= is_ring ? bytes : ucs_min(bytes, (double)one_pass);

    /* The answer to a copy must go behind its DONE. */
    time_ns += is_ring ? 0 : adapt->hop_ns;

    ucp_adapt_sample_t sample = {time_ns / adapt->weight, adapt->weight};
    if (class->current == class->best) {
        ucp_adapt_sample_best(adapt, class, sample);
    } else {
        ucp_adapt_sample_trial(adapt, class, sample);
    }
    if (is_ring) {
        adapt->fresh_bytes = ucs_max(adapt->fresh_bytes - bytes, 0.0);
    }
}

void ucp_adapt_end(ucp_adapt_t *adapt, size_t size)
{
    ucp_adapt_class_t *class = &adapt->classes[ucp_adapt_index(size)];

    adapt->weight += size + UCP_ADAPT_FIXED_WEIGHT;
    adapt->ended++;
    if (--adapt->under_way > 0 && adapt->ended < UCP_ADAPT_MAX_PERIOD) {
        return;
    }

    if (adapt->timed != NULL) {
        /* The sender's part cannot outlast ours by this much: our program was away meanwhile. */
        uint64_t time_ns = adapt->clock() - adapt->began_ns;
        uint64_t own_ns = adapt->shared_ns - adapt->began_ns;
        bool was_away = adapt->shared_ns != 0 && time_ns > 4 * own_ns;
        ucp_adapt_sample(adapt, adapt->timed, size, was_away ? own_ns : time_ns);
    }

    /* If the way has just changed, what is still under way makes one outlier. */
    if (adapt->under_way > 0) {
        ucp_adapt_begin_period(adapt, class);
    }
}

double ucp_adapt_time(const ucp_adapt_t *adapt, size_t size)
{
    return size < UCP_ADAPT_MIN_SIZE ? 0
                                     : adapt->classes[ucp_adapt_index(size)].cost * 1e-9 *
                                           (size + UCP_ADAPT_FIXED_WEIGHT);
}
