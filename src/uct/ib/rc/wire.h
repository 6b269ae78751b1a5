/*
 * The datagrams that make and end the connections of RC interfaces, in little-endian order. An
 * active message is a SEND of its bare bytes, with its id as the immediate. See docs/wire.md.
 */
#ifndef UCT_RC_WIRE_H
#define UCT_RC_WIRE_H

#include <uct/ib/device/address.h>

#include <assert.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef struct __attribute__((packed)) {
    uint32_t pid;
    uint32_t pid_space; /* equal where the PID means the same; 0 if unknown */
} uct_rc_process_t;

typedef struct __attribute__((packed)) {
    uint64_t id;
    uint32_t handshake_qpn;
    uct_rc_process_t process;
} uct_rc_iface_address_t;

typedef struct __attribute__((packed)) {
    uct_ib_device_address_t device;
    uct_rc_iface_address_t iface;
} uct_rc_address_t;

/* One end of a connection. Its random first PSN tells it from an earlier QP of the same number. */
typedef struct __attribute__((packed)) {
    uint32_t qpn; /* 0: there is none */
    uint32_t psn;
} uct_rc_qp_id_t;

/* Eight bytes of an interface that its peers may read. See order.c. */
typedef struct __attribute__((packed)) {
    uint64_t address;
    uint32_t rkey;
} uct_rc_flush_word_t;

typedef enum {
    UCT_RC_HELLO,   /* asks for an answer */
    UCT_RC_CONFIRM, /* the same, from an end that needs none */

    /* The goodbyes: the sender's end is gone, or never was. */
    UCT_RC_CLOSED,
    UCT_RC_FAILED,
    UCT_RC_NO_QP,
    UCT_RC_OTHER_SEGMENT_SIZE
} uct_rc_datagram_kind_t;

/* What a CONFIRM says about sends that the receiver has no buffer for. See spill.c. */
typedef enum {
    UCT_RC_NO_NOTE,
    UCT_RC_STALLED, /* ours have stood still for a while: make room */
    UCT_RC_LEAVING, /* the same, and our endpoint has gone, so they are the last */
    UCT_RC_WAIT     /* the answer: room has been made, or will be when a handler returns */
} uct_rc_note_t;

typedef struct __attribute__((packed)) {
    uct_rc_address_t sender; /* and so the version comes first */
    uint64_t receiver_id;
    uint64_t key;
    uct_rc_qp_id_t from;
    uct_rc_qp_id_t to; /* what the sender's QP is connected to, if anything yet */
    uct_rc_flush_word_t flush_word;
    uint32_t segment_size;
    uint8_t kind;       /* uct_rc_datagram_kind_t */
    uint8_t note;       /* uct_rc_note_t */
    uint8_t mtu;        /* enum ibv_mtu */
    uint8_t read_depth; /* reads and atomics that may be in flight, in each direction */
    char host[32];      /* for messages about the sender; ends with a NUL unless it is full */
} uct_rc_datagram_t;

static_assert(sizeof(uct_rc_datagram_t) == 127, "a new layout needs a new version");

static inline bool uct_rc_qp_id_is_valid(uct_rc_qp_id_t end, bool is_needed)
{
    return end.qpn == 0 ? !is_needed && end.psn == 0 : (end.qpn | end.psn) >> 24 == 0;
}

/*
 * Takes any bytes, and depends on nothing else. Returns whether they are a datagram from another
 * interface to the one with this id, which is the token, and every field is in range.
 */
static inline bool uct_rc_datagram_parse(uct_rc_datagram_t *datagram, const void *bytes,
                                         size_t length, uint64_t own_id)
{
    if (length != sizeof(*datagram)) {
        return false;
    }

    memcpy(datagram, bytes, sizeof(*datagram));
    const uct_rc_iface_address_t sender = datagram->sender.iface;
    return datagram->receiver_id == own_id && sender.id != own_id && sender.id != 0 &&
           sender.handshake_qpn != 0 && sender.handshake_qpn < 0xffffff &&
           sender.process.pid <= INT32_MAX && uct_ib_address_is_valid(&datagram->sender.device) &&
           datagram->kind <= UCT_RC_OTHER_SEGMENT_SIZE && datagram->note <= UCT_RC_WAIT &&
           uct_rc_qp_id_is_valid(datagram->from, datagram->kind < UCT_RC_CLOSED) &&
           uct_rc_qp_id_is_valid(datagram->to, datagram->kind == UCT_RC_CONFIRM) &&
           datagram->segment_size > 0 && datagram->mtu >= IBV_MTU_256 &&
           datagram->mtu <= IBV_MTU_4096 && datagram->read_depth > 0;
}

#endif
