/* Contexts, and each thread's stack of them. A context is never freed, only made inactive. */
#include "driver.h"

#include <stdlib.h>

#define MAX_DEPTH 64

static struct context primaries[MAX_GPUS];
static struct context *created_contexts;

static __thread struct context *stack[MAX_DEPTH];
static __thread unsigned depth;

struct context *context_current(void)
{
    return depth > 0 ? stack[depth - 1] : NULL;
}

static CUresult check_active(const struct context *context)
{
    REQUIRE(context != NULL, CUDA_ERROR_INVALID_CONTEXT);
    return context->id != 0 ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult context_status(const struct context *context)
{
    TRY(check_active(context));
    return context->fault;
}

static bool is_primary(const struct context *context)
{
    return context == &primaries[context->device];
}

static CUresult activate(struct context *context, CUdevice device)
{
    static unsigned long long last_id;

    context->id = ++last_id;
    context->device = device;
    context->default_stream = stream_create(context, true);
    if (context->default_stream == NULL) {
        context->id = 0;
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    COUNT(CONTEXTS)++;
    COUNT(LIVE_CONTEXTS)++;
    return CUDA_SUCCESS;
}

/* Ends all that the context owns. Its queued copies are dropped, but its host functions run. */
static void deactivate(struct context *context)
{
    if (context->id == 0) {
        return;
    }
    COUNT(LIVE_CONTEXTS)--;
    COUNT(LIVE_STREAMS) -= context->num_streams;
    COUNT(LIVE_EVENTS) -= context->num_events;
    context->id = context->num_streams = context->num_events = context->flags = 0;
    context->fault = CUDA_SUCCESS;

    for (struct region *region = region_from(0); region != NULL;) {
        CUdeviceptr end = region_end(region);

        if (region->context == context) {
            region_destroy(region);
        }
        region = region_from(end);
    }
    queue_wait_all(context);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    ENTER(NEEDS_INIT);
    REQUIRE(device_exists(device), CUDA_ERROR_INVALID_DEVICE);
    if (primaries[device].id == 0) {
        TRY(activate(&primaries[device], device));
    }
    primaries[device].retains++;
    *context = &primaries[device];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
    ENTER(NEEDS_INIT);
    REQUIRE(device_exists(device), CUDA_ERROR_INVALID_DEVICE);
    REQUIRE(primaries[device].retains > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (--primaries[device].retains == 0) {
        deactivate(&primaries[device]);
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device)
{
    ENTER(NEEDS_INIT);
    REQUIRE(device_exists(device), CUDA_ERROR_INVALID_DEVICE);
    deactivate(&primaries[device]);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
    ENTER(NEEDS_INIT);
    REQUIRE(device_exists(device), CUDA_ERROR_INVALID_DEVICE);
    *flags = primaries[device].flags;
    *active = primaries[device].id != 0;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxSetFlags_v2(CUdevice device, unsigned flags)
{
    ENTER(NEEDS_INIT);
    REQUIRE(device_exists(device), CUDA_ERROR_INVALID_DEVICE);
    primaries[device].flags = flags;
    return CUDA_SUCCESS;
}

static CUresult push(struct context *context)
{
    REQUIRE(context != NULL, CUDA_ERROR_INVALID_CONTEXT);
    if (context->id == 0 && !is_primary(context)) {
        return misuse(CUDA_ERROR_INVALID_CONTEXT, "the context has been destroyed");
    }
    if (depth == MAX_DEPTH) {
        return misuse(CUDA_ERROR_OUT_OF_MEMORY, "contexts are pushed and never popped");
    }
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

static CUresult create(CUcontext *result, unsigned flags, CUdevice device)
{
    REQUIRE(device_exists(device), CUDA_ERROR_INVALID_DEVICE);
    struct context *context = malloc(sizeof(*context));

    REQUIRE(context != NULL, CUDA_ERROR_OUT_OF_MEMORY);
    *context = (struct context){.flags = flags, .next = created_contexts};
    created_contexts = context;
    TRY(activate(context, device));
    *result = context;
    return push(context);
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device)
{
    ENTER(NEEDS_INIT);
    return create(context, flags, device);
}

CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *parameters, unsigned flags,
                        CUdevice device)
{
    ENTER(NEEDS_INIT);
    return create(context, flags, device);
}

CUresult cuCtxDestroy_v2(CUcontext context)
{
    ENTER(NEEDS_INIT);
    REQUIRE(context != NULL, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(context->id != 0 && !is_primary(context), CUDA_ERROR_INVALID_CONTEXT);
    depth -= context == context_current();
    deactivate(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context)
{
    ENTER(NEEDS_INIT);
    return push(context);
}

CUresult cuCtxPopCurrent_v2(CUcontext *context)
{
    ENTER(NEEDS_INIT);
    REQUIRE(depth > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (context != NULL) {
        *context = context_current();
    }
    depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    ENTER(NEEDS_INIT);
    depth -= depth > 0;
    return context != NULL ? push(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    ENTER(NEEDS_INIT);
    *context = context_current();
    return CUDA_SUCCESS;
}

/* Where a call takes a context, NULL stands for the current one. */
static CUresult resolve(CUcontext *context)
{
    *context = *context ? *context : context_current();
    return check_active(*context);
}

static CUresult get_device(CUdevice *device, CUcontext context)
{
    TRY(resolve(&context));
    *device = context->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    ENTER(NEEDS_INIT);
    return get_device(device, NULL);
}

CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context)
{
    ENTER(NEEDS_INIT);
    return get_device(device, context);
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id)
{
    ENTER(NEEDS_INIT);
    TRY(resolve(&context));
    *id = context->id;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned *flags)
{
    ENTER(NEEDS_CONTEXT);
    *flags = context_current()->flags;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetFlags(unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    context_current()->flags = flags;
    return CUDA_SUCCESS;
}

static CUresult synchronize(CUcontext context)
{
    TRY(resolve(&context));
    COUNT(SYNCS)++;
    queue_wait_all(context);
    return context_status(context);
}

CUresult cuCtxSynchronize(void)
{
    ENTER(NEEDS_INIT);
    return synchronize(NULL);
}

CUresult cuCtxSynchronize_v2(CUcontext context)
{
    ENTER(NEEDS_INIT);
    return synchronize(context);
}
