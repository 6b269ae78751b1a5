#include "support.h"

#include <fnmatch.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

double clock_ns(clockid_t clock)
{
    struct timespec time;

    clock_gettime(clock, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

double now_ns(void)
{
    return clock_ns(CLOCK_MONOTONIC);
}

size_t parse_number(const char *text, size_t least)
{
    char *end;
    size_t number = strtoul(text, &end, 10);

    if (*text < '0' || *text > '9' || *end != '\0' || number < least) {
        errx(2, "'%s' is not a number of %zu or more", text, least);
    }
    return number;
}

void pin_to(size_t cpu)
{
    cpu_set_t cpus;

    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    if (sched_setaffinity(0, sizeof(cpus), &cpus) != 0) {
        err(1, "cannot run on CPU %zu", cpu);
    }
}

void *allocate(size_t bytes)
{
    void *memory;

    if (posix_memalign(&memory, 4096, bytes) != 0) {
        errx(1, "no memory for %zu bytes", bytes);
    }
    return memset(memory, 0xff, bytes);
}

void *allocate_shared(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    if (memory == MAP_FAILED) {
        err(1, "cannot share %zu bytes", bytes);
    }
    return memory;
}

unsigned fork_ranks(unsigned count)
{
    int status;

    for (unsigned rank = 0; rank < count; rank++) {
        pid_t pid = fork();

        if (pid < 0) {
            err(1, "fork");
        } else if (pid == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            return rank;
        }
    }
    while (wait(&status) > 0) {
        if (WIFSIGNALED(status)) {
            errx(1, "%s", strsignal(WTERMSIG(status)));
        } else if (status != 0) {
            _exit(WEXITSTATUS(status));
        }
    }
    _exit(0);
}

void prove_libraries(void)
{
    const char *folder = getenv("BENCH_LIBRARIES");
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[PATH_MAX + 128];
    bool found = false;

    if (folder == NULL || maps == NULL) {
        errx(1, "cannot tell which libucp is loaded: that needs /proc and BENCH_LIBRARIES");
    }
    while (fgets(line, sizeof(line), maps) != NULL) {
        char *path = strchr(line, '/'), *name = strrchr(line, '/');

        if (name != NULL && fnmatch("/libuc[mpst].so*", name, 0) == 0) {
            *name = '\0';
            if (strcmp(path, folder) != 0) {
                errx(1, "loaded %.6s from %s, not from '%s'", name + 1, path, folder);
            }
            found = true;
        }
    }
    fclose(maps);
    if (!found && *folder != '\0') {
        errx(1, "loaded nothing from %s", folder);
    }
}
