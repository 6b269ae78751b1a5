/* Calls that other libraries link with, and that a real driver may refuse too. */
#include "driver.h"

#define UNSUPPORTED(name, ...)                                                                     \
    CUresult name(__VA_ARGS__)                                                                     \
    {                                                                                              \
        ENTER(NEEDS_INIT);                                                                         \
        return CUDA_ERROR_NOT_SUPPORTED;                                                           \
    }

UNSUPPORTED(cuIpcGetEventHandle, CUipcEventHandle *handle, CUevent event)
UNSUPPORTED(cuIpcOpenEventHandle, CUevent *event, CUipcEventHandle handle)
UNSUPPORTED(cuMemPoolDestroy, CUmemoryPool pool)
UNSUPPORTED(cuMemPoolGetAccess, CUmemAccess_flags *flags, CUmemoryPool pool,
            CUmemLocation *location)
UNSUPPORTED(cuMemPoolSetAccess, CUmemoryPool pool, const CUmemAccessDesc *rights, size_t count)
UNSUPPORTED(cuMemPoolExportPointer, CUmemPoolPtrExportData *data, CUdeviceptr address)
UNSUPPORTED(cuMemPoolImportPointer, CUdeviceptr *address, CUmemoryPool pool,
            CUmemPoolPtrExportData *data)
UNSUPPORTED(cuMemPoolExportToShareableHandle, void *shareable, CUmemoryPool pool,
            CUmemAllocationHandleType type, unsigned long long flags)
UNSUPPORTED(cuMemPoolImportFromShareableHandle, CUmemoryPool *pool, void *shareable,
            CUmemAllocationHandleType type, unsigned long long flags)
