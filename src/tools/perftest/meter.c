/* Turns readings of the clock into rows of results. Each thread has its own meter. */
#include <tools/perftest/meter.h>

#include <tools/perftest/link.h>

/* With the timed iteration it makes a prime, so that samples fall on every place in a window. */
#define PERF_UNTIMED_ITERATIONS 36

/* From here on, a reading in every iteration costs less than half a percent. */
#define PERF_SLOW_ITERATION_NS 5000

#define PERF_PROGRESS_PERIOD_NS (200 * UCS_NSEC_PER_MSEC)

void perf_meter_init(perf_meter_t *meter, const perf_report_t *report, unsigned thread,
                     unsigned messages_per_iteration, bool is_warmup)
{
    *meter = (perf_meter_t){
        .read_cost_ns = UCS_TIME_INFINITY,
        .report = report,
        .messages_per_iteration = messages_per_iteration,
        .thread = thread,
        .is_warmup = is_warmup,
    };
    for (int i = 0; i < 100; i++) {
        ucs_time_t before_ns = ucs_time_now_ns();

        meter->read_cost_ns = ucs_min(meter->read_cost_ns, ucs_time_now_ns() - before_ns);
    }
}

void perf_meter_start(perf_meter_t *meter)
{
    meter->countdown = meter->period = 1;
    meter->read_ns = ucs_time_now_ns();
}

/* Brings the totals up to date, and returns the time that this added. */
static ucs_time_t perf_meter_read(perf_meter_t *meter)
{
    ucs_time_t passed_ns = ucs_time_now_ns() - meter->read_ns;

    meter->read_ns += passed_ns;
    meter->total.elapsed_ns += passed_ns;
    meter->total.iterations += meter->period - meter->countdown;
    return passed_ns;
}

/* The wait for a round's last operations, and a last run of untimed ones, are not sampled. */
void perf_meter_stop(perf_meter_t *meter)
{
    perf_meter_read(meter);
}

static unsigned perf_meter_bucket(ucs_time_t time_ns)
{
    unsigned shift = ucs_max(63 - __builtin_clzl(time_ns | 1) - PERF_METER_STEP_BITS, 0);

    return ucs_min((shift << PERF_METER_STEP_BITS) + (time_ns >> shift), PERF_METER_BUCKETS - 1ul);
}

/* Rounds down, by less than 0.4%. */
static double perf_meter_percentile_usec(const perf_meter_t *meter, double rank)
{
    uint64_t below = ucs_min((uint64_t)(meter->sample_count * rank / 100), meter->sample_count - 1);
    uint64_t bucket = 0;
    unsigned shift;

    for (uint64_t seen = meter->buckets[0]; seen <= below; seen += meter->buckets[bucket]) {
        bucket++;
    }
    shift = ucs_max(bucket >> PERF_METER_STEP_BITS, 1ul) - 1;
    return ((bucket - (shift << PERF_METER_STEP_BITS)) << shift) / 1e3 /
           meter->messages_per_iteration;
}

static double perf_meter_rate(const perf_meter_t *meter, perf_span_t span)
{
    return (double)span.iterations * meter->messages_per_iteration * UCS_NSEC_PER_SEC /
           ucs_max(span.elapsed_ns, 1ul);
}

static void perf_meter_add_rates(perf_meter_t *meter, perf_row_t *row)
{
    perf_span_t recent = {meter->total.iterations - meter->reported.iterations,
                          meter->total.elapsed_ns - meter->reported.elapsed_ns};

    row->iterations = meter->total.iterations;
    row->recent_rate += perf_meter_rate(meter, recent.iterations > 0 ? recent : meter->total);
    row->overall_rate += perf_meter_rate(meter, meter->total);
    meter->reported = meter->total;
}

static void perf_meter_show(perf_meter_t *meter)
{
    const perf_report_t *report = meter->report;
    perf_span_t total = meter->total;

    meter->shown_ns = total.elapsed_ns;
    if (!meter->is_warmup && !report->final_only &&
        total.elapsed_ns - meter->reported.elapsed_ns >= UCS_NSEC_PER_SEC) {
        perf_row_t row = {
            .thread = meter->thread,
            .percentile_usec = perf_meter_percentile_usec(meter, report->job->params.rank),
        };

        perf_meter_add_rates(meter, &row);
        perf_report_row(report, &row);
    }
    if (report->shows_progress && meter->thread == 0) {
        perf_report_progress(report, meter->is_warmup, total.iterations, total.elapsed_ns / 1e9);
    }
    /* The time spent on printing counts, but must not show as one slow iteration. */
    perf_meter_read(meter);
}

void perf_meter_sample(perf_meter_t *meter)
{
    perf_span_t before = meter->total;
    ucs_time_t passed_ns = perf_meter_read(meter);
    bool is_fast = meter->total.elapsed_ns < meter->total.iterations * PERF_SLOW_ITERATION_NS;

    passed_ns -= ucs_min(passed_ns, meter->read_cost_ns);
    if (meter->period > 1) {
        /* A delay among the untimed iterations is charged to one of them. */
        ucs_time_t others_ns = (meter->period - 1) * before.elapsed_ns / before.iterations;

        meter->max_ns = ucs_max(meter->max_ns, passed_ns - ucs_min(passed_ns, others_ns));
        meter->countdown = meter->period = 1;
        return;
    }

    meter->buckets[perf_meter_bucket(passed_ns)]++;
    meter->sample_count++;
    meter->max_ns = ucs_max(meter->max_ns, passed_ns);
    meter->countdown = meter->period = is_fast ? PERF_UNTIMED_ITERATIONS : 1;
    perf_link_note_progress();
    if (meter->report != NULL &&
        meter->total.elapsed_ns - meter->shown_ns >= PERF_PROGRESS_PERIOD_NS) {
        perf_meter_show(meter);
    }
}

void perf_meter_report(perf_meter_t *const *meters, unsigned count, const char *lanes)
{
    perf_row_t row = {.is_final = true, .lanes = lanes};
    perf_meter_t *all = meters[0];

    perf_meter_add_rates(all, &row);
    for (unsigned i = 1; i < count; i++) {
        perf_meter_add_rates(meters[i], &row);
        all->max_ns = ucs_max(all->max_ns, meters[i]->max_ns);
        all->sample_count += meters[i]->sample_count;
        for (unsigned bucket = 0; bucket < PERF_METER_BUCKETS; bucket++) {
            all->buckets[bucket] += meters[i]->buckets[bucket];
        }
    }
    row.percentile_usec = perf_meter_percentile_usec(all, all->report->job->params.rank);
    row.median_usec = perf_meter_percentile_usec(all, 50);
    row.p99_usec = perf_meter_percentile_usec(all, 99);
    row.max_usec = all->max_ns / 1e3 / all->messages_per_iteration;
    perf_report_row(all->report, &row);
}
