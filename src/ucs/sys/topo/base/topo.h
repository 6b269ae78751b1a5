/*
 * PCI devices and how far they are from each other and from memory. A device gets a small number,
 * good within this process, when it is first looked up. Any thread may make these calls.
 */
#ifndef UCS_SYS_TOPO_BASE_TOPO_H
#define UCS_SYS_TOPO_BASE_TOPO_H

#include <ucs/type/status.h>

#include <stdio.h>

BEGIN_C_DECLS

typedef uint8_t ucs_sys_device_t;

#define UCS_SYS_DEVICE_ID_MAX     UINT8_MAX
#define UCS_SYS_DEVICE_ID_UNKNOWN UINT8_MAX

/* Room for "0000:3b:00.0". */
#define UCS_SYS_BDF_NAME_MAX 16

typedef struct ucs_sys_bus_id {
    uint16_t domain;
    uint8_t bus;
    uint8_t slot;
    uint8_t function;
} ucs_sys_bus_id_t;

typedef int16_t ucs_numa_node_t;

#define UCS_NUMA_NODE_UNDEFINED (-1)

/*
 * The latency that a distance adds, in seconds, and the bandwidth that it allows, in bytes per
 * second.
 */
typedef struct ucs_sys_dev_distance {
    double latency;
    double bandwidth;
} ucs_sys_dev_distance_t;

/* No delay and an infinite bandwidth: the answer for near devices and for unknown ones. */
extern const ucs_sys_dev_distance_t ucs_topo_default_distance;

/*
 * The PCI function behind a sysfs path such as /sys/class/net/eth0, or UCS_SYS_DEVICE_ID_UNKNOWN
 * if there is none. Of several names for one function, that of the highest priority is kept.
 */
ucs_sys_device_t ucs_topo_get_sysfs_dev(const char *dev_name, const char *sysfs_path,
                                        unsigned name_priority);

/* Bytes per second that the PCI link behind such a path carries; DBL_MAX if it does not say. */
double ucs_topo_get_pci_bw(const char *dev_name, const char *sysfs_path);

/* From a bus address to a device, which is numbered if it is new, and back. */
ucs_status_t ucs_topo_find_device_by_bus_id(const ucs_sys_bus_id_t *bus_id,
                                            ucs_sys_device_t *sys_dev);
ucs_status_t ucs_topo_get_device_bus_id(ucs_sys_device_t sys_dev, ucs_sys_bus_id_t *bus_id);

/* Writes the bus address into `buffer` and returns it. */
const char *ucs_topo_sys_device_bdf_name(ucs_sys_device_t sys_dev, char *buffer, size_t max);

/* The name that the device was looked up by. The library owns the string. */
const char *ucs_topo_sys_device_get_name(ucs_sys_device_t sys_dev);

/* UCS_NUMA_NODE_UNDEFINED if the system does not say. */
ucs_numa_node_t ucs_topo_sys_device_get_numa_node(ucs_sys_device_t sys_dev);

/* How many have been looked up so far. Their numbers count from 0. */
unsigned ucs_topo_num_devices(void);

/* The distance between two devices: least through a PCI switch, and most between NUMA nodes. */
ucs_status_t ucs_topo_get_distance(ucs_sys_device_t device1, ucs_sys_device_t device2,
                                   ucs_sys_dev_distance_t *distance);

/*
 * The distance from a device to the local memory of the CPUs that the calling thread may run on,
 * averaged over those CPUs.
 */
void ucs_topo_get_memory_distance(ucs_sys_device_t device, ucs_sys_dev_distance_t *distance);

/* One line for each device looked up so far. */
void ucs_topo_print_info(FILE *stream);

END_C_DECLS

#endif
