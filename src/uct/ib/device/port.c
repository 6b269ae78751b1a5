/* Chooses a port's GIDs, partition and MTU, on InfiniBand and on RoCE, and estimates its speed. */
#include <uct/ib/device/port.h>

#include <ucs/debug/log.h>
#include <ucs/sys/numa.h>
#include <ucs/sys/socket.h>

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <string.h>

#define UCT_IB_PKEY_FULL_MEMBER 0x8000
#define UCT_IB_PKEY_PARTITION   0x7fff
#define UCT_IB_MAX_MESSAGE      (1u << 30)
#define UCT_IB_IPV4_OFFSET      12 /* within a GID */

static bool uct_ib_gid_is_ipv4(const uint8_t *gid)
{
    static const uint8_t mapped[UCT_IB_IPV4_OFFSET] = {[10] = 0xff, [11] = 0xff};
    return memcmp(gid, mapped, sizeof(mapped)) == 0;
}

static bool uct_ib_gid_is_link_local(const uint8_t *gid)
{
    return uct_ib_gid_is_ipv4(gid) ? gid[12] == 169 && gid[13] == 254
                                   : gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80;
}

/* The kinds of RoCE GID. A later kind is likely to reach more peers. */
enum {
    UCT_IB_GID_V1,
    UCT_IB_GID_LINK_LOCAL,
    UCT_IB_GID_IPV6,
    UCT_IB_GID_IPV4
};

static int uct_ib_gid_rank(const struct ibv_gid_entry *entry)
{
    if (entry->gid_type != IBV_GID_TYPE_ROCE_V2) {
        return UCT_IB_GID_V1;
    }
    if (uct_ib_gid_is_link_local(entry->gid.raw)) {
        return UCT_IB_GID_LINK_LOCAL;
    }
    return uct_ib_gid_is_ipv4(entry->gid.raw) ? UCT_IB_GID_IPV4 : UCT_IB_GID_IPV6;
}

/*
 * Takes a query's errno value. Callers treat an entry that cannot be read as absent, so this warns
 * if the cause was a lack of memory or descriptors.
 */
static bool uct_ib_query_succeeded(const uct_ib_md_t *md, const char *what, int error)
{
    if (ucs_errno_is_shortage(error)) {
        ucs_warn("%s: cannot read %s: %s%s", md->name, what, strerror(error),
                 ucs_errno_cure(error));
    }
    return error == 0;
}

/*
 * Stores the GIDs to use, best first, and returns their number. `wanted` is an index or
 * UCS_UINT_AUTO. Several are returned only if all are routable, because there is no telling which
 * peers a link-local or RoCE v1 GID reaches.
 */
static unsigned uct_ib_port_find_gids(uct_ib_md_t *md, uint8_t number,
                                      const struct ibv_port_attr *attr, unsigned wanted,
                                      struct ibv_gid_entry *best)
{
    if (attr->link_layer != IBV_LINK_LAYER_ETHERNET) {
        *best = (struct ibv_gid_entry){.gid_index = wanted == UCS_UINT_AUTO ? 0 : wanted,
                                       .gid_type = IBV_GID_TYPE_IB};
        errno = EINVAL;
        bool has_failed = ibv_query_gid(md->context, number, best->gid_index, &best->gid) != 0;
        return uct_ib_query_succeeded(md, "a GID", has_failed ? errno : 0) &&
               (best->gid_index == 0 || best->gid.global.interface_id != 0);
    }

    /* The table has holes, and the query fails on them. */
    struct ibv_gid_entry table[UINT8_MAX + 1];
    unsigned size = 0, count = 0;
    for (int index = 0; index < ucs_min(attr->gid_tbl_len, UINT8_MAX + 1); index++) {
        size += (wanted == UCS_UINT_AUTO || wanted == (unsigned)index) &&
                uct_ib_query_succeeded(
                    md, "a GID", ibv_query_gid_ex(md->context, number, index, &table[size], 0));
    }
    for (int rank = UCT_IB_GID_IPV4; rank >= UCT_IB_GID_V1; rank--) {
        const unsigned most = rank >= UCT_IB_GID_IPV6 ? UCT_IB_ROCE_ADDRESSES : 1;
        for (unsigned i = 0; i < size && count < most; i++) {
            if (uct_ib_gid_rank(&table[i]) == rank) {
                best[count++] = table[i];
            }
        }
    }
    return count;
}

/* The IP address in a socket address, if it is of the GID's family; else NULL. */
static const uint8_t *uct_ib_ip_of(const struct sockaddr *address, bool ipv4)
{
    if (address == NULL || address->sa_family != (ipv4 ? AF_INET : AF_INET6)) {
        return NULL;
    }
    return ipv4 ? (const uint8_t *)&((const struct sockaddr_in *)address)->sin_addr
                : ((const struct sockaddr_in6 *)address)->sin6_addr.s6_addr;
}

/* A RoCE v2 GID is an IP address of this host, and its netmask gives the subnet. */
static uint8_t uct_ib_gid_subnet_bits(const uint8_t *gid)
{
    const bool ipv4 = uct_ib_gid_is_ipv4(gid);
    const size_t offset = ipv4 ? UCT_IB_IPV4_OFFSET : 0;
    struct ifaddrs *all;
    unsigned bits = 128;

    if (getifaddrs(&all) != 0) {
        return bits;
    }
    for (const struct ifaddrs *each = all; each != NULL; each = each->ifa_next) {
        const uint8_t *ip = uct_ib_ip_of(each->ifa_addr, ipv4);
        const uint8_t *mask = uct_ib_ip_of(each->ifa_netmask, ipv4);
        if (ip != NULL && mask != NULL && memcmp(ip, gid + offset, 16 - offset) == 0) {
            bits = 8 * offset;
            for (size_t i = 0; i < 16 - offset; i++) {
                bits += __builtin_popcount(mask[i]);
            }
        }
    }
    freeifaddrs(all);
    return bits;
}

static uct_ib_device_address_t uct_ib_gid_address(const struct ibv_gid_entry *entry,
                                                  const struct ibv_port_attr *attr)
{
    uct_ib_device_address_t address = {.version = UCT_IB_WIRE_VERSION};

    memcpy(address.gid, entry->gid.raw, sizeof(address.gid));
    if (attr->link_layer != IBV_LINK_LAYER_ETHERNET) {
        bool needs_grh = (attr->flags & IBV_QPF_GRH_REQUIRED) || entry->gid_index != 0;
        address.link = needs_grh ? UCT_IB_LINK_INFINIBAND_GRH : UCT_IB_LINK_INFINIBAND;
        address.lid = attr->lid;
        address.subnet_bits = 64;
    } else if (entry->gid_type == IBV_GID_TYPE_ROCE_V2) {
        address.link = UCT_IB_LINK_ROCE_V2;
        address.subnet_bits = uct_ib_gid_subnet_bits(address.gid);
    } else {
        address.link = UCT_IB_LINK_ROCE_V1; /* not routable, so assumed to be one subnet */
    }
    return address;
}

static ucs_status_t uct_ib_port_choose_gids(uct_ib_port_t *port, uct_ib_md_t *md,
                                            const struct ibv_port_attr *attr, unsigned wanted)
{
    struct ibv_gid_entry entries[UCT_IB_ROCE_ADDRESSES];
    const unsigned count = uct_ib_port_find_gids(md, port->number, attr, wanted, entries);

    if (count == 0 && wanted == UCS_UINT_AUTO) {
        ucs_error("%s has no GID", port->name);
        return UCS_ERR_NO_DEVICE;
    }
    if (count == 0) {
        ucs_error("%s has no GID at index %u (UCX_IB_GID_INDEX)", port->name, wanted);
        return UCS_ERR_INVALID_PARAM;
    }
    for (unsigned i = 0; i < count; i++) {
        port->gid_indexes[i] = entries[i].gid_index;
        port->addresses[i] = uct_ib_gid_address(&entries[i], attr);
    }
    return UCS_OK;
}

/* Takes the first match with full membership, or else the first with limited membership. */
static ucs_status_t uct_ib_port_choose_pkey(uct_ib_port_t *port, uct_ib_md_t *md,
                                            const struct ibv_port_attr *attr, unsigned wanted)
{
    uint16_t best = 0;

    for (unsigned index = 0; index < attr->pkey_tbl_len && best < UCT_IB_PKEY_FULL_MEMBER;
         index++) {
        __be16 raw = 0;
        errno = 0;
        if (ibv_query_pkey(md->context, port->number, index, &raw) != 0 &&
            ucs_errno_is_shortage(errno)) {
            return uct_ib_md_error(md, "read a partition key");
        }
        uint16_t pkey = be16toh(raw);
        if ((pkey & UCT_IB_PKEY_PARTITION) != 0 &&
            (wanted == UCS_UINT_AUTO || ((pkey ^ wanted) & UCT_IB_PKEY_PARTITION) == 0) &&
            (best == 0 || (pkey & UCT_IB_PKEY_FULL_MEMBER))) {
            best = pkey;
            port->pkey_index = index;
        }
    }
    if (best == 0 && wanted == UCS_UINT_AUTO) {
        ucs_error("%s is in no partition", port->name);
        return UCS_ERR_NO_DEVICE;
    }
    if (best == 0) {
        ucs_error("%s is not in partition 0x%x (UCX_IB_PKEY)", port->name, wanted);
        return UCS_ERR_INVALID_PARAM;
    }
    for (unsigned i = 0; i < UCT_IB_ROCE_ADDRESSES && port->addresses[i].version != 0; i++) {
        port->addresses[i].pkey = best;
    }
    return UCS_OK;
}

static void uct_ib_port_estimate(uct_ib_port_t *port, const uct_ib_md_t *md,
                                 const struct ibv_port_attr *attr)
{
    /*
     * The width and the speed each have one bit set, which indexes these tables. The rates are data
     * rates in Gb/s per link lane, from SDR to XDR.
     */
    static const unsigned lanes[] = {1, 4, 8, 12, 2};
    static const double rates[] = {2, 4, 8, 10, 13.64, 25, 50, 100, 200};
    const bool roce = uct_ib_is_roce(port->addresses);
    const unsigned width = __builtin_ctz(attr->active_width | UCS_BIT(ucs_array_size(lanes) - 1));
    const unsigned speed = __builtin_ctz(attr->active_speed | UCS_BIT(ucs_array_size(rates) - 1));

    /* Ethernet reports its 10 Gb/s lanes as QDR. */
    double rate = roce && rates[speed] == 8 ? 10 : rates[speed];
    double packet = uct_ib_mtu_bytes(port->mtu);
    double payload_fraction = packet / (packet + (roce ? 82 : 30));

    port->bandwidth = ucs_min(lanes[width] * rate * 1e9 / 8 * payload_fraction, md->pci_bandwidth);
    port->latency = (rate >= 25 ? 600e-9 : 1000e-9) + (roce ? 200e-9 : 0);
}

static void uct_ib_port_name(char *name, const uct_ib_md_t *md, unsigned number)
{
    snprintf(name, UCT_DEVICE_NAME_MAX, "%s:%u", md->name, number);
}

bool uct_ib_port_is_usable(uct_ib_md_t *md, unsigned number)
{
    struct ibv_gid_entry gids[UCT_IB_ROCE_ADDRESSES];
    struct ibv_port_attr attr;

    return uct_ib_query_succeeded(md, "a port's state",
                                  ibv_query_port(md->context, number, &attr)) &&
           attr.state == IBV_PORT_ACTIVE &&
           uct_ib_port_find_gids(md, number, &attr, UCS_UINT_AUTO, gids) > 0;
}

ucs_status_t uct_ib_port_list(uct_ib_md_t *md, const char *transport, uct_tl_resource_desc_t **list,
                              unsigned *count)
{
    ucs_status_t status = UCS_OK;

    for (unsigned number = 1; status == UCS_OK && number <= md->limits.phys_port_cnt; number++) {
        char name[UCT_DEVICE_NAME_MAX];

        if (uct_ib_port_is_usable(md, number)) {
            uct_ib_port_name(name, md, number);
            status =
                uct_resource_add(list, count, transport, name, UCT_DEVICE_TYPE_NET, md->sys_device);
        }
    }
    return status;
}

static ucs_status_t uct_ib_port_find(uct_ib_port_t *port, uct_ib_md_t *md, const char *name,
                                     struct ibv_port_attr *attr)
{
    for (unsigned number = 1; number <= md->limits.phys_port_cnt; number++) {
        uct_ib_port_name(port->name, md, number);
        if (strcmp(port->name, name) != 0) {
            continue;
        }

        port->number = number;
        errno = ibv_query_port(md->context, number, attr);
        if (errno != 0) {
            return uct_ib_md_error(md, "query a port");
        }
        if (attr->state != IBV_PORT_ACTIVE) {
            ucs_error("%s is not active: its state is %s", name, ibv_port_state_str(attr->state));
            return UCS_ERR_NO_DEVICE;
        }
        return UCS_OK;
    }
    ucs_error("%s has no port '%s'", md->name, name);
    return UCS_ERR_NO_DEVICE;
}

ucs_status_t uct_ib_port_init(uct_ib_port_t *port, uct_ib_md_t *md, const char *name,
                              const uct_ib_port_settings_t *settings)
{
    struct ibv_port_attr attr = {0};

    *port = (uct_ib_port_t){.numa_node = -1};
    ucs_sys_read_number(&port->numa_node, "%s/device/numa_node", md->context->device->ibdev_path);
    ucs_status_t status = uct_ib_port_find(port, md, name, &attr);
    if (status == UCS_OK) {
        status = uct_ib_port_choose_gids(port, md, &attr, settings->gid_index);
    }
    if (status == UCS_OK) {
        status = uct_ib_port_choose_pkey(port, md, &attr, settings->pkey);
    }
    if (status != UCS_OK) {
        return status;
    }

    unsigned usual_class = port->addresses[0].link == UCT_IB_LINK_ROCE_V2 ? 106 : 0;
    port->traffic_class =
        settings->traffic_class == UCS_UINT_AUTO ? usual_class : settings->traffic_class;
    port->sl = settings->sl == UCS_UINT_AUTO ? 0 : settings->sl;
    port->hop_limit = settings->hop_limit;
    port->mtu = ucs_min((int)attr.active_mtu, settings->path_mtu ?: IBV_MTU_4096);
    port->max_message = ucs_min(attr.max_msg_sz ?: UCT_IB_MAX_MESSAGE, UCT_IB_MAX_MESSAGE);
    uct_ib_port_estimate(port, md, &attr);
    return UCS_OK;
}

bool uct_ib_port_is_active(const uct_ib_port_t *port, uct_ib_md_t *md)
{
    struct ibv_port_attr attr;

    return ibv_query_port(md->context, port->number, &attr) == 0 && attr.state == IBV_PORT_ACTIVE;
}

bool uct_ib_port_renew_lid(uct_ib_port_t *port, uct_ib_md_t *md)
{
    struct ibv_port_attr attr;

    if (uct_ib_is_roce(port->addresses) || ibv_query_port(md->context, port->number, &attr) != 0 ||
        attr.state != IBV_PORT_ACTIVE || attr.lid == port->addresses[0].lid) {
        return false;
    }
    port->addresses[0].lid = attr.lid;
    return true;
}

/* rdma-core allocates the queues and pins them at once, so only a memory policy can place them. */
bool uct_ib_port_prefer_local_memory(const uct_ib_port_t *port)
{
    return ucs_numa_prefer_node(port->numa_node);
}

void uct_ib_restore_memory_policy(bool has_policy)
{
    if (has_policy) {
        ucs_numa_reset_policy();
    }
}

static uct_reach_t uct_ib_address_reach(const uct_ib_device_address_t *own,
                                        const uct_ib_device_address_t *peer)
{
    /* Two limited members of a partition cannot talk to each other. */
    if (!uct_ib_address_is_valid(peer) || ((own->pkey ^ peer->pkey) & UCT_IB_PKEY_PARTITION) ||
        !((own->pkey | peer->pkey) & UCT_IB_PKEY_FULL_MEMBER)) {
        return UCT_REACH_NONE;
    }
    if (!uct_ib_is_roce(own)) {
        return !uct_ib_is_roce(peer) && memcmp(own->gid, peer->gid, 8) == 0 ? UCT_REACH_DIRECT
                                                                            : UCT_REACH_NONE;
    }
    if (peer->link != own->link || uct_ib_gid_is_ipv4(peer->gid) != uct_ib_gid_is_ipv4(own->gid)) {
        return UCT_REACH_NONE;
    }
    if (ucs_is_same_subnet(own->gid, peer->gid, ucs_min(own->subnet_bits, peer->subnet_bits))) {
        return UCT_REACH_DIRECT;
    }
    return uct_ib_gid_is_link_local(own->gid) || uct_ib_gid_is_link_local(peer->gid)
               ? UCT_REACH_NONE
               : UCT_REACH_ROUTED;
}

/*
 * One of our addresses and one of the peer's. The pair with the lowest cost, compared as bytes, is
 * the best. Both peers compute the same cost, and so choose the same pair.
 */
typedef struct {
    const uct_ib_device_address_t *own, *peer;
    uct_reach_t reach;
    struct {
        uint8_t is_routed, is_ipv6, difference[16], lower[16];
    } cost;
} uct_ib_pair_t;

static uct_ib_pair_t uct_ib_port_pair(const uct_ib_port_t *port,
                                      const uct_ib_device_address_t *peers, unsigned count)
{
    const uct_ib_device_address_t *end = port->addresses + UCT_IB_ROCE_ADDRESSES;
    uct_ib_pair_t best = {.reach = UCT_REACH_NONE};

    for (const uct_ib_device_address_t *own = port->addresses; own < end && own->version; own++) {
        for (const uct_ib_device_address_t *peer = peers; peer < peers + count; peer++) {
            uct_ib_pair_t pair = {.own = own, .peer = peer, uct_ib_address_reach(own, peer)};

            pair.cost.is_routed = pair.reach == UCT_REACH_ROUTED;
            pair.cost.is_ipv6 = !uct_ib_gid_is_ipv4(own->gid);
            for (size_t i = 0; i < sizeof(own->gid); i++) {
                pair.cost.difference[i] = own->gid[i] ^ peer->gid[i];
                pair.cost.lower[i] = ucs_min(own->gid[i], peer->gid[i]);
            }
            if (pair.reach != UCT_REACH_NONE &&
                (best.own == NULL || memcmp(&pair.cost, &best.cost, sizeof(pair.cost)) < 0)) {
                best = pair;
            }
        }
    }
    return best;
}

/*
 * An address of another version or link type may be shorter than ours: read only its first entry.
 */
uct_reach_t uct_ib_port_reach(const uct_ib_port_t *port, const uct_ib_device_address_t *peers,
                              uct_ib_device_address_t *chosen)
{
    const bool is_alike = uct_ib_address_is_valid(peers) && uct_ib_is_roce(port->addresses);
    const uct_ib_pair_t pair =
        uct_ib_port_pair(port, peers, is_alike ? uct_ib_address_count(peers) : 1);

    *chosen = *(pair.peer ?: peers);
    return pair.reach;
}

const uct_ib_device_address_t *uct_ib_port_source(const uct_ib_port_t *port,
                                                  const uct_ib_device_address_t *peer)
{
    return uct_ib_port_pair(port, peer, 1).own;
}

struct ibv_ah_attr uct_ib_port_address_vector(const uct_ib_port_t *port,
                                              const uct_ib_device_address_t *peer)
{
    const uct_ib_device_address_t *own = uct_ib_port_source(port, peer);
    struct ibv_ah_attr av = {.dlid = peer->lid, .sl = port->sl, .port_num = port->number};

    if (own->link != UCT_IB_LINK_INFINIBAND || peer->link != UCT_IB_LINK_INFINIBAND) {
        av.is_global = 1;
        av.grh.sgid_index = port->gid_indexes[own - port->addresses];
        av.grh.hop_limit = port->hop_limit;
        av.grh.traffic_class = port->traffic_class;
        memcpy(av.grh.dgid.raw, peer->gid, sizeof(peer->gid));
    }
    return av;
}

uct_ib_text_t uct_ib_address_text(const uct_ib_device_address_t *address)
{
    uct_ib_text_t name;

    if (!uct_ib_is_roce(address)) {
        snprintf(name.text, sizeof(name.text), "LID %u", address->lid);
    } else if (uct_ib_gid_is_ipv4(address->gid)) {
        inet_ntop(AF_INET, address->gid + UCT_IB_IPV4_OFFSET, name.text, sizeof(name.text));
    } else {
        inet_ntop(AF_INET6, address->gid, name.text, sizeof(name.text));
    }
    return name;
}
