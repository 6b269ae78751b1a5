/*
 * Put with signal. A signal rides on a put's request, and goes with the data where one protocol can
 * take both: a copy and a release, one message, or a list and its trailer. Otherwise the data is
 * split off, and what is left is a strong signal with no data.
 */
#include <ucp/rma/rma.h>

#include <ucs/debug/log.h>
#include <ucs/time/time.h>

/* Progress calls between two looks at the clock. */
#define UCP_SIGNAL_WAIT_BATCH 32

_Static_assert(sizeof(ucp_wire_signal_t) <= UCT_TRAILER_MAX_MESSAGE, "a signal can be a trailer");

static bool ucp_signal_is_valid(const ucpx_signal_t *signal)
{
    return signal != NULL && signal->op <= UCPX_SIGNAL_SET &&
           !(signal->flags & ~UCPX_SIGNAL_FLAG_STRONG);
}

void ucp_signal_attach(ucp_request_t *request, const ucpx_signal_t *signal)
{
    ucs_status_t status = request->refs.status
                              ?: ucp_rma_check(signal->rkey, signal->remote_addr, sizeof(uint64_t),
                                               UCT_MD_MEM_ACCESS_REMOTE_ATOMIC);
    ucp_request_set_error(request, status);
    if (status == UCS_OK) {
        ucp_rma_op(request)->signal = *signal;
        ucp_rkey_ref(signal->rkey);
    }
}

ucp_lane_t ucp_signal_lane(const ucp_ep_t *ep, const ucpx_signal_t *signal)
{
    const ucp_rkey_t *rkey = signal->rkey;

    if (rkey->direct_access & UCT_MD_MEM_ACCESS_REMOTE_ATOMIC) {
        return UCP_NO_LANE;
    }
    ucp_lane_t lane = ucp_domain_lane(ep, rkey);
    lane = lane == UCP_NO_LANE && !ucp_channel_keeps_transfers(ep) ? UCP_LANE_ORDERED : lane;
    return lane != UCP_NO_LANE && ucp_ep_iface(ep, lane)->info.max_sgl_count > 0 ? lane
                                                                                 : UCP_NO_LANE;
}

ucs_status_t ucp_signal_split(ucp_request_t *request)
{
    ucp_request_t *put = ucp_request_get_child(request);
    if (put == NULL) {
        return UCS_ERR_NO_MEMORY;
    }

    /* This way round, since the signal may have to wait for the data's request to complete. */
    ucp_request_attach(put, request->ep);
    put->undo = request->undo;
    put->flags |= request->flags & (UCP_REQUEST_FAST | UCP_REQUEST_MULTI);
    put->data = request->data;
    put->memh = request->memh;
    put->out.head.access = request->out.head.access;
    put->transfer.address = request->transfer.address;
    put->transfer.registered = 0;
    *ucp_rma_op(put) = *ucp_rma_op(request);
    ucp_rma_op(put)->signal.rkey = NULL;

    ucp_data_init_bytes(&request->data, NULL, 0);
    request->out.head.access = (ucp_wire_access_t){0};
    ucp_rma_op(request)->rkey = NULL;
    ucp_rma_op(request)->list = NULL;
    ucp_rma_op(request)->signal.flags |= UCPX_SIGNAL_FLAG_STRONG;

    ucp_rma_ep(request->ep)->waiting++;
    ucp_ep_post_first(request->ep, put, ucp_rma_start);
    return UCS_ERR_NO_RESOURCE;
}

void ucp_signal_write(const ucpx_signal_t *signal, ucp_wire_signal_t *head)
{
    head->region = signal->rkey->region;
    head->address = signal->remote_addr |
                    (signal->op == UCPX_SIGNAL_SET ? UCP_WIRE_SIGNAL_SET : 0) |
                    (signal->flags & UCPX_SIGNAL_FLAG_STRONG ? UCP_WIRE_SIGNAL_STRONG : 0);
    head->value = signal->value;
}

ucs_status_t ucp_signal_post_list(ucp_request_t *request, uct_sgl_t *sgl, bool is_last)
{
    const ucpx_signal_t *signal = &ucp_rma_op(request)->signal;
    ucp_ep_h ep = request->ep;
    ucp_lane_t lane = ucp_lanes_first(request->transfer.lanes);
    ucp_wire_signal_t message = {0};
    uct_trailer_t trailer = {UCT_TRAILER_MESSAGE, .id = UCP_WIRE_SIGNAL, .message = &message,
                             .length = sizeof(message)};

    uct_ep_h uct_ep = ucp_lane_get(ep, lane);
    if (uct_ep == NULL) {
        return ucp_lane_error(ep, lane);
    }
    if (!is_last || signal->rkey == NULL) {
        return ucp_request_ref_if_posted(request, uct_ext_ep_put_sgl(uct_ep, sgl, &request->refs));
    }

    /* A SET in a NIC's domain takes several goes, and so never comes here. */
    bool by_device = ucp_domain_lane(ep, signal->rkey) == lane;
    if (by_device) {
        trailer = (uct_trailer_t){UCT_TRAILER_ADD, .address = signal->remote_addr,
                                  .value = signal->value};
        ucp_rkey_for_lane(signal->rkey, ep->config, lane, &trailer.rkey);
    } else {
        ucp_signal_write(signal, &message);
    }
    uct_sgl_t whole = *sgl;
    whole.trailer = &trailer;

    ucs_status_t status = uct_ext_ep_put_sgl(uct_ep, &whole, &request->refs);
    if (status >= 0) {
        ucp_rma_ep(ep)->by_message.issued += !by_device;
        ucp_rma_ep(ep)->device_lanes |=
            by_device && !ucp_channel_keeps_transfers(ep) ? UCP_RMA_PASSABLE(UCS_BIT(lane)) : 0;
    }
    return ucp_domain_posted(request, status, &request->refs);
}

/* `length` is from ucp_param_host_length(). On mapped memory this is all of the operation. */
UCS_INLINE ucs_status_ptr_t ucp_put_signal(ucp_ep_h ep, const void *buffer, size_t count,
                                           uint64_t address, ucp_rkey_h rkey,
                                           const ucpx_signal_t *signal,
                                           const ucp_request_param_t *param, size_t length)
{
    uint64_t *word = ucp_rma_direct(ep, signal->rkey, signal->remote_addr, sizeof(*word),
                                    UCT_MD_MEM_ACCESS_REMOTE_ATOMIC);
    void *place = length > 0 && word != NULL
                      ? ucp_rma_direct(ep, rkey, address, length, UCT_MD_MEM_ACCESS_REMOTE_PUT)
                      : word;

    if (place == NULL || length == SIZE_MAX || ucp_rma_peek(ep)->error != UCS_OK) {
        return ucp_rma(ep, (void *)buffer, count, address, rkey, param,
                       UCT_MD_MEM_ACCESS_REMOTE_PUT, signal);
    }
    if (length > 0) {
        ucp_copy_once(place, buffer, length);
    }
    ucp_signal_raise(word, signal->op == UCPX_SIGNAL_SET, signal->value);
    return NULL;
}

ucs_status_ptr_t ucpx_put_signal_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     uint64_t remote_addr, ucp_rkey_h rkey,
                                     const ucpx_signal_t *signal, const ucp_request_param_t *param)
{
    ucp_worker_h worker = ep->worker;

    if (ucs_unlikely(!ucp_signal_is_valid(signal))) {
        ucs_error("a put with signal needs a signal, with a known operation and flags");
        return UCS_STATUS_PTR(UCS_ERR_INVALID_PARAM);
    }
    size_t length = ucp_param_host_length(worker, param, buffer, count);
    ucp_worker_lock(worker);
    return ucp_worker_leave(
        worker, ucp_put_signal(ep, buffer, count, remote_addr, rkey, signal, param, length));
}

ucs_status_t ucpx_signal_at(const ucpx_signal_table_t *table, size_t index, ucpx_signal_t *signal)
{
    if (table->stride % sizeof(uint64_t) != 0) {
        ucs_error("the stride of a table of signals, %zu, is not a multiple of 8", table->stride);
        return UCS_ERR_INVALID_PARAM;
    }
    if (index >= table->count) {
        ucs_error("a table of %zu signals has no slot %zu", table->count, index);
        return UCS_ERR_OUT_OF_RANGE;
    }
    signal->remote_addr = table->remote_addr + index * (table->stride ?: sizeof(uint64_t));
    signal->rkey = table->rkey;
    return UCS_OK;
}

/* Pairs with the release in ucp_signal_raise(), or with a NIC's order of writes. */
uint64_t ucpx_signal_read(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

/* A release, so that a peer that sees the 0 may overwrite the data that we have read. */
void ucpx_signal_reset(uint64_t *word)
{
    __atomic_store_n(word, 0, __ATOMIC_RELEASE);
}

UCS_INLINE bool ucp_signal_holds(const uint64_t *word, ucpx_cmp_t cmp, uint64_t value)
{
    /* A bit each for below, equal and above. */
    static const uint8_t accepted[] = {[UCPX_CMP_EQ] = 2, [UCPX_CMP_NE] = 5, [UCPX_CMP_GT] = 4,
                                       [UCPX_CMP_GE] = 6, [UCPX_CMP_LT] = 1, [UCPX_CMP_LE] = 3};
    uint64_t seen = ucpx_signal_read(word);

    return accepted[cmp] & UCS_BIT((seen >= value) + (seen > value));
}

ucs_status_t ucpx_signal_wait(ucp_worker_h worker, const uint64_t *word, ucpx_cmp_t cmp,
                              uint64_t value, double timeout_seconds)
{
    ucs_time_t deadline = 0;

    if ((unsigned)cmp > UCPX_CMP_LE || timeout_seconds != timeout_seconds) {
        ucs_error("a wait for a signal needs a known comparison, and a time that is a number");
        return UCS_ERR_INVALID_PARAM;
    }
    for (unsigned calls = 0; !ucp_signal_holds(word, cmp, value); calls++) {
        if (calls == 1 && timeout_seconds == 0) {
            return UCS_ERR_TIMED_OUT;
        }
        if (calls % UCP_SIGNAL_WAIT_BATCH == UCP_SIGNAL_WAIT_BATCH - 1) {
            ucs_time_t now = ucs_time_now_ns();
            deadline = deadline
                           ?: now + (timeout_seconds < 0 ? UCS_TIME_INFINITY
                                                         : ucs_time_from_sec(timeout_seconds));
            if (ucp_worker_is_in_callback(worker) || now >= deadline) {
                return now >= deadline ? UCS_ERR_TIMED_OUT : UCS_ERR_BUSY;
            }
        }
        ucp_worker_progress(worker);
    }
    return UCS_OK;
}
