/* The life cycle of the driver in a process, and the checks that open every call. */
#include "driver.h"

#include <stdio.h>

pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
enum driver_state driver_state;

static __thread const char *current_call = "queued work";

CUresult call_begin(struct function *function, enum needs needs)
{
    pthread_mutex_lock(&driver_lock);
    current_call = function->symbol;
    TRY(control_note_call(function));
    if (on_driver_thread) {
        return misuse(CUDA_ERROR_NOT_PERMITTED, "a host function must not call the driver");
    }
    if (needs == NEEDS_NOTHING) {
        return CUDA_SUCCESS;
    }
    REQUIRE(driver_state != DRIVER_SHUT_DOWN, CUDA_ERROR_DEINITIALIZED);
    REQUIRE(driver_state == DRIVER_READY, CUDA_ERROR_NOT_INITIALIZED);
    return needs == NEEDS_CONTEXT ? context_status(context_current()) : CUDA_SUCCESS;
}

void call_end(struct function **function)
{
    current_call = "queued work";
    pthread_mutex_unlock(&driver_lock);
}

/* Reports what a real driver need not survive, and gives back the error. */
CUresult misuse(CUresult error, const char *what)
{
    COUNT(MISUSES)++;
    fprintf(stderr, "cuda-model: misuse in %s: %s\n", current_call, what);
    return error;
}

static void lock_before_fork(void)
{
    pthread_mutex_lock(&driver_lock);
}

static void unlock_in_parent(void)
{
    pthread_mutex_unlock(&driver_lock);
}

static void unlock_in_child(void)
{
    if (driver_state == DRIVER_READY) {
        driver_state = DRIVER_FORKED;
    }
    pthread_mutex_unlock(&driver_lock);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(lock_before_fork, unlock_in_parent, unlock_in_child);
}
