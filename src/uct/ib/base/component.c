/* The one thing that the RDMA module exports, and its account of the ports that it cannot use. */
#include <uct/ib/base/port.h>
#include <uct/ib/mlx5/library.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>

extern const uct_transport_t uct_mlx5_transport;
extern const uct_transport_t uct_verbs_transport;

void uct_ib_load_drivers(void)
{
    uct_mlx5_library_load();
}

/* Opens the device for itself, since opening a memory domain would log a failure. */
static bool uct_ib_explain_port(const char *port, uct_port_fault_t *fault)
{
    const char *colon = strrchr(port, ':');
    struct ibv_device *device = colon != NULL ? uct_ib_find_device(port, colon - port) : NULL;

    if (device == NULL) {
        *fault = (uct_port_fault_t){
            "rdma-core does not list its device",
            "install rdma-core's providers (ibverbs-providers), load the kernel module ib_uverbs, "
            "and in a container pass /dev/infiniband in"};
        return true;
    }

    uct_ib_md_t md = {.name = ibv_get_device_name(device), .context = ibv_open_device(device)};
    const int error = md.context == NULL ? errno ?: EIO : ibv_query_device(md.context, &md.limits);
    *fault = (uct_port_fault_t){0};
    if (error != 0) {
        snprintf(fault->cause, sizeof(fault->cause), "its device cannot be opened: %s",
                 uct_ib_explain(error).text);
        fault->cure = "give this user access to /dev/infiniband";
    } else if (!uct_ib_md_has_rc(&md)) {
        *fault = (uct_port_fault_t){
            "its device lacks RC, UD or shared receive queues, which Laneway needs",
            "run the job on UCX; to go without it, name the other devices in UCX_NET_DEVICES"};
    } else if (!uct_ib_port_is_usable(&md, strtoul(colon + 1, NULL, 10))) {
        *fault = (uct_port_fault_t){"it has no GID, or is no longer active",
                                    "give its network device an IP address, and bring that up"};
    }
    if (md.context != NULL) {
        ibv_close_device(md.context);
    }
    return fault->cure != NULL;
}

struct uct_component uct_ib_component = {
    .magic = UCT_COMPONENT_MAGIC,
    .name = "ib",
    .md_settings = &ucs_regcache_settings_table,
    .transports = (const uct_transport_t *const[]){&uct_mlx5_transport, &uct_verbs_transport, NULL},
    .list_mds = uct_ib_md_list,
    .md_open = uct_ib_md_open,
    .rkey_unpack = uct_ib_rkey_unpack,
    .explain_port = uct_ib_explain_port,
};
