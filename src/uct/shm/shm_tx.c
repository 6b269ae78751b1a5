/* The producer's end of a channel: opening it, sending, and telling the consumer. */
#include <uct/shm/shm.h>

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

/* The first few peers get the configured ring and the rest the smallest, so that memory stays
 * small when every process of a large node talks to every other. */
#define UCT_SHM_LARGE_RINGS 4

/*
 * On AMD's CPUs a line is slow to write while the consumer's own cache holds it. A wide ring
 * outgrows that cache, and a gap behind each long record takes what the consumer's CPU reads ahead.
 * Together they make messages of 2 to 24 KiB twice as fast. A wide ring is used only up to the
 * usual size, until room for a long record is wanted there while the peers are few.
 */
#define UCT_SHM_RING_SIZE      (256 * 1024U)
#define UCT_SHM_WIDE_RING_SIZE (2 * 1024 * 1024U)
#define UCT_SHM_GAP_LINES      16

/* A line comes from a core of the same group in about 30 ns, and from another in over 100. */
#define UCT_SHM_FAR_NS       70
#define UCT_SHM_TIMING_BYTES (128 * 1024U)

static uct_shm_iface_t *uct_shm_ep_iface(const uct_shm_ep_t *ep)
{
    return (uct_shm_iface_t *)ep->super.super.super.iface;
}

/* Takes in wake-ups and the bell. Returns false if the consumer has closed its end. */
static bool uct_shm_tx_read_socket(uct_shm_ep_t *ep)
{
    ssize_t length;
    char byte;
    int fd;

    while ((length = uct_shm_receive_fd(ep->socket.fd, &byte, 1, &fd)) > 0) {
        if (fd >= 0) {
            if (ep->bell == NULL) {
                ep->bell = uct_shm_segment_map(fd, sizeof(*ep->bell), NULL, 0);
            }
            close(fd);
        }
    }
    if (length < 0 && errno == EMFILE) {
        return recv(ep->socket.fd, NULL, 0, 0) == 0; /* we can do without the bell */
    }
    return length < 0 && ucs_socket_must_wait();
}

static void uct_shm_tx_on_event(uct_shm_iface_t *iface, uct_shm_socket_t *socket)
{
    uct_shm_ep_t *ep = ucs_container_of(socket, uct_shm_ep_t, socket);

    if (!uct_shm_tx_read_socket(ep)) {
        uct_shm_ep_lose(ep, UCS_ERR_CONNECTION_RESET, "has closed the connection or died");
    }
}

static void uct_shm_tx_ring_bell(uct_shm_ep_t *ep)
{
    if (ep->bell == NULL) {
        uct_shm_tx_read_socket(ep); /* it was sent before the wish was made */
    }
    if (ep->bell == NULL) {
        send(ep->socket.fd, "", 1, MSG_NOSIGNAL); /* slower, but it says the same */
        return;
    }

    /* Pairs with the exchange in uct_shm_rx_answer_bell(). */
    unsigned bit = __atomic_load_n(&ep->channel->bell_bit, __ATOMIC_RELAXED) % UCT_SHM_BELL_BITS;
    __atomic_fetch_or(ep->bell, UCS_BIT(bit), __ATOMIC_RELEASE);
}

static UCS_F_NOINLINE ucs_status_t uct_shm_tx_grant(uct_shm_ep_t *ep, uint32_t wishes)
{
    if (wishes & UCT_SHM_WANTS_BELL) {
        uct_shm_tx_ring_bell(ep);
    }
    if (wishes & UCT_SHM_MAY_SLEEP) {
        uct_shm_wake(&ep->channel->consumer, ep->socket.fd);
    }
    return UCS_OK;
}

UCS_INLINE ucs_status_t uct_shm_tx_notify(uct_ring_ep_t *ring_ep)
{
    uct_shm_ep_t *ep = (uct_shm_ep_t *)ring_ep;

    uint32_t wishes = __atomic_load_n(&ep->channel->consumer.wishes, __ATOMIC_RELAXED);
    return ucs_likely(wishes == 0) ? UCS_OK : uct_shm_tx_grant(ep, wishes);
}

UCS_INLINE ucs_status_t uct_shm_tx_note_and_notify(uct_ring_ep_t *ring_ep)
{
    uct_shm_ep_t *ep = (uct_shm_ep_t *)ring_ep;
    uct_shm_iface_t *iface = uct_shm_ep_iface(ep);

    if (!iface->has_core_groups) {
        iface->latest = ep;
        iface->when_idle = UCT_SHM_IDLE_CLAIM;
    }
    return uct_shm_tx_notify(ring_ep);
}

/*
 * A program that has sent and now waits is likely to send as much again. Taking those lines from
 * the consumer's cache meanwhile makes an exchange of 2 to 12 KiB up to 1.2 times as fast. The
 * first line is left, since the consumer polls it.
 */
unsigned uct_shm_tx_claim(uct_shm_iface_t *iface)
{
    uct_shm_ep_t *ep = iface->latest;
    const uct_ring_t *ring = &ep->super.tx;
    uint32_t sent = ucs_min(ring->position - ep->idle_position, (uint32_t)UCT_RING_MAX_RECORD);

    uct_ring_claim(ring, UCT_RING_ALIGN, ucs_min(sent, ring->limit - ring->position));
    ep->idle_position = ring->position;
    iface->when_idle = UCT_SHM_IDLE_RETURN;
    return 0;
}

static size_t uct_shm_tx_choose_size(const uct_shm_iface_t *iface)
{
    if (iface->tx_count >= UCT_SHM_LARGE_RINGS || iface->ring_size <= UCT_SHM_MIN_RING_SIZE) {
        return UCT_SHM_MIN_RING_SIZE;
    }
    if (iface->ring_size == UCS_SIZE_AUTO) {
        size_t bytes = uct_shm_channel_bytes(UCT_SHM_WIDE_RING_SIZE);
        return iface->has_core_groups && uct_shm_segment_is_free(bytes) ? UCT_SHM_WIDE_RING_SIZE
                                                                        : UCT_SHM_RING_SIZE;
    }
    return ucs_roundup_pow2(ucs_min(iface->ring_size, UCT_SHM_MAX_RING_SIZE));
}

/* Makes the ring and sends it down a connected socket. Returns 0 or an errno. */
static int uct_shm_tx_send_ring(uct_shm_iface_t *iface, uct_shm_ep_t *ep)
{
    size_t size = uct_shm_tx_choose_size(iface);
    size_t bytes = uct_shm_channel_bytes(size);
    uct_shm_hello_t hello = {UCT_SHM_MAGIC, iface->super.id, uct_base_ep_key(&ep->super.super),
                             size,          ep->peer_token,  iface->token};

    int fd = uct_shm_segment_create(bytes);
    if (fd < 0) {
        return errno;
    }

    int error = 0;
    uct_shm_channel_t *channel = uct_shm_segment_map(fd, bytes, NULL, 0);
    if (channel == NULL) {
        error = errno;
    } else {
        channel->consumer.wishes = UCT_SHM_MAY_SLEEP; /* until it has seen the ring, and says not */
        channel->producer.wishes = iface->may_sleep ? UCT_SHM_MAY_SLEEP : 0;
        if (uct_shm_send_fd(ep->socket.fd, &hello, sizeof(hello), fd) == 0) {
            ep->channel = channel;
            ucs_fork_withhold_memory(ep->socket.fd, channel, bytes);
            uct_ring_init(&ep->super.tx, channel->records, size, &channel->tail);
            if (size == UCT_SHM_WIDE_RING_SIZE && iface->ring_size == UCS_SIZE_AUTO) {
                ep->has_short_laps = true;
                ep->super.tx.limit = UCT_SHM_RING_SIZE;
            }
            iface->tx_count++;
        } else {
            error = errno;
            munmap(channel, bytes);
        }
    }
    close(fd);
    return error;
}

/* Returns 0 or an errno. The consumer has no part in it: the kernel's backlog takes the socket. */
static int uct_shm_tx_open(uct_shm_ep_t *ep)
{
    uct_shm_iface_t *iface = uct_shm_ep_iface(ep);

    ep->socket = (uct_shm_socket_t){uct_shm_tx_on_event,
                                    uct_shm_connect(uct_base_ep_peer_id(&ep->super.super))};
    if (ep->socket.fd < 0) {
        return errno;
    }

    int error = ucs_watch_set(&iface->watch, EPOLL_CTL_ADD, ep->socket.fd, EPOLLIN, &ep->socket)
                    ? errno
                    : uct_shm_tx_send_ring(iface, ep);
    if (error != 0) {
        uct_shm_disconnect(&iface->watch, ep->socket.fd);
    } else if (ep->rx == NULL) {
        iface->expectant_until = ucs_time_now_ns() + UCT_SHM_EXPECTANT_NS;
    }
    return error;
}

void uct_shm_tx_close(uct_shm_iface_t *iface, uct_shm_ep_t *ep)
{
    if (ep->channel != NULL) {
        uct_shared_revoke(&ep->channel->shared);
        uct_shm_disconnect(&iface->watch, ep->socket.fd);
        munmap(ep->channel, uct_shm_channel_bytes(ep->super.tx.mask + 1));
        ep->channel = NULL;
        iface->when_idle = UCT_SHM_IDLE_RETURN; /* it may be the latest */
        iface->tx_count--;
    }
    if (ep->bell != NULL) {
        munmap(ep->bell, sizeof(*ep->bell));
    }
}

/*
 * Looks at the consumer's index. If that has moved, the look was a miss in its cache, whose time
 * tells how far away it is. Topology would not: processes move, and so do virtual CPUs.
 */
static void uct_shm_tx_look(uct_shm_ep_t *ep)
{
    uct_ring_t *ring = &ep->super.tx;

    if (!uct_shm_ep_iface(ep)->has_core_groups ||
        ring->position - ep->timed_position < UCT_SHM_TIMING_BYTES) {
        uct_ring_look(ring);
        return;
    }

    ucs_time_t before = ucs_time_now_ns(), start = ucs_time_now_ns();
    uct_ring_look(ring);
    int64_t miss_ns = (int64_t)((ucs_time_now_ns() - start) - (start - before));
    if (ring->limit != ep->seen_limit) {
        ep->timed_position = ring->position;
        ep->far_votes = ep->far_votes << 1 | (miss_ns > UCT_SHM_FAR_NS);
        ring->is_far = __builtin_popcount(ep->far_votes & 0x1f) >= 3;

        /* What comes through memory is better read ahead. */
        ring->gap = ring->is_far || ring->mask < UCT_SHM_RING_SIZE ? 0 : UCT_SHM_GAP_LINES;
    }
}

static bool uct_shm_tx_fits_now(uct_shm_ep_t *ep, uint32_t length)
{
    uct_ring_t *ring = &ep->super.tx;

    uct_shm_tx_look(ep);
    ep->seen_limit = ring->limit;
    if (ep->has_short_laps && uct_ring_overruns(ring, length, UCT_SHM_RING_SIZE) &&
        length >= UCT_RING_GAP_FROM && uct_shm_ep_iface(ep)->tx_count <= UCT_SHM_LARGE_RINGS) {
        /* Far cheaper than a fault on each page, which is what an old kernel is left with. */
        madvise(ep->channel, uct_shm_channel_bytes(ring->mask + 1), MADV_POPULATE_WRITE);
        ep->has_short_laps = false;
    }
    if (ep->has_short_laps) {
        uct_ring_keep_to_lap(ring, length, UCT_SHM_RING_SIZE);
    }
    uct_ring_cap_room(ring, UCT_SHM_RING_SIZE); /* so a move is soon noticed */
    return uct_ring_fits(ring, length);
}

/* A failure to open is left to progress, which can first deliver what the peer has sent. */
static UCS_F_NOINLINE ucs_status_t uct_shm_tx_make_room(uct_ring_ep_t *ring_ep, uint32_t length)
{
    uct_shm_ep_t *ep = (uct_shm_ep_t *)ring_ep;

    if ((ep->channel != NULL || uct_shm_tx_open(ep) == 0) && uct_shm_tx_fits_now(ep, length)) {
        return UCS_OK;
    }
    return uct_base_ep_starve(&ring_ep->super);
}

bool uct_shm_ep_can_send(uct_base_ep_t *base_ep)
{
    uct_shm_ep_t *ep = (uct_shm_ep_t *)base_ep;

    if (ep->channel != NULL) {
        return uct_shm_tx_fits_now(ep, UCT_RING_MAX_PAYLOAD);
    }
    if (!uct_shm_ep_iface(ep)->super.in_progress) {
        return true; /* worth a try */
    }

    int error = uct_shm_tx_open(ep);
    if (error == ECONNRESET || error == EPIPE) {
        error = uct_shm_tx_open(ep); /* we may have been stopped for too long before the hello */
    }
    if (error == ECONNREFUSED || error == ECONNRESET || error == EPIPE) {
        uct_shm_ep_lose(ep, ep->rx != NULL ? UCS_ERR_CONNECTION_RESET : UCS_ERR_UNREACHABLE,
                        "is unreachable: its worker has been destroyed, or its process has ended");
    } else if (error != 0 && error != EAGAIN && error != ETOOMANYREFS) {
        /* Those two pass as consumers take in the sockets and rings that wait for them. */
        uct_base_ep_fail(base_ep, ucs_status_from_errno(error),
                         "cannot open a ring to a peer: %s%s", strerror(error),
                         error == EACCES ? "; it is another user's, so set UCX_TLS=^sm"
                                         : ucs_errno_cure(error));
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
 * A stream of small messages is as fast as the store buffer can hold their cache misses. So the
 * message of one line has a path with no call in it, on which no register is pushed.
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
