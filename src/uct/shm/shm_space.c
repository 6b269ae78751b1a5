/*
 * How much of its ring a producer uses. While the consumer keeps up, the producer stays in the home
 * (see ring/ring_laps.h). Otherwise it continues in the overflow, so that sends complete while the
 * consumer is busy.
 *
 * Two limits keep memory use small on a large node. One bounds the unread bytes in the overflow of
 * all rings of an inbox together. The other bounds the overflow pages that a producer keeps after
 * their records have been read.
 */
#include <uct/shm/shm.h>

#include <errno.h>
#include <sys/mman.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

/*
 * The rings to the first few peers get a home of the configured size, and the others the smallest.
 */
#define UCT_SHM_LARGE_HOMES 4
#define UCT_SHM_HOME_BYTES  (256 * 1024U)

/*
 * With the tuning widens_home, a home starts at the usual size. It grows to this size when a long
 * record does not fit at its end, if the interface still has few peers. So a ring of short messages
 * touches only an eighth of the memory, and never waits the up to 2 ms that getting the pages
 * takes.
 */
#define UCT_SHM_WIDE_HOME_BYTES (2 * 1024 * 1024U)
/* The distance to the consumer is measured at most once in so many bytes. */
#define UCT_SHM_TIMING_BYTES (128 * 1024U)

/*
 * UCX buffers 256 messages of up to 8,256 bytes for a receiver, from all of its senders together.
 * Sends must complete for at least as long here.
 */
#define UCT_SHM_RING_SIZE           (4 * 1024 * 1024U)
#define UCT_SHM_MAX_UNREAD_OVERFLOW (8 * 1024 * 1024)
#define UCT_SHM_PIECE_BYTES         (32 * 1024U)
#define UCT_SHM_SPARE_BYTES         (8 * 1024 * 1024U)

/* Under ulimit -v, rings of full size may take the free address space divided by this number. */
#define UCT_SHM_ADDRESS_SPACE_PARTS 8

/* A consumer that is reading moves its position every microsecond or two. */
#define UCT_SHM_TAIL_POLL_NS 500
#define UCT_SHM_STUCK_NS     5000
#define UCT_SHM_HOME_WAIT_NS 50000

/*
 * Once the rings exceed their part of the address space, each doubling of their number quarters the
 * size of a new ring. So the sum of all sizes is bounded.
 */
uint32_t uct_shm_affordable_ring_size(uint32_t size, size_t others)
{
    size_t part = uct_shm_free_address_space() / UCT_SHM_ADDRESS_SPACE_PARTS;

    for (size_t sum = (others + 1) * size; sum > part && size > UCT_SHM_MIN_RING_SIZE; sum /= 2) {
        size = ucs_max(size / 4, (uint32_t)UCT_SHM_MIN_RING_SIZE);
    }
    return size;
}

uint32_t uct_shm_space_plan(const uct_shm_iface_t *iface, uct_shm_tx_t *tx, uint32_t max_ring_size)
{
    size_t home = UCT_SHM_MIN_RING_SIZE, full_home = home;

    if (iface->tx_count < UCT_SHM_LARGE_HOMES && iface->ring_size == UCS_SIZE_AUTO) {
        home = UCT_SHM_HOME_BYTES;
        full_home =
            iface->tuning.widens_home && !iface->must_reserve ? UCT_SHM_WIDE_HOME_BYTES : home;
    } else if (iface->tx_count < UCT_SHM_LARGE_HOMES && iface->ring_size > home) {
        home = full_home = ucs_roundup_pow2(ucs_min(iface->ring_size, UCT_SHM_MAX_RING_SIZE / 2));
    }

    /* The ring is several homes long, since a jump can leave up to a home's size unused. */
    size_t size = ucs_min(ucs_max(4 * full_home, (size_t)UCT_SHM_RING_SIZE), (size_t)max_ring_size);
    size = uct_shm_affordable_ring_size(size, iface->tx_count);
    tx->extent = tx->laps.home_bytes = ucs_min(home, size);
    tx->full_home_bytes = ucs_min(full_home, size);
    tx->stuck_tail = 1; /* matches no position, since none is odd */
    return size;
}

/* Applies the advice to the pages that hold any of the ring's bytes between two offsets. */
static bool uct_shm_space_advise(const uct_ring_t *ring, uint32_t from, uint32_t to, int advice)
{
    char *start = ring->records + from;
    size_t into_page = (uintptr_t)start % ucs_sys_page_size();

    return from >= to || madvise(start - into_page, to - from + into_page, advice) == 0;
}

/* Frees the pages that lie wholly between two offsets. */
static void uct_shm_space_free_pages(const uct_ring_t *ring, uint32_t from, uint32_t to)
{
    size_t page = ucs_sys_page_size();

    if (from + 2 * page <= to) {
        uct_shm_space_advise(ring, from + page - 1, to - (uintptr_t)(ring->records + to) % page,
                             MADV_REMOVE);
    }
}

void uct_shm_space_forget(uct_shm_iface_t *iface, uct_shm_tx_t *tx)
{
    if (tx->overflow_bytes > 0) {
        iface->overflow_bytes -= tx->overflow_bytes;
        tx->overflow_bytes = 0;
        ucs_list_del(&tx->link);
    }
}

/*
 * The ring must be empty. The page that the consumer polls is kept, for the jump back to the home.
 */
static void uct_shm_space_free_overflow(uct_shm_iface_t *iface, uct_shm_tx_t *tx)
{
    uct_ring_t *ring = &tx->ep->super.tx;
    uint32_t home = tx->laps.home_bytes, offset = ring->position & ring->mask;

    uct_shm_space_free_pages(ring, home, offset);
    uct_shm_space_free_pages(ring, ucs_max(home, offset + UCT_RING_ALIGN),
                             UCT_RING_BYTES(ring->mask + 1));
    uct_ring_cap_limit(ring, 0);
    uct_shm_space_forget(iface, tx);
}

void uct_shm_space_trim(uct_shm_iface_t *iface)
{
    uct_shm_tx_t *tx, *next;

    ucs_list_for_each_safe (tx, next, &iface->overflowed, link) {
        if (iface->overflow_bytes <= UCT_SHM_SPARE_BYTES) {
            return;
        }
        if (uct_ring_tail(&tx->ep->super.tx) == tx->ep->super.tx.position) {
            uct_shm_space_free_overflow(iface, tx);
        }
    }
}

/*
 * Reads the consumer's position. If the position has changed, the read was a cache miss, and its
 * time tells whether the two cores share a cache. The system's topology would not tell: processes
 * move between cores, and so do virtual CPUs.
 */
static uint32_t uct_shm_space_read_tail(const uct_shm_iface_t *iface, uct_shm_tx_t *tx)
{
    uct_ring_t *ring = &tx->ep->super.tx;

    if (!iface->tuning.measures_distance ||
        ring->position - tx->timed_position < UCT_SHM_TIMING_BYTES) {
        return tx->seen_tail = uct_ring_tail(ring);
    }

    /*
     * The fence waits for our earlier stores, whose cache misses would otherwise delay the clock.
     * In a stream of 4 KiB to a far Zen 4 core, 99% of the samples then say far, and without it
     * 61%.
     */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    ucs_time_t before = ucs_time_now_ns(), start = ucs_time_now_ns();
    uint32_t tail = uct_ring_tail(ring);
    int64_t miss_ns = (int64_t)((ucs_time_now_ns() - start) - (start - before));
    if (tail != tx->seen_tail) {
        tx->timed_position = ring->position;
        tx->far_votes = tx->far_votes << 1 | (miss_ns > iface->tuning.far_ns);
        ring->is_far = __builtin_popcount(tx->far_votes & 0x1f) >= 3;

        /* A far consumer reads from memory, where its prefetcher helps, so it gets no gaps. */
        bool has_gaps = !ring->is_far && tx->full_home_bytes > UCT_SHM_HOME_BYTES;
        ring->gap = has_gaps ? iface->tuning.gap_lines : 0;
    }
    return tx->seen_tail = tail;
}

/*
 * Raises the ring's extent to cover an offset. Returns false if the consumer has made the ring too
 * small for that. All positions so far lie within the extent, so a smaller mask gives them the same
 * offsets.
 */
static bool uct_shm_space_raise_extent(uct_shm_tx_t *tx, uint32_t end)
{
    uct_ring_t *ring = &tx->ep->super.tx;
    uint32_t found = tx->extent, wanted = ucs_roundup_pow2(end);

    if (end <= tx->extent) {
        return true;
    }
    if (__atomic_compare_exchange_n(&tx->ep->control->extent, &found, wanted, false,
                                    __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
        tx->extent = wanted;
        return true;
    }

    found &= ~UCT_SHM_EXTENT_IS_FINAL;
    if (uct_shm_is_ring_size(found, ring->mask + 1) && found > tx->extent) {
        tx->extent = found;
    }
    ring->mask = tx->extent - 1;
    tx->full_home_bytes = tx->laps.home_bytes;
    return end <= tx->extent;
}

static void uct_shm_space_widen_home(uct_shm_iface_t *iface, uct_shm_tx_t *tx)
{
    /* If the ring turns out to be smaller, this lowers full_home_bytes. */
    uct_shm_space_raise_extent(tx, tx->full_home_bytes);

    /* One call is far cheaper than a fault on each page. An old kernel refuses it, and faults. */
    uct_shm_space_advise(&tx->ep->super.tx, tx->laps.home_bytes, tx->full_home_bytes,
                         MADV_POPULATE_WRITE);
    tx->laps.home_bytes = tx->full_home_bytes;
}

/*
 * A producer that is merely faster than its consumer gains nothing from the overflow, and its
 * records would no longer fit in the caches. So it waits briefly for space in the home, as long as
 * the consumer's position keeps moving.
 */
static uct_ring_space_t uct_shm_space_wait_at_home(uct_shm_tx_t *tx)
{
    const uct_ring_t *ring = &tx->ep->super.tx;
    uint32_t most = uct_ring_record_size(UCT_RING_MAX_PAYLOAD, ring->gap);
    ucs_time_t start = ucs_time_now_ns(), now = start, moved_at = start;
    uct_ring_space_t space = {0};

    while (space.bytes == 0 && tx->seen_tail != tx->stuck_tail &&
           now - start < UCT_SHM_HOME_WAIT_NS) {
        for (ucs_time_t until = now + UCT_SHM_TAIL_POLL_NS; now < until; now = ucs_time_now_ns()) {
            ucs_cpu_relax();
        }

        uint32_t tail = uct_ring_tail(ring);
        if (tail != tx->seen_tail) {
            tx->seen_tail = tail;
            moved_at = now;
            space = uct_ring_space_at_home(ring, &tx->laps, tail, most);
        } else if (now - moved_at > UCT_SHM_STUCK_NS) {
            tx->stuck_tail = tail;
        }
    }
    return space;
}

/* Gets pages, or fails if there are none. Before Linux 5.14 only mlock() can do that. */
static bool uct_shm_space_reserve(const uct_ring_t *ring, uint32_t from, uint32_t to)
{
    return uct_shm_space_advise(ring, from, to, MADV_POPULATE_WRITE) ||
           (errno == EINVAL && mlock(ring->records + from, to - from) == 0 &&
            munlock(ring->records + from, to - from) == 0);
}

/* Gets pages for the space and the line behind it. Fails only where a fault could raise SIGBUS. */
static bool uct_shm_space_populate(uct_shm_iface_t *iface, uct_shm_tx_t *tx, uct_ring_space_t space)
{
    const uct_ring_t *ring = &tx->ep->super.tx;
    uint32_t start = space.position & ring->mask, end = start + space.bytes + UCT_RING_ALIGN;
    uint32_t used_end = tx->laps.home_bytes + tx->overflow_bytes;

    if (iface->must_reserve && !uct_shm_space_reserve(ring, start, end)) {
        return false;
    }
    if (end > used_end) {
        uct_shm_space_advise(ring, start, end, MADV_POPULATE_WRITE);
        if (tx->overflow_bytes == 0) {
            ucs_list_add_tail(&iface->overflowed, &tx->link);
        }
        tx->overflow_bytes += end - used_end;
        iface->overflow_bytes += end - used_end;
    }
    return true;
}

/* Returns the next piece of overflow, if there is one, and raises the extent to cover it. */
static uct_ring_space_t uct_shm_space_next_piece(uct_shm_tx_t *tx, uint32_t need)
{
    const uct_ring_t *ring = &tx->ep->super.tx;
    uct_ring_space_t space;

    do {
        space = uct_ring_space_anywhere(ring, &tx->laps, tx->seen_tail, need);
        space.bytes = ucs_min(space.bytes, UCT_SHM_PIECE_BYTES) & UCT_SHM_OVERFLOW_MASK;
    } while (space.bytes > 0 && !uct_shm_space_raise_extent(tx, (space.position & ring->mask) +
                                                                    space.bytes + UCT_RING_ALIGN));
    return space;
}

/*
 * Takes a piece of overflow, and adds its size to the inbox's unread_overflow. The consumer
 * subtracts it again as it reads.
 */
static uct_ring_space_t uct_shm_space_take_overflow(uct_shm_iface_t *iface, uct_shm_tx_t *tx,
                                                    uint32_t need)
{
    uct_ring_space_t space = uct_shm_space_next_piece(tx, need);

    if (space.bytes == 0 || uct_shm_tx_consumer_has_left(tx) ||
        __atomic_load_n(&tx->inbox->unread_overflow, __ATOMIC_RELAXED) >=
            UCT_SHM_MAX_UNREAD_OVERFLOW) {
        return (uct_ring_space_t){0};
    }

    uct_shm_space_trim(iface);
    if (!uct_shm_space_populate(iface, tx, space)) {
        return (uct_ring_space_t){0};
    }
    __atomic_fetch_add(&tx->inbox->unread_overflow, space.bytes, __ATOMIC_RELAXED);
    __atomic_fetch_add(&tx->ep->control->producer_flags, space.bytes, __ATOMIC_RELAXED);
    return space;
}

/*
 * Whether the next piece of overflow lies so far into the ring that the sends look like a stream.
 */
static bool uct_shm_space_is_streaming(const uct_shm_tx_t *tx, uint32_t need)
{
    const uct_ring_t *ring = &tx->ep->super.tx;
    uct_ring_space_t space = uct_ring_space_anywhere(ring, &tx->laps, tx->seen_tail, need);

    return space.bytes > 0 &&
           (space.position & ring->mask) + UCT_SHM_PIECE_BYTES >= UCT_SHM_HOME_BYTES;
}

bool uct_shm_space_find(uct_shm_ep_t *ep, uint32_t length, bool may_wait)
{
    uct_shm_iface_t *iface = uct_shm_ep_iface(ep);
    uct_ring_t *ring = &ep->super.tx;
    uct_shm_tx_t *tx = ep->tx;

    uint32_t tail = uct_shm_space_read_tail(iface, tx);
    uint32_t need = uct_ring_record_size(length, uct_ring_gap(ring, length));
    if (tx->laps.home_bytes < tx->full_home_bytes && length >= UCT_RING_GAP_FROM &&
        iface->tx_count <= UCT_SHM_LARGE_HOMES &&
        uct_ring_space_up_to(ring, ring->position, tx->laps.home_bytes, need).bytes == 0) {
        uct_shm_space_widen_home(iface, tx);
    }

    uct_ring_space_t space = uct_ring_space_at_home(ring, &tx->laps, tail, need);
    if (space.bytes == 0 && may_wait && uct_shm_space_is_streaming(tx, need)) {
        space = uct_shm_space_wait_at_home(tx);
    }
    if (space.bytes == 0) {
        space = uct_shm_space_take_overflow(iface, tx, need);
    }
    if (space.bytes == 0) {
        return false;
    }

    /* The next record may be long in coming, so the consumer is told of the jump itself. */
    if (uct_ring_enter_space(ring, &tx->laps, space)) {
        uct_shm_tx_alert_consumer(ep,
                                  __atomic_load_n(&ep->control->consumer_flags, __ATOMIC_RELAXED));
    }
    uct_ring_cap_limit(ring,
                       UCT_SHM_HOME_BYTES); /* so that a move to another core is soon noticed */
    return true;
}
