/* Fails the library's allocations and system calls, in turn. See main.c. */
#ifndef FAULTS_H
#define FAULTS_H

#include <stdbool.h>
#include <stddef.h>

#define MAX_SITES 2048

/* A place in the library that makes a call, during one step of the exchange. */
typedef struct {
    const void *caller;
    const char *function;
    const char *step;
    int error; /* what it fails with */
    unsigned count;
    bool is_polled; /* so the count depends on timing */
} site_t;

typedef struct {
    site_t sites[MAX_SITES];
    unsigned count;
} census_t;

/* ---- inject.c ---- */

/* Names the libraries whose calls count. Loads the modules. */
void inject_init(const char *folder);

/*
 * Each lasts until inject_stop(), which says whether a call was failed. The first is number 1.
 * After a lasting fault, so does every call that fails with the same error.
 */
void inject_count(census_t *census);
void inject_fault(const site_t *site, unsigned number, bool is_lasting);
bool inject_stop(void);

/* The program is waiting, so a shortage that has begun ends. */
void inject_relent(void);

void inject_set_step(const char *step);
const char *inject_step(void);

/* What the library has got and not given back. */
long inject_blocks_held(void);
long inject_pages_held(void);

/* Whether FAULTS_PLANT asks for this bug, which the checks must find. It follows the fault. */
bool inject_plants(const char *bug);

/* ---- exchange.c ---- */

typedef struct {
    char bytes[4096];
    size_t length;
} address_t;

/*
 * Opens the workers unless they are open, uses them, and closes all else. Returns the first
 * error's name, or NULL. If `stranger` is given, they must have its transports, and a way to it.
 */
const char *exchange(const address_t *stranger);
bool exchange_is_opening(const char *step);
void exchange_copy_address(address_t *copy);
void exchange_close(void);

/* Ends the process with a line on standard error. */
__attribute__((noreturn, format(printf, 1, 2))) void die(const char *format, ...);

#endif
