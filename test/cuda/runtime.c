/*
 * A libcudart.so.13 with what stock UCX's memory hooks and ucx_perftest link with. The real one
 * needs undocumented tables of the driver. The runtime's error numbers are the driver's.
 */
#include "api.h"

static __thread CUresult last_error;

static CUresult noted(CUresult result)
{
    if (result != CUDA_SUCCESS) {
        last_error = result;
    }
    return result;
}

/* The reference to the primary context is never dropped, as in the real runtime. */
int cudaSetDevice(int device)
{
    CUcontext context;
    CUresult result = cuInit(0);

    result = result ? result : cuDevicePrimaryCtxRetain(&context, device);
    return noted(result ? result : cuCtxSetCurrent(context));
}

static CUresult ensure_context(void)
{
    CUcontext context;

    return cuCtxGetCurrent(&context) == CUDA_SUCCESS && context ? CUDA_SUCCESS : cudaSetDevice(0);
}

#define FORWARD(declaration, call)                                                                 \
    int declaration                                                                                \
    {                                                                                              \
        CUresult result = ensure_context();                                                        \
        return noted(result ? result : (call));                                                    \
    }

/* clang-format off */
FORWARD(cudaDeviceSynchronize(void), cuCtxSynchronize())
FORWARD(cudaMalloc(CUdeviceptr *address, size_t size), cuMemAlloc_v2(address, size))
FORWARD(cudaMallocManaged(CUdeviceptr *address, size_t size, unsigned flags),
        cuMemAllocManaged(address, size, flags))
FORWARD(cudaFree(CUdeviceptr address), cuMemFree_v2(address))
FORWARD(cudaHostAlloc(void **pointer, size_t size, unsigned flags),
        cuMemHostAlloc(pointer, size, flags))
FORWARD(cudaFreeHost(void *pointer), cuMemFreeHost(pointer))
FORWARD(cudaHostGetDevicePointer(CUdeviceptr *address, void *pointer, unsigned flags),
        cuMemHostGetDevicePointer_v2(address, pointer, flags))
FORWARD(cudaMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size, int kind),
        cuMemcpy(to, from, size))
FORWARD(cudaMemset(CUdeviceptr address, int value, size_t size),
        cuMemsetD8_v2(address, value, size))
/* clang-format on */

int cudaGetDeviceCount(int *count)
{
    CUresult result = cuInit(0);

    return noted(result ? result : cuDeviceGetCount(count));
}

int cudaGetLastError(void)
{
    CUresult result = last_error;

    last_error = CUDA_SUCCESS;
    return result;
}

const char *cudaGetErrorString(int error)
{
    const char *text;

    return cuGetErrorString(error, &text) == CUDA_SUCCESS ? text : "unknown error";
}

/* Kernels are registered when a library is loaded, but cannot be launched. */
#define NO_KERNELS(name)                                                                           \
    long name(void)                                                                                \
    {                                                                                              \
        return CUDA_ERROR_NOT_SUPPORTED;                                                           \
    }

NO_KERNELS(cudaGetSymbolSize)
NO_KERNELS(__cudaRegisterFatBinary)
NO_KERNELS(__cudaRegisterFatBinaryEnd)
NO_KERNELS(__cudaRegisterFunction)
NO_KERNELS(__cudaUnregisterFatBinary)
NO_KERNELS(__cudaGetKernel)
NO_KERNELS(__cudaPushCallConfiguration)
NO_KERNELS(__cudaPopCallConfiguration)
NO_KERNELS(__cudaLaunchKernel)
