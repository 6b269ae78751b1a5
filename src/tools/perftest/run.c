/* The course of a test, which is the same at both ends and for both APIs. Main thread only. */
#include <tools/perftest/run.h>

#include <ucs/sys/sys.h>

#include <stdlib.h>
#include <unistd.h>

/* What a round of -V may take. */
#define PERF_MAX_SLOTS      256ul
#define PERF_MAX_SLOT_BYTES (16ul << 20)

#define PERF_RECEIPT_SIZE sizeof(uint64_t)

/* Decides who holds which data. Returns the most operations that a round may have. */
static uint64_t perf_run_plan(perf_run_t *run)
{
    const perf_params_t *params = &run->params;
    bool both_ways = params->test->pattern == PERF_PING_PONG || run->role == PERF_LOOPBACK;
    perf_role_t source = params->test->op == PERF_GET ? PERF_SERVER : PERF_CLIENT;
    /* At least one byte between slots, in which an overrun shows. */
    size_t slot_size = ucs_align_up(params->size + 1, UCS_CACHE_LINE);
    size_t slots = ucs_min(PERF_MAX_SLOT_BYTES / slot_size + 1, PERF_MAX_SLOTS);
    size_t page = ucs_sys_page_size();
    size_t area = ucs_align_up(slot_size * (params->verify ? slots : 1), page);

    run->is_source = both_ways || run->role == source;
    run->is_sink = both_ways || run->role != source;
    run->out_size = run->is_source ? area : page;
    run->in_size = run->is_sink ? area : page;
    if ((run->out_size + run->in_size) / page > (size_t)sysconf(_SC_PHYS_PAGES)) {
        perf_fail("-s %zu: the buffers would exceed this host's memory", params->size);
    }
    run->stride = params->verify ? slot_size : 0;
    run->send_length = run->is_source ? params->size : PERF_RECEIPT_SIZE;
    run->receive_length = run->is_sink ? params->size : PERF_RECEIPT_SIZE;
    return params->verify ? slots : UINT64_MAX;
}

void perf_run_set_memory(perf_run_t *run, void *memory)
{
    run->out = memory;
    run->in = run->out + run->out_size;
    run->remote = (uintptr_t)(run->params.test->op == PERF_GET ? run->out : run->in);
    perf_link_swap(&run->remote, sizeof(run->remote));
}

void perf_run_barrier(perf_run_t *run)
{
    if (run->role != PERF_SERVER) {
        perf_link_send("", 0);
    }
    while (!perf_link_has_mail()) {
        perf_run_polled(run, run->driver->progress(run));
    }
    free(perf_link_receive(NULL));
    if (run->role == PERF_SERVER) {
        perf_link_send("", 0);
    }
}

static void perf_run_rounds(perf_run_t *run, uint64_t first, uint64_t total, uint64_t most)
{
    for (uint64_t done = 0, count; done < total; done += count) {
        count = ucs_min(total - done, most);
        perf_payload_prepare(run, first + done, run->params.verify ? count : 1);
        run->received = 0;
        perf_run_barrier(run);

        perf_meter_start(&run->meter);
        run->driver->round(run, count);
        perf_meter_stop(&run->meter);

        perf_run_barrier(run);
        if (run->params.verify) {
            perf_payload_check(run, first + done, count);
        }
    }
}

void perf_run(const perf_params_t *params, perf_role_t role, const perf_report_t *report)
{
    const perf_test_t *test = params->test;
    const perf_driver_t *driver = test->api == PERF_UCT ? &perf_uct_driver : &perf_ucp_driver;
    unsigned messages = test->pattern == PERF_PING_PONG && role != PERF_LOOPBACK ? 2 : 1;
    perf_run_t *run = perf_allocated(calloc(1, driver->run_size));
    uint64_t most;

    run->params = *params;
    run->driver = driver;
    run->role = role;
    most = perf_run_plan(run);
    perf_link_allow_for((double)params->size * params->window);
    perf_fail_hold_errors();
    driver->open(run);

    perf_meter_init(&run->meter, NULL, messages, params->size);
    perf_run_rounds(run, 0, params->warmup_iterations, most);
    perf_meter_init(&run->meter, report, messages, params->size);
    perf_run_rounds(run, params->warmup_iterations, params->iterations, most);

    /* No final row unless the peer, too, is content with what it received. */
    run->closing = true;
    perf_run_barrier(run);
    perf_meter_report(&run->meter, true);
    driver->close(run);
    perf_fail_release_errors();
    free(run);
}
