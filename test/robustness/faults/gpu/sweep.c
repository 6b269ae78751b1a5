/*
 * Two processes move GPU memory in every way. In either of them, this fails each call of the CUDA
 * driver in turn, has each copy fault, and fails each allocation and system call that the transfers
 * make. It is built with test/gpu's harness. FAULTS_LIBRARIES is the folder of the libraries.
 *
 * A first pair of processes counts the calls. Then each call gets a new pair in which it fails.
 * Every request must end, with the right data or with an error that has been logged. The library
 * must then work, and leave nothing behind but what the failed call was to give back.
 */
#include "../../../gpu/gpu.h"
#include "../faults.h"

#include <stdarg.h>
#include <sys/mman.h>
#include <sys/wait.h>

#define SHORT        64
#define LONG         (700 * KIB) /* a rendezvous, and two chunks if it is staged */
#define MAX_POLLED   2           /* calls from one site that are failed */
#define MAX_FAILURES 10
#define COPY         "a copy"

#define NAME_OF(name, ...) #name,
static const char *const functions[] = {CUDA_FUNCTIONS(NAME_OF) COPY};

static const char *const releasers[] = {"cuCtxPopCurrent",     "cuDevicePrimaryCtxRelease",
                                        "cuEventDestroy",      "cuIpcCloseMemHandle",
                                        "cuMemAddressFree",    "cuMemFree",
                                        "cuMemHostUnregister", "cuMemRelease",
                                        "cuMemUnmap",          "cuStreamDestroy"};

static struct {
    /* What the faulty side has called, and kept, in the first pair. */
    uint64_t calls[COUNT_OF(functions)];
    census_t census;
    long blocks, pages;

    /* Of the present pair. */
    _Atomic unsigned failed_send; /* its tag */
    _Atomic bool has_error, was_injected;
} * shared;

static struct {
    const char *function; /* of the driver, or NULL */
    const site_t *site;   /* or else this, unless it is the first pair */
    uint64_t nth;
    int side;
} trial;

static const struct step {
    op_t op;
    kind_t kind;
    size_t length;
    bool is_unexpected;
} steps[] = {{TAG, DEVICE, SHORT, true},
             {TAG, DEVICE, LONG, false},
             {TAG, MANAGED, SHORT, false},
             {PUT, DEVICE, SHORT, false},
             {GET, VMM, LONG, false}};

static unsigned survived, reported, unreached, wrong;

void die(const char *format, ...)
{
    char text[600];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    fail("%s", text);
}

static uint64_t calls_of(const char *function)
{
    return strcmp(function, COPY) == 0 ? NOW(COPIES) : model->calls(function);
}

static bool noted(ucs_status_t status)
{
    if (status != UCS_OK) {
        shared->has_error = true;
    }
    return status == UCS_OK;
}

static bool has_arrived(unsigned tag)
{
    ucp_tag_recv_info_t info;

    return ucp_tag_probe_nb(worker, tag, UINT64_MAX, false, &info) != NULL;
}

static bool may_come(unsigned tag)
{
    return shared->failed_send != tag && ep_status == UCS_OK;
}

static bool send_message(char *buffer, size_t length, unsigned tag)
{
    bool is_sent = noted(finish(post_tag(buffer, length, &plain)));

    shared->failed_send = is_sent ? 0 : tag;
    return is_sent;
}

/* A receive that is refused leaves the message, and its sender waits for another receive. */
static bool receive_message(const struct step *step, char *buffer, unsigned tag)
{
    static char spare[LONG];

    while (step->is_unexpected && may_come(tag) && !has_arrived(tag)) {
        progress();
    }
    ucs_status_ptr_t request = post_tag(buffer, step->length, &plain);
    if (!step->is_unexpected) {
        barrier();
    }
    while (is_pending(request) && may_come(tag)) {
        progress();
    }
    if (is_pending(request)) {
        ucp_request_cancel(worker, request);
    }
    if (noted(finish(request))) {
        return true;
    }
    while (!peer_is_waiting()) {
        progress();
        if (has_arrived(tag)) {
            finish(post_tag(spare, step->length, &plain));
        }
    }
    return false;
}

/* Returns whether SINK has been told that the data is there. */
static bool run_step(const struct step *step, char *buffer)
{
    const unsigned tag = new_tag();
    window_t window;
    bool is_done;

    if (step->op == TAG) {
        if (me == SOURCE && !step->is_unexpected) {
            barrier();
        }
        is_done = me == SOURCE ? send_message(buffer, step->length, tag)
                               : receive_message(step, buffer, tag);
        barrier();
        return is_done;
    }
    is_done =
        noted(open_window(&window, step->op == PUT ? SINK : SOURCE, ep, buffer, step->length)) &&
        (window.rkey == NULL || noted(access_window(step->op, &window, 0, buffer, step->length)));
    is_done &= trade_number(is_done);
    close_window(&window);
    return is_done;
}

static bool is_releaser(const char *function)
{
    for (unsigned i = 0; i < COUNT_OF(releasers); i++) {
        if (strcmp(function, releasers[i]) == 0) {
            return true;
        }
    }
    return false;
}

static void run_steps(char *const buffers[])
{
    for (unsigned i = 0; i < COUNT_OF(steps); i++) {
        if (run_step(&steps[i], buffers[i]) && me == SINK &&
            !holds(buffers[i], steps[i].length, i + 1)) {
            fail("step %u has succeeded with wrong data", i);
        }
    }
}

static void allocate_and_free(void)
{
    ucp_mem_h memh;

    if (me == SOURCE && noted(map_new_gpu_memory(&memh))) {
        OK(ucp_mem_unmap(context, memh));
    }
}

static bool is_first_pair(void)
{
    return trial.function == NULL && trial.site == NULL;
}

static bool fails_a_copy(void)
{
    return trial.function != NULL && strcmp(trial.function, COPY) == 0;
}

static void start_faults(void)
{
    if (is_first_pair()) {
        for (unsigned i = 0; i < COUNT_OF(functions); i++) {
            shared->calls[i] = calls_of(functions[i]);
        }
        inject_count(&shared->census);
    } else if (trial.site != NULL) {
        inject_fault(trial.site, trial.nth, false);
    } else if (fails_a_copy()) {
        model->fail_copy(trial.nth);
    } else {
        model->fail(trial.function, trial.nth, 1, CUDA_ERROR_UNKNOWN);
    }
}

/* Returns whether all that the library had should be gone now. */
static bool stop_faults(void)
{
    model->stop_failing();
    shared->was_injected |= NOW(INJECTED) > 0;
    if (is_first_pair()) {
        for (unsigned i = 0; i < COUNT_OF(functions); i++) {
            shared->calls[i] = calls_of(functions[i]) - shared->calls[i];
        }
        shared->blocks = inject_blocks_held();
        shared->pages = inject_pages_held();
    }
    EXPECT_THAT(inject_blocks_held(), <=, shared->blocks);
    EXPECT_THAT(inject_pages_held(), <=, shared->pages);

    /* A faulted context fails every later request too, each with its line. */
    const unsigned lines = take_lines(NULL);
    EXPECT_THAT(lines, >=, shared->has_error);
    if (fails_a_copy()) {
        reset_gpu();
    } else if (trial.function != NULL) {
        EXPECT_THAT(lines, <=, 2); /* the cause, and a refused put */
    }
    return trial.function == NULL || !is_releaser(trial.function);
}

/* A shortage of the host's may cost the endpoint. A failed call of the driver must not. */
static void expect_recovery(char *buffer)
{
    const bool has_had_fault = inject_stop() || NOW(INJECTED) > 0;

    shared->was_injected |= has_had_fault;
    barrier();
    if (shared->was_injected && !fails_a_copy() && !(trial.site != NULL && shared->has_error)) {
        transfer(TAG, buffer, LONG);
    }
    barrier();
}

static void run_trial(void)
{
    char *buffers[COUNT_OF(steps)];
    CUcontext before, after;

    use_gpu(0);
    OK(cu.cuCtxGetCurrent(&before));
    for (unsigned i = 0; i < COUNT_OF(steps); i++) {
        /* The VMM buffer crosses two mappings. */
        buffers[i] = steps[i].kind == VMM ? allocate(VMM, 4 * MIB) + 2 * MIB - steps[i].length / 2
                                          : allocate(steps[i].kind, steps[i].length);
        fill(buffers[i], steps[i].length, me == SOURCE ? i + 1 : 0);
    }
    open_ucp(true);
    OK(finish(ucp_ep_flush_nbx(ep, &plain)));
    transfer(TAG, allocate(HOST, SHORT), SHORT);

    if (me == trial.side) {
        start_faults();
    }
    run_steps(buffers);
    allocate_and_free();
    expect_recovery(buffers[1]);
    close_ucp();

    EXPECT_THAT(NOW(MISUSES), ==, 0);
    if (me != trial.side || stop_faults()) {
        OK(cu.cuCtxGetCurrent(&after));
        EXPECT(after == before);
        release_gpus();
        expect_no_leak();
    }
}

static void try_calls(const char *function, const site_t *site, uint64_t count)
{
    Dl_info info = {0};

    trial.function = function;
    trial.site = site;
    for (trial.nth = 1; trial.nth <= count; trial.nth++) {
        shared->failed_send = 0;
        shared->has_error = false;
        shared->was_injected = false;
        if (run_pair(run_trial) == 0) {
            ++*(!shared->was_injected ? &unreached : shared->has_error ? &reported : &survived);
            continue;
        }
        printf("wrong: %s, call %lu in process %d", function ?: site->function, trial.nth,
               trial.side);
        if (site != NULL && dladdr(site->caller, &info)) {
            printf(", from %s+%#tx", basename(info.dli_fname),
                   (const char *)site->caller - (const char *)info.dli_fbase - 1);
        }
        putchar('\n');
        EXPECT(++wrong < MAX_FAILURES);
    }
}

static void sweep(int side)
{
    shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    EXPECT(shared != MAP_FAILED);
    trial.side = side;
    OK(run_pair(run_trial));
    EXPECT(!shared->has_error && shared->census.count > 0);

    /* The list has a name once for each of its versions. */
    for (unsigned i = 0; i < COUNT_OF(functions); i++) {
        if (i == 0 || strcmp(functions[i], functions[i - 1]) != 0) {
            try_calls(functions[i], NULL, shared->calls[i]);
        }
    }
    for (unsigned i = 0; i < shared->census.count; i++) {
        const site_t *site = &shared->census.sites[i];
        try_calls(NULL, site,
                  site->is_polled && site->count > MAX_POLLED ? MAX_POLLED : site->count);
    }
    printf("%u survived, %u reported, %u not reached, %u wrong\n", survived, reported, unreached,
           wrong);
    EXPECT(wrong == 0 && reported > 0 && unreached <= (survived + reported) / 4);
}

/* A trial mostly waits, so the two processes' sweeps run side by side. */
CASE(each_call_fails, IPC | SHM | TCP | NEEDS_MODEL | ALONE)
{
    int status;

    setlinebuf(stdout);
    EXPECT(getenv("FAULTS_LIBRARIES") != NULL);
    inject_init(getenv("FAULTS_LIBRARIES"));
    setenv("CUDA_MODEL_QUERIES", "0", true); /* so that the number of calls is the same each time */
    for (int side = SOURCE; side <= SINK; side++) {
        if (fork() == 0) {
            sweep(side);
            exit(EXIT_SUCCESS);
        }
    }
    for (int side = SOURCE; side <= SINK; side++) {
        EXPECT(wait(&status) > 0 && status == 0);
    }
}
