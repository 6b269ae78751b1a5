/*
 * The network devices, their addresses and what they reach. The memory domain lists the devices
 * once, when it opens.
 */
#include <uct/tcp/tcp.h>

#include <ucs/debug/log.h>
#include <ucs/sys/socket.h>

#include <arpa/inet.h>
#include <errno.h>
#include <glob.h>
#include <ifaddrs.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    struct uct_md super;
    bool has_routed_device; /* an interface is open on a device with a route off its subnet */
    unsigned count;
    uct_tcp_device_t devices[];
} uct_tcp_md_t;

/* The default costs of loopback. They also limit what is assumed of any other device. */
static const uct_costs_t uct_tcp_costs = {
    1.6e-6,
    0.8e-6,
    0,
    {4, {{8 << 10, 3e-6}, {512 << 10, 72e-6}, {2 << 20, 386e-6}, {16 << 20, 4.35e-3}}}};

static size_t uct_tcp_copy_ip(uint8_t *ip, const struct sockaddr *address, int family)
{
    if (family == AF_INET) {
        memcpy(ip, &((const struct sockaddr_in *)address)->sin_addr, sizeof(struct in_addr));
        return sizeof(struct in_addr);
    }
    memcpy(ip, &((const struct sockaddr_in6 *)address)->sin6_addr, sizeof(struct in6_addr));
    return sizeof(struct in6_addr);
}

/* A link-local IPv6 address is no use to a peer, which cannot tell on which link it lies. */
static bool uct_tcp_is_usable(const struct ifaddrs *entry, int family)
{
    const unsigned up = IFF_UP | IFF_RUNNING;

    return (entry->ifa_flags & up) == up && entry->ifa_addr != NULL && entry->ifa_netmask != NULL &&
           entry->ifa_addr->sa_family == family &&
           (family == AF_INET ||
            !IN6_IS_ADDR_LINKLOCAL(&((const struct sockaddr_in6 *)entry->ifa_addr)->sin6_addr));
}

/* Adds the devices that have an address of this family, unless they are there already. */
static void uct_tcp_md_add_devices(uct_tcp_md_t *md, const struct ifaddrs *entry, int family,
                                   uint64_t stack)
{
    for (; entry != NULL; entry = entry->ifa_next) {
        if (!uct_tcp_is_usable(entry, family) ||
            uct_tcp_md_find_device(&md->super, entry->ifa_name) != NULL) {
            continue;
        }

        uct_tcp_device_t *device = &md->devices[md->count++];
        uint8_t mask[sizeof(device->address.ip)];
        snprintf(device->name, sizeof(device->name), "%s", entry->ifa_name);
        device->address.stack = stack;
        device->address.ip_version = family == AF_INET ? 4 : 6;
        device->address.is_loopback = (entry->ifa_flags & IFF_LOOPBACK) != 0;
        uct_tcp_copy_ip(device->address.ip, entry->ifa_addr, family);
        for (size_t i = uct_tcp_copy_ip(mask, entry->ifa_netmask, family); i > 0; i--) {
            device->address.prefix_bits += __builtin_popcount(mask[i - 1]);
        }
    }
}

static bool uct_tcp_sysfs_has(const char *device, const char *entry)
{
    char pattern[64 + IF_NAMESIZE];
    glob_t found;

    snprintf(pattern, sizeof(pattern), "/sys/class/net/%s/%s", device, entry);
    bool is_found = glob(pattern, GLOB_NOSORT | GLOB_BRACE, NULL, &found) == 0;
    globfree(&found);
    return is_found;
}

/*
 * Whether a device leads only to containers and VMs. That is so of a bridge, unless one of its
 * ports is hardware or is stacked on another device, as a bond or a VLAN is. The list of names
 * catches their other virtual devices, and their bridges where there is no sysfs.
 */
static bool uct_tcp_md_is_host_only(uct_md_h md, const char *device)
{
    static const char *const prefixes[] = {"docker",  "virbr",   "br-",       "cni",
                                           "podman",  "lxcbr",   "lxdbr",     "flannel",
                                           "cilium_", "vboxnet", "kube-ipvs", "vmnet"};
    bool is_suspect = uct_tcp_sysfs_has(device, "bridge");

    for (size_t i = 0; i < ucs_array_size(prefixes); i++) {
        is_suspect |= strncmp(device, prefixes[i], strlen(prefixes[i])) == 0;
    }
    return is_suspect && !uct_tcp_sysfs_has(device, "{device,lower_*/device,lower_*/lower_*}");
}

ucs_status_t uct_tcp_md_open(uct_component_h component, const char *name, const void *settings,
                             uct_md_h *md_p)
{
    static const uct_md_ops_t ops = {.is_host_only = uct_tcp_md_is_host_only};
    struct ifaddrs *entries;
    size_t most = 0;

    ucs_identity_t self;
    ucs_status_t status = ucs_sys_identify(&self);
    if (status != UCS_OK) {
        return status;
    }

    if (getifaddrs(&entries) != 0) {
        ucs_warn("tcp has no devices, since they cannot be listed: %m%s", ucs_errno_cure(errno));
        entries = NULL;
    }
    for (const struct ifaddrs *entry = entries; entry != NULL; entry = entry->ifa_next) {
        most++;
    }

    uct_tcp_md_t *md = calloc(1, sizeof(*md) + most * sizeof(md->devices[0]));
    if (md != NULL) {
        uct_md_init(&md->super, component, &ops, UCT_MD_FLAG_REG);
        uct_tcp_md_add_devices(md, entries, AF_INET, self.network);
        uct_tcp_md_add_devices(md, entries, AF_INET6, self.network);
        *md_p = &md->super;
    }
    freeifaddrs(entries);
    return md != NULL ? UCS_OK : ucs_no_memory("a memory domain");
}

ucs_status_t uct_tcp_md_list_devices(uct_md_h tl_md, uct_tl_resource_desc_t **list, unsigned *count)
{
    const uct_tcp_md_t *md = (const uct_tcp_md_t *)tl_md;
    ucs_status_t status = UCS_OK;

    for (unsigned i = 0; i < md->count && status == UCS_OK; i++) {
        const uct_tcp_device_t *device = &md->devices[i];
        char path[sizeof("/sys/class/net/") + IF_NAMESIZE];
        snprintf(path, sizeof(path), "/sys/class/net/%s", device->name);
        status = uct_resource_add(list, count, "tcp", device->name, UCT_DEVICE_TYPE_NET,
                                  device->address.is_loopback
                                      ? UCS_SYS_DEVICE_ID_UNKNOWN
                                      : ucs_topo_get_sysfs_dev(device->name, path, 0));
    }
    return status;
}

const uct_tcp_device_t *uct_tcp_md_find_device(uct_md_h tl_md, const char *name)
{
    const uct_tcp_md_t *md = (const uct_tcp_md_t *)tl_md;

    for (unsigned i = 0; i < md->count; i++) {
        if (strcmp(md->devices[i].name, name) == 0) {
            return &md->devices[i];
        }
    }
    return NULL;
}

/* Whether any route of an IPv4 device leads off its own subnet. */
static bool uct_tcp_device_is_routed(const uct_tcp_device_t *device)
{
    char name[IF_NAMESIZE], target[16], mask[16];
    bool is_routed = false;

    FILE *routes = fopen("/proc/thread-self/net/route", "re");
    if (routes == NULL) {
        return false;
    }
    while (!is_routed &&
           fscanf(routes, "%15s %15s %*s %*s %*s %*s %*s %15s%*[^\n]", name, target, mask) == 3) {
        uint32_t ip = strtoul(target, NULL, 16);
        is_routed =
            strcmp(name, device->name) == 0 &&
            (__builtin_popcountl(strtoul(mask, NULL, 16)) < device->address.prefix_bits ||
             !ucs_is_same_subnet((uint8_t *)&ip, device->address.ip, device->address.prefix_bits));
    }
    fclose(routes);
    return is_routed;
}

void uct_tcp_iface_read_routes(uct_tcp_iface_t *iface)
{
    const uct_tcp_device_address_t *address = &iface->device.address;

    if (address->ip_version == 4 && !address->is_loopback) {
        iface->is_subnet_only = !uct_tcp_device_is_routed(&iface->device);
        if (!iface->is_subnet_only) {
            __atomic_store_n(&((uct_tcp_md_t *)iface->super.md)->has_routed_device, true,
                             __ATOMIC_RELAXED);
        }
    }
}

/*
 * A device with no route off its subnet is confined to that subnet only if another device has such
 * a route. Otherwise its routes may lie in tables that we do not read.
 */
uct_tcp_device_address_t uct_tcp_iface_device_address(const uct_tcp_iface_t *iface)
{
    const uct_tcp_md_t *md = (const uct_tcp_md_t *)iface->super.md;
    uct_tcp_device_address_t address = iface->device.address;

    address.is_confined =
        iface->is_subnet_only && __atomic_load_n(&md->has_routed_device, __ATOMIC_RELAXED);
    return address;
}

void uct_tcp_device_estimate(const uct_tcp_device_t *device, const uct_tcp_settings_t *settings,
                             uct_base_iface_t *iface)
{
    const double payload_fraction = 0.94;
    uct_costs_t costs = uct_costs_or(&settings->costs, &uct_tcp_costs);
    uct_iface_attr_t *attr = &iface->attr;

    if (device->address.is_loopback) {
        costs.bandwidth = ucs_min(uct_bandwidth_or(settings->bandwidth, costs.bandwidth), 1e15);
        uct_base_iface_set_costs(iface, costs);
        return;
    }

    /* No link is faster than what one core can push through the kernel. */
    double kernel_bandwidth = costs.bandwidth / uct_costs_nominal_bandwidth(&costs.times) /
                              ucs_curve_line(&costs.times, costs.times.count - 1).m;
    long megabits = 0;
    ucs_sys_read_number(&megabits, "/sys/class/net/%s/speed", device->name);
    double link = (megabits > 0 ? (double)megabits : 10000) * 1e6 / 8;
    attr->cap.flags |= UCT_IFACE_FLAG_INTER_NODE;
    attr->overhead = costs.overhead;
    attr->latency.c = 10e-6;
    attr->bandwidth.shared =
        uct_bandwidth_or(settings->bandwidth, payload_fraction * ucs_min(link, kernel_bandwidth));
}

uct_reach_t uct_tcp_iface_reach(const uct_base_iface_t *iface, const void *device_address,
                                const void *iface_address)
{
    const uct_tcp_device_address_t address =
                                       uct_tcp_iface_device_address((const uct_tcp_iface_t *)iface),
                                   *own = &address;
    const uct_tcp_device_address_t *peer = device_address;
    unsigned bits = ucs_max(own->prefix_bits, peer->prefix_bits);

    if (peer->ip_version != own->ip_version || peer->is_loopback != own->is_loopback ||
        bits > 8 * sizeof(own->ip)) {
        return UCT_REACH_NONE;
    }

    /* Loopback and our own IP address lead to our own network stack, whoever else has them too. */
    if (own->is_loopback || memcmp(peer->ip, own->ip, sizeof(own->ip)) == 0) {
        return peer->stack == own->stack ? UCT_REACH_DIRECT : UCT_REACH_NONE;
    }
    if (ucs_is_same_subnet(own->ip, peer->ip, bits)) {
        return UCT_REACH_DIRECT;
    }
    return own->is_confined || peer->is_confined ? UCT_REACH_NONE : UCT_REACH_ROUTED;
}

uct_tcp_sockaddr_t uct_tcp_sockaddr(const uct_tcp_device_address_t *address, uint16_t port)
{
    uct_tcp_sockaddr_t result = {.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)}};

    if (address->ip_version == 4) {
        result.v4.sin_family = AF_INET;
        memcpy(&result.v4.sin_addr, address->ip, sizeof(result.v4.sin_addr));
    } else {
        memcpy(&result.v6.sin6_addr, address->ip, sizeof(result.v6.sin6_addr));
    }
    return result;
}

/* Both families keep the port in the same place. */
uct_tcp_name_t uct_tcp_sockaddr_name(const uct_tcp_sockaddr_t *address)
{
    char ip[INET6_ADDRSTRLEN] = "";
    uint8_t bytes[sizeof(struct in6_addr)];
    uct_tcp_name_t name;

    uct_tcp_copy_ip(bytes, &address->any, address->any.sa_family);
    inet_ntop(address->any.sa_family, bytes, ip, sizeof(ip));
    snprintf(name.text, sizeof(name.text), "%s port %u", ip, ntohs(address->v4.sin_port));
    return name;
}
