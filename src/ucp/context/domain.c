/*
 * The atomics rule: every update of a word is made by the owner's CPUs, or by one NIC of the
 * owner's, whoever asks for it. This file chooses that atomic domain for a context.
 */
#include <ucp/context/context.h>

#include <ucs/debug/log.h>

#include <string.h>

/* Without both estimates, it may. */
static bool ucp_domain_may_span_hosts(const ucp_params_t *params)
{
    const uint64_t estimates =
        UCP_PARAM_FIELD_ESTIMATED_NUM_EPS | UCP_PARAM_FIELD_ESTIMATED_NUM_PPN;
    return (params->field_mask & estimates) != estimates ||
           params->estimated_num_eps > params->estimated_num_ppn;
}

/* The nearest NIC that has atomics. */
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

    /* A guess keeps all widths in one domain, and a NIC has only one: see ucp_atomic_fits_nic(). */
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

const char *ucp_domain_text(ucp_context_h context, char text[UCP_DOMAIN_TEXT_MAX])
{
    for (unsigned i = 0; i < context->resource_count; i++) {
        const char *device = context->resources[i].desc.dev_name;
        if (context->resources[i].md == context->domain.md) {
            snprintf(text, UCP_DOMAIN_TEXT_MAX, "device %.*s%s", (int)strcspn(device, ":"), device,
                     context->domain.by_cpu ? ", coherent with the cpu" : "");
            return text;
        }
    }
    return "cpu";
}
