/* The software CUDA driver's memory, as the adapter reaches it. */
#ifndef MODEL_GPU_H
#define MODEL_GPU_H

#include "model.h"

/* Pins device memory for a device, and gives where the adapter finds it. Returns 0 or an errno. */
int model_gpu_pin(struct model_device *device, uint64_t address, uint64_t length,
                  uint8_t **start_p);
void model_gpu_unpin(const uint8_t *start);

/* Gives the device address of a range of a dma-buf. Returns 0 or an errno. */
int model_gpu_resolve_dmabuf(int fd, uint64_t offset, uint64_t length, uint64_t *address_p);

/* Returns false unless the target is in a GPU. Such a write stays invisible until the next call. */
bool model_gpu_hold_write(uint8_t *target, const uint8_t *data, uint32_t size);

/* If the source is in a GPU, lands the writes that the same device has sent to that GPU. */
void model_gpu_note_read(const uint8_t *source, uint32_t size);

#endif
