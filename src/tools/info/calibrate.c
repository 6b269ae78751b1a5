/*
 * ucx_info --calibrate: times messages between two pinned processes, under one forced protocol at
 * a time, and solves the model of src/ucp/proto/estimate.c for the settings that give those times.
 */
#include <tools/info/info.h>

#include <ucp/api/ucp.h>
#include <uct/base/costs.h>

#include <ucs/time/time.h>

#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define CALIBRATE_TINY     8
#define CALIBRATE_LARGEST  (16UL << 20)
#define CALIBRATE_BURST    64
#define CALIBRATE_ROUNDS   5 /* each has every size, so a slow spell spoils only one */
#define CALIBRATE_SLICE_NS (15 * UCS_NSEC_PER_MSEC)
#define CALIBRATE_LIMIT_S  60

enum {
    CALIBRATE_TAG_ECHO,
    CALIBRATE_TAG_QUIET
};

/* What is timed. A tier's point is at its end. */
enum {
    CALIBRATE_PING = UCT_TIER_COUNT,
    CALIBRATE_STREAM,
    CALIBRATE_POINTS
};

/* Seconds for one message. */
typedef struct {
    double at[CALIBRATE_POINTS];
    bool was_disturbed;
} calibrate_times_t;

typedef struct {
    const char *transports, *rndv_threshold, *scheme;
} calibrate_way_t;

typedef struct {
    ucp_worker_h worker;
    ucp_ep_h ep;
    char *out, *in;
} calibrate_side_t;

static size_t calibrate_size(unsigned point)
{
    return point < UCT_TIER_COUNT ? ucs_min(uct_tier_end(point), CALIBRATE_LARGEST)
                                  : CALIBRATE_TINY;
}

static void calibrate_wait(const calibrate_side_t *side, void *request, ucp_tag_recv_info_t *info)
{
    ucs_status_t status = UCS_PTR_STATUS(request);

    if (UCS_PTR_IS_PTR(request)) {
        while ((status = info != NULL ? ucp_tag_recv_request_test(request, info)
                                      : ucp_request_check_status(request)) == UCS_INPROGRESS) {
            ucp_worker_progress(side->worker);
        }
        ucp_request_free(request);
    }
    info_check(status, "exchange a message");
}

static void calibrate_send(const calibrate_side_t *side, size_t size, ucp_tag_t tag)
{
    static const ucp_request_param_t plain;

    calibrate_wait(side, ucp_tag_send_nbx(side->ep, side->out, size, tag, &plain), NULL);
}

static ucp_tag_recv_info_t calibrate_receive(const calibrate_side_t *side)
{
    ucp_tag_recv_info_t info = {0};
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_RECV_INFO,
                                 .recv_info.tag_info = &info};

    calibrate_wait(side, ucp_tag_recv_nbx(side->worker, side->in, CALIBRATE_LARGEST, 0, 0, &param),
                   &info);
    return info;
}

static int calibrate_compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double calibrate_median(double *values, size_t count)
{
    qsort(values, count, sizeof(*values), calibrate_compare);
    return values[count / 2];
}

static double calibrate_slice(const calibrate_side_t *side, unsigned point)
{
    unsigned quiet = point == CALIBRATE_STREAM ? CALIBRATE_BURST : 0;
    ucs_time_t now_ns = ucs_time_now_ns(), end_ns = now_ns + CALIBRATE_SLICE_NS;
    double times[4096];
    size_t count = 0;

    while (count < 3 || (count < ucs_array_size(times) && now_ns < end_ns)) {
        ucs_time_t began_ns = now_ns;
        for (unsigned i = 0; i <= quiet; i++) {
            calibrate_send(side, calibrate_size(point),
                           i < quiet ? CALIBRATE_TAG_QUIET : CALIBRATE_TAG_ECHO);
        }
        calibrate_receive(side);
        now_ns = ucs_time_now_ns();
        times[count++] = 1e-9 * (now_ns - began_ns) / (quiet + 2);
    }
    return calibrate_median(times, count);
}

static calibrate_times_t calibrate_lead(const calibrate_side_t *side)
{
    double rounds[CALIBRATE_POINTS][CALIBRATE_ROUNDS];
    ucs_time_t began_ns = ucs_time_now_ns(), cpu_ns = ucs_time_read_ns(CLOCK_THREAD_CPUTIME_ID);
    calibrate_times_t times = {0};

    for (unsigned i = 0; i < CALIBRATE_ROUNDS * CALIBRATE_POINTS; i++) {
        unsigned point = i % CALIBRATE_POINTS;
        rounds[point][i / CALIBRATE_POINTS] = calibrate_slice(side, point);
    }
    for (unsigned point = 0; point < CALIBRATE_POINTS; point++) {
        times.at[point] = calibrate_median(rounds[point], CALIBRATE_ROUNDS);
    }
    cpu_ns = ucs_time_read_ns(CLOCK_THREAD_CPUTIME_ID) - cpu_ns;
    times.was_disturbed = cpu_ns < 0.8 * (ucs_time_now_ns() - began_ns);
    return times;
}

static calibrate_side_t calibrate_connect(const calibrate_way_t *way, int fd)
{
    const char *const settings[][2] = {
        {"TLS", way->transports},     {"RNDV_THRESH", way->rndv_threshold},
        {"RNDV_SCHEME", way->scheme}, {"NET_DEVICES", "lo"},
        {"SHM_DEVICES", "all"},       {"PROTOS", "all"},
        {"BCOPY_THRESH", "auto"},     {"PROTO_INFO", "n"}};
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_TAG};
    static char theirs[UINT16_MAX];
    ucp_ep_params_t ep_params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                 .address = (ucp_address_t *)theirs};
    /* From malloc's offset in a page, the kernel's copies for tcp can take twice as long. */
    calibrate_side_t side = {.out = aligned_alloc(4096, 2 * CALIBRATE_LARGEST)};
    ucp_context_h context;
    ucp_address_t *address;
    ucp_config_t *config;
    size_t length;

    if (side.out == NULL) {
        info_fail("no memory for the buffers");
    }
    side.in = (char *)memset(side.out, 1, 2 * CALIBRATE_LARGEST) + CALIBRATE_LARGEST;
    info_check(ucp_config_read(NULL, NULL, &config), "read the settings");
    for (size_t i = 0; i < ucs_array_size(settings); i++) {
        info_check(ucp_config_modify(config, settings[i][0], settings[i][1]), "force a protocol");
    }
    info_check(ucp_init(&params, config, &context), "create a context");
    info_check(ucp_worker_create(context, &(ucp_worker_params_t){0}, &side.worker),
               "create a worker");
    info_check(ucp_worker_get_address(side.worker, &address, &length), "get an address");
    if (send(fd, address, length, MSG_NOSIGNAL) < 0 || recv(fd, theirs, sizeof(theirs), 0) <= 0) {
        info_fail("the other process has gone");
    }
    info_check(ucp_ep_create(side.worker, &ep_params, &side.ep), "create an endpoint");
    return side;
}

/* A process that runs until it is killed. The leader, which has a result_fd, does the timing. */
static pid_t calibrate_start(const calibrate_way_t *way, int cpu, int fd, int result_fd)
{
    pid_t pid = fork();
    cpu_set_t cpus;

    info_check(pid >= 0 ? UCS_OK : UCS_ERR_NO_RESOURCE, "start a process");
    if (pid > 0) {
        return pid;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(CALIBRATE_LIMIT_S);
    dup2(STDERR_FILENO, STDOUT_FILENO); /* the log must stay out of the settings */
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    sched_setaffinity(0, sizeof(cpus), &cpus);

    calibrate_side_t side = calibrate_connect(way, fd);
    if (result_fd >= 0) {
        calibrate_times_t times = calibrate_lead(&side);
        _exit(write(result_fd, &times, sizeof(times)) != sizeof(times));
    }
    for (;;) {
        ucp_tag_recv_info_t info = calibrate_receive(&side);
        if (info.sender_tag == CALIBRATE_TAG_ECHO) {
            calibrate_send(&side, info.length, CALIBRATE_TAG_ECHO);
        }
    }
}

static calibrate_times_t calibrate_measure(const int *cpus, calibrate_way_t way)
{
    calibrate_times_t times;
    int pair[2], result[2], status = -1;

    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair) != 0 || pipe(result) != 0) {
        info_fail("cannot join two processes: %m");
    }
    fflush(stdout);
    pid_t leader = calibrate_start(&way, cpus[0], pair[0], result[1]);
    pid_t follower = calibrate_start(&way, cpus[1], pair[1], -1);

    /* The first to end takes the other along. */
    pid_t first = wait(&status);
    kill(first == leader ? follower : leader, SIGKILL);
    wait(NULL);
    if (status != 0 || read(result[0], &times, sizeof(times)) != sizeof(times)) {
        info_fail("cannot measure %s%s", way.transports,
                  WIFSIGNALED(status) ? ": it took too long, or a process was killed" : "");
    }
    for (int i = 0; i < 2; i++) {
        close(pair[i]);
        close(result[i]);
    }
    return times;
}

/* The data of a small message is copied so many times in a row; the rest overlaps. */
static void calibrate_print_bandwidths(const char *prefix, const calibrate_times_t *times,
                                       unsigned small_copies)
{
    static const char *const names[UCT_TIER_COUNT] = {"SMALL_BW", "BW", "CACHE_BW", "MEMORY_BW"};
    double best = (calibrate_size(UCT_TIER_HOT) / times->at[UCT_TIER_HOT]) * 8; /* bounds noise */

    for (unsigned tier = 0; tier < UCT_TIER_COUNT; tier++) {
        unsigned before = tier > 0 ? tier - 1 : CALIBRATE_PING;
        double bytes = calibrate_size(tier) - calibrate_size(before);
        double time = (times->at[tier] - times->at[before]) / (tier > 0 ? 1 : small_copies);
        printf("UCX_%s_%s=%.0fMBps\n", prefix, names[tier],
               1 + bytes / ucs_max(time, bytes / best) / (1 << 20));
    }
}

static void calibrate_print_time(const char *name, double seconds)
{
    printf("UCX_%s=%.0fns\n", name, ucs_max(seconds * 1e9, 1.0));
}

static double calibrate_copy_bandwidth(void)
{
    static char buffer[2][2 << 20]; /* a message is seldom in the core's own cache */
    double times[63];

    memset(buffer, 1, sizeof(buffer));
    for (size_t i = 0; i < ucs_array_size(times); i++) {
        ucs_time_t began_ns = ucs_time_now_ns();
        memcpy(buffer[0], buffer[1], sizeof(buffer[0]));
        __asm__ volatile("" : : "r"(buffer) : "memory");
        times[i] = 1e-9 * (ucs_time_now_ns() - began_ns + 1);
    }
    return sizeof(buffer[0]) / calibrate_median(times, ucs_array_size(times));
}

void info_print_calibration(void)
{
    int cpus[2], count = 0;
    cpu_set_t allowed;

    if (!info_library_is_ours()) {
        info_fail("--calibrate needs Laneway's library, and %s is loaded", info_library_path());
    }
    CPU_ZERO(&allowed);
    sched_getaffinity(0, sizeof(allowed), &allowed);
    for (int cpu = 0; cpu < CPU_SETSIZE && count < 2; cpu++) {
        cpus[count] = cpu;
        count += CPU_ISSET(cpu, &allowed) != 0;
    }
    if (count < 2) {
        info_fail("--calibrate needs two CPUs, and this process may use one: see taskset");
    }

    calibrate_times_t ring = calibrate_measure(cpus, (calibrate_way_t){"mm", "inf", "auto"});
    calibrate_times_t get = calibrate_measure(cpus, (calibrate_way_t){"sm", "0", "get_zcopy"});
    calibrate_times_t both = calibrate_measure(cpus, (calibrate_way_t){"sm", "0", "both"});
    calibrate_times_t tcp = calibrate_measure(cpus, (calibrate_way_t){"tcp", "inf", "auto"});

    /* A hop is two overheads and the latency. A stream of small messages shows one overhead. */
    double hop = ring.at[CALIBRATE_PING], overhead = ucs_min(ring.at[CALIBRATE_STREAM], hop / 3);
    printf("# Measured by ucx_info --calibrate between CPUs %d and %d. Append it to ucx.conf.\n",
           cpus[0], cpus[1]);
    if (ring.was_disturbed || get.was_disturbed || both.was_disturbed || tcp.was_disturbed) {
        const char *warning =
            "other work used these CPUs, so the figures are poor: try again when the host is idle";
        printf("# Warning: %s.\n", warning);
        fprintf(stderr, "ucx_info: %s\n", warning);
    }
    printf("UCX_BCOPY_BW=%.0fMBps\n", 1 + calibrate_copy_bandwidth() / (1 << 20));
    calibrate_print_time("SHM_OVERHEAD", overhead);
    calibrate_print_time("SHM_LATENCY", hop - 2 * overhead);
    calibrate_print_bandwidths("SHM", &ring, 2);

    calibrate_print_time("CMA_OVERHEAD", get.at[CALIBRATE_PING] - hop);
    calibrate_print_bandwidths("CMA", &get, 1);
    double speedup = 0;
    for (unsigned tier = UCT_TIER_HOT; tier < UCT_TIER_COUNT; tier++) {
        speedup += get.at[tier] / both.at[tier] / (UCT_TIER_COUNT - UCT_TIER_HOT);
    }
    printf("UCX_SHARED_COPY_SPEEDUP=%.2f\n", speedup);

    /* The kernel does all of a loopback hop inside the two calls, bar waking the reader. */
    calibrate_print_time("TCP_LOOPBACK_OVERHEAD", 0.4 * tcp.at[CALIBRATE_PING]);
    calibrate_print_time("TCP_LOOPBACK_LATENCY", 0.2 * tcp.at[CALIBRATE_PING]);
    calibrate_print_bandwidths("TCP_LOOPBACK", &tcp, 1);
}
