/* cuInit(), the settings that it reads, and what the GPUs say of themselves. */
#include "driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>

#define FIRST_PCI_BUS 0xd1

struct settings settings;
uint64_t process_id;

static int num_devices;
static int visible_gpus[MAX_GPUS];
static uint64_t machine_id;

bool device_exists(CUdevice device)
{
    return device >= 0 && device < num_devices;
}

int device_gpu(CUdevice device)
{
    return visible_gpus[device];
}

CUdevice gpu_device(int gpu)
{
    for (CUdevice device = 0; device < num_devices; device++) {
        if (visible_gpus[device] == gpu) {
            return device;
        }
    }
    return -1;
}

static uint64_t setting(const char *name, uint64_t fallback, uint64_t most)
{
    const char *text = getenv(name);
    char *end;

    if (text == NULL || *text == '\0') {
        return fallback;
    }
    uint64_t value = strtoull(text, &end, 10);
    if (*end != '\0' || value > most) {
        fprintf(stderr, "cuda-model: %s is '%s', not a number up to %lu\n", name, text, most);
        abort();
    }
    return value;
}

/* CUDA_VISIBLE_DEVICES counts up to its first entry that is not a GPU's number. */
static void find_devices(int num_gpus)
{
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    char *end;

    list = list ? list : "0,1,2,3,4,5,6,7";
    for (num_devices = 0;; list = end + (*end == ',')) {
        long gpu = strtol(list, &end, 10);

        if (end == list || gpu < 0 || gpu >= num_gpus || gpu_device(gpu) >= 0) {
            return;
        }
        visible_gpus[num_devices++] = gpu;
    }
}

static void shut_down(void)
{
    pthread_mutex_lock(&driver_lock);
    if (driver_state == DRIVER_READY) {
        driver_state = DRIVER_SHUT_DOWN;
    }
    pthread_mutex_unlock(&driver_lock);
}

CUresult cuInit(unsigned flags)
{
    static char folder_copy[256];
    const char *folder = getenv("CUDA_MODEL_DIR");
    struct stat status;

    ENTER(NEEDS_NOTHING);
    REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(driver_state != DRIVER_FORKED, CUDA_ERROR_NOT_INITIALIZED);
    REQUIRE(driver_state != DRIVER_SHUT_DOWN, CUDA_ERROR_DEINITIALIZED);
    if (driver_state == DRIVER_READY) {
        return CUDA_SUCCESS;
    }
    find_devices(setting("CUDA_MODEL_GPUS", 2, MAX_GPUS));
    REQUIRE(folder != NULL && num_devices > 0, CUDA_ERROR_NO_DEVICE);

    /* A test's host with a /dev/shm of its own lacks the folder, and so gets GPUs of its own. */
    mkdir(folder, 0700);
    REQUIRE(stat(folder, &status) == 0, CUDA_ERROR_OPERATING_SYSTEM);
    REQUIRE(getrandom(&process_id, sizeof(process_id), 0) > 0, CUDA_ERROR_OPERATING_SYSTEM);
    machine_id = status.st_dev << 32 ^ status.st_ino;
    snprintf(folder_copy, sizeof(folder_copy), "%s", folder);
    settings = (struct settings){
        .folder = folder_copy,
        .gpu_bytes = setting("CUDA_MODEL_MEMORY_MB", 4096, 1 << 20) << 20,
        .peer_access = setting("CUDA_MODEL_PEER_ACCESS", 1, 1),
        .dmabuf = setting("CUDA_MODEL_DMABUF", 0, 1),
        .unready_queries = setting("CUDA_MODEL_QUERIES", 3, UINT32_MAX),
        .late_ns = setting("CUDA_MODEL_LATE_US", 200000, UINT32_MAX) * 1000,
    };
    gpu_used_bytes(0); /* deletes what dead processes have left */
    TRY(queue_start());
    atexit(shut_down);
    driver_state = DRIVER_READY;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count)
{
    ENTER(NEEDS_INIT);
    *count = num_devices;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    ENTER(NEEDS_INIT);
    REQUIRE(device_exists(ordinal), CUDA_ERROR_INVALID_DEVICE);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device)
{
    ENTER(NEEDS_INIT);
    REQUIRE(device_exists(device), CUDA_ERROR_INVALID_DEVICE);
    snprintf(name, size, "Software GPU");
    return CUDA_SUCCESS;
}

static CUresult get_uuid(CUuuid *uuid, CUdevice device)
{
    REQUIRE(device_exists(device), CUDA_ERROR_INVALID_DEVICE);
    memcpy(uuid, (uint64_t[]){machine_id, device_gpu(device) + 1}, sizeof(*uuid));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device)
{
    ENTER(NEEDS_INIT);
    return get_uuid(uuid, device);
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device)
{
    ENTER(NEEDS_INIT);
    return get_uuid(uuid, device);
}

CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice device)
{
    ENTER(NEEDS_INIT);
    REQUIRE(device_exists(device), CUDA_ERROR_INVALID_DEVICE);
    snprintf(id, size, "0000:%02X:00.0", FIRST_PCI_BUS + device_gpu(device));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    /* The rest are 0: there is no fabric handle, and GPUDirect RDMA is not announced. */
    static const int values[148] = {
        [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = 108,
        [CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY] = 1,
        [CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT] = 3,
        [CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING] = 1,
        [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = 8,
        [CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY] = 1,
        [CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS] = 1,
        [CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM] = 1,
        [CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED] = 1,
        [CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED] = 1,
        [CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED] = 1,
        [CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED] = 1,
    };

    ENTER(NEEDS_INIT);
    REQUIRE(device_exists(device), CUDA_ERROR_INVALID_DEVICE);
    REQUIRE(attribute > 0 && (size_t)attribute < sizeof(values) / sizeof(values[0]),
            CUDA_ERROR_INVALID_VALUE);
    *value = attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID ? FIRST_PCI_BUS + device_gpu(device)
             : attribute == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED ? settings.dmabuf
                                                                  : values[attribute];
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device)
{
    ENTER(NEEDS_INIT);
    REQUIRE(device_exists(device), CUDA_ERROR_INVALID_DEVICE);
    *bytes = settings.gpu_bytes;
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer)
{
    ENTER(NEEDS_INIT);
    REQUIRE(device_exists(device) && device_exists(peer), CUDA_ERROR_INVALID_DEVICE);
    *can = settings.peer_access && device != peer;
    return CUDA_SUCCESS;
}
