/* chaos FIRST LAST [STRIDE]: runs these seeds, and prints a line for each. See chaos.h. */
#include "chaos.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/times.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

ledger_t *ledger;
uint8_t pattern[PATTERN_SIZE];
int bells[RANKS];
int patience_s = 40;

void ring_bells(void)
{
    for (int i = 0; i < RANKS; i++) {
        eventfd_write(bells[i], 1);
    }
}

static void start_rank(int own_rank, int log)
{
    pid_t pid = fork();

    REQUIRE(pid >= 0, "cannot fork: %m");
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(log, STDOUT_FILENO);
        dup2(log, STDERR_FILENO);
        setvbuf(stdout, NULL, _IOLBF, 0);
        rank = own_rank;
        seed_dice((uint64_t)plan.seed << 8 | (rank + 1));
        plan_apply();
        rank_run();
        exit(0);
    }
    ledger->cards[own_rank].pid = pid;
}

static void reap_ranks(int log)
{
    for (int reaped = 0; reaped < RANKS; reaped++) {
        int status, who = 0;
        pid_t pid = wait(&status);
        while (who < RANKS - 1 && ledger->cards[who].pid != pid) {
            who++;
        }
        if (status != (ledger->is_doomed[who] ? SIGKILL : 0) && !ledger->has_failed) {
            dprintf(log, "rank %d ended with wait status 0x%x\n", who, status);
            ledger->has_failed = true;
        }
        ledger->is_dead[who] = true;
        ring_bells();
    }
}

/* A WQE belongs to one connection, and must cost no other. */
static void judge_failed_wqes(int log)
{
    for (int round = 0; round < ROUNDS; round++) {
        const int victim = plan.faults[round].rank;
        int pairs = 0;
        for (int peer = 0; peer < RANKS; peer++) {
            pairs += ledger->ends[round][victim][peer].has_suffered ||
                     ledger->ends[round][peer][victim].has_suffered;
        }
        if (plan.faults[round].kind == FAULT_WQE && pairs > 1) {
            dprintf(log, "one WQE has cost %d pairs errors in round %d\n", pairs, round);
            ledger->has_failed = true;
        }
    }
}

/* A harmed endpoint may fail, but not over a message that it takes for nonsense, nor by misusing
 * the CUDA driver. */
static void judge_log(FILE *log)
{
    char line[1024];

    for (rewind(log); fgets(line, sizeof(line), log) != NULL;) {
        ledger->has_failed |=
            strstr(line, "the peer sent") != NULL || strstr(line, "cuda-model: misuse") != NULL;
    }
    for (rewind(log); ledger->has_failed && fgets(line, sizeof(line), log) != NULL;) {
        printf("    %s", line);
    }
}

static double seconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static double children_cpu_seconds(void)
{
    struct tms spent;

    times(&spent);
    return (double)(spent.tms_cutime + spent.tms_cstime) / sysconf(_SC_CLK_TCK);
}

static bool run_seed(unsigned seed)
{
    FILE *log = fdopen(memfd_create("log", 0), "a+");
    char text[1024];

    ledger = mmap(NULL, sizeof(*ledger), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(log != NULL && ledger != MAP_FAILED, "no memory: %m");
    const double start = seconds(), cpu_before = children_cpu_seconds();
    plan_make(seed);
    for (int i = 0; i < RANKS; i++) {
        start_rank(i, fileno(log));
    }
    reap_ranks(fileno(log));
    judge_failed_wqes(fileno(log));
    judge_log(log);

    const bool is_good = !ledger->has_failed;
    plan_describe(text, sizeof(text));
    printf("%s seed %u on %s: %u completions, %u errors, %u faults, %.2f s of CPU in %.1f s; %s\n",
           is_good ? "good" : "BAD", seed, bed_names[plan.bed], ledger->completions, ledger->errors,
           ledger->faults, children_cpu_seconds() - cpu_before, seconds() - start, text);
    fflush(stdout);
    for (int round = 0; round < ROUNDS && !is_good; round++) {
        fault_mend(&plan.faults[round]);
    }
    munmap(ledger, sizeof(*ledger));
    fclose(log);
    return is_good;
}

int main(int argc, char **argv)
{
    const char *patience = getenv("CHAOS_PATIENCE");
    bool is_good = true;

    if (argc < 3 || getenv("LANEWAY_BED") == NULL) {
        fprintf(stderr, "usage: test/chaos/seeds FIRST LAST, which makes the bed\n");
        return 2;
    }
    patience_s = patience != NULL ? atoi(patience) : patience_s;
    for (size_t i = 0; i < sizeof(pattern); i++) {
        pattern[i] = 1 + roll(UINT8_MAX);
    }
    for (int i = 0; i < RANKS; i++) {
        bells[i] = eventfd(0, EFD_NONBLOCK);
    }
    for (int seed = atoi(argv[1]); seed <= atoi(argv[2]); seed += argc > 3 ? atoi(argv[3]) : 1) {
        is_good &= run_seed(seed);
    }
    return !is_good;
}
