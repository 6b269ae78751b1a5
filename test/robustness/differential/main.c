/*
 * differential SEED BED: runs the seed's program on whichever libucp is loaded, and prints its
 * transcript. If it does not finish, standard error says where each rank was.
 */
#include "differential.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum {
    LIMIT_S = 120 /* for a whole program */
};

program_t *program;
uint8_t pattern[PATTERN_SIZE];

static pid_t pids[MAX_RANKS]; /* 0 once the rank is reaped */

uint64_t hash(uint64_t start, const void *bytes, size_t length)
{
    uint64_t sum = start + length;

    for (size_t done = 0; done < length; done += 8) {
        uint64_t word = 0;
        if (length - done >= 8) {
            memcpy(&word, (const char *)bytes + done, 8);
        } else {
            memcpy(&word, (const char *)bytes + done, length - done);
        }
        sum = ((sum << 29 | sum >> 35) ^ word) * 0x9e3779b97f4a7c15;
    }
    return sum;
}

static void describe(FILE *out, const op_t *op)
{
    static const char *const names[] = {
        "tag send",       "sync send", "tag receive", "am send", "am receive", "stream send",
        "stream receive", "put",       "get",         "atomic",  "fetch",      "flush",
        "worker flush",   "close",     "wait",        "cancel",  "probe",      "removing probe",
        "fence",          "connect",   "accept",      "poll",    "read",       "follow",
        "compute",        "pause",     "destroy",     "exit"};
    _Static_assert(COUNT_OF(names) == OP_EXIT + 1, "each kind of operation has a name");
    const struct {
        const char *format;
        uint64_t value;
    } fields[] = {{", %" PRIu64 " bytes", op->size},  {", tag %#" PRIx64, op->tag},
                  {", mask %#" PRIx64, op->mask},     {", offset %" PRIu64, op->offset},
                  {", value %" PRIu64, op->value},    {", opcode %" PRIu64, op->opcode},
                  {", allocated memory", op->window}, {", IOV", op->is_iov},
                  {", buffered", op->is_buffered}};

    fprintf(out, "op %td: %s", op - program->processes[op->rank].ops, names[op->kind]);
    if (op->peer != op->rank) {
        fprintf(out, ", peer %d", op->peer);
    }
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        if (fields[i].value != 0) {
            fprintf(out, fields[i].format, fields[i].value);
        }
    }
    if (op->partner != NULL) {
        fprintf(out, " (");
        describe(out, op->partner);
        fprintf(out, ")");
    }
}

static void print_transcript(void)
{
    for (int who = 0; who < program->ranks; who++) {
        const process_t *process = &program->processes[who];
        uint64_t digest = 0;

        for (unsigned i = 0; i < process->count; i++) {
            const op_t *op = &process->ops[i];
            digest += hash(op->is_pooled ? 0 : i, &op->result, sizeof(op->result));
            printf("rank %d ", who);
            describe(stdout, op);
            printf(op->result == 0 || op->is_pooled ? "\n" : " gave %016" PRIx64 "\n", op->result);
        }
        printf("rank %d has the digest %016" PRIx64 "\n", who, digest);
    }
}

static void print_positions(void)
{
    for (int who = 0; who < program->ranks; who++) {
        const process_t *process = &program->processes[who];
        if (process->position < process->count) {
            fprintf(stderr, "rank %d is in ", who);
            describe(stderr, &process->ops[process->position]);
            fprintf(stderr, "\n");
        }
    }
}

static void start_ranks(void)
{
    for (rank = 0; rank < program->ranks; rank++) {
        pids[rank] = fork();
        REQUIRE(pids[rank] >= 0, "cannot fork: %m");
        if (pids[rank] == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            dup2(STDERR_FILENO, STDOUT_FILENO);
            rank_run();
        }
    }
}

/* A program hangs if nothing happens in any rank for patience_s, and crawls if it takes long. */
static bool ranks_finish(int patience_s)
{
    const time_t start = time(NULL);
    time_t last_move = start;
    unsigned last_sum = 0;

    for (int running = program->ranks; running > 0; usleep(5000)) {
        unsigned sum = 0;
        for (int who = 0; who < program->ranks; who++) {
            int status;
            sum += program->processes[who].position + program->processes[who].events;
            if (pids[who] == 0 || waitpid(pids[who], &status, WNOHANG) == 0) {
                continue;
            }
            pids[who] = 0;
            running--;
            if (status != 0) {
                fprintf(stderr, "rank %d ended with wait status %#x\n", who, status);
                return false;
            }
            program->processes[who].position++; /* Its OP_EXIT is done. */
        }
        last_move = sum != last_sum ? time(NULL) : last_move;
        last_sum = sum;
        const bool crawls = time(NULL) > start + LIMIT_S;
        if (crawls || time(NULL) > last_move + patience_s) {
            fprintf(stderr, "the program, whose ranks %s, %s\n", program->sleeps ? "sleep" : "poll",
                    crawls ? "crawls" : "hangs");
            return false;
        }
    }
    return true;
}

static void signal_ranks(int signal)
{
    for (int who = 0; who < program->ranks; who++) {
        if (pids[who] != 0) {
            kill(pids[who], signal);
        }
    }
}

int main(int argc, char **argv)
{
    static const char *const beds[] = {[BED_SHM] = "shm", [BED_TCP] = "tcp", [BED_MLX5] = "mlx5"};
    const char *patience = getenv("DIFFERENTIAL_PATIENCE");
    bed_t bed = 0;

    while (argc == 3 && bed < COUNT_OF(beds) && strcmp(argv[2], beds[bed]) != 0) {
        bed++;
    }
    if (argc != 3 || bed == COUNT_OF(beds)) {
        fprintf(
            stderr,
            "usage: differential SEED shm|tcp|mlx5, or use test/robustness/differential/seeds\n");
        return 2;
    }
    program = mmap(NULL, sizeof(*program), PROT_READ | PROT_WRITE,
                   MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(program != MAP_FAILED, "no memory for the program: %m");
    client_fill(pattern, sizeof(pattern), 0);
    generate(atoi(argv[1]), bed);

    start_ranks();
    const bool has_finished = ranks_finish(patience != NULL ? atoi(patience) : 15);
    if (!has_finished) {
        signal_ranks(SIGSTOP); /* None is to see the others die. */
        print_positions();
        signal_ranks(SIGKILL);
        while (wait(NULL) > 0) {
        }
    }
    print_transcript();
    return !has_finished;
}
