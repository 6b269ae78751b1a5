#include <ucp/model/adapt.h>

#include <math.h>

/* The fraction of time that a rival's trials may lose. Warming up the best again doubles it. */
#define UCP_ADAPT_BUDGET 0.005

/* A get needs fewer trials: when processes move, its cost changes as a shared copy's does. */
#define UCP_ADAPT_GET_BUDGET (UCP_ADAPT_BUDGET / 4)

/* The weight that goes untimed after a measurement. Timing every 64 KiB message would cost 2.5%. */
#define UCP_ADAPT_UNTIMED (2 * 1024 * 1024.0)

/* If the cost changes by this factor, a process has moved, and trials come so many times sooner. */
#define UCP_ADAPT_MOVE  1.3
#define UCP_ADAPT_HURRY 8

/* A trial is assumed to lose at least this fraction of the cost, since it disturbs the caches. */
#define UCP_ADAPT_MIN_LOSS 0.1

/* How many periods come before a get is first tried. It seldom beats a shared copy. */
#define UCP_ADAPT_FIRST_GET 48

/* A rival takes over if it costs less than this fraction of the best. */
#define UCP_ADAPT_MARGIN 0.97

/* One sample outside these multiples of the best cost ends a trial. Noise only ever adds time. */
#define UCP_ADAPT_CLEAR_WIN  0.8
#define UCP_ADAPT_CLEAR_LOSS 1.5

/*
 * The bytes that warm the caches after a change of protocol, and are not judged: a few messages,
 * within these bounds. The shm ring is half as fast until it has wrapped around.
 */
#define UCP_ADAPT_MIN_WARM_UP  (256 * 1024UL)
#define UCP_ADAPT_MAX_WARM_UP  (4 * 1024 * 1024UL)
#define UCP_ADAPT_RING_WARM_UP (2 * 1024 * 1024UL)

/*
 * The first bytes enlarge a ring and fault its pages in, for so many ns each. That happens only
 * once, so it does not count as a trial's loss.
 */
#define UCP_ADAPT_FRESH_RING (3 * 1024 * 1024UL)
#define UCP_ADAPT_FAULT_COST 1

/* Even during its warm-up, a trial ends once it has lost the time that this weight takes. */
#define UCP_ADAPT_MAX_LOSS (16 * 1024 * 1024.0)

/* A median has more than this fraction of the weight at or below it. */
#define UCP_ADAPT_MEDIAN_RANK 0.45F

/* A busy period is cut after so many transfers, since a stream might never pause. */
#define UCP_ADAPT_MAX_PERIOD 128

/* A message weighs its size plus this, since its fixed cost is about that of so many bytes. */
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

static ucp_adapt_rival_t *ucp_adapt_rival(ucp_adapt_class_t *class, ucp_proto_t proto)
{
    return &class->rivals[proto == UCP_PROTO_RNDV_BOTH ? 2 : proto == UCP_PROTO_RNDV_GET];
}

static void ucp_adapt_switch(ucp_adapt_t *adapt, ucp_adapt_class_t *class, ucp_proto_t proto)
{
    class->current = proto;
    class->cold_bytes = ucp_adapt_warm_up(class - adapt->classes);
    class->sample_count = 0;
}

/* The former best may only have been cold or disturbed, so it gets an early trial. */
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

static void ucp_adapt_abort_trial(ucp_adapt_t *adapt, ucp_adapt_class_t *class)
{
    if (class != NULL && class->current != class->best) {
        ucp_adapt_end_trial(adapt, class, INFINITY);
    }
}

static void ucp_adapt_begin_period(ucp_adapt_t *adapt, ucp_adapt_class_t *class)
{
    bool is_untimed =
        class->current == class->best && class->cost > 0 && class->weight < UCP_ADAPT_UNTIMED;

    adapt->timed = is_untimed ? NULL : class;
    adapt->began_ns = is_untimed ? 0 : adapt->clock();
    adapt->shared_ns = 0;
    adapt->ended = 0;
    adapt->weight = 0;
}

ucp_proto_t ucp_adapt_begin(ucp_adapt_t *adapt, size_t size)
{
    ucp_adapt_class_t *class = &adapt->classes[ucp_adapt_index(size)];

    class->weight += size + UCP_ADAPT_FIXED_WEIGHT;
    if (adapt->in_flight++ == 0) {
        ucp_adapt_begin_period(adapt, class);
    } else if (adapt->timed != class) {
        /* While classes mix there are no samples, so a trial would never end. */
        ucp_adapt_abort_trial(adapt, adapt->timed);
        ucp_adapt_abort_trial(adapt, class);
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

/*
 * Returns a rival whose trial is due, or else the best. Messages need the sender's progress, so
 * they are tried only if the sender has lately helped with a shared copy.
 */
static ucp_proto_t ucp_adapt_next_trial(const ucp_adapt_t *adapt, ucp_adapt_class_t *class)
{
    static const ucp_proto_t protos[] = {UCP_PROTO_RNDV_BOTH, UCP_PROTO_RNDV_MESSAGE,
                                         UCP_PROTO_RNDV_GET};

    for (size_t i = 0; i < ucs_array_size(protos); i++) {
        if (protos[i] != class->best && ucp_adapt_rival(class, protos[i])->wait_ns <= 0 &&
            (protos[i] != UCP_PROTO_RNDV_MESSAGE || adapt->helped != 0)) {
            return protos[i];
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
 * The median is weighted, since a burst's first message is often a period of its own, and a slow
 * one. Of two heavy samples it takes the cheaper.
 */
static float ucp_adapt_median(const ucp_adapt_sample_t *samples)
{
    float median = INFINITY;

    for (int i = 0; i < UCP_ADAPT_SAMPLES; i++) {
        float total = 0, at_or_below = 0;
        for (int j = 0; j < UCP_ADAPT_SAMPLES; j++) {
            total += samples[j].weight;
            at_or_below += samples[j].cost <= samples[i].cost ? samples[j].weight : 0;
        }
        if (at_or_below > UCP_ADAPT_MEDIAN_RANK * total) {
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

static void ucp_adapt_begin_trial(ucp_adapt_t *adapt, ucp_adapt_class_t *class, ucp_proto_t proto)
{
    ucp_adapt_switch(adapt, class, proto);
    if (proto == UCP_PROTO_RNDV_MESSAGE) {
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

    ucp_proto_t proto = ucp_adapt_next_trial(adapt, class);
    if (proto != class->best) {
        ucp_adapt_begin_trial(adapt, class, proto);
    }
}

static void ucp_adapt_sample_trial(ucp_adapt_t *adapt, ucp_adapt_class_t *class,
                                   ucp_adapt_sample_t sample)
{
    float cost = sample.cost;
    bool is_fresh = class->current == UCP_PROTO_RNDV_MESSAGE && adapt->fresh_bytes > 0;
    float excess = cost - class->cost - (is_fresh ? UCP_ADAPT_FAULT_COST : 0);
    float loss_ns = ucs_max(excess, UCP_ADAPT_MIN_LOSS * class->cost) * sample.weight;

    /*
     * The worst sample may be a stall that will not recur, so it is kept apart, and in the end
     * counts for no more than the cost of the best sample.
     */
    class->loss_ns += ucs_min(loss_ns, class->stall_ns);
    class->stall_ns = ucs_max(loss_ns, class->stall_ns);
    class->least = ucs_min(class->least, cost);

    bool is_warm = class->cold_bytes < 0;
    bool is_clear = cost < UCP_ADAPT_CLEAR_WIN * class->cost ||
                    (is_warm && class->least > UCP_ADAPT_CLEAR_LOSS * class->cost);
    if (class->loss_ns > UCP_ADAPT_MAX_LOSS * class->cost) {
        cost = INFINITY;
    } else if (!is_clear) {
        cost = is_warm ? ucp_adapt_collect(class, sample) : 0;
        if (cost == 0) {
            return; /* the trial goes on */
        }
    }
    class->loss_ns += ucs_min(class->stall_ns, class->least * sample.weight);
    ucp_adapt_end_trial(adapt, class, cost);
}

static void ucp_adapt_sample(ucp_adapt_t *adapt, ucp_adapt_class_t *class, size_t size,
                             double time_ns)
{
    bool is_ring = class->current == UCP_PROTO_RNDV_MESSAGE;

    /* Every byte warms the ring, but a direct copy warms each buffer only once in a period. */
    double bytes = adapt->weight - adapt->ended * UCP_ADAPT_FIXED_WEIGHT;
    size_t one_pass = ucs_max(size, UCP_ADAPT_MIN_WARM_UP / 4);
    class->cold_bytes -= is_ring ? bytes : ucs_min(bytes, (double)one_pass);

    /* After a direct copy, the program's answer must wait behind the DONE. */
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
    if (--adapt->in_flight > 0 && adapt->ended < UCP_ADAPT_MAX_PERIOD) {
        return;
    }

    if (adapt->timed != NULL) {
        /*
         * The sender's part of a shared copy cannot take this much longer than ours, so our program
         * was not calling progress. Then only our part counts.
         */
        uint64_t time_ns = adapt->clock() - adapt->began_ns;
        uint64_t own_ns = adapt->shared_ns - adapt->began_ns;
        bool was_away = adapt->shared_ns != 0 && time_ns > 4 * own_ns;
        ucp_adapt_sample(adapt, adapt->timed, size, was_away ? own_ns : time_ns);
    }

    /* If the protocol has just changed, the transfers still in flight give one outlier. */
    if (adapt->in_flight > 0) {
        ucp_adapt_begin_period(adapt, class);
    }
}

double ucp_adapt_time(const ucp_adapt_t *adapt, size_t size)
{
    return size < UCP_ADAPT_MIN_SIZE ? 0
                                     : adapt->classes[ucp_adapt_index(size)].cost * 1e-9 *
                                           (size + UCP_ADAPT_FIXED_WEIGHT);
}
