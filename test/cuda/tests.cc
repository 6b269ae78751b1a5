// What the probe cannot show, since a real driver lacks it or may crash on it: the control
// interface, reports of misuse, and killed processes. It runs under with-cuda.
#include "api.h"
#include "cuda_model.h"

#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <sys/mman.h>
#include <thread>
#include <unistd.h>

#define ASSERT_OK(call) ASSERT_EQ(CUDA_SUCCESS, call)

namespace
{

constexpr size_t MIB = 1 << 20;

class CudaModel : public testing::Test
{
protected:
    void SetUp() override
    {
        ASSERT_NE(nullptr, model);
        ASSERT_OK(cuInit(0));
        ASSERT_OK(cuDevicePrimaryCtxRetain(&context, 0));
        ASSERT_OK(cuCtxSetCurrent(context));
        ASSERT_OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
        ASSERT_OK(cuEventCreate(&event, 0));
        ASSERT_OK(cuMemAlloc_v2(&device, 4 * MIB));
        for (int i = 0; i < CUDA_MODEL_NUM_COUNTS; i++) {
            before[i] = model->count(cuda_model_count(i));
        }
    }

    // Every case also shows that a context takes all that it owns with it.
    void TearDown() override
    {
        model->stop_failing();
        model->hold(false);
        ASSERT_OK(cuDevicePrimaryCtxRelease_v2(0));
        for (int i = CUDA_MODEL_PENDING; i < CUDA_MODEL_NUM_COUNTS; i++) {
            EXPECT_EQ(0, model->count(cuda_model_count(i))) << "count " << i;
        }
    }

    uint64_t added(cuda_model_count which) const
    {
        return model->count(which) - before[which];
    }

    int peek(CUdeviceptr address) const
    {
        unsigned char byte;
        return model->peek(&byte, address, 1) ? byte : -1;
    }

    static void increment(void *counter)
    {
        ++*static_cast<std::atomic<int> *>(counter);
    }

    const struct cuda_model *model = cuda_model_find();
    CUcontext context = nullptr;
    CUstream stream = nullptr;
    CUevent event = nullptr;
    CUdeviceptr device = 0;
    uint64_t before[CUDA_MODEL_NUM_COUNTS] = {};
};

TEST_F(CudaModel, CountsCallsCopiesAndWaits)
{
    uint64_t calls = model->calls("cuMemcpyDtoH");
    char host[100];

    ASSERT_OK(cuMemcpyAsync(device, device + MIB, 1000, stream));
    ASSERT_OK(cuStreamSynchronize(stream));
    ASSERT_OK(cuMemcpyDtoH_v2(host, device, sizeof(host)));
    EXPECT_EQ(calls + 1, model->calls("cuMemcpyDtoH"));
    EXPECT_EQ(3, added(CUDA_MODEL_CALLS));
    EXPECT_EQ(2, added(CUDA_MODEL_COPIES));
    EXPECT_EQ(1100, added(CUDA_MODEL_BYTES));
    EXPECT_EQ(1, added(CUDA_MODEL_PAGEABLE_COPIES));
    EXPECT_EQ(2, added(CUDA_MODEL_SYNCS));
}

TEST_F(CudaModel, FailsTheNthCall)
{
    model->fail("cuStreamQuery", 2, 2, CUDA_ERROR_OUT_OF_MEMORY);
    for (int expected : {0, 2, 2, 0}) {
        EXPECT_EQ(CUDA_SUCCESS, cuEventQuery(event));
        EXPECT_EQ(expected, cuStreamQuery(stream));
    }
    model->fail(nullptr, 2, 1, CUDA_ERROR_UNKNOWN);
    EXPECT_EQ(CUDA_SUCCESS, cuStreamQuery(stream));
    EXPECT_EQ(CUDA_ERROR_UNKNOWN, cuEventQuery(event));
    EXPECT_EQ(3, added(CUDA_MODEL_INJECTED));
}

TEST_F(CudaModel, AFaultedCopyEndsItsContext)
{
    std::atomic<int> host_functions{0}, status{0};
    auto note = [](CUstream, CUresult result, void *to) {
        *static_cast<std::atomic<int> *>(to) = result;
    };

    model->hold(true);
    model->fail_copy(1);
    ASSERT_OK(cuMemsetD8Async(device, 1, 1, stream));
    ASSERT_OK(cuLaunchHostFunc(stream, increment, &host_functions));
    ASSERT_OK(cuStreamAddCallback(stream, note, &status, 0));
    ASSERT_OK(cuEventRecord(event, stream));
    model->hold(false);
    while (status == 0) {
        std::this_thread::yield();
    }
    EXPECT_EQ(CUDA_ERROR_ILLEGAL_ADDRESS, status);
    EXPECT_EQ(0, host_functions);
    EXPECT_EQ(CUDA_ERROR_ILLEGAL_ADDRESS, cuEventQuery(event));
    EXPECT_EQ(CUDA_ERROR_ILLEGAL_ADDRESS, cuMemAlloc_v2(&device, 1));
}

TEST_F(CudaModel, HoldsCopiesUntilReleased)
{
    std::atomic<int> host_functions{0};

    model->hold(true);
    ASSERT_OK(cuMemsetD8Async(device, 1, 1, stream));
    ASSERT_OK(cuLaunchHostFunc(stream, increment, &host_functions));
    std::thread waiter([this] { EXPECT_EQ(CUDA_SUCCESS, cuStreamSynchronize(stream)); });
    for (int i = 0; i < 20; i++) {
        EXPECT_EQ(CUDA_ERROR_NOT_READY, cuStreamQuery(stream));
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    EXPECT_NE(1, peek(device));
    EXPECT_EQ(0, host_functions);
    model->hold(false);
    waiter.join();
    EXPECT_EQ(1, peek(device));
    EXPECT_EQ(1, host_functions);
}

TEST_F(CudaModel, ForgottenWorkEndsByItself)
{
    ASSERT_OK(cuMemsetD32Async(device, 0x0201, 4, stream));
    while (model->count(CUDA_MODEL_PENDING) > 0) {
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    EXPECT_EQ(2, peek(device + 13));
}

TEST_F(CudaModel, ABatchReadsEachSourceWhenItsAttributesSay)
{
    unsigned char host[] = {1, 1};
    CUdeviceptr to[] = {device, device + 1}, from[] = {uintptr_t(host), uintptr_t(host + 1)};
    size_t sizes[] = {1, 1}, starts[] = {0, 1};
    CUmemcpyAttributes attributes[2] = {};

    EXPECT_EQ(CUDA_ERROR_INVALID_VALUE,
              cuMemcpyBatchAsync_v2(to, from, sizes, 2, attributes, starts, 2, stream));
    attributes[0].srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    attributes[1].srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL;
    model->hold(true);
    ASSERT_OK(cuMemcpyBatchAsync_v2(to, from, sizes, 2, attributes, starts, 2, stream));
    host[0] = host[1] = 2;
    model->hold(false);
    ASSERT_OK(cuStreamSynchronize(stream));
    EXPECT_EQ(2, peek(device));
    EXPECT_EQ(1, peek(device + 1));
}

TEST_F(CudaModel, ReportsMemoryFreedUnderACopy)
{
    CUdeviceptr pooled;

    model->hold(true);
    ASSERT_OK(cuMemAllocAsync(&pooled, 1, stream));
    ASSERT_OK(cuMemcpyAsync(device, pooled, 1, stream));
    ASSERT_OK(cuMemFree_v2(pooled));
    model->hold(false);
    EXPECT_EQ(CUDA_ERROR_ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
    EXPECT_EQ(1, added(CUDA_MODEL_MISUSES));
}

TEST_F(CudaModel, ReportsStaleHandlesAndCallsFromCallbacks)
{
    ASSERT_OK(cuLaunchHostFunc(
        stream, [](void *) { EXPECT_EQ(CUDA_ERROR_NOT_PERMITTED, cuCtxSynchronize()); }, nullptr));
    ASSERT_OK(cuEventDestroy_v2(event));
    EXPECT_EQ(CUDA_ERROR_INVALID_HANDLE, cuEventQuery(event));
    ASSERT_OK(cuDevicePrimaryCtxReset_v2(0));
    ASSERT_OK(cuDevicePrimaryCtxRetain(&context, 0));
    ASSERT_OK(cuDevicePrimaryCtxRelease_v2(0));
    EXPECT_EQ(CUDA_ERROR_CONTEXT_IS_DESTROYED, cuStreamQuery(stream));
    EXPECT_EQ(3, added(CUDA_MODEL_MISUSES));
}

TEST_F(CudaModel, ANewThreadHasNoContext)
{
    std::thread([] { EXPECT_EQ(CUDA_ERROR_INVALID_CONTEXT, cuCtxSynchronize()); }).join();
}

TEST_F(CudaModel, AFreedAddressReturnsAsHostMemory)
{
    int type;

    ASSERT_OK(cuMemFree_v2(device));
    void *host = mmap(reinterpret_cast<void *>(device), MIB, PROT_READ,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    ASSERT_EQ(device, uintptr_t(host));
    EXPECT_EQ(CUDA_ERROR_INVALID_VALUE,
              cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, device));
    munmap(host, MIB);
}

// The other process of the next case: exports memory of the second GPU, and waits to be killed.
int exporter()
{
    CUcontext context;
    CUdeviceptr address;
    CUipcMemHandle handle;

    alarm(30);
    setenv("CUDA_VISIBLE_DEVICES", "1", 1);
    if (cuInit(0) || cuCtxCreate_v2(&context, 0, 0) || cuMemAlloc_v2(&address, 8 * MIB) ||
        cuMemsetD8_v2(address, 7, 1) || cuCtxSynchronize() || cuIpcGetMemHandle(&handle, address)) {
        return 1;
    }
    pid_t pid = getpid();
    fwrite(&pid, sizeof(pid), 1, stdout);
    fwrite(&handle, sizeof(handle), 1, stdout);
    fflush(stdout);
    return pause();
}

size_t used_on_second_gpu()
{
    size_t available = 0, total = 0;
    CUcontext context;

    EXPECT_EQ(CUDA_SUCCESS, cuCtxCreate_v2(&context, 0, 1));
    EXPECT_EQ(CUDA_SUCCESS, cuMemGetInfo_v2(&available, &total));
    EXPECT_EQ(CUDA_SUCCESS, cuCtxDestroy_v2(context));
    return total - available;
}

TEST_F(CudaModel, AMappingOutlivesItsKilledExporter)
{
    FILE *child = popen("exec /proc/$PPID/exe --exporter", "r");
    CUipcMemHandle handle;
    CUdeviceptr mapped;
    pid_t pid;

    ASSERT_EQ(1, fread(&pid, sizeof(pid), 1, child));
    ASSERT_EQ(1, fread(&handle, sizeof(handle), 1, child));
    EXPECT_EQ(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, cuIpcOpenMemHandle_v2(&mapped, handle, 0));
    ASSERT_OK(cuIpcOpenMemHandle_v2(&mapped, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    kill(pid, SIGKILL);
    pclose(child);

    EXPECT_EQ(7, peek(mapped));
    EXPECT_EQ(1, added(CUDA_MODEL_LIVE_MAPPINGS));
    EXPECT_EQ(8 * MIB, used_on_second_gpu());
    ASSERT_OK(cuIpcCloseMemHandle(mapped));
    EXPECT_EQ(0, used_on_second_gpu());
    EXPECT_EQ(CUDA_ERROR_INVALID_HANDLE,
              cuIpcOpenMemHandle_v2(&mapped, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
}

} // namespace

int main(int argc, char **argv)
{
    if (argc > 1 && std::string(argv[1]) == "--exporter") {
        return exporter();
    }
    testing::InitGoogleTest(&argc, argv);
    return RUN_ALL_TESTS();
}
