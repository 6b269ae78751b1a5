/*
 * ucx_info --calibrate: finds the cost settings for which ucp's performance model predicts the
 * measured times.
 */
#include <tools/info/info.h>
#include <tools/info/timing.h>

#include <ucs/time/time.h>

#include <sched.h>
#include <string.h>

/* The payload of one record of the shm ring. */
#define CALIBRATE_FRAGMENT 8192

/* Below this size, a copy is lost in the noise of its system call. */
#define CALIBRATE_KERNEL_MIN 4096

/* From this size on, the copy outweighs the messages of a rendezvous. */
#define CALIBRATE_SHARED_MIN (128 * 1024UL)

static void calibrate_print_time(const char *name, double seconds)
{
    printf("UCX_%s=%.0fns\n", name, ucs_max(seconds * 1e9, 1.0));
}

/* Forces the times to rise with the size despite noise, since the setting requires that. */
static void calibrate_print_copies(const char *prefix, const double *seconds, size_t first_size)
{
    const char *separator = "=";
    char size[UCS_SIZE_TEXT_MAX];
    long ns = 0;

    printf("UCX_%s_COPY_TIMES", prefix);
    for (unsigned i = 1; i < TIMING_SIZES; i++) {
        if (timing_size(i) >= first_size) {
            ns = ucs_max(ns + 1, (long)(seconds[i] * 1e9));
            printf("%s%s:%ldns", separator, ucs_size_to_text(timing_size(i), size, sizeof(size)),
                   ns);
            separator = ",";
        }
    }
    printf("\n");
}

/*
 * One small message (a hop) takes two overheads and the latency. In a stream of small messages,
 * each takes one overhead.
 */
static void calibrate_shm(const timing_t *timing)
{
    const double *times = timing->ping_pong[TIMING_RING];
    double overhead = ucs_min(timing->stream, times[0] / 3);
    double copies[TIMING_SIZES], fragment = 0;

    /*
     * The first fragment is copied in and out. For each later fragment the two copies overlap, and
     * there is one more overhead.
     */
    for (unsigned i = 0; i < TIMING_SIZES; i++) {
        if (timing_size(i) <= CALIBRATE_FRAGMENT) {
            copies[i] = fragment = (times[i] - times[0]) / 2;
        } else {
            double calls = overhead * (double)timing_size(i) / CALIBRATE_FRAGMENT;
            copies[i] = times[i] - times[0] - fragment - calls;
        }
    }
    printf("# An eager message of 16M through shm took %.0f us.\n", 1e6 * times[TIMING_SIZES - 1]);
    calibrate_print_time("SHM_OVERHEAD", overhead);
    calibrate_print_time("SHM_LATENCY", times[0] - 2 * overhead);
    calibrate_print_copies("SHM", copies, 0);
}

/*
 * Each side's overhead for a rendezvous: half of what a tiny one takes beyond its three messages.
 */
static double calibrate_rndv_overhead(const timing_t *timing)
{
    double hop = timing->ping_pong[TIMING_RING][0];

    return ucs_max(timing->ping_pong[TIMING_RNDV_AM][0] - 3 * hop, 0.0) / 2;
}

/* A rendezvous by get needs one control message, and one by put or by shared copy needs three. */
static void calibrate_cma(const timing_t *timing)
{
    const double *get = timing->ping_pong[TIMING_GET], *put = timing->ping_pong[TIMING_PUT];
    const double *both = timing->ping_pong[TIMING_BOTH];
    double hop = timing->ping_pong[TIMING_RING][0];
    double copies[TIMING_SIZES], speedups = 0;
    unsigned count = 0;

    /* One setting serves gets and puts. The harmonic mean has the same relative error for both. */
    for (unsigned i = 0; i < TIMING_SIZES; i++) {
        copies[i] = 2 / (1 / get[i] + 1 / put[i]) - 2 / (1 / get[0] + 1 / put[0]);
        if (timing_size(i) >= CALIBRATE_SHARED_MIN && both[i] > both[0] && copies[i] > 0) {
            speedups += copies[i] / (both[i] - both[0]);
            count++;
        }
    }
    calibrate_print_time("CMA_OVERHEAD", (get[0] + put[0] + both[0] - 7 * hop) / 3 -
                                             2 * calibrate_rndv_overhead(timing));
    calibrate_print_copies("CMA", copies, CALIBRATE_KERNEL_MIN);
    printf("UCX_SHARED_COPY_SPEEDUP=%.2f\n", count > 0 ? speedups / count : 1);
}

/*
 * On loopback the kernel does all its work inside the send and receive calls, except for waking the
 * reader. So most of a message's time is overhead.
 */
static void calibrate_tcp(const timing_t *timing)
{
    const double *times = timing->ping_pong[TIMING_TCP];
    double copies[TIMING_SIZES];

    for (unsigned i = 0; i < TIMING_SIZES; i++) {
        copies[i] = times[i] - times[0];
    }
    calibrate_print_time("TCP_LOOPBACK_OVERHEAD", 0.4 * times[0]);
    calibrate_print_time("TCP_LOOPBACK_LATENCY", 0.2 * times[0]);
    calibrate_print_copies("TCP_LOOPBACK", copies, CALIBRATE_KERNEL_MIN);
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
    return sizeof(buffer[0]) / timing_median(times, ucs_array_size(times));
}

void info_print_calibration(void)
{
    int cpus[2], count = 0, error;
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

    timing_t timing = timing_measure(cpus);
    printf("# Measured by ucx_info --calibrate between CPUs %d and %d. Append it to ucx.conf.\n",
           cpus[0], cpus[1]);
    if (timing.was_disturbed) {
        const char *warning =
            "other work used these CPUs, so the figures are poor: try again when the host is idle";
        printf("# Warning: %s.\n", warning);
        fprintf(stderr, "ucx_info: %s\n", warning);
    }
    printf("UCX_BCOPY_BW=%.0fMBps\n", 1 + calibrate_copy_bandwidth() / (1 << 20));
    calibrate_print_time("RNDV_OVERHEAD", calibrate_rndv_overhead(&timing));
    calibrate_shm(&timing);
    if ((error = info_try_cma()) == 0) {
        calibrate_cma(&timing);
    } else {
        printf("# cma is left out, since process_vm_readv fails: %s.\n", strerror(error));
    }
    calibrate_tcp(&timing);
}
