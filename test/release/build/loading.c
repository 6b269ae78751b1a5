/*
 * Loads the libraries named on the command line, and fails if that starts a thread, changes how a
 * signal is handled, or rewrites the C library's memory functions.
 */
#include <dlfcn.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const fields[] = {"Threads:", "SigBlk:", "SigIgn:", "SigCgt:"};
static const char *const functions[] = {"mmap", "munmap", "mremap", "madvise", "brk", "free"};

enum {
    FIELDS = sizeof(fields) / sizeof(fields[0]),
    FUNCTIONS = sizeof(functions) / sizeof(functions[0]),
};

typedef struct {
    char status[FIELDS][128];
    char code[FUNCTIONS][16];
} state_t;

static void observe(state_t *state)
{
    FILE *file = fopen("/proc/self/status", "r");
    char line[sizeof(state->status[0])];
    int found = 0;

    if (file == NULL) {
        err(2, "/proc/self/status");
    }
    while (fgets(line, sizeof(line), file) != NULL) {
        for (int i = 0; i < FIELDS; i++) {
            if (strncmp(line, fields[i], strlen(fields[i])) == 0) {
                memcpy(state->status[i], line, sizeof(line));
                found++;
            }
        }
    }
    fclose(file);
    if (found != FIELDS) {
        errx(2, "/proc/self/status lacks a field");
    }
    for (int i = 0; i < FUNCTIONS; i++) {
        memcpy(state->code[i], dlsym(RTLD_DEFAULT, functions[i]), sizeof(state->code[i]));
    }
}

int main(int argc, char **argv)
{
    state_t before, after;
    int changes = 0;

    observe(&before);
    for (int i = 1; i < argc; i++) {
        if (dlopen(argv[i], RTLD_NOW | RTLD_GLOBAL) == NULL) {
            errx(2, "%s", dlerror());
        }
    }
    observe(&after);

    for (int i = 0; i < FIELDS; i++) {
        if (strcmp(before.status[i], after.status[i]) != 0) {
            printf("changed to %s", after.status[i]);
            changes++;
        }
    }
    for (int i = 0; i < FUNCTIONS; i++) {
        if (memcmp(before.code[i], after.code[i], sizeof(before.code[i])) != 0) {
            printf("patched %s\n", functions[i]);
            changes++;
        }
    }
    return changes != 0;
}
