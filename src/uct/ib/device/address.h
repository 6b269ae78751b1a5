/*
 * The device address of an RDMA port, as it is sent to peers, in little-endian order. Tools read it
 * too, so this header does not need rdma-core. See docs/wire.md.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define UCT_IB_WIRE_VERSION 3

/* A RoCE port has this many addresses, with the unused ones zeroed. Any other port has one. */
#define UCT_IB_ROCE_ADDRESSES 4

typedef enum {
    UCT_IB_LINK_INFINIBAND,
    UCT_IB_LINK_INFINIBAND_GRH, /* the port accepts only packets with a global route header */
    UCT_IB_LINK_ROCE_V1,
    UCT_IB_LINK_ROCE_V2
} uct_ib_link_t;

typedef struct __attribute__((packed)) {
    uint8_t version;
    uint8_t link;        /* uct_ib_link_t */
    uint8_t subnet_bits; /* the length of the GID's subnet prefix */
    uint16_t lid;
    uint16_t pkey;
    uint8_t gid[16];
} uct_ib_device_address_t;

static inline bool uct_ib_is_roce(const uct_ib_device_address_t *address)
{
    return address->link >= UCT_IB_LINK_ROCE_V1;
}

static inline unsigned uct_ib_address_count(const uct_ib_device_address_t *first)
{
    return uct_ib_is_roce(first) ? UCT_IB_ROCE_ADDRESSES : 1;
}

/* Whether the address has our version and fields in range, and is not a multicast address. */
static inline bool uct_ib_address_is_valid(const uct_ib_device_address_t *address)
{
    return address->version == UCT_IB_WIRE_VERSION && address->link <= UCT_IB_LINK_ROCE_V2 &&
           address->subnet_bits <= 128 && address->lid < 0xc000 && address->gid[0] != 0xff &&
           (address->pkey & 0x7fff) != 0;
}
