/*
 * CUDA memory for the tests, from the software driver or a real one. test/gtest/gpu-data/run sets:
 *
 *   TEST_GPU_MEMORY  to two names of gpu_kind_names, such as device,vmm. The cases named
 *                    *_foreign_* then exist, and have these kinds at the origin and at the target
 *   TEST_GPU_TLS     to what every UCX_TLS gains; cuda by default
 */
#pragma once

#include "../../cuda/buffers.h"
#include "harness.h"

bool wants_gpu_memory();
bool has_gpu_memory();
const char *gpu_transports();

/* The kind that TEST_GPU_MEMORY gives to ORIGIN or TARGET. */
gpu_kind gpu_kind_of(Sides side);
ucs_memory_type_t memory_type_of(gpu_kind kind);

/* Fails the test if the software driver has seen a misuse since the last call, or if the test has
 * left anything behind in it. */
void check_cuda_model();

struct GpuBuffer : gpu_buffer {
    /* It is on GPU number `gpu`, counting round those that there are. */
    GpuBuffer(gpu_kind kind, size_t size, unsigned gpu = 0);
    GpuBuffer(const GpuBuffer &) = delete;
    ~GpuBuffer();
    Bytes read(size_t offset, size_t length) const;
    void write(size_t offset, const Bytes &bytes) const;
};
