/* Explaining why the lanes to another host do not use RDMA. */
#include <ucp/core/worker.h>

/* One of our RDMA ports has no lane: the peer either lacks its transport or is out of its reach. */
static void ucp_blame_peer(ucp_worker_h worker, const ucp_peer_address_t *peer, unsigned resource)
{
    const char *port = worker->context->resources[resource].desc.dev_name;

    for (unsigned i = 0; i < peer->head->count; i++) {
        if (peer->entries[i]->transport == worker->address.entries[resource]->transport) {
            uct_ext_warn_of_unused_port(
                port, "a peer's ports are in another subnet, partition or kind of network",
                "compare what ucx_info --doctor shows on both hosts, and set "
                "UCX_IB_PKEY or UCX_IB_GID_INDEX");
            return;
        }
    }
    uct_ext_warn_of_unused_port(
        port, "a peer does not offer the same RDMA transport",
        "run ucx_info --doctor on its host, and check its UCX_TLS and "
        "UCX_NET_DEVICES; on mixed adapters, set UCX_TLS=^rc_mlx5 everywhere");
}

void ucp_lane_config_check_rdma(ucp_worker_h worker, const ucp_peer_address_t *peer,
                                const ucp_lane_config_t *config)
{
    for (ucp_lane_t lane = 0; lane < config->key.lane_count; lane++) {
        if (config->key.is_same_host || config->ifaces[lane]->info.device_checks_keys) {
            return;
        }
    }

    for (unsigned i = 0; i < worker->context->resource_count; i++) {
        if (worker->ifaces[i].info.device_checks_keys) {
            ucp_blame_peer(worker, peer, i);
            return;
        }
    }
    ucp_resources_check_ports(worker->context);
}
