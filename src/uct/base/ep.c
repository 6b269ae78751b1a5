/* An endpoint's life, its pending queue and its failure, for every transport. */
#include <uct/base/iface.h>

#include <ucs/debug/log.h>

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

/* A queued uct_pending_req_t. */
typedef struct __attribute__((may_alias)) {
    uct_pending_callback_t func;
    ucs_list_link_t link;
} uct_pending_entry_t;

_Static_assert(sizeof(uct_pending_entry_t) <= sizeof(uct_pending_req_t), "it is an overlay");

static uct_base_iface_t *uct_base_ep_iface(const uct_base_ep_t *ep)
{
    return uct_base_iface(ep->super.iface);
}

static void uct_base_ep_ask_attention(uct_base_ep_t *ep)
{
    if (!ep->needs_attention) {
        ep->needs_attention = true;
        ucs_list_add_tail(&uct_base_ep_iface(ep)->attention, &ep->attention_link);
    }
}

static void uct_base_ep_update_gate(uct_base_ep_t *ep)
{
    bool queued = ep->status == UCS_OK && !ucs_list_is_empty(&ep->pending);
    ep->gate = queued ? UCS_ERR_NO_RESOURCE : ep->status;
}

/* Records a failure, which also frees the endpoint's key for a new connection. */
static void uct_base_ep_set_status(uct_base_ep_t *ep, ucs_status_t status)
{
    if (ep->status == UCS_OK) {
        ep->gate = ep->status = status;
        ucs_hash_remove(&uct_base_ep_iface(ep)->connections, &ep->node);
    }
}

static void uct_base_ep_stop(uct_base_ep_t *ep)
{
    const uct_driver_t *driver = uct_base_ep_iface(ep)->driver;

    if (!ep->stopped) {
        ep->stopped = true;
        if (driver->ep_stop != NULL) {
            driver->ep_stop(ep);
        }
    }
}

static bool uct_base_ep_can_send(uct_base_ep_t *ep)
{
    const uct_driver_t *driver = uct_base_ep_iface(ep)->driver;
    return driver->ep_can_send == NULL || driver->ep_can_send(ep);
}

uct_base_ep_t *uct_base_ep_find(uct_base_iface_t *iface, uint64_t peer_id, uint64_t key)
{
    ucs_hash_node_t *node = ucs_hash_find(&iface->connections, peer_id, key);
    return node == NULL ? NULL : ucs_container_of(node, uct_base_ep_t, node);
}

uct_base_ep_t *uct_base_ep_get(uct_base_iface_t *iface, uint64_t peer_id, uint64_t key)
{
    uct_base_ep_t *ep = uct_base_ep_find(iface, peer_id, key);
    if (ep != NULL) {
        return ep;
    }

    ep = calloc(1, iface->driver->ep_size);
    if (ep == NULL) {
        ucs_error("no memory for an endpoint");
        return NULL;
    }

    ep->super.iface = &iface->super;
    ucs_list_head_init(&ep->pending);
    ucs_list_add_tail(&iface->eps, &ep->link);
    ucs_hash_add(&iface->connections, &ep->node, peer_id, key);
    return ep;
}

void uct_base_ep_free(uct_base_ep_t *ep)
{
    uct_base_ep_set_status(ep, UCS_ERR_CANCELED);
    uct_base_ep_stop(ep);
    if (ep->needs_attention) {
        ucs_list_del(&ep->attention_link);
    }
    ucs_list_del(&ep->link);
    free(ep->reason);
    free(ep);
}

static void uct_base_ep_destroy(uct_ep_h tl_ep)
{
    uct_base_ep_t *ep = uct_base_ep(tl_ep);
    uct_base_iface_t *iface = uct_base_ep_iface(ep);

    ep->state = UCT_EP_DESTROYED;
    ep->owner = NULL;
    uct_base_ep_set_status(ep, UCS_ERR_CANCELED);
    if (iface->in_progress) {
        uct_base_ep_ask_attention(ep);
    } else {
        uct_base_iface_enter(iface);
        uct_base_ep_free(ep);
        iface->in_progress = false;
    }
}

ucs_status_t uct_base_ep_create_keyed(const uct_ep_params_t *params, uint64_t key, uct_ep_h *ep_p)
{
    uct_base_iface_t *iface = uct_base_iface(params->iface);
    uint64_t fields = params->field_mask;
    const void *device_address = fields & UCT_EP_PARAM_FIELD_DEV_ADDR ? params->dev_addr : NULL;
    const void *iface_address = fields & UCT_EP_PARAM_FIELD_IFACE_ADDR ? params->iface_addr : NULL;

    if (iface_address == NULL) {
        ucs_error("%s endpoints connect to an interface, and need its address",
                  iface->md->component->name);
        return UCS_ERR_INVALID_PARAM;
    }
    if (!params->iface->ops.iface_is_reachable(params->iface, device_address, iface_address)) {
        ucs_error("the peer is unreachable by %s", iface->md->component->name);
        return UCS_ERR_UNREACHABLE;
    }

    uint64_t peer_id;
    memcpy(&peer_id, iface_address, sizeof(peer_id));
    uct_base_ep_t *ep = uct_base_ep_get(iface, peer_id, key);
    if (ep == NULL) {
        return UCS_ERR_NO_MEMORY;
    }
    if (ep->state != UCT_EP_UNCLAIMED) {
        return UCS_ERR_ALREADY_EXISTS;
    }

    if (iface->driver->ep_claim != NULL) {
        ucs_status_t status = iface->driver->ep_claim(ep, device_address, iface_address);
        if (status != UCS_OK) {
            uct_base_ep_destroy(&ep->super);
            return status;
        }
    }

    ep->state = UCT_EP_CLAIMED;
    ep->owner = fields & UCT_EP_PARAM_FIELD_USER_DATA ? params->user_data : NULL;
    *ep_p = &ep->super;
    return UCS_OK;
}

static ucs_status_t uct_base_ep_create(const uct_ep_params_t *params, uct_ep_h *ep_p)
{
    return uct_base_ep_create_keyed(params, uct_base_iface(params->iface)->next_key++, ep_p);
}

ucs_status_t uct_base_ep_fail(uct_base_ep_t *ep, ucs_status_t status, const char *format, ...)
{
    if (ep->status == UCS_OK) {
        va_list args;
        va_start(args, format);
        if (vasprintf(&ep->reason, format, args) < 0) {
            ep->reason = NULL;
            ucs_warn("no memory to note why a connection has failed");
        }
        va_end(args);
        uct_base_ep_set_status(ep, status);
        uct_base_ep_ask_attention(ep);
    }
    return ep->status;
}

ucs_status_t uct_base_ep_starve(uct_base_ep_t *ep)
{
    uct_base_ep_ask_attention(ep);
    return UCS_ERR_NO_RESOURCE;
}

ucs_status_t uct_base_ep_refuse(const char *what, size_t value, size_t limit)
{
    ucs_error("invalid %s %zu: the most is %zu", what, value, limit);
    return UCS_ERR_INVALID_PARAM;
}

static ucs_status_t uct_base_ep_pending_add(uct_ep_h tl_ep, uct_pending_req_t *request,
                                            unsigned flags)
{
    uct_base_ep_t *ep = uct_base_ep(tl_ep);

    /* A starved endpoint is left to progress, which alone can detect that it will never send. */
    if (ep->gate == UCS_OK && !ep->needs_attention && uct_base_ep_can_send(ep) &&
        ucs_list_is_empty(&ep->pending)) {
        return UCS_ERR_BUSY;
    }

    ucs_list_add_tail(&ep->pending, &((uct_pending_entry_t *)request)->link);
    uct_base_ep_update_gate(ep);
    if (ep->status == UCS_OK) {
        uct_base_ep_ask_attention(ep);
    }
    return UCS_OK;
}

static uct_pending_entry_t *uct_base_ep_pending_take(uct_base_ep_t *ep)
{
    uct_pending_entry_t *entry = ucs_list_head(&ep->pending, uct_pending_entry_t, link);
    ucs_list_del(&entry->link);
    return entry;
}

static void uct_base_ep_pending_purge(uct_ep_h tl_ep, uct_pending_purge_callback_t cb, void *arg)
{
    uct_base_ep_t *ep = uct_base_ep(tl_ep);

    while (!ucs_list_is_empty(&ep->pending)) {
        uct_pending_entry_t *entry = uct_base_ep_pending_take(ep);
        if (cb != NULL) {
            cb((uct_pending_req_t *)entry, arg);
        }
    }
    uct_base_ep_update_gate(ep);
}

/* A request that returns UCS_OK may have been freed. Any other result keeps it at the head. */
static void uct_base_ep_pending_dispatch(uct_base_ep_t *ep)
{
    while (ep->status == UCS_OK && !ucs_list_is_empty(&ep->pending)) {
        uct_pending_entry_t *entry = uct_base_ep_pending_take(ep);
        ep->gate = UCS_OK;
        ucs_status_t status = entry->func((uct_pending_req_t *)entry);
        if (status != UCS_OK) {
            ucs_list_add_head(&ep->pending, &entry->link);
        }
        uct_base_ep_update_gate(ep);
        if (status < 0 || (ep->status == UCS_OK && !uct_base_ep_can_send(ep))) {
            break;
        }
    }
    if (ep->gate == UCS_ERR_NO_RESOURCE) {
        uct_base_ep_ask_attention(ep);
    }
}

static void uct_base_ep_report_failure(uct_base_ep_t *ep)
{
    uct_base_iface_t *iface = uct_base_ep_iface(ep);
    const char *reason = ep->reason != NULL ? ep->reason : ucs_status_string(ep->status);

    if (iface->err_handler != NULL && ep->state == UCT_EP_CLAIMED) {
        iface->err_handler(iface->err_handler_arg, &ep->super, ep->status);
    } else if (ep->status == UCS_ERR_CONNECTION_RESET ||
               (ep->state != UCT_EP_CLAIMED && ep->status != UCS_ERR_NO_MEMORY)) {
        ucs_debug("%s", reason); /* it is normal for a peer to leave, and a later send reports it */
    } else {
        ucs_error("%s", reason);
    }
}

bool uct_base_ep_is_due(uct_base_ep_t *ep)
{
    return ep->status != UCS_OK || uct_base_ep_can_send(ep);
}

static void uct_base_ep_attend(uct_base_ep_t *ep)
{
    if (ep->status == UCS_OK) {
        uct_base_ep_pending_dispatch(ep);
        return;
    }

    if (!ep->stopped) {
        uct_base_ep_stop(ep);
        if (ep->status != UCS_ERR_CANCELED) {
            uct_base_ep_report_failure(ep);
        }
    }
    if (ep->state != UCT_EP_CLAIMED) {
        uct_base_ep_free(ep);
    }
}

unsigned uct_base_iface_attend(uct_base_iface_t *iface)
{
    unsigned count = 0;

    /* Callbacks may append to the list. Those endpoints wait for the next round. */
    for (size_t left = ucs_list_length(&iface->attention);
         left > 0 && !ucs_list_is_empty(&iface->attention); left--) {
        uct_base_ep_t *ep = ucs_list_extract_head(&iface->attention, uct_base_ep_t, attention_link);
        bool is_due = uct_base_ep_is_due(ep);
        ep->needs_attention = false;
        if (is_due || ep->status != UCS_OK) {
            uct_base_ep_attend(ep);
            count++;
        } else {
            uct_base_ep_ask_attention(ep);
        }
    }
    return count;
}

/* Cancelling ends the connection, as it does in UCX: the endpoint can then only be destroyed. */
static ucs_status_t uct_base_ep_flush(uct_ep_h tl_ep, unsigned flags, uct_completion_t *comp)
{
    uct_base_ep_t *ep = uct_base_ep(tl_ep);
    uct_ep_flush_func_t flush = uct_base_ep_iface(ep)->driver->ops.ep_flush;

    if (flags & UCT_FLUSH_FLAG_CANCEL) {
        uct_base_ep_set_status(ep, UCS_ERR_CANCELED);
        if (uct_base_ep_iface(ep)->in_progress) {
            uct_base_ep_ask_attention(ep);
        } else {
            uct_base_ep_stop(ep);
        }
        return UCS_OK;
    }
    if (ep->gate != UCS_OK || flush == NULL) {
        return ep->gate;
    }
    return flush(tl_ep, flags, comp);
}

/* The default, for a transport that keeps order and does one-sided operations with the CPU. */
static ucs_status_t uct_base_ep_fence(uct_ep_h ep, unsigned flags)
{
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    return UCS_OK;
}

void uct_base_ep_fill_ops(uct_iface_ops_t *ops)
{
    ops->ep_create = uct_base_ep_create;
    ops->ep_destroy = uct_base_ep_destroy;
    ops->ep_pending_add = uct_base_ep_pending_add;
    ops->ep_pending_purge = uct_base_ep_pending_purge;
    ops->ep_flush = uct_base_ep_flush;
    if (ops->ep_fence == NULL) {
        ops->ep_fence = uct_base_ep_fence;
    }
}
