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
    ucp_atomic_mode_t mode = context->settings.atomic_mode;
    bool wants_nic = mode == UCP_ATOMIC_MODE_DEVICE ||
                     (mode == UCP_ATOMIC_MODE_GUESS && ucp_domain_may_span_hosts(params) &&
                      (context->params.features & (UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64)));
    unsigned md = wants_nic ? ucp_domain_find_nic(context) : UCP_NO_MD;

    context->domain.md = md;
    context->domain.by_cpu = md == UCP_NO_MD
                                 ? mode != UCP_ATOMIC_MODE_DEVICE
                                 : !!(context->mds[md]->atomic_flags & UCT_IFACE_FLAG_ATOMIC_CPU);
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
    return context->domain.by_cpu ? "cpu" : "device, but no NIC with atomics is in use";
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

ucs_status_t ucp_domain_check(const ucp_ep_t *ep, const ucp_rkey_t *rkey, unsigned op, size_t size)
{
    static const char *const names[] = {
        [UCT_ATOMIC_OP_ADD] = "add",   [UCT_ATOMIC_OP_AND] = "and",
        [UCT_ATOMIC_OP_OR] = "or",     [UCT_ATOMIC_OP_XOR] = "xor",
        [UCT_ATOMIC_OP_SWAP] = "swap", [UCT_ATOMIC_OP_CSWAP] = "compare-swap"};
    char lane[UCP_LANE_NAME_MAX];

    if (rkey->domain.by_cpu || ep->route == NULL ||
        (ep->route->key.atomic != UCP_NO_LANE && rkey->domain.md != UCP_NO_MD)) {
        return UCS_OK;
    }
    ucs_error(
        "a %zu-bit atomic %s cannot be done over %s: the target leaves its atomics to a NIC%s; "
        "set UCX_ATOMIC_MODE=cpu there",
        size * CHAR_BIT, names[op],
        ucp_route_lane_name(ep->worker, ep->route, UCP_LANE_ORDERED, lane),
        rkey->domain.md != UCP_NO_MD ? " that no lane reaches" : ", and has none");
    return UCS_ERR_UNSUPPORTED;
}

/* The aligned 64-bit word round the operand, as the atomic would leave it. */
static uint64_t ucp_domain_outcome(const ucp_request_t *request, uint64_t word, void *result)
{
    union {
        uint64_t whole;
        uint32_t halves[2];
    } copy = {word};

    ucp_atomic_apply(&request->out.head.atomic,
                     (char *)&copy + request->bulk.address % sizeof(word), result);
    return copy.whole;
}

static ucs_status_t ucp_domain_check_step(ucp_request_t *request);

/* An operation that the NIC lacks: guess the word, and compare-swap until the guess is right. */
static ucs_status_t ucp_domain_swap_step(ucp_request_t *request)
{
    ucp_lane_t lane = ucp_lanes_first(request->bulk.lanes);
    uct_ep_h uct_ep = ucp_lane_get(request->ep, lane);
    uint64_t guess = request->rma.guess;

    ucp_bulk_begin(request, ucp_domain_check_step);
    ucs_status_t status =
        uct_ep == NULL
            ? ucp_lane_error(request->ep, lane)
            : uct_ep_atomic_cswap64(uct_ep, guess, ucp_domain_outcome(request, guess, NULL),
                                    ucs_align_down(request->bulk.address, sizeof(guess)),
                                    request->bulk.keys[lane], &request->rma.old_word,
                                    &request->bulk.transfer);
    request->bulk.transfer.count += status == UCS_INPROGRESS;
    return ucp_bulk_end(request, status == UCS_INPROGRESS ? UCS_OK : status);
}

/* If it would change nothing in the word that was found, finding that was as good as doing it. */
static ucs_status_t ucp_domain_check_step(ucp_request_t *request)
{
    uint64_t found = request->rma.old_word;

    if (request->bulk.transfer.status != UCS_OK) {
        return request->bulk.transfer.status;
    }
    if (found == request->rma.guess || found == ucp_domain_outcome(request, found, NULL)) {
        ucp_domain_outcome(request, found, request->data.buffer);
        return UCS_OK;
    }
    request->rma.guess = found;
    return ucp_request_go_on(request, ucp_domain_swap_step);
}

static ucs_status_t ucp_domain_native_step(ucp_request_t *request)
{
    const ucp_wire_atomic_t *atomic = &request->out.head.atomic;
    ucp_lane_t lane = ucp_lanes_first(request->bulk.lanes);
    uct_ep_h uct_ep = ucp_lane_get(request->ep, lane);
    void *result = request->data.buffer ?: &request->rma.old_word;

    if (uct_ep == NULL) {
        return ucp_lane_error(request->ep, lane);
    }
    return ucp_request_hold_if_posted(
        request,
        atomic->op == UCT_ATOMIC_OP_CSWAP
            ? uct_ep_atomic_cswap64(uct_ep, atomic->compare, atomic->value, request->bulk.address,
                                    request->bulk.keys[lane], result, &request->holds)
            : uct_ep_atomic64_fetch(uct_ep, atomic->op, atomic->value, result,
                                    request->bulk.address, request->bulk.keys[lane],
                                    &request->holds));
}

ucs_status_t ucp_domain_atomic(ucp_request_t *request)
{
    const ucp_wire_atomic_t *atomic = &request->out.head.atomic;
    ucp_ep_h ep = request->ep;
    ucp_lane_t lane = ucp_lanes_first(request->bulk.lanes);
    bool is_native = atomic->access.length == sizeof(uint64_t) &&
                     (ucp_ep_iface(ep, lane)->attr.cap.atomic64.fop_flags & UCS_BIT(atomic->op));

    ucp_rkey_for_lane(request->rma.rkey, ep->route, lane, &request->bulk.keys[lane]);
    if (is_native && ep->failover == NULL) {
        ucp_rma_note_by_device(ep, UCS_BIT(lane) | UCP_RMA_PASSABLE);
    } else {
        ucp_rma_note_unsettled(request);
    }
    request->rma.guess = 0;
    return ucp_request_go_on(request, is_native ? ucp_domain_native_step : ucp_domain_swap_step);
}
