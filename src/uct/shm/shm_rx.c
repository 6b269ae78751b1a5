/* The consumer's end of the rings: reading them, and all that a progress call does. */
#include <uct/shm/shm.h>

#define UCT_SHM_PERIOD_CALLS  4096 /* progress calls in a period; see uct_shm_rx_age() */
#define UCT_SHM_SWEEP_PERIODS 16   /* between two checks of a group of idle rings */
#define UCT_SHM_ALWAYS_POLLED 2    /* with no more rings than this, the doorbell is not used */
#define UCT_SHM_WAKEUP_BATCH  64

/* The next record is prefetched only up to this size. For larger records that does harm. */
#define UCT_SHM_MAX_PREFETCH (9 * UCT_RING_ALIGN)

void uct_shm_rx_release_overflow(uct_shm_iface_t *iface, uct_shm_rx_t *rx, uint32_t most)
{
    uint32_t *flags = &rx->control->producer_flags;
    uint32_t bytes =
        ucs_min(__atomic_load_n(flags, __ATOMIC_RELAXED) & UCT_SHM_OVERFLOW_MASK, most);

    if (bytes > 0) {
        __atomic_fetch_sub(flags, bytes, __ATOMIC_RELAXED);
        __atomic_fetch_sub(&iface->inbox->unread_overflow, bytes, __ATOMIC_RELAXED);
    }
}

/* Does what the producer's flags ask for, after a batch of its records has been read. */
static UCS_F_NOINLINE void uct_shm_rx_serve_producer(uct_shm_rx_t *rx)
{
    uct_shm_iface_t *iface = uct_shm_ep_iface(rx->ep);
    uint32_t flags = __atomic_load_n(&rx->control->producer_flags, __ATOMIC_RELAXED);

    if (flags & UCT_SHM_OVERFLOW_MASK) {
        /*
         * The position also advances by jumps, whose bytes were never written. So cap at a batch.
         */
        uint32_t read = ucs_min(rx->ring.position - rx->released,
                                (uint32_t)(UCT_RING_BATCH_BYTES + UCT_RING_MAX_RECORD));
        rx->released = rx->ring.position;
        uct_shm_rx_release_overflow(iface, rx, uct_ring_is_empty(&rx->ring) ? UINT32_MAX : read);
    }
    if (flags & UCT_SHM_MAY_SLEEP) {
        uct_shm_iface_wake(iface, rx->ep->address.id, &rx->control->producer_asleep,
                           UCT_SHM_AWAITS_SPACE);
    }
}

UCS_INLINE unsigned uct_shm_rx_poll(uct_shm_iface_t *iface, uct_shm_rx_t *rx)
{
    unsigned count = uct_ring_am_poll(&iface->super, &rx->ep->super.super, &rx->ring);
    if (count > 0 &&
        ucs_unlikely(__atomic_load_n(&rx->control->producer_flags, __ATOMIC_RELAXED) != 0)) {
        uct_shm_rx_serve_producer(rx);
    }
    return count;
}

static void uct_shm_rx_move(uct_shm_rx_t *rx, ucs_list_link_t *list)
{
    ucs_list_del(&rx->link);
    ucs_list_add_tail(list, &rx->link);
}

static void uct_shm_rx_set_flags(uct_shm_iface_t *iface, uct_shm_rx_t *rx, uint32_t flags)
{
    flags |= iface->may_sleep ? UCT_SHM_MAY_SLEEP : 0;
    __atomic_store_n(&rx->control->consumer_flags, flags, __ATOMIC_RELEASE);
}

void uct_shm_rx_make_busy(uct_shm_iface_t *iface, uct_shm_rx_t *rx)
{
    if (rx->state == UCT_SHM_RX_IDLE) {
        uct_shm_rx_move(rx, &iface->polled);
    }
    if (rx->state != UCT_SHM_RX_BUSY && rx->state != UCT_SHM_RX_QUIET) {
        uct_shm_rx_set_flags(iface, rx, 0);
    }
    rx->state = UCT_SHM_RX_BUSY;
}

/* The loop is bounded, in case a peer that seems to be dead is still sending. */
void uct_shm_rx_drain(uct_shm_iface_t *iface, uct_shm_rx_t *rx)
{
    uint32_t left = rx->ring.mask / UCT_RING_ALIGN;

    while (left-- > 0 && uct_shm_rx_poll(iface, rx) > 0) {
    }
}

/* Resumes polling those idle rings of one group that have records. */
static void uct_shm_rx_check_idle(uct_shm_iface_t *iface, unsigned group)
{
    uct_shm_rx_t *rx, *next;

    ucs_list_for_each_safe (rx, next, &iface->idle[group], link) {
        if (!uct_ring_is_empty(&rx->ring)) {
            uct_shm_rx_make_busy(iface, rx);
        }
    }
}

/*
 * Ends a period: each ring that had no traffic moves one state towards IDLE.
 *
 * A producer does not fence between publishing a record and reading our flags. So it may miss our
 * request for the doorbell while we miss its record. A ring is therefore polled for a whole period
 * after the request, by which time the record is long visible. As a safeguard, the groups of idle
 * rings are also checked in turn.
 */
static void uct_shm_rx_age(uct_shm_iface_t *iface)
{
    size_t staying = ucs_list_length(&iface->polled);
    size_t kept =
        staying > UCT_SHM_ALWAYS_POLLED || iface->uses_doorbell ? 1 : UCT_SHM_ALWAYS_POLLED;
    uct_shm_rx_t *rx, *next;

    ucs_list_for_each_safe (rx, next, &iface->polled, link) {
        rx->expected = 0;
        if (rx->state == UCT_SHM_RX_BUSY) {
            rx->state = UCT_SHM_RX_QUIET;
        } else if (rx->state == UCT_SHM_RX_LEAVING) {
            staying--;
            if (uct_ring_is_empty(&rx->ring)) {
                rx->state = UCT_SHM_RX_IDLE;
                uct_shm_rx_move(rx, &iface->idle[rx->slot % UCT_SHM_DOORBELL_GROUPS]);
            }
        } else if (staying > kept) {
            iface->uses_doorbell = true;
            staying--;
            rx->state = UCT_SHM_RX_LEAVING;
            uct_shm_rx_set_flags(iface, rx, UCT_SHM_WANTS_DOORBELL);
        }
    }
    if (++iface->periods % UCT_SHM_SWEEP_PERIODS == 0) {
        uct_shm_rx_check_idle(iface,
                              iface->periods / UCT_SHM_SWEEP_PERIODS % UCT_SHM_DOORBELL_GROUPS);
    }
}

static void uct_shm_iface_handle_doorbell(uct_shm_iface_t *iface)
{
    /* Pairs with the release in uct_shm_ring_doorbell(). */
    uint64_t bits = __atomic_exchange_n(&iface->inbox->doorbell, 0, __ATOMIC_ACQUIRE);
    unsigned group;

    ucs_for_each_bit (group, bits & (UCS_BIT(UCT_SHM_DOORBELL_GROUPS) - 1)) {
        uct_shm_rx_check_idle(iface, group);
    }
    if (bits & UCT_SHM_DOORBELL_CLOSED) {
        uct_shm_iface_scan(iface);
    } else if (bits & UCT_SHM_DOORBELL_OFFERED) {
        uct_shm_rx_accept(iface);
    }
}

/* The scan follows the reads, so it also covers a wake-up that found the socket's queue full. */
static void uct_shm_iface_handle_wakeups(uct_shm_iface_t *iface)
{
    struct epoll_event event;

    if (ucs_watch_collect(&iface->watch, &event, 1) > 0) {
        for (int i = 0; i < UCT_SHM_WAKEUP_BATCH && recv(iface->socket, NULL, 0, 0) >= 0; i++) {
        }
        uct_shm_iface_scan(iface);
    }
}

static void uct_shm_iface_handle_events(uct_shm_iface_t *iface)
{
    if (__atomic_load_n(&iface->inbox->doorbell, __ATOMIC_RELAXED) != 0) {
        uct_shm_iface_handle_doorbell(iface);
    }
    if (iface->period_left == 0) {
        iface->period_left = UCT_SHM_PERIOD_CALLS;
        uct_shm_rx_age(iface);
        uct_shm_space_trim(iface);
    }
    if (ucs_watch_is_raised(&iface->watch)) {
        uct_shm_iface_handle_wakeups(iface);
    }
}

/* Polls the rings in iface->polled, starting at this link. */
static UCS_F_NOINLINE unsigned uct_shm_iface_deliver(uct_shm_iface_t *iface, ucs_list_link_t *link)
{
    unsigned count = 0;

    uct_base_iface_enter(&iface->super);
    for (; link != &iface->polled; link = link->next) {
        uct_shm_rx_t *rx = ucs_container_of(link, uct_shm_rx_t, link);
        uint32_t start = rx->ring.position;
        unsigned delivered = uct_shm_rx_poll(iface, rx);
        if (delivered > 0) {
            uint32_t bytes = rx->ring.position - start;
            rx->expected = delivered == 1 && bytes <= UCT_SHM_MAX_PREFETCH ? bytes : 0;
            if (ucs_unlikely(rx->state != UCT_SHM_RX_BUSY)) {
                uct_shm_rx_make_busy(iface, rx);
            }
        }
        count += delivered;
    }
    return uct_base_iface_leave(&iface->super, count);
}

static UCS_F_NOINLINE unsigned uct_shm_iface_do_all(uct_shm_iface_t *iface)
{
    uct_base_iface_enter(&iface->super);
    uct_shm_iface_handle_events(iface);
    return uct_shm_iface_deliver(iface, iface->polled.next);
}

/*
 * The next record is likely to be as long as the last. Prefetching its further lines with each poll
 * makes them arrive along with the header, and not one cache miss later. Between Zen 4 cores that
 * share no cache, a ping-pong of 256 bytes gains 1.2 times with one peer and 1.15 times with eight.
 * Call this before the poll: after it, the poll that finds the header may come without a prefetch.
 */
UCS_INLINE void uct_shm_rx_prefetch_record(const uct_shm_rx_t *rx)
{
    for (uint32_t at = UCT_RING_ALIGN; at < rx->expected; at += UCT_RING_ALIGN) {
        __builtin_prefetch((char *)uct_ring_header(&rx->ring, rx->ring.position) + at);
    }
}

/*
 * A call that finds nothing saves no register on the stack, which more than halves its
 * instructions.
 */
unsigned uct_shm_iface_progress(uct_iface_h tl_iface)
{
    uct_shm_iface_t *iface = (uct_shm_iface_t *)tl_iface;
    uct_shm_rx_t *rx;

    if (ucs_unlikely(--iface->period_left == 0 || ucs_watch_is_raised(&iface->watch) ||
                     __atomic_load_n(&iface->inbox->doorbell, __ATOMIC_RELAXED) != 0 ||
                     !ucs_list_is_empty(&iface->super.attention))) {
        return uct_shm_iface_do_all(iface);
    }
    ucs_list_for_each (rx, &iface->polled, link) {
        uct_shm_rx_prefetch_record(rx);
        if (!uct_ring_is_empty(&rx->ring)) {
            return uct_shm_iface_deliver(iface, &rx->link);
        }
    }
    return iface->latest == NULL ? 0 : uct_shm_tx_prefetch(iface);
}
