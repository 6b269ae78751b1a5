#include <ucp/wireup/fallback.h>

#include <ucp/core/worker.h>

#include <ucs/debug/log.h>
#include <ucs/sys/rdma.h>

static bool ucp_fallback_has_warned;

static void ucp_fallback_warn(const char *port, const char *cause, const char *cure)
{
    if (!__atomic_exchange_n(&ucp_fallback_has_warned, true, __ATOMIC_RELAXED)) {
        ucs_warn("RDMA port %s is active, but goes unused between hosts: %s. To use it, %s", port,
                 cause, cure);
    }
}

static void ucp_fallback_check_port(const ucs_rdma_port_t *port, void *context)
{
    uct_port_fault_t fault;

    if (port->may_be_active && ucp_resources_allow_rdma_port(context, port->name) &&
        uct_ext_explain_port(port->name, &fault)) {
        ucp_fallback_warn(port->name, fault.cause, fault.cure);
    }
}

void ucp_fallback_check_ports(ucp_context_h context)
{
    if (!__atomic_load_n(&ucp_fallback_has_warned, __ATOMIC_RELAXED)) {
        ucs_rdma_for_each_port(ucp_fallback_check_port, context);
    }
}

static bool ucp_fallback_is_rdma(ucp_worker_h worker, unsigned resource)
{
    return worker->context->resources[resource].desc.dev_type == UCT_DEVICE_TYPE_NET &&
           (worker->ifaces[resource]->md->attr.cap.flags & UCT_MD_FLAG_NEED_RKEY);
}

/* Only a peer that has the transport, and that it cannot reach, leaves it without a lane. */
static void ucp_fallback_blame_peer(ucp_worker_h worker, const ucp_peer_address_t *peer,
                                    unsigned resource)
{
    const char *port = worker->context->resources[resource].desc.dev_name;

    for (unsigned i = 0; i < peer->head->count; i++) {
        if (peer->entries[i]->transport == worker->address.entries[resource]->transport) {
            ucp_fallback_warn(port,
                              "a peer's ports are in another subnet, partition or kind of network",
                              "compare what ucx_info --doctor shows on both hosts, and set "
                              "UCX_IB_PKEY or UCX_IB_GID_INDEX");
            return;
        }
    }
    ucp_fallback_warn(port, "a peer does not offer the same RDMA transport",
                      "run ucx_info --doctor on its host, and check its UCX_TLS and "
                      "UCX_NET_DEVICES; on mixed adapters, set UCX_TLS=^rc_mlx5 everywhere");
}

void ucp_fallback_check_route(ucp_worker_h worker, const ucp_peer_address_t *peer,
                              const ucp_route_t *route)
{
    if (route->key.is_same_host) {
        return;
    }
    for (ucp_lane_t lane = 0; lane < route->key.lane_count; lane++) {
        if (ucp_fallback_is_rdma(worker, route->key.lanes[lane].resource)) {
            return;
        }
    }

    for (unsigned i = 0; i < worker->context->resource_count; i++) {
        if (ucp_fallback_is_rdma(worker, i)) {
            ucp_fallback_blame_peer(worker, peer, i);
            return;
        }
    }
    ucp_fallback_check_ports(worker->context);
}
