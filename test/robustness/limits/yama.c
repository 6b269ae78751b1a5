/* Whom a process lets attach for cma. The kernel may lack Yama, so these watch the prctl calls. */
#include "regions.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

static _Atomic long tracer;

/* These take the place of the C library's. */
int watched_prctl(int option, long a, long b, long c, long d) __asm__("prctl");
int watched_stat(const char *path, struct stat *info) __asm__("stat");

/* The file tells the peer, whose calls are denied until then. */
int watched_prctl(int option, long a, long b, long c, long d)
{
    int result = (int)syscall(SYS_prctl, option, a, b, c, d);

    if (option == PR_SET_PTRACER) {
        EXPECT(a != (long)PR_SET_PTRACER_ANY);
        tracer = a;
        if (is_parent && has("passive")) {
            close(creat("admitted", S_IRUSR | S_IWUSR));
        }
    }
    return result;
}

/* With "on-host", the bed's PID namespace looks like the host's, and its process 1 like init. */
int watched_stat(const char *path, struct stat *info)
{
    int result = fstatat(AT_FDCWD, path, info, 0);

    if (strcmp(path, "/proc/self/ns/pid") == 0 && has("on-host")) {
        info->st_ino = 0xeffffffc;
    }
    return result;
}

/* The peer descends from the parent, unless $WRAP has made it an "orphan". */
static void only_the_job_is_admitted(void)
{
    pid_t own = getpid(), other;

    tell(&own, sizeof(own));
    hear(&other, sizeof(other));
    while (has("orphan") && !is_parent && getppid() != 1) {
        usleep(1000);
    }
    EXPECT_EQ(open_worker(), UCS_OK);
    map_region(MiB, 0);
    EXPECT_EQ(tracer, 0);

    swap_addresses();
    EXPECT_EQ(open_ep(), UCS_OK);
    EXPECT_EQ(tracer, !has("orphan") ? (is_parent ? own : other) : has("on-host") ? other : 1);
    exchange();
}

static int deny_until_admitted(const struct iovec *remote)
{
    return access("admitted", F_OK) == 0 ? 0 : EPERM;
}

/* The parent makes no endpoint, and calls no progress. */
static void passive_target_admits_its_peer(void)
{
    const char *folder = getenv("TMPDIR");

    EXPECT(folder != NULL && chdir(folder) == 0);
    EXPECT_EQ(open_worker(), UCS_OK);
    swap_addresses();
    EXPECT(is_parent || open_ep() == UCS_OK);
    region_t region = share_region(MiB, 0);
    if (is_parent) {
        await_nudge();
        EXPECT_EQ(tracer, getpid());
        EXPECT_EQ(region.base[0], 'x');
    } else {
        before_cma_read = deny_until_admitted;
        EXPECT_EQ(put_and_flush(&region, "x", 1), UCS_OK);
        nudge();
    }
}

const client_case_t yama_cases[] = {
    {"tracer", only_the_job_is_admitted}, {"knock", passive_target_admits_its_peer}, {0}};
