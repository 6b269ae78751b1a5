/*
 * One measurement for contrib/bench: two pinned processes repeat one pattern at one size. Only the
 * public API of UCX 1.13 is used, so one binary runs on Laneway and on stock UCX.
 *
 *     bench TEST BYTES MILLISECONDS CPU CPU
 *
 * prints "result NANOSECONDS LIBRARY": the time for each message, and the libucp that was loaded.
 * The initiator tells the responder how often to repeat the pattern, times that slice, and
 * reports the median slice. A new test is a row in tests[].
 */
#include <ucp/api/ucp.h>

#include <dlfcn.h>
#include <err.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum {
    STREAM_MAX_MESSAGES = 64,
    STREAM_BYTES = 4 << 20,
    SLICES = 9,
    TIME_LIMIT_S = 20,
};

enum {
    TAG_DATA,
    TAG_REPLY,
    TAG_REPEAT
};

typedef struct {
    ucp_worker_h worker;
    ucp_ep_h ep;
    size_t size;
    unsigned window; /* the number of buffers, and of messages in a stream */
    uint8_t *buffers[STREAM_MAX_MESSAGES];
    uint8_t sent, received; /* message counts, which are also the stamps */
} side_t;

typedef struct {
    const char *name;
    uint64_t features;
    unsigned (*initiate)(side_t *); /* returns the number of messages that share the time */
    void (*respond)(side_t *);      /* NULL if the responder only has to progress */
} test_t;

static const ucp_request_param_t no_params;

static void require(ucs_status_t status, const char *what)
{
    if (status != UCS_OK) {
        errx(1, "%s: %s", what, ucs_status_string(status));
    }
}

static void finish(side_t *side, ucs_status_ptr_t request)
{
    ucs_status_t status = UCS_PTR_STATUS(request);

    if (UCS_PTR_IS_PTR(request)) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
            ucp_worker_progress(side->worker);
        }
        ucp_request_free(request);
    }
    require(status, "an operation failed");
}

static void send_word(side_t *side, ucp_tag_t tag, uint64_t word)
{
    finish(side, ucp_tag_send_nbx(side->ep, &word, sizeof(word), tag, &no_params));
}

static uint64_t receive_word(side_t *side, ucp_tag_t tag)
{
    uint64_t word = 0;

    finish(side, ucp_tag_recv_nbx(side->worker, &word, sizeof(word), tag, UINT64_MAX, &no_params));
    return word;
}

static ucs_status_ptr_t post_send(side_t *side, uint8_t *buffer)
{
    buffer[0] = buffer[side->size - 1] = ++side->sent;
    return ucp_tag_send_nbx(side->ep, buffer, side->size, TAG_DATA, &no_params);
}

static ucs_status_ptr_t post_receive(side_t *side, uint8_t *buffer)
{
    return ucp_tag_recv_nbx(side->worker, buffer, side->size, TAG_DATA, UINT64_MAX, &no_params);
}

static void finish_receive(side_t *side, ucs_status_ptr_t request, const uint8_t *buffer)
{
    finish(side, request);
    side->received++;
    if (buffer[0] != side->received || buffer[side->size - 1] != side->received) {
        errx(1, "a message stamped %u starts with %u and ends with %u", side->received, buffer[0],
             buffer[side->size - 1]);
    }
}

static unsigned tag_ping(side_t *side)
{
    finish(side, post_send(side, side->buffers[0]));
    finish_receive(side, post_receive(side, side->buffers[1]), side->buffers[1]);
    return 2;
}

static void tag_pong(side_t *side)
{
    finish_receive(side, post_receive(side, side->buffers[1]), side->buffers[1]);
    finish(side, post_send(side, side->buffers[0]));
}

static unsigned tag_stream_source(side_t *side)
{
    ucs_status_ptr_t requests[STREAM_MAX_MESSAGES];
    unsigned window = side->window;

    for (unsigned i = 0; i < window; i++) {
        requests[i] = post_send(side, side->buffers[i]);
    }
    for (unsigned i = 0; i < window; i++) {
        finish(side, requests[i]);
    }
    receive_word(side, TAG_REPLY);
    return window;
}

static void tag_stream_sink(side_t *side)
{
    ucs_status_ptr_t requests[STREAM_MAX_MESSAGES];
    unsigned window = side->window;

    for (unsigned i = 0; i < window; i++) {
        requests[i] = post_receive(side, side->buffers[i]);
    }
    for (unsigned i = 0; i < window; i++) {
        finish_receive(side, requests[i], side->buffers[i]);
    }
    send_word(side, TAG_REPLY, 0);
}

static const test_t tests[] = {
    {"tag_lat", UCP_FEATURE_TAG, tag_ping, tag_pong},
    {"tag_bw", UCP_FEATURE_TAG, tag_stream_source, tag_stream_sink},
};

static void allocate_buffers(side_t *side)
{
    size_t stride = (side->size + 63) & ~(size_t)63;
    size_t fitting = STREAM_BYTES / side->size;
    void *memory;

    side->window = fitting < 2 ? 2 : fitting < STREAM_MAX_MESSAGES ? fitting : STREAM_MAX_MESSAGES;
    if (posix_memalign(&memory, 4096, stride * side->window) != 0) {
        errx(1, "no memory for %u buffers of %zu bytes", side->window, side->size);
    }
    /* Untouched memory would be one shared page of zeros, always in the cache. */
    memset(memory, 0xff, stride * side->window);
    for (unsigned i = 0; i < side->window; i++) {
        side->buffers[i] = (uint8_t *)memory + i * stride;
    }
}

/* Gives the other process some bytes, and returns its own in a buffer that the next call reuses. */
static const void *swap(int fd, const void *bytes, size_t length)
{
    static char theirs[65536];

    if (send(fd, bytes, length, 0) < 0 || recv(fd, theirs, sizeof(theirs), 0) <= 0) {
        errx(1, "the other process is gone");
    }
    return theirs;
}

static void connect_sides(side_t *side, uint64_t features, int fd)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = features | UCP_FEATURE_TAG};
    ucp_worker_params_t worker_params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                         .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_ep_params_t ep_params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucp_context_h context;
    ucp_address_t *address;
    size_t length;

    require(ucp_init_version(1, 13, &params, NULL, &context), "ucp_init");
    require(ucp_worker_create(context, &worker_params, &side->worker), "ucp_worker_create");
    require(ucp_worker_get_address(side->worker, &address, &length), "ucp_worker_get_address");
    ep_params.address = swap(fd, address, length);
    require(ucp_ep_create(side->worker, &ep_params, &side->ep), "ucp_ep_create");
    ucp_worker_release_address(side->worker, address);
}

static double now_ns(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

/* Returns the time for each message, and fits *repeat to the time that a slice should take. */
static double time_slice(const test_t *test, side_t *side, uint64_t *repeat, double slice_ns)
{
    uint64_t messages = 0;
    double start, elapsed;

    send_word(side, TAG_REPEAT, *repeat);
    start = now_ns();
    for (uint64_t i = 0; i < *repeat; i++) {
        messages += test->initiate(side);
    }
    elapsed = now_ns() - start;
    *repeat = (uint64_t)((double)*repeat * slice_ns / elapsed) + 1;
    return elapsed / (double)messages;
}

static int compare_times(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void initiate(const test_t *test, side_t *side, double total_ns)
{
    double times[SLICES], end;
    uint64_t repeat = 1;
    unsigned count = 0;
    char library[PATH_MAX];
    Dl_info info;

    /* The first slice connects, and the next ones warm up. */
    time_slice(test, side, &repeat, total_ns / SLICES);
    end = now_ns() + total_ns / 5;
    do {
        time_slice(test, side, &repeat, total_ns / SLICES);
    } while (now_ns() < end);

    end = now_ns() + total_ns;
    while (count < 3 || (count < SLICES && now_ns() < end)) {
        times[count++] = time_slice(test, side, &repeat, total_ns / SLICES);
    }
    send_word(side, TAG_REPEAT, 0);

    if (!dladdr(dlsym(RTLD_NEXT, "ucp_tag_send_nbx"), &info) ||
        !realpath(info.dli_fname, library)) {
        errx(1, "cannot tell which libucp is loaded");
    }
    qsort(times, count, sizeof(times[0]), compare_times);
    printf("result %.2f %s\n", times[count / 2], library);
}

static void respond(const test_t *test, side_t *side)
{
    for (uint64_t repeat; (repeat = receive_word(side, TAG_REPEAT)) != 0;) {
        while (test->respond != NULL && repeat-- > 0) {
            test->respond(side);
        }
    }
}

/* Only an initiator has a time to spend. */
static void start_side(const test_t *test, size_t size, double total_ns, size_t cpu, int fd)
{
    static side_t side;
    cpu_set_t cpus;
    pid_t pid = fork();

    if (pid < 0) {
        err(1, "fork");
    } else if (pid > 0) {
        return;
    }

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    if (sched_setaffinity(0, sizeof(cpus), &cpus) != 0) {
        err(1, "cannot run on CPU %zu", cpu);
    }
    side.size = size;
    allocate_buffers(&side);
    connect_sides(&side, test->features, fd);
    if (total_ns > 0) {
        initiate(test, &side, total_ns);
    } else {
        respond(test, &side);
    }

    /* Leave together and without closing, which can hang stock UCX over tcp. */
    swap(fd, "", 1);
    fflush(stdout);
    _exit(0);
}

static size_t parse_number(const char *text, size_t least)
{
    char *end;
    size_t number = strtoul(text, &end, 10);

    if (*text < '0' || *text > '9' || *end != '\0' || number < least) {
        errx(2, "'%s' is not a number of %zu or more", text, least);
    }
    return number;
}

static const test_t *find_test(const char *name)
{
    for (size_t i = 0; i < sizeof(tests) / sizeof(tests[0]); i++) {
        if (strcmp(tests[i].name, name) == 0) {
            return &tests[i];
        }
    }
    errx(2, "there is no test '%s'", name);
}

int main(int argc, char **argv)
{
    int fds[2], status;

    if (argc != 6) {
        errx(2, "usage: bench TEST BYTES MILLISECONDS CPU CPU");
    }
    const test_t *test = find_test(argv[1]);
    size_t size = parse_number(argv[2], 1);
    double total_ns = 1e6 * (double)parse_number(argv[3], 1);

    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, fds) != 0) {
        err(1, "socketpair");
    }
    start_side(test, size, total_ns, parse_number(argv[4], 0), fds[0]);
    start_side(test, size, 0, parse_number(argv[5], 0), fds[1]);

    /* Both sides die with this process. */
    alarm(TIME_LIMIT_S + (unsigned)(2 * total_ns / 1e9));
    while (wait(&status) > 0) {
        if (WIFSIGNALED(status)) {
            errx(1, "%s", strsignal(WTERMSIG(status)));
        } else if (status != 0) {
            return 1;
        }
    }
    return 0;
}
