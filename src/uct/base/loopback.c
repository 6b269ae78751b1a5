/* Blocking atomics on this process's own memory, made by a NIC; see uct_ext_loopback_atomic(). */
#include <uct/ext.h>

#include <ucs/debug/log.h>

#include <sched.h>
#include <stdlib.h>

/* The interface is private, because the caller may wait inside a handler of its own interfaces. */
struct uct_loopback {
    uct_component_h component;
    uct_md_h md;
    uct_worker_h worker;
    uct_iface_h iface;
    uct_ep_h ep;
};

void uct_ext_loopback_close(uct_loopback_t *loopback)
{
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
}

static ucs_status_t uct_loopback_connect(uct_loopback_t *loopback)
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

ucs_status_t uct_ext_loopback_open(uct_md_h md, const uct_tl_resource_desc_t *resource,
                                   const uct_iface_config_t *config, uct_loopback_t **loopback_p)
{
    const uct_iface_params_t params = {.field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE |
                                                     UCT_IFACE_PARAM_FIELD_DEVICE,
                                       .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
                                       .mode.device = {resource->tl_name, resource->dev_name}};
    uct_md_info_t info;

    uct_loopback_t *loopback = malloc(sizeof(*loopback));
    if (loopback == NULL) {
        return ucs_no_memory("a connection to the NIC that does atomics");
    }
    uct_ext_md_query(md, &info);
    *loopback = (uct_loopback_t){.component = info.component, .md = md};

    ucs_status_t status = uct_worker_create(NULL, UCS_THREAD_MODE_SERIALIZED, &loopback->worker)
                              ?: uct_iface_open(md, loopback->worker, &params, config, &loopback->iface)
                              ?: uct_loopback_connect(loopback);
    if (status != UCS_OK) {
        uct_ext_loopback_close(loopback);
        return status;
    }
    *loopback_p = loopback;
    return UCS_OK;
}

static void uct_loopback_on_done(uct_completion_t *done)
{
}

/* Posts one add or compare-and-swap, and waits for it. The connection's time-out bounds the wait.
 */
static ucs_status_t uct_loopback_run(const uct_loopback_t *loopback, uint64_t address,
                                     uct_rkey_t key, uct_atomic_op_t op, uint64_t value,
                                     uint64_t compare, uint64_t *old)
{
    uct_completion_t done = {uct_loopback_on_done, 1, UCS_OK};
    ucs_status_t status = UCS_ERR_NO_RESOURCE;

    while (status == UCS_ERR_NO_RESOURCE || (status == UCS_INPROGRESS && done.count > 0)) {
        if (status == UCS_ERR_NO_RESOURCE) {
            status =
                op == UCT_ATOMIC_OP_ADD
                    ? uct_ep_atomic64_fetch(loopback->ep, op, value, old, address, key, &done)
                    : uct_ep_atomic_cswap64(loopback->ep, compare, value, address, key, old, &done);
        }
        if (uct_iface_progress(loopback->iface) == 0) {
            sched_yield();
        }
    }
    return status == UCS_INPROGRESS ? done.status : status;
}

ucs_status_t uct_ext_loopback_atomic(uct_loopback_t *loopback, uct_mem_h memh, uint64_t address,
                                     uct_atomic_op_t op, uint64_t value, uint64_t compare,
                                     uint64_t *old)
{
    uct_rkey_bundle_t key;
    uint64_t packed, guess;

    ucs_status_t status = uct_md_mkey_pack(loopback->md, memh, &packed)
                              ?: uct_rkey_unpack(loopback->component, &packed, &key);
    if (status != UCS_OK) {
        return status;
    }
    if (op == UCT_ATOMIC_OP_ADD || op == UCT_ATOMIC_OP_CSWAP) {
        return uct_loopback_run(loopback, address, key.rkey, op, value, compare, old);
    }

    /* The NIC lacks the operation, so compare-and-swap until the guess of the word is right. */
    *old = 0;
    do {
        uint64_t updated = guess = *old;
        uct_direct_atomic(&updated, sizeof(updated), op, value, compare);
        status =
            uct_loopback_run(loopback, address, key.rkey, UCT_ATOMIC_OP_CSWAP, updated, guess, old);
    } while (status == UCS_OK && *old != guess);
    return status;
}
