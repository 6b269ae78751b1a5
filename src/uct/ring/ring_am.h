/*
 * Active messages over a ring, as inline functions that self and shm specialise. The endpoints of
 * both start with a uct_ring_ep_t. They differ in how they create a ring and notify its consumer.
 */
#pragma once

#include <uct/base/iface.h>
#include <uct/ring/ring.h>

#define UCT_RING_MAX_IOV 16

typedef struct {
    uct_base_ep_t super;
    uct_ring_t tx; /* zeroed until the first send, which therefore finds no room */
} uct_ring_ep_t;

/* Called when a record does not fit below the ring's limit. Creates the ring if there is none. */
typedef ucs_status_t (*uct_ring_make_room_t)(uct_ring_ep_t *ep, uint32_t length);

/* Called after each record. It always returns UCS_OK, so that a send can end with a tail call. */
typedef ucs_status_t (*uct_ring_notify_t)(uct_ring_ep_t *ep);

UCS_INLINE ucs_status_t uct_ring_am_reserve(uct_ring_ep_t *ep, uint8_t id, size_t length,
                                            uct_ring_make_room_t make_room)
{
    if (ucs_unlikely(id >= UCT_AM_ID_MAX)) {
        return uct_base_ep_refuse("active message id", id, UCT_AM_ID_MAX - 1);
    }
    if (ucs_unlikely(length > UCT_RING_MAX_PAYLOAD)) {
        return uct_base_ep_refuse("active message length", length, UCT_RING_MAX_PAYLOAD);
    }
    if (ucs_unlikely(ep->super.gate != UCS_OK)) {
        return ep->super.gate;
    }
    return ucs_likely(uct_ring_fits(&ep->tx, length)) ? UCS_OK : make_room(ep, length);
}

UCS_INLINE ucs_status_t uct_ring_am_short(uct_ep_h tl_ep, uint8_t id, uint64_t header,
                                          const void *payload, size_t length,
                                          uct_ring_make_room_t make_room, uct_ring_notify_t notify)
{
    uct_ring_ep_t *ep = (uct_ring_ep_t *)tl_ep;
    ucs_status_t status = uct_ring_am_reserve(ep, id, sizeof(header) + length, make_room);
    if (ucs_unlikely(status != UCS_OK)) {
        return status;
    }

    uct_ring_fill(&ep->tx, header, payload, length);
    uct_ring_publish(&ep->tx, id, sizeof(header) + length);
    return notify(ep);
}

UCS_INLINE ucs_status_t uct_ring_am_short_iov(uct_ep_h tl_ep, uint8_t id, const uct_iov_t *iov,
                                              size_t count, uct_ring_make_room_t make_room,
                                              uct_ring_notify_t notify)
{
    uct_ring_ep_t *ep = (uct_ring_ep_t *)tl_ep;
    size_t length = uct_iov_total_length(iov, count);
    ucs_status_t status = uct_ring_am_reserve(ep, id, length, make_room);
    if (ucs_unlikely(status != UCS_OK)) {
        return status;
    }

    char *dest = uct_ring_payload(&ep->tx);
    for (size_t i = 0; i < count; dest += uct_iov_length(&iov[i++])) {
        if (uct_iov_length(&iov[i]) > 0) {
            uct_ring_copy_in(&ep->tx, dest, iov[i].buffer, uct_iov_length(&iov[i]));
        }
    }
    uct_ring_publish(&ep->tx, id, length);
    return notify(ep);
}

UCS_INLINE ssize_t uct_ring_am_bcopy(uct_ep_h tl_ep, uint8_t id, uct_pack_callback_t pack,
                                     void *arg, uct_ring_make_room_t make_room,
                                     uct_ring_notify_t notify)
{
    uct_ring_ep_t *ep = (uct_ring_ep_t *)tl_ep;
    ucs_status_t status = uct_ring_am_reserve(ep, id, UCT_RING_MAX_PAYLOAD, make_room);
    if (ucs_unlikely(status != UCS_OK)) {
        return status;
    }

    size_t length = pack(uct_ring_payload(&ep->tx), arg);
    if (ucs_unlikely(length > UCT_RING_MAX_PAYLOAD)) {
        return uct_base_ep_refuse("packed length", length, UCT_RING_MAX_PAYLOAD);
    }
    uct_ring_publish(&ep->tx, id, length);
    notify(ep);
    return length;
}

static inline void uct_ring_am_advertise(uct_iface_attr_t *attr)
{
    attr->cap.flags |= UCT_IFACE_FLAG_AM_SHORT | UCT_IFACE_FLAG_AM_BCOPY;
    attr->cap.event_flags =
        UCT_IFACE_FLAG_EVENT_SEND_COMP | UCT_IFACE_FLAG_EVENT_RECV | UCT_IFACE_FLAG_EVENT_FD;
    attr->cap.am.max_short = UCT_RING_MAX_PAYLOAD;
    attr->cap.am.max_bcopy = UCT_RING_MAX_PAYLOAD;
    attr->cap.am.max_iov = UCT_RING_MAX_IOV;
}

/*
 * A progress call stops reading a ring after so many bytes. That bounds the time of the call. It
 * also lets a program that posts one receive at a time post the next before many messages have
 * arrived unexpected.
 */
#define UCT_RING_BATCH_BYTES 2048

/* Delivers a batch of records, with ep as their source. Returns how many records it has read. */
UCS_INLINE unsigned uct_ring_am_poll(uct_base_iface_t *iface, uct_base_ep_t *ep, uct_ring_t *ring)
{
    uct_ring_record_t record;
    uint32_t start = ring->position;
    unsigned count = 0;

    while (uct_ring_peek(ring, &record) && ucs_likely(ep->status == UCS_OK)) {
        if (ucs_unlikely(record.length > UCT_RING_MAX_PAYLOAD || record.id >= UCT_AM_ID_MAX)) {
            if (record.id == UCT_RING_JUMP) {
                uct_ring_follow_jump(ring, &record);
                if (count++ > 0) {
                    break;
                }
                continue; /* a call that finds a jump first also delivers the record behind it */
            }
            uct_base_ep_fail(ep, UCS_ERR_IO_ERROR,
                             "the shm peer sent an invalid record, with id %u and length %u",
                             record.id, record.length);
            break;
        }
        __builtin_prefetch(uct_ring_header(ring, ring->position + UCT_RING_READ_AHEAD));
        uct_base_iface_deliver(iface, ep, record.id, record.data, record.length);
        uct_ring_release(ring, &record);
        count++;
        if (ring->position - start >= UCT_RING_BATCH_BYTES) {
            break;
        }
    }
    return count;
}
