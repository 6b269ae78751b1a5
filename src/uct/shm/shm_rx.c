/* The consumer's end of the channels: accepting them, and all that a progress call does. */
#include <uct/shm/shm.h>

#include <ucs/debug/log.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define UCT_SHM_PERIOD_CALLS  4096 /* rings age once in this many progress calls */
#define UCT_SHM_SWEEP_PERIODS 16   /* between looks at the idle rings of one bit */
#define UCT_SHM_ALWAYS_POLLED 2    /* with no more rings than this, a bell is not worth having */

/* Lines are fetched on a guess for records up to this size. For larger ones that does harm. */
#define UCT_SHM_FORESEEN_BYTES (9 * UCT_RING_ALIGN)

UCS_INLINE unsigned uct_shm_rx_poll(uct_shm_iface_t *iface, uct_shm_rx_t *rx)
{
    unsigned count = uct_ring_am_poll(&iface->super, &rx->ep->super.super, &rx->ring);
    if (count > 0 &&
        ucs_unlikely(__atomic_load_n(&rx->channel->producer.wishes, __ATOMIC_RELAXED) != 0)) {
        uct_shm_wake(&rx->channel->producer, rx->socket.fd);
    }
    return count;
}

static void uct_shm_rx_move(uct_shm_rx_t *rx, ucs_list_link_t *list)
{
    ucs_list_del(&rx->link);
    ucs_list_add_tail(list, &rx->link);
}

static void uct_shm_rx_wish(uct_shm_iface_t *iface, uct_shm_rx_t *rx, uint32_t wishes)
{
    wishes |= iface->may_sleep ? UCT_SHM_MAY_SLEEP : 0;
    __atomic_store_n(&rx->channel->consumer.wishes, wishes, __ATOMIC_RELEASE);
}

static void uct_shm_rx_make_busy(uct_shm_iface_t *iface, uct_shm_rx_t *rx)
{
    if (rx->state == UCT_SHM_RX_GREETING || rx->state == UCT_SHM_RX_IDLE) {
        uct_shm_rx_move(rx, &iface->polled);
    }
    if (rx->state != UCT_SHM_RX_BUSY && rx->state != UCT_SHM_RX_QUIET) {
        uct_shm_rx_wish(iface, rx, 0);
    }
    rx->state = UCT_SHM_RX_BUSY;
}

void uct_shm_rx_close(uct_shm_iface_t *iface, uct_shm_rx_t *rx)
{
    ucs_guest_leave(&rx->guest);
    uct_shm_disconnect(&iface->watch, rx->socket.fd);
    if (rx->channel != NULL) {
        munmap(rx->channel, uct_shm_channel_bytes(rx->ring.mask + 1));
    }
    ucs_list_del(&rx->link);
    free(rx);
}

/* Returns false if the hello, or what came with it, is of no use. */
static bool uct_shm_rx_attach(uct_shm_iface_t *iface, uct_shm_rx_t *rx,
                              const uct_shm_hello_t *hello, int fd)
{
    size_t size = hello->ring_size;
    if (hello->magic != UCT_SHM_MAGIC || hello->to_token != iface->token || !ucs_is_pow2(size) ||
        size < UCT_SHM_MIN_RING_SIZE || size > UCT_SHM_MAX_RING_SIZE) {
        ucs_diag("refused a shared memory connection from another release, or another program");
        return false;
    }

    rx->channel = uct_shm_segment_map(fd, uct_shm_channel_bytes(size), NULL, 0);
    if (rx->channel == NULL) {
        ucs_error("cannot map the ring of a peer on this host: %m%s", ucs_errno_cure(errno));
        return false;
    }
    ucs_fork_withhold_memory(rx->socket.fd, rx->channel, uct_shm_channel_bytes(size));
    uct_ring_init(&rx->ring, rx->channel->records, size, &rx->channel->tail);

    /* A peer uses a key again only after it has closed the connection that had it. */
    uct_shm_ep_t *old = (uct_shm_ep_t *)uct_base_ep_find(&iface->super, hello->from_id, hello->key);
    if (old != NULL && old->rx != NULL) {
        uct_shm_ep_lose(old, UCS_ERR_CONNECTION_RESET, "has closed the connection");
    }

    rx->ep = (uct_shm_ep_t *)uct_base_ep_get(&iface->super, hello->from_id, hello->key);
    if (rx->ep == NULL) {
        return false;
    }
    rx->ep->rx = rx;
    rx->ep->peer_token = hello->from_token;
    ucs_guest_leave(&rx->guest);
    rx->bell_bit = iface->next_bell_bit++ % UCT_SHM_BELL_BITS;
    __atomic_store_n(&rx->channel->bell_bit, rx->bell_bit, __ATOMIC_RELAXED);
    uct_shm_rx_make_busy(iface, rx);
    iface->expectant_until = 0;
    return true;
}

static void uct_shm_rx_greet(uct_shm_iface_t *iface, uct_shm_rx_t *rx)
{
    uct_shm_hello_t hello = {0};
    int fd;

    ssize_t length = uct_shm_receive_fd(rx->socket.fd, &hello, sizeof(hello), &fd);
    if (length < 0 && errno == EMFILE) {
        /* The hello stays in the kernel, and must not keep a sleeper awake until the next try. */
        ucs_lobby_stall(&iface->lobby, EMFILE);
        if (!rx->is_put_off) {
            ucs_watch_set(&iface->watch, EPOLL_CTL_MOD, rx->socket.fd, EPOLLET, &rx->socket);
            rx->is_put_off = true;
        }
    } else if (length >= 0 || !ucs_socket_must_wait()) {
        if (rx->is_put_off) {
            ucs_watch_set(&iface->watch, EPOLL_CTL_MOD, rx->socket.fd, EPOLLIN, &rx->socket);
        }
        if (length <= 0 || !uct_shm_rx_attach(iface, rx, &hello, fd)) {
            /* Not closed here, because an event that names it may be waiting its turn. */
            shutdown(rx->socket.fd, SHUT_RDWR);
            rx->state = UCT_SHM_RX_REFUSED;
        }
        if (fd >= 0) {
            close(fd);
        }
    }
}

static void uct_shm_rx_on_event(uct_shm_iface_t *iface, uct_shm_socket_t *socket)
{
    uct_shm_rx_t *rx = ucs_container_of(socket, uct_shm_rx_t, socket);

    if (rx->state == UCT_SHM_RX_GREETING) {
        uct_shm_rx_greet(iface, rx);
        return;
    }
    if (rx->state == UCT_SHM_RX_REFUSED) {
        uct_shm_rx_close(iface, rx);
        return;
    }

    char byte;
    ssize_t length = recv(socket->fd, &byte, 1, 0);
    if (length > 0) {
        uct_shm_rx_make_busy(iface, rx);
    } else if (length == 0 || !ucs_socket_must_wait()) {
        uct_shm_ep_lose(rx->ep, UCS_ERR_CONNECTION_RESET, "has closed the connection or died");
    }
}

void uct_shm_rx_accept(uct_shm_iface_t *iface, uct_shm_socket_t *listener)
{
    uct_shm_rx_t *rx, *next;

    /* These go first, or new ones would take the descriptors that they are waiting for. */
    ucs_list_for_each_safe (rx, next, &iface->greeting, link) {
        if (rx->state == UCT_SHM_RX_GREETING) {
            uct_shm_rx_greet(iface, rx);
        }
    }
    for (;;) {
        rx = calloc(1, sizeof(*rx));
        if (rx == NULL) {
            ucs_lobby_stall(&iface->lobby, ENOMEM);
            return;
        }
        int fd = ucs_lobby_accept(&iface->lobby, NULL, 0);
        if (fd < 0) {
            free(rx);
            return;
        }

        rx->socket = (uct_shm_socket_t){uct_shm_rx_on_event, fd};
        ucs_list_add_tail(&iface->greeting, &rx->link);
        ucs_guest_enter(&rx->guest, &iface->lobby, fd);
        if (!uct_shm_is_own_user(fd)) {
            ucs_diag("refused a shared memory connection from another user");
            uct_shm_rx_close(iface, rx);
        } else if (ucs_watch_set(&iface->watch, EPOLL_CTL_ADD, fd, EPOLLIN, &rx->socket)) {
            ucs_error("cannot watch the socket of a peer on this host: %m");
            uct_shm_rx_close(iface, rx);
        } else {
            uct_shm_rx_greet(iface, rx);
        }
    }
}

void uct_shm_ep_lose(uct_shm_ep_t *ep, ucs_status_t status, const char *cause)
{
    uct_shm_iface_t *iface = (uct_shm_iface_t *)ep->super.super.super.iface;

    /* Its ring may still be on the way in. */
    if (ep->rx == NULL) {
        uct_shm_rx_accept(iface, &iface->listener);
    }

    if (ep->rx != NULL) {
        /* No more than a ring's worth, in case the peer is not as dead as it looks. */
        uct_ring_t *ring = &ep->rx->ring;
        uint32_t start = ring->position;
        while (ring->position - start <= ring->mask && uct_shm_rx_poll(iface, ep->rx) > 0) {
        }
        status = UCS_ERR_CONNECTION_RESET;
    }
    uct_base_ep_fail(&ep->super.super, status, "the peer on this host %s", cause);
}

static bool uct_shm_rx_send_bell(uct_shm_iface_t *iface, uct_shm_rx_t *rx)
{
    if (iface->bell_fd < 0) {
        iface->bell_fd = ucs_fork_withhold(uct_shm_segment_create(sizeof(*iface->bell)));
    }
    if (iface->bell_fd >= 0 && iface->bell == &iface->no_bell) {
        uint64_t *bell = uct_shm_segment_map(iface->bell_fd, sizeof(*bell), NULL, 0);
        if (bell != NULL) {
            iface->bell = bell;
            ucs_fork_withhold_memory(iface->bell_fd, bell, sizeof(*bell));
        }
    }
    if (iface->bell != &iface->no_bell && !rx->bell_sent) {
        rx->bell_sent = uct_shm_send_fd(rx->socket.fd, "", 1, iface->bell_fd) == 0;
    }
    return rx->bell_sent;
}

/* Returns how many of the idle rings under one bit of the bell had messages. */
static unsigned uct_shm_rx_look_at_idle(uct_shm_iface_t *iface, unsigned bit)
{
    uct_shm_rx_t *rx, *next;
    unsigned count = 0;

    ucs_list_for_each_safe (rx, next, &iface->idle[bit], link) {
        if (!uct_ring_is_empty(&rx->ring)) {
            uct_shm_rx_make_busy(iface, rx);
            count++;
        }
    }
    return count;
}

/*
 * A producer does not fence between its record and its look at our wishes, so it may miss the wish
 * for the bell while we miss the record. A ring is therefore polled for a whole period after the
 * wish, by when the record is long visible; and in case it is not, idle rings are swept in turn.
 */
static void uct_shm_rx_age(uct_shm_iface_t *iface)
{
    size_t staying = ucs_list_length(&iface->polled);
    size_t kept = staying > UCT_SHM_ALWAYS_POLLED || iface->bell != &iface->no_bell
                      ? 1
                      : UCT_SHM_ALWAYS_POLLED;
    uct_shm_rx_t *rx, *next;

    iface->when_idle = UCT_SHM_IDLE_RETURN;
    ucs_list_for_each_safe (rx, next, &iface->polled, link) {
        rx->expected = 0;
        if (rx->state == UCT_SHM_RX_BUSY) {
            rx->state = UCT_SHM_RX_QUIET;
        } else if (rx->state == UCT_SHM_RX_LEAVING) {
            staying--;
            if (uct_ring_is_empty(&rx->ring)) {
                rx->state = UCT_SHM_RX_IDLE;
                uct_shm_rx_move(rx, &iface->idle[rx->bell_bit]);
            }
        } else if (staying > kept && uct_shm_rx_send_bell(iface, rx)) {
            staying--;
            rx->state = UCT_SHM_RX_LEAVING;
            uct_shm_rx_wish(iface, rx, UCT_SHM_WANTS_BELL);
        }
    }
    if (++iface->periods % UCT_SHM_SWEEP_PERIODS == 0) {
        uct_shm_rx_look_at_idle(iface, iface->periods / UCT_SHM_SWEEP_PERIODS % UCT_SHM_BELL_BITS);
    }
}

static void uct_shm_rx_answer_bell(uct_shm_iface_t *iface)
{
    unsigned bit;

    /* Pairs with the release in uct_shm_tx_ring_bell(). */
    ucs_for_each_bit (bit, __atomic_exchange_n(iface->bell, 0, __ATOMIC_ACQUIRE)) {
        uct_shm_rx_look_at_idle(iface, bit);
    }
}

static void uct_shm_iface_keep_house(uct_shm_iface_t *iface)
{
    if (__atomic_load_n(iface->bell, __ATOMIC_RELAXED) != 0) {
        uct_shm_rx_answer_bell(iface);
    }
    if (iface->period_left == 0) {
        iface->period_left = UCT_SHM_PERIOD_CALLS;
        uct_shm_rx_age(iface);
        if (iface->expectant_until != 0 && ucs_time_now_ns() < iface->expectant_until) {
            ucs_watch_raise(&iface->watch);
        } else {
            iface->expectant_until = 0;
        }
    }
    if (ucs_watch_is_raised(&iface->watch)) {
        struct epoll_event events[32];
        unsigned count = ucs_watch_collect(&iface->watch, events, ucs_array_size(events));
        for (unsigned i = 0; i < count; i++) {
            uct_shm_socket_t *socket = events[i].data.ptr;
            socket->on_event(iface, socket);
        }
    }
}

/* Polls the rings from this link of the list on. */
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
            rx->expected = delivered == 1 && bytes <= UCT_SHM_FORESEEN_BYTES ? bytes : 0;
            if (iface->has_core_groups) {
                iface->when_idle = UCT_SHM_IDLE_PAUSE;
            }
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
    uct_shm_iface_keep_house(iface);
    return uct_shm_iface_deliver(iface, iface->polled.next);
}

/*
 * The next record is likely as long as the last. If its further lines are polled with the header,
 * they come with it and not a miss later: 100 to 500 bytes arrive 1.3 times as fast. Call it before
 * the poll, or the one that finds the header may have left them out.
 */
UCS_INLINE void uct_shm_rx_foresee_body(const uct_shm_rx_t *rx)
{
    for (uint32_t at = UCT_RING_ALIGN; at < rx->expected; at += UCT_RING_ALIGN) {
        __builtin_prefetch((char *)uct_ring_header(&rx->ring, rx->ring.position) + at);
    }
}

/* What we sent since the last message we are likely to send again, so its lines can come now. */
UCS_INLINE void uct_shm_rx_foresee_answer(uct_shm_rx_t *rx)
{
    const uct_ring_t *tx = &rx->ep->super.tx;
    uint32_t sent = tx->position - rx->answered;

    rx->answered = tx->position;
    if (sent <= UCT_SHM_FORESEEN_BYTES) {
        uct_ring_claim(tx, 0, sent);
    }
}

/* A call that finds nothing saves no register: that more than halves its instructions. */
unsigned uct_shm_iface_progress(uct_iface_h tl_iface)
{
    uct_shm_iface_t *iface = (uct_shm_iface_t *)tl_iface;
    uct_shm_rx_t *rx;

    if (ucs_unlikely(--iface->period_left == 0 || ucs_watch_is_raised(&iface->watch) ||
                     __atomic_load_n(iface->bell, __ATOMIC_RELAXED) != 0 ||
                     !ucs_list_is_empty(&iface->super.attention))) {
        return uct_shm_iface_do_all(iface);
    }
    ucs_list_for_each (rx, &iface->polled, link) {
        uct_shm_rx_foresee_body(rx);
        if (!uct_ring_is_empty(&rx->ring)) {
            uct_shm_rx_foresee_answer(rx);
            return uct_shm_iface_deliver(iface, &rx->link);
        }
    }

    if (iface->when_idle == UCT_SHM_IDLE_RETURN) {
        return 0;
    }
    if (iface->when_idle == UCT_SHM_IDLE_CLAIM) {
        return uct_shm_tx_claim(iface);
    }

    /*
     * With a pause between polls, AMD's CPUs run on to the prefetches for the answer while the poll
     * that finds the message is under way. Between groups that saves a fifth of the latency.
     */
    ucs_cpu_relax();
    return 0;
}
