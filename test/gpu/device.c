/* The test's own use of the driver: contexts, buffers, their contents, and the model's counts. */
#include "gpu.h"

#include <pthread.h>
#include <sys/mman.h>

#define VMM_PAGE    (2 * MIB)
#define MAX_BUFFERS 1024
#define MAX_GPUS    2

struct driver cu;
const struct cuda_model *model;

static int gpu;
static CUcontext primaries[MAX_GPUS];
static uint64_t counts[CUDA_MODEL_NUM_COUNTS];

static struct buffer {
    char *start; /* NULL in a free entry */
    size_t length;
    kind_t kind;
    int gpu;
} buffers[MAX_BUFFERS];

bool load_driver(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);

    if (driver == NULL) {
        return false;
    }
#define LOOK_UP(name, suffix, ...) cu.name##suffix = dlsym(driver, #name #suffix);
    CUDA_FUNCTIONS(LOOK_UP)
    model = cuda_model_find();
    return true;
}

void use_gpu(int ordinal)
{
    int count;

    if (!load_driver() || cu.cuInit(0) != CUDA_SUCCESS ||
        cu.cuDeviceGetCount(&count) != CUDA_SUCCESS || count <= ordinal) {
        skip(ordinal == 0 ? "there is no GPU" : "there is no second GPU");
    }
    gpu = ordinal;
    if (primaries[gpu] == NULL) {
        OK(cu.cuDevicePrimaryCtxRetain(&primaries[gpu], gpu));
    }
    OK(cu.cuCtxSetCurrent(primaries[gpu]));
}

void reset_gpu(void)
{
    OK(cu.cuDevicePrimaryCtxReset_v2(gpu));
    OK(cu.cuDevicePrimaryCtxRelease_v2(gpu));
    primaries[gpu] = NULL;
    for (struct buffer *buffer = buffers; buffer < buffers + MAX_BUFFERS; buffer++) {
        if (buffer->gpu == gpu && (buffer->kind == DEVICE || buffer->kind == MANAGED)) {
            buffer->start = NULL;
        }
    }
    use_gpu(gpu);
}

void release_gpus(void)
{
    for (struct buffer *buffer = buffers; buffer < buffers + MAX_BUFFERS; buffer++) {
        if (buffer->start != NULL) {
            release(buffer->start);
        }
    }
    for (int i = 0; i < MAX_GPUS; i++) {
        if (primaries[i] != NULL) {
            /* The end of a context would hide what the library has left in it. */
            EXPECT_COUNT(NOW(LIVE_ALLOCATIONS) + NOW(LIVE_MAPPINGS), ==, 0);
            EXPECT_COUNT(NOW(LIVE_STREAMS) + NOW(LIVE_EVENTS), ==, 0);
            OK(cu.cuDevicePrimaryCtxRelease_v2(i));
            primaries[i] = NULL;
        }
    }
}

static CUdeviceptr allocate_vmm(size_t length)
{
    const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, gpu},
                                    CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    const CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                            .requestedHandleTypes =
                                                CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                            .location = access.location};
    CUmemGenericAllocationHandle handle;
    CUdeviceptr start;

    OK(cu.cuMemAddressReserve(&start, length, 0, 0, 0));
    for (size_t offset = 0; offset < length; offset += VMM_PAGE) {
        OK(cu.cuMemCreate(&handle, VMM_PAGE, &properties, 0));
        OK(cu.cuMemMap(start + offset, VMM_PAGE, 0, handle, 0));
        OK(cu.cuMemRelease(handle));
    }
    OK(cu.cuMemSetAccess(start, length, &access, 1));
    return start;
}

char *allocate(kind_t kind, size_t length)
{
    struct buffer *buffer = buffers;
    CUdeviceptr start = 0;

    switch (kind) {
    case DEVICE:
        OK(cu.cuMemAlloc_v2(&start, length));
        break;
    case MANAGED:
        OK(cu.cuMemAllocManaged(&start, length, CU_MEM_ATTACH_GLOBAL));
        break;
    case POOL:
        OK(cu.cuMemAllocAsync(&start, length, NULL));
        OK(cu.cuStreamSynchronize(NULL));
        break;
    case VMM:
        start = allocate_vmm(length);
        break;
    case HOST:
        start = (uintptr_t)mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
                                -1, 0);
        EXPECT((void *)start != MAP_FAILED);
        break;
    }
    while (buffer->start != NULL) {
        EXPECT(++buffer < buffers + MAX_BUFFERS);
    }
    *buffer = (struct buffer){(char *)start, length, kind, gpu};
    return buffer->start;
}

/* Returns NULL for memory that is not from allocate(). */
static struct buffer *find(const char *address)
{
    for (struct buffer *buffer = buffers; buffer < buffers + MAX_BUFFERS; buffer++) {
        if (buffer->start != NULL &&
            (uintptr_t)address - (uintptr_t)buffer->start < buffer->length) {
            return buffer;
        }
    }
    return NULL;
}

void release(char *start)
{
    struct buffer *buffer = find(start);
    CUcontext popped;

    buffer->start = NULL;
    if (buffer->kind == HOST) {
        OK(munmap(start, buffer->length));
        return;
    }
    OK(cu.cuCtxPushCurrent_v2(primaries[buffer->gpu]));
    if (buffer->kind == VMM) {
        for (size_t offset = 0; offset < buffer->length; offset += VMM_PAGE) {
            OK(cu.cuMemUnmap((uintptr_t)start + offset, VMM_PAGE));
        }
        OK(cu.cuMemAddressFree((uintptr_t)start, buffer->length));
    } else {
        OK(cu.cuMemFree_v2((uintptr_t)start));
    }
    OK(cu.cuCtxPopCurrent_v2(&popped));
}

size_t free_gpu_bytes(void)
{
    size_t free_bytes, total;

    OK(cu.cuMemGetInfo_v2(&free_bytes, &total));
    return free_bytes;
}

static char *new_pattern(size_t length, unsigned seed)
{
    const size_t count = length / sizeof(uint64_t) + 1;
    uint64_t *words = malloc(count * sizeof(*words));

    EXPECT(words != NULL);
    for (size_t i = 0; i < count; i++) {
        words[i] = (i + seed * 0x100000001ULL + 1) * 0x9e3779b97f4a7c15ULL;
    }
    return (char *)words;
}

/* The default stream does not wait for the library's, which are non-blocking. */
static void copy(const char *tested, void *dest, const void *source, size_t length)
{
    const struct buffer *buffer = find(tested);
    CUcontext popped;

    if (buffer == NULL || buffer->kind == HOST) {
        memcpy(dest, source, length);
    } else if (model != NULL && tested == source) {
        EXPECT(model->peek(dest, (uintptr_t)source, length));
    } else {
        OK(cu.cuCtxPushCurrent_v2(primaries[buffer->gpu]));
        OK(cu.cuMemcpy((uintptr_t)dest, (uintptr_t)source, length));
        OK(cu.cuStreamSynchronize(NULL));
        OK(cu.cuCtxPopCurrent_v2(&popped));
    }
}

void fill(char *buffer, size_t length, unsigned seed)
{
    char *pattern = new_pattern(length, seed);

    copy(buffer, buffer, pattern, length);
    free(pattern);
}

bool holds(const char *buffer, size_t length, unsigned seed)
{
    char *pattern = new_pattern(length, seed), *seen = malloc(length);

    EXPECT(seen != NULL);
    copy(buffer, seen, buffer, length);
    bool is_same = memcmp(seen, pattern, length) == 0;
    free(pattern);
    free(seen);
    return is_same;
}

void start_counting(void)
{
    for (int i = 0; model != NULL && i < CUDA_MODEL_NUM_COUNTS; i++) {
        counts[i] = model->count(i);
    }
}

void stop_counting(void)
{
    for (int i = 0; model != NULL && i < CUDA_MODEL_NUM_COUNTS; i++) {
        counts[i] = model->count(i) - counts[i];
    }
}

uint64_t counted(enum cuda_model_count which)
{
    return counts[which];
}

static void *release_copies(void *ms)
{
    usleep((uintptr_t)ms * 1000);
    model->hold(false);
    return NULL;
}

void hold_copies_for(unsigned ms)
{
    pthread_t thread;

    model->hold(true);
    OK(pthread_create(&thread, NULL, release_copies, (void *)(uintptr_t)ms));
    OK(pthread_detach(thread));
}

void expect_no_leak(void)
{
    EXPECT_COUNT(NOW(LIVE_ALLOCATIONS), ==, 0);
    EXPECT_COUNT(NOW(LIVE_MAPPINGS), ==, 0);
    EXPECT_COUNT(NOW(LIVE_HANDLES), ==, 0);
    EXPECT_COUNT(NOW(LIVE_CONTEXTS), ==, 0);
    EXPECT_COUNT(NOW(PENDING), ==, 0);
    EXPECT_COUNT(NOW(MISUSES), ==, 0);
}
