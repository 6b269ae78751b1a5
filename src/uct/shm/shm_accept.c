/* The life of the consumer's end of a ring: accepting it, closing it, and losing the peer. */
#include <uct/shm/shm.h>

#include <ucs/debug/log.h>

#include <errno.h>
#include <stdlib.h>

static bool uct_shm_rx_producer_is_gone(const uct_shm_iface_t *iface, const uct_shm_rx_t *rx)
{
    return uct_shm_slot_has(iface->inbox, rx->slot, UCT_SHM_SLOT_PRODUCER_LEFT) ||
           uct_shm_peer_is_dead(rx->peer);
}

static void uct_shm_rx_free(uct_shm_rx_t *rx)
{
    ucs_list_del(&rx->link);
    ucs_fork_unmap(&rx->mapping);
    if (rx->peer != NULL) {
        uct_shm_peer_put(rx->peer);
    }
    free(rx);
}

/* Frees a ring that we have left, if the producer has left it too. Returns whether it did. */
static bool uct_shm_rx_reap(uct_shm_iface_t *iface, uct_shm_rx_t *rx)
{
    bool is_gone = uct_shm_rx_producer_is_gone(iface, rx);

    uct_shm_rx_release_overflow(iface, rx, UINT32_MAX);
    if (is_gone) {
        uct_shm_inbox_free_slot(iface, rx->slot);
        uct_shm_rx_free(rx);
    }
    return is_gone;
}

static void uct_shm_rx_leave_slot(uct_shm_iface_t *iface, unsigned slot, uint64_t peer_id)
{
    uct_shm_slot_leave(iface->inbox, slot, UCT_SHM_SLOT_CONSUMER_LEFT);
    uct_shm_iface_send_wakeup(iface, peer_id);
}

void uct_shm_rx_close(uct_shm_iface_t *iface, uct_shm_rx_t *rx)
{
    if (!uct_shm_rx_reap(iface, rx)) {
        uct_shm_rx_leave_slot(iface, rx->slot, rx->ep->address.id);
        ucs_list_del(&rx->link);
        ucs_list_add_tail(&iface->half_closed, &rx->link);
        rx->ep = NULL;
    }
}

void uct_shm_rx_cleanup(uct_shm_iface_t *iface)
{
    uct_shm_rx_t *rx, *next;
    uct_shm_hello_t hello;

    /* Either we see a producer's offer below, or the producer sees is_closed after its offer. */
    __atomic_store_n(&iface->inbox->is_closed, 1, __ATOMIC_SEQ_CST);
    for (int slot; (slot = uct_shm_inbox_next_offer(iface)) >= 0; uct_shm_inbox_drop_offer(iface)) {
        if (uct_shm_inbox_read_hello(iface, slot, &hello)) {
            uct_shm_iface_send_wakeup(iface, hello.from.id);
        }
    }
    ucs_list_for_each_safe (rx, next, &iface->half_closed, link) {
        uct_shm_rx_free(rx);
    }
}

/* Shrinks an offered ring if address space is short. Returns false, with errno set, on failure. */
static bool uct_shm_rx_settle_size(const uct_shm_iface_t *iface, unsigned slot,
                                   uct_shm_hello_t *hello)
{
    uint32_t size, affordable = uct_shm_affordable_ring_size(hello->ring_size, slot);
    ucs_fork_mapping_t mapping;

    if (affordable == hello->ring_size) {
        return true;
    }

    uct_shm_control_t *control = uct_shm_segment_map_lazily(
        iface->member.address.inbox.fd, uct_shm_slot_offset(iface->max_ring_size, slot),
        sizeof(*control), &mapping);
    if (control == NULL) {
        return false;
    }

    uint32_t extent = __atomic_load_n(&control->extent, __ATOMIC_RELAXED);
    do {
        size = extent & UCT_SHM_EXTENT_IS_FINAL ? extent - UCT_SHM_EXTENT_IS_FINAL
                                                : ucs_max(extent, affordable);
    } while (!__atomic_compare_exchange_n(&control->extent, &extent, size | UCT_SHM_EXTENT_IS_FINAL,
                                          false, __ATOMIC_RELAXED, __ATOMIC_RELAXED));

    /* If accepting is deferred after all, the next attempt must read the new size. */
    if (uct_shm_is_ring_size(size, hello->ring_size)) {
        control->hello.ring_size = hello->ring_size = size;
    }
    ucs_fork_unmap(&mapping);
    return true;
}

/* Returns false, with errno set, if memory is short. */
static bool uct_shm_rx_attach(uct_shm_iface_t *iface, unsigned slot, const uct_shm_hello_t *hello)
{
    uct_shm_rx_t *rx = calloc(1, sizeof(*rx));
    if (rx == NULL) {
        return false;
    }

    ucs_list_head_init(&rx->link);
    rx->control = uct_shm_segment_map_lazily(iface->member.address.inbox.fd,
                                             uct_shm_slot_offset(iface->max_ring_size, slot),
                                             uct_shm_ring_bytes(hello->ring_size), &rx->mapping);
    if (rx->control != NULL) {
        rx->peer = uct_shm_peer_get(&iface->member, &hello->from.process);
    }
    if (rx->peer != NULL) {
        rx->ep = (uct_shm_ep_t *)uct_base_ep_get(&iface->super, hello->from.id, hello->key);
    }
    if (rx->ep != NULL) {
        rx->ep->address = hello->from;
    }
    if (rx->ep == NULL || !uct_shm_ep_use(rx->ep)) {
        uct_shm_rx_free(rx);
        errno = ENOMEM;
        return false;
    }

    uct_ring_init(&rx->ring, rx->control->records, hello->ring_size, &rx->control->tail);
    rx->ep->rx = rx;
    rx->slot = slot;
    rx->state = UCT_SHM_RX_IDLE;
    uct_shm_rx_make_busy(iface, rx);
    uct_shm_iface_watch_peer(iface, rx->peer);
    if (uct_shm_rx_producer_is_gone(iface, rx)) {
        /* The doorbell for the producer's leaving may have been handled before its offer. */
        uct_shm_ring_doorbell(iface->inbox, UCT_SHM_DOORBELL_CLOSED);
    }
    return true;
}

static void uct_shm_ep_drain_and_fail(uct_shm_ep_t *ep, ucs_status_t status, const char *cause)
{
    if (ep->rx != NULL) {
        uct_shm_rx_drain(uct_shm_ep_iface(ep), ep->rx);
        status = UCS_ERR_CONNECTION_RESET;
    }
    uct_base_ep_fail(&ep->super.super, status, "the peer on this host %s", cause);
}

/*
 * Whether an offer with the endpoint's key belongs to a new connection. A peer reuses a key only
 * after closing the connection that had it, and in closing it leaves its own send ring before it
 * leaves ours. So if the peer has left our send ring but not the offered one, the offer is new.
 */
static bool uct_shm_ep_is_replaced(const uct_shm_ep_t *ep, unsigned offered_slot)
{
    return ep->rx != NULL || (ep->tx != NULL && uct_shm_tx_consumer_has_left(ep->tx) &&
                              !uct_shm_slot_has(uct_shm_ep_iface(ep)->inbox, offered_slot,
                                                UCT_SHM_SLOT_PRODUCER_LEFT));
}

/* Returns false, with errno set, if accepting the offer must be deferred. */
static bool uct_shm_rx_answer_offer(uct_shm_iface_t *iface, unsigned slot)
{
    uct_shm_hello_t hello;

    if (!uct_shm_inbox_read_hello(iface, slot, &hello)) {
        return false;
    }
    if (!uct_shm_is_ring_size(hello.ring_size, iface->max_ring_size)) {
        ucs_diag("refused an shm connection, since its ring size of %u bytes is invalid",
                 hello.ring_size);
        uct_shm_rx_leave_slot(iface, slot, hello.from.id);
        return true;
    }

    uct_shm_ep_t *old = (uct_shm_ep_t *)uct_base_ep_find(&iface->super, hello.from.id, hello.key);
    if (old != NULL && uct_shm_ep_is_replaced(old, slot)) {
        uct_shm_ep_drain_and_fail(old, UCS_ERR_CONNECTION_RESET, "has closed the connection");
    }
    return uct_shm_rx_settle_size(iface, slot, &hello) && uct_shm_rx_attach(iface, slot, &hello);
}

void uct_shm_rx_accept(uct_shm_iface_t *iface)
{
    for (int slot; (slot = uct_shm_inbox_next_offer(iface)) >= 0; uct_shm_inbox_drop_offer(iface)) {
        if (!uct_shm_rx_answer_offer(iface, slot)) {
            uct_shm_iface_retry_later(iface, errno, "accept a connection");
            return;
        }
    }
}

void uct_shm_ep_on_peer_gone(uct_shm_ep_t *ep, ucs_status_t status, const char *cause)
{
    uct_shm_iface_t *iface = uct_shm_ep_iface(ep);

    /*
     * The peer's ring may be offered and not yet accepted. If that is deferred, so is the failure.
     */
    if (ep->rx == NULL) {
        uct_shm_rx_accept(iface);
    }
    if (ep->rx == NULL && iface->offers != 0) {
        uct_shm_ep_defer_open(ep);
    } else {
        uct_shm_ep_drain_and_fail(ep, status, cause);
    }
}

static bool uct_shm_ep_peer_is_gone(const uct_shm_iface_t *iface, const uct_shm_ep_t *ep)
{
    return (ep->rx != NULL && uct_shm_rx_producer_is_gone(iface, ep->rx)) ||
           (ep->tx != NULL &&
            (uct_shm_tx_consumer_has_left(ep->tx) || uct_shm_peer_is_dead(ep->peer)));
}

void uct_shm_iface_scan(uct_shm_iface_t *iface)
{
    uct_shm_rx_t *rx, *next;
    uct_shm_ep_t *ep;

    iface->has_logged_shortage &= iface->is_retrying;
    iface->is_retrying = false;
    uct_shm_rx_accept(iface);
    ucs_list_for_each (ep, &iface->used, link) {
        ep->is_open_deferred = false;
        if (ep->super.super.status != UCS_OK) {
            continue;
        }
        if (uct_shm_ep_peer_is_gone(iface, ep)) {
            uct_shm_ep_on_peer_gone(ep, UCS_ERR_CONNECTION_RESET,
                                    "has closed the connection or died");
        } else if (ep->rx != NULL || ep->tx != NULL) {
            uct_shm_iface_watch_peer(iface, ep->peer);
        }
    }
    ucs_list_for_each_safe (rx, next, &iface->half_closed, link) {
        if (!uct_shm_rx_reap(iface, rx)) {
            uct_shm_iface_watch_peer(iface, rx->peer);
        }
    }
}
