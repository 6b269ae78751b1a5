/*
 * The PCI functions that have been looked up, and the distances between them, from sysfs.
 * One lock guards the table. An entry stays for good, so its number is never reused.
 */
#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>
#include <ucs/sys/topo/base/topo.h>

#include <float.h>
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#ifdef HAVE_LIBNUMA
#include <numa.h>
#endif

#define UCS_BDF_FORMAT   "%04x:%02x:%02x.%x"
#define UCS_BDF_ARGS(id) (id)->domain, (id)->bus, (id)->slot, (id)->function

/* The firmware's distance from a node to itself. A neighbour is at about twice that. */
#define UCS_NUMA_LOCAL 10

typedef struct {
    ucs_sys_bus_id_t bus_id;
    ucs_numa_node_t numa_node;
    char *path; /* below /sys/devices, through each bridge; NULL if sysfs does not know it */
    unsigned name_priority;
    char name[32];
} ucs_topo_device_t;

static struct {
    pthread_mutex_t lock;
    unsigned count;
    ucs_topo_device_t devices[UCS_SYS_DEVICE_ID_MAX];
} ucs_topo = {.lock = PTHREAD_MUTEX_INITIALIZER};

const ucs_sys_dev_distance_t ucs_topo_default_distance = {0, INFINITY};

/* Rough figures for current servers. They serve to rank devices, not to predict times. */
static const ucs_sys_dev_distance_t ucs_topo_through_cpu = {300e-9, 20e9};
static const ucs_sys_dev_distance_t ucs_topo_between_nodes = {500e-9, 5e9};
static const ucs_sys_dev_distance_t ucs_topo_remote_memory = {100e-9, 20e9};

/* Makes `path` the directory of the nearest PCI function at or above a sysfs device. */
static bool ucs_topo_resolve(const char *sysfs_path, char path[PATH_MAX], ucs_sys_bus_id_t *id)
{
    char link[PATH_MAX], *slash, extra;

    if (sysfs_path == NULL) {
        return false;
    }
    snprintf(link, sizeof(link), "%s/device", sysfs_path);
    if (realpath(link, path) == NULL && realpath(sysfs_path, path) == NULL) {
        return false;
    }
    for (; (slash = strrchr(path, '/')) != NULL; *slash = '\0') {
        if (sscanf(slash, "/%4hx:%2hhx:%2hhx.%1hhx%c", &id->domain, &id->bus, &id->slot,
                   &id->function, &extra) == 4) {
            return true;
        }
    }
    return false;
}

/* Finds or adds a function, under the lock. */
static ucs_sys_device_t ucs_topo_intern(const ucs_sys_bus_id_t *id, const char *path)
{
    long node = UCS_NUMA_NODE_UNDEFINED;

    for (unsigned i = 0; i < ucs_topo.count; i++) {
        const ucs_sys_bus_id_t *known = &ucs_topo.devices[i].bus_id;

        if (known->domain == id->domain && known->bus == id->bus && known->slot == id->slot &&
            known->function == id->function) {
            return i;
        }
    }
    if (ucs_topo.count == UCS_SYS_DEVICE_ID_MAX) {
        return UCS_SYS_DEVICE_ID_UNKNOWN;
    }

    ucs_topo_device_t *device = &ucs_topo.devices[ucs_topo.count];
    if (path != NULL) {
        device->path = strdup(path);
        ucs_sys_read_number(&node, "%s/numa_node", path);
    }
    device->bus_id = *id;
    device->numa_node = node;
    snprintf(device->name, sizeof(device->name), UCS_BDF_FORMAT, UCS_BDF_ARGS(id));
    return ucs_topo.count++;
}

/* NULL for an unknown number. All but the name is constant, so it can be read without the lock. */
static const ucs_topo_device_t *ucs_topo_device(ucs_sys_device_t sys_dev)
{
    return sys_dev < ucs_topo_num_devices() ? &ucs_topo.devices[sys_dev] : NULL;
}

unsigned ucs_topo_num_devices(void)
{
    pthread_mutex_lock(&ucs_topo.lock);
    unsigned count = ucs_topo.count;
    pthread_mutex_unlock(&ucs_topo.lock);
    return count;
}

ucs_sys_device_t ucs_topo_get_sysfs_dev(const char *dev_name, const char *sysfs_path,
                                        unsigned name_priority)
{
    char path[PATH_MAX];
    ucs_sys_bus_id_t id;

    if (!ucs_topo_resolve(sysfs_path, path, &id)) {
        return UCS_SYS_DEVICE_ID_UNKNOWN;
    }

    pthread_mutex_lock(&ucs_topo.lock);
    ucs_sys_device_t sys_dev = ucs_topo_intern(&id, path);
    if (sys_dev != UCS_SYS_DEVICE_ID_UNKNOWN &&
        name_priority >= ucs_topo.devices[sys_dev].name_priority) {
        ucs_topo_device_t *device = &ucs_topo.devices[sys_dev];

        /* Store one more, so that a later name of equal priority does not replace this one. */
        device->name_priority = ucs_max(name_priority, name_priority + 1);
        snprintf(device->name, sizeof(device->name), "%s", dev_name);
    }
    pthread_mutex_unlock(&ucs_topo.lock);
    return sys_dev;
}

ucs_status_t ucs_topo_find_device_by_bus_id(const ucs_sys_bus_id_t *bus_id,
                                            ucs_sys_device_t *sys_dev)
{
    char link[64], path[PATH_MAX];

    snprintf(link, sizeof(link), "/sys/bus/pci/devices/" UCS_BDF_FORMAT, UCS_BDF_ARGS(bus_id));
    pthread_mutex_lock(&ucs_topo.lock);
    *sys_dev = ucs_topo_intern(bus_id, realpath(link, path));
    pthread_mutex_unlock(&ucs_topo.lock);
    return *sys_dev != UCS_SYS_DEVICE_ID_UNKNOWN ? UCS_OK : UCS_ERR_EXCEEDS_LIMIT;
}

ucs_status_t ucs_topo_get_device_bus_id(ucs_sys_device_t sys_dev, ucs_sys_bus_id_t *bus_id)
{
    const ucs_topo_device_t *device = ucs_topo_device(sys_dev);

    if (device == NULL) {
        return UCS_ERR_NO_ELEM;
    }
    *bus_id = device->bus_id;
    return UCS_OK;
}

const char *ucs_topo_sys_device_bdf_name(ucs_sys_device_t sys_dev, char *buffer, size_t max)
{
    const ucs_topo_device_t *device = ucs_topo_device(sys_dev);

    if (device != NULL) {
        snprintf(buffer, max, UCS_BDF_FORMAT, UCS_BDF_ARGS(&device->bus_id));
    } else {
        snprintf(buffer, max, "<unknown>");
    }
    return buffer;
}

const char *ucs_topo_sys_device_get_name(ucs_sys_device_t sys_dev)
{
    const ucs_topo_device_t *device = ucs_topo_device(sys_dev);

    return device != NULL ? device->name : "<unknown>";
}

ucs_numa_node_t ucs_topo_sys_device_get_numa_node(ucs_sys_device_t sys_dev)
{
    const ucs_topo_device_t *device = ucs_topo_device(sys_dev);

    return device != NULL ? device->numa_node : UCS_NUMA_NODE_UNDEFINED;
}

double ucs_topo_get_pci_bw(const char *dev_name, const char *sysfs_path)
{
    char path[PATH_MAX], speed[32];
    ucs_sys_bus_id_t id;
    long lanes;

    if (!ucs_topo_resolve(sysfs_path, path, &id) ||
        ucs_sys_read_number(&lanes, "%s/current_link_width", path) != UCS_OK ||
        ucs_sys_read_file(speed, sizeof(speed), "%s/current_link_speed", path) < 0 || lanes <= 0 ||
        atoi(speed) <= 0) {
        return DBL_MAX;
    }

    /* The speed is in GT/s, a whole number except for PCIe 1. PCIe 3 changed the line encoding. */
    double transfers = atoi(speed) == 2 ? 2.5 : atoi(speed);
    double line_code = transfers < 8 ? 8.0 / 10 : 128.0 / 130;
    double payload_fraction = 256.0 / (256 + 26);
    return transfers * 1e9 / 8 * lanes * line_code * payload_fraction;
}

/* Whether both paths go through one port of a root complex, so that a switch joins them. */
static bool ucs_topo_share_root_port(const char *path1, const char *path2)
{
    const char *root = strstr(path1, "/pci");
    const char *port = root != NULL ? strchr(root + 1, '/') : NULL;
    const char *below = port != NULL ? strchr(port + 1, '/') : NULL;

    return below != NULL && strncmp(path1, path2, below + 1 - path1) == 0;
}

ucs_status_t ucs_topo_get_distance(ucs_sys_device_t device1, ucs_sys_device_t device2,
                                   ucs_sys_dev_distance_t *distance)
{
    const ucs_topo_device_t *a = ucs_topo_device(device1), *b = ucs_topo_device(device2);

    if (a == NULL || b == NULL || a == b || a->path == NULL || b->path == NULL ||
        ucs_topo_share_root_port(a->path, b->path)) {
        *distance = ucs_topo_default_distance;
    } else {
        *distance = a->numa_node == b->numa_node ? ucs_topo_through_cpu : ucs_topo_between_nodes;
    }
    return UCS_OK;
}

/* The mean distance from this thread's CPUs to a node: 0 on it, about 1 next to it. */
static double ucs_topo_hops_to_node(int target)
{
    unsigned excess = 0, count = 0;
#ifdef HAVE_LIBNUMA
    cpu_set_t allowed;

    if (target < 0 || numa_max_node() == 0 ||
        sched_getaffinity(0, sizeof(allowed), &allowed) != 0) {
        return 0;
    }

    /* libnuma fills its tables on first use, with no lock of its own. */
    pthread_mutex_lock(&ucs_topo.lock);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        int node = CPU_ISSET(cpu, &allowed) ? numa_node_of_cpu(cpu) : -1;

        if (node >= 0) {
            excess += ucs_max(numa_distance(node, target) - UCS_NUMA_LOCAL, 0);
            count++;
        }
    }
    pthread_mutex_unlock(&ucs_topo.lock);
#endif
    return count > 0 ? (double)excess / count / UCS_NUMA_LOCAL : 0;
}

void ucs_topo_get_memory_distance(ucs_sys_device_t device, ucs_sys_dev_distance_t *distance)
{
    double hops = ucs_topo_hops_to_node(ucs_topo_sys_device_get_numa_node(device));

    *distance = ucs_topo_default_distance;
    if (hops > 0) {
        distance->latency = ucs_topo_remote_memory.latency * hops;
        distance->bandwidth = ucs_topo_remote_memory.bandwidth / hops;
    }
}

void ucs_topo_print_info(FILE *stream)
{
    for (unsigned i = 0; i < ucs_topo_num_devices(); i++) {
        const ucs_topo_device_t *device = &ucs_topo.devices[i];

        fprintf(stream, "# device %-3u %-16s " UCS_BDF_FORMAT "  NUMA node %d\n", i, device->name,
                UCS_BDF_ARGS(&device->bus_id), device->numa_node);
    }
}
