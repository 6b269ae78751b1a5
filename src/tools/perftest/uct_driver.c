/* The tests of UCT: one endpoint on one interface. Main thread only. */
#include <tools/domains.h>
#include <tools/perftest/loops.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PERF_AM_ID 0

typedef struct {
    perf_run_t run;
    uct_ep_h ep;
    uct_worker_h worker;
    perf_layout_t layout;
    uct_completion_t completion; /* of all operations; one count is ours, so it never ends */
    const char *packing;         /* the slot that a bcopy operation is about to copy */
    uct_iov_t *iov;              /* the pieces of the payload at `iov_slot` */
    char *iov_slot;
    uct_rkey_bundle_t rkey;
    bool has_rkey;
    uct_allocated_memory_t memory;

    ucs_async_context_t *async;
    uct_component_h component;
    uct_md_h md;
    uct_tl_resource_desc_t resource;
    uct_iface_h iface;
    uct_iface_attr_t attr;
    char others[256]; /* the resources that were not asked for */
} perf_uct_t;

/* ---- Operations ---- */

static size_t perf_uct_pack(void *destination, void *arg)
{
    const perf_uct_t *uct = arg;

    memcpy(destination, uct->packing, uct->run.send_length);
    return uct->run.send_length;
}

static void perf_uct_unpack(void *slot, const void *data, size_t length)
{
    memcpy(slot, data, length);
}

static ucs_status_t perf_uct_on_message(void *arg, void *data, size_t length, unsigned flags)
{
    perf_run_t *run = arg;
    size_t offset = run->received * run->stride;

    perf_run_count_message(run, length);
    if (run->params.verify && run->is_sink && offset + length <= run->in.size) {
        memcpy(run->in.base + offset, data, length);
    }
    return UCS_OK;
}

static ucs_status_t perf_uct_on_error(void *arg, uct_ep_h ep, ucs_status_t status)
{
    const perf_run_t *run = arg;

    if (!run->closing) {
        perf_fail_status(status, "reach the peer");
    }
    return UCS_OK;
}

static void perf_uct_on_completion(uct_completion_t *completion)
{
    perf_fail("the transport completed more operations than were started");
}

UCS_INLINE ucs_status_t perf_uct_bcopy_status(ssize_t packed)
{
    return packed < 0 ? (ucs_status_t)packed : UCS_OK;
}

/* A UCT call no longer needs its iov array once it has returned, so one array serves all calls. */
static UCS_F_NOINLINE void perf_uct_set_iov(perf_uct_t *uct, char *slot)
{
    const perf_params_t *params = &uct->run.params;
    size_t skipped = params->layout == PERF_ZCOPY ? params->header_size : 0;

    uct->iov_slot = slot;
    for (size_t i = 0; i < params->piece_count; i++, skipped = 0) {
        uct->iov[i] =
            (uct_iov_t){slot + skipped, params->pieces[i] - skipped, uct->memory.memh, .count = 1};
        slot += perf_piece_step(params, i);
    }
}

UCS_INLINE const uct_iov_t *perf_uct_iov(perf_uct_t *uct, char *slot)
{
    if (ucs_unlikely(slot != uct->iov_slot)) {
        perf_uct_set_iov(uct, slot);
    }
    return uct->iov;
}

UCS_INLINE ucs_status_t perf_uct_am(perf_uct_t *uct, char *out)
{
    size_t length = uct->run.send_length;
    const perf_params_t *params = &uct->run.params;
    uint64_t header;

    if (uct->layout == PERF_SHORT) {
        memcpy(&header, out, sizeof(header));
        return uct_ep_am_short(uct->ep, PERF_AM_ID, header, out + sizeof(header),
                               length - sizeof(header));
    }
    if (uct->layout == PERF_BCOPY) {
        uct->packing = out;
        return perf_uct_bcopy_status(uct_ep_am_bcopy(uct->ep, PERF_AM_ID, perf_uct_pack, uct, 0));
    }
    if (uct->layout == PERF_SHORT_IOV) {
        return uct_ep_am_short_iov(uct->ep, PERF_AM_ID, perf_uct_iov(uct, out),
                                   params->piece_count);
    }
    return uct_ep_am_zcopy(uct->ep, PERF_AM_ID, out, params->header_size, perf_uct_iov(uct, out),
                           params->piece_count, 0, &uct->completion);
}

UCS_INLINE ucs_status_t perf_uct_put(perf_uct_t *uct, char *out, size_t size, uint64_t remote)
{
    if (uct->layout == PERF_SHORT) {
        return uct_ep_put_short(uct->ep, out, size, remote, uct->rkey.rkey);
    }
    if (uct->layout == PERF_BCOPY) {
        uct->packing = out;
        return perf_uct_bcopy_status(
            uct_ep_put_bcopy(uct->ep, perf_uct_pack, uct, remote, uct->rkey.rkey));
    }
    return uct_ep_put_zcopy(uct->ep, perf_uct_iov(uct, out), uct->run.params.piece_count, remote,
                            uct->rkey.rkey, &uct->completion);
}

UCS_INLINE ucs_status_t perf_uct_get(perf_uct_t *uct, char *in, size_t size, uint64_t remote)
{
    if (uct->layout == PERF_SHORT) {
        return uct_ep_get_short(uct->ep, in, size, remote, uct->rkey.rkey);
    }
    if (uct->layout == PERF_BCOPY) {
        return uct_ep_get_bcopy(uct->ep, perf_uct_unpack, in, size, remote, uct->rkey.rkey,
                                &uct->completion);
    }
    return uct_ep_get_zcopy(uct->ep, perf_uct_iov(uct, in), uct->run.params.piece_count, remote,
                            uct->rkey.rkey, &uct->completion);
}

UCS_INLINE uct_atomic_op_t perf_uct_opcode(perf_op_t op)
{
    if (op == PERF_CSWAP) {
        return UCT_ATOMIC_OP_CSWAP;
    }
    return op == PERF_SWAP ? UCT_ATOMIC_OP_SWAP : UCT_ATOMIC_OP_ADD;
}

UCS_INLINE ucs_status_t perf_uct_atomic(perf_uct_t *uct, perf_op_t op, void *result, size_t size,
                                        uint64_t remote)
{
    const uint64_t wide = PERF_OPERAND;
    const uint32_t narrow = (uint32_t)PERF_OPERAND;
    uct_atomic_op_t opcode = perf_uct_opcode(op);
    uct_completion_t *done = &uct->completion;
    uct_rkey_t rkey = uct->rkey.rkey;
    uct_ep_h ep = uct->ep;

    if (op == PERF_ADD) {
        return size == 8 ? uct_ep_atomic64_post(ep, opcode, wide, remote, rkey)
                         : uct_ep_atomic32_post(ep, opcode, narrow, remote, rkey);
    }
    if (op == PERF_CSWAP) {
        return size == 8 ? uct_ep_atomic_cswap64(ep, 0, wide, remote, rkey, result, done)
                         : uct_ep_atomic_cswap32(ep, 0, narrow, remote, rkey, result, done);
    }
    return size == 8 ? uct_ep_atomic64_fetch(ep, opcode, wide, result, remote, rkey, done)
                     : uct_ep_atomic32_fetch(ep, opcode, narrow, result, remote, rkey, done);
}

UCS_INLINE ucs_status_t perf_uct_try(perf_uct_t *uct, perf_op_t op, size_t offset)
{
    const perf_run_t *run = &uct->run;

    switch (op) {
    case PERF_TAG:
    case PERF_TAG_SYNC:
    case PERF_STREAM:
    case PERF_PUT_SIGNAL:
        return UCS_ERR_UNSUPPORTED;
    case PERF_AM:
        return perf_uct_am(uct, run->out.base + offset);
    case PERF_PUT:
        return perf_uct_put(uct, run->out.base + offset, run->params.size, run->remote + offset);
    case PERF_GET:
        return perf_uct_get(uct, run->in.base + offset, run->params.size, run->remote + offset);
    default:
        return perf_uct_atomic(uct, op, run->out.base + offset, run->params.size,
                               run->remote + offset);
    }
}

/* Handles the status of an operation. Returns false if the operation must be retried. */
UCS_INLINE bool perf_uct_started(perf_uct_t *uct, ucs_status_t status)
{
    if (ucs_likely(status == UCS_OK)) {
        return true;
    }
    if (status == UCS_INPROGRESS) {
        uct->completion.count++;
        perf_check(uct->completion.status, "complete an operation");
    } else if (status != UCS_ERR_NO_RESOURCE) {
        perf_fail_status(status, "start an operation");
    }
    return status == UCS_INPROGRESS;
}

static unsigned perf_uct_progress(perf_run_t *run)
{
    return uct_worker_progress(((perf_uct_t *)run)->worker);
}

UCS_INLINE void perf_poll(perf_run_t *run)
{
    perf_run_polled(run, perf_uct_progress(run));
}

UCS_INLINE void perf_issue(perf_run_t *run, perf_op_t op, size_t offset)
{
    perf_uct_t *uct = (perf_uct_t *)run;

    while (uct->completion.count > (int)run->params.window ||
           !perf_uct_started(uct, perf_uct_try(uct, op, offset))) {
        perf_poll(run);
    }
}

UCS_INLINE void perf_expect(perf_run_t *run, perf_op_t op, size_t offset)
{
    /* The handler knows where each message goes. */
}

static void perf_uct_flush(perf_uct_t *uct)
{
    while (!perf_uct_started(uct, uct_ep_flush(uct->ep, 0, &uct->completion))) {
        perf_poll(&uct->run);
    }
    while (uct->completion.count > 1) {
        perf_poll(&uct->run);
    }
    perf_check(uct->completion.status, "complete an operation");
}

UCS_INLINE bool perf_is_busy(const perf_run_t *run)
{
    return ((const perf_uct_t *)run)->completion.count > 1;
}

UCS_INLINE void perf_drain(perf_run_t *run, perf_op_t op)
{
    perf_uct_flush((perf_uct_t *)run);
}

UCS_INLINE unsigned perf_credit_window(const perf_run_t *run)
{
    return run->params.credit_window;
}

/* ---- Setting up ---- */

static bool perf_uct_pick_domain(const tools_domain_t *domain, void *arg)
{
    perf_uct_t *uct = arg;
    const perf_params_t *params = &uct->run.params;

    for (unsigned i = 0; i < domain->resource_count; i++) {
        const uct_tl_resource_desc_t *resource = &domain->resources[i];
        size_t used = strlen(uct->others);

        if (tools_resource_is_called(resource, params->transport) &&
            strcmp(resource->dev_name, params->device) == 0) {
            uct->component = domain->component;
            uct->md = domain->md;
            uct->resource = *resource;
            return true;
        }
        snprintf(uct->others + used, sizeof(uct->others) - used, " %s/%s", resource->tl_name,
                 resource->dev_name);
    }
    return false;
}

/* The sizes that an interface takes for one operation in one layout. */
typedef struct {
    uint64_t flag;
    size_t min;
    size_t max;
} perf_uct_limit_t;

static perf_uct_limit_t perf_uct_limit(const uct_iface_attr_t *attr, const perf_params_t *params)
{
    const __typeof__(attr->cap) *cap = &attr->cap;
    const perf_uct_limit_t limits[][3] = {
        [PERF_AM] = {{UCT_IFACE_FLAG_AM_SHORT, 0, cap->am.max_short},
                     {UCT_IFACE_FLAG_AM_BCOPY, 0, cap->am.max_bcopy},
                     {UCT_IFACE_FLAG_AM_ZCOPY, cap->am.min_zcopy, cap->am.max_zcopy}},
        [PERF_PUT] = {{UCT_IFACE_FLAG_PUT_SHORT, 0, cap->put.max_short},
                      {UCT_IFACE_FLAG_PUT_BCOPY, 0, cap->put.max_bcopy},
                      {UCT_IFACE_FLAG_PUT_ZCOPY, cap->put.min_zcopy, cap->put.max_zcopy}},
        [PERF_GET] = {{UCT_IFACE_FLAG_GET_SHORT, 0, cap->get.max_short},
                      {UCT_IFACE_FLAG_GET_BCOPY, 0, cap->get.max_bcopy},
                      {UCT_IFACE_FLAG_GET_ZCOPY, cap->get.min_zcopy, cap->get.max_zcopy}},
    };

    /* A short list has the limits of a short message. */
    return limits[params->test->op][params->layout - (params->layout != PERF_SHORT)];
}

static void perf_uct_check_capability(perf_uct_t *uct)
{
    perf_params_t *params = &uct->run.params;
    const __typeof__(uct->attr.cap) *cap = &uct->attr.cap;
    perf_op_t op = params->test->op;
    char cannot[128];

    snprintf(cannot, sizeof(cannot), "%s/%s cannot do %s", uct->resource.tl_name,
             uct->resource.dev_name, params->test->name);

    if (perf_op_is_atomic(op)) {
        __typeof__(cap->atomic64) ops = params->size == 8 ? cap->atomic64 : cap->atomic32;

        if (!((op == PERF_ADD ? ops.op_flags : ops.fop_flags) & UCS_BIT(perf_uct_opcode(op)))) {
            perf_params_refuse(params, "%s on %zu bytes", cannot, params->size);
        }
        return;
    }

    perf_uct_limit_t limit = perf_uct_limit(&uct->attr, params);
    const char *layout = perf_layout_names[params->layout];
    size_t max_iov = op == PERF_AM    ? cap->am.max_iov
                     : op == PERF_PUT ? cap->put.max_iov
                                      : cap->get.max_iov;

    if (!(cap->flags & limit.flag)) {
        perf_params_refuse(params, "%s with -D %s", cannot, layout);
    }
    if (params->size < limit.min || params->size > limit.max) {
        perf_params_refuse(params, "%s with -D %s -s %zu: it takes %zu to %zu bytes", cannot,
                           layout, params->size, limit.min, limit.max);
    }
    if (params->layout == PERF_ZCOPY && params->piece_count > max_iov) {
        perf_params_refuse(params, "%s with %zu pieces: it takes up to %zu", cannot,
                           params->piece_count, max_iov);
    }
    if (op == PERF_AM && params->layout == PERF_ZCOPY && params->header_size > cap->am.max_hdr) {
        perf_params_refuse(params, "%s with -H %zu: it takes up to %zu bytes", cannot,
                           params->header_size, cap->am.max_hdr);
    }
}

/* Sends `length` bytes, which it frees, and returns the peer's in their place. */
static void *perf_uct_exchange(void *ours, size_t length)
{
    void *theirs = perf_link_exchange(ours, length);

    free(ours);
    return theirs;
}

static void perf_uct_connect(perf_uct_t *uct)
{
    const uct_iface_attr_t *attr = &uct->attr;
    bool to_iface = attr->cap.flags & UCT_IFACE_FLAG_CONNECT_TO_IFACE;
    void *device = perf_allocated(calloc(1, attr->device_addr_len + 1));
    void *iface = perf_allocated(calloc(1, attr->iface_addr_len + 1));
    uct_ep_params_t params = {.field_mask = UCT_EP_PARAM_FIELD_IFACE, .iface = uct->iface};

    perf_check(uct_iface_get_device_address(uct->iface, device), "get the device's address");
    perf_check(uct_iface_get_address(uct->iface, iface), "get the interface's address");
    params.dev_addr = device = perf_uct_exchange(device, attr->device_addr_len);
    params.iface_addr = iface = perf_uct_exchange(iface, attr->iface_addr_len);
    if (!uct_iface_is_reachable(uct->iface, device, iface)) {
        perf_fail("%s/%s cannot reach the peer", uct->resource.tl_name, uct->resource.dev_name);
    }

    params.field_mask |= to_iface ? UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR : 0;
    perf_check(uct_ep_create(&params, &uct->ep), "create the endpoint");
    if (!to_iface) {
        void *ep = perf_allocated(calloc(1, attr->ep_addr_len + 1));

        perf_check(uct_ep_get_address(uct->ep, ep), "get the endpoint's address");
        ep = perf_uct_exchange(ep, attr->ep_addr_len);
        perf_check(uct_ep_connect_to_ep(uct->ep, device, ep), "connect the endpoint");
        free(ep);
    }
    free(iface);
    free(device);
}

static void perf_uct_share_memory(perf_uct_t *uct)
{
    perf_run_t *run = &uct->run;
    perf_op_t op = run->params.test->op;
    unsigned flags = (perf_op_is_atomic(op) ? UCT_MD_MEM_ACCESS_ALL : UCT_MD_MEM_ACCESS_RMA) |
                     (run->params.map_on_demand ? UCT_MD_MEM_FLAG_NONBLOCK : 0);
    uct_md_attr_t md_attr;

    perf_check(uct_iface_mem_alloc(uct->iface, run->receive_region_size + run->send_region_size,
                                   flags, "ucx_perftest", &uct->memory),
               "allocate the buffers");
    perf_run_set_memory(run, (char *)uct->memory.address + run->receive_region_size,
                        uct->memory.address);

    perf_check(uct_md_query(uct->md, &md_attr), "query the memory domain");
    uct->has_rkey = op != PERF_AM && (md_attr.cap.flags & UCT_MD_FLAG_NEED_RKEY);
    if (uct->has_rkey) {
        void *key = perf_allocated(calloc(1, md_attr.rkey_packed_size + 1));

        perf_check(uct_md_mkey_pack(uct->md, uct->memory.memh, key), "pack the memory key");
        perf_link_swap(key, md_attr.rkey_packed_size);
        perf_check(uct_rkey_unpack(uct->component, key, &uct->rkey), "unpack the peer's key");
        free(key);
    }
}

static void perf_uct_open_iface(perf_uct_t *uct)
{
    perf_run_t *run = &uct->run;
    ucs_status_t status = tools_domains_walk(perf_uct_pick_domain, uct);

    if (uct->md == NULL) {
        perf_params_refuse(&run->params, "no transport '%s' on device '%s' among%s%s",
                           run->params.transport, run->params.device, uct->others,
                           status != UCS_OK ? "; some memory domains failed to open" : "");
        return;
    }
    perf_check(ucs_async_context_create(run->params.async_mode, &uct->async),
               "create an async context");
    perf_check(uct_worker_create(uct->async, UCS_THREAD_MODE_SINGLE, &uct->worker),
               "create the worker");
    perf_check(
        tools_iface_open(uct->md, uct->worker, &uct->resource, perf_uct_on_error, run, &uct->iface),
        "open the interface");
    perf_check(uct_iface_query(uct->iface, &uct->attr), "query the interface");
    perf_uct_check_capability(uct);
}

static void perf_uct_close_iface(perf_uct_t *uct)
{
    if (uct->md != NULL) {
        uct_iface_close(uct->iface);
        uct_worker_destroy(uct->worker);
        ucs_async_context_destroy(uct->async);
        uct_md_close(uct->md);
    }
}

static bool perf_uct_open(perf_run_t *run)
{
    perf_uct_t *uct = (perf_uct_t *)run;

    perf_uct_open_iface(uct);
    if (!perf_run_agree(run)) {
        perf_uct_close_iface(uct);
        return false;
    }
    sprintf(run->lanes, "%s/%s", uct->resource.tl_name, uct->resource.dev_name);
    uct->iov = perf_allocated(calloc(run->params.piece_count, sizeof(*uct->iov)));
    uct->completion = (uct_completion_t){.func = perf_uct_on_completion, .count = 1};
    uct->layout = run->params.layout;
    if (run->params.test->op == PERF_AM) {
        if (!run->is_source) {
            uct->layout = uct->attr.cap.flags & UCT_IFACE_FLAG_AM_SHORT ? PERF_SHORT : PERF_BCOPY;
        }
        perf_check(uct_iface_set_am_handler(uct->iface, PERF_AM_ID, perf_uct_on_message, run, 0),
                   "set the message handler");
    }
    uct_iface_progress_enable(uct->iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    perf_uct_connect(uct);
    perf_uct_share_memory(uct);
    perf_uct_flush(uct);
    return true;
}

static void perf_uct_close(perf_run_t *run)
{
    perf_uct_t *uct = (perf_uct_t *)run;

    if (uct->has_rkey) {
        uct_rkey_release(uct->component, &uct->rkey);
    }
    uct_ep_destroy(uct->ep);
    perf_run_barrier(run);

    uct_iface_mem_free(&uct->memory);
    perf_uct_close_iface(uct);
    free(uct->iov);
}

const perf_driver_t perf_uct_driver = {
    .run_size = sizeof(perf_uct_t),
    .open = perf_uct_open,
    .round = perf_round,
    .progress = perf_uct_progress,
    .close = perf_uct_close,
};
