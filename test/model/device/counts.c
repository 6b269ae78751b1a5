/* The counts of each device, and the file to which a process adds them when it is done. */
#include "model.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>

#define NAME(upper, lower) #lower,
static const char *const names[] = {MLX5_MODEL_COUNT_LIST(NAME)};

/* What the file already has: a process writes whenever it closes its last context, and at exit. */
static uint64_t written[MODEL_MAX_DEVICES][MLX5_MODEL_NUM_COUNTS];

void model_count(const struct model_object *object, enum mlx5_model_count which, uint64_t amount)
{
    object->context->device->counts[which] += amount;
}

/* Appends lines of "name amount device pid" with one write, so that processes do not mingle. */
void model_counts_write(void)
{
    char text[MODEL_MAX_DEVICES * MLX5_MODEL_NUM_COUNTS * 64];
    const char *path = getenv("MLX5_MODEL_COUNTS");
    ssize_t size = 0;

    for (unsigned device = 0; device < MODEL_MAX_DEVICES; device++) {
        for (unsigned i = 0; i < MLX5_MODEL_NUM_COUNTS; i++) {
            uint64_t amount = model_devices[device].counts[i] - written[device][i];
            if (amount != 0) {
                size += snprintf(text + size, sizeof(text) - size, "%s %" PRIu64 " mlx5_%u %d\n",
                                 names[i], amount, device, getpid());
                written[device][i] += amount;
            }
        }
    }
    if (path == NULL || size == 0) {
        return;
    }

    int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
    if (fd < 0 || write(fd, text, size) != size) {
        model_log("cannot write the counts to %s: %s", path, strerror(errno));
    }
    if (fd >= 0) {
        close(fd);
    }
}

/* After a fork: the counts are the parent's. */
void model_counts_forget(void)
{
    memset(written, 0, sizeof(written));
    for (unsigned device = 0; device < MODEL_MAX_DEVICES; device++) {
        memset(model_devices[device].counts, 0, sizeof(model_devices[device].counts));
    }
}
