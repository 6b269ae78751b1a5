/* Endpoints, workers and peers that end while the GPU is copying, and a GPU with no memory left. */
#include "gpu.h"

#define LONG (3 * MIB) /* more chunks than are staged at once */

static char *buffer;
static window_t window;

/* Starts a transfer, and returns once the holder's GPU has a copy of it queued, which is held. */
static ucs_status_ptr_t start_held(op_t op, int holder)
{
    ucs_status_ptr_t request = NULL;

    buffer = allocate(DEVICE, LONG);
    transfer(TAG, buffer, 8);
    new_tag();
    fill(buffer, LONG, me);
    model->hold(me == holder);
    if (op == TAG) {
        request = post_tag(buffer, LONG, &plain);
    } else {
        OK(open_window(&window, op == PUT ? SINK : SOURCE, ep, buffer, LONG));
    }
    if (window.rkey != NULL) {
        request = op == PUT ? ucp_put_nbx(ep, buffer, LONG, window.address, window.rkey, &plain)
                            : ucp_get_nbx(ep, buffer, LONG, window.address, window.rkey, &plain);
    }
    while (me == holder && NOW(PENDING) == 0) {
        progress();
    }
    barrier();
    return request;
}

/* The program may reuse the buffer of a request that has ended, so the GPU must be done with it. */
static void expect_end_after_copies(ucs_status_ptr_t request, int holder)
{
    if (me == holder) {
        progress_for(20);
        EXPECT(request == NULL || is_pending(request));
        model->hold(false);
    }
    const ucs_status_t status = finish(request);
    if (request != NULL) {
        EXPECT(status != UCS_OK || holds(buffer, LONG, SOURCE));
        EXPECT_THAT(NOW(PENDING), ==, 0);
    }
}

static void end_case(void)
{
    close_window(&window);
    close_ucp();
    take_lines(NULL);
}

static void close_in_flight(op_t op, int holder, int closer)
{
    ucs_status_ptr_t request = start_held(op, holder);
    ucs_status_ptr_t close = me == closer ? force_close() : NULL;

    barrier();
    expect_end_after_copies(request, holder);
    finish(close);
    end_case();
}

static void destroy_in_flight(op_t op, int holder, int destroyer)
{
    ucs_status_ptr_t request = start_held(op, holder);

    if (me == destroyer) {
        if (UCS_PTR_IS_PTR(request)) {
            ucp_request_free(request);
        }
        if (window.rkey != NULL) {
            ucp_rkey_destroy(window.rkey);
            window.rkey = NULL;
        }
        hold_copies_for(20);
        ucp_worker_destroy(worker);
        worker = NULL;
        ep = NULL;
        EXPECT_THAT(NOW(PENDING), ==, 0);
    }
    barrier();
    if (me != destroyer) {
        expect_end_after_copies(request, holder);
    }
    end_case();
}

static void kill_in_flight(op_t op, int holder, int victim)
{
    ucs_status_ptr_t request = start_held(op, holder);

    idle_barrier();
    while (me == victim) {
        pause();
    }
    kill_peer();
    expect_end_after_copies(request, holder);
    EXPECT_THAT(take_lines(NULL), <=, 1);
    end_case();
}

/* Runs the function in a new pair of processes for each operation, holder and other party. */
static struct {
    void (*function)(op_t op, int holder, int side);
    op_t op;
    int holder, side;
} trial;

static void run_trial(void)
{
    use_gpu(0);
    open_ucp(true);
    trial.function(trial.op, trial.holder, trial.side);
    release_gpus();
    expect_no_leak();
}

static void try_each(void (*function)(op_t op, int holder, int side))
{
    const op_t ops[] = {TAG, PUT, GET};

    trial.function = function;
    for (unsigned i = 0; i < 4 * COUNT_OF(ops); i++) {
        trial.op = ops[i / 4];
        trial.holder = i / 2 % 2;
        trial.side = i % 2;
        if (transport != IPC || trial.holder == (trial.op == PUT ? SOURCE : SINK)) {
            if (run_pair(run_trial) != 0) {
                fail("in operation %d, with the copies of process %d held, when process %d ends",
                     trial.op, trial.holder, trial.side);
            }
        }
    }
}

CASE(an_endpoint_may_be_closed_by_force_in_mid_copy, IPC | SHM | TCP | NEEDS_MODEL | ALONE)
{
    try_each(close_in_flight);
}

CASE(a_worker_may_be_destroyed_in_mid_copy, IPC | SHM | TCP | NEEDS_MODEL | ALONE)
{
    try_each(destroy_in_flight);
}

CASE(a_peer_may_be_killed_in_mid_copy, IPC | SHM | TCP | NEEDS_MODEL | ALONE)
{
    try_each(kill_in_flight);
}

/* On a real GPU this would take the memory of its other users. */
CASE(a_full_gpu_fails_only_allocations, IPC | TCP | NEEDS_MODEL)
{
    ucp_mem_h memh;

    buffer = allocate(DEVICE, LARGE);
    barrier();
    char *rest = me == SOURCE ? allocate(DEVICE, free_gpu_bytes()) : NULL;
    barrier();
    EXPECT_THAT(map_new_gpu_memory(&memh), ==, UCS_ERR_NO_MEMORY);
    EXPECT_THAT(take_lines("cannot allocate GPU memory"), ==, 1);
    transfer(TAG, buffer, 8);
    transfer_by_each_op(buffer, LARGE);

    if (me == SOURCE) {
        release(rest);
    }
    barrier();
    OK(map_new_gpu_memory(&memh));
    OK(ucp_mem_unmap(context, memh));
}
