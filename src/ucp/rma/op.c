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
    ucp_context_h context = ep->worker->context;

    ucp_worker_lock(ep->worker);
    const ucp_lane_config_t *config = ep->peer != NULL ? ep->config : NULL;
    uint64_t peer_context = config != NULL ? ep->peer->context_id : 0;
    ucp_worker_unlock(ep->worker);
    if (config == NULL) { /* a client that is still connecting */
        return ucp_rkey_unpack(context, buffer, NULL, NULL, rkey_p);
    }

    const uct_md_info_t *md = config->ifaces[UCP_LANE_ORDERED]->md_info;
    ucs_status_t status = ucp_rkey_unpack(context, buffer, md, &peer_context, rkey_p);
    ucp_rkey_h rkey = status == UCS_OK ? *rkey_p : NULL;
    if (rkey != NULL && rkey->mapper == NULL && (rkey->access & UCP_RMA_PUT) &&
        rkey->memory_type == UCS_MEMORY_TYPE_HOST &&
        ucp_rkey_for_lane(rkey, config, UCP_LANE_ORDERED, &rkey->put_key)) {
        rkey->put_config = config;
    }
    return status;
}

void ucp_rma_note_issued(ucp_request_t *request, ucp_proto_t proto)
{
    ucp_rma_ep_t *rma = ucp_rma_ep(request->ep);
    uint64_t start = request->transfer.address, end = start + request->data.length;

    ucp_rma_count(request, proto);
    if (ucp_rma_is_put(request) || request->data.length == 0) {
        return;
    }
    ucp_rma_op(request)->is_read = true;
    rma->ep->put_epoch = 0;
    if (rma->reads++ == 0) {
        rma->reads_start = UINT64_MAX;
        rma->reads_end = 0;
    }

    /* The target does an atomic as soon as it arrives, so no later write can spoil its result. */
    if (ucp_rma_is_get(request)) {
        rma->reads_start = ucs_min(start, rma->reads_start);
        rma->reads_end = ucs_max(end, rma->reads_end);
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
    const char *operation = access == UCP_RMA_PUT   ? "a put"
                            : access == UCP_RMA_GET ? "a get"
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

    /* The next flush reports an operation that never left, or that nobody waits for. It also
     * reports a put that is unsettled or staged, so that no strong signal follows a put that has
     * failed. */
    if ((op->is_waiting && !rma->is_failure_reported) || request->kind == UCP_REQUEST_INTERNAL ||
        ((op->is_unsettled ||
          (op->proto != UCP_PROTO_NONE && ucp_data_is_staged(&request->data))) &&
         ucp_rma_is_put(request) && (op->rkey != NULL || op->list != NULL))) {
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

    ucp_request_set_error(request, ucp_ep_check_call(ep));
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
        ucp_fence_on_operation(rma);
    }
}

/* A put that is queued behind one with the same key, and no fence, will go the same way. */
static void ucp_rma_join_batch(ucp_request_t *request)
{
    const ucs_list_link_t *sends = &request->ep->sends;
    const ucp_request_t *last = ucs_container_of(sends->prev, ucp_request_t, link);

    request->data.batch = UCP_BATCH_FIRST;
    if (sends->prev != sends && ucp_data_batch(&last->data) != UCP_BATCH_NONE &&
        ucp_rma_op(last)->rkey == ucp_rma_op(request)->rkey &&
        ucp_rma_op(last)->epoch == ucp_rma_op(request)->epoch) {
        request->data.batch = UCP_BATCH_FOLLOWS;
    }
}

/* Counts the operation as waiting, if it may wait. Returns false if there is nothing to post. */
static bool ucp_rma_prepare_post(ucp_request_t *request, bool may_wait)
{
    ucp_rma_op_t *op = ucp_rma_op(request);

    if (request->refs.status != UCS_OK ||
        (request->out.head.access.length == 0 && op->signal.rkey == NULL)) {
        return false;
    }
    if (ucp_data_is_staged(&request->data) && ucp_rma_is_put(request) &&
        !ucp_rma_has_signal(request)) {
        ucp_rma_join_batch(request);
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
