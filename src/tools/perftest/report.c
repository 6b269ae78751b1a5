/* The table, the CSV, the JSON and the progress line. Threads print under the lock of stdout. */
#include <tools/perftest/report.h>

#include <tools/perftest/fail.h>

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PERF_COUNT_TEXT_MAX 32

static const char perf_rule[] = "+--------------+--------------+----------+---------+---------+"
                                "----------+----------+-----------+-----------+";
static const char perf_top_rule[] = "+--------------+--------------+------------------------------+"
                                    "---------------------+-----------------------+";

static atomic_bool perf_progress_is_shown;

void perf_report_init(perf_report_t *report, const perf_options_t *options, const perf_job_t *jobs)
{
    *report = (perf_report_t){
        .csv = options->text['v'] != NULL,
        .group_digits = options->text['N'] != NULL && options->text['v'] == NULL,
        /* Only in the foreground of a terminal that can erase a line. */
        .shows_progress =
            tcgetpgrp(STDERR_FILENO) == getpgrp() && strcmp(getenv("TERM") ?: "", "dumb") != 0,
        .rank = perf_params_rank(options),
        .job = jobs,
    };
    for (; jobs != NULL; jobs = jobs->next) {
        report->is_sweep |= jobs->is_swept;
    }
    report->final_only =
        report->is_sweep || options->text['f'] != NULL || options->text['j'] != NULL;
    report->is_extended = report->is_sweep || options->text['X'] != NULL;

    /* The library logs to standard output, which would spoil the JSON. */
    if (options->text['j'] != NULL && ((report->json = fdopen(dup(STDOUT_FILENO), "w")) == NULL ||
                                       dup2(STDERR_FILENO, STDOUT_FILENO) < 0)) {
        perf_fail("cannot write to standard output: %s", strerror(errno));
    }
}

static void perf_print_box_edge(void)
{
    putchar('+');
    for (size_t i = 2; i < strlen(perf_rule); i++) {
        putchar('-');
    }
    puts("+");
}

static void perf_print_box_text(const char *label, const char *text)
{
    int used = printf("| %-13s %s", label, text);

    printf("%*s\n", (int)strlen(perf_rule) - used, "|");
}

static void perf_print_box_number(const char *label, size_t value)
{
    char text[PERF_COUNT_TEXT_MAX];

    sprintf(text, "%zu", value);
    perf_print_box_text(label, text);
}

void perf_report_describe(const perf_params_t *params, bool closed)
{
    bool is_uct = params->test->api == PERF_UCT;
    const char *layout =
        params->layout == PERF_SHORT_IOV ? "short iov" : perf_layout_names[params->layout];

    perf_print_box_edge();
    perf_print_box_text("API:", is_uct ? "transport layer" : "protocol layer");
    perf_print_box_text("Test:", params->test->title);
    perf_print_box_text("Data layout:", is_uct ? layout : "(automatic)");
    perf_print_box_text("Send memory:", ucs_memory_type_names[params->send_memory]);
    perf_print_box_text("Recv memory:", ucs_memory_type_names[params->receive_memory]);
    perf_print_box_number("Message size:", params->size);
    perf_print_box_number("Window size:", params->window);
    if (!is_uct && params->test->op == PERF_AM) {
        perf_print_box_number("AM header size:", params->header_size);
    }
    if (closed) {
        perf_print_box_edge();
    }
}

void perf_report_header(const perf_report_t *report, const perf_options_t *options)
{
    const char *more_rule = report->is_extended ? "---------+---------+---------+" : "";
    bool is_latency = options->batch_count == 0 && report->job->params.test->pattern != PERF_FLOOD;
    const char *first = report->is_sweep ? "Size" : "Test";

    if (report->json != NULL) {
        return;
    }
    if (report->csv) {
        for (unsigned i = 0; i < options->batch_count; i++) {
            printf("%s,", basename(options->batches[i]));
        }
        printf("%siterations,%.1f_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,"
               "overall_mr%s\n",
               report->is_sweep ? "size," : "", report->rank,
               report->is_extended ? ",median_lat,p99_lat,max_lat,lanes" : "");
        return;
    }

    printf("%s%s\n", perf_top_rule, report->is_extended ? "-----------------------------+" : "");
    printf("|              |              |       %8s (usec)        "
           "|   bandwidth (MB/s)  |  message rate (msg/s) |%s\n",
           is_latency ? "latency" : "overhead",
           report->is_extended ? "        spread (usec)        |" : "");
    printf("%s%s\n", perf_rule, more_rule);
    printf("|    %5s     | # iterations |%5.1f%%ile | average | overall "
           "|  average |  overall |  average  |  overall  |%s\n",
           report->final_only ? first : "Stage", report->rank,
           report->is_extended ? "  median |  99%ile | maximum |" : "");
    printf("%s%s\n", perf_rule, more_rule);
}

void perf_report_begin(perf_report_t *report, const perf_job_t *job)
{
    report->job = job;
    if (job->name[0] != '\0' && !report->csv && !report->final_only) {
        printf("+%s%s\n", job->name, perf_rule + ucs_min(1 + strlen(job->name), strlen(perf_rule)));
    }
}

/* Does not depend on the locale, which batch jobs seldom have. */
static const char *perf_format_count(const perf_report_t *report, double count, char *text)
{
    int length = sprintf(text, "%.0f", count);

    for (int comma = length - 3; report->group_digits && comma > 0; comma -= 3) {
        memmove(text + comma + 1, text + comma, strlen(text + comma) + 1);
        text[comma] = ',';
    }
    return text;
}

static void perf_print_json_text(FILE *stream, const char *key, const char *text)
{
    fprintf(stream, "\"%s\": \"", key);
    for (const unsigned char *c = (const unsigned char *)text; *c != '\0'; c++) {
        fprintf(stream, *c < ' ' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
    }
    fputs("\", ", stream);
}

static void perf_print_json(FILE *stream, const perf_job_t *job, const perf_row_t *row)
{
    const perf_params_t *params = &job->params;

    fputc('{', stream);
    perf_print_json_text(stream, "name", job->name);
    perf_print_json_text(stream, "test", params->test->name);
    perf_print_json_text(stream, "layout", perf_layout_names[params->layout]);
    perf_print_json_text(stream, "send_memory", ucs_memory_type_names[params->send_memory]);
    perf_print_json_text(stream, "recv_memory", ucs_memory_type_names[params->receive_memory]);
    perf_print_json_text(stream, "lanes", row->lanes);
    fprintf(
        stream,
        "\"size\": %zu, \"iterations\": %lu, \"window\": %u, \"threads\": %u, \"verified\": %s, "
        "\"latency_usec\": {\"average\": %.3f, \"median\": %.3f, \"p99\": %.3f, \"max\": %.3f, "
        "\"rank\": %g, \"percentile\": %.3f}, "
        "\"bandwidth_mb_per_sec\": %.2f, \"messages_per_sec\": %.0f}\n",
        params->size, row->iterations, params->window, params->threads,
        params->verify ? "true" : "false", 1e6 * params->threads / row->overall_rate,
        row->median_usec, row->p99_usec, row->max_usec, params->rank, row->percentile_usec,
        row->overall_rate * params->size / (1 << 20), row->overall_rate);
}

/* What comes before the figures. */
static void perf_print_label(const perf_report_t *report, const perf_row_t *row)
{
    const char *name = report->job->name;
    size_t size = report->job->params.size;
    char text[128];

    if (report->csv) {
        printf("%s%s", name, name[0] != '\0' ? "," : "");
        if (report->is_sweep) {
            printf("%zu,", size);
        }
    } else if (report->is_sweep) {
        printf("%s%s%-10zu", name, name[0] != '\0' ? "/" : "", size);
    } else if (report->final_only) {
        printf("%s%10s", name, "");
    } else if (!row->is_final) {
        printf("[thread %u]", row->thread);
    } else {
        /*
         * The spread goes above the final row and inside the frame, so that scripts which pick the
         * final row with `tail` or `grep` are not disturbed.
         */
        if (!report->is_extended) {
            sprintf(text, "median %.3f, 99th percentile %.3f, maximum %.3f", row->median_usec,
                    row->p99_usec, row->max_usec);
            perf_print_box_text("Spread (us):", text);
        }
        printf("%-10s", "Final:");
    }
}

static void perf_print_figures(const perf_report_t *report, const perf_row_t *row)
{
    const perf_params_t *params = &report->job->params;
    double megabytes = (double)params->size / (1 << 20);
    double recent = row->recent_rate;
    double overall = row->overall_rate;
    char counts[3][PERF_COUNT_TEXT_MAX];

    perf_format_count(report, row->iterations, counts[0]);
    perf_format_count(report, recent, counts[1]);
    perf_format_count(report, overall, counts[2]);

    /* For several threads together, UCX prints the overall figures alone. */
    if (row->is_final && params->threads > 1 && !report->is_extended) {
        printf(report->csv ? "%4s,%.3f,%.2f,%s" : "%18s %29.3f %22.2f %23s", counts[0],
               1e6 * params->threads / overall, megabytes * overall, counts[2]);
    } else {
        double usec = 1e6 * (row->is_final ? params->threads : 1);

        printf(report->csv ? "%4s,%.3f,%.3f,%.3f,%.2f,%.2f,%s,%s"
                           : "%18s %10.3f %9.3f %9.3f %11.2f %10.2f %11s %11s",
               counts[0], row->percentile_usec, usec / recent, usec / overall, megabytes * recent,
               megabytes * overall, counts[1], counts[2]);
    }
    if (row->is_final && report->is_extended) {
        printf(report->csv ? ",%.3f,%.3f,%.3f,%s" : " %9.3f %9.3f %9.3f  %s", row->median_usec,
               row->p99_usec, row->max_usec, row->lanes);
    }
    putchar('\n');
}

void perf_report_row(const perf_report_t *report, const perf_row_t *row)
{
    FILE *stream = report->json ?: stdout;

    flockfile(stdout);
    perf_report_erase_progress();
    if (report->json != NULL) {
        perf_print_json(report->json, report->job, row);
    } else {
        perf_print_label(report, row);
        perf_print_figures(report, row);
    }
    if (fflush(stream) != 0 || ferror(stream)) {
        perf_fail("cannot write the results: %s", strerror(errno));
    }
    funlockfile(stdout);
}

void perf_report_progress(const perf_report_t *report, bool is_warmup, uint64_t done,
                          double seconds)
{
    const perf_params_t *params = &report->job->params;
    uint64_t total = is_warmup ? params->warmup_iterations : params->iterations;
    char left[64] = "";

    if (total != INT64_MAX) {
        snprintf(left, sizeof(left), " of %lu, %.0f s left", total,
                 seconds * (total - done) / done);
    }
    flockfile(stdout);
    fprintf(stderr, "\r%s, %zu bytes: %s %lu%s\033[K", params->test->name, params->size,
            is_warmup ? "warm-up" : "iteration", done, left);
    perf_progress_is_shown = true;
    funlockfile(stdout);
}

void perf_report_erase_progress(void)
{
    if (atomic_exchange(&perf_progress_is_shown, false)) {
        fputs("\r\033[K", stderr);
    }
}
