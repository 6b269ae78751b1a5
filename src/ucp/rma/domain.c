/*
 * The atomics rule: every update of a word is made by the owner's CPUs, or by one NIC of the
 * owner's, whoever asks for it. This file chooses the domain, and does the atomics of a NIC.
 */
#include <ucp/rma/rma.h>

#include <ucp/core/bulk.h>
#include <ucp/core/lane.h>
#include <ucp/core/send.h>

#include <ucs/debug/log.h>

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
        if (context->mds[resource->md]->atomic_flags & UCT_IFACE_FLAG_ATOMIC_DEVICE) {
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
        md == UCP_NO_MD || (context->mds[md]->atomic_flags & UCT_IFACE_FLAG_ATOMIC_CPU);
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

/* The first that is alive, so that it is the ordered lane wherever that will do. */
ucp_lane_t ucp_domain_lane(const ucp_ep_t *ep, const ucp_rkey_t *rkey)
{
    const ucp_route_t *route = ep->route;

    for (ucp_lane_t lane = 0; rkey->domain.md < UCP_NO_MD && lane < route->key.lane_count; lane++) {
        if (route->key.lanes[lane].peer_md == rkey->domain.md &&
            (rkey->mds & UCS_BIT(rkey->domain.md)) &&
            (route->ifaces[lane]->attr.cap.flags & UCT_IFACE_FLAG_ATOMIC_DEVICE) &&
            ucp_lanes_alive(ep, UCS_BIT(lane)) != 0) {
            return lane;
        }
    }
    return UCP_NO_LANE;
}

ucs_status_t ucp_domain_posted(ucp_request_t *request, ucs_status_t status, uct_completion_t *comp)
{
    if (status < 0) {
        return status;
    }
    comp->count += status == UCS_INPROGRESS;
    return request->ep->failover != NULL ? ucp_bulk_flush(request, request->bulk.lanes, comp)
                                         : UCS_OK;
}

/* Posts an add or a compare-swap on the request's one lane. */
static ucs_status_t ucp_domain_post(ucp_request_t *request, const ucp_wire_atomic_t *atomic,
                                    void *result, uct_completion_t *comp)
{
    ucp_lane_t lane = ucp_lanes_first(request->bulk.lanes);
    uct_ep_h uct_ep = ucp_lane_get(request->ep, lane);
    uint64_t address = request->bulk.address;
    uct_rkey_t key = request->bulk.keys[lane];

    if (uct_ep == NULL) {
        return ucp_lane_error(request->ep, lane);
    }
    return ucp_domain_posted(
        request,
        atomic->op == UCT_ATOMIC_OP_CSWAP
            ? uct_ep_atomic_cswap64(uct_ep, atomic->compare, atomic->value, address, key, result,
                                    comp)
            : uct_ep_atomic64_fetch(uct_ep, atomic->op, atomic->value, result, address, key, comp),
        comp);
}

static ucs_status_t ucp_domain_check_step(ucp_request_t *request);

/* An operation that the NIC lacks: guess the word, and compare-swap until the guess is right. */
static ucs_status_t ucp_domain_swap_step(ucp_request_t *request)
{
    const ucp_wire_atomic_t swap = {
        .op = UCT_ATOMIC_OP_CSWAP,
        .compare = request->rma.guess,
        .value = ucp_atomic_outcome(&request->out.head.atomic, request->rma.guess)};

    ucp_bulk_begin(request, ucp_domain_check_step);
    return ucp_bulk_end(
        request, ucp_domain_post(request, &swap, &request->rma.old_word, &request->bulk.transfer));
}

/* If it would change nothing in the word that was found, finding that was as good as doing it. */
static ucs_status_t ucp_domain_check_step(ucp_request_t *request)
{
    uint64_t found = request->rma.old_word;

    if (request->bulk.transfer.status != UCS_OK) {
        return request->bulk.transfer.status;
    }
    if (found != request->rma.guess &&
        found != ucp_atomic_outcome(&request->out.head.atomic, found)) {
        request->rma.guess = found;
        return ucp_request_go_on(request, ucp_domain_swap_step);
    }
    if (request->data.length > 0) {
        memcpy(request->data.buffer, &found, sizeof(found));
    }
    return UCS_OK;
}

static ucs_status_t ucp_domain_native_step(ucp_request_t *request)
{
    return ucp_domain_post(request, &request->out.head.atomic,
                           request->data.length > 0 ? request->data.buffer : &request->rma.old_word,
                           &request->holds);
}

ucs_status_t ucp_domain_atomic(ucp_request_t *request)
{
    const ucpx_signal_t *signal = &request->rma.signal;
    ucp_wire_atomic_t *atomic = &request->out.head.atomic;
    ucp_ep_h ep = request->ep;
    ucp_lane_t lane = ucp_lanes_first(request->bulk.lanes);

    /* A write could land between the load and the store of an add, and be undone by it. */
    if (signal->rkey != NULL) {
        *atomic = (ucp_wire_atomic_t){
            .access.length = sizeof(uint64_t), .op = UCT_ATOMIC_OP_SWAP, .value = signal->value};
        request->bulk.address = signal->remote_addr;
    }
    ucp_rkey_for_lane(signal->rkey ?: request->rma.rkey, ep->route, lane,
                      &request->bulk.keys[lane]);

    bool is_native = ucp_ep_iface(ep, lane)->attr.cap.atomic64.fop_flags & UCS_BIT(atomic->op);
    if (is_native && ep->failover == NULL) {
        ucp_rma_note_by_device(ep, UCS_BIT(lane) | UCP_RMA_PASSABLE(UCS_BIT(lane)));
    } else {
        ucp_rma_note_unsettled(request);
        ep->rma.device_lanes |= ep->failover == NULL ? UCS_BIT(lane) : 0;
    }
    request->rma.guess = 0;
    return ucp_request_go_on(request, is_native ? ucp_domain_native_step : ucp_domain_swap_step);
}
