/*
 * Queued work is carried out as late as possible: by a thread that waits for it, or that has asked
 * about it often enough. The driver's own thread takes up work that has a callback behind it, or
 * that nobody has asked about for long. It alone runs callbacks.
 */
#include "driver.h"

#include <signal.h>
#include <stdlib.h>
#include <time.h>

#define NS_PER_S          1000000000
#define CALLBACK_DELAY_NS 100000
#define NEVER             UINT64_MAX

__thread bool on_driver_thread;

static struct stream *busy_streams;
static bool held;
static uint64_t thread_wakes_ns; /* 0 while the thread is awake */
static pthread_cond_t thread_wakeup = PTHREAD_COND_INITIALIZER;
static pthread_cond_t unblocked = PTHREAD_COND_INITIALIZER; /* waiters may be able to go on */

static uint64_t now_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * NS_PER_S + now.tv_nsec;
}

static void make_due(struct stream *stream, uint64_t delay_ns)
{
    uint64_t due_ns = now_ns() + delay_ns;

    if (due_ns < stream->due_ns) {
        stream->due_ns = due_ns;
    }
    if (due_ns < thread_wakes_ns) {
        pthread_cond_signal(&thread_wakeup);
    }
}

static CUresult append(struct stream *stream, struct operation operation)
{
    struct operation *added = malloc(sizeof(*added));

    REQUIRE(added != NULL, CUDA_ERROR_OUT_OF_MEMORY);
    *added = operation;
    if (stream->first == NULL) {
        stream->first = added;
        stream->next_busy = busy_streams;
        busy_streams = stream;
        stream->due_ns = NEVER;
        make_due(stream, settings.late_ns);
    } else {
        stream->last->next = added;
    }
    stream->last = added;
    stream->submitted++;
    COUNT(PENDING)++;
    if (operation.kind == OPERATION_CALLBACK) {
        stream->last_callback = stream->submitted;
        make_due(stream, CALLBACK_DELAY_NS);
    }
    return CUDA_SUCCESS;
}

/* A context's default stream and its other blocking streams wait for each other. */
static bool follows(const struct stream *stream, const struct stream *other)
{
    const struct stream *default_stream = stream->resource.context->default_stream;

    return stream != other && stream->blocking && other->blocking &&
           stream->resource.context_id == other->resource.context_id &&
           (stream == default_stream || other == default_stream);
}

CUresult queue_submit(struct stream *stream, struct operation operation)
{
    for (struct stream *other = busy_streams; other != NULL; other = other->next_busy) {
        if (follows(stream, other)) {
            TRY(append(stream,
                       (struct operation){.kind = OPERATION_WAIT, .wait = stream_end(other)}));
        }
    }
    return append(stream, operation);
}

static void retire_first(struct stream *stream)
{
    struct operation *operation = stream->first;
    struct stream **link = &busy_streams;

    stream->first = operation->next;
    stream->completed++;
    COUNT(PENDING)--;
    if (operation->kind == OPERATION_COPY) {
        free(operation->copy.snapshot);
    }
    free(operation);
    if (stream->first == NULL) {
        while (*link != stream) {
            link = &(*link)->next_busy;
        }
        *link = stream->next_busy;
    }
}

static void run_callback(const struct operation *operation, CUresult status)
{
    pthread_mutex_unlock(&driver_lock);
    if (operation->callback.stream_callback != NULL) {
        operation->callback.stream_callback(operation->callback.handle, status,
                                            operation->callback.argument);
    } else if (status == CUDA_SUCCESS || status == CUDA_ERROR_CONTEXT_IS_DESTROYED) {
        operation->callback.host_function(operation->callback.argument);
    }
    pthread_mutex_lock(&driver_lock);
    pthread_cond_broadcast(&unblocked);
}

/* Carries out the stream's first operation, unless a hold or a callback is in the way. */
static bool step(struct stream *stream)
{
    struct operation *operation = stream->first;
    CUresult status = resource_status(&stream->resource);
    struct region *region;

    switch (operation->kind) {
    case OPERATION_MARK:
        break;
    case OPERATION_WAIT:
        if (operation->wait.stream->completed < operation->wait.count) {
            /* Only one step, since a callback there lets other threads change this stream. */
            return step(operation->wait.stream);
        }
        break;
    case OPERATION_COPY:
        if (status != CUDA_SUCCESS) {
            break;
        }
        if (held) {
            return false;
        }
        stream->resource.context->fault =
            control_copy_faults() ? CUDA_ERROR_ILLEGAL_ADDRESS : copy_carry_out(&operation->copy);
        break;
    case OPERATION_FREE:
        region = region_at(operation->free, REGION_POOL);
        if (region != NULL) {
            region_destroy(region);
        }
        break;
    case OPERATION_CALLBACK:
        if (!on_driver_thread) {
            make_due(stream, 0);
            return false;
        }
        run_callback(operation, status);
        break;
    }
    retire_first(stream);
    return true;
}

/* Goes as far towards the position as it can without waiting, and says whether it got there. */
bool queue_advance(struct position position)
{
    while (position.stream->completed < position.count) {
        if (driver_state != DRIVER_READY || !step(position.stream)) {
            return false;
        }
    }
    return true;
}

void queue_wait(struct position position)
{
    while (!queue_advance(position) && driver_state == DRIVER_READY) {
        pthread_cond_wait(&unblocked, &driver_lock);
    }
}

void queue_wait_all(const struct context *context)
{
    for (struct stream *stream = busy_streams; stream && driver_state == DRIVER_READY;) {
        if (context == NULL || stream->resource.context == context) {
            queue_wait(stream_end(stream));
            stream = busy_streams;
        } else {
            stream = stream->next_busy;
        }
    }
    /* The end of a context drops held copies, for which other threads may be waiting. */
    pthread_cond_broadcast(&unblocked);
}

void queue_wait_implicitly(void)
{
    COUNT(IMPLICIT_SYNCS)++;
    queue_wait_all(NULL);
}

void queue_hold(bool hold)
{
    held = hold;
    if (!hold && driver_state == DRIVER_READY) {
        for (struct stream *stream = busy_streams; stream != NULL; stream = stream->next_busy) {
            make_due(stream, stream->last_callback > stream->completed ? 0 : settings.late_ns);
        }
        pthread_cond_broadcast(&unblocked);
    }
}

/* Work behind the last callback stays queued. A stream that is held is due again on release. */
static void take_up(struct stream *stream)
{
    bool has_callback = stream->last_callback > stream->completed;

    stream->due_ns = NEVER;
    queue_advance(
        (struct position){stream, has_callback ? stream->last_callback : stream->submitted});
    make_due(stream, settings.late_ns + CALLBACK_DELAY_NS);
}

static void *driver_thread(void *unused)
{
    on_driver_thread = true;
    pthread_mutex_lock(&driver_lock);
    while (driver_state == DRIVER_READY) {
        struct stream *first = busy_streams;

        for (struct stream *stream = busy_streams; stream != NULL; stream = stream->next_busy) {
            first = stream->due_ns < first->due_ns ? stream : first;
        }
        if (first != NULL && first->due_ns <= now_ns()) {
            take_up(first);
            continue;
        }
        /* Even when idle the thread wakes in time for new work, which then need not signal it. */
        thread_wakes_ns = first ? first->due_ns : now_ns() + settings.late_ns + CALLBACK_DELAY_NS;
        struct timespec until = {thread_wakes_ns / NS_PER_S, thread_wakes_ns % NS_PER_S};

        pthread_cond_clockwait(&thread_wakeup, &driver_lock, CLOCK_MONOTONIC, &until);
        thread_wakes_ns = 0;
    }
    pthread_mutex_unlock(&driver_lock);
    return NULL;
}

CUresult queue_start(void)
{
    sigset_t all, before;
    pthread_t thread;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread, NULL, driver_thread, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    REQUIRE(error == 0, CUDA_ERROR_OPERATING_SYSTEM);
    pthread_setname_np(thread, "cuda-model");
    pthread_detach(thread);
    return CUDA_SUCCESS;
}
