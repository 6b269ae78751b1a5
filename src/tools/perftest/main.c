/* ucx_perftest: the client sends each test's options and runs it; an empty message is the end. */
#include <tools/perftest/batch.h>
#include <tools/perftest/run.h>

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PERF_DEFAULT_PORT 13337

/* Threads that start later, ours and the library's, inherit the set. */
static void perf_bind_to_cpus(const char *list)
{
    char *next = (char *)list;
    cpu_set_t cpus;

    CPU_ZERO(&cpus);
    do {
        unsigned long first = isdigit(*next) ? strtoul(next, &next, 10) : CPU_SETSIZE;
        unsigned long last =
            *next == '-' && isdigit(next[1]) ? strtoul(next + 1, &next, 10) : first;

        if (first > last || last >= CPU_SETSIZE || (*next != ',' && *next != '\0')) {
            perf_fail("-c '%s': expected CPU numbers, such as 2 or 0,4-7", list);
        }
        while (first <= last) {
            CPU_SET(first++, &cpus);
        }
    } while (*next++ == ',');

    if (sched_setaffinity(0, sizeof(cpus), &cpus) != 0) {
        perf_fail("-c '%s': %s", list, errno == EINVAL ? "no such CPU here" : strerror(errno));
    }
}

/*
 * Job scripts often give both ends the same options, so the server ignores the test options, and
 * says so.
 */
static void perf_serve(const perf_options_t *own)
{
    size_t length;
    char *packed;

    for (int letter = 0; letter < PERF_LETTERS; letter++) {
        if (own->text[letter] != NULL && strchr("p6cdq", letter) == NULL) {
            puts("The client chooses the test; only -p, -6, -c, -d and -q apply to a server.");
            break;
        }
    }
    perf_link_open();

    while (packed = perf_link_receive(&length), length > 0) {
        perf_options_t options = {0};
        perf_params_t params;

        perf_options_unpack(&options, packed, length);
        perf_params_resolve(&options, &params);
        params.device = own->text['d'] ?: params.device;
        params.binds_threads = own->text['c'] != NULL;
        perf_report_describe(&params, true);
        perf_run(&params, PERF_SERVER, NULL);
        free(params.pieces);
        free(packed);
    }
    free(packed);
}

/* Returns whether the test ran. */
static bool perf_lead_job(perf_job_t *job, perf_role_t role, perf_report_t *report)
{
    perf_report_begin(report, job);
    if (job->params.refusal[0] != '\0') {
        return false;
    }
    if (role == PERF_CLIENT) {
        size_t length;
        char *packed = perf_options_pack(&job->options, &length);

        perf_link_send(packed, length);
        free(packed);
    }
    perf_run(&job->params, role, report);
    return job->params.refusal[0] == '\0';
}

/* Among several tests, one that cannot run is skipped: batch files try every combination. */
static void perf_lead(const perf_options_t *options, perf_role_t role)
{
    perf_job_t *jobs = perf_batch_expand(options, options->text['v'] != NULL ? ',' : '/');
    bool is_alone = jobs->next == NULL;
    perf_report_t report;
    unsigned done = 0;

    if (is_alone && jobs->params.refusal[0] != '\0') {
        perf_fail("%s", jobs->params.refusal);
    }
    perf_report_init(&report, options, jobs);
    perf_link_open();

    if (role == PERF_LOOPBACK && is_alone && options->batch_count == 0 && !report.csv &&
        report.json == NULL) {
        perf_report_describe(&jobs->params, false);
    }
    perf_report_header(&report, options);

    for (perf_job_t *job = jobs; job != NULL; job = job->next) {
        if (perf_lead_job(job, role, &report)) {
            done++;
        } else if (is_alone) {
            perf_fail("%s", job->params.refusal);
        } else if (!job->params.quiet) {
            perf_note("skipping %s: %s", job->name[0] != '\0' ? job->name : job->size_text,
                      job->params.refusal);
        }
    }
    if (done == 0) {
        perf_fail("none of the tests can run");
    }
    if (role == PERF_CLIENT) {
        perf_link_send("", 0);
    }
}

int main(int argc, char **argv)
{
    perf_options_t options = {0};
    perf_role_t role;

    setlinebuf(stdout);
    perf_options_parse(&options, argc, argv);
    if (options.text['h'] != NULL) {
        perf_options_print_help();
        return EXIT_SUCCESS;
    }
    if (options.text['q'] != NULL) {
        perf_fail_quietly();
    }

    role = options.host != NULL ? PERF_CLIENT : PERF_SERVER;
    if (options.text['l'] != NULL) {
        if (role == PERF_CLIENT) {
            perf_fail("-l talks to itself, and cannot take the server '%s'", options.host);
        }
        role = PERF_LOOPBACK;
    }

    perf_server_t server = {
        .host = options.host,
        .port = perf_options_number(&options, 'p', 1, UINT16_MAX, PERF_DEFAULT_PORT),
        .ipv6 = options.text['6'] != NULL,
    };

    perf_link_init(role, &server);
    if (options.text['c'] != NULL) {
        perf_bind_to_cpus(options.text['c']);
    }
    if (role == PERF_SERVER) {
        perf_serve(&options);
    } else {
        perf_lead(&options, role);
    }
    perf_link_close();
    return EXIT_SUCCESS;
}
