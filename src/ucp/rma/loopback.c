/*
 * Atomics that arrive as messages for memory in a NIC's domain, from peers that have no lane to
 * that NIC. The target passes each through the NIC, on a connection to itself, and waits for it:
 * messages take effect in order, so the next must not be served before.
 *
 * The connection has an interface of its own, since the wait happens inside a handler, where the
 * worker's interfaces cannot be progressed. It is opened at its first use, under the worker's lock.
 */
#include <ucp/rma/rma.h>

#include <ucs/debug/log.h>

#include <sched.h>
#include <stdlib.h>

typedef struct ucp_loopback {
    uct_worker_h worker;
    uct_iface_h iface;
    uct_ep_h ep;
} ucp_loopback_t;

void ucp_loopback_close(ucp_worker_h worker)
{
    ucp_loopback_t *loopback = ucp_rma_worker(worker)->loopback;

    if (loopback == NULL) {
        return;
    }
    if (loopback->iface != NULL) {
        uct_iface_close(loopback->iface);
    }
    if (loopback->worker != NULL) {
        uct_worker_destroy(loopback->worker);
    }
    free(loopback);
    ucp_rma_worker(worker)->loopback = NULL;
}

static ucs_status_t ucp_loopback_connect(ucp_loopback_t *loopback)
{
    uint64_t device[(UINT8_MAX + 1) / sizeof(uint64_t)], iface[ucs_array_size(device)];
    const uct_ep_params_t params = {.field_mask = UCT_EP_PARAM_FIELD_IFACE |
                                                  UCT_EP_PARAM_FIELD_DEV_ADDR |
                                                  UCT_EP_PARAM_FIELD_IFACE_ADDR,
                                    .iface = loopback->iface,
                                    .dev_addr = (uct_device_addr_t *)device,
                                    .iface_addr = (uct_iface_addr_t *)iface};

    return uct_iface_get_device_address(loopback->iface, (uct_device_addr_t *)device)
               ?: uct_iface_get_address(loopback->iface, (uct_iface_addr_t *)iface)
               ?: uct_ep_create(&params, &loopback->ep);
}

/* Logs a failure, after which the caller closes what there is. */
static ucs_status_t ucp_loopback_open(ucp_worker_h worker)
{
    ucp_context_h context = worker->context;
    const ucp_resource_t *resource = context->resources;

    while (resource->md != context->domain.md) {
        resource++;
    }
    const uct_iface_params_t params = {
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
        .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
        .mode.device = {resource->desc.tl_name, resource->desc.dev_name}};

    ucp_loopback_t *loopback = ucp_rma_worker(worker)->loopback = calloc(1, sizeof(*loopback));
    if (loopback == NULL) {
        return ucs_no_memory("a connection to the NIC that does atomics");
    }
    return uct_worker_create(NULL, UCS_THREAD_MODE_SERIALIZED, &loopback->worker)
               ?: uct_iface_open(context->mds[resource->md], loopback->worker, &params,
                                 resource->config, &loopback->iface)
               ?: ucp_loopback_connect(loopback);
}

static void ucp_loopback_on_done(uct_completion_t *done)
{
}

/* One add or compare-swap. The connection's time-out bounds the wait. */
static ucs_status_t ucp_loopback_run(const ucp_loopback_t *loopback,
                                     const ucp_wire_atomic_t *atomic, uct_rkey_t key, uint64_t *old)
{
    uct_completion_t done = {ucp_loopback_on_done, 1, UCS_OK};
    const uint64_t address = atomic->access.address;
    ucs_status_t status = UCS_ERR_NO_RESOURCE;

    while (status == UCS_ERR_NO_RESOURCE || (status == UCS_INPROGRESS && done.count > 0)) {
        if (status == UCS_ERR_NO_RESOURCE) {
            status = atomic->op == UCT_ATOMIC_OP_ADD
                         ? uct_ep_atomic64_fetch(loopback->ep, atomic->op, atomic->value, old,
                                                 address, key, &done)
                         : uct_ep_atomic_cswap64(loopback->ep, atomic->compare, atomic->value,
                                                 address, key, old, &done);
        }
        if (uct_iface_progress(loopback->iface) == 0) {
            sched_yield();
        }
    }
    return status == UCS_INPROGRESS ? done.status : status;
}

/* An operation that the NIC lacks is compare-swaps, until one has guessed the word. */
static ucs_status_t ucp_loopback_update(const ucp_loopback_t *loopback,
                                        const ucp_wire_atomic_t *atomic, uct_rkey_t key,
                                        uint64_t *old)
{
    ucp_wire_atomic_t swap = {.access = atomic->access, .op = UCT_ATOMIC_OP_CSWAP};
    ucs_status_t status;

    if (atomic->op == UCT_ATOMIC_OP_ADD || atomic->op == UCT_ATOMIC_OP_CSWAP) {
        return ucp_loopback_run(loopback, atomic, key, old);
    }
    *old = 0;
    do {
        swap.compare = *old;
        swap.value = ucp_atomic_outcome(atomic, *old);
        status = ucp_loopback_run(loopback, &swap, key, old);
    } while (status == UCS_OK && *old != swap.compare);
    return status;
}

ucs_status_t ucp_domain_serve(ucp_worker_h worker, ucp_mem_h mem, const ucp_wire_atomic_t *atomic,
                              uint64_t *result)
{
    if (ucs_likely(mem->domain.by_cpu || !ucp_atomic_fits_nic(atomic))) {
        ucp_atomic_apply(atomic, (void *)atomic->access.address, result);
        return UCS_OK;
    }

    uct_md_h md = worker->context->mds[mem->domain.md];
    uct_rkey_bundle_t key;
    uint64_t packed;
    ucs_status_t status =
        uct_md_mkey_pack(md, mem->handles[mem->domain.md], &packed)
            ?: uct_rkey_unpack(worker->context->md_infos[mem->domain.md].component, &packed, &key);
    if (status == UCS_OK && ucp_rma_worker(worker)->loopback == NULL) {
        status = ucp_loopback_open(worker);
    }
    status =
        status ?: ucp_loopback_update(ucp_rma_worker(worker)->loopback, atomic, key.rkey, result);
    if (status != UCS_OK) {
        ucp_loopback_close(worker);
    }
    return status;
}
