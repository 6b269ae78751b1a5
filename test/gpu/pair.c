/* Two processes that meet in shared memory, under a parent that has touched neither CUDA nor ucp.
 */
#include "gpu.h"

#include <linux/futex.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

#define PATIENCE_S 60

int me;

static struct {
    _Atomic pid_t pid;
    _Atomic unsigned barriers;
    _Atomic bool is_doomed, is_dead;
    _Alignas(uint64_t) char box[4096];
} * sides;

void fail(const char *format, ...)
{
    va_list args;

    va_start(args, format);
    fprintf(stderr, "%s: ", me == SOURCE ? "source" : "sink");
    vfprintf(stderr, format, args);
    fputc('\n', stderr);
    va_end(args);
    _exit(EXIT_FAILURE);
}

void skip(const char *why)
{
    fprintf(stderr, "%s\n", why);
    _exit(SKIP_STATUS);
}

double now_s(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

bool peer_is_waiting(void)
{
    return sides[!me].barriers > sides[me].barriers;
}

static void meet(bool makes_progress)
{
    const unsigned count = ++sides[me].barriers;
    const struct timespec nap = {.tv_nsec = 400000};

    syscall(SYS_futex, &sides[me].barriers, FUTEX_WAKE, 1);
    while (sides[!me].barriers < count && !sides[!me].is_dead) {
        if (!makes_progress || worker == NULL || ucp_worker_progress(worker) == 0) {
            syscall(SYS_futex, &sides[!me].barriers, FUTEX_WAIT, count - 1, &nap);
        }
    }
}

void barrier(void)
{
    meet(true);
}

void idle_barrier(void)
{
    meet(false);
}

const void *trade(const void *bytes, size_t length)
{
    static _Alignas(uint64_t) char theirs[sizeof(sides->box)];

    EXPECT(length <= sizeof(theirs));
    memcpy(sides[me].box, bytes, length);
    barrier();
    memcpy(theirs, sides[!me].box, sizeof(theirs));
    barrier();
    return theirs;
}

uint64_t trade_number(uint64_t number)
{
    return *(const uint64_t *)trade(&number, sizeof(number));
}

void kill_peer(void)
{
    sides[!me].is_doomed = true;
    EXPECT(sides[!me].pid > 0);
    OK(kill(sides[!me].pid, SIGKILL));
    while (!sides[!me].is_dead) {
        usleep(100);
    }
}

static pid_t start(int side, void (*function)(void))
{
    pid_t pid = fork();

    EXPECT(pid >= 0);
    if (pid == 0) {
        me = side;
        sides[me].pid = getpid();
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        alarm(PATIENCE_S);
        function();
        exit(EXIT_SUCCESS);
    }
    return pid;
}

int run_pair(void (*function)(void))
{
    int result = 0, status;

    sides =
        mmap(NULL, 2 * sizeof(*sides), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    EXPECT(sides != MAP_FAILED);
    fflush(NULL);
    const pid_t pids[] = {start(SOURCE, function), start(SINK, function)};

    /* A shell that has become this process may have left it other children. */
    for (int left = 2; left > 0;) {
        const pid_t pid = wait(&status);
        EXPECT(pid > 0);
        if (pid != pids[SOURCE] && pid != pids[SINK]) {
            continue;
        }
        const int side = pid == pids[SINK];
        const bool was_killed = sides[side].is_doomed && WIFSIGNALED(status);

        if (status != 0 && !was_killed && result == 0) {
            result = WIFEXITED(status) && WEXITSTATUS(status) == SKIP_STATUS ? SKIP_STATUS : 1;
            if (WIFSIGNALED(status)) {
                fprintf(stderr, "%s: %s after barrier %u\n", side == SOURCE ? "source" : "sink",
                        WTERMSIG(status) == SIGALRM ? "a hang" : strsignal(WTERMSIG(status)),
                        sides[side].barriers);
            }
            if (left > 1) {
                kill(pids[!side], SIGKILL);
            }
        }
        sides[side].is_dead = result == 0;
        left--;
    }
    munmap(sides, 2 * sizeof(*sides));
    return result;
}
