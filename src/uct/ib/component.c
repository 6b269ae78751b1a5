/*
 * The RDMA module's component, which is all that it exports. It lists the devices and the
 * transports, and explains why a port cannot be used.
 */
#include <uct/ib/device/port.h>
#include <uct/ib/mlx5/library.h>

#include <ucs/debug/log.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>

extern const uct_transport_t uct_mlx5_transport;
extern const uct_transport_t uct_verbs_transport;

/* The list is fetched once and kept, since callers count the devices first and list them later. */
static struct ibv_device **uct_ib_devices;
static int uct_ib_num_devices;

/*
 * A call with a NULL list only counts, and fetches the list again if that has failed, since the
 * cause may be temporary. After counting none, a thread also lists none: its array has no room.
 */
static unsigned uct_ib_list_mds(uct_md_resource_desc_t *list, unsigned max)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static __thread bool has_failed;

    if (list == NULL || !has_failed) {
        pthread_mutex_lock(&lock);
        uct_mlx5_library_load();
        uct_ib_devices = uct_ib_devices ?: ibv_get_device_list(&uct_ib_num_devices);
        has_failed = uct_ib_devices == NULL;
        if (has_failed && ucs_errno_is_shortage(errno)) {
            ucs_warn("cannot list the RDMA devices, so none is used: %m%s", ucs_errno_cure(errno));
        }
        pthread_mutex_unlock(&lock);
    }
    if (has_failed) {
        return 0;
    }
    for (unsigned i = 0; i < ucs_min((unsigned)uct_ib_num_devices, max); i++) {
        snprintf(list[i].md_name, sizeof(list[i].md_name), "%s",
                 ibv_get_device_name(uct_ib_devices[i]));
    }
    return uct_ib_num_devices;
}

/*
 * Looks up the first `length` characters of the name. NULL if rdma-core does not list the device.
 */
static struct ibv_device *uct_ib_find_device(const char *name, size_t length)
{
    const unsigned count = uct_ib_list_mds(NULL, 0);

    for (unsigned i = 0; i < count; i++) {
        const char *each = ibv_get_device_name(uct_ib_devices[i]);
        if (strlen(each) == length && memcmp(each, name, length) == 0) {
            return uct_ib_devices[i];
        }
    }
    return NULL;
}

static ucs_status_t uct_ib_open_md(uct_component_h component, const char *name,
                                   const void *settings, uct_md_h *md_p)
{
    struct ibv_device *device = uct_ib_find_device(name, strlen(name));

    if (device == NULL) {
        ucs_error("there is no RDMA device '%s'", name);
        return UCS_ERR_NO_DEVICE;
    }
    return uct_ib_md_open(component, device, settings, md_p);
}

/* This opens the device directly, because opening a memory domain would log any failure. */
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
                 uct_ib_error_text(error).text);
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
    .list_mds = uct_ib_list_mds,
    .md_open = uct_ib_open_md,
    .rkey_unpack = uct_ib_rkey_unpack,
    .explain_port = uct_ib_explain_port,
};
