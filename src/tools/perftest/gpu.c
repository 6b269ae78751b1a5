#include <tools/perftest/gpu.h>

#include <tools/perftest/fail.h>

#include <uct/cuda/driver.h>

#include <dlfcn.h>

/* Set by the first test that needs it, and kept for the others. */
static uct_cuda_context_h perf_gpu_context;

static PERF_FAILS void perf_gpu_fail(const uct_cuda_fault_t *fault)
{
    perf_fail("cannot use the GPU: %s failed: %s", fault->function,
              uct_cuda_result_text(fault->result));
}

static bool perf_gpu_start(perf_role_t role, uct_cuda_fault_t *fault)
{
    int count, device;

    if (!UCT_CUDA_TRY(fault, cuInit, 0) || !UCT_CUDA_TRY(fault, cuDeviceGetCount, &count) ||
        !UCT_CUDA_TRY(fault, cuDeviceGet, &device, role == PERF_CLIENT && count > 1) ||
        !UCT_CUDA_TRY(fault, cuDevicePrimaryCtxRetain, &perf_gpu_context, device)) {
        perf_gpu_context = NULL;
        return false;
    }
    perf_gpu_enter();
    return true;
}

perf_gpu_h perf_gpu_open(perf_params_t *params, perf_role_t role)
{
    ucs_memory_type_t type = params->send_memory ?: params->receive_memory;
    uct_cuda_fault_t fault;
    perf_gpu_h gpu;

    if (type == UCS_MEMORY_TYPE_HOST || params->refusal[0] != '\0') {
        return NULL;
    }
    if (!uct_cuda_load()) {
        perf_params_refuse(params, "%s memory needs the CUDA driver: %s",
                           ucs_memory_type_names[type], dlerror());
        return NULL;
    }
    if (perf_gpu_context == NULL && !perf_gpu_start(role, &fault)) {
        perf_params_refuse(params, "%s memory needs a GPU, but %s failed: %s",
                           ucs_memory_type_names[type], fault.function,
                           uct_cuda_result_text(fault.result));
        return NULL;
    }
    if (!UCT_CUDA_TRY(&fault, cuStreamCreate, &gpu, UCT_CU_STREAM_NON_BLOCKING)) {
        perf_gpu_fail(&fault);
    }
    return gpu;
}

void perf_gpu_close(perf_gpu_h gpu)
{
    if (gpu != NULL) {
        uct_cuda.cuStreamDestroy(gpu);
    }
}

void perf_gpu_enter(void)
{
    uct_cuda_fault_t fault;

    if (!UCT_CUDA_TRY(&fault, cuCtxPushCurrent, perf_gpu_context)) {
        perf_gpu_fail(&fault);
    }
}

void perf_gpu_copy(perf_gpu_h gpu, void *dest, const void *source, size_t length)
{
    uct_cuda_fault_t fault;

    if (length > 0 && (!UCT_CUDA_TRY(&fault, cuMemcpyAsync, dest, source, length, gpu) ||
                       !UCT_CUDA_TRY(&fault, cuStreamSynchronize, gpu))) {
        perf_gpu_fail(&fault);
    }
}
