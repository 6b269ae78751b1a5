#include "gpu_memory.h"

#include "../../cuda/cuda_model.h"

#include <utility>

bool wants_gpu_memory()
{
    static const bool is_wanted = getenv("TEST_GPU_MEMORY") != nullptr;
    return is_wanted;
}

bool has_gpu_memory()
{
    return wants_gpu_memory() && gpu_count() > 0;
}

const char *gpu_transports()
{
    const char *names = getenv("TEST_GPU_TLS");
    return names != nullptr ? names : "cuda";
}

gpu_kind gpu_kind_of(Sides side)
{
    const char *setting = getenv("TEST_GPU_MEMORY");
    const std::string pair = setting != nullptr ? setting : "";
    const size_t comma = pair.find(',');
    const std::string name = side == ORIGIN ? pair.substr(0, comma) : pair.substr(comma + 1);

    for (int kind = 0; kind < GPU_KIND_COUNT; kind++) {
        if (name == gpu_kind_names[kind]) {
            return static_cast<gpu_kind>(kind);
        }
    }
    give_up("no kind of memory is called '" + name + "'");
}

ucs_memory_type_t memory_type_of(gpu_kind kind)
{
    return kind == GPU_KIND_HOST || kind == GPU_KIND_PINNED ? UCS_MEMORY_TYPE_HOST
           : kind == GPU_KIND_MANAGED                       ? UCS_MEMORY_TYPE_CUDA_MANAGED
                                                            : UCS_MEMORY_TYPE_CUDA;
}

void check_cuda_model()
{
    static const std::pair<cuda_model_count, const char *> counts[] = {
        {CUDA_MODEL_MISUSES, "misuses"},          {CUDA_MODEL_PENDING, "queued operations"},
        {CUDA_MODEL_LIVE_ALLOCATIONS, "buffers"}, {CUDA_MODEL_LIVE_MAPPINGS, "mappings"},
        {CUDA_MODEL_LIVE_HANDLES, "VMM handles"}, {CUDA_MODEL_LIVE_STREAMS, "streams"},
        {CUDA_MODEL_LIVE_EVENTS, "events"}};
    static uint64_t blamed[CUDA_MODEL_NUM_COUNTS]; /* on earlier tests, which have failed */

    const cuda_model *model = has_gpu_memory() ? cuda_model_find() : nullptr;
    for (const auto &[which, name] : counts) {
        const uint64_t count = model != nullptr ? model->count(which) : 0;
        EXPECT_LE(count, std::exchange(blamed[which], count)) << name << " in the CUDA driver";
    }
}

GpuBuffer::GpuBuffer(gpu_kind kind, size_t size, unsigned gpu)
    : gpu_buffer(gpu_allocate(kind, static_cast<int>(gpu % gpu_count()), size))
{
}

GpuBuffer::~GpuBuffer()
{
    gpu_free(this);
}

Bytes GpuBuffer::read(size_t offset, size_t length) const
{
    Bytes bytes(length);
    gpu_read(this, offset, bytes.data(), length);
    return bytes;
}

void GpuBuffer::write(size_t offset, const Bytes &bytes) const
{
    gpu_write(this, offset, bytes.data(), bytes.size());
}
