/*
 * Discovery: leads the paths of RDMA devices to the sysfs tree that with-model made, which alone
 * says which devices exist. Called on every path that the process opens, with no lock.
 */
#include "model.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>

static const char node_prefix[] = "/dev/infiniband/uverbs";
static const char class_prefix[] = "/sys/class/infiniband";

static bool starts_with(const char *path, const char *prefix)
{
    return path != NULL && strncmp(path, prefix, strlen(prefix)) == 0;
}

/* The host's peer memory modules are always hidden. Its GPUs are, if the model has its own. */
static bool is_modelled(const char *path)
{
    return starts_with(path, class_prefix) || starts_with(path, "/sys/module/nvidia_peermem") ||
           starts_with(path, "/sys/module/nv_peer_mem") ||
           (starts_with(path, "/sys/bus/pci/devices/0000:d") &&
            (model_setting("MLX5_MODEL_PEERMEM", 0) || model_setting("MLX5_MODEL_DMABUF", 0)));
}

/* Returns 0 if there is no such device. */
uint64_t model_sysfs_guid(unsigned device)
{
    char path[PATH_MAX];
    uint64_t guid = 0;
    char text[32] = "";

    snprintf(path, sizeof(path), "%s/mlx5_%u/node_guid", class_prefix, device);
    int fd = getenv("MLX5_MODEL_DIR") == NULL ? -1 : open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        return 0;
    }

    if (read(fd, text, sizeof(text) - 1) > 0) {
        for (int group = 0; group < 4; group++) {
            guid = guid << 16 | strtoul(&text[5 * group], NULL, 16);
        }
    }
    close(fd);
    return guid;
}

/* Returns the device whose node this path names, or -1. */
int model_sysfs_node_device(const char *path)
{
    if (!starts_with(path, node_prefix)) {
        return -1;
    }

    const char *number = path + strlen(node_prefix);
    unsigned device = number[0] - '0';
    if (device >= MODEL_MAX_DEVICES || number[1] != '\0' || model_sysfs_guid(device) == 0) {
        return -1;
    }
    return device;
}

/* Returns the path to use in place of this one. The buffer holds PATH_MAX bytes. */
const char *model_sysfs_redirect(const char *path, char *buffer)
{
    if (model_sysfs_node_device(path) >= 0) {
        return "/dev/null";
    }

    const char *folder = is_modelled(path) ? getenv("MLX5_MODEL_DIR") : NULL;
    if (folder == NULL) {
        return path;
    }

    snprintf(buffer, PATH_MAX, "%s%s", folder, path);
    return buffer;
}
