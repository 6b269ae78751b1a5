/*
 * GPUDirect RDMA. A pin is a second mapping of the GPU's memory, so it stays with that memory when
 * the address is freed and used again, and keeps it from being given back.
 *
 * Writes to a GPU take a PCIe path of their own, so nothing that goes to or from host memory pushes
 * them in. Here they are as late as can be: they land when that path is read, or at an unpin.
 */
#include "gpu.h"

#include "../../cuda/cuda_model.h"

#include <fcntl.h>

struct pin {
    LIST_ENTRY(pin) link;
    struct model_device *device;
    int gpu;
    uint8_t *start;
    uint64_t length;
};

struct held_write {
    TAILQ_ENTRY(held_write) link;
    const struct pin *pin;
    uint8_t *target;
    uint32_t size;
    uint8_t data[];
};

static LIST_HEAD(, pin) pins = LIST_HEAD_INITIALIZER(pins);
static TAILQ_HEAD(, held_write) writes = TAILQ_HEAD_INITIALIZER(writes);

static struct pin *pin_at(const uint8_t *address)
{
    struct pin *pin;

    LIST_FOREACH (pin, &pins, link) {
        if (address >= pin->start && address < pin->start + pin->length) {
            break;
        }
    }
    return pin;
}

static bool exceeds_bar(uint64_t length)
{
    const struct pin *pin;

    LIST_FOREACH (pin, &pins, link) {
        length += pin->length;
    }
    return length > model_setting("MLX5_MODEL_GPU_PIN_LIMIT", UINT64_MAX);
}

static void unmap_pages(const uint8_t *start, uint64_t length)
{
    const size_t offset = (uintptr_t)start % sysconf(_SC_PAGESIZE);

    model_unmap((void *)(start - offset), offset + length);
}

int model_gpu_pin(struct model_device *device, uint64_t address, uint64_t length, uint8_t **start_p)
{
    const struct cuda_model *driver = cuda_model_find();
    int gpu;

    uint8_t *start = driver != NULL ? driver->pin(address, length, &gpu) : NULL;
    if (start == NULL) {
        return EFAULT;
    }
    struct pin *pin = exceeds_bar(length) ? NULL : malloc(sizeof(*pin));
    if (pin == NULL) {
        unmap_pages(start, length);
        return ENOMEM;
    }
    *pin = (struct pin){.device = device, .gpu = gpu, .start = start, .length = length};
    LIST_INSERT_HEAD(&pins, pin, link);
    *start_p = start;
    return 0;
}

void model_gpu_unpin(const uint8_t *start)
{
    struct pin *pin = pin_at(start);

    model_gpu_note_read(start, 0);
    LIST_REMOVE(pin, link);
    unmap_pages(pin->start, pin->length);
    free(pin);
}

int model_gpu_resolve_dmabuf(int fd, uint64_t offset, uint64_t length, uint64_t *address_p)
{
    struct cuda_model_dmabuf dmabuf;

    if (fcntl(fd, F_GETFD) < 0) {
        return EBADF;
    }
    if (pread(fd, &dmabuf, sizeof(dmabuf), 0) != sizeof(dmabuf) || offset > dmabuf.size ||
        length > dmabuf.size - offset) {
        return EINVAL;
    }
    *address_p = dmabuf.address + offset;
    return 0;
}

bool model_gpu_hold_write(uint8_t *target, const uint8_t *data, uint32_t size)
{
    const struct pin *pin = pin_at(target);
    struct held_write *write = pin != NULL ? malloc(sizeof(*write) + size) : NULL;

    if (write != NULL) {
        *write = (struct held_write){.pin = pin, .target = target, .size = size};
        memcpy(write->data, data, size);
        pin->device->counts[MLX5_MODEL_GPU_WRITE_BYTES] += size;
        TAILQ_INSERT_TAIL(&writes, write, link);
    }
    return write != NULL;
}

void model_gpu_note_read(const uint8_t *source, uint32_t size)
{
    const struct pin *pin = pin_at(source);

    if (pin == NULL) {
        return;
    }
    pin->device->counts[MLX5_MODEL_GPU_READ_BYTES] += size;
    for (struct held_write *write = TAILQ_FIRST(&writes), *next; write != NULL; write = next) {
        next = TAILQ_NEXT(write, link);
        if (write->pin->device == pin->device && write->pin->gpu == pin->gpu) {
            memcpy(write->target, write->data, write->size);
            TAILQ_REMOVE(&writes, write, link);
            free(write);
        }
    }
}
