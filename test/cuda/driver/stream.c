/* The calls on streams and events. queue.c does the work that they submit. */
#include "driver.h"

#include <stdlib.h>

struct event {
    struct resource resource;
    struct position position; /* with no stream until the event is recorded */
};

static struct resource *resources; /* keeps them reachable, for leak checkers */

static void *resource_create(size_t size, struct context *context)
{
    struct resource *resource = calloc(1, size);

    if (resource != NULL) {
        *resource =
            (struct resource){.context = context, .context_id = context->id, .next = resources};
        resources = resource;
    }
    return resource;
}

CUresult resource_status(const struct resource *resource)
{
    return resource->context_id == resource->context->id ? resource->context->fault
                                                         : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

static CUresult check_exists(const struct resource *resource)
{
    REQUIRE(resource != NULL, CUDA_ERROR_INVALID_HANDLE);
    if (resource->destroyed) {
        return misuse(CUDA_ERROR_INVALID_HANDLE, "the stream or event has been destroyed");
    }
    if (resource->context_id != resource->context->id) {
        return misuse(CUDA_ERROR_CONTEXT_IS_DESTROYED,
                      "the context of the stream or event has been reset or destroyed");
    }
    return CUDA_SUCCESS;
}

static CUresult check_usable(const struct resource *resource)
{
    TRY(check_exists(resource));
    return resource_status(resource);
}

/* Answers "not ready" a few times, and only then carries out the work. */
static CUresult query(struct resource *resource, struct position position)
{
    if (position.stream != NULL && position.stream->completed < position.count) {
        if (resource->unready_answers < settings.unready_queries) {
            resource->unready_answers++;
            return CUDA_ERROR_NOT_READY;
        }
        REQUIRE(queue_advance(position), CUDA_ERROR_NOT_READY);
    }
    resource->unready_answers = 0;
    return resource_status(resource);
}

static CUresult synchronize(struct resource *resource, struct position position)
{
    COUNT(SYNCS)++;
    if (position.stream != NULL) {
        queue_wait(position);
    }
    return resource_status(resource);
}

struct stream *stream_create(struct context *context, bool blocking)
{
    struct stream *stream = resource_create(sizeof(*stream), context);

    if (stream != NULL) {
        stream->blocking = blocking;
    }
    return stream;
}

static bool names_default_stream(CUstream stream)
{
    return stream == NULL || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

/* Turns a handle into a stream that takes work. A thread's own default stream is not modelled. */
CUresult stream_resolve(CUstream *stream)
{
    if (names_default_stream(*stream)) {
        TRY(context_status(context_current()));
        *stream = context_current()->default_stream;
    }
    return check_usable(&(*stream)->resource);
}

static CUresult create_stream(CUstream *result, unsigned flags)
{
    REQUIRE(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE);
    struct stream *stream = stream_create(context_current(), flags == 0);

    REQUIRE(stream != NULL, CUDA_ERROR_OUT_OF_MEMORY);
    context_current()->num_streams++;
    COUNT(LIVE_STREAMS)++;
    *result = stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    return create_stream(stream, flags);
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority)
{
    ENTER(NEEDS_CONTEXT);
    return create_stream(stream, flags);
}

/* The stream's work goes on. */
CUresult cuStreamDestroy_v2(CUstream stream)
{
    ENTER(NEEDS_INIT);
    REQUIRE(!names_default_stream(stream), CUDA_ERROR_INVALID_HANDLE);
    TRY(check_exists(&stream->resource));
    stream->resource.destroyed = true;
    stream->resource.context->num_streams--;
    COUNT(LIVE_STREAMS)--;
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream)
{
    ENTER(NEEDS_INIT);
    TRY(stream_resolve(&stream));
    return query(&stream->resource, stream_end(stream));
}

CUresult cuStreamSynchronize(CUstream stream)
{
    ENTER(NEEDS_INIT);
    TRY(stream_resolve(&stream));
    /* The mark makes the default stream wait for the other blocking streams. */
    TRY(queue_submit(stream, (struct operation){.kind = OPERATION_MARK}));
    return synchronize(&stream->resource, stream_end(stream));
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
{
    ENTER(NEEDS_INIT);
    TRY(stream_resolve(&stream));
    TRY(check_usable((struct resource *)event));
    if (event->position.stream == NULL) {
        return CUDA_SUCCESS;
    }
    return queue_submit(stream,
                        (struct operation){.kind = OPERATION_WAIT, .wait = event->position});
}

static CUresult submit_callback(CUstream stream, CUhostFn host_function,
                                CUstreamCallback stream_callback, void *argument)
{
    struct operation operation = {.kind = OPERATION_CALLBACK,
                                  .callback = {host_function, stream_callback, stream, argument}};

    REQUIRE(host_function != NULL || stream_callback != NULL, CUDA_ERROR_INVALID_VALUE);
    TRY(stream_resolve(&stream));
    return queue_submit(stream, operation);
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void *argument,
                             unsigned flags)
{
    ENTER(NEEDS_INIT);
    REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
    return submit_callback(stream, NULL, callback, argument);
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument)
{
    ENTER(NEEDS_INIT);
    return submit_callback(stream, function, NULL, argument);
}

CUresult cuEventCreate(CUevent *result, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(!(flags & CU_EVENT_INTERPROCESS) || (flags & CU_EVENT_DISABLE_TIMING),
            CUDA_ERROR_INVALID_VALUE);
    struct event *event = resource_create(sizeof(*event), context_current());

    REQUIRE(event != NULL, CUDA_ERROR_OUT_OF_MEMORY);
    context_current()->num_events++;
    COUNT(LIVE_EVENTS)++;
    *result = event;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event)
{
    ENTER(NEEDS_INIT);
    TRY(check_exists((struct resource *)event));
    event->resource.destroyed = true;
    event->resource.context->num_events--;
    COUNT(LIVE_EVENTS)--;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    ENTER(NEEDS_INIT);
    TRY(check_usable((struct resource *)event));
    TRY(stream_resolve(&stream));
    REQUIRE(event->resource.context == stream->resource.context, CUDA_ERROR_INVALID_HANDLE);
    TRY(queue_submit(stream, (struct operation){.kind = OPERATION_MARK}));
    event->position = stream_end(stream);
    event->resource.unready_answers = 0;
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event)
{
    ENTER(NEEDS_INIT);
    TRY(check_usable((struct resource *)event));
    return query(&event->resource, event->position);
}

CUresult cuEventSynchronize(CUevent event)
{
    ENTER(NEEDS_INIT);
    TRY(check_usable((struct resource *)event));
    return synchronize(&event->resource, event->position);
}
