/* The check of the network: what UCP chooses, with which addresses, and what is down. */
#include <tools/info/doctor.h>

#include <tools/domains.h>

#include <ucp/api/ucp.h>
#include <ucs/sys/rdma.h>
#include <uct/base/component.h>
#include <uct/ib/device/address.h>
#include <uct/tcp/tcp_wire.h>

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    char *chosen;  /* a context's description, with a line that ends in TRANSPORT/DEVICE for each */
    FILE *offered; /* gets " DEVICE " for each that has a transport */
    uct_worker_h worker;
    bool leaves_host;
    bool has_rdma;
} doctor_network_t;

/* The resources that a program would get, or NULL. */
static char *doctor_describe_context(void)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                                 .features = UCP_FEATURE_TAG};
    ucp_context_h context;
    char *text = NULL;
    size_t length;

    if (ucp_init(&params, NULL, &context) == UCS_OK) {
        FILE *stream = info_open_text(&text, &length);

        ucp_context_print_info(context, stream);
        info_close_text(stream);
        ucp_cleanup(context);
    }
    return text;
}

bool doctor_is_chosen(const char *chosen, const char *transport, const char *device)
{
    char name[UCT_TL_NAME_MAX + UCT_DEVICE_NAME_MAX + 3];

    snprintf(name, sizeof(name), " %s/%s\n", transport, device);
    return chosen != NULL && strstr(chosen, name) != NULL;
}

static void doctor_check_tcp(doctor_network_t *network, const char *device,
                             const uct_tcp_device_address_t *address)
{
    /* These bridges have the same address on every host. */
    bool is_private = strncmp(device, "docker", 6) == 0 || strncmp(device, "virbr", 5) == 0;
    char ip[INET6_ADDRSTRLEN];

    inet_ntop(address->ip_version == 4 ? AF_INET : AF_INET6, address->ip, ip, sizeof(ip));
    doctor_find(is_private ? DOCTOR_WARNING : DOCTOR_OK, "tcp/%s uses %s/%u%s", device, ip,
                address->prefix_bits,
                is_private ? ", which reaches only this host's containers and VMs" : "");
    if (is_private) {
        doctor_cure("name the real devices in UCX_NET_DEVICES");
    }
    network->leaves_host |= !is_private && !address->is_loopback;
}

static void doctor_check_rdma(doctor_network_t *network, const uct_tl_resource_desc_t *resource,
                              const uct_ib_device_address_t *address)
{
    /* By uct_ib_link_t. */
    static const char *const links[] = {"InfiniBand", "InfiniBand with a GRH",
                                        "RoCE v1, which is not routed", "RoCE v2"};
    char gid[INET6_ADDRSTRLEN];

    doctor_find(DOCTOR_OK, "%s/%s uses GID %s and partition 0x%x on %s", resource->tl_name,
                resource->dev_name, inet_ntop(AF_INET6, address->gid, gid, sizeof(gid)),
                address->pkey, links[address->link]);
    network->leaves_host = true;
}

static bool doctor_visit_domain(const tools_domain_t *domain, void *arg)
{
    doctor_network_t *network = arg;

    for (unsigned i = 0; i < domain->resource_count; i++) {
        const uct_tl_resource_desc_t *resource = &domain->resources[i];
        bool is_tcp = strcmp(resource->tl_name, "tcp") == 0;
        uct_iface_h iface;
        union {
            uct_tcp_device_address_t tcp;
            uct_ib_device_address_t ib;
        } address;

        if (resource->dev_type != UCT_DEVICE_TYPE_NET) {
            continue;
        }
        fprintf(network->offered, " %s ", resource->dev_name);
        network->has_rdma |= !is_tcp;
        if (!doctor_is_chosen(network->chosen, resource->tl_name, resource->dev_name)) {
            doctor_find(DOCTOR_OK, "%s/%s is not chosen", resource->tl_name, resource->dev_name);
            continue;
        }
        /* If the interface cannot be opened, the library logs the cause. */
        if (tools_iface_open(domain->md, network->worker, resource, NULL, NULL, &iface) != UCS_OK) {
            continue;
        }
        info_check(uct_iface_get_device_address(iface, (void *)&address), "get a device's address");
        uct_iface_close(iface);
        if (is_tcp) {
            doctor_check_tcp(network, resource->dev_name, &address.tcp);
        } else {
            doctor_check_rdma(network, resource, &address.ib);
        }
    }
    return false;
}

typedef struct {
    const char *offered;
    bool has_rdma;
} doctor_ports_t;

/*
 * Reports a port that no transport offers. If another port works this is only a warning, since the
 * port may be a spare.
 */
static void doctor_check_port(const ucs_rdma_port_t *port, void *arg)
{
    const doctor_ports_t *ports = arg;
    const doctor_level_t level = ports->has_rdma ? DOCTOR_WARNING : DOCTOR_PROBLEM;
    char word[sizeof(port->name) + 2];
    uct_port_fault_t fault;

    snprintf(word, sizeof(word), " %s ", port->name);
    if (strstr(ports->offered, word) != NULL) {
        return;
    }
    if (port->may_be_active && uct_ext_explain_port(port->name, &fault)) {
        doctor_find(level, "%s cannot be used; its state is %s, but %s", port->name, port->state,
                    fault.cause);
        doctor_cure("%s", fault.cure);
        return;
    }

    doctor_find(level, "%s cannot be used; its state is %s", port->name, port->state);
    if (strstr(port->state, "INIT") != NULL || strstr(port->state, "ARMED") != NULL) {
        doctor_cure("start a subnet manager, such as opensm");
    } else if (port->may_be_active) {
        doctor_cure("fix the problem that the network check reports above");
    } else {
        doctor_cure("check its cable and its switch port; on Ethernet, ip link set DEVICE up");
    }
}

/* Reports the network interfaces that have an address, and so are meant to work, but are down. */
static void doctor_check_links(void)
{
    struct ifaddrs *all = NULL;

    getifaddrs(&all);
    for (const struct ifaddrs *each = all; each != NULL; each = each->ifa_next) {
        if (each->ifa_addr != NULL && each->ifa_addr->sa_family == AF_INET &&
            !(each->ifa_flags & IFF_RUNNING)) {
            doctor_find(DOCTOR_WARNING, "%s has an address, but is down", each->ifa_name);
            doctor_cure("if jobs should use it, ip link set %s up, and check its cable",
                        each->ifa_name);
        }
    }
    freeifaddrs(all);
}

bool doctor_check_network(char **chosen_p)
{
    doctor_network_t network = {0};
    ucs_async_context_t *async;
    char *offered = NULL;
    size_t length;

    doctor_begin("network", "correct or unset that setting; ucx_info -d lists what this host has");
    network.chosen = doctor_describe_context();
    network.offered = info_open_text(&offered, &length);
    info_check(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async),
               "create an async context");
    info_check(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &network.worker),
               "create a worker");
    tools_domains_walk(doctor_visit_domain, &network);
    uct_worker_destroy(network.worker);
    ucs_async_context_destroy(async);
    info_close_text(network.offered);

    if (!network.leaves_host) {
        doctor_find(DOCTOR_WARNING, "no device that is chosen leads to another host");
        doctor_cure(
            "for jobs on several hosts, bring one up, and allow it in UCX_NET_DEVICES and UCX_TLS");
    }
    doctor_begin("ports", NULL);
    doctor_check_links();
    network.has_rdma |=
        ucs_rdma_for_each_port(doctor_check_port, &(doctor_ports_t){offered, network.has_rdma}) > 0;
    free(offered);
    *chosen_p = network.chosen;
    return network.has_rdma;
}
