/* The life of a one-sided operation at the initiator: checking, posting, counting and releasing. */
#include <ucp/rma/rma.h>

#include <ucs/debug/log.h>

#include <inttypes.h>

ucp_rma_ep_t *ucp_rma_get_ep(ucp_ep_h ep)
{
    ucp_rma_ep_t *rma = ucp_rma_ep(ep);

    if (rma == NULL && (rma = ucp_ep_make_state(ep, UCP_SLOT_RMA, sizeof(*rma))) != NULL) {
        rma->ep = ep;
        ucs_list_head_init(&rma->fence_link);
    }
    return rma;
}

ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *buffer, ucp_rkey_h *rkey_p)
{
    ucp_worker_lock(ep->worker);
    const ucp_lane_config_t *config =
        ep->peer != NULL ? ep->config : NULL; /* not while a client connects */
    uint64_t peer_context = config != NULL ? ep->peer->context_id : 0;
    ucp_worker_unlock(ep->worker);

    ucs_status_t status =
        ucp_rkey_unpack(ep->worker->context, buffer,
                        config != NULL ? config->ifaces[UCP_LANE_ORDERED]->md_info : NULL,
                        config != NULL ? &peer_context : NULL, rkey_p);
    ucp_rkey_h rkey = status == UCS_OK && config != NULL ? *rkey_p : NULL;
    if (rkey != NULL && rkey->mapper == NULL && (rkey->access & UCT_MD_MEM_ACCESS_REMOTE_PUT) &&
        ucp_rkey_for_lane(rkey, config, UCP_LANE_ORDERED, &rkey->put_key)) {
        rkey->put_config = config;
    }
    return status;
}

void ucp_rma_note_if_read(ucp_request_t *request)
{
    ucp_ep_h ep = request->ep;
    uint64_t start = request->transfer.address, end = start + request->data.length;

    if (ucp_rma_is_put(request) || request->data.length == 0) {
        return;
    }
    ucp_rma_op(request)->is_read = true;
    ep->put_epoch = 0;
    if (ucp_rma_ep(ep)->reads++ == 0) {
        ucp_rma_ep(ep)->reads_start = UINT64_MAX;
        ucp_rma_ep(ep)->reads_end = 0;
    }

    /* The target does an atomic as soon as it arrives, so no later write can spoil its result. */
    if (ucp_rma_is_get(request)) {
        ucp_rma_ep(ep)->reads_start = ucs_min(start, ucp_rma_ep(ep)->reads_start);
        ucp_rma_ep(ep)->reads_end = ucs_max(end, ucp_rma_ep(ep)->reads_end);
    }
}

void ucp_rma_note_unsettled(ucp_request_t *request)
{
    ucp_rma_op(request)->is_unsettled = true;
    ucp_rma_ep(request->ep)->unsettled++;
    ucp_rma_note_by_device(request->ep, 0);
}

ucs_status_t ucp_rma_check(const ucp_rkey_t *rkey, uint64_t address, size_t size, unsigned access)
{
    const char *operation = access == UCT_MD_MEM_ACCESS_REMOTE_PUT   ? "a put"
                            : access == UCT_MD_MEM_ACCESS_REMOTE_GET ? "a get"
                                                                     : "an atomic";
    if (rkey == NULL) {
        ucs_error("%s needs a remote key", operation);
        return UCS_ERR_INVALID_PARAM;
    }

    ucs_status_t status = ucp_rkey_check(rkey, address, size, access);
    if (status != UCS_OK) {
        ucs_error("%s of %zu bytes at 0x%" PRIx64 " is %s the region of %" PRIu64
                  " bytes at 0x%" PRIx64,
                  operation, size, address,
                  status == UCS_ERR_REJECTED ? "not allowed in" : "misaligned, or outside",
                  rkey->length, rkey->address);
    }
    return status;
}

/* A failed operation is settled too: its error has been reported, and nobody need wait for it. */
static ucs_status_t ucp_rma_undo(ucp_request_t *request, ucs_status_t status)
{
    const ucp_rma_op_t *op = ucp_rma_op(request);
    ucp_rma_ep_t *rma = ucp_rma_ep(request->ep);

    /* The next flush tells of an operation that never left, or that nobody waits for. It also tells
     * of an unsettled put, so that no strong signal vouches for that. */
    if ((op->is_waiting && !rma->is_failure_reported) || request->kind == UCP_REQUEST_INTERNAL ||
        (op->is_unsettled && ucp_rma_is_put(request) && op->rkey != NULL)) {
        ucp_rma_keep_error(request->ep, status);
    }
    ucp_rma_stop_waiting(request);
    rma->unsettled -= op->is_unsettled;
    rma->reads -= op->is_read;
    ucp_rma_set_put_epoch(rma);
    if (op->confirms) {
        ucp_rma_confirm(request);
    }

    ucp_transfer_release(request);
    if (op->rkey != NULL) {
        ucp_rkey_destroy(op->rkey);
    }
    if (op->signal.rkey != NULL) {
        ucp_rkey_destroy(op->signal.rkey);
    }
    if (op->list != NULL) {
        ucp_list_free(request->ep, op->list);
    }
    return status;
}

void ucp_rma_set_target(ucp_request_t *request, ucp_ep_h ep, ucp_rkey_h rkey, uint64_t address,
                        size_t size, unsigned access)
{
    ucp_rma_ep_t *rma = ucp_rma_get_ep(ep);

    if (ucs_unlikely(rma == NULL)) {
        ucp_request_set_error(request, UCS_ERR_NO_MEMORY);
    } else if (size > 0 && request->refs.status == UCS_OK) {
        ucp_request_set_error(request, ucp_rma_check(rkey, address, size, access));
    }
    rkey = size > 0 && request->refs.status == UCS_OK ? ucp_rkey_ref(rkey) : NULL;

    ucp_request_attach(request, ep);
    *ucp_rma_op(request) =
        (ucp_rma_op_t){.rkey = rkey, .epoch = ep->worker->fence_epoch, .access = access};
    request->out.head.access =
        (ucp_wire_access_t){rkey != NULL ? rkey->region : 0, address, size, 0};
    request->transfer.address = address;
    request->transfer.registered = 0;
    if (ucs_likely(rma != NULL)) {
        request->undo = ucp_rma_undo;
        ucp_fence_enter(ep);
        ucp_fence_track(rma);
    }
}

/* Returns false if there is nothing to post. An operation that must not wait is not counted. */
static bool ucp_rma_prepare_post(ucp_request_t *request, bool may_wait)
{
    ucp_rma_op_t *op = ucp_rma_op(request);

    if (request->refs.status != UCS_OK ||
        (request->out.head.access.length == 0 && op->signal.rkey == NULL)) {
        return false;
    }
    op->is_waiting = may_wait;
    ucp_rma_ep(request->ep)->waiting += may_wait;
    ucp_rma_ep(request->ep)->is_failure_reported = false;
    request->ep->may_copy = false;
    return true;
}

ucs_status_ptr_t ucp_rma_submit(ucp_request_t *request, const ucp_request_param_t *param)
{
    return ucp_rma_prepare_post(request, !(param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL))
               ? ucp_channel_submit(request->ep, request, ucp_rma_start, param)
               : ucp_request_return(request, param);
}

void ucp_rma_post(ucp_request_t *request)
{
    if (ucp_rma_prepare_post(request, true)) {
        ucp_ep_post(request->ep, &request->ep->sends, request, ucp_rma_start);
    }
    ucp_request_unref(request, UCS_OK);
}
