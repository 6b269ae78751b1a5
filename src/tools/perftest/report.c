/* The table and the CSV. Main thread only. */
#include <tools/perftest/report.h>

#include <tools/perftest/fail.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PERF_COUNT_TEXT_MAX 32

static const char perf_rule[] = "+--------------+--------------+----------+---------+---------+"
                                "----------+----------+-----------+-----------+";
static const char perf_top_rule[] = "+--------------+--------------+------------------------------+"
                                    "---------------------+-----------------------+";

void perf_report_init(perf_report_t *report, const perf_options_t *options)
{
    const char *rank = options->text['R'] ?: "50";
    char *end;

    *report = (perf_report_t){
        .csv = options->text['v'] != NULL,
        .final_only = options->text['f'] != NULL,
        .group_digits = options->text['N'] != NULL,
        .rank = strtod(rank, &end),
        .name = "",
    };
    if (end == rank || *end != '\0' || !(report->rank >= 0 && report->rank <= 100)) {
        perf_fail("-R '%s': expected a number from 0 to 100", rank);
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

    perf_print_box_edge();
    perf_print_box_text("API:", is_uct ? "transport layer" : "protocol layer");
    perf_print_box_text("Test:", params->test->title);
    perf_print_box_text("Data layout:", is_uct ? perf_layout_names[params->layout] : "(automatic)");
    perf_print_box_text("Send memory:", "host");
    perf_print_box_text("Recv memory:", "host");
    perf_print_box_number("Message size:", params->size);
    perf_print_box_number("Window size:", params->window);
    if (!is_uct && params->test->op == PERF_AM) {
        perf_print_box_number("AM header size:", params->header_size);
    }
    if (closed) {
        perf_print_box_edge();
    }
}

void perf_report_header(const perf_report_t *report, const perf_options_t *options,
                        const perf_test_t *test)
{
    if (report->csv) {
        for (unsigned i = 0; i < options->batch_count; i++) {
            printf("%s,", basename(options->batches[i]));
        }
        printf("iterations,%.1f_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,"
               "overall_mr\n",
               report->rank);
        return;
    }

    puts(perf_top_rule);
    printf("|              |              |       %8s (usec)        "
           "|   bandwidth (MB/s)  |  message rate (msg/s) |\n",
           test != NULL && test->pattern != PERF_FLOOD ? "latency" : "overhead");
    puts(perf_rule);
    printf("|    %5s     | # iterations |%5.1f%%ile | average | overall "
           "|  average |  overall |  average  |  overall  |\n",
           report->final_only ? "Test" : "Stage", report->rank);
    puts(perf_rule);
}

void perf_report_begin(perf_report_t *report, const char *name)
{
    report->name = name;
    if (!report->csv && !report->final_only) {
        printf("+%s%s\n", name, perf_rule + ucs_min(1 + strlen(name), strlen(perf_rule)));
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

void perf_report_row(const perf_report_t *report, const perf_row_t *row)
{
    double megabytes = (double)row->message_size / (1 << 20);
    double percentile_usec = row->percentile_ns / 1e3;
    double recent = row->recent_rate;
    double overall = row->overall_rate;
    char counts[3][PERF_COUNT_TEXT_MAX];

    if (report->csv) {
        printf("%s%s%lu,%.3f,%.3f,%.3f,%.2f,%.2f,%.0f,%.0f\n", report->name,
               report->name[0] != '\0' ? ", " : "", row->iterations, percentile_usec, 1e6 / recent,
               1e6 / overall, megabytes * recent, megabytes * overall, recent, overall);
        return;
    }

    if (report->final_only) {
        printf("%s%10s", report->name, "");
    } else {
        printf("%-10s", row->is_final ? "Final:" : "[thread 0]");
    }
    printf("%18s %10.3f %9.3f %9.3f %11.2f %10.2f %11s %11s\n",
           perf_format_count(report, row->iterations, counts[0]), percentile_usec, 1e6 / recent,
           1e6 / overall, megabytes * recent, megabytes * overall,
           perf_format_count(report, recent, counts[1]),
           perf_format_count(report, overall, counts[2]));
}
