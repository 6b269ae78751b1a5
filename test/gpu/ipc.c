/* cuda_ipc: which transfers are one copy between the two processes' buffers, and which are not. */
#include "gpu.h"

#include <sys/resource.h>

static void expect_one_copy(size_t length)
{
    EXPECT_COUNT(BOTH(COPIES), ==, 1);
    EXPECT_COUNT(BOTH(IPC_COPIES), ==, 1);
    EXPECT_COUNT(BOTH(BYTES), ==, length);
    EXPECT_COUNT(BOTH(SYNCS), ==, 0);
}

static void expect_one_copy_by_each_op(char *buffer, size_t length)
{
    for (op_t op = 0; op < OP_COUNT; op++) {
        transfer(op, buffer, length);
        expect_one_copy(length);
    }
}

static void expect_staging_by_each_op(char *buffer, size_t length)
{
    for (op_t op = 0; op < OP_COUNT; op++) {
        transfer(op, buffer, length);
        EXPECT_COUNT(MINE(IPC_COPIES), ==, 0);
        EXPECT_COUNT(MINE(BYTES), ==, length);
        EXPECT_COUNT(MINE(PAGEABLE_COPIES), ==, 0);
    }
}

CASE(each_transfer_is_one_copy_and_only_the_first_opens, IPC)
{
    for (op_t op = 0; op < OP_COUNT; op++) {
        char *buffer = allocate(DEVICE, LARGE);
        for (int round = 0; round < 3; round++) {
            transfer(op, buffer, LARGE);
            expect_one_copy(LARGE);
            EXPECT_COUNT(BOTH(IPC_OPENS), ==, round == 0);
        }
    }
}

CASE(handling_errors_does_not_turn_ipc_off, IPC | HANDLES_ERRORS)
{
    expect_one_copy_by_each_op(allocate(DEVICE, LARGE), LARGE);
}

CASE(parts_of_an_allocation_share_a_mapping, IPC)
{
    const size_t length = 300 * KIB + 1, guard = 64;

    allocate(DEVICE, 1000); /* small allocations share pages, so the next does not start one */
    char *whole = allocate(DEVICE, MIB);
    for (size_t offset = guard + 3 * me; offset < 700 * KIB; offset += 333 * KIB + 5) {
        char *part = whole + offset;
        fill(part - guard, guard, 1);
        fill(part + length, guard, 2);
        expect_one_copy_by_each_op(part, length);
        EXPECT(holds(part - guard, guard, 1) && holds(part + length, guard, 2));
    }
    EXPECT_COUNT(NOW(IPC_OPENS), ==, 1);
}

CASE(a_vmm_buffer_may_cross_mappings, IPC)
{
    const size_t length = 4 * MIB + 9;
    char *buffer = allocate(VMM, 8 * MIB) + (me == SOURCE ? MIB + 1 : 3 * MIB);

    expect_one_copy_by_each_op(buffer, length);
    EXPECT_COUNT(NOW(IPC_OPENS), ==, 3);
}

CASE(vmm_and_plain_device_memory_mix, IPC)
{
    expect_one_copy_by_each_op(allocate(me == SOURCE ? VMM : DEVICE, 4 * MIB) + MIB, LARGE);
}

CASE(a_window_may_have_more_mappings_than_there_are_descriptors, IPC | BARE)
{
    const size_t mappings = 2000, page = 2 * MIB, length = 64 * KIB;
    const size_t boundaries[] = {1, 1023, 1024, mappings - 1};
    struct rlimit limit;
    window_t window;

    OK(getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = limit.rlim_max = limit.rlim_max < 1024 ? limit.rlim_max : 1024;
    OK(setrlimit(RLIMIT_NOFILE, &limit));
    use_gpu(0);
    if (me == SOURCE && free_gpu_bytes() < (mappings + 16) * page) {
        skip("the GPU has too little memory");
    }
    open_ucp(false);

    char *buffer = me == SOURCE ? allocate(VMM, mappings * page) : allocate(DEVICE, length);
    for (unsigned i = 0; me == SOURCE && i < COUNT_OF(boundaries); i++) {
        fill(buffer + boundaries[i] * page - length / 2, length, i);
    }
    OK(open_window(&window, SOURCE, ep, buffer, mappings * page));
    for (unsigned i = 0; me == SINK && i < COUNT_OF(boundaries); i++) {
        OK(access_window(GET, &window, boundaries[i] * page - length / 2, buffer, length));
        EXPECT(holds(buffer, length, i));
        EXPECT_COUNT(NOW(IPC_COPIES), ==, i + 1);
    }
    close_window(&window);
}

CASE(the_buffers_may_be_on_different_gpus, IPC)
{
    int can_access;

    use_gpu(1);
    use_gpu(me);
    OK(cu.cuDeviceCanAccessPeer(&can_access, me, !me));
    if (!can_access) {
        skip("the GPUs cannot reach each other");
    }
    expect_one_copy_by_each_op(allocate(DEVICE, LARGE), LARGE);
    expect_one_copy_by_each_op(allocate(VMM, LARGE), LARGE);
}

CASE(without_peer_access_data_is_staged_with_one_warning, IPC | BARE | NEEDS_MODEL)
{
    setenv("CUDA_MODEL_PEER_ACCESS", "0", true);
    use_gpu(me);
    open_ucp(false);
    expect_staging_by_each_op(allocate(DEVICE, LARGE), LARGE);
    expect_staging_by_each_op(allocate(VMM, LARGE), LARGE);
    EXPECT_THAT(take_lines("goes through host memory"), ==, 1);
    EXPECT_THAT(model->calls("cuIpcOpenMemHandle"), ==, 1);
}

CASE(managed_and_pool_memory_are_staged_with_no_warning, IPC)
{
    expect_staging_by_each_op(allocate(MANAGED, LARGE), LARGE);
    expect_staging_by_each_op(allocate(POOL, LARGE), LARGE);
}

CASE(leaving_out_cuda_ipc_stages, SHM | TCP)
{
    expect_staging_by_each_op(allocate(DEVICE, LARGE), LARGE);
}

CASE(puts_and_gets_need_no_progress_from_the_target, IPC)
{
    const kind_t kinds[] = {DEVICE, VMM};
    window_t window;

    transfer(TAG, allocate(HOST, 8), 8);
    for (unsigned i = 0; i < COUNT_OF(kinds); i++) {
        char *buffer = allocate(kinds[i], LARGE);
        fill(buffer, LARGE, me);
        OK(open_window(&window, SINK, ep, buffer, LARGE));
        idle_barrier();
        if (me == SOURCE) {
            OK(access_window(GET, &window, 0, buffer, LARGE));
            EXPECT(holds(buffer, LARGE, SINK));
            fill(buffer, LARGE, 2);
            OK(access_window(PUT, &window, 8, buffer + 8, LARGE - 8));
            OK(access_window(PUT, &window, 0, buffer, 8));
        }
        idle_barrier();
        EXPECT(holds(buffer, LARGE, 2));
        close_window(&window);
    }
}

/* The allocation lives on, and the initiator still has it mapped. */
static void expect_refusal_after_unmap(op_t op)
{
    char *buffer = allocate(DEVICE, LARGE);
    window_t window;

    OK(open_window(&window, SINK, ep, buffer, LARGE));
    if (me == SOURCE) {
        OK(access_window(op, &window, 0, buffer, LARGE));
    }
    barrier();
    if (me == SINK) {
        OK(ucp_mem_unmap(context, window.memh));
        window.memh = NULL;
    }
    fill(buffer, LARGE, me);
    barrier();
    if (me == SOURCE) {
        EXPECT_THAT(access_window(op, &window, 0, buffer, LARGE), <, UCS_OK);
    }
    close_window(&window);
    EXPECT(holds(buffer, LARGE, me));
    close_ucp();
    take_lines(NULL);
}

CASE(a_put_is_refused_after_unmap, IPC | HANDLES_ERRORS)
{
    expect_refusal_after_unmap(PUT);
}

CASE(a_get_is_refused_after_unmap, IPC | HANDLES_ERRORS)
{
    expect_refusal_after_unmap(GET);
}

CASE(no_put_lands_after_unmap_has_returned, IPC | NEEDS_MODEL | HANDLES_ERRORS)
{
    char *buffer = allocate(DEVICE, LARGE);
    ucs_status_ptr_t put = NULL;
    window_t window;

    fill(buffer, LARGE, me);
    OK(open_window(&window, SINK, ep, buffer, LARGE));
    if (me == SOURCE) {
        hold_copies_for(100);
        put = ucp_put_nbx(ep, buffer, LARGE, window.address, window.rkey, &plain);
        EXPECT_THAT(NOW(IPC_COPIES), ==, 1);
    }
    idle_barrier();
    if (me == SINK) {
        OK(ucp_mem_unmap(context, window.memh));
        window.memh = NULL;
        fill(buffer, LARGE, 2);
    }
    idle_barrier();
    finish(put);
    close_window(&window);
    EXPECT(holds(buffer, LARGE, me == SINK ? 2 : SOURCE));
}
