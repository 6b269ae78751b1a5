/*
 * The numbers and functions of api.h, as lists. The driver, the probe and the comparison with
 * cuda.h each expand them in their own way.
 */
#pragma once

#define CUDA_RESULTS(X)                                                                            \
    X(CUDA_SUCCESS, 0)                                                                             \
    X(CUDA_ERROR_INVALID_VALUE, 1)                                                                 \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                                                 \
    X(CUDA_ERROR_NOT_INITIALIZED, 3)                                                               \
    X(CUDA_ERROR_DEINITIALIZED, 4)                                                                 \
    X(CUDA_ERROR_NO_DEVICE, 100)                                                                   \
    X(CUDA_ERROR_INVALID_DEVICE, 101)                                                              \
    X(CUDA_ERROR_INVALID_CONTEXT, 201)                                                             \
    X(CUDA_ERROR_MAP_FAILED, 205)                                                                  \
    X(CUDA_ERROR_ALREADY_MAPPED, 208)                                                              \
    X(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, 217)                                                     \
    X(CUDA_ERROR_OPERATING_SYSTEM, 304)                                                            \
    X(CUDA_ERROR_INVALID_HANDLE, 400)                                                              \
    X(CUDA_ERROR_NOT_FOUND, 500)                                                                   \
    X(CUDA_ERROR_NOT_READY, 600)                                                                   \
    X(CUDA_ERROR_ILLEGAL_ADDRESS, 700)                                                             \
    X(CUDA_ERROR_CONTEXT_IS_DESTROYED, 709)                                                        \
    X(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, 712)                                              \
    X(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, 713)                                                  \
    X(CUDA_ERROR_NOT_PERMITTED, 800)                                                               \
    X(CUDA_ERROR_NOT_SUPPORTED, 801)                                                               \
    X(CUDA_ERROR_UNKNOWN, 999)

#define CUDA_CONSTANTS(X)                                                                          \
    X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                                                \
    X(CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 19)                                                 \
    X(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, 33)                                                          \
    X(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, 34)                                                       \
    X(CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT, 40)                                                  \
    X(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 41)                                                  \
    X(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, 50)                                                       \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                                            \
    X(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, 83)                                                      \
    X(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, 89)                                           \
    X(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 91)                             \
    X(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, 99)                                             \
    X(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 102)                                \
    X(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 103)                        \
    X(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 115)                                             \
    X(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 124)                                                  \
    X(CU_POINTER_ATTRIBUTE_CONTEXT, 1)                                                             \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                                         \
    X(CU_POINTER_ATTRIBUTE_DEVICE_POINTER, 3)                                                      \
    X(CU_POINTER_ATTRIBUTE_HOST_POINTER, 4)                                                        \
    X(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, 6)                                                         \
    X(CU_POINTER_ATTRIBUTE_BUFFER_ID, 7)                                                           \
    X(CU_POINTER_ATTRIBUTE_IS_MANAGED, 8)                                                          \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                                                      \
    X(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, 10)                                         \
    X(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11)                                                   \
    X(CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12)                                                         \
    X(CU_POINTER_ATTRIBUTE_MAPPED, 13)                                                             \
    X(CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, 14)                                               \
    X(CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE, 15)                                         \
    X(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, 17)                                                     \
    X(CU_POINTER_ATTRIBUTE_MAPPING_SIZE, 18)                                                       \
    X(CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, 19)                                                  \
    X(CU_MEMORYTYPE_HOST, 1)                                                                       \
    X(CU_MEMORYTYPE_DEVICE, 2)                                                                     \
    X(CU_CTX_SYNC_MEMOPS, 128)                                                                     \
    X(CU_STREAM_NON_BLOCKING, 1)                                                                   \
    X(CU_EVENT_DISABLE_TIMING, 2)                                                                  \
    X(CU_EVENT_INTERPROCESS, 4)                                                                    \
    X(CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, 1)                                                       \
    X(CU_MEM_ATTACH_GLOBAL, 1)                                                                     \
    X(CU_MEM_ATTACH_HOST, 2)                                                                       \
    X(CU_MEM_ALLOCATION_TYPE_PINNED, 1)                                                            \
    X(CU_MEM_LOCATION_TYPE_DEVICE, 1)                                                              \
    X(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 1)                                                 \
    X(CU_MEM_ACCESS_FLAGS_PROT_READ, 1)                                                            \
    X(CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 3)                                                       \
    X(CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION, 2)                                                \
    X(CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION, 4)                                            \
    X(CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 1)                                                      \
    X(CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, 1)                                                        \
    X(CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL, 2)                                               \
    X(CU_MEMCPY_SRC_ACCESS_ORDER_ANY, 3)                                                           \
    X(CU_GET_PROC_ADDRESS_SUCCESS, 0)                                                              \
    X(CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND, 1)                                                     \
    X(CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT, 2)

/*
 * X(name, suffix of the symbol, CUDA version that introduced this signature, parameters).
 * The signatures of one name are listed oldest first.
 */
#define CUDA_FUNCTIONS(X)                                                                          \
    X(cuInit, , 2000, unsigned)                                                                    \
    X(cuDriverGetVersion, , 2020, int *)                                                           \
    X(cuGetErrorName, , 6000, CUresult, const char **)                                             \
    X(cuGetErrorString, , 6000, CUresult, const char **)                                           \
    X(cuGetProcAddress, , 11030, const char *, void **, int, cuuint64_t)                           \
    X(cuGetProcAddress, _v2, 12000, const char *, void **, int, cuuint64_t,                        \
      CUdriverProcAddressQueryResult *)                                                            \
    X(cuDeviceGetCount, , 2000, int *)                                                             \
    X(cuDeviceGet, , 2000, CUdevice *, int)                                                        \
    X(cuDeviceGetName, , 2000, char *, int, CUdevice)                                              \
    X(cuDeviceGetUuid, , 9020, CUuuid *, CUdevice)                                                 \
    X(cuDeviceGetUuid, _v2, 11040, CUuuid *, CUdevice)                                             \
    X(cuDeviceGetPCIBusId, , 4010, char *, int, CUdevice)                                          \
    X(cuDeviceGetAttribute, , 2000, int *, CUdevice_attribute, CUdevice)                           \
    X(cuDeviceTotalMem, _v2, 3020, size_t *, CUdevice)                                             \
    X(cuDeviceCanAccessPeer, , 4000, int *, CUdevice, CUdevice)                                    \
    X(cuDevicePrimaryCtxRetain, , 7000, CUcontext *, CUdevice)                                     \
    X(cuDevicePrimaryCtxRelease, _v2, 11000, CUdevice)                                             \
    X(cuDevicePrimaryCtxReset, _v2, 11000, CUdevice)                                               \
    X(cuDevicePrimaryCtxGetState, , 7000, CUdevice, unsigned *, int *)                             \
    X(cuDevicePrimaryCtxSetFlags, _v2, 11000, CUdevice, unsigned)                                  \
    X(cuCtxCreate, _v2, 3020, CUcontext *, unsigned, CUdevice)                                     \
    X(cuCtxCreate, _v4, 12050, CUcontext *, CUctxCreateParams *, unsigned, CUdevice)               \
    X(cuCtxDestroy, _v2, 4000, CUcontext)                                                          \
    X(cuCtxPushCurrent, _v2, 4000, CUcontext)                                                      \
    X(cuCtxPopCurrent, _v2, 4000, CUcontext *)                                                     \
    X(cuCtxSetCurrent, , 4000, CUcontext)                                                          \
    X(cuCtxGetCurrent, , 4000, CUcontext *)                                                        \
    X(cuCtxGetDevice, , 2000, CUdevice *)                                                          \
    X(cuCtxGetDevice, _v2, 13000, CUdevice *, CUcontext)                                           \
    X(cuCtxGetId, , 12000, CUcontext, unsigned long long *)                                        \
    X(cuCtxGetFlags, , 7000, unsigned *)                                                           \
    X(cuCtxSetFlags, , 12010, unsigned)                                                            \
    X(cuCtxSynchronize, , 2000, void)                                                              \
    X(cuCtxSynchronize, _v2, 13000, CUcontext)                                                     \
    X(cuMemGetInfo, _v2, 3020, size_t *, size_t *)                                                 \
    X(cuMemAlloc, _v2, 3020, CUdeviceptr *, size_t)                                                \
    X(cuMemAllocManaged, , 6000, CUdeviceptr *, size_t, unsigned)                                  \
    X(cuMemFree, _v2, 3020, CUdeviceptr)                                                           \
    X(cuMemAllocHost, _v2, 3020, void **, size_t)                                                  \
    X(cuMemHostAlloc, , 2020, void **, size_t, unsigned)                                           \
    X(cuMemFreeHost, , 2000, void *)                                                               \
    X(cuMemHostRegister, _v2, 6050, void *, size_t, unsigned)                                      \
    X(cuMemHostUnregister, , 4000, void *)                                                         \
    X(cuMemHostGetDevicePointer, _v2, 3020, CUdeviceptr *, void *, unsigned)                       \
    X(cuMemAllocAsync, , 11020, CUdeviceptr *, size_t, CUstream)                                   \
    X(cuMemFreeAsync, , 11020, CUdeviceptr, CUstream)                                              \
    X(cuPointerGetAttribute, , 4000, void *, CUpointer_attribute, CUdeviceptr)                     \
    X(cuPointerGetAttributes, , 7000, unsigned, CUpointer_attribute *, void **, CUdeviceptr)       \
    X(cuPointerSetAttribute, , 6000, const void *, CUpointer_attribute, CUdeviceptr)               \
    X(cuMemGetAddressRange, _v2, 3020, CUdeviceptr *, size_t *, CUdeviceptr)                       \
    X(cuMemRangeGetAttribute, , 8000, void *, size_t, CUmem_range_attribute, CUdeviceptr, size_t)  \
    X(cuMemGetAllocationGranularity, , 10020, size_t *, const CUmemAllocationProp *,               \
      CUmemAllocationGranularity_flags)                                                            \
    X(cuMemAddressReserve, , 10020, CUdeviceptr *, size_t, size_t, CUdeviceptr,                    \
      unsigned long long)                                                                          \
    X(cuMemAddressFree, , 10020, CUdeviceptr, size_t)                                              \
    X(cuMemCreate, , 10020, CUmemGenericAllocationHandle *, size_t, const CUmemAllocationProp *,   \
      unsigned long long)                                                                          \
    X(cuMemRelease, , 10020, CUmemGenericAllocationHandle)                                         \
    X(cuMemMap, , 10020, CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle,                \
      unsigned long long)                                                                          \
    X(cuMemUnmap, , 10020, CUdeviceptr, size_t)                                                    \
    X(cuMemSetAccess, , 10020, CUdeviceptr, size_t, const CUmemAccessDesc *, size_t)               \
    X(cuMemGetAccess, , 10020, unsigned long long *, const CUmemLocation *, CUdeviceptr)           \
    X(cuMemRetainAllocationHandle, , 11000, CUmemGenericAllocationHandle *, void *)                \
    X(cuMemGetAllocationPropertiesFromHandle, , 10020, CUmemAllocationProp *,                      \
      CUmemGenericAllocationHandle)                                                                \
    X(cuMemExportToShareableHandle, , 10020, void *, CUmemGenericAllocationHandle,                 \
      CUmemAllocationHandleType, unsigned long long)                                               \
    X(cuMemImportFromShareableHandle, , 10020, CUmemGenericAllocationHandle *, void *,             \
      CUmemAllocationHandleType)                                                                   \
    X(cuIpcGetMemHandle, , 4010, CUipcMemHandle *, CUdeviceptr)                                    \
    X(cuIpcOpenMemHandle, _v2, 11000, CUdeviceptr *, CUipcMemHandle, unsigned)                     \
    X(cuIpcCloseMemHandle, , 4010, CUdeviceptr)                                                    \
    X(cuStreamCreate, , 2000, CUstream *, unsigned)                                                \
    X(cuStreamCreateWithPriority, , 5050, CUstream *, unsigned, int)                               \
    X(cuStreamDestroy, _v2, 4000, CUstream)                                                        \
    X(cuStreamQuery, , 2000, CUstream)                                                             \
    X(cuStreamSynchronize, , 2000, CUstream)                                                       \
    X(cuStreamWaitEvent, , 3020, CUstream, CUevent, unsigned)                                      \
    X(cuStreamAddCallback, , 5000, CUstream, CUstreamCallback, void *, unsigned)                   \
    X(cuLaunchHostFunc, , 10000, CUstream, CUhostFn, void *)                                       \
    X(cuEventCreate, , 2000, CUevent *, unsigned)                                                  \
    X(cuEventDestroy, _v2, 4000, CUevent)                                                          \
    X(cuEventRecord, , 2000, CUevent, CUstream)                                                    \
    X(cuEventQuery, , 2000, CUevent)                                                               \
    X(cuEventSynchronize, , 2000, CUevent)                                                         \
    X(cuMemcpy, , 4000, CUdeviceptr, CUdeviceptr, size_t)                                          \
    X(cuMemcpyHtoD, _v2, 3020, CUdeviceptr, const void *, size_t)                                  \
    X(cuMemcpyDtoH, _v2, 3020, void *, CUdeviceptr, size_t)                                        \
    X(cuMemcpyDtoD, _v2, 3020, CUdeviceptr, CUdeviceptr, size_t)                                   \
    X(cuMemcpyAsync, , 4000, CUdeviceptr, CUdeviceptr, size_t, CUstream)                           \
    X(cuMemcpyHtoDAsync, _v2, 3020, CUdeviceptr, const void *, size_t, CUstream)                   \
    X(cuMemcpyDtoHAsync, _v2, 3020, void *, CUdeviceptr, size_t, CUstream)                         \
    X(cuMemcpyDtoDAsync, _v2, 3020, CUdeviceptr, CUdeviceptr, size_t, CUstream)                    \
    X(cuMemcpyBatchAsync, , 12080, CUdeviceptr *, CUdeviceptr *, size_t *, size_t,                 \
      CUmemcpyAttributes *, size_t *, size_t, size_t *, CUstream)                                  \
    X(cuMemcpyBatchAsync, _v2, 13000, CUdeviceptr *, CUdeviceptr *, size_t *, size_t,              \
      CUmemcpyAttributes *, size_t *, size_t, CUstream)                                            \
    X(cuMemsetD8, _v2, 3020, CUdeviceptr, unsigned char, size_t)                                   \
    X(cuMemsetD32, _v2, 3020, CUdeviceptr, unsigned, size_t)                                       \
    X(cuMemsetD8Async, , 3020, CUdeviceptr, unsigned char, size_t, CUstream)                       \
    X(cuMemsetD32Async, , 3020, CUdeviceptr, unsigned, size_t, CUstream)                           \
    X(cuMemGetHandleForAddressRange, , 11070, void *, CUdeviceptr, size_t, CUmemRangeHandleType,   \
      unsigned long long)                                                                          \
    X(cuIpcGetEventHandle, , 4010, CUipcEventHandle *, CUevent)                                    \
    X(cuIpcOpenEventHandle, , 4010, CUevent *, CUipcEventHandle)                                   \
    X(cuMemPoolDestroy, , 11020, CUmemoryPool)                                                     \
    X(cuMemPoolGetAccess, , 11020, CUmemAccess_flags *, CUmemoryPool, CUmemLocation *)             \
    X(cuMemPoolSetAccess, , 11020, CUmemoryPool, const CUmemAccessDesc *, size_t)                  \
    X(cuMemPoolExportPointer, , 11020, CUmemPoolPtrExportData *, CUdeviceptr)                      \
    X(cuMemPoolImportPointer, , 11020, CUdeviceptr *, CUmemoryPool, CUmemPoolPtrExportData *)      \
    X(cuMemPoolExportToShareableHandle, , 11020, void *, CUmemoryPool, CUmemAllocationHandleType,  \
      unsigned long long)                                                                          \
    X(cuMemPoolImportFromShareableHandle, , 11020, CUmemoryPool *, void *,                         \
      CUmemAllocationHandleType, unsigned long long)
