/*
 * The datagrams that make and end the connections of RC interfaces, in little-endian order. An
 * active message is a SEND of its bare bytes, with its id as the immediate. See docs/wire.md.
 */
#ifndef UCT_IB_WIRE_H
#define UCT_IB_WIRE_H

#include <uct/ib/base/address.h>

#include <assert.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* One end of a connection. Its random first PSN tells it from an earlier QP of the same number. */
typedef struct __attribute__((packed)) {
    uint32_t qpn; /* 0: there is none */
    uint32_t psn;
} uct_ib_end_t;

/* Eight bytes of an interface that its peers may read. See order.c. */
typedef struct __attribute__((packed)) {
    uint64_t address;
    uint32_t rkey;
} uct_ib_flush_word_t;

typedef enum {
    UCT_IB_HELLO,   /* asks for an answer */
    UCT_IB_CONFIRM, /* the same, from an end that needs none */

    /* The goodbyes: the sender's end is gone, or never was. */
    UCT_IB_CLOSED,
    UCT_IB_FAILED,
    UCT_IB_NO_QP,
    UCT_IB_OTHER_SEGMENT_SIZE
} uct_ib_letter_kind_t;

/* What a CONFIRM says about sends that the receiver has no buffer for. See spill.c. */
typedef enum {
    UCT_IB_NO_NOTE,
    UCT_IB_STALLED, /* ours have stood still for a while: make room */
    UCT_IB_LEAVING, /* the same, and our endpoint has gone, so they are the last */
    UCT_IB_WAIT     /* the answer: room has been made, or will be when a handler returns */
} uct_ib_note_t;

typedef struct __attribute__((packed)) {
    uct_ib_address_t sender; /* and so the version comes first */
    uint64_t receiver_id;
    uint64_t key;
    uct_ib_end_t from;
    uct_ib_end_t to; /* what the sender's QP is connected to, if anything yet */
    uct_ib_flush_word_t flush_word;
    uint32_t segment_size;
    uint8_t kind;       /* uct_ib_letter_kind_t */
    uint8_t note;       /* uct_ib_note_t */
    uint8_t mtu;        /* enum ibv_mtu */
    uint8_t read_depth; /* reads and atomics that may be in flight, in each direction */
    char host[32];      /* for messages about the sender; ends with a NUL unless it is full */
} uct_ib_letter_t;

static_assert(sizeof(uct_ib_letter_t) == 127, "a new layout needs a new version");

static inline bool uct_ib_end_is_sound(uct_ib_end_t end, bool is_needed)
{
    return end.qpn == 0 ? !is_needed && end.psn == 0 : (end.qpn | end.psn) >> 24 == 0;
}

/*
 * Takes any bytes, and depends on nothing else. Returns whether they are a letter from another
 * interface to the one with this id, which is the token, and every field is in range.
 */
static inline bool uct_ib_letter_parse(uct_ib_letter_t *letter, const void *bytes, size_t length,
                                       uint64_t own_id)
{
    if (length != sizeof(*letter)) {
        return false;
    }

    memcpy(letter, bytes, sizeof(*letter));
    const uct_ib_iface_address_t sender = letter->sender.iface;
    return letter->receiver_id == own_id && sender.id != own_id && sender.id != 0 &&
           sender.mailbox_qpn != 0 && sender.mailbox_qpn < 0xffffff &&
           sender.process.pid <= INT32_MAX && uct_ib_address_is_sound(&letter->sender.device) &&
           letter->kind <= UCT_IB_OTHER_SEGMENT_SIZE && letter->note <= UCT_IB_WAIT &&
           uct_ib_end_is_sound(letter->from, letter->kind < UCT_IB_CLOSED) &&
           uct_ib_end_is_sound(letter->to, letter->kind == UCT_IB_CONFIRM) &&
           letter->segment_size > 0 && letter->mtu >= IBV_MTU_256 && letter->mtu <= IBV_MTU_4096 &&
           letter->read_depth > 0;
}

#endif
