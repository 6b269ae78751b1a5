/* Preloaded by with-alias: the device TEST_DEVICE and mlx5_0 exchange names. */
#include <infiniband/verbs.h>

#include <stdlib.h>
#include <string.h>

const char *ibv_get_device_name(struct ibv_device *device)
{
    const char *tested = getenv("TEST_DEVICE");

    if (tested == NULL) {
        return device->name;
    }
    if (strcmp(device->name, tested) == 0) {
        return "mlx5_0";
    }
    return strcmp(device->name, "mlx5_0") == 0 ? tested : device->name;
}
