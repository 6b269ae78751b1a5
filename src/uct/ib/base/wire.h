/*
 * All that RC interfaces tell each other, in little-endian order: addresses, and the datagrams that
 * make and end connections. An active message is a SEND of its bare bytes, with its id as the
 * immediate. See docs/rdma.md.
 */
#ifndef UCT_IB_WIRE_H
#define UCT_IB_WIRE_H

#include <assert.h>
#include <stdint.h>

#define UCT_IB_WIRE_VERSION 1

typedef enum {
    UCT_IB_LINK_INFINIBAND,
    UCT_IB_LINK_INFINIBAND_GRH, /* the port takes only packets with a global route header */
    UCT_IB_LINK_ROCE_V1,
    UCT_IB_LINK_ROCE_V2
} uct_ib_link_t;

typedef struct __attribute__((packed)) {
    uint8_t version;
    uint8_t link;        /* uct_ib_link_t */
    uint8_t subnet_bits; /* how much of the GID is the same throughout its subnet */
    uint16_t lid;
    uint16_t pkey;
    uint8_t gid[16];
} uct_ib_device_address_t;

typedef struct __attribute__((packed)) {
    uint64_t id;
    uint32_t mailbox_qpn;
} uct_ib_iface_address_t;

typedef struct __attribute__((packed)) {
    uct_ib_device_address_t device;
    uct_ib_iface_address_t iface;
} uct_ib_address_t;

/* One end of a connection. Its random first PSN tells it from an earlier QP of the same number. */
typedef struct __attribute__((packed)) {
    uint32_t qpn; /* 0: there is none */
    uint32_t psn;
} uct_ib_end_t;

typedef enum {
    UCT_IB_HELLO,   /* asks for an answer */
    UCT_IB_CONFIRM, /* the same, from an end that needs none */

    /* The goodbyes: the sender's end is gone, or never was. */
    UCT_IB_CLOSED,
    UCT_IB_FAILED,
    UCT_IB_NO_QP,
    UCT_IB_OTHER_SEGMENT_SIZE
} uct_ib_letter_kind_t;

typedef struct __attribute__((packed)) {
    uct_ib_address_t sender; /* and so the version comes first */
    uint64_t receiver_id;
    uint64_t key;
    uct_ib_end_t from;
    uct_ib_end_t to; /* what the sender's QP is connected to, if anything yet */
    uint32_t segment_size;
    uint8_t kind;       /* uct_ib_letter_kind_t */
    uint8_t mtu;        /* enum ibv_mtu */
    uint8_t read_depth; /* reads and atomics that may be in flight, in each direction */
    uint32_t pid;       /* with the host, for messages about the sender */
    char host[32];      /* ends with a NUL unless it is full */
} uct_ib_letter_t;

static_assert(sizeof(uct_ib_letter_t) == 110, "a new layout needs a new version");

#endif
