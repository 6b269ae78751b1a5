/*
 * faults FOLDER [FUNCTION [STEP]]: FOLDER holds the libraries, and the rest picks some trials.
 *
 * A first process counts the library's calls during an exchange. Then each of those calls gets a
 * new process in which it fails, and another in which a shortage starts with it. The exchange must
 * succeed anyway, or return an error and log the cause. A second must then succeed, on the same
 * workers if they were opened in good times, and leave no more behind than it does without a fault.
 */
#include "faults.h"

#include <ucs/debug/log_def.h>

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CENSUS_S       60
#define AT_ONCE        4
#define MAX_POLLED     3  /* calls from one site that are failed */
#define MAX_FAILURES   20 /* and then it has made its point */
#define EXIT_SURVIVED  10
#define EXIT_REPORTED  11
#define EXIT_UNREACHED 12 /* this time, the call was not made */

typedef struct {
    long blocks, pages, descriptors, threads;
} holdings_t;

static struct {
    census_t census;
    holdings_t usual;
    address_t address; /* of a process that has had no fault */
} * shared;

typedef struct {
    const site_t *site;
    unsigned number;
    bool is_lasting;
    pid_t pid;
} trial_t;

static trial_t trials[AT_ONCE];
static unsigned patience_s;
static int cause; /* the errno of this process's fault */
static bool is_cause_named;

static unsigned survived, reported, unreached, failures;
static char trial_name[200] = "with no fault", last_line[500];

void die(const char *format, ...)
{
    char text[600];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    fprintf(stderr, "%s: %s [%s]\n", trial_name, text, last_line);
    _exit(EXIT_FAILURE);
}

static void on_alarm(int number)
{
    const char *const parts[] = {trial_name, ": a hang in ", inject_step(), "\n"};

    for (unsigned i = 0; i < 4 && write(STDERR_FILENO, parts[i], strlen(parts[i])) >= 0; i++) {
    }
    _exit(EXIT_FAILURE);
}

static bool names_cause(const char *line)
{
    return strstr(line, strerror(cause)) != NULL ||
           (cause == ENOMEM &&
            (strstr(line, "no memory") ?: strcasestr(line, "out of memory")) != NULL);
}

static ucs_log_func_rc_t on_log(const char *file, unsigned line, const char *function,
                                ucs_log_level_t level, const ucs_log_component_config_t *component,
                                const char *format, va_list args)
{
    if (level <= UCS_LOG_LEVEL_WARN) {
        char line[sizeof(last_line)];
        vsnprintf(line, sizeof(line), format, args);
        memcpy(last_line, line, sizeof(line));
        if (names_cause(line) && !inject_plants("silence")) {
            __atomic_store_n(&is_cause_named, true, __ATOMIC_RELAXED);
        }
    }
    return getenv("UCX_LOG_LEVEL") != NULL ? UCS_LOG_FUNC_RC_CONTINUE : UCS_LOG_FUNC_RC_STOP;
}

static unsigned count_entries(const char *path)
{
    DIR *folder = opendir(path);
    unsigned count = 0;

    if (folder == NULL) {
        die("cannot list %s", path);
    }
    while (readdir(folder) != NULL) {
        count++;
    }
    closedir(folder);
    return count;
}

static holdings_t holdings(void)
{
    return (holdings_t){inject_blocks_held(), inject_pages_held(), count_entries("/proc/self/fd"),
                        count_entries("/proc/self/task")};
}

/* A thread that ends by itself takes a moment, and may hold something until then. */
static void check_holdings(holdings_t usual)
{
    inject_set_step("a thread that has leaked");
    while (holdings().threads > usual.threads) {
        usleep(200);
    }
    holdings_t now = holdings();
    if (now.blocks > usual.blocks || now.pages > usual.pages ||
        now.descriptors > usual.descriptors) {
        die("leaked %ld blocks, %ld pages and %ld descriptors", now.blocks - usual.blocks,
            now.pages - usual.pages, now.descriptors - usual.descriptors);
    }
}

static void expect_success(const char *when, const address_t *stranger)
{
    const char *error = exchange(stranger);
    if (error != NULL) {
        die("%s, the exchange gives: %s", when, error);
    }
}

/* Some blocks last as long as the process. They are there after one exchange, and must not grow. */
static int take_census(void)
{
    shared->usual = holdings();
    shared->usual.blocks = LONG_MAX;

    inject_count(&shared->census);
    expect_success("at first", NULL);
    exchange_copy_address(&shared->address);
    exchange_close();
    inject_stop();
    check_holdings(shared->usual);
    shared->usual.blocks = inject_blocks_held();

    expect_success("a second time", NULL);
    exchange_close();
    check_holdings(shared->usual);
    return EXIT_SUCCESS;
}

static int run_trial(const trial_t *trial)
{
    cause = trial->site->error;
    inject_fault(trial->site, trial->number, trial->is_lasting);
    const char *error = exchange(NULL);
    if (exchange_is_opening(trial->site->step) || strcmp(trial->site->step, "close_workers") == 0) {
        exchange_close();
    }
    bool has_failed = inject_stop();

    if (error != NULL && (!has_failed || !is_cause_named)) {
        die("'%s' with no %s", error, has_failed ? "line that names the cause" : "fault");
    }
    expect_success("afterwards", &shared->address);
    exchange_close();
    check_holdings(shared->usual);
    return !has_failed ? EXIT_UNREACHED : error != NULL ? EXIT_REPORTED : EXIT_SURVIVED;
}

/* The place is for addr2line. */
static void name_trial(const trial_t *trial)
{
    const site_t *site = trial->site;
    Dl_info info;

    dladdr(site->caller, &info);
    snprintf(trial_name, sizeof(trial_name), "%s %s, call %u%s from %s+%#tx", site->function,
             site->step, trial->number, trial->is_lasting ? " and on" : "",
             basename(info.dli_fname),
             (const char *)site->caller - (const char *)info.dli_fbase - 1);
}

/* With no trial, it takes the census. */
static pid_t start(const trial_t *trial)
{
    pid_t pid = fork();

    if (pid < 0) {
        die("cannot fork");
    }
    if (pid == 0) {
        sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm}, NULL);
        alarm(trial != NULL ? patience_s : CENSUS_S);
        if (trial != NULL) {
            name_trial(trial);
        }
        _exit(trial != NULL ? run_trial(trial) : take_census());
    }
    return pid;
}

/* Returns the place that has come free, or -1 if no trial is running. */
static int finish_one(void)
{
    int status, i = 0;
    pid_t pid = wait(&status);

    if (pid < 0) {
        return -1;
    }
    while (trials[i].pid != pid) {
        i++;
    }
    name_trial(&trials[i]);
    if (WIFSIGNALED(status)) {
        fprintf(stderr, "%s: %s\n", trial_name, strsignal(WTERMSIG(status)));
    }
    int code = WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_FAILURE;
    if (code == EXIT_SURVIVED || code == EXIT_REPORTED) {
        printf("%s: %s\n", trial_name, code == EXIT_SURVIVED ? "survived" : "reported");
    }
    ++*(code == EXIT_SURVIVED    ? &survived
        : code == EXIT_REPORTED  ? &reported
        : code == EXIT_UNREACHED ? &unreached
                                 : &failures);
    return i;
}

static void try_call(trial_t trial)
{
    static unsigned started;
    int i = started < AT_ONCE ? (int)started++ : finish_one();

    trials[i] = trial;
    trials[i].pid = start(&trial);
}

static void try_site(const site_t *site)
{
    unsigned count = site->is_polled && site->count > MAX_POLLED ? MAX_POLLED : site->count;

    for (unsigned number = 1; number <= count && failures < MAX_FAILURES; number++) {
        try_call((trial_t){.site = site, .number = number});
        if (number == 1) {
            try_call((trial_t){.site = site, .number = number, .is_lasting = true});
        }
    }
}

/* For the model, which is slow: the opening of one worker, and of that only the module's part. */
static bool is_left_out(const site_t *site)
{
    Dl_info info;

    dladdr(site->caller, &info);
    return getenv("FAULTS_SHORT") != NULL && exchange_is_opening(site->step) &&
           (strcmp(site->step, "open_client") != 0 || strstr(info.dli_fname, "libuct_ib") == NULL);
}

int main(int argc, char **argv)
{
    int status;

    shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (argc < 2 || shared == MAP_FAILED) {
        die("usage: faults FOLDER [FUNCTION [STEP]]");
    }
    patience_s = strtoul(getenv("FAULTS_PATIENCE") ?: "60", NULL, 10);
    setlinebuf(stdout);
    inject_init(argv[1]);
    ucs_log_push_handler(on_log);
    if (waitpid(start(NULL), &status, 0) < 0 || status != 0) {
        die("the exchange ends with wait status %#x", status);
    }

    for (const site_t *site = shared->census.sites;
         site < shared->census.sites + shared->census.count; site++) {
        if (!is_left_out(site) && (argc < 3 || strcmp(argv[2], site->function) == 0) &&
            (argc < 4 || strcmp(argv[3], site->step) == 0)) {
            try_site(site);
        }
    }
    while (finish_one() >= 0) {
    }
    printf("%u survived, %u reported, %u not reached, %u wrong\n", survived, reported, unreached,
           failures);
    return failures > 0 || unreached > (survived + reported) / 4;
}
