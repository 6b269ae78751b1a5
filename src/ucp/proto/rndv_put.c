/* Rendezvous by put: the receiver's RTR describes its buffer. The sender writes, then sends
 * DONE. */
#include <ucp/proto/rndv.h>

/* A receiver that aborts waits for one write by the sender's CPU, which must therefore be short. */
#define UCP_RNDV_MAX_WRITE (8 * 1024 * 1024UL)

uint64_t *ucp_rndv_shared_word(ucp_ep_h ep, bool own)
{
    uct_ep_h lane = ep->lanes[UCP_LANE_ORDERED];

    return lane != NULL && !ep->config->key.is_loopback &&
                   ucp_ep_iface(ep, UCP_LANE_ORDERED)->info.has_shared_word
               ? uct_ext_ep_shared_word(lane, own)
               : NULL;
}

bool ucp_rndv_is_revoked(ucp_ep_h ep)
{
    uint64_t *word = ucp_rndv_shared_word(ep, false);

    /* Pairs with the fence behind the peer's store of the mark: if our copy has read a later write
     * of the peer's, this load sees the mark. */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    if (word == NULL || __atomic_load_n(word, __ATOMIC_RELAXED) != UCT_SHARED_WORD_STOPPED) {
        return false;
    }
    ucp_ep_fail(ep, UCS_ERR_CONNECTION_RESET, "the peer has aborted its transfers");
    return true;
}

ucs_status_t ucp_rndv_write(ucp_request_t *request, size_t end, uct_completion_t *comp)
{
    ucp_ep_h ep = request->ep;
    ucp_lane_t lane = ep->config->key.bulk;
    ucp_data_t *data = &request->data;

    if (!ucp_model_bulk(&ep->config->model)->copies_by_cpu || ep->config->key.is_loopback) {
        return ucp_transfer_move(request, true, end, comp);
    }

    uct_ep_h uct_ep = ucp_lane_get(ep, lane);
    uint64_t *word = ucp_rndv_shared_word(ep, false);
    if (uct_ep == NULL || word == NULL || !ucp_ep_iface(ep, lane)->info.has_region_copy) {
        return UCS_ERR_UNSUPPORTED;
    }
    while (data->offset < end) {
        struct iovec piece = {ucp_data_here(data), ucs_min(end - data->offset, UCP_RNDV_MAX_WRITE)};
        ucs_status_t status =
            uct_ext_ep_put_revocable(uct_ep, word, piece, request->transfer.address + data->offset);
        if (status != UCS_OK) {
            return ucp_lane_note_error(ep, lane, status);
        }
        data->offset += piece.iov_len;
    }
    return UCS_OK;
}

/* The DONE stays behind the puts only on its own lane, so the other rails are flushed first. */
static ucs_status_t ucp_rndv_put_step(ucp_request_t *request)
{
    uct_completion_t *comp = &request->transfer.comp;
    ucp_ep_h ep = request->ep;

    /* A get can be checked afterwards, but a put into revoked memory must not begin. */
    ucs_status_t status =
        ucp_rndv_is_revoked(ep) ? ep->status : ucp_rndv_write(request, request->data.length, comp);
    ucp_lanes_t others = request->transfer.lanes & ~ep->channel->fixed_lane;
    return ucp_transfer_end(request, status ?: ucp_transfer_flush(request, others, comp));
}

static void ucp_rndv_put_on_rtr(ucp_request_t *request, const ucp_wire_rtr_t *rtr,
                                const char *rkeys)
{
    bool can_put =
        ucp_send(request)->proto == UCP_PROTO_RNDV_PUT &&
        (request->transfer.lanes &= ucp_transfer_set_target(request, &rtr->buffer, rkeys)) != 0;

    ucp_transfer_begin(request, ucp_rndv_sequel_step);
    ucp_rndv_answer_rtr(request, rtr, can_put ? ucp_rndv_put_step : ucp_rndv_data_step);
}

static ucs_status_t ucp_rndv_put_rtr_step(ucp_request_t *request)
{
    const unsigned access = UCT_MD_MEM_ACCESS_LOCAL_WRITE | UCT_MD_MEM_ACCESS_REMOTE_PUT;

    ucp_channel_prepare(request, UCP_WIRE_RTR, sizeof(ucp_wire_rtr_t), UCP_BODY_NONE);
    if (!ucp_rndv_expose(request, access, &request->out.head.rtr.buffer)) {
        return UCS_ERR_NO_RESOURCE;
    }
    return ucp_send(request)->proto == UCP_PROTO_RNDV_PUT
               ? ucp_rndv_send_rtr(request, UCS_BIT(UCP_WIRE_DATA) | UCS_BIT(UCP_WIRE_DONE))
               : ucp_rndv_ask_for_data_step(request);
}

/* The sender's DONE could pass its puts into device memory, so such a receiver gets the data. */
static void ucp_rndv_put_on_rts(ucp_request_t *request)
{
    if (request->data.memory_type != UCS_MEMORY_TYPE_HOST) {
        ucp_protocol(request, UCP_PROTO_RNDV_GET)->on_rts(request);
    } else {
        ucp_rndv_post(request, ucp_rndv_put_rtr_step);
    }
}

const ucp_protocol_t ucp_rndv_put = {ucp_rndv_start, ucp_rndv_put_on_rts, ucp_rndv_put_on_rtr};
