/* Atomics that the target's NIC does, because that is their atomic domain. */
#include <ucp/rma/rma.h>

/* The first that is alive, so that it is the ordered lane wherever that will do. */
ucp_lane_t ucp_domain_lane(const ucp_ep_t *ep, const ucp_rkey_t *rkey)
{
    const ucp_lane_config_t *config = ep->config;

    for (ucp_lane_t lane = 0; rkey->domain.md < UCP_NO_MD && lane < config->key.lane_count;
         lane++) {
        if (config->key.lanes[lane].peer_md == rkey->domain.md &&
            (rkey->mds & UCS_BIT(rkey->domain.md)) &&
            (config->ifaces[lane]->info.attr.cap.flags & UCT_IFACE_FLAG_ATOMIC_DEVICE) &&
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
    return ucp_channel_keeps_transfers(request->ep)
               ? ucp_transfer_flush(request, request->transfer.lanes, comp)
               : UCS_OK;
}

/* Posts an add or a compare-swap on the request's one lane. */
static ucs_status_t ucp_domain_post(ucp_request_t *request, const ucp_wire_atomic_t *atomic,
                                    void *result, uct_completion_t *comp)
{
    ucp_lane_t lane = ucp_lanes_first(request->transfer.lanes);
    uct_ep_h uct_ep = ucp_lane_get(request->ep, lane);
    uint64_t address = request->transfer.address;
    uct_rkey_t key = request->transfer.keys[lane];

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
        .compare = ucp_rma_op(request)->guess,
        .value = ucp_atomic_outcome(&request->out.head.atomic, ucp_rma_op(request)->guess)};

    ucp_transfer_begin(request, ucp_domain_check_step);
    return ucp_transfer_end(request, ucp_domain_post(request, &swap, &ucp_rma_op(request)->old_word,
                                                     &request->transfer.comp));
}

/* If it would change nothing in the word that was found, finding that was as good as doing it. */
static ucs_status_t ucp_domain_check_step(ucp_request_t *request)
{
    uint64_t found = ucp_rma_op(request)->old_word;

    if (request->transfer.comp.status != UCS_OK) {
        return request->transfer.comp.status;
    }
    if (found != ucp_rma_op(request)->guess &&
        found != ucp_atomic_outcome(&request->out.head.atomic, found)) {
        ucp_rma_op(request)->guess = found;
        return ucp_request_run(request, ucp_domain_swap_step);
    }
    return ucp_data_unpack(&request->data, &found, request->data.length);
}

static ucs_status_t ucp_domain_native_step(ucp_request_t *request)
{
    return ucp_domain_post(request, &request->out.head.atomic,
                           request->data.length > 0 ? request->data.buffer
                                                    : &ucp_rma_op(request)->old_word,
                           &request->refs);
}

/* The first step of an atomic, or of a SET signal alone. */
static ucs_status_t ucp_domain_atomic(ucp_request_t *request)
{
    const ucpx_signal_t *signal = &ucp_rma_op(request)->signal;
    ucp_wire_atomic_t *atomic = &request->out.head.atomic;
    ucp_ep_h ep = request->ep;
    ucp_lane_t lane = ucp_lanes_first(request->transfer.lanes);

    /* A write could land between the load and the store of an add, and be undone by it. */
    if (signal->rkey != NULL) {
        *atomic = (ucp_wire_atomic_t){
            .access.length = sizeof(uint64_t), .op = UCT_ATOMIC_OP_SWAP, .value = signal->value};
        request->transfer.address = signal->remote_addr;
    }
    ucp_rkey_for_lane(signal->rkey ?: ucp_rma_op(request)->rkey, ep->config, lane,
                      &request->transfer.keys[lane]);

    /* The NIC writes the result of an operation of its own straight to the user's buffer. */
    bool is_native =
        (ucp_ep_iface(ep, lane)->info.attr.cap.atomic64.fop_flags & UCS_BIT(atomic->op)) &&
        ucp_data_is_plain(&request->data);
    ucp_rma_count(request, UCP_PROTO_RMA_ATOMIC);
    if (is_native && !ucp_channel_keeps_transfers(ep)) {
        ucp_rma_note_by_device(ep, UCS_BIT(lane) | UCP_RMA_PASSABLE(UCS_BIT(lane)));
    } else {
        ucp_rma_note_unsettled(request);
        ucp_rma_ep(ep)->device_lanes |= ucp_channel_keeps_transfers(ep) ? 0 : UCS_BIT(lane);
    }
    ucp_rma_op(request)->guess = 0;
    return ucp_request_run(request, is_native ? ucp_domain_native_step : ucp_domain_swap_step);
}

const ucp_protocol_t ucp_rma_nic_atomic = {.start = ucp_domain_atomic};
