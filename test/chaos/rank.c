/* One process's life: rounds of connecting, working, draining and closing. */
#include "chaos.h"

#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

enum {
    MIN_NAP_US = 100,
    MAX_NAP_US = 10000
};

ucp_context_h context;
ucp_worker_h worker;
int this_round;
link_t links[ROUNDS][RANKS];

static int worker_fd;
static bool may_step_in_callback;

static void open_worker(void)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM |
                                             UCP_FEATURE_RMA | UCP_FEATURE_AMO32 |
                                             UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP};
    const ucp_worker_params_t worker_params = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode = roll(4) == 0 ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE};
    ucp_address_t *address;
    size_t size;

    REQUIRE(ucp_init(&params, NULL, &context) == UCS_OK &&
                ucp_worker_create(context, &worker_params, &worker) == UCS_OK &&
                ucp_worker_get_efd(worker, &worker_fd) == UCS_OK &&
                ucp_worker_get_address(worker, &address, &size) == UCS_OK && size <= BLOB_SIZE,
            "cannot make a worker");
    memcpy(ledger->cards[rank].address, address, size);
    ucp_worker_release_address(worker, address);
    client_prove_libraries(rank);
}

void link_close(link_t *link, bool by_force)
{
    op_t *op = op_new(by_force ? "forced close" : "close", link, 0, NULL);
    ucp_ep_h ep = link->ep;

    link->ep = NULL;
    op->param.flags = by_force ? UCP_EP_CLOSE_FLAG_FORCE : 0;
    if (!by_force) {
        memory_vouch(op);
    }
    op_start(op, ucp_ep_close_nbx(ep, &op->param));
}

static void on_error(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    link_t *link = arg;

    REQUIRE(!link->handler_ran, "the handler for rank %d has run twice", link->peer);
    REQUIRE(link->ep == ep, "the handler for rank %d has run after the close", link->peer);
    REQUIRE(link->own->is_harmed, "the endpoint to rank %d has failed for no reason: %s",
            link->peer, ucs_status_string(status));
    op_clock++;
    link->handler_ran = true;
    link->own->has_suffered = true;
    link->own->is_broken = true;
    ring_bells();
    if (roll(3) == 0) {
        link_close(link, roll(2));
    }
}

static void link_open(link_t *link, int peer)
{
    const ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER |
                      UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
        .address = (const ucp_address_t *)ledger->cards[peer].address,
        .err_mode = plan.has_failover ? UCP_ERR_HANDLING_MODE_FAILOVER : UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {on_error, link}};

    *link = (link_t){.round = this_round,
                     .peer = peer,
                     .own = &ledger->ends[this_round][rank][peer],
                     .theirs = &ledger->ends[this_round][peer][rank],
                     .exists = true};
    REQUIRE(ucp_ep_create(worker, &params, &link->ep) == UCS_OK, "no endpoint to rank %d", peer);
    memory_open(link);
}

/* A worker that sleeps has no timer to hide a lost wake-up. */
static void idle(bool has_worker, time_t deadline, unsigned nap_us)
{
    const bool sleeps = plan.sleeps || !has_worker;
    const struct timespec nap = {sleeps ? deadline - time(NULL) + 1 : 0, nap_us * 1000};
    struct pollfd events[] = {{.fd = bells[rank], .events = POLLIN},
                              {.fd = has_worker && sleeps ? worker_fd : -1, .events = POLLIN}};
    eventfd_t rings;

    if (events[1].fd >= 0 && ucp_worker_arm(worker) != UCS_OK) {
        usleep(nap_us);
        return;
    }
    const unsigned completions = ledger->completions;
    if (ppoll(events, COUNT_OF(events), &nap, NULL) > 0) {
        eventfd_read(bells[rank], &rings);
    } else if (events[1].fd >= 0) {
        REQUIRE(completions == ledger->completions || ucp_worker_progress(worker) == 0,
                "hangs asleep, with work to do");
    }
}

/* An end that has never heard from its peer may have been paired with one that is nobody's. */
static void serve(void)
{
    messages_serve();
    for (link_t *link = links[this_round]; link < links[this_round] + RANKS; link++) {
        if (link->ep != NULL && link->theirs->is_broken && !link->has_heard) {
            link->own->is_broken = true;
            link_close(link, true);
        }
        if (link->exists) {
            memory_watch(link);
        }
    }
}

typedef enum {
    STILL,
    PROGRESSING,
    SERVING
} manner_t;

static void await(const char *what, bool (*is_over)(void), manner_t manner)
{
    unsigned completions = UINT32_MAX, nap_us = MIN_NAP_US;
    time_t deadline = 0;

    for (;;) {
        const unsigned before = op_clock;
        if (completions != ledger->completions) {
            completions = ledger->completions;
            deadline = time(NULL) + patience_s;
            alarm(2 * patience_s + 10); /* for a call that never returns */
        }
        REQUIRE(!ledger->has_failed, "stopped while it waits for %s", what);
        REQUIRE(time(NULL) <= deadline, "hangs, waiting for %s", what);
        if (manner == SERVING) {
            serve();
        }
        if (is_over()) {
            return;
        }
        if (manner == STILL || (ucp_worker_progress(worker) == 0 && op_clock == before)) {
            idle(manner != STILL, deadline, nap_us);
            nap_us *= nap_us < MAX_NAP_US ? 2 : 1;
        } else {
            nap_us = MIN_NAP_US;
        }
    }
}

static bool all_have_come(void)
{
    for (int each = 0; each < RANKS; each++) {
        if (!ledger->is_dead[each] &&
            (ledger->is_doomed[each] || ledger->barriers[each] < ledger->barriers[rank])) {
            return false;
        }
    }
    return true;
}

static void barrier(manner_t manner)
{
    ledger->barriers[rank]++;
    ring_bells();
    await("the others", all_have_come, manner);
}

static void cancel_one(link_t *link)
{
    for (unsigned back = 1 + roll(4); back <= op_count && back < 20; back++) {
        op_t *op = &ops[op_count - back];
        if (op->may_cancel && !op->is_done && !op->is_cancelled) {
            op_cancel(op);
            return;
        }
    }
}

/* The peer goes on working, and what we have sent still arrives. */
static void leave_early(link_t *link)
{
    if (roll(4) == 0) {
        messages_send_last(link);
        link_close(link, false);
    }
}

static void take_step(void)
{
    static const struct {
        void (*act)(link_t *link);
        unsigned weight;
    } actions[] = {{messages_send_tagged, 24},
                   {messages_receive_tagged, 12},
                   {messages_probe, 6},
                   {messages_send_active, 8},
                   {messages_fetch_active, 2},
                   {messages_send_stream, 5},
                   {messages_receive_stream, 4},
                   {memory_put, 14},
                   {memory_get, 7},
                   {memory_atomic, 8},
                   {memory_flush, 3},
                   {cancel_one, 6},
                   {leave_early, 1}};
    link_t *link = &links[this_round][(rank + 1 + roll(RANKS - 1)) % RANKS];
    unsigned which = 0;

    for (unsigned share = roll(100); share >= actions[which].weight; which++) {
        share -= actions[which].weight;
    }
    if (link->ep != NULL) {
        actions[which].act(link);
        memory_watch(link);
    }
}

void rank_on_callback(void)
{
    if (may_step_in_callback && roll(4) == 0) {
        may_step_in_callback = false;
        take_step();
    }
}

static void work(const fault_t *fault)
{
    bool is_due = fault->rank == rank && fault->kind != FAULT_NONE;

    for (int step = 0; step < (is_due ? 2 * STEPS : STEPS); step++) {
        if (is_due && step >= fault->step && fault_strike(fault)) {
            is_due = false;
            ledger->faults++;
        }
        step < STEPS ? take_step() : serve();
        for (unsigned calls = roll(3); calls > 0; calls--) {
            may_step_in_callback = step < STEPS;
            ucp_worker_progress(worker);
            may_step_in_callback = false;
        }
        if (roll(8) == 0) {
            usleep(100); /* so that the ranks overlap on any number of cores */
        }
    }
}

static bool is_receive(const op_t *op)
{
    return op->is_tag_receive || strcmp(op->name, "stream receive") == 0;
}

static bool all_but_receives_are_done(void)
{
    for (const op_t *op = ops; op < ops + op_count; op++) {
        if (!op->is_done && !is_receive(op)) {
            return false;
        }
    }
    return true;
}

static bool all_are_done(void)
{
    for (const op_t *op = ops; op < ops + op_count; op++) {
        if (!op->is_done) {
            return false;
        }
    }
    return true;
}

/* An open end hears of its peer's failure. A closed one cannot, and so waits only if unharmed. */
static bool peers_have_ended(void)
{
    for (link_t *link = links[this_round]; link < links[this_round] + RANKS; link++) {
        if (!link->exists || link->handler_ran || (link->ep == NULL && link->own->is_harmed)) {
            continue;
        }
        if (!link->has_heard_last || link->theirs->is_broken || ledger->is_doomed[link->peer]) {
            return false;
        }
    }
    return true;
}

static bool all_has_arrived(void)
{
    for (link_t *link = links[this_round]; link < links[this_round] + RANKS; link++) {
        if (link->exists &&
            (!messages_are_all_here(link) || (link->ep != NULL && !link->handler_ran &&
                                              link->stream_read < link->theirs->streamed))) {
            return false;
        }
    }
    return true;
}

static void warm_up(void)
{
    for (link_t *link = links[this_round]; link < links[this_round] + RANKS; link++) {
        if (link->ep != NULL) {
            memory_get(link);
            messages_send_active(link);
        }
    }
    await("its first requests", all_but_receives_are_done, SERVING);
    barrier(SERVING);
}

static void drain(const fault_t *fault)
{
    for (op_t *op = ops; op < ops + op_count; op++) {
        if (is_receive(op) && !op->is_tag_receive) {
            op_cancel(op); /* it may be waiting for more than will come */
        }
    }
    for (link_t *link = links[this_round]; link < links[this_round] + RANKS; link++) {
        if (link->ep != NULL) {
            memory_flush(link);
            messages_send_last(link);
        }
    }
    await("its requests", all_but_receives_are_done, SERVING);
    await("each peer's last message or failure", peers_have_ended, SERVING);
    if (fault->rank == rank) {
        fault_disarm(fault);
    }
    barrier(SERVING);
    await("each peer's failure", peers_have_ended, SERVING);
    await("messages that were sent", all_has_arrived, SERVING);

    for (link_t *link = links[this_round]; link < links[this_round] + RANKS; link++) {
        if (link->ep != NULL) {
            link_close(link, false);
        }
    }
    await("its closes", all_but_receives_are_done, SERVING);
    barrier(SERVING);
}

void rank_run(void)
{
    open_worker();
    REQUIRE(!plan.has_gpu || gpu_count() >= 2, "the software CUDA driver is missing");
    messages_init();
    memory_init();
    for (int round = 0; round < ROUNDS; round++) {
        const fault_t *fault = &plan.faults[round];

        /* No progress until all have their endpoints, so that the nth of each side are a pair. */
        barrier(STILL);
        this_round = round;
        for (int peer = 0; peer < RANKS; peer++) {
            if (peer != rank && !ledger->is_doomed[peer]) {
                link_open(&links[round][peer], peer);
            }
        }
        barrier(STILL);
        if (fault->is_warm) {
            warm_up();
        }
        work(fault);
        drain(fault);
        if (fault->rank == rank) {
            fault_mend(fault);
        }
    }

    for (op_t *op = ops; op < ops + op_count; op++) {
        op_cancel(op);
    }
    await("its receives", all_are_done, PROGRESSING);
    barrier(PROGRESSING);
    messages_require_order();
    memory_cleanup();
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    ops_require_buffers_untouched();
}
