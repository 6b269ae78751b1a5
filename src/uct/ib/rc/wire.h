/*
 * The addresses of RC interfaces, and the handshake datagrams that open and close connections, in
 * little-endian order. An active message has no header: it is a SEND whose immediate data is the
 * id. See docs/wire.md.
 */
#pragma once

#include <uct/ib/device/address.h>

#include <assert.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef struct __attribute__((packed)) {
    uint32_t pid;
    uint32_t pid_space; /* equal in processes that share a host and PID namespace; 0 if unknown */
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

/* Identifies a QP. Its random first PSN tells it from an earlier QP with the same number. */
typedef struct __attribute__((packed)) {
    uint32_t qpn; /* 0 if there is no QP */
    uint32_t psn;
} uct_rc_qp_id_t;

/* Eight bytes of an interface that its peers read for a remote flush. See queue/order.c. */
typedef struct __attribute__((packed)) {
    uint64_t address;
    uint32_t rkey;
} uct_rc_flush_word_t;

typedef enum {
    UCT_RC_HELLO,   /* describes the sender's QP, and asks for an answer */
    UCT_RC_CONFIRM, /* describes the sender's QP, and needs no answer */

    /* These are the goodbyes: the sender's QP is gone, or was never created. */
    UCT_RC_CLOSED,
    UCT_RC_FAILED,
    UCT_RC_NO_QP,
    UCT_RC_OTHER_SEGMENT_SIZE
} uct_rc_datagram_kind_t;

/* A note in a CONFIRM, about sends for which the receiver has no buffer. See spill.c. */
typedef enum {
    UCT_RC_NO_NOTE,
    UCT_RC_STALLED, /* the sender's queue has stalled, and the receiver should make room */
    UCT_RC_LEAVING, /* as STALLED, but the endpoint has gone, so no more sends will follow */
    UCT_RC_WAIT     /* answers LEAVING: room has been made, or will be when a handler returns */
} uct_rc_note_t;

typedef struct __attribute__((packed)) {
    uct_rc_address_t sender; /* first, so that the datagram starts with the version */
    uint64_t receiver_id;
    uint64_t key;
    uct_rc_qp_id_t from;
    uct_rc_qp_id_t to; /* the receiver's QP, or zeros if the sender does not know it yet */
    uct_rc_flush_word_t flush_word;
    uint32_t segment_size;
    uint8_t kind;       /* uct_rc_datagram_kind_t */
    uint8_t note;       /* uct_rc_note_t */
    uint8_t mtu;        /* enum ibv_mtu */
    uint8_t read_depth; /* reads and atomics that may be in flight, in each direction */
    char host[32];      /* for log lines about the sender; ends with a NUL unless it is full */
} uct_rc_datagram_t;

static_assert(sizeof(uct_rc_datagram_t) == 127, "a new layout needs a new version");

static inline bool uct_rc_qp_id_is_valid(uct_rc_qp_id_t end, bool is_needed)
{
    return end.qpn == 0 ? !is_needed && end.psn == 0 : (end.qpn | end.psn) >> 24 == 0;
}

/*
 * Copies and checks bytes from the network. Returns whether they are a datagram with every field in
 * range, from another interface to this one. The random id serves as a token: only a holder of our
 * address knows it.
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
