/*
 * Finding and entering contexts. A context is current per thread, and a thread that drives a worker
 * may have none, or another GPU's. So every call that needs one pushes it and pops it again.
 */
#include <uct/cuda/cuda.h>

#include <ucs/sys/compiler.h>

#include <stddef.h>

/* A bit for each GPU whose primary context we have started, and so keep a reference to. */
static uint64_t uct_cuda_retained;

/* Drivers before CUDA 12 have no ids, and so cannot tell us of a reset. */
static bool uct_cuda_context_identify(uct_cuda_context_t *context, uct_cuda_fault_t *fault)
{
    context->id = (uintptr_t)context->handle;
    uct_cuda_result_t result = uct_cuda.cuCtxGetId(context->handle, &context->id);
    return result == UCT_CUDA_ERROR_NOT_SUPPORTED || uct_cuda_note(fault, "cuCtxGetId", result);
}

static bool uct_cuda_primary_is_active(int ordinal)
{
    int device, is_active = false;
    unsigned flags;

    return uct_cuda.cuDeviceGet(&device, ordinal) == UCT_CUDA_SUCCESS &&
           uct_cuda.cuDevicePrimaryCtxGetState(device, &flags, &is_active) == UCT_CUDA_SUCCESS &&
           is_active;
}

/* A reference of ours would keep the program's own last release from ending the context. */
static bool uct_cuda_context_primary(uct_cuda_context_t *context, bool is_active,
                                     uct_cuda_fault_t *fault)
{
    const uint64_t bit = UCS_BIT(context->device % 64);
    int device;

    if (!UCT_CUDA_TRY(fault, cuDeviceGet, &device, context->device) ||
        !UCT_CUDA_TRY(fault, cuDevicePrimaryCtxRetain, &context->handle, device)) {
        return false;
    }
    if (is_active || (__atomic_fetch_or(&uct_cuda_retained, bit, __ATOMIC_RELAXED) & bit)) {
        uct_cuda.cuDevicePrimaryCtxRelease(device);
    }
    return true;
}

void uct_cuda_contexts_release(void)
{
    uint64_t left = __atomic_exchange_n(&uct_cuda_retained, 0, __ATOMIC_RELAXED);

    for (int device; left != 0; left &= left - 1) {
        if (uct_cuda.cuDeviceGet(&device, __builtin_ctzl(left)) == UCT_CUDA_SUCCESS) {
            uct_cuda.cuDevicePrimaryCtxRelease(device);
        }
    }
}

bool uct_cuda_context_current(uct_cuda_context_t *context)
{
    return uct_cuda.cuCtxGetCurrent(&context->handle) == UCT_CUDA_SUCCESS &&
           context->handle != NULL && uct_cuda.cuCtxGetDevice(&context->device) == UCT_CUDA_SUCCESS;
}

bool uct_cuda_context_of(const void *buffer, uct_cuda_context_t *context, uct_cuda_fault_t *fault)
{
    static const int names[] = {UCT_CU_POINTER_ATTRIBUTE_CONTEXT,
                                UCT_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    void *values[] = {&context->handle, &context->device};
    uct_cuda_context_t current;

    *context = (uct_cuda_context_t){0};
    if (!UCT_CUDA_TRY(fault, cuPointerGetAttributes, ucs_array_size(names), names, values,
                      buffer)) {
        return false;
    }

    /* Pool and VMM memory belong to no context. A new one would cost hundreds of megabytes. */
    if (context->handle == NULL) {
        bool is_active = uct_cuda_primary_is_active(context->device);
        if (!is_active && uct_cuda_context_current(&current) && current.device == context->device) {
            context->handle = current.handle;
        } else if (!uct_cuda_context_primary(context, is_active, fault)) {
            return false;
        }
    }
    return uct_cuda_context_identify(context, fault);
}

bool uct_cuda_context_choose(uct_cuda_context_t *context, uct_cuda_fault_t *fault)
{
    int count;

    if (!UCT_CUDA_TRY(fault, cuInit, 0) || !UCT_CUDA_TRY(fault, cuDeviceGetCount, &count)) {
        return false;
    }
    if (!uct_cuda_context_current(context)) {
        int active = 0;
        while (active < count && !uct_cuda_primary_is_active(active)) {
            active++;
        }
        context->device = active < count ? active : 0;
        if (!uct_cuda_context_primary(context, active < count, fault)) {
            return false;
        }
    }
    return uct_cuda_context_identify(context, fault);
}

static bool uct_cuda_context_check(const uct_cuda_context_t *context, uct_cuda_fault_t *fault)
{
    uct_cuda_context_t now = *context;

    return uct_cuda_context_identify(&now, fault) &&
           uct_cuda_note(fault, "the check for a reset of its context",
                         now.id == context->id ? UCT_CUDA_SUCCESS
                                               : UCT_CUDA_ERROR_CONTEXT_IS_DESTROYED);
}

/* A lost context stays so. The second look tells it from a call that has failed only once. */
bool uct_cuda_context_is_lost(const uct_cuda_context_t *context)
{
    uct_cuda_fault_t first, second;
    return !uct_cuda_context_check(context, &first) && !uct_cuda_context_check(context, &second);
}

/*
 * While any thread captures a graph in the default mode, calls such as a query of an event would
 * spoil that capture, unless their thread is in the relaxed mode.
 */
static __thread struct {
    unsigned depth;
    int mode; /* the thread's own */
    bool is_relaxed;
} uct_cuda_capture;

static bool uct_cuda_push(const uct_cuda_context_t *context, uct_cuda_fault_t *fault)
{
    return uct_cuda_context_check(context, fault) &&
           UCT_CUDA_TRY(fault, cuCtxPushCurrent, context->handle);
}

/*
 * Callers take a failure to mean that the context is lost, and with it their copies and mappings.
 * So a call that has failed only once must not count.
 */
bool uct_cuda_enter(const uct_cuda_context_t *context, uct_cuda_fault_t *fault)
{
    uct_cuda_fault_t first;

    if (!uct_cuda_push(context, &first) && !uct_cuda_push(context, fault)) {
        return false;
    }
    if (uct_cuda_capture.depth++ == 0) {
        uct_cuda_capture.mode = UCT_CU_STREAM_CAPTURE_MODE_RELAXED;
        uct_cuda_capture.is_relaxed =
            uct_cuda.cuThreadExchangeStreamCaptureMode(&uct_cuda_capture.mode) == UCT_CUDA_SUCCESS;
    }
    return true;
}

void uct_cuda_leave(void)
{
    uct_cuda_context_h handle;

    if (--uct_cuda_capture.depth == 0 && uct_cuda_capture.is_relaxed) {
        uct_cuda.cuThreadExchangeStreamCaptureMode(&uct_cuda_capture.mode);
    }
    uct_cuda.cuCtxPopCurrent(&handle);
}
