/*
 * The part of the CUDA driver's interface that this module and the tools use. It is declared here
 * so that the build needs no toolkit, and libcuda.so.1 is loaded at run time. A test compares it
 * with cuda.h.
 */
#pragma once

#include <ucs/type/status.h>

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Each is UCT_ and then its name in cuda.h. */
#define UCT_CUDA_CONSTANTS(X)                                                                      \
    X(CUDA_SUCCESS, 0)                                                                             \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                                                 \
    X(CUDA_ERROR_NOT_INITIALIZED, 3)                                                               \
    X(CUDA_ERROR_STUB_LIBRARY, 34)                                                                 \
    X(CUDA_ERROR_NO_DEVICE, 100)                                                                   \
    X(CUDA_ERROR_NOT_READY, 600)                                                                   \
    X(CUDA_ERROR_CONTEXT_IS_DESTROYED, 709)                                                        \
    X(CUDA_ERROR_NOT_SUPPORTED, 801)                                                               \
    X(CU_POINTER_ATTRIBUTE_CONTEXT, 1)                                                             \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                                         \
    X(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, 6)                                                         \
    X(CU_POINTER_ATTRIBUTE_BUFFER_ID, 7)                                                           \
    X(CU_POINTER_ATTRIBUTE_IS_MANAGED, 8)                                                          \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                                                      \
    X(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, 10)                                         \
    X(CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, 14)                                               \
    X(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, 17)                                                     \
    X(CU_MEMORYTYPE_DEVICE, 2)                                                                     \
    X(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, 33)                                                          \
    X(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, 34)                                                       \
    X(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, 50)                                                       \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                                           \
    X(CU_STREAM_NON_BLOCKING, 1)                                                                   \
    X(CU_EVENT_DISABLE_TIMING, 2)                                                                  \
    X(CU_MEMHOSTREGISTER_PORTABLE, 1)                                                              \
    X(CU_MEM_ATTACH_GLOBAL, 1)                                                                     \
    X(CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, 1)                                                       \
    X(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 1)                                                 \
    X(CU_MEM_LOCATION_TYPE_DEVICE, 1)                                                              \
    X(CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 3)                                                       \
    X(CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 1)

#define UCT_CUDA_ENUMERATOR(name, value) UCT_##name = (value),
enum {
    UCT_CUDA_CONSTANTS(UCT_CUDA_ENUMERATOR)
};

typedef int uct_cuda_result_t;
typedef unsigned long long uct_cuda_word_t; /* an id, flags, or the handle of VMM memory */
typedef struct uct_cuda_context *uct_cuda_context_h;
typedef struct uct_cuda_stream *uct_cuda_stream_h;
typedef struct uct_cuda_event *uct_cuda_event_h;
typedef void (*uct_cuda_callback_t)(uct_cuda_stream_h stream, uct_cuda_result_t result, void *arg);

typedef struct {
    char bytes[64];
} uct_cuda_ipc_handle_t;

typedef struct {
    int location_type;
    int device;
    int flags;
} uct_cuda_access_t;

/*
 * Name, the suffix of the version that has this signature, and parameters. A device address is a
 * 64-bit integer in cuda.h, which both supported architectures pass as they do a pointer.
 */
#define UCT_CUDA_FUNCTIONS(X)                                                                      \
    X(cuInit, , unsigned)                                                                          \
    X(cuGetErrorString, , uct_cuda_result_t, const char **)                                        \
    X(cuDeviceGetCount, , int *)                                                                   \
    X(cuDeviceGet, , int *, int)                                                                   \
    X(cuDeviceGetName, , char *, int, int)                                                         \
    X(cuDeviceCanAccessPeer, , int *, int, int)                                                    \
    X(cuDeviceGetAttribute, , int *, int, int)                                                     \
    X(cuDevicePrimaryCtxGetState, , int, unsigned *, int *)                                        \
    X(cuDevicePrimaryCtxRetain, , uct_cuda_context_h *, int)                                       \
    X(cuDevicePrimaryCtxRelease, _v2, int)                                                         \
    X(cuCtxGetCurrent, , uct_cuda_context_h *)                                                     \
    X(cuCtxGetDevice, , int *)                                                                     \
    X(cuCtxGetId, , uct_cuda_context_h, uct_cuda_word_t *)                                         \
    X(cuCtxPushCurrent, _v2, uct_cuda_context_h)                                                   \
    X(cuCtxPopCurrent, _v2, uct_cuda_context_h *)                                                  \
    X(cuThreadExchangeStreamCaptureMode, , int *)                                                  \
    X(cuPointerGetAttributes, , unsigned, const int *, void **, const void *)                      \
    X(cuPointerSetAttribute, , const void *, int, const void *)                                    \
    X(cuMemGetAddressRange, _v2, char **, size_t *, const void *)                                  \
    X(cuMemAlloc, _v2, void **, size_t)                                                            \
    X(cuMemAllocManaged, , void **, size_t, unsigned)                                              \
    X(cuMemFree, _v2, void *)                                                                      \
    X(cuMemHostRegister, _v2, void *, size_t, unsigned)                                            \
    X(cuMemHostUnregister, , void *)                                                               \
    X(cuMemcpyAsync, , void *, const void *, size_t, uct_cuda_stream_h)                            \
    X(cuStreamCreate, , uct_cuda_stream_h *, unsigned)                                             \
    X(cuStreamDestroy, _v2, uct_cuda_stream_h)                                                     \
    X(cuStreamSynchronize, , uct_cuda_stream_h)                                                    \
    X(cuStreamAddCallback, , uct_cuda_stream_h, uct_cuda_callback_t, void *, unsigned)             \
    X(cuEventCreate, , uct_cuda_event_h *, unsigned)                                               \
    X(cuEventDestroy, _v2, uct_cuda_event_h)                                                       \
    X(cuEventRecord, , uct_cuda_event_h, uct_cuda_stream_h)                                        \
    X(cuEventQuery, , uct_cuda_event_h)                                                            \
    X(cuIpcGetMemHandle, , uct_cuda_ipc_handle_t *, void *)                                        \
    X(cuIpcOpenMemHandle, _v2, char **, uct_cuda_ipc_handle_t, unsigned)                           \
    X(cuIpcCloseMemHandle, , void *)                                                               \
    X(cuMemRetainAllocationHandle, , uct_cuda_word_t *, void *)                                    \
    X(cuMemExportToShareableHandle, , void *, uct_cuda_word_t, int, uct_cuda_word_t)               \
    X(cuMemImportFromShareableHandle, , uct_cuda_word_t *, void *, int)                            \
    X(cuMemRelease, , uct_cuda_word_t)                                                             \
    X(cuMemAddressReserve, , char **, size_t, size_t, void *, uct_cuda_word_t)                     \
    X(cuMemAddressFree, , void *, size_t)                                                          \
    X(cuMemMap, , void *, size_t, size_t, uct_cuda_word_t, uct_cuda_word_t)                        \
    X(cuMemUnmap, , void *, size_t)                                                                \
    X(cuMemSetAccess, , void *, size_t, const uct_cuda_access_t *, size_t)                         \
    X(cuMemGetHandleForAddressRange, , void *, void *, size_t, int, uct_cuda_word_t)

#define UCT_CUDA_MEMBER(name, suffix, ...) uct_cuda_result_t (*name)(__VA_ARGS__);

/* A function that the driver lacks returns UCT_CUDA_ERROR_NOT_SUPPORTED. */
extern struct uct_cuda_driver {
    UCT_CUDA_FUNCTIONS(UCT_CUDA_MEMBER)
} uct_cuda;

/* Loads the driver without starting it. After false, dlerror() says why. */
bool uct_cuda_load(void);

/* A failed call. The zeroed struct means success. */
typedef struct {
    uct_cuda_result_t result;
    const char *function;
} uct_cuda_fault_t;

/* Calls the driver, and is true on success. Otherwise it fills in *fault. */
#define UCT_CUDA_TRY(fault, function, ...)                                                         \
    uct_cuda_note(fault, #function, uct_cuda.function(__VA_ARGS__))

static inline bool uct_cuda_note(uct_cuda_fault_t *fault, const char *function,
                                 uct_cuda_result_t result)
{
    if (result != UCT_CUDA_SUCCESS) {
        *fault = (uct_cuda_fault_t){result, function};
    }
    return result == UCT_CUDA_SUCCESS;
}

static inline ucs_status_t uct_cuda_fault_status(const uct_cuda_fault_t *fault)
{
    return fault->result == UCT_CUDA_ERROR_OUT_OF_MEMORY ? UCS_ERR_NO_MEMORY : UCS_ERR_IO_ERROR;
}

const char *uct_cuda_result_text(uct_cuda_result_t result);

/* Logs "cannot WHAT: FUNCTION failed: CAUSE", and returns the status. */
ucs_status_t uct_cuda_report(const uct_cuda_fault_t *fault, const char *what);
