/*
 * The part of the CUDA driver interface that the software driver implements, declared by hand so
 * that no toolkit is needed. declarations.c compares it with cuda.h.
 */
#pragma once

#include "names.h"

#include <stddef.h>
#include <stdint.h>

#define CUDA_ENUMERATOR(name, value) name = (value),
enum {
    CUDA_RESULTS(CUDA_ENUMERATOR) CUDA_CONSTANTS(CUDA_ENUMERATOR)
};

/* These are enumerations in cuda.h. */
typedef int CUresult, CUdevice_attribute, CUpointer_attribute, CUmem_range_attribute,
    CUmemAllocationHandleType, CUmemAllocationGranularity_flags, CUmemRangeHandleType,
    CUmemAccess_flags, CUdriverProcAddressQueryResult;

typedef int CUdevice;
typedef uint64_t cuuint64_t;
typedef unsigned long long CUdeviceptr, CUmemGenericAllocationHandle;
typedef struct context *CUcontext;
typedef struct stream *CUstream;
typedef struct event *CUevent;
typedef struct pool *CUmemoryPool;
typedef struct context_parameters CUctxCreateParams;
typedef struct pool_pointer CUmemPoolPtrExportData;
typedef void (*CUhostFn)(void *argument);
typedef void (*CUstreamCallback)(CUstream stream, CUresult result, void *argument);

#define CU_STREAM_LEGACY     ((CUstream)1)
#define CU_STREAM_PER_THREAD ((CUstream)2)

typedef struct {
    char bytes[16];
} CUuuid;

typedef struct {
    char reserved[64];
} CUipcMemHandle, CUipcEventHandle;

typedef struct {
    int type;
    int id;
} CUmemLocation;

typedef struct {
    int type;
    int requestedHandleTypes;
    CUmemLocation location;
    void *win32HandleMetaData;
    struct {
        unsigned char compressionType;
        unsigned char gpuDirectRDMACapable;
        unsigned char unused[6];
    } allocFlags;
} CUmemAllocationProp;

typedef struct {
    CUmemLocation location;
    int flags;
} CUmemAccessDesc;

typedef struct {
    int srcAccessOrder;
    CUmemLocation srcLocHint;
    CUmemLocation dstLocHint;
    unsigned flags;
} CUmemcpyAttributes;

#define CUDA_PROTOTYPE(name, suffix, version, ...)                                                 \
    __attribute__((visibility("default"))) CUresult name##suffix(__VA_ARGS__);

#ifdef __cplusplus
extern "C" {
#endif
CUDA_FUNCTIONS(CUDA_PROTOTYPE)
#ifdef __cplusplus
}
#endif
