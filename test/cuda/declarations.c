/*
 * Compares api.h with the real cuda.h. Built with -DREAL_HEADER, it compiles only if the numbers,
 * signatures and versions agree. Built either way, it prints the layouts, which must be the same.
 */
#include <stddef.h>
#include <stdio.h>

#ifdef REAL_HEADER
#define __CUDA_API_VERSION_INTERNAL /* declares the older signatures too */
#include <cudaTypedefs.h>

#include "names.h"

#define SAME_NUMBER(name, value) _Static_assert((name) == (value), #name);
CUDA_RESULTS(SAME_NUMBER)
CUDA_CONSTANTS(SAME_NUMBER)

#define SAME_FUNCTION(name, suffix, version, ...)                                                  \
    CUresult name##suffix(__VA_ARGS__);                                                            \
    _Static_assert(                                                                                \
        __builtin_types_compatible_p(PFN_##name##_v##version, CUresult(*)(__VA_ARGS__)),           \
        #name #suffix);
CUDA_FUNCTIONS(SAME_FUNCTION)
#else
#include "api.h"
#endif

#define SHOW(value) printf("%s %zu\n", #value, (size_t)(value))

int main(void)
{
    SHOW(CU_STREAM_LEGACY);
    SHOW(CU_STREAM_PER_THREAD);
    SHOW(sizeof(CUresult));
    SHOW(sizeof(CUdevice));
    SHOW(sizeof(CUdeviceptr));
    SHOW(sizeof(CUmemGenericAllocationHandle));
    SHOW(sizeof(CUuuid));
    SHOW(sizeof(CUipcMemHandle));
    SHOW(sizeof(CUipcEventHandle));
    SHOW(sizeof(CUmemLocation));
    SHOW(offsetof(CUmemLocation, id));
    SHOW(sizeof(CUmemAllocationProp));
    SHOW(offsetof(CUmemAllocationProp, requestedHandleTypes));
    SHOW(offsetof(CUmemAllocationProp, location));
    SHOW(offsetof(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable));
    SHOW(sizeof(CUmemAccessDesc));
    SHOW(offsetof(CUmemAccessDesc, flags));
    SHOW(sizeof(CUmemcpyAttributes));
    SHOW(offsetof(CUmemcpyAttributes, srcAccessOrder));
    SHOW(offsetof(CUmemcpyAttributes, flags));
    return 0;
}
