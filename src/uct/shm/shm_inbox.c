/*
 * An interface's inbox, and the life of its slots. Producers in many processes take and offer slots
 * with one atomic operation each, so a producer that dies half way loses only its own slot.
 */
#include <uct/shm/shm.h>

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

static void uct_shm_inbox_choose_size(uct_shm_iface_t *iface)
{
    size_t most = ucs_max(uct_shm_segment_max_length(), UCT_SHM_MIN_INBOX_BYTES);
    size_t ring_size = UCT_SHM_MAX_RING_SIZE;

    while (ring_size > UCT_SHM_MIN_RING_SIZE &&
           uct_shm_slot_offset(ring_size, UCT_SHM_ENOUGH_SLOTS) > most) {
        ring_size /= 2;
    }
    iface->max_ring_size = ring_size;
    iface->slot_count = ucs_min((most - UCT_SHM_INBOX_HEAD_BYTES) / uct_shm_slot_bytes(ring_size),
                                UCT_SHM_MAX_SLOTS);
}

bool uct_shm_inbox_create(uct_shm_iface_t *iface)
{
    struct stat info;

    uct_shm_inbox_choose_size(iface);
    int fd = ucs_fork_withhold(uct_shm_segment_create_sparse(
        uct_shm_slot_offset(iface->max_ring_size, iface->slot_count)));
    if (fd >= 0 && fstat(fd, &info) == 0 &&
        (!iface->must_reserve || uct_shm_segment_reserve(fd, 0, UCT_SHM_INBOX_HEAD_BYTES))) {
        iface->inbox =
            uct_shm_segment_map_lazily(fd, 0, UCT_SHM_INBOX_HEAD_BYTES, &iface->inbox_mapping);
    }
    if (iface->inbox == NULL) {
        ucs_fork_close(fd);
        return false;
    }

    iface->inbox->magic = UCT_SHM_MAGIC;
    iface->inbox->token = iface->member.address.token;
    iface->inbox->max_ring_size = iface->max_ring_size;
    iface->inbox->slot_count = iface->slot_count;
    iface->member.address.inbox = (uct_shm_file_t){fd, info.st_ino};
    return true;
}

void uct_shm_inbox_destroy(uct_shm_iface_t *iface)
{
    ucs_fork_unmap(&iface->inbox_mapping);
    ucs_fork_close(iface->member.address.inbox.fd);
}

int uct_shm_inbox_take_slot(uct_shm_inbox_t *inbox)
{
    unsigned count = ucs_min((size_t)inbox->slot_count, UCT_SHM_MAX_SLOTS);
    int error = EMLINK;

    for (unsigned slot = 0; slot < count; slot++) {
        uint16_t *word = &inbox->slots[slot].state;
        uint16_t state = __atomic_load_n(word, __ATOMIC_RELAXED);

        /* Pairs with the release in uct_shm_inbox_give_back_slot(). */
        if (state == 0 && __atomic_compare_exchange_n(word, &state, UCT_SHM_SLOT_TAKEN, false,
                                                      __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) {
            return slot;
        }
        error = state & UCT_SHM_SLOT_PRODUCER_LEFT ? EAGAIN : error;
    }
    errno = error;
    return -1;
}

void uct_shm_inbox_give_back_slot(uct_shm_inbox_t *inbox, unsigned slot)
{
    __atomic_store_n(&inbox->slots[slot].state, 0, __ATOMIC_RELEASE);
}

void uct_shm_inbox_offer(uct_shm_inbox_t *inbox, unsigned slot)
{
    uint32_t newest = __atomic_load_n(&inbox->offers, __ATOMIC_RELAXED);

    /*
     * Pairs with the exchange in uct_shm_inbox_next_offer(), and with the store of is_closed in
     * uct_shm_rx_cleanup().
     */
    do {
        inbox->slots[slot].next = newest;
    } while (!__atomic_compare_exchange_n(&inbox->offers, &newest, slot + 1, true, __ATOMIC_SEQ_CST,
                                          __ATOMIC_RELAXED));
    uct_shm_ring_doorbell(inbox, UCT_SHM_DOORBELL_OFFERED);
}

/*
 * The shared list is newest first, and this reverses it. A peer may reuse a key, so its rings must
 * be accepted in the order of their offers.
 */
int uct_shm_inbox_next_offer(uct_shm_iface_t *iface)
{
    if (iface->offers == 0) {
        unsigned link = __atomic_exchange_n(&iface->inbox->offers, 0, __ATOMIC_SEQ_CST);

        for (unsigned left = iface->slot_count; left > 0 && link - 1 < iface->slot_count; left--) {
            uct_shm_slot_t *slot = &iface->inbox->slots[link - 1];
            unsigned older = slot->next;

            slot->next = iface->offers;
            iface->offers = link;
            link = older;
        }
    }
    return (int)iface->offers - 1;
}

void uct_shm_inbox_drop_offer(uct_shm_iface_t *iface)
{
    /* Clearing the link ends the list even if a faulty peer has made it a cycle. */
    uint16_t *link = &iface->inbox->slots[iface->offers - 1].next;
    unsigned next = __atomic_exchange_n(link, 0, __ATOMIC_RELAXED);

    iface->offers = next <= iface->slot_count ? next : 0;
}

bool uct_shm_inbox_read_hello(const uct_shm_iface_t *iface, unsigned slot, uct_shm_hello_t *hello)
{
    return pread(iface->member.address.inbox.fd, hello, sizeof(*hello),
                 uct_shm_slot_offset(iface->max_ring_size, slot)) == sizeof(*hello);
}

/* A ring must start as zeros, so a slot whose pages cannot be freed stays taken. */
void uct_shm_inbox_free_slot(uct_shm_iface_t *iface, unsigned slot)
{
    if (fallocate(iface->member.address.inbox.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                  uct_shm_slot_offset(iface->max_ring_size, slot),
                  uct_shm_slot_bytes(iface->max_ring_size)) == 0) {
        uct_shm_inbox_give_back_slot(iface->inbox, slot);
    } else {
        __atomic_store_n(&iface->inbox->slots[slot].state, UCT_SHM_SLOT_TAKEN, __ATOMIC_RELAXED);
    }
}
