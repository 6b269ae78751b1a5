/*
 * The course of a test, which is the same at both ends and for both APIs. The main thread opens and
 * closes what every thread needs, and in between is thread 0.
 */
#include <tools/perftest/run.h>

#include <ucs/sys/sys.h>

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Limits on the buffers of one round with -V. */
#define PERF_MAX_SLOTS      256ul
#define PERF_MAX_SLOT_BYTES (16ul << 20)

#define PERF_RECEIPT_SIZE sizeof(uint64_t)

/*
 * Decides in which areas a payload is a list of pieces. Returns the most bytes that a payload
 * spans.
 */
static size_t perf_run_plan_pieces(perf_run_t *run)
{
    const perf_params_t *params = &run->params;
    size_t last = params->piece_count - 1;
    size_t span =
        params->piece_stride ? last * params->piece_stride + params->pieces[last] : params->size;
    perf_layout_t layout = params->layout;
    bool is_list = layout != PERF_SHORT && layout != PERF_BCOPY && layout != PERF_CONTIG;
    bool fills_list = params->receive_layout == PERF_IOV && params->test->api == PERF_UCP &&
                      !params->read_in_place;

    if (params->test->op == PERF_GET) {
        run->in.is_split = run->is_sink && (is_list || fills_list);
    } else {
        run->out.is_split = run->is_source && is_list;
        run->in.is_split = run->is_sink &&
                           (perf_op_is_message(params->test->op) ? fills_list : layout == PERF_SGL);
    }
    run->out.span = run->out.is_split ? span : params->size;
    run->in.span = run->in.is_split ? span : params->size;
    return span;
}

/* Decides which end sends and receives, and lays out the buffers. Both ends get the same layout. */
static void perf_run_plan(perf_run_t *run)
{
    perf_params_t *params = &run->params;
    bool both_ways = params->test->pattern == PERF_PING_PONG || run->role == PERF_LOOPBACK;
    perf_role_t source = params->test->op == PERF_GET ? PERF_SERVER : PERF_CLIENT;
    size_t page = ucs_sys_page_size();
    size_t slot_size, area;

    run->is_source = both_ways || run->role == source;
    run->is_sink = both_ways || run->role != source;
    /* At least one byte between slots, in which an overrun shows. */
    slot_size = ucs_align_up(perf_run_plan_pieces(run) + 1, UCS_CACHE_LINE);
    run->slots = params->verify ? ucs_min(PERF_MAX_SLOT_BYTES / slot_size + 1, PERF_MAX_SLOTS) : 1;
    area = ucs_align_up(slot_size * run->slots, page);

    run->out.size = run->is_source ? area : page;
    run->in.size = run->is_sink ? area : page;
    run->signals.size = page;
    run->send_region_size = params->test->op == PERF_GET ? run->in.size : run->out.size;
    run->receive_region_size = page + (params->test->op == PERF_GET ? run->out.size : run->in.size);
    if ((run->send_region_size + run->receive_region_size) / page >
        (size_t)sysconf(_SC_PHYS_PAGES) / params->threads) {
        perf_params_refuse(params, "-s %zu: the buffers would exceed this host's memory",
                           params->size);
    }
    run->stride = params->verify ? slot_size : 0;
    run->send_length = run->is_source ? params->size : PERF_RECEIPT_SIZE;
    run->receive_length = run->is_sink ? params->size : PERF_RECEIPT_SIZE;
}

bool perf_run_agree(perf_run_t *run)
{
    char *refusal = run->params.refusal;
    char *theirs = perf_link_exchange(refusal, strlen(refusal));

    if (theirs[0] != '\0') {
        perf_params_refuse(&run->params, "the %s failed: %s",
                           run->role == PERF_SERVER ? "client" : "server", theirs);
    }
    free(theirs);
    return refusal[0] == '\0';
}

static void perf_run_place(const perf_run_t *run, perf_area_t *area, char *base,
                           ucs_memory_type_t type)
{
    area->base = base;
    area->gpu = type != UCS_MEMORY_TYPE_HOST ? run->gpu : NULL;
    area->image = area->gpu != NULL ? perf_allocated(calloc(1, area->size)) : base;
}

void perf_run_set_memory(perf_run_t *run, char *send_region, char *receive_region)
{
    const perf_params_t *params = &run->params;
    bool is_get = params->test->op == PERF_GET;
    perf_area_t *target = is_get ? &run->out : &run->in;

    perf_run_place(run, is_get ? &run->in : &run->out, send_region, params->send_memory);
    perf_run_place(run, &run->signals, receive_region, params->receive_memory);
    perf_run_place(run, target, receive_region + run->signals.size, params->receive_memory);
    run->remote = (uintptr_t)target->base;
    run->remote_signals = (uintptr_t)run->signals.base;
    perf_link_swap(&run->remote, sizeof(run->remote));
    perf_link_swap(&run->remote_signals, sizeof(run->remote_signals));
}

static void perf_run_idle(perf_run_t *run, bool is_passive)
{
    perf_run_polled(run, is_passive ? 0 : run->driver->progress(run));
}

static void perf_run_await_peer(perf_run_t *run, bool is_passive)
{
    if (run->role != PERF_SERVER) {
        perf_link_send("", 0);
    }
    while (!perf_link_has_message()) {
        perf_run_idle(run, is_passive);
    }
    free(perf_link_receive(NULL));
    if (run->role == PERF_SERVER) {
        perf_link_send("", 0);
    }
}

void perf_run_barrier(perf_run_t *run)
{
    perf_run_await_peer(run, false);
}

/* A barrier for all threads of both ends. */
static void perf_run_thread_barrier(perf_run_t *run, bool is_passive)
{
    atomic_ulong *arrivals = &run->leader->arrivals;

    run->barrier_count += run->params.threads + 1;
    ++*arrivals;
    while (*arrivals < run->barrier_count - (run == run->leader)) {
        perf_run_idle(run, is_passive);
    }
    if (run == run->leader) {
        perf_run_await_peer(run, is_passive);
        ++*arrivals;
    }
}

static void perf_run_rounds(perf_run_t *run, uint64_t total, bool is_warmup)
{
    const perf_params_t *params = &run->params;
    bool is_round_trip = params->test->pattern == PERF_PING_PONG && run->role != PERF_LOOPBACK;

    perf_meter_init(&run->meter, run->report, run->thread, is_round_trip ? 2 : 1, is_warmup);
    for (uint64_t count; total > 0; total -= count, run->first += count) {
        count = params->verify ? ucs_min(total, run->slots) : total;
        perf_payload_prepare(run, params->verify ? count : 1);
        run->received = 0;
        perf_run_thread_barrier(run, false);

        perf_meter_start(&run->meter);
        run->driver->round(run, count);
        perf_meter_stop(&run->meter);

        perf_run_thread_barrier(run, params->passive && params->test->pattern != PERF_PING_PONG);
        if (params->verify) {
            perf_payload_check(run, count);
        }
    }
}

static void *perf_run_thread(void *arg)
{
    perf_run_t *run = arg;

    if (run->gpu != NULL && run != run->leader) {
        perf_gpu_enter();
    }
    perf_run_rounds(run, run->params.warmup_iterations, true);
    perf_run_rounds(run, run->params.iterations, false);

    /* No final row unless the peer, too, has verified what it received. */
    run->closing = true;
    perf_run_thread_barrier(run, false);
    return NULL;
}

/* Gives each thread a CPU of its own, if there are enough. */
static void perf_run_bind(perf_run_t *const *runs, unsigned count, const cpu_set_t *allowed)
{
    for (unsigned cpu = 0, i = 0; i < count && (unsigned)CPU_COUNT(allowed) >= count; cpu++) {
        cpu_set_t own = {0};

        CPU_SET(cpu, &own);
        if (CPU_ISSET(cpu, allowed)) {
            pthread_setaffinity_np(runs[i++]->pthread, sizeof(own), &own);
        }
    }
}

static void perf_run_threads(perf_run_t *const *runs, unsigned count)
{
    bool binds = runs[0]->params.binds_threads && count > 1;
    perf_meter_t *meters[count];
    cpu_set_t allowed = {0};

    runs[0]->pthread = pthread_self();
    meters[0] = &runs[0]->meter;
    for (unsigned i = 1; i < count; i++) {
        int error = pthread_create(&runs[i]->pthread, NULL, perf_run_thread, runs[i]);

        if (error != 0) {
            perf_fail("cannot start a thread: %s", strerror(error));
        }
        meters[i] = &runs[i]->meter;
    }
    if (binds) {
        sched_getaffinity(0, sizeof(allowed), &allowed);
        perf_run_bind(runs, count, &allowed);
    }

    perf_run_thread(runs[0]);
    for (unsigned i = 1; i < count; i++) {
        pthread_join(runs[i]->pthread, NULL);
    }
    if (binds) {
        sched_setaffinity(0, sizeof(allowed), &allowed);
    }
    if (runs[0]->report != NULL) {
        perf_meter_report(meters, count, runs[0]->lanes);
    }
}

static void perf_run_free(perf_run_t *run)
{
    const perf_area_t *areas[] = {&run->signals, &run->out, &run->in};

    for (size_t i = 0; i < ucs_array_size(areas); i++) {
        if (areas[i]->gpu != NULL) {
            free(areas[i]->image);
        }
    }
    perf_gpu_close(run->gpu);
    free(run);
}

/* Returns NULL, with the reason in `params`, if either end refuses. */
static perf_run_t *perf_run_open(perf_params_t *params, perf_role_t role, perf_run_t *leader)
{
    const perf_driver_t *driver =
        params->test->api == PERF_UCT ? &perf_uct_driver : &perf_ucp_driver;
    perf_run_t *run = perf_allocated(calloc(1, driver->run_size));

    run->params = *params;
    run->driver = driver;
    run->role = role;
    run->leader = leader ?: run;
    perf_run_plan(run);
    run->gpu = perf_gpu_open(&run->params, role);
    if (!perf_run_agree(run) || !driver->open(run)) {
        perf_params_refuse(params, "%s", run->params.refusal);
        perf_run_free(run);
        return NULL;
    }
    /* The peer may still need this worker's progress. */
    perf_run_barrier(run);
    return run;
}

void perf_run(perf_params_t *params, perf_role_t role, const perf_report_t *report)
{
    perf_run_t *runs[PERF_MAX_THREADS] = {0};
    unsigned count = 0;

    perf_link_allow_for((double)params->size * params->window * params->threads,
                        params->passive ? "; -o needs a transport that works without the target"
                                        : "");
    perf_fail_capture_errors();
    while ((runs[count] = perf_run_open(params, role, runs[0])) != NULL) {
        runs[count]->thread = count;
        runs[count]->report = report;
        if (++count == params->threads) {
            perf_run_threads(runs, count);
            break;
        }
    }
    while (count-- > 0) {
        runs[count]->driver->close(runs[count]);
        perf_run_free(runs[count]);
    }
    perf_fail_release_errors();
}
