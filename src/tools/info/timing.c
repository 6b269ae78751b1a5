/*
 * The hypervisor moves virtual CPUs, and the latency between two of them then changes severalfold.
 * So all protocols and sizes take turns in one pair of processes. Between the turns, a probe of
 * tiny messages measures the present latency. Only the turns that ran at the usual latency count.
 */
#include <tools/info/timing.h>

#include <tools/info/info.h>

#include <ucs/time/time.h>

#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define TIMING_LARGEST    timing_size(TIMING_SIZES - 1)
#define TIMING_BURST      64
#define TIMING_MIN_ROUNDS 3
#define TIMING_MAX_ROUNDS 15
#define TIMING_TOTAL_NS   (3 * UCS_NSEC_PER_SEC)
#define TIMING_TURN_NS    (1500 * 1000UL)
#define TIMING_PROBE_NS   (100 * 1000UL)
#define TIMING_LIMIT_S    60

/* Two probes that differ by less than this factor are taken to have seen the same CPU placement. */
#define TIMING_SAME_PLACE 1.4

/* The turns of a round: each protocol at each of its sizes, and then the stream. */
enum {
    TIMING_STREAM_TURN = TIMING_RNDV_AM * TIMING_SIZES + 1,
    TIMING_TURNS
};

/* A tag below these selects the protocol for the messages that follow. */
enum {
    TIMING_TAG_ROUND_TRIP = TIMING_PROTOCOLS,
    TIMING_TAG_NO_REPLY
};

typedef struct {
    ucp_worker_h workers[TIMING_PROTOCOLS];
    ucp_ep_h eps[TIMING_PROTOCOLS];
    timing_protocol_t protocol;
    char *out, *in;
} timing_side_t;

/* All the turns so far. Each lies between the probe of its own index and the next. */
typedef struct {
    size_t count;
    double times[TIMING_MAX_ROUNDS * TIMING_TURNS];
    double probes[TIMING_MAX_ROUNDS * TIMING_TURNS + 1];
} timing_log_t;

static int timing_compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double timing_median(double *values, size_t count)
{
    qsort(values, count, sizeof(*values), timing_compare);
    return values[count / 2];
}

static void timing_wait(const timing_side_t *side, void *request, ucp_tag_recv_info_t *info)
{
    ucs_status_t status = UCS_PTR_STATUS(request);

    if (UCS_PTR_IS_PTR(request)) {
        while ((status = info != NULL ? ucp_tag_recv_request_test(request, info)
                                      : ucp_request_check_status(request)) == UCS_INPROGRESS) {
            ucp_worker_progress(side->workers[side->protocol]);
        }
        ucp_request_free(request);
    }
    info_check(status, "exchange a message");
}

static void timing_send(const timing_side_t *side, size_t size, ucp_tag_t tag)
{
    static const ucp_request_param_t plain;

    timing_wait(side, ucp_tag_send_nbx(side->eps[side->protocol], side->out, size, tag, &plain),
                NULL);
}

static ucp_tag_recv_info_t timing_receive(const timing_side_t *side)
{
    ucp_tag_recv_info_t info = {0};
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_RECV_INFO,
                                 .recv_info.tag_info = &info};

    timing_wait(
        side,
        ucp_tag_recv_nbx(side->workers[side->protocol], side->in, TIMING_LARGEST, 0, 0, &param),
        &info);
    return info;
}

/*
 * Returns the time for one message. Each exchange is `unanswered` one-way messages and then one
 * round trip.
 */
static double timing_turn(timing_side_t *side, timing_protocol_t protocol, size_t size,
                          unsigned unanswered, ucs_time_t length_ns)
{
    /*
     * Small messages are timed in batches, since reading the clock would add to a single one's
     * time.
     */
    const unsigned exchanges = size <= 8192 ? 8 : 1;
    /* The first half warms the caches. If the data fits, it settles there over some 20 passes. */
    const size_t least = ucs_min(ucs_max((64UL << 20) / size, 4UL), 48UL) / exchanges;
    double times[2048];
    size_t count = 0;

    timing_send(side, 0, protocol);
    side->protocol = protocol;

    ucs_time_t now_ns = ucs_time_now_ns(), end_ns = now_ns + length_ns;
    while (count < least || (count < ucs_array_size(times) && now_ns < end_ns)) {
        ucs_time_t began_ns = now_ns;
        for (unsigned exchange = 0; exchange < exchanges; exchange++) {
            for (unsigned i = 0; i <= unanswered; i++) {
                timing_send(side, size,
                            i < unanswered ? TIMING_TAG_NO_REPLY : TIMING_TAG_ROUND_TRIP);
            }
            timing_receive(side);
        }
        now_ns = ucs_time_now_ns();
        times[count++] = 1e-9 * (now_ns - began_ns) / (exchanges * (unanswered + 2));
    }
    return timing_median(times + count / 2, count - count / 2);
}

static double timing_probe(timing_side_t *side)
{
    return timing_turn(side, TIMING_RING, timing_size(0), 0, TIMING_PROBE_NS);
}

static void timing_round(timing_side_t *side, timing_log_t *log)
{
    for (unsigned turn = 0; turn < TIMING_TURNS; turn++) {
        log->times[log->count++] =
            turn == TIMING_STREAM_TURN
                ? timing_turn(side, TIMING_RING, timing_size(0), TIMING_BURST, TIMING_TURN_NS)
                : timing_turn(side, turn / TIMING_SIZES, timing_size(turn % TIMING_SIZES), 0,
                              TIMING_TURN_NS);
        log->probes[log->count] = timing_probe(side);
    }
}

static bool timing_is_like(double a, double b)
{
    return ucs_max(a, b) < TIMING_SAME_PLACE * ucs_min(a, b);
}

/* Returns a turn's median time over the rounds whose probes were usual, or else over all rounds. */
static double timing_result(const timing_log_t *log, unsigned turn, double usual_probe)
{
    double all[TIMING_MAX_ROUNDS], usual[TIMING_MAX_ROUNDS];
    size_t all_count = 0, usual_count = 0;

    for (size_t i = turn; i < log->count; i += TIMING_TURNS) {
        all[all_count++] = log->times[i];
        if (timing_is_like(log->probes[i], usual_probe) &&
            timing_is_like(log->probes[i + 1], usual_probe)) {
            usual[usual_count++] = log->times[i];
        }
    }
    return usual_count > 0 ? timing_median(usual, usual_count) : timing_median(all, all_count);
}

static timing_t timing_lead(timing_side_t *side)
{
    ucs_time_t began_ns = ucs_time_now_ns(), cpu_ns = ucs_time_read_ns(CLOCK_THREAD_CPUTIME_ID);
    timing_log_t log = {.probes[0] = timing_probe(side)};
    timing_t timing = {0};

    for (unsigned round = 0; round < TIMING_MAX_ROUNDS; round++) {
        if (round < TIMING_MIN_ROUNDS || ucs_time_now_ns() - began_ns < TIMING_TOTAL_NS) {
            timing_round(side, &log);
        }
    }
    cpu_ns = ucs_time_read_ns(CLOCK_THREAD_CPUTIME_ID) - cpu_ns;
    timing.was_disturbed = cpu_ns < 0.8 * (ucs_time_now_ns() - began_ns);

    timing_log_t sorted = log;
    double usual_probe = timing_median(sorted.probes, log.count + 1);
    for (unsigned turn = 0; turn < TIMING_STREAM_TURN; turn++) {
        timing.ping_pong[turn / TIMING_SIZES][turn % TIMING_SIZES] =
            timing_result(&log, turn, usual_probe);
    }
    timing.stream = timing_result(&log, TIMING_STREAM_TURN, usual_probe);
    return timing;
}

static __attribute__((noreturn)) void timing_follow(timing_side_t *side)
{
    for (;;) {
        ucp_tag_recv_info_t info = timing_receive(side);
        if (info.sender_tag == TIMING_TAG_ROUND_TRIP) {
            timing_send(side, info.length, TIMING_TAG_ROUND_TRIP);
        } else if (info.sender_tag < TIMING_PROTOCOLS) {
            side->protocol = info.sender_tag;
        }
    }
}

static void timing_connect(timing_side_t *side, timing_protocol_t protocol, int fd)
{
    static const struct {
        const char *transports, *rndv_threshold, *scheme;
    } protocols[] = {
        [TIMING_RING] = {"mm", "inf", "auto"},   [TIMING_GET] = {"sm", "1", "get_zcopy"},
        [TIMING_PUT] = {"sm", "1", "put_zcopy"}, [TIMING_BOTH] = {"sm", "1", "both"},
        [TIMING_TCP] = {"tcp", "inf", "auto"},   [TIMING_RNDV_AM] = {"mm", "1", "am"}};
    const char *const settings[][2] = {{"TLS", protocols[protocol].transports},
                                       {"RNDV_THRESH", protocols[protocol].rndv_threshold},
                                       {"RNDV_SCHEME", protocols[protocol].scheme},
                                       {"NET_DEVICES", "lo"},
                                       {"SHM_DEVICES", "all"},
                                       {"PROTOS", "all"},
                                       {"BCOPY_THRESH", "auto"},
                                       {"PROTO_INFO", "n"}};
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_TAG};
    static char theirs[UINT16_MAX];
    ucp_ep_params_t ep_params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                 .address = (ucp_address_t *)theirs};
    ucp_context_h context;
    ucp_address_t *address;
    ucp_config_t *config;
    size_t length;

    info_check(ucp_config_read(NULL, NULL, &config), "read the settings");
    for (size_t i = 0; i < ucs_array_size(settings); i++) {
        info_check(ucp_config_modify(config, settings[i][0], settings[i][1]), "force a protocol");
    }
    info_check(ucp_init(&params, config, &context), "create a context");
    info_check(ucp_worker_create(context, &(ucp_worker_params_t){0}, &side->workers[protocol]),
               "create a worker");
    info_check(ucp_worker_get_address(side->workers[protocol], &address, &length),
               "get an address");
    if (send(fd, address, length, MSG_NOSIGNAL) < 0 || recv(fd, theirs, sizeof(theirs), 0) <= 0) {
        info_fail("the other process has gone");
    }
    info_check(ucp_ep_create(side->workers[protocol], &ep_params, &side->eps[protocol]),
               "create an endpoint");
}

/* A process that runs until it is killed. The leader, which has a result_fd, does the timing. */
static pid_t timing_start(int cpu, int fd, int result_fd)
{
    pid_t pid = fork();
    cpu_set_t cpus;

    info_check(pid >= 0 ? UCS_OK : UCS_ERR_NO_RESOURCE, "start a process");
    if (pid > 0) {
        return pid;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(TIMING_LIMIT_S);
    dup2(STDERR_FILENO, STDOUT_FILENO); /* the log must stay out of the settings */
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    sched_setaffinity(0, sizeof(cpus), &cpus);

    /*
     * Align the buffers: at malloc's offset within a page, tcp's kernel copies can take twice as
     * long.
     */
    timing_side_t side = {.protocol = TIMING_RING, .out = aligned_alloc(4096, 2 * TIMING_LARGEST)};
    if (side.out == NULL) {
        info_fail("no memory for the buffers");
    }
    side.in = (char *)memset(side.out, 1, 2 * TIMING_LARGEST) + TIMING_LARGEST;
    for (timing_protocol_t protocol = 0; protocol < TIMING_PROTOCOLS; protocol++) {
        timing_connect(&side, protocol, fd);
    }
    if (result_fd < 0) {
        timing_follow(&side);
    }
    timing_t timing = timing_lead(&side);
    _exit(write(result_fd, &timing, sizeof(timing)) != sizeof(timing));
}

timing_t timing_measure(const int cpus[2])
{
    int pair[2], result[2], status = -1;
    timing_t timing;

    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair) != 0 || pipe(result) != 0) {
        info_fail("cannot create a socket pair and a pipe: %m");
    }
    fflush(stdout);
    pid_t leader = timing_start(cpus[0], pair[0], result[1]);
    pid_t follower = timing_start(cpus[1], pair[1], -1);

    /* When one process ends, kill the other. Ignore any child that was inherited across an exec. */
    pid_t first;
    close(result[1]);
    while ((first = wait(&status)) > 0 && first != leader && first != follower) {
    }
    pid_t second = first == leader ? follower : leader;
    kill(second, SIGKILL);
    waitpid(second, NULL, 0);
    if (status != 0 || read(result[0], &timing, sizeof(timing)) != sizeof(timing)) {
        info_fail("cannot measure this host%s",
                  WIFSIGNALED(status) ? ": it took too long, or a process was killed" : "");
    }
    close(pair[0]);
    close(pair[1]);
    close(result[0]);
    return timing;
}
