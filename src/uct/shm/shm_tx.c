/* The producer's end of a ring: opening it, sending, and notifying the consumer. */
#include <uct/shm/shm.h>

#include <errno.h>
#include <stdlib.h>

static void uct_shm_tx_wake(uct_shm_ep_t *ep, uint32_t reason)
{
    uct_shm_iface_wake(uct_shm_ep_iface(ep), ep->address.id, &ep->tx->inbox->asleep, reason);
}

UCS_F_NOINLINE ucs_status_t uct_shm_tx_alert_consumer(uct_shm_ep_t *ep, uint32_t flags)
{
    if (flags & UCT_SHM_WANTS_DOORBELL) {
        uct_shm_ring_doorbell(ep->tx->inbox, UCS_BIT(ep->tx->slot % UCT_SHM_DOORBELL_GROUPS));
    }
    if (flags & UCT_SHM_MAY_SLEEP) {
        uct_shm_tx_wake(ep, UCT_SHM_AWAITS_RECORDS);
    }
    return UCS_OK;
}

UCS_INLINE ucs_status_t uct_shm_tx_notify(uct_ring_ep_t *ring_ep)
{
    uct_shm_ep_t *ep = (uct_shm_ep_t *)ring_ep;

    uint32_t flags = __atomic_load_n(&ep->control->consumer_flags, __ATOMIC_RELAXED);
    return ucs_likely(flags == 0) ? UCS_OK : uct_shm_tx_alert_consumer(ep, flags);
}

UCS_INLINE ucs_status_t uct_shm_tx_note_and_notify(uct_ring_ep_t *ring_ep)
{
    uct_shm_ep_t *ep = (uct_shm_ep_t *)ring_ep;
    uct_shm_iface_t *iface = uct_shm_ep_iface(ep);

    if (iface->tuning.prefetches_when_idle) {
        iface->latest = ep;
    }
    return uct_shm_tx_notify(ring_ep);
}

/*
 * A program that has sent and now waits is likely to send as much again, so this takes that many
 * lines from the consumer's cache meanwhile. It skips the first line, which the consumer is
 * polling. See prefetches_when_idle in shm_tuning.h.
 */
unsigned uct_shm_tx_prefetch(uct_shm_iface_t *iface)
{
    uct_shm_ep_t *ep = iface->latest;
    const uct_ring_t *ring = &ep->super.tx;
    uint32_t sent = ucs_min(ring->position - ep->idle_position, (uint32_t)UCT_RING_MAX_RECORD);

    uct_ring_prefetch_for_write(ring, UCT_RING_ALIGN, ucs_min(sent, ring->limit - ring->position));
    ep->idle_position = ring->position;
    iface->latest = NULL;
    return 0;
}

bool uct_shm_tx_consumer_has_left(const uct_shm_tx_t *tx)
{
    return __atomic_load_n(&tx->inbox->is_closed, __ATOMIC_SEQ_CST) ||
           uct_shm_slot_has(tx->inbox, tx->slot, UCT_SHM_SLOT_CONSUMER_LEFT);
}

static void uct_shm_tx_free(uct_shm_tx_t *tx)
{
    ucs_fork_unmap(&tx->mapping);
    ucs_fork_unmap(&tx->inbox_mapping);
    free(tx);
}

/* Maps the slot's ring, with less overflow if address space is short. Returns 0 or an errno. */
static int uct_shm_tx_map_ring(uct_shm_iface_t *iface, uct_shm_tx_t *tx, int fd,
                               uint32_t max_ring_size)
{
    size_t offset = uct_shm_slot_offset(max_ring_size, tx->slot);
    uct_shm_ep_t *ep = tx->ep;
    uct_shm_control_t *control;
    uint32_t size, most = max_ring_size;

    do {
        size = uct_shm_space_plan(iface, tx, most);
        control = uct_shm_segment_map_lazily(fd, offset, uct_shm_ring_bytes(size), &tx->mapping);
        most = size / 2;
    } while (control == NULL && errno == ENOMEM && most >= UCT_SHM_MIN_RING_SIZE);
    if (control == NULL ||
        (iface->must_reserve &&
         !uct_shm_segment_reserve(fd, offset, sizeof(*control) + tx->laps.home_bytes))) {
        return errno;
    }

    control->hello =
        (uct_shm_hello_t){uct_base_ep_key(&ep->super.super), size, iface->member.address};
    control->extent = tx->extent;
    control->consumer_flags = UCT_SHM_MAY_SLEEP; /* until it accepts the ring and says otherwise */
    control->producer_flags = iface->may_sleep ? UCT_SHM_MAY_SLEEP : 0;
    uct_ring_init(&ep->super.tx, control->records, size, &control->tail);
    uct_ring_cap_limit(&ep->super.tx, 0);
    ep->super.tx.copies_by_vectors = iface->tuning.copies_by_vectors;
    ep->control = control;
    ep->tx = tx;
    return 0;
}

/* Makes a ring in the inbox that the descriptor leads to. Returns 0 or an errno. */
static int uct_shm_tx_make_ring(uct_shm_iface_t *iface, uct_shm_tx_t *tx, int fd)
{
    uct_shm_inbox_t *inbox =
        uct_shm_segment_map_lazily(fd, 0, UCT_SHM_INBOX_HEAD_BYTES, &tx->inbox_mapping);
    if (inbox == NULL) {
        return errno;
    }

    uint32_t max_ring_size = __atomic_load_n(&inbox->max_ring_size, __ATOMIC_RELAXED);
    if (inbox->magic != UCT_SHM_MAGIC ||
        !uct_shm_is_ring_size(max_ring_size, UCT_SHM_MAX_RING_SIZE)) {
        return EPROTO;
    }
    if (inbox->token != tx->ep->address.token ||
        __atomic_load_n(&inbox->is_closed, __ATOMIC_RELAXED)) {
        return ECONNREFUSED;
    }

    int slot = uct_shm_inbox_take_slot(inbox);
    if (slot < 0) {
        return errno;
    }
    tx->inbox = inbox;
    tx->slot = slot;
    ucs_fork_shorten_mapping(&tx->inbox_mapping, (char *)&inbox->slots[slot + 1] - (char *)inbox);

    int error = uct_shm_tx_map_ring(iface, tx, fd, max_ring_size);
    if (error != 0) {
        uct_shm_inbox_give_back_slot(inbox, slot);
    }
    return error;
}

/* Opens the send ring, without any call by the consumer's program. Returns 0 or an errno. */
static int uct_shm_tx_open(uct_shm_ep_t *ep)
{
    uct_shm_iface_t *iface = uct_shm_ep_iface(ep);

    if (uct_shm_process_is_inherited(&iface->member)) {
        return EBADF;
    }

    uct_shm_tx_t *tx = uct_shm_ep_use(ep) ? calloc(1, sizeof(*tx)) : NULL;
    if (tx == NULL) {
        return ENOMEM;
    }
    tx->ep = ep;

    int fd = uct_shm_peer_open_inbox(ep->peer, &ep->address);
    int error = fd < 0 ? errno : uct_shm_tx_make_ring(iface, tx, fd);
    ucs_fork_close(fd);
    if (ep->tx != tx) {
        uct_shm_tx_free(tx);
        return error != 0 ? error : EIO;
    }

    iface->tx_count++;
    uct_shm_inbox_offer(tx->inbox, tx->slot);
    uct_shm_tx_wake(ep, UCT_SHM_AWAITS_EVENTS);
    uct_shm_iface_watch_peer(iface, ep->peer);

    /* A consumer that closed before it could see the offer sends no wake-up, so we send our own. */
    if (uct_shm_tx_consumer_has_left(tx)) {
        uct_shm_iface_send_wakeup(iface, iface->super.id);
    }
    return 0;
}

void uct_shm_tx_close(uct_shm_iface_t *iface, uct_shm_ep_t *ep)
{
    uct_shm_tx_t *tx = ep->tx;

    if (ep->control == NULL) {
        return;
    }

    uct_shared_revoke(&ep->control->shared);
    uct_shm_slot_leave(tx->inbox, tx->slot, UCT_SHM_SLOT_PRODUCER_LEFT);
    uct_shm_ring_doorbell(tx->inbox, UCT_SHM_DOORBELL_CLOSED);
    uct_shm_tx_wake(ep, UCT_SHM_AWAITS_EVENTS);
    uct_shm_space_forget(iface, tx);
    uct_shm_tx_free(tx);
    ep->control = NULL;
    ep->tx = NULL;
    iface->latest = NULL; /* it may be this endpoint */
    iface->tx_count--;
}

/* If the ring cannot be opened, progress reports that, after delivering what the peer has sent. */
static UCS_F_NOINLINE ucs_status_t uct_shm_tx_make_room(uct_ring_ep_t *ring_ep, uint32_t length)
{
    uct_shm_ep_t *ep = (uct_shm_ep_t *)ring_ep;

    if ((ep->control != NULL || (!ep->is_open_deferred && uct_shm_tx_open(ep) == 0)) &&
        uct_shm_space_find(ep, length, true)) {
        return UCS_OK;
    }
    return uct_base_ep_starve(&ring_ep->super);
}

static bool uct_shm_is_shortage(int error)
{
    return error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS;
}

static const char *uct_shm_tx_cure(int error)
{
    return error == EACCES ? "; the peer belongs to another user, so set UCX_TLS=^sm"
           : error == EMLINK
               ? "; the peer has no slot for another connection; ulimit -f may limit their number"
           : error == EBADF ? "; a forked child cannot use its parent's worker"
                            : ucs_errno_cure(error);
}

/* A shortage does not fail an endpoint on which the peer has sent: its messages would be lost. */
static void uct_shm_tx_handle_failed_open(uct_shm_ep_t *ep, int error)
{
    uct_shm_iface_t *iface = uct_shm_ep_iface(ep);

    uct_shm_rx_accept(iface);
    if (error == ECONNREFUSED) {
        uct_shm_ep_on_peer_gone(
            ep, UCS_ERR_UNREACHABLE,
            "is unreachable: its worker has been destroyed, or its process has ended");
    } else if (error == EAGAIN || error == ETOOMANYREFS ||
               (uct_shm_is_shortage(error) && (ep->rx != NULL || iface->offers != 0))) {
        uct_shm_ep_defer_open(ep);
        uct_shm_iface_retry_later(iface, error, "connect to a peer");
    } else {
        uct_base_ep_fail(&ep->super.super, ucs_status_from_errno(error),
                         "cannot connect by shm to a peer: %s%s", strerror(error),
                         uct_shm_tx_cure(error));
    }
}

bool uct_shm_ep_can_send(uct_base_ep_t *base_ep)
{
    uct_shm_ep_t *ep = (uct_shm_ep_t *)base_ep;

    if (ep->control != NULL) {
        return uct_ring_fits(&ep->super.tx, UCT_RING_MAX_PAYLOAD) ||
               uct_shm_space_find(ep, UCT_RING_MAX_PAYLOAD, false);
    }

    /*
     * Handling a failed open delivers messages. So only progress itself may try to open the ring
     * here, and not a message handler that it calls.
     */
    if (ep->is_open_deferred || !base_ep->needs_attention ||
        !uct_shm_ep_iface(ep)->super.in_progress) {
        return !ep->is_open_deferred;
    }

    int error = uct_shm_tx_open(ep);
    if (error != 0) {
        uct_shm_tx_handle_failed_open(ep, error);
    }
    return error == 0;
}

static UCS_F_NOINLINE ucs_status_t uct_shm_am_short_any(uct_ep_h ep, uint8_t id, uint64_t header,
                                                        const void *payload, unsigned length)
{
    return uct_ring_am_short(ep, id, header, payload, length, uct_shm_tx_make_room,
                             uct_shm_tx_note_and_notify);
}

/*
 * A stream of small messages is limited by how many of their cache misses the store buffer can
 * hold. So a message of one line has a fast path that makes no call and pushes no register.
 */
ucs_status_t uct_shm_am_short(uct_ep_h tl_ep, uint8_t id, uint64_t header, const void *payload,
                              unsigned length)
{
    uct_ring_ep_t *ep = (uct_ring_ep_t *)tl_ep;

    if (ucs_unlikely(length > UCT_RING_ONE_LINE || id >= UCT_AM_ID_MAX ||
                     ep->super.gate != UCS_OK || !uct_ring_fits(&ep->tx, 0))) {
        return uct_shm_am_short_any(tl_ep, id, header, payload, length);
    }
    uct_ring_fill(&ep->tx, header, payload, length);
    uct_ring_publish(&ep->tx, id, sizeof(header) + length);
    return uct_shm_tx_notify(ep);
}

ucs_status_t uct_shm_am_short_iov(uct_ep_h ep, uint8_t id, const uct_iov_t *iov, size_t count)
{
    return uct_ring_am_short_iov(ep, id, iov, count, uct_shm_tx_make_room,
                                 uct_shm_tx_note_and_notify);
}

ssize_t uct_shm_am_bcopy(uct_ep_h ep, uint8_t id, uct_pack_callback_t pack, void *arg,
                         unsigned flags)
{
    return uct_ring_am_bcopy(ep, id, pack, arg, uct_shm_tx_make_room, uct_shm_tx_note_and_notify);
}
