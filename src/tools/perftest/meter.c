/* Turns readings of the clock into rows of results. Main thread only. */
#include <tools/perftest/meter.h>

#include <tools/perftest/link.h>

#include <stdlib.h>
#include <string.h>

/* With the timed iteration it makes a prime, so that samples fall on every place in a window. */
#define PERF_UNTIMED_ITERATIONS 36

/* From here on, a reading in every iteration costs less than half a percent. */
#define PERF_SLOW_ITERATION_NS 5000

void perf_meter_init(perf_meter_t *meter, const perf_report_t *report,
                     unsigned messages_per_iteration, size_t message_size)
{
    *meter = (perf_meter_t){
        .read_cost_ns = UCS_TIME_INFINITY,
        .report = report,
        .messages_per_iteration = messages_per_iteration,
        .message_size = message_size,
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

void perf_meter_stop(perf_meter_t *meter)
{
    perf_meter_read(meter);
}

void perf_meter_sample(perf_meter_t *meter)
{
    ucs_time_t passed_ns = perf_meter_read(meter);
    bool is_fast = meter->total.elapsed_ns < meter->total.iterations * PERF_SLOW_ITERATION_NS;

    if (meter->period > 1) {
        meter->countdown = meter->period = 1;
        return;
    }

    meter->samples_ns[meter->sample_count++ % PERF_METER_SAMPLES] =
        passed_ns - ucs_min(passed_ns, meter->read_cost_ns);
    meter->countdown = meter->period = is_fast ? PERF_UNTIMED_ITERATIONS : 1;
    perf_link_note_progress();

    if (meter->total.elapsed_ns - meter->reported.elapsed_ns >= UCS_NSEC_PER_SEC) {
        perf_meter_report(meter, false);
        /* The time spent on printing counts, but must not show as one slow iteration. */
        perf_meter_read(meter);
    }
}

static int perf_compare_times(const void *a, const void *b)
{
    ucs_time_t first = *(const ucs_time_t *)a;
    ucs_time_t second = *(const ucs_time_t *)b;

    return (first > second) - (first < second);
}

static ucs_time_t perf_meter_percentile_ns(const perf_meter_t *meter)
{
    size_t count = ucs_min(meter->sample_count, (uint64_t)PERF_METER_SAMPLES);
    ucs_time_t sorted[PERF_METER_SAMPLES];

    memcpy(sorted, meter->samples_ns, sizeof(sorted));
    qsort(sorted, count, sizeof(sorted[0]), perf_compare_times);
    return sorted[ucs_min((size_t)(count * meter->report->rank / 100), count - 1)];
}

static double perf_meter_rate(const perf_meter_t *meter, perf_span_t span)
{
    return (double)span.iterations * meter->messages_per_iteration * UCS_NSEC_PER_SEC /
           ucs_max(span.elapsed_ns, 1ul);
}

void perf_meter_report(perf_meter_t *meter, bool is_final)
{
    perf_span_t recent = {meter->total.iterations - meter->reported.iterations,
                          meter->total.elapsed_ns - meter->reported.elapsed_ns};

    meter->reported = meter->total;
    if (meter->report == NULL || (meter->report->final_only && !is_final)) {
        return;
    }

    perf_row_t row = {
        .is_final = is_final,
        .iterations = meter->total.iterations,
        .message_size = meter->message_size,
        .percentile_ns = (double)perf_meter_percentile_ns(meter) / meter->messages_per_iteration,
        .recent_rate = perf_meter_rate(meter, recent.iterations > 0 ? recent : meter->total),
        .overall_rate = perf_meter_rate(meter, meter->total),
    };

    perf_report_row(meter->report, &row);
}
