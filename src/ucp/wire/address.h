/* A worker's address: who it is, and for each interface how to reach it and at what cost. */
#pragma once

#include <ucp/wire/seal.h>

#define UCP_ADDRESS_MAGIC "LWa"

#define UCP_MAX_RESOURCES 64
#define UCP_MAX_MDS       32
#define UCP_NO_MD         UCP_MAX_MDS

typedef struct __attribute__((packed)) {
    ucp_wire_seal_t seal;
    uint64_t worker_id;
    uint64_t context_id;
    uint64_t host_id;
    uint32_t window;   /* a sender's first credit; see proto/flow.h */
    uint8_t atomic_md; /* of the NIC that does its atomics, or UCP_NO_MD */
    uint8_t count;     /* of the entries that follow */
} ucp_address_head_t;

typedef struct __attribute__((packed)) {
    uint32_t transport; /* a checksum of its name */
    uint32_t max_copy;  /* the largest message that it takes */
    float latency;
    float bandwidth;
    uint8_t resource;
    uint8_t md : 7;
    uint8_t is_near_gpu : 1; /* no device that reaches the worker's GPU is nearer to it */
    uint8_t device_length;
    uint8_t iface_length;
    uint8_t bytes[]; /* the device's address, then the interface's */
} ucp_address_entry_t;

/* An address that has been checked. It points into the packed bytes. */
typedef struct {
    const ucp_address_head_t *head;
    const ucp_address_entry_t *entries[UCP_MAX_RESOURCES];
} ucp_peer_address_t;

/* Returns NULL, or what is wrong with the address. It may be up to max_length bytes long. */
const char *ucp_address_unpack(const void *packed, size_t max_length, ucp_peer_address_t *address);

static inline size_t ucp_address_entry_size(const ucp_address_entry_t *entry)
{
    return sizeof(*entry) + entry->device_length + entry->iface_length;
}

static inline const void *ucp_address_entry_iface(const ucp_address_entry_t *entry)
{
    return entry->bytes + entry->device_length;
}
