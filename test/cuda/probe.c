/*
 * Observes the rules of whichever libcuda.so.1 is loaded, and prints a line for each, saying
 * whether the software driver behaves the same.
 *
 * Usage: probe [--exact]
 * Exits with 1 if a documented rule is broken, with --exact if anything differs, and with 77 if
 * there is no driver or GPU. Each group of rules has a process of its own.
 */
#include "api.h"

#include <dlfcn.h>
#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB         ((size_t)1 << 20)
#define SKIP_STATUS 77

#define POINTER(name, suffix, version, ...) CUresult (*name##suffix)(__VA_ARGS__);
static struct {
    CUDA_FUNCTIONS(POINTER)
} cu;

static bool exact, failed;
static CUcontext primary;
static int peer = -1; /* a socket to the other process of a pair */

static void report(bool is_documented, const char *rule, long long seen, long long modelled)
{
    const char *kind = is_documented ? "documented" : "assumed";

    if (seen == modelled) {
        printf("same     %-10s  %s\n", kind, rule);
    } else {
        printf("DIFFERS  %-10s  %s: %lld here, %lld in the model\n", kind, rule, seen, modelled);
        failed |= is_documented || exact;
    }
}

/* A rule that cuda.h or NVIDIA's notes on synchronisation state. */
static void documented(const char *rule, long long seen, long long modelled)
{
    report(true, rule, seen, modelled);
}

/* A rule that is believed of real drivers, or the model's choice where they have one. */
static void assumed(const char *rule, long long seen, long long modelled)
{
    report(false, rule, seen, modelled);
}

static void must(long long result, const char *call)
{
    if (result != 0) {
        printf("FAILED   %s gave %lld\n", call, result);
        _exit(1);
    }
}

#define MUST(call) must(call, #call)

/* Runs the function in a child process, and gives its exit status, or 128 plus its signal. */
static int in_child(void (*function)(void))
{
    int status;
    pid_t child = fork();

    if (child == 0) {
        failed = false;
        alarm(60);
        function();
        exit(failed);
    }
    MUST(waitpid(child, &status, 0) != child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static void start(void)
{
    MUST(cu.cuInit(0));
    MUST(cu.cuDevicePrimaryCtxRetain(&primary, 0));
    MUST(cu.cuCtxSetCurrent(primary));
}

static CUdeviceptr allocate(size_t size, unsigned char value)
{
    CUdeviceptr address;

    MUST(cu.cuMemAlloc_v2(&address, size));
    MUST(cu.cuMemsetD8_v2(address, value, size));
    MUST(cu.cuCtxSynchronize());
    return address;
}

static unsigned char *allocate_pinned(void)
{
    void *pointer;

    MUST(cu.cuMemHostAlloc(&pointer, 4096, 0));
    return memset(pointer, 0, 4096);
}

static CUstream new_stream(unsigned flags)
{
    CUstream stream;

    MUST(cu.cuStreamCreate(&stream, flags));
    return stream;
}

static CUevent new_event(void)
{
    CUevent event;

    MUST(cu.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    return event;
}

static int byte_on_stream(CUdeviceptr address, CUstream stream)
{
    unsigned char byte;

    MUST(cu.cuMemcpyDtoHAsync_v2(&byte, address, 1, stream));
    MUST(cu.cuStreamSynchronize(stream));
    return byte;
}

static int byte_at(CUdeviceptr address)
{
    return byte_on_stream(address, NULL);
}

static unsigned long long attribute(CUpointer_attribute which, CUdeviceptr address)
{
    unsigned long long value = 0;

    MUST(cu.cuPointerGetAttributes(1, &which, (void *[]){&value}, address));
    return value;
}

static size_t free_bytes(void)
{
    size_t available, total;

    MUST(cu.cuMemGetInfo_v2(&available, &total));
    return available;
}

static void need_a_gpu(void)
{
    exit(cu.cuInit(0) == CUDA_SUCCESS ? 0 : SKIP_STATUS);
}

static void in_forked_child(void)
{
    CUdeviceptr address;

    assumed("a forked child cannot initialise", cu.cuInit(0), CUDA_ERROR_NOT_INITIALIZED);
    assumed("a forked child cannot allocate", cu.cuMemAlloc_v2(&address, 1),
            CUDA_ERROR_NOT_INITIALIZED);
    _exit(failed);
}

static void in_exit_handler(void)
{
    assumed("an early exit handler finds the driver shut down", cu.cuCtxSynchronize(),
            CUDA_ERROR_DEINITIALIZED);
    _exit(failed);
}

static void process_rules(void)
{
    void *function;
    int count, status;

    atexit(in_exit_handler);
    documented("calls fail before cuInit", cu.cuDeviceGetCount(&count), CUDA_ERROR_NOT_INITIALIZED);
    MUST(cu.cuGetProcAddress_v2("cuMemAlloc", &function, 12000, 0, &status));
    assumed("cuGetProcAddress gives the exported function", function == cu.cuMemAlloc_v2, true);
    MUST(cu.cuGetProcAddress_v2("cuCtxGetId", &function, 11000, 0, &status));
    documented("cuGetProcAddress gives NULL for a later function", function == NULL, true);
    documented("cuGetProcAddress refuses a later version",
               cu.cuGetProcAddress_v2("cuInit", &function, 99000, 0, &status),
               CUDA_ERROR_INVALID_VALUE);
    start();
    failed |= in_child(in_forked_child) != 0 && exact;
}

static void context_rules(void)
{
    unsigned long long old_id, new_id;
    CUcontext context, created;
    CUdeviceptr other, pooled;
    CUipcMemHandle handle;
    CUstream stream;

    start();
    CUdeviceptr address = allocate(MIB, 0);
    CUevent event = new_event();
    stream = new_stream(CU_STREAM_NON_BLOCKING);

    MUST(cu.cuCtxPopCurrent_v2(&context));
    documented("allocating needs a context", cu.cuMemAlloc_v2(&other, 1),
               CUDA_ERROR_INVALID_CONTEXT);
    assumed("a range query needs a context", cu.cuMemGetAddressRange_v2(&other, NULL, address),
            CUDA_ERROR_INVALID_CONTEXT);
    assumed("an IPC export needs a context", cu.cuIpcGetMemHandle(&handle, address),
            CUDA_ERROR_INVALID_CONTEXT);
    assumed("a copy on a stream needs a context", cu.cuMemcpyAsync(address, address + 8, 8, stream),
            CUDA_ERROR_INVALID_CONTEXT);
    assumed("recording an event needs no context", cu.cuEventRecord(event, stream), CUDA_SUCCESS);
    assumed("waiting for an event needs no context", cu.cuEventSynchronize(event), CUDA_SUCCESS);
    assumed("pointer attributes need no context",
            attribute(CU_POINTER_ATTRIBUTE_CONTEXT, address) == (uintptr_t)primary, true);

    MUST(cu.cuCtxCreate_v2(&created, 0, 0));
    documented("an event and its stream share a context", cu.cuEventRecord(event, new_stream(0)),
               CUDA_ERROR_INVALID_HANDLE);
    other = allocate(MIB, 0);
    MUST(cu.cuCtxDestroy_v2(created));
    MUST(cu.cuCtxGetCurrent(&context));
    documented("destroying a context pops it", context == NULL, true);
    documented("destroying a context frees its memory",
               attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, other), 0);

    MUST(cu.cuCtxSetCurrent(primary));
    MUST(cu.cuCtxGetId(primary, &old_id));
    MUST(cu.cuMemAllocAsync(&pooled, MIB, stream));
    MUST(cu.cuStreamSynchronize(stream));
    MUST(cu.cuDevicePrimaryCtxReset_v2(0));
    assumed("a reset context is unusable until retained", cu.cuMemAlloc_v2(&other, 1),
            CUDA_ERROR_CONTEXT_IS_DESTROYED);
    MUST(cu.cuDevicePrimaryCtxRetain(&context, 0));
    MUST(cu.cuCtxGetId(context, &new_id));
    assumed("a primary context keeps its handle", context == primary, true);
    assumed("a primary context gets a new id", new_id != old_id, true);
    assumed("pool memory outlives a reset", attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pooled),
            CU_MEMORYTYPE_DEVICE);
    MUST(cu.cuDevicePrimaryCtxRelease_v2(0));
    documented("a reset releases no reference", cu.cuDevicePrimaryCtxRelease_v2(0), CUDA_SUCCESS);
    documented("a release needs a reference", cu.cuDevicePrimaryCtxRelease_v2(0),
               CUDA_ERROR_INVALID_CONTEXT);
}

static void read_device_memory(void)
{
    start();
    signal(SIGSEGV, _exit);
    (void)*(volatile char *)allocate(MIB, 0);
}

static void fault_rules(void)
{
    assumed("the CPU faults on device memory", in_child(read_device_memory), SIGSEGV);
}

static void memory_rules(void)
{
    static char host[8192];
    CUdeviceptr base, managed, pooled;
    CUipcMemHandle handle;
    int ends[2], type;
    size_t size;

    start();
    CUdeviceptr large = allocate(4 * MIB, 0), small = allocate(100, 0), next = allocate(100, 0);
    unsigned long long id = attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, large);

    MUST(pipe(ends));
    assumed("a system call fails on device memory",
            write(ends[1], (void *)large, 1) < 0 ? errno : 0, EFAULT);
    assumed("small allocations share a page", next - small, 512);
    MUST(cu.cuMemGetAddressRange_v2(&base, &size, small + 50));
    documented("a range query gives the allocation", base == small && size == 100, true);
    assumed("a copy cannot leave its allocation", cu.cuMemcpyDtoH_v2(host, small, 600),
            CUDA_ERROR_INVALID_VALUE);
    assumed("the GPU has a size", cu.cuMemAlloc_v2(&base, free_bytes() + 64 * MIB),
            CUDA_ERROR_OUT_OF_MEMORY);
    MUST(cu.cuMemFree_v2(large));
    assumed("a freed address is reused", allocate(4 * MIB, 0) == large, true);
    documented("a buffer id is not reused", attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, large) != id,
               true);

    documented("plain host memory has no type",
               attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (uintptr_t)host), 0);
    assumed("plain host memory has device 0",
            (int)attribute(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (uintptr_t)host), 0);
    documented("the singular query fails on plain host memory",
               cu.cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (uintptr_t)host),
               CUDA_ERROR_INVALID_VALUE);
    MUST(cu.cuMemHostRegister_v2(host, sizeof(host), 0));
    documented("registered memory has type host",
               attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (uintptr_t)host), CU_MEMORYTYPE_HOST);
    documented("registrations cannot overlap", cu.cuMemHostRegister_v2(host + 8, 8, 0),
               CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);

    MUST(cu.cuMemAllocManaged(&managed, MIB, CU_MEM_ATTACH_GLOBAL));
    documented("managed memory has its flag", attribute(CU_POINTER_ATTRIBUTE_IS_MANAGED, managed),
               1);
    assumed("managed memory has type device", attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, managed),
            CU_MEMORYTYPE_DEVICE);
    assumed("managed memory has no IPC handle", cu.cuIpcGetMemHandle(&handle, managed),
            CUDA_ERROR_INVALID_VALUE);
    MUST(cu.cuMemAllocAsync(&pooled, MIB, NULL));
    documented("pool memory has no context", attribute(CU_POINTER_ATTRIBUTE_CONTEXT, pooled), 0);
    documented("pool memory names its pool",
               attribute(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, pooled) != 0, true);
    assumed("pool memory has no IPC handle", cu.cuIpcGetMemHandle(&handle, pooled),
            CUDA_ERROR_INVALID_VALUE);
    assumed("there is no dmabuf",
            cu.cuMemGetHandleForAddressRange(&type, large, 4 * MIB,
                                             CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
            CUDA_ERROR_NOT_SUPPORTED);
}

static void await(void *semaphore)
{
    sem_wait(semaphore);
}

static void post(void *semaphore)
{
    sem_post(semaphore);
}

static void ordering_rules(void)
{
    sem_t gate, done;

    start();
    CUdeviceptr address = allocate(MIB, 1);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING),
             second = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent event = new_event();
    unsigned char *pinned = allocate_pinned();

    sem_init(&gate, 0, 0);
    sem_init(&done, 0, 0);
    documented("an unrecorded event is complete", cu.cuEventQuery(event), CUDA_SUCCESS);
    MUST(cu.cuLaunchHostFunc(stream, await, &gate));
    MUST(cu.cuMemcpyHtoDAsync_v2(address, pinned, 1, stream));
    MUST(cu.cuEventRecord(event, stream));
    documented("a host function blocks its stream", cu.cuEventQuery(event), CUDA_ERROR_NOT_READY);
    MUST(cu.cuStreamWaitEvent(second, event, 0));
    MUST(cu.cuMemcpyDtoHAsync_v2(pinned + 1, address, 1, second));
    MUST(cu.cuLaunchHostFunc(second, post, &done));
    MUST(cu.cuStreamDestroy_v2(stream));
    pinned[0] = 2;
    post(&gate);
    await(&done);
    documented("work ends unasked and in order, also in a destroyed stream", pinned[1], 2);

    MUST(cu.cuMemsetD8Async(address, 3, MIB, NULL));
    documented("a blocking stream waits for the default one",
               byte_on_stream(address, new_stream(0)), 3);
    MUST(cu.cuMemsetD8Async(address, 4, MIB, new_stream(0)));
    documented("the default stream waits for a blocking one", byte_at(address), 4);
}

/* A real GPU is usually quicker than the rules require, so these are expected to differ. */
static void lateness_rules(void)
{
    unsigned char pageable = 2;
    unsigned on = 1;
    int unready = 0;

    start();
    CUdeviceptr address = allocate(MIB, 1);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent event = new_event();
    unsigned char *pinned = allocate_pinned();

    MUST(cu.cuMemcpyHtoD_v2(address, &pageable, 1));
    pageable = 3;
    assumed("a synchronous copy to the GPU lands late", byte_on_stream(address, stream), 1);
    documented("a synchronous copy has read its source", byte_at(address), 2);
    MUST(cu.cuMemcpyHtoDAsync_v2(address, &pageable, 1, stream));
    pageable = 4;
    assumed("an asynchronous copy reads pageable memory late", byte_on_stream(address, stream), 4);

    MUST(cu.cuMemcpyDtoHAsync_v2(pinned, address, 1, stream));
    MUST(cu.cuEventRecord(event, stream));
    assumed("an asynchronous copy writes late", pinned[0], 0);
    while (cu.cuEventQuery(event) == CUDA_ERROR_NOT_READY) {
        unready++;
    }
    assumed("an event is not ready three times", unready, 3);
    documented("a copy has landed when its event says so", pinned[0] != 0, true);

    MUST(cu.cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address));
    pageable = 5;
    MUST(cu.cuMemcpyHtoD_v2(address, &pageable, 1));
    documented("SYNC_MEMOPS makes a synchronous copy land", byte_on_stream(address, stream), 5);
}

/* Forks a second process before either has used the driver, and says whether this is the new one.
 */
static bool fork_peer(void)
{
    int ends[2];

    MUST(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    bool is_new = fork() == 0;

    alarm(60);
    peer = ends[is_new];
    close(ends[!is_new]);
    start();
    return is_new;
}

static void join_peer(void)
{
    int status;

    MUST(wait(&status) < 0);
    failed |= status != 0;
}

/* Lets the other process run until it does the same. */
static void take_turns(CUipcMemHandle *message)
{
    MUST(write(peer, message, sizeof(*message)) < 0);
    MUST(read(peer, message, sizeof(*message)) != sizeof(*message));
}

static void ipc_exporter(void)
{
    CUdeviceptr address = allocate(64 * MIB, 7), mapped;
    CUipcMemHandle handle;

    MUST(cu.cuIpcGetMemHandle(&handle, address + MIB));
    assumed("a handle does not open in its own process",
            cu.cuIpcOpenMemHandle_v2(&mapped, handle, 1), CUDA_ERROR_INVALID_CONTEXT);
    take_turns(&handle);
    documented("a write to a mapping reaches the exporter", byte_at(address + 1), 8);

    size_t before = free_bytes();
    MUST(cu.cuMemFree_v2(address));
    assumed("a mapping keeps freed memory in use", free_bytes() < before + 32 * MIB, true);
    address = allocate(64 * MIB, 9);
    MUST(cu.cuIpcGetMemHandle(&handle, address));
    take_turns(&handle);
}

static void ipc_importer(void)
{
    CUdeviceptr mapped, again;
    CUipcMemHandle handle, old;

    MUST(read(peer, &handle, sizeof(handle)) != sizeof(handle));
    old = handle;
    MUST(cu.cuIpcOpenMemHandle_v2(&mapped, handle, 1));
    MUST(cu.cuIpcOpenMemHandle_v2(&again, handle, 1));
    documented("opening a handle again gives the same address", again == mapped, true);
    MUST(cu.cuIpcCloseMemHandle(again));
    assumed("a handle maps its whole allocation", byte_at(mapped) + byte_at(mapped + 64 * MIB - 1),
            14);
    MUST(cu.cuMemsetD8_v2(mapped + 1, 8, 1));
    MUST(cu.cuCtxSynchronize());
    take_turns(&handle);

    assumed("a mapping still shows the freed memory", byte_at(mapped), 7);
    CUresult result = cu.cuIpcOpenMemHandle_v2(&again, handle, 1);
    assumed("a reused address does not open over its old mapping", result,
            CUDA_ERROR_ALREADY_MAPPED);
    size_t before = free_bytes();
    MUST(cu.cuIpcCloseMemHandle(mapped));
    assumed("closing the mapping frees the memory", free_bytes() > before + 32 * MIB, true);
    assumed("the handle of freed memory does not open", cu.cuIpcOpenMemHandle_v2(&mapped, old, 1),
            CUDA_ERROR_INVALID_HANDLE);
    MUST(cu.cuIpcOpenMemHandle_v2(&mapped, handle, 1));
    documented("a new handle shows the new memory", byte_at(mapped), 9);
    MUST(write(peer, &handle, sizeof(handle)) < 0);
}

static void ipc_rules(void)
{
    if (fork_peer()) {
        ipc_importer();
    } else {
        ipc_exporter();
        join_peer();
    }
}

/* Sends or receives a descriptor. */
static void pass_descriptor(int *fd, bool sending)
{
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(int))];
    } control = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    struct iovec payload = {&(char){0}, 1};
    struct msghdr message = {.msg_iov = &payload,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof(control)};

    memcpy(CMSG_DATA(&control.header), fd, sizeof(*fd));
    MUST((sending ? sendmsg(peer, &message, 0) : recvmsg(peer, &message, 0)) != 1);
    memcpy(fd, CMSG_DATA(&control.header), sizeof(*fd));
}

static const CUmemAccessDesc full_access = {{CU_MEM_LOCATION_TYPE_DEVICE, 0},
                                            CU_MEM_ACCESS_FLAGS_PROT_READWRITE};

static void vmm_exporter(CUmemAllocationProp properties, size_t page)
{
    int by_descriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, fd;
    CUmemGenericAllocationHandle plain, shareable, retained;
    CUdeviceptr base, found;
    CUipcMemHandle handle;
    size_t size;

    MUST(cu.cuMemAddressReserve(&base, 3 * page, 0, 0, 0));
    MUST(cu.cuMemCreate(&plain, page, &properties, 0));
    properties.requestedHandleTypes = by_descriptor;
    MUST(cu.cuMemCreate(&shareable, page, &properties, 0));
    MUST(cu.cuMemMap(base, page, 0, plain, 0));
    MUST(cu.cuMemMap(base + page, page, 0, shareable, 0));
    assumed("a VMM mapping needs access rights", cu.cuMemsetD8_v2(base, 1, 1),
            CUDA_ERROR_INVALID_VALUE);
    MUST(cu.cuMemSetAccess(base, 2 * page, &full_access, 1));
    MUST(cu.cuMemcpyHtoD_v2(base + page - 1, (char[]){5, 6}, 2));
    assumed("a copy may cross VMM mappings", byte_at(base + page), 6);
    MUST(cu.cuMemGetAddressRange_v2(&found, &size, base + page + 1));
    documented("a range query gives one VMM mapping", found == base + page && size == page, true);
    documented("the range attribute gives the reservation",
               attribute(CU_POINTER_ATTRIBUTE_RANGE_SIZE, base + page) == 3 * page, true);
    documented("VMM memory has no context", attribute(CU_POINTER_ATTRIBUTE_CONTEXT, base), 0);
    assumed("each VMM mapping has a buffer id",
            attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, base) !=
                attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, base + page),
            true);
    assumed("VMM memory has no legacy IPC handle", cu.cuIpcGetMemHandle(&handle, base),
            CUDA_ERROR_INVALID_VALUE);
    assumed("VMM memory refuses SYNC_MEMOPS",
            cu.cuPointerSetAttribute(&(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, base),
            CUDA_ERROR_NOT_SUPPORTED);
    assumed("only shareable VMM memory is exported",
            cu.cuMemExportToShareableHandle(&fd, plain, by_descriptor, 0),
            CUDA_ERROR_INVALID_VALUE);

    MUST(cu.cuMemRelease(shareable));
    MUST(cu.cuMemRetainAllocationHandle(&retained, (void *)(base + page + 1)));
    documented("a mapping gives back its handle", retained == shareable, true);
    MUST(cu.cuMemExportToShareableHandle(&fd, retained, by_descriptor, 0));
    MUST(cu.cuMemRelease(retained));
    MUST(cu.cuMemUnmap(base + page, page));
    pass_descriptor(&fd, true);
}

static void vmm_importer(size_t page)
{
    CUmemGenericAllocationHandle handle;
    CUdeviceptr base;
    int fd = -1;

    pass_descriptor(&fd, false);
    MUST(cu.cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)fd,
                                           CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    close(fd);
    MUST(cu.cuMemAddressReserve(&base, page, 0, 0, 0));
    MUST(cu.cuMemMap(base, page, 0, handle, 0));
    MUST(cu.cuMemRelease(handle));
    MUST(cu.cuMemSetAccess(base, page, &full_access, 1));
    documented("a descriptor shares VMM memory, and keeps it alive", byte_at(base), 6);
}

static void vmm_rules(void)
{
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .location = full_access.location};
    bool is_importer = fork_peer();
    size_t page;

    MUST(cu.cuMemGetAllocationGranularity(&page, &properties, 0));
    if (is_importer) {
        vmm_importer(page);
    } else {
        assumed("VMM pages have 2 MiB", page, 2 * MIB);
        vmm_exporter(properties, page);
        join_peer();
    }
}

int main(int argc, char **argv)
{
    static void (*const groups[])(void) = {process_rules, context_rules,  fault_rules,
                                           memory_rules,  ordering_rules, lateness_rules,
                                           ipc_rules,     vmm_rules};

    exact = argc > 1 && strcmp(argv[1], "--exact") == 0;
    setvbuf(stdout, NULL, _IOLBF, 0);

    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (driver == NULL) {
        puts("there is no CUDA driver");
        return SKIP_STATUS;
    }
#define LOOK_UP(name, suffix, ...) cu.name##suffix = dlsym(driver, #name #suffix);
    CUDA_FUNCTIONS(LOOK_UP)
    if (cu.cuCtxGetId == NULL || in_child(need_a_gpu) != 0) {
        puts("there is no GPU with a driver for CUDA 12 or later");
        return SKIP_STATUS;
    }
    for (size_t i = 0; i < sizeof(groups) / sizeof(groups[0]); i++) {
        int status = in_child(groups[i]);

        if (status > 128) {
            printf("FAILED   the rules after the last one above, by signal %d\n", status - 128);
        }
        failed |= status != 0;
    }
    return failed;
}
