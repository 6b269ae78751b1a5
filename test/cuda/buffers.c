#include "buffers.h"

#include "api.h"
#include "cuda_model.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_GPUS 8

#define DRIVER_POINTER(name, suffix, ...) __typeof__(name##suffix) *name##suffix;
#define DRIVER_LOOK_UP(name, suffix, ...) cu.name##suffix = dlsym(driver, #name #suffix);
#define CALL(function, ...)               check(#function, cu.function(__VA_ARGS__))

const char *const gpu_kind_names[] = {"host", "pinned", "device", "managed", "pool", "vmm"};

static struct {
    CUDA_FUNCTIONS(DRIVER_POINTER)
} cu;
static const struct cuda_model *model;
static int gpus;

static void check(const char *function, CUresult result)
{
    if (result != CUDA_SUCCESS) {
        fprintf(stderr, "the test's own call of %s gave %d\n", function, result);
        abort();
    }
}

static void start_driver(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);

    if (driver != NULL) {
        CUDA_FUNCTIONS(DRIVER_LOOK_UP)
        if (cu.cuInit(0) == CUDA_SUCCESS) {
            CALL(cuDeviceGetCount, &gpus);
        }
        model = cuda_model_find();
    }
}

int gpu_count(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, start_driver);
    return gpus < MAX_GPUS ? gpus : MAX_GPUS;
}

static void enter(int gpu)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static CUcontext contexts[MAX_GPUS];
    CUdevice device;

    pthread_mutex_lock(&lock);
    if (contexts[gpu] == NULL) {
        CALL(cuDeviceGet, &device, gpu);
        CALL(cuDevicePrimaryCtxRetain, &contexts[gpu], device);
    }
    pthread_mutex_unlock(&lock);
    CALL(cuCtxPushCurrent_v2, contexts[gpu]);
}

static void leave(void)
{
    CUcontext context;

    CALL(cuCtxPopCurrent_v2, &context);
}

/* A VMM buffer is `count` mappings of one granule each, and starts `lead` bytes into the first. */
struct vmm_layout {
    CUmemAllocationProp properties;
    size_t granule, count, lead;
};

static struct vmm_layout vmm_layout_of(const struct gpu_buffer *buffer)
{
    struct vmm_layout layout = {
        .properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                       .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                       .location = {CU_MEM_LOCATION_TYPE_DEVICE, buffer->gpu}}};
    const size_t first_half = buffer->size / 16 * 8; /* which keeps the buffer aligned */

    CALL(cuMemGetAllocationGranularity, &layout.granule, &layout.properties, 0);
    layout.count = 2 * ((buffer->size - first_half) / layout.granule + 1);
    layout.lead = layout.count / 2 * layout.granule - first_half;
    return layout;
}

static CUdeviceptr vmm_allocate(const struct gpu_buffer *buffer)
{
    const struct vmm_layout layout = vmm_layout_of(buffer);
    const CUmemAccessDesc access = {layout.properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle;
    CUdeviceptr start;

    CALL(cuMemAddressReserve, &start, layout.count * layout.granule, 0, 0, 0);
    for (size_t i = 0; i < layout.count; i++) {
        CALL(cuMemCreate, &handle, layout.granule, &layout.properties, 0);
        CALL(cuMemMap, start + i * layout.granule, layout.granule, 0, handle, 0);
        CALL(cuMemRelease, handle);
    }
    CALL(cuMemSetAccess, start, layout.count * layout.granule, &access, 1);
    return start + layout.lead;
}

static void vmm_free(const struct gpu_buffer *buffer)
{
    const struct vmm_layout layout = vmm_layout_of(buffer);
    const CUdeviceptr start = (uintptr_t)buffer->address - layout.lead;

    for (size_t i = 0; i < layout.count; i++) {
        CALL(cuMemUnmap, start + i * layout.granule, layout.granule);
    }
    CALL(cuMemAddressFree, start, layout.count * layout.granule);
}

struct gpu_buffer gpu_allocate(enum gpu_kind kind, int gpu, size_t size)
{
    struct gpu_buffer buffer = {kind, gpu, NULL, size};
    CUdeviceptr address = 0;
    void *host = NULL;

    size += size == 0; /* the driver refuses 0 */
    enter(gpu);
    if (kind == GPU_KIND_HOST) {
        host = malloc(size);
    } else if (kind == GPU_KIND_PINNED) {
        CALL(cuMemAllocHost_v2, &host, size);
    } else if (kind == GPU_KIND_DEVICE) {
        CALL(cuMemAlloc_v2, &address, size);
    } else if (kind == GPU_KIND_MANAGED) {
        CALL(cuMemAllocManaged, &address, size, CU_MEM_ATTACH_GLOBAL);
    } else if (kind == GPU_KIND_POOL) {
        CALL(cuMemAllocAsync, &address, size, NULL);
        CALL(cuStreamSynchronize, NULL);
    } else {
        address = vmm_allocate(&buffer);
    }
    leave();
    buffer.address = host != NULL ? host : (void *)(uintptr_t)address;
    return buffer;
}

void gpu_free(const struct gpu_buffer *buffer)
{
    enter(buffer->gpu);
    if (buffer->kind == GPU_KIND_HOST) {
        free(buffer->address);
    } else if (buffer->kind == GPU_KIND_PINNED) {
        CALL(cuMemFreeHost, buffer->address);
    } else if (buffer->kind == GPU_KIND_POOL) {
        CALL(cuMemFreeAsync, (uintptr_t)buffer->address, NULL);
        CALL(cuStreamSynchronize, NULL);
    } else if (buffer->kind == GPU_KIND_VMM) {
        vmm_free(buffer);
    } else {
        CALL(cuMemFree_v2, (uintptr_t)buffer->address);
    }
    leave();
}

static bool is_host(const struct gpu_buffer *buffer)
{
    return buffer->kind == GPU_KIND_HOST || buffer->kind == GPU_KIND_PINNED;
}

/* These two use the default stream, which does not wait for the library's non-blocking ones. */

void gpu_read(const struct gpu_buffer *buffer, size_t offset, void *bytes, size_t size)
{
    const CUdeviceptr address = (uintptr_t)buffer->address + offset;

    if (size == 0) {
        return;
    }
    if (is_host(buffer)) {
        memcpy(bytes, buffer->address + offset, size);
    } else if (model == NULL || !model->peek(bytes, address, size)) {
        enter(buffer->gpu);
        CALL(cuMemcpyDtoH_v2, bytes, address, size);
        leave();
    }
}

void gpu_write(const struct gpu_buffer *buffer, size_t offset, const void *bytes, size_t size)
{
    if (size == 0) {
        return;
    }
    if (is_host(buffer)) {
        memcpy(buffer->address + offset, bytes, size);
    } else {
        enter(buffer->gpu);
        CALL(cuMemcpyHtoD_v2, (uintptr_t)buffer->address + offset, bytes, size);
        CALL(cuStreamSynchronize, NULL);
        leave();
    }
}

struct gpu_export gpu_export(const struct gpu_buffer *buffer)
{
    struct gpu_export exported = {.size = buffer->size};
    CUipcMemHandle handle;

    enter(buffer->gpu);
    CALL(cuIpcGetMemHandle, &handle, (uintptr_t)buffer->address);
    leave();
    memcpy(exported.handle, &handle, sizeof(handle));
    return exported;
}

struct gpu_buffer gpu_import(const struct gpu_export *exported, int gpu)
{
    CUipcMemHandle handle;
    CUdeviceptr address;

    memcpy(&handle, exported->handle, sizeof(handle));
    enter(gpu);
    if (cu.cuIpcOpenMemHandle_v2(&address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) != 0) {
        address = 0;
    }
    leave();
    return (struct gpu_buffer){GPU_KIND_DEVICE, gpu, (void *)(uintptr_t)address, exported->size};
}
