/*
 * Chooses a context's atomic domain. A NIC's atomics need not be atomic with a CPU's, so every
 * update of a word, whoever asks for it, is made either by the owner's CPUs or by one of its NICs.
 */
#include <ucp/context/context.h>

#include <ucs/debug/log.h>

/* Unless the program gives both estimates, the job may span hosts. */
static bool ucp_domain_may_span_hosts(const ucp_params_t *params)
{
    const uint64_t estimates =
        UCP_PARAM_FIELD_ESTIMATED_NUM_EPS | UCP_PARAM_FIELD_ESTIMATED_NUM_PPN;
    return (params->field_mask & estimates) != estimates ||
           params->estimated_num_eps > params->estimated_num_ppn;
}

/* Returns the md of the nearest NIC that has atomics, or UCP_NO_MD. */
static unsigned ucp_domain_find_nic(ucp_context_h context)
{
    unsigned best = UCP_NO_MD;
    double best_latency = 0;

    for (unsigned i = 0; i < context->resource_count; i++) {
        const ucp_resource_t *resource = &context->resources[i];
        ucs_sys_dev_distance_t distance;
        if (context->md_infos[resource->md].atomic_flags & UCT_IFACE_FLAG_ATOMIC_DEVICE) {
            ucs_topo_get_memory_distance(resource->desc.sys_device, &distance);
            if (best == UCP_NO_MD || distance.latency < best_latency) {
                best = resource->md;
                best_latency = distance.latency;
            }
        }
    }
    return best;
}

void ucp_domain_choose(ucp_context_h context, const ucp_params_t *params)
{
    const ucp_atomic_mode_t mode = context->settings.atomic_mode;
    const uint64_t widths = context->params.features & (UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64);

    /* `guess` keeps all widths in one domain, and a NIC does only 64-bit atomics. */
    bool wants_nic = mode == UCP_ATOMIC_MODE_DEVICE ||
                     (mode == UCP_ATOMIC_MODE_GUESS && widths == UCP_FEATURE_AMO64 &&
                      ucp_domain_may_span_hosts(params));
    unsigned md = wants_nic ? ucp_domain_find_nic(context) : UCP_NO_MD;

    if (mode == UCP_ATOMIC_MODE_DEVICE && md == UCP_NO_MD && widths != 0) {
        ucs_warn("UCX_ATOMIC_MODE is device, but no NIC with atomics is in use, so the CPU does "
                 "them: check UCX_TLS and UCX_NET_DEVICES, or unset it");
    }
    context->domain.md = md;
    context->domain.by_cpu =
        md == UCP_NO_MD || (context->md_infos[md].atomic_flags & UCT_IFACE_FLAG_ATOMIC_CPU);
}
