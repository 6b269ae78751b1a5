/* Counts and injected failures: the interface of cuda_model.h, and the variables that mirror it. */
#include "driver.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_RULES 8

uint64_t counts[CUDA_MODEL_NUM_COUNTS];

static struct function *called_functions;
static uint64_t copies_until_fault;

static struct rule {
    char function[64]; /* empty for any */
    uint64_t calls_to_skip;
    uint64_t times; /* 0 in a free entry */
    CUresult error;
} rules[MAX_RULES];

static int name_length(const char *symbol)
{
    return strcspn(symbol, "_");
}

static bool has_name(const struct function *function, const char *name)
{
    int length = name_length(function->symbol);

    return length == name_length(name) && strncmp(function->symbol, name, length) == 0;
}

/* Counts a call, and gives the error that is to be injected into it, if any. */
CUresult control_note_call(struct function *function)
{
    CUresult result = CUDA_SUCCESS;

    COUNT(CALLS)++;
    if (function->calls++ == 0) {
        function->next = called_functions;
        called_functions = function;
    }
    for (struct rule *rule = rules; rule < rules + MAX_RULES; rule++) {
        if (rule->times == 0 || (rule->function[0] && !has_name(function, rule->function))) {
            continue;
        }
        if (rule->calls_to_skip > 0) {
            rule->calls_to_skip--;
        } else {
            rule->times--;
            result = rule->error;
        }
    }
    COUNT(INJECTED) += result != CUDA_SUCCESS;
    return result;
}

bool control_copy_faults(void)
{
    bool faults = copies_until_fault > 0 && --copies_until_fault == 0;

    COUNT(INJECTED) += faults;
    return faults;
}

static uint64_t count(enum cuda_model_count which)
{
    pthread_mutex_lock(&driver_lock);
    uint64_t value = counts[which];
    pthread_mutex_unlock(&driver_lock);
    return value;
}

static void __attribute__((noreturn)) refuse(const char *what, const char *value)
{
    fprintf(stderr, "cuda-model: %s: %s\n", what, value);
    abort();
}

/* A misspelt name would make a test pass that shows nothing. */
static void check_name(const char *function)
{
#define LISTED(name, ...) #name,
    static const char *const names[] = {CUDA_FUNCTIONS(LISTED)};

    for (size_t i = 0; i < sizeof(names) / sizeof(names[0]); i++) {
        if (has_name(&(struct function){.symbol = names[i]}, function)) {
            return;
        }
    }
    refuse("no such function", function);
}

static uint64_t calls(const char *name)
{
    uint64_t sum = 0;

    check_name(name);
    pthread_mutex_lock(&driver_lock);
    for (struct function *function = called_functions; function; function = function->next) {
        sum += has_name(function, name) ? function->calls : 0;
    }
    pthread_mutex_unlock(&driver_lock);
    return sum;
}

static void fail(const char *function, uint64_t nth, uint64_t times, int error)
{
    struct rule *rule = rules;

    if (function != NULL) {
        check_name(function);
    }
    pthread_mutex_lock(&driver_lock);
    while (rule->times > 0) {
        if (++rule == rules + MAX_RULES) {
            refuse("too many failure rules", function ? function : "any");
        }
    }
    *rule = (struct rule){.calls_to_skip = nth - 1, .times = times, .error = error};
    snprintf(rule->function, sizeof(rule->function), "%s", function ? function : "");
    pthread_mutex_unlock(&driver_lock);
}

static void fail_copy(uint64_t nth)
{
    pthread_mutex_lock(&driver_lock);
    copies_until_fault = nth;
    pthread_mutex_unlock(&driver_lock);
}

static void stop_failing(void)
{
    pthread_mutex_lock(&driver_lock);
    memset(rules, 0, sizeof(rules));
    copies_until_fault = 0;
    pthread_mutex_unlock(&driver_lock);
}

static void hold(bool held)
{
    pthread_mutex_lock(&driver_lock);
    queue_hold(held);
    pthread_mutex_unlock(&driver_lock);
}

static bool peek(void *buffer, unsigned long long address, size_t size)
{
    struct copy copy = {.to = (uintptr_t)buffer, .from = address, .size = size};

    pthread_mutex_lock(&driver_lock);
    bool known = region_covers(address, size) && copy_carry_out(&copy) == CUDA_SUCCESS;
    pthread_mutex_unlock(&driver_lock);
    return known;
}

__attribute__((visibility("default"))) const struct cuda_model cuda_model = {
    count, calls, fail, fail_copy, stop_failing, hold, peek, rdma_pin};

/* CUDA_MODEL_FAIL is a list of FUNCTION[:NTH[:TIMES[:ERROR]]], separated by commas. */
__attribute__((constructor)) static void read_failure_rules(void)
{
    const char *text = getenv("CUDA_MODEL_FAIL");

    while (text != NULL && *text != '\0') {
        uint64_t numbers[] = {1, 1, CUDA_ERROR_UNKNOWN};
        int length = strcspn(text, ":,");
        char function[64], *rest = (char *)text + length;

        snprintf(function, sizeof(function), "%.*s", length, text);
        for (int i = 0; i < 3 && *rest == ':'; i++) {
            numbers[i] = strtoull(rest + 1, &rest, 10);
        }
        if (numbers[0] == 0 || (*rest != ',' && *rest != '\0')) {
            refuse("CUDA_MODEL_FAIL is not FUNCTION[:NTH[:TIMES[:ERROR]]]", text);
        }
        if (strcmp(function, "copy") == 0) {
            fail_copy(numbers[0]);
        } else {
            fail(strcmp(function, "any") ? function : NULL, numbers[0],
                 numbers[1] ? numbers[1] : CUDA_MODEL_FOREVER, numbers[2]);
        }
        text = rest + (*rest == ',');
    }
}

/* Appends one line to CUDA_MODEL_COUNTS. It fits in the stream's buffer, so lines do not mix. */
__attribute__((destructor)) static void write_counts(void)
{
#define COUNT_NAME(upper, lower) #lower,
    static const char *const names[] = {CUDA_MODEL_COUNT_LIST(COUNT_NAME)};
    const char *path = getenv("CUDA_MODEL_COUNTS");
    FILE *file = path && driver_state != DRIVER_FORKED ? fopen(path, "ae") : NULL;

    if (file == NULL) {
        return;
    }
    pthread_mutex_lock(&driver_lock);
    fprintf(file, "pid=%d", getpid());
    for (int i = 0; i < CUDA_MODEL_NUM_COUNTS; i++) {
        fprintf(file, " %s=%" PRIu64, names[i], counts[i]);
    }
    for (struct function *function = called_functions; function; function = function->next) {
        fprintf(file, " %s=%" PRIu64, function->symbol, function->calls);
    }
    pthread_mutex_unlock(&driver_lock);
    fputc('\n', file);
    fclose(file);
}
