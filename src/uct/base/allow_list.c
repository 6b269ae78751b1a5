/* What the entries of UCX_TLS and of the device lists stand for. Any thread may ask. */
#include <uct/ext.h>

#include <ucs/config/value.h>
#include <ucs/debug/log.h>
#include <ucs/sys/rdma.h>

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* The names that users know from UCX, and the transports of ours that each stands for. */
static const struct {
    const char *name;
    const char *members[2];
} uct_transport_groups[] = {
    {"sm", {"shm", "cma"}},
    {"shm", {"shm", "cma"}},
    {"mm", {"shm"}},
    {"posix", {"shm"}},
    {"sysv", {"shm"}},
    {"ib", {"rc_mlx5", "rc_verbs"}},
    {"rc", {"rc_mlx5", "rc_verbs"}},
    {"rc_x", {"rc_mlx5"}},
    {"rc_v", {"rc_verbs"}},
};

/* Valid names that may stand for no transport on this machine or in this library. */
static const char *const uct_other_transports[] = {
    "rc_mlx5",   "rc_verbs", "ud",        "ud_v",      "ud_x",     "ud_verbs", "ud_mlx5",
    "dc",        "dc_x",     "dc_mlx5",   "gga",       "gga_mlx5", "srd",      "rc_gda",
    "knem",      "xpmem",    "cuda",      "cuda_copy", "cuda_ipc", "gdr_copy", "rocm",
    "rocm_copy", "rocm_ipc", "rocm_gdr",  "ze",        "ze_copy",  "ze_ipc",   "ugni",
    "ugni_smsg", "ugni_udt", "ugni_rdma", "gaudi_gdr", "rdmacm",   "sockcm",   "ze_gdr",
    "gaudi",     "cm"};

/*
 * An entry of UCX_TLS is [\]NAME[:aux]. The backslash says that NAME is not a group, and :aux that
 * it is only for setting up connections, which our transports do for themselves.
 */
static bool uct_entry_is(const char *entry, const char *name)
{
    entry += entry[0] == '\\';
    size_t length = strcspn(entry, ":");
    return name != NULL && length == strlen(name) && strncasecmp(entry, name, length) == 0;
}

static bool uct_entry_covers(const char *entry, const char *transport)
{
    for (size_t i = 0; entry[0] != '\\' && i < ucs_array_size(uct_transport_groups); i++) {
        const char *const *members = uct_transport_groups[i].members;
        if (uct_entry_is(entry, uct_transport_groups[i].name)) {
            return uct_entry_is(transport, members[0]) || uct_entry_is(transport, members[1]);
        }
    }
    for (ucs_memory_type_t type = 0; entry[0] != '\\' && type < UCS_MEMORY_TYPE_LAST; type++) {
        const uct_accel_t *accel = uct_ext_accel(type);
        if (accel != NULL && uct_entry_is(entry, accel->name)) {
            return uct_entry_is(transport, accel->copy_name) ||
                   uct_entry_is(transport, accel->ipc_name);
        }
    }
    return uct_entry_is(entry, transport);
}

bool uct_ext_transport_is_allowed(const ucs_config_allow_list_t *list, const char *transport)
{
    bool is_negated = list->mode == UCS_CONFIG_ALLOW_LIST_NEGATE;
    unsigned halves = 0;

    for (unsigned i = 0; i < list->array.count; i++) {
        const char *entry = list->array.names[i];
        if (strchr(entry, ':') == NULL && uct_entry_covers(entry, transport)) {
            /* Users write ^posix to get sysv, so shm is left out only if both of them are. */
            bool is_half = uct_entry_is(entry, "posix") || uct_entry_is(entry, "sysv");
            halves += is_negated && is_half ? 1 : 2;
        }
    }
    return list->mode == UCS_CONFIG_ALLOW_LIST_ALLOW_ALL || (halves >= 2) != is_negated;
}

static bool uct_check_transport(const char *entry, const uct_component_h *components,
                                unsigned component_count)
{
    char known[256] = "";
    bool is_known = false;
    uct_transport_info_t transport;

    for (unsigned i = 0; i < component_count; i++) {
        for (unsigned j = 0; uct_ext_transport_query(components[i], j, &transport); j++) {
            is_known |= uct_entry_is(entry, transport.name);
            ucs_text_append(known, sizeof(known), "%s, ", transport.name);
        }
    }
    for (ucs_memory_type_t type = 0; type < UCS_MEMORY_TYPE_LAST; type++) {
        const uct_accel_t *accel = uct_ext_accel(type);
        is_known |= accel != NULL &&
                    (uct_entry_is(entry, accel->copy_name) ||
                     uct_entry_is(entry, accel->ipc_name) || uct_entry_is(entry, accel->name));
    }
    for (size_t i = 0; i < ucs_array_size(uct_transport_groups); i++) {
        is_known |= uct_entry_is(entry, uct_transport_groups[i].name);
    }
    for (size_t i = 0; !is_known && i < ucs_array_size(uct_other_transports); i++) {
        if (uct_entry_is(entry, uct_other_transports[i])) {
            ucs_info("UCX_TLS names '%s', which Laneway lacks here and passes over", entry);
            is_known = true;
        }
    }
    if (!is_known) {
        ucs_error("UCX_TLS names '%s', which is not a transport: expected %ssm, rc, ib or all",
                  entry, known);
    }
    return is_known;
}

ucs_status_t uct_ext_check_transports(const ucs_config_allow_list_t *list,
                                      const uct_component_h *components, unsigned component_count)
{
    for (unsigned i = 0; i < list->array.count; i++) {
        if (!uct_check_transport(list->array.names[i], components, component_count)) {
            return UCS_ERR_NO_DEVICE;
        }
    }
    return UCS_OK;
}

/* "mlx5_0" stands for every port of that device, and "mlx5_[2-5]:1" for four devices. */
static bool uct_entry_names_device(const char *entry, const char *device)
{
    size_t stem = strcspn(entry, "[");

    if (entry[stem] == '[' && strncasecmp(entry, device, stem) == 0 && isdigit(device[stem])) {
        char *dash, *close, *rest;
        unsigned long first = strtoul(entry + stem + 1, &dash, 10);
        unsigned long last = strtoul(dash + (*dash == '-'), &close, 10);
        unsigned long number = strtoul(device + stem, &rest, 10);

        return *close == ']' && first <= number && number <= last &&
               uct_entry_names_device(close + 1, rest);
    }
    return strcasecmp(entry, device) == 0 ||
           (strchr(entry, ':') == NULL && uct_entry_is(device, entry));
}

uint64_t uct_ext_device_entries(const ucs_config_allow_list_t *list, const char *device)
{
    uint64_t entries = 0;

    for (unsigned i = 0; i < list->array.count; i++) {
        entries |= uct_entry_names_device(list->array.names[i], device) ? UCS_BIT(i % 64) : 0;
    }
    return entries;
}

static bool uct_has_warned_of_port;

void uct_ext_warn_of_unused_port(const char *port, const char *cause, const char *cure)
{
    if (!__atomic_exchange_n(&uct_has_warned_of_port, true, __ATOMIC_RELAXED)) {
        ucs_warn("RDMA port %s is active, but goes unused between hosts: %s. To use it, %s", port,
                 cause, cure);
    }
}

static void uct_check_port(const ucs_rdma_port_t *port, void *arg)
{
    const ucs_config_allow_list_t *devices = arg;
    bool is_listed = uct_ext_device_entries(devices, port->name) != 0;
    bool is_allowed = devices->mode == UCS_CONFIG_ALLOW_LIST_ALLOW_ALL ||
                      is_listed == (devices->mode == UCS_CONFIG_ALLOW_LIST_ALLOW);
    uct_port_fault_t fault;

    if (port->may_be_active && is_allowed && uct_ext_explain_port(port->name, &fault)) {
        uct_ext_warn_of_unused_port(port->name, fault.cause, fault.cure);
    }
}

void uct_ext_check_ports(const ucs_config_allow_list_t *transports,
                         const ucs_config_allow_list_t *devices)
{
    if (!__atomic_load_n(&uct_has_warned_of_port, __ATOMIC_RELAXED) &&
        (uct_ext_transport_is_allowed(transports, "rc_mlx5") ||
         uct_ext_transport_is_allowed(transports, "rc_verbs"))) {
        ucs_rdma_for_each_port(uct_check_port, (void *)devices);
    }
}
