/* The library as a guest in a program: its driver, contexts, threads, children and exit. */
#include "gpu.h"

#include <pthread.h>
#include <sys/wait.h>

static uint64_t memory_types(void)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};

    OK(ucp_context_query(context, &attr));
    return attr.memory_types;
}

static void use_host_memory(void)
{
    open_ucp(false);
    transfer(TAG, allocate(HOST, 8), 8);
    transfer_by_each_op(allocate(HOST, LARGE), LARGE);
}

CASE(no_driver_goes_unnoticed, IPC | BARE)
{
    if (load_driver()) {
        skip("there is a driver");
    }
    use_host_memory();
    EXPECT_THAT(memory_types(), ==, UCS_BIT(UCS_MEMORY_TYPE_HOST));
}

CASE(a_driver_with_no_gpu_goes_unnoticed, IPC | BARE | NEEDS_MODEL)
{
    setenv("CUDA_MODEL_GPUS", "0", true);
    use_host_memory();
    EXPECT_THAT(memory_types(), ==, UCS_BIT(UCS_MEMORY_TYPE_HOST));
    transfer_by_each_op(allocate(HOST, LARGE), LARGE);
}

CASE(a_host_only_program_gets_no_context, IPC | TCP | BARE)
{
    unsigned flags;
    int is_active;

    EXPECT(load_driver());
    use_host_memory();
    EXPECT_COUNT(model->calls("cuInit"), ==, 0);

    EXPECT(memory_types() & UCS_BIT(UCS_MEMORY_TYPE_CUDA));
    transfer_by_each_op(allocate(HOST, LARGE), LARGE);
    OK(cu.cuDevicePrimaryCtxGetState(0, &flags, &is_active));
    EXPECT(!is_active);
    EXPECT_COUNT(NOW(CONTEXTS), ==, 0);
}

CASE(cuda_may_start_after_ucp_init, IPC | TCP | BARE)
{
    use_host_memory();
    use_gpu(0);
    transfer(TAG, allocate(DEVICE, 8), 8);
    transfer_by_each_op(allocate(DEVICE, LARGE), LARGE);
    EXPECT_COUNT(BOTH(IPC_COPIES), ==, transport == IPC);
}

/* Those of GPU 0, which the main thread has made. */
static char *buffers[HOST];

static void *transfer_in_context(void *current)
{
    CUcontext after;

    OK(cu.cuCtxSetCurrent(current));
    for (kind_t kind = 0; kind < HOST; kind++) {
        transfer(TAG, buffers[kind], 8);
        transfer_by_each_op(buffers[kind], LARGE);
        EXPECT_COUNT(BOTH(IPC_COPIES), ==, transport == IPC && (kind == DEVICE || kind == VMM));
        EXPECT_COUNT(MINE(CONTEXTS), ==, 0);
        OK(cu.cuCtxGetCurrent(&after));
        EXPECT(after == current);
    }
    close_ucp();
    OK(cu.cuCtxGetCurrent(&after));
    EXPECT(after == current);
    return NULL;
}

static void transfer_in_thread(CUcontext current)
{
    pthread_t thread;

    for (kind_t kind = 0; kind < HOST; kind++) {
        buffers[kind] = allocate(kind, LARGE);
    }
    OK(pthread_create(&thread, NULL, transfer_in_context, current));
    OK(pthread_join(thread, NULL));
}

CASE(a_thread_needs_no_context, IPC | TCP)
{
    transfer_in_thread(NULL);
}

CASE(a_thread_keeps_the_context_of_another_gpu, IPC | TCP)
{
    CUcontext other;

    use_gpu(1);
    OK(cu.cuCtxGetCurrent(&other));
    use_gpu(0);
    transfer_in_thread(other);
}

CASE(a_context_may_be_reset_between_transfers, IPC | TCP)
{
    char *lasting = allocate(VMM, LARGE);

    /* SOURCE resets, then SINK, then both. */
    for (int round = 0; round < 4; round++) {
        char *buffer = allocate(DEVICE, LARGE);
        transfer(TAG, buffer, 8);
        transfer_by_each_op(buffer, LARGE);
        EXPECT_COUNT(BOTH(IPC_COPIES), ==, transport == IPC);
        transfer_by_each_op(lasting, LARGE);
        EXPECT_COUNT(BOTH(IPC_COPIES), ==, transport == IPC);
        EXPECT_COUNT(NOW(LIVE_STREAMS), ==, 1);
        if (round == me || round == 2) {
            reset_gpu();
        }
    }
}

/* The buffer is VMM memory, which outlives the context. The copies that were queued do not. */
static void reset_during_transfer(int resetter)
{
    char *buffer = allocate(VMM, 4 * LARGE);
    const unsigned seed = new_tag();

    fill(buffer, 4 * LARGE, me == SOURCE ? seed : 0);
    model->hold(me == resetter);
    ucs_status_ptr_t request = post_tag(buffer, 4 * LARGE, &plain);
    if (me == resetter) {
        while (NOW(PENDING) == 0) {
            progress();
        }
        reset_gpu();
        model->hold(false);
    }

    const ucs_status_t status = finish(request);
    EXPECT(status != UCS_OK || holds(buffer, 4 * LARGE, seed));
    barrier();
    EXPECT_THAT(take_lines("reset of its context"), ==, me == resetter);
    if (!trade_number(ep_status) && !ep_status) {
        transfer_by_each_op(buffer, LARGE);
    }
}

CASE(a_receiver_may_be_reset_during_a_transfer, IPC | TCP | NEEDS_MODEL | HANDLES_ERRORS)
{
    reset_during_transfer(SINK);
}

CASE(a_sender_may_be_reset_during_a_transfer, SHM | TCP | NEEDS_MODEL | HANDLES_ERRORS)
{
    reset_during_transfer(SOURCE);
}

static void run_child(void (*function)(void))
{
    int status;

    pid_t child = fork();
    if (child == 0) {
        alarm(20);
        function();
        exit(EXIT_SUCCESS);
    }
    EXPECT(waitpid(child, &status, 0) == child);
    EXPECT_THAT(status, ==, 0);
}

static window_t inherited;

static void do_nothing(void)
{
}

static void clean_up_inheritance(void)
{
    if (inherited.memh != NULL) {
        OK(ucp_mem_unmap(context, inherited.memh));
    }
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
}

CASE(a_forked_child_leaves_its_parent_unharmed, IPC | TCP)
{
    char *buffer = allocate(DEVICE, LARGE);

    transfer_by_each_op(buffer, LARGE);
    fill(buffer, LARGE, me);
    OK(open_window(&inherited, SOURCE, ep, buffer, LARGE));
    run_child(do_nothing);
    run_child(clean_up_inheritance);
    barrier();

    ucs_status_ptr_t get =
        me == SINK ? ucp_get_nbx(ep, buffer, LARGE, inherited.address, inherited.rkey, &plain)
                   : NULL;
    run_child(clean_up_inheritance);
    OK(finish(get));
    EXPECT(holds(buffer, LARGE, SOURCE));
    close_window(&inherited);
    transfer_by_each_op(buffer, LARGE);
    EXPECT_COUNT(BOTH(IPC_COPIES), ==, transport == IPC);
    EXPECT_COUNT(BOTH(IPC_OPENS), ==, 0);
}

static void expect_no_misuse(void)
{
    EXPECT_COUNT(NOW(MISUSES), ==, 0);
}

CASE(a_program_may_exit_without_cleanup, IPC | TCP | HANDLES_ERRORS)
{
    char *buffer = allocate(DEVICE, LARGE);
    window_t window;

    atexit(expect_no_misuse);
    transfer_by_each_op(buffer, LARGE);
    OK(open_window(&window, SINK, ep, buffer, LARGE));
    if (me == SOURCE) {
        EXPECT(is_pending(ucp_put_nbx(ep, buffer, LARGE, window.address, window.rkey, &plain)));
    }
    idle_barrier();
    exit(EXIT_SUCCESS);
}

static void clean_up_late(void)
{
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    EXPECT_THAT(take_lines(NULL), ==, 0);
    expect_no_misuse();
}

CASE(cleanup_may_come_after_the_driver_has_shut_down, IPC | TCP | BARE)
{
    atexit(clean_up_late); /* before the driver's own handler, and so it runs after that */
    use_gpu(0);
    open_ucp(true);
    transfer_by_each_op(allocate(DEVICE, LARGE), LARGE);
    idle_barrier();
    exit(EXIT_SUCCESS);
}

static void expect_refusal(ucs_status_t status)
{
    EXPECT_THAT(status, ==, UCS_ERR_UNSUPPORTED);
    EXPECT_THAT(take_lines("UCX_TLS leaves out cuda_copy"), ==, 1);
}

CASE(leaving_out_cuda_copy_gives_an_error_and_one_line, IPC | TCP | BARE)
{
    const size_t lengths[] = {8, LARGE};
    window_t window;

    setenv("UCX_TLS", transport == IPC ? "sm,cuda_ipc" : "tcp", true);
    use_gpu(0);
    open_ucp(false);
    char *device = allocate(DEVICE, LARGE), *host = allocate(HOST, LARGE);
    OK(open_window(&window, SINK, ep, host, LARGE));
    for (unsigned i = 0; i < COUNT_OF(lengths); i++) {
        expect_refusal(finish(post_tag(device, lengths[i], &plain)));
        if (me == SOURCE) {
            expect_refusal(finish(ucp_am_send_nbx(ep, 0, NULL, 0, device, lengths[i], &plain)));
            expect_refusal(access_window(PUT, &window, 0, device, lengths[i]));
            expect_refusal(access_window(GET, &window, 0, device, lengths[i]));
        }
    }
    close_window(&window);

    ucs_status_t status = open_window(&window, SINK, ep, device, LARGE);
    if (me == SINK) {
        expect_refusal(status);
    }
    transfer_by_each_op(host, LARGE);
}
