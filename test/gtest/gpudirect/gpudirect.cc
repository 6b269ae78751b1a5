// RC on GPU memory. It runs under with-model and with-cuda, with MLX5_MODEL_PEERMEM or the two
// DMABUF settings, and at least two devices. The model shows a NIC's writes to a GPU only after a
// read of that GPU, so each check of data also shows that the transfer has ended with one.
#include "../../cuda/api.h"
#include "../../cuda/cuda_model.h"
#include "../../model/mlx5_model.h"

#include <ucp/api/ucpx.h>
#include <ucs/debug/log_def.h>

#include <gtest/gtest.h>

#include <chrono>
#include <mutex>
#include <random>
#include <sys/wait.h>
#include <unistd.h>
#include <utility>

#define ASSERT_OK(call) ASSERT_EQ(0, int(call))

namespace
{

constexpr size_t KIB = 1024, MIB = KIB * KIB;

using Bytes = std::string;

Bytes pattern(size_t length)
{
    static std::mt19937_64 random;
    Bytes bytes(length + 8, 0);
    for (size_t i = 0; i < length; i += 8) {
        const uint64_t word = random();
        memcpy(&bytes[i], &word, 8);
    }
    bytes.resize(length);
    return bytes;
}

std::mutex complaints_lock;
std::vector<std::string> complaints;

ucs_log_func_rc_t note_complaint(const char *, unsigned, const char *, ucs_log_level_t level,
                                 const ucs_log_component_config_t *, const char *format, va_list ap)
{
    char text[512];
    if (level > UCS_LOG_LEVEL_WARN) {
        return UCS_LOG_FUNC_RC_CONTINUE;
    }
    vsnprintf(text, sizeof(text), format, ap);
    const std::lock_guard<std::mutex> guard(complaints_lock);
    complaints.push_back(text);
    return UCS_LOG_FUNC_RC_STOP;
}

struct Side {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep;
};

class GpuDirect : public testing::Test
{
protected:
    void SetUp() override
    {
        ASSERT_TRUE(nic != nullptr && driver != nullptr);
        ASSERT_OK(cuInit(0));
        for (int gpu = 0; gpu < 2; gpu++) {
            ASSERT_OK(cuDevicePrimaryCtxRetain(&gpus[gpu], gpu));
        }
        ucs_log_push_handler(note_complaint);
        misuses = driver->count(CUDA_MODEL_MISUSES);
        free_at_start = free_bytes();
    }

    void TearDown() override
    {
        for (ucp_rkey_h rkey : rkeys) {
            ucp_rkey_destroy(rkey);
        }
        for (Side *side : {&a, &b}) {
            if (side->worker != nullptr) {
                ucp_worker_destroy(side->worker);
                ucp_cleanup(side->context);
            }
        }
        for (const std::string &name : settings) {
            unsetenv(name.c_str());
        }
        ucs_log_pop_handler();
        EXPECT_EQ(std::vector<std::string>(), std::exchange(complaints, {}));
        EXPECT_EQ(misuses, driver->count(CUDA_MODEL_MISUSES));
        for (int gpu = 0; gpu < 2; gpu++) {
            ASSERT_OK(cuDevicePrimaryCtxReset_v2(gpu));
            ASSERT_OK(cuDevicePrimaryCtxRelease_v2(gpu));
        }
    }

    void set(const char *name, const char *value)
    {
        setenv(name, value, 1);
        settings.push_back(name);
    }

    // Each side's thread has that GPU's context while it makes its worker; -1 is none.
    void connect(int gpu_a = -1, int gpu_b = -1, bool handles_errors = false)
    {
        ucp_params_t params = {};
        params.field_mask = UCP_PARAM_FIELD_FEATURES;
        params.features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64;
        const ucp_worker_params_t worker_params = {};
        for (auto [side, gpu] : {std::pair(&a, gpu_a), {&b, gpu_b}}) {
            ASSERT_OK(cuCtxSetCurrent(gpu < 0 ? nullptr : gpus[gpu]));
            ASSERT_OK(ucp_init(&params, nullptr, &side->context));
            ASSERT_OK(ucp_worker_create(side->context, &worker_params, &side->worker));
        }
        for (auto [side, peer] : {std::pair(&a, &b), {&b, &a}}) {
            ucp_address_t *address;
            size_t length;
            ASSERT_OK(ucp_worker_get_address(peer->worker, &address, &length));
            ucp_ep_params_t ep_params = {};
            ep_params.field_mask =
                UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
            ep_params.address = address;
            ep_params.err_mode =
                handles_errors ? UCP_ERR_HANDLING_MODE_FAILOVER : UCP_ERR_HANDLING_MODE_NONE;
            ASSERT_OK(ucp_ep_create(side->worker, &ep_params, &side->ep));
            ucp_worker_release_address(peer->worker, address);
        }
    }

    template <typename Condition> bool progress_until(Condition is_met)
    {
        const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
        while (!is_met()) {
            if (std::chrono::steady_clock::now() > deadline) {
                return false;
            }
            if (ucp_worker_progress(a.worker) + ucp_worker_progress(b.worker) == 0) {
                usleep(50);
            }
        }
        return true;
    }

    ucs_status_t wait(ucs_status_ptr_t request)
    {
        if (!UCS_PTR_IS_PTR(request)) {
            return UCS_PTR_STATUS(request);
        }
        progress_until([&] { return ucp_request_check_status(request) != UCS_INPROGRESS; });
        const ucs_status_t status = ucp_request_check_status(request);
        ucp_request_free(request);
        return status;
    }

    static void forget(ucs_status_ptr_t request)
    {
        ASSERT_FALSE(UCS_PTR_IS_ERR(request));
        if (request != nullptr) {
            ucp_request_free(request);
        }
    }

    char *allocate(size_t length, int gpu = 0)
    {
        CUdeviceptr address = 0;
        EXPECT_EQ(0, cuCtxSetCurrent(gpus[gpu]) ?: cuMemAlloc_v2(&address, length));
        return (char *)address;
    }

    char *host(size_t length)
    {
        host_buffers.emplace_back(new char[length]());
        return host_buffers.back().get();
    }

    bool is_on_gpu(const char *buffer) const
    {
        char byte;
        return driver->peek(&byte, (uintptr_t)buffer, 1);
    }

    Bytes fill(char *buffer, size_t length)
    {
        Bytes bytes = pattern(length);
        if (is_on_gpu(buffer)) {
            EXPECT_EQ(0, cuMemcpyHtoD_v2((uintptr_t)buffer, bytes.data(), length));
            EXPECT_EQ(0, cuCtxSynchronize());
            own_copies++;
        } else {
            memcpy(buffer, bytes.data(), length);
        }
        return bytes;
    }

    bool holds(const char *buffer, const Bytes &expected) const
    {
        Bytes bytes(expected.size(), 0);
        if (!driver->peek(bytes.data(), (uintptr_t)buffer, bytes.size())) {
            memcpy(bytes.data(), buffer, bytes.size());
        }
        return bytes == expected;
    }

    ucp_mem_h map(const Side &side, void *buffer, size_t length, unsigned prot = ~0U)
    {
        ucp_mem_map_params_t params = {};
        params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                            UCP_MEM_MAP_PARAM_FIELD_PROT;
        params.address = buffer;
        params.length = length;
        params.prot = prot;
        ucp_mem_h memh = nullptr;
        EXPECT_EQ(UCS_OK, ucp_mem_map(side.context, &params, &memh));
        return memh;
    }

    // Maps a buffer at b, and gives a's key to it.
    ucp_rkey_h expose(void *buffer, size_t length, unsigned prot = ~0U)
    {
        const ucp_memh_pack_params_t params = {};
        ucp_rkey_h rkey = nullptr;
        void *packed;
        size_t size;
        EXPECT_EQ(UCS_OK, ucp_memh_pack(map(b, buffer, length, prot), &params, &packed, &size));
        EXPECT_EQ(UCS_OK, ucp_ep_rkey_unpack(a.ep, packed, &rkey));
        ucp_memh_buffer_release(packed, nullptr);
        rkeys.push_back(rkey);
        return rkey;
    }

    void send(char *to, char *from, size_t length)
    {
        const Bytes bytes = fill(from, length);
        void *sent = ucp_tag_send_nbx(a.ep, from, length, 1, &plain);
        ASSERT_OK(wait(ucp_tag_recv_nbx(b.worker, to, length, 1, ~0UL, &plain)));
        EXPECT_TRUE(holds(to, bytes)) << length;
        ASSERT_OK(wait(sent));
    }

    void put(char *to, ucp_rkey_h rkey, char *from, size_t length)
    {
        const Bytes bytes = fill(from, length);
        forget(ucp_put_nbx(a.ep, from, length, (uintptr_t)to, rkey, &plain));
        ASSERT_OK(wait(ucp_ep_flush_nbx(a.ep, &plain)));
        EXPECT_TRUE(holds(to, bytes)) << length;
    }

    void get(char *to, char *from, ucp_rkey_h rkey, size_t length)
    {
        const Bytes bytes = fill(from, length);
        ASSERT_OK(wait(ucp_get_nbx(a.ep, to, length, (uintptr_t)from, rkey, &plain)));
        EXPECT_TRUE(holds(to, bytes)) << length;
    }

    // The GPU's copies since the start of the case, other than those of fill().
    uint64_t copies() const
    {
        return driver->count(CUDA_MODEL_COPIES) - copies_at_start - own_copies;
    }

    uint64_t count(mlx5_model_count which, int device = MLX5_MODEL_ANY) const
    {
        return nic->count(device, which);
    }

    size_t free_bytes()
    {
        size_t free = 0, total;
        EXPECT_EQ(0, cuCtxSetCurrent(gpus[0]) ?: cuMemGetInfo_v2(&free, &total));
        return free;
    }

    static int nearest_nic(int gpu)
    {
        return atoi(getenv("MLX5_MODEL_DEVICES") ?: "1") - 1 - gpu;
    }

    // Runs a transfer of a mebibyte, and checks which NIC has moved its data to and from each GPU.
    template <typename Transfer> void expect_nics(int source, int target, Transfer transfer)
    {
        const uint64_t read = count(MLX5_MODEL_GPU_READ_BYTES, source);
        const uint64_t written = count(MLX5_MODEL_GPU_WRITE_BYTES, target);
        transfer();
        EXPECT_TRUE(source < 0 || count(MLX5_MODEL_GPU_READ_BYTES, source) - read >= MIB);
        EXPECT_TRUE(target < 0 || count(MLX5_MODEL_GPU_WRITE_BYTES, target) - written == MIB);
    }

    const mlx5_model *const nic = mlx5_model_find();
    const cuda_model *const driver = cuda_model_find();
    const uint64_t copies_at_start = driver != nullptr ? driver->count(CUDA_MODEL_COPIES) : 0;
    const ucp_request_param_t plain = {};
    uint64_t own_copies = 0, misuses = 0;
    size_t free_at_start = 0;
    CUcontext gpus[2] = {};
    Side a = {}, b = {};
    std::vector<ucp_rkey_h> rkeys;
    std::vector<std::string> settings;
    std::vector<std::unique_ptr<char[]>> host_buffers;
};

TEST_F(GpuDirect, ARendezvousNeedsNoCopy)
{
    connect();
    const uint64_t on_gpu = count(MLX5_MODEL_GPU_REGISTRATION);
    const uint64_t relaxed = count(MLX5_MODEL_RELAXED_REGISTRATION);
    const uint64_t by_dmabuf = count(MLX5_MODEL_DMABUF_REGISTRATION);
    char *from = allocate(2 * MIB), *to = allocate(2 * MIB), *in_host = host(2 * MIB);
    for (size_t length : {16 * KIB, MIB + 1}) {
        send(to + 3, from + 5, length);
        send(in_host, from + 5, length);
    }
    send(to, in_host, 2 * MIB);
    EXPECT_EQ(0, copies());

    // The sender's buffer is registered once, and the receiver's once for each NIC that is used.
    const uint64_t made = count(MLX5_MODEL_GPU_REGISTRATION) - on_gpu;
    EXPECT_TRUE(made >= 2 && made <= 4) << made;

    // libibverbs passes relaxed ordering on to the model only with a dma-buf.
    if (getenv("MLX5_MODEL_DMABUF") != nullptr) {
        EXPECT_EQ(made, count(MLX5_MODEL_DMABUF_REGISTRATION) - by_dmabuf);
        EXPECT_EQ(made, count(MLX5_MODEL_RELAXED_REGISTRATION) - relaxed);
    }
}

TEST_F(GpuDirect, AReceiverReadsEvenIfPutsAreAskedFor)
{
    set("UCX_RNDV_SCHEME", "put_zcopy");
    connect();
    send(allocate(2 * MIB), host(2 * MIB), 2 * MIB);
    send(allocate(MIB), allocate(MIB), MIB);
    EXPECT_EQ(0, copies());
}

TEST_F(GpuDirect, SmallPoolAndVmmAllocationsNeedNoCopy)
{
    connect();
    allocate(100); // so that the next does not start a page
    char *small = allocate(20000);

    CUdeviceptr pooled, reserved;
    const CUmemLocation location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = location;
    const CUmemAccessDesc rights = {location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    ASSERT_OK(cuMemAllocAsync(&pooled, 20000, nullptr));
    ASSERT_OK(cuMemAddressReserve(&reserved, 4 * MIB, 0, 0, 0));
    for (size_t offset : {0 * MIB, 2 * MIB}) {
        CUmemGenericAllocationHandle handle;
        ASSERT_OK(cuMemCreate(&handle, 2 * MIB, &properties, 0));
        ASSERT_OK(cuMemMap(reserved + offset, 2 * MIB, 0, handle, 0));
        ASSERT_OK(cuMemRelease(handle));
    }
    ASSERT_OK(cuMemSetAccess(reserved, 4 * MIB, &rights, 1));

    char *across = (char *)reserved + 2 * MIB - 7777;
    send(across, small, 20000);
    send((char *)pooled, across, 20000);
    send(small, (char *)pooled, 20000);
    EXPECT_EQ(0, copies());
    ASSERT_OK(cuMemUnmap(reserved, 4 * MIB));
    ASSERT_OK(cuMemAddressFree(reserved, 4 * MIB));
    ASSERT_OK(cuMemFree_v2(pooled));
}

TEST_F(GpuDirect, ManagedMemoryIsNeverPinned)
{
    connect();
    CUdeviceptr from, to;
    ASSERT_OK(cuCtxSetCurrent(gpus[0]));
    ASSERT_OK(cuMemAllocManaged(&from, MIB, CU_MEM_ATTACH_GLOBAL));
    ASSERT_OK(cuMemAllocManaged(&to, MIB, CU_MEM_ATTACH_GLOBAL));
    const uint64_t registered = count(MLX5_MODEL_REGISTRATION);
    ucp_rkey_h rkey = expose((void *)to, MIB);
    EXPECT_EQ(registered, count(MLX5_MODEL_REGISTRATION));

    const uint64_t moved = count(MLX5_MODEL_READ_BYTES) + count(MLX5_MODEL_WRITE_BYTES);
    send((char *)to, (char *)from, MIB);
    put((char *)to, rkey, (char *)from, MIB);
    EXPECT_EQ(moved, count(MLX5_MODEL_READ_BYTES) + count(MLX5_MODEL_WRITE_BYTES));
}

TEST_F(GpuDirect, PutsAndGetsNeedNoCopy)
{
    connect();
    nic->reorder_writes(200);
    for (int kinds = 1; kinds < 4; kinds++) {
        char *local = kinds & 1 ? allocate(MIB) : host(MIB);
        char *remote = kinds & 2 ? allocate(MIB) : host(MIB);
        ucp_rkey_h rkey = expose(remote, MIB);
        for (size_t length : {size_t(1), size_t(8), 4 * KIB, 300 * KIB}) {
            put(remote + 1, rkey, local + 2, length);
            get(local + 2, remote + 1, rkey, length);
        }
    }
    nic->reorder_writes(0);
    EXPECT_EQ(0, copies());
}

TEST_F(GpuDirect, ManySmallPutsAndAListNeedNoCopy)
{
    constexpr size_t COUNT = 100, LENGTH = 100;
    connect();
    char *from = allocate(2 * COUNT * LENGTH);
    char *to[] = {allocate(COUNT * LENGTH), allocate(COUNT * LENGTH, 1)};
    const ucp_rkey_h keys[] = {expose(to[0], COUNT * LENGTH), expose(to[1], COUNT * LENGTH)};

    ASSERT_OK(cuCtxSetCurrent(gpus[0]));
    Bytes bytes = fill(from, COUNT * LENGTH);
    for (size_t at = 0; at < COUNT * LENGTH; at += LENGTH) {
        forget(ucp_put_nbx(a.ep, from + at, LENGTH, (uintptr_t)to[0] + at, keys[0], &plain));
    }
    ASSERT_OK(wait(ucp_worker_flush_nbx(a.worker, &plain)));
    EXPECT_TRUE(holds(to[0], bytes));

    std::vector<void *> buffers;
    std::vector<uint64_t> addresses;
    std::vector<ucp_rkey_h> list_keys;
    const std::vector<size_t> lengths(2 * COUNT, LENGTH);
    for (size_t i = 0; i < 2 * COUNT; i++) {
        buffers.push_back(from + i * LENGTH);
        addresses.push_back((uintptr_t)to[i / COUNT] + i % COUNT * LENGTH);
        list_keys.push_back(keys[i / COUNT]);
    }
    const ucp_dt_local_sgl_t local = {UCP_DT_LOCAL_SGL_FIELD_BUFFERS |
                                          UCP_DT_LOCAL_SGL_FIELD_LENGTHS,
                                      buffers.data(),
                                      lengths.data(),
                                      nullptr,
                                      nullptr,
                                      nullptr};
    const ucp_dt_remote_sgl_t remote = {UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS |
                                            UCP_DT_REMOTE_SGL_FIELD_RKEYS,
                                        addresses.data(), nullptr, list_keys.data()};
    ucp_request_param_t param = {};
    param.op_attr_mask =
        UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE;
    param.datatype = param.remote_datatype = ucp_dt_make_sgl();
    param.remote = &remote;

    bytes = fill(from, 2 * COUNT * LENGTH);
    const uint64_t reads = count(MLX5_MODEL_READ);
    forget(ucp_put_nbx(a.ep, &local, 2 * COUNT, 0, nullptr, &param));
    ASSERT_OK(wait(ucp_ep_flush_nbx(a.ep, &plain)));
    EXPECT_TRUE(holds(to[0], bytes.substr(0, COUNT * LENGTH)));
    EXPECT_TRUE(holds(to[1], bytes.substr(COUNT * LENGTH)));
    EXPECT_EQ(2, count(MLX5_MODEL_READ) - reads); // one for each region
    EXPECT_EQ(0, copies());

    char *word = host(8);
    const ucpx_signal_t signal = {(uintptr_t)word, expose(word, 8), 1, UCPX_SIGNAL_ADD, 0};
    bytes = fill(from, 2 * COUNT * LENGTH);
    forget(ucpx_put_signal_nbx(a.ep, &local, 2 * COUNT, 0, nullptr, &signal, &param));
    ASSERT_TRUE(progress_until([&] { return ucpx_signal_read((uint64_t *)word) == 1; }));
    EXPECT_TRUE(holds(to[1], bytes.substr(COUNT * LENGTH)));
    ASSERT_OK(wait(ucp_ep_flush_nbx(a.ep, &plain)));
}

TEST_F(GpuDirect, ASignalOrAFencedMessageFollowsTheData)
{
    connect();
    char *to = allocate(KIB), *word = host(8);
    ucp_rkey_h rkey = expose(to, KIB);
    const ucpx_signal_t signal = {(uintptr_t)word, expose(word, 8), 1, UCPX_SIGNAL_ADD, 0};
    uint64_t signals = 0;

    for (char *from : {allocate(KIB), host(KIB)}) {
        Bytes bytes = fill(from, 8);
        forget(ucpx_put_signal_nbx(a.ep, from, 8, (uintptr_t)to, rkey, &signal, &plain));
        signals++;
        ASSERT_TRUE(progress_until([&] { return ucpx_signal_read((uint64_t *)word) == signals; }));
        EXPECT_TRUE(holds(to, bytes));

        bytes = fill(from, 8);
        forget(ucp_put_nbx(a.ep, from, 8, (uintptr_t)to, rkey, &plain));
        ASSERT_OK(ucp_worker_fence(a.worker));
        forget(ucp_tag_send_nbx(a.ep, nullptr, 0, 1, &plain));
        ASSERT_OK(wait(ucp_tag_recv_nbx(b.worker, nullptr, 0, 1, ~0UL, &plain)));
        EXPECT_TRUE(holds(to, bytes));
        ASSERT_OK(wait(ucp_ep_flush_nbx(a.ep, &plain)));
    }
    EXPECT_EQ(0, copies());
}

TEST_F(GpuDirect, AtomicsAndWriteOnlyRegionsStayWithTheTargetsWorker)
{
    connect();
    char *word = allocate(8), *to = allocate(KIB);
    ucp_rkey_h rkey = expose(word, 8);
    uint64_t expected, one = 1, old = 0;
    memcpy(&expected, fill(word, 8).data(), 8);

    const uint64_t by_nic = count(MLX5_MODEL_FETCH_ADD);
    ucp_request_param_t param = {};
    param.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    param.datatype = ucp_dt_make_contig(8);
    param.reply_buffer = &old;
    ASSERT_OK(
        wait(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &one, 1, (uintptr_t)word, rkey, &param)));
    EXPECT_EQ(expected++, old);
    EXPECT_TRUE(holds(word, Bytes((char *)&expected, 8)));
    EXPECT_EQ(by_nic, count(MLX5_MODEL_FETCH_ADD));

    put(to, expose(to, KIB, UCP_MEM_MAP_PROT_REMOTE_WRITE), allocate(KIB), KIB);
}

TEST_F(GpuDirect, AReusedAddressIsRegisteredAgain)
{
    connect();
    char *first = nullptr;
    for (int round = 0; round < 4; round++) {
        char *both = allocate(4 * MIB);
        first = first ?: both;
        ASSERT_EQ(first, both);
        const uint64_t registered = count(MLX5_MODEL_GPU_REGISTRATION);
        send(both + 2 * MIB, both, 64 * KIB);
        send(both + 3 * MIB, both + MIB, 64 * KIB);
        EXPECT_EQ(2, count(MLX5_MODEL_GPU_REGISTRATION) - registered);
        ASSERT_OK(cuMemFree_v2((uintptr_t)both));
    }
    EXPECT_EQ(0, copies());
}

TEST_F(GpuDirect, FreedMemoryIsSoonUnpinned)
{
    connect();
    char *both = allocate(4 * MIB);
    send(both + 2 * MIB, both, 64 * KIB);
    EXPECT_EQ(free_at_start - 4 * MIB, free_bytes());
    ASSERT_OK(cuMemFree_v2((uintptr_t)both));
    for (int i = 0; i < 500 && free_bytes() != free_at_start; i++) {
        usleep(10000); // with no call of the library, and for less than an idle region is kept
    }
    EXPECT_EQ(free_at_start, free_bytes());
}

TEST_F(GpuDirect, TheCacheIsBoundedAndMakesRoom)
{
    for (auto [name, value] :
         {std::pair("UCX_RCACHE_MAX_REGIONS", "2"), {"MLX5_MODEL_GPU_PIN_LIMIT", "2500000"}}) {
        set(name, value);
        connect();
        char *to = host(MIB), *from[] = {allocate(MIB), allocate(MIB), allocate(MIB)};
        const uint64_t registered = count(MLX5_MODEL_GPU_REGISTRATION);
        for (int index : {0, 1, 0, 1, 2, 0}) {
            send(to, from[index], MIB);
        }
        EXPECT_EQ(4, count(MLX5_MODEL_GPU_REGISTRATION) - registered) << name;
        unsetenv(name);
        for (Side *side : {&a, &b}) {
            ucp_worker_destroy(std::exchange(side->worker, nullptr));
            ucp_cleanup(side->context);
        }
    }
    EXPECT_EQ(0, copies());
}

TEST_F(GpuDirect, AFailedRegistrationMeansStagingAndOneWarning)
{
    set("MLX5_MODEL_GPU_PIN_LIMIT", "0");
    connect();
    char *local = allocate(MIB), *remote = allocate(MIB), *in_host = host(MIB);
    ucp_rkey_h rkey = expose(remote, MIB), host_key = expose(in_host, MIB);
    send(remote, local, MIB);
    send(remote, in_host, MIB);
    put(remote, rkey, local, 64 * KIB);
    get(local, remote, rkey, 64 * KIB);
    put(in_host, host_key, local, 64 * KIB);
    get(local, in_host, host_key, 64 * KIB);
    EXPECT_GT(copies(), 0);

    ASSERT_EQ(1, complaints.size());
    EXPECT_NE(std::string::npos, complaints[0].find("staged through host")) << complaints[0];
    complaints.clear();
}

TEST_F(GpuDirect, HostRegistrationsAskTheDriverNothing)
{
    connect();
    char *from = host(2 * MIB), *to = host(2 * MIB);
    ucp_request_param_t param = {};
    param.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    param.memory_type = UCS_MEMORY_TYPE_HOST;

    const uint64_t calls = driver->count(CUDA_MODEL_CALLS), read = count(MLX5_MODEL_READ_BYTES);
    void *sent = ucp_tag_send_nbx(a.ep, from, 2 * MIB, 1, &param);
    ASSERT_OK(wait(ucp_tag_recv_nbx(b.worker, to, 2 * MIB, 1, ~0UL, &param)));
    ASSERT_OK(wait(sent));
    EXPECT_EQ(2 * MIB, count(MLX5_MODEL_READ_BYTES) - read);
    EXPECT_EQ(calls, driver->count(CUDA_MODEL_CALLS));
}

TEST_F(GpuDirect, DataTakesTheNicNearestToItsGpu)
{
    connect();
    for (int gpu = 0; gpu < 2; gpu++) {
        const int near = nearest_nic(gpu);
        char *local = allocate(MIB, gpu), *remote = allocate(MIB, gpu), *in_host = host(MIB);
        ucp_rkey_h rkey = expose(remote, MIB), host_key = expose(in_host, MIB);
        expect_nics(near, near, [&] { send(remote, local, MIB); });
        expect_nics(near, near, [&] { put(remote, rkey, local, MIB); });
        expect_nics(near, near, [&] { get(local, remote, rkey, MIB); });
        expect_nics(near, -1, [&] { put(in_host, host_key, local, MIB); });
        expect_nics(-1, near, [&] { put(remote, rkey, in_host, MIB); });
        expect_nics(near, -1, [&] { get(in_host, remote, rkey, MIB); });
    }
}

TEST_F(GpuDirect, EachEndTakesTheNicOfItsOwnGpu)
{
    connect(0, 1);
    char *local = allocate(MIB, 0), *remote = allocate(MIB, 1);
    ucp_rkey_h rkey = expose(remote, MIB);
    expect_nics(nearest_nic(0), nearest_nic(1), [&] { send(remote, local, MIB); });
    expect_nics(nearest_nic(0), nearest_nic(1), [&] { put(remote, rkey, local, MIB); });
    expect_nics(nearest_nic(1), nearest_nic(0), [&] { get(local, remote, rkey, MIB); });
    send(host(2 * MIB), host(2 * MIB), 2 * MIB);
}

TEST_F(GpuDirect, WithFailoverAPutSurvivesTheNearestNic)
{
    connect(-1, -1, true);
    char *local = allocate(MIB), *remote = allocate(MIB);
    ucp_rkey_h rkey = expose(remote, MIB);
    put(remote, rkey, local, 64 * KIB);
    nic->fail_wqe(1, 0x08 /* a write */, 0x15 /* retries exceeded */);
    put(remote, rkey, local, 64 * KIB);
    get(local, remote, rkey, 64 * KIB);
    EXPECT_EQ(0, copies());
    complaints.clear();
}

TEST_F(GpuDirect, AChildLeavesTheParentsRegistrationsAlone)
{
    connect();
    char *from = allocate(MIB), *to = allocate(MIB);
    send(to, from, 64 * KIB);
    const pid_t child = fork();
    if (child == 0) {
        alarm(10);
        ucp_worker_destroy(a.worker);
        ucp_cleanup(a.context);
        _exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(0, status);
    send(to, from, 64 * KIB);
    EXPECT_EQ(0, copies());
}

} // namespace
