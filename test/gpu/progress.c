/* What the library asks of the driver, and that it never waits for the GPU or for a third party. */
#include "gpu.h"

#include <poll.h>

#define BATCH 1000

static uint64_t calls_for_message(char *buffer, size_t length, const ucp_request_param_t *param)
{
    const unsigned seed = new_tag();

    fill(buffer, length, me == SOURCE ? seed : 0);
    start_counting();
    OK(finish(post_tag(buffer, length, param)));
    barrier();
    stop_counting();
    EXPECT(holds(buffer, length, seed));
    return MINE(CALLS);
}

CASE(a_host_message_makes_at_most_one_driver_call, IPC | TCP | NEEDS_MODEL)
{
    const size_t lengths[] = {8, 4 * KIB, 60 * KIB, LARGE};
    char *buffer = allocate(HOST, LARGE);
    window_t windows[2];

    /* The library's own thread makes no call while no buffer has been shared. */
    transfer(TAG, allocate(MANAGED, 8), 8);
    for (int owner = 0; owner < 2; owner++) {
        OK(open_window(&windows[owner], owner, ep, buffer, LARGE));
    }
    const ucp_request_param_t params[] = {
        {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = UCS_MEMORY_TYPE_HOST},
        {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = windows[me].memh},
        plain};
    const window_t *theirs = &windows[!me];

    for (const ucp_request_param_t *param = params; param < params + COUNT_OF(params); param++) {
        const unsigned allowed = param->op_attr_mask == 0;
        for (const size_t *length = lengths; length < lengths + COUNT_OF(lengths); length++) {
            EXPECT_THAT(calls_for_message(buffer, *length, param), <=, allowed);
            for (op_t op = PUT; op <= GET; op++) {
                start_counting();
                barrier();
                if (me == SOURCE) {
                    OK(finish(op == PUT ? ucp_put_nbx(ep, buffer, *length, theirs->address,
                                                      theirs->rkey, param)
                                        : ucp_get_nbx(ep, buffer, *length, theirs->address,
                                                      theirs->rkey, param)));
                    OK(finish(ucp_ep_flush_nbx(ep, &plain)));
                }
                barrier();
                stop_counting();
                EXPECT_THAT(MINE(CALLS), <=, me == SOURCE ? allowed : 0);
            }
        }
    }
    close_window(&windows[0]);
    close_window(&windows[1]);
}

/* Calls the function for a short and a long message, for each process that copies it. */
static void with_each_copier(void (*function)(int holder, char *buffer, size_t length))
{
    const size_t lengths[] = {8, LARGE};
    char *buffer = allocate(DEVICE, LARGE);

    transfer(TAG, buffer, LARGE);
    for (int holder = transport == IPC ? SINK : SOURCE; holder <= SINK; holder++) {
        for (const size_t *length = lengths; length < lengths + COUNT_OF(lengths); length++) {
            const unsigned seed = new_tag();
            fill(buffer, *length, me == SOURCE ? seed : 0);
            barrier();
            function(holder, buffer, *length);
            EXPECT(holds(buffer, *length, seed));
            barrier();
        }
    }
}

/* Nothing else would release the copies, so a call that waits for them hangs. */
static void progress_while_held(int holder, char *buffer, size_t length)
{
    model->hold(me == holder);
    ucs_status_ptr_t request = post_tag(buffer, length, &plain);
    if (me == holder) {
        while (NOW(PENDING) == 0) {
            progress();
        }
        progress_for(10);
        EXPECT(is_pending(request));
        model->hold(false);
    }
    OK(finish(request));
}

CASE(progress_returns_while_copies_are_held, IPC | SHM | TCP | NEEDS_MODEL)
{
    with_each_copier(progress_while_held);
}

static bool sleeps_in_poll;

static void sleep_once(void)
{
    struct pollfd events = {.events = POLLIN};

    if (!sleeps_in_poll) {
        OK(ucp_worker_wait(worker));
    } else if (ucp_worker_arm(worker) == UCS_OK) {
        OK(ucp_worker_get_efd(worker, &events.fd));
        EXPECT_THAT(poll(&events, 1, 20000), ==, 1);
    }
}

/* A worker that spun for the time of the hold would go round thousands of times. */
static void sleep_while_held(int holder, char *buffer, size_t length)
{
    unsigned rounds = 0;

    if (me == holder) {
        hold_copies_for(50);
    }
    ucs_status_ptr_t request = post_tag(buffer, length, &plain);
    while (me == holder && is_pending(request)) {
        if (ucp_worker_progress(worker) == 0 && is_pending(request)) {
            sleep_once();
            EXPECT_THAT(++rounds, <, 1000);
        }
    }
    OK(finish(request));
}

CASE(a_worker_in_ucp_worker_wait_wakes_when_copies_end, IPC | SHM | TCP | NEEDS_MODEL)
{
    with_each_copier(sleep_while_held);
}

CASE(a_worker_in_poll_wakes_when_copies_end, IPC | TCP | NEEDS_MODEL)
{
    sleeps_in_poll = true;
    with_each_copier(sleep_while_held);
}

/* SOURCE posts several times its pinned memory to a second worker of SINK's, which then stands. */
CASE(a_stalled_peer_does_not_starve_the_others, SHM | TCP)
{
    const size_t piece = 256 * KIB;
    ucp_worker_h stalled = new_worker();
    ucp_ep_h to_stalled = connect_to_peer(stalled);
    char *pile = allocate(DEVICE, piece), *buffer = allocate(DEVICE, LARGE);
    ucs_status_ptr_t puts[160] = {0};
    window_t window;

    fill(pile, piece, me);
    OK(open_window(&window, SINK, to_stalled, pile, piece));
    for (unsigned i = 0; me == SOURCE && i < COUNT_OF(puts); i++) {
        puts[i] = ucp_put_nbx(to_stalled, pile, piece, window.address, window.rkey, &plain);
    }
    while (me == SINK && !holds(pile, piece, SOURCE)) {
        ucp_worker_progress(stalled);
    }
    barrier();
    progress_for(30);

    transfer(TAG, buffer, 8);
    for (op_t op = 0; op < OP_COUNT; op++) {
        transfer(op, buffer, LARGE);
        EXPECT_COUNT(MINE(PAGEABLE_COPIES), ==, 0);
    }
    EXPECT(me == SINK || is_pending(puts[COUNT_OF(puts) - 1]));
    EXPECT_COUNT(model->calls("cuMemHostRegister"), ==, me == SOURCE ? 1 : 2);

    barrier();
    for (unsigned i = 0; i < COUNT_OF(puts); i++) {
        OK(finish(puts[i]));
    }
    if (me == SOURCE) {
        OK(finish(ucp_ep_close_nbx(to_stalled, &plain)));
    }
    while (me == SINK && !peer_is_waiting()) {
        if (ucp_worker_progress(stalled) == 0) {
            usleep(100);
        }
    }
    close_window(&window);
    ucp_worker_destroy(stalled);
}

/* As NIXL moves a KV cache. While the copies are held, a wait for any one of them would hang. */
CASE(a_batch_of_small_puts_or_gets_waits_once, IPC | SHM | TCP)
{
    const size_t piece = KIB, length = BATCH * piece;
    char *buffer = allocate(DEVICE, length);
    ucs_status_ptr_t requests[BATCH] = {0};
    window_t window;

    for (op_t op = PUT; op <= GET; op++) {
        const int target = op == PUT ? SINK : SOURCE;
        transfer(op, buffer, length);
        fill(buffer, length, me == SOURCE ? op : 0);
        OK(open_window(&window, target, ep, buffer, length));
        start_counting();
        const uint64_t copies_before = model != NULL ? NOW(COPIES) : 0;
        if (model != NULL) {
            model->hold(me == (transport == IPC ? !target : SOURCE));
        }
        barrier();

        for (size_t i = 0; me != target && i < BATCH; i++) {
            const size_t at = i * 7 % BATCH * piece;
            requests[i] =
                op == PUT
                    ? ucp_put_nbx(ep, buffer + at, piece, window.address + at, window.rkey, &plain)
                    : ucp_get_nbx(ep, buffer + at, piece, window.address + at, window.rkey, &plain);
        }
        ucs_status_ptr_t flush = me != target ? ucp_ep_flush_nbx(ep, &plain) : NULL;
        if (model != NULL && me == (transport == IPC ? !target : SOURCE)) {
            for (const double end = now_s() + 5; NOW(COPIES) - copies_before < BATCH; progress()) {
                if (now_s() > end) {
                    fail("only %lu copies have been queued", NOW(COPIES) - copies_before);
                }
            }
            model->hold(false);
        }
        OK(finish(flush));
        for (size_t i = 0; me != target && i < BATCH; i++) {
            OK(finish(requests[i]));
        }
        barrier();
        stop_counting();
        EXPECT(holds(buffer, length, op));
        EXPECT_COUNT(MINE(SYNCS) + MINE(IMPLICIT_SYNCS) + MINE(PAGEABLE_COPIES), <=, 1);
        EXPECT_COUNT(BOTH(COPIES), ==, transport == IPC ? BATCH : 2 * BATCH);
        close_window(&window);
    }
}
