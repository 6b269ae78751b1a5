/*
 * A libnvidia-ml.so.1 with what stock UCX asks of it. It reports NVLinks, since without them
 * stock UCX does no gets by IPC.
 */
#include <stdint.h>
#include <stdlib.h>

enum {
    SUCCESS = 0,
    NOT_SUPPORTED = 3,
    TYPE_UNSIGNED = 1,
    FIELD_NVLINK_COUNT = 91,
    NUM_NVLINKS = 12
};

struct field {
    unsigned id, scope;
    long long time, latency;
    int type, result;
    uint64_t value;
};

int nvmlInit_v2(void)
{
    return SUCCESS;
}

int nvmlShutdown(void)
{
    return SUCCESS;
}

const char *nvmlErrorString(int result)
{
    return result == SUCCESS ? "success" : "not supported";
}

int nvmlDeviceGetCount_v2(unsigned *count)
{
    const char *gpus = getenv("CUDA_MODEL_GPUS");

    *count = gpus && *gpus ? atoi(gpus) : 2;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device)
{
    *device = index + 1;
    return SUCCESS;
}

int nvmlDeviceGetFieldValues(uintptr_t device, int count, struct field *fields)
{
    for (struct field *field = fields; field < fields + count; field++) {
        field->result = SUCCESS;
        field->type = TYPE_UNSIGNED;
        field->value = field->id == FIELD_NVLINK_COUNT ? NUM_NVLINKS : 0;
    }
    return SUCCESS;
}

/* Stock UCX only asks whether the link has another end. */
int nvmlDeviceGetNvLinkRemotePciInfo_v2(uintptr_t device, unsigned link, void *pci)
{
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(uintptr_t device, void *pci)
{
    return NOT_SUPPORTED;
}

int nvmlDeviceGetGpuFabricInfoV(uintptr_t device, void *fabric)
{
    return NOT_SUPPORTED;
}
