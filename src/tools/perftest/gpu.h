/*
 * The tool's own access to GPU buffers. It calls the CUDA driver as a program would, and so works
 * on UCX's libraries too. A copy that fails ends the program.
 */
#pragma once

#include <tools/perftest/link.h>
#include <tools/perftest/params.h>

/* A stream, for one thread at a time. */
typedef struct uct_cuda_stream *perf_gpu_h;

/*
 * Returns NULL if the test has only host memory, or else with a refusal in `params`. As in UCX, the
 * client takes the second GPU if it sees several. Main thread only.
 */
perf_gpu_h perf_gpu_open(perf_params_t *params, perf_role_t role);
void perf_gpu_close(perf_gpu_h gpu);

/* Makes the GPU's context current in a new thread. */
void perf_gpu_enter(void);

/* Copies to or from GPU memory, and waits for that. */
void perf_gpu_copy(perf_gpu_h gpu, void *dest, const void *source, size_t length);
