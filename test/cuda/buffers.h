/*
 * Buffers of each kind of CUDA memory, for tests of the library. They come from whichever
 * libcuda.so.1 is found, the software driver or a real one.
 *
 * Any thread may make these calls. None leaves a context current, so the library must find the
 * context by itself. A driver call that fails ends the program.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum gpu_kind {
    GPU_KIND_HOST, /* from malloc() */
    GPU_KIND_PINNED,
    GPU_KIND_DEVICE,
    GPU_KIND_MANAGED,
    GPU_KIND_POOL,
    GPU_KIND_VMM, /* several mappings, two of which meet at the middle of the buffer */
    GPU_KIND_COUNT
};

extern const char *const gpu_kind_names[GPU_KIND_COUNT];

struct gpu_buffer {
    enum gpu_kind kind;
    int gpu;
    uint8_t *address;
    size_t size;
};

/* Starts the driver. Returns 0 if there is none, and then no other call may be made. */
int gpu_count(void);

struct gpu_buffer gpu_allocate(enum gpu_kind kind, int gpu, size_t size);
void gpu_free(const struct gpu_buffer *buffer);

/* Neither waits for the library's copies, so a read shows a copy that has not ended. */
void gpu_read(const struct gpu_buffer *buffer, size_t offset, void *bytes, size_t size);
void gpu_write(const struct gpu_buffer *buffer, size_t offset, const void *bytes, size_t size);

/* Lets another process read a buffer of GPU_KIND_DEVICE. */
struct gpu_export {
    char handle[64];
    size_t size;
};

struct gpu_export gpu_export(const struct gpu_buffer *buffer);

/* Maps it in that GPU's context until the program ends. The address is NULL if that fails. */
struct gpu_buffer gpu_import(const struct gpu_export *exported, int gpu);

#ifdef __cplusplus
}
#endif
