/* Atomics that the target's NIC does, because that is their atomic domain. */
#include <ucp/rma/mapped.h>

/* Takes the first lane that fits, so that it is the ordered lane wherever that will do. */
ucp_lane_t ucp_nic_lane(const ucp_ep_t *ep, const ucp_rkey_t *rkey)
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

ucs_status_t ucp_nic_posted(ucp_request_t *request, ucs_status_t status, uct_completion_t *comp)
{
    if (status < 0) {
        return status;
    }
    comp->count += status == UCS_INPROGRESS;
    return ucp_channel_keeps_transfers(request->ep)
               ? ucp_transfer_flush(request, request->transfer.lanes, comp)
               : UCS_OK;
}

/* Posts an operation that the NIC has, on the request's one lane. */
static ucs_status_t ucp_nic_post(ucp_request_t *request, const ucp_wire_atomic_t *atomic,
                                 void *result, uct_completion_t *comp)
{
    ucp_lane_t lane = ucp_lanes_first(request->transfer.lanes);
    uct_ep_h uct_ep = ucp_lane_get(request->ep, lane);
    uint64_t address = request->transfer.address, value = atomic->value;
    uct_rkey_t key = request->transfer.keys[lane];

    if (uct_ep == NULL) {
        return ucp_lane_error(request->ep, lane);
    }
    ucs_status_t status =
        atomic->op == UCT_ATOMIC_OP_CSWAP
            ? uct_ep_atomic_cswap64(uct_ep, atomic->compare, value, address, key, result, comp)
            : uct_ep_atomic64_fetch(uct_ep, atomic->op, value, result, address, key, comp);
    return ucp_nic_posted(request, status, comp);
}

/* What the request's atomic would make of a word. */
static uint64_t ucp_nic_outcome(const ucp_request_t *request, uint64_t word)
{
    ucp_atomic_apply(&request->out.head.atomic, &word, NULL);
    return word;
}

static ucs_status_t ucp_nic_check_step(ucp_request_t *request);

/* Emulates an operation that the NIC lacks: compare-and-swap until the guessed word is right. */
static ucs_status_t ucp_nic_swap_step(ucp_request_t *request)
{
    ucp_rma_op_t *op = ucp_rma_op(request);
    const ucp_wire_atomic_t swap = {.op = UCT_ATOMIC_OP_CSWAP,
                                    .compare = op->guess,
                                    .value = ucp_nic_outcome(request, op->guess)};

    ucp_transfer_begin(request, ucp_nic_check_step);
    return ucp_transfer_end(request,
                            ucp_nic_post(request, &swap, &op->old_word, &request->transfer.comp));
}

/* A wrong guess also ends the atomic if it would not have changed the word that was found. */
static ucs_status_t ucp_nic_check_step(ucp_request_t *request)
{
    uint64_t found = ucp_rma_op(request)->old_word;

    if (request->transfer.comp.status != UCS_OK) {
        return request->transfer.comp.status;
    }
    if (found != ucp_rma_op(request)->guess && found != ucp_nic_outcome(request, found)) {
        ucp_rma_op(request)->guess = found;
        return ucp_request_run(request, ucp_nic_swap_step);
    }
    return ucp_request_unpack(request, &found, request->data.length, 0);
}

static ucs_status_t ucp_nic_native_step(ucp_request_t *request)
{
    void *result = request->data.length > 0 ? request->data.buffer : &ucp_rma_op(request)->old_word;
    return ucp_nic_post(request, &request->out.head.atomic, result, &request->refs);
}

/* The first step of an atomic, or of a SET signal alone. */
static ucs_status_t ucp_nic_start(ucp_request_t *request)
{
    const ucpx_signal_t *signal = &ucp_rma_op(request)->signal;
    ucp_wire_atomic_t *atomic = &request->out.head.atomic;
    ucp_ep_h ep = request->ep;
    ucp_lane_t lane = ucp_lanes_first(request->transfer.lanes);

    /* A SET signal is a swap: a put could land between the load and store of an add, and be
     * lost. */
    if (signal->rkey != NULL) {
        *atomic = (ucp_wire_atomic_t){
            .access.length = sizeof(uint64_t), .op = UCT_ATOMIC_OP_SWAP, .value = signal->value};
        request->transfer.address = signal->remote_addr;
    }
    ucp_rkey_for_lane(signal->rkey ?: ucp_rma_op(request)->rkey, ep->config, lane,
                      &request->transfer.keys[lane]);

    /* The NIC writes the result of a native operation straight to the user's buffer. */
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
    return ucp_request_run(request, is_native ? ucp_nic_native_step : ucp_nic_swap_step);
}

const ucp_protocol_t ucp_rma_nic_atomic = {.start = ucp_nic_start};
